//! Mending the headers of TCP segments that the card has merged (LRO).
//!
//! The card leaves the first segment's headers in place, and reports what has changed in the completion.

use mlx_regs::completion::CompletionEntry;

use super::ring::ReceiveRing;
use super::{ReceiveConfig, reorder};
use crate::device::Control;
use crate::dma::{Exchange, Pool};
use crate::ethernet::HEADER;
use crate::ethernet::checksum::{fold, sum};
use crate::ethernet::headers::TCP;
use crate::{Error, Info};

/// Room for the headers of a merged frame, which are in its first buffer. Linux allows as much.
const HEADERS: usize = 256;

/// Checks that the card can merge up to `longest` bytes into buffers of `pool`.
pub(super) fn check(info: &Info, pool: &Pool, longest: usize) -> Result<(), Error> {
    Error::require(info.ethernet.lro_cap(), "merging TCP segments (lro_cap)")?;
    Error::check_range("the longest merged frame", longest, 2048, 65_536)?;
    Error::check_range("the buffer size of a pool for merged frames", pool.buffer_size(), HEADERS, 32_768)?;
    Ok(())
}

/// Makes a new ring one that merges.
pub(super) fn start(
    control: &Control,
    _: &Pool,
    config: &ReceiveConfig<'_>,
    ring: &mut ReceiveRing,
) -> Result<(), Error> {
    /// The wait that Linux asks for, in microseconds.
    const TIMEOUT: u32 = 32;
    ring.options.merge_size = config.lro.map_or(0, |(longest, _)| ((longest - HEADERS) / 256) as u8);
    // The card's periods rise, and unused ones are zero.
    let periods = control.info.ethernet.lro_timer_supported_periods().iter().map(|period| period.get());
    ring.options.merge_timeout =
        periods.fold(0, |chosen, period| if chosen >= TIMEOUT { chosen } else { chosen.max(period) }) as u16;
    ring.arrange = Some(reorder::oldest_first);
    ring.mend = Some(mend_newest);
    Ok(())
}

/// Mends the last `count` frames, which are those of the last completions read.
fn mend_newest(ring: &mut ReceiveRing, mut exchange: Exchange<'_>, count: usize) {
    let first = ring.completions.consumed().wrapping_sub(count as u32);
    for (index, mut frame) in exchange.newest(count).enumerate() {
        if !frame.as_frame().info().is_from_merging() {
            continue;
        }
        let entry = ring.completions.ring().slot::<CompletionEntry>(first.wrapping_add(index as u32)).read();
        if has_tcp_timestamps(&entry) {
            // The clock is slow to read. The count of frames changes only as a call of `receive` ends.
            let call = ring.counters.frames;
            let reading = ring.clock_reading.filter(|&(read_in, _)| read_in == call);
            let (_, now) = *ring.clock_reading.insert(reading.unwrap_or_else(|| (call, ring.clock.read())));
            frame.info_mut().set_timestamp(now);
        }
        if entry.lro_num_seg() > 1 {
            let length = frame.as_frame().len();
            // Headers that make no sense stay as they came, and fail their checksum.
            mend(frame.into_head(), length, &entry);
        }
    }
}

/// Whether the completion holds the last segment's TSval and TSecr, in place of the card's clock. Source: FreeBSD's
/// `mlx5e_lro_update_hdr`.
fn has_tcp_timestamps(entry: &CompletionEntry) -> bool {
    const TIMESTAMPS_REPORTED: u8 = 1 << 7;
    entry.lro_num_seg() != 0 && entry.lro_tcppsh_abort_dupack() & TIMESTAMPS_REPORTED != 0
}

/// Makes the headers in `head` describe a whole frame of `length` bytes. `None` if they are not TCP's.
fn mend(head: &mut [u8], length: usize, entry: &CompletionEntry) -> Option<()> {
    let mut network = HEADER;
    while matches!(head.get(network - 2..network)?, [0x81, 0x00] | [0x88, 0xa8]) {
        network += 4;
    }
    let (link, packet) = head.split_at_mut_checked(network)?;
    let total = length.checked_sub(network)?;
    let (addresses, tcp, tcp_length) = match link.last_chunk()? {
        [0x08, 0x00] => {
            let size = usize::from(packet.first()? & 0xf) * 4;
            let (ip, tcp) = packet.split_at_mut_checked(size)?;
            put(ip, 2, u16::try_from(total).ok()?.to_be_bytes())?;
            put(ip, 8, [entry.lro_min_ttl()])?;
            put(ip, 10, [0; 2])?;
            put(ip, 10, (!fold(sum(ip))).to_be_bytes())?;
            (sum(ip.get(12..20)?), tcp, total.checked_sub(size)?)
        }
        [0x86, 0xdd] => {
            let (ip, tcp) = packet.split_at_mut_checked(40)?;
            let payload = total.checked_sub(40)?;
            put(ip, 4, u16::try_from(payload).ok()?.to_be_bytes())?;
            put(ip, 7, [entry.lro_min_ttl()])?;
            (sum(ip.get(8..)?), tcp, payload)
        }
        _ => return None,
    };

    const PUSH: u8 = 0x08;
    const ACKNOWLEDGE: u8 = 0x10;
    const PUSH_REPORTED: u8 = 1 << 6;
    let size = usize::from(tcp.get(12)? >> 4) * 4;
    let tcp = tcp.get_mut(..size)?;
    let mut flags = tcp.get(13)? & !PUSH;
    if entry.lro_tcppsh_abort_dupack() & PUSH_REPORTED != 0 {
        flags |= PUSH;
    }
    if matches!(entry.l4_header_type(), 3 | 4) {
        flags |= ACKNOWLEDGE;
        put(tcp, 8, entry.lro_ack_seq_num().to_be_bytes())?;
        put(tcp, 14, entry.lro_tcp_win().to_be_bytes())?;
    }
    put(tcp, 13, [flags])?;
    /// How options start that are only the timestamps, padded as RFC 7323 suggests.
    const TIMESTAMPS: [u8; 4] = [1, 1, 8, 10];
    if has_tcp_timestamps(entry) && tcp.get(20..)?.starts_with(&TIMESTAMPS) {
        put(tcp, 24, entry.timestamp_h().to_be_bytes())?;
        put(tcp, 28, entry.timestamp_l().to_be_bytes())?;
    }
    put(tcp, 16, [0; 2])?;
    // For a merged frame, the completion's checksum is that of the payload alone.
    let checksum =
        fold(addresses + u64::from(TCP) + tcp_length as u64 + sum(tcp) + u64::from(entry.check_sum()));
    put(tcp, 16, (!checksum).to_be_bytes())
}

fn put<const N: usize>(header: &mut [u8], offset: usize, bytes: [u8; N]) -> Option<()> {
    *header.get_mut(offset..)?.first_chunk_mut()? = bytes;
    Some(())
}
