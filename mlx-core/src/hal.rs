//! What a platform provides: registers, memory, barriers, time and control of the PCI function.

pub mod conformance;

use core::alloc::Layout;
use core::fmt;
use core::ptr::NonNull;
use core::time::Duration;

/// An address as the card sees it. It is never a pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[doc(alias = "IOVA")]
pub struct DeviceAddress(pub u64);

/// Memory that both the CPU and the card can reach, contiguous for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct DmaMemory {
    /// Where the CPU finds it.
    pub pointer: NonNull<u8>,
    /// Where the card finds it.
    pub address: DeviceAddress,
}

/// What device-visible memory is for, which decides how it may be cached. Treat an unknown kind as `Coherent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum DmaKind {
    /// Rings, doorbell records and mailboxes. Barriers alone must make each side's writes visible.
    Coherent,
    /// Packet buffers. They may be cached: the driver calls [`Hal::clean`] and [`Hal::invalidate`].
    Packets,
    /// Pages lent to the card's firmware. The CPU never touches them.
    Firmware,
}

/// Facts about the platform and the PCI function. Start from [`Properties::new`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Properties {
    /// The size of BAR 0 in bytes.
    pub register_bytes: usize,
    /// The PCI device id. It is shown to people, and decides nothing.
    pub device_id: u16,
    /// How many MSI-X vectors are set up, counting from 0. With none, the driver can only be polled.
    /// A platform that uses the INTx pin instead has 1, and calls [`Hal::clear_interrupt_pin`].
    pub interrupt_vectors: u16,
    /// The CPU's page size in bytes.
    pub page_size: usize,
    /// The CPU's largest cache line in bytes. No two packet buffers share one.
    pub cache_line: usize,
    /// Whether [`Hal::write64`] reaches the card as one write. If not, each queue gets a doorbell page
    /// of its own, so that the halves of two doorbells cannot interleave.
    pub atomic_doorbells: bool,
    /// Whether the doorbell pages are mapped write-combining.
    pub write_combining: bool,
}

impl Properties {
    /// A polled function with 4 KiB pages and 64-byte cache lines, whose doorbells are atomic if the
    /// CPU is 64-bit.
    pub const fn new(device_id: u16, register_bytes: usize) -> Self {
        Self {
            register_bytes,
            device_id,
            interrupt_vectors: 0,
            page_size: 4096,
            cache_line: 64,
            atomic_doorbells: usize::BITS >= 64,
            write_combining: false,
        }
    }
}

/// Why the platform could not do what the driver asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[repr(usize)]
pub enum HalError {
    /// There is too little memory of the kind asked for.
    OutOfMemory {
        /// The bytes that are still free, if the platform knows.
        available: Option<usize>,
    },
    /// The function does not answer on the bus.
    Removed,
    /// Anything else.
    Other {
        /// What failed and, where possible, what would mend it.
        what: &'static str,
        /// The platform's own error number, or 0.
        code: i32,
    },
}

impl fmt::Display for HalError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutOfMemory { available: Some(bytes) } => {
                write!(f, "only {bytes} bytes of memory are free")
            }
            Self::OutOfMemory { available: None } => f.write_str("out of memory"),
            Self::Removed => f.write_str("the card does not answer on the bus"),
            Self::Other { what, code: 0 } => f.write_str(what),
            Self::Other { what, code } => write!(f, "{what} (error {code})"),
        }
    }
}

impl core::error::Error for HalError {}

/// One PCI function of a card, and the platform around it.
///
/// Register values are numbers: the implementation stores and loads them big-endian.
///
/// # Safety
///
/// The implementer promises that:
///
/// - While this value lives, nothing else drives the function.
/// - Allocations have the size and alignment asked for (device addresses too), overlap nothing else,
///   and stay valid until they are freed, even if this value is moved. Device-visible memory is zeroed.
/// - Memory that was never freed is never reused, even after this value is dropped: the driver
///   leaks what the card may still write to.
/// - Barriers, cache upkeep, bus mastering and reset do what their descriptions say.
/// - Barriers and cache upkeep never unwind: they are called while buffers change hands.
pub unsafe trait Hal: Send + Sync + 'static {
    /// Facts that do not change while this value lives.
    fn properties(&self) -> Properties;

    /// Reads the word at `offset` in BAR 0. A function that is gone reads as all ones.
    ///
    /// # Safety
    ///
    /// `offset` is a multiple of 4, and the word lies within [`Properties::register_bytes`].
    unsafe fn read32(&self, offset: usize) -> u32;

    /// Writes the word at `offset` in BAR 0. Register writes reach the card in program order.
    ///
    /// # Safety
    ///
    /// As for [`read32`](Self::read32); and the write must not make the card touch memory that
    /// was not lent to it.
    unsafe fn write32(&self, offset: usize, value: u32);

    /// Writes a 64-bit doorbell and sends it on its way, out of any write-combining buffer. A CPU that
    /// cannot do so at once writes the high half at `offset`, then the low half at `offset + 4`.
    ///
    /// # Safety
    ///
    /// As for [`write32`](Self::write32), with `offset` a multiple of 8.
    unsafe fn write64(&self, offset: usize, value: u64);

    /// Copies a whole request to a doorbell page (BlueFlame), bytes in order, and sends it on its way. The
    /// driver calls this only if the pages are [write-combining](Properties::write_combining). The default
    /// writes just the doorbell that the request starts with, which is always enough.
    ///
    /// # Safety
    ///
    /// As for [`write32`](Self::write32), for all the bytes, with `offset` a multiple of 64.
    #[inline(always)]
    unsafe fn write_blocks(&self, offset: usize, blocks: &[[u8; 64]])
    where
        Self: Sized,
    {
        if let Some(&doorbell) = blocks.as_flattened().first_chunk() {
            // SAFETY: the caller's promise.
            unsafe { self.write64(offset, u64::from_be_bytes(doorbell)) }
        }
    }

    /// Allocates zeroed, device-visible memory. `layout` is never empty, nor aligned to more than 4096.
    fn allocate_dma(&self, layout: Layout, kind: DmaKind) -> Result<DmaMemory, HalError>;

    /// Frees device-visible memory.
    ///
    /// # Safety
    ///
    /// The arguments are those of one [`allocate_dma`](Self::allocate_dma) on this value, and neither
    /// the CPU nor any card will touch the memory again.
    unsafe fn free_dma(&self, memory: DmaMemory, layout: Layout, kind: DmaKind);

    /// Allocates memory for the driver's own books, which the card should not be able to reach.
    /// `layout` is never empty.
    fn allocate_private(&self, layout: Layout) -> Result<NonNull<u8>, HalError>;

    /// Frees private memory.
    ///
    /// # Safety
    ///
    /// The arguments are those of one [`allocate_private`](Self::allocate_private) on this value, and
    /// the memory is not used again.
    unsafe fn free_private(&self, pointer: NonNull<u8>, layout: Layout);

    /// Lets this function reach memory that was allocated elsewhere, such as another function's packet
    /// pool. The same memory may be mapped several times, and is then unmapped as often.
    ///
    /// A platform with one function may refuse. The conformance check tries this last, so its other parts still count.
    ///
    /// # Safety
    ///
    /// The memory is aligned to 4096 at both ends, and stays allocated until it is unmapped.
    unsafe fn map(&self, memory: NonNull<[u8]>) -> Result<DeviceAddress, HalError>;

    /// Undoes one [`map`](Self::map).
    ///
    /// # Safety
    ///
    /// The arguments are that call's, and the card will not use this mapping again.
    unsafe fn unmap(&self, memory: NonNull<[u8]>, address: DeviceAddress);

    /// The card sees earlier writes to memory before later ones. On Arm, `dmb oshst`.
    fn write_barrier(&self);

    /// Earlier reads of memory finish before later reads and writes. On Arm, `dmb oshld`.
    fn read_barrier(&self);

    /// The card sees earlier writes to memory before later writes to its registers. On Arm, `dsb st`.
    fn doorbell_barrier(&self);

    /// Writes the cached lines of packet memory back, so that the card reads what the CPU wrote. The driver
    /// also calls it before the card writes a buffer, so that no dirty line lands on the frame. Discarding those
    /// lines instead would bring back bytes that the program had wiped.
    ///
    /// # Safety
    ///
    /// The memory lies in a [`DmaKind::Packets`] allocation, and the caller owns every line it touches.
    #[inline(always)]
    unsafe fn clean(&self, _memory: NonNull<[u8]>) {}

    /// Discards the cached lines of packet memory. The driver calls it before the CPU reads what the card wrote.
    ///
    /// # Safety
    ///
    /// As for [`clean`](Self::clean).
    #[inline(always)]
    unsafe fn invalidate(&self, _memory: NonNull<[u8]>) {}

    /// Lowers the INTx pin, which stays raised from an armed event queue's next event until this. Call it
    /// before serving the device and its event queues, so that a later event raises the pin again. MSI-X does
    /// not need it.
    #[doc(alias = "INTx")]
    fn clear_interrupt_pin(&self) {
        use mlx_regs::init::offset::{CLEAR_INTERRUPT, STATE};
        if self.properties().register_bytes >= CLEAR_INTERRUPT + 4 {
            // SAFETY: both words lie within the BAR, and the write only lowers the pin. The read cannot pass it.
            unsafe {
                self.write32(CLEAR_INTERRUPT, 1);
                self.read32(STATE);
            }
        }
    }

    /// The time since some fixed moment. It never goes back.
    fn now(&self) -> Duration;

    /// Lets the function reach memory.
    ///
    /// # Safety
    ///
    /// The function holds no address of memory that has been freed, as is so after a reset.
    unsafe fn enable_bus_master(&self) -> Result<(), HalError>;

    /// Stops the function from reaching memory. On success, its earlier writes have all landed.
    fn disable_bus_master(&self) -> Result<(), HalError>;

    /// Starts a reset of the function, which makes it forget every object and address.
    fn start_reset(&self) -> Result<(), HalError>;

    /// Whether that reset has ended, with BAR 0 and the interrupts usable as they were before it.
    fn reset_finished(&self) -> Result<bool, HalError>;
}

/// A platform that can put a physical function's VFs on the bus, for
/// [`Device::set_virtual_functions`](crate::Device::set_virtual_functions). It is apart from [`Hal`], so that an image
/// without VFs has none of it.
pub trait SrIov: Hal {
    /// How many the function can have. Without the SR-IOV capability it is 0.
    fn most_virtual_functions(&self) -> Result<u16, HalError>;

    /// Starts enabling that many, or disabling all. The count moves only to or from 0; if it is so already, nothing
    /// happens. After a reset, the driver asks again for the count that it had.
    fn start_virtual_functions(&self, count: u16) -> Result<(), HalError>;

    /// Whether that has ended. Neither call waits.
    fn virtual_functions_ready(&self) -> Result<bool, HalError>;
}
