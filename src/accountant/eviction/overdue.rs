//! `maxRunTime` and `startTimeout`.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{MissedTickBehavior, interval};

use super::Target;
use crate::accountant::Shift;
use crate::api::write_time;
use crate::clock;
use crate::protocol::{Instant, PodUid, QuotaName};
use crate::sync::lock;

const INTERVAL: Duration = Duration::from_secs(1);
/// Before a pod is tried again.
const RETRY_AFTER: Duration = Duration::from_secs(30);
/// In one pass, so that their events are not dropped.
const MOST_EVICTIONS: usize = 20;

#[derive(Default)]
struct Watchman {
    /// Since when this accountant has seen each pod hold share without running. A pod does not say
    /// when its gate was removed.
    pending_since: HashMap<PodUid, Instant>,
    tried_at: HashMap<PodUid, Instant>,
}

struct Overdue {
    target: Target,
    quota: QuotaName,
    reason: &'static str,
    /// What it has done, to follow "it".
    fault: String,
}

pub(super) async fn run(shift: &Shift<'_>) -> Infallible {
    let accountant = shift.accountant;
    let mut watchman = Watchman::default();
    let mut passes = interval(INTERVAL);
    passes.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        passes.tick().await;
        for Overdue {
            target,
            quota,
            reason,
            fault,
        } in watchman.look(shift)
        {
            match target.evict(accountant, false).await {
                Ok(true) => target.record(
                    accountant,
                    &quota,
                    reason,
                    &format!("Evicted, as it {fault}."),
                ),
                Ok(false) => {}
                Err(error) => {
                    tracing::warn!(%quota, pod = target.name, %error, "cannot evict a pod");
                    let note = format!("It {fault}, and could not be evicted, as {error}");
                    accountant
                        .events
                        .record_for(target.reference(), true, "NotEvicted", &note);
                }
            }
        }
    }
}

impl Watchman {
    fn look(&mut self, shift: &Shift<'_>) -> Vec<Overdue> {
        let now = clock::now();
        let index = lock(&shift.index);
        let mut overdue = Vec::new();
        if index.began().is_none() {
            return overdue;
        }
        self.tried_at
            .retain(|_, at| now.mono.since(*at) < RETRY_AFTER);
        let before = std::mem::take(&mut self.pending_since);
        for (quota, object) in &index.catalog().quotas {
            let (max_run_time, start_timeout) =
                (object.spec.max_run_time(), object.spec.start_timeout());
            if max_run_time.is_none() && start_timeout.is_none() {
                continue;
            }
            for holder in index.holders(quota) {
                let pod = holder.pod;
                let seconds_bound = pod.bound.map_or(0, |at| now.second().saturating_sub(at));
                let mut finding = None;
                if start_timeout.is_some() && (pod.pending || pod.bound.is_none()) {
                    let since = before.get(&pod.uid).copied().unwrap_or(now.mono);
                    self.pending_since.insert(pod.uid.clone(), since);
                    let passed = start_timeout.filter(|most| now.mono.since(since) >= *most);
                    finding = passed.map(|most| {
                        (
                            "StartTimeout",
                            "held share without running",
                            "startTimeout",
                            most,
                        )
                    });
                }
                // A time in a pod is rounded down to the second.
                if let Some(most) =
                    max_run_time.filter(|most| seconds_bound > most.as_secs().cast_signed())
                {
                    finding = Some(("MaxRunTime", "run", "maxRunTime", most));
                }
                if let Some((reason, deed, field, most)) = finding
                    && overdue.len() < MOST_EVICTIONS
                    && !self.tried_at.contains_key(&pod.uid)
                {
                    self.tried_at.insert(pod.uid.clone(), now.mono);
                    overdue.push(Overdue {
                        target: (&holder).into(),
                        quota: quota.clone(),
                        reason,
                        fault: format!(
                            "has {deed} for longer than the {field} of quota {quota}, {}",
                            write_time(most)
                        ),
                    });
                }
            }
        }
        overdue
    }
}
