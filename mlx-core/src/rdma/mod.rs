//! RDMA verbs over RoCE v2 and InfiniBand.
//!
//! A [`QueuePair`] belongs to a [`Domain`] and sends from a [`LocalAddress`]. Two of them connect by
//! exchanging [`Endpoint`]s. Each [`Request`] ends in a [`Completion`].
//!
//! Bytes are in one of two kinds of memory. A [`Buffer`] is a plain slice that no peer can reach, and moves
//! into the request that uses it, or into the [`LoanKey`] that lends it to a peer.
//! [`Memory`] can be opened to peers as a [`MemoryRegion`], and so is only
//! ever copied in and out.
//!
//! This lets a peer read a greeting, and tells it where that is:
//!
//! ```
//! use mlx_core::rdma::{Access, AddressConfig, Endpoint, QueuePairConfig, Request};
//! use mlx_core::{Device, Error, hal::Hal};
//!
//! async fn greet(device: &mut Device<impl Hal>, swap: impl Fn(Endpoint) -> Endpoint) -> Result<(), Error> {
//!     let domain = device.create_domain().await?;
//!     let address = device.create_address(AddressConfig::Roce([192, 0, 2, 1].into())).await?;
//!     let mut memory = device.create_memory(4096)?;
//!     memory.write(0, b"hello")?;
//!     let region = device.register(&domain, &[memory.whole()], Access::REMOTE_READ).await?;
//!
//!     let mut idle = device.create_queue_pair(&domain, &address, QueuePairConfig::reliable()).await?;
//!     for buffer in device.create_buffers(1, 64)? {
//!         idle.receive(0, buffer)?;
//!     }
//!     let peer = swap(idle.endpoint());
//!     let mut pair = device.connect(idle, peer).await?;
//!     pair.post(Request::send(&region.remote().to_bytes()).signalled(false))?;
//!     loop {
//!         // The peer says when it has finished.
//!         if let Some(completion) = pair.poll()? {
//!             completion.outcome?;
//!             return device.deregister(region).await;
//!         }
//!         device.poll();
//!     }
//! }
//! ```

pub(crate) mod address;
mod books;
mod congestion;
#[cfg(feature = "infiniband")]
pub(crate) mod management;
mod memory;
mod queue_pair;

pub use address::endpoint::{Endpoint, Gid};
pub use address::path::{DatagramAddress, Path};
pub use address::{AddressConfig, LocalAddress};
pub use congestion::{CongestionCounters, CongestionParameters};
pub use memory::domain::Domain;
pub use memory::fast_region::FastRegion;
pub use memory::key_change::KeyChange;
pub use memory::loan::LoanKey;
pub use memory::region::{Access, MemoryRegion, RemoteRegion, Span};
pub use memory::window::{MemoryWindow, WindowScope};
pub use mlx_regs::completion::CompletionSyndrome;
pub use mlx_regs::congestion::CongestionRole;
pub use queue_pair::completion::{Completion, Message, Origin, Outcome};
pub use queue_pair::conduct::Step;
pub use queue_pair::config::QueuePairConfig;
pub use queue_pair::dynamic;
pub use queue_pair::extended::ExtendedDomain;
pub use queue_pair::migration::Migration;
pub use queue_pair::request::{Request, Sink, Source};
pub use queue_pair::service::{
    Connectable, Connected, Datagram, Extended, ExtendedReceiver, ExtendedSender, Idle, Ready, Reliable,
    Service, Unreliable,
};
pub use queue_pair::shared_completion::{SharedCompletionConfig, SharedCompletionQueue};
pub use queue_pair::shared_receive::{SharedReceiveConfig, SharedReceiveQueue};
pub use queue_pair::{Batch, QueuePair};
#[cfg(feature = "infiniband")]
pub(crate) use {
    address::PORT, address::Source as SourceAddress, address::path::Patience, queue_pair::life::Watch,
};

pub use crate::device::QueuePairFault;
pub use crate::dma::{
    buffer::Buffer,
    exposed::{Extent, Memory},
};
pub use crate::error::rdma::{Failure, RdmaError, Refused};
