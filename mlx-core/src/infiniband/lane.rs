//! A datagram queue pair with its own buffers.

use crate::dma::PrivateSlice;
use crate::hal::Hal;
use crate::rdma::management::reopen_in_partition;
use crate::rdma::{
    Buffer, Completion, Datagram, DatagramAddress, Domain, LocalAddress, Message, Origin, Outcome, QueuePair,
    QueuePairConfig, Request,
};
use crate::{Device, Error, EventQueue, MemoryNeeds, QueueError};

/// It has `depth` buffers of `bytes` to send from, and `receives` to receive into.
#[derive(Clone, Copy)]
pub(super) struct Shape<'a> {
    pub(super) config: QueuePairConfig<'a, Datagram>,
    pub(super) depth: usize,
    pub(super) receives: usize,
    pub(super) bytes: usize,
    pub(super) events: Option<&'a EventQueue>,
}

impl<'a> Shape<'a> {
    const fn pair(&self) -> QueuePairConfig<'a, Datagram> {
        let receives = if self.receives == 0 { 1 } else { self.receives };
        let config = self.config.send_depth(self.depth).receive_depth(receives).blue_flame(false);
        if let Some(events) = self.events { config.notify(events) } else { config }
    }

    pub(super) const fn memory(&self, cache_line: usize) -> MemoryNeeds {
        let buffers = self.depth.saturating_add(self.receives);
        (self.pair().memory())
            .plus(Buffer::memory(buffers, self.bytes, cache_line))
            .plus(MemoryNeeds::private(buffers.saturating_mul(size_of::<Option<Buffer>>()), 1))
    }
}

pub(super) struct Lane<H: Hal> {
    pub(super) pair: QueuePair<H, Datagram>,
    /// The first `spare` hold a buffer to send from. There is room for all, since a reset returns the receives too.
    stack: PrivateSlice<Option<Buffer>>,
    spare: usize,
    receives: usize,
    /// A [move](Self::move_to) was begun, and did not end.
    is_moving: bool,
}

impl<H: Hal> Lane<H> {
    pub(super) async fn open(
        device: &mut Device<H>,
        domain: &Domain,
        address: &LocalAddress,
        shape: Shape<'_>,
    ) -> Result<Self, Error> {
        let mut idle = device.create_queue_pair(domain, address, shape.pair()).await?;
        let (Shape { depth, receives, .. }, platform) = (shape, &device.engine().platform);
        let mut buffers = device.create_buffers(depth + receives, shape.bytes)?;
        let stack =
            PrivateSlice::from_fn(platform, depth + receives, |at| (at < depth).then(|| buffers.next())?)?;
        for buffer in buffers {
            idle.receive(0, buffer)?;
        }
        Ok(Self { pair: device.activate(idle).await?, stack, spare: depth, receives, is_moving: false })
    }

    /// Has it use another entry of the port's table of partitions. What was under way is lost.
    pub(super) async fn move_to(&mut self, device: &mut Device<H>, index: u16) -> Result<(), Error> {
        if self.pair.source().partition_index == index && !self.is_moving {
            return Ok(());
        }
        self.is_moving = true;
        let Self { pair, stack, spare, .. } = self;
        let mut keep = |completion: Completion| {
            if let Some((place, buffer)) = stack.get_mut(*spare).zip(completion.buffer) {
                (*place, *spare) = (Some(buffer), *spare + 1);
            }
        };
        reopen_in_partition(device.control().await, pair, index, &mut keep).await?;
        for _ in 0..self.receives {
            self.take().map_or(Ok(()), |buffer| self.post(buffer))?;
        }
        self.is_moving = false;
        Ok(())
    }

    pub(super) fn receives(&self) -> usize {
        self.receives
    }

    /// For the end of its life: throws arrivals away, and says whether a buffer has come back to send from.
    pub(super) fn reclaim(&mut self) -> bool {
        while let Ok(Some(_)) = self.next() {}
        self.spare > 0
    }

    /// Returns `false` if there is no buffer or no destination.
    pub(super) fn send_copy(&mut self, to: Option<DatagramAddress>, bytes: &[u8]) -> Result<bool, Error> {
        let Some((to, mut buffer)) = to.and_then(|to| Some((to, self.take()?))) else { return Ok(false) };
        buffer.set(bytes)?;
        self.send(buffer, &to).map(|()| true)
    }

    /// The buffers that are free to send from. Only [`next`](Self::next) brings those back that the card has sent.
    pub(super) fn spare(&self) -> usize {
        self.spare
    }

    pub(super) fn take(&mut self) -> Option<Buffer> {
        self.spare = self.spare.checked_sub(1)?;
        self.stack.get_mut(self.spare)?.take()
    }

    pub(super) fn give_back(&mut self, buffer: Buffer) {
        if let Some(place) = self.stack.get_mut(self.spare) {
            (*place, self.spare) = (Some(buffer), self.spare + 1);
        }
    }

    pub(super) fn send(&mut self, buffer: Buffer, to: &DatagramAddress) -> Result<(), Error> {
        self.pair.post(Request::send_to(buffer, to)).map_err(|refused| {
            refused.returned.into_iter().for_each(|buffer| self.give_back(buffer));
            refused.error.into()
        })
    }

    /// The next datagram, whose buffer must be [posted](Self::post) again.
    pub(super) fn next(&mut self) -> Result<Option<(Buffer, Origin)>, Error> {
        while let Some(completion) = self.pair.poll()? {
            match (completion.outcome?, completion.buffer) {
                (Outcome::Received(Message { origin: Some(origin), .. }), Some(buffer)) => {
                    return Ok(Some((buffer, origin)));
                }
                (Outcome::Done, Some(buffer)) => self.give_back(buffer),
                _ => return Err(QueueError::Corrupt { field: "opcode", value: 0 }.into()),
            }
        }
        Ok(None)
    }

    pub(super) fn post(&mut self, buffer: Buffer) -> Result<(), Error> {
        Ok(self.pair.receive(0, buffer)?)
    }
}
