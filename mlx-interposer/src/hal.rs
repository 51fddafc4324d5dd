//! The HAL that the driver is given.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::time::Duration;

use mlx_core::hal::{DeviceAddress, DmaKind, DmaMemory, Hal, HalError, Properties};
use mlx_hal_linux::barrier;
use mlx_regs::command::CommandEntry;
use mlx_regs::init::offset;
use mlx_sim::{Card, SimHal};

use crate::{Bus, Exchange};

/// Wraps the model's HAL. Its barriers and its doorbell store are those of `mlx_hal_linux::Vfio`.
///
/// With `GATED`, 64-bit doorbells reach the model until [`Bus::close_gate`], so that it can make connections first.
/// Each then costs a load and a branch more.
pub struct Interposer<const GATED: bool = false> {
    inner: SimHal,
    bus: Bus,
    commands: Mutex<Commands>,
}

struct Commands {
    /// The address of the command queue.
    queue: u64,
    rewrite: Box<dyn FnMut(&mut Exchange) + Send>,
}

impl Interposer {
    /// Stands before a card that finishes its work at once and has coherent packet memory, as it does by
    /// default. `rewrite` may change each reply.
    pub fn new(card: &Card, rewrite: impl FnMut(&mut Exchange) + Send + 'static) -> (Self, Bus) {
        Self::before(card, Box::new(rewrite))
    }
}

impl Interposer<true> {
    /// The same with an open gate, and replies as they are.
    pub fn gated(card: &Card) -> (Self, Bus) {
        Self::before(card, Box::new(|_| {}))
    }
}

impl<const GATED: bool> Interposer<GATED> {
    fn before(card: &Card, rewrite: Box<dyn FnMut(&mut Exchange) + Send>) -> (Self, Bus) {
        let (bus, commands) = (Bus::new(), Commands { queue: 0, rewrite });
        (Self { inner: card.hal(), bus: bus.clone(), commands: Mutex::new(commands) }, bus)
    }

    /// Going back to the saved state would lose a new allocation.
    fn check_not_frozen(&self) -> Result<(), HalError> {
        if self.bus.is_frozen() { Err(HalError::OutOfMemory { available: Some(0) }) } else { Ok(()) }
    }
}

impl Commands {
    /// Rewrites each reply before the doorbell write returns, so that the driver never sees the model's own.
    fn run(&mut self, bus: &Bus, slots: u32, ring: impl Fn(u32)) {
        for slot in (0..32).filter(|slot| slots >> slot & 1 != 0) {
            let address = self.queue + (slot * CommandEntry::SIZE) as u64;
            let mut exchange = Exchange::posted(bus, slot, address);
            if bus.is_frozen() {
                exchange.finished.set_ownership(false);
                exchange.output = vec![0; exchange.posted.outlen() as usize];
                bus.state().stand_in.iter_mut().for_each(|stand_in| (stand_in.answer)(&mut exchange));
                // SAFETY: the driver is still inside its write to the doorbell.
                unsafe { exchange.write_reply(bus, address) };
                bus.record(exchange);
                continue;
            }
            ring(1 << slot);
            exchange.read_reply(bus, address);
            // A command that the model holds back has no reply to rewrite.
            if !exchange.finished.ownership() {
                (self.rewrite)(&mut exchange);
                // SAFETY: the driver is still inside its write to the doorbell.
                unsafe { exchange.write_reply(bus, address) };
            }
            bus.record(exchange);
        }
    }
}

// SAFETY: memory, bus mastering and reset are the inner HAL's. So are the duties of each unsafe method,
// which every `unsafe` block below passes on unchanged.
unsafe impl<const GATED: bool> Hal for Interposer<GATED> {
    fn properties(&self) -> Properties {
        self.inner.properties()
    }

    unsafe fn read32(&self, offset: usize) -> u32 {
        // SAFETY: passed on.
        self.bus.register(offset).unwrap_or_else(|| unsafe { self.inner.read32(offset) })
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        // SAFETY: passed on; a command doorbell only one slot at a time.
        let write = |value| unsafe { self.inner.write32(offset, value) };
        let mut commands = self.commands.lock().expect("no earlier command panicked");
        match offset {
            offset::COMMAND_DOORBELL => return commands.run(&self.bus, value, write),
            offset::COMMAND_QUEUE_HIGH => commands.queue = u64::from(value) << 32,
            offset::COMMAND_QUEUE_LOW => commands.queue |= u64::from(value & !0xfff),
            _ if self.bus.is_frozen() => return,
            _ => {}
        }
        write(value);
    }

    #[inline(always)]
    unsafe fn write64(&self, offset: usize, value: u64) {
        if GATED && self.bus.is_gate_open() {
            std::hint::cold_path();
            // SAFETY: passed on.
            return unsafe { self.inner.write64(offset, value) };
        }
        // SAFETY: the word is ours, and only this thread uses its page.
        unsafe { self.bus.doorbell(offset).as_ptr().write_volatile(value.to_be()) }
    }

    fn allocate_dma(&self, layout: Layout, kind: DmaKind) -> Result<DmaMemory, HalError> {
        self.check_not_frozen()?;
        self.inner.allocate_dma(layout, kind).inspect(|&memory| self.bus.add_memory(memory, layout.size()))
    }

    unsafe fn free_dma(&self, memory: DmaMemory, layout: Layout, kind: DmaKind) {
        if self.bus.is_frozen() {
            return;
        }
        self.bus.remove_memory(memory.address);
        // SAFETY: passed on.
        unsafe { self.inner.free_dma(memory, layout, kind) }
    }

    fn allocate_private(&self, layout: Layout) -> Result<NonNull<u8>, HalError> {
        self.check_not_frozen()?;
        let pointer = self.inner.allocate_private(layout)?;
        self.bus.state().private.insert(pointer, layout.size());
        Ok(pointer)
    }

    unsafe fn free_private(&self, pointer: NonNull<u8>, layout: Layout) {
        if self.bus.is_frozen() {
            return;
        }
        self.bus.state().private.remove(&pointer);
        // SAFETY: passed on.
        unsafe { self.inner.free_private(pointer, layout) }
    }

    unsafe fn map(&self, _: NonNull<[u8]>) -> Result<DeviceAddress, HalError> {
        Err(HalError::Other { what: "an interposer serves only its own card's pools", code: 0 })
    }

    unsafe fn unmap(&self, _: NonNull<[u8]>, _: DeviceAddress) {}

    #[inline(always)]
    fn write_barrier(&self) {
        barrier::write();
    }

    #[inline(always)]
    fn read_barrier(&self) {
        barrier::read();
    }

    #[inline(always)]
    fn doorbell_barrier(&self) {
        barrier::doorbell();
    }

    fn now(&self) -> Duration {
        let frozen = self.bus.state().stand_in.as_mut().map(|stand_in| {
            stand_in.now += stand_in.tick;
            stand_in.now
        });
        frozen.unwrap_or_else(|| self.inner.now())
    }

    unsafe fn enable_bus_master(&self) -> Result<(), HalError> {
        // SAFETY: passed on.
        unsafe { self.inner.enable_bus_master() }
    }

    fn disable_bus_master(&self) -> Result<(), HalError> {
        self.inner.disable_bus_master()
    }

    fn start_reset(&self) -> Result<(), HalError> {
        self.inner.start_reset()
    }

    fn reset_finished(&self) -> Result<bool, HalError> {
        self.inner.reset_finished()
    }
}
