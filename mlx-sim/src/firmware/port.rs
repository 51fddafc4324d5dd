//! The physical port: its registers, its link, and the wire.

use std::sync::Arc;
use std::time::Duration;

use mlx_regs::counter::PortCounters;
use mlx_regs::event::{EventType, PortChange, PortEvent};
use mlx_regs::physical::{ManagementCapabilities, PortCapabilities, QosCapabilities};
use mlx_regs::port::{
    AccessRegister, ClassShares, HostEndianness, LoopbackModes, PortFlowControl, PortLoopback, PortMtu,
    PortState, PortStatus, PriorityClass, RegisterAccess, RegisterId,
};
use mlx_regs::{Register, Status};
use zerocopy::IntoBytes;

use super::counters::PortTraffic;
use super::link::Offer;
use super::module::Cage;
use super::priority::Priorities;
use super::{Call, Outcome, ensure, padded, refuse};
use crate::model::{Model, Work};
use crate::{Kept, Loop, Options, Profile, Wire};

/// Linux's largest MTU on these cards, 9978, implies this.
pub(super) const MAX_MTU: u16 = 10_000;
/// An IP MTU of 1500. Assumed.
pub(super) const DEFAULT_MTU: u16 = 1522;

pub(crate) struct Port {
    pub(super) enabled: bool,
    /// Whether a driver has enabled or disabled it.
    is_set: bool,
    /// Whether its link stayed trained when it was disabled.
    held_up: bool,
    /// Whether the e-switch lets frames through to it.
    pub(super) uplink: bool,
    /// What PPLR was last set to, and what it held when the link last started to train.
    wants_loopback: bool,
    pub(crate) loopback: bool,
    /// When the training ends, if the two ends can agree.
    pub(super) trained_at: Option<Duration>,
    pub(crate) mtu: u16,
    /// The link as last reported.
    pub(crate) link: bool,
    pub(crate) physical: Physical,
    classes: [u8; 8],
    shares: ClassShares,
    pub(crate) traffic: PortTraffic,
}

/// The settings of the link, and what it is made of.
pub(crate) struct Physical {
    /// What the registers were last set to.
    pub(super) offer: Offer,
    /// What they held when the port was last enabled. Linux restarts the link after each change.
    pub(super) in_force: Offer,
    /// That of a modelled card at the far end.
    pub(crate) partner: Option<Offer>,
    pub(super) cage: Cage,
    pub(super) priorities: Priorities,
    flow_control: PortFlowControl,
}

impl Port {
    pub(crate) fn new(profile: Profile, options: &Options) -> Self {
        let mut flow_control = PortFlowControl::ZERO;
        flow_control.set_local_port(1).set_pptx(true).set_pprx(true);
        Self {
            enabled: profile.is_infiniband(),
            is_set: false,
            held_up: false,
            uplink: !options.ethernet.uplink_follow,
            wants_loopback: false,
            loopback: false,
            trained_at: None,
            mtu: DEFAULT_MTU,
            link: false,
            physical: Physical {
                offer: Offer::new(profile),
                in_force: Offer::new(profile),
                partner: None,
                cage: Cage::new(profile),
                priorities: Priorities::new(),
                flow_control,
            },
            classes: [0; 8],
            shares: ClassShares::ZERO,
            traffic: PortTraffic::default(),
        }
    }

    /// Takes over what outlasts a reset.
    pub(crate) fn inherit(&mut self, old: Self, kept: Kept) {
        match kept {
            Kept::Everything => *self = old,
            Kept::LinkSettings => {
                (self.physical, self.traffic) = (old.physical, old.traffic);
                self.traffic.link_losses += u32::from(old.link);
            }
            Kept::Nothing => {
                (self.physical.cage, self.physical.partner) = (old.physical.cage, old.physical.partner)
            }
        }
    }
}

fn state(up: bool) -> PortState {
    if up { PortState::UP } else { PortState::DOWN }
}

pub(super) fn first_port(number: u8) -> Outcome {
    ensure(number == 1, "the function's port is number 1")
}

impl Model {
    /// Returns the wire that was there before.
    pub(crate) fn set_wire(&mut self, wire: Option<Arc<dyn Wire>>, carrier: bool) -> Option<Arc<dyn Wire>> {
        self.function.port.physical.partner.take_if(|_| wire.is_none());
        let old = std::mem::replace(&mut self.wire, wire);
        self.carrier = carrier;
        self.tell_wire();
        old
    }

    pub(crate) fn set_carrier(&mut self, carrier: bool) {
        self.carrier = carrier;
        self.update_link();
    }

    /// Lets the wire and the driver know of a change to the port's settings.
    pub(crate) fn tell_wire(&mut self) {
        if let Some(wire) = &self.wire {
            let port = &self.function.port;
            wire.set_offer(port.physical.in_force);
            let lit = port.physical.cage.check().is_ok() && !self.is_flapping();
            wire.set_carrier((port.enabled || port.held_up) && !port.loopback && lit);
            self.wire_used = true;
        }
        self.update_link();
    }

    /// Follows INIT_HCA.
    pub(super) fn start_port(&mut self) {
        if self.options.ethernet.port_starts_enabled
            && !self.function.port.is_set
            && self.infiniband.is_none()
        {
            self.enable_port();
            self.tell_wire();
        }
    }

    /// The settings take effect, if the port was disabled.
    fn enable_port(&mut self) {
        let port = &mut self.function.port;
        if !std::mem::replace(&mut port.enabled, true) {
            port.physical.in_force = port.physical.offer;
            if !std::mem::take(&mut port.held_up) {
                port.loopback = port.wants_loopback && !self.options.broken_loops.contains(&Loop::Port);
            }
        }
    }

    fn update_link(&mut self) {
        if self.agree().is_err() {
            self.function.port.trained_at = None;
        } else if self.function.port.trained_at.is_none() {
            let training = self.options.ethernet.link_training;
            self.function.port.trained_at = Some(self.now.saturating_add(training));
            if !training.is_zero() {
                self.schedule(training, Work::Link);
            }
        }
        let (link, port) = (self.negotiate().is_ok(), &mut self.function.port);
        if std::mem::replace(&mut port.link, link) != link {
            port.traffic.link_losses += u32::from(!link);
            let on_ethernet = if link { PortChange::ACTIVE } else { PortChange::DOWN };
            let change = self.set_infiniband_link(link).unwrap_or(on_ethernet);
            self.raise_port_change(change);
        }
    }

    pub(crate) fn raise_port_change(&mut self, change: PortChange) {
        self.raise_event(EventType::PORT_CHANGE, change.0, { PortEvent::ZERO }.set_port_num(1).as_bytes());
    }

    /// Takes the link down at both ends, and lets it come up again.
    pub(crate) fn restart_link(&mut self) {
        let enabled = std::mem::replace(&mut self.function.port.enabled, false);
        self.tell_wire();
        self.function.port.enabled = enabled;
        self.tell_wire();
    }

    pub(super) fn access_register(&mut self, call: Call<AccessRegister>) -> Outcome {
        let physical = !self.is_virtual();
        let general = *self.function.capabilities.general();
        let classes = general.ets();
        match call.input.register_id() {
            RegisterId::PAOS => self.register(call, Self::port_status),
            RegisterId::PMTU if self.infiniband.is_some() => self.register(call, Self::infiniband_mtu),
            RegisterId::PTYS if self.infiniband.is_some() => self.register(call, Self::infiniband_speed),
            RegisterId::PVLC if self.infiniband.is_some() => self.register(call, Self::virtual_lanes),
            RegisterId::PCAP if self.infiniband.is_some() => self.register(call, Self::port_claims),
            RegisterId::PMTU => self.register(call, Self::port_mtu),
            RegisterId::PTYS => self.register(call, Self::port_speed),
            RegisterId::NODE_DESC => self.register(call, Self::node_description),
            RegisterId::PFCC => self.register(call, Self::flow_control),
            RegisterId::PPCNT => self.register::<PortCounters>(call, Self::port_counters),
            RegisterId::PPLR if physical => self.register(call, Self::port_loopback),
            RegisterId::HOST_ENDIANNESS if physical => self.register(call, Self::host_endianness),
            RegisterId::PMLP if physical => self.register(call, Self::port_lanes),
            RegisterId::MCIA if physical => self.register(call, Self::module_memory),
            RegisterId::PCAM if general.pcam_reg() => self.register(call, Self::port_capabilities),
            RegisterId::PPLM if general.pcam_reg() => self.register(call, Self::port_fec),
            RegisterId::PDDR if general.pcam_reg() => self.register(call, Self::port_diagnosis),
            RegisterId::MCAM if general.mcam_reg() => self.register(call, Self::management_capabilities),
            RegisterId::MTCAP if general.mcam_reg() => self.register(call, Self::sensors),
            RegisterId::MTMP if general.mcam_reg() => self.register(call, Self::sensor_reading),
            RegisterId::QCAM if general.qcam_reg() => self.register(call, Self::qos_capabilities),
            RegisterId::QPTS if general.qcam_reg() => self.register(call, Self::port_trust),
            RegisterId::QPDPM if general.qcam_reg() => self.register(call, Self::dscp_priorities),
            RegisterId::QTCT if classes => self.register(call, Self::priority_class),
            RegisterId::QETCR if classes => self.register(call, Self::class_shares),
            _ => self.diagnostic_register(call),
        }
    }

    /// Runs a handler that takes the register as given, and whether to write it, and leaves it as it reads.
    pub(super) fn register<R: Register>(
        &mut self,
        call: Call<AccessRegister>,
        handler: fn(&mut Self, &mut R, bool) -> Outcome,
    ) -> Outcome {
        ensure(call.input.op_mod() <= RegisterAccess::READ, "a register is either read or written")?;
        if call.list.len() < size_of::<R>() {
            return refuse(Status::BAD_INPUT_LENGTH, "the input is shorter than the register");
        }
        let Some(place) = call.reply_list.get_mut(..size_of::<R>()) else {
            return refuse(Status::BAD_OUTPUT_LENGTH, "the output is shorter than the register");
        };
        let mut register = padded(call.list);
        handler(self, &mut register, call.input.op_mod() == RegisterAccess::WRITE)?;
        place.copy_from_slice(register.as_bytes());
        Ok(())
    }

    fn host_endianness(&mut self, register: &mut HostEndianness, write: bool) -> Outcome {
        if write {
            self.function.big_endian_host = register.he();
        }
        register.set_he(self.function.big_endian_host);
        Ok(())
    }

    fn port_status(&mut self, register: &mut PortStatus, write: bool) -> Outcome {
        first_port(register.local_port())?;
        if write && register.ase() {
            let wanted = register.admin_status();
            ensure(matches!(wanted, PortState::UP | PortState::DOWN), "a port is set either up or down")?;
            let (port, keeps_link_up) = (&mut self.function.port, self.options.ethernet.keeps_link_up);
            let can_force =
                self.function.capabilities.general().pcam_reg() && self.options.ethernet.forces_link_down;
            ensure(!register.fd() || can_force && wanted == PortState::DOWN, "this cannot be forced")?;
            port.is_set = true;
            if wanted == PortState::UP {
                self.enable_port();
            } else {
                port.held_up = keeps_link_up && (port.link || port.held_up) && !register.fd();
                port.enabled = false;
            }
            self.tell_wire();
        }
        let port = &self.function.port;
        register.set_admin_status(state(port.enabled)).set_oper_status(state(port.link || port.held_up));
        Ok(())
    }

    fn port_mtu(&mut self, register: &mut PortMtu, write: bool) -> Outcome {
        first_port(register.local_port())?;
        let port = &mut self.function.port;
        if write {
            ensure((64..=MAX_MTU).contains(&register.admin_mtu()), "the MTU is out of range")?;
            port.mtu = register.admin_mtu();
        }
        register.set_max_mtu(MAX_MTU).set_admin_mtu(port.mtu).set_oper_mtu(port.mtu);
        Ok(())
    }

    fn port_capabilities(&mut self, register: &mut PortCapabilities, write: bool) -> Outcome {
        ensure(!write && *register == PortCapabilities::ZERO, "only the first groups can be read")?;
        register.registers_mut().set_pplm(true).set_ppcnt(true);
        let extended = self.profile.has_extended_link_modes();
        register.features_mut().set_ppcnt_statistical_group(true).set_ptys_extended_ethernet(extended);
        register.features_mut().set_force_down(self.options.ethernet.forces_link_down);
        Ok(())
    }

    fn management_capabilities(&mut self, register: &mut ManagementCapabilities, write: bool) -> Outcome {
        let first = register.access_reg_group() == 0;
        register.registers_mut().set_mtmp(first);
        ensure(!write && register.feature_group() == 0, "only the first group of features can be read")
    }

    fn qos_capabilities(&mut self, register: &mut QosCapabilities, write: bool) -> Outcome {
        ensure(!write && *register == QosCapabilities::ZERO, "only the first groups can be read")?;
        register.registers_mut().set_qpts(true).set_qpdpm(true);
        Ok(())
    }

    /// As mstflint's table of registers has it, only a loopback that the model lacks can change on a live link.
    fn port_loopback(&mut self, register: &mut PortLoopback, write: bool) -> Outcome {
        first_port(register.local_port())?;
        if write {
            let wanted = register.lb_en();
            ensure(
                matches!(wanted, LoopbackModes::NONE | LoopbackModes::PHY_LOCAL),
                "the port lacks this loopback",
            )?;
            let port = &mut self.function.port;
            if self.options.ethernet.refuses_live_loopback && (port.link || port.held_up) {
                return refuse(Status::BAD_RESOURCE_STATE, "the link is up");
            }
            port.wants_loopback = wanted == LoopbackModes::PHY_LOCAL;
        }
        let mode =
            if self.function.port.wants_loopback { LoopbackModes::PHY_LOCAL } else { LoopbackModes::NONE };
        register.set_lb_cap(LoopbackModes::PHY_LOCAL).set_lb_en(mode);
        Ok(())
    }

    /// The settings are kept, but change nothing: the model's wires are never congested.
    fn flow_control(&mut self, register: &mut PortFlowControl, write: bool) -> Outcome {
        first_port(register.local_port())?;
        let mut kept = self.function.port.physical.flow_control;
        if write {
            ensure(!self.is_virtual(), "a virtual function cannot set flow control")?;
            let general = self.function.capabilities.general();
            let has_right = general.vport_group_manager()
                && (general.qos() || register.prio_mask_tx() | register.prio_mask_rx() == 0);
            ensure(has_right || !self.options.ethernet.strict_flow_control, "the function cannot set this")?;
            let merge = |old: u8, new: u8, mask: u8| old & !mask | new & mask;
            kept.set_pfctx(merge(kept.pfctx(), register.pfctx(), register.prio_mask_tx()));
            kept.set_pfcrx(merge(kept.pfcrx(), register.pfcrx(), register.prio_mask_rx()));
            if !register.pptx_mask_n() {
                kept.set_pptx(register.pptx());
            }
            if !register.pprx_mask_n() {
                kept.set_pprx(register.pprx());
            }
            // Assumed, from Linux turning pause off whenever it sets priorities.
            let both = (kept.pptx() || kept.pprx()) && kept.pfctx() | kept.pfcrx() != 0;
            ensure(!both, "pause and priority flow control exclude each other")?;
            self.function.port.physical.flow_control = kept;
        }
        *register = kept;
        Ok(())
    }

    fn priority_class(&mut self, register: &mut PriorityClass, write: bool) -> Outcome {
        let class = &mut self.function.port.classes[usize::from(register.prio())];
        if write {
            *class = register.tclass();
        }
        register.set_tclass(*class);
        Ok(())
    }

    fn class_shares(&mut self, register: &mut ClassShares, write: bool) -> Outcome {
        let kept = &mut self.function.port.shares;
        for (kept, wanted) in kept.tc_configuration_mut().iter_mut().zip(register.tc_configuration()) {
            if write && wanted.g() {
                kept.set_group(wanted.group());
            }
            if write && wanted.b() {
                kept.set_bw_allocation(wanted.bw_allocation());
            }
            if write && wanted.r() {
                kept.set_max_bw_units(wanted.max_bw_units()).set_max_bw_value(wanted.max_bw_value());
            }
        }
        *register = *kept;
        Ok(())
    }
}
