//! IP over InfiniBand, in datagram mode.

mod groups;
mod link;
mod neighbours;
#[cfg(feature = "smoltcp")]
mod smoltcp;
mod wire;

use core::fmt;
use core::net::{IpAddr, Ipv4Addr};

use self::groups::Entry;
use self::link::Link;
use self::neighbours::Neighbour;
#[cfg(feature = "smoltcp")]
pub use self::smoltcp::{IpoibReceiveToken, IpoibSendToken};
pub use self::wire::LinkAddress;
use self::wire::{ALL_NODES, HEADER};
use super::lane::{Lane, Shape};
use super::{Management, Route};
use crate::dma::PrivateSlice;
use crate::hal::Hal;
use crate::rdma::management::early_address;
use crate::rdma::{Buffer, Domain, LocalAddress, QueuePairConfig, RdmaError};
use crate::{Device, Error, EventQueue, MemoryNeeds, QueueError};

/// A longer datagram than its buffer would stop the queue pair, so each takes the largest.
const BUFFER_BYTES: usize = 4096;
const GROUPS: usize = 16;

/// The size of an [`Ipoib`] interface.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct IpoibConfig<'a> {
    depth: usize,
    neighbours: usize,
    events: Option<&'a EventQueue>,
}

impl<'a> IpoibConfig<'a> {
    /// The defaults that each method names.
    pub const fn new() -> Self {
        Self { depth: 64, neighbours: 32, events: None }
    }

    /// The buffers of 4 KiB for each direction, at least 8: 64 by default.
    pub const fn depth(mut self, buffers: usize) -> Self {
        self.depth = buffers;
        self
    }

    /// How many neighbours it remembers, up to 4,096: 32 by default.
    pub const fn neighbours(mut self, neighbours: usize) -> Self {
        self.neighbours = neighbours;
        self
    }

    /// Lets it be armed, to raise an event there when a packet arrives.
    pub const fn notify(mut self, events: &'a EventQueue) -> Self {
        self.events = Some(events);
        self
    }

    /// The memory that it takes, on a CPU with cache lines of `cache_line` bytes.
    pub const fn memory(&self, cache_line: usize) -> MemoryNeeds {
        let neighbours = self.neighbours.saturating_mul(size_of::<Option<Neighbour>>());
        (self.lane().memory(cache_line).plus(Domain::MEMORY).plus(LocalAddress::MEMORY))
            .plus(MemoryNeeds::private(neighbours.saturating_add(GROUPS * size_of::<Option<Entry>>()), 2))
            .plus(MemoryNeeds::objects(GROUPS))
    }

    const fn lane(&self) -> Shape<'a> {
        // The broadcast group says what the key is.
        let config = QueuePairConfig::datagram(0);
        Shape { config, depth: self.depth, receives: self.depth, bytes: BUFFER_BYTES, events: self.events }
    }
}

impl Default for IpoibConfig<'_> {
    fn default() -> Self {
        Self::new()
    }
}

/// A network interface on an InfiniBand port, in the default partition. It carries bare IPv4 and IPv6 packets,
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
        Error::check_range("the depth of an IPoIB interface", config.depth, 8, 1 << 14)?;
        Error::check_range("the number of neighbours", config.neighbours, 1, 4096)?;
        let (domain, platform) = (self.create_domain().await?, self.engine().platform.clone());
        let address = early_address(self.control().await).await?;
        let neighbours = PrivateSlice::from_fn(&platform, config.neighbours, |_| None)?;
        let groups = PrivateSlice::from_fn(&platform, GROUPS, |_| None)?;
        let lane = Lane::open(self, &domain, &address, config.lane()).await?;
        let mut link = Link::new(lane, platform, neighbours, groups)?;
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
            self.link.join(wire::solicited_node(address).into())?;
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

    /// Joins groups and finds neighbours, also again after the subnet has changed. Call it after
    /// [`Management::serve`]. It waits for nothing but firmware.
    pub async fn serve(
        &mut self,
        device: &mut Device<H>,
        management: &mut Management<H>,
    ) -> Result<(), Error> {
        self.domain.check(device.engine())?;
        self.link.serve(device, management).await
    }

    /// The longest IP packet, once the interface is up.
    pub fn mtu(&self) -> Option<usize> {
        self.link.broadcast().map(|group| group.mtu() - HEADER)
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
    pub fn send(&mut self, packet: &[u8]) -> Result<bool, Error> {
        RdmaError::check_count("bytes in a packet", packet.len() as u64, (BUFFER_BYTES - HEADER) as u64)?;
        if self.link.lane.spare() == 0 {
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

    /// Fails once the queue pair has, which smoltcp's traits have no way to say.
    pub fn check(&self) -> Result<(), Error> {
        self.link.failure.map_or(Ok(()), Err)
    }

    /// Asks for one event when a packet arrives. Returns `true` if there is work already.
    pub fn arm(&mut self) -> Result<bool, QueueError> {
        Ok(self.link.lane.pair.arm()? || self.link.has_work)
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
