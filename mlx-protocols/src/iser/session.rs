//! An iSCSI session's numbering, and its full feature phase.

use zerocopy::IntoBytes;

use super::wire::{self, FINAL, Header, IMMEDIATE, NO_TAG, Steering};
use crate::Error;
use crate::scsi::{Direction, Ending, Heard, Lun, Reply, Residual, Sense, Task, Transport};

/// No command has a tag this high.
const LOGOUT_TAG: u32 = 1 << 16;

/// Whether `number` comes after `other`, in numbers that wrap around.
#[inline]
fn is_after(number: u32, other: u32) -> bool {
    number.wrapping_sub(other).cast_signed() > 0
}

/// A session of one connection, at error recovery level 0.
#[derive(Debug)]
pub(super) struct Session {
    lun: [u8; 8],
    /// The next command's CmdSN.
    next_command: u32,
    /// MaxCmdSN.
    last_allowed: u32,
    /// ExpStatSN, which lets the target forget the responses before it.
    next_status: u32,
}

impl Session {
    /// The window is closed until the target opens it.
    pub(super) fn new(lun: Lun) -> Self {
        Self { lun: lun.to_bytes(), next_command: 1, last_allowed: 0, next_status: 0 }
    }

    /// The start of any request.
    #[inline]
    pub(super) fn header(&self, opcode: u8, flags: u8, tag: u32) -> Header {
        Header {
            kind: Header::CONTROL,
            opcode,
            flags,
            tag: tag.into(),
            number: self.next_command.into(),
            expected: self.next_status.into(),
            ..Header::default()
        }
    }

    /// Takes the window from any PDU of the target.
    #[inline]
    pub(super) fn move_window(&mut self, header: &Header) -> Result<(), Error> {
        let (expected, last_allowed) = (header.expected.get(), header.tail().last_allowed.get());
        // iSCSI has both numbers ignored if the window is less than empty.
        if is_after(expected.wrapping_sub(1), last_allowed) {
            return Ok(());
        }
        if is_after(expected, self.next_command) {
            return Err(Error::Protocol("it acknowledged a command that was not sent"));
        }
        if is_after(last_allowed, self.last_allowed) {
            self.last_allowed = last_allowed;
        }
        Ok(())
    }

    /// For a PDU that uses up its StatSN.
    #[inline]
    pub(super) fn acknowledge(&mut self, header: &Header) {
        self.next_status = header.number.get().wrapping_add(1);
    }

    /// Asks the target to close the session.
    pub(super) fn logout(&self) -> Header {
        self.header(wire::LOGOUT | IMMEDIATE, FINAL, LOGOUT_TAG)
    }

    /// Whether the message answers [`logout`](Self::logout).
    pub(super) fn is_farewell(message: &[u8]) -> bool {
        Header::parse(message)
            .is_ok_and(|(header, _)| header.opcode() == wire::LOGOUT_RESPONSE && header.tag == LOGOUT_TAG)
    }

    /// Reads a PDU that ends no command.
    #[cold]
    fn hear_other(&mut self, header: &Header, data: &[u8]) -> Result<Heard, Error> {
        const SCSI_EVENT: u8 = 0;
        const VENDOR_EVENT: u8 = 255;
        match header.opcode() {
            wire::NOP_IN if header.tag != NO_TAG => {
                Err(Error::Protocol("it answered a ping that was not sent"))
            }
            // It only moves the window.
            wire::NOP_IN if header.transfer == NO_TAG => Ok(Heard::Nothing),
            wire::NOP_IN => {
                let request = self.header(wire::NOP_OUT | IMMEDIATE, FINAL, NO_TAG);
                let answer = Header { lun: header.lun, transfer: header.transfer, ..request };
                Ok(Heard::Question(heapless::Vec::from_slice(answer.as_bytes()).unwrap_or_default()))
            }
            wire::EVENT => {
                self.acknowledge(header);
                match header.tail().code {
                    [SCSI_EVENT, _] if header.lun == self.lun => Sense::parse(sense(data)?).heed()?,
                    [SCSI_EVENT | VENDOR_EVENT, _] => {}
                    // It wants a logout or another negotiation, or will drop the connection. A new login serves each.
                    _ => return Err(Error::Disconnected),
                }
                Ok(Heard::Nothing)
            }
            wire::REJECT => Err(Error::Status {
                meaning: "the iSCSI target rejected a PDU",
                code: header.response.into(),
            }),
            _ => Err(Error::Protocol("it sent an iSCSI PDU that has no place here")),
        }
    }
}

/// A data segment is empty, or starts with the length of its sense data.
#[inline]
fn sense(data: &[u8]) -> Result<&[u8], Error> {
    if data.is_empty() {
        return Ok(data);
    }
    data.split_first_chunk()
        .and_then(|(length, rest)| rest.get(..usize::from(u16::from_be_bytes(*length))))
        .ok_or(Error::Protocol("its sense data is shorter than it says"))
}

impl Transport for Session {
    #[inline]
    fn may_send(&self) -> bool {
        !is_after(self.next_command, self.last_allowed)
    }

    #[inline]
    fn encode(&mut self, task: &Task, message: &mut [u8; 128]) -> usize {
        const READS: u8 = 0x40;
        const WRITES: u8 = 0x20;
        const SIMPLE: u8 = 0x01;
        let mut header = self.header(wire::COMMAND, FINAL | SIMPLE, task.tag.into());
        self.next_command = self.next_command.wrapping_add(1);
        (header.lun, header.transfer, header.tail) = (self.lun, (task.data.length as u32).into(), task.cdb);
        let buffer = Steering { key: task.data.key.into(), address: task.data.address.into() };
        match task.direction {
            Direction::None => {}
            Direction::In => {
                header.kind |= Header::HAS_READ;
                header.flags |= READS;
                header.read = buffer;
            }
            Direction::Out => {
                header.kind |= Header::HAS_WRITE;
                header.flags |= WRITES;
                header.write = buffer;
            }
        }
        header.write_to_prefix(message).map_or(0, |()| Header::BYTES)
    }

    #[inline]
    fn decode(&mut self, message: &[u8]) -> Result<Heard, Error> {
        const OVERFLOW: u8 = 0x04;
        const UNDERFLOW: u8 = 0x02;
        let (header, data) = Header::parse(message)?;
        self.move_window(header)?;
        if header.opcode() != wire::RESPONSE {
            return self.hear_other(header, data);
        }
        self.acknowledge(header);
        // The status then means nothing.
        if header.response != 0 {
            return Err(Error::Status {
                meaning: "the iSCSI target has failed",
                code: header.response.into(),
            });
        }
        let residual = match header.flags & (OVERFLOW | UNDERFLOW) {
            0 => Residual::Under(0),
            UNDERFLOW => Residual::Under(header.tail().residual.get()),
            _ => Residual::Over,
        };
        let ending = Ending::of(header.status, sense(data)?);
        Ok(Heard::Reply(Reply { tag: header.tag.get().into(), ending, residual }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offer(session: &mut Session, expected: u32, last_allowed: u32) -> Result<bool, Error> {
        let tail = (u128::from(last_allowed) << 96).to_be_bytes();
        session.move_window(&Header { expected: expected.into(), tail, ..Header::default() })?;
        Ok(session.may_send())
    }

    #[test]
    fn the_window_wraps_around_and_never_shrinks() {
        let mut session = Session { next_command: 0, last_allowed: u32::MAX, ..Session::new(Lun(0)) };
        assert_eq!(offer(&mut session, 0, u32::MAX), Ok(false));
        assert_eq!(offer(&mut session, 9, 5), Ok(false));
        assert_eq!(offer(&mut session, u32::MAX, 0), Ok(true));
        assert_eq!(offer(&mut session, u32::MAX, u32::MAX), Ok(true));
        assert!(offer(&mut session, 1, 5).is_err());
    }
}
