//! The counters of rules. Where the card has bulks of them, rules share a pool, and one command reads a whole bulk.

use core::time::Duration;

use mlx_regs::counter::{AllocateFlowCounter, FreeFlowCounter, QueryFlowCounter, TrafficCounter};

use super::RuleHandle;
use super::books::{Booked, Counter, Rules};
use super::groups::Key;
use crate::command::Request;
use crate::device::{Control, Id, Kind, Owner, Recovery};
use crate::dma::{Platform, PrivateSlice, PrivateVec};
use crate::hal::Hal;
use crate::{Device, Error, MemoryNeeds};

/// The unit of `flow_counter_bulk`.
const UNIT: u32 = 128;
/// The bulk that the recorded ConnectX-6 Dx offers.
const USUAL_BULK: usize = 512;

static BULK: Kind = Kind::new(
    |control, it| control.run(FreeFlowCounter::default().set_flow_counter_id(it.number)),
    Recovery::Rebuilt(&[]),
);

/// What a rule has taken since it was added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct RuleCounters {
    /// The frames, whether or not a queue had room for them.
    pub frames: u64,
    /// Their bytes, as the card counts them.
    pub bytes: u64,
}

/// What [`Device::refresh_rule_counters`] last found out about a rule.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct RuleActivity {
    /// Its counters.
    pub counters: RuleCounters,
    /// For how long it had certainly taken no frame: since it was added, or a refresh found that it had.
    pub idle: Duration,
}

/// A rule's counters at the last refresh, and when they were found changed, in nanoseconds.
pub(super) struct Seen {
    counters: RuleCounters,
    changed: u64,
}

impl Seen {
    pub(super) fn at(now: Duration) -> Self {
        Self { counters: RuleCounters::default(), changed: now.as_nanos() as u64 }
    }

    /// A reset has lost what the rule took since the last refresh, so the next one finds it changed.
    pub(super) fn restart(&mut self) {
        (self.counters, self.changed) = (RuleCounters::default(), u64::MAX);
    }

    fn update(&mut self, counters: RuleCounters, now: Duration) {
        if counters != self.counters || self.changed == u64::MAX {
            *self = Self { counters, ..Self::at(now) };
        }
    }
}

impl RuleCounters {
    /// Like Linux, the driver never clears a counter.
    fn since(counter: TrafficCounter, start: TrafficCounter) -> Self {
        Self {
            frames: counter.packets().wrapping_sub(start.packets()),
            bytes: counter.octets().wrapping_sub(start.octets()),
        }
    }
}

#[derive(Clone, Copy)]
struct Place {
    holder: Holder,
    /// What the counter read when its last rule had gone.
    start: TrafficCounter,
}

#[derive(Clone, Copy)]
enum Holder {
    Rule(Key),
    /// With the next free place.
    Nobody(Option<u16>),
}

struct Bulk {
    id: Id,
    /// `None` once it has been discarded.
    places: Option<PrivateSlice<Place>>,
    first_free: Option<u16>,
    used: u32,
    /// A bulk is in the stack of those with room unless it is full.
    next_with_room: Option<usize>,
}

pub(super) struct Counters {
    bulks: PrivateVec<Bulk>,
    first_with_room: Option<usize>,
    /// The bulks that have their places, and those of them that are in use.
    live: usize,
    busy: usize,
    /// When the last whole refresh began.
    refreshed: Duration,
}

pub(super) const READ_MEMORY: MemoryNeeds = MemoryNeeds::mailboxes(USUAL_BULK * TrafficCounter::SIZE);

pub(super) const fn memory(rules: usize) -> MemoryNeeds {
    let bulks = rules.div_ceil(USUAL_BULK);
    MemoryNeeds::private(bulks.saturating_mul(USUAL_BULK * size_of::<Place>()), bulks)
        .plus(MemoryNeeds::items::<Bulk>(bulks + 3))
        .plus(MemoryNeeds::objects(bulks))
}

/// A place in the pool is its bulk's, then the counter's in that.
fn parts(place: u32) -> (usize, u16) {
    ((place >> 16) as usize, place as u16)
}

impl Counters {
    pub(super) fn new(platform: &Platform) -> Self {
        Self {
            bulks: PrivateVec::new(platform),
            first_with_room: None,
            live: 0,
            busy: 0,
            refreshed: Duration::ZERO,
        }
    }

    /// The card's number for a counter of the pool.
    pub(super) fn number(&self, control: &Control, place: u32) -> Result<u32, Error> {
        let (bulk, offset) = parts(place);
        let bulk = self.bulks.get(bulk).ok_or(Error::WrongDevice)?;
        Ok(control.object(bulk.id)?.number.wrapping_add(offset.into()))
    }

    fn place(&self, place: u32) -> Option<&Place> {
        let (bulk, offset) = parts(place);
        self.bulks.get(bulk)?.places.as_ref()?.get(usize::from(offset))
    }

    pub(super) fn set_start(&mut self, place: u32, start: TrafficCounter) -> Option<()> {
        let (bulk, offset) = parts(place);
        self.bulks
            .get_mut(bulk)?
            .places
            .as_mut()?
            .get_mut(usize::from(offset))
            .map(|place| place.start = start)
    }

    pub(super) fn forget_card(&mut self) {
        let places =
            self.bulks.iter_mut().flat_map(|bulk| &mut bulk.places).flat_map(|places| places.iter_mut());
        places.for_each(|place| place.start = TrafficCounter::ZERO);
    }

    /// After [`prepare`].
    pub(super) fn take(&mut self, owner: Key) -> Option<u32> {
        let index = self.first_with_room?;
        let bulk = self.bulks.get_mut(index)?;
        let offset = bulk.first_free?;
        let place = bulk.places.as_mut()?.get_mut(usize::from(offset))?;
        let Holder::Nobody(next) = core::mem::replace(&mut place.holder, Holder::Rule(owner)) else {
            return None;
        };
        self.busy += usize::from(bulk.used == 0);
        (bulk.first_free, bulk.used) = (next, bulk.used + 1);
        if next.is_none() {
            self.first_with_room = bulk.next_with_room;
        }
        Some((index as u32) << 16 | u32::from(offset))
    }

    /// Says whether its bulk is now unused.
    pub(super) fn give_back(&mut self, place: u32) -> bool {
        let (index, offset) = parts(place);
        let Some(bulk) = self.bulks.get_mut(index) else { return false };
        let next = bulk.first_free.replace(offset);
        bulk.places
            .iter_mut()
            .flat_map(|it| it.get_mut(usize::from(offset)))
            .for_each(|it| it.holder = Holder::Nobody(next));
        if next.is_none() {
            bulk.next_with_room = self.first_with_room.replace(index);
        }
        bulk.used -= 1;
        self.busy -= usize::from(bulk.used == 0);
        bulk.used == 0
    }
}

/// Sees to it that the pool has a free counter. It gives `false` if the card has no bulks that can be read whole.
pub(super) async fn prepare(control: &mut Control) -> Result<bool, Error> {
    let general = &control.info.general;
    let smallest = general.flow_counter_bulk_alloc() & general.flow_counter_bulk_alloc().wrapping_neg();
    let length = u32::from(smallest) * UNIT;
    if length.checked_ilog2().is_none_or(|log| log > general.log_max_flow_counter_bulk().into()) {
        return Ok(false);
    }
    let counters = &Rules::read(control)?.counters;
    let with_room = counters.first_with_room.and_then(|index| counters.bulks.get(index));
    if with_room.is_some_and(|bulk| bulk.places.is_some()) {
        return Ok(true);
    }
    let free = |offset: usize| Place {
        holder: Holder::Nobody((offset + 1 < length as usize).then_some(offset as u16 + 1)),
        start: TrafficCounter::ZERO,
    };
    let (id, places) =
        (control.next_id(), Some(PrivateSlice::from_fn(&control.platform, length as usize, free)?));
    let Rules { counters, needs_sweep, .. } = Rules::of(control)?;
    *needs_sweep = true;
    match counters.first_with_room.and_then(|index| counters.bulks.get_mut(index)) {
        Some(discarded) => (discarded.id, discarded.places, discarded.first_free) = (id, places, Some(0)),
        None => {
            Error::check_room("bulks of counters", counters.bulks.len() + 1, 1 << 16)?;
            counters.bulks.push_or_grow(Bulk {
                id,
                places,
                first_free: Some(0),
                used: 0,
                next_with_room: None,
            })?;
            counters.first_with_room = Some(counters.bulks.len() - 1);
        }
    }
    counters.live += 1;
    control
        .create(&BULK, Owner::DEVICE, AllocateFlowCounter::default().set_flow_counter_bulk(smallest))
        .await?;
    Ok(true)
}

/// Discards the bulks that no rule uses, but for a spare while any does, and one that the card did not make.
pub(super) fn sweep(control: &mut Control) -> Option<()> {
    let newest = Rules::read(control).ok()?.counters.first_with_room?;
    for index in [newest].into_iter().chain(0..Rules::read(control).ok()?.counters.bulks.len()) {
        let Counters { bulks, live, busy, .. } = &Rules::read(control).ok()?.counters;
        let (&Bulk { id, used, ref places, .. }, has_surplus) =
            (bulks.get(index)?, *live > busy + usize::from(*busy != 0));
        if used == 0 && places.is_some() && (has_surplus || !control.holds(id)) {
            control.discard(id);
            let counters = &mut Rules::of(control).ok()?.counters;
            counters.live -= 1;
            counters.bulks.get_mut(index)?.places = None;
        } else if !has_surplus {
            break;
        }
    }
    Some(())
}

fn counted<'a>(control: &'a Control, rule: &RuleHandle) -> Result<(&'a Rules, &'a Booked), Error> {
    let (books, booked) = Rules::booked(control, rule)?;
    Error::ensure(booked.ticket.rule.counted, "the rule is not a counted one")?;
    Ok((books, booked))
}

impl<H: Hal> Device<H> {
    /// Reads the counters of a [`counted`](crate::ethernet::Rule::counted) rule.
    pub async fn rule_counters(&mut self, rule: &RuleHandle) -> Result<RuleCounters, Error> {
        counted(self.engine(), rule)?;
        let control = self.control().await;
        control.commands.check()?;
        let (books, booked) = counted(control, rule)?;
        let (number, start) = match booked.counter {
            Counter::Own(number) => (number, None),
            Counter::Pooled(place) => {
                (books.counters.number(control, place)?, books.counters.place(place).map(|it| it.start))
            }
            Counter::None => return Err(Error::WrongDevice),
        };
        let counter: TrafficCounter =
            control.query(QueryFlowCounter::default().set_flow_counter_id(number)).await?;
        Ok(RuleCounters::since(counter, start.unwrap_or(TrafficCounter::ZERO)))
    }

    /// Reads the counters of every counted rule, for [`rule_activity`](Self::rule_activity). That takes a command for
    /// each bulk of them, usually 512, or for each rule on a card without `flow_counter_bulk_alloc`.
    pub async fn refresh_rule_counters(&mut self) -> Result<(), Error> {
        let control = self.control().await;
        control.commands.check()?;
        let start = control.platform.now();
        let pool = Rules::of(control)?.counters.bulks.len();
        for index in 0..pool {
            read_bulk(control, index).await?;
        }
        // A card's rules all count in one way.
        let mut next = if pool == 0 { Rules::read(control)?.groups.first_from(Key(0)) } else { None };
        while let Some(key) = next {
            if let Some(Counter::Own(number)) =
                Rules::read(control)?.groups.get(key).map(|booked| booked.counter)
            {
                let counter = control.query(QueryFlowCounter::default().set_flow_counter_id(number)).await?;
                let now = control.platform.now();
                Rules::of(control)?
                    .groups
                    .get_mut(key)
                    .into_iter()
                    .for_each(|it| it.seen.update(RuleCounters::since(counter, TrafficCounter::ZERO), now));
            }
            next = Rules::read(control)?.groups.first_from(Key(key.0 + 1));
        }
        Rules::of(control)?.counters.refreshed = start;
        Ok(())
    }

    /// A counted rule's counters, and for how long it had been idle, at the last
    /// [`refresh_rule_counters`](Self::refresh_rule_counters). It asks nothing of the card.
    pub fn rule_activity(&self, rule: &RuleHandle) -> Result<RuleActivity, Error> {
        let (books, Booked { seen, .. }) = counted(self.engine(), rule)?;
        let idle = books.counters.refreshed.saturating_sub(Duration::from_nanos(seen.changed));
        Ok(RuleActivity { counters: seen.counters, idle })
    }
}

async fn read_bulk(control: &mut Control, index: usize) -> Result<(), Error> {
    let places = |control: &Control| {
        Some(Rules::read(control).ok()?.counters.bulks.get(index)?.places.as_ref()?.len())
    };
    let Some(length) = places(control) else { return Ok(()) };
    let mut command = QueryFlowCounter::default();
    command.set_flow_counter_id(Rules::read(control)?.counters.number(control, (index as u32) << 16)?);
    command.set_num_of_counters(length as u16);
    let now = control.platform.now();
    let note = |control: &mut Control, offset: usize, counter: TrafficCounter| {
        let place = Rules::read(control)?.counters.place((index << 16 | offset) as u32);
        if let Some(&Place { holder: Holder::Rule(key), start }) = place
            && let Some(booked) = Rules::of(control)?.groups.get_mut(key)
        {
            booked.seen.update(RuleCounters::since(counter, start), now);
        }
        Ok(())
    };
    control.query_each(Request::new(&command), length, note).await
}
