//! Makes every call of one protocol, so that its code can be measured. It is built, and never run.
//!
//! `MEASURED` in the build's environment names a feature of `mlx-protocols`, or `node`, `device` or `all`.

#![no_std]
#![no_main]

use core::hint::black_box;
use core::net::{IpAddr, Ipv4Addr, SocketAddr};
use core::ops::ControlFlow;

use firmware::{DELAY, FIRMWARE_PAGE_BYTES, board, machine};
use mlx_core::{Config, Device, Operation};
use mlx_hal_baremetal::{Arena, BareMetal, arena};
use mlx_protocols::block::{Disk, DiskConfig, Io, Protocol};
use mlx_protocols::iser::{Chap, Credentials};
use mlx_protocols::nvme::{Hosts, Nqn, Store, StoreError, Target, TargetConfig};
use mlx_protocols::scsi::Lun;
use mlx_protocols::{Error, NodeConfig, Remote, iser, nfs, nvme, rds, srp};

type Node<'d> = mlx_protocols::Node<'d, BareMetal>;

static DMA: Arena = arena!(
    #[unsafe(link_section = ".uncleared")]
    FIRMWARE_PAGE_BYTES
);
static PRIVATE: Arena = arena!(64 << 10);

/// Whether the image is to hold that.
const fn has(part: &str) -> bool {
    let Some(measured) = option_env!("MEASURED") else { return true };
    measured.eq_ignore_ascii_case(part) || measured.eq_ignore_ascii_case("all")
}

// What a real image would read from its settings must not let the optimiser drop any path.
fn peer() -> SocketAddr {
    black_box(SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0))
}

fn name() -> &'static str {
    black_box("")
}

#[unsafe(no_mangle)]
extern "C" fn firmware_main(_stage: usize) -> ! {
    black_box(run());
    machine::power_off()
}

fn run() -> Option<()> {
    let mut delay = DELAY;
    // SAFETY: `machine` describes this machine, and nothing else uses its bus.
    let [card] = unsafe { board(&DMA, &PRIVATE).scan(&mut delay) }.ok()?;
    let config = Config::new().firmware_memory_limit(FIRMWARE_PAGE_BYTES);
    let mut device = Device::open(card.open(&[]).ok()?, config).wait(&mut delay).ok()?;
    if const { !has("device") || has("all") } {
        let mut node = Node::new(&mut device, NodeConfig::new(peer().ip())).wait(&mut delay).ok()?;
        node.serve().wait(&mut delay).ok()?;
        black_box(use_protocol(&mut node)).ok()?;
        node.close().wait(&mut delay).ok()?;
    }
    device.close().wait(&mut delay).ok()
}

fn use_protocol(node: &mut Node<'_>) -> Result<(), Error> {
    let (mut delay, lun) = (DELAY, black_box(Lun(0)));
    if const { has("nvme-target") } {
        serve_disk(node).wait(&mut delay)?;
    }
    if const { has("nvme") } {
        let initiator = nvme::Initiator::new(peer(), Nqn::new(name())?, black_box(1), Nqn::new(name())?);
        use_disk(node, initiator).wait(&mut delay)?;
    }
    if const { has("srp") } {
        let target = black_box(srp::PortId::of_linux_target(0));
        use_disk(node, srp::Initiator::new(black_box(Remote::Port(peer())), target, lun)).wait(&mut delay)?;
    }
    if const { has("iser") } {
        let credentials = || Credentials::new(name(), name().as_bytes());
        let chap = Chap::mutual(credentials()?, credentials()?, black_box([0; 16]))?;
        use_disk(node, iser::Initiator::new(name(), peer(), name(), lun)?.chap(chap)).wait(&mut delay)?;
    }
    if const { has("nfs") } {
        use_files(node).wait(&mut delay)?;
    }
    if const { has("rds") } {
        exchange_messages(node).wait(&mut delay)?;
    }
    Ok(())
}

async fn use_disk(node: &mut Node<'_>, initiator: impl Protocol<BareMetal>) -> Result<(), Error> {
    let mut disk = Disk::<_, _, 32>::open(node, initiator, DiskConfig::new()).await?;
    while black_box(true) {
        let io = black_box(Io::read(0, node.buffer(4096)?));
        black_box(disk.run(node, io).await);
        black_box(disk.poll());
    }
    disk.close(node).await
}

struct AnyStore;

impl Store for AnyStore {
    fn block_size(&self) -> u32 {
        black_box(512)
    }

    fn blocks(&self) -> u64 {
        black_box(1)
    }

    fn read(&mut self, block: u64, data: &mut [u8]) -> Result<(), StoreError> {
        self.write(block, data)
    }

    fn write(&mut self, block: u64, data: &[u8]) -> Result<(), StoreError> {
        black_box((block, data));
        self.flush()
    }

    fn flush(&mut self) -> Result<(), StoreError> {
        black_box(Ok(()))
    }
}

async fn serve_disk(node: &mut Node<'_>) -> Result<(), Error> {
    let config = TargetConfig::new(Nqn::new(name())?, black_box(Hosts::Any));
    let mut target = Target::<_, _, 8>::new(node, config, AnyStore)?;
    while black_box(true) {
        target.serve(node).await?;
        black_box(target.next_event());
    }
    black_box(target.close(node).await.is_ok());
    Ok(())
}

async fn use_files(node: &mut Node<'_>) -> Result<(), Error> {
    let mut client = nfs::Client::<_, 32>::open(node, nfs::ClientConfig::new(peer())).await?;
    let (directory, _) = client.look_up(node, None, name()).await?;
    let each = |entry: nfs::Entry<'_>| {
        black_box(entry);
        black_box(ControlFlow::Continue(()))
    };
    client.list(node, &directory, each).await?;
    let file = client.create(node, &directory, name(), 0).await?;
    while black_box(true) {
        let io = black_box(nfs::Io::read(&file, 0, node.buffer(4096)?));
        black_box(client.run(node, io).await);
        black_box(client.poll());
    }
    client.close(node).await
}

async fn exchange_messages(node: &mut Node<'_>) -> Result<(), Error> {
    let mut endpoint = rds::Endpoint::<_, 4>::new(node, rds::EndpointConfig::new())?;
    endpoint.ping(node, (1, peer().ip()), 0)?;
    while black_box(true) {
        endpoint.send(node, (1, peer()), black_box(node.buffer(4096)?), 0)?;
        endpoint.serve(node).await?;
        black_box(endpoint.poll());
    }
    endpoint.close(node).await
}
