//! Walking the bus: numbering bridges, finding cards and placing their BARs.

use core::ops::Range;

use embedded_hal::delay::DelayNs;

use crate::config::{Header, register::*};
use crate::express::Express;
use crate::{ConfigSpace, Error, PciAddress, PinRoute, Window, sriov};

/// Bridges forward addresses in units of this.
const BRIDGE_UNIT: u64 = 1 << 20;
/// How many bridges deep the walk goes, which bounds its stack.
const DEEPEST: u8 = 8;
/// The initialisation segment ends within this, so a smaller BAR is not a ConnectX's.
const SMALLEST_BAR: u64 = 0x8000;
/// How long a scan waits for functions that are still starting, as Linux does for each.
const PATIENCE_MS: u32 = 60_000;

/// A function, with its BAR 0 in place.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Found {
    pub(crate) address: PciAddress,
    pub(crate) bus_address: u64,
    pub(crate) cpu_address: usize,
    pub(crate) bytes: usize,
    pub(crate) pin: Option<PinRoute>,
    /// Of the size of each VF's BAR 0, or 0 if they have no room.
    pub(crate) log_function_bytes: u8,
    /// Whether it tells its device that VFs may take any function number of its bus.
    pub(crate) announces_ari: bool,
}

impl Found {
    pub(crate) const NOTHING: Self = Self {
        address: PciAddress { bus: 0, device: 0, function: 0 },
        bus_address: 0,
        cpu_address: 0,
        bytes: 0,
        pin: None,
        log_function_bytes: 0,
        announces_ari: false,
    };
}

/// Fills `found`, or fails. With `FUNCTIONS`, each card's VFs get room too.
///
/// # Safety
///
/// As for [`Board::scan`](crate::Board::scan).
pub(crate) unsafe fn find<S: ConfigSpace, const FUNCTIONS: bool>(
    space: &S,
    window: Window,
    assigned: bool,
    found: &mut [Found],
    delay: &mut impl DelayNs,
) -> Result<(), Error> {
    let root = *space.buses().start();
    let mut walk = Walk::<_, _, FUNCTIONS> {
        space,
        window,
        assigned,
        delay,
        found,
        count: 0,
        last_bus: root,
        free: window.bus,
        patience_ms: PATIENCE_MS,
        not_ready: None,
    };
    walk.bus(root, None, 0)?;
    match (walk.found.len(), walk.count) {
        (needed, found) if found < needed => {
            Err(walk.not_ready.map_or(Error::NoCard { needed, found }, Error::NotReady))
        }
        _ => Ok(()),
    }
}

/// The ids that Linux 6.12 drives with mlx5_core, from ConnectX-4 on. The vendor's other functions
/// (ConnectX-3, bridges, a DPU's management interface) speak other protocols.
fn is_card(id: u32) -> bool {
    let connectx = matches!(id >> 16, 0x1013..=0x101f | 0x1021 | 0x1023 | 0x1025 | 0x1027 | 0x2101);
    let bluefield = matches!(id >> 16, 0xa2d2 | 0xa2d3 | 0xa2d6 | 0xa2dc | 0xa2df);
    id as u16 == 0x15b3 && (connectx || bluefield)
}

/// `unit` is a power of two. Past the last address, the result is one at which nothing fits.
fn align(address: u64, unit: u64) -> u64 {
    address.checked_add(unit - 1).map_or(u64::MAX, |end| end & !(unit - 1))
}

fn is_bridge(header: &Header<impl ConfigSpace>) -> bool {
    header.read(HEADER) >> 16 & 0x7f == 1
}

struct Walk<'a, S, D, const FUNCTIONS: bool> {
    space: &'a S,
    window: Window,
    assigned: bool,
    delay: &'a mut D,
    found: &'a mut [Found],
    count: usize,
    last_bus: u8,
    /// The first bus address of the window that nothing has yet.
    free: u64,
    patience_ms: u32,
    not_ready: Option<PciAddress>,
}

impl<S: ConfigSpace, D: DelayNs, const FUNCTIONS: bool> Walk<'_, S, D, FUNCTIONS> {
    /// `above` is the bridge that leads to the bus, if that is of PCI Express.
    fn bus(&mut self, bus: u8, above: Option<&Express<'_, S>>, depth: u8) -> Result<(), Error> {
        // Some root ports show the one device of their link under all 32 numbers.
        let devices = if above.is_some_and(Express::leads_to_a_link) { 1 } else { 32 };
        let mut slots = Slots::of(bus, devices);
        while let Some(header) = self.next_function(&mut slots) {
            // What an earlier stage gave out could clash with what is given out here.
            if !self.assigned {
                header.update_command(0, MEMORY_SPACE | BUS_MASTER);
                if is_bridge(&header) {
                    set_buses(&header, 0, 0);
                } else if header.capability(EXPRESS).is_some() {
                    sriov::stop_leftovers(&header, self.delay);
                }
            }
        }
        let (mut slots, owns_bridges) = (Slots::of(bus, devices), !self.assigned);
        while let Some(header) = self.next_function(&mut slots) {
            let match_payload = || match (Express::of(&header), above) {
                (Some(own), Some(bridge)) => own.match_payload(bridge, owns_bridges),
                _ => Ok(()),
            };
            let cards_before = self.count;
            if is_bridge(&header) {
                let matched = if owns_bridges { match_payload() } else { Ok(()) };
                self.bridge(&header, depth)?;
                for card in self.found.get_mut(cards_before..self.count).unwrap_or_default() {
                    // It matters only on the way to a card.
                    matched?;
                    card.pin = card.pin.map(|pin| pin.through(header.address.device));
                }
            } else if is_card(header.read(ID)) && self.count < self.found.len() {
                let mut card = self.card(&header)?;
                if FUNCTIONS {
                    let limit = *self.space.buses().end();
                    card.announces_ari = sriov::leads_ari_device(&header)
                        && above.is_some_and(|bridge| bridge.forward_all_functions(owns_bridges));
                    let (bytes, bus) = sriov::make_room(&header, &mut card, self.window, limit, self.delay)?;
                    (self.free, self.last_bus) = (self.free + bytes, self.last_bus.max(bus));
                }
                match_payload()?;
                if let Some(slot) = self.found.get_mut(self.count) {
                    *slot = card;
                }
                self.count += 1;
            }
        }
        Ok(())
    }

    /// The next function that answers, if need be once it has started.
    fn next_function(&mut self, slots: &mut Slots) -> Option<Header<S>> {
        loop {
            let address = slots.next()?;
            // SAFETY: the walk stays within the range of buses, and the caller of `find` vouches for the rest.
            let header = unsafe { Header::new(self.space, address) };
            while header.is_starting() {
                let Some(left) = self.patience_ms.checked_sub(10) else {
                    self.not_ready = Some(address);
                    break;
                };
                self.patience_ms = left;
                self.delay.delay_ns(10_000_000);
            }
            let is_present = header.is_present();
            if address.function == 0 && !(is_present && header.read(HEADER) & MULTI_FUNCTION != 0) {
                slots.skip_device();
            }
            if is_present {
                return Some(header);
            }
        }
    }

    fn bridge(&mut self, header: &Header<S>, depth: u8) -> Result<(), Error> {
        let limit = *self.space.buses().end();
        let express = Express::of(header);
        if self.assigned {
            let bus = (header.read(BRIDGE_BUSES) >> 8) as u8;
            let numbered = bus > header.address.bus && bus <= limit;
            return if numbered && depth < DEEPEST {
                self.bus(bus, express.as_ref(), depth + 1)
            } else {
                Ok(())
            };
        }
        if self.last_bus == limit || depth == DEEPEST {
            return match self.count < self.found.len() {
                true => {
                    Err(Error::Unsupported { function: header.address, lacks: "a bus number within reach" })
                }
                false => Ok(()),
            };
        }
        self.last_bus += 1;
        let (bus, cards_before) = (self.last_bus, self.count);
        set_buses(header, bus, limit);
        let start = self.align_free();
        express.iter().for_each(Express::show_retries);
        self.bus(bus, express.as_ref(), depth + 1)?;
        set_buses(header, bus, self.last_bus);
        let end = self.align_free();
        if self.count > cards_before { forward(header, start..end) } else { Ok(()) }
    }

    fn align_free(&mut self) -> u64 {
        self.free = align(self.free, BRIDGE_UNIT);
        self.free
    }

    fn card(&mut self, header: &Header<S>) -> Result<Found, Error> {
        let function = header.address;
        // While it is being sized, the BAR holds an address that belongs to something else.
        header.update_command(NO_INTX, MEMORY_SPACE | BUS_MASTER);
        let (kind, before) = (header.read(BAR_LOW) & 0b111, bar(header));
        if let Some(control) = header.capability(POWER).map(|power| power + POWER_CONTROL)
            && header.read(control) & POWER_STATE != 0
        {
            header.write(control, 0);
            self.delay.delay_ns(10_000_000);
        }
        set_bar(header, u64::MAX);
        let writable = bar(header);
        set_bar(header, before);
        let needed = writable & writable.wrapping_neg();
        if !header.is_present() {
            return Err(Error::Removed(function));
        }
        if kind != 0b100 || needed < SMALLEST_BAR {
            return Err(Error::Unsupported { function, lacks: "a 64-bit memory BAR 0 of a ConnectX's size" });
        }

        let aligned = align(self.free, needed);
        let bus_address = if self.assigned { before } else { aligned };
        let cpu_address = self.window.cpu_address(bus_address, needed).ok_or(if self.assigned {
            Error::BarOutsideWindow { function, address: before }
        } else {
            Error::BarDoesNotFit {
                function,
                needed,
                available: self.window.bus_end().saturating_sub(aligned),
            }
        })?;
        set_bar(header, bus_address);
        self.free = bus_address + needed;
        #[cfg(feature = "defmt")]
        defmt::debug!("found {}, with {=u64} bytes of registers at {=u64:#x}", function, needed, bus_address);
        let pin = (header.read(INTERRUPT) >> 8) as u8;
        let pin = matches!(pin, 1..=4).then_some(PinRoute { device: function.device, pin });
        Ok(Found {
            address: function,
            bus_address,
            cpu_address,
            bytes: needed as usize,
            pin,
            ..Found::NOTHING
        })
    }
}

/// The addresses of a bus that are yet to be tried.
struct Slots {
    bus: u8,
    /// Each is a device's number times 8, plus a function's.
    left: Range<u16>,
}

impl Slots {
    fn of(bus: u8, devices: u16) -> Self {
        Self { bus, left: 0..devices * 8 }
    }

    fn next(&mut self) -> Option<PciAddress> {
        let number = self.left.next()?;
        Some(PciAddress { bus: self.bus, device: (number / 8) as u8, function: (number % 8) as u8 })
    }

    fn skip_device(&mut self) {
        self.left.start = self.left.start.next_multiple_of(8);
    }
}

pub(crate) fn bar(header: &Header<impl ConfigSpace>) -> u64 {
    u64::from(header.read(BAR_HIGH)) << 32 | u64::from(header.read(BAR_LOW) & !0xf)
}

pub(crate) fn set_bar(header: &Header<impl ConfigSpace>, address: u64) {
    header.write(BAR_LOW, address as u32);
    header.write(BAR_HIGH, (address >> 32) as u32);
}

fn set_buses(bridge: &Header<impl ConfigSpace>, first: u8, last: u8) {
    let latency = (bridge.read(BRIDGE_BUSES) >> 24) as u8;
    bridge.write(BRIDGE_BUSES, u32::from_le_bytes([bridge.address.bus, first, last, latency]));
}

/// Makes a bridge pass `range` down, and DMA up.
fn forward(bridge: &Header<impl ConfigSpace>, range: Range<u64>) -> Result<(), Error> {
    /// A base above its limit.
    const CLOSED: u32 = 0x0000_fff0;
    let last = range.end - 1;
    let open = (range.start as u32 >> 16 & 0xfff0) | (last as u32 & 0xfff0_0000);
    // Only the prefetchable window reaches above 4 GiB.
    let high = last >> 32 != 0;
    if high && bridge.read(BRIDGE_PREFETCH) & 0xf != 1 {
        return Err(Error::Unsupported { function: bridge.address, lacks: "a window above 4 GiB" });
    }
    bridge.write(BRIDGE_MEMORY, if high { CLOSED } else { open });
    bridge.write(BRIDGE_PREFETCH, if high { open } else { CLOSED });
    bridge.write(BRIDGE_PREFETCH_BASE_HIGH, (range.start >> 32) as u32);
    bridge.write(BRIDGE_PREFETCH_LIMIT_HIGH, (last >> 32) as u32);
    bridge.update_command(MEMORY_SPACE | BUS_MASTER, 0);
    Ok(())
}
