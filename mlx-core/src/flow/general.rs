//! Groups and entries with every match and action. The filter needs few of them, and links none of this.

use mlx_regs::Opcode;
use mlx_regs::capability::FlowTableCapabilities;
use mlx_regs::steering::{
    CreateFlowGroup, CreateFlowTable, Destination, DestinationType, FlowAction, FlowContext, FlowTableType,
    HeaderMatch, MatchCriteria, MatchParameters, SetFlowEntry,
};
use zerocopy::IntoBytes;

use super::{ENTRY, ENTRY_REFERENCES, GROUP, TABLE, type_of};
use crate::command::Request;
use crate::device::{Control, Creating, Id, Kind, Object, Owner, Recovery, refers};

/// An entry that encapsulates for its one vport.
static TUNNEL_ENTRY: Kind = {
    let mut kind = ENTRY;
    kind.recovery = Recovery::Rebuilt(&[
        ENTRY_REFERENCES[0],
        ENTRY_REFERENCES[1],
        refers::<SetFlowEntry>("flow_context.packet_reformat_id", Opcode::ALLOC_PACKET_REFORMAT_CONTEXT),
    ]);
    kind
};

/// Where the rules of an e-switch go.
#[derive(Clone, Copy)]
pub(crate) struct SwitchTables {
    /// The table whose misses they see.
    pub(crate) entrance: Id,
    /// The table that takes what they miss.
    pub(crate) fallback: Id,
    pub(crate) limits: FlowTableCapabilities,
    /// Whether an entry can say which side its frames come from (`flow_source`).
    pub(crate) takes_source: bool,
    /// Whether one can encapsulate one of several copies (`log_max_fdb_encap_uplink`).
    pub(crate) mirrors_tunnels: bool,
    /// What the card lacks, if its tables must do without the tunnels that `limits` offers.
    pub(crate) tunnels_lack: Option<&'static str>,
    /// The manager's `vhca_id`, where one e-switch spans both ports and a vport is named with that.
    pub(crate) manager: Option<u16>,
}

/// A mask, or the values under one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Fields {
    pub(crate) outer: HeaderMatch,
    pub(crate) inner: HeaderMatch,
    pub(crate) source_vport: u16,
    /// For the source vport: see [`SwitchTables::manager`].
    pub(crate) manager: Option<u16>,
    pub(crate) vni: u32,
}

impl SwitchTables {
    pub(crate) const FALLBACK_LEVEL: u8 = 64;
}

impl Fields {
    pub(crate) const ZERO: Self =
        Self { outer: HeaderMatch::ZERO, inner: HeaderMatch::ZERO, source_vport: 0, manager: None, vni: 0 };

    fn write(&self, parameters: &mut MatchParameters) {
        (*parameters.outer_headers_mut(), *parameters.inner_headers_mut()) = (self.outer, self.inner);
        parameters.misc_parameters_mut().set_source_port(self.source_vport).set_vxlan_vni(self.vni);
        parameters.misc_parameters_mut().set_source_eswitch_owner_vhca_id(self.manager.unwrap_or(0));
    }

    /// A hash, each of whose bits depends on every field. Frames from the wire choose the values of many rules,
    /// so `key` should be hard for their sender to guess.
    pub(crate) fn digest(&self, key: u64) -> u32 {
        let headers = [&self.outer, &self.inner].into_iter().flat_map(|it| it.as_bytes().as_chunks().0);
        let rest = u64::from(self.source_vport) << 32 | u64::from(self.vni);
        let mix = |hash: u64, word: u64| {
            let product = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            (product ^ product >> 32).wrapping_add(key)
        };
        headers.map(|&word| u64::from_ne_bytes(word)).chain([rest, 0]).fold(key, mix) as u32
    }
}

/// The command for a table. Its entries can encapsulate and decapsulate only if it says so.
pub(crate) fn table(
    table_type: FlowTableType,
    level: u8,
    log_size: u8,
    [reformat, decap]: [bool; 2],
) -> CreateFlowTable {
    let mut command = CreateFlowTable::default();
    let context = command.set_table_type(table_type).flow_table_context_mut();
    context.set_level(level).set_log_size(log_size).set_reformat_en(reformat).set_decap_en(decap);
    command
}

pub(crate) fn create_table<'a>(
    control: &'a mut Control,
    owner: Owner<'_>,
    command: &CreateFlowTable,
) -> Creating<'a> {
    control.create(&TABLE, owner, command)
}

/// Sets the indices from `first` to `last` aside for entries with one mask.
#[inline(never)]
pub(crate) fn create_group<'a>(
    control: &'a mut Control,
    owner: Owner<'_>,
    table: &Object,
    mask: &Fields,
    [first, last]: [u32; 2],
) -> Creating<'a> {
    let parts = [
        (mask.outer != HeaderMatch::ZERO, MatchCriteria::OUTER_HEADERS),
        (mask.source_vport != 0 || mask.vni != 0, MatchCriteria::MISC_PARAMETERS),
        (mask.inner != HeaderMatch::ZERO, MatchCriteria::INNER_HEADERS),
    ];
    let mut command = CreateFlowGroup::default();
    command.set_table_type(type_of(table)).set_table_id(table.number);
    command.set_start_flow_index(first).set_end_flow_index(last);
    command.set_match_criteria_enable(parts.iter().filter(|part| part.0).map(|part| part.1.0).sum());
    command.set_source_eswitch_owner_vhca_id_valid(mask.manager.is_some());
    mask.write(command.match_criteria_mut());
    control.create(&GROUP, owner, &command)
}

/// The command for an entry, while it is put together.
pub(crate) struct Entry {
    command: SetFlowEntry,
    /// Each with the header that encapsulates its copy, if one does.
    destinations: heapless::Vec<(Destination, Option<u32>), 2>,
    counter: Option<u32>,
}

impl Entry {
    /// Until it is given a destination, it drops.
    pub(crate) fn new(
        &Object { number, kept: [table, table_type, ..], .. }: &Object,
        index: u32,
        value: &Fields,
    ) -> Self {
        let mut command = SetFlowEntry::default();
        command.set_table_type(FlowTableType(table_type as u8)).set_table_id(table).set_flow_index(index);
        value.write(command.flow_context_mut().set_group_id(number).match_value_mut());
        Self { command, destinations: heapless::Vec::new(), counter: None }
    }

    pub(crate) fn command(&mut self) -> &mut SetFlowEntry {
        &mut self.command
    }

    /// Adds an action, and gives the place for its operands.
    pub(crate) fn act(&mut self, action: FlowAction) -> &mut FlowContext {
        let context = self.command.flow_context_mut();
        context.set_action(FlowAction(context.action().0 | action.0))
    }

    pub(crate) fn forward(&mut self, kind: DestinationType, number: u32, header: Option<u32>) -> &mut Self {
        let item = *{ Destination::ZERO }.set_destination_type(kind).set_destination_id(number);
        self.destinations.extend([(item, header)].into_iter().take(2 - self.destinations.len()));
        self
    }

    /// Names the manager of each vport that has been given so far.
    pub(crate) fn name_manager(&mut self, manager: Option<u16>) {
        for (item, _) in
            self.destinations.iter_mut().filter(|it| it.0.destination_type() == DestinationType::VPORT)
        {
            item.set_destination_eswitch_owner_vhca_id_valid(manager.is_some());
            item.set_destination_eswitch_owner_vhca_id(manager.unwrap_or(0));
        }
    }

    /// An 802.1Q tag with that id and priority.
    pub(crate) fn push_vlan(&mut self, (id, priority): (u16, u8)) {
        self.act(FlowAction::PUSH_VLAN).push_vlan_mut().set_ethtype(0x8100).set_vid(id).set_prio(priority);
    }

    pub(crate) fn count(&mut self, counter: u32) {
        self.counter = Some(counter);
        self.act(FlowAction::COUNT).set_flow_counter_list_size(1);
    }

    /// Completes the command, and hands it to `post`.
    pub(crate) fn finish<T>(&mut self, post: impl FnOnce(Request<'_>) -> T) -> T {
        let (count, header) = (self.destinations.len(), self.destinations.iter().find_map(|it| it.1));
        let extended = count > 1 && header.is_some();
        let context = self.act(if count == 0 { FlowAction::DROP } else { FlowAction::FORWARD });
        context.set_destination_list_size(count as u32).set_extended_destination(extended);
        if let Some(header) = header.filter(|_| !extended) {
            self.act(FlowAction::REFORMAT).set_packet_reformat_id(header);
        }
        let destinations = self.destinations.iter().map(|&(mut item, header)| {
            item.set_packet_reformat(extended && header.is_some());
            [u64::from_be_bytes(zerocopy::transmute!(item)), u64::from(header.unwrap_or(0)) << 32]
        });
        let (counter, words) =
            (self.counter.map(|counter| [u64::from(counter) << 32, 0]), 1 + usize::from(extended));
        let mut list = destinations.chain(counter).flat_map(|item| item.into_iter().take(words));
        post(Request::new(&self.command).listing((count + usize::from(counter.is_some())) * words, &mut list))
    }

    /// Enters it in the ledger. It has one destination, and neither a counter nor a rewrite.
    pub(crate) fn create<'a>(&mut self, control: &'a mut Control, owner: Owner<'_>) -> Creating<'a> {
        let kind = if self.destinations.iter().any(|it| it.1.is_some()) { &TUNNEL_ENTRY } else { &ENTRY };
        let id = control.take_id();
        self.finish(|request| control.create_as(id, kind, owner, request, None))
    }
}
