//! The tables that hold the rules, and where in them a new group goes.
//!
//! ```text
//! first ─▶ priority 7's tables ─▶ … ─▶ priority 0's tables ─▶ last ─▶ the filter
//!                                                             or in the FDB, the e-switch's own tables
//! ```
//!
//! Each priority has a band of levels, and gets a larger table when its others are full. No entry ever moves, so
//! adding or removing a rule cannot disturb another. The oldest firmware cannot say where a miss goes, so the last two
//! entries of each table match everything. They take turns to lead on, which lets a table join without a frame lost.

use mlx_regs::Opcode;
use mlx_regs::steering::{DestinationType, FlowTableType, ModifyFlowTable};

use super::Domain;
use super::books::Rules;
use super::groups::{self, Band, Offer};
use crate::device::{Control, Done, Id, Kind, Object, Owner, Recovery, Reference, field, refers};
use crate::dma::{Platform, PrivateVec};
use crate::ethernet::Rule;
use crate::ethernet::steering::Steering;
use crate::flow::general::{self, Entry, Fields};
use crate::{Error, MemoryNeeds};

/// Level 0 is left for a table that comes before all rules.
const FIRST_LEVEL: u8 = 1;
const PRIORITIES: u8 = Rule::HIGHEST_PRIORITY + 1;
const EXITS: u32 = 2;
/// The sizes of a priority's tables, as far as the card allows. The last is the largest that Linux asks for.
const LOG_SIZES: [u8; 4] = [12, 16, 20, 22];
/// This part of each table is kept for the first groups of kinds, so that a few rules left in large groups cannot
/// keep a new kind out.
const RESERVE: u32 = 16;

/// The miss of the e-switch's entrance, while it leads to the rules.
static DETOUR: Kind = Kind::new(
    |control, it| {
        let fallback = Chains::read(control).ok().and_then(|chains| chains.switch).map(|it| it.fallback);
        let fallback = fallback.and_then(|id| control.object(id).ok()).map(|table| table.number);
        redirect(control, it.kept[0], fallback, |control, command| control.run(command))
    },
    Recovery::Rebuilt(&[in_fdb("table_id"), in_fdb("flow_table_context.table_miss_id")]),
)
.keeping(&[field::<ModifyFlowTable>("table_id")]);

const fn in_fdb(path: &str) -> Reference {
    refers::<ModifyFlowTable>(path, Opcode::CREATE_FLOW_TABLE).within(field::<ModifyFlowTable>("table_type"))
}

fn redirect<'a>(
    control: &'a mut Control,
    table: u32,
    miss: Option<u32>,
    post: fn(&'a mut Control, &ModifyFlowTable) -> Done<'a>,
) -> Done<'a> {
    let mut command = ModifyFlowTable::default();
    command.set_table_type(FlowTableType::FDB.0).set_table_id(table).set_modify_field_select(1);
    command
        .flow_table_context_mut()
        .set_table_miss_action(miss.is_some().into())
        .set_table_miss_id(miss.unwrap_or(0));
    post(control, &command)
}

/// Each id is noted before its command, so the card may not have the object.
#[derive(Clone, Copy)]
struct Table {
    id: Id,
    table_type: FlowTableType,
    level: u8,
    log_size: u8,
    tunnel_flags: [bool; 2],
    exit_groups: [Option<Id>; 2],
    /// Each entry, with the table that it leads to.
    exits: [Option<(Id, Id)>; 2],
}

/// What entries of the FDB need to know of it.
#[derive(Clone, Copy)]
pub(super) struct Switch {
    fallback: Id,
    pub(super) takes_source: bool,
    pub(super) manager: Option<u16>,
}

pub(crate) struct Chains {
    /// In the order of their levels.
    tables: PrivateVec<Table>,
    /// Whether every table leads to the next: the function's own, and the FDB's.
    is_linked: [bool; 2],
    detour: Option<Id>,
    /// The tables that have tunnels. Linux never lets both types have them.
    tunnels: Option<FlowTableType>,
    pub(super) switch: Option<Switch>,
}

/// Where a rule can go.
pub(super) enum Room {
    Group(usize),
    Indices { band: Band, table: Id, first: u32, size: u32 },
}

pub(super) const fn memory(rules: usize) -> MemoryNeeds {
    let bands = if rules < PRIORITIES as usize { rules } else { PRIORITIES as usize };
    let tables = 2 + bands + rules / 2048;
    let tables = if tables < 256 { tables } else { 256 };
    MemoryNeeds::objects(tables * 5).plus(MemoryNeeds::items::<Table>(tables + 3))
}

impl Chains {
    pub(in super::super) fn new(platform: &Platform) -> Self {
        Self {
            tables: PrivateVec::new(platform),
            is_linked: [false; 2],
            detour: None,
            tunnels: None,
            switch: None,
        }
    }

    fn of(control: &mut Control) -> Result<&mut Self, Error> {
        control.books::<Steering>().map(|books| &mut books.chains)
    }

    pub(super) fn read(control: &Control) -> Result<&Self, Error> {
        control.read_books::<Steering>().map(|books| &books.chains).ok_or(Error::WrongDevice)
    }

    pub(super) fn tunnels(control: &Control) -> Option<FlowTableType> {
        Self::read(control).ok()?.tunnels
    }

    /// Says whether tables of this type may have tunnels, which those of the other then may not.
    pub(crate) fn claim_tunnels(control: &mut Control, table_type: FlowTableType) -> Result<bool, Error> {
        Ok(*Self::of(control)?.tunnels.get_or_insert(table_type) == table_type)
    }

    fn is_linked(&mut self, domain: &Domain) -> &mut bool {
        let [own, switch] = &mut self.is_linked;
        if domain.switch.is_some() { switch } else { own }
    }

    fn at(&mut self, domain: &Domain, level: u8) -> Option<&mut Table> {
        self.tables.iter_mut().find(|table| (table.table_type, table.level) == (domain.table_type, level))
    }
}

/// Makes the two ends of the function's own chain. It gives the first table, and the exit groups of the last.
pub(in super::super) async fn start_own_chain(control: &mut Control) -> Result<(Id, [Id; 2]), Error> {
    let domain = &Domain::own(control);
    link(control, domain).await?;
    let chains = Chains::of(control)?;
    let first = chains.at(domain, FIRST_LEVEL).map(|table| table.id);
    let groups =
        chains.at(domain, domain.end_level).and_then(|table| table.exit_groups[0].zip(table.exit_groups[1]));
    first.zip(groups.map(Into::into)).ok_or(Error::WrongDevice)
}

pub(super) async fn find_room(control: &mut Control, domain: &Domain, rule: &Rule) -> Result<Room, Error> {
    let has_room = u32::from(domain.limits.log_max_ft_size()) > EXITS.ilog2();
    Error::require(has_room, "flow tables with room for a rule (log_max_ft_size)")?;
    link(control, domain).await?;
    let flags = domain.tunnel_flags(rule.decapsulates);
    let band = (domain.table_type, rule.priority, flags);
    let (wanted, is_first) = match Rules::read(control)?.groups.offer(band, rule) {
        Offer::Group(place) => return Ok(Room::Group(place)),
        Offer::Full(rules) => (rules.clamp(groups::SMALLEST, groups::LARGEST), rules == 0),
        Offer::Twin => (groups::SMALLEST, false),
    };
    let width = domain.end_level.saturating_sub(FIRST_LEVEL + 1) / PRIORITIES;
    let start = FIRST_LEVEL + 1 + Rule::HIGHEST_PRIORITY.saturating_sub(rule.priority) * width;
    let mut obstacle = None;
    // A short gap serves only when no table is left to add.
    for least in [wanted.div_ceil(2), 1] {
        for (place, level) in (0..).zip(start..start + width) {
            if obstacle.is_none() && Chains::of(control)?.at(domain, level).is_none() {
                obstacle = add_table(control, domain, level, place, flags).await?;
            }
            let table = Chains::of(control)?.at(domain, level).copied();
            let Some(table) = table.filter(|table| table.tunnel_flags == flags) else { continue };
            let entries = 1u32 << table.log_size;
            let end = entries.saturating_sub(if is_first { EXITS } else { EXITS.max(entries / RESERVE) });
            if let Some((first, length)) = gap(control, table.id, end, least.min(entries / 2))? {
                return Ok(Room::Indices { band, table: table.id, first, size: wanted.min(length) });
            }
        }
    }
    let what = "flow tables for the rules of one priority (log_max_ft_size)";
    Err(obstacle.unwrap_or(Error::Full { what, capacity: width.into() }))
}

/// Adds the table at this place in a band. Firmware has few of the large sizes (Linux's `fs_ft_pool.c`), so a smaller
/// one does too. It gives the refusal, if firmware would make none.
async fn add_table(
    control: &mut Control,
    domain: &Domain,
    level: u8,
    place: usize,
    flags: [bool; 2],
) -> Result<Option<Error>, Error> {
    let (mut refusal, mut tried) = (None, None);
    for log_size in
        LOG_SIZES.into_iter().take(place + 1).rev().map(|log| log.min(domain.limits.log_max_ft_size()))
    {
        if tried.replace(log_size) == Some(log_size) {
            continue;
        }
        refusal = create_table(control, domain, level, log_size, flags).await.err();
        refusal.map_or(Ok(()), Error::unless_refused)?;
        link(control, domain).await?;
        if refusal.is_none() {
            break;
        }
    }
    Ok(refusal)
}

/// The start and the length of the first free indices of a table, before `end`, that are `least` or more.
fn gap(control: &Control, table: Id, end: u32, least: u32) -> Result<Option<(u32, u32)>, Error> {
    let (groups, mut first) = (Rules::read(control)?.groups.in_table(control, table), 0);
    // Groups mostly lie in the order of the list, so that one pass skips them all.
    loop {
        let start = first;
        for group in groups.clone() {
            if group.first < first + least && first < group.first + group.size {
                first = group.first + group.size;
            }
        }
        if first == start {
            let end = groups.map(|group| group.first).filter(|&other| other >= first).fold(end, u32::min);
            return Ok(end
                .checked_sub(first)
                .filter(|&length| length >= least.max(1))
                .map(|length| (first, length)));
        }
    }
}

async fn create_table(
    control: &mut Control,
    domain: &Domain,
    level: u8,
    log_size: u8,
    tunnel_flags: [bool; 2],
) -> Result<(), Error> {
    let (id, table_type) = (control.next_id(), domain.table_type);
    let chains = Chains::of(control)?;
    *chains.is_linked(domain) = false;
    chains.tunnels = chains.tunnels.or(tunnel_flags.contains(&true).then_some(table_type));
    chains.tables.push_or_grow(Table {
        id,
        table_type,
        level,
        log_size,
        tunnel_flags,
        exit_groups: [None; 2],
        exits: [None; 2],
    })?;
    let place = chains.tables.iter().position(|table| table.level > level).unwrap_or(chains.tables.len());
    chains
        .tables
        .get_mut(place..)
        .filter(|later| !later.is_empty())
        .into_iter()
        .for_each(|later| later.rotate_right(1));
    let command = general::table(table_type, level, log_size, tunnel_flags);
    general::create_table(control, Owner::DEVICE, &command).await.map(drop)
}

/// Has each table lead to the next, from the last backwards. It takes up wherever an earlier call was cut short.
async fn link(control: &mut Control, domain: &Domain) -> Result<(), Error> {
    if *Chains::of(control)?.is_linked(domain) {
        return Ok(());
    }
    let is_lost = |control: &Control, table: &&Table| !control.holds(table.id);
    while let Some(lost) =
        Chains::read(control)?.tables.iter().find(|it| is_lost(control, it)).map(|it| it.id)
    {
        Chains::of(control)?.tables.retain(|table| table.id != lost);
    }
    for level in [FIRST_LEVEL].into_iter().chain(domain.switch.is_none().then_some(domain.end_level)) {
        if Chains::of(control)?.at(domain, level).is_none() {
            create_table(control, domain, level, EXITS.ilog2() as u8, domain.tunnel_flags(false)).await?;
        }
    }
    let mut next = domain.switch.map(|switch| switch.fallback);
    for place in (0..Chains::of(control)?.tables.len()).rev() {
        let table = *table_at(control, place)?;
        if table.table_type == domain.table_type {
            lead(control, place, next).await?;
            next = Some(table.id);
        }
    }
    let detour = Chains::of(control)?.detour;
    if let Some((switch, first)) =
        domain.switch.zip(next).filter(|_| !detour.is_some_and(|id| control.holds(id)))
    {
        let general::SwitchTables { entrance, fallback, takes_source, manager, .. } = switch;
        let (entrance, first, id) =
            (control.object(entrance)?.number, control.object(first)?.number, control.next_id());
        let chains = Chains::of(control)?;
        (chains.detour, chains.switch) = (Some(id), Some(Switch { fallback, takes_source, manager }));
        redirect(control, entrance, Some(first), |control, it| {
            control.create(&DETOUR, Owner::DEVICE, it).done()
        })
        .await?;
    }
    *Chains::of(control)?.is_linked(domain) = true;
    Ok(())
}

fn table_at(control: &mut Control, place: usize) -> Result<&mut Table, Error> {
    Chains::of(control)?.tables.get_mut(place).ok_or(Error::WrongDevice)
}

/// Gives a table its exit groups, and has one exit lead to `next`.
async fn lead(control: &mut Control, place: usize, next: Option<Id>) -> Result<(), Error> {
    let table = *table_at(control, place)?;
    let (object, index) =
        (control.object(table.id)?, |side: usize| (1u32 << table.log_size) - EXITS + side as u32);
    let mut groups = [object; 2];
    for (side, (group, noted)) in groups.iter_mut().zip(table.exit_groups).enumerate() {
        *group = match noted.and_then(|id| control.object(id).ok()) {
            Some(group) => group,
            None => {
                let id = control.next_id();
                table_at(control, place)?.exit_groups.get_mut(side).into_iter().for_each(|it| *it = Some(id));
                general::create_group(control, Owner::DEVICE, &object, &Fields::ZERO, [index(side); 2])
                    .await?
            }
        };
    }
    let Some(next) = next else { return Ok(()) };
    let exits = table.exits.map(|exit| exit.filter(|&(entry, _)| control.holds(entry)));
    if !exits.iter().flatten().any(|&(_, to)| to == next) {
        let (side, id) = (usize::from(exits[0].is_some()), control.next_id());
        table_at(control, place)?.exits.get_mut(side).into_iter().for_each(|it| *it = Some((id, next)));
        let Object { number, .. } = control.object(next)?;
        let [even, odd] = &groups;
        let exit = Entry::new(if side == 0 { even } else { odd }, index(side), &Fields::ZERO)
            .forward(DestinationType::FLOW_TABLE, number, None)
            .create(control, Owner::DEVICE);
        exit.await?;
    }
    for (old, _) in exits.into_iter().flatten().filter(|&(_, to)| to != next) {
        control.destroy(old).await?;
    }
    Ok(())
}
