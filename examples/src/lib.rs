//! What the examples in `src/bin` share. Each but `nfs-list` runs on a model unless it is given a PCI address:
//!
//! ```sh
//! cargo run --release -p mlx-examples --bin pktgen -- --seconds 1
//! ```

pub mod host;
pub mod rdma;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use embedded_hal::delay::DelayNs;
use mlx_core::hal::Hal;
use mlx_core::{Device, Operation};
use mlx_sim::Card;
use signal_hook::consts::{SIGINT, SIGTERM};

/// Tells the threads that move packets when to stop.
pub struct Stop(Arc<AtomicBool>);

impl Stop {
    /// One that Ctrl-C and SIGTERM request, so that the cards are closed in good order.
    pub fn on_signal() -> Result<Self> {
        let flag = Arc::<AtomicBool>::default();
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, Arc::clone(&flag))?;
        }
        Ok(Self(flag))
    }

    /// Whether it is time to stop. It is cheap enough to ask once a burst.
    #[inline]
    pub fn requested(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    /// Runs `work`, and stops the other threads when it ends.
    pub fn after<T>(&self, work: impl FnOnce() -> T) -> T {
        let result = work();
        self.0.store(true, Ordering::Relaxed);
        result
    }

    /// The control thread's job: does the devices' upkeep and prints their events, until it is time to stop.
    pub fn tend<H: Hal>(&self, devices: &mut [Device<H>], seconds: Option<u64>) {
        let start = Instant::now();
        self.after(|| {
            while !self.requested() && seconds.is_none_or(|limit| start.elapsed().as_secs() < limit) {
                for (port, device) in devices.iter_mut().enumerate() {
                    while let Some(event) = device.poll() {
                        eprintln!("port {port}: {event:?}");
                    }
                }
                thread::sleep(Duration::from_millis(5));
            }
        });
    }

    /// Waits up to half a minute for the link, since what is sent before then is lost.
    pub fn wait_for_link<H: Hal>(&self, device: &mut Device<H>, delay: &mut impl DelayNs) -> Result<()> {
        for _ in 0..300 {
            if device.link().wait(delay)?.up {
                return Ok(());
            }
            ensure!(!self.requested(), "interrupted while waiting for the link");
            delay.delay_ms(100);
        }
        bail!("the link of {} stays down: check the cable", device.info().mac)
    }
}

/// A modelled card, which is announced so that nobody takes its figures for a real card's.
pub fn model() -> Card {
    model_of(mlx_sim::Profile::Cx4Lx)
}

/// The same for another kind of card.
pub fn model_of(profile: mlx_sim::Profile) -> Card {
    println!("This is a model of {profile}: its speed says nothing about a real card.");
    Card::with_options(profile, mlx_sim::Options::new())
}

/// Fails if the model saw the driver do what would be undefined on a card.
pub fn check_model(card: &Card) -> Result<()> {
    card.violations().first().map_or(Ok(()), |violation| bail!("the model saw a violation: {violation}"))
}

#[cfg(doctest)]
mod manual;
