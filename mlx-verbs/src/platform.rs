//! One HAL over VFIO and the model, so that the driver is compiled once.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use mlx_core::hal::{DeviceAddress, DmaKind, DmaMemory, Hal, HalError, Properties};
use mlx_hal_linux::barrier;

use crate::model::Model;

/// The barriers, which the datapath has many of, are inlined. All else is an indirect call.
pub(crate) struct Platform {
    pub(crate) inner: Arc<dyn Hal>,
    pub(crate) model: Option<Arc<Model>>,
}

// SAFETY: each method passes its duties on unchanged, as each `unsafe` block does. Memory is coherent on both
// platforms, and the barriers that order a card's accesses also order those of the model's thread.
#[expect(clippy::undocumented_unsafe_blocks, reason = "the comment above covers them")]
unsafe impl Hal for Platform {
    fn properties(&self) -> Properties {
        self.inner.properties()
    }

    unsafe fn read32(&self, offset: usize) -> u32 {
        unsafe { self.inner.read32(offset) }
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        unsafe { self.inner.write32(offset, value) }
    }

    #[inline(always)]
    unsafe fn write64(&self, offset: usize, value: u64) {
        match &self.model {
            None => unsafe { self.inner.write64(offset, value) },
            Some(model) => model.ring(&|| unsafe { self.inner.write64(offset, value) }),
        }
    }

    fn allocate_dma(&self, layout: Layout, kind: DmaKind) -> Result<DmaMemory, HalError> {
        self.inner.allocate_dma(layout, kind)
    }

    unsafe fn free_dma(&self, memory: DmaMemory, layout: Layout, kind: DmaKind) {
        unsafe { self.inner.free_dma(memory, layout, kind) }
    }

    fn allocate_private(&self, layout: Layout) -> Result<NonNull<u8>, HalError> {
        self.inner.allocate_private(layout)
    }

    unsafe fn free_private(&self, pointer: NonNull<u8>, layout: Layout) {
        unsafe { self.inner.free_private(pointer, layout) }
    }

    unsafe fn map(&self, memory: NonNull<[u8]>) -> Result<DeviceAddress, HalError> {
        unsafe { self.inner.map(memory) }
    }

    unsafe fn unmap(&self, memory: NonNull<[u8]>, address: DeviceAddress) {
        unsafe { self.inner.unmap(memory, address) }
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
        self.model.as_ref().map_or_else(|| self.inner.now(), |model| model.now())
    }

    unsafe fn enable_bus_master(&self) -> Result<(), HalError> {
        unsafe { self.inner.enable_bus_master() }
    }

    fn disable_bus_master(&self) -> Result<(), HalError> {
        self.inner.disable_bus_master()
    }

    fn start_reset(&self) -> Result<(), HalError> {
        self.inner.start_reset()
    }

    fn reset_finished(&self) -> Result<bool, HalError> {
        self.inner.reset_finished()
    }
}
