//! The way to a peer, as a connection and a datagram each describe it to the card.

use mlx_regs::address::{AddressPath, AddressVector};

use crate::Error;
use crate::rdma::address::{PORT, Source};
use crate::rdma::{Endpoint, RdmaError};

const LARGEST_FLOW_LABEL: u32 = 0xf_ffff;
/// The first UDP source port of RoCE. The fourteen bits below it spread flows over a network's links.
const FIRST_SOURCE_PORT: u16 = 0xc000;

/// A peer, and how packets to it are marked. An [`Endpoint`] converts into a path with no marks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[must_use]
pub struct Path {
    pub(crate) peer: Endpoint,
    traffic_class: u16,
    service_level: u8,
    hop_limit: u8,
    flow_label: u32,
    global: bool,
    source_lid: Option<u16>,
    /// InfiniBand's code for the rate of the slowest link, or 0.
    pub(crate) rate: u8,
    pub(crate) patience: Patience,
    /// Whether the MAC address is known to be the next hop's, and not just the peer's own.
    pub(crate) is_resolved: bool,
}

/// What a path and its peer ask of a reliable queue pair, in the card's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub(crate) struct Patience {
    pub(crate) timeout: u8,
    pub(crate) retries: Option<u8>,
    pub(crate) receiver_retries: Option<u8>,
}

impl Patience {
    pub(crate) const NONE: Self = Self { timeout: 0, retries: None, receiver_retries: None };
}

impl Path {
    /// To `peer`, with a hop limit of 64.
    pub const fn to(peer: Endpoint) -> Self {
        Self {
            peer,
            traffic_class: 0,
            service_level: 0,
            hop_limit: 64,
            flow_label: 0,
            global: false,
            source_lid: None,
            rate: 0,
            patience: Patience::NONE,
            is_resolved: false,
        }
    }

    /// The traffic class of the IP or global route header.
    pub const fn traffic_class(mut self, class: u8) -> Self {
        self.traffic_class = class as u16;
        self
    }

    /// The upper six bits of the traffic class.
    pub const fn dscp(mut self, point: u8) -> Self {
        self.traffic_class = (point as u16) << 2;
        self
    }

    /// The service level, up to 15, on InfiniBand; the priority, up to 7, on RoCE.
    #[doc(alias = "SL")]
    pub const fn service_level(mut self, level: u8) -> Self {
        self.service_level = level;
        self
    }

    /// How many routers a packet may pass.
    pub const fn hop_limit(mut self, hops: u8) -> Self {
        self.hop_limit = hops;
        self
    }

    /// The 20-bit flow label, from which RoCE also takes its UDP source port, on every card that leaves
    /// that to its driver (`sw_r_roce_src_udp_port`).
    pub const fn flow_label(mut self, label: u32) -> Self {
        self.flow_label = label;
        self
    }

    /// On InfiniBand, adds a global route header. Multicast always has one.
    #[doc(alias = "GRH")]
    pub const fn global(mut self, global: bool) -> Self {
        self.global = global;
        self
    }

    /// On InfiniBand, which of the port's [LIDs](crate::rdma::LocalAddress::lids) packets come from, and so
    /// where the peer's go. The default is the first.
    #[doc(alias = "src_path_bits")]
    pub const fn source_lid(mut self, lid: u16) -> Self {
        self.source_lid = Some(lid);
        self
    }

    /// The endpoint at its end.
    pub const fn peer(&self) -> Endpoint {
        self.peer
    }

    /// Keeps only the low bits of the source LID, as Linux does: the port may have another LID than when `source` was read.
    pub(crate) fn with_path_bits_only(mut self, source: &Source) -> Self {
        self.source_lid = self.source_lid.map(|lid| source.lid | lid & ((1 << source.lmc) - 1));
        self
    }

    /// The low bits of the source LID.
    fn path_bits(&self, source: &Source) -> Result<u8, RdmaError> {
        let bits = self.source_lid.map_or(0, |lid| lid ^ source.lid);
        RdmaError::check_address(bits >> source.lmc == 0, "the source LID is not one of the port's")?;
        Ok(bits as u8)
    }

    /// Checks all that the card would cut to size or send nowhere, and says whether the path is global.
    fn check(&self, source: &Source) -> Result<bool, Error> {
        const FIRST_MULTICAST_LID: u16 = 0xc000;
        let (peer, ip) = (&self.peer, self.peer.gid.ip());
        let multicast = peer.queue_pair == Endpoint::MULTICAST;
        let global = self.global || source.global || multicast;
        Error::check_range("the peer's queue pair", peer.queue_pair as usize, 0, 0xff_ffff)?;
        Error::check_range("a DSCP", usize::from(self.traffic_class >> 2), 0, 63)?;
        Error::check_range(
            "a service level",
            self.service_level.into(),
            0,
            if source.roce { 7 } else { 15 },
        )?;
        Error::check_range("a flow label", self.flow_label as usize, 0, LARGEST_FLOW_LABEL as usize)?;
        if global {
            RdmaError::check_address(!ip.is_unspecified(), "the peer has no GID")?;
            RdmaError::check_address(
                ip.is_multicast() == multicast,
                "a group's GID goes with multicast only",
            )?;
        }
        if source.roce {
            RdmaError::check_address(peer.mac.is_unicast() || multicast, "the peer has no MAC address")?;
            RdmaError::check_address(
                ip.is_ipv4() == source.gid.ip().is_ipv4(),
                "one side is IPv4, the other IPv6",
            )?;
        } else {
            RdmaError::check_address(peer.lid != 0, "the peer has no LID")?;
            // A directed route goes to the last LID.
            let is_directed = (peer.lid, peer.queue_pair) == (u16::MAX, 0);
            RdmaError::check_address(
                (peer.lid >= FIRST_MULTICAST_LID) == multicast || is_directed,
                "a group's LID goes with multicast only",
            )?;
        }
        Ok(global)
    }

    /// The card's code for the path's rate, or 0 for the port's own if it cannot keep to that.
    fn rate_limit(&self, source: &Source) -> u8 {
        // Source: Linux 6.12, `ib_rate` and `ib_to_mlx5_rate_map`.
        let code = match self.rate {
            2..=10 => self.rate + 5,
            12 => 1,
            15 => 2,
            16 => 3,
            17 => 4,
            20 => 5,
            21 => 6,
            _ => 0,
        };
        if source.rates >> code & 1 != 0 { code } else { 0 }
    }

    /// The path of a connection from queue pair `own`.
    pub(crate) fn connection(&self, source: &Source, own: u32) -> Result<AddressPath, Error> {
        RdmaError::check_address(
            self.peer.queue_pair != Endpoint::MULTICAST,
            "a group cannot be connected to",
        )?;
        let mut path = AddressPath::ZERO;
        if self.check(source)? {
            path.set_src_addr_index(source.gid_index).set_hop_limit(self.hop_limit).set_grh(!source.roce);
            *path.set_tclass(self.traffic_class as u8).set_flow_label(self.flow_label).rgid_rip_mut() =
                self.peer.gid.0;
        }
        if source.roce {
            let [a, b, low @ ..] = self.peer.mac.0;
            // Both sides arrive at the same label, and so at the same links.
            let product = u64::from(own) * u64::from(self.peer.queue_pair);
            let folded = product ^ product >> 20;
            let label = if self.flow_label == 0 { (folded ^ folded >> 40) as u32 } else { self.flow_label };
            path.set_rmac_47_32(u16::from_be_bytes([a, b])).set_rmac_31_0(u32::from_be_bytes(low));
            path.set_udp_sport(source_port(label)).set_eth_prio(self.service_level);
            path.set_dscp(self.traffic_class as u8 >> 2);
        } else {
            path.set_mlid(self.path_bits(source)?).set_rlid(self.peer.lid).set_sl(self.service_level);
        }
        Ok(*path.set_vhca_port_num(PORT).set_stat_rate(self.rate_limit(source)))
    }

    pub(crate) fn destination(&self, source: &Source) -> Result<DatagramAddress, Error> {
        const ECN_CAPABLE: u8 = 0b10;
        let mut vector = AddressVector::ZERO;
        vector.set_extended(true).set_destination_qp(self.peer.queue_pair).set_qkey(self.peer.queue_key);
        if self.check(source)? {
            // RoCE always has that header, and rdma-core says that the bit is reserved there.
            vector.set_grh(!source.roce).set_src_addr_index(source.gid_index).set_flow_label(self.flow_label);
            *vector.set_hop_limit(self.hop_limit).set_tclass(self.traffic_class as u8).rgid_mut() =
                self.peer.gid.0;
        }
        if source.roce {
            vector.set_udp_sport(source_port(self.flow_label)).set_sl(self.service_level << 1);
            *vector.set_tclass(vector.tclass() | ECN_CAPABLE).rmac_mut() = self.peer.mac.0;
        } else {
            vector.set_mlid(self.path_bits(source)?).set_rlid(self.peer.lid).set_sl(self.service_level);
        }
        Ok(DatagramAddress(*vector.set_stat_rate(self.rate_limit(source))))
    }
}

fn source_port(flow_label: u32) -> u16 {
    let label = flow_label & LARGEST_FLOW_LABEL;
    (label & 0x3fff ^ label >> 14) as u16 | FIRST_SOURCE_PORT
}

impl From<Endpoint> for Path {
    fn from(peer: Endpoint) -> Self {
        Self::to(peer)
    }
}

/// Where datagrams go. It comes from [`QueuePair::destination`](crate::rdma::QueuePair::destination), and serves
/// every queue pair with the same [`LocalAddress`](crate::rdma::LocalAddress).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[doc(alias = "AH")]
pub struct DatagramAddress(pub(crate) AddressVector);

impl DatagramAddress {
    /// The same way, to the queue pair with that QPN and Q_Key.
    #[inline]
    #[must_use]
    pub fn to(mut self, queue_pair: u32, queue_key: u32) -> Self {
        self.0.set_destination_qp(queue_pair).set_qkey(queue_key);
        self
    }
}
