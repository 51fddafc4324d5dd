//! The state machine that undoes bring-up, and frees memory only once the card has let go of it.

use core::fmt;
use core::pin::Pin;
use core::task::{Context, Poll, ready};

use mlx_regs::function::{DisableHca, TeardownHca};

use super::RESET_TIMEOUT_MS;
use crate::command::Deadline;
use crate::device::{Borrower, Control, Origin, PageRequest, Progress};
use crate::dma::PrivateBox;
use crate::hal::HalError;
use crate::operation::poll_again;
use crate::{Awaited, Error};

/// A device on its way down. [`step`](Self::step) it, await it, or [`wait`](crate::Operation::wait) for it.
///
/// It destroys every object, takes back every page and turns bus mastering off, which leaves the card
/// ready for another driver. If firmware fails at any of that, the function is reset instead, and the
/// failure is returned. Only [`Error::Leaked`] means that the card may still be running.
#[must_use = "dropping it resets the function, without waiting"]
pub struct Teardown {
    control: Option<PrivateBox<Control>>,
    stage: Stage,
    /// What there is to return, once the function has stopped.
    outcome: Result<(), Error>,
    deadline: Deadline,
    /// The pages that firmware held when the deadline was set.
    pages_lent: usize,
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
enum Stage {
    /// A creation that a dropped operation left under way must reach the ledger first.
    LastCommand,
    /// Everything but the device's own event queue and its doorbell page.
    Objects,
    /// Other functions return their pages by event, so this comes while there is an event queue.
    HostPages,
    EventQueue,
    Stop,
    Pages,
    Disable,
    /// After a failure.
    Reset,
}

impl Teardown {
    pub(super) fn new(mut control: PrivateBox<Control>) -> Self {
        control.function.close();
        control.upkeep_failure = None;
        Self {
            control: Some(control),
            stage: Stage::LastCommand,
            outcome: Ok(()),
            deadline: Deadline::default(),
            pages_lent: 0,
        }
    }

    /// Does what can be done without waiting for the card.
    pub fn step(&mut self) -> Poll<Result<(), Error>> {
        let Some(mut control) = self.control.take() else { return Poll::Ready(Err(Error::AlreadyFinished)) };
        if control.progress != Progress::Stopped {
            let reset = match self.stage {
                Stage::Reset => self.poll_reset(&mut control),
                _ => match self.advance(&mut control) {
                    Poll::Ready(Err(cause)) => self.start_reset(&mut control, cause),
                    _ => Ok(()),
                },
            };
            if let Err(failure) = reset {
                self.outcome = Err(control.leak(failure));
            }
        }
        if control.progress == Progress::Stopped {
            return Poll::Ready(self.outcome);
        }
        self.control = Some(control);
        Poll::Pending
    }

    #[inline(never)]
    fn advance(&mut self, control: &mut Control) -> Poll<Result<(), Error>> {
        let embedded_cpu = control.info.embedded_cpu;
        self.stage = match self.stage {
            Stage::LastCommand => {
                let _ = ready!(control.poll_command());
                control.close_books();
                control.ledger.doom(|entry| entry.object.id > super::Stage::EventQueue.id());
                Stage::Objects
            }
            Stage::Objects => {
                ready!(settle(control))?;
                self.pages_lent = usize::MAX;
                Stage::HostPages
            }
            Stage::HostPages => {
                control.advance();
                if let Some(error) = control.upkeep_failure {
                    return Poll::Ready(Err(error));
                }
                let lent = control.pages.store.lent_to(|borrower| borrower != Borrower::new(0, embedded_cpu));
                if lent != 0 && control.events_live {
                    return self.await_pages(control, lent, control.pages.host_timeout_ms);
                }
                control.events_live = false;
                control.ledger.doom(|_| true);
                Stage::EventQueue
            }
            Stage::EventQueue => {
                ready!(settle(control))?;
                if control.progress == Progress::Initialised {
                    _ = control.run(&TeardownHca::default());
                }
                Stage::Stop
            }
            Stage::Stop => {
                if control.progress == Progress::Initialised {
                    ready!(control.poll_command())?;
                }
                self.pages_lent = usize::MAX;
                Stage::Pages
            }
            Stage::Pages => {
                ready!(settle(control))?;
                if let Some(borrower) = control.pages.store.any_borrower() {
                    let lent = control.pages.store.lent_to(|other| other == borrower);
                    control.pages.request(PageRequest {
                        borrower,
                        count: -i32::try_from(lent).unwrap_or(i32::MAX),
                        origin: Origin::Driver,
                    });
                    return self.await_pages(control, control.pages.store.lent(), control.pages.timeout_ms);
                }
                if control.progress >= Progress::Enabled {
                    _ = control.run(DisableHca::default().set_embedded_cpu_function(embedded_cpu));
                }
                Stage::Disable
            }
            Stage::Disable | Stage::Reset => {
                if control.progress >= Progress::Enabled {
                    ready!(control.poll_command())?;
                }
                control.platform.disable_bus_master()?;
                control.progress = Progress::Stopped;
                return Poll::Ready(Ok(()));
            }
        };
        debug!("teardown: {:?}", self.stage);
        Poll::Pending
    }

    /// Waits on as long as the count of pages on loan keeps falling.
    fn await_pages(&mut self, control: &Control, lent: usize, milliseconds: u32) -> Poll<Result<(), Error>> {
        if lent < self.pages_lent {
            (self.pages_lent, self.deadline) = (lent, Deadline::after(&control.platform, milliseconds));
        } else if self.deadline.has_passed(&control.platform) {
            return Poll::Ready(Err(self.deadline.timeout(Awaited::Pages(lent))));
        }
        Poll::Pending
    }

    fn start_reset(&mut self, control: &mut Control, cause: Error) -> Result<(), HalError> {
        warning!("teardown falls back to a reset: {}", cause);
        (self.stage, self.outcome) = (Stage::Reset, Err(cause));
        self.deadline = Deadline::after(&control.platform, RESET_TIMEOUT_MS);
        control.start_reset()
    }

    fn poll_reset(&self, control: &mut Control) -> Result<(), HalError> {
        let expired = self.deadline.has_passed(&control.platform);
        if control.platform.reset_finished()? {
            control.progress = Progress::Stopped;
        } else if expired {
            return Err(HalError::Other { what: "the function reset did not end", code: 0 });
        }
        Ok(())
    }
}

/// Ready when every doomed object is gone and no page command is under way, or when that cannot be had.
fn settle(control: &mut Control) -> Poll<Result<(), Error>> {
    ready!(control.poll_settled());
    if let Some(&error) = control.ledger.first_refusal.as_ref().or(control.upkeep_failure.as_ref()) {
        return Poll::Ready(Err(error));
    }
    control.check_answered()?;
    control.pages.poll_idle(&mut control.commands)
}

impl Future for Teardown {
    type Output = Result<(), Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        poll_again(self.get_mut().step(), context)
    }
}

impl fmt::Debug for Teardown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Teardown").field("stage", &self.stage).finish_non_exhaustive()
    }
}
