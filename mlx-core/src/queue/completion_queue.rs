//! One completion queue for many work queues.
//!
//! The card writes to a single ring. Polling passes each entry on to a ring of its own work queue, which
//! reads and checks it as if the card had written it there. So the datapath is the same either way.

use core::fmt;
use core::ops::Deref;
use core::sync::atomic::{AtomicBool, AtomicU8, Ordering};

use mlx_regs::completion::CompletionEntry;

use super::{Completions, EventQueue, Function, QueueId, Reporter, Reporting};
use crate::dma::{Lease, Platform, PrivateSlice, Ring, Shared, Use};
use crate::hal::Hal;
use crate::{Error, MemoryNeeds, QueueError};

/// The size of a [`CompletionQueue`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct CompletionConfig<'a> {
    queues: usize,
    depth: usize,
    reporting: Reporting<'a>,
}

impl<'a> CompletionConfig<'a> {
    /// For up to `queues` send and receive queues, at most 128, each no deeper than `depth`.
    pub const fn new(queues: usize, depth: usize) -> Self {
        Self { queues, depth, reporting: Reporting::Polled }
    }

    /// Lets the queue be armed, to raise an event there at a completion of any of its members.
    pub const fn notify(mut self, events: &'a EventQueue) -> Self {
        self.reporting = Reporting::Events(events);
        self
    }

    /// The memory that the queue takes. Its members then need no completion rings of their own.
    pub const fn memory(&self) -> MemoryNeeds {
        let queues = if self.queues > Hub::MOST_MEMBERS { Hub::MOST_MEMBERS } else { self.queues };
        let depth = Hub::rounded(if self.depth > Hub::DEEPEST { Hub::DEEPEST } else { self.depth });
        let private = Lease::<Hub>::BYTES
            + Shared::<Places>::BYTES
            + queues * (2 * size_of::<Option<Place>>() + size_of::<u32>());
        Completions::memory((queues * depth).next_power_of_two())
            .plus(MemoryNeeds::coherent(queues * Ring::memory(depth * CompletionEntry::SIZE)))
            .plus(MemoryNeeds::private(private, 5))
            .plus(MemoryNeeds::objects(2))
    }

    pub(crate) fn detach(self) -> (usize, usize, Reporter) {
        (self.queues, self.depth, self.reporting.into())
    }
}

/// A completion queue that any mix of send and receive queues share, so that one look, one arming and
/// one moderation serve them all.
///
/// Its members see a completion only after [`poll`](Self::poll) has. They may be on other threads.
#[doc(alias = "CQ")]
pub struct CompletionQueue<H: Hal> {
    pub(crate) hub: Lease<Hub>,
    pub(crate) hal: Platform<H>,
}

impl<H: Hal> CompletionQueue<H> {
    /// Hands each waiting completion to its queue, and returns the queues that got any.
    ///
    /// It also frees the places of members that have been dropped and destroyed.
    pub fn poll(&mut self) -> Result<impl Iterator<Item = QueueId> + use<H>, QueueError> {
        let mut ready = self.hub.dispatch(&*self.hal)? | core::mem::take(&mut self.hub.untold);
        let own = self.id();
        Ok(core::iter::from_fn(move || {
            let place = (ready != 0).then(|| ready.trailing_zeros())?;
            ready &= ready - 1;
            Some(own.member(place))
        }))
    }

    /// Asks for one event at the next completion. Returns `true` if one is waiting already, so that there
    /// is no need to sleep. See [`EventQueue`].
    pub fn arm(&mut self) -> Result<bool, QueueError> {
        self.hub.function.check_open()?;
        Ok(self.hub.completions.arm(&*self.hal)? || self.hub.untold != 0)
    }

    /// The name of this queue in events.
    pub fn id(&self) -> QueueId {
        self.hub.completions.id()
    }
}

impl<H: Hal> fmt::Debug for CompletionQueue<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue").field("id", &self.id()).finish_non_exhaustive()
    }
}

/// A member's ring, and who has it.
struct Place {
    state: AtomicU8,
    ring: Ring,
}

// SAFETY: only the hub writes a ring's free entries, and only the one member touches the others and writes its
// record. An entry changes hands by its last word, the record, or `state`, each with release and acquire.
unsafe impl Sync for Place {}

impl Place {
    const FREE: u8 = 0;
    const TAKEN: u8 = 1;
    /// Its member has been destroyed, but may have completions still in the card's ring.
    const LEFT: u8 = 2;
    /// Its member has been reset, and waits to get all that it left in the card's ring.
    #[cfg(feature = "rdma")]
    const RESET: u8 = 3;
}

struct Places {
    all: PrivateSlice<Place>,
    /// Set after a member has left or been reset, so that other polls need not look at every place.
    changed: AtomicBool,
}

impl Places {
    fn set_state(&self, index: usize, state: u8) {
        if let Some(place) = self.get(index) {
            place.state.store(state, Ordering::Release);
            self.changed.fetch_or(true, Ordering::Release);
        }
    }
}

impl Deref for Places {
    type Target = [Place];

    #[inline(always)]
    fn deref(&self) -> &[Place] {
        &self.all
    }
}

pub(crate) struct Hub {
    pub(crate) completions: Completions,
    places: Shared<Places>,
    /// The entries ever written to each place's ring.
    written: PrivateSlice<u32>,
    depth: usize,
    /// The places that got entries while a member was being recovered, of which the next poll tells.
    untold: u128,
    pub(crate) function: Shared<Function>,
    pub(crate) failure: Option<QueueError>,
}

// SAFETY: only the card's ring is not `Sync`, and no method that takes `&self` touches it.
unsafe impl Sync for Hub {}

impl Hub {
    const MOST_MEMBERS: usize = u128::BITS as usize;
    const DEEPEST: usize = 1 << 15;

    /// As a send queue's depth is rounded.
    const fn rounded(depth: usize) -> usize {
        if depth < 64 { 64 } else { depth.next_power_of_two() }
    }

    pub(crate) fn new(
        platform: &Platform,
        function: &Shared<Function>,
        (queues, depth, reporter): (usize, usize, Reporter),
        most_entries: usize,
    ) -> Result<Self, Error> {
        Error::check_range("the number of queues on a completion queue", queues, 1, Self::MOST_MEMBERS)?;
        let depth = Self::rounded(Error::check_range(
            "the depth of a completion queue's members",
            depth,
            1,
            Self::DEEPEST,
        )?);
        let entries = Error::check_range(
            "a completion queue's entries",
            (queues * depth).next_power_of_two(),
            1,
            most_entries,
        )?;
        let place = |_| {
            Ok(Place { state: AtomicU8::new(Place::FREE), ring: Completions::empty_ring(platform, depth)? })
        };
        Ok(Self {
            completions: reporter.completions(platform, function, entries)?,
            places: Shared::new(
                platform,
                Places {
                    all: PrivateSlice::try_from_fn(platform, queues, place)?,
                    changed: AtomicBool::new(false),
                },
            )?,
            written: PrivateSlice::filled(platform, queues, 0)?,
            depth,
            function: function.clone(),
            untold: 0,
            failure: None,
        })
    }

    /// Hands out all that the card has written, and throws away the share of `member`, which is stopped.
    /// Returns how many entries that was.
    pub(crate) fn discard_for(&mut self, hal: &impl Hal, member: &mut Completions) -> usize {
        let mut discarded = member.discard(hal);
        // A round ends at an entry that belongs to nobody, and the member's may lie behind that.
        for _ in 0..self.completions.entries() {
            self.untold |= self.dispatch(hal).unwrap_or(0);
            discarded += member.discard(hal);
            if self.failure.take().is_none() {
                break;
            }
        }
        discarded
    }

    /// A bit for each place in that state.
    fn places_in(&self, state: u8) -> u128 {
        self.places.iter().enumerate().fold(0, |bits, (index, place)| {
            bits | u128::from(place.state.load(Ordering::Acquire) == state) << index
        })
    }

    /// Returns a bit for each place that got an entry.
    fn dispatch(&mut self, hal: &impl Hal) -> Result<u128, QueueError> {
        self.function.check_open()?;
        self.failure.map_or(Ok(()), Err)?;
        // These members were destroyed before the ring is read, so reading it finds all that they left.
        let changed =
            self.places.changed.load(Ordering::Relaxed) && self.places.changed.swap(false, Ordering::Acquire);
        let left = if changed { self.places_in(Place::LEFT) } else { 0 };
        #[cfg(feature = "rdma")]
        let reset = if changed { self.places_in(Place::RESET) } else { 0 };
        let (mut ready, first) = (0, self.completions.consumed());
        while self.completions.consumed().wrapping_sub(first) < self.completions.entries()
            && self.completions.peek().is_some()
        {
            let user_index = self.completions.next_user_index(hal);
            let mark = Membership::mark(user_index);
            let index = mark.wrapping_sub(1) as usize;
            let delivered =
                self.places.get(index).zip(self.written.get_mut(index)).is_some_and(|(place, written)| {
                    place.state.load(Ordering::Acquire) != Place::FREE
                        && self.completions.pass_on(hal, &place.ring, written, mark) != 0
                });
            if !delivered {
                self.failure = Some(QueueError::Corrupt { field: "user index", value: user_index });
                self.places.changed.fetch_or(changed, Ordering::Release);
                self.completions.advance(1);
                self.completions.publish(hal);
                // Members get what came before the failure first.
                return self.failure.filter(|_| ready == 0).map_or(Ok(ready), Err);
            }
            ready |= 1 << index;
        }
        if !changed {
            return Ok(ready);
        }
        for (index, (place, written)) in self.places.iter().zip(self.written.iter_mut()).enumerate() {
            if left >> index & 1 != 0 {
                *written = 0;
                Completions::empty(&place.ring);
                place.state.store(Place::FREE, Ordering::Release);
            }
            #[cfg(feature = "rdma")]
            if reset >> index & 1 != 0 {
                let _ = place.state.compare_exchange(
                    Place::RESET,
                    Place::TAKEN,
                    Ordering::Release,
                    Ordering::Relaxed,
                );
            }
        }
        Ok(ready & !left)
    }
}

/// What a work queue needs in order to join a hub, without borrowing it.
pub(crate) struct Invitation {
    places: Shared<Places>,
    function: Shared<Function>,
    hub: QueueId,
    depth: usize,
    _keeps_alive: Use,
}

impl Invitation {
    pub(super) fn to(hub: &Lease<Hub>) -> Self {
        Self {
            places: hub.places.clone(),
            function: hub.function.clone(),
            hub: hub.completions.id(),
            depth: hub.depth,
            _keeps_alive: hub.another_use(),
        }
    }

    pub(super) fn join(self, function: &Shared<Function>, entries: usize) -> Result<Completions, Error> {
        self.function.check_open()?;
        if !self.function.is(function) {
            return Err(Error::WrongDevice);
        }
        Error::check_range("the depth of a queue on this completion queue", entries, 1, self.depth)?;
        let take = |place: &Place| {
            place
                .state
                .compare_exchange(Place::FREE, Place::TAKEN, Ordering::Acquire, Ordering::Relaxed)
                .is_ok()
        };
        let Some((index, place)) = self.places.iter().enumerate().find(|(_, place)| take(place)) else {
            let places = self.places.len() as u64;
            return Err(Error::OutOfRange {
                setting: "the number of queues on this completion queue",
                requested: places + 1,
                minimum: 1,
                maximum: places,
            });
        };
        // SAFETY: the membership keeps the ring allocated, and the alias is used as `Place` describes.
        let ring = unsafe { place.ring.alias() };
        Ok(Completions::of_member(
            ring,
            self.depth,
            self.hub.member(index as u32),
            Membership { invitation: self, index },
        ))
    }
}

/// A work queue's place on a hub.
pub(crate) struct Membership {
    invitation: Invitation,
    index: usize,
}

impl Membership {
    /// Where the place is in the user index. The bits below tell the inputs of one receive queue apart.
    const PLACE_SHIFT: u32 = 8;

    /// A member's place, counted from 1, or 0 for a queue that has a CQ of its own.
    #[inline(always)]
    pub(super) fn mark(user_index: u32) -> u32 {
        user_index >> Self::PLACE_SHIFT
    }

    pub(super) fn is_of(&self, hub: &Hub) -> bool {
        self.invitation.places.is(&hub.places)
    }

    pub(super) fn user_index(&self) -> u32 {
        (self.index as u32 + 1) << Self::PLACE_SHIFT
    }
}

#[cfg(feature = "rdma")]
impl Membership {
    pub(super) fn mark_reset(&self) {
        self.invitation.places.set_state(self.index, Place::RESET);
    }

    pub(super) fn awaits_hub(&self) -> bool {
        self.invitation
            .places
            .get(self.index)
            .is_some_and(|place| place.state.load(Ordering::Acquire) == Place::RESET)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.invitation.places.set_state(self.index, Place::LEFT);
    }
}
