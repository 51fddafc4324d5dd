//! `defmt::Format` for the public types that cannot derive it.

use defmt::{Debug2Format, Format, Formatter, write};

use crate::dma::{Burst, Frame, FrameMut, Frames, Packet, Pool, ReceiveInfo};
use crate::ethernet::{
    Destination, Hairpin, Outlet, RateLimit, ReceiveConfig, ReceiveQueue, RssGroup, RuleHandle, SendConfig,
    SendQueue, Target,
};
use crate::hal::Hal;
#[cfg(feature = "rdma")]
use crate::rdma;
use crate::{
    AdaptiveModeration, BringUp, CommandRecord, CompletionConfig, CompletionQueue, Config, Device,
    EventQueue, Info, Teardown,
};

/// Each row is `[generics] Type: "format", what it shows of the value;`.
macro_rules! summaries {
    ($it:ident; $([$($generics:tt)*] $type:ty: $format:literal, $($shown:expr),+;)*) => {$(
        impl<$($generics)*> Format for $type {
            fn format(&self, f: Formatter<'_>) {
                let $it = self;
                write!(f, $format, $($shown),+);
            }
        }
    )*};
}

summaries! {
    it;
    [H: Hal] BringUp<H>: "BringUp({})", it.stage();
    [H: Hal] CompletionQueue<H>: "CompletionQueue({})", it.id();
    [H: Hal] Device<H>: "Device({})", it.info();
    [H: Hal] ReceiveQueue<H>: "ReceiveQueue({}, {} posted)", it.id(), it.posted();
    [H: Hal] SendQueue<H>: "SendQueue({}, room for {})", it.id(), it.room();
    [] Burst: "Burst({} of {} frames)", it.len(), it.capacity();
    [] CommandRecord<'_>: "CommandRecord({}, {})", it.opcode(), it.outcome();
    [] EventQueue: "EventQueue(vector {})", it.vector();
    [] Frame<'_>: "Frame({} bytes)", it.len();
    [] FrameMut<'_>: "{}", it.as_frame();
    [] Frames<'_>: "Frames({} left)", it.len();
    [] Info: "Info(device {=u16:#x}, {}, {}, board {=[u8]:a}, embedded CPU {})",
        it.device_id, it.mac, it.firmware, it.board_id.as_slice(), it.embedded_cpu;
    [] Packet: "Packet({})", it.frame();
    [] Pool: "Pool({} of {} free)", it.available(), it.capacity();
    [] ReceiveInfo: "ReceiveInfo({}, {}, l3_ok {}, l4_ok {}, hash {})",
        it.network(), it.transport(), it.l3_ok(), it.l4_ok(), it.rss_hash();
    [] RssGroup: "RssGroup({} queues)", it.queues();
}

// These are rarely logged. An image that does log one links `core::fmt` for it.
summaries! {
    it;
    [] AdaptiveModeration: "{}", Debug2Format(it);
    [] CompletionConfig<'_>: "{}", Debug2Format(it);
    [] Config: "{}", Debug2Format(it);
    [] Destination: "{}", Debug2Format(it);
    [] Hairpin: "{}", Debug2Format(it);
    [] Outlet: "{}", Debug2Format(it);
    [] RateLimit: "{}", Debug2Format(it);
    [] ReceiveConfig<'_>: "{}", Debug2Format(it);
    [] RuleHandle: "{}", Debug2Format(it);
    [] SendConfig<'_>: "{}", Debug2Format(it);
    [] Target: "{}", Debug2Format(it);
    [] Teardown: "{}", Debug2Format(it);
    [] crate::eswitch::Tunnel: "{}", Debug2Format(it);
    [] crate::eswitch::Vxlan: "{}", Debug2Format(it);
}

#[cfg(feature = "embassy")]
summaries! {
    it;
    [H: Hal] crate::ethernet::embassy::Driver<'_, H>: "{}", Debug2Format(it);
}

#[cfg(feature = "smoltcp")]
summaries! {
    it;
    [H: Hal] crate::ethernet::SmoltcpDevice<H>: "{}", Debug2Format(it);
}

#[cfg(feature = "rdma")]
summaries! {
    it;
    [] rdma::Buffer: "Buffer({} of {} bytes)", it.len(), it.capacity();
    [] rdma::FastRegion: "FastRegion({})", it.remote();
    [] rdma::LocalAddress: "LocalAddress({}, MTU {})", it.gid(), it.mtu();
    [] rdma::Memory: "Memory({} bytes)", it.len();
    [] rdma::MemoryRegion: "MemoryRegion({})", it.remote();
    [H: Hal, S, T] rdma::QueuePair<H, S, T>: "QueuePair({})", it.number();
    [H: Hal, S] rdma::SharedReceiveQueue<H, S>: "SharedReceiveQueue({})", it.number();
    [] rdma::AddressConfig: "{}", Debug2Format(it);
    [H: Hal, S] rdma::Batch<'_, H, S>: "{}", Debug2Format(it);
    [] rdma::Domain: "{}", Debug2Format(it);
    [] rdma::Extent<'_>: "{}", Debug2Format(it);
    [S] rdma::QueuePairConfig<'_, S>: "{}", Debug2Format(it);
    [S: rdma::Service] rdma::Request<'_, S>: "{}", Debug2Format(it);
    [] rdma::SharedReceiveConfig<'_>: "{}", Debug2Format(it);
    [] rdma::Sink<'_>: "{}", Debug2Format(it);
    [] rdma::Source<'_>: "{}", Debug2Format(it);
}
