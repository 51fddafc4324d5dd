//! SRP's information units, and the credits that they carry.

use zerocopy::big_endian::{I32, U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::Error;
use crate::scsi::{Direction, Ending, Heard, Lun, Reply, Residual, Sense, Task, Transport};

const LOGIN_REQUEST: u8 = 0x00;
const TASK_MANAGEMENT: u8 = 0x01;
const COMMAND: u8 = 0x02;
const CREDIT_RESPONSE: u8 = 0x41;
const EVENT_RESPONSE: u8 = 0x42;
const TARGET_LOGOUT: u8 = 0x80;
const CREDIT_REQUEST: u8 = 0x81;
const EVENT_REQUEST: u8 = 0x82;
const LOGIN_RESPONSE: u8 = 0xc0;
const RESPONSE: u8 = 0xc1;
const LOGIN_REJECT: u8 = 0xc2;

/// In a login: a buffer can be named by one address, key and length.
const DIRECT_BUFFERS: u16 = 1 << 1;

/// The longest message that a login announces. A command needs 64 bytes, but Linux's target cuts its own messages,
/// and so the sense data, to this length.
const ANNOUNCED_BYTES: u32 = 260;

/// Room for a response with the longest sense data, 252 bytes.
pub(super) const RECEIVE_BYTES: usize = 512;

const TOO_SHORT: Error = Error::Protocol("its SRP message is shorter than it says");

/// With its flags clear, a login ends every other channel between the same two ports.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct Login {
    opcode: u8,
    reserved: [u8; 7],
    tag: U64,
    longest_message: U32,
    reserved_2: [u8; 4],
    buffer_formats: U16,
    flags: u8,
    reserved_3: [u8; 5],
    initiator: [u8; 16],
    target: [u8; 16],
}

/// Linux's form for rdma_cm, whose own header leaves only 56 bytes.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct CompactLogin {
    tag: U64,
    buffer_formats: U16,
    flags: u8,
    opcode: u8,
    longest_message: U32,
    initiator: [u8; 16],
    target: [u8; 16],
    reserved: [u8; 8],
}

/// How every message from the target starts.
#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Header {
    opcode: u8,
    reserved: [u8; 3],
    /// The reason, in a refusal or a logout.
    credits: I32,
    tag: U64,
}

#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct LoginResponse {
    header: Header,
    longest_command: U32,
    longest_response: U32,
    buffer_formats: U16,
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct CommandUnit {
    opcode: u8,
    reserved: [u8; 4],
    /// The format of the buffer for data out in the high half, and for data in in the low one.
    buffer_formats: u8,
    descriptor_counts: [u8; 2],
    tag: U64,
    reserved_2: [u8; 4],
    lun: [u8; 8],
    reserved_3: u8,
    /// Always 0, a simple task. An ordered one stops Linux's target for good once it has aborted any command.
    attribute: u8,
    /// The second byte would lengthen the CDB.
    reserved_4: [u8; 2],
    cdb: [u8; 16],
    address: U64,
    key: U32,
    length: U32,
}

#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct TaskManagement {
    opcode: u8,
    reserved: [u8; 7],
    tag: U64,
    reserved_2: [u8; 4],
    lun: [u8; 8],
    reserved_3: [u8; 2],
    function: u8,
    reserved_4: u8,
    managed_tag: U64,
    reserved_5: [u8; 8],
}

/// What follows the header in a response. Response data comes next, and then sense data.
#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Response {
    reserved: [u8; 2],
    flags: u8,
    status: u8,
    residual_out: U32,
    residual_in: U32,
    sense_bytes: U32,
    response_bytes: U32,
}

impl Response {
    const HAS_RESPONSE: u8 = 0x01;
    const HAS_SENSE: u8 = 0x02;
    const OVER: u8 = 0x04 | 0x10;
    const UNDER_OUT: u8 = 0x08;
    const UNDER_IN: u8 = 0x20;

    /// The sense data and the residual, of a response that has some flag.
    #[cold]
    fn details<'a>(&self, data: &'a [u8]) -> Result<(&'a [u8], Residual), Error> {
        let count = |flag: u8, count: U32| if self.flags & flag != 0 { count.get() } else { 0 };
        let response_bytes = count(Self::HAS_RESPONSE, self.response_bytes) as usize;
        let (response, rest) = data.split_at_checked(response_bytes).ok_or(TOO_SHORT)?;
        // With response data the status means nothing.
        if self.flags & Self::HAS_RESPONSE != 0 {
            let code = response.get(3).copied().ok_or(TOO_SHORT)?;
            return Err(Error::Status { meaning: "the target could not read a command", code: code.into() });
        }
        let sense = rest.get(..count(Self::HAS_SENSE, self.sense_bytes) as usize).ok_or(TOO_SHORT)?;
        let left = count(Self::UNDER_OUT, self.residual_out).max(count(Self::UNDER_IN, self.residual_in));
        Ok((sense, if self.flags & Self::OVER != 0 { Residual::Over } else { Residual::Under(left) }))
    }
}

/// What follows the header in an asynchronous event, before its sense data.
#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Event {
    reserved: [u8; 4],
    lun: [u8; 8],
    sense_bytes: U32,
    reserved_2: [u8; 4],
}

/// The private data of a request for a connection.
pub(super) fn login(initiator: [u8; 16], target: [u8; 16], by_ip: bool) -> heapless::Vec<u8, 64> {
    let (opcode, longest_message, buffer_formats) =
        (LOGIN_REQUEST, ANNOUNCED_BYTES.into(), DIRECT_BUFFERS.into());
    let full = Login { opcode, longest_message, buffer_formats, initiator, target, ..Default::default() };
    let compact =
        CompactLogin { opcode, longest_message, buffer_formats, initiator, target, ..Default::default() };
    heapless::Vec::from_slice(if by_ip { compact.as_bytes() } else { full.as_bytes() }).unwrap_or_default()
}

/// What the private data of a REJ says, if it is SRP's.
pub(super) fn refusal(data: &[u8]) -> Option<Error> {
    let (header, _) =
        Header::ref_from_prefix(data).ok().filter(|(header, _)| header.opcode == LOGIN_REJECT)?;
    let code = header.credits.get().cast_unsigned();
    let meaning = match code {
        0x1_0001 => "the SRP target's port is not enabled, or lacks resources",
        0x1_0002 => "the SRP target takes no messages of 260 bytes",
        0x1_0003 => "the SRP target has another port identifier",
        0x1_0004 => "the SRP target takes no direct buffer descriptors",
        // Linux says this to an initiator that is in none of its ACLs.
        0x1_0006 => "the SRP target does not admit this initiator, or has too many channels",
        _ => "the SRP target refused the login",
    };
    Some(Error::Status { meaning, code })
}

/// One RDMA channel to a logical unit.
#[derive(Debug, Default)]
pub(super) struct Channel {
    lun: [u8; 8],
    /// The request limit: how many more commands the target has room for. It can take credits back.
    credits: i32,
    /// A reset of the unit awaits its answer. Nothing else is under way meanwhile.
    pub(super) is_resetting: bool,
}

impl Channel {
    /// From the private data of the target's REP.
    pub(super) fn open(lun: Lun, data: &[u8]) -> Result<Self, Error> {
        let (response, _) = LoginResponse::ref_from_prefix(data).map_err(|_| TOO_SHORT)?;
        if response.header.opcode != LOGIN_RESPONSE || response.header.tag != 0 {
            return Err(Error::Protocol("it did not answer the SRP login"));
        }
        if (response.longest_command.get() as usize) < size_of::<CommandUnit>()
            || response.buffer_formats.get() & DIRECT_BUFFERS == 0
        {
            return Err(Error::Protocol("it takes no SRP command with a direct buffer descriptor"));
        }
        Ok(Self { lun: lun.to_bytes(), credits: response.header.credits.get(), is_resetting: false })
    }

    /// The request to reset the logical unit.
    pub(super) fn start_reset(&mut self) -> [u8; size_of::<TaskManagement>()] {
        const LOGICAL_UNIT_RESET: u8 = 0x08;
        (self.credits, self.is_resetting) = (self.credits.saturating_sub(1), true);
        let (opcode, function) = (TASK_MANAGEMENT, LOGICAL_UNIT_RESET);
        zerocopy::transmute!(TaskManagement { opcode, lun: self.lun, function, ..Default::default() })
    }

    /// `data` is the response data.
    #[cold]
    fn end_reset(&mut self, data: &[u8]) -> Result<Heard, Error> {
        const COMPLETE: u8 = 0x00;
        self.is_resetting = false;
        match *data.get(3).ok_or(TOO_SHORT)? {
            COMPLETE => Ok(Heard::Nothing),
            code => Err(Error::Status { meaning: "the target could not reset the disk", code: code.into() }),
        }
    }

    /// Reads a message that the target sent of its own accord.
    #[cold]
    fn hear_request(&self, header: &Header, body: &[u8]) -> Result<Heard, Error> {
        let opcode = match header.opcode {
            CREDIT_REQUEST => CREDIT_RESPONSE,
            EVENT_REQUEST => {
                let (event, rest) = Event::ref_from_prefix(body).map_err(|_| TOO_SHORT)?;
                let sense = rest.get(..event.sense_bytes.get() as usize).ok_or(TOO_SHORT)?;
                if event.lun == self.lun {
                    Sense::parse(sense).heed()?;
                }
                EVENT_RESPONSE
            }
            TARGET_LOGOUT => return Err(Error::Disconnected),
            _ => return Err(Error::Protocol("it sent an SRP message of an unknown kind")),
        };
        let answer = [[opcode, 0, 0, 0, 0, 0, 0, 0], header.tag.to_bytes()];
        Ok(Heard::Question(heapless::Vec::from_slice(answer.as_flattened()).unwrap_or_default()))
    }
}

impl Transport for Channel {
    #[inline]
    fn may_send(&self) -> bool {
        self.credits > 0
    }

    #[inline]
    fn encode(&mut self, task: &Task, message: &mut [u8; 128]) -> usize {
        const DESCRIPTOR: usize = 16;
        self.credits = self.credits.saturating_sub(1);
        let (buffer_formats, length) = match task.direction {
            Direction::None => (0x00, size_of::<CommandUnit>() - DESCRIPTOR),
            Direction::In => (0x01, size_of::<CommandUnit>()),
            Direction::Out => (0x10, size_of::<CommandUnit>()),
        };
        let unit = CommandUnit {
            opcode: COMMAND,
            buffer_formats,
            tag: u64::from(task.tag).into(),
            lun: self.lun,
            cdb: task.cdb,
            address: task.data.address.into(),
            key: task.data.key.into(),
            length: (task.data.length as u32).into(),
            ..Default::default()
        };
        unit.write_to_prefix(message).map_or(0, |()| length)
    }

    #[inline]
    fn decode(&mut self, message: &[u8]) -> Result<Heard, Error> {
        let (header, body) = Header::ref_from_prefix(message).map_err(|_| TOO_SHORT)?;
        self.credits = self.credits.saturating_add(header.credits.get());
        if header.opcode != RESPONSE {
            return self.hear_request(header, body);
        }
        let (response, data) = Response::ref_from_prefix(body).map_err(|_| TOO_SHORT)?;
        let (sense, residual) = match response.flags {
            0 => (&[][..], Residual::Under(0)),
            flags if flags & Response::HAS_RESPONSE != 0 && self.is_resetting => return self.end_reset(data),
            _ => response.details(data)?,
        };
        Ok(Heard::Reply(Reply {
            tag: header.tag.get(),
            ending: Ending::of(response.status, sense),
            residual,
        }))
    }
}
