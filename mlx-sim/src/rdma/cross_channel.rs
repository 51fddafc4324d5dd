//! CORE-Direct: requests that wait on a completion queue, or let another queue pair's requests go.
//!
//! Source: Mellanox's libmlx5 patch "Add cross-channel work request opcodes" (linux-rdma, January 2016), which
//! shows what a driver writes. What the card then does is assumed.

use std::time::Duration;

use mlx_regs::queue_pair::{QueuePairContext, QueuePairState};
use mlx_regs::transport::CrossChannelSegment;
use mlx_regs::work_request::SendOpcode;

use super::queue_pair::QueuePair;
use super::request::{Action, Request};
use crate::Violation;
use crate::datapath::Failure;
use crate::model::{Model, Work};
use crate::ring::lead;

/// How long one queue takes to notice another. Assumed.
const REACTION_TIME: Duration = Duration::from_micros(1);

pub(super) fn uses_cross_channel(context: &QueuePairContext) -> bool {
    context.cd_master() || context.cd_slave_send() || context.cd_slave_receive()
}

impl Model {
    /// Carries out a request to wait or to enable, and returns false if it must wait on.
    pub(super) fn coordinate(&mut self, pair: &QueuePair, request: &mut Request) -> bool {
        let Action::Coordinate(segment) = request.action else { return true };
        let done = match request.control.opcode() {
            SendOpcode::WAIT => self.has_completed(pair, &segment),
            opcode => self.enable_requests(pair, opcode == SendOpcode::SEND_ENABLE, &segment).map(|()| true),
        };
        match done {
            Some(false) => return false,
            Some(true) => request.action = Action::Nothing,
            None => request.action = Action::Fail(Failure::MALFORMED),
        }
        true
    }

    /// Older versions of mlx5_ib say that the queues must have one doorbell page (`create_user_qp`).
    fn has_completed(&mut self, pair: &QueuePair, segment: &CrossChannelSegment) -> Option<bool> {
        let (page, produced) = self.page_and_completions(segment.number())?;
        let done = lead(produced, segment.index()) > 0;
        if !done {
            self.function.objects.rdma.waiting.entry(segment.number()).or_default().insert(pair.number);
        }
        (page == pair.context.uar_page()).then_some(done)
    }

    fn enable_requests(
        &mut self,
        pair: &QueuePair,
        sends: bool,
        segment: &CrossChannelSegment,
    ) -> Option<()> {
        let (number, until) = (segment.number(), segment.index() as u16);
        let other = self.function.objects.rdma.pairs.get_mut(&number)?;
        let (is_managed, ring, before) = match sends {
            true => (other.context.cd_slave_send(), other.send.as_ref()?, other.requester.posted.until),
            false => (other.context.cd_slave_receive(), other.receive.as_ref()?, other.responder.enabled),
        };
        if !is_managed || other.context.uar_page() != pair.context.uar_page() {
            return None;
        }
        // An index that goes back is one that goes nearly all the way round.
        let posted = u32::from(before.wrapping_sub(ring.consumed)) + u32::from(until.wrapping_sub(before));
        let first_state = if sends { QueuePairState::READY_TO_SEND } else { QueuePairState::INIT };
        if other.context.state() < first_state {
            self.bus.violate(Violation::QueueNotReady { queue: other.object() });
        } else if other.context.state() != QueuePairState::ERROR && posted > ring.ring.entries() {
            self.bus.violate(Violation::RingOverfilled { queue: other.object(), posted });
        } else if sends {
            other.requester.posted.until = until;
            self.schedule(REACTION_TIME, Work::Fetch { pair: number, until });
        } else {
            other.responder.enabled = until;
        }
        Some(())
    }

    /// Has the queue pairs that wait on a completion queue look at it again.
    pub(super) fn wake_waiting(&mut self, queue: u32) {
        for pair in self.function.objects.rdma.waiting.remove(&queue).unwrap_or_default() {
            self.schedule(REACTION_TIME, Work::Transport { pair });
        }
    }
}
