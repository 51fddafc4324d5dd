//! Where a rule sends frames, which also says which tables it is in.

use core::fmt;

use mlx_regs::steering::DestinationType;

use super::Destination;
use crate::device::{Control, Id};
use crate::dma::Use;
use crate::flow::general::{Entry, SwitchTables};
use crate::{Error, Vport};

/// What becomes of the frames that a rule matches.
///
/// | converts from | the rule is in |
/// |---|---|
/// | a [`Destination`], and all that converts into one | the function's own receive tables |
/// | a [`Vport`], a reference to a tunnel, or [`DROP_IN_SWITCH`](Self::DROP_IN_SWITCH) | the e-switch's FDB |
#[derive(Clone)]
pub struct Outlet {
    pub(super) legs: Legs,
    /// For a rule in the FDB. The e-switch's code comes after this, and is linked only if it is used.
    pub(super) switch: Option<FindTables>,
    /// Why mirroring has failed, if it has.
    fault: Option<&'static str>,
}

pub(crate) type FindTables = fn(&Control) -> Result<SwitchTables, Error>;
pub(super) type Legs = [Option<Leg>; 2];

/// Where one copy goes.
#[derive(Clone)]
pub(crate) enum Leg {
    Object(Use, DestinationType, Id),
    Vport(Vport),
    /// To the uplink, behind that stored header.
    Tunnel(Use, Id),
}

impl Outlet {
    pub(crate) const fn in_switch(leg: Option<Leg>, tables: FindTables) -> Self {
        Self { legs: [leg, None], switch: Some(tables), fault: None }
    }

    /// Sends a copy to `other` too, which must be for the same tables. The copy has all of the rule's changes, but
    /// goes into a tunnel only if `other` is one.
    #[must_use]
    pub fn mirror(mut self, other: impl Into<Self>) -> Self {
        let other = other.into();
        self.fault = self.fault.or(other.fault);
        if self.is_in_switch() != other.is_in_switch() {
            self.fault = Some("a rule cannot send frames both to a queue and to a vport");
        }
        for leg in other.legs.into_iter().flatten() {
            match self.legs.iter_mut().find(|place| place.as_ref().is_none_or(|own| own.key() == leg.key())) {
                Some(place) => *place = Some(leg),
                None => self.fault = Some("a rule can have only one mirror"),
            }
        }
        self
    }

    pub(super) fn is_in_switch(&self) -> bool {
        self.switch.is_some()
    }

    pub(super) fn is_mirrored(&self) -> bool {
        self.legs.iter().all(Option::is_some)
    }

    /// Whether it has an RSS group, which is reached through a table.
    pub(super) fn leads_to_table(&self) -> bool {
        self.legs.iter().any(|leg| matches!(leg, Some(Leg::Object(_, DestinationType::FLOW_TABLE, _))))
    }

    pub(super) fn leads_to_wire(&self) -> bool {
        self.leads_bare_to_wire() || self.has_tunnel()
    }

    pub(super) fn leads_bare_to_wire(&self) -> bool {
        self.legs.iter().any(|leg| matches!(leg, Some(Leg::Vport(Vport::UPLINK))))
    }

    pub(super) fn has_tunnel(&self) -> bool {
        self.legs.iter().any(|leg| matches!(leg, Some(Leg::Tunnel(..))))
    }

    pub(super) fn drops(&self) -> bool {
        self.legs.iter().all(Option::is_none)
    }

    pub(super) fn check(&self, control: &Control) -> Result<(), Error> {
        self.fault.map_or(Ok(()), |reason| Err(Error::Invalid { reason }))?;
        self.legs.iter().flatten().try_for_each(|leg| match leg {
            Leg::Object(keep, _, id) | Leg::Tunnel(keep, id) => {
                control.check_own(keep.claim())?;
                control.object(*id).map(drop)
            }
            Leg::Vport(_) => Ok(()),
        })
    }
}

impl Leg {
    /// The same for two legs if they lead to one place.
    pub(super) fn key(&self) -> (Option<Vport>, Option<Id>) {
        match *self {
            Self::Object(_, _, id) => (None, Some(id)),
            Self::Vport(vport) => (Some(vport), None),
            Self::Tunnel(_, id) => (Some(Vport::UPLINK), Some(id)),
        }
    }

    pub(super) fn add_to(&self, entry: &mut Entry, control: &Control) -> Result<(), Error> {
        let number = |id: &Id| control.object(*id).map(|object| object.number);
        match self {
            Self::Object(_, kind, id) => entry.forward(*kind, number(id)?, None),
            Self::Vport(vport) => entry.forward(DestinationType::VPORT, vport.number().into(), None),
            Self::Tunnel(_, id) => {
                entry.forward(DestinationType::VPORT, Vport::UPLINK.number().into(), Some(number(id)?))
            }
        };
        Ok(())
    }
}

impl<T: Into<Destination>> From<T> for Outlet {
    fn from(destination: T) -> Self {
        let leg = destination.into().0.map(|(keep, kind, id)| Leg::Object(keep, kind, id));
        Self { legs: [leg, None], switch: None, fault: None }
    }
}

impl fmt::Debug for Outlet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let legs = self.legs.each_ref().map(|leg| leg.as_ref().map(Leg::key));
        f.debug_struct("Outlet").field("in_switch", &self.is_in_switch()).field("legs", &legs).finish()
    }
}
