//! What each of a peer's messages does to a connection that is there.

use core::time::Duration;

use mlx_fabric::Mad;
use mlx_regs::connection::{
    AlternatePathReply, AlternateStatus, Concerning, ConnectDelay, ConnectMessage, ConnectReject,
    ConnectReply, Disconnect, LoadAlternatePath, LookUpReply, LookUpStatus, RejectReason,
};
use mlx_regs::management::MadHeader;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::ConnectionEvent as Event;
use super::messages::{self, CLASS_VERSION, LONGEST_WAIT, time};
use super::slot::{PATIENCE, Pacing, Proposal, Slot, State};
use super::table::Connections;
use crate::infiniband::management::Books;
use crate::infiniband::{Route, read, route};
use crate::rdma::{Endpoint, Patience, SourceAddress};

/// A message, and how it has come.
pub(super) struct Arrival<'a> {
    pub(super) mad: &'a Mad,
    /// The way back.
    pub(super) from: Route,
    /// The address that it was sent to.
    pub(super) own: SourceAddress,
    pub(super) now: Duration,
}

impl Arrival<'_> {
    pub(super) fn header(&self) -> MadHeader {
        read(self.mad)
    }

    pub(super) fn body<T: FromBytes + IntoBytes>(&self) -> T {
        read(self.mad.split_at(MadHeader::SIZE).1)
    }

    /// RoCE has no LIDs.
    pub(super) fn is_from(&self, slot: &Slot) -> bool {
        let is_its = |route: &Route| match self.from.lid {
            0 => self.from.gid == route.gid,
            lid => lid == route.lid,
        };
        slot.routes().chain([&slot.route]).any(is_its)
    }

    /// Whether `lid` is one of this port's.
    pub(super) fn is_own(&self, lid: u16) -> bool {
        self.own.roce || lid >> self.own.lmc == self.own.lid >> self.own.lmc
    }
}

/// What is left to do after a message has been taken.
enum Taken {
    Done,
    /// It has come before, or makes no sense now.
    Unexpected,
    /// The same, and the peer still lacks this side's confirmation.
    Unconfirmed,
    Crossed,
}

impl Connections {
    pub(super) fn take(&mut self, arrival: &Arrival<'_>, books: &mut Books) {
        let (kind, ids) = (ConnectMessage(arrival.header().attr_id().0), arrival.body::<Disconnect>());
        if arrival.header().class_version() != CLASS_VERSION || kind.name().is_none() {
            books.counters.malformed += 1;
            return;
        }
        let (theirs, ours) = (ids.local_comm_id(), ids.remote_comm_id());
        let index = match kind {
            ConnectMessage::REQUEST => return self.take_request(arrival, books),
            ConnectMessage::LOOK_UP => return self.take_look_up(arrival, books),
            ConnectMessage::FOUND => self.index_of(arrival.body::<LookUpReply>().requestid()),
            // Each side learns the other's id only from its first message.
            ConnectMessage::REJECT if ours == 0 => {
                self.request(&arrival.from, theirs, |it| arrival.is_from(it))
            }
            _ => self.index_of(ours),
        };
        let is_meant = |slot: &Slot| {
            let has_ids = matches!(slot.state, State::Asking | State::LookingUp) || theirs == slot.remote_id;
            // A proposal may come by the very path that it proposes.
            let proposes = kind == ConnectMessage::ALTERNATE
                && *arrival.body::<LoadAlternatePath>().local_port_gid() == slot.route.gid.0;
            has_ids && (arrival.is_from(slot) || proposes && !slot.own.roce)
        };
        let index = index.filter(|&index| self.get(index).is_some_and(is_meant));
        if kind == ConnectMessage::REPLY
            && index.and_then(|it| self.get(it)).is_some_and(|it| it.state == State::Asking)
        {
            let reply: ConnectReply = arrival.body();
            self.end_stale(arrival, reply.local_ca_guid(), reply.local_qpn());
        }
        let can_migrate = self.can_migrate;
        let taken = index.and_then(|index| self.change(index, |slot| slot.take(kind, arrival, can_migrate)));
        books.counters.unexpected += u64::from(!matches!(taken, Some(Taken::Done)));

        let way = Route {
            mac: index.and_then(|it| self.get(it)).map_or(arrival.from.mac, |it| it.route.mac),
            ..arrival.from
        };
        let arrival = &Arrival { from: way, ..*arrival };
        let back = *{ Disconnect::ZERO }.set_local_comm_id(ours).set_remote_comm_id(theirs);
        let mut refusal: AlternatePathReply = read(back.as_bytes());
        match (kind, taken) {
            (ConnectMessage::REPLY, None) => {
                let mut rejection: ConnectReject = read(back.as_bytes());
                rejection.set_message_rejected(Concerning::REPLY).set_reason(RejectReason::INVALID_COMM_ID);
                self.reply(arrival, ConnectMessage::REJECT, &rejection, books);
            }
            (ConnectMessage::DISCONNECT, None) => {
                self.reply(arrival, ConnectMessage::DISCONNECTED, &back, books)
            }
            (ConnectMessage::ALTERNATE, None) => {
                refusal.set_ar_status(AlternateStatus::INVALID_COMM_ID);
                self.reply(arrival, ConnectMessage::ALTERNATE_REPLY, &refusal, books);
            }
            (_, Some(Taken::Crossed)) => {
                refusal.set_ar_status(AlternateStatus::REJECT);
                self.reply(arrival, ConnectMessage::ALTERNATE_REPLY, &refusal, books);
            }
            (_, Some(Taken::Unconfirmed)) => self.reply(arrival, ConnectMessage::READY, &back, books),
            _ => {}
        }
    }

    /// Sends an answer that is not to be repeated.
    pub(super) fn reply(
        &mut self,
        arrival: &Arrival<'_>,
        kind: ConnectMessage,
        body: &(impl IntoBytes + Immutable),
        books: &mut Books,
    ) {
        let write = |slot: &mut Slot| {
            slot.tid = arrival.header().tid();
            slot.say(kind, body, State::Closed);
        };
        books.counters.dropped += u64::from(!self.answer((arrival.own, arrival.from), write));
    }

    /// A peer that offers a queue pair again has forgotten what it had with it.
    pub(super) fn end_stale(&mut self, arrival: &Arrival<'_>, guid: u64, pair: u32) {
        while let Some(index) = self.with_pair(guid, pair, |slot| arrival.is_from(slot)) {
            self.change(index, |slot| slot.fail(Event::Disconnected));
        }
    }
}

impl Slot {
    fn take(&mut self, kind: ConnectMessage, arrival: &Arrival<'_>, can_migrate: bool) -> Taken {
        let proposal = self.proposal.map(|it| it.0);
        match (kind, self.state) {
            // The peer cannot answer what has yet to be sent.
            (_, State::Asking | State::LookingUp) if self.pacing == Pacing::Queued => {
                return Taken::Unexpected;
            }
            (ConnectMessage::REPLY, State::Asking) => self.take_reply(&arrival.body(), arrival.now),
            (ConnectMessage::READY, State::Accepted) => {
                self.fall_silent();
                (self.state, self.news) = (State::Established, Some(Event::Established));
            }
            (ConnectMessage::DELAY, state) if !self.is_delayed && self.pacing != Pacing::Queued => {
                let delay: ConnectDelay = arrival.body();
                match (delay.message_mraed(), state, proposal) {
                    (Concerning::REQUEST, State::Asking, _)
                    | (Concerning::REPLY, State::Accepted, _)
                    | (Concerning::OTHER, _, Some(Proposal::Sent)) => self.fall_silent(),
                    _ => return Taken::Unexpected,
                }
                let wait = time(delay.service_timeout().min(LONGEST_WAIT));
                (self.is_delayed, self.due) = (true, arrival.now.saturating_add(wait + self.interval));
            }
            (ConnectMessage::REJECT, state)
                if !matches!(state, State::Closed | State::LookingUp | State::LookedUp) =>
            {
                let rejection: ConnectReject = arrival.body();
                self.keep(rejection.private_data());
                self.fail(Event::Rejected(rejection.reason()));
            }
            (
                ConnectMessage::DISCONNECT,
                state @ (State::Accepted | State::Established | State::Closing | State::Closed),
            ) if arrival.body::<Disconnect>().remote_qpn_eecn() == self.own_pair => {
                if state != State::Closed {
                    self.close(Event::Disconnected);
                }
                (self.tid, self.manager) = (arrival.header().tid(), arrival.from);
                self.say(ConnectMessage::DISCONNECTED, &self.ids(), State::Closed);
                return if state == State::Closed { Taken::Unexpected } else { Taken::Done };
            }
            (ConnectMessage::DISCONNECTED, State::Closing) => self.close(Event::Disconnected),
            (ConnectMessage::FOUND, State::LookingUp) => self.take_finding(&arrival.body()),
            (ConnectMessage::ALTERNATE, State::Established) => {
                return self.take_proposal(arrival, can_migrate);
            }
            (ConnectMessage::ALTERNATE_REPLY, State::Established) if arrival.header().tid() == self.tid => {
                let Some((Proposal::Sent, route)) = self.proposal else { return Taken::Unexpected };
                self.fall_silent();
                (self.proposal, self.news_of_alternate) =
                    match arrival.body::<AlternatePathReply>().ar_status() {
                        AlternateStatus::SUCCESS => {
                            (Some((Proposal::Granted, route)), Some(Event::AlternateAccepted))
                        }
                        status => (None, Some(Event::AlternateRefused(Some(status)))),
                    };
            }
            // It has come before, so our answer may have been lost.
            (ConnectMessage::REPLY, state) => {
                match state {
                    State::Established if self.last_said() == ConnectMessage::READY => self.unsent = true,
                    State::Established => return Taken::Unconfirmed,
                    State::Answered => self.delay(Concerning::REPLY),
                    _ => self.unsent |= self.last_said() == ConnectMessage::REJECT,
                }
                return Taken::Unexpected;
            }
            _ => return Taken::Unexpected,
        }
        Taken::Done
    }

    fn take_reply(&mut self, reply: &ConnectReply, now: Duration) {
        (self.remote_id, self.guids.1, self.peer_pair) =
            (reply.local_comm_id(), reply.local_ca_guid(), reply.local_qpn());
        self.peer_reads = (reply.initiator_depth(), reply.responder_resources());
        (self.first_packets.0, self.due) = (reply.starting_psn(), now.saturating_add(PATIENCE));
        self.patience = Patience {
            timeout: route::timeout(self.route.lifetime, reply.target_ack_delay()),
            retries: None,
            receiver_retries: Some(reply.rnr_retry_count()),
        };
        if reply.failover_accepted() != 0 && self.alternate.take().is_some() {
            let status = if reply.failover_accepted() == 1 {
                AlternateStatus::UNSUPPORTED
            } else {
                AlternateStatus::REJECT
            };
            self.news_of_alternate = Some(Event::AlternateRefused(Some(status)));
        }
        (self.state, self.news) = (State::Answered, Some(Event::Accepted));
        self.fall_silent();
        self.keep(reply.private_data());
    }

    fn take_finding(&mut self, reply: &LookUpReply) {
        let mut peer = Endpoint::new(self.route.gid, reply.qpn());
        (peer.queue_key, peer.mtu, self.peer_pair) = (reply.q_key(), self.route.mtu, reply.qpn());
        self.keep(reply.private_data());
        self.close(match reply.status() {
            LookUpStatus::SUCCESS => Event::Found(self.route.to(peer)),
            LookUpStatus::UNSUPPORTED => Event::Rejected(RejectReason::INVALID_SERVICE_ID),
            LookUpStatus::REJECT => Event::Rejected(RejectReason::CONSUMER_DEFINED),
            LookUpStatus::NO_QP => Event::Rejected(RejectReason::NO_RESOURCES),
            _ => Event::Rejected(RejectReason::UNSUPPORTED),
        });
    }

    fn take_proposal(&mut self, arrival: &Arrival<'_>, can_migrate: bool) -> Taken {
        let (proposal, tid): (LoadAlternatePath, _) = (arrival.body(), arrival.header().tid());
        match self.proposal {
            Some((Proposal::Sent | Proposal::Granted, _)) => return Taken::Crossed,
            Some((Proposal::Received, _)) if tid == self.tid => {
                self.manager = arrival.from;
                self.delay(Concerning::OTHER);
                return Taken::Unexpected;
            }
            None if tid == self.tid && self.last_said() == ConnectMessage::ALTERNATE_REPLY => {
                (self.manager, self.unsent) = (arrival.from, true);
                return Taken::Unexpected;
            }
            _ => (self.tid, self.manager) = (tid, arrival.from),
        }
        let route = messages::route_back(
            &messages::proposed(&proposal),
            &Route { mtu: self.route.mtu, ..arrival.from },
        );
        if !can_migrate || self.owner.is_some() {
            self.answer_proposal(AlternateStatus::UNSUPPORTED);
        } else if proposal.remote_qpn_eecn() != self.own_pair {
            self.answer_proposal(AlternateStatus::INVALID_QPN_EECN);
        } else if *proposal.remote_port_gid() != self.own.gid.0 || route.gid != self.route.gid {
            self.answer_proposal(AlternateStatus::INVALID_GID);
        } else if !arrival.is_own(route.source_lid) {
            self.answer_proposal(AlternateStatus::INVALID_LID);
        } else {
            self.fall_silent();
            (self.proposal, self.due) =
                (Some((Proposal::Received, route)), arrival.now.saturating_add(PATIENCE));
            self.news_of_alternate = Some(Event::AlternateProposed);
        }
        Taken::Done
    }
}
