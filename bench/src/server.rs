//! A server's cost for a request, with few connections and with many, on one SRQ and one CQ.
//!
//! It polls a message, finds the connection by its cookie, sends the buffer back, polls that send, and posts the
//! buffer again. Requests come from each connection in turn, in a scattered order.

use std::time::Instant;

use mlx_core::hal::Hal;
use mlx_core::rdma::{
    AddressConfig, Completion, Domain, Idle, LocalAddress, Outcome, QueuePair, QueuePairConfig, Reliable,
    Request, SharedCompletionConfig, SharedCompletionQueue, SharedReceiveConfig, SharedReceiveQueue,
};
use mlx_core::{Config, Device, Error, Operation};
use mlx_interposer::{Interposer, WorkRing};
use mlx_regs::completion::{CompletionEntry, CompletionOpcode};
use mlx_regs::shared_receive::NextSegment;
use mlx_regs::work_request::{ControlSegment, DataSegment, SendOpcode};
use mlx_sim::{Card, Options, Profile};

use crate::LENGTH;
use crate::measure::Measured;
use crate::verbs::{self, BURST};

pub(crate) const WORKLOADS: [(&str, usize); 2] = [("verbs_server_100", 100), ("verbs_server_10000", 10_000)];
/// From one request's connection to the next's. It has no factor in common with their number.
const STRIDE: usize = 7919;

pub(crate) struct Application<H: Hal = Interposer> {
    connections: Vec<QueuePair<H, Reliable>>,
    receives: SharedReceiveQueue<H, Reliable>,
    queue: SharedCompletionQueue<H>,
    domain: Domain,
    address: LocalAddress,
}

#[unsafe(no_mangle)]
#[inline(never)]
fn step_verbs_server(Application { connections, receives, queue, .. }: &mut Application) {
    while let Some(completion) = queue.poll().unwrap() {
        match completion {
            Completion {
                outcome: Ok(Outcome::Received(_)),
                cookie: Some(place),
                buffer: Some(buffer),
                ..
            } => {
                assert!(connections[place as usize].post(Request::send(buffer)).is_ok());
            }
            Completion { outcome: Ok(Outcome::Done), buffer: Some(buffer), .. } => {
                assert!(receives.receive(0, buffer).is_ok());
            }
            _ => panic!("a request has failed"),
        }
    }
}

impl<H: Hal> Application<H> {
    async fn new(device: &mut Device<H>) -> Result<Self, Error> {
        let domain = device.create_domain().await?;
        let address = device.create_address(AddressConfig::Roce([192, 0, 2, 1].into())).await?;
        let queue = device.create_shared_completions(SharedCompletionConfig::new(128, 2 * BURST)).await?;
        let config = SharedReceiveConfig::new(2 * BURST).complete_on(&queue);
        let mut receives = device.create_shared_receives(&domain, config).await?;
        for buffer in device.create_buffers(2 * BURST, LENGTH)? {
            receives.receive(0, buffer)?;
        }
        Ok(Self { connections: Vec::new(), receives, queue, domain, address })
    }

    async fn create(
        &self,
        device: &mut Device<H>,
        cookie: usize,
    ) -> Result<QueuePair<H, Reliable, Idle>, Error> {
        let config = QueuePairConfig::reliable().send_depth(32).shared_receives(&self.receives);
        let config = config.complete_on(&self.queue).cookie(cookie as u64);
        device.create_queue_pair(&self.domain, &self.address, config).await
    }

    async fn connect(&mut self, device: &mut Device<H>, count: usize) -> Result<(), Error> {
        for cookie in 0..count {
            let idle = self.create(device, cookie).await?;
            let peer = idle.endpoint();
            self.connections.push(device.connect(idle, peer).await?);
        }
        Ok(())
    }
}

pub(crate) struct Server {
    application: Application,
    /// Each connection's send ring, and its position.
    rings: Vec<(WorkRing, u16)>,
    /// The SRQ's ring, with the CQ.
    shared: WorkRing,
    /// The SRQ's next entry, and how many it has given.
    next_receive: (u16, u16),
    /// The connection and the buffer of each request of the step.
    asked: Vec<(usize, DataSegment)>,
    turn: usize,
    device: Device<Interposer>,
    card: Card,
}

impl Server {
    pub(crate) fn new(connections: usize) -> Self {
        let (card, bus, mut device) = verbs::open();
        let mut application = Application::new(&mut device).wait(&mut card.delay()).unwrap();
        application.connect(&mut device, connections).wait(&mut card.delay()).unwrap();
        let (rings, shared) = bus.shared_receives();
        let rings = rings.into_iter().map(|ring| (ring, 0)).collect();
        let mut server = Self {
            application,
            rings,
            shared,
            next_receive: (0, 0),
            asked: Vec::new(),
            turn: 0,
            device,
            card,
        };
        server.respond();
        server
    }

    pub(crate) fn finish(self) {
        self.device.close().wait(&mut self.card.delay()).unwrap();
    }

    fn complete(&mut self, connection: usize, counter: u16, entry: &mut CompletionEntry) {
        let completions = &mut self.shared.completions;
        entry.set_qpn(self.rings[connection].0.number).set_wqe_counter(counter);
        completions.push(entry.set_owner(completions.owner()));
    }
}

impl Measured for Server {
    type Application = Application;

    fn operations(&self) -> usize {
        BURST
    }

    fn step(&mut self) -> (fn(&mut Application), &mut Application) {
        (step_verbs_server, &mut self.application)
    }

    /// Checks and completes the answer to each request, and delivers the next ones.
    fn respond(&mut self) {
        assert_eq!(self.shared.completions.unread(), 0);
        for (connection, buffer) in std::mem::take(&mut self.asked) {
            let (ring, next) = &mut self.rings[connection];
            let (position, mut control) =
                (std::mem::replace(next, next.wrapping_add(1)), ControlSegment::ZERO);
            control.set_opcode(SendOpcode::SEND).set_index(position).set_queue_number(ring.number);
            assert_eq!(
                ring.segment::<ControlSegment>(position, 0),
                *control.set_segments(2).set_signalled(true)
            );
            assert_eq!((ring.segment(position, 1), ring.posted()), (buffer, *next));
            self.complete(connection, position, { CompletionEntry::ZERO }.set_opcode(CompletionOpcode::SENT));
        }
        for _ in 0..BURST {
            let (entry, taken) = self.next_receive;
            assert_ne!(self.shared.posted(), taken, "the SRQ is empty");
            let next = self.shared.segment::<NextSegment>(entry, 0).next_wqe_index();
            (self.next_receive, self.turn) =
                ((next, taken.wrapping_add(1)), (self.turn + STRIDE) % self.rings.len());
            self.asked.push((self.turn, self.shared.segment(entry, 1)));
            let mut message = CompletionEntry::ZERO;
            self.complete(
                self.turn,
                entry,
                message.set_opcode(CompletionOpcode::RECEIVED).set_byte_cnt(LENGTH as u32),
            );
        }
    }
}

/// Prints what one such connection takes, in bytes, and in time with the model's.
pub(crate) fn connections() -> Result<(), Error> {
    println!("connections\tdevice-visible bytes\tprivate bytes\tcreate and connect, ns\tdrop, ns");
    for count in [100, 1_000, 10_000] {
        let card = Card::with_options(Profile::Cx4, Options::new().init_pages(1));
        let delay = &mut card.delay();
        let mut device = Device::open(card.hal(), Config::new()).wait(delay)?;
        let mut server = Application::new(&mut device).wait(delay)?;
        let (before, start) = (card.allocations(), Instant::now());
        server.connect(&mut device, count).wait(delay)?;
        let (connect, after) = (start.elapsed().as_nanos() as usize, card.allocations());
        let start = Instant::now();
        while !server.connections.is_empty() {
            drop(server.connections.swap_remove(STRIDE % server.connections.len()));
            device.settle().wait(delay)?;
        }
        let drop = start.elapsed().as_nanos() as usize;
        let private = after.private_bytes - before.private_bytes;
        let [visible, private, connect, drop] =
            [after.dma_bytes - before.dma_bytes, private, connect, drop].map(|all| all / count);
        println!("{count}\t{visible}\t{private}\t{connect}\t{drop}");
        device.close().wait(delay)?;
    }
    Ok(())
}

#[test]
fn the_server_satisfies_the_responder_which_notices_a_missing_step() {
    let mut server = Server::new(WORKLOADS[0].1);
    for _ in 0..200 {
        step_verbs_server(&mut server.application);
        server.respond();
    }
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| server.respond())).is_err());
}
