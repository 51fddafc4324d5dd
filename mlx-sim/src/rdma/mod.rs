//! Queue pairs, and the InfiniBand transport that they speak over RoCE or an InfiniBand link.
//!
//! A request is read from its ring (`request`), cut into packets (`requester`, `packet`), wrapped for the
//! link (`network`) and sent (`delivery`). At the far end the `responder` or `datagram` puts it in memory.

mod addresses;
mod agent;
mod capabilities;
mod congestion;
mod cross_channel;
mod datagram;
mod delivery;
mod extended;
mod infiniband;
mod management;
mod memory;
mod migration;
mod network;
mod packet;
mod queue_pair;
mod receive;
mod registration;
mod released;
mod request;
mod requester;
mod responder;
mod responses;
mod transitions;

pub(crate) use self::released::Footprint;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use mlx_regs::address::RoceAddress;
use mlx_regs::counter::QueryQueueCountersReply;

pub(crate) use self::capabilities::{assume_atomics, assume_rdma};
pub(crate) use self::infiniband::InfinibandPort;
pub(crate) use self::management::{LocalRoute, ManagementPacket};
pub(crate) use self::network::{link_checksum, mark_congested};
pub(crate) use self::registration::Privilege;

/// A port's address on any kind of RDMA network.
type Gid = [u8; 16];

/// The function's RDMA objects and settings.
#[derive(Default)]
pub(crate) struct Rdma {
    pairs: BTreeMap<u32, Box<queue_pair::QueuePair>>,
    shared_queues: BTreeMap<u32, receive::SharedQueue>,
    addresses: BTreeMap<u16, RoceAddress>,
    /// The queue pairs that are attached to each multicast group.
    groups: BTreeMap<Gid, BTreeSet<u32>>,
    /// What the driver has called the node, if anything.
    description: Vec<u8>,
    congestion: congestion::Congestion,
    pub(crate) counters: BTreeMap<u8, QueryQueueCountersReply>,
    /// Packets on their way back into the function, each with a queue pair that must not get it.
    looped: VecDeque<(Vec<u8>, Option<u32>)>,
    /// The queue pairs that wait on each completion queue.
    waiting: BTreeMap<u32, BTreeSet<u32>>,
    /// The queue pairs in error, and when their receive rings are next looked at.
    failed: BTreeSet<u32>,
    next_sweep: Duration,
}

/// Adds one to a counter of a queue pair's set: `tally!(self, pair, name)`.
macro_rules! tally {
    ($model:expr, $pair:expr, $counter:ident) => {{
        let set = $model.function.objects.rdma.counters.entry($pair.context.counter_set_id());
        let set = set.or_insert(mlx_regs::counter::QueryQueueCountersReply::ZERO);
        pastey::paste! { set.[<set_ $counter>](set.$counter().wrapping_add(1)) };
    }};
}
use tally;
