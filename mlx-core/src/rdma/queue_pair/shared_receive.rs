//! One queue of receives for many queue pairs.

use core::fmt;
use core::marker::PhantomData;

use mlx_regs::doorbell::record;
use mlx_regs::receive_pool::{CreateReceivePool, DestroyReceivePool, ReceivePoolState};
use mlx_regs::shared_receive::{ArmExtendedQueue, ModifyReceivePool};
use mlx_regs::work_queue::WorkQueueType;
use mlx_regs::work_request::SEGMENT_SIZE;

use super::config::{DEEPEST, at_most};
use super::extended;
use super::hub::{Hub, HubHandle, Poller, SharedReceived};
use super::receive::{Receives, Shape};
use super::received::Received;
use crate::device::{Control, Creating, Kind, Mishap, Object, Recovery};
use crate::dma::try_lock::TryLock;
use crate::dma::{Lease, Platform, Shared, Use};
use crate::hal::Hal;
use crate::interrupt::Interrupt;
use crate::queue::Reporting;
use crate::rdma::memory::domain::{InDomain, check_current};
use crate::rdma::{Buffer, Completion, Domain, RdmaError, Refused, Service, SharedCompletionQueue, Sink};
use crate::{Device, Error, Event, EventQueue, MemoryNeeds, QueueError, QueueId};

static SHARED_RECEIVES: Kind =
    Kind::new(|control, it| control.run(DestroyReceivePool::default().set_rmpn(it.number)), Recovery::Lost)
        .failing(report_mishap);

pub(super) fn report_mishap(it: &Object, mishap: Mishap) -> Option<Event> {
    match mishap {
        Mishap::ReceivePool(number) if number == it.number => {
            Some(Event::SharedReceiveQueueFailed { number })
        }
        Mishap::FewReceives(number) if number == it.number => Some(Event::SharedReceivesLow { number }),
        _ => None,
    }
}

/// The size of a [`SharedReceiveQueue`].
#[derive(Clone, Copy)]
#[must_use]
pub struct SharedReceiveConfig<'a> {
    depth: usize,
    spans: usize,
    reporting: Reporting<'a>,
    completes_on: Option<&'a HubHandle>,
}

impl<'a> SharedReceiveConfig<'a> {
    /// For up to `depth` receives at once, each into one buffer or span.
    pub const fn new(depth: usize) -> Self {
        Self { depth, spans: 1, reporting: Reporting::Polled, completes_on: None }
    }

    /// The most spans in one receive.
    pub const fn spans(mut self, spans: usize) -> Self {
        self.spans = spans;
        self
    }

    /// Lets the queue be armed, to raise an event there when a message arrives.
    pub const fn notify(mut self, events: &'a EventQueue) -> Self {
        self.reporting = Reporting::Events(events);
        self
    }

    /// Has its receives complete on `queue`, which is then polled and armed in its place.
    pub const fn complete_on<H: Hal>(mut self, queue: &'a SharedCompletionQueue<H>) -> Self {
        self.completes_on = Some(&queue.poller.0);
        self
    }

    /// The memory that the queue takes, for queue pairs of service `S`.
    pub const fn memory<S: Service>(&self) -> MemoryNeeds {
        let (depth, spans) = (at_most(self.depth, DEEPEST), at_most(self.spans, 32));
        let shape = Shape { depth, spans, datagrams: S::IS_DATAGRAM, linked: true };
        let private = Lease::<SharedReceives>::BYTES + Shared::<TryLock<Received>>::BYTES;
        let needs = (shape.memory())
            .plus(MemoryNeeds::mailboxes(shape.memory().coherent / 512))
            .plus(MemoryNeeds::private(private, 2))
            .plus(MemoryNeeds::objects(1));
        if self.completes_on.is_some() { needs } else { needs.plus(Hub::memory(shape.entries())) }
    }
}

impl fmt::Debug for SharedReceiveConfig<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedReceiveConfig")
            .field("depth", &self.depth)
            .field("spans", &self.spans)
            .field("reporting", &self.reporting)
            .field("completes_on", &self.completes_on.map(|on| on.id))
            .finish()
    }
}

/// Receives for any number of queue pairs of service `S`, so that an idle one ties up no memory.
///
/// Their messages complete here, or on a [shared CQ](SharedReceiveConfig::complete_on). See
/// [`QueuePairConfig::shared_receives`](crate::rdma::QueuePairConfig::shared_receives).
#[doc(alias = "SRQ")]
pub struct SharedReceiveQueue<H: Hal, S> {
    pub(crate) state: Lease<SharedReceives>,
    /// Its own CQ, if it has one.
    poller: Option<Poller>,
    pub(super) hal: Platform<H>,
    service: PhantomData<S>,
}

pub(crate) struct SharedReceives {
    pub(crate) number: u32,
    pub(crate) domain: InDomain,
    pub(super) depth: usize,
    pub(super) completes_on: HubHandle,
    /// Its share of that CQ's room for receives.
    reserved: u32,
    pub(super) receives: Receives,
    /// Its XRC domain, if it has one, and what keeps that alive.
    extended: Option<(u32, Use)>,
    pub(super) received: SharedReceived,
}

// SAFETY: only `receives` is not `Sync`, and nothing that has a shared reference touches its ring or records.
unsafe impl Sync for SharedReceives {}

impl Drop for SharedReceives {
    fn drop(&mut self) {
        self.completes_on.hub.give_back(0, self.reserved);
    }
}

impl<H: Hal, S> SharedReceiveQueue<H, S> {
    /// Offers `sink` for the next message of any of its queue pairs.
    #[inline]
    pub fn receive<'a>(
        &mut self,
        id: u64,
        sink: impl Into<Sink<'a>>,
    ) -> Result<(), Refused<Option<Buffer>, RdmaError>> {
        let (state, sink) = (&mut *self.state, sink.into());
        if let Err(error) = state.domain.function.check_open() {
            return Err(Refused { error: error.into(), returned: sink.0.into_buffer() });
        }
        let posted = state.receives.push(&*self.hal, id, sink)?;
        state.receives.ring.announce::<{ record::RECEIVE_POSTED }>(&*self.hal, posted);
        Ok(())
    }

    pub(super) fn poller(&self) -> Result<&Poller, QueueError> {
        self.poller.as_ref().ok_or(QueueError::CompletesElsewhere)
    }

    /// The next receive that has completed, if one has.
    pub fn poll(&mut self) -> Result<Option<Completion>, QueueError> {
        self.poller()?.poll(&*self.hal)
    }

    /// The same, but sleeps until there is one. The queue must [notify](SharedReceiveConfig::notify) `events`,
    /// whose vector wakes `interrupt`. Dropping the future loses nothing.
    pub async fn next(
        &mut self,
        events: &mut EventQueue,
        interrupt: &Interrupt,
    ) -> Result<Completion, QueueError> {
        self.poller()?.next(&*self.hal, events, interrupt).await
    }

    /// After [`Device::recover`], hands back every receive, as [`QueuePair::salvage`](crate::rdma::QueuePair::salvage) does.
    pub fn salvage(&mut self, mut returned: impl FnMut(Completion)) -> bool {
        if self.state.extended.is_some() && self.state.domain.is_forgotten() {
            core::iter::from_fn(|| self.poll().ok()?).for_each(&mut returned);
        }
        let (SharedReceives { domain, completes_on, receives, received, .. }, hal) =
            (&mut *self.state, &*self.hal);
        let Some(mut hub) = completes_on.hub.lock_briefly().filter(|_| domain.is_forgotten()) else {
            return false;
        };
        hub.state.count(received.platform());
        hub.extract(
            hal,
            &|member, entry| member.shared_for(entry).is_some_and(|it| it.is(received)),
            &mut returned,
        );
        let Some(mut received) = received.try_lock() else { return false };
        // SAFETY: the function has been reset.
        unsafe { receives.restart(&mut received, hal, &mut returned) };
        true
    }

    /// Asks for one event at the next completion. Returns `true` if one is waiting already. See [`EventQueue`].
    pub fn arm(&mut self) -> Result<bool, QueueError> {
        self.poller()?.arm(&*self.hal, false)
    }

    /// The same, but only a [solicited](crate::rdma::Request::solicited) message or a failure raises the event.
    pub fn arm_solicited(&mut self) -> Result<bool, QueueError> {
        self.poller()?.arm(&*self.hal, true)
    }

    /// Its name in an [`EventQueue`].
    pub fn id(&self) -> QueueId {
        self.state.completes_on.id
    }

    /// Its name in the device's [events](crate::Event).
    pub fn number(&self) -> u32 {
        self.state.number
    }
}

impl<H: Hal, S> fmt::Debug for SharedReceiveQueue<H, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedReceiveQueue").field("number", &self.number()).finish_non_exhaustive()
    }
}

impl<H: Hal> Device<H> {
    /// Creates a queue of receives for queue pairs of `domain` to share.
    pub async fn create_shared_receives<S: Service>(
        &mut self,
        domain: &Domain,
        config: SharedReceiveConfig<'_>,
    ) -> Result<SharedReceiveQueue<H, S>, Error> {
        self.create_receives(domain, config, S::IS_DATAGRAM, None).await
    }

    pub(super) async fn create_receives<S>(
        &mut self,
        domain: &Domain,
        config: SharedReceiveConfig<'_>,
        datagrams: bool,
        extended: Option<(u32, Use)>,
    ) -> Result<SharedReceiveQueue<H, S>, Error> {
        let control = self.control().await;
        let shape = Shape { depth: config.depth, spans: config.spans, datagrams, linked: true };
        check_shape(control, shape)?;
        let domain = domain.enter(control)?;
        let (completes_on, poller) = match (config.completes_on, config.reporting) {
            // A shared CQ tells its entries apart by their queue pairs, which here say nothing of the SRQ.
            (Some(_), _) if extended.is_some() => {
                return Err(Error::Invalid { reason: "an SRQ of XRC cannot complete on a shared CQ" });
            }
            (Some(on), Reporting::Polled) => (on.clone(), None),
            (Some(_), _) => {
                return Err(Error::Invalid {
                    reason: "an SRQ that completes on a shared CQ cannot `notify`",
                });
            }
            (None, reporting) => {
                let poller = Poller::create(control, reporting.into(), shape.entries(), None).await?;
                (poller.0.clone(), Some(poller))
            }
        };
        let mut state = prepare_shared_receives(control, domain, shape, completes_on)?;
        state.extended = extended;
        state.number = match state.extended {
            Some((domain, _)) => extended::create_queue(control, &state, domain).await?.number,
            None => create_pool(control, &state).await?.number,
        };
        Ok(SharedReceiveQueue { state, poller, hal: self.hal.clone(), service: PhantomData })
    }

    /// Asks for one [`Event::SharedReceivesLow`], when a message leaves fewer than `limit` receives in `queue`.
    /// With 0, for none.
    #[doc(alias = "srq_limit")]
    pub async fn set_receive_limit<S>(
        &mut self,
        queue: &SharedReceiveQueue<H, S>,
        limit: usize,
    ) -> Result<(), Error> {
        const LIMIT_FIELD: u64 = 1;
        let control = self.control().await;
        check_current(control, &queue.state.domain.function)?;
        let limit = Error::check_range("the limit of a shared receive queue", limit, 0, queue.state.depth)?;
        if queue.state.extended.is_some() {
            return control
                .run(ArmExtendedQueue::default().set_xrc_srqn(queue.number()).set_lwm(limit as u16))
                .await;
        }
        let mut command = ModifyReceivePool::default();
        command
            .set_rmpn(queue.number())
            .set_rmp_state(ReceivePoolState::READY)
            .bitmask_mut()
            .set(LIMIT_FIELD);
        command.ctx_mut().set_state(ReceivePoolState::READY).wq_mut().set_lwm(limit as u16);
        control.run(&command).await
    }
}

fn check_shape(control: &Control, shape: Shape) -> Result<(), Error> {
    let general = &control.info.general;
    let log_deepest = general.log_max_srq_sz().min(general.log_max_cq_sz()).min(15);
    Error::require(log_deepest != 0, "shared receive queues (log_max_srq_sz)")?;
    Error::check_range("the depth of a shared receive queue", shape.depth, 1, (1 << log_deepest) - 1)?;
    check_receive_spans(control, shape)
}

fn prepare_shared_receives(
    control: &Control,
    domain: InDomain,
    shape: Shape,
    completes_on: HubHandle,
) -> Result<Lease<SharedReceives>, Error> {
    check_current(control, &completes_on.hub.function)?;
    let (receives, received) =
        Receives::new(control, shape, domain.facts.buffer_key, control.info.is_ethernet())?;
    let received = Shared::new(&control.platform, TryLock::new(received))?;
    let reserved = completes_on.hub.reserve(shape.depth)?;
    let state = SharedReceives {
        number: 0,
        domain,
        depth: shape.depth,
        completes_on,
        reserved,
        receives,
        received,
        extended: None,
    };
    Lease::new(&control.platform, state)
}

pub(crate) fn check_receive_spans(control: &Control, shape: Shape) -> Result<(), Error> {
    let segments = (usize::from(control.info.general.max_wqe_sz_rq()) / SEGMENT_SIZE).min(32);
    let most = segments.saturating_sub(usize::from(shape.datagrams) + usize::from(shape.linked));
    Error::check_range("the spans of a receive", shape.spans, 1, most).map(drop)
}

fn create_pool<'a>(control: &'a mut Control, state: &Lease<SharedReceives>) -> Creating<'a> {
    let Receives { ring, shape, .. } = &state.receives;
    let mut command = CreateReceivePool::default();
    let queue = command.ctx_mut().set_state(ReceivePoolState::READY).wq_mut();
    queue
        .set_wq_type(WorkQueueType::LINKED_LIST)
        .set_pd(state.domain.facts.number)
        .set_dbr_addr(ring.record_address());
    queue
        .set_log_wq_sz(shape.entries().ilog2() as u8)
        .set_log_wq_stride((shape.stride() * SEGMENT_SIZE).ilog2() as u8);
    control.create_queue(&SHARED_RECEIVES, state, &command, ring)
}
