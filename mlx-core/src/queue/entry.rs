//! A CQE that the card has written, read only as far as it is needed.

use mlx_regs::completion::{CompletionEntry, CompletionOpcode};

use super::Stamp;
use crate::QueueError;
use crate::dma::Slot;

/// Each method but those of the stamp reads the ring, so keep what it gives: what is checked must be what is used.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub(super) slot: &'a Slot<CompletionEntry>,
    pub(super) stamp: Stamp,
    pub(super) position: u32,
}

impl Entry<'_> {
    /// What the CQ has consumed once it is past this.
    #[inline(always)]
    pub(crate) fn end(self) -> u32 {
        self.position.wrapping_add(1)
    }

    #[inline(always)]
    pub(crate) fn opcode(self) -> CompletionOpcode {
        self.stamp.fields().opcode()
    }

    #[inline(always)]
    pub(crate) fn counter(self) -> u16 {
        self.stamp.fields().wqe_counter()
    }

    /// Fails for one that is compressed, or has data inside.
    #[inline(always)]
    pub(crate) fn check_format(self) -> Result<(), QueueError> {
        match self.stamp.fields().format() {
            0 => Ok(()),
            format => Err(QueueError::Corrupt { field: "format", value: format.into() }),
        }
    }

    /// Its opcode and format, as one number.
    #[inline(always)]
    pub(crate) fn kind(self) -> u32 {
        self.stamp.0 & Stamp::with(|entry| entry.set_opcode(CompletionOpcode(0xf)).set_format(0b11)).0
    }

    /// The kind of one with that opcode and the plain format.
    #[inline(always)]
    pub(crate) fn plain(opcode: CompletionOpcode) -> u32 {
        Stamp::with(|entry| entry.set_opcode(opcode)).0
    }

    /// Whether it is for a send ring.
    #[inline(always)]
    pub(crate) fn is_of_send(self) -> bool {
        matches!(self.opcode(), CompletionOpcode::SENT | CompletionOpcode::SEND_ERROR)
    }

    #[inline(always)]
    pub(crate) fn queue_pair(self) -> u32 {
        self.slot.word::<0x38>() & super::NUMBER_MASK
    }

    #[inline(always)]
    pub(crate) fn send_opcode(self) -> mlx_regs::work_request::SendOpcode {
        mlx_regs::work_request::SendOpcode((self.slot.word::<0x38>() >> 24) as u8)
    }

    #[inline(always)]
    pub(crate) fn bytes(self) -> u32 {
        self.slot.word::<0x2c>()
    }

    #[inline(always)]
    pub(crate) fn immediate(self) -> u32 {
        self.slot.word::<0x24>()
    }

    /// For its other fields.
    #[inline]
    pub(crate) fn whole(self) -> CompletionEntry {
        self.slot.read()
    }
}
