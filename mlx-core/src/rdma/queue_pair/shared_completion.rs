//! One CQ for any number of queue pairs and shared receive queues.

use core::fmt;

use super::config::at_most;
use super::hub::{Hub, Poller, SPARE};
use super::send::FEWEST_BLOCKS;
use crate::dma::Platform;
use crate::hal::Hal;
use crate::interrupt::Interrupt;
use crate::queue::Reporting;
use crate::rdma::Completion;
use crate::{Device, Error, EventQueue, MemoryNeeds, QueueError, QueueId};

/// The card counts entries in 24 bits, and no card so far has more than this.
const MOST_ENTRIES: usize = 1 << 22;

/// The size of a [`SharedCompletionQueue`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct SharedCompletionConfig<'a> {
    sends: usize,
    receives: usize,
    guarded: bool,
    reporting: Reporting<'a>,
}

impl<'a> SharedCompletionConfig<'a> {
    /// For at least `sends` small requests under way, over all queue pairs, and for receive queues whose depths add
    /// up to `receives`. A request that finds no room is refused as [`Full`](crate::rdma::RdmaError::Full), and so
    /// the queue cannot overflow. An idle queue pair takes no room.
    pub const fn new(sends: usize, receives: usize) -> Self {
        Self { sends, receives, guarded: true, reporting: Reporting::Polled }
    }

    /// For at least that many completions, with nothing refused, as in libibverbs. If more are left unpolled, the
    /// card fails the queue, with [`Event::CompletionsLost`](crate::Event::CompletionsLost).
    pub const fn unguarded(entries: usize) -> Self {
        Self { guarded: false, ..Self::new(entries, 0) }
    }

    /// Lets the queue be armed, to raise an event there at a completion.
    pub const fn notify(mut self, events: &'a EventQueue) -> Self {
        self.reporting = Reporting::Events(events);
        self
    }

    /// The memory that the queue takes.
    pub const fn memory(&self) -> MemoryNeeds {
        Hub::memory(at_most(self.wanted(), MOST_ENTRIES).next_power_of_two())
    }

    const fn wanted(&self) -> usize {
        let sends = if self.sends < FEWEST_BLOCKS { FEWEST_BLOCKS } else { self.sends };
        sends.saturating_add(self.receives).saturating_add(if self.guarded { SPARE } else { 0 })
    }
}

/// Where any number of queue pairs and shared receive queues complete. Each [`Completion`] has its queue pair's
/// [cookie](crate::rdma::QueuePairConfig::cookie), and costs the same however many there are.
///
/// They join by [`QueuePairConfig::complete_on`](crate::rdma::QueuePairConfig::complete_on) and
/// [`SharedReceiveConfig::complete_on`](crate::rdma::SharedReceiveConfig::complete_on), and may post from other
/// threads. What a queue pair had under way when it was dropped is never reported, but for shared receives.
#[doc(alias = "CQ")]
pub struct SharedCompletionQueue<H: Hal> {
    pub(crate) poller: Poller,
    pub(super) hal: Platform<H>,
}

impl<H: Hal> SharedCompletionQueue<H> {
    /// The next request or receive that has completed, if one has. It never waits, so it also gives `None` while
    /// another thread polls it or adds or removes a member; [`arm`](Self::arm) then returns `true`.
    ///
    /// [`QueueError::Corrupt`] is about one entry, which is passed over. So are the later ones of the queue
    /// pair that it names, until that is reset.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn poll(&self) -> Result<Option<Completion>, QueueError> {
        self.poller.poll(&*self.hal)
    }

    /// The same, but sleeps until there is one. The queue must [notify](SharedCompletionConfig::notify) `events`,
    /// whose vector wakes `interrupt`. Dropping the future loses nothing.
    pub async fn next(
        &self,
        events: &mut EventQueue,
        interrupt: &Interrupt,
    ) -> Result<Completion, QueueError> {
        self.poller.next(&*self.hal, events, interrupt).await
    }

    /// Asks for one event at the next completion. Returns `true` if one is waiting already. See [`EventQueue`].
    pub fn arm(&self) -> Result<bool, QueueError> {
        self.poller.arm(&*self.hal, false)
    }

    /// The same, but only a [solicited](crate::rdma::Request::solicited) message or a failure raises the event.
    pub fn arm_solicited(&self) -> Result<bool, QueueError> {
        self.poller.arm(&*self.hal, true)
    }

    /// Its name in an [`EventQueue`], in the device's events, and for [`Device::set_moderation`].
    pub fn id(&self) -> QueueId {
        self.poller.0.id
    }
}

impl<H: Hal> fmt::Debug for SharedCompletionQueue<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedCompletionQueue").field("id", &self.id()).finish_non_exhaustive()
    }
}

impl<H: Hal> Device<H> {
    /// Creates a CQ for queue pairs and shared receive queues to share, of any domains and services.
    pub async fn create_shared_completions(
        &mut self,
        config: SharedCompletionConfig<'_>,
    ) -> Result<SharedCompletionQueue<H>, Error> {
        let control = self.control().await;
        let most = MOST_ENTRIES.min(1 << control.info.general.log_max_cq_sz().min(24));
        let entries = Error::check_range("the entries of a shared CQ", config.wanted(), 1, most)?;
        let receives = config.guarded.then_some(config.receives);
        let poller =
            Poller::create(control, config.reporting.into(), entries.next_power_of_two(), receives).await?;
        Ok(SharedCompletionQueue { poller, hal: self.hal.clone() })
    }
}
