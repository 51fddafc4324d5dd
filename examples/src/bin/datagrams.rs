//! An RDS echo server and its client. Either side can be Linux's `AF_RDS` sockets.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use embedded_hal::delay::DelayNs;
use mlx_core::hal::Hal;
use mlx_core::rdma::{Buffer, RdmaError};
use mlx_core::{Config, Device, Operation};
use mlx_examples::{Stop, check_model, model};
use mlx_hal_linux::{PciAddress, Sleep, Vfio};
use mlx_protocols::rds::{Endpoint, EndpointConfig, Event, LONGEST_MESSAGE};
use mlx_protocols::{Node, NodeConfig};
use mlx_sim::Card;

const ECHO_PORT: u16 = 7;
const CLIENT_PORT: u16 = 4000;
/// Around the size of a fragment, and the longest.
const SIZES: [usize; 8] = [1, 0, 4095, 4096, 4097, 8192, 100_001, LONGEST_MESSAGE];
const LONGEST_BACKLOG: usize = 256;

/// Echoes the RDS messages for port 7, or pings a host and has it echo some.
#[derive(Parser)]
struct Arguments {
    /// The PCI address of the port. Without it, both sides run here, on models
    #[arg(requires = "ip")]
    port: Option<PciAddress>,
    /// This side's address. On InfiniBand it is that of an IPoIB interface
    #[arg(long, requires = "port")]
    ip: Option<IpAddr>,
    /// Be the client of the server at this address
    #[arg(long, value_name = "IP", requires = "port")]
    connect: Option<IpAddr>,
    /// How many messages the client sends
    #[arg(long, default_value_t = 8)]
    count: usize,
}

fn main() -> Result<()> {
    let (arguments, stop) = (Arguments::parse(), Stop::on_signal()?);
    if let Some((port, ip)) = arguments.port.zip(arguments.ip) {
        let mut device = Device::open(Vfio::open(port)?, Config::new()).wait(&mut Sleep)?;
        let mut side = Side::new(&mut device, ip, Sleep)?;
        match arguments.connect {
            Some(server) => side.ask(server, arguments.count, &stop, || Ok(()))?,
            None => side.listen(&stop)?,
        }
        side.close()?;
        return Ok(device.close().wait(&mut Sleep)?);
    }
    let near = model();
    let far = Card::new(near.profile());
    near.connect(&far);
    let open = |card: &Card| Device::open(card.hal(), Config::new()).wait(&mut card.delay());
    let (mut near_device, mut far_device) = (open(&near)?, open(&far)?);
    let mut server = Side::new(&mut far_device, [192, 0, 2, 1].into(), far.delay())?;
    let mut client = Side::new(&mut near_device, [192, 0, 2, 2].into(), near.delay())?;
    client.ask(server.node.ip(), arguments.count, &stop, || server.echo())?;
    check_model(&near).and(check_model(&far))
}

fn message(number: usize) -> Vec<u8> {
    (0..SIZES[number % SIZES.len()]).map(|index| (number + index + index / 251) as u8).collect()
}

struct Side<'d, H: Hal, D> {
    node: Node<'d, H>,
    endpoint: Endpoint<H>,
    delay: D,
    spare: Vec<Buffer>,
    /// Messages that wait for a buffer, or for a congested port.
    backlog: VecDeque<(SocketAddr, Vec<u8>)>,
    was_congested: bool,
}

impl<'d, H: Hal, D: DelayNs> Side<'d, H, D> {
    fn new(device: &'d mut Device<H>, ip: IpAddr, mut delay: D) -> Result<Self> {
        let mut node = Node::new(device, NodeConfig::new(ip)).wait(&mut delay)?;
        let endpoint = Endpoint::new(&mut node, EndpointConfig::new())?;
        let spare = node.device().create_buffers(4, LONGEST_MESSAGE)?.collect();
        Ok(Self { node, endpoint, delay, spare, backlog: VecDeque::new(), was_congested: false })
    }

    /// Serves, sends what it can from `port`, and gives `heard` every event.
    fn turn(&mut self, port: u16, mut heard: impl FnMut(Event<'_>) -> Result<()>) -> Result<()> {
        self.delay.delay_us(200);
        self.endpoint.serve(&mut self.node).wait(&mut self.delay)?;
        while let Some((to, bytes)) = self.backlog.front()
            && let Some(mut buffer) = self.spare.pop()
        {
            buffer.set(bytes)?;
            if let Err(refused) = self.endpoint.send(&self.node, (port, *to), buffer, 0) {
                ensure!(refused.error == RdmaError::Full.into(), refused.error);
                self.spare.push(refused.returned);
                self.was_congested = true;
                break;
            }
            self.backlog.pop_front();
        }
        while let Some(event) = self.endpoint.poll() {
            match event {
                Event::Sent { result, buffer, id } => {
                    self.spare.extend(buffer);
                    heard(Event::Sent { id, result, buffer: None })?;
                }
                event => heard(event)?,
            }
        }
        Ok(())
    }

    fn listen(&mut self, stop: &Stop) -> Result<()> {
        while !self.node.is_up() && !stop.requested() {
            self.echo()?;
        }
        println!("listening on {}", self.node.ip());
        while !stop.requested() {
            self.echo()?;
        }
        Ok(())
    }

    fn echo(&mut self) -> Result<()> {
        let (mut echoes, room) = (Vec::new(), LONGEST_BACKLOG - self.backlog.len());
        self.turn(ECHO_PORT, |event| {
            match event {
                Event::Received { from, port: ECHO_PORT, message } if echoes.len() < room => {
                    echoes.push((from, message.to_vec()));
                }
                Event::Received { from, port, .. } => {
                    eprintln!("dropped a message from {from} to port {port}")
                }
                Event::Sent { result: Err(error), .. } => eprintln!("an echo has failed: {error}"),
                _ => {}
            }
            Ok(())
        })?;
        self.backlog.extend(echoes);
        Ok(())
    }

    /// `other` lets a server in this process take its turn.
    fn ask(
        &mut self,
        server: IpAddr,
        count: usize,
        stop: &Stop,
        mut other: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let (to, mut last_heard) = (SocketAddr::new(server, ECHO_PORT), Instant::now());
        let (mut has_pong, mut sent, mut echoed) = (false, 0, 0);
        self.endpoint.ping(&self.node, (CLIENT_PORT, server), 0)?;
        while !has_pong || echoed < count {
            ensure!(!stop.requested(), "interrupted");
            ensure!(last_heard.elapsed() < Duration::from_secs(150), "{to} echoes nothing");
            if sent < count && self.backlog.is_empty() {
                self.backlog.push_back((to, message(sent)));
                sent += 1;
            }
            other()?;
            self.turn(CLIENT_PORT, |event| {
                last_heard = Instant::now();
                match event {
                    Event::Pong { from, .. } if from == server => has_pong = true,
                    Event::Received { from, message: echo, .. } if from == to => {
                        ensure!(echo == message(echoed), "message {echoed} came back changed");
                        echoed += 1;
                    }
                    Event::Sent { result, .. } => {
                        result.with_context(|| format!("cannot send to {server}"))?
                    }
                    _ => {}
                }
                Ok(())
            })?;
        }
        let congestion = if self.was_congested { ", though its port was congested" } else { "" };
        println!("{server} answered a ping, and echoed {count} messages whole and in order{congestion}");
        Ok(())
    }

    fn close(mut self) -> Result<()> {
        self.endpoint.close(&mut self.node).wait(&mut self.delay)?;
        Ok(self.node.close().wait(&mut self.delay)?)
    }
}
