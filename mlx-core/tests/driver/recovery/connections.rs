//! The connection manager's life cycle for the sweeps: a port connects to itself, and disconnects.

use std::net::IpAddr;

use mlx_core::infiniband::{
    ConnectConfig, ConnectionEvent as Event, Listener, Management, ManagementConfig, Route,
};
use mlx_core::rdma::{AddressConfig, LocalAddress, QueuePairConfig};
use mlx_core::{Device, Error};
use mlx_sim::{Card, SimHal};

use super::pause;

pub(super) async fn over_roce(card: &Card, device: &mut Device<SimHal>) -> Result<(), Error> {
    let ip = IpAddr::from([0x2001, 0xdb8, 0, 0, 0, 0, 0, 1]);
    let address = device.create_address(AddressConfig::Roce(ip)).await?;
    let management = device.create_management(ManagementConfig::roce(&address).connections(2)).await?;
    converse(card, device, management, &address, &Route::to_ip(ip)).await
}

/// On InfiniBand, the route is its own alternate too.
pub(super) async fn converse(
    card: &Card,
    device: &mut Device<SimHal>,
    mut management: Management<SimHal>,
    address: &LocalAddress,
    route: &Route,
) -> Result<(), Error> {
    let (domain, config) = (device.create_domain().await?, QueuePairConfig::reliable());
    management.add_address(address)?;
    management.listen_for(Listener::Service(1))?;
    let mut asking = Some(device.create_queue_pair(&domain, address, config).await?);
    let (request, migrates) = (ConnectConfig::to_service(route, 1), management.port().is_some());
    management
        .connect_with(asking.as_ref().unwrap(), if migrates { request.alternate(route) } else { request })?;
    let mut pairs = Vec::new();
    loop {
        // A failed device's queues say only that it has failed, and not why.
        let served = management.serve(device).await;
        device.health().and(served)?;
        match management.next_event() {
            None => pause(card).await,
            Some((id, Event::ServiceRequested { .. })) => {
                let idle = device.create_queue_pair(&domain, address, config).await?;
                pairs.push(management.accept(device, id, idle, &[]).await?);
            }
            Some((id, Event::Accepted)) => {
                pairs.push(management.confirm(device, id, asking.take().unwrap()).await?)
            }
            Some((_, Event::Established)) => return management.close(device).await,
            Some((_, Event::AlternateRefused(_))) => {}
            Some(other) => panic!("{other:?}"),
        }
    }
}
