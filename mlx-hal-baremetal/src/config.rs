//! PCI configuration space: how to reach it, and where its registers are.

use core::fmt;
use core::ops::RangeInclusive;

use volatile_register::RW;

/// Where a function is on the bus.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[doc(alias = "BDF")]
#[repr(align(4))]
pub struct PciAddress {
    /// The bus number.
    pub bus: u8,
    /// The device number, below 32.
    pub device: u8,
    /// The function number, below 8.
    pub function: u8,
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:02x}:{:02x}.{}", self.bus, self.device, self.function)
    }
}

/// A host bridge's way into configuration space. Implement it for one that has no [`Ecam`].
pub trait ConfigSpace: Clone + Send + Sync + 'static {
    /// The bus numbers that it reaches. The first is the root bus.
    fn buses(&self) -> RangeInclusive<u8>;

    /// Reads a word. A function that isn't there reads as all ones.
    ///
    /// # Safety
    ///
    /// The host bridge is where this value says. The address is in range, and `offset` is a multiple
    /// of 4 below 4096.
    unsafe fn read(&self, function: PciAddress, offset: u16) -> u32;

    /// Writes a word, and returns once the function has it.
    ///
    /// # Safety
    ///
    /// As for [`read`](Self::read); and the caller owns the function.
    unsafe fn write(&self, function: PciAddress, offset: u16, value: u32);
}

/// Memory-mapped configuration space, a mebibyte for each bus.
#[derive(Clone, Copy, Debug)]
pub struct Ecam {
    base: usize,
    first_bus: u8,
    last_bus: u8,
}

impl Ecam {
    /// `base` is where the CPU finds the first of `buses`, as in a device tree's `reg` and `bus-range`.
    pub const fn new(base: usize, buses: RangeInclusive<u8>) -> Self {
        Self { base, first_bus: *buses.start(), last_bus: *buses.end() }
    }

    fn word(&self, at: PciAddress, offset: u16) -> *const RW<u32> {
        let function = usize::from(at.bus - self.first_bus) << 8
            | usize::from(at.device) << 3
            | usize::from(at.function);
        core::ptr::with_exposed_provenance(self.base + (function << 12) + usize::from(offset))
    }
}

impl ConfigSpace for Ecam {
    fn buses(&self) -> RangeInclusive<u8> {
        self.first_bus..=self.last_bus
    }

    unsafe fn read(&self, function: PciAddress, offset: u16) -> u32 {
        // SAFETY: the caller says that the word is an aligned part of the mapped region.
        u32::from_le(unsafe { (*self.word(function, offset)).read() })
    }

    unsafe fn write(&self, function: PciAddress, offset: u16, value: u32) {
        // SAFETY: as in `read`.
        unsafe { (*self.word(function, offset)).write(value.to_le()) };
        crate::barrier::doorbell();
    }
}

/// Offsets and bits, as in the PCI Express Base Specification and Linux's `pci_regs.h`.
pub(crate) mod register {
    pub(crate) const ID: u16 = 0x00;
    pub(crate) const COMMAND: u16 = 0x04;
    pub(crate) const MEMORY_SPACE: u16 = 1 << 1;
    pub(crate) const BUS_MASTER: u16 = 1 << 2;
    pub(crate) const NO_INTX: u16 = 1 << 10;
    pub(crate) const INTERRUPT_STATUS: u32 = 1 << 19;
    pub(crate) const HAS_CAPABILITIES: u32 = 1 << 20;
    pub(crate) const HEADER: u16 = 0x0c;
    pub(crate) const MULTI_FUNCTION: u32 = 1 << 23;
    pub(crate) const BAR_LOW: u16 = 0x10;
    pub(crate) const BAR_HIGH: u16 = 0x14;
    pub(crate) const CAPABILITIES: u16 = 0x34;
    pub(crate) const INTERRUPT: u16 = 0x3c;

    pub(crate) const BRIDGE_BUSES: u16 = 0x18;
    pub(crate) const BRIDGE_MEMORY: u16 = 0x20;
    pub(crate) const BRIDGE_PREFETCH: u16 = 0x24;
    pub(crate) const BRIDGE_PREFETCH_BASE_HIGH: u16 = 0x28;
    pub(crate) const BRIDGE_PREFETCH_LIMIT_HIGH: u16 = 0x2c;

    pub(crate) const POWER: u8 = 0x01;
    pub(crate) const POWER_CONTROL: u16 = 0x04;
    pub(crate) const POWER_STATE: u32 = 0b11;

    pub(crate) const EXPRESS: u8 = 0x10;
    pub(crate) const DEVICE_CAPABILITIES: u16 = 0x04;
    pub(crate) const CAN_RESET: u32 = 1 << 28;
    pub(crate) const DEVICE_CONTROL: u16 = 0x08;
    pub(crate) const PAYLOAD_SHIFT: u32 = 5;
    pub(crate) const START_RESET: u16 = 1 << 15;
    pub(crate) const TRANSACTIONS_PENDING: u32 = 1 << 21;
    pub(crate) const ROOT_CONTROL: u16 = 0x1c;
    pub(crate) const SHOW_RETRIES: u16 = 1 << 4;
    pub(crate) const CAN_SHOW_RETRIES: u32 = 1 << 16;
    pub(crate) const DEVICE_CAPABILITIES_2: u16 = 0x24;
    pub(crate) const DEVICE_CONTROL_2: u16 = 0x28;
    /// In both of those.
    pub(crate) const ARI_FORWARDING: u32 = 1 << 5;

    pub(crate) const MSIX: u8 = 0x11;
    pub(crate) const MSIX_ENABLE: u32 = 1 << 31;
    pub(crate) const MSIX_MASK_ALL: u32 = 1 << 30;
    pub(crate) const MSIX_TABLE: u16 = 0x04;
}

/// One function's configuration space.
#[derive(Clone, Debug)]
pub(crate) struct Header<S> {
    space: S,
    pub(crate) address: PciAddress,
}

impl<S: ConfigSpace> Header<S> {
    /// # Safety
    ///
    /// The host bridge is where `space` says, `address` is in its range, and the caller writes only
    /// to a function that it owns.
    pub(crate) unsafe fn new(space: &S, address: PciAddress) -> Self {
        Self { space: space.clone(), address }
    }

    pub(crate) fn read(&self, offset: u16) -> u32 {
        // SAFETY: `new` vouches for the address, and the mask for the offset.
        unsafe { self.space.read(self.address, offset & 0xffc) }
    }

    pub(crate) fn write(&self, offset: u16, value: u32) {
        // SAFETY: as in `read`.
        unsafe { self.space.write(self.address, offset & 0xffc, value) }
    }

    /// Writes a control register. The upper half is status, where a one would clear an error report.
    pub(crate) fn write_control(&self, offset: u16, value: u16) {
        self.write(offset, value.into());
    }

    pub(crate) fn update_command(&self, set: u16, clear: u16) {
        self.write_control(register::COMMAND, self.read(register::COMMAND) as u16 & !clear | set);
    }

    /// A vendor id of 1 is a root port's way to say that the function asks for a retry.
    pub(crate) fn is_starting(&self) -> bool {
        self.read(register::ID) as u16 == 1
    }

    /// Whether it answers, and has started.
    pub(crate) fn is_present(&self) -> bool {
        !matches!(self.read(register::ID) as u16, 0 | 1 | 0xffff)
    }

    /// Where that capability starts.
    pub(crate) fn capability(&self, id: u8) -> Option<u16> {
        if self.read(register::COMMAND) & register::HAS_CAPABILITIES == 0 {
            return None;
        }
        let mut offset = self.read(register::CAPABILITIES) as u16 & 0xfc;
        // There is room for 48, so a longer list is a loop.
        for _ in 0..48 {
            if offset < 0x40 {
                break;
            }
            let entry = self.read(offset);
            if entry as u8 == id {
                return Some(offset);
            }
            offset = (entry >> 8) as u16 & 0xfc;
        }
        None
    }

    /// Where that extended capability starts.
    pub(crate) fn extended_capability(&self, id: u16) -> Option<u16> {
        let mut start = 0x100;
        // There is room for 480, so a longer list is a loop.
        for _ in 0..480 {
            let entry = Some(self.read(start)).filter(|&entry| entry != u32::MAX)?;
            if entry as u16 == id {
                return Some(start);
            }
            start = Some((entry >> 20) as u16).filter(|&next| next >= 0x100)?;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ecam_counts_from_its_first_bus() {
        let at = PciAddress { bus: 0x12, device: 0x1f, function: 5 };
        assert_eq!(Ecam::new(0x3000_0000, 0x10..=0x1f).word(at, 0x9c).addr(), 0x302f_d09c);
    }
}
