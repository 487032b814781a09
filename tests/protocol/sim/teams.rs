//! Teams, and the accountant's evictions for them, as `src/accountant/eviction` makes them.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use gpupact::protocol::queue::Place as TeamPlace;
use gpupact::protocol::teams::*;
use gpupact::protocol::*;

use super::{MS, Place, SECOND, Workload, World, note};

/// The teams of every quota, at every site. A team is known by its number.
#[derive(Default)]
pub struct Teamwork {
    pub rules: Option<Arc<TeamRules>>,
    /// Whose the next pods are.
    pub submitter: Option<Membership>,
    /// An evicted pod finishes and stays, so that its bill can be checked.
    pub keeps_victims: bool,
    pub evictions: Vec<Eviction>,
}

#[derive(Clone, Debug)]
pub struct Eviction {
    pub at: usize,
    pub victim: PodName,
    pub for_pod: PodName,
}

/// What one accountant remembers.
#[derive(Default)]
pub struct Evictor {
    answered: BTreeMap<usize, u64>,
    evicted: BTreeSet<PodUid>,
}

impl Teamwork {
    pub fn place(&self, team: Option<TeamId>) -> Option<TeamPlace> {
        let (rules, team) = (self.rules.as_ref()?, team?);
        Some(TeamPlace {
            team,
            by_priority: true,
            preempts: rules.preemption != Preemption::Never,
        })
    }
}

impl World {
    /// Each team's guarantee and weight. Call it while there are no pods.
    pub fn set_teams(&mut self, terms: &[(i64, u32)], preemption: Preemption) {
        let mut teams = BTreeMap::new();
        for (number, &(guarantee, weight)) in terms.iter().enumerate() {
            let guarantee = Gpus::whole(guarantee);
            teams.insert(TeamId(number as u64), Terms { guarantee, weight });
        }
        let rules = TeamRules {
            teams,
            preemption,
            digest: Digest(0),
            may_evict: true,
        };
        note!(self, "the teams are {rules:?}");
        self.teamwork.rules = (!terms.is_empty()).then(|| Arc::new(rules));
        self.teamwork.submitter = None;
        for id in self.running() {
            self.tell_of_teams(id);
        }
    }

    pub fn submit_as(&mut self, team: u64, priority: i32) {
        let team = TeamId(team);
        self.teamwork.submitter = Some(Membership::new(team, priority));
    }

    pub(super) fn tell_of_teams(&mut self, id: usize) {
        for quota in 0..self.quotas.len() {
            self.handle(id, quota, Event::Teams(self.teamwork.rules.clone()));
        }
    }

    /// The oracle judges the victims at once, by what the replica knows at this moment.
    pub(super) fn meet_reclaim(&mut self, id: usize, quota: usize, reclaim: Reclaim) {
        let Some(shift) = self.shift(id) else { return };
        if shift.evictor.answered.insert(quota, reclaim.serial) == Some(reclaim.serial) {
            return;
        }
        let mut units = BTreeMap::<String, Vec<Rc<Workload>>>::new();
        for it in shift.pods.values() {
            let holds = !it.is_gated && it.pod.life == Life::Live && it.namespace.is_under(quota);
            if holds && it.pod.membership.is_some() && !shift.evictor.evicted.contains(&it.pod.uid)
            {
                let name = it
                    .group
                    .as_ref()
                    .map_or(it.pod.uid.to_string(), |group| group.name.clone());
                units.entry(name).or_default().push(it.clone());
            }
        }
        let units: Vec<_> = units.into_values().collect();
        let victims: Vec<Victim> = units.iter().map(|unit| victim(unit)).collect();
        let mut picked = Vec::new();
        for place in pick_victims(&reclaim, &victims, Budgets::new()) {
            picked.extend(units[place].iter().cloned());
        }
        shift
            .evictor
            .evicted
            .extend(picked.iter().map(|it| it.pod.uid.clone()));
        let entries: Vec<PodUid> = picked.iter().map(|it| it.pod.uid.clone()).collect();
        note!(
            self,
            "{} answers {reclaim:?} with {entries:?}",
            self.label(id)
        );
        self.check_victims(id, quota, &reclaim, units.concat(), &picked);

        let bid = reclaim.bid;
        let evicting = Evicting {
            reclaim: reclaim.clone(),
            entries,
            losers: picked.iter().filter_map(|it| it.team()).collect(),
        };
        self.later(id, 1, move |world| {
            world.handle(id, quota, Event::Evicting(evicting.into()))
        });
        let time_to_be_heard = TIME_TO_BE_HEARD.as_micros() as u64;
        self.later(id, time_to_be_heard, move |world| {
            let is_off = !world.keeper(id, quota).turn.cleared_to_evict.contains(&bid);
            let is_refused = world.chance(world.weather.api_failure);
            let Some(shift) = world.shift(id).filter(|_| !picked.is_empty()) else {
                return;
            };
            if is_off || is_refused {
                let entries: Vec<PodUid> = picked.iter().map(|it| it.pod.uid.clone()).collect();
                shift.evictor.evicted.retain(|uid| !entries.contains(uid));
                note!(world, "{} calls off {entries:?}", world.label(id));
                return world.handle(id, quota, Event::NotEvicted { bid, entries });
            }
            for workload in &picked {
                world.evict(world.replicas[id].cluster, workload, reclaim.pod.clone());
            }
        });
    }

    /// Its owner may make another at once.
    fn evict(&mut self, at: usize, workload: &Rc<Workload>, for_pod: PodName) {
        let victim = workload.name.clone();
        let is_there = move |world: &World, workload: &Workload| {
            let stored = world.clusters[at].pods.get(&workload.name);
            stored.is_some_and(|it| it.pod.uid == workload.pod.uid && it.pod.life == Life::Live)
        };
        if !is_there(self, workload) {
            return;
        }
        self.teamwork.evictions.push(Eviction {
            at,
            victim,
            for_pod,
        });
        let (workload, grace) = (workload.clone(), self.between(MS, SECOND));
        self.after(grace, move |world| {
            if !is_there(world, &workload) {
                return;
            }
            if world.teamwork.keeps_victims {
                world.finish_pod(at, &workload.name);
            } else {
                world.delete_pod(at, &workload.name);
            }
            if workload.group.is_none() && world.teamwork.submitter.is_some() && world.chance(0.5) {
                let submitter =
                    std::mem::replace(&mut world.teamwork.submitter, workload.pod.membership);
                let namespace = workload.namespace;
                world.enqueue(Place { at, namespace }, &[workload.pod.gpus]);
                world.teamwork.submitter = submitter;
            }
        });
    }
}

fn victim(unit: &[Rc<Workload>]) -> Victim {
    Victim {
        membership: unit
            .iter()
            .filter_map(|it| it.pod.membership)
            .max()
            .unwrap(),
        created: unit[0].created,
        arrival: unit[0].serial,
        gpus: unit.iter().map(|it| it.pod.gpus).sum(),
        disruptions: Budgets::new(),
    }
}
