//! The smoltcp adapter, on the model.

#[path = "driver/packets.rs"]
mod packets;

use std::net::Ipv4Addr;

use etherparse::{IpNumber, Ipv4Header, PacketBuilder};
use mlx_core::dma::PoolConfig;
use mlx_core::ethernet::{Filter, ReceiveConfig, SendConfig, SmoltcpDevice};
use mlx_core::{Config, Device, Error, Operation, QueueError};
use mlx_sim::{Card, Options, Profile, SimHal, TestWire};
use smoltcp::iface::{Interface, SocketSet, SocketStorage};
use smoltcp::phy::{Device as _, RxToken, TxToken};
use smoltcp::socket::udp;
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetAddress, IpCidr};

const DEPTH: usize = 64;
const NOW: Instant = Instant::ZERO;

struct Station {
    card: Card,
    device: Device<SimHal>,
    adapter: SmoltcpDevice<SimHal>,
}

impl Station {
    fn new(options: Options, pool: PoolConfig) -> Result<Self, Error> {
        Self::with_mtu(options, pool, 1500)
    }

    fn with_mtu(options: Options, pool: PoolConfig, mtu: usize) -> Result<Self, Error> {
        let card = Card::with_options(Profile::Cx4Lx, options);
        let delay = &mut card.delay();
        let mut device = Device::open(card.hal(), Config::new()).wait(delay)?;
        device.set_mtu(mtu).wait(delay)?;
        let pool = device.create_pool(pool)?;
        let tx = device.create_send_queue(&pool, SendConfig::new().depth(DEPTH)).wait(delay)?;
        let rx = device.create_receive_queue(&pool, ReceiveConfig::new().depth(DEPTH)).wait(delay)?;
        device.steer(&rx, Filter::new()).wait(delay)?;
        Ok(Self { card, device, adapter: SmoltcpDevice::new(tx, rx)? })
    }

    fn roomy(options: Options) -> Self {
        Self::new(options, PoolConfig::new(4 * DEPTH)).unwrap()
    }

    fn frame(length: usize, number: usize) -> Vec<u8> {
        let mut frame = [&[0xff; 6][..], &[2; 6], &[0x88, 0xb5], &number.to_be_bytes()].concat();
        frame.resize(length, 0xa5);
        frame
    }

    fn receive(&mut self) -> Option<Vec<u8>> {
        self.adapter.receive(NOW).map(|(frame, _)| frame.consume(<[u8]>::to_vec))
    }

    fn send(&mut self, frame: &[u8]) -> bool {
        let token = self.adapter.transmit(NOW);
        token.map(|token| token.consume(frame.len(), |buffer| buffer.copy_from_slice(frame))).is_some()
    }

    fn close(self) {
        assert_eq!(self.adapter.check(), Ok(()));
        drop(self.adapter);
        self.device.close().wait(&mut self.card.delay()).unwrap();
        assert_eq!(self.card.violations(), []);
        assert!(self.card.allocations().is_empty());
    }
}

#[test]
fn a_program_that_only_receives_gets_each_frame_at_once() {
    // The smaller pool leaves no buffer to send with.
    for buffers in [4 * DEPTH, DEPTH + 1] {
        let mut station = Station::new(Options::new(), PoolConfig::new(buffers)).unwrap();
        let wire = station.card.test_wire();
        for count in (1..=20).cycle().take(200) {
            let frames: Vec<_> = (0..count).map(|number| Station::frame(60 + count, number)).collect();
            frames.iter().for_each(|frame| wire.inject(frame));
            assert_eq!(std::iter::from_fn(|| station.receive()).collect::<Vec<_>>(), frames);
        }
        station.close();
    }
}

#[test]
fn a_program_that_only_sends_gets_each_frame_out_at_once() {
    let mut station = Station::roomy(Options::new());
    let wire = station.card.test_wire();
    assert_eq!(station.adapter.capabilities().max_transmission_unit, 1514);
    for length in 60..=1514 {
        let frame = Station::frame(length, length);
        assert!(station.send(&frame));
        assert_eq!(wire.take(), [frame]);
    }
    station.close();
}

#[test]
fn answers_are_out_once_the_stack_has_taken_all_that_arrived() {
    let mut station = Station::roomy(Options::new());
    let wire = station.card.test_wire();
    for count in 1..=20 {
        let frames: Vec<_> = (0..count).map(|number| Station::frame(60, number)).collect();
        frames.iter().for_each(|frame| wire.inject(frame));
        // Every third gets none, which is sometimes the last.
        let answered = |frame: &[u8]| frame[21] % 3 != 2;
        while let Some((frame, answer)) = station.adapter.receive(NOW) {
            frame.consume(|frame| {
                answered(frame).then(|| answer.consume(60, |copy| copy.copy_from_slice(frame)))
            });
        }
        assert_eq!(wire.take(), frames.into_iter().filter(|frame| answered(frame)).collect::<Vec<_>>());
    }
    station.close();
}

#[test]
fn a_full_send_ring_holds_the_sender_back_but_not_the_receiver() {
    let mut station = Station::roomy(Options::new().late(true));
    let wire = station.card.test_wire();
    let frames: Vec<_> = (0..4 * DEPTH).map(|number| Station::frame(100, number)).collect();
    let accepted = frames.iter().take_while(|frame| station.send(frame)).count();
    assert!((DEPTH + 1..frames.len()).contains(&accepted), "{accepted}");

    wire.inject(&frames[0]);
    let (frame, answer) = station.adapter.receive(NOW).unwrap();
    frame.consume(|frame| answer.consume(frame.len(), |buffer| buffer.copy_from_slice(frame)));
    assert_eq!(station.adapter.dropped(), 1);

    for _ in 0..2 {
        station.card.advance(std::time::Duration::from_secs(1));
        assert_eq!(station.receive(), None);
    }
    assert_eq!(wire.take(), frames[..accepted]);
    station.close();
}

#[test]
fn frames_of_impossible_lengths_are_dropped_and_block_nothing() {
    let mut station = Station::roomy(Options::new());
    let wire = station.card.test_wire();
    for length in [0, 13, 1600, 100_000] {
        station.adapter.transmit(NOW).unwrap().consume(length, |buffer| buffer.fill(0));
    }
    let frame = Station::frame(60, 0);
    assert!(station.send(&frame));
    assert_eq!((wire.take(), station.adapter.dropped()), (vec![frame], 4));
    station.close();
}

#[test]
fn the_card_computes_checksums_and_what_it_does_not_vouch_for_is_dropped() {
    use packets::Layer::{Ethernet, Ipv4, Tcp};
    let mut station = Station::roomy(Options::new());
    let wire = station.card.test_wire();
    let checksums = station.adapter.capabilities().checksum;
    assert!(!checksums.tcp.tx() && !checksums.ipv4.rx());
    let packet = packets::Packet::new(&[Ethernet, Ipv4(0), Tcp], &[1; 99]);
    assert!(station.send(&packet.unsummed()));
    assert_eq!(wire.take(), [packet.bytes()]);
    for (frame, sound) in packets::sound_and_unsound(station.card.mac()) {
        wire.inject(&frame);
        assert_eq!(station.receive(), sound.then_some(frame));
    }
    assert_eq!(station.adapter.dropped(), 3);
    station.close();
}

const OURS: [u8; 4] = [192, 0, 2, 1];
const PEERS: [u8; 4] = [192, 0, 2, 2];

/// A stack that knows its peer's MAC address.
fn stack_with_a_peer(station: &mut Station, wire: &TestWire) -> Interface {
    let config = smoltcp::iface::Config::new(EthernetAddress(station.card.mac()).into());
    let mut interface = Interface::new(config, &mut station.adapter, NOW);
    interface.update_ip_addrs(|list| list.extend([IpCidr::new(Ipv4Addr::from(OURS).into(), 24)]));
    let arp = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1];
    wire.inject(&[&[0xff; 6][..], &[2; 6], &arp, &[2; 6], &PEERS, &[0; 6], &OURS].concat());
    interface.poll(NOW, &mut station.adapter, &mut SocketSet::new(&mut [][..]));
    assert_eq!(wire.take().len(), 1);
    interface
}

#[test]
fn a_datagram_that_the_stack_fragments_has_its_checksum() {
    let mut station = Station::with_mtu(Options::new(), PoolConfig::new(4 * DEPTH), 576).unwrap();
    let wire = station.card.test_wire();
    let mut interface = stack_with_a_peer(&mut station, &wire);
    let buffer = || udp::PacketBuffer::new(vec![udp::PacketMetadata::EMPTY].leak(), vec![0; 1400].leak());
    let mut socket = udp::Socket::new(buffer(), buffer());
    socket.bind(7).unwrap();
    socket.send_slice(&[0x5a; 1400], (Ipv4Addr::from(PEERS), 9)).unwrap();
    let mut storage = [SocketStorage::EMPTY];
    let mut sockets = SocketSet::new(&mut storage[..]);
    sockets.add(socket);
    (0..3).for_each(|_| _ = interface.poll(NOW, &mut station.adapter, &mut sockets));

    let (fragments, mut whole) = (wire.take(), Vec::new());
    PacketBuilder::ipv4(OURS, PEERS, 64).udp(7, 9).write(&mut whole, &[0x5a; 1400]).unwrap();
    assert_eq!(fragments.len(), 3);
    assert!(Vec::from_iter(fragments.iter().map(|frame| &frame[34..])).concat() == whole[20..]);
    station.close();
}

#[test]
fn a_segment_that_arrives_in_fragments_is_taken_if_its_checksum_is_right() {
    let mut station = Station::roomy(Options::new());
    let wire = station.card.test_wire();
    let mut interface = stack_with_a_peer(&mut station, &wire);
    let mut whole = Vec::new();
    PacketBuilder::ipv4(PEERS, OURS, 64).tcp(9, 7, 1, 100).syn().write(&mut whole, &[1; 108]).unwrap();
    // The port is closed, so the stack answers a sound segment with a reset.
    for (damage, answers) in [(1, 0), (0, 1)] {
        for (index, part) in whole[20..].chunks(64).enumerate() {
            let mut header = Ipv4Header::new(64, 64, IpNumber::TCP, PEERS, OURS).unwrap();
            (header.dont_fragment, header.more_fragments) = (false, index == 0);
            header.fragment_offset = (8 * index as u16).try_into().unwrap();
            header.header_checksum = header.calc_header_checksum();
            let mut frame = [&station.card.mac()[..], &[2; 6], &[8, 0], &header.to_bytes(), part].concat();
            frame[90] ^= damage * index as u8;
            wire.inject(&frame);
        }
        interface.poll(NOW, &mut station.adapter, &mut SocketSet::new(&mut [][..]));
        assert_eq!(wire.take().len(), answers);
    }
    station.close();
}

#[test]
fn unsuitable_pools_are_refused() {
    let small_buffers = Station::new(Options::new(), PoolConfig::new(8 * DEPTH).buffer_size(1024));
    assert!(matches!(small_buffers, Err(Error::OutOfRange { requested: 1514, maximum: 1024, .. })));
    assert!(matches!(Station::new(Options::new(), PoolConfig::new(DEPTH)), Err(Error::Buffer(_))));
}

#[test]
fn a_closed_device_is_reported() {
    let Station { card, device, mut adapter } = Station::roomy(Options::new());
    device.close().wait(&mut card.delay()).unwrap();
    assert!(adapter.receive(NOW).is_none());
    assert_eq!(adapter.check(), Err(QueueError::Closed));
}

#[test]
fn two_stacks_exchange_datagrams_over_a_cable_with_cached_buffers() {
    let mut stations = [(); 2].map(|()| Station::roomy(Options::new().coherent_packets(false)));
    stations[0].card.connect(&stations[1].card);
    let addresses = [1, 2].map(|host| Ipv4Addr::new(192, 0, 2, host));
    let mut storage = [[SocketStorage::EMPTY], [SocketStorage::EMPTY]];
    let mut stacks = Vec::new();
    for (index, (station, storage)) in stations.iter_mut().zip(&mut storage).enumerate() {
        let config = smoltcp::iface::Config::new(EthernetAddress(station.card.mac()).into());
        let mut interface = Interface::new(config, &mut station.adapter, NOW);
        interface.update_ip_addrs(|list| list.extend([IpCidr::new(addresses[index].into(), 24)]));
        let buffer = || udp::PacketBuffer::new(vec![udp::PacketMetadata::EMPTY].leak(), vec![0; 1472].leak());
        let mut socket = udp::Socket::new(buffer(), buffer());
        socket.bind(7).unwrap();
        socket.send_slice(&[index as u8; 1472], (addresses[1 - index], 7)).unwrap();
        let mut sockets = SocketSet::new(&mut storage[..]);
        let handle = sockets.add(socket);
        stacks.push((interface, sockets, handle));
    }
    for milliseconds in 0..4 {
        for (station, (interface, sockets, _)) in stations.iter_mut().zip(&mut stacks) {
            interface.poll(Instant::from_millis(milliseconds), &mut station.adapter, sockets);
        }
    }
    for (index, (_, sockets, handle)) in stacks.iter_mut().enumerate() {
        assert_eq!(sockets.get_mut::<udp::Socket>(*handle).recv().unwrap().0, [1 - index as u8; 1472]);
    }
    stations.into_iter().for_each(Station::close);
}

/// smoltcp leaves fields such as the unused word of an ICMP error as it finds them.
#[test]
fn the_stack_is_lent_only_zeros() {
    let mut station = Station::roomy(Options::new());
    let _wire = station.card.test_wire();
    for number in 0..4 * DEPTH {
        station.adapter.transmit(NOW).unwrap().consume(200, |buffer| {
            assert_eq!(buffer, [0; 200]);
            buffer.copy_from_slice(&Station::frame(200, number));
        });
    }
    station.close();
}
