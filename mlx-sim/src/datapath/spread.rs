//! Receive interfaces and their tables: the choice of a queue, by a hash of the frame.

use std::collections::BTreeSet;

use mlx_regs::Status;
use mlx_regs::completion::CompletionEntry;
use mlx_regs::offload::{
    CreateReceiveTable, DestroyReceiveTable, HashFunction, ModifyReceiveInterface, ModifyReceiveTable,
    ReceiveTableContext,
};
use mlx_regs::work_queue::{
    CreateReceiveInterface, DestroyReceiveInterface, HashFields, ReceiveInterfaceContext,
};
use zerocopy::IntoBytes;

use super::packet::{Cast, Headers, TCP, UDP};
use super::switch::Sender;
use super::tunnel::Tunnels;
use crate::firmware::{Call, Outcome, Refusal, ensure, existing, refuse};
use crate::flow::{Domain, Exit, Packet};
use crate::model::Model;
use crate::{Object, ObjectKind};

/// The values of `disp_type`.
const DIRECT: u8 = 0;
const INDIRECT: u8 = 1;
/// The bits of `self_lb_block`, which let frames in.
const OWN_UNICAST: u8 = 1 << 0;
const OWN_MULTICAST: u8 = 1 << 1;

pub(super) struct ReceiveTable {
    capacity: u16,
    queues: Vec<Object>,
}

fn listed_queues(context: &ReceiveTableContext, list: &[u8], capacity: u16) -> Result<Vec<Object>, Refusal> {
    let size = context.rqt_actual_size();
    ensure(size.is_power_of_two() && size <= capacity, "the size is not a power of two within the table")?;
    let Some(numbers) = list.as_chunks().0.get(..size.into()) else {
        return refuse(Status::BAD_INPUT_LENGTH, "fewer queues are listed than counted");
    };
    Ok(numbers.iter().map(|&number| ObjectKind::ReceiveQueue.numbered(u32::from_be_bytes(number))).collect())
}

fn toeplitz(key: &[u8], input: &[u8]) -> u32 {
    let window = |start: usize| (0..5).fold(0u64, |bits, next| bits << 8 | u64::from(key[start + next]));
    let bits = input.iter().enumerate().flat_map(|(index, byte)| (0..8).map(move |bit| (index, byte, bit)));
    let set = bits.filter(|&(_, byte, bit)| byte << bit & 0x80 != 0);
    set.fold(0, |hash, (index, _, bit)| hash ^ (window(index) >> (8 - bit)) as u32)
}

/// The hash and its `rss_hash_type`. An interface hashes one kind of IP, and the ports of one protocol.
fn hash(
    context: &ReceiveInterfaceContext,
    selector: &HashFields,
    frame: &[u8],
    headers: &Headers,
    other: bool,
) -> (u32, u8) {
    let Some(ip) = headers.ip.as_ref().filter(|ip| (ip.version == 6) == selector.l3_prot_type()) else {
        return (0, 0);
    };
    let (mut input, mut kind) = (Vec::new(), 0);
    let mut add = |selected: u32, source: &[u8], destination: &[u8], kind_bits: u8| {
        let pairs = source.iter().zip(destination);
        let symmetric = selected == 3 && context.rx_hash_symmetric();
        if symmetric && other {
            input.extend(source.min(destination).iter().chain(source.max(destination)));
        } else if symmetric {
            // As Linux describes these cards' symmetric mode.
            input.extend(pairs.clone().map(|(a, b)| a | b).chain(pairs.map(|(a, b)| a ^ b)));
        } else {
            input.extend(source.iter().filter(|_| selected & 1 != 0));
            input.extend(destination.iter().filter(|_| selected & 2 != 0));
        }
        kind |= if selected == 0 { 0 } else { kind_bits };
    };
    let selected = selector.selected_fields();
    add(
        selected & 3,
        &frame[ip.source.clone()],
        &frame[ip.destination.clone()],
        if ip.version == 4 { 1 << 2 } else { 2 << 2 },
    );
    let protocol = if selector.l4_prot_type() { UDP } else { TCP };
    if let Some(transport) = headers.transport.filter(|transport| transport.protocol == protocol) {
        let (source, destination) = frame[transport.start..][..4].split_at(2);
        add(selected >> 2 & 3, source, destination, if protocol == TCP { 1 << 6 } else { 2 << 6 });
    }
    match HashFunction(context.rx_hash_fn()) {
        HashFunction::TOEPLITZ => (toeplitz(context.rx_hash_toeplitz_key().as_bytes(), &input), kind),
        // Assumed from the name, and from Linux's reversing the bits of its table's indices.
        HashFunction::INVERTED_XOR8 => {
            let sum = input.iter().fold(0u8, |sum, byte| sum ^ byte);
            (if other { sum } else { sum.reverse_bits() }.into(), kind)
        }
        _ => (0, 0),
    }
}

impl Model {
    pub(crate) fn create_receive_table(&mut self, call: Call<CreateReceiveTable>) -> Outcome {
        let (context, general) = (call.input.rqt_context(), self.ethernet_limits()?);
        let capacity = context.rqt_max_size();
        ensure(u64::from(capacity) <= 1 << general.log_max_rqt_size(), "the table is too large")?;
        let queues = listed_queues(context, call.list, capacity)?;
        let objects = &mut self.function.objects;
        let number =
            objects.ledger.create(ObjectKind::ReceiveTable, 1 << general.log_max_rqt(), queues.clone())?;
        objects.receive_tables.insert(number, ReceiveTable { capacity, queues });
        call.reply.set_rqtn(number);
        Ok(())
    }

    pub(crate) fn modify_receive_table(&mut self, call: Call<ModifyReceiveTable>) -> Outcome {
        let objects = &mut self.function.objects;
        let table = existing(objects.receive_tables.get_mut(&call.input.rqtn()))?;
        if call.input.bitmask().rqn_list() {
            let queues = listed_queues(call.input.ctx(), call.list, table.capacity)?;
            objects.ledger.set_needs(ObjectKind::ReceiveTable.numbered(call.input.rqtn()), queues.clone())?;
            table.queues = queues;
        }
        Ok(())
    }

    pub(crate) fn destroy_receive_table(&mut self, call: Call<DestroyReceiveTable>) -> Outcome {
        self.function.objects.ledger.destroy(ObjectKind::ReceiveTable.numbered(call.input.rqtn()))?;
        self.function.objects.receive_tables.remove(&call.input.rqtn());
        Ok(())
    }

    fn check_receive_interface(&self, context: &ReceiveInterfaceContext) -> Outcome {
        let ethernet = &self.function.capabilities.ethernet;
        ensure(context.rx_hash_fn() <= HashFunction::TOEPLITZ.0, "there is no such hash")?;

        ensure(context.packet_merge_mask() == 0 || ethernet.lro_cap(), "the function cannot merge segments")?;
        let sees_inside = self.function.capabilities.receive_tables().ft_field_support().inner_ip_version();
        ensure(sees_inside || !context.tunneled_offload_en(), "the function cannot hash inside tunnels")?;
        ensure(!context.tls_en(), "TLS is not modelled")
    }

    pub(crate) fn create_receive_interface(&mut self, call: Call<CreateReceiveInterface>) -> Outcome {
        let (context, limit) = (*call.input.ctx(), 1 << self.ethernet_limits()?.log_max_tir());
        self.check_receive_interface(&context)?;
        let target = match context.disp_type() {
            DIRECT => ObjectKind::ReceiveQueue.numbered(context.inline_rqn()),
            INDIRECT => ObjectKind::ReceiveTable.numbered(context.indirect_table()),
            _ => return refuse(Status::BAD_PARAMETER, "an interface is either direct or indirect"),
        };
        let objects = &mut self.function.objects;
        let needs = vec![target, ObjectKind::TransportDomain.numbered(context.transport_domain())];
        let number = objects.ledger.create(ObjectKind::ReceiveInterface, limit, needs)?;
        objects.receive_interfaces.insert(number, context);
        objects.unfiltered.insert(number, BTreeSet::new());
        call.reply.set_tirn(number);
        Ok(())
    }

    pub(crate) fn modify_receive_interface(&mut self, call: Call<ModifyReceiveInterface>) -> Outcome {
        let mut context = *existing(self.function.objects.receive_interfaces.get(&call.input.tirn()))?;
        let (select, wanted) = (call.input.bitmask(), call.input.ctx());
        // Linux does this even on firmware that lacks the capability, and fails if it is refused.
        let renews_filter = select.self_lb_en() && self.options.ethernet.modifies_filter_anyway;
        if renews_filter {
            context.set_self_lb_block(wanted.self_lb_block());
        }
        if select.hash() {
            context.set_rx_hash_fn(wanted.rx_hash_fn()).set_rx_hash_symmetric(wanted.rx_hash_symmetric());
            *context.rx_hash_toeplitz_key_mut() = *wanted.rx_hash_toeplitz_key();
            *context.rx_hash_field_selector_outer_mut() = *wanted.rx_hash_field_selector_outer();
            *context.rx_hash_field_selector_inner_mut() = *wanted.rx_hash_field_selector_inner();
        }
        if select.packet_merge() {
            context.set_packet_merge_mask(wanted.packet_merge_mask());
            context.set_lro_max_ip_payload_size(wanted.lro_max_ip_payload_size());
            context.set_lro_timeout_period_usecs(wanted.lro_timeout_period_usecs());
        }
        self.check_receive_interface(&context)?;
        self.function.objects.receive_interfaces.insert(call.input.tirn(), context);
        if renews_filter {
            self.function.objects.unfiltered.insert(call.input.tirn(), BTreeSet::new());
        }
        Ok(())
    }

    pub(crate) fn destroy_receive_interface(&mut self, call: Call<DestroyReceiveInterface>) -> Outcome {
        self.function.objects.ledger.destroy(ObjectKind::ReceiveInterface.numbered(call.input.tirn()))?;
        self.function.objects.receive_interfaces.remove(&call.input.tirn());
        self.function.objects.unfiltered.remove(&call.input.tirn());
        Ok(())
    }

    /// Walks a frame from the root table to the receive interfaces that its entries name.
    pub(super) fn steer(&mut self, packet: Packet, sender: Option<Sender>) {
        for (exit, Packet { frame, tag, .. }) in self.walk(Domain::Receive, packet) {
            if let Exit::Interface(interface) = exit {
                self.spread(interface, &frame, &Headers::parse(&frame, true), tag, sender);
            }
        }
    }

    /// Hands a frame that steering has tagged to the queue that an interface picks.
    fn spread(&mut self, interface: u32, frame: &[u8], headers: &Headers, tag: u32, sender: Option<Sender>) {
        let objects = &self.function.objects;
        let Some(context) = &objects.receive_interfaces.get(&interface).copied() else { return };
        let own = if Cast::of(frame) == Cast::Unicast { OWN_UNICAST } else { OWN_MULTICAST };
        let is_known = |sender: Sender| {
            sender.domain == context.transport_domain()
                && !objects.unfiltered[&interface].contains(&sender.queue)
        };
        let is_barred = context.self_lb_block() & own == 0 && self.options.ethernet.filters_own_frames;
        if is_barred && sender.is_some_and(is_known) {
            return;
        }
        let (inner, other) = (context.rx_hash_field_selector_inner(), self.options.ethernet.other_hashes);
        let (hash, kind) = if context.tunneled_offload_en() && inner.selected_fields() != 0 {
            let (capabilities, vxlan_ports) =
                (&self.function.capabilities.ethernet, &self.function.vport.vxlan_ports);
            let payload = Tunnels { capabilities, vxlan_ports }.inner(frame, true);
            payload.map_or((0, 0), |(start, headers)| hash(context, inner, &frame[start..], &headers, other))
        } else {
            hash(context, context.rx_hash_field_selector_outer(), frame, headers, other)
        };
        let queue = match objects.receive_tables.get(&context.indirect_table()) {
            Some(table) if context.disp_type() == INDIRECT => {
                table.queues[hash as usize % table.queues.len()].number
            }
            _ => context.inline_rqn(),
        };
        if self.is_hairpin(ObjectKind::ReceiveQueue.numbered(queue)) {
            return self.enter_hairpin(queue, frame);
        }
        let mut entry = CompletionEntry::ZERO;
        entry.set_rss_hash_result(hash).set_rss_hash_type(kind).set_flow_tag(tag);
        self.merge_or_receive(queue, *context, frame, headers, entry);
    }
}
