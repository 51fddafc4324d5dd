//! The engine of a function: typed commands, the ledger of objects, firmware's pages, events and capabilities.

mod backlog;
mod books;
mod call;
mod clock;
mod config;
mod control;
#[cfg(feature = "rdma")]
mod directory;
mod event;
mod health;
mod info;
mod kind;
mod ledger;
mod objects;
mod page_service;
mod pages;
mod queues;

use core::fmt;
use core::future::poll_fn;
use core::task::{Poll, ready};

pub use clock::Clock;
pub use config::Config;
pub use event::Event;
#[cfg(feature = "rdma")]
pub use event::QueuePairFault;
pub use info::{FirmwareVersion, Info};

pub(crate) use books::{Books, Ending, Restore, Upkeep};
pub(crate) use call::{Creating, Done, Query};
pub(crate) use clock::{ClockReader, timestamp_format};
pub(crate) use control::{Control, Progress};
pub(crate) use kind::{Field, Kind, Mishap, Object, Recovery, Reference, field, refers};
pub(crate) use ledger::{Entry, Id, Owner, Record};
pub(crate) use page_service::{Origin, PageRequest};
pub(crate) use pages::Borrower;
#[cfg(feature = "rdma")]
pub(crate) use queues::ANY_QUEUE;
pub(crate) use queues::{
    BUFFER_VARIANT, DOORBELL_PAGE, EVENT_QUEUE, MEMORY_KEY, PROTECTION_DOMAIN, buffer_key,
};

use crate::Error;
use crate::command::Request;
use crate::dma::{Platform, Pool, PoolConfig, PrivateBox};
use crate::hal::Hal;
use crate::operation::poll_again;

/// One running PCI function. It makes queues and manages the port; the queues move the packets.
///
/// Queues do not borrow the device. Dropping one hands its objects and buffers back to the device, which
/// destroys them during its next call. After [`close`](Self::close) a queue answers
/// [`QueueError::Closed`](crate::QueueError::Closed).
///
/// Dropping the device without closing it cuts the function off from memory and starts its reset.
///
/// ```
/// use mlx_core::{Config, Device, Operation};
///
/// let card = mlx_sim::Card::new(mlx_sim::Profile::Cx4Lx);
/// let delay = &mut card.delay();
/// let mut device = Device::open(card.hal(), Config::new().mtu(9000)).wait(delay)?;
/// println!("{} runs firmware {}", device.info().mac, device.info().firmware);
/// while let Some(event) = device.poll() {
///     println!("{event:?}");
/// }
/// device.close().wait(delay)?;
/// # Ok::<(), mlx_core::Error>(())
/// ```
pub struct Device<H: Hal> {
    control: PrivateBox<Control>,
    pub(crate) hal: Platform<H>,
}

impl<H: Hal> Device<H> {
    pub(crate) fn new(control: PrivateBox<Control>, hal: Platform<H>) -> Self {
        Self { control, hal }
    }

    pub(crate) fn into_control(self) -> PrivateBox<Control> {
        self.control
    }

    /// The engine, once earlier commands have ended and dropped queues have given their memory back. No other
    /// way leads to its commands, but a recovery's.
    pub(crate) fn control(&mut self) -> impl Future<Output = &mut Control> {
        let mut control = Some(&mut *self.control);
        poll_fn(move |context| {
            ready!(poll_again(control.as_mut().map_or(Poll::Pending, |it| it.poll_settled()), context));
            control.take().map_or(Poll::Pending, Poll::Ready)
        })
    }

    /// The same, for an operation on the Ethernet port.
    pub(crate) async fn ethernet(&mut self) -> Result<&mut Control, Error> {
        self.info().require_ethernet()?;
        Ok(self.control().await)
    }

    /// The engine as it is, to be looked at.
    pub(crate) fn engine(&self) -> &Control {
        &self.control
    }

    /// The engine, with its commands ended and its queues stopped until a recovery has succeeded.
    pub(crate) fn halt(&mut self) -> &mut Control {
        self.control.fail(crate::command::Failure::Unrecovered);
        &mut self.control
    }

    /// The card's identity and capabilities.
    pub fn info(&self) -> &Info {
        &self.control.info
    }

    /// The platform, for its clock and interrupts.
    pub fn hal(&self) -> &H {
        &self.hal
    }

    /// The 4 KiB pages that firmware has on loan.
    pub fn firmware_pages(&self) -> usize {
        self.control.pages.store.lent()
    }

    /// Allocates packet buffers. Queues of other devices can use them too.
    pub fn create_pool(&self, config: PoolConfig) -> Result<Pool, Error> {
        Pool::new(&self.control.platform, &self.control.properties, config)
    }

    /// Does the device's upkeep, and returns its next event. It never waits.
    ///
    /// Call it every few milliseconds, or when vector 0 fires: firmware may stall until its requests for
    /// pages are served. This is also what watches firmware's health, whose failure raises no interrupt, so a
    /// caller that sleeps should wake for it every second or two.
    ///
    /// Events about the device come in order, and then the failures of queues, oldest queue first. Each failure is
    /// kept until it is returned, its queue has been destroyed, or the device is recovered.
    pub fn poll(&mut self) -> Option<Event> {
        let _ = self.control.poll_settled();
        self.control.next_event()
    }

    /// Asks for one interrupt on vector 0 at the device's next event. Returns `true` if
    /// [`poll`](Self::poll) has work already, in which case no interrupt may come for it.
    pub fn arm(&mut self) -> bool {
        let settled = self.control.poll_settled().is_ready();
        self.control.arm_events() || !settled || self.control.is_busy()
    }

    /// Waits until the queues that were dropped are destroyed, and their buffers are back in their pools.
    /// It reports the first failure of upkeep since it was last called.
    pub async fn settle(&mut self) -> Result<(), Error> {
        let control = self.control().await;
        poll_fn(|context| {
            control.advance();
            poll_again(control.pages.poll_idle(&mut control.commands), context)
        })
        .await?;
        control.upkeep_failure.take().map_or_else(|| control.check_answered(), Err)
    }

    /// Runs any command. Both messages are whole, with their headers, and from 16 bytes to 16 MiB.
    /// `output` is filled also when firmware refuses.
    ///
    /// # Safety
    ///
    /// The command must not destroy or change what the driver made, nor give the card memory that may be
    /// freed or used while the card holds it, even if this operation is dropped or times out.
    pub async unsafe fn execute(&mut self, input: &[u8], output: &mut [u8]) -> Result<(), Error> {
        Error::check_range("the length of a command's input", input.len(), Request::INLINE, 1 << 24)?;
        Error::check_range("the length of a command's output", output.len(), Request::INLINE, 1 << 24)?;
        let control = self.control().await;
        let outcome = control.run(Request::raw(input, output.len())).await;
        if matches!(outcome, Ok(()) | Err(Error::Refused { .. })) {
            control.answer().copy_to(0, output);
        }
        outcome
    }
}

impl<H: Hal> fmt::Debug for Device<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device")
            .field("mac", &self.info().mac)
            .field("firmware", &self.info().firmware)
            .finish_non_exhaustive()
    }
}
