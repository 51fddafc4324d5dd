//! Each vport: what it is allowed, what the card has been told of that, and the addresses that its function wants.

use mlx_regs::counter::{QueryFlowCounter, QueryVportCounters, TrafficCounter};
use mlx_regs::eswitch::{
    AdminState, CreateScheduler, DestroyScheduler, Hierarchy, ModifyScheduler, SchedulerType, VportSide,
};
use mlx_regs::vport::{
    AddressList, MacEntry, ModifyVport, ModifyVportState, QueryVport, QueryVportReply, VportContext,
};

use super::acl::{self, Confinement};
use super::capabilities::Capabilities;
use super::functions::MOST_FUNCTIONS;
use super::{Changes, LinkState, Switch, VportConfig, own_vport, representors, table};
use crate::command::Request;
use crate::device::{Control, Done, Id, Kind, Owner, Recovery, field};
use crate::dma::{Lease, PrivateVec};
use crate::ethernet::RuleHandle;
use crate::ethernet::steering::admission::list_size;
use crate::hal::Hal;
use crate::port::{Count, VportCounters, counters};
use crate::{Device, Error, MacAddress, Vport};

/// Of each list. It bounds the memory and the commands that a function can cost its manager.
const MOST_LISTED: usize = 256;

/// The time for which a vport has the state that it was given. Then it is down.
static LINK: Kind =
    Kind::new(|control, it| control.run(&link_state(it.kept[0] as u16, AdminState::DOWN)), Recovery::Lost)
        .keeping(&[field::<ModifyVportState>("vport_number")]);

static LIMIT: Kind = Kind::new(
    |control, it| {
        control.run(
            DestroyScheduler::default()
                .set_scheduling_hierarchy(Hierarchy::SWITCH)
                .set_scheduling_element_id(it.number),
        )
    },
    Recovery::Lost,
);
/// The root of the tree that the limits are in.
static ARBITER: Kind = LIMIT;

/// A function behind the e-switch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct VportInfo {
    /// Which.
    pub vport: Vport,
    /// The address that it has.
    pub address: MacAddress,
    /// What it may do.
    pub config: VportConfig,
}

/// What has crossed another function's vport.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct SwitchCounters {
    /// As the function itself would count it.
    pub traffic: VportCounters,
    /// Its frames that the spoof check or its VLAN stopped, if the card counts them.
    pub blocked_sends: Option<Count>,
    /// The frames of other VLANs that were kept from it, likewise.
    pub blocked_receives: Option<Count>,
}

pub(super) struct Member {
    pub(super) vport: Vport,
    pub(super) config: VportConfig,
    /// Of its lists.
    pub(super) changes: Changes,
    pub(super) wishes: Wishes,
    pub(super) representor: Option<RuleHandle>,
    /// Whether that is as the switch's configuration now has it.
    pub(super) is_represented: bool,
    /// The address that a VF was given ahead of its coming.
    awaited_as: Option<MacAddress>,
    presence: Option<Presence>,
    confinement: Option<(Lease<()>, Confinement)>,
    /// It is younger than the confinement, and so ends first.
    link: Option<(Lease<()>, LinkState)>,
}

/// What lasts for as long as the function is there.
struct Presence {
    lease: Lease<()>,
    /// Of what each ACL drops.
    counters: [Option<Id>; 2],
    /// Its scheduler, and the limit in force, if that is known.
    limit: Option<(Id, Option<u32>)>,
}

/// What a function has asked to receive.
pub(super) struct Wishes {
    pub(super) addresses: PrivateVec<MacAddress>,
    pub(super) all_multicast: bool,
    pub(super) promiscuous: bool,
}

impl Wishes {
    fn none(control: &Control) -> Self {
        Self { addresses: PrivateVec::new(&control.platform), all_multicast: false, promiscuous: false }
    }
}

impl Member {
    pub(super) fn find_or_add(control: &mut Control, vport: Vport) -> Result<&mut Self, Error> {
        let wishes = Wishes::none(control);
        let members = &mut Switch::of(control)?.members;
        let index = members.iter().position(|member| member.vport == vport).unwrap_or(members.len());
        if index == members.len() {
            members.push_or_grow(Self {
                vport,
                config: if is_virtual(vport) { VportConfig::new() } else { VportConfig::HOST },
                changes: Changes::UNREAD,
                wishes,
                representor: None,
                is_represented: false,
                awaited_as: None,
                presence: None,
                confinement: None,
                link: None,
            })?;
        }
        Self::at(control, index)
    }

    pub(super) fn at(control: &mut Control, index: usize) -> Result<&mut Self, Error> {
        Switch::of(control)?.members.get_mut(index).ok_or(super::NOT_STARTED)
    }

    /// It has one from when it is set up.
    pub(super) fn address(&self) -> Option<MacAddress> {
        self.confinement.as_ref().map(|(_, confinement)| confinement.address)
    }

    pub(super) fn is_ready(&self) -> bool {
        self.link.is_some()
    }

    pub(super) fn forget_card(&mut self) {
        (self.link, self.confinement, self.presence, self.awaited_as) = (None, None, None, None);
        self.changes.note();
    }
}

pub(super) fn is_virtual(vport: Vport) -> bool {
    (1..=MOST_FUNCTIONS).contains(&vport.number())
}

impl<H: Hal> Device<H> {
    /// The other functions that the e-switch has set up.
    pub fn vports(&self) -> impl Iterator<Item = VportInfo> {
        let members = self.engine().read_books::<Switch>().map_or(&[][..], |switch| &switch.members);
        members
            .iter()
            .filter_map(|it| Some(VportInfo { vport: it.vport, address: it.address()?, config: it.config }))
    }

    /// Sets what a VF or a DPU's host may do. It can be called before the function is there or the switch has started,
    /// and lasts while the function comes and goes.
    ///
    /// The function's link goes down for a moment if its address, VLAN or spoof check changes.
    pub async fn set_vport(&mut self, vport: Vport, config: VportConfig) -> Result<(), Error> {
        let control = self.ethernet().await?;
        let is_other = is_virtual(vport) || vport == Vport::HOST && control.info.embedded_cpu;
        Error::ensure(is_other, "only a VF's vport, or that of a DPU's host, can be set")?;
        config.check()?;
        Capabilities::read(control).await?.check(&config)?;
        if let Some(address) = config.address {
            let (own, MacAddress([high, low, ..])) = (control.info.mac, address);
            let other = Vport::virtual_function(u16::from_be_bytes([high >> 3, low]));
            let is_a_default = other != vport && address == local_address(own, other);
            let has_host = control.info.embedded_cpu && vport != Vport::HOST;
            let is_hosts = has_host && address == permanent_address(control, Vport::HOST).await?;
            let has_it =
                |it: &Member| it.vport != vport && it.config.address.or(it.address()) == Some(address);
            let is_taken =
                address == own || is_a_default || is_hosts || Switch::of(control)?.members.iter().any(has_it);
            Error::ensure(!is_taken, "another function has that address")?;
        }
        Member::find_or_add(control, vport)?.config = config;
        super::follow(control).await
    }

    /// Reads the counters of one of the [`vports`](Self::vports).
    pub async fn switch_counters(&mut self, vport: Vport) -> Result<SwitchCounters, Error> {
        let control = self.ethernet().await?;
        let member = Switch::of(control)?.members.iter().find(|member| member.vport == vport);
        let presence = member.and_then(|member| member.presence.as_ref());
        let ids =
            presence.ok_or(Error::Invalid { reason: "the e-switch has no function at that vport" })?.counters;
        let query = *QueryVportCounters::default().set_other_vport(true).set_vport_number(vport.number());
        let (traffic, mut blocked) = (counters::of_vport(control, &query).await?, [None; 2]);
        for (place, id) in blocked.iter_mut().zip(ids) {
            let Some(id) = id else { continue };
            let query = *QueryFlowCounter::default().set_flow_counter_id(control.object(id)?.number);
            let counter: TrafficCounter = control.query(&query).await?;
            *place = Some(Count { frames: counter.packets(), bytes: counter.octets() });
        }
        let [blocked_sends, blocked_receives] = blocked;
        Ok(SwitchCounters { traffic, blocked_sends, blocked_receives })
    }
}

/// Brings one vport into line, now that there are `count` VFs, and `most` that could come unannounced.
pub(super) async fn follow(control: &mut Control, index: usize, count: u16, most: u16) -> Result<(), Error> {
    let (own, member) = (own_vport(control), Member::at(control, index)?);
    let vport = member.vport;
    if is_virtual(vport) && vport.number() > count {
        if member.presence.is_some() {
            end_confinement(control, index).await?;
            Member::at(control, index)?.forget_card();
            watch(control, vport, false).await?;
        }
        let member = Member::at(control, index)?;
        (member.representor, member.is_represented) = (None, false);
        return if vport.number() <= most { await_function(control, index).await } else { Ok(()) };
    }
    if vport != own {
        representors::follow(control, index).await?;
    }
    if vport != own && vport != Vport::UPLINK {
        set_up(control, index).await?;
    }
    if let Some(noted) = Member::at(control, index)?.changes.pending().filter(|_| vport != Vport::UPLINK) {
        // First, so that a change during the reading raises another event.
        watch(control, vport, true).await?;
        let wishes = read_wishes(control, vport).await?;
        let member = Member::at(control, index)?;
        (member.wishes, member.changes.followed) = (wishes, noted);
    }
    Ok(())
}

/// A DPU's host starts its VFs by itself, and their drivers may load before the manager has heard of them.
async fn await_function(control: &mut Control, index: usize) -> Result<(), Error> {
    let &mut Member { vport, config, awaited_as, .. } = Member::at(control, index)?;
    let address = config.address.unwrap_or(local_address(control.info.mac, vport));
    if awaited_as != Some(address) {
        control.run(&link_state(vport.number(), AdminState::DOWN)).await?;
        acl::assign_address(control, vport, address).await?;
        Member::at(control, index)?.awaited_as = Some(address);
    }
    Ok(())
}

async fn permanent_address(control: &mut Control, vport: Vport) -> Result<MacAddress, Error> {
    Ok(MacAddress((*control.query::<VportContext>(&query(vport)).await?.permanent_address()).into()))
}

async fn set_up(control: &mut Control, index: usize) -> Result<(), Error> {
    let (capabilities, &mut Member { vport, config, .. }) =
        (Capabilities::of(control)?, Member::at(control, index)?);
    capabilities.check(&config)?;
    let address = match (config.address, Member::at(control, index)?.address()) {
        (Some(address), _) => address,
        _ if is_virtual(vport) => local_address(control.info.mac, vport),
        (None, Some(address)) => address,
        (None, None) => permanent_address(control, vport).await?,
    };
    if Member::at(control, index)?.presence.is_none() {
        let (lease, mut counters) = (Lease::new(&control.platform, ())?, [None; 2]);
        for (place, _) in counters.iter_mut().zip(capabilities.acl_counts).filter(|it| it.1) {
            *place = Some(table::create_counter(control, (&lease).into()).await?.id);
        }
        Member::at(control, index)?.presence = Some(Presence { lease, counters, limit: None });
    }

    let wanted = Confinement { address, spoof_check: config.spoof_check, vlan: config.vlan };
    let member = Member::at(control, index)?;
    let ids = member.presence.as_ref().map_or([None; 2], |presence| presence.counters);
    if member.confinement.as_ref().is_none_or(|(_, confinement)| *confinement != wanted) {
        end_confinement(control, index).await?;
        let lease = Lease::new(&control.platform, ())?;
        let counters = ids.map(|id| Some(control.object(id?).ok()?.number));
        acl::confine(control, Owner::until_reset(lease.claim()), vport, wanted, counters).await?;
        if is_virtual(vport) || config.address.is_some() {
            acl::assign_address(control, vport, address).await?;
        }
        Member::at(control, index)?.confinement = Some((lease, wanted));
    }
    limit(control, index).await?;

    let member = Member::at(control, index)?;
    if member.link.as_ref().is_none_or(|(_, state)| *state != config.link) {
        end_link(control, index).await?;
        let lease = Lease::new(&control.platform, ())?;
        control.create(&LINK, &lease, &link_state(vport.number(), config.link.admin_state())).await?;
        Member::at(control, index)?.link = Some((lease, config.link));
    }
    Ok(())
}

/// The ACLs go after the link, and before the counters that they use.
async fn end_confinement(control: &mut Control, index: usize) -> Result<(), Error> {
    end_link(control, index).await?;
    Member::at(control, index)?.confinement = None;
    control.destroy_unused().await
}

/// Succeeds only once the card has confirmed that a link that the vport was given is down.
async fn end_link(control: &mut Control, index: usize) -> Result<(), Error> {
    let Member { vport, link, .. } = Member::at(control, index)?;
    let vport = *vport;
    *link = None;
    control.destroy_unused().await?;
    if control.held(&LINK).any(|link| link.kept[0] == vport.number().into()) {
        control.run(&link_state(vport.number(), AdminState::DOWN)).await?;
    }
    Ok(())
}

/// It keeps the last four bytes of the manager's, so that two cards on a network choose different ones.
fn local_address(MacAddress([_, _, c, d, e, f]): MacAddress, vport: Vport) -> MacAddress {
    let [high, low] = vport.number().to_be_bytes();
    MacAddress([0x06 | high << 3, low, c, d, e, f])
}

fn link_state(vport: u16, state: AdminState) -> ModifyVportState {
    let mut command = ModifyVportState::default();
    *command
        .set_op_mod(VportSide::SWITCH.0)
        .set_other_vport(true)
        .set_vport_number(vport)
        .set_admin_state(state.0)
}

async fn limit(control: &mut Control, index: usize) -> Result<(), Error> {
    const LIMIT_ONLY: u32 = 2;
    let Member { vport, config, presence: Some(presence), .. } = Member::at(control, index)? else {
        return Ok(());
    };
    let (vport, megabits, claim) = (*vport, config.megabits, presence.lease.claim().clone());
    let (known, in_force) = presence.limit.map_or((None, Some(0)), |(id, in_force)| (Some(id), in_force));
    if in_force == Some(megabits) {
        return Ok(());
    }
    let note = |control: &mut Control, limit| {
        Member::at(control, index).map(|it| it.presence.iter_mut().for_each(|it| it.limit = Some(limit)))
    };
    if let Some(scheduler) = known.and_then(|id| control.object(id).ok()) {
        let mut command = ModifyScheduler::default();
        command.set_scheduling_hierarchy(Hierarchy::SWITCH).set_scheduling_element_id(scheduler.number);
        command.set_modify_bitmask(LIMIT_ONLY).scheduling_context_mut().set_max_average_bw(megabits);
        note(control, (scheduler.id, None))?;
        control.run(&command).await?;
        return note(control, (scheduler.id, Some(megabits)));
    }
    let mut command = *CreateScheduler::default().set_scheduling_hierarchy(Hierarchy::SWITCH);
    let arbiter = control.objects(&ARBITER).next().copied();
    let arbiter = match arbiter {
        Some(arbiter) => arbiter,
        None => control.create(&ARBITER, Owner::DEVICE, &command).await?,
    };
    let context = command.scheduling_context_mut().set_element_type(SchedulerType::VPORT);
    context.set_element_attributes(vport.number().into()).set_parent_element_id(arbiter.number);
    context.set_max_average_bw(megabits);
    let id = control.next_id();
    note(control, (id, None))?;
    control.create(&LIMIT, &claim, &command).await?;
    note(control, (id, Some(megabits)))
}

/// Asks for one event at the next change to the vport's lists or modes, or for none.
fn watch(control: &mut Control, vport: Vport, on: bool) -> Done<'_> {
    let mut command = ModifyVport::default();
    command
        .set_other_vport(vport != Vport::HOST || control.info.embedded_cpu)
        .set_vport_number(vport.number());
    command.field_select_mut().set_change_event(true);
    let context = command.nic_vport_context_mut().set_arm_change_event(true).set_event_on_promisc_change(on);
    context.set_event_on_uc_address_change(on).set_event_on_mc_address_change(on);
    control.run(&command)
}

fn query(vport: Vport) -> QueryVport {
    *QueryVport::default().set_other_vport(true).set_vport_number(vport.number())
}

/// A list that is too long counts as a wish for everything of its kind.
async fn read_wishes(control: &mut Control, vport: Vport) -> Result<Wishes, Error> {
    let (mut wishes, general) = (Wishes::none(control), &control.info.general);
    let lists = [
        (AddressList::UNICAST, list_size(general.log_max_current_uc_list())),
        (AddressList::MULTICAST, list_size(general.log_max_current_mc_list())),
    ];
    for (list, room) in lists {
        let is_other = vport != Vport::HOST || control.info.embedded_cpu;
        let query = *query(vport).set_other_vport(is_other).set_allowed_list_type(list);
        let mut answer =
            control.query_list((&query).into(), VportContext::SIZE + room * MacEntry::SIZE).await?;
        let context: VportContext = answer.read(Request::INLINE);
        let (length, most) = (usize::from(context.allowed_list_size()), room.min(MOST_LISTED));
        wishes.addresses.reserve(length.min(most), 0)?;
        for index in 0..length.min(most) {
            let address =
                MacAddress(answer.read::<MacEntry>(QueryVportReply::SIZE + index * MacEntry::SIZE).into());
            if address != MacAddress([0; 6]) {
                wishes.addresses.push(address);
            }
        }
        wishes.promiscuous |= context.promisc_all() || list == AddressList::UNICAST && length > most;
        wishes.all_multicast |= wishes.promiscuous || context.promisc_mc() || length > most;
    }
    Ok(wishes)
}
