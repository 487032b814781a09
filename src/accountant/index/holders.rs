//! The pods that hold a quota's share and could be evicted.

use super::Index;
use crate::catalog::Catalog;
use crate::protocol::teams::TeamId;
use crate::protocol::{Gpus, Life, PodUid, QuotaName};
use crate::workload::{BYPASS, GpuPod};

/// A pod that has been admitted, and is not being deleted.
pub(in crate::accountant) struct Holder<'a> {
    pub namespace: &'a str,
    pub pod: &'a GpuPod,
    pub arrival: u64,
    pub team: TeamId,
    /// With its own claims.
    pub gpus: Gpus,
    /// Its UID and theirs.
    pub entries: Vec<PodUid>,
}

impl Index {
    /// The one by which the pods are sorted now, which may be behind the latest.
    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// None while the picture is partial, and none where the webhook is not called.
    pub fn holders(&self, quota: &QuotaName) -> Vec<Holder<'_>> {
        let mut holders = Vec::new();
        if self.began().is_none() {
            return holders;
        }
        let nodes = &self.catalog.nodes;
        for (name, contents) in &self.contents {
            let Some((_, rates)) = self.quotas_of(name).find(|(it, _)| *it == quota) else {
                continue;
            };
            if name == "kube-system" || self.namespaces[name].labels.contains_key(BYPASS) {
                continue;
            }
            let team = self
                .place(name, quota)
                .map(|it| it.team)
                .unwrap_or_default();
            let claims = contents.claims_by_name();
            for seen in contents.pods.values() {
                let pod = &*seen.pod;
                let mut holder = Holder {
                    namespace: name,
                    pod,
                    arrival: seen.arrival,
                    team,
                    gpus: rates.cost(pod, nodes),
                    entries: vec![pod.uid.clone()],
                };
                for name in pod.claims.iter().flat_map(|own| &own.names) {
                    if let Some(claim) = claims.get(&**name).filter(|it| !it.is_gated && !it.shared)
                    {
                        holder.gpus += rates.claim_cost(claim, Gpus::ZERO, nodes);
                        holder.entries.push(claim.uid.clone());
                    }
                }
                if holder.gpus.is_positive() && pod.life == Life::Live && !pod.gates.any() {
                    holders.push(holder);
                }
            }
        }
        holders
    }
}
