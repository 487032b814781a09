//! The status of a `GpuQuota`.

use std::collections::BTreeSet;

use kube::Api;

use super::{Reconciler, conditions};
use crate::api::{GpuQuota, GpuQuotaStatus};
use crate::cluster::{CallError, set_status};
use crate::ledger::Handle;
use crate::view;

impl Reconciler {
    pub(super) async fn report_quota(&self, quota: &GpuQuota, handle: &Handle) -> Result<(), CallError> {
        let snapshot = handle.snapshot();
        let Some(report) = view::quota_report(snapshot.as_ref(), handle.problem().as_deref()) else { return Ok(()) };
        let findings = [("Ready", &report.ready), ("LimitInEffect", &report.limit_in_effect)];
        let waiting: BTreeSet<_> = findings
            .iter()
            .filter_map(|(_, finding)| finding.as_ref().err())
            .flat_map(|found| &found.waiting_for)
            .collect();
        let charter = snapshot.as_ref().and_then(|snapshot| snapshot.table.charter());
        let before = quota.status.clone().unwrap_or_default();
        let status = GpuQuotaStatus {
            effective_limit: charter.map(|charter| charter.limit.to_string()),
            home: charter.map(|charter| charter.id.holder.site().to_string()),
            waiting_for: waiting.into_iter().map(ToString::to_string).collect(),
            observed_generation: quota.metadata.generation,
            conditions: conditions(&findings, quota.metadata.generation, &before.conditions),
        };
        if status != before {
            set_status(&Api::<GpuQuota>::all(self.client.clone()), handle.name.as_str(), &status).await?;
            self.announce(quota, &status.conditions, &before.conditions);
        }
        Ok(())
    }
}
