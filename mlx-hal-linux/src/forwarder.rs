//! A thread that turns interrupts into wake-ups, for an executor that cannot watch a file descriptor.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::thread::{self, JoinHandle};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;

use crate::Interrupt;

/// Calls a function whenever one of some vectors fires, and otherwise every second, since firmware's failure raises
/// no interrupt. Dropping it ends its thread.
#[derive(Debug)]
#[must_use]
pub struct Forwarder {
    stop: OwnedFd,
    thread: Option<JoinHandle<()>>,
}

impl Forwarder {
    /// `wake` is typically that of an `mlx_core::interrupt::Interrupt`.
    pub fn new(
        vectors: impl IntoIterator<Item = Interrupt>,
        wake: impl Fn() + Send + 'static,
    ) -> io::Result<Self> {
        let (vectors, stop) = (Vec::from_iter(vectors), eventfd(0, EventfdFlags::CLOEXEC)?);
        let stopped = stop.try_clone()?;
        let forward = move || {
            let files = [stopped.as_fd()].into_iter().chain(vectors.iter().map(AsFd::as_fd));
            let mut files = Vec::from_iter(files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN)));
            loop {
                let polled = poll(&mut files, Some(&Timespec { tv_sec: 1, tv_nsec: 0 }));
                if !files[0].revents().is_empty() {
                    return;
                }
                let taken = vectors.iter().try_for_each(|vector| vector.take().map(drop));
                wake();
                // Sleepers must still be woken, and a failure that lasts must not take a whole core.
                if taken.is_err() || polled.is_err_and(|error| error != Errno::INTR) {
                    thread::sleep(std::time::Duration::from_millis(1));
                }
            }
        };
        Ok(Self { stop, thread: Some(thread::Builder::new().name("mlx-interrupts".into()).spawn(forward)?) })
    }
}

impl Drop for Forwarder {
    fn drop(&mut self) {
        if rustix::io::write(&self.stop, &1u64.to_ne_bytes()).is_ok() {
            let _ = self.thread.take().map(JoinHandle::join);
        }
    }
}

#[test]
fn each_vector_wakes_and_is_taken_until_the_forwarder_is_dropped() {
    let (vectors, (woken, wakes)) = ([(); 2].map(|()| Interrupt::new().unwrap()), std::sync::mpsc::channel());
    let forwarder = Forwarder::new(vectors.clone(), move || woken.send(()).unwrap()).unwrap();
    for vector in &vectors {
        rustix::io::write(vector, &1u64.to_ne_bytes()).unwrap();
        let is_taken =
            || poll(&mut [PollFd::new(vector, PollFlags::IN)], Some(&Timespec::default())) == Ok(0);
        assert!(
            (0..10).any(|_| wakes.recv_timeout(std::time::Duration::from_secs(60)).is_ok() && is_taken())
        );
    }
    drop(forwarder);
    wakes.try_iter().for_each(drop);
    assert_eq!(wakes.try_recv(), Err(std::sync::mpsc::TryRecvError::Disconnected));
}
