//! How much memory a configuration takes, worked out before it runs.

use super::PAGE;
use super::block::PRIVATE_OVERHEAD;

/// Bytes of each kind of memory that the HAL will be asked for.
///
/// Each configuration type has a `const fn memory`, so the sum can size a static arena. Firmware's own
/// pages come on top: the card decides how many, and a ConnectX-4 Lx was recorded asking for 50 MiB.
/// A figure that `usize` cannot hold is `usize::MAX`.
///
/// ```
/// use mlx_core::dma::{Burst, PoolConfig};
/// use mlx_core::ethernet::{ReceiveConfig, SendConfig};
/// use mlx_core::{Config, MemoryNeeds};
///
/// const POOL: PoolConfig = PoolConfig::new(256);
/// const NEEDS: MemoryNeeds = Config::new()
///     .memory()
///     .plus(POOL.memory(64))
///     .plus(Burst::memory(16))
///     .plus(SendConfig::new().depth(64).memory())
///     .plus(ReceiveConfig::new().depth(64).memory(&POOL, 1500));
/// assert_eq!(NEEDS.packets, 256 * (2048 + 128));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct MemoryNeeds {
    /// Rings and mailboxes, in whole pages.
    pub coherent: usize,
    /// Packet buffers, in whole pages.
    pub packets: usize,
    /// The driver's books, allowing for an allocator that rounds each request up to 64 bytes. The HAL
    /// value itself is moved into private memory too: add its size.
    pub private: usize,
}

impl MemoryNeeds {
    /// Both needs together.
    #[must_use]
    pub const fn plus(self, other: Self) -> Self {
        Self {
            coherent: self.coherent.saturating_add(other.coherent),
            packets: self.packets.saturating_add(other.packets),
            private: self.private.saturating_add(other.private),
        }
    }

    #[cfg(feature = "infiniband")]
    pub(crate) const fn times(self, count: usize) -> Self {
        Self {
            coherent: self.coherent.saturating_mul(count),
            packets: self.packets.saturating_mul(count),
            private: self.private.saturating_mul(count),
        }
    }

    pub(crate) const fn coherent(bytes: usize) -> Self {
        Self { coherent: bytes.div_ceil(PAGE).saturating_mul(PAGE), packets: 0, private: 0 }
    }

    /// The share of that many items in a list, which grows by half, and has both copies while it does.
    pub(crate) const fn items<T>(count: usize) -> Self {
        Self::private(count.saturating_mul(size_of::<T>() * 5 / 2), 0)
    }

    pub(crate) const fn packets(bytes: usize) -> Self {
        Self { coherent: 0, packets: bytes.div_ceil(PAGE).saturating_mul(PAGE), private: 0 }
    }

    pub(crate) const fn private(bytes: usize, allocations: usize) -> Self {
        Self {
            coherent: 0,
            packets: 0,
            private: bytes.saturating_add(allocations.saturating_mul(PRIVATE_OVERHEAD + 64)),
        }
    }
}
