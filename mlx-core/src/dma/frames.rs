//! Going through the frames of a burst.

use core::fmt;
use core::ops::RangeInclusive;
use core::ptr::NonNull;

use super::pool::Buffers;
use super::unroll::repeat;
use super::{Detail, Frame, Offloads};

/// The frames of a burst, in order.
#[derive(Clone)]
pub struct Frames<'a> {
    pub(super) pool: &'a Buffers,
    pub(super) base: NonNull<u8>,
    /// As long as `details`.
    pub(super) buffers: &'a [u32],
    pub(super) details: &'a [Detail],
}

// SAFETY: it only yields frames, which are `Send` and `Sync`.
unsafe impl Send for Frames<'_> {}
// SAFETY: as above.
unsafe impl Sync for Frames<'_> {}

/// A frame in one buffer, that is longer than its `start`.
pub(crate) struct Whole<'a> {
    pub(crate) start: &'a [u8; Whole::START],
    /// Where it starts in its pool.
    pub(crate) offset: u32,
    pub(crate) length: usize,
}

impl Whole<'_> {
    pub(crate) const START: usize = 18;
}

impl<'a> Frames<'a> {
    /// The first `most` of them.
    #[inline(always)]
    pub(crate) fn front(self, most: usize) -> Self {
        let count = most.min(self.details.len());
        // SAFETY: there are as many buffers as details.
        let buffers = unsafe { self.buffers.get_unchecked(..count) };
        Self { buffers, details: self.details.split_at(count).0, ..self }
    }

    /// Shows `visit` each frame with one of `others`, while it accepts them, and while they are in one buffer,
    /// ask for just `checksums` and have one of `lengths`. Returns how many it accepted, and their bytes.
    #[inline(always)]
    pub(crate) fn pair_alike<T>(
        &self,
        others: &[T],
        checksums: Offloads,
        lengths: RangeInclusive<u16>,
        mut visit: impl FnMut(Whole<'a>, &T) -> bool,
    ) -> (usize, usize) {
        let (shortest, longest) = lengths.into_inner();
        let shortest = u64::from(shortest).max(Whole::START as u64 + 1);
        let Some(spread) = u64::from(longest).checked_sub(shortest) else { return (0, 0) };
        // Hidden, it is added into another register, where a subtraction would need a copy first.
        let negated_least =
            core::hint::black_box((checksums.0 & !u64::from(u32::MAX) | shortest).wrapping_neg());
        let &Self { base, buffers, details, .. } = self;
        let mut bytes = 0u32;
        let count = repeat(
            details.len().min(others.len()),
            #[inline(always)]
            |index| {
                // SAFETY: the index is below all three lengths.
                let (buffer, detail, other) = unsafe {
                    (buffers.get_unchecked(index), details.get_unchecked(index), others.get_unchecked(index))
                };
                if detail.shape.wrapping_add(negated_least) > spread {
                    return false;
                }
                // Checksums have no bits in the low half.
                let (offset, length) = (buffer.wrapping_add_signed(detail.shift), detail.shape as u32);
                // SAFETY: the shape says that the frame has more bytes there, which the burst has lent for `'a`.
                let start = unsafe { base.add(offset as usize).cast().as_ref() };
                if !visit(Whole { start, offset, length: length as usize }, other) {
                    return false;
                }
                bytes += length;
                true
            },
        );
        (count, bytes as usize)
    }
}

impl<'a> Iterator for Frames<'a> {
    type Item = Frame<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Frame<'a>> {
        let (detail, details) = self.details.split_first()?;
        // SAFETY: there are as many buffers as details.
        let (&buffer, buffers) = unsafe { self.buffers.split_first().unwrap_unchecked() };
        (self.buffers, self.details) = (buffers, details);
        Some(Frame { pool: self.pool, base: self.base, buffer, detail })
    }

    /// In groups that the compiler can unroll, which `sum` and `for_each` gain from.
    #[inline(always)]
    fn fold<B, F: FnMut(B, Frame<'a>) -> B>(self, mut folded: B, mut fold: F) -> B {
        let Self { pool, base, buffers, details } = self;
        let ((buffer_groups, buffers), (detail_groups, details)) =
            (buffers.as_chunks::<8>(), details.as_chunks::<8>());
        let mut step = |folded, (&buffer, detail)| fold(folded, Frame { pool, base, buffer, detail });
        for (buffers, details) in buffer_groups.iter().zip(detail_groups) {
            folded = buffers.iter().zip(details).fold(folded, &mut step);
        }
        buffers.iter().zip(details).fold(folded, step)
    }

    #[inline(always)]
    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.details.len(), Some(self.details.len()))
    }
}

impl ExactSizeIterator for Frames<'_> {}

impl fmt::Debug for Frames<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.clone()).finish()
    }
}
