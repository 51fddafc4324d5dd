//! What is known of each id.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use mlx_core::infiniband::{ConnectionId, Offer, Route, Terms};

use super::Id;
use super::event::Event;
use crate::abi::*;
use crate::boundary::{Errno, INVALID, Result, ensure};
use crate::verbs::object::Alive;

/// Linux's usual range.
const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;

/// An id's address in memory.
pub(super) type Key = usize;
/// A port space and a port.
pub(super) type Port = (u32, u16);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Idle,
    Bound,
    Listening,
    Resolving,
    Resolved,
    Routed,
    /// This side has asked; the peer has answered.
    Asking,
    Answered,
    /// The peer has asked; this side has accepted.
    Asked,
    Accepted,
    Connected,
    Ended,
}

pub(super) struct Record {
    pub(super) id: Alive<Id>,
    pub(super) stage: Stage,
    pub(super) source: Option<SocketAddr>,
    pub(super) destination: Option<SocketAddr>,
    pub(super) route: Option<Route>,
    pub(super) connection: Option<ConnectionId>,
    /// This side's, and the peer's once it has spoken.
    pub(super) offer: Offer,
    pub(super) terms: Option<Terms>,
    pub(super) traffic_class: u8,
    pub(super) timeout: Option<u8>,
    pub(super) shares_port: bool,
    /// Each with whether its queue pair is attached.
    pub(super) groups: Vec<(IpAddr, bool)>,
}

#[derive(Default)]
pub(crate) struct Ids {
    pub(super) records: HashMap<Key, Record>,
    pub(super) by_connection: HashMap<ConnectionId, Key>,
    pub(super) listeners: HashMap<Port, Key>,
    pub(super) resolving: BTreeSet<Key>,
    bound: BTreeSet<(Port, Key)>,
}

/// A number that an earlier run of the program is unlikely to have had.
fn random() -> u64 {
    RandomState::new().hash_one(0)
}

impl Record {
    pub(super) fn new(id: Alive<Id>) -> Self {
        Self {
            id,
            stage: Stage::Idle,
            source: None,
            destination: None,
            route: None,
            connection: None,
            offer: Offer { first_packet: random() as u32 & 0xff_ffff, ..Offer::default() },
            terms: None,
            traffic_class: 0,
            timeout: None,
            shares_port: false,
            groups: Vec::new(),
        }
    }

    pub(super) fn port(&self) -> Option<Port> {
        Some((self.id.c.ps, self.source?.port()))
    }
}

impl Ids {
    pub(super) fn of(&mut self, id: &Id) -> Result<&mut Record> {
        self.records.get_mut(&id.key()).ok_or(INVALID)
    }

    /// The record of an id that is at one of those stages.
    pub(super) fn at(&mut self, id: &Id, stages: &[Stage]) -> Result<&mut Record> {
        self.of(id).and_then(|record| ensure(stages.contains(&record.stage), INVALID).map(|()| record))
    }

    pub(super) fn holders(&self, port: Port) -> impl Iterator<Item = &Record> {
        self.bound.range((port, 0)..=(port, Key::MAX)).filter_map(|(_, key)| self.records.get(key))
    }

    /// Gives the id that port, or with 0 a free one.
    pub(super) fn claim_port(&mut self, id: &Id, wanted: u16) -> Result<u16> {
        let (space, shares) = (id.c.ps, self.of(id)?.shares_port);
        let port = if wanted == 0 {
            let ports = EPHEMERAL_PORTS.cycle().skip(random() as usize % EPHEMERAL_PORTS.len());
            let free =
                ports.take(EPHEMERAL_PORTS.len()).find(|&port| self.holders((space, port)).next().is_none());
            free.ok_or(Errno(libc::EADDRNOTAVAIL))?
        } else {
            let allows = |other: &Record| shares && other.shares_port && other.stage != Stage::Listening;
            ensure(self.holders((space, wanted)).all(allows), Errno(libc::EADDRINUSE)).map(|()| wanted)?
        };
        self.bound.insert(((space, port), id.key()));
        Ok(port)
    }

    pub(super) fn remove(&mut self, key: Key) -> Option<Record> {
        let record = self.records.remove(&key)?;
        self.resolving.remove(&key);
        record.connection.into_iter().for_each(|connection| _ = self.by_connection.remove(&connection));
        record.port().into_iter().for_each(|port| _ = self.bound.remove(&(port, key)));
        self.listeners.retain(|_, listener| *listener != key);
        Some(record)
    }

    pub(crate) fn tell_of_removal(&self) {
        for record in self.records.values().filter(|record| !record.id.c.verbs.get().is_null()) {
            Event::new(record.id, RDMA_CM_EVENT_DEVICE_REMOVAL, 0).post();
        }
    }
}
