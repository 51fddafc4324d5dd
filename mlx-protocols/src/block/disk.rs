//! A remote disk, and the keeping of its connection.

use core::time::Duration;

use mlx_core::hal::Hal;
use mlx_core::rdma::{Buffer, Refused};

use super::queue::Queue;
use super::{Done, Geometry, Io, Limits, Protocol};
use crate::node::take_turns;
use crate::{Error, Link, Node};

/// Between two attempts to connect again.
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);
/// Timeouts are looked for this often.
const WATCH_PERIOD: Duration = Duration::from_millis(20);

/// How long a [`Disk`] waits, and whether it writes.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct DiskConfig {
    pub(super) timeout: Duration,
    pub(super) patience: Duration,
    read_only: bool,
}

impl DiskConfig {
    /// The defaults that each method names.
    pub const fn new() -> Self {
        Self { timeout: Duration::from_secs(30), patience: Duration::from_secs(120), read_only: false }
    }

    /// How long the target may take over a command before its connection is given up: 30 s by default.
    pub const fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// For how long an I/O is sent again, or waits for a connection, before it fails: 120 s by default.
    pub const fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Refuses writes: off by default. Over SRP such a disk is opened without a reset, so many can share one.
    pub const fn read_only(mut self, read_only: bool) -> Self {
        self.read_only = read_only;
        self
    }
}

impl Default for DiskConfig {
    fn default() -> Self {
        Self::new()
    }
}

#[derive(Clone, Copy, Debug)]
enum State {
    Up,
    /// Links may be open, and buffers lent.
    Lost(Error),
    Down {
        cause: Error,
        retry: Duration,
    },
}

/// A remote disk with up to `DEPTH` I/Os under way, which is at most 128.
///
/// [`submit`](Self::submit) and [`poll`](Self::poll) move the data, and never wait. Call [`serve`](Self::serve) too, at
/// least ten times a second. Each I/O ends exactly once, in no particular order.
#[derive(Debug)]
pub struct Disk<H: Hal, P, const DEPTH: usize = 32> {
    link: Link<H>,
    protocol: P,
    queue: Queue<DEPTH>,
    config: DiskConfig,
    state: State,
    next_watch: Duration,
    reconnections: u32,
    /// Whether the next login is to be told of one.
    has_stray_write: bool,
    /// Whether there has been one since the last login that succeeded.
    is_unsettled: bool,
}

impl<H: Hal, P: Protocol<H>, const DEPTH: usize> Disk<H, P, DEPTH> {
    /// Connects and logs in, in one attempt.
    pub async fn open(node: &mut Node<'_, H>, protocol: P, config: DiskConfig) -> Result<Self, Error> {
        let mut disk = Self {
            link: Link::new(),
            protocol,
            queue: Queue::new(),
            config,
            state: State::Up,
            next_watch: Duration::ZERO,
            reconnections: 0,
            has_stray_write: false,
            is_unsettled: false,
        };
        disk.log_in(node, false).await?;
        Ok(disk)
    }

    /// What the disk is like.
    pub fn geometry(&self) -> &Geometry {
        &self.queue.geometry
    }

    /// The initiator that it was opened with.
    pub fn protocol(&self) -> &P {
        &self.protocol
    }

    /// How many I/Os have been submitted, and not yet polled.
    #[inline]
    pub fn pending(&self) -> usize {
        self.queue.len()
    }

    /// Why it has no connection at present. It keeps trying to make one.
    pub fn trouble(&self) -> Option<Error> {
        match self.state {
            State::Up => None,
            State::Lost(cause) | State::Down { cause, .. } => Some(cause),
        }
    }

    /// How often it has connected again.
    pub fn reconnections(&self) -> u32 {
        self.reconnections
    }

    /// Sends an I/O, or queues it until it can be sent. With `DEPTH` [pending](Self::pending), it is refused as
    /// [`Full`](mlx_core::rdma::RdmaError::Full).
    #[inline]
    pub fn submit(&mut self, io: Io) -> Result<(), Refused<Io, Error>> {
        self.enqueue(io).map(drop)
    }

    #[inline(always)]
    fn enqueue(&mut self, io: Io) -> Result<u8, Refused<Io, Error>> {
        match self.queue.check(&io) {
            Ok(blocks) => Ok(self.queue.add(io, blocks, &mut self.link, &mut self.protocol)),
            Err(error) => Err(Refused { error, returned: io }),
        }
    }

    /// The next I/O that has ended, if one has.
    #[inline]
    pub fn poll(&mut self) -> Option<Done> {
        if !self.queue.has_finished() {
            self.take_completions();
        }
        self.queue.take_finished()
    }

    #[inline(never)]
    fn take_completions(&mut self) {
        // An answer and a recall for each, and no more for a target that floods.
        for _ in 0..2 * DEPTH + 8 {
            let Some(completion) = self.link.poll() else { break };
            self.queue.complete(completion, &mut self.link, &mut self.protocol);
        }
    }

    /// Serves the node, watches for timeouts, and keeps the connection.
    ///
    /// While there is none, a call may make one attempt at it, and so take as long as [`open`](Self::open). It can be
    /// dropped meanwhile. It fails only as [`Node::serve`] does, and then so has every pending I/O.
    pub async fn serve(&mut self, node: &mut Node<'_, H>) -> Result<(), Error> {
        if let Err(error) = node.serve().await {
            self.lose(error);
            self.queue.fail_all(error);
            return Err(error);
        }
        match self.state {
            State::Up => {
                if let Err(error) = self.keep_up(node).await {
                    self.lose(error);
                }
            }
            State::Lost(cause) => {
                if self.tear_down(node).await {
                    self.state =
                        State::Down { cause, retry: node.now().saturating_add(RECONNECT_PAUSE / 10) };
                }
            }
            State::Down { cause, retry } if node.now() >= retry => self.reconnect(node, cause).await,
            State::Down { .. } => {}
        }
        let now = node.now();
        if now >= self.next_watch {
            self.next_watch = now.saturating_add(WATCH_PERIOD);
            if let (Err(error), State::Up) = (self.queue.watch(now, &self.config, self.trouble()), self.state)
            {
                self.lose(error);
            }
        }
        self.queue.send(&mut self.link, &mut self.protocol);
        Ok(())
    }

    /// For [`Node::arm`]. Returns `true` if there is something to poll or serve already.
    pub fn arm(&mut self) -> bool {
        self.queue.has_finished() | self.link.arm() | self.protocol.arm()
    }

    /// Submits an I/O, and serves until it has ended. The ends of others wait for [`poll`](Self::poll), as does its own
    /// if this is dropped.
    pub async fn run(&mut self, node: &mut Node<'_, H>, io: Io) -> Done {
        let slot = match self.enqueue(io) {
            Ok(slot) => slot,
            Err(Refused { error, returned }) => {
                return Done { id: returned.id, result: Err(error), buffer: returned.buffer };
            }
        };
        loop {
            // A failure ends the I/O too.
            let _ = self.serve(node).await;
            if let Some(done) = self.queue.take(slot) {
                return done;
            }
            take_turns().await;
        }
    }

    /// Fills `buffer`, from that block on.
    pub async fn read(
        &mut self,
        node: &mut Node<'_, H>,
        block: u64,
        buffer: Buffer,
    ) -> Result<Buffer, Error> {
        self.run(node, Io::read(block, buffer)).await.into_buffer()
    }

    /// Writes `buffer` there, and waits until it is on the medium.
    pub async fn write(
        &mut self,
        node: &mut Node<'_, H>,
        block: u64,
        buffer: Buffer,
    ) -> Result<Buffer, Error> {
        self.run(node, Io::write(block, buffer)).await.into_buffer()
    }

    /// Logs out, unless I/Os are under way, and disconnects. Their ends are dropped. It flushes nothing.
    ///
    /// It fails with [`Error::StrayWrite`] if the target may still be at a write.
    pub async fn close(mut self, node: &mut Node<'_, H>) -> Result<(), Error> {
        let mut outcome = Ok(());
        self.take_completions();
        if self.is_unsettled || self.queue.has_unanswered_write() {
            outcome = Err(Error::StrayWrite);
        } else if self.trouble().or(self.link.check(node).err()).is_none() && self.queue.is_quiet() {
            outcome = self.protocol.log_out(node, &mut self.link).await;
        }
        self.tear_down(node).await;
        outcome
    }

    async fn keep_up(&mut self, node: &mut Node<'_, H>) -> Result<(), Error> {
        // First, so that an answer that has come is never taken for a timeout.
        self.take_completions();
        if self.queue.awaits_writes() && self.link.is_established(node) {
            return Ok(());
        }
        self.link.check(node)?;
        self.protocol.serve(node, &mut self.link).await
    }

    fn lose(&mut self, cause: Error) {
        self.has_stray_write |= self.queue.has_unanswered_write();
        self.is_unsettled |= self.has_stray_write;
        self.state = State::Lost(cause);
        self.link.fail(cause);
        self.queue.stop();
    }

    /// Returns whether every buffer is back.
    async fn tear_down(&mut self, node: &mut Node<'_, H>) -> bool {
        self.link.close(node, drop).await;
        self.protocol.abandon(node).await;
        self.queue.reclaim(node).await
    }

    async fn reconnect(&mut self, node: &mut Node<'_, H>, cause: Error) {
        // In case this is dropped.
        self.state = State::Lost(cause);
        match self.log_in(node, true).await {
            Ok(()) => (self.state, self.reconnections) = (State::Up, self.reconnections.wrapping_add(1)),
            Err(cause) => {
                self.state = State::Down { cause, retry: node.now().saturating_add(RECONNECT_PAUSE) };
                if cause == Error::Changed {
                    self.queue.fail_all(cause);
                }
            }
        }
    }

    async fn log_in(&mut self, node: &mut Node<'_, H>, is_again: bool) -> Result<(), Error> {
        let DiskConfig { timeout, read_only, .. } = self.config;
        let has_stray_write = core::mem::take(&mut self.has_stray_write);
        let limits = Limits { depth: DEPTH, timeout, has_stray_write, read_only };
        let outcome = async {
            let mut geometry = self.protocol.log_in(node, &mut self.link, limits).await?;
            self.is_unsettled = false;
            geometry.read_only |= read_only;
            geometry.check()?;
            if is_again && !geometry.continues(&self.queue.geometry) {
                return Err(Error::Changed);
            }
            self.queue.start(node, &self.link, geometry).await
        }
        .await;
        if outcome.is_err() {
            self.tear_down(node).await;
        }
        outcome
    }
}
