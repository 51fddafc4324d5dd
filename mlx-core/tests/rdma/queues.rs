//! Signalling, batches, shared queues and interrupts.

use mlx_core::rdma::{
    Access, AddressConfig, Datagram, Domain, FastRegion, LocalAddress, MemoryRegion, Outcome,
    QueuePairConfig, RdmaError, Reliable, Request, SharedCompletionConfig, SharedReceiveConfig,
    SharedReceiveQueue,
};
use mlx_core::{CompletionConfig, Error, EventQueueConfig, MemoryNeeds};
use mlx_sim::SimHal;

use crate::rig::{Node, On, Pair, QUEUE_KEY, contents, ip, message, on_each_link, on_roce, pattern};

#[test]
fn silent_requests_alone_never_fill_the_queue_for_good() {
    on_roce(|rig| {
        let (mut a, _b) = rig.reliable();
        let (memory, region) = rig.b.region(&[0; 900], Access::REMOTE_WRITE);
        let mut random = fastrand::Rng::with_seed(8);
        // More than the card's 16-bit counter holds.
        let mut blocks = 0;
        while blocks < 70_000 {
            let bytes = pattern(if random.bool() { 8 } else { random.usize(..900) }, 0);
            blocks += (bytes.len() + 36).div_ceil(64);
            rig.until(|| match a.post(Request::write(&bytes[..], region.remote()).signalled(false)) {
                Ok(()) => Ok(Some(())),
                Err(refused) => {
                    assert_eq!(refused.error, RdmaError::Full);
                    assert!(a.poll()?.is_none());
                    Ok(None)
                }
            });
        }
        rig.quiesce();
        assert!(a.poll().unwrap().is_none());
        assert_eq!(rig.run(&mut a, Request::write(b"last", region.remote()).id(5)).id, 5);
        assert_eq!(contents(&memory)[..4], *b"last");
    });
}

#[test]
fn a_batch_is_unseen_until_it_ends_and_keeps_what_fitted() {
    on_each_link(|rig| {
        let (mut a, _b) = rig.reliable();
        let (memory, region) = rig.b.region(&[0xff; 65], Access::REMOTE_WRITE);
        let write =
            |index: u8, bytes| Request::write(bytes, region.remote().at(index.into())).id(index.into());
        let bytes: Vec<u8> = (0..=64).collect();
        drop(a.batch().unwrap());
        let mut batch = a.batch().unwrap();
        for index in 0..64 {
            batch.post(write(index, &bytes[index.into()..][..1]).signalled(index % 20 == 3)).unwrap();
        }
        assert_eq!(batch.post(write(64, &bytes[64..])).unwrap_err().error, RdmaError::Full);
        rig.quiesce();
        assert_eq!(contents(&memory), [0xff; 65]);
        drop(batch);
        assert_eq!([(); 4].map(|()| rig.next(&mut a).id), [3, 23, 43, 63]);
        assert_eq!(contents(&memory), [&bytes[..64], &[0xff]].concat());
    });
}

#[test]
fn connections_share_one_queue_of_receives() {
    on_each_link(|rig| {
        let node = &mut rig.b;
        let mut shared: SharedReceiveQueue<SimHal, Reliable> = node
            .device
            .create_shared_receives(&node.domain, SharedReceiveConfig::new(3))
            .on(&node.card)
            .unwrap();
        let mut connections: Vec<(Pair, Pair)> = (0..3)
            .map(|_| {
                let config = QueuePairConfig::reliable().mtu(256);
                let (a, b) = (rig.a.idle(config), rig.b.idle(config.shared_receives(&shared)));
                rig.connect(a, b)
            })
            .collect();
        for (id, buffer) in (0..).zip(rig.b.device.create_buffers(3, 3000).unwrap()) {
            shared.receive(id, buffer).unwrap();
        }
        assert_eq!(shared.receive(9, rig.b.room(1)).unwrap_err().error, RdmaError::Full);
        assert_eq!(
            connections[0].1.receive(9, rig.b.room(1)).unwrap_err().error,
            RdmaError::ReceivesAreShared
        );

        for round in 0..10 {
            let sent = |number: u32| pattern(3000 >> ((number + round) % 3 * 4), (number + round).into());
            for (a, b) in &mut connections {
                a.post(Request::send(rig.a.buffer(&sent(b.number())))).unwrap();
            }
            let mut arrived = [(); 3].map(|()| rig.until(|| shared.poll()));
            arrived.sort_by_key(|each| message(each).queue_pair);
            for (completion, (a, b)) in arrived.into_iter().zip(&mut connections) {
                assert_eq!(
                    (message(&completion).queue_pair, rig.next(a).outcome),
                    (b.number(), Ok(Outcome::Done))
                );
                let buffer = completion.buffer.unwrap();
                assert_eq!(*buffer, sent(b.number()));
                shared.receive(completion.id, buffer).unwrap();
            }
        }

        // One connection's end costs the others nothing.
        let (_, b) = connections.pop().unwrap();
        assert!(rig.b.reset(b).1.is_empty());
        rig.done(&mut connections[0].0, Request::send(b"still"));
        assert_eq!(*rig.until(|| shared.poll()).buffer.unwrap(), *b"still");
    });
}

#[test]
fn datagrams_share_receives_too_but_not_across_domains() {
    on_roce(|rig| {
        let node = &mut rig.b;
        let create =
            node.device.create_shared_receives::<Datagram>(&node.domain, SharedReceiveConfig::new(1));
        let mut shared = create.on(&node.card).unwrap();
        let config = QueuePairConfig::datagram(QUEUE_KEY);
        let other = node.device.create_domain().on(&node.card).unwrap();
        let refused = node
            .device
            .create_queue_pair(&other, &node.address, config.shared_receives(&shared))
            .on(&node.card);
        assert_eq!(refused.unwrap_err(), Error::Rdma(RdmaError::WrongDomain));

        let (mut a, b) = (rig.a.datagrams(config), rig.b.datagrams(config.shared_receives(&shared)));
        let to = a.destination(b.endpoint()).unwrap();
        for text in [b"one", b"two", b"six"] {
            shared.receive(0, rig.b.room(3)).unwrap();
            rig.done(&mut a, Request::send_to(text, &to));
            let arrived = rig.until(|| shared.poll());
            assert_eq!(message(&arrived).origin.unwrap().gid, Some(rig.a.address.gid()));
            assert_eq!(*arrived.buffer.unwrap(), *text);
        }
    });
}

#[test]
fn an_armed_queue_pair_raises_one_interrupt() {
    on_each_link(|rig| {
        let mut events = rig.b.device.create_event_queue(EventQueueConfig::new(1)).on(&rig.b.card).unwrap();
        let (a, b) = (
            rig.a.idle(QueuePairConfig::reliable()),
            rig.b.idle(QueuePairConfig::reliable().notify(&events)),
        );
        let (mut a, mut b) = rig.connect(a, b);
        for round in 1..=5 {
            assert_eq!((b.arm(), events.arm()), (Ok(false), Ok(false)));
            rig.carries(&mut a, &mut b, 10);
            rig.carries(&mut a, &mut b, 10);
            assert_eq!((rig.b.card.interrupts(1), events.poll(), events.poll()), (round, Some(b.id()), None));
        }
    });
}

#[test]
fn a_reset_member_of_a_completion_queue_never_sees_its_old_completions() {
    on_roce(|rig| {
        let mut queue =
            rig.b.device.create_completion_queue(CompletionConfig::new(2, 128)).on(&rig.b.card).unwrap();
        let (a, b) =
            (rig.a.idle(QueuePairConfig::reliable()), rig.b.idle(QueuePairConfig::reliable().share(&queue)));
        let (mut a, mut b) = rig.connect(a, b);
        b.receive(1, rig.b.room(8)).unwrap();
        rig.done(&mut a, Request::send(b"old"));

        let ((a, _), (mut b, left)) = (rig.a.reset(a), rig.b.reset(b));
        assert_eq!(left.len(), 1);
        b.receive(2, rig.b.room(8)).unwrap();
        let refused = rig.b.device.connect(b, a.endpoint()).on(&rig.b.card).unwrap_err();
        assert_eq!(refused.error, Error::Rdma(RdmaError::CompletionsPending));
        queue.poll().unwrap().for_each(drop);
        let (mut a, mut b) = rig.connect(a, refused.returned);
        assert!(b.poll().unwrap().is_none());

        rig.done(&mut a, Request::send(b"new"));
        assert_eq!(Vec::from_iter(queue.poll().unwrap()), [b.id()]);
        let arrived = b.poll().unwrap().unwrap();
        assert_eq!((arrived.id, &*arrived.buffer.unwrap()), (2, &b"new"[..]));
    });
}

#[test]
fn a_queue_pair_takes_no_more_memory_than_its_options_say() {
    on_roce(|rig| {
        for config in [
            QueuePairConfig::reliable(),
            QueuePairConfig::reliable().send_depth(3000).receive_depth(700).receive_spans(5),
        ] {
            // The ledger grows in steps, which the needs of all objects pay for together.
            std::mem::drop([(); 2].map(|()| rig.a.idle(config)));
            rig.a.device.settle().on(&rig.a.card).unwrap();
            let before = rig.a.card.allocations();
            let (pair, needs) = (rig.a.idle(config), config.memory());
            let after = rig.a.card.allocations();
            assert!(
                (needs.coherent * 9 / 10..=needs.coherent).contains(&(after.dma_bytes - before.dma_bytes))
            );
            assert!(after.private_bytes - before.private_bytes <= needs.private);
            std::mem::drop(pair);
            rig.a.device.settle().on(&rig.a.card).unwrap();
        }
    });
}

#[test]
fn other_objects_take_no_more_memory_than_they_say() {
    fn check<T>(node: &mut Node, needs: MemoryNeeds, create: impl FnOnce(&mut Node) -> Result<T, Error>) {
        let before = node.card.allocations();
        let object = create(node).unwrap();
        let after = node.card.allocations();
        assert!(after.dma_bytes - before.dma_bytes <= needs.coherent, "{needs:?}");
        assert!((1..=needs.private).contains(&(after.private_bytes - before.private_bytes)), "{needs:?}");
        drop(object);
        node.device.settle().on(&node.card).unwrap();
    }
    on_roce(|rig| {
        let (node, shared) = (&mut rig.a, SharedReceiveConfig::new(1000).spans(3));
        // This makes the ledger grow first, whose share is spread over many objects.
        drop([(); 4].map(|()| node.idle(QueuePairConfig::reliable())));
        node.device.settle().on(&node.card).unwrap();
        let memory = node.device.create_memory(4096).unwrap();
        let extents = [memory.whole(); 2000];
        check(node, Domain::MEMORY, |node| node.device.create_domain().on(&node.card));
        check(node, LocalAddress::MEMORY, |node| {
            node.device.create_address(AddressConfig::Roce(ip(7))).on(&node.card)
        });
        check(node, MemoryRegion::memory(2000, 2000), |node| {
            node.device.register(&node.domain, &extents, Access::ALL).on(&node.card)
        });
        check(node, FastRegion::memory(2000), |node| {
            node.device.create_fast_region(&node.domain, &extents).on(&node.card)
        });
        check(node, shared.memory::<Datagram>(), |node| {
            node.device.create_shared_receives::<Datagram>(&node.domain, shared).on(&node.card)
        });
    });
}

#[test]
fn a_forgotten_batch_posts_nothing() {
    on_roce(|rig| {
        let (mut a, mut b) = rig.reliable();
        let mut batch = a.batch().unwrap();
        batch.post(Request::send(rig.a.buffer(b"never")).id(1)).unwrap();
        std::mem::forget(batch);
        rig.carries(&mut a, &mut b, 10);
        assert!(rig.a.reset(a).1.is_empty());
    });
}

#[test]
fn handles_and_operations_can_move_between_threads() {
    fn send(_: impl Send) {}
    on_roce(|rig| {
        let (node, config) = (&mut rig.a, QueuePairConfig::reliable());
        let (idle, (memory, region)) = (node.idle(config), node.region(&[0], Access::ALL));
        send(node.device.register(&node.domain, &[memory.whole()], Access::ALL));
        send(node.device.create_queue_pair(&node.domain, &node.address, config));
        send(node.device.deregister(region));
        let peer = idle.endpoint();
        send(node.device.connect(idle, peer));
        send((node.room(1), memory));
    });
}

#[test]
fn each_silent_buffer_of_a_batch_comes_back_in_order_also_before_a_failure() {
    on_each_link(|rig| {
        let queue = rig.b.completions(SharedCompletionConfig::new(64, 64));
        let (memory, region) = rig.a.region(&[0; 20], Access::REMOTE_WRITE);
        for (shared, reset) in [(false, false), (true, false), (false, true), (true, true)] {
            let config = QueuePairConfig::reliable();
            let (a, mut b) = rig.served(if shared { config.complete_on(&queue) } else { config });
            for failing in [None, Some(13)] {
                let mut batch = b.batch().unwrap();
                for id in 0..20 {
                    let to = region.remote().at(if failing == Some(id) { 99 } else { id });
                    let byte = [id as u8];
                    let request = if id % 4 == 2 {
                        Request::write(&byte, to)
                    } else {
                        Request::write(rig.b.buffer(&byte), to)
                    };
                    batch.post(request.id(id).signalled(false)).unwrap();
                }
                drop(batch);
                rig.quiesce();
                let mut ends = Vec::new();
                if reset && failing.is_some() {
                    let (idle, left) = rig.b.reset(b);
                    (ends, b) = (left, rig.b.device.connect(idle, a.endpoint()).on(&rig.b.card).unwrap());
                }
                ends.extend(std::iter::from_fn(|| if shared { queue.poll() } else { b.poll() }.unwrap()));
                let ends = ends
                    .iter()
                    .map(|end| (end.id, end.outcome.is_ok(), end.buffer.as_ref().map(|it| it[0].into())));
                let all = (0..20)
                    .map(|id| (id, failing.is_none_or(|first| id < first), (id % 4 != 2).then_some(id)));
                let reported = all.filter(|&(_, succeeds, buffer)| !succeeds || buffer.is_some());
                assert_eq!(Vec::from_iter(ends), Vec::from_iter(reported));
            }
        }
        assert_eq!(contents(&memory), Vec::from_iter(0..20));
    });
}
