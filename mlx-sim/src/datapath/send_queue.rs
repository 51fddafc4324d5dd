//! Send queues: their commands, their doorbell, and the walk along their ring.

use std::ops::Range;
use std::time::Duration;

use mlx_regs::completion::{CompletionEntry, CompletionOpcode};
use mlx_regs::work_queue::{
    CreateSendInterface, CreateSendQueue, DestroySendInterface, DestroySendQueue, ModifySendQueue,
    QuerySendQueue, QueueState, SendQueueContext,
};
use mlx_regs::work_request::{BLOCK_SIZE, ControlSegment, SEGMENT_SIZE};

use super::completions::Failure;
use super::pacing::MODIFY_RATE;
use super::send_request::buffers;
use super::send_ring::Posted;
use super::work_queue::WorkQueue;
use crate::firmware::{Call, Outcome, ensure, existing, padded};
use crate::ledger::overlap;
use crate::model::{Model, Work};
use crate::ring::Storage;
use crate::{Direction, InlineMode, Object, ObjectKind, Violation};

pub(super) struct SendQueue {
    pub(super) work: WorkQueue,
    pub(super) context: SendQueueContext,
    /// That of the queue's send interface, if it has one.
    pub(super) transport_domain: Option<u32>,
    posted: Posted,
    /// When its rate lets it send again.
    paced_until: Duration,
}

impl Model {
    pub(crate) fn create_send_interface(&mut self, call: Call<CreateSendInterface>) -> Outcome {
        let (context, limit) = (call.input.ctx(), 1 << self.ethernet_limits()?.log_max_tis());
        ensure(!context.tls_en() && context.underlay_qpn() == 0, "TLS and underlays are not modelled")?;
        let objects = &mut self.function.objects;
        let needs = vec![ObjectKind::TransportDomain.numbered(context.transport_domain())];
        let number = objects.ledger.create(ObjectKind::SendInterface, limit, needs)?;
        objects.send_interfaces.insert(number, context.transport_domain());
        call.reply.set_tisn(number);
        Ok(())
    }

    pub(crate) fn destroy_send_interface(&mut self, call: Call<DestroySendInterface>) -> Outcome {
        self.function.objects.ledger.destroy(ObjectKind::SendInterface.numbered(call.input.tisn()))?;
        self.function.objects.send_interfaces.remove(&call.input.tisn());
        Ok(())
    }

    pub(crate) fn create_send_queue(&mut self, call: Call<CreateSendQueue>) -> Outcome {
        let (context, ethernet) = (*call.input.ctx(), &self.function.capabilities.ethernet);
        ensure(context.state() == QueueState::RESET, "a queue starts in the reset state")?;
        if context.hairpin() {
            call.reply.set_sqn(self.create_hairpin_queue(ObjectKind::SendQueue, context.wq(), Vec::new())?);
            return Ok(());
        }
        ensure(context.tis_lst_sz() <= 1, "a queue has at most one send interface")?;
        ensure(context.min_wqe_inline_mode() <= InlineMode::TCP_UDP, "there is no such inline mode")?;
        ensure(
            (!context.allow_swp() || ethernet.swp()) && (!context.reg_umr() || ethernet.reg_umr_sq()),
            "the function lacks this kind of queue",
        )?;
        let multi_packet = ethernet.multi_pkt_send_wqe() != 0 || ethernet.enhanced_multi_pkt_send_wqe();
        ensure(multi_packet || !context.allow_multi_pkt_send_wqe(), "the function has no multi-packet send")?;
        let clocks = self.function.capabilities.general().sq_ts_format();
        self.choose_clock(context.ts_format(), clocks, context.cqn())?;

        let interface =
            (context.tis_lst_sz() == 1).then(|| ObjectKind::SendInterface.numbered(context.tis_num_0()));
        let mut needs = vec![
            ObjectKind::CompletionQueue.numbered(context.cqn()),
            ObjectKind::ProtectionDomain.numbered(context.wq().pd()),
            ObjectKind::DoorbellPage.numbered(context.wq().uar_page()),
        ];
        needs.extend(interface);
        let storage = Storage::of(context.wq(), call.list);
        let mut work = self.create_work_queue(ObjectKind::SendQueue, context.wq(), storage, needs)?;
        work.reserved_key = context.rlky();
        call.reply.set_sqn(work.object.number);
        let objects = &mut self.function.objects;
        let transport_domain =
            interface.and_then(|interface| objects.send_interfaces.get(&interface.number).copied());
        let queue = SendQueue {
            work,
            context,
            transport_domain,
            posted: Posted::default(),
            paced_until: Duration::ZERO,
        };
        if !self.options.ethernet.filters_younger_queues {
            for unknown in objects.unfiltered.values_mut() {
                unknown.insert(queue.work.object.number);
            }
        }
        objects.send_queues.insert(queue.work.object.number, queue);
        Ok(())
    }

    pub(crate) fn modify_send_queue(&mut self, call: Call<ModifySendQueue>) -> Outcome {
        let (number, wanted) = (call.input.sqn(), call.input.ctx());
        if self.is_hairpin(ObjectKind::SendQueue.numbered(number)) {
            let (states, peer) = (
                [call.input.sq_state(), wanted.state()],
                ObjectKind::ReceiveQueue.numbered(wanted.hairpin_peer_rq()),
            );
            return self.modify_hairpin_queue(
                ObjectKind::SendQueue.numbered(number),
                states,
                peer,
                wanted.hairpin_peer_vhca(),
            );
        }
        let (objects, select) = (&mut self.function.objects, call.input.modify_bitmask());
        let queue = existing(objects.send_queues.get_mut(&number))?;
        let (from, to, rate) =
            (call.input.sq_state(), wanted.state(), wanted.packet_pacing_rate_limit_index());
        let paces = self.function.capabilities.scheduling.packet_pacing() && to == QueueState::READY;
        ensure(
            select == 0 || select == MODIFY_RATE && paces,
            "this setting of a send queue cannot be changed",
        )?;
        ensure(select == 0 || rate == 0 || objects.rates.contains_key(&rate), "the table has no such rate")?;
        // Linux's raw queue pairs keep their send queue in reset until they are ready to send.
        if [queue.work.state, from] == [QueueState::RESET; 2]
            && [QueueState::RESET, QueueState::ERROR].contains(&to)
        {
            queue.work.state = to;
        } else {
            queue.work.change_state(from, to)?;
        }
        // Assumed, as the worse case: a queue that is reset loses its rate.
        if select == MODIFY_RATE || to == QueueState::RESET {
            queue.context.set_packet_pacing_rate_limit_index(rate);
            queue.paced_until = Duration::ZERO;
        }
        let posted = queue.posted.until;
        match queue.work.state {
            QueueState::RESET => {
                queue.posted = Posted::default();
                self.cancel_sends(number);
            }
            QueueState::ERROR => self.run_send_queue(number, posted),
            _ if select == MODIFY_RATE => self.run_send_queue(number, posted),
            _ => {}
        }
        Ok(())
    }

    pub(crate) fn query_send_queue(&mut self, call: Call<QuerySendQueue>) -> Outcome {
        let queue = existing(self.function.objects.send_queues.get(&call.input.sqn()))?;
        let context = call.reply.sq_context_mut();
        *context = queue.context;
        context.set_state(queue.work.state);
        context.wq_mut().set_hw_counter(queue.work.consumed.into()).set_sw_counter(queue.posted.until.into());
        Ok(())
    }

    pub(crate) fn destroy_send_queue(&mut self, call: Call<DestroySendQueue>) -> Outcome {
        let object = ObjectKind::SendQueue.numbered(call.input.sqn());
        if self.is_hairpin(object) {
            return self.destroy_hairpin_queue(object);
        }
        self.function.objects.ledger.destroy(object)?;
        self.function.objects.send_queues.remove(&call.input.sqn());
        self.cancel_sends(call.input.sqn());
        Ok(())
    }

    fn cancel_sends(&mut self, number: u32) {
        self.cancel(|work| matches!(work, Work::Send { queue, .. } if *queue == number));
    }

    /// `written` is the start of the last request posted: eight bytes, or more through BlueFlame.
    pub(crate) fn ring_send_queue(&mut self, page: u32, written: &[u8]) {
        let number = padded::<ControlSegment>(written).queue_number();
        if self.function.objects.rdma.has_pair(number) {
            return self.ring_queue_pair(page, written);
        }
        let object = ObjectKind::SendQueue.numbered(number);
        let queue = self.function.objects.send_queues.get_mut(&number);
        let Some(queue) = queue.filter(|queue| queue.context.wq().uar_page() == page) else {
            return self.bus.violate(Violation::StrayDoorbell { queue: object, page });
        };
        if queue.work.state == QueueState::RESET {
            return self.bus.violate(Violation::QueueNotReady { queue: object });
        }
        self.bus.counters.doorbells += 1;
        let Some(mut until) = queue.posted.announce(&queue.work, &mut self.bus, written) else { return };
        if self.faults.strikes(crate::Fault::MissedDoorbell) {
            let Ok(record) = self.bus.load(queue.work.record + 4) else { return };
            until = record as u16;
            queue.posted.until = until;
        }
        if self.options.firmware.late {
            self.schedule(self.options.firmware.send_time, Work::Send { queue: number, until });
        } else {
            self.run_send_queue(number, until);
        }
    }

    pub(crate) fn run_send_queue(&mut self, number: u32, until: u16) {
        // Taken out, so that sending can use the rest of the card.
        let Some(mut queue) = self.function.objects.send_queues.remove(&number) else { return };
        while self.bus.master
            && (1..=queue.posted.until.wrapping_sub(queue.work.consumed))
                .contains(&until.wrapping_sub(queue.work.consumed))
        {
            if queue.work.state == QueueState::READY && queue.paced_until > self.now {
                self.cancel_sends(number);
                self.schedule(
                    queue.paced_until - self.now,
                    Work::Send { queue: number, until: queue.posted.until },
                );
                break;
            }
            let (index, sent) = (queue.work.consumed, self.function.vport.bytes_sent());
            let Ok(request) = queue.posted.take(&queue.work, &mut self.bus, index) else {
                queue.work.state = QueueState::ERROR;
                break;
            };
            self.bus.counters.count_read(request.len());
            queue.work.consumed = index.wrapping_add((request.len() / BLOCK_SIZE) as u16);
            self.finish_request(&mut queue, index, &request);
            let (rate, bytes) = (
                queue.context.packet_pacing_rate_limit_index(),
                self.function.vport.bytes_sent().wrapping_sub(sent),
            );
            queue.paced_until = self.now + self.paced_time(rate, bytes);
        }
        self.function.objects.send_queues.insert(number, queue);
    }

    fn finish_request(&mut self, queue: &mut SendQueue, index: u16, request: &[u8]) {
        let (control, number): (ControlSegment, _) = (padded(request), queue.work.object.number);
        let segments = request.get(..usize::from(control.segments()) * SEGMENT_SIZE);
        self.log_send(number, None, request);
        let outcome = match segments {
            _ if queue.work.state == QueueState::ERROR => Err(Failure::FLUSHED),
            _ if self.faults.strikes(crate::Fault::SendError) => Err(Failure::SEND_KEY),
            Some(segments @ [_, ..]) if control.index() == index && control.queue_number() == number => {
                self.send(queue, &control, &segments[SEGMENT_SIZE..])
            }
            _ => Err(Failure::MALFORMED),
        };
        let mut entry = match outcome {
            Ok(()) if control.signalled() => CompletionEntry::ZERO,
            Ok(()) => return,
            Err(Failure::FLUSHED) if !queue.context.flush_in_error_en() => return,
            Err(failure) => {
                queue.work.state = QueueState::ERROR;
                failure.entry(CompletionOpcode::SEND_ERROR)
            }
        };
        entry.set_wqe_counter(index).set_user_index(queue.context.user_index());
        entry.set_sop_drop_qpn(u32::from(control.opcode().0) << 24 | number);
        self.complete(queue.context.cqn(), entry);
    }

    /// The queue, if any, that has yet to read a buffer in `range`.
    pub(crate) fn send_buffer_holder(&mut self, range: &Range<u64>) -> Option<Object> {
        let objects = &self.function.objects;
        for queue in objects.send_queues.values().filter(|queue| queue.work.state == QueueState::READY) {
            let mut counter = queue.work.consumed;
            while counter != queue.posted.until {
                let request = queue.posted.read(&queue.work, &mut self.bus, counter).ok()?;
                counter = counter.wrapping_add((request.len() / BLOCK_SIZE) as u16);
                let mut memory = buffers(&request).into_iter().filter_map(|buffer| {
                    objects.translate(&queue.work, &buffer, buffer.byte_count() as usize, Direction::Read)
                });
                if memory.any(|pieces| pieces.iter().any(|piece| overlap(piece, range))) {
                    return Some(queue.work.object);
                }
            }
        }
        None
    }
}
