//! What the creation of send and of receive queues has in common.
//!
//! If a step fails, the queue's lease is dropped, and the device destroys what was made so far.

use mlx_regs::work_queue::{
    CreateSendQueue, ModifyReceiveQueue, ModifySendQueue, QueueState, WorkQueueContext, WorkQueueType,
};
use mlx_regs::work_request::DataSegment;

use crate::command::CommandQueue;
use crate::device::{Control, Done, Object};
use crate::dma::{PAGE, Ring};
use crate::queue::{Completions, Reporter};
use crate::{Error, MemoryNeeds, QueueId};

/// No card allows more, since rings are counted in 16 bits.
const DEEPEST: usize = 1 << 15;

pub(super) const fn rounded(depth: usize, least: usize) -> usize {
    if depth < least {
        least
    } else if depth > DEEPEST {
        DEEPEST
    } else {
        depth.next_power_of_two()
    }
}

/// A work queue's ring and completions, with `loans` buffers lent at most and `state` bytes of other books.
pub(super) const fn queue_memory(depth: usize, ring: usize, loans: usize, state: usize) -> MemoryNeeds {
    let loans = if let Some(rounded) = loans.checked_next_power_of_two() { rounded } else { usize::MAX };
    MemoryNeeds::coherent(Ring::memory(ring))
        .plus(CommandQueue::memory_for_input(CreateSendQueue::SIZE + ring.div_ceil(PAGE) * 8))
        .plus(Completions::memory(depth))
        .plus(MemoryNeeds::private(loans.saturating_mul(4).saturating_add(state), 3))
        .plus(MemoryNeeds::objects(4))
}

pub(super) fn prepare_completions(
    control: &Control,
    setting: &'static str,
    asked: usize,
    depth: usize,
    reporter: Reporter,
) -> Result<Completions, Error> {
    control.info.require_ethernet()?;
    let general = &control.info.general;
    let deepest = 1 << general.log_max_wq_sz().min(general.log_max_cq_sz()).min(DEEPEST.ilog2() as u8);
    Error::check_range(setting, asked, 1, deepest)?;
    Error::check_range(setting, depth, 1, deepest)?;
    // As deep as the work queue, since a failed queue completes every request.
    reporter.completions(&control.platform, &control.function, depth)
}

#[inline(always)] // Only then is the context known to be aligned.
pub(super) fn describe_ring(
    control: &Control,
    context: &mut WorkQueueContext,
    ring: &Ring,
    entries: u32,
    stride: usize,
) {
    context
        .set_wq_type(WorkQueueType::CYCLIC)
        .set_pd(control.common.protection_domain)
        .set_dbr_addr(ring.record_address());
    context.set_log_wq_sz(entries.trailing_zeros() as u8).set_log_wq_stride(stride.trailing_zeros() as u8);
}

/// The name in events of an SQ or an RQ, whose kinds keep its CQ and its user index.
pub(super) fn queue_id(&Object { kept: [completion_queue, user_index, ..], .. }: &Object) -> QueueId {
    QueueId::of(completion_queue, user_index)
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Send,
    Receive,
}

impl Direction {
    #[inline(never)]
    pub(super) fn change_state(
        self,
        control: &mut Control,
        number: u32,
        from: QueueState,
        to: QueueState,
    ) -> Done<'_> {
        match self {
            Self::Send => {
                let mut command = ModifySendQueue::default();
                command.set_sqn(number).set_sq_state(from).ctx_mut().set_state(to);
                control.run(&command)
            }
            Self::Receive => {
                let mut command = ModifyReceiveQueue::default();
                command.set_rqn(number).set_rq_state(from).ctx_mut().set_state(to);
                control.run(&command)
            }
        }
    }
}

/// Where `addr` is in a data segment.
pub(super) const ADDRESS: usize = 8;

#[inline(always)]
pub(super) fn data_segment(address: u64, length: usize, key: u32) -> [u8; DataSegment::SIZE] {
    zerocopy::transmute!(*{ DataSegment::ZERO }.set_byte_count(length as u32).set_lkey(key).set_addr(address))
}
