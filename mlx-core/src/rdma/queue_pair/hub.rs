//! A CQ that many queue pairs complete on, with the records of each, so that a poll gives whole completions.
//!
//! All that a poll touches is behind one lock that nobody waits for. Posting never takes it.

mod handles;

use core::future::poll_fn;
use core::sync::atomic::{AtomicBool, Ordering};
use core::task::Poll;

pub(crate) use self::handles::{HubHandle, Poller, Seat};
use super::extended;
use super::life::{Departures, Watch};
use super::numbered::Numbered;
use super::received::Received;
use super::room::Room;
use super::sent::Sent;
use crate::command::Deadline;
use crate::device::Control;
use crate::dma::try_lock::{Guard, TryLock};
use crate::dma::{Lease, Platform, PrivateBox, Shared};
use crate::hal::Hal;
use crate::operation::poll_again;
use crate::queue::{Completions, Entry, Function, Reporter};
use crate::rdma::Completion;
use crate::{Error, MemoryNeeds, QueueError};

/// A receive is free to be posted again just before the card hears that its entry is.
pub(super) const SPARE: usize = 1;

pub(crate) type SharedReceived = Shared<TryLock<Received>>;

/// Where a queue pair's messages go.
pub(crate) enum Intake {
    Own(Received),
    Shared(SharedReceived),
}

/// What of one queue pair completes here.
pub(crate) struct Member {
    pub(super) cookie: u64,
    pub(super) handle: Watch,
    pub(super) sent: Option<Sent>,
    pub(super) intake: Option<Intake>,
    /// After an entry that cannot be true, its later ones would be matched with the wrong records.
    pub(super) failure: Option<QueueError>,
    /// Its share of the room for receives.
    reserved: u32,
    /// The room that its requests had when it was destroyed.
    left_behind: u32,
    /// Its entries among those that have been counted.
    unread: u32,
    /// Whether the device keeps the queue pair until it hears that there are none.
    lingers: bool,
}

impl Member {
    pub(crate) const MEMORY: MemoryNeeds =
        MemoryNeeds::private(size_of::<Self>(), 1).plus(Numbered::<PrivateBox<Self>>::MEMORY);

    pub(super) fn new(cookie: u64, handle: Watch) -> Self {
        Self {
            cookie,
            handle,
            sent: None,
            intake: None,
            failure: None,
            reserved: 0,
            left_behind: 0,
            unread: 0,
            lingers: false,
        }
    }

    /// The SRQ that `entry` belongs to, if any.
    #[inline(always)]
    pub(super) fn shared_for(&self, entry: Entry<'_>) -> Option<&SharedReceived> {
        match &self.intake {
            Some(Intake::Shared(shared)) if !entry.is_of_send() => Some(shared),
            _ => None,
        }
    }

    /// Retires what `entry` completes, as [`complete`] does. Adds the send blocks that this frees to `freed`.
    #[inline(never)]
    fn complete(&mut self, hal: &impl Hal, entry: Entry<'_>, number: u32, freed: &mut u32) -> Ended {
        if let Some(shared) = self.shared_for(entry) {
            // If it is locked, another CQ is being polled for the same SRQ.
            let Some(mut received) = shared.try_lock() else { return Ok((None, false)) };
            return received.complete(hal, entry, number).map(|completion| (Some(completion), true));
        }
        if self.handle.is_dropped() {
            return Ok((None, true));
        }
        self.failure.map_or(Ok(()), Err)?;
        let tail = |sent: &Option<Sent>| sent.as_ref().map_or(0, Sent::tail);
        let (before, own) = (tail(&self.sent), self.intake.as_mut().and_then(Intake::own));
        let ended = complete(self.sent.as_mut(), own, hal, entry, number);
        *freed += tail(&self.sent).wrapping_sub(before);
        ended.inspect_err(|&error| {
            self.failure = Some(error);
            self.sent.iter().for_each(|sent| sent.stop(error));
        })
    }

    /// The same for what succeeds and needs nothing more done.
    #[inline(always)]
    fn complete_plain(&mut self, hal: &impl Hal, entry: Entry<'_>, number: u32) -> Option<(Completion, u32)> {
        if entry.is_of_send() {
            return self.complete_sent(entry);
        }
        let completion = match self.intake.as_mut().filter(|_| self.failure.is_none())? {
            Intake::Own(received) => received.complete_message(hal, entry, number, false),
            Intake::Shared(shared) => shared.try_lock()?.complete_message(hal, entry, number, true),
        };
        Some((completion?, 0))
    }

    #[inline(always)]
    fn complete_sent(&mut self, entry: Entry<'_>) -> Option<(Completion, u32)> {
        let sent = self.sent.as_mut().filter(|_| self.failure.is_none())?;
        let (before, completion) = (sent.tail(), sent.complete_plain(entry)?);
        Some((completion, sent.tail().wrapping_sub(before)))
    }

    #[inline(always)]
    fn cookie(&self) -> Option<u64> {
        (!self.handle.is_dropped()).then_some(self.cookie)
    }
}

impl Intake {
    pub(super) fn own(&mut self) -> Option<&mut Received> {
        if let Self::Own(received) = self { Some(received) } else { None }
    }
}

/// What there is to report, and whether the entry is done with.
type Ended = Result<(Option<Completion>, bool), QueueError>;

/// Retires what `entry` completes, on one of a queue pair's own rings. If it cannot be true, nothing changes.
pub(super) fn complete(
    sent: Option<&mut Sent>,
    received: Option<&mut Received>,
    hal: &impl Hal,
    entry: Entry<'_>,
    number: u32,
) -> Ended {
    entry.check_format()?;
    match (sent, received) {
        (Some(sent), _) if entry.is_of_send() => sent.complete(hal, entry),
        (_, Some(received)) => {
            received.complete(hal, entry, number).map(|completion| (Some(completion), true))
        }
        _ => Err(QueueError::Corrupt { field: "opcode", value: entry.opcode().0.into() }),
    }
}

pub(crate) struct Hub {
    pub(super) function: Shared<Function>,
    state: TryLock<State>,
    /// A member was destroyed while the lock was held.
    has_leavers: AtomicBool,
    /// Nobody can poll it any more.
    closed: AtomicBool,
    departures: Departures,
    /// For sends and for receives, unless the program sees to that itself.
    pub(super) rooms: Option<[Shared<Room>; 2]>,
}

pub(crate) struct State {
    pub(super) completions: Completions,
    members: Numbered<PrivateBox<Member>>,
    /// The SRQ of XRC that has this CQ to itself. Its entries name receivers, which are no members.
    pub(super) extended: Option<SharedReceived>,
    /// How many of the unread entries have been counted for their members.
    counted: u32,
}

/// A hub with its lock held.
pub(crate) struct Locked<'a> {
    hub: &'a Hub,
    pub(super) state: Guard<'a, State>,
}

impl Hub {
    pub(crate) const fn memory(entries: usize) -> MemoryNeeds {
        Completions::memory(entries)
            .plus(MemoryNeeds::private(
                Shared::<Self>::BYTES + 2 * Shared::<Room>::BYTES + Lease::<Shared<Self>>::BYTES,
                4,
            ))
            .plus(Departures::MEMORY)
            .plus(MemoryNeeds::objects(2))
    }

    fn new(
        control: &mut Control,
        reporter: Reporter,
        entries: usize,
        receives: Option<usize>,
    ) -> Result<Shared<Self>, Error> {
        let departures = Departures::of(control)?;
        let Control { platform, function, .. } = control;
        let room = |entries: usize| Shared::new(platform, Room::new(entries as u32));
        let rooms =
            receives.map(|receives| Ok::<_, Error>([room(entries - receives - SPARE)?, room(receives)?]));
        let completions = reporter.completions(platform, function, entries)?;
        let hub = Self {
            function: function.clone(),
            state: TryLock::new(State { completions, members: Numbered::new(), extended: None, counted: 0 }),
            has_leavers: AtomicBool::new(false),
            closed: AtomicBool::new(false),
            departures,
            rooms: rooms.transpose()?,
        };
        Shared::new(platform, hub)
    }

    #[inline(always)]
    fn try_lock(&self) -> Option<Locked<'_>> {
        let mut locked = Locked { hub: self, state: self.state.try_lock()? };
        if self.has_leavers.load(Ordering::Relaxed) {
            locked.state.see_leavers_off(self);
        }
        Some(locked)
    }

    /// Outlasts a poll on another thread, unless that thread has been stopped.
    pub(super) fn lock_briefly(&self) -> Option<Locked<'_>> {
        (0..1000).find_map(|_| {
            core::hint::spin_loop();
            self.try_lock()
        })
    }

    pub(super) async fn lock(&self, platform: &Platform) -> Result<Locked<'_>, Error> {
        const STUCK: Error = Error::Invalid { reason: "a poll of the shared CQ has not ended in 10 seconds" };
        let mut deadline = None;
        poll_fn(|context| match self.lock_briefly() {
            Some(locked) => Poll::Ready(Ok(locked)),
            None if deadline
                .get_or_insert_with(|| Deadline::after(platform, 10_000))
                .has_passed(platform) =>
            {
                Poll::Ready(Err(STUCK))
            }
            None => poll_again(Poll::Pending, context),
        })
        .await
    }

    /// Takes a share of the room for receives.
    pub(super) fn reserve(&self, receives: usize) -> Result<u32, Error> {
        let Some([_, room]) = &self.rooms else { return Ok(0) };
        room.take(receives as u32).map(|_| receives as u32).map_err(|free| Error::OutOfRange {
            setting: "the receives on this shared CQ",
            requested: u64::from(room.whole - free) + receives as u64,
            minimum: 0,
            maximum: room.whole.into(),
        })
    }

    #[inline(always)]
    pub(super) fn give_back(&self, sends: u32, receives: u32) {
        if let Some([for_sends, for_receives]) = &self.rooms {
            for_sends.give_back(sends);
            for_receives.give_back(receives);
        }
    }
}

impl Locked<'_> {
    /// `look` sees each entry while it is in the ring, and the completion's last.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn poll(
        &mut self,
        hal: &impl Hal,
        look: &mut impl FnMut(Entry<'_>),
    ) -> Result<Option<Completion>, QueueError> {
        let State { completions, members, counted, .. } = &mut *self.state;
        let Some(entry) = completions.ahead(hal, 0) else {
            return self.hub.function.check_open().map(|()| None);
        };
        let number = entry.queue_pair();
        if *counted == 0
            && let Some(member) = members.get(number)
            && let cookie @ Some(_) = member.cookie()
            && let Some((completion, freed)) = member.complete_plain(hal, entry, number)
        {
            look(entry);
            completions.pass(hal, entry.end());
            self.hub.give_back(freed, 0);
            return Ok(Some(completion.of(number, cookie)));
        }
        Self::poll_any(self.hub, &mut self.state, hal, look)
    }

    /// An entry that cannot be true is passed over, so that it stops only the queue pair that it names.
    #[cold]
    #[inline(never)]
    fn poll_any(
        hub: &Hub,
        state: &mut State,
        hal: &impl Hal,
        look: &mut impl FnMut(Entry<'_>),
    ) -> Result<Option<Completion>, QueueError> {
        for _ in 0..state.completions.entries() {
            let State { completions, members, counted, extended } = state;
            let Some(entry) = completions.ahead(hal, 0) else { break };
            look(entry);
            let (number, mut freed) = (entry.queue_pair(), 0);
            let (cookie, ended) = match members.get(number) {
                Some(member) => (member.cookie(), member.complete(hal, entry, number, &mut freed)),
                None => (None, extended::complete(extended.as_ref(), hal, entry).map(|it| (Some(it), true))),
            };
            let is_done = !matches!(ended, Ok((_, false)));
            if is_done {
                completions.pass(hal, entry.end());
            }
            hub.give_back(freed, 0);
            if is_done && *counted != 0 {
                *counted -= 1;
                state.note_read(hub, number);
            }
            match ended? {
                (None, true) => {}
                (completion, _) => return Ok(completion.map(|completion| completion.of(number, cookie))),
            }
        }
        hub.function.check_open().map(|()| None)
    }

    /// Whether a queue pair has entries that are yet to be polled. If so, the device hears when they have been.
    pub(super) fn lingers(&mut self, platform: &Platform, number: u32) -> bool {
        let lingers = !self.hub.closed.load(Ordering::Acquire) && self.state.unread(platform, number) != 0;
        self.state.member(number).into_iter().for_each(|member| member.lingers = lingers);
        lingers
    }

    /// Completes the counted entries that `chosen` picks out of turn. The card writes no more such entries.
    pub(super) fn extract(
        &mut self,
        hal: &impl Hal,
        chosen: &Choice<'_>,
        report: &mut dyn FnMut(Completion),
    ) {
        let mut done = Extracted { hub: self.hub, state: &mut self.state, hal, chosen, seen: 0, freed: 0 };
        while let Some(entry) =
            done.state.completions.ahead(hal, done.seen).filter(|_| done.seen < done.state.counted)
        {
            let number = entry.queue_pair();
            let Some(member) = done.state.members.get(number).filter(|it| chosen(it, entry)) else {
                done.seen += 1;
                continue;
            };
            let (cookie, ended) = (member.cookie(), member.complete(hal, entry, number, &mut done.freed));
            done.seen += u32::from(!matches!(ended, Ok((_, false))));
            if let Ok((Some(completion), _)) = ended {
                report(completion.of(number, cookie));
            }
        }
    }

    /// Adds a new queue pair, which takes the place of a destroyed one that had its number.
    pub(super) fn add(
        &mut self,
        (hal, platform): (&impl Hal, &Platform),
        number: u32,
        mut member: Member,
        receives: usize,
    ) -> Result<(), Error> {
        if let Some(old) = self.state.member(number) {
            if !old.handle.is_destroyed() {
                return Err(Error::Implausible {
                    what: "queue pair number, still in use",
                    value: number.into(),
                });
            }
            self.state.count(platform);
            self.extract(hal, &|_, entry| entry.queue_pair() == number, &mut drop);
            self.state.remove(self.hub, number);
        }
        let reserved = self.hub.reserve(receives)?;
        member.reserved = reserved;
        PrivateBox::new(platform, member)
            .and_then(|member| self.state.members.insert(platform, number, member))
            .inspect_err(|_| self.hub.give_back(0, reserved))
    }
}

impl State {
    fn note_read(&mut self, hub: &Hub, number: u32) {
        let Some(member) = self.members.get(number) else { return };
        member.unread = member.unread.saturating_sub(1);
        if member.unread == 0 && core::mem::take(&mut member.lingers) {
            hub.departures.note(number);
        }
        if member.unread == 0 && member.handle.is_destroyed() {
            self.see_off(hub, number);
        }
    }

    pub(super) fn member(&mut self, number: u32) -> Option<&mut Member> {
        self.members.get(number).map(|member| &mut **member)
    }

    /// Counts the entries that have come since this was last done, so that each is looked at only once.
    pub(super) fn count(&mut self, platform: &Platform) {
        let State { completions, members, counted, .. } = self;
        while let Some(entry) =
            completions.ahead(&**platform, *counted).filter(|_| *counted < completions.entries())
        {
            members.get(entry.queue_pair()).into_iter().for_each(|member| member.unread += 1);
            *counted += 1;
        }
    }

    /// How many entries of that queue pair are yet to be polled.
    pub(super) fn unread(&mut self, platform: &Platform, number: u32) -> u32 {
        self.count(platform);
        self.member(number).map_or(0, |member| member.unread)
    }

    /// Frees what a queue pair had, now that the card has let go of it, and forgets it unless it has entries left
    /// to be polled. Returns whether it is forgotten.
    fn see_off(&mut self, hub: &Hub, number: u32) -> bool {
        let Some(member) = self.member(number) else { return false };
        member.left_behind += member.sent.as_ref().map_or(0, Sent::room_taken);
        member.sent = None;
        member.intake.take_if(|intake| matches!(intake, Intake::Own(_)));
        let platform = member.handle.platform().clone();
        let is_done = self.unread(&platform, number) == 0;
        if is_done {
            self.remove(hub, number);
        }
        is_done
    }

    fn remove(&mut self, hub: &Hub, number: u32) {
        if let Some(member) = self.members.remove(number) {
            let sends = member.left_behind + member.sent.as_ref().map_or(0, Sent::room_taken);
            hub.give_back(sends, member.reserved);
        }
    }

    #[cold]
    fn see_leavers_off(&mut self, hub: &Hub) {
        hub.has_leavers.swap(false, Ordering::Acquire);
        let mut place = 0;
        while let Some(found) = self.members.at(place) {
            let number = found.filter(|(_, member)| member.handle.is_destroyed()).map(|(number, _)| number);
            place += usize::from(!number.is_some_and(|number| self.see_off(hub, number)));
        }
    }
}

type Choice<'a> = dyn Fn(&Member, Entry<'_>) -> bool + 'a;

/// Takes the entries that were completed out of turn out of the ring, as Linux does in `__mlx5_ib_cq_clean`, also
/// if reporting one has panicked.
struct Extracted<'a, H: Hal> {
    hub: &'a Hub,
    state: &'a mut State,
    hal: &'a H,
    chosen: &'a Choice<'a>,
    seen: u32,
    freed: u32,
}

impl<H: Hal> Drop for Extracted<'_, H> {
    fn drop(&mut self) {
        let State { completions, members, counted, .. } = self.state;
        *counted -= completions.remove(self.hal, self.seen, |entry| {
            let member = members.get(entry.queue_pair()).filter(|member| (self.chosen)(member, entry));
            member.map(|member| member.unread = member.unread.saturating_sub(1)).is_some()
        });
        self.hub.give_back(self.freed, 0);
    }
}
