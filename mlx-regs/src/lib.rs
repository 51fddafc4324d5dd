//! The layouts that a ConnectX-4 and its driver exchange: commands, contexts, work requests,
//! completions and events.
//!
//! Each layout is an array of big-endian bytes with a getter and a setter for every field. Types have
//! spelled-out names; fields keep the vendor's, so that they can be looked up in other drivers.
//! Nothing here panics: a setter keeps the bits that fit its field, and a value that the card sends
//! stays representable even if it has no name.
//!
//! ```
//! use mlx_regs::completion::CreateCompletionQueue;
//! use zerocopy::IntoBytes;
//!
//! let mut command = CreateCompletionQueue::default();
//! command.cq_context_mut().set_log_cq_size(10).set_uar_page(16);
//! assert_eq!(command.as_bytes()[..2], [0x04, 0x00]);
//! assert_eq!(command.as_bytes()[0x1c..0x20], [10, 0, 0, 16]);
//! ```
//!
//! The positions of the fields are those of Linux 6.12's mlx5 headers.

#![no_std]
#![forbid(unsafe_code)]
#![deny(
    clippy::panic,
    clippy::unreachable,
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::indexing_slicing
)]

mod access;
#[macro_use]
mod declare;

pub mod actions;
pub mod address;
pub mod capability;
pub mod command;
pub mod completion;
pub mod congestion;
pub mod connection;
pub mod counter;
pub mod describe;
pub mod diagnostic;
pub mod doorbell;
pub mod erf;
pub mod eswitch;
pub mod event;
pub mod explain;
pub mod function;
pub mod infiniband;
pub mod init;
pub mod management;
pub mod offload;
pub mod opcode;
pub mod physical;
pub mod port;
pub mod queue_pair;
pub mod receive_pool;
pub mod resource;
pub mod shared_receive;
pub mod steering;
pub mod transport;
pub mod vport;
pub mod work_queue;
pub mod work_request;

pub use describe::{Command, Layout, Register};
pub use opcode::{Opcode, Status};
pub use zerocopy::big_endian::{U32 as Be32, U64 as Be64};

/// Every layout in this crate.
pub fn layouts() -> impl Iterator<Item = &'static describe::Description> {
    [
        actions::LAYOUTS,
        address::LAYOUTS,
        capability::LAYOUTS,
        command::LAYOUTS,
        completion::LAYOUTS,
        congestion::LAYOUTS,
        connection::LAYOUTS,
        counter::LAYOUTS,
        diagnostic::LAYOUTS,
        eswitch::LAYOUTS,
        event::LAYOUTS,
        function::LAYOUTS,
        infiniband::LAYOUTS,
        init::LAYOUTS,
        management::LAYOUTS,
        management::congestion::LAYOUTS,
        management::records::LAYOUTS,
        offload::LAYOUTS,
        physical::LAYOUTS,
        port::LAYOUTS,
        queue_pair::LAYOUTS,
        receive_pool::LAYOUTS,
        resource::LAYOUTS,
        shared_receive::LAYOUTS,
        steering::LAYOUTS,
        transport::LAYOUTS,
        vport::LAYOUTS,
        work_queue::LAYOUTS,
        work_request::LAYOUTS,
    ]
    .into_iter()
    .flatten()
    .copied()
}

/// Every set of named values in this crate.
pub fn value_sets() -> impl Iterator<Item = &'static describe::ValueSet> {
    [
        actions::VALUE_SETS,
        address::VALUE_SETS,
        capability::VALUE_SETS,
        completion::VALUE_SETS,
        congestion::VALUE_SETS,
        connection::VALUE_SETS,
        eswitch::VALUE_SETS,
        event::VALUE_SETS,
        function::VALUE_SETS,
        infiniband::VALUE_SETS,
        init::VALUE_SETS,
        management::VALUE_SETS,
        offload::VALUE_SETS,
        opcode::VALUE_SETS,
        physical::VALUE_SETS,
        port::VALUE_SETS,
        queue_pair::VALUE_SETS,
        receive_pool::VALUE_SETS,
        resource::VALUE_SETS,
        steering::VALUE_SETS,
        transport::VALUE_SETS,
        vport::VALUE_SETS,
        work_queue::VALUE_SETS,
        work_request::VALUE_SETS,
    ]
    .into_iter()
    .flatten()
}

/// Every command that has a layout in this crate.
pub fn commands() -> impl Iterator<Item = &'static describe::CommandDescription> {
    [
        actions::COMMANDS,
        address::COMMANDS,
        capability::COMMANDS,
        command::COMMANDS,
        completion::COMMANDS,
        congestion::COMMANDS,
        counter::COMMANDS,
        eswitch::COMMANDS,
        event::COMMANDS,
        function::COMMANDS,
        infiniband::COMMANDS,
        offload::COMMANDS,
        port::COMMANDS,
        queue_pair::COMMANDS,
        receive_pool::COMMANDS,
        resource::COMMANDS,
        shared_receive::COMMANDS,
        steering::COMMANDS,
        vport::COMMANDS,
        work_queue::COMMANDS,
    ]
    .into_iter()
    .flatten()
}

/// Every register that has a layout in this crate.
pub fn registers() -> impl Iterator<Item = &'static describe::RegisterDescription> {
    [counter::REGISTERS, diagnostic::REGISTERS, infiniband::REGISTERS, physical::REGISTERS, port::REGISTERS]
        .into_iter()
        .flatten()
}
