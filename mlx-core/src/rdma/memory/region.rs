//! Memory regions: memory under a key, and the values that name parts of it here and at a peer.

use core::fmt;
use core::ops::{BitOr, BitOrAssign};

use mlx_regs::resource::{AccessMode, CreateMemoryKey, MemoryKeyContext};
use mlx_regs::work_request::DataSegment;

use super::domain::{InDomain, check_current};
use super::keyring::Keyring;
use super::translation::Translation;
use crate::command::Request;
use crate::device::{ANY_QUEUE, Control, Creating, Id, MEMORY_KEY};
use crate::dma::{Lease, PrivateSlice, Region, Shared};
use crate::hal::Hal;
use crate::rdma::{Buffer, Domain, Extent, RdmaError};
use crate::{Device, Error, MemoryNeeds};

/// Rights to a region, joined with `|`. Its own side may always read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Access(u8);

impl Access {
    /// It can only be sent from.
    pub const LOCAL_READ: Self = Self(0);
    /// It can be received and read into.
    pub const LOCAL_WRITE: Self = Self(1);
    /// A peer can read it.
    pub const REMOTE_READ: Self = Self(2);
    /// A peer can write it. This includes [`LOCAL_WRITE`](Self::LOCAL_WRITE).
    pub const REMOTE_WRITE: Self = Self(4 | 1);
    /// A peer can swap and add in it. This includes [`LOCAL_WRITE`](Self::LOCAL_WRITE).
    pub const REMOTE_ATOMIC: Self = Self(8 | 1);
    /// Every right.
    pub const ALL: Self = Self(15);

    /// Whether it has all of those rights.
    pub const fn contains(self, rights: Self) -> bool {
        self.0 & rights.0 == rights.0
    }
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Access {
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

/// Bytes of a local region, for a request to send from or receive into.
///
/// It borrows nothing. If its region is gone by the time of the request, the card fails the request.
///
/// It is laid out as `ibv_sge`: the address, a length below 2 GiB, and the lkey. One that unsafe code makes with
/// a key other than a region's may reach any memory that the card can.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[doc(alias = "SGE")]
#[repr(C)]
pub struct Span {
    pub(crate) address: u64,
    /// The top bit, which would make the segment an inline one, is clear.
    pub(crate) length: u32,
    pub(crate) key: u32,
}

impl Span {
    #[inline(always)]
    pub(crate) fn sum(spans: &[Self]) -> u64 {
        spans.iter().map(|span| u64::from(span.length)).sum()
    }

    /// The card would take a length of 0 for 2 GiB, so an empty span has no segment.
    #[inline(always)]
    pub(crate) fn segment(self) -> Option<DataSegment> {
        let mut segment = DataSegment::ZERO;
        segment.set_byte_count(self.length).set_lkey(self.key).set_addr(self.address);
        (self.length != 0).then_some(segment)
    }
}

/// A region as a peer names it. Whoever has this, and a connection in the region's domain, has its rights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct RemoteRegion {
    /// The address of its first byte. Each registration has its own, so that a stale name opens nothing.
    pub address: u64,
    /// Its length. This only informs: the card that has the region checks each access.
    pub length: u64,
    /// Its key.
    #[doc(alias = "rkey")]
    pub key: u32,
}

impl RemoteRegion {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const BYTES: usize = 20;

    /// The region from `offset` on.
    #[inline]
    #[must_use]
    pub const fn at(self, offset: u64) -> Self {
        Self {
            address: self.address.wrapping_add(offset),
            length: self.length.saturating_sub(offset),
            ..self
        }
    }

    /// The address, length and key, big-endian, to be sent to a peer.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let [a, b, c, d] =
            [self.address >> 32, self.address, self.length >> 32, self.length].map(|half| half as u32);
        zerocopy::transmute!([a, b, c, d, self.key].map(u32::to_be_bytes))
    }

    /// Undoes [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        let words: [[u8; 4]; 5] = zerocopy::transmute!(bytes);
        let [a, b, c, d, key] = words.map(u32::from_be_bytes);
        let whole = |high, low| u64::from(high) << 32 | u64::from(low);
        Self { address: whole(a, b), length: whole(c, d), key }
    }

    /// Only for a region of this driver's own making: see [`VARIANTS`](super::keyring::VARIANTS).
    #[inline]
    pub(crate) fn span(self, offset: u64, length: usize) -> Result<Span, RdmaError> {
        RdmaError::check_bounds(offset, length as u64, self.length)?;
        RdmaError::check_count("bytes in a span", length as u64, i32::MAX as u64)?;
        Ok(Span { address: self.address + offset, length: length as u32, key: self.key })
    }
}

/// Memory under a key. Dropping it revokes the key during the device's next call;
/// [`Device::deregister`] waits for that.
#[doc(alias = "MR")]
pub struct MemoryRegion {
    name: RemoteRegion,
    key: Lease<Key>,
    id: Id,
}

impl MemoryRegion {
    /// The memory that a region of that many extents and pages takes. One extent makes two pages at most,
    /// and another for each 2 GiB.
    pub const fn memory(extents: usize, pages: usize) -> MemoryNeeds {
        let owners = extents.saturating_mul(size_of::<Option<Shared<Region>>>());
        MemoryNeeds::private(Lease::<Key>::BYTES.saturating_add(owners), 2)
            .plus(MemoryNeeds::mailboxes(pages.saturating_mul(size_of::<u64>())))
            .plus(MemoryNeeds::objects(1))
    }

    /// `length` bytes from `offset`, less than 2 GiB of them.
    #[inline]
    pub fn span(&self, offset: u64, length: usize) -> Result<Span, RdmaError> {
        self.name.span(offset, length)
    }

    /// What a peer needs in order to reach it.
    #[inline]
    pub fn remote(&self) -> RemoteRegion {
        self.name
    }
}

impl fmt::Debug for MemoryRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MemoryRegion").field(&self.name).finish()
    }
}

/// What must outlast a key in the card.
pub(crate) struct Key {
    pub(crate) memory: PrivateSlice<Option<Shared<Region>>>,
    pub(crate) lent: Option<Buffer>,
    pub(crate) domain: InDomain,
    pub(crate) keyring: Shared<Keyring>,
    /// The low byte that it has now.
    pub(crate) variant: u8,
}

impl Drop for Key {
    fn drop(&mut self) {
        self.keyring.note_use(self.variant);
    }
}

impl Translation<'_> {
    /// The part of a key's context that a command and a fast registration both set.
    #[inline]
    pub(crate) fn context(&self, access: Access, variant: u8) -> MemoryKeyContext {
        let mut context = MemoryKeyContext::ZERO;
        context.set_access_mode_1_0(AccessMode::MTT).set_qpn(ANY_QUEUE).set_mkey_7_0(variant);
        context.set_start_addr(self.address()).set_len(self.length).set_log_page_size(self.page_shift as u8);
        context
            .set_lr(true)
            .set_lw(access.contains(Access::LOCAL_WRITE))
            .set_a(access.contains(Access::REMOTE_ATOMIC));
        context.set_rr(access.contains(Access::REMOTE_READ)).set_rw(access.contains(Access::REMOTE_WRITE));
        context
    }
}

impl<H: Hal> Device<H> {
    /// Puts `extents`, end to end, under one key.
    ///
    /// The region may start and end at any byte, but where two extents meet, each must do so at the edge
    /// of a 4 KiB page. The same memory may be in several regions. A function that has no atomic operations
    /// leaves that right out.
    pub async fn register(
        &mut self,
        domain: &Domain,
        extents: &[Extent<'_>],
        access: Access,
    ) -> Result<MemoryRegion, Error> {
        self.register_within(domain, extents, access, None).await
    }

    /// The same, with the region's first byte at `address`, as libibverbs has it. That lies as far into a 4 KiB page
    /// as the first extent does. An old rkey may then open a later region, after 254 others.
    #[doc(alias = "iova")]
    pub async fn register_at(
        &mut self,
        domain: &Domain,
        extents: &[Extent<'_>],
        access: Access,
        address: u64,
    ) -> Result<MemoryRegion, Error> {
        self.register_within(domain, extents, access, Some(address)).await
    }

    async fn register_within(
        &mut self,
        domain: &Domain,
        extents: &[Extent<'_>],
        access: Access,
        address: Option<u64>,
    ) -> Result<MemoryRegion, Error> {
        let mut translation = Translation::of(extents)?;
        let control = self.control().await;
        let variant = domain.keyring.oldest();
        let key = prepare_key(control, domain, extents, variant)?;
        translation.base = key.keyring.note_use(variant);
        address.map_or(Ok(()), |address| translation.move_to(address))?;
        let made = create_key(control, &key, &translation, translation.context(access, variant))?.await?;
        let number = made.number << 8 | u32::from(variant);
        Ok(MemoryRegion {
            name: RemoteRegion { address: translation.address(), length: translation.length, key: number },
            key,
            id: made.id,
        })
    }

    /// Revokes a region's key. Once this has succeeded, the card no longer touches the memory through it.
    pub async fn deregister(&mut self, region: MemoryRegion) -> Result<(), Error> {
        if region.key.domain.is_forgotten() {
            return Ok(());
        }
        check_current(self.engine(), &region.key.domain.function)?;
        let id = { region }.id;
        self.control().await.destroy(id).await
    }
}

pub(crate) fn prepare_key(
    control: &Control,
    domain: &Domain,
    extents: &[Extent<'_>],
    variant: u8,
) -> Result<Lease<Key>, Error> {
    let (keyring, domain) = (domain.keyring.clone(), domain.enter(control)?);
    if extents.iter().filter_map(|extent| extent.owner).any(|owner| !owner.is_of(&control.platform)) {
        return Err(Error::WrongDevice);
    }
    let memory =
        PrivateSlice::from_fn(&control.platform, extents.len(), |index| extents.get(index)?.owner.cloned())?;
    Lease::new(&control.platform, Key { memory, lent: None, domain, keyring, variant })
}

fn create_key<'a>(
    control: &'a mut Control,
    key: &Lease<Key>,
    translation: &Translation<'_>,
    mut context: MemoryKeyContext,
) -> Result<Creating<'a>, Error> {
    /// They make a command of 32 MiB, and at least 16 GiB of region.
    const MOST_PAGES: u64 = 1 << 22;
    let longest = 1u64.checked_shl(control.info.general.log_max_mrw_sz().into()).unwrap_or(u64::MAX);
    RdmaError::check_count("bytes in a region", translation.length, longest)?;
    RdmaError::check_count("pages in a region", translation.page_count(), MOST_PAGES)?;
    // Pages are counted in pairs.
    let pairs = translation.page_count().div_ceil(2) as u32;
    context.set_pd(key.domain.facts.number).set_translations_octword_size(pairs);
    context.set_a(context.a() && key.domain.facts.atomics.is_some());
    let mut command = CreateMemoryKey::default();
    *command.set_translations_octword_actual_size(pairs).memory_key_mkey_entry_mut() = context;
    let pages = &mut translation.pages().chain([0]).take(pairs as usize * 2);
    Ok(control.create(&MEMORY_KEY, key, Request::new(&command).listing(pairs as usize * 2, pages)))
}
