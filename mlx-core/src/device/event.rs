//! What a device reports of its own accord.

use mlx_regs::event::{
    CompletionQueueErrorEvent, CompletionQueueFault, EventEntry, EventType, PageRequestEvent, PortChange,
    WorkQueueEvent,
};
use mlx_regs::init::HealthSyndrome;
use mlx_regs::physical::{ModuleEvent, ModuleFault, ModuleState, TemperatureEvent, WorkQueueKind};
use zerocopy::{FromBytes, transmute};

use super::{Info, Mishap};
use crate::Error;
use crate::queue::{NUMBER_MASK, QueueId};

/// Something that happened on a device. See [`Device::poll`](crate::Device::poll).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Event {
    /// The link came up. On InfiniBand, a subnet manager has made the port active.
    LinkUp,
    /// The link went down, or the device was [recovered](crate::Device::recover).
    LinkDown,
    /// The port's cable or transceiver was plugged in or pulled out, or has failed.
    Module {
        /// What became of it.
        state: ModuleState,
        /// Why, if the state is [`ModuleState::ERROR`].
        fault: Option<ModuleFault>,
    },
    /// A sensor is above its threshold.
    Overheating {
        /// Whether the card's chip is too hot.
        chip: bool,
        /// Whether one of its modules is.
        module: bool,
    },
    /// The card has stopped a queue, perhaps without a completion that says so. Its `recover` starts it again.
    QueueFailed {
        /// The queue.
        queue: QueueId,
    },
    /// The card can no longer write a queue's completions. Replace the queue, or
    /// [recover](crate::Device::recover) the device.
    CompletionsLost {
        /// The queue.
        queue: QueueId,
        /// What went wrong.
        fault: CompletionQueueFault,
    },
    /// Firmware asked for memory, or offered some back. The driver sees to that by itself, and tells of
    /// it only if no other event is waiting.
    PagesRequested {
        /// The 4 KiB pages that it wants; negative for those that it can spare.
        count: i32,
    },
    /// Firmware reports an error, and carries on. [`Device::health_buffer`](crate::Device::health_buffer) has
    /// the details.
    FirmwareWarning(HealthSyndrome),
    /// Firmware has failed, or the card is gone. Every operation and queue now fails at once, until the
    /// device is [recovered](crate::Device::recover).
    DeviceFailed(Error),
    /// Work that the driver does by itself failed: serving firmware's request for pages, or destroying
    /// a queue that was dropped.
    UpkeepFailed(Error),
    /// Events came faster than they were taken, and that many gave way to later ones of the same kind about the
    /// same thing. Those are still to come, and tell the present state.
    EventsMerged {
        /// How many are left out.
        count: u32,
    },
    /// The device was polled too seldom, and the card found no room for its events. Any queue may have failed
    /// unreported, and the card may report no more. [Recover](crate::Device::recover) the device.
    EventsLost,
    /// A function behind the e-switch has come or gone, or wants other addresses, or the device was recovered. Call
    /// [`Device::follow_switch`](crate::Device::follow_switch).
    SwitchChanged,
    /// An InfiniBand port waits for a subnet manager, or one has changed its LID, GIDs or partitions, or
    /// wants its multicast groups joined again.
    #[cfg(feature = "rdma")]
    PortChanged(PortChange),
    /// The card has stopped a queue pair, which flushes its requests and must be reset.
    #[cfg(feature = "rdma")]
    QueuePairFailed {
        /// Its [number](crate::rdma::QueuePair::number).
        number: u32,
        /// What went wrong.
        fault: QueuePairFault,
    },
    /// A connection has moved to its [alternate path](crate::Device::set_alternate_path), and has none left.
    #[cfg(feature = "rdma")]
    PathMigrated {
        /// The queue pair's [number](crate::rdma::QueuePair::number).
        number: u32,
    },
    /// The peer has moved a connection to a path other than the alternate one that was set here.
    #[cfg(feature = "rdma")]
    PathMigrationFailed {
        /// The queue pair's [number](crate::rdma::QueuePair::number).
        number: u32,
    },
    /// A shared receive queue has fallen below its [limit](crate::Device::set_receive_limit), which is now off.
    #[cfg(feature = "rdma")]
    SharedReceivesLow {
        /// Its [number](crate::rdma::SharedReceiveQueue::number).
        number: u32,
    },
    /// The card can no longer use a shared receive queue. It must be replaced, with its queue pairs.
    #[cfg(feature = "rdma")]
    SharedReceiveQueueFailed {
        /// Its [number](crate::rdma::SharedReceiveQueue::number).
        number: u32,
    },
}

/// Why the card stopped a queue pair with no request of its own to blame.
#[cfg(feature = "rdma")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum QueuePairFault {
    /// The peer used a wrong or revoked key, went out of bounds, or lacked the right.
    AccessViolation,
    /// The peer sent something that the transport does not allow.
    InvalidRequest,
    /// The card could not reach the queue pair's own rings, or failed inside.
    Catastrophe,
}

impl Mishap {
    /// What the entry tells of a single object.
    pub(super) fn of(entry: &EventEntry) -> Option<Self> {
        let event: WorkQueueEvent = transmute!(*entry.event_data());
        let number = event.qp_srq_n() & NUMBER_MASK;
        Some(match (entry.event_type(), WorkQueueKind(event.kind())) {
            (EventType::COMPLETION_QUEUE_ERROR, _) => {
                let event: CompletionQueueErrorEvent = transmute!(*entry.event_data());
                Self::Completions(event.cqn() & NUMBER_MASK, event.syndrome())
            }
            (EventType::SHARED_QUEUE_CATASTROPHE, _) => Self::ReceivePool(number),
            #[cfg(feature = "rdma")]
            (EventType::SHARED_QUEUE_LIMIT, _) => Self::FewReceives(number),
            (EventType::WORK_QUEUE_CATASTROPHE, WorkQueueKind::SEND) => Self::SendQueue(number),
            (EventType::WORK_QUEUE_CATASTROPHE, WorkQueueKind::RECEIVE) => Self::ReceiveQueue(number),
            #[cfg(feature = "rdma")]
            (kind, WorkQueueKind::PAIR) => match kind {
                EventType::ACCESS_VIOLATION => Self::QueuePair(number, QueuePairFault::AccessViolation),
                EventType::INVALID_REQUEST => Self::QueuePair(number, QueuePairFault::InvalidRequest),
                EventType::WORK_QUEUE_CATASTROPHE => Self::QueuePair(number, QueuePairFault::Catastrophe),
                EventType::PATH_MIGRATED => Self::Migration(number, true),
                EventType::PATH_MIGRATION_FAILED => Self::Migration(number, false),
                _ => return None,
            },
            _ => return None,
        })
    }
}

impl Event {
    /// The events that the device's own queue takes. Those that firmware lacks give way to a repeat.
    pub(crate) fn subscribed(
        Info { general, embedded_cpu, .. }: &Info,
    ) -> [EventType; if cfg!(feature = "rdma") { 15 } else { 9 }] {
        let optional = |present, kind| if present { kind } else { EventType::PORT_CHANGE };
        [
            optional(!general.page_request_disable(), EventType::PAGE_REQUEST),
            EventType::PORT_CHANGE,
            EventType::COMPLETION_QUEUE_ERROR,
            EventType::WORK_QUEUE_CATASTROPHE,
            optional(general.port_module_event(), EventType::PORT_MODULE),
            optional(general.temp_warn_event(), EventType::TEMPERATURE_WARNING),
            optional(general.eswitch_manager(), EventType::VPORT_CHANGE),
            optional(general.eswitch_manager() && *embedded_cpu, EventType::FUNCTIONS_CHANGED),
            #[cfg(feature = "rdma")]
            EventType::ACCESS_VIOLATION,
            #[cfg(feature = "rdma")]
            EventType::INVALID_REQUEST,
            #[cfg(feature = "rdma")]
            EventType::PATH_MIGRATED,
            #[cfg(feature = "rdma")]
            EventType::PATH_MIGRATION_FAILED,
            EventType::SHARED_QUEUE_CATASTROPHE,
            #[cfg(feature = "rdma")]
            EventType::LAST_REQUEST_REACHED,
            #[cfg(feature = "rdma")]
            EventType::SHARED_QUEUE_LIMIT,
        ]
    }

    /// Whether this tells of the same thing as `earlier`, so that a caller who misses that one still hears of it.
    pub(super) fn repeats(&self, earlier: &Self) -> bool {
        match (self, earlier) {
            (Self::Module { fault, .. }, Self::Module { fault: other, .. }) => {
                fault.is_some() == other.is_some()
            }
            (Self::Overheating { chip, module }, Self::Overheating { chip: a, module: b }) => {
                (chip, module) == (a, b)
            }
            #[cfg(feature = "rdma")]
            (Self::PortChanged(change), Self::PortChanged(other)) => change == other,
            _ => core::mem::discriminant(self) == core::mem::discriminant(earlier),
        }
    }

    /// What the entry tells of the device as a whole.
    pub(super) fn of(entry: &EventEntry) -> Option<Self> {
        let data = entry.event_data();
        Some(match entry.event_type() {
            EventType::PORT_CHANGE => match PortChange(entry.event_sub_type()) {
                PortChange::ACTIVE => Self::LinkUp,
                PortChange::DOWN => Self::LinkDown,
                #[cfg(feature = "rdma")]
                change if change.name().is_some() => Self::PortChanged(change),
                _ => return None,
            },
            EventType::PORT_MODULE => {
                let (event, _) = ModuleEvent::read_from_prefix(data).ok()?;
                // The upper halves of both bytes are reserved.
                let state = ModuleState(event.module_status().0 & 0xf);
                let fault = (state == ModuleState::ERROR).then_some(ModuleFault(event.error_type().0 & 0xf));
                Self::Module { state, fault }
            }
            EventType::TEMPERATURE_WARNING => {
                let (event, _) = TemperatureEvent::read_from_prefix(data).ok()?;
                Self::Overheating {
                    chip: event.sensor_warning_lsb() & 1 != 0,
                    module: event.sensor_warning_msb() != 0,
                }
            }
            EventType::PAGE_REQUEST => {
                let event: PageRequestEvent = transmute!(*data);
                Self::PagesRequested { count: event.num_pages() }
            }
            _ => return None,
        })
    }
}
