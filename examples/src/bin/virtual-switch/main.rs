//! Runs the virtual switch of `switch.rs` in a Linux process. The firmware image of this name runs it with no OS.

mod packets;
mod switch;

use std::net::Ipv4Addr;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use embedded_hal::delay::DelayNs;
use etherparse::PacketBuilder;
use mlx_core::dma::PoolConfig;
use mlx_core::hal::Hal;
use mlx_core::{Config, Device, MacAddress, Operation};
use mlx_examples::{Stop, check_model};
use mlx_hal_linux::{PciAddress, Sleep, Vfio};
use mlx_sim::{Card, Profile};

use self::switch::{Ended, MTU, Overlay, SEND, VirtualSwitch};

/// Joins a DPU's host to a VXLAN network, until Ctrl-C. A flow's first packet is switched in software, and the card
/// does the rest. Without an address, it runs on a modelled DPU, whose host sends one flow.
#[derive(Parser)]
struct Arguments {
    /// The PCI address of the embedded CPU's function
    port: Option<PciAddress>,
    /// The VXLAN network
    #[arg(long, default_value_t = 42, value_parser = clap::value_parser!(u32).range(..1 << 24))]
    vni: u32,
    /// This end of the tunnel
    #[arg(long, default_value = "203.0.113.1")]
    local: Ipv4Addr,
    /// The far end, on the same link
    #[arg(long, default_value = "203.0.113.2")]
    remote: Ipv4Addr,
    /// How long a flow may be idle
    #[arg(long, value_name = "SECONDS", default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..))]
    timeout: u64,
}

fn main() -> Result<()> {
    let Arguments { port, vni, local, remote, timeout } = Arguments::parse();
    let overlay = Overlay { vni, local, remote, timeout: Duration::from_secs(timeout) };
    match port {
        Some(port) => run(Vfio::open(port)?, &mut Sleep, overlay, |_| true),
        None => run_on_model(overlay),
    }
}

/// After each turn, `goes_on` hears how many flows have ended.
fn run<H: Hal>(
    hal: H,
    delay: &mut impl DelayNs,
    overlay: Overlay,
    mut goes_on: impl FnMut(usize) -> bool,
) -> Result<()> {
    let stop = Stop::on_signal()?;
    let mut device = Device::open(hal, Config::new().mtu(MTU)).wait(delay)?;
    let (mut switch, mut flows) = (VirtualSwitch::start(&mut device, overlay).wait(delay)?, 0);
    println!("ready");
    while !stop.requested() && goes_on(flows) {
        let report = |Ended { flow, in_software, in_card }| {
            println!("{flow}: {in_software} in software, {in_card} in the card");
            flows += 1;
        };
        if !switch.turn(&mut device, report).wait(delay)? {
            delay.delay_ms(1);
        }
    }
    Ok(device.close().wait(delay)?)
}

fn run_on_model(overlay: Overlay) -> Result<()> {
    const FRAMES: usize = 100;
    println!("This is a model of {}.", Profile::BlueFieldDpu);
    let dpu = Card::new(Profile::BlueFieldDpu);
    let (host, wire) = (dpu.host().context("the DPU has no host")?, dpu.test_wire());
    let answer =
        packets::arp(false, (MacAddress([2; 6]), overlay.remote), (MacAddress(dpu.mac()), overlay.local));
    let mut frame = Vec::new();
    let headers = PacketBuilder::ethernet2(host.mac(), [2; 6]).ipv4([10, 0, 0, 3], [10, 0, 0, 2], 64);
    headers.udp(1000, 9).write(&mut frame, &[0; 64])?;

    // The host takes a step, and the far end answers, between the switch's turns.
    let (is_found, mut tunnelled) = (std::cell::Cell::new(false), 0);
    let next_turn = |wait_for_far_end: bool| {
        let (mut waited, is_found) = (false, &is_found);
        std::future::poll_fn(move |_| match std::mem::replace(&mut waited, true) {
            true if is_found.get() || !wait_for_far_end => Poll::Ready(()),
            _ => Poll::Pending,
        })
    };
    let mut sending = pin!(async {
        let mut device = Device::open(host.hal(), Config::new()).await?;
        let pool = device.create_pool(PoolConfig::new(128))?;
        let (mut queue, mut burst) = (device.create_send_queue(&pool, SEND).await?, pool.burst(1)?);
        for count in 0..FRAMES {
            next_turn(count == 0).await;
            burst.push(&frame)?;
            queue.send(&mut burst)?;
        }
        device.close().await
    });
    let mut sent = Poll::Pending;
    run(dpu.hal(), &mut dpu.delay(), overlay, |flows| {
        host.advance(Duration::from_millis(1));
        if sent.is_pending() {
            sent = sending.as_mut().step();
        }
        for arrived in wire.take() {
            if packets::arp_to(&arrived, overlay.remote).is_some() {
                wire.inject(&answer);
                is_found.set(true);
            }
            tunnelled += usize::from(
                packets::inner_frame(&arrived, overlay.vni, overlay.local, overlay.remote) == Some(&frame),
            );
        }
        flows == 0 && !matches!(sent, Poll::Ready(Err(_)))
    })?;
    let _ = sent?;
    ensure!(tunnelled == FRAMES, "{tunnelled} of the host's {FRAMES} frames reached the far end");
    println!("the far end got all {FRAMES} frames in the tunnel");
    check_model(&dpu).and(check_model(&host))
}
