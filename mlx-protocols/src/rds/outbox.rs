//! What goes to one peer: each message is kept until it is acknowledged, and repeated on the next connection.

use heapless::Deque;

use super::wire::{ACK_REQUIRED, CONGESTION_MAP, FRAGMENT, Header, MAP_BYTES, RETRANSMITTED};
use crate::Error;

pub(crate) const MOST_MESSAGES: usize = 32;
/// Answers to pings have room of their own.
const MOST_PONGS: usize = 8;
/// The sequence number of the opener: a message from port 0 to port 0, which the peer acknowledges and drops.
///
/// A peer that knew an earlier program at our address expects higher numbers, and would drop a repeated message as one
/// that it has had. The opener is never marked as repeated, so it makes the peer count anew. Messages wait for its ack.
const OPENER: u64 = 1;
const OPENER_BYTES: usize = 4;
static ZEROS: [u8; FRAGMENT] = [0; FRAGMENT];

#[derive(Debug)]
pub(crate) struct Message<B> {
    pub(crate) ports: (u16, u16),
    pub(crate) data: Option<B>,
    /// A pong has none.
    pub(crate) id: Option<u64>,
    pub(crate) result: Option<Result<(), Error>>,
}

/// What a connection begins with, in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// It says that none of our ports is congested, whatever the peer has heard before.
    Map,
    Opener,
    Messages,
}

#[derive(Debug)]
pub(crate) struct Outbox<B> {
    messages: Deque<Message<B>, { MOST_MESSAGES + MOST_PONGS }>,
    pongs: usize,
    /// Sequence numbers: of the first message, the first with no result, the next to send, and the first never begun.
    first: u64,
    unanswered: u64,
    next: u64,
    fresh: u64,
    stage: Stage,
    /// How much of the present one has been sent.
    offset: usize,
    is_open: bool,
}

impl<B: core::ops::Deref<Target = [u8]>> Outbox<B> {
    pub(crate) fn new() -> Self {
        let first = OPENER + 1;
        let (unanswered, next, fresh) = (first, first, first);
        let (stage, messages) = (Stage::Map, Deque::new());
        Self { messages, pongs: 0, first, unanswered, next, fresh, stage, offset: 0, is_open: false }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.messages.len() - self.pongs >= MOST_MESSAGES
    }

    fn end(&self) -> u64 {
        self.first + self.messages.len() as u64
    }

    /// The sequence number of the oldest message that waits for its acknowledgement.
    pub(crate) fn oldest(&self) -> Option<u64> {
        (self.unanswered < self.end()).then_some(self.unanswered)
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.first < self.unanswered
    }

    /// It must not be full.
    pub(crate) fn add(&mut self, ports: (u16, u16), data: Option<B>, id: u64) {
        let _ = self.messages.push_back(Message { ports, data, id: Some(id), result: None });
    }

    /// A peer that pings faster than it acknowledges loses answers.
    pub(crate) fn add_pong(&mut self, port: u16) {
        let pong = Message { ports: (0, port), data: None, id: None, result: None };
        if self.pongs < MOST_PONGS && self.messages.push_back(pong).is_ok() {
            self.pongs += 1;
        }
    }

    /// The oldest message, if it has a result.
    pub(crate) fn take_ended(&mut self) -> Option<Message<B>> {
        let message = self.has_ended().then(|| self.messages.pop_front())??;
        self.first += 1;
        self.pongs -= usize::from(message.id.is_none());
        Some(message)
    }

    /// The connection has ended.
    pub(crate) fn interrupt(&mut self) {
        (self.stage, self.next, self.offset) = (Stage::Map, self.unanswered, 0);
    }

    /// Fails every message that has no result. There must be no connection.
    pub(crate) fn fail(&mut self, error: Error) {
        self.settle(self.end(), Err(error));
        self.interrupt();
    }

    fn settle(&mut self, end: u64, result: Result<(), Error>) {
        while self.unanswered < end
            && let Some(message) = self.messages.get_mut((self.unanswered - self.first) as usize)
        {
            message.result = Some(result);
            self.unanswered += 1;
        }
    }

    pub(crate) fn acknowledge(&mut self, ack: u64) -> Result<(), Error> {
        if !self.is_open {
            self.is_open = ack == OPENER && self.stage == Stage::Messages;
        } else if ack >= self.fresh {
            return Err(Error::Protocol("an RDS peer acknowledges a message that was not sent"));
        } else {
            // One that is being repeated must be finished, and is then acknowledged again.
            self.settle(self.next.min(ack + 1), Ok(()));
        }
        Ok(())
    }

    /// The next packet, which is taken as sent.
    pub(crate) fn next_packet(&mut self) -> Option<(Header, &[u8])> {
        let (header, data) = match self.stage {
            Stage::Map => (Header::new(0, (0, 0), MAP_BYTES, CONGESTION_MAP), &ZEROS[..]),
            Stage::Opener => (Header::new(OPENER, (0, 0), OPENER_BYTES, ACK_REQUIRED), &ZEROS[..]),
            Stage::Messages => {
                let message =
                    self.messages.get((self.next - self.first) as usize).filter(|_| self.is_open)?;
                let data = message.data.as_deref().unwrap_or_default();
                // Only the first fragment's flags count.
                let flags =
                    ACK_REQUIRED | if self.next < self.fresh && self.offset == 0 { RETRANSMITTED } else { 0 };
                self.fresh = self.fresh.max(self.next + 1);
                (Header::new(self.next, message.ports, data.len(), flags), data.get(self.offset..)?)
            }
        };
        let left = header.length.get() as usize - self.offset;
        self.offset += FRAGMENT;
        if left <= FRAGMENT {
            self.next += u64::from(self.stage == Stage::Messages);
            self.stage =
                if self.stage == Stage::Map && !self.is_open { Stage::Opener } else { Stage::Messages };
            self.offset = 0;
        }
        Some((header, data.get(..left.min(FRAGMENT))?))
    }
}
