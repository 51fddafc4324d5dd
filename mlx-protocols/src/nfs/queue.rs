//! The I/Os of a client, each from its submission to its end, through as many calls and connections as it takes.

use core::time::Duration;

use heapless::Deque;
use mlx_core::hal::Hal;
use mlx_core::rdma::{Access, Buffer, Completion, Outcome, RdmaError, Refused, RemoteRegion};

use super::io::Action;
use super::session::{BUSY_PAUSE, Session};
use super::uncommitted::Uncommitted;
use super::wire::calls::Call;
use super::wire::replies::Results;
use super::wire::status;
use super::{Done, Handle, Io};
use crate::link::OWN_ID;
use crate::{Error, Link, Loan, Node};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Waiting,
    /// The server has asked for it again later.
    PutOff(Error),
    Sent,
    /// It ends once its buffer is back.
    Closing(Result<(), Error>),
    Ended(Result<(), Error>),
}

#[derive(Debug)]
struct Task {
    id: u64,
    action: Action,
    file: Handle,
    offset: u64,
    /// Its loan has the buffer while it is lent.
    buffer: Option<Buffer>,
    is_lent: bool,
    length: u64,
    /// The bytes that earlier calls have moved.
    moved: u64,
    /// The part of the buffer that the last call named.
    chunk: RemoteRegion,
    /// The write verifier, if some of it is only in the server's cache.
    cached_under: Option<u64>,
    /// For a commit, how many cached writes had ended when it was sent.
    covers: u64,
    /// For a commit, whether another has found writes lost that this one stands for too.
    is_void: bool,
    phase: Phase,
    /// When `watch` first saw it in this phase, and when it first saw it held up.
    since: Option<Duration>,
    held_up_since: Option<Duration>,
}

impl Task {
    fn enter(&mut self, phase: Phase) {
        (self.phase, self.since) = (phase, None);
    }

    /// For a cached write of which a commit could not tell.
    fn start_again_as_stable(&mut self) {
        (self.action, self.moved, self.cached_under) = (Action::Write { stable: true }, 0, None);
    }

    /// Takes in the answer to its call. Returns whether that was its last.
    fn advance(&mut self, results: Results<'_>, uncommitted: &mut Uncommitted) -> Result<bool, Error> {
        match self.action {
            Action::Read => {
                let (bytes, at_end) = results.read(self.chunk)?;
                self.moved += u64::from(bytes);
                Ok(at_end || self.moved == self.length)
            }
            Action::Write { stable } => {
                let written = results.write(self.chunk.length, stable)?;
                self.moved += u64::from(written.bytes);
                match (self.cached_under, written.cached_under) {
                    (Some(earlier), Some(now)) if earlier != now => self.start_again_as_stable(),
                    (earlier, now) => self.cached_under = earlier.or(now),
                }
                Ok(self.moved == self.length)
            }
            Action::Commit => {
                uncommitted.commit(&self.file, results.commit()?, self.covers)?;
                if self.is_void { Err(Error::Unflushed) } else { Ok(true) }
            }
        }
    }
}

#[derive(Debug, Default)]
struct Place {
    task: Option<Task>,
    loan: Loan,
}

#[derive(Debug)]
pub(super) struct Queue<const DEPTH: usize> {
    places: [Place; DEPTH],
    /// It holds only while there is a connection. `start` makes it anew.
    waiting: Deque<u8, DEPTH>,
    ended: Deque<u8, DEPTH>,
    pending: usize,
    uncommitted: Uncommitted,
}

impl<const DEPTH: usize> Queue<DEPTH> {
    const INDICES: core::ops::Range<u8> = {
        assert!(DEPTH >= 1 && DEPTH <= 128, "an NFS client's depth is from 1 to 128");
        0..DEPTH as u8
    };

    pub(super) fn new() -> Self {
        let places = core::array::from_fn(|_| Place::default());
        Self {
            places,
            waiting: Deque::new(),
            ended: Deque::new(),
            pending: 0,
            uncommitted: Uncommitted::default(),
        }
    }

    pub(super) fn pending(&self) -> usize {
        self.pending
    }

    pub(super) fn has_ended(&self) -> bool {
        !self.ended.is_empty()
    }

    /// Whether every I/O has ended.
    pub(super) fn is_quiet(&self) -> bool {
        self.pending == self.ended.len()
    }

    pub(super) fn add<'a>(&mut self, io: Io<'a>) -> Result<u8, Refused<Io<'a>, Error>> {
        let length = io.buffer.as_ref().map_or(0, |buffer| buffer.len() as u64);
        if io.buffer.is_none() != (io.action == Action::Commit) {
            return Err(Refused {
                error: Error::Invalid("a read or a write has a buffer, and a commit none"),
                returned: io,
            });
        }
        if io.offset.checked_add(length).is_none() {
            return Err(Refused {
                error: Error::Invalid("the I/O ends beyond the largest offset"),
                returned: io,
            });
        }
        let Some((index, place)) =
            Self::INDICES.zip(&mut self.places).find(|(_, place)| place.task.is_none())
        else {
            return Err(Refused { error: RdmaError::Full.into(), returned: io });
        };
        let Io { mut action, file, offset, id, buffer } = io;
        if let Action::Write { stable } = &mut action {
            *stable |= !self.uncommitted.has_room_for(file);
        }
        place.task = Some(Task {
            id,
            action,
            file: file.clone(),
            offset,
            buffer,
            is_lent: false,
            length,
            moved: 0,
            chunk: RemoteRegion { address: 0, length: 0, key: 0 },
            cached_under: None,
            covers: 0,
            is_void: false,
            phase: Phase::Waiting,
            since: None,
            held_up_since: None,
        });
        self.pending += 1;
        if length == 0 && action != Action::Commit {
            self.end(index, Ok(()))
        } else {
            self.queue(index)
        }
        Ok(index)
    }

    /// The end of that I/O, or with `None` the first.
    pub(super) fn take(&mut self, index: Option<u8>) -> Option<Done> {
        let index = index.or(self.ended.front().copied())?;
        let task = &mut self.places.get_mut(usize::from(index))?.task;
        let Phase::Ended(result) = task.as_ref()?.phase else { return None };
        let Task { id, buffer, .. } = task.take()?;
        self.ended.retain(|&other| other != index);
        self.pending -= 1;
        Some(Done { id, result, buffer })
    }

    fn task(&mut self, index: u8) -> Option<&mut Task> {
        self.places.get_mut(usize::from(index))?.task.as_mut()
    }

    fn queue(&mut self, index: u8) {
        self.task(index).into_iter().for_each(|task| task.enter(Phase::Waiting));
        let _ = self.waiting.push_back(index);
    }

    /// Ends an I/O whose buffer is back, or is lost with the card.
    fn end(&mut self, index: u8, mut result: Result<(), Error>) {
        let Some(Place { task: Some(task), loan }) = self.places.get_mut(usize::from(index)) else { return };
        if task.is_lent {
            (*loan, result) = (Loan::new(), result.and(Err(Error::Restarted)));
        }
        // Only now, so that a commit answers for exactly the writes that ended before it.
        if let (Ok(()), Some(verifier)) = (result, task.cached_under)
            && !self.uncommitted.add(&task.file, verifier)
        {
            task.start_again_as_stable();
            return self.queue(index);
        }
        if let (Ok(()), Action::Read, Some(buffer)) = (result, task.action, &mut task.buffer) {
            result = buffer.set_len(task.moved as usize).map_err(Error::from);
        }
        task.enter(Phase::Ended(result));
        let _ = self.ended.push_back(index);
    }

    /// Recalls its buffer, and then ends it.
    fn close<H: Hal>(&mut self, index: u8, result: Result<(), Error>, link: &mut Link<H>) {
        let Some(Place { task: Some(task), loan }) = self.places.get_mut(usize::from(index)) else { return };
        if !task.is_lent {
            return self.end(index, result);
        }
        task.enter(Phase::Closing(result));
        let recalled =
            loan.key().and_then(|key| Ok(link.pair()?.change_key(key.recall().id(index.into()))?));
        recalled.unwrap_or_else(|error| link.fail(error));
    }

    pub(super) fn send<H: Hal>(&mut self, session: &mut Session<H, DEPTH>) {
        while session.has_room()
            && let Some(index) = self.waiting.pop_front()
        {
            match self.send_one(index, session) {
                Ok(()) => {}
                Err(error) if error == RdmaError::WrongDomain.into() => self.end(index, Err(error)),
                Err(error) => session.link.fail(error),
            }
        }
    }

    fn send_one<H: Hal>(&mut self, index: u8, session: &mut Session<H, DEPTH>) -> Result<(), Error> {
        let Some(Place { task: Some(task), loan }) = self.places.get_mut(usize::from(index)) else {
            return Ok(());
        };
        let (key, pair) = (loan.key()?, session.link.pair()?);
        if let Some(buffer) = task.buffer.take() {
            let access = if task.action == Action::Read { Access::REMOTE_WRITE } else { Access::REMOTE_READ };
            if let Err(refused) = pair.change_key(key.lend(buffer, access).id(OWN_ID).signalled(false)) {
                task.buffer = refused.returned;
                return Err(refused.error.into());
            }
            task.is_lent = true;
        }
        let length = (task.length - task.moved).min(session.terms.most_bytes.into());
        (task.chunk, task.covers) =
            (RemoteRegion { length, ..key.remote().at(task.moved) }, self.uncommitted.writes);
        task.enter(Phase::Sent);
        let (file, offset, data) = (&task.file, task.offset + task.moved, task.chunk);
        let call = match task.action {
            Action::Read => Call::Read { file, offset, data },
            Action::Write { stable } => Call::Write { file, offset, data, stable },
            Action::Commit => Call::Commit(file),
        };
        session.send(&call, index)
    }

    pub(super) fn complete<H: Hal>(&mut self, completion: Completion, session: &mut Session<H, DEPTH>) {
        match (completion.outcome, completion.buffer) {
            // Nothing is believed of a server that has broken the protocol.
            _ if session.link.has_failed() => {}
            (Ok(Outcome::Received(arrival)), Some(message)) if arrival.invalidated.is_none() => {
                let answered = session.receive(&message);
                let taken =
                    answered.and_then(|(index, results)| self.answer(index, results, &mut session.link));
                taken.unwrap_or_else(|error| session.link.fail(error));
                session.link.repost(message);
            }
            (Ok(Outcome::Done), _) => self.recalled(completion.id),
            _ => session
                .link
                .fail(Error::Protocol("the NFS server invalidates a key, or writes with an immediate")),
        }
    }

    fn answer<H: Hal>(
        &mut self,
        index: u8,
        results: Result<Results<'_>, Error>,
        link: &mut Link<H>,
    ) -> Result<(), Error> {
        let Some(Place { task: Some(task), .. }) = self.places.get_mut(usize::from(index)) else {
            return Ok(());
        };
        match results.and_then(|results| task.advance(results, &mut self.uncommitted)) {
            Ok(false) => {
                task.held_up_since = None;
                self.queue(index);
            }
            Err(error @ Error::Protocol(_)) => return Err(error),
            Err(error) if status::is_passing(error) => task.enter(Phase::PutOff(error)),
            Err(Error::Unflushed) if !task.is_void => {
                let file = task.file.clone();
                let tasks = self.places.iter_mut().filter_map(|place| place.task.as_mut());
                tasks.filter(|task| task.file == file).for_each(|task| task.is_void = true);
                self.close(index, Err(Error::Unflushed), link);
            }
            result => self.close(index, result.map(drop), link),
        }
        Ok(())
    }

    fn recalled(&mut self, id: u64) {
        if let Ok(index) = u8::try_from(id)
            && let Some(Place { task: Some(task), loan }) = self.places.get_mut(usize::from(index))
            && let Phase::Closing(result) = task.phase
            && let Some(buffer) = loan.key().ok().and_then(|key| key.take())
        {
            (task.buffer, task.is_lent) = (Some(buffer), false);
            self.end(index, result);
        }
    }

    /// While there is a connection: sends again what was put off, and fails if the server takes too long.
    pub(super) fn watch<H: Hal>(
        &mut self,
        now: Duration,
        session: &mut Session<H, DEPTH>,
    ) -> Result<(), Error> {
        for index in Self::INDICES {
            let Some(task) = self.task(index) else { continue };
            let waited = now.saturating_sub(*task.since.get_or_insert(now));
            match task.phase {
                Phase::Sent | Phase::Closing(_) if waited > session.config.timeout => {
                    return Err(Error::TimedOut("the NFS server"));
                }
                Phase::PutOff(error) if waited >= BUSY_PAUSE => {
                    if now.saturating_sub(*task.held_up_since.get_or_insert(now)) > session.config.patience {
                        self.close(index, Err(error), &mut session.link);
                    } else {
                        self.queue(index);
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Once the link is closed: takes the buffers back. Returns whether the card has given them all.
    pub(super) async fn reclaim<H: Hal>(&mut self, node: &mut Node<'_, H>) -> bool {
        let mut has_all = true;
        for index in Self::INDICES {
            let Some(Place { task: Some(task), loan }) = self.places.get_mut(usize::from(index)) else {
                continue;
            };
            if task.is_lent && !matches!(task.phase, Phase::Ended(_)) {
                task.buffer = loan.reclaim(node).await;
                task.is_lent = task.buffer.is_none();
                // An earlier call was dropped while it had the key.
                if task.is_lent && loan.key().is_err() {
                    self.end(index, Err(Error::Disconnected));
                    continue;
                }
                has_all &= !task.is_lent;
            }
            if let (Phase::Closing(result), false) = (task.phase, task.is_lent) {
                self.end(index, result);
            }
        }
        has_all
    }

    /// While there is no connection: fails the I/Os that have been held up for `patience`.
    pub(super) fn give_up(&mut self, now: Duration, patience: Duration, cause: Error) {
        for index in Self::INDICES {
            if let Some(task) = self.task(index).filter(|task| !matches!(task.phase, Phase::Ended(_)))
                && now.saturating_sub(*task.held_up_since.get_or_insert(now)) >= patience
            {
                self.end(index, Err(cause));
            }
        }
    }

    /// With a new connection: everything that has not ended is to be sent.
    pub(super) async fn start<H: Hal>(
        &mut self,
        node: &mut Node<'_, H>,
        link: &Link<H>,
    ) -> Result<(), Error> {
        for place in &mut self.places {
            place.loan.prepare(node, link).await?;
        }
        self.waiting.clear();
        for index in Self::INDICES {
            if self.task(index).is_some_and(|task| !matches!(task.phase, Phase::Ended(_))) {
                self.queue(index);
            }
        }
        Ok(())
    }
}
