//! An event on each waiting pod that says why it waits, sent at a bounded rate, oldest pod first.

use std::collections::HashMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::api::ObjectMeta;

use super::parties::Waiting;
use crate::accountant::Accountant;
use crate::protocol::{Gpus, Instant, PodUid, QuotaName};
use crate::{clock, view};

const INTERVAL: Duration = Duration::from_millis(500);
const BATCH: usize = 10;
/// The least time between two events of one pod for one reason.
const QUIET: Duration = Duration::from_secs(11);
/// The API server forgets an event after an hour.
const REPEAT: Duration = Duration::from_secs(50 * 60);

pub(super) enum Why {
    InLine {
        quota: QuotaName,
        gpus: Gpus,
        ahead: u32,
    },
    CannotFit {
        quota: QuotaName,
        gpus: Gpus,
        reach: Gpus,
    },
    Incomplete {
        size: usize,
    },
    /// The removal of its gate was refused.
    Stuck(String),
}

/// A reason, and a figure whose change is worth another event.
type Gist = (&'static str, i64);

#[derive(Default)]
pub(super) struct Notices {
    /// What each pod was last told, and when. One that has not been told yet has no gist.
    told: HashMap<PodUid, (Option<Gist>, Instant)>,
    next_batch: Instant,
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
        let (mut sent, mut wake_at) = (0, now + REPEAT);
        for (party, why) in waiting {
            let gist = why.gist(party);
            for member in &party.members {
                let mut told = before.get(&member.uid).copied().unwrap_or((None, now));
                // A pod that goes at once needs no event.
                let due = match told {
                    (Some(last), at) if last == gist => at + REPEAT,
                    (Some(last), at) if last.0 == gist.0 => at + QUIET,
                    (_, at) => at + INTERVAL,
                };
                if due <= now
                    && sent < BATCH
                    && let Some(note) = why.note(party, accountant)
                {
                    let metadata = ObjectMeta {
                        namespace: Some(party.namespace.to_string()),
                        name: Some(member.name.to_string()),
                        uid: Some(member.uid.to_string()),
                        ..ObjectMeta::default()
                    };
                    let warns = matches!(why, Why::CannotFit { .. } | Why::Stuck(_));
                    accountant.events.record(
                        &Pod {
                            metadata,
                            ..Pod::default()
                        },
                        warns,
                        gist.0,
                        &note,
                    );
                    (sent, told) = (sent + 1, (Some(gist), now));
                } else {
                    wake_at = wake_at.min(due);
                }
                self.told.insert(member.uid.clone(), told);
            }
        }
        Some(wake_at.max(self.next_batch))
    }
}

impl Why {
    fn gist(&self, party: &Waiting) -> Gist {
        match self {
            // Each time that the pods ahead of it have halved.
            Self::InLine { ahead, .. } => ("Queued", ahead.leading_zeros().into()),
            Self::CannotFit { reach, .. } => ("CannotFit", reach.milli()),
            Self::Incomplete { .. } => ("WaitingForGroup", party.members.len() as i64),
            Self::Stuck(_) => ("GateNotRemoved", 0),
        }
    }

    fn note(&self, party: &Waiting, accountant: &Accountant) -> Option<String> {
        let snapshot = |quota: &QuotaName| accountant.ledgers.find(quota)?.snapshot();
        let count = party.members.len();
        let note = match self {
            Self::InLine { quota, gpus, ahead } => {
                view::place_in_queue(quota, *gpus, *ahead, party.rank(), &snapshot(quota)?)
            }
            Self::CannotFit { quota, gpus, reach } => {
                view::cannot_fit(quota, *gpus, *reach, &snapshot(quota)?, clock::now())
            }
            Self::Incomplete { size } => {
                return Some(format!(
                    "Waiting for its group: {count} of {size} pods are there. They hold no share yet."
                ));
            }
            Self::Stuck(problem) => {
                format!(
                    "Its turn came, but its gate could not be removed, as {problem}. It will be tried again."
                )
            }
        };
        Some(if count > 1 {
            format!("{note} That is for its group of {count}.")
        } else {
            note
        })
    }
}
