//! Making and ending the connections of connected mode, with the service ids and private data of Linux's `ipoib_cm.c`.

use core::mem::{replace, take};
use core::time::Duration;

use super::connected::Connected;
use super::link::{Link, Waiting, Way};
use super::wire::{self, HEADER, LinkAddress};
use crate::hal::Hal;
use crate::infiniband::{ConnectConfig, ConnectionEvent, ConnectionId, Listener, Management};
use crate::rdma::{
    Access, AddressConfig, Domain, Idle, QueuePair, QueuePairConfig, RdmaError, Reliable, Watch,
};
use crate::{Device, Error};

/// How long packets wait for a connection before they go as datagrams.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long after a refusal the next packet asks again.
const RETRY: Duration = Duration::from_secs(1);
/// How long a connection may be idle: this side's own, and a neighbour's, which may have vanished. Both are Linux's.
const OWN_IDLE: Duration = Duration::from_secs(60);
const ACCEPTED_IDLE: Duration = Duration::from_secs(512);

pub(super) enum Stage<H: Hal> {
    /// A packet has called for it, and the next `serve` asks.
    Wanted,
    Asking(QueuePair<H, Reliable, Idle>),
    /// `longest` is the most that may be sent on it, which is nothing if it is the neighbour's.
    Open {
        pair: QueuePair<H, Reliable>,
        longest: usize,
    },
    Refused,
}

pub(super) struct Connection<H: Hal> {
    pub(super) stage: Stage<H>,
    /// Where it leads, unless it is a neighbour's own.
    way: Option<Way>,
    /// That neighbour.
    asker: Option<LinkAddress>,
    id: Option<ConnectionId>,
    /// When it was wanted, refused, or last carried a packet.
    pub(super) used: Duration,
    /// The buffers that its queue pair has. It is kept until they are back.
    pub(super) sending: usize,
    pub(super) is_over: bool,
    pub(super) waiting: Waiting,
}

impl<H: Hal> Connection<H> {
    pub(super) fn new(stage: Stage<H>, way: Option<Way>, now: Duration) -> Self {
        Self {
            stage,
            way,
            asker: None,
            id: None,
            used: now,
            sending: 0,
            is_over: false,
            waiting: Waiting::new(),
        }
    }

    pub(super) fn leads_to(&self, peer: LinkAddress, lid: u16) -> bool {
        let neighbour = self.way.as_ref().and_then(|way| way.neighbour.as_ref());
        !self.is_over && neighbour.is_some_and(|(link, route)| (*link, route.lid) == (peer, lid))
    }

    /// Whether packets should wait for it.
    pub(super) fn is_awaited(&self, now: Duration) -> bool {
        matches!(self.stage, Stage::Wanted | Stage::Asking(_))
            && !self.is_over
            && now.saturating_sub(self.used) < PATIENCE
    }

    fn has_expired(&self, now: Duration) -> bool {
        now.saturating_sub(self.used)
            >= match (&self.stage, self.way.is_some()) {
                (Stage::Refused, _) => RETRY,
                (_, true) => OWN_IDLE,
                (_, false) => ACCEPTED_IDLE,
            }
    }
}

/// IP needs nothing but sends.
pub(super) const fn queue_pair_config<'a>(depth: usize) -> QueuePairConfig<'a, Reliable> {
    let config = QueuePairConfig::reliable().send_depth(depth).blue_flame(false);
    config.remote_access(Access::LOCAL_READ).reads(0).answered_reads(0)
}

/// Whether the device or the program is at fault, rather than one connection.
fn is_fatal(error: &Error) -> bool {
    !matches!(
        error,
        Error::Refused { .. }
            | Error::OutOfMemory { .. }
            | Error::OutOfRange { .. }
            | Error::Full { .. }
            | Error::Rdma(_)
            | Error::Request(_)
    )
}

/// What making a connection takes.
struct Maker<'a, H: Hal> {
    connected: &'a mut Connected<H>,
    device: &'a mut Device<H>,
    management: &'a mut Management<H>,
    domain: &'a Domain,
    greeting: [u8; 8],
    now: Duration,
}

impl<H: Hal> Maker<'_, H> {
    async fn create(
        &mut self,
        index: usize,
        config: QueuePairConfig<'static, Reliable>,
    ) -> Result<QueuePair<H, Reliable, Idle>, Error> {
        let Connected { address, receives, completions, .. } = &*self.connected;
        let config = config.shared_receives(receives).complete_on(completions);
        let address = address.as_ref().ok_or(RdmaError::PortInactive)?;
        self.device.create_queue_pair(self.domain, address, config.cookie(index as u64)).await
    }

    async fn ask(&mut self, index: usize, owner: &Watch) -> Result<(), Error> {
        // As in Linux, a lost packet ends the connection, since TCP would repeat it too.
        let pair = self.create(index, queue_pair_config(self.connected.depth).without_retries()).await?;
        if let Some(Some(connection)) = self.connected.table.get_mut(index)
            && let Some((peer, route)) = connection.way.and_then(|way| way.neighbour)
        {
            let config = ConnectConfig::to_service(&route, wire::service(peer)).data(&self.greeting);
            connection.id = Some(self.management.connect_as(&pair, config, Some(owner.clone()))?);
            connection.stage = Stage::Asking(pair);
        }
        Ok(())
    }

    async fn confirm(&mut self, index: usize, id: ConnectionId) -> Result<(), Error> {
        let Some(Some(connection)) = self.connected.table.get_mut(index) else { return Ok(()) };
        let Stage::Asking(pair) = replace(&mut connection.stage, Stage::Refused) else { return Ok(()) };
        let Some(longest) = wire::longest_message(self.management.peer_data(id)) else {
            self.management.reject(id, &self.greeting)?;
            return Ok(RdmaError::check_address(false, "the neighbour has no room for a packet")?);
        };
        let pair = self.management.confirm(self.device, id, pair).await?;
        (connection.stage, connection.used) = (Stage::Open { pair, longest }, self.now);
        Ok(())
    }

    /// Linux sends no datagrams to an interface that says that it takes connections, so one makes way if need be:
    /// this side's own before a neighbour's, and the idlest first. A neighbour that asks again gives up its last.
    async fn accept(&mut self, id: ConnectionId, partition: u16) -> Result<(), Error> {
        let peer = self.management.peer(id);
        let is_inside = peer.as_ref().is_some_and(|peer| (peer.route.partition ^ partition) << 1 == 0);
        RdmaError::check_address(is_inside, "a connection was asked for from another partition")?;
        let asker = peer.and_then(|peer| wire::greeter(self.management.peer_data(id), peer.route.gid));
        let rank = |entry: &Option<Connection<H>>| match entry {
            Some(it) if it.asker.is_some() && it.asker == asker => Some((0, Duration::ZERO)),
            None => Some((1, Duration::ZERO)),
            Some(it) => (it.sending == 0 && it.waiting.is_empty())
                .then_some((2 + u8::from(it.way.is_none()), it.used)),
        };
        let table = &mut self.connected.table;
        let full = Error::Full { what: "connections of an IPoIB interface", capacity: table.len() };
        let (_, index) =
            table.iter().zip(0..).filter_map(|(it, index)| Some((rank(it)?, index))).min().ok_or(full)?;
        // Dropping its queue pair tells the neighbour.
        drop(table.get_mut(index).and_then(Option::take));
        // Unlike Linux, this asks the sender to wait for a receive, since they are posted only when the program polls.
        let pair = self.create(index, queue_pair_config(1).receiver_retries(Some(6))).await?;
        let pair = self.management.accept(self.device, id, pair, &self.greeting).await?;
        let connection = Connection::new(Stage::Open { pair, longest: 0 }, None, self.now);
        self.connected.put(index, Connection { id: Some(id), asker, ..connection });
        Ok(())
    }

    async fn take(&mut self, id: ConnectionId, event: ConnectionEvent, partition: u16) -> Result<(), Error> {
        let index =
            self.connected.table.iter().position(|it| it.as_ref().is_some_and(|it| it.id == Some(id)));
        let outcome = match (event, index) {
            (ConnectionEvent::ServiceRequested { .. }, _) => {
                self.accept(id, partition).await.inspect_err(|_| {
                    let _ = self.management.reject(id, &self.greeting);
                })
            }
            (ConnectionEvent::Accepted, Some(index)) => self.confirm(index, id).await,
            (ConnectionEvent::Rejected(reason), Some(_)) => Err(RdmaError::Rejected(reason).into()),
            (ConnectionEvent::TimedOut, Some(_)) => Err(RdmaError::RequestUnanswered.into()),
            (ConnectionEvent::Disconnected, Some(index)) => {
                self.connected.table.get_mut(index).into_iter().flatten().for_each(|it| it.is_over = true);
                Ok(())
            }
            _ => Ok(()),
        };
        self.note(index, outcome)
    }

    /// A connection that cannot be made leaves its packets to datagrams.
    fn note(&mut self, index: Option<usize>, outcome: Result<(), Error>) -> Result<(), Error> {
        let Err(error) = outcome else { return Ok(()) };
        match index.and_then(|index| self.connected.table.get_mut(index)?.as_mut()) {
            Some(Connection { stage: Stage::Open { .. }, is_over, .. }) => *is_over = true,
            Some(connection) => (connection.stage, connection.used) = (Stage::Refused, self.now),
            None => {}
        }
        self.connected.error = Some(error);
        if is_fatal(&error) { Err(error) } else { Ok(()) }
    }
}

impl<H: Hal> Link<H> {
    pub(super) async fn serve_connections(
        &mut self,
        device: &mut Device<H>,
        management: &mut Management<H>,
        domain: &Domain,
    ) -> Result<(), Error> {
        let (is_up, owner) = (self.is_in_partition() && management.is_active(), self.lane.pair.watch());
        let Some(connected) = &mut self.connected else { return Ok(()) };
        if is_up && connected.address.is_none() {
            // Otherwise it would refuse a neighbour before an idle connection could make way.
            let has_room = management.connections.capacity > connected.table.len();
            Error::ensure(has_room, "connected IPoIB needs a Management with more connections than its own")?;
            match device.create_address(AddressConfig::InfinibandPartition(self.partition)).await {
                Ok(address) => {
                    management.add_address(&address)?;
                    management.listen_as(Listener::Service(wire::service(self.own)), Some(owner.clone()))?;
                    connected.address = Some(address);
                }
                // The port has changed again, and an event is on its way.
                Err(Error::Rdma(RdmaError::PortInactive | RdmaError::NoSuchPartition(_))) => {}
                Err(error) => return Err(error),
            }
        }
        let (greeting, now) = (wire::greeting(self.own, connected.mtu + HEADER), self.platform.now());
        let mut maker = Maker { connected, device, management, domain, greeting, now };
        while let Some((id, event)) = maker.management.next_event_of(&owner) {
            maker.take(id, event, self.partition).await?;
        }
        let places = maker.connected.reach;
        for index in 0..places {
            if let Some(Some(Connection { stage: Stage::Wanted, is_over: false, .. })) =
                maker.connected.table.get(index)
            {
                let outcome = maker.ask(index, &owner).await;
                maker.note(Some(index), outcome)?;
            }
        }
        (0..places).try_for_each(|index| self.tend(index, management, now))
    }

    /// Sends what has waited long enough for a connection, and ends one that is over.
    fn tend(&mut self, index: usize, management: &mut Management<H>, now: Duration) -> Result<(), Error> {
        let Some(place) = self.connected.as_mut().and_then(|it| it.table.get_mut(index)) else {
            return Ok(());
        };
        let Some(connection) = place else { return Ok(()) };
        connection.is_over |= connection.has_expired(now);
        if connection.is_awaited(now) || (connection.waiting.is_empty() && !connection.is_over) {
            return Ok(());
        }
        // The way of one that is over may be out of date.
        let (waiting, way) = (take(&mut connection.waiting), connection.way.filter(|_| !connection.is_over));
        let ended = connection.id.take_if(|_| connection.is_over);
        place.take_if(|it| it.is_over && it.sending == 0);
        self.release(waiting, way);
        ended.map_or(Ok(()), |id| management.disconnect(id))
    }

    /// Ends a connection that has failed. As in Linux, its neighbour is looked for anew.
    pub(super) fn lose_connection(&mut self, index: Option<usize>, error: Error) {
        let Some(connected) = &mut self.connected else { return };
        let Some(connection) = index.and_then(|index| connected.table.get_mut(index)?.as_mut()) else {
            return;
        };
        if !replace(&mut connection.is_over, true) {
            let peer = connection.way.and_then(|way| Some(way.neighbour?.0));
            (connected.error, self.has_work) = (Some(error), true);
            peer.into_iter().for_each(|peer| self.doubt(peer));
        }
    }

    /// For when this side's LID or the place of its key has changed.
    pub(super) fn close_connections(&mut self) {
        let connections = self.connected.iter_mut().flat_map(|it| it.table.iter_mut().flatten());
        connections.for_each(|connection| connection.is_over = true);
    }
}
