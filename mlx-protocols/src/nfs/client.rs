//! The client's calls, and the keeping of its connection.

use core::ops::ControlFlow;
use core::time::Duration;

use mlx_core::hal::Hal;
use mlx_core::rdma::Refused;

use super::queue::Queue;
use super::session::{BUSY_PAUSE, Session, wait};
use super::wire::calls::Call;
use super::wire::replies::Results;
use super::wire::{Cookie, status};
use super::{Attributes, ClientConfig, Done, Entry, Handle, Io};
use crate::node::take_turns;
use crate::{Error, Node};

/// Between two attempts to connect again.
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_NAME: usize = 255;
/// Room for the headers in front of a READDIR's results.
const LISTING_OVERHEAD: usize = 256;

/// A client of one server, with up to `DEPTH` I/Os under way, which is at most 128.
///
/// [`submit`](Self::submit) and [`poll`](Self::poll) move the data, and never wait. While I/Os are pending, call
/// [`serve`](Self::serve) too, at least ten times a second. Each I/O ends exactly once, in no particular order.
///
/// The calls about names first let the pending I/Os end. Any future can be dropped, at the cost of a reconnection.
#[derive(Debug)]
pub struct Client<H: Hal, const DEPTH: usize = 32> {
    session: Session<H, DEPTH>,
    queue: Queue<DEPTH>,
    trouble: Option<Error>,
    next_attempt: Duration,
    reconnections: u32,
}

impl<H: Hal, const DEPTH: usize> Client<H, DEPTH> {
    /// Connects and makes a session, in one attempt.
    pub async fn open(node: &mut Node<'_, H>, config: ClientConfig) -> Result<Self, Error> {
        let session = Session::new(config, node.now());
        let mut client = Self {
            session,
            queue: Queue::new(),
            trouble: None,
            next_attempt: Duration::ZERO,
            reconnections: 0,
        };
        client.connect(node).await?;
        Ok(client)
    }

    /// Finds a path, from a directory or else from the server's root. It follows no symbolic link, and no `..`.
    ///
    /// With an empty path, it tells how `from` itself is now.
    pub async fn look_up(
        &mut self,
        node: &mut Node<'_, H>,
        from: Option<&Handle>,
        path: impl AsRef<[u8]>,
    ) -> Result<(Handle, Attributes), Error> {
        let mut names = path.as_ref().split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
        names.clone().try_for_each(check_name)?;
        let (mut from, mut name) = (from.cloned(), names.next());
        loop {
            let call = Call::LookUp { from: from.as_ref(), name };
            let found =
                self.call(node, &call, |results| results.look_up(from.is_none(), name.is_some())).await?;
            name = names.next();
            if name.is_none() {
                return Ok(found);
            }
            from = Some(found.0);
        }
    }

    /// Gives `each` the entries of a directory, in the server's order, until they end or it says to stop.
    pub async fn list(
        &mut self,
        node: &mut Node<'_, H>,
        directory: &Handle,
        mut each: impl FnMut(Entry<'_>) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let (mut next, mut goes_on) = (Some(Cookie::default()), true);
        while let Some(cookie) = next.filter(|_| goes_on) {
            let most_bytes = self.session.longest_reply.saturating_sub(LISTING_OVERHEAD) as u32;
            let mut give = |entry: Entry<'_>| goes_on = goes_on && each(entry).is_continue();
            let call = Call::List { directory, cookie, most_bytes };
            next = self.call(node, &call, |results| results.list(cookie, &mut give)).await?;
        }
        Ok(())
    }

    /// Makes an empty file with those permissions, such as `0o644`. A file that has the name already is emptied.
    pub async fn create(
        &mut self,
        node: &mut Node<'_, H>,
        directory: &Handle,
        name: impl AsRef<[u8]>,
        mode: u32,
    ) -> Result<Handle, Error> {
        let name = name.as_ref();
        check_name(name)?;
        self.call(node, &Call::Create { directory, name, mode }, |results| results.create()).await
    }

    /// How many I/Os have been submitted, and not yet polled.
    pub fn pending(&self) -> usize {
        self.queue.pending()
    }

    /// Why it has no connection at present. It makes one when it has something to send.
    pub fn trouble(&self) -> Option<Error> {
        self.trouble
    }

    /// How often it has connected again.
    pub fn reconnections(&self) -> u32 {
        self.reconnections
    }

    /// Sends an I/O, or queues it until it can be sent. With `DEPTH` [pending](Self::pending), it is refused as
    /// [`Full`](mlx_core::rdma::RdmaError::Full).
    pub fn submit<'a>(&mut self, io: Io<'a>) -> Result<(), Refused<Io<'a>, Error>> {
        self.queue.add(io).map(|_| self.send())
    }

    /// The next I/O that has ended, if one has.
    pub fn poll(&mut self) -> Option<Done> {
        if !self.queue.has_ended() {
            self.take_completions();
        }
        self.queue.take(None)
    }

    /// Submits an I/O, and serves until it has ended. The ends of others wait for [`poll`](Self::poll), as does its own
    /// if this is dropped.
    pub async fn run(&mut self, node: &mut Node<'_, H>, io: Io<'_>) -> Done {
        let index = match self.queue.add(io) {
            Ok(index) => index,
            Err(Refused { error, returned }) => {
                return Done { id: returned.id, result: Err(error), buffer: returned.buffer };
            }
        };
        loop {
            // A failure ends the I/O too.
            let _ = self.serve(node).await;
            if let Some(done) = self.queue.take(Some(index)) {
                return done;
            }
            take_turns().await;
        }
    }

    /// Serves the node, watches for timeouts, and keeps the connection.
    ///
    /// While there is none, a call may make one attempt at it, and so take as long as [`open`](Self::open). It fails
    /// only as [`Node::serve`] does, and then so has every pending I/O.
    pub async fn serve(&mut self, node: &mut Node<'_, H>) -> Result<(), Error> {
        if let Err(error) = node.serve().await {
            self.lose(node, error).await;
            self.queue.give_up(node.now(), Duration::ZERO, error);
            return Err(error);
        }
        match self.trouble {
            None => {
                // First, so that an answer that has come is never taken for a timeout.
                self.take_completions();
                let checked = self.session.link.check(node);
                if let Err(error) = checked.and_then(|()| self.queue.watch(node.now(), &mut self.session)) {
                    self.lose(node, error).await;
                }
            }
            Some(cause) => {
                let has_buffers = self.tear_down(node).await;
                self.queue.give_up(node.now(), self.session.config.patience, cause);
                if has_buffers && !self.queue.is_quiet() && node.now() >= self.next_attempt {
                    // A failure is kept as the trouble.
                    let _ = self.reconnect(node).await;
                }
            }
        }
        self.send();
        Ok(())
    }

    /// For [`Node::arm`]. Returns `true` if there is something to poll or serve already.
    pub fn arm(&mut self) -> bool {
        self.queue.has_ended() | self.session.link.arm()
    }

    /// Ends the session, unless I/Os are under way, and disconnects. Their ends are dropped. It commits nothing.
    pub async fn close(mut self, node: &mut Node<'_, H>) -> Result<(), Error> {
        let mut outcome = Ok(());
        if self.trouble.or(self.session.link.check(node).err()).is_none() && self.queue.is_quiet() {
            outcome = self.session.destroy(node).await;
        }
        self.tear_down(node).await;
        // After an idle while the server may have forgotten the client by itself.
        outcome.or_else(|error| if status::is_final(error) { Err(error) } else { Ok(()) })
    }

    fn send(&mut self) {
        if self.trouble.is_none() {
            self.queue.send(&mut self.session);
        }
    }

    fn take_completions(&mut self) {
        // A reply and a recall for each, and no more for a server that floods.
        for _ in 0..2 * DEPTH {
            let Some(completion) = self.trouble.is_none().then(|| self.session.link.poll()).flatten() else {
                break;
            };
            self.queue.complete(completion, &mut self.session);
        }
        self.send();
    }

    /// Makes a call by itself, as often as it takes.
    async fn call<T>(
        &mut self,
        node: &mut Node<'_, H>,
        call: &Call<'_>,
        mut read: impl FnMut(Results<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.serve(node).await?;
        while !self.queue.is_quiet() {
            take_turns().await;
            self.serve(node).await?;
        }
        let deadline = node.now().saturating_add(self.session.config.patience);
        loop {
            match self.call_once(node, call, &mut read).await {
                Err(error) if !status::is_final(error) && node.now() < deadline => {
                    let pause = self.next_attempt.saturating_sub(node.now()).max(BUSY_PAUSE);
                    wait(node, pause).await?;
                }
                outcome => return outcome,
            }
        }
    }

    async fn call_once<T>(
        &mut self,
        node: &mut Node<'_, H>,
        call: &Call<'_>,
        read: impl FnOnce(Results<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if self.trouble.is_some() {
            self.reconnect(node).await?;
        }
        // In case this is dropped.
        self.trouble = Some(Error::Disconnected);
        let outcome = self.session.exchange(node, call, read).await;
        self.trouble = self.session.link.check(node).err();
        outcome
    }

    async fn connect(&mut self, node: &mut Node<'_, H>) -> Result<(), Error> {
        self.session.open(node).await?;
        self.queue.start(node, &self.session.link).await
    }

    async fn reconnect(&mut self, node: &mut Node<'_, H>) -> Result<(), Error> {
        let outcome = self.connect(node).await;
        self.next_attempt = node.now().saturating_add(RECONNECT_PAUSE);
        match outcome {
            Ok(()) => (self.trouble, self.reconnections) = (None, self.reconnections.wrapping_add(1)),
            Err(error) => self.lose(node, error).await,
        }
        outcome
    }

    async fn lose(&mut self, node: &mut Node<'_, H>, cause: Error) {
        self.trouble = Some(cause);
        self.tear_down(node).await;
        if status::is_final(cause) {
            self.queue.give_up(node.now(), Duration::ZERO, cause);
        }
    }

    /// Returns whether every buffer is back.
    async fn tear_down(&mut self, node: &mut Node<'_, H>) -> bool {
        self.session.link.close(node, drop).await;
        self.queue.reclaim(node).await
    }
}

fn check_name(name: &[u8]) -> Result<(), Error> {
    match name {
        b"" | b"." | b".." => Err(Error::Invalid("a name on an NFS server cannot be empty, `.` or `..`")),
        _ if name.len() > LONGEST_NAME => Err(Error::Invalid("a name on an NFS server has up to 255 bytes")),
        _ if name.contains(&b'/') || name.contains(&0) => {
            Err(Error::Invalid("a name cannot have a slash or a NUL"))
        }
        _ => Ok(()),
    }
}
