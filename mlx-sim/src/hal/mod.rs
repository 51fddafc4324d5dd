//! A platform for a driver that runs in the same process as the model.

mod cache;
mod memory;

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use embedded_hal::delay::DelayNs;
use mlx_core::hal::{DeviceAddress, DmaKind, DmaMemory, Hal, HalError, Properties, SrIov};

pub use self::memory::Allocations;
pub(crate) use self::memory::Platform;
use crate::fault::Occasion;
use crate::model::Model;
use crate::{Card, Fault, Violation, pci};

/// How far each look at the clock moves it, so that a driver that only polls still sees time pass.
const TICK: Duration = Duration::from_micros(10);

/// A [`DelayNs`] that advances a card's clock instead of sleeping.
#[derive(Clone, Debug)]
pub struct Delay(pub(crate) Card);

impl DelayNs for Delay {
    fn delay_ns(&mut self, nanoseconds: u32) {
        self.0.advance(Duration::from_nanos(nanoseconds.into()));
    }
}

/// The [`Hal`] of a modelled card, from [`Card::hal`].
#[derive(Debug)]
pub struct SimHal {
    card: Card,
    /// Which of the card's platforms this is. Only the latest reaches it.
    generation: u64,
    properties: Properties,
}

impl SimHal {
    pub(crate) fn new(card: &Card) -> Self {
        card.act(|model| {
            let platform = &card.side.platform;
            model.bus.memory = Some(platform.clone());
            set_command(model, model.bus.master);

            let mut properties =
                Properties::new(model.role.device_id(model.profile), model.bar_bytes() as usize);
            let vectors = model.role.vectors();
            properties.interrupt_vectors = model.options.interrupt_vectors.unwrap_or(vectors).min(vectors);
            properties.atomic_doorbells = model.options.atomic_doorbells;
            properties.cache_line = model.options.ethernet.cache_line;
            properties.write_combining = model.options.write_combining;
            let generation = platform.generation.fetch_add(1, Ordering::Relaxed) + 1;
            Self { card: card.clone(), generation, properties }
        })
    }

    fn platform(&self) -> &Platform {
        &self.card.side.platform
    }

    fn drive<T>(&self, access: impl FnOnce(&mut Model) -> T) -> Result<T, HalError> {
        self.card.act(|model| {
            let live = self.platform().generation.load(Ordering::Relaxed) == self.generation;
            if live && !model.faults.removed { Ok(access(model)) } else { Err(HalError::Removed) }
        })
    }

    /// A write to a card that is gone is lost.
    fn post(&self, offset: usize, bytes: &[u8], flush: bool) {
        let _ = self.drive(|model| {
            model.write_bar(offset as u64, bytes);
            if flush {
                model.flush_doorbell();
            }
        });
    }

    fn may_allocate(&self) -> Result<(), HalError> {
        let fails = self.card.act(|model| {
            model.reach(Occasion::Allocation);
            model.faults.strikes(Fault::OutOfMemory)
        });
        if fails { Err(HalError::OutOfMemory { available: Some(0) }) } else { Ok(()) }
    }

    fn expect_known(&self, known: bool, pointer: NonNull<u8>) {
        if !known {
            self.card.act(|model| model.bus.violate(Violation::BadFree { pointer: pointer.addr().get() }));
        }
    }
}

fn set_command(model: &mut Model, master: bool) {
    model.write_config(pci::COMMAND, &[pci::MEMORY_ENABLE | if master { pci::BUS_MASTER } else { 0 }]);
}

// SAFETY: a later platform cuts this one off from the card, so one drives it at a time. Memory comes from
// the global allocator, zeroed, and goes back only when it is freed. The model reaches memory only
// through `Platform`, only while it is bus master, and only under the lock that a reset takes too.
unsafe impl Hal for SimHal {
    fn properties(&self) -> Properties {
        self.properties
    }

    unsafe fn read32(&self, offset: usize) -> u32 {
        let mut word = [0xff; 4];
        // A card that is gone leaves the ones.
        let _ = self.drive(|model| model.read_bar(offset as u64, &mut word));
        u32::from_be_bytes(word)
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        self.post(offset, &value.to_be_bytes(), false);
    }

    unsafe fn write64(&self, offset: usize, value: u64) {
        let bytes = value.to_be_bytes();
        if self.properties.atomic_doorbells {
            self.post(offset, &bytes, true);
        } else {
            self.post(offset, &bytes[..4], false);
            self.post(offset + 4, &bytes[4..], true);
        }
    }

    unsafe fn write_blocks(&self, offset: usize, blocks: &[[u8; 64]]) {
        self.platform().blue_flames.fetch_add(1, Ordering::Relaxed);
        let _ = self.drive(|model| {
            let pieces = (offset as u64..).step_by(8).zip(blocks.as_flattened().chunks(8));
            pieces.for_each(|(offset, piece)| model.write_bar(offset, piece));
            model.flush_doorbell();
        });
    }

    fn allocate_dma(&self, layout: Layout, kind: DmaKind) -> Result<DmaMemory, HalError> {
        self.may_allocate()?;
        self.platform().allocate_dma(layout, kind)
    }

    unsafe fn free_dma(&self, memory: DmaMemory, layout: Layout, kind: DmaKind) {
        self.card.check_released(memory.address.0, layout.size());
        self.expect_known(self.platform().free_dma(memory, layout, kind), memory.pointer);
    }

    fn allocate_private(&self, layout: Layout) -> Result<NonNull<u8>, HalError> {
        self.may_allocate()?;
        self.platform().allocate_private(layout)
    }

    unsafe fn free_private(&self, pointer: NonNull<u8>, layout: Layout) {
        self.expect_known(self.platform().free_private(pointer, layout), pointer);
    }

    unsafe fn map(&self, memory: NonNull<[u8]>) -> Result<DeviceAddress, HalError> {
        self.may_allocate()?;
        self.platform().map(memory)
    }

    unsafe fn unmap(&self, memory: NonNull<[u8]>, address: DeviceAddress) {
        self.card.check_released(address.0, memory.len());
        self.expect_known(self.platform().unmap(memory, address), memory.cast());
    }

    fn write_barrier(&self) {
        fence(Ordering::Release);
    }

    fn read_barrier(&self) {
        fence(Ordering::Acquire);
    }

    fn doorbell_barrier(&self) {
        fence(Ordering::SeqCst);
    }

    unsafe fn clean(&self, memory: NonNull<[u8]>) {
        // SAFETY: the caller owns these lines.
        unsafe { cache::clean(memory) }
    }

    unsafe fn invalidate(&self, memory: NonNull<[u8]>) {
        // SAFETY: the caller owns these lines.
        unsafe { cache::invalidate(memory) }
    }

    fn now(&self) -> Duration {
        self.card.act(|model| {
            model.advance(TICK);
            model.now
        })
    }

    unsafe fn enable_bus_master(&self) -> Result<(), HalError> {
        self.drive(|model| set_command(model, true))
    }

    fn disable_bus_master(&self) -> Result<(), HalError> {
        self.drive(|model| set_command(model, false))
    }

    fn start_reset(&self) -> Result<(), HalError> {
        self.drive(Model::reset)
    }

    fn reset_finished(&self) -> Result<bool, HalError> {
        self.drive(|model| {
            model.advance(TICK);
            let finished = model.now >= model.reset_until;
            if finished {
                set_command(model, model.bus.master);
            }
            finished
        })
    }
}

impl SrIov for SimHal {
    fn most_virtual_functions(&self) -> Result<u16, HalError> {
        self.drive(|model| model.config.most_functions())
    }

    fn start_virtual_functions(&self, count: u16) -> Result<(), HalError> {
        self.drive(|model| {
            model.write_config(pci::SR_IOV_COUNT, &count.to_le_bytes());
            model.write_config(pci::SR_IOV_CONTROL, &[if count == 0 { 0 } else { pci::SR_IOV_ON }]);
            let refusal = HalError::Other { what: "the function cannot go to that number of VFs", code: 0 };
            if model.config.virtual_functions() == count { Ok(()) } else { Err(refusal) }
        })?
    }

    fn virtual_functions_ready(&self) -> Result<bool, HalError> {
        self.drive(|_| true)
    }
}

impl Card {
    /// The requests that came through the in-process platform whole, with their doorbells (BlueFlame).
    pub fn blue_flames(&self) -> u64 {
        self.side.platform.blue_flames.load(Ordering::Relaxed)
    }
}
