//! What can be asked of a queue pair.

use core::marker::PhantomData;

use mlx_regs::work_request::SendOpcode;

use crate::rdma::{
    Buffer, Connected, Datagram, DatagramAddress, ExtendedSender, Reliable, RemoteRegion, Span,
};

#[derive(Debug)]
pub(crate) enum Data<'a> {
    Inline(&'a [u8]),
    Span(Span),
    List(&'a [Span]),
    Buffer(Buffer),
}

impl Data<'_> {
    #[inline(always)]
    pub(crate) fn into_buffer(self) -> Option<Buffer> {
        if let Self::Buffer(buffer) = self { Some(buffer) } else { None }
    }
}

/// What a request sends: a [`Buffer`], a [`Span`], a list of spans, or bytes.
///
/// Bytes are copied into the request (inline), so the card need not fetch them. Up to 988 fit in a send.
#[derive(Debug)]
pub struct Source<'a>(pub(crate) Data<'a>);

/// Where a receive or a read puts its bytes: a [`Buffer`], a [`Span`] or a list of spans.
#[derive(Debug)]
pub struct Sink<'a>(pub(crate) Data<'a>);

macro_rules! conversions {
    ($($target:ident: $from:ty => $variant:ident $(, $length:ident)?;)*) => {$(
        impl<'a $(, const $length: usize)?> From<$from> for $target<'a> {
            #[inline(always)]
            fn from(data: $from) -> Self {
                Self(Data::$variant(data))
            }
        }
    )*};
}

conversions! {
    Source: &'a [u8] => Inline;
    Source: &'a [u8; N] => Inline, N;
    Source: Span => Span;
    Source: &'a [Span] => List;
    Source: &'a [Span; N] => List, N;
    Source: Buffer => Buffer;
    Sink: Span => Span;
    Sink: &'a [Span] => List;
    Sink: &'a [Span; N] => List, N;
    Sink: Buffer => Buffer;
}

/// What stands between a request's control segment and its data.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Target<'a> {
    Peer,
    Memory(RemoteRegion),
    Word { place: RemoteRegion, swap_or_add: u64, compare: u64 },
    Datagram(&'a DatagramAddress),
}

/// One operation for a queue pair of service `S`. It has only the constructors that the service permits.
///
/// ```compile_fail
/// use mlx_core::rdma::{RemoteRegion, Request, Span, Unreliable};
///
/// fn read(into: Span, from: RemoteRegion) -> Request<'static, Unreliable> {
///     Request::read(into, from)
/// }
/// ```
#[derive(Debug)]
#[must_use]
#[doc(alias = "WR")]
pub struct Request<'a, S> {
    pub(crate) head: Head<'a>,
    pub(crate) data: Data<'a>,
    service: PhantomData<S>,
}

/// All of a request but its data.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Head<'a> {
    pub(crate) opcode: SendOpcode,
    pub(crate) immediate: u32,
    pub(crate) target: Target<'a>,
    pub(crate) id: u64,
    pub(crate) signalled: bool,
    pub(crate) solicited: bool,
    pub(crate) fenced: bool,
    /// With XRC, the peer's SRQ.
    pub(crate) queue: Option<u32>,
}

impl Head<'_> {
    /// With the control segment.
    #[inline(always)]
    pub(crate) fn segments(&self) -> usize {
        let segments = match self.target {
            Target::Peer => 1,
            Target::Memory(_) => 2,
            Target::Word { .. } | Target::Datagram(_) => 4,
        };
        segments + usize::from(self.queue.is_some())
    }
}

impl<'a, S> Request<'a, S> {
    #[inline(always)]
    fn new(opcode: SendOpcode, immediate: u32, target: Target<'a>, data: Data<'a>) -> Self {
        let head = Head {
            opcode,
            immediate,
            target,
            id: 0,
            signalled: true,
            solicited: false,
            fenced: false,
            queue: None,
        };
        Self::of(head, data)
    }

    #[inline(always)]
    pub(super) fn of(head: Head<'a>, data: Data<'a>) -> Self {
        Self { head, data, service: PhantomData }
    }

    /// Calls `post`, of which the two usual layouts each get a copy with constant offsets. That matters only where
    /// the operation is chosen at run time.
    #[inline(always)]
    pub(crate) fn by_layout<R>(self, post: impl FnOnce(Self) -> R) -> R {
        let head = self.head;
        match head.target {
            Target::Peer => post(Self { head: Head { target: Target::Peer, ..head }, ..self }),
            Target::Memory(to) => post(Self { head: Head { target: Target::Memory(to), ..head }, ..self }),
            _ => post(self),
        }
    }

    /// The number that its completion carries. The default is 0.
    #[inline(always)]
    pub fn id(mut self, id: u64) -> Self {
        self.head.id = id;
        self
    }

    /// With `false`, it has a completion only if it fails; a later one's success implies its own.
    /// A request with a buffer or a result to return has a completion regardless, though in a batch the card then
    /// writes one CQE for all the buffers that were sent.
    #[inline(always)]
    pub fn signalled(mut self, signalled: bool) -> Self {
        self.head.signalled = signalled;
        self
    }

    /// Wakes a receiver that has asked to be woken by solicited messages only.
    #[inline(always)]
    pub fn solicited(mut self) -> Self {
        self.head.solicited = true;
        self
    }
}

impl<'a, S: Connected> Request<'a, S> {
    /// A message for the peer's next receive.
    #[inline(always)]
    pub fn send(data: impl Into<Source<'a>>) -> Self {
        Self::new(SendOpcode::SEND, 0, Target::Peer, data.into().0)
    }

    /// The same, with a number for the peer's completion.
    #[inline(always)]
    pub fn send_with(data: impl Into<Source<'a>>, immediate: u32) -> Self {
        Self::new(SendOpcode::SEND_IMM, immediate, Target::Peer, data.into().0)
    }

    /// Writes to the start of `to`. The peer's program is not told.
    #[inline(always)]
    pub fn write(data: impl Into<Source<'a>>, to: RemoteRegion) -> Self {
        Self::new(SendOpcode::RDMA_WRITE, 0, Target::Memory(to), data.into().0)
    }

    /// The same, and then completes the peer's next receive with a number.
    #[inline(always)]
    pub fn write_with(data: impl Into<Source<'a>>, to: RemoteRegion, immediate: u32) -> Self {
        Self::new(SendOpcode::RDMA_WRITE_IMM, immediate, Target::Memory(to), data.into().0)
    }
}

impl<'a> Request<'a, Reliable> {
    /// Fills `into` from the start of `from`. A buffer takes as many bytes as its length.
    #[inline(always)]
    pub fn read(into: impl Into<Sink<'a>>, from: RemoteRegion) -> Self {
        Self::new(SendOpcode::RDMA_READ, 0, Target::Memory(from), into.into().0)
    }

    /// Sets the aligned 8 bytes at the start of `place` to `new` if they are `expected`. The completion
    /// has what they were. The peer keeps them in its own byte order.
    #[inline(always)]
    pub fn compare_and_swap(place: RemoteRegion, expected: u64, new: u64) -> Self {
        let target = Target::Word { place, swap_or_add: new, compare: expected };
        Self::new(SendOpcode::ATOMIC_CS, 0, target, Data::Inline(&[]))
    }

    /// Adds to such a word, wrapping. The completion has what it was.
    #[inline(always)]
    pub fn fetch_and_add(place: RemoteRegion, amount: u64) -> Self {
        let target = Target::Word { place, swap_or_add: amount, compare: 0 };
        Self::new(SendOpcode::ATOMIC_FA, 0, target, Data::Inline(&[]))
    }

    /// A message that also closes the peer's [`FastRegion`](crate::rdma::FastRegion).
    #[inline(always)]
    pub fn send_and_invalidate(data: impl Into<Source<'a>>, region: RemoteRegion) -> Self {
        Self::new(SendOpcode::SEND_INVAL, region.key, Target::Peer, data.into().0)
    }

    /// Holds it back until earlier reads and atomic operations have completed.
    #[inline(always)]
    pub fn fenced(mut self) -> Self {
        self.head.fenced = true;
        self
    }

    /// Makes it a request of XRC, for the peer's SRQ of that [number](crate::rdma::SharedReceiveQueue::number).
    #[inline(always)]
    #[doc(alias = "remote_srqn")]
    pub fn to_queue(self, number: u32) -> Request<'a, ExtendedSender> {
        Request { head: Head { queue: Some(number), ..self.head }, data: self.data, service: PhantomData }
    }
}

impl<'a> Request<'a, Datagram> {
    /// A datagram, no longer than the path MTU.
    #[inline(always)]
    pub fn send_to(data: impl Into<Source<'a>>, to: &'a DatagramAddress) -> Self {
        Self::new(SendOpcode::SEND, 0, Target::Datagram(to), data.into().0)
    }

    /// The same, with a number for the receiver's completion.
    #[inline(always)]
    pub fn send_to_with(data: impl Into<Source<'a>>, to: &'a DatagramAddress, immediate: u32) -> Self {
        Self::new(SendOpcode::SEND_IMM, immediate, Target::Datagram(to), data.into().0)
    }
}
