//! One reliable connection, with its receives, and the reason for its end.

use core::time::Duration;

use heapless::Deque;
use mlx_core::hal::Hal;
use mlx_core::infiniband::RejectReason;
use mlx_core::rdma::{
    Access, Buffer, Completion, Idle, Outcome, QueuePair, QueuePairConfig, Reliable, RemoteRegion, Request,
};

use crate::node::{Connection, Progress, Realm};
use crate::{Error, Incoming, Loan, Node, Remote};

/// For finding the peer and its answer together. The connection manager repeats a request for 18 seconds.
pub(crate) const CONNECT_PATIENCE: Duration = Duration::from_secs(20);
const STALE_PAUSE: Duration = Duration::from_secs(1);
/// A recall waits behind earlier sends, for as long as those are repeated.
const RECALL_PATIENCE: Duration = Duration::from_secs(30);
/// The id of the link's own requests and receives.
pub(crate) const OWN_ID: u64 = u64::MAX;
const RECALL_ID: u64 = u64::MAX - 1;
pub(crate) const SMALLEST_MTU: u16 = 256;

/// The size of a [`Link`].
#[derive(Clone, Copy, Debug)]
pub struct LinkConfig {
    /// How many messages the peer can send before the first is [reposted](Link::repost).
    pub receives: usize,
    /// The longest of them.
    pub receive_bytes: usize,
    /// The send ring, in blocks of 64 bytes. Unsignalled requests can keep half of it.
    pub send_depth: usize,
    /// See [`QueuePairConfig::receiver_retries`]. The default has no limit, since the protocols have timeouts.
    pub receiver_retries: Option<u8>,
}

impl LinkConfig {
    /// With those sizes.
    pub const fn new(receives: usize, receive_bytes: usize, send_depth: usize) -> Self {
        Self { receives, receive_bytes, send_depth, receiver_retries: None }
    }
}

/// An RC QP that the connection manager has connected. It can be closed and connected again.
///
/// Whatever goes wrong is kept until [`check`](Self::check) is asked, so the datapath has no errors to pass on.
pub struct Link<H: Hal> {
    pair: Option<QueuePair<H, Reliable>>,
    connection: Option<Connection>,
    failure: Option<Error>,
    /// It outlasts connections, and so do the keys in it.
    pub(crate) realm: Option<Realm>,
    /// Messages that came while [`take_back`](Self::take_back) waited.
    held: Deque<Completion, 4>,
}

impl<H: Hal> Link<H> {
    /// A closed link.
    pub const fn new() -> Self {
        Self { pair: None, connection: None, failure: None, realm: None, held: Deque::new() }
    }

    /// One that was connected step by step.
    #[cfg(feature = "rds")]
    pub(crate) fn of(pair: QueuePair<H, Reliable>, connection: Connection) -> Self {
        Self { pair: Some(pair), connection: Some(connection), ..Self::new() }
    }

    /// Ends any earlier connection, and connects within 20 seconds. Returns the private data of the peer's answer.
    pub async fn connect(
        &mut self,
        node: &mut Node<'_, H>,
        remote: &Remote,
        config: LinkConfig,
        data: &[u8],
    ) -> Result<[u8; 196], Error> {
        self.close(node, drop).await;
        let deadline = node.now().saturating_add(CONNECT_PATIENCE);
        let mut route = node.find_route(remote, deadline).await?;
        let mut idle = self.idle_pair(node, config).await?;
        route.mtu = route.mtu.min(idle.endpoint().mtu);
        let mut connection = node.ask(&idle, (remote, &route), data)?;
        loop {
            match node.progress(connection)? {
                Progress::Asking if node.now() <= deadline => node.pause().await?,
                Progress::Asking => return Err(UNANSWERED),
                Progress::Rejected(RejectReason::INVALID_MTU) if route.mtu > SMALLEST_MTU => {
                    route.mtu /= 2;
                    connection = node.ask(&idle, (remote, &route), data)?;
                }
                // The peer still knows an earlier QP of this number. Without room for another, it has to forget.
                Progress::Rejected(RejectReason::STALE_CONN) if node.now() + STALE_PAUSE < deadline => {
                    let resume = node.now() + STALE_PAUSE;
                    while node.now() < resume {
                        node.pause().await?;
                    }
                    if let Ok(other) = self.idle_pair(node, config).await {
                        idle = other;
                    }
                    connection = node.ask(&idle, (remote, &route), data)?;
                }
                _ => break check_connection(node, connection)?,
            }
        }
        let answer = padded(node.peer_data(connection));
        self.pair = Some(node.confirm(connection, idle).await?);
        self.connection = Some(connection);
        Ok(answer)
    }

    /// Ends any earlier connection, and accepts a request; or refuses it, if that fails. Send only once the link
    /// [is established](Self::is_established), or a message has come.
    pub async fn accept(
        &mut self,
        node: &mut Node<'_, H>,
        incoming: Incoming,
        config: LinkConfig,
        data: &[u8],
    ) -> Result<(), Error> {
        self.close(node, drop).await;
        let connection = incoming.connection;
        let accepted = match self.idle_pair(node, config).await {
            Ok(idle) => node.accept(connection, idle, data).await,
            Err(error) => Err(error),
        };
        self.pair = Some(accepted.inspect_err(|_| node.disconnect(connection))?);
        self.connection = Some(connection);
        Ok(())
    }

    async fn idle_pair(
        &mut self,
        node: &mut Node<'_, H>,
        config: LinkConfig,
    ) -> Result<QueuePair<H, Reliable, Idle>, Error> {
        if self.realm.as_ref().is_none_or(|realm| realm.generation != node.generation()) {
            self.realm = Some(node.create_realm().await?);
        }
        idle_pair(node, self.realm.as_ref(), config).await
    }

    /// Whether the peer has confirmed the connection, and it has not ended.
    pub fn is_established(&self, node: &Node<'_, H>) -> bool {
        self.connection.is_some_and(|connection| node.progress(connection) == Ok(Progress::Established))
    }

    /// Fails if the link is closed, or has to be, as far as [`poll`](Self::poll) and [`Node::serve`] have seen.
    pub fn check(&self, node: &Node<'_, H>) -> Result<(), Error> {
        let connection = self.connection.ok_or(Error::Disconnected)?;
        // A recovery explains whatever else has failed.
        node.progress(connection)?;
        self.failure.map_or_else(|| check_connection(node, connection), Err)
    }

    /// Makes [`check`](Self::check) fail with `error`, unless it has an earlier one.
    #[cold]
    pub fn fail(&mut self, error: impl Into<Error>) {
        self.failure.get_or_insert(error.into());
    }

    /// Whether a request has failed, or [`fail`](Self::fail) was called.
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Ends the connection. `returned` gets what was not polled, unless the card has failed and is not recovered yet.
    pub async fn close(&mut self, node: &mut Node<'_, H>, mut returned: impl FnMut(Completion)) {
        let returned: &mut dyn FnMut(Completion) = &mut returned;
        self.end(node, returned).await;
    }

    async fn end(&mut self, node: &mut Node<'_, H>, returned: &mut dyn FnMut(Completion)) {
        self.failure = None;
        while let Some(completion) = self.held.pop_front() {
            returned(completion);
        }
        if let Some(connection) = self.connection.take() {
            node.disconnect(connection);
        }
        if let Some(mut pair) = self.pair.take()
            && !pair.salvage(&mut *returned)
        {
            drop(node.device().reset(pair, returned).await);
        }
    }

    /// The queue pair, to post to. The two highest ids are the link's own.
    #[inline]
    pub fn pair(&mut self) -> Result<&mut QueuePair<H, Reliable>, Error> {
        self.pair.as_mut().ok_or(Error::Disconnected)
    }

    /// Sends up to 988 bytes inline. It has a completion only if it fails.
    pub fn send(&mut self, message: &[u8]) -> Result<(), Error> {
        Ok(self.pair()?.post(Request::send(message).id(OWN_ID).signalled(false))?)
    }

    /// The next completion. One that has failed is given too, for its buffer.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion> {
        if self.held.is_empty() { self.poll_card() } else { self.held.pop_front() }
    }

    #[inline(always)]
    fn poll_card(&mut self) -> Option<Completion> {
        match self.pair.as_mut()?.poll() {
            Ok(completion) => {
                if let Some(Completion { outcome: Err(failure), .. }) = completion {
                    self.fail(failure);
                }
                completion
            }
            Err(error) => {
                self.fail(error);
                None
            }
        }
    }

    /// Offers a message's buffer for another.
    #[inline(always)]
    pub fn repost(&mut self, buffer: Buffer) {
        if let Some(Err(refused)) = self.pair.as_mut().map(|pair| pair.receive(OWN_ID, buffer)) {
            self.fail(refused.error);
        }
    }

    /// For [`Node::arm`]. Returns `true` if there is something to poll, or a failure to see to.
    pub fn arm(&mut self) -> bool {
        let has_work = self.has_failed() || !self.held.is_empty();
        self.pair.as_mut().is_some_and(|pair| has_work || pair.arm().unwrap_or(true))
    }

    /// Serves the node until a message comes, which must then be [reposted](Self::repost). Other completions are
    /// dropped. `what` names the message in a timeout's error.
    pub async fn next_message(
        &mut self,
        node: &mut Node<'_, H>,
        patience: Duration,
        what: &'static str,
    ) -> Result<Buffer, Error> {
        let deadline = node.now().saturating_add(patience);
        loop {
            let is_late = node.now() > deadline;
            while let Some(completion) = self.poll() {
                if let (Ok(Outcome::Received(_)), Some(message)) = (completion.outcome, completion.buffer) {
                    return Ok(message);
                }
            }
            self.check(node)?;
            if is_late {
                return Err(Error::TimedOut(what));
            }
            node.pause().await?;
        }
    }

    /// Opens `buffer` to the peer, ahead of the next message.
    pub fn lend(&mut self, loan: &mut Loan, buffer: Buffer, access: Access) -> Result<RemoteRegion, Error> {
        let key = loan.key()?;
        self.pair()?.change_key(key.lend(buffer, access).id(OWN_ID).signalled(false))?;
        Ok(key.remote())
    }

    /// Closes it again, and serves the node until the card has. Messages are kept, and other completions dropped.
    pub async fn take_back(&mut self, node: &mut Node<'_, H>, loan: &mut Loan) -> Result<Buffer, Error> {
        let (key, deadline) = (loan.key()?, node.now().saturating_add(RECALL_PATIENCE));
        self.pair()?.recall(RECALL_ID, key)?;
        loop {
            let is_late = node.now() > deadline;
            while let Some(completion) = self.poll_card() {
                if let Ok(Outcome::Received(_)) = completion.outcome {
                    self.held
                        .push_back(completion)
                        .map_err(|_| Error::Protocol("too many unasked messages"))?;
                }
            }
            self.check(node)?;
            match key.take() {
                Some(buffer) => return Ok(buffer),
                None if is_late => return Err(Error::TimedOut("a key to close")),
                None => node.pause().await?,
            }
        }
    }
}

const UNANSWERED: Error = Error::TimedOut("the peer's connection manager");

pub(crate) fn check_connection<H: Hal>(node: &Node<'_, H>, connection: Connection) -> Result<(), Error> {
    match node.progress(connection)? {
        Progress::Asking | Progress::Accepted | Progress::Established => Ok(()),
        Progress::Rejected(reason) => {
            Err(Error::Rejected { reason, data: padded(node.peer_data(connection)) })
        }
        Progress::Unanswered => Err(UNANSWERED),
        Progress::Unreachable => Err(Error::Unreachable),
        Progress::Ended => Err(Error::Disconnected),
    }
}

fn padded<const N: usize>(data: &[u8]) -> [u8; N] {
    core::array::from_fn(|index| data.get(index).copied().unwrap_or(0))
}

pub(crate) async fn idle_pair<H: Hal>(
    node: &mut Node<'_, H>,
    realm: Option<&Realm>,
    config: LinkConfig,
) -> Result<QueuePair<H, Reliable, Idle>, Error> {
    let settings = QueuePairConfig::reliable()
        .send_depth(config.send_depth)
        .receive_depth(config.receives)
        .receiver_retries(config.receiver_retries);
    let mut idle = node.create_pair(realm, settings).await?;
    for buffer in node.device().create_buffers(config.receives, config.receive_bytes)? {
        idle.receive(OWN_ID, buffer)?;
    }
    Ok(idle)
}

impl<H: Hal> Default for Link<H> {
    fn default() -> Self {
        Self::new()
    }
}

impl<H: Hal> core::fmt::Debug for Link<H> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Link").field("pair", &self.pair).field("failure", &self.failure).finish()
    }
}
