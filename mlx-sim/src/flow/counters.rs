//! Flow counters, alone and in bulks.

use std::collections::BTreeMap;

use mlx_regs::Status;
use mlx_regs::counter::{AllocateFlowCounter, FreeFlowCounter, QueryFlowCounter, TrafficCounter};
use zerocopy::IntoBytes;

use crate::firmware::{Call, Outcome, ensure, existing, refuse};
use crate::model::Model;
use crate::{Object, ObjectKind};

/// The unit of `flow_counter_bulk`, whose one bit can ask for up to 128 of them.
const BULK_UNIT: usize = 128;
const FIRST_BULK_ID: u32 = 0x1000_0000;
const LOG_LARGEST_BULK: u32 = 14;

#[derive(Default)]
pub(super) struct Counters {
    /// By the id of the first counter of each.
    runs: BTreeMap<u32, (Object, Vec<TrafficCounter>)>,
    total: usize,
}

impl Counters {
    /// The object that the counter is, or is part of.
    pub(super) fn object(&self, id: u32) -> Option<Object> {
        let (first, (object, run)) = self.runs.range(..=id).next_back()?;
        (((id - first) as usize) < run.len()).then_some(*object)
    }

    pub(super) fn get_mut(&mut self, id: u32) -> Option<&mut TrafficCounter> {
        let (first, (_, run)) = self.runs.range_mut(..=id).next_back()?;
        run.get_mut((id - first) as usize)
    }
}

impl Model {
    pub(crate) fn allocate_flow_counter(&mut self, call: Call<AllocateFlowCounter>) -> Outcome {
        let (general, objects) = (self.function.capabilities.general(), &mut self.function.objects);
        let limit = usize::from(general.max_flow_counter_31_16()) << 16
            | usize::from(general.max_flow_counter_15_0());
        if limit == 0 {
            return refuse(Status::BAD_OPCODE, "this firmware has no flow counters");
        }
        let bulk = call.input.flow_counter_bulk();
        let offered = bulk.count_ones() <= 1 && bulk & !general.flow_counter_bulk_alloc() == 0;
        ensure(offered && call.input.flow_counter_bulk_log_size() == 0, "there is no bulk of this size")?;
        let length = (usize::from(bulk) * BULK_UNIT).max(1);
        if objects.flow.counters.total + length > limit {
            return refuse(Status::LIMIT_EXCEEDED, "there are too many objects of this kind");
        }
        let kind = if bulk == 0 { ObjectKind::FlowCounter } else { ObjectKind::FlowCounterBulk };
        // Another card gives its bulks ids of its own.
        let is_the_id = bulk == 0 || objects.ledger.dictated.is_some();
        let number = objects.ledger.create(kind, (limit / length) as u64, Vec::new())?;
        let first = if is_the_id { number } else { FIRST_BULK_ID.wrapping_add(number << LOG_LARGEST_BULK) };
        objects.flow.counters.runs.insert(first, (kind.numbered(number), vec![TrafficCounter::ZERO; length]));
        objects.flow.counters.total += length;
        call.reply.set_flow_counter_id(first);
        Ok(())
    }

    pub(crate) fn query_flow_counter(&mut self, call: Call<QueryFlowCounter>) -> Outcome {
        let (first, wanted) =
            (call.input.flow_counter_id(), usize::from(call.input.num_of_counters()).max(1));
        let counters = &mut self.function.objects.flow.counters;
        if wanted == 1 {
            existing(counters.object(first))?;
        } else {
            // Linux rounds both to four, and so reads ids that it never allocated.
            let most = 1 << self.function.capabilities.general().log_max_flow_counter_bulk();
            ensure(
                wanted <= most && wanted % 4 == 0 && first % 4 == 0,
                "these counters cannot be read together",
            )?;
        }
        let Some(room) = call.reply_list.get_mut(..wanted * TrafficCounter::SIZE) else {
            return refuse(Status::BAD_OUTPUT_LENGTH, "there is no room for the counter");
        };
        for (place, id) in room.chunks_mut(TrafficCounter::SIZE).zip(first..=u32::MAX) {
            let Some(counter) = counters.get_mut(id) else { continue };
            place.copy_from_slice(counter.as_bytes());
            if call.input.clear() {
                *counter = TrafficCounter::ZERO;
            }
        }
        Ok(())
    }

    pub(crate) fn free_flow_counter(&mut self, call: Call<FreeFlowCounter>) -> Outcome {
        let (objects, first) = (&mut self.function.objects, call.input.flow_counter_id());
        let (object, run) = existing(objects.flow.counters.runs.get(&first))?;
        objects.ledger.destroy(*object)?;
        objects.flow.counters.total -= run.len();
        objects.flow.counters.runs.remove(&first);
        Ok(())
    }
}
