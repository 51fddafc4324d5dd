//! A strict model of a ConnectX-4 and its successors, for testing drivers without a card.
//!
//! A [`Card`] sees what a real one sees: configuration space, BAR 0, and memory through an
//! [`AddressMap`]. What a card refuses, the model rejects with the card's status or an error
//! completion. What would be undefined on a card is recorded as a [`Violation`]. A test can also
//! make the card misbehave, with a [`Fault`].
//!
//! ```
//! use mlx_core::hal::Hal;
//! use mlx_sim::{Card, Profile};
//!
//! let card = Card::new(Profile::Cx4Lx);
//! let hal = card.hal(); // hand this to the driver
//! assert_eq!(hal.properties().device_id, 0x1015);
//! assert_eq!(card.violations(), []);
//! ```

mod bar;
mod bus;
mod bus_counters;
mod capture;
mod card;
mod choices;
mod datapath;
mod eswitch;
mod fault;
mod firmware;
mod flow;
mod hal;
mod impairment;
mod ledger;
mod log;
mod model;
mod options;
mod pci;
mod profile;
mod rdma;
mod ring;
mod subnet;
#[cfg(target_os = "linux")]
mod tap;
#[cfg(target_os = "linux")]
pub mod vfio_user;
mod violation;
mod wire;

pub use bus::{AddressMap, Direction, InterruptSink, Unmapped};
pub use bus_counters::BusCounters;
pub use card::Card;
pub use choices::*;
pub use datapath::Loop;
pub use fault::{Fault, Moment};
#[doc(hidden)]
pub use firmware::Offer;
pub use firmware::{Rehearsal, Understudy};
pub use hal::{Allocations, Delay, SimHal};
pub use impairment::Impairment;
pub use ledger::{Object, ObjectKind};
pub use log::{CommandRecord, SendRecord};
pub use mlx_regs::physical::ModuleFault;
pub use mlx_regs::work_queue::InlineMode;
pub use options::Options;
pub use pci::CONFIG_BYTES;
pub use profile::{Profile, UnknownProfile};
pub use subnet::{Fabric, SwitchPort};
#[cfg(target_os = "linux")]
pub use tap::Tap;
pub use violation::Violation;
pub use wire::{TestWire, Wire};

/// Locks a mutex even if a failing test has poisoned it, so that its destructors do not abort.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
