//! The life cycle of an e-switch for the sweeps, on a DPU or on a physical function.

use mlx_core::dma::PoolConfig;
use mlx_core::eswitch::{SwitchConfig, VportConfig};
use mlx_core::ethernet::{ReceiveConfig, SendConfig};
use mlx_core::{Device, Error, Vport};
use mlx_sim::{Card, SimHal};

const VF: Vport = Vport::virtual_function(1);

pub(super) async fn life_cycle(card: &Card, device: &mut Device<SimHal>) -> Result<(), Error> {
    let pool = device.create_pool(PoolConfig::new(16))?;
    let tx = device.create_send_queue(&pool, SendConfig::new().depth(64)).await?;
    let rx = device.create_receive_queue(&pool, ReceiveConfig::new().depth(4)).await?;
    device.set_vport(VF, VportConfig::new().vlan(7, 0).rate_limit(10)).await?;
    match card.host() {
        // The register that stands for the host's driver.
        Some(host) => host.write_config(0xfd, &[1]),
        None => device.set_virtual_functions(1).await?,
    }
    device.start_switch(SwitchConfig::new().representors(&rx)).await?;
    device.follow_switch().await?;
    device.send_to(&tx, VF).await?;
    device.set_vport(VF, VportConfig::new().rate_limit(20)).await?;
    // A recovery would forget that firmware had refused to destroy something.
    device.settle().await?;
    device.recover().await?;
    // On a DPU, the first starts the host, and the second finds its VF.
    device.follow_switch().await?;
    device.follow_switch().await?;
    device.switch_counters(VF).await?;
    device.settle().await
}
