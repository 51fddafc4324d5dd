//! Moves a packet's payload between the card and memory, through keys.

use std::ops::Range;

use mlx_regs::work_request::DataSegment;

use super::request::Part;
use crate::datapath::{Access, Failure, KeyUser};
use crate::model::Model;

/// The parts of a list that hold its bytes `range`, each with the range within it.
fn window(parts: &[Part], range: Range<usize>) -> impl Iterator<Item = (&Part, Range<usize>)> {
    let starts = parts.iter().scan(0, |start, part| Some(std::mem::replace(start, *start + part.length())));
    let cut = move |(part, start): (&Part, usize)| {
        range.start.saturating_sub(start)..range.end.saturating_sub(start).min(part.length())
    };
    parts.iter().zip(starts).map(move |each| (each.0, cut(each))).filter(|(_, range)| !range.is_empty())
}

impl Model {
    pub(super) fn read_memory(&mut self, pieces: &[Range<u64>], out: &mut Vec<u8>) -> Result<(), Failure> {
        pieces.iter().try_for_each(|piece| {
            let start = out.len();
            out.resize(start + (piece.end - piece.start) as usize, 0);
            self.bus.read(piece.start, &mut out[start..]).map_err(|_| Failure::UNMAPPED)
        })
    }

    pub(super) fn write_memory(&mut self, pieces: &[Range<u64>], mut bytes: &[u8]) -> Result<(), Failure> {
        pieces.iter().try_for_each(|piece| {
            let part = bytes.split_off(..(piece.end - piece.start) as usize).unwrap_or_default();
            self.bus.write(piece.start, part).map_err(|_| Failure::UNMAPPED)
        })
    }

    fn locate(
        &self,
        user: KeyUser,
        buffer: &DataSegment,
        within: Range<usize>,
        access: Access,
    ) -> Option<Vec<Range<u64>>> {
        let address = buffer.addr().checked_add(within.start as u64)?;
        self.function.objects.resolve(user, buffer.lkey(), address, within.len(), access)
    }

    /// The bytes `range` of a gather list.
    pub(super) fn gather_at(
        &mut self,
        user: KeyUser,
        parts: &[Part],
        range: Range<usize>,
    ) -> Result<Vec<u8>, Failure> {
        let mut bytes = Vec::with_capacity(range.len());
        for (part, within) in window(parts, range) {
            match part {
                Part::Inline(inline) => bytes.extend_from_slice(&inline[within]),
                Part::Buffer(buffer) => {
                    let pieces =
                        self.locate(user, buffer, within, Access::LocalRead).ok_or(Failure::SEND_KEY)?;
                    self.read_memory(&pieces, &mut bytes)?;
                }
            }
        }
        Ok(bytes)
    }

    /// Writes `bytes` at `offset` of a scatter list, or nothing if they do not fit or a key forbids it.
    pub(super) fn scatter_at(
        &mut self,
        user: KeyUser,
        parts: &[Part],
        offset: usize,
        bytes: &[u8],
    ) -> Result<(), Failure> {
        let range = offset..offset + bytes.len();
        if range.end > parts.iter().map(Part::length).sum() {
            return Err(Failure::LENGTH);
        }
        let mut pieces = Vec::new();
        for (part, within) in window(parts, range) {
            let found =
                part.buffer().and_then(|buffer| self.locate(user, buffer, within, Access::LocalWrite));
            pieces.extend(found.ok_or(Failure::RECEIVE_KEY)?);
        }
        self.write_memory(&pieces, bytes)
    }
}
