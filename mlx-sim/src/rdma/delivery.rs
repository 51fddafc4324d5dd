//! Where packets go: to the wire or back into the function, and from there to a queue pair.

use mlx_regs::address::AddressPath;
use mlx_regs::event::EventType;
use mlx_regs::queue_pair::{MigrationState, QueuePairState, Service};

use super::network::{Arrival, CONGESTION_CAPABLE, Link, RoceFrame};
use super::packet::{Header, Kind, NUMBER_MASK};
use super::queue_pair::QueuePair;
use crate::firmware::count;
use crate::model::Model;
use crate::subnet::{MANAGEMENT_LANE, PERMISSIVE};

/// The destination of every multicast packet.
const MULTICAST: u32 = NUMBER_MASK;

impl Model {
    /// Sends a packet to the peer of a connected queue pair.
    pub(super) fn emit_to_peer(&mut self, pair: &QueuePair, header: Header, payload: &[u8]) {
        let header = Header { service: pair.context.st(), destination: pair.context.remote_qpn(), ..header };
        self.emit(pair, pair.context.primary_address_path(), header, payload);
    }

    /// Sends a packet. One that cannot leave is lost, as it would be further on.
    pub(super) fn emit(&mut self, pair: &QueuePair, path: &AddressPath, mut header: Header, payload: &[u8]) {
        let Ok(mut route) = self.route(path) else { return };
        if let (Link::Infiniband { source, destination, lane, level }, Some(port)) =
            (&mut route.link, &mut self.infiniband)
        {
            let manages = pair.context.st() == Service::SUBNET_MANAGEMENT;
            let chosen = if manages { Some(MANAGEMENT_LANE) } else { port.managed.lane(0, *level) };
            let Some(chosen) = chosen else { return port.managed.count_discarded() };
            (*lane, *source) =
                (chosen, if manages && *destination == PERMISSIVE { PERMISSIVE } else { *source });
        }
        // As a ConnectX-4 Lx was captured sending them.
        if let (Kind::Congestion, Link::Ethernet { udp_port: Some(port), .. }, Some(global)) =
            (header.kind, &mut route.link, &mut route.global)
        {
            (*port, global.class) = (0, global.class | CONGESTION_CAPABLE);
        }
        header.partition = self.partitions()[usize::from(pair.context.primary_address_path().pkey_index())];
        header.migrated = pair.context.pm_state() == MigrationState::MIGRATED;
        let mut frame = route.wrap(&header.encode(payload));
        let fits = match &self.infiniband {
            Some(port) => payload.len() <= port.mtu().into(),
            None => self.fits_vport(&frame) && self.fits_port(&frame),
        };
        let (counters, multicast) = (&mut self.function.vport.counters, route.is_multicast());
        let counter = match (fits, multicast) {
            (false, _) => return count(counters.transmit_errors_mut(), frame.len()),
            (true, false) => counters.transmitted_ib_unicast_mut(),
            (true, true) => counters.transmitted_ib_multicast_mut(),
        };
        count(counter, frame.len());

        let (link, port_loopback) = (self.function.port.link, self.function.port.loopback);
        let turns_round = !multicast && !self.options.broken_loops.contains(&crate::Loop::Rdma);
        let stays = port_loopback || turns_round && self.is_own_link(&route);
        if stays {
            self.record(&frame);
        }
        if stays || multicast {
            let blocked = (multicast && pair.context.block_lb_mc()).then_some(pair.number);
            self.function.objects.rdma.looped.push_back((frame.clone(), blocked));
        }
        if !stays && self.infiniband.is_none() {
            crate::datapath::pad(&mut frame);
            self.leave_function(frame, 0);
        } else if !stays && link {
            self.put_on_wire(frame);
        }
    }

    /// Takes a frame from the wire if it is RDMA's. With RoCE on, the Ethernet queues see none of its frames.
    pub(crate) fn receive_rdma(&mut self, frame: &[u8]) -> bool {
        let taken = self.deliver_packet(frame, None);
        self.deliver_looped();
        taken
    }

    pub(super) fn deliver_looped(&mut self) {
        while let Some((frame, blocked)) = self.function.objects.rdma.looped.pop_front() {
            self.deliver_packet(&frame, blocked);
        }
    }

    fn deliver_packet(&mut self, frame: &[u8], blocked: Option<u32>) -> bool {
        let arrival = if self.infiniband.is_some() {
            if self.answer_unaided(frame) {
                return true;
            }
            Arrival::from_infiniband(frame)
        } else if self.function.vport.context.roce_en()
            && let Some(roce) = RoceFrame::recognise(frame)
        {
            roce.open().filter(|_| self.fits_vport(frame))
        } else {
            return false;
        };
        let packet = arrival.and_then(|arrival| Some((Header::decode(arrival.transport)?, arrival)));
        let Some(((header, payload), arrival)) = packet else {
            count(self.function.vport.counters.received_errors_mut(), frame.len());
            return true;
        };
        let (rdma, route) = (&self.function.objects.rdma, &arrival.route);
        let receivers: Vec<u32> = if let Link::Infiniband { lane: MANAGEMENT_LANE, destination, .. } =
            route.link
        {
            let is_ours = header.destination == 0 && (destination == PERMISSIVE || self.is_own_link(route));
            rdma.addressed(0).filter(|_| is_ours).into_iter().collect()
        } else if route.is_multicast() {
            let group = route.global.and_then(|global| rdma.groups.get(&global.destination));
            let members = group.filter(|_| header.destination == MULTICAST).into_iter().flatten();
            members.copied().filter(|&number| Some(number) != blocked).collect()
        } else if self.is_own_address(route) && header.destination != 0 {
            rdma.addressed(header.destination).into_iter().collect()
        } else {
            Vec::new()
        };
        if !receivers.is_empty() {
            let counters = &mut self.function.vport.counters;
            match route.is_multicast() {
                true => count(counters.received_ib_multicast_mut(), frame.len()),
                false => count(counters.received_ib_unicast_mut(), frame.len()),
            }
        }
        for number in receivers {
            self.with_pair(number, |model, pair| model.take_packet(pair, &arrival, &header, payload));
        }
        true
    }

    fn take_packet(&mut self, pair: &mut QueuePair, arrival: &Arrival, header: &Header, payload: &[u8]) {
        if !self.bus.master || !pair.receives() {
            return;
        }
        let index = match pair.context.st() {
            Service::SUBNET_MANAGEMENT | Service::GENERAL_MANAGEMENT => None,
            _ => Some(pair.context.primary_address_path().pkey_index()),
        };
        let is_exempt = pair.context.st() == Service::SUBNET_MANAGEMENT;
        if !is_exempt && !self.shares_partition(index, header.partition) {
            return self.count_wrong_partition();
        }
        if header.kind == Kind::Congestion {
            return self.take_notification(pair);
        }
        if Some(header.service) != pair.wire_service()
            || pair.is_connected() && !self.follow_peer(pair, &arrival.route, header)
        {
            return;
        }
        self.notice_congestion(pair, &arrival.route);
        if !pair.is_connected() {
            return self.take_datagram(pair, arrival, header, payload);
        }
        if header.is_response() {
            return self.take_response(pair, header, payload);
        }
        if pair.context.state() == QueuePairState::READY_TO_RECEIVE
            && !std::mem::replace(&mut pair.established, true)
        {
            self.raise_queue_event(EventType::COMMUNICATION_ESTABLISHED, pair.number);
        }
        self.take_request(pair, header, payload);
    }
}
