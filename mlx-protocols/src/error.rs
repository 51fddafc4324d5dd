//! What can go wrong, in any protocol.

use core::fmt;

use mlx_core::QueueError;
use mlx_core::infiniband::RejectReason;
use mlx_core::rdma::{Failure, RdmaError, Refused};

/// Why a connection or an I/O has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The driver's error, or that of a request on the wire.
    Device(mlx_core::Error),
    /// The peer's connection manager refused the connection.
    Rejected {
        /// Its reason.
        reason: RejectReason,
        /// The start of its private data, where a protocol puts a reason of its own.
        data: [u8; 16],
    },
    /// Nobody answered for the peer's address.
    Unreachable,
    /// The connection has ended.
    Disconnected,
    /// The card was recovered, which ends every connection.
    Restarted,
    /// This did not come in time.
    TimedOut(&'static str),
    /// The peer broke the protocol, in this way.
    Protocol(&'static str),
    /// The caller asked for something impossible, for this reason.
    Invalid(&'static str),
    /// The peer refused a login or an I/O.
    Status {
        /// Its status in words.
        meaning: &'static str,
        /// The same in the protocol's own numbers.
        code: u32,
    },
    /// A connection was lost while the disk had acknowledged writes that were not flushed. If the target has
    /// restarted they are gone, so write everything since the last flush again.
    Unflushed,
    /// After a reconnection, the peer has another disk at that address, or a smaller one.
    Changed,
    /// The target may still be at a write of a lost connection, which could undo a later one.
    StrayWrite,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Device(error) => error.fmt(f),
            Self::Rejected { reason, .. } => write!(f, "the peer refused the connection: {reason}"),
            Self::Unreachable => f.write_str("nobody answers for the peer's address"),
            Self::Disconnected => f.write_str("the connection has ended"),
            Self::Restarted => f.write_str("the card was reset, which ended the connection"),
            Self::TimedOut(what) => write!(f, "gave up waiting for {what}"),
            Self::Protocol(fault) => write!(f, "the peer broke the protocol: {fault}"),
            Self::Invalid(reason) => f.write_str(reason),
            Self::Status { meaning, code } => write!(f, "{meaning} (status {code:#x})"),
            Self::Unflushed => {
                f.write_str("the peer may have lost writes that were not flushed: write them again")
            }
            Self::Changed => f.write_str("the peer now has another disk at that address"),
            Self::StrayWrite => f.write_str("the target may still be at a write of the lost connection"),
        }
    }
}

impl core::error::Error for Error {}

macro_rules! from_the_driver {
    ($($error:ty),*) => {$(
        impl From<$error> for Error {
            fn from(error: $error) -> Self {
                Self::Device(error.into())
            }
        }
    )*};
}

from_the_driver!(mlx_core::Error, RdmaError, QueueError, Failure);

impl<T, E: Into<Error>> From<Refused<T, E>> for Error {
    fn from(refused: Refused<T, E>) -> Self {
        refused.error.into()
    }
}
