//! The filter: the addresses and VLANs that a function listens to.

use mlx_regs::steering::DestinationType;

use super::{Destination, Level, Steering, admission, rule_table};
use crate::device::{Control, Id, Owner};
use crate::dma::{Lease, PrivateVec};
use crate::flow::{self, Action, Match};
use crate::hal::Hal;
use crate::{Device, Error, MacAddress, MemoryNeeds};

/// The frames to receive: those for the function's own address and broadcasts, and any more chosen here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[must_use]
pub struct Filter<'a> {
    address: Option<MacAddress>,
    unicast: &'a [MacAddress],
    multicast: &'a [MacAddress],
    pub(super) vlans: Option<&'a [u16]>,
    pub(super) all_multicast: bool,
    pub(super) promiscuous: bool,
}

impl<'a> Filter<'a> {
    /// The function's own address, and broadcasts, on any VLAN.
    pub const fn new() -> Self {
        Self {
            address: None,
            unicast: &[],
            multicast: &[],
            vlans: None,
            all_multicast: false,
            promiscuous: false,
        }
    }

    /// Uses this unicast address in place of the function's own.
    pub const fn address(mut self, address: MacAddress) -> Self {
        self.address = Some(address);
        self
    }

    /// Also the frames for these stations.
    pub const fn unicast(mut self, addresses: &'a [MacAddress]) -> Self {
        self.unicast = addresses;
        self
    }

    /// Also the frames for these groups.
    pub const fn multicast(mut self, addresses: &'a [MacAddress]) -> Self {
        self.multicast = addresses;
        self
    }

    /// Of the tagged frames, only those whose first tag is an 802.1Q tag with one of these ids, or with
    /// id 0, which carries just a priority. Untagged frames still pass.
    pub const fn vlans(mut self, ids: &'a [u16]) -> Self {
        self.vlans = Some(ids);
        self
    }

    /// Also every multicast frame. A virtual function needs trust for this, as for being promiscuous.
    pub const fn all_multicast(mut self, accept: bool) -> Self {
        self.all_multicast = accept;
        self
    }

    /// Every frame, on any VLAN. A virtual function gets this only if its physical function trusts it, and
    /// is not told.
    pub const fn promiscuous(mut self, accept: bool) -> Self {
        self.promiscuous = accept;
        self
    }

    /// The memory that its lists take, with room to change to another such filter. A filter without lists
    /// is part of [`Config::memory`](crate::Config::memory).
    pub const fn memory(&self) -> MemoryNeeds {
        let vlans = if let Some(ids) = self.vlans { ids.len() + 5 } else { 0 };
        let addresses = self.unicast.len() + self.multicast.len();
        MemoryNeeds::objects((addresses + self.unicast.len()).saturating_add(vlans).saturating_mul(2))
            .plus(MemoryNeeds::mailboxes(addresses.saturating_mul(8)))
            .plus(MemoryNeeds::items::<[admission::Tie; 4]>(addresses.saturating_add(vlans)))
    }

    /// Its addresses without repeats, if the card can hold them.
    fn addresses(&self, control: &Control) -> Result<PrivateVec<MacAddress>, Error> {
        let (general, vlans) = (&control.info.general, self.vlans.unwrap_or_default());
        let are_stations = self.address.iter().chain(self.unicast).all(|address| address.is_unicast());
        Error::ensure(are_stations, "a station's address cannot be a group address or zero")?;
        let are_groups = self.multicast.iter().all(|&MacAddress([first, ..])| first & GROUP_BIT[0] != 0);
        Error::ensure(are_groups, "a multicast list can hold only group addresses")?;
        Error::check_room("VLAN ids", vlans.len(), 4096)?;
        Error::check_range(
            "a VLAN id",
            vlans.iter().copied().find(|&id| id > 4095).unwrap_or(0).into(),
            0,
            4095,
        )?;
        let stations = admission::list_size(general.log_max_current_uc_list());
        let stations = stations.min(admission::l2_table_half(control).unwrap_or(usize::MAX));
        Error::check_room("unicast addresses, with its own", self.unicast.len() + 1, stations)?;
        let groups = admission::list_size(general.log_max_current_mc_list());
        Error::check_room("multicast addresses, with broadcast", self.multicast.len() + 1, groups)?;

        let own = self.address.or(Some(control.info.mac).filter(|address| address.is_unicast()));
        let mut addresses = PrivateVec::new(&control.platform);
        for list in [own.as_slice(), self.unicast, &[MacAddress::BROADCAST], self.multicast] {
            list.iter().try_for_each(|&address| addresses.insert(address))?;
        }
        Ok(addresses)
    }

    /// The addresses, then all groups, then everything.
    fn address_line(&self, addresses: &[MacAddress], index: usize) -> Option<Match> {
        let (mask, value) = match addresses.get(index) {
            Some(address) => ([0xff; 6], address.0),
            None if index == addresses.len() => self.all_multicast.then_some((GROUP_BIT, GROUP_BIT))?,
            None => self.promiscuous.then_some(([0; 6], [0; 6]))?,
        };
        let mut line = Match::ALL;
        line.mask.set_destination_mac(mask);
        line.value.set_destination_mac(value);
        Some(line)
    }
}

const GROUP_BIT: [u8; 6] = [1, 0, 0, 0, 0, 0];

/// Untagged frames, then id 0, then `ids` without repeats.
fn vlan_line(ids: &[u16], index: usize) -> Option<Match> {
    let mut line = Match::ALL;
    // To the card, "no 802.1Q tag" means no service tag either.
    line.mask.set_cvlan_tag(true);
    if index != 0 {
        let id = match ids.get(..index - 1)?.split_last() {
            Some((id, earlier)) if *id == 0 || earlier.iter().any(|other| other == id) => return None,
            Some((&id, _)) => id,
            None => 0,
        };
        line.mask.set_first_vid(!0);
        line.value.set_cvlan_tag(true).set_first_vid(id);
    }
    Some(line)
}

/// A filter in the card. Its tables go with this, or with its queue.
pub(super) struct Installed {
    _lease: Lease<()>,
    pub(super) first_table: Id,
    /// The entry that leads there from the table of rules.
    pub(super) exit: Option<Id>,
}

impl<H: Hal> Device<H> {
    /// Sends the frames that pass `filter`, and that no [rule](Self::add_rule) takes, to a queue or an RSS
    /// group. That lasts until the next call, or until the queue or group is gone.
    ///
    /// A frame that both the old filter and the new one accept is not lost in the change. If the call fails
    /// or is dropped half-way, parts of either may be in force until one succeeds.
    pub fn steer<'a, D: Into<Destination>>(
        &'a mut self,
        destination: D,
        filter: Filter<'a>,
    ) -> impl Future<Output = Result<(), Error>> + use<'a, H, D> {
        let destination = destination.into();
        async move { steer(self.control().await, &destination, &filter).await }
    }
}

async fn steer(control: &mut Control, destination: &Destination, filter: &Filter<'_>) -> Result<(), Error> {
    let (action, addresses) = (destination.action(control)?, filter.addresses(control)?);
    // An earlier call that was cut short may have left a filter on the free side.
    let books = Steering::of(control)?;
    let side = !books.side;
    *books.filter(side) = None;
    control.destroy_unused().await?;

    let lease = Lease::new(&control.platform, ())?;
    let claim = lease.claim().clone();
    let owner = Owner::either(destination.claim(), Some(&claim));
    let line = &|index: u16| Some((filter.address_line(&addresses, index.into())?, action));
    let mut first =
        flow::build(control, owner, Level::Addresses.place(control), addresses.len() as u16 + 2, line)
            .await?;
    if let Some(ids) = filter.vlans.filter(|_| !filter.promiscuous) {
        let action = Action::Forward(DestinationType::FLOW_TABLE, first.number);
        let line = &|index: u16| Some((vlan_line(ids, index.into())?, action));
        first = flow::build(control, owner, Level::Vlans.place(control), ids.len() as u16 + 2, line).await?;
    }

    // The command that puts it in force runs even if this future is dropped, or its time runs out.
    let books = Steering::of(control)?;
    (books.side, *books.filter(side)) =
        (side, Some(Installed { _lease: lease, first_table: first.id, exit: None }));
    let outcome = rule_table::put_in_force(control).await;
    if !matches!(outcome, Err(Error::Timeout { .. })) {
        let books = control.books::<Steering>()?;
        books.side = if outcome.is_ok() { side } else { !side };
        *books.filter(!books.side) = None;
    }
    outcome?;
    admission::admit(control, Owner::either(destination.claim(), None), filter, addresses).await?;
    control.destroy_unused().await
}
