//! The stateless offloads, on real bytes: checksums in both directions, and segmentation.

use mlx_regs::completion::CompletionEntry;

use super::packet::{Headers, Ip, TCP, Transport, UDP, half_word};
use super::tunnel::Tunnels;

/// The bits of `cs_flags`. Source: Linux 6.12, include/linux/mlx5/qp.h.
pub(super) const IP_CHECKSUM: u8 = 1 << 6;
pub(super) const TRANSPORT_CHECKSUM: u8 = 1 << 7;
/// The same two, for the packet inside a tunnel.
pub(super) const INNER_CHECKSUMS: u8 = 0b11 << 4;
/// The bit of `l4_l3_hdr_type` that marks a fragment. Source: DPDK 22.11, `MLX5_CQE_RX_IP_FRAG_PACKET`.
const FRAGMENT: u8 = 1 << 7;

const FIN: u8 = 0x01;
const PUSH: u8 = 0x08;
const ACKNOWLEDGE: u16 = 0x10;
const WINDOW_REDUCED: u8 = 0x80;

/// The ones' complement sum of `bytes` and `start`.
pub(crate) fn sum(bytes: &[u8], start: u64) -> u16 {
    let (pairs, last) = bytes.as_chunks();
    let mut total = start + pairs.iter().map(|&pair| u64::from(u16::from_be_bytes(pair))).sum::<u64>();
    total += last.first().map_or(0, |&byte| u64::from(byte) << 8);
    while total > 0xffff {
        total = (total & 0xffff) + (total >> 16);
    }
    total as u16
}

fn transport_sum(frame: &[u8], ip: &Ip, transport: Transport) -> u16 {
    let rest = u64::from(transport.protocol) + (ip.end - transport.start) as u64;
    let pseudo_header = sum(&frame[ip.source.start..ip.destination.end], rest);
    sum(&frame[transport.start..ip.end], pseudo_header.into())
}

pub(crate) fn checksum_offset(transport: Transport) -> usize {
    transport.start + if transport.protocol == TCP { 16 } else { 6 }
}

pub(crate) fn put(frame: &mut [u8], offset: usize, value: u16) {
    frame[offset..offset + 2].copy_from_slice(&value.to_be_bytes());
}

/// Computes the checksums that `flags` asks for, whatever their fields held. Linux and DPDK never ask for
/// a tunnel's own UDP checksum together with inner ones, so it is assumed that a card cannot do both.
pub(super) fn fill_checksums(frame: &mut [u8], mut flags: u8, tunnels: &Tunnels) {
    if flags & INNER_CHECKSUMS != 0 {
        if let Some((start, inner)) = tunnels.inner(frame, true) {
            fill_layer(&mut frame[start..], inner, (flags & INNER_CHECKSUMS) << 2);
        }
        flags &= IP_CHECKSUM;
    }
    if flags != 0 {
        fill_layer(frame, Headers::parse(frame, true), flags);
    }
}

fn fill_layer(frame: &mut [u8], headers: Headers, flags: u8) {
    let Headers { network, ip: Some(ip), transport, .. } = headers else { return };
    if flags & IP_CHECKSUM != 0 && ip.version == 4 {
        put(frame, network + 10, 0);
        put(frame, network + 10, !sum(&frame[network..ip.header_end], 0));
    }
    if let Some(transport) = transport.filter(|_| flags & TRANSPORT_CHECKSUM != 0) {
        put(frame, checksum_offset(transport), 0);
        let checksum = !transport_sum(frame, &ip, transport);
        // To UDP, zero means that there is no checksum.
        put(
            frame,
            checksum_offset(transport),
            if checksum == 0 && transport.protocol == UDP { 0xffff } else { checksum },
        );
    }
}

/// Cuts a large frame into segments, or returns `None` unless exactly its headers were inline: the outer
/// ones, or those of a tunnel's payload too.
pub(super) fn segment(frame: &[u8], inline: usize, size: usize, tunnels: &Tunnels) -> Option<Vec<Vec<u8>>> {
    let ends_inline = |(start, headers): &(usize, Headers)| {
        headers.transport.is_some_and(|transport| start + transport.header_end == inline)
    };
    let mut layers = vec![(0, Headers::parse(frame, false))];
    if !ends_inline(&layers[0]) {
        layers.push(tunnels.inner(frame, false).filter(ends_inline)?);
    }
    if size == 0 {
        return None;
    }
    let (header, payload) = frame.split_at(inline);
    let count = payload.len().div_ceil(size).max(1);
    let make = |index: usize| {
        let mut segment = [header, &payload[index * size..payload.len().min((index + 1) * size)]].concat();
        let dropped =
            if index > 0 { WINDOW_REDUCED } else { 0 } | if index + 1 < count { FIN | PUSH } else { 0 };
        for (start, headers) in &layers {
            mend_layer(&mut segment[*start..], headers, index, index * size, dropped);
        }
        segment
    };
    Some((0..count).map(make).collect())
}

/// Makes copied headers right for the segment at `index`, which comes after `sent` bytes of payload and
/// lacks the TCP flags `dropped`.
fn mend_layer(segment: &mut [u8], headers: &Headers, index: usize, sent: usize, dropped: u8) {
    let (Headers { network, ip: Some(ip), transport, .. }, length) = (headers, segment.len()) else { return };
    if ip.version == 4 {
        put(segment, network + 2, (length - network) as u16);
        put(segment, network + 4, half_word(segment, network + 4).wrapping_add(index as u16));
    } else {
        put(segment, network + 4, (length - ip.header_end) as u16);
    }
    match *transport {
        Some(Transport { protocol: TCP, start, .. }) => {
            let first =
                u32::from(half_word(segment, start + 4)) << 16 | u32::from(half_word(segment, start + 6));
            segment[start + 4..][..4].copy_from_slice(&first.wrapping_add(sent as u32).to_be_bytes());
            segment[start + 13] &= !dropped;
        }
        Some(Transport { start, .. }) => put(segment, start + 4, (length - start) as u16),
        None => {}
    }
}

/// Fills in what a completion says about a frame's headers and checksums.
pub(super) fn describe(frame: &[u8], headers: &Headers, entry: &mut CompletionEntry) {
    entry.set_l2_ok(true);
    let Some(ip) = &headers.ip else { return };
    entry.set_l4_l3_hdr_type(if ip.fragment { FRAGMENT } else { 0 });
    entry.set_l3_header_type(if ip.version == 4 { 2 } else { 1 });
    entry.set_l3_ok(
        ip.complete && (ip.version == 6 || sum(&frame[headers.network..ip.header_end], 0) == 0xffff),
    );
    // Linux adds the tags before the packet, and the padding after it, by itself.
    entry.set_check_sum(sum(&frame[headers.network..ip.end], 0));

    let Some(transport) = headers.transport else { return };
    entry.set_l4_header_type(match transport.protocol {
        UDP => 2,
        _ if transport.flags(frame) & ACKNOWLEDGE == 0 => 1,
        _ if transport.header_end == ip.end => 3,
        _ => 4,
    });
    let absent = transport.protocol == UDP && half_word(frame, checksum_offset(transport)) == 0;
    entry.set_l4_ok(
        ip.complete && if absent { ip.version == 4 } else { transport_sum(frame, ip, transport) == 0xffff },
    );
}
