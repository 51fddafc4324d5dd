//! The results of each [`Call`](super::calls::Call), checked against what was asked.

use mlx_core::rdma::RemoteRegion;

use super::calls::OVERHEAD;
use super::files::{Attributes, Entry, Handle, Kind};
use super::rpc::Reply;
use super::xdr::Reader;
use super::{Cookie, Sequence, SessionId, attribute, operation, stability, status};
use crate::Error;

#[derive(Clone, Copy, Debug)]
pub(crate) struct ClientRecord {
    pub(crate) client: u64,
    pub(crate) number: u32,
    /// The server knew this incarnation already.
    pub(crate) is_confirmed: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Terms {
    pub(crate) session: SessionId,
    pub(crate) slots: u32,
    /// The most data in one READ or WRITE.
    pub(crate) most_bytes: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Written {
    pub(crate) bytes: u32,
    /// The server's write verifier, unless the data is on stable storage.
    pub(crate) cached_under: Option<u64>,
}

/// What is left of a COMPOUND's results.
#[derive(Clone, Debug)]
pub(crate) struct Results<'a> {
    reader: Reader<'a>,
    status: u32,
    left: u32,
    written: Option<RemoteRegion>,
}

impl<'a> Results<'a> {
    pub(crate) fn of(Reply { mut body, written, .. }: Reply<'a>) -> Result<Self, Error> {
        let (status, _tag, left) = (body.word()?, body.opaque()?, body.word()?);
        Ok(Self { reader: body, status, left, written })
    }

    /// The next operation's result, if it has succeeded.
    fn next(&mut self, operation: u32) -> Result<&mut Reader<'a>, Error> {
        const OTHER: Error = Error::Protocol("an NFS reply has other operations than its call");
        let Some(left) = self.left.checked_sub(1) else { return status::check(self.status).and(Err(OTHER)) };
        self.left = left;
        let answered = self.reader.word()?;
        status::check(self.reader.word()?)?;
        if answered != operation {
            return Err(OTHER);
        }
        if left == 0 {
            status::check(self.status)?;
        }
        Ok(&mut self.reader)
    }

    fn on_file(&mut self, operation: u32) -> Result<&mut Reader<'a>, Error> {
        self.next(operation::PUTFH)?;
        self.next(operation)
    }

    /// The highest slot that the server takes from now on.
    pub(crate) fn sequence(&mut self, asked: Sequence) -> Result<u32, Error> {
        let reader = self.next(operation::SEQUENCE)?;
        if (reader.fixed()?, reader.word()?, reader.word()?) != (asked.session, asked.number, asked.slot) {
            return Err(Error::Protocol("an NFS reply is for another session, slot or sequence number"));
        }
        // The flags tell of state and callbacks, of which this client has none.
        let (highest, _target, _flags) = (reader.word()?, reader.word()?, reader.word()?);
        Ok(highest)
    }

    pub(crate) fn exchange_id(mut self) -> Result<ClientRecord, Error> {
        let reader = self.next(operation::EXCHANGE_ID)?;
        Ok(ClientRecord {
            client: reader.hyper()?,
            number: reader.word()?,
            is_confirmed: reader.word()? >> 31 == 1,
        })
    }

    pub(crate) fn create_session(mut self) -> Result<Terms, Error> {
        let reader = self.next(operation::CREATE_SESSION)?;
        let (session, _number_flags_and_padding) = (reader.fixed()?, reader.fixed::<12>()?);
        let longest = reader.word()?.min(reader.word()?);
        let (_cached, _operations, slots) = (reader.word()?, reader.word()?, reader.word()?);
        match longest.saturating_sub(OVERHEAD).checked_ilog2() {
            Some(bits @ 9..) if slots > 0 => Ok(Terms { session, slots, most_bytes: 1 << bits }),
            _ => Err(Error::Protocol("the NFS session is too small to use")),
        }
    }

    pub(crate) fn reclaim_complete(mut self) -> Result<(), Error> {
        self.next(operation::RECLAIM_COMPLETE).map(drop)
    }

    pub(crate) fn destroy_session(mut self) -> Result<(), Error> {
        self.next(operation::DESTROY_SESSION).map(drop)
    }

    pub(crate) fn destroy_client(mut self) -> Result<(), Error> {
        self.next(operation::DESTROY_CLIENTID).map(drop)
    }

    fn handle(&mut self) -> Result<Handle, Error> {
        let bytes = heapless::Vec::from_slice(self.next(operation::GETFH)?.opaque()?);
        bytes.map(Handle).or(Err(Error::Protocol("an NFS file handle is longer than 128 bytes")))
    }

    pub(crate) fn look_up(mut self, from_root: bool, by_name: bool) -> Result<(Handle, Attributes), Error> {
        self.next(if from_root { operation::PUTROOTFH } else { operation::PUTFH })?;
        if by_name {
            self.next(operation::LOOKUP)?;
        }
        let handle = self.handle()?;
        let attributes = attributes(self.next(operation::GETATTR)?)?;
        Ok((handle, attributes.ok_or(Error::Protocol("an NFS file has no type or size"))?))
    }

    /// Gives `each` the entries, once all have been checked. Returns where the listing goes on, if it does.
    pub(crate) fn list(
        mut self,
        from: Cookie,
        each: &mut dyn FnMut(Entry<'_>),
    ) -> Result<Option<Cookie>, Error> {
        let reader = self.on_file(operation::READDIR)?;
        entries(reader.clone(), from, &mut |_| ())?;
        entries(reader.clone(), from, each)
    }

    pub(crate) fn create(mut self) -> Result<Handle, Error> {
        let reader = self.on_file(operation::OPEN)?;
        let _state_change_and_flags = (reader.fixed::<40>()?, reader.bitmap()?);
        match reader.word()? {
            0 => {}
            // No delegation, and why. Two of the reasons say more.
            3 => {
                if matches!(reader.word()?, 1 | 2) {
                    reader.flag()?;
                }
            }
            _ => return Err(Error::Protocol("the NFS server grants a delegation that was declined")),
        }
        let handle = self.handle()?;
        self.next(operation::CLOSE).map(|_| handle)
    }

    /// How many bytes are now in `data`, and whether the file ends there.
    pub(crate) fn read(mut self, data: RemoteRegion) -> Result<(u32, bool), Error> {
        let reader = self.on_file(operation::READ)?;
        let (at_end, bytes) = (reader.flag()?, reader.word()?);
        let written = self.written.unwrap_or(RemoteRegion { length: 0, ..data });
        // Some servers count the padding.
        let counts = u64::from(bytes)..=u64::from(bytes).next_multiple_of(4);
        if u64::from(bytes) > data.length || !counts.contains(&written.length) {
            Err(Error::Protocol("an NFS READ has another length than was asked for or written"))
        } else if bytes > 0 && (written.key, written.address) != (data.key, data.address) {
            Err(Error::Protocol("an NFS READ was written to another chunk"))
        } else if bytes == 0 && !at_end {
            Err(Error::Protocol("an NFS READ gives nothing before the file's end"))
        } else {
            Ok((bytes, at_end))
        }
    }

    pub(crate) fn write(mut self, asked: u64, stable: bool) -> Result<Written, Error> {
        let reader = self.on_file(operation::WRITE)?;
        let (bytes, how, verifier) = (reader.word()?, reader.word()?, reader.hyper()?);
        if !(1..=asked).contains(&bytes.into()) {
            return Err(Error::Protocol("an NFS WRITE took nothing, or more than it was given"));
        }
        match how {
            stability::FILE_SYNC => Ok(Written { bytes, cached_under: None }),
            stability::UNSTABLE | stability::DATA_SYNC if !stable => {
                Ok(Written { bytes, cached_under: Some(verifier) })
            }
            _ => Err(Error::Protocol("an NFS WRITE is less stable than was asked")),
        }
    }

    /// The server's write verifier.
    pub(crate) fn commit(mut self) -> Result<u64, Error> {
        self.on_file(operation::COMMIT)?.hyper()
    }
}

fn attributes(reader: &mut Reader<'_>) -> Result<Option<Attributes>, Error> {
    const WANTED: u32 = attribute::TYPE | attribute::SIZE;
    let ((present, has_more), mut values) = (reader.bitmap()?, Reader(reader.opaque()?));
    if has_more || present & !(WANTED | attribute::READ_ERROR) != 0 {
        return Err(Error::Protocol("an NFS reply has attributes that were not asked for"));
    }
    if present & WANTED != WANTED {
        return Ok(None);
    }
    let kind = match values.word()? {
        1 => Kind::File,
        2 => Kind::Directory,
        5 => Kind::Link,
        _ => Kind::Other,
    };
    Ok(Some(Attributes { kind, bytes: values.hyper()? }))
}

fn entries(
    mut reader: Reader<'_>,
    from: Cookie,
    each: &mut dyn FnMut(Entry<'_>),
) -> Result<Option<Cookie>, Error> {
    let mut next = Cookie { verifier: reader.hyper()?, ..from };
    while reader.flag()? {
        next.position = reader.hyper()?;
        let name = reader.opaque()?;
        if matches!(name, b"" | b"." | b"..") || name.iter().any(|byte| matches!(byte, b'/' | 0)) {
            return Err(Error::Protocol("an NFS directory has a name that no file can have"));
        }
        each(Entry { name, attributes: attributes(&mut reader)? });
    }
    match reader.flag()? {
        true => Ok(None),
        false if next.position != from.position && next.position != 0 => Ok(Some(next)),
        false => Err(Error::Protocol("an NFS listing does not get on")),
    }
}
