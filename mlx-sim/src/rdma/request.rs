//! Reads a queue pair's send request into what it asks for.

use mlx_regs::Layout;
use mlx_regs::address::AddressVector;
use mlx_regs::queue_pair::Service;
use mlx_regs::shared_receive::ExtendedSegment;
use mlx_regs::transport::{AtomicSegment, CrossChannelSegment, InlineSegment, RemoteSegment};
use mlx_regs::work_request::{BLOCK_SIZE, ControlSegment, DataSegment, SEGMENT_SIZE, SendOpcode};

use super::packet::{Extra, Header, Kind};
use super::queue_pair::QueuePair;
use crate::Violation;
use crate::bus::Bus;
use crate::datapath::Failure;
use crate::firmware::padded;

/// One part of a gather or scatter list.
pub(super) enum Part {
    Inline(Vec<u8>),
    Buffer(DataSegment),
}

impl Part {
    pub(super) fn length(&self) -> usize {
        match self {
            Self::Inline(bytes) => bytes.len(),
            Self::Buffer(buffer) => buffer.byte_count() as usize,
        }
    }

    pub(super) fn buffer(&self) -> Option<&DataSegment> {
        if let Self::Buffer(buffer) = self { Some(buffer) } else { None }
    }
}

/// A request that goes on the wire.
pub(super) struct Message {
    /// That of the message if it were one packet. Its `length` is that of the data.
    pub(super) header: Header,
    pub(super) vector: Option<AddressVector>,
    pub(super) data: Vec<Part>,
}

impl Message {
    /// Whether it is finished by data that comes back, rather than by an acknowledgement.
    pub(super) fn fetches(&self) -> bool {
        !matches!(self.header.kind, Kind::Send | Kind::Write)
    }
}

pub(super) enum Action {
    Nothing,
    Transfer(Message),
    /// The segments of a registration (UMR) after its control segment.
    Register(Vec<u8>),
    /// A wait or an enable.
    Coordinate(CrossChannelSegment),
    Fail(Failure),
}

pub(super) struct Request {
    /// Where it starts in the ring, and where the next does.
    pub(super) index: u16,
    pub(super) end: u16,
    pub(super) control: ControlSegment,
    pub(super) action: Action,
}

/// Takes one layout off the front of a request's segments.
pub(super) fn take<L: Layout>(segments: &mut &[u8]) -> Result<L, Failure> {
    segments.split_off(..size_of::<L>()).map(padded).ok_or(Failure::MALFORMED)
}

impl Request {
    pub(super) fn parse(pair: &QueuePair, bus: &mut Bus, index: u16, blocks: &[u8]) -> Self {
        let control: ControlSegment = padded(blocks);
        let action = match blocks.get(SEGMENT_SIZE..usize::from(control.segments()) * SEGMENT_SIZE) {
            Some(rest)
                if control.index() == index
                    && control.queue_number() == pair.number
                    && control.opmod() == 0
                    // Nothing settles whether an enable counts requests or blocks.
                    && !(pair.context.cd_slave_send() && usize::from(control.segments()) * SEGMENT_SIZE > BLOCK_SIZE) =>
            {
                match control.opcode() {
                    SendOpcode::NOP => Action::Nothing,
                    SendOpcode::UMR => Action::Register(rest.to_vec()),
                    SendOpcode::WAIT | SendOpcode::SEND_ENABLE | SendOpcode::RECEIVE_ENABLE
                        if pair.context.cd_master() =>
                    {
                        take(&mut &*rest).map_or_else(Action::Fail, Action::Coordinate)
                    }
                    _ => message(pair, bus, &control, rest).map_or_else(Action::Fail, Action::Transfer),
                }
            }
            _ => Action::Fail(Failure::MALFORMED),
        };
        Self { index, end: index.wrapping_add((blocks.len() / BLOCK_SIZE) as u16), control, action }
    }

    pub(super) fn message(&self) -> Option<&Message> {
        if let Action::Transfer(message) = &self.action { Some(message) } else { None }
    }

    pub(super) fn buffers(&self) -> impl Iterator<Item = &DataSegment> {
        self.message().into_iter().flat_map(|message| &message.data).filter_map(Part::buffer)
    }
}

fn message(
    pair: &QueuePair,
    bus: &mut Bus,
    control: &ControlSegment,
    mut rest: &[u8],
) -> Result<Message, Failure> {
    // The services are numbered from the one that can do most.
    let (kind, extra, last_service) = match control.opcode() {
        SendOpcode::SEND => (Kind::Send, Extra::None, Service::DATAGRAM),
        SendOpcode::SEND_IMM => (Kind::Send, Extra::Immediate, Service::DATAGRAM),
        SendOpcode::SEND_INVAL => (Kind::Send, Extra::Invalidate, Service::RELIABLE),
        SendOpcode::RDMA_WRITE => (Kind::Write, Extra::None, Service::UNRELIABLE),
        SendOpcode::RDMA_WRITE_IMM => (Kind::Write, Extra::Immediate, Service::UNRELIABLE),
        SendOpcode::RDMA_READ => (Kind::Read, Extra::None, Service::RELIABLE),
        SendOpcode::ATOMIC_CS => (Kind::CompareAndSwap, Extra::None, Service::RELIABLE),
        SendOpcode::ATOMIC_FA => (Kind::FetchAndAdd, Extra::None, Service::RELIABLE),
        _ => return Err(Failure::MALFORMED),
    };
    let service = pair.wire_service().filter(|&service| pair.is_reliable() || service <= last_service);
    let service = service.ok_or(Failure::MALFORMED)?;
    let mut header = Header { service, extra, extra_word: control.imm(), ..Header::only(kind, 0) };
    header.solicited = control.solicited() && (kind == Kind::Send || extra == Extra::Immediate);

    if service == Service::EXTENDED_RELIABLE {
        header.shared_queue = take::<ExtendedSegment>(&mut rest)?.xrc_srqn();
    }
    let vector = (service == Service::DATAGRAM).then(|| take::<AddressVector>(&mut rest)).transpose()?;
    if vector.is_some_and(|vector| !vector.extended()) {
        return Err(Failure::MALFORMED);
    }
    if kind != Kind::Send {
        let remote: RemoteSegment = take(&mut rest)?;
        (header.address, header.key) = (remote.raddr(), remote.rkey());
    }
    let atomic = matches!(kind, Kind::CompareAndSwap | Kind::FetchAndAdd);
    if atomic {
        let operands: AtomicSegment = take(&mut rest)?;
        (header.swap_or_add, header.compare) = (operands.swap_add(), operands.compare());
    }

    let mut message = Message { header, vector, data: parts(rest)? };
    if message.data.iter().filter_map(Part::buffer).any(|buffer| buffer.byte_count() == 0) {
        bus.violate(Violation::EmptyDataSegment { queue: pair.object(), index: control.index() });
        return Err(Failure::MALFORMED);
    }
    if message.fetches() && message.data.iter().any(|part| part.buffer().is_none()) {
        return Err(Failure::MALFORMED);
    }
    let length: u64 = message.data.iter().map(|part| part.length() as u64).sum();
    let too_long = length > 1 << pair.context.log_msg_max() || vector.is_some() && length > pair.mtu() as u64;
    if too_long || atomic && length != 8 {
        return Err(Failure::LENGTH);
    }
    message.header.length = length as u32;
    Ok(message)
}

fn parts(mut segments: &[u8]) -> Result<Vec<Part>, Failure> {
    let mut parts = Vec::new();
    while !segments.is_empty() {
        let start: InlineSegment = padded(segments);
        parts.push(if start.inline() {
            let end = InlineSegment::SIZE + usize::from(start.length());
            let whole = segments.split_off(..end.next_multiple_of(SEGMENT_SIZE)).ok_or(Failure::MALFORMED)?;
            Part::Inline(whole[InlineSegment::SIZE..end].to_vec())
        } else {
            Part::Buffer(take(&mut segments)?)
        });
    }
    Ok(parts)
}
