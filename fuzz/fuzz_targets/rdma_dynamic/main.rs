//! Two dynamic queue pairs, with posts, polls and changes of state in any order, on rings of hostile completions (CQEs).

#![no_main]

mod owed;
mod rig;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Poll;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use mlx_core::rdma::dynamic::{
    Attributes, Recipient, State, Transport, Verb, Work, WorkCompletion, WorkRequest,
};
use mlx_core::rdma::{Access, RdmaError, RemoteRegion, Span};
use mlx_core::regs::Command;
use mlx_core::regs::completion::{CompletionEntry, CompletionOpcode as Ending};
use mlx_core::regs::queue_pair::{QueryQueuePair, QueuePairState};
use mlx_core::regs::shared_receive::NextSegment;
use mlx_core::regs::transport::Fence;
use mlx_core::regs::work_request::{ControlSegment, SendOpcode};
use mlx_fuzz::direct::{finish, finish_reset};
use mlx_fuzz::kept::Kept;
use mlx_fuzz::{Damage, pick};
use mlx_interposer::{Exchange, Frozen};
use zerocopy::FromBytes;

use self::owed::Owed;
use self::rig::{CAPACITY, Receives, Rig, Shape, WAY_UP, needed};

const ACTIONS: usize = 40;
/// Each takes commands, which cost far more than the other actions.
const CHANGES: usize = 8;
const REMOTE: RemoteRegion = RemoteRegion { address: 0, length: 0, key: 1 };
const VERBS: [(Verb, SendOpcode, Work); 8] = [
    (Verb::Send, SendOpcode::SEND, Work::Send),
    (Verb::SendWith(1), SendOpcode::SEND_IMM, Work::Send),
    (Verb::Write(REMOTE), SendOpcode::RDMA_WRITE, Work::Write),
    (Verb::WriteWith(REMOTE, 1), SendOpcode::RDMA_WRITE_IMM, Work::Write),
    (Verb::SendAndInvalidate(1), SendOpcode::SEND_INVAL, Work::Send),
    (Verb::Read(REMOTE), SendOpcode::RDMA_READ, Work::Read),
    (Verb::CompareAndSwap(REMOTE, 1, 2), SendOpcode::ATOMIC_CS, Work::CompareAndSwap),
    (Verb::FetchAndAdd(REMOTE, 1), SendOpcode::ATOMIC_FA, Work::FetchAndAdd),
];
/// Each service, how many of those verbs it has, and which kind of recipient.
const SERVICES: [(Transport, usize, u8); 4] = [
    (Transport::Reliable, 8, 0),
    (Transport::Unreliable, 4, 0),
    (Transport::Datagram, 2, 1),
    (Transport::ExtendedSender, 8, 2),
];
/// What firmware may tell of a queue pair, and what that means. The last is no state that a verb leads to.
const STATES: [(QueuePairState, State); 7] = [
    (QueuePairState::RESET, State::Reset),
    (QueuePairState::INIT, State::Idle),
    (QueuePairState::READY_TO_RECEIVE, State::Receiving),
    (QueuePairState::READY_TO_SEND, State::Ready),
    (QueuePairState::SEND_ERROR, State::SendFailed),
    (QueuePairState::ERROR, State::Failed),
    (QueuePairState(7), State::Failed),
];

#[derive(Arbitrary, Debug)]
struct Input {
    service: u8,
    receives: Receives,
    /// Whether the card leaves its lies out. Far more is checked until the first.
    is_honest: bool,
    /// The state that firmware tells when it is asked, and which of the commands it refuses.
    told: u8,
    refused: Option<u8>,
    /// Each is for one of the two queue pairs.
    actions: Vec<(bool, Action)>,
}

#[derive(Arbitrary, Debug)]
enum Action {
    Stage {
        request: Wanted,
        copies: u8,
        rings: bool,
    },
    Ring,
    Discard,
    Receive(Lengths),
    /// The card ends the next signalled request, or fails the next of any kind, or names one that never was.
    CompleteSend {
        fails: bool,
        damage: Damage,
    },
    /// The card ends the newest request, whatever is owed before it.
    CompleteNewest,
    /// The card ends a receive, whether or not it has one.
    Deliver {
        ending: u8,
        length: u8,
        damage: Damage,
    },
    /// Polls until nothing is left, or once. Each poll may try the short cut first.
    Poll {
        all: bool,
        hastily: bool,
    },
    Arm(bool),
    Change {
        state: u8,
        settings: Settings,
    },
    Query,
    /// Resets it, and takes it back up.
    Reconnect,
}

#[derive(Arbitrary, Debug)]
struct Wanted {
    verb: u8,
    /// Another kind of recipient than the service's.
    recipient: Option<u8>,
    signalled: bool,
    fenced: bool,
    data: Data,
}

#[derive(Arbitrary, Debug)]
enum Data {
    Inline(u16),
    Spans(Lengths),
}

#[derive(Arbitrary, Debug)]
struct Lengths {
    count: u8,
    each: [u8; 4],
}

#[derive(Arbitrary, Debug)]
enum Settings {
    Needed,
    None,
    /// Those that are needed, or none, and one more.
    With {
        needed: bool,
        which: u8,
        value: u16,
    },
}

/// A request that the driver has taken.
#[derive(Clone, Copy)]
struct Request {
    id: u64,
    opcode: SendOpcode,
    work: Work,
    signalled: bool,
    fenced: bool,
    /// Whether it is within the queue pair's capacity.
    fits: bool,
    bytes: u32,
    /// In the ring, once the card has been told of it.
    position: u16,
}

#[derive(Clone, Copy)]
struct Receive {
    id: u64,
    room: u32,
    is_filled: bool,
}

/// What one queue pair has under way.
struct Books {
    state: State,
    staged: Vec<Request>,
    /// Rung and not reported, oldest first. The card has ended the first `ended`.
    sending: VecDeque<Request>,
    ended: usize,
    head: u16,
}

struct Run<'a> {
    rig: &'a mut Rig,
    service: (Transport, usize, u8),
    books: [Books; 2],
    /// Posted and not reported, oldest first: each queue pair's, or the SRQ's alone.
    receiving: [Vec<Receive>; 2],
    /// The entry of the SRQ's list that the card fills next.
    next_entry: u16,
    /// For each CQ.
    owed: [VecDeque<Owed>; 2],
    next_id: u64,
    changes: usize,
    is_honest: bool,
    lied: bool,
    /// The state that firmware tells, and whether it has refused a command.
    told: State,
    has_refused: Arc<AtomicBool>,
}

thread_local! {
    static RIGS: Kept<Shape, Frozen<Rig>> = Kept::default();
}

fuzz_target!(|input: Input| {
    let service @ (transport, ..) = pick(&SERVICES, input.service);
    let receives = if transport == Transport::ExtendedSender { Receives::Own } else { input.receives };
    let shape = Shape { transport, receives };
    RIGS.with(|kept| kept.with(shape, || Rig::start(shape), |rig| run(rig, service, &input)));
});

fn run(rig: &mut Frozen<Rig>, service: (Transport, usize, u8), input: &Input) {
    let ((code, told), refused) = (pick(&STATES, input.told), input.refused.filter(|_| !input.is_honest));
    let (has_refused, mut commands) = (Arc::new(AtomicBool::new(false)), 0);
    let refusal = has_refused.clone();
    let firmware = move |exchange: &mut Exchange| {
        if refused.is_some_and(|which| which % 32 == commands) {
            exchange.output[0] = 3;
            refusal.store(true, Relaxed);
        } else if exchange.opcode() == QueryQueuePair::OPCODE {
            let reply = <QueryQueuePair as Command>::Reply::mut_from_prefix(&mut exchange.output);
            reply.unwrap().0.qpc_mut().set_state(code);
        }
        commands += 1;
    };
    let books =
        || Books { state: State::Ready, staged: Vec::new(), sending: VecDeque::new(), ended: 0, head: 0 };
    let mut run = Run {
        rig: rig.restore(firmware),
        service,
        books: [books(), books()],
        receiving: Default::default(),
        next_entry: 0,
        owed: Default::default(),
        next_id: 0,
        changes: 0,
        is_honest: input.is_honest,
        lied: false,
        told,
        has_refused,
    };
    input.actions.iter().take(ACTIONS).for_each(|(second, action)| run.act((*second).into(), action));
    while run.poll(false) {}
}

impl Lengths {
    fn spans(&self) -> ([Span; 4], usize, u32) {
        #[repr(C)]
        struct Element(u64, u32, u32);
        // SAFETY: a span is laid out as `ibv_sge`, these lengths are below 2 GiB, and no card follows the key.
        let span = |length: u8| unsafe { std::mem::transmute::<_, Span>(Element(0x1000, length.into(), 1)) };
        let count = usize::from(self.count % 5);
        (self.each.map(span), count, self.each[..count].iter().copied().map(u32::from).sum())
    }
}

impl Run<'_> {
    fn act(&mut self, pair: usize, action: &Action) {
        match *action {
            Action::Stage { ref request, copies, rings } => {
                (0..pick(&[1, 1, 1, 1, 1, 2, 5, 17], copies)).for_each(|_| self.stage(pair, request));
                if rings {
                    self.ring(pair);
                }
            }
            Action::Ring => self.ring(pair),
            Action::Discard => self.discard(pair),
            Action::Receive(ref lengths) => self.receive(pair, lengths),
            Action::CompleteSend { fails, ref damage } => self.complete_send(pair, fails, damage),
            Action::CompleteNewest => {
                let newest = self.books[pair].sending.back().map_or(0, |request| request.position);
                let entry = *{ CompletionEntry::ZERO }.set_opcode(Ending::SENT).set_wqe_counter(newest);
                self.write(pair, 0, entry, &Damage::None, None);
            }
            Action::Deliver { ending, length, ref damage } => {
                self.deliver(pair, ending, length.into(), damage)
            }
            Action::Poll { all, hastily } => while self.poll(hastily) && all {},
            Action::Arm(solicited_only) => {
                assert_eq!(self.rig.queue.notify(solicited_only), Poll::Ready(Ok(())));
                if let Some((shared, _)) = &mut self.rig.shared {
                    let has_own_queue = self.rig.completions[1].is_some();
                    assert_eq!(shared.notify(solicited_only) == Poll::Ready(Ok(())), has_own_queue);
                }
            }
            _ if self.changes >= CHANGES => {}
            Action::Change { state, ref settings } => {
                self.change(pair, pick(&STATES, state).1, settings);
            }
            Action::Query => {
                self.changes += 1;
                let answer = finish(self.rig.device.query(&self.rig.pairs[pair]));
                self.lied |= self.has_refused.load(Relaxed);
                assert!(answer.map_or(self.lied, |it| it.state == Some(self.told)));
            }
            Action::Reconnect => {
                for state in [State::Reset].into_iter().chain(WAY_UP) {
                    assert!(self.change(pair, state, &Settings::Needed) || self.lied, "no way to {state:?}");
                }
            }
        }
    }

    fn new_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    fn stage(&mut self, pair: usize, wanted: &Wanted) {
        let (id, (_, verbs, own_kind)) = (self.new_id(), self.service);
        let &Wanted { signalled, fenced, .. } = wanted;
        let ((verb, opcode, work), kind) =
            (pick(&VERBS, wanted.verb), wanted.recipient.unwrap_or(own_kind) % 3);
        let recipient =
            pick(&[Recipient::Peer, Recipient::Datagram(&self.rig.destination), Recipient::Queue(1)], kind);
        let request = WorkRequest { id, verb, recipient, signalled, solicited: false, fenced };
        let (queue_pair, books) = (&mut self.rig.pairs[pair], &mut self.books[pair]);
        let (capacity, is_atomic) =
            (queue_pair.capacity(), matches!(work, Work::CompareAndSwap | Work::FetchAndAdd));
        let (outcome, bytes, suits_verb, fits) = match &wanted.data {
            Data::Inline(length) => {
                let bytes = &[0; 1024][..usize::from(length % 1024)];
                let outcome = queue_pair.stage_inline(&request, bytes);
                (
                    outcome,
                    bytes.len() as u32,
                    !is_atomic && work != Work::Read,
                    bytes.len() <= capacity.inline,
                )
            }
            Data::Spans(lengths) => {
                let (spans, count, bytes) = lengths.spans();
                let outcome = queue_pair.stage(&request, &spans[..count]);
                (outcome, bytes, !is_atomic || count == 1, count <= capacity.send_spans)
            }
        };
        let is_lawful = suits_verb
            && kind == own_kind
            && usize::from(wanted.verb) % VERBS.len() < verbs
            && matches!(books.state, State::Ready | State::Failed);
        let has_room = books.sending.len() + books.staged.len() < capacity.sends;
        match outcome {
            Ok(()) => {
                assert!(is_lawful, "{request:?} was taken in {:?}", books.state);
                books.staged.push(Request { id, opcode, work, signalled, fenced, fits, bytes, position: 0 });
            }
            // The capacity is promised only to those who keep within it.
            Err(RdmaError::Full) if books.sending.iter().chain(&books.staged).any(|it| !it.fits) => {}
            Err(error) => assert!(self.lied || !(is_lawful && fits && has_room), "{request:?}: {error}"),
        }
    }

    /// The card finds just what was staged, in order.
    fn ring(&mut self, pair: usize) {
        self.rig.pairs[pair].ring().unwrap();
        let (ring, books) = (&self.rig.sends[pair], &mut self.books[pair]);
        for request in books.staged.drain(..) {
            let control: ControlSegment = ring.segment(books.head, 0);
            assert_eq!(
                (control.queue_number(), control.index(), control.opcode(), control.signalled()),
                (ring.number, books.head, request.opcode, request.signalled)
            );
            assert_eq!(control.fence(), if request.fenced { Fence::READS } else { Fence::NONE });
            books.sending.push_back(Request { position: books.head, ..request });
            books.head += u16::from(control.segments().div_ceil(4));
        }
        assert_eq!(ring.posted(), books.head);
        if let (false, Some(oldest)) = (self.lied, books.sending.front()) {
            assert!(
                usize::from(books.head - oldest.position) <= ring.capacity(),
                "a request was overwritten"
            );
        }
    }

    fn discard(&mut self, pair: usize) {
        self.rig.pairs[pair].discard();
        self.books[pair].staged.clear();
    }

    /// Where in `receiving` that queue pair's receives are.
    fn source(&self, pair: usize) -> usize {
        if self.rig.shared.is_some() { 0 } else { pair }
    }

    fn receive(&mut self, pair: usize, lengths: &Lengths) {
        let (id, (spans, count, room), source) = (self.new_id(), lengths.spans(), self.source(pair));
        let own = self.rig.pairs[pair].receive(id, &spans[..count]);
        let (outcome, is_open) = match &mut self.rig.shared {
            Some((shared, _)) => {
                assert!(own.is_err() && self.rig.pairs[pair].shares_receives());
                (shared.receive(id, &spans[..count]).map_err(|refused| refused.error), true)
            }
            None => {
                (own, self.books[pair].state != State::Reset && self.service.0 != Transport::ExtendedSender)
            }
        };
        let is_lawful = is_open && count <= CAPACITY.receive_spans;
        let has_room = self.receiving[source].len() < CAPACITY.receives;
        assert!(outcome.is_ok() == (is_lawful && has_room) || (self.lied && is_lawful), "{outcome:?}");
        self.receiving[source].extend(outcome.is_ok().then_some(Receive { id, room, is_filled: false }));
    }

    /// Writes a CQE. `owed` is what it stands for, if it can be true.
    fn write(
        &mut self,
        pair: usize,
        queue: usize,
        mut entry: CompletionEntry,
        damage: &Damage,
        owed: Option<Owed>,
    ) {
        if self.is_honest && owed.is_none() {
            return;
        }
        let ring = self.rig.completions[queue].as_mut().unwrap();
        let damage = if self.is_honest { &Damage::None } else { damage };
        self.lied |= owed.is_none() || !matches!(damage, Damage::None) || ring.unread() >= ring.capacity();
        ring.push(&damage.apply(*entry.set_qpn(self.rig.sends[pair].number).set_owner(ring.owner())));
        self.owed[queue].extend(owed);
    }

    fn complete_send(&mut self, pair: usize, fails: bool, damage: &Damage) {
        let (books, mut entry) = (&mut self.books[pair], CompletionEntry::ZERO);
        entry.set_opcode(if fails { Ending::SEND_ERROR } else { Ending::SENT });
        let next = books.sending.iter().enumerate().skip(books.ended).find(|(_, it)| fails || it.signalled);
        let owed = next.map(|(index, request)| {
            books.ended = index + 1;
            entry
                .set_wqe_counter(request.position)
                .set_send_opcode(request.opcode)
                .set_byte_cnt(request.bytes);
            let length = match request.work {
                Work::Read => request.bytes,
                Work::CompareAndSwap | Work::FetchAndAdd => 8,
                _ => 0,
            };
            let success = (!fails).then_some((request.work, length));
            Owed::new(request.id, self.rig.sends[pair].number, success, &mut entry)
        });
        self.write(pair, 0, entry, damage, owed);
    }

    fn deliver(&mut self, pair: usize, ending: u8, length: u32, damage: &Damage) {
        const ENDINGS: [(Ending, Option<Work>); 5] = [
            (Ending::RECEIVED, Some(Work::Received)),
            (Ending::RECEIVED_IMMEDIATE, Some(Work::Received)),
            (Ending::RECEIVED_INVALIDATE, Some(Work::Received)),
            (Ending::RECEIVED_WRITE_IMMEDIATE, Some(Work::Written)),
            (Ending::RECEIVE_ERROR, None),
        ];
        let ((ending, work), source) = (pick(&ENDINGS, ending), self.source(pair));
        let mut entry = *{ CompletionEntry::ZERO }.set_wqe_counter(self.next_entry);
        entry.set_opcode(ending).set_byte_cnt(length);
        let owed = self.receiving[source].iter_mut().find(|receive| !receive.is_filled).and_then(|receive| {
            receive.is_filled = true;
            let length = if self.is_honest { length.min(receive.room) } else { length };
            entry.set_byte_cnt(length);
            if let Some((_, ring)) = &self.rig.shared {
                self.next_entry = ring.segment::<NextSegment>(self.next_entry, 0).next_wqe_index();
            }
            let (queue_pair, success) = (self.rig.sends[pair].number, work.map(|work| (work, length)));
            let owed = Owed::new(receive.id, queue_pair, success, &mut entry);
            (work != Some(Work::Received) || length <= receive.room).then_some(owed)
        });
        self.write(pair, self.rig.completions[1].is_some().into(), entry, damage, owed);
    }

    /// Polls each CQ once, and returns whether any had an entry.
    fn poll(&mut self, hastily: bool) -> bool {
        let Rig { queue, apart, shared, completions, .. } = &mut *self.rig;
        let sent = hastily.then(|| queue.poll_sent()).flatten();
        let first = sent.map_or_else(|| queue.poll_work(), |sent| Poll::Ready(Ok(Some(sent))));
        let second = match (apart, shared) {
            (Some(apart), _) => apart.poll_work(),
            (_, Some((shared, _))) if completions[1].is_some() => shared.poll_work(),
            _ => Poll::Ready(Ok(None)),
        };
        let mut had_any = false;
        for (queue, polled) in [first, second].into_iter().enumerate() {
            let Poll::Ready(polled) = polled else { panic!("no other thread has the queue") };
            had_any |= polled != Ok(None);
            if !self.lied {
                let told = polled.expect("the card is honest").map(Owed::from);
                assert_eq!(told, self.owed[queue].pop_front());
            }
            polled.into_iter().flatten().for_each(|end| self.strike(end));
        }
        had_any
    }

    /// Whatever the card says, an id ends at most once, in its turn, and on the queue pair that it was posted to.
    fn strike(&mut self, end: WorkCompletion) {
        let pair = self.rig.sends.iter().position(|ring| ring.number == end.queue_pair).expect("a stranger");
        if matches!(end.work, Work::Received | Work::Written) {
            let receiving = &mut self.receiving[self.source(pair)];
            let index = receiving.iter().position(|it| it.id == end.id).expect("no such receive is posted");
            assert!(index == 0 || self.rig.shared.is_some(), "a receive was passed over");
            let room = receiving.remove(index).room;
            assert!(end.work == Work::Written || end.length <= room, "{end:?} in {room} bytes");
        } else {
            let books = &mut self.books[pair];
            let index =
                books.sending.iter().position(|it| it.id == end.id).expect("no such request is under way");
            assert!(books.sending[index].signalled || end.failure.is_some(), "a silent request was reported");
            assert!(
                books.sending.range(..index).all(|it| !it.signalled),
                "a signalled request was passed over"
            );
            books.sending.drain(..=index);
            books.ended = books.ended.saturating_sub(index + 1);
        }
    }

    /// Returns whether the driver made the change.
    fn change(&mut self, pair: usize, state: State, settings: &Settings) -> bool {
        self.changes += 1;
        let (Rig { device, pairs, events, path, .. }, books) = (&mut *self.rig, &mut self.books[pair]);
        let mut attributes = match settings {
            Settings::Needed | Settings::With { needed: true, .. } => needed(self.service.0, state, *path),
            _ => Attributes { state: Some(state), ..Attributes::default() },
        };
        if let Settings::With { which, value, .. } = *settings {
            add_setting(&mut attributes, which, value);
        }
        let (number, is_member) = (pairs[pair].number(), pairs[pair].shares_receives());
        let member = is_member.then_some((events, number));
        let outcome = finish_reset(device.modify(&mut pairs[pair], attributes), member);
        self.lied |= self.has_refused.load(Relaxed);
        if outcome.is_err() {
            // Whether what was staged is left depends on how far the change got.
            self.discard(pair);
            return false;
        }
        // The driver asks firmware whether one that was sending still is.
        let from = if (books.state, state) == (State::Ready, State::Ready) { self.told } else { books.state };
        assert!(is_lawful_step(from, state), "it went from {from:?} to {state:?}");
        books.staged.clear();
        books.state = state;
        if state == State::Reset {
            (books.ended, books.head) = (0, 0);
            books.sending.clear();
            // The shared receives that it had filled go with their completions.
            let dropped = |id| self.owed.iter().flatten().any(|it| (it.id, it.queue_pair) == (id, number));
            match is_member {
                true => self.receiving[0].retain(|receive| self.lied || !dropped(receive.id)),
                false => self.receiving[pair].clear(),
            }
            self.owed.iter_mut().for_each(|owed| owed.retain(|it| it.queue_pair != number));
        }
        true
    }
}

fn is_lawful_step(from: State, to: State) -> bool {
    match to {
        State::Reset | State::Failed => true,
        State::Idle => matches!(from, State::Reset | State::Idle),
        State::Receiving => from == State::Idle,
        State::Ready => matches!(from, State::Receiving | State::Ready | State::SendFailed),
        State::SendFailed => false,
    }
}

fn add_setting(to: &mut Attributes, which: u8, value: u16) {
    let (byte, word) = (Some(value as u8), Some(u32::from(value) << (value % 17)));
    match which % 14 {
        0 => to.access = Some(pick(&[Access::LOCAL_READ, Access::REMOTE_WRITE, Access::ALL], value as u8)),
        1 => to.partition_index = Some(value),
        2 => to.port = byte,
        3 => to.queue_key = word,
        4 => to.mtu = Some(value),
        5 => to.peer = word,
        6 => to.first_received = word,
        7 => to.first_sent = word,
        8 => to.reads = byte,
        9 => to.answered_reads = byte,
        10 => to.timeout = byte,
        11 => to.retries = byte,
        12 => to.receiver_retries = byte,
        _ => to.receiver_delay = byte,
    }
}
