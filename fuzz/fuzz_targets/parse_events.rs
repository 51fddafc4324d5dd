//! Events (EQEs) of the device and of a completion event queue, each judged by a second reading.

#![no_main]

use std::time::Duration;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use mlx_core::dma::PoolConfig;
use mlx_core::ethernet::{ReceiveConfig, ReceiveQueue};
use mlx_core::rdma::{AddressConfig, Idle, QueuePair, QueuePairConfig, QueuePairFault, Reliable};
use mlx_core::regs::completion::CreateCompletionQueue;
use mlx_core::regs::event::{
    CompletionQueueErrorEvent, EventEntry, EventType, PageRequestEvent, PortChange, WorkQueueEvent,
};
use mlx_core::regs::physical::WorkQueueKind;
use mlx_core::{Device, Event, EventQueue, EventQueueConfig, Operation};
use mlx_fuzz::direct::{Stage, take_over};
use mlx_fuzz::kept::Kept;
use mlx_fuzz::{Damage, pick};
use mlx_interposer::{EntryRing, Frozen, Interposer};
use mlx_sim::Profile;
use zerocopy::transmute;

#[derive(Arbitrary, Debug)]
struct Written {
    to_device: bool,
    kind: u8,
    subtype: u8,
    /// Which object's number it has, in each place where one can be.
    object: u8,
    /// The second and the sixth word of its data: a count of pages, and the kind of a queue.
    words: (i8, u8),
    damage: Damage,
}

struct Rig {
    device: Device<Interposer>,
    events: EventQueue,
    rx: ReceiveQueue<Interposer>,
    pair: QueuePair<Interposer, Reliable, Idle>,
    /// The device's, and the other.
    rings: [EntryRing<EventEntry>; 2],
    /// The numbers of the receive queue's CQ and RQ.
    numbers: (u32, u32),
}

thread_local! {
    static RIG: Kept<(), Frozen<Rig>> = Kept::default();
}

fuzz_target!(
    |input: Vec<Written>| RIG.with(|kept| kept.with((), rig, |rig| run(rig.restore(|_| {}), &input)))
);

fn rig() -> Frozen<Rig> {
    let (stage, mut device) = Stage::start(Profile::Cx4Lx);
    let (delay, mut own) = (&mut stage.card.delay(), stage.bus.event_ring());
    let events = device.create_event_queue(EventQueueConfig::new(1)).wait(delay).unwrap();
    let other = stage.bus.event_ring();
    let pool = device.create_pool(PoolConfig::new(4)).unwrap();
    let rx = device
        .create_receive_queue(&pool, ReceiveConfig::new().depth(4).notify(&events))
        .wait(delay)
        .unwrap();
    let numbers = (
        stage.bus.commands::<CreateCompletionQueue>().pop().unwrap().2.cqn(),
        stage.bus.receive_ring().number,
    );
    let domain = device.create_domain().wait(delay).unwrap();
    let address = device.create_address(AddressConfig::Roce([192, 0, 2, 1].into())).wait(delay).unwrap();
    let config = QueuePairConfig::reliable().send_depth(1).receive_depth(1);
    let pair = device.create_queue_pair(&domain, &address, config).wait(delay).unwrap();
    drop((pool, domain, address));
    while device.poll().is_some() {}
    let page = take_over(&mut own);
    let rig = Rig { device, events, rx, pair, rings: [own, other], numbers };
    // SAFETY: the rig has every handle that is left, none is taken out, and the rings' heap is constant.
    unsafe { stage.freeze(rig, Duration::ZERO, Some(page)) }
}

fn run(rig: &mut Rig, input: &[Written]) {
    for written in input.iter().take(12) {
        let number = pick(&[rig.numbers.0, rig.numbers.1, rig.pair.number(), 0], written.object);
        let words = [
            number,
            i32::from(written.words.0) as u32,
            0,
            0,
            0,
            u32::from(written.words.1 % 4) << 24,
            number,
        ];
        let (ring, mut entry) = (&mut rig.rings[usize::from(!written.to_device)], EventEntry::ZERO);
        let owner = ring.owner();
        entry
            .set_event_type(EventType(written.kind % 32))
            .set_event_sub_type(written.subtype % 16)
            .set_owner(owner);
        *entry.event_data_mut() = transmute!(words.map(u32::to_be_bytes));
        let entry = written.damage.apply(entry);
        ring.push(&entry);
        if entry.owner() != owner {
            return assert_eq!((rig.device.poll(), rig.events.poll()), (None, None));
        } else if written.to_device {
            let event = rig.device.poll();
            assert!(rig.tells(&entry, event), "{event:?} for {entry:?}");
            // A frozen driver gets no memory to give.
            while let Some(event) = rig.device.poll() {
                assert!(
                    entry.event_type() == EventType::PAGE_REQUEST && matches!(event, Event::UpkeepFailed(_))
                );
            }
        } else {
            let is_for_queue =
                (entry.event_type(), subject(&entry).1) == (EventType::COMPLETION, rig.numbers.0);
            assert_eq!(rig.events.poll(), is_for_queue.then(|| rig.rx.id()));
        }
    }
}

fn subject(entry: &EventEntry) -> (WorkQueueKind, u32) {
    let event: WorkQueueEvent = transmute!(*entry.event_data());
    (WorkQueueKind(event.kind()), event.qp_srq_n() & 0xff_ffff)
}

impl Rig {
    /// Whether `event` is what the entry says.
    fn tells(&self, entry: &EventEntry, event: Option<Event>) -> bool {
        let (data, number) = (*entry.event_data(), self.pair.number());
        let of_pair = |event| (subject(entry) == (WorkQueueKind::PAIR, number)).then_some(event);
        let failed = |fault| of_pair(Event::QueuePairFailed { number, fault });
        let expected = match entry.event_type() {
            EventType::PORT_CHANGE => match PortChange(entry.event_sub_type()) {
                PortChange::ACTIVE => Some(Event::LinkUp),
                PortChange::DOWN => Some(Event::LinkDown),
                change @ PortChange(5..=9) => Some(Event::PortChanged(change)),
                _ => None,
            },
            EventType::PAGE_REQUEST => {
                let request: PageRequestEvent = transmute!(data);
                Some(Event::PagesRequested { count: request.num_pages() })
            }
            EventType::PORT_MODULE => {
                return matches!(event, Some(Event::Module { state, .. }) if state.0 == data[3] & 0xf);
            }
            EventType::TEMPERATURE_WARNING => {
                Some(Event::Overheating { chip: data[15] & 1 != 0, module: data[..8] != [0; 8] })
            }
            EventType::COMPLETION_QUEUE_ERROR => {
                let error: CompletionQueueErrorEvent = transmute!(data);
                let lost = Event::CompletionsLost { queue: self.rx.id(), fault: error.syndrome() };
                // Another number may be that of the queue pair's CQ.
                return (event == Some(lost)) == (error.cqn() == self.numbers.0);
            }
            EventType::WORK_QUEUE_CATASTROPHE
                if subject(entry) == (WorkQueueKind::RECEIVE, self.numbers.1) =>
            {
                Some(Event::QueueFailed { queue: self.rx.id() })
            }
            EventType::WORK_QUEUE_CATASTROPHE => failed(QueuePairFault::Catastrophe),
            EventType::ACCESS_VIOLATION => failed(QueuePairFault::AccessViolation),
            EventType::INVALID_REQUEST => failed(QueuePairFault::InvalidRequest),
            EventType::PATH_MIGRATED => of_pair(Event::PathMigrated { number }),
            EventType::PATH_MIGRATION_FAILED => of_pair(Event::PathMigrationFailed { number }),
            _ => None,
        };
        event == expected
    }
}
