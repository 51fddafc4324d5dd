//! Two cabled models, a node on each, and a way to run a future on either side in turns.

use std::cell::Cell;
use std::net::{IpAddr, Ipv4Addr};
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use mlx_core::{Config, Device, Operation};
use mlx_protocols::NodeConfig;
use mlx_sim::{Card, Options, Profile, SimHal};

pub(crate) type Node<'d> = mlx_protocols::Node<'d, SimHal>;

pub(crate) const NEAR: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
pub(crate) const FAR: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));

pub(crate) struct Rig {
    pub(crate) near: Card,
    pub(crate) far: Card,
    /// How far the clocks move at each turn. Raise it to get through an outage quickly.
    pub(crate) pace: Cell<Duration>,
}

/// Runs `test` with the nodes at [`NEAR`] and [`FAR`], and then holds both models to a clean end.
pub(crate) fn with_nodes(test: impl FnOnce(&Rig, &mut Node<'_>, &mut Node<'_>)) {
    let card = || Card::with_options(Profile::Cx4Lx, Options::new().roce(true).init_pages(1));
    let rig = Rig { near: card(), far: card(), pace: Duration::from_millis(1).into() };
    rig.plug();
    let open =
        |card: &Card| Device::open(card.hal(), Config::new().recoverable()).wait(&mut card.delay()).unwrap();
    let mut devices = [open(&rig.near), open(&rig.far)];
    let [near, far] = &mut devices;
    let mut near = rig.alone(Node::new(near, NodeConfig::new(NEAR).connections(32))).unwrap();
    let mut far = rig.alone(Node::new(far, NodeConfig::new(FAR).connections(32))).unwrap();
    test(&rig, &mut near, &mut far);
    drop((near, far));
    for (device, card) in devices.into_iter().zip([&rig.near, &rig.far]) {
        device.close().wait(&mut card.delay()).unwrap();
        assert_eq!(card.violations(), []);
        assert!(card.allocations().is_empty(), "{:?} is left", card.allocations());
    }
}

impl Rig {
    pub(crate) fn plug(&self) {
        self.near.connect(&self.far);
    }

    pub(crate) fn unplug(&self) {
        self.near.unplug();
    }

    /// Runs `main` to its end, and `peer` beside it, which may end earlier or never.
    pub(crate) fn run<T>(&self, main: impl Future<Output = T>, peer: impl Future) -> T {
        let (mut main, mut peer, mut has_peer_ended) = (pin!(main), pin!(peer), false);
        for _ in 0..100_000 {
            if let Poll::Ready(output) = main.as_mut().step() {
                return output;
            }
            has_peer_ended = has_peer_ended || peer.as_mut().step().is_ready();
            let next = self.near.now().max(self.far.now()) + self.pace.get();
            for card in [&self.near, &self.far] {
                card.advance(next - card.now());
            }
        }
        panic!("it hangs");
    }

    pub(crate) fn alone<T>(&self, main: impl Future<Output = T>) -> T {
        self.run(main, async {})
    }
}

/// Gives the other side a turn.
pub(crate) async fn turn() {
    let mut state = Poll::Pending;
    std::future::poll_fn(|_| std::mem::replace(&mut state, Poll::Ready(()))).await;
}

pub(crate) fn noise(bytes: usize, seed: u64) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    fastrand::Rng::with_seed(seed).fill(&mut noise);
    noise
}
