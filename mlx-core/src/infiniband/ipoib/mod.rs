//! IP over InfiniBand.

mod config;
mod connected;
mod fragments;
mod groups;
mod handshake;
mod link;
mod neighbours;
mod partition;
#[cfg(feature = "smoltcp")]
mod smoltcp;
mod wire;

use core::fmt;
use core::net::{IpAddr, Ipv4Addr};

pub use self::config::IpoibConfig;
use self::link::Link;
#[cfg(feature = "smoltcp")]
pub use self::smoltcp::{IpoibReceiveToken, IpoibSendToken};
use self::wire::HEADER;
pub use self::wire::LinkAddress;
use super::{Management, Route};
use crate::ethernet::discovery::{ALL_NODES, solicited_node};
use crate::hal::Hal;
use crate::rdma::{Buffer, Domain, RdmaError};
use crate::{Device, Error, QueueError};

/// A network interface on an InfiniBand port, in one partition. It carries bare IPv4 and IPv6 packets,
/// and finds and answers its neighbours by itself.
///
/// Keep calling [`serve`](Self::serve) and [`receive`](Self::receive). With the `smoltcp` feature it is a network
/// device of that stack, of the medium `Ip`. After an error, make a new one.
///
/// ```
/// use mlx_core::infiniband::{IpoibConfig, Management};
/// use mlx_core::{Device, Error, hal::Hal};
///
/// async fn listen<H: Hal>(device: &mut Device<H>, management: &mut Management<H>) -> Result<usize, Error> {
///     let mut interface = device.create_ipoib(IpoibConfig::new()).await?;
///     interface.add_address([192, 0, 2, 1].into(), 24)?;
///     loop {
///         management.serve(device).await?;
///         interface.serve(device, management).await?;
///         if let Some(packet) = interface.receive()? {
///             return Ok(packet.len());
///         }
///     }
/// }
/// ```
pub struct Ipoib<H: Hal> {
    link: Link<H>,
    /// The packet that the caller was last lent.
    lent: Option<Buffer>,
    domain: Domain,
}

impl<H: Hal> Device<H> {
    /// Creates an IPoIB interface. It comes up once a subnet manager has let it join the broadcast group.
    pub async fn create_ipoib(&mut self, config: IpoibConfig<'_>) -> Result<Ipoib<H>, Error> {
        config.check()?;
        let domain = self.create_domain().await?;
        let mut link = Link::open(self, &domain, &config).await?;
        link.join(Ipv4Addr::BROADCAST.into())?;
        Ok(Ipoib { link, lent: None, domain })
    }
}

impl<H: Hal> Ipoib<H> {
    /// Gives it one of up to four addresses, on a network whose prefix has that many bits.
    pub fn add_address(&mut self, address: IpAddr, prefix: u8) -> Result<(), Error> {
        RdmaError::check_address(
            !address.is_multicast() && !address.is_unspecified(),
            "the IP address is not one host's",
        )?;
        Error::check_range(
            "the length of a prefix",
            prefix.into(),
            0,
            if address.is_ipv4() { 32 } else { 128 },
        )?;
        Error::check_room(
            "addresses of an IPoIB interface",
            self.link.addresses.len() + 1,
            self.link.addresses.capacity(),
        )?;
        if let IpAddr::V6(address) = address {
            self.link.join(ALL_NODES.into())?;
            self.link.join(solicited_node(address).into())?;
        }
        let _ = self.link.addresses.push((address, prefix));
        Ok(())
    }

    /// Sends packets for other networks, of that address's IP version, through it.
    pub fn set_gateway(&mut self, gateway: IpAddr) {
        let [ipv4, ipv6] = &mut self.link.gateways;
        *if gateway.is_ipv4() { ipv4 } else { ipv6 } = Some(gateway);
    }

    /// Receives a multicast address from now on. It can be in 12 groups, the three that addresses need included.
    pub fn join(&mut self, group: IpAddr) -> Result<(), Error> {
        RdmaError::check_address(group.is_multicast(), "the IP address is not a group's")?;
        self.link.join(group)
    }

    /// Joins groups, finds neighbours and connects to them, also again after the subnet has changed. Call it after
    /// [`Management::serve`]. It waits for nothing but firmware.
    pub async fn serve(
        &mut self,
        device: &mut Device<H>,
        management: &mut Management<H>,
    ) -> Result<(), Error> {
        self.domain.check(device.engine())?;
        // A move to another P_Key index posts every receive anew.
        self.lent.take().map_or(Ok(()), |buffer| self.link.post(buffer))?;
        self.link.serve(device, management, &self.domain).await
    }

    /// The longest IP packet, once the interface is up.
    pub fn mtu(&self) -> Option<usize> {
        self.link.mtu()
    }

    /// The longest IP packet that goes to this address in one piece, as things stand. In connected mode that is
    /// a datagram's until there is a connection, and then the lesser of the two sides' MTUs. Until the way is
    /// known it starts to look, and returns `None`.
    pub fn mtu_to(&mut self, address: IpAddr) -> Option<usize> {
        self.link.mtu_to(address)
    }

    /// Why a connection could not be made or was lost, if that has happened since the last call. The interface
    /// goes on, with datagrams or a new connection.
    pub fn take_connection_error(&mut self) -> Option<Error> {
        self.link.connected.as_mut()?.error.take()
    }

    /// Its address on the link. The GID's prefix is right once the interface is up.
    pub fn link_address(&self) -> LinkAddress {
        self.link.own
    }

    /// The packets that were lost here: those that were malformed, too long, or had no way or no room. It wraps.
    pub fn dropped(&self) -> u64 {
        self.link.dropped
    }

    /// Sends an IP packet, or returns `false` if no buffer is free until more has been received. While its
    /// neighbour is being found, up to three packets wait.
    ///
    /// In connected mode, one that is longer than [`mtu_to`](Self::mtu_to) is cut into fragments, unless it has
    /// options or comes from another host that forbids that.
    pub fn send(&mut self, packet: &[u8]) -> Result<bool, Error> {
        RdmaError::check_count("bytes in a packet", packet.len() as u64, self.link.longest() as u64)?;
        if !self.link.has_room() {
            return Ok(false);
        }
        self.link.send(packet.len(), |place| place.copy_from_slice(packet));
        self.check().map(|()| true)
    }

    /// The next IP packet. This also answers neighbours, and takes back the buffers of what has been sent.
    pub fn receive(&mut self) -> Result<Option<&[u8]>, Error> {
        self.fetch();
        self.check().map(|()| self.lent.as_deref().and_then(|datagram| datagram.get(HEADER..)))
    }

    /// The way to the port that has this address, for [`Management::connect`]. Until that is known it starts
    /// to look, and returns `None`.
    pub fn resolve(&mut self, address: IpAddr) -> Option<Route> {
        self.link.resolve(address)
    }

    /// Fails once the queue pair for datagrams has, which smoltcp's traits have no way to say.
    pub fn check(&self) -> Result<(), Error> {
        self.link.failure.map_or(Ok(()), Err)
    }

    /// Asks for one event when a packet arrives. Returns `true` if there is work already.
    pub fn arm(&mut self) -> Result<bool, QueueError> {
        let on_connections = self.link.connected.as_mut().map_or(Ok(false), |it| it.completions.arm())?;
        Ok(self.link.lane.pair.arm()? || on_connections || self.link.has_work)
    }

    fn fetch(&mut self) {
        self.lent = self.link.next(self.lent.take());
    }
}

impl<H: Hal> fmt::Debug for Ipoib<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ipoib").field("link_address", &self.link_address()).finish_non_exhaustive()
    }
}
