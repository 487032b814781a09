//! Which waiting pod goes first.

/// A waiting pod's place among all that wait for one quota, at any site. The lesser goes first.
///
/// This type's order is the one ranking rule. The queue, the webhook's requests, the contest and
/// the donors all sort by it, and look no further into it. Today it is age alone. A new rule is a
/// new field above `since_millis`, set where a `Request` or a `Party` is made, and written with the
/// bid in `format`. It cannot break the cap: a rank only says whom to ask the account for first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    since_millis: i64,
}

impl Rank {
    /// For a pod that has waited since then, by its site's wall clock.
    pub fn by_age(since_millis: i64) -> Self {
        Self { since_millis }
    }

    pub fn since_millis(self) -> i64 {
        self.since_millis
    }
}
