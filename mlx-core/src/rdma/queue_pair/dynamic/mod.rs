//! Queue pairs whose service and state are values, with the rules of libibverbs.
//!
//! They are for a program that offers verbs to others. Beside the typed [`QueuePair`](crate::rdma::QueuePair):
//!
//! - Each change of state is a call of its own, with the caller's PSNs and timers.
//! - The memory is the caller's, named by [spans](crate::rdma::Span). That goes for a datagram's GRH and for what an
//!   atomic operation fetches too.
//! - No request is signalled unasked, and one that is posted after a failure is flushed.

mod attributes;
mod poll;
mod post;
mod transition;

use core::fmt;

use mlx_regs::queue_pair::{Service as Code, ToReset};
use mlx_regs::transport::InlineSegment;
use mlx_regs::work_request::SEGMENT_SIZE;

pub use self::attributes::{Attributes, State};
pub use self::poll::{Sender, Work, WorkCompletion};
pub use self::post::{Recipient, Verb, WorkRequest};
use super::config::DEEPEST;
use super::create::most_send_segments;
use super::members::Members;
use super::send::{Cursor, MOST_READ_SEGMENTS};
use super::untyped::{Receiving, UntypedQueuePair};
use super::{multicast, writer};
use crate::hal::Hal;
use crate::rdma::{
    Domain, ExtendedDomain, Gid, LocalAddress, QueuePairConfig, Reliable, SharedCompletionQueue,
    SharedReceiveQueue,
};
use crate::{Device, Error};

/// The service of a [`DynamicQueuePair`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_qp_type")]
pub enum Transport {
    /// RC.
    Reliable,
    /// UC.
    Unreliable,
    /// UD.
    Datagram,
    /// The sending end of XRC.
    ExtendedSender,
    /// The receiving end of XRC.
    ExtendedReceiver,
}

/// How much a queue pair holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[doc(alias = "ibv_qp_cap")]
pub struct Capacity {
    /// Requests, each of the largest size.
    pub sends: usize,
    /// Receives.
    pub receives: usize,
    /// The spans of one request.
    pub send_spans: usize,
    /// The spans of one receive.
    pub receive_spans: usize,
    /// The inline bytes of one request.
    pub inline: usize,
}

/// What a [`DynamicQueuePair`] is made of.
#[derive(Debug)]
pub struct DynamicConfig<'a, H: Hal> {
    /// Its service.
    pub transport: Transport,
    /// The least that it must hold.
    pub capacity: Capacity,
    /// Where its requests complete. Only the receiving end of XRC does without.
    pub sends_on: Option<&'a SharedCompletionQueue<H>>,
    /// Where its receives complete, if that is elsewhere.
    pub receives_on: Option<&'a SharedCompletionQueue<H>>,
    /// The SRQ that it receives from, whatever its service.
    pub shared_receives: Option<&'a SharedReceiveQueue<H, Reliable>>,
    /// For either end of XRC.
    pub extended: Option<&'a ExtendedDomain>,
    /// Whether it is deaf to the multicast that it sends itself.
    pub blocks_own_multicast: bool,
}

/// A queue pair as libibverbs has them. See [the module](self).
#[doc(alias = "ibv_qp")]
pub struct DynamicQueuePair<H: Hal> {
    untyped: UntypedQueuePair<H>,
    transport: Transport,
    capacity: Capacity,
    /// Every setting so far, and the last state that was asked for.
    attributes: Attributes,
    /// After the requests that the card is yet to be told of.
    staged: Cursor,
}

impl Transport {
    /// The segments before the data of its longest request.
    fn header(self) -> usize {
        match self {
            Self::Reliable | Self::Unreliable => 2,
            Self::ExtendedSender | Self::ExtendedReceiver => 3,
            Self::Datagram => 4,
        }
    }

    fn code(self) -> Code {
        match self {
            Self::Reliable => Code::RELIABLE,
            Self::Unreliable => Code::UNRELIABLE,
            Self::Datagram => Code::DATAGRAM,
            Self::ExtendedSender | Self::ExtendedReceiver => Code::EXTENDED_RELIABLE,
        }
    }
}

impl<H: Hal> Device<H> {
    /// The most that a [`DynamicQueuePair`] of any service can have of each, though not of all at once.
    pub fn dynamic_capacity(&self) -> Capacity {
        let (general, header) = (&self.info().general, Transport::Datagram.header());
        let segments = most_send_segments(self.engine());
        let log_deepest = general.log_max_qp_sz().min(general.log_max_cq_sz().saturating_sub(1));
        let deepest = 1 << log_deepest.min(DEEPEST.ilog2() as u8);
        Capacity {
            sends: deepest,
            receives: deepest,
            send_spans: (segments - header).min(MOST_READ_SEGMENTS - Transport::ExtendedSender.header()),
            receive_spans: (usize::from(general.max_wqe_sz_rq()) / SEGMENT_SIZE).clamp(1, 32),
            inline: (segments - header) * SEGMENT_SIZE - InlineSegment::SIZE,
        }
    }

    /// Creates a queue pair in the reset state, which is to send from `address`.
    pub async fn create_dynamic_queue_pair(
        &mut self,
        domain: &Domain,
        address: &LocalAddress,
        wanted: DynamicConfig<'_, H>,
    ) -> Result<DynamicQueuePair<H>, Error> {
        let (transport, asked, most) = (wanted.transport, wanted.capacity, self.dynamic_capacity());
        let is_extended = transport.code() == Code::EXTENDED_RELIABLE;
        let is_receiver = transport == Transport::ExtendedReceiver;
        Error::ensure(wanted.extended.is_some() == is_extended, "XRC, and only XRC, needs an XRC domain")?;
        Error::ensure(wanted.sends_on.is_some() || is_receiver, "a queue pair that sends needs a CQ")?;
        Error::check_range("a queue pair's send depth", asked.sends, 0, most.sends)?;
        Error::check_range("the spans of a request", asked.send_spans, 0, most.send_spans)?;
        Error::check_range("the inline bytes of a request", asked.inline, 0, most.inline)?;
        let inline_segments = (asked.inline + InlineSegment::SIZE).div_ceil(SEGMENT_SIZE);
        // An atomic operation has two segments after its header, and so each request has room for those.
        let blocks_each = writer::blocks(transport.header() + asked.send_spans.max(inline_segments).max(2));

        let mut config = QueuePairConfig::reliable().of_service();
        config.shared = wanted.shared_receives.map(|queue| &queue.state);
        config.sends_on = wanted.sends_on.map(|queue| &queue.poller.0);
        config.receives_on = wanted.receives_on.map(|queue| &queue.poller.0);
        config.extended = wanted.extended;
        let settings = &mut config.settings;
        (settings.service, settings.is_receiver, settings.is_dynamic) = (transport.code(), is_receiver, true);
        (settings.blocks_own_multicast, settings.blue_flame) = (wanted.blocks_own_multicast, !is_receiver);
        settings.send_depth = (asked.sends * blocks_each).div_ceil(1 << settings.log_blocks_each()).max(1);
        if !is_extended && config.shared.is_none() {
            let depth = Error::check_range("a queue pair's receive depth", asked.receives, 0, most.receives)?;
            settings.receive_depth = depth.next_power_of_two();
            settings.receive_spans = asked.receive_spans.max(1);
        } else {
            (settings.receive_depth, settings.receive_spans) = (0, 0);
        }
        let mut untyped = UntypedQueuePair::create(self, domain, address, config).await?;
        let pair = &mut *untyped.pair;
        self.control().await.run(ToReset::default().set_qpn(pair.sends.number)).await?;
        pair.stop_sending();
        // As in Linux, the path MTU is the caller's affair.
        pair.endpoint.mtu = 4096;

        let room = (blocks_each * writer::BLOCK_SEGMENTS - transport.header()) * SEGMENT_SIZE;
        let capacity = Capacity {
            sends: if is_receiver { 0 } else { pair.sends.blocks() / blocks_each },
            receives: pair.settings.receive_depth,
            send_spans: (room / SEGMENT_SIZE).min(most.send_spans),
            receive_spans: pair.settings.receive_spans,
            inline: (room - InlineSegment::SIZE).min(most.inline),
        };
        let staged = pair.sends.cursor();
        Ok(DynamicQueuePair { untyped, transport, capacity, attributes: Attributes::RESET, staged })
    }

    /// As [`join_multicast`](Self::join_multicast), or with `false` as [`leave_multicast`](Self::leave_multicast).
    pub async fn set_membership(
        &mut self,
        queue_pair: &mut DynamicQueuePair<H>,
        group: Gid,
        is_member: bool,
    ) -> Result<(), Error> {
        Error::ensure(queue_pair.transport == Transport::Datagram, "only datagrams go to a group")?;
        let (control, pair) = (self.control().await, &mut queue_pair.untyped.pair);
        match is_member {
            true => multicast::join(control, pair, group).await,
            false => multicast::leave(control, pair, group).await,
        }
    }

    /// The number of a queue pair on an SRQ that has failed, and has completed its last receive there. Each is given
    /// once.
    #[doc(alias = "IBV_EVENT_QP_LAST_WQE_REACHED")]
    pub async fn next_to_leave_shared_receives(&mut self) -> Result<Option<u32>, Error> {
        Ok(Members::of(self.control().await)?.next_drained())
    }
}

impl<H: Hal> DynamicQueuePair<H> {
    /// Its name on the wire, in completions and in the device's [events](crate::Event).
    pub fn number(&self) -> u32 {
        self.untyped.pair.sends.number
    }

    /// Its service.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// What it holds, which is at least what was asked for.
    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    /// Whether it has no receives of its own.
    pub fn shares_receives(&self) -> bool {
        matches!(self.untyped.pair.receives, Receiving::Shared { .. })
    }
}

impl<H: Hal> fmt::Debug for DynamicQueuePair<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DynamicQueuePair").field("number", &self.number()).finish_non_exhaustive()
    }
}
