//! What the connection manager's examples share: a port with its management, or two models in one process.

use std::net::IpAddr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use embedded_hal::delay::DelayNs;
use mlx_core::hal::Hal;
use mlx_core::infiniband::{
    ConnectionEvent, ConnectionId, Ipoib, IpoibConfig, Listener, Management, ManagementConfig, Route,
};
use mlx_core::rdma::{AddressConfig, Domain, Idle, LocalAddress, QueuePair, QueuePairConfig, Service};
use mlx_core::{Config, Device, MacAddress, Operation};
use mlx_hal_linux::{PciAddress, Sleep, Vfio};
use mlx_sim::{Card, Options};

use crate::{Stop, check_model, model};

const PATIENCE: Duration = Duration::from_secs(60);

/// Where a side runs.
#[derive(clap::Args)]
pub struct Place {
    /// The PCI address of the port. Without it, both sides run here, on models
    #[arg(requires = "ip")]
    port: Option<PciAddress>,
    /// This side's address. On InfiniBand it is that of an IPoIB interface
    #[arg(long, requires = "port")]
    ip: Option<IpAddr>,
    /// Be the client of the server at this address
    #[arg(long, value_name = "IP", requires = "port")]
    connect: Option<IpAddr>,
    /// On RoCE, reach every peer through this router
    #[arg(long, value_name = "IP", requires = "port")]
    gateway: Option<IpAddr>,
    /// On RoCE, the MAC address of a peer that answers no ARP or neighbour solicitation
    #[arg(long, value_name = "MAC", requires = "port")]
    peer: Option<MacAddress>,
}

/// What an example does on each side.
pub trait Program: Sync {
    /// How many connections it has at once.
    fn connections(&self) -> usize {
        1
    }

    /// What its server listens for.
    fn listener(&self) -> Listener;

    /// Plays one side.
    fn run<H: Hal>(&self, host: &mut Host<H>) -> Result<()>;
}

/// An open card, and its connection manager.
pub struct Host<H: Hal> {
    /// The card.
    pub device: Device<H>,
    /// What its operations wait on.
    pub delay: Box<dyn DelayNs + Send>,
    /// Its connection manager.
    pub management: Management<H>,
    /// The domain of its queue pairs.
    pub domain: Domain,
    /// Its own address.
    pub ip: IpAddr,
    /// The server's, if this is the client.
    pub server: Option<IpAddr>,
    /// On InfiniBand, this is how each side finds the other's port.
    ipoib: Option<Ipoib<H>>,
    /// An InfiniBand port has one only once it is active.
    address: Option<LocalAddress>,
    peer: Option<MacAddress>,
    stop: Stop,
}

impl Place {
    /// Runs `program` on the port, or on both of two models.
    pub fn run(&self, program: &impl Program) -> Result<()> {
        if let Some((port, ip)) = self.port.zip(self.ip) {
            return self.open(program, Vfio::open(port)?, Box::new(Sleep), (ip, self.connect))?.play(program);
        }
        let server = model();
        let client = Card::with_options(server.profile(), Options::new().roce(true));
        server.connect(&client);
        let open = |card: &Card, host, server| {
            self.open(program, card.hal(), Box::new(card.delay()), ([192, 0, 2, host].into(), server))
        };
        let serving = open(&server, 1, None)?;
        let asking = open(&client, 2, Some(serving.ip))?;
        thread::scope(|scope| {
            let serving = scope.spawn(|| serving.play(program));
            asking.play(program).and(serving.join().map_err(|_| anyhow!("the server panicked"))?)
        })?;
        check_model(&server).and(check_model(&client))
    }

    fn open<H: Hal>(
        &self,
        program: &impl Program,
        hal: H,
        mut delay: Box<dyn DelayNs + Send>,
        (ip, server): (IpAddr, Option<IpAddr>),
    ) -> Result<Host<H>> {
        let stop = Stop::on_signal()?;
        let mut device = Device::open(hal, Config::new()).wait(&mut *delay)?;
        let domain = device.create_domain().wait(&mut *delay)?;
        let (address, ipoib) = if device.info().is_ethernet() {
            let address = device.create_address(AddressConfig::Roce(ip)).wait(&mut *delay)?;
            if let Some(gateway) = self.gateway {
                device
                    .set_gateway(&address, if ip.is_ipv4() { 32 } else { 128 }, gateway)
                    .wait(&mut *delay)?;
            }

            (Some(address), None)
        } else {
            ensure!(self.gateway.is_none(), "--gateway is for RoCE, and the port runs InfiniBand");
            let mut ipoib = device.create_ipoib(IpoibConfig::new()).wait(&mut *delay)?;
            ipoib.add_address(ip, 0)?;
            (None, Some(ipoib))
        };
        let config = address.as_ref().map_or(ManagementConfig::infiniband(), ManagementConfig::roce);
        let mut management =
            device.create_management(config.connections(program.connections())).wait(&mut *delay)?;
        if server.is_none() {
            management.listen_for(program.listener())?;
        }
        Ok(Host { device, delay, management, domain, ip, server, ipoib, address, peer: self.peer, stop })
    }
}

impl<H: Hal> Host<H> {
    fn play(mut self, program: &impl Program) -> Result<()> {
        let outcome = self.come_up().and_then(|()| program.run(&mut self));
        let Self { mut device, management, mut delay, .. } = self;
        let told = management.close(&mut device).wait(&mut *delay);
        outcome.and(told.and(device.close().wait(&mut *delay)).map_err(Into::into))
    }

    fn come_up(&mut self) -> Result<()> {
        if self.address.is_some() {
            self.stop.wait_for_link(&mut self.device, &mut &mut *self.delay)?;
        } else {
            self.until("a subnet manager", |host| Ok(host.ipoib.as_ref().and_then(Ipoib::mtu)))?;
            self.address =
                Some(self.device.create_address(AddressConfig::Infiniband).wait(&mut *self.delay)?);
        }
        if self.server.is_none() {
            println!("listening on {}", self.ip);
        }
        Ok(())
    }

    /// Does the upkeep until `found` gives something.
    pub fn until<T>(
        &mut self,
        what: &str,
        mut found: impl FnMut(&mut Self) -> Result<Option<T>>,
    ) -> Result<T> {
        let start = Instant::now();
        loop {
            self.management.serve(&mut self.device).wait(&mut *self.delay)?;
            while let Some(refusal) = self.management.next_refusal() {
                eprintln!("{refusal}");
            }
            if let Some(ipoib) = &mut self.ipoib {
                while ipoib.receive()?.is_some() {}
                ipoib.serve(&mut self.device, &mut self.management).wait(&mut *self.delay)?;
            }
            if let Some(value) = found(self)? {
                return Ok(value);
            }
            ensure!(!self.stop.requested(), "interrupted");
            ensure!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
            // A model's delay takes no real time, which the other side needs.
            self.delay.delay_us(500);
            thread::sleep(Duration::from_micros(500));
        }
    }

    /// The connection manager's next event.
    pub fn event(&mut self, what: &str) -> Result<(ConnectionId, ConnectionEvent)> {
        let event = self.until(what, |host| Ok(host.management.next_event()))?;
        if let (Some(mac), Some(peer)) = (self.peer, self.management.peer(event.0)) {
            self.management.set_neighbour(peer.route.gid.ip(), mac);
        }
        Ok(event)
    }

    /// The way to the port that has `ip`.
    pub fn route_to(&mut self, ip: IpAddr) -> Result<Route> {
        if self.ipoib.is_none() {
            return Ok(self.peer.map_or(Route::to_ip(ip), |mac| Route::roce(ip, mac)));
        }
        self.until("the server's port", |host| Ok(host.ipoib.as_mut().and_then(|it| it.resolve(ip))))
    }

    /// A queue pair on its address.
    pub fn create_pair<S: Service>(
        &mut self,
        config: QueuePairConfig<'_, S>,
    ) -> Result<QueuePair<H, S, Idle>> {
        let address = self.address.as_ref().context("the port has no address yet")?;
        Ok(self.device.create_queue_pair(&self.domain, address, config).wait(&mut *self.delay)?)
    }
}
