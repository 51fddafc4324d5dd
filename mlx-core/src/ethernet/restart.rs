//! Starting a send or receive queue afresh, after an error of its own or a reset of the function.
//!
//! The card's queue goes to its reset state, in which it touches no buffer; what it had completed is thrown
//! away; and then it is made ready again, counting from 0. Its number stays, so steering is not disturbed.

use mlx_regs::completion::QueryCompletionQueue;
use mlx_regs::work_queue::{QueryReceiveQueue, QuerySendQueue, QueueState};

use super::work_queue::{Direction, queue_id};
use crate::device::{Control, Kind};
use crate::dma::{Lease, Shared};
use crate::hal::Hal;
use crate::queue::{Completions, Function, Hub};
use crate::{Device, Error, QueueError};

/// The state of a send or receive queue.
pub(super) trait Restart: Send + 'static {
    const DIRECTION: Direction;
    /// That of the card's own queues. A shared receive ring has several.
    const KIND: &'static Kind;

    fn parts(&mut self) -> (&mut Completions, &mut Shared<Function>, &mut Option<QueueError>);

    /// The index of the rate that it is held to, if it is.
    fn rate(&self) -> Option<u16> {
        None
    }

    /// Takes the numbers of a function that was reset, and goes back to an empty ring.
    ///
    /// # Safety
    ///
    /// The card has not started the queue since that reset.
    unsafe fn renumber(&mut self, number: u32, control: &Control);

    /// Takes back the buffers of a stopped queue, of whose completions `discarded` were thrown away.
    ///
    /// # Safety
    ///
    /// The card has the queue in its reset state.
    unsafe fn rewind(&mut self, discarded: usize);
}

/// The queue refuses work from the first step until the last, so this can be dropped or fail at any.
pub(super) async fn restart<Q: Restart>(
    device: &mut Device<impl Hal>,
    hal: &impl Hal,
    queue: &mut Lease<Q>,
    mut hub: Option<&mut Lease<Hub>>,
) -> Result<(), Error> {
    let (control, claim) = (device.control().await, queue.claim().clone());
    // Such a command may be an earlier call's, and stop the queue again at any time.
    control.check_answered()?;
    let work_queue = |control: &Control, index| control.objects_of(Q::KIND, &claim).nth(index).copied();
    let first = work_queue(control, 0).ok_or(Error::WrongDevice)?;
    let (completions, function, failure) = queue.parts();
    Error::ensure(
        completions.reports_to(hub.as_deref().map(|hub| &**hub)),
        "a queue that shares a completion queue is recovered with recover_shared and that queue, and no other is",
    )?;
    failure.get_or_insert(QueueError::NeedsRecovery);
    if let Some(hub) = &mut hub {
        control.restart_hub(hub)?;
    }
    if !function.is(&control.function) {
        completions.renumber(queue_id(&first), control.doorbells_of(&claim)?, &control.function);
        // Freeing it may panic, which must not come between the two steps.
        let _replaced = core::mem::replace(function, control.function.clone());
        // SAFETY: the function has been reset, and only this call starts a rebuilt queue.
        unsafe { queue.renumber(first.number, control) };
    }

    for index in 0.. {
        let Some(work) = work_queue(control, index) else { break };
        // The card may fail the queue between the question and the command, but only once.
        if let Err(error) = stop(control, Q::DIRECTION, work.number).await {
            error.unless_refused()?;
            stop(control, Q::DIRECTION, work.number).await?;
        }
    }
    let number = queue_id(&first).completion_queue();
    if control.call(QueryCompletionQueue::default().set_cqn(number)).await?.cq_context().status() != 0 {
        return Err(QueueError::CompletionsLost.into());
    }

    let (completions, ..) = queue.parts();
    let discarded = match hub {
        Some(hub) => hub.discard_for(hal, completions),
        None => completions.discard(hal),
    };
    // SAFETY: the card has confirmed the reset state above.
    unsafe { queue.rewind(discarded) };
    for index in 0.. {
        let Some(work) = work_queue(control, index) else { break };
        Q::DIRECTION.change_state(control, work.number, QueueState::RESET, QueueState::READY).await?;
        if let Some(index) = queue.rate() {
            super::send::rate::apply(control, work.number, index).await?;
        }
    }
    *queue.parts().2 = None;
    Ok(())
}

async fn stop(control: &mut Control, direction: Direction, number: u32) -> Result<(), Error> {
    let state = match direction {
        Direction::Send => {
            control.call(QuerySendQueue::default().set_sqn(number)).await?.sq_context().state()
        }
        Direction::Receive => {
            control.call(QueryReceiveQueue::default().set_rqn(number)).await?.rq_context().state()
        }
    };
    if state == QueueState::RESET {
        return Ok(());
    }
    direction.change_state(control, number, state, QueueState::RESET).await
}
