//! `verbs_1` and `verbs_32` through `mlx-verbs`: the calls of `step_wr_1` and `step_wr_32` in `peers/verbs.c`, by the
//! same tables of functions. The library takes its locks, which rdma-core's rows turn off.

use std::ffi::{c_int, c_void};
use std::mem::transmute_copy;
use std::net::Ipv4Addr;

use mlx_interposer::{Bus, Interposer};
use mlx_sim::{Card, Options, Profile};
use mlx_verbs::abi::*;

use crate::measure::Measured;
use crate::verbs::{BURST, DEPTH, REMOTE, Responder};

const IP: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

unsafe extern "C" {
    fn ibv_get_device_list(count: *mut c_int) -> *const *const c_void;
    fn ibv_open_device(device: *const c_void) -> *const c_void;
    fn ibv_alloc_pd(context: *const c_void) -> *const c_void;
    fn ibv_modify_qp(qp: *const c_void, attributes: *const ibv_qp_attr, mask: u32) -> c_int;
}

/// Calls through a table, as the headers' inline functions do. The caller vouches for the types.
macro_rules! call {
    ($function:expr, ($($argument:expr => $kind:ty),*) $(-> $result:ty)?) => {
        transmute_copy::<Function, unsafe extern "C" fn($($kind),*) $(-> $result)?>(&$function)($($argument),*)
    };
}

#[derive(Clone, Copy)]
pub(crate) struct Workload {
    pub(crate) name: &'static str,
    step: fn(&mut Application),
    /// The requests for each CQE.
    list: usize,
}

pub(crate) const WORKLOADS: [Workload; 2] = [
    Workload { name: "verbs_c_1", step: step_verbs_c_1, list: 1 },
    Workload { name: "verbs_c_32", step: step_verbs_c_32, list: BURST },
];

pub(crate) struct Application {
    qp: *const ibv_qp_ex,
    cq: *const ibv_cq_ex,
    posted: u64,
}

impl Application {
    #[inline(always)]
    fn poll(&self, id: u64) {
        // SAFETY: the CQ is never destroyed, and these are the headers' types.
        unsafe {
            let cq = &*self.cq;
            assert!(call!(cq.start_poll, (self.cq => *const ibv_cq_ex, &0 => &u32) -> c_int) == 0);
            assert!(cq.status.get() == IBV_WC_SUCCESS && cq.wr_id.get() == id);
            call!(cq.end_poll, (self.cq => *const ibv_cq_ex));
        }
    }

    /// Posts a write for each slot, and signals the last.
    #[inline(always)]
    fn post(&mut self, slots: std::ops::Range<u64>) {
        type Handle = *const ibv_qp_ex;
        let (handle, last) = (self.qp, slots.end - 1);
        // SAFETY: the QP is never destroyed, and these are the headers' types.
        unsafe {
            let qp = &*handle;
            call!(qp.wr_start, (handle => Handle));
            for slot in slots {
                let id = self.posted + slot;
                qp.wr_id.set(id);
                qp.wr_flags.set(if slot == last { IBV_SEND_SIGNALED } else { 0 });
                call!(qp.wr_rdma_write, (handle => Handle, REMOTE.key => u32, REMOTE.address + 8 * slot => u64));
                call!(qp.wr_set_inline_data, (handle => Handle, &id => &u64, 8 => usize));
            }
            assert!(call!(qp.wr_complete, (handle => Handle) -> c_int) == 0);
        }
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
fn step_verbs_c_1(application: &mut Application) {
    for slot in 0..BURST as u64 {
        if application.posted != 0 {
            application.poll(application.posted + slot - BURST as u64);
        }
        application.post(slot..slot + 1);
    }
    application.posted += BURST as u64;
}

#[unsafe(no_mangle)]
#[inline(never)]
fn step_verbs_c_32(application: &mut Application) {
    if application.posted != 0 {
        application.poll(application.posted - 1);
    }
    application.post(0..BURST as u64);
    application.posted += BURST as u64;
}

/// Gives the library a card, once for the process. The model takes no further part once a QP is connected.
pub(crate) fn open() -> (Card, Bus) {
    let card = Card::with_options(Profile::Cx4, Options::new().init_pages(1));
    // The library waits for a link.
    card.test_wire();
    let (hal, bus) = Interposer::new(&card, |_| {});
    mlx_verbs::adopt(hal, IP.into(), &mut card.delay()).unwrap();
    (card, bus)
}

/// # Safety
///
/// `qp` is an RC QP in the reset state.
unsafe fn connect_to_itself(qp: *const ibv_qp_ex) {
    const TO_RECEIVE: u32 = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    const TO_SEND: u32 = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
    let grh = ibv_global_route {
        dgid: ibv_gid { raw: IP.to_ipv6_mapped().octets() },
        hop_limit: 1,
        ..Default::default()
    };
    let ah_attr = ibv_ah_attr { grh, is_global: 1, port_num: 1, ..Default::default() };
    // SAFETY: the caller's promise.
    let dest_qp_num = unsafe { (*qp).qp_base.qp_num };
    for (qp_state, mask) in [
        (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
        (IBV_QPS_RTR, TO_RECEIVE | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
        (IBV_QPS_RTS, TO_SEND | IBV_QP_MAX_QP_RD_ATOMIC),
    ] {
        let attributes =
            ibv_qp_attr { qp_state, port_num: 1, path_mtu: 3, dest_qp_num, ah_attr, ..Default::default() };
        // SAFETY: as above.
        assert_eq!(unsafe { ibv_modify_qp(qp.cast(), &attributes, IBV_QP_STATE | mask) }, 0);
    }
}

pub(crate) struct Verbs {
    workload: Workload,
    application: Application,
    responder: Responder,
}

impl Verbs {
    pub(crate) fn new(workload: Workload, bus: Bus) -> Self {
        // SAFETY: these are the calls of the manual pages, and the extended functions lie just before a context.
        let application = unsafe {
            let context = ibv_open_device(*ibv_get_device_list(std::ptr::null_mut()));
            assert!(!context.is_null());
            let extended = &*context.cast::<verbs_context>().sub(1);
            let wanted = ibv_cq_init_attr_ex { cqe: DEPTH as u32 - 1, ..Default::default() };
            let cq = call!(extended.create_cq_ex, (context => *const c_void, &wanted => *const _) -> *const ibv_cq_ex);
            let depth = DEPTH as u32;
            let mut wanted = ibv_qp_init_attr_ex {
                send_cq: cq.cast(),
                recv_cq: cq.cast(),
                cap: ibv_qp_cap {
                    max_send_wr: depth,
                    max_recv_wr: depth,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: 8,
                },
                qp_type: IBV_QPT_RC,
                comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
                pd: ibv_alloc_pd(context).cast(),
                send_ops_flags: IBV_QP_EX_WITH_RDMA_WRITE.into(),
                ..Default::default()
            };
            let qp = call!(extended.create_qp_ex, (context => *const c_void, &mut wanted => *mut _) -> *const ibv_qp_ex);
            assert!(!qp.is_null());
            connect_to_itself(qp);
            Application { qp, cq, posted: 0 }
        };
        Self { workload, application, responder: Responder::for_writes(bus, workload.list) }
    }
}

impl Measured for Verbs {
    type Application = Application;

    fn operations(&self) -> usize {
        BURST
    }

    fn step(&mut self) -> (fn(&mut Application), &mut Application) {
        (self.workload.step, &mut self.application)
    }

    fn respond(&mut self) {
        self.responder.respond();
    }
}
