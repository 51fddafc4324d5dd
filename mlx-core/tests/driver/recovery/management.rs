//! The life cycle of InfiniBand's management for the sweeps: a port manages its own subnet, two IPoIB interfaces
//! on it connect, and it connects to itself in another partition.

use std::task::Poll;

use etherparse::PacketBuilder;
use mlx_core::infiniband::fabric::{
    Capacity, Config, Manager, Member, Membership, Policy, Ports, broadcast_group,
};
use mlx_core::infiniband::{IpoibConfig, ManagementConfig};
use mlx_core::rdma::AddressConfig;
use mlx_core::{Device, Error};
use mlx_sim::{Card, SimHal};

use super::{connections, pause};

const CAPACITY: Capacity = Capacity::new(1, 1, 1).policy(2, 1);
const MTU: usize = 4096;
const ADDRESSES: [[u8; 4]; 2] = [[192, 0, 2, 1], [192, 0, 2, 2]];

pub(super) async fn life_cycle(card: &Card, device: &mut Device<SimHal>) -> Result<(), Error> {
    let mut memory = vec![0; CAPACITY.bytes()];
    let mut manager = Manager::new(&mut memory, CAPACITY, Config::new()).unwrap();
    let members = [0x7fff, 5].map(|key| Member::new(key, Ports::All, Membership::Full));
    let policy = Policy { members: Some(&members), groups: &[broadcast_group(0x7fff)], ..Policy::default() };
    manager.configure(Config::new(), &policy).unwrap();
    let mut management = device.create_management(ManagementConfig::infiniband()).await?;
    let config = IpoibConfig::new().depth(8).connected(MTU).connections(2);
    let mut interfaces = [device.create_ipoib(config).await?, device.create_ipoib(config).await?];
    interfaces.iter_mut().zip(ADDRESSES).try_for_each(|(it, address)| it.add_address(address.into(), 24))?;
    let mut packet = Vec::new();
    PacketBuilder::ipv4(ADDRESSES[0], ADDRESSES[1], 64).udp(7, 7).write(&mut packet, &[7; MTU - 28]).unwrap();
    let mut is_sent = false;
    while interfaces[1].receive()? != Some(&packet) {
        management.serve(device).await?;
        manager.step(&mut management, card.now(), |_| {})?;
        interfaces[0].receive()?;
        for interface in &mut interfaces {
            interface.serve(device, &mut management).await?;
            interface.take_connection_error().map_or(Ok(()), Err)?;
        }
        is_sent =
            is_sent || (interfaces.iter().all(|it| it.mtu().is_some()) && interfaces[0].send(&packet)?);
        device.health()?;
        pause(card).await;
    }
    device.infiniband_counters().await?;
    let address = device.create_address(AddressConfig::InfinibandPartition(5)).await?;
    let query = management.find_route_in(address.gid(), 5)?;
    loop {
        management.serve(device).await?;
        manager.step(&mut management, card.now(), |_| {})?;
        if let Poll::Ready(route) = management.answer(&query) {
            return connections::converse(card, device, management, &address, &route?).await;
        }
        device.health()?;
        pause(card).await;
    }
}
