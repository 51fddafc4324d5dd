//! The queues that an id makes for the program.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr;

use super::Id;
use crate::abi::*;
use crate::boundary::{INVALID, Result, ensure, status};
use crate::verbs::object::{Object, destroy};
use crate::verbs::{CompletionChannel, Cq, Pd, Qp, Srq};

/// Destroys what `place` holds, if anything. The calls that do so have no result.
fn end<T: Object>(place: &Cell<*const T>) {
    // SAFETY: it is null, or a handle that the id has made.
    let _ = unsafe { destroy(place.replace(ptr::null())) };
}

/// A program may have put one handle in both.
fn end_both<T: Object>(one: &Cell<*const T>, other: &Cell<*const T>) {
    if one.get() == other.get() {
        other.set(ptr::null());
    }
    [one, other].into_iter().for_each(end);
}

impl Id {
    /// The CQ for a ring of that depth: the program's, the id's, or a new one with a channel.
    fn completions(
        &self,
        (given, depth): (*const Cq, u32),
        (own, channel): (&Cell<*const Cq>, &Cell<*const CompletionChannel>),
    ) -> Result<*const Cq> {
        if !given.is_null() {
            return ensure(own.get().is_null() || own.get() == given, INVALID).map(|()| given);
        }
        if own.get().is_null() && depth != 0 {
            let (context, id) = (self.context()?, ptr::from_ref(self).cast_mut().cast());
            channel.set(CompletionChannel::create(context)?.as_ptr());
            // SAFETY: the channel is new.
            own.set(unsafe { Cq::create(context, (depth, 0), id, channel.get()) }?.as_ptr());
        }
        Ok(own.get())
    }

    /// # Safety
    ///
    /// The handles in `wanted` are null, or the program's.
    unsafe fn create_queue_pair_ex(&self, wanted: &mut ibv_qp_init_attr_ex) -> Result<()> {
        let (c, context) = (&self.c, self.context()?);
        ensure(self.queue_pair().is_none(), INVALID)?;
        if wanted.comp_mask & IBV_QP_INIT_ATTR_PD == 0 || wanted.pd.is_null() {
            (wanted.comp_mask, wanted.pd) = (wanted.comp_mask | IBV_QP_INIT_ATTR_PD, c.pd.get());
        }
        let mut create = || {
            wanted.send_cq =
                self.completions((wanted.send_cq, wanted.cap.max_send_wr), (&c.send_cq, &c.send_cq_channel))?;
            wanted.recv_cq =
                self.completions((wanted.recv_cq, wanted.cap.max_recv_wr), (&c.recv_cq, &c.recv_cq_channel))?;
            wanted.srq = if wanted.srq.is_null() { c.srq.get() } else { wanted.srq };
            // SAFETY: the caller's promise.
            c.qp.set(unsafe { Qp::create(context, wanted) }?.as_ptr());
            self.lead_queue_pair(if self.is_connected_kind() {
                &[IBV_QPS_INIT]
            } else {
                &[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS]
            })
        };
        create().inspect_err(|_| self.destroy_queue_pair())?;
        c.pd.set(wanted.pd);
        Ok(())
    }

    /// # Safety
    ///
    /// The handles are null, or the program's.
    pub(super) unsafe fn create_queue_pair(
        &self,
        pd: *const Pd,
        wanted: &mut ibv_qp_init_attr,
    ) -> Result<()> {
        let mut whole = wanted.extended(pd);
        // SAFETY: the caller's promise.
        unsafe { self.create_queue_pair_ex(&mut whole) }?;
        (wanted.send_cq, wanted.recv_cq, wanted.srq, wanted.cap) =
            (whole.send_cq, whole.recv_cq, whole.srq, whole.cap);
        Ok(())
    }

    pub(super) fn destroy_queue_pair(&self) {
        end(&self.c.qp);
        end_both(&self.c.send_cq, &self.c.recv_cq);
        end_both(&self.c.send_cq_channel, &self.c.recv_cq_channel);
    }

    pub(super) fn destroy_shared_receives(&self) {
        end(&self.c.srq);
    }

    /// # Safety
    ///
    /// The handles in `wanted` are null, or the program's.
    unsafe fn create_shared_receives(&self, wanted: &mut ibv_srq_init_attr_ex) -> Result<()> {
        if wanted.comp_mask & IBV_SRQ_INIT_ATTR_PD == 0 || wanted.pd.is_null() {
            (wanted.comp_mask, wanted.pd) = (wanted.comp_mask | IBV_SRQ_INIT_ATTR_PD, self.c.pd.get());
        }
        // SAFETY: the caller's promise.
        unsafe { Srq::create(self.context()?, wanted) }.map(|srq| self.c.srq.set(srq.as_ptr()))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_qp(id: &Id, pd: *const Pd, wanted: &mut ibv_qp_init_attr) -> c_int {
    // SAFETY: they are the program's handles.
    status(|| unsafe { id.create_queue_pair(pd, wanted) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_qp_ex(id: &Id, wanted: &mut ibv_qp_init_attr_ex) -> c_int {
    // SAFETY: they are the program's handles.
    status(|| unsafe { id.create_queue_pair_ex(wanted) })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_qp(id: &Id) {
    status(|| {
        id.destroy_queue_pair();
        Ok(())
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_srq(id: &Id, pd: *const Pd, wanted: &mut ibv_srq_init_attr) -> c_int {
    let (srq_context, attr) = (wanted.srq_context, wanted.attr);
    let mut whole =
        ibv_srq_init_attr_ex { srq_context, attr, comp_mask: IBV_SRQ_INIT_ATTR_PD, pd, ..Default::default() };
    // SAFETY: it is the program's PD.
    status(|| unsafe { id.create_shared_receives(&mut whole) }.map(|()| wanted.attr = whole.attr))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_srq_ex(id: &Id, wanted: &mut ibv_srq_init_attr_ex) -> c_int {
    // SAFETY: they are the program's handles.
    status(|| unsafe { id.create_shared_receives(wanted) })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_srq(id: &Id) {
    status(|| {
        id.destroy_shared_receives();
        Ok(())
    });
}
