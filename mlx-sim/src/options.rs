//! What may differ between two cards of one profile.

use crate::choices::{Ethernet, Firmware, Optional, Rdma, Subnet};
use crate::{Loop, Profile};

/// How a [`Card`](crate::Card) and its in-process platform behave. Start from [`Options::new`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) seed: Option<u64>,
    pub(crate) firmware: Firmware,
    pub(crate) optional: Optional,
    pub(crate) ethernet: Ethernet,
    pub(crate) rdma: Rdma,
    pub(crate) subnet: Subnet,
    pub(crate) mac: Option<[u8; 6]>,
    pub(crate) boot_pages: Option<i32>,
    pub(crate) init_pages: Option<i32>,
    pub(crate) reclaim_limit: Option<usize>,
    pub(crate) eswitch_manager: bool,
    pub(crate) virtual_functions: u8,
    /// The vport of a function that another manages.
    pub(crate) member: Option<u16>,
    pub(crate) roce: bool,
    pub(crate) subnet_managed: bool,
    pub(crate) lid: Option<u16>,
    pub(crate) partitions: &'static [u16],
    pub(crate) broken_loops: &'static [Loop],
    pub(crate) log_sends: bool,
    pub(crate) address_base: u64,
    pub(crate) coherent_packets: bool,
    pub(crate) atomic_doorbells: bool,
    pub(crate) write_combining: bool,
    pub(crate) interrupt_vectors: Option<u16>,
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl Options {
    /// A card that finishes all work at once, on a coherent 64-bit platform.
    pub const fn new() -> Self {
        Self {
            seed: None,
            firmware: Firmware::DEFAULT,
            optional: Optional::DEFAULT,
            ethernet: Ethernet::DEFAULT,
            rdma: Rdma::DEFAULT,
            subnet: Subnet::DEFAULT,
            mac: None,
            boot_pages: None,
            init_pages: None,
            reclaim_limit: None,
            eswitch_manager: false,
            virtual_functions: 8,
            member: None,
            roce: true,
            subnet_managed: true,
            lid: None,
            partitions: &[],
            broken_loops: &[],
            log_sends: false,
            address_base: 0x7_0000_0000,
            coherent_packets: true,
            atomic_doorbells: true,
            write_combining: false,
            interrupt_vectors: None,
        }
    }

    /// Makes every [`Choice`](crate::Choice) that is not set singly, before or after this call. What a seed
    /// picks for one choice does not depend on which others exist.
    pub const fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// The permanent address. By default each card that a process makes gets the next of a series.
    pub const fn mac(mut self, mac: [u8; 6]) -> Self {
        self.mac = Some(mac);
        self
    }

    /// The count that firmware gives when asked for its boot pages. Zero or less means none.
    pub const fn boot_pages(mut self, pages: i32) -> Self {
        self.boot_pages = Some(pages);
        self
    }

    /// The count that firmware gives when asked for its init pages. Zero or less means none. By default it follows
    /// [`start_pages`](Self::start_pages).
    pub const fn init_pages(mut self, pages: i32) -> Self {
        self.init_pages = Some(pages);
        self
    }

    /// The most pages that one reclaim returns. With 0, they never come back.
    pub const fn reclaim_limit(mut self, pages: usize) -> Self {
        self.reclaim_limit = Some(pages);
        self
    }

    /// Makes a [`Profile::BlueField`] a [`Profile::BlueFieldDpu`].
    pub const fn eswitch_manager(mut self, manager: bool) -> Self {
        self.eswitch_manager = manager;
        self
    }

    /// The most virtual functions that a profile [with an e-switch](Profile::has_switch) offers. The default is 8.
    pub const fn virtual_functions(mut self, most: u8) -> Self {
        self.virtual_functions = most;
        self
    }

    pub(crate) fn most_functions(&self, profile: Profile) -> u16 {
        if profile.has_switch() { self.virtual_functions.into() } else { 0 }
    }

    /// With `false`, an Ethernet profile offers no RDMA. The recorded cards and an InfiniBand port always do.
    pub const fn roce(mut self, roce: bool) -> Self {
        self.roce = roce;
        self
    }

    /// If true, the default, an InfiniBand port starts as a subnet manager would have left it: active, and
    /// plugged into a switch that leads nowhere. If false, it is unplugged and has no LID.
    pub const fn subnet_managed(mut self, managed: bool) -> Self {
        self.subnet_managed = managed;
        self
    }

    /// The LID of a managed InfiniBand port. By default it follows from the permanent address.
    pub const fn lid(mut self, lid: u16) -> Self {
        self.lid = Some(lid);
        self
    }

    /// The partition keys of a managed InfiniBand port, from index 1 to at most 127. Index 0 holds 0xffff.
    pub const fn partitions(mut self, keys: &'static [u16]) -> Self {
        self.partitions = keys;
        self
    }

    /// Has these loops silently do nothing, so that what should go round them reaches the wire. No seed does this.
    pub const fn broken_loops(mut self, loops: &'static [Loop]) -> Self {
        self.broken_loops = loops;
        self
    }

    /// Keeps a copy of each send request for [`Card::sends`](crate::Card::sends).
    pub const fn log_sends(mut self, log: bool) -> Self {
        self.log_sends = log;
        self
    }

    /// Where the in-process platform's device addresses start.
    pub const fn address_base(mut self, base: u64) -> Self {
        self.address_base = base;
        self
    }

    /// If false, the CPU and the card see each other's writes to packet buffers only after the
    /// in-process platform's `clean` and `invalidate`.
    pub const fn coherent_packets(mut self, coherent: bool) -> Self {
        self.coherent_packets = coherent;
        self
    }

    /// If false, the in-process platform writes each doorbell as two words, like a 32-bit CPU.
    pub const fn atomic_doorbells(mut self, atomic: bool) -> Self {
        self.atomic_doorbells = atomic;
        self
    }

    /// If true, the in-process platform says that doorbell pages are write-combining, and so takes BlueFlame.
    pub const fn write_combining(mut self, combining: bool) -> Self {
        self.write_combining = combining;
        self
    }

    /// Limits the MSI-X vectors that the in-process platform reports. By default it has all the card's.
    pub const fn interrupt_vectors(mut self, vectors: u16) -> Self {
        self.interrupt_vectors = Some(vectors);
        self
    }
}
