//! NFS's status codes.

use crate::Error;

pub(crate) const ACCESS: u32 = 13;
pub(crate) const SERVER_FAULT: u32 = 10_006;
const DELAY: u32 = 10_008;
const GRACE: u32 = 10_013;
pub(crate) const MINOR_VERSION: u32 = 10_021;
pub(crate) const BAD_XDR: u32 = 10_036;
/// EXPIRED, STALE_CLIENTID, BADSESSION, BADSLOT, CONN_NOT_BOUND_TO_SESSION, SEQ_MISORDERED, BAD_HIGH_SLOT, DEADSESSION.
const SESSION_ENDED: [u32; 8] = [10_011, 10_022, 10_052, 10_053, 10_055, 10_063, 10_077, 10_078];

pub(crate) fn check(code: u32) -> Result<(), Error> {
    let meaning = match code {
        0 => return Ok(()),
        1 => "operation not permitted",
        2 => "no such file or directory",
        5 | 6 => "input/output error on the server",
        ACCESS => "permission denied",
        17 => "the file exists",
        20 => "not a directory",
        21 => "is a directory",
        22 => "invalid argument",
        27 => "file too large",
        28 => "no space left on the server",
        30 => "read-only file system",
        63 => "file name too long",
        69 => "disk quota exceeded",
        70 | 10_001 | 10_014 => "stale file handle",
        10_003 | 10_027 => "the directory has changed while it was listed",
        10_004 => "the server does not support that",
        SERVER_FAULT => "the server has failed",
        DELAY => "the server is busy",
        10_012 | 10_015 => "another client has locked the file",
        GRACE => "the server is in its grace period",
        10_016 => "the export does not allow sec=sys",
        10_017 => "another user at this address has the client's name",
        10_019 => "the file system is on another server",
        MINOR_VERSION => "the server does not serve NFS version 4.1",
        10_029 => "is a symbolic link",
        10_040 | 10_041 => "the server does not allow that name",
        10_083 => "not a regular file",
        _ if SESSION_ENDED.contains(&code) => "the server has ended the session",
        _ => "NFS error",
    };
    Err(Error::Status { meaning, code })
}

/// Whether the server asks for the same call again later.
pub(crate) fn is_passing(error: Error) -> bool {
    matches!(error, Error::Status { code: DELAY | GRACE, .. })
}

/// Whether another try, later or in a new session, would end the same way.
pub(crate) fn is_final(error: Error) -> bool {
    match error {
        Error::Status { code, .. } => !is_passing(error) && !SESSION_ENDED.contains(&code),
        _ => matches!(error, Error::Protocol(_) | Error::Invalid(_)),
    }
}
