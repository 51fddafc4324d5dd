//! Bad keys, bad ranges, missing receives and dead peers; and what the driver refuses by itself.

use std::time::Duration;

use mlx_core::rdma::{
    Access, CompletionSyndrome, Outcome, QueuePairConfig, QueuePairFault, RdmaError, RemoteRegion, Request,
};
use mlx_core::{Error, Event, QueueError};

use crate::rig::{On, Pair, Rig, cause, contents, on_each_link, on_roce};

/// Posts `bad` before two sound requests and after a receive. It must fail for `expected`, the rest must be
/// flushed with their buffers, and after a reset the connection must work again.
#[track_caller]
fn fails_and_recovers(
    rig: &mut Rig,
    (mut a, b): (Pair, Pair),
    bad: Request<'_, mlx_core::rdma::Reliable>,
    expected: CompletionSyndrome,
) {
    a.receive(4, rig.a.room(44)).unwrap();
    let mut batch = a.batch().unwrap();
    batch.post(bad.id(1).signalled(false)).unwrap();
    batch.post(Request::send(rig.a.buffer(b"second")).id(2)).unwrap();
    batch.post(Request::send(b"third").id(3).signalled(false)).unwrap();
    drop(batch);
    let mut ends = [(); 4].map(|()| rig.next(&mut a));
    ends.sort_by_key(|end| end.id);
    let flushed = CompletionSyndrome::FLUSHED;
    assert_eq!(
        ends.each_ref().map(|end| (end.id, cause(end))),
        [(1, expected), (2, flushed), (3, flushed), (4, flushed)]
    );
    assert_eq!(ends[1].buffer.as_deref(), Some(&b"second"[..]));
    assert_eq!(ends[3].buffer.as_ref().map(|buffer| (buffer.len(), buffer.capacity())), Some((0, 44)));

    let refused = a.post(Request::send(rig.a.buffer(b"late"))).unwrap_err();
    assert!(
        matches!(refused.error, RdmaError::Queue(QueueError::Failed { syndrome, .. }) if syndrome == expected)
    );
    assert_eq!(refused.returned.as_deref(), Some(&b"late"[..]));

    rig.a.card.connect(&rig.b.card);
    rig.pass(Duration::from_secs(5));
    let ((a, left), (b, _)) = (rig.a.reset(a), rig.b.reset(b));
    assert!(left.is_empty(), "{left:?}");
    let (mut a, mut b) = rig.connect(a, b);
    rig.carries(&mut a, &mut b, 3000);
}

#[test]
fn a_wrong_key_range_or_right_is_named_and_writes_nothing() {
    on_each_link(|rig| {
        let mut memory = rig.b.device.create_memory(3 * 4096).unwrap();
        memory.write(0, &[0x55; 3 * 4096]).unwrap();
        let other_domain = rig.b.device.create_domain().on(&rig.b.card).unwrap();
        let node = &mut rig.b;
        let mut register = |domain, access| {
            node.device.register(domain, &[memory.part(100, 8000).unwrap()], access).on(&node.card).unwrap()
        };
        let (open, read_only) =
            (register(&node.domain, Access::ALL), register(&node.domain, Access::REMOTE_READ));
        let (elsewhere, revoked) =
            (register(&other_domain, Access::ALL), register(&node.domain, Access::ALL));
        let (remote, stale) = (open.remote(), revoked.remote());
        node.device.deregister(revoked).on(&node.card).unwrap();
        let _successor =
            node.device.register(&node.domain, &[memory.whole()], Access::ALL).on(&node.card).unwrap();

        let before = RemoteRegion { address: remote.address - 1, ..remote };
        let wrong = RemoteRegion { key: remote.key ^ 0x80, ..remote };
        let long = || rig.a.buffer(&[1; 8001]);
        let bad = [
            Request::write(b"x", wrong),
            Request::write(b"x", stale),
            Request::write(b"x", elsewhere.remote()),
            Request::write(b"x", read_only.remote()),
            Request::write(b"x", before),
            Request::write(b"xy", remote.at(7999)),
            Request::write(long(), remote),
            Request::read(long(), remote),
            Request::fetch_and_add(read_only.remote().at(4), 1),
        ];
        for request in bad {
            rig.b.events();
            let pairs = rig.reliable();
            let number = pairs.1.number();
            fails_and_recovers(rig, pairs, request, CompletionSyndrome::REMOTE_ACCESS);
            let event = Event::QueuePairFailed { number, fault: QueuePairFault::AccessViolation };
            assert!(rig.b.events().contains(&event));
            assert_eq!(contents(&memory), [0x55; 3 * 4096]);
        }
    });
}

#[test]
fn a_span_that_outlives_its_region_or_lacks_the_right_fails_locally() {
    on_roce(|rig| {
        let (_far, far) = rig.b.region(&[7; 64], Access::ALL);
        let ((kept, read_only), (freed, gone)) =
            (rig.a.region(&[0; 64], Access::LOCAL_READ), rig.a.region(&[0; 64], Access::ALL));
        let spans = [gone.span(0, 64).unwrap(), read_only.span(0, 64).unwrap()];
        drop((freed, gone));
        for span in spans {
            let pairs = rig.reliable();
            fails_and_recovers(
                rig,
                pairs,
                Request::read(span, far.remote()),
                CompletionSyndrome::LOCAL_PROTECTION,
            );
        }
        assert_eq!(contents(&kept), [0; 64]);
    });
}

#[test]
fn a_missing_receive_is_named() {
    on_each_link(|rig| {
        let pairs = rig.reliable();
        fails_and_recovers(rig, pairs, Request::send(b"unwanted"), CompletionSyndrome::RECEIVER_NOT_READY);
    });
}

#[test]
fn a_patient_sender_waits_for_a_late_receive() {
    on_roce(|rig| {
        let (mut a, mut b) = rig.connected(QueuePairConfig::reliable().receiver_retries(None));
        a.post(Request::send(b"early")).unwrap();
        (0..100).for_each(|_| rig.pass(Duration::from_millis(10)));
        assert!(a.poll().unwrap().is_none());
        b.receive(0, rig.b.room(8)).unwrap();
        assert_eq!(rig.next(&mut a).outcome, Ok(Outcome::Done));
        assert_eq!(*rig.next(&mut b).buffer.unwrap(), *b"early");
    });
}

#[test]
fn a_dead_peer_is_named() {
    on_each_link(|rig| {
        let pairs = rig.reliable();
        rig.a.card.unplug();
        fails_and_recovers(rig, pairs, Request::send(b"anyone?"), CompletionSyndrome::RETRIES_EXCEEDED);
    });
}

#[test]
fn a_message_too_long_for_its_receive_stays_inside_it() {
    on_each_link(|rig| {
        let (mut a, mut b) = rig.reliable();
        let [first, mut neighbour] =
            Vec::from_iter(rig.b.device.create_buffers(2, 64).unwrap()).try_into().unwrap();
        neighbour.fill(3);
        b.receive(0, first).unwrap();
        assert_eq!(
            cause(&rig.run(&mut a, Request::send(&[9; 65]))),
            CompletionSyndrome::REMOTE_INVALID_REQUEST
        );
        let failed = rig.next(&mut b);
        assert_eq!((cause(&failed), failed.buffer.unwrap().len()), (CompletionSyndrome::LOCAL_LENGTH, 0));
        assert_eq!(*neighbour, [3; 64]);
    });
}

#[test]
fn a_queue_pair_can_withhold_what_a_region_allows() {
    on_roce(|rig| {
        let (mut a, _b) = rig.connected(QueuePairConfig::reliable().remote_access(Access::REMOTE_READ));
        let (memory, region) = rig.b.region(&[1; 8], Access::ALL);
        rig.done(&mut a, Request::read(rig.a.room(8), region.remote()));
        assert!(rig.run(&mut a, Request::write(b"x", region.remote())).outcome.is_err());
        assert_eq!(contents(&memory), [1; 8]);
    });
}

#[test]
fn a_reset_returns_all_that_is_outstanding() {
    on_each_link(|rig| {
        let (mut a, mut b) = rig.reliable();
        b.receive(0, rig.b.room(8)).unwrap();
        a.post(Request::send(rig.a.buffer(b"one")).id(1)).unwrap();
        rig.quiesce();
        a.post(Request::send(rig.a.buffer(b"two")).id(2)).unwrap();
        a.receive(3, rig.a.room(8)).unwrap();
        let before = a.endpoint();
        let (a, left) = rig.a.reset(a);
        let ends: Vec<_> =
            left.iter().map(|end| (end.id, end.outcome.is_ok(), end.buffer.is_some())).collect();
        assert_eq!(ends, [(1, true, true), (2, false, true), (3, false, true)]);
        assert_eq!(a.endpoint().queue_pair, before.queue_pair);
        assert_ne!(a.endpoint().first_packet, before.first_packet);
    });
}

#[test]
fn what_cannot_be_posted_is_refused_with_its_buffer() {
    on_roce(|rig| {
        let (mut a, _b) = rig.connected(QueuePairConfig::reliable().receive_depth(1));
        let (_memory, region) = rig.a.region(&[0; 64], Access::ALL);
        let span = region.span(0, 1).unwrap();
        let too_large = |what, count, most| RdmaError::TooLarge { what, count, most };
        let mut refusal = |request| a.post(request).unwrap_err().error;
        assert_eq!(refusal(Request::send(&[0; 989])), too_large("inline bytes", 989, 988));
        let spans = [span; 63];
        assert_eq!(refusal(Request::send(&spans)), too_large("spans", 63, 62));
        assert_eq!(refusal(Request::read(&spans[..31], region.remote())), too_large("spans", 31, 30));
        assert_eq!(a.receive(0, &[span; 2]).unwrap_err().error, too_large("spans", 2, 1));

        let foreign = a.post(Request::send(rig.b.buffer(b"other card"))).unwrap_err();
        assert_eq!(foreign.error, RdmaError::WrongDomain);
        assert_eq!(a.receive(0, foreign.returned.unwrap()).unwrap_err().error, RdmaError::WrongDomain);
        a.receive(0, span).unwrap();
        let full = a.receive(0, rig.a.buffer(b"mine")).unwrap_err();
        assert_eq!((full.error, full.returned.as_deref()), (RdmaError::Full, Some(&b"mine"[..])));

        for (offset, length) in [(64, 1), (0, 65), (u64::MAX, 2)] {
            assert_eq!(
                region.span(offset, length),
                Err(RdmaError::OutOfBounds { offset, length: length as u64, available: 64 })
            );
        }
    });
}

#[test]
fn bad_settings_and_strangers_are_refused_before_any_command() {
    on_roce(|rig| {
        let Rig { a, b } = rig;
        let reliable = QueuePairConfig::reliable();
        let (theirs, memory) = (b.idle(reliable), b.device.create_memory(1).unwrap());
        let commands = a.card.commands().len();
        for config in [
            reliable.send_depth(0),
            reliable.send_depth(usize::MAX),
            reliable.receive_depth(0),
            reliable.receive_depth(usize::MAX),
            reliable.receive_spans(0),
            reliable.receive_spans(usize::MAX),
            reliable.mtu(128),
            reliable.mtu(8192),
            reliable.retry(Duration::ZERO, 8),
            reliable.receiver_retries(Some(7)),
        ] {
            let _ = config.memory();
            let outcome = a.device.create_queue_pair(&a.domain, &a.address, config).on(&a.card);
            assert!(matches!(outcome, Err(Error::OutOfRange { .. })), "{config:?}");
        }
        let peer = theirs.endpoint();
        let strangers = [
            a.device.create_queue_pair(&b.domain, &a.address, reliable).on(&a.card).map(drop),
            a.device.create_queue_pair(&a.domain, &b.address, reliable).on(&a.card).map(drop),
            a.device.register(&a.domain, &[memory.whole()], Access::ALL).on(&a.card).map(drop),
            a.device.connect(theirs, peer).on(&a.card).map(drop).map_err(Error::from),
        ];
        assert_eq!(strangers, [Err(Error::WrongDevice); 4]);
        assert!(a.device.create_memory(0).is_err() && a.device.create_buffers(usize::MAX, 64).is_err());
        assert_eq!(a.card.commands().len(), commands);
    });
}

#[test]
fn a_refusal_converts_to_a_boxed_error() {
    type Boxed = Box<dyn std::error::Error + Send + Sync>;
    on_roce(|rig| {
        let idle = rig.a.idle(QueuePairConfig::reliable());
        let nobody = mlx_core::rdma::Endpoint::new(crate::rig::ip(9).into(), 1);
        let refused: Boxed = rig.a.device.connect(idle, nobody).on(&rig.a.card).unwrap_err().into();
        assert!(refused.to_string().contains("no ARP or neighbour solicitation"), "{refused}");
        let (mut pair, _peer) = rig.reliable();
        let refused: Boxed = pair.post(Request::send(&[0; 2000])).unwrap_err().into();
        assert!(refused.to_string().contains("2000"), "{refused}");
    });
}
