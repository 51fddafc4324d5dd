//! Many connections at once.

use std::net::SocketAddr;
use std::time::Duration;

use mlx_core::infiniband::{ConnectionEvent as Event, ConnectionId, RejectReason, Route};
use mlx_core::rdma::{Idle, QueuePair, QueuePairConfig, Reliable};
use mlx_core::{Error, Operation};
use mlx_sim::{Profile, SimHal};

use crate::bench_top::{On, small};
use crate::connections::PORT;
use crate::finish;
use crate::rig::{Host, Subnet, ip};

const SMALL: QueuePairConfig<'_, Reliable> = QueuePairConfig::reliable().send_depth(1).receive_depth(1);

fn pair_for<'m>(connections: [usize; 2]) -> Subnet<'m> {
    let mut subnet = Subnet::pair(Profile::Cx4Lx, &small().roce(true));
    subnet.hosts =
        subnet.hosts.into_iter().zip(connections).map(|(host, count)| host.with_room_for(count)).collect();
    subnet.hosts[1].management.listen(PORT).unwrap();
    subnet.pass(Duration::from_secs(5));
    subnet
}

fn ask(host: &mut Host<'_>, to: usize) -> Result<(ConnectionId, QueuePair<SimHal, Reliable, Idle>), Error> {
    let (idle, ends) = (host.create(SMALL), (SocketAddr::new(ip(0), 1), SocketAddr::new(ip(to), PORT)));
    Ok((host.management.connect(&idle, &Route::to_ip(ip(to)), ends, &[])?, idle))
}

/// Asks for all before either side serves. Returns the queue pairs, and the turns that it took.
fn connect_all(subnet: &mut Subnet<'_>, count: usize) -> (Vec<QueuePair<SimHal, Reliable>>, usize) {
    let mut asking: Vec<_> = (0..count).map(|_| None).collect();
    for (id, idle) in (0..count).map(|_| ask(&mut subnet.hosts[0], 1).unwrap()) {
        assert!(asking[id.index()].replace(idle).is_none());
    }
    // As if there had been so many that asking took longer than a request waits.
    subnet.hosts.iter().for_each(|host| host.card.advance(Duration::from_secs(2)));
    let (mut pairs, mut established, mut turns) = (Vec::new(), 0, 0);
    while established < count {
        subnet.turn(Duration::from_micros(100));
        turns += 1;
        assert!(turns < count + 100, "only {established} are established");
        for host in &mut subnet.hosts {
            while let Some((id, event)) = host.management.next_event() {
                let idle = match event {
                    Event::Requested { .. } => host.create(SMALL),
                    Event::Accepted => asking[id.index()].take().unwrap(),
                    _ => {
                        assert_eq!(event, Event::Established);
                        established += 1;
                        continue;
                    }
                };
                let Host { management, device, card, .. } = host;
                pairs.push(match event {
                    Event::Accepted => management.confirm(device, id, idle).on(card).unwrap(),
                    _ => management.accept(device, id, idle, &[]).on(card).unwrap(),
                });
            }
        }
    }
    (pairs, turns)
}

fn assert_connects_without_a_repeat(count: usize) {
    let mut subnet = pair_for([count; 2]);
    let start = std::time::Instant::now();
    let (pairs, turns) = connect_all(&mut subnet, count);
    println!("{count} connections took {turns} turns, and {:?} here", start.elapsed());
    assert!(turns <= count / 16 + 8, "{turns}");
    for counters in subnet.hosts.iter().map(|host| host.management.counters()) {
        assert_eq!((counters.repeated, counters.dropped, counters.unexpected), (0, 0, 0));
    }
    drop(pairs);
    finish(subnet);
}

#[test]
fn two_hundred_connect_at_once_without_a_repeat() {
    assert_connects_without_a_repeat(200);
}

#[test]
#[ignore = "`cargo xtask ci --full rdma-stress` runs it"]
fn ten_thousand_do_too() {
    [1_000, 10_000].into_iter().for_each(assert_connects_without_a_repeat);
}

#[test]
fn every_one_of_a_crowd_hears_that_there_is_no_room() {
    let mut subnet = pair_for([100, 0]);
    let _asking: Vec<_> = (0..100).map(|_| ask(&mut subnet.hosts[0], 1).unwrap()).collect();
    (0..100).for_each(|_| assert_eq!(subnet.event(0).1, Event::Rejected(RejectReason::NO_RESOURCES)));
    assert_eq!(
        (subnet.hosts[0].management.counters().repeated, subnet.hosts[1].management.counters().refused),
        (0, 100)
    );
}

#[test]
fn a_dead_peer_holds_up_no_other() {
    let mut subnet = pair_for([101, 1]);
    let _dead: Vec<_> = (0..100).map(|_| ask(&mut subnet.hosts[0], 8).unwrap()).collect();
    let (start, _alive) = (subnet.hosts[0].card.now(), ask(&mut subnet.hosts[0], 1).unwrap());
    assert!(matches!(subnet.event(1).1, Event::Requested { .. }));
    assert!(subnet.hosts[0].card.now() - start < Duration::from_millis(20));
    (0..100).for_each(|_| assert_eq!(subnet.event(0).1, Event::Unreachable));
}

#[test]
fn more_hosts_than_can_be_asked_for_at_once_all_get_their_turn() {
    let mut subnet = pair_for([101, 1]);
    let _asking: Vec<_> = (2..102).chain([1]).map(|host| ask(&mut subnet.hosts[0], host).unwrap()).collect();
    (0..100).for_each(|_| assert_eq!(subnet.event(0).1, Event::Unreachable));
    assert!(matches!(subnet.event(1).1, Event::Requested { .. }));
}

#[test]
fn the_peers_of_a_management_that_ends_are_told() {
    for closes in [false, true] {
        let mut subnet = pair_for([100; 2]);
        let (_pairs, _) = connect_all(&mut subnet, 100);
        let Host { management, mut device, card, .. } = subnet.hosts.remove(0);
        if closes {
            let mut closing = std::pin::pin!(management.close(&mut device));
            let start = card.now();
            while closing.as_mut().step().map(Result::unwrap).is_pending() {
                subnet.turn(Duration::from_millis(1));
                card.advance(Duration::from_millis(1));
            }
            assert!(card.now() - start < Duration::from_secs(1));
        } else {
            drop(management);
        }
        (0..100).for_each(|_| assert_eq!(subnet.event(0).1, Event::Disconnected));
    }
}

#[test]
fn closing_ends_though_the_peers_are_gone() {
    let mut subnet = pair_for([40; 2]);
    let (_pairs, _) = connect_all(&mut subnet, 40);
    let Host { management, mut device, card, .. } = subnet.hosts.remove(0);
    let start = card.now();
    management.close(&mut device).on(&card).unwrap();
    assert!((3..6).contains(&(card.now() - start).as_secs()));
}
