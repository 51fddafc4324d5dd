//! Owned values in the HAL's private memory, where the driver keeps its books.

use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use super::Platform;
use super::block::{Block, Shape};
use crate::Error;

/// A `Box` in private memory.
pub(crate) struct PrivateBox<T: ?Sized> {
    value: NonNull<T>,
    _block: Block,
    owns: PhantomData<T>,
}

/// A slice whose length is chosen at run time.
pub(crate) type PrivateSlice<T> = PrivateBox<[T]>;

// SAFETY: it owns its value, like a `Box`.
unsafe impl<T: Send + ?Sized> Send for PrivateBox<T> {}
// SAFETY: as above.
unsafe impl<T: Sync + ?Sized> Sync for PrivateBox<T> {}

impl<T: ?Sized> Unpin for PrivateBox<T> {}

impl<T> PrivateBox<T> {
    #[inline(always)]
    pub(crate) fn new(platform: &Platform, value: T) -> Result<Self, Error> {
        let block = Block::holding(platform, value)?;
        Ok(Self { value: block.first(), _block: block, owns: PhantomData })
    }
}

impl<T: Send> PrivateBox<T> {
    /// The same box, seen as a part of its value or as a trait object. It still drops the whole.
    pub(crate) fn map<U: ?Sized>(mut self, part: fn(&mut T) -> &mut U) -> PrivateBox<U> {
        PrivateBox { value: part(&mut self).into(), _block: self._block, owns: PhantomData }
    }
}

impl<T> PrivateSlice<T> {
    /// # Safety
    ///
    /// `block` holds `len` elements, and nothing else refers to it.
    #[inline(always)]
    unsafe fn of(block: Block, len: usize) -> Self {
        Self { value: NonNull::slice_from_raw_parts(block.first(), len), _block: block, owns: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn filled(platform: &Platform, len: usize, mut element: T) -> Result<Self, Error>
    where
        T: Copy,
    {
        // SAFETY: the element has that shape, and is `Copy`.
        unsafe {
            Ok(Self::of(
                Block::copied(platform, Shape::of::<T>(), len, NonNull::from_mut(&mut element).cast())?,
                len,
            ))
        }
    }

    #[inline(always)]
    pub(crate) fn try_from_fn(
        platform: &Platform,
        len: usize,
        mut element: impl FnMut(usize) -> Result<T, Error>,
    ) -> Result<Self, Error> {
        let mut block = Block::new(platform, Shape::of::<T>(), len)?;
        for index in 0..len {
            // SAFETY: the block is new, and has room for `len` elements.
            unsafe {
                block.first::<T>().add(index).write(element(index)?);
                block.set_len(index + 1);
            }
        }
        // SAFETY: the loop has filled it.
        Ok(unsafe { Self::of(block, len) })
    }

    #[inline(always)]
    pub(crate) fn from_fn(
        platform: &Platform,
        len: usize,
        mut element: impl FnMut(usize) -> T,
    ) -> Result<Self, Error> {
        Self::try_from_fn(platform, len, |index| Ok(element(index)))
    }
}

/// Values for the places of a ring, by a position that wraps.
pub(crate) struct PrivateRing<T> {
    values: PrivateSlice<T>,
    /// One less than their number.
    mask: u32,
}

impl<T: Copy + Default> PrivateRing<T> {
    /// It has at least `places`, and a power of two.
    pub(crate) fn new(platform: &Platform, places: u16) -> Result<Self, Error> {
        let len = u32::from(places).next_power_of_two();
        Ok(Self { values: PrivateSlice::filled(platform, len as usize, T::default())?, mask: len - 1 })
    }

    #[inline(always)]
    pub(crate) fn at(&mut self, position: u32) -> &mut T {
        // SAFETY: the mask is less than the length.
        unsafe { self.values.get_unchecked_mut((position & self.mask) as usize) }
    }
}

impl<T: ?Sized> Deref for PrivateBox<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the value is initialised, and this box owns it.
        unsafe { self.value.as_ref() }
    }
}

impl<T: ?Sized> DerefMut for PrivateBox<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { self.value.as_mut() }
    }
}

/// A list that grows only when asked, so that adding to it cannot fail at a bad moment.
pub(crate) struct PrivateVec<T> {
    /// The same as the block holds, if there is one.
    elements: NonNull<[T]>,
    block: Option<Block>,
    platform: Platform,
    owns: PhantomData<T>,
}

// SAFETY: it owns its elements, like a `Vec`.
unsafe impl<T: Send> Send for PrivateVec<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for PrivateVec<T> {}

impl<T> PrivateVec<T> {
    pub(crate) fn new(platform: &Platform) -> Self {
        let elements = NonNull::slice_from_raw_parts(NonNull::dangling(), 0);
        Self { elements, block: None, platform: platform.clone(), owns: PhantomData }
    }

    fn capacity(&self) -> usize {
        self.block.as_ref().map_or(0, Block::capacity)
    }

    /// # Safety
    ///
    /// That many elements of the block are initialised.
    unsafe fn set_len(&mut self, len: usize) {
        if let Some(block) = &mut self.block {
            self.elements = NonNull::slice_from_raw_parts(block.first(), len);
            // SAFETY: the caller's promise, and this list alone has the block.
            unsafe { block.set_len(len) }
        }
    }

    /// Makes room for `more` elements, and `slack` beyond them if it has to grow.
    pub(crate) fn reserve(&mut self, more: usize, slack: usize) -> Result<(), Error> {
        let (len, needed) = (self.len(), self.len().saturating_add(more));
        if needed > self.capacity() {
            let larger = Block::new(&self.platform, Shape::of::<T>(), needed.saturating_add(slack))?;
            // SAFETY: the elements move from one block to the other, which has room.
            unsafe {
                larger.first::<T>().copy_from_nonoverlapping(self.elements.cast(), len);
                self.set_len(0);
                let _emptied = self.block.replace(larger);
                self.set_len(len);
            }
        }
        Ok(())
    }

    /// Adds to the end. Without reserved room the element is leaked, since the card may hold its memory.
    #[inline(always)]
    pub(crate) fn push(&mut self, element: T) {
        let len = self.len();
        if len == self.capacity() {
            return core::mem::forget(element);
        }
        // SAFETY: there is room for one more.
        unsafe {
            self.elements.cast::<T>().add(len).write(element);
            self.set_len(len + 1);
        }
    }

    #[cfg(feature = "infiniband")]
    pub(crate) fn pop(&mut self) -> Option<T> {
        let last = self.len().checked_sub(1)?;
        // SAFETY: the element is initialised, and no longer counts as the list's.
        unsafe {
            self.set_len(last);
            Some(self.elements.cast::<T>().add(last).read())
        }
    }

    pub(crate) fn push_or_grow(&mut self, element: T) -> Result<(), Error> {
        self.reserve(1, self.len() / 2 + 3)?;
        self.push(element);
        Ok(())
    }

    /// Adds to the end, unless the list has the element.
    pub(crate) fn insert(&mut self, element: T) -> Result<(), Error>
    where
        T: PartialEq,
    {
        if self.contains(&element) { Ok(()) } else { self.push_or_grow(element) }
    }

    /// Drops the elements that `keep` refuses. The others stay, in order, even if dropping one panics.
    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        let mut kept = 0;
        for index in 0..self.len() {
            if self.get(index).is_some_and(&mut keep) {
                if let Ok([place, element]) = self.get_disjoint_mut([kept, index]) {
                    core::mem::swap(place, element);
                }
                kept += 1;
            }
        }
        for last in (kept..self.len()).rev() {
            // SAFETY: the element leaves the list before it is dropped, once.
            unsafe {
                self.set_len(last);
                self.elements.cast::<T>().add(last).drop_in_place();
            }
        }
    }
}

impl<T> Deref for PrivateVec<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the elements are initialised, and this list owns them.
        unsafe { self.elements.as_ref() }
    }
}

impl<T> DerefMut for PrivateVec<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above.
        unsafe { self.elements.as_mut() }
    }
}
