//! What flow entries compare: a frame's fields, in the layout that masks and values have.

use mlx_regs::capability::MatchableFields;
use mlx_regs::steering::{HeaderMatch, MatchParameters};
use zerocopy::IntoBytes;

use super::{Domain, Packet};
use crate::datapath::packet::{CUSTOMER_TAG, ETHERNET_BYTES, Headers, TCP, UDP, destination, half_word};
use crate::datapath::tunnel::{Tunnels, VXLAN_BYTES};

/// The size of each part of a mask, which one bit of `match_criteria_enable` stands for.
const PART_BYTES: usize = HeaderMatch::SIZE;

/// A group's mask.
pub(super) struct Mask {
    /// The bytes that are not zero, with their offsets.
    bytes: Vec<(usize, u8)>,
    /// Linux says that asking for no customer tag asks for no service tag either. Outer, then inner.
    refuses_service_tag: [bool; 2],
}

impl Mask {
    pub(super) fn new(mask: &MatchParameters) -> Self {
        Self {
            bytes: mask.as_bytes().iter().copied().enumerate().filter(|&(_, byte)| byte != 0).collect(),
            refuses_service_tag: [mask.outer_headers(), mask.inner_headers()]
                .map(|it| it.cvlan_tag() && !it.svlan_tag()),
        }
    }

    pub(super) fn is_within(&self, other: &MatchParameters) -> bool {
        self.bytes.iter().all(|&(offset, mask)| mask & !other.as_bytes()[offset] == 0)
    }

    fn select(&self, fields: &MatchParameters) -> Box<[u8]> {
        self.bytes.iter().map(|&(offset, mask)| fields.as_bytes()[offset] & mask).collect()
    }

    /// What an entry with these values is filed under, unless they have bits outside the mask.
    pub(super) fn of_entry(&self, values: &MatchParameters) -> Option<Box<[u8]>> {
        let mut rest = *values;
        self.bytes.iter().for_each(|&(offset, mask)| rest.as_mut_bytes()[offset] &= !mask);
        (rest == MatchParameters::ZERO).then(|| self.select(values))
    }

    /// What the entries that match these fields are filed under, if any can.
    pub(super) fn of_frame(&self, fields: &MatchParameters) -> Option<Box<[u8]>> {
        let [outer, inner] = self.refuses_service_tag;
        let refused =
            outer && fields.outer_headers().svlan_tag() || inner && fields.inner_headers().svlan_tag();
        (!refused).then(|| self.select(fields))
    }
}

/// `owner` is the `vhca_id` of the e-switch's manager.
pub(super) fn fields(packet: &Packet, owner: u16, tunnels: &Tunnels) -> MatchParameters {
    let (frame, mut fields) = (&packet.frame[..], MatchParameters::ZERO);
    let outer = Headers::parse(frame, true);
    *fields.outer_headers_mut() = header_fields(frame, &outer);
    let misc = fields.misc_parameters_mut().set_source_port(packet.source_port);
    misc.set_source_sqn(packet.source_queue).set_source_eswitch_owner_vhca_id(owner);
    if let Some((start, inner)) = tunnels.inner(frame, true) {
        if outer.ip.is_some_and(|ip| ip.protocol == UDP) {
            let word = u32::from(half_word(frame, start - VXLAN_BYTES / 2)) << 16
                | u32::from(half_word(frame, start - 2));
            misc.set_vxlan_vni(word >> 8);
        }
        *fields.inner_headers_mut() = header_fields(&frame[start..], &inner);
    }
    let [c0, c1, c2, c3, c4, c5, c6, c7] = packet.registers;
    let metadata = fields.misc_parameters_2_mut();
    metadata
        .set_metadata_reg_c_0(c0)
        .set_metadata_reg_c_1(c1)
        .set_metadata_reg_c_2(c2)
        .set_metadata_reg_c_3(c3);
    metadata
        .set_metadata_reg_c_4(c4)
        .set_metadata_reg_c_5(c5)
        .set_metadata_reg_c_6(c6)
        .set_metadata_reg_c_7(c7);
    fields
}

fn header_fields(frame: &[u8], headers: &Headers) -> HeaderMatch {
    let mut fields = HeaderMatch::ZERO;
    fields.set_ethertype(headers.ethertype);
    // GRE can carry IP with no Ethernet header, and any tunnel a frame that is cut short.
    if headers.network >= ETHERNET_BYTES && frame.len() >= ETHERNET_BYTES {
        fields.set_destination_mac(destination(frame)).set_source_mac(destination(&frame[6..]));
    }
    if let Some((kind, control)) = headers.tag {
        fields.set_cvlan_tag(kind == CUSTOMER_TAG).set_svlan_tag(kind != CUSTOMER_TAG);
        fields
            .set_first_prio((control >> 13) as u8)
            .set_first_cfi(control >> 12 & 1 != 0)
            .set_first_vid(control);
    }
    if let Some(ip) = &headers.ip {
        let header = &frame[headers.network..];
        let (class, hops) = if ip.version == 4 {
            (header[1], header[8])
        } else {
            ((half_word(header, 0) >> 4) as u8, header[7])
        };
        fields.set_ip_version(ip.version).set_ip_protocol(ip.protocol).set_frag(ip.fragment);
        fields.set_ip_dscp(class >> 2).set_ip_ecn(class).set_ttl_hoplimit(hops);
        // An IPv4 address is the last four bytes of its field.
        fields.src_ipv4_src_ipv6_mut()[16 - ip.source.len()..].copy_from_slice(&frame[ip.source.clone()]);
        fields.dst_ipv4_dst_ipv6_mut()[16 - ip.destination.len()..]
            .copy_from_slice(&frame[ip.destination.clone()]);
    }
    if let Some(transport) = headers.transport {
        let (source, destination) =
            (half_word(frame, transport.start), half_word(frame, transport.start + 2));
        if transport.protocol == TCP {
            fields.set_tcp_sport(source).set_tcp_dport(destination).set_tcp_flags(transport.flags(frame));
        } else {
            fields.set_udp_sport(source).set_udp_dport(destination);
        }
    }
    fields
}

/// A mask of the parts that `match_criteria_enable` names.
pub(super) fn enabled(parts: u8) -> MatchParameters {
    let mut mask = MatchParameters::ZERO;
    let chunks = mask.as_mut_bytes().chunks_mut(PART_BYTES).enumerate();
    chunks.filter(|(index, _)| parts >> index & 1 != 0).for_each(|(_, part)| part.fill(0xff));
    mask
}

/// A mask of every bit that a table with these capabilities can match.
pub(super) fn matchable(supported: &MatchableFields, domain: Domain) -> MatchParameters {
    let mut mask = MatchParameters::ZERO;
    *mask.outer_headers_mut() = matchable_headers(supported);
    // The inner fields' bits are in the same order, one word on.
    let mut inner = MatchableFields::ZERO;
    inner.as_mut_bytes()[..4].copy_from_slice(&supported.as_bytes()[4..8]);
    if inner != MatchableFields::ZERO {
        *mask.inner_headers_mut() = matchable_headers(&inner);
    }
    let misc = mask.misc_parameters_mut();
    if supported.source_eswitch_port() {
        misc.set_source_port(!0).set_source_eswitch_owner_vhca_id(!0);
    }
    misc.set_source_sqn(if domain == Domain::Fdb { !0 } else { 0 });
    misc.set_vxlan_vni(if supported.outer_vxlan_vni() { !0 } else { 0 });
    // The eight registers come and go together.
    if supported.metadata_reg_c_0() {
        mask.misc_parameters_2_mut().as_mut_bytes()[0x10..0x30].fill(0xff);
    }
    mask
}

fn matchable_headers(supported: &MatchableFields) -> HeaderMatch {
    let mut mask = HeaderMatch::ZERO;
    mask.set_cvlan_tag(true).set_svlan_tag(true);
    mask.set_first_cfi(supported.outer_first_cfi()).set_frag(supported.outer_frag());
    macro_rules! allow {
        ($($capability:ident => $($setter:ident)+,)*) => {$(
            if supported.$capability() {
                $(mask.$setter(!0);)+
            }
        )*};
    }
    allow! {
        outer_dmac => set_dmac_47_16 set_dmac_15_0,
        outer_smac => set_smac_47_16 set_smac_15_0,
        outer_ether_type => set_ethertype,
        outer_first_prio => set_first_prio,
        outer_first_vid => set_first_vid,
        outer_ip_version => set_ip_version,
        outer_ipv4_ttl => set_ttl_hoplimit,
        outer_ip_protocol => set_ip_protocol,
        outer_ip_ecn => set_ip_ecn,
        outer_ip_dscp => set_ip_dscp,
        outer_udp_sport => set_udp_sport,
        outer_udp_dport => set_udp_dport,
        outer_tcp_sport => set_tcp_sport,
        outer_tcp_dport => set_tcp_dport,
        outer_tcp_flags => set_tcp_flags,
    }
    mask.src_ipv4_src_ipv6_mut().fill(if supported.outer_sip() { 0xff } else { 0 });
    mask.dst_ipv4_dst_ipv6_mut().fill(if supported.outer_dip() { 0xff } else { 0 });
    mask
}
