//! Keys that a queue pair fills and empties between its other requests, without a command.

use core::fmt;

use mlx_regs::resource::{AccessMode, CreateMemoryKey, MemoryKeyContext};
use mlx_regs::transport::{Fence, KeyFields, RegistrationSegment};
use mlx_regs::work_request::SEGMENT_SIZE;
use zerocopy::IntoBytes;

use super::key_change::Change;
use super::keyring::VARIANTS;
use super::region::{Key, prepare_key};
use super::translation::Translation;
use crate::device::{ANY_QUEUE, Id, MEMORY_KEY};
use crate::dma::{Lease, PAGE};
use crate::hal::Hal;
use crate::rdma::queue_pair::send::{Kept, KeyParts, KeyRequest, both_fences};
use crate::rdma::queue_pair::untyped::UntypedBatch;
use crate::rdma::{Access, Domain, Extent, KeyChange, MemoryRegion, RdmaError, RemoteRegion, Span};
use crate::{Device, Error, MemoryNeeds};

/// The segments of a registration before its pages: control, registration and key context.
pub(crate) const HEADER_SEGMENTS: usize = 8;
/// The list of pages is padded to a whole block.
const PAGES_IN_BLOCK: usize = 8;
/// What the longest request has room for.
const MOST_PAGES: usize = 104;

/// A key for one transfer at a time: [`open`](Self::open) puts some memory under it, and
/// [`close`](Self::close), or the peer's [`send_and_invalidate`](crate::rdma::Request::send_and_invalidate),
/// closes it again. Each registration has another key and new addresses, so what a peer was told of an
/// earlier one opens nothing.
#[doc(alias = "FRWR", alias = "UMR")]
pub struct FastRegion {
    name: RemoteRegion,
    pub(super) key: Lease<Key>,
    pub(super) id: Id,
    /// The card has been told to destroy the key.
    pub(super) is_revoked: bool,
    /// The low bytes that its keys take in turns, and the place of the present one.
    variants: [u8; VARIANTS],
    turn: usize,
    most_pages: usize,
    /// What a registration must wait for, on this card.
    fence: Fence,
    /// Whether a registration may set the right to atomic operations.
    atomics: bool,
}

impl FastRegion {
    /// The memory that one takes, if it is created within that many extents.
    pub const fn memory(extents: usize) -> MemoryNeeds {
        MemoryRegion::memory(extents, 0)
    }

    /// Opens `extents` under a new key; the region must be closed. They follow the rules of [`Device::register`],
    /// and make at most 104 pages; one extent alone makes few, whatever its length.
    pub fn open<'a>(&'a mut self, extents: &'a [Extent<'a>], access: Access) -> KeyChange<'a> {
        KeyChange::new(Change::Open(self, extents, access))
    }

    /// Closes it. Once this has completed, its key opens nothing. It can be opened again by the next request.
    pub fn close(&self) -> KeyChange<'_> {
        KeyChange::new(Change::Close(self))
    }

    /// `length` bytes from `offset` of what was last registered.
    #[inline]
    pub fn span(&self, offset: u64, length: usize) -> Result<Span, RdmaError> {
        self.name.span(offset, length)
    }

    /// What a peer needs in order to reach what was last registered.
    #[inline]
    pub fn remote(&self) -> RemoteRegion {
        self.name
    }

    /// The key keeps only the memory that it was created for, so it must never be given any other.
    pub(super) fn check_kept(&self, extents: &[Extent<'_>]) -> Result<(), RdmaError> {
        let kept = |owner| self.key.memory.iter().flatten().any(|memory| memory.is(owner));
        match extents.iter().position(|extent| !extent.owner.is_none_or(kept)) {
            Some(index) => Err(RdmaError::WrongMemory(index)),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for FastRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FastRegion").field(&self.name).finish()
    }
}

impl<H: Hal> Device<H> {
    /// Creates a closed fast region. It keeps the [`Memory`](crate::rdma::Memory) of each of `within` allocated,
    /// and can open any parts of those, and foreign memory.
    pub async fn create_fast_region(
        &mut self,
        domain: &Domain,
        within: &[Extent<'_>],
    ) -> Result<FastRegion, Error> {
        let control = self.control().await;
        let general = &control.info.general;
        let room = crate::rdma::queue_pair::create::most_send_segments(control)
            .saturating_sub(HEADER_SEGMENTS)
            * SEGMENT_SIZE
            / size_of::<u64>();
        let most_pages = room.min(MOST_PAGES) / PAGES_IN_BLOCK * PAGES_IN_BLOCK;
        Error::require(
            most_pages != 0 && !general.umr_modify_entity_size_disabled(),
            "fast registration (umr_modify_entity_size_disabled)",
        )?;
        let atomics = general.atomic() && !general.umr_modify_atomic_disabled();
        // The values of `umr_fence` are Linux's MLX5_CAP_UMR_FENCE_*.
        let fence = match general.umr_fence() {
            2 => Fence::NONE,
            1 => Fence::SMALL,
            _ => Fence::STRONG,
        };
        let variants @ [variant, ..] = domain.keyring.by_age();
        let key = prepare_key(control, domain, within, variant)?;
        key.keyring.note_use(variant);
        let mut command = CreateMemoryKey::default();
        let context = command.memory_key_mkey_entry_mut();
        context.set_free(true).set_umr_en(true).set_lr(true).set_access_mode_1_0(AccessMode::MTT);
        context.set_pd(key.domain.facts.number).set_qpn(ANY_QUEUE).set_mkey_7_0(variant);
        context.set_translations_octword_size(most_pages as u32 / 2).set_log_page_size(PAGE.ilog2() as u8);
        let made = control.create(&MEMORY_KEY, &key, &command).await?;
        let name = RemoteRegion { address: 0, length: 0, key: made.number << 8 | u32::from(variant) };
        Ok(FastRegion {
            name,
            key,
            id: made.id,
            is_revoked: false,
            variants,
            turn: 0,
            most_pages,
            fence,
            atomics,
        })
    }
}

#[inline(always)]
fn page_entry(page: u64) -> u64 {
    const READ_AND_WRITE: u64 = 0b11;
    (page | READ_AND_WRITE).to_be()
}

impl FastRegion {
    /// The key must keep the memory of `extents`.
    pub(super) fn post_open<H: Hal>(
        &mut self,
        batch: &mut UntypedBatch<'_, H>,
        request: KeyRequest,
        extents: &[Extent<'_>],
        access: Access,
    ) -> Result<(), RdmaError> {
        let translation = Translation::of(extents)?;
        RdmaError::check_count("pages in a fast region", translation.page_count(), self.most_pages as u64)?;
        let listed = (translation.page_count() as usize).next_multiple_of(PAGES_IN_BLOCK);
        let mut pages = [0u64; MOST_PAGES];
        pages.iter_mut().zip(translation.pages()).for_each(|(entry, page)| *entry = page_entry(page));
        let (pages, kept) = (pages.get(..listed).unwrap_or_default(), self.key.another_use());
        self.post_pages(batch, request, (translation, pages), access, || (Some(kept), None, false))
    }

    /// The same for one buffer, whose pages are so large that it lies in two. `keep` must keep the key.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn post_buffer<H: Hal>(
        &mut self,
        batch: &mut UntypedBatch<'_, H>,
        request: KeyRequest,
        extent: Extent<'_>,
        access: Access,
        keep: impl FnOnce() -> Kept,
    ) -> Result<(), RdmaError> {
        let translation = Translation::of(core::slice::from_ref(&extent))?;
        let size = 1 << translation.page_shift;
        let first = extent.address & !(size - 1);
        let second = if translation.page_count() == 2 { page_entry(first + size) } else { 0 };
        let pages: [u64; PAGES_IN_BLOCK] = [page_entry(first), second, 0, 0, 0, 0, 0, 0];
        self.post_pages(batch, request, (translation, &pages), access, keep)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn post_pages<H: Hal>(
        &mut self,
        batch: &mut UntypedBatch<'_, H>,
        request: KeyRequest,
        (mut translation, pages): (Translation<'_>, &[u64]),
        access: Access,
        keep: impl FnOnce() -> Kept,
    ) -> Result<(), RdmaError> {
        let listed = pages.len();
        let mut fields = KeyFields::LENGTH | KeyFields::PAGE_SIZE | KeyFields::START_ADDRESS | KeyFields::KEY;
        fields = fields | KeyFields::LOCAL_READ | KeyFields::LOCAL_WRITE | KeyFields::REMOTE_READ;
        fields = fields | KeyFields::REMOTE_WRITE | KeyFields::REMOTE_INVALIDATE | KeyFields::SMALL_FENCE;
        // The right is set whenever it can be, or it would linger from an earlier registration.
        if self.atomics {
            fields = fields | KeyFields::ATOMIC;
        } else if access.contains(Access::REMOTE_ATOMIC) {
            return Err(RdmaError::NoAtomics);
        }
        let mut change = RegistrationSegment::ZERO;
        change.set_inline(true).set_check_not_free(true).set_xlt_octowords(listed as u16 / 2);
        change.set_mkey_mask(fields | KeyFields::FREE);
        let turn = if self.turn + 1 == VARIANTS { 0 } else { self.turn + 1 };
        let variant = self.variants.get(turn).copied().unwrap_or(self.key.variant);
        translation.base = self.key.keyring.note_use(variant);
        let mut context = translation.context(access, variant);
        context.set_umr_en(true).set_en_rinval(true).set_translations_octword_size(listed as u32 / 2);

        let key = self.name.key & !0xff | u32::from(variant);
        let request = KeyRequest { fence: both_fences(request.fence, self.fence), ..request };
        self.post(batch, request, (key, &change, &context, pages.as_bytes().as_chunks().0), keep)?;
        self.name = RemoteRegion { address: translation.address(), length: translation.length, key };
        (self.turn, self.key.variant) = (turn, variant);
        Ok(())
    }

    pub(super) fn post_close<H: Hal>(
        &self,
        batch: &mut UntypedBatch<'_, H>,
        request: KeyRequest,
    ) -> Result<(), RdmaError> {
        self.post_free(batch, request, || (Some(self.key.another_use()), None, false))
    }

    /// The same, where `keep` keeps the key.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(super) fn post_free<H: Hal>(
        &self,
        batch: &mut UntypedBatch<'_, H>,
        request: KeyRequest,
        keep: impl FnOnce() -> Kept,
    ) -> Result<(), RdmaError> {
        let (mut change, mut context) = (RegistrationSegment::ZERO, MemoryKeyContext::ZERO);
        change.set_inline(true).set_mkey_mask(KeyFields::FREE);
        self.post(batch, request, (self.name.key, &change, context.set_free(true), &[]), keep)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn post<H: Hal>(
        &self,
        batch: &mut UntypedBatch<'_, H>,
        request: KeyRequest,
        parts: KeyParts<'_>,
        keep: impl FnOnce() -> Kept,
    ) -> Result<(), RdmaError> {
        if self.is_revoked || !batch.pair.domain.is(&self.key.domain) {
            return Err(RdmaError::WrongDomain);
        }
        batch.post_key(request, parts, keep)
    }
}
