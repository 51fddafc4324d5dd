//! The check of a DPU's e-switch. The host is not enabled.

use anyhow::{Result, ensure};
use mlx_core::eswitch::SwitchConfig;
use mlx_core::hal::Hal;
use mlx_core::{MacAddress, Operation, Vport};

use super::Outcome::{self, Pass, Skip};
use super::checks::{Bench, STANDARD_MTU};
use super::frames;

/// The switch runs until teardown, so this comes last.
pub(super) fn representors<H: Hal>(bench: &mut Bench<'_, '_, H>) -> Result<Outcome> {
    if !bench.looped {
        return Ok(Skip("it needs port loopback".into()));
    }
    let mut trip = bench.queues(STANDARD_MTU)?;
    let config = SwitchConfig::new().representors(&trip.receive_queue).hold_host(true);
    bench.port.device.start_switch(config).wait(bench.port.platform)?;
    bench.port.device.send_to(&trip.send_queue, Vport::UPLINK).wait(bench.port.platform)?;
    // A vport whose loopback cannot be turned off would keep a frame to its own address from the switch.
    let frame = frames::plain(bench.port.address, MacAddress::BROADCAST, 100, 0);
    let source = Vport::of_tag(bench.one(&mut trip, &frame)?.info.tag());
    ensure!(source == Some(Vport::UPLINK), "a frame from the uplink arrived as from {source:?}");
    Ok(Pass(
        "a frame went to the uplink, missed in the FDB on its way back, and arrived with its source".into(),
    ))
}
