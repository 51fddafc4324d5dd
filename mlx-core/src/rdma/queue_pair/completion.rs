//! How a request ended.

use crate::rdma::{Buffer, Failure, Gid};

/// The end of one request or receive. Those of one kind end in the order of their posting, except on
/// a shared receive queue.
#[derive(Debug)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[doc(alias = "WC")]
pub struct Completion {
    /// The number that it was posted with.
    pub id: u64,
    /// What it did, or why it failed.
    pub outcome: Result<Outcome, Failure>,
    /// Its buffer, if it had one. That of a receive has the length of what was put in it.
    pub buffer: Option<Buffer>,
    /// Its queue pair's [cookie](crate::rdma::QueuePairConfig::cookie). A shared receive has none if its queue pair
    /// has been dropped, since the cookie may be another's by now.
    pub cookie: Option<u64>,
    /// Its queue pair's [number](crate::rdma::QueuePair::number), or 0 for a shared receive that none had taken.
    pub queue_pair: u32,
}

impl Completion {
    #[inline(always)]
    pub(super) fn new(id: u64, outcome: Result<Outcome, Failure>, buffer: Option<Buffer>) -> Self {
        Self { id, outcome, buffer, cookie: None, queue_pair: 0 }
    }

    #[inline(always)]
    pub(super) fn of(self, queue_pair: u32, cookie: Option<u64>) -> Self {
        Self { cookie, queue_pair, ..self }
    }
}

/// What a request did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Outcome {
    /// A send, write, read, registration or invalidation is done.
    Done,
    /// An atomic operation is done, and found this value.
    Fetched(u64),
    /// A message has arrived.
    Received(Message),
    /// The peer has written to a region, and used up a receive to say so.
    Written(Message),
}

/// What has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Message {
    /// Its length in bytes.
    pub length: u32,
    /// The number that the sender added, if it did.
    pub immediate: Option<u32>,
    /// The key of the fast region that it closed, if it did.
    pub invalidated: Option<u32>,
    /// The [number](crate::rdma::QueuePair::number) of the queue pair that it came to.
    pub queue_pair: u32,
    /// Where a datagram came from.
    pub origin: Option<Origin>,
}

/// The sender of a datagram. The card does not report a RoCE sender's MAC address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Origin {
    /// Its queue pair.
    pub queue_pair: u32,
    /// Its global address, unless it sent over InfiniBand without a global route header.
    pub gid: Option<Gid>,
    /// Its local address on InfiniBand, and 0 on RoCE.
    pub lid: u16,
    /// The service level on InfiniBand; on RoCE the priority of its VLAN tag, or 0.
    pub service_level: u8,
}

/// Which of the port's addresses a datagram came to. Only queue pair 1 has several, and needs to know.
#[derive(Clone, Copy, Default)]
#[cfg_attr(not(feature = "infiniband"), expect(dead_code))]
pub(crate) struct Landing {
    pub(crate) gid: Gid,
    /// Its P_Key on InfiniBand; on RoCE its VLAN tag, or 0.
    pub(crate) tag: u16,
    /// The low bits of its LID.
    pub(crate) path_bits: u8,
}
