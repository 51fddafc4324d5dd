//! Striding receive queues, where one request takes many frames.
//!
//! The card packs frames into an area of the queue's own, each at the start of a stride. They are copied from
//! there, because a buffer of the pool has one owner and a request would have hundreds.

use mlx_regs::completion::{CompletionEntry, CompletionOpcode};
use mlx_regs::work_request::DataSegment;

use super::ring::{Next, ReceiveRing};
use super::{ReceiveConfig, compression};
use crate::device::Control;
use crate::dma::{Exchange, Pool, ReceiveInfo, Ring, Slot};
use crate::ethernet::work_queue::data_segment;
use crate::hal::Hal;
use crate::queue::Stamp;
use crate::{Error, QueueError};

/// The least stride and the fewest in a request, which a context of zeros asks for.
pub(super) const STRIDE: usize = 64;
pub(super) const STRIDES: usize = 512;
/// With the least stride.
pub(super) const REQUEST_BYTES: usize = STRIDE * STRIDES;
/// A request is a link, which a cyclic ring ignores, and a data segment.
pub(super) const SEGMENTS: usize = 2;

pub(super) struct Striding {
    area: Ring,
    /// What [`log_scale`] gave.
    pub(super) log_scale: u8,
    /// The strides of the oldest request that have completed.
    pub(super) used: usize,
}

/// How often [`STRIDE`] is doubled. A card takes no stride that is shorter than its cache lines (Linux's
/// `MLX5_MPWRQ_MIN_LOG_STRIDE_SZ`). The area keeps its size, and has fewer requests.
pub(super) fn log_scale(control: &Control) -> u8 {
    control.info.general.cache_line_128byte().into()
}

/// Makes a new ring a striding one. Its requests never change.
pub(super) fn start(
    control: &Control,
    _: &Pool,
    _: &ReceiveConfig<'_>,
    ring: &mut ReceiveRing,
) -> Result<(), Error> {
    let log_scale = log_scale(control);
    let bytes = REQUEST_BYTES << log_scale;
    let area = Ring::new(&control.platform, ring.depth as usize * bytes)?;
    let addresses = area.pages().step_by(bytes / crate::dma::PAGE);
    for (slot, address) in ring.memory.run(0).iter().zip(addresses) {
        slot.write([[0; DataSegment::SIZE], data_segment(address, bytes, control.common.memory_key)]);
    }
    (ring.striding, ring.refill_batch) = (Some(Striding { area, log_scale, used: 0 }), 1);
    ring.arrange = Some(take_all);
    Ok(())
}

/// Takes completions while the burst and the pool have room. It ends whatever the card writes, since each uses up
/// a stride of a posted request.
fn take_all(
    ring: &mut ReceiveRing,
    hal: &dyn Hal,
    mut exchange: Exchange<'_>,
    _: Stamp,
) -> Result<Next, QueueError> {
    while !exchange.burst().is_full()
        && let Some(mut stamp) = ring.completions.peek()
    {
        if stamp.fields().format() == CompletionEntry::COMPRESSED && ring.completions.compressed {
            compression::expand(&ring.completions, hal, stamp, true)?;
            let Some(expanded) = ring.completions.peek() else { break };
            stamp = expanded;
        }
        if take_row(ring, hal, &mut exchange) == 0 && !take_single(ring, hal, &mut exchange, stamp)? {
            break;
        }
    }
    Ok(Next::Stop)
}

/// Takes the next completions while each is for a good frame of the oldest request, that one buffer holds, and
/// returns how many.
#[inline(never)]
fn take_row(ring: &mut ReceiveRing, hal: &dyn Hal, exchange: &mut Exchange<'_>) -> usize {
    let (Some(striding), Some(mut oldest)) = (&ring.striding, Oldest::of(ring)) else { return 0 };
    let received =
        Stamp::with(|it| it.set_opcode(CompletionOpcode::RECEIVED).set_owner(ring.completions.owner()));
    let checked = Stamp::with(|it| it.set_opcode(CompletionOpcode(!0)).set_format(!0).set_owner(true));
    // A bound keeps frames that no row takes from costing a look at all that follow.
    let (slots, most) =
        (ring.completions.run(), (exchange.burst().capacity() - exchange.burst().len()).min(32));
    let slots = slots.split_at(slots.len().min(most)).0;
    let ready = slots.iter().position(|slot| slot.acquire() & checked.0 != received.0).unwrap_or(slots.len());
    hal.read_barrier();
    let (count, bytes) = exchange.accept_copies(
        &striding.area,
        slots.get(..ready).unwrap_or_default(),
        #[inline(always)]
        |slot, longest| {
            // A filler's bit makes its strides too many.
            let counts =
                Some(slot.byte_count()).filter(|&counts| (1..=longest).contains(&(counts as u16).into()))?;
            let (offset, length, strides) = oldest.locate(slot, Stamp(slot.acquire()), counts).ok()?;
            oldest.left -= strides;
            Some((offset, length))
        },
        ReceiveInfo::read_from,
    );
    advance(ring, oldest.left, count, bytes);
    count
}

/// Takes the completion that ends in `stamp`, or returns `false` if the pool has no room for its frame now.
fn take_single(
    ring: &mut ReceiveRing,
    hal: &dyn Hal,
    exchange: &mut Exchange<'_>,
    stamp: Stamp,
) -> Result<bool, QueueError> {
    match (stamp.fields().opcode(), stamp.fields().format()) {
        (CompletionOpcode::RECEIVED, 0) => {}
        // Any frame fits a request, so no error is about one frame alone.
        (CompletionOpcode::RECEIVE_ERROR, _) => return Err(ring.completions.error(hal, stamp)),
        _ => return Err(QueueError::Corrupt { field: "kind", value: stamp.0 }),
    }
    let slot = ring.completions.entry(hal);
    let (Some(striding), Some(oldest)) = (&ring.striding, Oldest::of(ring)) else {
        return Err(QueueError::Corrupt { field: "request number", value: slot.read().wqe_id().into() });
    };
    let mut entry = *{ CompletionEntry::ZERO }.set_byte_cnt(slot.byte_count());
    if entry.filler() {
        entry.set_filler(false).set_strided_bytes(0);
    }
    let (offset, mut length, strides) = oldest.locate(slot, stamp, entry.byte_cnt())?;
    let pool = exchange.burst().pool();
    if length > pool.capacity().saturating_mul(pool.buffer_size()) {
        (ring.counters.dropped, length) = (ring.counters.dropped.wrapping_add(1), 0);
    } else if length != 0
        && exchange.accept_copy(&striding.area, offset, length, ReceiveInfo::of(slot)).is_err()
    {
        return Ok(false);
    }
    advance(ring, oldest.left - strides, 1, length);
    Ok(true)
}

/// The oldest request that is posted.
struct Oldest {
    /// Its place in the ring, and the bits of a request's number that tell that.
    place: u32,
    mask: u32,
    stride: usize,
    /// The strides that have not completed.
    left: usize,
}

impl Oldest {
    #[inline(always)]
    fn of(ring: &ReceiveRing) -> Option<Self> {
        let (striding, mask) =
            (ring.striding.as_ref().filter(|_| ring.posted != ring.completed)?, ring.depth - 1);
        Some(Self {
            place: ring.completed & mask,
            mask,
            stride: STRIDE << striding.log_scale,
            left: STRIDES - striding.used,
        })
    }

    /// Checks a completion whose `byte_cnt` is `counts`, and gives its frame's offset in the area, its length or 0 for
    /// none, and its strides.
    #[inline(always)]
    fn locate(
        &self,
        slot: &Slot<CompletionEntry>,
        stamp: Stamp,
        counts: u32,
    ) -> Result<(usize, usize, usize), QueueError> {
        let (request, first) = (slot.word::<0>(), usize::from(stamp.fields().wqe_counter()));
        let (strides, length) = ((counts >> 16) as usize, usize::from(counts as u16));
        if request & self.mask != self.place {
            return Err(QueueError::Corrupt { field: "request number", value: request & 0xffff });
        }
        if strides.wrapping_sub(1) >= self.left || length > strides * self.stride {
            return Err(QueueError::Corrupt { field: "length", value: counts });
        }
        if length != 0 && first + strides > STRIDES {
            return Err(QueueError::Corrupt { field: "stride", value: first as u32 });
        }
        Ok(((self.place as usize * STRIDES + first) * self.stride, length, strides))
    }
}

/// Counts completions, after which that many strides of the oldest request are `left`.
fn advance(ring: &mut ReceiveRing, left: usize, completions: usize, bytes: usize) {
    ring.striding.iter_mut().for_each(|striding| striding.used = (STRIDES - left) % STRIDES);
    ring.completed = ring.completed.wrapping_add((left == 0).into());
    ring.completions.advance(completions);
    ring.counters.bytes = ring.counters.bytes.wrapping_add(bytes as u64);
}
