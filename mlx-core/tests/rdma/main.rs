//! RDMA, through the driver's public API, between two strict models of the card.

#[expect(dead_code, reason = "most of it is for Ethernet's tests")]
#[path = "../driver/bench_top.rs"]
mod bench_top;

mod addresses;
mod cards;
mod conducted;
mod datagrams;
mod events;
mod extended;
mod failures;
mod lies;
mod loans;
mod operations;
mod queues;
mod recovery;
mod regions;
mod reports;
mod reuse;
mod rig;
mod shared_completions;
mod sleeping;
mod stress;
mod windows;
