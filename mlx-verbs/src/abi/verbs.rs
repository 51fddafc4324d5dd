//! `infiniband/verbs.h`. What a program may write while we hold it is a `Cell`.

use std::cell::{Cell, UnsafeCell};
use std::ffi::{c_int, c_void};

use libc::{pthread_cond_t, pthread_mutex_t};

use super::Function;
use crate::verbs::{Ah, CompletionChannel, Context, Cq, Pd, Srq, Xrcd};

#[repr(C)]
pub union Operands {
    pub rdma: TransferOperands,
    pub atomic: AtomicOperands,
    pub ud: DatagramOperands,
}

structures! {
    struct ibv_device {
        _ops: [Function; 2],
        node_type: u32,
        transport_type: u32,
        name: [u8; 64],
        dev_name: [u8; 64],
        dev_path: [u8; 256],
        ibdev_path: [u8; 256],
    }

    struct ibv_context_ops {
        query_device as "_compat_query_device": Function,
        query_port as "_compat_query_port": Function,
        _before_poll: [Function; 9],
        poll_cq: Function,
        req_notify_cq: Function,
        _before_srq: [Function; 7],
        post_srq_recv: Function,
        _before_post: [Function; 4],
        post_send: Function,
        post_recv: Function,
        _after_post: [Function; 5],
    }

    struct ibv_context {
        device: *const ibv_device,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: UnsafeCell<pthread_mutex_t>,
        abi_compat: usize,
    }

    /// All of it but its last member, the `ibv_context`.
    struct verbs_context {
        query_port: Function,
        _before_modify_cq: [Function; 16],
        modify_cq: Function,
        _before_create_cq: [Function; 7],
        create_cq_ex: Function,
        _private: Function,
        query_device_ex: Function,
        _before_create_qp: [Function; 5],
        create_qp_ex: Function,
        get_srq_num: Function,
        create_srq_ex: Function,
        open_xrcd: Function,
        close_xrcd: Function,
        _placeholder: u64,
        sz: usize,
        ..true
    }

    #[derive(Clone, Copy)]
    struct ibv_device_attr {
        fw_ver: [u8; 64],
        node_guid: u64,
        sys_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: u32,
        max_qp_wr: u32,
        device_cap_flags: u32,
        max_sge: u32,
        max_sge_rd: u32,
        max_cq: u32,
        max_cqe: u32,
        max_mr: u32,
        max_pd: u32,
        max_qp_rd_atom: u32,
        max_ee_rd_atom: u32,
        max_res_rd_atom: u32,
        max_qp_init_rd_atom: u32,
        max_ee_init_rd_atom: u32,
        atomic_cap: u32,
        _before_multicast: [u32; 5],
        max_mcast_grp: u32,
        max_mcast_qp_attach: u32,
        max_total_mcast_qp_attach: u32,
        max_ah: u32,
        _fmr: [u32; 2],
        max_srq: u32,
        max_srq_wr: u32,
        max_srq_sge: u32,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }

    struct ibv_device_attr_ex {
        orig_attr: ibv_device_attr,
        _before_flags: [u64; 6],
        device_cap_flags_ex: u64,
        _before_moderation: [u32; 20],
        cq_mod_caps: ibv_moderate_cq,
        _before_ports: [u32; 6],
        phys_port_cnt_ex: u32,
        ..true
    }

    /// As far as its first version went.
    struct ibv_port_attr {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: u32,
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
        ..true
    }

    struct mlx5dv_context {
        version: u8,
        flags: u64,
        comp_mask: u64,
        ..true
    }

    struct ibv_gid_entry {
        gid: ibv_gid,
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        ndev_ifindex: u32,
    }

    #[derive(Clone, Copy)]
    #[repr(align(8))]
    struct ibv_gid as "union ibv_gid" {
        raw: [u8; 16],
    }

    #[derive(Clone, Copy)]
    struct ibv_async_event {
        element: *const c_void,
        event_type: u32,
    }

    struct ibv_pd {
        context: *const Context,
        handle: u32,
    }

    struct ibv_mr {
        context: *const Context,
        pd: *const Pd,
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }

    struct ibv_xrcd {
        context: *const Context,
    }

    struct ibv_xrcd_init_attr {
        comp_mask: u32,
        fd: c_int,
        oflags: c_int,
    }

    struct ibv_comp_channel {
        context: *const Context,
        fd: c_int,
        refcnt: c_int,
    }

    /// It starts as an `ibv_cq` does.
    struct ibv_cq_ex {
        context: *const Context,
        channel: *const CompletionChannel,
        cq_context: Cell<*mut c_void>,
        handle: u32,
        cqe: Cell<c_int>,
        mutex: UnsafeCell<pthread_mutex_t>,
        cond: UnsafeCell<pthread_cond_t>,
        comp_events_completed: u32,
        async_events_completed: u32,
        comp_mask: u32,
        status: Cell<u32>,
        wr_id: Cell<u64>,
        start_poll: Function,
        next_poll: Function,
        end_poll: Function,
        read_opcode: Function,
        read_vendor_err: Function,
        read_byte_len: Function,
        read_imm_data: Function,
        read_qp_num: Function,
        read_src_qp: Function,
        read_wc_flags: Function,
        read_slid: Function,
        read_sl: Function,
        read_dlid_path_bits: Function,
        _lacking: [Function; 5],
    }

    struct ibv_cq_init_attr_ex {
        cqe: u32,
        cq_context: *mut c_void,
        channel: *const CompletionChannel,
        comp_vector: u32,
        wc_flags: u64,
        comp_mask: u32,
        flags: u32,
        ..true
    }

    #[derive(Clone, Copy)]
    struct ibv_moderate_cq {
        cq_count: u16,
        cq_period: u16,
    }

    struct ibv_modify_cq_attr {
        attr_mask: u32,
        moderate: ibv_moderate_cq,
    }

    #[derive(Clone, Copy)]
    struct ibv_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }

    #[derive(Clone, Copy)]
    struct ibv_global_route {
        dgid: ibv_gid,
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }

    #[derive(Clone, Copy)]
    struct ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }

    struct ibv_ah {
        context: *const Context,
        pd: *const Pd,
        handle: u32,
    }

    struct ibv_srq {
        context: *const Context,
        srq_context: Cell<*mut c_void>,
        pd: *const Pd,
        handle: u32,
        mutex: UnsafeCell<pthread_mutex_t>,
        cond: UnsafeCell<pthread_cond_t>,
        events_completed: u32,
    }

    #[derive(Clone, Copy)]
    struct ibv_srq_attr {
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
    }

    struct ibv_srq_init_attr {
        srq_context: *mut c_void,
        attr: ibv_srq_attr,
    }

    struct ibv_srq_init_attr_ex {
        srq_context: *mut c_void,
        attr: ibv_srq_attr,
        comp_mask: u32,
        srq_type: u32,
        pd: *const Pd,
        xrcd: *const Xrcd,
        cq: *const Cq,
        ..true
    }

    #[derive(Clone, Copy)]
    struct ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }

    #[derive(Clone, Copy)]
    struct ibv_qp_init_attr {
        qp_context: *mut c_void,
        send_cq: *const Cq,
        recv_cq: *const Cq,
        srq: *const Srq,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: c_int,
    }

    #[derive(Clone, Copy)]
    struct ibv_qp_init_attr_ex {
        qp_context: *mut c_void,
        send_cq: *const Cq,
        recv_cq: *const Cq,
        srq: *const Srq,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: c_int,
        comp_mask: u32,
        pd: *const Pd,
        xrcd: *const Xrcd,
        create_flags: u32,
        max_tso_header: u16,
        _receive_hash: [u64; 4],
        source_qpn: u32,
        send_ops_flags: u64,
    }

    struct ibv_qp_attr {
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        rate_limit: u32,
    }

    struct ibv_qp {
        context: *const Context,
        qp_context: Cell<*mut c_void>,
        pd: *const Pd,
        send_cq: *const Cq,
        recv_cq: *const Cq,
        srq: *const Srq,
        handle: u32,
        qp_num: u32,
        state: Cell<u32>,
        qp_type: u32,
        mutex: UnsafeCell<pthread_mutex_t>,
        cond: UnsafeCell<pthread_cond_t>,
        events_completed: u32,
    }

    struct ibv_qp_ex {
        qp_base: ibv_qp,
        comp_mask: u64,
        wr_id: Cell<u64>,
        wr_flags: Cell<u32>,
        wr_atomic_cmp_swp: Function,
        wr_atomic_fetch_add: Function,
        wr_bind_mw: Function,
        wr_local_inv: Function,
        wr_rdma_read: Function,
        wr_rdma_write: Function,
        wr_rdma_write_imm: Function,
        wr_send: Function,
        wr_send_imm: Function,
        wr_send_inv: Function,
        wr_send_tso: Function,
        wr_set_ud_addr: Function,
        wr_set_xrc_srqn: Function,
        wr_set_inline_data: Function,
        wr_set_inline_data_list: Function,
        wr_set_sge: Function,
        wr_set_sge_list: Function,
        wr_start: Function,
        wr_complete: Function,
        wr_abort: Function,
        ..true
    }

    #[derive(Clone, Copy)]
    struct ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }

    struct ibv_data_buf {
        addr: *const u8,
        length: usize,
    }

    struct ibv_recv_wr {
        wr_id: u64,
        next: *const ibv_recv_wr,
        sg_list: *const ibv_sge,
        num_sge: c_int,
    }

    struct ibv_send_wr {
        wr_id: u64,
        next: *const ibv_send_wr,
        sg_list: *const ibv_sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        wr: Operands,
        remote_srqn as "qp_type.xrc.remote_srqn": u32,
        ..true
    }

    #[derive(Clone, Copy)]
    struct TransferOperands as "__typeof__(((struct ibv_send_wr *)0)->wr.rdma)" {
        remote_addr: u64,
        rkey: u32,
    }

    #[derive(Clone, Copy)]
    struct AtomicOperands as "__typeof__(((struct ibv_send_wr *)0)->wr.atomic)" {
        remote_addr: u64,
        compare_add: u64,
        swap: u64,
        rkey: u32,
    }

    #[derive(Clone, Copy)]
    struct DatagramOperands as "__typeof__(((struct ibv_send_wr *)0)->wr.ud)" {
        ah: *const Ah,
        remote_qpn: u32,
        remote_qkey: u32,
    }
}

constants! {
    IBV_NODE_CA = 1,
    IBV_ATOMIC_HCA = 1,
    IBV_GID_TYPE_IB = 0,
    IBV_GID_TYPE_ROCE_V2 = 2,
    IBV_LINK_LAYER_INFINIBAND = 1,
    IBV_LINK_LAYER_ETHERNET = 2,
    IBV_PORT_DOWN = 1,
    IBV_PORT_ACTIVE = 4,
    IBV_PORT_CM_SUP = 1 << 16,
    IBV_PORT_IP_BASED_GIDS = 1 << 26,
    IBV_QPF_GRH_REQUIRED = 1,
    IBV_FORK_UNNEEDED = 2,
    IBV_MIG_MIGRATED = 0,
    IBV_CQ_ATTR_MODERATE = 1,

    IBV_DEVICE_PORT_ACTIVE_EVENT = 1 << 10,
    IBV_DEVICE_SYS_IMAGE_GUID = 1 << 11,
    IBV_DEVICE_RC_RNR_NAK_GEN = 1 << 12,
    IBV_DEVICE_XRC = 1 << 20,

    IBV_EVENT_CQ_ERR = 0,
    IBV_EVENT_QP_FATAL = 1,
    IBV_EVENT_QP_REQ_ERR = 2,
    IBV_EVENT_QP_ACCESS_ERR = 3,
    IBV_EVENT_COMM_EST = 4,
    IBV_EVENT_DEVICE_FATAL = 8,
    IBV_EVENT_PORT_ACTIVE = 9,
    IBV_EVENT_PORT_ERR = 10,
    IBV_EVENT_LID_CHANGE = 11,
    IBV_EVENT_PKEY_CHANGE = 12,
    IBV_EVENT_SRQ_ERR = 14,
    IBV_EVENT_SRQ_LIMIT_REACHED = 15,
    IBV_EVENT_QP_LAST_WQE_REACHED = 16,
    IBV_EVENT_CLIENT_REREGISTER = 17,
    IBV_EVENT_GID_CHANGE = 18,

    IBV_WC_SUCCESS = 0,
    IBV_WC_LOC_LEN_ERR = 1,
    IBV_WC_LOC_QP_OP_ERR = 2,
    IBV_WC_LOC_PROT_ERR = 4,
    IBV_WC_WR_FLUSH_ERR = 5,
    IBV_WC_MW_BIND_ERR = 6,
    IBV_WC_BAD_RESP_ERR = 7,
    IBV_WC_LOC_ACCESS_ERR = 8,
    IBV_WC_REM_INV_REQ_ERR = 9,
    IBV_WC_REM_ACCESS_ERR = 10,
    IBV_WC_REM_OP_ERR = 11,
    IBV_WC_RETRY_EXC_ERR = 12,
    IBV_WC_RNR_RETRY_EXC_ERR = 13,
    IBV_WC_REM_ABORT_ERR = 16,
    IBV_WC_GENERAL_ERR = 21,

    IBV_WC_SEND = 0,
    IBV_WC_RDMA_WRITE = 1,
    IBV_WC_RDMA_READ = 2,
    IBV_WC_COMP_SWAP = 3,
    IBV_WC_FETCH_ADD = 4,
    IBV_WC_RECV = 128,
    IBV_WC_RECV_RDMA_WITH_IMM = 129,

    IBV_WC_GRH = 1 << 0,
    IBV_WC_WITH_IMM = 1 << 1,
    IBV_WC_WITH_INV = 1 << 3,
    IBV_WC_STANDARD_FLAGS = 0x7f,
    IBV_CQ_INIT_ATTR_MASK_FLAGS = 1,
    IBV_CREATE_CQ_ATTR_SINGLE_THREADED = 1,

    IBV_ACCESS_LOCAL_WRITE = 1 << 0,
    IBV_ACCESS_REMOTE_WRITE = 1 << 1,
    IBV_ACCESS_REMOTE_READ = 1 << 2,
    IBV_ACCESS_REMOTE_ATOMIC = 1 << 3,
    IBV_ACCESS_MW_BIND = 1 << 4,
    IBV_ACCESS_ZERO_BASED = 1 << 5,
    IBV_ACCESS_ON_DEMAND = 1 << 6,
    IBV_ACCESS_HUGETLB = 1 << 7,
    IBV_ACCESS_OPTIONAL_RANGE = 0x3ff0_0000,

    IBV_XRCD_INIT_ATTR_FD = 1 << 0,
    IBV_XRCD_INIT_ATTR_OFLAGS = 1 << 1,
    IBV_SRQ_MAX_WR = 1 << 0,
    IBV_SRQ_LIMIT = 1 << 1,
    IBV_SRQT_BASIC = 0,
    IBV_SRQT_XRC = 1,
    IBV_SRQ_INIT_ATTR_TYPE = 1 << 0,
    IBV_SRQ_INIT_ATTR_PD = 1 << 1,
    IBV_SRQ_INIT_ATTR_XRCD = 1 << 2,
    IBV_SRQ_INIT_ATTR_CQ = 1 << 3,

    IBV_QPT_RC = 2,
    IBV_QPT_UC = 3,
    IBV_QPT_UD = 4,
    IBV_QPT_XRC_SEND = 9,
    IBV_QPT_XRC_RECV = 10,

    IBV_QP_INIT_ATTR_PD = 1 << 0,
    IBV_QP_INIT_ATTR_XRCD = 1 << 1,
    IBV_QP_INIT_ATTR_CREATE_FLAGS = 1 << 2,
    IBV_QP_INIT_ATTR_SEND_OPS_FLAGS = 1 << 6,
    IBV_QP_CREATE_BLOCK_SELF_MCAST_LB = 1 << 1,

    IBV_QP_EX_WITH_RDMA_WRITE = 1 << 0,
    IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM = 1 << 1,
    IBV_QP_EX_WITH_SEND = 1 << 2,
    IBV_QP_EX_WITH_SEND_WITH_IMM = 1 << 3,
    IBV_QP_EX_WITH_RDMA_READ = 1 << 4,
    IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP = 1 << 5,
    IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD = 1 << 6,
    IBV_QP_EX_WITH_SEND_WITH_INV = 1 << 9,

    IBV_QP_STATE = 1 << 0,
    IBV_QP_CUR_STATE = 1 << 1,
    IBV_QP_EN_SQD_ASYNC_NOTIFY = 1 << 2,
    IBV_QP_ACCESS_FLAGS = 1 << 3,
    IBV_QP_PKEY_INDEX = 1 << 4,
    IBV_QP_PORT = 1 << 5,
    IBV_QP_QKEY = 1 << 6,
    IBV_QP_AV = 1 << 7,
    IBV_QP_PATH_MTU = 1 << 8,
    IBV_QP_TIMEOUT = 1 << 9,
    IBV_QP_RETRY_CNT = 1 << 10,
    IBV_QP_RNR_RETRY = 1 << 11,
    IBV_QP_RQ_PSN = 1 << 12,
    IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13,
    IBV_QP_ALT_PATH = 1 << 14,
    IBV_QP_MIN_RNR_TIMER = 1 << 15,
    IBV_QP_SQ_PSN = 1 << 16,
    IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
    IBV_QP_PATH_MIG_STATE = 1 << 18,
    IBV_QP_CAP = 1 << 19,
    IBV_QP_DEST_QPN = 1 << 20,

    IBV_QPS_RESET = 0,
    IBV_QPS_INIT = 1,
    IBV_QPS_RTR = 2,
    IBV_QPS_RTS = 3,
    IBV_QPS_SQD = 4,
    IBV_QPS_SQE = 5,
    IBV_QPS_ERR = 6,

    IBV_WR_RDMA_WRITE = 0,
    IBV_WR_RDMA_WRITE_WITH_IMM = 1,
    IBV_WR_SEND = 2,
    IBV_WR_SEND_WITH_IMM = 3,
    IBV_WR_RDMA_READ = 4,
    IBV_WR_ATOMIC_CMP_AND_SWP = 5,
    IBV_WR_ATOMIC_FETCH_AND_ADD = 6,
    IBV_WR_SEND_WITH_INV = 9,

    IBV_SEND_FENCE = 1 << 0,
    IBV_SEND_SIGNALED = 1 << 1,
    IBV_SEND_SOLICITED = 1 << 2,
    IBV_SEND_INLINE = 1 << 3,
}
