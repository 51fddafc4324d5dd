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
mod frames;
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
mod platform;
mod pool;
mod private;
mod region;
mod ring;
mod shared;
mod spares;
mod tails;
#[cfg(feature = "rdma")]
pub(crate) mod try_lock;
mod unroll;

pub use burst::Burst;
pub use frame::{Frame, FrameMut};
pub use frames::Frames;
pub use notes::{Checksums, Network, Offloads, ReceiveInfo, Timestamp, Transport};
pub use packet::Packet;
pub use pool::{Pool, PoolConfig};

pub(crate) use frame::{Detail, Limit, Piece};
pub(crate) use lanes::Lanes;
pub(crate) use lease::{Claim, Lease, Use};
pub(crate) use loans::{Exchange, Loans};
pub(crate) use platform::Platform;
pub(crate) use private::{PrivateBox, PrivateRing, PrivateSlice, PrivateVec};
pub(crate) use region::Region;
pub(crate) use ring::{Ring, Slot};
pub(crate) use shared::Shared;
pub(crate) use tails::Tails;

/// The card's page size, whatever the CPU's is.
pub(crate) const PAGE: usize = 4096;
/// A row of descriptors ends where their count is a multiple of this. Within one, only the low byte of their
/// numbers changes, so those can be counted as they are in memory, without their bytes being swapped.
const ROW: usize = 256;
