//! The pods that wait behind a gate at one site, and the order in which they go.
//!
//! `parties` sorts them into parties and gives each its rank. `round` takes the parties through all
//! of their quotas, and `line` is what one quota's machine is told of that. The accountant and the
//! simulator drive the same [`Queue`].

pub(super) mod line;
mod parties;
mod round;

pub use parties::{Candidate, Charge, Enforcer, Gates, Group, Namespace, Waiting};
pub use round::{Orders, Queue, Released, Removal, Why};
