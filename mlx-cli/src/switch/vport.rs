//! The values of `--vport`.

use std::str::FromStr;

use clap::error::ErrorKind;
use mlx_core::eswitch::{LinkState, VportConfig};
use mlx_core::{MacAddress, Vport};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Setting {
    pub(super) vport: Vport,
    pub(super) config: VportConfig,
}

impl FromStr for Setting {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = text.split(',').map(str::trim);
        let name = parts.next().unwrap_or_default();
        let (vport, mut config) = match name.strip_prefix("vf").map(str::parse) {
            Some(Ok(number @ 1..=4096)) => (Vport::virtual_function(number), VportConfig::new()),
            None if name == "host" => (Vport::HOST, VportConfig::HOST),
            _ => return Err("it must start with host, or with vf and a number from 1".into()),
        };
        let (mut vlan, mut priority) = (None, None);
        for part in parts {
            let wrong = |rule: &str| format!("in {part:?}, {rule}");
            match part.split_once('=').unwrap_or((part, "")) {
                ("mac", value) => {
                    let address = value.parse().ok().filter(|&address| MacAddress::is_unicast(address));
                    config = config
                        .address(address.ok_or_else(|| wrong("the value must be a station's address"))?);
                }
                ("vlan", value) => {
                    let id = value.parse().ok().filter(|id| (1..=4094).contains(id));
                    vlan = Some(id.ok_or_else(|| wrong("the id must be from 1 to 4094"))?);
                }
                ("priority", value) => {
                    let level = value.parse().ok().filter(|&level| level <= 7);
                    priority = Some(level.ok_or_else(|| wrong("the priority must be from 0 to 7"))?);
                }
                ("trust", value @ ("on" | "off")) => config = config.trusted(value == "on"),
                ("spoof-check", value @ ("on" | "off")) => config = config.spoof_check(value == "on"),
                ("trust" | "spoof-check", _) => return Err(wrong("the value must be on or off")),
                ("link", "up") => config = config.link(LinkState::Up),
                ("link", "down") => config = config.link(LinkState::Down),
                ("link", "auto") => config = config.link(LinkState::FollowsPort),
                ("link", _) => return Err(wrong("the value must be up, down or auto")),
                ("rate", value) => {
                    config =
                        config.rate_limit(value.parse().map_err(|_| wrong("the rate must be whole Mbit/s"))?)
                }
                _ => {
                    return Err(wrong(
                        "the name must be mac, vlan, priority, trust, spoof-check, link or rate",
                    ));
                }
            }
        }
        match (vlan, priority) {
            (Some(id), _) => Ok(Self { vport, config: config.vlan(id, priority.unwrap_or(0)) }),
            (None, None) => Ok(Self { vport, config }),
            (None, Some(_)) => Err("a priority needs a VLAN".into()),
        }
    }
}

/// A later setting would silently undo an earlier one's limits.
pub(super) fn check_distinct(settings: &[Setting]) {
    for (index, Setting { vport, .. }) in settings.iter().enumerate() {
        if settings[..index].iter().any(|earlier| earlier.vport == *vport) {
            clap::Error::raw(
                ErrorKind::ArgumentConflict,
                format!("{vport} is set twice; give one --vport for it\n"),
            )
            .exit();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_sets_its_own_option_and_a_wrong_one_is_refused() {
        let all = "vf2, priority=3,mac=02:00:00:00:00:09,vlan=7,trust=on,spoof-check=off,link=auto,rate=100";
        let config = VportConfig::HOST.address(MacAddress([2, 0, 0, 0, 0, 9])).vlan(7, 3);
        let config = config.link(LinkState::FollowsPort).rate_limit(100);
        assert_eq!(all.parse(), Ok(Setting { vport: Vport::virtual_function(2), config }));
        assert_eq!("host".parse(), Ok(Setting { vport: Vport::HOST, config: VportConfig::HOST }));
        let wrong = "vf0 uplink vf1, vf1,trust vf1,vlan=4095 vf1,priority=1 vf1,mac=ff:ff:ff:ff:ff:ff vf1,rate=1G vf1,link=on";
        wrong.split(' ').for_each(|text| assert!(text.parse::<Setting>().is_err(), "{text}"));
    }
}
