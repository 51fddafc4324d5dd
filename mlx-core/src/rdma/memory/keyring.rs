//! Names for regions that no peer holds from an earlier one.
//!
//! The card picks the upper 24 bits of a key, and reuses them at once. The driver picks the low byte, its
//! variant, before it knows the rest, so it takes the one that has been out of use for longest on the whole
//! device. There are only 254, so each registration also gets addresses of its own, which a stale name lacks.

use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::device::BUFFER_VARIANT;

/// All but 0, with which key 1 would end a scatter list, and that of the keys for buffers. Those take any address,
/// and a span can outlive its region, so only this keeps spans out of buffers.
pub(crate) const VARIANTS: usize = 254;

/// One for each device. It outlasts recoveries, and fast regions use it from any thread.
pub(crate) struct Keyring {
    /// Counts uses, and wraps.
    clock: AtomicU32,
    last_use: [AtomicU32; 256],
}

fn variants() -> impl Iterator<Item = u8> {
    (1..=u8::MAX).filter(|&variant| variant != BUFFER_VARIANT)
}

impl Keyring {
    /// Names follow `seed`, so that those of an earlier run of the program are unlikely to fit.
    pub(crate) fn new(seed: u32) -> Self {
        let age = |variant: usize| u32::from((variant as u8).wrapping_add(seed as u8)) + 1;
        let last_use = core::array::from_fn(|variant| AtomicU32::new(seed.wrapping_sub(age(variant))));
        Self { clock: AtomicU32::new(seed), last_use }
    }

    fn age(&self, variant: u8, now: u32) -> u32 {
        self.last_use.get(usize::from(variant)).map_or(0, |used| now.wrapping_sub(used.load(Relaxed)))
    }

    /// Another thread's use, just after `now` was read, must not look like the oldest.
    fn now(&self) -> u32 {
        self.clock.load(Relaxed).wrapping_add(1 << 16)
    }

    pub(crate) fn oldest(&self) -> u8 {
        let now = self.now();
        variants().max_by_key(|&variant| self.age(variant, now)).unwrap_or(1)
    }

    /// Every variant, oldest first.
    pub(crate) fn by_age(&self) -> [u8; VARIANTS] {
        // A sort needs keys that stand still.
        let (now, mut variants) = (self.now(), variants());
        let mut aged = [(); VARIANTS].map(|()| variants.next().map_or((0, 1), |it| (!self.age(it, now), it)));
        aged.sort_unstable();
        aged.map(|(_, variant)| variant)
    }

    /// Notes that a key with `variant` is given out or revoked. Returns where a region that gets it may start:
    /// an address below 2^63, on the edge of the largest page, and 4 GiB beyond the last.
    #[inline]
    pub(crate) fn note_use(&self, variant: u8) -> u64 {
        let now = self.clock.fetch_add(1, Relaxed);
        self.last_use.get(usize::from(variant)).into_iter().for_each(|used| used.store(now, Relaxed));
        u64::from(now & u32::MAX >> 1) << 32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_variant_but_the_reserved_ones_has_its_turn_also_when_the_clock_wraps() {
        for seed in [0, 77, u32::MAX - 100] {
            let keyring = Keyring::new(seed);
            let order = keyring.by_age();
            assert!(variants().all(|variant| order.contains(&variant)));
            assert!(!order.contains(&0) && !order.contains(&BUFFER_VARIANT));
            for &due in order.iter().cycle().take(600) {
                assert_eq!(keyring.oldest(), due);
                keyring.note_use(due);
            }
        }
    }
}
