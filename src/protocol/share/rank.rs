//! Which waiting pod goes first.

/// How long a pod has waited for one quota, at any site. The lesser goes first.
///
/// The queue, the webhook's requests, the contest and the donors all sort by it. Under a quota with
/// teams it decides only what `teams::standings` leaves open. No order can break the cap: it only
/// says whom to ask the account for first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    since_millis: i64,
}

impl Rank {
    /// Before every pod. It is only for share that a group has just lost.
    pub const FIRST: Self = Self { since_millis: 0 };

    /// For a pod that has waited since then, by its site's wall clock.
    pub fn by_age(since_millis: i64) -> Self {
        Self { since_millis }
    }

    pub fn since_millis(self) -> i64 {
        self.since_millis
    }
}
