//! Sorts the pods behind our gate into parties: single pods, and groups that go together.

use std::collections::{BTreeMap, BTreeSet};

use crate::protocol::{Entrant, Gpus, Life, Party, PodName, PodUid, QuotaName, Rank, Second};

/// One namespace, as far as it concerns the queue.
#[derive(Clone, Debug)]
pub struct Namespace {
    pub quotas: Vec<Enforcer>,
    /// Those that have our gate or are in a group. Any others are ignored.
    pub pods: Vec<Candidate>,
}

/// A quota that can refuse a namespace's pods.
#[derive(Clone, Debug)]
pub struct Enforcer {
    pub name: QuotaName,
    pub limit: Gpus,
    /// False for one that has since been changed to `Deny`.
    pub queues: bool,
}

#[derive(Clone, Debug)]
pub struct Candidate {
    pub uid: PodUid,
    pub name: PodName,
    pub created: Second,
    /// Rises in the order in which the site first saw its pods. It decides between equal ranks.
    pub arrival: u64,
    pub life: Life,
    pub succeeded: bool,
    pub gates: Gates,
    pub group: Option<Box<Group>>,
    /// What each of the namespace's quotas charges for it, in their order.
    pub costs: Vec<Gpus>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gates {
    pub ours: bool,
    pub others: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub name: String,
    /// At least 1.
    pub size: usize,
    /// The Job, or whatever else made the pod.
    pub owner: Option<PodUid>,
}

/// A party, with what it asks of all of its quotas.
#[derive(Clone, Debug)]
pub struct Waiting {
    pub rank: Rank,
    /// Oldest first, and never empty.
    pub pods: Vec<Candidate>,
    /// The smallest quota comes first, so a team's pod asks nothing of its department until the
    /// team's share is there.
    pub charges: Vec<Charge>,
    /// The size of its group, while too few of that group's pods wait.
    pub incomplete_of: Option<usize>,
}

/// What one quota charges a party.
#[derive(Clone, Debug)]
pub struct Charge {
    pub quota: QuotaName,
    pub gpus: Gpus,
    /// The quota's place in each pod's `costs`.
    column: usize,
}

impl Gates {
    pub fn any(self) -> bool {
        self.ours || self.others
    }
}

impl Waiting {
    pub fn id(&self) -> &PodUid {
        &self.pods[0].uid
    }

    /// The party as one quota's machine sees it.
    pub(super) fn party(&self, charge: &Charge) -> Party {
        let entrant = |pod: &Candidate| Entrant {
            uid: pod.uid.clone(),
            name: pod.name.clone(),
            gpus: pod.costs[charge.column],
        };
        Party {
            rank: self.rank,
            pods: self.pods.iter().map(entrant).collect(),
        }
    }

    fn new(pods: Vec<Candidate>, quotas: &[Enforcer]) -> Self {
        let mut charges = Vec::new();
        for (column, quota) in quotas.iter().enumerate() {
            let gpus: Gpus = pods.iter().map(|pod| pod.costs[column]).sum();
            if gpus.is_positive() {
                charges.push(Charge {
                    quota: quota.name.clone(),
                    gpus,
                    column,
                });
            }
        }
        charges.sort_by_key(|charge| quotas[charge.column].limit);
        Self {
            rank: Rank::by_age(pods[0].created.saturating_mul(1000)),
            pods,
            charges,
            incomplete_of: None,
        }
    }
}

/// The site's parties, in the order in which they go. Pods in `released` have lost our gate, though
/// the watch has not shown it yet.
pub(super) fn gather(namespaces: Vec<Namespace>, released: &BTreeSet<PodUid>) -> Vec<Waiting> {
    let mut parties = Vec::new();
    for Namespace { quotas, pods } in namespaces {
        let queues = quotas.iter().any(|quota| quota.queues);
        let mut groups = BTreeMap::<String, GroupPods>::new();
        for mut pod in pods {
            let group = pod.group.as_ref().map(|group| group.name.clone());
            if !pod.gates.any() || released.contains(&pod.uid) {
                if let Some(group) = group
                    && pod.costs.iter().any(|cost| cost.is_positive())
                {
                    groups.entry(group).or_default().started.push(pod);
                }
                continue;
            }
            if !pod.gates.ours || pod.life != Life::Live {
                continue;
            }
            if pod.gates.others {
                // Our gate stays as long as the other, so that the pod queues when that is lifted.
                if queues {
                    continue;
                }
                // The removal of a gate that is not the last admits nothing.
                pod.costs.fill(Gpus::ZERO);
            }
            match group {
                Some(group) if queues => groups.entry(group).or_default().waiting.push(pod),
                _ => parties.push(Waiting::new(vec![pod], &quotas)),
            }
        }
        for group in groups.into_values() {
            group.split(&quotas, &mut parties);
        }
    }
    parties.sort_by_key(|party| (party.rank, party.pods[0].arrival));
    parties
}

/// The pods of one namespace that carry one group's label.
#[derive(Default)]
struct GroupPods {
    waiting: Vec<Candidate>,
    started: Vec<Candidate>,
}

impl GroupPods {
    /// Cuts the waiting pods into parties of the group's size.
    ///
    /// If three pods of a group of four run and the fourth has failed, its replacement must not wait
    /// for three more. It fills the gap, as a party of its own. And it goes before all others: the
    /// three cannot end without it, so behind a party that waits for their share it would wait for
    /// ever.
    fn split(mut self, quotas: &[Enforcer], parties: &mut Vec<Waiting>) {
        self.waiting.sort_by_key(|pod| (pod.created, pod.arrival));
        let Some(group) = self.waiting.first().and_then(|pod| pod.group.clone()) else {
            return;
        };
        let under_way = self.started.iter().filter(|pod| has_place(pod, &group));
        let gap = (group.size - under_way.count() % group.size) % group.size;

        let mut waiting = self.waiting.into_iter();
        if gap > 0 {
            parties.push(Waiting {
                rank: Rank::FIRST,
                ..Waiting::new(waiting.by_ref().take(gap).collect(), quotas)
            });
        }
        while waiting.len() > 0 {
            let mut party = Waiting::new(waiting.by_ref().take(group.size).collect(), quotas);
            if party.pods.len() < group.size {
                party.incomplete_of = Some(group.size);
            }
            parties.push(party);
        }
    }
}

/// Whether a pod that has started needs no replacement. One that succeeded for another owner is of
/// an earlier run under the same label.
fn has_place(pod: &Candidate, group: &Group) -> bool {
    let owner = pod.group.as_ref().and_then(|its| its.owner.as_ref());
    pod.life == Life::Live || (pod.succeeded && owner.is_some() && owner == group.owner.as_ref())
}
