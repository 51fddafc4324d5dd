//! Completion queues: their entries, their arming, and the moderation of their events.

use std::time::Duration;

use mlx_regs::Status;
use mlx_regs::completion::{
    CompletionEntry, CompletionOpcode, CompletionQueueContext, CompletionSyndrome, CreateCompletionQueue,
    DestroyCompletionQueue, ErrorEntry, MiniEntry, ModifyCompletionQueue, QueryCompletionQueue,
};
use mlx_regs::doorbell::{CompletionArm, INDEX_MASK};
use mlx_regs::event::{CompletionEvent, CompletionQueueErrorEvent, CompletionQueueFault, EventType};
use zerocopy::IntoBytes;

use super::compression::{CHECKSUM, HASH};
use crate::firmware::{Call, Outcome, Refusal, ensure, existing, padded, refuse};
use crate::ledger::span;
use crate::model::{Model, Work};
use crate::ring::{self, Ring, Storage, lead};
use crate::{Direction, Fault, ObjectKind, Violation};

/// The bits of MODIFY_CQ's field selector. Source: Linux 6.12, include/linux/mlx5/cq.h.
const MODIFY_PERIOD: u32 = 1 << 0;
const MODIFY_COUNT: u32 = 1 << 1;
const MODIFY_PERIOD_MODE: u32 = 1 << 4;
/// Its `op_mod` for resizing, and the selector's bits then: the size, the page offset and the page size.
const RESIZE: u16 = 1;
const WHOLE_RING: u32 = 0b111;
/// The `cq_period_mode` in which the period starts at the last event, rather than at the next completion.
const FROM_EVENT: u8 = 0;
/// The `status` of a context, as `CQC_STATUS_` has it.
const OVERFLOW: u8 = 0x9;
const WRITE_FAIL: u8 = 0xa;
/// The bit of `op_own` that most real error entries have set.
const SOLICITED: u8 = 1 << 1;

/// Why a work request failed: the syndrome, the vendor's, and the hardware's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Failure(CompletionSyndrome, u8, u8);

/// These are from public dumps of real completions, except where they are marked as assumed.
impl Failure {
    pub(crate) const MISSING_INLINE: Self = Self(CompletionSyndrome::LOCAL_LENGTH, 0x68, 0x60);
    pub(crate) const MALFORMED: Self = Self(CompletionSyndrome::LOCAL_OPERATION, 0x68, 0x01);
    pub(crate) const SEND_KEY: Self = Self(CompletionSyndrome::LOCAL_PROTECTION, 0x52, 0x93);
    pub(crate) const RECEIVE_KEY: Self = Self(CompletionSyndrome::LOCAL_PROTECTION, 0x32, 0x93);
    pub(crate) const UNMAPPED: Self = Self(CompletionSyndrome::LOCAL_PROTECTION, 0x51, 0x02);
    pub(crate) const FLUSHED: Self = Self(CompletionSyndrome::FLUSHED, 0xf9, 0x01);
    pub(crate) const UNPADDED_TRANSLATIONS: Self = Self(CompletionSyndrome::LOCAL_OPERATION, 0x68, 0x86);
    pub(crate) const TOO_MANY_TRANSLATIONS: Self = Self(CompletionSyndrome::WINDOW_BIND, 0x78, 0x0f);
    pub(crate) const KEY_STATE: Self = Self(CompletionSyndrome::WINDOW_BIND, 0x78, 0x08);
    pub(crate) const REMOTE_INVALID_REQUEST: Self = Self(CompletionSyndrome::REMOTE_INVALID_REQUEST, 0x8a, 0);
    pub(crate) const REMOTE_ACCESS: Self = Self(CompletionSyndrome::REMOTE_ACCESS, 0x88, 0);
    pub(crate) const REMOTE_OPERATION: Self = Self(CompletionSyndrome::REMOTE_OPERATION, 0x89, 0);
    pub(crate) const RETRIES_EXCEEDED: Self = Self(CompletionSyndrome::RETRIES_EXCEEDED, 0x81, 0);
    // From here on, the vendor's syndromes are assumed.
    pub(crate) const NEVER_READY: Self = Self(CompletionSyndrome::RECEIVER_NOT_READY, 0x87, 0);
    pub(crate) const BAD_RESPONSE: Self = Self(CompletionSyndrome::BAD_RESPONSE, 0, 0);
    pub(crate) const LOCAL_ACCESS: Self = Self(CompletionSyndrome::LOCAL_ACCESS, 0, 0);
    pub(crate) const LENGTH: Self = Self(CompletionSyndrome::LOCAL_LENGTH, 0x68, 0);

    pub(crate) fn entry(self, opcode: CompletionOpcode) -> CompletionEntry {
        let mut entry = ErrorEntry::ZERO;
        entry.set_op_own(SOLICITED).set_opcode(opcode).set_syndrome(self.0).set_vendor_err_synd(self.1);
        entry.set_hw_error_syndrome(self.2);
        zerocopy::transmute!(entry)
    }
}

pub(super) struct CompletionQueue {
    context: CompletionQueueContext,
    ring: Ring,
    produced: u32,
    /// The value of `produced` after the last entry that was solicited.
    solicited: u32,
    arm: Option<CompletionArm>,
    /// Whether the arm has been met, and the event only waits for the moderation period.
    moderating: bool,
    events: u32,
    last_event: Duration,
    failed: bool,
}

impl CompletionQueue {
    pub(super) fn mini_format(&self) -> u8 {
        self.context.mini_cqe_res_format()
    }
}

fn is_preset(last_word: u32) -> bool {
    last_word & 1 != 0 || last_word & 0xf0 == 0xf0
}

impl Model {
    fn completion_ring(&mut self, context: &CompletionQueueContext, pages: &[u8]) -> Result<Ring, Refusal> {
        let general = self.function.capabilities.general();
        ensure(context.log_cq_size() <= general.log_max_cq_sz(), "the queue is too large")?;
        ensure(context.cqe_sz() <= 1, "entries have 64 or 128 bytes")?;
        let mut storage = Storage::new(pages, context.log_page_size(), context.page_offset());
        storage.ring(&mut self.bus, context.log_cq_size(), 6 + context.cqe_sz(), Direction::Write)
    }

    /// Has a queue hold a ring that the driver has preset, in place of any other.
    fn hold_completion_ring(&mut self, number: u32, ring: &Ring, record: u64) {
        let (object, ledger) =
            (ObjectKind::CompletionQueue.numbered(number), &mut self.function.objects.ledger);
        ledger.release(object);
        ledger.hold(object, ring.memory().chain([span(record, 8)]));
        ring.check_created(&mut self.bus, object, is_preset);
    }

    pub(crate) fn create_completion_queue(&mut self, call: Call<CreateCompletionQueue>) -> Outcome {
        let (context, general) = (*call.input.cq_context(), *self.function.capabilities.general());
        ensure(!context.cc(), "collapsed queues are not modelled")?;
        ensure(
            context.cq_period_mode() <= general.cq_period_start_from_cqe().into(),
            "this moderation mode is absent",
        )?;
        let basic = context.cqe_compression_layout() | context.cqe_sz() == 0
            && matches!(context.mini_cqe_res_format(), HASH | CHECKSUM);
        ensure(
            !context.cqe_comp_en() || general.cqe_compression() && basic,
            "this kind of compression is absent",
        )?;
        ring::record(&mut self.bus, context.dbr_addr())?;
        let ring = self.completion_ring(&context, call.list)?;

        let objects = &mut self.function.objects;
        let needs = vec![
            ObjectKind::DoorbellPage.numbered(context.uar_page()),
            ObjectKind::EventQueue.numbered(context.c_eqn_or_apu_element()),
        ];
        let number = objects.ledger.create(ObjectKind::CompletionQueue, 1 << general.log_max_cq(), needs)?;
        self.hold_completion_ring(number, &ring, context.dbr_addr());
        let queue = CompletionQueue {
            context,
            ring,
            produced: 0,
            solicited: 0,
            arm: None,
            moderating: false,
            events: 0,
            last_event: Duration::ZERO,
            failed: false,
        };
        self.function.objects.completion_queues.insert(number, queue);
        call.reply.set_cqn(number);
        Ok(())
    }

    pub(crate) fn modify_completion_queue(&mut self, call: Call<ModifyCompletionQueue>) -> Outcome {
        if call.input.op_mod() == RESIZE && self.function.capabilities.general().cq_resize() {
            return self.resize_completion_queue(call);
        }
        let queue = existing(self.function.objects.completion_queues.get_mut(&call.input.cqn()))?;
        let (select, wanted) =
            (call.input.modify_field_select_resize_field_select().get(), call.input.cq_context());
        let mode =
            if self.function.capabilities.general().cq_period_mode_modify() { MODIFY_PERIOD_MODE } else { 0 };
        let moderation_only =
            call.input.op_mod() == 0 && select & !(MODIFY_PERIOD | MODIFY_COUNT | mode) == 0;
        ensure(moderation_only, "only the moderation and the size can be changed")?;
        if select & MODIFY_PERIOD_MODE != 0 {
            ensure(wanted.cq_period_mode() <= 1, "this moderation mode is absent")?;
            queue.context.set_cq_period_mode(wanted.cq_period_mode());
        }
        if select & MODIFY_PERIOD != 0 {
            queue.context.set_cq_period(wanted.cq_period());
        }
        if select & MODIFY_COUNT != 0 {
            queue.context.set_cq_max_count(wanted.cq_max_count());
        }
        Ok(())
    }

    /// A last entry marks the end of the old ring. The driver moves those before it one place on, to the new.
    fn resize_completion_queue(&mut self, call: Call<ModifyCompletionQueue>) -> Outcome {
        let (number, wanted) = (call.input.cqn(), call.input.cq_context());
        let select = call.input.modify_field_select_resize_field_select().get();
        self.end_run(number);
        let queue = existing(self.function.objects.completion_queues.get(&number))?;
        ensure(select == WHOLE_RING, "a new ring needs its size, its page size and its offset")?;
        ensure(wanted.cqe_sz() == queue.context.cqe_sz(), "the size of entries cannot change")?;
        if queue.failed {
            return refuse(Status::BAD_RESOURCE_STATE, "the queue has failed");
        }
        let (record, room) = (queue.context.dbr_addr(), queue.ring.entries().min(1 << wanted.log_cq_size()));
        if !queue.context.oi() && i64::from(lead(queue.produced, self.bus.load(record)?)) >= room.into() {
            return refuse(Status::TOO_MANY_COMPLETIONS, "the unread completions would not fit");
        }
        let ring = self.completion_ring(wanted, call.list)?;
        self.hold_completion_ring(number, &ring, record);
        self.write_completions(number, *{ CompletionEntry::ZERO }.set_opcode(CompletionOpcode::RESIZE), &[]);
        let queue = existing(self.function.objects.completion_queues.get_mut(&number))?;
        std::mem::replace(&mut queue.ring, ring).retire(&mut self.bus);
        queue.context.set_log_cq_size(wanted.log_cq_size());
        queue.context.set_log_page_size(wanted.log_page_size()).set_page_offset(wanted.page_offset());
        Ok(())
    }

    pub(crate) fn query_completion_queue(&mut self, call: Call<QueryCompletionQueue>) -> Outcome {
        let queue = existing(self.function.objects.completion_queues.get(&call.input.cqn()))?;
        *call.reply.cq_context_mut() = queue.context;
        call.reply.cq_context_mut().set_producer_counter(queue.produced & INDEX_MASK);
        Ok(())
    }

    pub(crate) fn destroy_completion_queue(&mut self, call: Call<DestroyCompletionQueue>) -> Outcome {
        let number = call.input.cqn();
        self.function.objects.ledger.destroy(ObjectKind::CompletionQueue.numbered(number))?;
        self.function
            .objects
            .completion_queues
            .remove(&number)
            .inspect(|queue| queue.ring.retire(&mut self.bus));
        self.function.objects.in_real_time.remove(&number);
        self.end_run(number);
        self.cancel(|work| matches!(work, Work::Moderation { queue } | Work::Completion { queue, .. } if *queue == number));
        Ok(())
    }

    /// A queue's doorbell page, and how many entries it has had.
    pub(crate) fn page_and_completions(&self, number: u32) -> Option<(u32, u32)> {
        let queue = self.function.objects.completion_queues.get(&number)?;
        Some((queue.context.uar_page(), queue.produced))
    }

    pub(crate) fn complete(&mut self, number: u32, entry: CompletionEntry) {
        match self.function.objects.completion_queues.get(&number) {
            Some(queue) if queue.context.cqe_comp_en() => self.compress(number, entry),
            _ => self.write_completions(number, entry, &[]),
        }
    }

    /// Stamps an entry and writes it, unless the queue is full. With `minis`, it is the title of their run.
    pub(super) fn write_completions(&mut self, number: u32, mut entry: CompletionEntry, minis: &[MiniEntry]) {
        let places = minis.len().max(1) as u32;
        let ticks = self.stamp(number);
        let queue = self.function.objects.completion_queues.get_mut(&number);
        let Some(queue) = queue.filter(|queue| !queue.failed) else { return };
        let object = ObjectKind::CompletionQueue.numbered(number);
        if self.faults.strikes(Fault::CompletionOverrun) {
            return self.fail_completion_queue(number, CompletionQueueFault::OVERRUN);
        }
        if !queue.context.oi() {
            let Ok(consumed) = self.bus.load(queue.context.dbr_addr()) else {
                return self.fail_completion_queue(number, CompletionQueueFault::ACCESS_VIOLATION);
            };
            let (consumed, produced) = (consumed & INDEX_MASK, queue.produced & INDEX_MASK);
            if lead(consumed, produced) > 0 {
                self.bus.violate(Violation::ConsumerAhead { queue: object, consumed, produced });
            } else if lead(produced, consumed) + places as i32 > queue.ring.entries() as i32 {
                self.bus.violate(Violation::Overrun { queue: object });
                return self.fail_completion_queue(number, CompletionQueueFault::OVERRUN);
            }
        }

        queue.ring.check_write(&mut self.bus, object, queue.produced, is_preset);
        let solicited = entry.op_own() & SOLICITED != 0;
        let has_tcp_timestamps = entry.lro_num_seg() != 0
            && entry.lro_tcppsh_abort_dupack() & super::merge::TIMESTAMPS_REPORTED != 0;
        if !has_tcp_timestamps
            && !matches!(entry.opcode(), CompletionOpcode::SEND_ERROR | CompletionOpcode::RECEIVE_ERROR)
        {
            entry.set_timestamp_h((ticks >> 32) as u32).set_timestamp_l(ticks as u32);
        }
        entry.set_owner(queue.ring.owner(queue.produced));
        let counter = (queue.produced & INDEX_MASK).to_be_bytes();
        entry.set_signature(entry.as_bytes().iter().chain(&counter).fold(0xff, |sum, byte| sum ^ byte));
        self.faults.corrupt_completion(entry.as_mut_bytes());
        for (first, array) in (0..).step_by(MiniEntry::PER_ARRAY).zip(minis.chunks(MiniEntry::PER_ARRAY)) {
            let place = queue.ring.address(queue.produced.wrapping_add(MiniEntry::array_offset(first)));
            self.bus.counters.count_write(CompletionEntry::SIZE);
            if self.bus.publish(place, padded::<CompletionEntry>(array.as_bytes()).as_bytes()).is_err() {
                return self.fail_completion_queue(number, CompletionQueueFault::ACCESS_VIOLATION);
            }
        }
        self.bus.counters.count_write(CompletionEntry::SIZE);
        // The first half of a long entry is for data, which the model never puts there.
        let place =
            queue.ring.address(queue.produced) + (queue.ring.entry_bytes() - CompletionEntry::SIZE) as u64;
        if self.bus.publish(place, entry.as_bytes()).is_err() {
            return self.fail_completion_queue(number, CompletionQueueFault::ACCESS_VIOLATION);
        }
        queue.produced = queue.produced.wrapping_add(places);
        self.bus.counters.compressed += minis.len() as u64;
        if solicited {
            queue.solicited = queue.produced;
        }
        self.consider_event(number);
    }

    fn fail_completion_queue(&mut self, number: u32, fault: CompletionQueueFault) {
        self.function.objects.completion_queues.entry(number).and_modify(|queue| {
            queue.failed = true;
            queue.context.set_status(if fault == CompletionQueueFault::OVERRUN {
                OVERFLOW
            } else {
                WRITE_FAIL
            });
        });
        let mut event = CompletionQueueErrorEvent::ZERO;
        event.set_cqn(number).set_syndrome(fault);
        self.raise_event(EventType::COMPLETION_QUEUE_ERROR, 0, event.as_bytes());
    }

    pub(crate) fn arm_completion_queue(&mut self, page: u32, doorbell: u32, number: u32) {
        let object = ObjectKind::CompletionQueue.numbered(number);
        let queue = self.function.objects.completion_queues.get_mut(&number);
        let Some(queue) = queue.filter(|queue| queue.context.uar_page() == page) else {
            return self.bus.violate(Violation::StrayDoorbell { queue: object, page });
        };
        if !self.bus.master {
            return;
        }
        let arm = CompletionArm::from_bits(doorbell);
        let Ok(record) = self.bus.load(queue.context.dbr_addr() + 4) else { return };
        // The doorbell is a posted write, so by now the record may have moved on to the next arming.
        let recorded = CompletionArm::from_bits(record);
        if recorded.sequence().wrapping_sub(arm.sequence()) & 3 > 1 || lead(record, doorbell) < 0 {
            self.bus.violate(Violation::DoorbellBeforeRecord { queue: object, record, doorbell });
        }
        let (consumed, produced) = (arm.consumer_index(), queue.produced & INDEX_MASK);
        if lead(consumed, produced) > 0 {
            return self.bus.violate(Violation::ConsumerAhead { queue: object, consumed, produced });
        }
        let (given, expected) = (arm.sequence(), queue.events as u8 & 3);
        if given == expected {
            queue.arm = Some(arm);
            self.consider_event(number);
        } else if queue.events == 0 || (given + 1) & 3 != expected {
            // One behind is no fault: that driver has not read the last event yet, and will arm again.
            self.bus.violate(Violation::WrongArmSequence { queue: object, given, expected });
        }
    }

    /// Raises the event that the queue is armed for, now or when its moderation allows.
    fn consider_event(&mut self, number: u32) {
        let Some(queue) = self.function.objects.completion_queues.get_mut(&number) else { return };
        let Some(arm) = queue.arm else { return };
        let waiting =
            lead(if arm.solicited_only() { queue.solicited } else { queue.produced }, arm.consumer_index());
        if waiting <= 0 {
            return;
        }
        let start = if queue.context.cq_period_mode() == FROM_EVENT { queue.last_event } else { self.now };
        let end = start.saturating_add(Duration::from_micros(queue.context.cq_period().into()));
        let was_moderating = std::mem::replace(&mut queue.moderating, true);
        if end <= self.now || waiting >= queue.context.cq_max_count().into() {
            if was_moderating {
                self.cancel(|work| matches!(work, Work::Moderation { queue } if *queue == number));
            }
            self.end_moderation(number);
        } else if !was_moderating {
            self.schedule(end - self.now, Work::Moderation { queue: number });
        }
    }

    pub(crate) fn end_moderation(&mut self, number: u32) {
        let Some(queue) = self.function.objects.completion_queues.get_mut(&number) else { return };
        (queue.arm, queue.moderating, queue.events) = (None, false, queue.events.wrapping_add(1));
        queue.last_event = self.now;
        let (events, mut event) = (queue.context.c_eqn_or_apu_element(), CompletionEvent::ZERO);
        event.set_cq_number(number);
        self.post_event(events, EventType::COMPLETION, 0, event.as_bytes());
    }
}
