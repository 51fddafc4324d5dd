//! The e-switch: its capabilities, its side of each virtual port, its scheduler, and a DPU's host.

use crate::command::Reply;
use crate::{Opcode, Status};

commands! {
    QUERY_ESW_FUNCTIONS: QueryHostFunctions => QueryHostFunctionsReply,
    QUERY_ESW_VPORT_CONTEXT: QuerySwitchPort => QuerySwitchPortReply,
    MODIFY_ESW_VPORT_CONTEXT: ModifySwitchPort => Reply,
    CREATE_SCHEDULING_ELEMENT: CreateScheduler => CreateSchedulerReply,
    MODIFY_SCHEDULING_ELEMENT: ModifyScheduler => ModifySchedulerReply,
    DESTROY_SCHEDULING_ELEMENT: DestroyScheduler => DestroySchedulerReply,
}

layouts! {
    /// What the e-switch can do apart from its flow tables.
    struct SwitchCapabilities("e_switch_cap", 0x100 bytes) {
        0x00 [31] vport_svlan_strip: bool,
        0x00 [30] vport_cvlan_strip: bool,
        0x00 [29] vport_svlan_insert: bool,
        0x00 [28] vport_cvlan_insert_if_not_exist: bool,
        0x00 [27] vport_cvlan_insert_overwrite: bool,
        0x00 [25] vport_cvlan_insert_always: bool,
        0x00 [24] esw_shared_ingress_acl: bool,
        0x00 [23] esw_uplink_ingress_acl: bool,
        0x00 [22] root_ft_on_other_esw: bool,
        0x00 [6] esw_functions_changed: bool,
        0x00 [4] ecpf_vport_exists: bool,
        0x00 [3] counter_eswitch_affinity: bool,
        0x00 [2] merged_eswitch: bool,
        0x00 [1] nic_vport_node_guid_modify: bool,
        0x00 [0] nic_vport_port_guid_modify: bool,
        0x04 [31] vxlan_encap_decap: bool,
        0x04 [30] nvgre_encap_decap: bool,
        0x04 [28:24] log_max_fdb_encap_uplink: u8,
        0x04 [20:16] log_max_packet_reformat_context: u8,
        0x04 [9:0] max_encap_header_size: u16,
        0x08 [20:16] log_max_esw_sf: u8,
        0x08 [15:0] esw_sf_base_id: u16,
    }

    /// Asks about the functions of a DPU's host.
    struct QueryHostFunctions("query_esw_functions_in", 0x10 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x04 [15:0] op_mod: u16,
    }

    /// The output of [`QueryHostFunctions`].
    struct QueryHostFunctionsReply("query_esw_functions_out", 0x80 bytes) {
        0x00 [31:24] status: Status,
        0x04 [31:0] syndrome: u32,
        0x10 [..] host_params_context: HostFunctions,
    }

    /// The functions of a DPU's host.
    struct HostFunctions("host_params_context", 0x40 bytes) {
        0x00 [31:24] host_number: u8,
        0x00 [18] host_pf_not_exist: bool,
        0x00 [16] host_pf_disabled: bool,
        0x00 [15:0] host_num_of_vfs: u16,
        0x04 [31:16] host_total_vfs: u16,
        0x04 [15:0] host_pci_bus: u16,
        0x08 [15:0] host_pci_device: u16,
        0x0c [15:0] host_pci_function: u16,
    }

    /// Reads the e-switch's side of a virtual port.
    struct QuerySwitchPort("query_esw_vport_context_in", 0x10 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x04 [15:0] op_mod: u16,
        0x08 [31] other_vport: bool,
        0x08 [15:0] vport_number: u16,
    }

    /// The output of [`QuerySwitchPort`].
    struct QuerySwitchPortReply("query_esw_vport_context_out", 0x110 bytes) {
        0x00 [31:24] status: Status,
        0x04 [31:0] syndrome: u32,
        0x10 [..] esw_vport_context: SwitchPortContext,
    }

    /// Changes the selected parts of it.
    struct ModifySwitchPort("modify_esw_vport_context_in", 0x110 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x04 [15:0] op_mod: u16,
        0x08 [31] other_vport: bool,
        0x08 [15:0] vport_number: u16,
        0x0c [..] field_select: SwitchPortFields,
        0x10 [..] esw_vport_context: SwitchPortContext,
    }

    /// The parts that [`ModifySwitchPort`] changes.
    struct SwitchPortFields("esw_vport_context_fields_select", 0x4 bytes) {
        0x00 [4] fdb_to_vport_reg_c_id: bool,
        0x00 [3] vport_cvlan_insert: bool,
        0x00 [2] vport_svlan_insert: bool,
        0x00 [1] vport_cvlan_strip: bool,
        0x00 [0] vport_svlan_strip: bool,
    }

    /// The tags that the e-switch adds and removes at a virtual port, and the registers that it passes on.
    struct SwitchPortContext("esw_vport_context", 0x100 bytes) {
        0x00 [31] fdb_to_vport_reg_c: bool,
        0x00 [28] vport_svlan_strip: bool,
        0x00 [27] vport_cvlan_strip: bool,
        0x00 [26] vport_svlan_insert: bool,
        0x00 [25:24] vport_cvlan_insert: TagInsertion,
        0x00 [23:16] fdb_to_vport_reg_c_id: u8,
        0x08 [31] svlan_cfi: bool,
        0x08 [30:28] svlan_pcp: u8,
        0x08 [27:16] svlan_id: u16,
        0x08 [15] cvlan_cfi: bool,
        0x08 [14:12] cvlan_pcp: u8,
        0x08 [11:0] cvlan_id: u16,
    }

    /// Adds an element to a tree of schedulers.
    struct CreateScheduler("create_scheduling_element_in", 0x80 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x04 [15:0] op_mod: u16,
        0x08 [31:24] scheduling_hierarchy: Hierarchy,
        0x20 [..] scheduling_context: SchedulerContext,
    }

    /// The output of [`CreateScheduler`].
    struct CreateSchedulerReply("create_scheduling_element_out", 0x40 bytes) {
        0x00 [31:24] status: Status,
        0x04 [31:0] syndrome: u32,
        0x10 [31:0] scheduling_element_id: u32,
    }

    /// Changes an element's share (bit 0 of the mask) or its limit (bit 1).
    struct ModifyScheduler("modify_scheduling_element_in", 0x80 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x04 [15:0] op_mod: u16,
        0x08 [31:24] scheduling_hierarchy: Hierarchy,
        0x0c [31:0] scheduling_element_id: u32,
        0x14 [31:0] modify_bitmask: u32,
        0x20 [..] scheduling_context: SchedulerContext,
    }

    /// The output of [`ModifyScheduler`].
    struct ModifySchedulerReply("modify_scheduling_element_out", 0x40 bytes) {
        0x00 [31:24] status: Status,
        0x04 [31:0] syndrome: u32,
    }

    /// Destroys an element.
    struct DestroyScheduler("destroy_scheduling_element_in", 0x40 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x04 [15:0] op_mod: u16,
        0x08 [31:24] scheduling_hierarchy: Hierarchy,
        0x0c [31:0] scheduling_element_id: u32,
    }

    /// The output of [`DestroyScheduler`].
    struct DestroySchedulerReply("destroy_scheduling_element_out", 0x40 bytes) {
        0x00 [31:24] status: Status,
        0x04 [31:0] syndrome: u32,
    }

    /// An element of a tree of schedulers.
    struct SchedulerContext("scheduling_context", 0x40 bytes) {
        0x00 [31:24] element_type: SchedulerType,
        /// A virtual port's number, or in bits 23 to 16 the kind of an arbiter.
        0x04 [31:0] element_attributes: u32,
        0x08 [31:0] parent_element_id: u32,
        0x14 [31:0] bw_share: u32,
        /// In Mbit/s, or 0 for no limit.
        0x18 [31:0] max_average_bw: u32,
    }

    /// A part of a virtual port's context that its manager asked about has changed.
    struct VportChangeEvent("mlx5_eqe_vport_change", 0x1c bytes) {
        0x00 [15:0] vport_num: u16,
    }
}

values! {
    /// The virtual ports that are no virtual function's.
    struct VportNumber(u16, "VPORT_") {
        PHYSICAL = 0x0 as "PF",
        EMBEDDED_CPU = 0xfffe as "ECPF",
        UPLINK = 0xffff,
    }

    /// Whose state [`ModifyVportState`](crate::vport::ModifyVportState) sets, as its modifier.
    struct VportSide(u16, "VPORT_STATE_OP_MOD_") {
        FUNCTION = 0x0 as "VNIC_VPORT",
        SWITCH = 0x1 as "ESW_VPORT",
        UPLINK = 0x2,
    }

    /// What that sets it to.
    struct AdminState(u8, "VPORT_ADMIN_STATE_") {
        DOWN = 0x0,
        UP = 0x1,
        FOLLOWS_PORT = 0x2 as "AUTO",
    }

    /// Which of a virtual port's frames get its tag. With 0, none does.
    struct TagInsertion(u8, "VPORT_CVLAN_INSERT_") {
        UNTAGGED = 0x1 as "WHEN_NO_CVLAN",
        ALWAYS = 0x3,
    }

    /// A tree of schedulers.
    struct Hierarchy(u8, "") {
        SWITCH = 0x2 from "Linux 6.12, mlx5_ifc.h, SCHEDULING_HIERARCHY_E_SWITCH",
    }

    /// The kind of an element of that tree.
    struct SchedulerType(u8, "") {
        ARBITER = 0x0 from "Linux 6.12, mlx5_ifc.h, SCHEDULING_CONTEXT_ELEMENT_TYPE_TSAR",
        VPORT = 0x1 from "Linux 6.12, mlx5_ifc.h, SCHEDULING_CONTEXT_ELEMENT_TYPE_VPORT",
    }
}
