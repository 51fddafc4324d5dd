//! Send and receive queues on rings of hostile completions (CQEs).

#![no_main]

use std::collections::VecDeque;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use mlx_core::dma::{Burst, PoolConfig};
use mlx_core::ethernet::{ReceiveConfig, ReceiveQueue, SendConfig, SendQueue};
use mlx_core::regs::completion::{CompletionEntry, CompletionOpcode};
use mlx_core::regs::work_request::{ControlSegment, DataSegment};
use mlx_core::{Operation, QueueError};
use mlx_fuzz::kept::{Kept, Played, assert_buffers_return};
use mlx_fuzz::{Damage, are_distinct};
use mlx_interposer::{Bus, Interposer, WorkRing};
use mlx_sim::Profile;

#[derive(Arbitrary, Debug)]
struct Input {
    needs_inline_header: bool,
    /// Whether a frame of the MTU takes three buffers rather than one.
    small_buffers: bool,
    buffers: u8,
    receive_depth: u8,
    burst_capacity: u8,
    actions: Vec<Action>,
}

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

struct Run {
    bus: Bus,
    rx: ReceiveQueue<Interposer>,
    tx: SendQueue<Interposer>,
    burst: Burst,
    receive_ring: WorkRing,
    send_ring: WorkRing,
    buffers_per_frame: usize,
    /// The buffers of every receive request ever posted.
    posted: Vec<Vec<Buffer>>,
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
}

fuzz_target!(|input: Input| {
    let profile = if input.needs_inline_header { Profile::Cx4Lx } else { Profile::Cx5 };
    BENCHES.with(|kept| kept.with(profile, || Played::start(profile), |it| it.run(&|it| run(it, &input))));
});

fn run(bench: &mut Played, input: &Input) {
    let Played { card, device, bus, .. } = bench;
    let delay = &mut card.delay();
    let (buffer_size, buffers_per_frame) = if input.small_buffers { (512, 3) } else { (2048, 1) };
    let pool = PoolConfig::new(3 + usize::from(input.buffers % 64)).buffer_size(buffer_size);
    let pool = device.create_pool(pool).unwrap();
    let receive = ReceiveConfig::new().depth(1 + usize::from(input.receive_depth % 32));
    let mut run = Run {
        rx: device.create_receive_queue(&pool, receive).wait(delay).unwrap(),
        tx: device.create_send_queue(&pool, SendConfig::new().depth(64)).wait(delay).unwrap(),
        burst: pool.burst(1 + usize::from(input.burst_capacity % 40)).unwrap(),
        receive_ring: bus.receive_ring(),
        send_ring: bus.send_ring(),
        bus: bus.clone(),
        buffers_per_frame,
        posted: Vec::new(),
        taken: 0,
        sending: VecDeque::new(),
        send_position: 0,
        receive_failure: None,
        send_failure: None,
        lied: false,
    };
    run.note_posted_buffers();
    for action in input.actions.iter().take(32) {
        run.act(action);
        // Only these give a buffer a new owner.
        if matches!(action, Action::Receive | Action::Add { .. } | Action::Send) {
            run.note_posted_buffers();
        }
    }

    drop(run);
    assert_buffers_return(bench, &pool);
}

impl Run {
    fn act(&mut self, action: &Action) {
        match *action {
            Action::Deliver { count, length } => {
                let room =
                    self.posted.len().saturating_sub(self.receive_ring.completions.produced() as usize);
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
            let buffers: Vec<_> = frame.segments().map(|segment| segment.as_ptr().addr()).collect();
            let request = requests.find(|&request| self.posted[request].starts_with(&buffers));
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
        let frames: Vec<Vec<_>> = self.burst.iter().map(|frame| buffers_of(frame).collect()).collect();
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
                    let forged = (0..ring.capacity()).map(|index| ring.entry(index)).any(|entry| {
                        self.lied && (entry.opcode(), entry.wqe_counter()) == (CompletionOpcode::SENT, last)
                    });
                    self.sending.push_back((last, if forged { Vec::new() } else { frames[..sent].concat() }));
                }
            }
        }
    }

    /// Reads the requests posted since the last call, and checks that no buffer has two owners.
    fn note_posted_buffers(&mut self) {
        while self.posted.len() as u16 != self.receive_ring.posted() {
            let buffer = |index| {
                let segment: DataSegment = self.receive_ring.segment(self.posted.len() as u16, index);
                self.bus.pointer(segment.addr(), segment.byte_count() as usize).addr()
            };
            self.posted.push((0..self.buffers_per_frame).map(buffer).collect());
        }
        let receiving = self.posted[self.taken..].iter().flatten().copied();
        let sending = self.sending.iter().flat_map(|burst| burst.1.iter().copied());
        let owned = receiving.chain(sending).chain(self.burst.iter().flat_map(buffers_of));
        assert!(are_distinct(owned.collect()), "a buffer has two owners");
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
