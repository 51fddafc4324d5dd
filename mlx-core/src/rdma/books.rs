//! What a device keeps for RDMA, beside its ledger.

use mlx_regs::event::EventEntry;

use super::address::neighbours::{self, Neighbours};
use super::memory::keyring::Keyring;
use super::queue_pair::members::{self, Members};
use crate::Error;
use crate::device::{Books, Control, Upkeep};
use crate::dma::{Platform, PrivateBox, Shared};

pub(super) struct Rdma {
    /// It outlasts a reset, since peers still hold the old keys.
    keyring: Option<Shared<Keyring>>,
    pub(super) members: Members,
    pub(super) neighbours: Option<PrivateBox<Neighbours>>,
    /// The handle of queue pair 1.
    #[cfg(feature = "infiniband")]
    pub(super) general_services: Option<super::Watch>,
}

impl Books for Rdma {
    fn new(_: &Platform) -> Self {
        Self {
            keyring: None,
            members: Members::new(),
            neighbours: None,
            #[cfg(feature = "infiniband")]
            general_services: None,
        }
    }

    fn upkeep(&self) -> Option<Upkeep> {
        Some(|control| {
            neighbours::serve(control);
            members::let_go(control)
        })
    }

    fn note_event(&mut self, entry: &EventEntry) {
        self.members.note_event(entry);
        self.neighbours.iter_mut().for_each(|neighbours| neighbours.note_event(entry));
    }

    fn forget_card(&mut self) {
        self.members = Members::new();
        self.neighbours = None;
        #[cfg(feature = "infiniband")]
        self.general_services.take();
    }
}

pub(super) fn keyring(control: &mut Control) -> Result<Shared<Keyring>, Error> {
    let (platform, books) = (control.platform.clone(), control.books::<Rdma>()?);
    let new =
        || Shared::new(&platform, Keyring::new((platform.now().as_nanos() as u32).wrapping_mul(0x9e37_79b1)));
    let keyring = books.keyring.take().map_or_else(new, Ok)?;
    Ok(books.keyring.insert(keyring).clone())
}
