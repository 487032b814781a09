//! Tells each quota's machine who waits, and lets a party go when its turn has come in all of its
//! quotas.
//!
//! Nothing is reserved while a party waits, and an older party takes a younger one's turn in any
//! quota. So the oldest is first in all of its own, and no two can wait for each other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::parties::{self, Charge, Namespace, Waiting};
use crate::protocol::{Gpus, Instant, Line, PodUid, QuotaName, Turn, bounds};

const CONCURRENT_RELEASES: usize = 32;
/// How much of its line a machine is shown: those that it can bid for, and those being let go.
const SHOWN: usize = bounds::BIDS + CONCURRENT_RELEASES;
/// A pod whose gate could not be removed stands aside for twice the reservation time, as the attempt
/// may have left a reservation. That doubles with each further failure, so many times at most.
const SETBACK_DOUBLINGS: u32 = 4;

/// One site's queue, for one shift of its accountant.
pub struct Queue {
    reservation_ttl: Duration,
    /// As last sent.
    lines: BTreeMap<QuotaName, Arc<Line>>,
    /// How many parties are being let go, and their pods.
    releases: usize,
    leaving: BTreeSet<PodUid>,
    /// Pods that have lost our gate, until the watch shows it.
    released: BTreeSet<PodUid>,
    setbacks: BTreeMap<PodUid, Setback>,
}

/// What the accountant must do after a round.
#[derive(Default)]
pub struct Orders {
    /// Send each to its quota's machine, before anything else.
    pub lines: Vec<(QuotaName, Arc<Line>)>,
    /// Reserve for each in all of its quotas, remove its gates, and call [`Queue::take_note`].
    pub leaving: Vec<Waiting>,
    pub waiting: Vec<(Waiting, Why)>,
    /// When to hold another, if no pod and no turn changes first.
    pub wake_at: Option<Instant>,
}

/// Why a party waits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Why {
    InLine {
        quota: QuotaName,
        gpus: Gpus,
        /// How many of this site's pods are before it.
        ahead: u32,
    },
    CannotFit {
        quota: QuotaName,
        gpus: Gpus,
        largest: Gpus,
    },
    Incomplete {
        size: usize,
    },
    /// The removal of its gate was refused.
    Stuck(String),
}

/// What came of letting one pod go.
#[derive(Clone, Debug)]
pub struct Released {
    pub uid: PodUid,
    pub removal: Removal,
}

/// How the removal of a gate went.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Removal {
    Ungated,
    /// It was deleted meanwhile.
    Gone,
    /// One of its quotas did not reserve for it.
    NotYet,
    Failed(String),
}

struct Setback {
    until: Instant,
    failures: u32,
    problem: String,
}

/// One quota, in one round.
#[derive(Default)]
struct QuotaLine {
    turn: Turn,
    line: Line,
    /// Pods in the line so far, those left out of it included.
    ahead: u32,
}

impl Queue {
    pub fn new(reservation_ttl: Duration) -> Self {
        Self {
            reservation_ttl,
            lines: BTreeMap::new(),
            releases: 0,
            leaving: BTreeSet::new(),
            released: BTreeSet::new(),
            setbacks: BTreeMap::new(),
        }
    }

    /// `namespaces` must hold every pod that has our gate, and `turns` every quota that has a machine.
    pub fn round(
        &mut self,
        namespaces: Vec<Namespace>,
        turns: BTreeMap<QuotaName, Turn>,
        now: Instant,
    ) -> Orders {
        self.forget_shown_releases(&namespaces);
        let parties = parties::gather(namespaces, &self.released);
        self.forget_setbacks_of_absent_pods(&parties);

        let mut quotas = BTreeMap::<QuotaName, QuotaLine>::new();
        for (quota, turn) in turns {
            quotas.entry(quota).or_default().turn = turn;
        }
        let mut orders = Orders::default();
        for party in parties {
            for charge in &party.charges {
                let quota_line = quotas.entry(charge.quota.clone()).or_default();
                quota_line.add_to_backlog(&party, charge);
            }
            // One that is leaving keeps its place in the lines until its gates are gone.
            let why = self.line_up(&party, &mut quotas, now);
            if party.pods.iter().any(|pod| self.leaving.contains(&pod.uid)) {
                continue;
            }
            if let Some(why) = why {
                orders.waiting.push((party, why));
            } else if self.releases < CONCURRENT_RELEASES {
                self.releases += 1;
                self.leaving
                    .extend(party.pods.iter().map(|pod| pod.uid.clone()));
                orders.leaving.push(party);
            }
        }

        // An empty line is sent too: until a machine has one, it keeps the last accountant's.
        let sent = std::mem::take(&mut self.lines);
        for (quota, quota_line) in quotas {
            let line = Arc::new(quota_line.line);
            if sent.get(&quota) != Some(&line) {
                orders.lines.push((quota.clone(), line.clone()));
            }
            self.lines.insert(quota, line);
        }
        let ends = self.setbacks.values().map(|setback| setback.until);
        orders.wake_at = ends.filter(|until| *until > now).min();
        orders
    }

    /// Call once for each party that a round let go, with all of its pods. Then hold another round.
    pub fn take_note(&mut self, pods: Vec<Released>, now: Instant) {
        self.releases = self.releases.saturating_sub(1);
        for Released { uid, removal } in pods {
            self.leaving.remove(&uid);
            match removal {
                Removal::Ungated | Removal::Gone => {
                    self.released.insert(uid);
                }
                Removal::NotYet => {}
                Removal::Failed(problem) => {
                    let earlier = self.setbacks.get(&uid).map_or(0, |last| last.failures);
                    let pause = self.reservation_ttl * (2 << earlier.min(SETBACK_DOUBLINGS));
                    let setback = Setback {
                        until: now + pause,
                        failures: earlier.saturating_add(1),
                        problem,
                    };
                    self.setbacks.insert(uid, setback);
                }
            }
        }
    }

    /// Puts a party in its quotas' lines, up to the first in which it is not its turn. Returns why it
    /// waits, if it does.
    fn line_up(
        &self,
        party: &Waiting,
        quotas: &mut BTreeMap<QuotaName, QuotaLine>,
        now: Instant,
    ) -> Option<Why> {
        if let Some(size) = party.incomplete_of {
            return Some(Why::Incomplete { size });
        }
        for pod in &party.pods {
            if let Some(setback) = self.setbacks.get(&pod.uid)
                && setback.until > now
            {
                return Some(Why::Stuck(setback.problem.clone()));
            }
        }
        for charge in &party.charges {
            let largest = quotas.entry(charge.quota.clone()).or_default().turn.largest;
            if charge.gpus > largest {
                return Some(Why::CannotFit {
                    quota: charge.quota.clone(),
                    gpus: charge.gpus,
                    largest,
                });
            }
        }
        for charge in &party.charges {
            let quota_line = quotas.entry(charge.quota.clone()).or_default();
            if quota_line.line.parties.len() < SHOWN {
                quota_line.line.parties.push(party.party(charge));
            }
            let ahead = quota_line.ahead;
            quota_line.ahead = ahead.saturating_add(party.pods.len() as u32);
            if !quota_line.turn.ready.contains(party.id()) {
                return Some(Why::InLine {
                    quota: charge.quota.clone(),
                    gpus: charge.gpus,
                    ahead,
                });
            }
        }
        None
    }

    fn forget_shown_releases(&mut self, namespaces: &[Namespace]) {
        let released = std::mem::take(&mut self.released);
        for pod in namespaces.iter().flat_map(|namespace| &namespace.pods) {
            if pod.gates.ours && released.contains(&pod.uid) {
                self.released.insert(pod.uid.clone());
            }
        }
    }

    fn forget_setbacks_of_absent_pods(&mut self, parties: &[Waiting]) {
        let mut setbacks = std::mem::take(&mut self.setbacks);
        for pod in parties.iter().flat_map(|party| &party.pods) {
            if let Some(setback) = setbacks.remove(&pod.uid) {
                self.setbacks.insert(pod.uid.clone(), setback);
            }
        }
    }
}

impl QuotaLine {
    fn add_to_backlog(&mut self, party: &Waiting, charge: &Charge) {
        let backlog = &mut self.line.backlog;
        let created = party.pods[0].created.saturating_mul(1000);
        if backlog.pods == 0 || created < backlog.since_millis {
            backlog.since_millis = created;
        }
        backlog.pods = backlog.pods.saturating_add(party.pods.len() as u32);
        backlog.gpus += charge.gpus;
    }
}
