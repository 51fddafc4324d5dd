//! What a poll must give, as long as the card is honest.

use mlx_core::rdma::dynamic::{Work, WorkCompletion};
use mlx_core::regs::completion::{CompletionEntry, CompletionOpcode, CompletionSyndrome, ErrorEntry};

#[derive(Debug, PartialEq)]
pub struct Owed {
    pub id: u64,
    pub queue_pair: u32,
    /// What it was, or else its two syndromes.
    outcome: Result<Success, (CompletionSyndrome, u8)>,
}

#[derive(Debug, PartialEq)]
struct Success {
    work: Work,
    length: u32,
    immediate: Option<u32>,
    invalidated: Option<u32>,
    /// Its QPN and LID.
    sender: (u32, u16),
}

impl Owed {
    /// Also fills in the rest of `entry`, with values that differ for each id and field.
    pub fn new(id: u64, queue_pair: u32, success: Option<(Work, u32)>, entry: &mut CompletionEntry) -> Self {
        let Some((work, length)) = success else {
            let (error, syndromes): (&mut ErrorEntry, _) =
                (zerocopy::transmute_mut!(entry), (CompletionSyndrome(id as u8), !id as u8));
            error.set_syndrome(syndromes.0).set_vendor_err_synd(syndromes.1);
            return Self { id, queue_pair, outcome: Err(syndromes) };
        };
        let (word, sender) = (!id as u32, (id as u32 + 0x10_0000, id as u16 + 0x2000));
        entry.set_immediate(word).set_source_qp(sender.0).set_slid(sender.1);
        let (immediate, invalidated) = match entry.opcode() {
            CompletionOpcode::RECEIVED_IMMEDIATE | CompletionOpcode::RECEIVED_WRITE_IMMEDIATE => {
                (Some(word), None)
            }
            CompletionOpcode::RECEIVED_INVALIDATE => (None, Some(word)),
            _ => (None, None),
        };
        let sender = if matches!(work, Work::Received | Work::Written) { sender } else { (0, 0) };
        Self { id, queue_pair, outcome: Ok(Success { work, length, immediate, invalidated, sender }) }
    }
}

impl From<WorkCompletion> for Owed {
    fn from(end: WorkCompletion) -> Self {
        let WorkCompletion { id, queue_pair, work, failure, length, immediate, invalidated, sender } = end;
        let success =
            Success { work, length, immediate, invalidated, sender: (sender.queue_pair, sender.lid) };
        Self {
            id,
            queue_pair,
            outcome: failure.map_or(Ok(success), |it| Err((it.syndrome, it.vendor_syndrome))),
        }
    }
}
