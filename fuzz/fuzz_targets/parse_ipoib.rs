//! IPoIB's datagrams and private data as the interface reads them, and any packet as it cuts it into fragments.

#![no_main]
#![expect(dead_code, reason = "the interface uses the rest")]

#[path = "included/ethernet.rs"]
mod ethernet;
#[path = "../../mlx-core/src/infiniband/ipoib/fragments.rs"]
mod fragments;
#[path = "../../mlx-core/src/infiniband/ipoib/wire.rs"]
mod wire;

use std::sync::LazyLock;

use arbitrary::Arbitrary;
use etherparse::PacketBuilder;
use libfuzzer_sys::fuzz_target;
use mlx_core::rdma;
use mlx_fuzz::Patch;

use self::fragments::Cutting;
use self::wire::{HEADER, LinkAddress};

/// Its period is a prime, so that a fragment from the wrong place shows.
static PAYLOAD: LazyLock<Vec<u8>> = LazyLock::new(|| (0..251).cycle().take(4096 + 9000).collect());

#[derive(Arbitrary, Debug)]
struct Input {
    is_ipv6: bool,
    is_own: bool,
    is_answer: bool,
    payload: u16,
    mtu: u8,
    patches: Vec<Patch>,
    greeting: Vec<u8>,
}

fuzz_target!(|input: Input| {
    assert!(wire::longest_message(&input.greeting).is_none_or(|longest| longest > HEADER));

    assert!(wire::greeter(&input.greeting, rdma::Gid([1; 16])).is_none_or(|link| link.queue_pair < 1 << 24));
    let ip = if input.is_ipv6 { [0x20; 16].into() } else { [10; 4].into() };
    let link = LinkAddress { queue_pair: 9, gid: rdma::Gid([1; 16]), is_connected: input.is_own };
    let mut message = wire::discovery(ip, link, ip, input.is_answer.then_some(Some(link)));
    input.patches.iter().copied().for_each(|patch| patch.apply(&mut message));
    assert!(wire::parse(&message).is_some() || !input.patches.is_empty());

    let (mut packet, mtu) = (vec![0; HEADER], 256 << (input.mtu % 5));
    let headers = match input.is_ipv6 {
        true => PacketBuilder::ipv6([0x20; 16], [0x21; 16], 64),
        false => PacketBuilder::ipv4([10; 4], [11; 4], 64),
    };
    headers.udp(7, 7).write(&mut packet, &PAYLOAD[..mtu + usize::from(input.payload) % 9000]).unwrap();
    input.patches.iter().copied().for_each(|patch| patch.apply(&mut packet[..64]));
    wire::parse(&packet);
    let cutting = wire::frame(&mut packet).and_then(|_| Cutting::start(&packet, 1, |_| input.is_own));
    let Some(mut cutting) = cutting else { return assert!(!input.is_own || !input.patches.is_empty()) };

    // Both versions have the offset and the flag in one word.
    let is_ipv4 = packet[HEADER] >> 4 == 4;
    let place = |packet: &[u8]| {
        let word = usize::from(u16::from_be_bytes(
            *packet[HEADER + if is_ipv4 { 6 } else { 42 }..].first_chunk().unwrap(),
        ));
        if is_ipv4 { ((word & 0x1fff) * 8, word & 0x2000 != 0) } else { (word & 0xfff8, word & 1 != 0) }
    };
    let ((start, is_followed), before, after) =
        if is_ipv4 { (place(&packet), 20, 20) } else { ((0, false), 40, 48) };
    let (mut fragment, mut joined, mut more) = (vec![0; mtu], Vec::new(), true);
    while more {
        let length;
        (length, more) = cutting.next(&packet, &mut fragment).unwrap();
        assert_eq!(place(&fragment), (start + joined.len(), more || is_followed));
        joined.extend_from_slice(&fragment[HEADER + after..length]);
    }
    assert!(joined == packet[HEADER + before..]);
});
