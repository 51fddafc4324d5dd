//! Flow groups, each for rules of one kind, with a slot of the books for each of its entries.
//!
//! The card looks a frame up once in each group. So a kind's groups double in size, and a million rules need few.

use mlx_regs::steering::FlowTableType;

use super::Domain;
use super::books::{Booked, Rules};
use super::chain::Room;
use crate::device::{Control, Id, Owner};
use crate::dma::{Platform, PrivateSlice, PrivateVec};
use crate::ethernet::Rule;
use crate::flow::general::{self, Fields};
use crate::{Error, MemoryNeeds};

/// The size of a kind's first group.
pub(super) const SMALLEST: u32 = 4;
pub(super) const LARGEST: u32 = 1 << 16;
/// One less than a key has room for, which leaves [`Key::NONE`].
const MOST_GROUPS: usize = u16::MAX as usize;
const END: u32 = u32::MAX;

/// A rule's place in the books: its group, and its slot there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Key(pub(super) u32);

impl Key {
    pub(super) const NONE: Self = Self(u32::MAX);

    fn new(group: usize, slot: u32) -> Self {
        Self(group as u32 * LARGEST + slot)
    }

    fn parts(self) -> (usize, usize) {
        ((self.0 / LARGEST) as usize, (self.0 % LARGEST) as usize)
    }
}

/// The slots of a group are also a hash table of its rules' values, chained through `next`.
struct Slot {
    /// The first slot whose digest leads here.
    bucket: u32,
    /// The next slot in this one's chain, or the next free one.
    next: u32,
    digest: u32,
    booked: Option<Booked>,
}

pub(super) struct Group {
    id: Id,
    pub(super) table: Id,
    /// The indices that it has in its table.
    pub(super) first: u32,
    pub(super) size: u32,
    band: Band,
    mask: Fields,
    used: u32,
    first_free: u32,
    /// `None` once it has been discarded. Its indices stay taken until the card has destroyed it.
    slots: Option<PrivateSlice<Slot>>,
}

/// The type of the tables, the priority, and the tables' flags for tunnels.
pub(super) type Band = (FlowTableType, u8, [bool; 2]);

pub(super) struct Groups {
    groups: PrivateVec<Group>,
    /// That of the digests, taken from the clock.
    hash_key: u64,
}

/// What the groups of a rule's kind have to offer it.
pub(super) enum Offer {
    Group(usize),
    /// They hold so many rules, and are full.
    Full(u32),
    /// Those with room have its twin.
    Twin,
}

pub(super) const fn memory(rules: usize, kinds: usize) -> MemoryNeeds {
    let slots =
        rules.saturating_sub(kinds).saturating_mul(2).saturating_add(kinds.saturating_mul(SMALLEST as usize));
    // Each doubling or largest size, and each end of a table, takes a group more.
    let more = rules.saturating_sub(kinds) / SMALLEST as usize;
    let bound = kinds.saturating_mul(16).saturating_add(rules / 8192);
    let groups = kinds.saturating_add(if more < bound { more } else { bound }).saturating_add(3);
    MemoryNeeds::private(slots.saturating_mul(size_of::<Slot>()), groups)
        .plus(MemoryNeeds::items::<Group>(groups))
        .plus(MemoryNeeds::objects(groups))
}

impl Group {
    fn slot(&self, index: u32) -> Option<&Slot> {
        self.slots.as_ref()?.get(index as usize)
    }

    fn slot_mut(&mut self, index: u32) -> Option<&mut Slot> {
        self.slots.as_mut()?.get_mut(index as usize)
    }

    fn bucket_of(&self, digest: u32) -> u32 {
        digest.checked_rem(self.size).unwrap_or(0)
    }

    /// The slots in the chain that a digest leads to.
    fn chain(&self, digest: u32) -> impl Iterator<Item = (u32, &Slot)> {
        let at = |index: u32| Some((index, self.slot(index)?));
        let first = self.slot(self.bucket_of(digest)).and_then(|bucket| at(bucket.bucket));
        core::iter::successors(first, move |(_, slot)| at(slot.next))
    }

    fn has(&self, value: &Fields, digest: u32) -> bool {
        let alike = self.chain(digest).filter(|(_, slot)| slot.digest == digest);
        alike
            .filter_map(|(_, slot)| slot.booked.as_ref())
            .any(|booked| booked.ticket.rule.matching().1 == *value)
    }
}

impl Groups {
    pub(super) fn new(platform: &Platform) -> Self {
        Self { groups: PrivateVec::new(platform), hash_key: platform.now().as_nanos() as u64 }
    }

    pub(super) fn get(&self, key: Key) -> Option<&Booked> {
        let (group, slot) = key.parts();
        self.groups.get(group)?.slots.as_ref()?.get(slot)?.booked.as_ref()
    }

    pub(super) fn get_mut(&mut self, key: Key) -> Option<&mut Booked> {
        let (group, slot) = key.parts();
        self.groups.get_mut(group)?.slots.as_mut()?.get_mut(slot)?.booked.as_mut()
    }

    /// A rule's group, and its index in the table.
    pub(super) fn locate(&self, key: Key) -> Option<(Id, u32)> {
        let (group, slot) = key.parts();
        self.groups.get(group).map(|group| (group.id, group.first + slot as u32))
    }

    /// The first rule at this key or after it.
    pub(super) fn first_from(&self, key: Key) -> Option<Key> {
        let (start, mut skipped) = key.parts();
        (start..).zip(self.groups.get(start..)?).find_map(|(place, group)| {
            let first = core::mem::take(&mut skipped);
            let slot = group.slots.as_ref()?.get(first..)?.iter().position(|slot| slot.booked.is_some())?;
            Some(Key::new(place, (first + slot) as u32))
        })
    }

    /// Those that have their indices in a table.
    pub(super) fn in_table<'a>(
        &'a self,
        control: &'a Control,
        table: Id,
    ) -> impl Iterator<Item = &'a Group> + Clone {
        self.groups
            .iter()
            .filter(move |group| group.table == table && (group.slots.is_some() || control.holds(group.id)))
    }

    /// Linux never gives a group two entries with one value.
    pub(super) fn offer(&self, band: Band, rule: &Rule) -> Offer {
        let (mask, value) = rule.matching();
        let (digest, mut offer) = (value.digest(self.hash_key), Offer::Full(0));
        let live =
            self.groups.iter().enumerate().filter(|(_, group)| group.slots.is_some() && group.band == band);
        // Most rules find room, and only the others need the sizes of the full groups.
        for (place, group) in live.clone().filter(|(_, group)| group.used < group.size && group.mask == mask)
        {
            if !group.has(&value, digest) {
                return Offer::Group(place);
            }
            offer = Offer::Twin;
        }
        if let Offer::Full(rules) = &mut offer {
            *rules = live.filter(|(_, group)| group.mask == mask).map(|(_, group)| group.used).sum();
        }
        offer
    }

    /// Whether an empty group is the one that its kind keeps, so that rules which come and go at the brim of the others
    /// do not make and destroy it each time.
    fn is_spare(&self, place: usize, spare: &Group) -> bool {
        let kind = self
            .groups
            .iter()
            .enumerate()
            .filter(|(_, it)| it.slots.is_some() && it.band == spare.band && it.mask == spare.mask);
        let rules: u32 = kind.clone().map(|(_, group)| group.used).sum();
        rules >= spare.size.div_ceil(2)
            && kind.take_while(|&(other, _)| other < place).all(|(_, group)| group.used != 0)
    }

    /// The key that the next rule of this group gets.
    pub(super) fn next_key(&self, group: usize) -> Option<Key> {
        self.groups.get(group).filter(|it| it.first_free != END).map(|it| Key::new(group, it.first_free))
    }

    pub(super) fn insert(&mut self, booked: Booked) -> Option<()> {
        let digest = booked.ticket.rule.matching().1.digest(self.hash_key);
        let group = self.groups.get_mut(booked.ticket.key.parts().0)?;
        let (index, bucket) = (group.first_free, group.bucket_of(digest));
        let chain = core::mem::replace(&mut group.slot_mut(bucket)?.bucket, index);
        let slot = group.slot_mut(index)?;
        (slot.digest, slot.booked) = (digest, Some(booked));
        group.first_free = core::mem::replace(&mut slot.next, chain);
        group.used += 1;
        Some(())
    }

    /// Also says whether that has emptied its group.
    pub(super) fn remove(&mut self, key: Key) -> Option<(Booked, bool)> {
        let (group, index) = (self.groups.get_mut(key.parts().0)?, key.parts().1 as u32);
        let first_free = group.first_free;
        let slot = group.slot_mut(index)?;
        let (booked, digest) = (slot.booked.take()?, slot.digest);
        let next = slot.next;
        let before = group.chain(digest).find(|(_, slot)| slot.next == index).map(|(before, _)| before);
        match before {
            Some(before) => group.slot_mut(before)?.next = next,
            None => group.slot_mut(group.bucket_of(digest))?.bucket = next,
        }
        group.slot_mut(index)?.next = first_free;
        (group.first_free, group.used) = (index, group.used - 1);
        Some((booked, group.used == 0))
    }
}

/// The group that has room for the rule, which is made if need be.
pub(super) async fn prepare(
    control: &mut Control,
    domain: &Domain,
    rule: &Rule,
    room: Room,
) -> Result<usize, Error> {
    let (band, table, first, size) = match room {
        Room::Group(place) => return Ok(place),
        Room::Indices { band, table, first, size } => (band, table, first, size),
    };
    let empty = |index: usize| {
        let next = if index + 1 < size as usize { index as u32 + 1 } else { END };
        Slot { bucket: END, next, digest: 0, booked: None }
    };
    let slots = Some(PrivateSlice::from_fn(&control.platform, size as usize, empty)?);
    let (mask, table) = (rule.matching().0, control.object(table)?);
    let group = Group {
        id: control.next_id(),
        table: table.id,
        first,
        size,
        band,
        mask,
        used: 0,
        first_free: 0,
        slots,
    };
    let groups = &Rules::read(control)?.groups.groups;
    let place =
        groups.iter().position(|it| it.slots.is_none() && !control.holds(it.id)).unwrap_or(groups.len());
    Error::check_room("groups of rules", place + 1, MOST_GROUPS)?;
    let books = Rules::of(control)?;
    books.needs_sweep = true;
    match books.groups.groups.get_mut(place) {
        Some(old) => *old = group,
        None => books.groups.groups.push_or_grow(group)?,
    }
    let manager = domain.switch.and_then(|switch| switch.manager).and(rule.source_vport).map(|_| !0);
    general::create_group(
        control,
        Owner::DEVICE,
        &table,
        &Fields { manager, ..mask },
        [first, first + size - 1],
    )
    .await?;
    Ok(place)
}

/// Discards empty groups. That frees their indices for other kinds, and spares the card a look-up for each.
pub(super) fn sweep(control: &mut Control) -> Option<()> {
    for place in 0..Rules::read(control).ok()?.groups.groups.len() {
        let groups = &Rules::read(control).ok()?.groups;
        let group @ &Group { id, .. } = groups.groups.get(place)?;
        if group.used == 0 && group.slots.is_some() && !(control.holds(id) && groups.is_spare(place, group)) {
            control.discard(id);
            Rules::of(control).ok()?.groups.groups.get_mut(place)?.slots = None;
        }
    }
    Some(())
}
