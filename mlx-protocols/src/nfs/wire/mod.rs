//! The bytes of NFSv4.1 over RPC-over-RDMA. Nothing here knows of a connection.

pub(crate) mod calls;
pub(crate) mod files;
pub(crate) mod replies;
pub(crate) mod rpc;
pub(crate) mod status;
pub(crate) mod xdr;

/// The numbers of RFC 8881's operations.
mod operation {
    pub(super) const CLOSE: u32 = 4;
    pub(super) const COMMIT: u32 = 5;
    pub(super) const GETATTR: u32 = 9;
    pub(super) const GETFH: u32 = 10;
    pub(super) const LOOKUP: u32 = 15;
    pub(super) const OPEN: u32 = 18;
    pub(super) const PUTFH: u32 = 22;
    pub(super) const PUTROOTFH: u32 = 24;
    pub(super) const READ: u32 = 25;
    pub(super) const READDIR: u32 = 26;
    pub(super) const WRITE: u32 = 38;
    pub(super) const EXCHANGE_ID: u32 = 42;
    pub(super) const CREATE_SESSION: u32 = 43;
    pub(super) const DESTROY_SESSION: u32 = 44;
    pub(super) const SEQUENCE: u32 = 53;
    pub(super) const DESTROY_CLIENTID: u32 = 57;
    pub(super) const RECLAIM_COMPLETE: u32 = 58;
}

/// Bits of an attribute bitmap. `MODE` is in its second word.
mod attribute {
    pub(super) const TYPE: u32 = 1 << 1;
    pub(super) const SIZE: u32 = 1 << 4;
    pub(super) const READ_ERROR: u32 = 1 << 11;
    pub(super) const MODE: u32 = 1 << 1;
}

/// How far a write has got when it is answered.
mod stability {
    pub(super) const UNSTABLE: u32 = 0;
    pub(super) const DATA_SYNC: u32 = 1;
    pub(super) const FILE_SYNC: u32 = 2;
}

pub(crate) type SessionId = [u8; 16];

/// A call's place in a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sequence {
    pub(crate) session: SessionId,
    pub(crate) number: u32,
    pub(crate) slot: u32,
    pub(crate) highest_slot: u32,
}

/// Where a listing goes on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cookie {
    pub(crate) position: u64,
    pub(crate) verifier: u64,
}
