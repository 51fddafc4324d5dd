//! Managing the e-switch: the other functions of the card, their vports, and where their frames go.
//!
//! The manager is a DPU's embedded CPU, or else the physical function. This gives every function a way to the others
//! and to the wire:
//!
//! ```
//! use mlx_core::eswitch::SwitchConfig;
//! use mlx_core::{Device, Error, Event, hal::Hal};
//!
//! async fn manage(device: &mut Device<impl Hal>, running: impl Fn() -> bool) -> Result<(), Error> {
//!     device.start_switch(SwitchConfig::new()).await?;
//!     while running() {
//!         if device.poll() == Some(Event::SwitchChanged) {
//!             device.follow_switch().await?;
//!         }
//!     }
//!     Ok(())
//! }
//! ```
//!
//! A frame passes these tables:
//!
//! ```text
//!                ┌───────────────────── the FDB ─────────────────────┐
//! ingress ACL ─▶ entrance ─▶ your rules ─▶ fallback ─▶ forwarding ─▶ egress ACL
//!                   └── a representor's send queue ─────────────────▶
//! ```
//!
//! The books hold what is wanted, and a lease for each part that the card has confirmed. Every call changes what is
//! wanted, and then makes what is missing, so it can be dropped at any step, and a reset only empties the leases.

mod acl;
mod capabilities;
mod config;
mod forwarding;
mod functions;
mod representors;
mod rules;
mod table;
mod vports;

use core::task::Poll;

use mlx_regs::eswitch::VportChangeEvent;
use mlx_regs::event::{EventEntry, EventType};

use self::capabilities::Capabilities;
pub use self::config::{LinkState, SwitchConfig, VportConfig};
use self::forwarding::Fdb;
use self::functions::Functions;
pub use self::rules::{Tunnel, Vxlan};
use self::vports::Member;
pub use self::vports::{SwitchCounters, VportInfo};
use crate::device::{Books, Control, Upkeep};
use crate::dma::{Platform, PrivateBox, PrivateVec};
use crate::hal::Hal;
use crate::{Device, Error, Event, Vport};

const NOT_STARTED: Error = Error::Invalid { reason: "the e-switch has not been started" };

struct Switch {
    capabilities: Option<Capabilities>,
    config: SwitchConfig,
    /// From the start of the switch on.
    fdb: Option<PrivateBox<Fdb>>,
    /// Every vport that has been present or configured. None is ever removed.
    members: PrivateVec<Member>,
    functions: Functions,
    /// Whether there is something to follow that the caller has not heard of.
    untold: bool,
}

/// Counts the changes to something, so that one that comes while it is being read is not lost.
#[derive(Clone, Copy)]
struct Changes {
    noted: u32,
    followed: u32,
}

impl Changes {
    const UNREAD: Self = Self { noted: 1, followed: 0 };

    fn note(&mut self) {
        self.noted = self.noted.wrapping_add(1);
    }

    /// What to set `followed` to, once they have been.
    fn pending(self) -> Option<u32> {
        (self.noted != self.followed).then_some(self.noted)
    }
}

impl Books for Switch {
    fn new(platform: &Platform) -> Self {
        Self {
            capabilities: None,
            config: SwitchConfig::new(),
            fdb: None,
            members: PrivateVec::new(platform),
            functions: Functions::new(),
            untold: false,
        }
    }

    fn upkeep(&self) -> Option<Upkeep> {
        Some(upkeep)
    }

    fn note_event(&mut self, entry: &EventEntry) {
        let event: VportChangeEvent = zerocopy::transmute!(*entry.event_data());
        let changes = match entry.event_type() {
            EventType::FUNCTIONS_CHANGED => Some(&mut self.functions.changes),
            EventType::VPORT_CHANGE => {
                let member = self.members.iter_mut().find(|it| it.vport.number() == event.vport_num());
                member.map(|member| &mut member.changes)
            }
            _ => None,
        };
        if let Some(changes) = changes {
            changes.note();
            self.untold |= self.fdb.is_some();
        }
    }

    fn forget_card(&mut self) {
        self.untold = self.fdb.is_some() || self.functions.count != 0;
        self.functions.forget_card();
        self.fdb.iter_mut().for_each(|fdb| fdb.forget_card());
        self.members.iter_mut().for_each(Member::forget_card);
    }
}

fn upkeep(control: &mut Control) -> Poll<()> {
    if Switch::of(control).is_ok_and(|switch| core::mem::take(&mut switch.untold)) {
        control.report(Event::SwitchChanged);
    }
    functions::leave_bus_at_close(control)
}

impl Switch {
    fn of(control: &mut Control) -> Result<&mut Self, Error> {
        control.books()
    }
}

fn own_vport(control: &Control) -> Vport {
    if control.info.embedded_cpu { Vport::EMBEDDED_CPU } else { Vport::HOST }
}

impl<H: Hal> Device<H> {
    /// Sets the e-switch up, and on a DPU then enables the host, which may load its driver. It runs until the device
    /// is closed, and a second call changes its configuration.
    ///
    /// From now on [`poll`](Self::poll) promptly: the other functions wait for it whenever they need memory.
    pub async fn start_switch(&mut self, config: SwitchConfig) -> Result<(), Error> {
        let control = self.ethernet().await?;
        start(control, config).await?;
        follow(control).await
    }

    /// Answers [`Event::SwitchChanged`]. It sets up the VFs that have come, releases those that have gone, and
    /// learns the functions' addresses. After [`recover`](Self::recover), it starts the functions again.
    ///
    /// If firmware refuses something for one vport, that one stays down, and the error is returned once the others
    /// have been served. Another call tries again.
    pub async fn follow_switch(&mut self) -> Result<(), Error> {
        follow(self.control().await).await
    }
}

async fn start(control: &mut Control, config: SwitchConfig) -> Result<(), Error> {
    let capabilities = Capabilities::read(control).await?;
    representors::check(control, &config)?;
    if Switch::of(control)?.fdb.is_none() {
        for vport in [own_vport(control), Vport::UPLINK, Vport::HOST] {
            Member::find_or_add(control, vport)?;
        }
        let fdb = Fdb::create(control, &capabilities).await?;
        Switch::of(control)?.fdb = Some(fdb);
    }
    let switch = Switch::of(control)?;
    switch.config = config;
    switch.members.iter_mut().for_each(|member| member.is_represented = false);
    Ok(())
}

/// In Linux's order: a function is enabled once its vport is ready, and disabled before that is undone.
async fn follow(control: &mut Control) -> Result<(), Error> {
    control.destroy_unused().await?;
    let mut outcome = Ok(());
    put_off(&mut outcome, functions::stop_surplus(control).await)?;
    if Switch::of(control)?.fdb.is_some() {
        let (count, most) = functions::count(control).await?;
        for number in 1..=most {
            Member::find_or_add(control, Vport::virtual_function(number))?;
        }
        for index in 0..Switch::of(control)?.members.len() {
            let followed = vports::follow(control, index, count, most).await;
            put_off(&mut outcome, followed)?;
        }
        forwarding::follow(control, &mut outcome).await?;
        representors::remove_unwanted(control).await?;
    }
    functions::start_wanted(control, &mut outcome).await?;
    control.destroy_unused().await.and(outcome)
}

/// Keeps a refusal for later, so that what one function lacks does not hold the others up.
fn put_off(outcome: &mut Result<(), Error>, step: Result<(), Error>) -> Result<(), Error> {
    *outcome = outcome.and(step);
    if matches!(step, Err(Error::Refused { .. } | Error::Full { .. })) { Ok(()) } else { step }
}
