//! Termination tables. Where the card has them, Linux tags frames from the wire, and sends them back to it, only
//! through one of these. Each has one entry, and serves all rules with that tag and that way out.

use mlx_regs::steering::FlowTableType;

use super::Domain;
use super::books::Rules;
use crate::device::{Control, Id, Owner};
use crate::dma::{Lease, Platform, PrivateVec};
use crate::ethernet::Rule;
use crate::ethernet::steering::outlet::{Leg, Legs, Outlet};
use crate::flow::general::{self, Entry, Fields};
use crate::{Error, Vport};

/// That of Linux's. The entries that lead here ignore levels.
const LEVEL: u8 = 1;

struct Termination {
    leg: Lease<Leg>,
    tag: Option<(u16, u8)>,
    table: Id,
    users: u32,
}

pub(super) struct Terminations(PrivateVec<Option<Termination>>);

impl Terminations {
    pub(super) fn new(platform: &Platform) -> Self {
        Self(PrivateVec::new(platform))
    }

    fn get(&self, place: u16) -> Option<&Termination> {
        self.0.get(usize::from(place))?.as_ref()
    }

    fn get_mut(&mut self, place: u16) -> Option<&mut Termination> {
        self.0.get_mut(usize::from(place))?.as_mut()
    }

    pub(super) fn table(&self, control: &Control, place: u16) -> Result<u32, Error> {
        Ok(control.object(self.get(place).ok_or(Error::WrongDevice)?.table)?.number)
    }

    /// Says whether one is now unused.
    pub(super) fn give_back(&mut self, places: [Option<u16>; 2]) -> bool {
        places.into_iter().flatten().fold(false, |is_unused, place| {
            let Some(termination) = self.get_mut(place) else { return is_unused };
            termination.users -= 1;
            is_unused || termination.users == 0
        })
    }
}

/// The tables that must stand in for the rule's legs, if any must.
pub(super) async fn prepare(
    control: &mut Control,
    domain: &Domain,
    rule: &Rule,
    outlet: &Outlet,
) -> Result<[Option<u16>; 2], Error> {
    let is_offered =
        domain.switch.is_some() && domain.limits.termination_table() && domain.limits.ignore_flow_level();
    let mut places = [None; 2];
    if is_offered
        && rule.source_vport == Some(Vport::UPLINK)
        && (outlet.leads_to_wire() || rule.pushed_vlan.is_some())
    {
        for (place, leg) in places.iter_mut().zip(outlet.legs.iter().flatten()) {
            *place = Some(find_or_create(control, domain, leg, rule.pushed_vlan).await?);
        }
    }
    Ok(places)
}

/// Has the tables that [`prepare`] gave take the place of the legs.
pub(super) fn take(books: &mut Rules, places: [Option<u16>; 2], legs: &mut Legs) {
    for place in places.into_iter().flatten() {
        books.terminations.get_mut(place).into_iter().for_each(|termination| termination.users += 1);
        *legs = [None, None];
    }
}

async fn find_or_create(
    control: &mut Control,
    domain: &Domain,
    leg: &Leg,
    tag: Option<(u16, u8)>,
) -> Result<u16, Error> {
    let known = &Rules::read(control)?.terminations.0;
    let is_same =
        |it: &Option<Termination>| it.as_ref().is_some_and(|it| it.tag == tag && it.leg.key() == leg.key());
    if let Some(place) = known.iter().position(is_same) {
        return Ok(place as u16);
    }
    let place = known.iter().position(Option::is_none).unwrap_or(known.len());
    Error::check_room("termination tables", place + 1, u16::MAX.into())?;

    let lease = Lease::new(&control.platform, leg.clone())?;
    let owner = Owner::from(&lease);
    let mut command = general::table(FlowTableType::FDB, LEVEL, 0, [domain.tunnel_flags(false)[0], false]);
    command.flow_table_context_mut().set_termination_table(true);
    let table = general::create_table(control, owner, &command).await?;
    let group = general::create_group(control, owner, &table, &Fields::ZERO, [0; 2]).await?;
    let creating = {
        let mut entry = Entry::new(&group, 0, &Fields::ZERO);
        leg.add_to(&mut entry, control)?;
        entry.name_manager(domain.switch.and_then(|switch| switch.manager));
        tag.into_iter().for_each(|tag| entry.push_vlan(tag));
        entry.create(control, owner)
    };
    creating.await?;

    let (books, made) =
        (Rules::of(control)?, Some(Termination { leg: lease, tag, table: table.id, users: 0 }));
    books.needs_sweep = true;
    match books.terminations.0.get_mut(place) {
        Some(free) => *free = made,
        None => books.terminations.0.push_or_grow(made)?,
    }
    Ok(place as u16)
}

/// Ends the leases of those that no rule uses.
pub(super) fn sweep(control: &mut Control) {
    let Ok(books) = Rules::of(control) else { return };
    books.terminations.0.iter_mut().for_each(|place| drop(place.take_if(|it| it.users == 0)));
}
