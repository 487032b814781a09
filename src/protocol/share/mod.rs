//! Where idle share goes. All of this is policy: it only proposes, and the account has the last
//! word, so no mistake here can break the cap.
//!
//! A site gathers the `pool` of sites in contact, and holds a `contest` of all their bids by
//! `rank`. It then decides on its `lending` and its `borrowing`. Share that no pod waits for
//! drifts to where it should be `resting`.

pub(super) mod borrowing;
pub(super) mod contest;
pub(super) mod lending;
pub(super) mod pool;
pub(super) mod rank;
pub(super) mod resting;
