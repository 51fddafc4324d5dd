//! Control of one PCI function: bus mastering, the MSI-X table, and reset.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU8, AtomicU32};
use core::time::Duration;

use mlx_core::hal::HalError;

use crate::config::{Header, register::*};
use crate::registers::{Registers, VECTOR_BYTES};
use crate::scan::{Found, set_bar};
use crate::{ConfigSpace, Error, InterruptPin, Message};

/// How long PCI Express leaves a function alone after a reset, and how long its reads get before one.
const SETTLE_MILLISECONDS: u32 = 100;

const RUNNING: u8 = 0;
/// Its reads are still under way. Were it reset now, their replies could be taken for those of later ones.
const DRAINING: u8 = 1;
const RESETTING: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interrupts {
    Messages(&'static [Message]),
    Pin,
}

#[derive(Debug)]
pub(crate) struct Function<S: ConfigSpace> {
    header: Header<S>,
    pub(crate) found: Found,
    pub(crate) device_id: u16,
    interrupts: &'static [Message],
    uses_pin: bool,
    table: Option<VectorTable>,
    express: u16,
    /// What a reset clears, and the platform had chosen: payload sizes, ordering, timeouts.
    saved_controls: [u16; 3],
    phase: AtomicU8,
    /// In wrapping milliseconds, since a 32-bit CPU has no wider atomic.
    phase_began: AtomicU32,
}

#[derive(Clone, Copy, Debug)]
struct VectorTable {
    capability: u16,
    offset: usize,
    entries: u16,
}

impl VectorTable {
    fn find(header: &Header<impl ConfigSpace>, bar_bytes: usize) -> Option<Self> {
        let capability = header.capability(MSIX)?;
        let entries = (header.read(capability) >> 16 & 0x7ff) as u16 + 1;
        // The low three bits name the BAR.
        let offset = header.read(capability + MSIX_TABLE) as usize;
        let end = offset.checked_add(usize::from(entries) * VECTOR_BYTES)?;
        (offset & 0b111 == 0 && end <= bar_bytes).then_some(Self { capability, offset, entries })
    }
}

type Clock = fn() -> Duration;

fn milliseconds(now: Clock) -> u32 {
    now().as_millis() as u32
}

/// Where the saved controls are.
fn controls(express: u16) -> [u16; 3] {
    [express + DEVICE_CONTROL, express + DEVICE_CONTROL_2, COMMAND]
}

impl<S: ConfigSpace> Function<S> {
    /// # Safety
    ///
    /// `found` came from a scan of `space`, and is used once.
    pub(crate) unsafe fn new(space: &S, found: Found, interrupts: Interrupts) -> Result<Self, Error> {
        let (interrupts, uses_pin) = match interrupts {
            Interrupts::Messages(messages) => (messages, false),
            Interrupts::Pin => (&[][..], true),
        };
        // SAFETY: the scan's caller gave this function to it.
        let header = unsafe { Header::new(space, found.address) };
        if !header.is_present() {
            return Err(Error::Removed(found.address));
        }
        let lacks = |lacks| Error::Unsupported { function: found.address, lacks };
        let express = header
            .capability(EXPRESS)
            .filter(|express| header.read(express + DEVICE_CAPABILITIES) & CAN_RESET != 0)
            .ok_or(lacks("function-level reset"))?;
        let table = VectorTable::find(&header, found.bytes);
        match table {
            None if !interrupts.is_empty() => return Err(lacks("an MSI-X table within BAR 0")),
            Some(VectorTable { entries, .. }) if usize::from(entries) < interrupts.len() => {
                return Err(Error::TooFewVectors { needed: interrupts.len(), available: entries });
            }
            _ => {}
        }
        if uses_pin {
            header.update_command(0, NO_INTX);
        }
        let mut saved_controls = [0; 3];
        for (value, &offset) in saved_controls.iter_mut().zip(&controls(express)) {
            *value = header.read(offset) as u16;
        }
        let function = Self {
            saved_controls,
            device_id: (header.read(ID) >> 16) as u16,
            header,
            found,
            interrupts,
            uses_pin,
            table,
            express,
            phase: AtomicU8::new(RUNNING),
            phase_began: AtomicU32::new(0),
        };
        function.enable_registers();
        Ok(function)
    }

    #[inline(always)]
    pub(crate) fn registers(&self) -> Registers {
        Registers(self.found.cpu_address)
    }

    pub(crate) fn vectors(&self) -> u16 {
        self.interrupts.len() as u16 + u16::from(self.uses_pin)
    }

    pub(crate) fn pin(&self) -> Option<InterruptPin<S>> {
        let route = self.found.pin.filter(|_| self.uses_pin)?;
        Some(InterruptPin { header: self.header.clone(), found: self.found, route })
    }

    fn enable_registers(&self) {
        self.header.update_command(MEMORY_SPACE, 0);
        let Some(VectorTable { capability, offset, entries }) = self.table else { return };
        let control = self.header.read(capability) & !(MSIX_ENABLE | MSIX_MASK_ALL);
        if self.interrupts.is_empty() {
            return self.header.write(capability, control);
        }
        self.header.write(capability, control | MSIX_ENABLE | MSIX_MASK_ALL);
        for vector in 0..usize::from(entries) {
            // SAFETY: BAR 0 is in place, and `VectorTable::find` saw that the table lies within it.
            unsafe {
                self.registers().set_vector(offset + vector * VECTOR_BYTES, self.interrupts.get(vector))
            };
        }
        crate::barrier::doorbell();
        self.header.write(capability, control | MSIX_ENABLE);
    }

    pub(crate) fn set_bus_master(&self, enabled: bool) -> Result<(), HalError> {
        if self.phase.load(Acquire) != RUNNING {
            // It was turned off before the reset began.
            return if enabled {
                Err(HalError::Other { what: "the function is being reset", code: 0 })
            } else {
                Ok(())
            };
        }
        let wanted = if enabled { BUS_MASTER } else { 0 };
        if !self.header.is_present() {
            return Err(HalError::Removed);
        }
        if enabled {
            // Just after a reset, BAR 0 may have dropped the table. By now firmware has started.
            self.enable_registers();
        }
        self.header.update_command(wanted, BUS_MASTER);
        // The reply to this read cannot overtake the function's earlier writes, so they have landed.
        match self.header.read(COMMAND) {
            u32::MAX => Err(HalError::Removed),
            command if command as u16 & BUS_MASTER == wanted => Ok(()),
            _ => Err(HalError::Other { what: "the function ignored a change of bus mastering", code: 0 }),
        }
    }

    pub(crate) fn start_reset(&self, now: Clock) -> Result<(), HalError> {
        // A reset that is under way does all that another would.
        if self.phase.load(Acquire) == RUNNING {
            self.set_bus_master(false)?;
            self.enter(DRAINING, now);
            return self.reset_if_drained(now, false);
        }
        Ok(())
    }

    fn reset_if_drained(&self, now: Clock, or_anyway: bool) -> Result<(), HalError> {
        let control = self.header.read(self.express + DEVICE_CONTROL);
        if control == u32::MAX {
            return Err(HalError::Removed);
        }
        if control & TRANSACTIONS_PENDING == 0 || or_anyway {
            self.header.write_control(self.express + DEVICE_CONTROL, control as u16 | START_RESET);
            self.enter(RESETTING, now);
        }
        Ok(())
    }

    pub(crate) fn reset_finished(&self, now: Clock) -> Result<bool, HalError> {
        let phase = self.phase.load(Acquire);
        let settled = milliseconds(now).wrapping_sub(self.phase_began.load(Relaxed)) > SETTLE_MILLISECONDS;
        match phase {
            DRAINING => self.reset_if_drained(now, settled).map(|()| false),
            // A function that isn't ready looks like one that is gone. The driver's timeout decides.
            RESETTING if !settled || !self.header.is_present() => Ok(false),
            RESETTING => {
                set_bar(&self.header, self.found.bus_address);
                for (&value, &offset) in self.saved_controls.iter().zip(&controls(self.express)) {
                    self.header.write_control(offset, value);
                }
                self.enable_registers();
                self.enter(RUNNING, now);
                Ok(true)
            }
            _ => Ok(true),
        }
    }

    /// Its configuration space, unless that must be left alone or is gone.
    pub(crate) fn running_header(&self) -> Result<&Header<S>, HalError> {
        if self.phase.load(Acquire) != RUNNING {
            return Err(HalError::Other { what: "the function is being reset", code: 0 });
        }
        Some(&self.header).filter(|header| header.is_present()).ok_or(HalError::Removed)
    }

    /// Starts a wait of at least that many milliseconds. Outside a reset, the phase's time holds its end.
    pub(crate) fn pause(&self, length: u32, now: Clock) {
        self.phase_began.store(milliseconds(now).wrapping_add(length + u32::from(length != 0)), Relaxed);
    }

    pub(crate) fn is_pausing(&self, longest: u32, now: Clock) -> bool {
        (1..=longest + 1).contains(&self.phase_began.load(Relaxed).wrapping_sub(milliseconds(now)))
    }

    /// Reads the clock afresh: the write that began the phase may have been long in coming.
    fn enter(&self, phase: u8, now: Clock) {
        self.phase_began.store(milliseconds(now), Relaxed);
        self.phase.store(phase, Release);
    }
}

impl<S: ConfigSpace> Drop for Function<S> {
    fn drop(&mut self) {
        // A function that is gone or being reset does no DMA either.
        if self.phase.load(Acquire) == RUNNING && self.set_bus_master(false).is_ok() {
            // Nobody is left to lower the pin.
            self.header.update_command(NO_INTX, 0);
        }
    }
}
