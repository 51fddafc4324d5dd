//! Connects through the connection manager, and has the server read and write the client's memory. Either side
//! can be rdma-core's `rping`.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, value_parser};
use mlx_core::hal::Hal;
use mlx_core::infiniband::{ConnectionEvent, Listener};
use mlx_core::rdma::{
    Access, Buffer, Completion, Idle, Outcome, QueuePair, QueuePairConfig, Reliable, RemoteRegion, Request,
};
use mlx_core::{Error, Operation};
use mlx_examples::host::{Host, Place, Program};

/// rping's limit.
const LARGEST: u32 = 0xffff;

/// A client offers its memory, and a server reads it and writes it back. Either can be rping.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    place: Place,
    /// The server's port number
    #[arg(long, default_value_t = 7174)]
    service: u16,
    /// The bytes that the client offers
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u32).range(1..=i64::from(LARGEST)))]
    size: u32,
    /// How often it does
    #[arg(long, default_value_t = 10)]
    count: u32,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    arguments.place.run(&arguments)
}

impl Program for Arguments {
    fn listener(&self) -> Listener {
        Listener::Port(([0; 4], self.service).into())
    }

    fn run<H: Hal>(&self, host: &mut Host<H>) -> Result<()> {
        match host.server {
            Some(server) => ask(host, server, self),
            None => serve(host),
        }
    }
}

fn idle_pair<H: Hal>(host: &mut Host<H>) -> Result<QueuePair<H, Reliable, Idle>> {
    let mut idle = host.create_pair(QueuePairConfig::reliable().retry(Duration::from_secs(1), 7))?;
    for buffer in host.device.create_buffers(2, 16)? {
        idle.receive(0, buffer)?;
    }
    Ok(idle)
}

/// The next completion, or `None` once the peer has disconnected.
fn next<H: Hal>(host: &mut Host<H>, pair: &mut QueuePair<H, Reliable>) -> Result<Option<Completion>> {
    host.until("the peer", |host| {
        if let Some(completion) = pair.poll()? {
            return Ok(completion.outcome.map(|_| Some(Some(completion)))?);
        }
        match host.management.next_event().map(|(_, event)| event) {
            Some(ConnectionEvent::Disconnected) => Ok(Some(None)),
            Some(end @ (ConnectionEvent::Rejected(_) | ConnectionEvent::TimedOut)) => {
                bail!("no connection: {end:?}")
            }
            _ => Ok(None),
        }
    })
}

/// The place that the peer's next message names.
fn message<H: Hal>(host: &mut Host<H>, pair: &mut QueuePair<H, Reliable>) -> Result<Option<RemoteRegion>> {
    let Some(completion) = next(host, pair)? else { return Ok(None) };
    let buffer =
        completion.buffer.filter(|buffer| buffer.len() == 16).context("that is no message of rping's")?;
    let bits = u128::from_be_bytes((*buffer).try_into()?);
    pair.receive(0, buffer)?;
    Ok(Some(RemoteRegion {
        address: (bits >> 64) as u64,
        key: (bits >> 32) as u32,
        length: (bits as u32).into(),
    }))
}

fn ask<H: Hal>(host: &mut Host<H>, server: IpAddr, arguments: &Arguments) -> Result<()> {
    let route = host.route_to(server)?;
    let (idle, &Arguments { service, size, count, .. }) = (idle_pair(host)?, arguments);
    let ends = (SocketAddr::new(host.ip, 49_152), SocketAddr::new(server, service));
    let connection = host.management.connect(&idle, &route, ends, &[])?;
    let (_, answer) = host.event("the server")?;
    ensure!(answer == ConnectionEvent::Accepted, "the server did not accept: {answer:?}");
    let confirming = host.management.confirm(&mut host.device, connection, idle);
    let mut pair = confirming.wait(&mut *host.delay).map_err(Error::from)?;

    let (size, rights) = (size as usize, Access::REMOTE_READ | Access::REMOTE_WRITE);
    let mut memory = host.device.create_memory(2 * size)?;
    let region = host.device.register(&host.domain, &[memory.whole()], rights).wait(&mut *host.delay)?;
    for round in 0..count as usize {
        // rping takes it for a C string.
        let text = (1..size).map(|index| b'A' + ((round + index) % 26) as u8).chain([0]).collect::<Vec<_>>();
        memory.write(0, &text)?;
        for place in [region.remote(), region.remote().at(size as u64)] {
            let bits = u128::from(place.address) << 64 | u128::from(place.key) << 32 | size as u128;
            pair.post(Request::send(&bits.to_be_bytes()).signalled(false))?;
            message(host, &mut pair)?.context("the server has disconnected")?;
        }
        let mut returned = vec![0; size];
        memory.read(size, &mut returned)?;
        ensure!(returned == text, "round {round} came back changed");
    }
    host.management.disconnect(connection)?;
    host.event("the end of the connection")?;
    println!("client: {count} rounds of {size} bytes verified");
    Ok(())
}

fn serve<H: Hal>(host: &mut Host<H>) -> Result<()> {
    let (connection, ConnectionEvent::Requested { from, .. }) = host.event("a client")? else {
        bail!("no request")
    };
    let idle = idle_pair(host)?;
    let accepting = host.management.accept(&mut host.device, connection, idle, &[]);
    let mut pair = accepting.wait(&mut *host.delay).map_err(Error::from)?;

    let mut buffer = host.device.create_buffers(1, LARGEST as usize)?.next().context("no buffer")?;
    let mut rounds = 0;
    while let Some(source) = message(host, &mut pair)? {
        buffer.set_len(source.length as usize)?;
        buffer = transfer(host, &mut pair, Request::read(buffer, source))?;
        let sink = message(host, &mut pair)?.context("the client has disconnected half-way")?;
        buffer = transfer(host, &mut pair, Request::write(buffer, sink))?;
        rounds += 1;
    }
    println!("server: {rounds} rounds served to {}", from.ip());
    Ok(())
}

/// Carries a read or a write out, and tells the client to go on.
fn transfer<H: Hal>(
    host: &mut Host<H>,
    pair: &mut QueuePair<H, Reliable>,
    request: Request<'_, Reliable>,
) -> Result<Buffer> {
    pair.post(request)?;
    let done = next(host, pair)?.filter(|completion| completion.outcome == Ok(Outcome::Done));
    let buffer = done.and_then(|completion| completion.buffer).context("the client did not wait")?;
    pair.post(Request::send(&[0; 16]).signalled(false))?;
    Ok(buffer)
}
