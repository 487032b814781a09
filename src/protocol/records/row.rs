//! A row: everything that one site says about one quota. Only its owner writes it.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::protocol::{
    Backlog, Bill, CharterId, Digest, Gpus, GrowOnly, Hasher, PnCounter, Policy, RowKey, Second,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    pub key: RowKey,
    /// GPUs started (`up`) and ended (`down`).
    pub pods: PnCounter,
    /// Share minted (`up`) and burned (`down`) while this row held the charter.
    pub issued: PnCounter,
    pub given: GrowOnly<RowKey, Gpus>,
    pub taken: GrowOnly<RowKey, Gpus>,
    pub time: Bill,
    pub gauges: Gauges,
}

/// The part of a row that goes up and down. The greater wins a merge, so `seq` comes first; the
/// rest only breaks ties, which a rolled-back site can cause.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gauges {
    /// Raised with every change to the row. Zero in a row recalled from a `GpuUsage`.
    pub seq: u64,
    /// GPU time is billed up to here.
    pub as_of: Second,
    pub reserved: Gpus,
    /// The part of the GPUs in use that is bound to nodes, and so is being billed.
    pub running: Gpus,
    /// Absent while the site has no such `GpuQuota`.
    pub policy: Option<Policy>,
    pub recent: RecentUse,
    /// The oldest pods that wait here for share.
    pub claims: Vec<Claim>,
    pub backlog: Backlog,
    pub want: Option<Want>,
    /// Absent until the site knows a charter and has counted its pods.
    pub echo: Option<Echo>,
    /// Every pod that an earlier epoch may have allowed is counted in this row.
    pub waited: bool,
    /// The share of a recalled row, which has no `given` or `taken` to tell it. Only for display.
    pub recalled_share: Option<Gpus>,
    /// Fields from a later release, opaque here and relayed as they came.
    pub unknown: Option<Arc<str>>,
}

/// A pod that waits for share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    pub since_millis: i64,
    pub gpus: Gpus,
    /// It waits behind a gate for as long as it takes, so share is kept for it until there is enough.
    pub queued: bool,
}

/// A request for share. It names values to reach, so hearing it twice is hearing it once.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Want {
    pub urgency: Urgency,
    /// What the total of this row's `taken` should reach.
    pub reach: Gpus,
    /// What each chosen donor's `given` for this row should reach.
    pub asks: BTreeMap<RowKey, Gpus>,
}

/// What share is wanted for, most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    Debt,
    Min,
    Pods,
    Rest,
}

/// Which charter and which roster a site has stored.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Echo {
    pub charter: CharterId,
    pub roster: Digest,
}

/// GPUs started lately, halved for each day of age. It is stored with its time instead of being
/// decayed in place, so that an idle site has nothing to write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RecentUse {
    pub score: Gpus,
    pub at: Second,
}

impl RecentUse {
    const HALF_LIFE: i64 = 86_400;

    /// In integers, straight between halvings, so that every site computes the same figure.
    pub fn score_at(self, second: Second) -> Gpus {
        let age = second.saturating_sub(self.at).max(0);
        let halved = self.score.milli() >> (age / Self::HALF_LIFE).min(63);
        Gpus::from_milli(
            halved - halved.saturating_mul(age % Self::HALF_LIFE) / (2 * Self::HALF_LIFE),
        )
    }

    pub(in crate::protocol) fn add(&mut self, gpus: Gpus, second: Second) {
        *self = Self {
            score: self.score_at(second) + gpus,
            at: second.max(self.at),
        };
    }
}

impl Row {
    pub fn new(key: RowKey) -> Self {
        Self {
            key,
            pods: PnCounter::default(),
            issued: PnCounter::default(),
            given: GrowOnly::default(),
            taken: GrowOnly::default(),
            time: Bill::default(),
            gauges: Gauges::default(),
        }
    }

    pub fn in_use(&self) -> Gpus {
        self.pods.value()
    }

    pub fn held(&self) -> Gpus {
        self.in_use() + self.gauges.reserved
    }

    pub fn share(&self) -> Gpus {
        let counted = || self.issued.value() + self.taken.total() - self.given.total();
        self.gauges.recalled_share.unwrap_or_else(counted)
    }

    pub fn free(&self) -> Gpus {
        self.share().above(self.held())
    }

    /// Free share above `min`.
    pub fn lendable(&self) -> Gpus {
        self.share().above(self.kept())
    }

    /// The share that is not lent to a pod elsewhere: what is held, or `min` if that is more.
    pub(in crate::protocol) fn kept(&self) -> Gpus {
        self.held().max(self.gauges.policy.unwrap_or_default().min)
    }

    pub fn overdraft(&self) -> Gpus {
        self.held().above(self.share())
    }

    /// What a `GpuUsage` keeps of this row. Every copy of the row itself outranks its gauges.
    pub fn recalled(&self) -> Self {
        let Gauges {
            as_of,
            reserved,
            running,
            ..
        } = self.gauges;
        let gauges = Gauges {
            as_of,
            reserved,
            running,
            recalled_share: Some(self.share()),
            ..Gauges::default()
        };
        Self {
            pods: self.pods,
            time: self.time.clone(),
            gauges,
            ..Self::new(self.key.clone())
        }
    }

    pub fn is_recalled(&self) -> bool {
        self.gauges.seq == 0
    }

    /// What `donor` has given this row that it has not taken yet.
    pub fn due_from(&self, donor: &Row) -> Gpus {
        donor.given.get(&self.key).above(self.taken.get(&donor.key))
    }

    pub(in crate::protocol) fn give(&mut self, to: &RowKey, gpus: Gpus) {
        self.given.raise(to, self.given.get(to) + gpus);
    }

    /// Joins another copy of the same row.
    pub fn merge(&mut self, other: &Self) {
        self.pods.merge(other.pods);
        self.issued.merge(other.issued);
        self.given.merge(&other.given);
        self.taken.merge(&other.taken);
        self.time.merge(&other.time);
        if other.gauges > self.gauges {
            self.gauges = other.gauges.clone();
        }
    }

    /// Whether merging `other` would change nothing.
    pub fn covers(&self, other: &Self) -> bool {
        self.gauges >= other.gauges && self.covers_counters(other)
    }

    pub(in crate::protocol) fn covers_counters(&self, other: &Self) -> bool {
        self.pods.covers(other.pods)
            && self.issued.covers(other.issued)
            && self.given.covers(&other.given)
            && self.taken.covers(&other.taken)
            && self.time.covers(&other.time)
    }

    /// Whether this differs from an earlier copy in nothing but its GPU time.
    pub fn only_bills_more_than(&self, earlier: &Self) -> bool {
        let Gauges { seq, as_of, .. } = earlier.gauges;
        self.pods == earlier.pods
            && self.has_moves_of(earlier)
            && Gauges {
                seq,
                as_of,
                ..self.gauges.clone()
            } == earlier.gauges
    }

    /// Whether this differs from an earlier copy only in its bill and its pods, which hold no less.
    pub(in crate::protocol) fn only_spends_more_than(&self, earlier: &Self) -> bool {
        let Gauges {
            seq,
            as_of,
            reserved,
            running,
            recent,
            ..
        } = earlier.gauges;
        self.held() >= earlier.held()
            && self.has_moves_of(earlier)
            && Gauges {
                seq,
                as_of,
                reserved,
                running,
                recent,
                ..self.gauges.clone()
            } == earlier.gauges
    }

    fn has_moves_of(&self, other: &Self) -> bool {
        (self.issued, &self.given, &self.taken) == (other.issued, &other.given, &other.taken)
    }

    /// Each donor and receiver between which this row shows more moved than an earlier copy did.
    pub(in crate::protocol) fn moves_since<'a>(
        &'a self,
        earlier: Option<&'a Self>,
    ) -> impl Iterator<Item = (&'a RowKey, &'a RowKey)> {
        let given = self
            .given
            .raised_since(earlier.map(|row| &row.given))
            .map(|to| (&self.key, to));
        given.chain(
            self.taken
                .raised_since(earlier.map(|row| &row.taken))
                .map(|from| (from, &self.key)),
        )
    }

    /// Part of the wire format: it covers the fields of version 1, and must never cover more.
    pub fn digest(&self) -> Digest {
        let gauges = &self.gauges;
        let mut hash = Hasher::default();
        hash.key(&self.key)
            .number(gauges.seq)
            .signed(gauges.as_of)
            .flag(gauges.waited);
        hash.gpus(self.pods.up)
            .gpus(self.pods.down)
            .gpus(self.issued.up)
            .gpus(self.issued.down);
        hash.gpus(gauges.reserved)
            .gpus(gauges.running)
            .optional(gauges.recalled_share);
        hash.gpus(gauges.recent.score).signed(gauges.recent.at);
        for counter in [&self.given, &self.taken] {
            counter
                .iter()
                .fold(hash.count(counter.iter().len()), |hash, (key, gpus)| {
                    hash.key(key).gpus(gpus)
                });
        }
        for (month, time) in self.time.iter() {
            hash.signed(month.ordinal()).signed(time.milli());
        }
        if let Some((month, time)) = self.time.folded() {
            hash.text("folded")
                .signed(month.ordinal())
                .signed(time.milli());
        }
        for claim in &gauges.claims {
            hash.signed(claim.since_millis).gpus(claim.gpus);
            if claim.queued {
                hash.text("queued");
            }
        }
        if gauges.backlog != Backlog::default() {
            hash.number(gauges.backlog.pods.into())
                .gpus(gauges.backlog.gpus)
                .signed(gauges.backlog.since_millis);
        }
        if let Some(policy) = &gauges.policy {
            policy.feed(&mut hash);
        }
        if let Some(want) = &gauges.want {
            hash.number(want.urgency as u64).gpus(want.reach);
            want.asks
                .iter()
                .fold(&mut hash, |hash, (key, gpus)| hash.key(key).gpus(*gpus));
        }
        if let Some(echo) = &gauges.echo {
            echo.charter.feed(hash.number(echo.roster.0));
        }
        hash.finish()
    }
}
