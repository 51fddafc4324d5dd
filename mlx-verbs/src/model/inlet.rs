//! The frames that other processes send to a modelled card.

use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use super::folder::is_own;

/// It holds the longest frame that a length can announce.
const BUFFER: usize = 128 << 10;

pub(super) struct Inlet {
    listener: UnixListener,
    /// Each with the bytes of a frame that is yet to end.
    peers: Vec<(UnixStream, Vec<u8>)>,
}

impl Inlet {
    pub(super) fn new(listener: UnixListener) -> Self {
        Self { listener, peers: Vec::new() }
    }

    /// The listener's, and then each peer's.
    pub(super) fn descriptors(&self) -> impl Iterator<Item = PollFd<'_>> {
        let all = [self.listener.as_fd()].into_iter().chain(self.peers.iter().map(|peer| peer.0.as_fd()));
        all.map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN))
    }

    /// Reads once from each of the `descriptors` that is `ready`.
    pub(super) fn receive(&mut self, mut ready: impl Iterator<Item = bool>, mut deliver: impl FnMut(&[u8])) {
        let has_caller = ready.next() == Some(true);
        self.peers.retain_mut(|(socket, bytes)| {
            if ready.next() != Some(true) {
                return true;
            }
            let outcome = recv(&*socket, spare_capacity(bytes), RecvFlags::DONTWAIT);
            let mut rest = &bytes[..];
            while let Some((&length, after)) = rest.split_first_chunk()
                && let Some((frame, next)) = after.split_at_checked(u16::from_le_bytes(length).into())
            {
                deliver(frame);
                rest = next;
            }
            bytes.drain(..bytes.len() - rest.len());
            matches!(outcome, Ok((1.., _)) | Err(Errno::AGAIN))
        });
        if has_caller {
            let callers = self.listener.incoming().map_while(Result::ok).filter(|socket| is_own(socket));
            self.peers.extend(callers.map(|socket| (socket, Vec::with_capacity(BUFFER))));
        }
    }
}
