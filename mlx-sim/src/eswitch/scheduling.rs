//! The e-switch's tree of schedulers. The model's wires are never congested, so only a member's limit has an effect.

use std::collections::VecDeque;
use std::time::Duration;

use mlx_regs::eswitch::{CreateScheduler, DestroyScheduler, Hierarchy, ModifyScheduler, SchedulerType};

use crate::ObjectKind;
use crate::firmware::{Call, Outcome, ensure, existing};
use crate::flow::Packet;
use crate::model::{Model, Work};

const MODIFY_LIMIT: u32 = 2;

pub(super) struct Scheduler {
    /// An arbiter has none.
    vport: Option<u16>,
    megabits: u32,
}

/// Holds a function's frames back to its limit.
#[derive(Default)]
pub(super) struct Shaper {
    /// A second, or 0 for no limit.
    pub(super) megabits: u32,
    free_at: Duration,
    waiting: VecDeque<Packet>,
}

impl Model {
    fn require_schedulers(&self, hierarchy: Hierarchy) -> Outcome {
        self.require_switch()?;
        ensure(hierarchy == Hierarchy::SWITCH, "only the e-switch has schedulers")
    }

    pub(crate) fn create_scheduler(&mut self, call: Call<CreateScheduler>) -> Outcome {
        self.require_schedulers(call.input.scheduling_hierarchy())?;
        let (context, known) = (call.input.scheduling_context(), &self.function.switch.schedulers);
        let (vport, needs) = if context.element_type() == SchedulerType::VPORT {
            let vport = self.named_vport(true, context.element_attributes() as u16)?;
            let parent = existing(known.get(&context.parent_element_id()))?;
            ensure(parent.vport.is_none(), "only an arbiter can be a parent")?;
            (Some(vport), vec![ObjectKind::Scheduler.numbered(context.parent_element_id())])
        } else {
            let is_plain =
                context.element_type() == SchedulerType::ARBITER && context.element_attributes() == 0;
            ensure(is_plain, "the e-switch lacks this kind of scheduler")?;
            (None, Vec::new())
        };
        ensure(known.values().all(|other| other.vport != vport), "the tree has this element already")?;
        let number = self.function.objects.ledger.create(ObjectKind::Scheduler, 1 << 16, needs)?;
        self.function
            .switch
            .schedulers
            .insert(number, Scheduler { vport, megabits: context.max_average_bw() });
        call.reply.set_scheduling_element_id(number);
        Ok(())
    }

    pub(crate) fn modify_scheduler(&mut self, call: Call<ModifyScheduler>) -> Outcome {
        self.require_schedulers(call.input.scheduling_hierarchy())?;
        let scheduler =
            existing(self.function.switch.schedulers.get_mut(&call.input.scheduling_element_id()))?;
        if call.input.modify_bitmask() & MODIFY_LIMIT != 0 {
            scheduler.megabits = call.input.scheduling_context().max_average_bw();
        }
        Ok(())
    }

    pub(crate) fn destroy_scheduler(&mut self, call: Call<DestroyScheduler>) -> Outcome {
        self.require_schedulers(call.input.scheduling_hierarchy())?;
        let number = call.input.scheduling_element_id();
        self.function.objects.ledger.destroy(ObjectKind::Scheduler.numbered(number))?;
        self.function.switch.schedulers.remove(&number);
        Ok(())
    }

    pub(super) fn rate_of(&self, vport: u16) -> u32 {
        let mut schedulers = self.function.switch.schedulers.values();
        schedulers.find(|it| it.vport == Some(vport)).map_or(0, |it| it.megabits)
    }

    /// Passes a frame to the e-switch when its turn comes. Unlike on a card, its request has completed by then.
    pub(super) fn shape(&mut self, packet: Packet) {
        let shaper = &mut self.ties.shaper;
        let wait = shaper.free_at.saturating_sub(self.now);
        let nanoseconds = (packet.frame.len() as u64 * 8000).checked_div(shaper.megabits.into());
        shaper.free_at = self.now + wait + Duration::from_nanos(nanoseconds.unwrap_or(0));
        if wait.is_zero() && shaper.waiting.is_empty() {
            self.ties.outbox.push_back(packet);
        } else {
            shaper.waiting.push_back(packet);
            self.schedule(wait, Work::ShapedFrame);
        }
    }

    pub(crate) fn release_shaped_frame(&mut self) {
        self.ties.outbox.extend(self.ties.shaper.waiting.pop_front());
    }

    /// Follows a reset or a teardown of the function.
    pub(crate) fn leave_switch(&mut self) {
        self.function.switch = super::Settings::default();
        (self.ties.shaper, self.ties.changes) = (Shaper::default(), super::Change::ALL);
        self.ties.extra_pages = 0;
    }
}
