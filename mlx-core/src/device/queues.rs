//! The objects that every feature's queues need: UARs, EQs, CQs, protection domains and keys.

use mlx_regs::Opcode;
use mlx_regs::completion::{CreateCompletionQueue, DestroyCompletionQueue, ModifyCompletionQueue};
use mlx_regs::event::{CreateEventQueue, DestroyEventQueue};
use mlx_regs::resource::{
    AccessMode, AllocateDoorbellPage, CreateMemoryKey, DestroyMemoryKey, FreeDoorbellPage,
    FreeProtectionDomain,
};

use super::{Control, Creating, Device, Event, Kind, Mishap, Owner, Recovery, field, refers};
use crate::dma::{Claim, Lease};
use crate::hal::Hal;
use crate::queue::{Completions, DoorbellPage, EventState, Events, Hub};
use crate::{
    AdaptiveModeration, CompletionConfig, CompletionQueue, Error, EventQueue, EventQueueConfig, Moderation,
    QueueId,
};

pub(crate) static DOORBELL_PAGE: Kind = Kind::new(
    |control, it| control.run(FreeDoorbellPage::default().set_uar(it.number)),
    Recovery::Rebuilt(&[]),
);

pub(crate) static PROTECTION_DOMAIN: Kind =
    Kind::new(|control, it| control.run(FreeProtectionDomain::default().set_pd(it.number)), Recovery::Lost);

pub(crate) static MEMORY_KEY: Kind = Kind::new(
    |control, it| control.run(DestroyMemoryKey::default().set_mkey_index(it.number)),
    Recovery::Lost,
);

pub(crate) static EVENT_QUEUE: Kind = Kind::new(
    |control, it| control.run(DestroyEventQueue::default().set_eq_number(it.number as u8)),
    Recovery::Rebuilt(&[refers::<CreateEventQueue>("eq_context_entry.uar_page", Opcode::ALLOC_UAR)]),
);

static COMPLETION_QUEUE: Kind = Kind::new(
    |control, it| control.run(DestroyCompletionQueue::default().set_cqn(it.number)),
    Recovery::Rebuilt(&[
        refers::<CreateCompletionQueue>("cq_context.uar_page", Opcode::ALLOC_UAR),
        refers::<CreateCompletionQueue>("cq_context.c_eqn_or_apu_element", Opcode::CREATE_EQ),
    ]),
)
.failing(|it, mishap| match mishap {
    Mishap::Completions(number, fault) if number == it.number => {
        Some(Event::CompletionsLost { queue: QueueId(number), fault })
    }
    _ => None,
});

static MODERATION: Kind = Kind::setting(
    &[field::<ModifyCompletionQueue>("cqn")],
    &[refers::<ModifyCompletionQueue>("cqn", Opcode::CREATE_CQ)],
);

/// In a key's context: any queue of the domain may use it.
pub(crate) const ANY_QUEUE: u32 = 0xff_ffff;
/// The low byte of each key for buffers, which the driver chooses. With 0, key 1 would end a scatter list.
pub(crate) const BUFFER_VARIANT: u8 = 0x4d;

/// Makes a key that takes device addresses as they are, for local access only: the one that Linux uses for
/// packets. The descriptors, which only the driver writes, decide what the card touches.
pub(crate) fn buffer_key(domain: u32) -> CreateMemoryKey {
    let mut command = CreateMemoryKey::default();
    let key = command.memory_key_mkey_entry_mut();
    key.set_access_mode_1_0(AccessMode::PHYSICAL).set_length64(true).set_lr(true).set_lw(true);
    key.set_pd(domain).set_qpn(ANY_QUEUE).set_mkey_7_0(BUFFER_VARIANT);
    command
}

impl Control {
    pub(crate) fn create_doorbell_page(&mut self, owner: Owner<'_>) -> Creating<'_> {
        self.create(&DOORBELL_PAGE, owner, &AllocateDoorbellPage::default())
    }

    /// As [`start_completions`](Self::start_completions) chooses it, for a queue that has no ring of completions.
    #[cfg(feature = "rdma")]
    pub(crate) async fn doorbells_for(&mut self, owner: Owner<'_>) -> Result<DoorbellPage, Error> {
        match self.properties.atomic_doorbells {
            true => Ok(self.common.doorbells),
            false => DoorbellPage::new(self.create_doorbell_page(owner).await?.number, &self.properties),
        }
    }

    /// Gives a new queue its doorbell page and, unless it shares one, its CQ.
    pub(crate) async fn start_completions(
        &mut self,
        owner: Owner<'_>,
        completions: &mut Completions,
    ) -> Result<(), Error> {
        // The halves of two doorbells must not interleave.
        completions.doorbells = match self.properties.atomic_doorbells {
            true => self.common.doorbells,
            false => DoorbellPage::new(self.create_doorbell_page(owner).await?.number, &self.properties)?,
        };
        if !completions.is_shared() {
            let queue = self.create_completion_queue(owner, completions).await?;
            completions.created(queue.number);
        }
        Ok(())
    }

    #[inline(never)]
    fn create_completion_queue(&mut self, owner: Owner<'_>, completions: &Completions) -> Creating<'_> {
        let command = &mut CreateCompletionQueue::default();
        completions.describe(command, self.common.event_queue);
        self.create_queue(&COMPLETION_QUEUE, owner, command, completions.ring())
    }

    fn number_of(&self, kind: &'static Kind, claim: &Claim) -> Option<u32> {
        self.objects_of(kind, claim).next().map(|object| object.number)
    }

    pub(crate) fn doorbells_of(&self, claim: &Claim) -> Result<DoorbellPage, Error> {
        let own = self.number_of(&DOORBELL_PAGE, claim);
        own.map_or(Ok(self.common.doorbells), |number| DoorbellPage::new(number, &self.properties))
    }

    pub(crate) fn restart_hub(&self, hub: &mut Lease<Hub>) -> Result<(), Error> {
        self.commands.check()?;
        let number = self.number_of(&COMPLETION_QUEUE, hub.claim()).ok_or(Error::WrongDevice)?;
        // No member can have started since the reset, so nothing has been written to the ring.
        if !hub.function.is(&self.function) {
            let doorbells = self.doorbells_of(hub.claim())?;
            hub.completions.renumber(QueueId(number), doorbells, &self.function);
            hub.function = self.function.clone();
        }
        hub.failure = None;
        Ok(())
    }
}

impl<H: Hal> Device<H> {
    /// Creates a queue that turns completions into interrupts.
    pub async fn create_event_queue(&mut self, config: EventQueueConfig) -> Result<EventQueue, Error> {
        let vectors = usize::from(self.control.properties.interrupt_vectors);
        Error::require(vectors != 0, "interrupts, as its platform has set up neither MSI-X nor INTx")?;
        Error::check_range("the MSI-X vector", config.vector.into(), 0, vectors - 1)?;
        let control = self.control().await;
        // Its doorbells are single words, so it can share the common page on any CPU.
        let state = EventState::new(&control.platform, &control.function, control.common.doorbells, config)?;
        let most = 1 << control.info.general.log_max_eq_sz().min(30);
        Error::check_range("the entries of an event queue", Events::entries(config.queues), 1, most)?;
        let mut queue = Lease::new(&control.platform, state)?;
        let command = queue.events.describe(config.vector, &[]);
        let creating = control.create_queue(&EVENT_QUEUE, &queue, &command, queue.events.ring());
        queue.events.number = creating.await?.number as u8;
        Ok(EventQueue(queue))
    }

    /// Creates a completion queue for send and receive queues to share.
    pub fn create_completion_queue<'a>(
        &'a mut self,
        config: CompletionConfig<'_>,
    ) -> impl Future<Output = Result<CompletionQueue<H>, Error>> + use<'a, H> {
        let config = config.detach();
        async move {
            let general = &self.info().general;
            Error::require(general.cqe_version() == 1, "completions that name their queue (cqe_version)")?;
            let most_entries = 1 << general.log_max_cq_sz().min(24);
            let control = self.control().await;
            let hub = Hub::new(&control.platform, &control.function, config, most_entries)?;
            let mut hub = Lease::new(&control.platform, hub)?;
            let (claim, state) = hub.claim_and_state();
            control.start_completions(claim.into(), &mut state.completions).await?;
            Ok(CompletionQueue { hub, hal: self.hal.clone() })
        }
    }

    /// Sets how long `queue` holds its events back. For a member of a [`CompletionQueue`], it sets that
    /// of all the members.
    pub async fn set_moderation(&mut self, queue: QueueId, moderation: Moderation) -> Result<(), Error> {
        const PERIOD_AND_COUNT: u32 = 0b11;
        Error::require(self.info().general.cq_moderation(), "interrupt moderation (cq_moderation)")?;
        Error::check_range("a moderation time in microseconds", moderation.microseconds.into(), 0, 4095)?;
        let (control, number) = (self.control().await, queue.completion_queue());
        let entry = control.ledger.live(&COMPLETION_QUEUE).find(|entry| entry.object.number == number);
        let claim = entry.and_then(|entry| entry.claims[0].clone());
        let mut command = ModifyCompletionQueue::default();
        command.set_cqn(number).modify_field_select_resize_field_select_mut().set(PERIOD_AND_COUNT);
        command
            .cq_context_mut()
            .set_cq_period(moderation.microseconds)
            .set_cq_max_count(moderation.completions);
        control.set(&MODERATION, Owner::either(claim.as_ref(), None), &command).await
    }

    /// Changes a queue's moderation if its load has changed. `frames` is its count so far, from its
    /// `counters`. Call it after each wake-up, or on a timer: it mostly ends at once, and sends a command
    /// at most every 10 ms.
    pub async fn adapt_moderation(
        &mut self,
        adaptive: &mut AdaptiveModeration,
        frames: u64,
    ) -> Result<(), Error> {
        if let Some(level) = adaptive.measure(self.hal.now(), frames) {
            self.set_moderation(adaptive.queue, AdaptiveModeration::at(level)).await?;
            adaptive.level = level;
        }
        Ok(())
    }
}

impl EventQueue {
    /// Makes the queue work again after [`Device::recover`]. Otherwise it does nothing.
    pub fn recover(&mut self, device: &mut Device<impl Hal>) -> Result<(), Error> {
        let control = &*device.control;
        control.commands.check()?;
        let number = control.number_of(&EVENT_QUEUE, self.0.claim()).ok_or(Error::WrongDevice)?;
        if !self.0.function.is(&control.function) {
            self.0.renumber(number as u8, control.common.doorbells, &control.function);
        }
        Ok(())
    }
}

impl<H: Hal> CompletionQueue<H> {
    /// Makes the queue work again after an error or after [`Device::recover`]. Recovering a member does
    /// this too.
    pub fn recover(&mut self, device: &mut Device<H>) -> Result<(), Error> {
        device.control.restart_hub(&mut self.hub)
    }
}
