//! An NFSv4.1 client over RPC-over-RDMA.
//!
//! Version 4 needs no MOUNT protocol, which servers offer only over TCP and UDP. The client keeps no file open and holds
//! no lock or delegation. So it has no lease to renew and nothing to reclaim, and any call can be sent again.

mod client;
mod config;
mod io;
mod queue;
mod session;
mod uncommitted;
mod wire;

pub use client::Client;
pub use config::ClientConfig;
pub use io::{Done, Io};
pub use wire::files::{Attributes, Entry, Handle, Kind};

/// Where servers usually listen for RDMA.
pub const PORT: u16 = 20_049;
