//! Posting lists of requests and receives.

use std::ffi::c_int;

use mlx_core::rdma::dynamic::{DynamicQueuePair, Recipient, Transport, Verb, WorkRequest};
use mlx_core::rdma::{RemoteRegion, Span};

use super::shared_receive::Receives;
use super::{Qp, Srq};
use crate::abi::*;
use crate::boundary::{Errno, INVALID, LACKING, Result, array, ensure, quick};
use crate::lock::lock;
use crate::platform::Platform;

/// No WQE holds more.
const MOST_INLINE: usize = 1024;

#[inline(always)]
pub(super) fn remote(address: u64, key: u32) -> RemoteRegion {
    RemoteRegion { address, length: 0, key }
}

#[inline(always)]
pub(super) fn request(id: u64, verb: Verb, recipient: Recipient<'_>, flags: u32) -> WorkRequest<'_> {
    let has = |flag: u32| flags & flag != 0;
    let (signalled, solicited, fenced) =
        (has(IBV_SEND_SIGNALED), has(IBV_SEND_SOLICITED), has(IBV_SEND_FENCE));
    WorkRequest { id, verb, recipient, signalled, solicited, fenced }
}

/// The card checks each key. A wrong one can reach only this process's own memory, as a wrong pointer could.
#[inline(always)]
pub(super) fn spans(list: &[ibv_sge]) -> Result<&[Span]> {
    const { assert!(size_of::<Span>() == size_of::<ibv_sge>() && align_of::<Span>() == align_of::<ibv_sge>()) };
    ensure(list.iter().all(|entry| entry.length <= i32::MAX as u32), INVALID)?;
    // SAFETY: a span is laid out so, and its length has been checked.
    Ok(unsafe { std::slice::from_raw_parts(list.as_ptr().cast(), list.len()) })
}

/// Joins the parts of an inline message.
pub(super) fn gather<'a>(parts: impl Iterator<Item = &'a [u8]>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for part in parts {
        ensure(part.len() <= MOST_INLINE - bytes.len(), INVALID)?;
        bytes.extend_from_slice(part);
    }
    Ok(bytes)
}

/// # Safety
///
/// The request is as `ibv_post_send` wants it.
#[inline(always)]
unsafe fn stage(pair: &mut DynamicQueuePair<Platform>, wr: &ibv_send_wr, flags: u32) -> Result<()> {
    // SAFETY: the opcode and the service tell which member of the union is set; and the pointers are valid.
    unsafe {
        let (place, word) = (|| remote(wr.wr.rdma.remote_addr, wr.wr.rdma.rkey), || wr.wr.atomic);
        let verb = match wr.opcode {
            IBV_WR_RDMA_WRITE => Verb::Write(place()),
            IBV_WR_RDMA_WRITE_WITH_IMM => Verb::WriteWith(place(), u32::from_be(wr.imm_data)),
            IBV_WR_SEND => Verb::Send,
            IBV_WR_SEND_WITH_IMM => Verb::SendWith(u32::from_be(wr.imm_data)),
            IBV_WR_SEND_WITH_INV => Verb::SendAndInvalidate(wr.imm_data),
            IBV_WR_RDMA_READ => Verb::Read(place()),
            IBV_WR_ATOMIC_CMP_AND_SWP => {
                Verb::CompareAndSwap(remote(word().remote_addr, word().rkey), word().compare_add, word().swap)
            }
            IBV_WR_ATOMIC_FETCH_AND_ADD => {
                Verb::FetchAndAdd(remote(word().remote_addr, word().rkey), word().compare_add)
            }
            _ => return Err(LACKING),
        };
        let address;
        let recipient = match pair.transport() {
            Transport::Datagram => {
                ensure(matches!(verb, Verb::Send | Verb::SendWith(_)), INVALID)?;
                address = wr
                    .wr
                    .ud
                    .ah
                    .as_ref()
                    .ok_or(INVALID)?
                    .address
                    .to(wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey);
                Recipient::Datagram(&address)
            }
            Transport::ExtendedSender => Recipient::Queue(wr.remote_srqn),
            _ => Recipient::Peer,
        };
        let request = request(wr.wr_id, verb, recipient, wr.send_flags | flags);
        let list = array(wr.sg_list, usize::try_from(wr.num_sge).or(Err(INVALID))?);
        // Only what sends bytes can have them inline.
        let fetches = matches!(verb, Verb::Read(_) | Verb::CompareAndSwap(..) | Verb::FetchAndAdd(..));
        if wr.send_flags & IBV_SEND_INLINE == 0 || fetches {
            return Ok(pair.stage(&request, spans(list)?)?);
        }
        let bytes = |entry: &ibv_sge| {
            array(std::ptr::with_exposed_provenance(entry.addr as usize), entry.length as usize)
        };
        match list {
            [only] => Ok(pair.stage_inline(&request, bytes(only))?),
            _ => stage_gathered(pair, &{ request }, &gather(list.iter().map(bytes))?),
        }
    }
}

#[inline(never)]
pub(super) fn stage_gathered(
    pair: &mut DynamicQueuePair<Platform>,
    request: &WorkRequest<'_>,
    bytes: &[u8],
) -> Result<()> {
    Ok(pair.stage_inline(request, bytes)?)
}

/// The result of a post, which names the first request that was not taken.
#[inline(always)]
fn verdict<T>(outcome: Result<()>, next: *const T, bad: Option<&mut *const T>) -> c_int {
    let Err(error) = outcome else { return 0 };
    bad.into_iter().for_each(|bad| *bad = next);
    Errno::raise(error)
}

pub(super) unsafe extern "C" fn post_send(
    qp: &Qp,
    mut next: *const ibv_send_wr,
    bad: Option<&mut *const ibv_send_wr>,
) -> c_int {
    let first = next;
    let outcome = quick(|| {
        qp.poster.with(|poster| {
            let (pair, mut staged) = (&mut poster.pair, Ok(()));
            pair.discard();
            // SAFETY: it is the program's list.
            while let Some(wr) = unsafe { next.as_ref() } {
                // SAFETY: as above.
                staged = unsafe { stage(pair, wr, qp.send_flags) };
                if staged.is_err() {
                    break;
                }
                next = wr.next;
            }
            pair.ring().inspect_err(|_| next = first)?;
            staged
        })
    });
    verdict(outcome, next, bad)
}

/// Gives each receive of a list to `post`, and leaves `next` at the one that fails.
///
/// # Safety
///
/// The list is as `ibv_post_recv` wants it.
#[inline(always)]
unsafe fn each_receive(
    next: &mut *const ibv_recv_wr,
    mut post: impl FnMut(u64, &[Span]) -> Result<()>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        while let Some(wr) = next.as_ref() {
            post(wr.wr_id, spans(array(wr.sg_list, usize::try_from(wr.num_sge).or(Err(INVALID))?))?)?;
            *next = wr.next;
        }
    }
    Ok(())
}

pub(super) unsafe extern "C" fn post_recv(
    qp: &Qp,
    mut next: *const ibv_recv_wr,
    bad: Option<&mut *const ibv_recv_wr>,
) -> c_int {
    let outcome = quick(|| {
        // SAFETY: it is the program's list.
        qp.poster.with(|poster| unsafe {
            each_receive(&mut next, |id, spans| Ok(poster.pair.receive(id, spans)?))
        })
    });
    verdict(outcome, next, bad)
}

pub(super) unsafe extern "C" fn post_srq_recv(
    srq: &Srq,
    mut next: *const ibv_recv_wr,
    bad: Option<&mut *const ibv_recv_wr>,
) -> c_int {
    let post = |id, spans: &[Span]| {
        let posted = match &srq.receives {
            Receives::Basic(queue) => lock(queue).receive(id, spans),
            Receives::Extended { queue, .. } => lock(queue).receive(id, spans),
        };
        posted.map_err(|refused| refused.error.into())
    };
    // SAFETY: it is the program's list.
    let outcome = quick(|| unsafe { each_receive(&mut next, post) });
    verdict(outcome, next, bad)
}
