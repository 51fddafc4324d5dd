//! The options of a queue pair.

use core::fmt;
use core::marker::PhantomData;
use core::time::Duration;

use mlx_regs::queue_pair::{CreateQueuePair, Service as Code};

use super::conduct::Part;
use super::hub::{HubHandle, Member};
use super::life::Life;
use super::members::Members;
use super::receive::Shape;
use super::send::{FEWEST_BLOCKS, Sends};
use super::shared_receive::SharedReceives;
use super::ticket::Tickets;
use super::untyped::Pair;
use crate::command::CommandQueue;
use crate::dma::Lease;
use crate::hal::Hal;
use crate::queue::{Completions, Reporting};
use crate::rdma::address::path::Patience;
use crate::rdma::{
    Access, Connected, Datagram, ExtendedDomain, ExtendedReceiver, ExtendedSender, Reliable, Service,
    SharedCompletionQueue, SharedReceiveQueue, Unreliable,
};
use crate::{CompletionQueue, EventQueue, MemoryNeeds};

/// No card allows more, since rings are counted in 16 bits.
pub(crate) const DEEPEST: usize = 1 << 15;

/// The count of retries for a receiver that has no limit.
const FOR_EVER: u8 = 7;

/// What a queue pair keeps of its options.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) service: Code,
    pub(crate) send_depth: usize,
    pub(crate) receive_depth: usize,
    pub(crate) receive_spans: usize,
    pub(crate) blue_flame: bool,
    pub(crate) cookie: u64,
    pub(crate) mtu: Option<usize>,
    pub(crate) access: Access,
    pub(crate) queue_key: u32,
    pub(crate) retries: u8,
    pub(crate) receiver_retries: Option<u8>,
    /// These two are in the card's codes.
    pub(crate) timeout: u8,
    pub(crate) receiver_delay: u8,
    /// Whether the program has set the timeout and retries, and those for a receiver. If not, a path may.
    pub(crate) chosen: (bool, bool),
    /// The service of a datagram queue pair that is the port's number 0 or 1.
    pub(crate) management: Option<Code>,
    /// The number that its datagrams give in place of its own, or 0.
    pub(crate) sends_as: u8,
    /// The most reads that it asks for at once, and that it answers.
    pub(crate) reads: (u8, u8),
    /// Whether it is the receiving end of XRC.
    pub(crate) is_receiver: bool,
    pub(super) part: Part,
    /// Whether it has the rules of a [dynamic](super::dynamic) one.
    pub(super) is_dynamic: bool,
    pub(super) blocks_own_multicast: bool,
}

impl Settings {
    const fn is_datagram(&self) -> bool {
        self.service.0 == Code::DATAGRAM.0
    }

    pub(crate) const fn is_reliable(&self) -> bool {
        matches!(self.service, Code::RELIABLE | Code::EXTENDED_RELIABLE)
    }

    /// Whether it has requests that are acknowledged.
    pub(crate) const fn asks(&self) -> bool {
        self.is_reliable() && !self.is_receiver
    }

    /// Whether it acknowledges its peer's.
    pub(crate) const fn answers(&self) -> bool {
        matches!(self.service, Code::RELIABLE) || self.is_receiver
    }

    pub(crate) const fn log_blocks_each(&self) -> u32 {
        matches!(self.service, Code::DATAGRAM | Code::EXTENDED_RELIABLE) as u32
    }

    /// The blocks of the send ring. A small datagram or request of XRC may take two, and any other one.
    pub(crate) const fn blocks(&self) -> usize {
        let blocks = (at_most(self.send_depth, DEEPEST) << self.log_blocks_each()).next_power_of_two();
        if blocks < FEWEST_BLOCKS { FEWEST_BLOCKS } else { blocks }
    }

    /// The settings for a connection: those that the program has chosen, and else those that `asked` has.
    pub(crate) fn patience(&self, asked: Patience) -> (u8, u8, u8) {
        let own = self.receiver_retries.unwrap_or(FOR_EVER);
        let for_receiver = if self.chosen.1 { own } else { asked.receiver_retries.unwrap_or(own) };
        match self.chosen.0 {
            true => (self.timeout, self.retries, for_receiver),
            false => (self.timeout.max(asked.timeout), asked.retries.unwrap_or(self.retries), for_receiver),
        }
    }

    pub(crate) const fn receives(&self) -> Shape {
        Shape {
            depth: self.receive_depth,
            spans: self.receive_spans,
            datagrams: self.is_datagram() && !self.is_dynamic,
            linked: false,
        }
    }
}

pub(crate) const fn at_most(value: usize, most: usize) -> usize {
    if value > most { most } else { value }
}

/// The service, size and transport settings of a [`QueuePair`](crate::rdma::QueuePair).
#[derive(Clone, Copy)]
#[must_use]
pub struct QueuePairConfig<'a, S> {
    pub(crate) settings: Settings,
    pub(crate) reporting: Reporting<'a>,
    pub(crate) shared: Option<&'a Lease<SharedReceives>>,
    pub(super) sends_on: Option<&'a HubHandle>,
    pub(super) receives_on: Option<&'a HubHandle>,
    pub(super) extended: Option<&'a ExtendedDomain>,
    service: PhantomData<S>,
}

impl<'a, S> QueuePairConfig<'a, S> {
    /// The shared CQ on which its receives complete, unless that is its own.
    pub(super) fn receives_on(&self) -> Option<&'a HubHandle> {
        self.receives_on.or(self.shared.map(|shared| &shared.completes_on)).or(self.sends_on)
    }
}

impl<'a, S: Service> QueuePairConfig<'a, S> {
    const fn new(queue_key: u32) -> Self {
        let settings = Settings {
            service: S::CODE,
            send_depth: 64,
            receive_depth: 64,
            receive_spans: 1,
            blue_flame: true,
            cookie: 0,
            mtu: None,
            access: Access::ALL,
            queue_key,
            retries: 7,
            receiver_retries: Some(6),
            timeout: timeout_code(Duration::from_millis(67)),
            receiver_delay: delay_code(Duration::from_millis(10)),
            chosen: (false, false),
            management: None,
            sends_as: 0,
            reads: (u8::MAX, u8::MAX),
            is_receiver: false,
            part: Part::NONE,
            is_dynamic: false,
            blocks_own_multicast: false,
        };
        Self {
            settings,
            reporting: Reporting::Polled,
            shared: None,
            sends_on: None,
            receives_on: None,
            extended: None,
            service: PhantomData,
        }
    }

    /// The same options, whose service only the settings tell.
    pub(crate) const fn of_service<T>(self) -> QueuePairConfig<'a, T> {
        QueuePairConfig {
            settings: self.settings,
            reporting: self.reporting,
            shared: self.shared,
            sends_on: self.sends_on,
            receives_on: self.receives_on,
            extended: self.extended,
            service: PhantomData,
        }
    }

    /// How many small requests can be under way, at least: 64 by default. One with more than two spans
    /// or 28 inline bytes takes the room of several. Up to 32 of a connection's fit one page.
    pub const fn send_depth(mut self, requests: usize) -> Self {
        self.settings.send_depth = requests;
        self
    }

    /// How many receives can be posted: 64 by default.
    pub const fn receive_depth(mut self, receives: usize) -> Self {
        self.settings.receive_depth = receives;
        self
    }

    /// The most spans in one receive: 1 by default.
    pub const fn receive_spans(mut self, spans: usize) -> Self {
        self.settings.receive_spans = spans;
        self
    }

    /// Takes its receives from `queue`, where they also complete, and has none of its own. Once it is dropped,
    /// it keeps its number and its memory until its last message there has been polled.
    pub const fn shared_receives<H: Hal>(mut self, queue: &'a SharedReceiveQueue<H, S>) -> Self {
        self.shared = Some(&queue.state);
        self
    }

    /// Has its requests complete on `queue`, and its receives unless they are shared. It is then not polled or
    /// armed itself, and has no CQ of its own.
    pub const fn complete_on<H: Hal>(mut self, queue: &'a SharedCompletionQueue<H>) -> Self {
        self.sends_on = Some(&queue.poller.0);
        self
    }

    /// Has its receives complete on `queue`, whether or not they are shared, and wherever its requests do.
    pub const fn receives_complete_on<H: Hal>(mut self, queue: &'a SharedCompletionQueue<H>) -> Self {
        self.receives_on = Some(&queue.poller.0);
        self
    }

    /// A number of your own, such as the connection's place in a table, for each of its completions to carry. The
    /// default is 0.
    #[doc(alias = "qp_context")]
    pub const fn cookie(mut self, cookie: u64) -> Self {
        self.settings.cookie = cookie;
        self
    }

    /// Lets it be armed, to raise an event there at a completion.
    pub const fn notify(mut self, events: &'a EventQueue) -> Self {
        self.reporting = Reporting::Events(events);
        self
    }

    /// Makes it a member of `queue`, whose depth must cover its requests and receives together.
    pub const fn share<H: Hal>(mut self, queue: &'a CompletionQueue<H>) -> Self {
        self.reporting = Reporting::Shared(&queue.hub);
        self
    }

    /// Whether a lone request is pushed to the card with its doorbell, which saves the card a fetch. That
    /// is the default where doorbell pages are [write-combining](crate::hal::Properties::write_combining),
    /// and takes a page for each queue pair.
    pub const fn blue_flame(mut self, wanted: bool) -> Self {
        self.settings.blue_flame = wanted;
        self
    }

    /// The memory that the queue pair takes.
    pub const fn memory(&self) -> MemoryNeeds {
        self.memory_with(self.shared.is_some(), self.sends_on.is_some())
    }

    /// The same, once it has been given shared receives and a shared completion queue.
    #[cfg(feature = "infiniband")]
    pub(crate) const fn memory_as_member(&self) -> MemoryNeeds {
        self.memory_with(true, true)
    }

    const fn memory_with(&self, shares_receives: bool, shares_completions: bool) -> MemoryNeeds {
        let blocks = self.settings.blocks();
        let mut shape = self.settings.receives();
        (shape.depth, shape.spans) = (at_most(shape.depth, DEEPEST), at_most(shape.spans, 32));
        let receives = if shares_receives { Members::MEMORY } else { shape.memory() };
        let rings = Sends::memory(blocks, self.settings.asks()).plus(receives);
        let sent = match shares_completions {
            true => Member::MEMORY,
            false => Completions::memory((blocks + shape.depth).next_power_of_two()),
        };
        let received = shares_receives || self.receives_on.is_some();
        rings
            .plus(CommandQueue::memory_for_input(CreateQueuePair::SIZE + rings.coherent / 512))
            .plus(if received { sent.plus(Member::MEMORY) } else { sent })
            .plus(MemoryNeeds::private(Lease::<Pair>::BYTES, 1))
            .plus(Life::MEMORY)
            .plus(if self.settings.part.is_managed() { Tickets::MEMORY } else { MemoryNeeds::objects(0) })
            .plus(MemoryNeeds::objects(self.settings.is_receiver as usize))
            .plus(MemoryNeeds::objects(5))
    }
}

impl<S: Connected> QueuePairConfig<'_, S> {
    /// A smaller path MTU than the address allows: 256, 512, 1024, 2048 or 4096 bytes. A connection has
    /// the lesser of its two sides'.
    pub const fn mtu(mut self, bytes: usize) -> Self {
        self.settings.mtu = Some(bytes);
        self
    }

    /// Limits what the peer may do, whatever a region allows. By default only the regions decide.
    pub const fn remote_access(mut self, access: Access) -> Self {
        self.settings.access = access;
        self
    }
}

impl QueuePairConfig<'_, Reliable> {
    /// A reliable connection.
    pub const fn reliable() -> Self {
        Self::new(0)
    }

    /// How long to wait for an acknowledgement, and how often, up to 7 times, to send again. The default
    /// is 67 ms and 7, or what a route and the connection manager call for. The card rounds the time up to
    /// 4.096 µs times a power of two.
    pub const fn retry(mut self, timeout: Duration, retries: u8) -> Self {
        (self.settings.timeout, self.settings.retries) = (timeout_code(timeout), retries);
        self.settings.chosen.0 = true;
        self
    }

    /// The most reads and atomic operations that it has under way, rounded down to a power of two. The peer and the
    /// card may allow fewer. The default is all that they do.
    #[doc(alias = "max_rd_atomic", alias = "initiator_depth")]
    pub const fn reads(mut self, most: u8) -> Self {
        self.settings.reads.0 = most;
        self
    }

    /// The most that the peer is told that it may have under way. The default is all that the card allows.
    #[doc(alias = "max_dest_rd_atomic", alias = "responder_resources")]
    pub const fn answered_reads(mut self, most: u8) -> Self {
        self.settings.reads.1 = most;
        self
    }

    /// How often, up to 6 times, to send again to a peer that has no receive posted; with `None`, for as
    /// long as it takes. The default is 6, or what the peer asks for through the connection manager.
    #[doc(alias = "rnr_retry")]
    pub const fn receiver_retries(mut self, retries: Option<u8>) -> Self {
        (self.settings.receiver_retries, self.settings.chosen.1) = (retries, true);
        self
    }

    /// How long the peer is asked to wait when this side has no receive posted: from 10 µs to 655 ms,
    /// rounded up. The default is 10 ms.
    #[doc(alias = "min_rnr_timer")]
    pub const fn receiver_delay(mut self, delay: Duration) -> Self {
        self.settings.receiver_delay = delay_code(delay);
        self
    }
}

impl<'a> QueuePairConfig<'a, Reliable> {
    /// Makes it the sending end of an XRC connection. `domain` is any of this device's: it gives the peer no rights.
    pub const fn extended_sender(
        mut self,
        domain: &'a ExtendedDomain,
    ) -> QueuePairConfig<'a, ExtendedSender> {
        (self.settings.service, self.extended) = (Code::EXTENDED_RELIABLE, Some(domain));
        (self.settings.access, self.settings.receive_depth) = (Access::LOCAL_READ, 0);
        self.of_service()
    }

    /// Makes it the receiving end of an XRC connection, through which the peer reaches the SRQs of `domain`.
    pub const fn extended_receiver(
        mut self,
        domain: &'a ExtendedDomain,
    ) -> QueuePairConfig<'a, ExtendedReceiver> {
        (self.settings.service, self.extended) = (Code::EXTENDED_RELIABLE, Some(domain));
        self.settings.receive_depth = 0;
        (self.settings.is_receiver, self.settings.send_depth, self.settings.blue_flame) = (true, 1, false);
        self.of_service()
    }
}

impl QueuePairConfig<'_, Unreliable> {
    /// An unreliable connection.
    pub const fn unreliable() -> Self {
        Self::new(0)
    }
}

impl QueuePairConfig<'_, Datagram> {
    /// A queue pair for datagrams, which takes those that carry `queue_key`.
    pub const fn datagram(queue_key: u32) -> Self {
        Self::new(queue_key)
    }
}

impl<S> fmt::Debug for QueuePairConfig<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePairConfig")
            .field("settings", &self.settings)
            .field("reporting", &self.reporting)
            .field("shared_receives", &self.shared.is_some())
            .finish()
    }
}

/// Code `n` stands for 4.096 µs times 2^n, but 0 for no timeout at all.
const fn timeout_code(timeout: Duration) -> u8 {
    let mut code = 1;
    while code < 31 && 4096 << code < timeout.as_nanos() {
        code += 1;
    }
    code
}

/// The codes from 1 stand for 1, 2, 3, 4, 6, 8, 12, 16 ... times 10 µs, and after 31 comes 0.
const fn delay_code(delay: Duration) -> u8 {
    let mut code = 1;
    while code < 32 && ((2 + code % 2) << (code / 2)) / 2 * 10_000 < delay.as_nanos() {
        code += 1;
    }
    (code % 32) as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_round_up_to_the_codes_of_the_specification() {
        let delays = [0, 10, 11, 30, 60, 640, 641, 10_240, 491_520, 491_521, u64::MAX];
        assert_eq!(
            delays.map(|time| delay_code(Duration::from_micros(time))),
            [1, 1, 2, 3, 5, 12, 13, 20, 31, 0, 0]
        );
        let timeouts = [0, 8, 9, 67_108, 67_109, u64::MAX];
        assert_eq!(timeouts.map(|time| timeout_code(Duration::from_micros(time))), [1, 1, 2, 14, 15, 31]);
    }
}
