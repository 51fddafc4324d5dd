//! Protection domains, and memory under keys.

pub(super) mod domain;
pub(super) mod fast_region;
pub(super) mod key_change;
pub(super) mod keyring;
pub(super) mod loan;
pub(super) mod region;
mod translation;
pub(super) mod window;
