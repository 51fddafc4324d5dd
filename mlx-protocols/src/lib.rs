//! Storage, files and messages over RDMA, without `std`, a heap or `unsafe`.
//!
//! A [`Node`] is a port with an IP address, on RoCE or InfiniBand. Each protocol runs on one or more of its
//! [`Link`]s, and opens a buffer to the peer only through a [`Loan`], for one I/O.
//!
//! | feature | adds |
//! |---|---|
//! | `nvme-target` | `nvme::Target`, which serves a block device over NVMe over Fabrics |
//! | `nvme`, `srp`, `iser` | that protocol's initiator, for a `block::Disk` |
//! | `nfs` | an NFS client |
//! | `rds` | an RDS endpoint |

#![no_std]
#![forbid(unsafe_code)]
#![deny(
    clippy::panic,
    clippy::unreachable,
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing
)]

mod error;
mod link;
mod loan;
mod node;

#[cfg(feature = "block")]
pub mod block;
#[cfg(feature = "iser")]
pub mod iser;
#[cfg(feature = "nfs")]
pub mod nfs;
#[cfg(any(feature = "nvme", feature = "nvme-target"))]
pub mod nvme;
#[cfg(feature = "rds")]
pub mod rds;
#[cfg(feature = "scsi")]
pub mod scsi;
#[cfg(feature = "srp")]
pub mod srp;

pub use error::Error;
pub use link::{Link, LinkConfig};
pub use loan::Loan;
pub use node::{Incoming, Node, NodeConfig, Notice, Remote};
