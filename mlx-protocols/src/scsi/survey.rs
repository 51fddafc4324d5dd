//! The questions that a login asks of a logical unit, and what their answers say.

use super::command::{self, Cdb, Task};
use super::status::{self, Status};
use crate::Error;
use crate::block::{Command, Geometry};

/// Old units read only one byte of INQUIRY's allocation length.
pub(super) const LONGEST_ANSWER: usize = 252;

/// As under Linux's initiators. A unit states its store's limit, and Linux's SRP target drops the answers to transfers
/// that overflow its send queue.
const LONGEST_TRANSFER: u32 = 512 << 10;

const BLOCK_LIMITS: u8 = 0xb0;
const IDENTIFICATION: u8 = 0x83;
const CACHING: u8 = 0x08;

/// A disk, as it described itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Unit {
    pub(crate) geometry: Geometry,
    flush: Cdb,
    is_removable: bool,
    /// How often it has told of a new medium, in any session.
    media: u32,
}

impl Unit {
    pub(crate) const UNKNOWN: Self = Self {
        geometry: Geometry {
            block_size: 512,
            blocks: 0,
            most_bytes: LONGEST_TRANSFER,
            depth: 1,
            read_only: false,
            // Until it says otherwise, only a flush makes a write safe.
            write_cache: true,
            fua: false,
            identity: 0,
        },
        flush: command::SYNCHRONIZE_CACHE,
        is_removable: false,
        media: 0,
    };

    #[inline]
    pub(crate) fn task(&self, command: &Command) -> Task {
        Task::of(command, &self.flush)
    }

    /// Takes note of why a session or a survey has ended.
    #[cold]
    pub(super) fn note(&mut self, trouble: &Error) {
        self.media = self.media.wrapping_add(status::tells_of_new_medium(trouble).into());
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Readiness,
    Starting,
    Started,
    Kind,
    LongCapacity,
    ShortCapacity,
    Limits,
    Identity,
    Caching,
    Flushing,
    Done,
}

/// What is known so far, and what to ask next.
pub(crate) struct Survey {
    step: Step,
    unit: Unit,
}

impl Survey {
    pub(crate) fn new() -> Self {
        Self { step: Step::Readiness, unit: Unit::UNKNOWN }
    }

    /// The next command, and how many bytes it may return.
    pub(crate) fn question(&self) -> Option<(Cdb, u8)> {
        const MOST: u8 = LONGEST_ANSWER as u8;
        Some(match self.step {
            Step::Readiness | Step::Started => (command::TEST_UNIT_READY, 0),
            Step::Starting => (command::START_UNIT, 0),
            Step::Kind => (command::inquiry(36), 36),
            Step::LongCapacity => (command::read_capacity_16(32), 32),
            Step::ShortCapacity => (command::READ_CAPACITY_10, 8),
            Step::Limits => (command::product_data(BLOCK_LIMITS, 64), 64),
            Step::Identity => (command::product_data(IDENTIFICATION, MOST), MOST),
            Step::Caching => (command::mode_sense(CACHING, MOST), MOST),
            Step::Flushing => (command::SYNCHRONIZE_CACHE, 0),
            Step::Done => return None,
        })
    }

    /// Takes the answer to [`question`](Self::question).
    pub(crate) fn learn(&mut self, answer: Result<&[u8], Status>) -> Result<(), Error> {
        // A unit may lack what was added to SCSI later. Any other failure would hide what it has.
        let optional = match answer {
            Err(status) if status.is_unsupported() => Ok(None),
            answer => answer.map(Some),
        };
        let geometry = &mut self.unit.geometry;
        self.step = match self.step {
            Step::Readiness if answer.is_err_and(Status::is_stopped) => Step::Starting,
            Step::Starting => answer.map(|_| Step::Started)?,
            Step::Readiness | Step::Started => answer.map(|_| Step::Kind)?,
            Step::Kind => {
                const REMOVABLE: u8 = 0x80;
                self.unit.is_removable = answer?.get(1).is_some_and(|flags| flags & REMOVABLE != 0);
                check_kind(answer?).map(|()| Step::LongCapacity)?
            }
            Step::LongCapacity => match optional? {
                Some(data) => set_capacity(geometry, number(data, 0, 8), number(data, 8, 4))?,
                None => Step::ShortCapacity,
            },
            Step::ShortCapacity => {
                // All ones say that the disk is too large for this command.
                let last = number(answer?, 0, 4).filter(|&last| last != u64::from(u32::MAX));
                set_capacity(geometry, last, number(answer?, 4, 4))?
            }
            Step::Limits => {
                let blocks = number(page(optional?, BLOCK_LIMITS), 4, 4).filter(|&blocks| blocks != 0);
                if let Some(blocks) = blocks {
                    geometry.most_bytes =
                        (blocks * u64::from(geometry.block_size)).min(LONGEST_TRANSFER.into()) as u32;
                }
                Step::Identity
            }
            Step::Identity => {
                geometry.identity = identity(page(optional?, IDENTIFICATION));
                Step::Caching
            }
            Step::Caching => set_modes(geometry, optional?.unwrap_or_default()),
            Step::Flushing => {
                // A unit with no cache need not know the command. One that is reserved or read-only may refuse it.
                if optional == Ok(None) {
                    (geometry.write_cache, self.unit.flush) = (false, command::TEST_UNIT_READY);
                }
                Step::Done
            }
            Step::Done => Step::Done,
        };
        Ok(())
    }

    /// SCSI states no depth: the transport holds back what the target has no room for.
    pub(super) fn unit(&self, depth: usize, Unit { media, .. }: Unit) -> Unit {
        // A removable unit's names are its drive's, and say nothing of the medium.
        let medium = if self.unit.is_removable { u128::from(media) << 64 } else { 0 };
        let identity = self.unit.geometry.identity | medium;
        Unit { geometry: Geometry { depth, identity, ..self.unit.geometry }, media, ..self.unit }
    }
}

/// The big-endian number of `bytes` bytes at `start`.
fn number(data: &[u8], start: usize, bytes: usize) -> Option<u64> {
    Some(data.get(start..start + bytes)?.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
}

fn check_kind(inquiry: &[u8]) -> Result<(), Error> {
    let Some(&kind) = inquiry.first() else { return Err(Error::Protocol("its inquiry data is empty")) };
    let meaning = match kind {
        // A disk, a CD or DVD, optical memory, and a simplified disk.
        0x00 | 0x05 | 0x07 | 0x0e => return Ok(()),
        0x20.. => "the target has no such LUN",
        _ => "the LUN is not a disk",
    };
    Err(Error::Status { meaning, code: kind.into() })
}

/// The disk checks that it can work with them.
fn set_capacity(geometry: &mut Geometry, last: Option<u64>, block_size: Option<u64>) -> Result<Step, Error> {
    let (blocks, block_size) = last
        .and_then(|last| last.checked_add(1))
        .zip(block_size)
        .ok_or(Error::Protocol("it gave no possible capacity"))?;
    (geometry.blocks, geometry.block_size) = (blocks, block_size as u32);
    Ok(Step::Limits)
}

/// What follows the header of that page of vital product data, as far as it came.
fn page(data: Option<&[u8]>, wanted: u8) -> &[u8] {
    match data {
        Some([_, page, high, low, body @ ..]) if *page == wanted => {
            body.get(..usize::from(u16::from_be_bytes([*high, *low]))).unwrap_or(body)
        }
        _ => &[],
    }
}

/// A hash (FNV-1a) of the unit's own names, in any order, or 0 if it has none. Those of its port differ by path.
fn identity(mut designators: &[u8]) -> u128 {
    let mut sum = 0_u64;
    while let [_, kind, _, length, rest @ ..] = designators
        && let Some((name, rest)) = rest.split_at_checked(usize::from(*length))
    {
        // A vendor's name, an EUI-64, an NAA, a name string or a UUID.
        if matches!(kind & 0x3f, 0x1..=0x3 | 0x8 | 0xa) {
            let mix = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
            sum = sum.wrapping_add(name.iter().fold(0xcbf2_9ce4_8422_2325, mix));
        }
        designators = rest;
    }
    sum.into()
}

fn set_modes(geometry: &mut Geometry, data: &[u8]) -> Step {
    const WRITE_PROTECTED: u8 = 0x80;
    const TAKES_FUA: u8 = 0x10;
    const WRITE_CACHE_ENABLED: u8 = 0x04;
    // The first byte counts those after it.
    let data = data.first().and_then(|&length| data.get(..=usize::from(length))).unwrap_or(data);
    let [_, _, flags, descriptors, rest @ ..] = data else { return Step::Flushing };
    (geometry.read_only, geometry.fua) = (flags & WRITE_PROTECTED != 0, flags & TAKES_FUA != 0);
    if let Some([page, 1..=255, caching, ..]) = rest.get(usize::from(*descriptors)..)
        && page & 0x7f == CACHING
    {
        if caching & WRITE_CACHE_ENABLED != 0 {
            return Step::Done;
        }
        geometry.write_cache = false;
    }
    Step::Flushing
}

#[cfg(test)]
#[expect(clippy::unwrap_used, clippy::unreachable, reason = "a test may panic")]
mod tests {
    use super::super::status::Ending;
    use super::*;

    /// Surveys a unit that gives these answers, by opcode and page, and knows no other command.
    fn survey(answers: &[([u8; 2], &[u8])]) -> Result<Unit, Error> {
        let Ending::Failed(unknown) = Ending::of(2, &[0x72, 5, 0x20, 0]) else { unreachable!() };
        let basics: [([u8; 2], &[u8]); 3] =
            [([0, 0], &[]), ([0x12, 0], &[0]), ([0x25, 0], &[0, 0, 0, 9, 0, 0, 2, 0])];
        let mut survey = Survey::new();
        while let Some(([opcode, _, page, ..], _)) = survey.question() {
            let answer = answers.iter().chain(&basics).find(|answer| answer.0 == [opcode, page]);
            survey.learn(answer.map(|answer| answer.1).ok_or(unknown))?;
        }
        Ok(survey.unit(1, Unit::UNKNOWN))
    }

    #[test]
    fn a_unit_that_says_nothing_of_its_cache_is_flushed_if_it_can_be() {
        let plain = survey(&[]).unwrap();
        assert_eq!((plain.geometry.blocks, plain.geometry.write_cache), (10, false));
        assert_eq!(plain.flush, command::TEST_UNIT_READY);
        // The second answer's page lies beyond the length that it states.
        for modes in [&[][..], &[3, 0, 0, 0, 8, 18, 0], &[6, 0, 0, 0, 0x0a, 1, 0]] {
            let Unit { geometry, flush, .. } = survey(&[([0x35, 0], &[]), ([0x1a, 8], modes)]).unwrap();
            assert!(geometry.write_cache && !geometry.fua && flush == command::SYNCHRONIZE_CACHE);
        }
    }

    #[test]
    fn a_unit_can_only_lower_the_longest_transfer() {
        let longest = |high_byte| {
            let limits = [0, BLOCK_LIMITS, 0, 8, 0, 0, 0, 0, 0, 0, high_byte, 0];
            survey(&[([0x12, BLOCK_LIMITS], &limits)]).unwrap().geometry.most_bytes
        };
        assert_eq!([longest(1), longest(64)], [128 << 10, 512 << 10]);
    }

    #[test]
    fn impossible_capacities_are_refused() {
        let capacity = |last: u64, size: u32| {
            let data = (u128::from(last) << 64 | u128::from(size) << 32).to_be_bytes();
            survey(&[([0x9e, 0], &data)]).map(|unit| unit.geometry.blocks).ok()
        };
        assert_eq!(capacity(1 << 40, 4096), Some((1 << 40) + 1));
        assert_eq!(capacity(u64::MAX, 512), None);
        assert!(survey(&[([0x9e, 0], &[0; 11])]).is_err());
        assert!(survey(&[([0x25, 0], &[255, 255, 255, 255, 0, 0, 2, 0])]).is_err());
    }

    #[test]
    fn the_identity_ignores_the_port_and_the_order() {
        let (naa, vendor) = ([1, 0x03, 0, 2, 0x60, 1], [2, 0x01, 0, 2, b'a', b'b']);
        let of = |names: [[u8; 6]; 3]| identity(names.as_flattened());
        let first = of([naa, vendor, [1, 0x93, 0, 2, 0, 1]]);
        assert_eq!(first, of([[1, 0x93, 0, 2, 0, 2], vendor, naa]));
        assert_ne!(first, of([[1, 0x03, 0, 2, 0x60, 2], vendor, [1, 0x93, 0, 2, 0, 1]]));
    }
}
