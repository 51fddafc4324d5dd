//! The options of a receive queue.

use mlx_regs::work_request::SEGMENT_SIZE;

use super::ring::ReceiveRing;
use super::striding::{self, REQUEST_BYTES, STRIDES};
use super::{Receiver, compression, merge};
use crate::device::Control;
use crate::dma::{Lease, Pool, PoolConfig, Ring};
use crate::ethernet::work_queue::{queue_memory, rounded};
use crate::hal::Hal;
use crate::port::mtu::longest_frame;
use crate::queue::{Reporter, Reporting};
use crate::{CompletionQueue, Error, EventQueue, Info, MemoryNeeds};

/// Gives a new ring an option, and the code for it. Only the option's setter names it, so a program that never
/// calls that does not link the code.
type Setup = fn(&Control, &Pool, &ReceiveConfig<'_>, &mut ReceiveRing) -> Result<(), Error>;

/// How to make a [`ReceiveQueue`](super::ReceiveQueue).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ReceiveConfig<'a> {
    depth: Option<usize>,
    pub(super) mtu: Option<usize>,
    pub(super) accept_own_frames: bool,
    pub(super) strip_vlan: bool,
    pub(super) start_padding: bool,
    pub(super) end_padding: bool,
    pub(super) compress: Option<Setup>,
    /// The longest merged frame.
    pub(super) lro: Option<(usize, Setup)>,
    /// The size of the area that the card packs frames into.
    pub(super) striding: Option<(usize, Setup)>,
    pub(super) reporting: Reporting<'a>,
}

impl<'a> ReceiveConfig<'a> {
    /// The most buffers that a queue of the default depth holds.
    const BUFFERS: usize = 1024;

    /// A polled queue, sized for the device's MTU, that holds up to 1024 of its pool's buffers.
    pub const fn new() -> Self {
        Self {
            depth: None,
            mtu: None,
            accept_own_frames: false,
            strip_vlan: false,
            start_padding: false,
            end_padding: false,
            compress: None,
            lro: None,
            striding: None,
            reporting: Reporting::Polled,
        }
    }

    /// The frames that can wait to be received, rounded up to a power of two and to at least 4. Each
    /// holds as many of the pool's buffers as the longest frame needs. By default there are as many as 1024
    /// buffers allow: 1024 frames in a buffer each, or 128 for an MTU of 9000 in buffers of 2048 bytes.
    pub const fn depth(mut self, frames: usize) -> Self {
        self.depth = Some(frames);
        self
    }

    /// Sizes the queue for this IP MTU, rather than for the one that the device has now.
    pub const fn mtu(mut self, bytes: usize) -> Self {
        self.mtu = Some(bytes);
        self
    }

    /// Also receives the frames that this function sends to its own address or to a group.
    ///
    /// While any queue does, frames to that address stay off the wire. In
    /// [port loopback](crate::Device::set_loopback) every queue gets every frame once, with or without this.
    pub const fn accept_own_frames(mut self, accept: bool) -> Self {
        self.accept_own_frames = accept;
        self
    }

    /// Has the card remove a frame's outer 802.1Q tag, and report it in
    /// [`ReceiveInfo::stripped_vlan`](crate::dma::ReceiveInfo::stripped_vlan).
    pub const fn strip_vlan(mut self, strip: bool) -> Self {
        self.strip_vlan = strip;
        self
    }

    /// Lets the card merge consecutive TCP segments into frames of up to `longest` bytes, from 2048 to
    /// 65,536, whose headers and checksums the driver then makes right.
    ///
    /// Each place in the ring holds buffers for that many bytes, and a card takes at most 32, so use a
    /// pool of large buffers. A router must not merge.
    #[doc(alias = "large receive offload")]
    pub const fn lro(mut self, longest: usize) -> Self {
        self.lro = Some((longest, merge::start));
        self
    }

    /// Lets the card compress the completions of similar frames that arrive close together, to 8 bytes each
    /// from 64.
    ///
    /// It is off by default, because such frames have no [raw checksum](crate::dma::ReceiveInfo::checksum)
    /// and share the timestamp of the first. It goes with neither `lro`, `share` nor several inputs.
    #[doc(alias = "CQE compression")]
    pub const fn compress(mut self, compress: bool) -> Self {
        self.compress = if compress { Some(compression::start) } else { None };
        self
    }

    /// Has the card pack frames into an area of `bytes`, rounded up to a power of two from 128 KiB to 2 MiB,
    /// in steps of a cache line. That takes the place of `depth`.
    ///
    /// The card then reads one request for up to 512 frames, and the queue keeps none of the pool's buffers.
    /// But [`receive`](super::ReceiveQueue::receive) copies each frame into one, so this suits small frames
    /// on a busy bus. It goes with neither `lro`, start padding nor several inputs.
    #[doc(alias = "MPRQ", alias = "multi-packet receive queue")]
    pub const fn striding(mut self, bytes: usize) -> Self {
        self.striding = Some((bytes, striding::start));
        self
    }

    /// Lets the card write whole cache lines at the start of a buffer, overwriting the end of the
    /// headroom. It matters only if the pool's headroom is not a multiple of a line.
    pub const fn start_padding(mut self, pad: bool) -> Self {
        self.start_padding = pad;
        self
    }

    /// Lets the card write whole cache lines at the end of a frame, which some hosts take faster.
    pub const fn end_padding(mut self, pad: bool) -> Self {
        self.end_padding = pad;
        self
    }

    /// Lets the queue be armed, to raise an event there when a frame arrives.
    pub const fn notify(mut self, events: &'a EventQueue) -> Self {
        self.reporting = Reporting::Events(events);
        self
    }

    /// Completes on a shared queue, which is then the one to poll and arm. It takes the place of `notify`.
    pub const fn share<H: Hal>(mut self, completions: &'a CompletionQueue<H>) -> Self {
        self.reporting = Reporting::Shared(&completions.hub);
        self
    }

    /// The memory that the queue takes, on that pool and a device with that MTU.
    pub const fn memory(&self, pool: &PoolConfig, device_mtu: usize) -> MemoryNeeds {
        let longest = self.longest_frame(device_mtu);
        let buffers = pool.buffers_for(if longest > 1 << 17 { 1 << 17 } else { longest });
        let (requests, is_striding) = (self.requests(buffers), self.striding.is_some());
        let completions = self.completions(buffers);
        let buffers = if is_striding { striding::SEGMENTS } else { buffers };
        let area = if is_striding {
            MemoryNeeds::coherent(Ring::memory(requests * REQUEST_BYTES))
        } else {
            MemoryNeeds::coherent(0)
        };
        queue_memory(
            completions,
            requests.saturating_mul(buffers.next_power_of_two() * SEGMENT_SIZE),
            requests,
            Lease::<Receiver>::BYTES,
        )
        .plus(MemoryNeeds::private(
            requests.saturating_mul(buffers.saturating_sub(1) * 4),
            (buffers > 1) as usize,
        ))
        .plus(area)
    }

    /// Checks that the card has the options, and that they go together, on a completion queue that may be `shared`.
    pub(super) fn check(&self, info: &Info, shared: bool) -> Result<(), Error> {
        let compress = self.compress.is_some();
        let (general, ethernet, striding) = (&info.general, &info.ethernet, self.striding.is_some());
        Error::require(!self.strip_vlan || ethernet.vlan_cap(), "VLAN stripping (vlan_cap)")?;
        Error::require(!self.start_padding || general.start_pad(), "start padding (start_pad)")?;
        Error::require(!self.end_padding || general.end_pad(), "end padding (end_pad)")?;
        Error::require(!compress || general.cqe_compression(), "compressed completions (cqe_compression)")?;
        Error::require(!striding || general.striding_rq(), "striding receive queues (striding_rq)")?;
        Error::ensure(
            !(compress && shared
                || striding && self.start_padding
                || (compress || striding) && self.lro.is_some()),
            "compress goes with neither lro nor share, and striding with neither lro nor start_padding",
        )?;
        Error::check_range("a receive queue's MTU", self.mtu.unwrap_or(0), 0, info.max_mtu)?;
        Ok(())
    }

    /// In this order, since striding expands compressed completions itself.
    pub(super) fn setups(&self) -> [Option<Setup>; 3] {
        [self.compress, self.lro.map(|(_, setup)| setup), self.striding.map(|(_, setup)| setup)]
    }

    pub(super) const fn longest_frame(&self, device_mtu: usize) -> usize {
        let plain = longest_frame(if let Some(own) = self.mtu { own } else { device_mtu });
        match self.lro {
            Some((merged, _)) if merged > plain => merged,
            _ => plain,
        }
    }

    /// The size of the ring, if the longest frame takes that many `buffers`.
    pub(super) const fn requests(&self, buffers: usize) -> usize {
        self.completions(buffers) / if self.striding.is_some() { STRIDES } else { 1 }
    }

    /// The most frames that were asked to fit.
    pub(super) const fn frames(&self, buffers: usize) -> usize {
        match (self.striding, self.depth) {
            (Some((bytes, _)), _) => bytes.div_ceil(striding::STRIDE),
            (None, Some(depth)) => depth,
            (None, None) => Self::BUFFERS / rounded(buffers, 1),
        }
    }

    /// One for each frame that fits.
    pub(super) const fn completions(&self, buffers: usize) -> usize {
        rounded(self.frames(buffers), if self.striding.is_some() { 4 * STRIDES } else { 4 })
    }

    /// Splits off what is borrowed, so that the rest can move into a future.
    pub(super) fn detach(self) -> (ReceiveConfig<'static>, Reporter) {
        (ReceiveConfig { reporting: Reporting::Polled, ..self }, self.reporting.into())
    }
}

impl Default for ReceiveConfig<'_> {
    fn default() -> Self {
        Self::new()
    }
}
