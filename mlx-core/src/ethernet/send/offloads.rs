//! What the card is asked to do to a frame as it sends it.

use core::fmt;

use crate::dma::{Checksums, Offloads};

/// The bits of the request's `cs_flags`. Source: Linux 6.12, include/linux/mlx5/qp.h.
impl Checksums {
    const INNER: u8 = 0b11 << 4;
    const IP: u8 = 1 << 6;
    const TRANSPORT: u8 = 1 << 7;

    pub(crate) const fn flags(self) -> u8 {
        match self {
            Self::None => 0,
            Self::Ip => Self::IP,
            Self::Transport => Self::TRANSPORT,
            Self::All => Self::IP | Self::TRANSPORT,
            Self::Tunnel => Self::IP | Self::INNER,
        }
    }
}

impl Offloads {
    const MSS_SHIFT: u32 = 16;
    const TAG_SHIFT: u32 = 32;
    const SEGMENTED: u64 = 1 << 49;
    const TAGGED: u64 = 1 << 50;
    const CHECKSUMS_SHIFT: u32 = 56;

    /// Nothing.
    #[inline]
    pub const fn new() -> Self {
        Self(0)
    }

    /// Computes these checksums.
    #[inline]
    pub const fn checksums(self, checksums: Checksums) -> Self {
        self.with(0xff << Self::CHECKSUMS_SHIFT, (checksums.flags() as u64) << Self::CHECKSUMS_SHIFT)
    }

    /// Cuts a TCP frame into segments with `mss` bytes of payload, and computes all their checksums. With
    /// [`Checksums::Tunnel`], it is the inner TCP that is cut. An IPv6 jumbo option is left out. What the
    /// card cannot cut, the driver does, with a request for each segment.
    ///
    /// The frame may exceed the MTU, and all that follows its TCP header is payload. If that fits one
    /// segment, the frame is sent whole, so its length fields must be right.
    #[doc(alias = "LSO", alias = "TSO")]
    #[inline]
    pub const fn segment(self, mss: u16) -> Self {
        self.with(0xffff << Self::MSS_SHIFT, Self::SEGMENTED | (mss as u64) << Self::MSS_SHIFT)
    }

    /// Inserts an 802.1Q tag after the addresses. `tag` holds its priority, drop-eligible bit and ID.
    #[inline]
    pub const fn insert_vlan(self, tag: u16) -> Self {
        self.with(0xffff << Self::TAG_SHIFT, Self::TAGGED | (tag as u64) << Self::TAG_SHIFT)
    }

    #[inline(always)]
    const fn with(self, cleared: u64, set: u64) -> Self {
        Self(self.0 & !cleared | set)
    }

    /// Whether it asks for nothing beyond `allowed`, which is only checksums.
    #[inline(always)]
    pub(crate) fn is_within(self, allowed: Self) -> bool {
        self.0 & !allowed.0 == 0
    }

    #[inline(always)]
    pub(crate) fn checksum_flags(self) -> u8 {
        (self.0 >> Self::CHECKSUMS_SHIFT) as u8
    }

    #[inline(always)]
    pub(crate) fn asks_for_checksums(self) -> bool {
        self.0 >> Self::CHECKSUMS_SHIFT != 0
    }

    pub(crate) fn is_for_tunnel(self) -> bool {
        self.checksum_flags() == Checksums::Tunnel.flags()
    }

    pub(crate) fn mss(self) -> Option<u16> {
        (self.0 & Self::SEGMENTED != 0).then_some((self.0 >> Self::MSS_SHIFT) as u16)
    }

    #[inline(always)]
    pub(crate) fn tag(self) -> Option<u16> {
        if self.0 & Self::TAGGED != 0 { Some((self.0 >> Self::TAG_SHIFT) as u16) } else { None }
    }

    fn asked_checksums(self) -> Checksums {
        [Checksums::Ip, Checksums::Transport, Checksums::All, Checksums::Tunnel]
            .into_iter()
            .find(|checksums| checksums.flags() == self.checksum_flags())
            .unwrap_or_default()
    }
}

impl fmt::Debug for Offloads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Offloads")
            .field("checksums", &self.asked_checksums())
            .field("segment", &self.mss())
            .field("insert_vlan", &self.tag())
            .finish()
    }
}

#[cfg(feature = "defmt")]
impl defmt::Format for Offloads {
    fn format(&self, f: defmt::Formatter<'_>) {
        let (checksums, mss, tag) = (self.asked_checksums(), self.mss(), self.tag());
        defmt::write!(f, "Offloads {{ checksums: {}, segment: {}, insert_vlan: {} }}", checksums, mss, tag);
    }
}
