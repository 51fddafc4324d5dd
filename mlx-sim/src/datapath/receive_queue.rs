//! Receive queues: their commands, and a frame's way into their buffers.

use std::borrow::Cow;

use mlx_regs::completion::{CompletionEntry, CompletionOpcode};
use mlx_regs::work_queue::{
    CreateReceiveQueue, DestroyReceiveQueue, ModifyReceiveQueue, QueryReceiveQueue, QueueState,
    ReceiveQueueContext,
};

use super::completions::Failure;

use super::packet::{ADDRESS_BYTES, CUSTOMER_TAG, Headers, TAG_BYTES};
use super::strides::Strides;
use super::work_queue::change_state;

use crate::firmware::{Call, Outcome, ensure, existing};

use crate::model::Model;
use crate::{Object, ObjectKind};

/// The bits of MODIFY_RQ's `modify_bitmask`.
const MODIFY_STRIPPING: u64 = 1 << 1;
const MODIFY_COUNTERS: u64 = 1 << 3;
/// The value of `mem_rq_type` for a queue on a pool.
const SHARED_RING: u8 = 1;

pub(super) struct ReceiveQueue {
    /// The queue itself, or the pool whose ring it uses.
    pub(super) ring: Object,
    pub(super) state: QueueState,
    context: ReceiveQueueContext,
}

/// Linux makes its drop queue without a protection domain, so 0 stands for none, as it does for counters.
fn needs(context: &ReceiveQueueContext) -> Vec<Object> {
    let optional = [
        ObjectKind::ProtectionDomain.numbered(context.wq().pd()),
        ObjectKind::QueueCounters.numbered(context.counter_set_id()),
        ObjectKind::ReceivePool.numbered(if context.mem_rq_type() == SHARED_RING {
            context.rmpn()
        } else {
            0
        }),
    ];
    let named = optional.into_iter().filter(|object| object.number != 0);
    named.chain([ObjectKind::CompletionQueue.numbered(context.cqn())]).collect()
}

impl Model {
    pub(crate) fn create_receive_queue(&mut self, call: Call<CreateReceiveQueue>) -> Outcome {
        let context = *call.input.ctx();
        ensure(context.state() == QueueState::RESET, "a queue starts in the reset state")?;
        if context.hairpin() {
            let counters = needs(&context).into_iter().filter(|need| need.kind == ObjectKind::QueueCounters);
            call.reply.set_rqn(self.create_hairpin_queue(
                ObjectKind::ReceiveQueue,
                context.wq(),
                counters.collect(),
            )?);
            return Ok(());
        }
        let general = self.ethernet_limits()?;
        ensure(
            context.mem_rq_type() <= general.mem_rq_rmp().into(),
            "the function has no shared receive pools",
        )?;
        let plain = !(context.scatter_fcs() || context.delay_drop_en());
        ensure(plain, "the function lacks this kind of queue")?;
        self.choose_clock(context.ts_format(), general.rq_ts_format(), context.cqn())?;
        let (number, ring) = if context.mem_rq_type() == SHARED_RING {
            let (ledger, pool) =
                (&mut self.function.objects.ledger, ObjectKind::ReceivePool.numbered(context.rmpn()));
            existing(self.function.objects.receive_rings.get(&pool))?;
            (ledger.create(ObjectKind::ReceiveQueue, 1 << general.log_max_rq(), needs(&context))?, pool)
        } else {
            let own = self.create_receive_ring(
                ObjectKind::ReceiveQueue,
                context.wq(),
                call.list,
                needs(&context),
                context.rlky(),
            )?;
            (own.number, own)
        };
        call.reply.set_rqn(number);
        self.function
            .objects
            .receive_queues
            .insert(number, ReceiveQueue { ring, state: context.state(), context });
        Ok(())
    }

    pub(crate) fn modify_receive_queue(&mut self, call: Call<ModifyReceiveQueue>) -> Outcome {
        let (object, wanted) = (ObjectKind::ReceiveQueue.numbered(call.input.rqn()), call.input.ctx());
        if self.is_hairpin(object) {
            let (states, peer) = (
                [call.input.rq_state(), wanted.state()],
                ObjectKind::SendQueue.numbered(wanted.hairpin_peer_sq()),
            );
            return self.modify_hairpin_queue(object, states, peer, wanted.hairpin_peer_vhca());
        }
        let objects = &mut self.function.objects;
        let queue = existing(objects.receive_queues.get_mut(&call.input.rqn()))?;
        let (select, mut context) = (call.input.modify_bitmask(), queue.context);
        let counters =
            if self.function.capabilities.general().modify_rq_counter_set_id() { MODIFY_COUNTERS } else { 0 };
        ensure(
            select & !(MODIFY_STRIPPING | counters) == 0,
            "this setting of a receive queue cannot be changed",
        )?;
        if select & MODIFY_STRIPPING != 0 {
            context.set_vsd(wanted.vsd());
        }
        if select & MODIFY_COUNTERS != 0 {
            context.set_counter_set_id(wanted.counter_set_id());
        }
        objects.ledger.require(&needs(&context))?;
        change_state(&mut queue.state, call.input.rq_state(), wanted.state())?;
        queue.context = context;
        if queue.state == QueueState::RESET {
            objects.receive_rings.entry(object).and_modify(|own| {
                own.work.consumed = 0;
                own.strides.iter_mut().for_each(Strides::restart);
            });
        }
        objects.ledger.set_needs(object, needs(&context))?;
        self.end_run(context.cqn());
        self.flush_receive_queue(call.input.rqn());
        Ok(())
    }

    pub(crate) fn query_receive_queue(&mut self, call: Call<QueryReceiveQueue>) -> Outcome {
        let queue = existing(self.function.objects.receive_queues.get(&call.input.rqn()))?;
        let context = call.reply.rq_context_mut();
        *context = queue.context;
        let consumed = self.function.objects.receive_rings[&queue.ring].work.consumed;
        context.set_state(queue.state).wq_mut().set_hw_counter(consumed.into());
        Ok(())
    }

    pub(crate) fn destroy_receive_queue(&mut self, call: Call<DestroyReceiveQueue>) -> Outcome {
        let object = ObjectKind::ReceiveQueue.numbered(call.input.rqn());
        if self.is_hairpin(object) {
            return self.destroy_hairpin_queue(object);
        }
        let objects = &mut self.function.objects;
        objects.ledger.destroy(object)?;
        objects.receive_queues.remove(&object.number);
        objects.receive_rings.remove(&object);
        objects.merges.remove(&object.number);
        Ok(())
    }

    /// Puts a frame in the queue's next request. `entry` holds what the card has found out about it.
    pub(super) fn receive(
        &mut self,
        number: u32,
        frame: &[u8],
        headers: &Headers,
        mut entry: CompletionEntry,
    ) {
        let objects = &mut self.function.objects;
        let Some(queue) = objects.receive_queues.get(&number) else { return };
        if queue.state != QueueState::READY {
            return self.flush_receive_queue(number);
        }
        let ring = queue.ring;
        if objects.receive_rings[&ring]
            .strides
            .as_ref()
            .is_some_and(|strides| strides.needs_filler(frame.len()))
        {
            self.finish_receive(
                number,
                *{ CompletionEntry::ZERO }.set_opcode(CompletionOpcode::RECEIVED).set_filler(true),
            );
            return self.receive(number, frame, headers, entry);
        }
        if objects.receive_rings[&ring].work.posted_receives(&mut self.bus) == 0 {
            let counters = objects.out_of_buffer.entry(queue.context.counter_set_id().into());
            counters.and_modify(|dropped| *dropped = dropped.wrapping_add(1));
            return;
        }

        let strips = !queue.context.vsd();
        let (arrived, mut frame) = (frame, Cow::Borrowed(frame));
        // `vsd` disables stripping, so a context of zeros strips.
        let stripped = headers.tag.filter(|&(kind, _)| strips && kind == CUSTOMER_TAG);
        if stripped.is_some() {
            frame.to_mut().drain(ADDRESS_BYTES..ADDRESS_BYTES + TAG_BYTES);
        }
        self.vary_findings(arrived, &frame, headers, &mut entry);
        if let Some((_, control)) = stripped {
            entry.set_vlan_stripped(true).set_vlan_info(control);
        }
        entry.set_opcode(CompletionOpcode::RECEIVED).set_byte_cnt(frame.len() as u32);
        let injected = self.faults.strikes(crate::Fault::ReceiveError);
        match if injected { Err(Failure::RECEIVE_KEY) } else { self.scatter(ring, &frame) } {
            Ok(()) => self.finish_receive(number, entry),
            Err(failure) => {
                self.finish_receive(number, failure.entry(CompletionOpcode::RECEIVE_ERROR));
                // A frame that is too long costs only its request.
                if failure != Failure::LENGTH {
                    self.function
                        .objects
                        .receive_queues
                        .entry(number)
                        .and_modify(|queue| queue.state = QueueState::ERROR);
                    self.flush_receive_queue(number);
                }
            }
        }
    }

    /// Uses up the next request. As on a real card, the completion does not hold the queue's number.
    fn finish_receive(&mut self, number: u32, mut entry: CompletionEntry) {
        let objects = &mut self.function.objects;
        let Some(queue) = objects.receive_queues.get(&number) else { return };
        let Some(ring) = objects.receive_rings.get_mut(&queue.ring) else { return };
        entry.set_wqe_counter(ring.work.consumed).set_user_index(queue.context.user_index());
        let request = ring.current();
        if ring.strides.as_mut().is_none_or(|strides| strides.complete(&mut entry, request)) {
            ring.advance(&mut self.bus);
        }
        let completions = queue.context.cqn();
        let overtakes =
            self.options.ethernet.completes_out_of_order && queue.context.mem_rq_type() == SHARED_RING;
        let late = |fault| if let crate::Fault::LateReceive(delay) = fault { Some(delay) } else { None };
        match self.faults.strike(late) {
            Some(delay) => self.schedule(delay, crate::model::Work::Completion { queue: completions, entry }),
            None if overtakes => self.complete_out_of_order(completions, entry),
            None => self.complete(completions, entry),
        }
    }

    /// Completes every posted request of a queue that is in error and wants that.
    fn flush_receive_queue(&mut self, number: u32) {
        let queue = self.function.objects.receive_queues.get(&number);
        let queue =
            queue.filter(|queue| queue.state == QueueState::ERROR && queue.context.flush_in_error_en());
        // The requests of a pool are not one queue's to flush.
        let own =
            queue.and(self.function.objects.receive_rings.get(&ObjectKind::ReceiveQueue.numbered(number)));
        for _ in 0..own.map_or(0, |ring| ring.work.posted_receives(&mut self.bus)) {
            self.finish_receive(number, Failure::FLUSHED.entry(CompletionOpcode::RECEIVE_ERROR));
        }
    }
}
