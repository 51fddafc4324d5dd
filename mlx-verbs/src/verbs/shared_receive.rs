//! Shared receive queues, and the domains of XRC.

use std::collections::HashMap;
use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use mlx_core::Operation;
use mlx_core::rdma::{
    ExtendedDomain, Reliable, SharedCompletionConfig, SharedCompletionQueue, SharedReceiveConfig,
    SharedReceiveQueue,
};
use mlx_hal_linux::Sleep;

use super::completion::{ExtendedReceives, with_event_queue};
use super::object::{Alive, Object, destroy, share, thread_safe};
use super::{Context, Cq, Pd, events};
use crate::abi::*;
use crate::adapter::Driver;
use crate::boundary::{Errno, INVALID, LACKING, Result, ensure, number, pointer};
use crate::channel::Unacknowledged;
use crate::lock::lock;
use crate::platform::Platform;
use crate::settings::allow_ordinary_pages;

/// What the driver asks for where verbs have nothing to give.
#[derive(Default)]
pub(super) struct Spares {
    /// For every SRQ. Its messages complete on the CQs of its queue pairs instead.
    completions: Option<SharedCompletionQueue<Platform>>,
    /// For the sending ends of XRC.
    extended: Option<Arc<ExtendedDomain>>,
    /// The XRC domains that have a file, by its device and inode.
    named: HashMap<(u64, u64), Weak<ExtendedDomain>>,
}

/// An `ibv_xrcd`.
#[repr(C)]
pub struct Xrcd {
    c: ibv_xrcd,
    key: u32,
    pub(super) domain: Arc<ExtendedDomain>,
}

pub(super) enum Receives {
    Basic(Mutex<SharedReceiveQueue<Platform, Reliable>>),
    Extended { queue: ExtendedReceives, cq: Arc<Cq>, _xrcd: Arc<Xrcd> },
}

/// An `ibv_srq`.
#[repr(C)]
pub struct Srq {
    c: ibv_srq,
    pub(super) receives: Receives,
    number: u32,
    size: ibv_srq_attr,
    limit: AtomicU32,
    unacknowledged: Unacknowledged,
    _pd: Arc<Pd>,
}

thread_safe!(Xrcd, Srq);

impl Object for Xrcd {
    fn place(&self) -> (*const Context, u32) {
        (self.c.context, self.key)
    }
}

impl Object for Srq {
    fn place(&self) -> (*const Context, u32) {
        (self.c.context, self.c.handle)
    }

    fn retire(&self, driver: &mut Driver) -> Result<()> {
        driver.registry.shared.remove(&(self.number, self.is_extended()));
        if let Receives::Extended { queue, cq, .. } = &self.receives {
            driver.registry.completions.remove(&lock(queue).id());
            lock(&cq.extended).retain(|other| !Arc::ptr_eq(other, queue));
        }
        events::withdraw(self);
        Ok(())
    }

    fn unacknowledged(&self) -> Option<&Unacknowledged> {
        Some(&self.unacknowledged)
    }
}

pub(super) fn domain_for_senders(driver: &mut Driver) -> Result<Arc<ExtendedDomain>> {
    let domain = match driver.registry.spares.extended.take() {
        Some(domain) => domain,
        None => driver.device.create_extended_domain().wait(&mut Sleep)?.into(),
    };
    Ok(driver.registry.spares.extended.insert(domain).clone())
}

impl Srq {
    /// # Safety
    ///
    /// The handles that the mask selects are the program's.
    pub(crate) unsafe fn create(
        context: &Context,
        wanted: &mut ibv_srq_init_attr_ex,
    ) -> Result<NonNull<Self>> {
        const FOR_XRC: u32 = IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
        allow_ordinary_pages("MLX_SRQ_ALLOC_TYPE")?;
        let has = |fields: u32| wanted.comp_mask & fields == fields;
        let kind = if has(IBV_SRQ_INIT_ATTR_TYPE) { wanted.srq_type } else { IBV_SRQT_BASIC };
        ensure(matches!(kind, IBV_SRQT_BASIC | IBV_SRQT_XRC), LACKING)?;
        ensure(has(IBV_SRQ_INIT_ATTR_PD) && (kind == IBV_SRQT_BASIC || has(FOR_XRC)), INVALID)?;
        // SAFETY: the caller's promise.
        let (pd, extended) = unsafe {
            let extended = match kind {
                IBV_SRQT_XRC => {
                    Some(share(wanted.xrcd, context)?.zip(share(wanted.cq, context)?).ok_or(INVALID)?)
                }
                _ => None,
            };
            (share(wanted.pd, context)?.ok_or(INVALID)?, extended)
        };
        // A list ends in a spare entry, and its length is a power of two.
        let entries = wanted.attr.max_wr.max(1).checked_add(1).and_then(u32::checked_next_power_of_two);
        let depth = entries.ok_or(INVALID)? - 1;
        let size = ibv_srq_attr { max_wr: depth, max_sge: wanted.attr.max_sge.max(1), srq_limit: 0 };
        let config = SharedReceiveConfig::new(depth as usize).spans(size.max_sge as usize);

        let driver = &mut *context.adapter.driver()?;
        let (number, receives) = if let Some((xrcd, cq)) = extended {
            let create = |device: &mut mlx_core::Device<Platform>, config: SharedReceiveConfig<'_>| {
                device.create_extended_receives(&xrcd.domain, &pd.domain, config).wait(&mut Sleep)
            };
            let queue = match cq.has_channel() {
                true => with_event_queue(driver, |device, events| create(device, config.notify(events)))?,
                false => create(&mut driver.device, config)?,
            };
            let (number, id, queue) = (queue.number(), queue.id(), Arc::new(Mutex::new(queue)));
            cq.attach(queue.clone())?;
            // SAFETY: this queue keeps the CQ, and `retire` removes the entry.
            driver.registry.completions.insert(id, unsafe { Alive::new(NonNull::from(&*cq)) });
            (number, Receives::Extended { queue, cq, _xrcd: xrcd })
        } else {
            let unused = match driver.registry.spares.completions.take() {
                Some(unused) => unused,
                None => driver
                    .device
                    .create_shared_completions(SharedCompletionConfig::unguarded(1))
                    .wait(&mut Sleep)?,
            };
            let config = config.complete_on(driver.registry.spares.completions.insert(unused));
            let queue = driver.device.create_shared_receives(&pd.domain, config).wait(&mut Sleep)?;
            (queue.number(), Receives::Basic(Mutex::new(queue)))
        };
        (wanted.attr.max_wr, wanted.attr.max_sge) = (size.max_wr, size.max_sge);
        let (srq_context, handle) = (wanted.srq_context.into(), context.objects.new_key());
        let c = ibv_srq { context, srq_context, pd: wanted.pd, handle, ..Default::default() };
        let (limit, unacknowledged) = Default::default();
        let created =
            context.objects.insert(Self { c, receives, number, size, limit, unacknowledged, _pd: pd });
        // SAFETY: `retire` removes it.
        driver.registry.shared.insert((number, kind == IBV_SRQT_XRC), unsafe { Alive::new(created) });
        Ok(created)
    }

    fn is_extended(&self) -> bool {
        matches!(self.receives, Receives::Extended { .. })
    }

    pub(super) fn note_limit_reached(&self) {
        self.limit.store(0, Relaxed);
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_srq(pd: &Pd, wanted: &mut ibv_srq_init_attr) -> *mut Srq {
    let (srq_context, attr) = (wanted.srq_context, wanted.attr);
    let mut whole =
        ibv_srq_init_attr_ex { srq_context, attr, comp_mask: IBV_SRQ_INIT_ATTR_PD, pd, ..Default::default() };
    // SAFETY: it has only the program's PD.
    pointer(|| unsafe { Srq::create(pd.context(), &mut whole) }.inspect(|_| wanted.attr = whole.attr))
}

pub(super) unsafe extern "C" fn create_srq_ex(
    context: &Context,
    wanted: &mut ibv_srq_init_attr_ex,
) -> *mut Srq {
    // SAFETY: they are the program's handles.
    pointer(|| unsafe { Srq::create(context, wanted) })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_srq(srq: &Srq, wanted: &ibv_srq_attr, mask: u32) -> c_int {
    number(|| {
        ensure(mask & IBV_SRQ_MAX_WR == 0, LACKING)?;
        if mask & IBV_SRQ_LIMIT != 0 {
            // SAFETY: a context outlives its objects.
            let (device, limit) =
                (&mut unsafe { &*srq.c.context }.adapter.driver()?.device, wanted.srq_limit as usize);
            match &srq.receives {
                Receives::Basic(queue) => device.set_receive_limit(&lock(queue), limit).wait(&mut Sleep)?,
                Receives::Extended { queue, .. } => {
                    device.set_receive_limit(&lock(queue), limit).wait(&mut Sleep)?
                }
            }
            srq.limit.store(wanted.srq_limit, Relaxed);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_srq(srq: &Srq, attributes: &mut ibv_srq_attr) -> c_int {
    *attributes = ibv_srq_attr { srq_limit: srq.limit.load(Relaxed), ..srq.size };
    0
}

pub(super) extern "C" fn get_srq_num(srq: &Srq, to: &mut u32) -> c_int {
    number(|| ensure(srq.is_extended(), LACKING).map(|()| *to = srq.number))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_destroy_srq(srq: *const Srq) -> c_int {
    // SAFETY: it is the program's handle.
    number(|| unsafe { destroy(srq) })
}

/// Each process has a device of its own, so a file names a domain only within the process.
pub(super) unsafe extern "C" fn open_xrcd(context: &Context, wanted: &ibv_xrcd_init_attr) -> *mut Xrcd {
    pointer(|| {
        ensure(wanted.comp_mask == IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, INVALID)?;
        // SAFETY: it is the program's descriptor, and not -1.
        let file = (wanted.fd >= 0).then(|| rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(wanted.fd) }));
        let name = file.transpose()?.map(|file| (file.st_dev, file.st_ino));
        let driver = &mut *context.adapter.driver()?;
        let named = &mut driver.registry.spares.named;
        named.retain(|_, domain| domain.strong_count() != 0);
        let domain = match name.and_then(|name| named.get(&name)?.upgrade()) {
            Some(_) if wanted.oflags & libc::O_EXCL != 0 => return Err(INVALID),
            Some(domain) => domain,
            None if name.is_some() && wanted.oflags & libc::O_CREAT == 0 => return Err(Errno(libc::EAGAIN)),
            None => Arc::new(driver.device.create_extended_domain().wait(&mut Sleep)?),
        };
        named.extend(name.map(|name| (name, Arc::downgrade(&domain))));
        Ok(context.objects.insert(Xrcd { c: ibv_xrcd { context }, key: context.objects.new_key(), domain }))
    })
}

pub(super) unsafe extern "C" fn close_xrcd(xrcd: *const Xrcd) -> c_int {
    // SAFETY: it is the program's handle.
    number(|| unsafe { destroy(xrcd) })
}
