//! Sorts the pods behind our gate into parties: single pods, and groups that go together.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::accountant::index::Index;
use crate::accountant::namespace::Numbered;
use crate::api::Enforcement;
use crate::protocol::{Entrant, Gpus, Life, Party, PodUid, QuotaName, Rank, Second};
use crate::workload::{GpuPod, ObjectName, Rates};

pub(super) struct Waiting {
    pub namespace: Arc<str>,
    /// Its place in the queue: when its oldest pod was created, or 0 to go first.
    pub since: Second,
    /// Oldest first.
    pub members: Vec<Member>,
    /// What each quota that can say no charges each member. The smallest quota comes first, so a
    /// team's pod asks nothing of its department until the team's share is there.
    pub charges: Vec<(QuotaName, Vec<Gpus>)>,
    /// The size of a group that is not complete yet.
    pub lacks_members_of: Option<usize>,
}

#[derive(Clone)]
pub(super) struct Member {
    pub uid: PodUid,
    pub name: Box<str>,
    pub created: Second,
}

impl Waiting {
    pub fn id(&self) -> &PodUid {
        &self.members[0].uid
    }

    pub fn rank(&self) -> Rank {
        Rank::by_age(self.since.saturating_mul(1000))
    }

    pub fn party(&self, costs: &[Gpus]) -> Party {
        let charged = self.members.iter().zip(costs);
        let entrant = |(member, gpus): (&Member, &Gpus)| Entrant {
            uid: member.uid.clone(),
            name: ObjectName::pod(&self.namespace, &member.name).reserved(),
            gpus: *gpus,
        };
        Party {
            rank: self.rank(),
            pods: charged.map(entrant).collect(),
        }
    }
}

/// Oldest first. Pods in `released` have lost their gate, though the watch has not shown it yet.
pub(super) fn gather(index: &Index, released: &mut HashSet<PodUid>) -> Option<Vec<Waiting>> {
    let (mut parties, mut still_shown_gated) = (Vec::new(), HashSet::new());
    for (name, contents, is_enforced) in index.namespaces()? {
        let gated = contents.pods.values().filter(|(pod, _)| pod.gates.ours);
        let (gone, gated): (Vec<&Numbered>, Vec<&Numbered>) =
            gated.partition(|(pod, _)| released.contains(&pod.uid));
        still_shown_gated.extend(gone.into_iter().map(|(pod, _)| pod.uid.clone()));
        if gated.is_empty() {
            continue;
        }
        let spec = |quota: &QuotaName| index.catalog.quotas.get(quota).map(|quota| &quota.spec);
        let mode = |quota: &QuotaName| {
            spec(quota)
                .map(|spec| spec.enforcement)
                .filter(|_| is_enforced)
        };
        let mut quotas: Vec<_> = index
            .quotas_of(name)
            .filter(|(quota, _)| mode(quota).is_some_and(|mode| mode != Enforcement::Warn))
            .collect();
        quotas.sort_by_key(|(quota, _)| spec(quota).and_then(|spec| spec.limit.gpus().ok()));
        let queues = quotas
            .iter()
            .any(|(quota, _)| mode(quota) == Some(Enforcement::Queue));

        let namespace: Arc<str> = name.into();
        let mut add = |pods: &[&Numbered], since: Second, lacks_members_of: Option<usize>| {
            let costs = |rates: &Rates| -> Vec<Gpus> {
                // The removal of a gate that is not the last admits nothing.
                let cost = |pod: &GpuPod| {
                    if pod.gates.others {
                        Gpus::ZERO
                    } else {
                        rates.cost(pod, &index.catalog.nodes)
                    }
                };
                pods.iter().map(|(pod, _)| cost(pod)).collect()
            };
            let charges = quotas
                .iter()
                .map(|(quota, rates)| ((*quota).clone(), costs(rates)));
            let charges = charges
                .filter(|(_, costs)| costs.iter().any(|gpus| gpus.is_positive()))
                .collect();
            let member = |(pod, _): &&Numbered| Member {
                uid: pod.uid.clone(),
                name: pod.name.clone(),
                created: pod.created,
            };
            let members = pods.iter().map(member).collect();
            let waiting = Waiting {
                namespace: namespace.clone(),
                since,
                members,
                charges,
                lacks_members_of,
            };
            parties.push(((since, pods[0].1), waiting));
        };
        let mut groups = HashMap::<&str, Vec<&Numbered>>::new();
        // While another gate stands, ours stays too, so that the pod queues when that one is lifted.
        for numbered in gated
            .into_iter()
            .filter(|(pod, _)| pod.life == Life::Live && !(pod.gates.others && queues))
        {
            match numbered.0.group.as_deref().filter(|_| queues) {
                Some(group) => groups.entry(&group.name).or_default().push(numbered),
                None => add(&[numbered], numbered.0.created, None),
            }
        }
        let mut started = HashMap::<&str, Vec<&GpuPod>>::new();
        let is_charged = |pod: &GpuPod| {
            quotas
                .iter()
                .any(|(_, rates)| rates.cost(pod, &index.catalog.nodes).is_positive())
        };
        let has_started = |pod: &&GpuPod| {
            !groups.is_empty()
                && is_charged(pod)
                && (!pod.gates.any() || released.contains(&pod.uid))
        };
        for pod in contents
            .pods
            .values()
            .map(|(pod, _)| &**pod)
            .filter(has_started)
        {
            pod.group
                .iter()
                .for_each(|group| started.entry(&group.name).or_default().push(pod));
        }
        for (group, mut pods) in groups {
            pods.sort_by_key(|(pod, number)| (pod.created, *number));
            split(
                &pods,
                started.get(group).map_or(&[], Vec::as_slice),
                &mut add,
            );
        }
    }
    *released = still_shown_gated;
    parties.sort_by_key(|(order, _)| *order);
    Some(parties.into_iter().map(|(_, party)| party).collect())
}

/// Cuts a group's waiting pods into parties of its size. Pods that fill a gap in a party that is
/// already under way, as a replacement for a failed one does, wait for no others. They go before
/// all: behind a group that waits for their party's share, they would wait for ever.
fn split(
    pods: &[&Numbered],
    started: &[&GpuPod],
    add: &mut impl FnMut(&[&Numbered], Second, Option<usize>),
) {
    let Some(group) = pods.first().and_then(|(pod, _)| pod.group.as_deref()) else {
        return;
    };
    let belongs = |pod: &&&GpuPod| {
        let same_owner = group.owner.is_some()
            && pod
                .group
                .as_ref()
                .is_some_and(|other| other.owner == group.owner);
        pod.life == Life::Live || (pod.succeeded && same_owner)
    };
    let gap = (group.size - started.iter().filter(belongs).count() % group.size) % group.size;
    let (fillers, rest) = pods.split_at(gap.min(pods.len()));
    if !fillers.is_empty() {
        add(fillers, 0, None);
    }
    for party in rest.chunks(group.size) {
        add(
            party,
            party[0].0.created,
            (party.len() < group.size).then_some(group.size),
        );
    }
}
