//! What travels with a frame. A burst only keeps these bytes, and `ethernet` gives them their meaning.

use core::sync::atomic::{AtomicBool, Ordering};

/// The card's findings about a frame. For a frame that was not received, there are none.
///
/// For a VXLAN or GRE frame that the card recognises, the protocols and verdicts are those of the inner packet.
///
/// It holds the completion's bytes as they came, so that only what is asked for costs anything.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C, align(4))]
pub struct ReceiveInfo {
    // Each is named for its first field.
    pub(crate) hash: [u8; 16],
    pub(crate) length: [u8; 16],
    pub(crate) flags: [u8; 8],
}

/// The network protocol of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Network {
    /// IPv4.
    Ipv4,
    /// IPv6.
    Ipv6,
}

/// The transport protocol of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Transport {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
}

/// A reading of the card's clock. A [`Clock`](crate::Clock) turns it into time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Timestamp(pub u64);

/// The checksums that the card computes, whatever their fields hold.
///
/// It leaves alone what a frame does not have: IPv6 has no header checksum, and a fragment or a frame of
/// another protocol gets no transport checksum. Where a card would get one wrong, as behind a routing header,
/// the driver computes it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Checksums {
    /// The frame goes as it is.
    #[default]
    None,
    /// That of the IPv4 header.
    Ip,
    /// That of TCP or UDP.
    Transport,
    /// Those of the IPv4 header, and of TCP or UDP.
    All,
    /// In VXLAN, Geneve, GRE or IP in IP, those of both IPv4 headers and of the inner TCP or UDP. If the tunnel has
    /// a checksum of its own (GRE's is flagged, or UDP's is not zero), the driver computes that one.
    Tunnel,
}

/// What the card does to one frame as it sends it. A frame that is allocated or received asks for nothing.
///
/// ```
/// use mlx_core::dma::{Checksums, FrameMut, Offloads};
///
/// fn prepare(mut frame: FrameMut<'_>) {
///     frame.set_offloads(Offloads::new().checksums(Checksums::All).insert_vlan(100));
/// }
/// ```
///
/// Every queue computes plain checksums. Tags, segmentation and tunnels need a queue that was made with
/// [`all_offloads`](crate::ethernet::SendConfig::all_offloads).
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[must_use]
pub struct Offloads(
    /// The low 16 bits and bit 48 are zeros, where a frame keeps the rest of its shape.
    pub(crate) u64,
);

/// Whether any frame has ever been given offloads. In a program that gives none, link-time optimisation sees that this
/// stays false, and leaves out the driver's own checksums. A thread that has such a frame sees it set.
static IN_USE: AtomicBool = AtomicBool::new(false);

impl Offloads {
    #[inline(always)]
    pub(super) fn note_use() {
        // Threads would fight over the cache line for a store.
        if !Self::are_in_use() {
            IN_USE.store(true, Ordering::Relaxed);
        }
    }

    #[inline(always)]
    pub(crate) fn are_in_use() -> bool {
        IN_USE.load(Ordering::Relaxed)
    }
}
