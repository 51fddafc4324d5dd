//! The choices of firmware: start-up, commands, pages, numbers and resets.

use std::time::Duration;

use crate::Profile;

/// The 4 KiB pages that firmware asks for as it starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StartPages {
    /// A ConnectX-4 Lx on 14.12: 6 to boot, and then 4,232, or 12,868 for 2^17 QPs.
    Firmware14_12,
    /// A ConnectX-4 Lx on 14.22, as the MelonDMA project reports it: 6 and 4,465.
    Firmware14_22,
    /// 600 and 20,000.
    Many,
    /// A negative count each time, which means none.
    Negative,
}

/// Where the numbers of each kind of object start. Those of UARs and EQs always start at 16, as recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Numbering {
    /// Far apart, so that a driver that mixes two kinds up is rejected.
    Apart,
    /// At 0 wherever that can name an object, which shows a driver that takes 0 for none.
    Low,
    /// With the top bit of their field set.
    High,
}

const NO_TIME: Duration = Duration::ZERO;

const fn us(microseconds: u64) -> Duration {
    Duration::from_micros(microseconds)
}

const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// A virtual function's pages come from the driver of its physical function.
fn borrows_pages(profile: Profile) -> bool {
    !profile.is_virtual_function()
}

fn is_current(profile: Profile) -> bool {
    profile != Profile::Cx4LxRecorded
}

super::choices! {
    Firmware in firmware;

    /// How long a reset of the function takes.
    reset_time: Duration = [ms(20), ms(1), ms(100), ms(1500)];
    /// How much longer BAR 0 reads as all ones, when configuration space answers again.
    registers_late: Duration = [NO_TIME, ms(50), ms(2000)];
    /// How long firmware then says that it is initialising.
    start_time: Duration = [ms(5), NO_TIME, ms(3000)];
    /// How long it takes to accept the command queue.
    accept_time: Duration = [us(500), NO_TIME, ms(1500)];
    /// How long ENABLE_HCA takes. The function shows as disabled until its end.
    enable_time: Duration = [ms(3), NO_TIME, ms(500)];
    /// Commands and sends take virtual time, and the card reads their memory only at its end.
    late: bool = [false, true];
    /// How long a command takes on a late card, apart from INIT_HCA.
    command_time: Duration = [us(150), ms(2)];
    /// How long a send takes on a late card.
    send_time: Duration = [us(30), us(500)];
    /// The least that MANAGE_PAGES takes, so that later commands overtake it.
    pages_time: Duration = [NO_TIME, ms(27)], if borrows_pages;
    /// Firmware asks for longer timeouts than drivers' own, and needs them: 5 s to accept the command queue,
    /// 10 s for a step of its health counter, and 8 s before it returns a page at teardown.
    slow_firmware: bool = [false, true], if is_current;

    /// The command queue has 2 to this power slots.
    log_command_slots: u32 = [5, 3], if is_current;
    /// They are 2 to this power bytes apart.
    log_command_stride: u32 = [6, 7], if is_current;
    /// Every refusal has the status of a bad parameter, unless a real card was seen to give another.
    vague_refusals: bool = [false, true];
    /// Firmware refuses to free a UAR that a queue still uses.
    guards_doorbell_pages: bool = [false, true];

    /// The pages that firmware asks for as it starts.
    start_pages: StartPages =
        [StartPages::Firmware14_12, StartPages::Firmware14_22, StartPages::Many, StartPages::Negative],
        if |profile| borrows_pages(profile) && is_current(profile);
    /// The pages that it asks for while running, when the first CQ is made. A real card asked for 3,332.
    running_pages: u16 = [0, 3332], if borrows_pages;
    /// The pages that it asks for with each CQ, and offers back when one is destroyed.
    pages_per_queue: u16 = [0, 1, 600], if borrows_pages;
    /// Other commands wait until those pages have come.
    waits_for_pages: bool = [false, true], if borrows_pages;
    /// The most pages that one reclaim returns at teardown.
    teardown_batch: usize = [500, 100, 50_000], if borrows_pages;
    /// The pages that a DPU's host needs from the embedded CPU.
    host_pages: u16 = [300, 0, 4465], if Profile::is_bluefield;
    /// The further pages that the e-switch's manager must supply when a driver starts on the host's function or a VF.
    function_pages: u16 = [200, 0, 4465], if Profile::has_switch;
    /// A VF has no MSI-X vector until its physical function gives it some from a pool.
    pools_vectors: bool = [false, true], if |profile| profile == Profile::Cx5;

    /// Where the numbers of objects start.
    numbering: Numbering = [Numbering::Apart, Numbering::Low, Numbering::High];
    /// A new object gets the number of one that was destroyed, rather than a fresh one.
    reuses_numbers: bool = [true, false];
    /// Objects are numbered differently after each reset, which shows a driver that still uses an old number.
    renumbering: bool = [false, true];

    /// A physical function can reset the card's firmware.
    offers_firmware_reset: bool = [true, false], if |profile| !profile.is_virtual_function() && is_current(profile);
    /// How long that reset shows as under way.
    firmware_reset_time: Duration = [NO_TIME, ms(2000)], if |profile| !profile.is_virtual_function() && is_current(profile);
    /// A reset of the function is enough to make failed firmware well again.
    function_reset_heals: bool = [true, false];
    /// Queues keep running while firmware is dead.
    queues_outlive_firmware: bool = [true, false];
}
