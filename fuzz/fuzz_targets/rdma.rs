//! A queue pair on a ring of hostile completions (CQEs).

#![no_main]

use std::collections::{BTreeMap, VecDeque};

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use mlx_core::rdma::{
    Access, AddressConfig, Buffer, Completion, DatagramAddress, Domain, Idle, LocalAddress, QueuePair,
    QueuePairConfig, RdmaError, Refused, RemoteRegion, Request, Service, SharedCompletionConfig,
    SharedCompletionQueue, SharedReceiveConfig, SharedReceiveQueue,
};
use mlx_core::regs::completion::{CompletionEntry, CompletionOpcode};
use mlx_core::regs::work_request::ControlSegment;
use mlx_core::{Device, Error, Operation};
use mlx_fuzz::Damage;
use mlx_fuzz::kept::{Kept, Played};
use mlx_interposer::{Bus, EntryRing, Interposer, WorkRing};
use mlx_sim::{Card, Profile};

const BUFFERS: usize = 24;
const CAPACITY: usize = 64;
/// What the card counts before a datagram.
const HEADER: usize = 40;
const REMOTE: RemoteRegion = RemoteRegion { address: 0, length: 0, key: 1 };

#[derive(Arbitrary, Debug)]
struct Input {
    datagrams: bool,
    shared_receives: bool,
    shared_queue: bool,
    receive_depth: u8,
    actions: Vec<Action>,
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

struct Run<S> {
    pair: Option<QueuePair<Interposer, S>>,
    shared: Option<SharedReceiveQueue<Interposer, S>>,
    queue: Option<SharedCompletionQueue<Interposer>>,
    ring: WorkRing,
    shared_completions: Option<EntryRing<CompletionEntry>>,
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

struct Host<'a> {
    card: &'a Card,
    device: &'a mut Device<Interposer>,
    bus: &'a Bus,
    domain: &'a Domain,
    address: &'a LocalAddress,
}

thread_local! {
    static BENCH: Kept<(), (Played, Domain, LocalAddress)> = Kept::default();
}

fuzz_target!(|input: Input| BENCH.with(|kept| kept.with((), start, |(bench, domain, address)| {
    bench.run(&|bench| {
        let Played { card, device, bus, .. } = bench;
        let host = &mut Host { card, device, bus, domain, address };
        if input.datagrams {
            datagrams(host, &input)
        } else {
            reliable(host, &input)
        }
        bench.settle();
        assert_eq!(bench.card.violations(), []);
    })
})));

fn start() -> (Played, Domain, LocalAddress) {
    let mut bench = Played::start(Profile::Cx4Lx);
    let (device, delay) = (&mut bench.device, &mut bench.card.delay());
    let domain = device.create_domain().wait(delay).unwrap();
    let address = device.create_address(AddressConfig::Roce([192, 0, 2, 1].into())).wait(delay).unwrap();
    (bench, domain, address)
}

fn reliable(host: &mut Host, input: &Input) {
    let open = |host: &mut Host, idle: QueuePair<_, _, Idle>| {
        let peer = idle.endpoint();
        host.device.connect(idle, peer).wait(&mut host.card.delay()).map_err(Error::from)
    };
    let key = host.device.create_loan_key(host.domain).wait(&mut host.card.delay()).unwrap();
    let mut loan = (key, host.device.create_buffers(1, CAPACITY).unwrap().next());
    drive(host, input, QueuePairConfig::reliable(), open, move |pair, work, buffer, id| {
        let request = match (work, buffer) {
            (&Work::Loan { signalled }, _) => {
                let (key, unlent) = &mut loan;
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
    });
}

fn datagrams(host: &mut Host, input: &Input) {
    let open =
        |host: &mut Host, idle| host.device.activate(idle).wait(&mut host.card.delay()).map_err(Error::from);
    drive(host, input, QueuePairConfig::datagram(1), open, |pair, work, buffer, id| {
        let to: &DatagramAddress = &pair.destination(pair.endpoint()).unwrap();
        let request = match (work, buffer) {
            (_, Some(buffer)) => Request::send_to(buffer, to),
            (&Work::Inline { length, signalled }, _) => {
                Request::send_to(inline(length), to).signalled(signalled)
            }
            _ => Request::send_to(b"", to),
        };
        pair.post(request.id(id))
    });
}

fn inline(length: u16) -> &'static [u8] {
    &[0; 1024][..usize::from(length) % 1024]
}

type Posted = Result<(), Refused<Option<Buffer>, RdmaError>>;

fn drive<S: Service>(
    host: &mut Host,
    input: &Input,
    config: QueuePairConfig<'static, S>,
    open: impl Fn(&mut Host, QueuePair<Interposer, S, Idle>) -> Result<QueuePair<Interposer, S>, Error>,
    mut post: impl FnMut(&mut QueuePair<Interposer, S>, &Work, Option<Buffer>, u64) -> Posted,
) {
    let (delay, depth) = (&mut host.card.delay(), 1 + usize::from(input.receive_depth % 16));
    let shape = SharedCompletionConfig::new(32, depth);
    let queue = input.shared_queue.then(|| host.device.create_shared_completions(shape).wait(delay).unwrap());
    let (config, shape) = match &queue {
        Some(queue) => (config.complete_on(queue), SharedReceiveConfig::new(depth).complete_on(queue)),
        None => (config, SharedReceiveConfig::new(depth)),
    };
    let create = || host.device.create_shared_receives(host.domain, shape).wait(delay).unwrap();
    let shared = input.shared_receives.then(create);
    let config = config.receive_depth(depth);
    let config = match &shared {
        Some(shared) => config.shared_receives(shared),
        None => config,
    };
    let idle = host.device.create_queue_pair(host.domain, host.address, config).wait(delay).unwrap();
    let (ring, shared_completions) = host.bus.queue_pair();
    let mut run = Run {
        pair: Some(open(host, idle).unwrap()),
        shared,
        queue,
        ring,
        shared_completions,
        spare: host.device.create_buffers(BUFFERS, CAPACITY).unwrap().collect(),
        outstanding: BTreeMap::new(),
        next_id: 0,
        signalled: VecDeque::new(),
        unfilled: 0,
        lied: false,
    };
    for action in input.actions.iter().take(48).chain([&Action::Reset]) {
        match action {
            Action::Post(work) => run.post(work, &mut post),
            Action::Receive => run.receive(),
            Action::CompleteSend(damage) => run.complete_send(damage),
            Action::Deliver { length, place, damage } => {
                run.deliver(*length, if input.datagrams { HEADER } else { 0 }, *place, damage)
            }
            Action::Poll => run.poll(),
            Action::Reset => {
                let pair = run.pair.take().unwrap();
                let idle = host.device.reset(pair, |end| run.take_back(end)).wait(delay).unwrap();
                // A member of an SRQ is not connected anew while its messages wait.
                (0..run.ring.completions.capacity()).for_each(|_| run.poll());
                match open(host, idle) {
                    Ok(pair) => run.pair = Some(pair),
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

impl<S> Run<S> {
    fn post(
        &mut self,
        work: &Work,
        mut post: impl FnMut(&mut QueuePair<Interposer, S>, &Work, Option<Buffer>, u64) -> Posted,
    ) {
        let buffer = if matches!(work, Work::Send | Work::Read) { self.spare.pop() } else { None };
        let (address, position) = (buffer.as_ref().map(|buffer| buffer.as_ptr().addr()), self.ring.posted());
        let posted = post(self.pair.as_mut().unwrap(), work, buffer, self.next_id);
        if posted.is_ok() && self.ring.segment::<ControlSegment>(position, 0).signalled() {
            self.signalled.push_back(position);
        }
        self.note(posted, Outstanding { address, shared: false });
    }

    fn receive(&mut self) {
        let Some(buffer) = self.spare.pop() else { return };
        let address = buffer.as_ptr().addr();
        let posted = match &mut self.shared {
            Some(shared) => shared.receive(self.next_id, buffer),
            None => self.pair.as_mut().unwrap().receive(self.next_id, buffer),
        };
        let shared = self.shared.is_some();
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
        let (ring, mut entry) = (&mut self.ring.completions, CompletionEntry::ZERO);
        entry.set_qpn(self.ring.number);
        entry.set_opcode(CompletionOpcode::SENT).set_wqe_counter(self.signalled.pop_front().unwrap_or(0));
        ring.push(&damage.apply(*entry.set_owner(ring.owner())));
    }

    fn deliver(&mut self, length: u8, header: usize, place: u8, damage: &Damage) {
        let fits = (header..=header + CAPACITY).contains(&length.into());
        self.lied |= self.unfilled == 0 || !fits || !matches!(damage, Damage::None);
        self.unfilled = self.unfilled.saturating_sub(1);
        let ring = self.shared_completions.as_mut().unwrap_or(&mut self.ring.completions);
        let mut entry = CompletionEntry::ZERO;
        entry
            .set_qpn(self.ring.number)
            .set_opcode(CompletionOpcode::RECEIVED)
            .set_byte_cnt(length.into())
            .set_wqe_counter((place % 32).into());
        ring.push(&damage.apply(*entry.set_owner(ring.owner())));
    }

    fn poll(&mut self) {
        let polls = match (&self.queue, &mut self.shared) {
            (Some(queue), _) => [queue.poll(), queue.poll()],
            (None, shared) => [
                self.pair.as_mut().map_or(Ok(None), QueuePair::poll),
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
