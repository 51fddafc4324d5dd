//! Safe programs that try to make the card write to memory that Rust owns.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};

use mlx_core::dma::{Burst, Packet, Pool, PoolConfig};
use mlx_core::ethernet::{Filter, ReceiveConfig, ReceiveQueue, SendConfig, SendQueue};
use mlx_core::{CommandObserver, CommandRecord, Config, Device, Error, EventQueue, Operation, QueueError};
use mlx_sim::{Card, Profile, SimHal};

use crate::bench_top::{On, Station, assert_clean, frame, small};

#[test]
fn handles_and_operations_can_move_between_threads() {
    fn movable<T: Send>(_: Option<T>) {}
    movable::<(Device<SimHal>, SendQueue<SimHal>, ReceiveQueue<SimHal>, EventQueue, Pool, Burst, Packet)>(
        None,
    );
    let mut station = Station::new(Profile::Cx4Lx, small());
    let Station { card, device, pool, rx, .. } = &mut station;
    movable(Some(device.create_send_queue(pool, SendConfig::new())));
    movable(Some(device.create_receive_queue(pool, ReceiveConfig::new())));
    movable(Some(device.link()));
    let steering = device.steer(&*rx, Filter::new());
    assert_eq!(std::thread::scope(|scope| scope.spawn(|| steering.on(card)).join().unwrap()), Ok(()));
}

#[test]
fn everything_can_be_dropped_or_forgotten_in_any_order_under_traffic() {
    let mut random = fastrand::Rng::with_seed(5);
    for round in 0..300 {
        let mut station = Station::new(Profile::Cx4Lx, small().late(true));
        let wire = station.card.test_wire();
        station.pass_time();
        station.burst.push(&frame(100, 0)).unwrap();
        station.tx.send(&mut station.burst).unwrap();
        let Station { card, device, pool, tx, rx, burst } = station;

        let mut device = Some(device);
        let mut parts: Vec<Option<Box<dyn Send>>> =
            vec![Some(Box::new(pool)), Some(Box::new(tx)), Some(Box::new(rx)), Some(Box::new(burst)), None];
        random.shuffle(&mut parts);
        let forgetful = round % 3 == 0;
        for part in parts {
            match (part, forgetful && random.bool()) {
                (Some(part), true) => std::mem::forget(part),
                (Some(part), false) => drop(part),
                (None, true) => std::mem::forget(device.take()),
                (None, false) if random.bool() => drop(device.take()),
                (None, false) => device.take().unwrap().close().on(&card).unwrap(),
            }
            for _ in 0..random.usize(..20) {
                device.as_mut().and_then(Device::poll);
                wire.inject(&frame(100, 1));
            }
        }
        assert_eq!(card.violations(), []);
        if !forgetful {
            assert_clean(&card);
        }
    }
}

#[test]
fn a_dropped_queue_keeps_its_buffers_until_the_card_has_let_go() {
    let Station { card, mut device, pool, rx, .. } = Station::new(Profile::Cx4Lx, small());
    drop(rx);
    assert_eq!(pool.available(), 512 - 64);
    device.settle().on(&card).unwrap();
    assert_eq!(pool.available(), 512);
}

#[test]
fn queues_refuse_work_once_the_device_is_closed() {
    let Station { card, device, mut tx, mut rx, mut burst, .. } = Station::new(Profile::Cx4Lx, small());
    device.close().on(&card).unwrap();
    burst.push(&frame(60, 0)).unwrap();
    assert_eq!(
        (tx.send(&mut burst), rx.receive(&mut burst)),
        (Err(QueueError::Closed), Err(QueueError::Closed))
    );
    assert_eq!((burst.len(), card.violations()), (1, vec![]));
}

/// Memory that was not registered ended in a bare syndrome: github.com/shenango/caladan/pull/28.
#[test]
fn a_burst_or_queue_from_elsewhere_is_refused() {
    let (mut station, other) = (Station::new(Profile::Cx4Lx, small()), Station::new(Profile::Cx4Lx, small()));
    let mut foreign = station.device.create_pool(PoolConfig::new(4)).unwrap().burst(4).unwrap();
    foreign.push(&frame(60, 0)).unwrap();
    assert_eq!(station.tx.send(&mut foreign), Err(QueueError::WrongPool));
    assert_eq!(station.rx.receive(&mut foreign), Err(QueueError::WrongPool));
    assert_eq!(station.rx.refill(&mut foreign), Err(QueueError::WrongPool));
    assert_eq!(station.device.steer(&other.rx, Filter::new()).on(&station.card), Err(Error::WrongDevice));
    assert_eq!(foreign.len(), 1);
}

/// Drops an operation after that many steps, and says whether it had ended.
pub(crate) fn abandon(operation: impl Future, steps: usize, card: &Card) -> bool {
    let mut operation = pin!(operation);
    (0..steps).any(|_| {
        card.advance(std::time::Duration::from_micros(100));
        operation.as_mut().step().is_ready()
    })
}

#[test]
fn an_operation_dropped_at_any_step_is_undone() {
    for steps in 0.. {
        let mut station = Station::new(Profile::Cx4Lx, small().late(true).atomic_doorbells(false));
        let Station { card, device, pool, rx, .. } = &mut station;
        let objects = card.live_objects();
        let sent = abandon(device.create_send_queue(pool, SendConfig::new()), steps, card);
        let received = abandon(device.create_receive_queue(pool, ReceiveConfig::new()), steps, card);
        device.settle().on(card).unwrap();
        assert_eq!(card.live_objects(), objects);
        let steered = abandon(device.steer(&*rx, Filter::new().all_multicast(true)), steps, card);
        device.steer(&*rx, Filter::new()).on(card).unwrap();
        station.finish();
        if sent && received && steered {
            break;
        }
    }
}

#[test]
fn a_panic_in_retain_frees_each_buffer_once() {
    let mut station = Station::new(Profile::Cx4Lx, small());
    (1..=8).for_each(|length| station.burst.push(&vec![0; length]).unwrap());
    let keep = |frame: mlx_core::dma::Frame<'_>| {
        if frame.len() == 6 { std::panic::resume_unwind(Box::new(())) } else { frame.len().is_multiple_of(2) }
    };
    assert!(catch_unwind(AssertUnwindSafe(|| station.burst.retain(keep))).is_err());
    assert!(station.burst.iter().map(|frame| frame.len()).eq([2, 4, 6, 7, 8]));
    station.finish();
}

#[test]
fn closing_right_after_a_dropped_operation_still_goes_in_order() {
    for steps in 0..40 {
        let Station { card, mut device, rx, .. } = Station::new(Profile::Cx4Lx, small().late(true));
        abandon(device.steer(&rx, Filter::new()), steps, &card);
        assert_eq!(device.close().on(&card), Ok(()), "after {steps} steps");
    }
}

#[test]
fn a_panic_in_the_observer_loses_no_answer() {
    struct Panicky(AtomicBool);

    impl CommandObserver for Panicky {
        fn observe(&self, _: &mut CommandRecord<'_>) {
            if self.0.swap(false, Ordering::Relaxed) {
                std::panic::resume_unwind(Box::new(()));
            }
        }
    }

    static OBSERVER: Panicky = Panicky(AtomicBool::new(false));
    let card = Card::with_options(Profile::Cx4Lx, small());
    let mut device = Device::open(card.hal(), Config::new().observer(&OBSERVER)).on(&card).unwrap();
    let pool = device.create_pool(PoolConfig::new(8)).unwrap();
    OBSERVER.0.store(true, Ordering::Relaxed);
    assert!(
        catch_unwind(AssertUnwindSafe(|| device.create_send_queue(&pool, SendConfig::new()).on(&card)))
            .is_err()
    );
    drop(pool);
    assert_eq!(device.close().on(&card), Ok(()));
    assert_clean(&card);
}
