//! Unreliable datagrams: one packet each, with its own destination and a key to the receiving queue.

use mlx_regs::address::{AddressVector, ReceivedNetwork};
use mlx_regs::queue_pair::Service;

use super::addresses::path_of;
use super::network::{Arrival, GLOBAL_HEADER_BYTES, Link};
use super::packet::{Extra, Header, Kind};
use super::queue_pair::QueuePair;
use super::responder::received;
use crate::datapath::Failure;
use crate::model::Model;

/// In a request's queue key, asks for that of the queue pair instead.
const OWN_QUEUE_KEY: u32 = 1 << 31;

impl Model {
    pub(super) fn send_datagram(
        &mut self,
        pair: &QueuePair,
        vector: &AddressVector,
        mut header: Header,
        payload: &[u8],
    ) -> Result<(), Failure> {
        let path = path_of(vector);
        self.route(&path).map_err(|_| Failure::MALFORMED)?;
        header.destination = vector.destination_qp();
        header.queue_key =
            if vector.qkey() & OWN_QUEUE_KEY != 0 { pair.context.q_key() } else { vector.qkey() };
        header.source = match pair.context.st() {
            Service::SUBNET_MANAGEMENT => 0,
            Service::GENERAL_MANAGEMENT => 1,
            _ if pair.context.deth_sqpn() != 0 => pair.context.deth_sqpn(),
            _ => pair.number,
        };
        self.emit(pair, &path, header, payload);
        Ok(())
    }

    pub(super) fn take_datagram(
        &mut self,
        pair: &mut QueuePair,
        arrival: &Arrival,
        header: &Header,
        payload: &[u8],
    ) {
        let whole =
            header.kind == Kind::Send && header.first && header.last && header.extra != Extra::Invalidate;
        if !whole || payload.len() > pair.mtu() {
            return;
        }
        if header.queue_key != pair.context.q_key() && pair.context.st() != Service::SUBNET_MANAGEMENT {
            return self.count_wrong_queue_key();
        }
        let Some(receive) = self.take_receive(pair) else { return };
        // The buffer starts with room for the network header, at whose end a shorter one goes.
        let offset = GLOBAL_HEADER_BYTES - arrival.network.len();
        if let Err(failure) =
            self.scatter_at(receive.user, &receive.parts, offset, &[arrival.network, payload].concat())
        {
            self.fail_receive(pair, &receive, failure);
            if failure != Failure::LENGTH || self.options.rdma.long_datagram_stops {
                self.fail_pair(pair);
            }
            return;
        }

        let mut entry = received(header, GLOBAL_HEADER_BYTES + payload.len());
        entry.set_source_qp(header.source).set_grh(arrival.route.global.is_some().into());
        if header.extra == Extra::None {
            entry.set_immediate(header.partition.into());
        }
        match arrival.route.link {
            Link::Infiniband { source, destination, level, .. } => {
                let own = self.infiniband.as_ref().filter(|port| port.managed.has_lid(destination));
                entry
                    .set_slid(source)
                    .set_sl(level)
                    .set_ml_path(own.map_or(0, |port| port.path_bits(destination) as u8))
            }
            Link::Ethernet { tag, udp_port, .. } => {
                let network = match udp_port {
                    None => ReceivedNetwork::GRH,
                    Some(_) if offset == 0 => ReceivedNetwork::IPV6,
                    Some(_) => ReceivedNetwork::IPV4,
                };
                entry.set_sl(network.0).set_vlan_stripped(tag.is_some()).set_vlan_info(tag.unwrap_or(0))
            }
        };
        self.complete_receive(pair, &receive, entry);
    }
}
