//! What the profiles other than the recorded one say of RDMA. They keep the recorded card's limits.

use mlx_regs::capability::{GeneralCapabilities, PortType};
use mlx_regs::transport::{AtomicCapabilities, AtomicOperations};

use crate::{Options, Profile};

pub(crate) fn assume_rdma(general: &mut GeneralCapabilities, profile: Profile, options: &Options) {
    // Not implemented: signatures, short address vectors, and data inside completions.
    general.set_drain_sigerr(false);
    general.set_compact_address_vector(false).set_sctr_data_cqe(false);

    if !options.roce && !profile.is_infiniband() && profile != Profile::Cx6Dx {
        general.set_roce(false).set_atomic(false).set_rc(false).set_uc(false).set_ud(false).set_xrc(false);
        general.set_qkv(false).set_pkv(false).set_block_lb_mc(false).set_log_max_xrcd(0);
        general.set_cc_query_allowed(false).set_cc_modify_allowed(false);
        general.set_log_max_srq(0).set_log_max_srq_sz(0);
        return;
    }

    // Assumed. Linux takes `imaicl` to mean memory windows.
    general.set_imaicl(true);
    general.set_out_of_seq_cnt(true).set_retransmission_q_counters(true).set_enhanced_error_q_counters(true);
    let chosen = &options.rdma;
    general.set_local_ca_ack_delay(chosen.ack_delay).set_umr_fence(chosen.registration_fence);
    general.set_umr_modify_atomic_disabled(!chosen.registers_atomics);
    if profile.is_infiniband() {
        general.set_port_type(PortType::INFINIBAND).set_ib_virt(chosen.ib_virt).set_roce(false);
        general.set_set_deth_sqpn(chosen.sends_for_qp1);
        general.set_stat_rate_support(if chosen.static_rates { u16::MAX } else { 1 });
        general.set_cc_query_allowed(false).set_cc_modify_allowed(false);
        general
            .set_eth_net_offloads(false)
            .set_nic_flow_table(false)
            .set_eswitch_manager(false)
            .set_ets(false);
        // Assumed: without enhanced IPoIB, such a port has no Ethernet queues.
        general.set_log_max_sq(0).set_log_max_rq(0);
        general.set_log_max_current_uc_list(0).set_log_max_current_mc_list(0).set_log_max_l2_table(0);
    } else if profile.is_virtual_function() {
        general.set_cc_modify_allowed(false);
    }
}

pub(crate) fn assume_atomics(atomics: &mut AtomicCapabilities, options: &Options) {
    // Not implemented: masked operations, and sizes other than eight bytes.
    *atomics = AtomicCapabilities::ZERO;
    atomics.set_atomic_operations(AtomicOperations::COMPARE_AND_SWAP.0 | AtomicOperations::FETCH_AND_ADD.0);
    atomics.set_atomic_size_qp(8);

    // Assumed, since Linux offers no atomics without it.
    atomics.set_supported_atomic_req_8b_endianness_mode_1(true);
    atomics.set_atomic_req_8b_endianness_mode(options.rdma.host_order_atomics.into());
}
