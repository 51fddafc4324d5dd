//! Events, and the channels that they wait in.

use std::ffi::c_int;
use std::ptr::{self, NonNull};

use mlx_core::infiniband::Offer;

use super::Id;
use crate::abi::*;
use crate::boundary::{INVALID, Result, guarded, pointer, status, status_of};
use crate::channel::Channel;
use crate::verbs::object::{Alive, thread_safe};

/// An `rdma_event_channel`.
#[repr(C)]
pub struct EventChannel {
    c: rdma_event_channel,
    pub(super) events: Channel<Box<Event>>,
}

/// An `rdma_cm_event`.
#[repr(C)]
pub(super) struct Event {
    pub(super) c: rdma_cm_event,
    pub(super) id: Alive<Id>,
    /// Whose channel it goes to, and who cannot be destroyed until it is acknowledged. That is the listener of a request.
    pub(super) owner: Alive<Id>,
    data: Vec<u8>,
}

thread_safe!(Event);

impl EventChannel {
    pub(super) fn create() -> Result<NonNull<Self>> {
        let events = Channel::new()?;
        Ok(Box::leak(Box::new(Self { c: rdma_event_channel { fd: events.descriptor() }, events })).into())
    }

    /// The thread may be cancelled meanwhile.
    pub(super) fn next(&self) -> Result<*mut rdma_cm_event> {
        let event = self.events.next(|event| {
            event.owner.unacknowledged.add();
            Box::into_raw(event)
        })?;
        // SAFETY: the event is this thread's alone. Only a request can fail, whose id the program has not seen.
        guarded(|| unsafe {
            (*event).prepare().map(|()| event.cast()).inspect_err(|_| {
                let _ = Id::destroy((*event).id.pointer()).and(acknowledge(event.cast()));
            })
        })
    }
}

impl Event {
    pub(super) fn new(id: Alive<Id>, event: u32, status: c_int) -> Box<Self> {
        let c = rdma_cm_event { id: id.pointer(), event, status, ..Default::default() };
        Box::new(Self { c, id, owner: id, data: Vec::new() })
    }

    /// Adds the peer's private data. Both kinds of parameters start with that.
    pub(super) fn data(mut self: Box<Self>, data: &[u8]) -> Box<Self> {
        self.data = data.to_vec();
        self.c.param.conn.private_data = if data.is_empty() { ptr::null() } else { self.data.as_ptr() };
        self.c.param.conn.private_data_len = data.len() as u8;
        self
    }

    /// Adds the peer's offer, from this side's point of view.
    pub(super) fn offer(mut self: Box<Self>, peer: &Offer) -> Box<Self> {
        // SAFETY: any bytes are such parameters, and an event starts as zeros.
        let own = unsafe { &mut self.c.param.conn };
        (own.responder_resources, own.initiator_depth, own.qp_num) =
            (peer.reads, peer.answered_reads, peer.queue_pair);
        (own.retry_count, own.rnr_retry_count) = (peer.retries, peer.receiver_retries);
        self
    }

    /// Adds where datagrams go.
    pub(super) fn destination(
        mut self: Box<Self>,
        address: ibv_ah_attr,
        queue_pair: u32,
        queue_key: u32,
    ) -> Box<Self> {
        (self.c.param.ud.ah_attr, self.c.param.ud.qp_num, self.c.param.ud.qkey) =
            (address, queue_pair, queue_key);
        self
    }

    /// The caller has the adapter's lock, under which an id changes channels.
    pub(super) fn post(self: Box<Self>) {
        let owner = self.owner;
        owner.channel().events.push(self);
    }

    /// Does what librdmacm does before it hands an event over.
    fn prepare(&mut self) -> Result<()> {
        let id = self.id;
        let (outcome, failure) = match self.c.event {
            RDMA_CM_EVENT_CONNECT_REQUEST => return id.inherit(&self.owner),
            RDMA_CM_EVENT_CONNECT_RESPONSE if id.queue_pair().is_some() => {
                self.c.event = RDMA_CM_EVENT_ESTABLISHED;
                (id.establish(), RDMA_CM_EVENT_CONNECT_ERROR)
            }
            RDMA_CM_EVENT_MULTICAST_JOIN => {
                // SAFETY: that event has these parameters.
                (id.attach(unsafe { self.c.param.ud.ah_attr.grh.dgid }), RDMA_CM_EVENT_MULTICAST_ERROR)
            }
            RDMA_CM_EVENT_REJECTED => {
                // The rejection is the news, whatever becomes of the queue pair.
                let _ = id.fail_queue_pair();
                return Ok(());
            }
            _ => return Ok(()),
        };
        if let Err(error) = outcome {
            (self.c.event, self.c.status) = (failure, -error.0);
        }
        Ok(())
    }
}

/// # Safety
///
/// `event` is null, or is from [`EventChannel::next`] and is not used again.
pub(super) unsafe fn acknowledge(event: *mut rdma_cm_event) -> Result<()> {
    // SAFETY: the caller's promise.
    let event = unsafe { Box::from_raw(NonNull::new(event).ok_or(INVALID)?.cast::<Event>().as_ptr()) };
    event.owner.unacknowledged.acknowledge(1);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_event_channel() -> *mut EventChannel {
    pointer(EventChannel::create)
}

/// Its few bytes are never freed, since programs such as `rping` leave a thread that still asks it for events.
#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_event_channel(channel: &EventChannel) {
    status(|| {
        channel.events.close();
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_get_cm_event(channel: &EventChannel, to: Option<&mut *mut rdma_cm_event>) -> c_int {
    status_of(to.ok_or(INVALID).and_then(|to| channel.next().map(|event| *to = event)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int {
    // SAFETY: the program acknowledges what it has got.
    status(|| unsafe { acknowledge(event) })
}
