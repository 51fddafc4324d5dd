//! The loop and the copy by which a row of frames moves.

/// Calls `step` with each index below `count`, in order, until it refuses one. Returns how many it took.
///
/// The compiler unrolls no loop that can end early, unless it has a fixed length, as these groups do. When it
/// optimises for size, it leaves them as loops.
#[inline(always)]
pub(crate) fn repeat(count: usize, mut step: impl FnMut(usize) -> bool) -> usize {
    const GROUP: usize = 8;
    let mut next = 0;
    while next < count - count % GROUP {
        for index in 0..GROUP {
            if !step(next + index) {
                return next + index;
            }
        }
        next += GROUP;
    }
    while next < count && step(next) {
        next += 1;
    }
    next
}

/// Copies what fits. One buffer is not worth a call.
#[inline(always)]
pub(crate) fn copy(destination: &mut [u32], source: &[u32]) {
    let count = destination.len().min(source.len());
    match (destination.split_at_mut(count).0, source.split_at(count).0) {
        ([place], &[buffer]) => *place = buffer,
        (places, buffers) => places.copy_from_slice(buffers),
    }
}
