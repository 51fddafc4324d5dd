//! Doorbell pages, domains and memory keys.

use mlx_regs::Status;
use mlx_regs::resource::{
    AccessMode, AllocateDoorbellPage, AllocateProtectionDomain, AllocateTransportDomain, CreateMemoryKey,
    DestroyMemoryKey, FreeDoorbellPage, FreeProtectionDomain, FreeTransportDomain, QuerySpecialKeys,
};

use super::translation::{Key, PAGE_RIGHTS, RESERVED_KEY};
use crate::ObjectKind::{DoorbellPage, MemoryKey, ProtectionDomain, TransportDomain};
use crate::firmware::{Call, Outcome, ensure, refuse};
use crate::model::Model;
use crate::ring::addresses;

/// The pages below this hold the initialisation segment.
const FIRST_DOORBELL_PAGE: u64 = 16;

impl Model {
    pub(crate) fn allocate_doorbell_page(&mut self, call: Call<AllocateDoorbellPage>) -> Outcome {
        let pages = self.bar_bytes() >> self.function.capabilities.log_doorbell_page_bytes();
        let limit = pages.saturating_sub(FIRST_DOORBELL_PAGE);
        call.reply.set_uar(self.function.objects.ledger.create(DoorbellPage, limit, Vec::new())?);
        Ok(())
    }

    /// A page may go before its queues, if the card lets it: rdma-core does that when a program closes a device
    /// with queues left, and Linux never asks again. Ringing on the page is a violation from then on.
    pub(crate) fn free_doorbell_page(&mut self, call: Call<FreeDoorbellPage>) -> Outcome {
        let (ledger, page) = (&mut self.function.objects.ledger, DoorbellPage.numbered(call.input.uar()));
        if self.options.firmware.guards_doorbell_pages { ledger.destroy(page) } else { ledger.abandon(page) }
    }

    pub(crate) fn allocate_protection_domain(&mut self, call: Call<AllocateProtectionDomain>) -> Outcome {
        let limit = 1 << self.function.capabilities.general().log_max_pd();
        call.reply.set_pd(self.function.objects.ledger.create(ProtectionDomain, limit, Vec::new())?);
        Ok(())
    }

    pub(crate) fn free_protection_domain(&mut self, call: Call<FreeProtectionDomain>) -> Outcome {
        self.function.objects.ledger.destroy(ProtectionDomain.numbered(call.input.pd()))
    }

    pub(crate) fn allocate_transport_domain(&mut self, call: Call<AllocateTransportDomain>) -> Outcome {
        let limit = 1 << self.ethernet_limits()?.log_max_transport_domain();
        call.reply.set_transport_domain(self.function.objects.ledger.create(
            TransportDomain,
            limit,
            Vec::new(),
        )?);
        Ok(())
    }

    pub(crate) fn free_transport_domain(&mut self, call: Call<FreeTransportDomain>) -> Outcome {
        self.function.objects.ledger.destroy(TransportDomain.numbered(call.input.transport_domain()))
    }

    pub(crate) fn create_key(&mut self, call: Call<CreateMemoryKey>) -> Outcome {
        let context = *call.input.memory_key_mkey_entry();
        let mode = context.access_mode_1_0();
        ensure(
            context.access_mode_4_2() == 0 && mode <= AccessMode::KLMS,
            "this kind of key is not modelled",
        )?;
        ensure(!call.input.pg_access() && !context.bsf_en(), "paging and signatures are not modelled")?;
        ensure(
            !context.length64() || mode == AccessMode::PHYSICAL,
            "only a physical key can cover all memory",
        )?;
        ensure(
            context.start_addr().checked_add(context.len()).is_some(),
            "the key runs past the last address",
        )?;
        let mut translations = Vec::new();
        if mode != AccessMode::PHYSICAL {
            let (shift, listed) = (context.log_page_size(), call.input.translations_octword_actual_size());
            let paged = mode == AccessMode::MTT;
            ensure(!paged || (12..=31).contains(&shift), "the page size is out of range")?;
            ensure(
                listed <= context.translations_octword_size(),
                "more pages are listed than the key holds",
            )?;
            if call.list.len() / 16 < listed as usize {
                return refuse(Status::BAD_INPUT_LENGTH, "fewer pages are listed than counted");
            }
            // Without on-demand paging, the command grants every page both rights.
            let rights = if paged { PAGE_RIGHTS } else { 0 };
            translations.extend(addresses(call.list).take(2 * listed as usize).map(|word| word | rights));
        }
        let limit = 1 << self.function.capabilities.general().log_max_mkey();
        let objects = &mut self.function.objects;
        let index = objects.ledger.create(MemoryKey, limit, vec![ProtectionDomain.numbered(context.pd())])?;
        objects.keys.insert(index, Key { context, translations });
        objects.key_changes += 1;
        call.reply.set_mkey_index(index);
        Ok(())
    }

    pub(crate) fn destroy_key(&mut self, call: Call<DestroyMemoryKey>) -> Outcome {
        self.function.objects.ledger.destroy(MemoryKey.numbered(call.input.mkey_index()))?;
        self.function.objects.keys.remove(&call.input.mkey_index());
        Ok(())
    }

    pub(crate) fn query_special_keys(&mut self, call: Call<QuerySpecialKeys>) -> Outcome {
        call.reply.set_resd_lkey(RESERVED_KEY);
        if self.function.capabilities.general().terminate_scatter_list_mkey() {
            call.reply.set_terminate_scatter_list_mkey(self.options.ethernet.end_of_list_key);
        }
        Ok(())
    }
}
