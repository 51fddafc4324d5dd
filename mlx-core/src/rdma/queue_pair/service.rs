//! The transport services and states of a queue pair, as types.

pub(crate) mod sealed {
    pub trait Service: Copy + core::fmt::Debug + Send + Sync + 'static {
        const CODE: mlx_regs::queue_pair::Service;
        const IS_DATAGRAM: bool = Self::CODE.0 == mlx_regs::queue_pair::Service::DATAGRAM.0;
    }
}

use mlx_regs::queue_pair::Service as Code;

/// [`Reliable`], [`Unreliable`], [`Datagram`], or one end of XRC. The card has no reliable datagram service.
pub trait Service: sealed::Service {}

/// A service with one peer.
pub trait Connectable: Service {}

/// A service whose requests need no address: [`Reliable`] or [`Unreliable`].
pub trait Connected: Connectable {}

/// A connection that delivers each message once and in order. It has every operation.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[doc(alias = "RC")]
pub enum Reliable {}

/// A connection that drops a message if it loses a packet of it. It sends and writes.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[doc(alias = "UC")]
pub enum Unreliable {}

/// Messages of one packet, to and from any peer or group, that may be lost.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[doc(alias = "UD")]
pub enum Datagram {}

/// The sending end of an XRC connection. Each request [names](crate::rdma::Request::to_queue) one of the peer's SRQs.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[doc(alias = "XRC", alias = "IBV_QPT_XRC_SEND")]
pub enum ExtendedSender {}

/// The receiving end of an XRC connection. It has no requests, receives or completions of its own.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[doc(alias = "XRC", alias = "IBV_QPT_XRC_RECV")]
pub enum ExtendedReceiver {}

/// Marks an SRQ of XRC, which no queue pair joins.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum Extended {}

impl sealed::Service for ExtendedSender {
    const CODE: Code = Code::EXTENDED_RELIABLE;
}

impl sealed::Service for ExtendedReceiver {
    const CODE: Code = Code::EXTENDED_RELIABLE;
}

impl sealed::Service for Reliable {
    const CODE: Code = Code::RELIABLE;
}

impl sealed::Service for Unreliable {
    const CODE: Code = Code::UNRELIABLE;
}

impl sealed::Service for Datagram {
    const CODE: Code = Code::DATAGRAM;
}

impl Service for Reliable {}
impl Service for Unreliable {}
impl Service for Datagram {}
impl Service for ExtendedSender {}
impl Service for ExtendedReceiver {}
impl Connectable for Reliable {}
impl Connectable for Unreliable {}
impl Connectable for ExtendedSender {}
impl Connectable for ExtendedReceiver {}
impl Connected for Reliable {}
impl Connected for Unreliable {}

/// The state of a new or reset queue pair: it takes receives, but no packet comes or goes.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[doc(alias = "INIT")]
pub enum Idle {}

/// The state in which a queue pair sends and receives.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[doc(alias = "RTS")]
pub enum Ready {}
