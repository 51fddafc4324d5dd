//! The buffers after the first, in a receive ring whose requests have several.

use super::{Burst, Platform, Pool, PrivateSlice};
use crate::Error;

/// Those that a frame does not reach stay in their request for the ring's next lap, so a short frame costs
/// what it does on any ring. Dropping it frees them, so it lives behind a [`Lease`](super::Lease).
pub(crate) struct Tails {
    /// `each` for a power of two of requests. A request loses its own from the front, and regains them from the back.
    buffers: PrivateSlice<u32>,
    each: usize,
    /// One less than the requests.
    mask: u32,
    /// How many places are empty. All are in requests that are not posted.
    absent: usize,
    pool: Pool,
}

/// No pool reaches this offset.
const ABSENT: u32 = u32::MAX;

impl Tails {
    pub(crate) fn new(platform: &Platform, pool: &Pool, requests: u32, each: usize) -> Result<Self, Error> {
        let absent = requests as usize * each;
        let buffers = PrivateSlice::filled(platform, absent, ABSENT)?;
        Ok(Self { buffers, each, mask: requests - 1, absent, pool: pool.clone() })
    }

    #[inline(always)]
    pub(crate) fn lacks_any(&self) -> bool {
        self.absent != 0
    }

    /// The places of `request`, which wraps.
    fn of(&mut self, request: u32) -> &mut [u32] {
        let first = (request & self.mask) as usize * self.each;
        self.buffers.get_mut(first..first + self.each).unwrap_or_default()
    }

    /// Whether `request` has all its buffers.
    pub(crate) fn is_whole(&mut self, request: u32) -> bool {
        self.of(request).first() != Some(&ABSENT)
    }

    /// Gives `request` what it lacks, while `supply` has a buffer for that place.
    #[inline(always)]
    pub(super) fn fill(&mut self, request: u32, mut supply: impl FnMut(usize) -> Option<u32>) {
        let mut filled = 0;
        for (index, place) in self.of(request).iter_mut().enumerate().rev() {
            if *place == ABSENT {
                let Some(buffer) = supply(index) else { break };
                (*place, filled) = (buffer, filled + 1);
            }
        }
        self.absent -= filled;
    }

    /// Takes the buffer at `index` of `request`, after all those before it.
    pub(super) fn take(&mut self, request: u32, index: usize) -> Option<u32> {
        let buffer = core::mem::replace(self.of(request).get_mut(index)?, ABSENT);
        self.absent += usize::from(buffer != ABSENT);
        (buffer != ABSENT).then_some(buffer)
    }

    /// Frees the buffers of the `vacant` requests from `next` on, except for that one, and says whether there were any.
    /// Otherwise a small pool could be stuck in requests that must wait for `next`.
    ///
    /// # Safety
    ///
    /// Those are all the requests that the card does not have, and `burst` is of this pool.
    pub(super) unsafe fn release(&mut self, burst: &mut Burst, next: u32, vacant: u32) -> bool {
        let lacking = self.of(next).iter().filter(|&&buffer| buffer == ABSENT).count();
        if self.absent - lacking == (vacant as usize - 1) * self.each {
            return false;
        }
        for ahead in 1..vacant {
            for index in 0..self.each {
                let buffer = self.take(next.wrapping_add(ahead), index);
                burst.give(buffer.as_slice());
            }
        }
        true
    }
}

impl Drop for Tails {
    fn drop(&mut self) {
        self.buffers
            .iter()
            .filter(|&&buffer| buffer != ABSENT)
            .for_each(|&buffer| self.pool.0.give(&[buffer]));
    }
}
