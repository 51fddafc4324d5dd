//! What a side listens for, and what it asks for.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use mlx_regs::connection::IpConnectHeader;
use zerocopy::IntoBytes;

use crate::Error;
use crate::infiniband::{Route, read};
use crate::rdma::RdmaError;

/// The service ids that stand for TCP's and UDP's ports, in rdma_cm.
pub(super) const CONNECTION_PORTS: u64 = 0x0106 << 16;
pub(super) const DATAGRAM_PORTS: u64 = 0x0111 << 16;

/// The asking side's IP address and port, and the listener's.
pub(super) type Ends = (SocketAddr, SocketAddr);

/// Which requests to take. An unspecified IP address stands for any, of both versions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Listener {
    /// Connections to an IP address and port.
    #[doc(alias = "RDMA_PS_TCP")]
    Port(SocketAddr),
    /// Look-ups of the datagram service there.
    #[doc(alias = "RDMA_PS_UDP")]
    DatagramPort(SocketAddr),
    /// Connections to an InfiniBand service id, with private data that has no IP header.
    Service(u64),
    /// Look-ups of such an id.
    DatagramService(u64),
}

impl Listener {
    pub(super) fn takes(self, is_look_up: bool, service: u64, ends: Option<Ends>) -> bool {
        match (self, is_look_up) {
            (Self::Port(own), false) | (Self::DatagramPort(own), true) => ends.is_some_and(|(_, to)| {
                to.port() == own.port() && (own.ip().is_unspecified() || own.ip() == to.ip())
            }),
            (Self::Service(own), false) | (Self::DatagramService(own), true) => own == service,
            _ => false,
        }
    }

    pub(super) fn is_port(self) -> bool {
        matches!(self, Self::Port(_) | Self::DatagramPort(_))
    }
}

/// The ends in a request's private data, if its service is one of `ports`.
pub(super) fn ends(ports: u64, service: u64, data: &[u8]) -> Option<Ends> {
    let header: IpConnectHeader = read(data);
    let ip = |bytes: &[u8; 16]| match header.ip_version() {
        4 => Some(IpAddr::from(Ipv4Addr::from_bits(u128::from_be_bytes(*bytes) as u32))),
        6 => Some(Ipv6Addr::from(*bytes).into()),
        _ => None,
    };
    (service & !0xffff == ports && header.cma_version() == 0).then_some(())?;
    Some(((ip(header.src_addr())?, header.port()).into(), (ip(header.dst_addr())?, service as u16).into()))
}

fn address_bytes(address: SocketAddr) -> [u8; 16] {
    match address.ip() {
        IpAddr::V4(ip) => u128::from(ip.to_bits()).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

#[derive(Clone, Copy, Debug)]
enum Wanted {
    Port(Ends),
    Service(u64),
}

/// What to ask a peer for, and by which way.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ConnectConfig<'a> {
    pub(super) route: &'a Route,
    pub(super) alternate: Option<&'a Route>,
    wanted: Wanted,
    data: &'a [u8],
}

impl<'a> ConnectConfig<'a> {
    /// The listener at `to`, which `route` leads to. `from` is this side's IP address and port.
    pub const fn to_port(route: &'a Route, (from, to): (SocketAddr, SocketAddr)) -> Self {
        Self { route, alternate: None, wanted: Wanted::Port((from, to)), data: &[] }
    }

    /// The listener for an InfiniBand service id.
    pub const fn to_service(route: &'a Route, service: u64) -> Self {
        Self { route, alternate: None, wanted: Wanted::Service(service), data: &[] }
    }

    /// Private data for the listener: up to 56 bytes to a port, and 92 to a service. A look-up takes 180 and 216.
    pub const fn data(mut self, data: &'a [u8]) -> Self {
        self.data = data;
        self
    }

    /// On InfiniBand, a second route to the same port. Both queue pairs move to it if the first fails.
    pub const fn alternate(mut self, route: &'a Route) -> Self {
        self.alternate = Some(route);
        self
    }

    /// The service id, with a port among `ports`, and the message's private data.
    pub(super) fn encode<const LEN: usize>(&self, ports: u64) -> Result<(u64, [u8; LEN]), Error> {
        let mut header = IpConnectHeader::ZERO;
        let (service, start) = match self.wanted {
            Wanted::Service(service) => (service, &[][..]),
            Wanted::Port((from, to)) => {
                RdmaError::check_address(from.is_ipv4() == to.is_ipv4(), "one side is IPv4, the other IPv6")?;
                header.set_ip_version(if from.is_ipv4() { 4 } else { 6 }).set_port(from.port());
                (*header.src_addr_mut(), *header.dst_addr_mut()) = (address_bytes(from), address_bytes(to));
                (ports | u64::from(to.port()), header.as_bytes())
            }
        };
        RdmaError::check_count("bytes for the peer", self.data.len() as u64, (LEN - start.len()) as u64)?;
        let mut bytes = [0; LEN];
        bytes.iter_mut().zip(start.iter().chain(self.data)).for_each(|(place, &byte)| *place = byte);
        Ok((service, bytes))
    }
}
