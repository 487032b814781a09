//! The pods that wait behind a gate at one site, and the order in which they go.
//!
//! | file | job |
//! |---|---|
//! | `candidate` | What the queue is told of pods and quotas |
//! | `parties`, `groups` | Sort the pods into parties, and give each its rank |
//! | `vacancies` | Remembers the members that a running group has lost |
//! | `round` | Takes the parties through their quotas, and lets them go |
//! | `pinned`, `detours`, `idle` | When a party must keep no share from others |
//! | `quota_line`, `line` | What one quota's machine is told of all that |
//!
//! The accountant and the simulator drive the same [`Queue`].

mod candidate;
mod detours;
mod groups;
mod idle;
pub(super) mod line;
mod parties;
mod pinned;
mod quota_line;
mod round;
mod vacancies;

pub use candidate::{
    Awaits, Candidate, Enforcer, Gates, Group, GroupKind, Intent, Namespace, OwnedClaim, Pace,
    Place, Service,
};
pub use groups::{GANG_PATIENCE, LARGEST_GROUP};
pub use parties::{Charge, Waiting, Why};
pub use round::{Orders, Queue, Released, Removal};
pub use vacancies::KEPT_FOR_REPLACEMENT;
