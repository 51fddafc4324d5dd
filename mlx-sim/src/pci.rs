//! Configuration space. The places of the capabilities are those that `lspci` shows for real cards.

use crate::eswitch::Role;
use crate::{BusCounters, Options, Profile};

/// The size of configuration space.
pub const CONFIG_BYTES: usize = 4096;

pub(crate) const COMMAND: usize = 0x04;
pub(crate) const MEMORY_ENABLE: u8 = 1 << 1;
pub(crate) const BUS_MASTER: u8 = 1 << 2;
pub(crate) const MSIX_TABLE: u64 = 0x2000;
pub(crate) const MSIX_PENDING: u64 = 0x3000;
/// The model's own: a byte written here names a fault to inject. No real card has it.
pub(crate) const FAULT: usize = 0xfc;
/// The model's own too, since QEMU hides SR-IOV: a byte written here enables that many of the function's VFs, as
/// its driver and kernel would. They last until the function's reset.
pub(crate) const VIRTUAL_FUNCTIONS: usize = 0xfd;
/// The model's own too: its bus counters, which a guest can read here whoever drives the card.
const BUS_COUNTERS: usize = 0xe0;

const INTERRUPT: usize = 0x3c;
const POWER: usize = 0x40;
const VPD: usize = 0x48;
const EXPRESS: usize = 0x60;
const MSIX: usize = 0x9c;
const GATEWAY: usize = 0xc0;
/// Its place is the model's own: a card has other extended capabilities before it.
const SR_IOV: usize = 0x100;
pub(crate) const SR_IOV_CONTROL: usize = SR_IOV + 0x08;
pub(crate) const SR_IOV_COUNT: usize = SR_IOV + 0x10;
/// VF Enable, and VF Memory Space Enable.
pub(crate) const SR_IOV_ON: u8 = 0b1001;

/// The byte of Device Control that holds Initiate Function Level Reset.
const RESET_BYTE: usize = EXPRESS + 9;
const GATEWAY_COUNTER: usize = GATEWAY + 8;
const GATEWAY_SEMAPHORE: usize = GATEWAY + 12;

pub(crate) struct ConfigSpace {
    bytes: Vec<u8>,
    writable: Vec<u8>,
    /// Empty for a virtual function, which has neither product data nor a gateway.
    product_data: Vec<u8>,
}

impl ConfigSpace {
    pub(crate) fn new(profile: Profile, options: &Options) -> Self {
        let role = Role::of(profile, options);
        let mut space =
            Self { bytes: vec![0; CONFIG_BYTES], writable: vec![0; CONFIG_BYTES], product_data: Vec::new() };
        let physical = role != Role::Virtual;
        let capability = |id: u32, next: usize, rest: u32| id | (next as u32) << 8 | rest << 16;

        space.define(0x00, 0x15b3 | u32::from(role.device_id(profile)) << 16, 0);
        // A capability list; memory, bus master, error reporting and interrupt-disable can be set.
        space.define(COMMAND, 0x0010_0000, 0x0546);
        // An Ethernet controller.
        space.define(0x08, 0x0200_0000, 0);
        space.define(0x0c, 0, 0xff);
        // BAR 0 is 64-bit and prefetchable.
        space.define(0x10, 0xc, u32::MAX << (20 + role.log_bar_mebibytes()));
        space.define(0x14, 0, u32::MAX);
        space.define(0x2c, 0x0001_15b3, 0);
        space.define(0x34, EXPRESS as u32, 0);
        // A physical function has INTA.
        space.define(INTERRUPT, u32::from(physical) << 8, 0xff);

        // A version 2 endpoint with function-level reset and 512-byte payloads, on an 8 GT/s x8 link.
        space.define(EXPRESS, capability(0x10, if physical { VPD } else { MSIX }, 2), 0);
        space.define(EXPRESS + 0x04, 0x1000_8fe2, 0);
        space.define(EXPRESS + 0x08, 0x2910, 0x79ff);
        space.define(EXPRESS + 0x0c, 0x83, 0);
        space.define(EXPRESS + 0x10, 0x0083_0000, 0xc8);
        space.define(EXPRESS + 0x28, 0, 0x5f);
        space.define(EXPRESS + 0x2c, 0xe, 0);
        space.define(EXPRESS + 0x30, 3, 0xf);

        let table_size = u32::from(role.vectors() - 1);
        space.define(MSIX, capability(0x11, if physical { GATEWAY } else { 0 }, table_size), 0xc000_0000);
        space.define(MSIX + 4, MSIX_TABLE as u32, 0);
        space.define(MSIX + 8, MSIX_PENDING as u32, 0);

        if physical {
            space.define(VPD, capability(0x03, MSIX, 0), 0xffff_0000);
            space.product_data = product_data(profile);
            // The gateway's semaphore works, and its status says of every address space that it is absent.
            space.define(GATEWAY, capability(0x09, POWER, 0x18), 0);
            space.define(GATEWAY + 4, 0, 0xffff);
            space.define(GATEWAY_COUNTER, 1, 0);
            space.define(POWER, capability(0x01, 0, 3), 0);
            // The function keeps its state through D3.
            space.define(POWER + 4, 0x8, 0x3);
        }
        let functions = u32::from(options.most_functions(profile));
        if functions != 0 && matches!(role, Role::Physical | Role::Host) {
            space.define(SR_IOV, 0x0001_0010, 0);
            space.define(SR_IOV_CONTROL, 0, 0x19);
            space.define(SR_IOV + 0x0c, functions << 16 | functions, 0);
            space.define(SR_IOV_COUNT, 0, 0xffff);
            // The VFs follow the function, one after another.
            space.define(SR_IOV + 0x14, 0x0001_0001, 0);
            space.define(SR_IOV + 0x18, u32::from(Role::Virtual.device_id(profile)) << 16, 0);
            space.define(SR_IOV + 0x1c, 0x553, 0);
            space.define(SR_IOV + 0x20, 1, 0x553);
            space.define(SR_IOV + 0x24, 0xc, u32::MAX << (20 + Role::Virtual.log_bar_mebibytes()));
            space.define(SR_IOV + 0x28, 0, u32::MAX);
        }
        space
    }

    /// How many VFs it offers.
    pub(crate) fn most_functions(&self) -> u16 {
        (self.word(SR_IOV + 0x0c) >> 16) as u16
    }

    /// How many SR-IOV has put on the bus.
    pub(crate) fn virtual_functions(&self) -> u16 {
        let is_on = self.bytes[SR_IOV_CONTROL] & SR_IOV_ON == SR_IOV_ON;
        if is_on { self.most_functions().min(self.word(SR_IOV_COUNT) as u16) } else { 0 }
    }

    fn define(&mut self, offset: usize, value: u32, writable: u32) {
        self.bytes[offset..offset + 4].copy_from_slice(&value.to_le_bytes());
        self.writable[offset..offset + 4].copy_from_slice(&writable.to_le_bytes());
    }

    pub(crate) fn show(&mut self, counters: BusCounters) {
        for (offset, word) in (BUS_COUNTERS..FAULT).step_by(4).zip(counters.words()) {
            self.define(offset, word, 0);
        }
    }

    fn word(&self, offset: usize) -> u32 {
        self.bytes[offset..].first_chunk().map_or(0, |&word| u32::from_le_bytes(word))
    }

    /// Whether the function has an INTx pin, and MSI-X is off.
    pub(crate) fn uses_pin(&self) -> bool {
        self.bytes[INTERRUPT + 1] != 0 && self.word(MSIX) >> 31 == 0
    }

    /// Whether the command register's Interrupt Disable is set.
    pub(crate) fn masks_pin(&self) -> bool {
        self.word(COMMAND) & 1 << 10 != 0
    }

    /// Sets the status register's Interrupt Status.
    pub(crate) fn show_pin(&mut self, pending: bool) {
        self.bytes[COMMAND + 2] = self.bytes[COMMAND + 2] & !8 | u8::from(pending) << 3;
    }

    pub(crate) fn command_has(&self, bit: u8) -> bool {
        self.bytes[COMMAND] & bit != 0
    }

    pub(crate) fn read(&mut self, offset: usize, out: &mut [u8]) {
        for (index, byte) in out.iter_mut().enumerate() {
            *byte = self.bytes.get(offset.saturating_add(index)).copied().unwrap_or(0xff);
        }
        if offset == GATEWAY_COUNTER && !self.product_data.is_empty() {
            self.define(offset, self.word(offset).wrapping_add(1).max(1), 0);
        }
    }

    /// Returns whether the write asks for a function-level reset.
    pub(crate) fn write(&mut self, offset: usize, data: &[u8]) -> bool {
        let mut reset = false;
        for (at, &byte) in (offset..CONFIG_BYTES).zip(data) {
            // The count is fixed while the VFs are enabled.
            if at & !1 == SR_IOV_COUNT && self.bytes[SR_IOV_CONTROL] & 1 != 0 {
                continue;
            }
            self.bytes[at] = self.bytes[at] & !self.writable[at] | byte & self.writable[at];
            reset |= at == RESET_BYTE && byte & 0x80 != 0;
            if at == VPD + 3 && !self.product_data.is_empty() {
                self.finish_product_data_access();
            }
        }
        if let (GATEWAY_SEMAPHORE, Ok(ticket)) = (offset, data.try_into().map(u32::from_le_bytes))
            && !self.product_data.is_empty()
            && (ticket == 0 || self.word(offset) == 0)
        {
            self.define(offset, ticket, 0);
        }
        reset
    }

    /// Flips the flag to say that the access is done. The data is read-only.
    fn finish_product_data_access(&mut self) {
        let address = (self.word(VPD) >> 16 & 0x7fff) as usize;
        for index in 0..4 {
            self.bytes[VPD + 4 + index] = self.product_data.get(address + index).copied().unwrap_or(0);
        }
        self.bytes[VPD + 3] ^= 0x80;
    }
}

/// Vital product data: a name, a part number, a checksum and an end tag.
fn product_data(profile: Profile) -> Vec<u8> {
    let (name, part) = (format!("mlx-sim model of {profile}"), profile.board_id());
    let mut data = vec![0x82, name.len() as u8, 0];
    data.extend(name.bytes());
    data.extend([0x90, part.len() as u8 + 7, 0, b'P', b'N', part.len() as u8]);
    data.extend(part.bytes());
    data.extend([b'R', b'V', 1]);
    data.extend([data.iter().fold(0u8, |sum, &byte| sum.wrapping_sub(byte)), 0x78]);
    data
}
