//! What a target is called, whom it admits, and how much it takes.

use crate::Error;
use crate::nvme::{Nqn, PORT};

pub(in crate::nvme) const MOST_BUFFERS: usize = 32;
/// The least that a controller can state as its longest transfer.
pub(in crate::nvme) const SMALLEST_BUFFER: usize = 8 << 10;
/// The largest power of two that a keyed SGL descriptor can name.
const LARGEST_BUFFER: usize = 8 << 20;

/// The hosts that a target admits.
#[derive(Clone, Copy, Debug)]
pub enum Hosts<'a> {
    /// Those that give one of these names.
    Only(&'a [Nqn]),
    /// All.
    Any,
}

impl Hosts<'_> {
    pub(super) fn admit(self, host: &Nqn) -> bool {
        match self {
            Self::Only(hosts) => hosts.contains(host),
            Self::Any => true,
        }
    }
}

/// The settings of a [`Target`](crate::nvme::Target).
#[derive(Clone, Debug)]
#[must_use]
pub struct TargetConfig<'a> {
    pub(super) name: Nqn,
    pub(super) hosts: Hosts<'a>,
    pub(in crate::nvme) port: u16,
    pub(super) io_queues: u16,
    pub(super) buffers: usize,
    pub(super) buffer_bytes: usize,
    pub(super) uuid: [u8; 16],
}

impl<'a> TargetConfig<'a> {
    /// For the subsystem of that name.
    pub fn new(name: Nqn, hosts: Hosts<'a>) -> Self {
        Self {
            uuid: name.uuid(),
            name,
            hosts,
            port: PORT,
            io_queues: 4,
            buffers: 16,
            buffer_bytes: 128 << 10,
        }
    }

    /// The port to listen on: 4420 by default.
    pub fn port(mut self, port: u16) -> Self {
        self.port = port;
        self
    }

    /// How many I/O queues a controller has: 4 by default. Each takes one of the target's places.
    pub fn io_queues(mut self, count: u16) -> Self {
        self.io_queues = count;
        self
    }

    /// How many transfers can be under way on an I/O queue, up to 32, and the longest: a power of two from 8 KiB to
    /// 8 MiB. The default is 16 of 128 KiB.
    pub fn buffers(mut self, count: usize, bytes: usize) -> Self {
        (self.buffers, self.buffer_bytes) = (count, bytes);
        self
    }

    /// What hosts recognise the namespace by. By default it follows from the subsystem's name.
    pub fn uuid(mut self, uuid: [u8; 16]) -> Self {
        self.uuid = uuid;
        self
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        let fault = if self.name.as_str() == Nqn::DISCOVERY {
            "a subsystem cannot have the discovery service's name"
        } else if !(1..u16::MAX).contains(&self.io_queues) {
            "a controller has from 1 to 65,534 I/O queues"
        } else if !(1..=MOST_BUFFERS).contains(&self.buffers) {
            "a queue has from 1 to 32 buffers"
        } else if !self.buffer_bytes.is_power_of_two()
            || !(SMALLEST_BUFFER..=LARGEST_BUFFER).contains(&self.buffer_bytes)
        {
            "a target's buffers have a power of two of bytes, from 8 KiB to 8 MiB"
        } else {
            return Ok(());
        };
        Err(Error::Invalid(fault))
    }
}
