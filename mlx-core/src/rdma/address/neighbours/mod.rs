//! Finding and answering RoCE's neighbours, which the card leaves to its driver.
//!
//! It is part of the device's upkeep, so that a peer is answered whether or not there is a connection manager.

mod cache;
mod queues;
mod wire;

use core::net::IpAddr;

use mlx_regs::event::{CompletionEvent, EventEntry, EventType};

use self::cache::Cache;
pub(crate) use self::cache::Resolution;
use self::queues::Link;
use super::{LocalAddress, Source};
use crate::device::{Control, Id};
use crate::dma::{Claim, PrivateBox, PrivateVec};
use crate::ethernet::steering::{admission, tap::Tap};
use crate::hal::Hal;
use crate::operation::take_turns;
use crate::queue::{Condition, NUMBER_MASK};
use crate::rdma::books::Rdma;
use crate::rdma::{Endpoint, Gid, Path, RdmaError};
use crate::{Device, Error, MacAddress, MemoryNeeds};

/// One of the device's RoCE addresses.
struct Own {
    source: Source,
    claim: Claim,
    /// The length of its network's prefix, and the way out of that.
    gateway: Option<(u8, IpAddr)>,
}

/// It is there while the device has a RoCE address.
pub(crate) struct Neighbours {
    addresses: PrivateVec<Own>,
    cache: Cache,
    link: Option<PrivateBox<dyn Link>>,
    tap: Option<Tap>,
    /// The platform's count of ended leases, when the addresses were last found to be in use.
    searched_at: usize,
}

/// All addresses share this, but for their entries.
pub(super) const MEMORY: MemoryNeeds =
    queues::MEMORY.plus(MemoryNeeds::private(size_of::<Neighbours>(), 1)).plus(MemoryNeeds::items::<Own>(4));

impl Own {
    fn station(&self) -> wire::Station {
        (self.source.gid.ip(), self.source.mac)
    }

    /// The gateway, if `ip` is beyond it.
    fn gateway_to(&self, ip: IpAddr) -> Option<IpAddr> {
        let bits = |gid: Gid| u128::from_be_bytes(gid.0);
        let shared = (bits(self.source.gid) ^ bits(ip.into())).leading_zeros();
        let (is_link_local, mapping) = match ip {
            IpAddr::V4(ip) => (ip.is_link_local(), 96),
            IpAddr::V6(ip) => (ip.is_unicast_link_local(), 0),
        };
        self.gateway
            .filter(|&(prefix, _)| !is_link_local && shared < mapping + u32::from(prefix))
            .map(|it| it.1)
    }
}

impl Neighbours {
    fn read(control: &Control) -> Option<&Self> {
        control.read_books::<Rdma>()?.neighbours.as_deref()
    }

    fn of(control: &mut Control) -> Option<&mut Self> {
        Self::read(control)?;
        control.books::<Rdma>().ok()?.neighbours.as_deref_mut()
    }

    fn own(&self, gid_index: u8) -> Option<&Own> {
        self.addresses.iter().find(|own| own.source.gid_index == gid_index && !own.claim.is_abandoned())
    }

    pub(crate) fn note_event(&mut self, entry: &EventEntry) {
        if let (EventType::COMPLETION, Some(link)) = (entry.event_type(), &mut self.link) {
            let event: CompletionEvent = zerocopy::transmute!(*entry.event_data());
            link.note_event(event.cq_number() & NUMBER_MASK);
        }
    }

    fn hear(&mut self, heard: wire::Heard, hal: &dyn Hal) {
        let wire::Heard { vlan, station: (ip, mac), wanted, overrides } = heard;
        let asked =
            self.addresses.iter().find(|own| own.source.vlan == vlan && Some(own.source.gid.ip()) == wanted);
        if !ip.is_unspecified() {
            self.cache.learn((vlan, ip), mac, (asked.is_some(), overrides), hal.now());
        }
        // The program's own stack may check whether that same address is free.
        if let (Some(own), Some(link)) = (asked.filter(|own| own.source.mac != mac), &mut self.link) {
            link.send(&wire::frame(vlan, own.station(), ip, Some(mac)));
        }
    }

    fn ask(&mut self, hal: &dyn Hal) {
        while self.cache.has_questions()
            && let Some(((vlan, ip), asker)) = self.cache.next_due(hal.now())
        {
            if let Some((own, link)) = self.own(asker).map(Own::station).zip(self.link.as_mut()) {
                link.send(&wire::frame(vlan, own, ip, None));
            }
        }
    }

    fn serve(&mut self, hal: &dyn Hal) {
        // A flood must not hold the device up. What is left raises another event.
        for _ in 0..8 {
            let (Some(link), mut heard) = (&mut self.link, heapless::Vec::<_, 8>::new()) else { break };
            if !link.receive(&mut |frame| _ = wire::parse(frame).map(|it| heard.push(it))) {
                break;
            }
            heard.into_iter().for_each(|heard| self.hear(heard, hal));
        }
        self.link.iter_mut().for_each(|link| link.arm());
        self.ask(hal);
    }
}

/// Upkeep, which posts no command.
pub(crate) fn serve(control: &mut Control) {
    if Neighbours::read(control).is_none() || control.function.condition() != Condition::Open {
        return;
    }
    let (platform, gives_way) = (control.platform.clone(), Tap::is_in_the_way(control));
    let Ok(Rdma { neighbours: place, .. }) = control.books::<Rdma>() else { return };
    let Some(neighbours) = place else { return };
    if core::mem::replace(&mut neighbours.searched_at, platform.ended_leases()) != neighbours.searched_at {
        neighbours.addresses.retain(|own| !own.claim.is_abandoned());
    }
    neighbours.tap.take_if(|_| gives_way);
    let changes = neighbours.cache.changes;
    neighbours.serve(&*platform);
    let has_news = neighbours.cache.changes != changes;
    place.take_if(|it| it.addresses.is_empty());
    control.has_news |= has_news;
}

/// Starts answering for a new address, whose entry of the GID table is `entry`.
pub(super) async fn add<H: Hal>(
    device: &mut Device<H>,
    address: &LocalAddress,
    entry: Id,
) -> Result<(), Error> {
    let control = device.control().await;
    let platform = control.platform.clone();
    let new = || {
        let (addresses, cache) = (PrivateVec::new(&platform), Cache::default());
        PrivateBox::new(&platform, Neighbours { addresses, cache, link: None, tap: None, searched_at: 0 })
    };
    let place = &mut control.books::<Rdma>()?.neighbours;
    let neighbours = place.take().map_or_else(new, Ok)?;
    let own = Own { source: address.source, claim: address.lease.claim().clone(), gateway: None };
    place.insert(neighbours).addresses.push_or_grow(own)?;
    match listen(device, address.gid().ip(), entry).await {
        // RoCE itself works without, with MAC addresses from the program.
        Err(error @ Error::Unsupported { .. }) => {
            warning!("RoCE will find and answer no neighbours: {}", error);
            Ok(())
        }
        outcome => outcome,
    }
}

async fn listen<H: Hal>(device: &mut Device<H>, ip: IpAddr, entry: Id) -> Result<(), Error> {
    if Neighbours::read(device.engine()).is_some_and(|it| it.link.is_none()) {
        let link = queues::open(device).await?;
        Neighbours::of(device.control().await).ok_or(RdmaError::Forgotten)?.link = Some(link);
    }
    let control = device.control().await;
    let untapped = Neighbours::read(control).filter(|it| it.tap.is_none());
    if let Some(destination) = untapped.and_then(|it| Some(it.link.as_ref()?.destination())) {
        let tap = Tap::open(control, &destination).await?;
        Neighbours::of(control).ok_or(RdmaError::Forgotten)?.tap = tap;
    }
    if let IpAddr::V6(ip) = ip {
        admission::pin(control, wire::group_of(ip), entry, false).await?;
    }
    serve(control);
    Ok(())
}

/// The device's address that is the same as `wanted`, if it has one now.
#[cfg(feature = "infiniband")]
pub(crate) fn address(control: &Control, wanted: &Source) -> Option<Source> {
    let mut addresses = Neighbours::read(control)?.addresses.iter().filter(|own| !own.claim.is_abandoned());
    addresses.find(|own| own.source.is(wanted)).map(|own| own.source)
}

/// Where frames from `source` to `ip` go, if that is known without asking.
#[cfg(feature = "infiniband")]
pub(crate) fn known(control: &Control, source: &Source, ip: IpAddr) -> Option<MacAddress> {
    let neighbours = Neighbours::read(control)?;
    let key = (source.vlan, neighbours.own(source.gid_index)?.gateway_to(ip).unwrap_or(ip));
    let Resolution::Found(mac) = neighbours.cache.known(key, control.platform.now())? else { return None };
    Some(mac)
}

/// Changes whenever a question has been answered or given up.
#[cfg(feature = "infiniband")]
pub(crate) fn changes(control: &Control) -> u32 {
    Neighbours::read(control).map_or(0, |it| it.cache.changes)
}

/// Where frames from `source` to `ip` go. If that is not known, the link is asked.
pub(crate) fn resolve(control: &mut Control, source: &Source, ip: IpAddr) -> Resolution {
    let platform = control.platform.clone();
    let Some(neighbours) = Neighbours::of(control) else { return Resolution::Failed };
    if neighbours.addresses.iter().any(|own| own.source.is(&Source { gid: ip.into(), ..*source })) {
        return Resolution::Found(source.mac);
    }
    let Some(own) = neighbours.own(source.gid_index).filter(|_| neighbours.link.is_some()) else {
        return Resolution::Failed;
    };
    let key = (source.vlan, own.gateway_to(ip).unwrap_or(ip));
    let resolution = neighbours.cache.look_up(key, source.gid_index, platform.now());
    neighbours.ask(&*platform);
    resolution
}

async fn find(control: &mut Control, source: &Source, ip: IpAddr) -> Result<MacAddress, Error> {
    RdmaError::check_address(source.roce, "only RoCE has neighbours")?;
    RdmaError::check_address(!ip.is_multicast() && !ip.is_unspecified(), "the IP address is not one host's")?;
    RdmaError::check_address(ip.is_ipv4() == source.gid.ip().is_ipv4(), "one side is IPv4, the other IPv6")?;
    loop {
        control.advance();
        control.function.check_open()?;
        serve(control);
        match resolve(control, source, ip) {
            Resolution::Found(mac) => return Ok(mac),
            Resolution::Failed => return Err(RdmaError::NoNeighbour(Gid::from(ip).0).into()),
            Resolution::Pending | Resolution::Crowded => take_turns().await,
        }
    }
}

/// Fills in where a connection's frames go, if its path does not say, or leads beyond the gateway.
pub(crate) async fn complete(control: &mut Control, source: &Source, mut path: Path) -> Result<Path, Error> {
    let (ip, own) = (path.peer.gid.ip(), Neighbours::read(control).and_then(|it| it.own(source.gid_index)));
    let is_needed =
        path.peer.mac == MacAddress([0; 6]) || own.is_some_and(|own| own.gateway_to(ip).is_some());
    if source.roce
        && is_needed
        && !path.is_resolved
        && path.peer.queue_pair != Endpoint::MULTICAST
        && !ip.is_unspecified()
    {
        path.peer.mac = find(control, source, ip).await?;
    }
    Ok(path)
}

/// RoCE's neighbours. Every call of the device, and so [`poll`](Self::poll), answers ARP and neighbour
/// solicitations for its addresses. One that arrives is an event of vector 0.
impl<H: Hal> Device<H> {
    /// Asks the link where frames from `address` to `ip` go: three times, a second apart, unless it has learnt that
    /// in the last 30 seconds. Connections do this by themselves; a datagram's [`Endpoint`] needs it.
    #[doc(alias = "ARP", alias = "ND")]
    pub async fn find_neighbour(&mut self, address: &LocalAddress, ip: IpAddr) -> Result<MacAddress, Error> {
        let control = self.control().await;
        let (source, _) = address.source(control)?;
        find(control, &source, ip.to_canonical()).await
    }

    /// Has peers that do not share the first `prefix_length` bits of a RoCE address reached through `gateway`.
    /// Without one, all are looked for on the link.
    pub async fn set_gateway(
        &mut self,
        address: &LocalAddress,
        prefix_length: u8,
        gateway: IpAddr,
    ) -> Result<(), Error> {
        let (control, gateway) = (self.control().await, gateway.to_canonical());
        let (source, _) = address.source(control)?;
        RdmaError::check_address(source.roce, "only RoCE has a gateway")?;
        RdmaError::check_address(
            gateway.is_ipv4() == source.gid.ip().is_ipv4(),
            "one side is IPv4, the other IPv6",
        )?;
        RdmaError::check_address(
            !gateway.is_multicast() && !gateway.is_unspecified(),
            "the gateway is not one host",
        )?;
        Error::check_range(
            "a prefix's length",
            prefix_length.into(),
            0,
            if gateway.is_ipv4() { 32 } else { 128 },
        )?;
        let addresses = Neighbours::of(control).into_iter().flat_map(|it| it.addresses.iter_mut());
        addresses
            .filter(|own| own.claim.is(address.lease.claim()))
            .for_each(|own| own.gateway = Some((prefix_length, gateway)));
        Ok(())
    }

    /// Whether the program must pass its ARP and ICMPv6 frames to [`hear_neighbour`](Self::hear_neighbour): it has a
    /// RoCE address and steers frames, on a card that cannot give a frame to both (`nic_rx_multi_path_tirs`).
    pub fn needs_neighbour_frames(&self) -> bool {
        Neighbours::read(self.engine())
            .is_some_and(|it| it.tap.is_none() || Tap::is_in_the_way(self.engine()))
    }

    /// Learns from a frame of ARP or neighbour discovery, and answers it if it asks for a RoCE address. Any other
    /// frame is ignored.
    pub async fn hear_neighbour(&mut self, frame: &[u8]) {
        let control = self.control().await;
        let platform = control.platform.clone();
        if let Some((neighbours, heard)) = Neighbours::of(control).zip(wire::parse(frame)) {
            neighbours.hear(heard, &*platform);
        }
    }
}
