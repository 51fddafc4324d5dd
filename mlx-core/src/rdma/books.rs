//! What a device keeps for RDMA, beside its ledger.

use mlx_regs::event::EventEntry;

use super::memory::keyring::Keyring;
use super::queue_pair::members::{self, Members};
use crate::Error;
use crate::device::{Books, Control, Upkeep};
use crate::dma::{Platform, Shared};

pub(super) struct Rdma {
    /// It outlasts a reset, since peers still hold the old keys.
    keyring: Option<Shared<Keyring>>,
    pub(super) members: Members,
}

impl Books for Rdma {
    fn new(_: &Platform) -> Self {
        Self { keyring: None, members: Members::new() }
    }

    fn upkeep(&self) -> Option<Upkeep> {
        Some(members::let_go)
    }

    fn note_event(&mut self, entry: &EventEntry) {
        self.members.note_event(entry);
    }

    fn forget_card(&mut self) {
        self.members = Members::new();
    }
}

pub(super) fn keyring(control: &mut Control) -> Result<Shared<Keyring>, Error> {
    let (platform, books) = (control.platform.clone(), control.books::<Rdma>()?);
    let new =
        || Shared::new(&platform, Keyring::new((platform.now().as_nanos() as u32).wrapping_mul(0x9e37_79b1)));
    let keyring = books.keyring.take().map_or_else(new, Ok)?;
    Ok(books.keyring.insert(keyring).clone())
}
