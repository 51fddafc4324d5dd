//! The RDMA rows: 8-byte inline writes on a reliable connection, as in `peers/verbs.c`.
//!
//! Both send queues have 256 places. The rest differs:
//!
//! | | ours | rdma-core's |
//! |---|---|---|
//! | Doorbell of a lone write | 8 bytes, since `mlx-hal-linux` has no write-combining page. | The 64-byte WQE, by BlueFlame. |
//! | Fences | No instruction on x86-64. | Two `sfence` a doorbell. |
//! | Calls | Inlined, so the operation, the length and here the key are constants. | Through function pointers. |
//! | Checks on the card | Owner, kind and format; that the WQE is outstanding and signalled, and that no signalled one was passed over. | Owner, kind and format. |
//! | CQ | 512 entries for each QP. | 256, with a look-up of the QP. |

use mlx_core::rdma::{
    AddressConfig, Batch, Completion, Outcome, QueuePair, QueuePairConfig, Reliable, RemoteRegion, Request,
};
use mlx_core::{Config, Device, Operation};
use mlx_interposer::{Interposer, WorkRing};
use mlx_regs::completion::{CompletionEntry, CompletionOpcode};
use mlx_regs::transport::RemoteSegment;
use mlx_regs::work_request::{ControlSegment, SendOpcode};
use mlx_sim::{Card, Options, Profile};
use zerocopy::IntoBytes;

use crate::measure::Measured;

/// The writes in a step.
const BURST: usize = 32;
const REMOTE: RemoteRegion = RemoteRegion { address: 0x1_0000, length: 8 * BURST as u64, key: 0x1234 };
/// With its one receive, the queue pair has twice as many completion entries as the peer's.
const DEPTH: usize = 256;

/// Each name, with its step and the writes for each doorbell, the last of which is signalled.
pub(crate) const WORKLOADS: [(&str, Step, usize); 2] =
    [("verbs_1", step_verbs_1, 1), ("verbs_32", step_verbs_32, BURST)];

type Step = fn(&mut Application);

/// All that is measured, with its steps: a program on the driver's public, safe API.
pub(crate) struct Application {
    pair: QueuePair<Interposer, Reliable>,
    /// The writes so far, which is also the next one's id and payload.
    posted: u64,
}

#[inline(always)]
fn poll(pair: &mut QueuePair<Interposer, Reliable>, id: u64) {
    assert!(
        matches!(pair.poll(), Ok(Some(Completion { id: ended, outcome: Ok(Outcome::Done), .. })) if ended == id)
    );
}

#[inline(always)]
fn add_write(batch: &mut Batch<'_, Interposer, Reliable>, slot: u64, id: u64, signalled: bool) {
    assert!(
        batch
            .post(Request::write(&id.to_ne_bytes(), REMOTE.at(8 * slot)).id(id).signalled(signalled))
            .is_ok()
    );
}

#[unsafe(no_mangle)]
#[inline(never)]
fn step_verbs_1(Application { pair, posted }: &mut Application) {
    let first = *posted;
    for slot in 0..BURST as u64 {
        let id = first + slot;
        if first != 0 {
            poll(pair, id - BURST as u64);
        }
        assert!(pair.post(Request::write(&id.to_ne_bytes(), REMOTE.at(8 * slot)).id(id)).is_ok());
    }
    *posted += BURST as u64;
}

#[unsafe(no_mangle)]
#[inline(never)]
fn step_verbs_32(Application { pair, posted }: &mut Application) {
    let first = *posted;
    if first != 0 {
        poll(pair, first - 1);
    }
    let mut batch = pair.batch().unwrap();
    for slot in 0..BURST as u64 - 1 {
        add_write(&mut batch, slot, first + slot, false);
    }
    add_write(&mut batch, BURST as u64 - 1, first + BURST as u64 - 1, true);
    *posted += BURST as u64;
}

pub(crate) struct Verbs {
    step: Step,
    list: usize,
    application: Application,
    ring: WorkRing,
    done: u64,
    device: Device<Interposer>,
    card: Card,
}

impl Verbs {
    /// Connects a queue pair on the model, which then takes no further part.
    pub(crate) fn new(step: Step, list: usize) -> Self {
        let card = Card::with_options(Profile::Cx4, Options::new().init_pages(1));
        let ((hal, bus), delay) = (Interposer::new(&card, |_| {}), &mut card.delay());
        let mut device = Device::open(hal, Config::new()).wait(delay).unwrap();
        let domain = device.create_domain().wait(delay).unwrap();
        let address = device.create_address(AddressConfig::Roce([192, 0, 2, 1].into())).wait(delay).unwrap();
        let config = QueuePairConfig::reliable().send_depth(DEPTH).receive_depth(1);
        let idle = device.create_queue_pair(&domain, &address, config).wait(delay).unwrap();
        let peer = idle.endpoint();
        let application = Application { pair: device.connect(idle, peer).wait(delay).unwrap(), posted: 0 };
        Self { step, list, application, ring: bus.queue_pair().0, done: 0, device, card }
    }

    pub(crate) fn finish(self) {
        self.device.close().wait(&mut self.card.delay()).unwrap();
    }
}

impl Measured for Verbs {
    type Application = Application;

    fn operations(&self) -> usize {
        BURST
    }

    fn step(&mut self) -> (Step, &mut Application) {
        (self.step, &mut self.application)
    }

    /// Checks each request and the doorbell, and completes those that ask for it.
    fn respond(&mut self) {
        let (ring, mut control) = (&mut self.ring, ControlSegment::ZERO);
        assert_eq!(usize::from(ring.posted().wrapping_sub(self.done as u16)), BURST);
        assert_eq!(ring.completions.unread(), 0);
        for slot in 0..BURST {
            let (position, signalled) = (self.done as u16, (slot + 1) % self.list == 0);
            control.set_opcode(SendOpcode::RDMA_WRITE).set_index(position).set_queue_number(ring.number);
            assert_eq!(
                ring.segment::<ControlSegment>(position, 0),
                *control.set_segments(3).set_signalled(signalled)
            );
            let remote: RemoteSegment = ring.segment(position, 1);
            assert_eq!((remote.raddr(), remote.rkey()), (REMOTE.address + 8 * slot as u64, REMOTE.key));
            let inline: [u8; 16] = ring.segment(position, 2);
            assert_eq!((&inline[..4], &inline[4..12]), (&[0x80, 0, 0, 8][..], self.done.as_bytes()));
            if signalled {
                let mut entry = CompletionEntry::ZERO;
                entry
                    .set_opcode(CompletionOpcode::SENT)
                    .set_send_opcode(SendOpcode::RDMA_WRITE)
                    .set_qpn(ring.number);
                ring.completions.push(entry.set_wqe_counter(position).set_owner(ring.completions.owner()));
            }
            self.done += 1;
        }
        assert_eq!(ring.take_doorbell(), control.as_bytes()[..8]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_workload_satisfies_the_responder_which_notices_a_missing_step() {
        for (_, step, list) in WORKLOADS {
            let mut verbs = Verbs::new(step, list);
            for _ in 0..5 * DEPTH / BURST {
                step(&mut verbs.application);
                verbs.respond();
            }
            assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| verbs.respond())).is_err());
        }
    }
}
