//! Queue pairs 0 and 1, and who gets each datagram that arrives on them.

use core::fmt;

use heapless::Deque;
use mlx_fabric::{Address, Mad};
use mlx_regs::infiniband::ProcessManagementDatagram;
use mlx_regs::management::{Attribute, MadStatus, ManagementClass, Method, SubnetPacket};
use mlx_regs::queue_pair::Service as Code;
use zerocopy::{FromBytes, transmute, transmute_ref};

use super::administration::Queries;
use super::config::DEPTH;
use super::connection::{Connections, Refusals};
use super::directed::{self, Way};
use super::lane::Lane;
use super::port::{claim, read_port};
use super::transport::Inbox;
use super::{InfinibandPort, LogicalState, ManagementConfig, PERMISSIVE};
use crate::device::Control;
use crate::dma::{Platform, PrivateBox, PrivateVec, Use};
use crate::hal::Hal;
use crate::rdma::address::port;
use crate::rdma::management::{Landing, check_vacant, early_address, occupy};
use crate::rdma::{Domain, Endpoint, Gid, Origin, PORT, Path, SourceAddress};
use crate::{Device, Error, MacAddress, QueueError};

/// The bits of a port's capabilities by which others know that it has a subnet manager, and a connection manager.
pub(super) const HAS_MANAGER: u32 = 1 << 1;
const TAKES_CONNECTIONS: u32 = 1 << 16;
pub(super) const CLAIMS: u32 = HAS_MANAGER | TAKES_CONNECTIONS;
/// As Linux does, datagrams leave it to the card to put in the key of their queue pair.
pub(super) const OWN_QUEUE_KEY: u32 = 1 << 31;

/// A port's management datagrams (MADs): those of the card's own agent, of a subnet manager, of queries to the
/// subnet administrator, and of the connection manager.
///
/// Call [`serve`](Self::serve) whenever a datagram may have come, and at least ten times a second. Some cards may
/// leave it to the driver to pass a subnet manager's requests to firmware, so do that even if you need nothing else.
/// After an error, or [`Device::recover`], drop it and make a new one.
///
/// ```
/// # use mlx_core::{Config, Device, Operation};
/// # use mlx_sim::{Card, Fabric, Options, Profile};
/// # let card = Card::with_options(Profile::Cx4Infiniband, Options::new().subnet_managed(false));
/// # let (switches, delay) = (Fabric::new(), &mut card.delay());
/// # switches.attach(&card, switches.add_switch(8)[0]);
/// # let mut device = Device::open(card.hal(), Config::new()).wait(delay)?;
/// # let clock = || { card.advance(core::time::Duration::from_millis(1)); card.now() };
/// use mlx_core::infiniband::fabric::{self, Capacity, Manager};
/// use mlx_core::infiniband::{IpoibConfig, ManagementConfig};
///
/// // This port is its own subnet's manager, and then brings IPoIB up.
/// const CAPACITY: Capacity = Capacity::new(8, 1, 8);
/// let mut memory = [0; CAPACITY.bytes()];
/// let mut manager = Manager::new(&mut memory, CAPACITY, fabric::Config::new()).unwrap();
/// let mut management = device.create_management(ManagementConfig::infiniband()).wait(delay)?;
/// let mut interface = device.create_ipoib(IpoibConfig::new()).wait(delay)?;
/// while interface.mtu().is_none() {
///     management.serve(&mut device).wait(delay)?;
///     manager.step(&mut management, clock(), |event| println!("{event}"))?;
///     interface.serve(&mut device, &mut management).wait(delay)?;
/// #   assert!(card.now().as_secs() < 60);
/// }
/// assert_eq!(interface.mtu(), Some(2044));
/// # Ok::<(), mlx_core::Error>(())
/// ```
#[doc(alias = "MAD", alias = "QP0", alias = "QP1", alias = "GSI", alias = "SMI")]
pub struct Management<H: Hal> {
    /// Queue pair 0, which RoCE and virtual functions lack.
    pub(super) subnet: Option<Lane<H>>,
    pub(super) general: Lane<H>,
    /// What sends for queue pair 1 in each other partition, if anything can.
    pub(super) partitions: PrivateVec<(u16, Option<Lane<H>>)>,
    pub(super) inbox: Inbox,
    pub(super) queries: Queries,
    pub(super) connections: Connections,
    pub(super) books: PrivateBox<Books>,
    pub(super) platform: Platform,
    pub(super) domain: Domain,
}

pub(super) struct Books {
    pub(super) port: Option<InfinibandPort>,
    /// The address that it was made on, and those that the program has added.
    pub(super) first: SourceAddress,
    pub(super) added: PrivateVec<(SourceAddress, Use)>,
    pub(super) port_is_stale: bool,
    /// The device's count of port events when `port` was read.
    pub(super) port_changes: u32,
    /// The capabilities that the port should claim, and those that it does.
    pub(super) claims: (u32, u32),
    pub(super) may_claim: u32,
    /// Requests from this port to its own agent.
    pub(super) for_agent: Deque<SubnetPacket, 8>,
    /// On RoCE, where the program says that frames to each peer go. The newest is last.
    pub(super) neighbours: Deque<(Gid, MacAddress), 16>,
    /// The device's count of ended searches for neighbours, when connections last looked.
    pub(super) neighbour_changes: u32,
    pub(super) refusals: Refusals,
    pub(super) counters: ManagementCounters,
}

/// What has become of a port's management datagrams.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct ManagementCounters {
    /// All that arrived.
    pub received: u64,
    /// All that were sent.
    pub sent: u64,
    /// The requests that were handed to firmware.
    pub for_agent: u64,
    /// The queries and connection messages that were sent again, for lack of an answer.
    pub repeated: u64,
    /// Those that arrived late or twice, or that nobody here takes.
    pub unexpected: u64,
    /// Those that were cut short, or made no sense.
    pub malformed: u64,
    /// Those for which there was no room, or no way.
    pub dropped: u64,
    /// The requests that the connection manager has [refused](Management::next_refusal) by itself.
    pub refused: u64,
    /// How often one of its partitions has moved in the port's table. The management follows that, but the
    /// program's addresses and queue pairs must be made again.
    pub partition_moves: u64,
}

impl ManagementCounters {
    pub(super) fn note_sending(&mut self, is_sent: bool) {
        *if is_sent { &mut self.sent } else { &mut self.dropped } += 1;
    }
}

/// The path to a queue pair of another port on the subnet.
pub(super) fn local_path(lid: u16, queue_pair: u32, level: u8) -> Path {
    let mut peer = Endpoint::new(Gid::default(), queue_pair);
    (peer.lid, peer.queue_key) = (lid, OWN_QUEUE_KEY);
    Path::to(peer).service_level(level)
}

fn path_back(origin: &Origin) -> Path {
    let mut path = local_path(origin.lid, origin.queue_pair, origin.service_level);
    path.peer.gid = origin.gid.unwrap_or_default();
    path.global(origin.gid.is_some())
}

/// Whether it is one of those that Linux hands to firmware.
pub(super) fn is_for_agent(packet: &SubnetPacket) -> bool {
    use ManagementClass as Class;
    match (packet.mgmt_class(), packet.method()) {
        (Class::LID_ROUTED | Class::DIRECTED, Method::GET | Method::SET | Method::TRAP_REPRESS) => {
            packet.attr_id() != Attribute::MANAGER_INFO
        }
        (Class::PERFORMANCE | Class::FIRST_VENDOR | Class::SECOND_VENDOR | Class::CONGESTION, method) => {
            matches!(method, Method::GET | Method::SET)
        }
        _ => false,
    }
}

impl<H: Hal> Device<H> {
    /// Takes the port's queue pairs for management. A function has only one set, so drop any earlier one first.
    pub async fn create_management(&mut self, config: ManagementConfig<'_>) -> Result<Management<H>, Error> {
        check_vacant(self.engine())?;
        let domain = self.create_domain().await?;
        let (own, port, guid, context);
        let address = if let Some(address) = config.address {
            let reason = "on InfiniBand, use ManagementConfig::infiniband";
            let MacAddress([a, b, c, d, e, f]) = address.mac().ok_or(Error::Invalid { reason })?;
            (port, guid, context) = (None, u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f]), None);
            address
        } else {
            let control = self.control().await;
            own = early_address(control).await?;
            let found = read_port(control).await?;
            // As in Linux, a port of several planes has no QP0 of its own.
            let rights = port::context(control).await.map(|it| {
                (it.has_smi() && it.num_port_plane() == 0, it.cap_mask1_field_select(), it.cap_mask1())
            })?;
            (port, guid, context) = (Some(found), found.node_guid, Some(rights));
            &own
        };
        let platform = self.engine().platform.clone();
        let (may_claim, claimed) = context.map_or((0, 0), |it| (it.1, it.2));
        let wanted = if config.connections > 0 { may_claim & TAKES_CONNECTIONS } else { 0 };
        // An earlier one may have left its claims standing.
        let claims = (wanted, claimed & may_claim & CLAIMS);
        let seed = (platform.now().as_nanos() as u32 ^ guid as u32).wrapping_mul(0x9e37_79b1);
        let connections = Connections::new(
            &platform,
            config.connections,
            (guid, address.source, &self.info().general),
            seed,
        )?;
        let subnet = match context {
            Some((true, ..)) => {
                Some(Lane::open(self, &domain, address, config.lane(Code::SUBNET_MANAGEMENT)).await?)
            }
            _ => None,
        };
        let general = Lane::open(self, &domain, address, config.lane(Code::GENERAL_MANAGEMENT)).await?;
        occupy(self.control().await, general.pair.watch())?;
        let books = Books {
            port,
            first: address.source,
            added: PrivateVec::new(&platform),
            port_is_stale: true,
            port_changes: 0,
            claims,
            may_claim,
            for_agent: Deque::new(),
            neighbours: Deque::new(),
            neighbour_changes: 0,
            refusals: Deque::new(),
            counters: ManagementCounters::default(),
        };
        Ok(Management {
            subnet,
            general,
            partitions: PrivateVec::new(&platform),
            inbox: Inbox::new(&platform)?,
            queries: Queries::new(&platform, seed)?,
            connections,
            books: PrivateBox::new(&platform, books)?,
            platform,
            domain,
        })
    }
}

impl<H: Hal> Management<H> {
    /// Deals with what has arrived, and repeats what is overdue. It waits for nothing but firmware.
    pub async fn serve(&mut self, device: &mut Device<H>) -> Result<(), Error> {
        let control = device.control().await;
        self.domain.check(control)?;
        self.update_claims(control).await?;
        while let Some(request) = self.books.for_agent.pop_front() {
            self.consult_agent(control, &request, local_path(PERMISSIVE, 0, 0)).await?;
        }
        for on_subnet_lane in [true, false] {
            for _ in 0..if on_subnet_lane { DEPTH } else { self.general.receives() } {
                let lane = if on_subnet_lane { self.subnet.as_mut() } else { Some(&mut self.general) };
                let Some(lane) = lane else { break };
                let Some((buffer, origin)) = lane.next()? else { break };
                let (packet, landing) = (SubnetPacket::read_from_bytes(&buffer).ok(), lane.pair.landing());
                lane.post(buffer)?;
                self.books.counters.received += 1;
                match packet.and_then(|packet| admit(packet, on_subnet_lane)) {
                    Some(packet) if is_for_agent(&packet) && self.port().is_some() => {
                        self.consult_agent(control, &packet, path_back(&origin)).await?;
                    }
                    Some(packet) => self.deliver(control, &packet, (&origin, landing))?,
                    None => self.books.counters.malformed += 1,
                }
            }
        }
        let changes = control.port_changes;
        if self.port().is_some() && (self.books.port_is_stale || self.books.port_changes != changes) {
            if self.books.port_changes != changes {
                self.follow_partitions(device).await?;
            }
            self.books.port = Some(read_port(device.control().await).await?);
            (self.books.port_is_stale, self.books.port_changes) = (false, changes);
        }
        self.send_queries()?;
        self.serve_connections(device).await
    }

    /// The InfiniBand port, as of the last call of [`serve`](Self::serve). RoCE has none.
    pub fn port(&self) -> Option<&InfinibandPort> {
        self.books.port.as_ref()
    }

    /// Whether a subnet manager has made the port active. A RoCE port needs none.
    pub fn is_active(&self) -> bool {
        self.port().is_none_or(|port| port.state == LogicalState::ACTIVE)
    }

    /// The datagrams since it was made.
    pub fn counters(&self) -> ManagementCounters {
        self.books.counters
    }

    /// Asks for one event when a datagram arrives. Returns `true` if [`serve`](Self::serve), or a subnet manager,
    /// has work already.
    pub fn arm(&mut self) -> Result<bool, QueueError> {
        let on_subnet_lane = self.subnet.as_mut().map_or(Ok(false), |lane| lane.pair.arm())?;
        let (wanted, claimed) = self.books.claims;
        let for_manager = wanted & HAS_MANAGER != 0 && !self.inbox.is_empty();
        Ok(self.general.pair.arm()?
            || on_subnet_lane
            || for_manager
            || wanted != claimed
            || self.connections.has_work()
            || !self.books.for_agent.is_empty())
    }

    async fn update_claims(&mut self, control: &mut Control) -> Result<(), Error> {
        let (wanted, claimed) = self.books.claims;
        if wanted != claimed {
            claim(control, self.domain.lease.claim(), wanted ^ claimed, wanted).await?;
            self.books.claims.1 = wanted;
        }
        Ok(())
    }

    async fn consult_agent(
        &mut self,
        control: &mut Control,
        request: &SubnetPacket,
        back: Path,
    ) -> Result<(), Error> {
        self.books.counters.for_agent += 1;
        let mut command = ProcessManagementDatagram::default();
        *command.set_port(PORT).mad_mut() = transmute!(*request);
        match control.query(&command).await {
            Ok(_) if request.method() == Method::TRAP_REPRESS => Ok(()),
            Ok(response) => self.respond(response, back),
            Err(error) => error.unless_refused().map(|()| self.books.counters.malformed += 1),
        }
    }

    fn respond(&mut self, mut response: SubnetPacket, back: Path) -> Result<(), Error> {
        let is_directed = response.mgmt_class() == ManagementClass::DIRECTED;
        match if is_directed { directed::depart(response.set_returning(true)) } else { Some(Way::Wire) } {
            Some(Way::Wire) => return self.post(back, transmute_ref!(&response)),
            Some(Way::Here) => self.keep(Address::DIRECTED, transmute!(response)),
            None => self.books.counters.malformed += 1,
        }
        Ok(())
    }

    /// Passes on a datagram that is not for firmware.
    fn deliver(
        &mut self,
        control: &Control,
        packet: &SubnetPacket,
        (origin, landing): (&Origin, Landing),
    ) -> Result<(), Error> {
        let (mad, class, method): (&Mad, _, _) =
            (transmute_ref!(packet), packet.mgmt_class(), packet.method());
        let is_from_manager = self.port().is_some_and(|port| port.manager_lid == origin.lid);
        let has_manager = self.books.claims.0 & HAS_MANAGER != 0;
        let is_from_agent = matches!(class, ManagementClass::PERFORMANCE | ManagementClass::CONGESTION);
        let manages =
            class.is_subnet_management() || class == ManagementClass::ADMINISTRATION || is_from_agent;
        if class == ManagementClass::ADMINISTRATION
            && is_from_manager
            && self.queries.accept(transmute_ref!(mad))
        {
            // It was the answer to a query.
        } else if (class, method) == (ManagementClass::CONNECTION, Method::SEND) {
            self.take_connection_message(control, mad, (origin, landing))?;
        } else if has_manager && manages {
            let mut from = Address::new(origin.lid, origin.queue_pair);
            from.service_level = origin.service_level;
            self.keep(from, *mad);
        } else {
            self.books.counters.unexpected += 1;
            if matches!(method, Method::GET | Method::SET) {
                let refusal =
                    *{ *packet }.set_method(Method::GET_RESPONSE).set_status(MadStatus::BAD_ATTRIBUTE);
                self.respond(refusal, path_back(origin))?;
            }
        }
        Ok(())
    }

    pub(super) fn keep(&mut self, from: Address, mad: Mad) {
        self.books.counters.dropped += u64::from(!self.inbox.push(from, mad));
    }

    /// Sends a datagram. One that has no room or no way is lost, as it could be further on.
    pub(super) fn post(&mut self, mut to: Path, mad: &Mad) -> Result<(), Error> {
        to.peer.mac = self.books.neighbour(to.peer.gid).unwrap_or(to.peer.mac);
        let header: &SubnetPacket = transmute_ref!(mad);
        let is_for_subnet = header.mgmt_class().is_subnet_management();
        let lane = if is_for_subnet { self.subnet.as_mut() } else { Some(&mut self.general) };
        let is_sent = lane.map_or(Ok(false), |lane| lane.send_copy(lane.pair.destination(to).ok(), mad))?;
        self.books.counters.note_sending(is_sent);
        Ok(())
    }
}

/// Checks that a datagram is in its place, and takes it to the end of its route.
fn admit(mut packet: SubnetPacket, on_subnet_lane: bool) -> Option<SubnetPacket> {
    (packet.base_version() == 1 && packet.mgmt_class().is_subnet_management() == on_subnet_lane)
        .then_some(())?;
    if packet.mgmt_class() == ManagementClass::DIRECTED {
        directed::arrive(&mut packet)?;
    }
    Some(packet)
}

impl<H: Hal> fmt::Debug for Management<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Management").field("port", &self.port()).finish_non_exhaustive()
    }
}
