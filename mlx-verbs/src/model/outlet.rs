//! The frames that a modelled card sends to other processes. On a socket, each follows its length.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::ffi::c_int;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

use mlx_sim::Wire;
use rustix::io::Errno;
use rustix::net::{SendFlags, send};

use super::folder::{Folder, Station};
use crate::lock::lock;
use crate::thread::Bell;

/// Beyond this, frames for a peer that does not read are lost. Only UC and UD can send that much unacknowledged.
const MOST_WAITING: usize = 64 << 20;

pub(super) struct Outlet {
    pub(super) folder: Folder,
    pub(super) own: Station,
    /// Wakes the card's thread.
    pub(super) bell: Bell,
    links: Mutex<HashMap<Station, Link>>,
}

struct Link {
    socket: Arc<OwnedFd>,
    waiting: VecDeque<u8>,
    /// The socket was full, so `waiting` may start within a frame.
    is_blocked: bool,
}

impl Link {
    fn write(&mut self) -> Result<(), Errno> {
        while let (bytes @ [_, ..], _) = self.waiting.as_slices() {
            let count = send(&self.socket, bytes, SendFlags::NOSIGNAL)?;
            self.waiting.drain(..count);
            self.is_blocked = !self.waiting.is_empty();
        }
        Ok(())
    }

    fn has_unread(&self) -> bool {
        let mut bytes: c_int = 0;
        // SAFETY: the request writes one `int`.
        unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
        bytes != 0
    }
}

impl Outlet {
    pub(super) fn new(folder: Folder, own: Station, bell: Bell) -> Self {
        Self { folder, own, bell, links: Mutex::default() }
    }

    /// Whether a peer is yet to read what it has been sent.
    pub(super) fn is_ahead(&self) -> bool {
        lock(&self.links).values().any(Link::has_unread)
    }

    /// The sockets that are full.
    pub(super) fn blocked(&self) -> Vec<Arc<OwnedFd>> {
        lock(&self.links).values().filter(|link| link.is_blocked).map(|link| link.socket.clone()).collect()
    }
}

impl Wire for Outlet {
    fn transmit(&self, frame: &[u8]) {
        let mut links = lock(&self.links);
        for station in
            self.own.destination(frame).map_or_else(|| self.folder.others(self.own), |one| vec![one])
        {
            let link = match links.entry(station) {
                Entry::Occupied(link) => link.into_mut(),
                Entry::Vacant(place) => {
                    let Ok(socket) = self.folder.connect(station) else { continue };
                    place.insert(Link { socket: socket.into(), waiting: VecDeque::new(), is_blocked: false })
                }
            };
            if link.waiting.len() < MOST_WAITING {
                link.waiting.extend((frame.len() as u16).to_le_bytes());
                link.waiting.extend(frame);
            }
        }
    }

    fn flush(&self) {
        lock(&self.links).retain(|&station, link| {
            let (was_blocked, mut outcome) = (link.is_blocked, link.write());
            // Another process may have that address by now.
            if outcome.is_err_and(|error| error != Errno::AGAIN)
                && !link.is_blocked
                && let Ok(socket) = self.folder.connect(station)
            {
                link.socket = socket.into();
                outcome = link.write();
            }
            link.is_blocked = outcome == Err(Errno::AGAIN);
            if link.is_blocked && !was_blocked {
                self.bell.ring();
            }
            outcome.is_ok() || link.is_blocked
        });
    }
}
