//! The send queue.

mod checksums;
mod config;
mod create;
mod cutting;
mod each;
mod flow;
mod inline_header;
mod inlining;
mod ip_options;
mod offloads;
mod packing;
mod plan;
mod planner;
pub(super) mod rate;
mod recover;
mod ring;
mod tunnel;
pub(crate) mod vxlan;

use core::fmt;

use mlx_regs::completion::{CompletionEntry, CompletionOpcode};

pub use self::config::SendConfig;
pub use self::flow::flow_queue;
use self::plan::{Plan, Rules};
use self::ring::{SendRing, Written};
use crate::device::Control;
use crate::dma::{Burst, Exchange, Frame, Lease, Loans, Offloads, Platform, Pool, PrivateRing, Shared, Slot};
use crate::hal::Hal;
use crate::queue::{Completions, Function, Stamp};
use crate::{Error, QueueError, QueueId};

/// Sends bursts of frames. It takes no lock, allocates nothing and can move to another thread.
///
/// ```
/// # use mlx_core::{Config, Device, Operation};
/// # let card = mlx_sim::Card::new(mlx_sim::Profile::Cx4Lx);
/// # let delay = &mut card.delay();
/// # let mut device = Device::open(card.hal(), Config::new()).wait(delay)?;
/// # let wire = card.test_wire();
/// # card.advance(core::time::Duration::from_secs(5));
/// use mlx_core::dma::PoolConfig;
/// use mlx_core::ethernet::SendConfig;
///
/// let pool = device.create_pool(PoolConfig::new(4096))?;
/// let mut tx = device.create_send_queue(&pool, SendConfig::new()).wait(delay)?;
/// let mut burst = pool.burst(32)?;
/// burst.push(&[0xff; 60])?;
/// // A full ring leaves frames in the burst.
/// while !burst.is_empty() {
///     tx.send(&mut burst)?;
/// }
/// # assert_eq!(wire.take(), [[0xff; 60]]);
/// # Ok::<(), mlx_core::Error>(())
/// ```
#[doc(alias = "SQ")]
pub struct SendQueue<H: Hal> {
    state: Lease<Sender>,
    hal: Platform<H>,
}

/// What a send queue has handed to the card. The counts wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct SendCounters {
    /// Frames. One that the card cuts into segments counts once.
    pub frames: u64,
    /// Their bytes, before any padding or inserted tag.
    pub bytes: u64,
}

impl<H: Hal> SendQueue<H> {
    /// Sends frames from the front of `burst` with one doorbell, and returns how many.
    ///
    /// The rest stay in the burst: the ring is full, or the next frame cannot be sent. Such a frame is an
    /// error once it is the first, and stays there to be mended or [removed](Burst::remove). The card pads
    /// frames to 60 bytes.
    ///
    /// It first takes back the buffers of earlier frames, as [`reclaim`](Self::reclaim) does.
    #[inline(always)]
    pub fn send(&mut self, burst: &mut Burst) -> Result<usize, QueueError> {
        let (hal, Sender { ring, completions, batches, loans, function, counters, failure, .. }) =
            (&*self.hal, &mut *self.state);
        let mut exchange = loans.with(burst)?;
        reclaim(hal, function, failure, ring, completions, batches, &mut exchange)?;

        let Written { frames: sent, bytes } = ring.write(function, exchange.burst(), exchange.room())?;
        if sent != 0 {
            exchange.lend_frames(hal, sent);
            let last_request = ring.signal_last();
            batches.push(Batch { last_request, end: ring.written, loans_end: exchange.lent() });
            counters.frames = counters.frames.wrapping_add(sent as u64);
            counters.bytes = counters.bytes.wrapping_add(bytes as u64);
            // SAFETY: the HAL and the page are this queue's, and the frames have just gone on loan. It comes
            // last, since the HAL may panic.
            unsafe { ring.submit(hal, completions.doorbells) };
        }
        Ok(sent)
    }

    /// Says how many frames `frame` would become on the wire, or why [`send`](Self::send) would refuse it.
    pub fn check(&self, frame: Frame<'_>) -> Result<usize, QueueError> {
        let mut plan = Plan::new();
        self.state.ring.rules.plan(&self.state.function, frame, &mut plan)?;
        Ok(plan.frames)
    }

    /// Whether the card computes checksums.
    pub fn offers_checksums(&self) -> bool {
        self.state.ring.rules.plain_offloads != Offloads::new()
    }

    /// Takes back the buffers of frames that have been sent, as spares of `burst`, whose frames it leaves alone.
    pub fn reclaim(&mut self, burst: &mut Burst) -> Result<(), QueueError> {
        let Sender { ring, completions, batches, loans, function, failure, .. } = &mut *self.state;
        reclaim(&*self.hal, function, failure, ring, completions, batches, &mut loans.with(burst)?)
    }

    /// Whether every frame was seen to be sent, at the last [`send`](Self::send) or [`reclaim`](Self::reclaim).
    pub fn is_idle(&self) -> bool {
        self.state.ring.written == self.state.ring.finished
    }

    /// How many more frames are sure to fit, if each is in one buffer and its inline header is an Ethernet header at most.
    pub fn room(&self) -> usize {
        self.state.ring.room().min(self.state.loans.room())
    }

    /// The size of the ring, in such frames.
    pub fn depth(&self) -> usize {
        self.state.ring.blocks as usize
    }

    /// Asks for one event when a burst has been sent. Returns `true` if one has been already, so that there
    /// is no need to sleep. See [`EventQueue`](crate::EventQueue).
    pub fn arm(&mut self) -> Result<bool, QueueError> {
        self.state.function.check_open()?;
        self.state.completions.arm(&*self.hal)
    }

    /// The name of the queue in events.
    pub fn id(&self) -> QueueId {
        self.state.completions.id()
    }

    /// The pool that its frames must come from.
    pub fn pool(&self) -> &Pool {
        self.state.loans.pool()
    }

    /// The longest frame that the device's MTU allows now.
    pub fn longest_frame(&self) -> usize {
        self.state.function.longest_frame()
    }

    /// What it has sent so far.
    pub fn counters(&self) -> SendCounters {
        self.state.counters
    }
}

impl<H: Hal> fmt::Debug for SendQueue<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendQueue")
            .field("id", &self.id())
            .field("room", &self.room())
            .finish_non_exhaustive()
    }
}

struct Sender {
    ring: SendRing,
    completions: Completions,
    batches: Batches,
    loans: Loans,
    function: Shared<Function>,
    counters: SendCounters,
    failure: Option<QueueError>,
    pace: rate::Pace,
}

impl Sender {
    /// The most buffers on loan. Twice the blocks lets most gather lists fill the ring, and any one fit.
    const fn loans(blocks: usize) -> usize {
        2 * blocks
    }

    fn new(
        control: &Control,
        pool: &Pool,
        config: &SendConfig<'_>,
        completions: Completions,
    ) -> Result<Self, Error> {
        let blocks = config.blocks();
        let rules = Rules::new(&control.info, blocks, config.planner)?;
        let loans = Loans::new(&control.platform, pool, Self::loans(blocks))?;
        Ok(Self {
            ring: SendRing::new(control, blocks, rules, config, loans.address())?,
            completions,
            batches: Batches {
                ring: PrivateRing::new(&control.platform, blocks as u16)?,
                pushed: 0,
                popped: 0,
            },
            loans,
            function: control.function.clone(),
            counters: SendCounters::default(),
            failure: None,
            pace: None,
        })
    }
}

/// The requests of one doorbell. Only the last one completes.
#[derive(Clone, Copy, Default)]
struct Batch {
    last_request: u16,
    /// The ring's count of blocks, and the count of loans, after it.
    end: u32,
    loans_end: u32,
}

/// The batches in flight. There is room for one in each block of the ring.
struct Batches {
    ring: PrivateRing<Batch>,
    pushed: u32,
    popped: u32,
}

impl Batches {
    #[inline(always)]
    fn push(&mut self, batch: Batch) {
        *self.ring.at(self.pushed) = batch;
        self.pushed = self.pushed.wrapping_add(1);
    }

    /// Removes the oldest batches, while each of `slots` has that `owner` and says that the last request of one has
    /// been sent. Returns how many.
    #[inline(always)]
    fn pop_sent(&mut self, slots: &[Slot<CompletionEntry>], owner: bool) -> usize {
        let sent = Stamp::with(|it| it.set_opcode(CompletionOpcode::SENT).set_owner(owner));
        let checked = Stamp::with(|it| it.set_opcode(CompletionOpcode(!0)).set_format(!0).set_owner(true));
        let (first, mut next, mut slots) = (self.popped, self.popped, slots.iter());
        while next != self.pushed
            && let Some(slot) = slots.next()
            && let stamp = slot.acquire()
            && stamp & checked.0 == sent.0
            && (stamp >> 16) as u16 == self.ring.at(next).last_request
        {
            next = next.wrapping_add(1);
        }
        self.popped = next;
        next.wrapping_sub(first) as usize
    }
}

/// It ends, whatever the card writes, since each completion must match a batch.
#[inline(always)]
fn reclaim<H: Hal>(
    hal: &H,
    function: &Function,
    failure: &mut Option<QueueError>,
    ring: &mut SendRing,
    completions: &mut Completions,
    batches: &mut Batches,
    exchange: &mut Exchange<'_>,
) -> Result<(), QueueError> {
    function.check_open()?;
    if let Some(error) = failure {
        return Err(*error);
    }
    while let Some(stamp) = completions.peek() {
        let count = batches.pop_sent(completions.run(), completions.owner());
        if count == 0 {
            return Err(*failure.insert(diagnose(hal, completions, stamp)));
        }
        completions.advance(count);
        completions.publish(hal);
        let batch = *batches.ring.at(batches.popped.wrapping_sub(1));
        ring.finished = batch.end;
        // SAFETY: the card has completed this batch, and works in order.
        unsafe { exchange.free_until(batch.loans_end) };
        if batches.popped == batches.pushed {
            break;
        }
    }
    Ok(())
}

#[cold]
fn diagnose(hal: &impl Hal, completions: &Completions, stamp: Stamp) -> QueueError {
    let error = match stamp.fields().opcode() {
        CompletionOpcode::SEND_ERROR => completions.error(hal, stamp),
        _ => QueueError::Corrupt { field: "kind or request number", value: stamp.0 },
    };
    warning!("send queue: {}", error);
    error
}
