//! Sixteen bytes that the compiler keeps in a vector register, where the target has one.

core::cfg_select! {
    all(target_arch = "x86_64", target_feature = "sse2") => { type Vector = core::arch::x86_64::__m128i; }
    all(target_arch = "aarch64", target_feature = "neon", target_endian = "little") => { type Vector = core::arch::aarch64::uint32x4_t; }
    _ => { type Vector = [u32; 4]; }
}

#[derive(Clone, Copy)]
pub(crate) struct Lanes(Vector);

impl Lanes {
    #[inline(always)]
    pub(crate) fn new(bytes: [u8; 16]) -> Self {
        // SAFETY: any 16 bytes are a vector.
        unsafe { core::mem::transmute(bytes) }
    }

    #[inline(always)]
    pub(crate) fn bytes(self) -> [u8; 16] {
        // SAFETY: a vector has no padding.
        unsafe { core::mem::transmute(self.0) }
    }

    /// A copy, of which the compiler knows nothing.
    #[inline(always)]
    pub(crate) fn reread(&self) -> Self {
        // SAFETY: a reference is valid for reads.
        unsafe { core::ptr::read_volatile(self) }
    }

    /// Adds each of four words to its counterpart, wrapping.
    #[inline(always)]
    pub(crate) fn add(self, other: Self) -> Self {
        core::cfg_select! {
            all(target_arch = "x86_64", target_feature = "sse2") => {
                // SAFETY: the target has SSE2.
                Self(unsafe { core::arch::x86_64::_mm_add_epi32(self.0, other.0) })
            }
            all(target_arch = "aarch64", target_feature = "neon", target_endian = "little") => {
                // SAFETY: the target has NEON.
                Self(unsafe { core::arch::aarch64::vaddq_u32(self.0, other.0) })
            }
            _ => {
                let ([a, b, c, d], [e, f, g, h]) = (self.0, other.0);
                Self([a.wrapping_add(e), b.wrapping_add(f), c.wrapping_add(g), d.wrapping_add(h)])
            }
        }
    }

    /// # Safety
    ///
    /// Four aligned words can be written there.
    #[inline(always)]
    pub(super) unsafe fn store(self, words: *mut u32) {
        core::cfg_select! {
            // For a target that forbids unaligned accesses, the compiler would go through the stack.
            all(target_arch = "aarch64", target_feature = "neon", target_endian = "little") => {
                // SAFETY: the caller's promise.
                unsafe {
                    core::arch::asm!("st1 {{{:v}.4s}}, [{}]", in(vreg) self.0, in(reg) words, options(nostack, preserves_flags))
                }
            }
            _ => {
                #[repr(C, packed(4))]
                struct Words(Vector);
                // SAFETY: the caller's promise.
                unsafe { words.cast::<Words>().write(Words(self.0)) }
            }
        }
    }

    /// Reads bytes of a frame, which have no alignment.
    #[inline(always)]
    pub(crate) fn load(bytes: &[u8; 16]) -> Self {
        core::cfg_select! {
            // For a target that forbids unaligned accesses, the compiler would read byte by byte.
            all(target_arch = "aarch64", target_feature = "neon", target_endian = "little") => {
                let vector;
                // SAFETY: it reads those bytes, and needs no alignment.
                unsafe {
                    core::arch::asm!(
                        "ld1 {{{:v}.16b}}, [{}]",
                        out(vreg) vector,
                        in(reg) bytes,
                        options(pure, readonly, nostack, preserves_flags),
                    )
                };
                Self(vector)
            }
            // SAFETY: any 16 bytes are a vector.
            _ => { Self(unsafe { bytes.as_ptr().cast::<Vector>().read_unaligned() }) }
        }
    }
}
