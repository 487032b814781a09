//! Pods and claims that were seen to go while nothing could be counted.
//!
//! The next census would lack them. One that had only just been allowed would then keep its reservation for
//! the whole reservation time, and one that ran would lose its last seconds. So that census lists them as finished.

use std::collections::{HashMap, HashSet};

use crate::protocol::{Digest, Life, Pod, PodUid, QuotaName, Second};

/// For each quota. Further ones are left to the reservation time.
const MOST: usize = 4096;

/// By quota, and by the scope under which their cost was worked out.
#[derive(Default)]
pub(super) struct Ended(HashMap<QuotaName, (Digest, Vec<Pod>)>);

impl Ended {
    pub fn add(&mut self, scope: Digest, quota: QuotaName, pod: Pod, now: Second) {
        let (costed_under, pods) = self.0.entry(quota).or_default();
        if std::mem::replace(costed_under, scope) != scope {
            pods.clear();
        }
        let life = match pod.life {
            Life::Live => Life::Finished(Some(now)),
            Life::Until(end) => Life::Finished(Some(end.min(now))),
            finished => finished,
        };
        if pods.len() < MOST {
            pods.push(Pod { life, ..pod });
        }
    }

    /// A restore of etcd can bring one back, so those among `listed` are left out.
    pub fn take(&mut self, quota: &QuotaName, scope: Digest, listed: &[Pod]) -> Vec<Pod> {
        let Some((_, mut pods)) = self
            .0
            .remove(quota)
            .filter(|(costed_under, _)| *costed_under == scope)
        else {
            return Vec::new();
        };
        let listed: HashSet<&PodUid> = listed.iter().map(|pod| &pod.uid).collect();
        pods.retain(|pod| !listed.contains(&pod.uid));
        pods
    }
}
