//! Posting commands, and noticing that they have ended.

use mlx_regs::command::CommandEntry;
use mlx_regs::init::{HealthSyndrome, offset};
use zerocopy::IntoBytes;

use super::health::Health;
use super::history::History;
use super::slot::{CommandSlot, State};
use super::{Answer, CommandObserver, CommandRecord, Deadline, Failure, Registers, Request};
use crate::dma::{PAGE, Platform, Region};
use crate::hal::DmaKind;
use crate::{Error, MemoryNeeds};

/// The slots that the driver uses, of the card's 32.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SlotId {
    /// The spares take over from a slot whose command was never answered, and carry batches of rules.
    First,
    Second,
    Third,
    /// The card's last slot. Another command may wait for pages, so these must never queue behind one.
    Pages,
}

impl SlotId {
    pub(crate) const ORDINARY: [Self; 3] = [Self::First, Self::Second, Self::Third];

    #[expect(clippy::indexing_slicing, reason = "there is a slot for each id")]
    fn of(self, slots: &mut [CommandSlot; 4]) -> &mut CommandSlot {
        &mut slots[self as usize]
    }
}

pub(crate) struct CommandQueue {
    registers: Registers,
    entries: Region,
    slots: [CommandSlot; 4],
    log_stride: u32,
    last_index: usize,
    token: u8,
    timeout_ms: u32,
    health: Health,
    failure: Option<Failure>,
    pub(crate) history: History,
    observer: Option<&'static dyn CommandObserver>,
}

/// A command in its slot. The caller notes what it will do, and then posts it: so the books are right even if the
/// HAL panics at the doorbell.
#[must_use]
pub(crate) struct Prepared<'a> {
    queue: &'a mut CommandQueue,
    id: SlotId,
}

impl Prepared<'_> {
    /// # Safety
    ///
    /// The command must not make the card touch memory that is not kept for it.
    pub(crate) unsafe fn post(self) {
        let Self { queue, id } = self;
        let (index, slot) = (queue.index(id), id.of(&mut queue.slots));
        slot.state = State::Posted;
        if let Some(place) = queue.entries.slot(index << queue.log_stride) {
            place.write(slot.entry);
        }
        queue.registers.platform().doorbell_barrier();
        // SAFETY: the mailboxes stay allocated until the slot is free, and the caller vouches for the rest.
        unsafe { queue.registers.write::<{ offset::COMMAND_DOORBELL }>(1 << index) };
    }
}

impl CommandQueue {
    const REVISION: u32 = 5;

    /// Its memory, if the longest input is `longest_input` bytes.
    pub(crate) const fn memory(longest_input: usize) -> MemoryNeeds {
        MemoryNeeds::coherent(PAGE + 2 * CommandSlot::USUAL_BYTES).plus(Self::memory_for_input(longest_input))
    }

    /// The further memory that a long input takes while it is posted.
    pub(crate) const fn memory_for_input(len: usize) -> MemoryNeeds {
        let bytes = CommandSlot::bytes_for(len, 0);
        MemoryNeeds::coherent(if bytes > CommandSlot::USUAL_BYTES { bytes } else { 0 })
    }

    /// The page for [`new`](Self::new).
    pub(crate) fn allocate(platform: &Platform) -> Result<Region, Error> {
        Region::new(platform, DmaKind::Coherent, PAGE, "the command queue")
    }

    #[inline(always)]
    pub(crate) fn new(
        registers: &Registers,
        entries: Region,
        timeout_ms: u32,
        observer: Option<&'static dyn CommandObserver>,
    ) -> Self {
        Self {
            registers: registers.clone(),
            entries,
            slots: [const { CommandSlot::new() }; _],
            log_stride: 0,
            last_index: 0,
            token: 0,
            timeout_ms,
            health: Health::NEW,
            failure: None,
            history: History::EMPTY,
            observer,
        }
    }

    /// Allocates the usual mailboxes, without which not even a teardown could run.
    pub(crate) fn allocate_mailboxes(&mut self) -> Result<(), Error> {
        let [first, .., pages] = &mut self.slots;
        first.fit(self.registers.platform(), 0)?;
        pages.fit(self.registers.platform(), 0)
    }

    /// What [`allocate_spares`](Self::allocate_spares) takes.
    pub(crate) const SPARE_MEMORY: MemoryNeeds = MemoryNeeds::coherent(2 * CommandSlot::USUAL_BYTES);

    /// Gives the spare slots their mailboxes, so that several commands can be in flight.
    pub(crate) fn allocate_spares(&mut self) -> Result<(), Error> {
        let mut bare = self.slots.iter_mut().filter(|slot| slot.mailboxes.is_none());
        bare.try_for_each(|slot| slot.fit(self.registers.platform(), 0))
    }

    /// One in which a short command can be posted without an allocation.
    pub(crate) fn free_slot_with_mailboxes(&mut self) -> Option<SlotId> {
        SlotId::ORDINARY.into_iter().find(|&id| self.is_free(id) && self.slot(id).mailboxes.is_some())
    }

    /// Tells the card where the queue is.
    pub(crate) fn attach(&mut self) -> Result<(), Error> {
        let revision = self.registers.read::<{ offset::INTERFACE_VERSION }>() >> 16;
        let shape = self.registers.read::<{ offset::COMMAND_QUEUE_LOW }>();
        self.registers.check_present()?;
        Error::require(revision == Self::REVISION, "revision 5 of the command interface")?;
        let (log_size, log_stride) = (shape >> 4 & 0xf, shape & 0xf);
        if !(2..=5).contains(&log_size) || log_stride < 6 || log_size + log_stride > PAGE.ilog2() {
            return Err(Error::Implausible {
                what: "command queue size and stride",
                value: (shape & 0xff).into(),
            });
        }
        (self.log_stride, self.last_index) = (log_stride, (1 << log_size) - 1);
        let address = self.entries.address();
        self.registers.platform().doorbell_barrier();
        // SAFETY: the page stays allocated until the card is stopped. The low word goes last, since it
        // makes the card take the address.
        unsafe {
            self.registers.write::<{ offset::COMMAND_QUEUE_HIGH }>((address >> 32) as u32);
            self.registers.write::<{ offset::COMMAND_QUEUE_LOW }>(address as u32);
        }
        Ok(())
    }

    /// Allows commands longer, if firmware says that they need it.
    pub(crate) fn allow(&mut self, timeout_ms: u32) {
        self.timeout_ms = self.timeout_ms.max(timeout_ms);
    }

    /// Reads the health counter less often, if firmware says that it needs that.
    pub(crate) fn allow_health(&mut self, interval_ms: u32) {
        self.health.count_ms = self.health.count_ms.max(interval_ms);
    }

    fn slot(&mut self, id: SlotId) -> &mut CommandSlot {
        id.of(&mut self.slots)
    }

    fn index(&self, id: SlotId) -> usize {
        if id == SlotId::Pages { self.last_index } else { id as usize }
    }

    pub(crate) fn is_free(&mut self, id: SlotId) -> bool {
        self.slot(id).state == State::Free
    }

    pub(crate) fn is_overdue(&mut self, id: SlotId) -> bool {
        self.slot(id).state == State::Overdue
    }

    /// The error of a slot that cannot be used because its command was never answered.
    #[inline(never)]
    pub(crate) fn stuck(&mut self, id: SlotId) -> Error {
        self.check().err().unwrap_or_else(|| self.slot(id).unanswered())
    }

    /// Does all of posting that can fail or panic. Until the result is posted, the card knows nothing.
    pub(crate) fn prepare(&mut self, id: SlotId, request: Request<'_>) -> Result<Prepared<'_>, Error> {
        if self.has_failed() || !self.is_free(id) {
            return Err(self.stuck(id));
        }
        trace!("posting {}", request.opcode());
        // Like Linux, never use token 0.
        self.token = self.token.checked_add(1).unwrap_or(1);
        let (platform, slot) = (self.registers.platform(), id.of(&mut self.slots));
        slot.deadline = Deadline::after(platform, self.timeout_ms);
        self.health.next_look = Deadline::after(platform, Health::BUSY_MS);
        // Last, since listing pages counts them as lent.
        slot.prepare(platform, request, self.token)?;
        Ok(Prepared { queue: self, id })
    }

    /// Whether a posted command has now ended, or its time has run out; and then true once more, should
    /// the card answer after all. The slot is free unless the card still owns it.
    pub(crate) fn has_ended(&mut self, id: SlotId) -> bool {
        let (state, deadline) = (self.slot(id).state, self.slot(id).deadline);
        if state == State::Free {
            return false;
        }
        // The clock is read first, so that a caller who was away for long is not told of a timeout.
        let expired = deadline.has_passed(self.registers.platform());
        let state = if self.collect(id) {
            State::Free
        } else if state == State::Posted && (self.has_failed() || expired) {
            self.slot(id).failure = self.failure;
            State::Overdue
        } else {
            return false;
        };
        #[cfg(any(feature = "defmt", feature = "log"))]
        if let Err(error) = self.outcome(id) {
            debug!("{}", error);
        }
        if let Some(observer) = self.observer {
            observer.observe(&mut CommandRecord { slot: self.slot(id) });
        }
        // Only now, so that the end is found again if the observer panics.
        self.slot(id).state = state;
        let exchange = self.slot(id).exchange();
        self.history.push(exchange);
        true
    }

    /// The outcome of the slot's command, once it [has ended](Self::has_ended).
    pub(crate) fn outcome(&mut self, id: SlotId) -> Result<(), Error> {
        self.slot(id).outcome()
    }

    /// Copies the status and inline output, if the card has handed the entry back. Its signature is not
    /// checked: real firmware leaves it stale.
    fn collect(&mut self, id: SlotId) -> bool {
        let offset = self.index(id) << self.log_stride;
        let Some(place) = self.entries.slot::<CommandEntry>(offset) else { return false };
        let mut seen = CommandEntry::ZERO;
        if let Some(last) = seen.as_mut_bytes().last_chunk_mut() {
            *last = place.acquire().to_be_bytes();
        }
        if seen.ownership() {
            return false;
        }
        self.registers.platform().read_barrier();
        let output = *place.read().output();
        *self.slot(id).entry.set_status(seen.status()).set_ownership(false).output_mut() = output;
        true
    }

    /// Looks at the function's health if that is due, and gives what is new: a failure, or a syndrome that
    /// firmware lives with.
    pub(crate) fn watch(&mut self, may_be_disabled: bool) -> Result<Option<HealthSyndrome>, Failure> {
        let platform = self.registers.platform();
        if self.failure.is_some() || !self.health.next_look.has_passed(platform) {
            return Ok(None);
        }
        let busy = self.slots.iter().any(|slot| slot.state == State::Posted);
        self.health.next_look =
            Deadline::after(platform, if busy { Health::BUSY_MS } else { Health::IDLE_MS });
        self.health.look(&self.registers, may_be_disabled)
    }

    /// Ends the commands under way, and takes no more. The first cause stays.
    pub(crate) fn fail(&mut self, failure: Failure) {
        self.failure.get_or_insert(failure);
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    #[inline(never)]
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.failure.map_or(Ok(()), |failure| Err(failure.into()))
    }

    /// Frees every slot, and forgets any failure.
    ///
    /// # Safety
    ///
    /// The function has been reset since the last command was posted.
    pub(crate) unsafe fn start_over(&mut self) {
        self.slots.iter_mut().for_each(|slot| (slot.state, slot.failure) = (State::Free, None));
        (self.health, self.failure) = (Health::NEW, None);
    }

    pub(crate) fn answer(&mut self, id: SlotId) -> Answer<'_> {
        Answer(self.slot(id))
    }

    pub(crate) fn leak(&mut self) {
        self.entries.leak();
        self.slots.iter_mut().filter_map(|slot| slot.mailboxes.as_mut()).for_each(Region::leak);
    }
}

impl MemoryNeeds {
    /// For a command that has a list of that many bytes after its context.
    pub(crate) const fn mailboxes(list: usize) -> Self {
        CommandQueue::memory_for_input(list.saturating_add(0x200))
    }
}
