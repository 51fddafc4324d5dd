//! Flow tables, which decide where a frame goes.

use crate::command::Reply;
use crate::vport::MacEntry;
use crate::{Be64, Opcode, Status};

commands! {
    CREATE_FLOW_TABLE: CreateFlowTable => CreateFlowTableReply,
    DESTROY_FLOW_TABLE: DestroyFlowTable => Reply,
    SET_FLOW_TABLE_ROOT: SetRootFlowTable => Reply,
    CREATE_FLOW_GROUP: CreateFlowGroup => CreateFlowGroupReply,
    DESTROY_FLOW_GROUP: DestroyFlowGroup => Reply,
    SET_FLOW_TABLE_ENTRY: SetFlowEntry => Reply,
    DELETE_FLOW_TABLE_ENTRY: DeleteFlowEntry => Reply,
    SET_L2_TABLE_ENTRY: SetL2Entry => Reply,
    DELETE_L2_TABLE_ENTRY: DeleteL2Entry => Reply,
    MODIFY_FLOW_TABLE: ModifyFlowTable => Reply,
}

layouts! {
    /// Creates a flow table.
    struct CreateFlowTable("create_flow_table_in", 0x40 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x00 [15:0] uid: u16,
        0x04 [15:0] op_mod: u16,
        0x08 [31] other_vport: bool,
        0x08 [15:0] vport_number: u16,
        0x10 [31:24] table_type: FlowTableType,
        0x18 [..] flow_table_context: FlowTableContext,
    }

    /// The output of [`CreateFlowTable`].
    struct CreateFlowTableReply("create_flow_table_out", 0x10 bytes) {
        0x00 [31:24] status: Status,
        0x00 [23:0] icm_address_63_40: u32,
        0x04 [31:0] syndrome: u32,
        0x08 [31:24] icm_address_39_32: u8,
        0x08 [23:0] table_id: u32,
        0x0c [31:0] icm_address_31_0: u32,
    }

    /// Destroys a flow table.
    struct DestroyFlowTable("destroy_flow_table_in", 0x40 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x04 [15:0] op_mod: u16,
        0x08 [31] other_vport: bool,
        0x08 [15:0] vport_number: u16,
        0x10 [31:24] table_type: FlowTableType,
        0x14 [23:0] table_id: u32,
    }

    /// Makes a table the first that frames meet.
    struct SetRootFlowTable("set_flow_table_root_in", 0x40 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x04 [15:0] op_mod: u16,
        0x08 [31] other_vport: bool,
        0x08 [15:0] vport_number: u16,
        0x10 [31:24] table_type: FlowTableType,
        0x10 [16] table_of_other_vport: bool,
        0x10 [15:0] table_vport_number: u16,
        0x14 [23:0] table_id: u32,
        0x18 [23:0] underlay_qpn: u32,
        0x1c [31] table_eswitch_owner_vhca_id_valid: bool,
        0x1c [15:0] table_eswitch_owner_vhca_id: u16,
    }

    /// Gives an inclusive range of a table's entries one mask.
    struct CreateFlowGroup("create_flow_group_in", 0x400 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x04 [15:0] op_mod: u16,
        0x08 [31] other_vport: bool,
        0x08 [15:0] vport_number: u16,
        0x10 [31:24] table_type: FlowTableType,
        0x10 [19:16] group_type: u8,
        0x14 [23:0] table_id: u32,
        0x18 [31] source_eswitch_owner_vhca_id_valid: bool,
        0x1c [31:0] start_flow_index: u32,
        0x24 [31:0] end_flow_index: u32,
        0x28 [15:0] match_definer_id: u16,
        0x3c [7:0] match_criteria_enable: u8,
        0x40 [..] match_criteria: MatchParameters,
    }

    /// The output of [`CreateFlowGroup`].
    struct CreateFlowGroupReply("create_flow_group_out", 0x10 bytes) {
        0x00 [31:24] status: Status,
        0x04 [31:0] syndrome: u32,
        0x08 [23:0] group_id: u32,
    }

    /// Destroys a flow group.
    struct DestroyFlowGroup("destroy_flow_group_in", 0x40 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x04 [15:0] op_mod: u16,
        0x08 [31] other_vport: bool,
        0x08 [15:0] vport_number: u16,
        0x10 [31:24] table_type: FlowTableType,
        0x14 [23:0] table_id: u32,
        0x18 [31:0] group_id: u32,
    }

    /// Writes one entry. Its destinations follow, then its counters.
    struct SetFlowEntry("set_fte_in", 0x340 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x04 [15:0] op_mod: u16,
        0x08 [31] other_vport: bool,
        0x08 [15:0] vport_number: u16,
        0x10 [31:24] table_type: FlowTableType,
        0x14 [23:0] table_id: u32,
        0x18 [31] ignore_flow_level: bool,
        0x18 [7:0] modify_enable_mask: u8,
        0x20 [31:0] flow_index: u32,
        0x40 [..] flow_context: FlowContext,
    }

    /// Deletes one entry.
    struct DeleteFlowEntry("delete_fte_in", 0x40 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x04 [15:0] op_mod: u16,
        0x08 [31] other_vport: bool,
        0x08 [15:0] vport_number: u16,
        0x10 [31:24] table_type: FlowTableType,
        0x14 [23:0] table_id: u32,
        0x20 [31:0] flow_index: u32,
    }

    /// Directs a unicast address on the port to this physical function.
    struct SetL2Entry("set_l2_table_entry_in", 0x40 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x04 [15:0] op_mod: u16,
        0x14 [23:0] table_index: u32,
        0x1c [15] silent_mode_valid: bool,
        0x1c [14] silent_mode: bool,
        0x1c [12] vlan_valid: bool,
        0x1c [11:0] vlan: u16,
        0x20 [..] mac_address: MacEntry,
    }

    /// Deletes an entry of the L2 table.
    struct DeleteL2Entry("delete_l2_table_entry_in", 0x40 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x04 [15:0] op_mod: u16,
        0x14 [23:0] table_index: u32,
    }

    /// The size and level of a table, and what a miss does.
    struct FlowTableContext("flow_table_context", 0x28 bytes) {
        0x00 [31] reformat_en: bool,
        0x00 [30] decap_en: bool,
        0x00 [29] sw_owner: bool,
        0x00 [28] termination_table: bool,
        0x00 [27:24] table_miss_action: u8,
        0x00 [23:16] level: u8,
        0x00 [7:0] log_size: u8,
        0x04 [23:0] table_miss_id: u32,
        0x08 [23:0] lag_master_next_table_id: u32,
    }

    /// What an entry matches and does.
    struct FlowContext("flow_context", 0x300 bytes) {
        0x00 [..] push_vlan: VlanTag,
        0x04 [31:0] group_id: u32,
        0x08 [23:0] flow_tag: u32,
        0x0c [15:0] action: FlowAction,
        0x10 [31] extended_destination: bool,
        0x10 [30] uplink_hairpin_en: bool,
        0x10 [29:28] flow_source: u8,
        0x10 [27:24] encrypt_decrypt_type: u8,
        0x10 [23:0] destination_list_size: u32,
        0x14 [23:0] flow_counter_list_size: u32,
        0x18 [31:0] packet_reformat_id: u32,
        0x1c [31:0] modify_header_id: u32,
        0x20 [..] push_vlan_2: VlanTag,
        0x24 [31:0] encrypt_decrypt_obj_id: u32,
        0x40 [..] match_value: MatchParameters,
        0x240 [..] execute_aso: [Be64; 4],
    }

    /// The mask of a group, or the values of an entry.
    struct MatchParameters("fte_match_param", 0x200 bytes) {
        0x00 [..] outer_headers: HeaderMatch,
        0x40 [..] misc_parameters: MiscMatch,
        0x80 [..] inner_headers: HeaderMatch,
        0xc0 [..] misc_parameters_2: MetadataMatch,
        0x100 [..] misc_parameters_3: [u8; 64],
        0x140 [..] misc_parameters_4: [u8; 64],
        0x180 [..] misc_parameters_5: [u8; 64],
    }

    /// The fields of the Ethernet, IP and transport headers.
    struct HeaderMatch("fte_match_set_lyr_2_4", 0x40 bytes) {
        0x00 [31:0] smac_47_16: u32,
        0x04 [31:16] smac_15_0: u16,
        0x04 [15:0] ethertype: u16,
        0x08 [31:0] dmac_47_16: u32,
        0x0c [31:16] dmac_15_0: u16,
        0x0c [15:13] first_prio: u8,
        0x0c [12] first_cfi: bool,
        0x0c [11:0] first_vid: u16,
        0x10 [31:24] ip_protocol: u8,
        0x10 [23:18] ip_dscp: u8,
        0x10 [17:16] ip_ecn: u8,
        0x10 [15] cvlan_tag: bool,
        0x10 [14] svlan_tag: bool,
        0x10 [13] frag: bool,
        0x10 [12:9] ip_version: u8,
        0x10 [8:0] tcp_flags: u16,
        0x14 [31:16] tcp_sport: u16,
        0x14 [15:0] tcp_dport: u16,
        0x18 [31:30] l4_type: u8,
        0x18 [15:12] ipv4_ihl: u8,
        0x18 [7:0] ttl_hoplimit: u8,
        0x1c [31:16] udp_sport: u16,
        0x1c [15:0] udp_dport: u16,
        0x20 [..] src_ipv4_src_ipv6: [u8; 16],
        0x30 [..] dst_ipv4_dst_ipv6: [u8; 16],
    }

    /// Where a frame came from, and the fields of tunnels.
    struct MiscMatch("fte_match_set_misc", 0x40 bytes) {
        0x00 [23:0] source_sqn: u32,
        0x04 [31:16] source_eswitch_owner_vhca_id: u16,
        0x04 [15:0] source_port: u16,
        0x14 [31:8] vxlan_vni: u32,
    }

    /// The registers that go with a frame from table to table.
    struct MetadataMatch("fte_match_set_misc2", 0x40 bytes) {
        0x10 [31:0] metadata_reg_c_7: u32,
        0x14 [31:0] metadata_reg_c_6: u32,
        0x18 [31:0] metadata_reg_c_5: u32,
        0x1c [31:0] metadata_reg_c_4: u32,
        0x20 [31:0] metadata_reg_c_3: u32,
        0x24 [31:0] metadata_reg_c_2: u32,
        0x28 [31:0] metadata_reg_c_1: u32,
        0x2c [31:0] metadata_reg_c_0: u32,
    }

    /// The tag that an entry pushes.
    struct VlanTag("vlan", 0x4 bytes) {
        0x00 [31:16] ethtype: u16,
        0x00 [15:13] prio: u8,
        0x00 [12] cfi: bool,
        0x00 [11:0] vid: u16,
    }

    /// A destination with its own encapsulation. Where an entry has these, its counters take as much room.
    struct ExtendedDestination("extended_dest_format", 0x10 bytes) {
        0x00 [..] destination_entry: Destination,
        0x08 [31:0] packet_reformat_id: u32,
    }

    /// Where an entry forwards to.
    struct Destination("dest_format_struct", 0x8 bytes) {
        0x00 [31:24] destination_type: DestinationType,
        0x00 [23:0] destination_id: u32,
        0x04 [31] destination_eswitch_owner_vhca_id_valid: bool,
        0x04 [30] packet_reformat: bool,
        0x04 [23:16] destination_table_type: u8,
        0x04 [15:0] destination_eswitch_owner_vhca_id: u16,
    }

    /// Changes what a miss in a table does.
    struct ModifyFlowTable("modify_flow_table_in", 0x40 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x04 [15:0] op_mod: u16,
        0x08 [31] other_vport: bool,
        0x08 [15:0] vport_number: u16,
        0x0c [15:0] modify_field_select: u16,
        0x10 [31:24] table_type: u8,
        0x14 [23:0] table_id: u32,
        0x18 [..] flow_table_context: FlowTableContext,
    }
}

values! {
    /// Which traffic a table sees.
    struct FlowTableType(u8, "FLOW_TABLE_TYPE_") {
        NIC_RX = 0x0,
        NIC_TX = 0x1,
        ESW_EGRESS_ACL = 0x2,
        ESW_INGRESS_ACL = 0x3,
        FDB = 0x4,
        SNIFFER_RX = 0x5,
        SNIFFER_TX = 0x6,
        RDMA_RX = 0x7 from "Linux 6.12, mlx5/core/fs_core.h, FS_FT_RDMA_RX",
    }

    /// The bits of what an entry does.
    struct FlowAction(u16, "FLOW_CONTEXT_ACTION_") {
        ALLOW = 0x1,
        DROP = 0x2,
        FORWARD = 0x4 as "FWD_DEST",
        COUNT = 0x8,
        REFORMAT = 0x10 as "PACKET_REFORMAT",
        DECAP = 0x20,
        MODIFY_HEADER = 0x40 as "MOD_HDR",
        POP_VLAN = 0x80 as "VLAN_POP",
        PUSH_VLAN = 0x100 as "VLAN_PUSH",
    }

    /// The kind of a destination.
    struct DestinationType(u8, "IFC_FLOW_DESTINATION_TYPE_") {
        VPORT = 0x0,
        FLOW_TABLE = 0x1,
        TIR = 0x2,
        UPLINK = 0x8,
    }

    /// The bits that say which parts of a mask are in use.
    struct MatchCriteria(u8, "MATCH_") {
        OUTER_HEADERS = 0x1,
        MISC_PARAMETERS = 0x2,
        INNER_HEADERS = 0x4,
        MISC_PARAMETERS_2 = 0x8,
    }
}

impl HeaderMatch {
    /// The destination address, from its two fields.
    pub fn destination_mac(&self) -> [u8; 6] {
        let ([a, b, c, d], [e, f]) = (self.dmac_47_16().to_be_bytes(), self.dmac_15_0().to_be_bytes());
        [a, b, c, d, e, f]
    }

    /// Sets both fields of the source address.
    pub fn set_source_mac(&mut self, [a, b, c, d, e, f]: [u8; 6]) -> &mut Self {
        self.set_smac_47_16(u32::from_be_bytes([a, b, c, d])).set_smac_15_0(u16::from_be_bytes([e, f]))
    }

    /// Sets both fields of the destination address.
    pub fn set_destination_mac(&mut self, [a, b, c, d, e, f]: [u8; 6]) -> &mut Self {
        self.set_dmac_47_16(u32::from_be_bytes([a, b, c, d])).set_dmac_15_0(u16::from_be_bytes([e, f]))
    }
}
