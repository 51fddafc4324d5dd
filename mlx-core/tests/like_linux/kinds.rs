//! Which messages are of one kind, what they are made of, and which of their values matter.

use std::ops::Range;

use mlx_regs::actions::SetField;
use mlx_regs::capability::{CapabilityPage, GeneralCapabilities};
use mlx_regs::command::CommandHeader;
use mlx_regs::completion::ModifyCompletionQueue;
use mlx_regs::describe::Description;
use mlx_regs::event::CreateEventQueue;
use mlx_regs::offload::{HashFunction, ModifyReceiveInterface};
use mlx_regs::port::{AccessRegister, RegisterAccess};
use mlx_regs::steering::{Destination, SetFlowEntry};
use mlx_regs::vport::ModifyVport;
use mlx_regs::work_queue::{CreateReceiveInterface, CreateReceiveQueue, CreateSendQueue, ModifyReceiveQueue};
use mlx_regs::work_request::{ControlSegment, DataSegment, EthernetSegment, SEGMENT_SIZE, SendOpcode};
use mlx_regs::{Layout, Opcode};
use zerocopy::IntoBytes;

use crate::{eswitch, verbs};

/// A command's input, or a work request.
pub(crate) struct Message {
    /// Messages are compared with the other driver's of the same kind.
    pub(crate) kind: String,
    pub(crate) only_reads: bool,
    pub(crate) bytes: Vec<u8>,
    /// Bits that are in no part must be zero, or are reported as undeclared.
    pub(crate) parts: Vec<Part>,
}

pub(crate) enum Part {
    /// A layout at a byte offset.
    Layout(usize, &'static Description),
    /// Bytes without a layout, and a name for them.
    Bytes(&'static str, Range<usize>),
}

pub(crate) fn at<L: Layout>(bytes: &[u8], offset: usize) -> L {
    let mut layout = L::new_zeroed();
    layout.as_mut_bytes().iter_mut().zip(bytes.iter().skip(offset)).for_each(|(to, from)| *to = *from);
    layout
}

pub(crate) fn part<L: Layout>(offset: usize) -> Part {
    Part::Layout(offset, L::DESCRIPTION)
}

/// The names of a bit mask's fields that are set.
pub(crate) fn selected<L: Layout>(mask: &L) -> String {
    let set = L::DESCRIPTION.fields.iter().filter(|field| field.read(mask.as_bytes()) != Some(0));
    set.map(|field| field.name).collect::<Vec<_>>().join("+")
}

pub(crate) fn command(bytes: Vec<u8>) -> Message {
    let opcode = at::<CommandHeader>(&bytes, 0).opcode();
    let kind = verbs::kind_of(&bytes)
        .or_else(|| eswitch::kind_of(&bytes))
        .unwrap_or_else(|| format!("{opcode} {}", variety(opcode, &bytes)).trim_end().to_owned());
    let only_reads = kind.starts_with("QUERY_") || kind.starts_with("ACCESS_REG READ");
    Message { kind, only_reads, parts: command_parts(opcode, &bytes), bytes }
}

/// What tells apart the uses of one opcode that have little in common.
fn variety(opcode: Opcode, input: &[u8]) -> String {
    let op_mod = at::<CommandHeader>(input, 0).op_mod();
    let hash = |function| HashFunction(function).to_string();
    match opcode {
        Opcode::QUERY_HCA_CAP | Opcode::SET_HCA_CAP => {
            format!("{} {}", CapabilityPage(op_mod >> 1), if op_mod & 1 == 0 { "" } else { "current" })
        }
        Opcode::ACCESS_REG => {
            format!("{} {}", RegisterAccess(op_mod), at::<AccessRegister>(input, 0).register_id())
        }
        Opcode::CREATE_EQ if at::<CreateEventQueue>(input, 0).event_bitmask()[0] != 0 => "for events".into(),
        Opcode::MODIFY_CQ
            if at::<ModifyCompletionQueue>(input, 0).modify_field_select_resize_field_select().get() & 3
                == 0 =>
        {
            "of the mode alone".into()
        }
        Opcode::CREATE_SQ if at::<CreateSendQueue>(input, 0).ctx().tis_lst_sz() == 0 => {
            "without a TIS".into()
        }
        Opcode::CREATE_RQ => match at::<CreateReceiveQueue>(input, 0).ctx() {
            context if context.mem_rq_type() != 0 => "on an RMP".into(),
            context if context.wq().pd() == 0 => "that drops".into(),
            _ => String::new(),
        },
        Opcode::MODIFY_RQ if at::<ModifyReceiveQueue>(input, 0).modify_bitmask() != 0 => "of settings".into(),
        Opcode::CREATE_TIR => match at::<CreateReceiveInterface>(input, 0).ctx() {
            context if context.disp_type() == 0 => "direct".into(),
            context => hash(context.rx_hash_fn()),
        },
        Opcode::MODIFY_TIR => match at::<ModifyReceiveInterface>(input, 0) {
            command if command.bitmask().hash() => hash(command.ctx().rx_hash_fn()),
            command => selected(command.bitmask()),
        },
        Opcode::MODIFY_NIC_VPORT_CONTEXT => selected(at::<ModifyVport>(input, 0).field_select()),
        Opcode::SET_FLOW_TABLE_ENTRY => {
            match at::<SetFlowEntry>(input, 0).flow_context().destination_list_size() {
                0 => "that drops".into(),
                _ => format!("to a {}", at::<Destination>(input, SetFlowEntry::SIZE).destination_type()),
            }
        }
        _ => String::new(),
    }
}

fn command_parts(opcode: Opcode, input: &[u8]) -> Vec<Part> {
    let declared = mlx_regs::commands().find(|command| command.opcode == opcode);
    let layout = declared.map_or(CommandHeader::DESCRIPTION, |command| command.input);
    let (fixed, list) = (Part::Layout(0, layout), Part::Bytes("list", layout.size..input.len()));
    match opcode {
        Opcode::SET_HCA_CAP
            if at::<CommandHeader>(input, 0).op_mod() == CapabilityPage::GENERAL.maximum() =>
        {
            vec![part::<CommandHeader>(0), part::<GeneralCapabilities>(0x10)]
        }
        Opcode::ACCESS_REG => {
            let id = at::<AccessRegister>(input, 0).register_id();
            let register = mlx_regs::registers().find(|register| register.id == id);
            vec![fixed, register.map_or(list, |register| Part::Layout(layout.size, register.layout))]
        }
        Opcode::ALLOC_MODIFY_HEADER_CONTEXT => {
            (layout.size..input.len()).step_by(SetField::SIZE).map(part::<SetField>).chain([fixed]).collect()
        }
        Opcode::CREATE_EQ => vec![fixed, list, Part::Bytes("event types", 0x58..0x60)],
        Opcode::SET_FLOW_TABLE_ENTRY => {
            let destinations = at::<SetFlowEntry>(input, 0).flow_context().destination_list_size() as usize;
            let counters = layout.size + destinations * Destination::SIZE;
            let destinations = (layout.size..counters).step_by(Destination::SIZE).map(part::<Destination>);
            destinations.chain([fixed, Part::Bytes("counters", counters..input.len())]).collect()
        }
        _ => vec![fixed, list],
    }
}

/// A request of an Ethernet send queue.
pub(crate) fn send(mut bytes: Vec<u8>) -> Message {
    const INSERT_TAG: u16 = 1 << 15;
    // Both drivers ask for a completion at the end of a burst, and where Linux's bursts end is chance.
    let control = *at::<ControlSegment>(&bytes, 0).set_signalled(false);
    bytes[..SEGMENT_SIZE].copy_from_slice(control.as_bytes());
    let (mut kind, mut parts) = (format!("WQE {}", control.opcode()), vec![part::<ControlSegment>(0)]);
    if control.opcode() != SendOpcode::NOP {
        let mut inline = at::<EthernetSegment>(&bytes, SEGMENT_SIZE).inline_hdr_sz();
        if inline & INSERT_TAG != 0 {
            (kind, inline) = (kind + " with a tag to insert", 0);
        }
        let data = (2 * SEGMENT_SIZE - 2 + usize::from(inline)).next_multiple_of(SEGMENT_SIZE);
        parts.extend([part::<EthernetSegment>(SEGMENT_SIZE), Part::Bytes("header", 2 * SEGMENT_SIZE..data)]);
        parts.extend((data..bytes.len()).step_by(SEGMENT_SIZE).map(part::<DataSegment>));
    }
    Message { kind, only_reads: false, bytes, parts }
}

/// A request of a receive queue, as far as the end of its list of buffers.
pub(crate) fn receive(bytes: Vec<u8>) -> Message {
    let buffers = (0..bytes.len()).step_by(SEGMENT_SIZE).map(part::<DataSegment>);
    let parts = buffers.chain([Part::Bytes("top of byte_count", 0..1)]).collect();
    Message { kind: "WQE RECEIVE".into(), only_reads: false, bytes, parts }
}

/// Whether the name of a nested layout would add nothing to those of its fields.
pub(crate) fn is_mere_wrapper(name: &str) -> bool {
    name.ends_with("_context")
        || ["ctx", "eq_context_entry", "memory_key_mkey_entry", "outer_headers"].contains(&name)
}

/// How much of a field two drivers must agree on.
pub(crate) enum Care {
    Value,
    WhetherSet,
    Nothing,
}

/// Numbers that the card gave out, addresses, and what the user chooses. A name that ends in a dot stands for
/// all the fields of a layout.
const WHETHER_SET: &str = "\
    uar uar_page pd transport_domain mkey_index eq_number c_eqn_or_apu_element cqn sqn rqn tisn tis_num_0 tirn \
    inline_rqn rqtn indirect_table rmpn table_id table_miss_id group_id destination_id counter_set_id \
    flow_counter_id counters hairpin_peer_sq hairpin_peer_rq queue_number intr lkey addr dbr_addr byte_count input_num_entries list \
    log_eq_size log_cq_size log_wq_sz log_size level rqt_max_size rqt_actual_size admin_mtu mtu mss \
    cq_period cq_max_count flow_tag device_address size mac_address. match_criteria. match_value.";

/// Places in rings and tables, the frame's own bytes and lengths, and second names for the same bits.
const NOTHING: &str = "\
    index flow_index start_flow_index end_flow_index table_index allowed_list_size segments header \
    inline_hdr_start insert_type insert_vlan_tci";

pub(crate) fn care(kind: &str, field: &str) -> Care {
    let last = field.rsplit('.').next();
    let among = |names: &str| {
        names.split(' ').any(|name| Some(name) == last || (name.ends_with('.') && field.starts_with(name)))
    };
    let is_verbs = kind.starts_with(verbs::MARK);
    if among(NOTHING) || is_verbs && among(verbs::NOTHING) {
        Care::Nothing
    } else if kind.contains("CREATE_MKEY") && field == "qpn" {
        // In a key, one value stands for every queue pair.
        Care::Value
    } else if is_verbs && matches!(last, Some("udp_sport" | "flow_label")) {
        // Each is random, or follows from the numbers of the queue pairs.
        Care::WhetherSet
    } else if among(WHETHER_SET)
        || among(eswitch::WHETHER_SET)
        || is_verbs && among(verbs::WHETHER_SET)
        || (kind, field) == ("WQE LSO", "inline_hdr_sz")
    {
        Care::WhetherSet
    } else {
        Care::Value
    }
}
