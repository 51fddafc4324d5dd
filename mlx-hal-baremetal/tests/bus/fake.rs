//! A PCI hierarchy in memory, which routes by its bridges' bus numbers as a real one does.

use std::cell::Cell;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use embedded_hal::delay::DelayNs;
use mlx_hal_baremetal::{ConfigSpace, PciAddress};

pub(crate) const EXPRESS: usize = 0x60;
pub(crate) const MSIX: usize = 0x9c;
pub(crate) const POWER: usize = 0x40;

thread_local!(static NOW: Cell<Duration> = const { Cell::new(Duration::ZERO) });

pub(crate) fn now() -> Duration {
    NOW.get()
}

/// Moves this thread's clock on.
pub(crate) struct Sleep;

impl DelayNs for Sleep {
    fn delay_ns(&mut self, nanoseconds: u32) {
        NOW.set(now() + Duration::from_nanos(nanoseconds.into()));
    }
}

#[derive(Clone)]
pub(crate) struct Function {
    /// The index of the bridge above it.
    parent: Option<usize>,
    slot: (u8, u8),
    words: [u32; 128],
    writable: [u32; 128],
    at_power_on: [u32; 128],
    pub(crate) absent: bool,
    pub(crate) writes: usize,
    pub(crate) resets: Vec<Duration>,
    /// How long the write that starts a reset takes to arrive.
    pub(crate) reset_delay_ms: u32,
    /// Until then, it answers with retries.
    pub(crate) ready_at: Duration,
}

impl Function {
    pub(crate) fn other(id: u32) -> Self {
        let (words, resets) = ([0; 128], Vec::new());
        let blank = Self {
            parent: None,
            slot: (0, 0),
            words,
            writable: words,
            at_power_on: words,
            absent: false,
            writes: 0,
            resets,
            reset_delay_ms: 0,
            ready_at: Duration::ZERO,
        };
        // Status holds a reported error, which a careless write would clear.
        blank.with(0, id, 0).with(4, 0x2010_0000, 0x0547)
    }

    /// The capabilities are where a ConnectX-4 Lx has them.
    pub(crate) fn card(bar_bytes: u64) -> Self {
        let mask = !(bar_bytes - 1);
        Self::other(0x1015_15b3)
            .with(0x0c, 0x80 << 16, 0)
            .with(0x10, 0xc, mask as u32)
            .with(0x14, 0, (mask >> 32) as u32)
            .with(0x34, EXPRESS as u32, 0)
            .with(EXPRESS, 0x0002_9c10, 0)
            .with(0x3c, 0x100, 0xff)
            .with(EXPRESS + 4, 1 << 28 | 2, 0)
            .with(EXPRESS + 8, 0x2810, 0x7fff)
            .with(EXPRESS + 0x28, 0, 0xffff)
            .with(MSIX, 0x003f_4011, 0xc000_0000)
            .with(MSIX + 4, 0x2000, 0)
            .with(POWER, 0x0003_0001, 0)
            .with(POWER + 4, 0, 3)
    }

    pub(crate) fn bridge(port_type: u32) -> Self {
        Self::other(0x000c_1b36)
            .with(0x0c, 1 << 16, 0)
            .with(0x18, 0, !0)
            .with(0x20, 0, 0xfff0_fff0)
            .with(0x24, 0x0001_0001, 0xfff0_fff0)
            .with(0x28, 0, !0)
            .with(0x2c, 0, !0)
            .with(0x34, EXPRESS as u32, 0)
            .with(EXPRESS, port_type << 20 | 0x0002_0010, 0)
            .with(EXPRESS + 4, 3, 0)
            .with(EXPRESS + 8, 0x2810, 0x7fff)
            .with(EXPRESS + 0x1c, u32::from(port_type == 4) << 16, 0x1f)
    }

    pub(crate) fn with(mut self, offset: usize, value: u32, writable: u32) -> Self {
        (self.at_power_on[offset / 4], self.writable[offset / 4]) = (value, writable);
        self.left(offset, value)
    }

    /// As an earlier boot stage left it.
    pub(crate) fn left(mut self, offset: usize, value: u32) -> Self {
        self.set(offset, value);
        self
    }

    pub(crate) fn at(self, parent: Option<usize>, device: u8, function: u8) -> Self {
        Self { parent, slot: (device, function), ..self }
    }

    pub(crate) fn get(&self, offset: usize) -> u32 {
        self.words[offset / 4]
    }

    pub(crate) fn set(&mut self, offset: usize, value: u32) {
        self.words[offset / 4] = value;
    }

    /// Its Max Payload Size in bytes.
    pub(crate) fn payload(&self) -> u32 {
        128 << (self.get(EXPRESS + 8) >> 5 & 7)
    }

    pub(crate) fn bar(&self) -> u64 {
        u64::from(self.get(0x14)) << 32 | u64::from(self.get(0x10) & !0xf)
    }

    fn write(&mut self, offset: usize, value: u32) {
        self.writes += 1;
        assert!(offset != 4 || value >> 16 == 0, "cleared the status register");
        assert!(!matches!(offset, 0x10 | 0x14) || self.get(4) & 2 == 0, "moved a BAR that was decoding");
        let writable = self.writable[offset / 4];
        self.set(offset, self.get(offset) & !writable | value & writable);
        if offset == EXPRESS + 8 && value & 1 << 15 != 0 {
            assert_eq!(self.get(4) & 4, 0, "reset a bus master");
            Sleep.delay_ms(self.reset_delay_ms);
            self.words = self.at_power_on;
            self.resets.push(now());
        }
    }
}

#[derive(Clone)]
pub(crate) struct Bus {
    functions: Arc<Mutex<Vec<Function>>>,
    pub(crate) last_bus: u8,
}

impl Bus {
    pub(crate) fn new(functions: impl Into<Vec<Function>>) -> Self {
        Self { functions: Arc::new(Mutex::new(functions.into())), last_bus: 255 }
    }

    pub(crate) fn functions(&self) -> MutexGuard<'_, Vec<Function>> {
        self.functions.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    fn access<T>(&self, address: PciAddress, act: impl FnOnce(&mut Function) -> T) -> Option<T> {
        assert!(address.bus <= self.last_bus && address.device < 32 && address.function < 8);
        let mut functions = self.functions();
        let (mut parent, mut bus) = (None, 0);
        while bus != address.bus {
            let mut claims = functions.iter().enumerate().filter(|(_, bridge)| {
                let [_, first, last, _] = bridge.get(0x18).to_le_bytes();
                bridge.parent == parent && (first..=last).contains(&address.bus)
            });
            let (index, bridge) = claims.next()?;
            assert!(claims.next().is_none(), "two bridges claim bus {}", address.bus);
            (parent, bus) = (Some(index), (bridge.get(0x18) >> 8) as u8);
        }
        // Like some real ones, these root ports ignore the device number.
        let aliased = parent.is_some_and(|parent| functions[parent].get(EXPRESS) >> 20 == 4);
        let slot = (if aliased { 0 } else { address.device }, address.function);
        let function =
            functions.iter_mut().find(|at| at.parent == parent && at.slot == slot && !at.absent)?;
        let settled = function.resets.last().is_none_or(|&reset| now() - reset >= Duration::from_millis(100));
        assert!(settled, "touched a function within 100 ms of its reset");
        Some(act(function))
    }
}

impl ConfigSpace for Bus {
    fn buses(&self) -> RangeInclusive<u8> {
        0..=self.last_bus
    }

    unsafe fn read(&self, address: PciAddress, offset: u16) -> u32 {
        // The first function is the root port in the tests of retries. One that does not show them gives up.
        let shows_retries = self.functions().first().is_some_and(|root| root.get(EXPRESS + 0x1c) & 0x10 != 0);
        let read = |function: &mut Function| match (now() < function.ready_at, offset) {
            (false, _) => function.get(offset.into()),
            (true, 0) if shows_retries => 0xffff_0001,
            (true, _) => u32::MAX,
        };
        self.access(address, read).unwrap_or(u32::MAX)
    }

    unsafe fn write(&self, address: PciAddress, offset: u16, value: u32) {
        self.access(address, |function| function.write(offset.into(), value));
    }
}
