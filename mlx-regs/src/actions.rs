//! What flow entries do besides forwarding: encapsulation and rewriting. And the rates of send queues.

use crate::capability::FlowTableCapabilities;
use crate::command::Reply;
use crate::steering::FlowTableType;
use crate::{Opcode, Status};

commands! {
    ALLOC_PACKET_REFORMAT_CONTEXT: AllocateReformat => AllocateReformatReply,
    DEALLOC_PACKET_REFORMAT_CONTEXT: FreeReformat => Reply,
    ALLOC_MODIFY_HEADER_CONTEXT: AllocateRewrite => AllocateRewriteReply,
    DEALLOC_MODIFY_HEADER_CONTEXT: FreeRewrite => Reply,
    SET_PP_RATE_LIMIT: SetRateLimit => Reply,
}

layouts! {
    /// Stores a header that entries can put before frames. All but its first two bytes follow.
    struct AllocateReformat("alloc_packet_reformat_context_in", 0x24 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x04 [15:0] op_mod: u16,
        0x1c [..] packet_reformat_context: ReformatContext,
    }

    /// The kind and length of a stored header, and its start.
    struct ReformatContext("packet_reformat_context_in", 0x8 bytes) {
        0x00 [31:24] reformat_type: ReformatType,
        0x00 [19:16] reformat_param_0: u8,
        0x00 [9:0] reformat_data_size: u16,
        0x04 [31:24] reformat_param_1: u8,
        0x04 [15:0] reformat_data: u16,
    }

    /// The output of [`AllocateReformat`].
    struct AllocateReformatReply("alloc_packet_reformat_context_out", 0x10 bytes) {
        0x00 [31:24] status: Status,
        0x04 [31:0] syndrome: u32,
        0x08 [31:0] packet_reformat_id: u32,
    }

    /// Frees a stored header.
    struct FreeReformat("dealloc_packet_reformat_context_in", 0x10 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x04 [15:0] op_mod: u16,
        0x08 [31:0] packet_reformat_id: u32,
    }

    /// Stores changes to header fields, for one type of table. A [`SetField`] or [`CopyField`] for each follows.
    struct AllocateRewrite("alloc_modify_header_context_in", 0x10 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x04 [15:0] op_mod: u16,
        0x0c [31:24] table_type: FlowTableType,
        0x0c [7:0] num_of_actions: u8,
    }

    /// The output of [`AllocateRewrite`].
    struct AllocateRewriteReply("alloc_modify_header_context_out", 0x10 bytes) {
        0x00 [31:24] status: Status,
        0x04 [31:0] syndrome: u32,
        0x08 [31:0] modify_header_id: u32,
    }

    /// Frees stored changes.
    struct FreeRewrite("dealloc_modify_header_context_in", 0x10 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x04 [15:0] op_mod: u16,
        0x08 [31:0] modify_header_id: u32,
    }

    /// Sets `length` bits of a field, where 0 means 32. To add to the field, it has no offset or length.
    struct SetField("set_action_in", 0x8 bytes) {
        0x00 [31:28] action_type: RewriteType,
        0x00 [27:16] field: HeaderField,
        0x00 [12:8] offset: u8,
        0x00 [4:0] length: u8,
        0x04 [31:0] data: u32,
    }

    /// Copies `length` bits from one field to another, where 0 means 32.
    struct CopyField("copy_action_in", 0x8 bytes) {
        0x00 [31:28] action_type: RewriteType,
        0x00 [27:16] src_field: HeaderField,
        0x00 [12:8] src_offset: u8,
        0x00 [4:0] length: u8,
        0x04 [27:16] dst_field: HeaderField,
        0x04 [12:8] dst_offset: u8,
    }

    /// Fills an entry of the table of rates that send queues name, or with a rate of 0 empties it.
    struct SetRateLimit("set_pp_rate_limit_in", 0x40 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x00 [15:0] uid: u16,
        0x04 [15:0] op_mod: u16,
        0x08 [15:0] rate_limit_index: u16,
        0x10 [..] ctx: RateLimitContext,
    }

    /// A rate, in kbit/s.
    struct RateLimitContext("set_pp_rate_limit_context", 0x30 bytes) {
        0x00 [31:0] rate_limit: u32,
        0x04 [31:0] burst_upper_bound: u32,
        0x08 [15:0] typical_packet_size: u16,
    }

    /// The flow tables of the e-switch.
    struct SwitchTableCapabilities("flow_table_eswitch_cap", 0x1000 bytes) {
        0x00 [31:24] fdb_to_vport_reg_c_id: u8,
        0x00 [18] fdb_uplink_hairpin: bool,
        0x00 [10] fdb_modify_header_fwd_to_table: bool,
        0x00 [9] fdb_ipv4_ttl_modify: bool,
        0x00 [8] flow_source: bool,
        0x00 [5] multi_fdb_encap: bool,
        0x00 [4] egress_acl_forward_to_vport: bool,
        0x00 [3] fdb_multi_path_to_table: bool,
        0x40 [..] flow_table_properties_nic_esw_fdb: FlowTableCapabilities,
        0x80 [..] flow_table_properties_esw_acl_ingress: FlowTableCapabilities,
        0xc0 [..] flow_table_properties_esw_acl_egress: FlowTableCapabilities,
    }
}

values! {
    /// What a stored header is for.
    struct ReformatType(u8, "REFORMAT_TYPE_") {
        L2_TO_VXLAN = 0x0,
        L2_TO_NVGRE = 0x1,
        L2_TO_L2_TUNNEL = 0x2,
    }

    /// How a field is changed.
    struct RewriteType(u8, "ACTION_TYPE_") {
        SET = 0x1,
        ADD = 0x2,
        COPY = 0x3,
    }

    /// A field that can be changed.
    struct HeaderField(u16, "ACTION_IN_FIELD_") {
        OUT_SMAC_47_16 = 0x1,
        OUT_SMAC_15_0 = 0x2,
        OUT_ETHERTYPE = 0x3,
        OUT_DMAC_47_16 = 0x4,
        OUT_DMAC_15_0 = 0x5,
        OUT_IP_DSCP = 0x6,
        OUT_TCP_FLAGS = 0x7,
        OUT_TCP_SPORT = 0x8,
        OUT_TCP_DPORT = 0x9,
        OUT_IP_TTL = 0xa,
        OUT_UDP_SPORT = 0xb,
        OUT_UDP_DPORT = 0xc,
        OUT_SIPV6_127_96 = 0xd,
        OUT_SIPV6_95_64 = 0xe,
        OUT_SIPV6_63_32 = 0xf,
        OUT_SIPV6_31_0 = 0x10,
        OUT_DIPV6_127_96 = 0x11,
        OUT_DIPV6_95_64 = 0x12,
        OUT_DIPV6_63_32 = 0x13,
        OUT_DIPV6_31_0 = 0x14,
        OUT_SIPV4 = 0x15,
        OUT_DIPV4 = 0x16,
        OUT_FIRST_VID = 0x17,
        OUT_IPV6_HOPLIMIT = 0x47,
        METADATA_REG_B = 0x50,
        METADATA_REG_C_0 = 0x51,
        METADATA_REG_C_7 = 0x58,
    }
}
