//! What a command's status and sense data mean.

use crate::Error;

const GOOD: u8 = 0x00;
const CHECK_CONDITION: u8 = 0x02;
const BUSY: u8 = 0x08;
const RESERVATION_CONFLICT: u8 = 0x18;
const TASK_SET_FULL: u8 = 0x28;
const TASK_ABORTED: u8 = 0x40;

const RECOVERED_ERROR: u8 = 0x1;
const NOT_READY: u8 = 0x2;
const MEDIUM_ERROR: u8 = 0x3;
const HARDWARE_ERROR: u8 = 0x4;
const ILLEGAL_REQUEST: u8 = 0x5;
const UNIT_ATTENTION: u8 = 0x6;
const DATA_PROTECT: u8 = 0x7;
const ABORTED_COMMAND: u8 = 0xb;

/// Sense data, or zeros where there is none that can be read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sense {
    key: u8,
    /// The ASC.
    code: u8,
    /// The ASCQ.
    qualifier: u8,
    /// It is about an earlier command, which the target had called good.
    deferred: bool,
}

impl Sense {
    /// Takes the fixed format and the descriptor format.
    pub(crate) fn parse(data: &[u8]) -> Self {
        let at = |index: usize| data.get(index).copied().unwrap_or(0);
        // The fixed format counts its bytes after the eighth, and may end before the ASC.
        let fixed = |index: usize| if index < 8 + usize::from(at(7)) { at(index) } else { 0 };
        let (key, code, qualifier) = match at(0) & 0x7f {
            0x70 | 0x71 => (at(2), fixed(12), fixed(13)),
            0x72 | 0x73 => (at(1), at(2), at(3)),
            _ => return Self::default(),
        };
        Self { key: key & 0xf, code, qualifier, deferred: at(0) & 1 != 0 }
    }

    /// Whether the medium, a reset, the mode pages, the capacity or the inquiry data call for another look.
    fn tells_of_change(self) -> bool {
        self.key == UNIT_ATTENTION
            && matches!(
                (self.code, self.qualifier),
                (0x28 | 0x29, _) | (0x2a, 0x00 | 0x01 | 0x09) | (0x3f, 0x03)
            )
    }

    /// For sense data that comes with no command. An error ends the session, so that the disk is examined again,
    /// and no flush vouches for a write that has failed since it was acknowledged.
    pub(crate) fn heed(self) -> Result<(), Error> {
        if self.tells_of_change() || self.deferred && self.key != RECOVERED_ERROR {
            return Err(Status { status: CHECK_CONDITION, sense: self }.into());
        }
        Ok(())
    }
}

/// Why a command did not succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Status {
    status: u8,
    sense: Sense,
}

impl Status {
    /// Whether the unit is there, but does not know the command or a field of it.
    pub(super) fn is_unsupported(self) -> bool {
        self.sense.key == ILLEGAL_REQUEST && matches!(self.sense.code, 0x20 | 0x24) && !self.sense.deferred
    }

    pub(super) fn is_stopped(self) -> bool {
        matches!(self.sense, Sense { key: NOT_READY, code: 0x04, qualifier: 0x02, .. })
    }

    fn meaning(self) -> &'static str {
        match (self.status, self.sense.key, self.sense.code) {
            (BUSY | TASK_SET_FULL, ..) => "the target is busy",
            (RESERVATION_CONFLICT, ..) => "another initiator has reserved the disk",
            (TASK_ABORTED, ..) | (_, ABORTED_COMMAND, _) => "the target aborted the command",
            _ if self.sense.deferred => "an earlier command has failed after all",
            (_, NOT_READY, _) => "the disk is not ready",
            (_, MEDIUM_ERROR, _) => "the medium has an error",
            (_, HARDWARE_ERROR, _) => "the disk's hardware has failed",
            (_, ILLEGAL_REQUEST, 0x21) => "the block is beyond the disk's end",
            (_, ILLEGAL_REQUEST, 0x25) => "the target has no such LUN",
            (_, ILLEGAL_REQUEST, _) => "the disk does not take the command",
            (_, UNIT_ATTENTION, _) => "the disk was reset or changed",
            (_, DATA_PROTECT, 0x27) if self.sense.qualifier == 0x07 => "the disk has run out of space",
            (_, DATA_PROTECT, _) => "the disk is write-protected",
            _ => "the SCSI command failed",
        }
    }
}

impl From<Status> for Error {
    fn from(failed: Status) -> Self {
        let Status { status, sense } = failed;
        let code = u32::from_be_bytes([status, sense.key, sense.code, sense.qualifier]);
        Self::Status { meaning: failed.meaning(), code }
    }
}

/// Whether it was made from sense data, as by [`Sense::heed`].
pub(super) fn has_sense(error: &Error) -> bool {
    matches!(error, Error::Status { code, .. } if code.to_be_bytes()[0] == CHECK_CONDITION)
}

/// Whether it is the unit attention that says that the medium may be another.
pub(super) fn tells_of_new_medium(error: &Error) -> bool {
    matches!(error, Error::Status { code, .. } if matches!(code.to_be_bytes(), [CHECK_CONDITION, UNIT_ATTENTION, 0x28, _]))
}

/// What to do about a command that has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Good,
    Failed(Status),
    /// It was not carried out, and may succeed later.
    Again(Status),
    /// It was not carried out, and the disk may have changed, or lost writes from its cache.
    Changed(Status),
}

impl Ending {
    #[inline]
    pub(crate) fn of(status: u8, sense: &[u8]) -> Self {
        if status == GOOD { Self::Good } else { Self::of_trouble(status, sense) }
    }

    #[cold]
    fn of_trouble(status: u8, sense: &[u8]) -> Self {
        let sense = if status == CHECK_CONDITION { Sense::parse(sense) } else { Sense::default() };
        let failed = Status { status, sense };
        match (status, sense.key, sense.code, sense.qualifier) {
            (BUSY | TASK_SET_FULL | TASK_ABORTED, ..) => Self::Again(failed),
            _ if sense.heed().is_err() => Self::Changed(failed),
            (_, RECOVERED_ERROR, ..) if !sense.deferred => Self::Good,
            // Its protection information is wrong, and will stay so.
            (_, ABORTED_COMMAND, 0x10, _) => Self::Failed(failed),
            (_, RECOVERED_ERROR | UNIT_ATTENTION | ABORTED_COMMAND, ..) => Self::Again(failed),
            // It is becoming ready, busy with an operation, or changing between paths.
            (_, NOT_READY, 0x04, 0x01 | 0x07 | 0x0a) => Self::Again(failed),
            _ => Self::Failed(failed),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kind(status: u8, sense: &[u8]) -> char {
        match Ending::of(status, sense) {
            Ending::Good => 'g',
            Ending::Failed(_) => 'f',
            Ending::Again(_) => 'a',
            Ending::Changed(_) => 'c',
        }
    }

    #[test]
    fn both_formats_of_sense_data_mean_the_same() {
        for (deferred, key, code, qualifier, expected) in [
            (0, 0x0, 0x00, 0x00, 'f'),
            (0, 0x1, 0x17, 0x01, 'g'),
            (1, 0x1, 0x17, 0x01, 'a'),
            (0, 0x2, 0x04, 0x01, 'a'),
            (0, 0x2, 0x08, 0x00, 'f'),
            (0, 0x3, 0x0c, 0x00, 'f'),
            (1, 0x3, 0x0c, 0x00, 'c'),
            (0, 0x6, 0x29, 0x07, 'c'),
            (0, 0x6, 0x2a, 0x01, 'c'),
            (0, 0x6, 0x3f, 0x0e, 'a'),
            (0, 0xb, 0x10, 0x01, 'f'),
            (0, 0xb, 0x47, 0x00, 'a'),
        ] {
            let fixed = [0xf0 | deferred, 0, 0x20 | key, 0, 0, 0, 0, 10, 0, 0, 0, 0, code, qualifier];
            let descriptor = [0x72 | deferred, key, code, qualifier];
            assert_eq!([kind(2, &fixed), kind(2, &descriptor)], [expected; 2], "{descriptor:x?}");
        }
    }

    #[test]
    fn sense_data_counts_only_with_check_condition() {
        let recovered = [0x72, RECOVERED_ERROR, 0, 0];
        assert_eq!([0x04, 0x08, 0x18, 0x28].map(|status| kind(status, &recovered)), ['f', 'a', 'f', 'a']);
        assert_eq!([kind(2, &[]), kind(2, &[0x7f, RECOVERED_ERROR, RECOVERED_ERROR])], ['f'; 2]);
    }
}
