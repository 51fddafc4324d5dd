//! Switches and hosts with management agents, which answer directed routes.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use mlx_fabric::layouts::{Attribute, MadStatus, ManagementClass, Method, NodeInfo, NodeType};
use mlx_fabric::layouts::{PortInfo, SubnetPacket, SwitchInfo};
use mlx_fabric::{Address, Mad};
use mlx_regs::infiniband::LogicalState as State;
use zerocopy::{FromBytes, IntoBytes, transmute};

/// A node's index and a port's number.
pub(crate) type End = (usize, u8);

#[derive(Clone)]
pub(crate) struct Node {
    pub(crate) guid: u64,
    pub(crate) name: Vec<u8>,
    pub(crate) switch: Option<SwitchInfo>,
    pub(crate) is_router: bool,
    /// The symbol errors of each of its ports.
    pub(crate) errors: u16,
    /// What has been set of congestion control, by attribute and modifier.
    pub(crate) congestion: BTreeMap<(Attribute, u32), Vec<u8>>,
    /// By port number. A host has only port 1.
    pub(crate) ports: Vec<PortInfo>,
    /// What has been set, by attribute and modifier.
    pub(crate) tables: BTreeMap<(Attribute, u32), [u8; 64]>,
    /// It does not answer about these.
    pub(crate) ignores: Vec<Attribute>,
    /// It refuses to have these set.
    pub(crate) refuses: Vec<Attribute>,
    pub(crate) inbox: VecDeque<(Address, Mad)>,
}

impl Node {
    pub(crate) fn end_port(&mut self) -> &mut PortInfo {
        &mut self.ports[usize::from(self.switch.is_none())]
    }

    pub(crate) fn lid(&self) -> u16 {
        self.lids().start
    }

    pub(crate) fn lids(&self) -> Range<u16> {
        let port = &self.ports[usize::from(self.switch.is_none())];
        port.lid()..port.lid().saturating_add(1 << port.lmc())
    }

    /// A block of a table. At power-on, a port is a full member of the default partition.
    fn block(&self, attribute: Attribute, modifier: u32) -> [u8; 64] {
        let mut blank = [0; 64];
        if (attribute, modifier) == (Attribute::PARTITION_TABLE, 0) {
            blank[..2].fill(0xff);
        }
        self.tables.get(&(attribute, modifier)).copied().unwrap_or(blank)
    }

    /// The P_Keys of the port with the LID, which is 0 here, or of a switch's other port.
    pub(crate) fn keys(&self, port: u8) -> Vec<u16> {
        let blocks =
            [0, 1].map(|block| self.block(Attribute::PARTITION_TABLE, u32::from(port) << 16 | block));
        let keys = blocks.as_flattened().as_chunks().0.iter().map(|&key| u16::from_be_bytes(key));
        keys.filter(|&key| key != 0).collect()
    }

    pub(crate) fn set_keys(&mut self, port: u8, keys: &[u16]) {
        let mut blocks = [[0; 64]; 2];
        let places = blocks.as_flattened_mut().as_chunks_mut().0;
        places.iter_mut().zip(keys).for_each(|(place, key)| *place = key.to_be_bytes());
        for (block, keys) in (0..).zip(blocks) {
            self.tables.insert((Attribute::PARTITION_TABLE, u32::from(port) << 16 | block), keys);
        }
    }
}

#[derive(Default)]
pub(crate) struct Fabric {
    pub(crate) nodes: Vec<Node>,
    pub(crate) cables: BTreeMap<End, End>,
    /// Every Set that an agent took.
    pub(crate) writes: Vec<(usize, Attribute, u32)>,
    /// How many packets of one burst a switch holds, if not all. It drops the rest.
    pub(crate) switch_holds: Option<usize>,
}

impl Fabric {
    fn add(&mut self, ports: usize, switch: Option<SwitchInfo>) -> usize {
        let index = self.nodes.len();
        let mut port = PortInfo::ZERO;
        port.set_port_state(State::DOWN).set_mtu_cap(4).set_vl_cap(4).set_op_vls(1).set_has_sl_map(true);
        port.set_link_width_active(2).set_link_speed_active(4).set_has_client_rereg(true);
        port.set_vl_arb_low_cap(8).set_vl_arb_high_cap(8).set_guid_cap(8);
        self.nodes.push(Node {
            guid: 0x1000 + index as u64,
            name: format!("node{index}").into(),
            switch,
            is_router: false,
            errors: 0,
            congestion: BTreeMap::new(),
            ports: vec![port; ports + 1],
            tables: BTreeMap::new(),
            ignores: Vec::new(),
            refuses: Vec::new(),
            inbox: VecDeque::new(),
        });
        index
    }

    pub(crate) fn add_switch(&mut self, hosts: usize) -> usize {
        let mut info = SwitchInfo::ZERO;
        let switch = self.add(18, Some(*info.set_lin_cap(0xc000).set_mcast_cap(64).set_enforce_cap(32)));
        (0..hosts).for_each(|_| _ = self.add_host(Some(switch)));
        switch
    }

    pub(crate) fn add_host(&mut self, to: Option<usize>) -> usize {
        let host = self.add(1, None);
        to.into_iter().for_each(|to| self.link(host, to));
        host
    }

    /// Undoes the M_Keys that a manager has written back from replies that lied.
    pub(crate) fn unlock(&mut self) {
        self.nodes.iter_mut().for_each(|node| _ = node.end_port().set_mkey_protect(0));
    }

    pub(crate) fn hosts(&self) -> Vec<usize> {
        (0..self.nodes.len()).filter(|&node| self.nodes[node].switch.is_none()).collect()
    }

    /// Cables the lowest free ports.
    pub(crate) fn link(&mut self, one: usize, other: usize) {
        let free = |node, taken| {
            (1..).map(|port| (node, port)).find(|end| !self.cables.contains_key(end) && *end != taken)
        };
        let first = free(one, (0, 0)).unwrap();
        self.plug((first, free(other, first).unwrap()));
    }

    pub(crate) fn plug(&mut self, (one, other): (End, End)) {
        self.cables.extend([(one, other), (other, one)]);
        [one, other].into_iter().for_each(|end| self.change(end, State::INIT));
    }

    pub(crate) fn unplug(&mut self, end: End) -> (End, End) {
        let other = self.cables.remove(&end).unwrap();
        self.cables.remove(&other);
        [end, other].into_iter().for_each(|end| self.change(end, State::DOWN));
        (end, other)
    }

    /// Unplugs a node and makes it forget its LID and tables.
    pub(crate) fn power_off(&mut self, node: usize) -> Vec<(End, End)> {
        let ends: Vec<End> = self.cables.keys().copied().filter(|end| end.0 == node).collect();
        self.nodes[node].tables.clear();
        self.nodes[node].congestion.clear();
        self.nodes[node].end_port().set_mkey(0).set_mkey_protect(0);
        self.nodes[node].end_port().set_lid(0).set_lmc(0).set_sm_lid(0).set_gid_prefix(0xfe80 << 48);
        ends.into_iter().map(|end| self.unplug(end)).collect()
    }

    fn change(&mut self, (node, port): End, state: State) {
        self.nodes[node].ports[usize::from(port)].set_port_state(state);
        self.nodes[node].switch.iter_mut().for_each(|info| _ = info.set_state_change(true));
    }

    /// Carries a directed packet from a node. Packets between managers go to the other's inbox, with
    /// the sender's index in the top of their identifier.
    pub(crate) fn carry(&mut self, from: usize, mut packet: SubnetPacket) -> Option<SubnetPacket> {
        assert_eq!((packet.mgmt_class(), packet.hop_ptr()), (ManagementClass::DIRECTED, 0));
        if packet.returning() {
            let asker = self.nodes.get_mut((packet.tid() >> 32) as usize)?;
            asker.inbox.push_back((Address::DIRECTED, transmute!(packet)));
            return None;
        }
        let mut at = (from, u8::from(self.nodes[from].switch.is_none()));
        for &port in &packet.initial_path()[1..=packet.hop_cnt().into()] {
            at = *self.cables.get(&(at.0, port))?;
        }
        packet.set_tid(packet.tid() | (from as u64) << 32);
        if packet.attr_id() == Attribute::MANAGER_INFO {
            self.nodes[at.0].inbox.push_back((Address::DIRECTED, transmute!(packet)));
            return None;
        } else if self.nodes[at.0].ignores.contains(&packet.attr_id()) {
            return None;
        }
        let port = *self.nodes[at.0].end_port();
        if ![0, packet.mkey()].contains(&port.mkey())
            && (packet.method() == Method::SET || port.mkey_protect() > 1)
        {
            return None;
        }
        let data = self.answer(at, &packet);
        packet.set_status(if data.is_some() { MadStatus::OK } else { MadStatus::BAD_FIELD });
        let data = data.unwrap_or_default();
        packet.data_mut()[..data.len()].copy_from_slice(&data);
        Some(*packet.set_returning(true).set_method(Method::GET_RESPONSE))
    }

    /// The reply of the agents of performance management and congestion control at a LID.
    pub(crate) fn consult(&mut self, lid: u16, mut mad: Mad) -> Option<Mad> {
        let request: SubnetPacket = transmute!(mad);
        let node = self.nodes.iter_mut().find(|node| node.lid() == lid)?;
        if request.mgmt_class() == ManagementClass::PERFORMANCE {
            mad[68..70].copy_from_slice(&node.errors.to_be_bytes());
        } else if node.refuses.contains(&Attribute::CLASS_PORT_INFO) {
            mad[5] = MadStatus::BAD_ATTRIBUTE.0 as u8;
        } else {
            node.congestion.insert((request.attr_id(), request.attr_mod()), mad[64..].into());
        }
        mad[3] = Method::GET_RESPONSE.0;
        Some(mad)
    }

    fn answer(&mut self, (index, entry): End, packet: &SubnetPacket) -> Option<Vec<u8>> {
        let (attribute, modifier, is_set) =
            (packet.attr_id(), packet.attr_mod(), packet.method() == Method::SET);
        if is_set && self.nodes[index].refuses.contains(&attribute) {
            return None;
        }
        self.writes.extend(is_set.then_some((index, attribute, modifier)));
        let is_restart =
            is_set && attribute == Attribute::PORT_INFO && packet.data()[32] & 15 == State::DOWN.0;
        if is_restart && self.cables.contains_key(&(index, modifier as u8)) {
            let cable = self.unplug((index, modifier as u8));
            self.plug(cable);
            return Some(self.nodes[index].ports[usize::from(modifier as u8)].as_bytes().into());
        }
        let node = &mut self.nodes[index];
        Some(match attribute {
            Attribute::NODE_DESCRIPTION => node.name.clone(),
            Attribute::NODE_INFO => {
                let mut info = NodeInfo::ZERO;
                let host = if node.is_router { NodeType::ROUTER } else { NodeType::ADAPTER };
                info.set_node_type(if node.switch.is_some() { NodeType::SWITCH } else { host });
                info.set_num_ports(node.ports.len() as u8 - 1)
                    .set_local_port_num(entry)
                    .set_partition_cap(64);
                info.set_node_guid(node.guid).set_port_guid(node.guid).as_bytes().into()
            }
            Attribute::SWITCH_INFO => {
                let (info, new) =
                    (node.switch.as_mut()?, SwitchInfo::read_from_prefix(packet.data()).unwrap().0);
                if is_set {
                    // It may claim to have MulticastFDBTop, but takes no new value.
                    (new.mcast_top() == info.mcast_top()).then_some(())?;
                    info.set_lin_top(new.lin_top()).set_life_time(new.life_time());
                    info.set_state_change(info.state_change() && !new.state_change());
                }
                info.as_bytes().into()
            }
            Attribute::PORT_INFO => {
                let (info, new): (_, PortInfo) =
                    (node.ports.get_mut(usize::from(modifier as u8))?, transmute!(*packet.data()));
                if is_set {
                    let state = if new.port_state().0 == 0 { info.port_state() } else { new.port_state() };
                    if new.port_state().0 != 0 && state.0 != info.port_state().0 + 1 {
                        return None;
                    }
                    info.set_port_state(state).set_lid(new.lid()).set_sm_lid(new.sm_lid());
                    info.set_gid_prefix(new.gid_prefix()).set_neighbor_mtu(new.neighbor_mtu());
                    info.set_op_vls(new.op_vls()).set_client_rereg(new.client_rereg());
                    info.set_lmc(new.lmc()).set_enforcement(new.enforcement()).set_mkey(new.mkey());
                    info.set_mkey_protect(new.mkey_protect()).set_mkey_lease_period(new.mkey_lease_period());
                    info.set_vl_high_limit(new.vl_high_limit()).set_hoq_lifetime(new.hoq_lifetime());
                    info.set_local_phy_errors(new.local_phy_errors());
                }
                let shows_key = info.mkey_protect() == 0 || info.mkey() == packet.mkey();
                { *info }.set_mkey(if shows_key { info.mkey() } else { 0 }).as_bytes().into()
            }
            _ => {
                node.tables.extend(is_set.then_some(((attribute, modifier), *packet.data())));
                node.block(attribute, modifier).into()
            }
        })
    }
}
