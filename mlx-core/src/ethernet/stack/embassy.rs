//! The port as a driver for embassy-net, woken by interrupts.
//!
//! ```
//! use mlx_core::dma::PoolConfig;
//! use mlx_core::ethernet::embassy::{Driver, Interrupt};
//! use mlx_core::ethernet::{Filter, ReceiveConfig, SendConfig};
//! use mlx_core::{Device, Error, EventQueueConfig, hal::Hal};
//!
//! static INTERRUPT: Interrupt = Interrupt::new();
//!
//! fn handle_vector_0() {
//!     INTERRUPT.wake();
//! }
//!
//! /// Makes what `embassy_net::new` takes.
//! async fn driver<H: Hal>(device: &mut Device<H>) -> Result<Driver<'_, H>, Error> {
//!     let pool = device.create_pool(PoolConfig::new(256))?;
//!     let events = device.create_event_queue(EventQueueConfig::new(0)).await?;
//!     let tx = device.create_send_queue(&pool, SendConfig::new().depth(64).notify(&events)).await?;
//!     let rx = device.create_receive_queue(&pool, ReceiveConfig::new().depth(64).notify(&events)).await?;
//!     device.steer(&rx, Filter::new()).await?;
//!     Driver::new(device, events, tx, rx, &INTERRUPT).await
//! }
//! ```

use core::fmt;
use core::task::{Context, Waker};

use embassy_net_driver::{Capabilities, Checksum, HardwareAddress, LinkState};

use super::checksums;
use crate::dma::Burst;
use crate::ethernet::{HEADER, ReceiveQueue, SendQueue};
use crate::hal::Hal;
pub use crate::interrupt::Interrupt;
use crate::{BufferError, Device, Error, Event, EventQueue, MacAddress, MemoryNeeds, QueueId};

const RECEIVE_BURST: usize = 16;
/// How many frames the stack gets in a row. Under a flood it would otherwise never let other tasks run.
const RECEIVE_BUDGET: usize = 64;

/// Why a [`Driver`] stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Failure {
    /// A queue gave this error.
    Queue(Error),
    /// The device reported this about itself, or about one of the queues.
    Event(Event),
}

/// A send and a receive queue behind [`embassy_net_driver::Driver`]. The stack reads and writes the
/// pool's buffers in place.
///
/// The card computes TCP checksums and checks IPv4 headers, and a frame that it marks as bad is dropped. The stack
/// does the rest, since only it sees a fragmented packet whole.
///
/// The stack has no way to hear of an error, so a queue that fails shows as a link that stays down. Give
/// the stack a `&mut Driver`, and [`failure`](Self::failure) can tell why afterwards.
pub struct Driver<'a, H: Hal> {
    device: &'a mut Device<H>,
    interrupt: &'a Interrupt,
    events: EventQueue,
    incoming: Incoming<H>,
    outgoing: Outgoing<H>,
    address: MacAddress,
    link_up: bool,
    dropped: u64,
    failure: Option<Failure>,
}

impl<'a, H: Hal> Driver<'a, H> {
    /// The memory that it takes beside its queues.
    pub const MEMORY: MemoryNeeds = Burst::memory(RECEIVE_BURST).plus(Burst::memory(1));

    /// Takes queues that `notify` the event queue. The buffers of their pools must hold a whole frame.
    /// The driver sees to [`Device::poll`] from now on.
    pub async fn new(
        device: &'a mut Device<H>,
        events: EventQueue,
        mut tx: SendQueue<H>,
        mut rx: ReceiveQueue<H>,
        interrupt: &'a Interrupt,
    ) -> Result<Self, Error> {
        let frame_bytes = device.mtu() + HEADER;
        for pool in [tx.pool(), rx.pool()] {
            Error::check_range("the size of a buffer", pool.buffer_size(), frame_bytes, usize::MAX)?;
        }
        // These fail for a queue that can raise no event.
        tx.arm()?;
        rx.arm()?;
        let mut outgoing = Outgoing { burst: tx.pool().burst(1)?, queue: tx, frame_bytes, filled: false };
        outgoing.burst.add(0)?;
        let incoming = Incoming { burst: rx.pool().burst(RECEIVE_BURST)?, queue: rx, next: 0, in_a_row: 0 };
        // Changes of the link that are older than the answer below would undo it.
        while let Some(event) = device.poll() {
            if !matches!(event, Event::LinkUp | Event::LinkDown | Event::PagesRequested { .. }) {
                warning!("{:?}", event);
            }
        }
        let link_up = device.link().await?.up;
        let address = device.info().mac;
        Ok(Self {
            device,
            interrupt,
            events,
            incoming,
            outgoing,
            address,
            link_up,
            dropped: 0,
            failure: None,
        })
    }

    /// Tells the stack this address, for a [`Filter::address`](crate::ethernet::Filter::address) of the same.
    #[must_use]
    pub fn address(mut self, address: MacAddress) -> Self {
        self.address = address;
        self
    }

    /// The frames that were kept from the stack for their checksums. The count wraps.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    /// What stopped it, if anything has.
    pub fn failure(&self) -> Option<Failure> {
        self.failure
    }

    /// Runs a step that says whether the stack can go on. A failure is final.
    fn attempt(&mut self, waker: &Waker, step: impl FnOnce(&mut Self) -> Result<bool, Error>) -> bool {
        self.interrupt.register_stack(waker);
        self.failure.is_none()
            && step(self).unwrap_or_else(|error| {
                warning!("the embassy-net driver stops: {}", error);
                self.failure = Some(Failure::Queue(error));
                // So that the stack looks at the link again.
                waker.wake_by_ref();
                false
            })
    }

    /// Whether there is a buffer to write to. If not, `waker` is woken when there may be.
    fn ready_to_send(&mut self, waker: &Waker) -> Result<bool, Error> {
        if self.outgoing.prepare()? {
            return Ok(true);
        }
        let queue = &mut self.outgoing.queue;
        // With nothing in flight, something else holds the pool's buffers, and no event will free one.
        wait(&mut self.events, queue.id(), waker, || Ok(queue.arm()? || queue.is_idle()))
    }

    /// Whether a frame is waiting. If not, `waker` is woken when one may be.
    fn ready_to_receive(&mut self, waker: &Waker) -> Result<bool, Error> {
        let Incoming { queue, burst, next, in_a_row } = &mut self.incoming;
        if *in_a_row == RECEIVE_BUDGET {
            *in_a_row = 0;
            waker.wake_by_ref();
            return Ok(false);
        }
        if *next == burst.len() {
            *next = 0;
            burst.clear();
            let received = queue.receive(burst)?;
            if self.outgoing.queue.offers_checksums() {
                burst.retain(checksums::is_vouched_for);
                self.dropped = self.dropped.wrapping_add((received - burst.len()) as u64);
            }
        }
        if !burst.is_empty() {
            return Ok(true);
        }
        *in_a_row = 0;
        queue.refill(burst)?;
        wait(&mut self.events, queue.id(), waker, || Ok(queue.arm()?))
    }
}

/// Arranges a wake-up for `queue`, whose `arm` says whether one is due at once.
fn wait(
    events: &mut EventQueue,
    queue: QueueId,
    waker: &Waker,
    arm: impl FnOnce() -> Result<bool, Error>,
) -> Result<bool, Error> {
    let mut due = false;
    while let Some(source) = events.poll() {
        due |= source != queue;
    }
    if due | arm()? | events.arm()? {
        waker.wake_by_ref();
    }
    Ok(false)
}

impl<H: Hal> embassy_net_driver::Driver for Driver<'_, H> {
    type RxToken<'t>
        = RxToken<'t>
    where
        Self: 't;
    type TxToken<'t>
        = TxToken<'t, H>
    where
        Self: 't;

    fn receive(&mut self, context: &mut Context<'_>) -> Option<(RxToken<'_>, TxToken<'_, H>)> {
        let waker = context.waker();
        if !self.attempt(waker, |this| Ok(this.ready_to_send(waker)? && this.ready_to_receive(waker)?)) {
            return None;
        }
        let Incoming { burst, next, in_a_row, .. } = &mut self.incoming;
        let frame = burst.get_mut(*next)?;
        (*next, *in_a_row) = (*next + 1, *in_a_row + 1);
        Some((RxToken(frame.into_head()), TxToken(&mut self.outgoing)))
    }

    fn transmit(&mut self, context: &mut Context<'_>) -> Option<TxToken<'_, H>> {
        let waker = context.waker();
        self.attempt(waker, |this| this.ready_to_send(waker)).then_some(TxToken(&mut self.outgoing))
    }

    fn link_state(&mut self, context: &mut Context<'_>) -> LinkState {
        let waker = context.waker();
        let up = self.attempt(waker, |this| {
            // The stack asks last of all, so this sees off a frame that found the ring full.
            if this.outgoing.filled {
                this.ready_to_send(waker)?;
            }
            while let Some(event) = this.device.poll() {
                match event {
                    Event::LinkUp => this.link_up = true,
                    Event::LinkDown => this.link_up = false,
                    Event::PagesRequested { .. } => {}
                    Event::CompletionsLost { queue, .. } | Event::QueueFailed { queue }
                        if queue == this.incoming.queue.id() || queue == this.outgoing.queue.id() =>
                    {
                        this.failure = Some(Failure::Event(event));
                        return Ok(false);
                    }
                    Event::DeviceFailed(_) | Event::EventsLost => {
                        this.failure = Some(Failure::Event(event));
                        return Ok(false);
                    }
                    other => warning!("{:?}", other),
                }
            }
            if this.device.arm() {
                waker.wake_by_ref();
            }
            Ok(this.link_up)
        });
        if up { LinkState::Up } else { LinkState::Down }
    }

    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.max_transmission_unit = self.outgoing.frame_bytes;
        capabilities.max_burst_size = Some(self.incoming.queue.depth());
        if self.outgoing.queue.offers_checksums() {
            let checksums = &mut capabilities.checksum;
            (checksums.ipv4, checksums.tcp, checksums.udp) = (Checksum::Tx, Checksum::Rx, Checksum::Both);
        }
        capabilities
    }

    fn hardware_address(&self) -> HardwareAddress {
        HardwareAddress::Ethernet(self.address.0)
    }
}

impl<H: Hal> fmt::Debug for Driver<'_, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver")
            .field("link_up", &self.link_up)
            .field("failure", &self.failure)
            .finish_non_exhaustive()
    }
}

struct Incoming<H: Hal> {
    queue: ReceiveQueue<H>,
    burst: Burst,
    /// The first frame of the burst that the stack has not had.
    next: usize,
    in_a_row: usize,
}

struct Outgoing<H: Hal> {
    queue: SendQueue<H>,
    /// One frame, taken in advance because a token cannot fail.
    burst: Burst,
    frame_bytes: usize,
    /// The stack has written that frame, and the queue has not yet taken it.
    filled: bool,
}

impl<H: Hal> Outgoing<H> {
    fn flush(&mut self) -> Result<(), Error> {
        self.filled = self.filled && self.queue.send(&mut self.burst)? == 0;
        Ok(())
    }

    /// Whether the burst now holds a blank frame.
    fn prepare(&mut self) -> Result<bool, Error> {
        self.flush()?;
        if self.burst.is_empty() {
            self.queue.reclaim(&mut self.burst)?;
            match self.burst.add(0) {
                Err(BufferError::PoolEmpty) => return Ok(false),
                added => added?,
            };
        }
        Ok(!self.filled)
    }
}

/// A received frame, on loan to the stack.
#[derive(Debug)]
pub struct RxToken<'a>(&'a mut [u8]);

impl embassy_net_driver::RxToken for RxToken<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

/// Leave to send one frame. One that is shorter than a header, or longer than the MTU allows, is dropped.
pub struct TxToken<'a, H: Hal>(&'a mut Outgoing<H>);

impl<H: Hal> embassy_net_driver::TxToken for TxToken<'_, H> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        let outgoing = self.0;
        let room = outgoing.burst.pool().buffer_size();
        let Some(mut frame) = outgoing.burst.get_mut(0) else { return write(&mut []) };
        // Growing from nothing clears what a dropped frame has left.
        let fits = frame.set_len(0).and(frame.set_len(length.min(room))).is_ok();
        let result = write(frame.head_mut());
        if outgoing.queue.offers_checksums() {
            let offloads = checksums::offloads(frame.head_mut());
            frame.set_offloads(offloads);
        }
        outgoing.filled = fits && (HEADER..=outgoing.frame_bytes).contains(&length);
        // If this fails, so does the driver's next try, which keeps the error.
        let _ = outgoing.flush();
        result
    }
}

impl<H: Hal> fmt::Debug for TxToken<'_, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TxToken").finish_non_exhaustive()
    }
}
