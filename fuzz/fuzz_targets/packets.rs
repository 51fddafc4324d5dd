//! Hostile frames from the wire, through the model's parser, rules, hashes and merging, and the driver's mending.

#![no_main]

use std::any::Any;
use std::cell::RefCell;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use arbitrary::Arbitrary;
use etherparse::checksum::Sum16BitWords;
use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use libfuzzer_sys::fuzz_target;
use mlx_core::Operation;
use mlx_core::dma::PoolConfig;
use mlx_core::ethernet::{Filter, ReceiveConfig, ReceiveQueue, Rewrite, RssConfig, Rule};
use mlx_fuzz::kept::{Kept, Modelled};
use mlx_fuzz::traffic::Recipe;
use mlx_fuzz::{PHYSICAL, pick};
use mlx_sim::{Card, Profile, SimHal};

const DEPTH: usize = 8;

#[derive(Arbitrary, Debug)]
struct Input {
    profile: u8,
    setting: Setting,
    frames: Vec<Recipe>,
}

#[derive(Arbitrary, Clone, Copy, Debug, PartialEq)]
struct Setting {
    merge: bool,
    strip: bool,
    xor: bool,
    /// Whether the card sums tags and padding too, which the driver must take out.
    full_checksum: bool,
}

/// What the frames pass through. Making it takes dozens of commands, so it is kept too.
struct Steering {
    rx: RefCell<ReceiveQueue<SimHal>>,
    /// The pool's buffers while the ring is full.
    available: usize,
    _rules: Box<dyn Any>,
}

thread_local! {
    static BENCHES: Kept<(Profile, Setting), (Modelled, Steering)> = Kept::default();
}

fuzz_target!(|input: Input| {
    let key = (pick(&PHYSICAL, input.profile), input.setting);
    let run =
        |(bench, steering): &mut (Modelled, Steering)| bench.run(&|it| run(it, steering, &input.frames));
    BENCHES.with(|kept| kept.with(key, || start(key), run));
});

fn start((profile, setting): (Profile, Setting)) -> (Modelled, Steering) {
    let mut bench =
        Modelled::on(Card::with_options(profile, mlx_fuzz::options().full_checksum(setting.full_checksum)));
    let (device, delay) = (&mut bench.device, &mut bench.card.delay());
    let pool = device.create_pool(PoolConfig::new(64)).unwrap();
    let config = ReceiveConfig::new().depth(DEPTH).strip_vlan(setting.strip);
    let config = if setting.merge { config.lro(8192) } else { config };
    let rx = device.create_receive_queue(&pool, config).wait(delay).unwrap();
    let hash = if setting.xor { RssConfig::new().xor() } else { RssConfig::new().symmetric(true) };
    let group = device.create_rss_group([&rx], hash).wait(delay).unwrap();
    device.steer(&group, Filter::new().promiscuous(true)).wait(delay).unwrap();
    let rules = [
        Rule::new().udp().source_ip(Ipv4Addr::new(10, 0, 0, 0), 9).destination_port(7),
        Rule::new().vlan(1).destination_ip(Ipv6Addr::from([2; 16]), 70),
    ];
    let rules = rules.map(|rule| device.add_rule(&rx, rule).wait(delay).unwrap());
    // Where the card can, these look inside tunnels, and rewrite a port to what it was.
    let same_port = Rule::new().udp().destination_port(9).rewrite(Rewrite::new().destination_port(9));
    let further =
        [same_port, Rule::new().inner(Rule::new().tcp())].map(|rule| device.add_rule(&rx, rule).wait(delay));
    (
        bench,
        Steering { rx: rx.into(), available: pool.available(), _rules: Box::new((rules, further, group)) },
    )
}

fn run(bench: &mut Modelled, steering: &Steering, frames: &[Recipe]) {
    let (Modelled { card, wire, .. }, rx) = (&*bench, &mut *steering.rx.borrow_mut());
    let (mut sequence, mut sent) = (u32::MAX - 2000, Vec::new());
    for recipe in frames.iter().take(DEPTH) {
        let mut frame = recipe.build(1300, &mut sequence);
        wire.inject(&frame);
        frame.resize(frame.len().max(60), 0);
        sent.push(frame);
    }
    card.advance(Duration::from_millis(1));

    let (mut burst, mut arrived) = (rx.pool().burst(DEPTH).unwrap(), 0);
    rx.receive(&mut burst).unwrap();
    for frame in burst.iter() {
        let (info, mut bytes) = (frame.info(), frame.segments().flatten().copied().collect::<Vec<_>>());
        arrived += info.merged_segments();
        if info.merged_segments() > 1 {
            assert_eq!(tcp_checksum_is_right(&bytes), Some(true), "a merged frame is not a sound segment");
            continue;
        }
        if let (Some(ok), Some(right)) = (info.l4_ok(), tcp_checksum_is_right(&bytes)) {
            assert!(right || !ok, "a wrong checksum passed");
        }
        if let (Some(raw), Some(right)) = (info.checksum(), sum_of_packet(&bytes)) {
            assert_eq!(raw % 0xffff, right, "the raw checksum is not the packet's");
        }
        if let Some(tag) = info.stripped_vlan() {
            bytes.splice(12..12, [0x8100, tag].into_iter().flat_map(u16::to_be_bytes));
        }
        assert!(sent.contains(&bytes), "a frame was changed");
    }
    let sound = frames.iter().take(DEPTH).filter(|recipe| recipe.is_sound()).count();
    assert!((sound..=sent.len()).contains(&arrived), "{arrived} of {} frames arrived", sent.len());

    // The next input must find the rings where a new queue has them, with the same owner bit.
    let taken = (rx.counters().frames + rx.counters().dropped) as usize;
    let mut left = taken.next_multiple_of(2 * DEPTH) - taken;
    while left != 0 {
        burst.clear();
        rx.refill(&mut burst).unwrap();
        let count = left.min(DEPTH);
        (0..count).for_each(|_| wire.inject(&[0xff; 60]));
        card.advance(Duration::from_millis(1));
        assert_eq!(rx.receive(&mut burst), Ok(count));
        left -= count;
    }
    burst.clear();
    rx.refill(&mut burst).unwrap();
    drop(burst);
    assert_eq!(rx.pool().available(), steering.available, "buffers were lost");
}

/// The ones' complement sum of a sound IPv4 packet, with 0 for either zero.
fn sum_of_packet(frame: &[u8]) -> Option<u16> {
    let NetSlice::Ipv4(ip) = SlicedPacket::from_ethernet(frame).ok()?.net? else { return None };
    let start = ip.header().slice().as_ptr().addr() - frame.as_ptr().addr();
    let packet = &frame[start..][..ip.header().total_len().into()];
    Some(u16::from_be(!Sum16BitWords::new().add_slice(packet).ones_complement()) % 0xffff)
}

/// `None` unless the frame is TCP with no extension headers.
fn tcp_checksum_is_right(frame: &[u8]) -> Option<bool> {
    let packet = SlicedPacket::from_ethernet(frame).ok()?;
    let Some(TransportSlice::Tcp(tcp)) = packet.transport else { return None };
    let right = match packet.net? {
        NetSlice::Ipv4(ip) if ip.extensions().is_empty() => {
            tcp.calc_checksum_ipv4(ip.header().source(), ip.header().destination())
        }
        NetSlice::Ipv6(ip) if ip.extensions().is_empty() => {
            tcp.calc_checksum_ipv6(ip.header().source(), ip.header().destination())
        }
        _ => return None,
    };
    // Ones' complement has two zeros.
    Some(right.ok()? % 0xffff == tcp.checksum() % 0xffff)
}
