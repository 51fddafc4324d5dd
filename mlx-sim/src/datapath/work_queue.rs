//! What send and receive queues share: a ring, a doorbell record, and three states.

use std::cell::RefCell;

use mlx_regs::Status;
use mlx_regs::work_queue::{QueueState, WorkQueueContext, WorkQueueType};

use super::KeyUser;
use super::strides::is_striding;
use crate::bus::Bus;
use crate::firmware::{Outcome, Refusal, ensure, refuse};
use crate::model::Model;
use crate::rdma::Footprint;
use crate::ring::{self, Ring, Storage};
use crate::{Direction, Object, ObjectKind, Violation};

pub(crate) struct WorkQueue {
    pub(crate) object: Object,
    pub(crate) ring: Ring,
    pub(crate) record: u64,
    /// The protection domain.
    pub(crate) domain: u32,
    /// Whether requests may use the reserved key.
    pub(crate) reserved_key: bool,
    /// The key that ends a receive request's list of buffers.
    pub(crate) end_of_list: u32,
    pub(crate) state: QueueState,
    /// The entries that the card has finished with.
    pub(crate) consumed: u16,
    /// What its RDMA receives led to at the last free of memory, if none has been taken since.
    pub(crate) footprint: RefCell<Option<Footprint>>,
}

impl WorkQueue {
    pub(crate) fn user(&self) -> KeyUser {
        KeyUser { domain: self.domain, queue: self.object.number, reserved_key: self.reserved_key }
    }

    /// How many receive requests the driver has posted that the card has not used.
    pub(crate) fn posted_receives(&self, bus: &mut Bus) -> u16 {
        let Ok(record) = bus.load(self.record) else { return 0 };
        let posted = (record as u16).wrapping_sub(self.consumed);
        if u32::from(posted) > self.ring.entries() {
            bus.violate(Violation::RingOverfilled { queue: self.object, posted: posted.into() });
            return 0;
        }
        posted
    }

    pub(super) fn change_state(&mut self, from: QueueState, to: QueueState) -> Outcome {
        change_state(&mut self.state, from, to)?;
        if to == QueueState::RESET {
            self.consumed = 0;
        }
        Ok(())
    }
}

pub(super) fn change_state(state: &mut QueueState, from: QueueState, to: QueueState) -> Outcome {
    use QueueState as State;
    if from != *state {
        return refuse(Status::BAD_RESOURCE_STATE, "the queue is not in the state that the command names");
    }
    let possible = matches!(
        (from, to),
        (State::RESET, State::READY)
            | (State::READY, State::READY | State::ERROR)
            | (State::READY | State::ERROR, State::RESET)
    );
    ensure(possible, "a queue cannot go from this state to that one")?;
    *state = to;
    Ok(())
}

impl Model {
    /// Checks a new queue's ring, and enters the queue in the ledger.
    pub(crate) fn create_work_queue(
        &mut self,
        kind: ObjectKind,
        context: &WorkQueueContext,
        mut storage: Storage,
        needs: Vec<Object>,
    ) -> Result<WorkQueue, Refusal> {
        let general = self.ethernet_limits()?;
        let (strides, log_limit) = match kind {
            ObjectKind::SendQueue => {
                (general.log_min_stride_sz_sq()..=general.log_max_stride_sz_sq(), general.log_max_sq())
            }
            ObjectKind::ReceivePool => {
                (general.log_min_stride_sz_rq()..=general.log_max_stride_sz_rq(), general.log_max_rmp())
            }
            _ => (general.log_min_stride_sz_rq()..=general.log_max_stride_sz_rq(), general.log_max_rq()),
        };
        let striding = is_striding(context) && kind == ObjectKind::ReceiveQueue && general.striding_rq();
        ensure(context.wq_type() == WorkQueueType::CYCLIC || striding, "the ring cannot be of this type")?;
        ensure(!context.wq_signature(), "signatures are not modelled")?;
        ensure(strides.contains(&context.log_wq_stride()), "the stride is out of range")?;
        ensure(context.log_wq_sz() <= general.log_max_wq_sz(), "the queue is too large")?;
        let record = ring::record(&mut self.bus, context.dbr_addr())?;
        let ring =
            storage.ring(&mut self.bus, context.log_wq_sz(), context.log_wq_stride(), Direction::Read)?;

        let ledger = &mut self.function.objects.ledger;
        let object = kind.numbered(ledger.create(kind, 1 << log_limit, needs)?);
        ledger.hold(object, ring.memory().chain([record]));
        Ok(WorkQueue {
            object,
            ring,
            record: context.dbr_addr(),
            domain: context.pd(),
            reserved_key: false,
            end_of_list: self.options.ethernet.end_of_list_key,
            state: QueueState::RESET,
            consumed: 0,
            footprint: None.into(),
        })
    }
}
