//! Flow tables of every type: a function's own, and the FDB and ACLs of the e-switch that it manages.

mod capabilities;
mod counters;
mod entries;
mod matching;
mod reformat;
mod rewrite;
mod tables;
mod walk;

use std::collections::BTreeMap;

use mlx_regs::capability::FlowTableCapabilities;
use mlx_regs::steering::FlowTableType;

pub(crate) use self::capabilities::{assume_offloads, receive_tables, switch_tables};
pub(crate) use self::walk::{Exit, Packet};
use crate::eswitch::UPLINK;
use crate::firmware::{Refusal, ensure};
use crate::model::Model;

/// A set of tables that has one root.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Domain {
    /// What the function receives.
    Receive,
    /// Which frames from the e-switch are the manager's RoCE's. The others go on to its receive tables.
    Rdma,
    Fdb,
    /// What that vport sends, before the FDB.
    Ingress(u16),
    /// What the FDB sends to that vport.
    Egress(u16),
}

impl Domain {
    fn table_type(self) -> FlowTableType {
        match self {
            Self::Receive => FlowTableType::NIC_RX,
            Self::Rdma => FlowTableType::RDMA_RX,
            Self::Fdb => FlowTableType::FDB,
            Self::Ingress(_) => FlowTableType::ESW_INGRESS_ACL,
            Self::Egress(_) => FlowTableType::ESW_EGRESS_ACL,
        }
    }
}

/// One function's tables, and what their entries name.
#[derive(Default)]
pub(crate) struct Flow {
    tables: BTreeMap<u32, tables::Table>,
    roots: BTreeMap<Domain, u32>,
    counters: counters::Counters,
    /// The headers that encapsulate.
    reformats: BTreeMap<u32, Vec<u8>>,
    rewrites: BTreeMap<u32, rewrite::Rewrite>,
}

impl Model {
    pub(crate) fn has_root(&self, domain: Domain) -> bool {
        self.function.objects.flow.roots.contains_key(&domain)
    }

    fn table_limits(&self, kind: FlowTableType) -> FlowTableCapabilities {
        let (capabilities, switch) = (&self.function.capabilities, &self.function.capabilities.switch_tables);
        match kind {
            FlowTableType::NIC_RX => *capabilities.receive_tables(),
            _ if !capabilities.general().eswitch_manager() => FlowTableCapabilities::ZERO,
            FlowTableType::RDMA_RX => *capabilities.steering.flow_table_properties_nic_receive_rdma(),
            FlowTableType::FDB => *switch.flow_table_properties_nic_esw_fdb(),
            FlowTableType::ESW_INGRESS_ACL => *switch.flow_table_properties_esw_acl_ingress(),
            FlowTableType::ESW_EGRESS_ACL => *switch.flow_table_properties_esw_acl_egress(),
            _ => FlowTableCapabilities::ZERO,
        }
    }

    /// The tables that a command means by its type, `other_vport` and `vport_number`.
    fn domain(&self, kind: FlowTableType, other_vport: bool, vport: u16) -> Result<Domain, Refusal> {
        ensure(self.table_limits(kind).ft_support(), "the function has no tables of this type")?;
        let vport = if other_vport { vport } else { self.own_vport() };
        let domain = match kind {
            FlowTableType::ESW_INGRESS_ACL => Domain::Ingress(vport),
            FlowTableType::ESW_EGRESS_ACL => Domain::Egress(vport),
            FlowTableType::RDMA_RX if !other_vport => Domain::Rdma,
            _ => {
                ensure(!other_vport, "only an ACL can be another vport's")?;
                if kind == FlowTableType::FDB { Domain::Fdb } else { Domain::Receive }
            }
        };
        ensure(self.has_vport(vport), "there is no such vport")?;
        Ok(domain)
    }
}

/// The domain of a command, whose three fields have the same names in each.
macro_rules! domain_of {
    ($model:expr, $input:expr) => {
        $model.domain($input.table_type(), $input.other_vport(), $input.vport_number())
    };
}
use domain_of;
