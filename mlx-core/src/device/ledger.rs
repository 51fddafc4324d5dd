//! The objects that the card holds for this driver, in the order of their creation.

use core::ops::Range;

use mlx_regs::Opcode;
use mlx_regs::doorbell::record;

use super::Event;
use super::kind::{Kind, Mishap, Object};
use crate::command::Request;
#[cfg(feature = "rdma")]
use crate::dma::inbox::{Inbox, Mail};
use crate::dma::{Claim, Lease, Platform, PrivateBox, PrivateSlice, PrivateVec, Ring};
use crate::{Error, MemoryNeeds};

/// The driver's name for an object. A recovery keeps it, and no later object has it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Id(u64);

impl Id {
    /// Those before it are bring-up's, which makes its objects anew after a reset.
    const FIRST_ORDINARY: Self = Self(1 << u8::BITS);

    pub(crate) const fn of_stage(stage: u8) -> Self {
        Self(stage as u64)
    }

    /// Keeps the order, though on a 32-bit CPU late ids become equal.
    #[cfg(feature = "rdma")]
    fn shortened(self) -> usize {
        self.0.try_into().unwrap_or(usize::MAX)
    }
}

/// What an object goes with. Its memory is kept until the card has let go of the object.
#[derive(Clone, Copy)]
pub(crate) struct Owner<'a> {
    pub(super) claims: [Option<&'a Claim>; 2],
    pub(super) outlasts_reset: bool,
}

impl<'a> Owner<'a> {
    /// For an object that names no memory, and lasts until it is destroyed by name, or until teardown.
    pub(crate) const DEVICE: Self = Self { claims: [None; 2], outlasts_reset: true };

    /// The object goes when either does.
    pub(crate) fn either(one: Option<&'a Claim>, other: Option<&'a Claim>) -> Self {
        Self { claims: [one, other], ..Self::DEVICE }
    }

    /// For an owner that a reset ends, whatever the object's kind.
    #[cfg(feature = "rdma")]
    pub(crate) fn until_reset(claim: &'a Claim) -> Self {
        Self { outlasts_reset: false, ..claim.into() }
    }
}

impl<'a> From<&'a Claim> for Owner<'a> {
    fn from(claim: &'a Claim) -> Self {
        Self::either(Some(claim), None)
    }
}

impl<'a, T: Send + 'static> From<&'a Lease<T>> for Owner<'a> {
    fn from(lease: &'a Lease<T>) -> Self {
        lease.claim().into()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    /// Its creation is unanswered.
    Requested,
    Live,
    /// To be destroyed, after every younger object that is.
    Doomed,
    /// Firmware would not destroy it. Only a reset frees its memory.
    Refused,
    /// Its entry only waits to be swept out.
    Gone,
}

pub(crate) struct Entry {
    pub(crate) kind: &'static Kind,
    pub(crate) object: Object,
    pub(crate) creation: Opcode,
    pub(super) fate: Fate,
    /// A failure that the caller has yet to hear of. Here none is lost, nor taken for that of a later object.
    pub(super) mishap: Option<Mishap>,
    pub(crate) claims: [Option<Claim>; 2],
    pub(crate) record: Option<PrivateBox<Record>>,
}

/// What a recovery needs in order to make an object again.
pub(crate) struct Record {
    pub(crate) input: PrivateSlice<u8>,
    pub(crate) output_len: usize,
    /// An alias of a ring that the entry's claim keeps, and the words that its doorbell record started with.
    pub(crate) ring: Option<(Ring, [u32; 2])>,
}

impl Record {
    #[inline(never)]
    pub(super) fn of(
        platform: &Platform,
        request: Request<'_>,
        ring: Option<&Ring>,
    ) -> Result<PrivateBox<Self>, Error> {
        let (input_len, output_len) = request.lengths();
        let mut input = PrivateSlice::filled(platform, input_len, 0)?;
        request.flatten(&mut input);
        let ring = ring.map(|ring| {
            let start =
                [ring.record::<{ record::RECEIVE_POSTED }>(), ring.record::<{ record::SEND_POSTED }>()];
            // SAFETY: the claim beside the alias keeps the ring, and only its atomic record is used.
            (unsafe { ring.alias() }, start.map(|word| word.acquire()))
        });
        PrivateBox::new(platform, Self { input, output_len, ring })
    }
}

impl Entry {
    fn is_abandoned(&self) -> bool {
        self.claims.iter().flatten().any(Claim::is_abandoned)
    }

    fn tell_claims(&self) {
        #[cfg(feature = "rdma")]
        for claim in self.claims.iter().flatten() {
            claim.note_object(self.object.id.shortened());
        }
    }

    /// Freeing its memory may panic, so that comes last.
    fn end(&mut self) {
        (self.fate, self.mishap) = (Fate::Gone, None);
        (self.claims, self.record) = ([None, None], None);
    }
}

pub(crate) struct Ledger {
    /// In the order of their ids.
    entries: PrivateVec<Entry>,
    pub(super) next_id: Id,
    /// No entry outside it is doomed.
    unswept: Range<usize>,
    /// How many entries are gone.
    gone: usize,
    /// The platform's count of ended leases, when the entries were last searched for abandoned ones.
    searched_at: Option<usize>,
    /// Why an object could not be destroyed, if one could not.
    pub(crate) first_refusal: Option<Error>,
    /// No entry with a lower id has a mishap, and with `None` no entry has.
    first_mishap: Option<Id>,
    #[cfg(feature = "rdma")]
    directory: super::directory::Directory,
    /// What a reset took from the card, until a recovery has succeeded.
    pub(crate) lost: Option<PrivateVec<Entry>>,
}

impl Ledger {
    pub(super) fn new(platform: &Platform) -> Self {
        Self {
            entries: PrivateVec::new(platform),
            next_id: Id::FIRST_ORDINARY,
            unswept: 0..0,
            gone: 0,
            searched_at: None,
            first_refusal: None,
            first_mishap: None,
            #[cfg(feature = "rdma")]
            directory: Default::default(),
            lost: None,
        }
    }

    pub(super) fn take_id(&mut self) -> Id {
        let next = Id(self.next_id.0 + 1);
        core::mem::replace(&mut self.next_id, next)
    }

    /// It must be the youngest.
    pub(super) fn add(&mut self, entry: Entry) -> Result<(), Error> {
        entry.tell_claims();
        self.entries.push_or_grow(entry)
    }

    /// Gives an object other claims.
    pub(super) fn hand_over(&mut self, id: Id, claims: [Option<Claim>; 2]) {
        if let Some(entry) = self.get_mut(id) {
            entry.claims = claims;
            entry.tell_claims();
            if entry.is_abandoned() {
                self.searched_at = None;
            }
        }
    }

    pub(super) fn needs_record(id: Id) -> bool {
        id >= Id::FIRST_ORDINARY
    }

    fn position(&self, id: Id) -> Option<usize> {
        self.entries.binary_search_by_key(&id, |entry| entry.object.id).ok()
    }

    /// The entry of an object that the card holds, or may yet.
    pub(crate) fn get(&self, id: Id) -> Option<&Entry> {
        self.entries.get(self.position(id)?).filter(|entry| entry.fate != Fate::Gone)
    }

    pub(crate) fn get_mut(&mut self, id: Id) -> Option<&mut Entry> {
        let position = self.position(id)?;
        self.entries.get_mut(position)
    }

    pub(super) fn live(&self, kind: &'static Kind) -> impl Iterator<Item = &Entry> {
        self.of_kind(kind).filter(|entry| entry.fate == Fate::Live)
    }

    /// With those that firmware would not destroy.
    pub(super) fn of_kind(&self, kind: &'static Kind) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(move |entry| {
            matches!(entry.fate, Fate::Live | Fate::Refused) && core::ptr::eq(entry.kind, kind)
        })
    }

    /// The objects that the card holds.
    pub(crate) fn count(&self) -> usize {
        self.entries.iter().filter(|entry| entry.fate != Fate::Gone && entry.kind.destroy.is_some()).count()
    }

    /// Takes in how the command for `id` has ended. It may yet be `answered`, after a timeout.
    pub(super) fn conclude(&mut self, id: Id, outcome: &Result<(), Error>, answered: bool, number: u32) {
        let Some(entry) = self.position(id).and_then(|position| self.entries.get_mut(position)) else {
            return;
        };
        match (entry.fate, outcome) {
            (Fate::Requested, Ok(())) => {
                (entry.fate, entry.object.number) = (Fate::Live, number);
                if entry.is_abandoned() {
                    self.searched_at = None;
                }
                let (kind, kept) = (entry.kind, entry.object.kept);
                if kind.destroy.is_none() {
                    self.doom(|old| {
                        core::ptr::eq(old.kind, kind) && old.object.kept == kept && old.object.id < id
                    });
                }
            }
            (Fate::Requested, Err(_)) if !answered => {}
            (Fate::Requested, _) | (_, Ok(())) => {
                self.gone += 1;
                entry.end();
            }
            (_, Err(error)) => {
                entry.fate = Fate::Refused;
                self.first_refusal.get_or_insert(*error);
            }
        }
    }

    pub(crate) fn doom(&mut self, chosen: impl Fn(&Entry) -> bool) {
        self.doom_among(0..self.entries.len(), &chosen);
    }

    pub(super) fn doom_one(&mut self, id: Id) {
        self.doom_among(self.position(id).map_or(0..0, |position| position..position + 1), &|_| true);
    }

    /// Goes from old to young. Another thread may abandon a queue meanwhile, and then it is the queue's
    /// younger objects that are doomed first, as they must be.
    fn doom_among(&mut self, positions: Range<usize>, chosen: &dyn Fn(&Entry) -> bool) {
        for (position, entry) in (positions.start..).zip(self.entries.get_mut(positions).unwrap_or_default())
        {
            if entry.fate == Fate::Live && chosen(entry) {
                let Range { start, end } =
                    if self.unswept.is_empty() { position..position } else { self.unswept.clone() };
                (entry.fate, self.unswept) = (Fate::Doomed, start.min(position)..end.max(position + 1));
            }
        }
    }

    /// The youngest object to destroy. No entry is looked at while no lease has ended.
    pub(super) fn next_doomed(&mut self, platform: &Platform) -> Option<&Entry> {
        /// Entries that are gone stay until they are one in this many, so that each costs few moves.
        const SWEEP_SHARE: usize = 64;
        loop {
            while let Some(entry) = self.entries.get_mut(self.unswept.clone()).and_then(<[Entry]>::last_mut) {
                match entry.fate {
                    Fate::Doomed if entry.kind.destroy.is_some() => {
                        return self.entries.get(self.unswept.end - 1);
                    }
                    Fate::Doomed => {
                        self.gone += 1;
                        entry.end();
                    }
                    _ => {}
                }
                self.unswept.end -= 1;
            }
            if self.gone > self.entries.len() / SWEEP_SHARE {
                self.gone = 0;
                self.entries.retain(|entry| entry.fate != Fate::Gone);
            }
            let ended_leases = platform.ended_leases();
            if self.searched_at == Some(ended_leases) {
                return None;
            }
            #[cfg(feature = "rdma")]
            if self.doom_next_ended(platform, ended_leases) {
                continue;
            }
            self.searched_at = Some(ended_leases);
            self.doom(Entry::is_abandoned);
        }
    }

    /// Dooms the objects of one lease that has ended, if any has, since RDMA's handles are thousands. Returns
    /// `false` if only a pass can tell.
    #[cfg(feature = "rdma")]
    fn doom_next_ended(&mut self, platform: &Platform, ended_leases: usize) -> bool {
        match platform.endings().take() {
            _ if self.searched_at.is_none() => return false,
            Mail::Note([oldest, youngest]) => {
                let start = self.entries.partition_point(|entry| entry.object.id.shortened() < oldest);
                let end = self.entries.partition_point(|entry| entry.object.id.shortened() <= youngest);
                // A lease that reaches further waits for its own note, or its older objects would go first.
                let is_within = |[first, last]: [usize; 2]| oldest <= first && last <= youngest;
                let has_ended = |claim: &Claim| claim.is_abandoned() && is_within(claim.objects());
                self.doom_among(start..end, &|entry| entry.claims.iter().flatten().any(has_ended));
            }
            Mail::None => self.searched_at = Some(ended_leases),
            Mail::Missed => {
                platform.endings().make_room(platform, self.entries.len());
                return false;
            }
        }
        true
    }

    /// Notes it beside the object that it befell, and says whether that had one already. The graver one stays.
    pub(super) fn note_mishap(&mut self, mishap: Mishap, _platform: &Platform) -> bool {
        let is_concerned = |entry: &Entry| {
            !matches!(entry.fate, Fate::Requested | Fate::Gone)
                && entry.kind.failure.is_some_and(|event| event(&entry.object, mishap).is_some())
        };
        let search = || self.entries.iter().position(is_concerned);
        #[cfg(not(feature = "rdma"))]
        let place = search();
        #[cfg(feature = "rdma")]
        let place = {
            let places = self.directory.candidates(mishap).filter_map(|id| self.position(id));
            let known = { places }.find(|&place| self.entries.get(place).is_some_and(is_concerned));
            known.or_else(|| search().inspect(|_| self.directory.note_pass(_platform, &self.entries)))
        };
        let Some(entry) = place.and_then(|place| self.entries.get_mut(place)) else { return false };
        self.first_mishap = Some(self.first_mishap.map_or(entry.object.id, |id| id.min(entry.object.id)));
        let earlier = entry.mishap;
        entry.mishap = earlier.filter(|earlier| earlier.gravity() > mishap.gravity()).or(Some(mishap));
        earlier.is_some()
    }

    pub(super) fn has_mishaps(&self) -> bool {
        self.first_mishap.is_some()
    }

    pub(super) fn next_mishap(&mut self) -> Option<Event> {
        let start = self.first_mishap.take().map(|id| self.position(id).unwrap_or(0))?;
        let event = self.entries.get_mut(start..)?.iter_mut().find_map(|entry| {
            let event = entry.kind.failure?(&entry.object, entry.mishap.take()?)?;
            self.first_mishap = Some(entry.object.id);
            Some(event)
        });
        event.or_else(|| {
            #[cfg(feature = "rdma")]
            drop(core::mem::take(&mut self.directory));
            None
        })
    }

    /// Starts afresh, after a reset. What can be rebuilt is [`lost`](Self::lost), and all else is freed.
    pub(super) fn forget_card(&mut self, platform: &Platform) {
        let old = core::mem::replace(self, Self { next_id: self.next_id, ..Self::new(platform) });
        let lost = self.lost.insert(old.lost.unwrap_or(old.entries));
        lost.retain(|entry| {
            entry.fate == Fate::Live && (entry.record.is_some() || !Self::needs_record(entry.object.id))
        });
        lost.iter_mut().filter(|entry| entry.record.is_none()).for_each(|entry| entry.claims = [None, None]);
        // Letting go of a rule can abandon its RSS group, and that its queues.
        while lost.iter().any(Entry::is_abandoned) {
            lost.retain(|entry| !entry.is_abandoned());
        }
    }

    pub(super) fn leak(&self) {
        self.entries.iter().flat_map(|entry| &entry.claims).flatten().for_each(Claim::leak);
    }
}

impl MemoryNeeds {
    /// The ledger's share for that many objects.
    pub(crate) const fn objects(count: usize) -> Self {
        // Allows for entries that are gone, which only a long ledger keeps.
        let entries = Self::items::<Entry>(count).plus(Self::private(count.saturating_mul(4), 0));
        #[cfg(feature = "rdma")]
        let entries = entries.plus(Inbox::<[usize; 2]>::memory(count));
        entries
    }
}
