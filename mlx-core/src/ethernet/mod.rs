//! Sending and receiving Ethernet frames, and choosing which ones arrive.

pub(crate) mod checksum;
#[cfg(feature = "rdma")]
pub(crate) mod discovery;
pub(crate) mod headers;
pub(crate) mod loopback;
mod receive;
mod restart;
mod send;
#[cfg(any(feature = "embassy", feature = "smoltcp"))]
mod stack;
pub(crate) mod steering;
mod work_queue;

pub use receive::{ReceiveConfig, ReceiveCounters, ReceiveQueue};
pub use send::rate::RateLimit;
pub use send::{SendConfig, SendCounters, SendQueue, flow_queue};
#[cfg(feature = "embassy")]
pub use stack::embassy;
#[cfg(feature = "smoltcp")]
pub use stack::smoltcp::{SmoltcpDevice, SmoltcpReceiveToken, SmoltcpSendToken};
pub use steering::{
    Destination, Filter, Hairpin, Outlet, Rewrite, RssConfig, RssFields, RssGroup, Rule, RuleActivity,
    RuleCounters, RuleHandle, Target, TcpFlags,
};

/// Two addresses and a type: the shortest frame that can be sent.
const HEADER: usize = 14;
