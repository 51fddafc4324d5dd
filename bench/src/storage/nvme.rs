//! NVMe over Fabrics, from either side.

use std::cell::Cell;
use std::hint::black_box;

use mlx_protocols::nvme::wire::{Response, Submission, opcode};
use mlx_protocols::nvme::{Hosts, Initiator, Nqn, PORT, Store, StoreError, TargetConfig};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::*;

type Target = mlx_protocols::nvme::Target<'static, Hal, Counting, 8>;

struct Counting(u64);

impl Store for Counting {
    fn block_size(&self) -> u32 {
        512
    }

    fn blocks(&self) -> u64 {
        1 << 20
    }

    #[inline]
    fn read(&mut self, block: u64, data: &mut [u8]) -> Result<(), StoreError> {
        self.0 += 1;
        black_box((block, data));
        black_box(Ok(()))
    }

    fn write(&mut self, _: u64, _: &[u8]) -> Result<(), StoreError> {
        Err(StoreError::Medium)
    }

    fn flush(&mut self) -> Result<(), StoreError> {
        Ok(())
    }
}

fn name() -> Nqn {
    Nqn::new("nqn.2026-01.example:bench").unwrap()
}

async fn serve_until(node: &mut Node, is_over: impl Fn() -> bool) -> Target {
    let mut target =
        Target::new(node, TargetConfig::new(name(), Hosts::Any).buffers(DEPTH, 2 * BYTES), Counting(0))
            .unwrap();
    while !is_over() {
        node.pause().await.unwrap();
        target.serve(node).await.unwrap();
    }
    target
}

#[unsafe(no_mangle)]
#[inline(never)]
fn step_nvme_read(reader: &mut Reader<Initiator<Hal>>) {
    reader.step();
}

pub(super) fn initiator() -> Box<dyn Row> {
    let answer = |command: &[u8], data| {
        let command = Submission::read_from_bytes(command).unwrap();
        assert_eq!((command.opcode, command.words()[2], command.data()), (opcode::READ, 7, data));
        (Response { id: command.id, ..Response::new_zeroed() }.as_bytes().to_vec(), true)
    };
    let target = async |node: &mut Node| drop(serve_until(node, || false).await);
    initiator_row(
        Initiator::new((PEER, PORT).into(), name(), 1, name()),
        target,
        Box::new(answer),
        step_nvme_read,
    )
}

#[unsafe(no_mangle)]
#[inline(never)]
fn step_nvme_target_read(target: &mut Target) {
    target.poll();
}

struct TargetRow {
    target: Target,
    player: Player,
    asked: u64,
}

pub(super) fn target() -> Box<dyn Row> {
    let is_open = Cell::new(false);
    let host = async |node: &mut Node| {
        let initiator = Initiator::new((MEASURED, PORT).into(), name(), 1, name());
        std::mem::forget(Disk::<_, _, DEPTH>::open(node, initiator, DiskConfig::new()).await.unwrap());
        is_open.set(true);
    };
    let (target, player) = set_up(async |node| serve_until(node, || is_open.get()).await, host);
    let mut row = TargetRow { target, player, asked: 0 };
    row.ask();
    Box::new(row)
}

impl TargetRow {
    fn memory_of(read: u64) -> RemoteRegion {
        RemoteRegion { address: read * BYTES as u64, length: BYTES as u64, key: read as u32 }
    }

    fn ask(&mut self) {
        for read in self.asked..self.asked + DEPTH as u64 {
            let words = [read as u32 % 64 * 8, 0, 7, 0, 0, 0];
            let mut command = Submission::new(opcode::READ, 1, words).with_data(Self::memory_of(read));
            command.id = (read as u16).into();
            self.player.deliver(command.as_bytes(), None);
        }
        self.asked += DEPTH as u64;
    }
}

impl Measured for TargetRow {
    type Application = Target;

    fn operations(&self) -> usize {
        DEPTH
    }

    fn step(&mut self) -> (fn(&mut Target), &mut Target) {
        (step_nvme_target_read, &mut self.target)
    }

    fn respond(&mut self) {
        let sent = self.player.take_requests();
        assert_eq!((sent.len(), self.target.store().0), (2 * DEPTH, self.asked));
        for (read, pair) in (self.asked - DEPTH as u64..).zip(sent.chunks(2)) {
            let [Sent::Write(data), Sent::Message(response, key)] = pair else { panic!("{pair:?}") };
            let response = Response::parse(response).unwrap();
            assert_eq!((*data, *key), (Self::memory_of(read), Some(data.key)));
            assert_eq!((response.id.get(), response.status.get()), (read as u16, 0));
        }
        self.ask();
    }
}
