//! Giving pages to firmware and taking them back, in the command slot that is kept for it.

use core::task::Poll;

use heapless::Deque;
use mlx_regs::function::{ManagePages, ManagePagesReply, PageAction};

use super::pages::{Borrower, PageStore};
use crate::Error;
use crate::command::{CommandQueue, Request, SlotId};

/// Pages to give, or with a negative count, to take back.
#[derive(Clone, Copy)]
pub(crate) struct PageRequest {
    pub(crate) borrower: Borrower,
    pub(crate) count: i32,
    pub(crate) origin: Origin,
}

/// A whole word, so that requests are copied as words.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Origin {
    Driver,
    /// Firmware asked, and so is owed an answer even if there is no memory.
    Event,
}

pub(crate) struct PageService {
    pub(crate) store: PageStore,
    /// One place is kept for the rest of a request that takes several commands.
    waiting: Deque<PageRequest, 4>,
    posted: Option<PageRequest>,
    /// What is being done about `posted`.
    action: PageAction,
    /// Whether the latest that was started is a VF's.
    pub(crate) serves_a_vf: bool,
    /// Since the service was last idle, apart from VFs'.
    requests_in_a_row: u32,
    /// How long firmware may go without returning a page at teardown.
    pub(crate) timeout_ms: u32,
    /// The same for the pages of other functions.
    pub(crate) host_timeout_ms: u32,
}

impl PageService {
    /// What the slot's usual mailboxes hold.
    const MOST_RECLAIMED: u32 = 512;
    const MOST_IN_A_ROW: u32 = 10_000;

    pub(crate) fn new(store: PageStore) -> Self {
        Self {
            store,
            waiting: Deque::new(),
            posted: None,
            action: PageAction::GIVE,
            serves_a_vf: false,
            requests_in_a_row: 0,
            // As in Linux.
            timeout_ms: 5_000,
            host_timeout_ms: 120_000,
        }
    }

    /// Allows longer, if firmware says that it needs that.
    pub(crate) fn allow(&mut self, timeout_ms: u32, host_timeout_ms: u32) {
        self.timeout_ms = self.timeout_ms.max(timeout_ms);
        self.host_timeout_ms = self.host_timeout_ms.max(host_timeout_ms);
    }

    pub(crate) fn has_room(&self) -> bool {
        self.waiting.len() < self.waiting.capacity() - 1
    }

    /// Queues a request. The caller has checked that there is room.
    pub(crate) fn request(&mut self, request: PageRequest) {
        if request.count != 0 {
            self.requests_in_a_row =
                self.requests_in_a_row.saturating_add((request.borrower.function() == 0).into());
            let _ = self.waiting.push_back(request);
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.posted.is_none() && self.waiting.is_empty()
    }

    /// Ready when no request is left, when the slot's command was never answered, or when firmware has
    /// made more requests in a row than any that works would.
    pub(crate) fn poll_idle(&self, commands: &mut CommandQueue) -> Poll<Result<(), Error>> {
        commands.check()?;
        if self.requests_in_a_row > Self::MOST_IN_A_ROW {
            return Poll::Ready(Err(Error::Implausible {
                what: "number of page requests in a row",
                value: self.requests_in_a_row.into(),
            }));
        }
        if commands.is_overdue(SlotId::Pages) {
            return Poll::Ready(Err(commands.stuck(SlotId::Pages)));
        }
        if self.is_idle() { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    /// Moves the requests along. An error ends only the request that it concerns.
    pub(crate) fn advance(&mut self, commands: &mut CommandQueue) -> Result<(), Error> {
        if let Some(request) = self.posted {
            if !commands.has_ended(SlotId::Pages) {
                return Ok(());
            }
            // After a timeout nobody knows who has the pages, so they stay lent.
            if commands.is_free(SlotId::Pages) {
                self.posted = None;
                return self.finish(commands, self.action, request);
            }
            return commands.outcome(SlotId::Pages);
        }
        let Some(&request) = self.waiting.front() else {
            self.requests_in_a_row = 0;
            return Ok(());
        };
        self.serves_a_vf = request.borrower.function() != 0;
        let action = if request.count < 0 { PageAction::RECLAIM } else { PageAction::GIVE };
        self.post(commands, action, request).inspect_err(|_| self.give_up(commands, request))
    }

    /// Takes `request` from the front of those that wait, unless it fails.
    fn post(
        &mut self,
        commands: &mut CommandQueue,
        action: PageAction,
        request: PageRequest,
    ) -> Result<(), Error> {
        let PageRequest { borrower, count, .. } = request;
        let entries = match action {
            PageAction::GIVE => count.unsigned_abs(),
            PageAction::RECLAIM => count.unsigned_abs().min(Self::MOST_RECLAIMED),
            _ => 0,
        };
        debug!("firmware pages: {} {}", action, entries);
        let mut command = ManagePages::default();
        command.set_op_mod(action).set_input_num_entries(entries);
        command.set_function_id(borrower.function()).set_embedded_cpu_function(borrower.embedded_cpu());
        let count = entries as usize;
        let mut offer;
        let message = if action == PageAction::GIVE {
            self.store.stock(borrower, count)?;
            offer = self.store.lend(borrower, count);
            Request::new(&command).listing(count, &mut offer)
        } else {
            Request::new(&command).with_room_for(count * 8)
        };
        let prepared = commands.prepare(SlotId::Pages, message)?;
        (self.posted, self.action) = (self.waiting.pop_front(), action);
        // SAFETY: the store keeps every listed page until firmware returns it.
        unsafe { prepared.post() };
        Ok(())
    }

    fn finish(
        &mut self,
        commands: &mut CommandQueue,
        action: PageAction,
        request: PageRequest,
    ) -> Result<(), Error> {
        let outcome = commands.outcome(SlotId::Pages);
        let (mut answer, asked) = (commands.answer(SlotId::Pages), request.count.unsigned_abs());
        match (action, &outcome) {
            (PageAction::GIVE, Err(_)) => self.store.withdraw_offer(),
            (PageAction::RECLAIM, Ok(())) => {
                let returned = answer.read::<ManagePagesReply>(0).output_num_entries();
                if returned > asked.min(Self::MOST_RECLAIMED) {
                    return Err(Error::Implausible {
                        what: "count of returned pages",
                        value: returned.into(),
                    });
                }
                let mut addresses = (0..returned as usize).map(|index| answer.returned_address(index));
                let stranger = addresses.find(|&address| !self.store.take_back(request.borrower, address));
                self.store.trim();
                if let Some(value) = stranger {
                    return Err(Error::Implausible { what: "address of a returned page", value });
                }
                if returned == Self::MOST_RECLAIMED && asked > returned {
                    // The rest of this request.
                    let _ = self
                        .waiting
                        .push_front(PageRequest { count: request.count + returned as i32, ..request });
                }
            }
            _ => {}
        }
        match outcome {
            // Firmware may have changed its mind since it asked. Linux ignores this too.
            Err(Error::Refused { .. }) if request.origin == Origin::Event => Ok(()),
            _ => outcome,
        }
    }

    fn give_up(&mut self, commands: &mut CommandQueue, request: PageRequest) {
        let is_owed_an_answer = request.origin == Origin::Event && request.count > 0;
        // The caller reports the first failure, which this one would only hide.
        if !is_owed_an_answer || self.post(commands, PageAction::CANNOT_GIVE, request).is_err() {
            self.waiting.pop_front();
        }
        self.store.trim();
    }
}
