//! Whether the sites have the same `GpuQuota`s and `GpuSite`s. Each posts its own on the board, and
//! compares them with everyone else's.

mod comparison;
mod poster;
pub mod specs;

pub use comparison::{Comparison, Differences};
pub use poster::Poster;
