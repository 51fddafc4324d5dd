//! What holds a function to its address and its VLAN: its vport's ACLs, and the tag that the e-switch adds there.

use mlx_regs::eswitch::{ModifySwitchPort, TagInsertion};
use mlx_regs::steering::{FlowTableContext, FlowTableType};
use mlx_regs::vport::ModifyVport;

use super::capabilities::Capabilities;
use super::table::{self, Fate, Match};
use crate::device::{Control, Done, Owner};
use crate::{Error, MacAddress, Vport};

/// The settings that change only while the vport is down.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Confinement {
    pub(super) address: MacAddress,
    pub(super) spoof_check: bool,
    pub(super) vlan: Option<(u16, u8)>,
}

/// `counters` are for what the ingress and the egress ACL drop.
pub(super) async fn confine(
    control: &mut Control,
    owner: Owner<'_>,
    vport: Vport,
    Confinement { address, spoof_check, vlan }: Confinement,
    counters: [Option<u32>; 2],
) -> Result<(), Error> {
    let sends =
        Match { source: spoof_check.then_some(address), vlan: vlan.map(|_| None), ..Match::default() };
    let receives = Match { vlan: vlan.map(|(id, _)| Some(id)), ..Match::default() };
    let acls = [(FlowTableType::ESW_INGRESS_ACL, sends), (FlowTableType::ESW_EGRESS_ACL, receives)];
    for ((table_type, allowed), counter) in acls.into_iter().zip(counters) {
        if allowed.source.is_some() || allowed.vlan.is_some() {
            let context = *{ FlowTableContext::ZERO }.set_log_size(1);
            let table = table::create(control, owner, (table_type, vport), &context).await?;
            table::set_root(control, owner, &table).await?;
            table::create_line(control, owner, &table, 0, &allowed, Fate::Allow).await?;
            table::create_line(control, owner, &table, 1, &Match::default(), Fate::Drop(counter)).await?;
        }
    }
    if Capabilities::of(control)?.has_vlans {
        set_tag(control, vport, vlan).await?;
    }
    Ok(())
}

fn set_tag(control: &mut Control, vport: Vport, vlan: Option<(u16, u8)>) -> Done<'_> {
    let mut command = ModifySwitchPort::default();
    command.set_other_vport(true).set_vport_number(vport.number());
    command.field_select_mut().set_vport_cvlan_strip(true).set_vport_cvlan_insert(true);
    if let Some((id, priority)) = vlan {
        let context = command.esw_vport_context_mut().set_vport_cvlan_strip(true);
        context.set_vport_cvlan_insert(TagInsertion::UNTAGGED).set_cvlan_id(id).set_cvlan_pcp(priority);
    }
    control.run(&command)
}

/// RDMA knows a function by its node GUID, which Linux too makes from the address.
pub(super) async fn assign_address(
    control: &mut Control,
    vport: Vport,
    address: MacAddress,
) -> Result<(), Error> {
    let mut command = ModifyVport::default();
    command
        .set_other_vport(true)
        .set_vport_number(vport.number())
        .field_select_mut()
        .set_permanent_address(true);
    *command.nic_vport_context_mut().permanent_address_mut() = address.0.into();
    control.run(&command).await?;
    if Capabilities::of(control)?.sets_guids {
        let [a, b, c, d, e, f] = address.0;
        command.field_select_mut().set_permanent_address(false).set_node_guid(true);
        let context =
            command.nic_vport_context_mut().set_node_guid(u64::from_be_bytes([a, b, c, 0xff, 0xfe, d, e, f]));
        *context.permanent_address_mut() = [0; 6].into();
        control.run(&command).await.or_else(Error::unless_refused)?;
    }
    Ok(())
}
