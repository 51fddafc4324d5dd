//! Hosts that take turns to serve their ports. The `management` fuzz target uses it too.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use mlx_core::infiniband::fabric::{self, Capacity, Manager};
use mlx_core::infiniband::{
    ConnectionEvent, ConnectionId, InfinibandPort, Ipoib, IpoibConfig, Management, ManagementConfig, Route,
};
use mlx_core::rdma::{AddressConfig, Domain, Idle, LocalAddress, QueuePair, QueuePairConfig, Reliable};
use mlx_core::{Config, Device, MacAddress, Operation};
use mlx_sim::{Card, Fabric, Options, Profile, SimHal, SwitchPort};

const CAPACITY: Capacity = Capacity::new(8, 6, 8).policy(16, 4);
const PATIENCE: Duration = Duration::from_secs(100);

pub(crate) fn manager_memory() -> Vec<u8> {
    vec![0; CAPACITY.bytes()]
}

/// A port that nothing has configured, and that leaves all that it can to the driver.
pub(crate) fn options() -> Options {
    Options::new().boot_pages(1).init_pages(2).subnet_managed(false).agent_answers_unaided(false)
}

pub(crate) fn ip(host: usize) -> IpAddr {
    [192, 0, 2, 1 + host as u8].into()
}

pub(crate) fn ipv6(host: usize) -> IpAddr {
    [0x2001, 0xdb8, 0, 0, 0, 0, 0, 1 + host as u16].into()
}

/// An IP packet that holds a UDP datagram.
pub(crate) fn packet(from: IpAddr, to: IpAddr, payload: &[u8]) -> Vec<u8> {
    let headers = match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => etherparse::PacketBuilder::ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => etherparse::PacketBuilder::ipv6(from.octets(), to.octets(), 64),
        _ => panic!("{from} and {to} are of different versions"),
    };
    let mut packet = Vec::new();
    headers.udp(7, 7).write(&mut packet, payload).unwrap();
    packet
}

pub(crate) struct Host<'m> {
    pub(crate) card: Card,
    pub(crate) device: Device<SimHal>,
    pub(crate) management: Management<SimHal>,
    pub(crate) domain: Domain,
    /// On InfiniBand, it is made with the first queue pair.
    pub(crate) address: Option<LocalAddress>,
    pub(crate) manager: Option<Manager<'m>>,
    /// What the manager has reported.
    pub(crate) reports: Vec<fabric::Event>,
    pub(crate) ipoib: Option<Ipoib<SimHal>>,
    /// What the interface has received.
    pub(crate) packets: Vec<Vec<u8>>,
}

impl<'m> Host<'m> {
    pub(crate) fn on(card: Card, index: usize) -> Self {
        let delay = &mut card.delay();
        let mut device = Device::open(card.hal(), Config::new()).wait(delay).unwrap();
        let roce = AddressConfig::Roce(ip(index));
        let address = device.info().is_ethernet().then(|| device.create_address(roce).wait(delay).unwrap());
        let config = address.as_ref().map_or(ManagementConfig::infiniband(), ManagementConfig::roce);
        Self {
            management: device.create_management(config.connections(2)).wait(delay).unwrap(),
            domain: device.create_domain().wait(delay).unwrap(),
            card,
            device,
            address,
            manager: None,
            reports: Vec::new(),
            ipoib: None,
            packets: Vec::new(),
        }
    }

    /// Makes its management anew, for so many connections.
    pub(crate) fn with_room_for(self, connections: usize) -> Self {
        let Self { mut device, management, .. } = self;
        drop(management);
        let address = self.address.as_ref().filter(|_| device.info().is_ethernet());
        let config =
            address.map_or(ManagementConfig::infiniband(), ManagementConfig::roce).connections(connections);
        let management = device.create_management(config).wait(&mut self.card.delay()).unwrap();
        Self { device, management, ..self }
    }

    pub(crate) fn manage(&mut self, memory: &'m mut [u8], config: fabric::Config) {
        self.manager = Some(Manager::new(memory, CAPACITY, config).unwrap());
    }

    pub(crate) fn port(&self) -> InfinibandPort {
        *self.management.port().unwrap()
    }

    pub(crate) fn interface(&mut self) -> &mut Ipoib<SimHal> {
        self.ipoib.as_mut().unwrap()
    }

    pub(crate) fn idle(&mut self) -> QueuePair<SimHal, Reliable, Idle> {
        self.create(QueuePairConfig::reliable())
    }

    pub(crate) fn create(
        &mut self,
        config: QueuePairConfig<'_, Reliable>,
    ) -> QueuePair<SimHal, Reliable, Idle> {
        let (device, delay) = (&mut self.device, &mut self.card.delay());
        let address = self
            .address
            .get_or_insert_with(|| device.create_address(AddressConfig::Infiniband).wait(delay).unwrap());
        device.create_queue_pair(&self.domain, address, config).wait(delay).unwrap()
    }

    fn serve(&mut self) {
        let delay = &mut self.card.delay();
        self.management.serve(&mut self.device).wait(delay).unwrap();
        if let Some(manager) = &mut self.manager {
            manager.step(&mut self.management, self.card.now(), |event| self.reports.push(event)).unwrap();
        }
        if let Some(ipoib) = &mut self.ipoib {
            while let Some(packet) = ipoib.receive().unwrap() {
                self.packets.push(packet.into());
            }
            ipoib.serve(&mut self.device, &mut self.management).wait(delay).unwrap();
        }
    }
}

pub(crate) struct Subnet<'m> {
    pub(crate) fabric: Fabric,
    /// Where each host is plugged in.
    pub(crate) ports: Vec<SwitchPort>,
    pub(crate) hosts: Vec<Host<'m>>,
}

impl Subnet<'_> {
    /// With a host at each of `ports`.
    pub(crate) fn new(fabric: Fabric, ports: Vec<SwitchPort>, options: &Options) -> Self {
        let host = |(index, &port)| {
            let card = Card::with_options(Profile::Cx4Infiniband, options.clone());
            fabric.attach(&card, port);
            Host::on(card, index)
        };
        Self { hosts: ports.iter().enumerate().map(host).collect(), fabric, ports }
    }

    pub(crate) fn star(hosts: usize, options: &Options) -> Self {
        let fabric = Fabric::new();
        let ports = fabric.add_switch(8)[..hosts].to_vec();
        Self::new(fabric, ports, options)
    }

    /// Two cards and a cable.
    pub(crate) fn pair(profile: Profile, options: &Options) -> Self {
        let cards = [(); 2].map(|()| Card::with_options(profile, options.clone()));
        cards[0].connect(&cards[1]);
        let hosts = cards.into_iter().enumerate().map(|(index, card)| Host::on(card, index)).collect();
        Self { fabric: Fabric::new(), ports: Vec::new(), hosts }
    }

    /// Each host serves once, and then all clocks move to the same time.
    pub(crate) fn turn(&mut self, time: Duration) {
        self.hosts.iter_mut().for_each(Host::serve);
        let then = self.hosts.iter().map(|host| host.card.now()).max().unwrap() + time;
        self.hosts.iter().for_each(|host| host.card.advance(then.saturating_sub(host.card.now())));
    }

    pub(crate) fn pass(&mut self, time: Duration) {
        let end = self.hosts[0].card.now() + time;
        self.until(|subnet| (subnet.hosts[0].card.now() >= end).then_some(()));
    }

    #[track_caller]
    pub(crate) fn until<T>(&mut self, mut found: impl FnMut(&mut Self) -> Option<T>) -> T {
        let end = self.hosts[0].card.now() + PATIENCE;
        for turn in 0.. {
            self.turn(Duration::from_millis(if turn < 100 { 1 } else { 20 }));
            if let Some(found) = found(self) {
                return found;
            } else if self.hosts[0].card.now() > end {
                break;
            }
        }
        panic!("it never happened; the first manager said {:?}", self.hosts[0].reports);
    }

    /// Waits for the end of a sweep that leaves every port active.
    #[track_caller]
    pub(crate) fn come_up(&mut self) {
        self.hosts.iter_mut().for_each(|host| host.reports.clear());
        self.until(|Self { hosts, .. }| {
            let swept = hosts.iter().any(|host| matches!(host.reports.last(), Some(fabric::Event::Up(_))));
            (swept && hosts.iter().all(|host| host.management.is_active())).then_some(())
        });
    }

    /// Gives each host an interface with both of its addresses.
    pub(crate) fn start_ipoib(&mut self) {
        self.create_interfaces(|_| IpoibConfig::new().depth(32));
        self.await_interfaces();
    }

    pub(crate) fn create_interfaces(&mut self, config: impl Fn(usize) -> IpoibConfig<'static>) {
        for (index, Host { card, device, ipoib, .. }) in self.hosts.iter_mut().enumerate() {
            let created = device.create_ipoib(config(index)).wait(&mut card.delay());
            let interface = ipoib.insert(created.unwrap());
            interface.add_address(ip(index), 24).unwrap();
            interface.add_address(ipv6(index), 64).unwrap();
        }
    }

    #[track_caller]
    pub(crate) fn await_interfaces(&mut self) {
        self.until(|subnet| {
            subnet.hosts.iter_mut().all(|host| host.interface().mtu().is_some()).then_some(())
        });
    }

    /// Sends an IP packet until it has arrived.
    #[track_caller]
    pub(crate) fn deliver(&mut self, (from, to): (usize, usize), packet: &[u8]) {
        self.hosts[to].packets.clear();
        let mut turns = 0..;
        self.until(|Self { hosts, .. }| {
            if turns.next().unwrap() % 50 == 0 {
                hosts[from].interface().send(packet).unwrap();
            }
            hosts[to].packets.iter().any(|arrived| arrived == packet).then_some(())
        });
    }

    pub(crate) fn route(&mut self, from: usize, to: usize) -> Route {
        let Some(&peer) = self.hosts[to].management.port() else {
            return Route::roce(ip(to), MacAddress(self.hosts[to].card.mac()));
        };
        let query = self.hosts[from].management.find_route(peer.gid).unwrap();
        self.answer(from, &query).unwrap()
    }

    #[track_caller]
    pub(crate) fn answer<T>(
        &mut self,
        host: usize,
        query: &mlx_core::infiniband::Query<T>,
    ) -> Result<T, mlx_core::Error> {
        self.until(|subnet| match subnet.hosts[host].management.answer(query) {
            std::task::Poll::Ready(answer) => Some(answer),
            std::task::Poll::Pending => None,
        })
    }

    #[track_caller]
    pub(crate) fn event(&mut self, host: usize) -> (ConnectionId, ConnectionEvent) {
        self.until(|subnet| subnet.hosts[host].management.next_event())
    }

    /// The first host asks the second's `port` for a connection.
    pub(crate) fn ask(
        &mut self,
        port: u16,
        data: &[u8],
    ) -> (ConnectionId, QueuePair<SimHal, Reliable, Idle>) {
        let (route, idle) = (self.route(0, 1), self.hosts[0].idle());
        let ends = (SocketAddr::new(ip(0), 50_000), SocketAddr::new(ip(1), port));
        (self.hosts[0].management.connect(&idle, &route, ends, data).unwrap(), idle)
    }
}
