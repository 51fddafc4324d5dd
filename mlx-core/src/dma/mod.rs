//! Memory: packet pools and the bursts that carry their buffers, and the driver's own regions and rings.
//!
//! Raw pointers come from the HAL, and go no further than this module.

mod block;
#[cfg(feature = "rdma")]
pub(crate) mod buffer;
mod burst;
mod cache;
#[cfg(feature = "rdma")]
pub(crate) mod exposed;
mod frame;
#[cfg(feature = "rdma")]
pub(crate) mod handover;
#[cfg(feature = "rdma")]
pub(crate) mod inbox;
mod lanes;
mod lease;
mod loans;
pub(crate) mod needs;
mod notes;
mod packet;
pub(crate) mod plain_run;
mod platform;
mod pool;
mod private;
mod region;
mod ring;
mod shared;
mod spares;
#[cfg(feature = "rdma")]
pub(crate) mod try_lock;
pub(crate) mod unroll;

pub use burst::{Burst, Frames};
pub use frame::{Frame, FrameMut};
pub use notes::{Checksums, Network, Offloads, ReceiveInfo, Timestamp, Transport};
pub use packet::Packet;
pub use pool::{Pool, PoolConfig};

pub(crate) use frame::{Detail, Piece};
pub(crate) use lanes::Lanes;
pub(crate) use lease::{Claim, Lease, Use};
pub(crate) use loans::{Exchange, Loans, Row};
pub(crate) use plain_run::PlainRun;
pub(crate) use platform::Platform;
pub(crate) use private::{PrivateBox, PrivateSlice, PrivateVec};
pub(crate) use region::Region;
pub(crate) use ring::{Ring, Slot};
pub(crate) use shared::Shared;

/// The card's page size, whatever the CPU's is.
pub(crate) const PAGE: usize = 4096;
