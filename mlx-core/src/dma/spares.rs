//! A burst's own free buffers, which save it the pool's atomic operations.

use super::PrivateSlice;
use super::pool::Buffers;
use super::unroll::copy;
use crate::Error;

/// A stack, so that the buffer reused first is the one most likely to be in the cache.
pub(super) struct Spares {
    stack: PrivateSlice<u32>,
    /// At most the stack's length, as is `limit`.
    len: usize,
    /// The most that are kept between calls, so that no burst starves the others of a small pool.
    limit: usize,
    /// Where the last search of the pool ended.
    next_word: usize,
}

impl Spares {
    pub(super) const fn room(burst_capacity: usize) -> usize {
        if burst_capacity < 32 { 128 } else { 4 * burst_capacity }
    }

    pub(super) fn new(pool: &Buffers, pool_capacity: usize, burst_capacity: usize) -> Result<Self, Error> {
        let room = Self::room(burst_capacity);
        Ok(Self {
            stack: PrivateSlice::filled(pool.region.platform(), room, 0)?,
            len: 0,
            limit: room.min(pool_capacity / 8),
            next_word: 0,
        })
    }

    /// Hands over up to `wanted` buffers, which the caller then owns.
    #[inline(always)]
    pub(super) fn take(&mut self, pool: &Buffers, mut wanted: usize) -> &[u32] {
        if self.len < wanted {
            self.top_up(pool, wanted);
            wanted = wanted.min(self.len);
        }
        self.len -= wanted;
        // SAFETY: the range ends where `len` did.
        unsafe { self.stack.get_unchecked(self.len..).get_unchecked(..wanted) }
    }

    #[cold]
    fn top_up(&mut self, pool: &Buffers, wanted: usize) {
        let end = wanted.max(self.limit / 4).min(self.stack.len());
        self.len += pool.take(self.stack.get_mut(self.len..end).unwrap_or_default(), &mut self.next_word);
    }

    /// Frees buffers that the caller owns.
    #[inline(always)]
    pub(super) fn give(&mut self, pool: &Buffers, buffers: &[u32]) {
        let end = self.len + buffers.len();
        if end > self.limit {
            return self.overflow(pool, buffers);
        }
        let start = core::mem::replace(&mut self.len, end);
        // SAFETY: the range ends within the limit.
        copy(unsafe { self.stack.get_unchecked_mut(start..end) }, buffers);
    }

    /// Leaves room as well, so that a thread that only frees does not come here for every buffer.
    #[cold]
    fn overflow(&mut self, pool: &Buffers, buffers: &[u32]) {
        pool.give(buffers);
        self.keep_only(pool, self.limit / 2);
    }

    /// Moves up to `count` to another burst of the pool.
    pub(super) fn hand_over(&mut self, pool: &Buffers, other: &mut Self, count: usize) {
        other.give(pool, self.take(pool, count.min(self.len)));
    }

    pub(super) fn keep_only(&mut self, pool: &Buffers, count: usize) {
        pool.give(self.stack.get(count..self.len).unwrap_or_default());
        self.len = self.len.min(count);
    }
}
