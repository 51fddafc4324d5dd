//! A frame's way through the e-switch: its vport's ingress ACL and tag, the FDB, and each destination's egress ACL.

use mlx_regs::eswitch::TagInsertion;

use super::UPLINK;
use crate::datapath::packet::{ADDRESS_BYTES, CUSTOMER_TAG, TAG_BYTES, destination, half_word};
use crate::datapath::{Cast, pad};
use crate::flow::{Domain, Exit, Packet};
use crate::model::Model;

fn is_tagged(frame: &[u8]) -> bool {
    half_word(frame, ADDRESS_BYTES) == CUSTOMER_TAG
}

impl Model {
    /// Whether the function's frames pass an FDB. Without one, the manager has the port to itself.
    pub(crate) fn is_switched(&self) -> bool {
        self.is_member() || self.has_root(Domain::Fdb)
    }

    /// A frame leaves the function, from the send queue of that number or 0.
    pub(crate) fn leave_function(&mut self, frame: Vec<u8>, queue: u32) {
        let port = &self.function.port;
        if !self.is_switched() || self.is_member() && port.loopback {
            self.leave_port(frame);
        } else if port.link || !self.is_member() {
            self.shape(Packet::new(frame, self.own_vport(), queue));
        }
    }

    /// A frame from the wire meets the FDB, if the port lets it in.
    pub(crate) fn enter_switch(&mut self, frame: &[u8]) {
        // Assumed, as Linux does nothing to the port for a promiscuous VF.
        let is_open = |member: &Model| member.function.vport.context.promisc_all();
        // Linux takes the manager's address out of the L2 table in switchdev mode, and still ends tunnels at it.
        let is_for_manager = self.function.vport.context.permanent_address() == &destination(frame).into();
        if is_for_manager || self.admits(destination(frame)) || self.ties.members.values().any(is_open) {
            self.ties.outbox.push_back(Packet::new(frame.to_vec(), UPLINK, 0));
        }
    }

    pub(super) fn switch(&mut self, packet: Packet) {
        let source = packet.source_port;
        for (_, mut packet) in self.walk(Domain::Ingress(source), packet) {
            let context = &self.switch_port(source).context;
            if context.vport_cvlan_insert() == TagInsertion::UNTAGGED && !is_tagged(&packet.frame) {
                let tag = [CUSTOMER_TAG, u16::from(context.cvlan_pcp()) << 13 | context.cvlan_id()];
                packet.frame.splice(ADDRESS_BYTES..ADDRESS_BYTES, tag.into_iter().flat_map(u16::to_be_bytes));
            }
            for (exit, packet) in self.walk(Domain::Fdb, packet) {
                // A miss goes where Linux's software steering sends one (`dr_domain.c`).
                let vport = match exit {
                    Exit::Vport(vport) => vport,
                    _ if source == UPLINK => self.own_vport(),
                    _ => UPLINK,
                };
                // Linux's legacy FDB has one entry for a group, which names the uplink and every listener.
                // It leads the wire's frames back there only through a termination table.
                if vport != source
                    || packet.terminated
                    || source != UPLINK && Cast::of(&packet.frame) == Cast::Unicast
                {
                    self.leave_switch_at(vport, packet);
                }
            }
        }
    }

    fn leave_switch_at(&mut self, vport: u16, packet: Packet) {
        for (_, mut packet) in self.walk(Domain::Egress(vport), packet) {
            let context = self.switch_port(vport).context;
            if context.vport_cvlan_strip() && is_tagged(&packet.frame) {
                packet.frame.drain(ADDRESS_BYTES..ADDRESS_BYTES + TAG_BYTES);
            }
            pad(&mut packet.frame);
            for (index, register) in packet.registers.iter_mut().enumerate() {
                *register *= u32::from(context.fdb_to_vport_reg_c_id() >> index & 1);
            }
            packet.tag = 0;
            if vport == UPLINK {
                if self.fits_port(&packet.frame) {
                    self.leave_port(packet.frame);
                }
            } else if vport == self.own_vport() {
                self.take_from_switch(packet);
            } else if let Some(member) = self.ties.members.get_mut(&vport).filter(|member| member.carrier) {
                member.take_from_switch(Packet::new(packet.frame, 0, 0));
            }
        }
    }

    fn take_from_switch(&mut self, packet: Packet) {
        let may_be_rdma = !self.has_root(Domain::Rdma) || !self.walk(Domain::Rdma, packet.clone()).is_empty();
        if self.queues_run() && !(may_be_rdma && self.receive_rdma(&packet.frame)) {
            self.enter_function(packet, None);
        }
    }
}
