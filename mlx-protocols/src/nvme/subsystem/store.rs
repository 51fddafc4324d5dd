//! The blocks behind a target, and the commands that reach them.

use core::fmt;

use crate::Error;
use crate::nvme::wire::{Status, Submission, opcode};

/// The store is flushed unasked after so many bytes, so that no one flush holds every host up for long.
const MOST_CACHED: usize = 64 << 20;
pub(super) const NAMESPACE: u32 = 1;
pub(super) const ALL_NAMESPACES: u32 = u32::MAX;

/// What a [`Target`](crate::nvme::Target) serves. It is asked only for whole blocks that it has.
pub trait Store {
    /// The bytes in a block: 512, 1,024, 2,048 or 4,096. It is asked once, as are the next two.
    fn block_size(&self) -> u32;

    /// How many blocks it has.
    fn blocks(&self) -> u64;

    /// Whether hosts are refused their writes.
    fn is_read_only(&self) -> bool {
        false
    }

    /// Fills all of `data`, which holds an earlier transfer.
    fn read(&mut self, block: u64, data: &mut [u8]) -> Result<(), StoreError>;

    /// Stores `data`, perhaps in a cache.
    fn write(&mut self, block: u64, data: &[u8]) -> Result<(), StoreError>;

    /// Returns once all that was written would outlast a loss of power.
    fn flush(&mut self) -> Result<(), StoreError>;
}

/// Why a [`Store`] has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreError {
    /// It could not be read or written.
    Medium,
    /// It has no room for the blocks.
    Full,
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Medium => "the store has failed",
            Self::Full => "the store is full",
        })
    }
}

impl core::error::Error for StoreError {}

fn write_status(error: StoreError) -> Status {
    if error == StoreError::Full { Status::CAPACITY_EXCEEDED } else { Status::WRITE_FAULT }
}

#[derive(Debug)]
pub(super) struct Namespace<S> {
    pub(super) store: S,
    pub(super) block_shift: u32,
    pub(super) blocks: u64,
    pub(super) is_read_only: bool,
    pub(super) flushes: u32,
    /// The bytes that were written since the last.
    cached: usize,
    /// A cache may drop what it failed to write, so no later flush can vouch for that.
    failed_flush: Option<StoreError>,
}

impl<S: Store> Namespace<S> {
    pub(super) fn new(store: S) -> Result<Self, Error> {
        let (block_size, blocks, is_read_only) = (store.block_size(), store.blocks(), store.is_read_only());
        if !matches!(block_size, 512 | 1024 | 2048 | 4096) || blocks == 0 {
            return Err(Error::Invalid("a store has one or more blocks of 512, 1,024, 2,048 or 4,096 bytes"));
        }
        Ok(Self {
            store,
            block_shift: block_size.ilog2(),
            blocks,
            is_read_only,
            flushes: 0,
            cached: 0,
            failed_flush: None,
        })
    }

    pub(super) fn flush(&mut self) -> Result<(), StoreError> {
        if !self.is_read_only {
            (self.flushes, self.cached) = (self.flushes.wrapping_add(1), 0);
            self.failed_flush = self.failed_flush.or(self.store.flush().err());
        }
        self.failed_flush.map_or(Ok(()), Err)
    }

    /// Carries out a command of an I/O queue.
    #[inline(always)]
    pub(super) fn execute(&mut self, command: &Submission, data: &mut [u8]) -> Result<(), Status> {
        match command.opcode {
            opcode::READ => {
                self.store.read(self.first_block(command, data)?, data).or(Err(Status::READ_ERROR))
            }
            opcode::WRITE => self.write(command, data),
            opcode::FLUSH if matches!(command.namespace.get(), NAMESPACE | ALL_NAMESPACES) => {
                self.flush().map_err(write_status)
            }
            opcode::FLUSH => Err(Status::INVALID_NAMESPACE),
            _ => Err(Status::INVALID_OPCODE),
        }
    }

    fn write(&mut self, command: &Submission, data: &[u8]) -> Result<(), Status> {
        let (block, [_, _, flags, ..]) = (self.first_block(command, data)?, command.words());
        if self.is_read_only {
            return Err(Status::WRITE_PROTECTED);
        }
        self.store.write(block, data).map_err(write_status)?;
        self.cached += data.len();
        if flags & Submission::FUA == 0 && self.cached < MOST_CACHED {
            Ok(())
        } else {
            self.flush().map_err(write_status)
        }
    }

    /// Where a read or write starts, if it lies in the namespace and is as long as its data.
    #[inline(always)]
    fn first_block(&self, command: &Submission, data: &[u8]) -> Result<u64, Status> {
        let [low, high, last, ..] = command.words();
        let (block, count) = (u64::from(high) << 32 | u64::from(low), u64::from(last as u16) + 1);
        if command.namespace != NAMESPACE {
            Err(Status::INVALID_NAMESPACE)
        } else if count << self.block_shift != data.len() as u64 {
            Err(Status::INVALID_LENGTH)
        } else if block.checked_add(count).is_none_or(|end| end > self.blocks) {
            Err(Status::OUT_OF_RANGE)
        } else {
            Ok(block)
        }
    }
}
