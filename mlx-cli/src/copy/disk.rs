//! Copying between a file and a remote disk, whatever its protocol.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use mlx_core::hal::Hal;
use mlx_core::rdma::Buffer;
use mlx_protocols::block::{Disk, DiskConfig, Io, Protocol};

use super::{Job, Local};
use crate::session::Session;
use crate::{interrupt, output};

const DEPTH: usize = 32;
const CHUNK_BYTES: u32 = 128 << 10;

pub(super) fn copy<H: Hal, P: Protocol<H>>(
    session: &mut Session<'_, H>,
    protocol: P,
    job: &mut Job<'_>,
) -> Result<()> {
    let config = DiskConfig::new().patience(job.arguments.patience);
    let mut disk = session.run(async |node| Disk::<H, P, DEPTH>::open(node, protocol, config).await)?;
    transfer(session, &mut disk, job)?;
    // Every write was durable, so a goodbye that fails loses nothing.
    if let Err(error) = session.run(async |node| disk.close(node).await) {
        output::note(format_args!("the copy is whole, but the logout failed: {error}"));
    }
    Ok(())
}

fn transfer<H: Hal, P: Protocol<H>>(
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
    let mut spare: Vec<_> = session.node.device().create_buffers(DEPTH, chunk as usize)?.collect();

    // What follows the file in its last block stays as it is.
    let mut last_block = Vec::new();
    if matches!(job.local, Local::Source { .. }) && total % block != 0 {
        let buffer = session.node.buffer(block as usize)?;
        last_block = session.run(async |node| disk.read(node, total / block, buffer).await)?.to_vec();
    }

    job.start(total)?;
    // I/Os end in any order, and are counted, and written to the file, in theirs.
    let (mut next, mut counted, mut early, mut told) = (0, 0, BTreeMap::<u64, Buffer>::new(), None);
    while counted < total {
        interrupt::check()?;
        while next < total
            && let Some(mut buffer) = spare.pop()
        {
            let bytes = chunk.min(total - next);
            buffer.set_len_uncleared(bytes.next_multiple_of(block) as usize)?;
            let io = match &job.local {
                Local::Source { file, .. } => {
                    fill(&mut buffer, file, (next, bytes as usize), &last_block)?;
                    Io::write(next / block, buffer)
                }
                Local::Sink(_) => Io::read(next / block, buffer),
            };
            disk.submit(io.id(next)).map_err(|refused| refused.error)?;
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
            (earlier, Some(cause)) if earlier != told => job.note(format_args!("connecting again: {cause}")),
            (Some(_), None) => job.note("connected again"),
            _ => {}
        }
        if counted == before {
            session.sleep(|| disk.arm())?;
        }
    }
    Ok(())
}

/// Reads `bytes` of the file from `offset`, and makes up the rest of the buffer from the end of `last_block`.
fn fill(buffer: &mut [u8], file: &File, (offset, bytes): (u64, usize), last_block: &[u8]) -> Result<()> {
    let (data, rest) = buffer.split_at_mut(bytes);
    rest.copy_from_slice(&last_block[last_block.len() - rest.len()..]);
    file.read_exact_at(data, offset).context("cannot read the file")
}
