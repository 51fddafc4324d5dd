//! How a feature declares a kind of firmware object: its destruction, its recovery and its failures.

use mlx_regs::event::CompletionQueueFault;
use mlx_regs::{Layout, Opcode};

use super::{Control, Done, Event, Id};

/// A kind of object, as a `static` beside the code that creates it.
#[derive(Clone, Copy)]
pub(crate) struct Kind {
    pub(super) destroy: Option<Destroy>,
    pub(crate) recovery: Recovery,
    pub(super) keeps: &'static [Field],
    pub(super) failure: Option<Failure>,
}

type Destroy = for<'a> fn(&'a mut Control, Object) -> Done<'a>;
type Failure = fn(&Object, Mishap) -> Option<Event>;

/// What becomes of an object when its function is reset and recovered.
#[derive(Clone, Copy)]
pub(crate) enum Recovery {
    Lost,
    /// Its command is given again, with the new numbers of the objects that it refers to.
    Rebuilt(&'static [Reference]),
}

impl Kind {
    pub(crate) const fn new(destroy: Destroy, recovery: Recovery) -> Self {
        Self { destroy: Some(destroy), recovery, keeps: &[], failure: None }
    }

    /// What a recovery must set again. It lasts until its owner goes, or the next one with the same `subject`.
    pub(crate) const fn setting(subject: &'static [Field], references: &'static [Reference]) -> Self {
        Self { destroy: None, recovery: Recovery::Rebuilt(references), keeps: subject, failure: None }
    }

    /// Has [`Object::kept`] hold these fields of the creating command.
    pub(crate) const fn keeping(self, keeps: &'static [Field]) -> Self {
        assert!(keeps.len() <= KEPT);
        Self { keeps, ..self }
    }

    /// `failure` gives the event for a mishap, if it befell that object.
    pub(crate) const fn failing(self, failure: Failure) -> Self {
        Self { failure: Some(failure), ..self }
    }
}

/// A member of a multicast group is known by a QP and a GID.
pub(super) const KEPT: usize = if cfg!(feature = "rdma") { 5 } else { 4 };

/// An object that the card holds.
#[derive(Clone, Copy)]
pub(crate) struct Object {
    pub(crate) id: Id,
    /// The card's own name for it, which a recovery may change.
    pub(crate) number: u32,
    pub(crate) kept: [u32; KEPT],
}

/// A failure that the card reports, with the number of the object.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mishap {
    SendQueue(u32),
    ReceiveQueue(u32),
    ReceivePool(u32),
    #[cfg(feature = "rdma")]
    FewReceives(u32),
    Completions(u32, CompletionQueueFault),
    #[cfg(feature = "rdma")]
    QueuePair(u32, super::QueuePairFault),
    /// A queue pair was to move to its alternate path, and whether it has.
    #[cfg(feature = "rdma")]
    Migration(u32, bool),
}

impl Mishap {
    /// A failure must not be hidden by news, nor a migration by a stray packet.
    pub(super) fn gravity(self) -> u8 {
        match self {
            #[cfg(feature = "rdma")]
            Self::Migration(_, false) => 0,
            #[cfg(feature = "rdma")]
            Self::Migration(_, true) | Self::FewReceives(_) => 1,
            _ => 2,
        }
    }
}

/// Some bits of one word of a command.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    offset: u16,
    shift: u8,
    width: u8,
}

/// The field of `L` at a path such as `"ctx.wq.pd"`. Of a longer one, it is the first word.
#[expect(clippy::indexing_slicing, clippy::panic, reason = "a wrong path is an error at compile time")]
pub(crate) const fn field<L: Layout>(path: &str) -> Field {
    let (mut path, mut fields, mut index, mut base) = (path.as_bytes(), L::DESCRIPTION.fields, 0, 0);
    loop {
        let (field, name) = (&fields[index], fields[index].name.as_bytes());
        let mut same = 0;
        while same < name.len() && same < path.len() && name[same] == path[same] {
            same += 1;
        }
        let (start, width) =
            (base + field.bit_offset, if field.bit_width > 32 { 32 } else { field.bit_width });
        match (same == name.len(), path.split_at(same).1, field.nested) {
            (true, [], _) => {
                let shift = (32 - start % 32 - width) as u8;
                return Field { offset: (start / 32 * 4) as u16, shift, width: width as u8 };
            }
            (true, [b'.', rest @ ..], Some(nested)) => {
                (path, fields, index, base) = (rest, nested.fields, 0, start)
            }
            _ if index + 1 < fields.len() => index += 1,
            _ => panic!("the layout has no such field"),
        }
    }
}

impl Field {
    /// It reads as 0.
    pub(crate) const NONE: Self = Self { offset: 0, shift: 0, width: 0 };
    /// The whole first word.
    pub(crate) const WORD: Self = Self { offset: 0, shift: 0, width: 32 };

    pub(crate) const fn after(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes as u16, ..self }
    }

    fn mask(self) -> u32 {
        ((1u64 << self.width) - 1) as u32
    }

    fn word(self, input: &[u8]) -> u32 {
        input
            .get(self.offset.into()..)
            .and_then(<[u8]>::first_chunk)
            .map_or(0, |&word| u32::from_be_bytes(word))
    }

    pub(crate) fn read(self, input: &[u8]) -> u32 {
        self.word(input) >> self.shift & self.mask()
    }

    pub(super) fn read_across(self, head: &[u8], body: &[u8]) -> u32 {
        self.offset
            .checked_sub(head.len() as u16)
            .map_or_else(|| self.read(head), |offset| Self { offset, ..self }.read(body))
    }

    pub(crate) fn write(self, input: &mut [u8], value: u32) {
        let word = self.word(input) & !(self.mask() << self.shift) | (value & self.mask()) << self.shift;
        if let Some(place) = input.get_mut(self.offset.into()..).and_then(<[u8]>::first_chunk_mut) {
            *place = word.to_be_bytes();
        }
    }
}

/// A field of a command that holds the number of another object.
#[derive(Clone, Copy)]
pub(crate) struct Reference {
    pub(crate) field: Field,
    /// The command that made that object.
    pub(crate) to: Opcode,
    /// It counts only while this field has this value.
    pub(crate) condition: (Field, u8),
    /// If the number is unique only within something, the field that names that. The object keeps it first.
    pub(crate) scope: Option<Field>,
    /// In a list: the bytes of an item, and the fields that count the items to skip and to take.
    pub(crate) list: Option<(u8, Field, Field)>,
}

pub(crate) const fn refers<L: Layout>(path: &str, to: Opcode) -> Reference {
    field::<L>(path).names(to)
}

impl Field {
    pub(crate) const fn names(self, to: Opcode) -> Reference {
        Reference { field: self, to, condition: (Self::NONE, 0), scope: None, list: None }
    }
}

impl Reference {
    pub(crate) const fn when(self, field: Field, value: u8) -> Self {
        Self { condition: (field, value), ..self }
    }

    pub(crate) const fn within(self, scope: Field) -> Self {
        Self { scope: Some(scope), ..self }
    }

    /// The field and its condition are those of the list's first item.
    pub(crate) const fn in_list(self, item_bytes: usize, skip: Field, take: Field) -> Self {
        Self { list: Some((item_bytes as u8, skip, take)), ..self }
    }
}
