//! Representors: the frames that miss arrive in software with their source, and software sends to any vport.

use mlx_regs::steering::{FlowTableContext, FlowTableType};

use super::capabilities::Capabilities;
use super::forwarding::Fdb;
use super::table::{self, Fate, Match, QUEUE_ENTRY};
use super::vports::Member;
use super::{Switch, SwitchConfig, own_vport};
use crate::device::{Control, Owner};
use crate::ethernet::steering::rules::add_rule;
use crate::ethernet::{Rule, SendQueue};
use crate::hal::Hal;
use crate::{Device, Error, Vport};

pub(super) const MOST_QUEUES: usize = 4096;
/// The upper byte of a tag whose other two are a vport's number.
const TAG: u32 = 0xfe_0000;

impl Vport {
    /// Where a frame with this [tag](crate::dma::ReceiveInfo::tag) came from, if it arrived through a
    /// [representor](SwitchConfig::representors). Those take the tags from `0xfe_0000` to `0xfe_ffff`.
    pub const fn of_tag(tag: u32) -> Option<Self> {
        if tag & !0xffff == TAG { Some(Self::virtual_function(tag as u16)) } else { None }
    }
}

impl<H: Hal> Device<H> {
    /// Has every frame of `queue` go to that vport, whatever its address and the FDB's rules. That lasts until the
    /// next call for the queue, or until it is dropped. The vport's VLAN still applies.
    ///
    /// Send nothing on the queue meanwhile: such frames may be switched as the manager's own.
    pub async fn send_to(&mut self, queue: &SendQueue<H>, vport: Vport) -> Result<(), Error> {
        let control = self.ethernet().await?;
        let (group, (claim, number)) = (Fdb::of(control)?.queues, queue.identity(control)?);
        let is_there = |member: &Member| member.vport == vport && member.address().is_some();
        let is_known = vport == Vport::UPLINK || Switch::of(control)?.members.iter().any(is_there);
        Error::ensure(is_known, "the e-switch has no function at that vport")?;
        control.check_answered()?;
        let earlier = control.objects_of(&QUEUE_ENTRY, claim).next().map(|entry| entry.id);
        if let Some(earlier) = earlier {
            control.destroy(earlier).await?;
        }
        let (index, capabilities) = (free_index(control)?, Capabilities::of(control)?);
        let (group, matching) = (control.object(group)?, sent_by(control, &capabilities, number));
        table::create_entry(control, claim.into(), &group, index, &matching, to(&capabilities, &vport))
            .await
            .map(drop)
    }
}

fn free_index(control: &Control) -> Result<u32, Error> {
    let mut used = [0u32; MOST_QUEUES / 32];
    for index in control.held(&QUEUE_ENTRY).map(|entry| entry.kept[0]) {
        used.get_mut(index as usize / 32).into_iter().for_each(|word| *word |= 1 << (index % 32));
    }
    let free = (0..).zip(used).find(|&(_, word)| word != !0).map(|(at, word)| at * 32 + word.trailing_ones());
    free.ok_or(Error::Full { what: "send queues that lead to a vport", capacity: MOST_QUEUES })
}

/// The frames of the manager's send queue of that number.
pub(super) fn sent_by(control: &Control, capabilities: &Capabilities, queue: u32) -> Match {
    let manager = capabilities.is_merged.then(|| control.info.general.vhca_id());
    Match { vport: Some(own_vport(control)), manager, queue: Some(queue), ..Match::default() }
}

/// What leads the manager's frames there.
pub(super) fn to<'a>(capabilities: &Capabilities, vport: &'a Vport) -> Fate<'a> {
    if *vport == Vport::UPLINK && capabilities.flow_source {
        Fate::WireFromFunctions
    } else {
        Fate::Vports(core::slice::from_ref(vport))
    }
}

/// RoCE comes before the receive tables. As in Linux, this leaves it only what the manager itself has sent.
pub(super) async fn spare_from_rdma(
    control: &mut Control,
    owner: Owner<'_>,
    capabilities: &Capabilities,
) -> Result<(), Error> {
    const TO_RECEIVE_TABLES: u8 = 2;
    if !capabilities.steers_rdma {
        return Ok(());
    }
    let context = *{ FlowTableContext::ZERO }.set_table_miss_action(TO_RECEIVE_TABLES);
    let table = table::create(control, owner, (FlowTableType::RDMA_RX, Vport::HOST), &context).await?;
    table::set_root(control, owner, &table).await?;
    let own = Match { vport: Some(own_vport(control)), ..Match::default() };
    table::create_line(control, owner, &table, 0, &own, Fate::Allow).await
}

/// Refuses what [`follow`] would, before anything has changed.
pub(super) fn check(control: &Control, config: &SwitchConfig) -> Result<(), Error> {
    let Some(destination) = &config.representors else { return Ok(()) };
    let has_source = control.info.steering.ft_field_support().source_eswitch_port();
    Error::require(has_source, "representors (source_eswitch_port of the receive tables)")?;
    let is_plain = !control.info.general.prio_tag_required();
    Error::require(is_plain, "representors without priority tags (prio_tag_required is set)")?;
    destination.claim().map_or(Ok(()), |claim| control.check_own(claim))
}

/// Gives the vport its representor, if the switch is to have those.
pub(super) async fn follow(control: &mut Control, index: usize) -> Result<(), Error> {
    let destination = Switch::of(control)?.config.representors.clone();
    let Member { vport, is_represented: false, .. } = *Member::at(control, index)? else { return Ok(()) };
    if let Some(destination) = destination {
        let rule = Rule::new().source_vport(vport).tag(TAG | u32::from(vport.number()));
        let handle = add_rule(control, destination.into(), rule).await?;
        // An earlier one goes only now, so that no miss is ever taken for the manager's own frame.
        let member = Member::at(control, index)?;
        (member.representor, member.is_represented) = (Some(handle), true);
    }
    Ok(())
}

/// Comes once the card forwards by address again.
pub(super) async fn remove_unwanted(control: &mut Control) -> Result<(), Error> {
    control.destroy_unused().await?;
    let Switch { config, members, .. } = Switch::of(control)?;
    if config.representors.is_none() {
        members.iter_mut().for_each(|member| member.representor = None);
    }
    Ok(())
}
