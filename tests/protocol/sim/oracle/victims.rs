//! No pod is evicted from a team within its guarantee, as its site knew it, and none needlessly.

use std::collections::BTreeMap;
use std::rc::Rc;

use gpupact::protocol::teams::{Reclaim, TeamId};
use gpupact::protocol::*;

use crate::sim::{Workload, World};

impl World {
    /// `running` are all the pods that the accountant could have picked.
    pub(in crate::sim) fn check_victims(
        &self,
        id: usize,
        quota: usize,
        reclaim: &Reclaim,
        running: Vec<Rc<Workload>>,
        picked: &[Rc<Workload>],
    ) {
        let Some(rules) = &self.teamwork.rules else {
            return;
        };
        let team_of = |it: &Workload| it.pod.membership.unwrap().team;
        let mut lost = BTreeMap::<TeamId, Gpus>::new();
        for victim in picked {
            *lost.entry(team_of(victim)).or_default() += victim.pod.gpus;
            let rest: Gpus = (picked.iter())
                .filter(|it| {
                    it.pod.uid != victim.pod.uid && (it.group.is_none() || it.group != victim.group)
                })
                .map(|it| it.pod.gpus)
                .sum();
            assert!(rest < reclaim.gpus, "{} is evicted needlessly", victim.name);
        }
        lost.remove(&reclaim.team);

        let snapshot = self.keeper(id, quota).machine.snapshot();
        for (team, lost) in lost {
            let staying = |row: &Row| {
                let entry = row.teams.as_ref().and_then(|it| it.entries.get(&team));
                entry.map_or(Gpus::ZERO, |entry| entry.staying())
            };
            // Its own count may be ahead of its stored row, or its watch behind it.
            let watched = running.iter().filter(|it| team_of(it) == team);
            let mut here: Gpus = watched.map(|it| it.pod.gpus).sum();
            let mut known = Gpus::ZERO;
            for row in snapshot.table.current() {
                if row.key.member == snapshot.member {
                    here = staying(row).max(here + row.account.reserved());
                } else if snapshot.reaches(&row.key.member) {
                    known += staying(row);
                }
            }
            assert!(
                known + here - lost >= rules.teams[&team].guarantee,
                "{} takes {team:?} below its guarantee: it loses {lost} of {}",
                self.label(id),
                known + here
            );
        }
    }
}
