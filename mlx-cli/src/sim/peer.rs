//! Wires whose far end is always up: two Unix datagram sockets, for a peer that should need no root, and a switch.

use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{fs, io, thread};

use anyhow::{Context, Result};
use mlx_sim::{Card, Wire};

/// A socket queues only a few datagrams, so a burst must wait for the peer; but QEMU is waiting too.
const SEND_PATIENCE: Duration = Duration::from_millis(20);
const LARGEST_DATAGRAM: usize = 1 << 16;

struct Cable {
    socket: UnixDatagram,
    peer: PathBuf,
}

impl Wire for Cable {
    fn transmit(&self, frame: &[u8]) {
        // As on any cable, a frame is lost if nobody takes it.
        let _ = self.socket.send_to(frame, &self.peer);
    }
}

/// With the frames on their way.
struct SwitchTo(Card, Mutex<Vec<Vec<u8>>>);

impl Wire for SwitchTo {
    fn transmit(&self, frame: &[u8]) {
        self.1.lock().unwrap_or_else(PoisonError::into_inner).push(frame.into());
    }

    fn flush(&self) {
        let frames = std::mem::take(&mut *self.1.lock().unwrap_or_else(PoisonError::into_inner));
        frames.iter().for_each(|frame| self.0.receive(frame));
    }
}

pub(super) fn switch_between(one: &Card, other: &Card) {
    one.plug(Arc::new(SwitchTo(other.clone(), Mutex::default())));
    other.plug(Arc::new(SwitchTo(one.clone(), Mutex::default())));
}

/// The card's own socket file, which is removed on drop.
pub(super) struct Peer(PathBuf);

impl Peer {
    pub(super) fn plug(peer: &Path, card: &Card) -> Result<Self> {
        let mut path = peer.as_os_str().to_owned();
        path.push(".card");
        let socket = UnixDatagram::bind(&path)
            .with_context(|| format!("cannot make the socket {}", path.display()))?;
        let bound = Self(path.into());
        socket.set_write_timeout(Some(SEND_PATIENCE))?;
        let cable = Arc::new(Cable { socket, peer: peer.to_owned() });
        card.plug(cable.clone());

        let card = card.clone();
        thread::spawn(move || {
            let mut frame = vec![0; LARGEST_DATAGRAM];
            loop {
                match cable.socket.recv(&mut frame) {
                    Ok(length) => card.receive(&frame[..length]),
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Err(error) => break crate::output::note(format_args!("the peer's cable broke: {error}")),
                }
            }
        });
        Ok(bound)
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // Somebody else may have removed it.
        let _ = fs::remove_file(&self.0);
    }
}
