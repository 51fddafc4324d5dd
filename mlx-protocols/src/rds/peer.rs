//! One other host, and the keeping of the connection to it.

use core::net::IpAddr;
use core::time::Duration;

use mlx_core::hal::Hal;
use mlx_core::rdma::{Buffer, Outcome, Request};
use zerocopy::IntoBytes;

use super::dial::Dial;
use super::inbox::Inbox;
use super::outbox::Outbox;
use super::wire::{self, Greeting, Header, MAP_BYTES, PACKET};
use crate::{Error, Incoming, Link, LinkConfig, Node};

const RECEIVES: usize = 32;
const SENDS: usize = 16;
const SIZE: LinkConfig = LinkConfig::new(RECEIVES, PACKET, 2 * SENDS);
/// The pause before another attempt to connect doubles from the first to the second, which is Linux's longest.
const PAUSES: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(1));
/// An acknowledgement is sent at least this often, so that a connection to a host that has vanished fails.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

#[derive(Debug)]
enum State<H: Hal> {
    Down {
        since: Duration,
    },
    Dialling(Dial<H>),
    /// The peer has yet to confirm.
    Accepted,
    Up,
}

#[derive(Debug)]
pub(super) struct Peer<H: Hal> {
    /// Its address and the type of service, unless this place is free.
    pub(super) name: Option<(IpAddr, u8)>,
    pub(super) inbox: Inbox<Buffer>,
    pub(super) outbox: Outbox<Buffer>,
    link: Link<H>,
    state: State<H>,
    idle_packets: heapless::Vec<Buffer, SENDS>,
    ack_sent: u64,
    next_keep_alive: Duration,
    pause: Duration,
    /// Why there is no connection.
    trouble: Option<Error>,
    /// The oldest message with no acknowledgement, and since when it has been that.
    watched: Option<(u64, Duration)>,
}

impl<H: Hal> Peer<H> {
    pub(super) fn new(node: &Node<'_, H>, longest_message: usize) -> Result<Self, Error> {
        Ok(Self {
            name: None,
            inbox: Inbox::new(node.buffer(longest_message)?, node.buffer(MAP_BYTES)?),
            outbox: Outbox::new(),
            link: Link::new(),
            state: State::Down { since: Duration::ZERO },
            idle_packets: heapless::Vec::new(),
            ack_sent: 0,
            next_keep_alive: Duration::ZERO,
            pause: Duration::ZERO,
            trouble: None,
            watched: None,
        })
    }

    pub(super) fn assign(&mut self, name: (IpAddr, u8), now: Duration) {
        self.inbox.forget();
        (self.name, self.outbox, self.state) = (Some(name), Outbox::new(), State::Down { since: now });
        (self.pause, self.trouble, self.watched) = (Duration::ZERO, None, None);
    }

    /// Whether its place can go to another. Until `patience` has passed, it may still repeat a message that we have had.
    pub(super) fn is_spare(&self, now: Duration, patience: Duration) -> bool {
        let has_left = matches!(self.state, State::Down { since } if now.saturating_sub(since) > patience);
        let never_spoke = matches!(self.state, State::Down { .. }) && !self.inbox.has_heard();
        self.name.is_none() || self.outbox.is_empty() && (has_left || never_spoke)
    }

    pub(super) fn has_asked(&self, node: &Node<'_, H>) -> bool {
        matches!(&self.state, State::Dialling(dial) if dial.has_asked(node))
    }

    /// Takes the connection in place of any other: a peer asks only if it has none.
    pub(super) async fn accept(&mut self, node: &mut Node<'_, H>, incoming: Incoming, answer: Greeting) {
        self.hang_up(node, Error::Disconnected).await;
        match self.link.accept(node, incoming, SIZE, &answer.encode()).await {
            Ok(()) => self.state = State::Accepted,
            Err(error) => self.trouble = Some(error),
        }
    }

    pub(super) async fn serve(&mut self, node: &mut Node<'_, H>, patience: Duration) {
        if let Err(error) = self.keep_up(node).await {
            self.hang_up(node, error).await;
        }
        let now = node.now();
        self.watched = self
            .outbox
            .oldest()
            .map(|oldest| self.watched.filter(|it| it.0 == oldest).unwrap_or((oldest, now)));
        if self.watched.is_some_and(|(_, since)| now.saturating_sub(since) > patience) {
            self.give_up(node, self.trouble.unwrap_or(Error::TimedOut("an RDS acknowledgement"))).await;
        }
        self.transmit();
    }

    async fn keep_up(&mut self, node: &mut Node<'_, H>) -> Result<(), Error> {
        let now = node.now();
        if let (State::Down { since }, Some((ip, service))) = (&self.state, self.name)
            && self.outbox.oldest().is_some()
            && now.saturating_sub(*since) >= self.pause
        {
            self.state = State::Dialling(Dial::new(node, ip, service));
        }
        match &mut self.state {
            State::Down { .. } => return Ok(()),
            State::Dialling(dial) => match dial.advance(node, SIZE).await? {
                Some(link) => (self.link, self.state) = (link, State::Accepted),
                None => return Ok(()),
            },
            State::Accepted | State::Up => {}
        }
        self.link.check(node)?;
        if matches!(self.state, State::Accepted) && self.link.is_established(node) {
            self.idle_packets = node.device().create_buffers(SENDS, PACKET)?.collect();
            (self.state, self.trouble, self.pause) = (State::Up, None, Duration::ZERO);
        }
        if now >= self.next_keep_alive {
            (self.next_keep_alive, self.inbox.is_ack_required) = (now.saturating_add(KEEP_ALIVE), true);
        }
        Ok(())
    }

    pub(super) async fn give_up(&mut self, node: &mut Node<'_, H>, cause: Error) {
        self.hang_up(node, cause).await;
        self.outbox.fail(cause);
    }

    pub(super) async fn hang_up(&mut self, node: &mut Node<'_, H>, cause: Error) {
        // Messages that were not polled come again. Their acknowledgements of ours may not.
        for _ in 0..RECEIVES + SENDS {
            let Some(completion) = self.link.poll() else { break };
            if let (Ok(Outcome::Received(_)), Some(packet)) = (completion.outcome, completion.buffer)
                && !matches!(cause, Error::Protocol(_))
            {
                let _ =
                    Header::parse(&packet).and_then(|(header, _)| self.outbox.acknowledge(header.ack.get()));
            }
        }
        if let State::Dialling(dial) = core::mem::replace(&mut self.state, State::Down { since: node.now() })
        {
            dial.cancel(node);
        }
        self.inbox.interrupt();
        self.outbox.interrupt();
        self.idle_packets.clear();
        (self.ack_sent, self.trouble, self.pause) =
            (0, Some(cause), (2 * self.pause).clamp(PAUSES.0, PAUSES.1));
        self.link.close(node, drop).await;
    }

    /// Sends what there is, and an acknowledgement alone if one is required and nothing else carries it.
    pub(super) fn transmit(&mut self) {
        while !self.link.has_failed()
            && let Some(mut packet) = self.idle_packets.pop()
        {
            let alone = self.inbox.is_ack_required.then(|| (Header::default(), &[][..]));
            let Some((header, data)) = self.outbox.next_packet().or(alone) else {
                let _ = self.idle_packets.push(packet);
                return;
            };
            (self.ack_sent, self.inbox.is_ack_required) = (self.inbox.ack, false);
            let header = header.sealed(self.ack_sent);
            let sent = packet
                .set_len_uncleared(size_of::<Header>() + data.len())
                .map_err(Error::from)
                .and_then(|()| {
                    let (front, back) = packet.split_at_mut(size_of::<Header>());
                    front.copy_from_slice(header.as_bytes());
                    back.copy_from_slice(data);
                    // Linux is woken only by solicited messages.
                    Ok(self.link.pair()?.post(Request::send(packet).solicited())?)
                });
            sent.unwrap_or_else(|error| self.link.fail(error));
        }
    }

    /// The header of the next message that is whole. It is acknowledged from the next call of `transmit` on.
    pub(super) fn receive(&mut self) -> Option<Header> {
        // No more for a peer that floods.
        for _ in 0..RECEIVES + SENDS {
            let Some(completion) = (!self.link.has_failed()).then(|| self.link.poll()).flatten() else {
                break;
            };
            match (completion.outcome, completion.buffer) {
                (Ok(Outcome::Received(_)), Some(packet)) => {
                    let taken = self.take(&packet).inspect_err(|&error| self.link.fail(error));
                    self.link.repost(packet);
                    if let Ok(Some(header)) = taken {
                        return Some(header);
                    }
                }
                (Ok(Outcome::Done), Some(packet)) => drop(self.idle_packets.push(packet)),
                _ => self.link.fail(Error::Protocol("an RDS peer writes with an immediate")),
            }
        }
        // Linux asks only now and then, and what it still holds when we stop would go to our successor.
        self.acknowledge();
        None
    }

    fn take(&mut self, packet: &[u8]) -> Result<Option<Header>, Error> {
        let (header, data) = Header::parse(packet)?;
        self.outbox.acknowledge(header.ack.get())?;
        let whole = self.inbox.take(header, data)?;
        // Port 0 answers pings.
        if let Some(ping) = whole.filter(|whole| whole.to_port == 0 && whole.from_port != 0) {
            self.outbox.add_pong(ping.from_port.get());
        }
        Ok(whole.filter(|whole| whole.to_port != 0))
    }

    fn acknowledge(&mut self) {
        self.inbox.is_ack_required |= self.ack_sent != self.inbox.ack;
        self.transmit();
    }

    /// For closing: takes no more messages in. Returns whether the peer has all our acknowledgements, or never will.
    pub(super) fn wind_down(&mut self, node: &Node<'_, H>) -> bool {
        while let Some(completion) = self.link.poll() {
            if let (Ok(Outcome::Done), Some(packet)) = (completion.outcome, completion.buffer) {
                let _ = self.idle_packets.push(packet);
            }
        }
        self.acknowledge();
        !matches!(self.state, State::Up) || self.link.check(node).is_err() || self.idle_packets.is_full()
    }

    pub(super) fn arm(&mut self) -> bool {
        self.outbox.has_ended() | self.link.arm()
    }
}

/// The greeting of a request that is to be taken: one from the address that it names, to ours.
pub(super) fn greeting_of<H: Hal>(node: &Node<'_, H>, incoming: &Incoming) -> Option<Greeting> {
    let from = incoming.from.ip();
    // On InfiniBand nothing ties an IP address to a GID.
    let is_own = node.is_infiniband() || incoming.gid.ip() == from;
    let is_for_us = incoming.to.port() == wire::port_for(from) && from != node.ip();
    Greeting::parse(node.request_data(incoming), from, node.ip()).filter(|_| is_own && is_for_us)
}
