//! `nfs://IP[:PORT]/EXPORT/PATH`.

use std::collections::BTreeMap;
use std::fs::File;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use anyhow::{Context, Result, bail, ensure};
use mlx_core::hal::Hal;
use mlx_core::rdma::Buffer;
use mlx_protocols::Error;
use mlx_protocols::nfs::{Client, ClientConfig, Done, Handle, Io, Kind, PORT};
use rustix::process::{getegid, geteuid};

use super::url::Url;
use super::{Job, Local};
use crate::session::Session;
use crate::{interrupt, output};

const DEPTH: usize = 32;
const CHUNK_BYTES: u64 = 128 << 10;
/// What is written between two commits, and so at most again after the server's restart.
const COMMIT_BYTES: u64 = 256 << 20;

#[derive(Clone)]
pub(super) struct Place {
    server: SocketAddr,
    directory: String,
    name: String,
}

/// `UID:GID`.
pub(super) fn parse_user(text: &str) -> Result<(u32, u32), &'static str> {
    let ids = text.split_once(':').and_then(|(user, group)| user.parse().ok().zip(group.parse().ok()));
    ids.ok_or("it must be two numbers, such as 1000:1000")
}

impl Place {
    pub(super) fn parse(url: &Url) -> Result<Self> {
        let (directory, name) = url.path.rsplit_once('/').unwrap_or(("", &url.path));
        ensure!(!matches!(name, "" | "."), "it must name a file, as nfs://192.0.2.1/srv/images/boot does");
        ensure!(url.path.split('/').all(|name| name != ".."), "the path cannot have `..`");
        let server = SocketAddr::new(url.host, url.port.unwrap_or(PORT));
        Ok(Self { server, directory: directory.into(), name: name.into() })
    }

    pub(super) fn copy<H: Hal>(&self, session: &mut Session<'_, H>, job: &mut Job<'_>) -> Result<()> {
        let (user, group) = job.arguments.user.unwrap_or_else(|| (geteuid().as_raw(), getegid().as_raw()));
        let config = ClientConfig::new(self.server).user(user, group).patience(job.arguments.patience);
        let client = session.run(async |node| Client::open(node, config).await)?;
        let spare = session.node.device().create_buffers(DEPTH, CHUNK_BYTES as usize)?.collect();
        let mut transfer = Transfer { session, client, job, spare, told: None };
        let outcome = transfer.copy(self);
        let Transfer { session, client, .. } = transfer;
        // Every write was committed, so a goodbye that fails loses nothing.
        if let (Err(error), Ok(())) = (session.run(async |node| client.close(node).await), &outcome) {
            output::note(format_args!("the copy is whole, but ending the session failed: {error}"));
        }
        outcome
    }
}

struct Transfer<'a, 'd, 'j, H: Hal> {
    session: &'a mut Session<'d, H>,
    client: Client<H, DEPTH>,
    job: &'a mut Job<'j>,
    spare: Vec<Buffer>,
    /// The trouble that the user last heard of.
    told: Option<Error>,
}

impl<H: Hal> Transfer<'_, '_, '_, H> {
    fn copy(&mut self, Place { directory, name, .. }: &Place) -> Result<()> {
        let Self { session, client, job, .. } = self;
        let found = session.run(async |node| client.look_up(node, None, directory).await);
        let (parent, _) = found.with_context(|| format!("cannot find /{directory} on the server"))?;
        if let Local::Source { file, bytes } = &job.local {
            let (total, mode) = (*bytes, mode_for(file)?);
            let made = session.run(async |node| client.create(node, &parent, name, mode).await);
            return self.write(&made.with_context(|| format!("cannot make {name} on the server"))?, total);
        }
        let found = session.run(async |node| client.look_up(node, Some(&parent), name).await);
        let (file, attributes) = found.with_context(|| format!("cannot find {name} on the server"))?;
        match attributes.kind {
            Kind::File => {}
            Kind::Directory => bail!("{name} is a directory"),
            Kind::Link => bail!("{name} is a symbolic link: name the file that it leads to"),
            _ => bail!("{name} is not a regular file"),
        }
        let (total, size) = (job.arguments.bytes.unwrap_or(attributes.bytes), attributes.bytes);
        ensure!(total <= size, "{total} bytes are to be copied, and the file has only {size}");
        job.start(total)?;
        self.move_range(0..total, |offset, buffer| Io::read(&file, offset, buffer))
    }

    fn write(&mut self, file: &Handle, total: u64) -> Result<()> {
        self.job.start(total)?;
        for start in (0..total).step_by(COMMIT_BYTES as usize) {
            let range = start..total.min(start + COMMIT_BYTES);
            self.move_range(range.clone(), |offset, buffer| Io::write_cached(file, offset, buffer))?;
            self.client.submit(Io::commit(file)).map_err(|refused| refused.error)?;
            match self.next_end()?.result {
                Err(Error::Unflushed) => {
                    self.job.note(format_args!(
                        "the server may have lost its cache: writing again from byte {start}"
                    ));
                    self.job.progress.set_position(start);
                    self.move_range(range, |offset, buffer| Io::write(file, offset, buffer))?;
                }
                committed => committed.context("the commit failed")?,
            }
        }
        Ok(())
    }

    /// I/Os end in any order, and are counted, and written to the local file, in theirs.
    fn move_range<'f>(&mut self, range: Range<u64>, io: impl Fn(u64, Buffer) -> Io<'f>) -> Result<()> {
        let (mut next, mut counted, mut early) = (range.start, range.start, BTreeMap::new());
        let length_at = |offset| CHUNK_BYTES.min(range.end - offset);
        while counted < range.end {
            while next < range.end
                && let Some(mut buffer) = self.spare.pop()
            {
                buffer.set_len_uncleared(length_at(next) as usize)?;
                if let Local::Source { file, .. } = &self.job.local {
                    file.read_exact_at(&mut buffer, next).context("cannot read the file")?;
                }
                self.client.submit(io(next, buffer).id(next)).map_err(|refused| refused.error)?;
                next += length_at(next);
            }
            let done = self.next_end()?;
            let offset = done.id;
            early.insert(
                offset,
                done.into_buffer().with_context(|| format!("the I/O at byte {offset} failed"))?,
            );
            while let Some(buffer) = early.remove(&counted) {
                let bytes = length_at(counted);
                ensure!(buffer.len() as u64 == bytes, "the file has shrunk while it was read");
                if let Local::Sink(file) = &mut self.job.local {
                    file.write(&buffer)?;
                }
                self.job.advance(bytes);
                counted += bytes;
                self.spare.push(buffer);
            }
        }
        Ok(())
    }

    fn next_end(&mut self) -> Result<Done> {
        let Self { session, client, job, told, .. } = self;
        loop {
            interrupt::check()?;
            session.run(async |node| client.serve(node).await)?;
            match (std::mem::replace(told, client.trouble()), *told) {
                (earlier, Some(cause)) if earlier != *told => {
                    job.note(format_args!("connecting again: {cause}"))
                }
                (Some(_), None) => job.note("connected again"),
                _ => {}
            }
            match client.poll() {
                Some(done) => return Ok(done),
                None => session.sleep(|| client.arm())?,
            }
        }
    }
}

/// A new file is open to no more users than its source, and only its owner may write it.
fn mode_for(source: &File) -> Result<u32> {
    Ok(source.metadata()?.mode() & 0o755 | 0o600)
}
