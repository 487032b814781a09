//! What sites say to each other, and when.

pub(super) mod contact;
pub(super) mod relay;
pub(super) mod trickle;
