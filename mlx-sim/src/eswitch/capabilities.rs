//! What an e-switch and the functions behind it say of themselves. No record of these pages is public, so all
//! of it is assumed, from what Linux asks for.

use mlx_regs::eswitch::SchedulerType;

use super::Role;
use crate::firmware::Capabilities;
use crate::{Options, Profile, flow};

pub(crate) fn adjust_for_role(capabilities: &mut Capabilities, profile: Profile, options: &Options) {
    let role = Role::of(profile, options);
    if options.member.is_some() {
        for general in capabilities.general_pages() {
            // Linux says that a DPU's host still manages its group of vports.
            general.set_eswitch_manager(false).set_vport_group_manager(role == Role::Host);
            general.set_vhca_group_manager(role == Role::Host).set_vhca_resource_manager(false);
            general.set_uplink_follow(false).set_log_max_l2_table(0).set_lag_master(false);
            general.set_uar_sz(role.log_bar_mebibytes());
        }
    } else if profile.has_switch() {
        let (offloads, is_dpu) = (profile.has_offloads(), role == Role::EmbeddedCpu);
        capabilities.switch_tables = flow::switch_tables(offloads);
        if capabilities.general().roce() {
            // Linux enters switchdev mode with RoCE only if it has these.
            let mut tables = *capabilities.switch_tables.flow_table_properties_esw_acl_ingress();
            tables.set_table_miss_action_domain(true);
            *capabilities.steering.flow_table_properties_nic_receive_rdma_mut() = tables;
        }
        let switch = &mut capabilities.switch;
        switch.set_vport_cvlan_strip(true).set_vport_cvlan_insert_if_not_exist(true);
        switch.set_nic_vport_node_guid_modify(true).set_esw_uplink_ingress_acl(offloads);
        switch.set_merged_eswitch(profile == Profile::Cx6Dx);
        switch.set_ecpf_vport_exists(is_dpu).set_esw_functions_changed(is_dpu);
        if offloads {
            switch.set_vxlan_encap_decap(true).set_log_max_packet_reformat_context(20);
            switch.set_max_encap_header_size(128).set_log_max_fdb_encap_uplink(1);
        }
        let elements = 1 << SchedulerType::ARBITER.0 | 1 << SchedulerType::VPORT.0;
        let scheduling = &mut capabilities.scheduling;
        scheduling.set_esw_scheduling(true).set_esw_rate_limit(true);
        if offloads {
            scheduling.set_packet_pacing(true).set_packet_pacing_rate_table_size(128);
            scheduling.set_packet_pacing_min_rate(1).set_packet_pacing_max_rate(100 << 20);
        }
        scheduling.set_esw_element_type(elements).set_esw_tsar_type(1);
        for general in capabilities.general_pages() {
            general.set_nic_vport_change_event(true).set_qos(true);
            if options.firmware.pools_vectors {
                general.set_num_total_dynamic_vf_msix(64).set_min_dynamic_vf_msix_table_size(2);
                general.set_max_dynamic_vf_msix_table_size(Role::Virtual.vectors());
            }
        }
    }
}
