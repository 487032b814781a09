//! Why a pod was refused, and what would help.

use std::time::Duration;

use super::conditions::readiness;
use super::{awaited, budget, gpus, held, list, own_row, stranded};
use crate::protocol::{
    Charter, Gpus, Instant, Month, Now, QuotaName, Refusal, Row, Snapshot, bounds,
};

pub const LEDGER_SLOW: &str =
    "its GpuLedger could not be written in time, as the API server is slow";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    LimitReached,
    ShareStranded,
    BorrowTimeout,
    SiteMax,
    Overdraft,
    BudgetSpent,
    NotEnrolled,
    LedgerUnavailable,
}

impl Cause {
    pub const ALL: [Self; 8] = [
        Self::LimitReached,
        Self::ShareStranded,
        Self::BorrowTimeout,
        Self::SiteMax,
        Self::Overdraft,
        Self::BudgetSpent,
        Self::NotEnrolled,
        Self::LedgerUnavailable,
    ];
}

#[derive(Clone, Debug)]
pub struct Explanation {
    pub cause: Cause,
    /// What follows the cause: why, and what would help.
    pub detail: String,
    /// It begins with `exceeded quota`, as workflow engines retry on exactly those words.
    pub message: String,
}

pub fn explain(
    quota: &QuotaName,
    request: Gpus,
    refusal: Refusal,
    snapshot: &Snapshot,
    now: Now,
) -> Explanation {
    let site = &snapshot.member.site;
    let own = own_row(snapshot);
    let free = own.map(Row::free).unwrap_or_default();
    let charter = snapshot.table.charter();
    let held = held(snapshot);
    let (cause, detail) = match (refusal, charter, own) {
        (Refusal::Busy, ..) => (
            Cause::LedgerUnavailable,
            format!(
                "over {} creates are pending at {site}. Try again shortly",
                bounds::RESERVATIONS
            ),
        ),
        (Refusal::SiteMax, _, Some(own)) => {
            let max = own
                .gauges
                .policy
                .and_then(|policy| policy.max)
                .unwrap_or_default();
            let detail = format!(
                "pods at {site} may hold {} and hold {}. Run it at another site",
                gpus(max),
                own.held()
            );
            (Cause::SiteMax, format!("{detail}, or ask for a higher max"))
        }
        (Refusal::BudgetSpent, ..) => {
            let (month, budget) = (
                Month::of(now.second()),
                snapshot
                    .config
                    .quota
                    .as_ref()
                    .and_then(|quota| quota.budget),
            );
            let burn = budget::burn(snapshot.table.time_in(month), budget.unwrap_or_default());
            (
                Cause::BudgetSpent,
                format!("{burn}. Try again after {month} (UTC), or ask for a higher budget"),
            )
        }
        (Refusal::Behind, ..) => {
            let queues = snapshot
                .current()
                .filter(|row| row.gauges.claims.iter().any(|claim| claim.queued));
            let sites = list(queues.map(|row| row.key.site()), ", ");
            let detail =
                format!("the idle share is kept for older pods that are queued at {sites}");
            (
                Cause::LimitReached,
                format!("{detail}. Try again when they have started"),
            )
        }
        (Refusal::Short | Refusal::TimedOut, Some(charter), Some(own)) => shortage(
            request,
            refusal == Refusal::TimedOut,
            held,
            own,
            charter,
            snapshot,
            now.mono,
        ),
        _ => {
            let why = readiness(snapshot).err().map(|finding| finding.message);
            let why = why.unwrap_or_else(|| "The site is being enrolled.".to_owned());
            (
                Cause::NotEnrolled,
                format!(
                    "{site} cannot hold share yet. {why} Tell the cluster's operator if this lasts"
                ),
            )
        }
    };
    let limit = charter.map_or_else(
        || "an unknown limit".to_owned(),
        |charter| charter.limit.to_string(),
    );
    let reserved: Gpus = snapshot.current().map(|row| row.gauges.reserved).sum();
    let unseen = reserved
        .is_positive()
        .then(|| format!(" ({reserved} reserved for pods that have not been seen yet)"));
    let figures = format!(
        "requested: {}, free at {site}: {free}, in use across sites: {held} of {limit}{}",
        gpus(request),
        unseen.unwrap_or_default()
    );
    Explanation {
        cause,
        message: format!("exceeded quota: {quota}, {figures}. {cause:?}: {detail}."),
        detail,
    }
}

pub fn explain_unavailable(quota: &QuotaName, request: Gpus, problem: &str) -> Explanation {
    let cause = Cause::LedgerUnavailable;
    let detail = format!("{problem}. Try again, and tell the cluster's operator if this lasts");
    let message = format!(
        "exceeded quota: {quota}, requested: {}. {cause:?}: {detail}.",
        gpus(request)
    );
    Explanation {
        cause,
        detail,
        message,
    }
}

fn shortage(
    request: Gpus,
    timed_out: bool,
    held: Gpus,
    own: &Row,
    charter: &Charter,
    snapshot: &Snapshot,
    now: Instant,
) -> (Cause, String) {
    let site = own.key.site();
    if request > charter.limit {
        let detail = format!(
            "the pod is larger than the whole quota. Ask for fewer GPUs, or for a higher limit at {}",
            charter.home
        );
        return (Cause::LimitReached, detail);
    }
    if own.overdraft().is_positive() {
        let detail = format!(
            "pods at {site} hold {} beyond its share, which is repaid first",
            gpus(own.overdraft())
        );
        return (
            Cause::Overdraft,
            format!("{detail}. Try again when pods have ended"),
        );
    }
    let room = charter.limit.above(held);
    if request > room {
        let when = format!(
            "when pods holding {} have ended",
            gpus(held + request - charter.limit)
        );
        return (
            Cause::LimitReached,
            format!(
                "the quota has room for {}. {}",
                gpus(room),
                advice(room, &when)
            ),
        );
    }
    let others = || {
        snapshot
            .current()
            .filter(|row| row.key != own.key && snapshot.reaches(&row.key.member))
    };
    if timed_out {
        let donors = list(
            others()
                .filter(|row| row.lendable().is_positive())
                .map(|row| row.key.site()),
            ", ",
        );
        let source = if donors.is_empty() {
            "older pods were waiting for the idle share".to_owned()
        } else {
            format!("share from {donors} did not arrive in time")
        };
        return (Cause::BorrowTimeout, format!("{source}. Try again"));
    }

    let silent = stranded(snapshot).map(|row| {
        let since = snapshot
            .contact
            .silent_since
            .get(&row.key.member)
            .copied()
            .flatten();
        let silence = since.map_or_else(
            || "not heard since this controller started".to_owned(),
            |at| format!("silent for {}", span(now.since(at))),
        );
        format!(
            "{} idle at {} ({silence})",
            gpus(row.free()),
            row.key.site()
        )
    });
    let kept = others().filter(|row| row.free() > row.lendable());
    let kept = kept.map(|row| {
        format!(
            "{} kept by the min of {}",
            gpus(row.free() - row.lendable()),
            row.key.site()
        )
    });
    let recount = awaited(snapshot, charter)
        .into_iter()
        .map(|(_, reason)| format!("a recount waits, as {reason}"));
    let places = list(silent.chain(kept).chain(recount), "; ");
    let places = if places.is_empty() {
        "the rest is on its way to other sites".to_owned()
    } else {
        places
    };
    let within_reach = own.free() + others().map(Row::lendable).sum();
    let when = if stranded(snapshot).next().is_some() {
        "when contact returns"
    } else {
        "later"
    };
    (
        Cause::ShareStranded,
        format!(
            "the quota has room, but out of reach: {places}. {}",
            advice(within_reach, when)
        ),
    )
}

/// What would help: a pod of at most `fits`, or waiting until `when`.
fn advice(fits: Gpus, when: &str) -> String {
    match fits.truncated() {
        fits if fits.is_positive() => {
            format!("Ask for at most {}, or try again {when}", gpus(fits))
        }
        _ => format!("Try again {when}"),
    }
}

/// `45s`, `12m`, `3h`, `9d`
pub fn span(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
