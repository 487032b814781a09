//! Which bid is short of share that it has a right to, and which site is to evict for it.
//!
//! The bids take their turns against all the share that is idle or about to be. The first that lacks
//! some, and may evict, is the pool's one **shortfall**. Its own site **nominates** a site that seems
//! able to cover it whole, and names no other until that one has declined. So two sites never both
//! evict for one pod, however their views differ. The nominated site acts only if it finds the same
//! shortfall itself. Its answer and the share that is leaving are in one write: from then on the bid
//! goes first, it is short no more, and the next is the shortfall.
//!
//! A shortfall counts on idle share that another site may be spending at that moment. So the evictions
//! begin only when the answer has had time to be heard, and are called off if it no longer suffices.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use super::record::{BidId, Nomination, Teams};
use super::rules::{Preemption, TeamId};
use super::standings::Standings;
use crate::protocol::share::contest::{Entry, Idle};
use crate::protocol::share::pool::{Pool, Seat, Standing};
use crate::protocol::{Bid, Gpus, PodName, PodUid, SiteName, bounds};

/// From a site's answer until its evictions.
pub const TIME_TO_BE_HEARD: Duration = Duration::from_millis(500);

/// What the nominated site's accountant is asked to free.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reclaim {
    pub bid: BidId,
    /// Rises with each answer, so that one request is not met twice.
    pub serial: u64,
    pub gpus: Gpus,
    /// Who may lose pods.
    pub from: Vec<Surplus>,
    pub team: TeamId,
    pub site: SiteName,
    pub pod: PodName,
}

/// The accountant's answer to a reclaim, before its evictions begin.
#[derive(Clone, Debug)]
pub struct Evicting {
    pub reclaim: Reclaim,
    /// The victims' pods and claims. With none, the site declines.
    pub entries: Vec<PodUid>,
    pub losers: Vec<TeamId>,
}

/// What one team can lose over the whole pool, and still have its guarantee.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Surplus {
    pub team: TeamId,
    pub gpus: Gpus,
    pub weight: u32,
    /// In the bid's own team: only pods of a lower priority than this.
    pub below_priority: Option<i32>,
}

pub(in crate::protocol) struct Shortfall {
    pub entry: Entry,
    pub gpus: Gpus,
    pub from: Vec<Surplus>,
    pub yielder: Seat,
}

#[derive(Default)]
pub(in crate::protocol) struct Review {
    pub shortfall: Option<Shortfall>,
    /// Whether all that is idle or leaving is too little for the bids that are owed share.
    pub owed_are_short: bool,
    /// This site's bids whose share is leaving for them, and those that are the shortfall or would be if they
    /// had their share in their other quotas.
    pub due: Vec<BidId>,
}

/// `own` is this site's record, which is ahead of the one in the pool. `entries` are in their order.
pub(in crate::protocol) fn review(
    pool: &Pool<'_>,
    standings: &Standings,
    own: &Teams,
    entries: &[Entry],
) -> Review {
    let fleet = Fleet {
        pool,
        standings,
        own,
    };
    let mut review = Review::default();
    // What pods free there goes to no bid, and it is hard to tell when that will be over.
    let is_owing = |site: &Standing<'_>| site.row.account.overdraft().is_positive();
    if pool.sites.values().any(is_owing) {
        review.owed_are_short = true;
        return review;
    }
    let (mut idle, mut deficit) = Idle::once_leavers_are_gone(pool);
    // Most bids of a long queue are alike, and each look costs as much as the pool is large.
    let mut hopeless = BTreeSet::new();
    for &entry in entries.iter().filter(|entry| entry.bid.queued) {
        let Entry {
            bid,
            seat,
            place,
            is_guaranteed,
        } = entry;
        let (is_own, is_owed) = (seat == Seat::OWN, standings.is_owed(&bid));
        if place.is_some() && idle.take(seat, bid.gpus) {
            review.due.extend((is_own && is_owed).then_some(bid.tag.id));
            continue;
        }
        let gpus = bid.gpus.above(idle.open_to(seat)) + deficit;
        if is_owed {
            // It would take what is freed for any later bid.
            deficit = gpus;
            review.owed_are_short = true;
        }
        let kind = (bid.tag.team, bid.tag.priority, is_guaranteed, gpus);
        // Its nominee must find it, if only to decline. Its own site waits for that.
        let has_hope = !hopeless.contains(&kind) || fleet.nomination(entry).is_some();
        if place.is_some() && (bid.tag.may_evict || is_own) && has_hope {
            if let Some(shortfall) = fleet.shortfall(entry, gpus) {
                review.due.extend(is_own.then_some(bid.tag.id));
                if bid.tag.may_evict {
                    review.shortfall = Some(shortfall);
                    break;
                }
            } else if !fleet.is_special(entry) {
                hopeless.insert(kind);
            }
        }
        idle.keep_all_for(seat);
    }
    review
}

/// Those of this site's bids that are owed enough share, or could have it by an eviction were they alone.
pub(in crate::protocol) fn reclaimable(
    pool: &Pool<'_>,
    standings: &Standings,
    own: &Teams,
    bids: impl Iterator<Item = Bid>,
) -> Vec<BidId> {
    let fleet = Fleet {
        pool,
        standings,
        own,
    };
    let (idle, deficit) = Idle::once_leavers_are_gone(pool);
    let mut reclaimable = Vec::new();
    for bid in bids {
        let entry = Entry {
            bid,
            seat: Seat::OWN,
            place: None,
            is_guaranteed: standings.is_guaranteed(&bid),
        };
        let lacking = bid.gpus.above(idle.open_to(Seat::OWN));
        let is_possible = if lacking.is_positive() {
            fleet.shortfall(entry, lacking + deficit).is_some()
        } else {
            standings.is_owed(&bid)
        };
        if is_possible {
            reclaimable.push(bid.tag.id);
        }
    }
    reclaimable
}

/// The nominated site, for as long as it can still be expected to act.
pub(in crate::protocol) fn nominee(
    pool: &Pool<'_>,
    own: &Teams,
    nomination: &Nomination,
) -> Option<Seat> {
    let mut sites = pool.sites.iter();
    let (seat, site) = sites.find(|(_, site)| *site.row.key.site() == nomination.site)?;
    let teams = record(site, seat, own)?;
    is_willing(site, teams, nomination.bid).then_some(seat)
}

struct Fleet<'a> {
    pool: &'a Pool<'a>,
    standings: &'a Standings,
    own: &'a Teams,
}

impl Fleet<'_> {
    /// Whether some site has answered this bid, or has a `min` that another site's bid could not touch.
    fn is_special(&self, entry: Entry) -> bool {
        self.pool.sites.iter().any(|(seat, site)| {
            let mut answers = record(site, seat, self.own)
                .into_iter()
                .flat_map(|it| &it.answers);
            site.policy().min.is_positive() || answers.any(|answer| answer.bid == entry.bid.tag.id)
        })
    }

    fn nomination(&self, entry: Entry) -> Option<&Nomination> {
        let bidder = record(&self.pool.sites[entry.seat], entry.seat, self.own)?;
        let mut nominations = bidder.nominations.iter();
        nominations.find(|it| it.bid == entry.bid.tag.id)
    }

    fn shortfall(&self, entry: Entry, gpus: Gpus) -> Option<Shortfall> {
        let bidder = record(&self.pool.sites[entry.seat], entry.seat, self.own)?;
        let from = self.surpluses(entry, bidder.preemption);
        if from.is_empty() {
            return None;
        }
        let nomination = self.nomination(entry);
        let nominated = nomination.and_then(|it| nominee(self.pool, self.own, it));
        let yielder = nominated.or_else(|| self.best_yielder(entry, gpus, &from))?;
        Some(Shortfall {
            entry,
            gpus,
            from,
            yielder,
        })
    }

    fn surpluses(
        &self,
        Entry {
            bid, is_guaranteed, ..
        }: Entry,
        preemption: Preemption,
    ) -> Vec<Surplus> {
        let mut surpluses = Vec::new();
        for (&team, standing) in &self.standings.teams {
            let mut surplus = Surplus {
                team,
                gpus: standing.staying.above(standing.terms.guarantee),
                weight: standing.terms.weight,
                below_priority: None,
            };
            let may_lose = if team == bid.tag.team {
                // The team gets that much back.
                surplus.gpus += bid.gpus;
                surplus.below_priority = Some(bid.tag.priority);
                preemption == Preemption::Priority
            } else {
                is_guaranteed && preemption >= Preemption::Guarantee
            };
            if may_lose && surplus.gpus.is_positive() {
                surpluses.push(surplus);
            }
        }
        surpluses
    }

    /// Of the sites that seem able to free `gpus`, the one with most of the team that is furthest
    /// above its guarantee. Once a site has evicted for the bid, no other is.
    fn best_yielder(&self, entry: Entry, gpus: Gpus, from: &[Surplus]) -> Option<Seat> {
        let bid = entry.bid.tag.id;
        let mut best = None;
        for (seat, site) in self.pool.sites.iter() {
            let Some(teams) = record(site, seat, self.own) else {
                continue;
            };
            let mut offered = Gpus::ZERO;
            let mut first = None;
            for surplus in from {
                let offer = surplus.offered_by(teams);
                offered += offer;
                if offer.is_positive() {
                    first = first.max(Some((surplus.excess(), offer)));
                }
            }
            if seat != entry.seat {
                // What lies under its `min` would stay there.
                let staying: Gpus = teams.entries.values().map(|it| it.staying()).sum();
                offered = offered.min(staying.above(site.policy().min));
            }
            let is_able = is_willing(site, teams, bid) && offered >= gpus;
            if teams.answer(bid).evicted > 0 {
                return is_able.then_some(seat);
            }
            let merit = (first, Reverse(&site.row.key));
            if is_able && best.as_ref().is_none_or(|(best, _)| merit > *best) {
                best = Some((merit, seat));
            }
        }
        best.map(|(_, seat)| seat)
    }
}

impl Surplus {
    /// The greatest loses first. The bid's own team is the last.
    pub(super) fn excess(&self) -> (bool, i64) {
        let by_weight = self.gpus.milli().saturating_mul(1000) / i64::from(self.weight);
        (self.below_priority.is_none(), by_weight)
    }

    fn offered_by(&self, teams: &Teams) -> Gpus {
        let Some(entry) = teams.entries.get(&self.team) else {
            return Gpus::ZERO;
        };
        let is_open = match self.below_priority {
            Some(bound) => {
                teams.preemption == Preemption::Priority && entry.lowest_priority < bound
            }
            None => true,
        };
        if is_open {
            entry.staying().min(self.gpus)
        } else {
            Gpus::ZERO
        }
    }
}

fn record<'a>(site: &Standing<'a>, seat: Seat, own: &'a Teams) -> Option<&'a Teams> {
    if seat == Seat::OWN {
        Some(own)
    } else {
        site.row.teams.as_deref()
    }
}

fn is_willing(site: &Standing<'_>, teams: &Teams, bid: BidId) -> bool {
    site.is_counting
        && teams.may_evict
        && teams.preemption != Preemption::Never
        && !teams.answer(bid).declines
        && (teams.answers.len() < bounds::ANSWERED || teams.answer(bid).evicted > 0)
}
