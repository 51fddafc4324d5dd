//! The table of connections, and the lists through it. Only a search for dropped queue pairs visits them all.

use core::time::Duration;

use mlx_regs::capability::GeneralCapabilities;

use super::lists::Lists;
use super::slot::{Obstacle, Pacing, Slot, State};
use super::{ConnectionEvent as Event, ConnectionId, Listener, Refusal};
use crate::dma::{Platform, PrivateSlice, PrivateVec};
use crate::infiniband::{ManagementCounters, Route};
use crate::rdma::{Gid, RdmaError, SourceAddress, Watch};
use crate::{Error, MemoryNeeds};

/// As many as a card has queue pairs. Ids have 14 more bits, to tell a place's connections apart.
const MOST: usize = 1 << 18;
pub(super) const MOST_LISTENERS: usize = 64;

/// Peers are spread over so many windows, each of which has so many exchanges under way. Half are for farewells.
const WINDOWS: usize = u128::BITS as usize;
const WINDOW: u8 = 32;
const TIME_IN_WINDOW: Duration = Duration::from_millis(200);

/// The timers' wheel has so many spokes, 67 ms apart.
const SPOKES: usize = 64;
const LOG_TICK_NS: u32 = 26;

/// Dropped queue pairs are looked for at most once in this time for each connection.
const SEARCH_PAUSE: Duration = Duration::from_micros(10);

/// The lists of `errands`. The queues of the windows follow.
const VACANT: usize = 0;
const VACANT_FOR_ANSWERS: usize = 1;
const SENDABLE: usize = 2;
const NEEDS_DEVICE: usize = 3;
const NEEDS_NEIGHBOUR: usize = 4;
const ANSWER_NEEDS_NEIGHBOUR: usize = 5;
const NEEDS_QUESTIONS: usize = 6;
const QUEUED: usize = 7;

/// The lists of `reports`. The end of a connection is reported only once its queue pair has been stopped.
const STOPPING: usize = 0;
const FOR_PROGRAM: usize = 1;
const FOR_OWNERS: usize = 2;

pub(in crate::infiniband) struct Connections {
    /// The connections, and then places for answers that belong to none.
    slots: PrivateSlice<Slot>,
    pub(in crate::infiniband) capacity: usize,
    errands: Lists,
    reports: Lists,
    timers: Lists,
    /// Hash tables: of what peers have asked for, and of their queue pairs.
    by_request: Lists,
    by_pair: Lists,
    in_window: [u8; WINDOWS],
    /// A bit for each window that may have a queue.
    queued: u128,
    /// The last tick whose timers have run.
    tick: u64,
    /// The platform's count of ended leases at the last search for dropped queue pairs, and the time.
    searched: (usize, Duration),
    /// The slots that are not vacant.
    in_use: usize,
    seed: u32,
    guid: u64,
    pub(super) listeners: PrivateVec<(Listener, Option<Watch>)>,
    /// The code of the longest time that the card takes to acknowledge a packet.
    pub(super) delay: u8,
    /// How many reads the card can ask for at once.
    pub(super) most_reads: u8,
    pub(super) can_migrate: bool,
}

/// The latest requests that were refused.
pub(in crate::infiniband) type Refusals = heapless::Deque<Refusal, 8>;

/// With the places for answers.
const fn slots_for(count: usize) -> usize {
    count.saturating_add(count / 16 + 16)
}

impl Connections {
    pub(in crate::infiniband) const fn memory(count: usize) -> MemoryNeeds {
        let slots = slots_for(count);
        MemoryNeeds::private(slots.saturating_mul(size_of::<Slot>()), 1)
            .plus(Lists::memory(slots, QUEUED + WINDOWS))
            .plus(Lists::memory(slots, FOR_OWNERS + 1))
            .plus(Lists::memory(slots, SPOKES))
            .plus(Lists::memory(slots, slots))
            .plus(Lists::memory(slots, slots))
            .plus(MemoryNeeds::items::<(Listener, Option<Watch>)>(MOST_LISTENERS))
    }

    pub(in crate::infiniband) fn new(
        platform: &Platform,
        capacity: usize,
        (guid, own, general): (u64, SourceAddress, &GeneralCapabilities),
        seed: u32,
    ) -> Result<Self, Error> {
        let slots = slots_for(Error::check_range("the number of connections", capacity, 0, MOST)?);
        let first_id = seed & !(capacity.next_power_of_two() as u32 - 1);
        let unused = |index| Slot::new(first_id | index as u32, guid, own, Route::unknown());
        let mut table = Self {
            slots: PrivateSlice::from_fn(platform, slots, unused)?,
            capacity,
            errands: Lists::new(platform, slots, QUEUED + WINDOWS)?,
            reports: Lists::new(platform, slots, FOR_OWNERS + 1)?,
            timers: Lists::new(platform, slots, SPOKES)?,
            by_request: Lists::new(platform, slots, slots)?,
            by_pair: Lists::new(platform, slots, slots)?,
            in_window: [0; _],
            queued: 0,
            tick: tick_of(platform.now()),
            searched: (0, Duration::ZERO),
            in_use: 0,
            seed,
            guid,
            listeners: PrivateVec::new(platform),
            delay: general.local_ca_ack_delay(),
            most_reads: 1 << general.log_max_ra_req_qp().min(7),
            can_migrate: general.apm() && !own.roce,
        };
        (0..slots).for_each(|index| table.file(index));
        Ok(table)
    }

    pub(super) fn get(&self, index: usize) -> Option<&Slot> {
        self.slots.get(index)
    }

    /// The only way to change a slot, since its lists must follow.
    pub(super) fn change<T>(&mut self, index: usize, change: impl FnOnce(&mut Slot) -> T) -> Option<T> {
        let slot = self.slots.get_mut(index)?;
        let counted = |slot: &Slot| {
            (
                matches!(slot.pacing, Pacing::InWindow(_)).then(|| window_of(slot)),
                usize::from(!slot.is_over()),
            )
        };
        let (before, outcome) = (counted(slot), change(slot));
        if slot.owner.as_ref().is_some_and(Watch::is_dropped) && slot.state == State::Closed {
            slot.news = None;
        }
        let after = counted(slot);
        before.0.and_then(|window| self.in_window.get_mut(window)).into_iter().for_each(|count| *count -= 1);
        after.0.and_then(|window| self.in_window.get_mut(window)).into_iter().for_each(|count| *count += 1);
        self.in_use = self.in_use + after.1 - before.1;
        self.file(index);
        Some(outcome)
    }

    /// Puts a slot in the lists that its state calls for.
    fn file(&mut self, index: usize) {
        let Some(slot) = self.slots.get(index) else { return };
        let errand = match slot.obstacle.filter(|_| slot.unsent || slot.is_unheard()) {
            _ if slot.is_over() => Some(if index < self.capacity { VACANT } else { VACANT_FOR_ANSWERS }),
            _ if slot.pacing == Pacing::Queued => Some(QUEUED + window_of(slot)),
            Some(Obstacle::Device) => Some(NEEDS_DEVICE),
            Some(_) if index >= self.capacity => Some(ANSWER_NEEDS_NEIGHBOUR),
            Some(Obstacle::Neighbour) => Some(NEEDS_NEIGHBOUR),
            Some(Obstacle::Questions) => Some(NEEDS_QUESTIONS),
            None => slot.unsent.then_some(SENDABLE),
        };
        let report = match slot.news.or(slot.news_of_alternate) {
            _ if slot.has_pair_to_stop() => Some(STOPPING),
            _ if slot.is_unheard() && slot.obstacle.is_some() => None,
            news => news.map(|_| if slot.owner.is_some() { FOR_OWNERS } else { FOR_PROGRAM }),
        };
        let spoke = slot.alarm().map(|alarm| (tick_of(alarm).max(self.tick) + 1) as usize % SPOKES);
        let has_pair = slot.peer_pair != 0 && slot.state != State::Closed;
        let pair = has_pair.then(|| self.bucket(slot.guids.1, slot.peer_pair));
        self.queued |= u128::from(slot.pacing == Pacing::Queued) << window_of(slot);
        self.errands.place(index, errand);
        self.reports.place(index, report);
        self.timers.place(index, spoke);
        self.by_pair.place(index, pair);
    }

    fn bucket(&self, peer: u64, number: u32) -> usize {
        const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
        let mixed = (peer ^ u64::from(self.seed)).wrapping_mul(GOLDEN).rotate_left(32) ^ u64::from(number);
        (((mixed.wrapping_mul(GOLDEN) >> 32) * self.slots.len() as u64) >> 32) as usize
    }

    /// Takes the place of the connection that has been over for longest.
    pub(super) fn open(
        &mut self,
        (own, route): (SourceAddress, Route),
        start: impl FnOnce(&mut Slot),
    ) -> Result<ConnectionId, Error> {
        let full = Error::Full { what: "connections", capacity: self.capacity };
        let (index, guid) = (self.errands.first(VACANT).ok_or(full)?, self.guid);
        let step = self.capacity.next_power_of_two() as u32;
        self.by_request.place(index, None);
        // It goes to the end of the list even if it is over at once.
        self.errands.place(index, None);
        let renew = |slot: &mut Slot| {
            let id = Some(slot.id.wrapping_add(step)).filter(|&id| id != 0).unwrap_or(step);
            let orphan = slot.release_queue_pair();
            *slot = Slot::new(id, guid, own, route);
            slot.orphan = orphan;
            start(slot);
            ConnectionId { number: id, index: index as u32 }
        };
        self.change(index, renew).ok_or(full)
    }

    /// Lends a place to a message that belongs to no connection, if one is free or only waits for a neighbour.
    pub(super) fn answer(
        &mut self,
        (own, route): (SourceAddress, Route),
        write: impl FnOnce(&mut Slot),
    ) -> bool {
        let renew = |slot: &mut Slot| {
            *slot = Slot::new(0, 0, own, route);
            write(slot);
        };
        let found = self.errands.first(VACANT_FOR_ANSWERS).or(self.errands.first(ANSWER_NEEDS_NEIGHBOUR));
        found.and_then(|index| self.change(index, renew)).is_some()
    }

    /// The place of the connection that has this id on the wire.
    pub(super) fn index_of(&self, number: u32) -> Option<usize> {
        let index = number as usize & (self.capacity.next_power_of_two() - 1);
        Some(index).filter(|_| index < self.capacity && self.get(index).is_some_and(|slot| slot.id == number))
    }

    pub(super) fn find(&self, id: ConnectionId) -> Option<&Slot> {
        self.get(self.index_of(id.number)?)
    }

    /// Changes a connection that is in one of `states`.
    pub(super) fn in_state<T>(
        &mut self,
        id: ConnectionId,
        states: &[State],
        change: impl FnOnce(&mut Slot) -> T,
    ) -> Result<T, RdmaError> {
        let is_fit = self.find(id).is_some_and(|slot| states.contains(&slot.state));
        is_fit.then(|| self.change(id.index(), change)).flatten().ok_or(RdmaError::NoSuchConnection)
    }

    pub(super) fn note_request(&mut self, index: usize, from: &Route, remote_id: u32) {
        // An earlier one with that id is over, and would only lengthen the chain.
        if let Some(earlier) = self.request(from, remote_id, |slot| name_of(&slot.manager) == name_of(from)) {
            self.by_request.place(earlier, None);
        }
        self.by_request.place(index, Some(self.bucket(name_of(from), remote_id)));
    }

    /// The slot that a peer's request with that id was given, if `fits` agrees.
    pub(super) fn request(
        &self,
        from: &Route,
        remote_id: u32,
        fits: impl Fn(&Slot) -> bool,
    ) -> Option<usize> {
        let is_it = |&index: &usize| self.get(index).is_some_and(|it| it.remote_id == remote_id && fits(it));
        self.by_request.iter(self.bucket(name_of(from), remote_id)).find(is_it)
    }

    /// A connection with that queue pair of a peer's, if `fits` agrees.
    pub(super) fn with_pair(&self, guid: u64, pair: u32, fits: impl Fn(&Slot) -> bool) -> Option<usize> {
        let is_it = |it: &Slot| (it.guids.1, it.peer_pair) == (guid, pair) && fits(it);
        self.by_pair.iter(self.bucket(guid, pair)).find(|&index| self.get(index).is_some_and(is_it))
    }

    pub(super) fn next_event(&mut self, owner: Option<&Watch>) -> Option<(ConnectionId, Event)> {
        let index = match owner {
            None => self.reports.first(FOR_PROGRAM),
            Some(owner) => self.reports.iter(FOR_OWNERS).find(|&index| {
                self.get(index).and_then(|slot| slot.owner.as_ref()).is_some_and(|it| it.is_of_same(owner))
            }),
        }?;
        self.change(index, |slot| {
            let news = slot.take_news()?;
            Some((ConnectionId { number: slot.id, index: index as u32 }, news))
        })?
    }

    /// It fails once the connection has no more to report.
    pub(super) fn event_of(&mut self, id: ConnectionId) -> Result<Option<Event>, RdmaError> {
        let slot = self.find(id).filter(|slot| slot.state != State::Closed || slot.news.is_some());
        if slot.ok_or(RdmaError::NoSuchConnection)?.must_stop {
            return Ok(None);
        }
        Ok(self.change(id.index(), Slot::take_news).flatten())
    }

    pub(in crate::infiniband) fn has_work(&self) -> bool {
        [self.errands.first(SENDABLE), self.errands.first(NEEDS_DEVICE), self.reports.first(STOPPING)]
            .iter()
            .any(Option::is_some)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.in_use == 0
    }

    pub(super) fn next_to_stop(&self) -> Option<usize> {
        self.reports.first(STOPPING)
    }

    pub(super) fn next_for_device(&self) -> Option<usize> {
        self.errands.first(NEEDS_DEVICE)
    }

    pub(super) fn next_for_questions(&self) -> Option<usize> {
        self.errands.first(NEEDS_QUESTIONS)
    }

    /// Has those that wait for a neighbour look again.
    pub(super) fn note_neighbours(&mut self) {
        while let Some(index) =
            self.errands.first(NEEDS_NEIGHBOUR).or(self.errands.first(ANSWER_NEEDS_NEIGHBOUR))
        {
            self.change(index, |slot| slot.obstacle = Some(Obstacle::Device));
        }
    }

    /// The next slot whose message may go now.
    pub(super) fn next_to_send(&mut self, now: Duration) -> Option<usize> {
        if self.errands.first(SENDABLE).is_none() {
            let mut left = core::mem::take(&mut self.queued);
            while left != 0 {
                let window = left.trailing_zeros() as usize;
                left &= left - 1;
                while self.in_window.get(window).is_some_and(|&count| count < WINDOW)
                    && let Some(index) = self.errands.first(QUEUED + window)
                {
                    self.change(index, |slot| {
                        slot.pacing = Pacing::InWindow(now.saturating_add(TIME_IN_WINDOW));
                        slot.due = now.saturating_add(slot.interval);
                    });
                }
                self.queued |= u128::from(self.errands.first(QUEUED + window).is_some()) << window;
            }
        }
        self.errands.first(SENDABLE)
    }

    pub(super) fn run_timers(&mut self, now: Duration, counters: &mut ManagementCounters) {
        let last = core::mem::replace(&mut self.tick, tick_of(now));
        for tick in (last + 1..=self.tick).take(SPOKES) {
            let mut next = self.timers.first(tick as usize % SPOKES);
            while let Some(index) = next {
                next = self.timers.after(index);
                self.change(index, |slot| slot.expire(now, counters));
            }
        }
    }

    /// Ends the connections whose queue pairs or owners are gone.
    pub(super) fn follow_handles(&mut self, platform: &Platform) {
        let (ended, now) = (platform.ended_leases(), platform.now());
        if ended != self.searched.0
            && now.saturating_sub(self.searched.1) >= SEARCH_PAUSE * self.capacity as u32
        {
            self.searched = (ended, now);
            self.listeners.retain(|(_, owner)| !owner.as_ref().is_some_and(Watch::is_dropped));
            self.change_each(Slot::is_abandoned, Slot::abandon);
        }
    }

    pub(super) fn change_each(&mut self, chosen: impl Fn(&Slot) -> bool, change: impl Fn(&mut Slot)) {
        for index in 0..self.slots.len() {
            if self.get(index).is_some_and(&chosen) {
                self.change(index, &change);
            }
        }
    }
}

fn tick_of(time: Duration) -> u64 {
    (time.as_nanos() >> LOG_TICK_NS) as u64
}

/// A number for the port at the end of a route. RoCE has no LIDs, and InfiniBand's datagrams may have no GID.
fn name_of(route: &Route) -> u64 {
    let Gid(gid) = route.gid;
    let bits = u128::from_be_bytes(gid);
    if route.lid == 0 { (bits >> 64) as u64 ^ bits as u64 } else { route.lid.into() }
}

fn window_of(slot: &Slot) -> usize {
    name_of(&slot.route) as usize % (WINDOWS / 2) * 2 + usize::from(slot.state == State::Closing)
}
