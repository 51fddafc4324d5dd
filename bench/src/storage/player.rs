//! Plays the card for one QP that the model has connected.

use mlx_core::rdma::RemoteRegion;
use mlx_interposer::{Bus, WorkRing};
use mlx_regs::completion::{CompletionEntry, CompletionOpcode};
use mlx_regs::resource::MemoryKeyContext;
use mlx_regs::transport::{RegistrationSegment, RemoteSegment};
use mlx_regs::work_request::{ControlSegment, DataSegment, SendOpcode};
use zerocopy::FromBytes;

/// A request, as the card reads it.
#[derive(Debug)]
pub(super) enum Sent {
    Registration(RemoteRegion),
    Invalidation,
    /// With the peer's key that it invalidates.
    Message(Vec<u8>, Option<u32>),
    Write(RemoteRegion),
}

pub(super) struct Player {
    bus: Bus,
    /// Its completions are those of both rings.
    sends: WorkRing,
    receives: WorkRing,
    next_send: u16,
    next_receive: u16,
}

impl Player {
    /// Takes the QP that was made last, which must be idle, and in the first lap of its CQ.
    pub(super) fn take_over(bus: &Bus) -> Self {
        bus.close_gate();
        let (mut sends, receives) = (bus.queue_pair().0, bus.queue_pair_receives());
        let mut next_receive = 0;
        while let entry = sends.completions.entry(sends.completions.produced())
            && entry.opcode() != CompletionOpcode::INVALID
        {
            next_receive += u16::from(entry.opcode() != CompletionOpcode::SENT);
            sends.completions.push(&entry);
        }
        Self { bus: bus.clone(), next_send: sends.posted(), sends, receives, next_receive }
    }

    /// The requests since the last call. Those that ask for it are completed.
    pub(super) fn take_requests(&mut self) -> Vec<Sent> {
        let mut requests = Vec::new();
        while self.next_send != self.sends.posted() {
            let control: ControlSegment = self.sends.segment(self.next_send, 0);
            assert_eq!((control.index(), control.queue_number()), (self.next_send, self.sends.number));
            let segments = 1..usize::from(control.segments());
            let body =
                Vec::from_iter(segments.flat_map(|at| self.sends.segment::<[u8; 16]>(self.next_send, at)));
            requests.push(read(control, &body));
            if control.signalled() {
                let mut entry = CompletionEntry::ZERO;
                entry.set_opcode(CompletionOpcode::SENT).set_send_opcode(control.opcode());
                self.complete(entry.set_wqe_counter(self.next_send));
            }
            self.next_send = self.next_send.wrapping_add(control.segments().div_ceil(4).into());
        }
        assert!(requests.is_empty() || self.sends.take_doorbell() != [0; 8]);
        requests
    }

    /// A message from the peer, which may invalidate a key.
    pub(super) fn deliver(&mut self, message: &[u8], invalidated: Option<u32>) {
        assert_ne!(self.next_receive, self.receives.posted(), "no receive is posted");
        let sink: DataSegment = self.receives.segment(self.next_receive, 0);
        assert!(message.len() <= sink.byte_count() as usize);
        // SAFETY: the buffer of a posted receive is the card's.
        unsafe { self.bus.write(sink.addr(), message) };
        let mut entry = CompletionEntry::ZERO;
        entry.set_opcode(
            invalidated.map_or(CompletionOpcode::RECEIVED, |_| CompletionOpcode::RECEIVED_INVALIDATE),
        );
        entry.set_byte_cnt(message.len() as u32).set_immediate(invalidated.unwrap_or(0));
        self.complete(entry.set_wqe_counter(self.next_receive));
        self.next_receive = self.next_receive.wrapping_add(1);
    }

    fn complete(&mut self, entry: &mut CompletionEntry) {
        let ring = &mut self.sends.completions;
        assert!(ring.unread() < ring.capacity());
        ring.push(entry.set_qpn(self.sends.number).set_owner(ring.owner()));
    }
}

/// `body` is what follows the control segment.
fn read(control: ControlSegment, body: &[u8]) -> Sent {
    match control.opcode() {
        SendOpcode::UMR => {
            let (key, _) =
                MemoryKeyContext::read_from_prefix(&body[size_of::<RegistrationSegment>()..]).unwrap();
            let region = RemoteRegion { address: key.start_addr(), length: key.len(), key: control.imm() };
            if key.free() { Sent::Invalidation } else { Sent::Registration(region) }
        }
        SendOpcode::RDMA_WRITE => {
            let (remote, data) = RemoteSegment::read_from_prefix(body).unwrap();
            let length = DataSegment::read_from_bytes(data).unwrap().byte_count().into();
            Sent::Write(RemoteRegion { address: remote.raddr(), length, key: remote.rkey() })
        }
        opcode => {
            let [0x80, 0, 0, length, message @ ..] = body else { panic!("the message is not inline") };
            let invalidated = (opcode != SendOpcode::SEND).then(|| control.imm());
            Sent::Message(message[..usize::from(*length)].to_vec(), invalidated)
        }
    }
}
