//! What the FDB's rules lead to: vports, and VXLAN tunnels.

use core::fmt;
use core::net::IpAddr;

use mlx_regs::actions::{AllocateReformat, FreeReformat, ReformatType};
use mlx_regs::capability::CapabilityPage;
use mlx_regs::eswitch::SwitchCapabilities;
use zerocopy::IntoBytes;

use super::{NOT_STARTED, Switch};
use crate::command::Request;
use crate::device::{Control, Creating, Id, Kind, Owner, Recovery};
use crate::dma::Lease;
use crate::ethernet::Outlet;
use crate::ethernet::steering::outlet::Leg;
use crate::flow::general::SwitchTables;
use crate::hal::Hal;
use crate::{Device, Error, MacAddress, MemoryNeeds, Vport};

static HEADER: Kind = Kind::new(
    |control, it| control.run(FreeReformat::default().set_packet_reformat_id(it.number)),
    Recovery::Rebuilt(&[]),
);

fn tables(control: &Control) -> Result<SwitchTables, Error> {
    Error::require(control.info.general.eswitch_manager(), "rules in the e-switch (eswitch_manager)")?;
    let switch = control.read_books::<Switch>().ok_or(NOT_STARTED)?;
    let (fdb, capabilities) = switch.fdb.as_ref().zip(switch.capabilities).ok_or(NOT_STARTED)?;
    Error::require(capabilities.fdb.flow_table_modify(), "rules in the e-switch (flow_table_modify)")?;
    Ok(SwitchTables {
        entrance: fdb.entrance,
        fallback: fdb.fallback,
        limits: capabilities.fdb,
        takes_source: capabilities.flow_source,
        tunnels_lack: capabilities.tunnels_lack,
        manager: capabilities.is_merged.then(|| control.info.general.vhca_id()),
        mirrors_tunnels: capabilities.mirrors_tunnels,
    })
}

impl Outlet {
    /// The e-switch drops the frames, whichever function or wire they come from.
    pub const DROP_IN_SWITCH: Self = Self::in_switch(None, tables);
}

impl From<Vport> for Outlet {
    fn from(vport: Vport) -> Self {
        Self::in_switch(Some(Leg::Vport(vport)), tables)
    }
}

impl From<&Tunnel> for Outlet {
    fn from(Tunnel(header): &Tunnel) -> Self {
        Self::in_switch(Some(Leg::Tunnel(header.another_use(), **header)), tables)
    }
}

/// The outer headers of a VXLAN tunnel. Its UDP checksum is zero, over IPv6 too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Vxlan {
    vni: u32,
    local: (MacAddress, IpAddr),
    remote: (MacAddress, IpAddr),
    port: u16,
    vlan: Option<u16>,
    dscp: u8,
    ttl: u8,
}

impl Vxlan {
    /// The length of the headers with a VLAN tag and IPv6.
    pub const LONGEST_HEADER: usize = 18 + 40 + 16;

    /// From this end's addresses to the far end's IP address, by way of the next hop's MAC. The UDP port is 4789, and
    /// the TTL 64.
    pub fn new(
        vni: u32,
        local: (MacAddress, impl Into<IpAddr>),
        remote: (MacAddress, impl Into<IpAddr>),
    ) -> Self {
        let (local, remote) = ((local.0, local.1.into()), (remote.0, remote.1.into()));
        Self { vni, local, remote, port: 4789, vlan: None, dscp: 0, ttl: 64 }
    }

    /// The UDP port of the far end.
    pub const fn port(mut self, port: u16) -> Self {
        self.port = port;
        self
    }

    /// Gives the outer frame an 802.1Q tag.
    pub const fn vlan(mut self, id: u16) -> Self {
        self.vlan = Some(id);
        self
    }

    /// That of the outer packet.
    pub const fn dscp(mut self, dscp: u8) -> Self {
        self.dscp = dscp;
        self
    }

    /// The TTL or hop limit of the outer packet.
    pub const fn ttl(mut self, ttl: u8) -> Self {
        self.ttl = ttl;
        self
    }

    /// Writes the headers for a frame of `length` bytes that software sends into the tunnel, and returns them.
    pub fn header<'a>(
        &self,
        length: usize,
        room: &'a mut [u8; Self::LONGEST_HEADER],
    ) -> Result<&'a [u8], Error> {
        Error::check_range("the length of a frame in a tunnel", length, 14, usize::from(u16::MAX) - 36)?;
        self.write(Some(length as u16), room)
    }

    /// Without a length, the fields that the card fills in are zero, as Linux leaves them.
    fn write<'a>(
        &self,
        length: Option<u16>,
        room: &'a mut [u8; Self::LONGEST_HEADER],
    ) -> Result<&'a [u8], Error> {
        const UDP: u8 = 17;
        const FIRST_DYNAMIC_PORT: u16 = 0xc000;
        Error::check_range("a VNI", self.vni as usize, 0, 0xff_ffff)?;
        Error::check_range("a VXLAN port", self.port.into(), 1, u16::MAX.into())?;
        Error::check_range("a VLAN id", self.vlan.unwrap_or(0).into(), 0, 4095)?;
        Error::check_range("a DSCP", self.dscp.into(), 0, 63)?;
        Error::check_range("a tunnel's TTL", self.ttl.into(), 1, 255)?;
        let mut used = 0;
        let mut put = |parts: &[&[u8]]| {
            let bytes = parts.iter().flat_map(|part| part.iter());
            used += room.iter_mut().skip(used).zip(bytes).map(|(place, byte)| *place = *byte).count();
        };
        let with = |headers: u16| length.map_or(0, |length| length + headers).to_be_bytes();
        put(&[&self.remote.0.0, &self.local.0.0]);
        self.vlan.inspect(|id| put(&[&[0x81, 0], &id.to_be_bytes()]));
        match (self.local.1, self.remote.1) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let (start, addresses) = ([0x45, self.dscp << 2], [from.octets(), to.octets()]);
                let words = [start, with(36), [self.ttl, UDP]]
                    .into_iter()
                    .chain(addresses.as_flattened().as_chunks().0.iter().copied());
                let sum: u32 = words.map(|word| u32::from(u16::from_be_bytes(word))).sum();
                let checksum = length.map_or(0, |_| 0xffff - ((sum - 1) % 0xffff + 1) as u16).to_be_bytes();
                put(&[
                    &[8, 0],
                    &start,
                    &with(36),
                    &[0, 0, 0, 0, self.ttl, UDP],
                    &checksum,
                    addresses.as_flattened(),
                ]);
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let start = (6 << 28 | u32::from(self.dscp) << 22).to_be_bytes();
                put(&[&[0x86, 0xdd], &start, &with(16), &[UDP, self.ttl], &from.octets(), &to.octets()]);
            }
            _ => return Err(Error::Invalid { reason: "a tunnel's two ends must be of one IP version" }),
        }
        let source_port = length.map_or(0, |_| FIRST_DYNAMIC_PORT).to_be_bytes();
        put(&[
            &source_port,
            &self.port.to_be_bytes(),
            &with(16),
            &[0, 0, 8, 0, 0, 0],
            &(self.vni << 8).to_be_bytes(),
        ]);
        Ok(room.get(..used).unwrap_or_default())
    }
}

/// An outlet that puts frames into a VXLAN tunnel, and sends them to the wire. The card gives each flow a UDP source
/// port of its own.
///
/// It lives for as long as this value or a rule that leads to it does.
#[must_use = "dropping it destroys the tunnel"]
pub struct Tunnel(Lease<Id>);

impl Tunnel {
    /// The memory that one takes.
    pub const MEMORY: MemoryNeeds = MemoryNeeds::objects(1).plus(MemoryNeeds::private(Lease::<Id>::BYTES, 1));
}

impl fmt::Debug for Tunnel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tunnel").finish_non_exhaustive()
    }
}

impl<H: Hal> Device<H> {
    /// Stores a tunnel's headers in the card, once the [switch has started](Self::start_switch).
    pub async fn create_tunnel(&mut self, vxlan: Vxlan) -> Result<Tunnel, Error> {
        let (control, room) = (self.ethernet().await?, &mut [0; _]);
        let header = vxlan.write(None, room)?;
        let SwitchTables { limits, tunnels_lack, .. } = tables(control)?;
        Error::require(limits.reformat() && limits.decap(), "tunnels in the e-switch (reformat, decap)")?;
        tunnels_lack.map_or(Ok(()), |feature| Err(Error::Unsupported { feature }))?;
        let (offered, longest) = {
            let page: SwitchCapabilities = control.capabilities(CapabilityPage::ESWITCH.current()).await?;
            (page.vxlan_encap_decap(), page.max_encap_header_size())
        };
        Error::require(offered, "VXLAN encapsulation (vxlan_encap_decap)")?;
        Error::require(header.len() <= longest.into(), "outer headers that long (max_encap_header_size)")?;
        let mut lease = Lease::new(&control.platform, Id::default())?;
        *lease = store(control, (&lease).into(), header).await?.id;
        Ok(Tunnel(lease))
    }
}

#[inline(never)]
fn store<'a>(control: &'a mut Control, owner: Owner<'_>, header: &[u8]) -> Creating<'a> {
    /// The command's last two bytes are the header's first.
    const START: usize = AllocateReformat::SIZE - 2;
    let (mut command, mut input) = (AllocateReformat::default(), [0; START + Vxlan::LONGEST_HEADER]);
    let context = command.packet_reformat_context_mut();
    context.set_reformat_type(ReformatType::L2_TO_VXLAN).set_reformat_data_size(header.len() as u16);
    input
        .iter_mut()
        .zip(command.as_bytes().iter().take(START).chain(header))
        .for_each(|(place, byte)| *place = *byte);
    control.create(&HEADER, owner, Request::raw(input.get(..START + header.len()).unwrap_or_default(), 0))
}
