//! The command queue: its doorbell, its entries and their chains of mailboxes.

use std::ops::Range;
use std::time::Duration;

use mlx_regs::Opcode;
use mlx_regs::command::{CommandEntry, Mailbox};
use mlx_regs::event::{CommandEvent, EventType};
use mlx_regs::opcode::DeliveryStatus;
use zerocopy::IntoBytes;

use super::lifecycle::Stage;
use super::{INLINE_BYTES, opcode};
use crate::Violation;
use crate::bus::Fault;
use crate::fault::Occasion;
use crate::ledger::{overlap, span};
use crate::model::{Model, Work};

/// The longest input or output. Assumed.
const MAX_MESSAGE: usize = 1 << 24;
/// How long INIT_HCA took on the recorded card.
const INIT_TIME: Duration = Duration::from_millis(190);
/// How long slow firmware takes to accept the queue, and to say that it has no page to return yet.
const SLOW_ACCEPT_TIME: Duration = Duration::from_secs(5);
const SLOW_RECLAIM_TIME: Duration = Duration::from_secs(1);

struct Pending {
    slot: u32,
    due: Duration,
    manages_pages: bool,
    fault: Option<crate::Fault>,
    /// The event queues that asked for command events before this command was posted.
    listeners: Vec<u32>,
}

#[derive(Default)]
pub(crate) struct CommandQueue {
    pub(crate) address_high: u32,
    /// Latched when the low word is written.
    pub(crate) address: Option<u64>,
    pending: Vec<Pending>,
}

impl From<Fault> for DeliveryFailure {
    fn from(Fault: Fault) -> Self {
        Self(DeliveryStatus::FIRMWARE_ERROR)
    }
}

struct DeliveryFailure(DeliveryStatus);

fn deliverable(holds: bool, otherwise: DeliveryStatus) -> Result<(), DeliveryFailure> {
    if holds { Ok(()) } else { Err(DeliveryFailure(otherwise)) }
}

fn xor(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, byte| sum ^ byte)
}

/// The first signature covers the trailer, and the second the whole block.
fn sign(block: &mut Mailbox) {
    block.set_ctrl_sig(!xor(&block.as_bytes()[Mailbox::DATA_SIZE..Mailbox::SIZE - 2]));
    block.set_sig(!xor(&block.as_bytes()[..Mailbox::SIZE - 1]));
}

impl Model {
    pub(crate) fn set_command_queue(&mut self, low: u32) {
        let commands = &mut self.function.commands;
        commands.address = Some(u64::from(commands.address_high) << 32 | u64::from(low & !0xfff));
        self.function.stopped = false;
        let choices = &self.options.firmware;
        let time = if choices.slow_firmware { SLOW_ACCEPT_TIME } else { choices.accept_time };
        self.initializing_until = self.now.saturating_add(time);
    }

    fn command_time(&self, opcode: Opcode) -> Duration {
        let choices = &self.options.firmware;
        let usual = if choices.late { choices.command_time } else { Duration::ZERO };
        usual.max(match opcode {
            Opcode::ENABLE_HCA => choices.enable_time,
            Opcode::INIT_HCA if choices.late => INIT_TIME,
            Opcode::MANAGE_PAGES if self.now < self.function.pages.withheld_until => SLOW_RECLAIM_TIME,
            Opcode::MANAGE_PAGES => choices.pages_time,
            _ => Duration::ZERO,
        })
    }

    /// Reads a slot's entry, if the driver has handed it to the card.
    fn posted_entry(&mut self, slot: u32) -> Option<(u64, CommandEntry)> {
        let choices = &self.options.firmware;
        let queue = self.function.commands.address.filter(|_| slot >> choices.log_command_slots == 0);
        let address = queue.map(|queue| queue + (u64::from(slot) << choices.log_command_stride));
        let mut entry = CommandEntry::ZERO;
        if let Some(address) = address {
            let (body, last) = entry.as_mut_bytes().split_at_mut(CommandEntry::SIZE - 4);
            last.copy_from_slice(&self.bus.load(address + body.len() as u64).ok()?.to_be_bytes());
            self.bus.read(address, body).ok()?;
        }
        if !entry.ownership() {
            self.bus.violate(Violation::CommandNotPosted { slot });
            return None;
        }
        Some((address?, entry))
    }

    pub(crate) fn ring_commands(&mut self, slots: u32) {
        for slot in (0..u32::BITS).filter(|slot| slots >> slot & 1 != 0) {
            if self.function.commands.pending.iter().any(|pending| pending.slot == slot) {
                self.bus.violate(Violation::CommandSlotBusy { slot });
                continue;
            }
            let Some((_, entry)) = self.posted_entry(slot) else { continue };
            let opcode = opcode(entry.input());
            self.reach(Occasion::Command(opcode));
            if self.faults.removed {
                return;
            }
            let fault = self.faults.strike_command();
            let delay = match fault {
                Some(crate::Fault::LateCommand(delay)) => delay,
                _ => self.command_time(opcode),
            };
            self.need_pages_for(opcode);
            let pending = Pending {
                slot,
                fault,
                due: self.now.saturating_add(delay),
                manages_pages: matches!(opcode, Opcode::MANAGE_PAGES | Opcode::QUERY_PAGES),
                listeners: self.listeners(EventType::COMMAND),
            };
            self.function.commands.pending.push(pending);
            if !delay.is_zero() {
                self.schedule(delay, Work::Commands);
            }
        }
        self.run_commands();
    }

    pub(crate) fn run_commands(&mut self) {
        while self.health.stopped.is_none() {
            let stalled = self.function.pages.stalled || self.ties.awaits_pages;
            let queue = &mut self.function.commands.pending;
            let runnable = |pending: &Pending| {
                pending.due <= self.now
                    && (pending.manages_pages || !stalled)
                    && pending.fault != Some(crate::Fault::HungCommand)
            };
            let Some(pending) = queue.iter().position(runnable).map(|index| queue.remove(index)) else {
                return;
            };
            // A function that has been cut off the bus cannot fetch the command, and nothing is harmed.
            if self.bus.master && self.run_command(pending.slot, pending.fault).is_some() {
                let mut event = CommandEvent::ZERO;
                event.set_vector(1 << pending.slot);
                for queue in pending.listeners {
                    self.post_event(queue, EventType::COMMAND, 0, event.as_bytes());
                }
            }
        }
    }

    fn run_command(&mut self, slot: u32, fault: Option<crate::Fault>) -> Option<()> {
        let (address, mut entry) = self.posted_entry(slot)?;
        let status =
            self.deliver(&mut entry, fault).map_or_else(|failure| failure.0, |()| DeliveryStatus::OK);
        entry.set_status(status);
        // The recorded card signs an entry as if it still owned it, and stops signing once it runs.
        if self.function.lifecycle.stage != Stage::Running {
            entry.sign();
        }
        entry.set_ownership(false);
        self.bus.publish(address, entry.as_bytes()).ok()
    }

    fn deliver(
        &mut self,
        entry: &mut CommandEntry,
        fault: Option<crate::Fault>,
    ) -> Result<(), DeliveryFailure> {
        if let Some(crate::Fault::UndeliveredCommand(status)) = fault {
            return Err(DeliveryFailure(status));
        }
        let bytes = entry.as_bytes();
        let (input_length, output_length) = (entry.inlen() as usize, entry.outlen() as usize);
        deliverable(entry.kind() == CommandEntry::PCIE_TRANSPORT, DeliveryStatus::BAD_TYPE)?;
        deliverable(xor(bytes) == 0xff, DeliveryStatus::BAD_SIGNATURE)?;
        deliverable(bytes[1..4] == [0; 3] && bytes[62] == 0, DeliveryStatus::RESERVED_BITS_SET)?;
        deliverable((8..=MAX_MESSAGE).contains(&input_length), DeliveryStatus::BAD_INPUT_LENGTH)?;
        deliverable((8..=MAX_MESSAGE).contains(&output_length), DeliveryStatus::BAD_OUTPUT_LENGTH)?;

        let token = entry.token();
        let input_blocks =
            self.chain(entry.in_ptr(), input_length, token, DeliveryStatus::INPUT_MISALIGNED)?;
        let output_blocks =
            self.chain(entry.out_ptr(), output_length, token, DeliveryStatus::OUTPUT_MISALIGNED)?;
        let checksums = self.function.capabilities.general().cmdif_checksum();
        let mut input = entry.input().to_vec();
        for (_, block) in &input_blocks {
            let mut signed = *block;
            sign(&mut signed);
            deliverable(checksums != 3 || signed == *block, DeliveryStatus::BAD_SIGNATURE)?;
            input.extend(block.data());
        }
        input.truncate(input_length);

        let output = self.execute(input, vec![0; output_length], fault);
        let (inline, rest) = output.split_at(INLINE_BYTES.min(output_length));
        entry.output_mut()[..inline.len()].copy_from_slice(inline);
        for ((address, mut block), data) in output_blocks.into_iter().zip(rest.chunks(Mailbox::DATA_SIZE)) {
            block.data_mut()[..data.len()].copy_from_slice(data);
            if checksums != 0 {
                sign(&mut block);
            }
            self.bus.write(address, block.as_bytes())?;
        }
        Ok(())
    }

    /// Reads and checks the mailboxes of a message of `length` bytes.
    fn chain(
        &mut self,
        mut address: u64,
        length: usize,
        token: u8,
        misaligned: DeliveryStatus,
    ) -> Result<Vec<(u64, Mailbox)>, DeliveryFailure> {
        let mut blocks = Vec::new();
        for number in 0..length.saturating_sub(INLINE_BYTES).div_ceil(Mailbox::DATA_SIZE) {
            deliverable(address != 0, DeliveryStatus::BAD_BLOCK_NUMBER)?;
            deliverable(address.is_multiple_of(Mailbox::ALIGNMENT as u64), misaligned)?;
            let mut block = Mailbox::ZERO;
            self.bus.read(address, block.as_mut_bytes())?;
            deliverable(block.block_num() as usize == number, DeliveryStatus::BAD_BLOCK_NUMBER)?;
            deliverable(block.token() == token, DeliveryStatus::BAD_TOKEN)?;
            blocks.push((address, block));
            address = block.next();
        }
        Ok(blocks)
    }

    /// Whether the queue itself, or a mailbox of an unfinished command, lies in `range`.
    pub(crate) fn commands_hold(&mut self, range: &Range<u64>) -> bool {
        let Some(queue) = self.function.commands.address else { return false };
        let slots: Vec<_> = self.function.commands.pending.iter().map(|pending| pending.slot).collect();
        let in_use = self.function.lifecycle.stage != Stage::Disabled || !slots.is_empty();
        let choices = &self.options.firmware;
        if in_use
            && overlap(&span(queue, 1 << (choices.log_command_slots + choices.log_command_stride)), range)
        {
            return true;
        }
        slots.into_iter().any(|slot| {
            let Some((_, entry)) = self.posted_entry(slot) else { return false };
            [(entry.in_ptr(), entry.inlen()), (entry.out_ptr(), entry.outlen())].into_iter().any(
                |(first, length)| {
                    let blocks =
                        self.chain(first, length as usize, entry.token(), DeliveryStatus::INPUT_MISALIGNED);
                    blocks.iter().flatten().any(|&(block, _)| overlap(&span(block, Mailbox::SIZE), range))
                },
            )
        })
    }
}
