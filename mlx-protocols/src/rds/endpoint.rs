//! All the RDS ports of a node.

use core::net::{IpAddr, SocketAddr};
use core::time::Duration;

use mlx_core::hal::Hal;
use mlx_core::rdma::{Buffer, RdmaError, Refused};

use super::LONGEST_MESSAGE;
use super::peer::{Peer, greeting_of};
use super::wire::{self, Greeting};
use crate::{Error, Incoming, Node};

/// For the last acknowledgements.
const CLOSE_PATIENCE: Duration = Duration::from_secs(2);

/// The settings of an [`Endpoint`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct EndpointConfig {
    longest_message: usize,
    patience: Duration,
}

impl EndpointConfig {
    /// The defaults that each method names.
    pub const fn new() -> Self {
        Self { longest_message: LONGEST_MESSAGE, patience: Duration::from_secs(120) }
    }

    /// The longest message that it can receive, and so the memory that it takes for each peer. The default is
    /// [`LONGEST_MESSAGE`].
    pub const fn longest_message(mut self, bytes: usize) -> Self {
        self.longest_message = bytes;
        self
    }

    /// For how long a peer may acknowledge nothing before all messages to it fail: 120 s by default.
    pub const fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }
}

impl Default for EndpointConfig {
    fn default() -> Self {
        Self::new()
    }
}

/// What an [`Endpoint`] has for the program.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A message has come. The peer hears that only after this event.
    Received {
        /// The sender.
        from: SocketAddr,
        /// The port that it is for. All but 0 are the program's.
        port: u16,
        /// Its bytes.
        message: &'a [u8],
    },
    /// A message has come that is longer than [`EndpointConfig::longest_message`], and is lost.
    TooLong {
        /// The sender.
        from: SocketAddr,
        /// The port that it was for.
        port: u16,
        /// Its length.
        bytes: usize,
    },
    /// A host has answered a [ping](Endpoint::ping).
    Pong {
        /// Its address.
        from: IpAddr,
        /// The port that the ping was from.
        port: u16,
    },
    /// A message or a ping has been acknowledged, or given up. Those to one host end in order.
    Sent {
        /// The number that it was given.
        id: u64,
        /// One that failed may have arrived. One that succeeded has, but Linux drops it if no socket has the port.
        result: Result<(), Error>,
        /// A message's buffer.
        buffer: Option<Buffer>,
    },
}

/// The RDS ports of a node, for up to `PEERS` other hosts at a time. It answers pings by itself.
///
/// Keep calling [`poll`](Self::poll), and [`serve`](Self::serve) at least ten times a second. Neither waits for a peer.
/// While nothing is polled, the peers' messages wait with them.
#[derive(Debug)]
pub struct Endpoint<H: Hal, const PEERS: usize = 4> {
    peers: heapless::Vec<Peer<H>, PEERS>,
    config: EndpointConfig,
    /// The peers take turns.
    last_polled: usize,
}

impl<H: Hal, const PEERS: usize> Endpoint<H, PEERS> {
    /// Listens. It takes a connection from any host.
    pub fn new(node: &mut Node<'_, H>, config: EndpointConfig) -> Result<Self, Error> {
        let peers =
            (0..PEERS).map(|_| Peer::new(node, config.longest_message.max(1))).collect::<Result<_, _>>()?;
        node.listen(wire::port_for(node.ip()))?;
        Ok(Self { peers, config, last_polled: 0 })
    }

    /// Sends `message` from one of our ports, and connects first if need be. It ends with [`Event::Sent`].
    ///
    /// It is refused as [`Full`](RdmaError::Full) while 32 messages to that host have not ended, the host says that the
    /// port is congested, or other hosts have all places.
    pub fn send(
        &mut self,
        node: &Node<'_, H>,
        (port, to): (u16, SocketAddr),
        message: Buffer,
        id: u64,
    ) -> Result<(), Refused<Buffer, Error>> {
        match self.sender(node, (port, to), message.len()) {
            Ok(peer) => {
                peer.outbox.add((port, to.port()), Some(message), id);
                peer.transmit();
                Ok(())
            }
            Err(error) => Err(Refused { error, returned: message }),
        }
    }

    /// Asks a host for an [`Event::Pong`] to `port`. Otherwise it is as [`send`](Self::send).
    pub fn ping(&mut self, node: &Node<'_, H>, (port, to): (u16, IpAddr), id: u64) -> Result<(), Error> {
        let peer = self.sender(node, (port, SocketAddr::new(to, 0)), 0)?;
        peer.outbox.add((port, 0), None, id);
        peer.transmit();
        Ok(())
    }

    fn sender(
        &mut self,
        node: &Node<'_, H>,
        (port, to): (u16, SocketAddr),
        bytes: usize,
    ) -> Result<&mut Peer<H>, Error> {
        let ip = to.ip();
        if port == 0 {
            return Err(Error::Invalid("RDS port 0 only answers pings"));
        } else if bytes > LONGEST_MESSAGE {
            return Err(Error::Invalid("an RDS message has up to 1 MiB"));
        } else if ip.is_ipv4() != node.ip().is_ipv4()
            || ip == node.ip()
            || ip.is_multicast()
            || ip.is_unspecified()
        {
            return Err(Error::Invalid("RDS goes to one other host, by the node's version of IP"));
        }
        let peer = self.peer((ip, 0), node.now());
        Ok(peer
            .filter(|peer| !peer.outbox.is_full() && !peer.inbox.is_congested(to.port()))
            .ok_or(RdmaError::Full)?)
    }

    fn peer(&mut self, name: (IpAddr, u8), now: Duration) -> Option<&mut Peer<H>> {
        if let Some(index) = self.peers.iter().position(|peer| peer.name == Some(name)) {
            return self.peers.get_mut(index);
        }
        let spare = self.peers.iter_mut().filter(|peer| peer.is_spare(now, self.config.patience));
        let peer = spare.min_by_key(|peer| peer.name.is_some())?;
        peer.assign(name, now);
        Some(peer)
    }

    /// The next event, if there is one.
    pub fn poll(&mut self) -> Option<Event<'_>> {
        let mut arrived = None;
        for _ in 0..PEERS {
            self.last_polled = (self.last_polled + 1) % PEERS;
            let peer = self.peers.get_mut(self.last_polled)?;
            peer.transmit();
            if let Some(sent) = next_sent(peer) {
                return Some(sent);
            }
            arrived = peer.receive();
            if arrived.is_some() {
                break;
            }
            // What it has just received may have acknowledged one.
            if let Some(sent) = next_sent(peer) {
                return Some(sent);
            }
        }
        let (header, peer) = arrived.zip(self.peers.get(self.last_polled))?;
        let (from, port) = (SocketAddr::new(peer.name?.0, header.from_port.get()), header.to_port.get());
        Some(match peer.inbox.message(&header) {
            Some([]) if from.port() == 0 => Event::Pong { from: from.ip(), port },
            Some(message) => Event::Received { from, port, message },
            None => Event::TooLong { from, port, bytes: header.length.get() as usize },
        })
    }

    /// Serves the node, and takes, makes and watches connections. It waits for nothing but firmware.
    ///
    /// It fails only as [`Node::serve`] does, and then so has every message under way.
    pub async fn serve(&mut self, node: &mut Node<'_, H>) -> Result<(), Error> {
        let served = node.serve().await;
        while let Some(incoming) = node.next_request(wire::port_for(node.ip())) {
            self.answer(node, incoming).await;
        }
        for peer in self.peers.iter_mut().filter(|peer| peer.name.is_some()) {
            match served {
                Ok(()) => peer.serve(node, self.config.patience).await,
                Err(error) => peer.give_up(node, error).await,
            }
        }
        served
    }

    async fn answer(&mut self, node: &mut Node<'_, H>, incoming: Incoming) {
        if let Some(Greeting { from, to, version, service }) = greeting_of(node, &incoming)
            && let Some(peer) = self.peer((from, service), node.now())
            // When both ask at once, the lower address has its way. Linux refuses in any case, and both try again.
            && !(peer.has_asked(node) && to < from)
        {
            return peer.accept(node, incoming, Greeting { from: to, to: from, version, service }).await;
        }
        node.reject(incoming, &wire::REFUSAL);
    }

    /// For [`Node::arm`]. Returns `true` if there is something to poll or serve already.
    pub fn arm(&mut self) -> bool {
        self.peers.iter_mut().fold(false, |has_work, peer| has_work | peer.arm())
    }

    /// Acknowledges what was polled, disconnects, and stops listening. Messages that have not ended are dropped.
    pub async fn close(mut self, node: &mut Node<'_, H>) -> Result<(), Error> {
        node.stop_listening(wire::port_for(node.ip()));
        let deadline = node.now().saturating_add(CLOSE_PATIENCE);
        for peer in &mut self.peers {
            while !peer.wind_down(node) && node.now() < deadline {
                node.pause().await?;
            }
            peer.hang_up(node, Error::Disconnected).await;
        }
        Ok(())
    }
}

fn next_sent<H: Hal>(peer: &mut Peer<H>) -> Option<Event<'static>> {
    core::iter::from_fn(|| peer.outbox.take_ended()).find_map(|message| {
        Some(Event::Sent { id: message.id?, result: message.result?, buffer: message.data })
    })
}
