//! The extended reliable service (XRC), in which each request names the SRQ that receives it.
//!
//! Source: Linux 6.12, mlx5_ib's `create_xrc_tgt_qp`, `create_user_qp` and `create_xrc_srq_cmd`.

use core::fmt;

use mlx_regs::completion::CompletionEntry;
use mlx_regs::queue_pair::{InitToReceiving, ToError};
use mlx_regs::shared_receive::{
    AllocateExtendedDomain, CreateExtendedQueue, DestroyExtendedQueue, FreeExtendedDomain,
};

use super::hub::{SharedReceived, check_format};
use super::receive::Receives;
use super::shared_receive::{SharedReceives, report_mishap};
use crate::device::{Control, Creating, Kind, Owner, Recovery, field};
use crate::dma::{Claim, Lease, Shared, Use};
use crate::hal::Hal;
use crate::queue::Function;
use crate::rdma::memory::domain::check_current;
use crate::rdma::{Completion, Domain, Extended, SharedReceiveConfig, SharedReceiveQueue};
use crate::{Device, Error, MemoryNeeds, QueueError, QueueId};

static EXTENDED_DOMAIN: Kind =
    Kind::new(|control, it| control.run(FreeExtendedDomain::default().set_xrcd(it.number)), Recovery::Lost);

static EXTENDED_QUEUE: Kind = Kind::new(
    |control, it| control.run(DestroyExtendedQueue::default().set_xrc_srqn(it.number)),
    Recovery::Lost,
)
.failing(report_mishap);

/// A receiver's being connected. It is failed before a reset, which would forget the receive that it is filling.
static RECEIVING: Kind =
    Kind::new(|control, it| control.run(ToError::default().set_qpn(it.kept[0])), Recovery::Lost)
        .keeping(&[field::<InitToReceiving>("qpn")]);

/// The SRQs that the peer of an [`ExtendedReceiver`](crate::rdma::ExtendedReceiver) can name.
///
/// It lasts as long as anything that was made in it.
#[doc(alias = "XRCD")]
pub struct ExtendedDomain {
    /// It keeps the placeholder.
    lease: Lease<Option<Use>>,
    function: Shared<Function>,
    number: u32,
    placeholder: Placeholder,
}

/// As in Linux, each queue pair names an SRQ and a CQ that it never uses. They have both kinds of domain to
/// themselves, so that a peer gains nothing by naming them.
#[derive(Clone, Copy)]
pub(super) struct Placeholder {
    pub(super) domain: u32,
    pub(super) queue: u32,
    pub(super) completions: QueueId,
}

impl ExtendedDomain {
    /// The memory that one takes.
    pub const MEMORY: MemoryNeeds = Domain::MEMORY
        .plus(SharedReceiveConfig::new(1).memory::<crate::rdma::Reliable>())
        .plus(MemoryNeeds::private(2 * Lease::<Option<Use>>::BYTES, 2))
        .plus(MemoryNeeds::objects(2));

    /// Its number, and what keeps it alive.
    pub(super) fn enter(&self, control: &Control) -> Result<(u32, Use), Error> {
        check_current(control, &self.function)?;
        Ok((self.number, self.lease.another_use()))
    }

    pub(super) fn placeholder(&self) -> Placeholder {
        self.placeholder
    }

    async fn allocate(
        control: &mut Control,
        keeps: Option<Use>,
        placeholder: Placeholder,
    ) -> Result<Self, Error> {
        let lease = Lease::new(&control.platform, keeps)?;
        let number =
            control.create(&EXTENDED_DOMAIN, &lease, &AllocateExtendedDomain::default()).await?.number;
        Ok(Self { lease, function: control.function.clone(), number, placeholder })
    }
}

impl fmt::Debug for ExtendedDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExtendedDomain").field("number", &self.number).finish_non_exhaustive()
    }
}

impl<H: Hal> Device<H> {
    /// Creates an XRC domain.
    pub async fn create_extended_domain(&mut self) -> Result<ExtendedDomain, Error> {
        Error::require(self.info().general.xrc(), "extended reliable connections (xrc)")?;
        let domain = self.create_domain().await?;
        let hidden = ExtendedDomain::allocate(
            self.control().await,
            None,
            Placeholder { domain: 0, queue: 0, completions: QueueId(0) },
        )
        .await?;
        let queue = self.create_extended_receives(&hidden, &domain, SharedReceiveConfig::new(1)).await?;
        let placeholder =
            Placeholder { domain: hidden.number, queue: queue.number(), completions: queue.id() };
        ExtendedDomain::allocate(self.control().await, Some(queue.state.another_use()), placeholder).await
    }

    /// Creates an SRQ that the peers of `extended` reach by its [number](SharedReceiveQueue::number). A request
    /// that names it can also reach the regions of `domain`.
    pub async fn create_extended_receives(
        &mut self,
        extended: &ExtendedDomain,
        domain: &Domain,
        config: SharedReceiveConfig<'_>,
    ) -> Result<SharedReceiveQueue<H, Extended>, Error> {
        let extended = extended.enter(self.engine())?;
        let queue = self.create_receives(domain, config, false, Some(extended)).await?;
        let SharedReceives { completes_on, received, .. } = &*queue.state;
        completes_on.hub.lock(received.platform()).await?.state.extended = Some(received.clone());
        Ok(queue)
    }
}

pub(super) fn create_queue<'a>(
    control: &'a mut Control,
    state: &Lease<SharedReceives>,
    domain: u32,
) -> Creating<'a> {
    let Receives { ring, shape, .. } = &state.receives;
    let (mut command, record) = (CreateExtendedQueue::default(), ring.record_address());
    let context = command.xrc_srq_context_entry_mut();
    context.set_xrcd(domain).set_pd(state.domain.facts.number);
    context.set_cqn(state.completes_on.id.completion_queue());
    context
        .set_log_xrc_srq_size(shape.entries().ilog2() as u8)
        .set_log_rq_stride(shape.stride().ilog2() as u8);
    context.set_db_record_addr_h((record >> 32) as u32).set_db_record_addr_l(record as u32 >> 2);
    control.create_queue(&EXTENDED_QUEUE, state, &command, ring)
}

/// For an entry of a shared CQ that names none of its members.
#[inline(never)]
pub(super) fn complete(
    queue: Option<&SharedReceived>,
    hal: &impl Hal,
    entry: CompletionEntry,
) -> Result<Completion, QueueError> {
    let stranger = QueueError::Corrupt { field: "queue pair", value: entry.qpn() };
    // Only its own handle takes this lock.
    let mut received = queue.and_then(|queue| queue.try_lock()).ok_or(stranger)?;
    check_format(&entry)?;
    Ok(received.complete(hal, &entry)?.of(entry.qpn(), None))
}

pub(super) async fn start_receiver(
    control: &mut Control,
    claim: &Claim,
    command: &InitToReceiving,
) -> Result<(), Error> {
    control.create(&RECEIVING, Owner::until_reset(claim), command).await.map(drop)
}

/// Has a receiver give up the receive that it is filling, if it is connected.
pub(super) async fn stop_receiver(control: &mut Control, claim: &Claim) -> Result<(), Error> {
    let found = control.objects_of(&RECEIVING, claim).next().map(|it| it.id);
    match found {
        Some(id) => control.destroy(id).await,
        None => Ok(()),
    }
}
