//! Why a pod waits behind the gate, and where it stands.

use super::conditions::readiness;
use super::{explain, gpus, held, list, own_row, pods};
use crate::protocol::{Gpus, Now, QuotaName, Rank, Refusal, Snapshot};

/// `ahead` pods at this site go before it.
pub fn place_in_queue(
    quota: &QuotaName,
    request: Gpus,
    ahead: u32,
    rank: Rank,
    snapshot: &Snapshot,
) -> String {
    let site = &snapshot.member.site;
    let mut place = match ahead {
        0 => format!("is first at {site}"),
        _ => format!("has {} ahead of it at {site}", pods(ahead)),
    };
    let mut elsewhere = Vec::new();
    for row in snapshot.current().filter(|row| row.key.site() != site) {
        if snapshot
            .bids(row)
            .iter()
            .any(|bid| bid.queued && bid.rank < rank)
        {
            elsewhere.push(row.key.site());
        }
    }
    if !elsewhere.is_empty() {
        place += &format!(", and older pods wait at {}", list(elsewhere, ", "));
    }
    format!(
        "Waiting for {} of quota {quota}, which has {} of {} in use across sites. It {place}.",
        gpus(request),
        held(snapshot),
        limit(snapshot)
    )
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
    format!(
        "{} cannot fit in quota {quota} for now. {why}. It waits, and holds no other pod back.",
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
