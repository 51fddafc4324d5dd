//! The messages of the connection manager (CM). Each follows a [`MadHeader`](crate::management::MadHeader).
//!
//! "Local" is the sender's side. Times are powers of two of 4.096 µs.

layouts! {
    /// Asks for a connection (REQ).
    struct ConnectRequest("cm_req_msg", 0xe8 bytes) {
        0x00 [31:0] local_comm_id: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x08 [63:0] service_id: u64 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x10 [63:0] local_ca_guid: u64 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x20 [31:8] local_qpn: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x20 [7:0] responder_resources: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x24 [7:0] initiator_depth: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x28 [7:3] remote_cm_response_timeout: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        /// 0 is a reliable connection.
        0x28 [2:1] transport_service_type: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        /// The number at which the other side is to start sending.
        0x2c [31:8] starting_psn: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x2c [7:3] local_cm_response_timeout: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x2c [2:0] retry_count: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x30 [31:16] partition_key: u16 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x30 [15:12] path_packet_payload_mtu: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x30 [10:8] rnr_retry_count: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x30 [7:4] max_cm_retries: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x30 [3] srq: bool [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x30 [2:0] extended_transport_type: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x34 [..] primary: ConnectPath [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        /// There is none if its local LID is 0.
        0x60 [..] alternate: ConnectPath [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        /// It starts with an [`IpConnectHeader`], if the service is a port of IP's.
        0x8c [..] private_data: [u8; 92] [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
    }

    /// One of the two paths of a request.
    struct ConnectPath("cm_req_msg.path", 0x2c bytes) {
        0x00 [31:16] local_port_lid: u16 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x00 [15:0] remote_port_lid: u16 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x04 [..] local_port_gid: [u8; 16] [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x14 [..] remote_port_gid: [u8; 16] [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x24 [31:12] flow_label: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x24 [5:0] packet_rate: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x28 [31:24] traffic_class: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x28 [23:16] hop_limit: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x28 [15:12] sl: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x28 [11] subnet_local: bool [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x28 [7:3] local_ack_timeout: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
    }

    /// The two ends of a connection, as IP knows them. An IPv4 address fills the last four bytes.
    struct IpConnectHeader("cma_hdr", 0x24 bytes) {
        0x00 [31:24] cma_version: u8 [from "Linux 6.12, drivers/infiniband/core/cma.c"],
        0x00 [23:20] ip_version: u8 [from "Linux 6.12, drivers/infiniband/core/cma.c"],
        /// The source's.
        0x00 [15:0] port: u16 [from "Linux 6.12, drivers/infiniband/core/cma.c"],
        0x04 [..] src_addr: [u8; 16] [from "Linux 6.12, drivers/infiniband/core/cma.c"],
        0x14 [..] dst_addr: [u8; 16] [from "Linux 6.12, drivers/infiniband/core/cma.c"],
    }

    /// Accepts a request (REP).
    struct ConnectReply("cm_rep_msg", 0xe8 bytes) {
        0x00 [31:0] local_comm_id: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x04 [31:0] remote_comm_id: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x0c [31:8] local_qpn: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        /// The number at which the other side is to start sending.
        0x14 [31:8] starting_psn: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x18 [31:24] responder_resources: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x18 [23:16] initiator_depth: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x18 [15:11] target_ack_delay: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        /// 1 says that the alternate path will not be used.
        0x18 [10:9] failover_accepted: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x18 [7:5] rnr_retry_count: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x18 [4] srq: bool [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x1c [63:0] local_ca_guid: u64 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x24 [..] private_data: [u8; 196] [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
    }

    /// Refuses a request or a reply (REJ).
    struct ConnectReject("cm_rej_msg", 0xe8 bytes) {
        0x00 [31:0] local_comm_id: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x04 [31:0] remote_comm_id: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x08 [31:30] message_rejected: Concerning [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x08 [23:17] rejected_info_length: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x08 [15:0] reason: RejectReason [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x0c [..] ari: [u8; 72] [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x54 [..] private_data: [u8; 148] [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
    }

    /// Asks for more time to answer (MRA).
    struct ConnectDelay("cm_mra_msg", 0xe8 bytes) {
        0x00 [31:0] local_comm_id: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x04 [31:0] remote_comm_id: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x08 [31:30] message_mraed: Concerning [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x08 [23:19] service_timeout: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
    }

    /// Ends a connection (DREQ). Its reply (DREP), and the last message of connecting (RTU), have only the ids.
    struct Disconnect("cm_dreq_msg", 0xe8 bytes) {
        0x00 [31:0] local_comm_id: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x04 [31:0] remote_comm_id: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x08 [31:8] remote_qpn_eecn: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
    }

    /// Proposes an alternate path for a connection (LAP).
    struct LoadAlternatePath("cm_lap_msg", 0xe8 bytes) {
        0x00 [31:0] local_comm_id: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x04 [31:0] remote_comm_id: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x0c [31:8] remote_qpn_eecn: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x0c [7:3] remote_cm_response_timeout: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x14 [31:16] local_port_lid: u16 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x14 [15:0] remote_port_lid: u16 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x18 [..] local_port_gid: [u8; 16] [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x28 [..] remote_port_gid: [u8; 16] [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x38 [31:12] flow_label: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x38 [7:0] traffic_class: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x3c [31:24] hop_limit: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x3c [21:16] packet_rate: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x3c [15:12] sl: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x3c [11] subnet_local: bool [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x3c [7:3] local_ack_timeout: u8 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
    }

    /// Answers that (APR).
    struct AlternatePathReply("cm_apr_msg", 0xe8 bytes) {
        0x00 [31:0] local_comm_id: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x04 [31:0] remote_comm_id: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x08 [23:16] ar_status: AlternateStatus [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
    }

    /// Asks which datagram queue pair has a service (SIDR_REQ).
    struct LookUpRequest("cm_sidr_req_msg", 0xe8 bytes) {
        0x00 [31:0] requestid: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x04 [31:16] partition_key: u16 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x08 [63:0] serviceid: u64 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        /// It starts with an [`IpConnectHeader`], if the service is a port of IP's.
        0x10 [..] private_data: [u8; 216] [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
    }

    /// Answers that (SIDR_REP).
    struct LookUpReply("cm_sidr_rep_msg", 0xe8 bytes) {
        0x00 [31:0] requestid: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x04 [31:24] status: LookUpStatus [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x08 [31:8] qpn: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x0c [63:0] serviceid: u64 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x14 [31:0] q_key: u32 [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
        0x60 [..] private_data: [u8; 136] [from "Linux 6.12, include/rdma/ibta_vol1_c12.h"],
    }
}

values! {
    /// Which message a datagram holds, in its header's `attr_id`.
    struct ConnectMessage(u16, "CM_") {
        REQUEST = 0x10 as "REQ_ATTR_ID" from "Linux 6.12, include/rdma/ib_cm.h",
        DELAY = 0x11 as "MRA_ATTR_ID" from "Linux 6.12, include/rdma/ib_cm.h",
        REJECT = 0x12 as "REJ_ATTR_ID" from "Linux 6.12, include/rdma/ib_cm.h",
        REPLY = 0x13 as "REP_ATTR_ID" from "Linux 6.12, include/rdma/ib_cm.h",
        READY = 0x14 as "RTU_ATTR_ID" from "Linux 6.12, include/rdma/ib_cm.h",
        DISCONNECT = 0x15 as "DREQ_ATTR_ID" from "Linux 6.12, include/rdma/ib_cm.h",
        DISCONNECTED = 0x16 as "DREP_ATTR_ID" from "Linux 6.12, include/rdma/ib_cm.h",
        LOOK_UP = 0x17 as "SIDR_REQ_ATTR_ID" from "Linux 6.12, include/rdma/ib_cm.h",
        FOUND = 0x18 as "SIDR_REP_ATTR_ID" from "Linux 6.12, include/rdma/ib_cm.h",
        ALTERNATE = 0x19 as "LAP_ATTR_ID" from "Linux 6.12, include/rdma/ib_cm.h",
        ALTERNATE_REPLY = 0x1a as "APR_ATTR_ID" from "Linux 6.12, include/rdma/ib_cm.h",
    }

    /// The message that a rejection or a delay is about.
    struct Concerning(u8, "CM_MSG_RESPONSE_") {
        REQUEST = 0 as "REQ" from "Linux 6.12, drivers/infiniband/core/cm_msgs.h",
        REPLY = 1 as "REP" from "Linux 6.12, drivers/infiniband/core/cm_msgs.h",
        OTHER = 2 from "Linux 6.12, drivers/infiniband/core/cm_msgs.h",
    }

    /// Why a connection was refused.
    struct RejectReason(u16, "IB_CM_REJ_") {
        NO_RESOURCES = 3 from "Linux 6.12, include/rdma/ib_cm.h",
        TIMEOUT = 4 from "Linux 6.12, include/rdma/ib_cm.h",
        UNSUPPORTED = 5 from "Linux 6.12, include/rdma/ib_cm.h",
        INVALID_COMM_ID = 6 from "Linux 6.12, include/rdma/ib_cm.h",
        /// Nothing listens on that port.
        INVALID_SERVICE_ID = 8 from "Linux 6.12, include/rdma/ib_cm.h",
        INVALID_TRANSPORT_TYPE = 9 from "Linux 6.12, include/rdma/ib_cm.h",
        STALE_CONN = 10 from "Linux 6.12, include/rdma/ib_cm.h",
        INVALID_GID = 12 from "Linux 6.12, include/rdma/ib_cm.h",
        INVALID_LID = 13 from "Linux 6.12, include/rdma/ib_cm.h",
        INVALID_ALT_GID = 18 from "Linux 6.12, include/rdma/ib_cm.h",
        INVALID_ALT_LID = 19 from "Linux 6.12, include/rdma/ib_cm.h",
        INVALID_MTU = 26 from "Linux 6.12, include/rdma/ib_cm.h",
        /// The program said no.
        CONSUMER_DEFINED = 28 from "Linux 6.12, include/rdma/ib_cm.h",
    }

    /// The answer to a proposal of an alternate path.
    struct AlternateStatus(u8, "IB_CM_APR_") {
        SUCCESS = 0 from "Linux 6.12, include/rdma/ib_cm.h",
        INVALID_COMM_ID = 1 from "Linux 6.12, include/rdma/ib_cm.h",
        UNSUPPORTED = 2 from "Linux 6.12, include/rdma/ib_cm.h",
        REJECT = 3 from "Linux 6.12, include/rdma/ib_cm.h",
        INVALID_QPN_EECN = 6 from "Linux 6.12, include/rdma/ib_cm.h",
        INVALID_LID = 7 from "Linux 6.12, include/rdma/ib_cm.h",
        INVALID_GID = 8 from "Linux 6.12, include/rdma/ib_cm.h",
    }

    /// The answer to a look-up of a datagram service.
    struct LookUpStatus(u8, "IB_SIDR_") {
        SUCCESS = 0 from "Linux 6.12, include/rdma/ib_cm.h",
        UNSUPPORTED = 1 from "Linux 6.12, include/rdma/ib_cm.h",
        REJECT = 2 from "Linux 6.12, include/rdma/ib_cm.h",
        NO_QP = 3 from "Linux 6.12, include/rdma/ib_cm.h",
    }
}
