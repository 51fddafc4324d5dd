//! The `mlx` binary, run as a user would run it, on the card model.

mod against_model;
mod decode;
mod decode_reports;
mod files;
mod inspect;
#[path = "../../../mlx-core/tests/driver/packets.rs"]
mod packets;
mod replay;
mod replay_receiving;
mod replay_sending;
mod seeds;
mod storage;
mod subnet;
mod subnet_site;
mod support;
mod waiting;
