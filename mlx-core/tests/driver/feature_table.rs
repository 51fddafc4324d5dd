//! The manual's table of features by card must say what the driver does on each profile.

use mlx_core::dma::{Pool, PoolConfig};
use mlx_core::ethernet::{Destination, ReceiveConfig, Rewrite, RssConfig, Rule, SendConfig};
use mlx_core::infiniband::{IpoibConfig, ManagementConfig};
use mlx_core::port::FlowControl;
use mlx_core::rdma::AddressConfig;
use mlx_core::{Config, Device, Error, MacAddress};
use mlx_sim::{Card, Profile, SimHal};

use crate::bench_top::{On, small};

async fn try_feature(name: &str, device: &mut Device<SimHal>, pool: &Pool) -> Result<(), Error> {
    let (send, receive) = (SendConfig::new().depth(64), ReceiveConfig::new().depth(64));
    let mut receives = async |config| device.create_receive_queue(pool, config).await;
    match name {
        "Ethernet queues, checksums and LSO" => {
            device.create_send_queue(pool, send.all_offloads()).await.map(drop)
        }
        "VLAN stripping" => receives(receive.strip_vlan(true)).await.map(drop),
        "LRO" => receives(receive.lro(16_000)).await.map(drop),
        "compressed completions" => receives(receive.compress(true)).await.map(drop),
        "striding receive queues" => receives(receive.striding(1 << 20)).await.map(drop),
        "shared receive rings" => device.create_shared_receive_queue(pool, receive, 2).await.map(drop),
        "multi-packet send" => device.create_send_queue(pool, send.multi_packet(true)).await.map(drop),
        "VXLAN offloads" => device.add_vxlan_port(4789).await,
        "RSS" => {
            let queues = [receives(receive).await?, receives(receive).await?];
            device.create_rss_group(&queues, RssConfig::new()).await.map(drop)
        }
        "steering rules" => device.add_rule(Destination::DROP, Rule::new().udp()).await.map(drop),
        "rule counters" => device.add_rule(Destination::DROP, Rule::new().counted(true)).await.map(drop),
        "header rewrites and decapsulation" => {
            let (queue, rewrite) = (receives(receive).await?, Rewrite::new().source_mac(MacAddress([2; 6])));
            device.add_rule(&queue, Rule::new().decapsulate().rewrite(rewrite)).await.map(drop)
        }
        "hairpins" => device.create_hairpin().await.map(drop),
        "rate limits on send queues" => device.create_rate_limit(1000).await.map(drop),
        "port loopback" => device.set_loopback(true).await,
        "setting pause" => device.set_flow_control(FlowControl::Off).await,
        "FEC" => device.set_fec(None).await,
        "module EEPROM" => device.module().await.map(drop),
        "temperature" => device.temperature().await.map(drop),
        "RDMA over RoCE" => device.create_address(AddressConfig::Roce([192, 0, 2, 1].into())).await.map(drop),
        "RDMA over InfiniBand" => device.create_address(AddressConfig::Infiniband).await.map(drop),
        "subnet manager and IPoIB" => {
            device.create_management(ManagementConfig::infiniband()).await?;
            device.create_ipoib(IpoibConfig::new()).await.map(drop)
        }
        _ => panic!("the table has a row {name:?} that nothing checks"),
    }
}

fn verdict(name: &str, profile: Profile) -> &'static str {
    let card = Card::with_options(profile, small());
    let mut device = Device::open(card.hal(), Config::new()).on(&card).unwrap();
    let pool = device.create_pool(PoolConfig::new(2048)).unwrap();
    match try_feature(name, &mut device, &pool).on(&card) {
        Ok(()) => "yes",
        Err(Error::Unsupported { .. }) => "",
        Err(error) => panic!("{name} on {profile}: {error}"),
    }
}

#[test]
fn the_table_is_what_the_driver_does() {
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/features.md")).unwrap();
    let table =
        page.lines().skip_while(|line| !line.starts_with('|')).take_while(|line| line.starts_with('|'));
    let cells =
        |line| str::trim_matches(line, '|').split('|').map(|cell| cell.trim_matches([' ', '`'])).collect();
    let rows: Vec<Vec<&str>> = table.map(cells).collect();
    let profiles: Vec<Profile> = rows[0][1..].iter().map(|name| name.parse().unwrap()).collect();
    assert_eq!(profiles.len(), Profile::ALL.len());
    let found =
        |row: &Vec<&str>| profiles.iter().map(|&profile| verdict(row[0], profile)).collect::<Vec<_>>();
    let wrong = rows[2..].iter().filter(|row| row[1..] != found(row));
    let mended: Vec<_> = wrong.map(|row| format!("| {} | {} |", row[0], found(row).join(" | "))).collect();
    assert!(mended.is_empty(), "these rows should read:\n{}", mended.join("\n"));
}
