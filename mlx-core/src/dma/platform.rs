//! The HAL, kept alive by everything that it allocated.

use core::alloc::Layout;
use core::marker::PhantomData;
use core::ops::Deref;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicUsize, Ordering};

use super::block::Count;
#[cfg(feature = "rdma")]
use super::inbox::Inbox;
use crate::Error;
use crate::hal::Hal;

/// A counted reference to the HAL, which lives in private memory of its own giving.
///
/// The datapath names `H`, so that its calls are inlined. All else uses `dyn Hal`, and is compiled once.
pub(crate) struct Platform<H: ?Sized = dyn Hal>(Reference, PhantomData<fn() -> H>);

struct Reference(NonNull<Header>);

struct Header {
    references: Count,
    /// Counts the leases whose last use has ended, so that an idle device need not look for them. It wraps.
    ended_leases: AtomicUsize,
    /// For each of those, the ids of its oldest and youngest object.
    #[cfg(feature = "rdma")]
    endings: Inbox<[usize; 2]>,
    hal: NonNull<dyn Hal>,
    release: unsafe fn(NonNull<Header>),
}

#[repr(C)]
struct Counted<H> {
    header: Header,
    hal: H,
}

// SAFETY: a `Hal` is `Send + Sync`, and the count is atomic.
unsafe impl Send for Reference {}
// SAFETY: as above.
unsafe impl Sync for Reference {}

impl<H: Hal> Platform<H> {
    pub(crate) fn new(hal: H) -> Result<Self, Error> {
        let layout = Layout::new::<Counted<H>>();
        let place = hal
            .allocate_private(layout)
            .map_err(|cause| Error::allocating("the HAL", layout.size(), cause))?;
        let header = Header {
            references: Count::one(),
            ended_leases: AtomicUsize::new(0),
            #[cfg(feature = "rdma")]
            endings: Inbox::new(),
            hal: Self::hal(place.cast()),
            release: Self::release,
        };
        // SAFETY: the allocation is fresh, has this type's layout, and outlives a move of the HAL.
        unsafe { place.cast().write(Counted { header, hal }) };
        Ok(Self(Reference(place.cast()), PhantomData))
    }

    #[inline(always)]
    fn hal(header: NonNull<Header>) -> NonNull<H> {
        // SAFETY: every header of a `Platform<H>` starts a `Counted<H>`.
        unsafe { header.byte_add(core::mem::offset_of!(Counted<H>, hal)).cast() }
    }

    /// # Safety
    ///
    /// `place` came from `new`, and no reference to it is left.
    unsafe fn release(place: NonNull<Header>) {
        // SAFETY: the HAL moves out of its memory before it frees that memory, and is dropped once.
        unsafe { Self::hal(place).read().free_private(place.cast(), Layout::new::<Counted<H>>()) }
    }

    pub(crate) fn erased(&self) -> Platform {
        Platform(self.0.clone(), PhantomData)
    }
}

impl Platform {
    pub(crate) fn ended_leases(&self) -> usize {
        self.0.header().ended_leases.load(Ordering::Acquire)
    }

    #[cfg(feature = "rdma")]
    pub(crate) fn endings(&self) -> &Inbox<[usize; 2]> {
        &self.0.header().endings
    }

    pub(super) fn note_ended_lease(&self) {
        self.0.header().ended_leases.fetch_add(1, Ordering::Release);
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        self.0.0 == other.0.0
    }
}

impl<H: Hal> Deref for Platform<H> {
    type Target = H;

    #[inline(always)]
    fn deref(&self) -> &H {
        // SAFETY: this value is one of the counted references.
        unsafe { Self::hal(self.0.0).as_ref() }
    }
}

impl Deref for Platform {
    type Target = dyn Hal;

    #[inline(always)]
    fn deref(&self) -> &dyn Hal {
        // SAFETY: as above.
        unsafe { self.0.header().hal.as_ref() }
    }
}

impl<H: ?Sized> Clone for Platform<H> {
    #[inline(always)]
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl Reference {
    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: this value is one of the counted references.
        unsafe { self.0.as_ref() }
    }
}

impl Clone for Reference {
    #[inline(never)]
    fn clone(&self) -> Self {
        self.header().references.increase();
        Self(self.0)
    }
}

impl Drop for Reference {
    #[inline(never)]
    fn drop(&mut self) {
        let release = self.header().release;
        if self.header().references.decrease() {
            // SAFETY: that was the last reference, and `release` was made for the true type.
            unsafe { release(self.0) }
        }
    }
}
