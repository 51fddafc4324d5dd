//! State that one owner uses, and that must outlive the card's use of it.
//!
//! A queue's rings and posted buffers sit behind a [`Lease`]. For each object of the card that refers
//! to them, the device keeps a [`Claim`]. The memory is freed when the lease and all claims are gone,
//! so no order of `drop`, `forget` and `close` frees it early.

use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
#[cfg(feature = "rdma")]
use core::sync::atomic::Ordering::SeqCst;

use super::Platform;
use super::block::Block;
use crate::Error;

/// Keeps the state allocated.
#[derive(Clone)]
pub(crate) struct Claim(Block);

// SAFETY: a claim touches only the atomic counts, and the last one drops the state, which is `Send`.
unsafe impl Send for Claim {}
// SAFETY: as above.
unsafe impl Sync for Claim {}

impl Claim {
    /// Whether the lease and every other use have ended, so that the card's objects can go.
    pub(crate) fn is_abandoned(&self) -> bool {
        self.0.uses().is_zero()
    }

    /// Whether both keep the same state.
    pub(crate) fn is(&self, other: &Self) -> bool {
        self.0.is(&other.0)
    }

    pub(crate) fn is_of(&self, platform: &Platform) -> bool {
        self.0.platform().is(platform)
    }

    /// Notes that the ledger has an object with this claim. The end of the lease then tells it the oldest and the
    /// youngest, between which it need look.
    #[cfg(feature = "rdma")]
    pub(crate) fn note_object(&self, id: usize) {
        let [oldest, youngest] = self.0.objects();
        oldest.fetch_min(id, SeqCst);
        youngest.fetch_max(id, SeqCst);
    }

    /// The oldest and the youngest of those.
    #[cfg(feature = "rdma")]
    pub(crate) fn objects(&self) -> [usize; 2] {
        self.0.objects().each_ref().map(|id| id.load(SeqCst))
    }

    /// Keeps the state allocated for ever.
    pub(crate) fn leak(&self) {
        core::mem::forget(self.clone());
    }
}

/// Keeps the state allocated, and the card's objects alive.
pub(crate) struct Use(Claim);

impl Use {
    pub(crate) fn claim(&self) -> &Claim {
        &self.0
    }
}

impl Clone for Use {
    fn clone(&self) -> Self {
        self.0.0.uses().increase();
        Self(self.0.clone())
    }
}

impl Drop for Use {
    #[inline(never)]
    fn drop(&mut self) {
        if self.0.0.uses().decrease() {
            #[cfg(feature = "rdma")]
            self.0.0.platform().endings().leave(self.0.objects());
            self.0.0.platform().note_ended_lease();
        }
    }
}

/// The one use that can reach the state.
pub(crate) struct Lease<T> {
    held: Use,
    /// It lends `T` as a `Box` would.
    state: PhantomData<T>,
}

impl<T: Send + 'static> Lease<T> {
    /// The private memory that one takes.
    pub(crate) const BYTES: usize = size_of::<T>();

    #[inline(always)]
    pub(crate) fn new(platform: &Platform, state: T) -> Result<Self, Error> {
        Ok(Self { held: Use(Claim(Block::holding(platform, state)?)), state: PhantomData })
    }

    pub(crate) fn claim(&self) -> &Claim {
        &self.held.0
    }

    pub(crate) fn claim_and_state(&mut self) -> (&Claim, &mut T) {
        // SAFETY: as in `deref`; a claim does not reach the state.
        (&self.held.0, unsafe { self.held.0.0.first().as_mut() })
    }

    /// For something whose objects refer to this state's objects.
    pub(crate) fn another_use(&self) -> Use {
        self.held.clone()
    }
}

impl<T> Unpin for Lease<T> {}

impl<T> Deref for Lease<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: `held` keeps the state allocated, and nothing but this lease reaches it.
        unsafe { self.held.0.0.first().as_ref() }
    }
}

impl<T> DerefMut for Lease<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { self.held.0.0.first().as_mut() }
    }
}
