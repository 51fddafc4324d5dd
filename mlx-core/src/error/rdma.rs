//! What only RDMA calls can refuse.

use core::fmt;

use mlx_regs::completion::{CompletionEntry, CompletionSyndrome, ErrorEntry};
use mlx_regs::connection::RejectReason;
use mlx_regs::explain;
use mlx_regs::management::MadStatus;

use crate::{Error, MacAddress, QueueError};

/// Why a request was not posted, or memory, an address or a peer was not accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum RdmaError {
    /// The queue has no room until more of its completions are polled.
    Full,
    /// The device is closed, or the queue pair has failed and must be [reset](crate::Device::reset).
    Queue(QueueError),
    /// A range does not lie within its memory, region or buffer.
    OutOfBounds {
        /// Where the range starts.
        offset: u64,
        /// Its length.
        length: u64,
        /// The bytes that there are.
        available: u64,
    },
    /// A request or a region has more of something than fits.
    TooLarge {
        /// What is counted.
        what: &'static str,
        /// How many it has.
        count: u64,
        /// How many fit.
        most: u64,
    },
    /// A region has no extents, or this one is empty or runs past the last address.
    EmptyExtent(usize),
    /// This extent and the one before it do not meet at the edges of 4 KiB pages.
    Misaligned(usize),
    /// A buffer, region or queue belongs to another device or protection domain.
    WrongDomain,
    /// This extent is not within the memory that the fast region was created for.
    WrongMemory(usize),
    /// The key has a buffer already. Recall and take that first.
    StillLent,
    /// The key has no buffer to recall.
    NotLent,
    /// Another queue pair has a request for the key that has not ended.
    KeyInUse,
    /// The queue pair takes its receives from a shared queue.
    ReceivesAreShared,
    /// The service of a dynamic queue pair has no such request, or the request cannot have such data.
    WrongService,
    /// A dynamic queue pair takes no receive in the reset state.
    InReset,
    /// The function has no 8-byte atomic operations.
    NoAtomics,
    /// This part of an address or an endpoint cannot be used.
    BadAddress(&'static str),
    /// The function was given no MAC address, which RoCE needs.
    NoMacAddress,
    /// The function's MAC address is a multicast one, which RoCE cannot send from.
    MulticastMacAddress(MacAddress),
    /// No subnet manager has made the InfiniBand port active.
    PortInactive,
    /// The port is no member of this InfiniBand partition.
    NoSuchPartition(u16),
    /// A subnet manager has put the partition elsewhere in the port's table.
    PartitionMoved,
    /// The queue pair's shared CQ or SRQ has completions from before its reset that are yet to be polled.
    CompletionsPending,
    /// It is from before a [recovery](crate::Device::recover), which ends every RDMA object.
    Forgotten,
    /// A queue pair was created without this option.
    NotConfigured(&'static str),
    /// A conductor has a step for the queue pair whose end is yet to be polled.
    Conducted,
    /// The connection has no alternate path that both sides have armed.
    NotArmed,
    /// The subnet administrator refused a query, or knows no such path or group.
    QueryRefused(MadStatus),
    /// The subnet administrator did not answer, or its answer was no longer kept.
    QueryUnanswered,
    /// The connection has ended, or is not waiting for this.
    NoSuchConnection,
    /// The peer has refused the connection.
    Rejected(RejectReason),
    /// The peer's connection manager did not answer.
    RequestUnanswered,
    /// Neither this RoCE address, with IPv4 mapped into IPv6, nor the gateway to it answered ARP or neighbour discovery.
    NoNeighbour([u8; 16]),
}

impl RdmaError {
    #[inline]
    pub(crate) fn check_bounds(offset: u64, length: u64, available: u64) -> Result<(), Self> {
        match offset.checked_add(length) {
            Some(end) if end <= available => Ok(()),
            _ => Err(Self::OutOfBounds { offset, length, available }),
        }
    }

    #[inline]
    pub(crate) fn check_count(what: &'static str, count: u64, most: u64) -> Result<(), Self> {
        if count <= most { Ok(()) } else { Err(Self::TooLarge { what, count, most }) }
    }

    pub(crate) fn check_address(usable: bool, part: &'static str) -> Result<(), Self> {
        if usable { Ok(()) } else { Err(Self::BadAddress(part)) }
    }
}

/// An error, with what the call would have taken. `?` turns it into an [`Error`], and drops the rest.
#[derive(Debug)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Refused<T, E = Error> {
    /// Why the call failed.
    pub error: E,
    /// The buffer or queue pair, which is the caller's again.
    pub returned: T,
}

impl<T, E: Into<Error>> From<Refused<T, E>> for Error {
    fn from(refused: Refused<T, E>) -> Self {
        refused.error.into()
    }
}

impl From<QueueError> for RdmaError {
    #[inline]
    fn from(error: QueueError) -> Self {
        Self::Queue(error)
    }
}

impl From<RdmaError> for Error {
    fn from(error: RdmaError) -> Self {
        match error {
            RdmaError::Queue(error) => Self::Queue(error),
            other => Self::Rdma(other),
        }
    }
}

impl fmt::Display for RdmaError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Full => f.write_str("the queue is full"),
            Self::Queue(error) => error.fmt(f),
            Self::OutOfBounds { offset, length, available } => {
                write!(f, "{length} bytes at offset {offset} do not lie within {available} bytes")
            }
            Self::TooLarge { what, count, most } => write!(f, "{count} {what} are too many: {most} fit"),
            Self::EmptyExtent(index) => {
                write!(f, "extent {index} of the region is missing, empty, or runs past the last address")
            }
            Self::Misaligned(index) => {
                write!(
                    f,
                    "extent {index} of the region must start, and the one before it end, on a 4 KiB page"
                )
            }
            Self::WrongDomain => f.write_str("that belongs to another device or protection domain"),
            Self::WrongMemory(index) => {
                write!(f, "extent {index} is not in the memory that the fast region was created for")
            }
            Self::StillLent => f.write_str("the key has a buffer already: recall and take that first"),
            Self::NotLent => f.write_str("the key has no buffer to recall"),
            Self::KeyInUse => {
                f.write_str("a queue pair has a request for the key: poll, reset or drop it first")
            }
            Self::ReceivesAreShared => f.write_str("the queue pair takes its receives from a shared queue"),
            Self::WrongService => f.write_str("the queue pair's service has no such request"),
            Self::InReset => f.write_str("the queue pair is in the reset state"),
            Self::NoAtomics => f.write_str("this function does not support atomic operations (atomic)"),
            Self::BadAddress(part) => write!(f, "the address cannot be used: {part}"),
            Self::NoMacAddress => f.write_str("the function has no MAC address, which RoCE needs"),
            Self::MulticastMacAddress(mac) => {
                write!(
                    f,
                    "the function's MAC address, {mac}, is a multicast one, which RoCE cannot send from"
                )
            }
            Self::Forgotten => f.write_str("that ended with the device's recovery: create it again"),
            Self::NotConfigured(option) => write!(f, "the queue pair was created without `{option}`"),
            Self::Conducted => {
                f.write_str("a conductor is yet to enable the queue pair: poll or reset that first")
            }
            Self::NotArmed => f.write_str("the connection has no alternate path that both sides have armed"),
            Self::PortInactive => f.write_str("the port is not active: is a subnet manager running?"),
            Self::QueryRefused(status) => write!(f, "the subnet administrator refused the query: {status}"),
            Self::PartitionMoved => f.write_str(
                "the partition has moved in the port's table: make its address and queue pairs again",
            ),
            Self::QueryUnanswered => f.write_str("the subnet administrator did not answer"),
            Self::NoSuchConnection => f.write_str("the connection has ended, or is not waiting for this"),
            Self::Rejected(reason) => write!(f, "the peer refused the connection: {reason}"),
            Self::RequestUnanswered => f.write_str("the peer did not answer the request for a connection"),
            Self::NoNeighbour(ip) => {
                let ip = core::net::Ipv6Addr::from(*ip).to_canonical();
                write!(f, "no ARP or neighbour solicitation for {ip}, or its gateway, was answered")
            }
            Self::NoSuchPartition(key) => write!(f, "the port is no member of partition {key:#06x}"),
            Self::CompletionsPending => {
                f.write_str("a shared CQ or SRQ must be polled between a reset and a connection")
            }
        }
    }
}

impl<T, E: fmt::Display> fmt::Display for Refused<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl core::error::Error for RdmaError {}
impl<T: fmt::Debug, E: core::error::Error> core::error::Error for Refused<T, E> {}

/// Why a request failed. The queue pair then flushes its other requests, and must be
/// [reset](crate::Device::reset).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Failure {
    /// The cause.
    pub syndrome: CompletionSyndrome,
    /// The vendor's refinement of it.
    pub vendor_syndrome: u8,
    /// Whether it was a receive.
    pub receive: bool,
}

impl Failure {
    pub(crate) fn of(entry: &CompletionEntry, receive: bool) -> Self {
        let error: &ErrorEntry = zerocopy::transmute_ref!(entry);
        Self { syndrome: error.syndrome(), vendor_syndrome: error.vendor_err_synd(), receive }
    }

    /// For what a reset takes back from the card.
    pub(crate) const fn flushed(receive: bool) -> Self {
        Self { syndrome: CompletionSyndrome::FLUSHED, vendor_syndrome: 0, receive }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.receive { "receive" } else { "request" };
        write!(f, "a {kind} failed, {}", explain::completion(self.syndrome))?;
        write!(f, " (syndrome {:#04x}, vendor syndrome {:#04x})", self.syndrome.0, self.vendor_syndrome)
    }
}

impl core::error::Error for Failure {}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::Request(failure)
    }
}
