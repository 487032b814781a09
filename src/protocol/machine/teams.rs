//! The accountant's part in teams: it keeps the row's record of them, nominates and answers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::protocol::base::time::Alarm;
use crate::protocol::share::contest;
use crate::protocol::share::pool::{Pool, Seat};
use crate::protocol::teams::reclaim::{self, Shortfall};
use crate::protocol::teams::standings::Standings;
use crate::protocol::teams::{
    Answer, BidId, Nomination, Preemption, Reclaim, TeamEntry, TeamId, TeamRules, Teams,
};
use crate::protocol::{Bid, Instant, Ledger, Line, Second, Table, Turn, bounds};

/// After that the site may be asked again, as its disruption budgets may allow more.
const DECLINES_FOR: Duration = Duration::from_secs(30);
/// A team with nothing else to its name is dropped below this mean, which is a few GPU-seconds.
const LEAST_MEAN: i64 = 10_000;

#[derive(Default)]
pub(super) struct TeamKeeper {
    /// The outer one is absent until the accountant has been told. The stored record stands meanwhile.
    pub rules: Option<Option<Arc<TeamRules>>>,
    /// What this accountant has answered, and has taken over from the one before.
    answers: BTreeMap<BidId, Answered>,
    serial: u64,
}

#[derive(Default)]
struct Answered {
    evicted: u32,
    declines_until: Instant,
    /// Evictions have been called off or refused since it last declined.
    has_failed: bool,
}

impl TeamKeeper {
    /// `entries` is how many pods and claims are to be evicted. None is to decline.
    pub fn answer(&mut self, bid: BidId, entries: usize, now: Instant) {
        self.serial += 1;
        let answered = self.answers.entry(bid).or_default();
        answered.evicted = answered.evicted.saturating_add(entries as u32);
        if entries == 0 {
            answered.declines_until = now + DECLINES_FOR;
        }
    }

    /// For evictions that were called off or refused. The site tries once more before it declines.
    pub fn take_back(&mut self, bid: BidId, entries: usize, now: Instant) {
        self.serial += 1;
        if let Some(answered) = self.answers.get_mut(&bid) {
            answered.evicted = answered.evicted.saturating_sub(entries as u32);
            if answered.has_failed {
                answered.declines_until = now + DECLINES_FOR;
            }
            answered.has_failed = !answered.has_failed;
        }
    }

    pub fn stand_down(&mut self) {
        self.rules = None;
        self.answers.clear();
    }

    /// Brings all of the record up to date but its bids and nominations. `held` is the meter's count.
    pub fn report(
        &mut self,
        next: &mut Ledger,
        mut held: BTreeMap<TeamId, TeamEntry>,
        line: Option<&Line>,
        table: &Table,
        alarm: &mut Alarm,
    ) {
        let Some(rules) = self.rules.clone() else {
            return;
        };
        let before = next.row.teams.take();
        // Until the row has a history, a replica of release 0.1.0 may still run, and would strip it.
        let Some(rules) = rules.filter(|_| next.row.history.is_some()) else {
            return;
        };
        let mut teams = before.as_deref().cloned().unwrap_or_default();
        match line {
            Some(line) => add_line(&mut held, line, next),
            None => {
                for (team, before) in &teams.entries {
                    let entry = held.entry(*team).or_default();
                    (entry.queued_pods, entry.queued_gpus) =
                        (before.queued_pods, before.queued_gpus);
                }
            }
        }
        update_entries(&mut teams, held, &rules, alarm.now.second());
        teams.preemption = rules.preemption;
        teams.may_evict = rules.may_evict;
        self.update_answers(&mut teams, next, table, alarm);
        next.row.teams = Some(Arc::new(teams));
    }

    /// Nominates a site for this site's shortfall, and tells `turn` if this site is to evict.
    pub fn reclaim(
        &self,
        next: &mut Ledger,
        pool: &Pool<'_>,
        waiting: &[Bid],
        line: &Line,
        turn: &mut Turn,
    ) {
        let Some(own) = next.row.teams.as_mut().map(Arc::make_mut) else {
            return;
        };
        let mut nominations = std::mem::take(&mut own.nominations);
        nominations.retain(|nomination| {
            own.bids.iter().any(|bid| bid.tag.id == nomination.bid)
                && reclaim::nominee(pool, own, nomination).is_some()
        });
        own.nominations = nominations;
        turn.calls_off_evictions = !own.answers.is_empty();
        if own.preemption == Preemption::Never {
            return;
        }
        let Some(standings) = Standings::of(pool) else {
            return;
        };
        let entries = contest::ranked(pool, waiting, Some(&standings));
        let review = reclaim::review(pool, &standings, own, &entries);
        turn.calls_off_evictions = review.owed_are_short;
        let party = |bid: BidId| line.parties.iter().find(|party| party.tag.id == bid);
        let reclaimable = review.reclaimable.into_iter().filter_map(party);
        turn.reclaimable = reclaimable.map(|party| party.id.clone()).collect();

        let Some(Shortfall {
            entry,
            gpus,
            from,
            yielder,
        }) = review.shortfall
        else {
            return;
        };
        let bid = entry.bid.tag.id;
        if entry.seat == Seat::OWN
            && own.nominations.iter().all(|it| it.bid != bid)
            && let Some(pod) = party(bid).and_then(|party| party.pods.first())
        {
            own.nominations.push(Nomination {
                bid,
                site: pool.sites[yielder].row.key.site().clone(),
                pod: pod.name.clone(),
            });
        }
        let bidder = pool.sites[entry.seat].row;
        let its_record = if entry.seat == Seat::OWN {
            Some(&*own)
        } else {
            bidder.teams.as_deref()
        };
        let mut nominations = its_record.into_iter().flat_map(|it| &it.nominations);
        let here = pool.own().row.key.site();
        if yielder == Seat::OWN
            && let Some(nomination) = nominations.find(|it| it.bid == bid && it.site == *here)
        {
            turn.reclaim = Some(Box::new(Reclaim {
                bid,
                serial: self.serial,
                gpus,
                from,
                team: entry.bid.tag.team,
                site: bidder.key.site().clone(),
                pod: nomination.pod.clone(),
            }));
        }
    }

    fn update_answers(
        &mut self,
        teams: &mut Teams,
        next: &Ledger,
        table: &Table,
        alarm: &mut Alarm,
    ) {
        for answer in std::mem::take(&mut teams.answers) {
            self.answers.entry(answer.bid).or_insert_with(|| Answered {
                evicted: answer.evicted,
                declines_until: alarm.now.mono + DECLINES_FOR * u32::from(answer.declines),
                has_failed: false,
            });
        }
        for (&bid, answered) in &self.answers {
            let has_it = |teams: &Teams| teams.bids.iter().any(|it| it.tag.id == bid);
            let others = table
                .current()
                .filter(|row| row.key.member != next.row.key.member);
            let stands = has_it(teams) || others.filter_map(|row| row.teams.as_deref()).any(has_it);
            let declines = !alarm.has_passed_or_wake(answered.declines_until);
            let evicted = answered.evicted;
            if stands
                && (declines || evicted > 0 || answered.has_failed)
                && teams.answers.len() < bounds::ANSWERED
            {
                teams.answers.push(Answer {
                    bid,
                    evicted,
                    declines,
                });
            }
        }
        self.answers
            .retain(|bid, _| teams.answers.iter().any(|answer| answer.bid == *bid));
    }
}

/// A party that has been reserved for holds its share, though it is not counted yet.
fn add_line(entries: &mut BTreeMap<TeamId, TeamEntry>, line: &Line, ledger: &Ledger) {
    for (team, backlog) in &line.backlogs {
        let entry = entries.entry(*team).or_default();
        (entry.queued_pods, entry.queued_gpus) = (backlog.pods, backlog.gpus);
    }
    for party in &line.parties {
        for pod in party
            .pods
            .iter()
            .filter(|pod| ledger.reservations.contains_key(&pod.uid))
        {
            entries.entry(party.tag.team).or_default().held += pod.gpus;
        }
    }
}

/// The means are moved on only when a holding changes, so that an idle site has nothing to write.
fn update_entries(
    teams: &mut Teams,
    mut fresh: BTreeMap<TeamId, TeamEntry>,
    rules: &TeamRules,
    now: Second,
) {
    let mut has_changed = false;
    for team in rules.teams.keys() {
        let held = |entries: &BTreeMap<TeamId, TeamEntry>| entries.get(team).map(|it| it.held);
        has_changed |= held(&fresh).unwrap_or_default() != held(&teams.entries).unwrap_or_default();
    }
    let mut elapsed = 0;
    if has_changed {
        elapsed = now.saturating_sub(std::mem::replace(&mut teams.at, now));
    }
    let before = std::mem::take(&mut teams.entries);
    for (team, terms) in &rules.teams {
        let entry = TeamEntry {
            terms: *terms,
            mean: before
                .get(team)
                .map_or(0, |entry| entry.mean_after(elapsed)),
            ..fresh.remove(team).unwrap_or_default()
        };
        if entry.held.is_positive() || entry.queued_pods > 0 || entry.mean >= LEAST_MEAN {
            teams.entries.insert(*team, entry);
        }
    }
}
