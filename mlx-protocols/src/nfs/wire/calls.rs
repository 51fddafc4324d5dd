//! The COMPOUNDs that the client sends. Each can be sent twice with the same effect.

use mlx_core::rdma::RemoteRegion;

use super::files::Handle;
use super::rpc::{AUTH_NONE, Chunk, Header};
use super::xdr::Writer;
use super::{Cookie, Sequence, SessionId, attribute, operation, stability};

/// Room for the headers around the data of a READ or a WRITE.
pub(crate) const OVERHEAD: u32 = 1024;
const MOST_DATA: u32 = 1 << 20;
const MOST_OPERATIONS: u32 = 8;
const USE_NON_PNFS: u32 = 1 << 16;
const WRITE_WITHOUT_DELEGATION: u32 = 0x402;
/// With it the server checks the credentials at each READ and WRITE, and keeps no state that it could lose.
const ANONYMOUS_STATE: [u32; 4] = [0; 4];
/// That of the OPEN in the same COMPOUND.
const CURRENT_STATE: [u32; 4] = [1, 0, 0, 0];

#[derive(Clone, Copy, Debug)]
pub(crate) enum Call<'a> {
    ExchangeId {
        owner: &'a [u8],
        incarnation: u64,
    },
    CreateSession {
        client: u64,
        number: u32,
        slots: u32,
    },
    DestroySession(SessionId),
    DestroyClient(u64),
    ReclaimComplete,
    /// Finds a name in a directory, or in the root. With no name, it tells of that directory or file itself.
    LookUp {
        from: Option<&'a Handle>,
        name: Option<&'a [u8]>,
    },
    List {
        directory: &'a Handle,
        cookie: Cookie,
        most_bytes: u32,
    },
    Create {
        directory: &'a Handle,
        name: &'a [u8],
        mode: u32,
    },
    Read {
        file: &'a Handle,
        offset: u64,
        data: RemoteRegion,
    },
    Write {
        file: &'a Handle,
        offset: u64,
        data: RemoteRegion,
        stable: bool,
    },
    Commit(&'a Handle),
}

/// Counts the operations as they are written.
struct Compound<'a> {
    writer: &'a mut Writer,
    count: u32,
}

impl Compound<'_> {
    fn add(&mut self, operation: u32) -> &mut Writer {
        self.count += 1;
        self.writer.words(&[operation])
    }

    fn on(&mut self, handle: Option<&Handle>) -> &mut Self {
        match handle {
            Some(handle) => self.add(operation::PUTFH).opaque(&handle.0),
            None => self.add(operation::PUTROOTFH),
        };
        self
    }
}

impl Call<'_> {
    /// Whether it begins with a SEQUENCE.
    pub(crate) fn is_in_session(&self) -> bool {
        !matches!(
            self,
            Self::ExchangeId { .. }
                | Self::CreateSession { .. }
                | Self::DestroySession(_)
                | Self::DestroyClient(_)
        )
    }

    pub(crate) fn encode(&self, header: Header, sequence: Option<Sequence>, writer: &mut Writer) {
        let chunk = match *self {
            Self::Read { data, .. } => Chunk::Write(data),
            Self::Write { data, .. } => Chunk::Read(data),
            _ => Chunk::None,
        };
        header.encode(chunk, writer, |writer| {
            // No tag, and minor version 1.
            let count_position = writer.words(&[0, 1]).position();
            let mut compound = Compound { writer: writer.words(&[0]), count: 0 };
            if let Some(Sequence { session, number, slot, highest_slot }) = sequence {
                // The reply is not to be cached: a session never outlasts its connection.
                compound.add(operation::SEQUENCE).fixed(&session).words(&[number, slot, highest_slot, 0]);
            }
            self.add_operations(&mut compound);
            compound.writer.set_word(count_position, compound.count);
        });
    }

    fn add_operations(&self, compound: &mut Compound<'_>) {
        match *self {
            // No state protection, and no name of the implementation.
            Self::ExchangeId { owner, incarnation } => compound
                .add(operation::EXCHANGE_ID)
                .hyper(incarnation)
                .opaque(owner)
                .words(&[USE_NON_PNFS, 0, 0]),
            Self::CreateSession { client, number, slots } => {
                let longest = MOST_DATA + OVERHEAD;
                let writer = compound.add(operation::CREATE_SESSION).hyper(client).words(&[number, 0]);
                writer.words(&[0, longest, longest, OVERHEAD, MOST_OPERATIONS, slots, 0]);
                // No connection is bound to the back channel, but Linux wants one that would do.
                writer.words(&[0, 4096, 4096, 0, 2, 1, 0]).words(&[0x4000_0000, 1, AUTH_NONE])
            }
            Self::DestroySession(session) => compound.add(operation::DESTROY_SESSION).fixed(&session),
            Self::DestroyClient(client) => compound.add(operation::DESTROY_CLIENTID).hyper(client),
            Self::ReclaimComplete => compound.add(operation::RECLAIM_COMPLETE).words(&[0]),
            Self::LookUp { from, name } => {
                compound.on(from);
                if let Some(name) = name {
                    compound.add(operation::LOOKUP).opaque(name);
                }
                compound.add(operation::GETFH);
                compound.add(operation::GETATTR).words(&[1, attribute::TYPE | attribute::SIZE])
            }
            Self::List { directory, cookie, most_bytes } => {
                let writer = compound.on(Some(directory)).add(operation::READDIR);
                writer.hyper(cookie.position).hyper(cookie.verifier).words(&[most_bytes; 2]);
                writer.words(&[1, attribute::TYPE | attribute::SIZE | attribute::READ_ERROR])
            }
            Self::Create { directory, name, mode } => {
                let writer = compound.on(Some(directory)).add(operation::OPEN);
                // It denies others nothing. The session names the client.
                writer.words(&[0, WRITE_WITHOUT_DELEGATION, 0]).hyper(0).opaque(b"mlx");
                // Created unchecked, with a size of 0, which empties a file that exists; claimed by name.
                writer.words(&[1, 0, 2, attribute::SIZE, attribute::MODE, 12, 0, 0, mode, 0]).opaque(name);
                compound.add(operation::GETFH);
                compound.add(operation::CLOSE).words(&[0]).words(&CURRENT_STATE)
            }
            Self::Read { file, offset, data } => {
                let writer = compound.on(Some(file)).add(operation::READ).words(&ANONYMOUS_STATE);
                writer.hyper(offset).words(&[data.length as u32])
            }
            Self::Write { file, offset, data, stable } => {
                let writer = compound.on(Some(file)).add(operation::WRITE).words(&ANONYMOUS_STATE);
                let how = if stable { stability::FILE_SYNC } else { stability::UNSTABLE };
                writer.hyper(offset).words(&[how, data.length as u32])
            }
            // From offset 0, to the end.
            Self::Commit(file) => compound.on(Some(file)).add(operation::COMMIT).words(&[0; 3]),
        };
    }
}
