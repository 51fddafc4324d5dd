//! Receive requests, from a queue pair's own ring or from a shared receive queue.

use mlx_regs::completion::{CompletionEntry, CompletionOpcode};
use mlx_regs::event::EventType;
use mlx_regs::receive_pool::{CreateReceivePool, ReceivePoolContext, ReceivePoolState};
use mlx_regs::shared_receive::{ExtendedQueueContext, ModifyReceivePool, NextSegment, QueryReceivePool};
use mlx_regs::work_queue::WorkQueueType;
use mlx_regs::work_request::{DataSegment, SEGMENT_SIZE};

use super::queue_pair::QueuePair;
use super::request::Part;
use super::{Rdma, tally};
use crate::bus::Bus;
use crate::datapath::{Failure, KeyUser, WorkQueue};
use crate::firmware::{Call, Outcome, Refusal, ensure, existing, padded};
use crate::model::Model;
use crate::ring::Storage;
use crate::{Fault, Object, ObjectKind, Violation};

/// A receive memory pool whose requests form a list, so that they can complete in any order.
pub(super) struct SharedQueue {
    work: WorkQueue,
    /// Its `lwm` is zero unless the queue is armed.
    pub(super) context: ReceivePoolContext,
    pub(super) extended: Option<ExtendedQueueContext>,
    /// The index of the next request.
    head: u16,
}

impl SharedQueue {
    pub(super) fn arm(&mut self, limit: u16) -> Outcome {
        ensure(u32::from(limit) < self.work.ring.entries(), "the limit is more than the queue holds")?;
        self.context.wq_mut().set_lwm(limit);
        Ok(())
    }
}

/// A request that the card has taken.
pub(super) struct Receive {
    index: u16,
    pub(super) user: KeyUser,
    pub(super) parts: Vec<Part>,
}

/// The request at `index`, and the index of the one after it.
fn read(work: &WorkQueue, bus: &mut Bus, index: u16, linked: bool) -> Option<(Receive, u16)> {
    let mut request = vec![0; work.ring.entry_bytes()];
    bus.read(work.ring.address(index), &mut request).ok()?;
    let next = if linked { padded::<NextSegment>(&request).next_wqe_index() } else { index.wrapping_add(1) };
    let segments = request.chunks(SEGMENT_SIZE).skip(linked.into()).map(padded::<DataSegment>);
    let parts = segments.take_while(|segment| segment.lkey() != work.end_of_list).map(Part::Buffer);
    Some((Receive { index, user: work.user(), parts: parts.collect() }, next))
}

impl Rdma {
    /// The ring that a queue pair receives from, its next request, and whether it is a list.
    pub(super) fn source<'a>(&'a self, pair: &'a QueuePair) -> Option<(&'a WorkQueue, u16, bool)> {
        match pair.shared_queue() {
            Some(number) => self.shared_queues.get(&number).map(|queue| (&queue.work, queue.head, true)),
            None => pair.receive.as_ref().map(|work| (work, work.consumed, false)),
        }
    }

    pub(super) fn posted_receives(&self, pair: &QueuePair, bus: &mut Bus) -> Vec<Receive> {
        let Some((work, mut index, linked)) = self.source(pair) else { return Vec::new() };
        let posted = (0..work.posted_receives(bus)).map_while(|_| {
            let (receive, next) = read(work, bus, index, linked)?;
            index = next;
            Some(receive)
        });
        posted.collect()
    }

    pub(crate) fn forget_shared_queue(&mut self, number: u32) {
        self.shared_queues.remove(&number);
    }
}

impl Model {
    pub(crate) fn create_shared_queue(&mut self, call: Call<CreateReceivePool>) -> Outcome {
        let storage = Storage::of(call.input.ctx().wq(), call.list);
        call.reply.set_rmpn(self.add_shared_queue(*call.input.ctx(), None, storage, Vec::new())?);
        Ok(())
    }

    pub(super) fn add_shared_queue(
        &mut self,
        context: ReceivePoolContext,
        extended: Option<ExtendedQueueContext>,
        storage: Storage,
        mut needs: Vec<Object>,
    ) -> Result<u32, Refusal> {
        let (mut ring, general) = (*context.wq(), self.function.capabilities.general());
        ensure(ring.wq_type() == WorkQueueType::LINKED_LIST, "requests that name the next belong in a list")?;
        ensure(ring.log_wq_sz() <= general.log_max_srq_sz(), "the queue is too large")?;
        ensure(1 << ring.log_wq_stride() > NextSegment::SIZE, "the requests have no room for a buffer")?;
        // In memory, a list is laid out like any ring.
        ring.set_wq_type(WorkQueueType::CYCLIC);
        needs.push(ObjectKind::ProtectionDomain.numbered(ring.pd()));
        let work = self.create_work_queue(ObjectKind::ReceivePool, &ring, storage, needs)?;
        let number = work.object.number;
        self.function
            .objects
            .rdma
            .shared_queues
            .insert(number, SharedQueue { work, context, extended, head: 0 });
        Ok(number)
    }

    pub(crate) fn modify_shared_queue(&mut self, call: Call<ModifyReceivePool>) -> Outcome {
        let queue = existing(self.function.objects.rdma.shared_queues.get_mut(&call.input.rmpn()))?;
        let ready = [call.input.rmp_state(), call.input.ctx().state()] == [ReceivePoolState::READY; 2];
        ensure(ready && call.input.bitmask().get() == 1, "only the limit of a shared queue can be changed")?;
        queue.arm(call.input.ctx().wq().lwm())
    }

    pub(crate) fn query_shared_queue(&mut self, call: Call<QueryReceivePool>) -> Outcome {
        let queue = existing(self.function.objects.rdma.shared_queues.get(&call.input.rmpn()))?;
        *call.reply.rmp_context_mut() = queue.context;
        call.reply.rmp_context_mut().wq_mut().set_hw_counter(queue.work.consumed.into());
        Ok(())
    }

    /// Takes the next receive request, or counts the lack of one.
    pub(super) fn take_receive(&mut self, pair: &mut QueuePair) -> Option<Receive> {
        if let Some(receive) = pair.responder.receive.take() {
            return Some(receive);
        }
        let objects = &mut self.function.objects;
        let source = objects.rdma.source(pair);
        let posted = source.map_or(0, |(work, ..)| match pair.context.cd_slave_receive() {
            true => pair.responder.enabled.wrapping_sub(work.consumed),
            false => work.posted_receives(&mut self.bus),
        });
        let Some((work, index, linked)) = source.filter(|_| posted > 0) else {
            let counters = objects.out_of_buffer.entry(pair.context.counter_set_id().into());
            counters.and_modify(|dropped| *dropped = dropped.wrapping_add(1));
            return None;
        };
        let (mut receive, next) = read(work, &mut self.bus, index, linked)?;
        work.footprint.take();
        if self.faults.strikes(Fault::ReceiveError) {
            // No key belongs to this domain.
            receive.user = KeyUser { domain: u32::MAX, reserved_key: false, ..receive.user };
        }
        if receive.parts.iter().any(|part| part.length() == 0) {
            self.bus.violate(Violation::EmptyDataSegment { queue: work.object, index });
        }
        if let Some(ring) = &mut pair.receive {
            ring.consumed = next;
        } else if let Some(number) = pair.shared_queue()
            && let Some(queue) = objects.rdma.shared_queues.get_mut(&number)
        {
            (queue.head, queue.work.consumed) = (next, queue.work.consumed.wrapping_add(1));
            if posted - 1 < queue.context.wq().lwm() {
                queue.context.wq_mut().set_lwm(0);
                self.raise_queue_event(EventType::SHARED_QUEUE_LIMIT, number);
            }
        }
        Some(receive)
    }

    pub(super) fn complete_receive(&mut self, pair: &QueuePair, receive: &Receive, entry: CompletionEntry) {
        self.complete_for(pair, pair.receive_completions(), receive.index, entry);
    }

    pub(super) fn fail_receive(&mut self, pair: &QueuePair, receive: &Receive, failure: Failure) {
        if failure == Failure::LENGTH {
            tally!(self, pair, resp_local_length_error);
        }
        self.receive_error(pair, receive.index, failure);
    }

    fn receive_error(&mut self, pair: &QueuePair, index: u16, failure: Failure) {
        tally!(self, pair, resp_cqe_error);
        if failure == Failure::FLUSHED {
            tally!(self, pair, resp_cqe_flush_error);
        }
        self.complete_for(
            pair,
            pair.receive_completions(),
            index,
            failure.entry(CompletionOpcode::RECEIVE_ERROR),
        );
    }

    /// Flushes the request in hand, and those of the queue pair's own ring.
    pub(super) fn flush_receives(&mut self, pair: &mut QueuePair) {
        if let Some(receive) = pair.responder.receive.take() {
            self.receive_error(pair, receive.index, Failure::FLUSHED);
        }
        let Some(ring) = &mut pair.receive else { return };
        let (first, posted) = (ring.consumed, ring.posted_receives(&mut self.bus));
        ring.consumed = first.wrapping_add(posted);
        for ahead in 0..posted {
            self.receive_error(pair, first.wrapping_add(ahead), Failure::FLUSHED);
        }
    }
}
