//! InfiniBand's management: the port, the subnet administrator, the connection manager and IPoIB.
//!
//! All of it goes through one [`Management`] for each port, which owns queue pairs 0 and 1. It is also the
//! [`Transport`](fabric::Transport) of a subnet manager, and carries the connection manager on RoCE too.
//! Nothing in it blocks: start something, keep calling [`serve`](Management::serve), and collect the result.
//!
//! This waits for a subnet manager, and asks it the way to another port:
//!
//! ```
//! use mlx_core::infiniband::{ManagementConfig, Route};
//! use mlx_core::rdma::Gid;
//! use mlx_core::{Device, Error, hal::Hal};
//!
//! async fn find(device: &mut Device<impl Hal>, peer: Gid) -> Result<Route, Error> {
//!     let mut management = device.create_management(ManagementConfig::infiniband()).await?;
//!     while !management.is_active() {
//!         management.serve(device).await?;
//!     }
//!     let query = management.find_route(peer)?;
//!     management.wait_for(device, query).await
//! }
//! ```

mod addresses;
mod administration;
mod config;
mod connection;
mod directed;
mod ipoib;
mod lane;
mod management;
mod port;
mod route;
mod transport;

pub use administration::{Membership, Query};
pub use config::ManagementConfig;
pub use connection::{
    ConnectConfig, ConnectionEvent, ConnectionId, DATAGRAM_PORT_KEY, Listener, Offer, Peer, Refusal, Terms,
};
pub use ipoib::{Ipoib, IpoibConfig, LinkAddress};
#[cfg(feature = "smoltcp")]
pub use ipoib::{IpoibReceiveToken, IpoibSendToken};
pub use management::{Management, ManagementCounters};
pub use mlx_fabric as fabric;
pub use mlx_regs::connection::{AlternateStatus, RejectReason};
pub use mlx_regs::infiniband::LogicalState;
pub use port::{InfinibandCounters, InfinibandPort};
pub use route::{Group, Route};

/// The LID that stands for whichever port a packet reaches.
const PERMISSIVE: u16 = fabric::Address::DIRECTED.lid;

/// A value from the start of `bytes`, with zeros where they end early.
fn read<T: zerocopy::FromBytes + zerocopy::IntoBytes>(bytes: &[u8]) -> T {
    let mut value = T::new_zeroed();
    value.as_mut_bytes().iter_mut().zip(bytes).for_each(|(place, &byte)| *place = byte);
    value
}
