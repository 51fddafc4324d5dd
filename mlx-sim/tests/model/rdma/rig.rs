//! A card with a completion queue, a region that peers may use, and queue pairs on demand.

use std::cell::Cell;
use std::ops::Deref;
use std::time::Duration;

use mlx_core::hal::DmaKind;
use mlx_regs::address::{AddressPath, AddressVector, RoceVersion, SetRoceAddress};
use mlx_regs::completion::{CompletionEntry, CompletionOpcode, CreateCompletionQueue, ErrorEntry};
use mlx_regs::event::{CreateEventQueue, EventEntry, EventType};
use mlx_regs::port::{AccessRegister, PortState, PortStatus, RegisterAccess, RegisterId};
use mlx_regs::queue_pair::{
    AtomicMode, CreateQueuePair, InitToReceiving, MigrationState, PathMtu, QueryQueuePair, QueuePairContext,
    QueuePairState, ReceivingToSending, ResetToInit, Service,
};
use mlx_regs::resource::{AccessMode, AllocateDoorbellPage, AllocateProtectionDomain, CreateMemoryKey};
use mlx_regs::steering::SetL2Entry;
use mlx_regs::transport::RemoteSegment;
use mlx_regs::vport::ModifyVport;
use mlx_regs::work_request::{ControlSegment, DataSegment, SendOpcode};
use mlx_sim::{Options, Profile};
use zerocopy::IntoBytes;

use crate::bench::{Bench, Memory, options, with};
use crate::queues::{DEPTH, Queue};

pub(crate) const REGION_BYTES: usize = 1 << 20;
/// Where peers see the region: not on a page boundary, and nowhere near its device address.
pub(crate) const BASE: u64 = 0x5_0000_0100;
pub(crate) const QUEUE_KEY: u32 = 0x1234;
const FIRST_UDP_PORT: u16 = 0xc000;
/// So that every test crosses the end of the sequence numbers.
const FIRST_PSN: u32 = 0xff_fffe;
/// The send ring follows a receive ring of one segment a request.
const SEND_RING: usize = 16 * DEPTH;

pub(crate) struct Node {
    bench: Bench,
    pub(crate) page: u32,
    pub(crate) domain: u32,
    region: Memory,
    pub(crate) key: u32,
    pub(crate) events: Queue,
    pub(crate) completions: Queue,
}

impl Deref for Node {
    type Target = Bench;

    fn deref(&self) -> &Bench {
        &self.bench
    }
}

/// Two cards, cabled together.
pub(crate) fn nodes(profile: Profile) -> [Node; 2] {
    nodes_with(profile, options())
}

pub(crate) fn nodes_with(profile: Profile, options: Options) -> [Node; 2] {
    let nodes = [0; 2].map(|_| Node::new(profile, options.clone()));
    nodes[0].card.connect(&nodes[1].card);
    nodes
}

pub(crate) fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|at| (at % 251 + 1) as u8).collect()
}

impl Node {
    pub(crate) fn new(profile: Profile, options: Options) -> Self {
        let bench = Bench::running(profile, options.roce(true));
        let mut node = Self {
            page: bench.run(AllocateDoorbellPage::default()).uar(),
            domain: bench.run(AllocateProtectionDomain::default()).pd(),
            region: bench.allocate(REGION_BYTES + 4096, DmaKind::Coherent),
            key: 0,
            events: Queue::new(&bench, 1),
            completions: Queue::new(&bench, 0xf1),
            bench,
        };
        node.key = node.make_key(node.key_command());
        let mut events = with!(
            CreateEventQueue::default(),
            eq_context_entry_mut().set_log_eq_size(4).set_uar_page(node.page)
        );
        events.event_bitmask_mut()[0].set(0x1f_0024);
        node.events.number = node.run_with(events, &node.events.ring.pages()).eq_number().into();
        let completions = node.completion_command(&node.completions);
        node.completions.number = node.run_with(completions, &node.completions.ring.pages()).cqn();
        if !profile.is_infiniband() {
            node.enable_roce();
        }
        node
    }

    pub(crate) fn completion_command(&self, queue: &Queue) -> CreateCompletionQueue {
        with!(
            CreateCompletionQueue::default(),
            cq_context_mut().set_log_cq_size(4).set_uar_page(self.page).set_dbr_addr(queue.record.address()),
            cq_context_mut().set_c_eqn_or_apu_element(self.events.number),
        )
    }

    fn enable_roce(&self) {
        self.run(with!(
            ModifyVport::default(),
            field_select_mut().set_roce_en(true),
            nic_vport_context_mut().set_roce_en(true)
        ));
        self.run(self.address_command());
        let mut entry = SetL2Entry::default();
        *entry.mac_address_mut() = self.card.mac().into();
        if !self.card.profile().is_virtual_function() {
            self.run(entry);
        }
        let up = with!(PortStatus::ZERO, set_local_port(1).set_ase(true).set_admin_status(PortState::UP));
        let write = with!(
            AccessRegister::default(),
            set_op_mod(RegisterAccess::WRITE).set_register_id(RegisterId::PAOS)
        );
        assert_eq!(self.exchange(&[write.as_bytes(), up.as_bytes()].concat(), 32)[0], 0);
    }

    pub(crate) fn address_command(&self) -> SetRoceAddress {
        let ([a, b, c, d, e, f], mut command) = (self.card.mac(), SetRoceAddress::default());
        let address = command.roce_address_mut().set_roce_version(RoceVersion::V2);
        address
            .set_source_mac_47_32(u16::from_be_bytes([a, b]))
            .set_source_mac_31_0(u32::from_be_bytes([c, d, e, f]));
        *address.source_l3_address_mut() = self.gid();
        command
    }

    pub(crate) fn gid(&self) -> [u8; 16] {
        let [a, b, c, d, e, f] = self.card.mac();
        match self.card.lid() {
            Some(_) => [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a & !0x02, b, c, 3, 0, d, e, f],
            None => std::net::Ipv4Addr::new(10, d, e, f).to_ipv6_mapped().octets(),
        }
    }

    pub(crate) fn key_command(&self) -> CreateMemoryKey {
        let units = (self.pages().len() / 16) as u32;
        with!(
            CreateMemoryKey::default(),
            set_translations_octword_actual_size(units),
            memory_key_mkey_entry_mut().set_lr(true).set_lw(true).set_rr(true).set_rw(true).set_a(true),
            memory_key_mkey_entry_mut().set_pd(self.domain).set_qpn(0xff_ffff).set_mkey_7_0(0x42),
            memory_key_mkey_entry_mut().set_access_mode_1_0(AccessMode::MTT).set_log_page_size(12),
            memory_key_mkey_entry_mut().set_start_addr(BASE).set_len(REGION_BYTES as u64),
            memory_key_mkey_entry_mut().set_translations_octword_size(units).set_umr_en(true),
        )
    }

    /// The pages of the region, padded to a whole unit.
    pub(crate) fn pages(&self) -> Vec<u8> {
        [self.region.pages(), vec![0; 8]].concat()
    }

    pub(crate) fn make_key(&self, command: CreateMemoryKey) -> u32 {
        self.run_with(command, &self.pages()).mkey_index() << 8 | 0x42
    }

    pub(crate) fn free_region(&self) {
        self.free(self.region);
    }

    pub(crate) fn store(&self, offset: usize, bytes: &[u8]) {
        self.region.write(0x100 + offset, bytes);
    }

    pub(crate) fn load(&self, offset: usize, length: usize) -> Vec<u8> {
        self.region.read(0x100 + offset, length)
    }

    pub(crate) fn local(&self, offset: usize, length: usize) -> DataSegment {
        with!(
            DataSegment::ZERO,
            set_lkey(self.key).set_addr(BASE + offset as u64).set_byte_count(length as u32)
        )
    }

    pub(crate) fn remote(&self, offset: usize) -> RemoteSegment {
        with!(RemoteSegment::ZERO, set_rkey(self.key).set_raddr(BASE + offset as u64))
    }

    pub(crate) fn poll(&self) -> Option<CompletionEntry> {
        let entry = self.completions.pop();
        self.completions.set_record(0, self.completions.counter.get());
        entry
    }

    /// The next completion, after as much of the card's time as it takes.
    #[track_caller]
    pub(crate) fn wait(&self) -> CompletionEntry {
        loop {
            if let Some(entry) = self.poll() {
                return entry;
            }
            assert!(self.card.now() < Duration::from_secs(1000), "the card retries without end");
            self.card.advance(self.card.next_work().expect("no completion is coming"));
        }
    }

    #[track_caller]
    pub(crate) fn expect(&self, opcode: CompletionOpcode) -> CompletionEntry {
        let entry = self.wait();
        assert_eq!(entry.opcode(), opcode, "{:?}", error(entry));
        entry
    }

    /// The syndrome and the vendor's syndrome of the next completion.
    #[track_caller]
    pub(crate) fn failure(&self) -> (u8, u8) {
        let entry = error(self.wait());
        assert!(matches!(entry.opcode(), CompletionOpcode::SEND_ERROR | CompletionOpcode::RECEIVE_ERROR));
        (entry.syndrome().0, entry.vendor_err_synd())
    }

    pub(crate) fn events(&self) -> Vec<EventType> {
        std::iter::from_fn(|| self.events.pop::<EventEntry>()).map(|event| event.event_type()).collect()
    }

    pub(crate) fn path(&self) -> AddressPath {
        let [a, b, c, d, e, f] = self.card.mac();
        let mut path = with!(AddressPath::ZERO, set_vhca_port_num(1).set_hop_limit(64).set_ack_timeout(10));
        path.set_rmac_47_32(u16::from_be_bytes([a, b])).set_rmac_31_0(u32::from_be_bytes([c, d, e, f]));
        path.set_udp_sport(FIRST_UDP_PORT);
        *path.set_rlid(self.card.lid().unwrap_or(0)).rgid_rip_mut() = self.gid();
        path
    }

    /// A queue pair in reset, whose context `adjust` has had its say on.
    pub(crate) fn pair_with(&self, service: Service, adjust: impl FnOnce(&mut QueuePairContext)) -> Pair<'_> {
        let (mut queue, completions) = (Queue::new(self, 0), self.completions.number);
        let mut context = with!(
            QueuePairContext::ZERO,
            set_st(service)
                .set_pd(self.domain)
                .set_uar_page(self.page)
                .set_pm_state(MigrationState::MIGRATED),
            set_cqn_snd(completions).set_cqn_rcv(completions).set_dbr_addr(queue.record.address()),
            set_log_rq_size(4)
                .set_log_sq_size(4)
                .set_mtu(PathMtu::BYTES_1024)
                .set_log_msg_max(30)
                .set_fre(true),
            set_rre(true)
                .set_rwe(true)
                .set_rae(true)
                .set_atomic_mode(AtomicMode::STANDARD)
                .set_q_key(QUEUE_KEY),
            set_next_send_psn(FIRST_PSN).set_next_rcv_psn(FIRST_PSN).set_log_sra_max(2).set_log_rra_max(2),
            set_retry_count(7).set_rnr_retry(3).set_min_rnr_nak(12).set_log_ack_req_freq(8),
            primary_address_path_mut().set_vhca_port_num(1),
        );
        adjust(&mut context);
        let mut command = CreateQueuePair::default();
        *command.qpc_mut() = context;
        queue.number = self.run_with(command, &queue.ring.pages()).qpn();
        Pair { node: self, queue, context, receives: Cell::new(0) }
    }

    pub(crate) fn pair(&self, service: Service) -> Pair<'_> {
        self.pair_with(service, |_| ())
    }
}

fn error(entry: CompletionEntry) -> ErrorEntry {
    zerocopy::transmute!(entry)
}

pub(crate) fn connected<'a>(near: &'a Node, far: &'a Node, service: Service) -> [Pair<'a>; 2] {
    connect([near.pair(service), far.pair(service)])
}

pub(crate) fn connect(pairs: [Pair; 2]) -> [Pair; 2] {
    pairs[0].start(pairs[1].node.path(), pairs[1].number());
    pairs[1].start(pairs[0].node.path(), pairs[0].number());
    pairs
}

pub(crate) struct Pair<'a> {
    node: &'a Node,
    queue: Queue,
    context: QueuePairContext,
    receives: Cell<u32>,
}

impl Pair<'_> {
    pub(crate) fn number(&self) -> u32 {
        self.queue.number
    }

    pub(crate) fn state(&self) -> QueuePairState {
        self.node.run(with!(QueryQueuePair::default(), set_qpn(self.number()))).qpc().state()
    }

    /// The three commands that lead from reset to sending.
    pub(crate) fn commands(
        &self,
        path: AddressPath,
        peer: u32,
    ) -> (ResetToInit, InitToReceiving, ReceivingToSending) {
        let mut context = with!(self.context, set_remote_qpn(peer));
        *context.primary_address_path_mut() = path;
        let mut commands =
            (ResetToInit::default(), InitToReceiving::default(), ReceivingToSending::default());
        *commands.0.set_qpn(self.number()).qpc_mut() = context;
        *commands.1.set_qpn(self.number()).qpc_mut() = context;
        *commands.2.set_qpn(self.number()).qpc_mut() = context;
        commands
    }

    pub(crate) fn start(&self, path: AddressPath, peer: u32) {
        self.queue.record.write(0, &[0; 8]);
        self.queue.counter.set(0);
        self.receives.set(0);
        let commands = self.commands(path, peer);
        self.node.run(commands.0);
        self.node.run(commands.1);
        self.node.run(commands.2);
    }

    pub(crate) fn vector(&self) -> AddressVector {
        let mut vector = with!(AddressVector::ZERO, set_extended(true).set_destination_qp(self.number()));
        vector.set_qkey(QUEUE_KEY).set_grh(true).set_hop_limit(9).set_rlid(self.node.card.lid().unwrap_or(0));
        if self.node.card.lid().is_none() {
            vector.set_udp_sport(FIRST_UDP_PORT);
        }
        *vector.rmac_mut() = self.node.card.mac();
        *vector.rgid_mut() = self.node.gid();
        vector
    }

    pub(crate) fn receive(&self, buffer: DataSegment) {
        let index = self.receives.replace(self.receives.get() + 1);
        self.queue.ring.write(16 * (index as usize % DEPTH), buffer.as_bytes());
        self.queue.set_record(0, index + 1);
    }

    /// Writes a signalled request, and returns its blocks.
    pub(crate) fn write(&self, control: ControlSegment, segments: &[&[u8]]) -> Vec<u8> {
        let (rest, index) = (segments.concat(), self.queue.counter.get());
        let control = with!(control, set_index(index as u16).set_queue_number(self.number()));
        let control = with!(control, set_segments(1 + rest.len().div_ceil(16) as u8).set_signalled(true));
        let mut blocks = [control.as_bytes(), &rest].concat();
        blocks.resize(blocks.len().next_multiple_of(64), 0);
        let start = if self.context.rq_type().0 == 0 { SEND_RING } else { 0 };
        for (block, index) in blocks.chunks(64).zip(index as usize..) {
            self.queue.ring.write(start + 64 * (index % DEPTH), block);
        }
        self.queue.counter.set(index + blocks.len() as u32 / 64);
        self.queue.set_record(1, self.queue.counter.get());
        blocks
    }

    /// Writes the first eight bytes of a request to the doorbell, or all of it as BlueFlame.
    pub(crate) fn ring(&self, bytes: &[u8]) {
        for (piece, offset) in bytes.chunks(8).zip((0x800..).step_by(8)) {
            self.node.card.write_bar(u64::from(self.node.page) * 4096 + offset, piece);
        }
        self.node.read32(0);
    }

    pub(crate) fn post(&self, opcode: SendOpcode, segments: &[&[u8]]) {
        self.post_with(control(opcode), segments);
    }

    pub(crate) fn post_with(&self, control: ControlSegment, segments: &[&[u8]]) {
        self.ring(&self.write(control, segments)[..8]);
    }
}

pub(crate) fn control(opcode: SendOpcode) -> ControlSegment {
    with!(ControlSegment::ZERO, set_opcode(opcode))
}
