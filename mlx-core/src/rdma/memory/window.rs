//! Memory windows: keys that open a part of a region, and that a queue pair binds without a command.
//!
//! Source: Linux 6.12, `mlx5_ib_alloc_mw`; rdma-core 56, `set_bind_wr`.

use core::fmt;

use mlx_regs::resource::{AccessMode, CreateMemoryKey, MemoryKeyContext};
use mlx_regs::transport::{KeyFields, KeyTranslation, RegistrationSegment};
use zerocopy::IntoBytes;

use super::key_change::Change;
use super::keyring::VARIANTS;
use super::region::{Key, prepare_key};
use crate::device::{ANY_QUEUE, MEMORY_KEY};
use crate::dma::{Lease, PAGE};
use crate::hal::Hal;
use crate::rdma::queue_pair::send::RawRequest;
use crate::rdma::queue_pair::untyped::UntypedBatch;
use crate::rdma::{Access, Domain, KeyChange, MemoryRegion, RdmaError, RemoteRegion, Span};
use crate::{Device, Error, MemoryNeeds};

/// A list of runs is padded to a whole block. A window has only one.
const RUNS: usize = 4;

/// Who can reach a [`MemoryWindow`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum WindowScope {
    /// The peer of the queue pair that binds it, which can also
    /// [close](crate::rdma::Request::send_and_invalidate) it. It must be closed before it is bound again.
    #[doc(alias = "IBV_MW_TYPE_2")]
    QueuePair,
    /// Every peer of the domain.
    #[doc(alias = "IBV_MW_TYPE_1")]
    Domain,
}

/// A key for a part of a region, with rights of its own. [`bind`](Self::bind) opens it.
///
/// Each binding has another key and new addresses, so what a peer was told of an earlier one opens nothing.
/// Dropping its region closes it during the device's next call. So does dropping the window, once the ends of
/// its changes have been polled. After a change has failed, it may be open as before: drop it.
#[doc(alias = "MW")]
pub struct MemoryWindow {
    name: RemoteRegion,
    key: Lease<Key>,
    scope: WindowScope,
    /// The low bytes that its keys take in turns, and the place of the present one.
    variants: [u8; VARIANTS],
    turn: usize,
    /// Whether a binding may set the right to atomic operations.
    atomics: bool,
}

impl MemoryWindow {
    /// The memory that one takes.
    pub const MEMORY: MemoryNeeds = MemoryRegion::memory(0, 0);

    /// Opens `span` under a new key, with the remote rights of `access`. For a peer to write, the span's region
    /// needs [`Access::LOCAL_WRITE`]. It takes the room of three small requests.
    #[doc(alias = "BIND_MW")]
    pub fn bind(&mut self, span: Span, access: Access) -> KeyChange<'_> {
        KeyChange::new(Change::Bind(self, span, access))
    }

    /// Closes it. Once this has completed, its key opens nothing.
    pub fn unbind(&self) -> KeyChange<'_> {
        KeyChange::new(Change::Unbind(self))
    }

    /// What a peer needs in order to reach what was last bound.
    #[inline]
    pub fn remote(&self) -> RemoteRegion {
        self.name
    }

    /// The start of a request that changes the window, to that low byte.
    fn change(&self, variant: u8) -> (RegistrationSegment, MemoryKeyContext) {
        let (mut change, mut context) = (RegistrationSegment::ZERO, MemoryKeyContext::ZERO);
        let fields = KeyFields::FREE | KeyFields::KEY;
        change.set_inline(true).set_translation_offset_en(true).set_mkey_mask(match self.scope {
            WindowScope::QueuePair => fields | KeyFields::QUEUE_PAIR,
            WindowScope::Domain => fields,
        });
        context.set_qpn(ANY_QUEUE).set_mkey_7_0(variant);
        (change, context)
    }
}

impl fmt::Debug for MemoryWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MemoryWindow").field(&self.scope).field(&self.name).finish()
    }
}

impl<H: Hal> Device<H> {
    /// Creates a closed window, for the regions of `domain`.
    pub async fn create_window(
        &mut self,
        domain: &Domain,
        scope: WindowScope,
    ) -> Result<MemoryWindow, Error> {
        let control = self.control().await;
        let general = &control.info.general;
        Error::require(general.imaicl(), "memory windows (imaicl)")?;
        let atomics = general.atomic() && !general.umr_modify_atomic_disabled();
        let variants @ [variant, ..] = domain.keyring.by_age();
        let key = prepare_key(control, domain, &[], variant)?;
        key.keyring.note_use(variant);
        let mut command = CreateMemoryKey::default();
        let context = command.memory_key_mkey_entry_mut();
        context.set_free(true).set_umr_en(true).set_lr(true).set_access_mode_1_0(AccessMode::KLMS);
        context.set_pd(key.domain.facts.number).set_qpn(ANY_QUEUE).set_mkey_7_0(variant);
        context.set_translations_octword_size(RUNS as u32).set_en_rinval(scope == WindowScope::QueuePair);
        let index = control.create(&MEMORY_KEY, &key, &command).await?.number;
        let name = RemoteRegion { address: 0, length: 0, key: index << 8 | u32::from(variant) };
        Ok(MemoryWindow { name, key, scope, variants, turn: 0, atomics })
    }
}

impl MemoryWindow {
    pub(super) fn post_bind<H: Hal>(
        &mut self,
        batch: &mut UntypedBatch<'_, H>,
        request: RawRequest,
        span: Span,
        access: Access,
    ) -> Result<(), RdmaError> {
        if span.length == 0 {
            return Err(RdmaError::EmptyExtent(0));
        }
        let turn = (self.turn + 1) % VARIANTS;
        let variant = self.variants.get(turn).copied().unwrap_or(self.key.variant);
        let (mut change, mut context) = self.change(variant);
        let mut fields = change.mkey_mask() | KeyFields::LENGTH | KeyFields::START_ADDRESS;
        fields = fields | KeyFields::LOCAL_WRITE | KeyFields::REMOTE_READ | KeyFields::REMOTE_WRITE;
        if self.atomics {
            fields = fields | KeyFields::ATOMIC;
        } else if access.contains(Access::REMOTE_ATOMIC) {
            return Err(RdmaError::NoAtomics);
        }
        change.set_mkey_mask(fields).set_xlt_octowords(RUNS as u16);
        if self.scope == WindowScope::QueuePair {
            change.set_check_not_free(true);
            context.set_qpn(batch.pair.sends.number);
        }
        // A word is then aligned for the peer if it is here.
        let address = self.key.keyring.note_use(variant) + span.address % PAGE as u64;
        context
            .set_start_addr(address)
            .set_len(span.length.into())
            .set_a(access.contains(Access::REMOTE_ATOMIC));
        context.set_rr(access.contains(Access::REMOTE_READ)).set_rw(access.contains(Access::REMOTE_WRITE));
        let mut runs = [KeyTranslation::ZERO; RUNS];
        runs[0].set_bcount(span.length).set_key(span.key).set_va(span.address);

        let parts = [change.as_bytes(), context.as_bytes(), runs.as_bytes()];
        self.post(batch, request, &parts)?;
        let key = self.name.key & !0xff | u32::from(variant);
        self.name = RemoteRegion { address, length: span.length.into(), key };
        (self.turn, self.key.variant) = (turn, variant);
        Ok(())
    }

    pub(super) fn post_unbind<H: Hal>(
        &self,
        batch: &mut UntypedBatch<'_, H>,
        request: RawRequest,
    ) -> Result<(), RdmaError> {
        let (mut change, mut context) = self.change(self.key.variant);
        change.set_check_qpn(self.scope == WindowScope::QueuePair);
        self.post(batch, request, &[change.as_bytes(), context.set_free(true).as_bytes()])
    }

    fn post<H: Hal>(
        &self,
        batch: &mut UntypedBatch<'_, H>,
        request: RawRequest,
        parts: &[&[u8]],
    ) -> Result<(), RdmaError> {
        if !batch.pair.domain.is(&self.key.domain) {
            return Err(RdmaError::WrongDomain);
        }
        batch.post_raw(
            RawRequest { immediate: self.name.key, keeps: Some(self.key.another_use()), ..request },
            parts,
        )
    }
}
