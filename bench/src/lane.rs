//! Setting a workload up, and checking its end.

use std::sync::mpsc::{self, TryRecvError};
use std::thread::{self, JoinHandle};

use mlx_core::dma::{Checksums, Offloads, Pool, PoolConfig, Transport};
use mlx_core::ethernet::{ReceiveConfig, SendConfig, SendQueue, SmoltcpDevice};
use mlx_core::{CompletionConfig, Config, Device, Operation};
use mlx_interposer::{Bus, Interposer};
use mlx_sim::{Card, Options};

use crate::application::Application;
use crate::measure::{Measured, cpu};
use crate::responder::{self, Responder};
use crate::workload::{Twist, Workload};
use crate::{BUFFER_SIZE, LENGTH};

/// A pair of queues, and the card's side of them.
struct Lane {
    workload: &'static Workload,
    application: Application,
    responder: Responder,
    /// The other members of a shared completion queue.
    _idle: Vec<SendQueue<Interposer>>,
}

pub(crate) struct Bench {
    lanes: Vec<Lane>,
    turn: usize,
    /// The thread that is not measured. It runs until the sender is dropped.
    other: Option<(mpsc::Sender<()>, JoinHandle<Lane>)>,
    pool: Pool,
    device: Device<Interposer>,
    card: Card,
}

impl Bench {
    /// Brings the driver up on the model, which then takes no further part.
    pub(crate) fn new(workload: &'static Workload) -> Self {
        // Doorbells land in memory here, so queues that ring in one step need a page each, as they get without atomic ones.
        let apart = matches!(workload.twist, Twist::TwoThreads | Twist::Split);
        let mut options = Options::new().init_pages(1).atomic_doorbells(!apart);
        if workload.twist == Twist::ChecksumFull {
            options = options.full_checksum(true);
        }
        let card = Card::with_options(workload.profile, options);
        let (hal, bus) = Interposer::new(&card, |_| {});
        let mut device = Device::open(hal, Config::new()).wait(&mut card.delay()).unwrap();
        let pool = device
            .create_pool(PoolConfig::new(workload.buffers()).buffer_size(BUFFER_SIZE).headroom(128))
            .unwrap();
        if !workload.receives {
            label_buffers(&pool);
        }
        let mut new_lane = || Lane::new(workload, &card, &mut device, &pool, &bus);
        let lanes = (0..workload.queues).map(|_| new_lane()).collect();
        // Callgrind would count both threads' steps.
        let other = (workload.twist == Twist::TwoThreads && !cpu::is_callgrind()).then(|| new_lane().spawn());
        Self { lanes, turn: 0, other, pool, device, card }
    }

    /// Checks that no buffer was lost.
    pub(crate) fn finish(mut self) {
        self.lanes.extend(self.other.map(|(running, thread)| {
            drop(running);
            thread.join().unwrap()
        }));
        self.lanes.into_iter().for_each(Lane::finish);
        self.device.close().wait(&mut self.card.delay()).unwrap();
        assert_eq!(self.pool.available(), self.pool.capacity());
    }
}

impl Measured for Bench {
    type Application = Application;

    fn operations(&self) -> usize {
        self.lanes[0].workload.frames()
    }

    fn step(&mut self) -> (fn(&mut Application), &mut Application) {
        let lane = &mut self.lanes[self.turn];
        (lane.workload.step, &mut lane.application)
    }

    fn respond(&mut self) {
        self.lanes[self.turn].respond();
        self.turn = (self.turn + 1) % self.lanes.len();
    }
}

impl Lane {
    fn new(
        workload: &'static Workload,
        card: &Card,
        device: &mut Device<Interposer>,
        pool: &Pool,
        bus: &Bus,
    ) -> Self {
        const MEMBERS: usize = 128;
        let (delay, twist) = (&mut card.delay(), workload.twist);
        let shared = (twist == Twist::SharedCompletions).then(|| {
            device.create_completion_queue(CompletionConfig::new(MEMBERS, workload.ring)).wait(delay).unwrap()
        });
        let (mut receive, mut send) =
            (ReceiveConfig::new().depth(workload.ring), SendConfig::new().depth(workload.ring));
        let (mut offloads, mut idle) = ([Offloads::new(); 2], Vec::new());
        match twist {
            Twist::Lro => receive = receive.lro(65_536),
            Twist::Mtu9000 => receive = ReceiveConfig::new().mtu(9000),
            Twist::Striding => receive = receive.striding(128 << 10),
            Twist::Compressed => receive = receive.compress(true),
            Twist::InsertVlan => {
                (send, offloads) = (send.all_offloads(), [Offloads::new().insert_vlan(Workload::TAG); 2])
            }
            Twist::MixedChecksums => offloads[1] = Offloads::new().checksums(Checksums::All),
            _ => {}
        }
        if let Some(shared) = &shared {
            (receive, send) = (receive.share(shared), send.share(shared));
            idle.extend(
                (2..MEMBERS).map(|_| device.create_send_queue(pool, send.depth(64)).wait(delay).unwrap()),
            );
        }

        let mut new_pair = || {
            let rx = device.create_receive_queue(pool, receive).wait(delay).unwrap();
            (rx, device.create_send_queue(pool, send).wait(delay).unwrap())
        };
        let (rx, tx) = new_pair();
        // The adapter owns its queues. The responder serves those that were made last.
        let stack =
            (twist == Twist::Smoltcp).then(new_pair).map(|(rx, tx)| SmoltcpDevice::new(tx, rx).unwrap());
        let mut responder = Responder::new(bus, workload);
        let second = (twist == Twist::Split).then(|| {
            let queue = device.create_send_queue(pool, send).wait(delay).unwrap();
            responder.add_send_queue();
            (queue, pool.burst(workload.burst).unwrap())
        });
        if workload.receives {
            responder.deliver_step();
        }
        let application = Application {
            rx,
            tx,
            burst: pool.burst(workload.burst).unwrap(),
            second,
            shared,
            stack,
            frame: responder::frame(0, twist).into(),
            offloads,
            joined: Workload::JOINED,
            hash_bit: Workload::HASH_BIT,
            sum: 0,
        };
        Self { workload, application, responder, _idle: idle }
    }

    fn spawn(mut self) -> (mpsc::Sender<()>, JoinHandle<Self>) {
        let (running, stop) = mpsc::channel();
        let thread = thread::spawn(move || {
            loop {
                (self.workload.step)(&mut self.application);
                self.respond();
                if stop.try_recv() == Err(TryRecvError::Disconnected) {
                    return self;
                }
            }
        });
        (running, thread)
    }

    /// Plays the card after a step, and checks the step's work.
    fn respond(&mut self) {
        if self.workload.sends {
            self.responder.transmit_step();
        } else {
            assert_eq!(self.application.sum, self.responder.expected_sum());
        }
        if self.workload.receives {
            self.responder.deliver_step();
        } else {
            self.application.frame = responder::frame(self.responder.next_push(), Twist::Push).into();
        }
    }

    /// Checks what a step leaves no trace of.
    fn finish(mut self) {
        let Application { rx, burst, shared, stack, .. } = &mut self.application;
        if !self.workload.receives || stack.is_some() {
            return;
        }
        shared.iter_mut().for_each(|shared| assert!(shared.poll().is_ok()));
        assert_eq!(rx.receive(burst), Ok(self.workload.burst));
        for (frame, tag) in burst.iter().zip(self.responder.last_tags()) {
            let info = frame.info();
            assert_eq!(frame.contiguous(), Some(&responder::frame(tag, self.workload.twist)[..]));
            assert_eq!(
                (info.rss_hash(), info.transport()),
                (Some(responder::hash(tag)), Some(Transport::Udp))
            );
            assert_eq!((info.l3_ok(), info.l4_ok()), (Some(true), Some(true)));
        }
    }
}

/// Writes a frame into each buffer that tells which buffer it is, since a step touches no packet data.
fn label_buffers(pool: &Pool) {
    let mut full = Vec::new();
    loop {
        let mut burst = pool.burst(1024).unwrap();
        if burst.allocate(burst.capacity(), LENGTH).unwrap() == 0 {
            return;
        }
        for mut frame in burst.iter_mut() {
            let tag = responder::tag_of(frame.head_mut().as_ptr());
            frame.copy_from(&responder::frame(tag, Twist::None));
        }
        burst.release_spares();
        full.push(burst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workload::{FORWARD, WORKLOADS};

    fn run_step(bench: &mut Bench) {
        let (step, application) = bench.step();
        step(application);
        bench.respond();
    }

    #[test]
    fn each_workload_satisfies_the_responder_for_several_laps_and_a_step_that_does_nothing_does_not() {
        for workload in WORKLOADS {
            let mut bench = Bench::new(workload);
            (0..3 * workload.queues * workload.ring / workload.frames()).for_each(|_| run_step(&mut bench));
            assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| bench.respond())).is_err());
            bench.finish();
        }
    }

    #[test]
    #[should_panic = "the frame is not the one expected"]
    fn a_changed_frame_is_caught() {
        let mut bench = Bench::new(&FORWARD);
        let (_, Application { rx, tx, burst, .. }) = bench.step();
        rx.receive(burst).unwrap();
        burst.get_mut(7).unwrap().head_mut()[40] ^= 1;
        tx.send(burst).unwrap();
        bench.respond();
    }
}
