//! What is asked of a disk, and what comes of it.

use mlx_core::rdma::Buffer;

use crate::Error;

/// The kind of an I/O.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Fills the buffer.
    Read,
    /// May end while the data is only in the disk's cache.
    Write,
    /// Ends once the data is on the medium (FUA).
    DurableWrite,
    /// Ends once every write that had ended before it is on the medium.
    Flush,
}

/// One request to a [`Disk`](super::Disk). Its buffer's length is a whole number of blocks.
#[derive(Debug)]
#[must_use]
pub struct Io {
    pub(super) action: Action,
    pub(super) block: u64,
    pub(super) id: u64,
    /// The buffer, for whoever is refused.
    pub buffer: Option<Buffer>,
}

impl Io {
    /// Fills `buffer`, from that block on.
    #[inline]
    pub fn read(block: u64, buffer: Buffer) -> Self {
        Self { action: Action::Read, block, id: 0, buffer: Some(buffer) }
    }

    /// Writes `buffer` there, and ends once it is on the medium.
    #[inline]
    pub fn write(block: u64, buffer: Buffer) -> Self {
        Self { action: Action::DurableWrite, ..Self::read(block, buffer) }
    }

    /// The same, but may end in the disk's cache. It is safe only once a later [`flush`](Self::flush) has succeeded.
    #[inline]
    pub fn write_cached(block: u64, buffer: Buffer) -> Self {
        Self { action: Action::Write, ..Self::read(block, buffer) }
    }

    /// Puts every write that has ended on the medium. It fails with [`Error::Unflushed`] if one may have been lost.
    pub fn flush() -> Self {
        Self { action: Action::Flush, block: 0, id: 0, buffer: None }
    }

    /// The number that its end carries. The default is 0.
    #[inline]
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
    /// Its buffer, which the peer no longer reaches. A card that failed for good keeps it.
    pub buffer: Option<Buffer>,
}

impl Done {
    /// The buffer of a read or write that has succeeded.
    pub fn into_buffer(self) -> Result<Buffer, Error> {
        self.result?;
        self.buffer.ok_or(Error::Invalid("a flush has no buffer"))
    }
}
