//! The RDMA rows, on one reliable connection, as in `peers/verbs.c`.
//!
//! Each request's operation, length, address and key are read from memory that the compiler knows nothing of, as
//! rdma-core gets them. Both send queues have 256 places. The rest differs:
//!
//! | | ours | rdma-core's |
//! |---|---|---|
//! | Doorbell of a lone write | 8 bytes, since `mlx-hal-linux` has no write-combining page. | The 64-byte WQE, by BlueFlame. |
//! | Fences | No instruction on x86-64. | Two `sfence` a doorbell. |
//! | Calls | Inlined. | Through function pointers. |
//! | Checks on the card | Owner, kind and format; that the WQE is outstanding and signalled, that no signalled one was passed over, and that a message fits its receive. | Owner, kind and format. |
//! | Buffers | Each moves into its request, and comes back in a completion of its own. | The program keeps track, and polls only the last. |
//! | CQ | 512 entries for each QP. | 256, with a look-up of the QP. |

use std::hint::black_box;

use mlx_core::rdma::{
    AddressConfig, Buffer, Completion, Message, Outcome, QueuePair, QueuePairConfig, Reliable, RemoteRegion,
    Request, Source,
};
use mlx_core::{Config, Device, Operation};
use mlx_interposer::{Bus, Interposer, WorkRing};
use mlx_regs::completion::{CompletionEntry, CompletionOpcode};
use mlx_regs::transport::RemoteSegment;
use mlx_regs::work_request::{ControlSegment, DataSegment, SendOpcode};
use mlx_sim::{Card, Options, Profile};
use zerocopy::IntoBytes;

use crate::LENGTH;
use crate::measure::Measured;

/// The requests in a step.
pub(crate) const BURST: usize = 32;
pub(crate) const REMOTE: RemoteRegion =
    RemoteRegion { address: 0x1_0000, length: 8 * BURST as u64, key: 0x1234 };
pub(crate) const DEPTH: usize = 256;

#[derive(Clone, Copy, PartialEq)]
enum Work {
    /// Inline, of 8 bytes.
    Write,
    /// These three have 64 bytes.
    SendInline,
    SendBuffer,
    Receive,
}

#[derive(Clone, Copy)]
pub(crate) struct Workload {
    pub(crate) name: &'static str,
    step: fn(&mut Application),
    work: Work,
    /// The requests for each CQE.
    list: usize,
}

pub(crate) const WORKLOADS: [Workload; 5] = [
    Workload { name: "verbs_1", step: step_verbs_1, work: Work::Write, list: 1 },
    Workload { name: "verbs_32", step: step_verbs_32, work: Work::Write, list: BURST },
    Workload { name: "verbs_inline_64", step: step_verbs_32, work: Work::SendInline, list: BURST },
    Workload { name: "verbs_buffer", step: step_verbs_buffer, work: Work::SendBuffer, list: BURST },
    Workload { name: "verbs_receive", step: step_verbs_receive, work: Work::Receive, list: 1 },
];

/// One request, as a program finds it at run time.
struct Order {
    is_write: bool,
    /// The first word is the request's id.
    bytes: Box<[u8]>,
    buffer: Option<Buffer>,
    to: RemoteRegion,
}

impl Order {
    #[inline(always)]
    fn request<'a>(is_write: bool, data: impl Into<Source<'a>>, to: RemoteRegion) -> Request<'a, Reliable> {
        if is_write { Request::write(data, to) } else { Request::send(data) }
    }

    #[inline(always)]
    fn inline(&mut self, id: u64) -> Request<'_, Reliable> {
        self.bytes[..8].copy_from_slice(id.as_bytes());
        Self::request(self.is_write, &*self.bytes, self.to).id(id)
    }
}

/// All that is measured, with its steps: a program on the driver's public, safe API.
pub(crate) struct Application {
    pair: QueuePair<Interposer, Reliable>,
    orders: [Order; BURST],
    /// The requests so far, which is also the next one's id.
    posted: u64,
}

#[inline(always)]
fn poll(pair: &mut QueuePair<Interposer, Reliable>, id: u64) -> Option<Buffer> {
    match pair.poll() {
        Ok(Some(Completion { id: ended, outcome: Ok(Outcome::Done), buffer, .. })) => {
            assert!(ended == id);
            buffer
        }
        _ => panic!("a request has not completed"),
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
fn step_verbs_1(Application { pair, orders, posted }: &mut Application) {
    for (id, order) in (*posted..).zip(orders) {
        if id >= BURST as u64 {
            poll(pair, id - BURST as u64);
        }
        assert!(pair.post(order.inline(id)).is_ok());
    }
    *posted += BURST as u64;
}

#[unsafe(no_mangle)]
#[inline(never)]
fn step_verbs_32(Application { pair, orders, posted }: &mut Application) {
    let first = *posted;
    if first != 0 {
        poll(pair, first - 1);
    }
    *posted += BURST as u64;
    let (mut batch, [silent @ .., last]) = (pair.batch().unwrap(), orders);
    for (id, order) in (first..).zip(silent) {
        assert!(batch.post(order.inline(id).signalled(false)).is_ok());
    }
    assert!(batch.post(last.inline(*posted - 1)).is_ok());
}

#[unsafe(no_mangle)]
#[inline(never)]
fn step_verbs_buffer(Application { pair, orders, posted }: &mut Application) {
    let first = *posted;
    if first != 0 {
        for (id, order) in (first - BURST as u64..).zip(&mut *orders) {
            order.buffer = poll(pair, id);
        }
    }
    *posted += BURST as u64;
    let mut batch = pair.batch().unwrap();
    for (id, order) in (first..).zip(orders) {
        let request = Order::request(order.is_write, order.buffer.take().unwrap(), order.to);
        assert!(batch.post(request.id(id).signalled(false)).is_ok());
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
fn step_verbs_receive(Application { pair, posted, .. }: &mut Application) {
    for _ in 0..BURST {
        let Ok(Some(Completion {
            id: ended,
            outcome: Ok(Outcome::Received(Message { length, .. })),
            buffer: Some(buffer),
            ..
        })) = pair.poll()
        else {
            panic!("a receive has not completed");
        };
        assert!(ended == *posted && length as usize == LENGTH);
        *posted += 1;
        assert!(pair.receive(ended + BURST as u64, buffer).is_ok());
    }
}

pub(crate) struct Verbs {
    workload: Workload,
    application: Application,
    responder: Responder,
    device: Device<Interposer>,
    card: Card,
}

/// Plays the card for the queue pair that was made last.
pub(crate) struct Responder {
    work: Work,
    list: usize,
    ring: WorkRing,
    bus: Bus,
    /// Where the buffers are, and their key.
    buffers: (Vec<*const u8>, u32),
    done: u64,
    position: u16,
}

/// Opens a card on the model, which takes no further part once the queue pairs are connected.
pub(crate) fn open() -> (Card, Bus, Device<Interposer>) {
    let card = Card::with_options(Profile::Cx4, Options::new().init_pages(1));
    let (hal, bus) = Interposer::new(&card, |_| {});
    let device = Device::open(hal, Config::new()).wait(&mut card.delay()).unwrap();
    (card, bus, device)
}

impl Verbs {
    pub(crate) fn new(workload: Workload) -> Self {
        let (card, bus, mut device) = open();
        let (delay, work) = (&mut card.delay(), workload.work);
        let domain = device.create_domain().wait(delay).unwrap();
        let address = device.create_address(AddressConfig::Roce([192, 0, 2, 1].into())).wait(delay).unwrap();
        let config = QueuePairConfig::reliable().send_depth(DEPTH).receive_depth(DEPTH);
        let idle = device.create_queue_pair(&domain, &address, config).wait(delay).unwrap();
        let peer = idle.endpoint();
        let mut pair = device.connect(idle, peer).wait(delay).unwrap();
        let mut buffers: Vec<_> = device.create_buffers(BURST, LENGTH).unwrap().collect();
        let places = buffers.iter().map(|buffer| buffer.as_ptr()).collect();
        if work == Work::Receive {
            (0..).zip(buffers.drain(..)).for_each(|(id, buffer)| pair.receive(id, buffer).unwrap());
        }
        let mut buffers = buffers.into_iter();
        let orders = black_box(std::array::from_fn(|slot| Order {
            is_write: work == Work::Write,
            bytes: (0..if work == Work::Write { 8 } else { LENGTH as u8 }).collect(),
            buffer: buffers.next(),
            to: REMOTE.at(8 * slot as u64),
        }));
        let ring = if work == Work::Receive { bus.queue_pair_receives() } else { bus.queue_pair().0 };
        let application = Application { pair, orders, posted: 0 };
        let buffers = (places, bus.memory_key());
        let mut responder = Responder { work, list: workload.list, ring, bus, buffers, done: 0, position: 0 };
        if work == Work::Receive {
            responder.deliver();
        }
        Self { workload, application, responder, device, card }
    }

    pub(crate) fn finish(self) {
        self.device.close().wait(&mut self.card.delay()).unwrap();
    }
}

impl Responder {
    pub(crate) fn for_writes(bus: Bus, list: usize) -> Self {
        let (work, ring) = (Work::Write, bus.queue_pair().0);
        Self { work, list, ring, bus, buffers: (Vec::new(), 0), done: 0, position: 0 }
    }

    /// Checks each request or receive and the doorbell, and completes those that ask for it.
    pub(crate) fn respond(&mut self) {
        assert_eq!(self.ring.completions.unread(), 0);
        if self.work == Work::Receive { self.deliver() } else { self.transmit() }
    }

    fn check_buffer(&self, slot: usize, data: DataSegment) {
        assert_eq!((data.byte_count() as usize, data.lkey()), (LENGTH, self.buffers.1));
        assert_eq!(self.bus.pointer(data.addr(), LENGTH).cast_const(), self.buffers.0[slot]);
    }

    fn complete(&mut self, entry: &mut CompletionEntry) {
        let ring = &mut self.ring;
        ring.completions.push(
            entry.set_qpn(ring.number).set_wqe_counter(self.position).set_owner(ring.completions.owner()),
        );
    }

    fn deliver(&mut self) {
        assert_eq!(usize::from(self.ring.posted().wrapping_sub(self.position)), BURST);
        for slot in 0..BURST {
            self.check_buffer(slot, self.ring.segment(self.position, 0));
            self.complete(
                { CompletionEntry::ZERO }.set_opcode(CompletionOpcode::RECEIVED).set_byte_cnt(LENGTH as u32),
            );
            self.position = self.position.wrapping_add(1);
        }
    }

    /// Checks the segments after the control segment, and returns the opcode and the size that they call for.
    fn check_request(&self, slot: usize) -> (SendOpcode, u8) {
        let check_inline = |first: usize, length: u8| {
            let segments = first..first + (4 + usize::from(length)).div_ceil(16);
            let bytes =
                Vec::from_iter(segments.flat_map(|at| self.ring.segment::<[u8; 16]>(self.position, at)));
            let expected = [0x80, 0, 0, length].into_iter().chain(self.done.to_ne_bytes()).chain(8..length);
            assert!(bytes.into_iter().take(4 + usize::from(length)).eq(expected));
        };
        match self.work {
            Work::Write => {
                let remote: RemoteSegment = self.ring.segment(self.position, 1);
                assert_eq!((remote.raddr(), remote.rkey()), (REMOTE.address + 8 * slot as u64, REMOTE.key));
                check_inline(2, 8);
                (SendOpcode::RDMA_WRITE, 3)
            }
            Work::SendInline => {
                check_inline(1, LENGTH as u8);
                (SendOpcode::SEND, 6)
            }
            _ => {
                self.check_buffer(slot, self.ring.segment(self.position, 1));
                (SendOpcode::SEND, 2)
            }
        }
    }

    fn transmit(&mut self) {
        let mut control = ControlSegment::ZERO;
        for slot in 0..BURST {
            let ((opcode, segments), signalled) = (self.check_request(slot), (slot + 1) % self.list == 0);
            control.set_opcode(opcode).set_index(self.position).set_queue_number(self.ring.number);
            control.set_segments(segments).set_signalled(signalled);
            assert_eq!(self.ring.segment::<ControlSegment>(self.position, 0), control);
            if signalled {
                self.complete(
                    { CompletionEntry::ZERO }.set_opcode(CompletionOpcode::SENT).set_send_opcode(opcode),
                );
            }
            (self.position, self.done) =
                (self.position.wrapping_add(segments.div_ceil(4).into()), self.done + 1);
        }
        assert_eq!(self.ring.posted(), self.position);
        assert_eq!(self.ring.take_doorbell(), control.as_bytes()[..8]);
    }
}

impl Measured for Verbs {
    type Application = Application;

    fn operations(&self) -> usize {
        BURST
    }

    fn step(&mut self) -> (fn(&mut Application), &mut Application) {
        (self.workload.step, &mut self.application)
    }

    fn respond(&mut self) {
        self.responder.respond();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_workload_satisfies_the_responder_which_notices_a_missing_step() {
        for workload in WORKLOADS {
            let mut verbs = Verbs::new(workload);
            for _ in 0..5 * DEPTH / BURST {
                (workload.step)(&mut verbs.application);
                verbs.respond();
            }
            assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| verbs.respond())).is_err());
        }
    }
}
