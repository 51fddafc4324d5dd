//! Room for virtual functions, and enabling them.

use embedded_hal::delay::DelayNs;
use mlx_core::hal::{Hal, SrIov};
use mlx_hal_baremetal::{Error, PciAddress, Window};

use crate::fake::{Bus, EXPRESS, Function, Sleep, now};
use crate::{MIB, Registers, open};

const SR_IOV: usize = 0x180;
const START: u64 = 0x4000_0000;

/// Its eight VFs of 1 MiB are on the next bus, as on a link without ARI.
fn card() -> Function {
    Function::card(32 * MIB)
        .with(0x100, (SR_IOV as u32) << 20 | 0x0001_0001, 0)
        .with(SR_IOV, 0x0001_0010, 0)
        .with(SR_IOV + 0x08, 0, 0x19)
        .with(SR_IOV + 0x0c, 0x0008_0008, 0)
        .with(SR_IOV + 0x10, 0, 0xffff)
        .with(SR_IOV + 0x14, 0x0001_0100, 0)
        .with(SR_IOV + 0x1c, 0x553, 0)
        .with(SR_IOV + 0x20, 0, !0)
        .with(SR_IOV + 0x24, 0xc, 0xfff0_0000)
        .with(SR_IOV + 0x28, 0, !0)
}

fn bus() -> Bus {
    let [first, second] = [1, 2].map(|device| Function::bridge(4).at(None, device, 0));
    Bus::new([first, second, card().at(Some(0), 0, 0), card().at(Some(1), 0, 0)])
}

/// Returns how many milliseconds it took.
fn place(hal: &impl SrIov, count: u16) -> u128 {
    let start = now();
    hal.start_virtual_functions(count).unwrap();
    while !hal.virtual_functions_ready().unwrap() {
        Sleep.delay_ms(1);
    }
    (now() - start).as_millis()
}

#[test]
fn virtual_functions_get_addresses_and_buses_and_come_back_after_a_reset() {
    let (bus, registers) = (bus(), Registers::new());
    // SAFETY: the bus is fake, and the window is leaked memory.
    let cards = unsafe { registers.board(&bus, START, 128 * MIB).scan_with_functions::<2>(&mut Sleep) };
    let [hal, second] = cards.unwrap().map(|card| card.open(&[]).unwrap());
    let word = |function: usize, offset| bus.functions()[function].get(offset);
    assert_eq!([word(0, 0x18), word(1, 0x18)], [0x02_0100, 0x04_0300], "each bridge leads to its VFs' bus");
    assert_eq!(word(0, 0x20), 0x4270_4000, "the first forwards 40 MiB");
    assert_eq!((hal.most_virtual_functions(), second.virtual_function(1)), (Ok(8), None));

    let state = || [0x08, 0x10, 0x24].map(|offset| word(2, SR_IOV + offset));
    assert_eq!((place(&hal, 0), place(&hal, 3), place(&hal, 3)), (0, 101, 0));
    assert_eq!(state(), [9, 3, 0x4200_000c]);
    let bar = Window::new(registers.0 + (34 << 20), 1 << 20).at_bus_address(START + 34 * MIB);
    assert_eq!(hal.virtual_function(3), Some((PciAddress { bus: 2, device: 0, function: 2 }, bar)));
    assert_eq!([0, 4].map(|number| hal.virtual_function(number)), [None; 2]);
    assert!(hal.start_virtual_functions(4).is_err() && second.start_virtual_functions(9).is_err());

    hal.start_reset().unwrap();
    assert!(hal.start_virtual_functions(3).is_err(), "a function is left alone during its reset");
    while !hal.reset_finished().unwrap() {
        Sleep.delay_ms(1);
    }
    assert_eq!((place(&hal, 3), state()), (101, [9, 3, 0x4200_000c]));
    assert_eq!((place(&hal, 0), state()[0]), (1001, 0));
}

#[test]
fn a_scan_stops_leftover_functions_and_describes_the_system() {
    const ARI: u32 = 1 << 5;
    for (bridge_can, control) in [(ARI, 0x10), (0, 0)] {
        let bridge = Function::bridge(4).with(EXPRESS + 0x24, bridge_can, 0).with(EXPRESS + 0x28, 0, 0xffff);
        let card = card().with(0x100, (SR_IOV as u32) << 20 | 0x0001_000e, 0);
        let [first, second] = [0, 1].map(|function| card.clone().at(Some(0), 0, function));
        let (bus, registers) = (Bus::new([bridge, first.left(SR_IOV + 0x08, 9), second]), Registers::new());
        let start = now();
        // SAFETY: as above.
        let cards = unsafe { registers.board(&bus, START, 128 * MIB).scan_with_functions::<2>(&mut Sleep) };
        assert_eq!((now() - start).as_millis(), 1000);
        let word = |function: usize, offset| bus.functions()[function].get(offset);
        assert_eq!(word(0, EXPRESS + 0x28), bridge_can);
        assert_eq!([1, 2].map(|function| word(function, SR_IOV + 0x08)), [control, 0]);
        assert_eq!(word(1, SR_IOV + 0x20), 1, "pages of 4 KiB");

        let [hal, _] = cards.unwrap().map(|card| card.open(&[]).unwrap());
        hal.start_reset().unwrap();
        while !hal.reset_finished().unwrap() {
            Sleep.delay_ms(1);
        }
        place(&hal, 1);
        assert_eq!([0x08, 0x20].map(|offset| word(1, SR_IOV + offset)), [control | 9, 1]);
    }
}

#[test]
fn a_plain_scan_stops_them_too_even_on_a_port_that_it_does_not_take() {
    let bus = Bus::new([0, 1].map(|function| card().at(None, 0, function).left(SR_IOV + 0x08, 9)));
    open::<1, _>(Registers::new().board(&bus, START, 64 * MIB), &[]).unwrap();
    assert_eq!([0, 1].map(|function| bus.functions()[function].get(SR_IOV + 0x08)), [0; 2]);
}

#[test]
fn what_is_missing_is_named() {
    let (bus, registers) = (bus(), Registers::new());
    // SAFETY: as above.
    let cards = unsafe { registers.board(&bus, START, 36 * MIB).scan_with_functions::<1>(&mut Sleep) };
    assert!(
        matches!(cards, Err(Error::BarDoesNotFit { needed, available, .. }) if [needed, available] == [8 * MIB, 4 * MIB])
    );
    let hal = open::<1, _>(registers.board(&bus, START, 36 * MIB), &[]).unwrap().remove(0);
    assert!(hal.most_virtual_functions().unwrap_err().to_string().contains("scan_with_functions"));
    let (plain, ..) = crate::one(Function::card(32 * MIB), &[]).unwrap();
    assert_eq!(plain.most_virtual_functions(), Ok(0));
}
