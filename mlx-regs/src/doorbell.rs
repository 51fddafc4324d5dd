//! Doorbells: the words written to a doorbell page (UAR), and the records beside them in memory.
//!
//! The vendor's headers declare no structure for these, so each names its source. All are
//! big-endian on the bus.

use bitfield_struct::bitfield;

/// Where the doorbells are within a doorbell page.
///
/// Source: Linux 6.12, include/linux/mlx5/doorbell.h and mlx5/core/eq.c.
pub mod offset {
    /// Takes [`CompletionArm`](super::CompletionArm) and then the queue's number, as one 64-bit write.
    pub const ARM_COMPLETIONS: usize = 0x20;
    /// Takes an [`EventDoorbell`](super::EventDoorbell), and arms the queue.
    pub const ARM_EVENTS: usize = 0x40;
    /// Takes an [`EventDoorbell`](super::EventDoorbell) without arming.
    pub const UPDATE_EVENTS: usize = 0x48;
    /// Takes the first eight bytes of the last send request posted.
    pub const SEND: usize = 0x800;
}

/// Which 32-bit word of a doorbell record holds what.
///
/// Source: Linux 6.12, include/linux/mlx5/qp.h and mlx5/core/en_main.c.
pub mod record {
    /// A receive queue's count of requests posted, in 16 bits.
    pub const RECEIVE_POSTED: usize = 0;
    /// A send queue's count of blocks posted, in 16 bits.
    pub const SEND_POSTED: usize = 1;
    /// A completion queue's count of entries consumed, in 24 bits.
    pub const COMPLETIONS_CONSUMED: usize = 0;
    /// A completion queue's last [`CompletionArm`](super::CompletionArm).
    pub const COMPLETIONS_ARM: usize = 1;
}

/// The bits of a consumer index that the card looks at.
pub const INDEX_MASK: u32 = 0xff_ffff;

/// Asks for an event when a completion queue has an entry at or past `consumer_index`.
///
/// Source: Linux 6.12, include/linux/mlx5/cq.h, `mlx5_cq_arm`.
#[bitfield(u32, new = false)]
#[derive(PartialEq, Eq)]
pub struct CompletionArm {
    /// The count of entries consumed.
    #[bits(24, access = RO)]
    pub consumer_index: u32,
    /// Only a solicited or failed completion raises the event.
    #[bits(1, access = RO)]
    pub solicited_only: bool,
    #[bits(3)]
    __: u8,
    /// The count of events received from this queue.
    #[bits(2, access = RO)]
    pub sequence: u8,
    #[bits(2)]
    __: u8,
}

impl CompletionArm {
    /// Arms for any completion. Both counts wrap.
    pub const fn new(events_received: u32, consumed: u32) -> Self {
        Self((events_received & 3) << Self::SEQUENCE_OFFSET | consumed & INDEX_MASK)
    }

    /// With `true`, arms for a solicited or failed completion only.
    #[must_use]
    pub const fn only_if_solicited(self, only: bool) -> Self {
        Self(self.0 | (only as u32) << Self::SOLICITED_ONLY_OFFSET)
    }
}

/// Tells the card how far an event queue has been read.
///
/// Source: Linux 6.12, mlx5/core/lib/eq.h, `eq_update_ci`.
#[bitfield(u32, new = false)]
#[derive(PartialEq, Eq)]
pub struct EventDoorbell {
    /// The count of entries consumed.
    #[bits(24, access = RO)]
    pub consumer_index: u32,
    /// The queue's number.
    #[bits(8, access = RO)]
    pub queue: u8,
}

impl EventDoorbell {
    /// The count wraps.
    pub const fn new(queue: u8, consumed: u32) -> Self {
        Self((queue as u32) << Self::QUEUE_OFFSET | consumed & INDEX_MASK)
    }
}
