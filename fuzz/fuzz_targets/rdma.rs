//! A queue pair on a ring of hostile completions (CQEs).

#![no_main]

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use mlx_core::rdma::{
    Access, AddressConfig, Buffer, Completion, Datagram, DatagramAddress, Idle, LoanKey, QueuePair,
    QueuePairConfig, RdmaError, Refused, Reliable, RemoteRegion, Request, Service, SharedCompletionConfig,
    SharedCompletionQueue, SharedReceiveConfig, SharedReceiveQueue,
};
use mlx_core::regs::completion::{CompletionEntry, CompletionOpcode};
use mlx_core::regs::event::EventEntry;
use mlx_core::regs::work_request::ControlSegment;
use mlx_core::{Device, Error, Operation};
use mlx_fuzz::Damage;
use mlx_fuzz::direct::{Stage, finish, finish_reset, take_over};
use mlx_fuzz::kept::Kept;
use mlx_interposer::{EntryRing, Frozen, Interposer, WorkRing};
use mlx_sim::Profile;

const ACTIONS: usize = 48;
const BUFFERS: usize = 24;
const CAPACITY: usize = 64;
const REMOTE: RemoteRegion = RemoteRegion { address: 0, length: 0, key: 1 };

#[derive(Arbitrary, Debug)]
struct Input {
    datagrams: bool,
    shape: Shape,
    actions: Vec<Action>,
}

#[derive(Arbitrary, Clone, Copy, Debug, PartialEq)]
struct Shape {
    shared_receives: bool,
    shared_queue: bool,
    receive_depth: Depth,
}

#[derive(Arbitrary, Clone, Copy, Debug, PartialEq)]
enum Depth {
    One = 1,
    Three = 3,
    Sixteen = 16,
}

#[derive(Arbitrary, Debug)]
enum Action {
    Post(Work),
    Receive,
    /// The card completes the oldest signalled request, or one that never was.
    CompleteSend(Damage),
    /// The card completes a receive, whether or not it has one.
    Deliver {
        length: u8,
        place: u8,
        damage: Damage,
    },
    Poll,
    Reset,
}

#[derive(Arbitrary, Debug)]
enum Work {
    Inline {
        length: u16,
        signalled: bool,
    },
    Send,
    Read,
    Add,
    /// Takes the key's buffer back if it can, and else recalls it, or lends one.
    Loan {
        signalled: bool,
    },
}

/// What each input starts from.
struct Rig<S> {
    device: Device<Interposer>,
    pair: Option<QueuePair<Interposer, S>>,
    shared: Option<SharedReceiveQueue<Interposer, S>>,
    queue: Option<SharedCompletionQueue<Interposer>>,
    ring: WorkRing,
    events: EntryRing<EventEntry>,
    shared_completions: Option<EntryRing<CompletionEntry>>,
    buffers: [Option<Buffer>; BUFFERS],
    loan: Loan,
}

/// A key, and its buffer while that is not lent.
type Loan = (LoanKey, Option<Buffer>);

struct Run<'a, S> {
    rig: &'a mut Rig<S>,
    spare: Vec<Buffer>,
    /// By id, what has been posted and not reported.
    outstanding: BTreeMap<u64, Outstanding>,
    next_id: u64,
    /// The positions of the requests for which the card owes a completion.
    signalled: VecDeque<u16>,
    /// The receives of the queue pair's own ring that the card has not completed.
    unfilled: usize,
    lied: bool,
}

struct Outstanding {
    /// Of its buffer.
    address: Option<usize>,
    shared: bool,
}

type Posted = Result<(), Refused<Option<Buffer>, RdmaError>>;

/// What differs between the services.
trait Driven: Service + Sized {
    /// What the card counts before each message.
    const HEADER: usize;

    fn config() -> QueuePairConfig<'static, Self>;
    async fn open(device: &mut Device<Interposer>, idle: Pair<Self, Idle>) -> Result<Open<Self>, Error>;
    fn post(pair: &mut Open<Self>, loan: &mut Loan, work: &Work, buffer: Option<Buffer>, id: u64) -> Posted;
}

type Pair<S, State> = QueuePair<Interposer, S, State>;
type Open<S> = QueuePair<Interposer, S>;

thread_local! {
    static RELIABLE: Kept<Shape, Frozen<Rig<Reliable>>> = Kept::default();
    static DATAGRAM: Kept<Shape, Frozen<Rig<Datagram>>> = Kept::default();
}

fuzz_target!(|input: Input| match input.datagrams {
    true => DATAGRAM.with(|kept| drive(kept, &input)),
    false => RELIABLE.with(|kept| drive(kept, &input)),
});

impl Driven for Reliable {
    const HEADER: usize = 0;

    fn config() -> QueuePairConfig<'static, Self> {
        QueuePairConfig::reliable()
    }

    async fn open(device: &mut Device<Interposer>, idle: Pair<Self, Idle>) -> Result<Open<Self>, Error> {
        let itself = idle.endpoint();
        device.connect(idle, itself).await.map_err(Error::from)
    }

    fn post(pair: &mut Open<Self>, loan: &mut Loan, work: &Work, buffer: Option<Buffer>, id: u64) -> Posted {
        let request = match (work, buffer) {
            (&Work::Loan { signalled }, _) => {
                let (key, unlent) = loan;
                let change = match unlent.take().or_else(|| key.take()) {
                    Some(buffer) => key.lend(buffer, Access::ALL),
                    None => key.recall(),
                };
                let mut posted = pair.change_key(change.id(id).signalled(signalled));
                *unlent = posted.as_mut().err().and_then(|refused| refused.returned.take());
                return posted;
            }
            (Work::Read, Some(buffer)) => Request::read(buffer, REMOTE),
            (_, Some(buffer)) => Request::send(buffer),
            (&Work::Inline { length, signalled }, _) => {
                Request::write(inline(length), REMOTE).signalled(signalled)
            }
            _ => Request::fetch_and_add(REMOTE, 1),
        };
        pair.post(request.id(id))
    }
}

impl Driven for Datagram {
    const HEADER: usize = 40;

    fn config() -> QueuePairConfig<'static, Self> {
        QueuePairConfig::datagram(1)
    }

    async fn open(device: &mut Device<Interposer>, idle: Pair<Self, Idle>) -> Result<Open<Self>, Error> {
        device.activate(idle).await.map_err(Error::from)
    }

    fn post(pair: &mut Open<Self>, _: &mut Loan, work: &Work, buffer: Option<Buffer>, id: u64) -> Posted {
        let to: &DatagramAddress = &pair.destination(pair.endpoint()).unwrap();
        let request = match (work, buffer) {
            (_, Some(buffer)) => Request::send_to(buffer, to),
            (&Work::Inline { length, signalled }, _) => {
                Request::send_to(inline(length), to).signalled(signalled)
            }
            _ => Request::send_to(b"", to),
        };
        pair.post(request.id(id))
    }
}

fn inline(length: u16) -> &'static [u8] {
    &[0; 1024][..usize::from(length) % 1024]
}

fn rig<S: Driven>(shape: Shape) -> Frozen<Rig<S>> {
    let (stage, mut device) = Stage::start(Profile::Cx4Lx);
    let (delay, depth) = (&mut stage.card.delay(), shape.receive_depth as usize);
    let domain = device.create_domain().wait(delay).unwrap();
    let address = device.create_address(AddressConfig::Roce([192, 0, 2, 1].into())).wait(delay).unwrap();
    let completions = SharedCompletionConfig::new(32, depth);
    let queue =
        shape.shared_queue.then(|| device.create_shared_completions(completions).wait(delay).unwrap());
    let (config, receives) = match &queue {
        Some(queue) => (S::config().complete_on(queue), SharedReceiveConfig::new(depth).complete_on(queue)),
        None => (S::config(), SharedReceiveConfig::new(depth)),
    };
    let create = || device.create_shared_receives(&domain, receives).wait(delay).unwrap();
    let shared = shape.shared_receives.then(create);
    let config = config.receive_depth(depth);
    let config = match &shared {
        Some(shared) => config.shared_receives(shared),
        None => config,
    };
    let idle = device.create_queue_pair(&domain, &address, config).wait(delay).unwrap();
    let (ring, shared_completions) = stage.bus.queue_pair();
    let pair = Some(S::open(&mut device, idle).wait(delay).unwrap());
    let key = device.create_loan_key(&domain).wait(delay).unwrap();
    let mut all = device.create_buffers(BUFFERS + 1, CAPACITY).unwrap();
    let (buffers, loan) = (std::array::from_fn(|_| all.next()), (key, all.next()));
    drop((all, domain, address));
    assert_eq!(stage.card.violations(), []);
    while device.poll().is_some() {}
    let mut events = stage.bus.event_ring();
    let page = take_over(&mut events);
    let rig = Rig { device, pair, shared, queue, ring, events, shared_completions, buffers, loan };
    // SAFETY: the rig has every handle that is left, an input drops what it takes out, and a ring's heap is constant.
    unsafe { stage.freeze(rig, Duration::ZERO, Some(page)) }
}

fn drive<S: Driven>(kept: &Kept<Shape, Frozen<Rig<S>>>, input: &Input) {
    kept.with(input.shape, || rig(input.shape), |rig| run(rig.restore(|_| {}), &input.actions));
}

fn run<S: Driven>(rig: &mut Rig<S>, actions: &[Action]) {
    let mut run = Run {
        spare: rig.buffers.iter_mut().filter_map(Option::take).collect(),
        rig,
        outstanding: BTreeMap::new(),
        next_id: 0,
        signalled: VecDeque::new(),
        unfilled: 0,
        lied: false,
    };
    // A reset and what follows take four commands, which cost more than all other actions together.
    let mut resets = 0;
    let actions = actions.iter().take(ACTIONS).filter(|action| {
        resets += usize::from(matches!(action, Action::Reset));
        resets <= 2 || !matches!(action, Action::Reset)
    });
    for (index, action) in actions.chain([&Action::Reset]).enumerate() {
        match action {
            Action::Post(work) => run.post(work),
            Action::Receive => run.receive(),
            Action::CompleteSend(damage) => run.complete_send(damage),
            Action::Deliver { length, place, damage } => run.deliver(*length, S::HEADER, *place, damage),
            Action::Poll => run.poll(),
            Action::Reset => {
                let idle = run.reset();
                // A member of an SRQ is not connected anew while its messages wait. Each action left at most one.
                (0..=index).for_each(|_| run.poll());
                match finish(S::open(&mut run.rig.device, idle)) {
                    Ok(pair) => run.rig.pair = Some(pair),
                    Err(error) => return assert!(run.lied && error == RdmaError::CompletionsPending.into()),
                }
                run.signalled.clear();
                run.unfilled = 0;
                // Whatever the card has said, only a shared queue still has anything.
                run.outstanding.retain(|_, posted| posted.shared);
                assert_eq!(run.spare.len() + run.outstanding.len(), BUFFERS, "buffers were lost");
            }
        }
    }
}

impl<S: Driven> Run<'_, S> {
    fn post(&mut self, work: &Work) {
        let buffer = if matches!(work, Work::Send | Work::Read) { self.spare.pop() } else { None };
        let (address, position) =
            (buffer.as_ref().map(|buffer| buffer.as_ptr().addr()), self.rig.ring.posted());
        let posted = S::post(self.rig.pair.as_mut().unwrap(), &mut self.rig.loan, work, buffer, self.next_id);
        if posted.is_ok() && self.rig.ring.segment::<ControlSegment>(position, 0).signalled() {
            self.signalled.push_back(position);
        }
        self.note(posted, Outstanding { address, shared: false });
    }

    fn reset(&mut self) -> Pair<S, Idle> {
        let (Rig { device, pair, shared, ring, events, .. }, mut ends) = (&mut *self.rig, Vec::new());
        let member = shared.is_some().then_some((events, ring.number));
        let idle = finish_reset(device.reset(pair.take().unwrap(), |end| ends.push(end)), member);
        ends.into_iter().for_each(|end| self.take_back(end));
        idle.unwrap()
    }

    fn receive(&mut self) {
        let Some(buffer) = self.spare.pop() else { return };
        let address = buffer.as_ptr().addr();
        let posted = match &mut self.rig.shared {
            Some(shared) => shared.receive(self.next_id, buffer),
            None => self.rig.pair.as_mut().unwrap().receive(self.next_id, buffer),
        };
        let shared = self.rig.shared.is_some();
        self.unfilled += usize::from(posted.is_ok() && !shared);
        self.note(posted, Outstanding { address: Some(address), shared });
    }

    fn note(&mut self, posted: Posted, work: Outstanding) {
        match posted {
            Ok(()) => _ = self.outstanding.insert(self.next_id, work),
            Err(Refused { error, returned }) => {
                assert!(self.lied || !matches!(error, RdmaError::Queue(_)), "an honest card caused {error}");
                assert_eq!(returned.as_ref().map(|buffer| buffer.as_ptr().addr()), work.address);
                self.spare.extend(returned);
            }
        }
        self.next_id += 1;
    }

    fn complete_send(&mut self, damage: &Damage) {
        self.lied |= self.signalled.is_empty() || !matches!(damage, Damage::None);
        let (ring, mut entry) = (&mut self.rig.ring.completions, CompletionEntry::ZERO);
        entry.set_qpn(self.rig.ring.number);
        entry.set_opcode(CompletionOpcode::SENT).set_wqe_counter(self.signalled.pop_front().unwrap_or(0));
        ring.push(&damage.apply(*entry.set_owner(ring.owner())));
    }

    fn deliver(&mut self, length: u8, header: usize, place: u8, damage: &Damage) {
        let fits = (header..=header + CAPACITY).contains(&length.into());
        self.lied |= self.unfilled == 0 || !fits || !matches!(damage, Damage::None);
        self.unfilled = self.unfilled.saturating_sub(1);
        let ring = self.rig.shared_completions.as_mut().unwrap_or(&mut self.rig.ring.completions);
        let mut entry = CompletionEntry::ZERO;
        entry
            .set_qpn(self.rig.ring.number)
            .set_opcode(CompletionOpcode::RECEIVED)
            .set_byte_cnt(length.into())
            .set_wqe_counter((place % 32).into());
        ring.push(&damage.apply(*entry.set_owner(ring.owner())));
    }

    fn poll(&mut self) {
        let polls = match (&self.rig.queue, &mut self.rig.shared) {
            (Some(queue), _) => [queue.poll(), queue.poll()],
            (None, shared) => [
                self.rig.pair.as_mut().map_or(Ok(None), QueuePair::poll),
                shared.as_mut().map_or(Ok(None), SharedReceiveQueue::poll),
            ],
        };
        for polled in polls {
            match polled {
                Ok(end) => end.into_iter().for_each(|end| self.take_back(end)),
                Err(error) => assert!(self.lied, "an honest card caused {error}"),
            }
        }
    }

    /// Whatever the card says, an id ends once, with its own buffer.
    fn take_back(&mut self, end: Completion) {
        let posted = self.outstanding.remove(&end.id).expect("an id that is not outstanding");
        assert_eq!(end.buffer.as_ref().map(|buffer| buffer.as_ptr().addr()), posted.address);
        assert!(end.outcome.err().is_none_or(|failure| !failure.to_string().is_empty()));
        if let Some(mut buffer) = end.buffer {
            assert!(buffer.len() <= CAPACITY);
            buffer.fill(1);
            self.spare.push(buffer);
        }
    }
}
