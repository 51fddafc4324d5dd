//! The Ethernet workloads.

use mlx_sim::Profile;

use crate::application::*;

/// How a workload departs from plain frames on plain queues.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Twist {
    None,
    /// Frames and their completions arrive outside the cache.
    Cold,
    /// Another thread does the same meanwhile, on its own queues of the same device and pool.
    TwoThreads,
    /// The card's raw checksums cover tags and padding too.
    ChecksumFull,
    Lro,
    Mtu9000,
    Striding,
    Compressed,
    SharedCompletions,
    DoubleTags,
    InsertVlan,
    MixedChecksums,
    OneJoined,
    Split,
    Push,
    Smoltcp,
}

pub(crate) struct Workload {
    pub(crate) name: &'static str,
    pub(crate) step: fn(&mut Application),
    pub(crate) receives: bool,
    pub(crate) sends: bool,
    pub(crate) profile: Profile,
    /// The frames in one call.
    pub(crate) burst: usize,
    /// The entries of each ring.
    pub(crate) ring: usize,
    /// The pairs of queues, which take turns.
    pub(crate) queues: usize,
    pub(crate) twist: Twist,
}

impl Workload {
    pub(crate) const TAG: u16 = 100;
    pub(crate) const JOINED: usize = 15;
    pub(crate) const HASH_BIT: u32 = 2;

    /// The frames in one step.
    pub(crate) fn frames(&self) -> usize {
        self.burst.max(32)
    }

    /// The buffers of a receive request.
    pub(crate) fn scatter(&self) -> usize {
        match self.twist {
            Twist::Lro => 32,
            Twist::Mtu9000 => 5,
            _ => 1,
        }
    }

    pub(crate) fn buffers(&self) -> usize {
        (self.queues * (self.ring * self.scatter() + 256)).max(1280) + 2815
    }

    const fn with(name: &'static str, twist: Twist, step: fn(&mut Application)) -> Self {
        Self { name, twist, step, ..FORWARD }
    }
}

pub(crate) const FORWARD: Workload = Workload {
    name: "fwd_cx4",
    step: step_fwd,
    receives: true,
    sends: true,
    profile: Profile::Cx4,
    burst: 32,
    ring: 1024,
    queues: 1,
    twist: Twist::None,
};
const SEND: Workload = Workload { name: "tx_cx4", step: step_tx, receives: false, ..FORWARD };
const SMALL: Workload = Workload { step: step_fwd_small, ..FORWARD };
const SHALLOW: Workload = Workload { name: "fwd_cx4_ring_256", ring: 256, ..FORWARD };
const COLD: Workload = Workload { ring: 32_768, ..Workload::with("fwd_cx4_cold", Twist::Cold, step_fwd) };

pub(crate) const WORKLOADS: &[Workload] = &[
    Workload { name: "rx", step: step_rx, sends: false, ..FORWARD },
    SEND,
    Workload { name: "tx_cx5", profile: Profile::Cx5, ..SEND },
    Workload { name: "tx_push", step: step_push, twist: Twist::Push, ..SEND },
    FORWARD,
    Workload { name: "fwd_cx5", profile: Profile::Cx5, ..FORWARD },
    Workload { profile: Profile::Cx5, ..Workload::with("fwd_checksum_full", Twist::ChecksumFull, step_fwd) },
    Workload { name: "fwd_cx4_burst_1", burst: 1, ..SMALL },
    Workload { name: "fwd_cx4_burst_4", burst: 4, ..SMALL },
    Workload { name: "fwd_cx4_burst_8", burst: 8, ..SMALL },
    Workload { name: "fwd_cx4_burst_64", burst: 64, ..FORWARD },
    Workload { ring: 256, ..Workload::with("fwd_lro", Twist::Lro, step_fwd) },
    Workload { ring: 128, ..Workload::with("fwd_mtu_9000", Twist::Mtu9000, step_fwd) },
    Workload::with("fwd_striding", Twist::Striding, step_fwd),
    Workload::with("fwd_compressed", Twist::Compressed, step_fwd),
    Workload::with("fwd_shared_cq", Twist::SharedCompletions, step_fwd_shared),
    Workload::with("fwd_double_tags", Twist::DoubleTags, step_fwd),
    Workload::with("fwd_insert_vlan", Twist::InsertVlan, step_fwd_offloads),
    Workload {
        profile: Profile::Cx5,
        ..Workload::with("fwd_mixed_checksums", Twist::MixedChecksums, step_fwd_offloads)
    },
    Workload::with("fwd_one_joined", Twist::OneJoined, step_fwd_joined),
    Workload::with("fwd_split", Twist::Split, step_fwd_split),
    Workload { burst: 8, ..Workload::with("smoltcp_echo", Twist::Smoltcp, step_echo) },
    Workload { name: "fwd_cx4_ring_8192", ring: 8192, ..FORWARD },
    SHALLOW,
    Workload { name: "fwd_cx4_queues_2", queues: 2, ..SHALLOW },
    Workload { name: "fwd_cx4_queues_4", queues: 4, ..SHALLOW },
    Workload { name: "fwd_cx4_queues_64", queues: 64, ..SHALLOW },
    COLD,
    Workload { name: "fwd_cx4_cold_prefetch", step: step_fwd_prefetch, ..COLD },
    Workload::with("fwd_cx4_two_threads", Twist::TwoThreads, step_fwd),
];
