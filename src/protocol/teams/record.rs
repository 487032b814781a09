//! What a site's row says of its teams. Like the demand, it is always safe to lose.

use std::collections::BTreeMap;

use super::rules::{Preemption, TeamId, Terms};
use crate::protocol::{Bid, Digest, Gpus, Hasher, PodName, PodUid, Second, SiteName};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Teams {
    /// That of the site's rules.
    pub digest: Digest,
    /// When a team's holding last changed. Each `mean` is as of then.
    pub at: Second,
    /// Those that hold GPUs here, wait here, or have lately.
    pub entries: BTreeMap<TeamId, TeamEntry>,
    /// The demand's queued bids once more, with their tags, which version 1 has no room for.
    pub bids: Vec<Bid>,
    pub preemption: Preemption,
    pub may_evict: bool,
    pub nominations: Vec<Nomination>,
    pub answers: Vec<Answer>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TeamEntry {
    pub terms: Terms,
    pub held: Gpus,
    /// The part of that whose pods are being evicted, or are deleted and will end soon.
    pub leaving: Gpus,
    /// Of the pods that hold the rest.
    pub lowest_priority: i32,
    /// What it has held of late, in millionths of a thousandth of a GPU: a mean in which each day
    /// counts half as much as the next.
    pub mean: i64,
    pub queued_pods: u32,
    pub queued_gpus: Gpus,
}

/// What a bid says besides, under a quota with teams.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tag {
    pub id: BidId,
    pub team: TeamId,
    /// Zero unless the quota's order is by priority.
    pub priority: i32,
    /// It is for the share that its group has lost, so it goes before any team's turn.
    pub fills_vacancy: bool,
    /// More of its team's pods wait behind it at its site, and have no bids.
    pub hides_more: bool,
    /// It has its share in all of its other quotas.
    pub may_evict: bool,
}

/// A digest of the party's ID.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct BidId(pub u64);

/// The one site that may evict for one of this site's bids.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Nomination {
    pub bid: BidId,
    pub site: SiteName,
    /// For the victims' events.
    pub pod: PodName,
}

/// What this site has done about a nomination. It stands for as long as the bid does, and at first for a moment without it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Answer {
    pub bid: BidId,
    /// How many pods and claims. If any, the bid is owed their share.
    pub evicted: u32,
    /// It will evict no more for now, so another may be asked.
    pub declines: bool,
}

const HALF_LIFE: i64 = 86_400;
const MEAN_PER_MILLI: i128 = 1_000_000;

impl BidId {
    pub fn of(party: &PodUid) -> Self {
        Self(Hasher::default().text(party.as_str()).finish().0)
    }

    /// The place of a lost member must not inherit what that member was owed while it waited.
    pub fn of_vacancy(member: &PodUid) -> Self {
        Self(!Self::of(member).0)
    }
}

impl TeamEntry {
    pub fn staying(&self) -> Gpus {
        self.held.above(self.leaving)
    }

    /// `mean` after so many more seconds of the same holding. It is in integers, straight between
    /// halvings, so that every site computes the same figure.
    pub(in crate::protocol) fn mean_after(&self, seconds: i64) -> i64 {
        let seconds = seconds.max(0);
        let held = i128::from(self.held.milli()) * MEAN_PER_MILLI;
        let halved = (i128::from(self.mean) - held) / (1 << (seconds / HALF_LIFE).min(100));
        let faded = halved * i128::from(seconds % HALF_LIFE) / i128::from(2 * HALF_LIFE);
        (held + halved - faded).try_into().unwrap_or(i64::MAX)
    }

    /// What is held now, with the mean at so many times its worth.
    pub(in crate::protocol) fn usage(held: Gpus, mean: i128, worth: i128) -> i128 {
        i128::from(held.milli()) * MEAN_PER_MILLI + mean * worth
    }
}

impl Teams {
    pub(in crate::protocol) fn answer(&self, bid: BidId) -> Answer {
        let found = self.answers.iter().find(|answer| answer.bid == bid);
        found.copied().unwrap_or_default()
    }

    /// Whether it differs in more than how much each team holds and waits for.
    pub(in crate::protocol) fn is_news_since(&self, earlier: &Self) -> bool {
        let leaving = |teams: &Self| teams.entries.values().map(|it| it.leaving).sum::<Gpus>();
        leaving(self) != leaving(earlier)
            || (self.digest, self.may_evict) != (earlier.digest, earlier.may_evict)
            || self.bids != earlier.bids
            || self.nominations != earlier.nominations
            || self.answers != earlier.answers
    }

    pub(in crate::protocol) fn feed(&self, hash: &mut Hasher) {
        hash.number(self.digest.0)
            .signed(self.at)
            .number(self.preemption as u64);
        hash.flag(self.may_evict).count(self.entries.len());
        for (team, entry) in &self.entries {
            hash.number(team.0).gpus(entry.terms.guarantee);
            hash.number(entry.terms.weight.into()).gpus(entry.held);
            hash.gpus(entry.leaving)
                .signed(entry.lowest_priority.into());
            hash.signed(entry.mean).number(entry.queued_pods.into());
            hash.gpus(entry.queued_gpus);
        }
        for Bid { tag, gpus, .. } in &self.bids {
            hash.number(tag.id.0).number(tag.team.0).gpus(*gpus);
            hash.signed(tag.priority.into()).flag(tag.fills_vacancy);
            hash.flag(tag.hides_more).flag(tag.may_evict);
        }
        for nomination in &self.nominations {
            hash.number(nomination.bid.0).text(nomination.site.as_str());
        }
        for answer in &self.answers {
            hash.number(answer.bid.0).number(answer.evicted.into());
            hash.flag(answer.declines);
        }
    }
}
