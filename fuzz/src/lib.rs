//! What the fuzz targets share. `cargo xtask fuzz` does not instrument it, so the calls under test belong in the targets.

pub mod direct;
pub mod features;
pub mod kept;
pub mod lanes;
pub mod traffic;

use std::time::Duration;

use arbitrary::Arbitrary;
use mlx_core::regs::Layout;
use mlx_core::{Config, Device, Operation};
use mlx_interposer::{Bus, Interposer};
use mlx_sim::{Card, Options, Profile, Violation};

/// AddressSanitizer's own defaults spend most of a short input on stack traces, fresh pages and moving each call's
/// frame to the heap.
// SAFETY: the sanitizer's runtime declares this very function, as a weak symbol.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const std::ffi::c_char {
    c"malloc_context_size=4 quarantine_size_mb=16 allocator_release_to_os_interval_ms=-1 \
      detect_stack_use_after_return=0"
        .as_ptr()
}

/// The linker is content with the runtime's weak symbol, and takes ours only from an object that it needs anyway.
#[used]
static LINKED: extern "C" fn() -> *const std::ffi::c_char = __asan_default_options;

/// The most pages that firmware is lent. A DPU's host needs 300.
pub const MOST_PAGES: usize = 400;

/// Few pages, so that a card starts quickly. It answers at once, since only such a reply can be rewritten.
pub fn options() -> Options {
    Options::new().boot_pages(1).init_pages(2).enable_time(Duration::ZERO)
}

/// A card with those options.
pub fn card(profile: Profile) -> Card {
    Card::with_options(profile, options())
}

/// Limits that keep a run short, whatever the card does.
pub fn config() -> Config {
    Config::new().command_timeout(Duration::from_millis(10)).firmware_memory_limit(MOST_PAGES * 4096)
}

/// Starts the driver on a card that answers commands honestly.
pub fn open(card: &Card) -> (Device<Interposer>, Bus) {
    let (hal, bus) = Interposer::new(card, |_| {});
    (Device::open(hal, config()).wait(&mut card.delay()).unwrap(), bus)
}

/// How the card spoils an entry that was sound. Small changes reach further into the driver than noise.
#[derive(Arbitrary, Debug)]
pub enum Damage {
    None,
    /// Flips these bits of the byte at that offset, which wraps.
    Byte {
        offset: u8,
        bits: u8,
    },
    /// Flips these bits of the last word, which says what the entry is and whose.
    LastWord([u8; 4]),
    Replace([u8; 64]),
}

impl Damage {
    pub fn apply<T: Layout>(&self, mut entry: T) -> T {
        let bytes = entry.as_mut_bytes();
        match *self {
            Self::None => {}
            Self::Byte { offset, bits } => bytes[usize::from(offset) % 64] ^= bits,
            Self::LastWord(bits) => bytes[60..].iter_mut().zip(bits).for_each(|(byte, bits)| *byte ^= bits),
            Self::Replace(other) => bytes.copy_from_slice(&other),
        }
        entry
    }
}

/// A change to bytes that the model or the driver made, so that every input starts from real traffic.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Patch {
    Flip { offset: u16, bits: u8 },
    Half { offset: u16, value: u16 },
    Word { offset: u16, value: u32 },
    Fill { offset: u16, length: u8, value: u8 },
}

impl Patch {
    /// The offset wraps, and what runs over the end is left out.
    pub fn apply(self, bytes: &mut [u8]) {
        let (Self::Flip { offset, .. }
        | Self::Half { offset, .. }
        | Self::Word { offset, .. }
        | Self::Fill { offset, .. }) = self;
        let Some(start) = usize::from(offset).checked_rem(bytes.len()) else { return };
        let rest = bytes[start..].iter_mut();
        match self {
            Self::Flip { bits, .. } => bytes[start] ^= bits,
            Self::Half { value, .. } => rest.zip(value.to_be_bytes()).for_each(|(byte, new)| *byte = new),
            Self::Word { value, .. } => rest.zip(value.to_be_bytes()).for_each(|(byte, new)| *byte = new),
            Self::Fill { length, value, .. } => rest.take(length.into()).for_each(|byte| *byte = value),
        }
    }
}

/// One of `choices`, by an index that wraps.
pub fn pick<T: Copy>(choices: &[T], index: u8) -> T {
    choices[usize::from(index) % choices.len()]
}

/// Whether no address comes twice.
pub fn are_distinct(mut addresses: Vec<usize>) -> bool {
    addresses.sort_unstable();
    addresses.is_sorted_by(|a, b| a < b)
}

/// Whether `word` is anywhere in `bytes`, big-endian.
// Inlined, it would be instrumented, and its comparisons would tell the fuzzer the word.
#[inline(never)]
pub fn holds(bytes: &[u8], word: u64) -> bool {
    bytes.windows(8).any(|bytes| bytes == word.to_be_bytes())
}

/// The physical functions with an Ethernet port.
pub const PHYSICAL: [Profile; 4] = [Profile::Cx4LxRecorded, Profile::Cx4Lx, Profile::Cx4, Profile::Cx5];

/// A card that lies can make the driver break the model's other rules, but never those on memory.
pub fn assert_memory_respected(card: &Card) {
    for violation in card.violations() {
        let on_memory = matches!(
            violation,
            Violation::DmaToUnmappedMemory { .. }
                | Violation::MemoryFreedInUse { .. }
                | Violation::BadFree { .. }
        );
        assert!(!on_memory, "{violation}");
    }
}
