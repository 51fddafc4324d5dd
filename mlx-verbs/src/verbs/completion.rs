//! Completion queues and their channels.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Poll;

use mlx_core::rdma::{Extended, SharedCompletionConfig, SharedCompletionQueue, SharedReceiveQueue};
use mlx_core::{Error, EventQueue, EventQueueConfig, Moderation, Operation, QueueError};
use mlx_hal_linux::Sleep;

use super::object::{Alive, Object, destroy, share, thread_safe};
use super::query::most_completions;
use super::{Context, events, poll};
use crate::abi::*;
use crate::adapter::Driver;
use crate::boundary::{Errno, INVALID, LACKING, Result, ensure, number, pointer, quick, status_of};
use crate::channel::{Channel, Unacknowledged};
use crate::lock::{Section, lock};
use crate::model::Model;
use crate::platform::Platform;
use crate::settings::allow_ordinary_pages;

/// An event costs a search among the CQs of its EQ.
const QUEUES_FOR_EACH_EVENT_QUEUE: usize = 256;

pub(super) type ExtendedReceives = Arc<Mutex<SharedReceiveQueue<Platform, Extended>>>;

/// An `ibv_comp_channel`.
#[repr(C)]
pub struct CompletionChannel {
    c: ibv_comp_channel,
    key: u32,
    events: Channel<Alive<Cq>>,
}

/// An `ibv_cq`, and an `ibv_cq_ex`.
#[repr(C)]
pub struct Cq {
    pub(super) c: ibv_cq_ex,
    pub(super) queue: SharedCompletionQueue<Platform>,
    /// What `ibv_start_poll` or `ibv_next_poll` found last.
    pub(super) current: Section<ibv_wc>,
    pub(super) model: Option<&'static Model>,
    /// The SRQs of XRC that complete here. The driver gives each a CQ of its own, so this one stands for those too.
    pub(super) extended: Mutex<Vec<ExtendedReceives>>,
    pub(super) has_extended: AtomicBool,
    /// While it is armed, whether that is for solicited messages only.
    armed: Mutex<Option<bool>>,
    room: c_int,
    channel: Option<Arc<CompletionChannel>>,
    unacknowledged: Unacknowledged,
}

thread_safe!(CompletionChannel, Cq);

impl Object for CompletionChannel {
    fn place(&self) -> (*const Context, u32) {
        (self.c.context, self.key)
    }
}

impl Object for Cq {
    fn place(&self) -> (*const Context, u32) {
        (self.c.context, self.c.handle)
    }

    fn retire(&self, driver: &mut Driver) -> Result<()> {
        driver.registry.completions.remove(&self.queue.id());
        self.channel
            .iter()
            .for_each(|it| drop(it.events.extract(|queue| std::ptr::eq(queue.pointer(), self))));
        events::withdraw(self);
        Ok(())
    }

    fn unacknowledged(&self) -> Option<&Unacknowledged> {
        Some(&self.unacknowledged)
    }
}

/// Repeats what is pending while another thread has the queue, which that keeps for one entry.
#[inline(always)]
pub(super) fn patiently<T>(mut attempt: impl FnMut() -> Poll<Result<T, QueueError>>) -> Result<T> {
    loop {
        match attempt() {
            Poll::Ready(outcome) => return Ok(outcome?),
            Poll::Pending => std::thread::yield_now(),
        }
    }
}

/// Has `create` make a queue on an EQ that has room for it.
pub(super) fn with_event_queue<T>(
    driver: &mut Driver,
    create: impl Fn(&mut mlx_core::Device<Platform>, &EventQueue) -> Result<T, Error>,
) -> Result<T> {
    for events in driver.event_queues[1..].iter().rev() {
        match create(&mut driver.device, events) {
            Err(Error::OutOfRange { maximum, .. }) if maximum == QUEUES_FOR_EACH_EVENT_QUEUE as u64 => {}
            outcome => return Ok(outcome?),
        }
    }
    let config = EventQueueConfig::new(0).queues(QUEUES_FOR_EACH_EVENT_QUEUE);
    let mut events = driver.device.create_event_queue(config).wait(&mut Sleep)?;
    events.arm()?;
    let created = create(&mut driver.device, &events);
    driver.event_queues.push(events);
    Ok(created?)
}

impl CompletionChannel {
    pub(crate) fn create(context: &Context) -> Result<NonNull<Self>> {
        let events = Channel::new()?;
        let c = ibv_comp_channel { context, fd: events.descriptor(), refcnt: 0 };
        Ok(context.objects.insert(Self { c, key: context.objects.new_key(), events }))
    }
}

impl Cq {
    /// # Safety
    ///
    /// `channel` is null or the program's.
    pub(crate) unsafe fn create(
        context: &Context,
        (entries, vector): (u32, u32),
        cq_context: *mut c_void,
        channel: *const CompletionChannel,
    ) -> Result<NonNull<Self>> {
        // SAFETY: the caller's promise.
        let shared = unsafe { share(channel, context) }?;
        allow_ordinary_pages("MLX_CQ_ALLOC_TYPE")?;
        let mut driver = context.adapter.driver()?;
        ensure((1..=most_completions(&driver.device)).contains(&entries) && vector == 0, INVALID)?;
        // As in Linux, one entry is spare.
        let room = (entries + 1).next_power_of_two().max(32);
        let config = SharedCompletionConfig::unguarded(room as usize);
        let queue = match shared {
            Some(_) => with_event_queue(&mut driver, |device, events| {
                device.create_shared_completions(config.notify(events)).wait(&mut Sleep)
            })?,
            None => driver.device.create_shared_completions(config).wait(&mut Sleep)?,
        };
        let (id, room, handle) = (queue.id(), room as c_int - 1, context.objects.new_key());
        let created = context.objects.insert(Self {
            c: ibv_cq_ex {
                context,
                channel,
                cq_context: cq_context.into(),
                handle,
                cqe: room.into(),
                ..poll::functions()
            },
            queue,
            current: Section::default(),
            model: context.adapter.model.as_deref(),
            extended: Mutex::default(),
            has_extended: false.into(),
            armed: Mutex::default(),
            room,
            channel: shared,
            unacknowledged: Unacknowledged::default(),
        });
        // SAFETY: `retire` removes it.
        driver.registry.completions.insert(id, unsafe { Alive::new(created) });
        Ok(created)
    }

    pub(super) fn has_channel(&self) -> bool {
        self.channel.is_some()
    }

    /// The card has raised the event of one of its queues.
    pub(super) fn tell(this: Alive<Self>) {
        if let Some(channel) = this.channel.as_ref().filter(|_| lock(&this.armed).take().is_some()) {
            channel.events.push(this);
        }
    }

    pub(super) fn attach(&self, queue: ExtendedReceives) -> Result<()> {
        let mut extended = lock(&self.extended);
        let armed = *lock(&self.armed);
        armed.map_or(Ok(()), |solicited_only| patiently(|| lock(&queue).notify(solicited_only)))?;
        extended.push(queue);
        self.has_extended.store(true, Ordering::Release);
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(context: &Context) -> *mut CompletionChannel {
    pointer(|| CompletionChannel::create(context))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_comp_channel(channel: *const CompletionChannel) -> c_int {
    // SAFETY: it is the program's handle.
    number(|| unsafe { destroy(channel) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_cq(
    context: &Context,
    entries: u32,
    cq_context: *mut c_void,
    channel: *const CompletionChannel,
    vector: u32,
) -> *mut Cq {
    // SAFETY: it is the program's channel.
    pointer(|| unsafe { Cq::create(context, (entries, vector), cq_context, channel) })
}

pub(super) unsafe extern "C" fn create_cq_ex(context: &Context, wanted: &ibv_cq_init_attr_ex) -> *mut Cq {
    pointer(|| {
        let flags = if wanted.comp_mask == 0 { 0 } else { wanted.flags };
        ensure(wanted.comp_mask & !IBV_CQ_INIT_ATTR_MASK_FLAGS == 0, LACKING)?;
        ensure(flags & !IBV_CREATE_CQ_ATTR_SINGLE_THREADED == 0, LACKING)?;
        ensure(wanted.wc_flags & !u64::from(IBV_WC_STANDARD_FLAGS) == 0, LACKING)?;
        // SAFETY: it is the program's channel.
        unsafe { Cq::create(context, (wanted.cqe, wanted.comp_vector), wanted.cq_context, wanted.channel) }
    })
}

/// A queue keeps its ring, so it cannot grow beyond that.
#[unsafe(no_mangle)]
extern "C" fn ibv_resize_cq(cq: &Cq, entries: c_int) -> c_int {
    number(|| ensure(entries > 0, INVALID).and(ensure(entries <= cq.room, LACKING)))
}

pub(super) extern "C" fn modify_cq(cq: &Cq, wanted: &ibv_modify_cq_attr) -> c_int {
    number(|| {
        ensure(wanted.attr_mask == IBV_CQ_ATTR_MODERATE, INVALID)?;
        let moderation =
            Moderation { completions: wanted.moderate.cq_count, microseconds: wanted.moderate.cq_period };
        // SAFETY: a context outlives its objects.
        let mut driver = unsafe { &*cq.c.context }.adapter.driver()?;
        Ok(driver.device.set_moderation(cq.queue.id(), moderation).wait(&mut Sleep)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_cq(cq: *const Cq) -> c_int {
    // SAFETY: it is the program's handle.
    number(|| unsafe { destroy(cq) })
}

pub(super) extern "C" fn req_notify_cq(cq: &Cq, solicited_only: c_int) -> c_int {
    let arm = || {
        let (extended, solicited_only) = (lock(&cq.extended), solicited_only != 0);
        *lock(&cq.armed) = Some(solicited_only);
        patiently(|| cq.queue.notify(solicited_only))?;
        extended.iter().try_for_each(|queue| patiently(|| lock(queue).notify(solicited_only)))
    };
    if cq.has_channel() { quick(arm).map_or_else(Errno::raise, |()| 0) } else { 0 }
}

#[unsafe(no_mangle)]
extern "C-unwind" fn ibv_get_cq_event(
    channel: &CompletionChannel,
    cq: &mut *const Cq,
    cq_context: &mut *mut c_void,
) -> c_int {
    let take = |queue: Alive<Cq>| {
        queue.unacknowledged.add();
        (queue.pointer(), queue.c.cq_context.get())
    };
    status_of(channel.events.next(take).map(|found| (*cq, *cq_context) = found))
}

/// A program may acknowledge no events of a queue that it does not have yet.
#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(cq: Option<&Cq>, events: u32) {
    cq.into_iter().for_each(|cq| cq.unacknowledged.acknowledge(events));
}
