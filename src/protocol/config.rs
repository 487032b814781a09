//! What the operator has said at this site, as the protocol needs it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::protocol::{
    ClusterId, Digest, GpuTime, Gpus, Hasher, Member, Month, Second, SiteName, Table,
};

/// How a machine is tuned. The times are the controller's flags.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub borrow_timeout: Duration,
    pub reservation_ttl: Duration,
    pub checkpoint_interval: Duration,
    /// [`bounds::SETTLED_MOVES`](super::bounds::SETTLED_MOVES), but in a test that wants them cleared sooner.
    pub settled_moves_kept: usize,
}

/// This site's copy of one `GpuQuota`, and its `GpuSite`s.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    pub quota: Option<Quota>,
    pub sites: Arc<BTreeMap<SiteName, Listing>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Quota {
    pub limit: Gpus,
    pub home: SiteName,
    /// This site's entry in `spec.sites`.
    pub policy: Policy,
    /// For each month, over all sites.
    pub budget: Option<GpuTime>,
    /// Stands for the fields that decide which pods count.
    pub scope: Digest,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Policy {
    pub min: Gpus,
    pub max: Option<Gpus>,
    pub resting: Option<Gpus>,
}

/// One `GpuSite`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Listing {
    pub retired: bool,
    pub cluster: Option<ClusterId>,
}

impl Policy {
    /// As it stands at a site that is drained.
    pub fn drained(self) -> Self {
        Self {
            min: Gpus::ZERO,
            resting: Some(Gpus::ZERO),
            ..self
        }
    }

    /// Whether the site is to have no idle share.
    pub fn is_drained(&self) -> bool {
        *self == self.drained()
    }

    /// `gpus`, or `max` if that is less.
    pub fn capped(&self, gpus: Gpus) -> Gpus {
        self.max.map_or(gpus, |max| max.min(gpus))
    }

    pub(super) fn feed(&self, hash: &mut Hasher) {
        hash.gpus(self.min)
            .optional(self.max)
            .optional(self.resting);
    }
}

impl Listing {
    pub fn admits(&self, cluster: &ClusterId) -> bool {
        !self.retired && self.cluster.as_ref().is_none_or(|pinned| pinned == cluster)
    }
}

impl Config {
    /// Whether `member` has a `GpuSite` that stands for it.
    pub fn admits(&self, member: &Member) -> bool {
        self.sites
            .get(&member.site)
            .is_some_and(|listing| listing.admits(&member.cluster))
    }

    /// Whether the operator has said that `member` is gone. A missing `GpuSite` says no such thing.
    pub fn dismisses(&self, member: &Member) -> bool {
        self.sites
            .get(&member.site)
            .is_some_and(|listing| !listing.admits(&member.cluster))
    }

    /// With no quota, no pod counts.
    pub fn scope(&self) -> Digest {
        self.quota
            .as_ref()
            .map(|quota| quota.scope)
            .unwrap_or_default()
    }

    /// Whether the fleet has used up this month's budget, as far as `table` shows.
    pub fn is_budget_spent(&self, table: &Table, now: Second) -> bool {
        let budget = self.quota.as_ref().and_then(|quota| quota.budget);
        budget.is_some_and(|budget| table.time_in(Month::of(now)) >= budget)
    }

    pub fn digest(&self) -> Digest {
        let mut hash = Hasher::default();
        if let Some(quota) = &self.quota {
            quota.policy.feed(
                hash.gpus(quota.limit)
                    .text(quota.home.as_str())
                    .number(quota.scope.0),
            );
            if let Some(budget) = quota.budget {
                hash.signed(budget.milli());
            }
        }
        for (name, listing) in self.sites.iter() {
            let cluster = listing.cluster.as_ref().map_or("", ClusterId::as_str);
            hash.text(name.as_str()).flag(listing.retired).text(cluster);
        }
        hash.finish()
    }
}
