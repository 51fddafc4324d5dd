//! The virtual switch of `examples/src/bin/virtual-switch`, as a DPU's firmware. It stops when a flow has aged out.

#![no_std]
#![no_main]

#[path = "../../../src/bin/virtual-switch/packets.rs"]
mod packets;
#[path = "../../../src/bin/virtual-switch/switch.rs"]
mod switch;

use core::net::Ipv4Addr;
use core::time::Duration;

use defmt::{Display2Format, assert, info, unwrap};
use firmware::{DELAY, FIRMWARE_PAGE_BYTES, board, machine};
use mlx_core::dma::Burst;
use mlx_core::eswitch::Tunnel;
use mlx_core::ethernet::Rule;
use mlx_core::{Config, Device, MemoryNeeds, Operation};
use mlx_hal_baremetal::{Arena, BareMetal, arena};

use self::switch::{BURST, Ended, MOST_FLOWS, MTU, Overlay, POOL, RECEIVE, SEND, VirtualSwitch};

const OVERLAY: Overlay = Overlay {
    vni: 42,
    local: Ipv4Addr::new(203, 0, 113, 1),
    remote: Ipv4Addr::new(203, 0, 113, 2),
    timeout: Duration::from_secs(3),
};

/// The host's pages come from here too.
const PAGE_BYTES: usize = 2 * FIRMWARE_PAGE_BYTES;
const CONFIG: Config = Config::new().mtu(MTU).firmware_memory_limit(PAGE_BYTES);
/// The e-switch's own books, for a host and no VFs.
const SWITCH_BYTES: usize = 32 << 10;

/// Flows are of six kinds, TCP, UDP and others each way, and the representors' rules of one.
const NEEDS: MemoryNeeds = CONFIG
    .memory()
    .plus(POOL.memory(64))
    .plus(RECEIVE.memory(&POOL, MTU))
    .plus(SEND.memory())
    .plus(SEND.memory())
    .plus(Burst::memory(BURST))
    .plus(Burst::memory(1))
    .plus(Burst::memory(1))
    .plus(Tunnel::MEMORY)
    .plus(Rule::memory_of_kinds(MOST_FLOWS + 3, 7))
    .plus(Rule::BATCH_MEMORY);

static DMA: Arena = arena!(
    #[unsafe(link_section = ".uncleared")]
    NEEDS.coherent
        + NEEDS.packets
        + PAGE_BYTES
);
static PRIVATE: Arena = arena!(NEEDS.private + SWITCH_BYTES + size_of::<BareMetal>());

#[unsafe(no_mangle)]
extern "C" fn firmware_main(_stage: usize) -> ! {
    let mut delay = DELAY;
    // SAFETY: `machine` describes this machine, and nothing else uses its bus.
    let [card] = unwrap!(unsafe { board(&DMA, &PRIVATE).scan(&mut delay) });
    let mut device = unwrap!(Device::open(unwrap!(card.open(&[])), CONFIG).wait(&mut delay));
    let (mut switch, mut has_ended) =
        (unwrap!(VirtualSwitch::start(&mut device, OVERLAY).wait(&mut delay)), false);
    info!("the switch is ready");
    while !has_ended {
        let report = |Ended { flow, in_software, in_card }| {
            info!("{}: {=u64} in software, {=u64} in the card", Display2Format(&flow), in_software, in_card);
            has_ended = true;
        };
        unwrap!(switch.turn(&mut device, report).wait(&mut delay));
    }
    drop(switch);
    unwrap!(device.close().wait(&mut delay));
    assert!(DMA.available() == DMA.capacity() && PRIVATE.available() == PRIVATE.capacity());
    info!("the card is stopped, and all memory is free");
    machine::power_off()
}
