//! Forwards every frame between two ports, with a thread for each receive queue.
//!
//! RSS spreads each port's flows over its queues, so a flow stays on one thread and in order. Both ports use
//! one pool, so a frame leaves from the buffer that it arrived in.

use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Parser;
use embedded_hal::delay::DelayNs;
use etherparse::PacketBuilder;
use mlx_core::dma::{Burst, PoolConfig};
use mlx_core::ethernet::{Filter, ReceiveConfig, ReceiveQueue, RssConfig, SendConfig, SendQueue};
use mlx_core::hal::Hal;
use mlx_core::{Config, Device, Operation, QueueError};
use mlx_examples::{Stop, check_model, model_of};
use mlx_hal_linux::{PciAddress, Sleep, Vfio};
use mlx_sim::Card;

/// Two rings of 1024, and what the thread holds.
const BUFFERS_PER_THREAD: usize = 2500;
const BURST: usize = 32;

/// Forwards every frame between two ports. Without addresses, it runs on two modelled cards.
#[derive(Parser)]
struct Arguments {
    /// The PCI address of one port
    #[arg(requires = "other")]
    one: Option<PciAddress>,
    /// The PCI address of the other
    other: Option<PciAddress>,
    /// The queues of each port; each has a thread that keeps a core busy
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=64))]
    queues: u16,
    /// Save bus traffic with compressed completions and multi-packet send, which the cards must have
    #[arg(long)]
    pack: bool,
    /// Stop after this long, rather than at Ctrl-C
    #[arg(long)]
    seconds: Option<u64>,
}

fn main() -> Result<()> {
    let (arguments, stop) = (&Arguments::parse(), &Stop::on_signal()?);
    match arguments.one.zip(arguments.other) {
        Some((one, other)) => forward([Vfio::open(one)?, Vfio::open(other)?], &mut Sleep, stop, arguments),
        None => forward_on_models(stop, arguments),
    }
}

fn forward<H: Hal>(
    ports: [H; 2],
    delay: &mut impl DelayNs,
    stop: &Stop,
    arguments: &Arguments,
) -> Result<()> {
    let [one, other] = ports.map(|hal| Device::open(hal, Config::new()).wait(delay));
    let (mut devices, queues) = ([one?, other?], usize::from(arguments.queues));
    let pool = devices[0].create_pool(PoolConfig::new(2 * queues * BUFFERS_PER_THREAD))?;

    let receiving = ReceiveConfig::new().compress(arguments.pack);
    let sending = if arguments.pack { SendConfig::new().multi_packet(true) } else { SendConfig::new() };

    // The send queues come first. The oldest firmware hands a younger one's broadcasts back, to be forwarded again.
    let mut senders = [Vec::new(), Vec::new()];
    for (from, to) in [(0, 1), (1, 0)] {
        for _ in 0..queues {
            senders[from].push(devices[to].create_send_queue(&pool, sending).wait(delay)?);
        }
    }
    let (mut lanes, mut groups) = (Vec::new(), Vec::new());
    for (from, senders) in senders.into_iter().enumerate() {
        for tx in senders {
            let rx = devices[from].create_receive_queue(&pool, receiving).wait(delay)?;
            lanes.push((rx, tx, pool.burst(BURST)?));
        }
        let members = lanes[from * queues..].iter().map(|(rx, ..)| rx);
        let group = devices[from].create_rss_group(members, RssConfig::new()).wait(delay)?;
        devices[from].steer(&group, Filter::new().promiscuous(true)).wait(delay)?;
        groups.push(group);
    }
    println!("ready");

    let totals = thread::scope(|scope| {
        let spawn = |(rx, tx, burst)| scope.spawn(move || stop.after(|| pump(rx, tx, burst, stop)));
        let threads: Vec<_> = lanes.into_iter().map(spawn).collect();
        stop.tend(&mut devices, arguments.seconds);
        threads.into_iter().map(|thread| thread.join()).collect::<Vec<_>>()
    });
    for (lane, total) in totals.into_iter().enumerate() {
        let (sent, dropped) = total.map_err(|_| anyhow!("a thread panicked"))??;
        let (from, queue) = (lane / queues, lane % queues);
        println!(
            "port {from} queue {queue} to port {}: {sent} frames forwarded, {dropped} dropped",
            1 - from
        );
    }
    devices.into_iter().try_for_each(|device| Ok(device.close().wait(delay)?))
}

/// One queue's work. Returns the frames that it forwarded, and those that were too long for the other port.
fn pump<H: Hal>(
    mut rx: ReceiveQueue<H>,
    mut tx: SendQueue<H>,
    mut burst: Burst,
    stop: &Stop,
) -> Result<(usize, usize)> {
    let (mut sent, mut dropped) = (0, 0);
    while !stop.requested() {
        // What did not fit in the send ring stays in the burst, ahead of newer frames.
        rx.receive(&mut burst)?;
        // Sending copies each header on a card that needs it inline.
        burst.prefetch();
        match tx.send(&mut burst) {
            Err(QueueError::FrameLength { .. }) => {
                burst.remove(0);
                dropped += 1;
            }
            result => sent += result?,
        }
    }
    Ok((sent, dropped))
}

/// Waits by moving the models' clocks on.
struct ModelTime<'a>(&'a [Card]);

impl DelayNs for ModelTime<'_> {
    fn delay_ns(&mut self, nanoseconds: u32) {
        self.0.iter().for_each(|card| card.delay().delay_ns(nanoseconds));
    }
}

/// Plays a station on each port's cable, which keeps sending on many flows.
fn forward_on_models(stop: &Stop, arguments: &Arguments) -> Result<()> {
    let profile = if arguments.pack { mlx_sim::Profile::Cx5 } else { mlx_sim::Profile::Cx4Lx };
    let cards = [model_of(profile), model_of(profile)];
    let wires = cards.each_ref().map(|card| card.test_wire());
    let mut frames = vec![Vec::new(); 1024];
    for (port, frame) in (1024..).zip(&mut frames) {
        let packet = PacketBuilder::ethernet2([2; 6], [6; 6]).ipv4([192, 0, 2, 1], [192, 0, 2, 2], 64);
        packet.udp(port, 9).write(frame, &[0; 18])?;
    }
    thread::scope(|scope| {
        scope.spawn(|| {
            for frame in frames.iter().cycle().take_while(|_| !stop.requested()) {
                for wire in &wires {
                    wire.inject(frame);
                    wire.take();
                }
                thread::sleep(Duration::from_micros(100));
            }
        });
        stop.after(|| {
            forward(cards.each_ref().map(|card| card.hal()), &mut ModelTime(&cards), stop, arguments)
        })
    })?;
    cards.iter().try_for_each(check_model)
}
