//! Rules, in the function's own tables and in the FDB.
//!
//! There may be millions, so they are not in the ledger, which only has their tables, groups and bulks of counters.
//! Adding or dropping a rule changes the [`books`], and [`upkeep`] brings the card into line with those, several
//! commands at a time. The same loop serves teardown and recovery.

mod books;
mod chain;
mod counters;
mod groups;
mod rewrites;
mod termination;
mod upkeep;

use core::fmt;
use core::future::poll_fn;

use mlx_regs::capability::{CapabilityPage, FlowTableCapabilities};
use mlx_regs::steering::FlowTableType;

use self::books::{Booked, Counter, Rules, Ticket};
pub(crate) use self::chain::Chains;
pub(super) use self::chain::start_own_chain;
pub use self::counters::{RuleActivity, RuleCounters};
use super::{Level, Outlet, Rule, rule_table};
use crate::command::CommandQueue;
use crate::device::Control;
use crate::dma::Shared;
use crate::ethernet::send::vxlan;
use crate::flow::general::SwitchTables;
use crate::hal::Hal;
use crate::operation::poll_again;
use crate::{Device, Error, MemoryNeeds, Vport};

/// The rules of a batch that are booked before the card is told of any. The queue of commands runs dry once for each
/// such window.
const WINDOW: usize = 32;

/// A rule that is in force. Dropping it, on any thread, removes the rule during the device's next call.
///
/// The card keeps what the rule leads to, with any buffers, for as long as this lives.
#[must_use = "dropping it removes the rule"]
pub struct RuleHandle(Shared<Ticket>);

impl RuleHandle {
    /// The rule as it was given, which is all that it takes to add it again.
    pub fn rule(&self) -> Rule {
        self.0.rule
    }
}

impl Drop for RuleHandle {
    fn drop(&mut self) {
        self.0.hand_in();
    }
}

impl fmt::Debug for RuleHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RuleHandle").field("rule", &self.0.rule).finish_non_exhaustive()
    }
}

impl Rule {
    /// The memory that this many rules take, if no two test the same bits. Firmware asks for pages besides.
    pub const fn memory(rules: usize) -> MemoryNeeds {
        Self::memory_of_kinds(rules, rules)
    }

    /// The same for rules of so many kinds, where rules of a kind test the same bits at the same priority.
    pub const fn memory_of_kinds(rules: usize, kinds: usize) -> MemoryNeeds {
        MemoryNeeds::private(rules.saturating_mul(Shared::<Ticket>::BYTES), rules)
            .plus(MemoryNeeds::private(size_of::<Rules>(), 6))
            .plus(chain::memory(rules))
            .plus(groups::memory(rules, kinds))
            .plus(counters::memory(rules))
            .plus(rewrites::memory(rules))
    }

    /// What [`Device::add_rules`] and [`Device::refresh_rule_counters`] take besides.
    pub const BATCH_MEMORY: MemoryNeeds = CommandQueue::SPARE_MEMORY.plus(counters::READ_MEMORY);
}

/// One of the two sets of tables, with its limits.
#[derive(Clone, Copy)]
struct Domain {
    table_type: FlowTableType,
    limits: FlowTableCapabilities,
    /// The level of the table that takes what no rule does.
    end_level: u8,
    switch: Option<SwitchTables>,
}

impl Domain {
    fn own(control: &Control) -> Self {
        let end_level = Level::LastOfRules.place(control).level;
        Self { table_type: FlowTableType::NIC_RX, limits: control.info.steering, end_level, switch: None }
    }

    fn of(control: &Control, outlet: &Outlet) -> Result<Self, Error> {
        let Some(find) = outlet.switch else {
            Error::require(control.info.steering.ft_support(), "receive flow tables (ft_support)")?;
            return Ok(Self::own(control));
        };
        let tables = find(control)?;
        let end_level = SwitchTables::FALLBACK_LEVEL;
        Ok(Self { table_type: FlowTableType::FDB, limits: tables.limits, end_level, switch: Some(tables) })
    }

    /// Refuses what Linux does not ask of such a card.
    fn check(&self, control: &Control, rule: &Rule, outlet: &Outlet) -> Result<(), Error> {
        let mirrors = self.limits.log_max_destination() != 0;
        Error::require(mirrors || !outlet.is_mirrored(), "mirroring (log_max_destination)")?;
        let Some(switch) = self.switch else {
            let is_free = Chains::tunnels(control).is_none_or(|owner| owner == self.table_type);
            let taken = "decapsulation in its own tables while those of its e-switch have tunnels (decap)";
            return Error::require(is_free || !rule.decapsulates, taken);
        };
        if let Some(feature) = switch.tunnels_lack.filter(|_| rule.decapsulates) {
            return Err(Error::Unsupported { feature });
        }
        let turns = rule.source_vport == Some(Vport::UPLINK) && outlet.leads_bare_to_wire();
        [
            (
                outlet.is_mirrored() && outlet.has_tunnel(),
                switch.mirrors_tunnels,
                "mirroring beside a tunnel (log_max_fdb_encap_uplink)",
            ),
            (
                turns,
                self.limits.termination_table_raw_traffic(),
                "sending the wire's frames back to it (termination_table_raw_traffic)",
            ),
            (
                rule.pops_vlan,
                !control.info.general.prio_tag_required(),
                "popping VLAN tags, as every frame needs one (prio_tag_required)",
            ),
        ]
        .into_iter()
        .try_for_each(|(used, present, feature)| Error::require(present || !used, feature))
    }

    /// Whether the table for such a rule must be made to encapsulate, and to decapsulate. Of the function's own
    /// tables, only those that need to are, since that keeps the FDB from it.
    fn tunnel_flags(&self, decapsulates: bool) -> [bool; 2] {
        match self.switch {
            Some(switch) => {
                [self.limits.reformat() && self.limits.decap() && switch.tunnels_lack.is_none(); 2]
            }
            None => [false, decapsulates],
        }
    }
}

impl<H: Hal> Device<H> {
    /// Sends the frames that match `rule` to an [`Outlet`]: a queue, an RSS group, a hairpin or
    /// [nowhere](super::Destination::DROP), or in the e-switch a vport or a tunnel. No other frame is disturbed.
    ///
    /// Rules come before the filter, but the port lets in only what the filter's addresses and modes ask for.
    /// To receive by rules alone, [`steer`](Self::steer) to [`Destination::DROP`](super::Destination::DROP).
    pub fn add_rule<'a, D: Into<Outlet>>(
        &'a mut self,
        destination: D,
        rule: Rule,
    ) -> impl Future<Output = Result<RuleHandle, Error>> + use<'a, H, D> {
        let outlet = destination.into();
        async move { add_rule(self.control().await, outlet, rule).await }
    }

    /// Adds many rules, with several commands in flight. `added` gets their handles in order.
    ///
    /// After an error, or if this is dropped, the rules that `added` has had are in force, and no others stay.
    /// A rule that is refused before any command is the next one.
    pub async fn add_rules<D: Into<Outlet>>(
        &mut self,
        rules: impl IntoIterator<Item = (D, Rule)>,
        mut added: impl FnMut(RuleHandle),
    ) -> Result<(), Error> {
        let (control, mut rules) = (self.control().await, rules.into_iter());
        control.commands.allocate_spares()?;
        loop {
            let (mut window, mut booking) = (heapless::Vec::<_, WINDOW>::new(), Ok(()));
            while booking.is_ok() && !window.is_full() {
                let Some((outlet, rule)) = rules.next().map(|(to, rule)| (to.into(), rule)) else { break };
                booking = book(control, outlet, rule).await.map(|handle| window.extend([handle]));
            }
            let (settled, goes_on) = (await_card(control).await, window.is_full());
            for handle in window {
                confirm(control, &handle, settled)?;
                added(handle);
            }
            if !goes_on {
                return booking;
            }
        }
    }

    /// Drops a rule, and waits until the card has stopped following it.
    pub async fn remove_rule(&mut self, rule: RuleHandle) -> Result<(), Error> {
        Rules::booked(self.engine(), &rule)?;
        drop(rule);
        self.settle().await
    }

    /// The same for many rules, with several commands in flight. All are dropped, even if one is another device's.
    pub async fn remove_rules(&mut self, rules: impl IntoIterator<Item = RuleHandle>) -> Result<(), Error> {
        let spares = self.control().await.commands.allocate_spares();
        let own = rules
            .into_iter()
            .map(|rule| Rules::booked(self.engine(), &rule).map(drop))
            .fold(Ok(()), Result::and);
        self.settle().await.and(own).and(spares)
    }
}

pub(crate) async fn add_rule(control: &mut Control, outlet: Outlet, rule: Rule) -> Result<RuleHandle, Error> {
    control.destroy_unused().await?;
    let handle = book(control, outlet, rule).await?;
    let settled = await_card(control).await;
    confirm(control, &handle, settled).map(|()| handle)
}

/// Waits until the card has been told all that the books say.
fn await_card(control: &mut Control) -> impl Future<Output = Result<(), Error>> {
    poll_fn(|context| poll_again(upkeep::poll_alone(control), context))
}

/// Whether the card has a rule that was booked, and if not, why.
fn confirm(control: &Control, handle: &RuleHandle, settled: Result<(), Error>) -> Result<(), Error> {
    if Rules::booked(control, handle)?.1.is_set { Ok(()) } else { settled.and(Err(Error::WrongDevice)) }
}

/// Makes all that the rule needs in the ledger, and enters it in the books.
async fn book(control: &mut Control, mut outlet: Outlet, rule: Rule) -> Result<RuleHandle, Error> {
    outlet.check(control)?;
    rule.check(&outlet)?;
    let domain = &Domain::of(control, &outlet)?;
    rule.check_support(&domain.limits)?;
    domain.check(control, &rule, &outlet)?;
    control.check_answered()?;
    if outlet.is_mirrored() && outlet.leads_to_table() {
        let [first, ..]: [u8; 4] = control.capabilities(CapabilityPage::FLOW_TABLE.current()).await?;
        Error::require(first & 0x80 != 0, "mirroring beside an RSS group (nic_rx_multi_path_tirs)")?;
    }

    if let Some(port) = rule.vxlan_port().filter(|&port| !control.function.vxlan_ports.contains(port)) {
        vxlan::add_port(control, port).await?;
    }
    if domain.switch.is_none() {
        rule_table::rule_table(control).await?;
        #[cfg(feature = "rdma")]
        super::tap::note_rule(control)?;
    }
    Rules::of(control)?;
    let room = chain::find_room(control, domain, &rule).await?;

    // No upkeep runs from here on, so what is made for the rule is swept up only if this fails or is dropped.
    let terminations = termination::prepare(control, domain, &rule, &outlet).await?;
    let is_pooled = rule.counted && counters::prepare(control).await?;
    let group = groups::prepare(control, domain, &rule, room).await?;

    let (platform, now) = (control.platform.clone(), control.platform.now());
    let books = Rules::of(control)?;
    let key = books.groups.next_key(group).ok_or(Error::WrongDevice)?;
    let ticket = Shared::new(&platform, Ticket::new(rule, key, books.letterbox(&platform)?))?;
    let shared_rewrite = books.rewrites.join(domain.table_type, rule.rewrite.changes(rule.kept_headers()))?;
    let counter = match is_pooled {
        true => books.counters.take(key).map_or(Counter::None, Counter::Pooled),
        false => Counter::None,
    };
    termination::take(books, terminations, &mut outlet.legs);
    books.enter(Booked::new(ticket.clone(), outlet.legs, terminations, shared_rewrite, counter, now));
    Ok(RuleHandle(ticket))
}
