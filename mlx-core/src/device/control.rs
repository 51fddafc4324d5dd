//! The control plane's engine: it runs one command at a time, and firmware's errands beside it.

use core::task::Poll;

use mlx_regs::Opcode;
use mlx_regs::counter::AllocateFlowCounterReply;
use mlx_regs::event::{EventType, PageRequestEvent};

use super::backlog::Backlog;
use super::books::{Ending, Shelf};
use super::ledger::{Fate, Ledger};
use super::page_service::PageService;
use super::pages::PageStore;
use super::{Borrower, Config, Event, Id, Info, Mishap, Origin, PageRequest};
use crate::command::{Answer, CommandQueue, Registers, SlotId};
use crate::dma::{Lease, Platform, PrivateBox, Shared};
use crate::hal::{HalError, Properties};
use crate::queue::{DoorbellPage, Events, Function, NUMBER_MASK};
use crate::{Error, Exchange};

/// The objects that all of a device's queues refer to.
#[derive(Clone, Copy, Default)]
pub(crate) struct Common {
    pub(crate) doorbells: DoorbellPage,
    pub(crate) event_queue: u8,
    pub(crate) protection_domain: u32,
    pub(crate) transport_domain: u32,
    pub(crate) memory_key: u32,
    /// The key that ends a list of receive buffers.
    pub(crate) end_of_list: u32,
    /// The set in which receive queues count their drops, or 0 for none.
    pub(crate) queue_counters: u8,
}

/// How far the card has been told of this driver's memory.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Progress {
    Stopped,
    BusMaster,
    Enabled,
    Initialised,
}

pub(crate) struct Control {
    pub(crate) platform: Platform,
    pub(crate) properties: Properties,
    pub(crate) function: Shared<Function>,
    pub(crate) info: Info,
    pub(crate) common: Common,
    pub(crate) config: Config,
    pub(crate) progress: Progress,
    /// A recovery has started a reset, and has not seen it end.
    pub(crate) is_resetting: bool,
    pub(crate) registers: Registers,
    pub(crate) commands: CommandQueue,
    pub(crate) pages: PageService,
    pub(crate) ledger: Ledger,
    pub(super) shelf: Shelf,
    pub(crate) events: Option<Lease<Events>>,
    /// Whether the card has confirmed `events`, so that its doorbell may be rung.
    pub(crate) events_live: bool,
    pub(super) backlog: Backlog,
    /// The events about the port so far, for those who must not depend on the caller passing them on. It wraps.
    pub(crate) port_changes: u32,
    /// Upkeep has learnt what a sleeper may be waiting for, and has taken the event that told of it.
    #[cfg(feature = "rdma")]
    pub(crate) has_news: bool,
    /// The first failure of upkeep since it was last taken.
    pub(crate) upkeep_failure: Option<Error>,
    /// The object that each slot's command creates or destroys. It is kept here, not in the caller's future, so
    /// that the ledger hears even if that future is dropped or the answer comes late.
    pub(super) subjects: [Option<Id>; SlotId::ORDINARY.len()],
    /// The object that the command about to be posted destroys.
    pub(super) destroying: Option<Id>,
    /// The slot of the last command posted, and its outcome once it has one.
    pub(super) current: (SlotId, Poll<Result<(), Error>>),
}

impl Control {
    /// Thousands of queue pairs may fail at once, so RDMA has the 4,096 entries that Linux allows for.
    pub(crate) const UNREAD_EVENTS: usize = if cfg!(feature = "rdma") { 4096 - Events::SPARE } else { 128 };

    pub(crate) fn new(platform: &Platform, config: &Config) -> Result<PrivateBox<Self>, Error> {
        let properties = platform.properties();
        let registers = Registers::new(platform, &properties)?;
        let function = Shared::new(platform, Function::default())?;
        let entries = CommandQueue::allocate(platform)?;
        let backlog = Backlog::new(platform)?;
        PrivateBox::new(
            platform,
            Self {
                function,
                commands: CommandQueue::new(
                    &registers,
                    entries,
                    config.command_timeout_ms.unwrap_or(60_000),
                    config.observer,
                ),
                platform: platform.clone(),
                properties,
                info: Info::new(properties.device_id),
                common: Common::default(),
                config: *config,
                progress: Progress::Stopped,
                is_resetting: false,
                registers,
                pages: PageService::new(PageStore::new(platform, config.most_firmware_pages)),
                ledger: Ledger::new(platform),
                shelf: [const { None }; _],
                events: None,
                events_live: false,
                backlog,
                port_changes: 0,
                #[cfg(feature = "rdma")]
                has_news: false,
                upkeep_failure: None,
                subjects: [None; _],
                destroying: None,
                current: (SlotId::First, Poll::Ready(Ok(()))),
            },
        )
    }

    /// Does whatever needs no waiting: reads events, serves page requests, and notes finished commands.
    pub(crate) fn advance(&mut self) {
        self.watch_health();
        self.read_events();
        if !self.commands.has_failed()
            && let Err(error) = &self.pages.advance(&mut self.commands)
        {
            self.upkeep_failed(error);
        }
        for &slot in &SlotId::ORDINARY {
            if !self.commands.has_ended(slot) {
                continue;
            }
            let outcome = self.commands.outcome(slot);
            if self.current.0 == slot && self.current.1.is_pending() {
                self.current.1 = Poll::Ready(outcome);
            }
            let answered = self.commands.is_free(slot);
            let number = created_number(self.commands.answer(slot));
            if answered {
                let ending = &Ending { slot, outcome, number };
                self.shelf.iter_mut().flatten().for_each(|books| books.note_ending(ending));
            }
            let Some(subject) = self.subjects.get_mut(slot as usize) else { continue };
            let Some(id) = (if answered { subject.take() } else { *subject }) else { continue };
            let was_destroying = self.ledger.get(id).is_some_and(|entry| entry.fate != Fate::Requested);
            self.ledger.conclude(id, &outcome, answered, number);
            match &outcome {
                Ok(()) if !was_destroying => {
                    debug!("{} made object {}", self.commands.answer(slot).opcode(), number)
                }
                Err(error) if was_destroying => self.upkeep_failed(error),
                _ => {}
            }
        }
    }

    fn read_events(&mut self) {
        const EMBEDDED_CPU: u16 = 0x8000;
        let Some(events) = self.events.as_ref().filter(|_| self.events_live) else { return };
        let budget = events.budget();
        if events.is_full() && self.pages.has_room() {
            self.report(Event::EventsLost);
        }
        for _ in 0..budget {
            // A page request that found no room would be lost, so it stays in the ring.
            let events = self.events.as_mut().filter(|_| self.events_live && self.pages.has_room());
            let Some(entry) = events.and_then(|events| events.next()) else { return };
            self.commands
                .history
                .push(Exchange::Event { kind: entry.event_type(), subtype: entry.event_sub_type() });
            if entry.event_type() == EventType::PAGE_REQUEST {
                let event: PageRequestEvent = zerocopy::transmute!(*entry.event_data());
                let borrower = Borrower::new(event.func_id(), event.ec_function() & EMBEDDED_CPU != 0);
                self.pages.request(PageRequest { borrower, count: event.num_pages(), origin: Origin::Event });
            }
            self.shelf.iter_mut().flatten().for_each(|books| books.note_event(&entry));
            if entry.event_type() == EventType::PORT_CHANGE {
                self.port_changes = self.port_changes.wrapping_add(1);
            }
            if let Some(mishap) = Mishap::of(&entry) {
                if self.ledger.note_mishap(mishap, &self.platform) {
                    self.backlog.count_merged();
                }
                debug!("an object has failed: {}", entry.event_type());
            } else if let Some(event) = Event::of(&entry)
                // Page requests can come in floods, and need nothing of the caller.
                && (entry.event_type() != EventType::PAGE_REQUEST || !self.has_events())
            {
                self.report(event);
            }
        }
    }

    pub(crate) fn report(&mut self, event: Event) {
        self.backlog.push(event);
        debug!("{:?}", event);
    }

    #[inline(never)]
    pub(crate) fn upkeep_failed(&mut self, error: &Error) {
        self.upkeep_failure.get_or_insert(*error);
        self.report(Event::UpkeepFailed(*error));
    }

    pub(super) fn next_event(&mut self) -> Option<Event> {
        self.backlog.pop().or_else(|| self.ledger.next_mishap())
    }

    /// Whether a reset was told as an outage, and the card has said nothing of its link since.
    pub(crate) fn is_link_in_doubt(&self) -> bool {
        self.backlog.link_in_doubt
    }

    fn has_events(&self) -> bool {
        !self.backlog.is_empty() || self.ledger.has_mishaps()
    }

    /// Asks for an interrupt at the next event, and says whether one has come already.
    pub(crate) fn arm_events(&mut self) -> bool {
        #[cfg(feature = "rdma")]
        if core::mem::take(&mut self.has_news) {
            return true;
        }
        self.events_live && self.events.as_mut().is_some_and(|events| events.arm())
    }

    /// Whether [`Device::poll`](crate::Device::poll) has anything to do or to report.
    pub(super) fn is_busy(&self) -> bool {
        let serves_pages = !self.pages.is_idle() && !self.commands.has_failed();
        self.has_events() || serves_pages || self.current.1.is_pending()
    }

    pub(super) fn overdue_slot(&mut self) -> Option<SlotId> {
        SlotId::ORDINARY
            .iter()
            .copied()
            .find(|&slot| self.commands.has_failed() || self.commands.is_overdue(slot))
    }

    /// Cuts the function off from memory, and starts its reset.
    pub(crate) fn start_reset(&mut self) -> Result<(), HalError> {
        self.function.close();
        self.events_live = false;
        let cut_off = self.platform.disable_bus_master();
        self.platform.start_reset().and(cut_off)
    }

    /// Frees all that the card was lent, and drops what it had yet to be told or to tell.
    ///
    /// # Safety
    ///
    /// The function has been reset, and has been given nothing since.
    pub(crate) unsafe fn forget_card(&mut self) {
        // SAFETY: the caller's promise.
        unsafe { self.commands.start_over() };
        (self.progress, self.is_resetting, self.common) = (Progress::Stopped, false, Common::default());
        self.pages = PageService::new(PageStore::new(&self.platform, self.config.most_firmware_pages));
        self.shelf.iter_mut().flatten().for_each(|books| books.forget_card());
        self.ledger.forget_card(&self.platform);
        (self.events, self.events_live, self.upkeep_failure) = (None, false, None);
        (self.subjects, self.current) = ([None; _], (SlotId::First, Poll::Ready(Ok(()))));
        self.backlog.note_reset();
    }

    /// Gives up all memory that the card knows of, and says so.
    pub(crate) fn leak(&mut self, cause: HalError) -> Error {
        self.keep_memory_for_ever();
        let (objects, pages) = (self.ledger.count() as u32, self.pages.store.lent() as u32);
        let error = Error::Leaked { objects, pages, cause };
        warning!("{}", error);
        error
    }

    fn keep_memory_for_ever(&mut self) {
        self.progress = Progress::Stopped;
        self.commands.leak();
        self.pages.store.leak();
        self.ledger.leak();
    }
}

/// Every reply to a creating command has the object's number where this one has.
fn created_number(mut answer: Answer<'_>) -> u32 {
    let word = answer.read::<AllocateFlowCounterReply>(0).flow_counter_id();
    // The bits above each kind's number are reserved.
    match answer.opcode() {
        Opcode::ALLOC_FLOW_COUNTER
        | Opcode::ALLOC_PACKET_REFORMAT_CONTEXT
        | Opcode::ALLOC_MODIFY_HEADER_CONTEXT => word,
        Opcode::CREATE_EQ | Opcode::ALLOC_Q_COUNTER => word & 0xff,
        _ => word & NUMBER_MASK,
    }
}

impl Drop for Control {
    /// Without a teardown there is no time to wait, but a function that is no bus master writes nothing,
    /// and only a reset lets it become one again.
    fn drop(&mut self) {
        /// Keeps the memory if the HAL panics before the function is cut off.
        struct InDoubt<'a>(&'a mut Control);

        impl Drop for InDoubt<'_> {
            fn drop(&mut self) {
                self.0.keep_memory_for_ever();
            }
        }

        self.function.close();
        if self.progress != Progress::Stopped {
            let in_doubt = InDoubt(self);
            let reset = in_doubt.0.start_reset();
            core::mem::forget(in_doubt);
            if let Err(cause) = reset {
                self.leak(cause);
            }
        }
        #[cfg(feature = "rdma")]
        self.platform.endings().close();
    }
}
