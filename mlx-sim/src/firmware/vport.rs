//! The virtual port, and the L2 table: which addresses are this function's.

use std::collections::{BTreeMap, BTreeSet};

use mlx_regs::Status;
use mlx_regs::counter::QueryVportCountersReply;
use mlx_regs::eswitch::{AdminState, VportSide};
use mlx_regs::offload::{AddVxlanPort, DeleteVxlanPort};
use mlx_regs::steering::{DeleteL2Entry, SetL2Entry};
use mlx_regs::vport::{
    AddressList, MacEntry, ModifyVport, ModifyVportState, QueryVport, QueryVportState, VportContext,
    VportState,
};

use super::port::{DEFAULT_MTU, MAX_MTU};
use super::{Call, Capabilities, Outcome, ensure, existing, refuse};
use crate::Options;
use crate::eswitch::Change;
use crate::model::Model;

pub(crate) struct Vport {
    pub(crate) context: VportContext,
    /// The entries of each [`AddressList`].
    pub(super) lists: [Vec<[u8; 8]>; 3],
    l2_table: BTreeMap<u32, [u8; 6]>,
    pub(crate) vxlan_ports: BTreeSet<u16>,
    pub(crate) counters: Box<QueryVportCountersReply>,
}

impl Vport {
    pub(crate) fn new(mac: [u8; 6], capabilities: &Capabilities, options: &Options) -> Self {
        let [a, b, c, d, e, f] = mac;
        // A card's GUID is never locally administered. Linux's SRP target listens on it as a service id, and the
        // CM keeps those that start with 0x02 for itself.
        let guid = u64::from_be_bytes([a & !0x02, b, c, 3, 0, d, e, f]);
        let mut context = VportContext::ZERO;
        context.set_min_wqe_inline_mode(capabilities.vport_inline_mode(options)).set_mtu(DEFAULT_MTU);
        let off = capabilities.general().disable_local_lb_uc() && !options.ethernet.local_loopback_at_start;
        context.set_disable_uc_local_lb(off).set_disable_mc_local_lb(off);
        context.set_system_image_guid(guid).set_node_guid(guid).set_port_guid(guid);
        *context.permanent_address_mut() = mac.into();
        Self {
            context,
            lists: [
                Vec::from_iter(options.rdma.lists_own_address.then(|| entry(mac))),
                Vec::new(),
                Vec::new(),
            ],
            l2_table: BTreeMap::new(),
            vxlan_ports: BTreeSet::new(),
            counters: Box::new(QueryVportCountersReply::ZERO),
        }
    }

    fn lists(&self, address: [u8; 6]) -> bool {
        self.lists[usize::from(address[0] & 1)].contains(&entry(address))
    }

    fn in_l2_table(&self, address: [u8; 6]) -> bool {
        self.l2_table.values().any(|&known| known == address)
    }

    /// Whether the function has claimed a unicast address, so that its own frames to it stay inside. With an
    /// FDB, the L2 table holds other functions' too.
    pub(crate) fn owns(&self, address: [u8; 6], is_switched: bool) -> bool {
        self.lists(address) || !is_switched && self.in_l2_table(address)
    }
}

fn entry(address: [u8; 6]) -> [u8; 8] {
    zerocopy::transmute!(MacEntry::from(address))
}

impl Model {
    /// Whether the switch in front of the function lets a frame for `destination` in.
    pub(crate) fn admits(&self, destination: [u8; 6]) -> bool {
        let vport = &self.function.vport;
        let multicast = destination[0] & 1 != 0;
        let promiscuous = vport.context.promisc_all()
            || if multicast { vport.context.promisc_mc() } else { vport.context.promisc_uc() };
        if self.function.capabilities.general().eswitch_manager() {
            multicast || promiscuous || vport.in_l2_table(destination)
        } else {
            // Whoever manages the switch follows the lists, and ignores an untrusted function's wish for more.
            vport.lists(destination) || promiscuous && !self.is_virtual()
        }
    }

    pub(super) fn query_vport(&mut self, call: Call<QueryVport>) -> Outcome {
        let named = self.named_function(call.input.other_vport(), call.input.vport_number())?;
        let (vport, kind) = (&named.function.vport, call.input.allowed_list_type());
        ensure(kind <= AddressList::VLAN, "there is no such list")?;
        let list = &vport.lists[usize::from(kind.0)];
        let context = call.reply.nic_vport_context_mut();
        *context = vport.context;
        context.set_node_guid(named.node_guid.unwrap_or(vport.context.node_guid()));
        context.set_allowed_list_type(kind).set_allowed_list_size(list.len() as u16);
        for (place, entry) in call.reply_list.as_chunks_mut().0.iter_mut().zip(list) {
            *place = *entry;
        }
        Ok(())
    }

    pub(super) fn modify_vport(&mut self, call: Call<ModifyVport>) -> Outcome {
        let named = self.named_vport(call.input.other_vport(), call.input.vport_number())?;
        if call.input.other_vport() || call.input.field_select().change_event() {
            return self.manage_vport(named, call.input);
        }
        let general = self.function.capabilities.general();
        let (select, wanted) = (call.input.field_select(), call.input.nic_vport_context());
        let vport = &mut self.function.vport;
        let mut context = vport.context;
        let managed = select.affiliation() || select.node_guid() || select.port_guid() || select.min_inline();
        ensure(!managed, "this part of the context cannot be changed")?;
        if select.mtu() {
            ensure((64..=MAX_MTU).contains(&wanted.mtu()), "the MTU is out of range")?;
            context.set_mtu(wanted.mtu());
            self.ties.changes |= Change::MTU;
        }
        if select.promisc() {
            context.set_promisc_uc(wanted.promisc_uc()).set_promisc_mc(wanted.promisc_mc());
            context.set_promisc_all(wanted.promisc_all());
            self.ties.changes |= Change::MODES;
        }
        if select.permanent_address() {
            ensure(general.vport_group_manager(), "only a manager can change a permanent address")?;
            *context.permanent_address_mut() = *wanted.permanent_address();
        }
        if select.roce_en() {
            ensure(general.roce(), "the function has no RoCE")?;
            context.set_roce_en(wanted.roce_en());
        }
        if select.disable_uc_local_lb() {
            ensure(general.disable_local_lb_uc(), "unicast loopback cannot be switched")?;
            context.set_disable_uc_local_lb(wanted.disable_uc_local_lb());
        }
        if select.disable_mc_local_lb() {
            ensure(general.disable_local_lb_mc(), "multicast loopback cannot be switched")?;
            context.set_disable_mc_local_lb(wanted.disable_mc_local_lb());
        }
        if select.addresses_list() {
            let (kind, size) = (wanted.allowed_list_type(), usize::from(wanted.allowed_list_size()));
            let log_limit = match kind {
                AddressList::UNICAST => general.log_max_current_uc_list(),
                AddressList::MULTICAST => general.log_max_current_mc_list(),
                AddressList::VLAN => general.log_max_vlan_list(),
                _ => return refuse(Status::BAD_PARAMETER, "there is no such list"),
            };
            ensure(size <= 1 << log_limit, "the list is too long")?;
            let Some(list) = call.list.as_chunks::<8>().0.get(..size) else {
                return refuse(Status::BAD_INPUT_LENGTH, "fewer addresses are listed than counted");
            };
            let fits = |entry: &[u8; 8]| kind == AddressList::VLAN || entry[2] & 1 == kind.0;
            ensure(list.iter().all(fits), "an address is in the wrong list")?;
            vport.lists[usize::from(kind.0)] = list.to_vec();
            self.ties.changes |= [Change::UNICAST, Change::MULTICAST, Change::VLANS][usize::from(kind.0)];
        }
        vport.context = context;
        Ok(())
    }

    pub(super) fn query_vport_state(&mut self, call: Call<QueryVportState>) -> Outcome {
        let vport = self.named_vport(call.input.other_vport(), call.input.vport_number())?;
        let admin_state = match VportSide(call.input.op_mod()) {
            VportSide::FUNCTION => AdminState::UP,
            VportSide::SWITCH if call.input.other_vport() => self.admin_state(vport),
            _ => return refuse(Status::BAD_PARAMETER, "this side of the virtual port cannot be read"),
        };
        let link = self.function_at(vport).function.port.link;
        call.reply.set_admin_state(admin_state.0).set_state(if link {
            VportState::UP
        } else {
            VportState::DOWN
        });
        Ok(())
    }

    pub(super) fn modify_vport_state(&mut self, call: Call<ModifyVportState>) -> Outcome {
        let vport = self.named_vport(call.input.other_vport(), call.input.vport_number())?;
        let (side, state) = (VportSide(call.input.op_mod()), AdminState(call.input.admin_state()));
        ensure(state.name().is_some(), "there is no such state")?;
        if side == VportSide::SWITCH && call.input.other_vport() {
            return self.set_admin_state(vport, state);
        }
        ensure(side == VportSide::UPLINK && !call.input.other_vport(), "this state cannot be set")?;
        ensure(self.function.capabilities.general().uplink_follow(), "the uplink has no state of its own")?;
        self.function.port.uplink = call.input.admin_state() != 0;
        self.tell_wire();
        Ok(())
    }

    fn require_l2_table(&self) -> Outcome {
        if self.function.capabilities.general().eswitch_manager() {
            Ok(())
        } else {
            refuse(Status::BAD_OPCODE, "only the manager of the e-switch has the L2 table")
        }
    }

    pub(super) fn set_l2_entry(&mut self, call: Call<SetL2Entry>) -> Outcome {
        self.require_l2_table()?;
        let (index, address) = (call.input.table_index(), <[u8; 6]>::from(*call.input.mac_address()));
        ensure(
            index >> self.function.capabilities.general().log_max_l2_table() == 0,
            "the index is past the table",
        )?;
        ensure(
            !call.input.vlan_valid() && !call.input.silent_mode_valid(),
            "only plain addresses are modelled",
        )?;
        ensure(address[0] & 1 == 0, "the L2 table holds only unicast addresses")?;
        let table = &mut self.function.vport.l2_table;
        if table.contains_key(&index) {
            return refuse(Status::BAD_RESOURCE_STATE, "the entry is in use");
        }
        table.insert(index, address);
        Ok(())
    }

    pub(super) fn delete_l2_entry(&mut self, call: Call<DeleteL2Entry>) -> Outcome {
        self.require_l2_table()?;
        existing(self.function.vport.l2_table.remove(&call.input.table_index())).map(drop)
    }

    pub(super) fn add_vxlan_port(&mut self, call: Call<AddVxlanPort>) -> Outcome {
        ensure(
            self.function.capabilities.ethernet.tunnel_stateless_vxlan(),
            "the function has no VXLAN offload",
        )?;
        // Both are assumed, from what Linux never does.
        ensure(!self.is_virtual(), "only a physical function has VXLAN ports")?;
        if self.function.vport.vxlan_ports.len() == 4 {
            return refuse(Status::LIMIT_EXCEEDED, "the table of VXLAN ports is full");
        }
        ensure(
            self.function.vport.vxlan_ports.insert(call.input.vxlan_udp_port()),
            "the port was added before",
        )
    }

    pub(super) fn delete_vxlan_port(&mut self, call: Call<DeleteVxlanPort>) -> Outcome {
        existing(self.function.vport.vxlan_ports.take(&call.input.vxlan_udp_port())).map(drop)
    }
}
