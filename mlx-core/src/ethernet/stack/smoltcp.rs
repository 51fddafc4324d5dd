//! A network device for the smoltcp stack.

use core::fmt;

use ::smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use ::smoltcp::time::Instant;

use super::checksums;
use crate::dma::{Burst, Packet};
use crate::ethernet::{ReceiveQueue, SendQueue};
use crate::hal::Hal;
use crate::{BufferError, Device, Error, QueueError};

/// The frames taken from the receive queue at a time, and the most that wait for room in the send ring.
const BURST: usize = 8;
const VLAN_TAG: usize = 4;

/// A send and a receive queue as a [`smoltcp::phy::Device`](phy::Device).
///
/// The stack reads and writes frames in the card's buffers, with no copy. Each frame goes to the card as
/// soon as it is written, except that the answers to frames that arrived together, up to eight, wait for the stack to
/// take the last of those, and share a doorbell. Receiving never depends on sending: if the send ring is full or the pool is empty,
/// frames still arrive, and an immediate answer that finds no room is [dropped](Self::dropped).
///
/// The card computes TCP checksums and checks IPv4 headers, and a frame that it marks as bad is dropped. The stack
/// does the rest, since only it sees a fragmented packet whole.
///
/// The pool needs more buffers than the receive queue's depth, or none is left to send with. Keep calling
/// [`Device::poll`](crate::Device::poll) too.
///
/// ```
/// use mlx_core::dma::PoolConfig;
/// use mlx_core::ethernet::{Filter, ReceiveConfig, SendConfig, SmoltcpDevice};
/// use mlx_core::{Device, Error, hal::Hal};
///
/// async fn attach<H: Hal>(device: &mut Device<H>) -> Result<SmoltcpDevice<H>, Error> {
///     let pool = device.create_pool(PoolConfig::new(192))?;
///     let tx = device.create_send_queue(&pool, SendConfig::new().depth(64)).await?;
///     let rx = device.create_receive_queue(&pool, ReceiveConfig::new().depth(64)).await?;
///     device.steer(&rx, Filter::new()).await?;
///     SmoltcpDevice::new(tx, rx)
/// }
/// ```
pub struct SmoltcpDevice<H: Hal> {
    receive_queue: ReceiveQueue<H>,
    incoming: Burst,
    /// How many frames of `incoming` the stack has been given.
    delivered: usize,
    sender: Sender<H>,
}

impl<H: Hal> SmoltcpDevice<H> {
    /// Joins two queues. The stack takes frames in one piece, so a buffer must hold one of the device's MTU.
    pub fn new(send_queue: SendQueue<H>, receive_queue: ReceiveQueue<H>) -> Result<Self, Error> {
        let longest = send_queue.longest_frame().saturating_sub(VLAN_TAG);
        for pool in [send_queue.pool(), receive_queue.pool()] {
            Error::check_range(
                "the longest frame that smoltcp can keep in one buffer",
                longest,
                0,
                pool.buffer_size(),
            )?;
        }
        let mut outgoing = send_queue.pool().burst(BURST)?;
        outgoing.allocate(1, send_queue.pool().buffer_size())?;
        let waste = outgoing.take(0).ok_or(BufferError::PoolEmpty)?;
        Ok(Self {
            incoming: receive_queue.pool().burst(BURST)?,
            receive_queue,
            delivered: 0,
            sender: Sender { queue: send_queue, outgoing, waste, longest, dropped: 0, failure: None },
        })
    }

    /// Fails once a queue has, which smoltcp's traits have no way to say.
    pub fn check(&self) -> Result<(), QueueError> {
        self.sender.failure.map_or(Ok(()), Err)
    }

    /// Starts both queues afresh, after an error or after [`Device::recover`]. Frames in them are lost.
    pub async fn recover(&mut self, device: &mut Device<H>) -> Result<(), Error> {
        self.sender.queue.recover(device).await?;
        self.receive_queue.recover(device).await?;
        self.sender.failure = None;
        Ok(())
    }

    /// The frames lost between the queues and the stack: those that found no room to be sent, those with a
    /// bad checksum, and those too long for the MTU or for one buffer. The count wraps.
    pub fn dropped(&self) -> u64 {
        self.sender.dropped
    }

    /// Asks for one event when a frame arrives, as [`ReceiveQueue::arm`] does. Returns `true` if frames are
    /// waiting in either direction, so that the stack should be polled again instead of sleeping.
    pub fn arm(&mut self) -> Result<bool, QueueError> {
        if self.delivered < self.incoming.len() {
            self.sender.flush();
            return Ok(true);
        }
        self.incoming.clear();
        self.delivered = 0;
        self.sender.flush();
        self.receive_queue.refill(&mut self.incoming)?;
        Ok(self.receive_queue.arm()? || !self.sender.outgoing.is_empty())
    }

    /// The send queue, for its counters.
    pub fn send_queue(&self) -> &SendQueue<H> {
        &self.sender.queue
    }

    /// The receive queue, for its counters and for [`Device::steer`](crate::Device::steer).
    pub fn receive_queue(&self) -> &ReceiveQueue<H> {
        &self.receive_queue
    }

    #[inline(never)]
    fn fetch(&mut self) {
        self.incoming.clear();
        self.delivered = 0;
        // A program that has stopped sending must still get its buffers back, and its last frames out.
        if !self.sender.queue.is_idle() || !self.sender.outgoing.is_empty() {
            self.sender.flush();
        }
        match self.receive_queue.receive(&mut self.incoming) {
            Ok(count) => {
                let offloaded = self.sender.queue.offers_checksums();
                self.incoming.retain(|frame| {
                    frame.contiguous().is_some() && (!offloaded || checksums::is_vouched_for(frame))
                });
                self.sender.count_dropped(count - self.incoming.len());
            }
            Err(error) => self.sender.fail(error),
        }
    }
}

impl<H: Hal> phy::Device for SmoltcpDevice<H> {
    type RxToken<'a> = SmoltcpReceiveToken<'a>;
    type TxToken<'a> = SmoltcpSendToken<'a, H>;

    #[inline]
    fn receive(&mut self, _now: Instant) -> Option<(Self::RxToken<'_>, Self::TxToken<'_>)> {
        if self.delivered == self.incoming.len() {
            self.fetch();
        }
        let frame = self.incoming.get(self.delivered)?;
        self.delivered += 1;
        let more_follow = self.delivered < self.incoming.len();
        Some((SmoltcpReceiveToken(frame.head()), SmoltcpSendToken { sender: &mut self.sender, more_follow }))
    }

    fn transmit(&mut self, _now: Instant) -> Option<Self::TxToken<'_>> {
        self.sender.make_room().then_some(SmoltcpSendToken { sender: &mut self.sender, more_follow: false })
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ethernet;
        capabilities.max_transmission_unit = self.sender.longest;
        if self.sender.queue.offers_checksums() {
            let checksums = &mut capabilities.checksum;
            (checksums.ipv4, checksums.tcp, checksums.udp) = (Checksum::Tx, Checksum::Rx, Checksum::Both);
        }
        capabilities
    }
}

impl<H: Hal> fmt::Debug for SmoltcpDevice<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SmoltcpDevice").field(&self.sender.queue).field(&self.receive_queue).finish()
    }
}

struct Sender<H: Hal> {
    queue: SendQueue<H>,
    /// Frames that wait for room in the ring.
    outgoing: Burst,
    /// Where the stack writes a frame that will be dropped: its token may not refuse.
    waste: Packet,
    /// The longest frame that the stack is told to send.
    longest: usize,
    dropped: u64,
    /// The first failure of either queue.
    failure: Option<QueueError>,
}

impl<H: Hal> Sender<H> {
    /// Sends what waits, and takes back the buffers of what has been sent.
    #[inline(never)]
    fn flush(&mut self) {
        match self.queue.send(&mut self.outgoing) {
            Ok(_) => {}
            Err(QueueError::FrameLength { .. }) => {
                self.outgoing.remove(0);
                self.count_dropped(1);
            }
            Err(error) => self.fail(error),
        }
    }

    /// Whether another frame can be added to `outgoing`, if need be after a flush.
    #[inline(never)]
    fn make_room(&mut self) -> bool {
        self.has_room() || {
            self.flush();
            self.has_room()
        }
    }

    fn has_room(&mut self) -> bool {
        let waiting = self.outgoing.len();
        let found = self.outgoing.allocate(1, 0) == Ok(1);
        // The buffer stays at hand, as a spare of the burst.
        self.outgoing.truncate(waiting);
        found
    }

    fn count_dropped(&mut self, frames: usize) {
        self.dropped = self.dropped.wrapping_add(frames as u64);
    }

    fn fail(&mut self, error: QueueError) {
        self.failure.get_or_insert(error);
    }
}

/// A received frame, lent to smoltcp.
#[derive(Debug)]
pub struct SmoltcpReceiveToken<'a>(&'a [u8]);

impl phy::RxToken for SmoltcpReceiveToken<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

/// smoltcp's leave to send one frame. One longer than a buffer is lent only that much, and is dropped.
pub struct SmoltcpSendToken<'a, H: Hal> {
    sender: &'a mut Sender<H>,
    /// Whether the stack has more received frames to take. The last one's answer or the next fetch then flushes.
    more_follow: bool,
}

impl<H: Hal> phy::TxToken for SmoltcpSendToken<'_, H> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        let Self { sender, more_follow } = self;
        let added = length <= sender.outgoing.pool().buffer_size()
            && (sender.outgoing.add(length).is_ok()
                || sender.make_room() && sender.outgoing.add(length).is_ok());
        let last = sender.outgoing.len().wrapping_sub(1);
        if let Some(mut frame) = sender.outgoing.get_mut(last).filter(|_| added) {
            let result = write(frame.head_mut());
            if sender.queue.offers_checksums() {
                let offloads = checksums::offloads(frame.head_mut());
                frame.set_offloads(offloads);
            }
            if !more_follow {
                sender.flush();
            }
            return result;
        }
        sender.count_dropped(1);
        let waste = sender.waste.frame_mut().into_head();
        write(waste.split_at_mut(length.min(waste.len())).0)
    }
}

impl<H: Hal> fmt::Debug for SmoltcpSendToken<'_, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SmoltcpSendToken").field(&self.sender.queue).finish()
    }
}
