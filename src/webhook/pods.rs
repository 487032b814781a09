//! When a pod is admitted: at its creation or, if it has gates, when the last is removed.

use std::time::Duration;

use serde_json::json;

use super::Admitter;
use super::admit::Case;
use super::review::{Answer, Review};
use crate::api::{Enforcement, GpuQuota};
use crate::clock;
use crate::workload::{GATE, Nodes, Pod, Rates};

impl Admitter {
    pub(super) async fn admit_pod(&self, review: &Review<Pod>, allowed: Duration) -> Answer {
        let was_gated = review
            .old_object
            .as_ref()
            .is_some_and(|old| old.gates().any());
        if review.object.gates().any() || !(review.is_create() || was_gated) {
            return Answer::ALLOW;
        }
        let Some(pod) = review.object.gpu_pod() else {
            return Answer::ALLOW;
        };
        self.admit(Case {
            review,
            arrived: clock::now(),
            allowed,
            cost: &|rates, nodes| rates.cost(&pod, nodes),
            flaw: review.object.flaw(),
        })
        .await
    }

    /// Adds our gate if a quota that queues would charge the pod. A pod that gets none is judged
    /// at once, so no failure here can pass a limit.
    pub(super) async fn gate(&self, review: &Review<Pod>, allowed: Duration) -> Answer {
        let pod = &review.object;
        let gates = pod.gates();
        let any_queues = self
            .catalog
            .borrow()
            .quotas
            .values()
            .any(|quota| queues(quota));
        let can_wait =
            review.is_create() && !gates.ours && !pod.names_its_node() && pod.flaw().is_none();
        if !any_queues || !can_wait {
            return Answer::ALLOW;
        }
        let Some(gpu_pod) = pod.gpu_pod() else {
            return Answer::ALLOW;
        };
        let Ok(labels) = self.namespaces.read(&review.namespace, allowed / 2).await else {
            return Answer::ALLOW;
        };
        let cost = |rates: &Rates, nodes: &Nodes| rates.cost(&gpu_pod, nodes);
        let charges = self.charges(&labels, &cost);
        if !charges.iter().any(|charge| queues(&charge.quota)) {
            return Answer::ALLOW;
        }
        if let Some(flaw) = pod.group_flaw() {
            return Answer::forbidden(format!("cannot queue the pod: {flaw}"));
        }
        let gate = json!({"name": GATE});
        Answer::Change(if gates.others {
            json!([{"op": "add", "path": "/spec/schedulingGates/-", "value": gate}])
        } else {
            json!([{"op": "add", "path": "/spec/schedulingGates", "value": [gate]}])
        })
    }
}

fn queues(quota: &GpuQuota) -> bool {
    quota.spec.enforcement == Enforcement::Queue
}
