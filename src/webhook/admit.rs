//! The verdict on one pod or claim: it must pass every quota that selects it, in name order.

use std::sync::Arc;
use std::time::Duration;

use kube::Client;

use super::namespaces::Namespaces;
use super::quotas::Quotas;
use super::review::{Answer, Review, Subject};
use crate::api::{Enforcement, GpuQuota};
use crate::catalog::CatalogReceiver;
use crate::clock;
use crate::cluster::{CallError, Events, Resync};
use crate::ledger::{Handle, Ledgers, Refused, Reserved};
use crate::metrics::Metrics;
use crate::protocol::{Entrant, Gpus, Instant, Now, QuotaName, Rank, Refusal, Request, Ticket};
use crate::view::{self, Explanation};
use crate::workload::{Kind, Labels, Nodes, Rates};

/// How long the ledger's write may take once the wait for share is over.
const WRITE_TIME: Duration = Duration::from_secs(3);
/// A pod whose name may be taken is reserved for, until that is known, only out of so many times its
/// cost in free share. Another pod is then unlikely to miss it.
const AMPLE: i64 = 16;
/// A pod that some quota charges may be judged by a list of quotas that is this old. So under load the list is
/// read once in this time. A pod that none charges is let in only by a list that is newer than the pod.
const QUOTAS_TRUSTED: Duration = Duration::from_secs(1);

pub struct Admitter {
    pub(super) client: Client,
    ledgers: Arc<Ledgers>,
    pub(super) catalog: CatalogReceiver,
    borrow_timeout: Duration,
    pub(super) namespaces: Namespaces,
    quotas: Quotas,
    events: Events,
    metrics: Arc<Metrics>,
}

/// What an object costs at a quota's rates.
type Cost<'a> = &'a (dyn Fn(&Rates, &Nodes) -> Gpus + Sync);

/// What one quota would charge.
pub(super) struct Charge {
    name: QuotaName,
    pub quota: Arc<GpuQuota>,
    ledger: Arc<Handle>,
    gpus: Gpus,
}

/// What the quotas said, up to the first that refused. Dropping it gives the share back.
struct Outcome {
    verdicts: Vec<Option<Explanation>>,
    reservations: Vec<Reserved>,
}

impl Charge {
    fn only_warns(&self) -> bool {
        self.quota.spec.enforcement == Enforcement::Warn
    }
}

impl PartialEq for Charge {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && self.gpus == other.gpus && self.quota.spec == other.quota.spec
    }
}

impl Admitter {
    pub fn new(
        client: Client,
        ledgers: Arc<Ledgers>,
        catalog: CatalogReceiver,
        config_resync: Resync,
        borrow_timeout: Duration,
        events: Events,
        metrics: Arc<Metrics>,
    ) -> Self {
        let (namespaces, quotas) = (
            Namespaces::new(client.clone()),
            Quotas::new(client.clone(), catalog.clone(), config_resync),
        );
        Self {
            client,
            ledgers,
            catalog,
            borrow_timeout,
            namespaces,
            quotas,
            events,
            metrics,
        }
    }

    /// `flaw` is why the object's cost cannot be told, if it cannot.
    pub(super) async fn admit<T: Subject>(
        &self,
        review: &Review<T>,
        cost: Cost<'_>,
        flaw: Option<String>,
        allowed: Duration,
    ) -> Answer {
        let arrived = clock::now();
        let answer = self
            .judge(review, cost, flaw, arrived, allowed)
            .await
            .unwrap_or_else(|error| {
                let message = format!(
                    "cannot tell which GPU quotas apply to namespace {}: {error}",
                    review.namespace
                );
                match self.could_refuse(cost) {
                    true => Answer::Refuse {
                        code: 503,
                        reason: "ServiceUnavailable",
                        message,
                    },
                    false => Answer::Allow {
                        warnings: vec![format!(
                            "{message}. It was let in, as none would refuse it."
                        )],
                    },
                }
            });
        self.metrics
            .time_admission(clock::mono().since(arrived.mono));
        answer
    }

    /// The quotas that select a namespace and charge anything, in name order.
    pub(super) fn charges(&self, labels: &Labels, cost: Cost<'_>) -> Vec<Charge> {
        let catalog = self.ledgers.apply_catalog();
        let charges = catalog.selecting(labels).filter_map(|(name, quota)| {
            Some(Charge {
                // Only a quota that was deleted and forgotten this moment has none.
                ledger: self.ledgers.find(name)?,
                gpus: cost(&catalog.rates(quota), &catalog.nodes),
                name: name.clone(),
                quota: quota.clone(),
            })
        });
        charges.filter(|charge| charge.gpus.is_positive()).collect()
    }

    /// Whether any quota could refuse the object, in whatever namespace. With none known, one may be new.
    fn could_refuse(&self, cost: Cost<'_>) -> bool {
        let catalog = self.ledgers.apply_catalog();
        let mut enforcing = catalog
            .quotas
            .values()
            .filter(|quota| quota.spec.enforcement != Enforcement::Warn);
        self.quotas.is_behind()
            || catalog.quotas.is_empty()
            || enforcing.any(|quota| cost(&catalog.rates(quota), &catalog.nodes).is_positive())
    }

    async fn judge<T: Subject>(
        &self,
        review: &Review<T>,
        cost: Cost<'_>,
        flaw: Option<String>,
        arrived: Now,
        allowed: Duration,
    ) -> Result<Answer, CallError> {
        if self.catalog.borrow().quotas.is_empty() {
            self.quotas.confirm(arrived.mono, allowed / 2).await?;
            if self.catalog.borrow().quotas.is_empty() {
                return Ok(Answer::ALLOW);
            }
        }
        // A create under a taken name is bound to fail, and would hold share for the whole reservation time.
        let may_be_taken =
            review.operation == "CREATE" && !review.object.metadata().has_generated_name();
        let is_taken = async {
            may_be_taken
                && matches!(
                    review.name().read(&self.client, allowed / 4).await,
                    Ok(Some(_))
                )
        };
        // A namespace seldom changes and a name is seldom taken, so the write need not wait for those reads.
        let margin = if may_be_taken { AMPLE } else { 1 };
        let is_at_hand = |charge: &Charge| {
            review.operation != "CREATE"
                || charge.gpus.milli() * margin <= charge.ledger.free().milli()
        };
        let guess = self
            .namespaces
            .guess(&review.namespace)
            .filter(|_| flaw.is_none());
        let guess = guess.map(|labels| self.charges(&labels, cost));
        let seems_charged = guess.as_ref().is_some_and(|charges| !charges.is_empty());
        let quotas_as_of = if seems_charged {
            Instant(arrived.mono.0.saturating_sub(QUOTAS_TRUSTED))
        } else {
            arrived.mono
        };
        let guess = guess.filter(|charges| charges.iter().all(is_at_hand));
        let early = async { Some(self.ask(review, guess.as_ref()?, arrived, allowed).await) };
        let (labels, confirmed, taken, early) = tokio::join!(
            self.namespaces.read(&review.namespace, allowed / 2),
            self.quotas.confirm(quotas_as_of, allowed / 2),
            is_taken,
            early
        );

        let labels = confirmed.and(labels)?;
        let mut charges = self.charges(&labels, cost);
        if charges.is_empty() && seems_charged {
            self.quotas.confirm(arrived.mono, allowed / 4).await?;
            charges = self.charges(&labels, cost);
        }
        if taken && !charges.is_empty() {
            let message = format!(
                "{} {:?} already exists",
                T::KIND.plural(),
                review.name().name
            );
            return Ok(Answer::Refuse {
                code: 409,
                reason: "AlreadyExists",
                message,
            });
        }
        let flaw = flaw
            .filter(|_| !charges.is_empty())
            .map(|flaw| format!("cannot tell how many GPUs the pod holds: {flaw}"));
        if let Some(flaw) = flaw
            .clone()
            .filter(|_| !charges.iter().all(Charge::only_warns))
        {
            return Ok(Answer::forbidden(flaw));
        }
        let outcome = match early.filter(|_| guess.as_ref() == Some(&charges)) {
            Some(outcome) => outcome,
            None => self.ask(review, &charges, arrived, allowed).await,
        };
        Ok(self.conclude(review, &charges, outcome, flaw))
    }

    async fn ask<T: Subject>(
        &self,
        review: &Review<T>,
        charges: &[Charge],
        arrived: Now,
        allowed: Duration,
    ) -> Outcome {
        let borrow = self.borrow_timeout.min(allowed * 3 / 4);
        let give_up = arrived.mono + allowed.min(borrow + WRITE_TIME);
        let mut outcome = Outcome {
            verdicts: Vec::new(),
            reservations: Vec::new(),
        };
        for charge @ Charge { name, gpus, .. } in charges {
            let uid = review.object.metadata().uid.as_str().into();
            let request = Request {
                ticket: Ticket(rand::random()),
                pod: Entrant {
                    uid,
                    name: review.name().reserved(),
                    gpus: *gpus,
                },
                gated: review.operation != "CREATE",
                rank: Rank::by_age(arrived.unix_millis),
                deadline: arrived.mono + borrow,
            };
            let verdict = if review.dry_run {
                charge.ledger.judge(*gpus)
            } else {
                self.reserve(&charge.ledger, request, give_up)
                    .await
                    .map(|reserved| outcome.reservations.push(reserved))
            };
            let refused = verdict.is_err() && !charge.only_warns();
            outcome
                .verdicts
                .push(verdict.err().map(|refused| match refused {
                    Refused::Judged(refusal, snapshot) => {
                        view::explain(name, *gpus, refusal, &snapshot, clock::now())
                    }
                    Refused::Unavailable(problem) => {
                        view::explain_unavailable(name, *gpus, &problem)
                    }
                }));
            if refused {
                break;
            }
        }
        outcome
    }

    async fn reserve(
        &self,
        ledger: &Arc<Handle>,
        request: Request,
        give_up: Instant,
    ) -> Result<Reserved, Refused> {
        let (began, was_short) = (clock::mono(), ledger.lacks_share_for(&request.pod));
        let verdict = ledger.admit(request, give_up).await;
        if was_short && matches!(verdict, Ok(_) | Err(Refused::Judged(Refusal::TimedOut, _))) {
            self.metrics.time_borrowing(clock::mono().since(began));
        }
        verdict
    }

    fn conclude<T: Subject>(
        &self,
        review: &Review<T>,
        charges: &[Charge],
        outcome: Outcome,
        flaw: Option<String>,
    ) -> Answer {
        let verdicts = || {
            charges
                .iter()
                .zip(outcome.verdicts.iter().map(Option::as_ref))
        };
        if let Some((charge, Some(refusal))) = verdicts()
            .next_back()
            .filter(|(charge, _)| !charge.only_warns())
        {
            self.record(review, charge, Some(refusal));
            return Answer::forbidden(refusal.message.clone());
        }
        let mut warnings = Vec::from_iter(flaw);
        for (charge, refusal) in verdicts() {
            self.record(review, charge, refusal);
            let budget = || {
                charge
                    .ledger
                    .budget()
                    .filter(|_| charge.quota.spec.budget.is_some())
            };
            warnings.extend(match refusal {
                Some(refusal) => Some(format!(
                    "{} It was let in, as the quota only warns.",
                    refusal.message
                )),
                None => budget()
                    .and_then(|(used, budget)| view::budget_warning(&charge.name, used, budget)),
            });
        }
        outcome.reservations.into_iter().for_each(Reserved::keep);
        Answer::Allow { warnings }
    }

    fn record<T: Subject>(
        &self,
        review: &Review<T>,
        charge: &Charge,
        refusal: Option<&Explanation>,
    ) {
        if review.dry_run {
            return;
        }
        let (
            Charge {
                name, quota, gpus, ..
            },
            object,
        ) = (charge, review.name());
        let pod = format!("{}/{}", object.namespace, object.name);
        let Some(Explanation { cause, message, .. }) = refusal else {
            tracing::debug!(quota = %name, pod, %gpus, "allowed a pod");
            return self.metrics.count_verdict(name.as_str(), "allowed", "");
        };
        let (verdict, cause) = (
            if charge.only_warns() {
                "warned"
            } else {
                "refused"
            },
            format!("{cause:?}"),
        );
        let kind = if T::KIND == Kind::Pod {
            "Pod"
        } else {
            "ResourceClaim"
        };
        tracing::info!(quota = %name, kind, pod, %gpus, verdict, cause, "a pod did not fit");
        self.metrics.count_verdict(name.as_str(), verdict, &cause);
        self.events.record(
            &**quota,
            true,
            &cause,
            &format!("{kind} {pod} was {verdict}: {message}"),
        );
    }
}
