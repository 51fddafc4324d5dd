//! A peer's first message: a request for a connection, or a look-up of a datagram service.

use mlx_regs::connection::{
    Concerning, ConnectMessage, ConnectReject, ConnectRequest, IpConnectHeader, LookUpReply, LookUpRequest,
    LookUpStatus, RejectReason,
};

use super::incoming::Arrival;
use super::messages::{self, RESPONSE_TIMEOUT, time};
use super::service::{self, CONNECTION_PORTS, DATAGRAM_PORTS};
use super::slot::{Obstacle, PATIENCE, Slot, State};
use super::table::Connections;
use super::{ConnectionEvent as Event, Refusal};
use crate::infiniband::management::Books;
use crate::infiniband::route::mtu_bytes;
use crate::infiniband::{PERMISSIVE, Route};
use crate::rdma::{Patience, SourceAddress, Watch};

/// What both kinds of message have.
struct Question<'a> {
    is_look_up: bool,
    remote_id: u32,
    partition: u16,
    data: &'a [u8],
    /// What the program is told if it is refused.
    about: Refusal,
}

/// What has taken a question.
struct Admission<'a> {
    own: SourceAddress,
    owner: Option<Watch>,
    is_port: bool,
    /// The private data, without an IP header.
    data: &'a [u8],
}

impl Connections {
    pub(super) fn take_request(&mut self, arrival: &Arrival<'_>, books: &mut Books) {
        let (request, tid): (ConnectRequest, _) = (arrival.body(), arrival.header().tid());
        let is_same = |slot: &Slot| {
            let pair = (request.local_ca_guid(), request.local_qpn());
            arrival.is_from(slot) && (slot.state != State::Closed || (slot.guids.1, slot.peer_pair) == pair)
        };
        if let Some(index) = self.request(&arrival.from, request.local_comm_id(), is_same) {
            books.counters.unexpected += 1;
            self.change(index, |slot| match slot.state {
                State::Asked => slot.delay(Concerning::REQUEST),
                State::Accepted => slot.unsent = true,
                State::Closed if slot.last_said() == ConnectMessage::REJECT => slot.unsent = true,
                // As in Linux's time-wait, a late copy makes no second connection.
                State::Closed => {
                    let news = slot.news;
                    slot.tid = tid;
                    slot.reject(RejectReason::STALE_CONN, [0; _]);
                    slot.news = news;
                }
                _ => {}
            });
            return;
        }
        let mtu = mtu_bytes(request.path_packet_payload_mtu()).unwrap_or(0);
        let way = Route { mtu, partition: request.partition_key() | 0x8000, ..arrival.from };
        let (route, service) = (messages::route_back(request.primary(), &way), request.service_id());
        let ends = service::ends(CONNECTION_PORTS, service, request.private_data());
        let about =
            Refusal { reason: RejectReason(0), gid: route.gid, service, ends, mtus: (mtu, arrival.own.mtu) };
        let (remote_id, data) = (request.local_comm_id(), request.private_data());
        let question = Question { is_look_up: false, remote_id, partition: way.partition, data, about };
        if let Err(reason) = self.admit_request(arrival, (&request, route), &question, books) {
            let mut rejection = ConnectReject::ZERO;
            rejection
                .set_remote_comm_id(remote_id)
                .set_message_rejected(Concerning::REQUEST)
                .set_reason(reason);
            self.reply(arrival, ConnectMessage::REJECT, &rejection, books);
            note(Refusal { reason, ..about }, books);
        }
    }

    fn admit_request(
        &mut self,
        arrival: &Arrival<'_>,
        (request, route): (&ConnectRequest, Route),
        question: &Question<'_>,
        books: &Books,
    ) -> Result<(), RejectReason> {
        let ensure = |holds: bool, reason| holds.then_some(()).ok_or(reason);
        let Admission { own, owner, is_port, data } = self.admit(arrival, question, books)?;
        ensure((256..=own.mtu).contains(&route.mtu), RejectReason::INVALID_MTU)?;
        ensure(request.transport_service_type() == 0, RejectReason::INVALID_TRANSPORT_TYPE)?;
        ensure(*request.primary().remote_port_gid() == own.gid.0, RejectReason::INVALID_GID)?;
        ensure(!own.roce || route.gid == arrival.from.gid, RejectReason::INVALID_GID)?;
        let route =
            Route { source_lid: if route.source_lid == PERMISSIVE { 0 } else { route.source_lid }, ..route };
        ensure(route.source_lid == 0 || arrival.is_own(route.source_lid), RejectReason::INVALID_LID)?;
        let alternate = (request.alternate().local_port_lid() != 0 && self.can_migrate)
            .then(|| messages::route_back(request.alternate(), &route));
        if let Some(alternate) = alternate {
            let is_same_port =
                *request.alternate().remote_port_gid() == own.gid.0 && alternate.gid == route.gid;
            ensure(is_same_port, RejectReason::INVALID_ALT_GID)?;
            ensure(arrival.is_own(alternate.source_lid), RejectReason::INVALID_ALT_LID)?;
        }

        self.end_stale(arrival, request.local_ca_guid(), request.local_qpn());
        let (Refusal { service, ends, .. }, gid) = (question.about, route.gid);
        let news = match ends.filter(|_| is_port) {
            Some((from, to)) => Event::Requested { from, to, gid },
            None => Event::ServiceRequested { service, gid },
        };
        self.open_for(arrival, question, (own, route), |slot| {
            (slot.state, slot.news, slot.owner, slot.alternate) =
                (State::Asked, Some(news), owner, alternate);
            (slot.guids.1, slot.peer_pair) = (request.local_ca_guid(), request.local_qpn());
            slot.patience = Patience {
                timeout: request.primary().local_ack_timeout(),
                retries: Some(request.retry_count()),
                receiver_retries: Some(request.rnr_retry_count()),
            };
            slot.peer_reads = (request.initiator_depth(), request.responder_resources());
            (slot.first_packets.0, slot.retries) = (request.starting_psn(), request.max_cm_retries());
            slot.interval =
                time(request.local_cm_response_timeout().clamp(RESPONSE_TIMEOUT - 4, RESPONSE_TIMEOUT + 2));
            slot.keep(data);
        })
    }

    pub(super) fn take_look_up(&mut self, arrival: &Arrival<'_>, books: &mut Books) {
        let request: LookUpRequest = arrival.body();
        let (remote_id, service, data) = (request.requestid(), request.serviceid(), request.private_data());
        let is_same = |slot: &Slot| {
            arrival.is_from(slot)
                && (slot.state != State::Closed
                    || (slot.tid, slot.service) == (arrival.header().tid(), service))
        };
        if let Some(index) = self.request(&arrival.from, remote_id, is_same) {
            books.counters.unexpected += 1;
            self.change(index, |slot| slot.unsent |= slot.last_said() == ConnectMessage::FOUND);
            return;
        }
        let ends = service::ends(DATAGRAM_PORTS, service, data);
        let about = Refusal {
            reason: RejectReason(0),
            gid: arrival.from.gid,
            service,
            ends,
            mtus: (0, arrival.own.mtu),
        };
        let question = Question {
            is_look_up: true,
            remote_id,
            partition: request.partition_key() | 0x8000,
            data,
            about,
        };
        let outcome =
            self.admit(arrival, &question, books).and_then(|Admission { own, owner, is_port, data }| {
                self.open_for(
                    arrival,
                    &question,
                    (own, Route { partition: own.partition, ..arrival.from }),
                    |slot| {
                        (slot.state, slot.owner) = (State::LookedUp, owner);
                        slot.news = Some(Event::LookedUp { service, ends: ends.filter(|_| is_port) });
                        slot.keep(data);
                    },
                )
            });
        if let Err(reason) = outcome {
            let status = if reason == RejectReason::NO_RESOURCES {
                LookUpStatus::NO_QP
            } else {
                LookUpStatus::UNSUPPORTED
            };
            let reply =
                *{ LookUpReply::ZERO }.set_requestid(remote_id).set_serviceid(service).set_status(status);
            self.reply(arrival, ConnectMessage::FOUND, &reply, books);
            note(Refusal { reason, ..about }, books);
        }
    }

    /// Finds the listener and the address for a question.
    fn admit<'a>(
        &self,
        arrival: &Arrival<'_>,
        question: &Question<'a>,
        books: &Books,
    ) -> Result<Admission<'a>, RejectReason> {
        let Refusal { service, ends, .. } = question.about;
        let mut listeners =
            self.listeners.iter().filter(|(_, owner)| !owner.as_ref().is_some_and(Watch::is_dropped));
        // On RoCE it is the address that the message came to that counts, and not the one that it names.
        let ends = ends.map(|(from, to)| {
            if arrival.own.roce { (from, (arrival.own.gid.ip(), to.port()).into()) } else { (from, to) }
        });
        let found = listeners.find(|(listener, _)| listener.takes(question.is_look_up, service, ends));
        let (listener, owner) = found.ok_or(RejectReason::INVALID_SERVICE_ID)?;
        // As in Linux, the partition is the one that the message names, whichever it came in.
        let wanted = SourceAddress { partition: question.partition, ..arrival.own };
        let is_partition_at_fault = !wanted.roce || wanted.partition != u16::MAX;
        let lack = if is_partition_at_fault { RejectReason::UNSUPPORTED } else { RejectReason::INVALID_GID };
        let header = if listener.is_port() { IpConnectHeader::SIZE } else { 0 };
        Ok(Admission {
            own: books.address(&wanted).ok_or(lack)?,
            owner: owner.clone(),
            is_port: listener.is_port(),
            data: question.data.get(header..).unwrap_or_default(),
        })
    }

    fn open_for(
        &mut self,
        arrival: &Arrival<'_>,
        question: &Question<'_>,
        way: (SourceAddress, Route),
        start: impl FnOnce(&mut Slot),
    ) -> Result<(), RejectReason> {
        let opened = self.open(way, |slot| {
            (slot.remote_id, slot.tid, slot.service) =
                (question.remote_id, arrival.header().tid(), question.about.service);
            (slot.manager, slot.due) = (arrival.from, arrival.now.saturating_add(PATIENCE));
            // The program hears of it once it can be answered.
            slot.obstacle = slot.lacks_mac().then_some(Obstacle::Device);
            start(slot);
        });
        let index = opened.map_err(|_| RejectReason::NO_RESOURCES)?.index();
        self.note_request(index, &arrival.from, question.remote_id);
        Ok(())
    }
}

fn note(refusal: Refusal, books: &mut Books) {
    warning!("refused {} at service {}: {}", refusal.gid, refusal.service, refusal.reason);
    books.counters.refused += 1;
    if books.refusals.is_full() {
        books.refusals.pop_front();
    }
    let _ = books.refusals.push_back(refusal);
}
