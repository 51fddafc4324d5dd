//! What an InfiniBand port has been set to, and what has crossed it.

use mlx_regs::counter::{QueryVportCounters, TrafficCounter};
use mlx_regs::infiniband::{InfinibandErrors, LogicalState, ModifyInfinibandPort, PortClaims, VirtualLanes};
use mlx_regs::physical::CounterGroup;
use mlx_regs::port::{AccessRegister, PortSpeed, RegisterAccess};

use super::management::CLAIMS;
use super::read;
use crate::command::Request;
use crate::device::{Control, Field, Kind, Recovery, field};
use crate::dma::Claim;
use crate::hal::Hal;
use crate::port::Count;
use crate::port::counters::counter_group;
use crate::rdma::address::port;
use crate::rdma::{Gid, PORT};
use crate::{Device, Error};
use mlx_regs::Register;

/// A change of the port's capabilities. What was claimed is withdrawn with its owner, as in Linux.
static CLAIM: Kind =
    Kind::new(|control, it| control.run(&change_claims(it.kept[0] as u8, it.kept[1], 0)), Recovery::Lost)
        .keeping(&[
            field::<ModifyInfinibandPort>("port_num"),
            field::<ModifyInfinibandPort>("hca_vport_context.cap_mask1_field_select"),
        ]);

/// The same without `ib_virt`, where a register holds all of them.
static REGISTER_CLAIM: Kind =
    Kind::new(|control, it| control.write_register(&all_claims(it.kept[0] & !CLAIMS)), Recovery::Lost)
        .keeping(&[MASK]);
const MASK: Field = field::<PortClaims>("port_capability_mask").after(AccessRegister::SIZE);

fn change_claims(port: u8, chosen: u32, wanted: u32) -> ModifyInfinibandPort {
    let mut command = ModifyInfinibandPort::default();
    command
        .set_port_num(port)
        .hca_vport_context_mut()
        .set_cap_mask1(wanted)
        .set_cap_mask1_field_select(chosen);
    command
}

fn all_claims(mask: u32) -> PortClaims {
    let mut claims = PortClaims::ZERO;
    let [first, ..] = claims.set_local_port(PORT).port_capability_mask_mut();
    first.set(mask);
    claims
}

/// The state and addresses of an InfiniBand port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct InfinibandPort {
    /// How far a subnet manager has brought it.
    pub state: LogicalState,
    /// Its local address, which a manager gives it.
    pub lid: u16,
    /// It has 2 to this power LIDs, from `lid` on.
    pub lmc: u8,
    /// Its global address: the subnet's prefix, and its GUID.
    pub gid: Gid,
    /// Its own permanent name.
    pub guid: u64,
    /// That of the node that it belongs to.
    pub node_guid: u64,
    /// The LID of the master subnet manager.
    pub manager_lid: u16,
    /// The service level on which that is reached.
    pub manager_level: u8,
    /// The most payload in a packet.
    pub mtu: u16,
    /// The lanes of the cable that are in use: 1, 2, 4, 8 or 12. It is 0 without a link.
    pub width: u8,
    /// The nominal speed of all of them together, in Mbit/s. It is 0 without a link.
    pub speed_mbps: u32,
    /// The virtual lanes that it can have for data.
    pub virtual_lanes: u8,
}

/// The counters of an InfiniBand port. Those of errors stop at their largest value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub struct InfinibandCounters {
    /// The packets to this function.
    pub received: Count,
    /// The packets from this function.
    pub sent: Count,
    /// The invalid symbols on the link.
    pub symbol_errors: u16,
    /// How often the link has had to recover from errors.
    pub link_recoveries: u8,
    /// How often it has gone down.
    pub link_losses: u8,
    /// The damaged packets that have arrived.
    pub receive_errors: u16,
    /// The packets that could not be sent.
    pub discarded: u16,
    /// The subnet management packets that found no room.
    pub management_dropped: u16,
    /// The ticks in which it had data and no credits.
    pub send_waits: u32,
}

impl<H: Hal> Device<H> {
    /// Asks the card for the state of its InfiniBand port.
    pub async fn infiniband_port(&mut self) -> Result<InfinibandPort, Error> {
        read_port(self.control().await).await
    }

    /// Reads the keys of the partitions that the port is in. A full member's has its top bit set.
    #[doc(alias = "P_Key")]
    pub async fn partitions(&mut self) -> Result<impl Iterator<Item = u16>, Error> {
        Ok(self.partition_table().await?.filter(|key| key << 1 != 0))
    }

    /// The same keys in their places in the port's table, with its unused entries.
    pub async fn partition_table(&mut self) -> Result<impl Iterator<Item = u16> + use<H>, Error> {
        let table = port::partition_table(self.control().await).await?;
        Ok((0..table.len()).filter_map(move |index| table.get(index).copied()))
    }

    /// Reads the counters of the InfiniBand port.
    pub async fn infiniband_counters(&mut self) -> Result<InfinibandCounters, Error> {
        let control = self.control().await;
        let port = port::number(control)?;
        Error::require(control.info.general.vport_counters(), "counters of its own (vport_counters)")?;
        let errors: InfinibandErrors = read(&counter_group(control, CounterGroup::INFINIBAND).await?);
        let reply = control.call(QueryVportCounters::default().set_port_num(port)).await?;
        let sum = |one: &TrafficCounter, other: &TrafficCounter| Count {
            frames: one.packets().wrapping_add(other.packets()),
            bytes: one.octets().wrapping_add(other.octets()),
        };
        Ok(InfinibandCounters {
            received: sum(reply.received_ib_unicast(), reply.received_ib_multicast()),
            sent: sum(reply.transmitted_ib_unicast(), reply.transmitted_ib_multicast()),
            symbol_errors: errors.symbol_error_counter(),
            link_recoveries: errors.link_error_recovery_counter(),
            link_losses: errors.link_downed_counter(),
            receive_errors: errors.port_rcv_errors(),
            discarded: errors.port_xmit_discards(),
            management_dropped: errors.vl_15_dropped(),
            send_waits: errors.port_xmit_wait(),
        })
    }
}

/// The link's width, its speed on each lane, and its virtual lanes.
async fn infiniband_link(control: &mut Control) -> Result<(u8, u32, u8), Error> {
    fn by_bit<T: Copy + Default>(values: &[T], bits: impl Into<u16>) -> T {
        values.get(bits.into().trailing_zeros() as usize).copied().unwrap_or_default()
    }
    // Source: Linux 6.12, `mlx5_query_mad_ifc_port`, `mlx5_ptys_width` and `ib_port_speed`.
    if !control.info.general.ib_virt() {
        let info = port::own_port_info(control).await?;
        let speed = match info.link_speed_ext_active() {
            extended @ 1.. if info.has_ext_speeds() => by_bit(&[14_000, 25_000, 50_000, 100_000], extended),
            _ => by_bit(&[2_500, 5_000, 10_000], info.link_speed_active()),
        };
        let lanes = [0, 1, 2, 4, 8, 15].get(usize::from(info.vl_cap())).copied().unwrap_or(0);
        return Ok((by_bit(&[1, 4, 8, 12, 2], info.link_width_active()), speed, lanes));
    }
    const PROTOCOL: u8 = 1;
    const LANE_MBPS: [u32; 9] = [2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000, 200_000];
    let lanes = control.read_register({ VirtualLanes::ZERO }.set_local_port(PORT)).await?.vl_hw_cap();
    let speed =
        control.read_register({ PortSpeed::ZERO }.set_local_port(PORT).set_proto_mask(PROTOCOL)).await?;
    Ok((
        by_bit(&[1, 2, 4, 8, 12], speed.ib_link_width_oper()),
        by_bit(&LANE_MBPS, speed.ib_proto_oper()),
        lanes,
    ))
}

/// Changes those of the port's capabilities that `chosen` has, to what `wanted` has.
pub(super) async fn claim(
    control: &mut Control,
    owner: &Claim,
    chosen: u32,
    wanted: u32,
) -> Result<(), Error> {
    let (command, header, claims);
    let mask =
        if control.info.general.ib_virt() { 0 } else { port::own_port_info(control).await?.cap_mask() };
    let call = {
        let (kind, request) = if control.info.general.ib_virt() {
            command = change_claims(port::number(control)?, chosen, wanted);
            (&CLAIM, Request::new(&command))
        } else {
            claims = all_claims(mask & !chosen | wanted & chosen);
            header =
                *AccessRegister::default().set_op_mod(RegisterAccess::WRITE).set_register_id(PortClaims::ID);
            (&REGISTER_CLAIM, Request::new(&header).followed_by(&claims).with_room_for(PortClaims::SIZE))
        };
        // One object withdraws each bit, however often that changes.
        let is_covered = control
            .objects_of(kind, owner)
            .any(|it| !control.info.general.ib_virt() || it.kept[1] & chosen == chosen);
        if is_covered { control.run(request) } else { control.create(kind, owner, request).done() }
    };
    call.await
}

pub(super) async fn read_port(control: &mut Control) -> Result<InfinibandPort, Error> {
    let (gid, mtu) = port::gid_and_mtu(control).await?;
    let (width, lane_mbps, lanes) = infiniband_link(control).await?;
    let context = port::context(control).await?;
    let width = if context.vport_state() > LogicalState::DOWN { width } else { 0 };
    Ok(InfinibandPort {
        state: context.vport_state(),
        lid: context.lid(),
        lmc: context.lmc() & 7,
        gid,
        guid: context.port_guid(),
        node_guid: context.node_guid(),
        manager_lid: context.sm_lid(),
        manager_level: context.sm_sl(),
        mtu,
        width,
        speed_mbps: lane_mbps * u32::from(width),
        virtual_lanes: lanes,
    })
}
