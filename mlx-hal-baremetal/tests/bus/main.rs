//! Discovery, set-up, reset and memory, against a configuration space in memory.

mod fake;
mod link;
mod sriov;

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use embedded_hal::delay::DelayNs;
use fake::{Bus, EXPRESS, Function, MSIX, POWER, Sleep, now};
use mlx_core::hal::{DmaKind, Hal, HalError};
use mlx_hal_baremetal::{Arena, BareMetal, Board, Cache, Error, Message, PciAddress, Window, arena};

const MIB: u64 = 1 << 20;
const FIRST: PciAddress = PciAddress { bus: 0, device: 0, function: 0 };
// SAFETY: the fake cards write nothing.
const MESSAGES: &[Message] = unsafe { &[Message::new(0x1_0802_0040, 80), Message::new(0x40, 81)] };
static UNUSED: Arena = arena!(4096);

/// Host memory that stands in for the register window.
struct Registers(usize);

impl Registers {
    fn new() -> Self {
        let memory = vec![0u8; 129 << 20].leak();
        Self(memory.as_mut_ptr().expose_provenance().next_multiple_of(4096))
    }

    fn board(&self, bus: &Bus, bus_address: u64, bytes: u64) -> Board<Bus> {
        Board::new(
            bus.clone(),
            Window::new(self.0, bytes as usize).at_bus_address(bus_address),
            &UNUSED,
            &UNUSED,
            now,
        )
    }

    fn words(&self, offset: usize) -> *mut [u32; 4] {
        std::ptr::with_exposed_provenance_mut(self.0 + offset)
    }

    fn read(&self, offset: usize) -> [u32; 4] {
        // SAFETY: the tests keep within the leaked memory.
        unsafe { self.words(offset).read() }.map(u32::from_le)
    }

    fn write(&self, offset: usize, words: [u32; 4]) {
        // SAFETY: as above.
        unsafe { self.words(offset).write(words.map(u32::to_le)) }
    }
}

fn open<const N: usize, C: Cache>(
    board: Board<Bus, C>,
    messages: &'static [Message],
) -> Result<Vec<BareMetal<Bus, C>>, Error> {
    // SAFETY: the bus is fake, and the window is leaked memory.
    unsafe { board.scan::<N>(&mut Sleep) }?.into_iter().map(|card| card.open(messages)).collect()
}

fn one(card: Function, messages: &'static [Message]) -> Result<(BareMetal<Bus>, Bus, Registers), Error> {
    let (bus, registers) = (Bus::new([card]), Registers::new());
    let hal = open::<1, _>(registers.board(&bus, 0x80_0000_0000, 64 * MIB), messages)?.remove(0);
    Ok((hal, bus, registers))
}

fn refusal<const N: usize>(bus: &Bus, bus_address: u64, bytes: u64) -> Error {
    open::<N, _>(Registers::new().board(bus, bus_address, bytes), &[]).err().unwrap()
}

#[test]
fn places_the_bar_and_reaches_it_big_endian() {
    let (bus, registers) = (Bus::new([Function::card(32 * MIB).at(None, 31, 0)]), Registers::new());
    let hal = open::<1, _>(registers.board(&bus, 0x1100_0000, 48 * MIB), &[]).unwrap().remove(0);
    assert_eq!(bus.functions()[0].bar(), 0x1200_0000);
    assert_eq!(bus.functions()[0].get(4) & 6, 2);
    let properties = hal.properties();
    assert_eq!(
        (properties.device_id, properties.register_bytes, properties.interrupt_vectors),
        (0x1015, 32 << 20, 0)
    );
    // SAFETY: within the BAR.
    unsafe {
        hal.write32(4, 0x0102_0304);
        hal.write64(8, 0x0506_0708_090a_0b0c);
        assert_eq!(hal.read32(12), 0x090a_0b0c);
    }
    assert_eq!(registers.read(16 << 20), [0, 0x0403_0201, 0x0807_0605, 0x0c0b_0a09]);
}

#[test]
fn no_card_is_an_error() {
    let connectx3 = Function::other(0x1003_15b3);
    let lookalike = Function::other(0x1015_8086).at(None, 1, 0);
    for bus in [Bus::new([]), Bus::new([connectx3, lookalike, Function::bridge(4).at(None, 2, 0)])] {
        assert_eq!(refusal::<1>(&bus, 0, 64 * MIB), Error::NoCard { needed: 1, found: 0 });
    }
    let aliased = Bus::new([Function::bridge(4), Function::card(MIB).at(Some(0), 0, 0)]);
    assert_eq!(refusal::<2>(&aliased, 0, 64 * MIB), Error::NoCard { needed: 2, found: 1 });
}

#[test]
fn a_bar_that_does_not_fit_is_an_error_and_leaves_the_card_off() {
    for (bar, start, bytes, available) in [
        (32 * MIB, 0, 32 * MIB - 4096, 32 * MIB - 4096),
        (32 * MIB, MIB, 32 * MIB, MIB),
        (1 << 63, MIB, 64 * MIB, 0),
        (32 * MIB, 0u64.wrapping_sub(2 * MIB), MIB, 0),
    ] {
        let bus = Bus::new([Function::card(bar).left(4, 0x10_0006)]);
        assert_eq!(
            refusal::<1>(&bus, start, bytes),
            Error::BarDoesNotFit { function: FIRST, needed: bar, available }
        );
        assert_eq!(bus.functions()[0].get(4) & 6, 0);
    }
}

#[test]
fn opens_the_way_through_a_switch_to_both_ports() {
    for (base, memory, prefetch, high) in
        [(0x4000_0000, 0x43f0_4000, 0x0001_fff1, 0), (0x80_4000_0000, 0x0000_fff0, 0x43f1_4001, 0x80)]
    {
        let bus = Bus::new([
            Function::bridge(4).at(None, 1, 0),
            Function::bridge(5).at(Some(0), 0, 0),
            Function::bridge(6).at(Some(1), 0, 0),
            Function::bridge(6).at(Some(1), 8, 0),
            Function::card(32 * MIB).at(Some(3), 0, 0),
            Function::card(32 * MIB).at(Some(3), 0, 1),
            Function::bridge(4).at(None, 2, 0).left(0x18, 0x04_01_00).left(4, 0x10_0006),
        ]);
        let _hals = open::<2, _>(Registers::new().board(&bus, base, 128 * MIB), &[]).unwrap();
        let functions = bus.functions();
        assert_eq!(
            [0, 1, 2, 3, 6].map(|at| functions[at].get(0x18)),
            [0x040100, 0x040201, 0x030302, 0x040402, 0x050500]
        );
        assert_eq!([functions[4].bar(), functions[5].bar()], [base, base + 32 * MIB]);
        for bridge in [0, 1, 3] {
            assert_eq!(
                [0x20, 0x24, 0x28, 0x2c].map(|at| functions[bridge].get(at)),
                [memory, prefetch, high, high]
            );
        }
        assert_eq!([0, 1, 2, 3, 6].map(|at| functions[at].get(4) & 6), [6, 6, 0, 6, 0]);
    }
}

#[test]
fn names_a_bridge_that_cannot_reach_the_card() {
    let card = Function::card(MIB).at(Some(0), 0, 0);
    let mut bus = Bus::new([Function::bridge(4).with(0x24, 0, 0xfff0_fff0), card]);
    assert_eq!(refusal::<1>(&bus, 1 << 32, MIB).to_string(), "00:00.0 lacks a window above 4 GiB");
    bus.last_bus = 0;
    assert_eq!(refusal::<1>(&bus, 0, MIB).to_string(), "00:00.0 lacks a bus number within reach");
    let chain: Vec<_> = (0..20usize).map(|at| Function::bridge(5).at(at.checked_sub(1), 0, 0)).collect();
    assert_eq!(refusal::<1>(&Bus::new(chain), 0, MIB).to_string(), "08:00.0 lacks a bus number within reach");
}

#[test]
fn keeps_what_an_earlier_stage_assigned() {
    let running = Function::card(MIB).left(0x10, 0x4020_000c).left(4, 0x10_0006);
    let bus = Bus::new([
        Function::other(0x0010_1b36).left(4, 0x10_0006),
        Function::bridge(4).at(None, 1, 0).left(0x18, 0x07_07_00),
        running.clone().at(Some(1), 0, 0),
        running.at(Some(1), 0, 1),
    ]);
    let registers = Registers::new();
    let hal =
        open::<1, _>(registers.board(&bus, 0x4000_0000, 4 * MIB).already_assigned(), &[]).unwrap().remove(0);
    registers.write(2 << 20, [1; 4]);
    // SAFETY: within the BAR.
    assert_eq!(unsafe { hal.read32(0) }, 1 << 24);
    assert_eq!([0, 1, 3].map(|at| bus.functions()[at].writes), [0; 3]);
    assert_eq!(bus.functions()[2].get(4) & 6, 2);
    drop(hal);
    assert_eq!(
        open::<1, _>(registers.board(&bus, 0x4000_0000, 2 * MIB).already_assigned(), &[]).err(),
        Some(Error::BarOutsideWindow { function: PciAddress { bus: 7, ..FIRST }, address: 0x4020_0000 })
    );
}

#[test]
fn wakes_a_sleeping_function() {
    let start = now();
    let (_hal, bus, _) = one(Function::card(MIB).left(POWER + 4, 3), &[]).unwrap();
    assert_eq!((bus.functions()[0].get(POWER + 4), now() - start), (0, Duration::from_millis(10)));
}

#[test]
fn refuses_a_function_that_lacks_something() {
    let card = || Function::card(MIB);
    for (card, lacks) in [
        (card().with(0x10, 0x6, 0xfff0_0000), "a 64-bit memory BAR 0 of a ConnectX's size"),
        (card().with(0x10, 0xc, 0).with(0x14, 0, 0), "a 64-bit memory BAR 0 of a ConnectX's size"),
        (card().with(EXPRESS + 4, 0, 0), "function-level reset"),
        (card().with(EXPRESS, 0x6000, 0), "function-level reset"),
        (card().with(MSIX + 4, 0x2002, 0), "an MSI-X table within BAR 0"),
        (card().with(MSIX + 4, 0xf_fc08, 0), "an MSI-X table within BAR 0"),
    ] {
        assert_eq!(one(card, MESSAGES).err(), Some(Error::Unsupported { function: FIRST, lacks }));
    }
    let one_vector = card().with(MSIX, 0x4011, 0xc000_0000);
    assert_eq!(one(one_vector, MESSAGES).err(), Some(Error::TooFewVectors { needed: 2, available: 1 }));
}

#[test]
fn a_reset_restores_all_but_bus_mastering() {
    let card = Function::card(32 * MIB).left(EXPRESS + 8, 0x593f).left(EXPRESS + 0x28, 6);
    let (hal, bus, registers) = one(card, MESSAGES).unwrap();
    let state = || {
        let words = [4, 0x10, 0x14, EXPRESS + 8, EXPRESS + 0x28, MSIX].map(|at| bus.functions()[0].get(at));
        (words, [0, 1, 2, 63].map(|vector| registers.read(0x2000 + 16 * vector)))
    };
    let before = state();
    assert_eq!(before.0[5] >> 30, 0b10);
    assert_eq!(before.1, [[0x0802_0040, 1, 80, 0], [0x40, 0, 81, 0], [0, 0, 0, 1], [0, 0, 0, 1]]);
    // SAFETY: the fake does no DMA.
    unsafe { hal.enable_bus_master() }.unwrap();

    hal.start_reset().unwrap();
    (0..64).for_each(|vector| registers.write(0x2000 + 16 * vector, [0, 0, 0, 1]));
    Sleep.delay_ms(99);
    assert_eq!(hal.reset_finished(), Ok(false));
    // SAFETY: as above.
    assert!(unsafe { hal.enable_bus_master() }.is_err());
    Sleep.delay_ms(2);
    bus.functions()[0].set(0, 0xffff_0001);
    assert_eq!(hal.reset_finished(), Ok(false));
    bus.functions()[0].set(0, 0x1015_15b3);
    assert_eq!(hal.reset_finished(), Ok(true));
    assert_eq!(bus.functions()[0].resets.len(), 1);
    assert_eq!(state(), before);
}

#[test]
fn the_wait_after_a_reset_counts_from_when_the_function_got_it() {
    let (hal, bus, _) = one(Function::card(MIB), &[]).unwrap();
    bus.functions()[0].reset_delay_ms = 90;
    hal.start_reset().unwrap();
    Sleep.delay_ms(99);
    assert_eq!(hal.reset_finished(), Ok(false));
    Sleep.delay_ms(2);
    assert_eq!(hal.reset_finished(), Ok(true));
}

#[test]
fn a_reset_waits_a_while_for_pending_reads() {
    let (hal, bus, _) = one(Function::card(MIB).left(EXPRESS + 8, 1 << 21), &[]).unwrap();
    let start = now();
    hal.start_reset().unwrap();
    while !hal.reset_finished().unwrap() {
        assert!(now() - start < Duration::from_secs(1));
        Sleep.delay_ms(1);
    }
    assert_eq!(bus.functions()[0].resets, [start + Duration::from_millis(101)]);
}

#[test]
fn bus_mastering_is_checked_and_ends_on_drop() {
    let (hal, bus, _) = one(Function::card(MIB), &[]).unwrap();
    // SAFETY: the fake does no DMA.
    unsafe { hal.enable_bus_master() }.unwrap();
    bus.functions()[0].absent = true;
    assert_eq!(
        (hal.disable_bus_master(), hal.start_reset()),
        (Err(HalError::Removed), Err(HalError::Removed))
    );
    bus.functions()[0].absent = false;
    assert_eq!(bus.functions()[0].get(4) & 4, 4);
    drop(hal);
    assert_eq!(bus.functions()[0].get(4) & 4, 0);

    let (stuck, ..) = one(Function::card(MIB).with(4, 0x10_0004, 2), &[]).unwrap();
    assert!(matches!(stuck.disable_bus_master(), Err(HalError::Other { .. })));
}

#[derive(Clone, Default)]
struct Recorder(Arc<Mutex<Vec<(&'static str, usize)>>>);

impl Cache for Recorder {
    fn line(&self) -> usize {
        128
    }

    unsafe fn clean(&self, memory: NonNull<[u8]>) {
        self.0.lock().unwrap().push(("clean", memory.len()));
    }

    unsafe fn invalidate(&self, memory: NonNull<[u8]>) {
        self.0.lock().unwrap().push(("invalidate", memory.len()));
    }
}

#[test]
fn memory_is_zeroed_translated_and_flushed() {
    static RINGS: Arena = arena!(4096);
    static CACHED: Arena = arena!(8192);
    const OFFSET: u64 = 1 << 60;
    let (bus, registers, cache) = (Bus::new([Function::card(MIB)]), Registers::new(), Recorder::default());
    let board = Board::new(bus, Window::new(registers.0, 1 << 20).at_bus_address(0), &RINGS, &UNUSED, now)
        .dma_window(Window::new(4096, usize::MAX >> 1).at_bus_address(OFFSET + 4096))
        .not_coherent(&CACHED, cache.clone());
    let hal = open::<1, _>(board, &[]).unwrap().remove(0);
    assert_eq!(hal.properties().cache_line, 128);

    let layout = Layout::new::<[u8; 130]>();
    for (kind, arena) in
        [(DmaKind::Coherent, &RINGS), (DmaKind::Packets, &CACHED), (DmaKind::Firmware, &CACHED)]
    {
        let memory = hal.allocate_dma(layout, kind).unwrap();
        assert_eq!(memory.address.0, memory.pointer.addr().get() as u64 + OFFSET);
        assert_eq!(arena.capacity() - arena.available(), 256);
        // SAFETY: it was just allocated, and is freed last.
        unsafe {
            assert_eq!(memory.pointer.cast::<[u8; 130]>().replace([0xff; 130]), [0; 130]);
            assert_eq!(hal.map(NonNull::slice_from_raw_parts(memory.pointer, 4096)), Ok(memory.address));
            hal.free_dma(memory, layout, kind);
        }
    }
    assert_eq!(*cache.0.lock().unwrap(), [("clean", 256), ("invalidate", 256)].repeat(2));
    let too_much = hal.allocate_dma(Layout::new::<[u8; 8193]>(), DmaKind::Firmware);
    assert_eq!(too_much, Err(HalError::OutOfMemory { available: Some(8192) }));
}

#[test]
fn a_wrong_description_is_refused_before_the_bus_is_touched() {
    let (bus, registers) = (Bus::new([Function::card(MIB)]), Registers::new());
    let board = || registers.board(&bus, 0, MIB);
    for board in [
        registers.board(&bus, 0x800, MIB),
        registers.board(&bus, 0u64.wrapping_sub(4096), MIB),
        board().dma_window(Window::new(0, usize::MAX >> 1).at_bus_address(64)),
        board().dma_window(Window::new(0, 4096)),
    ] {
        assert!(matches!(open::<1, _>(board, &[]), Err(Error::Board(_))));
    }
    assert_eq!(bus.functions()[0].writes, 0);
}
