//! Bytes that are either the program's or, while a request holds them, the card's.

use core::fmt;
use core::mem::ManuallyDrop;
use core::num::NonZeroU32;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use super::{PAGE, Platform, Region, Shared};
use crate::error::rdma::RdmaError;
use crate::hal::{DmaKind, Hal};
use crate::{Error, MemoryNeeds};

/// A message's bytes, which no peer can reach unless a [`LoanKey`](crate::rdma::LoanKey) has them.
/// It is a plain slice, of its capacity at first.
///
/// It moves into a request, and comes back in the [`Completion`](crate::rdma::Completion) or the refusal.
/// Buffers that were made together share an allocation, which is freed with the last of them.
pub struct Buffer {
    region: ManuallyDrop<Shared<Region>>,
    /// No other buffer has any cache line from here to the capacity.
    offset: usize,
    capacity: NonZeroU32,
    len: u32,
}

impl Buffer {
    /// The longest message of any card so far.
    const LARGEST: usize = 1 << 30;

    /// The memory that `count` buffers take, on a CPU with cache lines of `cache_line` bytes.
    pub const fn memory(count: usize, capacity: usize, cache_line: usize) -> MemoryNeeds {
        MemoryNeeds::packets(count.saturating_mul(stride(capacity, cache_line)))
            .plus(MemoryNeeds::private(Shared::<Region>::BYTES, 1))
    }

    pub(crate) fn allocate(
        platform: &Platform,
        count: usize,
        capacity: usize,
        cache_line: usize,
    ) -> Result<impl ExactSizeIterator<Item = Self> + use<>, Error> {
        Error::check_range("the capacity of a buffer", capacity, 1, Self::LARGEST)?;
        let stride = stride(capacity, Error::check_range("the cache line", cache_line, 0, PAGE)?);
        Error::check_range("the number of buffers", count, 1, isize::MAX as usize / stride)?;
        let region = Region::new(platform, DmaKind::Packets, count * stride, "RDMA buffers")?;
        let (region, capacity) =
            (Shared::new(platform, region)?, NonZeroU32::new(capacity as u32).unwrap_or(NonZeroU32::MIN));
        Ok((0..count).map(move |index| Self {
            region: ManuallyDrop::new(region.clone()),
            offset: index * stride,
            capacity,
            len: capacity.get(),
        }))
    }

    /// The most bytes that it can hold. A receive may fill them all.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity.get() as usize
    }

    /// Sets the length, which is what a request sends or reads. Bytes that it uncovers are zero.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<(), RdmaError> {
        let old = self.len();
        self.set_len_uncleared(len)?;
        self.get_mut(old..).unwrap_or_default().fill(0);
        Ok(())
    }

    /// The same, but bytes that it uncovers hold what earlier messages left. Write them all before sending.
    #[inline]
    pub fn set_len_uncleared(&mut self, len: usize) -> Result<(), RdmaError> {
        RdmaError::check_bounds(0, len as u64, self.capacity.get().into())?;
        self.len = len as u32;
        Ok(())
    }

    /// Makes it a copy of `bytes`.
    #[inline]
    pub fn set(&mut self, bytes: &[u8]) -> Result<(), RdmaError> {
        self.set_len_uncleared(bytes.len())?;
        self.copy_from_slice(bytes);
        Ok(())
    }

    #[inline(always)]
    fn first(&self, bytes: u32) -> NonNull<[u8]> {
        // SAFETY: the offset lies within the region.
        let start = unsafe { self.region.memory().cast::<u8>().add(self.offset) };
        NonNull::slice_from_raw_parts(start, bytes as usize)
    }

    /// Whether its address means anything to that platform's card.
    #[inline(always)]
    pub(crate) fn is_of(&self, platform: &Platform) -> bool {
        self.region.is_of(platform)
    }

    #[inline(always)]
    pub(crate) fn address(&self) -> u64 {
        self.region.address() + self.offset as u64
    }

    /// Before the card reads or writes it.
    #[inline(always)]
    pub(crate) fn clean(&mut self, hal: &(impl Hal + ?Sized)) {
        // SAFETY: the bytes are packet memory, and their lines are this buffer's alone.
        unsafe { hal.clean(self.first(self.len)) }
    }

    /// Before the card writes any of its capacity.
    #[inline(always)]
    pub(crate) fn clean_all(&mut self, hal: &impl Hal) {
        // SAFETY: as above.
        unsafe { hal.clean(self.first(self.capacity.get())) }
    }

    /// The card has written that many bytes.
    #[inline(always)]
    pub(crate) fn note_received(&mut self, hal: &impl Hal, bytes: u32) {
        self.len = bytes.min(self.capacity.get());
        self.invalidate(hal);
    }

    /// Before the CPU reads what the card wrote.
    #[inline(always)]
    pub(crate) fn invalidate(&mut self, hal: &(impl Hal + ?Sized)) {
        // SAFETY: as above.
        unsafe { hal.invalidate(self.first(self.len)) }
    }
}

const fn stride(capacity: usize, cache_line: usize) -> usize {
    let line = if cache_line < 64 { 64 } else { cache_line };
    capacity.div_ceil(line).saturating_mul(line)
}

impl Drop for Buffer {
    /// Passes no reference on, or every request and completion that may hold a buffer would have to be in memory.
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn release(_: Shared<Region>) {}
        // SAFETY: the field is not used again.
        release(unsafe { ManuallyDrop::take(&mut self.region) });
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised and this buffer's alone. While the card may touch them, a
        // queue has the buffer, and does not look inside.
        unsafe { self.first(self.len).as_ref() }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { self.first(self.len).as_mut() }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len).field("capacity", &self.capacity).finish()
    }
}
