//! The flow tables that the switch makes for itself. Unlike a function's own, an ACL belongs to a vport.

use core::ops::RangeInclusive;

use mlx_regs::Opcode;
use mlx_regs::counter::{AllocateFlowCounter, FreeFlowCounter};
use mlx_regs::steering::{
    CreateFlowGroup, CreateFlowTable, DeleteFlowEntry, Destination, DestinationType, DestroyFlowGroup,
    DestroyFlowTable, FlowAction, FlowTableContext, FlowTableType, MatchCriteria, MatchParameters,
    SetFlowEntry, SetRootFlowTable,
};

use crate::command::Request;
use crate::device::{
    Control, Creating, Done, Field, Kind, Object, Owner, Recovery, Reference, field, refers,
};
use crate::{MacAddress, Vport};

/// Sets a command's type of table and, for an ACL, its vport.
macro_rules! about {
    ($Command:ty, $table_type:expr, $vport:expr) => {
        <$Command>::default()
            .set_table_type(FlowTableType($table_type as u8))
            .set_other_vport(is_acl(FlowTableType($table_type as u8)))
            .set_vport_number($vport as u16)
    };
}

fn is_acl(table_type: FlowTableType) -> bool {
    matches!(table_type, FlowTableType::ESW_INGRESS_ACL | FlowTableType::ESW_EGRESS_ACL)
}

const TABLE_TYPE: Field = field::<CreateFlowTable>("table_type");
const VPORT: Field = field::<CreateFlowTable>("vport_number");
const TABLE_ID: Field = field::<CreateFlowGroup>("table_id");
const ITS_TABLE: Reference = TABLE_ID.names(Opcode::CREATE_FLOW_TABLE).within(TABLE_TYPE);
const ITS_GROUP: Reference =
    refers::<SetFlowEntry>("flow_context.group_id", Opcode::CREATE_FLOW_GROUP).within(TABLE_ID);

static TABLE: Kind = Kind::new(
    |control, Object { number, kept: [table_type, vport, ..], .. }| {
        control.run(about!(DestroyFlowTable, table_type, vport).set_table_id(number))
    },
    Recovery::Rebuilt(&[refers::<CreateFlowTable>(
        "flow_table_context.table_miss_id",
        Opcode::CREATE_FLOW_TABLE,
    )
    .within(TABLE_TYPE)
    .when(field::<CreateFlowTable>("flow_table_context.table_miss_action"), 1)]),
)
.keeping(&[TABLE_TYPE, VPORT]);

static ROOT: Kind = Kind::setting(&[TABLE_TYPE, VPORT], &[ITS_TABLE]);

static GROUP: Kind = Kind::new(
    |control, Object { number, kept: [table, table_type, vport, ..], .. }| {
        control.run(about!(DestroyFlowGroup, table_type, vport).set_table_id(table).set_group_id(number))
    },
    Recovery::Rebuilt(&[ITS_TABLE]),
)
.keeping(&[TABLE_ID, TABLE_TYPE, VPORT]);

const ENTRY_KEEPS: &[Field] = &[field::<SetFlowEntry>("flow_index"), TABLE_ID, TABLE_TYPE, VPORT];

static ENTRY: Kind = Kind::new(delete_entry, Recovery::Lost).keeping(ENTRY_KEEPS);

/// One that matches a send queue. Its index is the first thing that it keeps.
pub(super) static QUEUE_ENTRY: Kind = Kind::new(
    delete_entry,
    Recovery::Rebuilt(&[
        ITS_TABLE,
        ITS_GROUP,
        refers::<SetFlowEntry>("flow_context.match_value.misc_parameters.source_sqn", Opcode::CREATE_SQ),
    ]),
)
.keeping(ENTRY_KEEPS);

static COUNTER: Kind = Kind::new(
    |control, it| control.run(FreeFlowCounter::default().set_flow_counter_id(it.number)),
    Recovery::Lost,
);

pub(super) fn create_counter<'a>(control: &'a mut Control, owner: Owner<'_>) -> Creating<'a> {
    control.create(&COUNTER, owner, &AllocateFlowCounter::default())
}

fn delete_entry(control: &mut Control, entry: Object) -> Done<'_> {
    let [index, table, table_type, vport, ..] = entry.kept;
    control.run(about!(DeleteFlowEntry, table_type, vport).set_table_id(table).set_flow_index(index))
}

/// What an entry tests.
#[derive(Clone, Copy, Default)]
pub(super) struct Match {
    pub(super) vport: Option<Vport>,
    /// The id of the manager whose vport that is.
    pub(super) manager: Option<u16>,
    pub(super) queue: Option<u32>,
    pub(super) source: Option<MacAddress>,
    pub(super) destination: Option<MacAddress>,
    pub(super) is_multicast: Option<bool>,
    /// A VLAN's id, or no tag.
    pub(super) vlan: Option<Option<u16>>,
}

impl Match {
    /// Writes its values, or with `ones` all set, its mask.
    fn write(&self, parameters: &mut MatchParameters, ones: u32) {
        let bits = |address: MacAddress| address.0.map(|byte| byte | ones as u8);
        let misc = parameters.misc_parameters_mut();
        misc.set_source_port(self.vport.map_or(0, |vport| vport.number() | ones as u16));
        misc.set_source_eswitch_owner_vhca_id(self.manager.map_or(0, |id| id | ones as u16));
        misc.set_source_sqn(self.queue.map_or(0, |queue| queue | ones));
        let group_bit = self.is_multicast.is_some_and(|is_multicast| is_multicast || ones != 0);
        let outer = parameters.outer_headers_mut().set_source_mac(self.source.map_or([0; 6], bits));
        outer.set_destination_mac(self.destination.map_or([group_bit.into(), 0, 0, 0, 0, 0], bits));
        outer.set_cvlan_tag(self.vlan.is_some_and(|id| id.is_some() || ones != 0));
        outer.set_first_vid(self.vlan.flatten().map_or(0, |id| id | ones as u16));
    }
}

/// What an entry does.
#[derive(Clone, Copy)]
pub(super) enum Fate<'a> {
    Allow,
    /// With the number of a counter.
    Drop(Option<u32>),
    Table(u32),
    Vports(&'a [Vport]),
    /// To the wire, in an entry that says that it is not for the wire's frames.
    WireFromFunctions,
}

/// A table's type, and the vport of an ACL.
pub(super) type Place = (FlowTableType, Vport);
pub(super) const FDB: Place = (FlowTableType::FDB, Vport::HOST);

pub(super) fn create<'a>(
    control: &'a mut Control,
    owner: Owner<'_>,
    (table_type, vport): Place,
    context: &FlowTableContext,
) -> Creating<'a> {
    let mut command = *about!(CreateFlowTable, table_type.0, vport.number());
    *command.flow_table_context_mut() = *context;
    control.create(&TABLE, owner, &command)
}

pub(super) fn set_root<'a>(control: &'a mut Control, owner: Owner<'_>, table: &Object) -> Done<'a> {
    let [table_type, vport, ..] = table.kept;
    control.set(&ROOT, owner, about!(SetRootFlowTable, table_type, vport).set_table_id(table.number))
}

/// Sets those indices aside for entries that test the same as `like`.
pub(super) fn create_group<'a>(
    control: &'a mut Control,
    owner: Owner<'_>,
    table: &Object,
    indices: RangeInclusive<u32>,
    like: &Match,
) -> Creating<'a> {
    let [table_type, vport, ..] = table.kept;
    let mut command = *about!(CreateFlowGroup, table_type, vport).set_table_id(table.number);
    command.set_start_flow_index(*indices.start()).set_end_flow_index(*indices.end());
    command.set_source_eswitch_owner_vhca_id_valid(like.manager.is_some());
    like.write(command.match_criteria_mut(), !0);
    let has_outer = *command.match_criteria().outer_headers() != *MatchParameters::ZERO.outer_headers();
    let outer = if has_outer { MatchCriteria::OUTER_HEADERS.0 } else { 0 };
    let misc = if like.vport.is_some() { MatchCriteria::MISC_PARAMETERS.0 } else { 0 };
    control.create(&GROUP, owner, command.set_match_criteria_enable(outer | misc))
}

pub(super) fn create_entry<'a>(
    control: &'a mut Control,
    owner: Owner<'_>,
    group: &Object,
    index: u32,
    matching: &Match,
    fate: Fate<'_>,
) -> Creating<'a> {
    const FROM_FUNCTIONS: u8 = 2;
    let [table, table_type, vport, ..] = group.kept;
    let mut command = *about!(SetFlowEntry, table_type, vport).set_table_id(table).set_flow_index(index);
    let context = command.flow_context_mut().set_group_id(group.number);
    matching.write(context.match_value_mut(), 0);
    // Linux names the manager in these entries alone.
    let manager = matching.queue.map(|_| control.info.general.vhca_id());
    let item = |kind, number| {
        let mut item = *{ Destination::ZERO }.set_destination_type(kind).set_destination_id(number);
        item.set_destination_eswitch_owner_vhca_id_valid(manager.is_some());
        item.set_destination_eswitch_owner_vhca_id(manager.unwrap_or(0));
        u64::from_be_bytes(zerocopy::transmute!(item))
    };
    let (action, vports, other): (_, &[Vport], _) = match fate {
        Fate::Allow => (FlowAction::ALLOW, &[], None),
        Fate::Drop(None) => (FlowAction::DROP, &[], None),
        Fate::Drop(Some(counter)) => {
            context.set_flow_counter_list_size(1);
            (FlowAction(FlowAction::DROP.0 | FlowAction::COUNT.0), &[], Some(u64::from(counter) << 32))
        }
        Fate::Table(next) => (FlowAction::FORWARD, &[], Some(item(DestinationType::FLOW_TABLE, next))),
        Fate::Vports(vports) => (FlowAction::FORWARD, vports, None),
        Fate::WireFromFunctions => {
            context.set_flow_source(FROM_FUNCTIONS);
            (FlowAction::FORWARD, &[Vport::UPLINK], None)
        }
    };
    let count = vports.len() + usize::from(other.is_some());
    context.set_action(action).set_destination_list_size(if action == FlowAction::FORWARD {
        count as u32
    } else {
        0
    });
    let mut list =
        vports.iter().map(|vport| item(DestinationType::VPORT, vport.number().into())).chain(other);
    let kind = if matching.queue.is_some() { &QUEUE_ENTRY } else { &ENTRY };
    control.create(kind, owner, Request::new(&command).listing(count, &mut list))
}

/// Makes an entry that has a group to itself.
pub(super) async fn create_line(
    control: &mut Control,
    owner: Owner<'_>,
    table: &Object,
    index: u32,
    matching: &Match,
    fate: Fate<'_>,
) -> Result<(), crate::Error> {
    let group = create_group(control, owner, table, index..=index, matching).await?;
    create_entry(control, owner, &group, index, matching, fate).await.map(drop)
}
