//! What cards may demand, or do late, where the plain model does not.

use std::net::IpAddr;
use std::time::Duration;

use mlx_core::dma::PoolConfig;
use mlx_core::ethernet::{Filter, ReceiveConfig};
use mlx_core::rdma::{AddressConfig, CompletionSyndrome, Endpoint, Gid, QueuePairConfig, Request};
use mlx_core::regs::Opcode;
use mlx_core::regs::vport::ModifyVport;
use mlx_core::{MacAddress, Operation};
use mlx_sim::{Card, Impairment, Profile};
use zerocopy::FromBytes;

use crate::rig::{LINKS, Node, On, QUEUE_KEY, Rig, cause, ip, on_roce, own_address, small, with_rig};

/// Shows that the second card takes a connection's packets, and a group's.
#[track_caller]
fn is_reached(rig: &mut Rig, group: [u8; 4], meanwhile: impl FnOnce(&mut Node)) {
    let (group, config) = (Gid::from(IpAddr::from(group)), QueuePairConfig::datagram(QUEUE_KEY));
    let (mut sender, mut member) = (rig.a.datagrams(config), rig.b.datagrams(config));
    rig.b.device.join_multicast(&mut member, group).on(&rig.b.card).unwrap();
    meanwhile(&mut rig.b);
    member.receive(0, rig.b.room(8)).unwrap();
    let to = sender.destination(Endpoint::multicast(group, 0, QUEUE_KEY)).unwrap();
    rig.done(&mut sender, Request::send_to(b"all", &to));
    assert!(member.poll().unwrap().is_some(), "the group's datagram was shut out");
    let (mut a, mut b) = rig.reliable();
    rig.carries(&mut a, &mut b, 10);
}

#[test]
fn roce_is_let_in_whether_and_however_the_program_steers() {
    const OTHER: MacAddress = MacAddress([2, 0, 0, 0, 0, 9]);
    const GROUP: MacAddress = MacAddress([1, 0, 0x5e, 0, 0, 9]);
    for profile in [Profile::Cx4Lx, Profile::Cx4LxVf] {
        with_rig(profile, small().lists_own_address(false), |rig| {
            is_reached(rig, [239, 0, 0, 1], |_| ());
            let node = &mut rig.b;
            let pool = node.device.create_pool(PoolConfig::new(128).buffer_size(8192)).unwrap();
            let create = node.device.create_receive_queue(&pool, ReceiveConfig::new().depth(16));
            let (mut rx, mut burst) = (create.on(&node.card).unwrap(), pool.burst(4).unwrap());
            let filter = Filter::new().address(OTHER).multicast(&[GROUP]);
            is_reached(rig, [239, 0, 0, 2], |node| node.device.steer(&rx, filter).on(&node.card).unwrap());

            // Nor does RDMA shut out what the filter takes.
            rig.b.readdress(AddressConfig::Roce(ip(7)));
            is_reached(rig, [239, 0, 0, 3], |_| ());
            for address in [OTHER, GROUP] {
                rig.b.card.receive(&[&address.0[..], &[2; 54]].concat());
            }
            rig.quiesce();
            rx.receive(&mut burst).unwrap();
            assert_eq!(burst.len(), 2, "{profile}");
            drop(rx);
            is_reached(rig, [239, 0, 0, 4], |_| ());
        });
    }
}

#[test]
fn roce_is_turned_on_once_and_off_at_the_end() {
    let mut node = Node::on(Card::with_options(Profile::Cx4Lx, small()), 1);
    node.readdress(own_address(&node.device, 2));
    node.device.close().wait(&mut node.card.delay()).unwrap();
    let switches = node.card.commands().into_iter().filter_map(|command| {
        let (modify, _) = ModifyVport::read_from_prefix(&command.input).ok()?;
        (command.opcode == Opcode::MODIFY_NIC_VPORT_CONTEXT && modify.field_select().roce_en())
            .then(|| modify.nic_vport_context().roce_en())
    });
    assert_eq!(Vec::from_iter(switches), [true, false]);
}

#[test]
fn a_shared_receive_that_is_being_filled_outlasts_its_queue_pair() {
    for (profile, resets) in LINKS.into_iter().rev().flat_map(|profile| [(profile, true), (profile, false)]) {
        with_rig(profile, small().shared_flush_time(Duration::from_millis(20)), |rig| {
            let (mut shared, config) = (rig.b.shared_receives(1), QueuePairConfig::reliable().mtu(256));
            let (a, b) = (rig.a.idle(config), rig.b.idle(config.shared_receives(&shared)));
            let (mut a, b) = rig.connect(a, b);
            // Without acknowledgements, the sender stops in the middle of a long message.
            rig.b.card.impair(Impairment::seeded(0).loss(1.0));
            a.post(Request::send(rig.a.room(1 << 16))).unwrap();
            assert!(shared.poll().unwrap().is_none());

            let start = rig.b.card.now();
            let _idle = Some(b).filter(|_| resets).map(|b| rig.b.reset(b));
            rig.b.device.settle().on(&rig.b.card).unwrap();
            let flushed = shared.poll().unwrap().expect("the receive is lost");
            assert_eq!(cause(&flushed), CompletionSyndrome::FLUSHED);
            assert!(flushed.buffer.is_some() && rig.b.card.now() - start < Duration::from_secs(1));
        });
    }
}

#[test]
fn a_member_that_has_failed_by_itself_or_never_run_is_not_waited_for() {
    on_roce(|rig| {
        let (shared, config) = (rig.b.shared_receives(1), QueuePairConfig::reliable());
        let (a, b) = (rig.a.idle(config), rig.b.idle(config.shared_receives(&shared)));
        let ((mut a, b), unused) = (rig.connect(a, b), rig.b.idle(config.shared_receives(&shared)));
        assert!(rig.run(&mut a, Request::send(rig.a.room(1 << 18))).outcome.is_err());
        let start = rig.b.card.now();
        drop((rig.b.reset(b), unused));
        rig.b.device.settle().on(&rig.b.card).unwrap();
        assert!(rig.b.card.now() - start < Duration::from_secs(1));
    });
}

#[test]
fn a_card_that_never_tells_of_the_last_shared_receive_is_waited_for_a_minute() {
    with_rig(Profile::Cx4Lx, small().shared_flush_time(Duration::from_secs(3600)), |rig| {
        let (shared, config) = (rig.b.shared_receives(1), QueuePairConfig::reliable());
        let (a, b) = (rig.a.idle(config), rig.b.idle(config.shared_receives(&shared)));
        drop(rig.connect(a, b));
        let start = rig.b.card.now();
        rig.b.device.settle().on(&rig.b.card).unwrap();
        assert_eq!((rig.b.card.now() - start).as_secs(), 60);
    });
}

/// The bytes are those of a ConnectX-4 Lx, in github.com/secdev/scapy/blob/05c24f8f6/test/contrib/roce.uts.
#[test]
fn a_congestion_notification_is_as_a_real_cards() {
    on_roce(|rig| {
        let (mut a, _b) = rig.reliable();
        let wire = rig.a.card.test_wire();
        rig.quiesce();
        rig.pass(Duration::from_secs(5));
        rig.a.card.impair(Impairment::seeded(1).congestion(1.0));
        a.post(Request::send(b"marked")).unwrap();
        let (marked, wire) = (wire.take(), rig.b.card.test_wire());
        rig.pass(Duration::from_secs(5));
        rig.b.card.receive(&marked[0]);
        let sent = wire.take();
        let notification = sent.iter().find(|frame| frame[42] == 0x81).unwrap();
        assert_eq!((notification.len(), notification[15]), (74, 48 << 2 | 0b10));
        assert_eq!(notification[34..42], [0, 0, 0x12, 0xb7, 0, 40, 0, 0]);
        let [_, high, middle, low] = a.number().to_be_bytes();
        assert_eq!(notification[42..54], [0x81, 0, 0xff, 0xff, 0x40, high, middle, low, 0, 0, 0, 0]);
    });
}
