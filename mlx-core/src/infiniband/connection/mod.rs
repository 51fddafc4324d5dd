//! The connection manager (CM), which connects reliable queue pairs by IP address and port as rdma_cm does, or by
//! service id.
//!
//! A `Slot` is one connection's state machine. The table keeps slots in lists by what they wait for, so that the work
//! of a call does not grow with their number.

mod alternate;
mod datagram;
mod detached;
mod event;
mod incoming;
mod lists;
mod messages;
mod requests;
mod service;
mod slot;
mod table;
mod traffic;
mod waiting;

use core::net::{IpAddr, Ipv6Addr, SocketAddr};
use core::time::Duration;

use mlx_regs::connection::{ConnectMessage, ConnectReply, ConnectRequest, RejectReason};

pub use self::datagram::DATAGRAM_PORT_KEY;
pub use self::detached::{Offer, Terms};
pub use self::event::{ConnectionEvent, ConnectionId, Peer, Refusal};
use self::messages::{RESPONSE_TIMEOUT, RETRIES};
use self::service::CONNECTION_PORTS;
pub use self::service::{ConnectConfig, Listener};
use self::slot::{Pacing, Slot, State};
use self::table::MOST_LISTENERS;
pub(super) use self::table::{Connections, Refusals};
use super::management::Management;
use super::{Route, route};
use crate::hal::Hal;
use crate::operation::take_turns;
use crate::rdma::{Gid, Idle, QueuePair, RdmaError, Refused, Reliable, SourceAddress, Watch};
use crate::{Device, Error, MacAddress};

type Unconnected<H> = QueuePair<H, Reliable, Idle>;
type Outcome<H> = Result<QueuePair<H, Reliable>, Refused<Unconnected<H>>>;

/// The connection manager. A queue pair waits and retries as the route and the peer call for, unless its
/// configuration sets that. What it sets, it also asks of the peer.
///
/// A connection ends when its queue pair is dropped or reset, as if by [`disconnect`](Self::disconnect).
impl<H: Hal> Management<H> {
    /// Takes requests for this port number, whichever IP address they name.
    pub fn listen(&mut self, port: u16) -> Result<(), Error> {
        self.listen_for(any_address(port))
    }

    /// Undoes [`listen`](Self::listen). Connections stay.
    pub fn stop_listening(&mut self, port: u16) {
        self.stop_listening_for(any_address(port));
    }

    /// Takes the requests that `listener` describes, as one of up to 64. Others are [refused](Self::next_refusal).
    pub fn listen_for(&mut self, listener: Listener) -> Result<(), Error> {
        self.listen_as(listener, None)
    }

    /// Undoes [`listen_for`](Self::listen_for). Connections stay.
    pub fn stop_listening_for(&mut self, listener: Listener) {
        self.connections.listeners.retain(|other| other.0 != listener);
    }

    /// With an `owner`, the events are that's alone, and the listener and its connections end with it.
    pub(super) fn listen_as(&mut self, listener: Listener, owner: Option<Watch>) -> Result<(), Error> {
        self.stop_listening_for(listener);
        Error::check_room("listeners", self.connections.listeners.len() + 1, MOST_LISTENERS)?;
        self.connections.listeners.push_or_grow((listener, owner))
    }

    /// On RoCE, says where frames to a peer go, in place of ARP and neighbour discovery. A connection keeps its
    /// peer's. For requests to come, the last 16 are kept.
    pub fn set_neighbour(&mut self, ip: IpAddr, mac: MacAddress) {
        let gid = Gid::from(ip);
        if self.books.set_neighbour(gid, mac) {
            self.connections.change_each(
                |slot| slot.route.gid == gid,
                |slot| (slot.route.mac, slot.obstacle) = (mac, None),
            );
        }
    }

    /// Asks the listener at `to`, which `route` leads to, for a connection to `queue_pair`. `from` is this side's IP
    /// address and port, and the listener gets up to 56 bytes of `data`.
    ///
    /// It is short for [`connect_with`](Self::connect_with).
    pub fn connect(
        &mut self,
        queue_pair: &Unconnected<H>,
        route: &Route,
        (from, to): (SocketAddr, SocketAddr),
        data: &[u8],
    ) -> Result<ConnectionId, Error> {
        self.connect_with(queue_pair, ConnectConfig::to_port(route, (from, to)).data(data))
    }

    /// Asks a listener for a connection to `queue_pair`. Up to 32 requests to a peer are under way at once, and the
    /// others wait their turn. Each is repeated for 18 seconds, or longer on a slow route.
    ///
    /// It proposes the lesser of the route's MTU and the queue pair's. If the listener refuses that with
    /// [`RejectReason::INVALID_MTU`], lower [`Route::mtu`] and ask again.
    pub fn connect_with(
        &mut self,
        queue_pair: &Unconnected<H>,
        config: ConnectConfig<'_>,
    ) -> Result<ConnectionId, Error> {
        self.connect_as(queue_pair, config, None)
    }

    pub(super) fn connect_as(
        &mut self,
        queue_pair: &Unconnected<H>,
        config: ConnectConfig<'_>,
        owner: Option<Watch>,
    ) -> Result<ConnectionId, Error> {
        let way = self.check_way(queue_pair, config.route)?;
        self.ask_for_connection(
            way,
            config,
            &|timeout| queue_pair.offer(timeout),
            (Some(queue_pair.watch()), owner),
        )
    }

    /// `offer` tells of the queue pair, on a path with that timeout.
    fn ask_for_connection(
        &mut self,
        (own, route): (SourceAddress, Route),
        config: ConnectConfig<'_>,
        offer: &dyn Fn(u8) -> ConnectRequest,
        (watched, owner): (Option<Watch>, Option<Watch>),
    ) -> Result<ConnectionId, Error> {
        let alternate = config.alternate.map(|it| self.check_alternate(&own, &route, it)).transpose()?;
        let (service, data) = config.encode(CONNECTION_PORTS)?;
        let offer_for = |route: &Route| offer(route::timeout(route.lifetime, self.connections.delay));
        let path =
            |route: &Route| messages::path(&own, route, offer_for(route).primary().local_ack_timeout());
        let mut request = offer_for(&route);
        *request.primary_mut() = path(&route);
        alternate.iter().for_each(|route| *request.alternate_mut() = path(route));
        *request.set_service_id(service).set_partition_key(own.partition).private_data_mut() = data;
        request
            .set_remote_cm_response_timeout(RESPONSE_TIMEOUT)
            .set_local_cm_response_timeout(RESPONSE_TIMEOUT);
        request.set_max_cm_retries(RETRIES).set_path_packet_payload_mtu(route.mtu.ilog2() as u8 - 7);
        request.set_initiator_depth(request.initiator_depth().min(self.connections.most_reads));
        let id = self.connections.open((own, route), |slot| {
            request.set_local_comm_id(slot.id).set_local_ca_guid(slot.guids.0);
            (slot.service, slot.alternate, slot.owner) = (service, alternate, owner);
            (slot.own_pair, slot.first_packets.1) = (request.local_qpn(), request.starting_psn());
            slot.watched = watched;
            slot.patience.timeout = route::timeout(route.lifetime, route.lifetime);
            slot.ask(ConnectMessage::REQUEST, &request, State::Asking);
        })?;
        self.send_connection_messages().map(|()| id)
    }

    /// The next thing that has happened to a connection.
    pub fn next_event(&mut self) -> Option<(ConnectionId, ConnectionEvent)> {
        self.connections.next_event(None)
    }

    pub(super) fn next_event_of(&mut self, owner: &Watch) -> Option<(ConnectionId, ConnectionEvent)> {
        self.connections.next_event(Some(owner))
    }

    /// The next of the last eight requests that were refused without an event, and why.
    pub fn next_refusal(&mut self) -> Option<Refusal> {
        self.books.refusals.pop_front()
    }

    /// What the peer sent with its request, acceptance or rejection, padded with zeros. Read it with the event.
    pub fn peer_data(&self, connection: ConnectionId) -> &[u8] {
        self.connections.find(connection).map_or(&[], |slot| &slot.data)
    }

    /// The other side of a connection, until a later one takes its place.
    pub fn peer(&self, connection: ConnectionId) -> Option<Peer> {
        let &Slot { route, own, service, peer_pair, peer_reads: (reads, answered_reads), .. } =
            self.connections.find(connection)?;
        Some(Peer { route, own_gid: own.gid, service, queue_pair: peer_pair, reads, answered_reads })
    }

    /// Connects `queue_pair` to a peer that has asked, and sends it up to 196 bytes of `data`. Post receives
    /// first, and send only after [`Established`](ConnectionEvent::Established), or after a message has come.
    pub async fn accept(
        &mut self,
        device: &mut Device<H>,
        connection: ConnectionId,
        queue_pair: Unconnected<H>,
        data: &[u8],
    ) -> Outcome<H> {
        let reply = match messages::reply(&queue_pair.offer(0), data) {
            Ok(reply) => reply,
            Err(error) => return Err(Refused { error, returned: queue_pair }),
        };
        let ready = self.open(device, connection, State::Asked, queue_pair).await?;
        self.send_reply(connection, reply);
        Ok(ready)
    }

    fn send_reply(&mut self, connection: ConnectionId, mut reply: ConnectReply) {
        let (now, Connections { most_reads, delay, .. }) = (self.platform.now(), &self.connections);
        reply.set_initiator_depth(reply.initiator_depth().min(*most_reads)).set_target_ack_delay(*delay);
        self.connections.change(connection.index(), |slot| {
            reply
                .set_local_comm_id(slot.id)
                .set_remote_comm_id(slot.remote_id)
                .set_local_ca_guid(slot.guids.0);
            reply.set_responder_resources(reply.responder_resources().min(slot.peer_reads.0));
            reply.set_initiator_depth(reply.initiator_depth().min(slot.peer_reads.1));
            reply.set_failover_accepted(slot.alternate.is_none().into());
            slot.say(ConnectMessage::REPLY, &reply, State::Accepted);
            (slot.is_connected, slot.news, slot.due) = (true, None, now.saturating_add(slot.interval));
        });
        self.send_soon();
    }

    /// Connects the queue pair that was given to [`connect`](Self::connect), now that the peer has accepted.
    pub async fn confirm(
        &mut self,
        device: &mut Device<H>,
        connection: ConnectionId,
        queue_pair: Unconnected<H>,
    ) -> Outcome<H> {
        let ready = self.open(device, connection, State::Answered, queue_pair).await?;
        self.connections.change(connection.index(), |slot| {
            slot.is_connected = true;
            slot.say(ConnectMessage::READY, &slot.ids(), State::Established);
        });
        self.send_soon();
        Ok(ready)
    }

    /// Refuses a request or an acceptance, and sends the peer up to 148 bytes of `data`; or a look-up, with 136.
    pub fn reject(&mut self, connection: ConnectionId, data: &[u8]) -> Result<(), Error> {
        if self.connections.find(connection).is_some_and(|slot| slot.state == State::LookedUp) {
            messages::padded::<136>(data)?;
        }
        let (data, states) = (messages::padded(data)?, [State::Asked, State::Answered, State::LookedUp]);
        self.connections
            .in_state(connection, &states, |slot| slot.reject(RejectReason::CONSUMER_DEFINED, data))?;
        self.send_connection_messages()
    }

    /// Ends a connection in any state, which frees its place. One that was accepted or confirmed reports
    /// [`Disconnected`](ConnectionEvent::Disconnected) once the peer knows.
    ///
    /// As `rdma_disconnect` does, it moves the queue pair to the error state, at the next [`serve`](Self::serve):
    /// what is posted completes as flushed, and the peer reaches no more memory. Call it when the peer's
    /// `Disconnected` comes, too, to have that done on this side.
    pub fn disconnect(&mut self, connection: ConnectionId) -> Result<(), Error> {
        if self.connections.find(connection).is_some() {
            self.connections.change(connection.index(), Slot::disconnect);
        }
        self.send_connection_messages()
    }

    /// Ends every connection, and serves until the peers know, or none has been heard for four seconds.
    ///
    /// Dropping a management tells the peers too, but only once, and only as many as the card takes at once.
    pub async fn close(mut self, device: &mut Device<H>) -> Result<(), Error> {
        const SILENCE: Duration = Duration::from_secs(4);
        self.connections.listeners.retain(|_| false);
        self.connections.change_each(
            |slot| !slot.is_over(),
            |slot| {
                slot.disconnect();
                (slot.retries, slot.owner) = (slot.retries.min(3), None);
            },
        );
        let mut heard = (self.counters().received, self.platform.now());
        loop {
            self.serve(device).await?;
            while self.next_event().is_some() {}
            let now = (self.counters().received, self.platform.now());
            heard = if now.0 == heard.0 { heard } else { now };
            if self.connections.is_empty() || now.1.saturating_sub(heard.1) > SILENCE {
                return Ok(());
            }
            take_turns().await;
        }
    }

    /// The address that a queue pair asks from, and the route as it can use it.
    fn check_way<S, T>(
        &self,
        queue_pair: &QueuePair<H, S, T>,
        route: &Route,
    ) -> Result<(SourceAddress, Route), Error> {
        self.check_route(queue_pair.source(), queue_pair.endpoint().mtu, route)
    }

    /// The same for whatever sends from `source`, with a path MTU of at most `mtu`.
    fn check_route(
        &self,
        source: &SourceAddress,
        mtu: u16,
        route: &Route,
    ) -> Result<(SourceAddress, Route), Error> {
        if !self.is_active() {
            return Err(RdmaError::PortInactive.into());
        }
        let own = self.books.address(source).ok_or(RdmaError::BadAddress(ANOTHER_ADDRESS))?;
        check_address(&own, source)?;
        RdmaError::check_address(
            route.partition == own.partition,
            "the route is in another partition than the queue pair",
        )?;
        RdmaError::check_address(route.mtu >= 256, "a route's MTU is at least 256")?;
        let mtu = 1 << route.mtu.min(mtu).ilog2();
        let route = Route { mac: self.books.neighbour(route.gid).unwrap_or(route.mac), mtu, ..*route };
        // Without a MAC address, any will do to check the rest.
        let mac = if route.mac == MacAddress([0; 6]) { own.mac } else { route.mac };
        messages::to_manager(&Route { mac, ..route }).destination(&own)?;
        Ok((own, route))
    }

    async fn open(
        &mut self,
        device: &mut Device<H>,
        connection: ConnectionId,
        state: State,
        mut queue_pair: Unconnected<H>,
    ) -> Outcome<H> {
        let terms = self.connections.in_state(connection, &[state], |slot| {
            check_address(&self.books.address(&slot.own).unwrap_or(slot.own), queue_pair.source())?;
            slot.take_queue_pair(&queue_pair.endpoint(), queue_pair.watch())?;
            Ok((slot.path(&slot.route), slot.first_packets.0))
        });
        let (path, first_packet) = match terms.and_then(|terms| terms) {
            Ok(terms) => terms,
            Err(error) => return Err(Refused { error: error.into(), returned: queue_pair }),
        };
        queue_pair.start_at(first_packet);
        let mut ready = device.connect(queue_pair, path).await?;
        self.arm_first_alternate(device, connection, &mut ready).await;
        Ok(ready)
    }

    /// For a caller who is owed a queue pair. A failure shows at the next `serve`.
    fn send_soon(&mut self) {
        let _ = self.send_connection_messages();
    }
}

impl<H: Hal> Drop for Management<H> {
    /// As Linux does when a program ends, it tells each peer once, and waits for nothing.
    fn drop(&mut self) {
        if self.connections.is_empty() {
            return;
        }
        self.connections.change_each(
            |slot| !slot.is_over(),
            |slot| {
                slot.disconnect();
                slot.pacing = Pacing::Free;
            },
        );
        while self.send_connection_messages().is_ok() && self.general.spare() == 0 && self.general.reclaim() {
        }
    }
}

fn any_address(port: u16) -> Listener {
    Listener::Port((Ipv6Addr::UNSPECIFIED, port).into())
}

fn check_address(own: &SourceAddress, source: &SourceAddress) -> Result<(), RdmaError> {
    RdmaError::check_address(own.is(source) && own.gid == source.gid, ANOTHER_ADDRESS)?;
    // Another partition may have that place by now.
    (own.partition_index == source.partition_index).then_some(()).ok_or(RdmaError::PartitionMoved)
}

const ANOTHER_ADDRESS: &str = "the queue pair is not on the address that the connection manager has";
