//! An event on each waiting pod that says why it waits, sent at a bounded rate, oldest pod first.

use std::collections::HashMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::api::ObjectMeta;

use crate::accountant::Accountant;
use crate::protocol::queue::{Candidate, Waiting, Why};
use crate::protocol::{Instant, PodUid, QuotaName};
use crate::workload::ObjectName;
use crate::{clock, view};

const INTERVAL: Duration = Duration::from_millis(500);
const BATCH: usize = 10;
/// The least time between two events of one pod for one reason.
const QUIET: Duration = Duration::from_secs(11);
/// The API server forgets an event after an hour.
const REPEAT: Duration = Duration::from_secs(50 * 60);

#[derive(Default)]
pub(super) struct Notices {
    told: HashMap<PodUid, Told>,
    next_batch: Instant,
}

/// What a pod was last told, and when. For one that has not been told yet, when it began to wait.
#[derive(Clone, Copy)]
struct Told {
    gist: Option<Gist>,
    at: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Gist {
    reason: &'static str,
    /// A change of it is worth another event.
    figure: i64,
}

impl Notices {
    /// Returns when there may be more to send.
    pub fn send(&mut self, accountant: &Accountant, waiting: &[(Waiting, Why)]) -> Option<Instant> {
        let now = clock::mono();
        if waiting.is_empty() {
            self.told = HashMap::new();
            return None;
        }
        if now < self.next_batch {
            return Some(self.next_batch);
        }
        self.next_batch = now + INTERVAL;
        let before = std::mem::take(&mut self.told);
        let mut sent = 0;
        let mut wake_at = now + REPEAT;
        for (party, why) in waiting {
            let gist = Gist::of(party, why);
            for pod in &party.pods {
                let untold = Told {
                    gist: None,
                    at: now,
                };
                let mut told = before.get(&pod.uid).copied().unwrap_or(untold);
                let due = told.next_due(gist);
                if due <= now
                    && sent < BATCH
                    && let Some(note) = note(party, why, accountant)
                {
                    let warns = matches!(why, Why::CannotFit { .. } | Why::Stuck(_));
                    accountant
                        .events
                        .record(&reference(pod), warns, gist.reason, &note);
                    sent += 1;
                    told = Told {
                        gist: Some(gist),
                        at: now,
                    };
                } else {
                    wake_at = wake_at.min(due);
                }
                self.told.insert(pod.uid.clone(), told);
            }
        }
        Some(wake_at.max(self.next_batch))
    }
}

impl Told {
    /// When the pod is to be told `gist`. Even the first event waits, as a pod that goes at once
    /// needs none.
    fn next_due(self, gist: Gist) -> Instant {
        match self.gist {
            Some(last) if last == gist => self.at + REPEAT,
            Some(last) if last.reason == gist.reason => self.at + QUIET,
            _ => self.at + INTERVAL,
        }
    }
}

impl Gist {
    fn of(party: &Waiting, why: &Why) -> Self {
        let (reason, figure) = match why {
            // It changes each time that the pods ahead have halved.
            Why::InLine { ahead, .. } => ("Queued", ahead.leading_zeros().into()),
            Why::CannotFit { largest, .. } => ("CannotFit", largest.milli()),
            Why::Incomplete { .. } => ("WaitingForGroup", party.pods.len() as i64),
            Why::Stuck(_) => ("GateNotRemoved", 0),
        };
        Self { reason, figure }
    }
}

fn reference(pod: &Candidate) -> Pod {
    let object = ObjectName::parse(&pod.name);
    let metadata = ObjectMeta {
        namespace: Some(object.namespace.to_owned()),
        name: Some(object.name.to_owned()),
        uid: Some(pod.uid.to_string()),
        ..ObjectMeta::default()
    };
    Pod {
        metadata,
        ..Pod::default()
    }
}

/// Nothing while the quota's ledger has not been read.
fn note(party: &Waiting, why: &Why, accountant: &Accountant) -> Option<String> {
    let snapshot = |quota: &QuotaName| accountant.ledgers.find(quota)?.snapshot();
    let count = party.pods.len();
    let note = match why {
        Why::InLine { quota, gpus, ahead } => {
            view::place_in_queue(quota, *gpus, *ahead, party.rank, &snapshot(quota)?)
        }
        Why::CannotFit {
            quota,
            gpus,
            largest,
        } => view::cannot_fit(quota, *gpus, *largest, &snapshot(quota)?, clock::now()),
        Why::Incomplete { size } => {
            return Some(format!(
                "Waiting for its group: {count} of {size} pods are there. They hold no share yet."
            ));
        }
        Why::Stuck(problem) => format!(
            "Its turn came, but its gate could not be removed, as {problem}. It will be tried again."
        ),
    };
    Some(if count > 1 {
        format!("{note} That is for its group of {count}.")
    } else {
        note
    })
}
