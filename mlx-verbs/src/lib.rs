//! libibverbs and librdmacm, on this driver. Preload `libmlx_verbs.so`, and an unmodified program runs on a card
//! through VFIO or on the model. `docs/verbs.md` is the manual.
//!
//! The exported functions are those of rdma-core's manual pages, and trust their callers as those do: a reference
//! among their parameters is a C pointer, and a pointer in a C structure is valid as its page says.
//!
//! Each handle is a Rust object that starts with its C structure. Posting and polling lock only that object. All
//! else goes through the process's one `Adapter`, whose lock is taken last.
#![cfg(target_os = "linux")]

pub mod abi;
mod adapter;
mod boundary;
mod channel;
mod cm;
mod interfaces;
mod lacking;
mod lock;
mod model;
mod platform;
mod progress;
mod settings;
mod thread;
mod verbs;

#[doc(hidden)]
pub use {adapter::adopt, model::reserve_address};
