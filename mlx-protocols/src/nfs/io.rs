//! What is asked of a file, and what comes of it.

use mlx_core::rdma::Buffer;

use super::Handle;
use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Read,
    Write { stable: bool },
    Commit,
}

/// One request to a [`Client`](super::Client), at any offset and of any length.
#[derive(Debug)]
#[must_use]
pub struct Io<'a> {
    pub(super) action: Action,
    pub(super) file: &'a Handle,
    pub(super) offset: u64,
    pub(super) id: u64,
    /// The buffer, for whoever is refused.
    pub buffer: Option<Buffer>,
}

impl<'a> Io<'a> {
    /// Fills `buffer` from that offset. It comes back shorter only if the file has ended.
    pub fn read(file: &'a Handle, offset: u64, buffer: Buffer) -> Self {
        Self { action: Action::Read, file, offset, id: 0, buffer: Some(buffer) }
    }

    /// Writes all of `buffer` there, and ends once it is on stable storage.
    pub fn write(file: &'a Handle, offset: u64, buffer: Buffer) -> Self {
        Self { action: Action::Write { stable: true }, ..Self::read(file, offset, buffer) }
    }

    /// The same, but may end in the server's cache. It is safe only once a later [`commit`](Self::commit) has succeeded.
    pub fn write_cached(file: &'a Handle, offset: u64, buffer: Buffer) -> Self {
        Self { action: Action::Write { stable: false }, ..Self::read(file, offset, buffer) }
    }

    /// Puts every write to the file that has ended on stable storage.
    ///
    /// It fails with [`Error::Unflushed`] if the server's write verifier has changed, as at a restart. Then repeat each
    /// cached write to the file that has ended by now, and that no successful commit has covered.
    pub fn commit(file: &'a Handle) -> Self {
        Self { action: Action::Commit, file, offset: 0, id: 0, buffer: None }
    }

    /// The number that its end carries. The default is 0.
    pub fn id(mut self, id: u64) -> Self {
        self.id = id;
        self
    }
}

/// The end of an [`Io`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Done {
    /// The number that it was given.
    pub id: u64,
    /// Whether it succeeded. A write that failed may have been carried out in part or whole.
    pub result: Result<(), Error>,
    /// Its buffer, which the server no longer reaches. A card that failed for good keeps it.
    pub buffer: Option<Buffer>,
}

impl Done {
    /// The buffer of a read or write that has succeeded.
    pub fn into_buffer(self) -> Result<Buffer, Error> {
        self.result?;
        self.buffer.ok_or(Error::Invalid("a commit has no buffer"))
    }
}
