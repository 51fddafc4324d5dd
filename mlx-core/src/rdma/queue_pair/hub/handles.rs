//! The handles by which a hub is kept, polled and sat on.

use core::sync::atomic::Ordering;
use core::task::Poll;

use mlx_regs::completion::CompletionOpcode;

use super::{Hub, State};
use crate::device::{Control, Owner};
use crate::dma::{Lease, Shared, Use};
use crate::hal::Hal;
use crate::interrupt::Interrupt;
use crate::queue::{Entry, Reporter};
use crate::rdma::Completion;
use crate::rdma::queue_pair::life::Watch;
use crate::{Error, EventQueue, QueueError, QueueId};

/// Keeps a hub, and its CQ in the card.
#[derive(Clone)]
pub(crate) struct HubHandle {
    pub(in super::super) hub: Shared<Hub>,
    pub(in super::super) id: QueueId,
    pub(crate) keeps_alive: Use,
}

/// The handle by which a hub is polled.
pub(crate) struct Poller(pub(crate) HubHandle);

impl Poller {
    /// `entries` is a power of two, of which `receives` are for those, if there is to be a guard.
    pub(crate) async fn create(
        control: &mut Control,
        reporter: Reporter,
        entries: usize,
        receives: Option<usize>,
    ) -> Result<Self, Error> {
        let hub = Hub::new(control, reporter, entries, receives)?;
        let lease = Lease::new(&control.platform, hub.clone())?;
        let completions = &mut lease.lock(&control.platform).await?.state.completions;
        control.start_completions(Owner::until_reset(lease.claim()), completions).await?;
        Ok(Self(HubHandle { hub, id: completions.id(), keeps_alive: lease.another_use() }))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn poll(&self, hal: &impl Hal) -> Result<Option<Completion>, QueueError> {
        self.0.hub.try_lock().map_or(Ok(None), |mut locked| locked.poll(hal, &mut |_| ()))
    }

    /// The same, but pending while another thread has the hub or the SRQ.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(in super::super) fn try_poll(
        &self,
        hal: &impl Hal,
        look: &mut impl FnMut(Entry<'_>),
    ) -> Poll<Result<Option<Completion>, QueueError>> {
        match self.0.hub.try_lock() {
            Some(mut locked) => match locked.poll(hal, look) {
                // Another CQ's poll has the SRQ that the entry is of.
                Ok(None) if locked.state.completions.ahead(hal, 0).is_some() => Poll::Pending,
                outcome => Poll::Ready(outcome),
            },
            None => Poll::Pending,
        }
    }

    /// Retires the next entry only if it is a request's, has succeeded, and needs nothing more done. Returns what
    /// `report` makes of the entry and the request's id.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(in super::super) fn poll_sent<R>(
        &self,
        hal: &impl Hal,
        report: impl FnOnce(Entry<'_>, u64) -> R,
    ) -> Option<R> {
        let hub = &*self.0.hub;
        let mut state = hub.state.try_lock().filter(|_| !hub.has_leavers.load(Ordering::Relaxed))?;
        let State { completions, members, counted: 0, .. } = &mut *state else { return None };
        let entry =
            completions.ahead(hal, 0).filter(|entry| entry.kind() == Entry::plain(CompletionOpcode::SENT))?;
        let number = entry.queue_pair();
        let member = members.get(number).filter(|member| member.cookie().is_some())?;
        let (completion, freed) = member.complete_sent(entry)?;
        let reported = report(entry, completion.id);
        completions.pass(hal, entry.end());
        hub.give_back(freed, 0);
        Some(reported)
    }

    pub(crate) async fn next(
        &self,
        hal: &impl Hal,
        events: &mut EventQueue,
        interrupt: &Interrupt,
    ) -> Result<Completion, QueueError> {
        loop {
            if let Some(completion) = self.poll(hal)? {
                return Ok(completion);
            }
            events.sleep(interrupt, || self.arm(hal, false)).await?;
        }
    }

    pub(crate) fn arm(&self, hal: &impl Hal, solicited_only: bool) -> Result<bool, QueueError> {
        if let Poll::Ready(armed) = self.try_arm(hal, solicited_only) { armed } else { Ok(true) }
    }

    pub(in super::super) fn try_arm(
        &self,
        hal: &impl Hal,
        solicited_only: bool,
    ) -> Poll<Result<bool, QueueError>> {
        self.0.hub.function.check_open()?;
        let Some(locked) = self.0.hub.try_lock() else { return Poll::Pending };
        Poll::Ready(locked.state.completions.arm_for(hal, solicited_only))
    }
}

impl Drop for Poller {
    /// No queue pair need wait for a poll any more.
    fn drop(&mut self) {
        self.0.hub.closed.store(true, Ordering::Release);
        self.0.hub.departures.note_any();
    }
}

/// A queue pair's place on a hub. It is dropped only once the card has let go of the queue pair.
pub(crate) struct Seat {
    pub(in super::super) hub: Shared<Hub>,
    number: u32,
    handle: Watch,
}

impl Seat {
    pub(in super::super) fn new(on: &HubHandle, number: u32, handle: Watch) -> Self {
        Self { hub: on.hub.clone(), number, handle }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.handle.note_destroyed();
        match self.hub.lock_briefly() {
            Some(mut locked) => {
                // The card may have given the number out again, if this is dropped late.
                if locked.state.member(self.number).is_some_and(|member| member.handle.is_destroyed()) {
                    locked.state.see_off(&self.hub, self.number);
                }
            }
            None => self.hub.has_leavers.store(true, Ordering::Release),
        }
    }
}
