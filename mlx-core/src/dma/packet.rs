//! A frame that has left its burst.

use core::fmt;

use super::{Detail, Frame, FrameMut, Pool};

/// One frame that owns its buffers, to be kept for later or moved to another burst or thread.
///
/// Dropping it frees them. It costs a few atomic operations, which frames that stay in a burst do not.
pub struct Packet {
    pub(super) pool: Pool,
    /// `None` once a burst has taken the frame.
    pub(super) buffer: Option<u32>,
    pub(super) detail: Detail,
}

impl Packet {
    /// The frame, to be read.
    pub fn frame(&self) -> Frame<'_> {
        Frame::new(&self.pool.0, self.buffer.unwrap_or_default(), &self.detail)
    }

    /// The frame, to be changed.
    pub fn frame_mut(&mut self) -> FrameMut<'_> {
        FrameMut { pool: &self.pool.0, buffer: self.buffer.unwrap_or_default(), detail: &mut self.detail }
    }
}

impl Drop for Packet {
    fn drop(&mut self) {
        if self.buffer.is_some() {
            self.frame().pieces().for_each(|piece| self.pool.0.give(&[piece.buffer]));
        }
    }
}

impl fmt::Debug for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.frame().fmt(f)
    }
}
