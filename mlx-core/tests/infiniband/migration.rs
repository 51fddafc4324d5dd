//! Path migration, between two hosts whose switches are joined by two cables.

use std::time::Duration;

use mlx_core::infiniband::fabric::Config;
use mlx_core::rdma::{
    Access, CompletionSyndrome, Endpoint, Memory, MemoryRegion, Migration, Outcome, Path, QueuePair,
    QueuePairConfig, QueuePairFault, RdmaError, Reliable, RemoteRegion, Request,
};
use mlx_core::{Error, Event};
use mlx_sim::{Fabric, Impairment, Profile, SimHal, SwitchPort};

use crate::bench_top::{On, small};
use crate::finish;
use crate::rig::{self, Host, Subnet};

pub(crate) type Pairs = [QueuePair<SimHal, Reliable>; 2];

const BYTES: usize = 1 << 20;

/// Runs `test` on a subnet whose ports have two LIDs each. It gets both ends of each cable between the switches.
/// The manager has stopped, so that no new route can take the credit.
pub(crate) fn on_two_cables(test: impl FnOnce(&mut Subnet<'_>, [[SwitchPort; 2]; 2])) {
    let (fabric, mut memory) = (Fabric::new(), rig::manager_memory());
    let (left, right) = (fabric.add_switch(3), fabric.add_switch(3));
    let cables = [1, 2].map(|port| [left[port], right[port]]);
    cables.iter().for_each(|&[one, other]| fabric.link(one, other));
    let mut subnet = Subnet::new(fabric, vec![left[0], right[0]], &rig::options());
    subnet.hosts[0].manage(&mut memory, Config::new().lmc(1));
    subnet.come_up();
    test(&mut subnet, cables);
    finish(subnet);
}

/// From `own`'s LID at `offset`, to `peer`'s.
fn path(own: Endpoint, mut peer: Endpoint, offset: u16) -> Path {
    peer.lid += offset;
    Path::to(peer).source_lid(own.lid + offset)
}

fn connect(subnet: &mut Subnet<'_>) -> Pairs {
    subnet.hosts[0].manager = None;
    let config = QueuePairConfig::reliable().retry(Duration::from_millis(2), 2);
    let [near, far] = [0, 1].map(|host| subnet.hosts[host].create(config));
    [(0, far.endpoint(), near.endpoint()), (1, near.endpoint(), far.endpoint())]
        .into_iter()
        .zip([near, far])
        .map(|((host, peer, own), idle)| {
            let Host { device, card, .. } = &mut subnet.hosts[host];
            device.connect(idle, path(own, peer, 0)).on(card).unwrap()
        })
        .collect::<Vec<_>>()
        .try_into()
        .unwrap()
}

fn set_alternate(subnet: &mut Subnet<'_>, pairs: &mut Pairs, host: usize, offset: u16) {
    let (Host { device, card, .. }, peer) = (&mut subnet.hosts[host], pairs[1 - host].endpoint());
    let path = path(pairs[host].endpoint(), peer, offset);
    device.set_alternate_path(&mut pairs[host], path).on(card).unwrap();
}

pub(crate) fn states(subnet: &mut Subnet<'_>, pairs: &Pairs) -> [Migration; 2] {
    [0, 1].map(|host| {
        let Host { device, card, .. } = &mut subnet.hosts[host];
        device.migration(&pairs[host]).on(card).unwrap()
    })
}

/// Has a packet go each way.
pub(crate) fn exchange(subnet: &mut Subnet<'_>, pairs: &mut Pairs) -> Result<Outcome, CompletionSyndrome> {
    let Host { device, card, domain, .. } = &mut subnet.hosts[1];
    let memory = device.create_memory(8).unwrap();
    let region = device.register(domain, &[memory.whole()], Access::REMOTE_WRITE).on(card).unwrap();
    pairs[0].post(Request::write(b"hello", region.remote())).unwrap();
    subnet.until(|_| pairs[0].poll().unwrap()).outcome.map_err(|failure| failure.syndrome)
}

fn arm(subnet: &mut Subnet<'_>, pairs: &mut Pairs, offset: u16) {
    (0..2).for_each(|host| set_alternate(subnet, pairs, host, offset));
    assert_eq!(states(subnet, pairs), [Migration::Arming; 2]);
    exchange(subnet, pairs).unwrap();
    assert_eq!(states(subnet, pairs), [Migration::Armed; 2]);
}

/// Each host's events of migration.
fn events(subnet: &mut Subnet<'_>) -> Vec<Vec<Event>> {
    let is_wanted = |it: &Event| matches!(it, Event::PathMigrated { .. } | Event::PathMigrationFailed { .. });
    let of = |host: &mut Host<'_>| std::iter::from_fn(|| host.device.poll()).filter(is_wanted).collect();
    subnet.hosts.iter_mut().map(of).collect()
}

pub(crate) fn assert_migrated(subnet: &mut Subnet<'_>, pairs: &Pairs) {
    assert_eq!(events(subnet), pairs.each_ref().map(|pair| [Event::PathMigrated { number: pair.number() }]));
    assert_eq!(states(subnet, pairs), [Migration::Unarmed; 2]);
}

/// Writes a megabyte, or reads it, and pulls `cable` when a part has arrived.
pub(crate) fn transfer(
    subnet: &mut Subnet<'_>,
    pairs: &mut Pairs,
    reads: bool,
    cable: SwitchPort,
) -> Result<(), CompletionSyndrome> {
    let mut ends: [(Memory, MemoryRegion); 2] = [0, 1].map(|host| {
        let Host { device, card, domain, .. } = &mut subnet.hosts[host];
        let memory = device.create_memory(BYTES).unwrap();
        let region = device.register(domain, &[memory.whole()], Access::ALL).on(card).unwrap();
        (memory, region)
    });
    let sent: Vec<u8> = (0..BYTES).map(|at| (at % 251) as u8 + 1).collect();
    ends[usize::from(reads)].0.write(0, &sent).unwrap();
    let slow = Impairment::seeded(1).delay(Duration::from_micros(5));
    subnet.hosts.iter().for_each(|host| host.card.impair(slow.clone()));
    // The model answers a read all at once, so there are several, one after the other.
    let part = if reads { BYTES / 8 } else { BYTES };
    for at in (0..BYTES).step_by(part) {
        let (local, remote) = (ends[0].1.span(at as u64, part).unwrap(), ends[1].1.remote().at(at as u64));
        let request =
            if reads { Request::read(local, remote).fenced() } else { Request::write(local, remote) };
        pairs[0].post(request.signalled(at + part == BYTES)).unwrap();
    }

    let mut arrived = vec![0; BYTES];
    let mut look = || {
        ends[usize::from(!reads)].0.read(0, &mut arrived).unwrap();
        arrived.iter().zip(&sent).filter(|(one, other)| one == other).count()
    };
    for _ in 0..1000 {
        if look() > 0 {
            break;
        }
        subnet.hosts.iter().for_each(|host| host.card.advance(Duration::from_micros(1)));
    }
    subnet.fabric.unplug(cable);
    let part = look();
    assert!(0 < part && part < BYTES, "{part} bytes had arrived when the cable was pulled");
    subnet.until(|_| pairs[0].poll().unwrap()).outcome.map_err(|failure| failure.syndrome)?;
    assert_eq!(look(), BYTES);
    Ok(())
}

#[test]
fn a_transfer_under_way_arrives_whole_when_its_cable_is_pulled() {
    for reads in [false, true] {
        on_two_cables(|subnet, cables| {
            let mut pairs = connect(subnet);
            arm(subnet, &mut pairs, 1);
            assert_eq!(transfer(subnet, &mut pairs, reads, cables[0][0]), Ok(()));
            assert_migrated(subnet, &pairs);
        });
    }
}

#[test]
fn without_an_alternate_path_at_both_ends_it_fails() {
    on_two_cables(|subnet, cables| {
        let mut pairs = connect(subnet);
        set_alternate(subnet, &mut pairs, 0, 1);
        exchange(subnet, &mut pairs).unwrap();
        assert_eq!(states(subnet, &pairs), [Migration::Arming, Migration::Unarmed]);
        let outcome = transfer(subnet, &mut pairs, false, cables[0][0]);
        assert_eq!(outcome, Err(CompletionSyndrome::RETRIES_EXCEEDED));
    });
}

#[test]
fn a_connection_is_moved_by_hand_and_rearmed_again_and_again() {
    on_two_cables(|subnet, cables| {
        let mut pairs = connect(subnet);
        for offset in [1, 0, 1] {
            let Host { device, card, .. } = &mut subnet.hosts[0];
            assert_eq!(device.migrate(&mut pairs[0]).on(card), Err(RdmaError::NotArmed.into()));
            arm(subnet, &mut pairs, offset);
            let Host { device, card, .. } = &mut subnet.hosts[0];
            device.migrate(&mut pairs[0]).on(card).unwrap();
            exchange(subnet, &mut pairs).unwrap();
            assert_migrated(subnet, &pairs);
        }
        arm(subnet, &mut pairs, 0);
        assert_eq!(transfer(subnet, &mut pairs, false, cables[1][0]), Ok(()));
        assert_migrated(subnet, &pairs);
    });
}

#[test]
fn a_peer_that_moves_to_another_path_is_reported_and_an_armed_path_can_be_replaced() {
    on_two_cables(|subnet, _| {
        let mut pairs = connect(subnet);
        arm(subnet, &mut pairs, 1);
        set_alternate(subnet, &mut pairs, 1, 0);
        assert_eq!(states(subnet, &pairs), [Migration::Armed; 2]);
        let Host { device, card, .. } = &mut subnet.hosts[0];
        device.migrate(&mut pairs[0]).on(card).unwrap();
        assert_eq!(exchange(subnet, &mut pairs), Err(CompletionSyndrome::RETRIES_EXCEEDED));
        assert_eq!(events(subnet)[1], [Event::PathMigrationFailed { number: pairs[1].number() }]);
    });
}

#[test]
fn each_of_many_connections_tells_of_its_move_once_unless_it_has_failed_since() {
    on_two_cables(|subnet, cables| {
        let mut all: Vec<_> = (0..60).map(|_| connect(subnet)).collect();
        all.iter_mut().for_each(|pairs| arm(subnet, pairs, 1));
        subnet.fabric.unplug(cables[0][0]);
        fastrand::Rng::with_seed(1).shuffle(&mut all);
        all.iter_mut().for_each(|pairs| assert_eq!(exchange(subnet, pairs), Ok(Outcome::Done)));
        let nowhere = RemoteRegion { address: 0, length: 1, key: 0 };
        all[0][0].post(Request::write(b"x", nowhere)).unwrap();
        assert!(subnet.until(|_| all[0][0].poll().unwrap()).outcome.is_err());

        let events: Vec<_> = std::iter::from_fn(|| subnet.hosts[1].device.poll()).collect();
        let count = |event| events.iter().filter(|&&it| it == event).count();
        assert!(all[1..].iter().all(|[_, far]| count(Event::PathMigrated { number: far.number() }) == 1));
        let fault = QueuePairFault::AccessViolation;
        assert_eq!(count(Event::QueuePairFailed { number: all[0][1].number(), fault }), 1);
    });
}

#[test]
fn a_path_that_cannot_work_is_refused() {
    on_two_cables(|subnet, _| {
        let [mut near, far] = connect(subnet);
        let (own, peer, Host { device, card, address, .. }) =
            (near.endpoint(), far.endpoint(), &mut subnet.hosts[0]);
        assert_eq!(address.as_ref().unwrap().lids(), own.lid..=own.lid + 1);
        let (mut narrow, mut stranger) = (peer, peer);
        (narrow.mtu, stranger.queue_pair) = (256, peer.queue_pair + 1);
        for (path, why) in [
            (Path::to(peer).source_lid(own.lid + 2), "the source LID is not one of the port's"),
            (narrow.into(), "the alternate path's MTU is below the connection's"),
            (stranger.into(), "the alternate path leads to another queue pair"),
        ] {
            let refusal = device.set_alternate_path(&mut near, path).on(card);
            assert_eq!(refusal, Err(RdmaError::BadAddress(why).into()));
        }
    });
    let mut subnet = Subnet::pair(Profile::Cx4Lx, &small().roce(true));
    let idle = subnet.hosts[0].idle();
    let (own, Host { device, card, .. }) = (idle.endpoint(), &mut subnet.hosts[0]);
    let mut pair = device.connect(idle, own).on(card).unwrap();
    assert!(matches!(device.set_alternate_path(&mut pair, own).on(card), Err(Error::Unsupported { .. })));
}
