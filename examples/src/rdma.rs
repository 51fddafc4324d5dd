//! What the RDMA examples share: two sides that meet over TCP, or two models in one process.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use embedded_hal::delay::DelayNs;
use mlx_core::hal::Hal;
use mlx_core::rdma::{
    AddressConfig, Completion, Connectable, Domain, Endpoint, Idle, LocalAddress, QueuePair, QueuePairConfig,
    Service,
};
use mlx_core::{Config, Device, Error, Operation, QueueError};
use mlx_hal_linux::{PciAddress, Sleep, Vfio};
use mlx_sim::Card;

use crate::{Stop, check_model, model};

/// How long a side waits for the other, once they have met.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long a side waits on the line before it does the device's upkeep, which answers the peer's ARP.
const GLANCE: Duration = Duration::from_millis(10);

/// Where a side runs, and how it finds the other.
#[derive(clap::Args)]
pub struct Place {
    /// The PCI address of the port. Without it, both sides run here, on models
    #[arg(requires = "meeting")]
    port: Option<PciAddress>,
    /// The address that RoCE sends from. An InfiniBand port needs none
    #[arg(long, requires = "port")]
    ip: Option<IpAddr>,
    /// The VLAN that RoCE sends in
    #[arg(long, requires = "ip")]
    vlan: Option<u16>,
    /// Be the server, and wait for the client at this TCP address, on another network interface
    #[arg(long, value_name = "ADDRESS:PORT", group = "meeting", requires = "port")]
    listen: Option<SocketAddr>,
    /// Be the client of the server at this TCP address
    #[arg(long, value_name = "ADDRESS:PORT", group = "meeting", requires = "port")]
    connect: Option<SocketAddr>,
}

/// What an example does on each side.
pub trait Program: Sync {
    /// Plays one side.
    fn run<H: Hal>(&self, side: &mut Side<H>) -> Result<()>;
}

/// Its reads end after [`GLANCE`].
trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

/// An open card, and a line to the other side.
pub struct Side<H: Hal> {
    /// Whether this is the server.
    pub is_server: bool,
    /// The card.
    pub device: Device<H>,
    /// The domain of its queue pairs.
    pub domain: Domain,
    /// What its operations wait on.
    pub delay: Box<dyn DelayNs>,
    address: LocalAddress,
    line: Box<dyn Stream>,
    stop: Stop,
}

impl Place {
    /// Runs `program` on the port, or on both of two models.
    pub fn run(&self, program: &impl Program) -> Result<()> {
        let Some(port) = self.port else { return on_models(program) };
        let hal = Vfio::open(port)?;
        let line = match (self.listen, self.connect) {
            (Some(address), _) => TcpListener::bind(address).and_then(|listener| Ok(listener.accept()?.0)),
            (_, address) => TcpStream::connect(address.context("there is no server to meet")?),
        };
        let line = line.context("cannot meet the other side")?;
        line.set_read_timeout(Some(GLANCE))?;
        let address = match (self.ip, self.vlan) {
            (Some(ip), Some(vlan)) => AddressConfig::RoceVlan(ip, vlan),
            (Some(ip), None) => AddressConfig::Roce(ip),
            (None, _) => AddressConfig::Infiniband,
        };
        play(program, hal, Box::new(Sleep), address, self.listen.is_some(), Box::new(line))
    }
}

fn on_models(program: &impl Program) -> Result<()> {
    let server = model();
    let client = Card::with_options(server.profile(), mlx_sim::Options::new());
    server.connect(&client);
    let (near, far) = UnixStream::pair()?;
    let side = |card: &Card, host: u8, line: UnixStream| {
        let address = AddressConfig::Roce([192, 0, 2, host].into());
        line.set_read_timeout(Some(GLANCE))?;
        play(program, card.hal(), Box::new(card.delay()), address, host == 1, Box::new(line))?;
        check_model(card)
    };
    thread::scope(|scope| {
        let server = scope.spawn(|| side(&server, 1, near));
        side(&client, 2, far).and(server.join().map_err(|_| anyhow!("the server panicked"))?)
    })
}

fn play<H: Hal>(
    program: &impl Program,
    hal: H,
    mut delay: Box<dyn DelayNs>,
    address: AddressConfig,
    is_server: bool,
    line: Box<dyn Stream>,
) -> Result<()> {
    let stop = Stop::on_signal()?;
    let mut device = Device::open(hal, Config::new()).wait(&mut *delay)?;
    if device.info().is_ethernet() {
        ensure!(address != AddressConfig::Infiniband, "the port runs Ethernet, so RoCE needs --ip");
    }
    let domain = device.create_domain().wait(&mut *delay)?;
    let address = device.create_address(address).wait(&mut *delay)?;
    let mut side = Side { is_server, device, domain, delay, address, line, stop };
    // The link needs both ports.
    side.swap([0])?;
    if side.device.info().is_ethernet() {
        side.stop.wait_for_link(&mut side.device, &mut &mut *side.delay)?;
    }
    // Neither side may go while the other could still need an acknowledgement.
    let outcome = program.run(&mut side).and_then(|()| side.swap([0]));
    let closed = side.device.close().wait(&mut *side.delay);
    outcome.and(closed.map_err(Into::into))
}

impl<H: Hal> Side<H> {
    /// Gives the other side `bytes`, and returns what it gave.
    pub fn swap<const N: usize>(&mut self, mut bytes: [u8; N]) -> Result<[u8; N]> {
        self.line.write_all(&bytes).context("the other side has gone")?;
        let (mut filled, start) = (0, Instant::now());
        while filled < N {
            match self.line.read(&mut bytes[filled..]) {
                Ok(count @ 1..) => filled += count,
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    ensure!(start.elapsed() < PATIENCE, "nothing came from the other side");
                    self.device.poll();
                }
                _ => bail!("the other side has gone"),
            }
        }
        Ok(bytes)
    }

    /// Gives the other side this side's endpoint, and returns the other's.
    pub fn swap_endpoints(&mut self, own: Endpoint) -> Result<Endpoint> {
        Ok(Endpoint::from_bytes(self.swap(own.to_bytes())?)?)
    }

    /// A new queue pair.
    pub fn create<S: Service>(&mut self, config: QueuePairConfig<'_, S>) -> Result<QueuePair<H, S, Idle>> {
        Ok(self.device.create_queue_pair(&self.domain, &self.address, config).wait(&mut *self.delay)?)
    }

    /// Connects it to the other side's, and waits until that is connected too.
    pub fn connect<S: Connectable>(&mut self, idle: QueuePair<H, S, Idle>) -> Result<QueuePair<H, S>> {
        let peer = self.swap_endpoints(idle.endpoint())?;
        let pair = self.device.connect(idle, peer).wait(&mut *self.delay).map_err(Error::from)?;
        self.swap([0])?;
        Ok(pair)
    }

    /// Waits for the next completion, which must be a success.
    pub fn next<S>(&mut self, pair: &mut QueuePair<H, S>) -> Result<Completion> {
        let completion = self.until(|| pair.poll())?;
        completion.outcome?;
        Ok(completion)
    }

    /// Waits until `poll` gives a completion.
    pub fn until(
        &mut self,
        mut poll: impl FnMut() -> Result<Option<Completion>, QueueError>,
    ) -> Result<Completion> {
        let start = Instant::now();
        loop {
            if let Some(completion) = poll()? {
                return Ok(completion);
            }
            // An answer takes microseconds, unless something is wrong or the card is a model.
            if start.elapsed() > Duration::from_micros(200) {
                ensure!(!self.stop.requested(), "interrupted");
                ensure!(start.elapsed() < PATIENCE, "nothing came from the other side");
                self.device.poll();
                self.delay.delay_us(100);
                thread::yield_now();
            }
        }
    }
}

/// Bytes that differ with their place and with `seed`.
pub fn pattern(length: usize, seed: u32) -> Vec<u8> {
    (0..length).map(|index| ((index + seed as usize) % 251) as u8).collect()
}
