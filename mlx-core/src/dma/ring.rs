//! Rings of descriptors, which the card reads and writes while the driver does.

use core::cell::UnsafeCell;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicU32, Ordering};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Lanes, PAGE, Platform, ROW, Region};
use crate::Error;
use crate::hal::{DmaKind, Hal};

/// A `T` in device-visible memory. It is only ever copied in or out, never borrowed.
#[repr(C, align(4))]
pub(crate) struct Slot<T>(UnsafeCell<T>);

/// Tells a CPU that needs aligned accesses that it may copy whole words.
#[repr(C, align(4))]
struct Words<const LEN: usize>([u8; LEN]);

impl<T: FromBytes + IntoBytes + Immutable> Slot<T> {
    #[inline(always)]
    fn word_pointer<const OFFSET: usize>(&self) -> *mut u32 {
        const { assert!(OFFSET.is_multiple_of(4) && OFFSET + 4 <= size_of::<T>()) };
        self.0.get().wrapping_byte_add(OFFSET).cast()
    }

    /// The word by which one side hands the slot to the other. Acquire and release keep the compiler,
    /// and a model on another thread, in order; a card needs the HAL's barriers too.
    #[inline(always)]
    fn last_word(&self) -> &AtomicU32 {
        const { assert!(size_of::<T>().is_multiple_of(4) && size_of::<T>() >= 4) };
        // SAFETY: the word is aligned and inside the cell.
        unsafe { AtomicU32::from_ptr(self.0.get().byte_add(size_of::<T>() - 4).cast()) }
    }

    /// The last four bytes, as a big-endian number.
    #[inline(always)]
    pub(crate) fn acquire(&self) -> u32 {
        u32::from_be(self.last_word().load(Ordering::Acquire))
    }

    /// Sets the last four bytes to a big-endian number.
    #[inline(always)]
    pub(crate) fn release(&self, word: u32) {
        self.last_word().store(word.to_be(), Ordering::Release);
    }

    /// Reads a big-endian word exactly once, so that what is checked is what is used.
    #[inline(always)]
    pub(crate) fn word<const OFFSET: usize>(&self) -> u32 {
        // SAFETY: the word is aligned and inside the cell.
        u32::from_be(unsafe { self.word_pointer::<OFFSET>().read_volatile() })
    }

    /// Copies bytes that are only passed on, and on which no check depends.
    #[inline(always)]
    pub(crate) fn bytes<const OFFSET: usize, const LEN: usize>(&self) -> [u8; LEN] {
        const { assert!(OFFSET + size_of::<Words<LEN>>() <= size_of::<T>()) };
        // SAFETY: the bytes are aligned and inside the cell, and the slot is not `Sync`.
        unsafe { self.word_pointer::<OFFSET>().cast::<Words<LEN>>().read().0 }
    }

    /// A private copy, for which each word is read exactly once.
    #[inline]
    pub(crate) fn read(&self) -> T {
        let mut copy = T::new_zeroed();
        for (index, word) in copy.as_mut_bytes().as_chunks_mut().0.iter_mut().enumerate() {
            // SAFETY: the word is aligned, and as far into the cell as it is into the copy.
            *word = unsafe { self.0.get().cast::<u32>().add(index).read_volatile() }.to_ne_bytes();
        }
        copy
    }

    #[inline(always)]
    pub(crate) fn write(&self, value: T) {
        const { assert!(size_of::<T>() == size_of::<Self>()) };
        // SAFETY: all of a slot is in its cell, which is valid for writes, and the slot is not `Sync`.
        unsafe { self.0.get().cast::<Self>().write(Self(UnsafeCell::new(value))) }
    }

    /// Sixteen [`bytes`](Self::bytes).
    #[inline(always)]
    pub(crate) fn sixteen<const OFFSET: usize>(&self) -> [u8; 16] {
        if !cfg!(target_arch = "x86_64") {
            return self.bytes::<OFFSET, 16>();
        }
        const { assert!(OFFSET + 16 <= size_of::<T>()) };
        // Unless they pass through a vector, the copy costs two more instructions for its addresses.
        // SAFETY: the bytes are inside the cell, any are a vector, and the slot is not `Sync`.
        unsafe { self.word_pointer::<OFFSET>().cast::<Lanes>().read_unaligned() }.bytes()
    }

    /// Writes part of the slot from a register.
    #[inline(always)]
    pub(crate) fn write_lanes<const OFFSET: usize>(&self, lanes: Lanes) {
        const { assert!(OFFSET + 16 <= size_of::<T>()) };
        // SAFETY: the bytes are aligned and inside the cell, and the slot is not `Sync`.
        unsafe { lanes.store(self.word_pointer::<OFFSET>()) }
    }

    /// Writes part of the slot.
    #[inline(always)]
    pub(crate) fn write_bytes<const OFFSET: usize, const LEN: usize>(&self, bytes: [u8; LEN]) {
        const { assert!(OFFSET + LEN <= size_of::<T>()) };
        // SAFETY: the bytes are inside the cell, whole words of it are aligned, and the slot is not `Sync`.
        unsafe {
            let place = self.0.get().byte_add(OFFSET);
            if const { (OFFSET | LEN).is_multiple_of(4) } {
                place.cast::<Words<LEN>>().write(Words(bytes))
            } else {
                place.cast::<[u8; LEN]>().write(bytes)
            }
        }
    }
}

/// A power of two of bytes, and the doorbell record after them.
pub(crate) struct Ring {
    region: Region,
    /// At least `LARGEST_SLOT`.
    bytes: usize,
    /// One less, since the datapath needs both.
    mask: usize,
    /// The doorbell record, within the region. Slots are written through `&self`, so this must keep the ring from being `Sync`.
    record: NonNull<Slot<u32>>,
}

// SAFETY: `record` only points into the region, which is `Send`.
unsafe impl Send for Ring {}

impl Ring {
    const LARGEST_SLOT: usize = 64;
    const RECORD_BYTES: usize = 64;

    /// The coherent memory that a ring of `bytes` takes.
    pub(crate) const fn memory(bytes: usize) -> usize {
        // The card is told of whole pages, so the record cannot share one with a small ring.
        (bytes.div_ceil(PAGE) + 1).saturating_mul(PAGE)
    }

    /// A zeroed ring. Its size is a power of two from 64 bytes to 1 GiB.
    pub(crate) fn new(platform: &Platform, bytes: usize) -> Result<Self, Error> {
        let bytes = Error::check_range("a ring's size in bytes", bytes, Self::LARGEST_SLOT, 1 << 30)?
            .next_power_of_two();
        Self::within(platform, bytes, bytes.max(PAGE), Self::memory(bytes))
    }

    /// `bytes` is such a power of two, and the record lies between there and the end of `all`.
    #[inline(always)]
    fn within(platform: &Platform, bytes: usize, record: usize, all: usize) -> Result<Self, Error> {
        let region = Region::new(platform, DmaKind::Coherent, all, "a queue's ring")?;
        // SAFETY: the record lies within the region.
        let record = unsafe { region.memory().cast().byte_add(record) };
        Ok(Self { region, bytes, mask: bytes - 1, record })
    }

    /// The same ring, for another thread.
    ///
    /// # Safety
    ///
    /// This ring outlives the alias, and no slot is written through one while it is used through the other.
    pub(crate) unsafe fn alias(&self) -> Self {
        // SAFETY: the caller's promise.
        Self { region: unsafe { self.region.alias() }, ..*self }
    }

    /// The addresses of the ring's pages.
    pub(crate) fn pages(&self) -> impl ExactSizeIterator<Item = u64> + use<> {
        let first = self.region.address();
        (0..self.bytes.div_ceil(PAGE)).map(move |page| first + (page * PAGE) as u64)
    }

    pub(crate) fn record_address(&self) -> u64 {
        self.region.address() + (self.record.addr().get() - self.region.memory().addr().get()) as u64
    }

    /// One word of the doorbell record.
    #[inline(always)]
    pub(crate) fn record<const WORD: usize>(&self) -> &Slot<u32> {
        const { assert!(WORD * 4 < Self::RECORD_BYTES) };
        // SAFETY: the record lies within the region, and is aligned.
        unsafe { self.record.add(WORD).as_ref() }
    }

    /// Tells the card how many requests have been posted, after all that was written before.
    #[inline(always)]
    pub(crate) fn announce<const WORD: usize>(&self, hal: &impl Hal, posted: u32) {
        hal.write_barrier();
        // The card counts in 16 bits.
        self.record::<WORD>().release((posted as u16).into());
    }

    /// The slots from `index`, which wraps, to the end of the ring. There is at least one.
    #[inline(always)]
    pub(crate) fn run<T: FromBytes + IntoBytes>(&self, index: u32) -> &[Slot<T>] {
        const {
            assert!(size_of::<T>() == size_of::<Slot<T>>() && align_of::<T>() <= 4);
            assert!(size_of::<T>().is_power_of_two() && size_of::<T>() <= Self::LARGEST_SLOT);
        };
        let offset = (index as usize).wrapping_mul(size_of::<T>()) & self.mask;
        // SAFETY: the slots lie within the ring, and are aligned. Any bytes are a `T`, and a slot allows
        // the card's writes.
        unsafe {
            let first = self.region.memory().cast::<Slot<T>>().byte_add(offset);
            core::slice::from_raw_parts(first.as_ptr(), (self.bytes - offset) / size_of::<T>())
        }
    }

    /// The start of a [`run`](Self::run), as far as the index that is a multiple of [`ROW`].
    #[inline(always)]
    pub(crate) fn row<T: FromBytes + IntoBytes>(&self, index: u32) -> &[Slot<T>] {
        let after_first =
            !(index as usize).wrapping_mul(size_of::<T>()) & self.mask & (ROW * size_of::<T>() - 1);
        // SAFETY: the run has `!offset & mask` bytes after its first, which is no fewer.
        unsafe { self.run(index).get_unchecked(..after_first / size_of::<T>() + 1) }
    }

    /// Writes `bytes` from `offset` on, round the end of the ring if need be. They are no longer than it.
    #[inline]
    pub(crate) fn write_round(&self, offset: usize, bytes: &[u8]) {
        let offset = offset & self.mask;
        let (before, after) = bytes.split_at(bytes.len().min(self.bytes - offset));
        let ring = self.region.memory().cast::<u8>().as_ptr();
        // SAFETY: both parts lie within the ring, which is never borrowed as bytes, and is not `Sync`.
        unsafe {
            ring.add(offset).copy_from_nonoverlapping(before.as_ptr(), before.len());
            if !after.is_empty() {
                ring.copy_from_nonoverlapping(after.as_ptr(), after.len().min(self.bytes));
            }
        }
    }

    /// Fills `bytes` from `offset` on, if the ring has that many there.
    #[inline(always)]
    pub(super) fn read_bytes(&self, offset: usize, bytes: &mut [u8]) {
        if offset.checked_add(bytes.len()).is_some_and(|end| end <= self.bytes) {
            // SAFETY: the range lies within the ring, which is never borrowed as bytes.
            unsafe {
                self.region
                    .memory()
                    .cast::<u8>()
                    .as_ptr()
                    .add(offset)
                    .copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len())
            }
        }
    }

    /// The slot at `index`, which wraps.
    #[inline(always)]
    pub(crate) fn slot<T: FromBytes + IntoBytes>(&self, index: u32) -> &Slot<T> {
        // SAFETY: a run is never empty.
        unsafe { self.run(index).get_unchecked(0) }
    }
}

/// A ring with its record right behind it, as DPDK lays one out, and then a tail of words for the card to write.
#[cfg(feature = "rdma")]
impl Ring {
    pub(crate) const fn memory_with_tail(bytes: usize, words: usize) -> usize {
        bytes + Self::RECORD_BYTES + words * size_of::<u64>()
    }

    pub(crate) fn with_tail(platform: &Platform, bytes: usize, words: usize) -> Result<Self, Error> {
        let bytes = bytes.clamp(Self::LARGEST_SLOT, 1 << 30).next_power_of_two();
        Self::within(platform, bytes, bytes, Self::memory_with_tail(bytes, words))
    }

    #[inline(always)]
    pub(crate) fn tail_address(&self, word: usize) -> u64 {
        self.region.address() + Self::memory_with_tail(self.bytes, word) as u64
    }

    pub(crate) fn tail_word(&self, word: usize) -> Option<[u8; 8]> {
        let offset = Self::memory_with_tail(self.bytes, word);
        // SAFETY: the word lies within the region, and is aligned. A slot allows the card's writes.
        (offset + size_of::<u64>() <= self.region.len())
            .then(|| unsafe { self.region.memory().cast::<Slot<[u8; 8]>>().byte_add(offset).as_ref() }.read())
    }
}

#[cfg(feature = "rdma")]
impl Ring {
    /// As [`write_round`](Self::write_round), without a call for up to 64 bytes.
    #[inline(always)]
    pub(crate) fn write_few(&self, offset: usize, bytes: &[u8]) {
        let offset = offset & self.mask;
        if bytes.len() > 64 || offset + bytes.len() > self.bytes {
            core::hint::cold_path();
            return self.write_round(offset, bytes);
        }
        // SAFETY: the bytes end within the ring, which is never borrowed as bytes, and is not `Sync`.
        unsafe { copy_few(self.region.memory().cast::<u8>().as_ptr().add(offset), bytes) }
    }
}

#[cfg(feature = "rdma")]
impl Slot<[u8; 64]> {
    /// Writes `bytes` at `offset`, if they fit.
    #[inline(always)]
    pub(crate) fn write_few(&self, offset: usize, bytes: &[u8]) {
        if offset <= 64 && bytes.len() <= 64 - offset {
            // SAFETY: the bytes are inside the cell, and the slot is not `Sync`.
            unsafe { copy_few(self.0.get().cast::<u8>().add(offset), bytes) }
        }
    }
}

/// Copies up to 64 bytes as a first and a last piece, which may overlap.
///
/// # Safety
///
/// `to` is valid for writes of that many.
#[cfg(feature = "rdma")]
#[inline(always)]
unsafe fn copy_few(to: *mut u8, bytes: &[u8]) {
    macro_rules! by_pieces {
        ($($size:literal)*) => {$(
            if let (Some(&first), Some(&last)) = (bytes.first_chunk::<$size>(), bytes.last_chunk::<$size>()) {
                // SAFETY: both pieces lie within the length of `bytes`.
                return unsafe {
                    to.cast::<[u8; $size]>().write(first);
                    to.add(bytes.len() - $size).cast::<[u8; $size]>().write(last);
                };
            }
        )*};
    }
    if let (Some(first), Some(last)) = (bytes.first_chunk::<32>(), bytes.last_chunk::<32>()) {
        // SAFETY: as for the shorter pieces. These are read one at a time, since both would go through the stack.
        return unsafe {
            to.cast::<[u8; 32]>().write(*first);
            to.add(bytes.len() - 32).cast::<[u8; 32]>().write(*last);
        };
    }
    by_pieces!(16 8 4 2 1);
}
