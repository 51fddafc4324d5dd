//! Board support for the firmware images, on QEMU's `virt` machines. There is no allocator.
//!
//! An image defines `extern "C" fn firmware_main(stage: usize) -> !`. Power-on is stage 1.

#![no_std]

#[cfg(feature = "storage")]
pub mod boot_image;
#[cfg(feature = "log")]
mod log;
pub mod machine;

use core::panic::PanicInfo;

use mlx_hal_baremetal::{Arena, Board, Delay};

/// Waits on the machine's clock.
pub const DELAY: Delay = Delay::new(machine::uptime);

/// What a real ConnectX-4 Lx was recorded asking for, 50.3 MiB, and room for its later requests.
pub const FIRMWARE_PAGE_BYTES: usize = 52 << 20;

/// The boot code fills the stack with this.
const STACK_PAINT: u64 = 0x5ac3_96a5_3c69_a55a;

unsafe extern "C" {
    static stack_bottom: u64;
    static stack_top: u64;

    /// Starts the image afresh as that stage, as a jump to the next one would. Nothing is dropped.
    ///
    /// # Safety
    ///
    /// No device uses memory outside the `.uncleared` section.
    pub fn enter_stage(stage: usize) -> !;
}

/// This machine, with those arenas.
pub const fn board(dma: &'static Arena, private: &'static Arena) -> Board {
    Board::new(machine::ECAM, machine::REGISTER_WINDOW, dma, private, machine::uptime)
}

/// The most stack that this stage has used, in bytes.
pub fn stack_used() -> usize {
    let (mut word, top) = (&raw const stack_bottom, &raw const stack_top);
    // SAFETY: the boot code painted the stack, and the search ends at the first word that is in use.
    while word < top && unsafe { word.read_volatile() } == STACK_PAINT {
        word = word.wrapping_add(1);
    }
    top.addr() - word.addr()
}

/// Sends a label and a number out of the serial port, for an image that has no log.
pub fn print(label: &str, number: usize) {
    label.bytes().for_each(machine::put);
    if number >= 10 {
        print("", number / 10);
    }
    machine::put(b'0' + (number % 10) as u8);
}

#[cfg_attr(not(feature = "log"), expect(unused_variables))]
extern "C" fn exception(cause: usize, address: usize) -> ! {
    #[cfg(feature = "log")]
    defmt::error!("exception {=usize:#x} at {=usize:#x}", cause, address);
    machine::power_off()
}

#[panic_handler]
#[cfg_attr(not(feature = "log"), expect(unused_variables))]
fn panic(info: &PanicInfo<'_>) -> ! {
    #[cfg(feature = "log")]
    defmt::error!("{}", defmt::Display2Format(info));
    machine::power_off()
}
