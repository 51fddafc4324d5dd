//! Planning the offloads that depend on a frame's headers: tags, segmentation and tunnels.

use mlx_regs::work_queue::InlineMode;
use mlx_regs::work_request::SendOpcode;

use super::checksums::Outgoing;
use super::cutting::{Cut, Layers};
use super::inline_header;
use super::ip_options::{Ends, remove_jumbo};
use super::plan::{NO_CHECKSUMS, Plan, Rules, check_length};
use super::ring::INSERT_TAG;
use super::tunnel::Tunnel;
use crate::dma::{Checksums, Frame, Offloads};
use crate::ethernet::headers::{ADDRESSES, CUSTOMER_TAG, Headers, Ip, Packet, TAG, TCP, UDP};
use crate::queue::Function;
use crate::{OffloadError, QueueError};

/// The most header bytes that the card repeats in each segment. Source: DPDK, `MLX5_MAX_TSO_HEADER`.
const LONGEST_REPEATED: usize = 192;
const TOO_LONG: OffloadError = OffloadError::HeadersTooLong { maximum: LONGEST_REPEATED };

/// The [`Planner`](super::plan::Planner) for all offloads.
pub(super) fn plan(
    rules: &Rules,
    function: &Function,
    frame: Frame<'_>,
    plan: &mut Plan,
) -> Result<(), QueueError> {
    let (offloads, longest) = (frame.offloads(), function.longest_frame());
    let inserted = if offloads.tag().is_some() { TAG } else { 0 };
    let longest_whole = longest.saturating_sub(inserted);
    check_length(
        frame,
        if offloads.mss().is_some() { longest_whole.max(frame.len()) } else { longest_whole },
    )?;

    let mut filled = copy_tagged(frame, offloads.tag(), plan.header.split_at_mut(inline_header::LONGEST).0);
    let rest = filled - inserted..frame.len();
    // The bytes that jumbo options took, if there were any.
    let mut removed = None;
    let mut prepare_for_cutting = |header: &mut [u8], filled: &mut usize, packet: Option<Packet>| {
        let packet = packet.filter(|_| offloads.mss().is_some());
        if let Some(bytes) = packet.and_then(|packet| remove_jumbo(header.get_mut(..*filled)?, packet)) {
            (*filled, removed) = (*filled - bytes, Some(removed.unwrap_or(0) + bytes));
        }
    };
    let outer = copied(plan, filled).ethernet(0);
    prepare_for_cutting(&mut plan.header, &mut filled, outer);
    let tunnel = offloads.is_for_tunnel().then(|| Tunnel::find(rules, function, copied(plan, filled)));
    let tunnel = tunnel.transpose()?;
    prepare_for_cutting(&mut plan.header, &mut filled, tunnel.as_ref().map(|tunnel| tunnel.inner));

    if let Some(mss) = offloads.mss() {
        let (headers, length) = (copied(plan, filled), filled + rest.len());
        let (packet, ip, repeated) = repeated_headers(rules, headers, tunnel.as_ref(), length)?;
        let maximum = longest.saturating_sub(repeated);
        if !(1..=maximum).contains(&mss.into()) {
            return Err(OffloadError::SegmentSize { mss, maximum }.into());
        }
        let (ends, frames) = (Ends::find(headers, &ip)?, (length - repeated).div_ceil(mss.into()).max(1));
        if tunnel.is_none() {
            plan.ethernet.set_cs_flags(Checksums::All.flags());
        }
        if frames > 1 || removed.is_some() {
            if frames > 1 && tunnel.as_ref().is_some_and(|tunnel| tunnel.sequenced) {
                return Err(OffloadError::TunnelNotRepeatable.into());
            }
            let card_can = frames > 1
                && !(ends.in_options || packet.is_buried())
                && tunnel.as_ref().is_none_or(|tunnel| tunnel.known_to_card && !tunnel.has_checksum());
            if card_can {
                plan.opcode = SendOpcode::LSO;
                plan.ethernet.set_mss(mss);
            } else {
                plan.ethernet.set_cs_flags(0);
                plan.cut = Some(Cut::new(Layers { tunnel, ip, ends }, mss.into()));
            }
            plan.end_header(repeated, filled, inserted);
            (plan.frames, plan.inlined) = (frames, plan.inlined + removed.unwrap_or(0));
            return Ok(());
        }
    }

    let mode = if inserted == 0 { rules.mode } else { rules.mode.max(InlineMode::L2) };
    let inline = inline_header::length(mode, copied(plan, filled).0);
    let changed = match tunnel {
        Some(tunnel) => sum_tunnel(tunnel, frame, rest.start, filled, plan)?,
        None => plan.sum_unless_card_can(frame, filled, inserted)?,
    };
    match offloads.tag() {
        Some(tag) if changed == 0 && rules.inserts_tags => {
            plan.end_header(0, 0, 0);
            plan.ethernet.set_insert_type(INSERT_TAG).set_insert_vlan_tci(tag);
        }
        _ => plan.end_header(inline.max(changed), filled, inserted),
    }
    Ok(())
}

fn copied(plan: &Plan, filled: usize) -> Headers<'_> {
    Headers(plan.header.get(..filled).unwrap_or_default())
}

/// Computes those of a tunnelled frame's checksums that the card cannot, and returns the bytes that must
/// be inline for that. `filled` bytes of the plan's header stand for the frame's first `copied`.
fn sum_tunnel(
    tunnel: Tunnel,
    frame: Frame<'_>,
    copied: usize,
    filled: usize,
    plan: &mut Plan,
) -> Result<usize, OffloadError> {
    let header = plan.header.get_mut(..filled).unwrap_or_default();
    let mut outgoing = Outgoing { header, frame, rest: copied..frame.len() };
    let ip = outgoing.headers().ip(tunnel.inner).ok_or(OffloadError::NotTunnel)?;
    let ends = match ip.carries(TCP) || ip.carries(UDP) {
        true => Ends::find(outgoing.headers(), &ip)?,
        false => Ends::default(),
    };
    if tunnel.known_to_card && !ends.in_options {
        return Ok(tunnel.fill_checksum(&mut outgoing, &ip, ends).unwrap_or(0));
    }
    let changed = outgoing.changed_by_summing(&ip)?;
    Layers { tunnel: Some(tunnel), ip, ends }.fill_checksums(&mut outgoing);
    plan.ethernet.set_cs_flags(0);
    Ok(changed)
}

/// Copies the start of a frame as it will be on the wire, and returns how many bytes that is.
fn copy_tagged(frame: Frame<'_>, tag: Option<u16>, destination: &mut [u8]) -> usize {
    let Some((tag, (front, rest))) = tag.zip(destination.split_first_chunk_mut::<TAG>()) else {
        return frame.copy_to(destination).len();
    };
    let ([a, b], [c, d]) = (CUSTOMER_TAG.to_be_bytes(), tag.to_be_bytes());
    *front = [a, b, c, d];
    let copied = frame.copy_to(rest).len();
    if let Some(tag_then_addresses) = destination.get_mut(..TAG + ADDRESSES) {
        tag_then_addresses.rotate_left(TAG);
    }
    TAG + copied
}

/// Checks that a frame of `length` bytes can be cut, and returns its TCP packet and the bytes that each
/// segment repeats.
fn repeated_headers(
    rules: &Rules,
    headers: Headers<'_>,
    tunnel: Option<&Tunnel>,
    length: usize,
) -> Result<(Packet, Ip, usize), OffloadError> {
    if rules.log_longest_cut == 0 {
        return Err(OffloadError::Unsupported { feature: "segmentation (max_lso_cap)" });
    }
    if rules.plain_offloads == Offloads::new() {
        return Err(NO_CHECKSUMS);
    }
    let maximum = 1 << rules.log_longest_cut.min(30);
    if length > maximum {
        return Err(OffloadError::TooLong { length, maximum });
    }
    let unfinished = if length > headers.0.len() { TOO_LONG } else { OffloadError::NotTcp };
    let packet = match tunnel {
        Some(tunnel) => tunnel.inner,
        None => headers.ethernet(0).ok_or(unfinished)?,
    };
    if !headers.is_sound_ip(packet) {
        return Err(OffloadError::NotTcp);
    }
    let ip = headers.ip(packet).ok_or(unfinished)?;
    if !headers.is_sound_tcp(&ip) {
        return Err(OffloadError::NotTcp);
    }
    match headers.transport_end(&ip).ok_or(unfinished)? {
        end if end > length => Err(OffloadError::NotTcp),
        end if end > LONGEST_REPEATED => Err(TOO_LONG),
        end => Ok((packet, ip, end)),
    }
}
