//! The driver starts on a real card's replies, and asks what Linux asked, but for the differences listed here.
//!
//! Each command that the recording has gets the recorded reply. The model hears every command too, so that
//! it can answer those that come after the recording ends.

mod differences;
mod recording;

use std::collections::BTreeSet;

use mlx_core::regs::Opcode;
use mlx_core::{Config, Device, Error, Operation};
use mlx_interposer::{Bus, Exchange, Interposer};
use mlx_sim::{Card, Profile};
use zerocopy::IntoBytes;

use crate::recording::{Matcher, Recorded};

/// Each reason, and the differences that it explains. "X, not Y" gives ours, then Linux's.
const DIFFERENCES: &[(&str, &[&str])] = &[
    (
        "Each driver allocates its own memory, and numbers its own commands.",
        &["addresses differ", "tokens differ"],
    ),
    (
        "Only a physical function sets the byte order. Linux knows one by its PCI id, and we by its capabilities.",
        &[
            "sends QUERY_HCA_CAP(GENERAL, maximum, early) before ACCESS_REG(HOST_ENDIANNESS)",
            "sends QUERY_HCA_CAP(GENERAL, current, early) before ACCESS_REG(HOST_ENDIANNESS)",
        ],
    ),
    (
        "We keep the card's default number of queue pairs, where Linux asks for eight times as many.",
        &["SET_HCA_CAP: log_max_qp is 0xe, not 0x11"],
    ),
    (
        "The input has grown since the recording. Linux 6.12 sends all 32 bytes to any firmware (mlx5_cmd_init_hca).",
        &["INIT_HCA: the entry's inlen is 0x20, not 0x10", "INIT_HCA: the entry's in_ptr is 0x1, not 0x0"],
    ),
    (
        "Once the capabilities are set, only those in force matter.",
        &[
            "omits 1 QUERY_HCA_CAP(GENERAL, maximum)",
            "omits 1 QUERY_HCA_CAP(ETHERNET_OFFLOADS, maximum)",
            "omits 1 QUERY_HCA_CAP(FLOW_TABLE, maximum)",
        ],
    ),
    (
        "Linux 6.12 too asks before INIT_HCA whether it may choose RoCE's source ports (handle_hca_cap_roce).",
        &[
            "sends QUERY_HCA_CAP(ROCE, maximum) before QUERY_PAGES(init)",
            "sends QUERY_HCA_CAP(ROCE, maximum) before MANAGE_PAGES(init)",
            "sends QUERY_HCA_CAP(ROCE, maximum) before INIT_HCA",
            "sends QUERY_HCA_CAP(ROCE, maximum) before QUERY_HCA_CAP(GENERAL, current)",
            "sends QUERY_HCA_CAP(ROCE, maximum) before QUERY_HCA_CAP(ETHERNET_OFFLOADS, current)",
        ],
    ),
    (
        "These wait until a program uses RDMA. A query changes nothing.",
        &[
            "omits 1 QUERY_HCA_CAP(ATOMIC, current)",
            "omits 1 QUERY_HCA_CAP(ATOMIC, maximum)",
            "omits 1 QUERY_HCA_CAP(ROCE, current)",
        ],
    ),
    ("One doorbell page serves every queue.", &["omits 3 ALLOC_UAR"]),
    (
        "Linux has an event queue each for commands, pages and other events, and twelve for completions. We poll \
         commands, take page, port, queue-error and RDMA events on one queue at vector 0, and make others on demand. \
         Linux 6.12 asks for each of those events too (eq.c), on a queue at least as long (MLX5_NUM_ASYNC_EQE).",
        &[
            "omits 14 CREATE_EQ",
            "CREATE_EQ: event_bitmask starts 00000000001f2ab2, not 0000000000000400",
            "CREATE_EQ: log_eq_size is 0xc, not 0x8",
            "CREATE_EQ: intr is 0x0, not 0x1",
        ],
    ),
    (
        "We list a ring as 4 KiB pages, which needs no larger alignment. Linux lists one page of the ring's size.",
        &["CREATE_EQ: log_page_size is 0x0, not 0x2", "CREATE_EQ: the entry's inlen is 0x310, not 0x118"],
    ),
    (
        "The recording stops before Linux sets up Ethernet, so only the model answers these.",
        &[
            "adds ALLOC_PD after the recording ends",
            "adds CREATE_MKEY after the recording ends",
            "adds ALLOC_TRANSPORT_DOMAIN after the recording ends",
            "adds ALLOC_Q_COUNTER after the recording ends",
            "adds QUERY_NIC_VPORT_CONTEXT after the recording ends",
            "adds ACCESS_REG(PMTU) after the recording ends",
            "adds MODIFY_NIC_VPORT_CONTEXT after the recording ends",
            "adds ACCESS_REG(PAOS) after the recording ends",
        ],
    ),
];

fn start(recording: Vec<Recorded>) -> (Card, Bus, Result<Device<Interposer>, Error>) {
    let card = Card::new(Profile::Cx4LxRecorded);
    let mut matcher = Matcher::new(&recording);
    let (hal, bus) = Interposer::new(&card, move |exchange| {
        if let (_, Some(partner)) = matcher.pair(exchange) {
            recording[partner].answer(exchange);
        }
    });
    let device = Device::open(hal, Config::new()).wait(&mut card.delay());
    (card, bus, device)
}

fn our_start_up() -> Vec<Exchange> {
    let (_card, bus, device) = start(recording::load());
    device.unwrap();
    bus.exchanges()
}

#[test]
#[ignore = "reads the recorded start-up"]
fn the_driver_starts_on_the_recorded_replies() {
    let (card, _, device) = start(recording::load());
    let device = device.unwrap();
    let info = device.info();
    assert_eq!(info.board_id, *b"MT_2430110027\0\0\0");
    assert_eq!((info.general.log_max_qp(), info.steering.log_max_ft_size()), (17, 16));
    assert!(info.is_ethernet() && info.is_physical() && info.ethernet.csum_cap());
    assert_eq!(device.firmware_pages(), 6 + 12_868);

    device.close().wait(&mut card.delay()).unwrap();
    assert_eq!((card.violations(), card.rejections().len(), card.pages_held()), (Vec::new(), 0, 0));
}

#[test]
#[ignore = "reads the recorded start-up"]
fn the_replies_come_from_the_recording_and_not_from_the_model() {
    let changed = |name: &str, offset: usize, byte: u8| {
        let mut recording = recording::load();
        recording.iter_mut().find(|each| each.name == name).unwrap().output[offset] = byte;
        start(recording).2
    };
    assert_eq!(changed("QUERY_ADAPTER", 0x100, b'X').unwrap().info().board_id[..4], *b"XT_2");
    assert!(matches!(changed("INIT_HCA", 0, 1), Err(Error::Refused { opcode: Opcode::INIT_HCA, .. })));
}

#[test]
#[ignore = "reads the recorded start-up"]
fn our_commands_differ_from_those_of_linux_only_as_listed() {
    let found = differences::find(&our_start_up(), &recording::load());
    let listed: BTreeSet<_> =
        DIFFERENCES.iter().flat_map(|each| each.1).map(|&text| text.to_owned()).collect();
    let (unlisted, gone): (Vec<_>, Vec<_>) =
        (found.difference(&listed).collect(), listed.difference(&found).collect());
    assert!(unlisted.is_empty() && gone.is_empty(), "not listed: {unlisted:#?}\nno longer so: {gone:#?}");
    for (reason, differences) in DIFFERENCES {
        println!("{reason}\n    {}", differences.join("\n    "));
    }
}

#[test]
#[ignore = "reads the recorded start-up"]
fn a_change_of_order_input_or_entry_is_noticed() {
    let (ours, recording) = (our_start_up(), recording::load());
    let usual = differences::find(&ours, &recording);
    type Change = fn(&mut Vec<Exchange>);
    let changes: [(Change, &str); 7] = [
        (|all| all.swap(1, 2), "sends SET_ISSI before QUERY_ISSI"),
        (|all| _ = all.remove(2), "omits 1 SET_ISSI"),
        (|all| all.insert(0, all[0].clone()), "adds ENABLE_HCA"),
        (|all| all[2].input[11] = 2, "SET_ISSI: current_issi is 0x2, not 0x1"),
        (|all| all[2].input[15] = 4, "SET_ISSI: the reserved bits 0x4 of byte 0xf of set_issi_in differ"),
        (|all| _ = all[0].posted.set_outlen(32), "ENABLE_HCA: the entry's outlen is 0x20, not 0x10"),
        (|all| all[0].posted.as_mut_bytes()[61] ^= 1, "ENABLE_HCA: the entry XORs to 0xfe, not 0xff"),
    ];
    for (change, difference) in changes {
        let mut changed = ours.clone();
        change(&mut changed);
        let found = differences::find(&changed, &recording);
        assert!(found.contains(difference) && !usual.contains(difference), "{difference}: {found:#?}");
    }
}
