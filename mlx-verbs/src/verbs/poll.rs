//! Polling a completion queue, by either interface.

use std::ffi::c_int;
use std::sync::atomic::Ordering;

use mlx_core::rdma::CompletionSyndrome as Syndrome;
use mlx_core::rdma::dynamic::{Work, WorkCompletion};

use super::Cq;
use super::completion::patiently;
use crate::abi::*;
use crate::boundary::{Errno, Result, quick};
use crate::lock::lock;

#[cold]
fn status_code(syndrome: Syndrome) -> u32 {
    match syndrome {
        Syndrome::LOCAL_LENGTH => IBV_WC_LOC_LEN_ERR,
        Syndrome::LOCAL_OPERATION => IBV_WC_LOC_QP_OP_ERR,
        Syndrome::LOCAL_PROTECTION => IBV_WC_LOC_PROT_ERR,
        Syndrome::FLUSHED => IBV_WC_WR_FLUSH_ERR,
        Syndrome::WINDOW_BIND => IBV_WC_MW_BIND_ERR,
        Syndrome::BAD_RESPONSE => IBV_WC_BAD_RESP_ERR,
        Syndrome::LOCAL_ACCESS => IBV_WC_LOC_ACCESS_ERR,
        Syndrome::REMOTE_INVALID_REQUEST => IBV_WC_REM_INV_REQ_ERR,
        Syndrome::REMOTE_ACCESS => IBV_WC_REM_ACCESS_ERR,
        Syndrome::REMOTE_OPERATION => IBV_WC_REM_OP_ERR,
        Syndrome::RETRIES_EXCEEDED => IBV_WC_RETRY_EXC_ERR,
        Syndrome::RECEIVER_NOT_READY => IBV_WC_RNR_RETRY_EXC_ERR,
        Syndrome::REMOTE_ABORTED => IBV_WC_REM_ABORT_ERR,
        _ => IBV_WC_GENERAL_ERR,
    }
}

#[inline(always)]
fn translate(ended: &WorkCompletion) -> ibv_wc {
    let (imm_data, flags) = match (ended.immediate, ended.invalidated) {
        (Some(immediate), _) => (immediate.to_be(), IBV_WC_WITH_IMM),
        (_, Some(key)) => (key, IBV_WC_WITH_INV),
        _ => (0, 0),
    };
    ibv_wc {
        wr_id: ended.id,
        status: ended.failure.map_or(IBV_WC_SUCCESS, |failure| status_code(failure.syndrome)),
        opcode: match ended.work {
            Work::Send => IBV_WC_SEND,
            Work::Write => IBV_WC_RDMA_WRITE,
            Work::Read => IBV_WC_RDMA_READ,
            Work::CompareAndSwap => IBV_WC_COMP_SWAP,
            Work::FetchAndAdd => IBV_WC_FETCH_ADD,
            Work::Received => IBV_WC_RECV,
            Work::Written => IBV_WC_RECV_RDMA_WITH_IMM,
        },
        vendor_err: ended.failure.map_or(0, |failure| failure.vendor_syndrome.into()),
        byte_len: ended.length,
        imm_data,
        qp_num: ended.queue_pair,
        src_qp: ended.sender.queue_pair,
        wc_flags: flags | if ended.sender.has_header { IBV_WC_GRH } else { 0 },
        pkey_index: 0,
        slid: ended.sender.lid,
        sl: ended.sender.service_level,
        dlid_path_bits: ended.sender.path_bits,
    }
}

impl Cq {
    /// Writes the next completion, if there is one, and shows it to `found`. That also gives each caller a copy of
    /// its own, without which the guard against panics is not inlined.
    #[inline(always)]
    fn take(&self, to: &mut ibv_wc, found: impl FnOnce(&ibv_wc)) -> Result<bool> {
        quick(
            #[inline(always)]
            || {
                match self.queue.poll_sent() {
                    Some(ended) => *to = translate(&ended),
                    None if self.take_any(to)? => {}
                    None => return Ok(false),
                }
                found(to);
                Ok(true)
            },
        )
    }

    #[inline(never)]
    fn take_any(&self, to: &mut ibv_wc) -> Result<bool> {
        match patiently(
            #[inline(always)]
            || self.queue.poll_work(),
        )? {
            Some(ended) => {
                *to = translate(&ended);
                Ok(true)
            }
            None if self.has_extended.load(Ordering::Acquire) => self.take_extended(to),
            None => Ok(false),
        }
    }

    #[cold]
    fn take_extended(&self, to: &mut ibv_wc) -> Result<bool> {
        let mut queues = lock(&self.extended);
        for place in 0..queues.len() {
            if let Some(ended) = patiently(|| lock(&queues[place]).poll_work())? {
                *to = translate(&ended);
                // A busy one must not starve the others.
                queues.rotate_left(place + 1);
                return Ok(true);
            }
        }
        Ok(false)
    }

    #[inline(never)]
    fn note_empty(&self) {
        if let Some(model) = self.model {
            let _ = quick(|| {
                model.note_empty_poll();
                Ok(())
            });
        }
    }

    /// For the thread that has started polling. Without a completion it does `otherwise`.
    #[inline(always)]
    fn advance(&self, otherwise: impl FnOnce()) -> c_int {
        // SAFETY: this thread has entered.
        let current = unsafe { self.current.inside() };
        let show = |found: &ibv_wc| {
            self.c.status.set(found.status);
            self.c.wr_id.set(found.wr_id);
        };
        let outcome = self.take(current, show);
        if outcome == Ok(true) {
            return 0;
        }
        otherwise();
        outcome.map_or_else(Errno::raise, |_| libc::ENOENT)
    }
}

pub(super) unsafe extern "C" fn poll_cq(cq: &Cq, most: c_int, completions: *mut ibv_wc) -> c_int {
    for count in 0..most {
        // SAFETY: the program's array has `most` entries, and this one is only written.
        match cq.take(unsafe { &mut *completions.add(count as usize) }, |_| {}).map_err(Errno::raise) {
            Ok(true) => continue,
            Ok(false) if count == 0 => cq.note_empty(),
            Err(_) if count == 0 => return -1,
            _ => {}
        }
        return count;
    }
    most.max(0)
}

extern "C" fn start_poll(cq: &Cq, mask: &u32) -> c_int {
    if *mask != 0 {
        return libc::EINVAL;
    }
    cq.current.enter();
    cq.advance(|| {
        cq.current.leave();
        cq.note_empty();
    })
}

extern "C" fn next_poll(cq: &Cq) -> c_int {
    cq.advance(|| {})
}

extern "C" fn end_poll(cq: &Cq) {
    cq.current.leave();
}

pub(super) fn functions() -> ibv_cq_ex {
    macro_rules! reader {
        ($field:ident: $kind:ty) => {{
            extern "C" fn read(cq: &Cq) -> $kind {
                // SAFETY: the program reads between the start of a poll and its end.
                unsafe { cq.current.inside() }.$field.into()
            }
            read as Function
        }};
    }
    ibv_cq_ex {
        start_poll: start_poll as Function,
        next_poll: next_poll as Function,
        end_poll: end_poll as Function,
        read_opcode: reader!(opcode: u32),
        read_vendor_err: reader!(vendor_err: u32),
        read_byte_len: reader!(byte_len: u32),
        read_imm_data: reader!(imm_data: u32),
        read_qp_num: reader!(qp_num: u32),
        read_src_qp: reader!(src_qp: u32),
        read_wc_flags: reader!(wc_flags: u32),
        read_slid: reader!(slid: u32),
        read_sl: reader!(sl: u8),
        read_dlid_path_bits: reader!(dlid_path_bits: u8),
        ..Default::default()
    }
}
