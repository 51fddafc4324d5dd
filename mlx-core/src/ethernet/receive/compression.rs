//! Expanding compressed completions.
//!
//! The card writes a title and arrays of mini entries, and leaves a place in the ring for each completion of
//! the run. Writing the whole completions into those places mends their owner bits, and lets the usual code
//! read and check them.

use mlx_regs::completion::{CompletionEntry, MiniEntry};

use super::ReceiveConfig;
use super::ring::{Next, ReceiveRing};
use crate::device::Control;
use crate::dma::{Pool, ReceiveInfo, Slot};
use crate::hal::Hal;
use crate::queue::{Completions, Stamp};
use crate::{Error, QueueError};

/// Makes a new ring one whose completions may be compressed.
pub(super) fn start(
    _: &Control,
    _: &Pool,
    _: &ReceiveConfig<'_>,
    ring: &mut ReceiveRing,
) -> Result<(), Error> {
    ring.completions.compressed = true;
    ring.arrange = Some(|ring, hal, _, stamp| match stamp.fields().format() {
        CompletionEntry::COMPRESSED => expand(&ring.completions, hal, stamp, false).map(|()| Next::LookAgain),
        _ => Ok(Next::Take),
    });
    Ok(())
}

/// Expands the run whose title is next, and ends in `stamp`. A `striding` queue counts strides, not requests.
#[inline(always)]
pub(super) fn expand(
    completions: &Completions,
    hal: &dyn Hal,
    stamp: Stamp,
    striding: bool,
) -> Result<(), QueueError> {
    hal.read_barrier();
    let (ring, start, entries) = (completions.ring(), completions.consumed(), completions.entries());
    let title = ring.slot::<CompletionEntry>(start);
    let count = title.byte_count();
    if !(1..=entries).contains(&count) {
        return Err(QueueError::Corrupt { field: "number of compressed completions", value: count });
    }
    // Only the bytes that are read of a completion are written.
    let (request_id, mut info) = (title.bytes::<0, 4>(), ReceiveInfo::of(title));
    info.forget_checksum();
    let mut last_word = Stamp::with(|it| {
        it.set_wqe_counter(stamp.fields().wqe_counter()).set_opcode(stamp.fields().opcode())
    })
    .0;
    let (mut done, mut minis) = (0, [MiniEntry::ZERO; MiniEntry::PER_ARRAY]);
    while done < count {
        let (index, in_array) = (start.wrapping_add(done), done as usize % MiniEntry::PER_ARRAY);
        if in_array == 0 {
            // A copy, since the array's own place is among those that are written.
            let array = ring.slot::<CompletionEntry>(start.wrapping_add(MiniEntry::array_offset(done)));
            minis = zerocopy::transmute!(array.bytes::<0, { CompletionEntry::SIZE }>());
        }
        let owner = |owner| Stamp::with(|bit| bit.set_owner(owner)).0;
        last_word = last_word & !owner(true) | owner(index & entries != 0);
        let mut expand_one = |slot: &Slot<CompletionEntry>, mini: &MiniEntry| {
            info.write_to(slot);
            slot.write_bytes::<{ ReceiveInfo::HASH }, 4>(mini.rx_hash_result().to_be_bytes());
            slot.write_bytes::<{ ReceiveInfo::LENGTH }, 4>(mini.byte_cnt().to_be_bytes());
            if striding {
                slot.write_bytes::<0, 4>(request_id);
            }
            slot.release(last_word);
            let strides = { CompletionEntry::ZERO }.set_byte_cnt(mini.byte_cnt()).strides();
            last_word = last_word
                .wrapping_add(Stamp::with(|it| it.set_wqe_counter(if striding { strides } else { 1 })).0);
        };
        let is_whole_array = in_array == 0 && count - done >= MiniEntry::PER_ARRAY as u32;
        if let Some(slots) =
            ring.run(index).first_chunk::<{ MiniEntry::PER_ARRAY }>().filter(|_| is_whole_array)
        {
            slots.iter().zip(&minis).for_each(|(slot, mini)| expand_one(slot, mini));
            done += MiniEntry::PER_ARRAY as u32;
        } else {
            minis.get(in_array).into_iter().for_each(|mini| expand_one(ring.slot(index), mini));
            done += 1;
        }
    }
    // These writes must not land after the card has been given the places again.
    hal.write_barrier();
    Ok(())
}
