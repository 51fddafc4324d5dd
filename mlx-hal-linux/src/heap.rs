//! Device-visible memory, carved out of a few large mappings: each one costs a system call, and an
//! entry in the IOMMU's small cache.

use std::alloc::Layout;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::NonNull;

use mlx_core::hal::{DeviceAddress, DmaMemory, HalError};

use crate::mapping::{HUGE_PAGE, Mapping};
use crate::ranges::Ranges;

/// No two allocations share a cache line, on any processor that is supported.
const GRANULE: usize = 128;
/// A new chunk doubles the heap, but adds no more than this beyond need. All of it counts as locked.
const LARGEST_GROWTH: usize = 16 << 20;

/// The IOMMU's page table.
pub(crate) trait Iommu {
    /// Lets the card reach whole pages at `address`.
    fn map(&self, start: usize, length: usize, address: u64, writable: bool) -> Result<(), HalError>;
    /// Undoes one `map`, and says whether that worked.
    fn unmap(&self, address: u64, length: usize) -> bool;
}

struct Chunk {
    /// Leaked unless the chunk is released.
    mapping: ManuallyDrop<Mapping>,
    address: u64,
    free_offsets: Ranges,
    allocations: usize,
}

impl Chunk {
    fn offset_of(&self, pointer: NonNull<u8>) -> Option<usize> {
        let offset = pointer.addr().get().checked_sub(self.mapping.start().addr().get())?;
        (offset < self.mapping.length()).then_some(offset)
    }

    fn allocate(&mut self, size: usize, alignment: usize) -> Option<DmaMemory> {
        let offset = self.free_offsets.take(size as u64, alignment as u64)?;
        self.allocations += 1;
        // SAFETY: The range lies within the mapping, and was free, so nothing else uses it.
        let pointer = unsafe {
            let pointer = self.mapping.start().add(offset as usize);
            pointer.write_bytes(0, size);
            pointer
        };
        Some(DmaMemory { pointer, address: DeviceAddress(self.address + offset) })
    }
}

/// The memory and the device addresses of one IOMMU domain.
pub(crate) struct Heap<I: Iommu> {
    iommu: I,
    free_addresses: Ranges,
    chunks: Vec<Chunk>,
}

impl<I: Iommu> Heap<I> {
    /// A heap whose device addresses all lie within `usable`.
    pub(crate) fn new(iommu: I, usable: &[Range<u64>]) -> Self {
        // Below 4 GiB lie the windows of other devices, to which a PCIe switch could send the card's
        // accesses without asking the IOMMU. Address 0 is never given out.
        let floor = if usable.iter().any(|range| range.end >= 2 << 32) { 1 << 32 } else { HUGE_PAGE as u64 };
        let mut free_addresses = Ranges::default();
        usable.iter().for_each(|range| free_addresses.give(range.start.max(floor)..range.end));
        Self { iommu, free_addresses, chunks: Vec::new() }
    }

    pub(crate) fn allocate(&mut self, layout: Layout) -> Result<DmaMemory, HalError> {
        let (size, alignment) = (layout.size().next_multiple_of(GRANULE), layout.align().max(GRANULE));
        if let Some(memory) = self.chunks.iter_mut().find_map(|chunk| chunk.allocate(size, alignment)) {
            return Ok(memory);
        }
        let least = size.next_multiple_of(HUGE_PAGE);
        let growth =
            self.chunks.iter().map(|chunk| chunk.mapping.length()).sum::<usize>().min(LARGEST_GROWTH);
        let roomy = (growth > least).then(|| self.new_chunk(growth).ok()).flatten();
        let mut chunk = roomy.map_or_else(|| self.new_chunk(least), Ok)?;
        let memory = chunk.allocate(size, alignment);
        self.chunks.push(chunk);
        memory.ok_or(HalError::OutOfMemory { available: None })
    }

    /// Takes back one allocation, which nothing will touch again.
    pub(crate) fn free(&mut self, pointer: NonNull<u8>, layout: Layout) {
        let Some((index, offset)) = self.find(pointer) else { return };
        let chunk = &mut self.chunks[index];
        chunk.free_offsets.give(offset as u64..(offset + layout.size().next_multiple_of(GRANULE)) as u64);
        chunk.allocations -= 1;
        // One small chunk is kept spare, so that a mailbox that comes and goes maps nothing.
        let (empty, large) = (chunk.allocations == 0, chunk.mapping.length() > LARGEST_GROWTH);
        if empty && (large || self.chunks.iter().filter(|chunk| chunk.allocations == 0).count() > 1) {
            let chunk = self.chunks.remove(index);
            self.release(chunk);
        }
    }

    /// Lets the card reach memory that was allocated elsewhere.
    pub(crate) fn map(&mut self, memory: NonNull<[u8]>) -> Result<DeviceAddress, HalError> {
        self.map_with(memory, true)
    }

    pub(crate) fn map_with(
        &mut self,
        memory: NonNull<[u8]>,
        writable: bool,
    ) -> Result<DeviceAddress, HalError> {
        if let Some((index, offset)) = self.find(memory.cast()) {
            return Ok(DeviceAddress(self.chunks[index].address + offset as u64));
        }
        let pages = pages_of(memory);
        let address = self.map_pages(pages.clone(), writable)?;
        Ok(DeviceAddress(address + (memory.addr().get() - pages.start) as u64))
    }

    pub(crate) fn unmap(&mut self, memory: NonNull<[u8]>, address: DeviceAddress) {
        if self.find(memory.cast()).is_none() {
            let pages = pages_of(memory);
            self.unmap_pages(address.0 - (memory.addr().get() - pages.start) as u64, pages.len());
        }
    }

    fn find(&self, pointer: NonNull<u8>) -> Option<(usize, usize)> {
        self.chunks.iter().enumerate().find_map(|(index, chunk)| Some((index, chunk.offset_of(pointer)?)))
    }

    fn new_chunk(&mut self, length: usize) -> Result<Chunk, HalError> {
        let mapping = Mapping::memory(length).map_err(|_| HalError::OutOfMemory { available: None })?;
        let start = mapping.start().as_ptr().expose_provenance();
        let address = self.map_pages(start..start + length, true)?;
        let mut free_offsets = Ranges::default();
        free_offsets.give(0..length as u64);
        Ok(Chunk { mapping: ManuallyDrop::new(mapping), address, free_offsets, allocations: 0 })
    }

    fn release(&mut self, chunk: Chunk) {
        if self.unmap_pages(chunk.address, chunk.mapping.length()) {
            drop(ManuallyDrop::into_inner(chunk.mapping));
        }
    }

    /// The device address keeps the memory's offset within a huge page, so the IOMMU can use huge pages too.
    fn map_pages(&mut self, pages: Range<usize>, writable: bool) -> Result<u64, HalError> {
        let offset = (pages.start % HUGE_PAGE) as u64;
        let span = offset + pages.len() as u64;
        let exhausted = HalError::Other { what: "the IOMMU has no addresses left", code: 0 };
        let base = self.free_addresses.take(span, HUGE_PAGE as u64).ok_or(exhausted)?;
        let mapped = self.iommu.map(pages.start, pages.len(), base + offset, writable);
        self.free_addresses.give(base..base + if mapped.is_ok() { offset } else { span });
        mapped.map(|()| base + offset)
    }

    fn unmap_pages(&mut self, address: u64, length: usize) -> bool {
        let unmapped = self.iommu.unmap(address, length);
        if unmapped {
            self.free_addresses.give(address..address + length as u64);
        }
        unmapped
    }
}

impl<I: Iommu> Drop for Heap<I> {
    /// A chunk that still holds an allocation is leaked: this card, or another, may yet write to it.
    fn drop(&mut self) {
        for chunk in std::mem::take(&mut self.chunks) {
            if chunk.allocations == 0 {
                self.release(chunk);
            }
        }
    }
}

/// The processor's pages that hold `memory`. They may be larger than the card's.
fn pages_of(memory: NonNull<[u8]>) -> Range<usize> {
    let (start, page) = (memory.as_ptr().expose_provenance(), rustix::param::page_size());
    start - start % page..(start + memory.len()).next_multiple_of(page)
}

#[cfg(test)]
mod tests;
