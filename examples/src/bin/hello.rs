//! Exchanges a few messages on each of several connections, or with a datagram service. Either side can be
//! rdma-core's `ucmatose` or `udaddy`.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use mlx_core::hal::Hal;
use mlx_core::infiniband::{ConnectConfig, ConnectionEvent, ConnectionId, DATAGRAM_PORT_KEY, Listener};
use mlx_core::rdma::{
    Datagram, DatagramAddress, Endpoint, Idle, Outcome, QueuePair, QueuePairConfig, Reliable, Request,
    Service,
};
use mlx_core::{Error, Operation};
use mlx_examples::host::{Host, Place, Program};

/// As those two send by default.
const MESSAGES: usize = 10;
const MESSAGE: [u8; 100] = [b'x'; 100];

/// Exchanges messages through the connection manager. Either side can be ucmatose, or with --datagrams udaddy.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    place: Place,
    /// Look a datagram service up, and make no connection
    #[arg(long)]
    datagrams: bool,
    /// The server's port number [default: 7471, or 7174 for datagrams]
    #[arg(long)]
    service: Option<u16>,
    /// How many connections or look-ups there are
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    connections: u16,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    arguments.place.run(&arguments)
}

impl Program for Arguments {
    fn connections(&self) -> usize {
        self.connections.into()
    }

    fn listener(&self) -> Listener {
        let any = SocketAddr::from(([0; 4], self.port()));
        if self.datagrams { Listener::DatagramPort(any) } else { Listener::Port(any) }
    }

    fn run<H: Hal>(&self, host: &mut Host<H>) -> Result<()> {
        let server = host.server.map(|ip| SocketAddr::new(ip, self.port()));
        match server {
            Some(server) if self.datagrams => self.look_up(host, server),
            Some(server) => self.connect(host, server),
            None if self.datagrams => self.introduce(host),
            None => self.accept(host),
        }?;
        println!("{} x {MESSAGES} messages went each way", self.connections);
        Ok(())
    }
}

impl Arguments {
    fn port(&self) -> u16 {
        self.service.unwrap_or(if self.datagrams { 7174 } else { 7471 })
    }

    fn connect<H: Hal>(&self, host: &mut Host<H>, server: SocketAddr) -> Result<()> {
        let (route, mut asking, mut pairs) = (host.route_to(server.ip())?, Vec::new(), Vec::new());
        for port in (49_152..=u16::MAX).cycle().take(self.connections()) {
            let idle = idle_pair(host, QueuePairConfig::reliable())?;
            asking
                .push((host.management.connect(&idle, &route, ((host.ip, port).into(), server), &[])?, idle));
        }
        while !asking.is_empty() {
            let (connection, answer) = host.event("the server")?;
            ensure!(answer == ConnectionEvent::Accepted, "the server did not accept: {answer:?}");
            let (_, idle) = asking
                .swap_remove(asking.iter().position(|it| it.0 == connection).context("no such request")?);
            pairs.push(
                host.management
                    .confirm(&mut host.device, connection, idle)
                    .wait(&mut *host.delay)
                    .map_err(Error::from)?,
            );
        }
        for pair in &mut pairs {
            receive_all(host, pair)?;
            send_all(pair)?;
        }
        self.await_ends(host)
    }

    fn accept<H: Hal>(&self, host: &mut Host<H>) -> Result<()> {
        let (mut pairs, mut established): (Vec<(ConnectionId, _)>, _) = (Vec::new(), 0);
        while established < self.connections {
            match host.event("a client")? {
                (connection, ConnectionEvent::Requested { .. }) => {
                    let idle = idle_pair(host, QueuePairConfig::reliable())?;
                    let accepting = host.management.accept(&mut host.device, connection, idle, &[]);
                    pairs.push((connection, accepting.wait(&mut *host.delay).map_err(Error::from)?));
                }
                (_, ConnectionEvent::Established) => established += 1,
                (_, other) => bail!("a client has gone: {other:?}"),
            }
        }
        pairs.iter_mut().try_for_each(|(_, pair)| send_all(pair))?;
        pairs.iter_mut().try_for_each(|(_, pair)| receive_all(host, pair).map(drop))?;
        pairs.iter().try_for_each(|&(connection, _)| host.management.disconnect(connection))?;
        self.await_ends(host)
    }

    fn await_ends<H: Hal>(&self, host: &mut Host<H>) -> Result<()> {
        for _ in 0..self.connections {
            let (_, end) = host.event("the end of a connection")?;
            ensure!(end == ConnectionEvent::Disconnected, "a connection ended badly: {end:?}");
        }
        Ok(())
    }

    fn look_up<H: Hal>(&self, host: &mut Host<H>, server: SocketAddr) -> Result<()> {
        let (route, mut found) = (host.route_to(server.ip())?, Vec::new());
        for _ in 0..self.connections {
            let pair = datagram_pair(host)?;
            host.management
                .look_up(&pair, ConnectConfig::to_port(&route, ((host.ip, 49_152).into(), server)))?;
            match host.event("the server")? {
                (_, ConnectionEvent::Found(path)) => found.push((pair.destination(path)?, pair)),
                (_, answer) => bail!("the service was not found: {answer:?}"),
            }
        }
        found.iter_mut().try_for_each(|(to, pair)| send_datagrams(pair, to))?;
        found.iter_mut().try_for_each(|(_, pair)| receive_all(host, pair).map(drop))
    }

    fn introduce<H: Hal>(&self, host: &mut Host<H>) -> Result<()> {
        let mut introduced = Vec::new();
        for _ in 0..self.connections {
            let ((look_up, _), pair) = (host.event("a client")?, datagram_pair(host)?);
            let route = host.management.peer(look_up).context("the client has gone")?.route;
            host.management.introduce(look_up, &pair, &[])?;
            introduced.push((route, pair));
        }
        for (route, mut pair) in introduced {
            let mut peer = Endpoint::new(route.gid, receive_all(host, &mut pair)?.context("no sender")?);
            peer.queue_key = DATAGRAM_PORT_KEY;
            let to = pair.destination(route.to(peer))?;
            send_datagrams(&mut pair, &to)?;
            // The queue pair may go once they have left.
            for _ in 0..MESSAGES {
                host.until("a datagram to leave", |_| Ok(pair.poll()?))?.outcome?;
            }
        }
        Ok(())
    }
}

fn idle_pair<H: Hal, S: Service>(
    host: &mut Host<H>,
    config: QueuePairConfig<'_, S>,
) -> Result<QueuePair<H, S, Idle>> {
    let mut idle = host.create_pair(config)?;
    for buffer in host.device.create_buffers(MESSAGES, MESSAGE.len())? {
        idle.receive(0, buffer)?;
    }
    Ok(idle)
}

fn datagram_pair<H: Hal>(host: &mut Host<H>) -> Result<QueuePair<H, Datagram>> {
    let idle = idle_pair(host, QueuePairConfig::datagram(DATAGRAM_PORT_KEY))?;
    Ok(host.device.activate(idle).wait(&mut *host.delay).map_err(Error::from)?)
}

fn send_all<H: Hal>(pair: &mut QueuePair<H, Reliable>) -> Result<()> {
    (0..MESSAGES).try_for_each(|_| Ok(pair.post(Request::send(&MESSAGE).signalled(false))?))
}

/// `udaddy` answers the queue pair that the immediate names.
fn send_datagrams<H: Hal>(pair: &mut QueuePair<H, Datagram>, to: &DatagramAddress) -> Result<()> {
    (0..MESSAGES).try_for_each(|_| Ok(pair.post(Request::send_to_with(&MESSAGE, to, pair.number()))?))
}

/// For datagrams, returns their sender's queue pair.
fn receive_all<H: Hal, S>(host: &mut Host<H>, pair: &mut QueuePair<H, S>) -> Result<Option<u32>> {
    let (mut count, mut sender) = (0, None);
    while count < MESSAGES {
        if let Outcome::Received(message) = host.until("a message", |_| Ok(pair.poll()?))?.outcome? {
            ensure!(message.length as usize == MESSAGE.len(), "a message has {} bytes", message.length);
            (count, sender) = (count + 1, message.origin.map(|origin| origin.queue_pair));
        }
    }
    Ok(sender)
}
