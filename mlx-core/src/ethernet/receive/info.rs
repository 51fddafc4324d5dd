//! What the card found out about a received frame.

use core::fmt;
use core::ops::Range;

use mlx_regs::completion::CompletionEntry;
use zerocopy::IntoBytes;

use crate::dma::{Exchange, Frame, FrameMut, Lanes, Network, ReceiveInfo, Slot, Timestamp, Transport};
use crate::ethernet::HEADER;
use crate::ethernet::checksum::{fold, sum};
use crate::ethernet::headers::{Headers, IPV4, IPV6, IPV6_HEADER};

impl Slot<CompletionEntry> {
    /// Its `byte_cnt`, read exactly once.
    #[inline(always)]
    pub(super) fn byte_count(&self) -> u32 {
        self.word::<{ ReceiveInfo::LENGTH }>()
    }
}

impl ReceiveInfo {
    /// Where the parts are in a completion.
    pub(super) const HASH: usize = 0x0c;
    pub(super) const FLAGS: usize = 0x1c;
    pub(super) const LENGTH: usize = 0x2c;
    /// A bit of the user index that no queue has. The driver sets it in completions that it expands.
    const WITHOUT_CHECKSUM: u32 = 1 << 23;

    #[inline(always)]
    pub(crate) fn of(completion: &Slot<CompletionEntry>) -> Self {
        let mut info = Self::default();
        info.read_from(completion);
        info
    }

    /// In place, or the bytes would pass through the stack.
    #[inline(always)]
    pub(super) fn read_from(&mut self, completion: &Slot<CompletionEntry>) {
        self.hash = completion.sixteen::<{ Self::HASH }>();
        self.length = completion.sixteen::<{ Self::LENGTH }>();
        self.flags = completion.bytes::<{ Self::FLAGS }, 8>();
    }

    #[inline(always)]
    pub(super) fn write_to(&self, completion: &Slot<CompletionEntry>) {
        completion.write_lanes::<{ Self::HASH }>(Lanes::new(self.hash));
        completion.write_lanes::<{ Self::LENGTH }>(Lanes::new(self.length));
        completion.write_bytes::<{ Self::FLAGS }, 8>(self.flags);
    }

    #[inline(always)]
    pub(super) fn forget_checksum(&mut self) {
        let mut entry = self.entry();
        self.copy_from(entry.set_user_index(entry.user_index() | Self::WITHOUT_CHECKSUM));
    }

    /// Takes over the raw checksum and the user index.
    #[inline(always)]
    fn copy_from(&mut self, entry: &CompletionEntry) {
        let part = |offset| entry.as_bytes().get(offset..).unwrap_or_default();
        self.hash = part(Self::HASH).first_chunk().copied().unwrap_or_default();
        self.flags = part(Self::FLAGS).first_chunk().copied().unwrap_or_default();
    }

    pub(super) fn set_timestamp(&mut self, timestamp: Timestamp) {
        let [_, _, _, _, stamp @ .., _, _, _, _] = &mut self.length;
        *stamp = timestamp.0.to_be_bytes();
    }

    #[inline(always)]
    fn entry(&self) -> CompletionEntry {
        #[inline(always)]
        fn put<const LEN: usize>(entry: &mut CompletionEntry, offset: usize, part: [u8; LEN]) {
            if let Some(place) = entry.as_mut_bytes().get_mut(offset..).and_then(<[u8]>::first_chunk_mut) {
                *place = part;
            }
        }
        let mut entry = CompletionEntry::ZERO;
        put(&mut entry, Self::HASH, self.hash);
        put(&mut entry, Self::FLAGS, self.flags);
        put(&mut entry, Self::LENGTH, self.length);
        entry
    }

    /// The network protocol, if the card recognised it.
    #[inline]
    pub fn network(&self) -> Option<Network> {
        match self.entry().l3_header_type() {
            1 => Some(Network::Ipv6),
            2 => Some(Network::Ipv4),
            _ => None,
        }
    }

    /// The transport protocol, if the card recognised it.
    #[inline]
    pub fn transport(&self) -> Option<Transport> {
        match self.entry().l4_header_type() {
            1 | 3 | 4 => Some(Transport::Tcp),
            2 => Some(Transport::Udp),
            _ => None,
        }
    }

    /// Whether the IP header is sound, if there is one.
    #[inline]
    pub fn l3_ok(&self) -> Option<bool> {
        self.network().map(|_| self.entry().l3_ok())
    }

    /// Whether the TCP or UDP checksum is right, if there is one.
    #[inline]
    pub fn l4_ok(&self) -> Option<bool> {
        self.transport().map(|_| self.entry().l4_ok())
    }

    /// The protocols and checksum results as one number: the completion's `hds_ip_ext` byte, and above it
    /// its `l4_l3_hdr_type`. It suits a table look-up, or a comparison with the usual case.
    #[inline]
    pub fn flags(&self) -> u16 {
        // Read by their fields, they would be swapped twice.
        let [low, high, ..] = self.flags;
        u16::from_le_bytes([low, high])
    }

    /// The ones' complement sum of an IP packet, from its header on and without the frame's padding, with
    /// which any protocol's checksum can be checked. A merged frame has none, nor has one whose completion was
    /// [compressed](crate::ethernet::ReceiveConfig::compress).
    #[inline]
    pub fn checksum(&self) -> Option<u16> {
        let known = self.merged_segments() == 1 && self.entry().user_index() & Self::WITHOUT_CHECKSUM == 0;
        self.network().filter(|_| known).map(|_| self.entry().check_sum())
    }

    /// When the frame arrived. The card does not stamp a frame that it merged from segments with TCP timestamps,
    /// so that one has the time when it was received from its queue.
    #[inline]
    pub fn timestamp(&self) -> Timestamp {
        Timestamp(u64::from(self.entry().timestamp_h()) << 32 | u64::from(self.entry().timestamp_l()))
    }

    /// How many TCP segments the card merged into the frame: 1 unless it did.
    #[inline]
    pub fn merged_segments(&self) -> usize {
        self.entry().lro_num_seg().max(1).into()
    }

    /// Whether the card looked for segments to merge with this one, even if it found none.
    #[inline(always)]
    pub(super) fn is_from_merging(&self) -> bool {
        self.entry().lro_num_seg() != 0
    }

    /// Which [input](crate::ethernet::ReceiveQueue::input) of its queue the frame came by.
    #[inline]
    pub fn input(&self) -> usize {
        (self.entry().user_index() as u8).into()
    }

    /// The tag of the rule that steered the frame here, or 0.
    #[inline]
    pub fn tag(&self) -> u32 {
        self.entry().flow_tag()
    }

    /// The hash that chose the queue, if the card computed one.
    #[inline]
    pub fn rss_hash(&self) -> Option<u32> {
        (self.entry().rss_hash_type() != 0).then_some(self.entry().rss_hash_result())
    }

    /// The priority, drop-eligible bit and ID of the VLAN tag that the card removed, if it removed one.
    #[inline]
    pub fn stripped_vlan(&self) -> Option<u16> {
        self.entry().vlan_stripped().then_some(self.entry().vlan_info())
    }
}

/// Takes the tags and the padding out of the raw checksums of the last `count` frames.
#[inline(never)]
pub(super) fn narrow_checksums(mut exchange: Exchange<'_>, count: usize) {
    // Most frames are one IP packet behind a bare Ethernet header, and have nothing to take out.
    let is_bare = |frame: Frame<'_>| {
        let Some(&[.., a, b, _, _, c, d, e, f]) = frame.head().first_chunk::<{ HEADER + 6 }>() else {
            return false;
        };
        let after = |uncounted: usize| frame.len().wrapping_sub(HEADER + uncounted);
        usize::from(u16::from_be_bytes([c, d])) == after(0) && [a, b] == IPV4.to_be_bytes()
            || usize::from(u16::from_be_bytes([e, f])) == after(IPV6_HEADER) && [a, b] == IPV6.to_be_bytes()
    };
    for mut frame in exchange.newest(count) {
        if !is_bare(frame.as_frame()) && frame.as_frame().info().network().is_some() {
            core::hint::cold_path();
            narrow_checksum(&mut frame);
        }
    }
}

#[inline(always)]
fn narrow_checksum(frame: &mut FrameMut<'_>) {
    let (view, mut entry) = (frame.as_frame(), frame.as_frame().info().entry());
    match packet_of(view.head()).filter(|packet| !view.is_scattered() || packet.end == view.len()) {
        Some(Range { start, end }) => {
            let padding = view.head().get(end..).unwrap_or_default().iter().zip(end..);
            let padding: u64 = padding.map(|(&byte, at)| u64::from(byte) << (8 - at % 2 * 8)).sum();
            let others = fold(sum(view.head().get(HEADER..start).unwrap_or_default()) + padding);
            entry.set_check_sum(fold(u64::from(entry.check_sum()) + u64::from(!others)))
        }
        None => return frame.info_mut().forget_checksum(),
    };
    frame.info_mut().copy_from(&entry);
}

/// Where the IP packet is in a frame, by its own length.
fn packet_of(frame: &[u8]) -> Option<Range<usize>> {
    let headers = Headers(frame);
    let packet = headers.ethernet(0).filter(|packet| packet.is_ip())?;
    let (field, uncounted) = if packet.is_version_4() { (2, 0) } else { (4, IPV6_HEADER) };
    Some(packet.start..packet.start + uncounted + usize::from(headers.word(packet.start + field)?))
}

impl fmt::Debug for ReceiveInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiveInfo")
            .field("network", &self.network())
            .field("transport", &self.transport())
            .field("l3_ok", &self.l3_ok())
            .field("l4_ok", &self.l4_ok())
            .field("rss_hash", &self.rss_hash())
            .field("stripped_vlan", &self.stripped_vlan())
            .field("tag", &self.tag())
            .field("timestamp", &self.timestamp())
            .finish()
    }
}
