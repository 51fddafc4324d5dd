//! Changes to header fields and registers. The card mends the checksums, and one that was wrong stays wrong.

use mlx_regs::Status;
use mlx_regs::actions::{AllocateRewrite, CopyField, FreeRewrite, HeaderField, RewriteType, SetField};
use mlx_regs::steering::FlowTableType;

use super::Packet;
use crate::ObjectKind;
use crate::datapath::offload::{checksum_offset, put, sum};
use crate::datapath::packet::{ETHERNET_BYTES, Headers, TCP, UDP, half_word};
use crate::firmware::{Call, Outcome, ensure, padded, refuse};
use crate::model::Model;

pub(super) struct Rewrite {
    pub(super) table_type: FlowTableType,
    changes: Vec<[u8; SetField::SIZE]>,
}

/// The header that holds a field.
#[derive(Clone, Copy)]
enum Layer {
    Ethernet,
    Tag,
    Ethertype,
    Ip(u8),
    /// The traffic class is in another place in each version.
    Dscp,
    Transport(u8),
    Register(usize),
    /// `reg_b`, which the model does not report.
    Ignored,
}

/// A field's header, its first bit in that, and its width.
fn place(field: HeaderField) -> Option<(Layer, usize, usize)> {
    use HeaderField as Field;
    let after = |first: Field| usize::from(field.0 - first.0);
    let among = |first: Field, last: Field| (first.0..=last.0).contains(&field.0);
    Some(match field {
        Field::OUT_DMAC_47_16 => (Layer::Ethernet, 0, 32),
        Field::OUT_DMAC_15_0 => (Layer::Ethernet, 32, 16),
        Field::OUT_SMAC_47_16 => (Layer::Ethernet, 48, 32),
        Field::OUT_SMAC_15_0 => (Layer::Ethernet, 80, 16),
        Field::OUT_ETHERTYPE => (Layer::Ethertype, 0, 16),
        Field::OUT_FIRST_VID => (Layer::Tag, 4, 12),
        Field::OUT_IP_DSCP => (Layer::Dscp, 0, 6),
        Field::OUT_IP_TTL => (Layer::Ip(4), 64, 8),
        Field::OUT_SIPV4 => (Layer::Ip(4), 96, 32),
        Field::OUT_DIPV4 => (Layer::Ip(4), 128, 32),
        Field::OUT_IPV6_HOPLIMIT => (Layer::Ip(6), 56, 8),
        _ if among(Field::OUT_SIPV6_127_96, Field::OUT_DIPV6_31_0) => {
            (Layer::Ip(6), 64 + 32 * after(Field::OUT_SIPV6_127_96), 32)
        }
        Field::OUT_TCP_SPORT => (Layer::Transport(TCP), 0, 16),
        Field::OUT_TCP_DPORT => (Layer::Transport(TCP), 16, 16),
        Field::OUT_TCP_FLAGS => (Layer::Transport(TCP), 103, 9),
        Field::OUT_UDP_SPORT => (Layer::Transport(UDP), 0, 16),
        Field::OUT_UDP_DPORT => (Layer::Transport(UDP), 16, 16),
        Field::METADATA_REG_B => (Layer::Ignored, 0, 32),
        _ if among(Field::METADATA_REG_C_0, Field::METADATA_REG_C_7) => {
            (Layer::Register(after(Field::METADATA_REG_C_0)), 0, 32)
        }
        _ => return None,
    })
}

/// Replaces a field with what `change` makes of it, and returns the old value. `None` if the frame lacks it.
fn update(
    packet: &mut Packet,
    headers: &Headers,
    field: HeaderField,
    change: impl Fn(u32) -> u32,
) -> Option<u32> {
    let (layer, bit, width) = place(field)?;
    let start = match layer {
        Layer::Register(index) => {
            let old = packet.registers[index];
            packet.registers[index] = change(old);
            return Some(old);
        }
        Layer::Ignored => return None,
        Layer::Ethernet => 0,
        Layer::Tag => headers.tag.map(|_| 8 * ETHERNET_BYTES)?,
        Layer::Ethertype => 8 * (headers.network - 2),
        Layer::Ip(version) => {
            headers.ip.as_ref().filter(|ip| ip.version == version).map(|_| 8 * headers.network)?
        }
        Layer::Dscp => 8 * headers.network + if headers.ip.as_ref()?.version == 4 { 8 } else { 4 },
        Layer::Transport(protocol) => 8 * headers.transport.filter(|it| it.protocol == protocol)?.start,
    } + bit;
    let bytes = &mut packet.frame[start / 8..(start + width).div_ceil(8)];
    let (shift, mask) = (8 * bytes.len() - start % 8 - width, (1u64 << width) - 1);
    let window = bytes.iter().fold(0, |window, &byte| window << 8 | u64::from(byte));
    let old = (window >> shift & mask) as u32;
    let window = window & !(mask << shift) | (u64::from(change(old)) & mask) << shift;
    bytes.copy_from_slice(&window.to_be_bytes()[8 - bytes.len()..]);
    Some(old)
}

fn bits(length: u8) -> u32 {
    if length == 0 { 32 } else { length.into() }
}

fn insert(old: u32, value: u32, offset: u8, length: u8) -> u32 {
    let mask = u32::MAX >> (32 - bits(length)) << offset;
    old & !mask | value << offset & mask
}

/// Where each checksum is, and the sum of those of its bytes that a rewrite can change.
fn sums(frame: &[u8], headers: &Headers) -> [Option<(usize, u16)>; 2] {
    let Some(ip) = &headers.ip else { return [None; 2] };
    let addresses = sum(&frame[ip.source.start..ip.destination.end], 0).into();
    let checked =
        headers.transport.filter(|&it| it.protocol == TCP || half_word(frame, checksum_offset(it)) != 0);
    [
        (ip.version == 4).then(|| (headers.network + 10, sum(&frame[headers.network..ip.header_end], 0))),
        checked.map(|it| (checksum_offset(it), sum(&frame[it.start..it.header_end], addresses))),
    ]
}

impl Rewrite {
    pub(super) fn apply(&self, packet: &mut Packet) {
        let headers = Headers::parse(&packet.frame, true);
        let before = sums(&packet.frame, &headers);
        for change in &self.changes {
            let (set, copy) = (padded::<SetField>(change), padded::<CopyField>(change));
            let (field, data) = (set.field(), set.data());
            match set.action_type() {
                RewriteType::SET => {
                    update(packet, &headers, field, |old| insert(old, data, set.offset(), set.length()))
                }
                RewriteType::ADD => update(packet, &headers, field, |old| old.wrapping_add(data)),
                _ => update(packet, &headers, copy.src_field(), |old| old).and_then(|value| {
                    let copied =
                        |old| insert(old, value >> copy.src_offset(), copy.dst_offset(), copy.length());
                    update(packet, &headers, copy.dst_field(), copied)
                }),
            };
        }
        let is_udp = headers.transport.is_some_and(|transport| transport.protocol == UDP);
        for ((before, after), no_zero) in
            before.into_iter().zip(sums(&packet.frame, &headers)).zip([false, is_udp])
        {
            let Some(((offset, old), (_, new))) = before.zip(after).filter(|(old, new)| old != new) else {
                continue;
            };
            // RFC 1624's third equation.
            let checksum =
                !sum(&[], [!half_word(&packet.frame, offset), !old, new].map(u64::from).iter().sum());
            put(&mut packet.frame, offset, if checksum == 0 && no_zero { 0xffff } else { checksum });
        }
    }
}

fn check(change: &[u8]) -> Outcome {
    let (set, copy) = (padded::<SetField>(change), padded::<CopyField>(change));
    let holds = |field, offset: u8| {
        place(field).is_some_and(|(_, _, width)| (u32::from(offset) + bits(set.length())) as usize <= width)
    };
    let possible = match set.action_type() {
        RewriteType::SET => holds(set.field(), set.offset()),
        RewriteType::ADD => [HeaderField::OUT_IP_TTL, HeaderField::OUT_IPV6_HOPLIMIT].contains(&set.field()),
        RewriteType::COPY => {
            holds(copy.src_field(), copy.src_offset()) && holds(copy.dst_field(), copy.dst_offset())
        }
        _ => false,
    };
    ensure(possible, "the card cannot make this change to that field")
}

impl Model {
    pub(crate) fn allocate_rewrite(&mut self, call: Call<AllocateRewrite>) -> Outcome {
        let (table_type, count) = (call.input.table_type(), call.input.num_of_actions());
        let limits = self.table_limits(table_type);
        ensure(
            (1..=limits.max_modify_header_actions()).contains(&count),
            "the table cannot make so many changes",
        )?;
        let Some(changes) = call.list.as_chunks().0.get(..count.into()) else {
            return refuse(Status::BAD_INPUT_LENGTH, "fewer changes are listed than counted");
        };
        changes.iter().try_for_each(|change: &[u8; SetField::SIZE]| check(change))?;
        let (objects, limit) = (&mut self.function.objects, 1 << limits.log_max_modify_header_context());
        let number = objects.ledger.create(ObjectKind::Rewrite, limit, Vec::new())?;
        objects.flow.rewrites.insert(number, Rewrite { table_type, changes: changes.to_vec() });
        call.reply.set_modify_header_id(number);
        Ok(())
    }

    pub(crate) fn free_rewrite(&mut self, call: Call<FreeRewrite>) -> Outcome {
        self.function.objects.ledger.destroy(ObjectKind::Rewrite.numbered(call.input.modify_header_id()))?;
        self.function.objects.flow.rewrites.remove(&call.input.modify_header_id());
        Ok(())
    }
}
