//! Each protocol between two modelled cards.

mod nfs;
mod nvme;
mod rds;
mod scsi;
mod support;
