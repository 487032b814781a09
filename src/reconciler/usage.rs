//! Each quota's `GpuUsage`. It is read back before it is replaced, so nothing in it is lost.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kube::api::PostParams;
use kube::core::DeserializeGuard;
use kube::{Api, Client, Resource, ResourceExt};

use crate::api::{GpuUsage, GpuUsageStatus};
use crate::cluster::{self, CallError, Change, Follower, Labelled, call};
use crate::ledger::{Changes, Handle, Ledgers};
use crate::protocol::{Event, Instant, QuotaName};
use crate::sync::lock;
use crate::{clock, format, view};

/// A write costs the API server in step with its rows, so a large object is written less often.
const REST_PER_ROW: Duration = Duration::from_millis(20);
const LONGEST_REST: Duration = Duration::from_secs(5);

pub(super) struct Usages {
    client: Client,
    ledgers: Arc<Ledgers>,
    changes: Arc<Changes>,
    /// Each object as last read or written, for as long as the watch shows no other version.
    known: Mutex<HashMap<QuotaName, GpuUsage>>,
    /// When each may be written again.
    resting: Mutex<HashMap<QuotaName, Instant>>,
}

impl Usages {
    pub fn new(client: Client, ledgers: Arc<Ledgers>, changes: Arc<Changes>) -> Self {
        Self {
            client,
            ledgers,
            changes,
            known: Mutex::default(),
            resting: Mutex::default(),
        }
    }

    /// Has an object written again if someone else changes or deletes it.
    pub async fn watch(&self) -> Infallible {
        let seen = |Labelled { metadata }: Labelled, deleted: bool| {
            let name = QuotaName::from(metadata.name.as_str());
            if !deleted {
                // It may be the last copy of a bill.
                self.ledgers.open(&name);
            }
            let mut known = lock(&self.known);
            if deleted
                || known
                    .get(&name)
                    .is_none_or(|usage| usage.resource_version() != Some(metadata.resource_version))
            {
                known.remove(&name);
                self.changes.mark(&name);
            }
        };
        Follower::new(&self.client)
            .follow::<GpuUsage, _, _>(Some, |change| match change {
                Change::Listed { items, .. } => {
                    lock(&self.known)
                        .drain()
                        .for_each(|(name, _)| self.changes.mark(&name));
                    items.into_iter().for_each(|usage| seen(usage, false));
                }
                Change::Applied(usage) => seen(usage, false),
                Change::Deleted(usage) => seen(usage, true),
                Change::Lost => {}
            })
            .await
    }

    pub async fn write(&self, handle: &Handle) -> Result<(), CallError> {
        let (api, name) = (Api::<GpuUsage>::all(self.client.clone()), &handle.name);
        if lock(&self.resting)
            .get(name)
            .is_some_and(|until| *until > clock::mono())
        {
            self.changes.mark(name);
            return Ok(());
        }
        let known = lock(&self.known).get(name).cloned();
        let stored = match known {
            Some(usage) => Some(usage),
            None => self.read(handle).await?,
        };
        let Some(snapshot) = handle
            .snapshot()
            .filter(|snapshot| snapshot.counted_row().is_some())
        else {
            return Ok(());
        };
        let status = view::usage(name, &snapshot);
        let mut usage = match stored {
            Some(usage) => usage,
            None => call(api.create(&PostParams::default(), &blank(name, None))).await?,
        };
        if usage.status.as_ref() != Some(&status) {
            lock(&self.known).remove(name);
            let rest =
                REST_PER_ROW.saturating_mul(u32::try_from(status.sites.len()).unwrap_or(u32::MAX));
            usage.status = Some(status);
            usage.metadata.managed_fields = None;
            usage.metadata = call(cluster::replace(
                &api,
                name.as_str(),
                Some("status"),
                &usage,
            ))
            .await?;
            lock(&self.resting).insert(name.clone(), clock::mono() + rest.min(LONGEST_REST));
        }
        lock(&self.known).insert(name.clone(), usage);
        Ok(())
    }

    /// Reads the object, and gives the machine the rows in it. One that cannot be parsed has none.
    async fn read(&self, handle: &Handle) -> Result<Option<GpuUsage>, CallError> {
        let api = Api::<DeserializeGuard<GpuUsage>>::all(self.client.clone());
        let Some(found) = call(api.get_opt(handle.name.as_str())).await? else {
            return Ok(None);
        };
        let metadata = found.meta().clone();
        let status = found.0.ok().and_then(|usage| usage.status);
        if let Some(status) = &status {
            handle.send(Event::Recalled(format::usage::recall(&handle.name, status)));
        }
        Ok(Some(GpuUsage {
            metadata,
            ..blank(&handle.name, status)
        }))
    }
}

fn blank(name: &QuotaName, status: Option<GpuUsageStatus>) -> GpuUsage {
    GpuUsage {
        status,
        ..GpuUsage::new(name.as_str(), Default::default())
    }
}
