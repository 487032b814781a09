//! One simulated controller process: it carries out its machine's effects against its cluster.

use std::sync::Arc;
use std::time::Duration;

use gpupact::protocol::*;

use super::queue::{RELEASES, Usher};
use super::{MS, SECOND, START_MILLIS, Time, World, note, settings};

pub struct Replica {
    pub cluster: usize,
    started: Time,
    pub skew_millis: i64,
    frozen_until: Time,
    /// Absent once it has died.
    pub process: Option<Box<Process>>,
}

pub struct Process {
    pub machine: Machine,
    pub relay: Relay,
    pub contact: Arc<Contact>,
    /// The ledger's version as last seen.
    seen_version: u64,
    /// The latest that its watch has shown, with the ledger unless it is gone or a copy.
    watched: (u64, Option<Arc<Ledger>>),
    calling: bool,
    wake_at: Option<Time>,
    pub config: (u64, Config),
    config_as_of: Instant,
    config_read_began: Option<Instant>,
    pub leading: bool,
    pub line: Option<Arc<Line>>,
    pub usher: Usher,
    /// When the current pod list began. Events of any other list's watch are dropped.
    list_began: Option<Instant>,
    /// When the watch delivers its last queued event. Absent while there is no watch.
    watch_tail: Option<Time>,
}

pub fn quota_name() -> QuotaName {
    "vision".into()
}

impl World {
    /// Starts a process in each empty place of a cluster.
    pub fn start(&mut self, at: usize) {
        for slot in 0..self.clusters[at].slots.len() {
            let cluster = &self.clusters[at];
            if !cluster.exists || cluster.slots[slot].is_some() {
                continue;
            }
            let id = self.replicas.len();
            let process = Process {
                machine: Machine::new(cluster.member.clone(), ReplicaId(id as u64), settings()),
                relay: Relay::new(cluster.member.clone()),
                contact: Arc::default(),
                seen_version: 0,
                watched: (0, None),
                calling: false,
                wake_at: None,
                config: (cluster.config_version, cluster.config.clone()),
                config_as_of: Instant::default(),
                config_read_began: None,
                leading: false,
                line: None,
                usher: Usher::default(),
                list_began: None,
                watch_tail: None,
            };
            let (usage, skew_millis) = (cluster.usage.clone(), cluster.skew_millis);
            let process = Some(Box::new(process));
            self.replicas.push(Replica {
                cluster: at,
                started: self.now,
                skew_millis,
                frozen_until: 0,
                process,
            });
            self.clusters[at].slots[slot] = Some(id);
            note!(self, "{} starts", self.label(id));
            self.handle(id, Event::Recalled(usage));
            self.send_config(id);
        }
        if !self
            .running_at(at)
            .into_iter()
            .any(|id| self.process(id).leading)
        {
            self.elect(at);
        }
    }

    pub fn kill(&mut self, id: usize) {
        note!(self, "{} is killed", self.label(id));
        self.replicas[id].process = None;
        let at = self.replicas[id].cluster;
        self.clusters[at]
            .slots
            .iter_mut()
            .filter(|slot| **slot == Some(id))
            .for_each(|slot| *slot = None);
        self.disconnect(|link| link.ends.contains(&id));
    }

    pub fn freeze(&mut self, id: usize, span: Time) {
        note!(self, "{} is frozen for {} ms", self.label(id), span / MS);
        self.oracle.frozen += span;
        self.replicas[id].frozen_until = self.replicas[id].frozen_until.max(self.now + span);
    }

    /// Hands the Lease to a replica. The one before may take seconds to find out.
    pub fn elect(&mut self, at: usize) {
        let replicas = self.running_at(at);
        let Some(winner) = self.pick(&replicas) else {
            return;
        };
        note!(self, "{} gets the Lease", self.label(winner));
        for id in replicas {
            let leading = id == winner;
            self.process_mut(id).leading = leading;
            let delay = if leading { MS } else { self.api_delay() };
            self.later(id, delay, move |world| {
                let process = world.process_mut(id);
                if process.leading == leading {
                    if !leading {
                        (process.list_began, process.watch_tail, process.line) = (None, None, None);
                    }
                    world.handle(id, Event::Leading(leading));
                }
            });
        }
    }

    /// Ends the pod watch, as a 410 does. The relist begins after `outage`.
    pub fn break_watch(&mut self, id: usize, outage: Time) {
        self.with_replica(id, move |world| {
            note!(world, "{} loses its watch", world.label(id));
            if world.process(id).list_began.is_some() {
                world.list_pods(id, outage);
            }
        });
    }

    pub fn running(&self) -> Vec<usize> {
        self.clusters
            .iter()
            .flat_map(|cluster| cluster.slots.iter().flatten().copied())
            .collect()
    }

    pub fn running_at(&self, at: usize) -> Vec<usize> {
        self.clusters[at].slots.iter().flatten().copied().collect()
    }

    pub fn process(&self, id: usize) -> &Process {
        self.replicas[id].process.as_ref().unwrap()
    }

    pub(super) fn process_mut(&mut self, id: usize) -> &mut Process {
        self.replicas[id].process.as_mut().unwrap()
    }

    pub(super) fn label(&self, id: usize) -> String {
        format!("{}#{id}", self.clusters[self.replicas[id].cluster].member)
    }

    pub(super) fn clock(&self, id: usize) -> Now {
        let replica = &self.replicas[id];
        let mono = Instant(Duration::from_micros(
            self.now - replica.started + 60 * SECOND,
        ));
        Now {
            mono,
            unix_millis: START_MILLIS + (self.now / MS) as i64 + replica.skew_millis,
        }
    }

    /// Runs `task` inside a process: not at all if it is dead, and only once it thaws if frozen.
    pub(super) fn with_replica(&mut self, id: usize, task: impl FnOnce(&mut World) + 'static) {
        let replica = &self.replicas[id];
        if replica.process.is_some() && replica.frozen_until > self.now {
            self.defer(id, Box::new(task));
        } else if replica.process.is_some() {
            task(self);
        }
    }

    pub(super) fn later(
        &mut self,
        id: usize,
        delay: Time,
        task: impl FnOnce(&mut World) + 'static,
    ) {
        self.after(delay, move |world| world.with_replica(id, task));
    }

    fn defer(&mut self, id: usize, task: super::Task) {
        self.after(self.replicas[id].frozen_until - self.now, move |world| {
            if world.replicas[id].frozen_until >= world.now {
                world.defer(id, task);
            } else if world.replicas[id].process.is_some() {
                task(world);
            }
        });
    }

    pub(super) fn handle(&mut self, id: usize, event: Event) {
        let now = self.clock(id);
        self.process_mut(id).machine.handle(event, now);
        self.poll(id);
    }

    fn poll(&mut self, id: usize) {
        let now = self.clock(id);
        for effect in self.process_mut(id).machine.poll(now) {
            self.perform(id, effect);
        }
        let Some(wake) = self.process(id).machine.wake_at() else {
            return;
        };
        let delay = wake.since(now.mono).as_micros() as Time;
        let at = self.now + delay;
        if self.process(id).wake_at.is_none_or(|set| at < set) {
            self.process_mut(id).wake_at = Some(at);
            self.later(id, delay, move |world| {
                if world
                    .process_mut(id)
                    .wake_at
                    .take_if(|set| *set == at)
                    .is_some()
                {
                    world.poll(id);
                }
            });
        }
    }

    fn perform(&mut self, id: usize, effect: Effect) {
        let (at, config_version) = (self.replicas[id].cluster, self.process(id).config.0);
        match effect {
            Effect::Read => self.read(id),
            Effect::Write { ledger, gated } if gated.is_empty() => {
                self.write(id, ledger, config_version)
            }
            Effect::Write { ledger, gated } => {
                self.write_if_gated(id, ledger, gated, config_version)
            }
            Effect::Answer(ticket, verdict) if ticket.0 >= RELEASES => {
                self.released(id, ticket, verdict)
            }
            Effect::Turn(turn) => {
                self.process_mut(id).usher.turn = turn;
                self.later(id, 1, move |world| world.usher(id));
            }
            Effect::Answer(ticket, verdict) => self.answered(id, ticket, verdict),
            Effect::Publish(news) => {
                self.process_mut(id).relay.publish(&quota_name(), &news);
                self.flush(id);
            }
            Effect::ReadConfig { after } => {
                if self.process(id).config_read_began <= Some(after) {
                    self.read_config(id);
                }
            }
            Effect::ListPods { after } => {
                if self.process(id).list_began <= Some(after) {
                    self.list_pods(id, 1);
                }
            }
            Effect::LookUp { uid, ticket, name } => self.call(id, move |world| {
                let exists = world.clusters[at]
                    .pods
                    .get(&name)
                    .is_some_and(|pod| pod.uid == uid);
                move |world: &mut World| {
                    world.handle(
                        id,
                        Event::LookedUp {
                            uid,
                            ticket,
                            exists,
                        },
                    )
                }
            }),
        }
    }

    /// `serve` runs at the API server, whatever becomes of the caller, and returns the caller's part.
    fn call<R: FnOnce(&mut World) + 'static>(
        &mut self,
        id: usize,
        serve: impl FnOnce(&mut World) -> R + 'static,
    ) {
        let (there, back) = (self.api_delay(), self.api_delay());
        self.after(there, move |world| {
            let reply = serve(world);
            world.later(id, back, reply);
        });
    }

    fn read(&mut self, id: usize) {
        self.process_mut(id).calling = true;
        let at = self.replicas[id].cluster;
        self.call(id, move |world| {
            let failed = world.chance(world.weather.api_failure);
            let cluster = &world.clusters[at];
            let version = (!failed).then_some(cluster.version);
            let event = match cluster.ledger.clone() {
                _ if failed => Event::Failed,
                None => Event::Loaded(Found::Nothing),
                Some(ledger) if cluster.is_copy => Event::Loaded(Found::Copy(ledger)),
                Some(ledger) => Event::Loaded(Found::Ledger(ledger)),
            };
            move |world: &mut World| world.finish_call(id, version, event)
        });
    }

    fn write_if_gated(
        &mut self,
        id: usize,
        ledger: Arc<Ledger>,
        pods: Vec<Entrant>,
        config_version: u64,
    ) {
        self.process_mut(id).calling = true;
        let at = self.replicas[id].cluster;
        self.call(id, move |world| {
            let failed = world.chance(world.weather.api_failure);
            let ungated: Vec<PodUid> = pods
                .into_iter()
                .map(|pod| pod.uid)
                .filter(|uid| !world.is_gated(at, uid))
                .collect();
            move |world: &mut World| match ungated.is_empty() {
                _ if failed => world.finish_call(id, None, Event::Failed),
                true => world.write(id, ledger, config_version),
                false => world.finish_call(id, None, Event::Ungated(ungated)),
            }
        });
    }

    /// `config_version` is what the write was planned under.
    fn write(&mut self, id: usize, ledger: Arc<Ledger>, config_version: u64) {
        let process = self.process_mut(id);
        process.calling = true;
        let expected = process.seen_version;
        let at = self.replicas[id].cluster;
        if self.clusters[at].version == expected {
            self.witness_plan(id, &ledger);
        }
        let swap = move |world: &mut World| {
            let matches = world.clusters[at].exists && world.clusters[at].version == expected;
            if matches {
                note!(
                    world,
                    "{} stores {}",
                    world.label(id),
                    super::trace::describe(&ledger)
                );
                world.witness_write(at, &ledger, config_version);
                world.store(at, Some(ledger), false);
                world.check_cap();
            }
            matches
        };
        if self.chance(self.weather.api_failure) {
            let (lands, gives_up) = (self.between(MS, 1500 * MS), self.between(MS, SECOND));
            if self.chance(0.6) {
                self.after(lands, move |world| _ = swap(world));
            }
            self.later(id, gives_up, move |world| {
                world.finish_call(id, None, Event::Failed)
            });
        } else {
            self.call(id, move |world| {
                let (version, event) = if swap(world) {
                    (Some(expected + 1), Event::Stored)
                } else {
                    (None, Event::Conflict)
                };
                move |world: &mut World| world.finish_call(id, version, event)
            });
        }
    }

    fn finish_call(&mut self, id: usize, version: Option<u64>, event: Event) {
        let process = self.process_mut(id);
        process.calling = false;
        process.seen_version = version.unwrap_or(process.seen_version);
        let now = self.clock(id);
        self.process_mut(id).machine.handle(event, now);
        self.ledger_changed(id, 0, None);
        self.poll(id);
    }

    pub(super) fn ledger_changed(&mut self, id: usize, version: u64, ledger: Option<Arc<Ledger>>) {
        let process = self.process_mut(id);
        if version > process.watched.0 {
            process.watched = (version, ledger);
        }
        if !process.calling && process.watched.0 > process.seen_version {
            let (version, ledger) = std::mem::take(&mut process.watched);
            if ledger.is_some() {
                process.seen_version = version;
            }
            self.handle(id, ledger.map_or(Event::Touched, Event::Watched));
        }
    }

    fn read_config(&mut self, id: usize) {
        let began = self.clock(id).mono + Duration::from_micros(1);
        self.process_mut(id).config_read_began = Some(began);
        let at = self.replicas[id].cluster;
        self.call(id, move |world| {
            let config = (
                world.clusters[at].config_version,
                world.clusters[at].config.clone(),
            );
            move |world: &mut World| world.learn_config(id, config, began)
        });
    }

    /// Each replica's watch shows the cluster's configuration, in its own time.
    pub(super) fn announce_config(&mut self, at: usize) {
        self.clusters[at].config_version += 1;
        self.witness_spec(at);
        for id in self.running_at(at) {
            let config = (
                self.clusters[at].config_version,
                self.clusters[at].config.clone(),
            );
            let delay = self.api_delay();
            self.later(id, delay, move |world| {
                world.learn_config(id, config, Instant::default())
            });
        }
    }

    fn learn_config(&mut self, id: usize, config: (u64, Config), as_of: Instant) {
        let process = self.process_mut(id);
        let scope = process.config.1.scope();
        process.config_as_of = process.config_as_of.max(as_of);
        if config.0 > process.config.0 {
            process.config = config;
        }
        let regroup = process.config.1.scope() != scope && process.list_began.is_some();
        self.send_config(id);
        if regroup {
            self.list_pods(id, 1);
        }
    }

    fn send_config(&mut self, id: usize) {
        let process = self.process(id);
        self.handle(
            id,
            Event::Configured {
                config: process.config.1.clone(),
                as_of: process.config_as_of,
            },
        );
    }

    fn list_pods(&mut self, id: usize, wait: Time) {
        let now = self.clock(id);
        let began = now.mono + Duration::from_micros(wait);
        let process = self.process_mut(id);
        (process.list_began, process.watch_tail) = (Some(began), None);
        process.machine.handle(Event::WatchLost, now);
        let (at, quota) = (
            self.replicas[id].cluster,
            self.process(id).config.1.quota.clone(),
        );
        let delay = wait + self.api_delay();
        self.after(delay, move |world| {
            if world.replicas[id]
                .process
                .as_ref()
                .is_some_and(|process| process.list_began == Some(began))
            {
                let pods = world.clusters[at]
                    .pods
                    .values()
                    .filter(|_| quota.is_some())
                    .cloned()
                    .collect();
                let scope = quota.map(|quota| quota.scope).unwrap_or_default();
                world.process_mut(id).watch_tail = Some(world.now);
                world.show(
                    id,
                    Event::Census(Census {
                        began,
                        regrouped: false,
                        scope,
                        pods,
                    }),
                );
            }
        });
    }

    pub(super) fn show_watchers(&mut self, at: usize, event: Event) {
        for id in self.running_at(at) {
            if self.process(id).config.1.quota.is_some() {
                self.show(id, event.clone());
            }
        }
    }

    /// Queues an event on a replica's pod watch, which lags but keeps its order.
    fn show(&mut self, id: usize, event: Event) {
        let Some(tail) = self.process(id).watch_tail else {
            return;
        };
        let at = (self.now + self.api_delay())
            .max(tail)
            .max(self.replicas[id].frozen_until + MS);
        let process = self.process_mut(id);
        process.watch_tail = Some(at);
        let began = process.list_began;
        self.later(id, at - self.now, move |world| {
            if world.process(id).list_began == began {
                world.handle(id, event);
            }
        });
    }
}
