//! Values by the number of a queue pair, at the same cost however many there are.

use crate::dma::{Platform, PrivateSlice};
use crate::{Error, MemoryNeeds};

/// An open hash table, at most half full.
pub(crate) struct Numbered<T> {
    places: Option<PrivateSlice<Option<(u32, T)>>>,
    count: usize,
}

impl<T> Numbered<T> {
    /// One value's share. The table doubles, and has both copies while it does.
    pub(crate) const MEMORY: MemoryNeeds = MemoryNeeds::private(6 * size_of::<Option<(u32, T)>>(), 1);

    pub(crate) const fn new() -> Self {
        Self { places: None, count: 0 }
    }

    pub(crate) fn len(&self) -> usize {
        self.count
    }

    #[inline(always)]
    fn places(&mut self) -> &mut [Option<(u32, T)>] {
        self.places.as_deref_mut().unwrap_or_default()
    }

    /// Cards give numbers out in a row, which would otherwise make one long run.
    #[inline(always)]
    fn home(number: u32, places: usize) -> usize {
        ((u64::from(number.wrapping_mul(0x9e37_79b9)) * places as u64) >> 32) as usize
    }

    /// The place that has `number`, or the free one where it would go.
    fn find(&mut self, number: u32) -> usize {
        let places = self.places();
        let mut place = Self::home(number, places.len());
        while matches!(places.get(place), Some(Some((other, _))) if *other != number) {
            place = (place + 1) & (places.len() - 1);
        }
        place
    }

    #[inline(always)]
    pub(crate) fn get(&mut self, number: u32) -> Option<&mut T> {
        // Each completion comes here, and `find` would have the place checked twice.
        let places = self.places.as_deref_mut()?;
        let mut place = Self::home(number, places.len());
        while places.get(place)?.as_ref()?.0 != number {
            core::hint::cold_path();
            place = (place + 1) & (places.len() - 1);
        }
        places.get_mut(place)?.as_mut().map(|(_, value)| value)
    }

    /// For a pass over all: `None` after the last place. After removing what a place has, look there again.
    pub(crate) fn at(&mut self, place: usize) -> Option<Option<(u32, &mut T)>> {
        Some(self.places().get_mut(place)?.as_mut().map(|(number, value)| (*number, value)))
    }

    pub(crate) fn insert(&mut self, platform: &Platform, number: u32, value: T) -> Result<(), Error> {
        if 2 * (self.count + 1) > self.places().len() {
            let larger = PrivateSlice::from_fn(platform, 2 * self.places().len().max(1), |_| None)?;
            let mut old = self.places.replace(larger);
            self.count = 0;
            for (number, value) in old.iter_mut().flat_map(|old| old.iter_mut()).filter_map(Option::take) {
                self.put(number, value);
            }
        }
        self.put(number, value);
        Ok(())
    }

    fn put(&mut self, number: u32, value: T) {
        let place = self.find(number);
        let old = self.places().get_mut(place).and_then(|place| place.replace((number, value)));
        self.count += usize::from(old.is_none());
    }

    pub(crate) fn remove(&mut self, number: u32) -> Option<T> {
        let mut hole = self.find(number);
        let (_, value) = self.places().get_mut(hole)?.take()?;
        self.count -= 1;
        let places = self.places();
        let mask = places.len() - 1;
        // Later values of the run move up, unless that would put them before their homes.
        let mut place = (hole + 1) & mask;
        while let Some(&Some((other, _))) = places.get(place) {
            if place.wrapping_sub(Self::home(other, places.len())) & mask >= place.wrapping_sub(hole) & mask {
                places.swap(hole, place);
                hole = place;
            }
            place = (place + 1) & mask;
        }
        Some(value)
    }
}
