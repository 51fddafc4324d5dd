//! The ring of a completion queue.

use mlx_regs::completion::{CompletionEntry, CompletionOpcode, CreateCompletionQueue, ErrorEntry};
use mlx_regs::doorbell::{CompletionArm, INDEX_MASK, offset, record};
use zerocopy::IntoBytes;

#[cfg(feature = "rdma")]
use super::Entry;
use super::{DoorbellPage, Function, Hub, Membership, QueueId, Subscription};
use crate::command::CommandQueue;
use crate::dma::{PAGE, Platform, Ring, Slot};
use crate::hal::Hal;
use crate::{Error, MemoryNeeds, QueueError};

/// The last word of a completion: its request, kind, format and owner. The card writes it as one.
#[derive(Clone, Copy)]
pub(crate) struct Stamp(pub(crate) u32);

impl Stamp {
    /// The word that has the fields which `set` sets.
    #[inline(always)]
    pub(crate) fn with(set: impl FnOnce(&mut CompletionEntry) -> &mut CompletionEntry) -> Self {
        let mut entry = CompletionEntry::ZERO;
        Self(set(&mut entry).as_bytes().last_chunk().map_or(0, |&word| u32::from_be_bytes(word)))
    }

    /// An entry that has only this word.
    #[inline(always)]
    pub(crate) fn fields(self) -> CompletionEntry {
        let mut entry = CompletionEntry::ZERO;
        if let Some(word) = entry.as_mut_bytes().last_chunk_mut() {
            *word = self.0.to_be_bytes();
        }
        entry
    }
}

/// Reads an entry's user index exactly once.
#[inline(always)]
fn user_index(slot: &Slot<CompletionEntry>) -> u32 {
    { CompletionEntry::ZERO }.set_srqn(slot.word::<0x20>()).user_index()
}

#[doc(alias = "CQ")]
pub(crate) struct Completions {
    ring: Ring,
    log_entries: u32,
    consumed: u32,
    id: QueueId,
    pub(crate) doorbells: DoorbellPage,
    /// Whether the card may compress entries, keeping their hashes.
    pub(crate) compressed: bool,
    subscription: Option<Subscription>,
    membership: Option<Membership>,
}

impl Completions {
    pub(crate) const fn memory(entries: usize) -> MemoryNeeds {
        let bytes = entries * CompletionEntry::SIZE;
        MemoryNeeds::coherent(Ring::memory(bytes))
            .plus(CommandQueue::memory_for_input(CreateCompletionQueue::SIZE + bytes.div_ceil(PAGE) * 8))
    }

    /// `entries` is a power of two.
    pub(crate) fn new(
        platform: &Platform,
        entries: usize,
        subscription: Option<Subscription>,
    ) -> Result<Self, Error> {
        let ring = Self::empty_ring(platform, entries)?;
        Ok(Self {
            ring,
            log_entries: entries.trailing_zeros(),
            consumed: 0,
            id: QueueId(0),
            doorbells: DoorbellPage::default(),
            compressed: false,
            subscription,
            membership: None,
        })
    }

    /// A ring that a shared completion queue writes, in place of the card.
    pub(super) fn of_member(ring: Ring, entries: usize, id: QueueId, membership: Membership) -> Self {
        Self {
            ring,
            log_entries: entries.trailing_zeros(),
            consumed: 0,
            id,
            doorbells: DoorbellPage::default(),
            compressed: false,
            subscription: None,
            membership: Some(membership),
        }
    }

    pub(super) fn empty_ring(platform: &Platform, entries: usize) -> Result<Ring, Error> {
        Ring::new(platform, entries * CompletionEntry::SIZE).inspect(Self::empty)
    }

    pub(super) fn empty(ring: &Ring) {
        // The card writes owner 0 on its first lap, so zeroed memory would look like completions.
        let unwritten = Stamp::with(|entry| entry.set_opcode(CompletionOpcode::INVALID).set_owner(true));
        ring.run::<CompletionEntry>(0).iter().for_each(|slot| slot.release(unwritten.0));
        Self::empty_record(ring);
    }

    pub(crate) fn empty_record(ring: &Ring) {
        ring.record::<{ record::COMPLETIONS_CONSUMED }>().release(0);
        // A card that recovers a lost doorbell reads this word. As in Linux, it starts with a sequence
        // number that does not look like a first arming.
        ring.record::<{ record::COMPLETIONS_ARM }>().release(CompletionArm::new(2, 0).into());
    }

    /// The user index of the entry that [`peek`](Self::peek) found.
    #[inline(always)]
    pub(super) fn next_user_index(&self, hal: &impl Hal) -> u32 {
        user_index(self.entry(hal))
    }

    /// Writes the next entries to a member's `ring` as the card would, while they have its `mark`, and as far as
    /// the end of either ring or of its room. Returns how many.
    #[inline(never)]
    pub(super) fn pass_on(&mut self, hal: &impl Hal, ring: &Ring, written: &mut u32, mark: u32) -> u32 {
        const BODY: usize = CompletionEntry::SIZE - 4;
        let entries = ring.run::<CompletionEntry>(0).len() as u32;
        let unread =
            written.wrapping_sub(ring.record::<{ record::COMPLETIONS_CONSUMED }>().acquire()) & INDEX_MASK;
        let places = ring.run::<CompletionEntry>(*written);
        let places = places.split_at(places.len().min(entries.saturating_sub(unread) as usize)).0;
        let owner = |owner| Stamp::with(|bit| bit.set_owner(owner)).0.to_be();
        let (ours, theirs, mut consumed) =
            (owner(self.owner()), owner(*written & entries != 0), self.consumed);
        let record = self.ring.record::<{ record::COMPLETIONS_CONSUMED }>();
        for (slot, place) in self.run().iter().zip(places) {
            let ownerless = slot.acquire().to_be() ^ ours;
            hal.read_barrier();
            if ownerless & owner(true) != 0 || Membership::mark(user_index(slot)) != mark {
                break;
            }
            place.write_bytes::<0, BODY>(slot.bytes::<0, BODY>());
            // The member may post more as soon as it has the entry, so the card must have the room first.
            consumed = consumed.wrapping_add(1);
            hal.read_barrier();
            record.release(consumed & INDEX_MASK);
            place.release(u32::from_be(ownerless | theirs));
        }
        let count = consumed.wrapping_sub(core::mem::replace(&mut self.consumed, consumed));
        *written = written.wrapping_add(count);
        count
    }

    /// The entries ever read, which wraps.
    #[inline(always)]
    pub(crate) fn consumed(&self) -> u32 {
        self.consumed
    }

    #[inline(always)]
    pub(crate) fn entries(&self) -> u32 {
        1 << self.log_entries
    }

    /// Whether the card writes to a shared queue instead, which exists already.
    pub(crate) fn is_shared(&self) -> bool {
        self.membership.is_some()
    }

    /// Whether this is a member of `hub`, or of none if there is none.
    pub(crate) fn reports_to(&self, hub: Option<&Hub>) -> bool {
        match (&self.membership, hub) {
            (Some(membership), Some(hub)) => membership.is_of(hub),
            (membership, hub) => membership.is_none() && hub.is_none(),
        }
    }

    /// Starts on the queue that was rebuilt after a reset, and that the card has not yet written to.
    pub(crate) fn renumber(&mut self, id: QueueId, doorbells: DoorbellPage, function: &Function) {
        self.subscription.iter_mut().for_each(|subscription| subscription.resets = function.resets);
        (self.id, self.doorbells) = (id, doorbells);
        // A member's ring is not the card's, and keeps its count.
        if !self.is_shared() {
            self.consumed = 0;
            Self::empty(&self.ring);
            self.created(id.0);
        }
    }

    /// Throws away all that a stopped queue has completed, and returns how many entries that was. It goes by
    /// the last one written, so that an entry with the wrong owner does not hold the queue up for ever.
    pub(crate) fn discard(&mut self, hal: &impl Hal) -> usize {
        let is_written = |&ahead: &u32| {
            let at = self.consumed.wrapping_add(ahead);
            Stamp(self.ring.slot::<CompletionEntry>(at).acquire()).fields().owner()
                == (at & self.entries() != 0)
        };
        let count = (0..self.entries()).rfind(is_written).map_or(0, |last| last + 1);
        // A compressed run covers places that the card has left unwritten.
        let mut covered = 0;
        while self.compressed && covered < self.entries() && is_written(&covered) {
            hal.read_barrier();
            let entry = self.ring.slot::<CompletionEntry>(self.consumed.wrapping_add(covered)).read();
            let places = if entry.format() == CompletionEntry::COMPRESSED { entry.byte_cnt() } else { 1 };
            covered += places.max(1).min(self.entries() - covered);
        }
        let count = count.max(covered);
        for _ in 0..count {
            let read =
                Stamp::with(|entry| entry.set_opcode(CompletionOpcode::INVALID).set_owner(self.owner()));
            self.ring.slot::<CompletionEntry>(self.consumed).release(read.0);
            self.advance(1);
        }
        hal.write_barrier();
        self.publish(hal);
        count as usize
    }

    /// What the work queue's completions must carry, to find their way here.
    pub(crate) fn user_index(&self) -> u32 {
        self.membership.as_ref().map_or(0, Membership::user_index)
    }

    pub(crate) fn ring(&self) -> &Ring {
        &self.ring
    }

    /// Fills in the command that creates the queue. Even one that is never armed must name an event queue.
    pub(crate) fn describe(&self, command: &mut CreateCompletionQueue, default_event_queue: u8) {
        let event_queue = self.subscription.as_ref().map_or(default_event_queue, Subscription::event_queue);
        command
            .cq_context_mut()
            .set_log_cq_size(self.log_entries as u8)
            .set_cqe_comp_en(self.compressed)
            .set_uar_page(self.doorbells.number())
            .set_c_eqn_or_apu_element(event_queue.into())
            .set_dbr_addr(self.ring.record_address());
    }

    pub(crate) fn created(&mut self, number: u32) {
        self.id = QueueId(number);
        if let Some(subscription) = &self.subscription {
            subscription.listen(number);
        }
    }

    #[inline]
    pub(crate) fn id(&self) -> QueueId {
        self.id
    }

    /// The owner bit of the entries that the card writes on this lap.
    #[inline(always)]
    pub(crate) fn owner(&self) -> bool {
        self.consumed >> self.log_entries & 1 != 0
    }

    /// The unread entries as far as the end of the ring, whether or not the card has written them.
    #[inline(always)]
    pub(crate) fn run(&self) -> &[Slot<CompletionEntry>] {
        self.ring.run(self.consumed)
    }

    /// The last word of the next entry, if the card has written it.
    #[inline(always)]
    pub(crate) fn peek(&self) -> Option<Stamp> {
        let lap = self.consumed >> self.log_entries;
        let stamp = Stamp(self.ring.slot::<CompletionEntry>(self.consumed).acquire());
        // The owner bit is the lowest, and the count's bit for the lap is shifted onto it.
        if (stamp.0 ^ lap) & 1 == 0 { Some(stamp) } else { None }
    }

    /// The entry that [`peek`](Self::peek) found.
    #[inline(always)]
    pub(crate) fn entry(&self, hal: &(impl Hal + ?Sized)) -> &Slot<CompletionEntry> {
        hal.read_barrier();
        self.ring.slot(self.consumed)
    }

    /// The error that the entry found by [`peek`](Self::peek) reports.
    #[cold]
    pub(crate) fn error(&self, hal: &(impl Hal + ?Sized), stamp: Stamp) -> QueueError {
        let entry: ErrorEntry = zerocopy::transmute!(self.entry(hal).read());
        QueueError::Failed {
            syndrome: entry.syndrome(),
            vendor_syndrome: entry.vendor_err_synd(),
            request: stamp.fields().wqe_counter(),
        }
    }

    #[inline(always)]
    pub(crate) fn advance(&mut self, entries: usize) {
        self.consumed = self.consumed.wrapping_add(entries as u32);
    }

    /// Lets the card reuse the entries that were read. Call it before posting the work that would fill
    /// them again, or the card sees an overrun.
    #[inline(always)]
    pub(crate) fn publish(&self, hal: &impl Hal) {
        hal.read_barrier();
        self.ring.record::<{ record::COMPLETIONS_CONSUMED }>().release(self.consumed & INDEX_MASK);
    }

    /// Asks for an event, and says whether a completion is waiting already.
    ///
    /// The card raises the event at once if it has written past the index given here, so none is missed.
    /// If it ignores this arming because an earlier event is still unread, that event is the wake-up.
    pub(crate) fn arm(&self, hal: &impl Hal) -> Result<bool, QueueError> {
        self.arm_for(hal, false)
    }

    pub(crate) fn arm_for(&self, hal: &impl Hal, solicited_only: bool) -> Result<bool, QueueError> {
        let subscription = self.subscription.as_ref().ok_or(QueueError::NoEventQueue)?;
        if subscription.is_ahead() {
            // The event would be lost when its ring is emptied. The caller must not sleep, and arms again.
            return Ok(true);
        }
        let sequence = subscription.sequence(self.consumed, || self.peek().is_some());
        let arm = u32::from(CompletionArm::new(sequence, self.consumed).only_if_solicited(solicited_only));
        self.ring.record::<{ record::COMPLETIONS_ARM }>().release(arm);
        // SAFETY: the page is this function's, and the subscription keeps the event queue's ring.
        unsafe {
            self.doorbells
                .ring64::<{ offset::ARM_COMPLETIONS }>(hal, u64::from(arm) << 32 | u64::from(self.id.0))
        };
        Ok(self.peek().is_some())
    }
}

#[cfg(feature = "rdma")]
impl Completions {
    /// The entry that far beyond the next, if the card has written it. That is less than a lap.
    #[inline(always)]
    pub(crate) fn ahead(&self, hal: &(impl Hal + ?Sized), entries: u32) -> Option<Entry<'_>> {
        let at = self.consumed.wrapping_add(entries);
        let slot = self.ring.slot::<CompletionEntry>(at);
        let stamp = Stamp(slot.acquire());
        ((stamp.0 ^ at >> self.log_entries) & 1 == 0).then(|| {
            hal.read_barrier();
            Entry { slot, stamp, position: at }
        })
    }

    /// Goes on to the [end](Entry::end) of the next entry, and tells the card.
    #[inline(always)]
    pub(crate) fn pass(&mut self, hal: &impl Hal, end: u32) {
        self.consumed = end;
        hal.read_barrier();
        self.ring.record::<{ record::COMPLETIONS_CONSUMED }>().release(end & INDEX_MASK);
    }

    /// Takes those that `chosen` picks out of the next `written` entries, and returns how many that was.
    pub(crate) fn remove(
        &mut self,
        hal: &impl Hal,
        written: u32,
        mut chosen: impl FnMut(Entry<'_>) -> bool,
    ) -> u32 {
        let mut removed = 0;
        for at in (0..written).rev().map(|ahead| self.consumed.wrapping_add(ahead)) {
            let (slot, later) = (self.ring.slot::<CompletionEntry>(at), at.wrapping_add(removed));
            if chosen(Entry { slot, stamp: Stamp(slot.acquire()), position: at }) {
                removed += 1;
            } else if removed != 0 {
                self.ring.slot(later).write(*slot.read().set_owner(later & self.entries() != 0));
            }
        }
        self.advance(removed as usize);
        hal.write_barrier();
        self.publish(hal);
        removed
    }

    /// Arms a queue that has no subscription, and so names the device's event queue. It has raised `events` so far.
    pub(crate) fn arm_for_device(&self, hal: &impl Hal, events: u8) {
        let arm = u32::from(CompletionArm::new(u32::from(events & 3), self.consumed));
        self.ring.record::<{ record::COMPLETIONS_ARM }>().release(arm);
        let doorbell = u64::from(arm) << 32 | u64::from(self.id.0);
        // SAFETY: the page is this function's, and the device keeps its event queue's ring.
        unsafe { self.doorbells.ring64::<{ offset::ARM_COMPLETIONS }>(hal, doorbell) };
    }

    /// Notes that the card has stopped writing entries for this ring.
    pub(crate) fn mark_reset(&self) {
        self.membership.iter().for_each(Membership::mark_reset);
    }

    /// Skips all entries from before [`mark_reset`](Self::mark_reset), unless a shared queue may still have some.
    pub(crate) fn discard_after_reset(&mut self, hal: &impl Hal) -> bool {
        if self.membership.as_ref().is_some_and(Membership::awaits_hub) {
            return false;
        }
        self.discard(hal);
        true
    }
}
