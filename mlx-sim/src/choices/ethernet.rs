//! The choices of an Ethernet port, and of its send and receive queues.

use std::time::Duration;

use mlx_regs::work_request::DataSegment;

use crate::{InlineMode, Profile};

/// The clocks that can stamp a queue's completions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Clocks {
    /// Only the one that counts ticks.
    FreeRunning,
    /// Only the one that counts seconds and nanoseconds.
    RealTime,
    /// Either, as each queue asks.
    Both,
}

/// What a port keeps when its function is reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kept {
    /// Its speeds, FEC, flow control, priorities and counters.
    LinkSettings,
    /// Those, and its state, MTU and loopback.
    Everything,
    /// None of them.
    Nothing,
}

fn ethernet(profile: Profile) -> bool {
    !profile.is_infiniband()
}

/// Its capabilities are assumed, but for those of a record.
fn current(profile: Profile) -> bool {
    ethernet(profile) && profile != Profile::Cx4LxRecorded
}

/// No record gives any of its capabilities, and it manages its port.
fn unrecorded_manager(profile: Profile) -> bool {
    matches!(profile, Profile::Cx4Lx | Profile::Cx4 | Profile::Cx5)
}

fn manager(profile: Profile) -> bool {
    unrecorded_manager(profile) || profile == Profile::Cx6Dx
}

impl Ethernet {
    /// No driver can end the loopback of a port that keeps its link up and cannot be forced, so no seed makes one.
    pub(super) fn keep_loopback_endable(&mut self, has_port_registers: bool) {
        self.keeps_link_up &= self.given.keeps_link_up || self.forces_link_down && has_port_registers;
    }
}

super::choices! {
    Ethernet in ethernet;

    /// The headers that the virtual port wants inline, on the profiles that leave this to it.
    inline_mode: InlineMode = [InlineMode::L2, InlineMode::IP, InlineMode::TCP_UDP, InlineMode::NONE],
        if |profile| matches!(profile, Profile::Cx4LxRecorded | Profile::Cx4Lx | Profile::Cx4LxVf);

    /// The virtual port's own loopback can be turned off (`disable_local_lb_uc` and `_mc`).
    local_loopback_switch: bool = [true, false], if current;
    /// Where it can, it starts out on.
    local_loopback_at_start: bool = [true, false], if current;
    /// A TIR also filters the frames of SQs that are younger than itself (`tis_tir_td_order`).
    filters_younger_queues: bool = [false, true], if current;
    /// On firmware without `self_lb_en_modifiable`, that filter works at all. Linux warns that it does not.
    filters_own_frames: bool = [true, false], if |profile| profile == Profile::Cx4LxRecorded;
    /// Firmware without `self_lb_en_modifiable` obeys a MODIFY_TIR of that filter, rather than ignoring it.
    modifies_filter_anyway: bool = [true, false], if |profile| profile == Profile::Cx4LxRecorded;

    /// INIT_HCA enables a port that no driver has set.
    port_starts_enabled: bool = [true, false], if ethernet;
    /// How long a link, Ethernet or InfiniBand, takes to come up.
    link_training: Duration = [Duration::ZERO, Duration::from_millis(300), Duration::from_secs(4)];
    /// A change of port loopback is refused while the link is up, rather than kept for its next training.
    refuses_live_loopback: bool = [false, true], if ethernet;
    /// A link stays trained when its port is disabled, unless that is forced (`KEEP_ETH_LINK_UP`). A seed picks
    /// this only for a card that can be forced.
    keeps_link_up: bool = [false, true], if manager;
    /// A card with PCAM can force its link down (`force_down`). mlxlink says that firmware before xx.28 cannot.
    forces_link_down: bool = [true, false], if manager;
    /// New speeds and FEC codes take effect at once, rather than when the port is next enabled.
    link_settings_at_once: bool = [false, true], if ethernet;
    /// What the port keeps when the function is reset.
    reset_keeps: Kept = [Kept::LinkSettings, Kept::Everything, Kept::Nothing], if ethernet;
    /// Flow control is refused where Linux does not set it: pause without `vport_group_manager`, and priorities
    /// without `qos`.
    strict_flow_control: bool = [false, true], if ethernet;
    /// The e-switch's uplink has a state of its own (`uplink_follow`), and starts down, as Linux leaves it.
    uplink_follow: bool = [false, true], if unrecorded_manager;
    /// A frame from the wire that exceeds the MTU is dropped, rather than passed to a queue.
    enforces_mtu: bool = [true, false], if ethernet;
    /// A vport is up until its manager says otherwise.
    vports_start_up: bool = [false, true], if Profile::has_switch;
    /// A change to a vport's lists between its event and the next arming still raises an event.
    remembers_vport_changes: bool = [true, false], if Profile::has_switch;

    /// The clocks that can stamp completions (`rq_ts_format` and `sq_ts_format`).
    clocks: Clocks = [Clocks::FreeRunning, Clocks::RealTime, Clocks::Both], if current;
    /// The bytes in the host's cache lines. With 128, current firmware offers `cache_line_128byte`.
    cache_line: usize = [64, 128];
    /// The key that ends a scatter list. Any but 256 comes with `terminate_scatter_list_mkey`.
    end_of_list_key: u32 = [DataSegment::END_OF_LIST, 0xffff_fe00], if |profile| profile != Profile::Cx4LxRecorded;

    /// The most TCP segments that LRO merges into one frame.
    most_merged: u8 = [u8::MAX, 3, 1], if ethernet;
    /// Segments merge although their TCP timestamps rise, rather than only while those are equal.
    merges_rising_timestamps: bool = [true, false], if ethernet;
    /// A queue that allows it has its completions compressed.
    compresses: bool = [true, false], if ethernet;
    /// On a shared receive ring, a frame's completion may overtake that of the one before.
    completes_out_of_order: bool = [false, true], if current;
    /// A completion's protocols and verdicts are those of the packet inside VXLAN or GRE.
    reports_inner_packet: bool = [false, true], if ethernet;
    /// The raw checksum covers tags and padding too (`cqe_checksum_full`).
    full_checksum: bool = [false, true], if unrecorded_manager;
    /// The XOR hash keeps its bits' order, and a symmetric hash sorts the two ends rather than mixing them.
    other_hashes: bool = [false, true], if ethernet;
}
