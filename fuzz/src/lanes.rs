//! The card's side of a port's two queue pairs for management datagrams (MADs).

use mlx_core::infiniband::fabric::Mad;
use mlx_core::regs::completion::{CompletionEntry, CompletionOpcode};
use mlx_core::regs::work_request::{ControlSegment, DataSegment};
use mlx_interposer::{Bus, WorkRing};

/// What the card counts before a datagram.
const HEADER: u32 = 40;

/// Queue pairs 0 and 1.
pub struct Lanes {
    bus: Bus,
    lanes: [Lane; 2],
}

struct Lane {
    sends: WorkRing,
    receives: WorkRing,
    sent: u16,
    received: u16,
}

impl Lanes {
    /// They must be the only queue pairs on `bus`.
    pub fn of(bus: &Bus) -> Self {
        let lane = |(sends, receives)| Lane { sends, receives, sent: 0, received: 0 };
        let lanes = Vec::from_iter(bus.queue_pairs().into_iter().map(lane));
        Self { bus: bus.clone(), lanes: lanes.try_into().ok().expect("two queue pairs") }
    }

    /// Completes a receive with a datagram from the port with that `lid`.
    pub fn deliver(&mut self, on_subnet_lane: bool, lid: u16, bytes: &[u8]) {
        let lane = &mut self.lanes[usize::from(!on_subnet_lane)];
        assert!(lane.received != lane.receives.posted() && bytes.len() <= size_of::<Mad>());
        // SAFETY: the receive is posted, and its second segment has room for a MAD.
        unsafe { self.bus.write(lane.receives.segment::<DataSegment>(lane.received, 1).addr(), bytes) };
        let mut entry = CompletionEntry::ZERO;
        entry.set_opcode(CompletionOpcode::RECEIVED).set_byte_cnt(HEADER + bytes.len() as u32);
        entry.set_slid(lid).set_source_qp((!on_subnet_lane).into()).set_immediate(0xffff);
        lane.complete(entry, lane.received);
        lane.received += 1;
    }

    /// Completes the datagrams that were posted since the last call, and returns them.
    pub fn take_sent(&mut self) -> Vec<Mad> {
        let mut all = Vec::new();
        for lane in &mut self.lanes {
            while lane.sent != lane.sends.posted() {
                let segments = lane.sends.segment::<ControlSegment>(lane.sent, 0).segments();
                let data: DataSegment = lane.sends.segment(lane.sent, usize::from(segments) - 1);
                all.push(self.bus.read(data.addr()));
                lane.complete(*{ CompletionEntry::ZERO }.set_opcode(CompletionOpcode::SENT), lane.sent);
                lane.sent += u16::from(segments.div_ceil(4));
            }
        }
        all
    }
}

impl Lane {
    fn complete(&mut self, mut entry: CompletionEntry, counter: u16) {
        let ring = &mut self.sends.completions;
        ring.push(entry.set_qpn(self.sends.number).set_wqe_counter(counter).set_owner(ring.owner()));
    }
}
