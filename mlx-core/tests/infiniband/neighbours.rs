//! ARP and neighbour discovery for RoCE. `cargo xtask ci --full connections` holds them to Linux.

use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use etherparse::{ArpOperation, NetSlice, SlicedPacket};
use mlx_core::dma::PoolConfig;
use mlx_core::ethernet::{Filter, ReceiveConfig, Rule};
use mlx_core::infiniband::{ConnectionEvent as Event, Route};
use mlx_core::rdma::{AddressConfig, Endpoint, QueuePairConfig, RdmaError};
use mlx_core::{Config, Device, MacAddress, Operation};
use mlx_sim::{Card, Options, Profile, SimHal, TestWire};

use crate::bench_top::{On, assert_clean, bytes, small};
use crate::connections::{PORT, complete};
use crate::finish;
use crate::rig::{Host, Subnet, ip, ipv6};

const PEER: [u8; 6] = [2, 0, 0, 0, 0, 9];

fn arp(operation: u8, sender: u8, target: u8) -> Vec<u8> {
    let fixed = [8, 6, 0, 1, 8, 0, 6, 4, 0, operation];
    [&[0xff; 6][..], &PEER, &fixed, &PEER, &[192, 0, 2, sender], &[0; 6], &[192, 0, 2, target]].concat()
}

/// Whether each frame that was sent is a reply, and the last byte of the IP address that it is for.
fn sent(wire: &TestWire) -> Vec<(bool, u8)> {
    let read = |frame: Vec<u8>| match SlicedPacket::from_ethernet(&frame).unwrap().net {
        Some(NetSlice::Arp(arp)) => (arp.operation() == ArpOperation::REPLY, arp.target_protocol_addr()[3]),
        other => panic!("{other:?}"),
    };
    wire.take().into_iter().map(read).collect()
}

fn station(profile: Profile, options: Options) -> (Card, TestWire, Device<SimHal>) {
    let card = Card::with_options(profile, options.roce(true));
    let config = Config::new().recoverable();
    let (wire, device) = (card.test_wire(), Device::open(card.hal(), config).on(&card).unwrap());
    card.advance(Duration::from_secs(5));
    (card, wire, device)
}

#[test]
fn a_device_answers_for_its_addresses_while_it_has_them() {
    for profile in [Profile::Cx4Lx, Profile::Cx4LxRecorded, Profile::Cx4LxVf, Profile::Cx5, Profile::Cx6Dx] {
        let (card, wire, mut device) = station(profile, small());
        let ask = |device: &mut Device<SimHal>, target| {
            device.settle().on(&card).unwrap();
            // Each must raise an event, or a device that sleeps would miss it.
            while device.arm() {
                device.poll();
            }
            let before = card.interrupts(0);
            wire.inject(&arp(1, 9, target));
            let woken = card.interrupts(0) > before;
            device.poll();
            (woken, sent(&wire))
        };
        let [first, second] =
            [0, 1].map(|host| device.create_address(AddressConfig::Roce(ip(host))).on(&card).unwrap());
        for round in 0..100 {
            assert_eq!(ask(&mut device, 1 + round % 2), (true, vec![(true, 9)]), "{profile}");
        }
        assert_eq!(ask(&mut device, 3).1, []);
        assert_eq!(device.find_neighbour(&first, ip(8)).on(&card), Ok(MacAddress(PEER)));
        drop(first);
        assert_eq!([ask(&mut device, 1).1.len(), ask(&mut device, 2).1.len()], [0, 1]);
        drop(second);
        assert_eq!(ask(&mut device, 2), (false, vec![]));

        let _old = device.create_address(AddressConfig::Roce(ip(0))).on(&card).unwrap();
        device.recover().on(&card).unwrap();
        card.advance(Duration::from_secs(5));
        let _new = device.create_address(AddressConfig::Roce(ip(1))).on(&card).unwrap();
        assert_eq!([ask(&mut device, 1).1.len(), ask(&mut device, 2).1.len()], [0, 1]);
        device.close().on(&card).unwrap();
        drop((_old, _new));
        assert_clean(&card);
    }
}

#[test]
fn the_programs_own_queues_get_the_same_frames_as_without() {
    for (has_multi_path, steers_first, by_rule) in
        (0..8).map(|bits| (bits & 1 != 0, bits & 2 != 0, bits & 4 != 0))
    {
        let (card, wire, mut device) = station(Profile::Cx4Lx, small().has_multi_path(has_multi_path));
        let pool = device.create_pool(PoolConfig::new(64)).unwrap();
        let mut queue = device.create_receive_queue(&pool, ReceiveConfig::new().depth(16)).on(&card).unwrap();
        let (mut address, mut _rule) = (None, None);
        for steers in [steers_first, !steers_first] {
            match (steers, by_rule) {
                (true, false) => device.steer(&queue, Filter::new()).on(&card).unwrap(),
                (true, true) => _rule = Some(device.add_rule(&queue, Rule::new()).on(&card).unwrap()),
                (false, _) => {
                    address = Some(device.create_address(AddressConfig::Roce(ip(0))).on(&card).unwrap())
                }
            }
        }
        if by_rule {
            device.steer(mlx_core::ethernet::Destination::DROP, Filter::new()).on(&card).unwrap();
        }
        let mut question = arp(1, 9, 1);
        question.resize(60, 0);
        wire.inject(&question);
        let mut burst = pool.burst(4).unwrap();
        queue.receive(&mut burst).unwrap();
        assert_eq!(burst.iter().map(bytes).collect::<Vec<_>>(), [question.clone()]);
        assert_eq!(device.needs_neighbour_frames(), !has_multi_path);
        if !has_multi_path {
            device.hear_neighbour(&question).on(&card);
        }
        device.poll();
        assert_eq!(sent(&wire), [(true, 9)]);
        assert!(address.is_some() && card.rejections().is_empty());
    }
}

#[test]
fn a_peer_beyond_the_network_is_reached_through_the_gateway() {
    let (card, wire, mut device) = station(Profile::Cx4Lx, small());
    let address = device.create_address(AddressConfig::Roce(ip(0))).on(&card).unwrap();
    assert!(device.set_gateway(&address, 33, ip(253)).on(&card).is_err());
    assert!(device.set_gateway(&address, 24, ipv6(0)).on(&card).is_err());
    device.set_gateway(&address, 24, ip(253)).on(&card).unwrap();

    let start = card.now();
    let error = device.find_neighbour(&address, ip(4)).on(&card).unwrap_err();
    assert!(error.to_string().contains("no ARP or neighbour solicitation for 192.0.2.5"), "{error}");
    assert_eq!(((card.now() - start).as_secs(), sent(&wire)), (3, vec![(false, 5); 3]));

    // Its endpoint has its own MAC address, which is of no use from here.
    let mut far = Endpoint::new(IpAddr::from([198, 51, 100, 1]).into(), 5);
    far.mac = MacAddress([2, 0, 0, 0, 0, 1]);
    let domain = device.create_domain().on(&card).unwrap();
    let idle = device.create_queue_pair(&domain, &address, QueuePairConfig::reliable()).on(&card).unwrap();
    let mut connecting = pin!(device.connect(idle, far));
    assert!(connecting.as_mut().step().is_pending());
    assert_eq!(sent(&wire), [(false, 254)]);
    wire.inject(&arp(2, 254, 1));
    connecting.on(&card).unwrap().post(mlx_core::rdma::Request::send(b"far")).unwrap();
    assert_eq!(wire.take()[0][..6], PEER);
}

#[test]
fn a_flood_of_long_and_broken_frames_does_no_harm() {
    let card = Card::with_options(Profile::Cx4Lx, small().roce(true));
    let (wire, mut device) =
        (card.test_wire(), Device::open(card.hal(), Config::new().mtu(9000)).on(&card).unwrap());
    let _address = device.create_address(AddressConfig::Roce(ip(0))).on(&card).unwrap();
    card.advance(Duration::from_secs(5));
    for length in (14..300).chain([1514, 9014]) {
        let mut frame = arp(1, length as u8, 77);
        frame.resize(length, 0xff);
        wire.inject(&frame);
        if length % 100 == 0 {
            device.poll();
        }
    }
    while let Some(event) = device.poll() {
        assert_eq!(event, mlx_core::Event::LinkUp);
    }
    wire.inject(&arp(1, 9, 1));
    device.poll();
    assert_eq!(sent(&wire), [(true, 9)]);
}

#[test]
fn two_devices_find_each_other_by_neighbour_discovery() {
    let mut subnet = Subnet::pair(Profile::Cx4Lx, &small().roce(true));
    subnet.pass(Duration::from_secs(5));
    let [near, far] = &mut subnet.hosts[..] else { unreachable!() };
    let own = near.device.create_address(AddressConfig::RoceVlan(ipv6(0), 7)).on(&near.card).unwrap();
    let _others = [AddressConfig::RoceVlan(ipv6(1), 7), AddressConfig::Roce(ipv6(2))]
        .map(|it| far.device.create_address(it).on(&far.card).unwrap());
    for (host, is_in_vlan) in [(1, true), (2, false)] {
        let mut finding = pin!(near.device.find_neighbour(&own, ipv6(host)));
        let found = loop {
            if let Poll::Ready(found) = finding.as_mut().step() {
                break found;
            }
            far.device.poll();
            near.card.advance(Duration::from_millis(100));
        };
        assert_eq!(found.ok(), is_in_vlan.then_some(MacAddress(far.card.mac())));
    }
}

#[test]
fn a_listener_can_still_be_told_of_a_client_that_answers_no_arp() {
    let mut subnet = Subnet::pair(Profile::Cx4Lx, &small().roce(true).has_multi_path(false));
    subnet.pass(Duration::from_secs(5));
    let Host { device, card, .. } = &mut subnet.hosts[0];
    device.steer(mlx_core::ethernet::Destination::DROP, Filter::new()).on(card).unwrap();
    subnet.hosts[1].management.listen(PORT).unwrap();
    let (asking, asked) = (subnet.ask(PORT, &[]), subnet.event(1).0);
    let (idle, mac) = (subnet.hosts[1].idle(), MacAddress(subnet.hosts[0].card.mac()));
    let Host { management, device, card, .. } = &mut subnet.hosts[1];
    let refused = management.accept(device, asked, idle, &[]).on(card).unwrap_err();
    assert_eq!(
        refused.error,
        RdmaError::BadAddress("the peer answered no ARP or neighbour solicitation").into()
    );
    management.set_neighbour(ip(0), mac);
    drop(complete(&mut subnet, asking, (asked, refused.returned)));

    let (idle, ends) = (subnet.hosts[1].idle(), (SocketAddr::new(ip(1), 1), SocketAddr::new(ip(5), PORT)));
    let id = subnet.hosts[1].management.connect(&idle, &Route::to_ip(ip(5)), ends, &[]).unwrap();
    assert_eq!([subnet.event(1), subnet.event(1)][1], (id, Event::Unreachable));
    drop(idle);
    finish(subnet);
}
