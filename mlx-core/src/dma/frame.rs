//! Views of one frame, in one buffer or in a chain of them.

use core::fmt;
use core::ptr::NonNull;

use super::pool::Buffers;
use super::{Offloads, ReceiveInfo};
use crate::BufferError;

/// The part of one buffer that a frame occupies. It always lies within that buffer.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub(super) buffer: u32,
    /// From the end of the buffer's headroom to the piece's start.
    pub(super) shift: i32,
    pub(super) length: u16,
}

impl Piece {
    /// The first `length` bytes after the headroom.
    #[inline(always)]
    pub(super) fn front(buffer: u32, length: u16) -> Self {
        Self { buffer, shift: 0, length }
    }

    /// Where the piece starts in its pool.
    #[inline(always)]
    pub(crate) fn offset(self) -> u32 {
        self.buffer.wrapping_add_signed(self.shift)
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.length.into()
    }

    /// Its bytes, in the pool that starts at `base`.
    #[inline(always)]
    pub(super) fn memory(self, base: NonNull<u8>) -> NonNull<[u8]> {
        // SAFETY: a piece lies within its pool.
        NonNull::slice_from_raw_parts(unsafe { base.add(self.offset() as usize) }, self.len())
    }
}

/// All about a frame but its first buffer.
#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
pub(crate) struct Detail {
    pub(super) info: ReceiveInfo,
    /// The length of the first piece in the low 16 bits, and above that `SCATTERED` and the offloads. So one comparison
    /// tells whether a frame is in one buffer, has a fit length and asks for what others do.
    pub(super) shape: u64,
    user_word: u64,
    /// That of the first piece.
    pub(super) shift: i32,
    /// The bytes of the further pieces, none of them empty, through which the pool's links lead.
    rest: u32,
}

impl Detail {
    const HEAD: u64 = 0xffff;
    /// Set if `rest` is not zero.
    const SCATTERED: u64 = 1 << 48;
    const OFFLOADS: u64 = !(Self::HEAD | Self::SCATTERED);

    /// A new frame in one buffer, that was not received.
    #[inline(always)]
    pub(super) fn blank(length: u16) -> Self {
        Self { shape: length.into(), ..Self::default() }
    }

    /// Makes it a new frame in one buffer, keeping only `info`. The length fits 16 bits.
    #[inline(always)]
    pub(super) fn renew(&mut self, length: usize) {
        (self.shape, self.user_word, self.shift, self.rest) = (length as u64, 0, 0, 0);
    }

    #[inline(always)]
    fn set_head(&mut self, length: usize) {
        self.shape = self.shape & !Self::HEAD | u64::from(length as u16);
    }

    /// Makes it `length` bytes long, by what follows the first piece.
    #[inline(always)]
    pub(super) fn set_whole_length(&mut self, length: usize) {
        self.rest = length as u32 - u32::from(self.shape as u16);
        self.shape = self.shape & !Self::SCATTERED | if self.rest == 0 { 0 } else { Self::SCATTERED };
    }
}

/// The bits that a shape must not have.
#[derive(Clone, Copy)]
pub(crate) struct Limit(u64);

impl Limit {
    /// Frames in one buffer, that ask for nothing beyond `allowed`, which has all the bits of any tag that it allows.
    pub(crate) fn to(allowed: Offloads) -> Self {
        Self(!(allowed.0 | Detail::HEAD))
    }
}

/// A frame, to be read.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub(super) pool: &'a Buffers,
    /// The pool's first byte, kept here so that a loop over frames holds it in a register.
    pub(super) base: NonNull<u8>,
    pub(super) buffer: u32,
    pub(super) detail: &'a Detail,
}

// SAFETY: a frame only reads bytes that its owner has lent, like a `&[u8]`.
unsafe impl Send for Frame<'_> {}
// SAFETY: as above.
unsafe impl Sync for Frame<'_> {}

impl<'a> Frame<'a> {
    #[inline(always)]
    pub(super) fn new(pool: &'a Buffers, buffer: u32, detail: &'a Detail) -> Self {
        Self { pool, base: pool.base(), buffer, detail }
    }

    /// The length in bytes, from the destination address up to but not including the frame check sequence.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.first_piece().len() + self.detail.rest as usize
    }

    /// Whether the frame has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes in the first buffer: the whole frame, unless it is longer than a buffer or was joined.
    #[inline(always)]
    pub fn head(&self) -> &'a [u8] {
        // SAFETY: the frame's owner has lent its buffers for `'a`, and the card does not write to them.
        unsafe { self.first_piece().memory(self.base).as_ref() }
    }

    /// The whole frame, if it is in one buffer.
    #[inline]
    pub fn contiguous(&self) -> Option<&'a [u8]> {
        (!self.is_scattered()).then(|| self.head())
    }

    /// The bytes in each buffer, in order.
    #[inline]
    pub fn segments(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let base = self.base;
        // SAFETY: as in `head`.
        self.pieces().map(move |piece| unsafe { piece.memory(base).as_ref() })
    }

    /// Copies as much of the frame as fits into `destination`, and returns that part of it.
    #[inline]
    pub fn copy_to<'d>(&self, destination: &'d mut [u8]) -> &'d mut [u8] {
        let copied = self.len().min(destination.len());
        let mut rest = &mut *destination;
        for segment in self.segments() {
            rest = copy_front(rest, segment);
            if rest.is_empty() {
                break;
            }
        }
        destination.get_mut(..copied).unwrap_or_default()
    }

    /// What the card found out when it received the frame.
    #[inline(always)]
    pub fn info(&self) -> &'a ReceiveInfo {
        &self.detail.info
    }

    /// What the card is to do when it sends the frame.
    #[inline(always)]
    pub fn offloads(&self) -> Offloads {
        Offloads(self.detail.shape & Detail::OFFLOADS)
    }

    /// What [`set_user_word`](FrameMut::set_user_word) has set, or else 0.
    #[inline(always)]
    pub fn user_word(&self) -> u64 {
        self.detail.user_word
    }

    #[inline(always)]
    pub(crate) fn is_scattered(&self) -> bool {
        self.detail.shape & Detail::SCATTERED != 0
    }

    /// Whether it is in one buffer, and asks for nothing that `limit` forbids.
    #[inline(always)]
    pub(crate) fn is_within(&self, limit: Limit) -> bool {
        self.detail.shape & limit.0 == 0
    }

    /// Whether both ask for the same, and both or neither are in one buffer.
    #[inline(always)]
    pub(crate) fn is_like(&self, other: Self) -> bool {
        self.detail.shape ^ other.detail.shape <= Detail::HEAD
    }

    #[inline(always)]
    pub(crate) fn first_piece(&self) -> Piece {
        Piece { buffer: self.buffer, shift: self.detail.shift, length: self.detail.shape as u16 }
    }

    /// How many buffers it takes.
    #[inline]
    pub(crate) fn buffers(&self) -> usize {
        if self.is_scattered() { self.pieces().count() } else { 1 }
    }

    #[inline(always)]
    pub(crate) fn pieces(&self) -> Pieces<'a> {
        Pieces { pool: self.pool, next: Some(self.first_piece()), after_next: self.detail.rest }
    }
}

/// Each link is read before the piece that holds it is yielded, so the caller may free as it goes.
pub(crate) struct Pieces<'a> {
    pool: &'a Buffers,
    next: Option<Piece>,
    /// The bytes that follow `next`.
    after_next: u32,
}

impl Iterator for Pieces<'_> {
    type Item = Piece;

    #[inline(always)]
    fn next(&mut self) -> Option<Piece> {
        let piece = self.next.take()?;
        if self.after_next != 0
            && let Some(next) = self.pool.after(piece.buffer)
        {
            (self.next, self.after_next) = (Some(next), self.after_next.saturating_sub(next.length.into()));
        }
        Some(piece)
    }
}

/// Copies what fits, and returns the rest of `destination`.
#[inline]
pub(super) fn copy_front<'d>(destination: &'d mut [u8], source: &[u8]) -> &'d mut [u8] {
    let count = source.len().min(destination.len());
    let (front, rest) = destination.split_at_mut(count);
    front.copy_from_slice(source.split_at(count).0);
    rest
}

impl fmt::Debug for Frame<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frame").field("len", &self.len()).field("buffers", &self.buffers()).finish()
    }
}

/// A frame, to be changed in place.
pub struct FrameMut<'a> {
    pub(super) pool: &'a Buffers,
    pub(super) buffer: u32,
    pub(super) detail: &'a mut Detail,
}

impl<'a> FrameMut<'a> {
    /// The frame, to be read.
    #[inline(always)]
    pub fn as_frame(&self) -> Frame<'_> {
        Frame::new(self.pool, self.buffer, self.detail)
    }

    /// The bytes in the first buffer: the whole frame, unless it is longer than a buffer or was joined.
    #[inline]
    pub fn head_mut(&mut self) -> &mut [u8] {
        FrameMut { pool: self.pool, buffer: self.buffer, detail: self.detail }.into_head()
    }

    /// Like [`head_mut`](Self::head_mut), for as long as the frame is lent.
    #[inline]
    pub fn into_head(self) -> &'a mut [u8] {
        // SAFETY: the frame's owner has lent its buffers to this view alone.
        unsafe { self.as_frame().first_piece().memory(self.pool.base()).as_mut() }
    }

    /// The bytes in each buffer, in order.
    #[inline]
    pub fn segments_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let base = self.pool.base();
        // SAFETY: as in `into_head`; and a chain holds each buffer once.
        self.as_frame().pieces().map(move |piece| unsafe { piece.memory(base).as_mut() })
    }

    pub(super) fn cleared(mut self) -> Self {
        self.segments_mut().for_each(|segment| segment.fill(0));
        self
    }

    /// Overwrites the start of the frame with as much of `source` as fits.
    #[inline]
    pub fn copy_from(&mut self, mut source: &[u8]) {
        if !self.as_frame().is_scattered() {
            copy_front(self.head_mut(), source);
            return;
        }
        for segment in self.segments_mut() {
            let length = segment.len();
            copy_front(segment, source);
            source = source.get(length..).unwrap_or_default();
        }
    }

    /// Says what the card is to do when it sends the frame. [Sending](crate::ethernet::SendQueue::send)
    /// refuses what the card cannot do.
    #[inline(always)]
    pub fn set_offloads(&mut self, offloads: Offloads) {
        Offloads::note_use();
        self.detail.shape = self.detail.shape & !Detail::OFFLOADS | offloads.0;
    }

    /// Sets a word of your own, which stays with the frame from burst to burst until it is sent or freed. The
    /// driver and the card make nothing of it.
    #[inline(always)]
    pub fn set_user_word(&mut self, word: u64) {
        self.detail.user_word = word;
    }

    #[inline(always)]
    pub(crate) fn info_mut(&mut self) -> &mut ReceiveInfo {
        &mut self.detail.info
    }

    /// Shortens the frame, freeing the buffers that it no longer reaches, or lengthens it within its last buffer.
    /// Added bytes are zeros.
    #[inline]
    pub fn set_len(&mut self, length: usize) -> Result<(), BufferError> {
        let (pool, mut later) = (self.pool, self.as_frame().pieces());
        // The piece in which the frame is to end, the buffer that leads to it, and the bytes before it.
        let (mut last, mut leader, mut before) = (self.as_frame().first_piece(), None, 0);
        later.next();
        while before + last.len() < length
            && let Some(next) = later.next()
        {
            (leader, before) = (Some(last.buffer), before + last.len());
            last = next;
        }
        check_room(length, before + (i32::from(pool.buffer_size) - last.shift) as usize)?;
        later.for_each(|piece| pool.give(&[piece.buffer]));
        let kept = core::mem::replace(&mut last.length, (length - before) as u16);
        match leader {
            Some(buffer) => pool.link(buffer, last),
            None => self.detail.set_head(length),
        }
        self.detail.set_whole_length(length);
        // SAFETY: as in `into_head`; and the piece has been checked to end within its buffer.
        unsafe { last.memory(pool.base()).as_mut() }.get_mut(kept.into()..).unwrap_or_default().fill(0);
        Ok(())
    }

    /// Grows the frame into its headroom, and returns the new bytes, zeros, for the caller to fill.
    #[inline]
    pub fn prepend(&mut self, count: usize) -> Result<&mut [u8], BufferError> {
        check_room(count, (i32::from(self.pool.headroom) + self.detail.shift) as usize)?;
        self.detail.shift -= count as i32;
        self.detail.set_head(self.as_frame().first_piece().len() + count);
        let added = self.head_mut().get_mut(..count).unwrap_or_default();
        added.fill(0);
        Ok(added)
    }

    /// Removes bytes from the front, within the first buffer.
    #[inline]
    pub fn trim_front(&mut self, count: usize) -> Result<(), BufferError> {
        let head = self.as_frame().first_piece().len();
        check_room(count, head)?;
        self.detail.shift += count as i32;
        self.detail.set_head(head - count);
        Ok(())
    }
}

impl fmt::Debug for FrameMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_frame().fmt(f)
    }
}

#[inline(always)]
pub(super) fn check_room(needed: usize, available: usize) -> Result<(), BufferError> {
    if needed <= available { Ok(()) } else { Err(BufferError::NoRoom { needed, available }) }
}
