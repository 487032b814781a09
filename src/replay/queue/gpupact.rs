//! The real [`Queue`] at each site of a [`Fleet`], driven as the accountant drives it. A gate's
//! removal takes no time, and never fails.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::Dispatcher;
use crate::protocol::queue::{
    Candidate, Enforcer, Gates, Namespace, Place, Queue, Released, Removal,
};
use crate::protocol::teams::{Membership, TeamId, TeamRules};
use crate::protocol::{Event, Gpus, Instant, Life, Pod, Ticket, Turn, bounds};
use crate::replay::founding::{FOUNDING, SETTINGS, found, uid};
use crate::replay::{Fleet, Job, Millis, Scenario, Signal};

const QUOTA: &str = "replay";
/// How many of a team's pods at a site its queue is shown. A round lets no more go than the site has bids, and
/// as many must be there to move up in the same write. One more may be too large for now.
const HEAD: usize = 2 * bounds::BIDS + 1;

pub(super) struct Gpupact<'a> {
    jobs: &'a [Job],
    /// Empty if the scenario has none.
    teams: Vec<TeamId>,
    limit: Gpus,
    fleet: Fleet,
    /// What the fleet's clock is ahead of the scenario's.
    lead: Millis,
    sites: Vec<Site>,
    /// The sites whose pods or turn have changed since their last round.
    due: BTreeSet<usize>,
}

struct Site {
    queue: Queue,
    /// By team, as they came.
    waiting: BTreeMap<usize, VecDeque<usize>>,
    turn: Turn,
}

impl<'a> Gpupact<'a> {
    pub fn new(scenario: &'a Scenario, limit: Gpus) -> Self {
        let site = |_| Site {
            queue: Queue::new(SETTINGS.reservation_ttl),
            waiting: BTreeMap::new(),
            turn: Turn::default(),
        };
        let mut fleet = found(scenario, limit);
        let teams: Vec<TeamId> = scenario
            .teams
            .iter()
            .map(|(name, _)| TeamId::of(name))
            .collect();
        if !teams.is_empty() {
            let terms = scenario.teams.iter().map(|(_, terms)| *terms);
            let rules = Arc::new(TeamRules {
                teams: teams.iter().copied().zip(terms).collect(),
                ..TeamRules::default()
            });
            for at in 0..scenario.sites.len() {
                fleet.tell(at, Event::Teams(Some(rules.clone())));
            }
        }
        // A whole number of seconds, as pods are ranked by the second in which they came.
        let lead = FOUNDING - scenario.first_moment().div_euclid(1000) * 1000;
        fleet.advance_to(scenario.first_moment() + lead);
        Self {
            jobs: &scenario.jobs,
            teams,
            limit,
            fleet,
            lead,
            sites: scenario.sites.iter().map(site).collect(),
            due: BTreeSet::new(),
        }
    }

    /// Returns the pods that have been reserved for.
    fn take_signals(&mut self) -> Vec<usize> {
        let now = self.instant();
        let mut reserved = Vec::new();
        for signal in self.fleet.take_signals() {
            match signal {
                Signal::Turn { site, turn } => {
                    self.sites[site].turn = turn;
                    self.due.insert(site);
                }
                Signal::Answered(Ticket(number), verdict) => {
                    let place = number as usize;
                    let at = self.jobs[place].site;
                    self.sites[at].end_release(place, self.jobs[place].team, verdict.is_ok(), now);
                    self.due.insert(at);
                    if verdict.is_ok() {
                        reserved.push(place);
                    }
                }
                Signal::Published { .. } => {}
            }
        }
        reserved
    }

    fn hold_round(&mut self, at: usize) {
        let head = self.sites[at].head(self.jobs);
        let teams = self.sites[at].waiting.keys();
        let namespaces = teams.map(|team| self.namespace(*team, &head)).collect();
        let now = self.instant();
        let site = &mut self.sites[at];
        let turns = BTreeMap::from([(QUOTA.into(), site.turn.clone())]);
        let orders = site.queue.round(namespaces, turns, now);
        for (_, line) in orders.lines {
            self.fleet.tell(at, Event::Line(line));
        }
        for party in orders.leaving {
            let place = head[party.pods[0].arrival as usize];
            let release = Event::Release {
                party: party.id,
                ticket: Ticket(place as u64),
            };
            self.fleet.tell(at, release);
        }
    }

    /// Each pod's `arrival` is its index in `head`.
    fn namespace(&self, team: usize, head: &[usize]) -> Namespace {
        let mut pods = Vec::new();
        for (arrival, &place) in head.iter().enumerate() {
            let job = &self.jobs[place];
            if job.team != team {
                continue;
            }
            let uid = uid(place);
            pods.push(Candidate {
                name: uid.as_str().into(),
                uid,
                created: (job.start + self.lead) / 1000,
                arrival: arrival as u64,
                priority: 0,
                life: Life::Live,
                succeeded: false,
                gates: Gates {
                    ours: true,
                    ..Gates::default()
                },
                group: None,
                service: None,
                costs: vec![job.gpus],
                claims: Vec::new(),
                awaits: None,
            });
        }
        let quota = Enforcer {
            name: QUOTA.into(),
            limit: self.limit,
            most_here: self.limit,
            queues: true,
            // To set it, heed `Orders::wake_at`, and wake `sleepers` when `Turn::idle` changes.
            keep_idle_for: None,
            place: self.teams.get(team).map(|&team| Place {
                team,
                by_priority: false,
                preempts: false,
            }),
        };
        Namespace {
            name: team.to_string(),
            quotas: vec![quota],
            pods,
        }
    }

    fn instant(&self) -> Instant {
        Instant(Duration::from_millis(self.fleet.now().unsigned_abs()))
    }
}

impl Dispatcher for Gpupact<'_> {
    fn enqueue(&mut self, place: usize) {
        let Job { site: at, team, .. } = self.jobs[place];
        self.sites[at]
            .waiting
            .entry(team)
            .or_default()
            .push_back(place);
        self.due.insert(at);
    }

    fn end(&mut self, place: usize) {
        self.fleet.delete(self.jobs[place].site, &uid(place));
    }

    fn set_cut_off(&mut self, site: usize, is_cut_off: bool) {
        self.fleet.set_cut_off([site], is_cut_off);
    }

    fn dispatch(&mut self) -> Vec<usize> {
        let mut started = Vec::new();
        loop {
            let reserved = self.take_signals();
            if self.due.is_empty() {
                return started;
            }
            for at in std::mem::take(&mut self.due) {
                self.hold_round(at);
            }
            for place in reserved {
                let job = &self.jobs[place];
                let mut pod = Pod::live(uid(place), job.gpus, None);
                pod.membership = self
                    .teams
                    .get(job.team)
                    .map(|&team| Membership::new(team, 0));
                self.fleet.show(job.site, pod);
                started.push(place);
            }
        }
    }

    fn wait_until(&mut self, time: Millis) -> Millis {
        self.fleet.step(time + self.lead);
        self.fleet.now() - self.lead
    }
}

impl Site {
    /// The pods that a round can concern. Those that are too large for now would only be passed
    /// over. The first is shown even so: a machine that knows of no waiting pod is at ease,
    /// and would not say when there is room for it.
    fn head(&self, jobs: &[Job]) -> Vec<usize> {
        let mut head = Vec::new();
        for waiting in self.waiting.values() {
            let can_fit = |place: &&usize| jobs[**place].gpus <= self.turn.largest;
            head.extend(waiting.front());
            head.extend(waiting.iter().skip(1).filter(can_fit).take(HEAD - 1));
        }
        head
    }

    fn end_release(&mut self, place: usize, team: usize, is_reserved: bool, now: Instant) {
        let mut removal = Removal::NotYet;
        let waiting = self.waiting.entry(team).or_default();
        if is_reserved && let Some(index) = waiting.iter().position(|it| *it == place) {
            waiting.remove(index);
            removal = Removal::Ungated;
        }
        let uid = uid(place);
        self.queue.take_note(vec![Released { uid, removal }], now);
    }
}
