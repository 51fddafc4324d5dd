//! For the targets that freeze a driver, so that every input starts from the very same state and no model runs.

use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use mlx_core::regs::event::{EventEntry, EventType, WorkQueueEvent};
use mlx_core::{Device, Operation};
use mlx_interposer::{Bus, EntryRing, Frozen, Interposer};
use mlx_sim::{Card, Profile};

/// A card whose driver is being made ready.
pub struct Stage {
    pub card: Card,
    pub bus: Bus,
    /// The end of what the driver took to start: firmware's pages, the mailboxes and the device's event ring.
    started: u64,
}

impl Stage {
    pub fn start(profile: Profile) -> (Self, Device<Interposer>) {
        let card = crate::card(profile);
        let (mut device, bus) = crate::open(&card);
        card.advance(Duration::from_secs(5));
        while device.poll().is_some() {}
        (Self { started: bus.last_address(), card, bus }, device)
    }

    /// Of what the driver took to start, it saves only the page at `also`. The rest is large, and either stays as it
    /// is or is written anew for each command.
    ///
    /// # Safety
    ///
    /// That of [`Bus::freeze`].
    pub unsafe fn freeze<T>(self, handles: T, tick: Duration, also: Option<u64>) -> Frozen<T> {
        let reach = |start: u64, length: usize| match also.and_then(|page| page.checked_sub(start)) {
            _ if start > self.started => length,
            Some(offset) if offset < length as u64 => offset as usize + 4096,
            _ => 0,
        };
        // SAFETY: the caller's promise.
        unsafe { self.bus.freeze(handles, (self.card.now(), tick), reach) }
    }
}

/// Goes past the model's own events, and returns the address of the next, for [`Stage::freeze`].
pub fn take_over(events: &mut EntryRing<EventEntry>) -> u64 {
    while events.entry(events.produced()).owner() == events.owner() {
        events.push(&events.entry(events.produced()));
    }
    events.address(events.produced())
}

/// Runs an operation of a frozen driver, for which there is nothing to wait.
pub fn finish<F: Future>(operation: F) -> F::Output {
    let mut operation = pin!(operation);
    loop {
        if let Poll::Ready(output) = operation.as_mut().step() {
            return output;
        }
    }
}

/// The same for one that may reset a queue pair. If that is the `member` of an SRQ with that number, it waits to hear
/// on that ring that it has completed its last receive.
pub fn finish_reset<F: Future>(operation: F, member: Option<(&mut EntryRing<EventEntry>, u32)>) -> F::Output {
    let mut operation = pin!(operation);
    if let Poll::Ready(output) = operation.as_mut().step() {
        return output;
    }
    if let Some((events, number)) = member {
        let mut entry = EventEntry::ZERO;
        entry.set_event_type(EventType::LAST_REQUEST_REACHED).set_owner(events.owner());
        *entry.event_data_mut() = zerocopy::transmute!(*{ WorkQueueEvent::ZERO }.set_qp_srq_n(number));
        events.push(&entry);
    }
    finish(operation)
}
