//! Why a pod waits behind the gate, and where it stands.

use std::cmp::Reverse;

use super::conditions::readiness;
use super::{explain, gpus, held, list, own_row, pods, team_standing};
use crate::api::GpuQuotaSpec;
use crate::protocol::teams::TeamId;
use crate::protocol::{Bid, Gpus, Now, QuotaName, Refusal, Row, Snapshot, bounds};

/// The pods that go before one, and what they ask for.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub pods: u32,
    pub gpus: Gpus,
}

/// `here` are at this site. Of the others' queues only the first parties are known, and a group
/// there counts as one.
pub fn place_in_queue(
    quota: &QuotaName,
    bid: &Bid,
    here: Ahead,
    spec: Option<&GpuQuotaSpec>,
    snapshot: &Snapshot,
) -> String {
    let site = &snapshot.member.site;
    let mut ahead = here;
    let mut is_exact = true;
    let mut elsewhere = Vec::new();
    for row in snapshot.current().filter(|row| row.key.site() != site) {
        let before = bids_before(row, bid, snapshot);
        if before.pods > 0 {
            ahead.pods = ahead.pods.saturating_add(before.pods);
            ahead.gpus += before.gpus;
            is_exact &= (before.pods as usize) < bounds::BIDS;
            elsewhere.push(row.key.site());
        }
    }
    let teams = spec
        .filter(|spec| !spec.teams.is_empty())
        .map(GpuQuotaSpec::all_teams);
    let team = teams
        .into_iter()
        .flatten()
        .find(|(name, _)| TeamId::of(name) == bid.tag.team);
    let line = team.map_or("the fleet".to_owned(), |(name, _)| format!("team {name}"));
    let mut place = if ahead.pods == 0 {
        format!("It is first in {line}")
    } else {
        let (or_later, at_least) = if is_exact {
            ("", "")
        } else {
            (" or later", "at least ")
        };
        format!(
            "It is number {}{or_later} in {line}, with {at_least}{} ahead of it",
            u64::from(ahead.pods) + 1,
            gpus(ahead.gpus)
        )
    };
    if !elsewhere.is_empty() {
        place += &match here.pods {
            0 => format!(". It is first at {site}"),
            _ => format!(". It has {} ahead of it at {site}", pods(here.pods)),
        };
        place += &format!(", and older pods wait at {}", list(elsewhere, ", "));
    }
    place += ".";
    if let Some((name, terms)) = team {
        let held = snapshot.team(bid.tag.team).held;
        place += &format!(
            " {}",
            team_standing(name, held, terms.guarantee, ahead.gpus + bid.gpus)
        );
    }
    format!(
        "Waiting for {} of quota {quota}, which has {} of {} in use across sites. {place}",
        gpus(bid.gpus),
        held(snapshot),
        limit(snapshot)
    )
}

/// Another site's queued bids that come before one here, in the same team.
fn bids_before(row: &Row, own: &Bid, snapshot: &Snapshot) -> Ahead {
    let mut bids = snapshot.bids(row);
    if let Some(teams) = row.teams.as_ref().filter(|_| !bids.is_empty()) {
        bids = &teams.bids;
    }
    let order = |bid: &Bid| (Reverse(bid.tag.priority), bid.rank);
    let mut ahead = Ahead {
        pods: 0,
        gpus: Gpus::ZERO,
    };
    for bid in bids
        .iter()
        .filter(|bid| bid.queued && bid.tag.team == own.tag.team)
    {
        if (order(bid), &row.key.member) < (order(own), &snapshot.member) {
            ahead.pods += 1;
            ahead.gpus += bid.gpus;
        }
    }
    ahead
}

/// For a pod that needs share which `pinned` pods hold.
pub fn waits_for_pinned(
    quota: &QuotaName,
    request: Gpus,
    pinned: Gpus,
    by_predecessors: bool,
) -> String {
    let (request, pinned) = (gpus(request), gpus(pinned));
    if by_predecessors {
        format!(
            "{request} cannot fit in quota {quota} beside the pods that it is to replace, and those \
             stay until it is ready. Set the Deployment's strategy.rollingUpdate to maxSurge: 0 and \
             maxUnavailable: 1, or raise the limit. It waits, and holds no other pod back."
        )
    } else {
        format!(
            "Waiting for {request} of quota {quota}. It does not fit beside the {pinned} of \
             services and groups that have pods waiting, and so will give none up. If it stays, scale one of \
             them down, or raise the limit. It keeps its place, and holds no other pod back."
        )
    }
}

/// For a pod that would not fit even if every running pod ended. `largest` is the most that would.
pub fn cannot_fit(
    quota: &QuotaName,
    request: Gpus,
    largest: Gpus,
    snapshot: &Snapshot,
    now: Now,
) -> String {
    let site = &snapshot.member.site;
    let limit = limit(snapshot);
    let max = own_row(snapshot).and_then(|row| row.demand.policy?.max);
    let why = if let Err(finding) = readiness(snapshot) {
        format!(
            "NotEnrolled: {site} cannot hold share yet. {}",
            finding.message.trim_end_matches('.')
        )
    } else if snapshot
        .config
        .is_budget_spent(&snapshot.table, now.second())
    {
        let explanation = explain(quota, request, Refusal::BudgetSpent, snapshot, now);
        format!("BudgetSpent: {}", explanation.detail)
    } else if request > limit {
        format!("LimitReached: the whole quota is {}", gpus(limit))
    } else if let Some(max) = max.filter(|max| request > *max) {
        format!("SiteMax: pods at {site} may hold at most {}", gpus(max))
    } else {
        format!(
            "ShareStranded: at most {} can come to {site}{}",
            gpus(largest),
            the_rest(snapshot)
        )
    };
    // No wait mends a pod that is too large.
    let is_too_large = request > limit || max.is_some_and(|max| request > max);
    let when = if is_too_large && limit.is_positive() {
        "as it stands"
    } else {
        "for now"
    };
    format!(
        "{} cannot fit in quota {quota} {when}. {why}. It waits, and holds no other pod back.",
        gpus(request)
    )
}

/// Where the share is that cannot come to this site.
fn the_rest(snapshot: &Snapshot) -> String {
    let mut stuck = Vec::new();
    let mut kept = Vec::new();
    for row in snapshot
        .current()
        .filter(|row| row.key.member != snapshot.member)
    {
        let (site, account) = (row.key.site(), &row.account);
        if !snapshot.reaches(&row.key.member) {
            if account.share().is_positive() {
                stuck.push(format!("{} at {site}, which is silent", account.share()));
            }
        } else if snapshot
            .contact
            .uncounted_since
            .contains_key(&row.key.member)
            && account.held().is_positive()
        {
            stuck.push(format!(
                "{} at {site}, which is not counting its pods",
                account.held()
            ));
        } else if row.demand.min_share().is_positive() {
            kept.push(format!("the min of {site}"));
        }
    }
    stuck.append(&mut kept);
    if stuck.is_empty() {
        String::new()
    } else {
        format!(". The rest: {}", list(stuck, "; "))
    }
}

fn limit(snapshot: &Snapshot) -> Gpus {
    snapshot
        .table
        .charter()
        .map_or(Gpus::ZERO, |charter| charter.limit)
}
