//! Completions that tell all that their CQEs do.

use core::task::Poll;

use mlx_regs::completion::CompletionEntry;
use mlx_regs::work_request::SendOpcode;

use crate::QueueError;
use crate::hal::Hal;
use crate::rdma::queue_pair::hub::Poller;
use crate::rdma::{Failure, Outcome, SharedCompletionQueue, SharedReceiveQueue};

/// What has completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_wc_opcode")]
pub enum Work {
    /// A send of any kind.
    Send,
    /// A write of either kind.
    Write,
    /// A read.
    Read,
    /// A compare-and-swap.
    CompareAndSwap,
    /// A fetch-and-add.
    FetchAndAdd,
    /// A receive, into which a message has come.
    Received,
    /// A receive, which the peer has used up to tell of its write.
    Written,
}

/// Where a datagram came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sender {
    /// Its QPN.
    pub queue_pair: u32,
    /// On InfiniBand, its LID.
    pub lid: u16,
    /// On InfiniBand, the SL. RoCE has the kind of network header there.
    pub service_level: u8,
    /// The low bits of the LID that it was sent to.
    pub path_bits: u8,
    /// Whether the receive starts with a GRH, or with an IPv4 header that ends where that would.
    pub has_header: bool,
}

/// The end of a request or a receive of a [`DynamicQueuePair`](super::DynamicQueuePair).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_wc")]
pub struct WorkCompletion {
    /// The number that it was posted with.
    pub id: u64,
    /// Its queue pair's number.
    pub queue_pair: u32,
    /// What it was. If it has failed, this tells only a receive from a request.
    pub work: Work,
    /// Why it failed, if it did.
    pub failure: Option<Failure>,
    /// The bytes that have arrived, also by a read.
    pub length: u32,
    /// The number that the sender added, if it did.
    pub immediate: Option<u32>,
    /// The rkey that the message closed, if it did.
    pub invalidated: Option<u32>,
    /// For a datagram.
    pub sender: Sender,
}

impl WorkCompletion {
    #[inline(always)]
    fn of_request(id: u64, queue_pair: u32, opcode: SendOpcode, bytes: u32) -> Self {
        let (work, length) = match opcode {
            SendOpcode::RDMA_WRITE | SendOpcode::RDMA_WRITE_IMM => (Work::Write, 0),
            SendOpcode::RDMA_READ => (Work::Read, bytes),
            SendOpcode::ATOMIC_CS => (Work::CompareAndSwap, size_of::<u64>() as u32),
            SendOpcode::ATOMIC_FA => (Work::FetchAndAdd, size_of::<u64>() as u32),
            _ => (Work::Send, 0),
        };
        let sender = Sender::default();
        Self { id, queue_pair, work, failure: None, length, immediate: None, invalidated: None, sender }
    }
}

impl<H: Hal> SharedCompletionQueue<H> {
    /// A short cut for what [`poll_work`](Self::poll_work) would return next, if that is a send, write or read that
    /// has succeeded. `None` tells nothing.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn poll_sent(&self) -> Option<WorkCompletion> {
        self.poller.poll_sent(
            &*self.hal,
            #[inline(always)]
            |entry, id| {
                WorkCompletion::of_request(id, entry.queue_pair(), entry.send_opcode(), entry.bytes())
            },
        )
    }

    /// As [`poll`](Self::poll), for dynamic queue pairs. It is pending while another thread has the queue, so that
    /// `None` always means that the queue is empty.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn poll_work(&self) -> Poll<Result<Option<WorkCompletion>, QueueError>> {
        self.poller.poll_work(&*self.hal)
    }

    /// Asks for one event, whether or not a completion is waiting. It is pending while another thread has the queue.
    pub fn notify(&self, solicited_only: bool) -> Poll<Result<(), QueueError>> {
        self.poller.try_arm(&*self.hal, solicited_only).map_ok(drop)
    }
}

impl<H: Hal, S> SharedReceiveQueue<H, S> {
    /// As [`SharedCompletionQueue::poll_work`], for an SRQ with a CQ of its own.
    pub fn poll_work(&mut self) -> Poll<Result<Option<WorkCompletion>, QueueError>> {
        self.poller()?.poll_work(&*self.hal)
    }

    /// As [`SharedCompletionQueue::notify`], likewise.
    pub fn notify(&mut self, solicited_only: bool) -> Poll<Result<(), QueueError>> {
        self.poller()?.try_arm(&*self.hal, solicited_only).map_ok(drop)
    }
}

impl Poller {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn poll_work(&self, hal: &impl Hal) -> Poll<Result<Option<WorkCompletion>, QueueError>> {
        let mut entry = CompletionEntry::ZERO;
        let Some(completion) = core::task::ready!(self.try_poll(hal, &mut |seen| entry = seen.whole()))?
        else {
            return Poll::Ready(Ok(None));
        };
        let mut ended = WorkCompletion::of_request(
            completion.id,
            completion.queue_pair,
            entry.send_opcode(),
            entry.byte_cnt(),
        );
        match completion.outcome {
            Err(failure) => {
                ended.work = if failure.receive { Work::Received } else { Work::Send };
                (ended.failure, ended.length) = (Some(failure), 0);
            }
            Ok(outcome @ (Outcome::Received(message) | Outcome::Written(message))) => {
                ended.work =
                    if matches!(outcome, Outcome::Written(_)) { Work::Written } else { Work::Received };
                (ended.length, ended.immediate, ended.invalidated) =
                    (message.length, message.immediate, message.invalidated);
                ended.sender = Sender {
                    queue_pair: entry.source_qp(),
                    lid: entry.slid(),
                    service_level: entry.sl(),
                    path_bits: entry.ml_path() & 0x7f,
                    has_header: entry.grh() != 0,
                };
            }
            Ok(_) => {}
        }
        Poll::Ready(Ok(Some(ended)))
    }
}
