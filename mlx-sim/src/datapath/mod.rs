//! The objects that move frames, each with the commands that make it.

mod catastrophe;
mod clocks;
mod completions;
mod compression;
mod events;
mod findings;
mod hairpin;
mod keys;
mod merge;
pub(crate) mod offload;
mod pacing;
pub(crate) mod packet;
mod receive_pool;
mod receive_queue;
mod send_queue;
mod send_request;
mod send_ring;
mod spread;
mod strides;
mod switch;
mod translation;
pub(crate) mod tunnel;
mod work_queue;

use std::collections::{BTreeMap, BTreeSet};

use mlx_regs::work_queue::ReceiveInterfaceContext;

pub(crate) use self::completions::Failure;
pub(crate) use self::packet::{CHECKSUM_BYTES, Cast};
pub(crate) use self::send_ring::Posted;
pub use self::switch::Loop;
pub(crate) use self::switch::pad;
pub(crate) use self::translation::{ANY_QUEUE, Access, KeyUser};
pub(crate) use self::work_queue::WorkQueue;
use crate::ledger::Ledger;
use crate::rdma::Rdma;

/// The state of each object in the ledger, by its number.
#[derive(Default)]
pub(crate) struct Objects {
    pub(crate) ledger: Ledger,
    pub(crate) out_of_buffer: BTreeMap<u32, u32>,
    pub(crate) flow: crate::flow::Flow,
    pub(crate) rdma: Rdma,
    pub(crate) keys: BTreeMap<u32, translation::Key>,
    /// How often a key may have come to lead elsewhere.
    pub(crate) key_changes: u64,
    event_queues: BTreeMap<u32, events::EventQueue>,
    /// The completions that each compressing queue holds back.
    compressing: BTreeMap<u32, Vec<mlx_regs::completion::CompletionEntry>>,
    /// The completion that each queue holds back for the next one to overtake.
    overtaken: BTreeMap<u32, mlx_regs::completion::CompletionEntry>,
    /// The completion queues of the work queues that asked for the real-time clock.
    in_real_time: BTreeSet<u32>,
    completion_queues: BTreeMap<u32, completions::CompletionQueue>,
    /// The transport domain of each.
    send_interfaces: BTreeMap<u32, u32>,
    send_queues: BTreeMap<u32, send_queue::SendQueue>,
    receive_queues: BTreeMap<u32, receive_queue::ReceiveQueue>,
    /// The rings, by the queue or the pool that has each.
    receive_rings: BTreeMap<crate::Object, receive_pool::ReceiveRing>,
    hairpins: BTreeMap<crate::Object, hairpin::Hairpin>,
    /// The table of rates, in kbit/s.
    rates: BTreeMap<u16, u32>,
    merges: BTreeMap<u32, merge::Merge>,
    receive_tables: BTreeMap<u32, spread::ReceiveTable>,
    receive_interfaces: BTreeMap<u32, ReceiveInterfaceContext>,
    /// Each receive interface, with the send queues that its self-loopback filter does not know of.
    unfiltered: BTreeMap<u32, BTreeSet<u32>>,
}
