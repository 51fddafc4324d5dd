//! The options of bring-up.

use core::fmt;
use core::time::Duration;

use mlx_regs::event::EventEntry;

use super::backlog::Backlog;
use super::control::Control;
use super::pages::PageStore;
use crate::MemoryNeeds;
use crate::command::{CommandObserver, CommandQueue, Request};
use crate::dma::{Lease, PAGE, Ring, Shared};
use crate::queue::{Events, Function};

/// How to bring a device up.
#[derive(Clone, Copy)]
#[must_use]
pub struct Config {
    pub(crate) mtu: Option<usize>,
    pub(crate) enable_port: bool,
    pub(crate) start_timeout_ms: u32,
    pub(crate) command_timeout_ms: Option<u32>,
    pub(crate) most_firmware_pages: usize,
    pub(crate) most_function_pages: u32,
    pub(crate) observer: Option<&'static dyn CommandObserver>,
    pub(crate) recoverable: bool,
    pub(crate) host_order_atomics: bool,
}

impl Config {
    /// An MTU of 1500, with the port enabled.
    pub const fn new() -> Self {
        Self {
            mtu: Some(1500),
            enable_port: true,
            start_timeout_ms: 120_000,
            command_timeout_ms: None,
            most_firmware_pages: (1 << 30) / PAGE,
            most_function_pages: (128 << 20) / PAGE as u32,
            observer: None,
            recoverable: false,
            host_order_atomics: false,
        }
    }

    /// The IP MTU of an Ethernet port. See [`Device::set_mtu`](crate::Device::set_mtu).
    pub const fn mtu(mut self, bytes: usize) -> Self {
        self.mtu = Some(bytes);
        self
    }

    /// Takes the MTU that the port has, rather than setting one.
    pub const fn keep_mtu(mut self) -> Self {
        self.mtu = None;
        self
    }

    /// Whether to enable an Ethernet port. With `false` it stays as it was.
    pub const fn enable_port(mut self, enable: bool) -> Self {
        self.enable_port = enable;
        self
    }

    /// How long firmware may take to start. The default is 120 s, as in Linux.
    pub const fn start_timeout(mut self, timeout: Duration) -> Self {
        self.start_timeout_ms = milliseconds(timeout);
        self
    }

    /// How long a command may take. The default is 60 s, or longer if firmware asks for that.
    pub const fn command_timeout(mut self, timeout: Duration) -> Self {
        self.command_timeout_ms = Some(milliseconds(timeout));
        self
    }

    /// The most memory that firmware is lent, whatever it asks for. The default is 1 GiB.
    pub const fn firmware_memory_limit(mut self, bytes: usize) -> Self {
        self.most_firmware_pages = bytes / PAGE;
        self
    }

    /// The most memory that firmware is lent for one VF. The default is 128 MiB. All VFs together get at most half of
    /// [`firmware_memory_limit`](Self::firmware_memory_limit).
    pub const fn virtual_function_memory_limit(mut self, bytes: usize) -> Self {
        self.most_function_pages =
            if bytes / PAGE > u32::MAX as usize { u32::MAX } else { (bytes / PAGE) as u32 };
        self
    }

    /// Shows every command and its reply to `observer`.
    pub const fn observer(mut self, observer: &'static dyn CommandObserver) -> Self {
        self.observer = Some(observer);
        self
    }

    /// Has the device keep what [`Device::recover`](crate::Device::recover) needs. That takes private memory beyond
    /// the figures of the `memory` methods: about 2 KiB for each queue, and 1 KiB for each address and flow
    /// group, and twice that during a recovery.
    pub const fn recoverable(mut self) -> Self {
        self.recoverable = true;
        self
    }

    /// Has a card that can do so leave what an atomic operation fetched in the host's byte order, as under Linux,
    /// and not big-endian. Only [dynamic queue pairs](crate::rdma::dynamic) show the difference.
    #[cfg(feature = "rdma")]
    pub const fn host_order_atomics(mut self) -> Self {
        self.host_order_atomics = true;
        self
    }

    /// The memory that a device takes, without its queues, if firmware asks for all that
    /// [`firmware_memory_limit`](Self::firmware_memory_limit) allows. Set that limit to get a close figure.
    pub const fn memory(&self) -> MemoryNeeds {
        let private = size_of::<Control>() + Shared::<Function>::BYTES + Lease::<Events>::BYTES;
        CommandQueue::memory(Request::INLINE + self.most_firmware_pages * 8)
            .plus(MemoryNeeds::coherent(Ring::memory(
                Events::entries(Control::UNREAD_EVENTS) * EventEntry::SIZE,
            )))
            .plus(MemoryNeeds::private(private, 6))
            .plus(Backlog::MEMORY)
            .plus(super::books::MEMORY)
            .plus(PageStore::memory(self.most_firmware_pages))
            .plus(MemoryNeeds::objects(16))
    }
}

const fn milliseconds(duration: Duration) -> u32 {
    if duration.as_millis() > u32::MAX as u128 { u32::MAX } else { duration.as_millis() as u32 }
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("mtu", &self.mtu)
            .field("enable_port", &self.enable_port)
            .finish_non_exhaustive()
    }
}
