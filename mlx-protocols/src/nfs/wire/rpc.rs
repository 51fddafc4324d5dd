//! RPC-over-RDMA version 1 (RFC 8166), its private data (RFC 8797), and ONC RPC (RFC 5531).

use mlx_core::rdma::RemoteRegion;

use super::status;
use super::xdr::{Reader, Writer};
use crate::Error;

/// The size of our receives, and so of the longest reply.
pub(crate) const RECEIVE_BYTES: usize = 4096;
/// What either side may send if the other has told nothing, and the unit in which they tell.
const LEAST_INLINE: usize = 1024;
const MAGIC: [u8; 4] = [0xf6, 0xab, 0x0e, 0x18];

const TRANSPORT_VERSION: u32 = 1;
const RDMA_MSG: u32 = 0;
const RDMA_ERROR: u32 = 4;
const CALL: u32 = 0;
const REPLY: u32 = 1;
const RPC_VERSION: u32 = 2;
const NFS_PROGRAM: u32 = 100_003;
const NFS_VERSION: u32 = 4;
const COMPOUND: u32 = 1;
pub(super) const AUTH_NONE: u32 = 0;
const AUTH_SYS: u32 = 1;

/// It does not offer remote invalidation: a key is recalled in any case, and may serve several calls.
pub(crate) const PRIVATE_DATA: [u8; 8] = {
    let [a, b, c, d] = MAGIC;
    [a, b, c, d, 1, 0, 0, (RECEIVE_BYTES / LEAST_INLINE - 1) as u8]
};

/// The longest reply that the server, by its private data, can send us.
pub(crate) fn longest_reply(private_data: &[u8]) -> usize {
    match private_data.split_first_chunk() {
        Some((&MAGIC, &[1, _, sends, ..])) => RECEIVE_BYTES.min((usize::from(sends) + 1) * LEAST_INLINE),
        _ => LEAST_INLINE,
    }
}

/// Memory that a call opens to the server.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Chunk {
    None,
    /// It reads the call's last item from there.
    Read(RemoteRegion),
    /// It writes the reply's data there.
    Write(RemoteRegion),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub(crate) xid: u32,
    pub(crate) credits: u32,
    pub(crate) user: u32,
    pub(crate) group: u32,
}

impl Header {
    /// Writes a call of COMPOUND, whose arguments are `body`'s.
    pub(crate) fn encode(self, chunk: Chunk, writer: &mut Writer, body: impl FnOnce(&mut Writer)) {
        let segment = |writer: &mut Writer, region: RemoteRegion| {
            writer.words(&[region.key, region.length as u32]).hyper(region.address);
        };
        writer.words(&[self.xid, TRANSPORT_VERSION, self.credits, RDMA_MSG]);
        let read_position = writer.position() + 4;
        if let Chunk::Read(region) = chunk {
            segment(writer.words(&[1, 0]), region);
        }
        writer.words(&[0]);
        if let Chunk::Write(region) = chunk {
            segment(writer.words(&[1, 1]), region);
        }
        // The end of the write list, and no reply chunk.
        let start = writer.words(&[0, 0]).position();

        writer.words(&[self.xid, CALL, RPC_VERSION, NFS_PROGRAM, NFS_VERSION, COMPOUND]);
        // A stamp, the machine's name, the ids, and no further groups.
        writer.words(&[AUTH_SYS, 24, 0]).opaque(b"mlx").words(&[self.user, self.group, 0]);
        body(writer.words(&[AUTH_NONE, 0]));
        if let Chunk::Read(_) = chunk {
            writer.set_word(read_position, (writer.position() - start) as u32);
        }
    }
}

#[derive(Debug)]
pub(crate) struct Reply<'a> {
    pub(crate) xid: u32,
    pub(crate) credits: u32,
    /// What the server says that it has filled of the write chunk.
    pub(crate) written: Option<RemoteRegion>,
    pub(crate) body: Reader<'a>,
}

impl<'a> Reply<'a> {
    pub(crate) fn parse(message: &'a [u8]) -> Result<Self, Error> {
        const CHUNK: Error = Error::Protocol("an RPC reply has a chunk that was not offered");
        let refusal = |meaning, code| Err(Error::Status { meaning, code });
        let mut reader = Reader(message);
        let (xid, version, credits) = (reader.word()?, reader.word()?, reader.word()?);
        match (version, reader.word()?) {
            (TRANSPORT_VERSION, RDMA_MSG) => {}
            (_, RDMA_ERROR) => {
                return refusal("the server refuses the RPC-over-RDMA header", status::BAD_XDR);
            }
            _ => return Err(Error::Protocol("an RPC-over-RDMA message has a wrong version or type")),
        }
        if reader.flag()? {
            return Err(CHUNK);
        }
        let mut written = None;
        if reader.flag()? {
            // An unused chunk may come back with no segment.
            if reader.flag().or(Err(CHUNK))? {
                let (key, length) = (reader.word()?, reader.word()?.into());
                written = Some(RemoteRegion { key, length, address: reader.hyper()? });
            }
            if reader.flag()? {
                return Err(CHUNK);
            }
        }
        if reader.flag()? {
            return Err(CHUNK);
        }

        if [reader.word()?, reader.word()?] != [xid, REPLY] {
            return Err(Error::Protocol("an RPC message is not the reply that its header names"));
        }
        if reader.flag()? {
            return refusal("the server refuses the RPC's credentials", status::ACCESS);
        }
        let _verifier = (reader.word()?, reader.opaque()?);
        match reader.word()? {
            0 => Ok(Self { xid, credits, written, body: reader }),
            1..=3 => refusal("the server does not serve NFS version 4", status::MINOR_VERSION),
            4 => refusal("the server cannot decode the call", status::BAD_XDR),
            _ => refusal("the server has failed", status::SERVER_FAULT),
        }
    }
}
