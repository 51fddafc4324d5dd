//! Serves a disk in RAM over NVMe over Fabrics, until its one host has left. The `boot` image loads from it.

#![no_std]
#![no_main]

use defmt::{Display2Format, assert, info, unwrap};
use firmware::boot_image::{self, HOST, SUBSYSTEM, TARGET};
use firmware::{DELAY, FIRMWARE_PAGE_BYTES, board, machine};
use mlx_core::{Config, Device, Operation};
use mlx_hal_baremetal::{Arena, BareMetal, arena};
use mlx_protocols::nvme::{Hosts, Nqn, Store, StoreError, Target, TargetConfig, TargetEvent};
use mlx_protocols::{Error, Node, NodeConfig};

const CONFIG: Config = Config::new().firmware_memory_limit(FIRMWARE_PAGE_BYTES);
const BLOCK: usize = 512;
const DISK_BYTES: usize = 1 << 20;
/// With its header. It ends within a block.
const IMAGE_BYTES: usize = 1_000_064;
const QUEUES: usize = 4;
const BUFFERS: usize = 4;
const BUFFER_BYTES: usize = 64 << 10;

static DMA: Arena = arena!(
    #[unsafe(link_section = ".uncleared")]
    CONFIG.memory().coherent
        + FIRMWARE_PAGE_BYTES
        + QUEUES * BUFFERS * BUFFER_BYTES
        + (1 << 20)
);
static PRIVATE: Arena = arena!(CONFIG.memory().private + (1 << 20));

struct ReadOnly<'a>(&'a [u8]);

impl Store for ReadOnly<'_> {
    fn block_size(&self) -> u32 {
        BLOCK as u32
    }

    fn blocks(&self) -> u64 {
        (self.0.len() / BLOCK) as u64
    }

    fn is_read_only(&self) -> bool {
        true
    }

    fn read(&mut self, block: u64, data: &mut [u8]) -> Result<(), StoreError> {
        data.copy_from_slice(&self.0[block as usize * BLOCK..][..data.len()]);
        Ok(())
    }

    fn write(&mut self, _: u64, _: &[u8]) -> Result<(), StoreError> {
        Err(StoreError::Medium)
    }

    fn flush(&mut self) -> Result<(), StoreError> {
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn firmware_main(_stage: usize) -> ! {
    static mut DISK: [u8; DISK_BYTES] = [0; _];
    let disk = &raw mut DISK;
    // SAFETY: this function runs once, and nothing else can name the static.
    let disk = unsafe { &mut *disk };
    let image = &mut disk[..IMAGE_BYTES];
    (0u32..).zip(&mut *image).for_each(|(at, byte)| *byte = (at.wrapping_mul(0x9e37_79b9) >> 24) as u8);
    boot_image::write_header(image);

    let mut delay = DELAY;
    // SAFETY: `machine` describes this machine, and nothing else uses its bus.
    let [card] = unwrap!(unsafe { board(&DMA, &PRIVATE).scan(&mut delay) });
    let mut device = unwrap!(Device::open(unwrap!(card.open(&[])), CONFIG).wait(&mut delay));
    if let Err(error) = serve(&mut device, ReadOnly(disk)) {
        defmt::error!("cannot serve: {}", Display2Format(&error));
    }
    unwrap!(device.close().wait(&mut delay));
    assert!(DMA.available() == DMA.capacity() && PRIVATE.available() == PRIVATE.capacity());
    info!("the card is stopped, and all memory is free");
    info!("{=usize} bytes of stack were used", firmware::stack_used());
    machine::power_off()
}

/// It blocks: as a future it would hold the target, which would then be copied on the stack with it.
fn serve(device: &mut Device<BareMetal>, store: impl Store) -> Result<(), Error> {
    let delay = &mut { DELAY };
    let mut node = Node::new(device, NodeConfig::new(TARGET)).wait(delay)?;
    let hosts = [Nqn::new(HOST)?];
    let config = TargetConfig::new(Nqn::new(SUBSYSTEM)?, Hosts::Only(&hosts)).buffers(BUFFERS, BUFFER_BYTES);
    let mut target = Target::<_, _, QUEUES>::new(&mut node, config, store)?;
    loop {
        target.serve(&mut node).wait(delay)?;
        match target.next_event() {
            Some(TargetEvent::Admitted { host, .. }) => info!("{=str} has connected", host.as_str()),
            Some(TargetEvent::Left { .. }) => break,
            _ => {}
        }
    }
    assert!(target.close(&mut node).wait(delay).is_ok());
    node.close().wait(delay)
}
