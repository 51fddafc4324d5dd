//! The receives that the card has, as whoever polls their completions sees them.

use core::net::Ipv4Addr;

use mlx_regs::address::ReceivedNetwork;
use mlx_regs::completion::CompletionOpcode;

use super::completion::Landing;
use super::receive::Shape;
use crate::dma::handover::Taker;
use crate::dma::{Platform, PrivateBox, PrivateSlice, Region};
use crate::hal::{DmaKind, Hal};
use crate::queue::Entry;
use crate::rdma::{Buffer, Completion, Failure, Gid, Message, Origin, Outcome};
use crate::{Error, MemoryNeeds, QueueError};

/// The card puts this many bytes before each datagram, for its network header.
pub(super) const HEADER: usize = 40;

pub(super) struct Posted {
    pub(super) id: u64,
    pub(super) buffer: Option<Buffer>,
    /// The most bytes that it takes.
    pub(super) room: u32,
    /// In a list: its entry of the card's ring. A vacant record names a free one.
    pub(super) entry: u16,
}

impl Posted {
    pub(super) fn vacant(index: usize) -> Self {
        Self { id: 0, buffer: None, room: 0, entry: index as u16 }
    }
}

pub(crate) struct Received {
    pub(super) records: Taker<Posted, ()>,
    /// In a list: by their entries, the receives of the first `sorted` records.
    by_entry: Option<PrivateSlice<Option<Posted>>>,
    sorted: u32,
    /// A network header for each place, so that the caller's memory gets only the datagram.
    headers: Option<PrivateBox<Region>>,
    /// The [kind](Entry::kind) of a message that has only its length to tell. No datagram is one.
    usual: u32,
    roce: bool,
    pub(crate) landing: Landing,
}

impl Received {
    pub(super) const fn memory(shape: &Shape) -> MemoryNeeds {
        let sorted = if shape.linked { shape.places() * size_of::<Option<Posted>>() } else { 0 };
        MemoryNeeds::coherent(if shape.datagrams { shape.places() * HEADER } else { 0 })
            .plus(MemoryNeeds::private(sorted, shape.linked as usize))
            .plus(MemoryNeeds::private(
                size_of::<Region>() * shape.datagrams as usize,
                shape.datagrams as usize,
            ))
    }

    pub(super) fn new(
        platform: &Platform,
        shape: Shape,
        records: Taker<Posted, ()>,
        roce: bool,
    ) -> Result<Self, Error> {
        let places = shape.places();
        let headers = || {
            PrivateBox::new(
                platform,
                Region::new(platform, DmaKind::Coherent, places * HEADER, "the headers of datagrams")?,
            )
        };
        Ok(Self {
            records,
            by_entry: shape.linked.then(|| PrivateSlice::from_fn(platform, places, |_| None)).transpose()?,
            sorted: 0,
            headers: shape.datagrams.then(headers).transpose()?,
            usual: if shape.datagrams { u32::MAX } else { Entry::plain(CompletionOpcode::RECEIVED) },
            roce,
            landing: Landing::default(),
        })
    }

    pub(super) fn headers_address(&self) -> u64 {
        self.headers.as_deref().map_or(0, Region::address)
    }

    /// Retires the receive that `entry` completes, for that queue pair. If it cannot be true, nothing changes.
    pub(crate) fn complete(
        &mut self,
        hal: &impl Hal,
        entry: Entry<'_>,
        queue_pair: u32,
    ) -> Result<Completion, QueueError> {
        entry.check_format()?;
        let (counter, linked) = (entry.counter(), self.by_entry.is_some());
        let ended = match entry.opcode() {
            CompletionOpcode::RECEIVE_ERROR => self.fail(hal, counter, Failure::of(&entry.whole(), true)),
            _ if is_message(entry) => self.complete_message(hal, entry, queue_pair, linked),
            other => return Err(QueueError::Corrupt { field: "opcode", value: other.0.into() }),
        };
        let is_posted = |this: &mut Self| match &this.by_entry {
            Some(by_entry) if this.sorted != 0 => {
                by_entry.get(usize::from(counter)).is_some_and(Option::is_some)
            }
            _ => this.records.get(0).is_some(),
        };
        ended.ok_or_else(|| match is_posted(self) {
            true => QueueError::Corrupt { field: "length", value: entry.bytes() },
            false => QueueError::Corrupt { field: "receive counter", value: counter.into() },
        })
    }

    /// The same, for a message that has only its length to tell, and can be true. `linked` is whether this is a list.
    #[inline(always)]
    pub(crate) fn complete_usual(
        &mut self,
        hal: &impl Hal,
        entry: Entry<'_>,
        queue_pair: u32,
        linked: bool,
    ) -> Option<Completion> {
        if entry.kind() != self.usual {
            return None;
        }
        let length = entry.bytes();
        let message = Message { length, immediate: None, invalidated: None, queue_pair, origin: None };
        let (id, buffer) = self.retire(hal, linked.then_some(entry.counter()), length)?;
        Some(Completion::new(id, Ok(Outcome::Received(message)), buffer))
    }

    /// And for any message.
    #[inline(always)]
    pub(crate) fn complete_message(
        &mut self,
        hal: &impl Hal,
        entry: Entry<'_>,
        queue_pair: u32,
        linked: bool,
    ) -> Option<Completion> {
        if !is_message(entry) {
            return None;
        }
        let (opcode, mut length, mut origin) = (entry.opcode(), entry.bytes(), None);
        if self.headers.is_some() {
            (length, origin) = (length.checked_sub(HEADER as u32)?, self.origin(entry));
        }
        let mut message = Message { length, immediate: None, invalidated: None, queue_pair, origin };
        match opcode {
            CompletionOpcode::RECEIVED => {}
            CompletionOpcode::RECEIVED_INVALIDATE => message.invalidated = Some(entry.immediate()),
            _ => message.immediate = Some(entry.immediate()),
        }
        let is_write = opcode == CompletionOpcode::RECEIVED_WRITE_IMMEDIATE;
        let (id, buffer) =
            self.retire(hal, linked.then_some(entry.counter()), if is_write { 0 } else { length })?;
        Some(Completion::new(
            id,
            Ok(if is_write { Outcome::Written(message) } else { Outcome::Received(message) }),
            buffer,
        ))
    }

    fn fail(&mut self, hal: &impl Hal, entry: u16, failure: Failure) -> Option<Completion> {
        let (id, buffer) = self.retire(hal, self.by_entry.is_some().then_some(entry), 0)?;
        Some(Completion::new(id, Err(failure), buffer))
    }

    /// Reports every receive as flushed.
    pub(super) fn flush(&mut self, hal: &impl Hal, report: &mut dyn FnMut(Completion)) {
        let entries = 0..self.records.end().len();
        entries.filter_map(|entry| self.fail(hal, entry as u16, Failure::flushed(true))).for_each(report);
    }

    /// Takes the receive at that entry of a list, or else the oldest, if it has room for `length` bytes.
    #[inline(always)]
    fn retire(&mut self, hal: &impl Hal, entry: Option<u16>, length: u32) -> Option<(u64, Option<Buffer>)> {
        if let Some(entry) = entry
            && (self.sorted != 0 || self.records.get(0)?.entry != entry)
        {
            self.bring_forward(entry, length)?;
        }
        let take =
            |posted: &mut Posted| (length <= posted.room).then(|| (1, (posted.id, posted.buffer.take())));
        let (id, mut buffer) = self.records.take(0, take)?;
        if let Some(buffer) = &mut buffer {
            buffer.note_received(hal, length);
        }
        Some((id, buffer))
    }

    /// Puts the receive at that entry of a list into the oldest record, if it has room for `length` bytes. That
    /// record then goes back to the poster, and names the entry as a free one.
    #[inline(never)]
    fn bring_forward(&mut self, entry: u16, length: u32) -> Option<()> {
        let by_entry = self.by_entry.as_deref_mut()?;
        // Only as far as it takes, so that messages in order soon have the short way again.
        while by_entry.get(usize::from(entry))?.is_none() {
            let record = self.records.get(self.sorted)?;
            *by_entry.get_mut(usize::from(record.entry))? =
                Some(Posted { buffer: record.buffer.take(), ..*record });
            self.sorted += 1;
        }
        let oldest = self.records.get(0)?;
        *oldest = by_entry.get_mut(usize::from(entry))?.take_if(|found| length <= found.room)?;
        self.sorted -= 1;
        Some(())
    }

    #[cold]
    #[inline(never)]
    fn origin(&mut self, entry: Entry<'_>) -> Option<Origin> {
        let oldest = self.records.end().index(self.records.tail());
        let (index, entry) =
            (if self.by_entry.is_some() { entry.counter().into() } else { oldest }, entry.whole());
        let header = self.headers.as_mut()?.slot::<[u8; HEADER]>(index * HEADER)?.read();
        // An IPv4 header fills the last 20 bytes.
        let [gid, own] = if self.roce && ReceivedNetwork(entry.sl() & 0b11) == ReceivedNetwork::IPV4 {
            header.get(32..)?.as_chunks::<4>().0.first_chunk()?.map(|ip| Ipv4Addr::from(ip).into())
        } else {
            header.get(8..)?.as_chunks().0.first_chunk()?.map(Gid)
        };
        let vlan = if entry.vlan_stripped() { entry.vlan_info() } else { 0 };
        let (tag, priority) = (if self.roce { vlan } else { entry.immediate() as u16 }, (vlan >> 13) as u8);
        self.landing = Landing { gid: own, tag, path_bits: entry.ml_path() };
        let (lid, service_level) = if self.roce { (0, priority) } else { (entry.slid(), entry.sl()) };
        Some(Origin {
            queue_pair: entry.source_qp(),
            gid: (self.roce || entry.grh() != 0).then_some(gid),
            lid,
            service_level,
        })
    }
}

#[inline(always)]
fn is_message(entry: Entry<'_>) -> bool {
    let messages = CompletionOpcode::RECEIVED_WRITE_IMMEDIATE.0..=CompletionOpcode::RECEIVED_INVALIDATE.0;
    messages.contains(&entry.opcode().0) && entry.check_format().is_ok()
}
