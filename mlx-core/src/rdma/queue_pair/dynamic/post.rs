//! Posting to a dynamic queue pair.

use mlx_regs::shared_receive::ExtendedSegment;
use mlx_regs::transport::{AtomicSegment, Fence, RemoteSegment};
use mlx_regs::work_request::SendOpcode;
use zerocopy::IntoBytes;

use super::{DynamicQueuePair, State, Transport};
use crate::hal::Hal;
use crate::queue::NUMBER_MASK;
use crate::rdma::queue_pair::request::{Data, Head, Target};
use crate::rdma::queue_pair::send::RawRequest;
use crate::rdma::{DatagramAddress, RdmaError, RemoteRegion, Request, Span};

/// What a request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_wr_opcode")]
pub enum Verb {
    /// A message.
    Send,
    /// The same, with an immediate.
    SendWith(u32),
    /// The same, which closes that rkey of the peer's.
    SendAndInvalidate(u32),
    /// A write.
    Write(RemoteRegion),
    /// The same, with an immediate.
    WriteWith(RemoteRegion, u32),
    /// A read.
    Read(RemoteRegion),
    /// A place, what it is expected to hold, and what it is then to hold.
    CompareAndSwap(RemoteRegion, u64, u64),
    /// A place, and what to add.
    FetchAndAdd(RemoteRegion, u64),
}

/// Whom a request is for. Each service has its own kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recipient<'a> {
    /// The peer of RC or UC.
    Peer,
    /// With UD, that address.
    Datagram(&'a DatagramAddress),
    /// With XRC, the peer's SRQ of that number.
    Queue(u32),
}

/// All of a request but its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_send_wr")]
pub struct WorkRequest<'a> {
    /// The number that its completion carries.
    pub id: u64,
    /// What it does.
    pub verb: Verb,
    /// Whom it is for.
    pub recipient: Recipient<'a>,
    /// Whether it has a completion if it succeeds.
    pub signalled: bool,
    /// Whether it wakes a receiver that has asked to be woken by such messages only.
    pub solicited: bool,
    /// Whether it waits for earlier reads and atomic operations.
    pub fenced: bool,
}

impl<H: Hal> DynamicQueuePair<H> {
    /// Writes a request, which the card hears of at the next [`ring`](Self::ring). An atomic operation takes one span
    /// of 8 bytes, where it leaves what it found in [the card's byte order](crate::Config::host_order_atomics).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn stage(&mut self, request: &WorkRequest<'_>, spans: &[Span]) -> Result<(), RdmaError> {
        let data = if let [span] = spans { Data::Span(*span) } else { Data::List(spans) };
        match request.verb {
            Verb::CompareAndSwap(place, expected, new) => {
                self.stage_atomic(request, SendOpcode::ATOMIC_CS, (place, new, expected), spans)
            }
            Verb::FetchAndAdd(place, amount) => {
                self.stage_atomic(request, SendOpcode::ATOMIC_FA, (place, amount, 0), spans)
            }
            _ => self.stage_transfer(request, data),
        }
    }

    /// The same for a send or a write, whose bytes are copied into the request.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn stage_inline(&mut self, request: &WorkRequest<'_>, bytes: &[u8]) -> Result<(), RdmaError> {
        match request.verb {
            Verb::Read(_) => Err(RdmaError::WrongService),
            _ => self.stage_transfer(request, Data::Inline(bytes)),
        }
    }

    /// Hands the card the requests that were staged.
    #[inline]
    pub fn ring(&mut self) -> Result<(), RdmaError> {
        let (pair, at) = (&mut *self.untyped.pair, self.staged);
        pair.domain.function.check_open()?;
        if at.head != pair.sends.head() {
            pair.ring(&*self.untyped.hal, at, at.last.index() == pair.sends.head() as u16);
        }
        Ok(())
    }

    /// Forgets the requests that were staged. A change of state does too.
    #[inline]
    pub fn discard(&mut self) {
        self.staged = self.untyped.pair.sends.cursor();
    }

    /// Offers `spans` for the next message. A datagram's first 40 bytes are for its GRH.
    #[inline]
    pub fn receive(&mut self, id: u64, spans: &[Span]) -> Result<(), RdmaError> {
        if self.attributes.state == Some(State::Reset) {
            return Err(RdmaError::InReset);
        }
        self.untyped.receive(id, spans.into()).map_err(|refused| refused.error)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn stage_transfer(&mut self, request: &WorkRequest<'_>, data: Data<'_>) -> Result<(), RdmaError> {
        let &WorkRequest { id, verb, recipient, signalled, solicited, fenced } = request;
        let (opcode, immediate, target) = match verb {
            Verb::Send => (SendOpcode::SEND, 0, Target::Peer),
            Verb::SendWith(immediate) => (SendOpcode::SEND_IMM, immediate, Target::Peer),
            Verb::SendAndInvalidate(key) => (SendOpcode::SEND_INVAL, key, Target::Peer),
            Verb::Write(to) => (SendOpcode::RDMA_WRITE, 0, Target::Memory(to)),
            Verb::WriteWith(to, immediate) => (SendOpcode::RDMA_WRITE_IMM, immediate, Target::Memory(to)),
            Verb::Read(from) => (SendOpcode::RDMA_READ, 0, Target::Memory(from)),
            Verb::CompareAndSwap(..) | Verb::FetchAndAdd(..) => return Err(RdmaError::WrongService),
        };
        // Each arm makes its own, so that the first keeps it out of memory.
        let head = || Head { opcode, immediate, target, id, signalled, solicited, fenced, queue: None };
        match (self.transport, recipient) {
            (Transport::Reliable, Recipient::Peer) => Request::<()>::of(head(), data).by_layout(
                #[inline(always)]
                |request| self.push(request),
            ),
            _ => {
                core::hint::cold_path();
                self.stage_for_other_service(head(), recipient, data)
            }
        }
    }

    /// A request that is laid out for another service would have the card take its bytes for addresses.
    #[inline(never)]
    fn stage_for_other_service(
        &mut self,
        head: Head<'_>,
        recipient: Recipient<'_>,
        data: Data<'_>,
    ) -> Result<(), RdmaError> {
        use SendOpcode as Opcode;
        let head = match (self.transport, recipient, head.opcode) {
            (Transport::Unreliable, _, Opcode::RDMA_READ | Opcode::SEND_INVAL) => {
                return Err(RdmaError::WrongService);
            }
            (Transport::Unreliable, Recipient::Peer, _) => head,
            (Transport::Datagram, Recipient::Datagram(to), Opcode::SEND | Opcode::SEND_IMM) => {
                Head { target: Target::Datagram(to), ..head }
            }
            (Transport::ExtendedSender, Recipient::Queue(number), _) => Head { queue: Some(number), ..head },
            _ => return Err(RdmaError::WrongService),
        };
        self.push(Request::of(head, data))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn push(&mut self, request: Request<'_, ()>) -> Result<(), RdmaError> {
        let sends = &mut self.untyped.pair.sends;
        sends.push(&*self.untyped.hal, &mut self.staged, request).map_err(|refused| refused.error)
    }

    #[inline(never)]
    fn stage_atomic(
        &mut self,
        request: &WorkRequest<'_>,
        opcode: SendOpcode,
        (place, swap_or_add, compare): (RemoteRegion, u64, u64),
        spans: &[Span],
    ) -> Result<(), RdmaError> {
        let (pair, mut queue) = (&mut *self.untyped.pair, ExtendedSegment::ZERO);
        let queue = match (self.transport, request.recipient) {
            (Transport::Reliable, Recipient::Peer) => &[],
            (Transport::ExtendedSender, Recipient::Queue(number)) => {
                RdmaError::check_address(number <= NUMBER_MASK, "an SRQ's number has 24 bits")?;
                queue.set_xrc_srqn(number).as_bytes()
            }
            _ => return Err(RdmaError::WrongService),
        };
        pair.domain.facts.atomics.ok_or(RdmaError::NoAtomics)?;
        // As in rdma-core, the span's own length does not count.
        let result =
            spans.first().and_then(|&span| Span { length: size_of::<u64>() as u32, ..span }.segment());
        let result = result.filter(|_| spans.len() == 1).ok_or(RdmaError::WrongService)?;
        let remote = *{ RemoteSegment::ZERO }.set_raddr(place.address).set_rkey(place.key);
        let operands = *{ AtomicSegment::ZERO }.set_swap_add(swap_or_add).set_compare(compare);
        let fence = if request.fenced { Fence::READS } else { Fence::NONE };
        let raw =
            RawRequest { id: request.id, signalled: request.signalled, fence, ..RawRequest::new(opcode) };
        let parts = [queue, remote.as_bytes(), operands.as_bytes(), result.as_bytes()];
        pair.sends.push_raw(&mut self.staged, raw, &parts)
    }
}
