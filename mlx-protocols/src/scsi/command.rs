//! Logical units and command descriptor blocks (CDBs).

use mlx_core::rdma::RemoteRegion;

use crate::block::{Action, Command};

/// The number of a logical unit, as Linux counts: the target's `lun_N`, and the last number that `lsscsi` shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lun(pub u64);

impl Lun {
    /// Each 16 bits are one level of the address, and the lowest come first.
    pub(crate) fn to_bytes(self) -> [u8; 8] {
        let [a, b, c, d, e, f, g, h] = self.0.to_le_bytes();
        [b, a, d, c, f, e, h, g]
    }
}

/// Which way a command's data moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    None,
    /// From the target.
    In,
    Out,
}

/// A CDB, padded with zeros.
pub(crate) type Cdb = [u8; 16];

/// A command with its buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Task {
    pub(crate) tag: u16,
    pub(crate) cdb: Cdb,
    pub(crate) direction: Direction,
    /// Shorter than 4 GiB.
    pub(crate) data: RemoteRegion,
}

impl Task {
    /// `flush` is the unit's way to flush.
    #[inline]
    pub(super) fn of(command: &Command, flush: &Cdb) -> Self {
        const READ_10: u8 = 0x28;
        const WRITE_10: u8 = 0x2a;
        const FORCE_UNIT_ACCESS: u8 = 0x08;
        let (cdb, direction) = match command.action {
            Action::Read => (transfer(READ_10, 0, command), Direction::In),
            Action::Write => (transfer(WRITE_10, 0, command), Direction::Out),
            Action::DurableWrite => (transfer(WRITE_10, FORCE_UNIT_ACCESS, command), Direction::Out),
            Action::Flush => (*flush, Direction::None),
        };
        Self { tag: command.tag, cdb, direction, data: command.data }
    }
}

/// A small disk need not know the 16-byte forms, so they are used only where the 10-byte ones do not reach.
#[inline]
fn transfer(opcode: u8, flags: u8, command: &Command) -> Cdb {
    /// What READ(16) and WRITE(16) add to the opcodes of READ(10) and WRITE(10).
    const LONG: u8 = 0x60;
    let end = command.block.saturating_add(command.blocks.into());
    let [a, b, c, d, e, f, g, h] = command.block.to_be_bytes();
    let [w, x, y, z] = command.blocks.to_be_bytes();
    if end <= 1 << 32 && command.blocks <= 0xffff {
        [opcode, flags, e, f, g, h, 0, y, z, 0, 0, 0, 0, 0, 0, 0]
    } else {
        [opcode + LONG, flags, a, b, c, d, e, f, g, h, w, x, y, z, 0, 0]
    }
}

const fn short([a, b, c, d, e]: [u8; 5]) -> Cdb {
    [a, b, c, d, e, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
}

pub(super) const TEST_UNIT_READY: Cdb = short([0; 5]);
/// It is answered at once, before the disk is ready.
pub(super) const START_UNIT: Cdb = short([0x1b, 1, 0, 0, 1]);
/// For the whole disk, and not answered before it is done.
pub(super) const SYNCHRONIZE_CACHE: Cdb = short([0x35, 0, 0, 0, 0]);
pub(super) const READ_CAPACITY_10: Cdb = short([0x25, 0, 0, 0, 0]);

pub(super) const fn read_capacity_16(length: u8) -> Cdb {
    [0x9e, 0x10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, length, 0, 0]
}

pub(super) const fn inquiry(length: u8) -> Cdb {
    short([0x12, 0, 0, 0, length])
}

/// A page of vital product data.
pub(super) const fn product_data(page: u8, length: u8) -> Cdb {
    short([0x12, 1, page, 0, length])
}

/// The current values of a mode page, without block descriptors.
pub(super) const fn mode_sense(page: u8, length: u8) -> Cdb {
    short([0x1a, 0x08, page, 0, length])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cdb(action: Action, block: u64, blocks: u32) -> u128 {
        let data = RemoteRegion { address: 0, length: 0, key: 0 };
        u128::from_be_bytes(
            Task::of(&Command { tag: 0, action, block, blocks, data }, &SYNCHRONIZE_CACHE).cdb,
        )
    }

    #[test]
    fn a_transfer_takes_the_long_form_once_its_end_or_length_needs_it() {
        assert_eq!(cdb(Action::Read, 0xffff_fff8, 8), 0x2800_ffff_fff8_0000_0800 << 48);
        assert_eq!(cdb(Action::Read, 0xffff_fff8, 9), 0x8800_0000_0000_ffff_fff8_0000_0009_0000);
        assert_eq!(cdb(Action::Write, 1, 0xffff), 0x2a00_0000_0001_00ff_ff00 << 48);
        assert_eq!(cdb(Action::DurableWrite, 1, 0x10000), 0x8a08_0000_0000_0000_0001_0001_0000_0000);
    }

    #[test]
    fn a_lun_starts_with_its_first_level() {
        assert_eq!(Lun(0x0102_4305).to_bytes(), [0x43, 5, 1, 2, 0, 0, 0, 0]);
    }
}
