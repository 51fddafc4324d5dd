//! What a rule asks of one set of headers, outer or inner, and how that is put to the card.

use core::net::IpAddr;

use mlx_regs::capability::{FlowTableCapabilities, MatchableFields};
use mlx_regs::steering::HeaderMatch;
use zerocopy::IntoBytes;

use crate::ethernet::headers::{IPV4, IPV6, TCP, UDP};
use crate::{Error, MacAddress};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub(super) struct HeaderTests {
    pub(super) source_mac: Option<MacAddress>,
    pub(super) destination_mac: Option<MacAddress>,
    pub(super) vlan: Option<Vlan>,
    pub(super) ethertype: Option<u16>,
    pub(super) source_ip: Option<Prefix>,
    pub(super) destination_ip: Option<Prefix>,
    pub(super) dscp: Option<u8>,
    pub(super) fragment: Option<bool>,
    pub(super) protocol: Option<u8>,
    pub(super) source_port: Option<u16>,
    pub(super) destination_port: Option<u16>,
    /// The flags that must be set, and those that must be clear.
    pub(super) tcp_flags: Option<[u8; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub(super) enum Vlan {
    Untagged,
    Id(u16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub(super) struct Prefix {
    is_ipv4: bool,
    /// As the card has it: an IPv4 address is the last four bytes.
    pub(super) address: [u8; 16],
    length: u8,
}

impl Prefix {
    pub(super) fn new(address: IpAddr, length: u8) -> Self {
        let bits = match address {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits(),
        };
        Self { is_ipv4: address.is_ipv4(), address: bits.to_be_bytes(), length }
    }

    pub(super) fn ethertype(self) -> u16 {
        if self.is_ipv4 { IPV4 } else { IPV6 }
    }

    fn width(self) -> u8 {
        if self.is_ipv4 { 32 } else { 128 }
    }

    fn mask_and_value(self) -> ([u8; 16], [u8; 16]) {
        let all = u128::MAX >> (128 - self.width());
        let mask = all ^ all.checked_shr(self.length.into()).unwrap_or(0);
        (mask.to_be_bytes(), (u128::from_be_bytes(self.address) & mask).to_be_bytes())
    }
}

impl HeaderTests {
    fn prefixes(&self) -> impl Iterator<Item = Prefix> {
        self.source_ip.into_iter().chain(self.destination_ip)
    }

    /// The type that was given, or that an address implies.
    pub(super) fn implied_ethertype(&self) -> Option<u16> {
        self.ethertype.or(self.prefixes().next().map(Prefix::ethertype))
    }

    fn has_ports(&self) -> bool {
        self.source_port.or(self.destination_port).is_some()
    }

    /// Only the first fragment has the ports and flags. All go the same way, so that they can be put together.
    pub(super) fn implied_fragment(&self) -> Option<bool> {
        self.fragment.or((self.has_ports() || self.tcp_flags.is_some()).then_some(false))
    }

    /// Refuses tests that cannot mean what they say.
    pub(super) fn check(&self) -> Result<(), Error> {
        if let Some(Vlan::Id(id)) = self.vlan {
            Error::check_range("a VLAN id", id.into(), 0, 4095)?;
        }
        Error::check_range("a DSCP", self.dscp.unwrap_or(0).into(), 0, 63)?;
        let ethertype = self.implied_ethertype();
        Error::ensure(
            !matches!(ethertype, Some(0x8100 | 0x88a8)),
            "a rule's ethertype is the one after the VLAN tags: match a tag by its id",
        )?;
        for prefix in self.prefixes() {
            Error::check_range("the length of a prefix", prefix.length.into(), 0, prefix.width().into())?;
            Error::ensure(
                ethertype == Some(prefix.ethertype()),
                "a rule's addresses and ethertype must be of one IP version",
            )?;
        }
        let may_be_ip = matches!(ethertype, None | Some(IPV4 | IPV6));
        let [set, clear] = self.tcp_flags.unwrap_or_default();
        [
            (
                self.protocol.is_none() || may_be_ip,
                "a rule on the IP protocol cannot have an ethertype other than IPv4 or IPv6",
            ),
            (
                self.dscp.is_none() && self.fragment.is_none() || may_be_ip,
                "a rule on the DSCP or on fragments cannot have an ethertype other than IPv4 or IPv6",
            ),
            // A frame that has no such field might read as zero.
            (
                self.protocol != Some(0) || ethertype.is_some(),
                "a rule on IP protocol 0 must give an address or an ethertype",
            ),
            (
                self.dscp != Some(0) || ethertype.is_some() || self.protocol.is_some(),
                "a rule on DSCP 0 must give an address, a protocol or an ethertype",
            ),
            (
                !self.has_ports() || matches!(self.protocol, Some(TCP | UDP)),
                "a rule on ports must be for TCP or UDP",
            ),
            (self.tcp_flags.is_none() || self.protocol == Some(TCP), "a rule on TCP flags must be for TCP"),
            (set & clear == 0, "a TCP flag cannot be both set and clear"),
            (
                self.fragment != Some(true) || !self.has_ports() && self.tcp_flags.is_none(),
                "a rule on fragments cannot test ports, TCP flags or a tunnel",
            ),
        ]
        .into_iter()
        .try_for_each(|(sensible, reason)| Error::ensure(sensible, reason))
    }

    /// Refuses tests that this firmware cannot make.
    pub(super) fn check_support(&self, tables: &FlowTableCapabilities, inner: bool) -> Result<(), Error> {
        // The bits for the inner headers are those for the outer ones, a word further on.
        let [whole, partly] = [tables.ft_field_support(), tables.ft_field_bitmask_support()].map(|fields| {
            let mut moved = MatchableFields::ZERO;
            let from = fields.as_bytes().iter().skip(4 * usize::from(inner));
            moved.as_mut_bytes().iter_mut().zip(from).for_each(|(place, byte)| *place = *byte);
            moved
        });
        let (tcp, udp) = (self.protocol == Some(TCP), self.protocol == Some(UDP));
        let (from_port, to_port) = (self.source_port.is_some(), self.destination_port.is_some());
        let partial = |prefix: Option<Prefix>| prefix.is_some_and(|prefix| prefix.length < prefix.width());
        macro_rules! require {
            ($($used:expr => $present:expr, $before:literal $after:literal;)*) => {$(
                let names = (concat!($before, "outer_", $after), concat!($before, "inner_", $after));
                Error::require($present || !$used, if inner { names.1 } else { names.0 })?;
            )*};
        }
        require! {
            self.source_mac.is_some() => whole.outer_smac(), "rules on the source MAC (" "smac)";
            self.destination_mac.is_some() => whole.outer_dmac(), "rules on the destination MAC (" "dmac)";
            self.vlan.is_some() => whole.outer_first_vid(), "rules on the VLAN (" "first_vid)";
            self.implied_ethertype().is_some() => whole.outer_ether_type(), "rules on the type (" "ether_type)";
            self.source_ip.is_some() => whole.outer_sip(), "rules on the source IP (" "sip)";
            self.destination_ip.is_some() => whole.outer_dip(), "rules on the destination IP (" "dip)";
            partial(self.source_ip) => partly.outer_sip(), "source prefixes (a bit mask on " "sip)";
            partial(self.destination_ip) => partly.outer_dip(), "destination prefixes (a bit mask on " "dip)";
            self.dscp.is_some() => whole.outer_ip_dscp(), "rules on the DSCP (" "ip_dscp)";
            self.protocol.is_some() => whole.outer_ip_protocol(), "rules on the protocol (" "ip_protocol)";
            self.fragment.is_some() => whole.outer_frag(), "rules on fragments (" "frag)";
            self.implied_fragment().is_some() => whole.outer_frag(), "keeping fragments out of rules on ports (" "frag)";
            tcp && from_port => whole.outer_tcp_sport(), "rules on TCP source ports (" "tcp_sport)";
            tcp && to_port => whole.outer_tcp_dport(), "rules on TCP destination ports (" "tcp_dport)";
            udp && from_port => whole.outer_udp_sport(), "rules on UDP source ports (" "udp_sport)";
            udp && to_port => whole.outer_udp_dport(), "rules on UDP destination ports (" "udp_dport)";
            self.tcp_flags.is_some() => partly.outer_tcp_flags(), "rules on TCP flags (a bit mask on " "tcp_flags)";
        }
        Ok(())
    }

    /// Every firmware can match the ethertype, which not all can say of the IP version.
    pub(super) fn describe(&self, mask: &mut HeaderMatch, value: &mut HeaderMatch) {
        macro_rules! exactly {
            ($wanted:expr, $setter:ident, $ones:expr) => {
                if let Some(wanted) = $wanted {
                    mask.$setter($ones);
                    value.$setter(wanted);
                }
            };
        }
        exactly!(self.source_mac.map(|address| address.0), set_source_mac, [0xff; 6]);
        exactly!(self.destination_mac.map(|address| address.0), set_destination_mac, [0xff; 6]);
        exactly!(self.vlan.map(|vlan| vlan != Vlan::Untagged), set_cvlan_tag, true);
        exactly!(if let Some(Vlan::Id(id)) = self.vlan { Some(id) } else { None }, set_first_vid, !0);
        exactly!(self.implied_ethertype(), set_ethertype, !0);
        exactly!(self.dscp, set_ip_dscp, !0);
        exactly!(self.protocol, set_ip_protocol, !0);
        exactly!(self.implied_fragment(), set_frag, true);
        if self.protocol == Some(TCP) {
            exactly!(self.source_port, set_tcp_sport, !0);
            exactly!(self.destination_port, set_tcp_dport, !0);
        } else {
            exactly!(self.source_port, set_udp_sport, !0);
            exactly!(self.destination_port, set_udp_dport, !0);
        }
        if let Some([set, clear]) = self.tcp_flags {
            mask.set_tcp_flags((set | clear).into());
            value.set_tcp_flags(set.into());
        }
        if let Some(prefix) = self.source_ip {
            (*mask.src_ipv4_src_ipv6_mut(), *value.src_ipv4_src_ipv6_mut()) = prefix.mask_and_value();
        }
        if let Some(prefix) = self.destination_ip {
            (*mask.dst_ipv4_dst_ipv6_mut(), *value.dst_ipv4_dst_ipv6_mut()) = prefix.mask_and_value();
        }
    }
}
