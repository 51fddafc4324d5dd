//! What the e-switch can do.

use mlx_regs::actions::SwitchTableCapabilities;
use mlx_regs::capability::{CapabilityPage, FlowTableCapabilities, QueryCapabilities};
use mlx_regs::diagnostic::SchedulingCapabilities;
use mlx_regs::eswitch::{SchedulerType, SwitchCapabilities};
use mlx_regs::steering::FlowTableType;

use super::forwarding::LAST_LEVEL;
use super::{Switch, VportConfig};
use crate::Error;
use crate::device::Control;
use crate::ethernet::steering::rules::Chains;

#[derive(Clone, Copy)]
pub(super) struct Capabilities {
    pub(super) fdb: FlowTableCapabilities,
    /// An entry of the FDB can say that it is only for the wire's frames, or only for the functions'.
    pub(super) flow_source: bool,
    /// What the card lacks, if rules must do without tunnels.
    pub(super) tunnels_lack: Option<&'static str>,
    /// Whether the FDB's tables are made to encapsulate and decapsulate.
    pub(super) has_tunnels: bool,
    /// An entry can encapsulate one of several copies.
    pub(super) mirrors_tunnels: bool,
    /// One e-switch spans both ports, so a vport is named with its manager's id.
    pub(super) is_merged: bool,
    /// For the ingress and the egress ACL.
    has_acl: [bool; 2],
    pub(super) acl_counts: [bool; 2],
    pub(super) has_vlans: bool,
    pub(super) sets_guids: bool,
    has_rates: bool,
    /// A table can say which frames are for the manager's RoCE, and leave the others to its queues.
    pub(super) steers_rdma: bool,
}

impl Capabilities {
    pub(super) async fn read(control: &mut Control) -> Result<Self, Error> {
        Error::require(control.info.general.eswitch_manager(), "an e-switch to manage (eswitch_manager)")?;
        if let Some(known) = Switch::of(control)?.capabilities {
            return Ok(known);
        }
        let mut query = QueryCapabilities::default();
        query.set_op_mod(CapabilityPage::ESWITCH_FLOW_TABLE.current());
        let mut this = Self::of_tables(&control.query(&query).await?)?;
        let switch: SwitchCapabilities = control.capabilities(CapabilityPage::ESWITCH.current()).await?;
        this.has_vlans = switch.vport_cvlan_strip() && switch.vport_cvlan_insert_if_not_exist();
        (this.is_merged, this.sets_guids) = (switch.merged_eswitch(), switch.nic_vport_node_guid_modify());
        this.mirrors_tunnels = switch.log_max_fdb_encap_uplink() != 0;
        if this.has_tunnels && !Chains::claim_tunnels(control, FlowTableType::FDB)? {
            this.has_tunnels = false;
            this.tunnels_lack = Some("tunnels in the e-switch while its own tables decapsulate (decap)");
        }
        if control.info.general.qos() {
            let page: SchedulingCapabilities = control.capabilities(CapabilityPage::QOS.current()).await?;
            let elements = 1 << SchedulerType::ARBITER.0 | 1 << SchedulerType::VPORT.0;
            let has_tree = page.esw_element_type() & elements == elements && page.esw_tsar_type() & 1 != 0;
            this.has_rates = page.esw_scheduling() && page.esw_rate_limit() && has_tree;
        }
        if control.info.general.roce() && control.info.general.nic_flow_table() {
            // The page starts with a part of the same size, and then the receive tables'.
            let [_, _, rdma]: [FlowTableCapabilities; 3] =
                control.capabilities(CapabilityPage::FLOW_TABLE.current()).await?;
            this.steers_rdma = rdma.ft_support() && rdma.table_miss_action_domain();
        }
        Switch::of(control)?.capabilities = Some(this);
        Ok(this)
    }

    fn of_tables(page: &SwitchTableCapabilities) -> Result<Self, Error> {
        let fdb = *page.flow_table_properties_nic_esw_fdb();
        Error::require(fdb.ft_support(), "an FDB (ft_support of the e-switch)")?;
        Error::require(
            fdb.identified_miss_table_mode(),
            "chains of FDB tables (identified_miss_table_mode)",
        )?;
        Error::require(fdb.max_ft_level() > LAST_LEVEL, "66 levels of FDB tables (max_ft_level)")?;
        let acls =
            [page.flow_table_properties_esw_acl_ingress(), page.flow_table_properties_esw_acl_egress()];
        Ok(Self {
            fdb,
            flow_source: page.flow_source(),
            tunnels_lack: (!page.multi_fdb_encap())
                .then_some("tunnels in several tables of the e-switch (multi_fdb_encap)"),
            has_tunnels: fdb.reformat() && fdb.decap(),
            mirrors_tunnels: false,
            is_merged: false,
            has_acl: acls.map(FlowTableCapabilities::ft_support),
            acl_counts: acls.map(FlowTableCapabilities::flow_counter),
            has_vlans: false,
            sets_guids: false,
            has_rates: false,
            steers_rdma: false,
        })
    }

    /// Those that were read before the switch started.
    pub(super) fn of(control: &mut Control) -> Result<Self, Error> {
        Switch::of(control)?.capabilities.ok_or(super::NOT_STARTED)
    }

    pub(super) fn check(&self, config: &VportConfig) -> Result<(), Error> {
        let ([ingress, egress], has_vlan) = (self.has_acl, config.vlan.is_some());
        Error::require(
            ingress || !config.spoof_check,
            "a vport's spoof check (ft_support of the ingress ACL)",
        )?;
        Error::require(ingress && egress || !has_vlan, "a vport's VLAN (ft_support of the ACLs)")?;
        Error::require(
            self.has_vlans || !has_vlan,
            "a vport's VLAN (vport_cvlan_strip, vport_cvlan_insert_if_not_exist)",
        )?;
        Error::require(
            self.has_rates || config.megabits == 0,
            "a vport's rate limit (esw_scheduling, esw_rate_limit)",
        )
    }
}
