//! Queues of a table's indices, in which every step takes constant time.

use crate::dma::{Platform, PrivateSlice};
use crate::{Error, MemoryNeeds};

const NOWHERE: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Node {
    previous: u32,
    next: u32,
    list: u32,
}

/// Numbered lists of numbered items. An item is in at most one. Each list is a ring through a node of its own.
pub(super) struct Lists {
    /// The items' nodes, and then the lists'.
    nodes: PrivateSlice<Node>,
    items: usize,
}

impl Lists {
    pub(super) const fn memory(items: usize, lists: usize) -> MemoryNeeds {
        MemoryNeeds::private(items.saturating_add(lists).saturating_mul(size_of::<Node>()), 1)
    }

    pub(super) fn new(platform: &Platform, items: usize, lists: usize) -> Result<Self, Error> {
        let alone = |index| Node { previous: index as u32, next: index as u32, list: NOWHERE };
        Ok(Self { nodes: PrivateSlice::from_fn(platform, items + lists, alone)?, items })
    }

    /// Moves an item to the end of `list`, unless it is in that already.
    pub(super) fn place(&mut self, item: usize, list: Option<usize>) {
        let (wanted, at) = (list.map_or(NOWHERE, |list| list as u32), item as u32);
        let Some(&old) = self.nodes.get(item).filter(|node| node.list != wanted) else { return };
        self.join(old.previous, old.next);
        self.change(at, |node| node.list = wanted);
        match list.map(|list| self.items + list).and_then(|head| Some((head, self.nodes.get(head)?.previous)))
        {
            Some((head, last)) => {
                self.join(last, at);
                self.join(at, head as u32);
            }
            None => self.join(at, at),
        }
    }

    pub(super) fn first(&self, list: usize) -> Option<usize> {
        self.after(self.items + list)
    }

    /// The next in an item's list. Ask before the item is moved.
    pub(super) fn after(&self, item: usize) -> Option<usize> {
        Some(self.nodes.get(item)?.next as usize).filter(|&next| next < self.items && next != item)
    }

    pub(super) fn iter(&self, list: usize) -> impl Iterator<Item = usize> {
        core::iter::successors(self.first(list), |&item| self.after(item))
    }

    fn join(&mut self, previous: u32, next: u32) {
        self.change(previous, |node| node.next = next);
        self.change(next, |node| node.previous = previous);
    }

    fn change(&mut self, index: u32, change: impl FnOnce(&mut Node)) {
        self.nodes.get_mut(index as usize).map(change);
    }
}
