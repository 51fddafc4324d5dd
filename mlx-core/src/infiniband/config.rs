//! The options of a port's management.

use mlx_regs::queue_pair::Service as Code;

use super::lane::Shape;
use super::management::Books;
use super::{administration, connection};
use crate::rdma::{Domain, LocalAddress, QueuePairConfig};
use crate::{EventQueue, MemoryNeeds};

/// The datagrams that each queue pair can have under way in each direction, at least: twice a subnet manager's window.
pub(super) const DEPTH: usize = 64;
/// What datagrams to queue pair 1 carry.
const GENERAL_SERVICES_KEY: u32 = 0x8001_0000;

/// The link and the size of a [`Management`](super::Management).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ManagementConfig<'a> {
    pub(super) address: Option<&'a LocalAddress>,
    pub(super) connections: usize,
    events: Option<&'a EventQueue>,
}

impl<'a> ManagementConfig<'a> {
    /// For an InfiniBand port, which need not be active yet.
    pub const fn infiniband() -> Self {
        Self { address: None, connections: 16, events: None }
    }

    /// For the connection manager alone, on a RoCE address. [More](super::Management::add_address) can follow.
    pub const fn roce(address: &'a LocalAddress) -> Self {
        Self { address: Some(address), ..Self::infiniband() }
    }

    /// How many connections there can be at once, up to 262,144: 16 by default. Queue pair 1 has room for a message
    /// from each, up to 16,384.
    pub const fn connections(mut self, connections: usize) -> Self {
        self.connections = connections;
        self
    }

    /// Lets it be armed, to raise an event there when a datagram arrives. It counts as two queues.
    pub const fn notify(mut self, events: &'a EventQueue) -> Self {
        self.events = Some(events);
        self
    }

    /// The memory that it takes, on a CPU with cache lines of `cache_line` bytes.
    pub const fn memory(&self, cache_line: usize) -> MemoryNeeds {
        let lane = self.lane(Code::GENERAL_MANAGEMENT).memory(cache_line);
        let subnet = self.lane(Code::SUBNET_MANAGEMENT).memory(cache_line).plus(LocalAddress::ENTRY_MEMORY);
        let both = if self.address.is_some() { lane } else { lane.plus(subnet) };
        both.plus(Domain::MEMORY)
            .plus(MemoryNeeds::objects(3))
            .plus(MemoryNeeds::private(size_of::<Books>(), 1))
            .plus(super::transport::Inbox::MEMORY)
            .plus(administration::Queries::MEMORY)
            .plus(connection::Connections::memory(self.connections))
    }

    /// What each further address takes, beyond its own memory.
    pub const fn memory_for_address(&self, cache_line: usize) -> MemoryNeeds {
        let entries = MemoryNeeds::items::<[u8; 256]>(4);
        let lane = Self::PARTITION_LANE.memory(cache_line).plus(LocalAddress::ENTRY_MEMORY);
        if self.address.is_some() { entries } else { entries.plus(lane) }
    }

    /// It only sends.
    pub(super) const PARTITION_LANE: Shape<'static> = Shape {
        config: QueuePairConfig::datagram(GENERAL_SERVICES_KEY).sending_as_general_services(),
        depth: DEPTH,
        receives: 0,
        bytes: size_of::<mlx_fabric::Mad>(),
        events: None,
    };

    pub(super) const fn lane(&self, service: Code) -> Shape<'a> {
        // A connection has one message on its way, and each peer a window of requests besides.
        let wanted = if self.connections < 1 << 13 { self.connections + DEPTH * 3 / 4 } else { 1 << 14 };
        let (key, receives) = match service {
            Code::GENERAL_MANAGEMENT => (GENERAL_SERVICES_KEY, wanted.next_power_of_two()),
            _ => (0, DEPTH),
        };
        let config = QueuePairConfig::datagram(key).management(service);
        Shape { config, depth: DEPTH, receives, bytes: size_of::<mlx_fabric::Mad>(), events: self.events }
    }
}
