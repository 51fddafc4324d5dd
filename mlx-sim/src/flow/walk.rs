//! A frame's walk through the tables of one domain.

use mlx_regs::steering::FlowAction;
use zerocopy::IntoBytes;

use super::entries::{Actions, Target};
use super::{Domain, Flow, UPLINK, matching, reformat};
use crate::datapath::packet::{ADDRESS_BYTES, Headers, TAG_BYTES};
use crate::datapath::tunnel::Tunnels;
use crate::firmware::count;
use crate::model::Model;

/// Entries that ignore levels can send a frame round in a circle. It is dropped after this many tables.
const MOST_TABLES: usize = 4096;

/// A frame, with what the card knows about it.
#[derive(Clone)]
pub(crate) struct Packet {
    pub(crate) frame: Vec<u8>,
    pub(crate) source_port: u16,
    /// The send queue's number, or 0.
    pub(crate) source_queue: u32,
    /// `reg_c_0` to `reg_c_7`.
    pub(crate) registers: [u32; 8],
    pub(crate) tag: u32,
    /// Whether it has passed a termination table, which is how a frame leaves by the vport that it came from.
    pub(crate) terminated: bool,
}

impl Packet {
    pub(crate) fn new(frame: Vec<u8>, source_port: u16, source_queue: u32) -> Self {
        Self { frame, source_port, source_queue, registers: [0; 8], tag: 0, terminated: false }
    }
}

/// Where a copy of a frame leaves the tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Vport(u16),
    Interface(u32),
    /// On its way, as if there were no tables. Receive tables have no such way.
    Default,
}

impl Flow {
    /// The order is that of Linux's software steering (`dr_action.c`), whatever the order of the bits.
    fn transform(&self, actions: Actions, packet: &mut Packet, tunnels: &Tunnels) {
        if actions.has(FlowAction::DECAP) {
            reformat::decapsulate(&mut packet.frame, tunnels);
        }
        if actions.has(FlowAction::POP_VLAN) && Headers::parse(&packet.frame, true).tag.is_some() {
            packet.frame.drain(ADDRESS_BYTES..ADDRESS_BYTES + TAG_BYTES);
        }
        if actions.has(FlowAction::MODIFY_HEADER) {
            self.rewrites[&actions.rewrite].apply(packet);
        }
        if actions.has(FlowAction::PUSH_VLAN) {
            packet.frame.splice(ADDRESS_BYTES..ADDRESS_BYTES, actions.vlan.as_bytes().iter().copied());
        }
        if actions.has(FlowAction::REFORMAT) {
            reformat::encapsulate(&mut packet.frame, &self.reformats[&actions.reformat]);
        }
    }
}

impl Model {
    /// The copies that come out, in the order of the entries' destinations. None means that it was dropped.
    pub(crate) fn walk(&mut self, domain: Domain, packet: Packet) -> Vec<(Exit, Packet)> {
        let default =
            |packet| (!matches!(domain, Domain::Receive | Domain::Rdma)).then_some((Exit::Default, packet));
        if !self.has_root(domain) {
            return Vec::from_iter(default(packet));
        }
        let needs_termination =
            domain == Domain::Fdb && self.table_limits(domain.table_type()).termination_table();
        let (capabilities, flow) = (&self.function.capabilities, &mut self.function.objects.flow);
        let tunnels =
            Tunnels { capabilities: &capabilities.ethernet, vxlan_ports: &self.function.vport.vxlan_ports };
        let (mut stops, mut exits) = (vec![(Target::Table(flow.roots[&domain]), packet)], Vec::new());
        let mut tables = 0..MOST_TABLES;
        while let Some((stop, mut packet)) = stops.pop() {
            let table = match stop {
                Target::Table(_) if tables.next().is_none() => continue,
                Target::Table(table) => &flow.tables[&table],
                Target::Interface(interface) => {
                    exits.push((Exit::Interface(interface), packet));
                    continue;
                }
                Target::Vport(vport, header) => {
                    header
                        .inspect(|header| reformat::encapsulate(&mut packet.frame, &flow.reformats[header]));
                    exits.push((Exit::Vport(vport), packet));
                    continue;
                }
            };
            let (from_uplink, terminates) = (packet.source_port == UPLINK, table.context.termination_table());
            let fields = matching::fields(&packet, capabilities.general().vhca_id(), &tunnels);
            let Some(entry) =
                table.find(&fields).filter(|entry| terminates || entry.sees[usize::from(!from_uplink)])
            else {
                match table.miss {
                    Some(miss) => stops.push((Target::Table(miss), packet)),
                    None => exits.extend(default(packet)),
                }
                continue;
            };
            for &counter in &entry.counters {
                flow.counters
                    .get_mut(counter)
                    .into_iter()
                    .for_each(|counter| count(counter, packet.frame.len()));
            }
            // Linux gives these frames their tag in a termination table, so it is assumed that no other can.
            if needs_termination && from_uplink && !terminates && entry.actions.has(FlowAction::PUSH_VLAN) {
                continue;
            }
            packet.terminated |= terminates;
            packet.tag = if entry.tag == 0 { packet.tag } else { entry.tag };
            flow.transform(entry.actions, &mut packet, &tunnels);
            if entry.actions.has(FlowAction::ALLOW) {
                exits.push((Exit::Default, packet));
            } else if let Some((&first, others)) = entry.targets.split_first() {
                stops.extend(others.iter().rev().map(|&next| (next, packet.clone())));
                stops.push((first, packet));
            }
        }
        exits
    }
}
