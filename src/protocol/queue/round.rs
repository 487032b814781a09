//! Tells each quota's machine who waits, and lets a party go when its turn has come in all of its
//! quotas.
//!
//! Nothing is reserved while a party waits, and an earlier party takes a later one's turn in any
//! quota. Teams are ranked by each quota in its own way, so it takes `detours` to see that no two
//! parties wait for each other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::candidate::Namespace;
use super::detours::{Detours, Standing};
use super::idle::IdleClock;
use super::parties::{self, Charge, Waiting, Why};
use super::pinned::Pinned;
use super::quota_line::QuotaLine;
use super::vacancies::Rolls;
use crate::protocol::{Instant, Line, PodUid, QuotaName, Turn, bounds};

const CONCURRENT_RELEASES: usize = 32;
/// How much of its line a machine is shown: those that it can bid for, and those being let go.
const SHOWN: usize = bounds::BIDS + CONCURRENT_RELEASES;
/// A pod that had its turn and did not go stands aside for twice the reservation time, as it may
/// have a reservation. That doubles each further time, so many times at most.
const SETBACK_DOUBLINGS: u32 = 4;

/// One site's queue, for one shift of its accountant.
pub struct Queue {
    reservation_ttl: Duration,
    /// As last sent.
    lines: BTreeMap<QuotaName, Arc<Line>>,
    /// How many parties are being let go, and their pods, each with its gated claims.
    releases: usize,
    leaving: BTreeMap<PodUid, Vec<PodUid>>,
    /// Pods and claims that have lost our gate, until the watch shows it.
    released: BTreeSet<PodUid>,
    setbacks: BTreeMap<PodUid, Setback>,
    rolls: Rolls,
    detours: Detours,
    idle_clocks: BTreeMap<QuotaName, IdleClock>,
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
    /// Ours is gone, and its reservation waits for the last to be removed.
    LastGateLeft,
    /// It was deleted meanwhile.
    Gone,
    /// One of its quotas did not reserve for it.
    NotYet,
    Failed(String),
}

struct Setback {
    until: Instant,
    count: u32,
    why: Why,
}

type QuotaLines = BTreeMap<QuotaName, QuotaLine>;

impl Queue {
    pub fn new(reservation_ttl: Duration) -> Self {
        Self {
            reservation_ttl,
            lines: BTreeMap::new(),
            releases: 0,
            leaving: BTreeMap::new(),
            released: BTreeSet::new(),
            setbacks: BTreeMap::new(),
            rolls: Rolls::default(),
            detours: Detours::default(),
            idle_clocks: BTreeMap::new(),
        }
    }

    /// `namespaces` must hold every pod that waits or is in a group, and `turns` every quota that
    /// has a machine.
    pub fn round(
        &mut self,
        mut namespaces: Vec<Namespace>,
        turns: BTreeMap<QuotaName, Turn>,
        now: Instant,
    ) -> Orders {
        self.rolls.let_go = self.leaving.keys().chain(&self.released).cloned().collect();
        self.catch_up_with_releases(&mut namespaces);
        let mut pinned = Pinned::of(&namespaces);
        let mut quotas = self.open_lines(turns, &namespaces, now);
        let mut parties = parties::gather(namespaces, &mut self.rolls, now);
        pinned.add_groups(&mut parties);
        self.forget_setbacks_of_absent_pods(&parties);
        for party in &parties {
            for charge in &party.charges {
                let quota_line = quotas.entry(charge.quota.clone()).or_default();
                quota_line.add_to_backlog(party, charge);
            }
        }
        for (quota, quota_line) in &mut quotas {
            quota_line.open(SHOWN, pinned.of_quota(quota));
        }

        let mut orders = Orders::default();
        orders.waiting.reserve(parties.len());
        for party in parties {
            if party.pods.is_empty() {
                for charge in &party.charges {
                    quotas
                        .entry(charge.quota.clone())
                        .or_default()
                        .add(&party, charge, false);
                }
                continue;
            }
            // One that is leaving keeps its place in the lines until its gates are gone.
            let why = self
                .why_aside(&party, &mut quotas, &pinned, now)
                .or_else(|| self.line_up(&party, &mut quotas, now));
            if party
                .pods
                .iter()
                .any(|pod| self.leaving.contains_key(&pod.uid))
            {
                continue;
            }
            if let Some(why) = why {
                orders.waiting.push((party, why));
            } else if self.releases < CONCURRENT_RELEASES {
                self.releases += 1;
                for pod in &party.pods {
                    let claims = pod.claims.iter().filter(|claim| claim.is_gated);
                    let claims = claims.map(|claim| claim.uid.clone()).collect();
                    self.leaving.insert(pod.uid.clone(), claims);
                }
                orders.leaving.push(party);
            }
        }

        orders.lines = self.close_lines(quotas);
        let mut deadlines = vec![self.detours.end_round(), self.rolls.next_deadline(now)];
        deadlines.extend(self.idle_clocks.values().map(IdleClock::deadline));
        deadlines.extend(self.setbacks.values().map(|setback| Some(setback.until)));
        orders.wake_at = deadlines.into_iter().flatten().filter(|at| *at > now).min();
        orders
    }

    /// Call once for each party that a round let go, with all of its pods. Then hold another round.
    pub fn take_note(&mut self, pods: Vec<Released>, now: Instant) {
        self.releases = self.releases.saturating_sub(1);
        for Released { uid, removal } in pods {
            let claims = self.leaving.remove(&uid).unwrap_or_default();
            match removal {
                Removal::Ungated | Removal::Gone => {
                    self.released.extend(claims.into_iter().chain([uid]))
                }
                Removal::NotYet => {}
                Removal::LastGateLeft => self.set_back(uid, Why::LastGate, now),
                Removal::Failed(problem) => self.set_back(uid, Why::Stuck(problem), now),
            }
        }
    }

    /// Call with each [`Event::Vacated`](crate::protocol::Event::Vacated), which stands until the
    /// quota's next line.
    pub fn resend_line(&mut self, quota: &QuotaName) {
        self.lines.remove(quota);
    }

    fn open_lines(
        &mut self,
        turns: BTreeMap<QuotaName, Turn>,
        namespaces: &[Namespace],
        now: Instant,
    ) -> QuotaLines {
        let mut quotas = QuotaLines::new();
        for (quota, turn) in turns {
            quotas.entry(quota).or_default().turn = turn;
        }
        let enforcers = namespaces.iter().flat_map(|namespace| &namespace.quotas);
        let bounds = enforcers.filter_map(|quota| Some((&quota.name, quota.keep_idle_for?)));
        let mut clocks = std::mem::take(&mut self.idle_clocks);
        for (quota, keep_idle_for) in BTreeMap::from_iter(bounds) {
            let quota_line = quotas.entry(quota.clone()).or_default();
            let clock = clocks.remove(quota).unwrap_or_default();
            quota_line.idle_clock = clock.advance(&quota_line.turn, keep_idle_for, now);
        }
        quotas
    }

    /// Returns the lines that have changed. An empty one is sent too: until a machine has a line,
    /// it keeps the last accountant's.
    fn close_lines(&mut self, quotas: QuotaLines) -> Vec<(QuotaName, Arc<Line>)> {
        let sent = std::mem::take(&mut self.lines);
        let mut changed = Vec::new();
        for (quota, quota_line) in quotas {
            let clock = quota_line.idle_clock.clone();
            let is_needed = match clock {
                IdleClock::Stopped => false,
                IdleClock::Keeping { .. } => true,
                IdleClock::GivingWay { .. } => quota_line.has_given_way,
            };
            if is_needed {
                self.idle_clocks.insert(quota.clone(), clock);
            }
            let line = Arc::new(quota_line.close());
            if sent.get(&quota) != Some(&line) {
                changed.push((quota.clone(), line.clone()));
            }
            self.lines.insert(quota, line);
        }
        changed
    }

    /// Why a party is in no line, and so keeps no share, if that is so.
    fn why_aside(
        &self,
        party: &Waiting,
        quotas: &mut QuotaLines,
        pinned: &Pinned,
        now: Instant,
    ) -> Option<Why> {
        if let Some(why) = &party.hindrance {
            return Some(why.clone());
        }
        for pod in &party.pods {
            if let Some(setback) = self.setbacks.get(&pod.uid)
                && setback.until > now
            {
                return Some(setback.why.clone());
            }
        }
        for charge in &party.charges {
            let quota_line = quotas.get_mut(&charge.quota)?;
            if let Some(why) = quota_line.why_aside(party, charge, pinned) {
                return Some(why);
            }
        }
        None
    }

    /// Puts a party in the lines of the quotas that it asks now. Returns why it waits, if it does.
    fn line_up(&mut self, party: &Waiting, quotas: &mut QuotaLines, now: Instant) -> Option<Why> {
        let standing = |charge: &Charge| quotas[&charge.quota].standing(party, charge);
        let is_near_head = |charge: &Charge| quotas[&charge.quota].is_near_head(charge);
        // Once the freed share is here, it is like any other party, and keeps none in vain.
        let can_evict = |it: &Charge| {
            quotas[&it.quota].turn.reclaiming.contains(&party.id) && standing(it) != Standing::Ready
        };
        let asked = if party.charges.iter().any(can_evict) {
            let must_wait = |it: &Charge| standing(it) == Standing::Short && !can_evict(it);
            self.detours.asked_to_evict(party, must_wait)
        } else {
            self.detours.asked(party, standing, is_near_head, now)
        };
        let lacking = party
            .charges
            .iter()
            .filter(|it| standing(it) != Standing::Ready);
        let may_evict = lacking.count() <= 1;

        // Where only an eviction could help it, it must go on being told so, or it would stand aside in turns.
        for charge in &party.charges {
            let quota_line = quotas.get_mut(&charge.quota)?;
            if quota_line.turn.reclaimable.contains(&party.id)
                && asked.iter().all(|it| it.quota != charge.quota)
            {
                quota_line.set_aside(party, charge);
            }
        }
        let mut why = None;
        for charge in asked {
            let quota_line = quotas.get_mut(&charge.quota)?;
            if quota_line.standing(party, charge) != Standing::Ready {
                why = Some(quota_line.why_in_line(charge));
            }
            quota_line.add(party, charge, may_evict);
        }
        why
    }

    fn set_back(&mut self, uid: PodUid, why: Why, now: Instant) {
        let earlier = self.setbacks.get(&uid).map_or(0, |last| last.count);
        let pause = self.reservation_ttl * (2 << earlier.min(SETBACK_DOUBLINGS));
        let setback = Setback {
            until: now + pause,
            count: earlier.saturating_add(1),
            why,
        };
        self.setbacks.insert(uid, setback);
    }

    /// Takes our gates off the pods that have lost them, for as long as the watch still shows them.
    fn catch_up_with_releases(&mut self, namespaces: &mut [Namespace]) {
        let released = std::mem::take(&mut self.released);
        for pod in namespaces.iter_mut().flat_map(|it| &mut it.pods) {
            if pod.gates.ours && released.contains(&pod.uid) {
                pod.gates.ours = false;
                self.released.insert(pod.uid.clone());
            }
            for claim in &mut pod.claims {
                if claim.is_gated && released.contains(&claim.uid) {
                    claim.is_gated = false;
                    self.released.insert(claim.uid.clone());
                }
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
