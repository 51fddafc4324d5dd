//! The life cycle of InfiniBand's management for the sweeps: a port manages its own subnet, joins IPoIB, and
//! connects to itself in another partition.

use std::task::Poll;

use mlx_core::infiniband::fabric::{
    Capacity, Config, Manager, Member, Membership, Policy, Ports, broadcast_group,
};
use mlx_core::infiniband::{IpoibConfig, ManagementConfig};
use mlx_core::rdma::AddressConfig;
use mlx_core::{Device, Error};
use mlx_sim::{Card, SimHal};

use super::{connections, pause};

const CAPACITY: Capacity = Capacity::new(1, 1, 1).policy(2, 1);

pub(super) async fn life_cycle(card: &Card, device: &mut Device<SimHal>) -> Result<(), Error> {
    let mut memory = vec![0; CAPACITY.bytes()];
    let mut manager = Manager::new(&mut memory, CAPACITY, Config::new()).unwrap();
    let members = [0x7fff, 5].map(|key| Member::new(key, Ports::All, Membership::Full));
    let policy = Policy { members: Some(&members), groups: &[broadcast_group(0x7fff)], ..Policy::default() };
    manager.configure(Config::new(), &policy).unwrap();
    let mut management = device.create_management(ManagementConfig::infiniband()).await?;
    let mut ipoib = device.create_ipoib(IpoibConfig::new().depth(8)).await?;
    while ipoib.mtu().is_none() {
        management.serve(device).await?;
        manager.step(&mut management, card.now(), |_| {})?;
        ipoib.serve(device, &mut management).await?;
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
