//! A counted allocation of private memory, which knows how to drop what it holds.
//!
//! Every owner of private memory is one of these and a type. So all of them share one allocation and one
//! drop routine, and an image links a type's drop code only if it makes such a value.

use core::alloc::Layout;
use core::mem::ManuallyDrop;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicUsize, Ordering, fence};

use super::Platform;
use super::cache::PRIVATE_LINE;
use crate::Error;

const PURPOSE: &str = "the driver's private state";

/// A reference count that sticks, and so leaks, rather than overflow.
pub(super) struct Count(AtomicUsize);

impl Count {
    /// Far enough from both ends that racing threads cannot carry the count out of the stuck range.
    const STUCK: usize = usize::MAX / 4 * 3;

    pub(super) const fn one() -> Self {
        Self(AtomicUsize::new(1))
    }

    #[inline(never)]
    pub(super) fn increase(&self) {
        if self.0.fetch_add(1, Ordering::Relaxed) > usize::MAX / 2 {
            self.0.store(Self::STUCK, Ordering::Relaxed);
        }
    }

    /// Whether that was the last reference.
    #[inline(never)]
    pub(super) fn decrease(&self) -> bool {
        let before = self.0.fetch_sub(1, Ordering::AcqRel);
        // Unless it is stuck, the count may have been freed by now, and must not be touched.
        if before > usize::MAX / 2 {
            self.0.store(Self::STUCK, Ordering::Relaxed);
        }
        before == 1
    }

    pub(super) fn is_zero(&self) -> bool {
        let zero = self.0.load(Ordering::Relaxed) == 0;
        fence(Ordering::Acquire);
        zero
    }
}

/// What a block needs to know of its values' type.
pub(super) struct Shape {
    value: Layout,
    drop: Option<unsafe fn(NonNull<u8>)>,
}

impl Shape {
    pub(super) const fn of<T>() -> &'static Self {
        unsafe fn drop<T>(value: NonNull<u8>) {
            // SAFETY: a block calls this once for each `T` that it holds.
            unsafe { value.cast::<T>().drop_in_place() }
        }
        &const {
            Self {
                value: Layout::new::<T>(),
                drop: if core::mem::needs_drop::<T>() { Some(drop::<T>) } else { None },
            }
        }
    }

    /// From the start of a block to its first value.
    const fn offset(align: usize) -> usize {
        let mask = (align - 1) | (PRIVATE_LINE - 1);
        (size_of::<Header>() + mask) & !mask
    }

    fn layout(&self, capacity: usize) -> Option<Layout> {
        let bytes = self.value.size().checked_mul(capacity)?.checked_add(Self::offset(self.value.align()))?;
        let align = self.value.align().max(align_of::<Header>().max(PRIVATE_LINE));
        Layout::from_size_align(bytes.checked_next_multiple_of(PRIVATE_LINE)?, align).ok()
    }
}

struct Header {
    references: Count,
    /// See [`Lease`](super::Lease).
    uses: Count,
    /// See [`Claim::note_object`](super::Claim::note_object).
    #[cfg(feature = "rdma")]
    objects: [AtomicUsize; 2],
    platform: Platform,
    shape: &'static Shape,
    capacity: usize,
    /// The values that are initialised, from the first.
    len: usize,
}

/// What each allocation of private memory takes beside its values, if those are aligned to 16 at most.
pub(super) const PRIVATE_OVERHEAD: usize = Shape::offset(16);

/// One reference to a header and the values after it. The last one drops them.
pub(super) struct Block(NonNull<Header>);

impl Block {
    /// Room for `capacity` values, of which none is initialised.
    #[inline(never)]
    pub(super) fn new(platform: &Platform, shape: &'static Shape, capacity: usize) -> Result<Self, Error> {
        let Some(layout) = shape.layout(capacity) else {
            return Err(Error::OutOfMemory { purpose: PURPOSE, needed: u64::MAX, available: None });
        };
        let place = match platform.allocate_private(layout) {
            Ok(place) => place.cast(),
            Err(cause) => return Err(Error::allocating(PURPOSE, layout.size(), cause)),
        };
        let (references, uses, platform) = (Count::one(), Count::one(), platform.clone());
        let header = Header {
            references,
            uses,
            #[cfg(feature = "rdma")]
            objects: [usize::MAX, 0].map(AtomicUsize::new),
            platform,
            shape,
            capacity,
            len: 0,
        };
        // SAFETY: the allocation is fresh, and starts with room for a header.
        unsafe { place.write(header) };
        Ok(Self(place))
    }

    /// Moves `value` into a new block.
    #[inline(always)]
    pub(super) fn holding<T>(platform: &Platform, value: T) -> Result<Self, Error> {
        let mut value = ManuallyDrop::new(value);
        // SAFETY: the value is given up, and is copied once.
        unsafe { Self::copied(platform, Shape::of::<T>(), 1, NonNull::from_mut(&mut value).cast()) }
    }

    /// A block of `count` copies of `value`. If there is no memory for it, the value is dropped.
    ///
    /// # Safety
    ///
    /// The value has that shape, and the caller gives it up. Unless it is `Copy`, `count` is 1.
    #[inline(never)]
    pub(super) unsafe fn copied(
        platform: &Platform,
        shape: &'static Shape,
        count: usize,
        value: NonNull<u8>,
    ) -> Result<Self, Error> {
        let (mut made, size) = (Self::new(platform, shape, count), shape.value.size());
        // SAFETY: the caller's promise; and the block is new, with room for the copies.
        unsafe {
            match (&mut made, shape.drop) {
                (Ok(block), _) => {
                    let first = block.0.byte_add(Shape::offset(shape.value.align())).cast::<u8>();
                    (0..count)
                        .for_each(|index| first.add(index * size).copy_from_nonoverlapping(value, size));
                    block.set_len(count);
                }
                (Err(_), Some(drop)) => drop(value),
                (Err(_), None) => {}
            }
        }
        made
    }

    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: this value is one of the counted references.
        unsafe { self.0.as_ref() }
    }

    /// Where the values start, if they are `T`s.
    #[inline(always)]
    pub(super) fn first<T>(&self) -> NonNull<T> {
        // SAFETY: `new` allocated at least this much for that type.
        unsafe { self.0.byte_add(const { Shape::offset(align_of::<T>()) }).cast() }
    }

    pub(super) fn capacity(&self) -> usize {
        self.header().capacity
    }

    pub(super) fn platform(&self) -> &Platform {
        &self.header().platform
    }

    pub(super) fn uses(&self) -> &Count {
        &self.header().uses
    }

    #[cfg(feature = "rdma")]
    pub(super) fn objects(&self) -> &[AtomicUsize; 2] {
        &self.header().objects
    }

    #[inline(always)]
    pub(super) fn is(&self, other: &Self) -> bool {
        self.0 == other.0
    }

    /// # Safety
    ///
    /// This is the only reference, and that many values are initialised.
    #[inline(always)]
    pub(super) unsafe fn set_len(&mut self, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.0.as_mut().len = len }
    }
}

impl Clone for Block {
    #[inline(never)]
    fn clone(&self) -> Self {
        self.header().references.increase();
        Self(self.0)
    }
}

impl Drop for Block {
    #[inline(never)]
    fn drop(&mut self) {
        if !self.header().references.decrease() {
            return;
        }
        // SAFETY: that was the last reference. `len` values of this shape follow the header, and the
        // layout is the one that `new` had from this platform.
        unsafe {
            let Header { platform, shape, capacity, len, .. } = self.0.read();
            let first = self.0.byte_add(Shape::offset(shape.value.align())).cast::<u8>();
            if let Some(drop) = shape.drop {
                (0..len).for_each(|index| drop(first.add(index * shape.value.size())));
            }
            if let Some(layout) = shape.layout(capacity) {
                platform.free_private(self.0.cast(), layout);
            }
        }
    }
}
