//! Event queues, and the interrupts that they raise.

use mlx_regs::doorbell::{EventDoorbell, INDEX_MASK};
use mlx_regs::event::{CreateEventQueue, DestroyEventQueue, EventEntry, EventQueueContext, EventType};
use mlx_regs::init::HealthSyndrome;
use zerocopy::IntoBytes;

use crate::firmware::{Call, Outcome, ensure};
use crate::model::Model;
use crate::ring::{Ring, Storage, lead};
use crate::{Direction, Fault, ObjectKind, Violation};

/// The numbers start at 16, and must fit a byte.
const MOST_QUEUES: u64 = 240;

pub(super) struct EventQueue {
    context: EventQueueContext,
    ring: Ring,
    /// A bit for each type of event that the queue takes, apart from completions.
    mask: u64,
    produced: u32,
    consumed: u32,
    armed: bool,
    overrun: bool,
}

fn is_preset(last_word: u32) -> bool {
    last_word & 1 != 0
}

impl Model {
    pub(crate) fn create_event_queue(&mut self, call: Call<CreateEventQueue>) -> Outcome {
        let (context, general) = (*call.input.eq_context_entry(), self.function.capabilities.general());
        ensure(context.log_eq_size() <= general.log_max_eq_sz(), "the queue is too large")?;
        ensure(context.intr() < self.usable_vectors(), "the function does not have this vector")?;
        ensure(!context.ec(), "collapsed queues are not modelled")?;
        let mut storage = Storage::new(call.list, context.log_page_size(), context.page_offset());
        let ring = storage.ring(&mut self.bus, context.log_eq_size(), 6, Direction::Write)?;

        let objects = &mut self.function.objects;
        let needs = vec![ObjectKind::DoorbellPage.numbered(context.uar_page())];
        let number = objects.ledger.create(
            ObjectKind::EventQueue,
            MOST_QUEUES.min(1 << general.log_max_eq()),
            needs,
        )?;
        let object = ObjectKind::EventQueue.numbered(number);
        objects.ledger.hold(object, ring.memory());
        ring.check_created(&mut self.bus, object, is_preset);
        let mask = call.input.event_bitmask()[0].get();
        let queue =
            EventQueue { context, ring, mask, produced: 0, consumed: 0, armed: false, overrun: false };
        objects.event_queues.insert(number, queue);
        call.reply.set_eq_number(number as u8);
        self.tell_page_needs();
        Ok(())
    }

    pub(crate) fn destroy_event_queue(&mut self, call: Call<DestroyEventQueue>) -> Outcome {
        self.function.objects.ledger.destroy(ObjectKind::EventQueue.numbered(call.input.eq_number()))?;
        let queue = self.function.objects.event_queues.remove(&call.input.eq_number().into());
        queue.inspect(|queue| queue.ring.retire(&mut self.bus));
        Ok(())
    }

    pub(crate) fn update_event_queue(&mut self, page: u32, doorbell: EventDoorbell, arm: bool) {
        let object = ObjectKind::EventQueue.numbered(doorbell.queue());
        let queue = self.function.objects.event_queues.get_mut(&object.number);
        let Some(queue) = queue.filter(|queue| queue.context.uar_page() == page) else {
            return self.bus.violate(Violation::StrayDoorbell { queue: object, page });
        };
        let (consumed, produced) = (doorbell.consumer_index(), queue.produced & INDEX_MASK);
        if lead(consumed, produced) > 0 {
            return self.bus.violate(Violation::ConsumerAhead { queue: object, consumed, produced });
        }
        queue.consumed = consumed;
        queue.armed |= arm;
        if queue.armed && consumed != produced {
            queue.armed = false;
            self.bus.interrupt(queue.context.intr());
        }
    }

    /// The queues that take events of this type.
    pub(crate) fn listeners(&self, kind: EventType) -> Vec<u32> {
        let queues = self.function.objects.event_queues.iter();
        queues.filter(|(_, queue)| queue.mask >> kind.0 & 1 != 0).map(|(&number, _)| number).collect()
    }

    pub(crate) fn raise_event(&mut self, kind: EventType, subtype: u8, data: &[u8]) {
        for queue in self.listeners(kind) {
            self.post_event(queue, kind, subtype, data);
        }
    }

    pub(crate) fn post_event(&mut self, number: u32, kind: EventType, subtype: u8, data: &[u8]) {
        let queue = self.function.objects.event_queues.get_mut(&number);
        let Some(queue) = queue.filter(|queue| self.bus.master && !queue.overrun) else { return };
        if self.faults.strikes(Fault::EventOverrun) {
            queue.overrun = true;
            return self.health.warn(HealthSyndrome::ASYNCHRONOUS_EQ_BUF_OVERRUN);
        }
        if !queue.context.oi() && lead(queue.produced, queue.consumed) >= queue.ring.entries() as i32 {
            queue.overrun = true;
            return self.bus.violate(Violation::Overrun { queue: ObjectKind::EventQueue.numbered(number) });
        }
        queue.ring.check_write(
            &mut self.bus,
            ObjectKind::EventQueue.numbered(number),
            queue.produced,
            is_preset,
        );
        let mut entry = EventEntry::ZERO;
        entry.set_event_type(kind).set_event_sub_type(subtype).set_owner(queue.ring.owner(queue.produced));
        entry.event_data_mut()[..data.len()].copy_from_slice(data);
        self.faults.corrupt_event(entry.as_mut_bytes());
        if self.bus.publish(queue.ring.address(queue.produced), entry.as_bytes()).is_ok() {
            queue.produced = queue.produced.wrapping_add(1);
            if std::mem::take(&mut queue.armed) {
                self.bus.interrupt(queue.context.intr());
            }
        }
    }
}
