//! The sending half of a queue pair: it starts requests in order, cuts them into packets, and completes them.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use mlx_regs::completion::{CompletionEntry, CompletionOpcode};
use mlx_regs::queue_pair::{QueuePairContext, QueuePairState, Service};
use mlx_regs::transport::Fence;

use super::packet::{Extra, Header, Kind};
use super::queue_pair::QueuePair;
use super::registration::Privilege;
use super::request::{Action, Message, Request};
use super::tally;
use crate::datapath::{Failure, Posted};
use crate::model::Model;
use crate::{Fault, Violation};

/// However rarely the context asks for acknowledgements, they must come often enough to move the window.
const MOST_LOG_UNACKNOWLEDGED: u8 = 4;

/// A request that has its sequence numbers. One that sends nothing has none.
pub(super) struct Started {
    pub(super) request: Request,
    pub(super) psns: Range<u64>,
}

/// Sequence numbers here do not wrap, and `acknowledged <= cursor <= sent <= next`.
#[derive(Default)]
pub(super) struct Requester {
    pub(super) posted: Posted,
    /// How far into the ring the card may read, and how far it has.
    pub(super) released: u16,
    fetched: u16,
    /// A request that waits at a fence, for a read to finish, or on a completion queue.
    held: Option<Request>,
    pub(super) started: VecDeque<Started>,
    /// A key that a registration has changed, and the end of the requests that were already posted then.
    unfenced: Option<(u32, u16)>,

    /// The first number that is not acknowledged, the next to send, the first never sent, and the first unused.
    pub(super) acknowledged: u64,
    pub(super) cursor: u64,
    pub(super) sent: u64,
    pub(super) next: u64,

    /// How often the oldest packet has been sent again for each reason.
    pub(super) retries: u8,
    pub(super) not_ready_retries: u8,
    /// Whether packets have been sent again since the last progress, so that more gaps are no news.
    pub(super) recovering: bool,
    /// Whether the deadline ends a wait for the responder to be ready, rather than for its answer.
    pub(super) paused: bool,
    pub(super) deadline: Option<Duration>,
    /// The earliest time for which work is scheduled.
    pub(super) alarm: Option<Duration>,
}

impl Requester {
    pub(super) fn start(&mut self, context: &QueuePairContext) {
        self.skip_to(context.next_send_psn().into());
    }

    fn skip_to(&mut self, psn: u64) {
        (self.acknowledged, self.cursor, self.sent, self.next) = (psn, psn, psn, psn);
    }

    pub(super) fn unfinished(&self) -> impl Iterator<Item = &Request> {
        self.started.iter().map(|started| &started.request).chain(&self.held)
    }

    /// The request that a sequence number belongs to.
    pub(super) fn at(&self, psn: u64) -> Option<&Started> {
        self.started.get(self.started.partition_point(|started| started.psns.end <= psn))
    }

    /// Has the request of a sequence number fail, once those before it have completed.
    pub(super) fn fail_at(&mut self, psn: u64, failure: Failure) {
        if let Some(started) = self.started.iter_mut().find(|started| psn < started.psns.end) {
            started.request.action = Action::Fail(failure);
        }
    }

    fn must_wait(&self, request: &Request, most_reads: usize) -> bool {
        let fetches = |request: &Request| request.message().is_some_and(Message::fetches);
        let reads = || self.started.iter().filter(|started| fetches(&started.request)).count();
        match request.control.fence() {
            Fence::STRONG => !self.started.is_empty(),
            Fence::READS | Fence::SMALL_AND_READS => reads() > 0,
            _ => fetches(request) && reads() >= most_reads,
        }
    }
}

impl Model {
    /// Does all that can be done before the next acknowledgement, doorbell or timeout.
    pub(super) fn run_requester(&mut self, pair: &mut QueuePair) {
        while self.bus.master {
            self.retire(pair);
            if pair.context.state() != QueuePairState::READY_TO_SEND {
                return self.flush_requests(pair);
            }
            let requester = &pair.requester;
            let progress = match requester.cursor < requester.next {
                _ if requester.paused => false,
                true => self.send_packet(pair),
                false => self.start_request(pair),
            };
            if !progress {
                return self.set_timer(pair);
            }
        }
    }

    fn next_request(&mut self, pair: &mut QueuePair) -> Option<Request> {
        let (requester, ring) = (&mut pair.requester, pair.send.as_ref()?);
        let index = requester.fetched;
        let released = (1..=requester.posted.until.wrapping_sub(index))
            .contains(&requester.released.wrapping_sub(index));
        if requester.held.is_some() || !released {
            return requester.held.take();
        }
        let blocks = requester.posted.take(ring, &mut self.bus, index).ok()?;
        self.log_send(pair.number, Some(pair.context.st()), &blocks);
        let request = Request::parse(pair, &mut self.bus, index, &blocks);
        pair.requester.fetched = request.end;
        Some(request)
    }

    fn start_request(&mut self, pair: &mut QueuePair) -> bool {
        if pair.requester.started.back().is_some_and(|last| matches!(last.request.action, Action::Fail(_))) {
            return false;
        }
        let Some(mut request) = self.next_request(pair) else { return false };
        if pair.requester.must_wait(&request, 1 << pair.context.log_sra_max())
            || !self.coordinate(pair, &mut request)
        {
            pair.requester.held = Some(request);
            return false;
        }
        self.check_fence(pair, &request);
        if self.faults.strikes(Fault::SendError) {
            request.action = Action::Fail(Failure::SEND_KEY);
        }
        if let Action::Register(segments) = &request.action {
            let key = request.control.imm();
            request.action = self
                .register_key(pair.user(), Privilege::of(pair), key, segments)
                .map_or_else(Action::Fail, |()| Action::Nothing);
            pair.requester.unfenced = Some((key >> 8, pair.requester.posted.until));
        }
        let packets = request.message().map_or(0, |message| pair.packets(message.header.length));
        let requester = &mut pair.requester;
        let psns = requester.next..requester.next + u64::from(packets);
        requester.next = psns.end;
        requester.started.push_back(Started { request, psns });
        true
    }

    /// A card may start a request before the registration ahead of it is done, unless a fence is between.
    fn check_fence(&mut self, pair: &mut QueuePair, request: &Request) {
        let unfenced = &mut pair.requester.unfenced;
        unfenced.take_if(|(_, until)| *until == request.index || request.control.fence() != Fence::NONE);
        if unfenced.is_some_and(|(key, _)| request.buffers().any(|buffer| buffer.lkey() >> 8 == key)) {
            self.bus.violate(Violation::MissingFence { queue: pair.object(), index: request.index });
        }
    }

    /// Sends the packet at the cursor, and returns false if it must wait.
    fn send_packet(&mut self, pair: &mut QueuePair) -> bool {
        let Requester { cursor, acknowledged, .. } = pair.requester;
        let window = u64::from(self.options.rdma.unacknowledged_packets).max(1 << MOST_LOG_UNACKNOWLEDGED);
        let Some(Started { request, psns }) = pair.requester.at(cursor) else { return false };
        let Some(message) = request.message().filter(|_| cursor - acknowledged < window) else {
            return false;
        };
        let (mtu, length) = (pair.mtu(), message.header.length as usize);
        let offset = (cursor - psns.start) as usize * mtu;
        let mut header = Header { psn: cursor as u32, ..message.header };
        let mut end = cursor + 1;

        let sent = if message.fetches() {
            end = psns.end;
            if offset > 0 {
                // The responder has the request, so the rest can be asked for in parts, one at a time. That
                // keeps one lost packet from costing a whole long message.
                if cursor > acknowledged {
                    return false;
                }
                end = end.min(cursor + window);
                header.address = header.address.wrapping_add(offset as u64);
                header.length = (length - offset).min(window as usize * mtu) as u32;
            }
            header.wants_acknowledgement = header.kind != Kind::Read;
            self.emit_to_peer(pair, header, &[]);
            Ok(())
        } else {
            (header.first, header.last) = (offset == 0, end == psns.end);
            if !header.last {
                (header.extra, header.solicited) = (Extra::None, false);
            }
            let interval = 1 << pair.context.log_ack_req_freq().min(MOST_LOG_UNACKNOWLEDGED);
            header.wants_acknowledgement =
                pair.is_reliable() && (header.last || end.is_multiple_of(interval));
            self.gather_at(pair.user(), &message.data, offset..length.min(offset + mtu)).and_then(|payload| {
                match &message.vector {
                    Some(vector) => return self.send_datagram(pair, vector, header, &payload),
                    None => self.emit_to_peer(pair, header, &payload),
                }
                Ok(())
            })
        };

        let (reliable, requester) = (pair.is_reliable(), &mut pair.requester);
        match sent {
            Ok(()) => {
                (requester.cursor, requester.sent) = (end, requester.sent.max(end));
                if !reliable {
                    requester.acknowledged = end;
                }
            }
            Err(failure) => requester.fail_at(cursor, failure),
        }
        true
    }

    /// Completes the oldest requests, as far as they are done.
    fn retire(&mut self, pair: &mut QueuePair) {
        loop {
            let acknowledged = pair.requester.acknowledged;
            let done = |oldest: &mut Started| {
                oldest.psns.end <= acknowledged || matches!(oldest.request.action, Action::Fail(_))
            };
            let Some(Started { request, .. }) = pair.requester.started.pop_front_if(done) else { return };
            let Action::Fail(failure) = request.action else {
                self.complete_request(pair, &request, None);
                continue;
            };
            self.complete_request(pair, &request, Some(failure));
            // An unreliable queue pair goes on receiving.
            if pair.is_reliable() || pair.context.st() == Service::REGISTRATION {
                self.fail_pair(pair);
            } else {
                pair.context.set_state(QueuePairState::SEND_ERROR);
            }
            return;
        }
    }

    /// Flushes every request that a doorbell has announced.
    pub(super) fn flush_requests(&mut self, pair: &mut QueuePair) {
        let requester = &mut pair.requester;
        requester.skip_to(requester.next);
        (requester.released, requester.deadline, requester.paused) = (requester.posted.until, None, false);
        for started in std::mem::take(&mut requester.started) {
            self.complete_request(pair, &started.request, Some(Failure::FLUSHED));
        }
        while let Some(request) = self.next_request(pair) {
            self.complete_request(pair, &request, Some(Failure::FLUSHED));
        }
    }

    fn complete_request(&mut self, pair: &mut QueuePair, request: &Request, failure: Option<Failure>) {
        pair.send.iter_mut().for_each(|ring| ring.consumed = request.end);
        let mut entry = CompletionEntry::ZERO;
        if let Some(failure) = failure {
            entry = failure.entry(CompletionOpcode::SEND_ERROR);
            tally!(self, pair, req_cqe_error);
            match failure {
                Failure::FLUSHED => tally!(self, pair, req_cqe_flush_error),
                Failure::REMOTE_ACCESS => tally!(self, pair, req_remote_access_errors),
                Failure::REMOTE_INVALID_REQUEST => tally!(self, pair, req_remote_invalid_request),
                Failure::RETRIES_EXCEEDED => tally!(self, pair, req_transport_retries_exceeded),
                Failure::NEVER_READY => tally!(self, pair, req_rnr_retries_exceeded),
                _ => {}
            }
        } else if !request.control.signalled() {
            return;
        } else if let Some(message) = request.message().filter(|message| message.fetches()) {
            entry.set_byte_cnt(message.header.length);
        }
        entry.set_send_opcode(request.control.opcode());
        self.complete_for(pair, (pair.context.cqn_snd(), pair.context.user_index()), request.index, entry);
    }
}
