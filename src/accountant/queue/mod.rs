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
use std::time::Duration;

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
const SHOWN: usize = bounds::CLAIMS + CONCURRENT_RELEASES;
const CONCURRENT_RELEASES: usize = 32;
/// How long a party whose gate could not be removed stands aside.
const REST: Duration = Duration::from_secs(15);
/// A round is followed by a pause of so many times its length, so a long queue takes a bounded part of a core.
const PAUSE_FACTOR: u32 = 10;

#[derive(Default)]
struct Queue {
    /// As last sent.
    lines: HashMap<QuotaName, Arc<Line>>,
    leaving: HashSet<PodUid>,
    released: HashSet<PodUid>,
    /// Until when, and why.
    resting: HashMap<PodUid, (Instant, String)>,
    notices: Notices,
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
                wake_at = queue.resting.values().map(|(until, _)| *until).chain(next_notice).min();
            }
            (is_due, pause_until) = (false, clock::mono() + clock::mono().since(began) * PAUSE_FACTOR);
        }
        tokio::select! {
            () = accountant.ledgers.queue_change.notified() => {}
            () = clock::sleep_until(if is_due { Some(pause_until) } else { wake_at }) => {}
            Some(outcomes) = releases.next() => queue.take_note(outcomes),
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
        self.resting.retain(|_, (until, _)| *until > clock::mono());
        let mut quotas = HashMap::<QuotaName, Standing>::new();
        let (mut leaving, mut waiting) = (Vec::new(), Vec::new());
        for party in parties {
            for (quota, costs) in &party.charges {
                let new = || Standing { turn: ledgers.get(quota).turn(), line: Line::default(), ahead: 0 };
                quotas.entry(quota.clone()).or_insert_with(new).count(&party, costs);
            }
            match self.line_up(&party, &mut quotas) {
                _ if party.members.iter().any(|member| self.leaving.contains(&member.uid)) => {}
                Some(why) => waiting.push((party, why)),
                None if leaving.len() < room => {
                    self.leaving.extend(party.members.iter().map(|member| member.uid.clone()));
                    leaving.push(party);
                }
                None => {}
            }
        }
        let lines: HashMap<_, _> =
            quotas.into_iter().map(|(quota, standing)| (quota, Arc::new(standing.line))).collect();
        for quota in self.lines.keys().chain(lines.keys()).filter(|quota| self.lines.get(*quota) != lines.get(*quota)) {
            ledgers.get(quota).send(Event::Line(lines.get(quota).cloned().unwrap_or_default()));
        }
        self.lines = lines;
        (leaving, waiting)
    }

    /// Puts a party in its quotas' lines, up to the first in which it is not its turn. Returns why it waits.
    fn line_up(&self, party: &Waiting, quotas: &mut HashMap<QuotaName, Standing>) -> Option<Why> {
        if let Some(size) = party.lacks_members_of {
            return Some(Why::Incomplete { size });
        }
        if let Some((_, problem)) = party.members.iter().find_map(|member| self.resting.get(&member.uid)) {
            return Some(Why::Stuck(problem.clone()));
        }
        let charges = || party.charges.iter().map(|(quota, costs)| (quota, costs, costs.iter().copied().sum::<Gpus>()));
        for (quota, _, gpus) in charges() {
            let reach = quotas.get(quota)?.turn.reach;
            if gpus > reach {
                return Some(Why::CannotFit { quota: quota.clone(), gpus, reach });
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
                return Some(Why::InLine { quota: quota.clone(), gpus, ahead });
            }
        }
        None
    }

    fn take_note(&mut self, outcomes: Vec<(PodUid, Outcome)>) {
        for (uid, outcome) in outcomes {
            self.leaving.remove(&uid);
            match outcome {
                Outcome::Released | Outcome::Gone => _ = self.released.insert(uid),
                Outcome::NotYet => {}
                Outcome::Failed(problem) => _ = self.resting.insert(uid, (clock::mono() + REST, problem)),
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
        if backlog.pods == 0 {
            backlog.since_millis = party.since_millis();
        }
        backlog.pods = backlog.pods.saturating_add(costs.len() as u32);
        backlog.gpus += costs.iter().copied().sum();
    }
}
