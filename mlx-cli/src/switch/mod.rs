//! `mlx switch`: manages the e-switch, so that all functions reach each other and the wire.

mod vport;

use std::time::Duration;

use anyhow::{Context, Result};
use mlx_core::eswitch::{SwitchConfig, VportInfo};
use mlx_core::hal::SrIov;
use mlx_core::port::VportTraffic;
use mlx_core::{Config, Error, Event, Operation};

use self::vport::Setting;
use crate::device_name::DeviceName;
use crate::platform::{self, Job, Platform};
use crate::port::{Port, with_configured_port};
use crate::{interrupt, output};

/// Ctrl-C and firmware's failure raise no interrupt.
const LONGEST_SLEEP: Duration = Duration::from_millis(200);
const POLLING: Duration = Duration::from_millis(2);

#[derive(clap::Args)]
#[command(
    after_help = "It prints `ready` once the host may load its driver, and each vport's counters when it is stopped."
)]
pub(crate) struct Arguments {
    /// Enable this many VFs. On a DPU the host does that
    #[arg(long, value_name = "COUNT")]
    vfs: Option<u16>,
    /// Set a vport: host or vfN (from 1), then any of mac=ADDRESS, vlan=ID, priority=0..7, trust=on|off,
    /// spoof-check=on|off, link=up|down|auto and rate=MBIT/S
    #[arg(long = "vport", value_name = "VPORT,NAME=VALUE,...")]
    vports: Vec<Setting>,
    /// The port's IP MTU, which limits every function's on the wire [default: the most that it takes]
    #[arg(long, value_name = "BYTES", value_parser = clap::value_parser!(u16).range(68..))]
    mtu: Option<u16>,
    /// Cable the model to this TAP device
    #[arg(long, value_name = "NAME")]
    pub(crate) tap: Option<String>,
}

struct Manage<'a> {
    device: DeviceName,
    arguments: &'a Arguments,
}

pub(crate) fn run(device: DeviceName, arguments: &Arguments) -> Result<()> {
    vport::check_distinct(&arguments.vports);
    interrupt::catch()?;
    platform::run(device, arguments.tap.as_deref(), Manage { device, arguments })
}

impl Job for Manage<'_> {
    fn run<H: SrIov>(self, hal: H, platform: &mut Platform) -> Result<()> {
        with_configured_port(hal, platform, Config::new().recoverable(), |port| {
            self.start(port)?;
            output::note(format_args!("managing the e-switch of {}", self.device.describe()));
            output::result("ready")?;
            serve(port)?;
            report(port)
        })
    }
}

impl Manage<'_> {
    fn start<H: SrIov>(&self, port: &mut Port<'_, H>) -> Result<()> {
        port.require_ethernet()?;
        for &Setting { vport, config } in &self.arguments.vports {
            port.device
                .set_vport(vport, config)
                .wait(port.platform)
                .with_context(|| format!("cannot set {vport}"))?;
        }
        // A function that has no e-switch is refused before its port is touched.
        port.device.start_switch(SwitchConfig::new().hold_host(true)).wait(port.platform)?;
        port.set_mtu(self.arguments.mtu.map_or(port.device.info().max_mtu, usize::from))?;
        port.face_the_wire()?;
        if let Some(count) = self.arguments.vfs {
            port.device.set_virtual_functions(count).wait(port.platform)?;
        }
        Ok(port.device.start_switch(SwitchConfig::new()).wait(port.platform)?)
    }
}

fn serve<H: SrIov>(port: &mut Port<'_, H>) -> Result<()> {
    let mut known = Vec::new();
    while !interrupt::requested() {
        tell_changes(&mut known, port.device.vports().collect());
        match port.device.poll() {
            // What fails for one function must not end the others' service.
            Some(Event::SwitchChanged) => match port.device.follow_switch().wait(port.platform) {
                Err(error @ Error::Timeout { .. }) => recover(port, error)?,
                outcome => outcome.unwrap_or_else(|error| output::note(format_args!("error: {error}"))),
            },
            Some(Event::UpkeepFailed(error)) => output::note(format_args!("error: {error}")),
            Some(Event::DeviceFailed(error)) => recover(port, error)?,
            Some(Event::EventsLost) => recover(port, "the card has lost events")?,
            Some(Event::LinkUp) => output::note("the link is up"),
            Some(Event::LinkDown) => output::note("the link is down"),
            None if !port.device.arm() => {
                port.platform.wait(if port.has_interrupts() { LONGEST_SLEEP } else { POLLING })?;
            }
            // A command is under way, and its end raises no interrupt.
            None => embedded_hal::delay::DelayNs::delay_us(port.platform, 50),
            Some(_) => {}
        }
    }
    Ok(())
}

fn recover<H: SrIov>(port: &mut Port<'_, H>, cause: impl std::fmt::Display) -> Result<()> {
    output::note(format_args!("{cause}; resetting the function, and with it the others"));
    port.device.recover().wait(port.platform).context("the reset did not mend the card")
}

fn tell_changes(known: &mut Vec<VportInfo>, present: Vec<VportInfo>) {
    for gone in known.iter().filter(|it| !present.contains(it)) {
        output::note(format_args!("{} has gone", gone.vport));
    }
    for new in present.iter().filter(|it| !known.contains(it)) {
        output::note(format_args!("{} has the address {}", new.vport, new.address));
    }
    *known = present;
}

fn report<H: SrIov>(port: &mut Port<'_, H>) -> Result<()> {
    let frames = |it: VportTraffic| {
        [it.unicast, it.multicast, it.broadcast].iter().map(|it| u128::from(it.frames)).sum::<u128>()
    };
    for VportInfo { vport, address, .. } in port.device.vports().collect::<Vec<_>>() {
        let counters = port.device.switch_counters(vport).wait(port.platform)?;
        let (sent, received) = (frames(counters.traffic.sent), frames(counters.traffic.received));
        let blocked =
            counters.blocked_sends.map(|it| format!(" ({} blocked)", it.frames)).unwrap_or_default();
        output::result(format_args!("{vport}, {address}: sent {sent} frames{blocked}, received {received}"))?;
    }
    Ok(())
}
