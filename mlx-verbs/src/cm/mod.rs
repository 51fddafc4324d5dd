//! librdmacm, for RoCE.
//!
//! An id's state is in a [`Record`], under the adapter's lock, where the progress thread turns the driver's events
//! into the program's. As in librdmacm, a queue pair changes state on the program's thread.

mod address;
mod address_info;
mod connect;
mod endpoint;
mod event;
mod id;
mod multicast;
mod news;
mod queues;
mod record;
pub(crate) mod socket_address;

pub use event::EventChannel;
pub(crate) use id::Defaults;
pub use id::Id;
pub(crate) use news::take_events;
pub(crate) use record::Ids;
#[cfg(doc)]
use record::Record;
