//! Hostile frames from the wire, through the model's parser, rules, hashes and merging, and the driver's mending.

#![no_main]

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use arbitrary::Arbitrary;
use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use libfuzzer_sys::fuzz_target;
use mlx_core::Operation;
use mlx_core::dma::PoolConfig;
use mlx_core::ethernet::{Filter, ReceiveConfig, Rewrite, RssConfig, Rule};
use mlx_fuzz::kept::{Modelled, assert_buffers_return};
use mlx_fuzz::traffic::Recipe;
use mlx_fuzz::{PHYSICAL, pick};

const DEPTH: usize = 8;

#[derive(Arbitrary, Debug)]
struct Input {
    profile: u8,
    merge: bool,
    strip: bool,
    xor: bool,
    frames: Vec<Recipe>,
}

fuzz_target!(|input: Input| Modelled::run(pick(&PHYSICAL, input.profile), |bench| run(bench, &input)));

fn run(bench: &mut Modelled, input: &Input) {
    let Modelled { card, device, wire, .. } = bench;
    let delay = &mut card.delay();
    let pool = device.create_pool(PoolConfig::new(64)).unwrap();
    let config = ReceiveConfig::new().depth(DEPTH).strip_vlan(input.strip);
    let config = if input.merge { config.lro(8192) } else { config };
    let mut rx = device.create_receive_queue(&pool, config).wait(delay).unwrap();
    let hash = if input.xor { RssConfig::new().xor() } else { RssConfig::new().symmetric(true) };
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

    let (mut sequence, mut sent) = (u32::MAX - 2000, Vec::new());
    for recipe in input.frames.iter().take(DEPTH) {
        let mut frame = recipe.build(1300, &mut sequence);
        wire.inject(&frame);
        frame.resize(frame.len().max(60), 0);
        sent.push(frame);
    }
    card.advance(Duration::from_millis(1));

    let (mut burst, mut arrived) = (pool.burst(DEPTH).unwrap(), 0);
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
        if let Some(tag) = info.stripped_vlan() {
            bytes.splice(12..12, [0x8100, tag].into_iter().flat_map(u16::to_be_bytes));
        }
        assert!(sent.contains(&bytes), "a frame was changed");
    }
    let sound = input.frames.iter().take(DEPTH).filter(|recipe| recipe.is_sound()).count();
    assert!((sound..=sent.len()).contains(&arrived), "{arrived} of {} frames arrived", sent.len());

    drop((rules, further, group, rx, burst));
    assert_buffers_return(bench, &pool);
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
