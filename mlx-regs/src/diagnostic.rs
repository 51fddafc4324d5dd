//! What firmware tells about itself, and layouts that turn up in bug reports.

registers! {
    DTOR: DefaultTimeouts,
    PCMR: PortChecks,
    SBCAM: BufferCapabilities,
    RESOURCE_DUMP: ResourceDump,
}

layouts! {
    /// How long firmware asks drivers to wait for it (DTOR).
    struct DefaultTimeouts("dtor_reg", 0x40 bytes) {
        0x04 [..] pcie_toggle_to: Timeout,
        0x14 [..] health_poll_to: Timeout,
        0x18 [..] full_crdump_to: Timeout,
        0x1c [..] fw_reset_to: Timeout,
        0x20 [..] flush_on_err_to: Timeout,
        0x24 [..] pci_sync_update_to: Timeout,
        0x28 [..] tear_down_to: Timeout,
        0x2c [..] fsm_reactivate_to: Timeout,
        0x30 [..] reclaim_pages_to: Timeout,
        0x34 [..] reclaim_vfs_pages_to: Timeout,
        0x38 [..] reset_unload_to: Timeout,
    }

    /// A time, in milliseconds, seconds, minutes or hours as the multiplier is 0, 1, 2 or 3.
    struct Timeout("default_timeout", 0x4 bytes) {
        0x00 [31:29] to_multiplier: u8,
        0x00 [19:0] to_value: u32,
    }

    /// What the port checks in the frames that it receives (PCMR).
    struct PortChecks("pcmr_reg", 0xc bytes) {
        0x00 [23:16] local_port: u8,
        0x04 [1] fcs_cap: bool,
        0x08 [1] fcs_chk: bool,
    }

    /// The shape of the port's buffer (SBCAM).
    struct BufferCapabilities("sbcam_reg", 0x4c bytes) {
        0x40 [31:0] cap_total_buffer_size: u32,
        0x44 [31:16] cap_cell_size: u16,
    }

    /// Has firmware write a description of an object to memory.
    struct ResourceDump("resource_dump", 0x100 bytes) {
        0x00 [31] more_dump: bool,
        0x00 [30] inline_dump: bool,
        0x00 [15:0] segment_type: u16,
        0x20 [31:0] mkey: u32,
        0x24 [31:0] size: u32,
        0x28 [63:0] address: u64,
    }

    /// The rate limits and scheduling that a function has.
    struct SchedulingCapabilities("qos_cap", 0x100 bytes) {
        0x00 [31] packet_pacing: bool,
        0x00 [30] esw_scheduling: bool,
        0x00 [29] esw_bw_share: bool,
        0x00 [28] esw_rate_limit: bool,
        0x00 [26] packet_pacing_burst_bound: bool,
        0x00 [25] packet_pacing_typical_size: bool,
        0x00 [23] nic_sq_scheduling: bool,
        0x00 [22] nic_bw_share: bool,
        0x00 [21] nic_rate_limit: bool,
        0x00 [20] packet_pacing_uid: bool,
        0x00 [19:16] log_esw_max_sched_depth: u8,
        0x04 [20:16] log_max_qos_nic_queue_group: u8,
        0x08 [31:0] packet_pacing_max_rate: u32,
        0x0c [31:0] packet_pacing_min_rate: u32,
        0x10 [15:0] packet_pacing_rate_table_size: u16,
        /// A bit for each [`SchedulerType`](crate::eswitch::SchedulerType).
        0x14 [31:16] esw_element_type: u16,
        /// A bit for each kind of arbiter. Bit 0 is deficit-weighted round robin.
        0x14 [15:0] esw_tsar_type: u16,
        0x18 [15:0] max_qos_para_vport: u16,
        0x1c [31:0] max_tsar_bw_share: u32,
    }
}

impl Timeout {
    /// The time, or 0 if firmware gives none.
    pub fn milliseconds(&self) -> u64 {
        let unit = match self.to_multiplier() & 3 {
            0 => 1,
            1 => 1_000,
            2 => 60_000,
            _ => 3_600_000,
        };
        u64::from(self.to_value()) * unit
    }
}
