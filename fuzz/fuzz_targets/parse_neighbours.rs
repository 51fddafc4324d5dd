//! ARP and neighbour discovery on Ethernet: what is written is read back, and spoiled copies do no harm.

#![no_main]
#![expect(dead_code, reason = "the driver uses the rest")]

#[path = "included/ethernet.rs"]
mod ethernet;
#[path = "../../mlx-core/src/rdma/address/neighbours/wire.rs"]
mod wire;

use std::net::IpAddr;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use mlx_core::{MacAddress, rdma};
use mlx_fuzz::Patch;

#[derive(Arbitrary, Debug)]
struct Input {
    vlan: u16,
    ips: [[u8; 16]; 2],
    is_ipv4: bool,
    is_answer: bool,
    patches: Vec<Patch>,
    /// Whether a spoiled solicitation or advertisement gets a right checksum, and so is read on.
    seals: bool,
    tail: Vec<u8>,
    cut: u8,
}

fn seal(packet: &mut [u8]) {
    let Some(length) = packet.get(4..6).map(|bytes| usize::from(u16::from_be_bytes([bytes[0], bytes[1]])))
    else {
        return;
    };
    let Some(packet) = packet.get_mut(..40 + length).filter(|_| length >= 4) else { return };
    packet[42..44].fill(0);
    let sum = ethernet::checksum::sum(&packet[8..]) + length as u64 + 58;
    packet[42..44].copy_from_slice(&(!ethernet::checksum::fold(sum)).to_be_bytes());
}

fuzz_target!(|input: Input| {
    let [own, other] = input
        .ips
        .map(|ip| if input.is_ipv4 { [ip[0], ip[1], ip[2], ip[3]].into() } else { IpAddr::from(ip) });
    let (vlan, mac) = (input.vlan & 0xfff, MacAddress([2, 0, 0, 0, 0, 1]));
    let mut frame = wire::frame(vlan, (own, mac), other, input.is_answer.then_some(mac)).to_vec();
    let written = wire::Heard {
        vlan,
        station: (own, mac),
        wanted: (!input.is_answer).then_some(other),
        overrides: true,
    };
    assert_eq!(wire::parse(&frame), (!own.is_multicast()).then_some(written));

    frame.extend(input.tail);
    input.patches.into_iter().for_each(|patch| patch.apply(&mut frame));
    if input.seals && !input.is_ipv4 {
        seal(&mut frame[if vlan == 0 { 14 } else { 18 }..]);
    }
    frame.truncate(frame.len().saturating_sub(input.cut.into()));
    if let Some(wire::Heard { station: (ip, mac), wanted, .. }) = wire::parse(&frame) {
        assert!(mac.is_unicast() && wanted.is_none_or(|wanted| wanted.is_ipv4() == ip.is_ipv4()));
        wanted.into_iter().for_each(|wanted| drop(wire::frame(vlan, (wanted, mac), ip, Some(mac))));
    }
});
