//! MSI-X vectors, or the INTx pin, as file descriptors.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mlx_core::regs::init::offset::CLEAR_INTERRUPT;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;

use crate::error::failed_to;
use crate::group::lock;
use crate::{OpenError, ioctl};

/// One MSI-X vector, or the INTx pin on a host that has no MSI. It is a non-blocking eventfd that is readable
/// from when the vector fires until [`take`](Self::take), so it fits epoll and async runtimes. Clones share it.
#[derive(Clone, Debug)]
pub struct Interrupt(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    eventfd: OwnedFd,
    /// For the pin alone, and only while the function is open.
    pin: Mutex<Option<Pin>>,
}

#[derive(Debug)]
struct Pin {
    device: File,
    /// Where BAR 0 is in that file.
    registers: u64,
}

/// Sets up to `wanted` vectors up. `registers` is where BAR 0 is in the device's file.
pub(crate) fn set_up(device: &File, registers: u64, wanted: u16) -> Result<Vec<Interrupt>, OpenError> {
    let count = ioctl::msix_vectors(device).map_err(failed_to("count the MSI-X vectors"))?.min(wanted.into());
    let mut interrupts: Vec<_> = (0..count)
        .map(|_| Interrupt::new())
        .collect::<Result<_, _>>()
        .map_err(failed_to("make an eventfd"))?;
    let eventfds: Vec<_> = interrupts.iter().map(AsRawFd::as_raw_fd).collect();
    let Some(&first) = eventfds.first() else { return Ok(interrupts) };
    match ioctl::set_msix(device, &eventfds) {
        Ok(()) => {}
        // Any error but a shortage of vectors says that the host has none to give.
        Err(error) if error != Errno::NOSPC => {
            ioctl::set_pin(device, first).map_err(failed_to("set up MSI-X, or the INTx pin in its place"))?;
            let device = device.try_clone().map_err(failed_to("set up the INTx pin"))?;
            interrupts.truncate(1);
            *lock(&interrupts[0].0.pin) = Some(Pin { device, registers });
        }
        Err(error) => return Err(failed_to("set up that many MSI-X vectors")(error)),
    }
    Ok(interrupts)
}

impl Interrupt {
    pub(crate) fn new() -> io::Result<Self> {
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(Shared { eventfd, pin: Mutex::new(None) })))
    }

    /// Lets go of the function's file, which a handle must not keep open.
    pub(crate) fn detach(&self) {
        *lock(&self.0.pin) = None;
    }

    /// How often the vector has fired since this was last asked. It does not wait for one. It also lowers
    /// an INTx pin, which cannot fire again until then.
    pub fn take(&self) -> io::Result<u64> {
        let mut count = [0; 8];
        match rustix::io::read(self, &mut count) {
            Ok(_) => {}
            Err(Errno::AGAIN) => return Ok(0),
            Err(error) => return Err(error.into()),
        }
        if let Some(Pin { device, registers }) = &*lock(&self.0.pin) {
            // It fails only if the function decodes no memory, and then the pin just fires again.
            let _ = device.write_all_at(&1u32.to_be_bytes(), registers + CLEAR_INTERRUPT as u64);
            ioctl::unmask_pin(device)?;
        }
        Ok(u64::from_ne_bytes(count))
    }

    /// Sleeps until the vector has fired, a signal arrives or `timeout` passes; then as [`take`](Self::take).
    pub fn wait(&self, timeout: Duration) -> io::Result<u64> {
        match poll(&mut [PollFd::new(self, PollFlags::IN)], Timespec::try_from(timeout).ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => self.take(),
            Err(error) => Err(error.into()),
        }
    }
}

impl AsFd for Interrupt {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.eventfd.as_fd()
    }
}

impl AsRawFd for Interrupt {
    fn as_raw_fd(&self) -> RawFd {
        self.0.eventfd.as_raw_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn firings_add_up_until_they_are_taken() {
        let interrupt = Interrupt::new().unwrap();
        assert_eq!(interrupt.wait(Duration::from_millis(1)).unwrap(), 0);
        for _ in 0..2 {
            rustix::io::write(interrupt.clone(), &1u64.to_ne_bytes()).unwrap();
        }
        assert_eq!(interrupt.wait(Duration::MAX).unwrap(), 2);
        assert_eq!(interrupt.take().unwrap(), 0);
    }
}
