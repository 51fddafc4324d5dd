//! NVMe over Fabrics, on RDMA.
//!
//! With the `nvme` feature, an `Initiator` makes a namespace a `Disk`. With `nvme-target`, a `Target` serves a `Store`.

#[cfg(feature = "nvme")]
mod hold;
#[cfg(feature = "nvme")]
mod initiator;
mod name;
#[cfg(feature = "nvme-target")]
mod subsystem;
#[cfg(feature = "nvme-target")]
mod target;
pub mod wire;

#[cfg(feature = "nvme")]
pub use initiator::{Initiator, describe_namespace};
pub use name::Nqn;
#[cfg(feature = "nvme-target")]
pub use {
    subsystem::{Ending, Hosts, Store, StoreError, Subsystem, TargetConfig, TargetEvent},
    target::Target,
};

/// The port that targets usually listen on.
pub const PORT: u16 = 4420;
