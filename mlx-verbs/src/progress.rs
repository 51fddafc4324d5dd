//! The thread that does what the kernel would: it turns interrupts into events, and serves ARP and the CM.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use mlx_core::{Event, Operation};
use mlx_hal_linux::{Interrupt, Sleep};
use rustix::event::{PollFd, PollFlags};

use crate::adapter::{Adapter, Driver};
use crate::boundary::{Result, guarded, say};
use crate::cm;
use crate::thread::{self, Bell};

/// The CM has no timer of its own, and a firmware that fails raises no interrupt.
const TICK: Duration = Duration::from_millis(100);

/// What the card's interrupts come by.
pub(crate) enum Alarm {
    Vector(Interrupt),
    Bell(Arc<Bell>),
}

impl Alarm {
    fn wait(&self, timeout: Duration) {
        let descriptor = match self {
            Self::Vector(vector) => vector.as_fd(),
            Self::Bell(bell) => bell.as_fd(),
        };
        thread::wait(&mut [PollFd::from_borrowed_fd(descriptor, PollFlags::IN)], timeout);
        match self {
            // If it cannot be read, the card is gone, which the next turn finds.
            Self::Vector(vector) => _ = vector.take(),
            Self::Bell(bell) => bell.silence(),
        }
    }
}

pub(crate) fn start(adapter: &'static Adapter, alarm: Alarm) -> io::Result<()> {
    thread::spawn("mlx-progress", move || {
        loop {
            let timeout = guarded(|| turn(adapter, &mut *adapter.driver()?));
            alarm.wait(timeout.unwrap_or(TICK));
        }
    })
}

/// Does what is due, and returns how long the next turn can wait for an interrupt.
fn turn(adapter: &'static Adapter, driver: &mut Driver) -> Result<Duration> {
    for events in &mut driver.event_queues {
        std::iter::from_fn(|| events.poll()).for_each(|queue| driver.registry.tell_of_completion(queue));
    }
    while let Some(event) = driver.device.poll() {
        match event {
            Event::DeviceFailed(error) => {
                say(format_args!("the device has failed: {error}"));
                driver.ids.tell_of_removal();
            }
            // The port's address may have changed.
            Event::PortChanged(_) if adapter.network.is_none() => driver.address = None,
            _ => {}
        }
        driver.registry.tell_of(event);
    }
    driver.registry.tell_of_last_receives(&mut driver.device);
    let served =
        driver.management.as_mut().map_or(Ok(()), |it| it.serve(&mut driver.device).wait(&mut Sleep));
    cm::take_events(adapter, driver);

    let mut has_work = driver.device.arm();
    has_work |= driver.management.as_mut().map_or(Ok(false), |it| it.arm())?;
    for events in &mut driver.event_queues {
        has_work |= events.arm()?;
    }
    served?;
    Ok(if has_work { Duration::from_micros(20) } else { TICK })
}
