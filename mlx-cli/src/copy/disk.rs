//! Copying between a file and a remote disk, whatever its protocol.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use mlx_core::hal::Hal;
use mlx_core::rdma::Buffer;
use mlx_protocols::Error;
use mlx_protocols::block::{Disk, DiskConfig, Io, Protocol};

use super::{Job, Local};
use crate::session::Session;
use crate::{interrupt, output};

const DEPTH: usize = 32;
const CHUNK_BYTES: u32 = 128 << 10;
/// Between two flushes: as much as a lost connection can cost.
const STRETCH_BYTES: u64 = 256 << 20;

pub(super) fn copy<H: Hal, P: Protocol<H>>(
    session: &mut Session<'_, H>,
    protocol: P,
    job: &mut Job<'_>,
) -> Result<()> {
    let config =
        DiskConfig::new().patience(job.arguments.patience).read_only(matches!(job.local, Local::Sink(_)));
    let mut disk = session.run(async |node| Disk::<H, P, DEPTH>::open(node, protocol, config).await)?;
    copy_all(session, &mut disk, job)?;
    // All is durable, so a goodbye that fails loses nothing.
    if let Err(error) = session.run(async |node| disk.close(node).await) {
        output::note(format_args!("the copy is whole, but the logout failed: {error}"));
    }
    Ok(())
}

fn copy_all<H: Hal, P: Protocol<H>>(
    session: &mut Session<'_, H>,
    disk: &mut Disk<H, P, DEPTH>,
    job: &mut Job<'_>,
) -> Result<()> {
    let geometry = *disk.geometry();
    let (block, size) = (u64::from(geometry.block_size), geometry.bytes());
    let total = match job.local {
        Local::Source { bytes, .. } => {
            ensure!(!geometry.read_only, "the disk is read-only");
            bytes
        }
        Local::Sink(_) => job.arguments.bytes.unwrap_or(size),
    };
    ensure!(total <= size, "{total} bytes are to be copied, and the disk has only {size}");
    let chunk = u64::from(CHUNK_BYTES.min(geometry.most_bytes)) / block * block;
    let spare = session.node.device().create_buffers(DEPTH, chunk as usize)?.collect();

    // What follows the file in its last block stays as it is.
    let mut last_block = Vec::new();
    if matches!(job.local, Local::Source { .. }) && total % block != 0 {
        let buffer = session.node.buffer(block as usize)?;
        last_block = session.run(async |node| disk.read(node, total / block, buffer).await)?.to_vec();
    }

    job.start(total)?;
    let mut transfer = Transfer { session, disk, job, chunk, spare, last_block };
    if let Local::Sink(_) = transfer.job.local {
        return transfer.run(0..total, Io::read);
    }
    for start in (0..total).step_by(STRETCH_BYTES as usize) {
        // FUA alone would not do: some targets ignore it, and Linux's fileio does not report its failure.
        let stretch = start..total.min(start + STRETCH_BYTES);
        transfer.run(stretch.clone(), Io::write_cached)?;
        if !transfer.flush()? {
            transfer.job.note("the target may have lost its cache: writing that part again");
            transfer.run(stretch, Io::write)?;
            ensure!(transfer.flush()?, Error::Unflushed);
        }
    }
    Ok(())
}

struct Transfer<'a, 's, 'j, H: Hal, P> {
    session: &'a mut Session<'s, H>,
    disk: &'a mut Disk<H, P, DEPTH>,
    job: &'a mut Job<'j>,
    chunk: u64,
    spare: Vec<Buffer>,
    last_block: Vec<u8>,
}

impl<H: Hal, P: Protocol<H>> Transfer<'_, '_, '_, H, P> {
    /// Returns `false` if cached writes may be lost.
    fn flush(&mut self) -> Result<bool> {
        self.session.run(async |node| match self.disk.run(node, Io::flush()).await.result {
            Err(Error::Unflushed) => Ok(false),
            result => result.map(|()| true).context("a flush failed"),
        })
    }

    /// Moves those bytes, by I/Os that `make` makes of a block's number and a buffer.
    fn run(&mut self, bytes: Range<u64>, make: fn(u64, Buffer) -> Io) -> Result<()> {
        let Self { session, disk, job, chunk, spare, last_block } = self;
        let (chunk, total, block) = (*chunk, bytes.end, u64::from(disk.geometry().block_size));
        job.progress.set_position(bytes.start);
        // I/Os end in any order, and are counted, and written to the file, in theirs.
        let (mut next, mut counted, mut early, mut told) =
            (bytes.start, bytes.start, BTreeMap::<u64, Buffer>::new(), None);
        while counted < total {
            interrupt::check()?;
            while next < total
                && let Some(mut buffer) = spare.pop()
            {
                let bytes = chunk.min(total - next);
                buffer.set_len_uncleared(bytes.next_multiple_of(block) as usize)?;
                if let Local::Source { file, .. } = &job.local {
                    fill(&mut buffer, file, (next, bytes as usize), last_block)?;
                }
                disk.submit(make(next / block, buffer).id(next)).map_err(|refused| refused.error)?;
                next += bytes;
            }
            session.run(async |node| disk.serve(node).await)?;
            while let Some(done) = disk.poll() {
                let offset = done.id;
                early.insert(
                    offset,
                    done.into_buffer().with_context(|| format!("the I/O at byte {offset} failed"))?,
                );
            }
            let before = counted;
            while let Some(buffer) = early.remove(&counted) {
                let bytes = chunk.min(total - counted);
                if let Local::Sink(file) = &mut job.local {
                    file.write(&buffer[..bytes as usize])?;
                }
                job.advance(bytes);
                counted += bytes;
                spare.push(buffer);
            }
            match (std::mem::replace(&mut told, disk.trouble()), told) {
                (earlier, Some(cause)) if earlier != told => {
                    job.note(format_args!("connecting again: {cause}"))
                }
                (Some(_), None) => job.note("connected again"),
                _ => {}
            }
            if counted == before {
                session.sleep(|| disk.arm())?;
            }
        }
        Ok(())
    }
}

/// Reads `bytes` of the file from `offset`, and makes up the rest of the buffer from the end of `last_block`.
fn fill(buffer: &mut [u8], file: &File, (offset, bytes): (u64, usize), last_block: &[u8]) -> Result<()> {
    let (data, rest) = buffer.split_at_mut(bytes);
    rest.copy_from_slice(&last_block[last_block.len() - rest.len()..]);
    file.read_exact_at(data, offset).context("cannot read the file")
}
