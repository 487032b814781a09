//! One real [`Machine`] for each site, with a store and a network that take no time. Months pass in
//! seconds, as nothing happens between events. Heartbeats are left out, so an outage is known at once.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::Millis;
use crate::protocol::{
    Census, Config, Contact, Effect, Entrant, Event, Found, Gpus, Instant, Ledger, Life, Machine,
    Member, News, Now, Pod, PodUid, Rank, ReplicaId, Request, Settings, Snapshot, Ticket, Verdict,
};

pub struct Fleet {
    sites: Vec<Site>,
    /// Sites that run elsewhere, and are always in contact.
    outsiders: Vec<Member>,
    settings: Settings,
    began: Millis,
    now: Millis,
    /// Keeps apart the readings of the monotonic clock within one millisecond.
    steps: u64,
    /// Sites that have had an event since they were last polled.
    stirred: VecDeque<usize>,
    signals: Vec<Signal>,
}

/// What the fleet has to tell its driver.
#[expect(clippy::large_enum_variant, reason = "most signals are the large one")]
pub enum Signal {
    Answered(Ticket, Verdict),
    Published { site: usize, news: News },
}

struct Site {
    member: Member,
    config: Config,
    /// Absent while the controller is down.
    machine: Option<Machine>,
    ledger: Option<Arc<Ledger>>,
    pods: BTreeMap<PodUid, Pod>,
    cut_off: bool,
    is_stirred: bool,
}

impl Fleet {
    /// Starts every site's controller.
    pub fn new(
        sites: Vec<(Member, Config)>,
        outsiders: Vec<Member>,
        settings: Settings,
        now: Millis,
    ) -> Self {
        let site = |(member, config)| Site {
            member,
            config,
            machine: None,
            ledger: None,
            pods: BTreeMap::new(),
            cut_off: false,
            is_stirred: false,
        };
        let (sites, stirred, signals) = (
            sites.into_iter().map(site).collect(),
            VecDeque::new(),
            Vec::new(),
        );
        let mut fleet = Self {
            sites,
            outsiders,
            settings,
            began: now,
            now,
            steps: 0,
            stirred,
            signals,
        };
        (0..fleet.sites.len()).for_each(|at| fleet.boot(at));
        fleet.connect();
        fleet
    }

    pub fn now(&self) -> Millis {
        self.now
    }

    pub fn take_signals(&mut self) -> Vec<Signal> {
        std::mem::take(&mut self.signals)
    }

    pub fn ledger(&self, at: usize) -> Option<&Ledger> {
        self.sites[at].ledger.as_deref()
    }

    pub fn snapshot(&self, at: usize) -> Option<Snapshot> {
        self.sites[at].machine.as_ref().map(Machine::snapshot)
    }

    /// Runs the timers up to `time`.
    pub fn advance_to(&mut self, time: Millis) {
        while self.step(time) {}
    }

    /// Runs the next timer, or moves on to `limit` and returns false if there is none before it.
    pub fn step(&mut self, limit: Millis) -> bool {
        let began = self.began;
        let due = |site: &Site| {
            Some(began + site.machine.as_ref()?.wake_at()?.0.as_millis() as Millis + 1)
        };
        let next = self
            .sites
            .iter()
            .filter_map(due)
            .min()
            .filter(|next| *next <= limit);
        self.move_clock(next.unwrap_or(limit));
        for at in 0..self.sites.len() {
            if next.is_some() && due(&self.sites[at]) == next {
                self.stir(at);
            }
        }
        self.settle();
        next.is_some()
    }

    /// Asks for a pod. Its answer is a signal, now or by the borrow timeout.
    pub fn admit(&mut self, at: usize, ticket: Ticket, uid: &PodUid, gpus: Gpus) {
        let (pod, now) = (
            Entrant {
                uid: uid.clone(),
                name: uid.as_str().into(),
                gpus,
            },
            self.clock(),
        );
        let deadline = now.mono + self.settings.borrow_timeout;
        self.tell(
            at,
            Event::Admit(Request {
                ticket,
                pod,
                gated: false,
                rank: Rank::by_age(now.unix_millis),
                deadline,
            }),
        );
    }

    /// A pod appears, bound to a node or not.
    pub fn land(&mut self, at: usize, uid: &PodUid, gpus: Gpus, bound: bool) {
        let pod = Pod::live(
            uid.clone(),
            gpus,
            bound.then_some(self.now.div_euclid(1000)),
        );
        self.sites[at].pods.insert(uid.clone(), pod.clone());
        self.tell(at, Event::Pod(pod));
    }

    /// A pod ends, and stays to say when.
    pub fn finish(&mut self, at: usize, uid: &PodUid) {
        let Some(pod) = self.sites[at].pods.get_mut(uid) else {
            return;
        };
        pod.life = Life::Finished(Some(self.now.div_euclid(1000)));
        let event = Event::Pod(pod.clone());
        self.tell(at, event);
    }

    pub fn delete(&mut self, at: usize, uid: &PodUid) {
        self.sites[at].pods.remove(uid);
        self.tell(at, Event::PodDeleted(uid.clone()));
    }

    pub fn set_cut_off(&mut self, sites: impl IntoIterator<Item = usize>, cut_off: bool) {
        let sites: Vec<usize> = sites.into_iter().collect();
        sites
            .iter()
            .for_each(|at| self.sites[*at].cut_off = cut_off);
        sites.into_iter().for_each(|at| self.catch_up(at));
        self.connect();
    }

    /// As `kill -9` does.
    pub fn stop(&mut self, at: usize) {
        self.sites[at].machine = None;
        self.connect();
    }

    pub fn start(&mut self, at: usize) {
        self.boot(at);
        self.catch_up(at);
        self.connect();
    }

    /// News from the outsiders.
    pub fn hear(&mut self, news: &News) {
        self.spread(news);
        self.settle();
    }

    fn boot(&mut self, at: usize) {
        let (as_of, replica) = (
            self.clock().mono,
            ReplicaId(self.now.unsigned_abs() ^ (at as u64) << 48),
        );
        let site = &mut self.sites[at];
        site.machine = Some(Machine::new(site.member.clone(), replica, self.settings));
        let config = site.config.clone();
        [Event::Configured { config, as_of }, Event::Leading(true)]
            .into_iter()
            .for_each(|event| self.send(at, event));
    }

    /// A site that is back swaps all that it knows with the others.
    fn catch_up(&mut self, at: usize) {
        let other =
            (0..self.sites.len()).find(|other| *other != at && self.sites[*other].is_connected());
        let Some(other) = other.filter(|_| self.sites[at].is_connected()) else {
            return;
        };
        for snapshot in [self.snapshot(at), self.snapshot(other)]
            .into_iter()
            .flatten()
        {
            self.spread(&snapshot.table.everything());
        }
    }

    fn connect(&mut self) {
        let connected = self
            .sites
            .iter()
            .filter(|site| site.is_connected())
            .map(|site| &site.member);
        let silent_since = connected
            .chain(&self.outsiders)
            .map(|member| (member.clone(), None))
            .collect();
        let (together, alone) = (
            Arc::new(Contact {
                silent_since,
                ..Contact::default()
            }),
            Arc::<Contact>::default(),
        );
        for at in 0..self.sites.len() {
            self.send(
                at,
                Event::Contact(if self.sites[at].cut_off {
                    alone.clone()
                } else {
                    together.clone()
                }),
            );
        }
        self.settle();
    }

    fn spread(&mut self, news: &News) {
        for at in 0..self.sites.len() {
            if self.sites[at].is_connected() {
                self.send(at, Event::Heard(news.clone()));
            }
        }
    }

    fn tell(&mut self, at: usize, event: Event) {
        self.send(at, event);
        self.settle();
    }

    fn send(&mut self, at: usize, event: Event) {
        let now = self.clock();
        if let Some(machine) = &mut self.sites[at].machine {
            machine.handle(event, now);
            self.stir(at);
        }
    }

    fn stir(&mut self, at: usize) {
        if !std::mem::replace(&mut self.sites[at].is_stirred, true) {
            self.stirred.push_back(at);
        }
    }

    fn settle(&mut self) {
        while let Some(at) = self.stirred.pop_front() {
            let now = self.clock();
            self.sites[at].is_stirred = false;
            for effect in self.sites[at]
                .machine
                .as_mut()
                .map(|machine| machine.poll(now))
                .unwrap_or_default()
            {
                if let Some(answer) = self.perform(at, effect) {
                    self.send(at, answer);
                }
            }
        }
    }

    fn perform(&mut self, at: usize, effect: Effect) -> Option<Event> {
        let now = self.clock().mono;
        let site = &mut self.sites[at];
        match effect {
            Effect::Read => {
                return Some(Event::Loaded(
                    site.ledger.clone().map_or(Found::Nothing, Found::Ledger),
                ));
            }
            Effect::Write { ledger, .. } => {
                site.ledger = Some(ledger);
                return Some(Event::Stored);
            }
            Effect::ReadConfig { .. } => {
                return Some(Event::Configured {
                    config: site.config.clone(),
                    as_of: now,
                });
            }
            Effect::ListPods { .. } => {
                let (scope, pods) = (site.config.scope(), site.pods.values().cloned().collect());
                return Some(Event::Census(Census {
                    began: now,
                    regrouped: false,
                    scope,
                    pods,
                }));
            }
            Effect::LookUp { uid, ticket, .. } => {
                return Some(Event::LookedUp {
                    exists: site.pods.contains_key(&uid),
                    uid,
                    ticket,
                });
            }
            Effect::Answer(ticket, verdict) => self.signals.push(Signal::Answered(ticket, verdict)),
            Effect::Publish(news) => {
                if site.is_connected() {
                    self.spread(&news);
                }
                self.signals.push(Signal::Published { site: at, news });
            }
            Effect::Turn(_) => {}
        }
        None
    }

    fn move_clock(&mut self, time: Millis) {
        if time > self.now {
            (self.now, self.steps) = (time, 0);
        }
    }

    fn clock(&mut self) -> Now {
        self.steps = (self.steps + 1).min(999_999);
        let mono = Duration::from_millis((self.now - self.began).unsigned_abs())
            + Duration::from_nanos(self.steps);
        Now {
            mono: Instant(mono),
            unix_millis: self.now,
        }
    }
}

impl Site {
    fn is_connected(&self) -> bool {
        self.machine.is_some() && !self.cut_off
    }
}
