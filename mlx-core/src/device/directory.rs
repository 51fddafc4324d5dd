//! Finding queue pairs in the ledger by their numbers, while events come in a crowd, as when a cable is pulled.

use super::{Entry, Id, Mishap};
use crate::dma::{Platform, PrivateSlice};

/// Sorting costs about as much as this many passes over the ledger.
const PASSES_BEFORE_SORTING: u8 = 16;

/// It is only a hint: it may lack an object, or name one that is gone.
#[derive(Default)]
pub(super) struct Directory {
    sorted: Option<PrivateSlice<Option<(u32, Id)>>>,
    passes: u8,
}

impl Directory {
    /// The objects, of any kind, with the number of the queue pair that `mishap` befell.
    pub(super) fn candidates(&self, mishap: Mishap) -> impl Iterator<Item = Id> {
        let (sorted, number) = match (&self.sorted, mishap) {
            (Some(sorted), Mishap::QueuePair(number, _) | Mishap::Migration(number, _)) => {
                (&sorted[..], number)
            }
            _ => (&[][..], 0),
        };
        let first = sorted.partition_point(|it| it.is_none_or(|(other, _)| other < number));
        let later = sorted.get(first..).unwrap_or_default().iter().flatten();
        later.take_while(move |it| it.0 == number).map(|it| it.1)
    }

    /// Counts a search that it could not spare. Without memory, the searches go on.
    pub(super) fn note_pass(&mut self, platform: &Platform, entries: &[Entry]) {
        self.passes = (self.passes + 1) % PASSES_BEFORE_SORTING;
        if self.passes == 0 {
            let listed = |index| {
                let entry: &Entry = entries.get(index)?;
                entry.kind.failure.map(|_| (entry.object.number, entry.object.id))
            };
            self.sorted = PrivateSlice::from_fn(platform, entries.len(), listed).ok();
            self.sorted.iter_mut().for_each(|sorted| sorted.sort_unstable());
        }
    }
}
