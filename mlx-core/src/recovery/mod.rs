//! Rebuilding the caller's queues and rules after a reset.
//!
//! On a recoverable device, the ledger keeps the command that made each object, and the latest of each setting. After
//! a reset they are given again in order, with the card's new numbers in place of the old. Each object's kind says
//! where those are, so nothing here knows what a rule or an RSS group is, and their handles stay good.
//!
//! Work queues come back stopped, since their rings belong to their owners, who may be on other threads.
//! Each owner starts its queue with the same call that mends one that failed alone.

mod rebuild;
mod restart;

use core::future::poll_fn;
use core::sync::atomic::{Ordering, fence};

use crate::command::Failure;
use crate::device::Control;
use crate::dma::Shared;
use crate::ethernet::loopback;
use crate::hal::Hal;
use crate::operation::poll_again;
use crate::port::link;
use crate::queue::Condition;
use crate::{Device, Error, Event};

impl<H: Hal> Device<H> {
    /// Resets the function, brings it up again, and rebuilds every Ethernet queue, RSS group, rule, filter and
    /// setting of the port. It needs [`Config::recoverable`](crate::Config::recoverable), and works on a healthy device too.
    ///
    /// Pools and all handles stay good. Each send, receive, completion and event queue then answers
    /// [`QueueError::NeedsRecovery`](crate::QueueError::NeedsRecovery) until its own `recover` is called.
    /// [`poll`](Self::poll) tells of the outage with [`LinkDown`](crate::Event::LinkDown), and of its end with
    /// [`LinkUp`](crate::Event::LinkUp). Frames in flight are lost, and the card's counters start again. RDMA objects are not rebuilt, since
    /// peers know them by their numbers; their queues' `salvage` returns the buffers.
    ///
    /// If it fails or is dropped, the device stays failed, and can be recovered again or closed.
    ///
    /// ```
    /// use mlx_core::ethernet::{ReceiveQueue, SendQueue};
    /// use mlx_core::{Device, Error, Event, hal::Hal};
    ///
    /// async fn upkeep<H: Hal>(
    ///     device: &mut Device<H>,
    ///     tx: &mut SendQueue<H>,
    ///     rx: &mut ReceiveQueue<H>,
    /// ) -> Result<(), Error> {
    ///     if let Some(Event::DeviceFailed(_) | Event::CompletionsLost { .. } | Event::EventsLost) = device.poll() {
    ///         device.recover().await?;
    ///         tx.recover(device).await?;
    ///         rx.recover(device).await?;
    ///     }
    ///     Ok(())
    /// }
    /// ```
    pub async fn recover(&mut self) -> Result<(), Error> {
        Error::ensure(
            self.engine().config.recoverable,
            "the device was not opened with Config::recoverable",
        )?;
        let mut attempt = Attempt { control: self.halt(), succeeded: false };
        recover(attempt.control).await?;
        attempt.succeeded = true;
        Ok(())
    }
}

/// Keeps a half-built device from being used.
struct Attempt<'a> {
    control: &'a mut Control,
    succeeded: bool,
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        if !self.succeeded {
            self.control.fail(Failure::Unrecovered);
        }
    }
}

async fn recover(control: &mut Control) -> Result<(), Error> {
    let successor = Shared::new(&control.platform, control.function.successor())?;
    restart::restart(control).await?;
    rebuild::rebuild(control).await?;
    poll_fn(|context| poll_again(control.poll_restored(), context)).await?;
    // Freeing these may panic, which must not come between the two steps.
    let lost = control.ledger.lost.take();
    // Whoever sees this may take back the buffers that the card had.
    fence(Ordering::Release);
    let replaced = core::mem::replace(&mut control.function, successor);
    replaced.set_condition(Condition::Replaced);
    drop((lost, replaced));

    loopback::restore(control).await?;
    if control.objects(&link::LINK_SETTING).next().is_some() {
        link::restart(control).await?;
    }
    // A link that stayed up, or came up before there was an event queue, raises no event of its own.
    if is_link_up(control).await? && control.is_link_in_doubt() {
        control.report(Event::LinkUp);
    }
    Ok(())
}

async fn is_link_up(control: &mut Control) -> Result<bool, Error> {
    #[cfg(feature = "rdma")]
    if !control.info.is_ethernet() {
        let state = crate::rdma::address::port::context(control).await?.vport_state();
        return Ok(state == mlx_regs::infiniband::LogicalState::ACTIVE);
    }
    Ok(control.info.is_ethernet() && link::is_up(control).await?)
}
