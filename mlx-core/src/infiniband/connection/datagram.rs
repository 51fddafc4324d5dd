//! Finding the queue pair of a datagram service (SIDR).

use mlx_regs::connection::{ConnectMessage, LookUpReply, LookUpRequest};

use super::service::DATAGRAM_PORTS;
use super::slot::State;
use super::{ConnectConfig, ConnectionId, messages};
use crate::Error;
use crate::hal::Hal;
use crate::infiniband::Management;
use crate::rdma::{Datagram, QueuePair};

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
        Error::ensure(config.alternate.is_none(), "datagrams have no alternate path")?;
        let (own, route) = self.check_way(queue_pair, config.route)?;
        let (service, data) = config.encode(DATAGRAM_PORTS)?;
        let id = self.connections.open((own, route), |slot| {
            let mut request = LookUpRequest::ZERO;
            *request
                .set_requestid(slot.id)
                .set_partition_key(own.partition)
                .set_serviceid(service)
                .private_data_mut() = data;
            (slot.service, slot.watched) = (service, Some(queue_pair.watch()));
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
        let (data, own) = (messages::padded(data)?, queue_pair.endpoint());
        self.connections.in_state(look_up, &[State::LookedUp], |slot| {
            super::check_address(&slot.own, queue_pair)?;
            slot.answer_look_up({ LookUpReply::ZERO }.set_qpn(own.queue_pair).set_q_key(own.queue_key), data);
            Ok::<_, Error>(())
        })??;
        self.send_connection_messages()
    }
}

/// The queue key of rdma_cm's datagram ports.
#[doc(alias = "RDMA_UDP_QKEY")]
pub const DATAGRAM_PORT_KEY: u32 = 0x0123_4567;
