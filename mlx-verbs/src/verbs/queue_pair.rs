//! Making and ending queue pairs, and their multicast groups.

use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex};

use mlx_core::Operation;
use mlx_core::rdma::Gid;
use mlx_core::rdma::dynamic::{Capacity, DynamicConfig, DynamicQueuePair, Transport};
use mlx_hal_linux::Sleep;

use super::builder::{self, Draft};
use super::object::{Alive, Object, destroy, share, thread_safe};
use super::shared_receive::{Receives, domain_for_senders};
use super::{Context, Cq, Pd, Srq, Xrcd, events};
use crate::abi::*;
use crate::adapter::Driver;
use crate::boundary::{INVALID, LACKING, Result, ensure, number, pointer};
use crate::channel::Unacknowledged;
use crate::lock::{Section, lock};
use crate::platform::Platform;
use crate::settings::allow_ordinary_pages;

/// An `ibv_qp`, and an `ibv_qp_ex`.
#[repr(C)]
pub struct Qp {
    pub(crate) c: ibv_qp_ex,
    /// Later headers have further functions.
    _lacking: [usize; 8],
    pub(super) poster: Section<Poster>,
    /// The flags that every request has.
    pub(super) send_flags: u32,
    is_extended: bool,
    /// As the program last gave them.
    pub(super) given: Mutex<(ibv_ah_attr, u32)>,
    unacknowledged: Unacknowledged,
    _needs: Needs,
}

pub(super) struct Poster {
    pub(super) pair: DynamicQueuePair<Platform>,
    pub(super) draft: Draft,
}

struct Needs {
    pd: Option<Arc<Pd>>,
    xrcd: Option<Arc<Xrcd>>,
    send_cq: Option<Arc<Cq>>,
    recv_cq: Option<Arc<Cq>>,
    srq: Option<Arc<Srq>>,
}

thread_safe!(Qp);

impl Object for Qp {
    fn place(&self) -> (*const Context, u32) {
        (self.c.qp_base.context, self.c.qp_base.handle)
    }

    /// A reset takes its entries out of the CQs, whose size counts on that. If the card has failed, there is no need.
    fn wind_down(&self) {
        let _ = self.modify(&ibv_qp_attr { qp_state: IBV_QPS_RESET, ..Default::default() }, IBV_QP_STATE);
    }

    fn retire(&self, driver: &mut Driver) -> Result<()> {
        driver.registry.pairs.remove(&self.c.qp_base.qp_num);
        driver.registry.sharing.remove(&self.c.qp_base.qp_num);
        events::withdraw(self);
        Ok(())
    }

    fn unacknowledged(&self) -> Option<&Unacknowledged> {
        Some(&self.unacknowledged)
    }
}

pub(super) fn capacity_of(pair: &DynamicQueuePair<Platform>) -> ibv_qp_cap {
    let Capacity { sends, receives, send_spans, receive_spans, inline } = pair.capacity();
    ibv_qp_cap {
        max_send_wr: sends as u32,
        max_recv_wr: receives as u32,
        max_send_sge: send_spans as u32,
        max_recv_sge: receive_spans as u32,
        max_inline_data: inline as u32,
    }
}

/// The service of a type, and the requests of `ibv_qp_ex` that we have for it.
fn service_of(qp_type: u32) -> Result<(Transport, u32)> {
    const SENDS: u32 = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    const WRITES: u32 = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
    const ATOMICS: u32 = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
    const ALL: u32 = SENDS | WRITES | ATOMICS | IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_SEND_WITH_INV;
    match qp_type {
        IBV_QPT_RC => Ok((Transport::Reliable, ALL)),
        IBV_QPT_UC => Ok((Transport::Unreliable, SENDS | WRITES)),
        IBV_QPT_UD => Ok((Transport::Datagram, SENDS)),
        IBV_QPT_XRC_SEND => Ok((Transport::ExtendedSender, ALL)),
        IBV_QPT_XRC_RECV => Ok((Transport::ExtendedReceiver, ALL)),
        _ => Err(LACKING),
    }
}

impl Needs {
    /// Takes only what the service uses, since a program may leave the rest unset.
    ///
    /// # Safety
    ///
    /// Those are null, or the program's handles.
    unsafe fn of(context: &Context, wanted: &ibv_qp_init_attr_ex, transport: Transport) -> Result<Self> {
        let mut needs = Self { pd: None, xrcd: None, send_cq: None, recv_cq: None, srq: None };
        // SAFETY: the caller's promise.
        unsafe {
            if transport == Transport::ExtendedReceiver {
                ensure(wanted.comp_mask & IBV_QP_INIT_ATTR_XRCD != 0, INVALID)?;
                needs.xrcd = Some(share(wanted.xrcd, context)?.ok_or(INVALID)?);
                return Ok(needs);
            }
            ensure(wanted.comp_mask & IBV_QP_INIT_ATTR_PD != 0, INVALID)?;
            needs.pd = Some(share(wanted.pd, context)?.ok_or(INVALID)?);
            needs.send_cq = Some(share(wanted.send_cq, context)?.ok_or(INVALID)?);
            if transport != Transport::ExtendedSender {
                needs.recv_cq = Some(share(wanted.recv_cq, context)?.ok_or(INVALID)?);
                needs.srq = share(wanted.srq, context)?;
            }
        }
        Ok(needs)
    }
}

fn as_pointer<T>(handle: &Option<Arc<T>>) -> *const T {
    handle.as_ref().map_or(ptr::null(), Arc::as_ptr)
}

impl Qp {
    /// # Safety
    ///
    /// The handles in `wanted` are null, or the program's.
    pub(crate) unsafe fn create(
        context: &Context,
        wanted: &mut ibv_qp_init_attr_ex,
    ) -> Result<NonNull<Self>> {
        const KNOWN: u32 = IBV_QP_INIT_ATTR_PD
            | IBV_QP_INIT_ATTR_XRCD
            | IBV_QP_INIT_ATTR_CREATE_FLAGS
            | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        allow_ordinary_pages("MLX_QP_ALLOC_TYPE")?;
        let (transport, requests) = service_of(wanted.qp_type)?;
        let flags =
            if wanted.comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS != 0 { wanted.create_flags } else { 0 };
        let is_extended = wanted.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0;
        ensure(wanted.comp_mask & !KNOWN == 0 && flags & !IBV_QP_CREATE_BLOCK_SELF_MCAST_LB == 0, LACKING)?;
        ensure(!is_extended || wanted.send_ops_flags & !u64::from(requests) == 0, LACKING)?;
        // SAFETY: the caller's promise.
        let needs = unsafe { Needs::of(context, wanted, transport) }?;
        let asked = if transport == Transport::ExtendedReceiver { ibv_qp_cap::default() } else { wanted.cap };

        let driver = &mut *context.adapter.driver()?;
        let extended = match (&needs.xrcd, transport) {
            (Some(xrcd), _) => Some(xrcd.domain.clone()),
            (None, Transport::ExtendedSender) => Some(domain_for_senders(driver)?),
            (None, _) => None,
        };
        let shared = match needs.srq.as_ref().map(|srq| &srq.receives) {
            Some(Receives::Basic(queue)) => Some(lock(queue)),
            Some(Receives::Extended { .. }) => return Err(INVALID),
            None => None,
        };
        let config = DynamicConfig {
            transport,
            capacity: Capacity {
                sends: asked.max_send_wr as usize,
                receives: asked.max_recv_wr as usize,
                send_spans: asked.max_send_sge as usize,
                receive_spans: asked.max_recv_sge as usize,
                inline: asked.max_inline_data as usize,
            },
            sends_on: needs.send_cq.as_ref().map(|cq| &cq.queue),
            receives_on: needs.recv_cq.as_ref().map(|cq| &cq.queue),
            shared_receives: shared.as_deref(),
            extended: extended.as_deref(),
            blocks_own_multicast: flags != 0,
        };
        driver.addressed()?;
        let (domain, address) =
            (needs.pd.as_ref().map_or(&driver.domain, |pd| &pd.domain), driver.address.as_ref());
        let pair = driver
            .device
            .create_dynamic_queue_pair(domain, address.ok_or(INVALID)?, config)
            .wait(&mut Sleep)?;
        drop(shared);

        wanted.cap = capacity_of(&pair);
        let (qp_num, draft) = (pair.number(), Draft::new(transport));
        let qp_base = ibv_qp {
            context,
            qp_context: wanted.qp_context.into(),
            pd: as_pointer(&needs.pd),
            send_cq: as_pointer(&needs.send_cq),
            recv_cq: as_pointer(&needs.recv_cq),
            srq: as_pointer(&needs.srq),
            handle: context.objects.new_key(),
            qp_num,
            qp_type: wanted.qp_type,
            ..Default::default()
        };
        let created = context.objects.insert(Self {
            c: ibv_qp_ex { qp_base, ..builder::functions() },
            _lacking: [0; 8],
            poster: Section::new(Poster { pair, draft }),
            send_flags: if wanted.sq_sig_all != 0 { IBV_SEND_SIGNALED } else { 0 },
            is_extended,
            given: Mutex::default(),
            unacknowledged: Unacknowledged::default(),
            _needs: needs,
        });
        // SAFETY: `retire` removes it.
        driver.registry.pairs.insert(qp_num, unsafe { Alive::new(created) });
        Ok(created)
    }

    pub(crate) fn context(&self) -> &Context {
        // SAFETY: a context outlives its objects.
        unsafe { &*self.c.qp_base.context }
    }

    pub(crate) fn set_membership(&self, group: Gid, is_member: bool) -> Result<()> {
        self.poster.with(|poster| {
            let device = &mut self.context().adapter.driver()?.device;
            Ok(device.set_membership(&mut poster.pair, group, is_member).wait(&mut Sleep)?)
        })
    }
}

impl ibv_qp_init_attr {
    pub(crate) fn extended(self, pd: *const Pd) -> ibv_qp_init_attr_ex {
        let Self { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = self;
        let (comp_mask, rest) = (IBV_QP_INIT_ATTR_PD, ibv_qp_init_attr_ex::default());
        ibv_qp_init_attr_ex {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
            comp_mask,
            pd,
            ..rest
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_create_qp(pd: &Pd, wanted: &mut ibv_qp_init_attr) -> *mut Qp {
    let mut whole = wanted.extended(pd);
    // SAFETY: they are the program's handles.
    pointer(|| unsafe { Qp::create(pd.context(), &mut whole) }.inspect(|_| wanted.cap = whole.cap))
}

pub(super) unsafe extern "C" fn create_qp_ex(context: &Context, wanted: &mut ibv_qp_init_attr_ex) -> *mut Qp {
    // SAFETY: they are the program's handles.
    pointer(|| unsafe { Qp::create(context, wanted) })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_qp_to_qp_ex(qp: &Qp) -> Option<&Qp> {
    qp.is_extended.then_some(qp)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_qp(qp: *const Qp) -> c_int {
    // SAFETY: it is the program's handle.
    number(|| unsafe { destroy(qp) })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_attach_mcast(qp: &Qp, group: &[u8; 16], _lid: u16) -> c_int {
    number(|| qp.set_membership(Gid(*group), true))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_detach_mcast(qp: &Qp, group: &[u8; 16], _lid: u16) -> c_int {
    number(|| qp.set_membership(Gid(*group), false))
}

/// Nothing promises in which order a message's bytes land.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp_data_in_order(_: &Qp, _opcode: u32, _flags: u32) -> c_int {
    0
}
