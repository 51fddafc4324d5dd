//! Runs the driver in a Linux process, through the kernel's `vfio-pci` and the IOMMU.
//!
//! [`Vfio::open`] gives the [`Hal`](mlx_core::hal::Hal) for one PCI function. If something on the host
//! is in the way, the error says what, and which commands would mend it; this crate never binds or
//! unbinds a device itself. [`functions`] finds the cards. It needs no root once the IOMMU group's file
//! is accessible.
//!
//! ```no_run
//! use mlx_hal_linux::Vfio;
//!
//! let hal = Vfio::open("03:00.0".parse()?)?;
//! let interrupt = hal.interrupt(0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! It uses VFIO's container and group interface. Neither iommufd nor no-IOMMU mode is supported.

mod address;
pub mod barrier;
mod delay;
mod error;
mod forwarder;
mod group;
mod heap;
mod host;
mod interrupt;
mod ioctl;
mod mapping;
mod obstacle;
mod ranges;
mod sriov;
mod vfio;

pub use address::{ParseAddressError, PciAddress};
pub use delay::Sleep;
pub use error::OpenError;
pub use forwarder::Forwarder;
pub use host::{Function, functions};
pub use interrupt::Interrupt;
pub use obstacle::Obstacle;
pub use vfio::{Options, Vfio};
