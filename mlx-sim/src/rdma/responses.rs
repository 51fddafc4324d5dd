//! What a reliable queue pair makes of the responder's answers, and of their absence.

use std::time::Duration;

use mlx_regs::queue_pair::MigrationState;

use super::packet::{Header, Kind, syndrome};
use super::queue_pair::QueuePair;
use super::request::Message;
use super::requester::{Requester, Started};
use super::tally;
use crate::datapath::Failure;
use crate::model::{Model, Work};
use crate::ring::lead;

/// The `rnr_retry` that never gives up.
const FOR_EVER: u8 = 7;

/// The wait that a receiver-not-ready answer asks for: from 10 µs at 1 to 655 ms at 0, which stands for 32.
fn not_ready_time(code: u8) -> Duration {
    Duration::from_micros(match code {
        0 => 10 << 16,
        1 => 10,
        _ => (10 + 5 * u64::from(code & 1)) << (code / 2),
    })
}

impl Requester {
    fn advance_to(&mut self, psn: u64) {
        if psn > self.acknowledged {
            (self.acknowledged, self.cursor) = (psn, self.cursor.max(psn));
            (self.retries, self.not_ready_retries, self.recovering) = (0, 0, false);
            (self.deadline, self.paused) = (None, false);
        }
    }

    /// Acknowledges what comes before `psn`. Returns false if it stops at a read whose data was lost.
    fn acknowledge(&mut self, psn: u64) -> bool {
        let earlier = self.started.iter().take_while(|started| started.psns.start < psn);
        let mut reads = earlier.filter(|started| started.request.message().is_some_and(Message::fetches));
        let limit = reads.next().map_or(psn, |read| read.psns.start.max(self.acknowledged));
        self.advance_to(limit);
        limit == psn
    }
}

impl Model {
    /// Goes back to the oldest packet that is not acknowledged: on the alternate path, if the retries are used up.
    fn retry(&mut self, pair: &mut QueuePair) {
        if pair.requester.retries < pair.context.retry_count() {
            pair.requester.retries += 1;
        } else if pair.context.pm_state() == MigrationState::ARMED {
            self.migrate(pair);
        } else {
            return pair.requester.fail_at(pair.requester.acknowledged, Failure::RETRIES_EXCEEDED);
        }
        (pair.requester.cursor, pair.requester.deadline) = (pair.requester.acknowledged, None);
    }

    /// Retries because of a gap, unless an earlier sign of the same gap did.
    fn fill_gap(&mut self, pair: &mut QueuePair) {
        if !pair.requester.paused && !std::mem::replace(&mut pair.requester.recovering, true) {
            self.retry(pair);
        }
    }

    pub(super) fn take_response(&mut self, pair: &mut QueuePair, header: &Header, payload: &[u8]) {
        let requester = &mut pair.requester;
        let psn = u64::try_from(lead(header.psn, requester.acknowledged as u32))
            .map(|ahead| requester.acknowledged + ahead);
        // Anything else answers a packet that has been dealt with, or was never sent.
        let Some(psn) = psn.ok().filter(|&psn| psn < requester.sent) else { return };
        let positive = header.syndrome < syndrome::NOT_READY;
        let covers_itself = header.kind == Kind::Acknowledge && positive;
        if !requester.acknowledge(psn + u64::from(covers_itself)) {
            self.fill_gap(pair);
            tally!(self, pair, implied_nak_seq_err);
        } else if !positive {
            self.take_refusal(pair, psn, header.syndrome);
        } else if !covers_itself {
            match self.take_data(pair, psn, header, payload) {
                Ok(()) => pair.requester.advance_to(psn + 1),
                Err(failure) => pair.requester.fail_at(psn, failure),
            }
        }
        self.run_requester(pair);
    }

    /// Stores what a read or an atomic operation has fetched.
    fn take_data(
        &mut self,
        pair: &QueuePair,
        psn: u64,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Failure> {
        let Started { request, psns } = pair.requester.at(psn).ok_or(Failure::BAD_RESPONSE)?;
        let message = request.message().ok_or(Failure::BAD_RESPONSE)?;
        let offset = (psn - psns.start) as usize * pair.mtu();
        let host_order = self.function.capabilities.atomics.atomic_req_8b_endianness_mode() == 1;
        let original =
            if host_order { self.host_bytes(header.original) } else { header.original.to_be_bytes() };
        let bytes = match (message.header.kind, header.kind) {
            (Kind::Read, Kind::ReadResponse) => payload,
            (Kind::CompareAndSwap | Kind::FetchAndAdd, Kind::AtomicAcknowledge) => &original,
            _ => return Err(Failure::BAD_RESPONSE),
        };
        if bytes.len() != (message.header.length as usize - offset).min(pair.mtu()) {
            return Err(Failure::BAD_RESPONSE);
        }
        self.scatter_at(pair.user(), &message.data, offset, bytes)
    }

    fn take_refusal(&mut self, pair: &mut QueuePair, psn: u64, code: u8) {
        let requester = &mut pair.requester;
        match code {
            syndrome::NOT_READY..0x40 if requester.paused => {}
            syndrome::NOT_READY..0x40 => {
                let most = pair.context.rnr_retry();
                if most != FOR_EVER && requester.not_ready_retries >= most {
                    requester.fail_at(psn, Failure::NEVER_READY);
                }
                requester.not_ready_retries = requester.not_ready_retries.saturating_add(1);
                (requester.paused, requester.cursor, requester.retries) = (true, psn, 0);
                requester.deadline = Some(self.now.saturating_add(not_ready_time(code & 0x1f)));
                tally!(self, pair, rnr_nak_retry_err);
            }
            syndrome::SEQUENCE => {
                self.fill_gap(pair);
                tally!(self, pair, packet_seq_err);
            }
            syndrome::INVALID_REQUEST => requester.fail_at(psn, Failure::REMOTE_INVALID_REQUEST),
            syndrome::ACCESS => requester.fail_at(psn, Failure::REMOTE_ACCESS),
            syndrome::OPERATION => requester.fail_at(psn, Failure::REMOTE_OPERATION),
            _ => requester.fail_at(psn, Failure::BAD_RESPONSE),
        }
    }

    /// Starts waiting for an answer if one is due, and has the clock call back by the deadline.
    pub(super) fn set_timer(&mut self, pair: &mut QueuePair) {
        let (requester, timeout) = (&mut pair.requester, pair.context.primary_address_path().ack_timeout());
        if requester.deadline.is_none() && requester.acknowledged < requester.sent && timeout != 0 {
            let wait = Duration::from_nanos(4096 << timeout) * self.options.rdma.timeout_factor.max(1).into();
            requester.deadline = Some(self.now.saturating_add(wait));
        }
        if let Some(deadline) =
            requester.deadline.filter(|&deadline| requester.alarm.is_none_or(|alarm| deadline < alarm))
        {
            requester.alarm = Some(deadline);
            self.schedule(deadline.saturating_sub(self.now), Work::Transport { pair: pair.number });
        }
    }

    pub(crate) fn check_deadline(&mut self, number: u32) {
        self.with_pair(number, |model, pair| {
            let requester = &mut pair.requester;
            requester.alarm.take_if(|alarm| *alarm <= model.now);
            if requester.deadline.take_if(|deadline| *deadline <= model.now).is_some() {
                requester.recovering = false;
                if !std::mem::take(&mut requester.paused) {
                    model.retry(pair);
                    tally!(model, pair, local_ack_timeout_err);
                }
            }
            model.run_requester(pair);
        });
        self.deliver_looped();
    }
}
