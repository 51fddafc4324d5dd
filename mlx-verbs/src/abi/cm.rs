//! `rdma/rdma_cma.h`. What a program may write while we hold it is a `Cell`.

use std::cell::Cell;
use std::ffi::{c_int, c_void};

use libc::{sockaddr, sockaddr_storage};

use super::{ibv_ah_attr, ibv_gid};
use crate::cm::{EventChannel, Id};
use crate::verbs::{CompletionChannel, Context, Cq, Pd, Qp, Srq};

#[repr(C)]
pub union Parameters {
    pub conn: rdma_conn_param,
    pub ud: rdma_ud_param,
}

structures! {
    struct rdma_event_channel {
        fd: c_int,
    }

    struct ibv_sa_path_rec {
        dgid: ibv_gid,
        sgid: ibv_gid,
        dlid: u16,
        slid: u16,
        raw_traffic: c_int,
        flow_label: u32,
        hop_limit: u8,
        traffic_class: u8,
        reversible: c_int,
        numb_path: u8,
        pkey: u16,
        sl: u8,
        mtu_selector: u8,
        mtu: u8,
        rate_selector: u8,
        rate: u8,
        packet_life_time_selector: u8,
        packet_life_time: u8,
        preference: u8,
    }

    struct rdma_route {
        src as "addr.src_storage": Cell<sockaddr_storage>,
        dst as "addr.dst_storage": Cell<sockaddr_storage>,
        sgid as "addr.addr.ibaddr.sgid": Cell<ibv_gid>,
        dgid as "addr.addr.ibaddr.dgid": Cell<ibv_gid>,
        pkey as "addr.addr.ibaddr.pkey": Cell<u16>,
        path_rec: Cell<*const ibv_sa_path_rec>,
        num_paths: Cell<c_int>,
    }

    struct rdma_cm_id {
        verbs: Cell<*const Context>,
        channel: Cell<*const EventChannel>,
        context: Cell<*mut c_void>,
        qp: Cell<*const Qp>,
        route: rdma_route,
        ps: u32,
        port_num: Cell<u8>,
        event: Cell<*mut rdma_cm_event>,
        send_cq_channel: Cell<*const CompletionChannel>,
        send_cq: Cell<*const Cq>,
        recv_cq_channel: Cell<*const CompletionChannel>,
        recv_cq: Cell<*const Cq>,
        srq: Cell<*const Srq>,
        pd: Cell<*const Pd>,
        qp_type: u32,
    }

    #[derive(Clone, Copy)]
    struct rdma_conn_param {
        private_data: *const u8,
        private_data_len: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        srq: u8,
        qp_num: u32,
    }

    #[derive(Clone, Copy)]
    struct rdma_ud_param {
        private_data: *const u8,
        private_data_len: u8,
        ah_attr: ibv_ah_attr,
        qp_num: u32,
        qkey: u32,
    }

    struct rdma_cm_event {
        id: *const Id,
        listen_id: *const Id,
        event: u32,
        status: c_int,
        param: Parameters,
    }

    struct rdma_addrinfo {
        ai_flags: u32,
        ai_family: c_int,
        ai_qp_type: u32,
        ai_port_space: u32,
        ai_src_len: u32,
        ai_dst_len: u32,
        ai_src_addr: *mut sockaddr,
        ai_dst_addr: *mut sockaddr,
        ai_src_canonname: *mut c_void,
        ai_dst_canonname: *mut c_void,
        ai_route_len: usize,
        ai_route: *mut c_void,
        ai_connect_len: usize,
        ai_connect: *mut c_void,
        ai_next: *mut rdma_addrinfo,
    }

    struct rdma_cm_join_mc_attr_ex {
        comp_mask: u32,
        join_flags: u32,
        addr: *const sockaddr,
    }
}

constants! {
    RDMA_CM_EVENT_ADDR_RESOLVED = 0,
    RDMA_CM_EVENT_ADDR_ERROR = 1,
    RDMA_CM_EVENT_ROUTE_RESOLVED = 2,
    RDMA_CM_EVENT_CONNECT_REQUEST = 4,
    RDMA_CM_EVENT_CONNECT_RESPONSE = 5,
    RDMA_CM_EVENT_CONNECT_ERROR = 6,
    RDMA_CM_EVENT_UNREACHABLE = 7,
    RDMA_CM_EVENT_REJECTED = 8,
    RDMA_CM_EVENT_ESTABLISHED = 9,
    RDMA_CM_EVENT_DISCONNECTED = 10,
    RDMA_CM_EVENT_DEVICE_REMOVAL = 11,
    RDMA_CM_EVENT_MULTICAST_JOIN = 12,
    RDMA_CM_EVENT_MULTICAST_ERROR = 13,

    RDMA_PS_TCP = 0x106,
    RDMA_PS_UDP = 0x111,
    RDMA_MAX_RESP_RES = 0xff,
    RAI_PASSIVE = 1,
    RAI_NUMERICHOST = 2,
    RDMA_CM_JOIN_MC_ATTR_ADDRESS = 1,
    RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS = 2,
    RDMA_MC_JOIN_FLAG_FULLMEMBER = 0,
    RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER = 1,

    RDMA_OPTION_ID = 0,
    RDMA_OPTION_ID_TOS = 0,
    RDMA_OPTION_ID_REUSEADDR = 1,
    RDMA_OPTION_ID_AFONLY = 2,
    RDMA_OPTION_ID_ACK_TIMEOUT = 3,
}
