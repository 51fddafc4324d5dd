//! libibverbs.

pub(crate) mod address;
mod builder;
pub(crate) mod completion;
pub(crate) mod context;
mod events;
pub(crate) mod memory;
pub(crate) mod modify;
pub(crate) mod object;
mod poll;
mod post;
pub(crate) mod query;
pub(crate) mod queue_pair;
pub(crate) mod shared_receive;

pub use address::Ah;
pub use completion::{CompletionChannel, Cq};
pub use context::Context;
pub(crate) use context::DEVICE_NAME;
pub(crate) use events::Registry;
pub use memory::Pd;
pub use queue_pair::Qp;
pub use shared_receive::{Srq, Xrcd};
