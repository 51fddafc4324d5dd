//! The manager's commands about vports, and the event that tells it of their changes.

use mlx_regs::Status;
use mlx_regs::eswitch::{
    AdminState, ModifySwitchPort, QuerySwitchPort, SwitchPortContext, TagInsertion, VportChangeEvent,
};
use mlx_regs::event::EventType;
use mlx_regs::vport::{ModifyVport, VportFields};
use zerocopy::IntoBytes;

use crate::firmware::{Call, Outcome, Refusal, ensure, refuse};
use crate::model::Model;

/// The bits for what a function can change in its vport.
pub(crate) struct Change;

impl Change {
    pub(crate) const UNICAST: u8 = 1;
    pub(crate) const MULTICAST: u8 = 2;
    pub(crate) const VLANS: u8 = 4;
    pub(crate) const MODES: u8 = 8;
    pub(crate) const MTU: u8 = 16;
    pub(crate) const ALL: u8 = 31;
}

/// The e-switch's side of a vport.
pub(super) struct SwitchPort {
    state: Option<AdminState>,
    pub(super) context: SwitchPortContext,
    /// The changes that raise the next event. Each event disarms the vport.
    armed: u8,
    /// Those that have raised none yet.
    untold: u8,
}

impl SwitchPort {
    const UNSET: Self = Self { state: None, context: SwitchPortContext::ZERO, armed: 0, untold: 0 };
}

impl Model {
    pub(super) fn switch_port(&self, vport: u16) -> &SwitchPort {
        self.function.switch.ports.get(&vport).unwrap_or(&SwitchPort::UNSET)
    }

    fn switch_port_mut(&mut self, vport: u16) -> &mut SwitchPort {
        self.function.switch.ports.entry(vport).or_insert(SwitchPort::UNSET)
    }

    pub(super) fn require_switch(&self) -> Outcome {
        if self.profile.has_switch() && self.function.capabilities.general().eswitch_manager() {
            Ok(())
        } else {
            refuse(Status::BAD_OPCODE, "the function manages no e-switch")
        }
    }

    /// The vport that a command means by its `other_vport` and `vport_number`.
    pub(crate) fn named_vport(&self, other_vport: bool, number: u16) -> Result<u16, Refusal> {
        if !other_vport {
            return Ok(self.own_vport());
        }
        ensure(self.require_switch().is_ok(), "there are no other virtual ports to manage")?;
        ensure(number == self.own_vport() || self.has_member(number), "no function has that vport")?;
        Ok(number)
    }

    pub(crate) fn function_at(&mut self, vport: u16) -> &mut Self {
        if vport == self.own_vport() { self } else { self.member(vport) }
    }

    pub(crate) fn named_function(&mut self, other_vport: bool, number: u16) -> Result<&mut Self, Refusal> {
        Ok(self.function_at(self.named_vport(other_vport, number)?))
    }

    pub(crate) fn admin_state(&self, vport: u16) -> AdminState {
        let unset = if self.options.ethernet.vports_start_up { AdminState::UP } else { AdminState::DOWN };
        self.switch_port(vport).state.unwrap_or(unset)
    }

    pub(crate) fn set_admin_state(&mut self, vport: u16, state: AdminState) -> Outcome {
        self.require_switch()?;
        self.switch_port_mut(vport).state = Some(state);
        Ok(())
    }

    /// MODIFY_NIC_VPORT_CONTEXT, for the fields that are the manager's.
    pub(crate) fn manage_vport(&mut self, vport: u16, command: &ModifyVport) -> Outcome {
        ensure(self.require_switch().is_ok(), "this part of the context cannot be changed")?;
        let (select, wanted) = (*command.field_select(), command.nic_vport_context());
        let rest = *{ select }.set_permanent_address(false).set_node_guid(false).set_change_event(false);
        ensure(rest == VportFields::ZERO, "a manager cannot change this part of the context")?;
        let address = <[u8; 6]>::from(*wanted.permanent_address());
        ensure(!select.permanent_address() || address[0] & 1 == 0, "the address is a group's")?;
        if select.change_event() {
            let events = [
                (wanted.event_on_uc_address_change(), Change::UNICAST),
                (wanted.event_on_mc_address_change(), Change::MULTICAST),
                (wanted.event_on_vlan_change(), Change::VLANS),
                (wanted.event_on_promisc_change(), Change::MODES),
                (wanted.event_on_mtu(), Change::MTU),
            ];
            let chosen = events.iter().filter(|event| event.0 && wanted.arm_change_event());
            self.switch_port_mut(vport).armed = chosen.map(|event| event.1).sum();
        }
        let function = self.function_at(vport);
        if select.permanent_address() {
            function.mac = address;
            *function.function.vport.context.permanent_address_mut() = address.into();
        }
        if select.node_guid() {
            function.node_guid = Some(wanted.node_guid());
        }
        Ok(())
    }

    pub(super) fn tell_changes(&mut self, vport: u16) {
        let changes = std::mem::take(&mut self.function_at(vport).ties.changes);
        let remembers = self.options.ethernet.remembers_vport_changes;
        let Some(port) = self.function.switch.ports.get_mut(&vport) else { return };
        port.untold = changes | if remembers { port.untold } else { 0 };
        if port.untold & port.armed != 0 {
            (port.untold, port.armed) = (0, 0);
            let event = *{ VportChangeEvent::ZERO }.set_vport_num(vport);
            self.raise_event(EventType::VPORT_CHANGE, 0, event.as_bytes());
        }
    }

    pub(crate) fn query_switch_port(&mut self, call: Call<QuerySwitchPort>) -> Outcome {
        self.require_switch()?;
        let vport = self.named_vport(call.input.other_vport(), call.input.vport_number())?;
        *call.reply.esw_vport_context_mut() = self.switch_port(vport).context;
        Ok(())
    }

    pub(crate) fn modify_switch_port(&mut self, call: Call<ModifySwitchPort>) -> Outcome {
        self.require_switch()?;
        let vport = self.named_vport(call.input.other_vport(), call.input.vport_number())?;
        let (select, wanted) = (call.input.field_select(), call.input.esw_vport_context());
        ensure(!select.vport_svlan_insert() && !select.vport_svlan_strip(), "a vport has no service tag")?;
        let mut context = self.switch_port(vport).context;
        if select.fdb_to_vport_reg_c_id() {
            let offered = self.function.capabilities.switch_tables.fdb_to_vport_reg_c_id();
            ensure(wanted.fdb_to_vport_reg_c_id() & !offered == 0, "these registers cannot be passed on")?;
            context.set_fdb_to_vport_reg_c_id(wanted.fdb_to_vport_reg_c_id());
        }
        if select.vport_cvlan_strip() {
            context.set_vport_cvlan_strip(wanted.vport_cvlan_strip());
        }
        if select.vport_cvlan_insert() {
            ensure(
                wanted.vport_cvlan_insert() <= TagInsertion::UNTAGGED,
                "only untagged frames can get a tag",
            )?;
            context.set_vport_cvlan_insert(wanted.vport_cvlan_insert());
            context.set_cvlan_id(wanted.cvlan_id()).set_cvlan_pcp(wanted.cvlan_pcp());
        }
        self.switch_port_mut(vport).context = context;
        Ok(())
    }
}
