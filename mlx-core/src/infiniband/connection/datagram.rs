//! Finding the queue pair of a datagram service (SIDR).

use mlx_regs::connection::{ConnectMessage, LookUpReply, LookUpRequest};

use super::service::DATAGRAM_PORTS;
use super::slot::State;
use super::{ConnectConfig, ConnectionId, messages};
use crate::Error;
use crate::hal::Hal;
use crate::infiniband::{Management, Route};
use crate::rdma::{Datagram, QueuePair, RdmaError, SourceAddress, Watch};

/// Datagram services. A peer that uses rdma_cm takes only a queue pair whose key is [`DATAGRAM_PORT_KEY`].
impl<H: Hal> Management<H> {
    /// Asks a peer which of its queue pairs has a service, for `queue_pair` to send to. It ends with
    /// [`Found`](super::ConnectionEvent::Found), or as a request for a connection fails.
    #[doc(alias = "SIDR")]
    pub fn look_up<T>(
        &mut self,
        queue_pair: &QueuePair<H, Datagram, T>,
        config: ConnectConfig<'_>,
    ) -> Result<ConnectionId, Error> {
        let way = self.check_way(queue_pair, config.route)?;
        self.ask_for_service(way, config, Some(queue_pair.watch()))
    }

    pub(super) fn ask_for_service(
        &mut self,
        (own, route): (SourceAddress, Route),
        config: ConnectConfig<'_>,
        watched: Option<Watch>,
    ) -> Result<ConnectionId, Error> {
        Error::ensure(config.alternate.is_none(), "datagrams have no alternate path")?;
        let (service, data) = config.encode(DATAGRAM_PORTS)?;
        let id = self.connections.open((own, route), |slot| {
            let mut request = LookUpRequest::ZERO;
            *request
                .set_requestid(slot.id)
                .set_partition_key(own.partition)
                .set_serviceid(service)
                .private_data_mut() = data;
            (slot.service, slot.watched) = (service, watched);
            slot.ask(ConnectMessage::LOOK_UP, &request, State::LookingUp);
        })?;
        self.send_connection_messages().map(|()| id)
    }

    /// Tells a peer that has [looked a service up](super::ConnectionEvent::LookedUp) to send to `queue_pair`,
    /// with up to 136 bytes of `data`. That ends the look-up.
    pub fn introduce<T>(
        &mut self,
        look_up: ConnectionId,
        queue_pair: &QueuePair<H, Datagram, T>,
        data: &[u8],
    ) -> Result<(), Error> {
        let (own, check) = (queue_pair.endpoint(), |own: &_| super::check_address(own, queue_pair.source()));
        self.name_service(look_up, (own.queue_pair, own.queue_key), data, &check)
    }

    /// `check` is given the address that the look-up came to.
    pub(super) fn name_service(
        &mut self,
        look_up: ConnectionId,
        (queue_pair, queue_key): (u32, u32),
        data: &[u8],
        check: &dyn Fn(&SourceAddress) -> Result<(), RdmaError>,
    ) -> Result<(), Error> {
        let data = messages::padded(data)?;
        self.connections.in_state(look_up, &[State::LookedUp], |slot| {
            check(&slot.own)?;
            slot.answer_look_up({ LookUpReply::ZERO }.set_qpn(queue_pair).set_q_key(queue_key), data);
            Ok::<_, Error>(())
        })??;
        self.send_connection_messages()
    }
}

/// The queue key of rdma_cm's datagram ports.
#[doc(alias = "RDMA_UDP_QKEY")]
pub const DATAGRAM_PORT_KEY: u32 = 0x0123_4567;
