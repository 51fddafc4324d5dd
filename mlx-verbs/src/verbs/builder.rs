//! The `ibv_wr_*` calls, which build each request in steps. The program makes them between `ibv_wr_start` and
//! `ibv_wr_complete`, and so has the queue pair's lock.

use std::ffi::c_int;

use mlx_core::rdma::DatagramAddress;
use mlx_core::rdma::dynamic::{Recipient, Transport, Verb};

use super::post::{gather, remote, request, spans, stage_gathered};
use super::queue_pair::Poster;
use super::{Ah, Qp};
use crate::abi::*;
use crate::boundary::{Errno, INVALID, LACKING, Result, array, ensure, quick};

/// The request that is being built.
pub(super) struct Draft {
    id: u64,
    verb: Verb,
    flags: u32,
    /// Whether its verb has been given, and it is yet to be staged.
    is_open: bool,
    is_connected: bool,
    /// UD and XRC need both of these, which come in either order.
    address: Option<Address>,
    data: Option<Data>,
    /// The first since `ibv_wr_start`.
    error: Option<Errno>,
}

enum Address {
    Datagram(DatagramAddress),
    Queue(u32),
}

enum Data {
    Spans(Vec<ibv_sge>),
    Inline(Vec<u8>),
}

#[derive(Clone, Copy)]
enum Borrowed<'a> {
    Spans(&'a [ibv_sge]),
    Inline(&'a [u8]),
}

impl Draft {
    pub(super) fn new(transport: Transport) -> Self {
        let is_connected = matches!(transport, Transport::Reliable | Transport::Unreliable);
        Self {
            id: 0,
            verb: Verb::Send,
            flags: 0,
            is_open: false,
            is_connected,
            address: None,
            data: None,
            error: None,
        }
    }

    #[cold]
    fn fail(&mut self, error: Errno) {
        self.error.get_or_insert(error);
        (self.is_open, self.address, self.data) = (false, None, None);
    }
}

impl Poster {
    /// Stages the draft if it has both its address and its data.
    #[inline(never)]
    fn add(&mut self, address: Option<Address>, data: Option<Data>) -> Result<()> {
        let draft = &mut self.draft;
        ensure(draft.is_open, INVALID)?;
        (draft.address, draft.data) = (address.or(draft.address.take()), data.or(draft.data.take()));
        let recipient = match &draft.address {
            Some(Address::Datagram(address)) => Recipient::Datagram(address),
            Some(Address::Queue(number)) => Recipient::Queue(*number),
            None if draft.is_connected => Recipient::Peer,
            None => return Ok(()),
        };
        let request = request(draft.id, draft.verb, recipient, draft.flags);
        match &draft.data {
            Some(Data::Spans(list)) => self.pair.stage(&request, spans(list)?)?,
            Some(Data::Inline(bytes)) => stage_gathered(&mut self.pair, &request, bytes)?,
            None => return Ok(()),
        }
        (draft.is_open, draft.address, draft.data) = (false, None, None);
        Ok(())
    }

    /// Stages the draft with its data, if it needs no address. Each arm makes its own, which so stays out of memory.
    #[inline(always)]
    fn add_data<'a>(&mut self, data: impl Fn() -> Borrowed<'a>) -> Result<()> {
        // The commonest requests each get a copy, in which the WQE's layout and most of its flags are constant.
        let Draft { is_open, verb, flags, .. } = self.draft;
        let is_usual = self.pair.transport() == Transport::Reliable
            && flags & (IBV_SEND_FENCE | IBV_SEND_SOLICITED) == 0;
        match verb {
            Verb::Write(to) if is_open && is_usual => {
                self.stage(Verb::Write(to), flags & IBV_SEND_SIGNALED, data())
            }
            Verb::Send if is_open && is_usual => self.stage(Verb::Send, flags & IBV_SEND_SIGNALED, data()),
            _ => self.add_any_data(data()),
        }
    }

    #[inline(never)]
    fn add_any_data(&mut self, data: Borrowed<'_>) -> Result<()> {
        match data {
            _ if self.draft.is_open && self.draft.is_connected => {
                self.stage(self.draft.verb, self.draft.flags, data)
            }
            Borrowed::Spans(list) => self.add(None, Some(Data::Spans(list.to_vec()))),
            Borrowed::Inline(bytes) => self.add(None, Some(Data::Inline(gather([bytes].into_iter())?))),
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn stage(&mut self, verb: Verb, flags: u32, data: Borrowed<'_>) -> Result<()> {
        self.draft.is_open = false;
        let request = request(self.draft.id, verb, Recipient::Peer, flags);
        match data {
            Borrowed::Spans(list) => self.pair.stage(&request, spans(list)?)?,
            Borrowed::Inline(bytes) => self.pair.stage_inline(&request, bytes)?,
        }
        Ok(())
    }
}

/// Takes a step, whose failure `ibv_wr_complete` reports.
#[inline(always)]
fn step(qp: &Qp, step: impl FnOnce(&mut Poster) -> Result<()>) {
    // SAFETY: the program has called `ibv_wr_start`.
    let poster = unsafe { qp.poster.inside() };
    if let Err(error) = quick(
        #[inline(always)]
        || step(poster),
    ) {
        poster.draft.fail(error);
    }
}

#[inline(always)]
fn begin(qp: &Qp, verb: Verb) {
    step(qp, |Poster { draft, .. }| {
        ensure(!draft.is_open, INVALID)?;
        (draft.id, draft.verb, draft.flags, draft.is_open) =
            (qp.c.wr_id.get(), verb, qp.c.wr_flags.get() | qp.send_flags, true);
        Ok(())
    });
}

extern "C" fn start(qp: &Qp) {
    qp.poster.enter();
    // SAFETY: this thread has just entered.
    let Poster { pair, draft } = unsafe { qp.poster.inside() };
    pair.discard();
    if draft.is_open {
        draft.fail(INVALID);
    }
    draft.error = None;
}

extern "C" fn complete(qp: &Qp) -> c_int {
    // SAFETY: the program has called `ibv_wr_start`.
    let Poster { pair, draft } = unsafe { qp.poster.inside() };
    let outcome = match draft.error {
        Some(error) => Err(error),
        None if draft.is_open => Err(INVALID),
        None => quick(|| Ok(pair.ring()?)),
    };
    let number = outcome.map_or_else(Errno::raise, |()| 0);
    qp.poster.leave();
    number
}

extern "C" fn abort(qp: &Qp) {
    qp.poster.leave();
}

extern "C" fn compare_and_swap(qp: &Qp, key: u32, address: u64, expected: u64, new: u64) {
    begin(qp, Verb::CompareAndSwap(remote(address, key), expected, new));
}

extern "C" fn fetch_and_add(qp: &Qp, key: u32, address: u64, amount: u64) {
    begin(qp, Verb::FetchAndAdd(remote(address, key), amount));
}

extern "C" fn read(qp: &Qp, key: u32, address: u64) {
    begin(qp, Verb::Read(remote(address, key)));
}

extern "C" fn write(qp: &Qp, key: u32, address: u64) {
    begin(qp, Verb::Write(remote(address, key)));
}

extern "C" fn write_with(qp: &Qp, key: u32, address: u64, immediate: u32) {
    begin(qp, Verb::WriteWith(remote(address, key), u32::from_be(immediate)));
}

extern "C" fn send(qp: &Qp) {
    begin(qp, Verb::Send);
}

extern "C" fn send_with(qp: &Qp, immediate: u32) {
    begin(qp, Verb::SendWith(u32::from_be(immediate)));
}

extern "C" fn send_and_invalidate(qp: &Qp, key: u32) {
    begin(qp, Verb::SendAndInvalidate(key));
}

extern "C" fn lacking(qp: &Qp) {
    step(qp, |_| Err(LACKING));
}

extern "C" fn set_address(qp: &Qp, ah: &Ah, queue_pair: u32, queue_key: u32) {
    step(qp, |poster| poster.add(Some(Address::Datagram(ah.address.to(queue_pair, queue_key))), None));
}

extern "C" fn set_queue(qp: &Qp, number: u32) {
    step(qp, |poster| poster.add(Some(Address::Queue(number)), None));
}

unsafe extern "C" fn set_inline(qp: &Qp, first: *const u8, length: usize) {
    // SAFETY: they are the program's bytes.
    let bytes = unsafe { array(first, length) };
    step(
        qp,
        #[inline(always)]
        |poster| poster.add_data(|| Borrowed::Inline(bytes)),
    );
}

unsafe extern "C" fn set_inline_list(qp: &Qp, count: usize, parts: *const ibv_data_buf) {
    // SAFETY: it is the program's list, of its bytes.
    let parts = unsafe { array(parts, count).iter().map(|part| array(part.addr, part.length)) };
    step(qp, |poster| poster.add(None, Some(Data::Inline(gather(parts)?))));
}

extern "C" fn set_span(qp: &Qp, lkey: u32, addr: u64, length: u32) {
    let list = [ibv_sge { addr, length, lkey }];
    step(
        qp,
        #[inline(always)]
        |poster| poster.add_data(|| Borrowed::Spans(&list)),
    );
}

unsafe extern "C" fn set_span_list(qp: &Qp, count: usize, list: *const ibv_sge) {
    // SAFETY: it is the program's list.
    step(qp, |poster| poster.add_any_data(Borrowed::Spans(unsafe { array(list, count) })));
}

pub(super) fn functions() -> ibv_qp_ex {
    ibv_qp_ex {
        wr_atomic_cmp_swp: compare_and_swap as Function,
        wr_atomic_fetch_add: fetch_and_add as Function,
        wr_bind_mw: lacking as Function,
        wr_local_inv: lacking as Function,
        wr_rdma_read: read as Function,
        wr_rdma_write: write as Function,
        wr_rdma_write_imm: write_with as Function,
        wr_send: send as Function,
        wr_send_imm: send_with as Function,
        wr_send_inv: send_and_invalidate as Function,
        wr_send_tso: lacking as Function,
        wr_set_ud_addr: set_address as Function,
        wr_set_xrc_srqn: set_queue as Function,
        wr_set_inline_data: set_inline as Function,
        wr_set_inline_data_list: set_inline_list as Function,
        wr_set_sge: set_span as Function,
        wr_set_sge_list: set_span_list as Function,
        wr_start: start as Function,
        wr_complete: complete as Function,
        wr_abort: abort as Function,
        ..Default::default()
    }
}
