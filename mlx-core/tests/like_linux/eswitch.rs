//! The commands that concern the e-switch, and a tour that gives them as `eswitch-linux.sh` has Linux do.

use mlx_core::dma::PoolConfig;
use mlx_core::eswitch::{SwitchConfig, VportConfig};
use mlx_core::ethernet::{ReceiveConfig, SendConfig};
use mlx_core::{Config, Device, Error, Vport};
use mlx_regs::Opcode;
use mlx_regs::eswitch::{CreateScheduler, ModifySwitchPort};
use mlx_regs::steering::{CreateFlowGroup, Destination, FlowTableType, SetFlowEntry};
use mlx_regs::vport::ModifyVport;
use mlx_sim::Card;
use serde_json::Value as Json;

use crate::kinds::{at, selected};

/// As in `kinds.rs`: numbers that the card gave out, and what the user chooses.
pub(crate) const WHETHER_SET: &str = "scheduling_element_id parent_element_id max_average_bw node_guid permanent_address. cvlan_id modify_header_id";

/// The kind of a command, if it is one of these.
pub(crate) fn kind_of(input: &[u8]) -> Option<String> {
    // Every command about a flow table or a vport starts alike.
    let header: CreateFlowGroup = at(input, 0);
    let (opcode, is_other) = (header.opcode(), header.other_vport());
    let table = match header.table_type() {
        FlowTableType::FDB => Some("in the FDB"),
        FlowTableType::ESW_INGRESS_ACL => Some("in an ingress ACL"),
        FlowTableType::ESW_EGRESS_ACL => Some("in an egress ACL"),
        _ => None,
    };
    let variety = match opcode {
        Opcode::SET_FLOW_TABLE_ENTRY => {
            let context = *at::<SetFlowEntry>(input, 0).flow_context();
            let fate = match context.destination_list_size() {
                0 => "that ends there".into(),
                _ => format!("to a {}", at::<Destination>(input, SetFlowEntry::SIZE).destination_type()),
            };
            let is_sent = context.match_value().misc_parameters().source_sqn() != 0;
            format!("{} {}{fate}", table?, if is_sent { "from an SQ " } else { "" })
        }
        Opcode::CREATE_FLOW_GROUP if header.match_criteria().misc_parameters().source_sqn() != 0 => {
            format!("{} for SQs", table?)
        }
        Opcode::CREATE_FLOW_TABLE
        | Opcode::MODIFY_FLOW_TABLE
        | Opcode::DESTROY_FLOW_TABLE
        | Opcode::SET_FLOW_TABLE_ROOT
        | Opcode::CREATE_FLOW_GROUP
        | Opcode::DESTROY_FLOW_GROUP
        | Opcode::DELETE_FLOW_TABLE_ENTRY => table?.into(),
        Opcode::MODIFY_NIC_VPORT_CONTEXT if is_other => selected(at::<ModifyVport>(input, 0).field_select()),
        Opcode::MODIFY_ESW_VPORT_CONTEXT => selected(at::<ModifySwitchPort>(input, 0).field_select()),
        Opcode::CREATE_SCHEDULING_ELEMENT => {
            at::<CreateScheduler>(input, 0).scheduling_context().element_type().to_string()
        }
        Opcode::MODIFY_VPORT_STATE | Opcode::QUERY_VPORT_COUNTER | Opcode::QUERY_NIC_VPORT_CONTEXT
            if is_other =>
        {
            "of another vport".into()
        }
        Opcode::QUERY_ESW_FUNCTIONS
        | Opcode::MODIFY_SCHEDULING_ELEMENT
        | Opcode::DESTROY_SCHEDULING_ELEMENT => String::new(),
        _ => return None,
    };
    Some(format!("{opcode} {variety}").trim_end().into())
}

fn input_of(line: &str) -> Option<Vec<u8>> {
    hex::decode(serde_json::from_str::<Json>(line).unwrap()["in"].as_str()?).ok()
}

/// The log's lines about the e-switch, the other functions and their pages.
pub(crate) fn part_of(log: &str) -> String {
    let concerns = |input: Vec<u8>| {
        let opcode = at::<CreateFlowGroup>(&input, 0).opcode();
        let functions = [Opcode::ENABLE_HCA, Opcode::DISABLE_HCA, Opcode::MANAGE_PAGES];
        let stations = [Opcode::SET_L2_TABLE_ENTRY, Opcode::DELETE_L2_TABLE_ENTRY];
        kind_of(&input).is_some() || functions.contains(&opcode) || stations.contains(&opcode)
    };
    log.split_inclusive('\n').filter(|line| input_of(line).is_some_and(concerns)).collect()
}

/// Checks that the FDB has a root and the host's vport a state before the host is enabled, and that the FDB's last
/// table outlasts the host.
pub(crate) fn check_order(log: &str) {
    let inputs: Vec<_> = log.lines().filter_map(input_of).collect();
    let is_of_host = |input: &Vec<u8>, opcode| {
        at::<CreateFlowGroup>(input, 0).opcode() == opcode && input[8..12] == [0; 4]
    };
    let is_kind = |input: &Vec<u8>, kind: &str| kind_of(input).is_some_and(|found| found == kind);
    let enabled = inputs.iter().position(|input| is_of_host(input, Opcode::ENABLE_HCA)).unwrap();
    for kind in
        ["QUERY_ESW_FUNCTIONS", "SET_FLOW_TABLE_ROOT in the FDB", "MODIFY_VPORT_STATE of another vport"]
    {
        assert!(
            inputs[..enabled].iter().any(|input| is_kind(input, kind)),
            "the host was enabled before {kind}"
        );
    }
    let disabled = inputs.iter().rposition(|input| is_of_host(input, Opcode::DISABLE_HCA)).unwrap();
    assert!(inputs[disabled..].iter().any(|input| is_kind(input, "DESTROY_FLOW_TABLE in the FDB")));
}

pub(crate) async fn tour(card: &Card) -> Result<(), Error> {
    const VF: Vport = Vport::virtual_function(1);
    let mut device = Device::open(card.hal(), Config::new()).await?;
    let pool = device.create_pool(PoolConfig::new(4096))?;
    let tx = device.create_send_queue(&pool, SendConfig::new()).await?;
    let rx = device.create_receive_queue(&pool, ReceiveConfig::new()).await?;
    device.start_switch(SwitchConfig::new().representors(&rx)).await?;
    let set_functions = |count| card.host().unwrap().write_config(0xfd, &[count]);
    set_functions(1);
    device.follow_switch().await?;
    for vport in [Vport::UPLINK, Vport::HOST, VF] {
        device.send_to(&tx, vport).await?;
    }
    device.start_switch(SwitchConfig::new()).await?;
    for megabits in [1, 2] {
        device.set_vport(VF, VportConfig::new().rate_limit(megabits)).await?;
    }
    for vport in [Vport::HOST, VF] {
        device.switch_counters(vport).await?;
    }
    device.settle().await?;
    set_functions(0);
    device.follow_switch().await?;
    device.close().await
}
