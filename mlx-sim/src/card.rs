//! The handle to a modelled card: its bus, its clock, its wire, and what a test may ask of it.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;
use std::{fmt, io};

use crate::capture::Capture;
use crate::eswitch::Role;
use crate::hal::Platform;
use crate::ledger::span;
use crate::model::Model;
use crate::wire::{Arrival, CableEnd};
use crate::{
    AddressMap, Allocations, Choice, CommandRecord, Delay, Impairment, InterruptSink, Object, Options,
    Profile, SendRecord, SimHal, TestWire, Violation, Wire, lock,
};

pub(crate) struct Shared {
    model: Mutex<Model>,
    /// What a cable has brought. The sender adds to it while holding its own lock, which keeps frames
    /// in order, and no other lock is ever taken under this one.
    pub(crate) inbox: Mutex<VecDeque<Arrival>>,
    /// The manager's.
    side: Arc<Side>,
}

/// What a function has on its host's side of the bus.
pub(crate) struct Side {
    /// How often each vector has been raised.
    interrupts: Mutex<Vec<u64>>,
    interrupted: Condvar,
    pub(crate) platform: Arc<Platform>,
}

impl Side {
    pub(crate) fn new(role: Role, options: &Options) -> Self {
        Self {
            interrupts: Mutex::new(vec![0; role.vectors().into()]),
            interrupted: Condvar::new(),
            platform: Arc::new(Platform::new(options)),
        }
    }
}

/// The interrupts that a function has raised, to be told once the adapter is unlocked.
struct Raised {
    side: Arc<Side>,
    sink: Option<Arc<dyn InterruptSink>>,
    vectors: Vec<u16>,
    pin_rose: bool,
}

impl Raised {
    fn take(model: &mut Model) -> Option<Self> {
        let (vectors, is_raised) = (std::mem::take(&mut model.bus.raised), model.is_pin_raised());
        let pin_rose = !std::mem::replace(&mut model.pin_told, is_raised) && is_raised;
        (pin_rose || !vectors.is_empty()).then(|| Self {
            side: model.side.clone(),
            sink: model.sink.clone(),
            vectors,
            pin_rose,
        })
    }

    fn tell(self) {
        for vector in self.vectors {
            lock(&self.side.interrupts)[usize::from(vector)] += 1;
            self.side.interrupted.notify_all();
            self.sink.iter().for_each(|sink| sink.interrupt(vector));
        }
        self.sink.iter().filter(|_| self.pin_rose).for_each(|sink| sink.pin_raised());
    }
}

/// One PCI function of a modelled card. Clones are handles to the same function.
#[derive(Clone)]
pub struct Card {
    pub(crate) adapter: Arc<Shared>,
    /// Its vport, unless it is the function that has the port.
    member: Option<u16>,
    pub(crate) side: Arc<Side>,
}

/// Making a card, and running a driver on it in this process.
impl Card {
    /// A card with the default [`Options`], just powered on, with nothing plugged in.
    pub fn new(profile: Profile) -> Self {
        Self::with_options(profile, Options::new())
    }

    /// A card just powered on, with nothing plugged in.
    pub fn with_options(profile: Profile, options: Options) -> Self {
        let is_dpu = profile == Profile::BlueField && options.eswitch_manager;
        let profile = if is_dpu { Profile::BlueFieldDpu } else { profile };
        let model = Model::new(profile, options.settled(profile));
        Self::of(Arc::new(Shared {
            side: model.side.clone(),
            model: Mutex::new(model),
            inbox: Mutex::default(),
        }))
    }

    /// The function that has the port.
    pub(crate) fn of(adapter: Arc<Shared>) -> Self {
        Self { side: adapter.side.clone(), adapter, member: None }
    }

    fn port(&self) -> Self {
        Self::of(self.adapter.clone())
    }

    pub(crate) fn member(&self, vport: u16) -> Option<Self> {
        let side =
            self.port().act(|model| model.has_member(vport).then(|| model.member(vport).side.clone()))?;
        Some(Self { adapter: self.adapter.clone(), member: Some(vport), side })
    }

    /// A platform for a driver in this process. The card stays as the last driver left it.
    ///
    /// One is live at a time: to any earlier one, the card now looks removed.
    pub fn hal(&self) -> SimHal {
        SimHal::new(self)
    }

    /// A delay that advances the card's clock instead of sleeping.
    pub fn delay(&self) -> Delay {
        Delay(self.clone())
    }

    /// The kind of card.
    pub fn profile(&self) -> Profile {
        self.inspect(|model| model.profile)
    }

    /// What this card does where cards may differ.
    pub fn choices(&self) -> Vec<Choice> {
        self.inspect(|model| model.options.choices(model.profile))
    }

    /// The permanent address.
    pub fn mac(&self) -> [u8; 6] {
        self.inspect(|model| model.mac)
    }

    /// The LID of an InfiniBand port, which is zero until a subnet manager has set it.
    pub fn lid(&self) -> Option<u16> {
        self.inspect(|model| model.infiniband.as_ref().map(|port| port.lid()))
    }

    pub(crate) fn inspect<T>(&self, look: impl FnOnce(&Model) -> T) -> T {
        let model = lock(&self.adapter.model);
        look(self.member.map_or(&model, |vport| &model.ties.members[&vport]))
    }

    /// Changes the card, and then, unlocked, lets the effects reach the host and the wire.
    pub(crate) fn act<T>(&self, change: impl FnOnce(&mut Model) -> T) -> T {
        let mut model = lock(&self.adapter.model);
        let arrivals = std::mem::take(&mut *lock(&self.adapter.inbox));
        for arrival in arrivals {
            match arrival {
                Arrival::Frame(frame) => model.arrive(&frame),
                Arrival::Offer(offer) => model.function.port.physical.partner = Some(offer),
                Arrival::Carrier(carrier) => model.set_carrier(carrier),
            }
        }
        let result = change(match self.member {
            Some(vport) => model.member(vport),
            None => &mut model,
        });
        model.settle_switch();
        let own = Raised::take(&mut model);
        let others: Vec<_> = model.ties.members.values_mut().filter_map(Raised::take).collect();
        let wire = if std::mem::take(&mut model.wire_used) { model.wire.clone() } else { None };
        drop(model);

        own.into_iter().chain(others).for_each(Raised::tell);
        if let Some(wire) = wire {
            crate::wire::flush(wire);
        }
        result
    }
}

/// The bus. Bytes are in the order in which they cross it.
impl Card {
    /// Gives the card the memory that its DMA reaches.
    pub fn attach_memory(&self, memory: Arc<dyn AddressMap>) {
        self.act(|model| model.bus.memory = Some(memory));
    }

    /// Sends the card's interrupts to `sink`, besides counting them.
    pub fn attach_interrupts(&self, sink: Arc<dyn InterruptSink>) {
        self.act(|model| model.sink = Some(sink));
    }

    /// The size of BAR 0.
    pub fn bar_bytes(&self) -> u64 {
        self.inspect(Model::bar_bytes)
    }

    /// The size of the MSI-X table.
    pub fn vectors(&self) -> u16 {
        self.inspect(|model| model.role.vectors())
    }

    /// Reads configuration space.
    pub fn read_config(&self, offset: u64, bytes: &mut [u8]) {
        self.act(|model| {
            // What lies beyond the space reads as all ones, like a card that is gone.
            let offset = offset.try_into().ok().filter(|_| !model.faults.removed);
            model.config.show(model.bus.counters);
            model.config.show_pin(model.bus.pin_pending);
            model.config.read(offset.unwrap_or(usize::MAX), bytes);
        });
    }

    /// Writes configuration space, which may start a function-level reset.
    pub fn write_config(&self, offset: u64, bytes: &[u8]) {
        self.act(|model| model.write_config(offset.try_into().unwrap_or(usize::MAX), bytes));
    }

    /// Reads 4 or 8 bytes of BAR 0, or fewer of the health buffer. They are all ones during a reset, or if
    /// memory space is disabled.
    pub fn read_bar(&self, offset: u64, bytes: &mut [u8]) {
        self.act(|model| model.read_bar(offset, bytes));
    }

    /// Writes 4 or 8 bytes of BAR 0.
    ///
    /// A send doorbell may be the start of a BlueFlame write, so it takes effect with the next access
    /// that does not continue it, or after 20 µs.
    pub fn write_bar(&self, offset: u64, bytes: &[u8]) {
        self.act(|model| model.write_bar(offset, bytes));
    }

    /// Starts a reset, as one of the function or of its bus does.
    pub fn reset(&self) {
        self.act(Model::reset);
    }

    /// Tells the card that the host is about to take memory back. It is a violation if the card is bus
    /// master and still holds any of it.
    pub fn check_released(&self, address: u64, length: usize) {
        self.act(|model| model.check_released(span(address, length)));
    }
}

/// The virtual clock, and interrupts.
impl Card {
    /// The time since the card was made.
    pub fn now(&self) -> Duration {
        self.inspect(|model| model.now)
    }

    /// Lets time pass, and does the work that falls due.
    pub fn advance(&self, by: Duration) {
        // In steps, so that what the card sends can be answered before its next timeout.
        let step = |model: &mut Model, left: Duration| {
            let step = model.next_work().map_or(left, |due| due.min(left));
            model.advance(step);
            Some(left - step).filter(|left| !left.is_zero())
        };
        let mut left = Some(by);
        while let Some(time) = left {
            left = self.act(|model| step(model, time));
        }
    }

    /// How long it is until the card has something to do by itself, if it has.
    pub fn next_work(&self) -> Option<Duration> {
        self.inspect(Model::next_work)
    }

    /// Whether the INTx pin is raised. A physical function uses it while MSI-X is off in its configuration space.
    pub fn interrupt_pin(&self) -> bool {
        self.act(|model| model.is_pin_raised())
    }

    /// How often `vector` has been raised.
    pub fn interrupts(&self, vector: u16) -> u64 {
        lock(&self.side.interrupts).get(usize::from(vector)).copied().unwrap_or(0)
    }

    /// Waits until `vector` has been raised more than `seen` times, and returns the new count.
    ///
    /// The virtual clock first runs through the work that is scheduled. Then this waits up to `timeout`
    /// of real time for another thread to cause the interrupt.
    pub fn wait_for_interrupt(&self, vector: u16, seen: u64, timeout: Duration) -> Option<u64> {
        /// How soon work that another thread schedules is noticed.
        const SLICE: Duration = Duration::from_millis(2);
        /// A queue pair may retry for ever.
        const MOST_STEPS: usize = 100_000;
        let start = std::time::Instant::now();
        let count = |counts: &[u64]| counts.get(usize::from(vector)).copied().filter(|&count| count > seen);
        loop {
            let work = std::iter::from_fn(|| self.next_work().filter(|_| self.interrupts(vector) <= seen));
            work.take(MOST_STEPS).for_each(|due| self.advance(due));
            let left = timeout.saturating_sub(start.elapsed());
            let (counts, _) = (self.side.interrupted)
                .wait_timeout_while(lock(&self.side.interrupts), left.min(SLICE), |counts| {
                    count(counts).is_none()
                })
                .unwrap_or_else(PoisonError::into_inner);
            if count(&counts).is_some() || left.is_zero() {
                return count(&counts);
            }
        }
    }
}

/// The port.
impl Card {
    /// Plugs a wire in, in place of any other. Its far end is taken to be up.
    pub fn plug(&self, wire: Arc<dyn Wire>) {
        self.unplug();
        self.port().act(|model| model.set_wire(Some(wire), true));
    }

    /// Pulls the wire out, which takes the link down at both ends.
    pub fn unplug(&self) {
        if let Some(wire) = self.port().act(|model| model.set_wire(None, false)) {
            wire.unplugged();
        }
    }

    /// Cables two cards together. The link is up while both ports are enabled.
    pub fn connect(&self, other: &Card) {
        self.unplug();
        other.unplug();
        for (near, far) in [(self, other), (other, self)] {
            near.port().act(|model| model.set_wire(Some(Arc::new(CableEnd::to(far))), model.carrier));
        }
    }

    /// Plugs in a wire whose other end is the test.
    pub fn test_wire(&self) -> TestWire {
        TestWire::plug(self)
    }

    /// From now on, the frames that this card sends suffer `impairment`, whatever it is plugged into.
    pub fn impair(&self, impairment: Impairment) {
        self.port().act(|model| model.impairment = Some(impairment));
    }

    /// Writes a pcap file of what the port sends and receives, and of the RDMA packets that stay inside the
    /// card, stamped with its clock. The card is locked meanwhile, so `out` must call no card.
    pub fn start_capture(&self, out: impl io::Write + Send + 'static) {
        self.port()
            .act(|model| model.capture = Some(Capture::start(Box::new(out), model.profile.is_infiniband())));
    }

    /// The bytes of every frame that a capture would have held. No reset clears the count.
    pub fn bytes_carried(&self) -> u64 {
        self.port().act(|model| model.bytes_carried)
    }

    /// Ends the capture, and returns the first error in writing it.
    pub fn finish_capture(&self) -> io::Result<()> {
        self.port().act(|model| model.capture.take()).map_or(Ok(()), Capture::finish)
    }

    /// A frame, without its checksum, arrives from the wire.
    pub fn receive(&self, frame: &[u8]) {
        self.port().act(|model| model.arrive(frame));
    }
}

/// Firmware's needs, and the verdict on the driver.
impl Card {
    /// Has firmware ask for more pages with an event, or offer some back if `count` is negative.
    pub fn request_pages(&self, count: i32) {
        self.act(|model| model.request_pages(count, false));
    }

    /// Has firmware ask for more pages, and finish no other command until the driver has answered.
    pub fn stall_for_pages(&self, count: u16) {
        self.act(|model| model.request_pages(count.into(), count > 0));
    }

    /// The rules that were broken, oldest first. A reset does not clear them.
    pub fn violations(&self) -> Vec<Violation> {
        self.inspect(|model| model.bus.violations.clone())
    }

    /// Empties that list, for a test that breaks a rule on purpose and goes on.
    pub fn forget_violations(&self) {
        self.act(|model| model.bus.violations.clear());
    }

    /// The objects that have been created and not destroyed.
    pub fn live_objects(&self) -> Vec<Object> {
        self.inspect(|model| model.function.objects.ledger.objects().collect())
    }

    /// How many of the host's pages firmware holds.
    pub fn pages_held(&self) -> usize {
        self.inspect(|model| model.function.pages.held())
    }

    /// What drivers have taken from [`hal`](Self::hal) and not given back.
    pub fn allocations(&self) -> Allocations {
        self.side.platform.allocations()
    }

    /// The last 16,384 commands that reached firmware.
    pub fn commands(&self) -> Vec<CommandRecord> {
        self.inspect(|model| model.log.commands.iter().cloned().collect())
    }

    /// Those of [`commands`](Self::commands) that firmware rejected.
    pub fn rejections(&self) -> Vec<CommandRecord> {
        self.inspect(|model| {
            model.log.commands.iter().filter(|record| record.reason.is_some()).cloned().collect()
        })
    }

    /// The last 16,384 send requests, if [`Options::log_sends`] is on.
    pub fn sends(&self) -> Vec<SendRecord> {
        self.inspect(|model| model.log.sends.iter().cloned().collect())
    }

    /// Writes the commands and then the sends as JSON lines, with their bytes in hex:
    /// `{"kind":"command","name","opcode","in","out"}` and `{"kind":"send","queue","wqe"}`, or from a queue
    /// pair `{"kind":"request","service","queue","wqe"}`. With the sends comes the first request of each receive
    /// ring, as `{"kind":"receive","wqe"}`.
    pub fn write_log(&self, out: &mut impl io::Write) -> io::Result<()> {
        self.inspect(|model| model.log.clone()).write(out)
    }
}

impl fmt::Debug for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Card")
            .field("profile", &self.profile())
            .field("mac", &self.mac())
            .finish_non_exhaustive()
    }
}
