//! The options of a send queue.

use mlx_regs::work_request::BLOCK_SIZE;

use super::plan::Planner;
use super::ring::Writer;
use super::{Batch, Sender, each, inlining, packing, planner};
use crate::dma::{Lease, PAGE};
use crate::ethernet::work_queue::{queue_memory, rounded};
use crate::hal::Hal;
use crate::queue::{Reporter, Reporting};
use crate::{CompletionQueue, EventQueue, MemoryNeeds};

/// How to make a [`SendQueue`](super::SendQueue).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct SendConfig<'a> {
    pub(super) depth: usize,
    pub(super) priority: u8,
    pub(super) planner: Option<Planner>,
    pub(super) each_writer: Writer,
    pub(super) multi_packet: Option<bool>,
    pub(super) legacy_packer: Option<Writer>,
    pub(super) longest_inlined: usize,
    pub(super) inliner: Option<Writer>,
    pub(super) reporting: Reporting<'a>,
}

impl<'a> SendConfig<'a> {
    /// A polled queue of 1024 frames, at priority 0.
    pub const fn new() -> Self {
        Self {
            depth: 1024,
            priority: 0,
            planner: None,
            each_writer: each::write::<false>,
            multi_packet: None,
            legacy_packer: None,
            longest_inlined: 0,
            inliner: None,
            reporting: Reporting::Polled,
        }
    }

    /// The frames that can be in flight, rounded up to a power of two and to at least 64. A frame with a
    /// long inline header or many buffers takes the room of several.
    pub const fn depth(mut self, frames: usize) -> Self {
        self.depth = frames;
        self
    }

    /// The Ethernet priority, from 0 to 7, by which the port schedules and pauses the queue's frames. It
    /// changes no byte of them. Queues of one priority share a transport interface (TIS).
    pub const fn priority(mut self, priority: u8) -> Self {
        self.priority = priority;
        self
    }

    /// Lets frames ask for VLAN tags, segmentation and tunnel checksums, as well as the plain checksums that
    /// every queue offers. It slows no other frame. A program that never calls it does not link their code.
    pub const fn all_offloads(mut self) -> Self {
        self.planner = Some(planner::plan);
        self.each_writer = each::write::<true>;
        self
    }

    /// Puts several frames into one request, which saves bus traffic and fits more frames into the ring. Asking
    /// for it is an error on a card that cannot, or that needs inline headers.
    ///
    /// By default a queue does so where the card has the enhanced kind, as a ConnectX-5 does. The kind of the
    /// ConnectX-4 Lx packs only frames of one length, and must not be used together with virtual functions, so it
    /// is never the default.
    #[doc(alias = "MPW", alias = "eMPW")]
    pub const fn multi_packet(mut self, wanted: bool) -> Self {
        self.multi_packet = Some(wanted);
        self.legacy_packer = if wanted { Some(packing::write_packed::<true>) } else { None };
        self
    }

    /// Copies frames of up to `bytes`, at most 256, into the ring. That saves the card a read for each, and
    /// costs the CPU the copy and the ring some room. It pays when the bus is the limit, and is off by default.
    pub const fn inline_up_to(mut self, bytes: usize) -> Self {
        self.longest_inlined = bytes;
        self.inliner = if bytes == 0 { None } else { Some(inlining::write) };
        self
    }

    /// Lets the queue be armed, to raise an event there when frames have been sent.
    pub const fn notify(mut self, events: &'a EventQueue) -> Self {
        self.reporting = Reporting::Events(events);
        self
    }

    /// Completes on a shared queue, which is then the one to poll and arm. It takes the place of `notify`.
    pub const fn share<H: Hal>(mut self, completions: &'a CompletionQueue<H>) -> Self {
        self.reporting = Reporting::Shared(&completions.hub);
        self
    }

    /// The memory that the queue takes.
    pub const fn memory(&self) -> MemoryNeeds {
        let blocks = self.blocks();
        queue_memory(
            blocks,
            blocks * BLOCK_SIZE,
            Sender::loans(blocks),
            blocks * size_of::<Batch>() + Lease::<Sender>::BYTES,
        )
    }

    /// One page of them at least, which also holds the largest request.
    pub(super) const fn blocks(&self) -> usize {
        rounded(self.depth, PAGE / BLOCK_SIZE)
    }

    /// Splits off what is borrowed, so that the rest can move into a future.
    pub(super) fn detach(self) -> (SendConfig<'static>, Reporter) {
        (SendConfig { reporting: Reporting::Polled, ..self }, self.reporting.into())
    }
}

impl Default for SendConfig<'_> {
    fn default() -> Self {
        Self::new()
    }
}
