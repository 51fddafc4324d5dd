//! Deciding what the request for a frame holds, or why there can be none.

use mlx_regs::work_queue::InlineMode;
use mlx_regs::work_request::{EthernetSegment, MAX_SEGMENTS, SEGMENT_SIZE, SendOpcode};

use super::checksums::Outgoing;
use super::cutting::Cut;
use super::inline_header;
use super::ring::SEGMENTS_PER_BLOCK;
use crate::dma::{Checksums, Frame, Limit, Offloads};
use crate::ethernet::HEADER;
use crate::ethernet::headers::Start;
use crate::queue::Function;
use crate::{Error, Info, OffloadError, QueueError};

/// Plans a frame that asks for more than plain checksums. A queue reaches it only through this pointer,
/// so that a program that needs none does not link it.
pub(super) type Planner = fn(&Rules, &Function, Frame<'_>, &mut Plan) -> Result<(), QueueError>;

/// What the card demands and can do.
pub(super) struct Rules {
    pub(super) mode: InlineMode,
    /// What a frame may ask for without anything looking at its headers.
    pub(super) plain_offloads: Offloads,
    /// The frames that may need no [`Plan`]. They ask for those, and for a tag on a queue with all offloads.
    pub(super) direct: Limit,
    /// The field for the tag is the one for the inline header, so a card inserts only without that.
    pub(super) inserts_tags: bool,
    pub(super) knows_gre: bool,
    /// The base 2 logarithm of the longest frame that it cuts into segments, or zero if it cuts none.
    pub(super) log_longest_cut: u8,
    pub(super) most_segments: usize,
    /// The size of the ring.
    pub(super) blocks: usize,
    planner: Option<Planner>,
}

/// A request, apart from its control segment and gather list.
pub(super) struct Plan {
    pub(super) opcode: SendOpcode,
    pub(super) ethernet: EthernetSegment,
    /// The inline header, and room to end it with zeros.
    pub(super) header: [u8; inline_header::LONGEST + SEGMENT_SIZE],
    pub(super) header_length: usize,
    /// The bytes of the frame that the header stands for.
    pub(super) inlined: usize,
    pub(super) buffers: usize,
    /// The most blocks of the ring that it takes.
    pub(super) blocks: usize,
    /// The frames that reach the wire.
    pub(super) frames: usize,
    /// Set if the driver makes those frames itself.
    pub(super) cut: Option<Cut>,
}

impl Rules {
    pub(super) fn new(info: &Info, blocks: usize, planner: Option<Planner>) -> Result<Self, Error> {
        let most_segments = MAX_SEGMENTS.min(usize::from(info.general.max_wqe_sz_sq()) / SEGMENT_SIZE);
        Error::require(most_segments >= SEGMENTS_PER_BLOCK, "send requests of 64 bytes (max_wqe_sz_sq)")?;
        Error::require(
            info.inline_mode.name().is_some(),
            "an inline mode that this driver knows (min_wqe_inline_mode)",
        )?;
        let checksums = if info.ethernet.csum_cap() { Checksums::All } else { Checksums::None };
        let plain_offloads = Offloads::new().checksums(checksums);
        Ok(Self {
            mode: info.inline_mode,
            plain_offloads,
            direct: Limit::to(if planner.is_some() {
                plain_offloads.insert_vlan(!0)
            } else {
                plain_offloads
            }),
            inserts_tags: info.ethernet.wqe_vlan_insert() && info.inline_mode == InlineMode::NONE,
            knows_gre: info.ethernet.tunnel_stateless_gre(),
            log_longest_cut: info.ethernet.max_lso_cap(),
            most_segments,
            blocks,
            planner,
        })
    }

    /// Whether `frame` goes as it is, with any checksums that it asks for left to the card.
    #[inline]
    pub(super) fn is_plain(&self, frame: Frame<'_>) -> bool {
        let offloads = frame.offloads();
        offloads == Offloads::new()
            || offloads.is_within(self.plain_offloads)
                && Start::of(frame.head()).is_some_and(|start| start.is_ordinary(2))
    }

    /// Makes a new `plan` that for `frame`.
    #[inline(never)]
    pub(super) fn plan(
        &self,
        function: &Function,
        frame: Frame<'_>,
        plan: &mut Plan,
    ) -> Result<(), QueueError> {
        let offloads = frame.offloads();
        plan.ethernet.set_cs_flags(offloads.checksum_flags());
        if offloads.is_within(self.plain_offloads) {
            check_length(frame, function.longest_frame())?;
            let is_plain = !Offloads::are_in_use() || self.is_plain(frame);
            let room =
                if is_plain { inline_header::most(self.mode, frame.head()) } else { inline_header::LONGEST };
            let start = frame.copy_to(plan.header.split_at_mut(room).0);
            let (length, filled) = (inline_header::length(self.mode, start), start.len());
            let changed = if is_plain { 0 } else { plan.sum_unless_card_can(frame, filled, 0)? };
            plan.end_header(length.max(changed), filled, 0);
        } else if offloads.checksum_flags() != 0 && self.plain_offloads == Offloads::new() {
            return Err(NO_CHECKSUMS.into());
        } else {
            self.planner.ok_or(OffloadError::NotEnabled)?(self, function, frame, plan)?;
        }
        plan.buffers = frame.buffers();
        let fixed = plan.fixed_segments();
        let maximum = self.most_segments.saturating_sub(fixed);
        if plan.buffers > maximum {
            return Err(QueueError::TooManySegments { segments: plan.buffers, maximum });
        }
        plan.blocks = match plan.cut {
            Some(_) => Cut::blocks(plan),
            None => (fixed + plan.buffers).div_ceil(SEGMENTS_PER_BLOCK),
        };
        if plan.blocks > self.blocks {
            return Err(OffloadError::QueueTooShallow { needed: plan.blocks }.into());
        }
        Ok(())
    }
}

pub(super) const NO_CHECKSUMS: OffloadError = OffloadError::Unsupported { feature: "checksums (csum_cap)" };

pub(super) fn check_length(frame: Frame<'_>, maximum: usize) -> Result<(), QueueError> {
    if (HEADER..=maximum).contains(&frame.len()) {
        Ok(())
    } else {
        Err(QueueError::FrameLength { length: frame.len(), maximum })
    }
}

impl Plan {
    pub(super) fn new() -> Self {
        Self {
            opcode: SendOpcode::SEND,
            ethernet: EthernetSegment::ZERO,
            header: [0; _],
            header_length: 0,
            inlined: 0,
            buffers: 0,
            blocks: 0,
            frames: 1,
            cut: None,
        }
    }

    /// Takes over from the card the plain checksums that it would get wrong, and returns the bytes that must
    /// be inline for that. `filled` and `inserted` are as for [`end_header`](Self::end_header).
    pub(super) fn sum_unless_card_can(
        &mut self,
        frame: Frame<'_>,
        filled: usize,
        inserted: usize,
    ) -> Result<usize, OffloadError> {
        let (flags, header) = (self.ethernet.cs_flags(), self.header.get_mut(..filled).unwrap_or_default());
        let mut outgoing = Outgoing { header, frame, rest: filled - inserted..frame.len() };
        let changed = if flags == 0 { None } else { outgoing.fill_unless_card_can(flags)? };
        if changed.is_some() {
            self.ethernet.set_cs_flags(0);
        }
        Ok(changed.unwrap_or(0))
    }

    /// Puts `length` bytes of `header` inline. `filled` bytes of it are set, and `inserted` of those are
    /// not from the frame.
    pub(super) fn end_header(&mut self, length: usize, filled: usize, inserted: usize) {
        // Zeros pad a frame that is shorter than the least inline header, as the card would pad it anyway.
        if let Some(padding) = self.header.get_mut(length.min(filled)..).and_then(<[u8]>::first_chunk_mut) {
            *padding = [0; SEGMENT_SIZE];
        }
        let [a, b, ..] = self.header;
        *self.ethernet.set_inline_hdr_sz(length as u16).inline_hdr_start_mut() = [a, b];
        (self.header_length, self.inlined) = (length, length.saturating_sub(inserted));
    }

    /// The segments before the gather list.
    pub(super) fn fixed_segments(&self) -> usize {
        2 + self.header_length.saturating_sub(2).div_ceil(SEGMENT_SIZE)
    }
}
