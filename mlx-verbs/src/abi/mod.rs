//! The structures and numbers of rdma-core's public headers, under their C names.
#![expect(missing_docs, reason = "rdma-core's manual pages describe them")]

/// A function that the headers call through a table, or null.
pub type Function = *const ();

/// Declares C structures, for which all zeros are a value.
///
/// `as` gives the C type or member where it is not the same. A field that starts with `_` is not checked, and after
/// `..` later versions of the headers have more.
macro_rules! structures {
    ($($(#[$meta:meta])* struct $name:ident $(as $c:literal)? {
        $($field:ident $(as $member:literal)?: $kind:ty,)* $(.. $open:literal)?
    })*) => {
        $(
            $(#[$meta])*
            #[repr(C)]
            pub struct $name {
                $(pub $field: $kind,)*
            }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: it has only numbers, raw pointers, and pthread's types, whose initialisers are zeros.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        pub(super) const LAYOUTS: &[super::check::Layout] = &[$(super::check::Layout {
            name: [$($c,)? concat!("struct ", stringify!($name))][0],
            size: size_of::<$name>(),
            is_open: false $(|| $open)?,
            members: &[$((
                [$($member,)? stringify!($field)][0],
                std::mem::offset_of!($name, $field),
                size_of::<$kind>(),
            )),*],
        }),*];
    };
}

macro_rules! constants {
    ($($name:ident = $value:expr,)*) => {
        $(pub const $name: u32 = $value;)*

        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, u32)] = &[$((stringify!($name), $name)),*];
    };
}

#[cfg(test)]
mod check;
mod cm;
mod verbs;

pub use self::cm::*;
pub use self::verbs::*;
pub use crate::cm::{EventChannel, Id};
pub use crate::verbs::{Ah, CompletionChannel, Context, Cq, Pd, Qp, Srq, Xrcd};
