//! CORE-Direct: a queue pair that waits on completion queues, and lets other queue pairs' work go.
//!
//! Source: Mellanox's libmlx5 patch "Add cross-channel work request opcodes" (linux-rdma, January 2016).

use core::fmt;

use mlx_regs::transport::CrossChannelSegment;
use mlx_regs::work_request::SendOpcode;
use zerocopy::IntoBytes;

use super::config::Settings;
use super::hub::HubHandle;
use super::send::RawRequest;
use super::ticket::{Ticket, Tickets};
use super::untyped::{Pair, Receiving, UntypedBatch};
use crate::Error;
use crate::device::Control;
use crate::dma::Lease;
use crate::hal::Hal;
use crate::rdma::{Batch, QueuePair, QueuePairConfig, RdmaError, Reliable, SharedCompletionQueue};

/// A queue pair's part in CORE-Direct.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Part {
    pub(super) conducts: bool,
    pub(super) managed_sends: bool,
    pub(super) managed_receives: bool,
}

impl Part {
    pub(super) const NONE: Self = Self { conducts: false, managed_sends: false, managed_receives: false };

    pub(super) const fn is_managed(self) -> bool {
        self.managed_sends || self.managed_receives
    }
}

/// The steps that are yet to enable a managed queue pair. They name places in its rings, so those must not start
/// again meanwhile, and no other conductor may overtake them.
pub(super) struct Enablers {
    tickets: Tickets,
    conductor: u32,
}

impl Enablers {
    /// Checks the options, and gives these if the queue pair is managed.
    pub(super) fn of(control: &Control, config: &QueuePairConfig<'_, ()>) -> Result<Option<Self>, Error> {
        let Settings { part, .. } = config.settings;
        Error::require(part == Part::NONE || control.info.general.cd(), "CORE-Direct (cd)")?;
        let refuse = |reason| Err(Error::Invalid { reason });
        if part.conducts && (part.is_managed() || config.sends_on.is_some()) {
            // A step keeps what it names, which could then keep the step in turn.
            return refuse("a conductor cannot be managed, or `complete_on` a shared CQ");
        } else if part.managed_receives && config.shared.is_some() {
            return refuse("shared receives cannot be managed");
        } else if part != Part::NONE && config.extended.is_some() {
            return refuse("a queue pair of XRC cannot take part in CORE-Direct");
        }
        let new = || Ok(Self { tickets: Tickets::new(&control.platform, None)?, conductor: 0 });
        part.is_managed().then(new).transpose()
    }

    /// A ticket for a step of that conductor.
    fn admit(&mut self, conductor: u32) -> Result<Ticket, RdmaError> {
        if self.conductor != conductor {
            self.check_none_pending()?;
            self.conductor = conductor;
        }
        Ok(self.tickets.issue())
    }

    pub(super) fn check_none_pending(&self) -> Result<(), RdmaError> {
        if self.tickets.any_pending() { Err(RdmaError::Conducted) } else { Ok(()) }
    }
}

impl QueuePairConfig<'_, Reliable> {
    /// Lets it take [`Step`]s. It has a CQ of its own for them.
    #[doc(alias = "IBV_QP_CREATE_CROSS_CHANNEL", alias = "cd_master")]
    pub const fn conductor(mut self) -> Self {
        self.settings.part.conducts = true;
        self
    }

    /// Holds its requests until a conductor [enables](Step::enable_sends) them. Each must fit 64 bytes.
    #[doc(alias = "cd_slave_send")]
    pub const fn managed_sends(mut self) -> Self {
        self.settings.part.managed_sends = true;
        self
    }

    /// Hides its receives from the peer until a conductor [enables](Step::enable_receives) them.
    #[doc(alias = "cd_slave_receive")]
    pub const fn managed_receives(mut self) -> Self {
        self.settings.part.managed_receives = true;
        self
    }
}

enum Action<'a> {
    Wait(&'a HubHandle, u32),
    Enable(&'a mut Lease<Pair>, SendOpcode),
}

/// A request for a [conductor](QueuePairConfig::conductor), which the card carries out with no help from the CPU.
#[must_use]
#[doc(alias = "CORE-Direct")]
pub struct Step<'a> {
    action: Action<'a>,
    id: u64,
    signalled: bool,
}

impl<'a> Step<'a> {
    fn new(action: Action<'a>) -> Self {
        Self { action, id: 0, signalled: true }
    }

    /// Holds the conductor's later work until `queue` has had `count` entries since it was created, polled or not.
    /// The count wraps.
    ///
    /// Failures count too, and so do the entries that the driver asks for among unsignalled requests.
    #[doc(alias = "CQE_WAIT")]
    pub fn wait<H: Hal>(queue: &'a SharedCompletionQueue<H>, count: u32) -> Self {
        Self::new(Action::Wait(&queue.poller.0, count))
    }

    /// Lets go the requests that `pair` has been given so far.
    #[doc(alias = "SEND_EN")]
    pub fn enable_sends<H: Hal>(pair: &'a mut QueuePair<H, Reliable>) -> Self {
        Self::new(Action::Enable(&mut pair.untyped.pair, SendOpcode::SEND_ENABLE))
    }

    /// Lets the peer have the receives that `pair` has been given so far.
    #[doc(alias = "RECV_EN")]
    pub fn enable_receives<H: Hal>(pair: &'a mut QueuePair<H, Reliable>) -> Self {
        Self::new(Action::Enable(&mut pair.untyped.pair, SendOpcode::RECEIVE_ENABLE))
    }

    /// The number that its completion carries. The default is 0.
    pub fn id(mut self, id: u64) -> Self {
        self.id = id;
        self
    }

    /// With `false`, it has a completion only if it fails; a later one's success implies its own.
    pub fn signalled(mut self, signalled: bool) -> Self {
        self.signalled = signalled;
        self
    }

    fn post<H: Hal>(self, batch: &mut UntypedBatch<'_, H>) -> Result<(), RdmaError> {
        if !batch.pair.settings.part.conducts {
            return Err(RdmaError::NotConfigured("conductor"));
        }
        let (Self { action, id, signalled }, mut segment) = (self, CrossChannelSegment::ZERO);
        let mut request = RawRequest { id, signalled, ..RawRequest::new(SendOpcode::WAIT) };
        let check_own =
            |function| batch.pair.domain.function.is(function).then_some(()).ok_or(RdmaError::WrongDomain);
        match action {
            Action::Wait(queue, count) => {
                check_own(&queue.hub.function)?;
                segment.set_number(queue.id.completion_queue()).set_index(count.wrapping_sub(1));
                request.keeps = Some(queue.keeps_alive.clone());
            }
            Action::Enable(pair, opcode) => {
                segment.set_number(pair.sends.number).set_index(pair.posted_for(opcode)?);
                check_own(&pair.domain.function)?;
                (request.opcode, request.keeps) = (opcode, Some(pair.another_use()));
                let ticket =
                    pair.enablers.as_mut().map(|it| it.admit(batch.pair.sends.number)).transpose()?;
                request.ticket = ticket.map(|ticket| (ticket, false));
            }
        }
        batch.post_raw(request, &[segment.as_bytes()])
    }
}

impl Pair {
    /// How many requests or receives the ring that `opcode` enables has had.
    fn posted_for(&self, opcode: SendOpcode) -> Result<u32, RdmaError> {
        match (opcode, &self.receives, self.settings.part) {
            (SendOpcode::SEND_ENABLE, _, Part { managed_sends: true, .. }) => Ok(self.sends.head()),
            (SendOpcode::SEND_ENABLE, ..) => Err(RdmaError::NotConfigured("managed_sends")),
            (_, Receiving::Own(receives), Part { managed_receives: true, .. }) => Ok(receives.posted()),
            _ => Err(RdmaError::NotConfigured("managed_receives")),
        }
    }
}

impl fmt::Debug for Step<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Step").field("id", &self.id).finish_non_exhaustive()
    }
}

impl<H: Hal> QueuePair<H, Reliable> {
    /// Hands a step to the card, behind this conductor's earlier requests and steps.
    pub fn conduct(&mut self, step: Step<'_>) -> Result<(), RdmaError> {
        self.batch()?.conduct(step)
    }
}

impl<H: Hal> Batch<'_, H, Reliable> {
    /// Adds a step, if the queue pair is a conductor.
    pub fn conduct(&mut self, step: Step<'_>) -> Result<(), RdmaError> {
        step.post(&mut self.0)
    }
}
