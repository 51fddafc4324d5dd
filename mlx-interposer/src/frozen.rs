//! A driver that goes back to a saved state for the price of a copy. It has no heap, so all of its state is in its
//! handles and in what the HAL gave it.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::NonNull;
use std::time::Duration;

use crate::{Bus, Exchange};

/// What takes the model's place once the bus is frozen, since the model cannot go back.
pub(crate) struct StandIn {
    pub(crate) now: Duration,
    pub(crate) tick: Duration,
    pub(crate) answer: Box<dyn FnMut(&mut Exchange) + Send>,
}

/// Memory, and what it held.
struct Saved {
    place: NonNull<u8>,
    bytes: Box<[MaybeUninit<u8>]>,
}

/// A driver's handles `T` and its memory, as they were at [`Bus::freeze`]. They are never freed.
///
/// The model gets no more commands from that driver. Allocations fail, what is freed stays, and the clock moves only
/// by a tick at each look.
pub struct Frozen<T> {
    bus: Bus,
    handles: NonNull<ManuallyDrop<T>>,
    saved: Vec<Saved>,
    now: Duration,
    tick: Duration,
}

impl Bus {
    /// Saves `handles`, all private memory, and the device-visible allocations as far as `reach` says: it is given
    /// each one's address and length, and returns how many of its first bytes a run may change.
    ///
    /// # Safety
    ///
    /// - Every handle of the driver on this bus is in `handles`. None is ever moved out so that it outlives a run.
    /// - The heap does not go back. So no run drops, replaces or grows anything in `handles` that owns heap memory
    ///   now. That includes a [`Bus`], and the driver's last handle, which owns the HAL.
    /// - No other thread uses the bus from now on.
    pub unsafe fn freeze<T>(
        &self,
        handles: T,
        (now, tick): (Duration, Duration),
        reach: impl Fn(u64, usize) -> usize,
    ) -> Frozen<T> {
        let handles = NonNull::from(Box::leak(Box::new(ManuallyDrop::new(handles))));
        let state = &mut *self.state();
        state.stand_in = Some(StandIn { now, tick, answer: Box::new(|_| {}) });
        let visible = state
            .memory
            .iter()
            .map(|(&address, memory)| (memory.cast(), reach(address, memory.len()).min(memory.len())));
        let private = state.private.iter().map(|(&place, &length)| (place, length));
        let save = |(place, length): (NonNull<u8>, usize)| {
            let mut bytes = Box::new_uninit_slice(length);
            // SAFETY: the allocation is live and at least that long, nothing else runs, and an untyped copy may read
            // padding.
            unsafe { place.as_ptr().copy_to_nonoverlapping(bytes.as_mut_ptr().cast(), length) };
            Saved { place, bytes }
        };
        let saved = visible.chain(private).chain([(handles.cast(), size_of::<T>())]).map(save).collect();
        Frozen { bus: self.clone(), handles, saved, now, tick }
    }
}

impl<T> Frozen<T> {
    /// Goes back to the saved state. Until the next call `answer` writes the reply to each command, over one that
    /// is all zeros and so a success.
    pub fn restore(&mut self, answer: impl FnMut(&mut Exchange) + Send + 'static) -> &mut T {
        for Saved { place, bytes } in &self.saved {
            // SAFETY: a frozen bus frees nothing. Only the handles borrow this memory, and their last run has ended.
            unsafe { place.as_ptr().copy_from_nonoverlapping(bytes.as_ptr().cast(), bytes.len()) };
        }
        self.bus.forget_commands();
        self.bus.state().stand_in =
            Some(StandIn { now: self.now, tick: self.tick, answer: Box::new(answer) });
        // SAFETY: the handles and the private memory are as they were when they were valid, and their heap is still
        // there. Device-visible memory may not be, but the driver must bear any bytes there.
        unsafe { self.handles.as_mut() }
    }
}
