//! When a pod is admitted: at its creation or, if it has gates, when the last is removed.

use std::time::Duration;

use serde_json::json;

use super::Admitter;
use super::review::{Answer, Review};
use crate::api::Enforcement;
use crate::workload::{GATE, Nodes, Pod, Rates};

impl Admitter {
    pub(super) async fn admit_pod(&self, review: &Review<Pod>, allowed: Duration) -> Answer {
        let was_gated = review
            .old_object
            .as_ref()
            .is_some_and(|old| old.gates().any());
        let enters = (review.operation == "CREATE" || was_gated) && !review.object.gates().any();
        let Some(pod) = review.object.gpu_pod().filter(|_| enters) else {
            return Answer::ALLOW;
        };
        self.admit(
            review,
            &|rates, nodes| rates.cost(&pod, nodes),
            review.object.flaw(),
            allowed,
        )
        .await
    }

    /// Adds our gate if a quota that queues would charge the pod. A pod that gets none is judged
    /// at once, so no failure here can pass a limit.
    pub(super) async fn gate(&self, review: &Review<Pod>, allowed: Duration) -> Answer {
        let (pod, gates) = (&review.object, review.object.gates());
        let queues = |enforcement: Enforcement| enforcement == Enforcement::Queue;
        let any_queues = self
            .catalog
            .borrow()
            .quotas
            .values()
            .any(|quota| queues(quota.spec.enforcement));
        let can_wait = review.operation == "CREATE"
            && !gates.ours
            && !pod.names_its_node()
            && pod.flaw().is_none();
        let Some(gpu_pod) = (any_queues && can_wait).then(|| pod.gpu_pod()).flatten() else {
            return Answer::ALLOW;
        };
        let Ok(labels) = self.namespaces.read(&review.namespace, allowed / 2).await else {
            return Answer::ALLOW;
        };
        let charges = self.charges(&labels, &|rates: &Rates, nodes: &Nodes| {
            rates.cost(&gpu_pod, nodes)
        });
        if !charges
            .iter()
            .any(|charge| queues(charge.quota.spec.enforcement))
        {
            return Answer::ALLOW;
        }
        let (path, gate) = ("/spec/schedulingGates", json!({"name": GATE}));
        match pod.group_flaw() {
            Some(flaw) => Answer::forbidden(format!("cannot queue the pod: {flaw}")),
            None if gates.others => {
                Answer::Change(json!([{"op": "add", "path": format!("{path}/-"), "value": gate}]))
            }
            None => Answer::Change(json!([{"op": "add", "path": path, "value": [gate]}])),
        }
    }
}
