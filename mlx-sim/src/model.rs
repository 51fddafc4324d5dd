//! All of a card's state, and the virtual clock that its work is scheduled on.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use mlx_regs::completion::CompletionEntry;

use crate::bar::Doorbells;
use crate::bus::Bus;
use crate::capture::Capture;
use crate::card::Side;
use crate::datapath::Objects;
use crate::eswitch::{Role, Settings, Ties};
use crate::fault::Faults;
use crate::firmware::{Capabilities, CommandQueue, Health, Lifecycle, Pages, Port, Vport};
use crate::ledger::Ledger;
use crate::log::Log;
use crate::pci::{self, ConfigSpace};
use crate::rdma::InfinibandPort;
use crate::wire::DeadEnd;
use crate::{Impairment, InterruptSink, Options, Profile, Violation, Wire};

/// Something that the card does at a later time.
#[derive(Clone, Copy)]
pub(crate) enum Work {
    /// Runs the commands that are due.
    Commands,
    /// Stops waiting for the rest of a BlueFlame write.
    Doorbell,
    /// Runs a send queue up to a block counter.
    Send { queue: u32, until: u16 },
    /// Lets a queue pair read its requests up to a block counter.
    Fetch { pair: u32, until: u16 },
    /// Sees whether a queue pair has waited long enough to send again.
    Transport { pair: u32 },
    /// Has a failed queue pair let go of its shared receive queue.
    Drain { pair: u32 },
    /// Passes on the oldest frame that a slow wire holds.
    DelayedFrame,
    /// Passes on the oldest frame that the function's rate limit holds.
    ShapedFrame,
    /// Stops holding frames back on an impaired wire.
    HeldFrames,
    /// Ends a completion queue's moderation period.
    Moderation { queue: u32 },
    /// Sends the oldest frame of a hairpin RQ.
    Hairpin { queue: u32 },
    /// Ends a flap of the link.
    Link,
    /// Stops waiting for more segments to merge in a receive queue.
    Merge { queue: u32 },
    /// Writes a completion that others were allowed to overtake.
    Completion { queue: u32, entry: CompletionEntry },
    /// Stops waiting for more completions to compress.
    Compression { queue: u32 },
}

/// What a reset makes the function forget.
pub(crate) struct Function {
    pub(crate) commands: CommandQueue,
    pub(crate) lifecycle: Lifecycle,
    pub(crate) capabilities: Capabilities,
    pub(crate) pages: Pages,
    pub(crate) objects: Objects,
    pub(crate) doorbells: Doorbells,
    pub(crate) vport: Vport,
    pub(crate) port: Port,
    pub(crate) switch: Settings,
    /// Whether a driver has stopped it through the initialisation segment.
    pub(crate) stopped: bool,
    pub(crate) big_endian_host: bool,
}

impl Function {
    fn new(profile: Profile, options: &Options, mac: [u8; 6]) -> Self {
        let capabilities = Capabilities::new(profile, options);
        Self {
            commands: CommandQueue::default(),
            lifecycle: Lifecycle::default(),
            pages: Pages::default(),
            objects: Objects::default(),
            doorbells: Doorbells::default(),
            vport: Vport::new(mac, &capabilities, options),
            port: Port::new(profile, options),
            switch: Settings::default(),
            capabilities,
            stopped: false,
            big_endian_host: false,
        }
    }
}

pub(crate) struct Model {
    pub(crate) profile: Profile,
    pub(crate) options: Options,
    pub(crate) role: Role,
    pub(crate) ties: Ties,
    pub(crate) mac: [u8; 6],
    /// The one that its manager gave it.
    pub(crate) node_guid: Option<u64>,
    pub(crate) side: Arc<Side>,
    /// Whether the host knows that the pin is raised.
    pub(crate) pin_told: bool,
    pub(crate) config: ConfigSpace,
    pub(crate) msix_table: Vec<u8>,
    pub(crate) bus: Bus,
    pub(crate) sink: Option<Arc<dyn InterruptSink>>,
    pub(crate) log: Log,
    pub(crate) function: Function,
    pub(crate) faults: Faults,
    pub(crate) health: Health,
    pub(crate) firmware_resets: usize,

    pub(crate) wire: Option<Arc<dyn Wire>>,
    /// Whether the far end of the wire is sending light.
    pub(crate) carrier: bool,
    /// Whether the wire has been given something since it was last flushed.
    pub(crate) wire_used: bool,
    pub(crate) impairment: Option<Impairment>,
    pub(crate) held_frames: Vec<Vec<u8>>,
    pub(crate) delayed_frames: std::collections::VecDeque<Vec<u8>>,
    pub(crate) capture: Option<Capture>,
    /// Of all that a capture would hold.
    pub(crate) bytes_carried: u64,
    pub(crate) infiniband: Option<InfinibandPort>,

    pub(crate) now: Duration,
    pub(crate) reset_until: Duration,
    /// When BAR 0 answers again.
    pub(crate) registers_from: Duration,
    pub(crate) firmware_reset_until: Duration,
    pub(crate) initializing_until: Duration,
    /// Work by its time, and then by the order in which it was scheduled.
    schedule: BTreeMap<(Duration, u64), Work>,
    scheduled: u64,
}

impl Model {
    pub(crate) fn new(profile: Profile, options: Options) -> Self {
        static CARDS_MADE: AtomicU32 = AtomicU32::new(0);
        let mac = options.mac.unwrap_or_else(|| {
            let [_, a, b, c] = (CARDS_MADE.fetch_add(1, Ordering::Relaxed) + 1).to_be_bytes();
            [0x02, 0x02, 0xc9, a, b, c]
        });
        let function = Function::new(profile, &options, mac);
        let guid = function.vport.context.port_guid();
        let role = Role::of(profile, &options);
        let mut model = Self {
            profile,
            role,
            ties: Ties::default(),
            node_guid: None,
            side: Arc::new(Side::new(role, &options)),
            pin_told: false,
            mac,
            config: ConfigSpace::new(profile, &options),
            msix_table: masked_vectors(role),
            bus: Bus::default(),
            sink: None,
            log: Log::default(),
            function,
            infiniband: profile.is_infiniband().then(|| InfinibandPort::new(&options, guid)),
            faults: Faults::default(),
            health: Health::default(),
            firmware_resets: 0,
            options,
            wire: None,
            carrier: false,
            wire_used: false,
            impairment: None,
            held_frames: Vec::new(),
            delayed_frames: Default::default(),
            capture: None,
            bytes_carried: 0,
            now: Duration::ZERO,
            reset_until: Duration::ZERO,
            registers_from: Duration::ZERO,
            firmware_reset_until: Duration::ZERO,
            initializing_until: Duration::ZERO,
            schedule: BTreeMap::new(),
            scheduled: 0,
        };
        model.function.objects.ledger = Ledger::new(&model.options, 0);
        model.start_firmware();
        if profile.is_infiniband() && model.options.subnet_managed {
            model.set_wire(Some(Arc::new(DeadEnd)), true);
        }
        if model.has_member(crate::eswitch::HOST) {
            model.member(crate::eswitch::HOST);
        }
        model
    }

    pub(crate) fn schedule(&mut self, delay: Duration, work: Work) {
        self.scheduled += 1;
        self.schedule.insert((self.now.saturating_add(delay), self.scheduled), work);
    }

    /// Drops the scheduled work that `stale` picks, so that it cannot hit a later object of that number.
    pub(crate) fn cancel(&mut self, stale: impl Fn(&Work) -> bool) {
        self.schedule.retain(|_, work| !stale(work));
    }

    pub(crate) fn next_work(&self) -> Option<Duration> {
        self.schedule.first_key_value().map(|((time, _), _)| time.saturating_sub(self.now))
    }

    pub(crate) fn advance(&mut self, by: Duration) {
        let end = self.now.saturating_add(by);
        while let Some(entry) = self.schedule.first_entry().filter(|entry| entry.key().0 <= end) {
            let ((time, _), work) = entry.remove_entry();
            self.now = self.now.max(time);
            match work {
                Work::Commands => self.run_commands(),
                Work::Hairpin { queue } => self.leave_hairpin(queue),
                Work::Link => self.tell_wire(),
                Work::Doorbell => self.flush_doorbell(),
                Work::Send { queue, until } => self.run_send_queue(queue, until),
                Work::Fetch { pair, until } => self.fetch_requests(pair, until),
                Work::Transport { pair } => self.check_deadline(pair),
                Work::Drain { pair } => self.drain_pair(pair),
                Work::DelayedFrame => self.release_delayed_frame(),
                Work::ShapedFrame => self.release_shaped_frame(),
                Work::HeldFrames => self.release_held_frames(),
                Work::Moderation { queue } => self.end_moderation(queue),
                Work::Compression { queue } => self.end_run(queue),
                Work::Merge { queue } => self.end_merge(queue),
                Work::Completion { queue, entry } => self.complete(queue, entry),
            }
        }
        self.now = end;
        self.sweep_failed_pairs();
    }

    /// The card's own clock, which stamps completions.
    pub(crate) fn ticks(&self) -> u64 {
        let megahertz = self.function.capabilities.general().device_frequency_mhz();
        (self.now.as_nanos() * u128::from(megahertz) / 1000) as u64
    }

    /// A frame reaches the port.
    pub(crate) fn arrive(&mut self, frame: &[u8]) {
        if self.queues_run() {
            self.receive_from_wire(frame);
        }
    }

    pub(crate) fn write_config(&mut self, offset: usize, bytes: &[u8]) {
        self.flush_doorbell();
        if let (pci::FAULT, &[number]) = (offset, bytes) {
            self.inject_numbered(number);
        }
        if self.faults.removed {
            return;
        }
        if let (pci::VIRTUAL_FUNCTIONS, &[count]) = (offset, bytes) {
            self.ties.standing = self.config.most_functions().min(count.into());
        }
        if self.config.write(offset, bytes) {
            self.reset();
        }
        self.bus.master = self.config.command_has(pci::BUS_MASTER);
        self.bus.uses_pin = self.config.uses_pin();
    }

    pub(crate) fn is_pin_raised(&self) -> bool {
        self.bus.pin_pending && self.bus.uses_pin && !self.config.masks_pin()
    }

    pub(crate) fn reset(&mut self) {
        self.config = ConfigSpace::new(self.profile, &self.options);
        self.ties.standing = 0;
        self.msix_table = masked_vectors(self.role);
        (self.bus.master, self.bus.pin_pending) = (false, false);
        if self.options.firmware.function_reset_heals {
            self.health = Health::default();
        }
        self.stop_function();
        self.reset_until = self.now.saturating_add(self.options.firmware.reset_time);
        self.start_firmware();
    }

    /// Times what follows power-on, or the end of a reset.
    fn start_firmware(&mut self) {
        self.registers_from = self.reset_until.saturating_add(self.options.firmware.registers_late);
        let start = self.registers_from.max(self.firmware_reset_until);
        self.initializing_until = start.saturating_add(self.options.firmware.start_time);
    }

    pub(crate) fn stop_function(&mut self) {
        let old = std::mem::replace(&mut self.function, Function::new(self.profile, &self.options, self.mac));
        self.function.port.inherit(old.port, self.options.ethernet.reset_keeps);
        // By little, so that old numbers mostly name other objects. Event queues must still fit a byte.
        let shift = (old.objects.ledger.shift + u32::from(self.options.firmware.renumbering)) % 5;
        self.function.objects.ledger = Ledger::new(&self.options, shift);
        self.cancel(|work| !matches!(work, Work::Link));
        self.leave_switch();
        self.held_frames.clear();
        self.delayed_frames.clear();
        // Assumed: an InfiniBand port forgets what its manager set, and its link trains again.
        if let Some(port) = &mut self.infiniband {
            *port = InfinibandPort::new(&self.options, self.function.vport.context.port_guid());
            self.restart_link();
        }
        self.tell_wire();
    }

    /// Records a violation if the card could still touch memory that the host has taken back.
    pub(crate) fn check_released(&mut self, range: Range<u64>) {
        if !self.bus.master {
            return;
        }
        let holder = if self.function.pages.holds(&range) {
            Some("its firmware".into())
        } else if self.commands_hold(&range) {
            Some("the command queue".into())
        } else {
            let queue = self.function.objects.ledger.holder(&range);
            let queue = queue.or_else(|| self.receive_buffer_holder(&range));
            let queue = queue.or_else(|| self.rdma_holder(&range));
            queue.or_else(|| self.send_buffer_holder(&range)).map(|queue| queue.to_string())
        };
        if let Some(holder) = holder {
            self.bus.violate(Violation::MemoryFreedInUse { address: range.start, holder });
        }
    }
}

fn masked_vectors(role: Role) -> Vec<u8> {
    (1u128 << 96).to_le_bytes().repeat(role.vectors().into())
}
