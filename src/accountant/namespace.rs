//! The pods and claims of one namespace, and what they come to at a quota's rates.

use std::collections::HashMap;

use crate::protocol::{Gpus, Life, Pod, PodUid, Second};
use crate::workload::{DeviceClaim, GpuPod, Nodes, Rates};

/// The scheduler makes a claim for a pod's extended resources, and then names it in the pod's status,
/// which no user can write. A claim that says it is such a one has this long to be named. Until
/// then, one that a user made is held by its reservation.
const TIME_TO_BE_NAMED: Second = 15;
const MAX_PREPAID: Gpus = Gpus::from_milli(i64::MAX);

/// A pod, and a number that rises in the order in which pods were first seen. It is boxed, as a
/// table has many empty places.
pub(super) type Numbered = (Box<GpuPod>, u64);

#[derive(Default)]
pub(super) struct Contents {
    pub pods: HashMap<PodUid, Numbered>,
    claims: HashMap<PodUid, DeviceClaim>,
    /// By the pod that they name as their owner: the claims that say they stand for it.
    extended: HashMap<PodUid, Vec<StandIn>>,
}

struct StandIn {
    claim: PodUid,
    /// It is believed until then, though the pod has not named it.
    doubted_until: Option<Second>,
    /// The pod as last seen, if it named the claim. The claim outlives it by a moment.
    named_by: Option<Box<GpuPod>>,
}

impl Contents {
    pub fn is_empty(&self) -> bool {
        self.pods.is_empty() && self.claims.is_empty()
    }

    pub fn claim_uids(&self) -> impl Iterator<Item = &PodUid> {
        self.claims.keys()
    }

    /// The UID, kind and name of each object that could not be read.
    pub fn unreadable(&self) -> impl Iterator<Item = (&PodUid, &'static str, &str)> {
        let pods = self
            .pods
            .values()
            .filter(|(pod, _)| pod.unreadable)
            .map(|(pod, _)| (&pod.uid, "Pod", &*pod.name));
        let claims = self.claims.values().filter(|claim| claim.unreadable);
        pods.chain(claims.map(|claim| (&claim.uid, "ResourceClaim", claim.name.as_str())))
    }

    /// `pod` is absent if nothing in it could be charged any more.
    pub fn put_pod(&mut self, uid: &PodUid, pod: Option<Box<GpuPod>>, number: u64) {
        let before = self.pods.remove(uid);
        let number = before.as_ref().map_or(number, |(_, number)| *number);
        // An annotation can be edited, but a pod that was admitted keeps the GPU that it was given.
        let admitted = before
            .map(|(pod, _)| pod)
            .filter(|pod| !pod.gates.any() && pod.fraction.is_positive());
        let fraction = admitted.as_ref().map_or(Gpus::ZERO, |pod| pod.fraction);
        if let Some(mut pod) = pod.or(admitted) {
            pod.fraction = pod.fraction.max(fraction);
            self.pods.insert(uid.clone(), (pod, number));
            self.match_up(uid);
        }
    }

    pub fn put_claim(&mut self, mut claim: DeviceClaim, now: Second) {
        let before = self.claims.get(&claim.uid);
        claim.date_allocation(before, now);
        // The owner and the annotation are taken as first seen: adding them later gains nothing.
        let owner = claim
            .owner
            .clone()
            .filter(|_| claim.says_extended && before.is_none());
        let (uid, deadline) = (claim.uid.clone(), claim.created.min(now) + TIME_TO_BE_NAMED);
        self.claims.insert(uid.clone(), claim);
        if let Some((_, pod)) = owner {
            let stand_in = StandIn {
                claim: uid,
                doubted_until: Some(deadline).filter(|at| *at > now),
                named_by: None,
            };
            self.extended.entry(pod.clone()).or_default().push(stand_in);
            self.match_up(&pod);
        }
    }

    pub fn remove_claim(&mut self, uid: &PodUid) {
        self.claims.remove(uid);
        self.extended.retain(|_, stand_ins| {
            stand_ins.retain(|stand_in| stand_in.claim != *uid);
            !stand_ins.is_empty()
        });
    }

    /// The pods of whose claims one has now gone unnamed for too long.
    pub fn overdue(&self, now: Second) -> Vec<PodUid> {
        let is_overdue = |stand_in: &StandIn| stand_in.doubted_until.is_some_and(|at| at <= now);
        self.extended
            .iter()
            .filter(|(_, all)| all.iter().any(is_overdue))
            .map(|(pod, _)| pod.clone())
            .collect()
    }

    pub fn end_doubt(&mut self, pod: &PodUid, now: Second) {
        for stand_in in self.extended.get_mut(pod).into_iter().flatten() {
            stand_in.doubted_until.take_if(|at| *at <= now);
        }
    }

    /// What the protocol counts for the pod or claim with this UID, and for claims that stand for it.
    pub fn entries(&self, uid: &PodUid, rates: &Rates, nodes: &Nodes) -> Vec<Pod> {
        let stand_ins = self
            .extended
            .get(uid)
            .into_iter()
            .flatten()
            .map(|stand_in| &stand_in.claim);
        let claims = stand_ins
            .chain([uid])
            .filter_map(|uid| self.claims.get(uid));
        let pod = self
            .pods
            .get(uid)
            .and_then(|(pod, _)| rates.count(pod, nodes));
        pod.into_iter()
            .chain(claims.flat_map(|claim| self.count_claim(claim, rates, nodes)))
            .collect()
    }

    pub fn all_entries(&self, rates: &Rates, nodes: &Nodes) -> impl Iterator<Item = Pod> {
        let claims = self
            .claims
            .values()
            .flat_map(|claim| self.count_claim(claim, rates, nodes));
        self.pods
            .values()
            .filter_map(|(pod, _)| rates.count(pod, nodes))
            .chain(claims)
    }

    fn count_claim(
        &self,
        claim: &DeviceClaim,
        rates: &Rates,
        nodes: &Nodes,
    ) -> impl Iterator<Item = Pod> + use<> {
        let prepaid = claim.owner.as_ref().and_then(|(_, owner)| {
            let stand_in = self
                .extended
                .get(owner)?
                .iter()
                .find(|stand_in| stand_in.claim == claim.uid)?;
            let pod = self.pods.get(owner).map(|(pod, _)| pod);
            if claim.shared && pod.is_none_or(|pod| matches!(pod.life, Life::Finished(_))) {
                return None;
            }
            // Counting any part of it would end a reservation that may be for the whole.
            let in_doubt =
                stand_in.doubted_until.is_some() && pod.is_some_and(|pod| pod.awaits_claim());
            if in_doubt {
                Some(MAX_PREPAID)
            } else {
                stand_in.named_by.as_ref().map(|pod| rates.cost(pod, nodes))
            }
        });
        rates.count_claim(claim, prepaid.unwrap_or_default(), nodes)
    }

    fn match_up(&mut self, uid: &PodUid) {
        let Some(((pod, _), stand_ins)) = self.pods.get(uid).zip(self.extended.get_mut(uid)) else {
            return;
        };
        for stand_in in stand_ins {
            let name = self
                .claims
                .get(&stand_in.claim)
                .map(|claim| claim.name.as_str());
            stand_in.named_by = (pod.extended_claim.as_deref() == name).then(|| pod.clone());
        }
    }
}
