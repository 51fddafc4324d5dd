//! The multicast groups of an IPoIB interface: those that it receives, and those that it has lately sent to.

use core::net::IpAddr;
use core::task::Poll;
use core::time::Duration;

use super::link::{Link, Waiting, Way};
use super::wire;
use crate::hal::Hal;
use crate::infiniband::{Group, Management, Membership, Query};
use crate::rdma::management::set_queue_key;
use crate::rdma::{DatagramAddress, Gid};
use crate::{Device, Error};

/// The entries that are kept for groups that are only sent to.
const FOR_SENDING: usize = 4;
const RETRY: Duration = Duration::from_secs(1);
/// A sender is not told when a group ends or gets another LID, so it joins anew after this.
const SENDING_TIME: Duration = Duration::from_secs(30);

pub(super) struct Entry {
    gid: Gid,
    part: Membership,
    joined: Option<(Group, DatagramAddress)>,
    query: Option<Query<Group>>,
    /// When to try to join, or for a sender that has, when to leave.
    due: Duration,
    waiting: Waiting,
}

impl Entry {
    fn new(gid: Gid, part: Membership) -> Self {
        Self { gid, part, joined: None, query: None, due: Duration::ZERO, waiting: Waiting::new() }
    }

    pub(super) fn forget(&mut self) {
        (self.joined, self.query, self.due) = (None, None, Duration::ZERO);
    }

    /// Where its packets go and how long they may be, and where they wait until that is known.
    pub(super) fn way(&mut self) -> (Option<Way>, &mut Waiting) {
        (self.joined.map(|(group, to)| Way { to, mtu: group.mtu(), neighbour: None }), &mut self.waiting)
    }
}

impl<H: Hal> Link<H> {
    pub(super) fn broadcast(&self) -> Option<&Group> {
        Some(&self.groups.first()?.as_ref()?.joined.as_ref()?.0)
    }

    pub(super) fn join(&mut self, address: IpAddr) -> Result<(), Error> {
        let (gid, capacity) = (wire::group_of(address, self.partition), self.groups.len() - FOR_SENDING);
        let others =
            self.groups.iter().flatten().filter(|entry| entry.part == Membership::Full && entry.gid != gid);
        Error::check_room("multicast groups of an IPoIB interface", others.count() + 1, capacity)?;
        if let Some(entry) = self.group(gid).filter(|entry| entry.part != Membership::Full) {
            entry.part = Membership::Full;
            entry.forget();
        }
        Ok(())
    }

    /// Finds a group's entry, or makes one for sending, if need be in place of the oldest.
    pub(super) fn group(&mut self, gid: Gid) -> Option<&mut Entry> {
        let rank = |entry: &Option<Entry>| match entry {
            Some(entry) if entry.gid == gid => Some((0, Duration::ZERO)),
            None => Some((1, Duration::ZERO)),
            Some(entry) => (entry.part == Membership::SendOnly).then_some((2, entry.due)),
        };
        let (_, index) =
            self.groups.iter().zip(0..).filter_map(|(entry, index)| Some((rank(entry)?, index))).min()?;
        if let Some(other) = self.groups.get_mut(index)?.take_if(|entry| entry.gid != gid) {
            self.release(other.waiting, None);
        }
        let place: &mut Option<Entry> = self.groups.get_mut(index)?;
        self.has_work |= place.is_none();
        Some(place.get_or_insert_with(|| Entry::new(gid, Membership::SendOnly)))
    }

    /// Has the card deliver no group until it is joined again.
    pub(super) async fn detach_groups(&mut self, device: &mut Device<H>) -> Result<(), Error> {
        for entry in self.groups.iter().flatten() {
            device.leave_multicast(&mut self.lane.pair, entry.gid).await?;
        }
        Ok(())
    }

    pub(super) async fn serve_groups(
        &mut self,
        device: &mut Device<H>,
        management: &mut Management<H>,
    ) -> Result<(), Error> {
        for index in 0..self.groups.len() {
            let (now, like) = (self.platform.now(), self.broadcast().copied());
            let Some(place) = self.groups.get_mut(index) else { break };
            let Some(entry) = place else { continue };
            match entry.query.as_ref().map(|query| management.answer(query)) {
                Some(Poll::Ready(answer)) => {
                    let usable = |group: Group| Some((group, self.lane.pair.destination(group.path()).ok()?));
                    let joined = answer.ok().filter(|group| group.gid() == entry.gid).and_then(usable);
                    if let Some((group, _)) = joined.filter(|_| entry.part == Membership::Full) {
                        if index == 0 {
                            set_queue_key(device.control().await, &mut self.lane.pair, group.queue_key())
                                .await?;
                        }
                        device.join_multicast(&mut self.lane.pair, entry.gid).await?;
                    }
                    (entry.joined, entry.query) = (joined, None);
                    entry.due = now.saturating_add(if joined.is_some() { SENDING_TIME } else { RETRY });
                    let (way, waiting) = entry.way();
                    let waiting = core::mem::take(waiting);
                    place.take_if(|entry| entry.part == Membership::SendOnly && joined.is_none());
                    self.release(waiting, way);
                }
                Some(Poll::Pending) => {}
                None if now < entry.due => {}
                // The others take their settings from the broadcast group.
                None if entry.joined.is_none() && (index == 0 || like.is_some()) => {
                    let like = like.as_ref().filter(|_| entry.part == Membership::Full);
                    entry.query = management.join(entry.gid, entry.part, like).ok();
                }
                None if entry.joined.is_some() && entry.part == Membership::SendOnly => {
                    let _ = management.leave(entry.gid, entry.part);
                    *place = None;
                }
                None => {}
            }
        }
        Ok(())
    }
}
