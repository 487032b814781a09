//! The status of a `GpuQuota`.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use kube::Api;

use super::{Reconciler, conditions};
use crate::api::{GpuQuota, GpuQuotaStatus};
use crate::cluster::{CallError, call, set_status};
use crate::ledger::Handle;
use crate::view;
use crate::workload::{CONFIGURATION, Interception};

const INTERCEPTION_INTERVAL: Duration = Duration::from_secs(5);

impl Reconciler {
    /// Keeps `interception` current. RBAC lets us read our own configuration, but not watch them all.
    pub(super) async fn follow_interception(&self) -> Infallible {
        loop {
            tokio::time::sleep(INTERCEPTION_INTERVAL).await;
            self.read_interception().await;
        }
    }

    /// Returns whether it could be read.
    pub(super) async fn read_interception(&self) -> bool {
        let read = call(Api::<ValidatingWebhookConfiguration>::all(self.client.clone()).get_opt(CONFIGURATION)).await;
        let Ok(configuration) =
            read.inspect_err(|error| tracing::warn!(%error, "cannot read the webhook configuration"))
        else {
            return false;
        };
        let interception = configuration.as_ref().map(Interception::of);
        if self.interception.send_replace(interception.clone()) != interception {
            self.ledgers.all().iter().for_each(|handle| self.ledgers.mark_changed(&handle.name));
        }
        true
    }

    pub(super) async fn report_quota(&self, quota: &GpuQuota, handle: &Handle) -> Result<(), CallError> {
        let snapshot = handle.snapshot();
        let Some(report) = view::quota_report(snapshot.as_ref(), handle.problem().as_deref()) else { return Ok(()) };
        let enforced = view::enforced(&quota.spec, self.interception.borrow().as_ref());
        let budget = handle.budget().map(|(used, budget)| view::within_budget(used, budget));
        let mut findings =
            vec![("Ready", &report.ready), ("LimitInEffect", &report.limit_in_effect), ("Enforced", &enforced)];
        findings.extend(budget.as_ref().map(|budget| ("WithinBudget", budget)));
        let waiting: BTreeSet<_> = findings
            .iter()
            .filter_map(|(_, finding)| finding.as_ref().err())
            .flat_map(|found| &found.waiting_for)
            .collect();
        let charter = snapshot.as_ref().and_then(|snapshot| snapshot.table.charter());
        let before = quota.status.clone().unwrap_or_default();
        let status = GpuQuotaStatus {
            effective_limit: charter.map(|charter| charter.limit.to_string()),
            site: Some(self.ledgers.member.site.to_string()),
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
