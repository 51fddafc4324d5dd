//! Buffers that are lent to a peer, and registrations that are silent, fenced or batched.

use mlx_core::Config;
use mlx_core::rdma::{
    Access, CompletionSyndrome, LoanKey, Outcome, QueuePairConfig, RdmaError, RemoteRegion, Request,
    SharedCompletionConfig,
};
use mlx_sim::{ObjectKind, Profile};

use crate::rig::{
    Node, On, cause, contents, message, on_each_link, on_roce, pattern, small, with_configured_rig,
};

impl Node {
    fn loan_key(&mut self) -> LoanKey {
        self.device.create_loan_key(&self.domain).on(&self.card).unwrap()
    }
}

#[test]
fn a_peer_reads_and_writes_a_lent_buffer_in_place_and_only_while_it_is_lent() {
    on_each_link(|rig| {
        let ((mut a, mut b), mut key) = (rig.reliable(), rig.a.loan_key());
        let mut buffer = rig.a.room(10_000);
        let place = buffer.as_ptr();
        // The send ring and the keys both go round.
        for round in 0..260 {
            let length = if round % 50 == 0 { 10_000 } else { 1 + round };
            let (there, back) = (pattern(length, 1), pattern(length, 2));
            buffer.set(&there).unwrap();
            b.receive(0, rig.b.room(RemoteRegion::BYTES)).unwrap();
            let mut batch = a.batch().unwrap();
            batch
                .change_key(key.lend(buffer, Access::REMOTE_READ | Access::REMOTE_WRITE).signalled(false))
                .unwrap();
            batch.post(Request::send(&key.remote().to_bytes()).id(1)).unwrap();
            drop(batch);
            assert_eq!(rig.next(&mut a).id, 1);
            assert!(key.take().is_none());

            let told = RemoteRegion::from_bytes(rig.next(&mut b).buffer.unwrap()[..].try_into().unwrap());
            assert_eq!(*rig.run(&mut b, Request::read(rig.b.room(length), told)).buffer.unwrap(), there);
            rig.done(&mut b, Request::write(rig.b.buffer(&back), told));
            if round % 3 == 0 {
                a.receive(0, rig.a.room(1)).unwrap();
                rig.done(&mut b, Request::send_and_invalidate(b"", told));
                assert_eq!(message(&rig.next(&mut a)).invalidated, Some(told.key));
            }
            a.change_key(key.recall().id(2).signalled(round % 2 == 0)).unwrap();
            if round % 2 != 0 {
                b.receive(0, rig.b.room(1)).unwrap();
                a.post(Request::send(b"").id(2)).unwrap();
                rig.next(&mut b);
            }
            assert!(key.take().is_none());
            assert_eq!(rig.next(&mut a).id, 2);
            buffer = key.take().unwrap();
            assert_eq!((buffer.as_ptr(), &*buffer), (place, &back[..]));
        }
        assert_eq!(
            cause(&rig.run(&mut b, Request::write(b"late", key.remote()))),
            CompletionSyndrome::REMOTE_ACCESS
        );
    });
}

#[test]
fn a_loan_opens_no_byte_beyond_its_length_and_serves_gather_lists() {
    on_roce(|rig| {
        let ((mut a, mut b), mut key) = (rig.reliable(), rig.a.loan_key());
        let mut buffer = rig.a.room(64);
        buffer.set(b"head..tail").unwrap();
        a.change_key(key.lend(buffer, Access::REMOTE_READ).signalled(false)).unwrap();
        b.receive(0, rig.b.room(8)).unwrap();
        rig.done(&mut a, Request::send(&[key.span(6, 4).unwrap(), key.span(0, 4).unwrap()]));
        assert_eq!(*rig.next(&mut b).buffer.unwrap(), *b"tailhead");
        let beyond = rig.run(&mut b, Request::read(rig.b.room(11), key.remote()));
        assert_eq!(cause(&beyond), CompletionSyndrome::REMOTE_ACCESS);
    });
}

#[test]
fn a_buffer_stays_with_its_key_until_the_card_has_closed_that() {
    on_roce(|rig| {
        let ([(mut a, _b), (mut other, mut peer)], mut key) =
            ([(); 2].map(|()| rig.reliable()), rig.a.loan_key());
        assert_eq!(a.change_key(key.recall()).unwrap_err().error, RdmaError::NotLent);
        let foreign = a.change_key(key.lend(rig.b.room(8), Access::ALL)).unwrap_err();
        assert_eq!((foreign.error, foreign.returned.is_some()), (RdmaError::WrongDomain, true));
        a.change_key(key.lend(rig.a.room(4), Access::ALL)).unwrap();
        let second = a.change_key(key.lend(rig.a.room(8), Access::ALL)).unwrap_err();
        assert_eq!((second.error, second.returned.unwrap().len()), (RdmaError::StillLent, 8));
        assert_eq!(other.change_key(key.recall()).unwrap_err().error, RdmaError::KeyInUse);
        let refused = rig.a.device.revoke(key).on(&rig.a.card).unwrap_err();
        assert_eq!(refused.error, RdmaError::KeyInUse.into());
        let mut key = refused.returned;
        rig.next(&mut a);

        // A recall that the card never saw counts for nothing, and nor does one that it flushed.
        let mut batch = a.batch().unwrap();
        batch.change_key(key.recall()).unwrap();
        std::mem::forget(batch);
        let (_memory, region) = rig.b.region(&[0], Access::ALL);
        rig.done(&mut a, Request::write(b"x", region.remote()));
        assert!(key.take().is_none());
        let mut batch = a.batch().unwrap();
        batch.post(Request::read(rig.a.room(2), region.remote())).unwrap();
        batch.change_key(key.recall().fenced()).unwrap();
        drop(batch);
        let causes = [(); 2].map(|()| cause(&rig.next(&mut a)));
        assert_eq!(causes, [CompletionSyndrome::REMOTE_ACCESS, CompletionSyndrome::FLUSHED]);
        rig.a.reset(a);
        assert!(key.take().is_none());
        rig.done(&mut peer, Request::write(b"open", key.remote()));

        other.change_key(key.recall()).unwrap();
        assert_eq!(rig.next(&mut other).outcome, Ok(Outcome::Done));
        let buffer = key.take().unwrap();
        assert_eq!(*buffer, *b"open");
        other.change_key(key.lend(buffer, Access::ALL)).unwrap();
        rig.next(&mut other);
        let stale = key.remote();
        assert_eq!(*rig.a.device.revoke(key).on(&rig.a.card).unwrap().unwrap(), *b"open");
        assert_eq!(
            cause(&rig.run(&mut peer, Request::write(b"shut", stale))),
            CompletionSyndrome::REMOTE_ACCESS
        );
    });
}

#[test]
fn a_dropped_key_keeps_its_buffer_until_it_is_destroyed_and_a_recovery_returns_it() {
    with_configured_rig(Profile::Cx4Lx, small(), Config::new().recoverable(), |rig| {
        let ((mut a, mut b), [mut dropped, mut kept]) = (rig.reliable(), [(); 2].map(|()| rig.a.loan_key()));
        a.change_key(dropped.lend(rig.a.room(8), Access::ALL).signalled(false)).unwrap();
        a.change_key(kept.lend(rig.a.buffer(b"kept"), Access::ALL)).unwrap();
        let keys = |node: &mut Node| {
            node.device.settle().on(&node.card).unwrap();
            node.card.live_objects().iter().filter(|it| it.kind == ObjectKind::MemoryKey).count()
        };
        let (remote, before) = (dropped.remote(), keys(&mut rig.a));
        drop(dropped);
        assert_eq!(keys(&mut rig.a), before);
        rig.done(&mut b, Request::write(b"harmless", remote));
        rig.next(&mut a);
        assert_eq!(keys(&mut rig.a), before - 1);
        rig.a.device.recover().on(&rig.a.card).unwrap();
        assert_eq!(*kept.take().unwrap(), *b"kept");
    });
}

#[test]
fn dropping_the_lender_frees_its_key_though_nobody_polls_its_queue() {
    on_roce(|rig| {
        let (queue, mut key) = (rig.b.completions(SharedCompletionConfig::new(1, 64)), rig.b.loan_key());
        let (_a, mut b) = rig.served(QueuePairConfig::reliable().complete_on(&queue));
        b.change_key(key.lend(rig.b.buffer(b"mine"), Access::ALL)).unwrap();
        rig.quiesce();
        drop(b);
        assert_eq!(*rig.b.device.revoke(key).on(&rig.b.card).unwrap().unwrap(), *b"mine");
        assert!(queue.poll().unwrap().is_none());
    });
}

#[test]
fn a_fast_region_opens_is_read_into_and_closes_in_one_batch_with_one_completion() {
    on_each_link(|rig| {
        let ((mut a, _b), memory) = (rig.reliable(), rig.a.device.create_memory(9000).unwrap());
        let mut fast =
            rig.a.device.create_fast_region(&rig.a.domain, &[memory.whole()]).on(&rig.a.card).unwrap();
        for round in 0..20 {
            let bytes = pattern(9000, round);
            let (_far, region) = rig.b.region(&bytes, Access::REMOTE_READ);
            let mut batch = a.batch().unwrap();
            batch.change_key(fast.open(&[memory.whole()], Access::LOCAL_WRITE).signalled(false)).unwrap();
            batch.post(Request::read(fast.span(0, 9000).unwrap(), region.remote()).signalled(false)).unwrap();
            batch.change_key(fast.close().fenced().id(round)).unwrap();
            drop(batch);
            let end = rig.next(&mut a);
            assert_eq!((end.id, end.outcome), (round, Ok(Outcome::Done)));
            assert!(contents(&memory) == bytes && a.poll().unwrap().is_none());
        }
    });
}

#[test]
fn a_forgotten_registration_leaves_no_fence_within_a_later_request() {
    on_roce(|rig| {
        let ((mut a, mut b), memory) = (rig.reliable(), rig.a.device.create_memory(8).unwrap());
        let mut fast =
            rig.a.device.create_fast_region(&rig.a.domain, &[memory.whole()]).on(&rig.a.card).unwrap();
        let mut batch = a.batch().unwrap();
        batch.change_key(fast.open(&[memory.whole()], Access::LOCAL_WRITE)).unwrap();
        batch.change_key(fast.close()).unwrap();
        std::mem::forget(batch);

        b.receive(0, rig.b.room(900)).unwrap();
        rig.done(&mut a, Request::send(&[0; 900]));
        assert_eq!(*rig.next(&mut b).buffer.unwrap(), [0; 900]);
    });
}

#[test]
fn lending_with_a_send_opens_buffers_that_straddle_their_pages() {
    on_each_link(|rig| {
        let ((mut a, mut b), mut key) = (rig.reliable(), rig.a.loan_key());
        let buffers: Vec<_> = rig.a.device.create_buffers(40, 3000).unwrap().collect();
        for (round, buffer) in (0..).zip(buffers) {
            b.receive(0, rig.b.room(RemoteRegion::BYTES)).unwrap();
            let name = &mut [0; RemoteRegion::BYTES];
            let tell = move |remote: RemoteRegion| {
                let name = name;
                *name = remote.to_bytes();
                &name[..]
            };
            a.lend_and_send(1, &mut key, (buffer, Access::REMOTE_WRITE), tell).unwrap();
            let refused =
                a.lend_and_send(1, &mut key, (rig.a.room(1), Access::REMOTE_WRITE), |_| b"").unwrap_err();
            assert!(refused.error == RdmaError::StillLent && refused.returned.is_some());

            let told = RemoteRegion::from_bytes(rig.next(&mut b).buffer.unwrap()[..].try_into().unwrap());
            rig.done(&mut b, Request::write(rig.b.buffer(&pattern(3000, round)), told));
            a.recall(2, &mut key).unwrap();
            assert!(key.take().is_none());
            assert_eq!(rig.next(&mut a).id, 2);
            assert_eq!(*key.take().unwrap(), pattern(3000, round));
        }
    });
}
