//! Compressed completions, on a cyclic and on a striding receive queue, each judged by a second reading.

#![no_main]

use std::time::Duration;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use mlx_core::dma::{Burst, PoolConfig};
use mlx_core::ethernet::{ReceiveConfig, ReceiveQueue};
use mlx_core::regs::completion::{CompletionEntry, CompletionOpcode, MiniEntry};
use mlx_core::regs::work_request::DataSegment;
use mlx_core::{Device, Operation};
use mlx_fuzz::Damage;
use mlx_fuzz::direct::Stage;
use mlx_fuzz::kept::Kept;
use mlx_interposer::{Frozen, Interposer, WorkRing};
use mlx_sim::Profile;
use zerocopy::transmute;

/// The cyclic queue's requests, and the longest run.
const DEPTH: usize = 32;
const BUFFER: usize = 256;
const STRIDE: usize = 64;
/// In each of the striding queue's requests.
const STRIDES: usize = 512;
const REQUESTS: usize = 4;

#[derive(Arbitrary, Debug)]
struct Input {
    striding: bool,
    runs: Vec<Run>,
}

/// A run of one is written as a plain completion.
#[derive(Arbitrary, Debug)]
struct Run {
    /// What the title says in place of the number of entries.
    count: Option<u16>,
    /// Added to the title's counter.
    skew: Option<u16>,
    title: Damage,
    minis: Vec<Mini>,
}

#[derive(Arbitrary, Debug)]
enum Mini {
    Frame(u8),
    /// It uses up the rest of a striding request.
    Filler,
    Any(u32),
}

struct Rig {
    rx: ReceiveQueue<Interposer>,
    burst: Burst,
    ring: WorkRing,
    _device: Device<Interposer>,
}

/// The oldest request, and on a striding queue the strides of it that have completed.
#[derive(Clone, Copy, Default)]
struct Position {
    request: usize,
    used: usize,
}

/// A frame's length and hash, and on a striding queue the number of its first stride.
type Frame = (usize, Option<u32>, Option<u16>);

thread_local! {
    static RIGS: Kept<bool, Frozen<Rig>> = Kept::default();
}

fuzz_target!(|input: Input| RIGS.with(|kept| {
    kept.with(input.striding, || rig(input.striding), |rig| run(rig.restore(|_| {}), &input))
}));

fn rig(striding: bool) -> Frozen<Rig> {
    let (stage, mut device) = Stage::start(Profile::Cx5);
    let pool = device.create_pool(PoolConfig::new(2 * DEPTH).buffer_size(BUFFER)).unwrap();
    let config = ReceiveConfig::new().depth(DEPTH).mtu(200).compress(true);
    let config = if striding { config.striding(REQUESTS * STRIDES * STRIDE) } else { config };
    let rx = device.create_receive_queue(&pool, config).wait(&mut stage.card.delay()).unwrap();
    let (ring, burst) = (stage.bus.receive_ring(), pool.burst(DEPTH).unwrap());
    // Each stride starts with its number, so that a frame tells where it was copied from.
    for stride in 0..if striding { REQUESTS * STRIDES } else { 0 } {
        let start = ring.segment::<DataSegment>((stride / STRIDES) as u16, 1).addr();
        // SAFETY: every request is posted, so the area is the card's.
        unsafe { stage.bus.write(start + (stride % STRIDES * STRIDE) as u64, &(stride as u16)) };
    }
    drop(pool);
    // SAFETY: the rig has every handle that is left, none is taken out, and the ring's heap is constant.
    unsafe { stage.freeze(Rig { rx, burst, ring, _device: device }, Duration::ZERO, None) }
}

fn run(Rig { rx, burst, ring, .. }: &mut Rig, &Input { striding, ref runs }: &Input) {
    let mut position = Position::default();
    for run in runs.iter().filter(|run| !run.minis.is_empty()).take(6) {
        // The driver posts in batches, so the ring may not be full.
        let posted = usize::from(ring.posted());
        let (start, owner) = (ring.completions.produced(), ring.completions.owner());
        let (title, counts) = write(ring, run, striding, position);
        let is_compressed = title.format() == CompletionEntry::COMPRESSED;
        let claimed = if is_compressed { title.byte_cnt() as usize } else { 1 };
        let is_possible = (1..=ring.completions.capacity() as usize).contains(&claimed);
        let is_received =
            title.opcode() == CompletionOpcode::RECEIVED && (is_compressed || title.format() == 0);
        let (mut expected, mut judged, mut counter) = (Vec::new(), 0, title.wqe_counter());
        if title.owner() == owner && is_possible && is_received && is_compressed == (counts.len() > 1) {
            for (index, &count) in (start..).zip(&counts).take(claimed) {
                let (count, hash) =
                    if is_compressed { (count, index) } else { (title.byte_cnt(), title.rss_hash_result()) };
                let is_posted = position.request < posted;
                let verdict = match striding {
                    true => position.take_strides(title.wqe_id(), &mut counter, count),
                    false => position.take_request(&mut counter, count),
                };
                let Some((length, stride)) = verdict.filter(|_| is_posted) else { break };
                let hash = (title.rss_hash_type() != 0).then_some(hash);
                expected.extend(Some((length, hash, stride.filter(|_| length >= 2))).filter(|_| length != 0));
                judged += 1;
            }
        }
        // Whether a long frame finds buffers is not the parser's doing.
        let is_judged = is_received && is_compressed == (counts.len() > 1) && claimed == counts.len();
        let is_exact = is_judged && expected.iter().all(|frame| frame.0 <= BUFFER);

        let outcome = rx.receive(burst);
        let frames = burst.iter().map(|frame| -> Frame {
            let stride =
                frame.head().first_chunk().filter(|_| striding).map(|&bytes| u16::from_ne_bytes(bytes));
            assert!(!is_compressed || !is_exact || frame.info().checksum().is_none());
            (frame.len(), frame.info().rss_hash(), stride)
        });
        let frames = Vec::from_iter(frames);
        if title.owner() != owner {
            return assert_eq!(outcome, Ok(0));
        } else if !is_possible {
            return assert!(outcome.is_err(), "a run of {claimed} was taken");
        } else if !is_exact {
            return assert!(frames.iter().zip(&expected).all(|(frame, expected)| frame == expected));
        }
        assert_eq!(frames, expected);
        burst.clear();
        assert_eq!(rx.receive(burst).ok(), (judged == claimed).then_some(0));
        if judged != claimed {
            return;
        }
    }
}

/// Returns the title, and each entry's `byte_cnt`. An entry's hash is its index in the ring.
fn write(ring: &mut WorkRing, run: &Run, striding: bool, position: Position) -> (CompletionEntry, Vec<u32>) {
    let (ring, mut used) = (&mut ring.completions, position.used);
    let (start, mut counts) = (ring.produced(), Vec::new());
    for mini in run.minis.iter().take(DEPTH) {
        let mut entry = CompletionEntry::ZERO;
        match *mini {
            Mini::Frame(length) if striding => {
                entry.set_strided_bytes(length.into()).set_strides(u16::from(length).div_ceil(STRIDE as u16))
            }
            Mini::Frame(length) => entry.set_byte_cnt(length.into()),
            Mini::Filler => entry.set_filler(true).set_strides(STRIDES.saturating_sub(used) as u16),
            Mini::Any(count) => entry.set_byte_cnt(count >> (count % 32)),
        };
        used += usize::from(entry.strides());
        counts.push(entry.byte_cnt());
    }
    let counter = if striding { position.used } else { position.request } as u16;
    let mut title = CompletionEntry::ZERO;
    title
        .set_opcode(CompletionOpcode::RECEIVED)
        .set_owner(ring.owner())
        .set_rss_hash_type(1)
        .set_l3_header_type(2);
    title.set_wqe_id(position.request as u16).set_wqe_counter(counter.wrapping_add(run.skew.unwrap_or(0)));
    match counts[..] {
        [count] => title.set_byte_cnt(count),
        _ => title
            .set_format(CompletionEntry::COMPRESSED)
            .set_byte_cnt(run.count.map_or(counts.len() as u32, u32::from)),
    };
    let title = run.title.apply(title);
    ring.push(&title);
    for place in 1..counts.len() {
        let first = if place == 1 { 0 } else { place };
        let array: [MiniEntry; MiniEntry::PER_ARRAY] = std::array::from_fn(|index| {
            let count = counts.get(first + index).copied().unwrap_or(0);
            *{ MiniEntry::ZERO }.set_byte_cnt(count).set_rx_hash_result(start + (first + index) as u32)
        });
        // The card leaves the other places as they are.
        let is_array = first % MiniEntry::PER_ARRAY == 0;
        ring.push(&if is_array { transmute!(array) } else { ring.entry(ring.produced()) });
    }
    (title, counts)
}

/// Each gives a frame's length, which is 0 for none, and its first stride; or `None` if the queue must stop.
impl Position {
    fn take_request(&mut self, counter: &mut u16, length: u32) -> Option<(usize, Option<u16>)> {
        (usize::from(*counter) % DEPTH == self.request % DEPTH && length as usize <= BUFFER).then_some(())?;
        (self.request, *counter) = (self.request + 1, counter.wrapping_add(1));
        Some((length as usize, None))
    }

    fn take_strides(&mut self, request: u16, first: &mut u16, count: u32) -> Option<(usize, Option<u16>)> {
        let entry = *{ CompletionEntry::ZERO }.set_byte_cnt(count);
        let (strides, start) = (usize::from(entry.strides()), usize::from(*first));
        let length = if entry.filler() { 0 } else { entry.strided_bytes().into() };
        let place = self.request % REQUESTS;
        let is_sound = usize::from(request) % REQUESTS == place
            && (1..=STRIDES - self.used).contains(&strides)
            && length <= strides * STRIDE
            && (length == 0 || start + strides <= STRIDES);
        is_sound.then_some(())?;
        self.request += (self.used + strides) / STRIDES;
        (self.used, *first) = ((self.used + strides) % STRIDES, first.wrapping_add(entry.strides()));
        // One that the whole pool could not hold is dropped.
        Some((if length > 2 * DEPTH * BUFFER { 0 } else { length }, Some((place * STRIDES + start) as u16)))
    }
}
