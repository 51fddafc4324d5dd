//! XRC.

use std::time::Duration;

use mlx_core::rdma::{
    Access, CompletionSyndrome, Extended, ExtendedDomain, ExtendedReceiver, ExtendedSender, Outcome,
    QueuePairConfig, QueuePairFault, RdmaError, Request, SharedReceiveConfig, SharedReceiveQueue,
};
use mlx_core::{Error, Event};
use mlx_sim::{Impairment, SimHal};

use crate::rig::{Node, On, Pair, Rig, cause, contents, message, on_each_link, on_roce, pattern};

fn domain(node: &mut Node) -> ExtendedDomain {
    node.device.create_extended_domain().on(&node.card).unwrap()
}

fn queue(node: &mut Node, xrcd: &ExtendedDomain) -> SharedReceiveQueue<SimHal, Extended> {
    node.device
        .create_extended_receives(xrcd, &node.domain, SharedReceiveConfig::new(4))
        .on(&node.card)
        .unwrap()
}

/// From `a`, to `xrcd` of `b`.
fn connect(rig: &mut Rig, xrcd: &ExtendedDomain) -> (Pair<ExtendedSender>, Pair<ExtendedReceiver>) {
    let (Rig { a, b }, config) = (rig, QueuePairConfig::reliable().retry(Duration::from_millis(1), 7));
    let own = domain(a);
    let (sender, receiver) = (a.idle(config.extended_sender(&own)), b.idle(config.extended_receiver(xrcd)));
    let (to_sender, to_receiver) = (sender.endpoint(), receiver.endpoint());
    (
        a.device.connect(sender, to_receiver).on(&a.card).unwrap(),
        b.device.connect(receiver, to_sender).on(&b.card).unwrap(),
    )
}

#[test]
fn one_connection_reaches_each_queue_of_the_domain_through_loss() {
    on_each_link(|rig| {
        let xrcd = domain(&mut rig.b);
        let mut queues = [(); 3].map(|()| queue(&mut rig.b, &xrcd));
        let (mut sender, receiver) = connect(rig, &xrcd);
        rig.a.card.impair(Impairment::seeded(3).loss(0.05));
        for turn in 0..30 {
            let (queue, text) = (&mut queues[turn % 3], pattern(turn * 701, turn as u64));
            queue.receive(turn as u64, rig.b.room(30_000)).unwrap();
            let number = queue.number();
            match text.len() {
                ..900 => rig.done(&mut sender, Request::send_with(&text[..], 5).to_queue(number)),
                _ => rig.done(&mut sender, Request::send_with(rig.a.buffer(&text), 5).to_queue(number)),
            }
            let end = rig.until(|| queue.poll());
            assert_eq!(
                (end.id, message(&end).queue_pair, message(&end).immediate),
                (turn as u64, receiver.number(), Some(5))
            );
            assert!(*end.buffer.unwrap() == text);
        }
    });
}

#[test]
fn memory_is_reached_in_the_protection_domain_of_the_queue_named() {
    on_each_link(|rig| {
        let xrcd = domain(&mut rig.b);
        let (near, (memory, region)) = (queue(&mut rig.b, &xrcd), rig.b.region(&[0; 8], Access::ALL));
        let (mut sender, _receiver) = connect(rig, &xrcd);
        let (remote, number) = (region.remote(), near.number());
        rig.done(&mut sender, Request::write(&40u64.to_ne_bytes(), remote).to_queue(number));
        let added = rig.run(&mut sender, Request::fetch_and_add(remote, 2).to_queue(number));
        assert_eq!(added.outcome, Ok(Outcome::Fetched(40)));
        let read = rig.run(&mut sender, Request::read(rig.a.room(8), remote).to_queue(number));
        assert_eq!(*read.buffer.unwrap(), 42u64.to_ne_bytes());

        (0..64).for_each(|_| sender.post(Request::fetch_and_add(remote, 0).to_queue(number)).unwrap());
        (0..64).for_each(|_| assert_eq!(rig.next(&mut sender).outcome, Ok(Outcome::Fetched(42))));

        let elsewhere = rig.b.device.create_domain().on(&rig.b.card).unwrap();
        let far = rig.b.device.create_extended_receives(&xrcd, &elsewhere, SharedReceiveConfig::new(1));
        let far = far.on(&rig.b.card).unwrap();
        let refused = rig.run(&mut sender, Request::write(b"x", remote).to_queue(far.number()));
        assert_eq!(
            (cause(&refused), contents(&memory)),
            (CompletionSyndrome::REMOTE_ACCESS, 42u64.to_ne_bytes().into())
        );
    });
}

#[test]
fn no_queue_outside_the_domain_is_reached_not_even_the_drivers_own() {
    on_roce(|rig| {
        let (xrcd, other) = (domain(&mut rig.b), domain(&mut rig.b));
        let mut foreign = queue(&mut rig.b, &other);
        foreign.receive(0, rig.b.room(8)).unwrap();
        for number in foreign.number().saturating_sub(3)..=foreign.number() + 1 {
            let (mut sender, receiver) = connect(rig, &xrcd);
            let refused = rig.run(&mut sender, Request::send(b"x").to_queue(number));
            assert_eq!(cause(&refused), CompletionSyndrome::REMOTE_INVALID_REQUEST);
            let failed =
                Event::QueuePairFailed { number: receiver.number(), fault: QueuePairFault::InvalidRequest };
            assert!(rig.b.events().contains(&failed));
        }
        assert!(foreign.poll().unwrap().is_none());
    });
}

#[test]
fn a_receive_that_a_reset_or_a_drop_cuts_off_comes_back() {
    on_roce(|rig| {
        let xrcd = domain(&mut rig.b);
        let mut queue = queue(&mut rig.b, &xrcd);
        rig.b.card.impair(Impairment::seeded(1).loss(1.0));
        for resets in [true, false] {
            // Without acknowledgements, the sender stops in the middle of the message.
            let (mut sender, receiver) = connect(rig, &xrcd);
            queue.receive(9, rig.b.room(4 << 20)).unwrap();
            sender.post(Request::send(rig.a.room(4 << 20)).to_queue(queue.number())).unwrap();
            assert!(queue.poll().unwrap().is_none());
            if resets {
                rig.b.reset(receiver);
            } else {
                drop(receiver);
            }
            rig.b.device.settle().on(&rig.b.card).unwrap();
            let end = queue.poll().unwrap().unwrap();
            assert_eq!((end.id, cause(&end), end.buffer.is_some()), (9, CompletionSyndrome::FLUSHED, true));
            rig.a.reset(sender);
        }
    });
}

#[test]
fn a_queue_says_when_it_runs_low() {
    on_roce(|rig| {
        let xrcd = domain(&mut rig.b);
        let (mut queue, (mut sender, _receiver)) = (queue(&mut rig.b, &xrcd), connect(rig, &xrcd));
        (0..2).for_each(|id| queue.receive(id, rig.b.room(8)).unwrap());
        rig.b.device.set_receive_limit(&queue, 2).on(&rig.b.card).unwrap();
        rig.done(&mut sender, Request::send(b"x").to_queue(queue.number()));
        assert!(rig.b.events().contains(&Event::SharedReceivesLow { number: queue.number() }));
    });
}

#[test]
fn misuse_is_refused() {
    on_roce(|rig| {
        let xrcd = domain(&mut rig.b);
        let (mut sender, mut receiver) = connect(rig, &xrcd);
        assert_eq!(sender.receive(0, &[]).unwrap_err().error, RdmaError::ReceivesAreShared);
        assert_eq!(receiver.receive(0, &[]).unwrap_err().error, RdmaError::ReceivesAreShared);
        let too_large = |what, count, most| RdmaError::TooLarge { what, count, most };
        let refused = sender.post(Request::send(&[0; 973]).to_queue(1)).unwrap_err();
        assert_eq!(refused.error, too_large("inline bytes", 973, 972));
        let refused = sender.post(Request::send(b"").to_queue(1 << 24)).unwrap_err();
        assert_eq!(refused.error, RdmaError::BadAddress("an SRQ's number has 24 bits"));

        let Node { card, device, domain, address } = &mut rig.a;
        let config = QueuePairConfig::reliable().extended_receiver(&xrcd);
        assert_eq!(
            device.create_queue_pair(domain, address, config).on(card).map(drop),
            Err(Error::WrongDevice)
        );
        let stranger = device.create_extended_receives(&xrcd, domain, SharedReceiveConfig::new(1)).on(card);
        assert_eq!(stranger.map(drop), Err(Error::WrongDevice));
    });
}
