//! One PCI function, opened through VFIO.

use std::alloc::{self, Layout};
use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use mlx_core::hal::{DeviceAddress, DmaKind, DmaMemory, Hal, HalError, Properties, SrIov};
use rustix::io::Errno;
use vfio_bindings::bindings::vfio::{VFIO_PCI_BAR0_REGION_INDEX, VFIO_PCI_CONFIG_REGION_INDEX};

use crate::error::{failed_to, hal_error};
use crate::group::{Membership, lock};
use crate::host::{DEFAULT_LOCKED_MEMORY, Host};
use crate::mapping::Mapping;
use crate::sriov::VirtualFunctions;
use crate::{Interrupt, Obstacle, OpenError, PciAddress, barrier, interrupt, ioctl};

const COMMAND_REGISTER: u64 = 4;
const BUS_MASTER: u16 = 1 << 2;

/// How to open a function.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Options {
    interrupt_vectors: u16,
    locked_memory: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl Options {
    /// Eight interrupt vectors, and 128 MiB of locked memory.
    pub const fn new() -> Self {
        Self { interrupt_vectors: 8, locked_memory: DEFAULT_LOCKED_MEMORY }
    }

    /// Sets up this many MSI-X vectors, or all that the function has if those are fewer. On a host that has no
    /// MSI there is one, which is the INTx pin.
    pub const fn interrupt_vectors(mut self, count: u16) -> Self {
        self.interrupt_vectors = count;
        self
    }

    /// Refuses at once, rather than in the middle of start-up, if the process may not lock this many bytes.
    /// It reserves nothing and limits nothing.
    pub const fn locked_memory(mut self, bytes: u64) -> Self {
        self.locked_memory = bytes;
        self
    }

    /// Opens and resets the function at `address`.
    pub fn open(self, address: PciAddress) -> Result<Vfio, OpenError> {
        if !barrier::KNOWN {
            return Err(failed_to("order memory accesses on this kind of processor")(Errno::NOTSUP));
        }
        let blocked = |obstacle| OpenError::Obstacle { address, obstacle };
        let function = Host::new("/", self.locked_memory).function(address).map_err(blocked)?;
        if let Some(obstacle) = function.obstacles.into_iter().next() {
            return Err(blocked(obstacle));
        }
        let membership = Membership::claim(function.iommu_group.ok_or(blocked(Obstacle::NoIommu))?, address)?;
        let device = membership.open_device()?;
        if !ioctl::was_reset(&device).map_err(failed_to("query the function"))? {
            return Err(blocked(Obstacle::NoReset));
        }

        let region = |index| ioctl::region(&device, index).map_err(failed_to("query the function's regions"));
        let (bar, config) = (region(VFIO_PCI_BAR0_REGION_INDEX)?, region(VFIO_PCI_CONFIG_REGION_INDEX)?);
        let registers =
            Mapping::registers(&device, bar.offset, bar.size as usize).map_err(failed_to("map BAR 0"))?;
        let interrupts = interrupt::set_up(&device, bar.offset, self.interrupt_vectors)?;

        let mut properties = Properties::new(function.device_id, registers.length());
        properties.interrupt_vectors = interrupts.len() as u16;
        properties.page_size = rustix::param::page_size();
        // Some Arm servers have 128-byte lines.
        properties.cache_line = if cfg!(target_arch = "aarch64") { 128 } else { 64 };
        Ok(Vfio {
            registers,
            device,
            membership,
            address,
            config_offset: config.offset,
            properties,
            interrupts,
            reset: Mutex::new(None),
            functions: VirtualFunctions::new(format!("/sys/bus/pci/devices/{address}").into()),
            opened: Instant::now(),
        })
    }
}

/// A PCI function that is bound to `vfio-pci`: the [`Hal`] for a Linux process.
///
/// When it is dropped, or the process dies, the kernel stops the function's DMA and resets it.
pub struct Vfio {
    // The first three drop in this order: the kernel stops the card once its registers are unmapped and
    // its file is closed, and only then may the group's memory go.
    registers: Mapping,
    device: File,
    membership: Membership,
    address: PciAddress,
    config_offset: u64,
    properties: Properties,
    interrupts: Vec<Interrupt>,
    /// The kernel's reset blocks and the driver's steps must not, so a thread waits for it.
    reset: Mutex<Option<JoinHandle<Result<(), HalError>>>>,
    functions: VirtualFunctions,
    opened: Instant,
}

impl Vfio {
    /// Opens and resets the function at `address`, with the default [`Options`].
    pub fn open(address: PciAddress) -> Result<Self, OpenError> {
        Options::new().open(address)
    }

    /// Where the function is.
    pub fn address(&self) -> PciAddress {
        self.address
    }

    /// That vector, if it was set up. The handle stays valid when this value moves into the driver.
    pub fn interrupt(&self, vector: u16) -> Option<Interrupt> {
        self.interrupts.get(usize::from(vector)).cloned()
    }

    /// As [`Hal::map`], for memory that the card may only read. The process need not be able to write it either.
    ///
    /// # Safety
    ///
    /// As for [`Hal::map`].
    pub unsafe fn map_for_reading(&self, memory: NonNull<[u8]>) -> Result<DeviceAddress, HalError> {
        self.membership.heap().map_with(memory, false)
    }

    fn read_command(&self) -> Result<u16, HalError> {
        let mut bytes = [0; 2];
        let read = self.device.read_exact_at(&mut bytes, self.config_offset + COMMAND_REGISTER);
        read.map_err(hal_error("cannot read PCI configuration space"))?;
        Some(u16::from_le_bytes(bytes)).filter(|&command| command != u16::MAX).ok_or(HalError::Removed)
    }

    fn set_bus_master(&self, enabled: bool) -> Result<(), HalError> {
        let bit = if enabled { BUS_MASTER } else { 0 };
        let command = (self.read_command()? & !BUS_MASTER) | bit;
        let written = self.device.write_all_at(&command.to_le_bytes(), self.config_offset + COMMAND_REGISTER);
        written.map_err(hal_error("cannot write PCI configuration space"))?;
        // The answer to a read cannot pass the function's earlier writes, so this also flushes them.
        if self.read_command()? & BUS_MASTER != bit {
            return Err(HalError::Other { what: "the function ignored its bus master bit", code: 0 });
        }
        Ok(())
    }
}

impl Drop for Vfio {
    fn drop(&mut self) {
        self.interrupts.iter().for_each(Interrupt::detach);
        // The thread holds the function's file open.
        if let Some(thread) = lock(&self.reset).take() {
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for Vfio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Vfio").field("address", &self.address).finish_non_exhaustive()
    }
}

/// The process must be allowed to write the function's `sriov_numvfs`, and `vfio-pci` needs `enable_sriov=1`.
impl SrIov for Vfio {
    fn most_virtual_functions(&self) -> Result<u16, HalError> {
        self.functions.most()
    }

    fn start_virtual_functions(&self, count: u16) -> Result<(), HalError> {
        self.functions.start(count)
    }

    fn virtual_functions_ready(&self) -> Result<bool, HalError> {
        self.functions.is_ready()
    }
}

// SAFETY: The kernel gives a group to one process, and `Membership` gives a function to one value.
// The heap hands out zeroed, disjoint, aligned memory that never moves, and leaks what was not freed.
// Linux offers VFIO only where DMA is coherent, so caches need no upkeep.
unsafe impl Hal for Vfio {
    #[inline]
    fn properties(&self) -> Properties {
        self.properties
    }

    #[inline(always)]
    unsafe fn read32(&self, offset: usize) -> u32 {
        // SAFETY: The caller keeps the word aligned and within the BAR.
        u32::from_be(unsafe { self.registers.start().add(offset).cast().read_volatile() })
    }

    #[inline(always)]
    unsafe fn write32(&self, offset: usize, value: u32) {
        // SAFETY: The caller keeps the word aligned and within the BAR.
        unsafe { self.registers.start().add(offset).cast().write_volatile(value.to_be()) }
    }

    #[inline(always)]
    unsafe fn write64(&self, offset: usize, value: u64) {
        // SAFETY: The caller keeps the doorbell aligned and within the BAR. VFIO maps that uncached, so
        // there is no write-combining buffer to flush.
        unsafe {
            if usize::BITS >= 64 {
                self.registers.start().add(offset).cast().write_volatile(value.to_be());
            } else {
                self.write32(offset, (value >> 32) as u32);
                self.write32(offset + 4, value as u32);
            }
        }
    }

    fn allocate_dma(&self, layout: Layout, _: DmaKind) -> Result<DmaMemory, HalError> {
        self.membership.heap().allocate(layout)
    }

    unsafe fn free_dma(&self, memory: DmaMemory, layout: Layout, _: DmaKind) {
        self.membership.heap().free(memory.pointer, layout);
    }

    fn allocate_private(&self, layout: Layout) -> Result<NonNull<u8>, HalError> {
        // This method is safe, and the global allocator must never see an empty layout.
        let pointer = (layout.size() > 0).then(|| {
            // SAFETY: The layout is not empty.
            unsafe { alloc::alloc(layout) }
        });
        pointer.and_then(NonNull::new).ok_or(HalError::OutOfMemory { available: None })
    }

    unsafe fn free_private(&self, pointer: NonNull<u8>, layout: Layout) {
        // SAFETY: The caller passes what `allocate_private` got from the global allocator.
        unsafe { alloc::dealloc(pointer.as_ptr(), layout) }
    }

    unsafe fn map(&self, memory: NonNull<[u8]>) -> Result<DeviceAddress, HalError> {
        self.membership.heap().map(memory)
    }

    unsafe fn unmap(&self, memory: NonNull<[u8]>, address: DeviceAddress) {
        self.membership.heap().unmap(memory, address);
    }

    #[inline(always)]
    fn write_barrier(&self) {
        barrier::write();
    }

    #[inline(always)]
    fn read_barrier(&self) {
        barrier::read();
    }

    #[inline(always)]
    fn doorbell_barrier(&self) {
        barrier::doorbell();
    }

    fn now(&self) -> Duration {
        self.opened.elapsed()
    }

    unsafe fn enable_bus_master(&self) -> Result<(), HalError> {
        self.set_bus_master(true)
    }

    fn disable_bus_master(&self) -> Result<(), HalError> {
        self.set_bus_master(false)
    }

    fn start_reset(&self) -> Result<(), HalError> {
        let mut reset = lock(&self.reset);
        // A reset that is under way serves this caller too: the kernel holds register accesses back meanwhile.
        if reset.as_ref().is_none_or(JoinHandle::is_finished) {
            let device = self.device.try_clone().map_err(hal_error("cannot start a reset"))?;
            let work =
                move || ioctl::reset(&device).map_err(hal_error("the kernel could not reset the function"));
            *reset = Some(thread::Builder::new().spawn(work).map_err(hal_error("cannot start a reset"))?);
        }
        Ok(())
    }

    fn reset_finished(&self) -> Result<bool, HalError> {
        let mut reset = lock(&self.reset);
        if let Some(thread) = reset.take_if(|thread| thread.is_finished()) {
            thread.join().unwrap_or(Err(HalError::Other { what: "the reset's thread panicked", code: 0 }))?;
        }
        Ok(reset.is_none())
    }
}
