//! Futures that interrupts wake. A task runs only when it is woken, so a lost wake-up stalls.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use mlx_core::interrupt::Interrupt;
use mlx_core::rdma::{
    CompletionSyndrome, QueuePairConfig, Request, SharedCompletionConfig, SharedReceiveConfig,
};
use mlx_core::{EventQueue, EventQueueConfig, QueueError};

use crate::rig::{Node, On, cause, on_each_link, on_roce};

#[derive(Default)]
struct Task(AtomicBool);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::SeqCst);
    }
}

impl Task {
    fn poll<F: Future + ?Sized>(self: &Arc<Self>, future: Pin<&mut F>) -> Poll<F::Output> {
        self.0.store(false, Ordering::SeqCst);
        future.poll(&mut Context::from_waker(&Waker::from(self.clone())))
    }

    fn is_woken(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }
}

impl Node {
    fn event_queue(&mut self) -> EventQueue {
        self.device.create_event_queue(EventQueueConfig::new(1)).on(&self.card).unwrap()
    }

    fn interrupt(&self) -> Arc<Interrupt> {
        let interrupt = Arc::<Interrupt>::default();
        let handler = interrupt.clone();
        self.card.attach_interrupts(Arc::new(move |_| handler.wake()));
        interrupt
    }
}

#[test]
fn each_kind_of_queue_sleeps_until_its_message_and_a_dropped_future_loses_none() {
    on_each_link(|rig| {
        let (mut events, interrupt, task) = (rig.b.event_queue(), rig.b.interrupt(), Arc::<Task>::default());
        let (queue, config) = (
            rig.b.completions(SharedCompletionConfig::new(1, 64).notify(&events)),
            QueuePairConfig::reliable(),
        );
        let create =
            rig.b.device.create_shared_receives(&rig.b.domain, SharedReceiveConfig::new(4).notify(&events));
        let mut shared = create.on(&rig.b.card).unwrap();
        let mut connections =
            [config.notify(&events), config.complete_on(&queue), config.shared_receives(&shared)]
                .map(|config| rig.served(config));
        for round in 0..30 {
            let (a, b) = &mut connections[round as usize % 3];
            let room = rig.b.room(8);
            if round % 3 == 2 { shared.receive(round, room) } else { b.receive(round, room) }.unwrap();
            let mut next = async || match round % 3 {
                0 => b.next(&mut events, &interrupt).await,
                1 => queue.next(&mut events, &interrupt).await,
                _ => shared.next(&mut events, &interrupt).await,
            };
            assert!(task.poll(pin!(next())).is_pending());
            let mut next = pin!(next());
            assert!(task.poll(next.as_mut()).is_pending());
            rig.quiesce();
            assert!(!task.is_woken());
            rig.done(a, Request::send(b"wake"));
            assert!(task.is_woken());
            assert!(matches!(task.poll(next), Poll::Ready(Ok(end)) if end.id == round));
        }
        let (mut polled, _) = rig.reliable();
        let refused = task.poll(pin!(polled.next(&mut events, &interrupt)));
        assert!(matches!(refused, Poll::Ready(Err(QueueError::NoEventQueue))));
    });
}

#[test]
fn a_solicited_arming_sleeps_through_plain_messages_but_not_through_a_failure() {
    on_roce(|rig| {
        let (mut events, interrupt, task) = (rig.b.event_queue(), rig.b.interrupt(), Arc::<Task>::default());
        let queue = rig.b.completions(SharedCompletionConfig::new(1, 64).notify(&events));
        let (mut a, mut b) = rig.served(QueuePairConfig::reliable().complete_on(&queue));
        for last in
            [Request::send(b"1").solicited(), Request::send(b"2").solicited(), Request::send(b"too long")]
        {
            (0..2).for_each(|id| b.receive(id, rig.b.room(1)).unwrap());
            let mut sleep = pin!(events.sleep(&interrupt, || queue.arm_solicited()));
            assert!(task.poll(sleep.as_mut()).is_pending());
            rig.done(&mut a, Request::send(b"0"));
            assert!(!task.is_woken() && task.poll(sleep.as_mut()).is_pending());
            let sent = rig.run(&mut a, last);
            assert!(task.is_woken() && task.poll(sleep) == Poll::Ready(Ok(())));
            let [_, end] = [(); 2].map(|()| queue.poll().unwrap().unwrap());
            assert!(sent.outcome.is_ok() || cause(&end) == CompletionSyndrome::LOCAL_LENGTH);
        }
    });
}

#[test]
fn more_tasks_than_an_interrupt_has_places_for_are_all_woken() {
    on_roce(|rig| {
        let (mut queues, interrupt) = ([(); 10].map(|()| rig.b.event_queue()), Interrupt::new());
        for _ in 0..2 {
            let mut tasks = queues.each_mut().map(|events| {
                (Arc::<Task>::default(), Box::pin(events.sleep(&interrupt, || Ok::<_, QueueError>(false))))
            });
            assert!(tasks.iter_mut().all(|(task, sleep)| task.poll(sleep.as_mut()).is_pending()));
            assert_eq!(tasks.iter().filter(|(task, _)| !task.is_woken()).count(), 8);
            interrupt.wake();
            assert!(
                tasks.iter_mut().all(|(task, sleep)| task.is_woken() && task.poll(sleep.as_mut()).is_ready())
            );
        }
    });
}

#[test]
fn a_thread_that_parks_between_polls_gets_every_message_from_another() {
    struct Unpark(std::thread::Thread, AtomicBool);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.1.store(true, Ordering::SeqCst);
            self.0.unpark();
        }
    }
    on_roce(|rig| {
        let (mut events, interrupt) = (rig.b.event_queue(), rig.b.interrupt());
        let queue = rig.b.completions(SharedCompletionConfig::new(1, 500).notify(&events));
        let (mut a, mut b) = rig.served(QueuePairConfig::reliable().receive_depth(500).complete_on(&queue));
        (0..500).for_each(|id| b.receive(id, rig.b.room(1)).unwrap());
        let server = std::thread::spawn(move || {
            let mut serve = pin!(async {
                for id in 0..500 {
                    assert_eq!(queue.next(&mut events, &interrupt).await.unwrap().id, id);
                }
            });
            let task = Arc::new(Unpark(std::thread::current(), false.into()));
            while serve.as_mut().poll(&mut Context::from_waker(&task.clone().into())).is_pending() {
                let start = std::time::Instant::now();
                while !task.1.swap(false, Ordering::SeqCst) {
                    assert!(start.elapsed().as_secs() < 60, "a wake-up was lost");
                    std::thread::park_timeout(std::time::Duration::from_secs(1));
                }
            }
        });
        (0..500).for_each(|_| rig.done(&mut a, Request::send(b"")));
        server.join().unwrap();
    });
}
