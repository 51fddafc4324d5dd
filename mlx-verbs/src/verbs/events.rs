//! Asynchronous events, and which handle each of the card's events is about.

use std::collections::{HashMap, HashSet};
use std::ffi::{c_int, c_void};

use mlx_core::rdma::QueuePairFault;
use mlx_core::regs::event::PortChange;
use mlx_core::{Device, Event, Operation, QueueId};
use mlx_hal_linux::Sleep;

use super::object::{Alive, Object, thread_safe};
use super::shared_receive::Spares;
use super::{Context, Cq, Qp, Srq};
use crate::abi::*;
use crate::boundary::{quick, status_of};
use crate::channel::Unacknowledged;
use crate::platform::Platform;

pub(super) struct AsyncEvent(ibv_async_event);
thread_safe!(AsyncEvent);

/// Each object takes itself out when it retires.
#[derive(Default)]
pub(crate) struct Registry {
    pub(super) contexts: Vec<Alive<Context>>,
    pub(super) completions: HashMap<QueueId, Alive<Cq>>,
    pub(super) pairs: HashMap<u32, Alive<Qp>>,
    /// With whether it is of XRC, whose numbers may be apart.
    pub(super) shared: HashMap<(u32, bool), Alive<Srq>>,
    /// The queue pairs that may yet complete a receive of their SRQ.
    pub(super) sharing: HashSet<u32>,
    pub(super) spares: Spares,
}

fn tell<T: Object>(object: Option<&Alive<T>>, event_type: u32) {
    if let Some(object) = object {
        // SAFETY: a context outlives its objects.
        let context = unsafe { &*object.place().0 };
        context.events.push(AsyncEvent(ibv_async_event { element: object.pointer().cast(), event_type }));
    }
}

/// Takes back the events about an object that the program has not had yet.
pub(super) fn withdraw<T: Object>(object: &T) {
    // SAFETY: a context outlives its objects.
    let context = unsafe { &*object.place().0 };
    context.events.extract(|event| event.0.element == std::ptr::from_ref(object).cast());
}

impl Registry {
    pub(crate) fn tell_of_completion(&self, queue: QueueId) {
        self.completions.get(&queue).into_iter().for_each(|&queue| Cq::tell(queue));
    }

    fn shared(&self, number: u32) -> Option<&Alive<Srq>> {
        self.shared.get(&(number, false)).or(self.shared.get(&(number, true)))
    }

    pub(crate) fn tell_of(&self, event: Event) {
        let event_type = match event {
            Event::CompletionsLost { queue, .. } => {
                return tell(self.completions.get(&queue), IBV_EVENT_CQ_ERR);
            }
            Event::QueuePairFailed { number, fault } => {
                let event_type = match fault {
                    QueuePairFault::AccessViolation => IBV_EVENT_QP_ACCESS_ERR,
                    QueuePairFault::InvalidRequest => IBV_EVENT_QP_REQ_ERR,
                    _ => IBV_EVENT_QP_FATAL,
                };
                return tell(self.pairs.get(&number), event_type);
            }
            Event::SharedReceivesLow { number } => {
                self.shared(number).into_iter().for_each(|queue| queue.note_limit_reached());
                return tell(self.shared(number), IBV_EVENT_SRQ_LIMIT_REACHED);
            }
            Event::SharedReceiveQueueFailed { number } => {
                return tell(self.shared(number), IBV_EVENT_SRQ_ERR);
            }
            Event::DeviceFailed(_) | Event::EventsLost => IBV_EVENT_DEVICE_FATAL,
            Event::LinkUp => IBV_EVENT_PORT_ACTIVE,
            Event::LinkDown => IBV_EVENT_PORT_ERR,
            Event::PortChanged(PortChange::LID) => IBV_EVENT_LID_CHANGE,
            Event::PortChanged(PortChange::PKEY) => IBV_EVENT_PKEY_CHANGE,
            Event::PortChanged(PortChange::GUID) => IBV_EVENT_GID_CHANGE,
            Event::PortChanged(PortChange::CLIENT_REREG) => IBV_EVENT_CLIENT_REREGISTER,
            _ => return,
        };
        // The port's number is an `int` at the start of the union.
        let mut element = [0; size_of::<usize>()];
        element[..size_of::<c_int>()].copy_from_slice(&c_int::to_ne_bytes(1));
        let element = std::ptr::without_provenance::<c_void>(usize::from_ne_bytes(element));
        self.contexts
            .iter()
            .for_each(|context| context.events.push(AsyncEvent(ibv_async_event { element, event_type })));
    }

    pub(crate) fn tell_of_last_receives(&mut self, device: &mut Device<Platform>) {
        while let Ok(Some(number)) = device.next_to_leave_shared_receives().wait(&mut Sleep) {
            if self.sharing.remove(&number) {
                tell(self.pairs.get(&number), IBV_EVENT_QP_LAST_WQE_REACHED);
            }
        }
    }
}

/// # Safety
///
/// The event is ours, and has not been acknowledged, so that its object lives.
unsafe fn unacknowledged<'a>(event: &ibv_async_event) -> Option<&'a Unacknowledged> {
    // SAFETY: the caller's promise, and the type tells the kind of object.
    unsafe {
        match event.event_type {
            IBV_EVENT_CQ_ERR => (*event.element.cast::<Cq>()).unacknowledged(),
            IBV_EVENT_SRQ_ERR | IBV_EVENT_SRQ_LIMIT_REACHED => {
                (*event.element.cast::<Srq>()).unacknowledged()
            }
            IBV_EVENT_QP_FATAL
            | IBV_EVENT_QP_REQ_ERR
            | IBV_EVENT_QP_ACCESS_ERR
            | IBV_EVENT_QP_LAST_WQE_REACHED => (*event.element.cast::<Qp>()).unacknowledged(),
            _ => None,
        }
    }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_async_event(context: &Context, to: &mut ibv_async_event) -> c_int {
    let take = |AsyncEvent(event)| {
        // SAFETY: an object withdraws its events before it ends.
        unsafe { unacknowledged(&event) }.into_iter().for_each(Unacknowledged::add);
        event
    };
    status_of(context.events.next(take).map(|event| *to = event))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_async_event(event: &ibv_async_event) {
    // SAFETY: the program acknowledges what it has got.
    let _ = quick(|| Ok(unsafe { unacknowledged(event) }.map(|events| events.acknowledge(1))));
}
