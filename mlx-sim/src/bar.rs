//! BAR 0: the initialisation segment, the MSI-X table and the doorbell pages.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use mlx_regs::doorbell::{self, EventDoorbell};
use mlx_regs::init::{FIRMWARE_RESET_OFFERED, HealthBuffer, interface, offset as init};
use mlx_regs::work_request::{BLOCK_SIZE, SEGMENT_SIZE};

use crate::eswitch::Role;
use crate::fault::Occasion;
use crate::model::{Model, Work};
use crate::pci::{self, MSIX_PENDING, MSIX_TABLE};
use crate::{ObjectKind, Violation};

/// Source: Linux 6.12, `struct mlx5_init_seg`.
const TIMER_HIGH: usize = 0x1000;
const TIMER_LOW: usize = 0x1004;
const REAL_TIME_HIGH: usize = 0x1040;
const REAL_TIME_LOW: usize = 0x1044;
/// The revision of the recorded card's command interface.
const COMMAND_REVISION: u32 = 5;
const HEALTH: std::ops::Range<usize> = init::HEALTH_BUFFER..init::HEALTH_BUFFER + HealthBuffer::SIZE;
/// The doorbell pages start here.
const SEGMENT_BYTES: u64 = 0x4000;
/// One half of a BlueFlame register. Each half also takes plain doorbells.
const BLUE_FLAME_BYTES: usize = 256;
/// How long the card waits for the next piece of what may be a BlueFlame write.
const BLUE_FLAME_WAIT: Duration = Duration::from_micros(20);

/// Doorbell writes that have arrived in part.
#[derive(Default)]
pub(crate) struct Doorbells {
    /// By page: the offset and the bytes of a doorbell's first half.
    halves: BTreeMap<u32, (usize, [u8; 4])>,
    /// The page, the offset within it, and the bytes so far of a write to a send register.
    send: Option<(u32, usize, Vec<u8>)>,
    /// The send registers, by page and offset, in which a write has been started.
    started: BTreeSet<(u32, usize)>,
}

impl Model {
    pub(crate) fn bar_bytes(&self) -> u64 {
        1 << (20 + self.role.log_bar_mebibytes())
    }

    fn answers(&mut self) -> bool {
        self.reach(Occasion::RegisterAccess);
        !self.faults.removed
            && !self.ties.is_absent
            && self.config.command_has(pci::MEMORY_ENABLE)
            && self.now >= self.registers_from
    }

    fn check_access(&mut self, offset: u64, length: usize) -> bool {
        // Linux reads the fields of the health buffer at their own widths.
        let health = HEALTH.contains(&(offset as usize));
        let fits = (matches!(length, 4 | 8) || health && matches!(length, 1 | 2))
            && offset.is_multiple_of(length as u64)
            && offset < self.bar_bytes();
        if !fits {
            self.bus.violate(Violation::BadRegisterAccess { offset, length });
        }
        fits
    }

    fn msix_entry(&mut self, offset: u64, length: usize) -> Option<&mut [u8]> {
        let start = offset.checked_sub(MSIX_TABLE)? as usize;
        self.msix_table.get_mut(start..start + length)
    }

    pub(crate) fn read_bar(&mut self, offset: u64, out: &mut [u8]) {
        // A read cannot pass the writes before it.
        self.flush_doorbell();
        out.fill(0xff);
        if !self.answers() || !self.check_access(offset, out.len()) {
            return;
        }
        if let Some(entry) = self.msix_entry(offset, out.len()) {
            return out.copy_from_slice(entry);
        }
        for (byte, offset) in out.iter_mut().zip(offset as usize..) {
            *byte = self.segment_word(offset & !3).to_be_bytes()[offset & 3];
        }
    }

    /// A function shows as disabled until ENABLE_HCA has ended: see Linux's commit 1726ad035cb0.
    fn interface(&self) -> u32 {
        const FULL_DRIVER: u32 = 0;
        match self.function.lifecycle.is_enabled() {
            _ if self.now < self.firmware_reset_until => interface::FIRMWARE_RESET,
            true => FULL_DRIVER,
            false => interface::DISABLED,
        }
    }

    fn segment_word(&self, offset: usize) -> u32 {
        let [major, minor, subminor] = self.profile.firmware().map(u32::from);
        let queue = self.function.commands.address.unwrap_or(0);
        match offset {
            init::FIRMWARE_VERSION => minor << 16 | major,
            init::INTERFACE_VERSION => COMMAND_REVISION << 16 | subminor,
            init::COMMAND_QUEUE_HIGH => self.function.commands.address_high,
            init::COMMAND_QUEUE_LOW => {
                let choices = &self.options.firmware;
                let geometry = choices.log_command_slots << 4 | choices.log_command_stride;
                queue as u32 | self.interface() << interface::SHIFT | geometry
            }
            init::COMMAND_TIMEOUT => u32::from_be_bytes(zerocopy::transmute!(self.timeout(60))),
            init::ATTACH_TIMEOUT => u32::from_be_bytes(zerocopy::transmute!(self.timeout(2))),
            init::STATE => {
                u32::from(self.now < self.initializing_until || self.faults.stuck || self.ties.is_held) << 31
                    | if self.offers_firmware_reset() { FIRMWARE_RESET_OFFERED } else { 0 }
                    | u32::from(self.role == Role::EmbeddedCpu) << 23
            }
            TIMER_HIGH => (self.ticks() >> 32) as u32,
            TIMER_LOW => self.ticks() as u32,
            REAL_TIME_HIGH => (self.real_time() >> 32) as u32,
            REAL_TIME_LOW => self.real_time() as u32,
            init::HEALTH_COUNTER => self.health_counter(),
            _ if HEALTH.contains(&offset) => self.health.word(offset - HEALTH.start),
            _ => 0,
        }
    }

    pub(crate) fn write_bar(&mut self, offset: u64, bytes: &[u8]) {
        if !self.answers() || !self.check_access(offset, bytes.len()) {
            return;
        }
        // Linux rings doorbells of a stopped function in its health recovery. What a card does with them is assumed.
        if offset >= SEGMENT_BYTES && (self.function.stopped || !self.queues_run()) {
            return;
        }
        if offset >= SEGMENT_BYTES {
            return self.write_doorbell_page(offset, bytes);
        }
        self.flush_doorbell();
        if let Some(entry) = self.msix_entry(offset, bytes.len()) {
            return entry.copy_from_slice(bytes);
        }
        match (offset as usize, bytes.try_into().map(u32::from_be_bytes)) {
            _ if offset & !7 == MSIX_PENDING => {}
            // Its driver cannot know when its manager takes the function away.
            _ if self.ties.is_held => {}
            (init::COMMAND_DOORBELL, _) if self.is_member() && self.function.stopped => {}
            _ if self.now < self.initializing_until => {
                self.bus.violate(Violation::WriteWhileInitializing { offset });
            }
            (init::COMMAND_QUEUE_HIGH, Ok(word)) => self.function.commands.address_high = word,
            (init::COMMAND_QUEUE_LOW, Ok(word)) if word >> 8 & 7 != 0 => {
                // Any interface but a full driver's stops the function, as Linux's fast teardown expects.
                self.stop_function();
                self.function.stopped = true;
                if word >> interface::SHIFT & 7 == interface::FIRMWARE_RESET && self.offers_firmware_reset() {
                    self.restart_firmware();
                }
            }
            (init::COMMAND_QUEUE_LOW, Ok(word)) => self.set_command_queue(word),
            // Assumed: Linux's layout names the bit, and no public driver takes the pin.
            (init::CLEAR_INTERRUPT, Ok(word)) => self.bus.pin_pending &= word & 1 == 0,
            (init::COMMAND_DOORBELL, Ok(word)) => self.ring_commands(word),
            _ => self.bus.violate(Violation::BadRegisterAccess { offset, length: bytes.len() }),
        }
    }

    fn write_doorbell_page(&mut self, offset: u64, bytes: &[u8]) {
        let shift = self.function.capabilities.log_doorbell_page_bytes();
        let (page, mut within) = ((offset >> shift) as u32, (offset % (1 << shift)) as usize);
        if !self.function.objects.ledger.contains(ObjectKind::DoorbellPage.numbered(page)) {
            return self.bus.violate(Violation::UnallocatedDoorbellPage { page });
        }
        let sending = (doorbell::offset::SEND..0x1000).contains(&within);

        // An event doorbell is one word, which may come between the halves of another.
        if let (doorbell::offset::ARM_EVENTS | doorbell::offset::UPDATE_EVENTS, Ok(word)) =
            (within, bytes.try_into())
        {
            self.flush_doorbell();
            let doorbell = EventDoorbell::from_bits(u32::from_be_bytes(word));
            return self.update_event_queue(page, doorbell, within == doorbell::offset::ARM_EVENTS);
        }
        if !sending && within & !4 != doorbell::offset::ARM_COMPLETIONS {
            return self.bus.violate(Violation::BadRegisterAccess { offset, length: bytes.len() });
        }

        let mut whole = [0; 8];
        match (self.function.doorbells.halves.remove(&page), <[u8; 4]>::try_from(bytes)) {
            (None, Err(_)) => whole.copy_from_slice(bytes),
            (None, Ok(first)) if within.is_multiple_of(8) => {
                self.function.doorbells.halves.insert(page, (within, first));
                return;
            }
            (Some((start, first)), Ok(second)) if within == start + 4 => {
                whole.copy_from_slice([first, second].as_flattened());
                within = start;
            }
            _ => return self.bus.violate(Violation::InterleavedDoorbell { page }),
        }

        if !sending {
            self.flush_doorbell();
            let both = u64::from_be_bytes(whole);
            self.arm_completion_queue(page, (both >> 32) as u32, both as u32 & 0xff_ffff);
        } else if !self.write_send_register(page, within, whole) {
            self.bus.violate(Violation::BadRegisterAccess { offset, length: bytes.len() });
        }
    }

    /// Starts a doorbell or continues a BlueFlame write, and returns false if the piece does neither.
    fn write_send_register(&mut self, page: u32, within: usize, piece: [u8; 8]) -> bool {
        if within.is_multiple_of(BLUE_FLAME_BYTES) {
            self.flush_doorbell();
            self.function.doorbells.send = Some((page, within, piece.to_vec()));
            self.function.doorbells.started.insert((page, within));
            self.schedule(BLUE_FLAME_WAIT, Work::Doorbell);
            return true;
        }
        match &mut self.function.doorbells.send {
            Some((open, start, bytes)) if *open == page && *start + bytes.len() == within => {
                bytes.extend(piece);
                if bytes.len() >= (usize::from(bytes[7] & 0x3f) * SEGMENT_SIZE).next_multiple_of(BLOCK_SIZE) {
                    self.flush_doorbell();
                }
                true
            }
            // The rest of a BlueFlame write that was too slow or was interrupted: the card has read the
            // request from memory instead.
            _ => self.function.doorbells.started.contains(&(page, within - within % BLUE_FLAME_BYTES)),
        }
    }

    /// Acts on the send doorbell that is still open, with as much of its request as has arrived.
    pub(crate) fn flush_doorbell(&mut self) {
        if let Some((page, _, bytes)) = self.function.doorbells.send.take() {
            self.cancel(|work| matches!(work, Work::Doorbell));
            self.ring_send_queue(page, &bytes);
        }
    }
}
