//! Stands between the driver and the card model, for programs that play the card themselves.
//!
//! The model is strict and honest. The benchmark needs a card that costs nothing, the fuzzers one that
//! lies, and the recorded start-up one that says what a real card said. Each gives the driver an
//! [`Interposer`] and keeps its [`Bus`]:
//!
//! - Commands reach the model, and their replies can be rewritten before the driver sees them.
//! - 64-bit doorbells land in plain memory, so the model moves no packets. The program finds the rings
//!   from the commands that made them, and reads and fills them itself.
//! - A [`Frozen`] driver does without the model, and goes back to a saved state for each input.
//!
//! Each ring and doorbell page is for one thread. It panics where a card would fault.

mod bus;
mod command;
mod frozen;
mod hal;
mod ring;

pub use bus::Bus;
pub use command::Exchange;
pub use frozen::Frozen;
pub use hal::Interposer;
pub use ring::{EntryRing, WorkRing};
