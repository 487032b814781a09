//! The verdict on one pod: it must pass every quota that selects it, in name order.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, ResourceExt};

use super::review::{Answer, Review};
use crate::api::{Enforcement, GpuQuota};
use crate::clock;
use crate::cluster::{self, CallError, Events};
use crate::ledger::{Ledgers, Refused};
use crate::metrics::Metrics;
use crate::protocol::{QuotaName, Request, Ticket};
use crate::view::{self, Explanation};

/// Kept back from the API server's deadline, so that a refusal reaches it in time.
const MARGIN: Duration = Duration::from_millis(500);
/// How long the ledger's write may take once the wait for share is over.
const WRITE_TIME: Duration = Duration::from_secs(3);

pub struct Admitter {
    pub client: Client,
    pub ledgers: Arc<Ledgers>,
    pub events: Events,
    pub metrics: Arc<Metrics>,
}

impl Admitter {
    pub(super) async fn admit(&self, review: &Review, allowed: Duration) -> Answer {
        let arrived = clock::now();
        let gpus = review.pod.gpus();
        if review.operation != "CREATE" || !gpus.is_positive() {
            return Answer::Allow { warnings: Vec::new() };
        }
        let allowed = allowed.saturating_sub(MARGIN);
        let borrow = self.ledgers.settings.borrow_timeout.min(allowed * 3 / 4);
        let give_up = arrived.mono + allowed.min(borrow + WRITE_TIME);
        let (namespace, metadata) = (&review.namespace, &review.pod.metadata);

        let (quotas, taken) = tokio::join!(self.quotas_of(namespace, allowed / 2), self.is_taken(review, allowed / 4));
        let quotas = match quotas {
            Ok(quotas) => quotas,
            Err(error) => {
                let message = format!("cannot tell which GPU quotas apply to namespace {namespace}: {error}");
                return Answer::Refuse { code: 503, reason: "ServiceUnavailable", message };
            }
        };
        if taken && !quotas.is_empty() {
            return Answer::Refuse {
                code: 409,
                reason: "AlreadyExists",
                message: format!("pods {:?} already exists", metadata.name),
            };
        }

        let request = Request {
            ticket: Ticket(rand::random()),
            uid: metadata.uid.as_str().into(),
            name: format!("{namespace}/{}", metadata.name).as_str().into(),
            gpus,
            since_millis: arrived.unix_millis,
            deadline: arrived.mono + borrow,
        };
        let (mut reservations, mut verdicts) = (Vec::new(), Vec::new());
        for (name, quota) in &quotas {
            let ledger = self.ledgers.get(name);
            let verdict = if review.dry_run {
                ledger.judge(gpus)
            } else {
                ledger.admit(request.clone(), give_up).await.map(|reserved| reservations.push(reserved))
            };
            let explanation = verdict.err().map(|refused| match refused {
                Refused::Judged(refusal, snapshot) => view::explain(name, gpus, refusal, &snapshot, clock::mono()),
                Refused::Unavailable(problem) => view::explain_unavailable(name, gpus, &problem),
            });
            match explanation {
                // Returning drops the reservations made so far, which gives their share back.
                Some(explanation) if quota.spec.enforcement == Enforcement::Deny => {
                    self.record(review, &request, name, quota, Some(&explanation));
                    return Answer::Refuse { code: 403, reason: "Forbidden", message: explanation.message };
                }
                _ => verdicts.push(explanation),
            }
        }
        reservations.into_iter().for_each(|reserved| reserved.keep());
        for ((name, quota), explanation) in quotas.iter().zip(&verdicts) {
            self.record(review, &request, name, quota, explanation.as_ref());
        }
        let warning =
            |explanation: Explanation| format!("{} The pod was let in, as the quota only warns.", explanation.message);
        Answer::Allow { warnings: verdicts.into_iter().flatten().map(warning).collect() }
    }

    /// By a live read: a watch may lag behind a namespace that was labelled a moment ago.
    async fn quotas_of(&self, namespace: &str, limit: Duration) -> Result<Vec<(QuotaName, Arc<GpuQuota>)>, CallError> {
        if self.ledgers.catalog.borrow().quotas.is_empty() {
            return Ok(Vec::new());
        }
        let namespaces = Api::<Namespace>::all(self.client.clone());
        let namespace = cluster::call_within(limit, namespaces.get_metadata(namespace)).await?;
        let catalog = self.ledgers.configure();
        Ok(catalog.selecting(namespace.labels()).map(|(name, quota)| (name.clone(), quota.clone())).collect())
    }

    /// A create under a taken name is bound to fail, and would hold share for the whole reservation
    /// time. A generated name is all but never taken, and is not worth the read.
    async fn is_taken(&self, review: &Review, limit: Duration) -> bool {
        let metadata = &review.pod.metadata;
        let generated = !metadata.generate_name.is_empty() && metadata.name.starts_with(&metadata.generate_name);
        !generated
            && matches!(cluster::pod_uid(&self.client, &review.namespace, &metadata.name, limit).await, Ok(Some(_)))
    }

    fn record(
        &self,
        review: &Review,
        request: &Request,
        name: &QuotaName,
        quota: &GpuQuota,
        refusal: Option<&Explanation>,
    ) {
        if review.dry_run {
            return;
        }
        let (pod, gpus) = (&request.name, request.gpus);
        let Some(Explanation { cause, message }) = refusal else {
            tracing::debug!(quota = %name, %pod, %gpus, "allowed a pod");
            return self.metrics.count_verdict(name.as_str(), "allowed", "");
        };
        let (verdict, cause) =
            (if quota.spec.enforcement == Enforcement::Deny { "refused" } else { "warned" }, format!("{cause:?}"));
        tracing::info!(quota = %name, %pod, %gpus, verdict, cause, "a pod did not fit");
        self.metrics.count_verdict(name.as_str(), verdict, &cause);
        self.events.record(quota, true, &cause, &format!("Pod {pod} was {verdict}: {message}"));
    }
}
