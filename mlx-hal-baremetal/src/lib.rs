//! Runs the driver with no operating system and no allocator.
//!
//! Describe the [`Board`], [`scan`](Board::scan) it, and [`open`](Card::open) the card. The result
//! is the [`Hal`](mlx_core::hal::Hal) that the driver takes. Vouching for the board's description,
//! and for any interrupt [`Message`], is the only `unsafe` asked of you.
//!
//! ```no_run
//! use mlx_hal_baremetal::{Arena, Board, Delay, Ecam, Window, arena};
//!
//! static DMA: Arena = arena!(56 << 20);
//! static PRIVATE: Arena = arena!(32 << 10);
//! # fn uptime() -> core::time::Duration { core::time::Duration::ZERO }
//!
//! let ecam = Ecam::new(0x3000_0000, 0..=255);
//! let registers = Window::new(0x4000_0000, 0x4000_0000);
//! let board = Board::new(ecam, registers, &DMA, &PRIVATE, uptime);
//! // SAFETY: those are this board's addresses, its DMA is coherent, and nothing else uses the bus.
//! let [card] = unsafe { board.scan(&mut Delay::new(uptime)) }?;
//! let hal = card.open(&[])?;
//! # Ok::<(), mlx_hal_baremetal::Error>(())
//! ```

#![no_std]
#![cfg_attr(
    not(test),
    deny(
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic,
        clippy::todo,
        clippy::unimplemented,
        clippy::unreachable,
        clippy::unwrap_used
    )
)]

mod arena;
mod barrier;
mod board;
mod cache;
mod config;
mod delay;
mod error;
mod express;
mod function;
mod hal;
mod interrupt;
mod registers;
mod scan;
mod sriov;

pub use arena::Arena;
#[doc(hidden)]
pub use arena::Storage;
pub use board::{Board, Card, Window};
#[cfg(any(target_arch = "aarch64", target_arch = "riscv64", target_arch = "arm"))]
pub use cache::DataCache;
pub use cache::{Cache, Coherent};
pub use config::{ConfigSpace, Ecam, PciAddress};
pub use delay::Delay;
pub use error::Error;
pub use hal::BareMetal;
pub use interrupt::{InterruptPin, Message, PinRoute};
