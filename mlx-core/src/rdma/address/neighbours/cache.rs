//! What is known of other stations. A connection keeps its peer's address, so only recent ones are needed here.

use core::net::IpAddr;
use core::time::Duration;

use crate::MacAddress;

const ENTRIES: usize = 64;
/// The answers to so many questions fit the receive queue, and leave room here.
const MOST_QUESTIONS: usize = ENTRIES / 2;
/// These three are Linux's defaults.
const LIFETIME: Duration = Duration::from_secs(30);
const INTERVAL: Duration = Duration::from_secs(1);
const ATTEMPTS: u8 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Resolution {
    Found(MacAddress),
    Pending,
    /// Too many other questions are open.
    Crowded,
    Failed,
}

/// A VLAN's id, and an address in it.
pub(super) type Key = (u16, IpAddr);

#[derive(Clone, Copy)]
struct Entry {
    key: Key,
    state: Resolution,
    /// When it is forgotten, or asked for again.
    until: Duration,
    attempts: u8,
    /// The index of the GID that asks.
    asker: u8,
}

#[derive(Default)]
pub(super) struct Cache {
    entries: heapless::Vec<Entry, ENTRIES>,
    questions: usize,
    /// Counts the questions that have ended. It wraps.
    pub(super) changes: u32,
}

impl Cache {
    pub(super) fn has_questions(&self) -> bool {
        self.questions != 0
    }

    pub(super) fn known(&self, key: Key, now: Duration) -> Option<Resolution> {
        let is_current =
            |entry: &&Entry| entry.key == key && (entry.state == Resolution::Pending || now < entry.until);
        self.entries.iter().find(is_current).map(|entry| entry.state)
    }

    /// If the answer is not known, a question becomes due.
    pub(super) fn look_up(&mut self, key: Key, asker: u8, now: Duration) -> Resolution {
        if let Some(known) = self.known(key, now) {
            return known;
        } else if self.questions == MOST_QUESTIONS {
            return Resolution::Crowded;
        }
        self.enter(Entry { key, state: Resolution::Pending, until: now, attempts: 0, asker }, now);
        Resolution::Pending
    }

    /// Only a station that asks for this side gets an entry of its own accord.
    pub(super) fn learn(
        &mut self,
        key: Key,
        mac: MacAddress,
        (asks_for_us, overrides): (bool, bool),
        now: Duration,
    ) {
        let old = self.entries.iter().find(|entry| entry.key == key).copied();
        let is_known = old.is_some_and(|old| matches!(old.state, Resolution::Found(_)));
        if (asks_for_us || old.is_some()) && (overrides || !is_known) {
            let (state, until) = (Resolution::Found(mac), now.saturating_add(LIFETIME));
            self.enter(
                Entry { key, state, until, attempts: old.map_or(0, |old| old.attempts), asker: 0 },
                now,
            );
        }
    }

    fn enter(&mut self, new: Entry, now: Duration) {
        let same = self.entries.iter().position(|entry| entry.key == new.key);
        // Strangers who ask for this side must not displace what it has asked for, such as the gateway.
        let oldest = || {
            let ended = self.entries.iter().enumerate().filter(|(_, it)| it.state != Resolution::Pending);
            let least = ended.min_by_key(|(_, it)| (now < it.until, it.attempts != 0));
            least.map(|(index, _)| index).filter(|_| self.entries.is_full())
        };
        if let Some(index) = same.or_else(oldest)
            && self.entries.remove(index).state == Resolution::Pending
        {
            (self.questions, self.changes) = (self.questions - 1, self.changes.wrapping_add(1));
        }
        if self.entries.push(new).is_ok() {
            self.questions += usize::from(new.state == Resolution::Pending);
        }
    }

    /// The next question to send, and who asks. Those that have had all their attempts fail.
    pub(super) fn next_due(&mut self, now: Duration) -> Option<(Key, u8)> {
        for entry in self.entries.iter_mut().filter(|it| it.state == Resolution::Pending && it.until <= now) {
            (entry.attempts, entry.until) = (entry.attempts + 1, now.saturating_add(INTERVAL));
            if entry.attempts <= ATTEMPTS {
                return Some((entry.key, entry.asker));
            }
            entry.state = Resolution::Failed;
            (self.questions, self.changes) = (self.questions - 1, self.changes.wrapping_add(1));
        }
        None
    }
}
