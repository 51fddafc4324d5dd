//! The neighbours of an IPoIB interface. Each is found in two steps: its link address by asking the link, and
//! then the route to its port by asking the subnet administrator.

use core::net::IpAddr;
use core::task::Poll;
use core::time::Duration;

use super::LinkAddress;
use super::link::{Link, Waiting, Way};
use crate::hal::Hal;
use crate::infiniband::{Management, Query, Route};
use crate::rdma::{DatagramAddress, Endpoint};

const INTERVAL: Duration = Duration::from_secs(1);
const QUESTIONS: u8 = 5;
/// How long an answer is believed. Then a neighbour that is in use is asked again, and any other is forgotten.
const LIFETIME: Duration = Duration::from_secs(30);

pub(super) struct Neighbour {
    ip: IpAddr,
    link: Option<LinkAddress>,
    /// With the address and the greatest length of its datagrams.
    route: Option<(Route, DatagramAddress, usize)>,
    query: Option<Query<Route>>,
    /// When to ask for the route, if that is needed.
    route_due: Option<Duration>,
    /// When to ask the link, and how often that has gone unanswered.
    due: Duration,
    questions: u8,
    used: Duration,
    waiting: Waiting,
}

impl Neighbour {
    pub(super) fn forget_route(&mut self) {
        (self.route, self.query, self.route_due) = (None, None, Some(Duration::ZERO));
    }

    pub(super) fn route(&self) -> Option<Route> {
        self.route.map(|route| route.0)
    }

    /// Where its packets go and how long they may be, and where they wait until that is known.
    pub(super) fn way(&mut self) -> (Option<Way>, &mut Waiting) {
        let way = |((route, to, mtu), link)| Way { to, mtu, neighbour: Some((link, route)) };
        (self.route.zip(self.link).map(way), &mut self.waiting)
    }
}

impl<H: Hal> Link<H> {
    /// Finds a neighbour's entry, or makes one, if need be in place of that which has been idle for longest.
    pub(super) fn neighbour(&mut self, ip: IpAddr) -> Option<&mut Neighbour> {
        let rank = |entry: &Option<Neighbour>| entry.as_ref().map(|entry| entry.used);
        let known =
            self.neighbours.iter().position(|entry| entry.as_ref().is_some_and(|entry| entry.ip == ip));
        let index = known.or_else(|| Some(self.neighbours.iter().map(rank).zip(0..).min()?.1))?;
        if let Some(other) = self.neighbours.get_mut(index)?.take_if(|entry| entry.ip != ip) {
            self.release(other.waiting, None);
        }
        self.has_work |= known.is_none();
        let entry = self.neighbours.get_mut(index)?.get_or_insert_with(|| Neighbour {
            ip,
            link: None,
            route: None,
            query: None,
            route_due: Some(Duration::ZERO),
            due: Duration::ZERO,
            questions: 0,
            used: Duration::ZERO,
            waiting: Waiting::new(),
        });
        entry.used = self.platform.now();
        Some(entry)
    }

    /// Notes who has an address. One that is not known is kept only if it is `wanted`.
    pub(super) fn learn(&mut self, ip: IpAddr, link: LinkAddress, wanted: bool) {
        if wanted {
            self.neighbour(ip);
        }
        let Some(entry) = self.neighbours.iter_mut().flatten().find(|entry| entry.ip == ip) else { return };
        if entry.link.replace(link) != Some(link) {
            entry.forget_route();
        } else if entry.questions > 0 {
            // Its port may have another LID by now.
            entry.route_due = Some(Duration::ZERO);
        }
        (entry.questions, entry.due) = (0, self.platform.now().saturating_add(LIFETIME));
        self.has_work = true;
    }

    /// Asks again at once for the addresses that an interface has had.
    pub(super) fn doubt(&mut self, link: LinkAddress) {
        let believed =
            self.neighbours.iter_mut().flatten().filter(|it| it.link == Some(link) && it.questions == 0);
        believed.for_each(|entry| entry.due = Duration::ZERO);
    }

    pub(super) fn serve_neighbours(&mut self, management: &mut Management<H>) {
        let (now, broadcast) = (self.platform.now(), self.broadcast().copied());
        for index in 0..self.neighbours.len() {
            let Some(place) = self.neighbours.get_mut(index) else { break };
            let is_over = |entry: &mut Neighbour| {
                now >= entry.due
                    && (entry.questions == QUESTIONS || now.saturating_sub(entry.used) >= LIFETIME)
            };
            if let Some(entry) = place.take_if(is_over) {
                self.release(entry.waiting, None);
                continue;
            }
            let (Some(entry), Some(broadcast)) = (place, broadcast) else { continue };
            // A question that has no buffer waits, so that one neighbour cannot use up another's attempts.
            let question = (now >= entry.due && self.lane.spare() > 0).then(|| {
                (entry.questions, entry.due) = (entry.questions + 1, now.saturating_add(INTERVAL));
                entry.ip
            });
            match (entry.link, entry.query.as_ref().map(|query| management.answer(query))) {
                (Some(link), None) if entry.route_due.is_some_and(|due| now >= due) => {
                    entry.query = management.find_route_in(link.gid, self.partition).ok();
                }
                (Some(link), Some(Poll::Ready(answer))) => {
                    let mut peer = Endpoint::new(link.gid, link.queue_pair);
                    peer.queue_key = broadcast.queue_key();
                    // A path may take more than the link's MTU, which is all that a neighbour is ready for.
                    let usable = |route: Route| {
                        let to = self.lane.pair.destination(route.to(peer)).ok()?;
                        Some((route, to, broadcast.mtu().min(route.mtu.into())))
                    };
                    let found = answer.ok().and_then(usable);
                    // Traffic outlasts a subnet manager.
                    (entry.route, entry.query) = (found.or(entry.route), None);
                    entry.route_due = entry.route.is_none().then(|| now.saturating_add(INTERVAL));
                    let (way, waiting) = entry.way();
                    let waiting = core::mem::take(waiting);
                    self.release(waiting, way);
                }
                _ => {}
            }
            question.into_iter().for_each(|ip| self.ask(ip));
        }
    }
}
