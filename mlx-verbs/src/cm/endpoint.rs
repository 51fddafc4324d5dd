//! Synchronous ids that are made in one call.

use std::ffi::c_int;
use std::ptr;

use super::address::optional;
use super::{Id, socket_address};
use crate::abi::*;
use crate::boundary::{INVALID, Result, ensure, status};
use crate::verbs::Pd;

impl Id {
    /// # Safety
    ///
    /// The addresses and handles are the program's.
    unsafe fn set_up(
        &self,
        info: &rdma_addrinfo,
        pd: *const Pd,
        mut wanted: Option<&mut ibv_qp_init_attr>,
    ) -> Result<()> {
        wanted.iter_mut().for_each(|wanted| wanted.qp_type = self.c.qp_type);
        // SAFETY: the caller's promise.
        unsafe {
            if info.ai_flags & RAI_PASSIVE != 0 {
                self.c.pd.set(pd);
                self.for_requests.set(wanted.copied());
                return self.bind(socket_address::read(info.ai_src_addr)?);
            }
            self.resolve_address(optional(info.ai_src_addr)?, socket_address::read(info.ai_dst_addr)?)?;
            self.resolve_route()?;
            wanted.map_or(Ok(()), |wanted| self.create_queue_pair(pd, wanted))
        }
    }

    /// After [`complete`](Self::complete).
    fn take_request(&self) -> Result<*const Self> {
        // SAFETY: `complete` has left an event there. A request has a new id, and the attributes are the program's.
        unsafe {
            let &rdma_cm_event { event, id, .. } = &*self.c.event.get();
            ensure(event == RDMA_CM_EVENT_CONNECT_REQUEST, INVALID)?;
            (*id).c.event.set(self.c.event.replace(ptr::null_mut()));
            let created = self
                .for_requests
                .get()
                .map_or(Ok(()), |mut wanted| (*id).create_queue_pair(self.c.pd.get(), &mut wanted));
            created.inspect_err(|_| _ = Self::destroy(id)).map(|()| id)
        }
    }
}

/// # Safety
///
/// `id` is the program's, which does not use it again.
unsafe fn destroy(id: *const Id) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        let this = id.as_ref().ok_or(INVALID)?;
        this.destroy_queue_pair();
        this.destroy_shared_receives();
        Id::destroy(id)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_ep(
    to: &mut *const Id,
    info: &rdma_addrinfo,
    pd: *const Pd,
    wanted: Option<&mut ibv_qp_init_attr>,
) -> c_int {
    status(|| {
        let id = Id::create(ptr::null(), ptr::null_mut(), info.ai_port_space)?;
        // SAFETY: they are the program's addresses and handles, and it has not seen the id.
        unsafe { id.set_up(info, pd, wanted).inspect_err(|_| _ = destroy(id.pointer())) }?;
        *to = id.pointer();
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_destroy_ep(id: *const Id) {
    // SAFETY: it is the program's.
    status(|| unsafe { destroy(id) });
}

#[unsafe(no_mangle)]
extern "C-unwind" fn rdma_get_request(listener: &Id, to: &mut *const Id) -> c_int {
    // Servers end their accepting thread by cancelling it here.
    let waited = ensure(listener.is_synchronous.get(), INVALID).and_then(|()| listener.complete());
    status(|| waited.and_then(|()| listener.take_request()).map(|id| *to = id))
}
