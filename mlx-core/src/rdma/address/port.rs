//! Reading an InfiniBand port.
//!
//! As Linux does, this asks the virtual port on a card with `ib_virt`, and else the card's own subnet agent.

use mlx_regs::infiniband::{
    InfinibandPortContext, PartitionKey, ProcessManagementDatagram, QueryGid, QueryInfinibandPort,
    QueryPartitionKey,
};
use mlx_regs::management::{Attribute, MadStatus, ManagementClass, Method, NodeInfo, PortInfo, SubnetPacket};
use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::{PORT, path_mtu};
use crate::Error;
use crate::command::Request;
use crate::device::Control;
use crate::dma::PrivateSlice;
use crate::port::mtu;
use crate::rdma::Gid;

/// How commands name the function's InfiniBand port.
pub(crate) fn number(control: &Control) -> Result<u8, Error> {
    Error::require(!control.info.is_ethernet(), "InfiniBand, as its port is set to Ethernet (port_type)")?;
    Ok(if control.info.general.num_ports() == 2 { PORT } else { 0 })
}

async fn own_attribute<T: FromBytes + IntoBytes>(
    control: &mut Control,
    attribute: Attribute,
    modifier: u32,
) -> Result<T, Error> {
    /// The driver knows no management keys, and needs none.
    const SKIP_KEY_CHECKS: u16 = 0b11;
    let (mut request, mut command) = (SubnetPacket::ZERO, ProcessManagementDatagram::default());
    request.set_base_version(1).set_mgmt_class(ManagementClass::LID_ROUTED).set_class_version(1);
    request.set_method(Method::GET).set_attr_id(attribute).set_attr_mod(modifier);
    *command.set_op_mod(SKIP_KEY_CHECKS).set_port(PORT).mad_mut() = transmute!(request);
    let reply: SubnetPacket = control.query(&command).await?;
    let value = T::read_from_prefix(reply.data()).ok().filter(|_| reply.status() == MadStatus::OK);
    let what = "status from the card's own subnet agent";
    Ok(value.ok_or(Error::Implausible { what, value: reply.status().0.into() })?.0)
}

pub(crate) async fn own_port_info(control: &mut Control) -> Result<PortInfo, Error> {
    own_attribute(control, Attribute::PORT_INFO, PORT.into()).await
}

pub(crate) async fn context(control: &mut Control) -> Result<InfinibandPortContext, Error> {
    let port = number(control)?;
    if control.info.general.ib_virt() {
        return control.query(QueryInfinibandPort::default().set_port_num(port)).await;
    }
    let node: NodeInfo = own_attribute(control, Attribute::NODE_INFO, 0).await?;
    let (info, mut context) = (own_port_info(control).await?, InfinibandPortContext::ZERO);
    context.set_node_guid(node.node_guid()).set_port_guid(node.port_guid());
    context.set_vport_state(info.port_state()).set_lid(info.lid()).set_lmc(info.lmc());
    context.set_sm_lid(info.sm_lid()).set_sm_sl(info.master_sm_sl()).set_cap_mask1(info.cap_mask());
    // The function has the port to itself.
    Ok(*context.set_has_smi(true).set_cap_mask1_field_select(u32::MAX))
}

pub(crate) async fn gid_and_mtu(control: &mut Control) -> Result<(Gid, u16), Error> {
    let port = number(control)?;
    if !control.info.general.ib_virt() {
        let guid: [u8; 8] = own_attribute(control, Attribute::GUID_INFO, 0).await?;
        let info = own_port_info(control).await?;
        // A port that no manager has reached may have no MTU yet.
        let mtu = 128 << info.neighbor_mtu().clamp(1, 5);
        return Ok((Gid(transmute!([info.gid_prefix().to_be_bytes(), guid])), mtu));
    }
    let gid = Gid(control.query(QueryGid::default().set_port_num(port)).await?);
    Ok((gid, path_mtu(mtu::query_port(control).await?.oper_mtu().into())?))
}

/// The port's table of partition keys, in which unused entries are zero.
pub(crate) async fn partition_table(control: &mut Control) -> Result<PrivateSlice<u16>, Error> {
    const WHOLE_TABLE: u16 = 0xffff;
    const BLOCK: usize = 32;
    let port = number(control)?;
    let mut table =
        PrivateSlice::filled(&control.platform, 128 << control.info.general.pkey_table_size().min(5), 0)?;
    if !control.info.general.ib_virt() {
        for (number, block) in (0..).zip(table.as_chunks_mut::<BLOCK>().0) {
            *block = own_attribute::<[U16; BLOCK]>(control, Attribute::PARTITION_TABLE, number)
                .await?
                .map(U16::get);
        }
        return Ok(table);
    }
    let mut command = QueryPartitionKey::default();
    command.set_port_num(port).set_pkey_index(WHOLE_TABLE);
    let mut answer = control.query_list(Request::new(&command), table.len() * PartitionKey::SIZE).await?;
    for (index, key) in table.iter_mut().enumerate() {
        *key = answer.read::<PartitionKey>(Request::INLINE + index * PartitionKey::SIZE).pkey();
    }
    Ok(table)
}
