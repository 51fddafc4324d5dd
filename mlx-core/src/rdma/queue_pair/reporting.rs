//! Where a queue pair's requests and receives complete: on a CQ of its own, or on shared ones.

use mlx_regs::doorbell::record;

use super::hub::{HubHandle, Intake, Member, Seat, complete};
use super::members::Members;
use super::received::Received;
use super::sent::Sent;
use super::untyped::{Pair, Receiving, UntypedQueuePair};
use crate::device::Control;
use crate::dma::Platform;
use crate::hal::Hal;
use crate::queue::Completions;
use crate::rdma::{Completion, Outcome, QueuePairConfig, RdmaError};
use crate::{Error, QueueError};

/// A queue pair's own CQ, with what completes there.
pub(crate) struct Own {
    pub(crate) completions: Completions,
    pub(super) sent: Sent,
    pub(crate) received: Option<Received>,
    /// Whether completions from before a reset may be left, which would be taken for those of new requests.
    pub(super) stale: bool,
}

/// What completes on shared CQs, until the queue pair has joined them.
pub(super) type Unseated = (Option<Sent>, Option<Received>);

impl Own {
    /// An entry that cannot be true stays where it is, so the error repeats until the reset.
    #[cold]
    #[inline(never)]
    fn poll_any(&mut self, hal: &impl Hal, number: u32) -> Result<Option<Completion>, QueueError> {
        // Each turn retires a request, so this ends.
        while let Some(entry) = self.completions.ahead(hal, 0).filter(|_| !self.stale) {
            // Storage protocols have one of these two at each I/O.
            if let Some(completion) = self.sent.complete_implied_after_silent() {
                return Ok(Some(completion));
            }
            if let Some(id) = self.sent.complete_keeping(entry) {
                self.completions.pass(hal, entry.end());
                return Ok(Some(Completion::new(id, Ok(Outcome::Done), None)));
            }
            let ended = complete(Some(&mut self.sent), self.received.as_mut(), hal, entry, number);
            let (completion, is_done) = ended.inspect_err(|&error| self.sent.stop(error))?;
            if is_done {
                self.completions.pass(hal, entry.end());
            }
            if completion.is_some() {
                return Ok(completion);
            }
        }
        Ok(None)
    }
}

impl<H: Hal> UntypedQueuePair<H> {
    #[inline(always)]
    pub(crate) fn poll(&mut self) -> Result<Option<Completion>, QueueError> {
        let (pair, hal) = (&mut *self.pair, &*self.hal);
        let own = pair.own.as_mut().ok_or(QueueError::CompletesElsewhere)?;
        let named = |completion: Completion| completion.of(pair.sends.number, Some(pair.settings.cookie));
        if let Some(completion) = own.sent.complete_implied() {
            return Ok(Some(named(completion)));
        }
        let Some(entry) = own.completions.ahead(hal, 0) else {
            return pair.domain.function.check_open().map(|()| None);
        };
        if let Some(completion) = own.sent.complete_plain(entry) {
            own.completions.pass(hal, entry.end());
            return Ok(Some(named(completion)));
        }
        if let Some(received) = &mut own.received
            && let Some(completion) = received.complete_usual(hal, entry, pair.sends.number, false)
        {
            own.completions.pass(hal, entry.end());
            return Ok(Some(named(completion)));
        }
        core::hint::cold_path();
        if let Some(received) = &mut own.received
            && let Some(completion) = received.complete_message(hal, entry, pair.sends.number, false)
        {
            own.completions.pass(hal, entry.end());
            return Ok(Some(named(completion)));
        }
        Ok(own.poll_any(hal, pair.sends.number)?.map(named))
    }

    pub(crate) fn arm(&mut self, solicited_only: bool) -> Result<bool, QueueError> {
        self.pair.domain.function.check_open()?;
        let own = self.pair.own.as_ref().ok_or(QueueError::CompletesElsewhere)?;
        own.completions.arm_for(&*self.hal, solicited_only)
    }

    /// Joins the shared CQs and the SRQ of `config`, now that it has its number.
    pub(super) async fn join(
        &mut self,
        control: &mut Control,
        config: &QueuePairConfig<'_, ()>,
        (mut sent, mut received): Unseated,
    ) -> Result<(), Error> {
        let (number, platform) = (self.pair.sends.number, control.platform.clone());
        let (sends_on, receives_on) = (config.sends_on, config.receives_on());
        let is = |one: Option<&HubHandle>, other: &HubHandle| one.is_some_and(|it| it.hub.is(&other.hub));
        for (seat, on) in [sends_on, receives_on.filter(|on| !is(sends_on, on))].into_iter().enumerate() {
            let Some(on) = on else { continue };
            let (mut member, mut receives) = (Member::new(config.settings.cookie, self.life.watch()), 0);
            member.sent = sent.take();
            if is(receives_on, on) {
                (member.intake, receives) = match config.shared {
                    // An SRQ has its room on its own CQ already.
                    Some(shared) => (
                        Some(Intake::Shared(shared.received.clone())),
                        if is(Some(&shared.completes_on), on) { 0 } else { shared.depth },
                    ),
                    None => (received.take().map(Intake::Own), config.settings.receive_depth),
                };
            }
            on.hub.lock(&platform).await?.add((&*self.hal, &platform), number, member, receives)?;
            if let Some(place) = self.pair.seats.get_mut(seat) {
                *place = Some(Seat::new(on, number, self.life.watch()));
            }
        }
        if let Some([room, _]) = sends_on.and_then(|on| on.hub.rooms.as_ref()) {
            self.pair.sends.take_room_in(room.clone());
        }
        match receives_on.filter(|_| config.shared.is_some()) {
            Some(on) => {
                Members::add(control, number, &mut self.life, on.hub.clone(), self.pair.another_use())
            }
            None => Ok(()),
        }
    }
}

impl Pair {
    /// Reports all that has not been polled, and starts the rings again. The messages of an SRQ stay in their CQ, unless
    /// the queue pair follows libibverbs.
    ///
    /// # Safety
    ///
    /// The queue pair or its function has been reset, so that the card has forgotten its rings.
    pub(super) async unsafe fn restart(
        &mut self,
        hal: &impl Hal,
        platform: &Platform,
        mut report: impl FnMut(Completion),
    ) -> Result<(), Error> {
        let (number, cookie) = (self.sends.number, Some(self.settings.cookie));
        let is_dynamic = self.settings.is_dynamic;
        let mut report = |completion: Completion| report(completion.of(number, cookie));
        let mut restart =
            |sent: Option<&mut Sent>, received: Option<&mut Received>, report: &mut dyn FnMut(_)| {
                // SAFETY: the caller's promise.
                unsafe {
                    sent.into_iter().for_each(|sent| self.sends.restart(sent, hal, report));
                    if let (Receiving::Own(receives), Some(received)) = (&mut self.receives, received) {
                        receives.restart(received, hal, report);
                    }
                }
            };
        if let Some(own) = &mut self.own {
            while let Ok(Some(completion)) = own.poll_any(hal, number) {
                report(completion);
            }
            restart(Some(&mut own.sent), own.received.as_mut(), &mut report);
            own.completions.mark_reset();
            own.stale = true;
        }
        for seat in self.seats.iter().flatten() {
            let mut hub = seat.hub.lock(platform).await?;
            if hub.state.unread(platform, number) != 0 {
                hub.extract(
                    hal,
                    &|it, entry| {
                        entry.queue_pair() == number && (is_dynamic || it.shared_for(entry).is_none())
                    },
                    &mut report,
                );
            }
            if let Some(Member { sent, intake, failure, .. }) = hub.state.member(number) {
                *failure = None;
                restart(sent.as_mut(), intake.as_mut().and_then(Intake::own), &mut report);
            }
        }
        self.sends.ring.record::<{ record::SEND_POSTED }>().release(0);
        self.sends.ring.record::<{ record::RECEIVE_POSTED }>().release(0);
        Ok(())
    }

    /// Fails if anything from before a reset is yet to be polled, which would pass for the new peer's.
    pub(super) async fn check_fresh(&mut self, hal: &impl Hal, platform: &Platform) -> Result<(), Error> {
        for seat in self.seats.iter().flatten() {
            if seat.hub.lock(platform).await?.state.unread(platform, self.sends.number) != 0 {
                return Err(RdmaError::CompletionsPending.into());
            }
        }
        if let Some(own) = self.own.as_mut().filter(|own| own.stale) {
            if !own.completions.discard_after_reset(hal) {
                return Err(RdmaError::CompletionsPending.into());
            }
            own.stale = false;
        }
        Ok(())
    }
}
