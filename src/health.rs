//! Whether this site's pods are being counted and, if not, why.
//!
//! The accountant goes by its watches, ledgers and writes. Every other replica goes by what the Lease says,
//! and by whether that moves on. The answer feeds the condition `Counted`, the metrics, the Lease and the heartbeat.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;

use crate::clock;
use crate::cluster::{LEASE, Lapse, Leadership, LeaseNews, Outages, Progress};
use crate::ledger::{Changes, Exchange, Ledgers};
use crate::protocol::{Instant, QuotaName, Second};
use crate::sync::{self, lock};
use crate::view::{self, Finding};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// How long counting may pause before that is a lapse: for a list, or for a change of accountant.
const PATIENCE: Duration = Duration::from_secs(15);
/// The same once a call has failed. Most failures are over at the next try.
const PATIENCE_WITH_FAILURE: Duration = Duration::from_secs(5);
/// The same for a replica that cannot take the Lease, from when the count last moved on.
const PATIENCE_WITH_LEASE: Duration = Duration::from_secs(10);
const WRONG_CLOCK: Duration = Duration::from_secs(300);

const NO_ACCOUNTANT: &str = "NoAccountant";

pub struct Health {
    /// Of the watches that counting rests on.
    pub outages: Outages,
    pub lease: watch::Sender<LeaseNews>,
    pub progress: watch::Sender<Progress>,
    changes: Arc<Changes>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    lapses: Lapses,
    /// Since when each quota's `GpuUsage` cannot be written, and why.
    unwritten: BTreeMap<QuotaName, (Instant, String)>,
    /// For each quota, the pods and claims that cannot be read.
    unreadable: BTreeMap<QuotaName, Vec<String>>,
}

#[derive(Clone, Default, PartialEq)]
struct Lapses {
    /// It holds for every quota.
    site: Option<Finding>,
    quotas: BTreeMap<QuotaName, Finding>,
}

impl Health {
    pub fn new(changes: Arc<Changes>) -> Arc<Self> {
        Arc::new(Self {
            outages: Outages::default(),
            lease: watch::Sender::default(),
            progress: watch::Sender::default(),
            changes,
            state: Mutex::default(),
        })
    }

    pub fn is_counting(&self) -> bool {
        self.progress.borrow().lapse.is_none()
    }

    /// The condition `Counted`. Only the accountant knows it for each quota.
    pub fn counted(&self, quota: &QuotaName) -> Result<Finding, Finding> {
        let state = lock(&self.state);
        if let Some(lapse) = state
            .lapses
            .site
            .as_ref()
            .or(state.lapses.quotas.get(quota))
        {
            return Err(lapse.clone());
        }
        Ok(match state.unreadable.get(quota) {
            None => Finding::new(
                "UpToDate",
                "Its pods at this site are being counted.".to_owned(),
            ),
            Some(names) => Finding::new(
                "ChargedAtWorst",
                format!(
                    "This release cannot read {}, and charges the most that it could hold.",
                    view::list(names, ", ")
                ),
            ),
        })
    }

    /// For a replica that is not the accountant: why no other is, if none is.
    pub fn vacancy(&self) -> Option<Finding> {
        lock(&self.state)
            .lapses
            .site
            .clone()
            .filter(|lapse| lapse.reason == NO_ACCOUNTANT)
    }

    pub fn set_unwritten(&self, quota: &QuotaName, problem: Option<String>) {
        let unwritten = &mut lock(&self.state).unwritten;
        let since = unwritten
            .remove(quota)
            .map_or_else(clock::mono, |(since, _)| since);
        unwritten.extend(problem.map(|problem| (quota.clone(), (since, problem))));
    }

    pub fn set_unreadable(&self, unreadable: BTreeMap<QuotaName, Vec<String>>) {
        if std::mem::replace(&mut lock(&self.state).unreadable, unreadable.clone()) != unreadable {
            self.changes.mark_all();
        }
    }

    pub async fn run(
        self: Arc<Self>,
        ledgers: Arc<Ledgers>,
        exchange: Arc<Exchange>,
        leadership: watch::Receiver<Leadership>,
    ) -> Infallible {
        let (mut counted_until, mut moved_at) = (None::<Second>, clock::mono());
        let mut last_told = None;
        loop {
            let (news, leading, now) = (
                self.lease.borrow().clone(),
                leadership.borrow().leading,
                clock::now(),
            );
            if last_told != news.progress.counted_until {
                last_told = news.progress.counted_until;
                // A process that is restarted again and again must not get new patience each time.
                let is_old =
                    |at: Second| now.second().saturating_sub(at) > PATIENCE.as_secs().cast_signed();
                let starts_behind = counted_until.is_none() && last_told.is_some_and(is_old);
                (counted_until, moved_at) = (
                    last_told,
                    if starts_behind {
                        Instant::default()
                    } else {
                        now.mono
                    },
                );
            }
            let was_behind = now.mono.since(moved_at) > PATIENCE;
            if !leading {
                lock(&self.state).unwritten.clear();
            }
            let mut lapses = Lapses::default();
            let lapse = if leading {
                if self.look_for_lapses(&ledgers, was_behind, &mut lapses) {
                    (counted_until, moved_at) = (Some(now.second()), now.mono);
                }
                lapses.first()
            } else if news.problem.is_none() {
                // A Lease that can be read and is not ours is being renewed, or is about to be taken.
                news.progress.lapse
            } else {
                let is_overdue = now.mono.since(moved_at) > PATIENCE_WITH_LEASE;
                lapses.site = news
                    .problem
                    .filter(|_| is_overdue)
                    .map(|problem| no_accountant(&problem));
                lapses.first()
            };
            match (&self.progress.borrow().lapse, &lapse) {
                (before, Some(lapse)) if before.as_ref() != Some(lapse) => {
                    tracing::warn!(lapse.reason, "{}", lapse.message)
                }
                (Some(_), None) => tracing::info!("pods are being counted again"),
                _ => {}
            }
            let is_behind = lapse.is_some() || now.mono.since(moved_at) > PATIENCE;
            let uncounted_since = is_behind.then(|| counted_until.unwrap_or_default());
            exchange.with_relay(|relay| relay.set_uncounted_since(uncounted_since));
            sync::set(
                &self.progress,
                Progress {
                    counted_until,
                    lapse,
                },
            );
            if std::mem::replace(&mut lock(&self.state).lapses, lapses.clone()) != lapses {
                self.changes.mark_all();
            }
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
    }

    /// Notes the pauses that have lasted too long. Returns whether there is no pause at all.
    fn look_for_lapses(
        &self,
        ledgers: &Arc<Ledgers>,
        was_behind: bool,
        lapses: &mut Lapses,
    ) -> bool {
        let has_lasted = |since: Instant, failed: bool| {
            clock::mono().since(since)
                > if failed || was_behind {
                    PATIENCE_WITH_FAILURE
                } else {
                    PATIENCE
                }
        };
        let outages = self.outages.all();
        let mut all_is_counted = outages.is_empty();
        if let Some(outage) = outages
            .iter()
            .find(|outage| has_lasted(outage.since, outage.problem.is_some()))
        {
            let resource = &outage.resource;
            lapses.site = Some(match &outage.problem {
                Some(problem) => not_counted(
                    "CannotWatch",
                    &format!("{resource} cannot be listed and watched: {problem}"),
                ),
                None => not_counted(
                    "Listing",
                    &format!("the list of {resource} has not arrived yet"),
                ),
            });
        }
        if self
            .lease
            .borrow()
            .clock_error
            .is_some_and(|error| error > WRONG_CLOCK.as_secs())
        {
            let message = format!(
                "Its bill cannot be trusted, because the accountant's clock is over {} from the API server's.",
                view::span(WRONG_CLOCK)
            );
            lapses
                .site
                .get_or_insert(Finding::new("ClockWrong", message));
            all_is_counted = false;
        }
        let catalog = ledgers.apply_catalog();
        for name in catalog.quotas.keys() {
            let Some(handle) = ledgers.find(name) else {
                continue;
            };
            let (uncounted_since, problem) = (handle.uncounted_since(), handle.problem());
            let unwritten = lock(&self.state).unwritten.get(name).cloned();
            all_is_counted &= uncounted_since.is_none() && unwritten.is_none();
            let lapse = if uncounted_since.is_some_and(|since| has_lasted(since, problem.is_some()))
            {
                match problem {
                    Some(problem) => not_counted("LedgerUnavailable", &problem),
                    None => not_counted("Listing", "its pods have not been listed yet"),
                }
            } else if let Some((_, problem)) =
                unwritten.filter(|(since, _)| has_lasted(*since, true))
            {
                let message = format!(
                    "Its figures here are out of date, because its GpuUsage cannot be written: {problem}."
                );
                Finding::new("UsageUnavailable", message)
            } else {
                continue;
            };
            lapses.quotas.insert(name.clone(), lapse);
        }
        all_is_counted
    }
}

impl Lapses {
    /// One that stands for all.
    fn first(&self) -> Option<Lapse> {
        let (finding, message) = match (&self.site, self.quotas.first_key_value()) {
            (Some(finding), _) => (finding, finding.message.clone()),
            (None, Some((quota, finding))) => {
                (finding, format!("Quota {quota}: {}", finding.message))
            }
            (None, None) => return None,
        };
        Some(Lapse {
            reason: finding.reason.to_owned(),
            message,
        })
    }
}

fn not_counted(reason: &'static str, cause: &str) -> Finding {
    Finding::new(
        reason,
        format!("Pods that end here free no share, and nothing is billed, because {cause}."),
    )
}

fn no_accountant(problem: &str) -> Finding {
    not_counted(
        NO_ACCOUNTANT,
        &format!("no replica can take the Lease {LEASE}: {problem}"),
    )
}
