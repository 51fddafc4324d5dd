//! The options of an IPoIB interface.

use super::groups::Entry;
use super::neighbours::Neighbour;
use crate::infiniband::lane::Shape;
use crate::rdma::{Domain, LocalAddress, QueuePairConfig, RdmaError};
use crate::{Error, EventQueue, MemoryNeeds};

/// A longer datagram than its buffer would stop the queue pair, so each takes the largest.
pub(super) const DATAGRAM_BYTES: usize = 4096;
pub(super) const GROUPS: usize = 16;
const FULL_MEMBER: u16 = 1 << 15;

/// The partition, mode and size of an [`Ipoib`](super::Ipoib) interface.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct IpoibConfig<'a> {
    pub(super) depth: usize,
    pub(super) neighbours: usize,
    pub(super) partition: u16,
    /// The MTU of connected mode.
    pub(super) connected: Option<usize>,
    pub(super) connections: usize,
    pub(super) events: Option<&'a EventQueue>,
}

impl<'a> IpoibConfig<'a> {
    /// The largest MTU of connected mode, which is the one that Linux sets.
    pub const LARGEST_MTU: usize = 65_520;

    /// The defaults that each method names.
    pub const fn new() -> Self {
        Self { depth: 64, neighbours: 32, partition: u16::MAX, connected: None, connections: 8, events: None }
    }

    /// The buffers of 4 KiB for each direction, at least 8: 64 by default. Connected mode has as many again,
    /// of its MTU.
    pub const fn depth(mut self, buffers: usize) -> Self {
        self.depth = buffers;
        self
    }

    /// How many neighbours it remembers, up to 4,096: 32 by default.
    pub const fn neighbours(mut self, neighbours: usize) -> Self {
        self.neighbours = neighbours;
        self
    }

    /// The key of its partition, whose top bit does not count: by default 0xffff. The interface is down
    /// while the port lacks the key.
    #[doc(alias = "pkey")]
    pub const fn partition(mut self, key: u16) -> Self {
        self.partition = key | FULL_MEMBER;
        self
    }

    /// Connected mode, with an MTU from 4,096 to [`LARGEST_MTU`](Self::LARGEST_MTU). The default is datagram mode.
    pub const fn connected(mut self, mtu: usize) -> Self {
        self.connected = Some(mtu);
        self
    }

    /// How many connections it has at most in connected mode, from 2 to 4,096: 8 by default. A neighbour takes
    /// one for each direction. They also count among those of the
    /// [`ManagementConfig`](crate::infiniband::ManagementConfig::connections), which must have more.
    pub const fn connections(mut self, connections: usize) -> Self {
        self.connections = connections;
        self
    }

    /// Lets it be armed, to raise an event there when a packet arrives. In connected mode it counts as two queues.
    pub const fn notify(mut self, events: &'a EventQueue) -> Self {
        self.events = Some(events);
        self
    }

    /// The memory that it takes, on a CPU with cache lines of `cache_line` bytes.
    pub const fn memory(&self, cache_line: usize) -> MemoryNeeds {
        let neighbours = self.neighbours.saturating_mul(size_of::<Option<Neighbour>>());
        let datagrams = (self.lane().memory(cache_line).plus(Domain::MEMORY).plus(LocalAddress::MEMORY))
            .plus(MemoryNeeds::private(neighbours.saturating_add(GROUPS * size_of::<Option<Entry>>()), 2))
            .plus(MemoryNeeds::objects(GROUPS));
        match self.connected {
            Some(mtu) => datagrams.plus(super::connected::memory(self, mtu, cache_line)),
            None => datagrams,
        }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        Error::check_range("the depth of an IPoIB interface", self.depth, 8, 1 << 14)?;
        Error::check_range("the number of neighbours", self.neighbours, 1, 4096)?;
        Error::check_range("the connections of an IPoIB interface", self.connections, 2, 4096)?;
        if let Some(mtu) = self.connected {
            Error::check_range("the MTU of connected mode", mtu, DATAGRAM_BYTES, Self::LARGEST_MTU)?;
        }
        Ok(RdmaError::check_address(self.partition != FULL_MEMBER, "no partition has the key 0 or 0x8000")?)
    }

    pub(super) const fn lane(&self) -> Shape<'a> {
        // The broadcast group says what the key is.
        let config = QueuePairConfig::datagram(0);
        Shape { config, depth: self.depth, receives: self.depth, bytes: DATAGRAM_BYTES, events: self.events }
    }
}

impl Default for IpoibConfig<'_> {
    fn default() -> Self {
        Self::new()
    }
}
