//! Flow tables of any type, with their groups and entries.

pub(crate) mod general;
mod plan;

use mlx_regs::Opcode;
use mlx_regs::steering::{
    CreateFlowGroup, CreateFlowTable, DeleteFlowEntry, Destination, DestinationType, DestroyFlowGroup,
    DestroyFlowTable, FlowAction, FlowTableType, HeaderMatch, MatchCriteria, SetFlowEntry, SetRootFlowTable,
};

pub(crate) use self::plan::build;
use crate::Error;
use crate::command::Request;
use crate::device::{
    Control, Creating, Done, Field, Kind, Object, Owner, Recovery, Reference, field, refers,
};

/// One thing that an entry does with a frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Action {
    Drop,
    /// To the object with that number. With several, each gets a copy.
    Forward(DestinationType, u32),
}

/// The frames whose headers have `value` in the bits of `mask`.
pub(crate) struct Match {
    pub(crate) mask: HeaderMatch,
    pub(crate) value: HeaderMatch,
}

impl Match {
    /// Every frame, until the mask is given bits.
    pub(crate) const ALL: Self = Self { mask: HeaderMatch::ZERO, value: HeaderMatch::ZERO };
}

/// Where a table stands. An entry can lead only to a table of its own type, and a higher level.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) table_type: FlowTableType,
    pub(crate) level: u8,
    /// The card's limit for that type.
    pub(crate) log_max_size: u8,
}

static TABLE: Kind = Kind::new(
    |control, it| {
        control.run(DestroyFlowTable::default().set_table_type(type_of(&it)).set_table_id(it.number))
    },
    Recovery::Rebuilt(&[]),
)
.keeping(&[field::<CreateFlowTable>("table_type")]);

static GROUP: Kind = Kind::new(
    |control, Object { number, kept: [table, table_type, ..], .. }| {
        let mut command = DestroyFlowGroup::default();
        control.run(
            command.set_table_type(FlowTableType(table_type as u8)).set_table_id(table).set_group_id(number),
        )
    },
    Recovery::Rebuilt(&[refers::<CreateFlowGroup>("table_id", Opcode::CREATE_FLOW_TABLE).within(field::<
        CreateFlowGroup,
    >(
        "table_type",
    ))]),
)
.keeping(&[field::<CreateFlowGroup>("table_id"), field::<CreateFlowGroup>("table_type")]);

static ENTRY: Kind = Kind::new(
    |control, it @ Object { kept: [_, table, index, ..], .. }| {
        control.run(
            DeleteFlowEntry::default().set_table_type(type_of(&it)).set_table_id(table).set_flow_index(index),
        )
    },
    Recovery::Rebuilt(&ENTRY_REFERENCES),
)
.keeping(&[ENTRY_TYPE, ENTRY_TABLE, field::<SetFlowEntry>("flow_index")]);

const ENTRY_REFERENCES: [Reference; 4] = [
    ENTRY_TABLE.names(Opcode::CREATE_FLOW_TABLE).within(ENTRY_TYPE),
    refers::<SetFlowEntry>("flow_context.group_id", Opcode::CREATE_FLOW_GROUP).within(ENTRY_TABLE),
    destination(DestinationType::TIR, Opcode::CREATE_TIR),
    destination(DestinationType::FLOW_TABLE, Opcode::CREATE_FLOW_TABLE).within(ENTRY_TYPE),
];
const ENTRY_TYPE: Field = field::<SetFlowEntry>("table_type");
const ENTRY_TABLE: Field = field::<SetFlowEntry>("table_id");
const DESTINATIONS: Field = field::<SetFlowEntry>("flow_context.destination_list_size");

const fn destination(kind: DestinationType, to: Opcode) -> Reference {
    let number = field::<Destination>("destination_id").after(SetFlowEntry::SIZE);
    let its_type = field::<Destination>("destination_type").after(SetFlowEntry::SIZE);
    number.names(to).when(its_type, kind.0).in_list(Destination::SIZE, Field::NONE, DESTINATIONS)
}

const ROOT_TYPE: Field = field::<SetRootFlowTable>("table_type");
static ROOT: Kind = Kind::setting(
    &[ROOT_TYPE],
    &[refers::<SetRootFlowTable>("table_id", Opcode::CREATE_FLOW_TABLE).within(ROOT_TYPE)],
);

/// Of a table or an entry.
fn type_of(object: &Object) -> FlowTableType {
    FlowTableType(object.kept[0] as u8)
}

#[inline(never)]
pub(crate) fn create_table<'a>(
    control: &'a mut Control,
    owner: Owner<'_>,
    place: Place,
    entries: u16,
) -> Result<Creating<'a>, Error> {
    let log_size = u32::from(entries).next_power_of_two().trailing_zeros() as u8;
    Error::require(log_size <= place.log_max_size, "a flow table that large (log_max_ft_size)")?;
    let mut command = CreateFlowTable::default();
    command
        .set_table_type(place.table_type)
        .flow_table_context_mut()
        .set_level(place.level)
        .set_log_size(log_size);
    Ok(control.create(&TABLE, owner, &command))
}

/// Has all frames of the table's type start there.
#[inline(never)]
pub(crate) fn set_root<'a>(control: &'a mut Control, owner: Owner<'_>, table: &Object) -> Done<'a> {
    control.set(
        &ROOT,
        owner,
        SetRootFlowTable::default().set_table_type(type_of(table)).set_table_id(table.number),
    )
}

/// Sets the indices from `first` to `last` aside for entries with one mask.
#[inline(never)]
pub(crate) fn create_group<'a>(
    control: &'a mut Control,
    owner: Owner<'_>,
    table: &Object,
    mask: &HeaderMatch,
    [first, last]: [u16; 2],
) -> Creating<'a> {
    let mut command = CreateFlowGroup::default();
    command.set_table_type(type_of(table)).set_table_id(table.number);
    command.set_start_flow_index(first.into()).set_end_flow_index(last.into());
    if *mask != HeaderMatch::ZERO {
        command.set_match_criteria_enable(MatchCriteria::OUTER_HEADERS.0);
        *command.match_criteria_mut().outer_headers_mut() = *mask;
    }
    control.create(&GROUP, owner, &command)
}

#[inline(never)]
pub(crate) fn create_entry<'a>(
    control: &'a mut Control,
    owner: Owner<'_>,
    Object { number: group, kept: [table, table_type, ..], .. }: &Object,
    index: u16,
    value: &HeaderMatch,
    actions: &[Action],
) -> Creating<'a> {
    let mut command = SetFlowEntry::default();
    command
        .set_table_type(FlowTableType(*table_type as u8))
        .set_table_id(*table)
        .set_flow_index(index.into());
    let context = command.flow_context_mut().set_group_id(*group);
    *context.match_value_mut().outer_headers_mut() = *value;
    let count = actions.iter().filter(|action| **action != Action::Drop).count();
    context.set_action(if count == 0 { FlowAction::DROP } else { FlowAction::FORWARD });
    context.set_destination_list_size(count as u32);
    let mut destinations = actions.iter().filter_map(|action| {
        let &Action::Forward(kind, number) = action else { return None };
        let item = *{ Destination::ZERO }.set_destination_type(kind).set_destination_id(number);
        Some(u64::from_be_bytes(zerocopy::transmute!(item)))
    });
    control.create(&ENTRY, owner, Request::new(&command).listing(count, &mut destinations))
}
