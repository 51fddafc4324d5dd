//! Turning a list of extents into the pages that a key is given.

use crate::dma::PAGE;
use crate::rdma::{Extent, RdmaError};

/// The largest page that a key's context can name.
const LARGEST_SHIFT: u32 = 31;

/// Extents, end to end, as pages that are as large as their seams allow.
pub(crate) struct Translation<'a> {
    extents: &'a [Extent<'a>],
    pub(crate) page_shift: u32,
    /// The address of the first page through the key, and the offset of the first byte in that.
    pub(crate) base: u64,
    start: u64,
    pub(crate) length: u64,
}

impl<'a> Translation<'a> {
    #[inline]
    pub(crate) fn of(extents: &'a [Extent<'a>]) -> Result<Self, RdmaError> {
        let first = extents.first().ok_or(RdmaError::EmptyExtent(0))?;
        let (mut length, mut seams, mut last_end) = (0u64, 0, None);
        for (index, extent) in extents.iter().enumerate() {
            let end = extent.address.checked_add(extent.length).filter(|_| extent.length != 0);
            let total = length.checked_add(extent.length).filter(|&total| total <= i64::MAX as u64);
            let (Some(end), Some(total)) = (end, total) else { return Err(RdmaError::EmptyExtent(index)) };
            seams |= last_end.map_or(0, |last_end| last_end | extent.address);
            if seams % PAGE as u64 != 0 {
                return Err(RdmaError::Misaligned(index));
            }
            (length, last_end) = (total, Some(end));
        }
        let covering = length.next_power_of_two().ilog2().clamp(PAGE.ilog2(), LARGEST_SHIFT);
        let page_shift = covering.min(seams.trailing_zeros());
        Ok(Self { extents, page_shift, base: 0, start: first.address % (1 << page_shift), length })
    }

    /// Puts the first byte at `address`, with pages into which that lies as far as the first extent does.
    pub(crate) fn move_to(&mut self, address: u64) -> Result<(), RdmaError> {
        let shift = self.page_shift.min((address ^ self.start).trailing_zeros());
        RdmaError::check_address(
            shift >= PAGE.ilog2(),
            "it lies elsewhere in its page than the memory does",
        )?;
        RdmaError::check_bounds(address, self.length, u64::MAX)?;
        (self.page_shift, self.start) = (shift, address % (1 << shift));
        self.base = address - self.start;
        Ok(())
    }

    #[inline]
    pub(crate) fn address(&self) -> u64 {
        self.base + self.start
    }

    #[inline]
    pub(crate) fn page_count(&self) -> u64 {
        (self.start + self.length).div_ceil(1 << self.page_shift)
    }

    pub(crate) fn pages(&self) -> impl Iterator<Item = u64> + use<'a> {
        let shift = self.page_shift;
        self.extents
            .iter()
            .flat_map(move |extent| extent.address >> shift..=(extent.address + extent.length - 1) >> shift)
            .map(move |page| page << shift)
    }
}

#[cfg(test)]
#[expect(clippy::unwrap_used, clippy::indexing_slicing)]
mod tests {
    extern crate std;
    use std::vec::Vec;

    use super::*;

    fn extent(address: u64, length: u64) -> Extent<'static> {
        Extent { address, length, owner: None }
    }

    #[test]
    fn every_extent_is_reached_at_its_own_offset() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..2000 {
            let unit = 1u64 << random.u32(12..34);
            let mut extents: Vec<_> = (0..random.usize(1..5))
                .map(|_| extent(random.u64(..1 << 20) * unit, random.u64(1..9) * unit))
                .collect();
            let cut = random.u64(..extents[0].length);
            extents[0] = extent(extents[0].address + cut, extents[0].length - cut);
            let last = extents.last_mut().unwrap();
            last.length = random.u64(1..=last.length);

            let translation = Translation::of(&extents).unwrap();
            let pages: Vec<_> = translation.pages().collect();
            assert_eq!(pages.len() as u64, translation.page_count());
            let size = 1 << translation.page_shift;
            let mut at = translation.start;
            for extent in &extents {
                for within in [0, random.u64(..extent.length), extent.length - 1] {
                    let through_key = pages[((at + within) / size) as usize] + (at + within) % size;
                    assert_eq!(through_key, extent.address + within, "{extents:?}");
                }
                at += extent.length;
            }
        }
    }

    #[test]
    fn extents_that_pages_cannot_describe_are_refused() {
        let refusal = |extents: &[Extent<'_>]| Translation::of(extents).err();
        assert_eq!(refusal(&[]), Some(RdmaError::EmptyExtent(0)));
        assert_eq!(refusal(&[extent(0, 4096), extent(8192, 0)]), Some(RdmaError::EmptyExtent(1)));
        assert_eq!(refusal(&[extent(u64::MAX, 2)]), Some(RdmaError::EmptyExtent(0)));
        assert_eq!(refusal(&[extent(0, u64::MAX)]), Some(RdmaError::EmptyExtent(0)));
        assert_eq!(refusal(&[extent(0, 4095), extent(8192, 1)]), Some(RdmaError::Misaligned(1)));
        assert_eq!(refusal(&[extent(0, 4096), extent(8193, 1)]), Some(RdmaError::Misaligned(1)));
    }
}
