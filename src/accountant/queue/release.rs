//! Letting a party go: reserve for all of its pods in every quota, then remove their gates. Each
//! removal passes through the webhook, which finds the pod's reservation.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use futures::StreamExt;

use crate::accountant::Accountant;
use crate::clock;
use crate::cluster::{CALL_TIMEOUT, CallError, patch_pod};
use crate::ledger::{Refused, Reserved};
use crate::protocol::queue::{Candidate, Released, Removal, Waiting};
use crate::workload::{ObjectName, gate_removal};

/// Longer than the API server waits for the webhook.
const PATCH_TIMEOUT: Duration = Duration::from_secs(35);
const CONCURRENT_PATCHES: usize = 16;
/// The pause after a turn has passed, so that the next round sees how the line stands now.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(20);

pub(super) async fn release(accountant: &Accountant, party: Waiting) -> Vec<Released> {
    let reservations = match reserve(accountant, &party).await {
        Ok(reservations) => reservations,
        Err(refused) => {
            let pause = match refused {
                Refused::Unavailable(_) => CALL_TIMEOUT / 5,
                Refused::Judged(..) => PAUSE_AFTER_REFUSAL,
            };
            tokio::time::sleep(pause).await;
            let not_yet = |pod: Candidate| Released {
                uid: pod.uid,
                removal: Removal::NotYet,
            };
            return party.pods.into_iter().map(not_yet).collect();
        }
    };
    let removals = futures::stream::iter(party.pods).map(|pod| remove_gate(accountant, pod));
    let pods: Vec<Released> = removals.buffered(CONCURRENT_PATCHES).collect().await;
    // Otherwise they are dropped, and only those that the webhook has renewed stay.
    if pods.iter().all(|pod| pod.removal == Removal::Ungated) {
        for reserved in reservations {
            reserved.keep();
        }
    }
    pods
}

/// In all of the party's quotas, or in none.
async fn reserve(accountant: &Accountant, party: &Waiting) -> Result<Vec<Reserved>, Refused> {
    let mut reservations = Vec::new();
    for charge in &party.charges {
        // A quota that has been forgotten meanwhile holds no pod back.
        if let Some(ledger) = accountant.ledgers.find(&charge.quota) {
            let give_up = clock::mono() + CALL_TIMEOUT;
            reservations.push(ledger.release(party.id().clone(), give_up).await?);
        }
    }
    Ok(reservations)
}

async fn remove_gate(accountant: &Accountant, pod: Candidate) -> Released {
    let ObjectName {
        namespace, name, ..
    } = ObjectName::parse(&pod.name);
    let patch = gate_removal(pod.uid.as_str());
    // A pod of the same name with another UID is refused as a change of that field.
    let is_gone =
        |error: &CallError| error.has_code(404) || error.to_string().contains("metadata.uid");
    let attempt = || patch_pod(&accountant.client, namespace, name, &patch, PATCH_TIMEOUT);
    let pauses = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(100))
        .with_max_times(4);
    let removal = match attempt.retry(pauses).when(|error| !is_gone(error)).await {
        Ok(()) => {
            let waited = clock::now()
                .unix_millis
                .saturating_sub(pod.created.saturating_mul(1000));
            accountant
                .metrics
                .time_queueing(Duration::from_millis(waited.max(0).unsigned_abs()));
            Removal::Ungated
        }
        Err(error) if is_gone(&error) => Removal::Gone,
        Err(error) => {
            tracing::warn!(pod = name, %error, "cannot remove a pod's gate");
            Removal::Failed(error.to_string())
        }
    };
    Released {
        uid: pod.uid,
        removal,
    }
}
