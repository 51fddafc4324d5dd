//! Completions (CQEs) of a receive queue, a send queue and a queue pair, each judged by a second reading.

#![no_main]

use std::time::Duration;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use mlx_core::dma::{Burst, PoolConfig};
use mlx_core::ethernet::{ReceiveConfig, ReceiveQueue, SendConfig, SendQueue};
use mlx_core::rdma::{AddressConfig, Outcome, QueuePair, QueuePairConfig, Reliable, Request};
use mlx_core::regs::completion::{CompletionEntry, CompletionOpcode, CompletionSyndrome, ErrorEntry};
use mlx_core::{Device, Operation};
use mlx_fuzz::Damage;
use mlx_fuzz::direct::Stage;
use mlx_fuzz::kept::Kept;
use mlx_interposer::{Frozen, Interposer, WorkRing};
use mlx_sim::Profile;

/// The requests that each ring has posted. Each takes one block, and so has its number for a counter.
const DEPTH: u16 = 8;
const BUFFER: usize = 256;
const MESSAGE: usize = 64;

#[derive(Arbitrary, Debug)]
enum Input {
    /// In rows, after each of which the driver looks.
    Receive {
        scattered: bool,
        rows: Vec<Vec<(u16, Damage)>>,
    },
    Send(Vec<Damage>),
    /// A receive's completion has a length.
    Pair(Vec<(Option<u8>, Damage)>),
}

struct Rig<Q> {
    queue: Q,
    ring: WorkRing,
    _device: Device<Interposer>,
}

type Receiver = Rig<(ReceiveQueue<Interposer>, Burst)>;
type Sender = Rig<(SendQueue<Interposer>, Burst)>;
type Pair = Rig<QueuePair<Interposer, Reliable>>;

thread_local! {
    static RECEIVERS: Kept<bool, Frozen<Receiver>> = Kept::default();
    static SENDER: Kept<(), Frozen<Sender>> = Kept::default();
    static PAIR: Kept<(), Frozen<Pair>> = Kept::default();
}

fuzz_target!(|input: Input| match input {
    Input::Receive { scattered, rows } => RECEIVERS.with(|kept| {
        let buffers = if scattered { 3 } else { 1 };
        kept.with(scattered, || receiver(buffers), |it| receive(it.restore(|_| {}), buffers * BUFFER, &rows))
    }),
    Input::Send(entries) =>
        SENDER.with(|kept| kept.with((), sender, |it| send(it.restore(|_| {}), &entries))),
    Input::Pair(entries) => PAIR.with(|kept| kept.with((), pair, |it| poll(it.restore(|_| {}), &entries))),
});

fn freeze<Q>(make: impl FnOnce(&Stage, &mut Device<Interposer>) -> (Q, WorkRing)) -> Frozen<Rig<Q>> {
    let (stage, mut device) = Stage::start(Profile::Cx5);
    let (queue, ring) = make(&stage, &mut device);
    // SAFETY: the rig has every handle that is left, an input drops what it takes out, and a ring's heap is constant.
    unsafe { stage.freeze(Rig { queue, ring, _device: device }, Duration::ZERO, None) }
}

fn receiver(buffers: usize) -> Frozen<Receiver> {
    freeze(|stage, device| {
        let pool = PoolConfig::new(2 * usize::from(DEPTH) * buffers).buffer_size(BUFFER);
        let pool = device.create_pool(pool).unwrap();
        let config = ReceiveConfig::new().depth(DEPTH.into()).mtu(buffers * BUFFER - 50);
        let rx = device.create_receive_queue(&pool, config).wait(&mut stage.card.delay()).unwrap();
        ((rx, pool.burst(DEPTH.into()).unwrap()), stage.bus.receive_ring())
    })
}

fn sender() -> Frozen<Sender> {
    freeze(|stage, device| {
        let pool = device.create_pool(PoolConfig::new(DEPTH.into()).buffer_size(BUFFER)).unwrap();
        let creating = device.create_send_queue(&pool, SendConfig::new().depth(64));
        let (mut tx, mut burst) = (creating.wait(&mut stage.card.delay()).unwrap(), pool.burst(1).unwrap());
        for _ in 0..DEPTH {
            burst.push(&[0; BUFFER]).unwrap();
            assert_eq!(tx.send(&mut burst), Ok(1));
        }
        ((tx, burst), stage.bus.send_ring())
    })
}

fn pair() -> Frozen<Pair> {
    freeze(|stage, device| {
        let delay = &mut stage.card.delay();
        let domain = device.create_domain().wait(delay).unwrap();
        let address = device.create_address(AddressConfig::Roce([192, 0, 2, 1].into())).wait(delay).unwrap();
        let config = QueuePairConfig::reliable().send_depth(DEPTH.into()).receive_depth(DEPTH.into());
        let idle = device.create_queue_pair(&domain, &address, config).wait(delay).unwrap();
        let itself = idle.endpoint();
        let mut pair = device.connect(idle, itself).wait(delay).unwrap();
        for (id, buffer) in (0..).zip(device.create_buffers(DEPTH.into(), MESSAGE).unwrap()) {
            pair.receive(id, buffer).unwrap();
            pair.post(Request::send(b"").id(id)).unwrap();
        }
        (pair, stage.bus.queue_pair().0)
    })
}

/// Writes the next entry, and returns it unless its owner says that it is not there.
fn write(ring: &mut WorkRing, mut entry: CompletionEntry, damage: &Damage) -> Option<CompletionEntry> {
    let owner = ring.completions.owner();
    let entry = damage.apply(*entry.set_owner(owner));
    ring.completions.push(&entry);
    (entry.owner() == owner).then_some(entry)
}

fn sound(opcode: CompletionOpcode, counter: u16, length: u32) -> CompletionEntry {
    *{ CompletionEntry::ZERO }.set_opcode(opcode).set_wqe_counter(counter).set_byte_cnt(length)
}

/// The length of the frame, which is 0 for none; or `None` if the entry must stop the queue.
fn judge(entry: &CompletionEntry, request: u16, longest: usize) -> Option<usize> {
    use CompletionSyndrome as Syndrome;
    let error: ErrorEntry = zerocopy::transmute!(*entry);
    let is_fatal = [Syndrome::LOCAL_OPERATION, Syndrome::LOCAL_PROTECTION, Syndrome::FLUSHED]
        .contains(&error.syndrome());
    let length = match (entry.opcode(), entry.format()) {
        (CompletionOpcode::RECEIVED, 0) => entry.byte_cnt() as usize,
        (CompletionOpcode::RECEIVE_ERROR, _) if !is_fatal => 0,
        _ => return None,
    };
    (entry.wqe_counter() % DEPTH == request % DEPTH && length <= longest).then_some(length)
}

fn receive(Rig { queue: (rx, burst), ring, .. }: &mut Receiver, longest: usize, rows: &[Vec<(u16, Damage)>]) {
    for row in rows.iter().take(6) {
        let (mut expected, mut must_fail, mut is_over) = (Vec::new(), false, false);
        for (length, damage) in row.iter().take(DEPTH.into()) {
            let (request, length) =
                (ring.completions.produced() as u16, u32::from(*length) % (longest as u32 + 2));
            let entry = write(ring, sound(CompletionOpcode::RECEIVED, request, length), damage);
            match entry.map(|entry| (judge(&entry, request, longest), entry)) {
                _ if is_over => {}
                Some((Some(0), _)) => {}
                Some((Some(_), entry)) => expected.push(entry),
                refused => (must_fail, is_over) = (refused.is_some(), true),
            }
        }
        assert_eq!(rx.receive(burst).unwrap_or(0), expected.len());
        for (frame, entry) in burst.iter().zip(&expected) {
            let (info, length) = (frame.info(), entry.byte_cnt() as usize);
            assert_eq!((frame.len(), frame.segments().map(<[u8]>::len).sum()), (length, length));
            assert_eq!(info.rss_hash(), (entry.rss_hash_type() != 0).then(|| entry.rss_hash_result()));
            assert_eq!(info.stripped_vlan(), entry.vlan_stripped().then(|| entry.vlan_info()));
            assert!(info.l4_ok().is_none_or(|ok| ok == entry.l4_ok()) && info.tag() == entry.flow_tag());
            assert!(info.l3_ok().is_none_or(|ok| ok == entry.l3_ok()));
        }
        burst.clear();
        assert_eq!(rx.receive(burst), if must_fail { Err(rx.refill(burst).unwrap_err()) } else { Ok(0) });
        if is_over {
            return;
        }
    }
}

fn send(Rig { queue: (tx, burst), ring, .. }: &mut Sender, entries: &[Damage]) {
    for (request, damage) in (0..=DEPTH).zip(entries) {
        let room = tx.room();
        let entry = write(ring, sound(CompletionOpcode::SENT, request, 0), damage);
        let is_true = entry.is_some_and(|it| {
            request < DEPTH
                && (it.opcode(), it.format(), it.wqe_counter()) == (CompletionOpcode::SENT, 0, request)
        });
        assert_eq!(tx.reclaim(burst).is_ok(), is_true || entry.is_none());
        assert_eq!(tx.room(), room + usize::from(is_true));
        if !is_true {
            return;
        }
    }
}

fn poll(Rig { queue: pair, ring, .. }: &mut Pair, entries: &[(Option<u8>, Damage)]) {
    let (mut sends, mut receives) = (0, 0);
    for (length, damage) in entries {
        let (mut entry, is_posted) = match *length {
            Some(length) => (sound(CompletionOpcode::RECEIVED, receives, length.into()), receives < DEPTH),
            None => (sound(CompletionOpcode::SENT, sends, 0), sends < DEPTH),
        };
        let entry = write(ring, *entry.set_qpn(ring.number), damage);
        let Ok(Some(end)) = pair.poll() else {
            let fits = length.is_none_or(|length| usize::from(length) <= MESSAGE);
            return assert!(
                !(is_posted && fits && matches!(damage, Damage::None)),
                "a sound entry was refused"
            );
        };
        let entry = entry.expect("an entry of the last lap was taken");
        let oldest = if end.buffer.is_some() { &mut receives } else { &mut sends };
        assert!(end.id == u64::from(*oldest) && *oldest < DEPTH);
        match end.outcome {
            Ok(Outcome::Done) => {
                assert_eq!((entry.opcode(), entry.wqe_counter()), (CompletionOpcode::SENT, *oldest))
            }
            Ok(Outcome::Received(message)) => {
                assert!(message.length == entry.byte_cnt() && message.length as usize <= MESSAGE);
                assert_eq!(
                    (end.buffer.map(|it| it.len()), entry.format()),
                    (Some(message.length as usize), 0)
                );
            }
            Ok(_) => assert_eq!(entry.opcode(), CompletionOpcode::RECEIVED_WRITE_IMMEDIATE),
            Err(_) => {
                return assert!(matches!(
                    entry.opcode(),
                    CompletionOpcode::SEND_ERROR | CompletionOpcode::RECEIVE_ERROR
                ));
            }
        }
        *oldest += 1;
    }
}
