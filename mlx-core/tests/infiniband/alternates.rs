//! Alternate paths that the connection manager sets up.

use std::time::Duration;

use mlx_core::infiniband::{
    AlternateStatus, ConnectConfig, ConnectionEvent as Event, ConnectionId, Listener, Route,
};
use mlx_core::rdma::{Migration, QueuePairConfig};
use mlx_sim::Impairment;

use crate::bench_top::On;
use crate::connections::complete;
use crate::migration::{Pairs, assert_migrated, exchange, on_two_cables, states, transfer};
use crate::rig::{Host, Subnet};

/// The routes between the first LIDs, and between the second. Then the manager stops.
fn routes(subnet: &mut Subnet<'_>) -> [Route; 2] {
    let (first, own) = (subnet.route(0, 1), subnet.hosts[0].port().lid);
    let query = subnet.hosts[0].management.find_alternate(&first, own + 1, first.lid + 1).unwrap();
    let second = subnet.answer(0, &query).unwrap();
    subnet.hosts[0].manager = None;
    [first, second]
}

fn connect(subnet: &mut Subnet<'_>, config: ConnectConfig<'_>) -> ([ConnectionId; 2], Pairs) {
    subnet.hosts[1].management.listen_for(Listener::Service(1)).unwrap();
    let hasty = QueuePairConfig::reliable().retry(Duration::from_millis(2), 2);
    let [client, server] = [0, 1].map(|host| subnet.hosts[host].create(hasty));
    let asking = subnet.hosts[0].management.connect_with(&client, config).unwrap();
    let (asked, _) = subnet.event(1);
    ([asking, asked], complete(subnet, (asking, client), (asked, server)).map(|end| end.1))
}

fn propose(subnet: &mut Subnet<'_>, ids: [ConnectionId; 2], pairs: &mut Pairs, route: &Route) {
    subnet.hosts[0].management.propose_alternate(ids[0], route).unwrap();
    for (side, event) in [(1, Event::AlternateProposed), (0, Event::AlternateAccepted)] {
        assert_eq!(subnet.event(side), (ids[side], event));
        // The proposal is repeated meanwhile.
        subnet.pass(Duration::from_secs(3));
        let Host { management, device, card, .. } = &mut subnet.hosts[side];
        management.load_alternate(device, ids[side], &mut pairs[side]).on(card).unwrap();
    }
    exchange(subnet, pairs).unwrap();
    assert_eq!(states(subnet, pairs), [Migration::Armed; 2]);
}

#[test]
fn a_connection_outlives_its_cable_and_ends_in_order() {
    on_two_cables(|subnet, cables| {
        let [first, second] = routes(subnet);
        let (ids, mut pairs) = connect(subnet, ConnectConfig::to_service(&first, 1).alternate(&second));
        exchange(subnet, &mut pairs).unwrap();
        assert_eq!(transfer(subnet, &mut pairs, false, cables[0][0]), Ok(()));
        assert_migrated(subnet, &pairs);

        subnet.hosts[1].management.disconnect(ids[1]).unwrap();
        assert_eq!(subnet.event(0), (ids[0], Event::Disconnected));
        assert_eq!(subnet.event(1), (ids[1], Event::Disconnected));
        assert_eq!(subnet.hosts[1].management.counters().repeated, 1);
    });
}

#[test]
fn an_alternate_path_is_proposed_again_after_each_migration() {
    on_two_cables(|subnet, cables| {
        let [first, second] = routes(subnet);
        let (ids, mut pairs) = connect(subnet, ConnectConfig::to_service(&first, 1));
        propose(subnet, ids, &mut pairs, &second);
        let Host { device, card, .. } = &mut subnet.hosts[0];
        device.migrate(&mut pairs[0]).on(card).unwrap();
        exchange(subnet, &mut pairs).unwrap();
        assert_migrated(subnet, &pairs);

        propose(subnet, ids, &mut pairs, &first);
        assert_eq!(transfer(subnet, &mut pairs, false, cables[1][0]), Ok(()));
        assert_migrated(subnet, &pairs);
    });
}

#[test]
fn a_proposal_that_fails_leaves_the_connection_as_it_was() {
    on_two_cables(|subnet, _| {
        let [first, second] = routes(subnet);
        let (ids, mut pairs) = connect(subnet, ConnectConfig::to_service(&first, 1));
        let refused = |status| (ids[0], Event::AlternateRefused(status));
        subnet.hosts[0].management.propose_alternate(ids[0], &second).unwrap();
        assert!(subnet.hosts[0].management.propose_alternate(ids[0], &second).is_err());
        assert_eq!(subnet.event(1).1, Event::AlternateProposed);
        subnet.hosts[1].management.refuse_alternate(ids[1]).unwrap();
        assert_eq!(subnet.event(0), refused(Some(AlternateStatus::REJECT)));

        let mut astray = second;
        astray.lid += 10;
        subnet.hosts[0].management.propose_alternate(ids[0], &astray).unwrap();
        assert_eq!(subnet.event(0), refused(Some(AlternateStatus::INVALID_LID)));

        subnet.hosts[0].card.impair(Impairment::seeded(0).loss(1.0));
        subnet.hosts[0].management.propose_alternate(ids[0], &second).unwrap();
        assert_eq!(subnet.event(0), refused(None));
        subnet.hosts[0].card.impair(Impairment::seeded(0));
        exchange(subnet, &mut pairs).unwrap();
        assert_eq!(states(subnet, &pairs), [Migration::Unarmed; 2]);
    });
}
