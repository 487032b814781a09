//! Evicts pods, if the controller has the right to: for another's guarantee or priority, or because
//! their time is up. It all goes through the Eviction API, which keeps grace periods and budgets.

mod budgets;
mod overdue;
mod reclaim;

use std::convert::Infallible;

use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use kube::Api;
use kube::api::PostParams;
use serde_json::json;

use super::index::Holder;
use super::{Accountant, Shift};
use crate::cluster::{CallError, call};
use crate::protocol::{PodUid, QuotaName};
use crate::workload::ObjectName;

/// A pod to evict.
#[derive(Clone)]
struct Target {
    namespace: String,
    name: String,
    uid: PodUid,
}

pub(super) async fn run(shift: &Shift<'_>) -> Infallible {
    if !shift.accountant.may_evict {
        return std::future::pending().await;
    }
    tokio::select! {
        never = reclaim::run(shift) => never,
        never = overdue::run(shift) => never,
    }
}

impl Target {
    /// Returns whether the pod was still there.
    async fn evict(&self, accountant: &Accountant, dry_run: bool) -> Result<bool, CallError> {
        let pods = Api::<Pod>::namespaced(accountant.client.clone(), &self.namespace);
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": self.name},
            "deleteOptions": {"preconditions": {"uid": self.uid.as_str()}},
        });
        let params = PostParams {
            dry_run,
            ..PostParams::default()
        };
        let post = pods
            .create_subresource::<_, serde_json::Value>("eviction", &self.name, &params, &eviction);
        match call(post).await {
            Ok(_) => Ok(true),
            Err(error) if error.has_code(404) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Says on the pod, in the log and in the metrics that it was evicted.
    fn record(&self, accountant: &Accountant, quota: &QuotaName, reason: &'static str, note: &str) {
        tracing::info!(%quota, namespace = self.namespace, pod = self.name, reason, note, "evicted a pod");
        accountant.metrics.count_eviction(reason);
        accountant
            .events
            .record_for(self.reference(), true, reason, note);
    }

    fn reference(&self) -> ObjectReference {
        ObjectName::pod(&self.namespace, &self.name).reference(&self.uid)
    }
}

impl From<&Holder<'_>> for Target {
    fn from(holder: &Holder<'_>) -> Self {
        Self {
            namespace: holder.namespace.to_owned(),
            name: holder.pod.name.to_string(),
            uid: holder.pod.uid.clone(),
        }
    }
}
