//! What the card can see: device-visible memory, doorbells and commands.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use mlx_core::hal::{DeviceAddress, DmaMemory};
use mlx_regs::Command;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Exchange;
use crate::frozen::StandIn;

/// Doorbells fall into 64 pages, which is more than a driver under test allocates.
const DOORBELL_WORDS: usize = 64 * 4096 / 8;

/// The card's side of an [`Interposer`](crate::Interposer). Clones share it.
#[derive(Clone)]
pub struct Bus {
    state: Arc<Mutex<State>>,
    doorbells: Arc<[AtomicU64; DOORBELL_WORDS]>,
    /// It changes whenever memory is freed, and no two buses ever have the same.
    epoch: Arc<AtomicU64>,
    is_gate_open: Arc<AtomicBool>,
}

fn new_epoch() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// An allocation that a thread has found, and the epoch in which it did.
#[derive(Clone, Copy)]
struct Found {
    epoch: u64,
    start: u64,
    memory: NonNull<[u8]>,
}

impl Found {
    fn pointer(self, address: u64, length: usize) -> Option<*mut u8> {
        let offset = usize::try_from(address.checked_sub(self.start)?).ok()?;
        (offset.checked_add(length)? <= self.memory.len())
            .then(|| self.memory.cast::<u8>().as_ptr().wrapping_add(offset))
    }
}

thread_local! {
    /// The newest first. They spare the benchmark's card a lock and a search for each descriptor.
    static RECENT: [Cell<Option<Found>>; 6] = const { [const { Cell::new(None) }; 6] };
}

#[derive(Default)]
pub(crate) struct State {
    /// The live allocations, by device address.
    pub(crate) memory: BTreeMap<u64, NonNull<[u8]>>,
    /// The lengths of the private ones.
    pub(crate) private: BTreeMap<NonNull<u8>, usize>,
    pub(crate) stand_in: Option<StandIn>,
    exchanges: Vec<Exchange>,
    /// The words of BAR 0 that read as something other than the model says.
    registers: BTreeMap<usize, u32>,
}

// SAFETY: the pointers are to the HAL's memory, which belongs to no thread.
unsafe impl Send for State {}

impl Bus {
    pub(crate) fn new() -> Self {
        // SAFETY: zero is a valid atomic.
        let doorbells = unsafe { Arc::new_zeroed().assume_init() };
        Self {
            state: Arc::default(),
            doorbells,
            epoch: Arc::new(new_epoch().into()),
            is_gate_open: Arc::new(true.into()),
        }
    }

    /// From now on the doorbells of a [gated](crate::Interposer::gated) interposer land in plain memory too.
    pub fn close_gate(&self) {
        self.is_gate_open.store(false, Ordering::Relaxed);
    }

    #[inline(always)]
    pub(crate) fn is_gate_open(&self) -> bool {
        self.is_gate_open.load(Ordering::Relaxed)
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is_frozen(&self) -> bool {
        self.state().stand_in.is_some()
    }

    /// The model gives addresses out in order, so whatever is allocated from now on lies beyond this one.
    pub fn last_address(&self) -> u64 {
        self.state().memory.keys().next_back().copied().unwrap_or(0)
    }

    pub(crate) fn add_memory(&self, memory: DmaMemory, length: usize) {
        self.state().memory.insert(memory.address.0, NonNull::slice_from_raw_parts(memory.pointer, length));
    }

    pub(crate) fn remove_memory(&self, address: DeviceAddress) {
        self.state().memory.remove(&address.0);
        self.epoch.store(new_epoch(), Ordering::Relaxed);
    }

    /// From now on the word at `offset` in BAR 0 reads as `value`.
    pub fn override_register(&self, offset: usize, value: u32) {
        self.state().registers.insert(offset, value);
    }

    /// Undoes every [`override_register`](Self::override_register).
    pub fn restore_registers(&self) {
        self.state().registers.clear();
    }

    pub(crate) fn register(&self, offset: usize) -> Option<u32> {
        self.state().registers.get(&offset).copied()
    }

    /// Where the CPU finds the `length` bytes at `address`, which must lie within one allocation.
    #[track_caller]
    #[inline]
    pub fn pointer(&self, address: u64, length: usize) -> *mut u8 {
        let epoch = self.epoch.load(Ordering::Relaxed);
        let within = |found: &Cell<Option<Found>>| {
            found.get().filter(|found| found.epoch == epoch)?.pointer(address, length)
        };
        match RECENT
            .with(|recent| recent.iter().find_map(within))
            .or_else(|| self.find(epoch, address)?.pointer(address, length))
        {
            Some(pointer) => pointer,
            None => panic!("the card cannot reach {length} bytes at {address:#x}"),
        }
    }

    /// The last allocation that starts at or before `address`.
    fn find(&self, epoch: u64, address: u64) -> Option<Found> {
        let found = self.state().memory.range(..=address).next_back().map(|(&start, &memory)| Found {
            epoch,
            start,
            memory,
        });
        RECENT.with(|recent| recent.iter().fold(found, |newer, place| place.replace(newer)));
        found
    }

    /// Reads as the card would.
    #[track_caller]
    pub fn read<T: FromBytes>(&self, address: u64) -> T {
        // SAFETY: the bytes are allocated, and any bytes are a `T`.
        unsafe { self.pointer(address, size_of::<T>()).cast::<T>().read_unaligned() }
    }

    /// Writes as the card would.
    ///
    /// # Safety
    ///
    /// The driver has lent the memory to the card.
    #[track_caller]
    pub unsafe fn write<T: IntoBytes + Immutable + ?Sized>(&self, address: u64, value: &T) {
        let bytes = value.as_bytes();
        // SAFETY: the bytes are allocated, and nothing borrows memory that is lent.
        unsafe { self.pointer(address, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    /// The word that takes 64-bit writes to that offset of BAR 0, big-endian.
    #[inline(always)]
    pub(crate) fn doorbell(&self, offset: usize) -> &AtomicU64 {
        &self.doorbells[offset / 8 % DOORBELL_WORDS]
    }

    /// The bytes of the doorbell at that offset of BAR 0, which then reads as zero until it is rung again.
    pub(crate) fn take_doorbell(&self, offset: usize) -> [u8; 8] {
        self.doorbell(offset).swap(0, Ordering::Relaxed).to_ne_bytes()
    }

    pub(crate) fn record(&self, exchange: Exchange) {
        self.state().exchanges.push(exchange);
    }

    /// Every command so far, with the reply that the driver got.
    pub fn exchanges(&self) -> Vec<Exchange> {
        self.state().exchanges.clone()
    }

    /// Empties that list, so that a program that runs for long does not fill memory with it.
    pub fn forget_commands(&self) {
        self.state().exchanges.clear();
    }

    /// The commands of one kind, oldest first: the input, the list that follows it, and the reply.
    pub fn commands<C: Command>(&self) -> Vec<(C, Vec<u8>, C::Reply)> {
        let parse = |exchange: &Exchange| {
            let (input, list) = C::read_from_prefix(&exchange.input).ok()?;
            Some((input, list.to_vec(), C::Reply::read_from_prefix(&exchange.output).ok()?.0))
        };
        self.state().exchanges.iter().filter(|each| each.opcode() == C::OPCODE).filter_map(parse).collect()
    }
}
