//! Where idle share goes. All of this is policy: no mistake here can break the cap.

pub(super) mod contest;
pub(super) mod lending;
pub(super) mod pool;
pub(super) mod resting;
