//! The addresses that this port sends from.

pub(super) mod endpoint;
pub(crate) mod neighbours;
pub(super) mod path;
pub(crate) mod port;

use core::fmt;
use core::net::IpAddr;

use mlx_regs::address::{RoceCapabilities, RoceNetwork, RoceVersion, SetRoceAddress};
use mlx_regs::capability::CapabilityPage;
use mlx_regs::infiniband::LogicalState;

use super::memory::domain::{check_current, require_rdma};
use crate::device::{Control, Id, Kind, Owner, Recovery, field};
use crate::dma::{Claim, Lease, Shared, Use};
use crate::ethernet::steering::admission;
use crate::hal::Hal;
use crate::queue::Function;
use crate::rdma::{DatagramAddress, Gid, Path, RdmaError};
use crate::{Device, Error, MacAddress, MemoryNeeds};
use mlx_regs::vport::ModifyVport;

pub(crate) use crate::port::LOCAL_PORT as PORT;
/// The bit of a partition key that tells a full member from a limited one.
const FULL_MEMBER: u16 = 0x8000;

/// RoCE's being on in the virtual port.
static ROCE: Kind = Kind::new(|control, _| control.run(&switch_roce(false)), Recovery::Lost);

/// An entry of the GID table.
static ADDRESS: Kind = Kind::new(
    |control, it| {
        let mut command = SetRoceAddress::default();
        command.set_roce_address_index(it.kept[0] as u16).set_vhca_port_num(it.kept[1] as u8);
        // Firmware checks the version even of an entry that is being emptied.
        command.roce_address_mut().set_roce_version(RoceVersion::V2).set_roce_l3_type(RoceNetwork::IPV6);
        control.run(&command)
    },
    Recovery::Lost,
)
.keeping(&[field::<SetRoceAddress>("roce_address_index"), field::<SetRoceAddress>("vhca_port_num")]);

fn switch_roce(on: bool) -> ModifyVport {
    let mut command = ModifyVport::default();
    command.field_select_mut().set_roce_en(true);
    command.nic_vport_context_mut().set_roce_en(on);
    command
}

/// Which address to send from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AddressConfig {
    /// RoCE v2 from an IPv4 or IPv6 address.
    Roce(IpAddr),
    /// The same, within the VLAN of that id.
    RoceVlan(IpAddr, u16),
    /// The InfiniBand port's own address, in the default partition.
    Infiniband,
    /// The same, in the partition with that key.
    #[doc(alias = "P_Key")]
    InfinibandPartition(u16),
}

/// An address of this port, as it was when this was created. It lasts as long as its queue pairs.
pub struct LocalAddress {
    pub(crate) lease: Lease<()>,
    pub(crate) function: Shared<Function>,
    pub(crate) source: Source,
}

/// What a queue pair needs to know of its address.
#[derive(Clone, Copy)]
pub(crate) struct Source {
    pub(crate) roce: bool,
    pub(crate) gid: Gid,
    pub(crate) gid_index: u8,
    pub(crate) mac: MacAddress,
    pub(crate) lid: u16,
    /// The port has 2 to this power LIDs.
    pub(crate) lmc: u8,
    pub(crate) partition_index: u16,
    /// The partition's key, as a full member has it.
    pub(crate) partition: u16,
    /// The VLAN's id, or 0.
    pub(crate) vlan: u16,
    /// Whether every packet needs a global route header.
    pub(crate) global: bool,
    pub(crate) mtu: u16,
    /// Whether the card has a clock other than the free-running one, which it may then lack.
    pub(crate) has_real_time: bool,
    /// A bit for each code of a rate that the card can keep to.
    pub(crate) rates: u16,
}

impl Source {
    /// Whether both are one address. A port has one in each partition, whatever its GID and LID become.
    pub(crate) fn is(&self, other: &Self) -> bool {
        self.partition == other.partition && (!self.roce || (self.gid, self.vlan) == (other.gid, other.vlan))
    }
}

impl LocalAddress {
    /// The memory that one takes at most. That is the first on RoCE, with the queues for ARP and neighbour discovery.
    pub const MEMORY: MemoryNeeds = Self::ENTRY_MEMORY.plus(neighbours::MEMORY);

    /// The memory that any other takes. An InfiniBand port with room for more than 128 partitions needs 10 bytes for
    /// each further one, while it is created.
    pub const ENTRY_MEMORY: MemoryNeeds =
        MemoryNeeds::private(128 * size_of::<u16>() + 128, 2).plus(MemoryNeeds::objects(3));

    /// The global address.
    pub fn gid(&self) -> Gid {
        self.source.gid
    }

    /// On InfiniBand, the port's LIDs. With an LMC above 0 it has several, each with routes of its own.
    pub fn lids(&self) -> core::ops::RangeInclusive<u16> {
        self.source.lid..=self.source.lid | ((1 << self.source.lmc) - 1)
    }

    /// The most payload in one packet, which is also the longest datagram.
    pub fn mtu(&self) -> usize {
        self.source.mtu.into()
    }

    /// Prepares the address of datagrams from here along `path`.
    pub fn destination(&self, path: Path) -> Result<DatagramAddress, Error> {
        path.destination(&self.source)
    }

    pub(crate) fn source(&self, control: &Control) -> Result<(Source, Use), Error> {
        check_current(control, &self.function)?;
        Ok((self.source, self.lease.another_use()))
    }
}

impl fmt::Debug for LocalAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalAddress")
            .field("gid", &self.gid())
            .field("mtu", &self.mtu())
            .finish_non_exhaustive()
    }
}

impl<H: Hal> Device<H> {
    /// Takes an address for queue pairs to send from.
    ///
    /// On RoCE this fills an entry of the GID table. From then on the card keeps UDP port 4791 for itself,
    /// and lets the function's own MAC address in whatever the filter says. Ethernet queues get all other traffic
    /// as before. The path MTU follows from the port's MTU. The device [answers](Self::find_neighbour) ARP or
    /// neighbour solicitations for the address.
    pub async fn create_address(&mut self, config: AddressConfig) -> Result<LocalAddress, Error> {
        let mtu = self.mtu();
        require_rdma(self.info())?;
        let control = self.control().await;
        let lease = Lease::new(&control.platform, ())?;
        let (source, entry) = match config {
            AddressConfig::Roce(ip) => add_roce(control, lease.claim(), ip.into(), None, mtu).await,
            AddressConfig::RoceVlan(ip, id) => {
                add_roce(control, lease.claim(), ip.into(), Some(id), mtu).await
            }
            AddressConfig::Infiniband => query_infiniband(control, u16::MAX).await.map(|it| (it, None)),
            AddressConfig::InfinibandPartition(key) => {
                query_infiniband(control, key).await.map(|it| (it, None))
            }
        }?;
        let address = LocalAddress { lease, function: control.function.clone(), source };
        if let Some(entry) = entry {
            neighbours::add(self, &address, entry).await?;
        }
        Ok(address)
    }
}

/// The largest path MTU of at most `bytes`.
pub(crate) fn path_mtu(bytes: usize) -> Result<u16, Error> {
    Error::check_range("the payload that the port's MTU leaves an RDMA packet", bytes.min(4096), 256, 4096)
        .map(|bytes| 1 << bytes.ilog2())
}

async fn add_roce(
    control: &mut Control,
    claim: &Claim,
    gid: Gid,
    vlan: Option<u16>,
    mtu: usize,
) -> Result<(Source, Option<Id>), Error> {
    /// IPv6, UDP, the longest transport headers and the checksum, as Linux counts them.
    const HEADERS: usize = 40 + 8 + 12 + 4 + 28 + 4;
    Error::require(control.info.is_ethernet(), "RoCE, as its port is set to InfiniBand (port_type)")?;
    // Without these, bring-up has learnt neither the MAC address nor the MTU.
    Error::require(control.info.general.eth_net_offloads(), "RoCE, which needs Ethernet (eth_net_offloads)")?;
    let (ip, mac, mtu) = (gid.ip(), control.info.mac, path_mtu(mtu.saturating_sub(HEADERS))?);
    RdmaError::check_address(!ip.is_multicast() && !ip.is_unspecified(), "the IP address is not one host's")?;
    match mac.0 {
        [0, 0, 0, 0, 0, 0] => return Err(RdmaError::NoMacAddress.into()),
        _ if !mac.is_unicast() => return Err(RdmaError::MulticastMacAddress(mac).into()),
        _ => {}
    }
    Error::check_range("a VLAN id", vlan.unwrap_or(0).into(), 0, 4094)?;

    let (table_size, has_real_time) = {
        let roce: RoceCapabilities = control.capabilities(CapabilityPage::ROCE.current()).await?;
        Error::require(roce.roce_version() >> RoceVersion::V2.0 & 1 != 0, "RoCE v2 (roce_version)")?;
        (usize::from(roce.roce_address_table_size()).min(256), roce.qp_ts_format() != 0)
    };
    control.check_answered()?;
    let found = control.held(&ROCE).next().copied();
    let roce = match found {
        Some(roce) => roce,
        None => control.create(&ROCE, Owner::DEVICE, &switch_roce(true)).await?,
    };
    admission::pin(control, mac, roce.id, found.is_none()).await?;
    let port = if control.info.general.num_vhca_ports() > 0 { PORT } else { 0 };
    let free = (0..table_size)
        .find(|&index| control.held(&ADDRESS).all(|it| it.kept[0] as usize != index))
        .unwrap_or(table_size);
    Error::check_range("the number of RoCE addresses", free + 1, 1, table_size)?;

    let mut command = SetRoceAddress::default();
    let [a, b, low @ ..] = mac.0;
    let address = command.set_roce_address_index(free as u16).set_vhca_port_num(port).roce_address_mut();
    address.set_source_mac_47_32(u16::from_be_bytes([a, b])).set_source_mac_31_0(u32::from_be_bytes(low));
    address.set_vlan_valid(vlan.is_some()).set_vlan_id(vlan.unwrap_or(0)).set_roce_version(RoceVersion::V2);
    address.set_roce_l3_type(if ip.is_ipv4() { RoceNetwork::IPV4 } else { RoceNetwork::IPV6 });
    *address.source_l3_address_mut() = gid.0;
    let entry = control.create(&ADDRESS, claim, &command).await?.id;
    let source = Source {
        roce: true,
        gid,
        gid_index: free as u8,
        mac,
        lid: 0,
        lmc: 0,
        partition_index: 0,
        partition: u16::MAX,
        vlan: vlan.unwrap_or(0),
        global: true,
        mtu,
        has_real_time,
        rates: control.info.general.stat_rate_support(),
    };
    Ok((source, Some(entry)))
}

/// The port's address as it is now, in the first partition, and whether the port is active.
pub(crate) async fn infiniband_source(control: &mut Control) -> Result<(Source, bool), Error> {
    let (lid, lmc, global, state) = port::context(control)
        .await
        .map(|it| (it.lid(), it.lmc() & 7, it.grh_required(), it.vport_state()))?;
    let (gid, mtu) = port::gid_and_mtu(control).await?;
    let source = Source {
        roce: false,
        gid,
        gid_index: 0,
        mac: MacAddress([0; 6]),
        lid,
        lmc,
        partition_index: 0,
        partition: u16::MAX,
        vlan: 0,
        global,
        mtu,
        has_real_time: control.info.general.sq_ts_format() != 0,
        rates: control.info.general.stat_rate_support(),
    };
    Ok((source, state == LogicalState::ACTIVE))
}

async fn query_infiniband(control: &mut Control, partition: u16) -> Result<Source, Error> {
    let (source, true) = infiniband_source(control).await? else {
        return Err(RdmaError::PortInactive.into());
    };
    let partition_index = find_partition(control, partition).await?;
    Ok(Source { partition_index, partition: partition | FULL_MEMBER, ..source })
}

/// The partition's place in the port's table: as a full member if the port is one.
pub(crate) async fn find_partition(control: &mut Control, key: u16) -> Result<u16, Error> {
    let is_wanted = |&(_, held): &(u16, u16)| held & !FULL_MEMBER != 0 && (held ^ key) & !FULL_MEMBER == 0;
    let table = port::partition_table(control).await?;
    let found = (0..).zip(table.iter().copied()).filter(is_wanted).min_by_key(|&(_, held)| !held);
    Ok(found.ok_or(RdmaError::NoSuchPartition(key))?.0)
}
