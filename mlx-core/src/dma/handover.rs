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

    /// The record at the head, unless the taker has as many as the capacity.
    #[inline(always)]
    pub(crate) fn vacancy(&mut self) -> Option<Vacancy<'_, T, S>> {
        let (head, between) = (self.head(), &*self.0.between);
        let given = head.wrapping_sub(between.tail.load(Acquire));
        (given < between.capacity.load(Relaxed)).then_some(Vacancy(self, head))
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

/// With the head, which need then not be read again.
pub(crate) struct Vacancy<'a, T, S>(&'a mut Giver<T, S>, u32);

impl<T, S> Vacancy<'_, T, S> {
    #[inline(always)]
    pub(crate) fn position(&self) -> u32 {
        self.1
    }

    #[inline(always)]
    pub(crate) fn index_of(&self, position: u32) -> usize {
        self.0.0.index(position)
    }

    #[inline(always)]
    pub(crate) fn record(&mut self) -> &mut T {
        // SAFETY: the head is before a limit.
        unsafe { self.0.vacant_at(self.position()) }
    }

    /// The record after it, unless the taker has that.
    #[inline(always)]
    pub(crate) fn following(&mut self) -> Option<&mut T> {
        let (next, end) = (self.position().wrapping_add(1), &mut self.0.0);
        // SAFETY: it is after the head, and less than a lap after the tail.
        (next.wrapping_sub(end.between.tail.load(Acquire)) <= end.mask).then(|| unsafe { end.record(next) })
    }

    /// Fills it and hands it over. Returns the new head.
    #[inline(always)]
    pub(crate) fn give(mut self, fill: impl FnOnce(&mut T)) -> u32 {
        let head = self.position().wrapping_add(1);
        fill(self.record());
        // SAFETY: that record was vacant.
        unsafe { self.0.give_up_to(head) };
        head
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
        let tail = self.tail();
        self.0.between.head.load(Acquire).wrapping_sub(tail)
    }

    /// The record that far beyond the tail, if it has been handed over.
    #[inline(always)]
    pub(crate) fn get(&mut self, ahead: u32) -> Option<&mut T> {
        // SAFETY: it lies between the tail and the head.
        (ahead < self.given()).then(|| unsafe { self.0.record(self.tail().wrapping_add(ahead)) })
    }

    /// Shows `take` that record. If it then gives a count, hands back those before the record and that many more,
    /// or as many as there are.
    #[inline(always)]
    pub(crate) fn take<R>(&mut self, ahead: u32, take: impl FnOnce(&mut T) -> Option<(u8, R)>) -> Option<R> {
        let (tail, given) = (self.tail(), self.given());
        // SAFETY: as above.
        let (count, taken) =
            take((ahead < given).then(|| unsafe { self.0.record(tail.wrapping_add(ahead)) })?)?;
        let tail = tail.wrapping_add(given.min(ahead + u32::from(count)));
        self.0.position = tail;
        self.0.between.tail.store(tail, Release);
        Some(taken)
    }
}
