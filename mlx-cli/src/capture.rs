//! `mlx capture`: writes what arrives from the wire.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use mlx_core::ethernet::{Filter, ReceiveConfig, ReceiveQueue};
use mlx_core::hal::Hal;
use mlx_core::{Error, Operation};

use crate::capture_file::Writer;
use crate::device_name::DeviceName;
use crate::output_file::{self, OutputFile};
use crate::platform::{self, Job, Platform};
use crate::port::{BURST, Port, with_port};
use crate::{interrupt, output};

const DEPTH: usize = 1024;
const NOT_ON_INFINIBAND: &str = "the port is set to InfiniBand, where no public command makes a card copy its packets. \
    NVIDIA's ibdump can, under Linux's driver; `mlx sm --capture` records a manager's MADs, and `mlx sim --capture` all of a model's packets";

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Where to write the frames, as classic pcap; - is standard output
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// Stop after this many frames, rather than at Ctrl-C
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// The IP MTU; the port drops longer frames
    #[arg(long, value_name = "BYTES", default_value_t = 9000, value_parser = clap::value_parser!(u16).range(68..))]
    mtu: u16,
    /// Cable the model to this TAP device
    #[arg(long, value_name = "NAME")]
    pub(crate) tap: Option<String>,
}

struct Capture<'a> {
    device: DeviceName,
    arguments: &'a Arguments,
}

pub(crate) fn run(device: DeviceName, arguments: &Arguments) -> Result<()> {
    if device.is_model() && arguments.tap.is_none() {
        output::note("nothing will arrive, since the model has no cable; --tap NAME gives it one");
    }
    platform::run(device, arguments.tap.as_deref(), Capture { device, arguments })
}

impl Job for Capture<'_> {
    fn run<H: Hal>(self, hal: H, platform: &mut Platform) -> Result<()> {
        with_port(hal, platform, |port| self.capture(port))
    }
}

impl Capture<'_> {
    fn capture<H: Hal>(&self, port: &mut Port<'_, H>) -> Result<()> {
        let Arguments { output: path, count, mtu, .. } = self.arguments;
        // Opening a named pipe blocks until it has a reader, so until here a signal must still kill.
        let file = OutputFile::in_place(path)?;
        interrupt::catch()?;
        ensure!(port.device.info().is_ethernet(), NOT_ON_INFINIBAND);
        port.set_mtu(usize::from(*mtu))?;
        port.face_the_wire()?;
        let pool = port.pool(DEPTH + 2 * BURST)?;
        let mut queue =
            port.receive_queue(&pool, ReceiveConfig::new().depth(DEPTH), Filter::new().promiscuous(true))?;
        let mut burst = pool.burst(BURST)?;
        let mut writer = Writer::new(file)?;
        output::note(format_args!("capturing on {}", self.device.describe()));

        let progress = output::progress(*count, "{human_pos} frames, {elapsed}")?;
        let wanted = count.unwrap_or(u64::MAX);
        while writer.frames() < wanted && !interrupt::requested() {
            let idle = queue.receive(&mut burst)? == 0;
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            burst.truncate(usize::try_from(wanted - writer.frames()).unwrap_or(usize::MAX));
            burst.iter().try_for_each(|frame| writer.write(now, frame))?;
            burst.clear();
            if idle {
                writer.flush()?;
            }
            progress.set_position(writer.frames());
            port.sleep(if idle { Duration::MAX } else { Duration::ZERO }, || queue.arm())?;
        }
        drop(progress);

        let (frames, losses) = (output::frames(writer.frames()), losses(port, &queue));
        writer.finish()?;
        losses?.into_iter().for_each(output::note);
        let summary = format_args!("wrote {frames} from {} to {}", self.device.describe(), path.display());
        output::summary(summary, output_file::is_standard_output(path))
    }
}

/// Says which frames from the wire the capture lacks.
fn losses<H: Hal>(port: &mut Port<'_, H>, queue: &ReceiveQueue<H>) -> Result<Vec<String>> {
    let (mut losses, undelivered) = (Vec::new(), queue.counters().dropped);
    if undelivered != 0 {
        losses.push(format!("the card could not deliver {}", output::frames(undelivered)));
    }
    match port.device.out_of_buffer().wait(port.platform) {
        Ok(0) => {}
        Ok(count) => {
            let frames = output::frames(count.into());
            losses.push(format!("the card dropped {frames} that came faster than the file was written"));
        }
        Err(error @ Error::Unsupported { .. }) => losses.push(format!("frames may be missing: {error}")),
        Err(error) => return Err(error.into()),
    }
    Ok(losses)
}

#[cfg(test)]
mod tests {
    use mlx_sim::{Card, Profile};

    use super::*;

    #[test]
    fn frames_that_find_the_ring_full_are_reported() {
        let card = Card::new(Profile::Cx4Lx);
        let (wire, hal) = (card.test_wire(), card.hal());
        with_port(hal, &mut Platform::Model { card, tap: None, interrupts_seen: 0 }, |port| {
            let queue = port.receive_queue(&port.pool(64)?, ReceiveConfig::new().depth(16), Filter::new())?;
            assert_eq!(losses(port, &queue)?, [""; 0]);
            (0..21).for_each(|_| wire.inject(&[0xff; 60]));
            assert_eq!(
                losses(port, &queue)?,
                ["the card dropped 5 frames that came faster than the file was written"]
            );
            Ok(())
        })
        .unwrap();
    }
}
