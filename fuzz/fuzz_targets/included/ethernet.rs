//! The private files of `mlx-core` that its wire formats use, under the name by which those know them.

#[path = "../../../mlx-core/src/ethernet/checksum.rs"]
pub(crate) mod checksum;
#[path = "../../../mlx-core/src/ethernet/discovery.rs"]
pub(crate) mod discovery;
#[path = "../../../mlx-core/src/ethernet/headers.rs"]
pub(crate) mod headers;

const HEADER: usize = 14;
