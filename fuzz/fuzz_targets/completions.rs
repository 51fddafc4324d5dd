//! Send and receive queues on rings of hostile completions (CQEs).

#![no_main]

use std::collections::VecDeque;
use std::time::Duration;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use mlx_core::dma::{Burst, Pool, PoolConfig};
use mlx_core::ethernet::{ReceiveConfig, ReceiveQueue, SendConfig, SendQueue};
use mlx_core::regs::completion::{CompletionEntry, CompletionOpcode};
use mlx_core::regs::work_request::{ControlSegment, DataSegment};
use mlx_core::{Device, Operation, QueueError};
use mlx_fuzz::direct::{Stage, finish};
use mlx_fuzz::kept::{Kept, Played, assert_buffers_return};
use mlx_fuzz::{Damage, are_distinct, pick};
use mlx_interposer::{Bus, Frozen, Interposer, WorkRing};
use mlx_sim::{Card, Profile};

#[derive(Arbitrary, Debug)]
struct Input {
    needs_inline_header: bool,
    /// Whether a frame of the MTU takes three buffers rather than one.
    small_buffers: bool,
    buffers: u8,
    /// Its top three bits tell whether the queues are made anew. Not by all zeros or ones, which libFuzzer favours.
    receive_depth: u8,
    burst_capacity: u8,
    actions: Vec<Action>,
}

#[derive(Clone, Copy, PartialEq)]
struct Shape {
    profile: Profile,
    small_buffers: bool,
    /// The pool's buffers, the receive queue's depth, and the burst's capacity.
    sizes: [u8; 3],
}

/// Those of the frozen queues.
const USUAL_SIZES: [[u8; 3]; 6] =
    [[3, 1, 1], [8, 2, 40], [12, 32, 3], [24, 4, 8], [40, 16, 17], [66, 32, 40]];

#[derive(Arbitrary, Debug)]
enum Action {
    /// The card completes that many receive requests soundly, as far as it has them.
    Deliver {
        count: u8,
        length: u16,
    },
    /// The card completes a receive request, whether or not it has one.
    Forge {
        length: u32,
        damage: Damage,
    },
    /// The card completes the oldest burst being sent, or one that never was.
    CompleteSend(Damage),
    Receive,
    Add {
        length: u16,
    },
    Send,
    Clear,
}

/// A buffer, named by the address of its first byte after the headroom.
type Buffer = usize;

struct Rig {
    bus: Bus,
    pool: Pool,
    queues: Option<(ReceiveQueue<Interposer>, SendQueue<Interposer>, Burst)>,
    receive_ring: WorkRing,
    send_ring: WorkRing,
    buffers_per_frame: usize,
}

struct Run<'a> {
    bus: &'a Bus,
    rx: ReceiveQueue<Interposer>,
    tx: SendQueue<Interposer>,
    burst: Burst,
    receive_ring: &'a mut WorkRing,
    send_ring: &'a mut WorkRing,
    buffers_per_frame: usize,
    /// The buffers of every receive request ever posted, end to end.
    posted: Vec<Buffer>,
    /// The receive requests that the driver is done with.
    taken: usize,
    /// The bursts sent, with their last request's index, for which the card has written no completion.
    sending: VecDeque<(u16, Vec<Buffer>)>,
    send_position: u16,
    receive_failure: Option<QueueError>,
    send_failure: Option<QueueError>,
    lied: bool,
}

thread_local! {
    static BENCHES: Kept<Profile, Played> = Kept::default();
    static FROZEN: Kept<Shape, Frozen<(Device<Interposer>, Rig)>> = Kept::default();
}

// Making and destroying queues in the model takes longer than all else, so only one input in eight does that.
fuzz_target!(|input: Input| {
    let Input { small_buffers, buffers, receive_depth, burst_capacity, ref actions, .. } = input;
    let profile = if input.needs_inline_header { Profile::Cx4Lx } else { Profile::Cx5 };
    if receive_depth >> 5 == 0b101 {
        let sizes = [3 + buffers % 64, 1 + receive_depth % 32, 1 + burst_capacity % 40];
        let input = |bench: &mut Played| run_anew(bench, Shape { profile, small_buffers, sizes }, actions);
        BENCHES.with(|kept| kept.with(profile, || Played::start(profile), |it| it.run(&input)));
    } else {
        let shape = Shape { profile, small_buffers, sizes: pick(&USUAL_SIZES, buffers) };
        FROZEN.with(|kept| kept.with(shape, || freeze(shape), |it| run_frozen(it.restore(|_| {}), actions)));
    }
});

fn rig(card: &Card, device: &mut Device<Interposer>, bus: &Bus, shape: Shape) -> Rig {
    let (delay, [buffers, depth, burst]) = (&mut card.delay(), shape.sizes.map(usize::from));
    let (buffer_size, buffers_per_frame) = if shape.small_buffers { (512, 3) } else { (2048, 1) };
    let pool = device.create_pool(PoolConfig::new(buffers).buffer_size(buffer_size)).unwrap();
    let queues = Some((
        device.create_receive_queue(&pool, ReceiveConfig::new().depth(depth)).wait(delay).unwrap(),
        device.create_send_queue(&pool, SendConfig::new().depth(64)).wait(delay).unwrap(),
        pool.burst(burst).unwrap(),
    ));
    let (receive_ring, send_ring) = (bus.receive_ring(), bus.send_ring());
    Rig { bus: bus.clone(), pool, queues, receive_ring, send_ring, buffers_per_frame }
}

fn freeze(shape: Shape) -> Frozen<(Device<Interposer>, Rig)> {
    let (stage, mut device) = Stage::start(shape.profile);
    let rig = rig(&stage.card, &mut device, &stage.bus, shape);
    // SAFETY: these are all the handles, and an input drops the queues that it takes out. The bus and the rings, which
    // alone have a heap, are only borrowed.
    unsafe { stage.freeze((device, rig), Duration::ZERO, None) }
}

fn run_anew(bench: &mut Played, shape: Shape, actions: &[Action]) {
    let mut rig = rig(&bench.card, &mut bench.device, &bench.bus, shape);
    run(&mut rig, actions);
    assert_buffers_return(bench, &rig.pool);
}

fn run_frozen((device, rig): &mut (Device<Interposer>, Rig), actions: &[Action]) {
    run(rig, actions);
    finish(device.settle()).unwrap();
    assert_eq!(rig.pool.available(), rig.pool.capacity(), "buffers were lost");
}

/// It drops the queues at the end.
fn run(rig: &mut Rig, actions: &[Action]) {
    let (rx, tx, burst) = rig.queues.take().unwrap();
    let mut run = Run {
        rx,
        tx,
        burst,
        receive_ring: &mut rig.receive_ring,
        send_ring: &mut rig.send_ring,
        bus: &rig.bus,
        buffers_per_frame: rig.buffers_per_frame,
        posted: Vec::with_capacity(256),
        taken: 0,
        sending: VecDeque::new(),
        send_position: 0,
        receive_failure: None,
        send_failure: None,
        lied: false,
    };
    run.note_posted_buffers();
    for action in actions.iter().take(32) {
        run.act(action);
        // Only these give a buffer a new owner.
        if matches!(action, Action::Receive | Action::Add { .. } | Action::Send) {
            run.note_posted_buffers();
        }
    }
}

impl Run<'_> {
    fn act(&mut self, action: &Action) {
        match *action {
            Action::Deliver { count, length } => {
                let room = self.requests().saturating_sub(self.receive_ring.completions.produced() as usize);
                for _ in 0..room.min(count.into()) {
                    self.complete_receive(60 + u32::from(length) % 1459, &Damage::None);
                }
            }
            Action::Forge { length, ref damage } => {
                self.lied = true;
                // Most lengths should be near the size of the buffers.
                self.complete_receive(length >> (length % 32), damage);
            }
            Action::CompleteSend(ref damage) => self.complete_send(damage),
            Action::Receive => self.receive(),
            Action::Add { length } => _ = self.burst.add(usize::from(length) % 1600),
            Action::Send => self.send(),
            Action::Clear => self.burst.clear(),
        }
    }

    fn complete_receive(&mut self, length: u32, damage: &Damage) {
        let ring = &mut self.receive_ring.completions;
        let mut entry = CompletionEntry::ZERO;
        entry.set_opcode(CompletionOpcode::RECEIVED).set_byte_cnt(length);
        entry.set_wqe_counter(ring.produced() as u16).set_owner(ring.owner());
        ring.push(&damage.apply(entry));
    }

    fn complete_send(&mut self, damage: &Damage) {
        self.lied |= self.sending.is_empty() || !matches!(damage, Damage::None);
        let ring = &mut self.send_ring.completions;
        let mut entry = CompletionEntry::ZERO;
        entry.set_opcode(CompletionOpcode::SENT).set_owner(ring.owner());
        entry.set_wqe_counter(self.sending.front().map_or(0, |burst| burst.0));
        let entry = damage.apply(entry);
        ring.push(&entry);
        // A card that completes a request has finished with all before it.
        let named = self.sending.iter().position(|burst| burst.0 == entry.wqe_counter());
        if let (CompletionOpcode::SENT, Some(index)) = (entry.opcode(), named) {
            self.sending.drain(..=index);
        }
    }

    fn receive(&mut self) {
        let before = self.burst.len();
        let outcome = self.rx.receive(&mut self.burst);
        check_failure(&mut self.receive_failure, outcome, self.lied);
        assert_eq!(self.burst.len() - before, outcome.unwrap_or(0));

        let completions = &self.receive_ring.completions;
        let counters = self.rx.counters();
        let end = (counters.frames + counters.dropped) as usize;
        assert!(end <= completions.produced() as usize, "the driver read more than the card wrote");
        let mut requests = self.taken..end;
        for frame in self.burst.iter().skip(before) {
            let request = requests.find(|&request| {
                let mut posted =
                    self.posted[request * self.buffers_per_frame..][..self.buffers_per_frame].iter();
                buffers_of(frame).all(|buffer| posted.next() == Some(&buffer))
            });
            let entry = completions.entry(request.expect("a frame is not in a completed request") as u32);
            assert_eq!((entry.opcode(), entry.format()), (CompletionOpcode::RECEIVED, 0));
            assert_eq!(frame.len(), entry.byte_cnt() as usize);
            assert_eq!(frame.len(), frame.segments().map(<[u8]>::len).sum());
            assert!(frame.segments().all(|segment| segment.len() <= self.rx.pool().buffer_size()));
            let info = frame.info();
            assert_eq!(info.flags().to_le_bytes(), [entry.hds_ip_ext(), entry.l4_l3_hdr_type()]);
            assert_eq!(info.l4_ok().is_some(), info.transport().is_some());
        }
        self.taken = end;
        if !self.lied {
            assert_eq!(counters.dropped, 0);
            assert!(self.burst.is_full() || completions.unread() == 0, "a frame was left waiting");
        }
    }

    fn send(&mut self) {
        // Each buffer, with the place of its frame in the burst.
        let mut buffers = Vec::with_capacity(self.rx.pool().capacity());
        for (place, frame) in self.burst.iter().enumerate() {
            buffers.extend(buffers_of(frame).map(|buffer| (place, buffer)));
        }
        match self.tx.send(&mut self.burst) {
            Err(QueueError::FrameLength { .. }) => self.burst.remove(0),
            outcome => {
                check_failure(&mut self.send_failure, outcome, self.lied);
                let mut last = None;
                // A request holds one frame or more.
                for _ in 0..outcome.unwrap_or(0) {
                    if self.send_position == self.send_ring.posted() {
                        break;
                    }
                    let control: ControlSegment = self.send_ring.segment(self.send_position, 0);
                    last = Some(self.send_position);
                    self.send_position =
                        self.send_position.wrapping_add(control.segments().div_ceil(4).into());
                }
                assert_eq!(self.send_position, self.send_ring.posted());
                if let (Some(last), Ok(sent)) = (last, outcome) {
                    // A completion forged earlier may name this burst, and the driver cannot tell.
                    let ring = &self.send_ring.completions;
                    let mut written =
                        (0..ring.produced().min(ring.capacity())).map(|index| ring.entry(index));
                    let forged = self.lied
                        && written.any(|entry| {
                            (entry.opcode(), entry.wqe_counter()) == (CompletionOpcode::SENT, last)
                        });
                    let held = buffers.iter().take_while(|(place, _)| !forged && *place < sent);
                    self.sending.push_back((last, held.map(|&(_, buffer)| buffer).collect()));
                }
            }
        }
    }

    /// The receive requests ever posted.
    fn requests(&self) -> usize {
        self.posted.len() / self.buffers_per_frame
    }

    /// Reads the requests posted since the last call, and checks that no buffer has two owners.
    fn note_posted_buffers(&mut self) {
        for request in self.requests() as u16..self.receive_ring.posted() {
            self.posted.extend((0..self.buffers_per_frame).map(|index| {
                let segment: DataSegment = self.receive_ring.segment(request, index);
                self.bus.pointer(segment.addr(), segment.byte_count() as usize).addr()
            }));
        }
        assert_eq!(self.requests() as u16, self.receive_ring.posted());
        let mut owned = Vec::with_capacity(self.rx.pool().capacity());
        owned.extend_from_slice(&self.posted[self.taken * self.buffers_per_frame..]);
        self.sending.iter().for_each(|burst| owned.extend_from_slice(&burst.1));
        self.burst.iter().for_each(|frame| owned.extend(buffers_of(frame)));
        assert!(are_distinct(owned), "a buffer has two owners");
    }
}

fn buffers_of(frame: mlx_core::dma::Frame<'_>) -> impl Iterator<Item = Buffer> {
    frame.segments().map(|segment| segment.as_ptr().addr())
}

/// A queue fails only if the card lied, and then keeps giving its first error.
fn check_failure(failure: &mut Option<QueueError>, outcome: Result<usize, QueueError>, lied: bool) {
    if let Some(first) = *failure {
        assert_eq!(outcome, Err(first));
    }
    *failure = outcome.err();
    assert!(lied || failure.is_none(), "an honest card caused {failure:?}");
    assert!(failure.is_none_or(|error| !error.to_string().is_empty()));
}
