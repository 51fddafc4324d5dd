//! What the driver's connection manager reports, as the program's events.

use std::net::SocketAddr;

use mlx_core::infiniband::{ConnectionEvent, ConnectionId, RejectReason, Terms};

use super::connect::address_of;
use super::event::Event;
use super::record::{Record, Stage};
use super::{Id, address};
use crate::abi::*;
use crate::adapter::{Adapter, Driver};
use crate::verbs::query::most_reads;

/// One of the driver's events, with what can be read only as it is taken.
struct News {
    connection: ConnectionId,
    event: ConnectionEvent,
    terms: Terms,
    data: Vec<u8>,
}

pub(crate) fn take_events(adapter: &'static Adapter, driver: &mut Driver) {
    for key in driver.ids.resolving.clone() {
        address::resolve(driver, key);
    }
    while let Some(management) = &mut driver.management
        && let Some((connection, event)) = management.next_event()
    {
        let Some(terms) = management.terms(connection) else { continue };
        let news = News { connection, event, terms, data: management.peer_data(connection).to_vec() };
        let asked = match event {
            ConnectionEvent::Requested { from, to, .. } => Some((RDMA_PS_TCP, from, to)),
            ConnectionEvent::LookedUp { ends: Some((from, to)), .. } => Some((RDMA_PS_UDP, from, to)),
            _ => None,
        };
        if let Some(asked) = asked {
            take_request(adapter, driver, &news, asked);
        } else if let Some(record) =
            driver.ids.by_connection.get(&connection).and_then(|key| driver.ids.records.get_mut(key))
        {
            record.take(&news, most_reads(&driver.device));
        }
    }
}

fn take_request(
    adapter: &'static Adapter,
    driver: &mut Driver,
    news: &News,
    (space, from, to): (u32, SocketAddr, SocketAddr),
) {
    let listener = driver.ids.listeners.get(&(space, to.port())).and_then(|key| driver.ids.records.get(key));
    let Some(&Record { id: listener, timeout, .. }) = listener else {
        // It was destroyed since the request came.
        let _ = driver.management.as_mut().map(|management| management.reject(news.connection, &[]));
        return;
    };
    let (id, most) = (
        Id::enter(adapter, listener.defaults, driver, listener.c.channel.get(), space),
        most_reads(&driver.device),
    );
    id.show_source(to);
    id.show_destination(from);
    id.show_route(&news.terms.route);
    driver.ids.by_connection.insert(news.connection, id.key());
    if let Ok(record) = driver.ids.of(&id) {
        (record.stage, record.connection, record.timeout) = (Stage::Asked, Some(news.connection), timeout);
        (record.source, record.destination, record.offer.retries) =
            (Some(to), Some(from), news.terms.offer.retries);
        record.agree(news.terms, most);
    }
    let mut event = Event::new(id, RDMA_CM_EVENT_CONNECT_REQUEST, 0).data(&news.data);
    (event.owner, event.c.listen_id) = (listener, listener.pointer());
    if space == RDMA_PS_TCP { event.offer(&news.terms.offer) } else { event }.post();
}

impl Record {
    /// Each side has as many reads under way as the other answers, as far as its card can.
    fn agree(&mut self, terms: Terms, (most_reads, most_answered): (u8, u8)) {
        self.offer.reads = terms.offer.answered_reads.min(most_reads);
        self.offer.answered_reads = terms.offer.reads.min(most_answered);
        (self.terms, self.route) = (Some(terms), Some(terms.route));
    }

    fn take(&mut self, news: &News, most_reads: (u8, u8)) {
        let (id, was) = (self.id, self.stage);
        let event = |kind, status| Event::new(id, kind, status);
        let (stage, event) = match news.event {
            ConnectionEvent::Accepted => {
                self.agree(news.terms, most_reads);
                (
                    Stage::Answered,
                    event(RDMA_CM_EVENT_CONNECT_RESPONSE, 0).data(&news.data).offer(&news.terms.offer),
                )
            }
            ConnectionEvent::Established => (Stage::Connected, event(RDMA_CM_EVENT_ESTABLISHED, 0)),
            ConnectionEvent::Found(path) => {
                let (address, peer) = (address_of(&news.terms.route), path.peer());
                let found = event(RDMA_CM_EVENT_ESTABLISHED, 0).data(&news.data);
                (Stage::Ended, found.destination(address, peer.queue_pair, peer.queue_key))
            }
            ConnectionEvent::Rejected(reason) if id.is_connected_kind() => {
                (Stage::Ended, event(RDMA_CM_EVENT_REJECTED, reason.0.into()).data(&news.data))
            }
            // The status is that of the look-up's answer.
            ConnectionEvent::Rejected(reason) => {
                let status = match reason {
                    RejectReason::CONSUMER_DEFINED => 2,
                    RejectReason::NO_RESOURCES => 3,
                    _ => 1,
                };
                (Stage::Ended, event(RDMA_CM_EVENT_UNREACHABLE, status).data(&news.data))
            }
            ConnectionEvent::TimedOut => (Stage::Ended, event(RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT)),
            ConnectionEvent::Unreachable => {
                (Stage::Ended, event(RDMA_CM_EVENT_UNREACHABLE, -libc::EHOSTUNREACH))
            }
            ConnectionEvent::Disconnected => {
                // The driver reports only the end of a connection that was soon over.
                if was == Stage::Accepted {
                    event(RDMA_CM_EVENT_ESTABLISHED, 0).post();
                }
                (Stage::Ended, event(RDMA_CM_EVENT_DISCONNECTED, 0))
            }
            _ => return,
        };
        self.stage = stage;
        event.post();
    }
}
