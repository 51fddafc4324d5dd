//! The buffers and the traffic of connected mode (RFC 4755).
//!
//! As in Linux, each side sends only on the connection that it has asked for, and takes packets from any.
//! Every IP packet is written into a large buffer. One that no connection takes is copied into datagrams.

use core::net::IpAddr;
use core::time::Duration;

use heapless::Deque;

use super::IpoibConfig;
use super::config::DATAGRAM_BYTES;
use super::fragments::Cutting;
use super::handshake::{Connection, Stage, queue_pair_config};
use super::link::{Link, RESERVE, Waiting, Way};
use super::wire::HEADER;
use crate::dma::{PrivateBox, PrivateSlice, PrivateVec};
use crate::hal::Hal;
use crate::rdma::{
    Buffer, DatagramAddress, Domain, LocalAddress, Outcome, Reliable, Request, SharedCompletionConfig,
    SharedCompletionQueue, SharedReceiveConfig, SharedReceiveQueue,
};
use crate::{BufferError, Device, Error, MemoryNeeds, QueueError};

/// The id of a send. A receive's is 0.
const SENT: u64 = 1;
/// Bounds on the sizes of types that `memory` has no platform to name.
const CONNECTION_BYTES: usize = size_of::<(Way, Waiting, Duration, [usize; 16])>();
const CONNECTED_BYTES: usize = size_of::<(Backlog, LocalAddress, Error, [usize; 32])>();

type Backlog = Deque<Outgoing, 8>;

pub(super) struct Connected<H: Hal> {
    pub(super) mtu: usize,
    pub(super) depth: usize,
    pub(super) completions: SharedCompletionQueue<H>,
    pub(super) receives: SharedReceiveQueue<H, Reliable>,
    /// A queue pair's cookie is its place here.
    pub(super) table: PrivateSlice<Option<Connection<H>>>,
    /// The places beyond this have never been used.
    pub(super) reach: usize,
    /// The port's address in the partition, from when it is active until it changes.
    pub(super) address: Option<LocalAddress>,
    pub(super) error: Option<Error>,
    pub(super) spare: PrivateVec<Buffer>,
    backlog: Backlog,
    identification: u32,
}

/// A packet that waits to be copied into datagrams.
struct Outgoing {
    packet: Buffer,
    to: DatagramAddress,
    mtu: usize,
    /// `None` if one datagram holds it.
    cutting: Option<Cutting>,
}

/// Whether it is one of connected mode's.
pub(super) fn is_large(buffer: &Buffer) -> bool {
    buffer.capacity() > DATAGRAM_BYTES
}

pub(super) const fn memory(config: &IpoibConfig<'_>, mtu: usize, cache_line: usize) -> MemoryNeeds {
    let (depth, both) = (config.depth, config.depth.saturating_mul(2));
    Buffer::memory(both.saturating_add(1), mtu.saturating_add(HEADER), cache_line)
        .plus(SharedCompletionConfig::new(depth, depth).memory())
        .plus(SharedReceiveConfig::new(depth).memory::<Reliable>())
        .plus(queue_pair_config(depth).memory_as_member().times(config.connections))
        .plus(LocalAddress::MEMORY)
        .plus(MemoryNeeds::private(config.connections.saturating_mul(CONNECTION_BYTES), 1))
        .plus(MemoryNeeds::private(CONNECTED_BYTES, 1))
        .plus(MemoryNeeds::private(depth.saturating_mul(size_of::<Buffer>()), 1))
}

impl<H: Hal> Connected<H> {
    /// Also returns a buffer that is left over.
    pub(super) async fn new(
        device: &mut Device<H>,
        domain: &Domain,
        config: &IpoibConfig<'_>,
        mtu: usize,
    ) -> Result<(PrivateBox<Self>, Buffer), Error> {
        const {
            assert!(
                size_of::<Self>() <= CONNECTED_BYTES
                    && size_of::<Option<Connection<H>>>() <= CONNECTION_BYTES
            )
        };
        let (depth, platform) = (config.depth, device.engine().platform.clone());
        let completions = SharedCompletionConfig::new(depth, depth);
        let completions = config.events.into_iter().fold(completions, SharedCompletionConfig::notify);
        let completions = device.create_shared_completions(completions).await?;
        let receives = SharedReceiveConfig::new(depth).complete_on(&completions);
        let mut receives = device.create_shared_receives(domain, receives).await?;
        let (mut buffers, mut spare) =
            (device.create_buffers(2 * depth + 1, mtu + HEADER)?, PrivateVec::new(&platform));
        buffers.by_ref().take(depth).try_for_each(|buffer| receives.receive(0, buffer))?;
        spare.reserve(depth, 0)?;
        buffers.by_ref().take(depth).for_each(|buffer| spare.push(buffer));
        let connected = Self {
            mtu,
            depth,
            completions,
            receives,
            table: PrivateSlice::from_fn(&platform, config.connections, |_| None)?,
            reach: 0,
            address: None,
            error: None,
            spare,
            backlog: Deque::new(),
            identification: (platform.now().as_nanos() as u32).wrapping_mul(0x9e37_79b1),
        };
        Ok((PrivateBox::new(&platform, connected)?, buffers.next().ok_or(BufferError::PoolEmpty)?))
    }

    pub(super) fn has_room(&self) -> bool {
        !self.spare.is_empty() && !self.backlog.is_full()
    }

    /// The place of the connection for packets that go this way. If there is none and there is room, one is wanted.
    fn connection_for(&mut self, way: &Way, now: Duration) -> Option<usize> {
        let (peer, route) = way.neighbour.filter(|(peer, _)| peer.is_connected)?;
        let leads_there = |it: &Connection<H>| it.leads_to(peer, route.lid);
        let known = self.table.iter().take(self.reach).position(|it| it.as_ref().is_some_and(leads_there));
        known.or_else(|| {
            let index = self.table.iter().position(Option::is_none)?;
            self.put(index, Connection::new(Stage::Wanted, Some(*way), now));
            Some(index)
        })
    }

    pub(super) fn put(&mut self, index: usize, connection: Connection<H>) {
        if let Some(place) = self.table.get_mut(index) {
            (*place, self.reach) = (Some(connection), self.reach.max(index + 1));
        }
    }
}

impl<H: Hal> Link<H> {
    /// Sends a packet from a large buffer.
    pub(super) fn transmit_large(&mut self, mut packet: Buffer, way: &Way) {
        let (now, Some(connected)) = (self.platform.now(), &mut self.connected) else { return };
        let index = connected.connection_for(way, now);
        if let Some(connection) = index.and_then(|index| connected.table.get_mut(index)?.as_mut()) {
            let is_awaited = connection.is_awaited(now);
            self.has_work |= matches!(connection.stage, Stage::Wanted);
            match &mut connection.stage {
                Stage::Open { pair, longest } if packet.len() <= *longest => {
                    match pair.post(Request::send(packet).id(SENT)) {
                        Ok(()) => (connection.sending, connection.used) = (connection.sending + 1, now),
                        Err(refused) => {
                            self.lose_connection(index, refused.error.into());
                            refused.returned.into_iter().for_each(|packet| self.discard(packet));
                        }
                    }
                    return;
                }
                // A short packet need not wait, unless it would overtake.
                _ if is_awaited && (packet.len() > way.mtu || !connection.waiting.is_empty()) => {
                    let Err(refused) = connection.waiting.push_back(packet) else { return };
                    packet = refused;
                }
                _ => {}
            }
        }
        self.send_as_datagrams(packet, way);
    }

    fn send_as_datagrams(&mut self, packet: Buffer, way: &Way) {
        let Some(connected) = &mut self.connected else { return };
        let (fits, is_own) =
            (packet.len() <= way.mtu, |ip: IpAddr| self.addresses.iter().any(|own| own.0 == ip));
        connected.identification = connected.identification.wrapping_add((!fits).into());
        let cutting = if fits { None } else { Cutting::start(&packet, connected.identification, is_own) };
        if !fits && cutting.is_none() {
            return self.discard(packet);
        }
        match connected.backlog.push_back(Outgoing { packet, to: way.to, mtu: way.mtu, cutting }) {
            Ok(()) => self.send_backlog(),
            Err(refused) => self.discard(refused.packet),
        }
    }

    /// Copies packets into as many datagrams as there are buffers for.
    pub(super) fn send_backlog(&mut self) {
        while self.lane.spare() > RESERVE
            && let Some(connected) = &mut self.connected
            && let Some(Outgoing { packet, to, mtu, cutting }) = connected.backlog.front_mut()
            && let Some(mut datagram) = self.lane.take()
        {
            let written = match cutting {
                None => datagram.set(packet).ok().map(|()| (packet.len(), false)),
                Some(cutting) => {
                    datagram.set_len_uncleared(*mtu).ok().and_then(|()| cutting.next(packet, &mut datagram))
                }
            };
            let to = *to;
            if !matches!(written, Some((_, true)))
                && let Some(done) = connected.backlog.pop_front()
            {
                connected.spare.push(done.packet);
            }
            match written.and_then(|(length, _)| datagram.set_len_uncleared(length).ok()) {
                Some(()) => self.send_datagram(datagram, &to),
                None => self.discard(datagram),
            }
        }
    }

    /// Drops what waits for datagrams, whose addresses are out of date.
    pub(super) fn drop_backlog(&mut self) {
        while let Some(outgoing) = self.connected.as_mut().and_then(|it| it.backlog.pop_front()) {
            self.discard(outgoing.packet);
        }
    }

    /// The next message on a connection, whose buffer must be posted again.
    pub(super) fn next_message(&mut self) -> Result<Option<Buffer>, Error> {
        for _ in 0..self.connected.as_ref().map_or(0, |it| 2 * it.depth) {
            let Some(connected) = &mut self.connected else { break };
            let Some(completion) = connected.completions.poll()? else { break };
            let buffer = completion.buffer.ok_or(QueueError::Corrupt { field: "opcode", value: 0 })?;
            let index = completion.cookie.map(|cookie| cookie as usize);
            if let Some(connection) = index.and_then(|index| connected.table.get_mut(index)?.as_mut()) {
                match completion.id {
                    SENT => connection.sending = connection.sending.saturating_sub(1),
                    _ => connection.used = self.platform.now(),
                }
                self.has_work |= connection.is_over;
            }
            match (completion.id, completion.outcome) {
                (SENT, _) => connected.spare.push(buffer),
                (_, Ok(Outcome::Received(_))) => return Ok(Some(buffer)),
                _ => connected.receives.receive(0, buffer)?,
            }
            if let Err(failure) = completion.outcome {
                self.count_dropped();
                self.lose_connection(index, failure.into());
            }
        }
        Ok(None)
    }

    /// The longest packet that the connection for this way takes, once it is open.
    pub(super) fn connection_mtu(&self, way: &Way) -> Option<usize> {
        let (connected, (peer, route)) = (self.connected.as_ref()?, way.neighbour?);
        match connected.table.iter().flatten().find(|it| it.leads_to(peer, route.lid))?.stage {
            Stage::Open { longest, .. } => Some(connected.mtu.min(longest - HEADER)),
            _ => None,
        }
    }
}
