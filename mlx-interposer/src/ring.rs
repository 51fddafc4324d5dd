//! The driver's rings, found as a card finds them: from the commands that created them.

use mlx_regs::completion::{CompletionEntry, CreateCompletionQueue};
use mlx_regs::doorbell::{INDEX_MASK, offset, record};
use mlx_regs::event::{CreateEventQueue, EventEntry};
use mlx_regs::queue_pair::{CreateQueuePair, QueuePairContext};
use mlx_regs::receive_pool::CreateReceivePool;
use mlx_regs::resource::CreateMemoryKey;
use mlx_regs::work_queue::{CreateReceiveQueue, CreateSendQueue, WorkQueueContext};
use mlx_regs::work_request::{BLOCK_SIZE, SEGMENT_SIZE};
use mlx_regs::{Be32, Be64, Layout};
use zerocopy::FromBytes;

use crate::Bus;

/// Doorbell pages have this size too, since the driver asks for no larger.
const PAGE: usize = 4096;

/// A ring's memory.
#[derive(Clone)]
struct Pages {
    bus: Bus,
    addresses: Vec<Be64>,
    page_size: usize,
    bytes: usize,
}

impl Pages {
    fn new(bus: &Bus, list: &[u8], log_page_size: u8, bytes: usize) -> Self {
        let addresses = <[Be64]>::ref_from_bytes(list).expect("a list of addresses").to_vec();
        Self { bus: bus.clone(), addresses, page_size: PAGE << log_page_size, bytes }
    }

    /// The address of the byte at `offset`, which wraps.
    #[inline]
    fn address(&self, offset: usize) -> u64 {
        // Both sizes are powers of two.
        let offset = offset & (self.bytes - 1);
        self.addresses[offset >> self.page_size.trailing_zeros()].get()
            + (offset & (self.page_size - 1)) as u64
    }

    fn record(&self, address: u64, word: usize) -> u32 {
        self.bus.read::<Be32>(address + 4 * word as u64).get()
    }
}

/// A ring that the card fills with entries of type `T`: completions or events.
#[derive(Clone)]
pub struct EntryRing<T> {
    pages: Pages,
    /// The address of the doorbell record, which only a completion queue has.
    record: u64,
    produced: u32,
    entry: std::marker::PhantomData<T>,
}

impl<T: Layout> EntryRing<T> {
    fn new(bus: &Bus, list: &[u8], log_page_size: u8, log_entries: u8, record: u64) -> Self {
        let pages = Pages::new(bus, list, log_page_size, size_of::<T>() << log_entries);
        Self { pages, record, produced: 0, entry: std::marker::PhantomData }
    }

    /// The number of entries that fit.
    pub fn capacity(&self) -> u32 {
        (self.pages.bytes / size_of::<T>()) as u32
    }

    /// The entries ever written.
    pub fn produced(&self) -> u32 {
        self.produced
    }

    /// The owner bit that an honest card gives the next entry.
    pub fn owner(&self) -> bool {
        self.produced & self.capacity() != 0
    }

    /// Where the card finds the entry at `index`, which wraps.
    pub fn address(&self, index: u32) -> u64 {
        self.pages.address(index as usize * size_of::<T>())
    }

    /// What the ring holds now at `index`.
    pub fn entry(&self, index: u32) -> T {
        self.pages.bus.read(self.address(index))
    }

    /// Writes the next entry as it is, even over one that the driver has not read.
    pub fn push(&mut self, entry: &T) {
        // SAFETY: the driver lends the whole ring, and the bus checks that it is still allocated.
        unsafe { self.pages.bus.write(self.address(self.produced), entry) };
        self.produced = self.produced.wrapping_add(1);
    }
}

impl EntryRing<CompletionEntry> {
    /// The entries that the driver has not yet said it has read.
    pub fn unread(&self) -> u32 {
        self.produced.wrapping_sub(self.pages.record(self.record, record::COMPLETIONS_CONSUMED)) & INDEX_MASK
    }
}

/// A send or receive queue.
pub struct WorkRing {
    /// The queue's number.
    pub number: u32,
    /// Its completion queue.
    pub completions: EntryRing<CompletionEntry>,
    context: WorkQueueContext,
    pages: Pages,
    record_word: usize,
}

impl WorkRing {
    /// The blocks of a send ring, or the requests of a receive ring.
    pub fn capacity(&self) -> usize {
        1 << self.context.log_wq_sz()
    }

    /// The count of those that the driver has posted, which wraps.
    pub fn posted(&self) -> u16 {
        self.pages.record(self.context.dbr_addr(), self.record_word) as u16
    }

    /// The segment at `index` of the request that starts at `position`. It may wrap round the ring.
    pub fn segment<T: FromBytes>(&self, position: u16, index: usize) -> T {
        const { assert!(size_of::<T>() == SEGMENT_SIZE) };
        let start = usize::from(position) << self.context.log_wq_stride();
        self.pages.bus.read(self.pages.address(start + index * SEGMENT_SIZE))
    }

    /// Overwrites the segment that [`segment`](Self::segment) would read.
    pub fn set_segment(&self, position: u16, index: usize, segment: &[u8; SEGMENT_SIZE]) {
        let start = usize::from(position) << self.context.log_wq_stride();
        // SAFETY: the driver never reads a request back, and the bus checks that the ring is still allocated.
        unsafe { self.pages.bus.write(self.pages.address(start + index * SEGMENT_SIZE), segment) };
    }

    /// Where a send queue's doorbell is in BAR 0.
    pub fn doorbell(&self) -> usize {
        self.context.uar_page() as usize * PAGE + offset::SEND
    }

    /// What was written to a send queue's doorbell since the last call, or zeros.
    pub fn take_doorbell(&self) -> [u8; 8] {
        self.pages.bus.take_doorbell(self.doorbell())
    }
}

impl Bus {
    /// The send queue that was created last.
    pub fn send_ring(&self) -> WorkRing {
        let (command, list, reply) = self.commands::<CreateSendQueue>().pop().expect("a send queue");
        self.work_ring(reply.sqn(), command.ctx().cqn(), command.ctx().wq(), &list, record::SEND_POSTED)
    }

    /// The receive queue that was created last.
    pub fn receive_ring(&self) -> WorkRing {
        let (command, list, reply) = self.commands::<CreateReceiveQueue>().pop().expect("a receive queue");
        self.work_ring(reply.rqn(), command.ctx().cqn(), command.ctx().wq(), &list, record::RECEIVE_POSTED)
    }

    /// The send ring of the queue pair that was created last, and the completions of its shared receive queue.
    pub fn queue_pair(&self) -> (WorkRing, Option<EntryRing<CompletionEntry>>) {
        let (command, list, reply) = self.commands::<CreateQueuePair>().pop().expect("a queue pair");
        let pair = command.qpc();
        let shared = (pair.cqn_rcv() != pair.cqn_snd()).then(|| self.completion_ring(pair.cqn_rcv()));
        (self.sends_of(reply.qpn(), pair, &list, self.completion_ring(pair.cqn_snd())), shared)
    }

    /// That queue pair's own receive ring.
    pub fn queue_pair_receives(&self) -> WorkRing {
        let (command, list, reply) = self.commands::<CreateQueuePair>().pop().expect("a queue pair");
        self.receives_of(reply.qpn(), command.qpc(), &list)
    }

    /// The send and the receive ring of every queue pair, oldest first. Each pair has one CQ, which is to be written
    /// through only one of the two.
    pub fn queue_pairs(&self) -> Vec<(WorkRing, WorkRing)> {
        let pairs = self.commands::<CreateQueuePair>().into_iter().map(|(command, list, reply)| {
            let receives = self.receives_of(reply.qpn(), command.qpc(), &list);
            (self.sends_of(reply.qpn(), command.qpc(), &list, receives.completions.clone()), receives)
        });
        pairs.collect()
    }

    fn receives_of(&self, number: u32, pair: &QueuePairContext, list: &[u8]) -> WorkRing {
        let mut ring = WorkQueueContext::ZERO;
        ring.set_log_wq_sz(pair.log_rq_size()).set_dbr_addr(pair.dbr_addr());
        ring.set_log_wq_stride(pair.log_rq_stride() + SEGMENT_SIZE.ilog2() as u8);
        self.work_ring(number, pair.cqn_rcv(), &ring, list, record::RECEIVE_POSTED)
    }

    /// The send ring of every queue pair, and the ring of the SRQ that was created last. All must complete on one
    /// CQ, which is to be written through the SRQ's.
    pub fn shared_receives(&self) -> (Vec<WorkRing>, WorkRing) {
        let pairs = self.commands::<CreateQueuePair>();
        let cqn = pairs.last().expect("a queue pair").0.qpc().cqn_rcv();
        let (command, list, reply) = self.commands::<CreateReceivePool>().pop().expect("an SRQ");
        let shared = self.work_ring(reply.rmpn(), cqn, command.ctx().wq(), &list, record::RECEIVE_POSTED);
        let sends = pairs.iter().map(|(command, list, reply)| {
            self.sends_of(reply.qpn(), command.qpc(), list, shared.completions.clone())
        });
        (sends.collect(), shared)
    }

    fn sends_of(
        &self,
        number: u32,
        pair: &QueuePairContext,
        list: &[u8],
        completions: EntryRing<CompletionEntry>,
    ) -> WorkRing {
        let (mut context, bytes) = (WorkQueueContext::ZERO, BLOCK_SIZE << pair.log_sq_size());
        context.set_log_wq_sz(pair.log_sq_size()).set_log_wq_stride(BLOCK_SIZE.ilog2() as u8);
        context.set_dbr_addr(pair.dbr_addr()).set_uar_page(pair.uar_page());
        // The send ring comes last, and this driver starts it on a page.
        let pages =
            Pages::new(self, &list[list.len() - bytes.div_ceil(PAGE) * size_of::<Be64>()..], 0, bytes);
        WorkRing { number, completions, context, pages, record_word: record::SEND_POSTED }
    }

    /// The event queue that was created last.
    pub fn event_ring(&self) -> EntryRing<EventEntry> {
        let (command, list, _) = self.commands::<CreateEventQueue>().pop().expect("an event queue");
        let context = command.eq_context_entry();
        EntryRing::new(self, &list, context.log_page_size(), context.log_eq_size(), 0)
    }

    /// The memory key that was created last.
    pub fn memory_key(&self) -> u32 {
        let (command, _, reply) = self.commands::<CreateMemoryKey>().pop().expect("a memory key");
        reply.mkey_index() << 8 | u32::from(command.memory_key_mkey_entry().mkey_7_0())
    }

    fn work_ring(
        &self,
        number: u32,
        cqn: u32,
        context: &WorkQueueContext,
        list: &[u8],
        record_word: usize,
    ) -> WorkRing {
        let bytes = 1 << (context.log_wq_sz() + context.log_wq_stride());
        let pages = Pages::new(self, list, context.log_wq_pg_sz(), bytes);
        WorkRing { number, completions: self.completion_ring(cqn), context: *context, pages, record_word }
    }

    fn completion_ring(&self, number: u32) -> EntryRing<CompletionEntry> {
        let created =
            self.commands::<CreateCompletionQueue>().into_iter().rfind(|each| each.2.cqn() == number);
        let (command, list, _) = created.expect("a completion queue");
        let context = command.cq_context();
        EntryRing::new(self, &list, context.log_page_size(), context.log_cq_size(), context.dbr_addr())
    }
}
