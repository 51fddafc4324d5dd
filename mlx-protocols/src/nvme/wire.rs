//! Capsules, private data and data structures, as far as the initiator and the target use them. All are little-endian.

#![expect(missing_docs, reason = "the names are the specification's")]

use core::marker::PhantomData;

use mlx_core::rdma::RemoteRegion;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::Error;

/// The entries of an admin queue.
pub const ADMIN_ENTRIES: u16 = 32;
/// The length of whatever Identify returns.
pub const IDENTIFY_BYTES: usize = 4096;
pub const VERSION_1_3: u32 = 0x0001_0300;

/// The lowest bit of an opcode says that data goes to the controller, and the next that it comes from there.
pub mod opcode {
    pub const FLUSH: u8 = 0x00;
    pub const WRITE: u8 = 0x01;
    pub const READ: u8 = 0x02;

    pub const GET_LOG_PAGE: u8 = 0x02;
    pub const IDENTIFY: u8 = 0x06;
    pub const ABORT: u8 = 0x08;
    pub const SET_FEATURES: u8 = 0x09;
    pub const GET_FEATURES: u8 = 0x0a;
    pub const ASYNC_EVENT: u8 = 0x0c;
    pub const KEEP_ALIVE: u8 = 0x18;
    pub const FABRICS: u8 = 0x7f;

    /// The types of a Fabrics command, which take the place of its namespace.
    pub const PROPERTY_SET: u8 = 0x00;
    pub const CONNECT: u8 = 0x01;
    pub const PROPERTY_GET: u8 = 0x04;
}

/// A controller's registers.
pub mod property {
    pub const CAPABILITIES: u32 = 0x00;
    pub const VERSION: u32 = 0x08;
    pub const CONFIGURATION: u32 = 0x14;
    pub const STATUS: u32 = 0x1c;

    pub const NVM_COMMAND_SET: u64 = 1 << 37;
    pub const ENABLE: u32 = 1;
    /// Commands of 64 bytes, and completions of 16.
    pub const ENTRY_SIZES: u32 = 6 << 16 | 4 << 20;
    pub const SHUTDOWN: u32 = 0b11 << 14;
    pub const NORMAL_SHUTDOWN: u32 = 1 << 14;
    pub const READY: u32 = 1;
    pub const FATAL: u32 = 2;
    pub const SHUTDOWN_STATUS: u32 = 0b11 << 2;
    pub const SHUT_DOWN: u32 = 2 << 2;
}

/// What Identify is asked for (CNS).
pub mod subject {
    pub const NAMESPACE: u8 = 0;
    pub const CONTROLLER: u8 = 1;
    pub const ACTIVE_NAMESPACES: u8 = 2;
    pub const NAMESPACE_NAMES: u8 = 3;
    pub const COMMAND_SET_LIMITS: u8 = 6;
}

pub mod log {
    pub const ERRORS: u8 = 0x01;
    pub const HEALTH: u8 = 0x02;
    pub const FIRMWARE_SLOTS: u8 = 0x03;
    pub const DISCOVERY: u8 = 0x70;
}

pub mod feature {
    pub const WRITE_CACHE: u8 = 0x06;
    pub const QUEUES: u8 = 0x07;
    pub const ASYNC_EVENTS: u8 = 0x0b;
    pub const KEEP_ALIVE: u8 = 0x0f;
}

/// A command capsule without data.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Submission {
    pub opcode: u8,
    pub flags: u8,
    pub id: U16,
    pub namespace: U32,
    unused: [u8; 16],
    pub address: U64,
    pub length: [u8; 3],
    pub key: U32,
    pub descriptor: u8,
    /// Dwords 10 to 15.
    pub words: [U32; 6],
}

impl Submission {
    /// In `flags`: the data pointer is an SGL.
    pub const USES_SGL: u8 = 0x40;
    /// In dword 12 of a read or write.
    pub const FUA: u32 = 1 << 30;
    pub const KEYED: u8 = 0x40;
    /// The same, and the response is to invalidate the key.
    pub const KEYED_INVALIDATE: u8 = 0x4f;

    /// One that moves no data.
    #[inline]
    pub fn new(opcode: u8, namespace: u32, words: [u32; 6]) -> Self {
        let (flags, descriptor, words) = (Self::USES_SGL, Self::KEYED, words.map(U32::new));
        Self { opcode, flags, namespace: namespace.into(), descriptor, words, ..Self::new_zeroed() }
    }

    pub fn fabrics(kind: u8, words: [u32; 6]) -> Self {
        Self::new(opcode::FABRICS, kind.into(), words)
    }

    /// Gives it up to 16 MiB less a byte of data.
    #[inline]
    pub fn with_data(mut self, data: RemoteRegion) -> Self {
        let [length @ .., _] = (data.length as u32).to_le_bytes();
        (self.address, self.length, self.key) = (data.address.into(), length, data.key.into());
        self.descriptor = if data.length == 0 { Self::KEYED } else { Self::KEYED_INVALIDATE };
        self
    }

    #[inline]
    pub fn data(&self) -> RemoteRegion {
        let [low, middle, high] = self.length;
        let length = u32::from_le_bytes([low, middle, high, 0]).into();
        RemoteRegion { address: self.address.get(), length, key: self.key.get() }
    }

    #[inline]
    pub fn words(&self) -> [u32; 6] {
        self.words.map(U32::get)
    }

    /// Whether its data goes to the controller.
    #[inline]
    pub fn takes_data(&self) -> bool {
        self.fabrics_type().unwrap_or(self.opcode) & 1 != 0
    }

    /// Whether its data comes from there.
    #[inline]
    pub fn gives_data(&self) -> bool {
        self.fabrics_type().unwrap_or(self.opcode) & 2 != 0
    }

    /// The type of a Fabrics command.
    #[inline]
    pub fn fabrics_type(&self) -> Option<u8> {
        (self.opcode == opcode::FABRICS).then_some(self.namespace.get() as u8)
    }
}

/// A response capsule.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Response {
    pub result: U64,
    pub head: U16,
    pub queue: U16,
    pub id: U16,
    /// Above the phase bit.
    pub status: U16,
}

impl Response {
    #[inline]
    pub fn parse(message: &[u8]) -> Result<Self, Error> {
        Self::read_from_bytes(message).map_err(|_| Error::Protocol("a response capsule is not 16 bytes long"))
    }

    #[inline]
    pub fn status(&self) -> Status {
        Status(self.status.get() >> 1 & 0x7ff)
    }

    /// Whether it says that the command would fail again (DNR).
    pub fn is_final(&self) -> bool {
        self.status.get() >> 15 != 0
    }
}

/// A status code, and above it the code's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub u16);

macro_rules! statuses {
    ($($name:ident = $code:literal: $meaning:literal,)*) => {
        impl Status {
            $(pub const $name: Self = Self($code);)*

            /// What it means after any command but Connect.
            pub fn meaning(self) -> &'static str {
                match self {
                    $(Self::$name => $meaning,)*
                    _ => "the controller has failed the command",
                }
            }
        }
    };
}

statuses! {
    SUCCESS = 0x000: "success",
    INVALID_OPCODE = 0x001: "the controller has no such command",
    INVALID_FIELD = 0x002: "a field of the command is invalid",
    INTERNAL = 0x006: "the controller has an internal error",
    INVALID_NAMESPACE = 0x00b: "there is no such namespace",
    OUT_OF_SEQUENCE = 0x00c: "the controller is not ready for that command",
    INVALID_LENGTH = 0x00f: "the data's length does not fit the command",
    INVALID_DESCRIPTOR = 0x011: "the controller takes no such SGL descriptor",
    WRITE_PROTECTED = 0x020: "the namespace is write-protected",
    OUT_OF_RANGE = 0x080: "the blocks are beyond the end of the namespace",
    CAPACITY_EXCEEDED = 0x081: "the namespace is out of space",
    NOT_READY = 0x082: "the namespace is not ready",
    RESERVED = 0x083: "another host has reserved the namespace",
    TOO_MANY_EVENT_REQUESTS = 0x105: "too many requests for events",
    INVALID_LOG_PAGE = 0x109: "there is no such log page",
    NOT_SAVEABLE = 0x10d: "the feature cannot be saved",
    NOT_CHANGEABLE = 0x10e: "the feature cannot be changed",
    WRITE_FAULT = 0x280: "the medium could not be written",
    READ_ERROR = 0x281: "the medium could not be read",
    ACCESS_DENIED = 0x286: "access to the namespace is denied",
}

/// Those of Connect.
impl Status {
    pub const CONNECT_FORMAT: Self = Self(0x180);
    pub const CONNECT_PARAMETER: Self = Self(0x182);
    pub const CONNECT_HOST: Self = Self(0x184);
}

/// The private data of a request for a connection.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct QueueRequest {
    pub format: U16,
    pub queue: U16,
    /// The host's receives.
    pub receive_entries: U16,
    /// The entries of the submission queue, less one.
    pub last_entry: U16,
    pub controller: U16,
    unused: [u8; 22],
}

impl QueueRequest {
    /// For a queue with up to `depth` commands under way.
    pub fn new(queue: u16, depth: u16, controller: u16) -> Self {
        Self {
            queue: queue.into(),
            receive_entries: depth.saturating_add(1).into(),
            last_entry: depth.into(),
            controller: controller.into(),
            ..Self::new_zeroed()
        }
    }
}

/// Why such a request is refused. It follows the format in the private data.
pub mod refusal {
    pub const LENGTH: u16 = 1;
    pub const FORMAT: u16 = 2;
    pub const QUEUE: u16 = 3;
    pub const SEND_SIZE: u16 = 4;
    pub const RECEIVE_SIZE: u16 = 5;
    pub const NO_RESOURCES: u16 = 6;
}

/// A number at its offset in a data structure. One that is cut off reads as zero, and is not written.
#[derive(Clone, Copy, Debug)]
pub struct Field<T>(pub usize, PhantomData<T>);

macro_rules! fields {
    ($($number:ty),*) => {$(
        impl Field<$number> {
            pub fn get(self, structure: &[u8]) -> $number {
                let bytes = structure.get(self.0..).and_then(<[u8]>::first_chunk);
                bytes.map_or(0, |&bytes| <$number>::from_le_bytes(bytes))
            }

            pub fn set(self, structure: &mut [u8], value: $number) {
                put(structure, self.0, &value.to_le_bytes());
            }
        }
    )*};
}

fields!(u8, u16, u32, u64, u128);

pub const fn at<T>(offset: usize) -> Field<T> {
    Field(offset, PhantomData)
}

/// Copies as much of `bytes` as fits.
pub fn put(structure: &mut [u8], offset: usize, bytes: &[u8]) {
    structure.iter_mut().skip(offset).zip(bytes).for_each(|(place, &byte)| *place = byte);
}

/// The data of Connect.
pub mod connect {
    use super::{Field, at};

    pub const BYTES: usize = 1024;
    pub const HOST_ID: usize = 0;
    pub const CONTROLLER: Field<u16> = at(16);
    pub const SUBSYSTEM: usize = 256;
    pub const HOST: usize = 512;
    pub const NAME_BYTES: usize = 256;

    /// In `CONTROLLER`: the target is to make one.
    pub const ANY_CONTROLLER: u16 = 0xffff;
    /// In the result: the host must authenticate first.
    pub const NEEDS_AUTHENTICATION: u64 = 0b11 << 17;
    /// In the result of a refusal: the offset below it is in the data, and not in the command.
    pub const IN_DATA: u64 = 1 << 16;
}

/// What Identify says of a controller.
pub mod controller {
    use super::{Field, at};

    pub const SERIAL: usize = 4;
    pub const MODEL: usize = 24;
    pub const FIRMWARE: usize = 64;
    /// Those three are padded with spaces.
    pub const TEXT_END: usize = 72;
    pub const SHARING: Field<u8> = at(76);
    /// The longest transfer, as a power of two of the smallest page; or 0 for no limit.
    pub const MDTS: Field<u8> = at(77);
    pub const ID: Field<u16> = at(78);
    pub const VERSION: Field<u32> = at(80);
    pub const ATTRIBUTES: Field<u32> = at(96);
    pub const TYPE: Field<u8> = at(111);
    pub const FIRMWARE_SLOTS: Field<u8> = at(260);
    pub const LOG_ATTRIBUTES: Field<u8> = at(261);
    /// ELPE: the entries of the error log, less one.
    pub const LAST_ERROR_ENTRY: Field<u8> = at(262);
    /// KAS, in tenths of a second.
    pub const KEEP_ALIVE_STEP: Field<u16> = at(320);
    /// CQT: how long it takes to end its commands once it has noticed that its host is gone, or 0 if it does not say.
    pub const QUIESCE_MS: Field<u16> = at(386);
    pub const COMMAND_SIZES: Field<u8> = at(512);
    pub const COMPLETION_SIZES: Field<u8> = at(513);
    pub const MOST_COMMANDS: Field<u16> = at(514);
    pub const NAMESPACES: Field<u32> = at(516);
    pub const WRITE_CACHE: Field<u8> = at(525);
    pub const SGLS: Field<u32> = at(536);
    pub const SUBSYSTEM: usize = 768;
    pub const COMMAND_CAPSULE: Field<u32> = at(1792);
    pub const RESPONSE_CAPSULE: Field<u32> = at(1796);
    pub const MOST_DESCRIPTORS: Field<u8> = at(1803);

    /// In `SHARING`.
    pub const ONE_OF_SEVERAL: u8 = 1 << 1;
    /// In `ATTRIBUTES`.
    pub const LONG_HOST_IDS: u32 = 1;
    pub const TRAFFIC_KEEPS_ALIVE: u32 = 1 << 6;
    /// In `TYPE`.
    pub const IO: u8 = 1;
    pub const DISCOVERY: u8 = 2;
    /// In `FIRMWARE_SLOTS`.
    pub const ONE_FIXED_SLOT: u8 = 0b11;
    /// In `LOG_ATTRIBUTES`.
    pub const LOG_OFFSETS: u8 = 1 << 2;
    /// In `SGLS`.
    pub const PLAIN_SGLS: u32 = 1;
    pub const KEYED_SGLS: u32 = 1 << 2;
}

/// What Identify says of a namespace.
pub mod namespace {
    use super::{Field, at};

    pub const SIZE: Field<u64> = at(0);
    pub const CAPACITY: Field<u64> = at(8);
    pub const USED: Field<u64> = at(16);
    pub const FORMAT: Field<u8> = at(26);
    pub const SHARING: Field<u8> = at(30);
    pub const READ_ONLY: Field<u8> = at(99);
    pub const NGUID: Field<u128> = at(104);
    pub const EUI64: Field<u64> = at(120);

    pub const fn metadata_bytes(format: u8) -> Field<u16> {
        at(128 + 4 * format as usize)
    }

    pub const fn block_shift(format: u8) -> Field<u8> {
        at(130 + 4 * format as usize)
    }

    /// The type of a UUID, in the list of a namespace's names.
    pub const UUID: u8 = 3;
}

/// The discovery log: a header and entries, all of one size.
pub mod discovery {
    use super::{Field, at};

    pub const ENTRY_BYTES: usize = 1024;
    /// In the header.
    pub const ENTRIES: Field<u64> = at(8);

    /// An entry starts with a byte each for the transport, the address's family and the kind of subsystem.
    pub const RDMA: u8 = 1;
    pub const IPV4: u8 = 1;
    pub const IPV6: u8 = 2;
    pub const NVM_SUBSYSTEM: u8 = 2;

    pub const PORT_ID: Field<u16> = at(4);
    pub const CONTROLLER: Field<u16> = at(6);
    pub const ADMIN_ENTRIES: Field<u16> = at(8);
    pub const SERVICE: usize = 32;
    pub const SUBSYSTEM: usize = 256;
    pub const ADDRESS: usize = 512;
    /// A byte each for the QP's service, the provider and the connection manager.
    pub const TRANSPORT: usize = 768;

    pub const CONNECTED: u8 = 1;
    pub const INFINIBAND: u8 = 2;
    pub const ROCE_V2: u8 = 4;
    pub const RDMA_CM: u8 = 1;
}
