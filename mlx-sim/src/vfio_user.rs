//! Serves modelled cards to a virtual machine over the vfio-user protocol.
//!
//! QEMU 10.1 or later attaches one with
//! `-device '{"driver":"vfio-user-pci","socket":{"type":"unix","path":"card.sock"}}'`. The machine's
//! memory must be a shared file, such as `-object memory-backend-memfd,share=on`.
//!
//! ```no_run
//! use mlx_sim::{Card, vfio_user::Server};
//!
//! let card = Card::new("cx4lx".parse()?);
//! let mut server = Server::new();
//! server.listen("card.sock", card.clone())?;
//! while server.serve(std::time::Duration::from_millis(10))? {}
//! assert!(card.violations().is_empty());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod memory;
mod message;
mod session;
#[cfg(test)]
mod tests;

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use self::session::Session;
use crate::Card;

/// A listening socket, whose file is removed on drop.
struct Listener {
    socket: UnixListener,
    path: PathBuf,
}

impl Drop for Listener {
    fn drop(&mut self) {
        // Somebody else may have removed it.
        let _ = fs::remove_file(&self.path);
    }
}

enum Client {
    Awaited(Listener),
    Connected(Session),
    Gone,
}

impl Client {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::Awaited(listener) => Some(listener.socket.as_fd()),
            Self::Connected(session) => Some(session.as_fd()),
            Self::Gone => None,
        }
    }

    /// Handles whatever made the descriptor readable.
    fn attend(&mut self, card: &Card) -> io::Result<()> {
        match self {
            Self::Awaited(listener) => {
                *self = Self::Connected(Session::new(listener.socket.accept()?.0, card)?)
            }
            Self::Connected(session) => match session.answer(card) {
                Err(error) if is_hang_up(&error) => *self = Self::Gone,
                result => result?,
            },
            Self::Gone => {}
        }
        Ok(())
    }
}

fn is_hang_up(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

/// Lets `elapsed` pass from one piece of work to the next, but gives up on what is left after a few.
///
/// Retries after RNR NAKs can take the model longer than the time that they stand for. To make all of that up would
/// take longer each time, and the client would never be answered again.
fn catch_up(
    mut elapsed: Duration,
    next_work: impl Fn() -> Option<Duration>,
    mut advance: impl FnMut(Duration),
) {
    const MOST_STEPS: usize = 32;
    const SHORTEST_STEP: Duration = Duration::from_micros(250);
    for _ in 0..MOST_STEPS {
        let step = next_work().map_or(elapsed, |due| due.max(SHORTEST_STEP).min(elapsed));
        advance(step);
        elapsed -= step;
        if elapsed.is_zero() {
            break;
        }
    }
}

/// Serves each of its cards to one client. Their clocks follow real time, unless they have more work than fits in it.
pub struct Server {
    cards: Vec<(Card, Client)>,
    advanced_to: Instant,
}

impl Default for Server {
    fn default() -> Self {
        Self::new()
    }
}

impl Server {
    /// A server with no cards yet.
    pub fn new() -> Self {
        Self { cards: Vec::new(), advanced_to: Instant::now() }
    }

    /// Offers `card` on a new Unix socket. Nothing may exist at `path`; the socket goes once its client has come.
    pub fn listen(&mut self, path: impl Into<PathBuf>, card: Card) -> io::Result<()> {
        let path = path.into();
        self.cards.push((card, Client::Awaited(Listener { socket: UnixListener::bind(&path)?, path })));
        Ok(())
    }

    /// Waits at most `timeout` for a message or for a card's own work, and handles it. Returns `false` once
    /// every client has come and gone. Call it again promptly: QEMU waits only 5 s for an answer.
    pub fn serve(&mut self, timeout: Duration) -> io::Result<bool> {
        let timeout = self.next_work().map_or(timeout, |due| due.min(timeout));
        let (indices, mut descriptors): (Vec<_>, Vec<_>) = (self.cards.iter().enumerate())
            .filter_map(|(index, (_, client))| Some((index, client.descriptor()?)))
            .map(|(index, descriptor)| (index, PollFd::from_borrowed_fd(descriptor, PollFlags::IN)))
            .unzip();
        if indices.is_empty() {
            return Ok(false);
        }
        match poll(&mut descriptors, Timespec::try_from(timeout).ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let ready: Vec<_> = descriptors.iter().map(|descriptor| !descriptor.revents().is_empty()).collect();

        let now = Instant::now();
        let elapsed = now - std::mem::replace(&mut self.advanced_to, now);
        catch_up(
            elapsed,
            || self.next_work(),
            |step| self.cards.iter().for_each(|(card, _)| card.advance(step)),
        );
        for (index, _) in indices.into_iter().zip(ready).filter(|(_, ready)| *ready) {
            let (card, client) = &mut self.cards[index];
            client.attend(card)?;
        }
        Ok(true)
    }

    fn next_work(&self) -> Option<Duration> {
        self.cards.iter().filter_map(|(card, _)| card.next_work()).min()
    }
}
