//! What the datapath does for the CPU's cache.

/// What private memory is aligned and padded to, so that no two threads' queues share a cache line, nor a
/// pool's constants one with its reference count.
pub(super) const PRIVATE_LINE: usize = 64;

/// Starts fetching the line at `address`, to be read.
#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    core::cfg_select! {
        all(target_arch = "x86_64", target_feature = "sse") => {
            use core::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            // SAFETY: the target has the instruction, which faults on no address.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        }
        target_arch = "aarch64" => {
            // SAFETY: the instruction changes no state, and faults on no address.
            unsafe {
                core::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
            }
        }
        _ => {
            let _ = address;
        }
    }
}
