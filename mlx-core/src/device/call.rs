//! A command as one typed call.
//!
//! Each of these posts its command at once, so the request can live on the stack and not in the future. The command
//! runs, and the ledger learns of what it made, even if the future is dropped.

use core::marker::PhantomData;
use core::pin::Pin;
use core::task::{Context, Poll, ready};

use mlx_regs::capability::QueryCapabilities;
use mlx_regs::port::{AccessRegister, RegisterAccess};
use mlx_regs::{Command, Register};
use zerocopy::{FromBytes, IntoBytes};

use super::kind::KEPT;
use super::ledger::{Entry, Fate, Ledger, Record};
use super::{Control, Id, Kind, Object, Owner, Recovery};
use crate::Error;
use crate::command::{Answer, Request, SlotId};
use crate::dma::Ring;
use crate::operation::poll_again;

/// A command under way, whose output has a `T` at offset `AT`.
#[must_use]
pub(crate) struct Call<'a, T, const AT: usize = 0>(&'a mut Control, PhantomData<fn() -> T>);

/// One whose reply says only whether it succeeded.
pub(crate) type Done<'a> = Call<'a, ()>;
/// One whose output has a `T` after its header.
pub(crate) type Query<'a, T> = Call<'a, T, { Request::INLINE }>;

/// One that creates an object.
#[must_use]
pub(crate) struct Creating<'a>(&'a mut Control, Id);

impl<T: FromBytes + IntoBytes, const AT: usize> Future for Call<'_, T, AT> {
    type Output = Result<T, Error>;

    #[inline(never)]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        poll_again(self.0.poll_command(), context).map_ok(|()| self.0.answer().read(AT))
    }
}

impl<'a> Creating<'a> {
    pub(crate) fn done(self) -> Done<'a> {
        Call(self.0, PhantomData)
    }
}

impl Future for Creating<'_> {
    type Output = Result<Object, Error>;

    #[inline(never)]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        ready!(poll_again(self.0.poll_command(), context))?;
        Poll::Ready(self.0.object(self.1))
    }
}

/// What the ledger is to note of a command.
struct Making<'a> {
    id: Id,
    kind: &'static Kind,
    owner: Owner<'a>,
    ring: Option<&'a Ring>,
}

impl Control {
    pub(crate) fn call<C: Command>(&mut self, command: &C) -> Call<'_, C::Reply> {
        self.post(command.into(), None)
    }

    pub(crate) fn run<'r>(&mut self, request: impl Into<Request<'r>>) -> Done<'_> {
        self.post(request.into(), None)
    }

    pub(crate) fn query<'r, T>(&mut self, request: impl Into<Request<'r>>) -> Query<'_, T> {
        self.post(request.into().with_room_for(size_of::<T>()), None)
    }

    /// For an output that ends in a list of `bytes`.
    pub(crate) async fn query_list(
        &mut self,
        request: Request<'_>,
        bytes: usize,
    ) -> Result<Answer<'_>, Error> {
        self.run(request.with_room_for(bytes)).await?;
        Ok(self.answer())
    }

    /// The same, for `count` items that go into the books. `each` must post no command, which would replace the list.
    pub(crate) async fn query_each<T: zerocopy::FromBytes + zerocopy::IntoBytes>(
        &mut self,
        request: Request<'_>,
        count: usize,
        mut each: impl FnMut(&mut Self, usize, T) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.query_list(request, count * size_of::<T>()).await?;
        (0..count).try_for_each(|index| {
            let item = self.answer().read(Request::INLINE + index * size_of::<T>());
            each(self, index, item)
        })
    }

    /// The start of the page of capabilities that the modifier names.
    #[inline(never)]
    pub(crate) fn capabilities<T>(&mut self, op_mod: u16) -> Query<'_, T> {
        self.query(QueryCapabilities::default().set_op_mod(op_mod))
    }

    /// Reads the register that `selector` picks.
    pub(crate) fn read_register<R: Register>(&mut self, selector: &R) -> Query<'_, R> {
        self.query(Request::register(&mut AccessRegister::default(), RegisterAccess::READ, selector))
    }

    pub(crate) fn write_register<R: Register>(&mut self, register: &R) -> Done<'_> {
        self.run(Request::register(&mut AccessRegister::default(), RegisterAccess::WRITE, register))
    }

    /// Runs a command that a recovery must give again. `kind` is a [setting](Kind::setting).
    pub(crate) fn set<'r>(
        &mut self,
        kind: &'static Kind,
        owner: impl Into<Owner<'r>>,
        request: impl Into<Request<'r>>,
    ) -> Done<'_> {
        let making = Making { id: self.ledger.take_id(), kind, owner: owner.into(), ring: None };
        self.post(request.into(), self.config.recoverable.then_some(&making))
    }

    pub(crate) fn set_register<R: Register>(&mut self, kind: &'static Kind, register: &R) -> Done<'_> {
        self.set(
            kind,
            Owner::DEVICE,
            Request::register(&mut AccessRegister::default(), RegisterAccess::WRITE, register),
        )
    }

    /// All memory that the command names must be the owner's.
    pub(crate) fn create<'r>(
        &mut self,
        kind: &'static Kind,
        owner: impl Into<Owner<'r>>,
        request: impl Into<Request<'r>>,
    ) -> Creating<'_> {
        let id = self.ledger.take_id();
        self.create_as(id, kind, owner.into(), request.into(), None)
    }

    /// The same for a queue, whose command ends in the pages of its ring.
    pub(crate) fn create_queue<'r>(
        &mut self,
        kind: &'static Kind,
        owner: impl Into<Owner<'r>>,
        request: impl Into<Request<'r>>,
        ring: &Ring,
    ) -> Creating<'_> {
        let id = self.ledger.take_id();
        self.create_as(id, kind, owner.into(), request.into(), Some(ring))
    }

    /// For bring-up and recovery, whose objects have their ids already.
    #[inline(never)]
    pub(crate) fn create_as(
        &mut self,
        id: Id,
        kind: &'static Kind,
        owner: Owner<'_>,
        request: Request<'_>,
        ring: Option<&Ring>,
    ) -> Creating<'_> {
        let making = Some(&Making { id, kind, owner, ring });
        let Call::<()>(control, _) = match ring.map(Ring::pages) {
            Some(mut pages) => self.post(request.listing(pages.len(), &mut pages), making),
            None => self.post(request, making),
        };
        Creating(control, id)
    }

    /// For [`create_as`](Self::create_as).
    pub(crate) fn take_id(&mut self) -> Id {
        self.ledger.take_id()
    }

    /// Posts a command that names no memory in a free slot, beside any others. Only [`Books`](super::Books) hear how it ends.
    pub(crate) fn post_beside(&mut self, slot: SlotId, request: Request<'_>) -> Result<(), Error> {
        let current = self.current;
        self.post_in(slot, request, None, None).map(|()| self.current = current)
    }

    /// The id that the next object will have, for books that must know of it even if its future is dropped.
    pub(crate) fn next_id(&self) -> Id {
        self.ledger.next_id
    }

    #[inline(always)]
    fn post<T, const AT: usize>(
        &mut self,
        request: Request<'_>,
        making: Option<&Making<'_>>,
    ) -> Call<'_, T, AT> {
        self.post_or_note_failure(request, making);
        Call(self, PhantomData)
    }

    #[inline(never)]
    fn post_or_note_failure(&mut self, request: Request<'_>, making: Option<&Making<'_>>) {
        let slot = SlotId::ORDINARY.iter().copied().find(|&slot| self.commands.is_free(slot));
        let slot = slot.unwrap_or(SlotId::First);
        let subject = self.destroying.take().or(making.map(|making| making.id));
        if let Err(error) = self.post_in(slot, request, making, subject) {
            self.current = (slot, Poll::Ready(Err(error)));
        }
    }

    /// The books come before the doorbell, at which the HAL may panic.
    fn post_in(
        &mut self,
        slot: SlotId,
        request: Request<'_>,
        making: Option<&Making<'_>>,
        subject: Option<Id>,
    ) -> Result<(), Error> {
        let ((head, body), creation) = (request.fixed_parts(), request.opcode());
        let is_recorded = |it: &&Making<'_>| {
            matches!(it.kind.recovery, Recovery::Rebuilt(_))
                && it.owner.outlasts_reset
                && Ledger::needs_record(it.id)
        };
        let (prepared, record) = match making.filter(|_| self.config.recoverable).filter(is_recorded) {
            Some(making) => {
                let record = Record::of(&self.platform, request, making.ring)?;
                (self.commands.prepare(slot, Request::raw(&record.input, record.output_len))?, Some(record))
            }
            None => (self.commands.prepare(slot, request)?, None),
        };
        if let Some(&Making { id, kind, owner, .. }) = making {
            let mut object = Object { id, number: 0, kept: [0; KEPT] };
            object
                .kept
                .iter_mut()
                .zip(kind.keeps)
                .for_each(|(place, field)| *place = field.read_across(head, body));
            let claims = [owner.claims[0].cloned(), owner.claims[1].cloned()];
            self.ledger.add(Entry {
                kind,
                object,
                creation,
                fate: Fate::Requested,
                mishap: None,
                claims,
                record,
            })?;
        }
        if let Some(place) = self.subjects.get_mut(slot as usize) {
            *place = subject;
        }
        self.current = (slot, Poll::Pending);
        // SAFETY: a command names memory only when it creates an object, and then the ledger's claim keeps that
        // memory until the card has refused or destroyed the object.
        unsafe { prepared.post() };
        Ok(())
    }

    /// The outcome of the last command, for the state machines of `lifecycle`.
    #[inline(never)]
    pub(crate) fn poll_command(&mut self) -> Poll<Result<(), Error>> {
        self.advance();
        self.current.1
    }

    /// Its output, likewise.
    #[inline(never)]
    pub(crate) fn answer(&mut self) -> Answer<'_> {
        self.commands.answer(self.current.0)
    }

    /// Copies that output from `offset` straight into a part of `info`.
    pub(crate) fn read_info(&mut self, offset: usize, part: impl FnOnce(&mut super::Info) -> &mut [u8]) {
        self.commands.answer(self.current.0).copy_to(offset, part(&mut self.info));
    }
}
