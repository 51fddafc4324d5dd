//! Putting receive completions back in the order of their requests.
//!
//! The card takes requests in order, but need not finish them so. The inputs of a shared ring work side by
//! side (DPDK commit 5f9223611f35), and a frame that is being merged may hold its request while others pass.

use mlx_regs::completion::{CompletionEntry, CompletionOpcode, CompletionSyndrome, ErrorEntry};

use super::ring::{Next, ReceiveRing};
use crate::QueueError;
use crate::dma::Exchange;
use crate::hal::Hal;
use crate::queue::Stamp;

/// Moves the completion of the oldest request to the front, or else one that must stop the queue, if the card has
/// written either.
///
/// It proves nothing: the caller checks the entry in front as it would any other.
pub(super) fn oldest_first(
    &mut ReceiveRing { ref completions, posted, completed: oldest, depth, .. }: &mut ReceiveRing,
    hal: &dyn Hal,
    _: Exchange<'_>,
    _: Stamp,
) -> Result<Next, QueueError> {
    let posted = posted.wrapping_sub(oldest);
    let (ring, front) = (completions.ring(), completions.consumed());
    let owner = |index: u32| index & completions.entries() != 0;
    for index in (0..posted).map(|ahead| front.wrapping_add(ahead)) {
        let slot = ring.slot::<CompletionEntry>(index);
        if Stamp(slot.acquire()).fields().owner() != owner(index) {
            return Ok(Next::Stop);
        }
        hal.read_barrier();
        let mut entry = slot.read();
        let error: ErrorEntry = zerocopy::transmute!(entry);
        let can_wait = match entry.opcode() {
            CompletionOpcode::RECEIVED => entry.format() == 0,
            CompletionOpcode::RECEIVE_ERROR => error.syndrome() == CompletionSyndrome::LOCAL_LENGTH,
            _ => false,
        };
        let turn = u32::from(entry.wqe_counter()).wrapping_sub(oldest) & (depth - 1);
        if can_wait && (1..posted).contains(&turn) {
            continue;
        }
        if index != front {
            let first = ring.slot::<CompletionEntry>(front);
            slot.write(*first.read().set_owner(owner(index)));
            first.write(*entry.set_owner(owner(front)));
            // These writes must not land after the card has been given the places again.
            hal.write_barrier();
            return Ok(Next::LookAgain);
        }
        break;
    }
    Ok(Next::Take)
}
