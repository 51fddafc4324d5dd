//! What a target tells its owner.

use core::fmt;

use mlx_core::rdma::Gid;

use crate::Error;
use crate::nvme::Nqn;

/// Something that a [`Target`](crate::nvme::Target) has dealt with, for a log. Discovery is not reported.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TargetEvent {
    /// A host has got a controller.
    Admitted {
        /// The name that it gave.
        host: Nqn,
        /// The address of its port.
        from: Gid,
    },
    /// A host was refused for its name.
    Denied {
        /// That name.
        host: Nqn,
        /// The address of its port.
        from: Gid,
    },
    /// One of a host's I/O queues has failed. Its controller stays.
    LostQueue {
        /// The host.
        host: Nqn,
        /// Why.
        error: Error,
    },
    /// A host's controller has ended.
    Left {
        /// The host.
        host: Nqn,
        /// Why.
        ending: Ending,
    },
}

/// Why a queue has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// Its connection has.
    Link(Error),
    /// The host has not been heard from in time.
    Silent,
    /// The target has ended it: on closing, with its controller, or to make room.
    Dismissed,
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Link(error) => error.fmt(f),
            Self::Silent => f.write_str("it has not been heard from in time"),
            Self::Dismissed => f.write_str("the target has ended the connection"),
        }
    }
}
