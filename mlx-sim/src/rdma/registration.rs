//! Requests that change a memory key (UMR), and a peer's wish to invalidate one.

use mlx_regs::queue_pair::Service;
use mlx_regs::resource::{AccessMode, MemoryKeyContext};
use mlx_regs::transport::{KeyFields, RegistrationSegment};

use super::queue_pair::QueuePair;
use super::request::{Part, take};
use crate::ObjectKind;
use crate::datapath::{ANY_QUEUE, Failure, KeyUser};
use crate::model::Model;
use crate::ring::addresses;

/// Translations are counted in units of 16 bytes, and are copied four units at a time.
const UNIT: usize = 16;
const UNITS_AT_ONCE: usize = 4;

/// What a queue may do to keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Privilege {
    /// Change those of its own domain, but list no pages, since those are device addresses.
    Ordinary,
    /// List their pages too.
    Pages,
    /// Change any key, and move it to another domain.
    AnyDomain,
}

impl Privilege {
    pub(super) fn of(pair: &QueuePair) -> Self {
        match pair.context.st() {
            Service::REGISTRATION => Self::AnyDomain,
            _ if pair.context.fre() => Self::Pages,
            _ => Self::Ordinary,
        }
    }
}

/// Copies the fields that `mask` selects, unless it selects one that the model lacks.
fn changed(
    mut context: MemoryKeyContext,
    wanted: &MemoryKeyContext,
    mask: KeyFields,
) -> Option<MemoryKeyContext> {
    macro_rules! copy {
        ($($bit:ident: $($field:ident)*,)*) => {{
            $(if mask.0 & KeyFields::$bit.0 != 0 {
                $(pastey::paste! { context.[<set_ $field>](wanted.$field()) };)*
            })*
            (mask.0 & !($(KeyFields::$bit.0)|*) == 0).then_some(context)
        }};
    }
    copy! {
        LENGTH: len length64,
        PAGE_SIZE: log_page_size,
        START_ADDRESS: start_addr,
        DOMAIN: pd,
        REMOTE_INVALIDATE: en_rinval,
        KEY: mkey_7_0,
        QUEUE_PAIR: qpn,
        LOCAL_READ: lr,
        LOCAL_WRITE: lw,
        REMOTE_READ: rr,
        REMOTE_WRITE: rw,
        ATOMIC: a,
        SMALL_FENCE: small_fence_on_rdma_read_response,
        FREE: free,
    }
}

impl Model {
    /// `segments` are those after the control segment.
    pub(crate) fn register_key(
        &mut self,
        user: KeyUser,
        privilege: Privilege,
        key: u32,
        mut segments: &[u8],
    ) -> Result<(), Failure> {
        let (request, wanted): (RegistrationSegment, MemoryKeyContext) =
            (take(&mut segments)?, take(&mut segments)?);
        let (units, index) = (usize::from(request.xlt_octowords()), key >> 8);
        let extended = self.function.capabilities.general().umr_extended_translation_offset();
        let offset = match request.translation_offset_en() {
            true if extended => {
                (request.xlt_offset_47_16() as usize) << 16 | usize::from(request.xlt_offset())
            }
            true => request.xlt_offset().into(),
            false => 0,
        };
        if !units.is_multiple_of(UNITS_AT_ONCE) || !offset.is_multiple_of(UNITS_AT_ONCE) {
            return Err(Failure::UNPADDED_TRANSLATIONS);
        }
        let list = if request.inline() || units == 0 {
            segments.get(..units * UNIT).ok_or(Failure::UNPADDED_TRANSLATIONS)?.to_vec()
        } else {
            let buffer = Part::Buffer(take(&mut segments)?);
            if buffer.length() < units * UNIT {
                return Err(Failure::UNPADDED_TRANSLATIONS);
            }
            self.gather_at(user, &[buffer], 0..units * UNIT)?
        };

        let fixed = self.function.capabilities.general().umr_modify_atomic_disabled();
        if fixed && request.mkey_mask().0 & KeyFields::ATOMIC.0 != 0 {
            return Err(Failure::KEY_STATE);
        }
        let objects = &mut self.function.objects;
        objects.key_changes += 1;
        let key = objects.keys.get_mut(&index).ok_or(Failure::KEY_STATE)?;
        let (old, paged) = (key.context, key.context.access_mode_1_0() == AccessMode::MTT);
        let context = changed(old, &wanted, request.mkey_mask()).ok_or(Failure::MALFORMED)?;
        let allowed = privilege == Privilege::AnyDomain
            || old.pd() == user.domain
                && context.pd() == old.pd()
                && (privilege == Privilege::Pages || !paged || units == 0);
        let refused = request.check_free() && old.free()
            || request.check_not_free() && !old.free()
            || request.check_qpn() && ![ANY_QUEUE, user.queue].contains(&old.qpn())
            || paged && !context.free() && !(12..=31).contains(&context.log_page_size());
        if !old.umr_en() || !allowed || refused {
            return Err(Failure::KEY_STATE);
        }
        if offset + units > (old.translations_octword_size() as usize).next_multiple_of(UNITS_AT_ONCE) {
            return Err(Failure::TOO_MANY_TRANSLATIONS);
        }
        let domain = vec![ObjectKind::ProtectionDomain.numbered(context.pd())];
        objects
            .ledger
            .set_needs(ObjectKind::MemoryKey.numbered(index), domain)
            .map_err(|_| Failure::KEY_STATE)?;
        key.context = context;
        let words = 2 * offset..2 * (offset + units);
        key.translations.resize(key.translations.len().max(words.end), 0);
        key.translations.splice(words, addresses(&list));
        Ok(())
    }

    /// Frees a key at the peer's request, and returns whether the peer may ask that.
    pub(super) fn invalidate_for_peer(&mut self, pair: &QueuePair, key: u32) -> bool {
        let found = self.function.objects.keys.get_mut(&(key >> 8));
        let found =
            found.filter(|found| found.is_usable(pair.remote_user(), key) && found.context.en_rinval());
        found.map(|found| found.context.set_free(true)).is_some()
    }
}
