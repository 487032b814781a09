//! The verdict on one pod: it must pass every quota that selects it, in name order.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, ResourceExt};

use super::review::{Answer, Review};
use crate::api::{Enforcement, GpuQuota};
use crate::clock;
use crate::cluster::{self, CallError, Events};
use crate::ledger::{Ledgers, Refused, Reserved};
use crate::metrics::Metrics;
use crate::protocol::{Gpus, Instant, Now, QuotaName, Refusal, Request, Ticket};
use crate::view::{self, Explanation};
use crate::workload::Rates;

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

/// What one quota would charge the pod.
struct Charge {
    name: QuotaName,
    quota: Arc<GpuQuota>,
    gpus: Gpus,
}

impl Admitter {
    pub(super) async fn admit(&self, review: &Review, allowed: Duration) -> Answer {
        let Some(holder) = review.pod.holder().filter(|_| review.operation == "CREATE") else {
            return Answer::Allow { warnings: Vec::new() };
        };
        let (arrived, allowed) = (clock::now(), allowed.saturating_sub(MARGIN));
        let (namespace, name) = (&review.namespace, &review.pod.metadata.name);
        let (quotas, taken) = tokio::join!(self.quotas_of(namespace, allowed / 2), self.is_taken(review, allowed / 4));
        let charges = quotas.map(|quotas| {
            let charge = |(name, quota): (QuotaName, Arc<GpuQuota>)| Charge {
                gpus: Rates::with(&quota.spec.resources).cost(&holder),
                name,
                quota,
            };
            quotas.into_iter().map(charge).filter(|charge| charge.gpus.is_positive()).collect::<Vec<_>>()
        });
        let answer = match charges {
            Err(error) => {
                let message = format!("cannot tell which GPU quotas apply to namespace {namespace}: {error}");
                Answer::Refuse { code: 503, reason: "ServiceUnavailable", message }
            }
            Ok(charges) if taken && !charges.is_empty() => {
                Answer::Refuse { code: 409, reason: "AlreadyExists", message: format!("pods {name:?} already exists") }
            }
            Ok(charges) => self.charge(review, &charges, arrived, allowed).await,
        };
        self.metrics.time_admission(clock::mono().since(arrived.mono));
        answer
    }

    async fn charge(&self, review: &Review, charges: &[Charge], arrived: Now, allowed: Duration) -> Answer {
        let borrow = self.ledgers.settings.borrow_timeout.min(allowed * 3 / 4);
        let give_up = arrived.mono + allowed.min(borrow + WRITE_TIME);
        let (mut reservations, mut verdicts) = (Vec::new(), Vec::new());
        for charge @ Charge { name, quota, gpus } in charges {
            let request = Request {
                ticket: Ticket(rand::random()),
                uid: review.pod.metadata.uid.as_str().into(),
                name: review.pod_name(),
                gpus: *gpus,
                since_millis: arrived.unix_millis,
                deadline: arrived.mono + borrow,
            };
            let verdict = if review.dry_run {
                self.ledgers.get(name).judge(*gpus)
            } else {
                self.reserve(name, request, give_up).await.map(|reserved| reservations.push(reserved))
            };
            let explanation = verdict.err().map(|refused| match refused {
                Refused::Judged(refusal, snapshot) => view::explain(name, *gpus, refusal, &snapshot, clock::mono()),
                Refused::Unavailable(problem) => view::explain_unavailable(name, *gpus, &problem),
            });
            match explanation {
                // Returning drops the reservations made so far, which gives their share back.
                Some(explanation) if quota.spec.enforcement == Enforcement::Deny => {
                    self.record(review, charge, Some(&explanation));
                    return Answer::Refuse { code: 403, reason: "Forbidden", message: explanation.message };
                }
                _ => verdicts.push(explanation),
            }
        }
        reservations.into_iter().for_each(Reserved::keep);
        charges
            .iter()
            .zip(&verdicts)
            .for_each(|(charge, explanation)| self.record(review, charge, explanation.as_ref()));
        let warning =
            |explanation: Explanation| format!("{} The pod was let in, as the quota only warns.", explanation.message);
        Answer::Allow { warnings: verdicts.into_iter().flatten().map(warning).collect() }
    }

    async fn reserve(&self, quota: &QuotaName, request: Request, give_up: Instant) -> Result<Reserved, Refused> {
        let ledger = self.ledgers.get(quota);
        let (began, was_short) = (clock::mono(), request.gpus > ledger.free());
        let verdict = ledger.admit(request, give_up).await;
        if was_short && matches!(verdict, Ok(_) | Err(Refused::Judged(Refusal::TimedOut, _))) {
            self.metrics.time_borrowing(clock::mono().since(began));
        }
        verdict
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

    fn record(&self, review: &Review, Charge { name, quota, gpus }: &Charge, refusal: Option<&Explanation>) {
        if review.dry_run {
            return;
        }
        let pod = review.pod_name();
        let Some(Explanation { cause, message }) = refusal else {
            tracing::debug!(quota = %name, %pod, %gpus, "allowed a pod");
            return self.metrics.count_verdict(name.as_str(), "allowed", "");
        };
        let (verdict, cause) =
            (if quota.spec.enforcement == Enforcement::Deny { "refused" } else { "warned" }, format!("{cause:?}"));
        tracing::info!(quota = %name, %pod, %gpus, verdict, cause, "a pod did not fit");
        self.metrics.count_verdict(name.as_str(), verdict, &cause);
        self.events.record(&**quota, true, &cause, &format!("Pod {pod} was {verdict}: {message}"));
    }
}
