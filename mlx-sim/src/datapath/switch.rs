//! Where frames go: out of the port, round its loopback, or straight back into the function.

use super::packet::{CHECKSUM_BYTES, Cast, ETHERNET_BYTES, destination};
use crate::eswitch::UPLINK;
use crate::firmware::count;
use crate::flow::Packet;
use crate::model::Model;
use crate::rdma::LocalRoute;

/// The shortest frame on a wire, without its checksum.
const LEAST_FRAME: usize = 60;

/// A way by which a function's own traffic comes back to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loop {
    /// Port loopback.
    Port,
    /// The virtual port's, for Ethernet frames.
    Frames,
    /// That of RDMA packets to the port's own address.
    Rdma,
}

/// Where a frame comes from, if it never left the function.
#[derive(Clone, Copy)]
pub(crate) struct Sender {
    /// The transport domain.
    pub(super) domain: u32,
    pub(super) queue: u32,
}

pub(crate) fn pad(frame: &mut Vec<u8>) {
    frame.resize(frame.len().max(LEAST_FRAME), 0);
}

impl Model {
    pub(crate) fn fits_vport(&self, frame: &[u8]) -> bool {
        frame.len() + CHECKSUM_BYTES <= self.function.vport.context.mtu().into()
    }

    pub(crate) fn fits_port(&self, frame: &[u8]) -> bool {
        frame.len() + CHECKSUM_BYTES <= self.function.port.mtu.into()
    }

    /// A frame that is dropped on the way still completes.
    pub(super) fn transmit(&mut self, mut frame: Vec<u8>, sender: Sender) {
        pad(&mut frame);
        if !self.fits_vport(&frame) || !self.fits_port(&frame) {
            return count(self.function.vport.counters.transmit_errors_mut(), frame.len());
        }
        self.function.vport.count_sent(&frame);

        // The virtual port comes before the physical one, and knows nothing of its loopback.
        if !self.options.broken_loops.contains(&Loop::Frames) {
            let (vport, address) = (&self.function.vport, destination(&frame));
            if Cast::of(&frame) == Cast::Unicast {
                if vport.owns(address, self.is_switched()) && !vport.context.disable_uc_local_lb() {
                    return self.enter_function(Packet::new(frame, self.own_vport(), 0), Some(sender));
                }
            } else if !vport.context.disable_mc_local_lb() && self.admits(address) {
                self.enter_function(Packet::new(frame.clone(), self.own_vport(), 0), Some(sender));
            }
        }
        self.leave_function(frame, sender.queue);
    }

    pub(crate) fn leave_port(&mut self, frame: Vec<u8>) {
        let port = &mut self.function.port;
        if port.link {
            port.traffic.sent.count(&frame);
            if port.loopback {
                self.enter_port(&frame);
            } else {
                self.put_on_wire(frame);
            }
        }
    }

    pub(crate) fn receive_from_wire(&mut self, frame: &[u8]) {
        if !self.function.port.link || self.function.port.loopback || frame.len() < ETHERNET_BYTES {
            return;
        }
        self.record(frame);
        if let Some(port) = self.infiniband.as_mut().map(|port| &mut port.managed) {
            if LocalRoute::of(frame).is_some_and(|route| port.admits(route.lane)) {
                port.count_received(frame);
                self.receive_rdma(frame);
            }
            return;
        }
        if frame.len() >= LEAST_FRAME {
            return self.enter_port(frame);
        }
        // A TAP device or a test hands over frames as they were before the sender's port padded them.
        let mut padded = [0; LEAST_FRAME];
        padded[..frame.len()].copy_from_slice(frame);
        self.enter_port(&padded);
    }

    fn enter_port(&mut self, frame: &[u8]) {
        if !self.fits_port(frame) && self.options.ethernet.enforces_mtu {
            self.function.port.traffic.too_long += 1;
            return;
        }
        self.function.port.traffic.received.count(frame);
        if self.is_switched() && !self.is_member() {
            self.enter_switch(frame);
        } else if self.admits(destination(frame)) && !self.receive_rdma(frame) {
            self.enter_function(Packet::new(frame.to_vec(), UPLINK, 0), None);
        }
    }

    pub(crate) fn enter_function(&mut self, packet: Packet, sender: Option<Sender>) {
        let frame = &packet.frame;
        if !self.fits_vport(frame) && self.options.ethernet.enforces_mtu {
            return count(self.function.vport.counters.received_errors_mut(), frame.len());
        }
        if sender.is_none() || Cast::of(frame) == Cast::Unicast {
            self.function.vport.count_received(frame);
        }
        if self.bus.master {
            self.steer(packet, sender);
        }
    }
}
