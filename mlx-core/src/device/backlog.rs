//! The events that the caller has yet to take, apart from the failures of single objects, which the ledger keeps.

use super::Event;
use crate::dma::{Platform, PrivateVec};
use crate::{Error, MemoryNeeds};

pub(super) struct Backlog {
    events: PrivateVec<Event>,
    /// How many gave way to later ones since that was last told.
    merged: u32,
    /// A reset was told as an outage, and the card has said nothing of its link since.
    pub(super) link_in_doubt: bool,
}

impl Backlog {
    /// As many as there are events of which none [repeats](Event::repeats) another, so one can always give way.
    const ROOM: usize = if cfg!(feature = "rdma") { 19 } else { 14 };
    pub(super) const MEMORY: MemoryNeeds = MemoryNeeds::private((Self::ROOM + 1) * size_of::<Event>(), 1);

    pub(super) fn new(platform: &Platform) -> Result<Self, Error> {
        let mut events = PrivateVec::new(platform);
        events.reserve(Self::ROOM + 1, 0)?;
        Ok(Self { events, merged: 0, link_in_doubt: false })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.events.is_empty() && self.merged == 0
    }

    pub(super) fn push(&mut self, event: Event) {
        self.link_in_doubt &= !matches!(event, Event::LinkUp | Event::LinkDown);
        self.events.push(event);
        if self.events.len() > Self::ROOM {
            let is_repeated = |(index, earlier): (usize, &Event)| {
                self.events.iter().skip(index + 1).any(|later| later.repeats(earlier))
            };
            self.remove(self.events.iter().enumerate().position(is_repeated).unwrap_or(0));
            self.count_merged();
        }
    }

    pub(super) fn count_merged(&mut self) {
        self.merged = self.merged.saturating_add(1);
    }

    pub(super) fn pop(&mut self) -> Option<Event> {
        match core::mem::take(&mut self.merged) {
            0 => self.events.first().copied().inspect(|_| self.remove(0)),
            count => Some(Event::EventsMerged { count }),
        }
    }

    fn remove(&mut self, index: usize) {
        let mut indices = 0..;
        self.events.retain(|_| indices.next() != Some(index));
    }

    /// Drops the failures that the reset has mended, and tells of the outage that it is.
    pub(super) fn note_reset(&mut self) {
        self.events.retain(|event| {
            !matches!(event, Event::DeviceFailed(_) | Event::UpkeepFailed(_) | Event::EventsLost)
        });
        if self.events.last() != Some(&Event::LinkDown) {
            self.push(Event::LinkDown);
        }
        self.link_in_doubt = true;
    }
}
