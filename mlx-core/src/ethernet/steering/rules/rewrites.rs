//! The lists of changes that rules share, as those of flows with one next hop do. The card has room for a limited
//! number. A rule whose list finds no place here has one of its own.

use mlx_regs::steering::FlowTableType;

use crate::dma::{Platform, PrivateVec};
use crate::ethernet::steering::rewrite::Changes;
use crate::{Error, MemoryNeeds};

/// Each new rule with a rewrite is compared with them all.
const MOST_SHARED: usize = 256;

struct List {
    table_type: FlowTableType,
    changes: Changes,
    /// The card's, once it has the list.
    number: Option<u32>,
    /// With none, the place is free.
    users: u32,
}

pub(super) struct Rewrites(PrivateVec<List>);

pub(super) const fn memory(rules: usize) -> MemoryNeeds {
    MemoryNeeds::items::<List>(3 + if rules < MOST_SHARED { rules } else { MOST_SHARED })
}

impl Rewrites {
    pub(super) fn new(platform: &Platform) -> Self {
        Self(PrivateVec::new(platform))
    }

    /// The place of that list, if it can be shared.
    pub(super) fn join(&mut self, table_type: FlowTableType, changes: Changes) -> Result<Option<u8>, Error> {
        if changes.is_empty() {
            return Ok(None);
        }
        let is_same =
            |list: &List| list.users != 0 && list.changes == changes && list.table_type == table_type;
        let place =
            self.0.iter().position(is_same).or_else(|| self.0.iter().position(|list| list.users == 0));
        let (place, new) =
            (place.unwrap_or(self.0.len()), List { table_type, changes, number: None, users: 1 });
        match self.0.get_mut(place) {
            Some(list) if list.users != 0 => list.users += 1,
            Some(free) => *free = new,
            None if place < MOST_SHARED => self.0.push_or_grow(new)?,
            None => return Ok(None),
        }
        Ok(Some(place as u8))
    }

    /// The last user gets the list's number, to free it.
    pub(super) fn leave(&mut self, place: u8) -> Option<u32> {
        let list = self.0.get_mut(usize::from(place))?;
        list.users -= 1;
        list.number.filter(|_| list.users == 0)
    }

    pub(super) fn number(&mut self, place: u8) -> Option<&mut Option<u32>> {
        self.0.get_mut(usize::from(place)).map(|list| &mut list.number)
    }

    pub(super) fn forget_card(&mut self) {
        self.0.iter_mut().for_each(|list| list.number = None);
    }
}
