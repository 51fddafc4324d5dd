//! The host's pages that firmware works in. The model keeps their addresses, and never touches them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use mlx_regs::event::{EventType, PageRequestEvent};
use mlx_regs::function::{ManagePages, PageAction, PagePhase, QueryPages};
use mlx_regs::{Opcode, Status};
use zerocopy::IntoBytes;

use super::lifecycle::Stage;
use super::{Call, Outcome, ensure, refuse};
use crate::eswitch::{HOST, Role};
use crate::model::Model;
use crate::ring::addresses;
use crate::{Direction, Profile, StartPages, Violation};

const PAGE: u64 = 4096;
/// How long after TEARDOWN_HCA slow firmware returns its first page.
const SLOW_RETURN_TIME: Duration = Duration::from_secs(8);
/// The bits of a page request's `ec_function`. Source: Linux 6.12, mlx5/core/pagealloc.c.
const EMBEDDED_CPU: u16 = 0x8000;
const RELEASE_ALL: u16 = 0x4000;

/// The function that pages are for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Owner {
    Own,
    /// A VF, or as 0 a DPU's host. The e-switch's manager supplies their pages.
    Other(u16),
}

#[derive(Default)]
struct Account {
    held: BTreeSet<u64>,
    /// How many pages firmware still wants, or has to spare if negative.
    wanted: i32,
    /// Whether that need is waiting for an event queue to be told on.
    untold: bool,
    /// Of another function: how many it needs in all, and whether the driver has said that it cannot give those.
    need: u32,
    refused: bool,
}

#[derive(Default)]
pub(crate) struct Pages {
    accounts: BTreeMap<Owner, Account>,
    /// Whether other commands wait for the function's own need to be answered.
    pub(super) stalled: bool,
    pub(super) withheld_until: Duration,
    has_made_a_queue: bool,
}

impl Pages {
    fn of(&mut self, owner: Owner) -> &mut Account {
        self.accounts.entry(owner).or_default()
    }

    pub(crate) fn held(&self) -> usize {
        self.accounts.values().map(|account| account.held.len()).sum()
    }

    pub(crate) fn holds(&self, range: &Range<u64>) -> bool {
        let starts = range.start.saturating_sub(PAGE - 1)..range.end;
        self.accounts.values().any(|account| account.held.range(starts.clone()).next().is_some())
    }

    pub(super) fn stop_asking(&mut self) {
        self.stalled = false;
        for account in self.accounts.values_mut() {
            (account.wanted, account.untold) = (0, false);
        }
    }
}

impl Model {
    /// To boot, and to initialise.
    fn start_pages(&self) -> (i32, i32) {
        match self.options.firmware.start_pages {
            // A virtual function's pages come from the driver of its physical function.
            _ if self.is_virtual() => (0, 0),
            StartPages::Firmware14_12 if self.function.capabilities.general().log_max_qp() < 17 => (6, 4232),
            StartPages::Firmware14_12 => (6, 12_868),
            StartPages::Firmware14_22 => (6, 4465),
            StartPages::Many => (600, 20_000),
            StartPages::Negative => (-1, -300),
        }
    }

    fn boot_pages(&self) -> i32 {
        self.options.boot_pages.unwrap_or(self.start_pages().0)
    }

    fn init_pages(&self) -> i32 {
        self.options.init_pages.unwrap_or(self.start_pages().1)
    }

    fn own_pages(&self) -> i64 {
        self.function.pages.accounts.get(&Owner::Own).map_or(0, |own| own.held.len() as i64)
    }

    pub(super) fn has_boot_pages(&self) -> bool {
        self.own_pages() >= self.boot_pages().into()
    }

    pub(super) fn has_init_pages(&self) -> bool {
        self.own_pages() >= i64::from(self.boot_pages().max(0)) + i64::from(self.init_pages().max(0))
    }

    pub(super) fn query_pages(&mut self, call: Call<QueryPages>) -> Outcome {
        let owner = self.owner(call.input.embedded_cpu_function(), call.input.function_id())?;
        let count = match (call.input.op_mod(), owner) {
            (PagePhase::BOOT, Owner::Own) => self.boot_pages(),
            (PagePhase::INIT, Owner::Own) => self.init_pages(),
            (PagePhase::REGULAR, _) => self.function.pages.of(owner).wanted,
            _ => return refuse(Status::BAD_PARAMETER, "there is no such phase for this function"),
        };
        call.reply.set_embedded_cpu_function(call.input.embedded_cpu_function()).set_num_pages(count);
        Ok(())
    }

    pub(super) fn manage_pages(&mut self, call: Call<ManagePages>) -> Outcome {
        let owner = self.owner(call.input.embedded_cpu_function(), call.input.function_id())?;
        let count = call.input.input_num_entries() as usize;
        match call.input.op_mod() {
            PageAction::CANNOT_GIVE => {
                let account = self.function.pages.of(owner);
                (account.wanted, account.refused) = (account.wanted.min(0), true);
            }
            PageAction::GIVE => self.take_pages(owner, count, call.list)?,
            PageAction::RECLAIM => {
                if call.reply_list.len() / 8 < count {
                    return refuse(Status::BAD_OUTPUT_LENGTH, "there is no room for the pages asked for");
                }
                call.reply.set_output_num_entries(self.return_pages(owner, count, call.reply_list));
            }
            _ => return refuse(Status::BAD_PARAMETER, "there is no such action on pages"),
        }
        let pages = &mut self.function.pages;
        pages.stalled &= pages.of(Owner::Own).wanted > 0;
        self.request_host_pages();
        Ok(())
    }

    fn take_pages(&mut self, owner: Owner, count: usize, list: &[u8]) -> Outcome {
        // Linux 6.1 gives an empty list to a function whose manager supplies its pages.
        ensure(count > 0 || self.is_member(), "no pages are given")?;
        if list.len() / 8 < count {
            return refuse(Status::BAD_INPUT_LENGTH, "fewer pages are listed than counted");
        }
        let mut given = BTreeSet::new();
        for address in addresses(list).take(count) {
            ensure(address.is_multiple_of(PAGE), "a page is misaligned")?;
            // Linux's `alloc_system_page` says so.
            ensure(address != 0, "firmware cannot use a page at address 0")?;
            self.bus.probe(address, PAGE as usize, Direction::Write)?;
            if self.function.pages.holds(&(address..address + 1)) || !given.insert(address) {
                self.bus.violate(Violation::PageGivenTwice { address });
            }
        }
        let account = self.function.pages.of(owner);
        account.held.extend(given);
        if account.wanted > 0 {
            account.wanted = (account.wanted - count as i32).max(0);
        }
        Ok(())
    }

    /// While its function runs, firmware parts only with the pages that it has offered.
    fn return_pages(&mut self, owner: Owner, asked: usize, list: &mut [u8]) -> u32 {
        let lifecycle = &self.function.lifecycle;
        let (running, withheld) =
            (lifecycle.stage == Stage::Running, self.now < self.function.pages.withheld_until);
        let account = self.function.pages.of(owner);
        let spare = match owner {
            _ if self.faults.keeps_pages || withheld => 0,
            Owner::Other(_) => account.held.len().saturating_sub(account.need as usize),
            _ if running => account.wanted.min(0).unsigned_abs() as usize,
            _ => self.options.firmware.teardown_batch,
        };
        let count =
            asked.min(spare).min(self.options.reclaim_limit.unwrap_or(usize::MAX)).min(account.held.len());
        for (index, place) in list.as_chunks_mut().0.iter_mut().take(count).enumerate() {
            // From both ends, since a card promises no order.
            let page = if index % 2 == 0 { account.held.pop_last() } else { account.held.pop_first() };
            *place = page.unwrap_or(0).to_be_bytes();
        }
        if account.wanted < 0 {
            account.wanted = (account.wanted + count as i32).min(0);
            // Firmware that returned less than it was asked for offers the rest again.
            if owner != Owner::Own && (1..asked).contains(&count) {
                account.wanted = 0;
            }
        }
        count as u32
    }

    pub(crate) fn request_pages(&mut self, count: i32, stall: bool) {
        if self.is_member() {
            self.ties.extra_pages = self.ties.extra_pages.saturating_add_signed(count);
            return;
        }
        self.function.pages.stalled = stall;
        self.set_need(Owner::Own, count);
    }

    /// Raises the request that a command causes as it arrives.
    pub(super) fn need_pages_for(&mut self, opcode: Opcode) {
        let (choices, pages) = (&self.options.firmware, &mut self.function.pages);
        let each = i32::from(choices.pages_per_queue);
        let count = match opcode {
            Opcode::CREATE_CQ if std::mem::replace(&mut pages.has_made_a_queue, true) => each,
            Opcode::CREATE_CQ => each + i32::from(choices.running_pages),
            Opcode::DESTROY_CQ => -each,
            _ => 0,
        };
        // Firmware has one request under way at a time, and can only make one if the driver listens.
        let is_asking = pages.of(Owner::Own).wanted != 0;
        if count != 0 && !is_asking && !self.listeners(EventType::PAGE_REQUEST).is_empty() {
            self.request_pages(count, count > 0 && self.options.firmware.waits_for_pages);
        }
    }

    pub(super) fn end_page_needs(&mut self) {
        let pages = &mut self.function.pages;
        pages.stop_asking();
        pages.has_made_a_queue = false;
        if self.options.firmware.slow_firmware {
            pages.withheld_until = self.now.saturating_add(SLOW_RETURN_TIME);
        }
    }

    /// In separated-host mode the host's function is not modelled, but for the pages that it needs while enabled.
    pub(super) fn request_host_pages(&mut self) {
        if self.profile == Profile::BlueField {
            let is_enabled = self.function.lifecycle.others.contains(&HOST);
            self.need_pages_of(HOST, if is_enabled { self.options.firmware.host_pages.into() } else { 0 });
        }
    }

    /// Asks for what another function lacks of `need`, or offers what it has beyond, one request at a time. Returns
    /// whether it waits for pages, and whether they were refused.
    pub(crate) fn need_pages_of(&mut self, function: u16, need: u32) -> (bool, bool) {
        let (owner, need) = (Owner::Other(function), need.min(i32::MAX as u32));
        let releases_all = self.function.capabilities.general().release_all_pages();
        let account = self.function.pages.of(owner);
        if std::mem::replace(&mut account.need, need) != need {
            account.refused = false;
            if need == 0 {
                account.wanted = account.wanted.min(0);
            }
        }
        let lack = need as i32 - account.held.len() as i32;
        let verdict = (lack > 0 && !account.refused, lack > 0 && account.refused);
        if lack >= 0 && account.wanted < 0 {
            account.wanted = 0;
        }
        if need == 0 && lack != 0 && releases_all {
            // A driver that has asked for it is told to take them all, and gets no list.
            *account = Account::default();
            let event = *{ PageRequestEvent::ZERO }.set_ec_function(RELEASE_ALL).set_func_id(function);
            self.raise_event(EventType::PAGE_REQUEST, 0, event.as_bytes());
        } else if account.wanted == 0 && (verdict.0 || lack < 0) {
            self.set_need(owner, lack);
        }
        verdict
    }

    fn set_need(&mut self, owner: Owner, count: i32) {
        let account = self.function.pages.of(owner);
        account.wanted = count.max(-(account.held.len() as i32));
        account.untold = account.wanted != 0;
        self.tell_page_needs();
    }

    /// Raises the page requests that are waiting, if an event queue takes them.
    pub(crate) fn tell_page_needs(&mut self) {
        if self.listeners(EventType::PAGE_REQUEST).is_empty() {
            return;
        }
        for owner in Vec::from_iter(self.function.pages.accounts.keys().copied()) {
            let account = self.function.pages.of(owner);
            if std::mem::take(&mut account.untold) {
                let embedded_cpu = self.role == Role::EmbeddedCpu && owner == Owner::Own;
                let mut event = PageRequestEvent::ZERO;
                event
                    .set_ec_function(if embedded_cpu { EMBEDDED_CPU } else { 0 })
                    .set_func_id(if let Owner::Other(function) = owner { function } else { 0 })
                    .set_num_pages(account.wanted);
                self.raise_event(EventType::PAGE_REQUEST, 0, event.as_bytes());
            }
        }
    }
}
