//! The header fields that a rule changes.

use core::net::IpAddr;

use mlx_regs::actions::{HeaderField, RewriteType, SetField};
use mlx_regs::capability::FlowTableCapabilities;

use super::header_tests::{HeaderTests, Prefix, Vlan};
use crate::ethernet::headers::{IPV4, IPV6, TCP, UDP};
use crate::{Error, MacAddress};

const ICMP: u8 = 1;

/// New values for header fields, for [`Rule::rewrite`](super::Rule::rewrite). The card mends the checksums.
///
/// The rule must match only frames that have those fields: one IP version for an IP field, TCP or UDP for a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[must_use]
pub struct Rewrite {
    source_mac: Option<MacAddress>,
    destination_mac: Option<MacAddress>,
    vlan: Option<u16>,
    source_ip: Option<Prefix>,
    destination_ip: Option<Prefix>,
    dscp: Option<u8>,
    decrements_ttl: bool,
    source_port: Option<u16>,
    destination_port: Option<u16>,
}

/// Each MAC takes two changes, and each IPv6 address four.
pub(super) type Changes = heapless::Vec<u64, 17>;

impl Rewrite {
    /// Changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the source MAC.
    pub const fn source_mac(mut self, address: MacAddress) -> Self {
        self.source_mac = Some(address);
        self
    }

    /// Sets the destination MAC.
    pub const fn destination_mac(mut self, address: MacAddress) -> Self {
        self.destination_mac = Some(address);
        self
    }

    /// Sets the id of the VLAN tag that the rule matches.
    pub const fn vlan(mut self, id: u16) -> Self {
        self.vlan = Some(id);
        self
    }

    /// Sets the source address. The rule must be for TCP, UDP or IPv4's ICMP, whose checksums the card knows.
    pub fn source_ip(mut self, address: impl Into<IpAddr>) -> Self {
        self.source_ip = Some(Prefix::new(address.into(), 0));
        self
    }

    /// Sets the destination address, on the same terms.
    pub fn destination_ip(mut self, address: impl Into<IpAddr>) -> Self {
        self.destination_ip = Some(Prefix::new(address.into(), 0));
        self
    }

    /// Sets the DSCP, and keeps the ECN bits.
    pub const fn dscp(mut self, dscp: u8) -> Self {
        self.dscp = Some(dscp);
        self
    }

    /// Takes 1 from the TTL or hop limit. The card does not drop a packet whose time is up.
    pub const fn decrement_ttl(mut self) -> Self {
        self.decrements_ttl = true;
        self
    }

    /// Sets the TCP or UDP source port.
    pub const fn source_port(mut self, port: u16) -> Self {
        self.source_port = Some(port);
        self
    }

    /// Sets the TCP or UDP destination port.
    pub const fn destination_port(mut self, port: u16) -> Self {
        self.destination_port = Some(port);
        self
    }

    pub(super) fn is_empty(&self) -> bool {
        *self == Self::new()
    }

    pub(super) fn changes_tag(&self) -> bool {
        self.vlan.is_some()
    }

    /// Whether it needs the transport header, of which a fragment has none or too little.
    pub(super) fn needs_whole_packets(&self) -> bool {
        self.source_ip.or(self.destination_ip).is_some()
            || self.source_port.or(self.destination_port).is_some()
    }

    /// Refuses changes to fields that the frames which pass `tests` may lack.
    pub(super) fn check(&self, tests: &HeaderTests) -> Result<(), Error> {
        Error::check_range("a VLAN id", self.vlan.unwrap_or(0).into(), 0, 4095)?;
        Error::check_range("a DSCP", self.dscp.unwrap_or(0).into(), 0, 63)?;
        let (ethertype, has_ports) = (tests.implied_ethertype(), matches!(tests.protocol, Some(TCP | UDP)));
        for address in self.source_ip.into_iter().chain(self.destination_ip) {
            Error::ensure(
                ethertype == Some(address.ethertype()),
                "a rule that sets an IP address must match that IP version, by an address or an ethertype",
            )?;
            Error::ensure(
                has_ports || (ethertype, tests.protocol) == (Some(IPV4), Some(ICMP)),
                "a rule that sets an IP address must be for TCP, UDP or IPv4's ICMP",
            )?;
        }
        [
            (
                self.dscp.is_none() && !self.decrements_ttl || matches!(ethertype, Some(IPV4 | IPV6)),
                "a rule that changes the DSCP or the TTL must match one IP version, by an address or an ethertype",
            ),
            (self.source_port.or(self.destination_port).is_none() || has_ports, "a rule that sets a port must be for TCP or UDP"),
            (self.vlan.is_none() || matches!(tests.vlan, Some(Vlan::Id(_))), "a rule that sets the VLAN id must match one"),
            (
                !self.needs_whole_packets() || tests.fragment != Some(true),
                "a rule on fragments cannot set an IP address or a port",
            ),
        ]
        .into_iter()
        .try_for_each(|(sensible, reason)| Error::ensure(sensible, reason))
    }

    pub(super) fn check_support(
        &self,
        tests: &HeaderTests,
        tables: &FlowTableCapabilities,
    ) -> Result<(), Error> {
        let (count, most) = (self.changes(tests).len(), tables.max_modify_header_actions().into());
        Error::require(count == 0 || most != 0, "rewriting headers (max_modify_header_actions)")?;
        Error::require(count <= most, "rewriting so many fields at once (max_modify_header_actions)")
    }

    /// The items of the card's list, in the order of Linux's.
    pub(super) fn changes(&self, tests: &HeaderTests) -> Changes {
        use HeaderField as Field;
        let mut changes = Changes::new();
        let mut add = |kind: RewriteType, field: Field, bits: u8, data: u32| {
            let item =
                *{ SetField::ZERO }.set_action_type(kind).set_field(field).set_length(bits).set_data(data);
            let _always_fits = changes.push(u64::from_be_bytes(zerocopy::transmute!(item)));
        };
        let set = RewriteType::SET;
        let is_ipv4 = tests.implied_ethertype() == Some(IPV4);
        for (address, high, low) in [
            (self.destination_mac, Field::OUT_DMAC_47_16, Field::OUT_DMAC_15_0),
            (self.source_mac, Field::OUT_SMAC_47_16, Field::OUT_SMAC_15_0),
        ] {
            let Some(MacAddress([a, b, c, d, e, f])) = address else { continue };
            add(set, high, 32, u32::from_be_bytes([a, b, c, d]));
            add(set, low, 16, u32::from_be_bytes([0, 0, e, f]));
        }
        self.vlan.inspect(|&id| add(set, Field::OUT_FIRST_VID, 12, id.into()));
        self.dscp.inspect(|&dscp| add(set, Field::OUT_IP_DSCP, 6, dscp.into()));
        if self.decrements_ttl {
            add(
                RewriteType::ADD,
                if is_ipv4 { Field::OUT_IP_TTL } else { Field::OUT_IPV6_HOPLIMIT },
                0,
                0xff,
            );
        }
        for (address, ipv4, ipv6) in [
            (self.source_ip, Field::OUT_SIPV4, Field::OUT_SIPV6_127_96),
            (self.destination_ip, Field::OUT_DIPV4, Field::OUT_DIPV6_127_96),
        ] {
            let Some(Prefix { address, .. }) = &address else { continue };
            let (first, skipped) = if is_ipv4 { (ipv4, 3) } else { (ipv6, 0) };
            for (field, &word) in (first.0..).zip(address.as_chunks().0.iter().skip(skipped)) {
                add(set, HeaderField(field), 32, u32::from_be_bytes(word));
            }
        }
        let [source, destination] = match tests.protocol {
            Some(TCP) => [Field::OUT_TCP_SPORT, Field::OUT_TCP_DPORT],
            _ => [Field::OUT_UDP_SPORT, Field::OUT_UDP_DPORT],
        };
        self.source_port.inspect(|&port| add(set, source, 16, port.into()));
        self.destination_port.inspect(|&port| add(set, destination, 16, port.into()));
        changes
    }
}
