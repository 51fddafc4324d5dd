//! All that is measured: a program on the driver's public, safe API.
//!
//! The steps keep their names in the binary, since callgrind counts inside `step_*` and nowhere else.
//!
//! The pool has 4095 buffers, and grows with the ring. Like DPDK, we count packets and bytes, ring one doorbell a burst,
//! and refill a ring of 1024 in batches of 64. The rest differs:
//!
//! | | ours | DPDK's |
//! |---|---|---|
//! | Fences | Those of `mlx-hal-linux`, which are no instruction on x86-64. | Two `sfence` a send burst, which matter more to times than to counts. |
//! | Receive metadata | Copies the CQE's bytes. `rx` reads the flags as one number, and the hash; forwarding decodes nothing. | Decodes packet type, checksum flags and hash. |
//! | Checks on the card | Each CQE's owner, kind, format, WQE number and length. | Owner, kind and format. |
//! | Checks on the caller | The pool once a burst, each frame's length, and on a ConnectX-4 its EtherType. | An lkey look-up for each frame sent. |
//! | Lengths in `tx_cx4` | Set by `allocate_uncleared`, which like DPDK's allocator leaves the bytes alone. | Set by a loop in the application. |
//! | Free buffers | The burst keeps up to 128. | The core's cache keeps 256. |
//! | Send CQ | 1024 entries, and a CQE for every burst. | 64 entries, and a CQE for 32 frames. |
//! | Calls | Direct, and generic over the HAL. | Through a function pointer. |
//! | Vector instructions | Only to copy. | SSE on receive. |

use mlx_core::CompletionQueue;
use mlx_core::dma::{Burst, Offloads};
use mlx_core::ethernet::{ReceiveQueue, SendQueue, SmoltcpDevice};
use mlx_interposer::Interposer;
use smoltcp::phy::{Device, RxToken, TxToken};
use smoltcp::time::Instant;

/// A step is called through a pointer, so the compiler knows none of these values.
pub(crate) struct Application {
    pub(crate) rx: ReceiveQueue<Interposer>,
    pub(crate) tx: SendQueue<Interposer>,
    pub(crate) burst: Burst,
    pub(crate) second: Option<(SendQueue<Interposer>, Burst)>,
    pub(crate) shared: Option<CompletionQueue<Interposer>>,
    pub(crate) stack: Option<SmoltcpDevice<Interposer>>,
    /// What is sent, if nothing is received.
    pub(crate) frame: Vec<u8>,
    /// What frames at even and at odd places of a burst ask for.
    pub(crate) offloads: [Offloads; 2],
    /// The frame that is joined to the next.
    pub(crate) joined: usize,
    /// The bit of the hash that picks the second send queue.
    pub(crate) hash_bit: u32,
    /// The sum of the length, flags and hash of each frame of the last burst received.
    pub(crate) sum: u64,
}

#[unsafe(no_mangle)]
#[inline(never)]
pub(crate) fn step_rx(Application { rx, burst, sum, .. }: &mut Application) {
    assert!(rx.receive(burst).is_ok_and(|moved| moved == burst.capacity()));
    *sum = burst
        .iter()
        .map(|frame| {
            let info = frame.info();
            frame.len() as u64 + u64::from(info.flags()) + u64::from(info.rss_hash().unwrap_or(0))
        })
        .sum();
    burst.clear();
}

#[unsafe(no_mangle)]
#[inline(never)]
pub(crate) fn step_tx(Application { tx, burst, frame, .. }: &mut Application) {
    assert!(
        burst.allocate_uncleared(burst.capacity(), frame.len()).is_ok_and(|moved| moved == burst.capacity())
    );
    assert!(tx.send(burst).is_ok_and(|moved| moved == burst.capacity()));
}

#[unsafe(no_mangle)]
#[inline(never)]
pub(crate) fn step_fwd(Application { rx, tx, burst, .. }: &mut Application) {
    assert!(rx.receive(burst).is_ok_and(|moved| moved == burst.capacity()));
    assert!(tx.send(burst).is_ok_and(|moved| moved == burst.capacity()));
}

#[unsafe(no_mangle)]
#[inline(never)]
pub(crate) fn step_fwd_prefetch(Application { rx, tx, burst, .. }: &mut Application) {
    assert!(rx.receive(burst).is_ok_and(|moved| moved == burst.capacity()));
    burst.prefetch();
    assert!(tx.send(burst).is_ok_and(|moved| moved == burst.capacity()));
}

/// Forwards 32 frames in bursts of fewer.
#[unsafe(no_mangle)]
#[inline(never)]
pub(crate) fn step_fwd_small(Application { rx, tx, burst, .. }: &mut Application) {
    let size = burst.capacity();
    for _ in 0..32 / size {
        assert!(rx.receive(burst).is_ok_and(|moved| moved == size));
        assert!(tx.send(burst).is_ok_and(|moved| moved == size));
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
pub(crate) fn step_push(Application { tx, burst, frame, .. }: &mut Application) {
    for _ in 0..burst.capacity() {
        assert!(burst.push(frame).is_ok());
    }
    assert!(tx.send(burst).is_ok_and(|moved| moved == burst.capacity()));
}

#[unsafe(no_mangle)]
#[inline(never)]
pub(crate) fn step_fwd_offloads(Application { rx, tx, burst, offloads, .. }: &mut Application) {
    assert!(rx.receive(burst).is_ok_and(|moved| moved == burst.capacity()));
    for (index, mut frame) in burst.iter_mut().enumerate() {
        frame.set_offloads(offloads[index % 2]);
    }
    assert!(tx.send(burst).is_ok_and(|moved| moved == burst.capacity()));
}

#[unsafe(no_mangle)]
#[inline(never)]
pub(crate) fn step_fwd_joined(Application { rx, tx, burst, joined, .. }: &mut Application) {
    assert!(rx.receive(burst).is_ok_and(|moved| moved == burst.capacity()));
    assert!(burst.join(*joined).is_ok());
    assert!(tx.send(burst).is_ok_and(|moved| moved == burst.capacity() - 1));
}

#[unsafe(no_mangle)]
#[inline(never)]
pub(crate) fn step_fwd_split(Application { rx, tx, burst, second, hash_bit, .. }: &mut Application) {
    let (second_tx, second_burst) = second.as_mut().unwrap();
    assert!(rx.receive(burst).is_ok_and(|moved| moved == burst.capacity()));
    let moved =
        burst.move_to(second_burst, |frame| frame.info().rss_hash().unwrap_or(0) & *hash_bit != 0).unwrap();
    assert!(tx.send(burst).is_ok_and(|sent| sent == burst.capacity() - moved));
    assert!(second_tx.send(second_burst).is_ok_and(|sent| sent == moved));
}

#[unsafe(no_mangle)]
#[inline(never)]
pub(crate) fn step_fwd_shared(Application { rx, tx, burst, shared, .. }: &mut Application) {
    assert!(shared.as_mut().unwrap().poll().is_ok_and(|mut ready| ready.any(|queue| queue == rx.id())));
    assert!(rx.receive(burst).is_ok_and(|moved| moved == burst.capacity()));
    assert!(tx.send(burst).is_ok_and(|moved| moved == burst.capacity()));
}

/// Answers each of 32 frames with a copy, as the stack would call the adapter.
#[unsafe(no_mangle)]
#[inline(never)]
pub(crate) fn step_echo(Application { stack, .. }: &mut Application) {
    let stack = stack.as_mut().unwrap();
    for _ in 0..32 {
        let (received, answer) = stack.receive(Instant::ZERO).unwrap();
        received.consume(|frame| answer.consume(frame.len(), |copy| copy.copy_from_slice(frame)));
    }
}
