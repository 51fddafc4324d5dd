//! Taking a queue pair off a shared receive queue, so that no receive is lost and no message changes hands.
//!
//! A reset would forget the receive that a message is filling. So the queue pair is failed first, and the
//! card then says by an event when it has completed its last one (Linux, `__ib_drain_srq`).
//!
//! Messages name their queue pair by its number, which the card reuses. So one that was dropped is destroyed
//! only once its messages have been polled.

use core::future::poll_fn;
use core::task::Poll;

use mlx_regs::event::{EventEntry, EventType, WorkQueueEvent};
use mlx_regs::queue_pair::ToError;

use super::hub::Hub;
use super::life::{Departures, Life, Watch};
use super::numbered::Numbered;
use crate::command::Deadline;
use crate::device::{Control, Done};
use crate::dma::inbox::{Inbox, Mail};
use crate::dma::{Platform, Shared, Use};
use crate::operation::poll_again;
use crate::queue::{Condition, NUMBER_MASK};
use crate::rdma::books::Rdma;
use crate::{Error, MemoryNeeds};

/// As in Linux, which also goes on without the event after this.
const DRAIN_TIMEOUT_MS: u32 = 60_000;

#[derive(Clone, Copy)]
enum Stage {
    /// It has no receive, and will take none.
    Drained,
    Receiving,
    Draining(Deadline),
}

struct Member {
    stage: Stage,
    /// Whether its event has come, and has not been passed on.
    has_news: bool,
    handle: Watch,
    /// Where its messages complete.
    hub: Shared<Hub>,
    /// Keeps the queue pair in the card.
    _keeps_alive: Use,
}

/// The device's queue pairs that take shared receives.
pub(crate) struct Members {
    table: Numbered<Member>,
    departures: Option<Departures>,
    /// The one that upkeep is letting go of, and whether the last command fails it.
    leaving: Option<(u32, bool)>,
    /// How far a pass over the table has come, after word of a departure was missed.
    pass: Option<usize>,
    /// The platform's count of ended leases when none was last found to be leaving.
    searched_at: Option<usize>,
    /// Where in the table one may have news.
    news_from: Option<usize>,
}

impl Departures {
    pub(crate) fn of(control: &mut Control) -> Result<Self, Error> {
        let (platform, members) = (control.platform.clone(), Members::of(control)?);
        let new = || Shared::new(&platform, Inbox::new()).map(Self);
        let departures = members.departures.take().map_or_else(new, Ok)?;
        Ok(members.departures.insert(departures).clone())
    }
}

impl Members {
    /// One's share.
    pub(crate) const MEMORY: MemoryNeeds = Numbered::<Member>::MEMORY.plus(Inbox::<u32>::memory(1));

    pub(crate) const fn new() -> Self {
        Self {
            table: Numbered::new(),
            departures: None,
            leaving: None,
            pass: None,
            searched_at: None,
            news_from: None,
        }
    }

    pub(crate) fn of(control: &mut Control) -> Result<&mut Self, Error> {
        control.books::<Rdma>().map(|books| &mut books.members)
    }

    pub(crate) fn add(
        control: &mut Control,
        number: u32,
        life: &mut Life,
        hub: Shared<Hub>,
        pair: Use,
    ) -> Result<(), Error> {
        let (platform, departures) = (control.platform.clone(), Departures::of(control)?);
        let (members, handle) = (Self::of(control)?, life.watch());
        members.table.insert(
            &platform,
            number,
            Member { stage: Stage::Drained, has_news: false, handle, hub, _keeps_alive: pair },
        )?;
        members.pass = members.pass.and(Some(0));
        departures.0.make_room(&platform, members.table.len());
        life.tells = Some((departures, number));
        Ok(())
    }

    fn stage(&mut self, number: u32) -> Option<&mut Stage> {
        self.table.get(number).map(|member| &mut member.stage)
    }

    fn set_stage(&mut self, number: u32, new: Stage) {
        self.stage(number).into_iter().for_each(|stage| *stage = new);
    }

    pub(crate) fn note_receiving(&mut self, number: u32) {
        self.table.get(number).into_iter().for_each(|it| (it.stage, it.has_news) = (Stage::Receiving, false));
    }

    /// The next whose event has come since it was last given.
    pub(super) fn next_drained(&mut self) -> Option<u32> {
        while let Some(place) = self.news_from {
            let found = self.table.at(place);
            self.news_from = found.is_some().then_some(place + 1);
            if let Some(Some((number, member))) = found
                && core::mem::take(&mut member.has_news)
            {
                return Some(number);
            }
        }
        None
    }

    /// The card raises the event whenever such a queue pair fails, also of its own accord.
    pub(crate) fn note_event(&mut self, entry: &EventEntry) {
        let event: WorkQueueEvent = zerocopy::transmute!(*entry.event_data());
        if entry.event_type() == EventType::LAST_REQUEST_REACHED
            && let Some(member) = self.table.get(event.qp_srq_n() & NUMBER_MASK)
        {
            (member.stage, member.has_news, self.news_from) = (Stage::Drained, true, Some(0));
        }
    }

    /// The next one that may have been dropped.
    fn next_suspect(&mut self) -> Option<u32> {
        if self.pass.is_none() {
            match self.departures.as_ref()?.0.take() {
                Mail::None => return None,
                Mail::Note(number) => return Some(number),
                Mail::Missed => self.pass = Some(0),
            }
        }
        while let Some(place) = self.pass {
            let found = self.table.at(place);
            self.pass = found.is_some().then_some(place + 1);
            if let Some(Some((number, member))) = found
                && member.handle.is_dropped()
            {
                return Some(number);
            }
        }
        None
    }
}

impl Stage {
    fn is_draining(&mut self, platform: &Platform) -> bool {
        if matches!(self, Self::Draining(deadline) if deadline.has_passed(platform)) {
            *self = Self::Drained;
            warning!("the card never said that a queue pair had completed its last shared receive");
        }
        matches!(self, Self::Draining(_))
    }
}

fn fail(control: &mut Control, number: u32) -> Result<Done<'_>, Error> {
    let deadline = Deadline::after(&control.platform, DRAIN_TIMEOUT_MS);
    Members::of(control)?.set_stage(number, Stage::Draining(deadline));
    Ok(control.run(ToError::default().set_qpn(number)))
}

/// Waits until a queue pair has no shared receive, if it takes those.
pub(super) async fn drain(control: &mut Control, number: u32) -> Result<(), Error> {
    if let Some(Stage::Receiving) = Members::of(control)?.stage(number)
        && let Err(error) = fail(control, number)?.await
    {
        Members::of(control)?.note_receiving(number);
        return Err(error);
    }
    let platform = control.platform.clone();
    poll_fn(|context| {
        control.advance();
        control.check_answered()?;
        let waits = Members::of(control)?.stage(number).is_some_and(|stage| stage.is_draining(&platform));
        poll_again(if waits { Poll::Pending } else { Poll::Ready(Ok(())) }, context)
    })
    .await
}

/// Upkeep: lets go of the members that were dropped, one at a time, as far as it can.
pub(crate) fn let_go(control: &mut Control) -> Poll<()> {
    let ended = control.platform.ended_leases();
    // A teardown destroys the shared queues too.
    if control.function.condition() != Condition::Open
        || control.read_books::<Rdma>().is_none_or(|it| it.members.searched_at == Some(ended))
    {
        return Poll::Ready(());
    }
    let (platform, last) = (control.platform.clone(), control.last_failure());
    let Ok(members) = Members::of(control) else { return Poll::Ready(()) };
    while let Some((number, was_failed)) =
        members.leaving.take().or_else(|| Some((members.next_suspect()?, false)))
    {
        let Some(member) = members.table.get(number).filter(|it| it.handle.is_dropped()) else { continue };
        members.leaving = Some((number, false));
        if let (true, Some(error)) = (was_failed, last) {
            member.stage = Stage::Drained;
            control.upkeep_failed(&error);
            return Poll::Pending;
        }
        if let Stage::Receiving = member.stage {
            members.leaving = Some((number, true));
            let _under_way = fail(control, number);
            return Poll::Pending;
        }
        if member.stage.is_draining(&platform) {
            return Poll::Pending;
        }
        // A poll that has been interrupted must not hold the device up.
        let Some(lingers) = member.hub.lock_briefly().map(|mut hub| hub.lingers(&platform, number)) else {
            return Poll::Ready(());
        };
        members.leaving = None;
        if !lingers {
            // Another may move up into its place.
            members.pass = members.pass.map(|next| next.saturating_sub(1));
            members.table.remove(number);
        }
    }
    members.searched_at = Some(ended);
    Poll::Ready(())
}
