//! The port and the e-switch come before the flow tables, and must be told which addresses are ours.

use mlx_regs::steering::{DeleteL2Entry, SetL2Entry};
use mlx_regs::vport::{AddressList, MacEntry, ModifyVport};

use super::{Filter, Steering};
use crate::command::Request;
use crate::device::{Control, Done, Id, Kind, Owner, Recovery, field};
use crate::dma::{Platform, PrivateVec};
use crate::{Error, MacAddress};

static L2_ENTRY: Kind = Kind::new(
    |control, it| control.run(DeleteL2Entry::default().set_table_index(it.kept[0])),
    Recovery::Rebuilt(&[]),
)
.keeping(&[field::<SetL2Entry>("table_index")]);

static LIST: Kind = Kind::setting(&[field::<ModifyVport>("nic_vport_context.allowed_list_type")], &[]);
static MODES: Kind = Kind::setting(&[], &[]);

pub(super) struct Admitted {
    /// The filter's.
    addresses: PrivateVec<MacAddress>,
    /// RoCE passes no flow table. It needs each of these for as long as that object lives, whatever the filter is.
    pinned: PrivateVec<Tie>,
    /// The holder whose address the card last confirmed.
    #[cfg(feature = "rdma")]
    last_pinned: Option<Id>,
    /// The entry at each index of the port's L2 table, if the card still has that.
    stations: PrivateVec<Tie>,
}

pub(super) type Tie = (MacAddress, Id);

impl Admitted {
    pub(super) fn new(platform: &Platform) -> Self {
        Self {
            addresses: PrivateVec::new(platform),
            pinned: PrivateVec::new(platform),
            stations: PrivateVec::new(platform),
            #[cfg(feature = "rdma")]
            last_pinned: None,
        }
    }

    fn of(control: &mut Control) -> Result<&mut Self, Error> {
        control.books::<Steering>().map(|books| &mut books.admitted)
    }

    /// The filter's addresses, the pinned ones, and the stations.
    fn lists(control: &Control) -> (&[MacAddress], &[Tie], &[Tie]) {
        let own = control.read_books::<Steering>().map(|books| &books.admitted);
        own.map_or((&[], &[], &[]), |it| (&it.addresses, &it.pinned, &it.stations))
    }
}

/// The entries of the port's L2 table that are for this function's addresses. As many again follow, for other
/// functions'. Only the manager of the e-switch has that table.
pub(crate) fn l2_table_half(control: &Control) -> Option<usize> {
    let general = &control.info.general;
    (general.eswitch_manager() && general.log_max_l2_table() != 0)
        .then(|| 1 << (general.log_max_l2_table().min(15) - 1))
}

/// The room in a list of the virtual port's, whose length is given in twelve bits.
pub(crate) fn list_size(log: u8) -> usize {
    (1 << log.min(12)).min(0xfff)
}

/// Lets in what `filter` needs, which is `addresses`, and no more. Nothing that it needs is shut out on the way.
pub(super) async fn admit(
    control: &mut Control,
    owner: Owner<'_>,
    filter: &Filter<'_>,
    addresses: PrivateVec<MacAddress>,
) -> Result<(), Error> {
    for &address in addresses.iter().filter(|address| address.is_unicast()) {
        enter_station(control, owner, address).await?;
    }
    Admitted::of(control)?.addresses = addresses;
    // A mode that takes over from a list starts before that list shrinks; any other ends after.
    let lists_before_modes = if filter.promiscuous { 0 } else { 2 - u8::from(filter.all_multicast) };
    for (done, list) in (0..).zip([AddressList::UNICAST, AddressList::MULTICAST, AddressList::VLAN]) {
        if done == lists_before_modes {
            // A virtual function may have no right to set these, and nobody needs one to leave them off.
            let is_needed = control.info.is_physical() && (filter.promiscuous || filter.all_multicast);
            set_modes(control, filter)
                .await
                .or_else(|error| if is_needed { Err(error) } else { error.unless_refused() })?;
        }
        match set_list(control, list, filter.vlans.unwrap_or_default())?.await {
            Err(Error::Refused { .. }) if list == AddressList::VLAN => {}
            outcome => outcome?,
        }
    }
    discard_stations(control);
    Ok(())
}

/// On an Ethernet port, lets in the frames for `address` while `holder` lives. If that fails, a new holder is discarded.
#[cfg(feature = "rdma")]
pub(crate) async fn pin(
    control: &mut Control,
    address: MacAddress,
    holder: Id,
    is_new: bool,
) -> Result<(), Error> {
    if !control.info.is_ethernet() || Admitted::of(control)?.last_pinned == Some(holder) {
        return Ok(());
    }
    let outcome = async {
        let mut pinned = PrivateVec::new(&control.platform);
        for &tie in
            Admitted::lists(control).1.iter().filter(|tie| control.holds(tie.1)).chain([&(address, holder)])
        {
            pinned.insert(tie)?;
        }
        Admitted::of(control)?.pinned = pinned;
        if !address.is_unicast() {
            return renew_groups(control).await;
        }
        enter_station(control, Owner::DEVICE, address).await?;
        set_list(control, AddressList::UNICAST, &[])?.await
    };
    match outcome.await {
        Ok(()) => Admitted::of(control).map(|books| books.last_pinned = Some(holder)),
        failure if is_new => failure.inspect_err(|_| control.discard(holder)),
        failure => failure,
    }
}

/// On an Ethernet port, lets in the groups that are needed now, and no others.
#[cfg(feature = "rdma")]
pub(crate) async fn renew_groups(control: &mut Control) -> Result<(), Error> {
    if control.info.is_ethernet() { set_list(control, AddressList::MULTICAST, &[])?.await } else { Ok(()) }
}

/// Has the port's L2 table hold the address, for as long as `owner` lives.
async fn enter_station(control: &mut Control, owner: Owner<'_>, address: MacAddress) -> Result<(), Error> {
    let (Some(capacity), (.., stations)) = (l2_table_half(control), Admitted::lists(control)) else {
        return Ok(());
    };
    if let Some(&(_, id)) = stations.iter().find(|&&(known, id)| known == address && control.holds(id)) {
        control.hand_over(id, if is_pinned(control, address) { Owner::DEVICE } else { owner });
        return Ok(());
    }
    let index = stations.iter().position(|&(_, id)| !control.holds(id)).unwrap_or(stations.len());
    Error::check_room("addresses in the port's L2 table", index + 1, capacity)?;
    let (station, stations) = ((address, control.next_id()), &mut Admitted::of(control)?.stations);
    match stations.get_mut(index) {
        Some(place) => *place = station,
        None => stations.push_or_grow(station)?,
    }
    let mut command = SetL2Entry::default();
    *command.set_table_index(index as u32).mac_address_mut() = address.0.into();
    control.create(&L2_ENTRY, owner, &command).await.map(drop)
}

fn is_pinned(control: &Control, address: MacAddress) -> bool {
    Admitted::lists(control).1.iter().any(|&(pinned, holder)| pinned == address && control.holds(holder))
}

/// Discards the entries of the L2 table that nothing needs now.
fn discard_stations(control: &mut Control) {
    let mut indices = 0..;
    while let Some(&(address, id)) = indices.next().and_then(|index| Admitted::lists(control).2.get(index)) {
        if !is_pinned(control, address) && !Admitted::lists(control).0.contains(&address) {
            control.discard(id);
        }
    }
}

/// The flow tables filter VLANs. That list is for a manager of the e-switch, and like Linux's it is cut to fit.
#[inline(never)]
fn set_list<'a>(control: &'a mut Control, list: AddressList, vlans: &[u16]) -> Result<Done<'a>, Error> {
    let (general, (addresses, pinned, _)) = (&control.info.general, Admitted::lists(control));
    let mut entries = PrivateVec::new(&control.platform);
    if list == AddressList::VLAN {
        for &id in vlans.iter().take(list_size(general.log_max_vlan_list())) {
            entries.push_or_grow(u64::from(id) << 32)?;
        }
    } else {
        let unicast = list == AddressList::UNICAST;
        let pinned = pinned.iter().filter(|tie| control.holds(tie.1)).map(|tie| &tie.0);
        for address in addresses.iter().chain(pinned).filter(|address| address.is_unicast() == unicast) {
            entries.insert(u64::from_be_bytes(zerocopy::transmute!(MacEntry::from(address.0))))?;
        }
        let log_room =
            if unicast { general.log_max_current_uc_list() } else { general.log_max_current_mc_list() };
        Error::check_room("addresses in the virtual port's list", entries.len(), list_size(log_room))?;
    }
    let mut command = ModifyVport::default();
    command.field_select_mut().set_addresses_list(true);
    command.nic_vport_context_mut().set_allowed_list_type(list).set_allowed_list_size(entries.len() as u16);
    Ok(control.set(
        &LIST,
        Owner::DEVICE,
        Request::new(&command).listing(entries.len(), &mut entries.iter().copied()),
    ))
}

#[inline(never)]
fn set_modes<'a>(control: &'a mut Control, filter: &Filter<'_>) -> Done<'a> {
    let mut command = ModifyVport::default();
    command.field_select_mut().set_promisc(true);
    command.nic_vport_context_mut().set_promisc_mc(filter.all_multicast).set_promisc_all(filter.promiscuous);
    control.set(&MODES, Owner::DEVICE, &command)
}
