//! Where cards differ in what a receive completion says about a frame.

use mlx_regs::completion::CompletionEntry;

use super::offload::{describe, sum};
use super::packet::{ETHERNET_BYTES, Headers};
use super::tunnel::Tunnels;
use crate::model::Model;

impl Model {
    /// Changes the usual findings in `entry` to this card's. `delivered` is `frame` without a stripped tag.
    pub(super) fn vary_findings(
        &self,
        frame: &[u8],
        delivered: &[u8],
        headers: &Headers,
        entry: &mut CompletionEntry,
    ) {
        let capabilities = &self.function.capabilities.ethernet;
        // A merged frame's sum is that of its payload on every card.
        if capabilities.cqe_checksum_full() && headers.ip.is_some() && entry.lro_num_seg() <= 1 {
            // Linux strips tags by default, and takes this unchanged for the sum of what it got (`mlx5e_handle_csum`).
            entry.set_check_sum(sum(&delivered[ETHERNET_BYTES..], 0));
        }
        let tunnels = Tunnels { capabilities, vxlan_ports: &self.function.vport.vxlan_ports };
        if self.options.ethernet.reports_inner_packet
            && let Some((start, inner)) = tunnels.inner(frame, false)
        {
            let raw = entry.check_sum();
            describe(&frame[start..], &inner, entry.set_hds_ip_ext(0).set_l4_l3_hdr_type(0));
            entry.set_check_sum(raw);
        }
    }
}
