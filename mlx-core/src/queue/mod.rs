//! What every kind of queue is made of: doorbells, completion rings and event rings.

mod completion_queue;
mod completions;
mod doorbell;
#[cfg(feature = "rdma")]
mod entry;
mod event_queue;
mod events;
mod moderation;
mod reporting;
#[cfg(any(feature = "embassy", feature = "rdma"))]
mod sleep;
mod vxlan_ports;

pub use completion_queue::{CompletionConfig, CompletionQueue};
pub use event_queue::{EventQueue, EventQueueConfig};
pub use moderation::{AdaptiveModeration, Moderation};

pub(crate) use completion_queue::{Hub, Invitation, Membership};
pub(crate) use completions::{Completions, Stamp};
pub(crate) use doorbell::{Condition, DoorbellPage, Function};
#[cfg(feature = "rdma")]
pub(crate) use entry::Entry;
pub(crate) use event_queue::{EventState, Notifier, Subscription};
pub(crate) use events::Events;
pub(crate) use reporting::{Reporter, Reporting};
pub(crate) use vxlan_ports::VxlanPorts;

/// Names a send, receive or completion queue in events. It is unique among the live queues of one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct QueueId(pub(crate) u32);

/// The bits of a word that hold an object's number.
pub(crate) const NUMBER_MASK: u32 = 0xff_ffff;

/// The low 24 bits are the number of a completion queue. Above them, a shared one's members count from 1.
impl QueueId {
    pub(crate) fn completion_queue(self) -> u32 {
        self.0 & NUMBER_MASK
    }

    /// That of a work queue, from the CQ and the user index in its context.
    pub(crate) fn of(completion_queue: u32, user_index: u32) -> Self {
        Self(Membership::mark(user_index) << 24 | completion_queue)
    }

    fn member(self, place: u32) -> Self {
        Self((place + 1) << 24 | self.0)
    }
}
