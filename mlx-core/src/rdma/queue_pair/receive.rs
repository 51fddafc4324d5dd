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
    pub(crate) fn posted(&self) -> u32 {
        self.records.head()
    }

    /// Writes a receive, and returns how many have ever been posted, which wraps. The card is not told yet.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn push(
        &mut self,
        hal: &impl Hal,
        id: u64,
        Sink(data): Sink<'_>,
    ) -> Result<u32, Refused<Option<Buffer>, RdmaError>> {
        match data {
            Data::Inline(_) => self.write(id, &[], None),
            Data::Span(span) => self.write(id, &[span], None),
            Data::List(spans) => {
                match RdmaError::check_count("spans", spans.len() as u64, self.shape.spans as u64) {
                    Ok(()) => self.write(id, spans, None),
                    Err(error) => Err(Refused { error, returned: None }),
                }
            }
            Data::Buffer(buffer) if !buffer.is_of(&self.platform) => {
                Err(Refused { error: RdmaError::WrongDomain, returned: Some(buffer) })
            }
            Data::Buffer(mut buffer) => {
                buffer.clean_all(hal);
                let span = Span {
                    address: buffer.address(),
                    length: buffer.capacity() as u32,
                    key: self.buffer_key,
                };
                self.write(id, &[span], Some(buffer))
            }
        }
    }

    /// `spans` fit a receive.
    #[inline(always)]
    fn write(
        &mut self,
        id: u64,
        spans: &[Span],
        buffer: Option<Buffer>,
    ) -> Result<u32, Refused<Option<Buffer>, RdmaError>> {
        let Some(mut vacancy) = self.records.vacancy() else {
            return Err(Refused { error: RdmaError::Full, returned: buffer });
        };
        if let (1, [span]) = (self.stride, spans)
            && (buffer.is_some() || span.length != 0)
        {
            // No buffer has a capacity of 0, which the card would take for 2 GiB.
            let mut only = DataSegment::ZERO;
            only.set_byte_count(span.length).set_lkey(span.key).set_addr(span.address);
            self.ring.slot(vacancy.position()).write(only);
        } else {
            let entry = if self.shape.linked { vacancy.record().entry.into() } else { vacancy.position() };
            let mut segment = entry.wrapping_mul(self.stride);
            let end = segment.wrapping_add(self.stride);
            let mut write = |bytes: Option<DataSegment>| {
                if let Some(bytes) = bytes.filter(|_| segment != end) {
                    self.ring.slot(segment).write(bytes);
                    segment = segment.wrapping_add(1);
                }
            };
            if self.shape.linked {
                let next = vacancy.following().map_or(0, |free| free.entry);
                write(Some(zerocopy::transmute!(*{ NextSegment::ZERO }.set_next_wqe_index(next))));
            }
            if self.shape.datagrams {
                let address = self.headers + (vacancy.index_of(entry) * HEADER) as u64;
                write(Span { address, length: HEADER as u32, key: self.buffer_key }.segment());
            }
            spans.iter().for_each(|span| write(span.segment()));
            write(Some(*{ DataSegment::ZERO }.set_lkey(self.end_of_list)));
        }
        let room = Span::sum(spans).try_into().unwrap_or(u32::MAX);
        Ok(vacancy.give(
            #[inline(always)]
            |record| {
                (record.id, record.room) = (id, room);
                // A vacant record has none, so there is nothing to drop.
                core::mem::forget(core::mem::replace(&mut record.buffer, buffer));
            },
        ))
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
