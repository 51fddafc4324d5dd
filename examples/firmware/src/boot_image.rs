//! What the `boot` and `disk` images agree on: their addresses and names, and U-Boot's legacy image format.

use core::net::{IpAddr, Ipv4Addr};

/// Where the disk is.
pub const TARGET: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
/// Its NQN.
pub const SUBSYSTEM: &str = "nqn.2026-01.example:boot-disk";
/// That of the machine that boots from it.
pub const HOST: &str = "nqn.2026-01.example:diskless";

/// The bytes before the data.
pub const HEADER_BYTES: usize = 64;
/// The header's big-endian words that matter here.
const MAGIC: (usize, u32) = (0, 0x2705_1956);
const LENGTH: usize = 3;
const DATA_CRC: usize = 6;

/// The length and the CRC of the data, if `start` is that of an image.
pub fn read_header(start: &[u8]) -> Option<(usize, u32)> {
    let word = |index: usize| start.as_chunks().0.get(index).copied().map(u32::from_be_bytes);
    (word(MAGIC.0)? == MAGIC.1).then_some((word(LENGTH)? as usize, word(DATA_CRC)?))
}

/// Fills those words in, for the data that follows the header.
pub fn write_header(image: &mut [u8]) {
    let (header, data) = image.split_at_mut(HEADER_BYTES);
    for (index, value) in [MAGIC, (LENGTH, data.len() as u32), (DATA_CRC, crc32(data))] {
        header.as_chunks_mut().0[index] = value.to_be_bytes();
    }
}

/// That of Ethernet and zlib.
pub fn crc32(bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0xedb8_8320);
    !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift))
}
