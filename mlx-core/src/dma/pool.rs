//! A region cut into packet buffers, and the set of those that are free.

use core::fmt;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicU32, Ordering};

use super::{Burst, PAGE, Piece, Platform, PrivateSlice, Region, Shared};
use crate::hal::{DmaKind, Properties};
use crate::{Error, MemoryNeeds};

/// The number and size of a pool's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[must_use]
pub struct PoolConfig {
    buffers: usize,
    buffer_size: usize,
    headroom: usize,
}

impl PoolConfig {
    /// That many buffers of 2048 bytes, each with 128 more in front for added headers.
    pub const fn new(buffers: usize) -> Self {
        Self { buffers, buffer_size: 2048, headroom: 128 }
    }

    /// The bytes of frame in one buffer, from 64 to 32,768. A longer frame takes several buffers.
    pub const fn buffer_size(mut self, bytes: usize) -> Self {
        self.buffer_size = bytes;
        self
    }

    /// The bytes kept free in front of a frame, up to 4096.
    pub const fn headroom(mut self, bytes: usize) -> Self {
        self.headroom = bytes;
        self
    }

    /// The memory that the pool takes, on a CPU with cache lines of `cache_line` bytes.
    pub const fn memory(&self, cache_line: usize) -> MemoryNeeds {
        let books =
            self.buffers.saturating_mul(size_of::<Link>()).saturating_add(self.buffers.div_ceil(32) * 4);
        MemoryNeeds::packets(self.buffers.saturating_mul(self.stride(cache_line)))
            .plus(MemoryNeeds::private(books.saturating_add(Shared::<Buffers>::BYTES), 3))
    }

    pub(crate) const fn buffers_for(&self, frame: usize) -> usize {
        frame.div_ceil(if self.buffer_size == 0 { 1 } else { self.buffer_size })
    }

    const fn stride(&self, cache_line: usize) -> usize {
        let line = if cache_line < 64 { 64 } else { cache_line };
        self.headroom.saturating_add(self.buffer_size).div_ceil(line).saturating_mul(line)
    }
}

/// Packet buffers that any queue of any device, on any thread, can use.
///
/// Clones refer to the same buffers. The memory is freed when the last clone, burst, packet and queue
/// that uses it is gone.
///
/// ```
/// # use mlx_core::{Config, Device, Operation};
/// # let card = mlx_sim::Card::new(mlx_sim::Profile::Cx4Lx);
/// # let delay = &mut card.delay();
/// # let mut device = Device::open(card.hal(), Config::new()).wait(delay)?;
/// let pool = device.create_pool(mlx_core::dma::PoolConfig::new(64))?;
/// let mut burst = pool.burst(8)?;
/// burst.push(&[0; 60])?;
/// assert!(pool.available() < 64);
/// drop(burst);
/// assert_eq!(pool.available(), 64);
/// # Ok::<(), mlx_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool(pub(super) Shared<Buffers>);

impl Pool {
    pub(crate) fn new(
        platform: &Platform,
        properties: &Properties,
        config: PoolConfig,
    ) -> Result<Self, Error> {
        Error::check_range("the size of a pool's buffers", config.buffer_size, 64, 32_768)?;
        Error::check_range("a pool's headroom", config.headroom, 0, PAGE)?;
        let stride = config.stride(Error::check_range("the cache line", properties.cache_line, 0, PAGE)?);
        // Buffers are named by 32-bit offsets.
        let count = Error::check_range(
            "the number of buffers in a pool",
            config.buffers,
            1,
            (u32::MAX as usize - PAGE) / stride,
        )?;
        debug!("a pool of {} buffers, {} bytes apart", count, stride);
        let free_in_word = |word: usize| u32::MAX >> 32usize.saturating_sub(count - word * 32);
        let buffers = Buffers {
            region: Region::new(platform, DmaKind::Packets, count * stride, "a packet pool")?,
            free: PrivateSlice::from_fn(platform, count.div_ceil(32), |word| {
                AtomicU32::new(free_in_word(word))
            })?,
            links: PrivateSlice::from_fn(platform, count, |_| Link::default())?,
            stride: stride as u32,
            reciprocal: (1u64 << 32).div_ceil(stride as u64) as u32,
            headroom: config.headroom as u16,
            buffer_size: config.buffer_size as u16,
        };
        Shared::new(platform, buffers).map(Self)
    }

    /// An empty burst with room for `capacity` frames, from 1 to 1024. Make one for each thread, and keep it.
    pub fn burst(&self, capacity: usize) -> Result<Burst, Error> {
        Burst::new(self, capacity)
    }

    /// The number of buffers.
    pub fn capacity(&self) -> usize {
        self.0.links.len()
    }

    /// The buffers that are free now, apart from the spares that bursts keep.
    pub fn available(&self) -> usize {
        self.0.free.iter().map(|word| word.load(Ordering::Relaxed).count_ones() as usize).sum()
    }

    /// The bytes of frame that one buffer holds.
    #[inline]
    pub fn buffer_size(&self) -> usize {
        self.0.buffer_size.into()
    }

    /// The bytes kept free in front of a frame.
    #[inline]
    pub fn headroom(&self) -> usize {
        self.0.headroom.into()
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("capacity", &self.capacity())
            .field("available", &self.available())
            .finish()
    }
}

/// The piece that follows a buffer in a scattered frame. Only the buffer's owner touches it.
#[derive(Default)]
struct Link {
    buffer: AtomicU32,
    shift_and_length: AtomicU32,
}

/// A buffer is named by the offset in the region at which its headroom ends. It has one owner at a time: the
/// free set, a burst, a packet or a queue.
pub(super) struct Buffers {
    pub(super) region: Region,
    /// One bit for each buffer.
    free: PrivateSlice<AtomicU32>,
    links: PrivateSlice<Link>,
    stride: u32,
    /// 2^32 / `stride`, rounded up, which divides any buffer's start exactly.
    reciprocal: u32,
    pub(super) headroom: u16,
    pub(super) buffer_size: u16,
}

impl Buffers {
    #[inline(always)]
    fn index(&self, buffer: u32) -> usize {
        ((u64::from(buffer.wrapping_sub(self.headroom.into())) * u64::from(self.reciprocal)) >> 32) as usize
    }

    /// Moves free buffers into `places`, and returns how many. The search goes on from `next_word`, which each
    /// caller keeps, so that threads write to nothing here but the bits.
    pub(super) fn take(&self, places: &mut [u32], next_word: &mut usize) -> usize {
        let wanted = places.len();
        let mut places = places.iter_mut();
        let first = *next_word;
        for index in (first..self.free.len()).chain(0..first) {
            let Some(word) = self.free.get(index) else { break };
            let free = word.load(Ordering::Relaxed);
            if free == 0 {
                continue;
            }
            let unwanted = (0..places.len().min(32)).fold(free, |bits, _| bits & bits.wrapping_sub(1));
            let chosen = free & !unwanted;
            // Another thread may have been quicker: only the bits that this call cleared are ours.
            let mut taken = word.fetch_and(!chosen, Ordering::Acquire) & chosen;
            for place in places.by_ref().take(taken.count_ones() as usize) {
                *place =
                    (index as u32 * 32 + taken.trailing_zeros()) * self.stride + u32::from(self.headroom);
                taken &= taken - 1;
            }
            if places.len() == 0 {
                *next_word = index;
                break;
            }
        }
        wanted - places.len()
    }

    /// Frees buffers that the caller owns.
    pub(super) fn give(&self, buffers: &[u32]) {
        let set = |word: usize, bits: u32| {
            if let Some(word) = self.free.get(word) {
                word.fetch_or(bits, Ordering::Release);
            }
        };
        // Neighbours share an atomic operation.
        let (mut word, mut bits) = (usize::MAX, 0);
        for &buffer in buffers {
            let index = self.index(buffer);
            if index / 32 != word {
                set(core::mem::replace(&mut word, index / 32), core::mem::take(&mut bits));
            }
            bits |= 1 << (index % 32);
        }
        set(word, bits);
    }

    /// Makes `next`, which is not empty, follow `buffer`, which the caller owns.
    #[inline]
    pub(super) fn link(&self, buffer: u32, next: Piece) {
        if let Some(link) = self.links.get(self.index(buffer)) {
            link.buffer.store(next.buffer, Ordering::Relaxed);
            // Only an empty piece can be shifted by more than 16 bits hold.
            link.shift_and_length
                .store((next.shift << 16) as u32 | u32::from(next.length), Ordering::Relaxed);
        }
    }

    /// The piece that was last linked after `buffer`.
    #[inline]
    pub(super) fn after(&self, buffer: u32) -> Option<Piece> {
        let link = self.links.get(self.index(buffer))?;
        let packed = link.shift_and_length.load(Ordering::Relaxed);
        Some(Piece {
            buffer: link.buffer.load(Ordering::Relaxed),
            shift: packed as i32 >> 16,
            length: packed as u16,
        })
    }

    #[inline(always)]
    pub(super) fn base(&self) -> NonNull<u8> {
        self.region.memory().cast()
    }
}
