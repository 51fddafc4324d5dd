//! SR-IOV: room for a card's virtual functions, and putting them on the bus.

use embedded_hal::delay::DelayNs;
use mlx_core::hal::{HalError, SrIov};

use crate::config::Header;
use crate::scan::Found;
use crate::{BareMetal, Cache, ConfigSpace, Error, PciAddress, Window};

const ID: u16 = 0x10;
const ARI_ID: u16 = 0x0e;
const CONTROL: u16 = 0x08;
/// VF Enable, and VF Memory Space Enable.
const ON: u16 = 0b1001;
const VF_ENABLE: u32 = 1;
const ARI_CAPABLE_HIERARCHY: u16 = 1 << 4;
const TOTAL: u16 = 0x0c;
const COUNT: u16 = 0x10;
const ROUTING: u16 = 0x14;
const SUPPORTED_PAGE_SIZES: u16 = 0x1c;
const PAGE_SIZE: u16 = 0x20;
const BAR_LOW: u16 = 0x24;
const BAR_HIGH: u16 = 0x28;
/// How long PCI Express leaves VFs alone once they are enabled, and their function once they are disabled.
const START_MILLISECONDS: u32 = 100;
const STOP_MILLISECONDS: u32 = 1000;

struct Capability<'a, S> {
    header: &'a Header<S>,
    start: u16,
}

impl<'a, S: ConfigSpace> Capability<'a, S> {
    fn of(header: &'a Header<S>) -> Option<Self> {
        Some(Self { header, start: header.extended_capability(ID)? })
    }

    fn read(&self, offset: u16) -> u32 {
        self.header.read(self.start + offset)
    }

    fn write(&self, offset: u16, value: u32) {
        self.header.write(self.start + offset, value);
    }

    fn total(&self) -> u16 {
        (self.read(TOTAL) >> 16) as u16
    }

    fn enabled(&self) -> u16 {
        if self.read(CONTROL) as u16 & ON == ON { self.read(COUNT) as u16 } else { 0 }
    }

    fn switch(&self, on: bool) {
        let control = self.read(CONTROL) as u16 & !ON;
        self.header.write_control(self.start + CONTROL, if on { control | ON } else { control });
    }

    /// Sets what the VFs' addresses and the size of their BARs depend on. They must be off.
    fn describe_system(&self, card: &Found) {
        let control = if card.announces_ari { ARI_CAPABLE_HIERARCHY } else { 0 };
        self.header.write_control(self.start + CONTROL, control);
        let sizes = self.read(SUPPORTED_PAGE_SIZES);
        self.write(PAGE_SIZE, sizes & sizes.wrapping_neg());
    }

    fn place_bar(&self, address: u64) {
        self.write(BAR_LOW, address as u32);
        self.write(BAR_HIGH, (address >> 32) as u32);
    }

    /// Where that VF is. It depends on how many there are.
    fn address(&self, number: u16) -> Option<PciAddress> {
        let (PciAddress { bus, device, function }, routing) = (self.header.address, self.read(ROUTING));
        let distance =
            u64::from(routing & 0xffff) + u64::from(routing >> 16) * u64::from(number.checked_sub(1)?);
        let own = u64::from(u16::from_be_bytes([bus, device << 3 | function]));
        let [bus, slot] = u16::try_from(own + distance).ok()?.to_be_bytes();
        Some(PciAddress { bus, device: slot >> 3, function: slot & 7 })
    }
}

/// The VFs' BARs follow the card's own.
fn first_bar(card: &Found) -> u64 {
    card.bus_address + card.bytes as u64
}

/// Whether this is the first function of a device that can have more than eight.
pub(crate) fn leads_ari_device(header: &Header<impl ConfigSpace>) -> bool {
    (header.address.device, header.address.function) == (0, 0) && header.extended_capability(ARI_ID).is_some()
}

/// Takes VFs that an earlier stage enabled off the bus. Their function's own Memory Space bit does not govern them.
pub(crate) fn stop_leftovers(header: &Header<impl ConfigSpace>, delay: &mut impl DelayNs) {
    if let Some(sriov) = Capability::of(header).filter(|sriov| sriov.read(CONTROL) & VF_ENABLE != 0) {
        sriov.switch(false);
        delay.delay_ns(STOP_MILLISECONDS * 1_000_000);
    }
}

/// Sets addresses aside for all the VFs of a card. Returns the bytes that they take, and the last bus that they are on.
pub(crate) fn make_room<S: ConfigSpace>(
    header: &Header<S>,
    card: &mut Found,
    window: Window,
    last_bus: u8,
    delay: &mut impl DelayNs,
) -> Result<(u64, u8), Error> {
    let function = header.address;
    stop_leftovers(header, delay);
    let sriov = Capability::of(header).inspect(|sriov| sriov.describe_system(card));
    let Some(sriov) = sriov.filter(|sriov| sriov.total() != 0) else { return Ok((0, function.bus)) };
    sriov.place_bar(u64::MAX);
    let writable = u64::from(sriov.read(BAR_HIGH)) << 32 | u64::from(sriov.read(BAR_LOW) & !0xf);
    let each = writable & writable.wrapping_neg();
    if sriov.read(BAR_LOW) & 0b111 != 0b100 || each == 0 || each > card.bytes as u64 {
        return Err(Error::Unsupported {
            function,
            lacks: "a 64-bit VF BAR 0 that is no larger than its own",
        });
    }
    let needed = each.saturating_mul(sriov.total().into());
    if window.cpu_address(first_bar(card), needed).is_none() {
        let available = window.bus_end().saturating_sub(first_bar(card));
        return Err(Error::BarDoesNotFit { function, needed, available });
    }
    sriov.place_bar(first_bar(card));
    let farthest = (1..=sriov.total()).try_fold(function.bus, |farthest, count| {
        sriov.write(COUNT, count.into());
        Some(sriov.address(count)?.bus.max(farthest)).filter(|&bus| bus <= last_bus)
    });
    sriov.write(COUNT, 0);
    card.log_function_bytes = each.trailing_zeros() as u8;
    Ok((
        needed,
        farthest.ok_or(Error::Unsupported { function, lacks: "bus numbers within reach for its VFs" })?,
    ))
}

impl<S: ConfigSpace, C: Cache> BareMetal<S, C> {
    fn sriov(&self) -> Result<Option<Capability<'_, S>>, HalError> {
        let header = self.function.running_header()?;
        let sriov = Capability::of(header).filter(|sriov| sriov.total() != 0);
        if sriov.is_some() && self.function.found.log_function_bytes == 0 {
            return Err(HalError::Other {
                what: "the VFs have no addresses: use Board::scan_with_functions",
                code: 0,
            });
        }
        Ok(sriov)
    }

    /// Where an enabled VF is on the bus, and its BAR 0, for a hypervisor to hand on. They count from 1.
    pub fn virtual_function(&self, number: u16) -> Option<(PciAddress, Window)> {
        let (found, sriov) =
            (&self.function.found, self.sriov().ok()?.filter(|sriov| number <= sriov.enabled())?);
        let (address, bytes) =
            (sriov.address(number).filter(|_| number <= sriov.total())?, 1 << found.log_function_bytes);
        let offset = found.bytes + usize::from(number - 1) * bytes;
        Some((
            address,
            Window::new(found.cpu_address + offset, bytes).at_bus_address(found.bus_address + offset as u64),
        ))
    }
}

impl<S: ConfigSpace, C: Cache> SrIov for BareMetal<S, C> {
    fn most_virtual_functions(&self) -> Result<u16, HalError> {
        Ok(self.sriov()?.map_or(0, |sriov| sriov.total()))
    }

    fn start_virtual_functions(&self, count: u16) -> Result<(), HalError> {
        let sriov = self
            .sriov()?
            .filter(|sriov| count <= sriov.total() && (count == 0 || [0, count].contains(&sriov.enabled())));
        let sriov =
            sriov.ok_or(HalError::Other { what: "the function cannot go to that number of VFs", code: 0 })?;
        let pause = if sriov.enabled() == count {
            0
        } else if count == 0 {
            sriov.switch(false);
            STOP_MILLISECONDS
        } else {
            // A reset has cleared these.
            sriov.describe_system(&self.function.found);
            sriov.place_bar(first_bar(&self.function.found));
            sriov.write(COUNT, count.into());
            sriov.switch(true);
            START_MILLISECONDS
        };
        self.function.pause(pause, self.now);
        Ok(())
    }

    fn virtual_functions_ready(&self) -> Result<bool, HalError> {
        self.function.running_header()?;
        Ok(!self.function.is_pausing(STOP_MILLISECONDS, self.now))
    }
}
