//! The capability pages of each profile.
//!
//! The recorded pages are those of a ConnectX-4 Lx with firmware 14.12.1220, traced by Luke Gorrie for
//! Snabb (`trace-mlx5_core.txt.gz`). No such bytes are public for any other card, so the other profiles
//! start from them, lose what the model does not implement, and gain assumed values. The ConnectX-6 Dx
//! then gets the fields that are known of it.

use mlx_regs::actions::SwitchTableCapabilities;
use mlx_regs::address::RoceCapabilities;
use mlx_regs::capability::{
    CapabilityPage, EthernetCapabilities, FlowTableCapabilities, GeneralCapabilities, InlineRequirement,
    QueryCapabilities, SetCapabilities, SteeringCapabilities,
};
use mlx_regs::diagnostic::SchedulingCapabilities;
use mlx_regs::eswitch::SwitchCapabilities;
use mlx_regs::transport::AtomicCapabilities;
use mlx_regs::{Layout, Status};
use zerocopy::IntoBytes;

use super::cx6dx::{self, overlay};
use super::lifecycle::Stage;
use super::{Call, INLINE_BYTES, Outcome, Refusal, ensure, padded, refuse};
use crate::eswitch::{Role, adjust_for_role};
use crate::model::Model;
use crate::rdma::{assume_atomics, assume_rdma};
use crate::{InlineMode, Options, Profile, flow};

/// The words of a page that are not zero, by their offset.
type Words = &'static [(usize, u32)];

#[rustfmt::skip]
const GENERAL_CURRENT: Words = &[
    (0x10, 0x0f0f_000e), (0x14, 0x0017_0000), (0x18, 0x0016_0018), (0x1c, 0x1618_0008), (0x20, 0x0440_1010),
    (0x24, 0x0004_0004), (0x28, 0x0004_0004), (0x2c, 0xe000_0000), (0x30, 0x40ff_0000), (0x34, 0xc710_0101),
    (0x38, 0x1e00_0000), (0x3c, 0x0001_0001), (0x40, 0xc006_0c0e), (0x44, 0xe2fa_030f), (0x48, 0x0005_000c),
    (0x4c, 0xa009_0000), (0x50, 0x0000_0400), (0x54, 0x0000_0200), (0x58, 0x0000_0100), (0x5c, 0x0000_0030),
    (0x60, 0x0000_0015), (0x64, 0x1018_0018), (0x6c, 0x1717_1717), (0x70, 0x9710_0900), (0x74, 0x0904_0606),
    (0x78, 0x0000_000f), (0x7c, 0x800c_0e0a), (0x90, 0x1000_0000), (0x98, 0x0000_0113), (0xb4, 0x0000_0001),
    (0xb8, 0x0008_0010),
];
/// Where the maximum differs from that.
const GENERAL_MAXIMUM: Words = &[
    (0x10, 0x0f0f_0017),
    (0x2c, 0xe000_0004),
    (0x30, 0x40ff_0005),
    (0x40, 0xc006_cc0e),
    (0x90, 0x1000_0008),
];
const ETHERNET: Words = &[(0, 0xe872_5903), (8, 0x544), (0x30, 8), (0x34, 0x10), (0x38, 0x20), (0x3c, 0x200)];
const ATOMIC: Words = &[(0x10, 0xf), (0x14, 0x3c), (0x18, 0x3c)];
const ROCE: Words =
    &[(0, 0x4000_0000), (0x10, 0x0007_0007), (0x14, 0x12b7), (0x18, 0xffff_c000), (0x1c, 0x100)];
/// One kind of flow table, without its first word.
#[rustfmt::skip]
const FLOW_TABLE: Words = &[
    (0x04, 0x1000_00ff), (0x0c, 9), (0x10, 0xa), (0x14, 0x19),
    (0x20, 0xeeef_ffc0), (0x24, 0xeeef_fe00), (0x30, 0xeeef_ffc0), (0x34, 0xeeef_fe00),
];
/// The first word of each kind, and the one field that only receive tables can match.
const FLOW_TABLE_KINDS: Words = &[
    (0x40, 0xc800_0000),
    (0xc0, 0xc800_0000),
    (0x100, 0x8800_0000),
    (0x180, 0xc800_0000),
    (0x60, 0xeeef_ffc1),
];

fn write(page: &mut [u8], words: Words) {
    for &(offset, word) in words {
        page[offset..offset + 4].copy_from_slice(&word.to_be_bytes());
    }
}

fn from_words<L: Layout>(layers: &[Words]) -> L {
    let mut layout = L::new_zeroed();
    layers.iter().for_each(|words| write(layout.as_mut_bytes(), words));
    layout
}

pub(crate) struct Capabilities {
    current: GeneralCapabilities,
    maximum: GeneralCapabilities,
    pub(crate) ethernet: EthernetCapabilities,
    pub(crate) atomics: AtomicCapabilities,
    pub(crate) roce: RoceCapabilities,
    /// Whether a driver may set `sw_r_roce_src_udp_port`. Until it has, the card chooses those ports.
    offers_source_ports: bool,
    pub(crate) steering: Box<SteeringCapabilities>,
    pub(crate) switch_tables: Box<SwitchTableCapabilities>,
    pub(crate) switch: SwitchCapabilities,
    pub(crate) scheduling: SchedulingCapabilities,
}

impl Capabilities {
    pub(crate) fn new(profile: Profile, options: &Options) -> Self {
        let mut steering = Box::new(SteeringCapabilities::ZERO);
        for &(offset, _) in &FLOW_TABLE_KINDS[..4] {
            write(&mut steering.as_mut_bytes()[offset..], FLOW_TABLE);
        }
        write(steering.as_mut_bytes(), FLOW_TABLE_KINDS);
        let mut this = Self {
            current: from_words(&[GENERAL_CURRENT]),
            maximum: from_words(&[GENERAL_CURRENT, GENERAL_MAXIMUM]),
            ethernet: from_words(&[ETHERNET]),
            atomics: from_words(&[ATOMIC]),
            roce: from_words(&[ROCE]),
            offers_source_ports: options.optional.chooses_source_ports,
            steering,
            switch_tables: Box::new(SwitchTableCapabilities::ZERO),
            switch: SwitchCapabilities::ZERO,
            scheduling: SchedulingCapabilities::ZERO,
        };
        if profile != Profile::Cx4LxRecorded {
            for general in [&mut this.current, &mut this.maximum] {
                assume_general(general, profile, options);
                assume_rdma(general, profile, options);
            }
            assume_atomics(&mut this.atomics, options);
            assume_ethernet(&mut this.ethernet, profile);
            if profile == Profile::Cx6Dx {
                this.take_cx6dx_record();
            }
            options.optional.adjust_general(&mut this.current);
            options.optional.adjust_general(&mut this.maximum);
            options.optional.adjust_defaults(&mut this.current, &mut this.maximum);
            options.optional.adjust_ethernet(&mut this.ethernet);
            options.ethernet.adjust(&mut this.current, &mut this.maximum, &mut this.ethernet, &mut this.roce);
            if this.offers_source_ports {
                this.roce.set_sw_r_roce_src_udp_port(false);
            }
            let mut receive = flow::receive_tables(profile.has_offloads());
            options.optional.adjust_steering(&mut receive);
            *this.steering = SteeringCapabilities::ZERO;
            this.steering.set_nic_rx_multi_path_tirs(options.optional.has_multi_path);
            *this.steering.flow_table_properties_nic_receive_mut() = receive;
            adjust_for_role(&mut this, profile, options);
        }
        this
    }

    /// The record has the values in force. The most that they may be set to is assumed to be the same, but for
    /// the signatures and the number of QPs, where it is the ConnectX-4 Lx's.
    fn take_cx6dx_record(&mut self) {
        let (signatures, log_pairs) = (self.maximum.cmdif_checksum(), self.maximum.log_max_qp());
        overlay(self.current.as_mut_bytes(), cx6dx::GENERAL);
        overlay(self.maximum.as_mut_bytes(), cx6dx::GENERAL);
        self.maximum.set_cmdif_checksum(signatures).set_log_max_qp(log_pairs);
        overlay(self.ethernet.as_mut_bytes(), cx6dx::ETHERNET_OFFLOADS);
        overlay(self.roce.as_mut_bytes(), cx6dx::ROCE);
    }

    /// Takes another card's answer to the query with that modifier. The model acts on no other pages.
    pub(super) fn adopt(&mut self, modifier: u16, page: &[u8]) {
        match CapabilityPage(modifier >> 1) {
            CapabilityPage::GENERAL if modifier & 1 == 0 => self.maximum = padded(page),
            CapabilityPage::GENERAL => self.current = padded(page),
            CapabilityPage::ETHERNET_OFFLOADS => self.ethernet = padded(page),
            CapabilityPage::ATOMIC => self.atomics = padded(page),
            CapabilityPage::ROCE if modifier & 1 == 0 => {
                self.offers_source_ports = padded::<RoceCapabilities>(page).sw_r_roce_src_udp_port()
            }
            CapabilityPage::ROCE => self.roce = padded(page),
            CapabilityPage::FLOW_TABLE => *self.steering = padded(page),
            CapabilityPage::ESWITCH_FLOW_TABLE => *self.switch_tables = padded(page),
            CapabilityPage::ESWITCH => self.switch = padded(page),
            CapabilityPage::QOS => self.scheduling = padded(page),
            _ => {}
        }
    }

    pub(crate) fn general(&self) -> &GeneralCapabilities {
        &self.current
    }

    /// Those in force, and their limits.
    pub(crate) fn general_pages(&mut self) -> [&mut GeneralCapabilities; 2] {
        [&mut self.current, &mut self.maximum]
    }

    pub(crate) fn chooses_source_ports(&self) -> bool {
        self.offers_source_ports && !self.roce.sw_r_roce_src_udp_port()
    }

    pub(crate) fn has_multi_path(&self) -> bool {
        self.steering.nic_rx_multi_path_tirs()
    }

    pub(crate) fn receive_tables(&self) -> &FlowTableCapabilities {
        self.steering.flow_table_properties_nic_receive()
    }

    pub(crate) fn log_doorbell_page_bytes(&self) -> u32 {
        12 + u32::from(self.current.log_uar_page_sz())
    }

    /// The headers that every send must hold inline.
    pub(crate) fn vport_inline_mode(&self, options: &Options) -> InlineMode {
        match self.ethernet.wqe_inline_mode() {
            InlineRequirement::VPORT_CONTEXT => options.ethernet.inline_mode,
            InlineRequirement::L2 => InlineMode::L2,
            _ => InlineMode::NONE,
        }
    }
}

fn assume_general(general: &mut GeneralCapabilities, profile: Profile, options: &Options) {
    // Not implemented: signatures, and moving a completion queue to another event queue.
    general.set_wq_signature(false).set_cq_eq_remap(false);
    general.set_scqe_break_moderation(false).set_nic_vport_change_event(false);

    // Assumed.
    let role = Role::of(profile, options);
    let manager = role != Role::Virtual && profile != Profile::BlueField;
    general.set_eswitch_manager(manager).set_vport_group_manager(manager).set_vhca_group_manager(manager);
    general.set_ets(role != Role::Virtual).set_uar_sz(role.log_bar_mebibytes());
    general.set_dtor(options.firmware.slow_firmware).set_driver_version(true);
    general.set_max_flow_counter_15_0(u16::MAX).set_modify_rq_counter_set_id(true);
    general.set_cq_period_mode_modify(true).set_umr_ptr_rlky(true);
    general.set_mem_rq_rmp(true).set_start_pad(profile == Profile::Cx5);
    general.set_pcam_reg(manager).set_mcam_reg(manager).set_qcam_reg(manager).set_qos(manager);
    general.set_port_module_event(manager).set_temp_warn_event(manager);
    if profile.has_offloads() {
        flow::assume_offloads(general);
    }
    if role == Role::Virtual {
        general.set_log_max_l2_table(0).set_log_max_current_uc_list(7).set_log_max_current_mc_list(8);
        general.set_log_uar_page_sz(0).set_max_num_eqs(role.vectors() + 4);
    }
}

fn assume_ethernet(ethernet: &mut EthernetCapabilities, profile: Profile) {
    // Assumed: DPDK needs this for a ConnectX-4 Lx's kind of multi-packet send, and for a ConnectX-5's enhanced kind.
    ethernet.set_multi_pkt_send_wqe(
        matches!(profile, Profile::Cx4Lx | Profile::Cx5 | Profile::BlueField | Profile::BlueFieldDpu).into(),
    );

    // Assumed, from what Linux and DPDK do for these cards.
    ethernet.set_self_lb_en_modifiable(true).set_reg_umr_sq(true);
    *ethernet.lro_timer_supported_periods_mut() = [8, 16, 32, 1024].map(Into::into);
    match profile {
        Profile::Cx4 => ethernet.set_wqe_inline_mode(InlineRequirement::L2),
        Profile::Cx5 | Profile::BlueField | Profile::BlueFieldDpu => ethernet
            .set_wqe_inline_mode(InlineRequirement::NOT_REQUIRED)
            .set_wqe_vlan_insert(true)
            .set_enhanced_multi_pkt_send_wqe(true),
        _ => ethernet,
    };
}

/// What a card reports until it is told to use step 1 of the interface.
fn at_step_zero(mut general: GeneralCapabilities) -> GeneralCapabilities {
    general.set_eth_net_offloads(false).set_nic_flow_table(false).set_cqe_version(0);
    general.set_log_max_rq(0).set_log_max_sq(0).set_log_max_tir(0).set_log_max_tis(0);
    general
}

impl Model {
    /// A modern function was seen to refuse a page that was cut to its defined part.
    pub(super) fn least_capability_input(&self) -> usize {
        match self.profile {
            Profile::Cx4LxRecorded => INLINE_BYTES + GeneralCapabilities::SIZE,
            _ => SetCapabilities::SIZE,
        }
    }

    /// The general capabilities in force, for a command that makes an Ethernet object.
    pub(crate) fn ethernet_limits(&self) -> Result<GeneralCapabilities, Refusal> {
        match self.function.lifecycle.interface_step {
            0 => refuse(Status::BAD_OPCODE, "Ethernet objects need step 1 of the interface"),
            _ => Ok(self.function.capabilities.current),
        }
    }

    pub(super) fn query_capabilities(&mut self, call: Call<QueryCapabilities>) -> Outcome {
        let is_at_step_zero = self.function.lifecycle.interface_step == 0;
        let profile = self.profile;
        let named = self.named_function(call.input.other_function(), call.input.function_id())?;
        let capabilities = &named.function.capabilities;
        let current = call.input.op_mod() & 1 != 0;
        let mut general = if current { capabilities.current } else { capabilities.maximum };
        if is_at_step_zero {
            general = at_step_zero(general);
        }
        let page = call.reply.capability_mut();
        let mut copy = |bytes: &[u8]| page[..bytes.len()].copy_from_slice(bytes);
        match CapabilityPage(call.input.op_mod() >> 1) {
            CapabilityPage::GENERAL => copy(general.as_bytes()),
            CapabilityPage::ETHERNET_OFFLOADS if general.eth_net_offloads() => {
                copy(capabilities.ethernet.as_bytes())
            }
            CapabilityPage::FLOW_TABLE if general.nic_flow_table() => copy(capabilities.steering.as_bytes()),
            CapabilityPage::ATOMIC if general.atomic() => copy(capabilities.atomics.as_bytes()),
            CapabilityPage::ROCE if general.roce() => {
                let (mut roce, may_be_set) =
                    (capabilities.roce, !current && capabilities.offers_source_ports);
                copy(
                    roce.set_sw_r_roce_src_udp_port(may_be_set || capabilities.roce.sw_r_roce_src_udp_port())
                        .as_bytes(),
                )
            }
            CapabilityPage::GENERAL_2 if general.hca_cap_2() => overlay(page, cx6dx::GENERAL_2),
            CapabilityPage::DEBUG if general.debug() => overlay(page, cx6dx::DEBUG),
            CapabilityPage::PORT_SELECTION if general.port_selection_cap() => {
                overlay(page, cx6dx::PORT_SELECTION)
            }
            CapabilityPage::VDPA_EMULATION if profile == Profile::Cx6Dx => {
                overlay(page, cx6dx::VDPA_EMULATION)
            }
            // No service pages on demand, the card lends no memory, and user space gets no events.
            CapabilityPage::ODP if general.pg() => {}
            CapabilityPage::DEVICE_MEMORY if general.device_memory() => {}
            CapabilityPage::DEVICE_EVENTS if general.event_cap() => {}
            CapabilityPage::QOS if general.qos() => copy(capabilities.scheduling.as_bytes()),
            CapabilityPage::ESWITCH_FLOW_TABLE if general.eswitch_manager() => {
                copy(capabilities.switch_tables.as_bytes())
            }
            CapabilityPage::ESWITCH if general.eswitch_manager() => copy(capabilities.switch.as_bytes()),
            _ => {
                return refuse(Status::BAD_PARAMETER, "the function does not have this page of capabilities");
            }
        }
        Ok(())
    }

    pub(super) fn set_capabilities(&mut self, call: Call<SetCapabilities>) -> Outcome {
        if call.input.other_function() {
            ensure(call.input.op_mod() == CapabilityPage::GENERAL.maximum(), "this page cannot be set")?;
            return self.assign_vectors(call.input.function_id(), &padded(call.input.capability()));
        }
        if self.function.lifecycle.stage == Stage::Running {
            return refuse(Status::BAD_SYSTEM_STATE, "the function is already initialised");
        }
        let capabilities = &mut self.function.capabilities;
        if call.input.op_mod() == CapabilityPage::ATOMIC.maximum() {
            let mode = padded::<AtomicCapabilities>(call.input.capability()).atomic_req_8b_endianness_mode();
            let most = capabilities.atomics.supported_atomic_req_8b_endianness_mode_1().into();
            ensure(mode <= most, "the card lacks this byte order of atomic operations")?;
            capabilities.atomics.set_atomic_req_8b_endianness_mode(mode);
            return Ok(());
        }
        if call.input.op_mod() == CapabilityPage::ROCE.maximum() && capabilities.offers_source_ports {
            let wanted: RoceCapabilities = padded(call.input.capability());
            let mut allowed = capabilities.roce;
            allowed.set_sw_r_roce_src_udp_port(wanted.sw_r_roce_src_udp_port());
            ensure(wanted.as_bytes() == allowed.as_bytes(), "no other capability of RoCE can be set")?;
            capabilities.roce = wanted;
            return Ok(());
        }
        ensure(call.input.op_mod() == CapabilityPage::GENERAL.maximum(), "this page cannot be set")?;
        let wanted: GeneralCapabilities = padded(call.input.capability());
        for field in GeneralCapabilities::DESCRIPTION.fields {
            if field.read(wanted.as_bytes()) > field.read(capabilities.maximum.as_bytes()) {
                let refusal = Refusal::new(Status::BAD_PARAMETER, "a capability is above its maximum");
                let seen = field.name == "log_max_current_uc_list";
                return Err(if seen { refusal.with_syndrome(0x53_7801) } else { refusal });
            }
        }
        capabilities.current = wanted;
        Ok(())
    }
}
