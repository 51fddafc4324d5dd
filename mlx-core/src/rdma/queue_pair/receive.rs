//! A ring of receives, a queue pair's own or a shared one, as whoever posts to it sees it.

use mlx_regs::shared_receive::NextSegment;
use mlx_regs::work_request::{DataSegment, SEGMENT_SIZE};

use super::received::{HEADER, Posted, Received};
use super::request::Data;
use crate::device::Control;
use crate::dma::handover::{self, Giver};
use crate::dma::{PAGE, Platform, Ring};
use crate::hal::Hal;
use crate::rdma::{Buffer, Completion, RdmaError, Refused, Sink, Span};
use crate::{Error, MemoryNeeds};

/// The size and kind of a ring.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) depth: usize,
    pub(crate) spans: usize,
    pub(crate) datagrams: bool,
    /// A shared ring is a linked list, since its receives can complete in any order.
    pub(crate) linked: bool,
}

impl Shape {
    /// The segments of one receive.
    pub(crate) const fn stride(&self) -> usize {
        (self.spans + self.datagrams as usize + self.linked as usize).next_power_of_two()
    }

    /// A list always ends in a spare entry.
    pub(super) const fn places(&self) -> usize {
        (self.depth + self.linked as usize).next_power_of_two()
    }

    /// The receives in the card's ring. A queue pair's send ring follows it, so it fills whole pages.
    pub(crate) const fn entries(&self) -> usize {
        let least = if self.linked { 2 } else { PAGE / SEGMENT_SIZE / self.stride() };
        if self.places() < least { least } else { self.places() }
    }

    pub(crate) const fn memory(&self) -> MemoryNeeds {
        MemoryNeeds::coherent(Ring::memory(self.entries() * self.stride() * SEGMENT_SIZE))
            .plus(handover::memory::<Posted, ()>(self.places()))
            .plus(Received::memory(self))
    }
}

pub(crate) struct Receives {
    pub(crate) ring: Ring,
    pub(crate) shape: Shape,
    stride: u32,
    records: Giver<Posted, ()>,
    /// Where the network headers of datagrams go.
    headers: u64,
    buffer_key: u32,
    end_of_list: u32,
    platform: Platform,
}

impl Receives {
    /// The card writes to memory of both, so both must be kept until it has let go.
    pub(crate) fn new(
        control: &Control,
        shape: Shape,
        buffer_key: u32,
        roce: bool,
    ) -> Result<(Self, Received), Error> {
        let platform = &control.platform;
        let ring = Ring::new(platform, shape.entries() * shape.stride() * SEGMENT_SIZE)?;
        let (records, taker) = handover::handover(platform, shape.places(), Posted::vacant, ())?;
        records.end().set_capacity(shape.depth as u32);
        let received = Received::new(platform, shape, taker, roce)?;
        let receives = Self {
            ring,
            shape,
            stride: shape.stride() as u32,
            records,
            headers: received.headers_address(),
            buffer_key,
            end_of_list: control.common.end_of_list,
            platform: platform.clone(),
        };
        Ok((receives, received))
    }

    /// The receives ever posted, which wraps.
    #[inline(always)]
    pub(crate) fn posted(&self) -> u32 {
        self.records.head()
    }

    #[inline(always)]
    fn admit(&self, data: &Data<'_>) -> Result<(), RdmaError> {
        match data {
            Data::List(spans) => {
                RdmaError::check_count("spans", spans.len() as u64, self.shape.spans as u64)?
            }
            Data::Buffer(buffer) if !buffer.is_of(&self.platform) => return Err(RdmaError::WrongDomain),
            _ => {}
        }
        if self.records.has_room() { Ok(()) } else { Err(RdmaError::Full) }
    }

    /// Writes a receive. The card is not told yet.
    #[inline(always)]
    pub(crate) fn push(
        &mut self,
        hal: &impl Hal,
        id: u64,
        Sink(mut data): Sink<'_>,
    ) -> Result<(), Refused<Option<Buffer>, RdmaError>> {
        if let Err(error) = self.admit(&data) {
            return Err(Refused { error, returned: data.into_buffer() });
        }
        let mut entry_at = |ahead| self.records.vacant(ahead).map_or(0, |vacant| vacant.entry);
        let link = self.shape.linked.then(|| (entry_at(0), entry_at(1)));
        let (entry, key) = (link.map_or(self.posted(), |(entry, _)| entry.into()), self.buffer_key);
        let (mut segment, mut left) = (entry.wrapping_mul(self.stride), self.stride);
        let mut write = |bytes: Option<DataSegment>| {
            if let Some(bytes) = bytes.filter(|_| left != 0) {
                self.ring.slot(segment).write(bytes);
                (segment, left) = (segment.wrapping_add(1), left - 1);
            }
        };
        write(link.map(|(_, next)| zerocopy::transmute!(*{ NextSegment::ZERO }.set_next_wqe_index(next))));
        if self.shape.datagrams {
            let address = self.headers + (self.records.end().index(entry) * HEADER) as u64;
            write(Span { address, length: HEADER as u32, key }.segment());
        }
        match &mut data {
            Data::Inline(_) => {}
            Data::Span(span) => write(span.segment()),
            Data::List(spans) => spans.iter().for_each(|span| write(span.segment())),
            Data::Buffer(buffer) => {
                let _ = buffer.set_len_uncleared(buffer.capacity());
                buffer.clean(hal);
                write(Span { address: buffer.address(), length: buffer.len() as u32, key }.segment());
            }
        }
        write(Some(*{ DataSegment::ZERO }.set_lkey(self.end_of_list)));
        let room = data.len().try_into().unwrap_or(u32::MAX);
        self.records.give(|record| (record.id, record.room, record.buffer) = (id, room, data.into_buffer()));
        Ok(())
    }

    /// Reports every receive as flushed, and starts again from the first.
    ///
    /// # Safety
    ///
    /// The card has forgotten the ring.
    pub(crate) unsafe fn restart(
        &mut self,
        received: &mut Received,
        hal: &impl Hal,
        report: &mut dyn FnMut(Completion),
    ) {
        received.flush(hal, report);
        self.records.restart(&mut received.records, Posted::vacant);
    }
}
