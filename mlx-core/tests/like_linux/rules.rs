//! This driver, with each rule that `xtask/guest/tc-offload.sh` gives Linux; and which commands concern rules.

use std::net::Ipv6Addr;

use mlx_core::dma::PoolConfig;
use mlx_core::eswitch::{SwitchConfig, Vxlan};
use mlx_core::ethernet::{Outlet, Rewrite, Rule, SendConfig, TcpFlags};
use mlx_core::{Config, Device, Error, MacAddress, Operation, Vport};
use mlx_regs::Opcode;
use mlx_regs::actions::{AllocateRewrite, SetField};
use mlx_regs::command::CommandHeader;
use mlx_regs::counter::AllocateFlowCounter;
use mlx_regs::steering::{CreateFlowTable, FlowAction, FlowTableType, SetFlowEntry};
use mlx_regs::work_queue::{CreateReceiveQueue, CreateSendQueue, ModifyReceiveQueue, ModifySendQueue};
use mlx_sim::{Card, Profile};

use crate::kinds::at;

/// Whether a command is one of those that only rules and their actions bring about. Linux counts each of its rules, and
/// few of its own entries.
fn concerns_rules(input: &[u8]) -> bool {
    match at::<CommandHeader>(input, 0).opcode() {
        Opcode::SET_FLOW_TABLE_ENTRY => {
            let entry = at::<SetFlowEntry>(input, 0);
            let actions = entry.flow_context().action().0 & !(FlowAction::FORWARD.0 | FlowAction::DROP.0);
            actions != 0 && [FlowTableType::FDB, FlowTableType::NIC_RX].contains(&entry.table_type())
        }
        Opcode::CREATE_FLOW_TABLE => at::<CreateFlowTable>(input, 0).flow_table_context().termination_table(),
        // Its own are for its registers.
        Opcode::ALLOC_MODIFY_HEADER_CONTEXT => at::<SetField>(input, AllocateRewrite::SIZE).field().0 < 0x49,
        Opcode::ALLOC_FLOW_COUNTER => at::<AllocateFlowCounter>(input, 0).flow_counter_bulk() != 0,
        Opcode::ALLOC_PACKET_REFORMAT_CONTEXT
        | Opcode::DEALLOC_PACKET_REFORMAT_CONTEXT
        | Opcode::SET_PP_RATE_LIMIT => true,
        Opcode::CREATE_RQ => at::<CreateReceiveQueue>(input, 0).ctx().hairpin(),
        Opcode::CREATE_SQ => at::<CreateSendQueue>(input, 0).ctx().hairpin(),
        Opcode::MODIFY_RQ => at::<ModifyReceiveQueue>(input, 0).ctx().hairpin_peer_sq() != 0,
        Opcode::MODIFY_SQ => {
            let command = at::<ModifySendQueue>(input, 0);
            command.modify_bitmask() != 0 || command.ctx().hairpin_peer_rq() != 0
        }
        _ => false,
    }
}

/// Those lines of a log of the model's.
pub(crate) fn of_rules(log: &str) -> String {
    let is_kept = |line: &&str| {
        let record: serde_json::Value = serde_json::from_str(line).unwrap();
        record["in"].as_str().is_some_and(|input| concerns_rules(&hex::decode(input).unwrap()))
    };
    log.lines().filter(is_kept).flat_map(|line| [line, "\n"]).collect()
}

pub(crate) fn our_log(profile: Profile) -> String {
    let card = Card::new(profile);
    let tour = async {
        let mut device = Device::open(card.hal(), Config::new()).await?;
        let rules = if profile == Profile::BlueFieldDpu {
            in_switch(&mut device).await?
        } else {
            in_nic(&mut device).await?
        };
        device.add_rules(rules.into_iter().map(|(outlet, rule)| (outlet, rule.counted(true))), drop).await?;
        device.close().await
    };
    tour.wait(&mut card.delay()).unwrap();
    let mut log = Vec::new();
    card.write_log(&mut log).unwrap();
    String::from_utf8(log).unwrap()
}

const MAC: MacAddress = MacAddress([2, 0, 0, 0, 0, 0x33]);
const IPV4: u16 = 0x0800;

async fn in_switch(device: &mut Device<mlx_sim::SimHal>) -> Result<Vec<(Outlet, Rule)>, Error> {
    device.start_switch(SwitchConfig::new()).await?;
    let tunnel =
        device.create_tunnel(Vxlan::new(42, (MAC, [203, 0, 113, 1]), (MAC, [203, 0, 113, 2]))).await?;
    let [wire, host, vf] = [Vport::UPLINK, Vport::HOST, Vport::virtual_function(1)].map(Outlet::from);
    let (from_host, from_wire) =
        (Rule::new().source_vport(Vport::HOST), Rule::new().source_vport(Vport::UPLINK));
    let (ipv4, ipv6) = (|rule: Rule| rule.ethertype(IPV4), |rule: Rule| rule.ethertype(0x86dd));
    let (to_70, from_77) = (from_host.tcp().destination_port(70), from_wire.tcp().source_port(77));
    let (out, back) =
        (Rewrite::new().destination_port(77), Rewrite::new().source_port(70).destination_mac(MAC));
    let tunnelled =
        from_wire.source_ip([203, 0, 113, 2], 32).destination_ip([203, 0, 113, 1], 32).vni(42).decapsulate();
    Ok(vec![
        (wire.clone(), from_host),
        (host.clone(), from_wire.destination_mac(MAC)),
        (Outlet::DROP_IN_SWITCH, ipv4(from_host).dscp(46)),
        (Outlet::DROP_IN_SWITCH, ipv4(from_host).fragments(true)),
        (
            Outlet::DROP_IN_SWITCH,
            ipv4(from_host).tcp().destination_port(9).tcp_flags(TcpFlags::SYN, TcpFlags::ACK),
        ),
        (wire.clone().mirror(vf.clone()), ipv4(from_host).protocol(1)),
        (wire.clone(), from_host.destination_ip([198, 51, 100, 2], 32).push_vlan(7, 3)),
        (host.clone(), from_wire.vlan(7).pop_vlan()),
        (wire.clone(), from_host.vlan(8).pop_vlan()),
        (host.clone(), from_wire.destination_ip([198, 51, 100, 131], 32).push_vlan(8, 0)),
        (
            wire.clone(),
            ipv4(to_70).rewrite(out.source_mac(MAC).source_ip([192, 0, 2, 33]).decrement_ttl().dscp(10)),
        ),
        (host.clone(), ipv4(from_77).rewrite(back.destination_ip([192, 0, 2, 3]))),
        (wire.clone(), ipv6(to_70).rewrite(out.source_ip(Ipv6Addr::LOCALHOST))),
        (host.clone(), ipv6(from_77).rewrite(back.destination_ip(Ipv6Addr::LOCALHOST))),
        (
            wire,
            from_wire
                .destination_ip([192, 0, 2, 99], 32)
                .rewrite(Rewrite::new().source_mac(MAC).destination_mac(MAC)),
        ),
        ((&tunnel).into(), from_host),
        (host, tunnelled),
        (vf.clone(), tunnelled.inner(Rule::new().source_ip([10, 0, 0, 2], 32).tcp().source_port(77))),
        (Outlet::from(&tunnel).mirror(vf), ipv4(from_host).protocol(1)),
    ])
}

async fn in_nic(device: &mut Device<mlx_sim::SimHal>) -> Result<Vec<(Outlet, Rule)>, Error> {
    let pool = device.create_pool(PoolConfig::new(64))?;
    let mut queue = device.create_send_queue(&pool, SendConfig::new().depth(64)).await?;
    let limit = device.create_rate_limit(1024).await?;
    device.limit_send_rate(&mut queue, Some(&limit)).await?;
    device.limit_send_rate(&mut queue, None).await?;
    let rule = Rule::new()
        .destination_ip([203, 0, 113, 9], 32)
        .rewrite(Rewrite::new().source_mac(MAC).destination_mac(MAC));
    Ok(vec![((&device.create_hairpin().await?).into(), rule)])
}
