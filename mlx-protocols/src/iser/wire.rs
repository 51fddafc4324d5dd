//! iSER's header, and iSCSI's basic header segment after it.

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::Error;

/// The private data of the REQ: the target must use the addresses that come with the keys, and may invalidate those.
pub(super) const GREETING: [u8; 4] = [0x80, 0, 0, 0];

/// Room for the headers, and for the text of a login response.
pub(super) const RECEIVE_BYTES: usize = 2048;

pub(super) const NOP_OUT: u8 = 0x00;
pub(super) const COMMAND: u8 = 0x01;
pub(super) const LOGIN: u8 = 0x03;
pub(super) const LOGOUT: u8 = 0x06;
pub(super) const NOP_IN: u8 = 0x20;
pub(super) const RESPONSE: u8 = 0x21;
pub(super) const LOGIN_RESPONSE: u8 = 0x23;
pub(super) const LOGOUT_RESPONSE: u8 = 0x26;
pub(super) const EVENT: u8 = 0x32;
pub(super) const REJECT: u8 = 0x3f;

/// With an opcode: the request takes no place in the command window.
pub(super) const IMMEDIATE: u8 = 0x40;
/// The flag of a sequence's last PDU.
pub(super) const FINAL: u8 = 0x80;
/// The tag of no task.
pub(super) const NO_TAG: u32 = u32::MAX;

/// A buffer that the target may reach.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct Steering {
    pub(super) key: U32,
    pub(super) address: U64,
}

/// The 76 bytes that start every message.
#[derive(Default, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub(super) struct Header {
    /// iSER's opcode in the high half, and which of the two buffers count.
    pub(super) kind: u8,
    pub(super) reserved: [u8; 3],
    pub(super) write: Steering,
    pub(super) read: Steering,

    pub(super) opcode: u8,
    pub(super) flags: u8,
    /// A response's own code, or a reason for rejection. In a login, the highest version.
    pub(super) response: u8,
    /// SCSI's status. In a login, the lowest or the chosen version.
    pub(super) status: u8,
    /// The words of further headers in the first byte, and then the bytes of data.
    pub(super) lengths: U32,
    /// In a login, the ISID and the TSIH.
    pub(super) lun: [u8; 8],
    pub(super) tag: U32,
    /// A command's expected length, or the target's tag in a NOP.
    pub(super) transfer: U32,
    /// CmdSN to the target, and StatSN from it.
    pub(super) number: U32,
    /// ExpStatSN to the target, and ExpCmdSN from it.
    pub(super) expected: U32,
    /// The CDB to the target, and a [`Tail`] from it.
    pub(super) tail: [u8; 16],
}

/// The end of a header from the target.
#[derive(FromBytes)]
#[repr(C)]
pub(super) struct Tail {
    /// MaxCmdSN.
    pub(super) last_allowed: U32,
    /// A login's status class and detail, or an event's code.
    pub(super) code: [u8; 2],
    reserved: [u8; 6],
    pub(super) residual: U32,
}

impl Header {
    pub(super) const BYTES: usize = size_of::<Self>();
    /// The kind of message that carries an iSCSI PDU.
    pub(super) const CONTROL: u8 = 0x10;
    pub(super) const HAS_WRITE: u8 = 0x08;
    pub(super) const HAS_READ: u8 = 0x04;

    /// Splits a message from the target into its header and its data segment.
    #[inline]
    pub(super) fn parse(message: &[u8]) -> Result<(&Self, &[u8]), Error> {
        const TOO_SHORT: Error = Error::Protocol("its iSER message is shorter than it says");
        let (header, rest) = Self::ref_from_prefix(message).map_err(|_| TOO_SHORT)?;
        // No PDU of a target has further headers.
        if header.kind & 0xf0 != Self::CONTROL || header.lengths.get() >> 24 != 0 {
            return Err(Error::Protocol("its message is not an iSCSI PDU over iSER"));
        }
        Ok((header, rest.get(..header.lengths.get() as usize).ok_or(TOO_SHORT)?))
    }

    #[inline]
    pub(super) fn opcode(&self) -> u8 {
        self.opcode & 0x3f
    }

    #[inline]
    pub(super) fn tail(&self) -> Tail {
        zerocopy::transmute!(self.tail)
    }
}
