//! The little that sets one initiator apart from the others.

use core::time::Duration;

use mlx_core::hal::Hal;
use mlx_core::rdma::RemoteRegion;

use super::Action;
use crate::{Error, Link, LinkConfig, Node};

/// A storage protocol's initiator, for a [`Disk`](super::Disk) to drive.
#[expect(async_fn_in_trait, reason = "whether a future is `Send` follows from the protocol's own type")]
pub trait Protocol<H: Hal> {
    /// Connects `link`, logs in, and finds out what the disk is like. It is called for each reconnection too, and
    /// may be dropped half-way.
    async fn log_in(
        &mut self,
        node: &mut Node<'_, H>,
        link: &mut Link<H>,
        limits: Limits,
    ) -> Result<Geometry, Error>;

    /// Whether the target has room for another command.
    fn may_send(&self) -> bool {
        true
    }

    /// Writes a command to the start of `message`, which is all zeros, and returns its length.
    fn encode(&mut self, command: &Command, message: &mut [u8; 128]) -> usize;

    /// Reads a message, and answers it on `link` if it asks for that. An error ends the connection.
    fn decode(&mut self, message: &[u8], link: &mut Link<H>) -> Result<Answer, Error>;

    /// Keeps the session alive, without waiting. An error ends the connection.
    async fn serve(&mut self, _node: &mut Node<'_, H>, _link: &mut Link<H>) -> Result<(), Error> {
        Ok(())
    }

    /// Ends the session, which has no command under way.
    async fn log_out(&mut self, _node: &mut Node<'_, H>, _link: &mut Link<H>) -> Result<(), Error> {
        Ok(())
    }

    /// Closes any further links of its own.
    async fn abandon(&mut self, _node: &mut Node<'_, H>) {}

    /// Arms those.
    fn arm(&mut self) -> bool {
        false
    }
}

/// What a disk asks of a login.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most commands that it would like to have under way.
    pub depth: usize,
    /// How long to wait for each answer.
    pub timeout: Duration,
    /// Whether a write was unanswered when the last connection failed. The target may still be at it, and it could
    /// undo a later one. Only the next attempt to log in is told, even if that fails.
    pub has_stray_write: bool,
    /// Whether it will write nothing.
    pub read_only: bool,
}

impl Limits {
    /// A link with room for those commands, and for a few messages that the target sends unasked.
    pub const fn link(&self, receive_bytes: usize) -> LinkConfig {
        // A loan, a command and a recall take up to 8 blocks.
        LinkConfig::new(self.depth + 8, receive_bytes, 16 * if self.depth < 4 { 4 } else { self.depth })
    }
}

/// What a disk is like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// The bytes in a block: a power of two, from 512 to 65,536.
    pub block_size: u32,
    /// How many blocks it has.
    pub blocks: u64,
    /// The most bytes in one I/O.
    pub most_bytes: u32,
    /// The most commands that the target takes at once. Further ones wait their turn.
    pub depth: usize,
    /// Whether it refuses writes.
    pub read_only: bool,
    /// Whether it may have a cache that a loss of power empties.
    pub write_cache: bool,
    /// Whether it takes FUA. If not, a durable write is followed by a flush.
    pub fua: bool,
    /// What tells it from other disks, or 0.
    pub identity: u128,
}

impl Geometry {
    /// Its size.
    pub const fn bytes(&self) -> u64 {
        self.blocks.saturating_mul(self.block_size as u64)
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        if !self.block_size.is_power_of_two() || !(512..=65_536).contains(&self.block_size) {
            return Err(Error::Protocol("the disk's blocks are not a power of two from 512 to 65,536 bytes"));
        }
        if self.blocks.checked_mul(self.block_size.into()).is_none() {
            return Err(Error::Protocol("the disk has more than 2^64 bytes"));
        }
        if self.most_bytes < self.block_size || self.depth == 0 {
            return Err(Error::Protocol("the disk has no room for any I/O"));
        }
        Ok(())
    }

    /// Whether what was accepted for `earlier` can be sent to this.
    pub(super) fn continues(&self, earlier: &Self) -> bool {
        (self.identity, self.block_size) == (earlier.identity, earlier.block_size)
            && self.blocks >= earlier.blocks
    }
}

/// One I/O as it goes to the target.
#[derive(Clone, Copy, Debug)]
pub struct Command {
    /// What its answer must carry. It is never 0xffff.
    pub tag: u16,
    /// What to do.
    pub action: Action,
    /// The first block.
    pub block: u64,
    /// How many, which is at least 1 but for a flush.
    pub blocks: u32,
    /// Where the target reads or writes them. A flush has all zeros.
    pub data: RemoteRegion,
}

/// What a message from the target says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    /// A command has ended.
    Done {
        /// Its tag, as the target gives it.
        tag: u64,
        /// How it went.
        result: Result<(), Error>,
    },
    /// A command is to be sent again after a pause.
    Again {
        /// Its tag.
        tag: u64,
        /// What it fails with once its patience has run out.
        error: Error,
    },
    /// A command was not carried out, because the disk was reset or has changed. A new login follows, once the
    /// writes under way have been answered.
    Changed {
        /// Its tag, or `u64::MAX` if the news came with no command.
        tag: u64,
        /// What the target said.
        error: Error,
    },
    /// It is about no command.
    Nothing,
}
