//! A card that is open, and that is given back with its port's settings as they were found.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use embedded_hal::delay::DelayNs;
use mlx_core::dma::{Pool, PoolConfig};
use mlx_core::ethernet::{Destination, Filter, ReceiveConfig, ReceiveQueue};
use mlx_core::hal::Hal;
use mlx_core::{
    Awaited, Config, Device, Error, Event, EventQueue, EventQueueConfig, MacAddress, Operation, QueueError,
};

use crate::platform::{Platform, VECTOR};
use crate::{interrupt, output};

/// The frames that are moved in one call.
pub(crate) const BURST: usize = 32;
/// What a frame may have beyond the IP MTU: the Ethernet header and one VLAN tag.
pub(crate) const FRAME_OVERHEAD: usize = 18;
const BUFFER_BYTES: usize = 2048;
/// A real link trains for seconds.
const LINK_PATIENCE: Duration = Duration::from_secs(20);
const STILL_LOOPED: &str = "the port is still in loopback, cut off from its network; to end that, reset the card \
    with `mstfwreset -d DEVICE reset`, or cycle the host's power";

/// The earlier value of each setting that has been changed.
#[derive(Default)]
struct Found {
    mtu: Option<usize>,
    loopback: Option<bool>,
    enabled: Option<bool>,
}

pub(crate) struct Port<'a, H: Hal> {
    pub(crate) device: Device<H>,
    pub(crate) platform: &'a mut Platform,
    /// The function's own address, or a random one if it was given none.
    pub(crate) address: MacAddress,
    /// What wakes [`sleep`](Self::sleep).
    pub(crate) events: Option<EventQueue>,
    found: Found,
}

/// Opens the card, runs `work`, and then restores and closes it, whatever came of that.
pub(crate) fn with_port<H: Hal, T>(
    hal: H,
    platform: &mut Platform,
    work: impl FnOnce(&mut Port<'_, H>) -> Result<T>,
) -> Result<T> {
    with_configured_port(hal, platform, Config::new(), work)
}

pub(crate) fn with_configured_port<H: Hal, T>(
    hal: H,
    platform: &mut Platform,
    config: Config,
    work: impl FnOnce(&mut Port<'_, H>) -> Result<T>,
) -> Result<T> {
    let mut port = Port::open(hal, platform, config)?;
    let mut outcome = work(&mut port);
    let restored = port.restore().context("cannot restore the port's settings");
    for ending in [restored, port.close(), platform.verdict().unwrap_or(Ok(()))] {
        match (ending, &outcome) {
            (Err(error), Ok(_)) => outcome = Err(error),
            (Err(error), Err(_)) => output::note(format_args!("error: {error:#}")),
            (Ok(()), _) => {}
        }
    }
    outcome
}

impl<'a, H: Hal> Port<'a, H> {
    /// Brings the card up, leaving its port as it is.
    pub(crate) fn open(hal: H, platform: &'a mut Platform, config: Config) -> Result<Self> {
        let mut bring_up = Device::open(hal, config.keep_mtu().enable_port(false));
        let spinner = output::progress(None, "bringing the card up: {msg}")?;
        let device = loop {
            // Firmware may take minutes to start, and dropping the operation undoes it.
            interrupt::check()?;
            if let std::task::Poll::Ready(outcome) = bring_up.step() {
                break outcome.with_context(|| format!("bring-up failed at stage {:?}", bring_up.stage()))?;
            }
            spinner.set_message(format!("{:?}", bring_up.stage()));
            platform.delay_us(500);
        };
        let [a, b, c, d, e, ..] = fastrand::u64(..).to_be_bytes();
        let own = Some(device.info().mac).filter(|address| address.is_unicast());
        let address = own.unwrap_or(MacAddress([0x02, a, b, c, d, e]));
        Ok(Self { device, platform, address, events: None, found: Found::default() })
    }

    pub(crate) fn require_ethernet(&self) -> Result<()> {
        if self.device.info().is_ethernet() { Ok(()) } else { Err(self.platform.not_ethernet()) }
    }

    pub(crate) fn set_mtu(&mut self, mtu: usize) -> Result<()> {
        self.require_ethernet()?;
        self.found.mtu.get_or_insert(self.device.mtu());
        Ok(self.device.set_mtu(mtu).wait(self.platform)?)
    }

    fn set_loopback(&mut self, wanted: bool) -> Result<()> {
        self.found.loopback.get_or_insert(self.device.loopback().wait(self.platform)?);
        self.write_loopback(wanted)
    }

    fn write_loopback(&mut self, wanted: bool) -> Result<()> {
        let outcome = self.device.set_loopback(wanted).wait(self.platform);
        let is_stuck = match outcome {
            Ok(()) => false,
            Err(Error::Timeout { awaited: Awaited::LinkDown, .. }) => !wanted,
            Err(_) => !wanted && self.device.loopback().wait(self.platform) == Ok(true),
        };
        if is_stuck { outcome.context(STILL_LOOPED) } else { Ok(outcome?) }
    }

    /// Enables the port until it is restored.
    pub(crate) fn enable(&mut self) -> Result<()> {
        if !self.device.link().wait(self.platform)?.enabled {
            self.found.enabled.get_or_insert(false);
        } else if !self.device.info().general.uplink_follow() {
            return Ok(());
        }
        Ok(self.device.set_port_enabled(true).wait(self.platform)?)
    }

    /// Returns whether the link came up in time.
    pub(crate) fn wait_for_link(&mut self) -> Result<bool> {
        const PAUSE_MS: u32 = 200;
        for _ in 0..LINK_PATIENCE.as_millis() / u128::from(PAUSE_MS) {
            interrupt::check()?;
            self.upkeep()?;
            let up = self.device.link().wait(self.platform)?.up;
            // Also once it is up, since the one test frame must not be lost on a link that is still settling.
            self.platform.delay_ms(PAUSE_MS);
            if up {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Makes the port return all that it sends, waits for that link, and proves it with one frame.
    pub(crate) fn face_itself(&mut self) -> Result<()> {
        if self.device.info().general.disable_local_lb_mc() {
            self.set_loopback(true)?;
        } else {
            self.loop_without_a_link()?;
            self.prove_own_frame_filter()?;
        }
        self.enable()?;
        ensure!(self.wait_for_link()?, "the link did not come up in loopback within {LINK_PATIENCE:?}");
        self.prove_port_loopback()
    }

    /// Sets loopback on a disabled port. That also sees the link go down.
    fn loop_without_a_link(&mut self) -> Result<()> {
        // This fails on a function whose port is not its own to disable.
        self.device.loopback().wait(self.platform)?;
        self.found.enabled.get_or_insert(self.device.link().wait(self.platform)?.enabled);
        self.device.set_port_enabled(false).wait(self.platform)?;
        self.set_loopback(true)
    }

    /// Enables the port, out of any loopback that a killed program left it in.
    pub(crate) fn face_the_wire(&mut self) -> Result<()> {
        if self.device.loopback().wait(self.platform) == Ok(true) {
            self.set_loopback(false)?;
        }
        self.enable()
    }

    /// Puts back every setting that was changed, even if one of them fails.
    pub(crate) fn restore(&mut self) -> Result<()> {
        let Found { mtu, loopback, enabled } = std::mem::take(&mut self.found);
        let enabled =
            enabled.map_or(Ok(()), |enabled| self.device.set_port_enabled(enabled).wait(self.platform));
        let loopback = loopback.map_or(Ok(()), |loopback| self.write_loopback(loopback));
        let mtu = mtu.map_or(Ok(()), |mtu| self.device.set_mtu(mtu).wait(self.platform));
        loopback?;
        Ok(enabled.and(mtu)?)
    }

    pub(crate) fn close(self) -> Result<()> {
        drop(self.events);
        self.device.close().wait(self.platform).context("teardown failed")
    }

    /// A pool with room for `frames` frames of the port's MTU, and for the spares that bursts keep.
    pub(crate) fn pool(&self, frames: usize) -> Result<Pool> {
        self.pool_for(frames, 0)
    }

    /// Like [`pool`](Self::pool), for frames that the card may merge to `longest` bytes.
    pub(crate) fn pool_for(&self, frames: usize, longest: usize) -> Result<Pool> {
        let buffers = frames * longest.max(self.device.mtu() + FRAME_OVERHEAD).div_ceil(BUFFER_BYTES);
        Ok(self.device.create_pool(PoolConfig::new(buffers * 3 / 2).buffer_size(BUFFER_BYTES))?)
    }

    /// A receive queue that gets what passes `filter`, and that can wake [`sleep`](Self::sleep).
    pub(crate) fn receive_queue(
        &mut self,
        pool: &Pool,
        config: ReceiveConfig<'static>,
        filter: Filter,
    ) -> Result<ReceiveQueue<H>> {
        self.create_events()?;
        let config = self.events.as_ref().map_or(config, |events| config.notify(events));
        let queue = self.device.create_receive_queue(pool, config).wait(self.platform)?;
        self.steer(&queue, filter)?;
        Ok(queue)
    }

    /// Sets `events`, if the platform has interrupts.
    pub(crate) fn create_events(&mut self) -> Result<()> {
        if self.events.is_none() && self.has_interrupts() {
            self.events =
                Some(self.device.create_event_queue(EventQueueConfig::new(VECTOR)).wait(self.platform)?);
        }
        Ok(())
    }

    pub(crate) fn steer(&mut self, to: impl Into<Destination>, filter: Filter) -> Result<()> {
        Ok(self.device.steer(to, filter.address(self.address)).wait(self.platform)?)
    }

    pub(crate) fn has_interrupts(&self) -> bool {
        self.device.hal().properties().interrupt_vectors > VECTOR
    }

    /// Does the device's upkeep, and returns the link's latest state if that has changed.
    pub(crate) fn upkeep(&mut self) -> Result<Option<bool>> {
        let mut link = None;
        while let Some(event) = self.device.poll() {
            match event {
                Event::LinkUp => link = Some(true),
                Event::LinkDown => link = Some(false),
                Event::Module { state, fault: None } => output::note(format_args!("the module is {state}")),
                Event::Module { fault: Some(fault), .. } => {
                    output::note(format_args!("the module has failed: {fault}"))
                }
                Event::Overheating { chip, .. } => {
                    output::note(if chip { "the card is too hot" } else { "a sensor is too hot" })
                }
                Event::QueueFailed { .. } => bail!("the card has stopped a queue"),
                Event::FirmwareWarning(syndrome) => output::note(mlx_core::regs::explain::health(syndrome)),
                Event::DeviceFailed(error) => {
                    self.device
                        .history()
                        .for_each(|exchange| output::note(format_args!("before the failure: {exchange}")));
                    return Err(error.into());
                }
                Event::UpkeepFailed(error) => return Err(error.into()),
                Event::CompletionsLost { fault, .. } => {
                    bail!("the card can no longer write completions: {fault}")
                }
                _ => {}
            }
        }
        Ok(link)
    }

    /// Asks for an interrupt at the next frame, through the queue's own `arm`. Returns whether there is
    /// work already.
    pub(crate) fn arm(&mut self, arm: impl FnOnce() -> Result<bool, QueueError>) -> Result<bool> {
        let Some(events) = &mut self.events else { return Ok(false) };
        while events.poll().is_some() {}
        Ok(arm()? || events.arm()?)
    }

    /// One turn of a loop that serves the wire: the upkeep, and up to `limit` of sleep until a frame arrives.
    pub(crate) fn sleep(
        &mut self,
        limit: Duration,
        arm: impl FnOnce() -> Result<bool, QueueError>,
    ) -> Result<()> {
        if let Some(up) = self.upkeep()? {
            output::note(if up { "the link is up" } else { "the link is down" });
        }
        // Short enough to notice a signal, and firmware's requests for pages.
        let limit = limit.min(Duration::from_millis(if self.events.is_some() { 50 } else { 1 }));
        let busy = limit.is_zero() || self.arm(arm)?;
        self.platform.wait(if busy { Duration::ZERO } else { limit })?;
        Ok(())
    }

    /// Polls `done` for up to `patience` on the card's own clock, which for a model is virtual.
    pub(crate) fn wait_until(
        &mut self,
        what: &str,
        patience: Duration,
        mut done: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        const SPIN: Duration = Duration::from_micros(200);
        let start = self.device.hal().now();
        loop {
            // The clock is read first, so that a process that was suspended still gets a last look.
            let waited = self.device.hal().now().saturating_sub(start);
            if done(self)? {
                return Ok(());
            }
            if waited > patience {
                bail!("gave up after {patience:?} waiting for {what}");
            }
            self.upkeep()?;
            if waited > SPIN {
                interrupt::check()?;
                self.platform.delay_us(200);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use mlx_sim::{Card, Options, Profile};

    use super::*;

    fn with_model(test: impl FnOnce(&mut Port<'_, mlx_sim::SimHal>)) {
        let card = Card::with_options(Profile::Cx4Lx, Options::new().port_starts_enabled(false));
        let (hal, mut platform) = (card.hal(), Platform::Model { card, tap: None, interrupts_seen: 0 });
        with_port(hal, &mut platform, |port| {
            test(port);
            Ok(())
        })
        .unwrap();
    }

    fn settings<H: Hal>(port: &mut Port<'_, H>) -> (usize, bool, bool) {
        let loopback = port.device.loopback().wait(port.platform).unwrap();
        (port.device.mtu(), loopback, port.device.link().wait(port.platform).unwrap().enabled)
    }

    #[test]
    fn settings_go_back_to_what_was_found() {
        with_model(|port| {
            port.device.set_mtu(4000).wait(port.platform).unwrap();
            port.set_mtu(9000).unwrap();
            port.set_mtu(2000).unwrap();
            port.face_itself().unwrap();
            assert_eq!(settings(port), (2000, true, true));
            port.restore().unwrap();
            assert_eq!(settings(port), (4000, false, false));
        });
    }

    #[test]
    fn a_live_port_gets_its_link_back_and_none_of_the_frames_that_were_under_way() {
        let card = Card::with_options(Profile::Cx5, Options::new().late(true).refuses_live_loopback(true));
        let wire = card.test_wire();
        let mut platform = Platform::Model { card: card.clone(), tap: None, interrupts_seen: 0 };
        with_port(card.hal(), &mut platform, |port| {
            port.face_itself()?;
            let mut trip = crate::round_trip::RoundTrip::new(port, ReceiveConfig::new(), Filter::new())?;
            trip.outgoing.push(&[0xff; 60])?;
            trip.send_queue.send(&mut trip.outgoing)?;
            drop(trip);
            port.restore()?;
            assert_eq!((settings(port), wire.take().len()), ((1500, false, true), 0));

            let mut trip = crate::round_trip::RoundTrip::new(port, ReceiveConfig::new(), Filter::new())?;
            trip.outgoing.push(&[0xff; 60])?;
            trip.exchange(port, 0, |_| Ok(false))
        })
        .unwrap();
        assert_eq!(wire.take(), [[0xff; 60]]);
    }

    #[test]
    fn a_loop_that_cannot_be_ended_is_told_of_with_its_remedy() {
        for refuses in [false, true] {
            let options = Options::new().keeps_link_up(true).forces_link_down(false);
            let card = Card::with_options(Profile::Cx5, options.refuses_live_loopback(refuses));
            let (hal, mut platform) = (card.hal(), Platform::Model { card, tap: None, interrupts_seen: 0 });
            let error = with_port(hal, &mut platform, |port| port.face_itself()).unwrap_err();
            assert!(format!("{error:#}").contains(STILL_LOOPED), "{error:#}");
        }
    }

    #[test]
    fn a_wait_ends() {
        with_model(|port| {
            let error = port.wait_until("nothing", Duration::from_secs(1), |_| Ok(false)).unwrap_err();
            assert_eq!(error.to_string(), "gave up after 1s waiting for nothing");
        });
    }
}
