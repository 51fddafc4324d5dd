//! The buffers that a queue has lent to the card, oldest first.

use super::unroll::{copy, repeat};
use super::{Burst, FrameMut, Piece, Platform, Pool, PrivateSlice, ROW, ReceiveInfo, Ring, Tails};
use crate::hal::{DeviceAddress, Hal};
use crate::{BufferError, Error, QueueError};

/// The driver's own record of what a ring holds: nothing is ever read back from a descriptor.
///
/// Dropping it frees the buffers, so it lives behind a [`Lease`](super::Lease).
pub(crate) struct Loans {
    /// A power of two of them.
    buffers: PrivateSlice<u32>,
    /// One less than their number.
    mask: u32,
    lent: u32,
    returned: u32,
    /// Where this queue's card finds the pool.
    address: u64,
    /// The function that had to map the pool, because another one allocated it.
    mapped_by: Option<Platform>,
    pool: Pool,
}

/// A burst that is known to come from the same pool as the loans.
pub(crate) struct Exchange<'a> {
    loans: &'a mut Loans,
    burst: &'a mut Burst,
}

impl Loans {
    pub(crate) fn new(platform: &Platform, pool: &Pool, capacity: usize) -> Result<Self, Error> {
        let buffers = PrivateSlice::filled(platform, capacity.next_power_of_two(), 0)?;
        let region = &pool.0.region;
        let (address, mapped_by) = if region.platform().is(platform) {
            (region.address(), None)
        } else {
            // SAFETY: a region is whole pages, and `pool` keeps it allocated until `drop` has unmapped it.
            (unsafe { platform.map(region.memory()) }?.0, Some(platform.clone()))
        };
        Ok(Self {
            mask: buffers.len() as u32 - 1,
            buffers,
            lent: 0,
            returned: 0,
            address,
            mapped_by,
            pool: pool.clone(),
        })
    }

    /// Where the card finds the pool.
    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.pool
    }

    #[inline(always)]
    pub(crate) fn with<'a>(&'a mut self, burst: &'a mut Burst) -> Result<Exchange<'a>, QueueError> {
        if self.pool.0.is(&burst.pool.0) {
            Ok(Exchange { loans: self, burst })
        } else {
            Err(QueueError::WrongPool)
        }
    }

    #[inline(always)]
    fn outstanding(&self) -> usize {
        self.lent.wrapping_sub(self.returned) as usize
    }

    /// How many more buffers can be lent.
    #[inline(always)]
    pub(crate) fn room(&self) -> usize {
        self.buffers.len() - self.outstanding()
    }

    /// The places from the one for loan number `count`, which wraps, to the end of the array.
    #[inline(always)]
    fn run(&self, count: u32) -> &[u32] {
        // SAFETY: the length is a power of two, so the mask keeps the index below it.
        unsafe { self.buffers.get_unchecked((count & self.mask) as usize..) }
    }

    /// The places after the newest loan, as far as the end of the array. The first [`room`](Self::room) are free.
    #[inline(always)]
    fn next_places(&mut self) -> &mut [u32] {
        let start = (self.lent & self.mask) as usize;
        // SAFETY: as in `run`.
        unsafe { self.buffers.get_unchecked_mut(start..) }
    }

    /// The free places after the newest loan, as far as the end of the array.
    #[inline(always)]
    fn vacant(&mut self) -> &mut [u32] {
        let room = self.room();
        front_mut(self.next_places(), room)
    }

    /// Up to `count` of the oldest loans, as far as the end of the array or of the [`ROW`].
    #[inline(always)]
    fn oldest(&self, count: usize) -> &[u32] {
        let in_row = (!self.returned & self.mask) as usize % ROW + 1;
        // SAFETY: the run has `!returned & mask` places after its first, which is no fewer.
        unsafe { self.run(self.returned).get_unchecked(..count.min(self.outstanding()).min(in_row)) }
    }

    /// The caller has checked that there is room.
    #[inline(always)]
    fn extend(&mut self, buffers: &[u32]) {
        debug_assert!(self.room() >= buffers.len());
        if let Some(places) = self.next_places().get_mut(..buffers.len()) {
            copy(places, buffers);
            self.lent = self.lent.wrapping_add(buffers.len() as u32);
        } else {
            self.extend_round_the_end(buffers);
        }
    }

    #[cold]
    fn extend_round_the_end(&mut self, buffers: &[u32]) {
        buffers.iter().for_each(|&buffer| self.push(buffer));
    }

    /// Gives up to `count` of the oldest buffers back to the pool.
    ///
    /// # Safety
    ///
    /// The card has finished with them.
    pub(crate) unsafe fn recall(&mut self, count: usize) {
        for _ in 0..count {
            let Some(buffer) = self.pop() else { break };
            self.pool.0.give(&[buffer]);
        }
    }

    /// Gives all buffers back to the pool, and counts afresh, as a ring does that starts again.
    ///
    /// # Safety
    ///
    /// The card has finished with them.
    pub(crate) unsafe fn rewind(&mut self) {
        // SAFETY: the caller's promise.
        unsafe { self.recall(usize::MAX) };
        (self.lent, self.returned) = (0, 0);
    }

    /// The caller has checked that there is room.
    #[inline(always)]
    fn push(&mut self, buffer: u32) {
        debug_assert!(self.room() != 0);
        if let Some(place) = self.next_places().first_mut() {
            *place = buffer;
            self.lent = self.lent.wrapping_add(1);
        }
    }

    fn pop(&mut self) -> Option<u32> {
        let buffer = *self.oldest(1).first()?;
        self.returned = self.returned.wrapping_add(1);
        Some(buffer)
    }
}

impl Drop for Loans {
    fn drop(&mut self) {
        // SAFETY: the lease has outlasted the card's use of them.
        unsafe { self.recall(usize::MAX) };
        if let Some(platform) = &self.mapped_by {
            // SAFETY: this is the mapping of `new`, and the lease has outlasted the card's use of it.
            unsafe { platform.unmap(self.pool.0.region.memory(), DeviceAddress(self.address)) }
        }
    }
}

/// Sending.
impl Exchange<'_> {
    #[inline(always)]
    pub(crate) fn burst(&self) -> &Burst {
        self.burst
    }

    /// How many more buffers can be lent.
    #[inline(always)]
    pub(crate) fn room(&self) -> usize {
        self.loans.room()
    }

    /// A copy for a function that is not inlined. A reference would keep this one out of registers.
    #[inline(always)]
    pub(crate) fn reborrow(&mut self) -> Exchange<'_> {
        Exchange { loans: self.loans, burst: self.burst }
    }

    /// The count of buffers ever lent, which wraps.
    #[inline(always)]
    pub(crate) fn lent(&self) -> u32 {
        self.loans.lent
    }

    /// Moves the burst's first `count` frames to the card, which is about to read them. The caller has
    /// checked that there is room.
    #[inline(always)]
    pub(crate) fn lend_frames<H: Hal>(&mut self, hal: &H, count: usize) {
        if count != self.burst.len || self.burst.scattered {
            let count = count.min(self.burst.len);
            return self.reborrow().lend_chains(hal, count);
        }
        let mut index = 0;
        while let Some(frame) = self.burst.get(index) {
            // SAFETY: the burst owns the buffer, which shares no cache line.
            unsafe { hal.clean(frame.first_piece().memory(frame.base)) };
            index += 1;
        }
        self.loans.extend(self.burst.filled().0);
        self.burst.len = 0;
    }

    #[inline(never)]
    fn lend_chains<H: Hal>(self, hal: &H, count: usize) {
        // The frames between scattered ones move in bulk.
        let (buffers, mut moved) = (self.burst.filled().0, 0);
        for (index, frame) in self.burst.iter().front(count).enumerate() {
            // SAFETY: the burst owns the buffer, which shares no cache line.
            let clean = |piece: Piece| unsafe { hal.clean(piece.memory(frame.base)) };
            if !frame.is_scattered() {
                clean(frame.first_piece());
                continue;
            }
            self.loans.extend(buffers.get(moved..index).unwrap_or_default());
            moved = index + 1;
            for piece in frame.pieces() {
                clean(piece);
                self.loans.push(piece.buffer);
            }
        }
        self.loans.extend(buffers.get(moved..count).unwrap_or_default());
        self.burst.forget(0..count);
    }

    /// Frees every buffer that was lent before [`lent`](Self::lent) was `mark`.
    ///
    /// # Safety
    ///
    /// The card has finished with them, and they have not been freed before.
    #[inline(always)]
    pub(crate) unsafe fn free_until(&mut self, mark: u32) {
        let (loans, burst) = (&mut *self.loans, &mut *self.burst);
        let returned = core::mem::replace(&mut loans.returned, mark);
        let (run, count) = (loans.run(returned), mark.wrapping_sub(returned) as usize);
        match run.get(..count) {
            Some(finished) => burst.spares.give(&burst.pool.0, finished),
            None => free_round_the_end(
                burst,
                front(run, count),
                front(&loans.buffers, count.saturating_sub(run.len())),
            ),
        }
    }
}

/// Receiving.
impl Exchange<'_> {
    /// Comes before any frame is accepted.
    #[inline(always)]
    pub(crate) fn start_receiving(&mut self) {
        self.burst.has_received = true;
    }

    /// Lends up to `most` free buffers, and returns how many. `describe` gets the index of each, below `most`, and
    /// the address at which the card may write [`Pool::buffer_size`] bytes.
    #[inline(always)]
    pub(crate) fn lend_empty<H: Hal>(
        &mut self,
        hal: &H,
        most: usize,
        describe: impl Fn(usize, u64),
    ) -> usize {
        let pool = &*self.burst.pool.0;
        let (base, size, address) = (pool.base(), pool.buffer_size, self.loans.address);
        let vacant = front_mut(self.loans.vacant(), most);
        let fresh = self.burst.spares.take(pool, vacant.len());
        let count = repeat(
            fresh.len(),
            #[inline(always)]
            |index| {
                // SAFETY: the index is below the length.
                let buffer = *unsafe { fresh.get_unchecked(index) };
                // SAFETY: the buffer is ours, and shares no cache line.
                unsafe { hal.clean(Piece::front(buffer, size).memory(base)) };
                describe(index, address + u64::from(buffer));
                true
            },
        );
        copy(vacant, fresh);
        self.loans.lent = self.loans.lent.wrapping_add(count as u32);
        count
    }

    /// Gives `request` the buffers that it lacks after its first, while the pool has any. `describe` is as for
    /// [`lend_empty`](Self::lend_empty).
    ///
    /// # Safety
    ///
    /// The tails are of this pool.
    pub(crate) unsafe fn lend_tail<H: Hal>(
        &mut self,
        hal: &H,
        tails: &mut Tails,
        request: u32,
        describe: impl Fn(usize, u64),
    ) {
        let pool = &*self.burst.pool.0;
        tails.fill(request, |index| {
            let &buffer = self.burst.spares.take(pool, 1).first()?;
            // SAFETY: the buffer is ours, and shares no cache line.
            unsafe { hal.clean(Piece::front(buffer, pool.buffer_size).memory(pool.base())) };
            describe(index, self.loans.address + u64::from(buffer));
            Some(buffer)
        });
    }

    /// See [`Tails::release`].
    ///
    /// # Safety
    ///
    /// The tails are of this pool, and those are all the requests that the card does not have.
    pub(crate) unsafe fn release_tails(&mut self, tails: &mut Tails, next: u32, vacant: u32) -> bool {
        // SAFETY: the caller's promise.
        unsafe { tails.release(self.burst, next, vacant) }
    }

    /// Appends a frame in one of the oldest buffers for each of the first `slots`, and returns the frames and their
    /// bytes. `length` gives a slot's length, or stops the row. So does a length of none or of more than a buffer,
    /// and the end of a [`ROW`] of loans.
    ///
    /// # Safety
    ///
    /// For each slot that has a `length`, the card has finished with the next of the oldest buffers.
    #[inline(always)]
    pub(crate) unsafe fn accept_row<H: Hal, T>(
        &mut self,
        hal: &H,
        slots: &[T],
        mut length: impl FnMut(&T) -> Option<u32>,
        describe: impl Fn(&mut ReceiveInfo, &T),
    ) -> (usize, usize) {
        let burst = &mut *self.burst;
        let (base, size) = (burst.pool.0.base(), burst.pool.buffer_size());
        // SAFETY: `len` never exceeds the length of either slice.
        let (buffers, details) = unsafe {
            (burst.buffers.get_unchecked_mut(burst.len..), burst.details.get_unchecked_mut(burst.len..))
        };
        let (oldest, mut bytes) = (self.loans.oldest(buffers.len().min(slots.len())), 0);
        let count = repeat(
            oldest.len(),
            #[inline(always)]
            |index| {
                // SAFETY: `oldest` is no longer than `slots` or `buffers`, whose length `details` shares.
                let (slot, &buffer, detail) = unsafe {
                    (
                        slots.get_unchecked(index),
                        oldest.get_unchecked(index),
                        details.get_unchecked_mut(index),
                    )
                };
                let Some(length) = length(slot).map(|length| length as usize) else { return false };
                if length.wrapping_sub(1) >= size {
                    return false;
                }
                describe(&mut detail.info, slot);
                detail.renew(length);
                // SAFETY: the buffer is ours again, holds that length, and shares no cache line.
                unsafe { hal.invalidate(Piece::front(buffer, length as u16).memory(base)) };
                bytes += length;
                true
            },
        );
        // SAFETY: no more were taken than `oldest` has, and `buffers` has as many places.
        unsafe { copy(buffers.get_unchecked_mut(..count), oldest.get_unchecked(..count)) };
        burst.len += count;
        self.loans.returned = self.loans.returned.wrapping_add(count as u32);
        (count, bytes)
    }

    /// Takes back the oldest buffer, and as much of the tail of `request` as `length` bytes reach. They become one
    /// frame in the burst, which has room. Without any bytes, the buffer is freed.
    ///
    /// # Safety
    ///
    /// The card has finished with that request, which is the oldest, and the tails are of this pool.
    pub(crate) unsafe fn accept_scattered<H: Hal>(
        &mut self,
        hal: &H,
        mut tails: Option<&mut Tails>,
        request: u32,
        length: usize,
        info: ReceiveInfo,
    ) {
        let (burst, Some(mut buffer)) = (&mut *self.burst, self.loans.pop()) else { return };
        let (index, base, size) = (burst.len, burst.pool.0.base(), burst.pool.buffer_size());
        let (Some(first), Some(detail), 1..) =
            (burst.buffers.get_mut(index), burst.details.get_mut(index), length)
        else {
            return burst.give(&[buffer]);
        };
        let (mut piece, mut filled) = (Piece::front(buffer, length.min(size) as u16), 0);
        (*first, detail.info, burst.len) = (buffer, info, index + 1);
        detail.renew(piece.len());
        for place in 0.. {
            // SAFETY: the buffer is ours again, and shares no cache line.
            unsafe { hal.invalidate(piece.memory(base)) };
            filled += piece.len();
            let Some(tails) = tails.as_mut().filter(|_| filled < length) else { break };
            let Some(next) = tails.take(request, place) else { break };
            piece = Piece::front(next, size.min(length - filled) as u16);
            burst.extend(index, core::mem::replace(&mut buffer, next), piece, filled + piece.len());
        }
    }

    /// Appends a copy of a frame in `area` for each of the first `slots`, and returns the frames and their bytes.
    /// `locate` is told how long a frame may be. It gives the offset and length of a slot's, or stops the row.
    #[inline(always)]
    pub(crate) fn accept_copies<T>(
        &mut self,
        area: &Ring,
        slots: &[T],
        mut locate: impl FnMut(&T, usize) -> Option<(usize, usize)>,
        describe: impl Fn(&mut ReceiveInfo, &T),
    ) -> (usize, usize) {
        let (first, size) = (self.burst.len, self.burst.pool.buffer_size());
        let (mut count, mut bytes) = (0, 0);
        self.burst.allocate_uncleared(slots.len(), 0).unwrap_or_default();
        let base = self.burst.pool.0.base();
        for (FrameMut { buffer, detail, .. }, slot) in self.burst.frames_mut_from(first).zip(slots) {
            let Some((offset, length)) = locate(slot, size).filter(|&(_, length)| length <= size) else {
                break;
            };
            describe(&mut detail.info, slot);
            detail.shape = length as u64;
            // SAFETY: the burst has just taken the buffer, which holds that many bytes.
            area.read_bytes(offset, unsafe { Piece::front(buffer, length as u16).memory(base).as_mut() });
            (count, bytes) = (count + 1, bytes + length);
        }
        self.burst.truncate(first + count);
        (count, bytes)
    }

    /// Appends a frame that is a copy of `length` bytes at `offset` in `area`, in as many buffers as it needs.
    pub(crate) fn accept_copy(
        &mut self,
        area: &Ring,
        mut offset: usize,
        length: usize,
        info: ReceiveInfo,
    ) -> Result<(), BufferError> {
        let mut frame = self.burst.add_uncleared(length)?;
        frame.detail.info = info;
        for segment in frame.segments_mut() {
            area.read_bytes(offset, segment);
            offset += segment.len();
        }
        Ok(())
    }

    /// The last `count` frames of the burst, to be changed.
    #[inline(always)]
    pub(crate) fn newest(&mut self, count: usize) -> impl Iterator<Item = FrameMut<'_>> {
        self.burst.frames_mut_from(self.burst.len.saturating_sub(count))
    }
}

#[cold]
fn free_round_the_end(burst: &mut Burst, before: &[u32], after: &[u32]) {
    for finished in [before, after] {
        burst.give(finished);
    }
}

#[inline(always)]
fn front<T>(slice: &[T], count: usize) -> &[T] {
    slice.split_at(count.min(slice.len())).0
}

#[inline(always)]
fn front_mut<T>(slice: &mut [T], count: usize) -> &mut [T] {
    slice.split_at_mut(count.min(slice.len())).0
}
