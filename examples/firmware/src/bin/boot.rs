//! Loads a boot image from a remote NVMe disk, eight reads at a time, and checks it.
//!
//! For SRP or iSER, only the initiator that `Disk::open` is given would differ.

#![no_std]
#![no_main]

use defmt::{Display2Format, assert, info, unwrap, warn};
use firmware::boot_image::{self, HEADER_BYTES, HOST, SUBSYSTEM, TARGET};
use firmware::{DELAY, FIRMWARE_PAGE_BYTES, board, machine};
use mlx_core::{Config, Device, Operation};
use mlx_hal_baremetal::{Arena, BareMetal, arena};
use mlx_protocols::block::{DiskConfig, Io};
use mlx_protocols::nvme::{Initiator, Nqn, PORT};
use mlx_protocols::{Error, NodeConfig};

type Node<'d> = mlx_protocols::Node<'d, BareMetal>;
type Disk = mlx_protocols::block::Disk<BareMetal, Initiator<BareMetal>, DEPTH>;

const CONFIG: Config = Config::new().firmware_memory_limit(FIRMWARE_PAGE_BYTES);
const DEPTH: usize = 8;
const CHUNK_BYTES: usize = 64 << 10;
const LARGEST_IMAGE: usize = 4 << 20;
const PATIENCE_SECONDS: u64 = 90;

// Beside the chunks, a node and a disk take well under 1 MiB of each kind.
static DMA: Arena = arena!(
    #[unsafe(link_section = ".uncleared")]
    CONFIG.memory().coherent
        + FIRMWARE_PAGE_BYTES
        + DEPTH * CHUNK_BYTES
        + (1 << 20)
);
static PRIVATE: Arena = arena!(CONFIG.memory().private + (1 << 20));

#[unsafe(no_mangle)]
extern "C" fn firmware_main(_stage: usize) -> ! {
    static mut IMAGE: [u8; LARGEST_IMAGE] = [0; _];
    let image = &raw mut IMAGE;
    // SAFETY: this function runs once, and nothing else can name the static.
    let image = unsafe { &mut *image };
    let mut delay = DELAY;
    // SAFETY: `machine` describes this machine, and nothing else uses its bus.
    let [card] = unwrap!(unsafe { board(&DMA, &PRIVATE).scan(&mut delay) });
    let mut device = unwrap!(Device::open(unwrap!(card.open(&[])), CONFIG).wait(&mut delay));
    let loaded = fetch(&mut device, image).wait(&mut delay);
    // The next stage must find the card stopped.
    unwrap!(device.close().wait(&mut delay));
    assert!(DMA.available() == DMA.capacity() && PRIVATE.available() == PRIVATE.capacity());
    match loaded {
        Ok(data) => info!("a boot image of {=usize} bytes is in memory, and its CRC is right", data.len()),
        Err(error) => defmt::error!("cannot boot: {}", Display2Format(&error)),
    }
    info!("{=usize} bytes of stack were used", firmware::stack_used());
    machine::power_off()
}

async fn fetch<'i>(device: &mut Device<BareMetal>, image: &'i mut [u8]) -> Result<&'i [u8], Error> {
    let mut node = Node::new(device, NodeConfig::new([192, 0, 2, 2].into())).await?;
    let mut disk = open(&mut node).await?;
    let first = node.buffer(disk.geometry().block_size as usize)?;
    let header = boot_image::read_header(&disk.read(&mut node, 0, first).await?);
    let (length, crc) = header.ok_or(Error::Invalid("the disk has no boot image"))?;
    let image = image.get_mut(..HEADER_BYTES + length).ok_or(Error::Invalid("the image is too large"))?;
    load(&mut disk, &mut node, image).await?;
    disk.close(&mut node).await?;
    node.close().await?;
    let data = &image[HEADER_BYTES..];
    if boot_image::crc32(data) == crc { Ok(data) } else { Err(Error::Invalid("the image is damaged")) }
}

/// The link may still be training, and the target starting.
async fn open(node: &mut Node<'_>) -> Result<Disk, Error> {
    loop {
        let initiator = Initiator::new((TARGET, PORT).into(), Nqn::new(SUBSYSTEM)?, 1, Nqn::new(HOST)?);
        match Disk::open(node, initiator, DiskConfig::new().read_only(true)).await {
            Err(error) if node.now().as_secs() < PATIENCE_SECONDS => warn!("{}", Display2Format(&error)),
            opened => return opened,
        }
        let next_second = node.now().as_secs() + 1;
        while node.now().as_secs() < next_second {
            node.pause().await?;
        }
    }
}

/// Fills `image` from the start of the disk. Each read's id is its offset.
async fn load(disk: &mut Disk, node: &mut Node<'_>, image: &mut [u8]) -> Result<(), Error> {
    let block = disk.geometry().block_size as usize;
    let chunk = CHUNK_BYTES.min(disk.geometry().most_bytes as usize) / block * block;
    let (length, mut fresh) = (image.len(), node.device().create_buffers(DEPTH, chunk)?);
    let mut offsets = (0..length).step_by(chunk);
    while offsets.len() + disk.pending() != 0 {
        let mut buffer = if let Some(buffer) = fresh.next() {
            buffer
        } else if let Some(done) = disk.poll() {
            let place = &mut image[done.id as usize..];
            let (buffer, bytes) = (done.into_buffer()?, place.len().min(chunk));
            place[..bytes].copy_from_slice(&buffer[..bytes]);
            buffer
        } else {
            disk.serve(node).await?;
            continue;
        };
        if let Some(offset) = offsets.next() {
            buffer.set_len_uncleared(chunk.min(length - offset).next_multiple_of(block))?;
            disk.submit(Io::read((offset / block) as u64, buffer).id(offset as u64))?;
        }
    }
    Ok(())
}
