//! The connection manager, on InfiniBand and on RoCE.

use std::net::SocketAddr;
use std::time::Duration;

use mlx_core::infiniband::{ConnectionEvent as Event, ConnectionId, ManagementConfig, RejectReason};
use mlx_core::rdma::{
    Access, AddressConfig, CompletionSyndrome, Idle, Outcome, QueuePair, QueuePairConfig, RdmaError,
    Reliable, Request,
};
use mlx_core::{Error, MacAddress};
use mlx_sim::{Impairment, Profile, SimHal};

use crate::bench_top::{On, small};
use crate::rig::{Host, Subnet, ip};
use crate::{finish, on_one_switch};

pub(crate) const PORT: u16 = 7174;

/// The second host listens.
pub(crate) fn on_each_link(test: impl Fn(&mut Subnet<'_>)) {
    let test = |subnet: &mut Subnet<'_>| {
        subnet.hosts[1].management.listen(PORT).unwrap();
        test(subnet);
    };
    on_one_switch(2, test);
    let mut subnet = Subnet::pair(Profile::Cx4Lx, &small().roce(true));
    subnet.pass(Duration::from_secs(5));
    test(&mut subnet);
    finish(subnet);
}

/// Connects, sends a message each way, and has `closer` disconnect. Each side takes `thought` to decide.
pub(crate) fn converse(subnet: &mut Subnet<'_>, closer: usize, thought: Duration) {
    let (asking, idle) = subnet.ask(PORT, b"hello");
    let (asked, request) = subnet.event(1);
    let ends = (SocketAddr::new(ip(0), 50_000), SocketAddr::new(ip(1), PORT));
    let Event::Requested { from, to, gid, .. } = request else { panic!("{request:?}") };
    assert_eq!(((from, to), gid), (ends, idle.endpoint().gid));
    assert_eq!(subnet.hosts[1].management.peer_data(asked)[..6], *b"hello\0");
    subnet.pass(thought);
    let listening = subnet.hosts[1].idle();
    let Host { management, device, card, .. } = &mut subnet.hosts[1];
    let server = management.accept(device, asked, listening, b"welcome").on(card).unwrap();

    assert_eq!(subnet.event(0), (asking, Event::Accepted));
    subnet.pass(thought);
    let Host { management, device, card, .. } = &mut subnet.hosts[0];
    assert_eq!(management.peer_data(asking)[..8], *b"welcome\0");
    let client = management.confirm(device, asking, idle).on(card).unwrap();
    assert_eq!(subnet.event(1), (asked, Event::Established));

    let mut pairs = [client, server];
    for (from, to) in [(0, 1), (1, 0)] {
        pairs[to].receive(0, subnet.hosts[to].device.create_buffers(1, 8).unwrap().next().unwrap()).unwrap();
        pairs[from].post(Request::send(b"data")).unwrap();
        assert_eq!(subnet.until(|_| pairs[from].poll().unwrap()).outcome, Ok(Outcome::Done));
        assert_eq!(*subnet.until(|_| pairs[to].poll().unwrap()).buffer.unwrap(), *b"data");
    }

    subnet.hosts[closer].management.disconnect([asking, asked][closer]).unwrap();
    assert_eq!([subnet.event(0), subnet.event(1)], [asking, asked].map(|id| (id, Event::Disconnected)));
}

#[test]
fn either_side_can_disconnect_and_places_are_used_again() {
    on_each_link(|subnet| {
        (0..6).for_each(|round| converse(subnet, round % 2, Duration::ZERO));
        for counters in subnet.hosts.iter().map(|host| host.management.counters()) {
            assert_eq!((counters.repeated, counters.dropped), (0, 0));
        }
    });
}

#[test]
fn a_slow_program_keeps_its_peer_waiting() {
    on_each_link(|subnet| converse(subnet, 0, Duration::from_secs(40)));
}

#[test]
fn lost_and_repeated_messages_make_one_connection() {
    on_each_link(|subnet| {
        for (seed, host) in (1..).zip(&subnet.hosts) {
            host.card.impair(Impairment::seeded(seed).loss(0.15).duplication(0.3));
        }
        (0..10).for_each(|round| converse(subnet, round % 2, Duration::ZERO));
        subnet.pass(Duration::from_secs(5));
        assert!(subnet.hosts.iter_mut().all(|host| host.management.next_event().is_none()));
        let counters = subnet.hosts[0].management.counters();
        assert!(counters.repeated > 0 && counters.unexpected > 0, "{counters:?}");
    });
}

#[test]
fn a_refusal_gives_its_reason() {
    on_each_link(|subnet| {
        let (asking, _idle) = subnet.ask(PORT + 1, &[]);
        assert_eq!(subnet.event(0), (asking, Event::Rejected(RejectReason::INVALID_SERVICE_ID)));

        let (asking, _idle) = subnet.ask(PORT, &[]);
        let (asked, _) = subnet.event(1);
        subnet.hosts[1].management.reject(asked, b"busy").unwrap();
        assert_eq!(subnet.event(0), (asking, Event::Rejected(RejectReason::CONSUMER_DEFINED)));
        assert_eq!(subnet.hosts[0].management.peer_data(asking)[..4], *b"busy");

        let idle = subnet.hosts[1].idle();
        let (number, Host { management, device, card, .. }) = (idle.number(), &mut subnet.hosts[1]);
        let refused = management.accept(device, asked, idle, &[]).on(card).unwrap_err();
        assert_eq!((refused.error, refused.returned.number()), (RdmaError::NoSuchConnection.into(), number));
    });
}

#[test]
fn a_request_to_a_silent_peer_times_out() {
    on_each_link(|subnet| {
        let (asking, _idle) = subnet.ask(PORT, &[]);
        subnet.hosts[1].card.impair(Impairment::seeded(0).loss(1.0));
        let start = subnet.hosts[0].card.now();
        assert_eq!(subnet.event(0), (asking, Event::TimedOut));
        assert!((15..20).contains(&(subnet.hosts[0].card.now() - start).as_secs()));
    });
}

#[test]
fn too_much_data_and_too_many_connections_are_refused() {
    on_each_link(|subnet| {
        let (route, idle) = (subnet.route(0, 1), subnet.hosts[0].idle());
        let ends = (SocketAddr::new(ip(0), 1), SocketAddr::new(ip(1), PORT));
        let outcome = subnet.hosts[0].management.connect(&idle, &route, ends, &[0; 57]);
        assert!(matches!(outcome, Err(Error::Rdma(RdmaError::TooLarge { most: 56, .. }))), "{outcome:?}");
        let _both = [subnet.ask(PORT, &[0; 56]), subnet.ask(PORT, &[])];
        let outcome = subnet.hosts[0].management.connect(&idle, &route, ends, &[]);
        assert!(matches!(outcome, Err(Error::Full { capacity: 2, .. })), "{outcome:?}");
    });
}

#[test]
fn a_request_on_roce_for_more_than_the_listeners_mtu_is_refused() {
    let mut subnet = Subnet::pair(Profile::Cx4Lx, &small().roce(true));
    let Host { card, device, address, .. } = &mut subnet.hosts[0];
    device.set_mtu(9000).on(card).unwrap();
    *address = Some(device.create_address(AddressConfig::Roce(ip(0))).on(card).unwrap());
    subnet.pass(Duration::from_secs(5));
    subnet.hosts[1].management.listen(PORT).unwrap();
    let (asking, _idle) = subnet.ask(PORT, &[]);
    assert_eq!(subnet.event(0), (asking, Event::Rejected(RejectReason::INVALID_MTU)));
    let Host { management, .. } = &mut subnet.hosts[1];
    let why = "refused 192.0.2.1:50000 at 192.0.2.2:7174: its path MTU is 4096, and this side's at most 1024";
    assert_eq!(management.next_refusal().unwrap().to_string(), why);
    assert_eq!((management.next_refusal(), management.next_event()), (None, None));
    assert_eq!((management.counters().refused, subnet.hosts[0].management.counters().repeated), (1, 0));
}

#[test]
fn a_second_management_is_refused_until_the_first_is_gone() {
    on_each_link(|subnet| {
        let Host { device, card, address, .. } = &mut subnet.hosts[1];
        let config = address.as_ref().map_or(ManagementConfig::infiniband(), ManagementConfig::roce);
        let error = device.create_management(config).on(card).unwrap_err();
        assert!(error.to_string().contains("has a Management already"), "{error}");
        let host = subnet.hosts.remove(1).with_room_for(3);
        subnet.hosts.push(host);
    });
}

#[test]
fn a_disconnect_flushes_the_queue_pair_of_the_side_that_calls_it() {
    on_each_link(|subnet| {
        let mut ends = establish(subnet, [QueuePairConfig::reliable(); 2]);
        for (host, (_, pair)) in subnet.hosts.iter().zip(&mut ends) {
            pair.receive(7, host.device.create_buffers(1, 8).unwrap().next().unwrap()).unwrap();
        }
        for side in [0, 1] {
            assert!(ends[side].1.poll().unwrap().is_none());
            subnet.hosts[side].management.disconnect(ends[side].0).unwrap();
            let flushed = subnet.until(|_| ends[side].1.poll().unwrap());
            assert_eq!((flushed.id, flushed.outcome.unwrap_err().syndrome), (7, CompletionSyndrome::FLUSHED));
            if side == 0 {
                assert_eq!([subnet.event(0).1, subnet.event(1).1], [Event::Disconnected; 2]);
            }
        }
    });
}

#[test]
fn a_queue_pair_is_stopped_at_the_latest_when_its_place_is_taken() {
    on_each_link(|subnet| {
        let [(asking, _client), (_, mut server)] = establish(subnet, [QueuePairConfig::reliable(); 2]);
        server.receive(7, subnet.hosts[1].device.create_buffers(1, 8).unwrap().next().unwrap()).unwrap();
        subnet.hosts[0].management.disconnect(asking).unwrap();
        assert_eq!([subnet.event(0).1, subnet.event(1).1], [Event::Disconnected; 2]);
        let _second = establish(subnet, [QueuePairConfig::reliable(); 2]);
        assert!(server.poll().unwrap().is_none());
        let _third = establish(subnet, [QueuePairConfig::reliable(); 2]);
        assert_eq!(
            server.poll().unwrap().unwrap().outcome.unwrap_err().syndrome,
            CompletionSyndrome::FLUSHED
        );
    });
}

#[test]
fn both_sides_learn_how_many_reads_the_other_has() {
    on_each_link(|subnet| {
        let plain = QueuePairConfig::reliable();
        let ends = establish(subnet, [plain.reads(8).answered_reads(1), plain.reads(4).answered_reads(2)]);
        let told = [0, 1].map(|side| subnet.hosts[side].management.peer(ends[side].0).unwrap());
        assert_eq!(told.map(|peer| (peer.reads, peer.answered_reads)), [(1, 2), (8, 1)]);
        assert_eq!(told.map(|peer| peer.queue_pair), [ends[1].1.number(), ends[0].1.number()]);

        let [(_, mut client), _server] = ends;
        let Host { device, card, domain, .. } = &mut subnet.hosts[1];
        let memory = device.create_memory(8).unwrap();
        let region = device.register(domain, &[memory.whole()], Access::REMOTE_READ).on(card).unwrap();
        card.impair(Impairment::seeded(0).delay(Duration::from_millis(10)));
        let start = card.now();
        for mut buffer in subnet.hosts[0].device.create_buffers(8, 8).unwrap() {
            buffer.set_len(8).unwrap();
            client.post(Request::read(buffer, region.remote())).unwrap();
        }
        (0..8).for_each(|_| assert_eq!(subnet.until(|_| client.poll().unwrap()).outcome, Ok(Outcome::Done)));
        // Two at a time, they take four round trips.
        let time = subnet.hosts[1].card.now() - start;
        assert!((40..60).contains(&time.as_millis()), "{time:?}");
    });
}

/// A connection's id and queue pair on each host.
pub(crate) type Ends = [(ConnectionId, QueuePair<SimHal, Reliable>); 2];

/// Connects queue pairs that have these settings.
pub(crate) fn establish(
    subnet: &mut Subnet<'_>,
    [client, server]: [QueuePairConfig<'_, Reliable>; 2],
) -> Ends {
    let (route, idle) = (subnet.route(0, 1), subnet.hosts[0].create(client));
    let ends = (SocketAddr::new(ip(0), 50_000), SocketAddr::new(ip(1), PORT));
    let asking = subnet.hosts[0].management.connect(&idle, &route, ends, &[]).unwrap();
    let (asked, request) = subnet.event(1);
    assert!(matches!(request, Event::Requested { .. }), "{request:?}");
    let listening = subnet.hosts[1].create(server);
    complete(subnet, (asking, idle), (asked, listening))
}

/// Has the second host accept, and the first confirm.
pub(crate) fn complete(
    subnet: &mut Subnet<'_>,
    (asking, idle): (ConnectionId, QueuePair<SimHal, Reliable, Idle>),
    (asked, listening): (ConnectionId, QueuePair<SimHal, Reliable, Idle>),
) -> Ends {
    let Host { management, device, card, .. } = &mut subnet.hosts[1];
    let server = management.accept(device, asked, listening, &[]).on(card).unwrap();
    assert_eq!(subnet.event(0), (asking, Event::Accepted));
    let Host { management, device, card, .. } = &mut subnet.hosts[0];
    let client = management.confirm(device, asking, idle).on(card).unwrap();
    assert_eq!(subnet.event(1), (asked, Event::Established));
    [(asking, client), (asked, server)]
}

#[test]
fn a_connection_ends_when_its_queue_pair_is_dropped_or_reset() {
    on_each_link(|subnet| {
        // There are two places, and each round needs one.
        for (side, resets) in [(1, false), (1, true), (0, false), (0, true)] {
            let mut ends = Vec::from(establish(subnet, [QueuePairConfig::reliable(); 2]));
            let (ids, (_, pair)) = ([ends[0].0, ends[1].0], ends.remove(side));
            let Host { device, card, .. } = &mut subnet.hosts[side];
            let _idle = Some(pair).filter(|_| resets).map(|pair| device.reset(pair, drop).on(card).unwrap());
            assert_eq!([subnet.event(0), subnet.event(1)], ids.map(|id| (id, Event::Disconnected)));
        }
    });
}

#[test]
fn a_request_ends_when_its_queue_pair_is_dropped() {
    on_each_link(|subnet| {
        let (asking, idle) = subnet.ask(PORT, &[]);
        let (asked, _) = subnet.event(1);
        drop(idle);
        let start = subnet.hosts[0].card.now();
        assert_eq!(subnet.event(0), (asking, Event::Disconnected));
        assert_eq!(subnet.event(1), (asked, Event::Rejected(RejectReason::TIMEOUT)));
        assert!(subnet.hosts[0].card.now() - start < Duration::from_secs(1));
    });
}

#[test]
fn a_connection_keeps_its_way_however_many_neighbours_follow() {
    on_each_link(|subnet| {
        for closer in [1, 0] {
            let ends = establish(subnet, [QueuePairConfig::reliable(); 2]);
            for (host, other) in (0..2).flat_map(|host| (10..50).map(move |other| (host, other))) {
                subnet.hosts[host]
                    .management
                    .set_neighbour(ip(other), MacAddress([2, 0, 0, 0, 0, other as u8]));
            }
            subnet.hosts[closer].management.disconnect(ends[closer].0).unwrap();
            let events = [subnet.event(0), subnet.event(1)];
            assert_eq!(events, ends.each_ref().map(|end| (end.0, Event::Disconnected)));
        }
        for counters in subnet.hosts.iter().map(|host| host.management.counters()) {
            assert_eq!((counters.repeated, counters.dropped), (0, 0));
        }
    });
}

/// How a message from host `from` ends, if `meanwhile` comes between its sending and the posting of its receive.
fn send_early(
    subnet: &mut Subnet<'_>,
    ends: &mut Ends,
    from: usize,
    meanwhile: impl FnOnce(&mut Subnet<'_>),
) -> Result<Outcome, CompletionSyndrome> {
    ends[from].1.post(Request::send(b"early")).unwrap();
    meanwhile(subnet);
    let buffer = subnet.hosts[1 - from].device.create_buffers(1, 8).unwrap().next().unwrap();
    ends[1 - from].1.receive(0, buffer).unwrap();
    subnet.until(|_| ends[from].1.poll().unwrap()).outcome.map_err(|failure| failure.syndrome)
}

fn hang_up(subnet: &mut Subnet<'_>, ends: Ends) {
    subnet.hosts[0].management.disconnect(ends[0].0).unwrap();
    assert_eq!([subnet.event(0).1, subnet.event(1).1], [Event::Disconnected; 2]);
}

#[test]
fn a_peer_that_is_late_to_post_gets_the_retries_that_it_asked_for() {
    on_each_link(|subnet| {
        let (plain, late) = (QueuePairConfig::reliable(), |subnet: &mut Subnet<'_>| subnet.pass(SLOW));
        for from in [0, 1] {
            for (sender, due) in [
                (plain, Ok(Outcome::Done)),
                (plain.receiver_retries(Some(1)), Err(CompletionSyndrome::RECEIVER_NOT_READY)),
            ] {
                let mut configs = [plain.receiver_retries(None); 2];
                configs[from] = sender;
                let mut ends = establish(subnet, configs);
                assert_eq!(send_early(subnet, &mut ends, from, late), due);
                hang_up(subnet, ends);
            }
        }
    });
}

/// Far beyond a queue pair's own eight times 67 ms.
const SLOW: Duration = Duration::from_secs(2);

#[test]
fn both_sides_wait_as_long_as_the_path_and_the_asking_side_say() {
    on_each_link(|subnet| {
        let plain = QueuePairConfig::reliable();
        let (patient, hasty) = (plain.retry(8 * SLOW, 7), plain.retry(Duration::from_millis(5), 1));
        let gave_up = Err(CompletionSyndrome::RETRIES_EXCEEDED);
        for (configs, from, time, due) in [
            ([plain; 2], 0, SLOW, Ok(Outcome::Done)),
            ([plain; 2], 1, SLOW, Ok(Outcome::Done)),
            ([patient, plain], 1, 10 * SLOW, Ok(Outcome::Done)),
            ([hasty, plain], 0, SLOW, gave_up),
            ([plain, hasty], 1, SLOW, gave_up),
        ] {
            let mut ends = establish(subnet, configs);
            // A manager would take so slow a host for dead.
            let manager = subnet.hosts[0].manager.take();
            subnet.hosts[from].card.impair(Impairment::seeded(0).delay(time));
            assert_eq!(send_early(subnet, &mut ends, from, |_| ()), due, "{configs:?} from {from}");
            subnet.hosts[from].card.impair(Impairment::seeded(0));
            subnet.hosts[0].manager = manager;
            hang_up(subnet, ends);
        }
    });
}
