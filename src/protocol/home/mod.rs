//! The one site that creates and destroys share, and the charter in which it says so.

pub(super) mod charter;
pub(super) mod duties;
