//! Endace's record format (ERF), inside which Wireshark reads InfiniBand packets from a pcap file.

use core::time::Duration;

use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, little_endian};

const INFINIBAND: u8 = 21;
const VARYING_LENGTH: u8 = 1 << 2;

/// What comes before each packet.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RecordHeader {
    /// Seconds, with 32 bits of fraction.
    time: little_endian::U64,
    kind: u8,
    /// The lowest two bits are the number of an interface.
    flags: u8,
    record_length: U16,
    lost: U16,
    wire_length: U16,
}

impl RecordHeader {
    /// For an InfiniBand packet of `length` bytes, from its LRH to its VCRC, that was seen on one of four interfaces.
    pub fn infiniband(time: Duration, interface: u8, length: u16) -> Self {
        Self {
            time: (((time.as_nanos() << 32) / 1_000_000_000) as u64).into(),
            kind: INFINIBAND,
            flags: VARYING_LENGTH | interface & 3,
            record_length: length.saturating_add(size_of::<Self>() as u16).into(),
            lost: 0.into(),
            wire_length: length.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_time_is_little_endian() {
        let header = RecordHeader::infiniband(Duration::from_millis(2500), 1, 290);
        assert_eq!(header.as_bytes(), [0, 0, 0, 0x80, 2, 0, 0, 0, 21, 5, 1, 50, 0, 0, 1, 34]);
    }
}
