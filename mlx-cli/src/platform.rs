//! The one place where `--device` becomes a HAL, and where a model and a real card differ.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use embedded_hal::delay::DelayNs;
use mlx_core::hal::SrIov;
use mlx_hal_linux::{Interrupt, PciAddress, Sleep, Vfio};
use mlx_sim::{Card, Choice, Options, Tap};

use crate::device_name::DeviceName;

/// The MSI-X vector that the tool uses for everything.
pub(crate) const VECTOR: u16 = 0;

/// A command that drives a card, written once for every HAL.
pub(crate) trait Job: Sized {
    fn run<H: SrIov>(self, hal: H, platform: &mut Platform) -> Result<()>;

    /// The host would not give up the card.
    fn unavailable(self, error: anyhow::Error) -> Result<()> {
        Err(error)
    }
}

/// Runs `job` on the card `name`, cabling a model to the TAP device `tap`.
pub(crate) fn run(name: DeviceName, tap: Option<&str>, job: impl Job) -> Result<()> {
    match name {
        DeviceName::Model(model) => {
            let card = model.card(Options::new());
            let tap = tap.map(|tap| {
                Tap::open(tap, &card).with_context(|| {
                    format!("cannot attach to the TAP device {tap} (root makes one with `ip tuntap add NAME mode tap user USER`)")
                })
            });
            job.run(card.hal(), &mut Platform::Model { tap: tap.transpose()?, card, interrupts_seen: 0 })
        }
        DeviceName::Pci(address) => match Vfio::open(address) {
            Ok(hal) => {
                let interrupt = hal.interrupt(VECTOR);
                job.run(hal, &mut Platform::Real { address, interrupt })
            }
            Err(error) => job.unavailable(error.into()),
        },
    }
}

/// What surrounds the HAL: the passing of time, interrupts, and a model's wire and verdict.
pub(crate) enum Platform {
    Model { card: Card, tap: Option<Tap>, interrupts_seen: u64 },
    Real { address: PciAddress, interrupt: Option<Interrupt> },
}

impl Platform {
    /// Sleeps for up to `timeout` of real time, and returns whether [`VECTOR`] has fired since the last
    /// call. A model gets the frames that wait on its TAP device.
    pub(crate) fn wait(&mut self, timeout: Duration) -> Result<bool> {
        match self {
            Self::Real { interrupt: Some(interrupt), .. } => Ok(interrupt.wait(timeout)? != 0),
            Self::Real { interrupt: None, .. } => {
                thread::sleep(timeout);
                Ok(false)
            }
            Self::Model { card, tap, interrupts_seen } => {
                let mut left = timeout;
                loop {
                    let start = Instant::now();
                    // The model does its work only when its clock is moved, so the sleep ends when some is due.
                    let fired = card.interrupts(VECTOR) != *interrupts_seen;
                    let sleep = if fired {
                        Duration::ZERO
                    } else {
                        card.next_work().map_or(left, |due| due.min(left))
                    };
                    match tap {
                        Some(tap) => drop(tap.pump(sleep).context("cannot read from the TAP device")?),
                        None => thread::sleep(sleep),
                    }
                    let slept = start.elapsed();
                    card.advance(slept);
                    left = left.saturating_sub(slept);
                    if left.is_zero() || tap.is_some() || card.interrupts(VECTOR) != *interrupts_seen {
                        break;
                    }
                }
                let seen_before = std::mem::replace(interrupts_seen, card.interrupts(VECTOR));
                Ok(*interrupts_seen != seen_before)
            }
        }
    }

    /// The error for a port that is set to InfiniBand, with what would mend that.
    pub(crate) fn not_ethernet(&self) -> anyhow::Error {
        const FAULT: &str = "the port is set to InfiniBand, and this needs Ethernet";
        match self {
            Self::Model { .. } => anyhow!("{FAULT}; choose another profile"),
            Self::Real { address, .. } => anyhow!(
                "{FAULT}; change it with `sudo mstconfig -d {address} set LINK_TYPE_P{}=ETH`, and reboot",
                address.function() + 1
            ),
        }
    }

    /// What a model does where cards may differ. A real card does not say.
    pub(crate) fn choices(&self) -> Option<Vec<Choice>> {
        let Self::Model { card, .. } = self else { return None };
        Some(card.choices())
    }

    /// A model's verdict on a driver that has closed it. A real card gives none.
    pub(crate) fn verdict(&self) -> Option<Result<()>> {
        let Self::Model { card, .. } = self else { return None };
        Some(audit(card))
    }
}

impl DelayNs for Platform {
    fn delay_ns(&mut self, nanoseconds: u32) {
        match self {
            Self::Model { card, .. } => card.delay().delay_ns(nanoseconds),
            Self::Real { .. } => Sleep.delay_ns(nanoseconds),
        }
    }
}

fn audit(card: &Card) -> Result<()> {
    let violations = card.violations();
    if let Some(first) = violations.first() {
        bail!("the model saw {} violations, first: {first}", violations.len());
    }
    let (objects, pages, memory) = (card.live_objects(), card.pages_held(), card.allocations());
    ensure!(objects.is_empty(), "the model still holds {objects:?}");
    ensure!(pages == 0, "the model's firmware still holds {pages} pages");
    ensure!(memory.is_empty(), "the driver did not free its memory: {memory:?}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use mlx_core::{Config, Device, Operation};
    use mlx_sim::Profile;

    use super::*;

    #[test]
    fn the_audit_notices_leftovers_and_violations() {
        let card = Card::new(Profile::Cx4Lx);
        let device = Device::open(card.hal(), Config::new()).wait(&mut card.delay()).unwrap();
        assert!(audit(&card).unwrap_err().to_string().contains("still holds"));
        let pool = device.create_pool(mlx_core::dma::PoolConfig::new(8)).unwrap();
        device.close().wait(&mut card.delay()).unwrap();
        assert!(audit(&card).unwrap_err().to_string().contains("did not free"));
        drop(pool);
        audit(&card).unwrap();
        // A doorbell on a page that was never allocated.
        card.write_bar(0x10_0040, &[0; 4]);
        assert!(audit(&card).unwrap_err().to_string().contains("violations"));
    }
}
