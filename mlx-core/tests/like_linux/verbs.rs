//! The kinds of message that concern queue pairs and regions.

use mlx_regs::address::{AddressVector, SetRoceAddress};
use mlx_regs::command::CommandHeader;
use mlx_regs::queue_pair::{CreateQueuePair, QueuePairContext, ResetToInit, Service};
use mlx_regs::resource::{AccessMode, CreateMemoryKey, MemoryKeyContext};
use mlx_regs::shared_receive::ExtendedSegment;
use mlx_regs::transport::{AtomicSegment, InlineSegment, KeyTranslation, RegistrationSegment, RemoteSegment};
use mlx_regs::work_request::{ControlSegment, DataSegment, SEGMENT_SIZE, SendOpcode};
use mlx_regs::{Layout, Opcode};
use zerocopy::IntoBytes;

use crate::kinds::{Message, Part, at, part};

/// What starts the name of each of these kinds.
pub(crate) const MARK: &str = "verbs ";

/// As in `kinds.rs`: numbers that the card gave out, addresses, and what the user chooses.
pub(crate) const WHETHER_SET: &str = "\
    qpn remote_qpn destination_qp cqn_snd cqn_rcv xrcd srqn_rmpn_xrqn raddr rkey rmac rmac_31_0 \
    source_mac_31_0 log_rq_size log_sq_size log_rra_max ack_timeout len translations_octword_size \
    translations_octword_actual_size xrc_srqn db_record_addr_l bcount key va log_xrc_srq_size";

/// Places in tables and in memory, numbers chosen at random, and second names for the same bits.
pub(crate) const NOTHING: &str = "\
    roce_address_index src_addr_index start_addr log_page_size mkey_7_0 next_send_psn next_rcv_psn \
    dqp_dct grh_gid_fl rlid fm_ce_se db_record_addr_h";

/// The kind of a command, if it is one of these.
pub(crate) fn kind_of(input: &[u8]) -> Option<String> {
    let opcode = at::<CommandHeader>(input, 0).opcode();
    let by_service = |context: &QueuePairContext| {
        format!(" {}{}", context.st(), if context.no_sq() { " receiver" } else { "" })
    };
    let variety = match opcode {
        Opcode::CREATE_QP => by_service(at::<CreateQueuePair>(input, 0).qpc()),
        // Every change of state has its context in the same place.
        Opcode::RST2INIT_QP | Opcode::INIT2RTR_QP | Opcode::RTR2RTS_QP => {
            by_service(at::<ResetToInit>(input, 0).qpc())
        }
        Opcode::TO_ERR_QP
        | Opcode::TO_RST_QP
        | Opcode::DESTROY_QP
        | Opcode::ALLOC_XRCD
        | Opcode::DEALLOC_XRCD
        | Opcode::CREATE_XRC_SRQ
        | Opcode::DESTROY_XRC_SRQ
        | Opcode::ATTACH_TO_MCG
        | Opcode::DETACH_FROM_MCG => String::new(),
        Opcode::SET_ROCE_ADDRESS => match at::<SetRoceAddress>(input, 0).roce_address() {
            address if *address.source_l3_address() == [0; 16] => " that clears".into(),
            address => format!(" {}", address.roce_version()),
        },
        Opcode::CREATE_MKEY => match at::<CreateMemoryKey>(input, 0).memory_key_mkey_entry() {
            context if context.access_mode_1_0() == AccessMode::PHYSICAL => return None,
            context if context.access_mode_1_0() == AccessMode::KLMS => " for a window".into(),
            context if context.free() => " to fill later".into(),
            _ => " over pages".into(),
        },
        _ => return None,
    };
    Some(format!("{MARK}{opcode}{variety}"))
}

/// A request of a queue pair.
pub(crate) fn request(service: Service, mut bytes: Vec<u8>) -> Message {
    let mut control = at::<ControlSegment>(&bytes, 0);
    let opcode = control.opcode();
    if [SendOpcode::UMR, SendOpcode::SEND_INVAL].contains(&opcode) {
        // This is a key, which the card gave out.
        control.set_imm((control.imm() != 0).into());
        bytes[..SEGMENT_SIZE].copy_from_slice(control.as_bytes());
    }
    let mut reader = Segments::default();
    reader.take::<ControlSegment>();
    if opcode == SendOpcode::UMR {
        let closes = at::<MemoryKeyContext>(&bytes, reader.offset + RegistrationSegment::SIZE).free();
        let is_window = at::<RegistrationSegment>(&bytes, reader.offset).translation_offset_en()
            && service != Service::REGISTRATION;
        reader.take::<RegistrationSegment>();
        reader.take::<MemoryKeyContext>();
        if is_window && !closes {
            reader.take::<KeyTranslation>();
        }
        reader.parts.push(Part::Bytes("list", reader.offset..bytes.len()));
        let purpose = if closes { "closes" } else { "opens" };
        let key = match service {
            Service::REGISTRATION => "",
            _ if is_window => " a window",
            _ => " a fast region",
        };
        let kind = format!("{MARK}WQE UMR that {purpose}{key}");
        return Message { kind, only_reads: false, bytes, parts: reader.parts };
    }

    let atomic = [SendOpcode::ATOMIC_CS, SendOpcode::ATOMIC_FA].contains(&opcode);
    if service == Service::EXTENDED_RELIABLE {
        reader.take::<ExtendedSegment>();
    }
    if service == Service::DATAGRAM {
        reader.take::<AddressVector>();
    }
    if atomic || [SendOpcode::RDMA_READ, SendOpcode::RDMA_WRITE, SendOpcode::RDMA_WRITE_IMM].contains(&opcode)
    {
        reader.take::<RemoteSegment>();
    }
    if atomic {
        reader.take::<AtomicSegment>();
    }
    let inline = at::<InlineSegment>(&bytes, reader.offset).inline();
    if inline {
        reader.take::<InlineSegment>();
        reader.parts.push(Part::Bytes("header", reader.offset..bytes.len()));
    } else {
        (reader.offset..bytes.len()).step_by(SEGMENT_SIZE).for_each(|_| reader.take::<DataSegment>());
    }
    let kind = format!("{MARK}WQE {service} {opcode}{}", if inline { " inline" } else { "" });
    Message { kind, only_reads: false, bytes, parts: reader.parts }
}

#[derive(Default)]
struct Segments {
    offset: usize,
    parts: Vec<Part>,
}

impl Segments {
    fn take<L: Layout>(&mut self) {
        self.parts.push(part::<L>(self.offset));
        self.offset += size_of::<L>();
    }
}
