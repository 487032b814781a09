//! Pods behind the gate, and the accountant's part in letting them go.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpupact::protocol::*;

use super::{CREATE_DEADLINE, Fate, MS, Time, World, note};

/// Tickets from here on are of releases. Those below are places in `creates`.
pub(super) const RELEASES: u64 = 1 << 40;

#[derive(Default)]
pub struct Usher {
    pub turn: Turn,
    /// The parties being let go, and until when they are left alone.
    leaving: BTreeMap<PodUid, Time>,
    asked: BTreeMap<Ticket, Party>,
}

impl World {
    /// Creates gated pods that go together, and returns their names.
    pub fn enqueue(&mut self, at: usize, sizes: &[Gpus]) -> Vec<PodName> {
        let entrant = |(place, gpus): (usize, &Gpus)| {
            let name = format!("q{}-{}-{place}", self.now, self.clusters[at].gated.len());
            Entrant {
                uid: name.as_str().into(),
                name: name.as_str().into(),
                gpus: *gpus,
            }
        };
        let party = Party {
            rank: Rank::by_age(self.second() * 1000),
            pods: sizes.iter().enumerate().map(entrant).collect(),
        };
        note!(self, "{} queues {party:?}", self.clusters[at].member);
        let names = party.pods.iter().map(|pod| pod.name.clone()).collect();
        self.clusters[at].gated.push(party);
        self.show_line(at);
        names
    }

    /// Takes a pod out of the queue, and returns whether it was there.
    pub fn dequeue(&mut self, at: usize, uid: &PodUid) -> bool {
        let was_gated = self.is_gated(at, uid);
        self.clusters[at].gated.retain_mut(|party| {
            party.pods.retain(|pod| pod.uid != *uid);
            !party.pods.is_empty()
        });
        self.show_line(at);
        was_gated
    }

    pub fn has_started(&self, at: usize, pods: &[PodName]) -> bool {
        pods.iter()
            .all(|name| self.clusters[at].pods.contains_key(name))
    }

    pub(super) fn show_line(&mut self, at: usize) {
        for id in self.running_at(at) {
            let delay = self.api_delay();
            self.later(id, delay, move |world| world.usher(id));
        }
    }

    /// Tells the machine of the line, and asks it to release those whose turn it is.
    pub(super) fn usher(&mut self, id: usize) {
        let (process, now) = (self.process(id), self.now);
        if !process.leading {
            return;
        }
        let gated = &self.clusters[self.replicas[id].cluster].gated;
        let parties = if process.config.1.quota.is_some() {
            gated.clone()
        } else {
            Vec::new()
        };
        let backlog = Backlog {
            pods: parties.iter().map(|party| party.pods.len() as u32).sum(),
            gpus: parties.iter().map(Party::gpus).sum(),
            since_millis: parties.first().map_or(0, |party| party.rank.since_millis()),
        };
        let line = Arc::new(Line { parties, backlog });
        if self.process_mut(id).line.replace(line.clone()).as_ref() != Some(&line) {
            self.handle(id, Event::Line(line.clone()));
        }
        for party in &line.parties {
            let (first, ticket) = (
                party.id().unwrap().clone(),
                Ticket(RELEASES + self.scheduled),
            );
            let usher = &mut self.process_mut(id).usher;
            usher.leaving.retain(|_, until| *until > now);
            if usher.turn.ready.contains(&first)
                && party
                    .pods
                    .iter()
                    .all(|pod| !usher.leaving.contains_key(&pod.uid))
            {
                usher.leaving.extend(
                    party
                        .pods
                        .iter()
                        .map(|pod| (pod.uid.clone(), now + CREATE_DEADLINE)),
                );
                usher.asked.insert(ticket, party.clone());
                self.later(id, CREATE_DEADLINE, move |world| {
                    if world.process_mut(id).usher.asked.remove(&ticket).is_some() {
                        world.handle(id, Event::Withdraw(ticket));
                    }
                });
                self.handle(
                    id,
                    Event::Release {
                        party: first,
                        ticket,
                    },
                );
            }
        }
    }

    /// The removal of each gate goes through the webhook, at any replica.
    pub(super) fn released(&mut self, id: usize, ticket: Ticket, verdict: Verdict) {
        let Some(party) = self.process_mut(id).usher.asked.remove(&ticket) else {
            return;
        };
        note!(
            self,
            "{} releases {:?}: {verdict:?}",
            self.label(id),
            party.id()
        );
        let at = self.replicas[id].cluster;
        for pod in party.pods {
            if verdict.is_err() {
                self.process_mut(id).usher.leaving.remove(&pod.uid);
                continue;
            }
            let (there, after) = (self.api_delay(), self.between(MS, 20 * MS));
            self.later(id, there, move |world| {
                if world.is_gated(at, &pod.uid) {
                    world.admit(at, pod, Fate::Ungates { after });
                }
            });
        }
    }

    pub(super) fn is_gated(&self, at: usize, uid: &PodUid) -> bool {
        self.clusters[at]
            .gated
            .iter()
            .flat_map(|party| &party.pods)
            .any(|pod| pod.uid == *uid)
    }
}
