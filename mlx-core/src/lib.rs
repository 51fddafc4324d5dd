//! A driver for NVIDIA/Mellanox ConnectX-4 adapters and their successors, without `std` or a heap.
//!
//! A platform implements [`hal::Hal`]. On it, a [`Device`] brings the card up and makes queues, and the
//! queues move [bursts](dma::Burst) of frames. Whatever needs the card's firmware is an [`Operation`],
//! which you can await, step or block on.
//!
//! This sends every frame back where it came from, without copying it:
//!
//! ```
//! use mlx_core::dma::PoolConfig;
//! use mlx_core::ethernet::{Filter, ReceiveConfig, SendConfig};
//! use mlx_core::{Config, Device, Error, hal::Hal};
//!
//! async fn reflect(hal: impl Hal, running: impl Fn() -> bool) -> Result<(), Error> {
//!     let mut device = Device::open(hal, Config::new()).await?;
//!     let pool = device.create_pool(PoolConfig::new(4096))?;
//!     let mut tx = device.create_send_queue(&pool, SendConfig::new()).await?;
//!     let mut rx = device.create_receive_queue(&pool, ReceiveConfig::new()).await?;
//!     device.steer(&rx, Filter::new()).await?;
//!
//!     let mut burst = pool.burst(32)?;
//!     while running() {
//!         tx.send(&mut burst)?;
//!         if burst.is_empty() && rx.receive(&mut burst)? != 0 {
//!             for mut frame in burst.iter_mut() {
//!                 frame.head_mut().get_mut(..12).unwrap_or_default().rotate_left(6);
//!             }
//!         }
//!         device.poll();
//!     }
//!     device.close().await
//! }
//! ```
//!
//! | feature | adds |
//! |---|---|
//! | `defmt` | logging through `defmt`, and `defmt::Format` for the public types |
//! | `embassy` | `ethernet::embassy`, a driver for embassy-net |
//! | `infiniband` | the `infiniband` module: port management, the connection manager and IPoIB; and `rdma` |
//! | `log` | logging through `log` |
//! | `rdma` | the `rdma` module: verbs over RoCE and InfiniBand |
//! | `smoltcp` | `ethernet::SmoltcpDevice`, a network device for that TCP/IP stack |

#![no_std]
#![deny(
    clippy::panic,
    clippy::unreachable,
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing
)]

#[macro_use]
mod log;

// Each uses only those before it, which `cargo xtask ci order` checks.
pub mod hal;

mod mac_address;

mod vport;

mod error;

mod operation;

#[cfg(any(feature = "embassy", feature = "rdma"))]
pub mod interrupt;

pub mod dma;

mod command;

mod queue;

mod device;

pub mod port;

mod flow;

mod lifecycle;

pub mod ethernet;

pub mod eswitch;

#[cfg(feature = "rdma")]
pub mod rdma;

#[cfg(feature = "infiniband")]
pub mod infiniband;

mod recovery;

#[cfg(feature = "defmt")]
mod format;

#[cfg(doctest)]
mod misuse;

pub use command::{CommandObserver, CommandRecord, Exchange};
pub use device::{Clock, Config, Device, Event, FirmwareVersion, Info};
pub use dma::needs::MemoryNeeds;
pub use embedded_hal::delay::DelayNs;
pub use error::{Awaited, BufferError, Error, FirmwareFailure, OffloadError, QueueError};
pub use lifecycle::{BringUp, Stage, Teardown};
pub use mac_address::{MacAddress, NotAMacAddress};
pub use mlx_regs as regs;
pub use operation::Operation;
pub use port::link::Link;
pub use queue::{
    AdaptiveModeration, CompletionConfig, CompletionQueue, EventQueue, EventQueueConfig, Moderation, QueueId,
};
pub use vport::Vport;
