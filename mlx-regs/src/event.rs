//! Event queues and their entries.

use crate::command::Reply;
use crate::{Be64, Opcode, Status};

commands! {
    CREATE_EQ: CreateEventQueue => CreateEventQueueReply,
    DESTROY_EQ: DestroyEventQueue => Reply,
}

layouts! {
    /// Creates an event queue. The addresses of its pages follow.
    struct CreateEventQueue("create_eq_in", 0x110 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x00 [15:0] uid: u16,
        0x04 [15:0] op_mod: u16,
        0x10 [..] eq_context_entry: EventQueueContext,
        0x58 [..] event_bitmask: [Be64; 4],
    }

    /// The output of [`CreateEventQueue`].
    struct CreateEventQueueReply("create_eq_out", 0x10 bytes) {
        0x00 [31:24] status: Status,
        0x04 [31:0] syndrome: u32,
        0x08 [7:0] eq_number: u8,
    }

    /// Destroys an event queue.
    struct DestroyEventQueue("destroy_eq_in", 0x10 bytes) {
        0x00 [31:16] opcode: Opcode,
        0x04 [15:0] op_mod: u16,
        0x08 [7:0] eq_number: u8,
    }

    /// The size, doorbell page and interrupt vector of an event queue.
    struct EventQueueContext("eqc", 0x40 bytes) {
        0x00 [31:28] status: u8,
        0x00 [18] ec: bool,
        0x00 [17] oi: bool,
        0x00 [11:8] st: u8,
        0x08 [11:6] page_offset: u8,
        0x0c [28:24] log_eq_size: u8,
        0x0c [23:0] uar_page: u32,
        0x14 [11:0] intr: u16,
        0x18 [28:24] log_page_size: u8,
        0x28 [23:0] consumer_counter: u32,
        0x2c [23:0] producer_counter: u32,
    }

    /// One event. `event_data` holds the layout that goes with `event_type`.
    struct EventEntry("eqe", 0x40 bytes) {
        0x00 [23:16] event_type: EventType,
        0x00 [7:0] event_sub_type: u8,
        0x20 [..] event_data: [u8; 28],
        0x3c [15:8] signature: u8,
        0x3c [0] owner: bool,
    }

    /// An armed completion queue has a new entry.
    struct CompletionEvent("comp_event", 0x1c bytes) {
        0x18 [23:0] cq_number: u32,
    }

    /// A completion queue overran, or could not be written.
    struct CompletionQueueErrorEvent("cq_error", 0x1c bytes) {
        0x00 [23:0] cqn: u32,
        0x08 [7:0] syndrome: CompletionQueueFault,
    }

    /// Something happened to a work queue.
    struct WorkQueueEvent("mlx5_eqe_qp_srq", 0x1c bytes) {
        0x14 [31:24] kind: u8 = "type",
        0x18 [31:0] qp_srq_n: u32,
    }

    /// Firmware wants pages, or has some to spare if the count is negative.
    struct PageRequestEvent("mlx5_eqe_page_req", 0x1c bytes) {
        0x00 [31:16] ec_function: u16,
        0x00 [15:0] func_id: u16,
        0x04 [31:0] num_pages: i32,
    }

    /// A port changed state, as the entry's subtype says.
    struct PortEvent("port_state_change_event", 0x1c bytes) {
        0x08 [31:28] port_num: u8,
    }

    /// The commands in the slots of this bit mask have finished.
    struct CommandEvent("mlx5_eqe_cmd", 0x1c bytes) {
        0x00 [31:0] vector: u32,
    }
}

values! {
    /// The kind of an event, and its bit in the mask of an event queue.
    struct EventType(u8, "EVENT_TYPE_") {
        COMPLETION = 0x0 as "COMP",
        PATH_MIGRATED = 0x1 as "PATH_MIG",
        COMMUNICATION_ESTABLISHED = 0x2 as "COMM_EST",
        COMPLETION_QUEUE_ERROR = 0x4 as "CQ_ERROR",
        WORK_QUEUE_CATASTROPHE = 0x5 as "WQ_CATAS_ERROR",
        PATH_MIGRATION_FAILED = 0x7 as "PATH_MIG_FAILED",
        INTERNAL_ERROR = 0x8,
        PORT_CHANGE = 0x9,
        COMMAND = 0xa as "CMD",
        PAGE_REQUEST = 0xb,
        VPORT_CHANGE = 0xd as "NIC_VPORT_CHANGE",
        FUNCTIONS_CHANGED = 0xe as "ESW_FUNCTIONS_CHANGED",
        INVALID_REQUEST = 0x10 as "WQ_INVAL_REQ_ERROR",
        ACCESS_VIOLATION = 0x11 as "WQ_ACCESS_ERROR",
        SHARED_QUEUE_CATASTROPHE = 0x12 as "SRQ_CATAS_ERROR",
        LAST_REQUEST_REACHED = 0x13 as "SRQ_LAST_WQE",
        SHARED_QUEUE_LIMIT = 0x14 as "SRQ_RQ_LIMIT",
        PORT_MODULE = 0x16 as "PORT_MODULE_EVENT",
        TEMPERATURE_WARNING = 0x17 as "TEMP_WARN_EVENT",
    }

    /// The subtype of a port event.
    struct PortChange(u8, "PORT_CHANGE_SUBTYPE_") {
        DOWN = 0x1,
        ACTIVE = 0x4,
        INITIALIZED = 0x5,
        LID = 0x6,
        PKEY = 0x7,
        GUID = 0x8,
        CLIENT_REREG = 0x9,
    }

    /// Why a completion queue failed.
    struct CompletionQueueFault(u8, "CQ_ERROR_SYNDROME_") {
        OVERRUN = 0x1 as "CQ_OVERRUN",
        ACCESS_VIOLATION = 0x2 as "CQ_ACCESS_VIOLATION_ERROR",
    }
}
