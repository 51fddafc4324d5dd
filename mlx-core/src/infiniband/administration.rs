//! Asking the subnet administrator (SA) for routes and for membership of groups.

use core::task::Poll;
use core::time::Duration;

use mlx_regs::management::{
    AdministrationPacket, Attribute, MadStatus, ManagementClass, MemberRecord, Method, PathRecord,
};
use zerocopy::{IntoBytes, transmute};

use super::addresses::DEFAULT_PARTITION;
use super::management::{Management, local_path};
use super::{Group, InfinibandPort, LogicalState, Route, read};
use crate::dma::{Platform, PrivateSlice};
use crate::hal::Hal;
use crate::operation::take_turns;
use crate::rdma::{Gid, RdmaError};
use crate::{Device, Error, MemoryNeeds};

const SLOTS: usize = 32;
const INTERVAL: Duration = Duration::from_millis(500);
const ATTEMPTS: u8 = 10;

/// A record's bytes. None that is asked for has more.
type Data = [u8; 64];

/// A question that has been put to the subnet administrator, for [`Management::answer`].
///
/// It may be forgotten. An answer is kept until its place is needed, which takes 32 later questions.
#[derive(Debug)]
#[must_use]
pub struct Query<T> {
    id: u32,
    parse: fn(&[u8]) -> Result<T, Error>,
}

/// A port's part in a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Membership {
    /// It sends and receives, and keeps the group in being.
    Full = 1,
    /// It only sends, to a group that has full members.
    SendOnly = 4,
}

#[derive(Clone, Copy)]
struct Slot {
    id: u32,
    method: Method,
    attribute: Attribute,
    fields: u64,
    /// The question, and then the answer.
    data: Data,
    due: Duration,
    attempts: u8,
    outcome: Poll<Result<(), RdmaError>>,
}

pub(super) struct Queries {
    slots: PrivateSlice<Slot>,
    last_id: u32,
}

impl Queries {
    pub(super) const MEMORY: MemoryNeeds = MemoryNeeds::private(SLOTS * size_of::<Slot>(), 1);

    /// Ids follow `seed`, so that a late answer to an earlier run of the program is unlikely to fit.
    pub(super) fn new(platform: &Platform, seed: u32) -> Result<Self, Error> {
        let unused = Slot {
            id: seed,
            method: Method::GET,
            attribute: Attribute(0),
            fields: 0,
            data: [0; _],
            due: Duration::ZERO,
            attempts: 0,
            outcome: Poll::Ready(Err(RdmaError::QueryUnanswered)),
        };
        Ok(Self { slots: PrivateSlice::filled(platform, SLOTS, unused)?, last_id: seed })
    }

    fn start(
        &mut self,
        method: Method,
        attribute: Attribute,
        fields: u64,
        record: &[u8],
    ) -> Result<u32, Error> {
        let id = self.last_id.wrapping_add(1);
        let ended = self.slots.iter_mut().filter(|slot| slot.outcome.is_ready());
        let oldest = ended.max_by_key(|slot| id.wrapping_sub(slot.id));
        *oldest.ok_or(Error::Full { what: "unanswered queries", capacity: SLOTS })? = Slot {
            id,
            method,
            attribute,
            fields,
            data: read(record),
            due: Duration::ZERO,
            attempts: 0,
            outcome: Poll::Pending,
        };
        self.last_id = id;
        Ok(id)
    }

    /// Takes a response, and says whether it answers one of these queries.
    pub(super) fn accept(&mut self, packet: &AdministrationPacket) -> bool {
        let header = packet.mad_hdr();
        let is_answered = |slot: &&mut Slot| {
            slot.outcome.is_pending()
                && (header.tid(), header.method(), header.attr_id())
                    == (slot.id.into(), slot.method.response(), slot.attribute)
        };
        let Some(slot) = self.slots.iter_mut().find(is_answered) else { return false };
        match header.status() {
            MadStatus::BUSY => {}
            MadStatus::OK => (slot.data, slot.outcome) = (read(packet.data()), Poll::Ready(Ok(()))),
            status => slot.outcome = Poll::Ready(Err(RdmaError::QueryRefused(status))),
        }
        true
    }

    /// The next question to send, or to send again. Those that have had all their attempts end.
    pub(super) fn next_due(&mut self, now: Duration) -> Option<(AdministrationPacket, bool)> {
        for slot in self.slots.iter_mut().filter(|slot| slot.outcome.is_pending() && slot.due <= now) {
            if slot.attempts == ATTEMPTS {
                slot.outcome = Poll::Ready(Err(RdmaError::QueryUnanswered));
                continue;
            }
            (slot.attempts, slot.due) = (slot.attempts + 1, now.saturating_add(INTERVAL));
            let mut packet = AdministrationPacket::ZERO;
            let header = packet.mad_hdr_mut().set_base_version(1).set_class_version(2);
            header.set_mgmt_class(ManagementClass::ADMINISTRATION).set_method(slot.method);
            header.set_tid(slot.id.into()).set_attr_id(slot.attribute);
            packet.sa_hdr_mut().set_comp_mask(slot.fields);
            *packet.data_mut() = read(&slot.data);
            return Some((packet, slot.attempts > 1));
        }
        None
    }
}

/// An IPoIB group has its partition's key in its address (RFC 4391).
fn partition_of(group: Gid) -> u16 {
    match group.0 {
        [_, _, 0x40 | 0x60, 0x1b, high, low, ..] => u16::from_be_bytes([high, low]),
        _ => DEFAULT_PARTITION,
    }
}

/// The subnet administrator's client. A question is repeated for five seconds.
impl<H: Hal> Management<H> {
    /// Asks the way to the port with this address, in the default partition.
    pub fn find_route(&mut self, to: Gid) -> Result<Query<Route>, Error> {
        self.find_route_in(to, DEFAULT_PARTITION)
    }

    /// The same, in the partition with that key.
    pub fn find_route_in(&mut self, to: Gid, partition: u16) -> Result<Query<Route>, Error> {
        /// The two GIDs, that it must serve both ways, the number of paths and the partition.
        const FIELDS: u64 = 1 << 2 | 1 << 3 | 1 << 11 | 1 << 12 | 1 << 13;
        let mut record = PathRecord::ZERO;
        (*record.sgid_mut(), *record.dgid_mut()) = (self.active_port()?.gid.0, to.0);
        record.set_reversible(true).set_num_path(1).set_pkey(partition | 0x8000);
        self.ask(Method::GET, Attribute::PATH_RECORD, FIELDS, record.as_bytes(), Route::of)
    }

    /// Asks for another way to the end of `route`: from one of this port's LIDs to one of that's.
    pub fn find_alternate(
        &mut self,
        route: &Route,
        source_lid: u16,
        lid: u16,
    ) -> Result<Query<Route>, Error> {
        /// The two LIDs, that it must serve both ways, the number of paths and the partition.
        const FIELDS: u64 = 1 << 4 | 1 << 5 | 1 << 11 | 1 << 12 | 1 << 13;
        self.active_port()?;
        let mut record = PathRecord::ZERO;
        record
            .set_slid(source_lid)
            .set_dlid(lid)
            .set_reversible(true)
            .set_num_path(1)
            .set_pkey(route.partition);
        self.ask(Method::GET, Attribute::PATH_RECORD, FIELDS, record.as_bytes(), Route::between_lids)
    }

    /// Has the switches carry a group's datagrams to and from this port. If the group does not exist, a full
    /// member creates it with the settings of `like`. It is in the default partition, unless its address is IPoIB's
    /// and names another.
    ///
    /// Join again after [`Event::PortChanged`](crate::Event::PortChanged) and `LinkUp`.
    pub fn join(
        &mut self,
        group: Gid,
        part: Membership,
        like: Option<&Group>,
    ) -> Result<Query<Group>, Error> {
        /// The queue key, MTU, traffic class, rate, service level, flow label and hop limit.
        const SETTINGS: u64 = 1 << 2 | 3 << 4 | 1 << 6 | 3 << 8 | 7 << 12;
        const EXACTLY: u8 = 2 << 6;
        let mut record = like.map_or(MemberRecord::ZERO, |like| like.0);
        let (mtu, rate) = (record.mtu() & 0x3f, record.rate() & 0x3f);
        record.set_mtu(EXACTLY | mtu).set_rate(EXACTLY | rate).set_mlid(0);
        self.ask_about(group, part, Method::SET, record, like.map_or(0, |_| SETTINGS), Group::of)
    }

    /// Undoes [`join`](Self::join).
    pub fn leave(&mut self, group: Gid, part: Membership) -> Result<Query<()>, Error> {
        self.ask_about(group, part, Method::DELETE, MemberRecord::ZERO, 0, |_| Ok(()))
    }

    /// The answer, once [`serve`](Self::serve) has received it or given up.
    pub fn answer<T>(&self, query: &Query<T>) -> Poll<Result<T, Error>> {
        let Some(slot) = self.queries.slots.iter().find(|slot| slot.id == query.id) else {
            return Poll::Ready(Err(RdmaError::QueryUnanswered.into()));
        };
        slot.outcome.map(|outcome| outcome.map_err(Error::from).and_then(|()| (query.parse)(&slot.data)))
    }

    /// Serves until the answer is there. A subnet manager on this same port would not be stepped meanwhile.
    pub async fn wait_for<T>(&mut self, device: &mut Device<H>, query: Query<T>) -> Result<T, Error> {
        loop {
            self.serve(device).await?;
            if let Poll::Ready(answer) = self.answer(&query) {
                return answer;
            }
            take_turns().await;
        }
    }

    fn active_port(&self) -> Result<&InfinibandPort, Error> {
        let port = self
            .port()
            .ok_or(Error::Unsupported { feature: "subnet administration, as its link is RoCE" })?;
        Some(port).filter(|port| port.state == LogicalState::ACTIVE).ok_or(RdmaError::PortInactive.into())
    }

    fn ask_about<T>(
        &mut self,
        group: Gid,
        part: Membership,
        method: Method,
        mut record: MemberRecord,
        fields: u64,
        parse: fn(&[u8]) -> Result<T, Error>,
    ) -> Result<Query<T>, Error> {
        /// The two GIDs, the partition and the membership.
        const FIELDS: u64 = 1 << 0 | 1 << 1 | 1 << 7 | 1 << 16;
        RdmaError::check_address(matches!(group.0, [0xff, ..]), "the GID is not a group's")?;
        (*record.mgid_mut(), *record.port_gid_mut()) = (group.0, self.active_port()?.gid.0);
        record.set_pkey(partition_of(group)).set_join_state(part as u8);
        self.ask(method, Attribute::MEMBER_RECORD, fields | FIELDS, record.as_bytes(), parse)
    }

    fn ask<T>(
        &mut self,
        method: Method,
        attribute: Attribute,
        fields: u64,
        record: &[u8],
        parse: fn(&[u8]) -> Result<T, Error>,
    ) -> Result<Query<T>, Error> {
        let id = self.queries.start(method, attribute, fields, record)?;
        self.send_queries().map(|()| Query { id, parse })
    }

    pub(super) fn send_queries(&mut self) -> Result<(), Error> {
        let (now, Some(&port)) = (self.platform.now(), self.port()) else { return Ok(()) };
        while self.general.spare() > 0
            && let Some((packet, is_repeat)) = self.queries.next_due(now)
        {
            // The master may have changed, which raises no event.
            self.books.port_is_stale |= is_repeat;
            self.books.counters.repeated += u64::from(is_repeat);
            self.post(local_path(port.manager_lid, 1, port.manager_level), &transmute!(packet))?;
        }
        Ok(())
    }
}
