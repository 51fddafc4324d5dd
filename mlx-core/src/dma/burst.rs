//! The frames that move through a queue in one call.

use core::fmt;
use core::ops::Range;

use super::cache::prefetch;
use super::frame::{check_room, copy_front};
use super::spares::Spares;
use super::unroll::copy;
use super::{Detail, Frame, FrameMut, Frames, Packet, Piece, Pool, PrivateSlice};
use crate::{BufferError, Error, MemoryNeeds};

/// A batch of frames from one pool, in order.
///
/// Receiving appends to it, and sending takes from its front, so a forwarder passes one burst to both
/// and copies nothing. It also keeps a few free buffers, at most an eighth of the pool, with which
/// queues refill and to which they return. Dropping it frees its frames and those spares.
///
/// ```
/// # use mlx_core::{Config, Device, Operation};
/// # let card = mlx_sim::Card::new(mlx_sim::Profile::Cx4Lx);
/// # let delay = &mut card.delay();
/// # let mut device = Device::open(card.hal(), Config::new()).wait(delay)?;
/// # let pool = device.create_pool(mlx_core::dma::PoolConfig::new(64))?;
/// let mut burst = pool.burst(32)?;
/// burst.push(&[0xff; 60])?;
/// // This one is written in place.
/// burst.add(100)?.head_mut().fill(7);
/// assert!(burst.iter().map(|frame| frame.len()).eq([60, 100]));
/// # Ok::<(), mlx_core::Error>(())
/// ```
pub struct Burst {
    pub(super) pool: Pool,
    /// The first buffer of each frame. These are apart from the details so that they move in bulk.
    pub(super) buffers: PrivateSlice<u32>,
    pub(super) details: PrivateSlice<Detail>,
    /// At most the length of both slices, which is the same.
    pub(super) len: usize,
    /// Whether any frame may take several buffers.
    pub(super) scattered: bool,
    /// Whether any place may ever have held a frame with an `info`.
    pub(super) has_received: bool,
    pub(super) spares: Spares,
    _tag_room: TagRoom,
}

/// A word in which a `Result` can keep its tag. Were that in a flag, a CPU that needs aligned
/// accesses would move the bytes around it one by one.
#[repr(usize)]
enum TagRoom {
    Unused,
}

impl Burst {
    /// Beyond what a card can send, and far from overflowing a frame's 32-bit length.
    const LONGEST_FRAME: usize = 1 << 24;

    pub(super) fn new(pool: &Pool, capacity: usize) -> Result<Self, Error> {
        Error::check_range("a burst's capacity", capacity, 1, 1024)?;
        let platform = pool.0.region.platform();
        Ok(Self {
            buffers: PrivateSlice::filled(platform, capacity, 0)?,
            details: PrivateSlice::filled(platform, capacity, Detail::default())?,
            len: 0,
            scattered: false,
            has_received: false,
            _tag_room: TagRoom::Unused,
            spares: Spares::new(&pool.0, pool.capacity(), capacity)?,
            pool: pool.clone(),
        })
    }

    /// The memory that a burst of that capacity takes.
    pub const fn memory(capacity: usize) -> MemoryNeeds {
        let capacity = if capacity > 1024 { 1024 } else { capacity };
        MemoryNeeds::private(capacity * (4 + size_of::<Detail>()) + Spares::room(capacity) * 4, 3)
    }

    /// The pool that the frames come from.
    #[inline]
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// The number of frames.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no frames.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The most frames that it holds.
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.buffers.len()
    }

    /// Whether there is no room for another frame.
    #[inline(always)]
    pub fn is_full(&self) -> bool {
        self.len == self.capacity()
    }

    #[inline(always)]
    pub(super) fn filled(&self) -> (&[u32], &[Detail]) {
        // SAFETY: `len` never exceeds the length of either slice.
        unsafe { (self.buffers.get_unchecked(..self.len), self.details.get_unchecked(..self.len)) }
    }

    /// The frame at `index`.
    #[inline(always)]
    pub fn get(&self, index: usize) -> Option<Frame<'_>> {
        let (buffers, details) = self.filled();
        Some(Frame::new(&self.pool.0, *buffers.get(index)?, details.get(index)?))
    }

    /// The frame at `index`, to be changed.
    #[inline(always)]
    pub fn get_mut(&mut self, index: usize) -> Option<FrameMut<'_>> {
        let buffer = *self.filled().0.get(index)?;
        // SAFETY: there are as many details as buffers.
        let detail = unsafe { self.details.get_unchecked_mut(index) };
        Some(FrameMut { pool: &self.pool.0, buffer, detail })
    }

    /// The frames, in order.
    #[inline(always)]
    pub fn iter(&self) -> Frames<'_> {
        self.frames_from(0)
    }

    #[inline(always)]
    pub(crate) fn frames_from(&self, index: usize) -> Frames<'_> {
        let ((buffers, details), index) = (self.filled(), index.min(self.len));
        let (buffers, details) = (buffers.split_at(index).1, details.split_at(index).1);
        Frames { pool: &self.pool.0, base: self.pool.0.base(), buffers, details }
    }

    /// The frames, in order, to be changed.
    #[inline]
    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = FrameMut<'_>> {
        self.frames_mut_from(0)
    }

    #[inline(always)]
    pub(super) fn frames_mut_from(&mut self, index: usize) -> impl ExactSizeIterator<Item = FrameMut<'_>> {
        let (pool, frames) = (&*self.pool.0, index..self.len);
        let buffers = self.buffers.get(frames.clone()).unwrap_or_default();
        let details = self.details.get_mut(frames).unwrap_or_default();
        buffers.iter().zip(details).map(move |(&buffer, detail)| FrameMut { pool, buffer, detail })
    }

    /// Asks the CPU to fetch the start of each frame into its cache, and does not wait. Call it after receiving,
    /// if you will read the headers, or send on a ConnectX-4, which needs them copied. It does nothing except on
    /// x86-64 and aarch64.
    #[inline]
    pub fn prefetch(&self) {
        self.iter().for_each(|frame| prefetch(frame.head().as_ptr()));
    }

    /// Appends up to `count` frames of `length` zeros, in one buffer each, and returns how many: fewer if
    /// the burst fills or the pool runs out.
    #[inline]
    pub fn allocate(&mut self, count: usize, length: usize) -> Result<usize, BufferError> {
        let first = self.len;
        let added = self.allocate_uncleared(count, length)?;
        self.frames_mut_from(first).for_each(|frame| frame.into_head().fill(0));
        Ok(added)
    }

    /// Like [`allocate`](Self::allocate), but faster: the frames hold the bytes of earlier ones, for a caller
    /// who overwrites them all.
    #[inline(always)]
    pub fn allocate_uncleared(&mut self, count: usize, length: usize) -> Result<usize, BufferError> {
        let pool = &*self.pool.0;
        check_room(length, pool.buffer_size.into())?;
        // SAFETY: `len` never exceeds the length of either slice.
        let (buffers, details) = unsafe {
            (self.buffers.get_unchecked_mut(self.len..), self.details.get_unchecked_mut(self.len..))
        };
        let fresh = self.spares.take(pool, count.min(buffers.len()));
        let added = fresh.len();
        // SAFETY: no more were taken than `buffers` has places, and `details` has as many.
        let (buffers, details) =
            unsafe { (buffers.get_unchecked_mut(..added), details.get_unchecked_mut(..added)) };
        if self.has_received {
            details.fill(Detail::blank(length as u16));
        } else {
            details.iter_mut().for_each(|detail| detail.renew(length));
        }
        copy(buffers, fresh);
        self.len += added;
        Ok(added)
    }

    /// Appends a frame of `length` zeros, in as many buffers as it needs, for the caller to fill.
    #[inline(always)]
    pub fn add(&mut self, length: usize) -> Result<FrameMut<'_>, BufferError> {
        if length <= self.pool.buffer_size() {
            let mut frame = self.add_head(length as u16)?;
            frame.head_mut().fill(0);
            return Ok(frame);
        }
        self.add_scattered(length).map(FrameMut::cleared)
    }

    /// Like [`add`](Self::add), but faster: the frame holds the bytes of earlier ones, for a caller who
    /// overwrites them all.
    #[inline]
    pub fn add_uncleared(&mut self, length: usize) -> Result<FrameMut<'_>, BufferError> {
        if length <= self.pool.buffer_size() {
            self.add_head(length as u16)
        } else {
            self.add_scattered(length)
        }
    }

    /// Appends a frame of `length` bytes, which one buffer holds.
    #[inline(always)]
    pub(super) fn add_head(&mut self, length: u16) -> Result<FrameMut<'_>, BufferError> {
        let (pool, index) = (&*self.pool.0, self.len);
        let place = self.buffers.get_mut(index).ok_or(BufferError::BurstFull)?;
        let &[buffer] = self.spares.take(pool, 1) else { return Err(BufferError::PoolEmpty) };
        // SAFETY: there are as many details as buffers.
        let detail = unsafe { self.details.get_unchecked_mut(index) };
        (*place, *detail, self.len) = (buffer, Detail::blank(length), index + 1);
        Ok(FrameMut { pool, buffer, detail })
    }

    fn add_scattered(&mut self, length: usize) -> Result<FrameMut<'_>, BufferError> {
        check_room(length, Self::LONGEST_FRAME)?;
        let (index, size) = (self.len, self.pool.buffer_size());
        let mut last = self.add_head(size as u16)?.buffer;
        for filled in (size..length).step_by(size) {
            let Some(&buffer) = self.spares.take(&self.pool.0, 1).first() else {
                self.truncate(index);
                return Err(BufferError::PoolEmpty);
            };
            self.extend(
                index,
                last,
                Piece::front(buffer, size.min(length - filled) as u16),
                length.min(filled + size),
            );
            last = buffer;
        }
        self.get_mut(index).ok_or(BufferError::NoSuchFrame)
    }

    /// Appends a copy of `frame`.
    #[inline]
    pub fn push(&mut self, frame: &[u8]) -> Result<(), BufferError> {
        if frame.len() <= self.pool.buffer_size() {
            let FrameMut { pool, buffer, .. } = self.add_head(frame.len() as u16)?;
            // SAFETY: the burst has just taken the buffer, which holds that many bytes.
            unsafe { Piece::front(buffer, frame.len() as u16).memory(pool.base()).as_mut() }
                .copy_from_slice(frame);
            return Ok(());
        }
        self.push_scattered(frame)
    }

    /// Apart, so that a caller's loop of `push` keeps its registers.
    #[inline(never)]
    fn push_scattered(&mut self, frame: &[u8]) -> Result<(), BufferError> {
        self.add_scattered(frame.len()).map(|mut added| added.copy_from(frame))
    }

    /// Appends a copy of a frame of another burst or of a packet, of any pool, with its [`info`](Frame::info),
    /// offloads and user word. That is how one frame goes to two queues, since a buffer has one owner.
    #[doc(alias = "clone")]
    pub fn push_frame(&mut self, frame: Frame<'_>) -> Result<(), BufferError> {
        self.has_received = true;
        let mut copy = self.add_uncleared(frame.len())?;
        *copy.info_mut() = *frame.info();
        copy.set_offloads(frame.offloads());
        copy.set_user_word(frame.user_word());
        let (mut sources, mut source) = (frame.segments(), &[][..]);
        for mut place in copy.segments_mut() {
            while !place.is_empty() {
                if source.is_empty() {
                    let Some(next) = sources.next() else { break };
                    source = next;
                }
                let (front, back) = source.split_at(source.len().min(place.len()));
                (place, source) = (copy_front(place, front), back);
            }
        }
        Ok(())
    }

    /// Has `piece`, which is not empty, follow `last` in the frame at `index`, which then has `length` bytes.
    pub(super) fn extend(&mut self, index: usize, last: u32, piece: Piece, length: usize) {
        self.pool.0.link(last, piece);
        if let Some(detail) = self.details.get_mut(index) {
            detail.set_whole_length(length);
        }
        self.scattered = true;
    }

    /// Makes one frame of the one at `index` and the next, without copying. The card gathers them.
    /// It keeps the offloads and the user word of the first.
    pub fn join(&mut self, index: usize) -> Result<(), BufferError> {
        let mut frames = self.frames_from(index);
        let (Some(front), Some(back)) = (frames.next(), frames.next()) else {
            return Err(BufferError::NoSuchFrame);
        };
        let length = front.len() + back.len();
        check_room(length, Self::LONGEST_FRAME)?;
        // Only a head can be empty, and no later piece may be.
        let emptied = back.head().is_empty().then_some(back.buffer);
        if let (Some(last), Some(next)) =
            (front.pieces().last(), back.pieces().find(|piece| piece.len() != 0))
        {
            self.extend(index, last.buffer, next, length);
        }
        self.give(emptied.as_slice());
        self.forget(index + 1..index + 2);
        Ok(())
    }

    /// Takes the frame at `index` out of the burst. Later frames move up.
    pub fn take(&mut self, index: usize) -> Option<Packet> {
        let frame = self.get(index)?;
        let packet = Packet { pool: self.pool.clone(), buffer: Some(frame.buffer), detail: *frame.detail };
        self.forget(index..index + 1);
        Some(packet)
    }

    /// Appends a packet, or gives it back with the reason.
    pub fn push_packet(&mut self, mut packet: Packet) -> Result<(), (Packet, BufferError)> {
        if !packet.pool.0.is(&self.pool.0) {
            return Err((packet, BufferError::WrongPool));
        }
        let (Some(buffer), Some(detail)) = (self.buffers.get_mut(self.len), self.details.get_mut(self.len))
        else {
            return Err((packet, BufferError::BurstFull));
        };
        self.scattered |= packet.frame().is_scattered();
        self.has_received = true;
        (*buffer, *detail) = (packet.buffer.take().unwrap_or_default(), packet.detail);
        self.len += 1;
        Ok(())
    }

    /// Frees the frame at `index`, if there is one. Later frames move up.
    pub fn remove(&mut self, index: usize) {
        if index < self.len {
            self.free(index..index + 1);
        }
    }

    /// Frees the frames that `keep` refuses. The others stay in order.
    #[inline]
    pub fn retain(&mut self, mut keep: impl FnMut(Frame<'_>) -> bool) {
        self.retain_mut(|frame| keep(frame.as_frame()));
    }

    /// Like [`retain`](Self::retain), and `keep` may change each frame.
    #[inline]
    pub fn retain_mut(&mut self, mut keep: impl FnMut(FrameMut<'_>) -> bool) {
        self.sift(|burst, index| {
            burst.get_mut(index).is_some_and(&mut keep) || {
                burst.free_chains(index..index + 1);
                false
            }
        });
    }

    /// Appends the frames that `choose` picks to `other`, without copying their bytes, and returns how many. Both
    /// bursts keep their order. Once `other` is full, `choose` sees no more frames, and the rest stay.
    ///
    /// ```
    /// use mlx_core::{BufferError, dma::Burst, ethernet::flow_queue};
    ///
    /// fn divide(first: &mut Burst, second: &mut Burst) -> Result<usize, BufferError> {
    ///     first.move_to(second, |frame| flow_queue(frame.head(), 2) == 1)
    /// }
    /// ```
    #[doc(alias = "split", alias = "partition")]
    #[inline]
    pub fn move_to(
        &mut self,
        other: &mut Self,
        mut choose: impl FnMut(Frame<'_>) -> bool,
    ) -> Result<usize, BufferError> {
        if !self.pool.0.is(&other.pool.0) {
            return Err(BufferError::WrongPool);
        }
        let before = other.len;
        other.scattered |= self.scattered;
        other.has_received |= self.has_received;
        self.sift(|burst, index| {
            let places = (other.buffers.get_mut(other.len), other.details.get_mut(other.len));
            let (Some(frame), (Some(buffer), Some(detail))) = (burst.get(index), places) else { return true };
            !choose(frame) || {
                *buffer = frame.buffer;
                *detail = *frame.detail;
                other.len += 1;
                false
            }
        });
        // Sending will free these buffers to `other`, while it is this burst that refills a ring.
        let moved = other.len - before;
        other.spares.hand_over(&self.pool.0, &mut self.spares, moved);
        Ok(moved)
    }

    /// Asks `stays` about each index in turn. It has given another owner the buffers of each frame that it refuses.
    #[inline(always)]
    fn sift(&mut self, mut stays: impl FnMut(&mut Self, usize) -> bool) {
        /// The places between the frames that stay and those not yet seen. It closes even if `stays` panics.
        struct Gap<'a>(&'a mut Burst, Range<usize>);
        impl Drop for Gap<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                self.0.forget(self.1.clone());
            }
        }
        let (len, mut gap) = (self.len, Gap(self, 0..0));
        let Gap(burst, Range { start, end }) = &mut gap;
        while *end < len {
            if stays(burst, *end) {
                if start != end {
                    // SAFETY: both indices are below `len`, and so below the length of either slice.
                    unsafe {
                        *burst.buffers.get_unchecked_mut(*start) = *burst.buffers.get_unchecked(*end);
                        *burst.details.get_unchecked_mut(*start) = *burst.details.get_unchecked(*end);
                    }
                }
                *start += 1;
            }
            *end += 1;
        }
    }

    /// Frees all but the first `len` frames.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.free(len.min(self.len)..self.len);
    }

    /// Frees every frame.
    #[inline(always)]
    pub fn clear(&mut self) {
        if self.scattered {
            return self.truncate(0);
        }
        // SAFETY: `len` never exceeds the length of the slice.
        self.spares
            .give(&self.pool.0, unsafe { self.buffers.get_unchecked(..core::mem::take(&mut self.len)) });
    }

    /// Returns the spare buffers to the pool: for a thread that is about to idle while others need them.
    pub fn release_spares(&mut self) {
        self.spares.keep_only(&self.pool.0, 0);
    }

    /// Frees buffers that the caller owns. It is not inlined, unlike what frees whole bursts.
    #[inline(never)]
    pub(super) fn give(&mut self, buffers: &[u32]) {
        self.spares.give(&self.pool.0, buffers);
    }

    /// The range lies within `len`.
    #[inline(always)]
    fn free(&mut self, frames: Range<usize>) {
        if self.scattered {
            self.free_chains(frames.clone());
        } else {
            self.spares.give(&self.pool.0, self.buffers.get(frames.clone()).unwrap_or_default());
        }
        self.forget(frames);
    }

    #[inline(never)]
    fn free_chains(&mut self, frames: Range<usize>) {
        let pool = &*self.pool.0;
        for index in frames {
            let (Some(&buffer), Some(detail)) = (self.buffers.get(index), self.details.get(index)) else {
                break;
            };
            Frame::new(pool, buffer, detail)
                .pieces()
                .for_each(|piece| self.spares.give(pool, &[piece.buffer]));
        }
    }

    /// Closes the gap left by frames whose buffers have another owner now. The range lies within `len`.
    #[inline(always)]
    pub(super) fn forget(&mut self, frames: Range<usize>) {
        if frames == (0..self.len) {
            (self.len, self.scattered) = (0, false);
        } else if !frames.is_empty() {
            self.move_up(frames);
        }
    }

    #[inline(never)]
    fn move_up(&mut self, gap: Range<usize>) {
        fn close<T: Copy>(elements: &mut [T], gap: Range<usize>, len: usize) {
            if let Some(rest) = elements.get_mut(gap.start..len).filter(|rest| gap.len() <= rest.len()) {
                rest.copy_within(gap.len().., 0);
            }
        }
        if gap.end < self.len {
            close(&mut self.buffers, gap.clone(), self.len);
            close(&mut self.details, gap.clone(), self.len);
        }
        self.len -= gap.len();
    }
}

impl Drop for Burst {
    fn drop(&mut self) {
        self.free_chains(0..self.len);
        self.release_spares();
    }
}

impl fmt::Debug for Burst {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self).finish()
    }
}

impl<'a> IntoIterator for &'a Burst {
    type Item = Frame<'a>;
    type IntoIter = Frames<'a>;

    #[inline(always)]
    fn into_iter(self) -> Frames<'a> {
        self.iter()
    }
}
