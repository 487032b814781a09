//! Which of this site's pods to evict for a reclaim.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::reclaim::Reclaim;
use super::rules::Membership;
use crate::protocol::{Gpus, Second};

/// A pod, or a group that goes as a whole. None of it is being deleted yet.
#[derive(Clone, Debug)]
pub struct Victim {
    /// With the highest priority of its pods.
    pub membership: Membership,
    /// That of its oldest.
    pub created: Second,
    /// Decides between those of one second.
    pub arrival: u64,
    pub gpus: Gpus,
    /// How much it would take of each disruption budget.
    pub disruptions: Budgets,
}

/// Numbers of pods, by a number that the caller gives each budget.
pub type Budgets = BTreeMap<usize, usize>;

/// Returns their places among `candidates`, or none unless they free all that is needed.
///
/// It takes from whichever team is then furthest above its guarantee, the lowest priority and the
/// youngest first. Then it gives back, the last first, any that the others make needless.
pub fn pick_victims(reclaim: &Reclaim, candidates: &[Victim], mut allowed: Budgets) -> Vec<usize> {
    let mut untried: Vec<usize> = (0..candidates.len()).collect();
    untried.sort_by_key(|&place| {
        let victim = &candidates[place];
        (
            victim.membership.priority,
            Reverse((victim.created, victim.arrival)),
        )
    });
    let mut surpluses = reclaim.from.clone();
    let mut picked = Vec::new();
    let mut freed = Gpus::ZERO;
    while freed < reclaim.gpus {
        surpluses.sort_by_key(|surplus| surplus.excess());
        let Some(surplus) = surpluses.last_mut() else {
            return Vec::new();
        };
        let may_go = |&place: &usize| {
            let Victim {
                membership,
                gpus,
                disruptions,
                ..
            } = &candidates[place];
            membership.team == surplus.team
                && *gpus <= surplus.gpus
                && surplus
                    .below_priority
                    .is_none_or(|bound| membership.priority < bound)
                && (disruptions.iter()).all(|(budget, pods)| allowed.get(budget) >= Some(pods))
        };
        let Some(next) = untried.iter().position(may_go) else {
            surpluses.pop();
            continue;
        };
        let place = untried.remove(next);
        let victim = &candidates[place];
        surplus.gpus -= victim.gpus;
        freed += victim.gpus;
        for (budget, pods) in &victim.disruptions {
            *allowed.entry(*budget).or_default() -= pods;
        }
        picked.push(place);
    }
    for at in (0..picked.len()).rev() {
        let gpus = candidates[picked[at]].gpus;
        if freed - gpus >= reclaim.gpus {
            freed -= gpus;
            picked.remove(at);
        }
    }
    picked
}
