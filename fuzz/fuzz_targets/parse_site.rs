//! OpenSM's files as `mlx sm` reads them, and the manager on whatever policy they come to.

#![no_main]

#[path = "../../mlx-cli/src/sm/formats/mod.rs"]
mod formats;

use std::sync::LazyLock;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use mlx_fabric::{Capacity, Config, Manager, Policy};
use mlx_fuzz::pick;

use self::formats::{Remark, lists, options, partitions};

const CAPACITY: Capacity = Capacity::new(1, 0, 0).policy(64, 8);
const WORDS: &str = "\n| |,|=|:|;|#|0x|0|1|7|15|0x7fff|0xffffffffffffffff|*|TRUE|(null)|-1|Default|ipoib|indx0|defmember=|full|both|\
    mtu=|rate=|sl=|scope=|Q_Key=|FlowLabel=|mgid=|ff12:401b::|ff12::1|ALL|ALL_CAS|SELF|A=1 : |lmc |m_key |max_op_vls |max_wire_smps |\
    m_key_protection_level |routing_engine |ftree|part_enforce |qos |qos_sl2vl |qos_ca_vlarb_low |qos_swe_high_limit |cc_cct |\
    congestion_control |cc_sw_cong_setting_victim_mask |cc_sw_cong_setting_threshold |cc_ca_cong_setting_ccti_timer ";

static SPLIT: LazyLock<Vec<&str>> = LazyLock::new(|| WORDS.split('|').collect());

#[derive(Arbitrary, Debug)]
enum File {
    Lids,
    Roots,
    Routers,
    Options,
    Partitions,
}

#[derive(Arbitrary, Debug)]
enum Piece {
    Word(u8),
    Character(char),
}

fn check<T>(outcome: Result<T, Remark>, text: &str) -> Option<T> {
    let lines = 1 + text.matches(['\n', '\r']).count();
    outcome
        .inspect_err(|mistake| {
            assert!((1..=lines).contains(&mistake.line) && mistake.text.len() < 600, "{mistake:?}")
        })
        .ok()
}

fuzz_target!(|input: (File, Vec<Piece>)| {
    let ((file, pieces), mut text) = (input, String::new());
    for piece in pieces {
        match piece {
            Piece::Word(index) => text.push_str(pick(&SPLIT, index)),
            Piece::Character(character) => text.push(character),
        }
    }
    match file {
        File::Lids => _ = check(lists::lids(&text), &text),
        File::Roots => _ = check(lists::roots(&text), &text),
        File::Routers => _ = check(lists::routers(&text), &text),
        File::Options => {
            check(options::read(&text), &text).map(|it| (it.lanes(), it.congestion(), it.enforcement()));
        }
        File::Partitions => configure(&text),
    }
});

fn configure(text: &str) {
    let context = partitions::Context { allows_both_keys: true, has_lanes: true, subnet_timeout: 18 };
    if let Some(read) = check(partitions::read(text, context, Default::default()), text) {
        assert!(read.groups.iter().all(|group| group.mgid()[0] == 0xff && group.pkey() > 0x8000));
        let policy = Policy { members: Some(&read.members), groups: &read.groups, ..Policy::default() };
        let memory = &mut [0; CAPACITY.bytes()];
        let fits =
            Manager::new(memory, CAPACITY, Config::new()).unwrap().configure(Config::new(), &policy).is_ok();
        assert_eq!(fits, read.members.len() <= 64 && read.groups.len() <= 32);
    }
}
