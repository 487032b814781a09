//! The pods that wait behind a gate.

pub(super) mod line;
