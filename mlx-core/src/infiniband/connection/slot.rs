//! The state of one connection, and what this side's own calls and its timers do to it.

use core::time::Duration;

use mlx_fabric::Mad;
use mlx_regs::connection::{
    AlternatePathReply, AlternateStatus, Concerning, ConnectDelay, ConnectMessage, ConnectReject, Disconnect,
    LookUpReply, LookUpStatus, RejectReason,
};
use mlx_regs::management::MadHeader;
use zerocopy::{Immutable, IntoBytes};

use super::ConnectionEvent as Event;
use super::messages::{self, LONGEST_WAIT, RESPONSE_TIMEOUT, RETRIES, time};
use crate::infiniband::{ManagementCounters, Route, read};
use crate::rdma::{Endpoint, Gid, Path, Patience, RdmaError, SourceAddress, Watch};

/// How long the program has to answer a peer.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    /// This side has asked; the peer has answered, and the program has yet to confirm.
    Asking,
    Answered,
    /// The peer has asked; the program has accepted, and the peer has yet to confirm.
    Asked,
    Accepted,
    Established,
    Closing,
    /// This side has asked for a datagram service; the peer has.
    LookingUp,
    LookedUp,
    /// Its place may be taken. Until then it can repeat its last message.
    Closed,
}

/// Where a message that starts an exchange stands. Only so many go to a peer at once, so that its ring holds them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pacing {
    Free,
    Queued,
    /// It counts until it is answered, or until then, lest a dead peer hold others up.
    InWindow(Duration),
}

/// What a message or a request waits for before it can go to the peer or the program.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Obstacle {
    /// A call that has the device at hand.
    Device,
    /// The answer to ARP or a neighbour solicitation.
    Neighbour,
    /// Its turn to ask that.
    Questions,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Proposal {
    Sent,
    /// The peer has agreed to this side's.
    Granted,
    Received,
}

pub(super) struct Slot {
    pub(super) state: State,
    pub(super) id: u32,
    pub(super) remote_id: u32,
    /// This side's GUID, and the peer's.
    pub(super) guids: (u64, u64),
    pub(super) tid: u64,
    pub(super) service: u64,
    pub(super) own: SourceAddress,
    /// To the peer's connection manager, and to its queue pair. Only the second has the MAC address.
    pub(super) manager: Route,
    pub(super) route: Route,
    pub(super) alternate: Option<Route>,
    pub(super) proposal: Option<(Proposal, Route)>,
    pub(super) patience: Patience,
    pub(super) own_pair: u32,
    pub(super) peer_pair: u32,
    /// Where this side's packets start, and the peer's. Each side chooses for the other.
    pub(super) first_packets: (u32, u32),
    /// How many reads the peer may ask for at once, and how many it answers.
    pub(super) peer_reads: (u8, u8),
    /// The queue pair, with which the connection ends.
    pub(super) watched: Option<Watch>,
    /// What gets its events, if the program does not.
    pub(super) owner: Option<Watch>,
    pub(super) is_connected: bool,
    /// Whether the queue pair is yet to be moved to the error state.
    pub(super) must_stop: bool,
    /// The same for the queue pair of an earlier connection here, which the program can no longer disconnect.
    pub(super) orphan: Option<(u32, Watch)>,
    /// Whether the peer has asked for more time to answer the message. As in Linux, it can do that once.
    pub(super) is_delayed: bool,
    pub(super) data: heapless::Vec<u8, 216>,
    pub(super) news: Option<Event>,
    pub(super) news_of_alternate: Option<Event>,
    /// The last message, and whether it waits to be sent.
    pub(super) message: Mad,
    pub(super) unsent: bool,
    pub(super) pacing: Pacing,
    pub(super) obstacle: Option<Obstacle>,
    pub(super) due: Duration,
    pub(super) interval: Duration,
    pub(super) retries: u8,
    /// How often the message has been repeated.
    repeats: u8,
}

impl Slot {
    pub(super) fn new(id: u32, guid: u64, own: SourceAddress, route: Route) -> Self {
        Self {
            state: State::Closed,
            id,
            remote_id: 0,
            guids: (guid, 0),
            tid: id.into(),
            service: 0,
            own,
            manager: route,
            route,
            alternate: None,
            proposal: None,
            patience: Patience::NONE,
            own_pair: 0,
            peer_pair: 0,
            first_packets: (0, 0),
            peer_reads: (0, 0),
            watched: None,
            owner: None,
            is_connected: false,
            must_stop: false,
            orphan: None,
            is_delayed: false,
            data: heapless::Vec::new(),
            news: None,
            news_of_alternate: None,
            message: [0; _],
            unsent: false,
            pacing: Pacing::Free,
            obstacle: None,
            due: Duration::MAX,
            interval: time(RESPONSE_TIMEOUT),
            retries: RETRIES,
            repeats: 0,
        }
    }

    pub(super) fn ids(&self) -> Disconnect {
        *{ Disconnect::ZERO }.set_local_comm_id(self.id).set_remote_comm_id(self.remote_id)
    }

    pub(super) fn keep(&mut self, data: &[u8]) {
        self.data = heapless::Vec::from_slice(data).unwrap_or_default();
    }

    pub(super) fn take_news(&mut self) -> Option<Event> {
        self.news.take().or_else(|| self.news_of_alternate.take())
    }

    pub(super) fn lacks_mac(&self) -> bool {
        self.own.roce && !self.route.mac.is_unicast()
    }

    /// Whether the peer has asked, and the program has yet to hear of it.
    pub(super) fn is_unheard(&self) -> bool {
        matches!(self.state, State::Asked | State::LookedUp) && self.news.is_some()
    }

    pub(super) fn is_over(&self) -> bool {
        self.state == State::Closed && self.news.is_none() && !self.unsent && !self.has_pair_to_stop()
    }

    pub(super) fn has_pair_to_stop(&self) -> bool {
        self.must_stop || self.orphan.is_some()
    }

    /// The connected queue pair, which is then no longer this slot's.
    pub(super) fn release_queue_pair(&mut self) -> Option<(u32, Watch)> {
        let pair = self.watched.take().filter(|pair| self.is_connected && !pair.has_ended());
        (self.must_stop, self.is_connected) = (false, false);
        pair.map(|pair| (self.own_pair, pair))
    }

    /// When its timers next have something to do.
    pub(super) fn alarm(&self) -> Option<Duration> {
        match (self.pacing, self.state, self.proposal) {
            (Pacing::InWindow(until), ..) => Some(until),
            (Pacing::Queued, ..) | (_, State::Closed, _) => None,
            (_, State::Established, None | Some((Proposal::Granted, _))) => None,
            _ => Some(self.due),
        }
    }

    /// Each way to the peer that is known.
    pub(super) fn routes(&self) -> impl Iterator<Item = &Route> + Clone {
        let proposed = self.proposal.as_ref().filter(|it| it.0 == Proposal::Sent).map(|it| &it.1);
        let others = self.alternate.iter().flat_map(|alternate| [alternate, &self.route]);
        proposed.into_iter().chain([&self.manager]).chain(others)
    }

    /// Where the message goes. A connection may have migrated unseen, so repeats take each way in turn.
    pub(super) fn way(&self) -> Path {
        let route = self.routes().cycle().nth(self.repeats.into()).unwrap_or(&self.manager);
        messages::to_manager(&Route { mac: self.route.mac, ..*route })
    }

    /// The path to the peer's queue pair along `route`.
    pub(super) fn path(&self, route: &Route) -> Path {
        let mut peer = Endpoint::new(Gid::default(), self.peer_pair);
        (peer.mtu, peer.first_packet, peer.reads) = (self.route.mtu, self.first_packets.1, self.peer_reads.1);
        // The queue pair's address may be from before the port's LID last changed.
        let source_lid = if route.source_lid == self.own.lid { 0 } else { route.source_lid };
        let mut path = Route { source_lid, ..*route }.to(peer);
        let timeout = if *route == self.route { 0 } else { path.patience.timeout };
        path.patience = Patience { timeout: timeout.max(self.patience.timeout), ..self.patience };
        path
    }

    pub(super) fn last_said(&self) -> ConnectMessage {
        ConnectMessage(read::<MadHeader>(&self.message).attr_id().0)
    }

    pub(super) fn say(&mut self, kind: ConnectMessage, body: &(impl IntoBytes + Immutable), state: State) {
        (self.message, self.unsent, self.state) = (messages::datagram(kind, self.tid, body), true, state);
        (self.pacing, self.repeats, self.is_delayed) = (Pacing::Free, 0, false);
    }

    /// Starts an exchange, whose timer runs once it is its turn.
    pub(super) fn ask(&mut self, kind: ConnectMessage, body: &(impl IntoBytes + Immutable), state: State) {
        self.say(kind, body, state);
        (self.pacing, self.retries) = (Pacing::Queued, RETRIES);
        self.interval = messages::interval(self.patience.timeout);
    }

    /// The last message has been answered.
    pub(super) fn fall_silent(&mut self) {
        (self.unsent, self.pacing) = (false, Pacing::Free);
    }

    /// Asks the peer to wait for the program.
    pub(super) fn delay(&mut self, concerning: Concerning) {
        let mut delay = ConnectDelay::ZERO;
        delay.set_local_comm_id(self.id).set_remote_comm_id(self.remote_id).set_message_mraed(concerning);
        self.say(ConnectMessage::DELAY, delay.set_service_timeout(LONGEST_WAIT), self.state);
    }

    /// Ends it. The program hears of that only if it knows of the connection.
    pub(super) fn close(&mut self, news: Event) {
        self.fall_silent();
        (self.news, self.state) = ((!self.is_unheard()).then_some(news), State::Closed);
        (self.proposal, self.news_of_alternate) = (None, None);
    }

    /// As [`close`](Self::close), and has the queue pair flush its requests.
    pub(super) fn fail(&mut self, news: Event) {
        self.close(news);
        self.must_stop = self.is_connected;
    }

    pub(super) fn reject(&mut self, reason: RejectReason, data: [u8; 148]) {
        if self.state == State::LookedUp {
            return self.answer_look_up({ LookUpReply::ZERO }.set_status(LookUpStatus::REJECT), read(&data));
        }
        let mut rejection = ConnectReject::ZERO;
        rejection.set_local_comm_id(self.id).set_remote_comm_id(self.remote_id).set_reason(reason);
        rejection.set_message_rejected(match self.state {
            State::Asked => Concerning::REQUEST,
            State::Answered => Concerning::REPLY,
            _ => Concerning::OTHER,
        });
        // A peer that has not given its id finds the connection by this.
        if reason == RejectReason::TIMEOUT {
            *rejection.set_rejected_info_length(8).ari_mut() = read(&self.guids.0.to_be_bytes());
        }
        *rejection.private_data_mut() = data;
        self.say(ConnectMessage::REJECT, &rejection, State::Closed);
        (self.news, self.news_of_alternate) = (None, None);
    }

    pub(super) fn answer_look_up(&mut self, reply: &mut LookUpReply, data: [u8; 136]) {
        *reply.set_requestid(self.remote_id).set_serviceid(self.service).private_data_mut() = data;
        self.say(ConnectMessage::FOUND, reply, State::Closed);
        self.news = None;
    }

    pub(super) fn answer_proposal(&mut self, status: AlternateStatus) {
        let mut reply = AlternatePathReply::ZERO;
        reply.set_local_comm_id(self.id).set_remote_comm_id(self.remote_id).set_ar_status(status);
        self.say(ConnectMessage::ALTERNATE_REPLY, &reply, self.state);
        (self.proposal, self.news_of_alternate) = (None, None);
    }

    /// Checks that the queue pair at `own` can be the connection's, and makes it that.
    pub(super) fn take_queue_pair(&mut self, own: &Endpoint, watch: Watch) -> Result<(), RdmaError> {
        if self.state == State::Asked {
            RdmaError::check_address(
                own.mtu >= self.route.mtu,
                "the queue pair's MTU is less than the peer's",
            )?;
            RdmaError::check_address(
                !self.lacks_mac(),
                "the peer answered no ARP or neighbour solicitation",
            )?;
            (self.own_pair, self.first_packets.1) = (own.queue_pair, own.first_packet);
        } else {
            self.check_queue_pair(&watch)?;
        }
        self.watched = Some(watch);
        Ok(())
    }

    pub(super) fn check_queue_pair(&self, watch: &Watch) -> Result<(), RdmaError> {
        let is_same = self.watched.as_ref().is_some_and(|offered| offered.is_of_same(watch));
        RdmaError::check_address(is_same, "another queue pair was offered to the peer")
    }

    pub(super) fn disconnect(&mut self) {
        self.must_stop = self.is_connected;
        match self.state {
            State::Closing | State::Closed => return,
            // The peer has nothing to forget.
            State::LookingUp => self.close(Event::Disconnected),
            State::Asking if self.pacing == Pacing::Queued => self.close(Event::Disconnected),
            State::Asking => self.reject(RejectReason::TIMEOUT, [0; _]),
            State::Asked | State::Answered | State::LookedUp => {
                self.reject(RejectReason::CONSUMER_DEFINED, [0; _]);
            }
            State::Accepted | State::Established => {
                (self.tid, self.proposal) = (1 << 32 | u64::from(self.id), None);
                let farewell = *self.ids().set_remote_qpn_eecn(self.peer_pair);
                self.ask(ConnectMessage::DISCONNECT, &farewell, State::Closing);
            }
        }
        (self.news, self.news_of_alternate) = (None, None);
    }

    /// Whether its owner or its queue pair is gone. One that has yet to be connected may be reset, and tried again.
    pub(super) fn is_abandoned(&self) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.is_dropped() && !self.is_over())
            || self.watched.as_ref().is_some_and(|pair| match self.state {
                State::Asking | State::Answered | State::LookingUp => pair.is_dropped(),
                State::Accepted | State::Established => pair.has_ended(),
                _ => false,
            })
    }

    pub(super) fn abandon(&mut self) {
        self.disconnect();
        if self.state == State::Closed && !self.is_connected {
            self.news = Some(Event::Disconnected);
        }
    }

    pub(super) fn expire(&mut self, now: Duration, counters: &mut ManagementCounters) {
        if matches!(self.pacing, Pacing::InWindow(until) if until <= now) {
            self.pacing = Pacing::Free;
        }
        if self.alarm().is_none_or(|alarm| now < alarm) {
            return;
        }
        match (self.state, self.proposal) {
            (_, Some((Proposal::Received, _))) => self.answer_proposal(AlternateStatus::REJECT),
            // It has yet to leave, and the search for its neighbour has its own end.
            (State::Asking | State::LookingUp, _) if self.unsent && self.lacks_mac() => {
                self.due = now.saturating_add(self.interval);
            }
            (State::Asking | State::Accepted | State::Established | State::Closing | State::LookingUp, _)
                if self.retries > 0 =>
            {
                (self.retries, self.repeats) = (self.retries - 1, self.repeats.wrapping_add(1));
                (self.unsent, self.due) = (true, now.saturating_add(self.interval));
                counters.repeated += 1;
            }
            (State::Established, _) => {
                self.fall_silent();
                (self.proposal, self.news_of_alternate) = (None, Some(Event::AlternateRefused(None)));
            }
            (State::Closing, _) => self.close(Event::Disconnected),
            (State::LookingUp, _) => self.close(Event::TimedOut),
            _ => {
                let news = (!self.is_unheard()).then_some(Event::TimedOut);
                self.reject(RejectReason::TIMEOUT, [0; _]);
                (self.news, self.must_stop) = (news, self.is_connected);
            }
        }
    }
}
