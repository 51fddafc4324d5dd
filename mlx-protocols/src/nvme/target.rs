//! A subsystem on RDMA: a link for each of its queues, and the transfers of their data.

use core::time::Duration;

use heapless::{Deque, Vec};
use mlx_core::hal::Hal;
use mlx_core::rdma::{Buffer, Completion, Outcome, RemoteRegion, Request};
use zerocopy::{FromBytes, IntoBytes};

use super::subsystem::{MOST_BUFFERS, MOST_ENTRIES, SMALLEST_BUFFER};
use super::wire::{Response, Submission, put, refusal};
use super::{Ending, Store, StoreError, Subsystem, TargetConfig, TargetEvent};
use crate::link::OWN_ID;
use crate::{Error, Incoming, Link, LinkConfig, Node};

/// The id of an RDMA read.
const FETCH_ID: u64 = 0;
/// After so many completions the next queue has its turn.
const TURN: usize = 4 * MOST_ENTRIES as usize;
/// A longer poll is the store's doing, and Keep Alives may have waited for it.
const STALL: Duration = Duration::from_millis(100);
/// A command takes two blocks, and half of the ring can stay taken. The rest allows for late acknowledgements.
const BLOCKS_AN_ENTRY: usize = 6;

/// An NVMe over Fabrics target with one namespace and `QUEUES` queues, of which a host takes two or more.
#[derive(Debug)]
pub struct Target<'a, H: Hal, S, const QUEUES: usize = 8> {
    subsystem: Subsystem<'a, S, QUEUES>,
    queues: [Queue<H>; QUEUES],
    port: Option<u16>,
}

#[derive(Debug)]
struct Queue<H: Hal> {
    link: Link<H>,
    is_open: bool,
    /// Whether it has the buffers of an admitted host. Before that it has a small one.
    has_share: bool,
    buffers: Vec<Buffer, MOST_BUFFERS>,
    /// The commands that wait for a buffer.
    waiting: Deque<Submission, { MOST_ENTRIES as usize }>,
    /// Those whose data is being read, which happens in order.
    fetching: Deque<Submission, MOST_BUFFERS>,
}

impl<'a, H: Hal, S: Store, const QUEUES: usize> Target<'a, H, S, QUEUES> {
    /// Starts to listen. The node needs a [connection](crate::NodeConfig::connections) for each queue, and some to spare.
    pub fn new(node: &mut Node<'_, H>, config: TargetConfig<'a>, store: S) -> Result<Self, Error> {
        let port = config.port;
        let subsystem = Subsystem::new(config, store, node.ip(), node.is_infiniband())?;
        node.listen(port)?;
        Ok(Self { subsystem, queues: [const { Queue::new() }; QUEUES], port: Some(port) })
    }

    /// Serves the node, [polls](Self::poll), and makes and ends connections. It fails only if the node does.
    pub async fn serve(&mut self, node: &mut Node<'_, H>) -> Result<(), Error> {
        node.serve().await?;
        let before = node.now();
        self.poll();
        let now = node.now();
        if now.saturating_sub(before) > STALL {
            self.subsystem.excuse(now - before);
        }
        for (place, queue) in self.queues.iter_mut().enumerate().filter(|(_, queue)| queue.is_open) {
            if let Some(share) = self.subsystem.share(place).filter(|_| !queue.has_share) {
                queue.has_share = true;
                queue.allocate(node, share);
                queue.start_waiting(place, &mut self.subsystem);
            }
            if self.subsystem.take_probe(place, now) {
                queue.probe();
            }
            let ending = queue.link.check(node).err().map(Ending::Link);
            if let Some(ending) = ending.or_else(|| self.subsystem.watch(place, now)) {
                self.subsystem.close(place, ending);
                queue.close(node).await;
            }
        }
        while let Some(incoming) = self.port.and_then(|port| node.next_request(port)) {
            if let Err(reason) = self.accept(node, incoming).await {
                node.reject(incoming, &private_data(reason));
            }
        }
        Ok(())
    }

    /// Carries out the commands that have come. A busy target may call it several times for each [`serve`](Self::serve).
    #[inline]
    pub fn poll(&mut self) {
        for (place, queue) in self.queues.iter_mut().enumerate().filter(|(_, queue)| queue.is_open) {
            // A flush is slow and ends the turn, since Linux waits only 5 s for the answer to a Keep Alive.
            let flushes = self.subsystem.flushes();
            for _ in 0..TURN {
                let Some(completion) = queue.link.poll() else { break };
                if let Err(error) = queue.complete(completion, place, &mut self.subsystem) {
                    queue.link.fail(error);
                }
                if self.subsystem.flushes() != flushes {
                    break;
                }
            }
        }
    }

    /// For [`Node::arm`]. Returns `true` if there is work.
    pub fn arm(&mut self) -> bool {
        self.queues.iter_mut().fold(false, |has_work, queue| has_work | queue.link.arm())
    }

    /// The oldest of the last eight events.
    pub fn next_event(&mut self) -> Option<TargetEvent> {
        self.subsystem.next_event()
    }

    /// What it serves.
    pub fn store(&self) -> &S {
        self.subsystem.store()
    }

    /// Stops listening, ends every connection, and flushes the store.
    pub async fn close(&mut self, node: &mut Node<'_, H>) -> Result<(), StoreError> {
        self.port.take().into_iter().for_each(|port| node.stop_listening(port));
        for (place, queue) in self.queues.iter_mut().enumerate() {
            self.subsystem.close(place, Ending::Dismissed);
            queue.close(node).await;
        }
        self.subsystem.flush()
    }

    /// Fails with the reason for a refusal.
    async fn accept(&mut self, node: &mut Node<'_, H>, incoming: Incoming) -> Result<(), u16> {
        let request = self.subsystem.check_request(node.request_data(&incoming))?;
        let place = self.subsystem.find_place(incoming.gid).ok_or(refusal::NO_RESOURCES)?;
        let queue = self.queues.get_mut(place).ok_or(refusal::NO_RESOURCES)?;
        queue.close(node).await;
        self.subsystem.open(place, &request, incoming.gid, node.now());
        let entries = request.last_entry.get() + 1;
        let blocks = (usize::from(entries) * BLOCKS_AN_ENTRY).next_power_of_two();
        let config = LinkConfig::new(entries.into(), size_of::<Submission>(), blocks);
        // After a failure the link is closed, and the next upkeep frees the place.
        queue.is_open = true;
        if queue.link.accept(node, incoming, config, &private_data(entries)).await.is_ok() {
            queue.allocate(node, (1, SMALLEST_BUFFER));
        }
        Ok(())
    }
}

/// The format, which is 0, and then an acceptance's number of receives or a refusal's reason.
fn private_data(value: u16) -> [u8; 32] {
    let mut data = [0; _];
    put(&mut data, 2, &value.to_le_bytes());
    data
}

impl<H: Hal> Queue<H> {
    const fn new() -> Self {
        Self {
            link: Link::new(),
            is_open: false,
            has_share: false,
            buffers: Vec::new(),
            waiting: Deque::new(),
            fetching: Deque::new(),
        }
    }

    async fn close(&mut self, node: &mut Node<'_, H>) {
        (self.is_open, self.has_share) = (false, false);
        self.buffers.clear();
        self.waiting.clear();
        self.fetching.clear();
        self.link.close(node, drop).await;
    }

    fn allocate(&mut self, node: &mut Node<'_, H>, (count, bytes): (usize, usize)) {
        match node.device().create_buffers(count, bytes) {
            Ok(buffers) => buffers.for_each(|buffer| self.keep(buffer)),
            Err(error) => self.link.fail(error),
        }
    }

    #[inline(always)]
    fn keep(&mut self, buffer: Buffer) {
        drop(self.buffers.push(buffer));
    }

    /// A write of no bytes needs no key, and fails if nobody acknowledges it.
    fn probe(&mut self) {
        let request = Request::write(b"", RemoteRegion { address: 0, length: 0, key: 0 }).id(OWN_ID);
        if let Err(error) = self.link.pair().and_then(|pair| Ok(pair.post(request)?)) {
            self.link.fail(error);
        }
    }

    #[inline(always)]
    fn complete<const QUEUES: usize>(
        &mut self,
        Completion { id, outcome, buffer, .. }: Completion,
        place: usize,
        subsystem: &mut Subsystem<'_, impl Store, QUEUES>,
    ) -> Result<(), Error> {
        match (outcome, buffer) {
            // Nothing is done for a host that has broken the protocol.
            _ if self.link.has_failed() => return Ok(()),
            (Ok(Outcome::Received(_)), Some(message)) => {
                let command = Submission::read_from_bytes(&message)
                    .or(Err(Error::Protocol("a command capsule is not 64 bytes long")))?;
                self.link.repost(message);
                return match self.buffers.pop() {
                    Some(buffer) => self.start(&command, buffer, place, subsystem),
                    None => (self.waiting.push_back(command))
                        .or(Err(Error::Protocol("it sent more commands than its queue holds"))),
                };
            }
            (Ok(Outcome::Done), Some(buffer)) if id == FETCH_ID => {
                self.finish_fetch(buffer, place, subsystem)?
            }
            (Ok(Outcome::Done), Some(buffer)) => self.keep(buffer),
            (Ok(Outcome::Done), None) => {}
            _ => return Err(Error::Protocol("it wrote with an immediate")),
        }
        if !self.waiting.is_empty() {
            self.start_waiting(place, subsystem);
        }
        Ok(())
    }

    /// Afterwards either no command waits or no buffer is free, so a new command overtakes none.
    #[inline(never)]
    fn start_waiting<const QUEUES: usize>(
        &mut self,
        place: usize,
        subsystem: &mut Subsystem<'_, impl Store, QUEUES>,
    ) {
        while !self.link.has_failed()
            && let Some(&command) = self.waiting.front()
            && let Some(buffer) = self.buffers.pop()
        {
            self.waiting.pop_front();
            if let Err(error) = self.start(&command, buffer, place, subsystem) {
                self.link.fail(error);
            }
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn start<S: Store, const QUEUES: usize>(
        &mut self,
        command: &Submission,
        mut buffer: Buffer,
        place: usize,
        subsystem: &mut Subsystem<'_, S, QUEUES>,
    ) -> Result<(), Error> {
        match Subsystem::<S, QUEUES>::check_command(command, buffer.capacity()) {
            Ok(length) => buffer.set_len(length)?,
            Err(status) => {
                self.keep(buffer);
                return self.respond(command, subsystem.refuse(place, command, status));
            }
        }
        if command.takes_data() && !buffer.is_empty() {
            return self.fetch(command, buffer);
        }
        match subsystem.execute(place, command, &mut buffer) {
            Some(response) if response.status == 0 && !buffer.is_empty() => {
                let mut batch = self.link.pair()?.batch()?;
                batch.post(Request::write(buffer, command.data()).id(OWN_ID).signalled(false))?;
                Ok(batch.post(response_request(command, &response))?)
            }
            response => {
                self.keep(buffer);
                self.respond(command, response)
            }
        }
    }

    #[inline(never)]
    fn fetch(&mut self, command: &Submission, buffer: Buffer) -> Result<(), Error> {
        // Each has a buffer, so there is room.
        let _ = self.fetching.push_back(*command);
        Ok(self.link.pair()?.post(Request::read(buffer, command.data()).id(FETCH_ID))?)
    }

    #[inline(never)]
    fn finish_fetch<const QUEUES: usize>(
        &mut self,
        mut buffer: Buffer,
        place: usize,
        subsystem: &mut Subsystem<'_, impl Store, QUEUES>,
    ) -> Result<(), Error> {
        let command = self.fetching.pop_front().ok_or(Error::Invalid("a read has completed twice"))?;
        let response = subsystem.execute(place, &command, &mut buffer);
        // After the Connect that admits it, the small buffer goes, and commands wait for the queue's share.
        if self.has_share || subsystem.share(place).is_none() {
            self.keep(buffer);
        }
        self.respond(&command, response)
    }

    #[inline(never)]
    fn respond(&mut self, command: &Submission, response: Option<Response>) -> Result<(), Error> {
        let Some(response) = response else { return Ok(()) };
        Ok(self.link.pair()?.post(response_request(command, &response))?)
    }
}

/// It closes the host's key if the command has asked for that.
#[inline(always)]
fn response_request<'a>(
    command: &Submission,
    response: &'a Response,
) -> Request<'a, mlx_core::rdma::Reliable> {
    let (message, data) = (response.as_bytes(), command.data());
    let invalidates = command.descriptor == Submission::KEYED_INVALIDATE && data.length != 0;
    let request =
        if invalidates { Request::send_and_invalidate(message, data) } else { Request::send(message) };
    request.id(OWN_ID).signalled(false)
}
