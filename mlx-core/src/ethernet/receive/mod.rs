//! The receive queue.

mod compression;
mod config;
mod create;
mod info;
mod merge;
mod recover;
mod reorder;
mod ring;
mod striding;

use core::fmt;

pub use self::config::ReceiveConfig;
use self::ring::ReceiveRing;
use crate::dma::{Burst, Lease, Loans, Platform, Pool};
use crate::hal::Hal;
use crate::{QueueError, QueueId};

/// Receives bursts of frames. It takes no lock, allocates nothing and can move to another thread.
///
/// ```
/// # use mlx_core::{Config, Device, Operation};
/// # let card = mlx_sim::Card::new(mlx_sim::Profile::Cx4Lx);
/// # let delay = &mut card.delay();
/// # let mut device = Device::open(card.hal(), Config::new()).wait(delay)?;
/// # let wire = card.test_wire();
/// # card.advance(core::time::Duration::from_secs(5));
/// use mlx_core::dma::PoolConfig;
/// use mlx_core::ethernet::{Filter, ReceiveConfig};
///
/// let pool = device.create_pool(PoolConfig::new(4096))?;
/// let mut rx = device.create_receive_queue(&pool, ReceiveConfig::new()).wait(delay)?;
/// device.steer(&rx, Filter::new()).wait(delay)?;
/// # wire.inject(&[0xff; 60]);
///
/// let mut burst = pool.burst(32)?;
/// assert_eq!(rx.receive(&mut burst)?, 1);
/// assert!(burst.iter().all(|frame| frame.head()[..6] == [0xff; 6]));
/// burst.clear();
/// # Ok::<(), mlx_core::Error>(())
/// ```
#[doc(alias = "RQ")]
pub struct ReceiveQueue<H: Hal> {
    state: Lease<Receiver>,
    hal: Platform<H>,
}

/// What a receive queue has taken from the card. The counts wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct ReceiveCounters {
    /// Frames delivered.
    pub frames: u64,
    /// Their bytes.
    pub bytes: u64,
    /// Frames that the card could not deliver, mostly because they outgrew the queue's buffers.
    pub dropped: u64,
}

impl<H: Hal> ReceiveQueue<H> {
    /// Appends the frames that have arrived to `burst`, until it is full, and returns how many.
    ///
    /// It then refills the ring from the pool. While the pool is empty the ring runs down, and the card
    /// drops what finds no buffer. Frames that arrived before a failure are returned first.
    #[inline(always)]
    pub fn receive(&mut self, burst: &mut Burst) -> Result<usize, QueueError> {
        let (hal, Receiver { loans, ring }) = (&*self.hal, &mut *self.state);
        let mut exchange = loans.with(burst)?;
        ring.check_running()?;
        let before = (exchange.burst().len(), ring.completions.consumed());
        ring.take(hal, &mut exchange);
        let received = exchange.burst().len() - before.0;
        if ring.sums_whole_frames {
            info::narrow_checksums(exchange.reborrow(), received);
        }
        ring.counters.frames = ring.counters.frames.wrapping_add(received as u64);
        if ring.completions.consumed() != before.1 {
            ring.completions.publish(hal);
        }
        match &ring.failure {
            Some(error) if received == 0 => return Err(*error),
            None if ring.vacant() >= ring.refill_batch => ring.refill(hal, exchange),
            _ => {}
        }
        Ok(received)
    }

    /// Fills every gap in the ring now, from the spares of `burst` and then the pool.
    ///
    /// [`receive`](Self::receive) does so in batches. Call this after freeing buffers of a pool that had
    /// run dry.
    pub fn refill(&mut self, burst: &mut Burst) -> Result<(), QueueError> {
        let Receiver { loans, ring } = &mut *self.state;
        ring.check_running()?;
        ring.refill_rest(&*self.hal, loans.with(burst)?);
        Ok(())
    }

    /// Asks for one event when a frame arrives. Returns `true` if one is waiting already, or the ring has no
    /// buffers and so would raise none. Then receive, and do not sleep. See [`EventQueue`](crate::EventQueue).
    pub fn arm(&mut self) -> Result<bool, QueueError> {
        self.state.ring.check_running()?;
        Ok(self.state.ring.completions.arm(&*self.hal)? || self.posted() == 0)
    }

    /// Has the next frame raise an event of the device's own, after so many earlier ones.
    #[cfg(feature = "rdma")]
    pub(crate) fn arm_for_device(&mut self, events: u8) {
        if self.state.ring.check_running().is_ok() {
            self.state.ring.completions.arm_for_device(&*self.hal, events);
        }
    }

    /// The name of the queue in events.
    pub fn id(&self) -> QueueId {
        self.state.ring.completions.id()
    }

    /// The size of the ring, in frames: the shortest ones, if the queue is striding.
    pub fn depth(&self) -> usize {
        self.state.ring.in_frames(self.state.ring.depth)
    }

    /// The frames that the card has buffers for, or has written and that were not yet received.
    pub fn posted(&self) -> usize {
        self.depth() - self.state.ring.in_frames(self.state.ring.vacant())
    }

    /// The pool that its buffers come from.
    pub fn pool(&self) -> &Pool {
        self.state.loans.pool()
    }

    /// What it has received so far.
    pub fn counters(&self) -> ReceiveCounters {
        self.state.ring.counters
    }
}

impl<H: Hal> fmt::Debug for ReceiveQueue<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiveQueue")
            .field("id", &self.id())
            .field("posted", &self.posted())
            .finish_non_exhaustive()
    }
}

struct Receiver {
    ring: ReceiveRing,
    loans: Loans,
}
