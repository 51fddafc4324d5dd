//! The files that have writes in the server's cache, and the write verifier under which it took them.

use super::Handle;
use crate::Error;

const MOST_FILES: usize = 8;

#[derive(Debug)]
struct File {
    handle: Handle,
    /// `None` once two writes have had different ones.
    verifier: Option<u64>,
    last_write: u64,
}

#[derive(Debug, Default)]
pub(super) struct Uncommitted {
    files: heapless::Vec<File, MOST_FILES>,
    /// How many cached writes have ended.
    pub(super) writes: u64,
}

impl Uncommitted {
    pub(super) fn has_room_for(&self, handle: &Handle) -> bool {
        !self.files.is_full() || self.files.iter().any(|file| file.handle == *handle)
    }

    /// Returns `false` if there is no room to remember it.
    pub(super) fn add(&mut self, handle: &Handle, verifier: u64) -> bool {
        self.writes += 1;
        let Some(file) = self.files.iter_mut().find(|file| file.handle == *handle) else {
            let file = File { handle: handle.clone(), verifier: Some(verifier), last_write: self.writes };
            return self.files.push(file).is_ok();
        };
        (file.verifier, file.last_write) = (file.verifier.filter(|&first| first == verifier), self.writes);
        true
    }

    /// Judges a COMMIT that was sent when `writes` had ended.
    pub(super) fn commit(&mut self, handle: &Handle, verifier: u64, writes: u64) -> Result<(), Error> {
        let is_lost = self.files.iter().any(|file| file.handle == *handle && file.verifier != Some(verifier));
        self.files.retain(|file| file.handle != *handle || (!is_lost && file.last_write > writes));
        if is_lost { Err(Error::Unflushed) } else { Ok(()) }
    }
}
