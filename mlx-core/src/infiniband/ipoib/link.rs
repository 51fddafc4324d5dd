//! Where an IPoIB interface sends each packet, and what it does with each that arrives.

use core::net::{IpAddr, Ipv4Addr};

use heapless::Deque;

use super::config::{GROUPS, IpoibConfig};
use super::connected::{Connected, is_large};
use super::groups::Entry;
use super::neighbours::Neighbour;
use super::partition::index_of;
use super::wire::{self, HEADER, LinkAddress, Message, Packet};
use crate::dma::{Platform, PrivateBox, PrivateSlice};
use crate::ethernet::discovery::{ALL_NODES, solicited_node};
use crate::hal::Hal;
use crate::infiniband::lane::Lane;
use crate::infiniband::{Management, Route};
use crate::rdma::management::early_address;
use crate::rdma::{Buffer, DatagramAddress, Domain, Gid};
use crate::{BufferError, Device, Error};

/// The buffers that packets which wait cannot have, so that questions can always be asked.
pub(super) const RESERVE: usize = 4;
/// The most datagrams that one call looks at.
const BUDGET: usize = 64;

/// The packets for a neighbour or a group that has yet to be found.
pub(super) type Waiting = Deque<Buffer, 3>;

/// A packet, and for a datagram the LID and the queue pair that it came from.
type Arrival = (Buffer, Option<(u16, u32)>);

/// Where datagrams go, and how long they may be.
#[derive(Clone, Copy)]
pub(super) struct Way {
    pub(super) to: DatagramAddress,
    pub(super) mtu: usize,
    /// What a connection would need. A group has none.
    pub(super) neighbour: Option<(LinkAddress, Route)>,
}

pub(super) struct Link<H: Hal> {
    pub(super) lane: Lane<H>,
    pub(super) connected: Option<PrivateBox<Connected<H>>>,
    pub(super) platform: Platform,
    pub(super) neighbours: PrivateSlice<Option<Neighbour>>,
    /// The first is the broadcast group.
    pub(super) groups: PrivateSlice<Option<Entry>>,
    pub(super) addresses: heapless::Vec<(IpAddr, u8), 4>,
    pub(super) gateways: [Option<IpAddr>; 2],
    pub(super) own: LinkAddress,
    lid: u16,
    /// The key, and its place in the port's table.
    pub(super) partition: u16,
    pub(super) partition_index: Option<u16>,
    /// The management's count of port events when the groups were joined.
    port_changes: u32,
    datagrams_first: bool,
    /// Where a packet is written that finds no buffer, since smoltcp's token may not refuse.
    waste: Buffer,
    /// Whether `serve` has something to start.
    pub(super) has_work: bool,
    pub(super) dropped: u64,
    pub(super) failure: Option<Error>,
}

fn is_on_network(address: IpAddr, (own, prefix): (IpAddr, u8)) -> bool {
    let differing = u128::from_be_bytes(Gid::from(address).0) ^ u128::from_be_bytes(Gid::from(own).0);
    let mapping = if own.is_ipv4() { 96 } else { 0 };
    address.is_ipv4() == own.is_ipv4() && differing.leading_zeros() >= mapping + u32::from(prefix)
}

impl<H: Hal> Link<H> {
    pub(super) async fn open(
        device: &mut Device<H>,
        domain: &Domain,
        config: &IpoibConfig<'_>,
    ) -> Result<Self, Error> {
        let (platform, control) = (device.engine().platform.clone(), device.control().await);
        let (mut address, partition_index) =
            (early_address(control).await?, index_of(control, config.partition).await?);
        (address.source.partition, address.source.partition_index) =
            (config.partition, partition_index.unwrap_or(0));
        let mut lane = Lane::open(device, domain, &address, config.lane()).await?;
        let (connected, waste) = match config.connected {
            Some(mtu) => Connected::new(device, domain, config, mtu).await.map(|it| (Some(it.0), it.1))?,
            None => (None, lane.take().ok_or(BufferError::PoolEmpty)?),
        };
        let (queue_pair, gid) = (lane.pair.number(), lane.pair.endpoint().gid);
        Ok(Self {
            own: LinkAddress { queue_pair, gid, is_connected: connected.is_some() },
            waste,
            lane,
            connected,
            neighbours: PrivateSlice::from_fn(&platform, config.neighbours, |_| None)?,
            groups: PrivateSlice::from_fn(&platform, GROUPS, |_| None)?,
            platform,
            addresses: heapless::Vec::new(),
            gateways: [None; 2],
            lid: 0,
            partition: config.partition,
            partition_index,
            port_changes: 0,
            datagrams_first: false,
            has_work: false,
            dropped: 0,
            failure: None,
        })
    }

    pub(super) async fn serve(
        &mut self,
        device: &mut Device<H>,
        management: &mut Management<H>,
        domain: &Domain,
    ) -> Result<(), Error> {
        let port = management.port().ok_or(Error::WrongDevice)?;
        if (self.own.gid, self.lid) != (port.gid, port.lid) {
            self.close_connections();
        }
        (self.own.gid, self.lid, self.has_work) = (port.gid, port.lid, false);
        if self.port_changes != management.books.port_changes {
            self.groups.iter_mut().flatten().for_each(Entry::forget);
            self.neighbours.iter_mut().flatten().for_each(Neighbour::forget_route);
            self.connected.iter_mut().for_each(|connected| connected.address = None);
            self.drop_backlog();
            self.follow_partition(device).await?;
            self.port_changes = management.books.port_changes;
        }
        if management.is_active() && self.is_in_partition() {
            self.serve_groups(device, management).await?;
        }
        self.serve_neighbours(management);
        self.serve_connections(device, management, domain).await?;
        self.failure.map_or(Ok(()), Err)
    }

    pub(super) fn mtu(&self) -> Option<usize> {
        self.broadcast().map(|group| self.connected.as_ref().map_or(group.mtu() - HEADER, |it| it.mtu))
    }

    pub(super) fn mtu_to(&mut self, address: IpAddr) -> Option<usize> {
        let way = self.way(self.next_hop(address)?)?.0?;
        Some(self.connection_mtu(&way).unwrap_or(0).max(way.mtu - HEADER).min(self.mtu()?))
    }

    /// The longest packet that a buffer holds.
    pub(super) fn longest(&self) -> usize {
        self.waste.capacity() - HEADER
    }

    /// Whether there is a buffer for another packet.
    pub(super) fn has_room(&self) -> bool {
        self.connected.as_ref().map_or(self.lane.spare() > 0, |connected| connected.has_room())
    }

    /// Posts the buffer that was lent, and returns the next that holds an IP packet.
    pub(super) fn next(&mut self, mut used: Option<Buffer>) -> Option<Buffer> {
        for turn in 0.. {
            let posted = used.take().map_or(Ok(()), |buffer| self.post(buffer));
            let next = posted.and_then(|()| if turn < BUDGET { self.next_arrival() } else { Ok(None) });
            let (buffer, origin) = self.note(next).flatten()?;
            match wire::parse(&buffer).filter(|_| self.is_in_partition()) {
                // The card returns the interface's own multicast.
                _ if origin == Some((self.lid, self.own.queue_pair)) => {}
                Some(Packet::Ip) => return Some(buffer),
                Some(Packet::Question { target, from, link }) => self.answer(target, from, link),
                Some(Packet::Answer { ip, link }) => self.learn(ip, link, false),
                None => self.count_dropped(),
            }
            used = Some(buffer);
        }
        None
    }

    pub(super) fn post(&mut self, buffer: Buffer) -> Result<(), Error> {
        match &mut self.connected {
            Some(connected) if is_large(&buffer) => Ok(connected.receives.receive(0, buffer)?),
            _ => self.lane.post(buffer),
        }
    }

    /// Datagrams and connections take turns, so that neither can starve the other.
    fn next_arrival(&mut self) -> Result<Option<Arrival>, Error> {
        self.datagrams_first ^= true;
        for is_datagram in [self.datagrams_first, !self.datagrams_first] {
            let arrival = if is_datagram {
                let datagram = self.lane.next()?;
                self.send_backlog();
                datagram.map(|(buffer, origin)| (buffer, Some((origin.lid, origin.queue_pair))))
            } else {
                self.next_message()?.map(|buffer| (buffer, None))
            };
            if arrival.is_some() {
                return Ok(arrival);
            }
        }
        Ok(None)
    }

    fn answer(&mut self, target: IpAddr, from: Option<IpAddr>, link: Option<LinkAddress>) {
        let is_ours = self.addresses.iter().any(|own| own.0 == target);
        if let Some((from, link)) = from.zip(link) {
            self.learn(from, link, is_ours);
        }
        if is_ours {
            let (nobody, everybody) = match target {
                IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::BROADCAST.into()),
                IpAddr::V6(_) => (ALL_NODES.into(), ALL_NODES.into()),
            };
            let answer = wire::discovery(target, self.own, from.unwrap_or(nobody), Some(link));
            self.send_message(&answer, from.unwrap_or(everybody));
        }
    }

    /// Asks the link who has an address.
    pub(super) fn ask(&mut self, target: IpAddr) {
        let alike = self.addresses.iter().filter(|own| own.0.is_ipv4() == target.is_ipv4());
        if let Some(&(own, _)) = alike.min_by_key(|&&own| !is_on_network(target, own)) {
            let to = match target {
                IpAddr::V4(_) => Ipv4Addr::BROADCAST.into(),
                IpAddr::V6(target) => solicited_node(target).into(),
            };
            self.send_message(&wire::discovery(own, self.own, target, None), to);
        }
    }

    fn send_message(&mut self, message: &Message, to: IpAddr) {
        let Some(mut buffer) = self.lane.take() else { return self.count_dropped() };
        let _ = buffer.set(message);
        self.dispatch(buffer, to);
    }

    /// Sends the IP packet that `write` writes. It is given less than `length` only if no buffer holds that.
    pub(super) fn send<R>(&mut self, length: usize, write: impl FnOnce(&mut [u8]) -> R) -> R {
        let mut taken = match (self.mtu().is_some_and(|mtu| length <= mtu), &mut self.connected) {
            (true, Some(connected)) => connected.spare.pop(),
            (true, None) => self.lane.take(),
            (false, _) => None,
        };
        let buffer = taken.as_mut().unwrap_or(&mut self.waste);
        let _ = buffer.set_len_uncleared(length.saturating_add(HEADER).min(buffer.capacity()));
        buffer.fill(0);
        let result = write(buffer.get_mut(HEADER..).unwrap_or_default());
        let destination = wire::frame(buffer);
        match (taken, destination.and_then(|destination| self.next_hop(destination))) {
            (Some(buffer), Some(hop)) => self.dispatch(buffer, hop),
            (Some(buffer), None) => self.discard(buffer),
            (None, _) => self.count_dropped(),
        }
        result
    }

    fn next_hop(&self, destination: IpAddr) -> Option<IpAddr> {
        let network = self.addresses.iter().find(|&&own| is_on_network(destination, own));
        let [ipv4, ipv6] = self.gateways;
        match (destination, network) {
            _ if destination.is_multicast() => Some(destination),
            (IpAddr::V4(ip), Some(&(_, prefix @ ..=30))) if !ip.to_bits() << prefix == 0 => {
                Some(Ipv4Addr::BROADCAST.into())
            }
            (IpAddr::V4(Ipv4Addr::BROADCAST), _) | (_, Some(_)) => Some(destination),
            (IpAddr::V6(ip), None) if ip.is_unicast_link_local() => Some(destination),
            (IpAddr::V4(_), None) => ipv4,
            (IpAddr::V6(_), None) => ipv6,
        }
    }

    pub(super) fn resolve(&mut self, address: IpAddr) -> Option<Route> {
        let hop = self.next_hop(address).filter(|&hop| !is_group(hop))?;
        self.neighbour(hop)?.route()
    }

    fn way(&mut self, hop: IpAddr) -> Option<(Option<Way>, &mut Waiting)> {
        match is_group(hop) {
            true => self.group(wire::group_of(hop, self.partition)).map(Entry::way),
            false => self.neighbour(hop).map(Neighbour::way),
        }
    }

    fn dispatch(&mut self, buffer: Buffer, hop: IpAddr) {
        let large = self.connected.as_ref().filter(|_| is_large(&buffer));
        let may_wait = large.map_or(self.lane.spare(), |connected| connected.spare.len()) >= RESERVE;
        let refused = match self.way(hop) {
            Some((Some(way), _)) => return self.transmit(buffer, &way),
            Some((None, waiting)) if may_wait => waiting.push_back(buffer).err(),
            _ => Some(buffer),
        };
        refused.into_iter().for_each(|buffer| self.discard(buffer));
    }

    fn transmit(&mut self, buffer: Buffer, way: &Way) {
        if is_large(&buffer) {
            self.transmit_large(buffer, way);
        } else if buffer.len() <= way.mtu {
            self.send_datagram(buffer, &way.to);
        } else {
            self.discard(buffer);
        }
    }

    pub(super) fn send_datagram(&mut self, buffer: Buffer, to: &DatagramAddress) {
        let sent = self.lane.send(buffer, to);
        self.note(sent);
    }

    /// Sends what has waited, or drops it if there is no way.
    pub(super) fn release(&mut self, waiting: Waiting, way: Option<Way>) {
        waiting.into_iter().for_each(|buffer| match &way {
            Some(way) => self.transmit(buffer, way),
            None => self.discard(buffer),
        });
    }

    pub(super) fn discard(&mut self, buffer: Buffer) {
        match &mut self.connected {
            Some(connected) if is_large(&buffer) => connected.spare.push(buffer),
            _ => self.lane.give_back(buffer),
        }
        self.count_dropped();
    }

    pub(super) fn count_dropped(&mut self) {
        self.dropped = self.dropped.wrapping_add(1);
    }

    fn note<T>(&mut self, outcome: Result<T, Error>) -> Option<T> {
        outcome.map_err(|error| self.failure.get_or_insert(error)).ok()
    }
}

fn is_group(hop: IpAddr) -> bool {
    hop.is_multicast() || hop == Ipv4Addr::BROADCAST
}
