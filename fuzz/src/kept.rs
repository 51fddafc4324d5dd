//! A started driver that outlives an input, since starting one costs a hundred times as much as most inputs.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::time::Duration;

use mlx_core::hal::Hal;
use mlx_core::{Device, Operation};
use mlx_interposer::{Bus, Interposer};
use mlx_sim::{Allocations, Card, Profile, SimHal, TestWire};

/// A value for each key, made when an input first needs it. None is ever dropped, or at exit LeakSanitizer would
/// report the memory of a frozen driver.
pub struct Kept<K, T>(ManuallyDrop<RefCell<Vec<(K, T)>>>);

impl<K: PartialEq, T> Kept<K, T> {
    pub fn with(&self, key: K, make: impl FnOnce() -> T, input: impl FnOnce(&mut T)) {
        let all = &mut *self.0.borrow_mut();
        let index = all.iter().position(|(other, _)| *other == key).unwrap_or_else(|| {
            all.push((key, make()));
            all.len() - 1
        });
        input(&mut all[index].1);
    }
}

impl<K, T> Default for Kept<K, T> {
    fn default() -> Self {
        Self(ManuallyDrop::default())
    }
}

/// A card with its link up, and the driver on it.
pub struct Bench<H: Hal, B = ()> {
    pub card: Card,
    pub device: Device<H>,
    pub wire: TestWire,
    /// The card's side, if the target plays the card. It knows only the commands of this input.
    pub bus: B,
}

/// A bench on which the target plays the card's datapath.
pub type Played = Bench<Interposer, Bus>;
/// A bench on which the model does.
pub type Modelled = Bench<SimHal>;

// Inputs are passed as `dyn`, so that these functions are compiled here, without instrumentation.
impl Played {
    pub fn start(profile: Profile) -> Self {
        let card = crate::card(profile);
        let (device, bus) = crate::open(&card);
        Self::linked(card, device, bus)
    }

    /// Runs one input, which must drop all that it makes. The card may lie, but its memory must be respected.
    pub fn run(&mut self, input: &dyn Fn(&mut Self)) {
        self.leave_as_found(|bench| {
            bench.bus.forget_commands();
            input(bench);
        });
        crate::assert_memory_respected(&self.card);
        self.card.forget_violations();
    }
}

impl Modelled {
    pub fn start(profile: Profile) -> Self {
        Self::on(crate::card(profile))
    }

    pub fn on(card: Card) -> Self {
        let device = Device::open(card.hal(), crate::config()).wait(&mut card.delay()).unwrap();
        Self::linked(card, device, ())
    }

    /// Runs one input, which must drop all that it makes, and break none of the model's rules.
    pub fn run(&mut self, input: &dyn Fn(&mut Self)) {
        self.leave_as_found(input);
        assert_eq!(self.card.violations(), []);
    }
}

impl<H: Hal, B> Bench<H, B> {
    fn linked(card: Card, device: Device<H>, bus: B) -> Self {
        let mut bench = Self { wire: card.test_wire(), card, device, bus };
        bench.card.advance(Duration::from_secs(5));
        bench.settle();
        bench
    }

    /// The driver keeps some things from their first use on. So only what grows again, when the same input is
    /// repeated, is a leak; and that input then fails by itself too.
    fn leave_as_found(&mut self, input: impl Fn(&mut Self)) {
        let mut before = self.holdings();
        for _ in 0..3 {
            input(self);
            self.settle();
            let after = self.holdings();
            if std::mem::replace(&mut before, after) == after {
                return;
            }
        }
        panic!("each run of this input leaves more behind: {before:?}, {:?}", self.card.live_objects());
    }

    /// Gives back what was dropped, and forgets the events and frames so far.
    pub fn settle(&mut self) {
        self.device.settle().wait(&mut self.card.delay()).unwrap();
        while self.device.poll().is_some() {}
        self.wire.take();
    }

    fn holdings(&self) -> (Allocations, usize) {
        (self.card.allocations(), self.card.live_objects().len())
    }
}

/// Gives back the queues that were dropped, and checks that every buffer has come home.
pub fn assert_buffers_return<H: Hal, B>(bench: &mut Bench<H, B>, pool: &mlx_core::dma::Pool) {
    bench.settle();
    assert_eq!(pool.available(), pool.capacity(), "buffers were lost");
}
