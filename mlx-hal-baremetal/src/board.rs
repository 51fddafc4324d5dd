//! The facts of a board, and the cards found on it.

use core::time::Duration;

use embedded_hal::delay::DelayNs;

use crate::function::{Function, Interrupts};
use crate::scan::{self, Found};
use crate::{Arena, BareMetal, Cache, Coherent, ConfigSpace, Ecam, Error, Message, PciAddress};

/// A range of addresses that the CPU and the PCI bus both reach, perhaps at an offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Window {
    pub(crate) cpu: usize,
    pub(crate) bus: u64,
    pub(crate) bytes: usize,
}

impl Window {
    /// `bytes` at the CPU's `address`, which the bus knows by the same address.
    pub const fn new(address: usize, bytes: usize) -> Self {
        Self { cpu: address, bus: address as u64, bytes }
    }

    /// The bus knows the window's first byte by this address instead.
    #[must_use]
    pub const fn at_bus_address(self, address: u64) -> Self {
        Self { bus: address, ..self }
    }

    pub(crate) fn bus_end(&self) -> u64 {
        self.bus + self.bytes as u64
    }

    pub(crate) fn bus_address(&self, cpu: usize, bytes: usize) -> Option<u64> {
        let offset = cpu.checked_sub(self.cpu)?;
        (bytes <= self.bytes.checked_sub(offset)?).then(|| self.bus + offset as u64)
    }

    pub(crate) fn cpu_address(&self, bus: u64, bytes: u64) -> Option<usize> {
        let offset = bus.checked_sub(self.bus)?;
        (bytes <= (self.bytes as u64).checked_sub(offset)?).then(|| self.cpu + offset as usize)
    }

    #[inline(always)]
    fn is_sound(&self) -> bool {
        (self.cpu as u64 | self.bus).is_multiple_of(4096)
            && self.cpu.checked_add(self.bytes.saturating_sub(1)).is_some()
            && self.bus.checked_add(self.bytes as u64).is_some()
    }
}

/// Everything that differs from one board to the next.
#[derive(Clone, Debug)]
pub struct Board<S = Ecam, C = Coherent> {
    pub(crate) config_space: S,
    pub(crate) register_window: Window,
    pub(crate) assigned: bool,
    pub(crate) memory: Memory,
    pub(crate) cache: C,
    pub(crate) now: fn() -> Duration,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Memory {
    pub(crate) coherent: &'static Arena,
    pub(crate) cached: &'static Arena,
    pub(crate) private: &'static Arena,
    pub(crate) dma_window: Window,
}

impl<S: ConfigSpace> Board<S> {
    /// A board whose DMA is coherent and uses the CPU's addresses.
    ///
    /// BARs go into `register_window`. `dma` holds what the card reaches, and `private` the driver's
    /// own books. `now` is the time since any fixed moment.
    pub const fn new(
        config_space: S,
        register_window: Window,
        dma: &'static Arena,
        private: &'static Arena,
        now: fn() -> Duration,
    ) -> Self {
        let memory = Memory { coherent: dma, cached: dma, private, dma_window: Window::new(0, usize::MAX) };
        Self { config_space, register_window, assigned: false, memory, cache: Coherent, now }
    }

    /// DMA is not coherent. Packet buffers and firmware pages come from `cached`, and `cache` keeps
    /// them in step. The arena given as `dma` then holds only rings and mailboxes, and must be
    /// mapped uncached.
    pub fn not_coherent<C: Cache>(self, cached: &'static Arena, cache: C) -> Board<S, C> {
        let Self { config_space, register_window, assigned, memory, now, cache: Coherent } = self;
        Board { config_space, register_window, assigned, memory: Memory { cached, ..memory }, cache, now }
    }
}

impl<S: ConfigSpace, C: Cache> Board<S, C> {
    /// The card reaches memory only through this window, and at its bus addresses.
    #[must_use]
    pub fn dma_window(mut self, window: Window) -> Self {
        self.memory.dma_window = window;
        self
    }

    /// An earlier boot stage has numbered the buses and placed the BARs. The scan keeps them, and
    /// writes to nothing but the functions that it returns.
    #[must_use]
    pub fn already_assigned(mut self) -> Self {
        self.assigned = true;
        self
    }

    /// Finds the first `N` ConnectX functions, and stops whatever DMA an earlier stage left them doing.
    /// A card with two ports is two functions.
    ///
    /// Unless the bus is [`already_assigned`](Self::already_assigned), this takes it over: it numbers
    /// the buses, places each BAR 0, opens the bridges on the way, and switches other functions off.
    /// It gives each card the Max Payload Size of its bridge. It waits 10 ms to wake a sleeping function, and
    /// up to a minute in all for those that say that they are still starting.
    ///
    /// # Safety
    ///
    /// - The description is true. Configuration space and the register window are mapped as device
    ///   memory that keeps writes in order; the arenas are as coherent as was said; the
    ///   [`ConfigSpace`], the [`Cache`] and the clock do what they describe.
    /// - Nothing else drives a function that the scan writes to, now or while its [`Card`] or
    ///   [`BareMetal`] lives. The description stays true while an [`InterruptPin`](crate::InterruptPin) is in use.
    pub unsafe fn scan<const N: usize>(self, delay: &mut impl DelayNs) -> Result<[Card<S, C>; N], Error> {
        // SAFETY: the caller's promise.
        unsafe { self.find::<N, false>(delay) }
    }

    /// The same, with addresses and bus numbers for all the VFs that each card can have. Their BARs follow the card's.
    ///
    /// # Safety
    ///
    /// As for [`scan`](Self::scan).
    pub unsafe fn scan_with_functions<const N: usize>(
        self,
        delay: &mut impl DelayNs,
    ) -> Result<[Card<S, C>; N], Error> {
        if self.assigned {
            return Err(Error::Board("there is no room for VFs on a bus that an earlier stage has set up"));
        }
        // SAFETY: the caller's promise.
        unsafe { self.find::<N, true>(delay) }
    }

    /// # Safety
    ///
    /// As for [`scan`](Self::scan).
    #[inline(always)]
    unsafe fn find<const N: usize, const FUNCTIONS: bool>(
        self,
        delay: &mut impl DelayNs,
    ) -> Result<[Card<S, C>; N], Error> {
        self.check()?;
        let mut found = [Found::NOTHING; N];
        // SAFETY: the caller vouches for the bus.
        unsafe {
            scan::find::<_, FUNCTIONS>(
                &self.config_space,
                self.register_window,
                self.assigned,
                &mut found,
                delay,
            )
        }?;
        let card = |index| Card { board: self.clone(), found: *found.get(index).unwrap_or(&Found::NOTHING) };
        Ok(core::array::from_fn(card))
    }

    #[inline(always)] // A board is mostly constants, which the compiler can check.
    fn check(&self) -> Result<(), Error> {
        let Memory { coherent, cached, dma_window, .. } = self.memory;
        let reachable = |arena: &Arena| dma_window.bus_address(arena.start(), arena.capacity()).is_some();
        Err(Error::Board(if !self.register_window.is_sound() || !dma_window.is_sound() {
            "a window is not aligned to 4096, or runs past the last address"
        } else if !reachable(coherent) || !reachable(cached) {
            "a DMA arena lies outside the DMA window"
        } else if !self.cache.line().is_power_of_two() || self.cache.line() > 4096 {
            "the cache line is not a power of two up to 4096"
        } else if self.config_space.buses().is_empty() {
            "the range of buses is empty"
        } else {
            return Ok(());
        }))
    }
}

/// A ConnectX function that a scan found, and that nothing drives yet.
#[derive(Debug)]
pub struct Card<S = Ecam, C = Coherent> {
    board: Board<S, C>,
    found: Found,
}

impl<S: ConfigSpace, C: Cache> Card<S, C> {
    /// Where it is. Some interrupt controllers need this to make a [`Message`].
    pub fn address(&self) -> PciAddress {
        self.found.address
    }

    /// Makes the HAL, with an MSI-X vector for each message. With none, the driver can only be polled.
    pub fn open(self, interrupts: &'static [Message]) -> Result<BareMetal<S, C>, Error> {
        self.open_with(Interrupts::Messages(interrupts))
    }

    /// Makes the HAL for a board that has no MSI controller. There is one vector, 0, which is the card's
    /// [INTx pin](BareMetal::interrupt_pin).
    pub fn open_with_pin(self) -> Result<BareMetal<S, C>, Error> {
        let lacks = Error::Unsupported { function: self.found.address, lacks: "an INTx pin" };
        self.found.pin.ok_or(lacks).and_then(|_| self.open_with(Interrupts::Pin))
    }

    fn open_with(self, interrupts: Interrupts) -> Result<BareMetal<S, C>, Error> {
        let Board { config_space, memory, cache, now, .. } = self.board;
        // SAFETY: only a scan makes a `Card`, one for each function, and its caller vouched for the rest.
        let function = unsafe { Function::new(&config_space, self.found, interrupts) }?;
        Ok(BareMetal { function, memory, cache, now })
    }
}
