//! Reliable Datagram Sockets over RDMA, as Linux's `AF_RDS` speaks them: messages between ports, once and in order.
//!
//! Two hosts have one connection for all their ports. Either makes it, and makes it again after a failure; then each
//! repeats the messages that the other had not acknowledged.

mod dial;
mod endpoint;
mod inbox;
mod outbox;
mod peer;
mod wire;

pub use endpoint::{Endpoint, EndpointConfig, Event};

/// The longest message that Linux sends.
pub const LONGEST_MESSAGE: usize = 1 << 20;
