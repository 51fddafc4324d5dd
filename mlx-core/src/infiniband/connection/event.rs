//! What the connection manager tells the program.

use core::fmt;
use core::net::SocketAddr;

use mlx_regs::connection::{AlternateStatus, RejectReason};

#[cfg(doc)]
use crate::infiniband::Management;
use crate::infiniband::Route;
use crate::rdma::{Gid, Path};

/// A connection from its request to its end, or a look-up of a datagram service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct ConnectionId {
    pub(super) number: u32,
    pub(super) index: u32,
}

impl ConnectionId {
    /// Its place in a table of the program's, as long as [`connections`](crate::infiniband::ManagementConfig::connections).
    /// Another takes that place only after this one has ended, and its last event has been taken.
    pub fn index(self) -> usize {
        self.index as usize
    }
}

/// What has become of a connection. One that has ended before an event was taken reports only its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConnectionEvent {
    /// A peer asks for a connection to a port. [`accept`](Management::accept) or [`reject`](Management::reject) it
    /// within a minute.
    #[non_exhaustive]
    Requested {
        /// The peer's IP address and port, as it gives them.
        from: SocketAddr,
        /// What it asks for, as it gives that. [`Peer`] has the address that the request came to.
        to: SocketAddr,
        /// The address of its own port.
        gid: Gid,
    },
    /// The same, for a service id.
    #[non_exhaustive]
    ServiceRequested {
        /// The id.
        service: u64,
        /// The address of the peer's port.
        gid: Gid,
    },
    /// The peer has accepted. [`confirm`](Management::confirm) or `reject` that within a minute.
    Accepted,
    /// The peer has confirmed an accepted connection, and so can be sent to.
    Established,
    /// The peer has refused, or given up.
    Rejected(RejectReason),
    /// The peer did not answer, or this side did not.
    TimedOut,
    /// On RoCE, neither the peer nor the gateway to it answered ARP or neighbour discovery.
    Unreachable,
    /// The connection is over. As in librdmacm, its queue pair is the program's to reset or drop.
    Disconnected,
    /// A peer asks which queue pair has a datagram service. [`introduce`](Management::introduce) one, or `reject`.
    #[non_exhaustive]
    LookedUp {
        /// The service's id.
        service: u64,
        /// For a port, the peer's IP address and port, and those that it asks for.
        ends: Option<(SocketAddr, SocketAddr)>,
    },
    /// A [look-up](Management::look_up) has found the queue pair at the end of this path.
    Found(Path),
    /// The peer proposes an alternate path. [`load_alternate`](Management::load_alternate) or
    /// [`refuse_alternate`](Management::refuse_alternate) within a minute.
    AlternateProposed,
    /// The peer has taken the alternate path. Now `load_alternate` on this side.
    AlternateAccepted,
    /// The connection goes on without that alternate path. A peer that never answered gives no status.
    AlternateRefused(Option<AlternateStatus>),
}

/// The other side of a connection, as far as it has told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Peer {
    /// The way to it, with the connection's MTU and partition.
    pub route: Route,
    /// The address of this side that the connection is on.
    pub own_gid: Gid,
    /// The service id that was asked for.
    pub service: u64,
    /// The number of its queue pair.
    pub queue_pair: u32,
    /// How many reads it may ask for at once.
    #[doc(alias = "initiator_depth")]
    pub reads: u8,
    /// How many it answers at once.
    #[doc(alias = "responder_resources")]
    pub answered_reads: u8,
}

/// A request that the connection manager has refused without asking the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusal {
    /// What the peer was told.
    pub reason: RejectReason,
    /// The address of its port, if it gave one.
    pub gid: Gid,
    /// The service id that it asked for.
    pub service: u64,
    /// For a port, the peer's IP address and port, and those that it asked for.
    pub ends: Option<(SocketAddr, SocketAddr)>,
    /// The path MTU that it proposed, and the largest that this side has.
    pub mtus: (u16, u16),
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ends {
            Some((from, to)) => write!(f, "refused {from} at {to}: "),
            None => write!(f, "refused {} at service {:#x}: ", self.gid, self.service),
        }?;
        match (self.reason, self.mtus) {
            (RejectReason::INVALID_MTU, (theirs, ours)) => {
                write!(f, "its path MTU is {theirs}, and this side's at most {ours}")
            }
            (RejectReason::INVALID_SERVICE_ID, _) => f.write_str("nothing listens there"),
            (RejectReason::NO_RESOURCES, _) => f.write_str("there is no room for another connection"),
            (RejectReason::INVALID_GID, _) => {
                f.write_str("the connection manager does not have that address")
            }
            (RejectReason::UNSUPPORTED, _) => f.write_str("the connection manager is not in that partition"),
            (reason, _) => write!(f, "{reason}"),
        }
    }
}
