//! The table of RoCE addresses, multicast groups, and the route that an address stands for.

use mlx_regs::Status;
use mlx_regs::address::{
    AddressPath, AddressVector, QueryRoceAddress, RoceAddress, RoceNetwork, RoceVersion, SetRoceAddress,
};
use mlx_regs::queue_pair::{AttachToGroup, DetachFromGroup, Service};

use super::network::{Global, Link, Route, is_ipv4, is_multicast};
use crate::firmware::{Call, Outcome, Refusal, ensure, existing, refuse};
use crate::model::Model;

const VLAN_MASK: u16 = 0xfff;

fn mac(high: u16, low: u32) -> [u8; 6] {
    let ([a, b], [c, d, e, f]) = (high.to_be_bytes(), low.to_be_bytes());
    [a, b, c, d, e, f]
}

fn source_mac(address: &RoceAddress) -> [u8; 6] {
    mac(address.source_mac_47_32(), address.source_mac_31_0())
}

/// A datagram's destination, in the form that a connected queue pair keeps its peer's.
pub(super) fn path_of(vector: &AddressVector) -> AddressPath {
    let ([a, b, c, d, e, f], mut path) = (*vector.rmac(), AddressPath::ZERO);
    path.set_rmac_47_32(u16::from_be_bytes([a, b])).set_rmac_31_0(u32::from_be_bytes([c, d, e, f]));
    path.set_rlid(vector.rlid()).set_mlid(vector.mlid()).set_udp_sport(vector.udp_sport());
    path.set_sl(vector.sl()).set_eth_prio(vector.sl() >> 1);
    path.set_grh(vector.grh()).set_src_addr_index(vector.src_addr_index()).set_hop_limit(vector.hop_limit());
    path.set_tclass(vector.tclass()).set_dscp(vector.tclass() >> 2).set_flow_label(vector.flow_label());
    *path.rgid_rip_mut() = *vector.rgid();
    path
}

impl Model {
    fn roce_entry(&self, index: u16, port: u8) -> Outcome {
        if !self.function.capabilities.general().roce() {
            return refuse(Status::BAD_OPCODE, "the function has no RoCE");
        }
        ensure(
            index < self.function.capabilities.roce.roce_address_table_size() && port <= 1,
            "the table has no such entry",
        )
    }

    pub(crate) fn set_roce_address(&mut self, call: Call<SetRoceAddress>) -> Outcome {
        let (index, address) = (call.input.roce_address_index(), *call.input.roce_address());
        self.roce_entry(index, call.input.vhca_port_num())?;
        // These two syndromes are those of public reports.
        let seen = |syndrome| move |refusal: Refusal| refusal.with_syndrome(syndrome);
        ensure(address.roce_version() <= RoceVersion::V2, "the function lacks this version of RoCE")
            .map_err(seen(0x12_822d))?;
        ensure(source_mac(&address)[0] & 1 == 0, "the source is a multicast address")
            .map_err(seen(0x6_3c66))?;
        let (table, gid) = (&mut self.function.objects.rdma.addresses, address.source_l3_address());
        if *gid == [0; 16] {
            table.remove(&index);
            return Ok(());
        }
        let network = if is_ipv4(gid) { RoceNetwork::IPV4 } else { RoceNetwork::IPV6 };
        let fitting = address.roce_version() == RoceVersion::V2 && address.roce_l3_type() == network;
        // In switchdev mode Linux enters a link-local address as IPv4, with no MAC address (`rdma.c`).
        let fitting = fitting || source_mac(&address) == [0; 6];
        ensure(fitting || address.roce_version() == RoceVersion::V1, "the address is not of the kind named")?;
        table.insert(index, address);
        Ok(())
    }

    pub(crate) fn query_roce_address(&mut self, call: Call<QueryRoceAddress>) -> Outcome {
        self.roce_entry(call.input.roce_address_index(), call.input.vhca_port_num())?;
        let address = self.function.objects.rdma.addresses.get(&call.input.roce_address_index());
        *call.reply.roce_address_mut() = address.copied().unwrap_or(RoceAddress::ZERO);
        Ok(())
    }

    /// The headers of packets that take `path`, or why there can be none.
    pub(super) fn route(&self, path: &AddressPath) -> Result<Route, &'static str> {
        let global = |source, class| Global {
            source,
            destination: *path.rgid_rip(),
            class,
            flow: path.flow_label(),
            hops: path.hop_limit(),
        };
        if let Some(port) = &self.infiniband {
            let source = path.grh().then(|| port.gid(path.src_addr_index().into()));
            let source =
                source.map(|gid| gid.ok_or("the port has no GID at the source index")).transpose()?;
            let link = Link::Infiniband {
                source: port.lid() | port.path_bits(path.mlid().into()),
                destination: path.rlid(),
                lane: 0,
                level: path.sl(),
            };
            let route = Route { link, global: source.map(|source| global(source, path.tclass())) };
            return if path.rlid() == 0 { Err("the destination LID is zero") } else { Ok(route) };
        }

        let rdma = &self.function.objects.rdma;
        if !self.function.vport.context.roce_en() {
            return Err("RoCE is not enabled in the virtual port");
        }
        let own = rdma.addresses.get(&path.src_addr_index().into()).ok_or("the source address is not set")?;
        let (source, over_ip) = (*own.source_l3_address(), own.roce_version() == RoceVersion::V2);
        if over_ip && is_ipv4(&source) != is_ipv4(path.rgid_rip()) {
            return Err("the source and the destination are of different IP versions");
        }
        // Neither Linux nor rdma-core ever names a lower one.
        let least = self.function.capabilities.roce.r_roce_min_src_udp_port();
        if over_ip && path.udp_sport() < least {
            return Err("the UDP source port is below r_roce_min_src_udp_port");
        }
        let port = if self.function.capabilities.chooses_source_ports() { least } else { path.udp_sport() };
        let link = Link::Ethernet {
            source: source_mac(own),
            destination: mac(path.rmac_47_32(), path.rmac_31_0()),
            tag: own.vlan_valid().then(|| u16::from(path.eth_prio()) << 13 | own.vlan_id()),
            udp_port: over_ip.then_some(port),
        };
        let class =
            if over_ip { path.dscp() << 2 | rdma.congestion.mark(path.eth_prio()) } else { path.tclass() };
        Ok(Route { link, global: Some(global(source, class)) })
    }

    /// Whether a unicast packet is addressed to this port at the link layer.
    pub(super) fn is_own_link(&self, route: &Route) -> bool {
        match route.link {
            Link::Infiniband { destination, .. } => {
                self.infiniband.as_ref().is_some_and(|port| port.managed.has_lid(destination))
            }
            Link::Ethernet { destination, .. } => {
                self.function.objects.rdma.addresses.values().any(|own| source_mac(own) == destination)
            }
        }
    }

    /// Whether a unicast packet is addressed to this port at every layer.
    pub(super) fn is_own_address(&self, route: &Route) -> bool {
        let gid = route.global.map(|global| global.destination);
        match route.link {
            Link::Infiniband { .. } => {
                self.is_own_link(route)
                    && (gid.is_none() || gid == self.infiniband.as_ref().and_then(|port| port.gid(0)))
            }
            Link::Ethernet { destination, tag, udp_port, .. } => {
                self.function.objects.rdma.addresses.values().any(|own| {
                    Some(*own.source_l3_address()) == gid
                        && source_mac(own) == destination
                        && (own.roce_version() == RoceVersion::V2) == udp_port.is_some()
                        && tag.unwrap_or(0) & VLAN_MASK == if own.vlan_valid() { own.vlan_id() } else { 0 }
                })
            }
        }
    }

    pub(crate) fn attach_to_group(&mut self, call: Call<AttachToGroup>) -> Outcome {
        let (number, gid, rdma) =
            (call.input.qpn(), call.input.multicast_gid(), &mut self.function.objects.rdma);
        let service = existing(rdma.pairs.get(&number))?.context.st();
        ensure(service == Service::DATAGRAM, "only a datagram queue pair can join a group")?;
        ensure(is_multicast(gid), "the GID is not a multicast address")?;
        let members = rdma.groups.entry(*gid).or_default();
        let most = self.function.capabilities.general().max_qp_mcg() as usize;
        if members.len() >= most && !members.contains(&number) {
            return refuse(Status::LIMIT_EXCEEDED, "the group is full");
        }
        members.insert(number);
        Ok(())
    }

    pub(crate) fn detach_from_group(&mut self, call: Call<DetachFromGroup>) -> Outcome {
        let groups = &mut self.function.objects.rdma.groups;
        existing(
            groups.get_mut(call.input.multicast_gid()).and_then(|members| members.take(&call.input.qpn())),
        )?;
        groups.retain(|_, members| !members.is_empty());
        Ok(())
    }
}
