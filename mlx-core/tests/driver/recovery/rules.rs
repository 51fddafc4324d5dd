//! The life cycle of rules with every kind of object behind them, for the sweeps.

use mlx_core::dma::PoolConfig;
use mlx_core::eswitch::{SwitchConfig, Vxlan};
use mlx_core::ethernet::{Outlet, Rewrite, Rule, SendConfig};
use mlx_core::{Device, Error, MacAddress, Vport};
use mlx_sim::SimHal;

pub(super) async fn life_cycle(device: &mut Device<SimHal>) -> Result<(), Error> {
    let pool = device.create_pool(PoolConfig::new(64))?;
    let mut tx = device.create_send_queue(&pool, SendConfig::new().depth(64)).await?;
    let limit = device.create_rate_limit(10_000).await?;
    device.limit_send_rate(&mut tx, Some(&limit)).await?;
    let hairpin = device.create_hairpin().await?;
    device.start_switch(SwitchConfig::new()).await?;
    let end = |last| (MacAddress([2, 0, 0, 0, 0, last]), [192, 0, 2, last]);
    let tunnel = device.create_tunnel(Vxlan::new(1, end(1), end(2))).await?;

    let rule = Rule::new().udp().counted(true).rewrite(Rewrite::new().source_port(1));
    let batch = [
        (Outlet::from(&hairpin), rule),
        (Outlet::from(&tunnel).mirror(Vport::HOST), rule.source_vport(Vport::HOST)),
        (Outlet::from(&tunnel), rule.source_vport(Vport::UPLINK).push_vlan(7, 0)),
        (Outlet::from(Vport::HOST), Rule::new().vni(1).decapsulate().priority(1)),
    ];
    let mut rules = Vec::new();
    device.add_rules(batch, |rule| rules.push(rule)).await?;
    device.recover().await?;
    tx.recover(device).await?;
    device.refresh_rule_counters().await?;
    device.remove_rules(rules.drain(2..)).await
}
