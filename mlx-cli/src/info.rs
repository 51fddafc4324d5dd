//! `mlx info`: what the card says about itself.

mod infiniband;
mod port;

use std::time::Duration;

use anyhow::Result;
use mlx_core::hal::Hal;
use mlx_core::regs::Layout;
use mlx_sim::Choice;
use serde_json::{Map, Value, json};

use crate::device_name::DeviceName;
use crate::output;
use crate::platform::{self, Job, Platform};
use crate::port::{Port, with_port};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Print JSON alone, with every capability field
    #[arg(long)]
    json: bool,
    /// Enable the port meanwhile, and wait up to this long for its link, or for a subnet manager
    #[arg(long, value_name = "SECONDS")]
    wait_for_link: Option<u16>,
}

struct Inspect {
    device: DeviceName,
    json: bool,
    wait_for_link: Option<Duration>,
}

pub(crate) fn run(device: DeviceName, arguments: &Arguments) -> Result<()> {
    let wait_for_link = arguments.wait_for_link.map(|seconds| Duration::from_secs(seconds.into()));
    if wait_for_link.is_some() {
        crate::interrupt::catch()?;
    }
    platform::run(device, None, Inspect { device, json: arguments.json, wait_for_link })
}

impl Job for Inspect {
    fn run<H: Hal>(self, hal: H, platform: &mut Platform) -> Result<()> {
        let mut facts = with_port(hal, platform, |port| {
            match self.wait_for_link {
                Some(patience) if port.device.info().is_ethernet() => port::wait_for_link(port, patience)?,
                Some(patience) => {
                    port.management().and_then(|mut it| port.wait_until_active(&mut it, patience))?
                }
                None => {}
            }
            gather(self.device, port)
        })?;
        if let Some(choices) = platform.choices() {
            facts["choices"] = choices.into_iter().map(name_and_value).collect();
        }
        if self.json {
            return output::json(&facts);
        }
        facts["device"] = self.device.describe().into();
        let mut lines = Vec::new();
        for (name, value) in facts.as_object().into_iter().flatten() {
            if !["model", "capability_fields"].contains(&name.as_str()) {
                render(&mut lines, 0, name, value);
            }
        }
        output::result(lines.join("\n"))
    }
}

fn gather<H: Hal>(device: DeviceName, port: &mut Port<'_, H>) -> Result<Value> {
    let info = port.device.info().clone();
    let sections = if info.is_ethernet() { port::sections(port)? } else { infiniband::sections(port)? };
    let board = info.board_id.split(|&byte| byte == 0).next().unwrap_or_default();
    let entries = |logarithm: u8| 1_u64.checked_shl(logarithm.into());
    let identity = json!({
        "device": device.to_string(),
        "model": device.is_model(),
        "card": {
            "name": card_name(info.device_id),
            "pci_id": format!("15b3:{:04x}", info.device_id),
            "board": board.escape_ascii().to_string(),
            "virtual_function": !info.is_physical(),
            "embedded_cpu": info.embedded_cpu,
            "eswitch_manager": info.general.eswitch_manager(),
            "port_type": if info.is_ethernet() { "Ethernet" } else { "InfiniBand" },
        },
        "firmware": info.firmware.to_string(),
        "firmware_pages": port.device.firmware_pages(),
    });
    let capabilities = json!({
        "capabilities": {
            "max_mtu": info.max_mtu,
            "max_ring_entries": entries(info.general.log_max_wq_sz()),
            "max_send_queues": entries(info.general.log_max_sq()),
            "max_receive_queues": entries(info.general.log_max_rq()),
            "interrupt_vectors": port.device.hal().properties().interrupt_vectors,
            "inline_header": info.inline_mode.to_string(),
            "checksums": info.ethernet.csum_cap(),
            "lso": info.ethernet.max_lso_cap() != 0,
            "lro": info.ethernet.lro_cap(),
            "vlan_insertion": info.ethernet.wqe_vlan_insert(),
            "flow_tables": info.steering.ft_support(),
            "roce": info.general.roce(),
        },
        "capability_fields": {
            "general": fields(&info.general),
            "ethernet": fields(&info.ethernet),
            "steering": fields(&info.steering),
        },
    });
    let parts = [identity, sections, capabilities];
    Ok(parts.iter().filter_map(Value::as_object).flat_map(Map::clone).collect())
}

/// Flags and numbers keep their types in JSON. The other values are text.
fn name_and_value(choice: Choice) -> (&'static str, Value) {
    (choice.name, serde_json::from_str(&choice.value).unwrap_or(Value::String(choice.value)))
}

/// The plain numbers of a layout, by name.
fn fields<L: Layout>(layout: &L) -> Map<String, Value> {
    let plain = L::DESCRIPTION.fields.iter().filter(|field| field.nested.is_none());
    plain.filter_map(|field| Some((field.name.to_owned(), field.read(layout.as_bytes())?.into()))).collect()
}

fn render(lines: &mut Vec<String>, indent: usize, name: &str, value: &Value) {
    let label = format!("{:indent$}{}", "", name.replace('_', " "));
    let text = match value {
        Value::Object(members) if members.contains_key(port::UNAVAILABLE) => {
            format!("unavailable: {}", value[port::UNAVAILABLE].as_str().unwrap_or_default())
        }
        Value::Object(members) => {
            lines.push(label);
            return members.iter().for_each(|(name, value)| render(lines, indent + 2, name, value));
        }
        Value::Array(items) if items.is_empty() => "-".to_owned(),
        Value::Array(items) => items.iter().map(Value::to_string).collect::<Vec<_>>().join(", "),
        Value::Null => "-".to_owned(),
        Value::Bool(yes) => if *yes { "yes" } else { "no" }.to_owned(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    lines.push(format!("{label:<23} {text}"));
}

/// The ids are those of `mlx5_core_pci_table` in Linux 6.12.
fn card_name(device_id: u16) -> Option<&'static str> {
    Some(match device_id {
        0x1013 | 0x1014 => "ConnectX-4",
        0x1015 | 0x1016 => "ConnectX-4 Lx",
        0x1017 | 0x1018 => "ConnectX-5",
        0x1019 | 0x101a => "ConnectX-5 Ex",
        0x101b | 0x101c => "ConnectX-6",
        0x101d => "ConnectX-6 Dx",
        0x101f => "ConnectX-6 Lx",
        0x1021 => "ConnectX-7",
        0x1023 => "ConnectX-8",
        0xa2d2 | 0xa2d3 => "BlueField",
        0xa2d6 => "BlueField-2",
        0xa2dc => "BlueField-3",
        _ => return None,
    })
}
