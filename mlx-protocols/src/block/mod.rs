//! Remote disks: one interface for the NVMe, SRP and iSER initiators.
//!
//! A [`Disk`] queues each [`Io`], lends its buffer to the target for as long as that takes, and sends it again after a
//! lost connection. A [`Protocol`] only logs in, and turns commands into messages and messages into answers.

mod disk;
mod io;
mod protocol;
mod queue;

pub use disk::{Disk, DiskConfig};
pub use io::{Action, Done, Io};
pub use protocol::{Answer, Command, Geometry, Limits, Protocol};
