//! The FDB's own tables, and where the frames go that no rule takes.
//!
//! The table that forwards them is never changed: its successor is built beside it, and takes over with one command.

use mlx_regs::steering::{DeleteL2Entry, FlowTableContext, SetL2Entry};

use super::capabilities::Capabilities;
use super::table::{self, FDB, Fate, Match};
use super::{NOT_STARTED, Switch, own_vport, put_off, representors};
use crate::device::{Control, Field, Id, Kind, Owner, Recovery, field};
use crate::dma::{Lease, PrivateBox, PrivateVec};
use crate::ethernet::steering::admission::l2_table_half;
use crate::{Error, MacAddress, Vport};

/// Those between the entrance's and this are for rules.
const FALLBACK_LEVEL: u8 = crate::flow::general::SwitchTables::FALLBACK_LEVEL;
pub(super) const LAST_LEVEL: u8 = FALLBACK_LEVEL + 1;

const STATION_ADDRESS: Field = field::<SetL2Entry>("mac_address");

/// An entry of the port's L2 table for another function. These take its upper half, from the end.
static STATION: Kind = Kind::new(
    |control, it| control.run(DeleteL2Entry::default().set_table_index(it.kept[0])),
    Recovery::Lost,
)
.keeping(&[field::<SetL2Entry>("table_index"), STATION_ADDRESS, STATION_ADDRESS.after(4)]);

pub(super) struct Fdb {
    _lease: Lease<()>,
    /// The root, which misses to `fallback`.
    pub(super) entrance: Id,
    pub(super) fallback: Id,
    /// The entrance's one group.
    pub(super) queues: Id,
    /// The fallback's two, each for one entry that leads to a forwarding table.
    exits: [Id; 2],
    in_force: Option<Forwarding>,
}

struct Forwarding {
    _lease: Lease<()>,
    side: bool,
    plan: Plan,
}

/// Who gets what.
struct Plan {
    /// Sorted. A station has one vport, and a group several.
    listeners: PrivateVec<Listener>,
    /// Those that get every group, and those that get the wire's frames for unknown stations.
    all_multicast: PrivateVec<Vport>,
    promiscuous: PrivateVec<Vport>,
    /// The manager gets everything instead.
    in_software: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Listener {
    address: MacAddress,
    right: Right,
    vport: Vport,
}

/// Where two functions want one station's frames, the first of these wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Right {
    Assigned,
    Manager,
    Listed,
}

fn context(capabilities: &Capabilities, level: u8, entries: usize) -> Result<FlowTableContext, Error> {
    let (log_size, fdb) = (entries.next_power_of_two().trailing_zeros() as u8, &capabilities.fdb);
    Error::require(log_size <= fdb.log_max_ft_size(), "an FDB table that large (log_max_ft_size)")?;
    // Linux says that later tables can have tunnels while VFs run only if the first has.
    let tunnels = capabilities.has_tunnels;
    Ok(*{ FlowTableContext::ZERO }
        .set_level(level)
        .set_log_size(log_size)
        .set_reformat_en(tunnels)
        .set_decap_en(tunnels))
}

impl Fdb {
    pub(super) async fn create(
        control: &mut Control,
        capabilities: &Capabilities,
    ) -> Result<PrivateBox<Self>, Error> {
        let lease = Lease::new(&control.platform, ())?;
        let owner = (&lease).into();
        let fallback = table::create(control, owner, FDB, &context(capabilities, FALLBACK_LEVEL, 2)?).await?;
        let mut exits = [fallback.id; 2];
        for (index, exit) in (0..).zip(&mut exits) {
            *exit =
                table::create_group(control, owner, &fallback, index..=index, &Match::default()).await?.id;
        }
        let mut root = context(capabilities, 0, representors::MOST_QUEUES)?;
        root.set_table_miss_action(1).set_table_miss_id(fallback.number);
        let entrance = table::create(control, owner, FDB, &root).await?;
        let (indices, like) =
            (0..=representors::MOST_QUEUES as u32 - 1, representors::sent_by(control, capabilities, 0));
        let queues = table::create_group(control, owner, &entrance, indices, &like).await?.id;
        table::set_root(control, owner, &entrance).await?;
        let (entrance, fallback) = (entrance.id, fallback.id);
        PrivateBox::new(
            &control.platform,
            Self { _lease: lease, entrance, fallback, queues, exits, in_force: None },
        )
    }

    pub(super) fn of(control: &mut Control) -> Result<&mut Self, Error> {
        Switch::of(control)?.fdb.as_deref_mut().ok_or(NOT_STARTED)
    }

    pub(super) fn forget_card(&mut self) {
        self.in_force = None;
    }
}

impl Plan {
    fn of(control: &Control) -> Result<Self, Error> {
        let (switch, own) = (control.read_books::<Switch>().ok_or(NOT_STARTED)?, own_vport(control));
        let list = || PrivateVec::new(&control.platform);
        let (mut listeners, mut all_multicast, mut promiscuous) =
            (PrivateVec::new(&control.platform), list(), list());
        all_multicast.push_or_grow(Vport::UPLINK)?;
        for member in switch.members.iter().filter(|member| member.is_ready() || member.vport == own) {
            let (vport, wishes, trusted) = (member.vport, &member.wishes, member.config.trusted);
            let assigned = member.address().unwrap_or(control.info.mac);
            let right = if vport == own { Right::Manager } else { Right::Listed };
            // The manager's filter picks among the groups.
            let is_granted =
                |address: &&MacAddress| if address.is_unicast() { trusted } else { vport != own };
            if assigned.is_unicast() {
                listeners.push_or_grow(Listener { address: assigned, right: Right::Assigned, vport })?;
            }
            for &address in wishes.addresses.iter().chain([&MacAddress::BROADCAST]).filter(is_granted) {
                listeners.push_or_grow(Listener { address, right, vport })?;
            }
            if vport == own || trusted && wishes.all_multicast {
                all_multicast.push_or_grow(vport)?;
            }
            if vport == own || trusted && wishes.promiscuous {
                promiscuous.push_or_grow(vport)?;
            }
        }
        listeners.sort_unstable();
        let mut last = None;
        listeners.retain(|it: &Listener| {
            let repeats =
                |last: Listener| last.address == it.address && (it.address.is_unicast() || last == *it);
            !last.replace(*it).is_some_and(repeats)
        });
        Ok(Self { listeners, all_multicast, promiscuous, in_software: switch.config.representors.is_some() })
    }

    /// Gives up listed addresses until the table needs no more entries than that.
    fn cut_to(&mut self, capacity: usize) -> Result<(), Error> {
        if self.by_address().count() <= capacity {
            return Ok(());
        }
        let is_vital = |it: &Listener| it.right == Right::Assigned || it.address == MacAddress::BROADCAST;
        let mut room = 0..capacity.saturating_sub(self.listeners.iter().filter(|it| is_vital(it)).count());
        self.listeners.retain(|it| is_vital(it) || room.next().is_some());
        Err(Error::Full { what: "the functions' addresses in the FDB", capacity })
    }

    fn forwards_like(&self, other: &Self) -> bool {
        let has_same_lists = *self.listeners == *other.listeners
            && *self.all_multicast == *other.all_multicast
            && *self.promiscuous == *other.promiscuous;
        self.in_software == other.in_software && (self.in_software || has_same_lists)
    }

    fn by_address(&self) -> impl Iterator<Item = &[Listener]> {
        self.listeners.chunk_by(|one, other| one.address == other.address)
    }
}

/// An address that does not fit is left out, and told in `outcome`.
pub(super) async fn follow(control: &mut Control, outcome: &mut Result<(), Error>) -> Result<(), Error> {
    let (mut plan, capabilities) = (Plan::of(control)?, Capabilities::of(control)?);
    put_off(outcome, plan.cut_to((1usize << capabilities.fdb.log_max_ft_size().min(24)).saturating_sub(3)))?;
    open_port(control, &plan, outcome).await?;
    let Fdb { in_force, exits: [even, odd], .. } = Fdb::of(control)?;
    if in_force.as_ref().is_some_and(|old| old.plan.forwards_like(&plan)) {
        return Ok(());
    }
    let side = in_force.as_ref().is_some_and(|old| !old.side);
    let exit = if side { *odd } else { *even };
    let lease = Lease::new(&control.platform, ())?;
    let owner = Owner::until_reset(lease.claim());
    let table = if plan.in_software {
        representors::spare_from_rdma(control, owner, &capabilities).await?;
        build_for_software(control, owner, &capabilities).await?
    } else {
        build_by_address(control, owner, &capabilities, &plan).await?
    };
    let group = control.object(exit)?;
    table::create_entry(control, owner, &group, side.into(), &Match::default(), Fate::Table(table)).await?;
    Fdb::of(control)?.in_force = Some(Forwarding { _lease: lease, side, plan });
    Ok(())
}

fn cast(is_multicast: bool) -> Match {
    Match { is_multicast: Some(is_multicast), ..Match::default() }
}

/// The last two entries are Linux's miss rules.
async fn build_for_software(
    control: &mut Control,
    owner: Owner<'_>,
    capabilities: &Capabilities,
) -> Result<u32, Error> {
    let own = own_vport(control);
    let table = table::create(control, owner, FDB, &context(capabilities, LAST_LEVEL, 3)?).await?;
    let from_manager = Match { queue: None, ..representors::sent_by(control, capabilities, 0) };
    table::create_line(
        control,
        owner,
        &table,
        0,
        &from_manager,
        representors::to(capabilities, &Vport::UPLINK),
    )
    .await?;
    let misses = table::create_group(control, owner, &table, 1..=2, &cast(false)).await?;
    for (index, is_multicast) in [(1, false), (2, true)] {
        table::create_entry(control, owner, &misses, index, &cast(is_multicast), Fate::Vports(&[own]))
            .await?;
    }
    Ok(table.number)
}

/// The groups are those of Linux's legacy FDB: addresses, all multicast, and promiscuous.
async fn build_by_address(
    control: &mut Control,
    owner: Owner<'_>,
    capabilities: &Capabilities,
    plan: &Plan,
) -> Result<u32, Error> {
    let count = plan.by_address().count();
    let table = table::create(control, owner, FDB, &context(capabilities, LAST_LEVEL, count + 3)?).await?;
    let to = |address| Match { destination: Some(address), ..Match::default() };
    let mut group = table;
    for (index, listeners) in (0..).zip(plan.by_address()) {
        let Some(&Listener { address, .. }) = listeners.first() else { continue };
        if index == 0 {
            group = table::create_group(control, owner, &table, 0..=count as u32 - 1, &to(address)).await?;
        }
        let mut vports = PrivateVec::new(&control.platform);
        let everyone = if address.is_unicast() { &[][..] } else { &plan.all_multicast };
        for &vport in listeners.iter().map(|it| &it.vport).chain(everyone) {
            vports.insert(vport)?;
        }
        let fits = vports.len() <= 1 << capabilities.fdb.log_max_destination().min(16);
        Error::require(fits, "copying a frame to that many vports (log_max_destination)")?;
        table::create_entry(control, owner, &group, index, &to(address), Fate::Vports(&vports)).await?;
    }
    let rest = [
        (cast(true), &*plan.all_multicast),
        (Match { vport: Some(Vport::UPLINK), ..Match::default() }, &plan.promiscuous),
        (cast(false), &[Vport::UPLINK]),
    ];
    for (index, (matching, vports)) in (count as u32..).zip(rest) {
        table::create_line(control, owner, &table, index, &matching, Fate::Vports(vports)).await?;
    }
    Ok(table.number)
}

/// Has the port's L2 table hold the other functions' addresses, and no longer those that they have given up.
async fn open_port(control: &mut Control, plan: &Plan, outcome: &mut Result<(), Error>) -> Result<(), Error> {
    let (Some(half), own) = (l2_table_half(control), own_vport(control)) else { return Ok(()) };
    let is_wanted = |it: &&Listener| it.address.is_unicast() && it.vport != own;
    let mut entered = PrivateVec::new(&control.platform);
    for station in control.held(&STATION) {
        let [index, high, low, ..] = station.kept;
        let [_, _, address @ ..] = (u64::from(high) << 32 | u64::from(low)).to_be_bytes();
        entered.push_or_grow((index as usize, MacAddress(address), station.id))?;
    }
    for &(_, address, id) in entered.iter() {
        if !plan.listeners.iter().filter(is_wanted).any(|it| it.address == address) {
            control.discard(id);
        }
    }
    let mut free = (half..2 * half).rev().filter(|&index| entered.iter().all(|station| station.0 != index));
    for right in [Right::Assigned, Right::Listed] {
        for Listener { address, .. } in plan.listeners.iter().filter(is_wanted).filter(|it| it.right == right)
        {
            if entered.iter().any(|station| station.1 == *address) {
                continue;
            }
            let Some(index) = free.next() else {
                let what = "other functions' addresses in the port's L2 table";
                return put_off(outcome, Err(Error::Full { what, capacity: half }));
            };
            let mut command = *SetL2Entry::default().set_table_index(index as u32);
            *command.mac_address_mut() = address.0.into();
            put_off(outcome, control.create(&STATION, Owner::DEVICE, &command).await.map(drop))?;
        }
    }
    Ok(())
}
