//! Which waiting pod goes first.

/// A waiting pod's place among all that wait for one quota, at any site. The lesser goes first.
///
/// This type's order is the one ranking rule. The queue, the webhook's requests, the contest and
/// the donors all sort by it, and look no further into it. Today it is age alone. No rule can break
/// the cap: a rank only says whom to ask the account for first.
///
/// A new rule is a new field above `since_millis`, set by each caller of [`Rank::by_age`]. It must
/// also reach the other sites, perhaps through a relay of release 0.1.0. That one keeps a row's
/// unknown top-level fields, and drops any other. So `format` must carry the field at the top level
/// of the row, as it does `Row::history`. Like that one, it stays out of the row's digest, which
/// every release must work out alike, and out of the comparison in `Row::follows_from`.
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
