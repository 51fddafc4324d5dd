//! Which objects exist, which others each one needs, and which memory it holds.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;

use mlx_regs::Status;

use crate::firmware::{IN_USE, Refusal, refuse};
use crate::{Numbering, Options};

macro_rules! kinds {
    ($($kind:ident: $name:literal from $first:expr,)*) => {
        /// A kind of object that commands create.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum ObjectKind {
            $(#[doc = concat!("A ", $name, ".")] $kind,)*
        }

        impl ObjectKind {
            const fn name(self) -> &'static str {
                match self {
                    $(Self::$kind => $name,)*
                }
            }

            const fn first_number(self, numbering: Numbering) -> u32 {
                match self {
                    $(Self::$kind => $first[numbering as usize],)*
                }
            }
        }
    };
}

// The recorded card's first doorbell page and first event queue are 16. The other numbers are made up,
// one for each `Numbering`. Where a context has 0 for none, no object gets it, and the kinds of queue that
// doorbells name never overlap.
kinds! {
    DoorbellPage: "doorbell page" from [16, 16, 16],
    EventQueue: "queue of events" from [16, 16, 16],
    QueueCounters: "set of queue counters" from [3, 1, 0x80],
    ProtectionDomain: "protection domain" from [0x111, 1, 0x80_0111],
    TransportDomain: "transport domain" from [0x222, 0, 0x80_0222],
    ExtendedDomain: "domain of extended connections" from [0x999, 0, 0x80_0999],
    MemoryKey: "memory key" from [0x1_0800, 0x20, 0x81_0800],
    CompletionQueue: "completion queue" from [0x1_04c2, 0, 0x81_04c2],
    SendInterface: "send interface" from [0x3300, 0, 0x80_3300],
    SendQueue: "send queue" from [0x2_1150, 0x40, 0x82_1150],
    ReceiveQueue: "receive queue" from [0x3_1133, 0x1_0000, 0x83_1133],
    ReceivePool: "receive pool" from [0x7700, 1, 0x80_7700],
    QueuePair: "queue pair" from [0x40_0100, 0x2_0000, 0xc0_0100],
    ReceiveTable: "receive table" from [0x4400, 0, 0x80_4400],
    ReceiveInterface: "receive interface" from [0x5500, 0, 0x80_5500],
    FlowTable: "flow table" from [0x4_0001, 0, 0x84_0001],
    FlowGroup: "flow group" from [0x6600, 0, 0x80_6600],
    Scheduler: "scheduling element" from [0xcc00, 0, 0x8000_cc00],
    FlowEntry: "flow entry" from [1, 1, 1],
    FlowCounter: "flow counter" from [0x80_0001, 1, 0x8000_0001],
    FlowCounterBulk: "bulk of flow counters" from [1, 0, 0x100],
    Reformat: "header that encapsulates" from [0xaa00, 0, 0x8000_aa00],
    Rewrite: "rewrite of headers" from [0xbb00, 0, 0x8000_bb00],
}

impl ObjectKind {
    pub(crate) fn numbered(self, number: impl Into<u32>) -> Object {
        Object { kind: self, number: number.into() }
    }
}

/// An object in the card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Object {
    /// What it is.
    pub kind: ObjectKind,
    /// The number that the card gave it.
    pub number: u32,
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:#x}", self.kind.name(), self.number)
    }
}

#[derive(Default)]
struct Entry {
    needs: Vec<Object>,
    users: usize,
    /// Whether the driver has freed it, so that it only keeps its number until its last user has gone.
    abandoned: bool,
}

/// The numbers of one kind: how many were ever handed out, and which of those came back.
#[derive(Default)]
struct Numbers {
    issued: u32,
    returned: BTreeSet<u32>,
}

pub(crate) struct Ledger {
    entries: BTreeMap<Object, Entry>,
    /// Apart, since most objects hold none.
    memory: BTreeMap<Object, Vec<Range<u64>>>,
    /// The same by start and end, and the greatest length that any has had.
    by_address: BTreeSet<(u64, u64, Object)>,
    longest: u64,
    numbers: BTreeMap<ObjectKind, Numbers>,
    /// Added to every number.
    pub(crate) shift: u32,
    /// The number that the next object must get, since another card gave it that one.
    pub(crate) dictated: Option<u32>,
    numbering: Numbering,
    reuses_numbers: bool,
}

impl Default for Ledger {
    fn default() -> Self {
        Self::new(&Options::new(), 0)
    }
}

impl Ledger {
    pub(crate) fn new(options: &Options, shift: u32) -> Self {
        let (numbering, reuses_numbers) = (options.firmware.numbering, options.firmware.reuses_numbers);
        Self {
            entries: BTreeMap::new(),
            memory: BTreeMap::new(),
            by_address: BTreeSet::new(),
            longest: 0,
            numbers: BTreeMap::new(),
            shift,
            dictated: None,
            numbering,
            reuses_numbers,
        }
    }

    pub(crate) fn objects(&self) -> impl Iterator<Item = Object> {
        self.entries.keys().copied()
    }

    pub(crate) fn contains(&self, object: Object) -> bool {
        self.entries.get(&object).is_some_and(|entry| !entry.abandoned)
    }

    pub(crate) fn require(&self, objects: &[Object]) -> Result<(), Refusal> {
        if objects.iter().all(|&object| self.contains(object)) {
            Ok(())
        } else {
            refuse(Status::BAD_RESOURCE, "it names an object that does not exist")
        }
    }

    /// Creates an object with a free number, unless `limit` of its kind exist.
    pub(crate) fn create(
        &mut self,
        kind: ObjectKind,
        limit: u64,
        needs: Vec<Object>,
    ) -> Result<u32, Refusal> {
        self.require(&needs)?;
        let numbers = self.numbers.entry(kind).or_default();
        // Fresh numbers stay well within the narrowest field, and their kind's own range.
        let takes_fresh = !self.reuses_numbers && u64::from(numbers.issued) < (limit / 2).min(0x8000);
        let dictated = self.dictated.take();
        let number = match dictated.or_else(|| if takes_fresh { None } else { numbers.returned.pop_first() })
        {
            Some(number) if dictated.is_some() && self.entries.contains_key(&kind.numbered(number)) => {
                return refuse(
                    Status::BAD_RESOURCE_STATE,
                    "the number that the card gave it is another object's",
                );
            }
            Some(number) => number,
            None if u64::from(numbers.issued) < limit => {
                numbers.issued += 1;
                kind.first_number(self.numbering) + self.shift + numbers.issued - 1
            }
            None => return refuse(Status::LIMIT_EXCEEDED, "there are too many objects of this kind"),
        };
        self.entries.insert(kind.numbered(number), Entry::default());
        self.set_needs(kind.numbered(number), needs)?;
        Ok(number)
    }

    /// Replaces the objects that one depends on.
    pub(crate) fn set_needs(&mut self, object: Object, needs: Vec<Object>) -> Result<(), Refusal> {
        self.require(&[object])?;
        let old = &self.entries[&object].needs;
        needs.iter().filter(|need| !old.contains(need)).try_for_each(|&need| self.require(&[need]))?;
        for need in &needs {
            self.entries.entry(*need).and_modify(|entry| entry.users += 1);
        }
        for need in std::mem::replace(&mut self.entries.entry(object).or_default().needs, needs) {
            self.entries.entry(need).and_modify(|entry| entry.users -= 1);
            if self.entries.get(&need).is_some_and(|entry| entry.abandoned && entry.users == 0) {
                self.remove(need);
            }
        }
        Ok(())
    }

    /// Notes memory that the card may touch for as long as the object exists.
    pub(crate) fn hold(&mut self, object: Object, memory: impl IntoIterator<Item = Range<u64>>) {
        for range in memory.into_iter().filter(|_| self.entries.contains_key(&object)) {
            self.by_address.insert((range.start, range.end, object));
            self.longest = self.longest.max(range.end.saturating_sub(range.start));
            self.memory.entry(object).or_default().push(range);
        }
    }

    /// Forgets the memory that an object has held so far.
    pub(crate) fn release(&mut self, object: Object) {
        for range in self.memory.remove(&object).unwrap_or_default() {
            self.by_address.remove(&(range.start, range.end, object));
        }
    }

    pub(crate) fn holder(&self, range: &Range<u64>) -> Option<Object> {
        let &(_, _, any) = self.by_address.first()?;
        let near = self.by_address.range((range.start.saturating_sub(self.longest), 0, any)..);
        near.take_while(|held| held.0 < range.end)
            .filter(|held| overlap(&(held.0..held.1), range))
            .map(|held| held.2)
            .min()
    }

    pub(crate) fn destroy(&mut self, object: Object) -> Result<(), Refusal> {
        if self.entries.get(&object).is_some_and(|entry| entry.users > 0) {
            let refusal = Refusal::new(Status::BAD_RESOURCE_STATE, IN_USE);
            // These syndromes are those of public kernel logs.
            return Err(match object.kind {
                ObjectKind::CompletionQueue => refusal.with_syndrome(0x18_70ad),
                ObjectKind::ProtectionDomain => refusal.with_syndrome(0x31_b635),
                ObjectKind::FlowGroup => refusal.with_syndrome(0x56_3e2f),
                _ => refusal,
            });
        }
        self.set_needs(object, Vec::new())?;
        self.remove(object);
        Ok(())
    }

    /// Destroys an object that needs no other, even if others still use it.
    pub(crate) fn abandon(&mut self, object: Object) -> Result<(), Refusal> {
        self.require(&[object])?;
        match self.entries.get_mut(&object).filter(|entry| entry.users > 0) {
            Some(entry) => entry.abandoned = true,
            None => self.remove(object),
        }
        Ok(())
    }

    fn remove(&mut self, object: Object) {
        self.entries.remove(&object);
        self.release(object);
        self.numbers.entry(object.kind).or_default().returned.insert(object.number);
    }
}

/// The range of `length` bytes at `start`, cut off at the end of the address space.
pub(crate) fn span(start: u64, length: usize) -> Range<u64> {
    start..start.saturating_add(length as u64)
}

pub(crate) fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}
