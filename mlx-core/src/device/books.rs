//! What features keep in a device beside its ledger, without the device naming them.

use core::any::Any;
use core::task::{Poll, ready};

use mlx_regs::event::EventEntry;

use super::Control;
use crate::command::{Answer, SlotId};
use crate::dma::{Platform, PrivateBox};
use crate::{Error, MemoryNeeds};

/// Work that a feature does before every operation. It may post a command, and is ready when it has no more.
pub(crate) type Upkeep = fn(&mut Control) -> Poll<()>;

/// Work that gives the card a feature's own objects again, once a recovery has rebuilt the ledger's.
pub(crate) type Restore = fn(&mut Control) -> Poll<Result<(), Error>>;

/// The card's answer to a command.
pub(crate) struct Ending<'a> {
    pub(crate) slot: SlotId,
    pub(crate) outcome: Result<(), Error>,
    /// That of the object which it has made, if it has.
    pub(crate) number: u32,
    pub(crate) answer: Answer<'a>,
}

/// A feature's state. It is made when it is first needed, and lasts as long as the device.
pub(crate) trait Books: Any + Send {
    fn new(platform: &Platform) -> Self
    where
        Self: Sized;

    fn upkeep(&self) -> Option<Upkeep> {
        None
    }

    /// Sees each of the device's own events.
    fn note_event(&mut self, _: &EventEntry) {}

    /// The function has been reset.
    fn forget_card(&mut self) {}

    /// These three are for a feature with objects that are too many for the ledger.
    fn note_ending(&mut self, _: &mut Ending<'_>) {}

    fn restore(&self) -> Option<Restore> {
        None
    }

    /// Teardown has begun. Upkeep comes before the ledger's objects go.
    fn close(&mut self) {}
}

/// A place for each feature that has books.
pub(super) type Shelf = [Option<PrivateBox<dyn Books>>; 4];

/// What any one feature's books take at most, and a few short lists in them. The e-switch's are not counted.
const LARGEST: usize = 384;
pub(super) const MEMORY: MemoryNeeds = MemoryNeeds::private(2 * LARGEST + 256, 8);

impl Control {
    /// A feature's books, if it has made them.
    pub(crate) fn read_books<B: Books>(&self) -> Option<&B> {
        self.shelf.iter().flatten().find_map(|books| (&**books as &dyn Any).downcast_ref())
    }

    #[inline(never)]
    pub(crate) fn books<B: Books>(&mut self) -> Result<&mut B, Error> {
        const { assert!(size_of::<B>() <= LARGEST) };
        const FULL: Error = Error::Invalid { reason: "the device has no place for a feature's books" };
        let is_fit = |place: &&mut Option<PrivateBox<dyn Books>>| {
            place.as_deref().is_none_or(|it| (it as &dyn Any).is::<B>())
        };
        let books = match self.shelf.iter_mut().find(is_fit).ok_or(FULL)? {
            Some(books) => books,
            place => place.insert(
                PrivateBox::new(&self.platform, B::new(&self.platform))?.map(|it| it as &mut dyn Books),
            ),
        };
        (&mut **books as &mut dyn Any).downcast_mut().ok_or(FULL)
    }

    /// For upkeep, which does not await its command: how that has failed, if it has.
    #[cfg(feature = "rdma")]
    pub(crate) fn last_failure(&self) -> Option<Error> {
        if let Poll::Ready(Err(error)) = self.current.1 { Some(error) } else { None }
    }

    pub(crate) fn poll_restored(&mut self) -> Poll<Result<(), Error>> {
        for index in 0..self.shelf.len() {
            if let Some(restore) = self.shelf.get(index).and_then(|books| books.as_ref()?.restore()) {
                ready!(restore(self))?;
            }
        }
        Poll::Ready(Ok(()))
    }

    pub(crate) fn close_books(&mut self) {
        self.shelf.iter_mut().flatten().for_each(|books| books.close());
    }

    pub(super) fn poll_books(&mut self) -> Poll<()> {
        for index in 0..self.shelf.len() {
            if let Some(upkeep) = self.shelf.get(index).and_then(|books| books.as_ref()?.upkeep()) {
                ready!(upkeep(self));
            }
        }
        Poll::Ready(())
    }
}
