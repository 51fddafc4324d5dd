//! The optional capabilities that a card may lack, where no record says whether it has them.

use mlx_regs::capability::{EthernetCapabilities, FlowTableCapabilities, GeneralCapabilities};

use crate::Profile;

fn unrecorded(profile: Profile) -> bool {
    !matches!(profile, Profile::Cx4LxRecorded | Profile::Cx6Dx)
}

fn unrecorded_ethernet(profile: Profile) -> bool {
    unrecorded(profile) && !profile.is_infiniband()
}

fn unrecorded_manager(profile: Profile) -> bool {
    matches!(profile, Profile::Cx4Lx | Profile::Cx4 | Profile::Cx4Infiniband | Profile::Cx5)
}

/// The record of the ConnectX-6 Dx leaves out its flow tables, and some general fields.
fn current_ethernet(profile: Profile) -> bool {
    profile != Profile::Cx4LxRecorded && !profile.is_infiniband()
}

super::choices! {
    Optional in optional;

    /// Firmware takes its driver's name (`driver_version`).
    has_driver_version: bool = [true, false], if unrecorded;
    /// A driver can ask for `mkey_by_name`.
    has_named_keys: bool = [false, true], if unrecorded;
    /// RoCE chooses its own UDP source ports, until a driver sets `sw_r_roce_src_udp_port`.
    chooses_source_ports: bool = [false, true], if current_ethernet;
    /// The port's FEC and diagnosis can be read (`pcam_reg`).
    has_port_registers: bool = [true, false], if unrecorded_manager;
    /// The temperatures can be read, and modules and heat raise events (`mcam_reg`).
    has_sensors: bool = [true, false], if unrecorded_manager;
    /// The port can take priorities from the DSCP field (`qcam_reg`).
    has_trust: bool = [true, false], if unrecorded_manager;
    /// Receive queues can share a ring (`mem_rq_rmp`).
    has_shared_rings: bool = [true, false], if current_ethernet;
    /// Receive queues can stride (`striding_rq`).
    has_striding: bool = [true, false], if unrecorded_ethernet;
    /// Completions can be compressed (`cqe_compression`).
    has_compression: bool = [true, false], if unrecorded_ethernet;
    /// A CQ's moderation can change its mode (`cq_period_mode_modify`).
    has_moderation_modes: bool = [true, false], if |profile| profile != Profile::Cx4LxRecorded;
    /// TCP segments can be merged (`lro_cap`).
    has_lro: bool = [true, false], if unrecorded_ethernet;
    /// Offloads see through VXLAN and GRE (`tunnel_stateless_vxlan` and `_gre`).
    has_tunnels: bool = [true, false], if unrecorded_ethernet;
    /// The card inserts VLAN tags (`wqe_vlan_insert`).
    has_vlan_insertion: bool = [true, false], if |profile| matches!(profile, Profile::Cx5) || profile.is_bluefield();
    /// One WQE can send several frames (`multi_pkt_send_wqe`, and its enhanced kind).
    has_multi_packet: bool = [true, false],
        if |profile| matches!(profile, Profile::Cx4Lx | Profile::Cx5) || profile.is_bluefield();
    /// Flow entries can count (`flow_counter`).
    has_flow_counters: bool = [true, false], if current_ethernet;
    /// Flow entries and tables can be changed, and a table can name its successor.
    has_table_changes: bool = [true, false], if current_ethernet;
    /// A flow entry can send a frame both to a TIR and on to a table (`nic_rx_multi_path_tirs`).
    has_multi_path: bool = [true, false], if current_ethernet;
    /// Flow tables can match the IP version (`outer_ip_version`).
    has_ip_version: bool = [true, false], if current_ethernet;

    /// What a driver may set starts out as no driver wants it: signed replies, UARs of 64 KiB, and the events
    /// `release_all_pages` and `pci_sync_for_fw_update_event`.
    odd_defaults: bool = [false, true], if unrecorded;
    /// The rate of the free-running clock.
    clock_megahertz: u32 = [275, 156, 1000], if |profile| profile != Profile::Cx4LxRecorded;
}

impl Optional {
    pub(crate) fn adjust_general(&self, general: &mut GeneralCapabilities) {
        general.set_device_frequency_mhz(self.clock_megahertz);
        general.set_device_frequency_khz(self.clock_megahertz * 1000);
        let had = *general;
        general.set_driver_version(had.driver_version() && self.has_driver_version);
        general.set_pcam_reg(had.pcam_reg() && self.has_port_registers);
        general.set_qcam_reg(had.qcam_reg() && self.has_trust);
        general.set_mem_rq_rmp(had.mem_rq_rmp() && self.has_shared_rings);
        general.set_striding_rq(had.striding_rq() && self.has_striding);
        general.set_cqe_compression(had.cqe_compression() && self.has_compression);
        general.set_cq_period_mode_modify(had.cq_period_mode_modify() && self.has_moderation_modes);
        if !self.has_sensors {
            general.set_mcam_reg(false).set_port_module_event(false).set_temp_warn_event(false);
        }
    }

    pub(crate) fn adjust_defaults(
        &self,
        current: &mut GeneralCapabilities,
        maximum: &mut GeneralCapabilities,
    ) {
        maximum.set_mkey_by_name(self.has_named_keys);
        if self.odd_defaults {
            current.set_cmdif_checksum(1).set_log_uar_page_sz(maximum.log_uar_page_sz().min(4));
            for general in [current, maximum] {
                general.set_release_all_pages(true).set_pci_sync_for_fw_update_event(true);
            }
        }
    }

    pub(crate) fn adjust_ethernet(&self, ethernet: &mut EthernetCapabilities) {
        if !self.has_lro {
            ethernet.set_lro_cap(false);
        }
        if !self.has_tunnels {
            ethernet.set_tunnel_stateless_vxlan(false).set_tunnel_stateless_gre(false);
        }
        if !self.has_vlan_insertion {
            ethernet.set_wqe_vlan_insert(false);
        }
        if !self.has_multi_packet {
            ethernet.set_multi_pkt_send_wqe(0).set_enhanced_multi_pkt_send_wqe(false);
        }
    }

    pub(crate) fn adjust_steering(&self, table: &mut FlowTableCapabilities) {
        if !self.has_flow_counters {
            table.set_flow_counter(false).set_log_max_flow_counter(0);
        }
        if !self.has_table_changes {
            table.set_flow_modify_en(false).set_flow_table_modify(false);
            table.set_identified_miss_table_mode(false).set_reset_root_to_default(false);
        }
        if !self.has_ip_version {
            table.ft_field_support_mut().set_outer_ip_version(false);
            table.ft_field_bitmask_support_mut().set_outer_ip_version(false);
        }
    }
}
