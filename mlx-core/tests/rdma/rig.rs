//! Two cabled cards with a domain and an address each, and what most tests do with them.

use std::net::IpAddr;
use std::time::Duration;

use mlx_core::rdma::{
    Access, AddressConfig, Buffer, Completion, CompletionSyndrome, Connected, Datagram, Domain, Idle,
    LocalAddress, Memory, MemoryRegion, Message, Outcome, QueuePair, QueuePairConfig, Reliable, Request,
    Service,
};
use mlx_core::{Config, Device, Event, QueueError};
use mlx_sim::{Card, Options, Profile, SimHal};

pub(crate) use crate::bench_top::{On, assert_clean, small};

pub(crate) type Pair<S = Reliable> = QueuePair<SimHal, S>;

/// One profile for each link layer.
pub(crate) const LINKS: [Profile; 2] = [Profile::Cx4Lx, Profile::Cx4Infiniband];
pub(crate) const QUEUE_KEY: u32 = 0x1111_2222;

pub(crate) fn ip(host: u8) -> IpAddr {
    [192, 0, 2, host].into()
}

pub(crate) fn own_address(device: &Device<SimHal>, host: u8) -> AddressConfig {
    if device.info().is_ethernet() { AddressConfig::Roce(ip(host)) } else { AddressConfig::Infiniband }
}

pub(crate) fn pattern(length: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub(crate) fn contents(memory: &Memory) -> Vec<u8> {
    let mut bytes = vec![0; memory.len()];
    memory.read(0, &mut bytes).unwrap();
    bytes
}

#[track_caller]
pub(crate) fn message(completion: &Completion) -> Message {
    match completion.outcome {
        Ok(Outcome::Received(message)) => message,
        other => panic!("{other:?} is no message"),
    }
}

#[track_caller]
pub(crate) fn cause(completion: &Completion) -> CompletionSyndrome {
    completion.outcome.unwrap_err().syndrome
}

pub(crate) struct Node {
    pub(crate) card: Card,
    pub(crate) device: Device<SimHal>,
    pub(crate) domain: Domain,
    pub(crate) address: LocalAddress,
}

impl Node {
    pub(crate) fn on(card: Card, host: u8) -> Self {
        Self::configured(card, host, Config::new())
    }

    fn configured(card: Card, host: u8, config: Config) -> Self {
        let mut device = Device::open(card.hal(), config.mtu(4200)).on(&card).unwrap();
        let config = own_address(&device, host);
        card.advance(Duration::from_secs(5));
        let (domain, address) =
            (device.create_domain().on(&card).unwrap(), device.create_address(config).on(&card).unwrap());
        Self { card, device, domain, address }
    }

    pub(crate) fn readdress(&mut self, config: AddressConfig) {
        self.address = self.device.create_address(config).on(&self.card).unwrap();
    }

    pub(crate) fn idle<S: Service>(&mut self, config: QueuePairConfig<'_, S>) -> QueuePair<SimHal, S, Idle> {
        self.device.create_queue_pair(&self.domain, &self.address, config).on(&self.card).unwrap()
    }

    pub(crate) fn datagrams(&mut self, config: QueuePairConfig<'_, Datagram>) -> Pair<Datagram> {
        let idle = self.idle(config);
        self.device.activate(idle).on(&self.card).unwrap()
    }

    pub(crate) fn buffer(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.room(bytes.len().max(1));
        buffer.set(bytes).unwrap();
        buffer
    }

    pub(crate) fn room(&self, capacity: usize) -> Buffer {
        self.device.create_buffers(1, capacity).unwrap().next().unwrap()
    }

    pub(crate) fn region(&mut self, bytes: &[u8], access: Access) -> (Memory, MemoryRegion) {
        let mut memory = self.device.create_memory(bytes.len()).unwrap();
        memory.write(0, bytes).unwrap();
        let region = self.device.register(&self.domain, &[memory.whole()], access).on(&self.card).unwrap();
        (memory, region)
    }

    /// The queue pair after a reset, and what it still had.
    pub(crate) fn reset<S: Service>(
        &mut self,
        pair: Pair<S>,
    ) -> (QueuePair<SimHal, S, Idle>, Vec<Completion>) {
        let mut left = Vec::new();
        (self.device.reset(pair, |completion| left.push(completion)).on(&self.card).unwrap(), left)
    }

    pub(crate) fn events(&mut self) -> Vec<Event> {
        std::iter::from_fn(|| self.device.poll()).collect()
    }
}

pub(crate) struct Rig {
    pub(crate) a: Node,
    pub(crate) b: Node,
}

/// Runs `test` on two cards. Afterwards, they must have seen no rule broken and hold nothing.
pub(crate) fn with_rig(profile: Profile, options: Options, test: impl FnOnce(&mut Rig)) {
    with_configured_rig(profile, options, Config::new(), test);
}

pub(crate) fn with_configured_rig(
    profile: Profile,
    options: Options,
    config: Config,
    test: impl FnOnce(&mut Rig),
) {
    let cards = [(); 2].map(|()| Card::with_options(profile, options.clone()));
    cards[0].connect(&cards[1]);
    let [a, b] = [0, 1].map(|index| Node::configured(cards[index].clone(), 1 + index as u8, config));
    let mut rig = Rig { a, b };
    rig.pass(Duration::from_secs(5));
    test(&mut rig);
    for Node { card, device, domain, address } in [rig.a, rig.b] {
        assert_eq!(device.close().on(&card), Ok(()));
        assert_eq!(card.rejections(), []);
        drop((domain, address));
    }
    cards.iter().for_each(assert_clean);
}

pub(crate) fn on_roce(test: impl FnOnce(&mut Rig)) {
    with_rig(Profile::Cx4Lx, small(), test);
}

/// On both link layers, with a card that works late behind caches that are not coherent.
pub(crate) fn on_each_link(test: impl Fn(&mut Rig)) {
    for profile in LINKS {
        with_rig(profile, small().late(true).coherent_packets(false), &test);
    }
}

impl Rig {
    pub(crate) fn pass(&self, time: Duration) {
        for card in [&self.a.card, &self.b.card] {
            card.advance(time);
        }
    }

    /// Long enough for anything that is not lost to arrive.
    pub(crate) fn quiesce(&self) {
        (0..50).for_each(|_| self.pass(Duration::from_micros(100)));
    }

    pub(crate) fn connect<S: Connected>(
        &mut self,
        a: QueuePair<SimHal, S, Idle>,
        b: QueuePair<SimHal, S, Idle>,
    ) -> (Pair<S>, Pair<S>) {
        let (to_a, to_b) = (a.endpoint(), b.endpoint());
        (
            self.a.device.connect(a, to_b).on(&self.a.card).unwrap(),
            self.b.device.connect(b, to_a).on(&self.b.card).unwrap(),
        )
    }

    pub(crate) fn connected<S: Connected>(&mut self, config: QueuePairConfig<'_, S>) -> (Pair<S>, Pair<S>) {
        let (a, b) = (self.a.idle(config), self.b.idle(config));
        self.connect(a, b)
    }

    pub(crate) fn reliable(&mut self) -> (Pair, Pair) {
        self.connected(QueuePairConfig::reliable())
    }

    /// Lets time pass until `poll` gives something.
    #[track_caller]
    pub(crate) fn until<T>(&self, mut poll: impl FnMut() -> Result<Option<T>, QueueError>) -> T {
        for turn in 0..2_000_000 {
            if let Some(found) = poll().unwrap() {
                return found;
            }
            self.pass(Duration::from_micros(if turn < 100 { 20 } else { 500 }));
        }
        panic!("nothing completed");
    }

    #[track_caller]
    pub(crate) fn next<S>(&self, pair: &mut Pair<S>) -> Completion {
        self.until(|| pair.poll())
    }

    #[track_caller]
    pub(crate) fn run<S>(&self, pair: &mut Pair<S>, request: Request<'_, S>) -> Completion {
        pair.post(request).unwrap();
        self.next(pair)
    }

    #[track_caller]
    pub(crate) fn done<S>(&self, pair: &mut Pair<S>, request: Request<'_, S>) {
        assert_eq!(self.run(pair, request).outcome, Ok(Outcome::Done));
    }

    /// Shows that a connection from `a` to `b` works.
    #[track_caller]
    pub(crate) fn carries<S: Connected>(&self, a: &mut Pair<S>, b: &mut Pair<S>, length: usize) {
        let bytes = pattern(length, length as u64);
        b.receive(1, self.b.room(length + 1)).unwrap();
        self.done(a, Request::send(self.a.buffer(&bytes)));
        let arrived = self.next(b);
        assert_eq!(message(&arrived).length as usize, length);
        assert!(*arrived.buffer.unwrap() == bytes, "the {length} bytes differ");
    }
}
