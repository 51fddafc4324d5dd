//! Awaiting connections, woken only by interrupts.

use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use embassy_executor::raw::{Executor, TaskStorage};
use mlx_core::EventQueueConfig;
use mlx_core::infiniband::{ConnectionEvent as Event, ManagementConfig, RejectReason, Route};
use mlx_core::interrupt::Interrupt;
use mlx_core::rdma::{AddressConfig, QueuePairConfig, RdmaError};
use mlx_sim::{Card, Profile};

use crate::bench_top::{open, small};
use crate::connections::PORT;
use crate::rig::ip;

struct Awake(AtomicBool);

impl Wake for Awake {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// The server refuses the first request, and accepts the second. Neither side has a timer.
async fn side(card: &Card, host: usize) {
    let (mut device, interrupt) = (open(card), Arc::new(Interrupt::new()));
    let handler = interrupt.clone();
    card.attach_interrupts(Arc::new(move |_| handler.wake()));
    card.advance(Duration::from_secs(5));
    let domain = device.create_domain().await.unwrap();
    let address = device.create_address(AddressConfig::Roce(ip(host))).await.unwrap();
    let events = &mut device.create_event_queue(EventQueueConfig::new(1)).await.unwrap();
    let mut management =
        device.create_management(ManagementConfig::roce(&address).notify(events)).await.unwrap();
    let idle = device.create_queue_pair(&domain, &address, QueuePairConfig::reliable()).await.unwrap();
    let device = &mut device;
    if host == 1 {
        management.listen(PORT).unwrap();
        let (first, _) = management.wait_for_event(device, events, &interrupt).await.unwrap();
        management.reject(first, b"later").unwrap();
        let (id, _) = management.wait_for_event(device, events, &interrupt).await.unwrap();
        let _pair = management.accept(device, id, idle, &[]).await.unwrap();
        for due in [Ok(Event::Disconnected), Err(RdmaError::NoSuchConnection.into())] {
            let mut event = management.wait_for_event_of(device, id, events, &interrupt).await;
            if event == Ok(Event::Established) {
                event = management.wait_for_event_of(device, id, events, &interrupt).await;
            }
            assert_eq!(event, due);
        }
        return;
    }
    let (route, ends) = (Route::to_ip(ip(1)), (SocketAddr::new(ip(0), 1), SocketAddr::new(ip(1), PORT)));
    let id = management.connect(&idle, &route, ends, &[]).unwrap();
    let refused = management.establish(device, id, idle, events, &interrupt).await.unwrap_err();
    assert_eq!(refused.error, RdmaError::Rejected(RejectReason::CONSUMER_DEFINED).into());
    assert_eq!(management.peer_data(id)[..5], *b"later");
    let id = management.connect(&refused.returned, &route, ends, &[]).unwrap();
    let _pair = management.establish(device, id, refused.returned, events, &interrupt).await.unwrap();
    management.disconnect(id).unwrap();
    assert_eq!(management.wait_for_event(device, events, &interrupt).await, Ok((id, Event::Disconnected)));
}

fn cabled_cards() -> [Card; 2] {
    let cards = [(); 2].map(|()| Card::with_options(Profile::Cx4Lx, small().roce(true)));
    cards[0].connect(&cards[1]);
    cards
}

#[test]
fn both_sides_sleep_and_miss_nothing() {
    let cards = cabled_cards();
    let tasks: [(&Card, Pin<&mut dyn Future<Output = ()>>); 2] =
        [(&cards[1], pin!(side(&cards[1], 1))), (&cards[0], pin!(side(&cards[0], 0)))];
    let mut tasks = Vec::from(tasks.map(|task| (task, Arc::new(Awake(true.into())))));
    while !tasks.is_empty() {
        assert!(tasks.iter().any(|task| task.1.0.load(Ordering::Relaxed)), "a wake-up was lost");
        tasks.retain_mut(|((card, task), awake)| {
            for polls in (0..).take_while(|_| awake.0.swap(false, Ordering::Relaxed)) {
                assert!(polls < 10_000, "it never sleeps");
                if task.as_mut().poll(&mut Context::from_waker(&Waker::from(awake.clone()))).is_ready() {
                    return false;
                }
                card.advance(Duration::from_micros(20));
            }
            true
        });
    }
}

static EMBASSY_HAS_WORK: AtomicBool = AtomicBool::new(false);

/// embassy calls this when a task is woken. A board would leave its sleep.
#[unsafe(export_name = "__pender")]
fn wake_executor(_context: *mut ()) {
    EMBASSY_HAS_WORK.store(true, Ordering::Relaxed);
}

#[test]
fn they_do_so_on_embassys_executor_too() {
    static FINISHED: AtomicUsize = AtomicUsize::new(0);
    let (cards, executor) = (cabled_cards(), &*Box::leak(Box::new(Executor::new(std::ptr::null_mut()))));
    // The server is asleep before the client starts.
    for host in [1, 0] {
        let card = cards[host].clone();
        let task = async move {
            let mut side = pin!(side(&card, host));
            let step = |context: &mut Context<'_>| {
                card.advance(Duration::from_micros(20));
                side.as_mut().poll(context)
            };
            std::future::poll_fn(step).await;
            FINISHED.fetch_add(1, Ordering::Relaxed);
        };
        executor.spawner().spawn(Box::leak(Box::new(TaskStorage::new())).spawn(|| task)).unwrap();
        for polls in (0..).take_while(|_| EMBASSY_HAS_WORK.swap(false, Ordering::Relaxed)) {
            assert!(polls < 100_000, "it never sleeps");
            // SAFETY: no task calls this, so it is not entered twice.
            unsafe { executor.poll() };
        }
    }
    assert_eq!(FINISHED.load(Ordering::Relaxed), 2, "a wake-up was lost");
}
