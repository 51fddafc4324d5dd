//! A controller's state, and the commands of its admin queue.

use core::time::Duration;

use super::{MOST_ENTRIES, Role, Store, Subsystem};
use crate::nvme::Nqn;
use crate::nvme::wire::{Status, Submission, VERSION_1_3, feature, opcode, property};

/// For a discovery controller whose host has set no timeout. Linux's target has the same.
const DISCOVERY_TIMEOUT_MS: u32 = 120_000;
/// Contiguous queues, and up to 7.5 s to become ready.
const CAPABILITIES: u64 = property::NVM_COMMAND_SET | 15 << 24 | 1 << 16 | (MOST_ENTRIES as u64 - 1);
/// In the configuration: the command set, the page size and the arbitration, of which there is one each.
const CHOICES: u32 = 0x3ff << 4;
const ENTRY_SIZES: u32 = 0xff << 16;

#[derive(Debug)]
pub(super) struct Controller {
    pub(super) id: u16,
    pub(super) host: Nqn,
    pub(super) is_discovery: bool,
    timeout_ms: u32,
    configuration: u32,
    status: u32,
    wanted_events: u32,
    awaits_event: bool,
}

impl Controller {
    pub(super) fn new(id: u16, host: Nqn, is_discovery: bool, timeout_ms: u32) -> Self {
        Self {
            id,
            host,
            is_discovery,
            timeout_ms,
            configuration: 0,
            status: 0,
            wanted_events: 0,
            awaits_event: false,
        }
    }

    pub(super) fn is_ready(&self) -> bool {
        self.status == property::READY
    }

    /// How long its host may be silent.
    pub(super) fn timeout(&self) -> Option<Duration> {
        let milliseconds =
            if self.timeout_ms == 0 && self.is_discovery { DISCOVERY_TIMEOUT_MS } else { self.timeout_ms };
        (milliseconds != 0).then(|| Duration::from_millis(milliseconds.into()))
    }

    fn property(&self, is_wide: bool, offset: u32) -> Result<u64, Status> {
        match (offset, is_wide) {
            (property::CAPABILITIES, true) => Ok(CAPABILITIES),
            (property::VERSION, false) => Ok(VERSION_1_3.into()),
            (property::CONFIGURATION, false) => Ok(self.configuration.into()),
            (property::STATUS, false) => Ok(self.status.into()),
            _ => Err(Status::INVALID_FIELD),
        }
    }

    /// `flush` tells whether the store is safe to shut down.
    fn configure(&mut self, new: u32, flush: impl FnOnce() -> bool) {
        let old = core::mem::replace(&mut self.configuration, new);
        let has_sizes = self.is_discovery || new & ENTRY_SIZES == property::ENTRY_SIZES;
        match (old & property::ENABLE != 0, new & property::ENABLE != 0) {
            (false, true) if has_sizes && new & CHOICES == 0 => self.status = property::READY,
            (false, true) => self.status = property::FATAL,
            (true, false) => (self.status, self.wanted_events, self.awaits_event) = (0, 0, false),
            _ => {}
        }
        if new & property::SHUTDOWN != 0 && old & property::SHUTDOWN == 0 {
            self.status |= if self.is_discovery || flush() { property::SHUT_DOWN } else { property::FATAL };
        }
    }

    fn feature(&self, which: u8, io_queues: u16) -> Result<u32, Status> {
        match which {
            feature::KEEP_ALIVE => Ok(self.timeout_ms),
            feature::ASYNC_EVENTS => Ok(self.wanted_events),
            feature::WRITE_CACHE if !self.is_discovery => Ok(1),
            feature::QUEUES if !self.is_discovery => Ok(u32::from(io_queues - 1) * 0x1_0001),
            _ => Err(Status::INVALID_FIELD),
        }
    }

    fn set_feature(&mut self, [which, value, ..]: [u32; 6], io_queues: u16) -> Result<u32, Status> {
        const SAVE: u32 = 1 << 31;
        let present = self.feature(which as u8, io_queues)?;
        match which as u8 {
            _ if which & SAVE != 0 => return Err(Status::NOT_SAVEABLE),
            feature::KEEP_ALIVE => self.timeout_ms = value,
            feature::ASYNC_EVENTS => self.wanted_events = value,
            feature::QUEUES if value as u16 == u16::MAX || value >> 16 == 0xffff => {
                return Err(Status::INVALID_FIELD);
            }
            feature::QUEUES => return Ok(present),
            _ if value != present => return Err(Status::NOT_CHANGEABLE),
            _ => {}
        }
        Ok(0)
    }
}

impl<S: Store, const QUEUES: usize> Subsystem<'_, S, QUEUES> {
    /// Gives the command's result, unless it stays under way.
    pub(super) fn administer(
        &mut self,
        place: usize,
        command: &Submission,
        data: &mut [u8],
    ) -> Result<Option<u64>, Status> {
        const NOT_ABORTED: u64 = 1;
        // The buffer holds an earlier transfer.
        data.fill(0);
        let Some(Role::Admin(controller)) = self.places.get_mut(place).map(|place| &mut place.role) else {
            return Err(Status::INTERNAL);
        };
        let (words @ [first, offset, value, ..], io_queues) = (command.words(), self.config.io_queues);
        let is_wide = first & 0b111 != 0;
        Ok(Some(match (command.fabrics_type(), command.opcode) {
            (Some(opcode::PROPERTY_GET), _) => controller.property(is_wide, offset)?,
            (Some(opcode::PROPERTY_SET), _) if is_wide || offset != property::CONFIGURATION => {
                return Err(Status::INVALID_FIELD);
            }
            (Some(opcode::PROPERTY_SET), _) => {
                controller.configure(value, || self.namespace.flush().is_ok());
                if !controller.is_ready() {
                    self.orphan_queues_of(place);
                }
                0
            }
            (Some(opcode::CONNECT), _) => return Err(Status::OUT_OF_SEQUENCE),
            (None, opcode::KEEP_ALIVE) => 0,
            (None, _) if !controller.is_ready() => return Err(Status::OUT_OF_SEQUENCE),
            (None, opcode::GET_FEATURES) => controller.feature(first as u8, io_queues)?.into(),
            (None, opcode::SET_FEATURES) => controller.set_feature(words, io_queues)?.into(),
            (None, opcode::ABORT) => NOT_ABORTED,
            (None, opcode::ASYNC_EVENT) if core::mem::replace(&mut controller.awaits_event, true) => {
                return Err(Status::TOO_MANY_EVENT_REQUESTS);
            }
            (None, opcode::ASYNC_EVENT) => return Ok(None),
            (None, opcode::IDENTIFY) => self.identify(place, command, data).map(|()| 0)?,
            (None, opcode::GET_LOG_PAGE) => self.read_log(place, words, data).map(|()| 0)?,
            _ => return Err(Status::INVALID_OPCODE),
        }))
    }
}
