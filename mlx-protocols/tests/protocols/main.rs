//! Each protocol between two modelled cards.

mod nvme;
mod support;
