//! The receiving half of a connected queue pair: it checks each request's place in the sequence and its
//! rights, carries it out, and answers.

use std::collections::VecDeque;
use std::ops::Range;

use mlx_regs::completion::{CompletionEntry, CompletionOpcode};
use mlx_regs::event::EventType;
use mlx_regs::queue_pair::Service;
use mlx_regs::shared_receive::ExtendedQueueContext;

use super::packet::{Extra, Header, Kind, NUMBER_MASK, syndrome};
use super::queue_pair::QueuePair;
use super::receive::Receive;
use super::tally;
use crate::datapath::{Access, Failure};
use crate::model::Model;
use crate::ring::lead;

#[derive(Default)]
pub(super) struct Responder {
    pub(super) expected: u32,
    /// How many messages have been finished.
    messages: u32,
    /// Whether the requester has been told to go back, so that packets past the gap need no answer.
    refused: bool,
    /// The first header of a message that has not ended, and how many bytes have come.
    open: Option<(Header, usize)>,
    /// The request that the open message fills. An unreliable message that breaks off leaves it to the next.
    pub(super) receive: Option<Receive>,
    /// How far into a managed ring the card may read.
    pub(super) enabled: u16,
    /// The shared queue that the last extended request named.
    pub(super) target: Option<(u32, ExtendedQueueContext)>,
    /// What the last atomic operations found, by sequence number, since a repeated one must not run again.
    atomics: VecDeque<(u32, u64)>,
}

/// Why a request is not carried out.
enum Refusal {
    NotReady,
    Invalid,
    Forbidden,
    /// The receive request is at fault, or the memory behind a key.
    Local(Failure),
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self::Local(failure)
    }
}

fn valid(holds: bool) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(Refusal::Invalid) }
}

/// The completion of a message whose last packet has this header.
pub(super) fn received(header: &Header, length: usize) -> CompletionEntry {
    let opcode = match (header.kind, header.extra) {
        (Kind::Write, _) => CompletionOpcode::RECEIVED_WRITE_IMMEDIATE,
        (_, Extra::None) => CompletionOpcode::RECEIVED,
        (_, Extra::Immediate) => CompletionOpcode::RECEIVED_IMMEDIATE,
        (_, Extra::Invalidate) => CompletionOpcode::RECEIVED_INVALIDATE,
    };
    let mut entry = CompletionEntry::ZERO;
    entry.set_opcode(opcode).set_byte_cnt(length as u32).set_immediate(header.extra_word);
    *entry.set_solicited(header.solicited)
}

impl Model {
    pub(super) fn take_request(&mut self, pair: &mut QueuePair, header: &Header, payload: &[u8]) {
        let ahead = lead(header.psn, pair.responder.expected);
        let outcome = if !pair.is_reliable() {
            self.take_unreliable(pair, header, payload)
        } else if ahead <= 0
            && header.service == Service::EXTENDED_RELIABLE
            && !self.aim(pair, header.shared_queue)
        {
            Err(Refusal::Invalid)
        } else if ahead == 0 {
            pair.responder.refused = false;
            self.carry_out(pair, header, payload)
        } else if ahead < 0 {
            tally!(self, pair, duplicate_request);
            self.answer_again(pair, header, ahead.unsigned_abs())
        } else {
            if !std::mem::replace(&mut pair.responder.refused, true) {
                tally!(self, pair, out_of_sequence);
                self.answer(pair, pair.responder.expected, syndrome::SEQUENCE);
            }
            Ok(())
        };
        if let Err(refusal) = outcome {
            self.refuse_request(pair, header.psn, refusal);
        }
    }

    /// Drops the rest of a message after a gap or a fault, and starts afresh with the next.
    fn take_unreliable(
        &mut self,
        pair: &mut QueuePair,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Refusal> {
        let responder = &mut pair.responder;
        if header.first || header.psn != responder.expected {
            (responder.open, responder.expected) = (None, header.psn);
        }
        let permitted = matches!(header.kind, Kind::Send | Kind::Write) && header.extra != Extra::Invalidate;
        match valid(permitted).and_then(|()| self.carry_out(pair, header, payload)) {
            Err(Refusal::Local(failure)) => return Err(failure.into()),
            Err(_) => pair.responder.open = None,
            Ok(()) => {}
        }
        Ok(())
    }

    fn carry_out(&mut self, pair: &mut QueuePair, header: &Header, payload: &[u8]) -> Result<(), Refusal> {
        let (start, offset) = pair.responder.open.unwrap_or((*header, 0));
        valid(header.first == pair.responder.open.is_none() && header.kind == start.kind)?;
        valid(header.shared_queue == start.shared_queue)?;
        let sized = match header.kind {
            Kind::Send | Kind::Write if header.last => {
                (usize::from(!header.first)..=pair.mtu()).contains(&payload.len())
            }
            Kind::Send | Kind::Write => payload.len() == pair.mtu(),
            _ => payload.is_empty(),
        };
        valid(sized)?;
        let mut packets = 1;
        match header.kind {
            Kind::Send => self.take_send(pair, header, offset, payload)?,
            Kind::Write => self.take_write(pair, &start, header, offset, payload)?,
            Kind::Read => {
                self.check_read(pair, header)?;
                tally!(self, pair, rx_read_requests);
                packets = pair.packets(header.length);
            }
            Kind::CompareAndSwap | Kind::FetchAndAdd => self.take_atomic(pair, header)?,
            _ => return Err(Refusal::Invalid),
        }
        let responder = &mut pair.responder;
        responder.open = (!header.last).then_some((start, offset + payload.len()));
        responder.expected = (header.psn + packets) & NUMBER_MASK;
        responder.messages = (responder.messages + u32::from(header.last)) & NUMBER_MASK;
        if pair.is_reliable() { self.answer_again(pair, header, packets) } else { Ok(()) }
    }

    /// Answers a request that has been accepted, now or before. It lies `behind` the number expected next.
    fn answer_again(&mut self, pair: &QueuePair, header: &Header, behind: u32) -> Result<(), Refusal> {
        match header.kind {
            Kind::Read if pair.packets(header.length) <= behind => return self.send_read_data(pair, header),
            Kind::CompareAndSwap | Kind::FetchAndAdd => {
                if let Some(&(psn, original)) =
                    pair.responder.atomics.iter().find(|kept| kept.0 == header.psn)
                {
                    let answer = Header { original, ..acknowledgement(pair, Kind::AtomicAcknowledge, psn) };
                    self.emit_to_peer(pair, answer, &[]);
                }
            }
            Kind::Send | Kind::Write if header.wants_acknowledgement || header.last => {
                self.answer(pair, pair.responder.expected.wrapping_sub(1), syndrome::ACKNOWLEDGED);
            }
            _ => {}
        }
        Ok(())
    }

    fn answer(&mut self, pair: &QueuePair, psn: u32, syndrome: u8) {
        self.emit_to_peer(pair, Header { syndrome, ..acknowledgement(pair, Kind::Acknowledge, psn) }, &[]);
    }

    fn refuse_request(&mut self, pair: &mut QueuePair, psn: u32, refusal: Refusal) {
        let (code, failure, event) = match refusal {
            Refusal::NotReady => {
                pair.responder.refused = true;
                return self.answer(pair, psn, syndrome::NOT_READY | pair.context.min_rnr_nak());
            }
            Refusal::Invalid => {
                tally!(self, pair, resp_remote_invalid_request);
                (syndrome::INVALID_REQUEST, Failure::REMOTE_INVALID_REQUEST, EventType::INVALID_REQUEST)
            }
            Refusal::Forbidden => {
                tally!(self, pair, resp_remote_access_errors);
                (syndrome::ACCESS, Failure::LOCAL_ACCESS, EventType::ACCESS_VIOLATION)
            }
            Refusal::Local(Failure::LENGTH) => {
                (syndrome::INVALID_REQUEST, Failure::LENGTH, EventType::INVALID_REQUEST)
            }
            Refusal::Local(failure) => (syndrome::OPERATION, failure, EventType::WORK_QUEUE_CATASTROPHE),
        };
        if pair.is_reliable() {
            self.answer(pair, psn, code);
        }
        // The driver hears of it through the receive request in use, or else through an event.
        match pair.responder.receive.take() {
            Some(receive) => self.fail_receive(pair, &receive, failure),
            None => self.raise_queue_event(event, pair.number),
        }
        self.fail_pair(pair);
    }

    fn take_send(
        &mut self,
        pair: &mut QueuePair,
        header: &Header,
        offset: usize,
        payload: &[u8],
    ) -> Result<(), Refusal> {
        let receive = self.take_receive(pair).ok_or(Refusal::NotReady)?;
        let receive = pair.responder.receive.insert(receive);
        self.scatter_at(receive.user, &receive.parts, offset, payload)?;
        if header.extra == Extra::Invalidate && !self.invalidate_for_peer(pair, header.extra_word) {
            return Err(Refusal::Forbidden);
        }
        if let Some(receive) = pair.responder.receive.take_if(|_| header.last) {
            self.complete_receive(pair, &receive, received(header, offset + payload.len()));
        }
        Ok(())
    }

    /// The memory behind part of the range that a request names. An empty range needs no key.
    fn remote(
        &self,
        pair: &QueuePair,
        start: &Header,
        part: Range<usize>,
        access: Access,
    ) -> Result<Vec<Range<u64>>, Refusal> {
        if part.is_empty() {
            return Ok(Vec::new());
        }
        let address = start.address.checked_add(part.start as u64).ok_or(Refusal::Forbidden)?;
        self.function
            .objects
            .resolve(pair.remote_user(), start.key, address, part.len(), access)
            .ok_or(Refusal::Forbidden)
    }

    fn take_write(
        &mut self,
        pair: &mut QueuePair,
        start: &Header,
        header: &Header,
        offset: usize,
        payload: &[u8],
    ) -> Result<(), Refusal> {
        let (end, length) = (offset + payload.len(), start.length as usize);
        valid(pair.context.rwe() && if header.last { end == length } else { end < length })?;
        if header.first && !header.last {
            self.remote(pair, start, 0..length, Access::RemoteWrite)?;
        }
        let pieces = self.remote(pair, start, offset..end, Access::RemoteWrite)?;
        let wants_receive = header.extra == Extra::Immediate;
        let receive = wants_receive.then(|| self.take_receive(pair).ok_or(Refusal::NotReady)).transpose()?;
        if let Err(failure) = self.write_memory(&pieces, payload) {
            pair.responder.receive = pair.responder.receive.take().or(receive);
            return Err(failure.into());
        }
        if header.last {
            tally!(self, pair, rx_write_requests);
        }
        if let Some(receive) = receive {
            self.complete_receive(pair, &receive, received(header, length));
        }
        Ok(())
    }

    fn check_read(&self, pair: &QueuePair, header: &Header) -> Result<(), Refusal> {
        valid(pair.context.rre() && header.length <= 1 << pair.context.log_msg_max())?;
        self.remote(pair, header, 0..header.length as usize, Access::RemoteRead).map(drop)
    }

    fn send_read_data(&mut self, pair: &QueuePair, request: &Header) -> Result<(), Refusal> {
        valid(pair.context.rre())?;
        let (packets, length) = (pair.packets(request.length), request.length as usize);
        for packet in 0..packets {
            let (offset, mut payload) = (packet as usize * pair.mtu(), Vec::new());
            let pieces =
                self.remote(pair, request, offset..length.min(offset + pair.mtu()), Access::RemoteRead)?;
            self.read_memory(&pieces, &mut payload)?;
            let header = acknowledgement(pair, Kind::ReadResponse, request.psn + packet);
            self.emit_to_peer(
                pair,
                Header { first: packet == 0, last: packet + 1 == packets, ..header },
                &payload,
            );
        }
        Ok(())
    }

    fn take_atomic(&mut self, pair: &mut QueuePair, header: &Header) -> Result<(), Refusal> {
        valid(pair.context.rae() && header.address.is_multiple_of(8))?;
        let (pieces, mut bytes) = (self.remote(pair, header, 0..8, Access::Atomic)?, Vec::new());
        self.read_memory(&pieces, &mut bytes)?;
        // Putting bytes in the host's order is its own inverse.
        let original = u64::from_be_bytes(self.host_bytes(super::packet::number(&bytes)));
        if header.kind == Kind::FetchAndAdd {
            self.write_memory(&pieces, &self.host_bytes(original.wrapping_add(header.swap_or_add)))?;
        } else if original == header.compare {
            self.write_memory(&pieces, &self.host_bytes(header.swap_or_add))?;
        }
        let atomics = &mut pair.responder.atomics;
        atomics.push_front((header.psn, original));
        atomics.truncate(1 << pair.context.log_rra_max());
        tally!(self, pair, rx_atomic_requests);
        Ok(())
    }

    /// A number in the byte order that the driver has declared for its host.
    pub(super) fn host_bytes(&self, number: u64) -> [u8; 8] {
        if self.function.big_endian_host { number.to_be_bytes() } else { number.to_le_bytes() }
    }
}

fn acknowledgement(pair: &QueuePair, kind: Kind, psn: u32) -> Header {
    Header { syndrome: syndrome::ACKNOWLEDGED, messages: pair.responder.messages, ..Header::only(kind, psn) }
}
