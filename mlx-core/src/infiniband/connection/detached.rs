//! Connections whose queue pairs the program moves between states itself, as under librdmacm.

use mlx_regs::connection::{ConnectMessage, ConnectRequest};

use super::slot::State;
use super::{ConnectConfig, ConnectionId, messages};
use crate::Error;
use crate::hal::Hal;
use crate::infiniband::{Management, Route};
use crate::rdma::{LocalAddress, RdmaError};

/// What one side tells the other of its reliable queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[doc(alias = "rdma_conn_param")]
pub struct Offer {
    /// Its QPN.
    pub queue_pair: u32,
    /// The PSN at which the other side is to start.
    pub first_packet: u32,
    /// How many reads it has under way.
    pub reads: u8,
    /// How many it answers at once.
    pub answered_reads: u8,
    /// How often both sides are to send again, up to 7. Only the asking side says.
    pub retries: u8,
    /// How often the other side is to send again when this one has no receive, where 7 is for ever.
    pub receiver_retries: u8,
    /// Whether it has an SRQ. This is only sent.
    pub shares_receives: bool,
}

/// What the peer has said, from which the program sets its queue pair up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Terms {
    /// The way to it, with the path MTU.
    pub route: Route,
    /// Its offer.
    pub offer: Offer,
    /// The code of the timeout that the path calls for.
    pub timeout: u8,
}

impl Offer {
    fn as_request(&self, timeout: u8) -> ConnectRequest {
        let mut request = ConnectRequest::ZERO;
        request.set_local_qpn(self.queue_pair).set_starting_psn(self.first_packet);
        request.set_responder_resources(self.answered_reads).set_initiator_depth(self.reads);
        request.set_retry_count(self.retries.min(7)).set_rnr_retry_count(self.receiver_retries.min(7));
        request.set_srq(self.shares_receives).primary_mut().set_local_ack_timeout(timeout);
        request
    }
}

/// For [dynamic queue pairs](crate::rdma::dynamic). The connection manager only exchanges their numbers: it neither
/// changes their states nor notices their end. The events and the other calls are the same.
impl<H: Hal> Management<H> {
    /// As [`connect_with`](Self::connect_with), for a queue pair that sends from `address`.
    pub fn connect_detached(
        &mut self,
        address: &LocalAddress,
        offer: Offer,
        config: ConnectConfig<'_>,
    ) -> Result<ConnectionId, Error> {
        let way = self.check_route(&address.source, address.source.mtu, config.route)?;
        self.ask_for_connection(way, config, &|timeout| offer.as_request(timeout), (None, None))
    }

    /// What the peer has said, once it has asked or accepted.
    pub fn terms(&self, connection: ConnectionId) -> Option<Terms> {
        let slot = self.connections.find(connection)?;
        let offer = Offer {
            queue_pair: slot.peer_pair,
            first_packet: slot.first_packets.0,
            reads: slot.peer_reads.0,
            answered_reads: slot.peer_reads.1,
            retries: slot.patience.retries.unwrap_or(0),
            receiver_retries: slot.patience.receiver_retries.unwrap_or(0),
            shares_receives: false,
        };
        Some(Terms { route: slot.route, offer, timeout: slot.patience.timeout })
    }

    /// As [`accept`](Self::accept), for a queue pair that is ready to receive.
    pub fn accept_detached(
        &mut self,
        connection: ConnectionId,
        offer: Offer,
        data: &[u8],
    ) -> Result<(), Error> {
        let reply = messages::reply(&offer.as_request(0), data)?;
        self.connections.in_state(connection, &[State::Asked], |slot| {
            (slot.own_pair, slot.first_packets.1, slot.alternate) =
                (offer.queue_pair, offer.first_packet, None);
            RdmaError::check_address(!slot.lacks_mac(), "the peer answered no ARP or neighbour solicitation")
        })??;
        self.send_reply(connection, reply);
        Ok(())
    }

    /// As [`confirm`](Self::confirm), for a queue pair that is ready to send.
    pub fn confirm_detached(&mut self, connection: ConnectionId) -> Result<(), Error> {
        self.connections.in_state(connection, &[State::Answered], |slot| {
            slot.say(ConnectMessage::READY, &slot.ids(), State::Established);
        })?;
        self.send_connection_messages()
    }

    /// As [`look_up`](Self::look_up), from `address`.
    pub fn look_up_detached(
        &mut self,
        address: &LocalAddress,
        config: ConnectConfig<'_>,
    ) -> Result<ConnectionId, Error> {
        let way = self.check_route(&address.source, address.source.mtu, config.route)?;
        self.ask_for_service(way, config, None)
    }

    /// As [`introduce`](Self::introduce), for the queue pair with that QPN and Q_Key.
    pub fn introduce_detached(
        &mut self,
        look_up: ConnectionId,
        (queue_pair, queue_key): (u32, u32),
        data: &[u8],
    ) -> Result<(), Error> {
        self.name_service(look_up, (queue_pair, queue_key), data, &|_| Ok(()))
    }
}
