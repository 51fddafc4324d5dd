//! Where a rule or the filter sends frames.

use core::fmt;

use mlx_regs::steering::DestinationType;

use super::interface::InterfaceOptions;
use crate::Error;
use crate::device::{Control, Id};
use crate::dma::{Claim, Use};
use crate::ethernet::{ReceiveQueue, RssGroup};
use crate::flow::Action;
use crate::hal::Hal;

/// A receive queue that frames can be steered to. The card keeps the queue for as long as this lives.
#[derive(Clone)]
pub struct Target {
    pub(crate) keep: Use,
    /// The RQ, and the TIR that leads straight to it.
    pub(crate) queue: Id,
    pub(crate) interface: Id,
    /// What any other interface that leads to the queue must do too.
    pub(crate) options: InterfaceOptions,
}

/// A receive queue, an RSS group, a hairpin, or nowhere.
///
/// A [`Target`], or a reference to a [`ReceiveQueue`], an [`RssGroup`] or a [`Hairpin`](super::Hairpin), converts into one. It borrows
/// nothing, so it can be kept for later after the queue has moved to its thread. The card keeps the queue for
/// as long as it lives.
#[derive(Clone)]
pub struct Destination(pub(super) Option<(Use, DestinationType, Id)>);

impl Destination {
    /// The card drops the frames.
    pub const DROP: Self = Self(None);

    pub(crate) fn claim(&self) -> Option<&Claim> {
        self.0.as_ref().map(|(keep, ..)| keep.claim())
    }

    /// What an entry must do to lead there.
    pub(super) fn action(&self, control: &Control) -> Result<Action, Error> {
        let Some((keep, kind, id)) = &self.0 else { return Ok(Action::Drop) };
        control.check_own(keep.claim())?;
        Ok(Action::Forward(*kind, control.object(*id)?.number))
    }
}

impl From<Target> for Destination {
    fn from(Target { keep, interface, .. }: Target) -> Self {
        Self(Some((keep, DestinationType::TIR, interface)))
    }
}

impl<H: Hal> From<&ReceiveQueue<H>> for Destination {
    fn from(queue: &ReceiveQueue<H>) -> Self {
        Target::from(queue).into()
    }
}

impl<H: Hal> From<&mut ReceiveQueue<H>> for Destination {
    fn from(queue: &mut ReceiveQueue<H>) -> Self {
        Self::from(&*queue)
    }
}

impl From<&RssGroup> for Destination {
    fn from(group: &RssGroup) -> Self {
        Self(Some((group.0.another_use(), DestinationType::FLOW_TABLE, group.0.protocols)))
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Target")
            .field("queue", &self.queue)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Destination").field(&self.0.as_ref().map(|(_, kind, id)| (kind, id))).finish()
    }
}
