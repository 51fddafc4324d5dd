//! Finding objects, and destroying those that nobody uses.

use core::future::poll_fn;
use core::task::{Poll, ready};

use super::{Control, Entry, Id, Kind, Object, Owner};
use crate::Error;
use crate::dma::Claim;
use crate::operation::poll_again;

impl Control {
    /// The object as it is now. It must be this device's.
    #[inline(never)]
    pub(crate) fn object(&self, id: Id) -> Result<Object, Error> {
        let gone = || self.commands.check().err().unwrap_or(Error::WrongDevice);
        self.ledger.get(id).map(|entry| entry.object).ok_or_else(gone)
    }

    /// Whether the card has the object, or may yet.
    pub(crate) fn holds(&self, id: Id) -> bool {
        self.ledger.get(id).is_some()
    }

    /// The objects of a kind that are in use, oldest first.
    pub(crate) fn objects(&self, kind: &'static Kind) -> impl Iterator<Item = &Object> {
        self.ledger.live(kind).map(|entry| &entry.object)
    }

    /// The same, with those that firmware would not destroy.
    pub(crate) fn held(&self, kind: &'static Kind) -> impl Iterator<Item = &Object> {
        self.ledger.of_kind(kind).map(|entry| &entry.object)
    }

    /// Those in use that go with `claim`.
    pub(crate) fn objects_of(&self, kind: &'static Kind, claim: &Claim) -> impl Iterator<Item = &Object> {
        let owned =
            self.ledger.live(kind).filter(|entry| entry.claims[0].as_ref().is_some_and(|it| it.is(claim)));
        owned.map(|entry| &entry.object)
    }

    /// Checks that a handle is this device's, from before a reset or since.
    pub(crate) fn check_own(&self, claim: &Claim) -> Result<(), Error> {
        if claim.is_of(&self.platform) { Ok(()) } else { Err(Error::WrongDevice) }
    }

    /// Gives an object that names no memory to another owner.
    pub(crate) fn hand_over(&mut self, id: Id, Owner { claims: [one, other], .. }: Owner<'_>) {
        self.ledger.hand_over(id, [one.cloned(), other.cloned()]);
    }

    /// Has the object destroyed with the next ones that nobody uses.
    #[inline(never)]
    pub(crate) fn discard(&mut self, id: Id) {
        self.ledger.doom_one(id);
    }

    /// Destroys the object, and succeeds only if the card has confirmed that it is gone.
    pub(crate) async fn destroy(&mut self, id: Id) -> Result<(), Error> {
        self.discard(id);
        self.destroy_unused().await?;
        self.ledger.first_refusal.filter(|_| self.holds(id)).map_or(Ok(()), Err)
    }

    /// Destroys the objects that were discarded, and those whose owner is gone.
    pub(crate) fn destroy_unused(&mut self) -> impl Future<Output = Result<(), Error>> {
        poll_fn(|context| poll_again(self.poll_settled(), context).map(|()| self.check_answered()))
    }

    /// Fails if the function has, or if a command is still unanswered. That may yet create or change anything.
    #[inline(never)]
    pub(crate) fn check_answered(&mut self) -> Result<(), Error> {
        self.overdue_slot().map_or(Ok(()), |slot| Err(self.commands.stuck(slot)))
    }

    /// Ready when no command is under way, and every object that nobody uses has been destroyed.
    #[inline(never)]
    pub(crate) fn poll_settled(&mut self) -> Poll<()> {
        let _ = ready!(self.poll_command());
        // An unanswered command may still come to refer to any object, so none goes meanwhile.
        if self.overdue_slot().is_some() {
            return Poll::Ready(());
        }
        ready!(self.poll_books());
        let Some(&Entry { kind, object, .. }) = self.ledger.next_doomed(&self.platform) else {
            return Poll::Ready(());
        };
        debug!("destroying object {}", object.number);
        self.destroying = Some(object.id);
        let _under_way = kind.destroy.map(|destroy| destroy(self, object));
        if let Poll::Ready(outcome @ Err(error)) = self.current.1 {
            self.ledger.conclude(object.id, &outcome, false, 0);
            self.upkeep_failed(&error);
        }
        Poll::Pending
    }
}
