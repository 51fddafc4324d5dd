//! IPoIB's connected mode, its fallback to datagrams, and its partitions.

use std::mem::take;
use std::net::IpAddr;
use std::time::Duration;

use etherparse::SlicedPacket;
use etherparse::defrag::IpDefragPool;
use mlx_core::Error;
use mlx_core::infiniband::fabric::{Config, Member, Membership, Policy, Ports, broadcast_group};
use mlx_core::infiniband::{IpoibConfig, RejectReason};
use mlx_core::rdma::RdmaError;
use mlx_sim::{Impairment, ObjectKind, Options};

use crate::bench_top::{On, small};
use crate::finish;
use crate::rig::{Host, Subnet, ip, ipv6, manager_memory, options, packet};

const SOON: Duration = Duration::from_millis(80);
const MTU: usize = 9000;
const CONNECTED: IpoibConfig = IpoibConfig::new().depth(8).connected(MTU).connections(4);
const DATAGRAMS: IpoibConfig = IpoibConfig::new().depth(64);

/// Runs `test` on hosts that each have an interface, and a management with room for so many connections.
fn on_hosts(options: Options, hosts: &[(IpoibConfig<'static>, usize)], test: impl FnOnce(&mut Subnet<'_>)) {
    let mut memory = manager_memory();
    let mut subnet = Subnet::star(hosts.len(), &options);
    subnet.hosts = subnet.hosts.into_iter().zip(hosts).map(|(host, it)| host.with_room_for(it.1)).collect();
    subnet.hosts[0].manage(&mut memory, Config::new());
    subnet.create_interfaces(|index| hosts[index].0);
    subnet.come_up();
    subnet.pass(SOON);
    test(&mut subnet);
    assert!(subnet.hosts.iter_mut().all(|host| host.management.next_event().is_none()));
    finish(subnet);
}

fn on_two(configs: [IpoibConfig<'static>; 2], test: impl FnOnce(&mut Subnet<'_>)) {
    on_hosts(options(), &configs.map(|config| (config, 8)), test);
}

/// A packet of that length, whose bytes follow from `seed`.
fn long(from: IpAddr, to: IpAddr, length: usize, seed: u64) -> Vec<u8> {
    let mut payload = vec![0; length - if from.is_ipv4() { 28 } else { 48 }];
    fastrand::Rng::with_seed(seed).fill(&mut payload);
    packet(from, to, &payload)
}

/// Sends a packet once, and returns all that the other host then has.
fn send(subnet: &mut Subnet<'_>, (from, to): (usize, usize), packet: &[u8]) -> Vec<Vec<u8>> {
    assert_eq!(subnet.hosts[from].interface().send(packet), Ok(true));
    subnet.pass(SOON);
    take(&mut subnet.hosts[to].packets)
}

#[track_caller]
fn assert_cut(fragments: &[Vec<u8>], whole: &[u8]) {
    assert!(fragments.len() > 1);
    if whole[0] >> 4 == 6 {
        return assert_cut_as_ipv6(fragments, whole);
    }
    let mut pool = IpDefragPool::<(), ()>::new();
    let joined = fragments.iter().filter_map(|fragment| {
        let sliced = SlicedPacket::from_ip(fragment).unwrap();
        let header = sliced.net.as_ref().unwrap().ipv4_ref().unwrap().header().to_header();
        assert!(header.header_checksum == header.calc_header_checksum() && !header.dont_fragment);
        pool.process_sliced_packet(&sliced, (), ()).unwrap().map(|it| it.payload)
    });
    assert!(joined.eq([&whole[20..]]));
}

/// By the masks of Linux's `net/ipv6.h`, since etherparse 0.19 reads the fragment header's flag from another bit.
#[track_caller]
fn assert_cut_as_ipv6(fragments: &[Vec<u8>], whole: &[u8]) {
    let mut joined = whole[..40].to_vec();
    for (index, fragment) in fragments.iter().enumerate() {
        let word = |at: usize| usize::from(u16::from_be_bytes([fragment[at], fragment[at + 1]]));
        assert_eq!((word(4), fragment[6], fragment[40]), (fragment.len() - 40, 44, whole[6]));
        assert_eq!(
            (word(42) & 0xfff8, word(42) & 7),
            (joined.len() - 40, (index + 1 < fragments.len()).into())
        );
        assert_eq!((&fragment[7..40], &fragment[44..48]), (&whole[7..40], &fragments[0][44..48]));
        joined.extend(&fragment[48..]);
    }
    assert!(joined == whole);
}

fn queue_pairs(host: &Host<'_>) -> usize {
    host.card.live_objects().iter().filter(|object| object.kind == ObjectKind::QueuePair).count()
}

#[test]
fn the_longest_packets_wait_for_one_connection_each_way() {
    on_two([CONNECTED.connected(IpoibConfig::LARGEST_MTU); 2], |subnet| {
        let before = queue_pairs(&subnet.hosts[0]);
        for (address, (from, to)) in [(ip as fn(usize) -> IpAddr, (0, 1)), (ipv6, (0, 1)), (ipv6, (1, 0))] {
            let longest = long(address(from), address(to), 65_520, 1);
            assert!(send(subnet, (from, to), &longest) == [longest]);
            assert_eq!(subnet.hosts[from].interface().mtu_to(address(to)), Some(65_520));
        }
        assert_eq!(queue_pairs(&subnet.hosts[0]), before + 2);
        let interface = subnet.hosts[0].interface();
        assert!(
            interface.send(&[0x45; 65_521]).is_err()
                && interface.link_address().to_string().starts_with("80:")
        );
        assert_eq!(
            (interface.mtu(), interface.dropped(), interface.take_connection_error()),
            (Some(65_520), 0, None)
        );
    });
}

#[test]
fn a_stream_arrives_whole_and_in_order_on_any_card() {
    for seed in 0..8 {
        on_hosts(small().subnet_managed(false).seed(seed), &[(CONNECTED, 5); 2], |subnet| {
            subnet.await_interfaces();
            subnet.deliver((0, 1), &long(ip(0), ip(1), MTU, 0));
            subnet.pass(SOON);
            subnet.hosts[1].packets.clear();
            let stream =
                Vec::from_iter((0..40).map(|n| long(ip(0), ip(1), 28 + n * 2003 % (MTU - 28), n as u64)));
            let mut unsent = stream.iter().peekable();
            subnet.until(|Subnet { hosts, .. }| {
                while unsent.next_if(|packet| hosts[0].interface().send(packet).unwrap()).is_some() {}
                (hosts[1].packets.len() >= stream.len()).then_some(())
            });
            assert!(subnet.hosts[1].packets == stream, "seed {seed}");
        });
    }
}

#[test]
fn a_neighbour_in_datagram_mode_and_a_group_get_fragments() {
    on_two([CONNECTED.connected(65_520), DATAGRAMS], |subnet| {
        let (before, group) = (queue_pairs(&subnet.hosts[0]), "239.1.2.3".parse().unwrap());
        subnet.hosts[1].interface().join(group).unwrap();
        subnet.pass(SOON);
        for (from, to) in [(ip(0), ip(1)), (ipv6(0), ipv6(1)), (ip(0), group)] {
            let fitting = long(from, to, 2044, 1);
            assert!(send(subnet, (0, 1), &fitting) == [fitting]);
            assert_eq!(subnet.hosts[0].interface().mtu_to(to), Some(2044));
            for whole in [2045, 65_520].map(|length| long(from, to, length, 2)) {
                assert_cut(&send(subnet, (0, 1), &whole), &whole);
            }
        }
        subnet.deliver((1, 0), &long(ip(1), ip(0), 2044, 3));
        assert_eq!((queue_pairs(&subnet.hosts[0]), subnet.hosts[0].interface().dropped()), (before, 0));
    });
}

#[test]
fn another_hosts_packet_is_cut_only_if_it_allows_that() {
    on_two([CONNECTED, DATAGRAMS], |subnet| {
        let mut foreign = long(ip(7), ip(1), MTU, 1);
        for forbidding in [&foreign, &long(ipv6(7), ipv6(1), MTU, 1)] {
            assert!(send(subnet, (0, 1), forbidding).is_empty());
        }
        assert_eq!(subnet.hosts[0].interface().dropped(), 2);
        foreign[4..8].copy_from_slice(&[0x12, 0x34, 0, 0]);
        let fragments = send(subnet, (0, 1), &foreign);
        assert_cut(&fragments, &foreign);
        assert!(fragments.iter().all(|fragment| fragment[4..6] == [0x12, 0x34]));
    });
}

#[test]
fn a_connection_keeps_to_the_neighbours_mtu() {
    on_two([CONNECTED, CONNECTED.connected(5000).depth(16)], |subnet| {
        let [fitting, longer] = [5000, 5001].map(|length| long(ip(0), ip(1), length, 1));
        assert!(send(subnet, (0, 1), &fitting) == [fitting]);
        assert_eq!(subnet.hosts[0].interface().mtu_to(ip(1)), Some(5000));
        assert_cut(&send(subnet, (0, 1), &longer), &longer);
    });
}

#[test]
fn a_refusal_is_told_and_leaves_the_packets_to_datagrams() {
    on_hosts(options(), &[(CONNECTED, 8), (CONNECTED.connections(2), 3)], |subnet| {
        // The program's own connections fill the second host's table.
        subnet.hosts[1].management.listen(7).unwrap();
        let _asking = [(); 3].map(|()| (subnet.ask(7, &[]), subnet.event(1)));
        let whole = long(ip(0), ip(1), MTU, 1);
        assert_cut(&send(subnet, (0, 1), &whole), &whole);
        let refusal = RdmaError::Rejected(RejectReason::NO_RESOURCES);
        assert_eq!(subnet.hosts[0].interface().take_connection_error(), Some(refusal.into()));
        let whole = long(ip(1), ip(0), MTU, 1);
        assert_cut(&send(subnet, (1, 0), &whole), &whole);
        assert!(matches!(subnet.hosts[1].interface().take_connection_error(), Some(Error::Full { .. })));
    });
}

#[test]
fn packets_wait_a_second_for_a_neighbour_that_does_not_answer() {
    on_two([CONNECTED; 2], |subnet| {
        subnet.until(|subnet| subnet.hosts[0].interface().resolve(ip(1)));
        // Nothing serves the second host.
        let mut silent = subnet.hosts.pop().unwrap();
        let whole = long(ip(0), ip(1), MTU, 1);
        subnet.hosts[0].interface().send(&whole).unwrap();
        subnet.pass(Duration::from_millis(900));
        assert_eq!(silent.interface().receive(), Ok(None));
        subnet.pass(Duration::from_millis(300));
        let fragments =
            Vec::from_iter(std::iter::from_fn(|| silent.interface().receive().unwrap().map(Vec::from)));
        assert_cut(&fragments, &whole);
        let error = subnet.until(|subnet| subnet.hosts[0].interface().take_connection_error());
        assert_eq!(error, RdmaError::RequestUnanswered.into());
        subnet.hosts.push(silent);
    });
}

#[test]
fn a_lost_connection_is_made_again_and_gives_its_buffers_back() {
    on_two([CONNECTED; 2], |subnet| {
        let (before, whole) = (queue_pairs(&subnet.hosts[0]), long(ip(0), ip(1), MTU, 1));
        for _ in 0..3 {
            subnet.deliver((0, 1), &whole);
            subnet.pass(SOON);
            subnet.hosts[0].card.impair(Impairment::seeded(0).loss(1.0));
            let taken = (0..20).filter(|_| subnet.hosts[0].interface().send(&whole).unwrap()).count();
            let error = subnet.until(|subnet| subnet.hosts[0].interface().take_connection_error());
            assert!(taken == 8 && matches!(error, Error::Request(_)), "{taken} {error:?}");
            subnet.hosts[0].card.impair(Impairment::seeded(0));
        }
        subnet.deliver((0, 1), &whole);
        subnet.pass(Duration::from_secs(5));
        assert_eq!(subnet.hosts.iter().map(queue_pairs).collect::<Vec<_>>(), [before + 1; 2]);
        subnet.pass(Duration::from_secs(60));
        assert_eq!(subnet.hosts.iter().map(queue_pairs).collect::<Vec<_>>(), [before; 2]);
    });
}

#[test]
fn the_idlest_connection_makes_way_for_a_neighbours() {
    on_hosts(options(), &[(CONNECTED.connections(2), 8); 4], |subnet| {
        let before = queue_pairs(&subnet.hosts[0]);
        for from in [1, 2, 3, 1, 2] {
            let whole = long(ip(from), ip(0), MTU, 1);
            assert!(send(subnet, (from, 0), &whole) == [whole]);
        }
        let whole = long(ip(0), ip(1), MTU, 1);
        assert_cut(&send(subnet, (0, 1), &whole), &whole);
        assert_eq!(queue_pairs(&subnet.hosts[0]), before + 2);
    });
}

#[test]
fn connections_take_no_more_memory_than_is_said() {
    let config = CONNECTED.connections(2).depth(100);
    on_two([CONNECTED; 2], |subnet| {
        let Host { ipoib, device, card, .. } = &mut subnet.hosts[0];
        *ipoib = None;
        device.settle().on(card).unwrap();
        let before = card.allocations();
        subnet.create_interfaces(|_| config);
        subnet.await_interfaces();
        subnet.deliver((0, 1), &long(ip(0), ip(1), MTU, 1));
        subnet.deliver((1, 0), &long(ip(1), ip(0), MTU, 1));
        let (after, needs) = (subnet.hosts[0].card.allocations(), config.memory(64));
        let most = needs.coherent + needs.packets;
        assert!(
            (most * 9 / 10..=most).contains(&(after.dma_bytes - before.dma_bytes)),
            "{needs:?} {after:?}"
        );
        assert!(after.private_bytes - before.private_bytes <= needs.private, "{needs:?} {after:?}");
    });
}

/// Gives partitions their members, by host, and lets the subnet follow.
fn set_members(subnet: &mut Subnet<'_>, members: &[(u16, usize, Membership)]) {
    let guid = |host: usize| Ports::Guid(u128::from_be_bytes(subnet.hosts[host].port().gid.0) as u64);
    let members = Vec::from_iter(members.iter().map(|&(key, host, part)| Member::new(key, guid(host), part)));
    let groups = [broadcast_group(1), broadcast_group(2)];
    let policy = Policy { members: Some(&members), groups: &groups, ..Policy::default() };
    subnet.hosts[0].manager.as_mut().unwrap().configure(Config::new(), &policy).unwrap();
    subnet.come_up();
    subnet.pass(Duration::from_secs(2));
}

#[test]
fn an_interface_follows_its_partition() {
    use Membership::{Full, Limited};
    for (config, length) in [(DATAGRAMS, 2044), (CONNECTED, MTU)] {
        on_hosts(options(), &[(config.partition(2), 8); 3], |subnet| {
            let reaches = |subnet: &mut Subnet<'_>, from, to| {
                let whole = long(ip(from), ip(to), length, 1);
                send(subnet, (from, to), &whole).contains(&whole)
            };
            let up = |subnet: &mut Subnet<'_>| {
                [0, 1, 2].map(|host| subnet.hosts[host].interface().mtu().is_some())
            };
            let address = subnet.hosts[1].interface().link_address();
            assert_eq!(up(subnet), [false; 3]);

            set_members(subnet, &[(2, 0, Full), (2, 1, Limited), (2, 2, Limited)]);
            assert!(reaches(subnet, 0, 1) && reaches(subnet, 1, 0) && reaches(subnet, 2, 0));
            assert!(!reaches(subnet, 1, 2));

            // Another key takes the place of the second host's.
            set_members(subnet, &[(2, 0, Full), (1, 1, Full), (1, 2, Full), (2, 2, Full)]);
            assert_eq!(up(subnet), [true, false, true]);
            assert!(!reaches(subnet, 1, 2) && !reaches(subnet, 2, 1) && reaches(subnet, 2, 0));

            set_members(subnet, &[(2, 0, Full), (1, 1, Full), (2, 1, Full)]);
            let Host { device, card, .. } = &mut subnet.hosts[1];
            assert_eq!(device.partitions().on(card).unwrap().position(|key| key == 0x8002), Some(2));
            subnet.deliver((0, 1), &long(ip(0), ip(1), length, 2));
            subnet.hosts[0].packets.clear();
            assert!(reaches(subnet, 1, 0));
            assert_eq!(subnet.hosts[1].interface().link_address(), address);
        });
    }
}

#[test]
fn interfaces_in_different_partitions_do_not_meet() {
    on_two([CONNECTED.partition(1), CONNECTED.partition(2)], |subnet| {
        set_members(
            subnet,
            &[(1, 0), (1, 1), (2, 0), (2, 1)].map(|(key, host)| (key, host, Membership::Full)),
        );
        subnet.await_interfaces();
        for to in [ip(1), [192, 0, 2, 255].into()] {
            assert!(send(subnet, (0, 1), &long(ip(0), to, 100, 1)).is_empty());
        }
        subnet.create_interfaces(|_| CONNECTED.partition(0x8002));
        subnet.await_interfaces();
        subnet.deliver((0, 1), &long(ip(0), ip(1), MTU, 1));
    });
}

#[test]
fn impossible_options_are_refused() {
    on_two([DATAGRAMS; 2], |subnet| {
        let Host { device, card, management, .. } = &mut subnet.hosts[0];
        for config in [CONNECTED.connected(4095), CONNECTED.connected(65_521), CONNECTED.connections(1)] {
            assert!(matches!(device.create_ipoib(config).on(card), Err(Error::OutOfRange { .. })));
        }
        for key in [0, 0x8000] {
            assert!(matches!(device.create_ipoib(DATAGRAMS.partition(key)).on(card), Err(Error::Rdma(_))));
        }
        let mut crowded = device.create_ipoib(CONNECTED.connections(8)).on(card).unwrap();
        assert!(matches!(crowded.serve(device, management).on(card), Err(Error::Invalid { .. })));
    });
}
