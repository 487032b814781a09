//! Moving share: taking what was given, giving what is wanted, and saying what this site wants.
//!
//! Three rules here guard the cap: give only free share; give only to an enrolled row that has
//! stored the same roster; never take from a retired row. The rest is policy.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use crate::protocol::base::time::Alarm;
use crate::protocol::share::contest::Contest;
use crate::protocol::share::pool::{Pool, Standing};
use crate::protocol::share::resting;
use crate::protocol::{Gpus, Instant, Roster, Row, RowKey, Table, Urgency, Want};

/// How long a site is below its resting share before it asks, so that a burst of pods ends first.
const DRIFT_DELAY: Duration = Duration::from_secs(1);
/// How long a donor has to answer before another is asked in its place.
const PATIENCE: Duration = Duration::from_millis(500);

pub(in crate::protocol) fn take(own: &mut Row, roster: &Roster, table: &Table) {
    let moves = table
        .unsettled(own)
        .into_iter()
        .filter(|(_, to)| **to == own.key);
    let donors: Vec<RowKey> = moves.map(|(from, _)| from.clone()).collect();
    for donor in donors
        .iter()
        .filter(|donor| !roster.is_retired(donor))
        .filter_map(|donor| table.row(donor))
    {
        own.taken.raise(&donor.key, donor.given.get(&own.key));
    }
}

/// Gifts to other sites' debts, then to their `min`. Only a debt may take this site below its own.
pub(in crate::protocol) fn urgent_gifts(pool: &Pool<'_>, roster: &Roster) -> Vec<(RowKey, Gpus)> {
    let own = pool.own();
    let mut gifts = Gifts::new(own.row, roster);
    for (urgency, spare) in [(Urgency::Debt, own.free()), (Urgency::Min, own.lendable())] {
        for (site, want) in wanting(pool, urgency) {
            // What the site found no donor for stands open to whoever frees share first.
            let promised = pool
                .sites
                .iter()
                .map(|donor| asked_of(donor.row, site.row, want))
                .sum();
            gifts.add(
                site.row,
                asked_of(own.row, site.row, want) + site.urgent_need().above(promised),
                spare,
            );
        }
    }
    gifts.list
}

/// Gifts to pods that wait elsewhere, oldest first, and when none waits, to resting shares.
pub(in crate::protocol) fn ordinary_gifts(
    pool: &Pool<'_>,
    roster: &Roster,
    contest: &Contest,
) -> Vec<(RowKey, Gpus)> {
    let own = pool.own();
    let mut gifts = Gifts::new(own.row, roster);
    let mut for_pods: Vec<(&Standing<'_>, &Want)> = wanting(pool, Urgency::Pods).collect();
    for_pods.sort_by_key(|(site, _)| {
        site.row
            .gauges
            .claims
            .first()
            .map(|claim| claim.since_millis)
    });
    for (site, want) in for_pods {
        gifts.add(
            site.row,
            asked_of(own.row, site.row, want),
            contest.spare(pool, 0),
        );
    }
    if is_quiet(pool, contest) {
        let mut spare = None;
        for (site, want) in wanting(pool, Urgency::Rest) {
            let asked = asked_of(own.row, site.row, want);
            if asked.is_positive() {
                gifts.add(
                    site.row,
                    asked,
                    *spare.get_or_insert_with(|| own.share.above(resting::targets(pool)[0])),
                );
            }
        }
    }
    gifts.list
}

/// Whether `other` may have a call on this site's share: it asks for some, or takes any that is freed.
pub(in crate::protocol) fn calls_on(own: &Row, other: &Row) -> bool {
    other.gauges.want.as_ref().is_some_and(|want| {
        want.urgency < Urgency::Pods || asked_of(own, other, want).is_positive()
    })
}

/// Decides what this site wants, and from whom.
#[derive(Debug, Default)]
pub(in crate::protocol) struct Borrower {
    below_target_since: Option<Instant>,
    /// Donors that owe an answer: what had been taken from each when it was asked, and when.
    asked: BTreeMap<RowKey, (Gpus, Instant)>,
}

impl Borrower {
    /// The site's most urgent need. Lesser ones get their turn when it is met.
    pub fn want(
        &mut self,
        pool: &Pool<'_>,
        contest: &Contest,
        debt: Gpus,
        alarm: &mut Alarm,
    ) -> Option<Want> {
        let own = pool.own();
        let below_min = if own.row.overdraft().is_positive() {
            Gpus::ZERO
        } else {
            own.policy().min.above(own.share)
        };
        let for_pods = (own.row.held() + contest.won[0]).above(own.share);
        let drifting_since = self.below_target_since.take();
        let want = if debt.is_positive() {
            Some(self.ask(
                pool,
                Urgency::Debt,
                debt,
                |index| pool.sites[index].free(),
                alarm,
            ))
        } else if below_min.is_positive() {
            Some(self.ask(
                pool,
                Urgency::Min,
                below_min,
                |index| pool.sites[index].lendable(),
                alarm,
            ))
        } else if contest.won[0].is_positive() && for_pods.is_positive() {
            Some(self.ask(
                pool,
                Urgency::Pods,
                for_pods,
                |index| contest.spare(pool, index),
                alarm,
            ))
        } else if is_quiet(pool, contest) && !own.row.overdraft().is_positive() {
            self.drift(pool, drifting_since, alarm)
        } else {
            None
        };
        if want.is_none() {
            self.asked.clear();
        }
        want
    }

    fn drift(
        &mut self,
        pool: &Pool<'_>,
        since: Option<Instant>,
        alarm: &mut Alarm,
    ) -> Option<Want> {
        let targets = resting::targets(pool);
        let gap = targets[0].above(pool.own().share);
        let gap = if pool.own().policy().resting.is_some() {
            gap
        } else {
            gap.truncated()
        };
        if !gap.is_positive() {
            return None;
        }
        let since = *self
            .below_target_since
            .insert(since.unwrap_or(alarm.now.mono));
        let spare = |index: usize| pool.sites[index].share.above(targets[index]);
        alarm
            .reached(since + DRIFT_DELAY)
            .then(|| self.ask(pool, Urgency::Rest, gap, spare, alarm))
    }

    /// Asks few donors: those already asked, then the richest, and last those slow to answer.
    fn ask(
        &mut self,
        pool: &Pool<'_>,
        urgency: Urgency,
        gpus: Gpus,
        spare: impl Fn(usize) -> Gpus,
        alarm: &mut Alarm,
    ) -> Want {
        let own = pool.own().row;
        self.asked
            .retain(|donor, (taken, _)| own.taken.get(donor) == *taken);
        let mut donors: Vec<(bool, bool, Reverse<Gpus>, &RowKey)> = Vec::new();
        for (index, site) in pool
            .others()
            .filter(|(index, _)| spare(*index).is_positive())
        {
            let asked = self.asked.get(&site.row.key);
            let slow = asked.is_some_and(|(_, at)| alarm.reached(*at + PATIENCE));
            donors.push((slow, asked.is_none(), Reverse(spare(index)), &site.row.key));
        }
        donors.sort();

        let mut want = Want {
            urgency,
            reach: own.taken.total() + gpus,
            asks: BTreeMap::new(),
        };
        let mut missing = gpus;
        for (_, _, Reverse(spare), donor) in donors {
            if !missing.is_positive() {
                break;
            }
            let taken = own.taken.get(donor);
            want.asks.insert(donor.clone(), taken + spare.min(missing));
            missing -= spare.min(missing);
            let (_, at) = self
                .asked
                .entry(donor.clone())
                .or_insert((taken, alarm.now.mono));
            alarm.reached(*at + PATIENCE);
        }
        want
    }
}

struct Gifts<'a> {
    own: &'a Row,
    roster: &'a Roster,
    total: Gpus,
    list: Vec<(RowKey, Gpus)>,
}

impl<'a> Gifts<'a> {
    fn new(own: &'a Row, roster: &'a Roster) -> Self {
        Self {
            own,
            roster,
            total: Gpus::ZERO,
            list: Vec::new(),
        }
    }

    /// Gives up to `gpus`, so long as all gifts together stay within `spare`.
    fn add(&mut self, to: &Row, gpus: Gpus, spare: Gpus) {
        let gift = gpus.min(spare.min(self.own.free()).above(self.total));
        let same_roster = to
            .gauges
            .echo
            .as_ref()
            .is_some_and(|echo| echo.roster == self.roster.digest());
        if gift.is_positive() && same_roster && self.roster.is_enrolled(&to.key) {
            self.total += gift;
            self.list.push((to.key.clone(), gift));
        }
    }
}

fn wanting<'a, 'b>(
    pool: &'a Pool<'b>,
    urgency: Urgency,
) -> impl Iterator<Item = (&'a Standing<'b>, &'b Want)> {
    pool.others().filter_map(move |(_, site)| {
        let want = site
            .row
            .gauges
            .want
            .as_ref()
            .filter(|want| want.urgency == urgency)?;
        Some((site, want))
    })
}

/// What `want` asks of `donor` that it has not given yet.
fn asked_of(donor: &Row, receiver: &Row, want: &Want) -> Gpus {
    want.asks.get(&donor.key).map_or(Gpus::ZERO, |reach| {
        reach.above(donor.given.get(&receiver.key))
    })
}

/// Whether nothing more urgent than a resting share has a use for idle share.
fn is_quiet(pool: &Pool<'_>, contest: &Contest) -> bool {
    contest.won.iter().all(|won| !won.is_positive())
        && pool
            .sites
            .iter()
            .all(|site| !site.urgent_need().is_positive())
}
