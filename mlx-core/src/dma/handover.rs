//! The driver's own record for each place of a ring, passed from who posts to who polls, on any two threads.

use core::cell::UnsafeCell;
use core::ptr::NonNull;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Platform, PrivateSlice, Shared};
use crate::{Error, MemoryNeeds};

/// Positions wrap. The records from `tail` to `head` are the taker's, and all others the giver's.
struct Between<T, S> {
    head: AtomicU32,
    tail: AtomicU32,
    /// How many the giver should hand over at most. It never exceeds their number.
    capacity: AtomicU32,
    common: S,
    records: PrivateSlice<UnsafeCell<T>>,
}

// SAFETY: a record is one end's at a time, and changes hands by `head` or `tail`, with release and acquire.
unsafe impl<T: Send, S: Sync> Sync for Between<T, S> {}

/// What both ends have. `S` is whatever else they share.
pub(crate) struct End<T, S> {
    between: Shared<Between<T, S>>,
    first: NonNull<UnsafeCell<T>>,
    /// One less than the number of records.
    mask: u32,
    /// The giver's copy of `head`, or the taker's of `tail`.
    position: u32,
}

// SAFETY: `first` only points into `between`, and `&End` reaches no record.
unsafe impl<T: Send, S: Send + Sync> Send for End<T, S> {}

pub(crate) struct Giver<T, S>(End<T, S>);
pub(crate) struct Taker<T, S>(End<T, S>);

type Ends<T, S> = (Giver<T, S>, Taker<T, S>);

pub(crate) const fn memory<T, S>(count: usize) -> MemoryNeeds {
    MemoryNeeds::private(size_of::<Between<T, S>>() + count * size_of::<T>(), 2)
}

/// `count` is a power of two. The capacity is 0 at first.
pub(crate) fn handover<T, S>(
    platform: &Platform,
    count: usize,
    mut record: impl FnMut(usize) -> T,
    common: S,
) -> Result<Ends<T, S>, Error> {
    let count = Error::check_range("the places of a ring", count, 1, 1 << 30)?.next_power_of_two();
    let records = PrivateSlice::from_fn(platform, count, |index| UnsafeCell::new(record(index)))?;
    let [head, tail, capacity] = [0; 3].map(AtomicU32::new);
    let between = Shared::new(platform, Between { head, tail, capacity, common, records })?;
    let (first, mask) = (NonNull::from_ref(&*between.records).cast(), count as u32 - 1);
    let end = |between| End { between, first, mask, position: 0 };
    Ok((Giver(end(between.clone())), Taker(end(between))))
}

impl<T, S> End<T, S> {
    #[inline(always)]
    pub(crate) fn len(&self) -> u32 {
        self.mask + 1
    }

    #[inline(always)]
    pub(crate) fn index(&self, position: u32) -> usize {
        (position & self.mask) as usize
    }

    #[inline(always)]
    pub(crate) fn common(&self) -> &S {
        &self.between.common
    }

    pub(crate) fn set_capacity(&self, records: u32) {
        self.between.capacity.store(records.min(self.len()), Relaxed);
    }

    /// # Safety
    ///
    /// The record is this end's.
    #[inline(always)]
    unsafe fn record(&mut self, position: u32) -> &mut T {
        // SAFETY: the mask is less than the number of records, and the caller vouches for the rest.
        unsafe { &mut *self.first.add(self.index(position)).as_ref().get() }
    }
}

impl<T, S> Giver<T, S> {
    #[inline(always)]
    pub(crate) fn end(&self) -> &End<T, S> {
        &self.0
    }

    #[inline(always)]
    pub(crate) fn head(&self) -> u32 {
        self.0.position
    }

    /// How far it may give, if it keeps to the bits of the capacity that `mask` has. That may lie behind the head.
    #[inline(always)]
    pub(crate) fn limit(&self, mask: u32) -> u32 {
        self.0.between.tail.load(Acquire).wrapping_add(self.0.between.capacity.load(Relaxed) & mask)
    }

    #[inline(always)]
    pub(crate) fn has_room(&self) -> bool {
        self.limit(u32::MAX).wrapping_sub(self.head()) as i32 > 0
    }

    /// The record that far beyond the head, unless the taker has it.
    #[inline(always)]
    pub(crate) fn vacant(&mut self, ahead: u8) -> Option<&mut T> {
        let position = self.head().wrapping_add(ahead.into());
        let is_free = position.wrapping_sub(self.0.between.tail.load(Acquire)) <= self.0.mask;
        // SAFETY: it is not before the head, and less than a lap after the tail.
        is_free.then(|| unsafe { self.0.record(position) })
    }

    /// Fills the record at the head and hands it over, unless the taker has them all.
    #[inline(always)]
    pub(crate) fn give<R>(&mut self, fill: impl FnOnce(&mut T) -> R) -> Option<R> {
        let filled = fill(self.vacant(0)?);
        // SAFETY: that record was vacant.
        unsafe { self.give_up_to(self.head().wrapping_add(1)) };
        Some(filled)
    }

    /// # Safety
    ///
    /// `position` is not before the head, and is before a [limit](Self::limit) since the last restart.
    #[inline(always)]
    pub(crate) unsafe fn vacant_at(&mut self, position: u32) -> &mut T {
        // SAFETY: the caller's promise, since a limit is at most a lap after the tail.
        unsafe { self.0.record(position) }
    }

    /// # Safety
    ///
    /// The records from the head to there are vacant.
    #[inline(always)]
    pub(crate) unsafe fn give_up_to(&mut self, head: u32) {
        self.0.position = head;
        self.0.between.head.store(head, Release);
    }

    /// Starts both ends from position 0, and makes every record anew. With another ring's taker it does nothing.
    pub(crate) fn restart(&mut self, taker: &mut Taker<T, S>, mut record: impl FnMut(usize) -> T) {
        if self.0.between.is(&taker.0.between) {
            (self.0.position, taker.0.position) = (0, 0);
            [&self.0.between.head, &self.0.between.tail].into_iter().for_each(|end| end.store(0, Relaxed));
            for position in 0..self.0.len() {
                // SAFETY: both ends are borrowed.
                *unsafe { self.0.record(position) } = record(position as usize);
            }
        }
    }
}

impl<T, S> Taker<T, S> {
    #[inline(always)]
    pub(crate) fn end(&self) -> &End<T, S> {
        &self.0
    }

    #[inline(always)]
    pub(crate) fn tail(&self) -> u32 {
        self.0.position
    }

    #[inline(always)]
    fn given(&self) -> u32 {
        self.0.between.head.load(Acquire).wrapping_sub(self.tail())
    }

    /// The record that far beyond the tail, if it has been handed over.
    #[inline(always)]
    pub(crate) fn get(&mut self, ahead: u32) -> Option<&mut T> {
        // SAFETY: it lies between the tail and the head.
        (ahead < self.given()).then(|| unsafe { self.0.record(self.tail().wrapping_add(ahead)) })
    }

    /// Hands that many records back, or as many as it has.
    #[inline(always)]
    pub(crate) fn release(&mut self, records: u32) {
        self.0.position = self.tail().wrapping_add(records.min(self.given()));
        self.0.between.tail.store(self.tail(), Release);
    }
}
