//! Counters of the port, the virtual port and queues.

use mlx_regs::counter::{
    AllocateQueueCounters, EthernetCounters, FreeQueueCounters, PortCounters, QueryQueueCounters,
    QueryVportCounters, QueryVportCountersReply, TrafficCounter,
};
use mlx_regs::infiniband::InfinibandErrors;
use mlx_regs::physical::{CounterGroup, PhysicalCounters};
use zerocopy::IntoBytes;

use super::{Call, Outcome, Vport, ensure, existing};
use crate::Card;
use crate::ObjectKind::QueueCounters;
use crate::datapath::{CHECKSUM_BYTES, Cast};
use crate::model::Model;

/// The groups of PPCNT that Linux reads without asking: RFC 2863, 2819 and 3635, extended, by priority and by
/// class. The model counts nothing in them, nor any bit errors.
const SILENT_GROUPS: [u8; 6] = [1, 2, 3, 5, 0x10, 0x11];
/// Those of each traffic class and its congestion, which Linux reads without naming a port.
const BUFFER_GROUPS: [u8; 2] = [0x11, 0x13];

pub(crate) fn count(counter: &mut TrafficCounter, bytes: usize) {
    counter.set_packets(counter.packets().wrapping_add(1));
    counter.set_octets(counter.octets().wrapping_add(bytes as u64));
}

/// What has crossed the port in one direction.
#[derive(Default)]
pub(crate) struct Flow {
    frames: u64,
    octets: u64,
    multicast: u64,
    broadcast: u64,
}

impl Flow {
    pub(crate) fn count(&mut self, frame: &[u8]) {
        self.frames += 1;
        self.octets += (frame.len() + CHECKSUM_BYTES) as u64;
        self.multicast += u64::from(Cast::of(frame) == Cast::Multicast);
        self.broadcast += u64::from(Cast::of(frame) == Cast::Broadcast);
    }
}

#[derive(Default)]
pub(crate) struct PortTraffic {
    pub(crate) sent: Flow,
    pub(crate) received: Flow,
    pub(crate) too_long: u64,
    damaged: u64,
    pub(super) link_losses: u32,
}

/// Noise on the wire.
impl Card {
    /// A frame arrives with a wrong checksum, so the port drops and counts it.
    pub fn receive_damaged(&self) {
        self.act(|model| model.function.port.traffic.damaged += u64::from(model.function.port.link));
    }
}

impl Vport {
    pub(crate) fn count_sent(&mut self, frame: &[u8]) {
        let counter = match Cast::of(frame) {
            Cast::Unicast => self.counters.transmitted_eth_unicast_mut(),
            Cast::Multicast => self.counters.transmitted_eth_multicast_mut(),
            Cast::Broadcast => self.counters.transmitted_eth_broadcast_mut(),
        };
        count(counter, frame.len());
    }

    pub(crate) fn bytes_sent(&self) -> u64 {
        let counters = &self.counters;
        [
            counters.transmitted_eth_unicast(),
            counters.transmitted_eth_multicast(),
            counters.transmitted_eth_broadcast(),
        ]
        .iter()
        .fold(0, |sum, counter| sum.wrapping_add(counter.octets()))
    }

    pub(crate) fn count_received(&mut self, frame: &[u8]) {
        let counter = match Cast::of(frame) {
            Cast::Unicast => self.counters.received_eth_unicast_mut(),
            Cast::Multicast => self.counters.received_eth_multicast_mut(),
            Cast::Broadcast => self.counters.received_eth_broadcast_mut(),
        };
        count(counter, frame.len());
    }
}

impl Model {
    pub(super) fn port_counters(&mut self, register: &mut PortCounters, _write: bool) -> Outcome {
        register.counter_set_mut().fill(0);
        if self.function.capabilities.general().sbcam_reg() && BUFFER_GROUPS.contains(&register.grp()) {
            return Ok(());
        }
        ensure(register.local_port() == 1, "the function's port is number 1")?;
        let PortTraffic { sent, received, too_long, damaged, link_losses } = &self.function.port.traffic;
        match CounterGroup(register.grp()) {
            CounterGroup::ETHERNET => {}
            CounterGroup::PHYSICAL => {
                *register.counter_set_mut() =
                    zerocopy::transmute!(*{ PhysicalCounters::ZERO }.set_link_down_events(*link_losses));
                return Ok(());
            }
            CounterGroup::BIT_ERRORS if self.function.capabilities.general().pcam_reg() => return Ok(()),
            // Linux shows these on RoCE too.
            CounterGroup::INFINIBAND if self.function.capabilities.general().rc() => {
                let mut errors = InfinibandErrors::ZERO;
                if let Some(counted) = self.infiniband.as_ref().map(|port| port.managed.counters) {
                    errors.set_link_downed_counter(counted.link_downed_counter());
                    errors.set_port_xmit_discards(counted.port_xmit_discards());
                }
                register.counter_set_mut()[..InfinibandErrors::SIZE].copy_from_slice(errors.as_bytes());
                return Ok(());
            }
            other => {
                return ensure(SILENT_GROUPS.contains(&other.0), "the port has no such group of counters");
            }
        }
        let mut group = EthernetCounters::ZERO;
        macro_rules! report {
            ($($high:ident, $low:ident: $value:expr;)*) => {$(
                group.$high(($value >> 32) as u32).$low($value as u32);
            )*};
        }
        report! {
            set_a_frames_transmitted_ok_high, set_a_frames_transmitted_ok_low: sent.frames;
            set_a_frames_received_ok_high, set_a_frames_received_ok_low: received.frames;
            set_a_octets_transmitted_ok_high, set_a_octets_transmitted_ok_low: sent.octets;
            set_a_octets_received_ok_high, set_a_octets_received_ok_low: received.octets;
            set_a_multicast_frames_xmitted_ok_high, set_a_multicast_frames_xmitted_ok_low: sent.multicast;
            set_a_broadcast_frames_xmitted_ok_high, set_a_broadcast_frames_xmitted_ok_low: sent.broadcast;
            set_a_multicast_frames_received_ok_high, set_a_multicast_frames_received_ok_low: received.multicast;
            set_a_broadcast_frames_received_ok_high, set_a_broadcast_frames_received_ok_low: received.broadcast;
            set_a_frame_too_long_errors_high, set_a_frame_too_long_errors_low: *too_long;
            set_a_frame_check_sequence_errors_high, set_a_frame_check_sequence_errors_low: *damaged;
        }
        register.counter_set_mut().copy_from_slice(group.as_bytes());
        if register.clr() {
            self.function.port.traffic = PortTraffic { link_losses: *link_losses, ..PortTraffic::default() };
        }
        Ok(())
    }

    pub(super) fn query_vport_counters(&mut self, call: Call<QueryVportCounters>) -> Outcome {
        let named = self.named_function(call.input.other_vport(), call.input.vport_number())?;
        *call.reply = *named.function.vport.counters;
        if call.input.clear() {
            *named.function.vport.counters = QueryVportCountersReply::ZERO;
        }
        Ok(())
    }

    pub(super) fn allocate_queue_counters(&mut self, call: Call<AllocateQueueCounters>) -> Outcome {
        // The numbers start above zero, and must fit a byte.
        let limit = self.function.capabilities.general().max_qp_cnt().min(250);
        let number = self.function.objects.ledger.create(QueueCounters, limit.into(), Vec::new())?;
        self.function.objects.out_of_buffer.insert(number, 0);
        call.reply.set_counter_set_id(number as u8);
        Ok(())
    }

    pub(super) fn query_queue_counters(&mut self, call: Call<QueryQueueCounters>) -> Outcome {
        ensure(!call.input.other_vport(), "another function's queue counters cannot be read")?;
        let dropped =
            existing(self.function.objects.out_of_buffer.get_mut(&call.input.counter_set_id().into()))?;
        if let Some(transport) = self.function.objects.rdma.counters.get_mut(&call.input.counter_set_id()) {
            *call.reply = *transport;
            if call.input.clear() {
                transport.as_mut_bytes().fill(0);
            }
        }
        call.reply.set_out_of_buffer(if call.input.clear() { std::mem::take(dropped) } else { *dropped });
        Ok(())
    }

    pub(super) fn free_queue_counters(&mut self, call: Call<FreeQueueCounters>) -> Outcome {
        self.function.objects.ledger.destroy(QueueCounters.numbered(call.input.counter_set_id()))?;
        self.function.objects.rdma.counters.remove(&call.input.counter_set_id());
        self.function.objects.out_of_buffer.remove(&call.input.counter_set_id().into());
        Ok(())
    }
}
