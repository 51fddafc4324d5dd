//! Queue pairs. `untyped` does the work for any service and state, and the types here rule out what each cannot do.

pub(super) mod completion;
pub(super) mod conduct;
pub(super) mod config;
pub(super) mod connect;
pub(super) mod create;
pub mod dynamic;
pub(super) mod extended;
mod hub;
pub(super) mod life;
pub(super) mod members;
pub(super) mod migration;
mod multicast;
mod numbered;
mod receive;
mod received;
mod reporting;
pub(super) mod request;
mod room;
pub(super) mod send;
mod sent;
pub(super) mod service;
pub(super) mod shared_completion;
pub(super) mod shared_receive;
pub(super) mod ticket;
pub(super) mod untyped;
mod writer;

use core::fmt;
use core::marker::PhantomData;

use self::untyped::{UntypedBatch, UntypedQueuePair};
use super::{
    Buffer, Completion, Connectable, Datagram, DatagramAddress, Domain, Endpoint, Idle, LocalAddress, Path,
    QueuePairConfig, RdmaError, Ready, Refused, Request, Service, Sink,
};
use crate::hal::Hal;
use crate::interrupt::Interrupt;
use crate::{Device, Error, EventQueue, QueueError, QueueId};

/// A send queue and a receive queue, of service `S` and in state `T`, with their completions.
///
/// It takes no lock and issues no command. Dropping it hands it to the device, which destroys it during
/// its next call, and only then frees the buffers that it still had.
///
/// ```
/// # use mlx_core::{Config, Device, Operation};
/// # let card = mlx_sim::Card::new(mlx_sim::Profile::Cx4Infiniband);
/// # let delay = &mut card.delay();
/// # let mut device = Device::open(card.hal(), Config::new()).wait(delay)?;
/// use mlx_core::rdma::{AddressConfig, QueuePairConfig, Request};
///
/// let domain = device.create_domain().wait(delay)?;
/// let address = device.create_address(AddressConfig::Infiniband).wait(delay)?;
/// let near = device.create_queue_pair(&domain, &address, QueuePairConfig::reliable()).wait(delay)?;
/// let mut far = device.create_queue_pair(&domain, &address, QueuePairConfig::reliable()).wait(delay)?;
/// for buffer in device.create_buffers(4, 64)? {
///     far.receive(0, buffer)?;
/// }
/// let mut near = device.connect(near, far.endpoint()).wait(delay)?;
/// let mut far = device.connect(far, near.endpoint()).wait(delay)?;
///
/// near.post(Request::send(b"hello"))?;
/// let completion = loop {
///     if let Some(completion) = far.poll()? {
///         break completion;
///     }
/// };
/// assert_eq!(completion.buffer.as_deref(), Some(&b"hello"[..]));
/// # Ok::<(), mlx_core::Error>(())
/// ```
#[doc(alias = "QP")]
pub struct QueuePair<H: Hal, S, T = Ready> {
    pub(super) untyped: UntypedQueuePair<H>,
    kind: PhantomData<(S, T)>,
}

// SAFETY: whatever takes `&self` reads only plain fields, and none of the rings or cells. This lets an error that
// carries a queue pair become a `Box<dyn Error + Send + Sync>`.
unsafe impl<H: Hal + Sync, S, T> Sync for QueuePair<H, S, T> {}

impl<H: Hal> Device<H> {
    /// Creates a queue pair that sends from `address`. Next, [`connect`](Self::connect) or
    /// [`activate`](Self::activate) it.
    pub async fn create_queue_pair<S: Service>(
        &mut self,
        domain: &Domain,
        address: &LocalAddress,
        config: QueuePairConfig<'_, S>,
    ) -> Result<QueuePair<H, S, Idle>, Error> {
        let untyped = UntypedQueuePair::create(self, domain, address, config.of_service()).await?;
        Ok(QueuePair { untyped, kind: PhantomData })
    }

    /// Connects a queue pair to the peer at the end of `path`, which may be just its [`Endpoint`].
    ///
    /// The peer does the same with this side's endpoint. A reliable request that comes before it has is
    /// sent again, within the retries. If firmware refuses, reset the queue pair before trying again.
    pub async fn connect<S: Connectable>(
        &mut self,
        mut queue_pair: QueuePair<H, S, Idle>,
        path: impl Into<Path>,
    ) -> Result<QueuePair<H, S, Ready>, Refused<QueuePair<H, S, Idle>>> {
        let outcome = queue_pair.untyped.open(self.control().await, Some(path.into())).await;
        queue_pair.after(outcome)
    }

    /// Lets a queue pair send and receive datagrams.
    pub async fn activate(
        &mut self,
        mut queue_pair: QueuePair<H, Datagram, Idle>,
    ) -> Result<QueuePair<H, Datagram, Ready>, Refused<QueuePair<H, Datagram, Idle>>> {
        let outcome = queue_pair.untyped.open(self.control().await, None).await;
        queue_pair.after(outcome)
    }

    /// Stops a queue pair, whether or not it has failed, and makes it ready to be connected again.
    ///
    /// `returned` gets every completion that was not polled yet, with its buffer. Requests that the card
    /// had not reported come as [flushed](mlx_regs::completion::CompletionSyndrome::FLUSHED), and may or
    /// may not have been carried out. The queue pair has a new [`Endpoint`] afterwards.
    ///
    /// If it is a member of a [`CompletionQueue`](crate::CompletionQueue), poll that once before connecting. If it
    /// takes shared receives, poll its messages there first.
    pub async fn reset<S: Service, T>(
        &mut self,
        mut queue_pair: QueuePair<H, S, T>,
        mut returned: impl FnMut(Completion),
    ) -> Result<QueuePair<H, S, Idle>, Refused<QueuePair<H, S, T>>> {
        let outcome = queue_pair.untyped.reset(self.control().await, &mut returned).await;
        queue_pair.after(outcome)
    }
}

impl<H: Hal, S, T> QueuePair<H, S, T> {
    /// What the peer needs in order to reach it. It changes with each reset.
    pub fn endpoint(&self) -> Endpoint {
        self.untyped.pair.endpoint
    }

    /// Its name on the wire, in messages and in the device's [events](crate::Event).
    pub fn number(&self) -> u32 {
        self.untyped.pair.sends.number
    }

    /// Its name in an [`EventQueue`](crate::EventQueue) or a [`CompletionQueue`](crate::CompletionQueue).
    pub fn id(&self) -> QueueId {
        self.untyped.pair.send_completions
    }

    /// Offers `sink` for the next message. Post some before connecting, so that none comes too early.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn receive<'a>(
        &mut self,
        id: u64,
        sink: impl Into<Sink<'a>>,
    ) -> Result<(), Refused<Option<Buffer>, RdmaError>> {
        self.untyped.receive(id, sink.into())
    }

    /// After [`Device::recover`], which ends every queue pair, hands back what [`Device::reset`] would.
    /// Before that the card may still use the buffers, so this does nothing and returns `false`.
    pub fn salvage(&mut self, mut returned: impl FnMut(Completion)) -> bool {
        self.untyped.salvage(&mut returned)
    }

    fn after<U>(self, outcome: Result<(), Error>) -> Result<QueuePair<H, S, U>, Refused<Self>> {
        match outcome {
            Ok(()) => Ok(QueuePair { untyped: self.untyped, kind: PhantomData }),
            Err(error) => Err(Refused { error, returned: self }),
        }
    }
}

impl<H: Hal, T> QueuePair<H, Datagram, T> {
    /// Prepares the address of datagrams along `path`, which may be just an [`Endpoint`].
    pub fn destination(&self, path: impl Into<Path>) -> Result<DatagramAddress, Error> {
        path.into().destination(&self.untyped.pair.source)
    }
}

impl<H: Hal, S> QueuePair<H, S, Ready> {
    /// Hands one request to the card. A refusal gives its buffer back.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn post(&mut self, request: Request<'_, S>) -> Result<(), Refused<Option<Buffer>, RdmaError>> {
        self.untyped.post(request)
    }

    /// Starts a run of requests that share one doorbell.
    #[inline(always)]
    pub fn batch(&mut self) -> Result<Batch<'_, H, S>, QueueError> {
        Ok(Batch(self.untyped.batch()?, PhantomData))
    }

    /// The next request or receive that has completed, if one has.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn poll(&mut self) -> Result<Option<Completion>, QueueError> {
        self.untyped.poll()
    }

    /// Asks for one event at the next completion. Returns `true` if one is waiting already. See
    /// [`EventQueue`](crate::EventQueue).
    pub fn arm(&mut self) -> Result<bool, QueueError> {
        self.untyped.arm(false)
    }

    /// The same, but only a [solicited](Request::solicited) message or a failure raises the event.
    pub fn arm_solicited(&mut self) -> Result<bool, QueueError> {
        self.untyped.arm(true)
    }

    /// As [`poll`](Self::poll), but sleeps until there is one. It must [notify](QueuePairConfig::notify) `events`,
    /// whose vector wakes `interrupt`. Dropping the future loses nothing.
    pub async fn next(
        &mut self,
        events: &mut EventQueue,
        interrupt: &Interrupt,
    ) -> Result<Completion, QueueError> {
        loop {
            if let Some(completion) = self.poll()? {
                return Ok(completion);
            }
            events.sleep(interrupt, || self.arm()).await?;
        }
    }
}

/// Requests that the card is told of together, when this is dropped.
pub struct Batch<'a, H: Hal, S>(pub(super) UntypedBatch<'a, H>, PhantomData<S>);

impl<H: Hal, S> Batch<'_, H, S> {
    /// Adds a request. If it is refused, the earlier ones still go.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn post(&mut self, request: Request<'_, S>) -> Result<(), Refused<Option<Buffer>, RdmaError>> {
        self.0.post(request)
    }
}

impl<H: Hal, S, T> fmt::Debug for QueuePair<H, S, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePair").field("number", &self.number()).finish_non_exhaustive()
    }
}

impl<H: Hal, S> fmt::Debug for Batch<'_, H, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").finish_non_exhaustive()
    }
}
