//! Our initiator against our target, and each against a peer that misbehaves.

mod bad_host;
mod bad_target;
mod outages;
mod serving;

use std::cell::RefCell;
use std::rc::Rc;

use mlx_protocols::Error;
use mlx_protocols::block::{DiskConfig, Done, Io};
use mlx_protocols::nvme::{Hosts, Initiator, Nqn, PORT, Store, StoreError, TargetConfig};
use mlx_sim::SimHal;

use crate::support::{FAR, Node, noise, turn};

type Disk = mlx_protocols::block::Disk<SimHal, Initiator<SimHal>>;
type Target<'a> = mlx_protocols::nvme::Target<'a, SimHal, Shared, 6>;

const BLOCK: usize = 512;
const BLOCKS: u64 = 1024;
const SUBSYSTEM: &str = "nqn.2026-01.example:disk";
const HOST: &str = "nqn.2026-01.example:host";

/// A store whose cache a test can tell from its medium.
struct Memory {
    cache: Vec<u8>,
    medium: Vec<u8>,
    fails: bool,
}

#[derive(Clone)]
struct Shared(Rc<RefCell<Memory>>);

impl Shared {
    fn new() -> Self {
        let medium = noise(BLOCK * BLOCKS as usize, 1);
        Self(Rc::new(Memory { cache: medium.clone(), medium, fails: false }.into()))
    }

    fn medium(&self, block: u64, bytes: usize) -> Vec<u8> {
        self.0.borrow().medium[block as usize * BLOCK..][..bytes].to_vec()
    }

    fn unless_failing(&self, work: impl FnOnce(&mut Memory)) -> Result<(), StoreError> {
        let memory = &mut *self.0.borrow_mut();
        (!memory.fails).then(|| work(memory)).ok_or(StoreError::Medium)
    }
}

impl Store for Shared {
    fn block_size(&self) -> u32 {
        BLOCK as u32
    }

    fn blocks(&self) -> u64 {
        BLOCKS
    }

    fn read(&mut self, block: u64, data: &mut [u8]) -> Result<(), StoreError> {
        self.unless_failing(|it| data.copy_from_slice(&it.cache[block as usize * BLOCK..][..data.len()]))
    }

    fn write(&mut self, block: u64, data: &[u8]) -> Result<(), StoreError> {
        self.unless_failing(|it| it.cache[block as usize * BLOCK..][..data.len()].copy_from_slice(data))
    }

    fn flush(&mut self) -> Result<(), StoreError> {
        self.unless_failing(|it| it.medium.clone_from(&it.cache))
    }
}

fn name(text: &str) -> Nqn {
    Nqn::new(text).unwrap()
}

fn config(hosts: Hosts<'_>) -> TargetConfig<'_> {
    TargetConfig::new(name(SUBSYSTEM), hosts).buffers(4, 16 << 10)
}

fn target(node: &mut Node<'_>) -> (Target<'static>, Shared) {
    let store = Shared::new();
    (Target::new(node, config(Hosts::Any), store.clone()).unwrap(), store)
}

async fn serve(target: &mut Target<'_>, node: &mut Node<'_>) {
    loop {
        target.serve(node).await.unwrap();
        turn().await;
    }
}

fn initiator(subsystem: &str, namespace: u32, host: &str) -> Initiator<SimHal> {
    Initiator::new((FAR, PORT).into(), name(subsystem), namespace, name(host))
}

async fn open(node: &mut Node<'_>) -> Result<Disk, Error> {
    Disk::open(node, initiator(SUBSYSTEM, 1, HOST), DiskConfig::new()).await
}

fn filled(node: &Node<'_>, bytes: &[u8]) -> mlx_core::rdma::Buffer {
    let mut buffer = node.buffer(bytes.len()).unwrap();
    buffer.copy_from_slice(bytes);
    buffer
}

async fn next_done(disk: &mut Disk, node: &mut Node<'_>) -> Done {
    loop {
        if let Some(done) = disk.poll() {
            return done;
        }
        disk.serve(node).await.unwrap();
        turn().await;
    }
}

/// Writes the whole disk and reads it back, 32 I/Os at a time. `meddle` is told how many have ended.
async fn write_and_read(
    disk: &mut Disk,
    node: &mut Node<'_>,
    store: &Shared,
    seed: u64,
    mut meddle: impl FnMut(u64),
) {
    const BYTES: usize = 8 * BLOCK;
    const COUNT: u64 = BLOCKS / 8;
    let mut ended = 0;
    for is_write in [true, false] {
        let (mut next, mut is_done) = (0, [false; COUNT as usize]);
        while next < COUNT || disk.pending() != 0 {
            while next < COUNT && disk.pending() < 32 {
                let io = match is_write {
                    true => Io::write(8 * next, filled(node, &noise(BYTES, seed + next))),
                    false => Io::read(8 * next, filled(node, &[0; BYTES])),
                };
                disk.submit(io.id(next)).unwrap();
                next += 1;
            }
            let done = next_done(disk, node).await;
            let (id, expected) = (done.id, noise(BYTES, seed + done.id));
            assert!(!std::mem::replace(&mut is_done[id as usize], true), "I/O {id} has ended twice");
            assert!(
                *done.into_buffer().unwrap() == expected && store.medium(8 * id, BYTES) == expected,
                "I/O {id}"
            );
            ended += 1;
            meddle(ended);
        }
    }
}

#[track_caller]
fn assert_status<T>(outcome: Result<T, Error>, expected: u32) {
    let error = outcome.err();
    assert!(matches!(error, Some(Error::Status { code, .. }) if code == expected), "{error:?}");
}
