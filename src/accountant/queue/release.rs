//! Letting a party go: reserve for all of its pods in every quota, then remove their gates. Each
//! removal passes through the webhook, which finds the pod's reservation.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use futures::StreamExt;

use super::parties::{Member, Waiting};
use crate::accountant::Accountant;
use crate::clock;
use crate::cluster::{CALL_TIMEOUT, CallError, patch_pod};
use crate::ledger::{Refused, Reserved};
use crate::protocol::PodUid;
use crate::workload::gate_removal;

/// Longer than the API server waits for the webhook.
const PATCH_TIMEOUT: Duration = Duration::from_secs(35);
const CONCURRENT_PATCHES: usize = 16;
/// After a turn has passed, so that the next round sees how the line stands now.
const SETTLE: Duration = Duration::from_millis(20);

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Outcome {
    Released,
    /// It was deleted meanwhile.
    Gone,
    NotYet,
    Failed(String),
}

pub(super) async fn release(accountant: &Accountant, party: Waiting) -> Vec<(PodUid, Outcome)> {
    let mut reservations = Vec::new();
    for (quota, _) in &party.charges {
        // A quota that has been forgotten meanwhile holds no pod back.
        let Some(ledger) = accountant.ledgers.find(quota) else {
            continue;
        };
        match ledger
            .release(party.id().clone(), clock::mono() + CALL_TIMEOUT)
            .await
        {
            Ok(reserved) => reservations.push(reserved),
            Err(refused) => {
                drop(reservations);
                tokio::time::sleep(if matches!(refused, Refused::Unavailable(_)) {
                    CALL_TIMEOUT / 5
                } else {
                    SETTLE
                })
                .await;
                return party
                    .members
                    .into_iter()
                    .map(|member| (member.uid, Outcome::NotYet))
                    .collect();
            }
        }
    }
    let removals = futures::stream::iter(party.members)
        .map(|member| remove_gate(accountant, &party.namespace, member));
    let outcomes: Vec<_> = removals.buffered(CONCURRENT_PATCHES).collect().await;
    // Otherwise they are dropped, and only those that the webhook has renewed stay.
    if outcomes
        .iter()
        .all(|(_, outcome)| *outcome == Outcome::Released)
    {
        reservations.into_iter().for_each(Reserved::keep);
    }
    outcomes
}

async fn remove_gate(
    accountant: &Accountant,
    namespace: &str,
    member: Member,
) -> (PodUid, Outcome) {
    let patch = gate_removal(member.uid.as_str());
    // A pod of the same name with another UID is refused as a change of that field.
    let is_gone =
        |error: &CallError| error.has_code(404) || error.to_string().contains("metadata.uid");
    let attempt = || {
        patch_pod(
            &accountant.client,
            namespace,
            &member.name,
            &patch,
            PATCH_TIMEOUT,
        )
    };
    let pauses = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(100))
        .with_max_times(4);
    let outcome = match attempt.retry(pauses).when(|error| !is_gone(error)).await {
        Ok(()) => {
            let waited = clock::now()
                .unix_millis
                .saturating_sub(member.created.saturating_mul(1000));
            accountant
                .metrics
                .time_queueing(Duration::from_millis(waited.max(0).unsigned_abs()));
            Outcome::Released
        }
        Err(error) if is_gone(&error) => Outcome::Gone,
        Err(error) => {
            tracing::warn!(pod = %member.name, %error, "cannot remove a pod's gate");
            Outcome::Failed(error.to_string())
        }
    };
    (member.uid, outcome)
}
