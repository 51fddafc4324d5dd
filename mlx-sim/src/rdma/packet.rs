//! The transport headers: the base header (BTH), and the extensions that its opcode calls for.
//!
//! Source: the InfiniBand transport as Linux 6.12's Soft-RoCE speaks it (`rxe_hdr.h`, `rxe_opcode.c`).

use mlx_regs::queue_pair::Service;

/// Sequence numbers, and the numbers of queue pairs, have 24 bits.
pub(super) const NUMBER_MASK: u32 = 0xff_ffff;
pub(super) const BASE_HEADER_BYTES: usize = 12;
const CONGESTION_OPCODE: u8 = 0x81;
const MIGRATED: u8 = 1 << 6;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Kind {
    Send,
    Write,
    Read,
    CompareAndSwap,
    FetchAndAdd,
    ReadResponse,
    Acknowledge,
    AtomicAcknowledge,
    /// RoCE's congestion notification (CNP).
    Congestion,
    #[default]
    Unknown,
}

/// The word that the last packet of a message may carry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Extra {
    #[default]
    None,
    Immediate,
    /// A key for the responder to invalidate.
    Invalidate,
}

/// By the low five bits of the opcode: the kind, whether it starts and ends a message, and its extra word.
const OPERATIONS: [(Kind, bool, bool, Extra); 24] = [
    (Kind::Send, true, false, Extra::None),
    (Kind::Send, false, false, Extra::None),
    (Kind::Send, false, true, Extra::None),
    (Kind::Send, false, true, Extra::Immediate),
    (Kind::Send, true, true, Extra::None),
    (Kind::Send, true, true, Extra::Immediate),
    (Kind::Write, true, false, Extra::None),
    (Kind::Write, false, false, Extra::None),
    (Kind::Write, false, true, Extra::None),
    (Kind::Write, false, true, Extra::Immediate),
    (Kind::Write, true, true, Extra::None),
    (Kind::Write, true, true, Extra::Immediate),
    (Kind::Read, true, true, Extra::None),
    (Kind::ReadResponse, true, false, Extra::None),
    (Kind::ReadResponse, false, false, Extra::None),
    (Kind::ReadResponse, false, true, Extra::None),
    (Kind::ReadResponse, true, true, Extra::None),
    (Kind::Acknowledge, true, true, Extra::None),
    (Kind::AtomicAcknowledge, true, true, Extra::None),
    (Kind::CompareAndSwap, true, true, Extra::None),
    (Kind::FetchAndAdd, true, true, Extra::None),
    (Kind::Unknown, true, true, Extra::None),
    (Kind::Send, false, true, Extra::Invalidate),
    (Kind::Send, true, true, Extra::Invalidate),
];

/// The top three bits of the opcode.
const SERVICES: [(Service, u8); 4] = [
    (Service::RELIABLE, 0x00),
    (Service::UNRELIABLE, 0x20),
    (Service::DATAGRAM, 0x60),
    (Service::EXTENDED_RELIABLE, 0xa0),
];

/// The first byte of an acknowledgement's header (AETH).
pub(super) mod syndrome {
    /// An acknowledgement that does not count receive requests.
    pub(crate) const ACKNOWLEDGED: u8 = 0x1f;
    /// The low five bits say how long to wait.
    pub(crate) const NOT_READY: u8 = 0x20;
    pub(crate) const SEQUENCE: u8 = 0x60;
    pub(crate) const INVALID_REQUEST: u8 = 0x61;
    pub(crate) const ACCESS: u8 = 0x62;
    pub(crate) const OPERATION: u8 = 0x63;
}

/// The headers of one packet. Those that its kind lacks are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Header {
    pub(super) service: Service,
    pub(super) kind: Kind,
    pub(super) first: bool,
    pub(super) last: bool,
    pub(super) extra: Extra,
    pub(super) solicited: bool,
    /// The MigReq bit, which is clear while the sender has an alternate path in reserve.
    pub(super) migrated: bool,
    pub(super) wants_acknowledgement: bool,
    pub(super) partition: u16,
    pub(super) destination: u32,
    pub(super) psn: u32,

    pub(super) queue_key: u32,
    pub(super) source: u32,
    pub(super) shared_queue: u32,
    pub(super) address: u64,
    pub(super) key: u32,
    pub(super) length: u32,
    pub(super) swap_or_add: u64,
    pub(super) compare: u64,
    pub(super) syndrome: u8,
    /// How many messages the responder has finished (MSN).
    pub(super) messages: u32,
    /// What an atomic operation found.
    pub(super) original: u64,
    pub(super) extra_word: u32,
}

impl Header {
    /// A packet that is a whole message.
    pub(super) fn only(kind: Kind, psn: u32) -> Self {
        Self { kind, psn, first: true, last: true, ..Self::default() }
    }

    pub(super) fn is_response(&self) -> bool {
        matches!(self.kind, Kind::ReadResponse | Kind::Acknowledge | Kind::AtomicAcknowledge)
    }

    /// Passes each field of the extensions, in order, through `field`, with its size in bytes. So one
    /// description serves for both writing and reading.
    fn extensions(&mut self, mut field: impl FnMut(u64, usize) -> Option<u64>) -> Option<()> {
        macro_rules! fields {
            ($($name:ident: $bytes:literal),*) => {{ $(self.$name = field(self.$name.into(), $bytes)? as _;)* }};
        }
        if self.service == Service::DATAGRAM {
            fields!(queue_key: 4, source: 4);
        } else if self.service == Service::EXTENDED_RELIABLE && !self.is_response() {
            fields!(shared_queue: 4);
        }
        match self.kind {
            Kind::Write | Kind::Read if self.first => fields!(address: 8, key: 4, length: 4),
            Kind::CompareAndSwap | Kind::FetchAndAdd => {
                fields!(address: 8, key: 4, swap_or_add: 8, compare: 8)
            }
            Kind::ReadResponse | Kind::Acknowledge if self.first || self.last => {
                fields!(syndrome: 1, messages: 3)
            }
            Kind::AtomicAcknowledge => fields!(syndrome: 1, messages: 3, original: 8),
            // Sixteen reserved bytes.
            Kind::Congestion => fields!(swap_or_add: 8, compare: 8),
            _ => {}
        }
        if self.extra != Extra::None {
            fields!(extra_word: 4);
        }
        Some(())
    }

    fn opcode(&self) -> u8 {
        let operation =
            OPERATIONS.iter().position(|&row| row == (self.kind, self.first, self.last, self.extra));
        let service = SERVICES.iter().find(|row| row.0 == self.service);
        operation.zip(service).map_or(CONGESTION_OPCODE, |(operation, service)| service.1 | operation as u8)
    }

    /// The headers, the payload and its padding.
    pub(super) fn encode(mut self, payload: &[u8]) -> Vec<u8> {
        let padding = payload.len().wrapping_neg() % 4;
        let (migrated, backward_congestion) = if self.kind == Kind::Congestion {
            (0, 1 << 30)
        } else {
            (MIGRATED * u8::from(self.migrated), 0)
        };
        let mut bytes = Vec::with_capacity(payload.len() + 48);
        bytes.extend([self.opcode(), u8::from(self.solicited) << 7 | migrated | (padding as u8) << 4]);
        bytes.extend(self.partition.to_be_bytes());
        bytes.extend((backward_congestion | self.destination).to_be_bytes());
        bytes.extend((u32::from(self.wants_acknowledgement) << 31 | self.psn & NUMBER_MASK).to_be_bytes());
        self.extensions(|value, size| {
            bytes.extend(&value.to_be_bytes()[8 - size..]);
            Some(value)
        });
        bytes.extend_from_slice(payload);
        bytes.resize(bytes.len() + padding, 0);
        bytes
    }

    /// The headers and the payload, unless the packet is cut short or is of a service that the card lacks.
    pub(super) fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (base, mut rest) = bytes.split_at_checked(BASE_HEADER_BYTES)?;
        let (opcode, flags) = (base[0], base[1]);
        let mut header = Self::only(Kind::Congestion, number(&base[9..]) as u32);
        if opcode != CONGESTION_OPCODE {
            header.service = SERVICES.iter().find(|row| row.1 == opcode & 0xe0)?.0;
            let operation = OPERATIONS.get(usize::from(opcode & 0x1f)).copied();
            (header.kind, header.first, header.last, header.extra) = operation.unwrap_or_default();
        }
        (header.solicited, header.wants_acknowledgement) = (flags & 0x80 != 0, base[8] & 0x80 != 0);
        (header.partition, header.destination) = (number(&base[2..4]) as u16, number(&base[5..8]) as u32);
        header.migrated = flags & MIGRATED != 0;
        header.extensions(|_, size| rest.split_off(..size).map(number))?;
        header.source &= NUMBER_MASK;
        let payload = rest.get(..rest.len().checked_sub(usize::from(flags >> 4 & 3))?)?;
        // The low bits of the flags are the version of the header.
        (flags & 0xf == 0).then_some((header, payload))
    }
}

/// A big-endian number of up to eight bytes.
pub(super) fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}
