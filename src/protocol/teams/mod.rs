//! Teams that share one quota: whose pod goes first, and whose is evicted for it.
//!
//! None of it can break the cap. A guarantee, a weight and a priority only order bids, and an
//! eviction only ends a pod. A quota with no teams and no `order` has none of this in its rows.
//!
//! | file | job |
//! |---|---|
//! | `rules` | What the quota's spec says |
//! | `record`, `holdings` | What a site's row says of its teams, and the count behind that |
//! | `standings` | The same added up over the pool, and the order of bids that follows |
//! | `reclaim` | Which bid is short, and which site is to evict for it |
//! | `victims` | Which pods that site picks |

pub(super) mod holdings;
pub(super) mod reclaim;
mod record;
mod rules;
pub(super) mod standings;
mod victims;

pub use reclaim::{Evicting, Reclaim, Surplus, TIME_TO_BE_HEARD};
pub use record::{Answer, BidId, Nomination, Tag, TeamEntry, Teams};
pub use rules::{Membership, OTHER, Preemption, TeamId, TeamRules, Terms};
pub use standings::foreseen_order;
pub use victims::{Budgets, Victim, pick_victims};
