//! The one site that creates and destroys share, and the charter in which it says so.

pub(super) mod charter;
pub(super) mod duties;
pub(super) mod recount;
pub(super) mod roster;
pub(super) mod settling;
