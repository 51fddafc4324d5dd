//! A table before all others, which gives RoCE the frames of ARP and neighbour discovery.
//!
//! They go on to the rules and the filter too, as with Linux's `IB_FLOW_ATTR_FLAGS_DONT_TRAP`. A card that cannot
//! send a frame both to a queue and to a table (`nic_rx_multi_path_tirs`) is tapped only while nothing is steered.

use mlx_regs::capability::CapabilityPage;
use mlx_regs::steering::DestinationType;

use super::{Destination, Level, Rule, Steering, admission, rule_table};
use crate::device::{Control, Id, Owner};
use crate::dma::Lease;
use crate::ethernet::headers::{ARP, ICMPV6, IPV6};
use crate::flow::{self, Action, Match, Place};
use crate::{Error, MacAddress, MemoryNeeds};

/// The table, which stays the root once it is that.
pub(super) struct Table {
    id: Id,
    groups: [Id; 2],
    is_root: bool,
    /// Whether its entries can pass on the frames that they take.
    is_shared: bool,
    _lease: Lease<()>,
}

/// The entries that take the frames. They go with this.
pub(crate) struct Tap(#[expect(dead_code, reason = "it is only dropped")] Lease<()>);

fn matches() -> [Match; 2] {
    let [mut arp, mut discovery] = [Match::ALL, Match::ALL];
    arp.mask.set_ethertype(!0);
    arp.value.set_ethertype(ARP);
    discovery.mask.set_ethertype(!0).set_ip_protocol(!0);
    discovery.value.set_ethertype(IPV6).set_ip_protocol(ICMPV6);
    [arp, discovery]
}

impl Tap {
    pub(crate) const MEMORY: MemoryNeeds = Rule::memory(3).plus(MemoryNeeds::mailboxes(8));

    /// Whether it would keep frames from the program's own queues.
    pub(crate) fn is_in_the_way(control: &Control) -> bool {
        let is_steered = |books: &Steering| books.filters.iter().any(Option::is_some) || books.has_had_rules;
        control
            .read_books::<Steering>()
            .is_some_and(|it| is_steered(it) && it.taps.as_ref().is_some_and(|it| !it.is_shared))
    }

    /// There is none if it would be in the way.
    pub(crate) async fn open(
        control: &mut Control,
        destination: &Destination,
    ) -> Result<Option<Self>, Error> {
        let onward =
            Action::Forward(DestinationType::FLOW_TABLE, rule_table::rule_table(control).await?.number);
        let ((groups, is_shared), lease) =
            (table(control, onward).await?, Lease::new(&control.platform, ())?);
        if Self::is_in_the_way(control) {
            return Ok(None);
        }
        let both = [destination.action(control)?, onward];
        let actions = both.get(..1 + usize::from(is_shared)).unwrap_or_default();
        let (owner, mut entry) = (Owner::either(destination.claim(), Some(lease.claim())), Id::default());
        for (index, (group, matching)) in (0..).zip(groups.into_iter().zip(matches())) {
            let group = control.object(group)?;
            entry = flow::create_entry(control, owner, &group, index, &matching.value, actions).await?.id;
        }
        admission::pin(control, MacAddress::BROADCAST, entry, true).await?;
        Ok(Some(Self(lease)))
    }
}

/// Makes the table if need be, and returns its groups for [`matches`], and whether it is shared.
async fn table(control: &mut Control, onward: Action) -> Result<([Id; 2], bool), Error> {
    if Steering::of(control)?.taps.is_none() {
        // The page's first bit. All of it would take 4 KiB of stack.
        let is_shared =
            control.capabilities::<[u8; 4]>(CapabilityPage::FLOW_TABLE.current()).await?[0] & 0x80 != 0;
        let lease = Lease::new(&control.platform, ())?;
        let owner = Owner::from(&lease);
        let place = Place { level: 0, ..Level::Addresses.place(control) };
        let table = flow::create_table(control, owner, place, 3)?.await?;
        let mut groups = [table.id; 2];
        for (index, (group, matching)) in (0..).zip(groups.iter_mut().zip(matches())) {
            *group = flow::create_group(control, owner, &table, &matching.mask, [index; 2]).await?.id;
        }
        let rest = flow::create_group(control, owner, &table, &Match::ALL.mask, [2; 2]).await?;
        flow::create_entry(control, owner, &rest, 2, &Match::ALL.value, &[onward]).await?;
        Steering::of(control)?.taps =
            Some(Table { id: table.id, groups, is_root: false, is_shared, _lease: lease });
    }
    let known = Steering::of(control)?.taps.as_ref().map(|it| (it.id, it.groups, it.is_root, it.is_shared));
    let (id, groups, is_root, is_shared) = known.unwrap_or_default();
    if !is_root {
        flow::set_root(control, Owner::DEVICE, &control.object(id)?).await?;
        Steering::of(control)?.taps.iter_mut().for_each(|table| table.is_root = true);
    }
    Ok((groups, is_shared))
}

/// The program has rules of its own, which a tap may be in the way of.
pub(super) fn note_rule(control: &mut Control) -> Result<(), Error> {
    Steering::of(control).map(|books| books.has_had_rules = true)
}
