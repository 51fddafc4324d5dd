//! The way to a port or a group, as the subnet administrator describes it.

use core::net::IpAddr;

use mlx_regs::management::{MemberRecord, PathRecord};

use super::addresses::DEFAULT_PARTITION;
use super::read;
use crate::rdma::{Endpoint, Gid, Origin, Path, SourceAddress};
use crate::{Error, MacAddress};

/// The bytes that an MTU's code stands for. Its top two bits are a selector.
pub(super) fn mtu_bytes(code: u8) -> Option<u16> {
    (1..=5).contains(&(code & 0x3f)).then(|| 128 << (code & 0x3f))
}

/// The code of the time to wait for an acknowledgement: a packet's lifetime each way, and the peer's delay.
///
/// Each code doubles the time, so the lesser part counts only if it is at least half of the greater.
pub(super) fn timeout(lifetime: u8, delay: u8) -> u8 {
    let both_ways = lifetime + 1;
    (both_ways.max(delay) + u8::from(both_ways.abs_diff(delay) <= 1)).min(31)
}

fn checked_mtu(code: u8) -> Result<u16, Error> {
    mtu_bytes(code).ok_or(Error::Implausible { what: "the MTU of a path", value: code.into() })
}

/// How to reach another port, whichever of its queue pairs is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct Route {
    /// The port's global address.
    pub gid: Gid,
    /// On InfiniBand, its local address.
    pub lid: u16,
    /// On InfiniBand, the LID of this port that packets come from, or 0 for its first.
    pub source_lid: u16,
    /// The key of its partition, with the top bit set.
    #[doc(alias = "P_Key")]
    pub partition: u16,
    /// On RoCE, where frames go. If it is zero, the connection manager finds out.
    pub mac: MacAddress,
    /// The most payload in a packet, all the way.
    pub mtu: u16,
    /// The service level, or on RoCE the priority.
    pub service_level: u8,
    /// The traffic class.
    pub traffic_class: u8,
    /// The flow label.
    pub flow_label: u32,
    /// How many routers a packet may pass. On InfiniBand, more than 1 means that it needs a global route header.
    pub hop_limit: u8,
    /// The code of the slowest link's rate, or 0. A card that can keep to it does.
    pub(super) rate: u8,
    /// The code of the longest time that a packet is under way.
    pub(super) lifetime: u8,
}

impl Route {
    /// To the RoCE port with that address, whose neighbour the connection manager is to find.
    pub fn to_ip(ip: IpAddr) -> Self {
        Self::roce(ip, MacAddress([0; 6]))
    }

    pub(super) fn unknown() -> Self {
        Self::to_ip(core::net::Ipv6Addr::UNSPECIFIED.into())
    }

    /// The way back to the sender of a datagram that came to `own`, at the LID with those low bits.
    pub(super) fn back_to(origin: &Origin, own: &SourceAddress, path_bits: u8) -> Self {
        let path_bits = u16::from(path_bits) & ((1 << own.lmc) - 1);
        Self {
            gid: origin.gid.unwrap_or_default(),
            lid: origin.lid,
            source_lid: if path_bits == 0 { 0 } else { own.lid | path_bits },
            partition: own.partition,
            mtu: own.mtu,
            service_level: origin.service_level,
            hop_limit: if origin.gid.is_some() { 64 } else { 0 },
            ..Self::unknown()
        }
    }

    /// To the RoCE port with that address. `mac` is its own, or a router's.
    pub fn roce(ip: IpAddr, mac: MacAddress) -> Self {
        // Nobody tells the lifetime. Linux assumes this, 268 ms.
        let (gid, mtu, hop_limit, lifetime) = (ip.into(), 4096, 64, 16);
        Self {
            gid,
            lid: 0,
            source_lid: 0,
            partition: DEFAULT_PARTITION,
            mac,
            mtu,
            service_level: 0,
            traffic_class: 0,
            flow_label: 0,
            hop_limit,
            rate: 0,
            lifetime,
        }
    }

    /// The path to one of that port's queue pairs. This fills in the addresses of `peer`, and limits its MTU.
    /// A reliable queue pair waits on it for as long as a packet may take there and back.
    pub fn to(&self, mut peer: Endpoint) -> Path {
        (peer.gid, peer.lid, peer.mac, peer.mtu) = (self.gid, self.lid, self.mac, peer.mtu.min(self.mtu));
        let mut path = Path::to(peer).service_level(self.service_level).traffic_class(self.traffic_class);
        (path.rate, path.patience.timeout) = (self.rate, timeout(self.lifetime, self.lifetime));
        path.is_resolved = self.mac.is_unicast();
        path = if self.source_lid == 0 { path } else { path.source_lid(self.source_lid) };
        path.flow_label(self.flow_label).hop_limit(self.hop_limit).global(self.hop_limit > 1)
    }

    /// The same as [`of`](Self::of), from the very LID that the record names.
    pub(super) fn between_lids(data: &[u8]) -> Result<Self, Error> {
        Ok(Self { source_lid: read::<PathRecord>(data).slid(), ..Self::of(data)? })
    }

    pub(super) fn of(data: &[u8]) -> Result<Self, Error> {
        let record: PathRecord = read(data);
        Ok(Self {
            gid: Gid(*record.dgid()),
            lid: record.dlid(),
            source_lid: 0,
            partition: record.pkey() | 0x8000,
            mac: MacAddress([0; 6]),
            mtu: checked_mtu(record.mtu())?,
            service_level: record.sl(),
            traffic_class: record.tclass(),
            flow_label: record.flow_label(),
            hop_limit: record.hop_limit(),
            rate: record.rate() & 0x3f,
            lifetime: record.pkt_life() & 0x3f,
        })
    }
}

/// A multicast group that the port has joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Group(pub(super) MemberRecord);

impl Group {
    /// Its address, which [`Device::join_multicast`](crate::Device::join_multicast) takes.
    pub fn gid(&self) -> Gid {
        Gid(*self.0.mgid())
    }

    /// What its datagrams carry, and so the key of a queue pair that is to receive them.
    pub fn queue_key(&self) -> u32 {
        self.0.qkey()
    }

    /// The longest datagram.
    pub fn mtu(&self) -> usize {
        mtu_bytes(self.0.mtu()).unwrap_or(0).into()
    }

    /// The path to its members.
    pub fn path(&self) -> Path {
        let path = Path::to(Endpoint::multicast(self.gid(), self.0.mlid(), self.queue_key()));
        let mut path = path.service_level(self.0.sl()).traffic_class(self.0.tclass());
        path.rate = self.0.rate() & 0x3f;
        path.flow_label(self.0.flow_label()).hop_limit(self.0.hop_limit())
    }

    pub(super) fn of(data: &[u8]) -> Result<Self, Error> {
        let record: MemberRecord = read(data);
        checked_mtu(record.mtu()).map(|_| Self(record))
    }
}
