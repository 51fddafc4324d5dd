//! A connection with its NFS session: slots, credits, and the matching of replies to calls.
//!
//! On each connection the client is a new incarnation. The server ends the old one's session before it grants the new,
//! so a WRITE from a lost connection cannot land on top of a later one.

use core::fmt::Write;
use core::sync::atomic::{AtomicU32, Ordering};
use core::time::Duration;

use mlx_core::hal::Hal;

use super::ClientConfig;
use super::wire::calls::Call;
use super::wire::replies::{Results, Terms};
use super::wire::rpc::{self, Header, Reply};
use super::wire::xdr::Writer;
use super::wire::{Sequence, status};
use crate::{Error, Link, LinkConfig, Node, Remote};

/// Before a call that the server has put off is sent again.
pub(super) const BUSY_PAUSE: Duration = Duration::from_millis(100);
/// A loan, a call with the longest handle and a recall take 12 blocks of the send ring, and half the ring can be idle.
const BLOCKS_PER_CALL: usize = 32;

#[derive(Clone, Copy, Debug)]
struct Outstanding {
    xid: u32,
    tag: u8,
    sequence: Option<Sequence>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Slot {
    /// The last sequence number that the server has taken.
    number: u32,
    call: Option<Outstanding>,
}

#[derive(Debug)]
pub(super) struct Session<H: Hal, const DEPTH: usize> {
    pub(super) link: Link<H>,
    pub(super) config: ClientConfig,
    pub(super) terms: Terms,
    pub(super) longest_reply: usize,
    /// Tells this client from the program's others, which the server would take for its restarts.
    instance: u32,
    incarnation: u64,
    client: u64,
    slots: [Slot; DEPTH],
    usable_slots: usize,
    credits: u32,
    outstanding: u32,
    calls: u32,
}

impl<H: Hal, const DEPTH: usize> Session<H, DEPTH> {
    pub(super) fn new(config: ClientConfig, now: Duration) -> Self {
        static INSTANCES: AtomicU32 = AtomicU32::new(0);
        Self {
            link: Link::new(),
            config,
            terms: Terms::default(),
            longest_reply: 0,
            instance: INSTANCES.fetch_add(1, Ordering::Relaxed),
            incarnation: now.as_nanos() as u64,
            client: 0,
            slots: [Slot::default(); DEPTH],
            usable_slots: 0,
            credits: 0,
            outstanding: 0,
            calls: now.as_micros() as u32,
        }
    }

    pub(super) async fn open(&mut self, node: &mut Node<'_, H>) -> Result<(), Error> {
        let size = LinkConfig::new(DEPTH + 1, rpc::RECEIVE_BYTES, (DEPTH + 1) * BLOCKS_PER_CALL);
        let answer =
            self.link.connect(node, &Remote::Port(self.config.server), size, &rpc::PRIVATE_DATA).await?;
        self.longest_reply = rpc::longest_reply(&answer);
        self.slots.fill(Slot::default());
        (self.usable_slots, self.credits, self.outstanding) = (1, 1, 0);

        let deadline = node.now().saturating_add(self.config.timeout);
        loop {
            match self.create(node).await {
                Ok(true) => break,
                Err(error) if !status::is_passing(error) => return Err(error),
                _ if node.now() > deadline => return Err(Error::TimedOut("an NFS session")),
                _ => wait(node, BUSY_PAUSE).await?,
            }
        }
        self.usable_slots = DEPTH.min(self.terms.slots as usize);
        // The server opens no file before this.
        self.exchange(node, &Call::ReclaimComplete, |results| results.reclaim_complete()).await
    }

    /// Returns `false` if the server takes this incarnation for one that it knows, as a clock that starts at 0 can cause.
    async fn create(&mut self, node: &mut Node<'_, H>) -> Result<bool, Error> {
        let mut owner = heapless::String::<160>::new();
        // The GID tells hosts in different networks apart. A server refuses one user the name that another
        // has left behind. It all fits.
        let (user, group) = (self.config.user, self.config.group);
        let _ = write!(owner, "mlx {} {} {} {user}:{group}", node.ip(), node.gid(), self.instance);
        self.incarnation = self.incarnation.wrapping_add(1);
        let call = Call::ExchangeId { owner: owner.as_bytes(), incarnation: self.incarnation };
        let record = self.exchange(node, &call, |results| results.exchange_id()).await?;
        if !record.is_confirmed {
            let call =
                Call::CreateSession { client: record.client, number: record.number, slots: DEPTH as u32 };
            self.terms = self.exchange(node, &call, |results| results.create_session()).await?;
            self.client = record.client;
        }
        Ok(!record.is_confirmed)
    }

    /// Lets the server forget the client now, rather than when its lease has run out.
    pub(super) async fn destroy(&mut self, node: &mut Node<'_, H>) -> Result<(), Error> {
        self.exchange(node, &Call::DestroySession(self.terms.session), |results| results.destroy_session())
            .await?;
        self.exchange(node, &Call::DestroyClient(self.client), |results| results.destroy_client()).await
    }

    fn free_slot(&self) -> Option<usize> {
        let mut usable = self.slots.iter().take(self.usable_slots);
        usable.position(|slot| slot.call.is_none()).filter(|_| self.outstanding < self.credits)
    }

    pub(super) fn has_room(&self) -> bool {
        !self.link.has_failed() && self.free_slot().is_some()
    }

    /// Its reply will come with `tag`.
    pub(super) fn send(&mut self, call: &Call<'_>, tag: u8) -> Result<(), Error> {
        let free = self.free_slot().and_then(|index| Some(index as u32).zip(self.slots.get_mut(index)));
        let (index, slot) = free.ok_or(Error::Disconnected)?;
        self.calls = self.calls.wrapping_add(1);
        let xid = self.calls << 8 | index;
        let sequence = call.is_in_session().then(|| Sequence {
            session: self.terms.session,
            number: slot.number.wrapping_add(1),
            slot: index,
            highest_slot: self.terms.slots.min(DEPTH as u32).saturating_sub(1),
        });
        let mut writer = Writer::default();
        let header = Header { xid, credits: DEPTH as u32, user: self.config.user, group: self.config.group };
        call.encode(header, sequence, &mut writer);
        self.link.send(writer.bytes()?)?;
        slot.call = Some(Outstanding { xid, tag, sequence });
        self.outstanding += 1;
        Ok(())
    }

    /// The tag of the call that `message` answers, and its results after the SEQUENCE. The outer error ends the session.
    pub(super) fn receive<'a>(
        &mut self,
        message: &'a [u8],
    ) -> Result<(u8, Result<Results<'a>, Error>), Error> {
        const UNASKED: Error = Error::Protocol("an RPC reply answers no call");
        let reply = Reply::parse(message)?;
        let slot = self.slots.get_mut(usize::from(reply.xid as u8)).ok_or(UNASKED)?;
        let call = slot.call.take_if(|call| call.xid == reply.xid).ok_or(UNASKED)?;
        self.outstanding -= 1;
        // With none, nothing could ever be sent again.
        self.credits = reply.credits.max(1);
        let mut results = Results::of(reply)?;
        if let Some(sequence) = call.sequence {
            match results.sequence(sequence) {
                Ok(highest) => {
                    self.usable_slots = self.usable_slots.min((highest as usize).saturating_add(1))
                }
                Err(error) if status::is_passing(error) => return Ok((call.tag, Err(error))),
                Err(error) => return Err(error),
            }
            slot.number = sequence.number;
        }
        Ok((call.tag, Ok(results)))
    }

    /// Makes one call while no other is outstanding. If the session cannot go on afterwards, the link has failed.
    pub(super) async fn exchange<T>(
        &mut self,
        node: &mut Node<'_, H>,
        call: &Call<'_>,
        read: impl FnOnce(Results<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.send(call, 0).inspect_err(|&error| self.link.fail(error))?;
        let message = self.link.next_message(node, self.config.timeout, "the NFS server").await;
        let message = message.inspect_err(|&error| self.link.fail(error))?;
        let results = self.receive(&message).inspect_err(|&error| self.link.fail(error));
        let outcome = results.and_then(|(_, results)| read(results?));
        self.link.repost(message);
        if let Err(error @ Error::Protocol(_)) = outcome {
            self.link.fail(error);
        }
        outcome
    }
}

/// Serves the node for that long.
pub(super) async fn wait<H: Hal>(node: &mut Node<'_, H>, time: Duration) -> Result<(), Error> {
    let end = node.now().saturating_add(time);
    while node.now() < end {
        node.pause().await?;
    }
    Ok(())
}
