//! Every `memory` function, of Ethernet and RDMA too, given more than any machine has.

use mlx_core::dma::{Burst, PoolConfig};
use mlx_core::ethernet::{ReceiveConfig, RssGroup, Rule, SendConfig};
use mlx_core::infiniband::fabric::Capacity;
use mlx_core::infiniband::{IpoibConfig, ManagementConfig};
use mlx_core::rdma::{
    Buffer, Datagram, FastRegion, Memory, MemoryRegion, QueuePairConfig, SharedReceiveConfig,
};
use mlx_core::{CompletionConfig, Config, EventQueueConfig, MemoryNeeds};

/// It takes a size that grows, and another that stays.
type Function = fn(usize, usize) -> MemoryNeeds;

const FUNCTIONS: &[(&str, Function)] = &[
    ("device", |size, mtu| Config::new().firmware_memory_limit(size).mtu(mtu).memory()),
    ("pool", |size, other| PoolConfig::new(size).buffer_size(other).memory(other)),
    ("pool's buffers", |size, other| PoolConfig::new(other).buffer_size(size).headroom(size).memory(64)),
    ("burst", |size, _| Burst::memory(size)),
    ("event queue", |size, _| EventQueueConfig::new(0).queues(size).memory()),
    ("completion queue", |size, other| CompletionConfig::new(other, size).memory()),
    ("send queue", |size, _| SendConfig::new().depth(size).memory()),
    ("receive queue", |size, other| {
        ReceiveConfig::new().depth(size).memory(&PoolConfig::new(1).buffer_size(other), size)
    }),
    ("RSS group", |size, _| RssGroup::memory(size)),
    ("rules", |size, _| Rule::memory(size)),
    ("RDMA memory", |size, _| Memory::memory(size)),
    ("buffers", |size, other| Buffer::memory(size, other, other)),
    ("region's extents", MemoryRegion::memory),
    ("region's pages", |size, other| MemoryRegion::memory(other, size)),
    ("fast region", |size, _| FastRegion::memory(size)),
    ("queue pair", |size, other| {
        QueuePairConfig::datagram(0).send_depth(size).receive_depth(size).receive_spans(other).memory()
    }),
    ("shared receives", |size, other| SharedReceiveConfig::new(size).spans(other).memory::<Datagram>()),
    ("management", |size, other| ManagementConfig::infiniband().connections(size).memory(other)),
    ("IPoIB", |size, other| IpoibConfig::new().depth(size).neighbours(size).memory(other)),
    ("connected IPoIB", |size, other| {
        IpoibConfig::new().depth(size).connected(size).connections(size).memory(other)
    }),
];

fn sizes() -> impl Iterator<Item = usize> {
    (0..usize::BITS).rev().map(|shift| usize::MAX >> shift)
}

#[test]
fn more_of_anything_never_takes_less_memory() {
    let grows = |function: fn(usize, usize) -> MemoryNeeds| {
        [0, 1, 64, 1 << 20, usize::MAX].into_iter().all(|other| {
            let needs = sizes().map(|size| function(size, other));
            needs.is_sorted_by(|less, more| {
                less.coherent <= more.coherent && less.packets <= more.packets && less.private <= more.private
            })
        })
    };
    let overflowing = FUNCTIONS
        .iter()
        .filter(|(_, function)| !std::panic::catch_unwind(|| grows(*function)).unwrap_or(false));
    assert_eq!(Vec::from_iter(overflowing.map(|(name, _)| *name)), [""; 0]);
    assert_eq!(MemoryRegion::memory(1, usize::MAX / 8).coherent, usize::MAX);

    let fabric = |size| Capacity::new(size, size, u8::MAX).multicast(size, size).bytes();
    assert!(sizes().map(fabric).is_sorted());
}
