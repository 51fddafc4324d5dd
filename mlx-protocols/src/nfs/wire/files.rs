//! What a server tells of its files.

/// A server's name for a file or a directory. It outlasts connections, and restarts of the server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handle(pub(crate) heapless::Vec<u8, 128>);

/// What a name stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A symbolic link. The client follows none.
    Link,
    /// A device, a socket or a pipe.
    Other,
}

/// A file as it was when the server was asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attributes {
    /// What it is.
    pub kind: Kind,
    /// Its size.
    pub bytes: u64,
}

/// A name in a directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry<'a> {
    /// It is not empty, `.` or `..`, and has no slash or NUL. It may have any other bytes.
    pub name: &'a [u8],
    /// `None` if the server could not read them.
    pub attributes: Option<Attributes>,
}
