//! One CQ for many queue pairs and SRQs.

use std::collections::VecDeque;

use mlx_core::rdma::{
    Access, Completion, CompletionSyndrome, Outcome, QueuePairConfig, RdmaError, Reliable, Request,
    SharedCompletionConfig, SharedCompletionQueue, SharedReceiveConfig, SharedReceiveQueue,
};
use mlx_core::{Config, Error, Event, QueueError};
use mlx_sim::{ObjectKind, Profile, SimHal};

use crate::rig::{Node, On, Pair, Rig, cause, on_each_link, on_roce, small, with_configured_rig};

pub(crate) type Queue = SharedCompletionQueue<SimHal>;
const SMALL: QueuePairConfig<'static, Reliable> = QueuePairConfig::reliable().send_depth(32).receive_depth(4);

impl Node {
    pub(crate) fn completions(&mut self, config: SharedCompletionConfig<'_>) -> Queue {
        self.device.create_shared_completions(config).on(&self.card).unwrap()
    }

    fn receives_on(&mut self, queue: &Queue, buffers: usize) -> SharedReceiveQueue<SimHal, Reliable> {
        let config = SharedReceiveConfig::new(buffers).complete_on(queue);
        let mut shared = self.device.create_shared_receives(&self.domain, config).on(&self.card).unwrap();
        for (id, buffer) in (0..).zip(self.device.create_buffers(buffers, 64).unwrap()) {
            shared.receive(id, buffer).unwrap();
        }
        shared
    }

    fn count(&mut self, kind: ObjectKind) -> usize {
        self.device.settle().on(&self.card).unwrap();
        self.card.live_objects().iter().filter(|object| object.kind == kind).count()
    }
}

impl Rig {
    /// A plain client on the first card, and its peer on the second.
    pub(crate) fn served(&mut self, config: QueuePairConfig<'_, Reliable>) -> (Pair, Pair) {
        let (a, b) = (self.a.idle(SMALL), self.b.idle(config));
        self.connect(a, b)
    }

    fn all(&self, queue: &Queue) -> Vec<Completion> {
        self.quiesce();
        std::iter::from_fn(|| queue.poll().unwrap()).collect()
    }
}

fn names(completions: &[Completion]) -> Vec<(Option<u64>, u64)> {
    completions.iter().map(|it| (it.cookie, it.id)).collect()
}

#[test]
fn three_hundred_connections_echo_through_one_small_queue_and_leave_one_by_one() {
    on_each_link(|rig| {
        // On RoCE, the address has queues of its own for ARP.
        let others = rig.b.count(ObjectKind::CompletionQueue);
        let queue = rig.b.completions(SharedCompletionConfig::new(32, 8));
        let mut shared = rig.b.receives_on(&queue, 8);
        let config = SMALL.shared_receives(&shared).complete_on(&queue);
        let mut connections: Vec<_> = (0..300).map(|slot| rig.served(config.cookie(slot))).collect();
        assert_eq!(rig.b.count(ObjectKind::CompletionQueue), others + 1);
        assert_eq!(connections[0].1.poll().unwrap_err(), QueueError::CompletesElsewhere);
        assert_eq!(shared.poll().unwrap_err(), QueueError::CompletesElsewhere);

        let mut random = fastrand::Rng::with_seed(3);
        while !connections.is_empty() {
            let slot = random.usize(..connections.len());
            let (a, b) = &mut connections[slot];
            a.receive(0, rig.a.room(8)).unwrap();
            a.post(Request::send(&slot.to_le_bytes()).signalled(false)).unwrap();
            let asked = rig.until(|| queue.poll());
            assert_eq!((asked.cookie, asked.queue_pair), (Some(slot as u64), b.number()));
            b.post(Request::send(asked.buffer.unwrap()).id(9)).unwrap();
            let sent = rig.until(|| queue.poll());
            assert_eq!((sent.cookie, sent.id, sent.outcome), (Some(slot as u64), 9, Ok(Outcome::Done)));
            shared.receive(0, sent.buffer.unwrap()).unwrap();
            assert_eq!(*rig.next(a).buffer.unwrap(), slot.to_le_bytes());
            connections.pop();
            assert_eq!(rig.b.count(ObjectKind::QueuePair), connections.len());
            assert_eq!(rig.a.count(ObjectKind::QueuePair), connections.len());
        }
    });
}

#[test]
fn the_queue_refuses_what_could_overflow_it_and_idle_connections_leave_it_room() {
    on_roce(|rig| {
        let queue = rig.b.completions(SharedCompletionConfig::new(32, 95));
        let (_memory, region) = rig.a.region(&[0; 8], Access::REMOTE_WRITE);
        let mut connections: Vec<_> = (0..23).map(|_| rig.served(SMALL.complete_on(&queue))).collect();
        let node = &mut rig.b;
        let refused = node.device.create_queue_pair(&node.domain, &node.address, SMALL.complete_on(&queue));
        assert!(matches!(refused.on(&node.card), Err(Error::OutOfRange { requested: 96, maximum: 95, .. })));

        // Each leaves silent requests behind, and falls idle.
        let write = || Request::write(b"x", region.remote());
        for (_, b) in &mut connections {
            (0..10).for_each(|_| b.post(write().signalled(false)).unwrap());
            assert!(rig.all(&queue).is_empty());
        }
        let mut posted = 0;
        for (_, b) in &mut connections {
            (0..4).for_each(|id| b.receive(id, rig.b.room(1)).unwrap());
            posted += (0..3).filter_map(|_| b.post(write()).ok()).count();
        }
        assert!((16..=32).contains(&posted), "{posted}");
        assert_eq!(connections[0].1.post(write()).unwrap_err().error, RdmaError::Full);
        for (a, _) in &mut connections {
            (0..4).for_each(|_| a.post(Request::send(b"m")).unwrap());
        }
        assert_eq!(rig.all(&queue).len(), 92 + posted);

        // All the room comes back with those that had it.
        connections.clear();
        let (_a, mut b) = rig.served(SMALL.receive_depth(95).send_depth(64).complete_on(&queue));
        assert_eq!((0..64).filter_map(|_| b.post(write()).ok()).count(), 32);
    });
}

#[test]
fn a_reset_takes_its_own_completions_out_and_leaves_the_others_in_order() {
    on_each_link(|rig| {
        let queue = rig.b.completions(SharedCompletionConfig::new(32, 8));
        let [mut one, mut two] = [1, 2].map(|cookie| rig.served(SMALL.complete_on(&queue).cookie(cookie)));
        // The ring goes round.
        for _ in 0..12 {
            for id in 0..3 {
                for (a, b) in [&mut one, &mut two] {
                    b.receive(id, rig.b.room(8)).unwrap();
                    rig.done(a, Request::send(&[id as u8]));
                }
            }
            one.1.receive(3, rig.b.room(8)).unwrap();
            let ((a, _), (b, left)) = (rig.a.reset(one.0), rig.b.reset(one.1));
            assert_eq!(names(&left), [0, 1, 2, 3].map(|id| (Some(1), id)));
            assert_eq!(
                (left[2].buffer.as_deref(), cause(&left[3])),
                (Some(&[2][..]), CompletionSyndrome::FLUSHED)
            );
            one = rig.connect(a, b);
            assert_eq!(names(&rig.all(&queue)), [0, 1, 2].map(|id| (Some(2), id)));
        }
    });
}

#[test]
fn what_a_dropped_connection_leaves_never_passes_for_the_next_one_with_its_cookie_or_number() {
    on_roce(|rig| {
        let queue = rig.b.completions(SharedCompletionConfig::new(32, 8));
        let mut shared = rig.b.receives_on(&queue, 4);
        let config = SMALL.complete_on(&queue).cookie(7);
        for _ in 0..40 {
            let (mut a, mut b) = rig.served(config);
            b.receive(1, rig.b.room(8)).unwrap();
            rig.done(&mut a, Request::send(b"old"));
            let old = b.number();
            drop(b);
            let (mut a, mut b) = rig.served(config);
            assert_eq!(b.number(), old, "the card did not reuse the number");
            b.receive(2, rig.b.room(8)).unwrap();
            rig.done(&mut a, Request::send(b"new"));
            assert_eq!(names(&rig.all(&queue)), [(Some(7), 2)]);
        }

        let (mut a, b) = rig.served(config.shared_receives(&shared));
        rig.done(&mut a, Request::send(b"last"));
        let old = b.number();
        drop(b);
        assert_eq!(rig.b.count(ObjectKind::QueuePair), 1);
        let orphan = queue.poll().unwrap().unwrap();
        assert_eq!(
            (orphan.cookie, orphan.queue_pair, orphan.buffer.as_deref()),
            (None, old, Some(&b"last"[..]))
        );
        shared.receive(0, orphan.buffer.unwrap()).unwrap();
        assert_eq!(rig.b.count(ObjectKind::QueuePair), 0);
    });
}

#[test]
fn a_shared_receive_that_fails_names_its_queue_pair() {
    on_roce(|rig| {
        let mut shared = rig.b.shared_receives(2);
        let [_, (mut a, b)] = [1, 2].map(|cookie| rig.served(SMALL.shared_receives(&shared).cookie(cookie)));
        a.post(Request::send(rig.a.room((1 << 17) + 1))).unwrap();
        let failed = rig.until(|| shared.poll());
        assert_eq!(cause(&failed), CompletionSyndrome::LOCAL_LENGTH);
        assert_eq!((failed.cookie, failed.queue_pair), (Some(2), b.number()));
    });
}

#[test]
fn a_shared_receive_queue_tells_once_when_it_falls_below_its_limit() {
    on_each_link(|rig| {
        let shared = rig.b.shared_receives(6);
        let (mut a, _b) = rig.served(SMALL.shared_receives(&shared));
        let too_high = rig.b.device.set_receive_limit(&shared, 7).on(&rig.b.card);
        assert!(matches!(too_high, Err(Error::OutOfRange { maximum: 6, .. })));
        rig.b.device.set_receive_limit(&shared, 4).on(&rig.b.card).unwrap();
        rig.b.events();
        for left in (0..6).rev() {
            rig.done(&mut a, Request::send(b""));
            let low = Event::SharedReceivesLow { number: shared.number() };
            assert_eq!(rig.b.events(), Vec::from_iter((left == 3).then_some(low)));
        }
    });
}

#[test]
fn sends_and_receives_can_complete_apart_also_those_of_one_shared_receive_queue() {
    on_roce(|rig| {
        let [sends, first, second] =
            [(); 3].map(|()| rig.b.completions(SharedCompletionConfig::unguarded(64)));
        let shared = rig.b.receives_on(&first, 4);
        let config = SMALL.complete_on(&sends);
        let mut connections = [
            rig.served(config.shared_receives(&shared).cookie(0)),
            rig.served(config.shared_receives(&shared).receives_complete_on(&second).cookie(1)),
            rig.served(SMALL.receives_complete_on(&second).cookie(2)),
        ];
        connections[2].1.receive(2, rig.b.room(8)).unwrap();
        for (a, b) in &mut connections {
            a.receive(0, rig.a.room(8)).unwrap();
            rig.done(a, Request::send(b"there"));
            b.post(Request::send(b"back").id(5)).unwrap();
        }
        assert_eq!(names(&rig.all(&second)), [(Some(1), 1), (Some(2), 2)]);
        assert_eq!(names(&rig.all(&first)), [(Some(0), 0)]);
        assert_eq!(names(&rig.all(&sends)), [(Some(0), 5), (Some(1), 5)]);
        assert_eq!(names(&[rig.next(&mut connections[2].1)]), [(Some(2), 5)]);
    });
}

#[test]
fn members_give_everything_back_after_a_recovery() {
    with_configured_rig(Profile::Cx4Lx, small(), Config::new().recoverable(), |rig| {
        let queue = rig.b.completions(SharedCompletionConfig::new(32, 4));
        let mut shared = rig.b.receives_on(&queue, 3);
        let (mut a, mut b) = rig.served(SMALL.shared_receives(&shared).complete_on(&queue));
        rig.done(&mut a, Request::send(b"kept"));
        b.post(Request::send(rig.b.room(8)).id(8)).unwrap();
        assert!(!b.salvage(drop) && !shared.salvage(drop));
        rig.b.device.recover().on(&rig.b.card).unwrap();

        let mut left = Vec::new();
        assert!(b.salvage(|end| left.push(end)) && shared.salvage(|end| left.push(end)));
        assert_eq!(names(&left), [(Some(0), 8), (Some(0), 0), (None, 1), (None, 2)]);
        assert!(left.iter().all(|end| end.buffer.is_some()) && left[1].buffer.as_deref() == Some(b"kept"));
        assert_eq!(queue.poll().unwrap_err(), QueueError::NeedsRecovery);
        let node = &mut rig.b;
        let domain = node.device.create_domain().on(&node.card).unwrap();
        let late = node
            .device
            .create_shared_receives::<Reliable>(&domain, SharedReceiveConfig::new(1).complete_on(&queue));
        assert_eq!(late.on(&node.card).unwrap_err(), RdmaError::Forgotten.into());
    });
}

#[test]
fn one_thread_polls_while_others_post_and_connections_come_and_go() {
    const EACH: u64 = 300;
    on_roce(|rig| {
        let queue = rig.b.completions(SharedCompletionConfig::new(32, 64));
        let (_memory, region) = rig.a.region(&[0; 8], Access::REMOTE_WRITE);
        let mut connections = [0, 1].map(|cookie| rig.served(SMALL.complete_on(&queue).cookie(cookie)));
        let deadline = std::time::Instant::now() + std::time::Duration::from_secs(120);
        let pause = || {
            assert!(std::time::Instant::now() < deadline);
            std::thread::yield_now();
        };
        std::thread::scope(|scope| {
            for (_, b) in &mut connections {
                let (mut buffers, to) =
                    (VecDeque::from_iter((0..EACH).map(|_| rig.b.room(8))), region.remote());
                scope.spawn(move || {
                    while let Some(buffer) = buffers.pop_front() {
                        let id = EACH - 1 - buffers.len() as u64;
                        if let Err(refused) = b.post(Request::write(buffer, to).id(id)) {
                            assert_eq!(refused.error, RdmaError::Full);
                            buffers.push_front(refused.returned.unwrap());
                            pause();
                        }
                    }
                });
            }
            let poller = scope.spawn(|| {
                let mut next = [0; 2];
                while next != [EACH; 2] {
                    let Some(end) = queue.poll().unwrap() else {
                        pause();
                        continue;
                    };
                    let next = &mut next[end.cookie.unwrap() as usize];
                    assert_eq!((end.id, end.outcome, end.buffer.is_some()), (*next, Ok(Outcome::Done), true));
                    *next += 1;
                }
            });
            while !poller.is_finished() {
                let (_, b) = rig.served(SMALL.complete_on(&queue).cookie(9));
                rig.b.reset(b);
                pause();
            }
        });
    });
}

#[test]
fn an_idle_connection_takes_one_page_and_no_more_than_its_options_say() {
    on_roce(|rig| {
        let (needs, before) = (SharedCompletionConfig::new(1000, 8), rig.b.card.allocations());
        let queue = rig.b.completions(needs);
        let after = rig.b.card.allocations();
        assert!(after.dma_bytes - before.dma_bytes <= needs.memory().coherent);
        let shared = rig.b.receives_on(&queue, 8);
        let (config, before) = (SMALL.shared_receives(&shared).complete_on(&queue), rig.b.card.allocations());
        let _connections = [(); 200].map(|()| rig.b.idle(config));
        let after = rig.b.card.allocations();
        assert_eq!(after.dma_bytes - before.dma_bytes, 200 * 4096);
        assert!(after.private_bytes - before.private_bytes <= 200 * config.memory().private);
    });
}
