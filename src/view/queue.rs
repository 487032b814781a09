//! Why a pod waits behind the gate, and where it stands.

use super::conditions::readiness;
use super::{explain, gpus, held, list, own_row, pods};
use crate::protocol::{Gpus, Now, QuotaName, Refusal, Row, Snapshot};

/// `ahead` pods at this site are older. `since_millis` is when this one was created.
pub fn place_in_queue(
    quota: &QuotaName,
    request: Gpus,
    ahead: u32,
    since_millis: i64,
    snapshot: &Snapshot,
) -> String {
    let site = &snapshot.member.site;
    let has_older = |row: &&Row| {
        row.gauges
            .claims
            .iter()
            .any(|claim| claim.queued && claim.since_millis < since_millis)
    };
    let others = snapshot
        .current()
        .filter(|row| row.key.site() != site && snapshot.reaches(&row.key.member));
    let elsewhere = list(others.filter(has_older).map(|row| row.key.site()), ", ");
    let elsewhere = if elsewhere.is_empty() {
        elsewhere
    } else {
        format!(", and older pods wait at {elsewhere}")
    };
    let (held, limit) = (held(snapshot), limit(snapshot));
    let place = if ahead == 0 {
        "is first".to_owned()
    } else {
        format!("has {} ahead of it", pods(ahead))
    };
    format!(
        "Waiting for {} of quota {quota}, which has {held} of {limit} in use across sites. It {place} at {site}{elsewhere}.",
        gpus(request)
    )
}

/// For a pod that would not fit even if every running pod ended. `reach` is the most that would.
pub fn cannot_fit(
    quota: &QuotaName,
    request: Gpus,
    reach: Gpus,
    snapshot: &Snapshot,
    now: Now,
) -> String {
    let (site, limit) = (&snapshot.member.site, limit(snapshot));
    let max = own_row(snapshot)
        .and_then(|row| row.gauges.policy?.max)
        .filter(|max| request > *max);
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
    } else if let Some(max) = max {
        format!("SiteMax: pods at {site} may hold at most {}", gpus(max))
    } else {
        let silent = snapshot
            .current()
            .filter(|row| !snapshot.reaches(&row.key.member) && row.share().is_positive());
        let kept = snapshot
            .current()
            .filter(|row| row.key.site() != site && snapshot.reaches(&row.key.member));
        let kept = kept.filter(|row| {
            row.gauges
                .policy
                .is_some_and(|policy| policy.min.is_positive())
        });
        let places = (silent
            .map(|row| format!("{} at {}, which is silent", row.share(), row.key.site())))
        .chain(kept.map(|row| format!("the min of {}", row.key.site())));
        let places = Some(list(places, "; ")).filter(|places| !places.is_empty());
        let rest = places
            .map(|places| format!(". The rest: {places}"))
            .unwrap_or_default();
        format!(
            "ShareStranded: at most {} can come to {site}{rest}",
            gpus(reach)
        )
    };
    format!(
        "{} cannot fit in quota {quota} for now. {why}. It waits, and holds no other pod back.",
        gpus(request)
    )
}

fn limit(snapshot: &Snapshot) -> Gpus {
    snapshot
        .table
        .charter()
        .map(|charter| charter.limit)
        .unwrap_or_default()
}
