//! How each team stands over the whole pool, and the order of bids that follows from it.
//!
//! The next bid is the first of the team that stands best: one that stays within its guarantee, or
//! else the one with the least use for its weight. That team is then taken to hold those GPUs too.
//! With weights of 2 and 1, and nothing held or used before, the turns go A, B, A, then by age.
//!
//! It is all worked out from the rows, at the time of the latest. So sites that have heard the same
//! rows agree, whatever their own clocks say.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::record::{BidId, TeamEntry};
use super::rules::{TeamId, Terms};
use crate::protocol::share::contest::Entry;
use crate::protocol::share::pool::{Pool, Seat};
use crate::protocol::{Bid, Gpus, Rank};

/// A GPU that is held now counts as much as about an hour of one that was. Were it worth more, two
/// teams under a small limit would settle on the nearest split in whole pods, and not on their weights.
const WORTH_OF_MEAN: i128 = 32;

#[derive(Clone, Debug, Default)]
pub(in crate::protocol) struct Standings {
    pub teams: BTreeMap<TeamId, Standing>,
    /// The bids for which pods have been evicted.
    owed: BTreeSet<BidId>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(in crate::protocol) struct Standing {
    pub terms: Terms,
    held: Gpus,
    /// Without the pods that are leaving, and those at sites that are not counting, which may be gone.
    pub staying: Gpus,
    mean: i128,
}

/// The least goes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::protocol) struct Precedence {
    is_beyond_guarantee: bool,
    use_by_weight: i128,
    rank: Rank,
}

/// The places of queued `bids`, in the order in which they go if no pod ends meanwhile. It is for people.
pub fn foreseen_order(teams: &BTreeMap<TeamId, TeamEntry>, bids: &[Bid]) -> Vec<usize> {
    let mut standings = Standings::default();
    for (team, entry) in teams {
        let standing = standings.teams.entry(*team).or_default();
        (standing.terms, standing.held) = (entry.terms, entry.held);
        standing.mean = entry.mean.into();
    }
    let mut entries = Vec::new();
    for (place, &bid) in bids.iter().enumerate() {
        entries.push(Entry {
            bid,
            seat: Seat::OWN,
            place: Some(place),
            is_guaranteed: false,
        });
    }
    entries.sort_by_key(|entry| entry.bid.rank);
    let ordered = standings.order(entries).into_iter();
    ordered.filter_map(|entry| entry.place).collect()
}

impl Standings {
    /// Nothing unless every site of the pool that may bid has the same teams. Each side would keep idle share for the other's pods.
    pub fn of(pool: &Pool<'_>) -> Option<Self> {
        let own = pool.own().row.teams.as_deref()?;
        if pool.sites.values().any(|site| site.lacks_teams(Some(own))) {
            return None;
        }
        let records = || {
            pool.sites
                .values()
                .filter_map(|site| Some((site, site.row.teams.as_ref()?)))
        };
        let now = records().map(|(_, teams)| teams.at).max()?;
        let mut standings = Self::default();
        for (site, teams) in records() {
            for (team, entry) in &teams.entries {
                let standing = standings.teams.entry(*team).or_default();
                standing.held += entry.held;
                standing.mean += i128::from(entry.mean_after(now.saturating_sub(teams.at)));
                if site.is_counting {
                    standing.terms = entry.terms;
                    standing.staying += entry.staying();
                }
            }
            let evicted_for = teams.answers.iter().filter(|answer| answer.evicted > 0);
            standings.owed.extend(evicted_for.map(|answer| answer.bid));
        }
        Some(standings)
    }

    pub fn team(&self, team: TeamId) -> Standing {
        self.teams.get(&team).copied().unwrap_or_default()
    }

    /// Whether it needs no turn, as its share was freed for it.
    pub fn goes_first(&self, bid: &Bid) -> bool {
        bid.tag.fills_vacancy || self.is_owed(bid)
    }

    pub fn is_owed(&self, bid: &Bid) -> bool {
        self.owed.contains(&bid.tag.id)
    }

    pub fn is_guaranteed(&self, bid: &Bid) -> bool {
        !self.precedence(bid).is_beyond_guarantee
    }

    pub fn precedence(&self, bid: &Bid) -> Precedence {
        let Standing {
            terms, held, mean, ..
        } = self.team(bid.tag.team);
        Precedence {
            is_beyond_guarantee: held + bid.gpus > terms.guarantee,
            use_by_weight: TeamEntry::usage(held, mean, WORTH_OF_MEAN) / i128::from(terms.weight),
            rank: bid.rank,
        }
    }

    /// `by_age` are all the bids of the pool. Requests come last, as they have no team.
    pub fn order(&self, by_age: Vec<Entry>) -> Vec<Entry> {
        let mut standings = self.clone();
        let mut first = Vec::new();
        let mut requests = Vec::new();
        let mut lines = BTreeMap::<TeamId, VecDeque<Entry>>::new();
        for entry in by_age {
            if !entry.bid.queued {
                requests.push(entry);
            } else if self.goes_first(&entry.bid) {
                first.push(entry);
            } else {
                let line = lines.entry(entry.bid.tag.team).or_default();
                line.push_back(entry);
                if entry.bid.tag.hides_more {
                    line.push_back(Entry {
                        place: None,
                        ..entry
                    });
                }
            }
        }
        // A victim may leave a vacancy, which must not take the share back. Bids of one rank come
        // in another order at their own site than in its row.
        first.sort_by_key(|Entry { bid, .. }| (!self.is_owed(bid), bid.rank, bid.tag.id));
        let mut ordered = Vec::new();
        for entry in first {
            ordered.push(standings.take_turn(entry));
        }
        let mut heads = BTreeMap::new();
        for (team, line) in &mut lines {
            let by_priority = |entry: &Entry| Reverse(entry.bid.tag.priority);
            line.make_contiguous().sort_by_key(by_priority);
            heads.insert(
                (standings.precedence(&line[0].bid), *team),
                std::mem::take(line),
            );
        }
        while let Some(((_, team), mut line)) = heads.pop_first() {
            ordered.extend(line.pop_front().map(|entry| standings.take_turn(entry)));
            if let Some(next) = line.front() {
                heads.insert((standings.precedence(&next.bid), team), line);
            }
        }
        ordered.append(&mut requests);
        ordered
    }

    fn take_turn(&mut self, mut entry: Entry) -> Entry {
        entry.is_guaranteed = self.is_guaranteed(&entry.bid);
        self.teams.entry(entry.bid.tag.team).or_default().held += entry.bid.gpus;
        entry
    }
}
