//! The receives that the card has, as whoever polls their completions sees them.

use core::net::Ipv4Addr;

use mlx_regs::address::ReceivedNetwork;
use mlx_regs::completion::{CompletionEntry, CompletionOpcode};

use super::completion::Landing;
use super::receive::Shape;
use crate::dma::handover::Taker;
use crate::dma::{Platform, PrivateSlice, Region};
use crate::hal::{DmaKind, Hal};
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
    headers: Option<Region>,
    roce: bool,
    pub(crate) landing: Landing,
}

impl Received {
    pub(super) const fn memory(shape: &Shape) -> MemoryNeeds {
        let sorted = if shape.linked { shape.places() * size_of::<Option<Posted>>() } else { 0 };
        MemoryNeeds::coherent(if shape.datagrams { shape.places() * HEADER } else { 0 })
            .plus(MemoryNeeds::private(sorted, shape.linked as usize))
    }

    pub(super) fn new(
        platform: &Platform,
        shape: Shape,
        records: Taker<Posted, ()>,
        roce: bool,
    ) -> Result<Self, Error> {
        let places = shape.places();
        let headers =
            || Region::new(platform, DmaKind::Coherent, places * HEADER, "the headers of datagrams");
        Ok(Self {
            records,
            by_entry: shape.linked.then(|| PrivateSlice::from_fn(platform, places, |_| None)).transpose()?,
            sorted: 0,
            headers: shape.datagrams.then(headers).transpose()?,
            roce,
            landing: Landing::default(),
        })
    }

    pub(super) fn headers_address(&self) -> u64 {
        self.headers.as_ref().map_or(0, Region::address)
    }

    /// Retires the receive that `entry` completes. If it cannot be true, nothing changes.
    #[inline(always)]
    pub(crate) fn complete(
        &mut self,
        hal: &impl Hal,
        entry: &CompletionEntry,
    ) -> Result<Completion, QueueError> {
        let index = if self.by_entry.is_some() { entry.wqe_counter().into() } else { self.oldest() };
        let outcome = match entry.opcode() {
            CompletionOpcode::RECEIVED
            | CompletionOpcode::RECEIVED_IMMEDIATE
            | CompletionOpcode::RECEIVED_INVALIDATE => Ok(Outcome::Received(self.message(index, entry)?)),
            CompletionOpcode::RECEIVED_WRITE_IMMEDIATE => Ok(Outcome::Written(self.message(index, entry)?)),
            CompletionOpcode::RECEIVE_ERROR => Err(Failure::of(entry, true)),
            other => return Err(QueueError::Corrupt { field: "opcode", value: other.0.into() }),
        };
        let length = if let Ok(Outcome::Received(message)) = outcome { message.length } else { 0 };
        let (id, buffer) = self.retire(hal, index, length)?;
        Ok(Completion::new(id, outcome, buffer))
    }

    /// Reports every receive as flushed.
    pub(super) fn flush(&mut self, hal: &impl Hal, report: &mut dyn FnMut(Completion)) {
        for index in 0..self.records.end().len() as usize {
            if let Ok((id, buffer)) = self.retire(hal, index, 0) {
                report(Completion::new(id, Err(Failure::flushed(true)), buffer));
            }
        }
    }

    #[inline(always)]
    fn oldest(&self) -> usize {
        self.records.end().index(self.records.tail())
    }

    /// Takes the receive at that entry of a list, or else the oldest.
    #[inline(always)]
    fn retire(
        &mut self,
        hal: &impl Hal,
        index: usize,
        length: u32,
    ) -> Result<(u64, Option<Buffer>), QueueError> {
        let unknown = QueueError::Corrupt { field: "receive counter", value: index as u32 };
        let take = |posted: &mut Posted| match length <= posted.room {
            true => Ok((posted.id, posted.buffer.take())),
            false => Err(QueueError::Corrupt { field: "length", value: length }),
        };
        let (id, mut buffer) = match &mut self.by_entry {
            None => take(self.records.get(0).ok_or(unknown)?)?,
            Some(by_entry) => {
                while let Some(record) = self.records.get(self.sorted) {
                    if let Some(place) = by_entry.get_mut(usize::from(record.entry)) {
                        *place = Some(Posted { buffer: record.buffer.take(), ..*record });
                    }
                    self.sorted += 1;
                }
                let place = by_entry.get_mut(index).ok_or(unknown)?;
                let taken = take(place.as_mut().ok_or(unknown)?)?;
                (*place, self.sorted) = (None, self.sorted - 1);
                self.records.get(0).into_iter().for_each(|freed| freed.entry = index as u16);
                taken
            }
        };
        self.records.release(1);
        if let Some(buffer) = &mut buffer {
            let _ = buffer.set_len_uncleared(length as usize);
            buffer.invalidate(hal);
        }
        Ok((id, buffer))
    }

    #[inline(always)]
    fn message(&mut self, index: usize, entry: &CompletionEntry) -> Result<Message, QueueError> {
        let (opcode, bytes) = (entry.opcode(), entry.byte_cnt());
        let invalidating = opcode == CompletionOpcode::RECEIVED_INVALIDATE;
        let header = if self.headers.is_some() { HEADER as u32 } else { 0 };
        Ok(Message {
            length: bytes.checked_sub(header).ok_or(QueueError::Corrupt { field: "length", value: bytes })?,
            immediate: (opcode != CompletionOpcode::RECEIVED && !invalidating).then_some(entry.immediate()),
            invalidated: invalidating.then_some(entry.immediate()),
            queue_pair: entry.qpn(),
            origin: if self.headers.is_some() { self.origin(index, entry) } else { None },
        })
    }

    #[inline(never)]
    fn origin(&mut self, index: usize, entry: &CompletionEntry) -> Option<Origin> {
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
