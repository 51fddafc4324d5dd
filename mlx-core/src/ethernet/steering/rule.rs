//! What a rule matches, and what it changes.

use core::net::IpAddr;
use core::ops::BitOr;

use mlx_regs::capability::FlowTableCapabilities;

use super::header_tests::{HeaderTests, Prefix, Vlan};
use super::{Outlet, Rewrite};
use crate::ethernet::headers::{TCP, UDP};
use crate::ethernet::send::vxlan::STANDARD_PORT;
use crate::flow::general::Fields;
use crate::{Error, MacAddress, Vport};

/// Which frames to pick out and how to change them, for [`Device::add_rule`](crate::Device::add_rule). A frame must
/// pass every test that is set. The changes come in one order: decapsulate, pop a tag, rewrite, push a tag.
///
/// ```
/// use core::net::Ipv4Addr;
/// use mlx_core::ethernet::Rule;
///
/// let name_service = Rule::new().source_ip(Ipv4Addr::new(192, 0, 2, 0), 24).udp().destination_port(53);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[must_use]
pub struct Rule {
    outer: HeaderTests,
    inner: HeaderTests,
    /// Whether what was given for the inner frame had more than header tests.
    has_bad_inner: bool,
    is_tunnelled: bool,
    vni: Option<u32>,
    pub(super) source_vport: Option<Vport>,
    pub(super) priority: u8,
    pub(super) tag: Option<u32>,
    pub(super) counted: bool,
    pub(super) decapsulates: bool,
    pub(super) pops_vlan: bool,
    pub(super) rewrite: Rewrite,
    /// The id and the priority.
    pub(super) pushed_vlan: Option<(u16, u8)>,
}

impl Rule {
    /// The highest [`priority`](Self::priority).
    pub const HIGHEST_PRIORITY: u8 = 7;

    /// Matches every frame, at priority 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// Frames from this station.
    pub const fn source_mac(mut self, address: MacAddress) -> Self {
        self.outer.source_mac = Some(address);
        self
    }

    /// Frames to this address. The [`Filter`](super::Filter) must have it too, or be promiscuous, for the
    /// port to let them in.
    pub const fn destination_mac(mut self, address: MacAddress) -> Self {
        self.outer.destination_mac = Some(address);
        self
    }

    /// Frames whose first tag is an 802.1Q tag with this id.
    pub const fn vlan(mut self, id: u16) -> Self {
        self.outer.vlan = Some(Vlan::Id(id));
        self
    }

    /// Frames without a VLAN tag.
    pub const fn untagged(mut self) -> Self {
        self.outer.vlan = Some(Vlan::Untagged);
        self
    }

    /// Frames with this type after their VLAN tags.
    pub const fn ethertype(mut self, ethertype: u16) -> Self {
        self.outer.ethertype = Some(ethertype);
        self
    }

    /// Packets of the address's IP version, from a source that shares its first `prefix_length` bits.
    pub fn source_ip(mut self, address: impl Into<IpAddr>, prefix_length: u8) -> Self {
        self.outer.source_ip = Some(Prefix::new(address.into(), prefix_length));
        self
    }

    /// Packets of the address's IP version, to a destination that shares its first `prefix_length` bits.
    pub fn destination_ip(mut self, address: impl Into<IpAddr>, prefix_length: u8) -> Self {
        self.outer.destination_ip = Some(Prefix::new(address.into(), prefix_length));
        self
    }

    /// IPv4 and IPv6 packets that carry this protocol.
    pub const fn protocol(mut self, protocol: u8) -> Self {
        self.outer.protocol = Some(protocol);
        self
    }

    /// TCP segments.
    pub const fn tcp(self) -> Self {
        self.protocol(TCP)
    }

    /// UDP datagrams.
    pub const fn udp(self) -> Self {
        self.protocol(UDP)
    }

    /// Packets from this port, which no IP fragment is. It needs [`tcp`](Self::tcp) or [`udp`](Self::udp).
    pub const fn source_port(mut self, port: u16) -> Self {
        self.outer.source_port = Some(port);
        self
    }

    /// Packets to this port, which no IP fragment is. It needs [`tcp`](Self::tcp) or [`udp`](Self::udp).
    pub const fn destination_port(mut self, port: u16) -> Self {
        self.outer.destination_port = Some(port);
        self
    }

    /// Of the rules that match a frame, one with the highest priority takes it. Among equals it may be any.
    pub const fn priority(mut self, priority: u8) -> Self {
        self.priority = priority;
        self
    }

    /// Marks the frames with a number from 1 to 2²⁴ − 1, for [`ReceiveInfo::tag`](crate::dma::ReceiveInfo::tag).
    pub const fn tag(mut self, tag: u32) -> Self {
        self.tag = Some(tag);
        self
    }

    /// Has the card count the frames, for [`Device::rule_counters`](crate::Device::rule_counters).
    pub const fn counted(mut self, count: bool) -> Self {
        self.counted = count;
        self
    }

    /// Packets with this DSCP, from 0 to 63.
    pub const fn dscp(mut self, dscp: u8) -> Self {
        self.outer.dscp = Some(dscp);
        self
    }

    /// IP fragments, the first included; or with `false`, all other frames.
    pub const fn fragments(mut self, fragments: bool) -> Self {
        self.outer.fragment = Some(fragments);
        self
    }

    /// Segments that have all the flags of `set` and none of `clear`, which no IP fragment does. It needs
    /// [`tcp`](Self::tcp).
    pub const fn tcp_flags(mut self, set: TcpFlags, clear: TcpFlags) -> Self {
        self.outer.tcp_flags = Some([set.0, clear.0]);
        self
    }

    /// Frames that entered the e-switch at this vport. Only its manager can tell.
    pub const fn source_vport(mut self, vport: Vport) -> Self {
        self.source_vport = Some(vport);
        self
    }

    /// VXLAN packets of this network: UDP to port 4789, or to the [`destination_port`](Self::destination_port).
    /// That port is [added to the card's](crate::Device::add_vxlan_port), and stays until you remove it.
    pub const fn vni(mut self, vni: u32) -> Self {
        (self.vni, self.is_tunnelled) = (Some(vni), true);
        self
    }

    /// VXLAN packets whose inner frame passes the header tests of `inner`, which can have nothing else.
    pub fn inner(mut self, inner: Self) -> Self {
        (self.inner, self.is_tunnelled) = (inner.outer, true);
        self.has_bad_inner = inner != Self { outer: inner.outer, ..Self::new() };
        self
    }

    /// Takes the frame out of its tunnel, and so matches only VXLAN. The other changes apply to that frame.
    pub const fn decapsulate(mut self) -> Self {
        (self.decapsulates, self.is_tunnelled) = (true, true);
        self
    }

    /// Removes the tag that [`vlan`](Self::vlan) matches.
    pub const fn pop_vlan(mut self) -> Self {
        self.pops_vlan = true;
        self
    }

    /// Changes header fields. A rule that sets an IP address or a port matches no fragment.
    pub const fn rewrite(mut self, rewrite: Rewrite) -> Self {
        self.rewrite = rewrite;
        self
    }

    /// Adds an 802.1Q tag with this id and priority, before any other. It needs
    /// [`source_vport`](Self::source_vport), since the card tags frames from the wire in another way.
    pub const fn push_vlan(mut self, id: u16, priority: u8) -> Self {
        self.pushed_vlan = Some((id, priority));
        self
    }

    /// The UDP port that the card must know as VXLAN's.
    pub(super) fn vxlan_port(&self) -> Option<u16> {
        self.is_tunnelled.then_some(self.outer.destination_port.unwrap_or(STANDARD_PORT))
    }

    /// Those of the frame that is left to change.
    pub(super) fn kept_headers(&self) -> &HeaderTests {
        if self.decapsulates { &self.inner } else { &self.outer }
    }

    /// Outer and inner, with all that the rest of the rule implies.
    fn tests(&self) -> [HeaderTests; 2] {
        let (mut outer, mut inner) = (self.outer, self.inner);
        if let Some(port) = self.vxlan_port() {
            (outer.protocol, outer.destination_port) = (Some(UDP), Some(port));
        }
        if self.rewrite.needs_whole_packets() {
            if self.decapsulates { &mut inner } else { &mut outer }.fragment.get_or_insert(false);
        }
        [outer, inner]
    }

    fn changes_frames(&self) -> bool {
        self.decapsulates || self.pops_vlan || self.pushed_vlan.is_some() || !self.rewrite.is_empty()
    }

    /// Refuses a rule that cannot mean what it says.
    pub(super) fn check(&self, outlet: &Outlet) -> Result<(), Error> {
        Error::check_range("a rule's priority", self.priority.into(), 0, Self::HIGHEST_PRIORITY.into())?;
        Error::check_range("a rule's tag", self.tag.unwrap_or(1) as usize, 1, 0xff_ffff)?;
        Error::check_range("a VNI", self.vni.unwrap_or(0) as usize, 0, 0xff_ffff)?;
        Error::check_range("a VXLAN port", self.vxlan_port().unwrap_or(1).into(), 1, u16::MAX.into())?;
        let (id, priority) = self.pushed_vlan.unwrap_or_default();
        Error::check_range("a VLAN id", id.into(), 0, 4095)?;
        Error::check_range("a VLAN priority", priority.into(), 0, 7)?;
        self.tests().iter().try_for_each(HeaderTests::check)?;
        let has_tag = matches!(self.kept_headers().vlan, Some(Vlan::Id(_)));
        [
            (!self.has_bad_inner, "the rule for an inner frame can only test its headers"),
            (
                !self.is_tunnelled || self.outer.protocol.is_none_or(|it| it == UDP),
                "a rule on VXLAN must be for UDP",
            ),
            (!self.pops_vlan || has_tag, "a rule that pops a VLAN tag must match its id"),
            (
                !self.pops_vlan || !self.rewrite.changes_tag(),
                "a rule cannot both pop a VLAN tag and set its id",
            ),
            (
                !self.pops_vlan || self.pushed_vlan.is_none(),
                "a rule cannot both pop and push a VLAN tag: rewrite the id instead",
            ),
            (
                self.rewrite.is_empty() || !(outlet.is_mirrored() && outlet.leads_bare_to_wire()),
                "a rule that rewrites cannot mirror beside the wire, unless that is by a tunnel",
            ),
            (
                self.source_vport.is_some() || !outlet.leads_to_wire(),
                "a rule that leads to the wire must match a source vport",
            ),
            (!outlet.drops() || !self.changes_frames(), "a rule that drops frames cannot change them"),
            (self.tag.is_none() || !outlet.is_in_switch(), "a rule in the e-switch cannot tag frames"),
        ]
        .into_iter()
        .try_for_each(|(sensible, reason)| Error::ensure(sensible, reason))?;
        self.rewrite.check(self.kept_headers())
    }

    /// Refuses a rule that this firmware cannot follow.
    pub(super) fn check_support(&self, tables: &FlowTableCapabilities) -> Result<(), Error> {
        let fields = tables.ft_field_support();
        [
            (self.counted, tables.flow_counter(), "counting a rule's frames (flow_counter)"),
            (
                self.source_vport.is_some(),
                fields.source_eswitch_port(),
                "rules on the source vport (source_eswitch_port)",
            ),
            (self.vni.is_some(), fields.outer_vxlan_vni(), "rules on the VNI (outer_vxlan_vni)"),
            (self.decapsulates, tables.decap(), "decapsulation in these tables (decap)"),
            (self.pops_vlan, tables.pop_vlan(), "popping VLAN tags in these tables (pop_vlan)"),
            (self.pushed_vlan.is_some(), tables.push_vlan(), "pushing VLAN tags in these tables (push_vlan)"),
        ]
        .into_iter()
        .try_for_each(|(used, present, feature)| Error::require(present || !used, feature))?;
        let [outer, inner] = self.tests();
        outer.check_support(tables, false)?;
        inner.check_support(tables, true)?;
        self.rewrite.check_support(self.kept_headers(), tables)?;
        Error::ensure(
            self.pushed_vlan.is_none() || self.source_vport.is_some(),
            "a rule that pushes a VLAN tag must match a source vport",
        )
    }

    /// The mask, and the values under it.
    pub(super) fn matching(&self) -> (Fields, Fields) {
        let ([outer, inner], mut mask, mut value) = (self.tests(), Fields::ZERO, Fields::ZERO);
        outer.describe(&mut mask.outer, &mut value.outer);
        inner.describe(&mut mask.inner, &mut value.inner);
        (mask.source_vport, value.source_vport) =
            self.source_vport.map_or((0, 0), |vport| (!0, vport.number()));
        (mask.vni, value.vni) = self.vni.map_or((0, 0), |vni| (!0, vni));
        (mask, value)
    }
}

/// Flags of a TCP header. Join them with `|`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct TcpFlags(pub u8);

impl TcpFlags {
    /// No flag.
    pub const NONE: Self = Self(0);
    /// The sender has no more data.
    pub const FIN: Self = Self(0x01);
    /// The start of a connection.
    pub const SYN: Self = Self(0x02);
    /// A reset.
    pub const RST: Self = Self(0x04);
    /// Push.
    pub const PSH: Self = Self(0x08);
    /// An acknowledgement.
    pub const ACK: Self = Self(0x10);
}

impl BitOr for TcpFlags {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
