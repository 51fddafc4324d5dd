//! Entries: what each does, and whether its table allows that.

use mlx_regs::Status;
use mlx_regs::steering::{
    DeleteFlowEntry, Destination, DestinationType, ExtendedDestination, FlowAction, SetFlowEntry, VlanTag,
};

use super::tables::Table;
use super::{Domain, UPLINK, domain_of};
use crate::datapath::packet::{CUSTOMER_TAG, SERVICE_TAG};
use crate::firmware::{Call, Outcome, Refusal, ensure, existing, padded, refuse};
use crate::model::Model;
use crate::{Object, ObjectKind};

/// The bits of SET_FLOW_TABLE_ENTRY's `modify_enable_mask`.
const MODIFY_ACTION: u8 = 1 << 0;
const MODIFY_TAG: u8 = 1 << 1;
const MODIFY_DESTINATIONS: u8 = 1 << 2;
const MODIFY_COUNTERS: u8 = 1 << 3;

#[derive(Clone, Copy)]
pub(super) enum Target {
    Table(u32),
    Interface(u32),
    /// With the header, if any, that this copy alone gets.
    Vport(u16, Option<u32>),
}

/// The bits of an entry's action, with the operands that count only where their bit is set.
#[derive(Clone, Copy)]
pub(super) struct Actions {
    bits: u16,
    pub(super) vlan: VlanTag,
    pub(super) reformat: u32,
    pub(super) rewrite: u32,
}

impl Actions {
    pub(super) fn has(&self, action: FlowAction) -> bool {
        self.bits & action.0 != 0
    }
}

#[derive(Clone)]
pub(super) struct Entry {
    /// The entry's number in the ledger.
    number: u32,
    group: u32,
    value: Box<[u8]>,
    pub(super) actions: Actions,
    pub(super) tag: u32,
    /// Whether it may see frames from the uplink, and from the other vports (`flow_source`).
    pub(super) sees: [bool; 2],
    pub(super) targets: Vec<Target>,
    pub(super) counters: Vec<u32>,
}

impl Model {
    fn read_target(
        &self,
        table: &Table,
        any_level: bool,
        item: &ExtendedDestination,
    ) -> Result<Target, Refusal> {
        let (to, flow) = (item.destination_entry(), &self.function.objects.flow);
        let (id, header) = (to.destination_id(), to.packet_reformat().then(|| item.packet_reformat_id()));
        ensure(header.is_none() || table.context.reformat_en(), "the table was not made to encapsulate")?;
        match (to.destination_type(), table.domain) {
            (DestinationType::FLOW_TABLE, _) if table.context.termination_table() => {
                refuse(Status::BAD_PARAMETER, "no table can follow a termination table")
            }
            (DestinationType::FLOW_TABLE, domain) if any_level => {
                flow.table(domain, id).map(|_| Target::Table(id))
            }
            (DestinationType::FLOW_TABLE, domain) => {
                flow.require_higher(domain, id, table.context.level()).map(|()| Target::Table(id))
            }
            (DestinationType::TIR, Domain::Receive) => Ok(Target::Interface(id)),
            (DestinationType::UPLINK, Domain::Fdb) => Ok(Target::Vport(UPLINK, header)),
            (DestinationType::VPORT, Domain::Fdb) => {
                ensure(u16::try_from(id).is_ok_and(|vport| self.has_vport(vport)), "there is no such vport")?;
                Ok(Target::Vport(id as u16, header))
            }
            _ => refuse(Status::BAD_PARAMETER, "this type of table cannot forward to that"),
        }
    }

    /// The entry that a command describes, not yet in the ledger.
    fn read_entry(&self, table: &Table, input: &SetFlowEntry, list: &[u8]) -> Result<Entry, Refusal> {
        let (context, limits) = (input.flow_context(), self.table_limits(input.table_type()));
        let (first, group) = table.group(context.group_id())?;
        ensure((first..=group.last).contains(&input.flow_index()), "the index is not in the group's range")?;
        let Some(value) = group.mask.of_entry(context.match_value()) else {
            return refuse(Status::BAD_PARAMETER, "the value has bits outside the group's mask");
        };
        let (extended, any_level) = (context.extended_destination(), input.ignore_flow_level());
        let offered = (self.function.capabilities.switch.log_max_fdb_encap_uplink() != 0 || !extended)
            && (limits.ignore_flow_level() || !any_level);
        ensure(offered && context.flow_source() <= 2, "the function lacks this kind of entry")?;

        let (forwards, counts) =
            (context.destination_list_size() as usize, context.flow_counter_list_size() as usize);
        ensure(forwards <= 1 << limits.log_max_destination(), "there are too many destinations")?;
        ensure(counts <= 1 << limits.log_max_flow_counter(), "there are too many counters")?;
        let stride = if extended { ExtendedDestination::SIZE } else { Destination::SIZE };
        let Some(list) = list.get(..(forwards + counts) * stride) else {
            return refuse(Status::BAD_INPUT_LENGTH, "fewer destinations are listed than counted");
        };
        let items = list.chunks(stride);
        let targets =
            items.clone().take(forwards).map(|item| self.read_target(table, any_level, &padded(item)));
        let counters =
            items.skip(forwards).map(|item| u32::from_be_bytes([item[0], item[1], item[2], item[3]]));
        let source = if table.domain == Domain::Fdb { context.flow_source() } else { 0 };
        Ok(Entry {
            number: 0,
            group: group.number,
            value,
            actions: Actions {
                bits: context.action().0,
                vlan: *context.push_vlan(),
                reformat: context.packet_reformat_id(),
                rewrite: context.modify_header_id(),
            },
            tag: context.flow_tag(),
            sees: [source != 2, source != 1],
            targets: targets.collect::<Result<_, _>>()?,
            counters: counters.collect(),
        })
    }

    fn check_actions(&self, table: &Table, entry: &Entry) -> Outcome {
        use FlowAction as Action;
        let (actions, limits) = (entry.actions, self.table_limits(table.domain.table_type()));
        let is_acl = matches!(table.domain, Domain::Ingress(_) | Domain::Egress(_) | Domain::Rdma);
        let offered = [
            (Action::COUNT, true),
            (Action::REFORMAT, table.context.reformat_en()),
            (Action::DECAP, table.context.decap_en()),
            (Action::MODIFY_HEADER, limits.max_modify_header_actions() > 0),
            (Action::POP_VLAN, limits.pop_vlan()),
            (Action::PUSH_VLAN, limits.push_vlan()),
        ];
        let allowed = offered.iter().all(|&(action, is_offered)| is_offered || !actions.has(action));
        ensure(allowed, "the table cannot do one of these actions")?;
        let fate = Action(offered.iter().fold(actions.bits, |bits, (action, _)| bits & !action.0));
        let passes = if is_acl { Action::ALLOW } else { Action::FORWARD };
        ensure(fate == Action::DROP || fate == passes, "an entry either drops or forwards")?;
        ensure(
            actions.has(Action::FORWARD) != entry.targets.is_empty(),
            "the destinations do not fit the action",
        )?;
        ensure(
            actions.has(Action::COUNT) != entry.counters.is_empty(),
            "the counters do not fit the action",
        )?;
        // Source: Linux 6.12, `fwd_next_prio_supported`.
        let forks = entry.targets.iter().any(|target| matches!(target, Target::Table(_)))
            && entry.targets.iter().any(|target| matches!(target, Target::Interface(_)));
        ensure(
            !forks || self.function.capabilities.has_multi_path(),
            "a frame cannot go both to a TIR and to a table",
        )?;
        // Linux does none of these three.
        let swaps_tag = actions.has(Action::POP_VLAN) && actions.has(Action::PUSH_VLAN);
        ensure(!swaps_tag || is_acl, "an entry cannot both pop and push a tag")?;
        let to_wire = entry.targets.iter().filter(|to| matches!(to, Target::Vport(UPLINK, None))).count();
        let is_mixed = to_wire != 0
            && entry.targets.iter().filter(|to| matches!(to, Target::Vport(..))).count() > to_wire;
        ensure(
            !is_mixed || !actions.has(Action::MODIFY_HEADER),
            "a rewrite cannot be for both the wire and a function",
        )?;
        ensure(
            fate != Action::DROP || !actions.has(Action::MODIFY_HEADER),
            "an entry that drops cannot rewrite",
        )?;
        let known_tag = [CUSTOMER_TAG, SERVICE_TAG].contains(&actions.vlan.ethtype());
        ensure(known_tag || !actions.has(Action::PUSH_VLAN), "that is not the type of a VLAN tag")?;
        if actions.has(Action::MODIFY_HEADER) {
            let rewrite = existing(self.function.objects.flow.rewrites.get(&actions.rewrite))?;
            ensure(
                rewrite.table_type == table.domain.table_type(),
                "the rewrite is for another type of table",
            )?;
        }
        Ok(())
    }

    fn needs_of(&self, entry: &Entry) -> Result<Vec<Object>, Refusal> {
        let actions = entry.actions;
        let mut needs = vec![ObjectKind::FlowGroup.numbered(entry.group)];
        needs.extend(entry.targets.iter().filter_map(|target| match *target {
            Target::Table(table) => Some(ObjectKind::FlowTable.numbered(table)),
            Target::Interface(interface) => Some(ObjectKind::ReceiveInterface.numbered(interface)),
            Target::Vport(_, header) => header.map(|header| ObjectKind::Reformat.numbered(header)),
        }));
        needs.extend(
            actions.has(FlowAction::REFORMAT).then(|| ObjectKind::Reformat.numbered(actions.reformat)),
        );
        needs.extend(
            actions.has(FlowAction::MODIFY_HEADER).then(|| ObjectKind::Rewrite.numbered(actions.rewrite)),
        );
        for &counter in &entry.counters {
            needs.push(existing(self.function.objects.flow.counters.object(counter))?);
        }
        Ok(needs)
    }

    pub(crate) fn set_flow_entry(&mut self, call: Call<SetFlowEntry>) -> Outcome {
        let (input, domain) = (call.input, domain_of!(self, call.input)?);
        let (index, limits) = (input.flow_index(), self.table_limits(input.table_type()));
        let table = self.function.objects.flow.table(domain, input.table_id())?;
        let wanted = self.read_entry(table, input, call.list)?;
        let mut entry = match (input.op_mod(), table.entries.get(&index)) {
            (0, None) => wanted,
            (0, Some(_)) => return refuse(Status::BAD_RESOURCE_STATE, "the entry is in use"),
            (1, old) if limits.flow_modify_en() => {
                let old = existing(old)?;
                let changed = |bit: u8| if input.modify_enable_mask() & bit == 0 { old } else { &wanted };
                Entry {
                    actions: changed(MODIFY_ACTION).actions,
                    tag: changed(MODIFY_TAG).tag,
                    targets: changed(MODIFY_DESTINATIONS).targets.clone(),
                    counters: changed(MODIFY_COUNTERS).counters.clone(),
                    ..old.clone()
                }
            }
            _ => return refuse(Status::BAD_PARAMETER, "this firmware cannot modify an entry"),
        };
        self.check_actions(table, &entry)?;
        let needs = self.needs_of(&entry)?;

        let objects = &mut self.function.objects;
        let table = objects.flow.table_mut(domain, input.table_id())?;
        if input.op_mod() == 0 {
            entry.number = objects.ledger.create(ObjectKind::FlowEntry, 1 << limits.log_max_flow(), needs)?;
            let indices = existing(table.group_at(index))?.by_value.entry(entry.value.clone()).or_default();
            indices.insert(indices.partition_point(|&other| other < index), index);
        } else {
            objects.ledger.set_needs(ObjectKind::FlowEntry.numbered(entry.number), needs)?;
        }
        table.entries.insert(index, entry);
        Ok(())
    }

    pub(crate) fn delete_flow_entry(&mut self, call: Call<DeleteFlowEntry>) -> Outcome {
        let (domain, index) = (domain_of!(self, call.input)?, call.input.flow_index());
        let objects = &mut self.function.objects;
        let table = objects.flow.table_mut(domain, call.input.table_id())?;
        let entry = existing(table.entries.remove(&index))?;
        let by_value = &mut existing(table.group_at(index))?.by_value;
        let indices = existing(by_value.get_mut(&entry.value))?;
        indices.retain(|&other| other != index);
        if indices.is_empty() {
            by_value.remove(&entry.value);
        }
        objects.ledger.destroy(ObjectKind::FlowEntry.numbered(entry.number))
    }
}
