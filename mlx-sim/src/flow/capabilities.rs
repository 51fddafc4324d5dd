//! What tables can do on the cards whose pages were not recorded. It is all assumed, from what Linux and DPDK
//! ask of a ConnectX-5 and later, and of the cards before it.

use mlx_regs::actions::SwitchTableCapabilities;
use mlx_regs::capability::{FlowTableCapabilities, GeneralCapabilities, MatchableFields};
use zerocopy::IntoBytes;

/// The recorded card's outer fields, with the IP version, the TTL and the source vport. Not implemented: a second
/// tag, and GRE.
const OUTER_FIELDS: u32 = 0xff0f_fe01;
const INNER_FIELDS: u32 = 0xfe0f_fe00;

fn fields(offloads: bool) -> MatchableFields {
    let mut fields = MatchableFields::ZERO;
    fields.as_mut_bytes()[..4].copy_from_slice(&OUTER_FIELDS.to_be_bytes());
    if offloads {
        fields.as_mut_bytes()[4..8].copy_from_slice(&INNER_FIELDS.to_be_bytes());
        // All eight registers.
        fields.as_mut_bytes()[15] = 0xff;
        fields.set_outer_vxlan_vni(true);
    }
    fields
}

/// A function's receive tables. With `offloads` they rewrite, decapsulate and pop tags. DPDK says that they cannot
/// push one, and neither it nor Linux has them encapsulate.
pub(crate) fn receive_tables(offloads: bool) -> FlowTableCapabilities {
    let mut table = FlowTableCapabilities::ZERO;
    table.set_ft_support(true).set_modify_root(true).set_log_max_ft_size(16).set_max_ft_level(255);
    table.set_log_max_ft_num(9).set_log_max_destination(10).set_log_max_flow(25);
    (*table.ft_field_support_mut(), *table.ft_field_bitmask_support_mut()) =
        (fields(offloads), fields(offloads));
    table.set_flow_counter(true).set_log_max_flow_counter(1).set_flow_modify_en(true);
    table.set_identified_miss_table_mode(true).set_flow_table_modify(true).set_reset_root_to_default(true);
    if offloads {
        table.set_log_max_ft_size(22).set_log_max_ft_num(16).set_decap(true).set_pop_vlan(true);
        table.set_max_modify_header_actions(16).set_log_max_modify_header_context(22);
    }
    table
}

pub(crate) fn switch_tables(offloads: bool) -> Box<SwitchTableCapabilities> {
    let mut fdb = receive_tables(offloads);
    fdb.set_push_vlan(offloads);
    let mut acl = fdb;
    acl.set_decap(false).set_log_max_ft_size(12);
    let mut page = Box::new(SwitchTableCapabilities::ZERO);
    if offloads {
        fdb.set_reformat(true).set_reformat_and_vlan_action(true).set_reformat_and_modify_action(true);
        fdb.set_ignore_flow_level(true).set_termination_table(true).set_termination_table_raw_traffic(true);
        page.set_fdb_to_vport_reg_c_id(1).set_flow_source(true).set_fdb_ipv4_ttl_modify(true);
        page.set_fdb_modify_header_fwd_to_table(true)
            .set_fdb_multi_path_to_table(true)
            .set_multi_fdb_encap(true);
    }
    *page.flow_table_properties_nic_esw_fdb_mut() = fdb;
    *page.flow_table_properties_esw_acl_ingress_mut() = acl;
    *page.flow_table_properties_esw_acl_egress_mut() = acl;
    page
}

/// The counters are those of the recorded ConnectX-6 Dx, whose record says nothing of hairpins.
pub(crate) fn assume_offloads(general: &mut GeneralCapabilities) {
    general.set_max_flow_counter_31_16(128).set_max_flow_counter_15_0(65344);
    general.set_flow_counter_bulk_alloc(4).set_log_max_flow_counter_bulk(23);
    general.set_hairpin(true).set_log_max_hairpin_queues(6).set_log_max_hairpin_num_packets(14);
    general.set_log_min_hairpin_wq_data_sz(15).set_log_max_hairpin_wq_data_sz(19);
}
