//! The site's queue: tells each quota's machine who waits, and lets a party go when its turn has
//! come in all of its quotas.
//!
//! Nothing is reserved while a party waits, and an older party takes a younger one's turn in any
//! quota. So the oldest is first in all of its own, and no two can wait for each other.

mod notices;
mod parties;
mod release;

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use notices::{Notices, Why};
use parties::Waiting;
use release::{Outcome, release};

use super::Accountant;
use super::index::Index;
use crate::clock;
use crate::ledger::Ledgers;
use crate::protocol::{Event, Gpus, Instant, Line, PodUid, QuotaName, Turn, bounds};
use crate::sync::lock;

/// How much of its line a machine is shown: those that it can claim for, and those being let go.
const SHOWN: usize = bounds::BIDS + CONCURRENT_RELEASES;
const CONCURRENT_RELEASES: usize = 32;
/// A pod whose gate could not be removed stands aside for twice the reservation time, as the attempt
/// may have left a reservation. That doubles with each failure, so many times at most.
const REST_DOUBLINGS: u32 = 4;
/// A round is followed by a pause of so many times its length, so a long queue takes a bounded part of a core.
const PAUSE_FACTOR: u32 = 10;

#[derive(Default)]
struct Queue {
    /// As last sent.
    lines: HashMap<QuotaName, Arc<Line>>,
    leaving: HashSet<PodUid>,
    released: HashSet<PodUid>,
    resting: HashMap<PodUid, Rest>,
    notices: Notices,
}

struct Rest {
    until: Instant,
    failures: u32,
    problem: String,
}

pub(super) async fn run(accountant: &Accountant, index: &Mutex<Index>) -> Infallible {
    let (mut queue, mut releases) = (Queue::default(), FuturesUnordered::new());
    let (mut is_due, mut pause_until, mut wake_at) = (true, Instant::default(), None);
    loop {
        if is_due && clock::mono() >= pause_until {
            let began = clock::mono();
            let parties = parties::gather(&lock(index), &mut queue.released);
            wake_at = None;
            if let Some(parties) = parties {
                let room = CONCURRENT_RELEASES.saturating_sub(releases.len());
                let (leaving, waiting) = queue.round(&accountant.ledgers, parties, room);
                releases.extend(leaving.into_iter().map(|party| release(accountant, party)));
                let next_notice = queue.notices.send(accountant, &waiting);
                wake_at = queue
                    .resting
                    .values()
                    .map(|rest| rest.until)
                    .filter(|until| *until > began)
                    .chain(next_notice)
                    .min();
            }
            (is_due, pause_until) = (
                false,
                clock::mono() + clock::mono().since(began) * PAUSE_FACTOR,
            );
        }
        tokio::select! {
            () = accountant.queue_change.notified() => {}
            () = clock::sleep_until(if is_due { Some(pause_until) } else { wake_at }) => {}
            Some(outcomes) = releases.next() => queue.take_note(outcomes, accountant),
        }
        is_due = true;
    }
}

impl Queue {
    /// Returns the parties to let go, at most `room`, and why each other waits.
    fn round(
        &mut self,
        ledgers: &Arc<Ledgers>,
        parties: Vec<Waiting>,
        room: usize,
    ) -> (Vec<Waiting>, Vec<(Waiting, Why)>) {
        if !self.resting.is_empty() {
            let present: HashSet<&PodUid> = parties
                .iter()
                .flat_map(|party| &party.members)
                .map(|member| &member.uid)
                .collect();
            self.resting.retain(|uid, _| present.contains(uid));
        }
        let mut quotas = HashMap::<QuotaName, Standing>::new();
        let (mut leaving, mut waiting) = (Vec::new(), Vec::new());
        for party in parties {
            for (quota, costs) in &party.charges {
                let new = || Standing {
                    turn: ledgers
                        .find(quota)
                        .map(|ledger| ledger.turn())
                        .unwrap_or_default(),
                    line: Line::default(),
                    ahead: 0,
                };
                quotas
                    .entry(quota.clone())
                    .or_insert_with(new)
                    .count(&party, costs);
            }
            match self.line_up(&party, &mut quotas) {
                _ if party
                    .members
                    .iter()
                    .any(|member| self.leaving.contains(&member.uid)) => {}
                Some(why) => waiting.push((party, why)),
                None if leaving.len() < room => {
                    self.leaving
                        .extend(party.members.iter().map(|member| member.uid.clone()));
                    leaving.push(party);
                }
                None => {}
            }
        }
        // An empty line is sent too: until a machine has one, it keeps the last accountant's.
        for handle in ledgers.all() {
            let line = Arc::new(
                quotas
                    .remove(&handle.name)
                    .map(|standing| standing.line)
                    .unwrap_or_default(),
            );
            if self
                .lines
                .insert(handle.name.clone(), line.clone())
                .as_ref()
                != Some(&line)
            {
                handle.send(Event::Line(line));
            }
        }
        (leaving, waiting)
    }

    /// Puts a party in its quotas' lines, up to the first in which it is not its turn. Returns why it waits.
    fn line_up(&self, party: &Waiting, quotas: &mut HashMap<QuotaName, Standing>) -> Option<Why> {
        if let Some(size) = party.lacks_members_of {
            return Some(Why::Incomplete { size });
        }
        let mut rests = party
            .members
            .iter()
            .filter_map(|member| self.resting.get(&member.uid));
        if let Some(rest) = rests.find(|rest| rest.until > clock::mono()) {
            return Some(Why::Stuck(rest.problem.clone()));
        }
        let charges = || {
            party
                .charges
                .iter()
                .map(|(quota, costs)| (quota, costs, costs.iter().copied().sum::<Gpus>()))
        };
        for (quota, _, gpus) in charges() {
            let reach = quotas.get(quota)?.turn.largest;
            if gpus > reach {
                return Some(Why::CannotFit {
                    quota: quota.clone(),
                    gpus,
                    reach,
                });
            }
        }
        for (quota, costs, gpus) in charges() {
            let standing = quotas.get_mut(quota)?;
            if standing.line.parties.len() < SHOWN {
                standing.line.parties.push(party.party(costs));
            }
            let ahead = standing.ahead;
            standing.ahead = ahead.saturating_add(costs.len() as u32);
            if !standing.turn.ready.contains(party.id()) {
                return Some(Why::InLine {
                    quota: quota.clone(),
                    gpus,
                    ahead,
                });
            }
        }
        None
    }

    fn take_note(&mut self, outcomes: Vec<(PodUid, Outcome)>, accountant: &Accountant) {
        for (uid, outcome) in outcomes {
            self.leaving.remove(&uid);
            match outcome {
                Outcome::Released | Outcome::Gone => _ = self.released.insert(uid),
                Outcome::NotYet => {}
                Outcome::Failed(problem) => {
                    let failures = self.resting.get(&uid).map_or(0, |rest| rest.failures) + 1;
                    let until = clock::mono()
                        + accountant.reservation_ttl * (1 << failures.min(1 + REST_DOUBLINGS));
                    self.resting.insert(
                        uid,
                        Rest {
                            until,
                            failures,
                            problem,
                        },
                    );
                }
            }
        }
    }
}

/// One quota, in one round.
struct Standing {
    turn: Turn,
    line: Line,
    /// Pods in the line so far, those left out of it included.
    ahead: u32,
}

impl Standing {
    fn count(&mut self, party: &Waiting, costs: &[Gpus]) {
        let backlog = &mut self.line.backlog;
        let created = party.members[0].created.saturating_mul(1000);
        backlog.since_millis = if backlog.pods == 0 {
            created
        } else {
            created.min(backlog.since_millis)
        };
        backlog.pods = backlog.pods.saturating_add(costs.len() as u32);
        backlog.gpus += costs.iter().copied().sum();
    }
}
