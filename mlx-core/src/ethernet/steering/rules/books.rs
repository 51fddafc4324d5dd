//! What the driver knows of each rule, and which ones the card has yet to hear about.

use core::sync::atomic::{AtomicU32, Ordering};
use core::time::Duration;

use super::RuleHandle;
use super::counters::{Counters, Seen};
use super::groups::{Groups, Key};
use super::rewrites::Rewrites;
use super::termination::Terminations;
use super::upkeep::{self, Step};
use crate::Error;
use crate::command::{Request, SlotId};
use crate::device::{Books, Control, Ending, Restore, Upkeep};
use crate::dma::{Platform, Shared};
use crate::ethernet::Rule;
use crate::ethernet::steering::outlet::Legs;

/// The rules whose handles have been dropped: a stack that any thread can add to, and that the device takes whole.
type Letterbox = Shared<AtomicU32>;

/// What a rule's handle and its books share.
pub(super) struct Ticket {
    pub(super) rule: Rule,
    pub(super) key: Key,
    letterbox: Letterbox,
    /// The key below this one in the letterbox.
    below: AtomicU32,
}

impl Ticket {
    pub(super) fn new(rule: Rule, key: Key, letterbox: Letterbox) -> Self {
        Self { rule, key, letterbox, below: Key::NONE.0.into() }
    }

    /// Called once, by the handle.
    pub(super) fn hand_in(&self) {
        let _never_declined = self.letterbox.fetch_update(Ordering::Release, Ordering::Relaxed, |top| {
            self.below.store(top, Ordering::Relaxed);
            Some(self.key.0)
        });
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Counter {
    None,
    /// On a card without bulks: its number.
    Own(u32),
    /// Its place in the pool.
    Pooled(u32),
}

/// A rule, and how much of it the card has.
pub(super) struct Booked {
    pub(super) ticket: Shared<Ticket>,
    pub(super) legs: Legs,
    /// The termination tables that stand in for its legs.
    pub(super) terminations: [Option<u16>; 2],
    pub(super) counter: Counter,
    pub(super) seen: Seen,
    /// The number of its list of changes.
    pub(super) rewrite: Option<u32>,
    /// The place of that among the shared ones.
    pub(super) shared_rewrite: Option<u8>,
    pub(super) is_set: bool,
    /// Whether its pooled counter may have counted.
    pub(super) has_counted: bool,
    pub(super) is_wanted: bool,
    /// Whether it is in the queue, or has a command in flight.
    is_busy: bool,
    next_in_queue: Key,
}

impl Booked {
    pub(super) fn new(
        ticket: Shared<Ticket>,
        legs: Legs,
        terminations: [Option<u16>; 2],
        shared_rewrite: Option<u8>,
        counter: Counter,
        now: Duration,
    ) -> Self {
        Self {
            ticket,
            legs,
            terminations,
            counter,
            seen: Seen::at(now),
            rewrite: None,
            shared_rewrite,
            is_set: false,
            has_counted: false,
            is_wanted: true,
            is_busy: false,
            next_in_queue: Key::NONE,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Running,
    /// The function has been reset, and the ledger's objects are not back yet.
    Lost,
    Closing,
}

pub(super) struct Rules {
    pub(super) groups: Groups,
    pub(super) counters: Counters,
    pub(super) terminations: Terminations,
    pub(super) rewrites: Rewrites,
    letterbox: Option<Letterbox>,
    /// The first and the last of the rules that have a step to take.
    queue: [Key; 2],
    /// What each slot's command is for.
    pub(super) in_flight: [Option<(Key, Step)>; SlotId::ORDINARY.len()],
    /// The first failure to add a rule, until an operation takes it.
    pub(super) refusal: Option<Error>,
    /// A failure to remove one, which is still to be reported.
    pub(super) upkeep_failure: Option<Error>,
    /// Whether a group, a bulk or a termination table may be unused.
    pub(super) needs_sweep: bool,
    pub(super) phase: Phase,
}

impl Rules {
    pub(super) fn of(control: &mut Control) -> Result<&mut Self, Error> {
        control.books()
    }

    pub(super) fn read(control: &Control) -> Result<&Self, Error> {
        control.read_books().ok_or(Error::WrongDevice)
    }

    /// The books of a rule, if it is this device's.
    pub(super) fn booked<'a>(
        control: &'a Control,
        RuleHandle(ticket): &RuleHandle,
    ) -> Result<(&'a Self, &'a Booked), Error> {
        let books = Self::read(control)?;
        let booked = books.groups.get(ticket.key).filter(|booked| booked.ticket.is(ticket));
        Ok((books, booked.ok_or(Error::WrongDevice)?))
    }

    pub(super) fn letterbox(&mut self, platform: &Platform) -> Result<Letterbox, Error> {
        Ok(match &mut self.letterbox {
            Some(letterbox) => letterbox,
            none => none.insert(Shared::new(platform, Key::NONE.0.into())?),
        }
        .clone())
    }

    /// Its key is the one that [`Groups::next_key`] gave.
    pub(super) fn enter(&mut self, booked: Booked) {
        let key = booked.ticket.key;
        self.groups.insert(booked);
        self.enqueue(key);
    }

    fn enqueue(&mut self, key: Key) {
        let Some(booked) = self.groups.get_mut(key).filter(|booked| !booked.is_busy) else { return };
        (booked.is_busy, booked.next_in_queue) = (true, Key::NONE);
        match self.groups.get_mut(self.queue[1]) {
            Some(last) => (last.next_in_queue, self.queue[1]) = (key, key),
            None => self.queue = [key; 2],
        }
    }

    /// Lets a rule that has taken a step take its next before any other starts.
    pub(super) fn resume(&mut self, key: Key) {
        let Some(booked) = self.groups.get_mut(key) else { return };
        booked.next_in_queue = self.queue[0];
        self.queue = [key, if self.queue[1] == Key::NONE { key } else { self.queue[1] }];
    }

    /// The rule stays busy until it is resumed or rested.
    pub(super) fn dequeue(&mut self) -> Option<Key> {
        let key = self.queue[0];
        let next = self.groups.get(key)?.next_in_queue;
        self.queue = [next, if next == Key::NONE { next } else { self.queue[1] }];
        Some(key)
    }

    pub(super) fn rest(&mut self, key: Key) {
        self.groups.get_mut(key).into_iter().for_each(|booked| booked.is_busy = false);
    }

    pub(super) fn has_commands(&self) -> bool {
        self.queue[0] != Key::NONE || self.in_flight.iter().any(Option::is_some)
    }

    pub(super) fn empty_letterbox(&mut self) {
        let Some(letterbox) = &self.letterbox else { return };
        let mut key = Key(letterbox.swap(Key::NONE.0, Ordering::Acquire));
        while let Some(booked) = self.groups.get_mut(key) {
            // If it could not be added, nobody waits to hear of that now.
            self.refusal = self.refusal.filter(|_| booked.is_set || booked.is_busy);
            booked.is_wanted = false;
            let below = Key(booked.ticket.below.load(Ordering::Relaxed));
            self.enqueue(core::mem::replace(&mut key, below));
        }
    }

    /// Forgets a rule of which the card has nothing. Freeing its memory may panic, so that comes last.
    pub(super) fn release(&mut self, key: Key) {
        let Some((booked, was_last)) = self.groups.remove(key) else { return };
        self.needs_sweep |= was_last | self.terminations.give_back(booked.terminations);
        booked.shared_rewrite.inspect(|&place| _ = self.rewrites.leave(place));
        if let Counter::Pooled(place) = booked.counter {
            self.needs_sweep |= self.counters.give_back(place);
        }
    }

    fn for_each_rule(&mut self, visit: impl Fn(&mut Self, Key)) {
        let mut next = self.groups.first_from(Key(0));
        while let Some(key) = next {
            visit(self, key);
            next = self.groups.first_from(Key(key.0 + 1));
        }
    }
}

impl Books for Rules {
    fn new(platform: &Platform) -> Self {
        Self {
            groups: Groups::new(platform),
            counters: Counters::new(platform),
            terminations: Terminations::new(platform),
            rewrites: Rewrites::new(platform),
            letterbox: None,
            queue: [Key::NONE; 2],
            in_flight: [None; _],
            refusal: None,
            upkeep_failure: None,
            needs_sweep: false,
            phase: Phase::Running,
        }
    }

    fn upkeep(&self) -> Option<Upkeep> {
        let has_mail = self.letterbox.as_ref().is_some_and(|it| it.load(Ordering::Relaxed) != Key::NONE.0);
        let has_work = has_mail || self.has_commands() || self.needs_sweep || self.upkeep_failure.is_some();
        (has_work && self.phase != Phase::Lost).then_some(upkeep::poll)
    }

    fn note_ending(&mut self, ending: &mut Ending<'_>) {
        if let Some((key, step)) = self.in_flight.get_mut(ending.slot as usize).and_then(Option::take) {
            if let (Step::ReadCounter(place), Ok(())) = (step, ending.outcome) {
                self.counters.set_start(place, ending.answer.read(Request::INLINE));
            }
            upkeep::conclude(self, key, step, ending.outcome.map(|()| ending.number));
        }
    }

    fn forget_card(&mut self) {
        self.empty_letterbox();
        (self.queue, self.in_flight, self.refusal, self.upkeep_failure) =
            ([Key::NONE; 2], [None; _], None, None);
        (self.phase, self.needs_sweep) = (Phase::Lost, true);
        self.counters.forget_card();
        self.rewrites.forget_card();
        self.for_each_rule(|books, key| {
            let Some(booked) = books.groups.get_mut(key) else { return };
            (booked.is_set, booked.has_counted, booked.is_busy, booked.rewrite) = (false, false, false, None);
            booked.seen.restart();
            if let Counter::Own(_) = booked.counter {
                booked.counter = Counter::None;
            }
            if booked.is_wanted { books.enqueue(key) } else { books.release(key) }
        });
    }

    fn restore(&self) -> Option<Restore> {
        Some(upkeep::poll_restored)
    }

    fn close(&mut self) {
        // Handles that are dropped from now on name rules that may be gone.
        self.empty_letterbox();
        self.letterbox = None;
        if self.phase == Phase::Running {
            self.phase = Phase::Closing;
            self.for_each_rule(|books, key| {
                books.groups.get_mut(key).into_iter().for_each(|booked| booked.is_wanted = false);
                books.enqueue(key);
            });
        }
    }
}
