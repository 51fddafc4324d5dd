//! The two small Ethernet queues that carry ARP and neighbour discovery.

use crate::dma::{Burst, PoolConfig, PrivateBox};
use crate::ethernet::steering::tap::Tap;
use crate::ethernet::{Destination, ReceiveConfig, ReceiveQueue, SendConfig, SendQueue};
use crate::hal::Hal;
use crate::{Device, Error, MemoryNeeds};

const BURST: usize = 8;
/// Longer frames are of no interest, and the queue drops them.
const MTU: usize = 160;
const RECEIVING: ReceiveConfig<'_> = ReceiveConfig::new().depth(64).mtu(MTU);
const SENDING: SendConfig<'_> = SendConfig::new().depth(32);
const POOL: PoolConfig = PoolConfig::new(64 + 32 + 4 * BURST).buffer_size(256).headroom(0);

/// The queues, for the engine, which does not name the HAL.
pub(super) trait Link: Send {
    /// Hands over a burst of frames, and says whether there were any.
    fn receive(&mut self, take: &mut dyn FnMut(&[u8])) -> bool;

    /// A frame that finds no room is lost, as it could be further on.
    fn send(&mut self, frame: &[u8]);

    /// Has the next frame raise an event of the device's own.
    fn arm(&mut self);

    /// Takes in that a completion queue has raised such an event.
    fn note_event(&mut self, completion_queue: u32);

    fn destination(&self) -> Destination;
}

struct Queues<H: Hal> {
    receiving: ReceiveQueue<H>,
    sending: SendQueue<H>,
    arrived: Burst,
    leaving: Burst,
    /// The events so far, and whether one is asked for.
    events: (u8, bool),
}

/// The widest cache line of any CPU is 256 bytes. The queues' handles are as large for every HAL.
pub(super) const MEMORY: MemoryNeeds =
    (POOL.memory(256).plus(RECEIVING.memory(&POOL, MTU)).plus(SENDING.memory()))
        .plus(Burst::memory(BURST).plus(Burst::memory(BURST)).plus(Burst::memory(1)))
        .plus(MemoryNeeds::private(512, 1))
        .plus(Tap::MEMORY);

pub(super) async fn open<H: Hal>(device: &mut Device<H>) -> Result<PrivateBox<dyn Link>, Error> {
    const { assert!(size_of::<Queues<H>>() <= 512) };
    let pool = device.create_pool(POOL)?;
    let queues = Queues {
        sending: device.create_send_queue(&pool, SENDING).await?,
        receiving: device.create_receive_queue(&pool, RECEIVING).await?,
        arrived: pool.burst(BURST)?,
        leaving: pool.burst(BURST)?,
        events: (0, false),
    };
    Ok(PrivateBox::new(&device.engine().platform, queues)?.map(|it| it as &mut dyn Link))
}

impl<H: Hal> Link for Queues<H> {
    fn receive(&mut self, take: &mut dyn FnMut(&[u8])) -> bool {
        let _ = self.receiving.receive(&mut self.arrived);
        self.arrived.iter().for_each(|frame| take(frame.head()));
        let any = !self.arrived.is_empty();
        self.arrived.clear();
        any
    }

    fn send(&mut self, frame: &[u8]) {
        if self.sending.reclaim(&mut self.leaving).is_ok() && self.leaving.push(frame).is_ok() {
            let _ = self.sending.send(&mut self.leaving);
        }
        self.leaving.clear();
        // The receive queue fills its ring from the pool.
        self.leaving.release_spares();
    }

    fn arm(&mut self) {
        if !core::mem::replace(&mut self.events.1, true) {
            self.receiving.arm_for_device(self.events.0);
        }
    }

    fn note_event(&mut self, completion_queue: u32) {
        if completion_queue == self.receiving.id().completion_queue() {
            self.events = (self.events.0.wrapping_add(1), false);
        }
    }

    fn destination(&self) -> Destination {
        (&self.receiving).into()
    }
}
