//! The storage rows: a 4 KiB read at depth 32, at the target and at each initiator.
//!
//! The measured side logs in with a peer on a second model. Then its doorbells are cut off from the model, and the
//! benchmark plays the card and the peer. No data moves, and the target's store only counts its reads.

mod nvme;
mod player;
mod scsi;

use std::net::{IpAddr, Ipv4Addr};
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use mlx_core::rdma::{Buffer, RemoteRegion};
use mlx_core::{Config, Device, Operation};
use mlx_interposer::{Bus, Interposer};
use mlx_protocols::NodeConfig;
use mlx_protocols::block::{Disk, DiskConfig, Done, Io, Protocol};
use mlx_sim::{Card, Options, Profile};

use self::player::{Player, Sent};
use crate::measure::{self, Measured};

type NewRow = fn() -> Box<dyn Row>;

pub(crate) const WORKLOADS: &[(&str, NewRow)] = &[
    ("nvme_target_read", nvme::target),
    ("nvme_read", nvme::initiator),
    ("srp_read", scsi::srp),
    ("iser_read", scsi::iser),
];

const DEPTH: usize = 32;
const BYTES: usize = 4096;
const PEER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));
const MEASURED: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));

type Hal = Interposer<true>;
type Node = mlx_protocols::Node<'static, Hal>;

pub(crate) trait Row {
    fn run(&mut self) -> f64;

    #[cfg(test)]
    fn play(&mut self, with_step: bool);
}

impl<M: Measured> Row for M {
    fn run(&mut self) -> f64 {
        measure::run(self)
    }

    #[cfg(test)]
    fn play(&mut self, with_step: bool) {
        if with_step {
            let (step, application) = self.step();
            step(application);
        }
        self.respond();
    }
}

/// Runs `measured` to its end at [`MEASURED`], beside `peer`. Then takes over the QP that it made last.
fn set_up<T>(measured: impl AsyncFnOnce(&mut Node) -> T, peer: impl AsyncFnOnce(&mut Node)) -> (T, Player) {
    let cards = [(); 2].map(|()| Card::with_options(Profile::Cx4, Options::new().init_pages(1)));
    cards[0].connect(&cards[1]);
    let open = |card: &Card, ip| -> (&mut Node, Bus) {
        let ((hal, bus), delay) = (Interposer::gated(card), &mut card.delay());
        let device = Box::leak(Box::new(Device::open(hal, Config::new()).wait(delay).unwrap()));
        (Box::leak(Box::new(Node::new(device, NodeConfig::new(ip)).wait(delay).unwrap())), bus)
    };
    let ((near, bus), (far, _)) = (open(&cards[0], MEASURED), open(&cards[1], PEER));
    let (mut measured, mut peer, mut has_peer_ended) = (pin!(measured(near)), pin!(peer(far)), false);
    for _ in 0..100_000 {
        has_peer_ended = has_peer_ended || peer.as_mut().step().is_ready();
        if let Poll::Ready(outcome) = measured.as_mut().step() {
            return (outcome, Player::take_over(&bus));
        }
        cards.iter().for_each(|card| card.advance(Duration::from_micros(100)));
    }
    panic!("the login hangs");
}

/// A program that keeps [`DEPTH`] reads under way.
struct Reader<P> {
    disk: Disk<Hal, P, DEPTH>,
    ended: u64,
}

impl<P: Protocol<Hal>> Reader<P> {
    /// The body of a row's `step_` function.
    #[inline(always)]
    fn step(&mut self) {
        while let Some(Done { id, result, buffer, .. }) = self.disk.poll() {
            assert!(result.is_ok() && id == self.ended);
            self.ended += 1;
            self.submit(id + DEPTH as u64, buffer.unwrap());
        }
    }

    #[inline(always)]
    fn submit(&mut self, id: u64, buffer: Buffer) {
        assert!(self.disk.submit(Io::read(id % 64 * 8, buffer).id(id)).is_ok());
    }
}

/// What a target says to a command, which names that memory, and whether it invalidates the key with that.
type Answering = dyn FnMut(&[u8], RemoteRegion) -> (Vec<u8>, bool);

struct InitiatorRow<P> {
    reader: Reader<P>,
    step: fn(&mut Reader<P>),
    answer: Box<Answering>,
    player: Player,
    turns: u64,
}

/// A row for `protocol`, whose `target` at [`PEER`] sees it through its login, to a disk of at least 512 blocks of 512 bytes.
fn initiator_row<P: Protocol<Hal> + 'static>(
    protocol: P,
    target: impl AsyncFnOnce(&mut Node),
    answer: Box<Answering>,
    step: fn(&mut Reader<P>),
) -> Box<dyn Row> {
    let open = async |node: &mut Node| {
        let disk = Disk::open(node, protocol, DiskConfig::new().read_only(true)).await.unwrap();
        (disk, node.device().create_buffers(DEPTH, BYTES).unwrap())
    };
    let ((disk, buffers), player) = set_up(open, target);
    let mut row = InitiatorRow { reader: Reader { disk, ended: 0 }, step, answer, player, turns: 0 };
    (0..).zip(buffers).for_each(|(id, buffer)| row.reader.submit(id, buffer));
    row.respond();
    Box::new(row)
}

impl<P> Measured for InitiatorRow<P> {
    type Application = Reader<P>;

    /// A read takes two steps: one takes its answer and closes its key, and the next ends it and starts another.
    fn operations(&self) -> usize {
        DEPTH / 2
    }

    fn step(&mut self) -> (fn(&mut Reader<P>), &mut Reader<P>) {
        (self.step, &mut self.reader)
    }

    fn respond(&mut self) {
        let sent = self.player.take_requests();
        assert_eq!(self.reader.ended, self.turns / 2 * DEPTH as u64);
        self.turns += 1;
        if self.turns.is_multiple_of(2) {
            return assert!(sent.len() == DEPTH && sent.iter().all(|it| matches!(it, Sent::Invalidation)));
        }
        assert_eq!(sent.len(), 2 * DEPTH);
        for pair in sent.chunks(2) {
            let [Sent::Registration(data), Sent::Message(command, None)] = pair else { panic!("{pair:?}") };
            assert_eq!(data.length, BYTES as u64);
            let (answer, invalidates) = (self.answer)(command, *data);
            self.player.deliver(&answer, invalidates.then_some(data.key));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_workload_satisfies_the_player_which_notices_a_missing_step() {
        for (_, new) in WORKLOADS {
            let mut row = new();
            (0..40).for_each(|_| row.play(true));
            assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| row.play(false))).is_err());
        }
    }
}
