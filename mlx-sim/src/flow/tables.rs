//! Tables and their groups.

use std::collections::{BTreeMap, HashMap};

use mlx_regs::Status;
use mlx_regs::steering::{
    CreateFlowGroup, CreateFlowTable, DestroyFlowGroup, DestroyFlowTable, FlowTableContext, FlowTableType,
    MatchParameters, ModifyFlowTable, SetRootFlowTable,
};

use super::entries::Entry;
use super::matching::{self, Mask};
use super::{Domain, Flow, domain_of};
use crate::ObjectKind;
use crate::firmware::{Call, Outcome, Refusal, ensure, existing, refuse};
use crate::model::Model;

pub(super) struct Table {
    pub(super) domain: Domain,
    pub(super) context: FlowTableContext,
    /// The table that a miss goes to.
    pub(super) miss: Option<u32>,
    /// By their first index, which is the order in which frames meet them.
    pub(super) groups: BTreeMap<u32, Group>,
    /// The first index of each group, by its number.
    starts: BTreeMap<u32, u32>,
    pub(super) entries: HashMap<u32, Entry>,
}

pub(super) struct Group {
    pub(super) number: u32,
    pub(super) last: u32,
    pub(super) mask: Mask,
    /// The indices of the entries that have each value, lowest first.
    pub(super) by_value: HashMap<Box<[u8]>, Vec<u32>>,
}

impl Table {
    /// The group of that number, with its first index.
    pub(super) fn group(&self, number: u32) -> Result<(u32, &Group), Refusal> {
        existing(self.starts.get(&number).map(|first| (*first, &self.groups[first])))
    }

    pub(super) fn group_at(&mut self, index: u32) -> Option<&mut Group> {
        self.groups.range_mut(..=index).next_back().map(|(_, group)| group)
    }

    /// The first entry that matches.
    pub(super) fn find(&self, fields: &MatchParameters) -> Option<&Entry> {
        let mut groups = self.groups.values().filter(|group| !group.by_value.is_empty());
        let index = groups.find_map(|group| group.by_value.get(&group.mask.of_frame(fields)?)?.first())?;
        self.entries.get(index)
    }
}

impl Flow {
    pub(super) fn table(&self, domain: Domain, number: u32) -> Result<&Table, Refusal> {
        existing(self.tables.get(&number).filter(|table| table.domain == domain))
    }

    pub(super) fn table_mut(&mut self, domain: Domain, number: u32) -> Result<&mut Table, Refusal> {
        existing(self.tables.get_mut(&number).filter(|table| table.domain == domain))
    }

    pub(super) fn require_higher(&self, domain: Domain, table: u32, level: u8) -> Outcome {
        let higher = self.table(domain, table)?.context.level() > level;
        ensure(higher, "a frame can go only to a table of a higher level")
    }
}

impl Model {
    /// To firmware without miss tables these fields are reserved, and Linux fills them in regardless.
    fn miss_table(
        &self,
        domain: Domain,
        context: &FlowTableContext,
        level: u8,
    ) -> Result<Option<u32>, Refusal> {
        let (flow, miss) = (&self.function.objects.flow, context.table_miss_id());
        match context.table_miss_action() {
            2 if domain == Domain::Rdma => Ok(None),
            _ if domain == Domain::Rdma => {
                refuse(Status::BAD_PARAMETER, "only a miss to the receive tables is modelled")
            }
            _ if !self.table_limits(domain.table_type()).identified_miss_table_mode() => Ok(None),
            0 => Ok(None),
            1 => flow.require_higher(domain, miss, level).map(|()| Some(miss)),
            _ => refuse(Status::BAD_PARAMETER, "there is no such action on a miss"),
        }
    }

    pub(crate) fn create_flow_table(&mut self, call: Call<CreateFlowTable>) -> Outcome {
        self.ethernet_limits()?;
        let domain = domain_of!(self, call.input)?;
        let (context, limits) = (*call.input.flow_table_context(), self.table_limits(domain.table_type()));
        ensure(context.log_size() <= limits.log_max_ft_size(), "the table is too large")?;
        ensure(context.level() < limits.max_ft_level(), "the level is too high")?;
        let offered = (limits.reformat() || !context.reformat_en())
            && (limits.decap() || !context.decap_en())
            && (limits.termination_table() || !context.termination_table());
        ensure(offered && !context.sw_owner(), "the function lacks this kind of table")?;
        // Linux gives tunnels either to a function's own tables or to its FDB.
        let has_tunnels = |context: &FlowTableContext| context.reformat_en() || context.decap_en();
        let is_rival = |table: &Table| table.domain != domain && has_tunnels(&table.context);
        let is_free = !has_tunnels(&context) || !self.function.objects.flow.tables.values().any(is_rival);
        ensure(is_free, "tables of another type have the tunnels")?;
        let miss = self.miss_table(domain, &context, context.level())?;
        let objects = &mut self.function.objects;
        let needs = Vec::from_iter(miss.map(|miss| ObjectKind::FlowTable.numbered(miss)));
        let number = objects.ledger.create(ObjectKind::FlowTable, 1 << limits.log_max_ft_num(), needs)?;
        let (groups, starts, entries) = Default::default();
        objects.flow.tables.insert(number, Table { domain, context, miss, groups, starts, entries });
        call.reply.set_table_id(number);
        Ok(())
    }

    pub(crate) fn modify_flow_table(&mut self, call: Call<ModifyFlowTable>) -> Outcome {
        let (input, kind) = (call.input, FlowTableType(call.input.table_type()));
        let domain = self.domain(kind, input.other_vport(), input.vport_number())?;
        if !self.table_limits(kind).flow_table_modify() {
            return refuse(Status::BAD_OPCODE, "this firmware cannot modify a table");
        }
        ensure(input.modify_field_select() == 1, "only the miss table can be changed")?;
        let level = self.function.objects.flow.table(domain, input.table_id())?.context.level();
        let miss = self.miss_table(domain, input.flow_table_context(), level)?;
        let objects = &mut self.function.objects;
        objects.flow.table_mut(domain, input.table_id())?.miss = miss;
        let needs = Vec::from_iter(miss.map(|miss| ObjectKind::FlowTable.numbered(miss)));
        objects.ledger.set_needs(ObjectKind::FlowTable.numbered(input.table_id()), needs)
    }

    pub(crate) fn destroy_flow_table(&mut self, call: Call<DestroyFlowTable>) -> Outcome {
        let domain = domain_of!(self, call.input)?;
        let (objects, number) = (&mut self.function.objects, call.input.table_id());
        objects.flow.table(domain, number)?;
        objects.ledger.destroy(ObjectKind::FlowTable.numbered(number))?;
        objects.flow.tables.remove(&number);
        objects.flow.roots.retain(|_, root| *root != number);
        Ok(())
    }

    pub(crate) fn set_root_flow_table(&mut self, call: Call<SetRootFlowTable>) -> Outcome {
        let domain = domain_of!(self, call.input)?;
        let resets = self.table_limits(domain.table_type()).reset_root_to_default();
        let flow = &mut self.function.objects.flow;
        match call.input.op_mod() {
            0 => {
                flow.table(domain, call.input.table_id())?;
                flow.roots.insert(domain, call.input.table_id())
            }
            1 if resets => flow.roots.remove(&domain),
            _ => return refuse(Status::BAD_PARAMETER, "this firmware cannot go back to having no root"),
        };
        Ok(())
    }

    pub(crate) fn create_flow_group(&mut self, call: Call<CreateFlowGroup>) -> Outcome {
        let domain = domain_of!(self, call.input)?;
        let limits = self.table_limits(domain.table_type());
        let objects = &mut self.function.objects;
        let table = objects.flow.table_mut(domain, call.input.table_id())?;
        let (first, last) = (call.input.start_flow_index(), call.input.end_flow_index());
        let within = first <= last && u64::from(last) < 1 << table.context.log_size();
        ensure(within, "the range is not within the table")?;
        ensure(
            table.group_at(last).is_none_or(|other| other.last < first),
            "the range overlaps another group's",
        )?;

        let mask = Mask::new(call.input.match_criteria());
        let enabled = matching::enabled(call.input.match_criteria_enable());
        ensure(mask.is_within(&enabled), "the mask has bits in a part that is not enabled")?;
        let matchable = matching::matchable(limits.ft_field_support(), domain);
        ensure(mask.is_within(&matchable), "the table cannot match one of these fields")?;

        let needs = vec![ObjectKind::FlowTable.numbered(call.input.table_id())];
        let number = objects.ledger.create(ObjectKind::FlowGroup, 1 << 20, needs)?;
        table.groups.insert(first, Group { number, last, mask, by_value: HashMap::new() });
        table.starts.insert(number, first);
        call.reply.set_group_id(number);
        Ok(())
    }

    pub(crate) fn destroy_flow_group(&mut self, call: Call<DestroyFlowGroup>) -> Outcome {
        let domain = domain_of!(self, call.input)?;
        let objects = &mut self.function.objects;
        let table = objects.flow.table_mut(domain, call.input.table_id())?;
        let (first, group) = table.group(call.input.group_id())?;
        objects.ledger.destroy(ObjectKind::FlowGroup.numbered(group.number))?;
        table.groups.remove(&first);
        table.starts.remove(&call.input.group_id());
        Ok(())
    }
}
