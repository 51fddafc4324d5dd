//! A port with an IP address: its connection manager, its way of finding peers, and their rebuilding after a reset.

use core::future::poll_fn;
use core::net::{IpAddr, SocketAddr};
use core::task::Poll;
use core::time::Duration;

use heapless::{Deque, Vec};
use mlx_core::hal::Hal;
use mlx_core::infiniband::{
    ConnectConfig, ConnectionEvent, ConnectionId, Ipoib, IpoibConfig, Management, ManagementConfig, Refusal,
    Route,
};
use mlx_core::interrupt::Interrupt;
use mlx_core::rdma::{
    AddressConfig, Buffer, Domain, Gid, Idle, LocalAddress, QueuePair, QueuePairConfig, RdmaError, Reliable,
};
use mlx_core::{Device, Event, EventQueue, EventQueueConfig};

use crate::Error;

const MOST_CONNECTIONS: usize = 128;
/// IPoIB only finds and answers neighbours here.
const IPOIB_BUFFERS: usize = 16;
const FIRST_DYNAMIC_PORT: u16 = 49_152;

/// The address and size of a [`Node`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct NodeConfig {
    ip: IpAddr,
    gateway: Option<(u8, IpAddr)>,
    connections: usize,
    vector: Option<u16>,
}

impl NodeConfig {
    /// With that address on RoCE, or on IPoIB in the default partition. Every peer is looked for on the link.
    pub const fn new(ip: IpAddr) -> Self {
        Self { ip, gateway: None, connections: 16, vector: None }
    }

    /// On RoCE, reaches peers that do not share the address's first `prefix_length` bits through `gateway`.
    pub const fn gateway(mut self, prefix_length: u8, gateway: IpAddr) -> Self {
        self.gateway = Some((prefix_length, gateway));
        self
    }

    /// How many connections there can be, up to 128: 16 by default. One that was lost keeps its place for a while.
    pub const fn connections(mut self, connections: usize) -> Self {
        self.connections = connections;
        self
    }

    /// Lets the node and its links be armed, to raise that MSI-X vector.
    pub const fn vector(mut self, vector: u16) -> Self {
        self.vector = Some(vector);
        self
    }
}

/// What a connection is made to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remote {
    /// A listener of rdma_cm.
    Port(SocketAddr),
    /// A listener for an InfiniBand service id.
    Service {
        /// The address of its port.
        gid: Gid,
        /// The id.
        id: u64,
    },
}

/// A peer's request, for [`Link::accept`](crate::Link::accept) or [`Node::reject`].
#[derive(Clone, Copy, Debug)]
pub struct Incoming {
    /// The peer's IP address and port, as it gives them.
    pub from: SocketAddr,
    /// What it asks for.
    pub to: SocketAddr,
    /// The address of its port, which is where the connection's packets go.
    pub gid: Gid,
    pub(crate) connection: Connection,
}

/// Something that a [`Node`] has dealt with, for a log.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Notice {
    /// An event of the device.
    Device(Event),
    /// The node has started again after this failure, and its connections have ended.
    Restarted(mlx_core::Error),
    /// The connection manager has refused a request by itself.
    Refused(Refusal),
}

/// A connection of one generation's connection manager.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Connection {
    id: ConnectionId,
    generation: u32,
}

/// How far a connection has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Asking,
    Accepted,
    Established,
    Rejected(mlx_core::infiniband::RejectReason),
    Unanswered,
    Unreachable,
    Ended,
}

/// A PD of one link's own, so that no peer can use a key that was lent to another.
pub(crate) struct Realm {
    pub(crate) domain: Domain,
    pub(crate) serial: u64,
    pub(crate) generation: u32,
}

/// All that a recovery ends.
struct Parts<H: Hal> {
    ipoib: Option<Ipoib<H>>,
    management: Management<H>,
    /// On InfiniBand each queue pair takes its own, since a subnet manager may change it.
    address: Option<LocalAddress>,
    /// For queue pairs that nothing is lent through.
    domain: Domain,
}

/// A port with an IP address, on which any of the protocols make and take connections.
///
/// It takes the device's events and its connection manager. If the device was opened with
/// [`Config::recoverable`](mlx_core::Config::recoverable), it also recovers a card that has failed.
pub struct Node<'d, H: Hal> {
    device: &'d mut Device<H>,
    config: NodeConfig,
    parts: Option<Parts<H>>,
    events: Option<EventQueue>,
    /// Why the device needs a recovery.
    failure: Option<mlx_core::Error>,
    generation: u32,
    /// By each connection's index.
    progress: [Option<(ConnectionId, Progress)>; MOST_CONNECTIONS],
    listening: Vec<u16, 4>,
    requests: Deque<Incoming, 8>,
    notices: Deque<Notice, 4>,
    last_port: u16,
    realms: u64,
}

impl<'d, H: Hal> Node<'d, H> {
    /// Takes the address. The link need not be up yet.
    pub async fn new(device: &'d mut Device<H>, config: NodeConfig) -> Result<Self, Error> {
        if !(1..=MOST_CONNECTIONS).contains(&config.connections) {
            return Err(Error::Invalid("a node has from 1 to 128 connections"));
        }
        if config.gateway.is_some() && !device.info().is_ethernet() {
            return Err(Error::Invalid("a gateway is for RoCE, and the port runs InfiniBand"));
        }
        let mut events = None;
        if let Some(vector) = config.vector {
            // A dropped queue pair keeps its place until the device's next call.
            let config = EventQueueConfig::new(vector).queues(2 * config.connections + 8);
            events = Some(device.create_event_queue(config).await?);
        }
        let mut node = Self {
            last_port: device.hal().now().as_micros() as u16,
            device,
            config,
            parts: None,
            events,
            failure: None,
            generation: 0,
            progress: [None; MOST_CONNECTIONS],
            listening: Vec::new(),
            requests: Deque::new(),
            notices: Deque::new(),
            realms: 0,
        };
        node.serve().await?;
        Ok(node)
    }

    /// Does the upkeep of the device and the connection manager. It waits for nothing but firmware.
    ///
    /// It fails only if the card has, and cannot be recovered. A later call tries again.
    pub async fn serve(&mut self) -> Result<(), Error> {
        self.take_device_events();
        // Whoever met the timeout may have had nobody to tell, and only a reset takes the command back.
        if let Err(timeout @ mlx_core::Error::Timeout { .. }) = self.device.settle().await {
            self.failure.get_or_insert(timeout);
        }
        if let Some(failure) = self.failure {
            self.stop(failure);
            match self.device.recover().await {
                Err(mlx_core::Error::Invalid { .. }) => return Err(failure.into()),
                recovered => recovered?,
            }
            self.failure = None;
        }
        if self.parts.is_none() {
            self.parts = Some(self.build().await?);
        }
        if let Err(error) = self.serve_parts().await {
            self.stop(error);
        }
        Ok(())
    }

    /// Lets other tasks run, and serves: the body of a loop that waits.
    pub async fn pause(&mut self) -> Result<(), Error> {
        take_turns().await;
        self.serve().await
    }

    /// Asks for an interrupt when [`serve`](Self::serve) has work. Returns `true` if it has already, or if the node has
    /// no [vector](NodeConfig::vector). The device's own events raise vector 0.
    ///
    /// `links` arms all else that should end the sleep. Wake ten times a second too, for timeouts.
    pub fn arm(&mut self, links: impl FnOnce() -> bool) -> bool {
        let (Some(events), Some(parts)) = (&mut self.events, &mut self.parts) else { return true };
        while events.poll().is_some() {}
        parts.arm() | links() | self.device.arm() | events.arm().unwrap_or(true)
    }

    /// The same, and sleeps until `interrupt` is woken. It may end for no reason.
    pub async fn sleep(&mut self, interrupt: &Interrupt, links: impl FnOnce() -> bool) {
        let (Some(events), Some(parts)) = (&mut self.events, &mut self.parts) else {
            return take_turns().await;
        };
        let arm = || Ok::<_, Error>(parts.arm() | links() | self.device.arm());
        if events.sleep(interrupt, arm).await.is_err() {
            take_turns().await;
        }
    }

    /// Ends every connection, and waits up to four seconds until the peers know.
    pub async fn close(mut self) -> Result<(), Error> {
        let Some(Parts { management, ipoib, .. }) = self.parts.take() else { return Ok(()) };
        drop(ipoib);
        Ok(management.close(self.device).await?)
    }

    /// The oldest of the last four notices.
    pub fn next_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    /// The card.
    pub fn device(&mut self) -> &mut Device<H> {
        self.device
    }

    /// The platform's clock.
    pub fn now(&self) -> Duration {
        self.device.hal().now()
    }

    /// Its IP address.
    pub fn ip(&self) -> IpAddr {
        self.config.ip
    }

    /// Its port's global address. On InfiniBand the prefix is right once the node [is up](Self::is_up).
    pub fn gid(&self) -> Gid {
        let port = self.parts.as_ref().and_then(|parts| parts.management.port());
        port.map_or(self.config.ip.into(), |port| port.gid)
    }

    /// Whether the port runs InfiniBand.
    pub fn is_infiniband(&self) -> bool {
        !self.device.info().is_ethernet()
    }

    /// Whether peers can find it. On InfiniBand that takes a subnet manager; on RoCE the link is not looked at.
    pub fn is_up(&self) -> bool {
        self.parts.as_ref().is_some_and(|parts| parts.ipoib.as_ref().is_none_or(|it| it.mtu().is_some()))
    }

    /// How often it has started again. Links and keys of an earlier generation are of no more use, while buffers are.
    pub fn generation(&self) -> u32 {
        self.generation
    }

    /// A buffer of that length. [`Device::create_buffers`] makes many at once.
    pub fn buffer(&self, bytes: usize) -> Result<Buffer, Error> {
        self.device.create_buffers(1, bytes)?.next().ok_or(Error::Invalid("no buffer was made"))
    }

    /// Takes requests for this port, as one of up to four. Keep calling [`next_request`](Self::next_request) for it.
    pub fn listen(&mut self, port: u16) -> Result<(), Error> {
        if self.listening.contains(&port) {
            return Err(Error::Invalid("the node listens on that port already"));
        }
        if let Some(parts) = self.parts.as_mut().filter(|_| !self.listening.is_full()) {
            parts.management.listen(port)?;
        }
        self.listening.push(port).map_err(|_| Error::Invalid("a node listens on up to four ports"))
    }

    /// Undoes [`listen`](Self::listen). Connections stay.
    pub fn stop_listening(&mut self, port: u16) {
        while let Some(incoming) = self.next_request(port) {
            self.reject(incoming, &[]);
        }
        self.listening.retain(|&other| other != port);
        if let Some(parts) = &mut self.parts {
            parts.management.stop_listening(port);
        }
    }

    /// The oldest request for that port.
    pub fn next_request(&mut self, port: u16) -> Option<Incoming> {
        let mut found = None;
        for _ in 0..self.requests.len() {
            match self.requests.pop_front()? {
                incoming if found.is_none() && incoming.to.port() == port => found = Some(incoming),
                other => drop(self.requests.push_back(other)),
            }
        }
        found
    }

    /// The private data of a request, padded with zeros. It is empty if the peer has given up.
    pub fn request_data(&self, incoming: &Incoming) -> &[u8] {
        self.peer_data(incoming.connection)
    }

    /// Refuses a request, with up to 148 bytes of private data.
    pub fn reject(&mut self, incoming: Incoming, data: &[u8]) {
        if let Ok((management, _)) = self.manager_of(incoming.connection)
            && management.reject(incoming.connection.id, data).is_err()
        {
            self.disconnect(incoming.connection);
        }
    }

    fn note(&mut self, notice: Notice) {
        if self.notices.is_full() {
            self.notices.pop_front();
        }
        let _ = self.notices.push_back(notice);
    }

    fn take_device_events(&mut self) {
        while let Some(event) = self.device.poll() {
            if let Event::CompletionsLost { .. } | Event::EventsLost = event {
                self.failure.get_or_insert(mlx_core::QueueError::CompletionsLost.into());
            }
            self.note(Notice::Device(event));
        }
        self.failure = self.failure.or(self.device.health().err());
    }

    fn stop(&mut self, cause: mlx_core::Error) {
        if self.parts.take().is_some() {
            self.generation = self.generation.wrapping_add(1);
            self.progress.fill(None);
            self.requests.clear();
            self.note(Notice::Restarted(cause));
        }
    }

    async fn build(&mut self) -> Result<Parts<H>, mlx_core::Error> {
        let (device, NodeConfig { ip, gateway, connections, .. }) = (&mut *self.device, self.config);
        if let Some(events) = &mut self.events {
            events.recover(device)?;
        }
        let domain = device.create_domain().await?;
        let (mut address, mut ipoib) = (None, None);
        if device.info().is_ethernet() {
            let address = address.insert(device.create_address(AddressConfig::Roce(ip)).await?);
            if let Some((prefix_length, gateway)) = gateway {
                device.set_gateway(address, prefix_length, gateway).await?;
            }
        } else {
            let config =
                self.events.iter().fold(IpoibConfig::new().depth(IPOIB_BUFFERS), IpoibConfig::notify);
            ipoib.insert(device.create_ipoib(config).await?).add_address(ip, 0)?;
        }
        let config = address.as_ref().map_or(ManagementConfig::infiniband(), ManagementConfig::roce);
        let config = self.events.iter().fold(config.connections(connections), ManagementConfig::notify);
        let mut management = device.create_management(config).await?;
        self.listening.iter().try_for_each(|&port| management.listen(port))?;
        Ok(Parts { ipoib, management, address, domain })
    }

    async fn serve_parts(&mut self) -> Result<(), mlx_core::Error> {
        let Some(Parts { management, ipoib, .. }) = &mut self.parts else { return Ok(()) };
        management.serve(self.device).await?;
        if let Some(ipoib) = ipoib {
            for _ in 0..IPOIB_BUFFERS {
                if ipoib.receive()?.is_none() {
                    break;
                }
            }
            ipoib.serve(self.device, management).await?;
        }
        // Further requests wait in the connection manager, unless nobody has taken one since the last call: they would
        // hold up the events of every connection.
        let is_neglected = self.requests.is_full();
        while (is_neglected || !self.requests.is_full())
            && let Some((id, event)) = management.next_event()
        {
            let progress = match event {
                ConnectionEvent::Requested { .. } if is_neglected => {
                    management.reject(id, &[])?;
                    continue;
                }
                ConnectionEvent::Requested { from, to, gid, .. } => {
                    let connection = Connection { id, generation: self.generation };
                    let _ = self.requests.push_back(Incoming { from, to, gid, connection });
                    Progress::Asking
                }
                ConnectionEvent::Accepted => Progress::Accepted,
                ConnectionEvent::Established => Progress::Established,
                ConnectionEvent::Rejected(reason) => Progress::Rejected(reason),
                ConnectionEvent::TimedOut => Progress::Unanswered,
                ConnectionEvent::Unreachable => Progress::Unreachable,
                ConnectionEvent::Disconnected => Progress::Ended,
                ConnectionEvent::AlternateProposed => {
                    management.refuse_alternate(id)?;
                    continue;
                }
                _ => continue,
            };
            self.progress.get_mut(id.index()).into_iter().for_each(|place| *place = Some((id, progress)));
        }
        if let Some(refusal) = management.next_refusal() {
            self.note(Notice::Refused(refusal));
        }
        Ok(())
    }
}

/// What links and loans are made with.
impl<H: Hal> Node<'_, H> {
    pub(crate) async fn create_realm(&mut self) -> Result<Realm, Error> {
        self.realms += 1;
        Ok(Realm {
            domain: self.device.create_domain().await?,
            serial: self.realms,
            generation: self.generation,
        })
    }

    pub(crate) async fn create_pair(
        &mut self,
        realm: Option<&Realm>,
        config: QueuePairConfig<'static, Reliable>,
    ) -> Result<QueuePair<H, Reliable, Idle>, Error> {
        let Parts { domain, address, .. } = self.parts.as_ref().ok_or(Error::Restarted)?;
        let present;
        let address = match address {
            Some(address) => address,
            None => {
                present = self.device.create_address(AddressConfig::Infiniband).await?;
                &present
            }
        };
        let config = self.events.iter().fold(config, QueuePairConfig::notify);
        Ok(self
            .device
            .create_queue_pair(realm.map_or(domain, |realm| &realm.domain), address, config)
            .await?)
    }

    /// Serves until the way to `remote` is known.
    pub(crate) async fn find_route(&mut self, remote: &Remote, deadline: Duration) -> Result<Route, Error> {
        loop {
            let is_up = self.is_up();
            match (&mut self.parts, remote) {
                (Some(Parts { ipoib: None, .. }), Remote::Port(to)) => return Ok(Route::to_ip(to.ip())),
                (Some(Parts { ipoib: None, .. }), Remote::Service { gid, .. }) => {
                    return Ok(Route::to_ip(gid.ip()));
                }
                (Some(Parts { ipoib: Some(ipoib), .. }), Remote::Port(to)) => {
                    if let Some(route) = ipoib.resolve(to.ip()) {
                        return Ok(route);
                    }
                }
                (Some(Parts { management, .. }), Remote::Service { gid, .. }) if management.is_active() => {
                    let query = management.find_route(*gid)?;
                    return Ok(management.wait_for(self.device, query).await?);
                }
                _ => {}
            }
            if self.now() > deadline {
                return Err(if is_up { Error::Unreachable } else { RdmaError::PortInactive.into() });
            }
            self.pause().await?;
        }
    }

    pub(crate) fn ask(
        &mut self,
        pair: &QueuePair<H, Reliable, Idle>,
        (remote, route): (&Remote, &Route),
        data: &[u8],
    ) -> Result<Connection, Error> {
        self.last_port = self.last_port.wrapping_add(1) | FIRST_DYNAMIC_PORT;
        let config = match *remote {
            Remote::Port(to) => ConnectConfig::to_port(route, ((self.config.ip, self.last_port).into(), to)),
            Remote::Service { id, .. } => ConnectConfig::to_service(route, id),
        };
        let management = &mut self.parts.as_mut().ok_or(Error::Restarted)?.management;
        let connection =
            Connection { id: management.connect_with(pair, config.data(data))?, generation: self.generation };
        self.set_progress(connection, Progress::Asking);
        Ok(connection)
    }

    pub(crate) async fn confirm(
        &mut self,
        connection: Connection,
        pair: QueuePair<H, Reliable, Idle>,
    ) -> Result<QueuePair<H, Reliable>, Error> {
        let (management, device) = self.manager_of(connection)?;
        let pair = management.confirm(device, connection.id, pair).await?;
        self.set_progress(connection, Progress::Established);
        Ok(pair)
    }

    pub(crate) async fn accept(
        &mut self,
        connection: Connection,
        pair: QueuePair<H, Reliable, Idle>,
        data: &[u8],
    ) -> Result<QueuePair<H, Reliable>, Error> {
        let (management, device) = self.manager_of(connection)?;
        Ok(management.accept(device, connection.id, pair, data).await?)
    }

    pub(crate) fn disconnect(&mut self, connection: Connection) {
        if let Ok((management, _)) = self.manager_of(connection) {
            // A failure of the management shows again when it is served.
            let _ = management.disconnect(connection.id);
        }
    }

    pub(crate) fn progress(&self, connection: Connection) -> Result<Progress, Error> {
        match self.progress.get(connection.id.index()) {
            _ if connection.generation != self.generation => Err(Error::Restarted),
            Some(&Some((id, progress))) if id == connection.id => Ok(progress),
            _ => Ok(Progress::Ended),
        }
    }

    pub(crate) fn peer_data(&self, connection: Connection) -> &[u8] {
        let parts = self.parts.as_ref().filter(|_| connection.generation == self.generation);
        parts.map_or(&[], |parts| parts.management.peer_data(connection.id))
    }

    fn set_progress(&mut self, Connection { id, .. }: Connection, progress: Progress) {
        self.progress.get_mut(id.index()).into_iter().for_each(|place| *place = Some((id, progress)));
    }

    fn manager_of(&mut self, connection: Connection) -> Result<(&mut Management<H>, &mut Device<H>), Error> {
        let parts = self.parts.as_mut().filter(|_| connection.generation == self.generation);
        Ok((&mut parts.ok_or(Error::Restarted)?.management, self.device))
    }
}

impl<H: Hal> Parts<H> {
    /// A queue that cannot be armed has failed, which is work for `serve`.
    fn arm(&mut self) -> bool {
        self.management.arm().unwrap_or(true) | self.ipoib.as_mut().is_some_and(|it| it.arm().unwrap_or(true))
    }
}

impl<H: Hal> core::fmt::Debug for Node<'_, H> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Node").field("config", &self.config).finish_non_exhaustive()
    }
}

/// Lets other tasks run, and asks to go on at once.
pub(crate) fn take_turns() -> impl Future<Output = ()> {
    let mut turn = Poll::Pending;
    poll_fn(move |context| {
        if turn.is_pending() {
            context.waker().wake_by_ref();
        }
        core::mem::replace(&mut turn, Poll::Ready(()))
    })
}
