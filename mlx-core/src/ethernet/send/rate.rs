//! Limits on the rate of a send queue (packet pacing).

use core::fmt;

use mlx_regs::actions::SetRateLimit;
use mlx_regs::capability::CapabilityPage;
use mlx_regs::diagnostic::SchedulingCapabilities;
use mlx_regs::work_queue::{ModifySendQueue, QueueState};

use super::SendQueue;
use super::create::SEND_QUEUE;
use crate::device::{Control, Done, Kind, Recovery, field};
use crate::dma::{Lease, Use};
use crate::hal::Hal;
use crate::{Device, Error, MemoryNeeds};

/// An entry of the card's table of rates.
static RATE: Kind = Kind::new(
    |control, it| control.run(SetRateLimit::default().set_rate_limit_index(it.kept[0] as u16)),
    Recovery::Rebuilt(&[]),
)
.keeping(&[field::<SetRateLimit>("rate_limit_index")]);

/// What a queue knows of its limit: the use that keeps it, and its index.
pub(super) type Pace = Option<(Use, u16)>;

/// A rate that send queues can be held to, each on its own. The card has room for few, so share one among queues.
///
/// It lives for as long as this value or a queue that has it does.
#[must_use = "dropping it frees its place in the card"]
pub struct RateLimit(Lease<u16>);

impl RateLimit {
    /// The memory that one takes.
    pub const MEMORY: MemoryNeeds =
        MemoryNeeds::objects(1).plus(MemoryNeeds::private(Lease::<u16>::BYTES, 1));
}

impl fmt::Debug for RateLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimit").field("index", &*self.0).finish()
    }
}

impl<H: Hal> Device<H> {
    /// Makes a limit of so many kilobits a second, for [`limit_send_rate`](Self::limit_send_rate).
    pub async fn create_rate_limit(&mut self, kilobits_per_second: u32) -> Result<RateLimit, Error> {
        const PACING: &str = "limiting a send queue's rate (packet_pacing)";
        let control = self.ethernet().await?;
        Error::require(control.info.general.qos(), PACING)?;
        let limits: SchedulingCapabilities = control.capabilities(CapabilityPage::QOS.current()).await?;
        Error::require(limits.packet_pacing(), PACING)?;
        let (least, most) = (limits.packet_pacing_min_rate().max(1), limits.packet_pacing_max_rate());
        Error::check_range("a rate in kbit/s", kilobits_per_second as usize, least as usize, most as usize)?;

        // Index 0 stands for no limit.
        let mut indices = 1..limits.packet_pacing_rate_table_size();
        let full =
            Error::Full { what: "rate limits (packet_pacing_rate_table_size)", capacity: indices.len() };
        let index =
            indices.find(|&index| control.held(&RATE).all(|it| it.kept[0] != index.into())).ok_or(full)?;
        let (lease, mut command) = (Lease::new(&control.platform, index)?, SetRateLimit::default());
        command.set_rate_limit_index(index).ctx_mut().set_rate_limit(kilobits_per_second);
        control.create(&RATE, &lease, &command).await?;
        Ok(RateLimit(lease))
    }

    /// Has the card space a working queue's frames out to that rate, or with `None` stop doing so. Frames wait in the
    /// queue, and none is dropped. If this fails or is dropped, call it again.
    pub async fn limit_send_rate(
        &mut self,
        queue: &mut SendQueue<H>,
        limit: Option<&RateLimit>,
    ) -> Result<(), Error> {
        let control = self.ethernet().await?;
        limit.map_or(Ok(()), |limit| control.check_own(limit.0.claim()))?;
        let number =
            control.objects_of(&SEND_QUEUE, queue.state.claim()).next().ok_or(Error::WrongDevice)?.number;
        let pace = limit.map(|limit| (limit.0.another_use(), *limit.0));
        if pace.is_some() || queue.state.pace.is_some() {
            // The command runs even if this is dropped, and the queue must then keep the new limit.
            let old = core::mem::replace(&mut queue.state.pace, pace);
            let outcome = apply(control, number, queue.state.pace.as_ref().map_or(0, |pace| pace.1)).await;
            if let Err(Error::Refused { .. } | Error::Undelivered { .. }) = outcome {
                queue.state.pace = old;
            }
            return outcome;
        }
        // An earlier call may have timed out.
        control.check_answered()
    }
}

/// The queue is ready.
#[inline(never)]
pub(in super::super) fn apply(control: &mut Control, number: u32, index: u16) -> Done<'_> {
    const MODIFY_RATE: u64 = 1;
    let mut command = ModifySendQueue::default();
    command.set_sqn(number).set_sq_state(QueueState::READY).set_modify_bitmask(MODIFY_RATE);
    command.ctx_mut().set_state(QueueState::READY).set_packet_pacing_rate_limit_index(index);
    control.run(&command)
}
