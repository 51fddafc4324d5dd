//! Whether memory that the host frees is still lent to a queue pair, or to a peer.

use std::collections::BTreeSet;
use std::ops::Range;

use mlx_regs::work_request::DataSegment;

use super::queue_pair::QueuePair;
use super::request::{Part, Request};
use crate::Object;
use crate::bus::Bus;
use crate::datapath::{Access, KeyUser, Objects};
use crate::ledger::overlap;
use crate::model::Model;

/// Each free of memory reads the posted requests of only this many queue pairs, to stay quick.
const PAIRS_CHECKED: usize = 64;
/// Up to this many receives are read afresh each time, which also notices one that was changed after it was posted.
const ALWAYS_READ: u16 = 64;

/// The memory behind a ring's receive requests. A server that closes frees thousands of rings, while they stay the same.
pub(crate) struct Footprint {
    /// How many were posted, and how often keys had changed.
    taken_at: (u16, u64),
    /// In order of their starts. Each ends where the farthest so far does.
    pieces: Vec<Range<u64>>,
}

impl Footprint {
    fn new(taken_at: (u16, u64), mut pieces: Vec<Range<u64>>) -> Self {
        pieces.sort_by_key(|piece| piece.start);
        let mut farthest = 0;
        for piece in &mut pieces {
            farthest = piece.end.max(farthest);
            piece.end = farthest;
        }
        Self { taken_at, pieces }
    }

    fn overlaps(&self, range: &Range<u64>) -> bool {
        let earlier = &self.pieces[..self.pieces.partition_point(|piece| piece.start < range.end)];
        earlier.last().is_some_and(|piece| piece.end > range.start)
    }
}

impl Objects {
    fn memory_of(&self, user: KeyUser, buffer: &DataSegment, access: Access) -> Vec<Range<u64>> {
        self.resolve(user, buffer.lkey(), buffer.addr(), buffer.byte_count() as usize, access)
            .unwrap_or_default()
    }

    fn receive_memory(&self, pair: &QueuePair, bus: &mut Bus) -> Vec<Range<u64>> {
        let receives = self.rdma.posted_receives(pair, bus);
        let buffers = receives
            .iter()
            .flat_map(|it| it.parts.iter().filter_map(Part::buffer).map(|part| (it.user, part)));
        buffers.flat_map(|(user, buffer)| self.memory_of(user, buffer, Access::LocalWrite)).collect()
    }

    fn may_receive_into(&self, pair: &QueuePair, bus: &mut Bus, range: &Range<u64>) -> bool {
        let Some((ring, ..)) = self.rdma.source(pair) else { return false };
        let (mut kept, now) = (ring.footprint.borrow_mut(), (ring.posted_receives(bus), self.key_changes));
        kept.take_if(|footprint| footprint.taken_at != now || now.0 <= ALWAYS_READ);
        let footprint = kept.get_or_insert_with(|| Footprint::new(now, self.receive_memory(pair, bus)));
        // It may hold too much, since keys are destroyed and invalidated unnoticed.
        footprint.overlaps(range) && self.receive_memory(pair, bus).iter().any(|piece| overlap(piece, range))
    }
}

impl Model {
    /// The key or queue, if any, through which the card may yet reach memory in `range`.
    pub(crate) fn rdma_holder(&mut self, range: &Range<u64>) -> Option<Object> {
        let (objects, bus) = (&self.function.objects, &mut self.bus);
        let mut running = objects.rdma.pairs.values().filter(|pair| pair.receives()).take(PAIRS_CHECKED);
        let mut seen = BTreeSet::new();
        let pair = running.find(|pair| {
            let buffers = pair.requester.unfinished().flat_map(Request::buffers);
            let mut sent =
                buffers.flat_map(|buffer| objects.memory_of(pair.user(), buffer, Access::LocalRead));
            sent.any(|piece| overlap(&piece, range))
                || pair.shared_queue().is_none_or(|shared| seen.insert(shared))
                    && objects.may_receive_into(pair, bus, range)
        });
        pair.map(|pair| pair.object()).or_else(|| objects.remote_key_over(range))
    }
}

#[test]
fn a_footprint_finds_what_a_plain_search_does() {
    let pieces = vec![40..41, 10..30, 12..14, 50..60, 0..2];
    let footprint = Footprint::new((0, 0), pieces.clone());
    for range in (0..64).flat_map(|start| (start + 1..65).map(move |end| start..end)) {
        assert_eq!(
            footprint.overlaps(&range),
            pieces.iter().any(|piece| overlap(piece, &range)),
            "{range:?}"
        );
    }
}
