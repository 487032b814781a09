//! While this replica has the Lease, watches pods and claims, tells each quota's machine about its
//! own, and lets queued pods go.

mod ended;
mod index;
mod namespace;
mod queue;

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use index::{Index, Output, Sighting};
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::Client;
use tokio::sync::{Notify, watch};
use tokio::time::{MissedTickBehavior, interval};

use crate::catalog::CatalogReceiver;
use crate::clock;
use crate::cluster::{Events, Follower, Labelled, Leadership, Resync};
use crate::health::Health;
use crate::ledger::Ledgers;
use crate::metrics::Metrics;
use crate::protocol::{Event, Handover};
use crate::sync::{self, lock};
use crate::workload::{self, Claim};

pub struct Accountant {
    pub client: Client,
    pub ledgers: Arc<Ledgers>,
    pub catalog: CatalogReceiver,
    pub pod_resync: Resync,
    /// Wakes the queue: a turn, or a pod that waits, has changed.
    pub queue_change: Arc<Notify>,
    pub reservation_ttl: Duration,
    pub events: Events,
    pub health: Arc<Health>,
    pub metrics: Arc<Metrics>,
}

impl Accountant {
    pub async fn run(self, mut leadership: watch::Receiver<Leadership>) -> Infallible {
        loop {
            while !leadership.borrow_and_update().leading {
                sync::changed(&mut leadership).await;
            }
            let (index, lease) = (
                Mutex::new(Index::new(self.ledgers.apply_catalog())),
                self.health.lease.borrow().clone(),
            );
            let handover = Handover {
                counted_until: lease.progress.counted_until,
                clock_error: lease.clock_error,
            };
            self.ledgers.broadcast(&Event::Leading(true));
            self.ledgers.broadcast(&Event::Handover(handover));
            tokio::select! {
                never = self.count(&index) => return never,
                never = queue::run(&self, &index) => return never,
                _ = leadership.wait_for(|state| !state.leading) => {}
            }
            self.ledgers.broadcast(&Event::Leading(false));
        }
    }

    /// Namespaces are listed anew with the pods: a stale one would hide its pods from their quota.
    async fn count(&self, index: &Mutex<Index>) -> Infallible {
        let (resync, outages) = (self.pod_resync.clone(), self.health.outages.clone());
        let (follower, now) = (
            Follower {
                client: self.client.clone(),
                resync,
                outages,
            },
            || clock::now().second(),
        );
        let keep = |pod: workload::Pod| {
            let mut gpu_pod = pod.gpu_pod().map(Box::new);
            if let Some(gpu_pod) = &mut gpu_pod {
                let catalog = self.catalog.borrow().clone();
                gpu_pod.shed_devices(|name| catalog.has_rate_for(name));
            }
            Some(Sighting {
                gpu_pod,
                uid: pod.metadata.uid.as_str().into(),
                namespace: pod.metadata.namespace,
            })
        };
        let pods = follower.follow::<Pod, _, _>(keep, |change| {
            self.update(index, |index| index.pods_changed(change, now()));
        });
        let (path, keep) = (Claim::path(None), |claim: Claim| {
            Some((claim.read(), claim.metadata.namespace))
        });
        let claims = follower.follow_path(&path, true, keep, |change| {
            self.update(index, |index| index.claims_changed(change, now()));
        });
        let namespaces = follower.follow::<Namespace, Labelled, _>(Some, |change| {
            self.update(index, |index| index.namespaces_changed(change, now()));
        });
        let quotas = async {
            let (mut catalog, mut seconds) =
                (self.catalog.clone(), interval(Duration::from_secs(1)));
            seconds.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                self.update(index, |index| {
                    index.set_catalog(self.ledgers.apply_catalog())
                });
                tokio::select! {
                    () = sync::changed(&mut catalog) => {}
                    _ = seconds.tick() => {
                        self.update(index, |index| index.end_doubts(now()));
                        self.health.set_unreadable( lock(index).unreadable());
                    }
                }
            }
        };
        tokio::select! { never = pods => never, never = claims => never, never = namespaces => never, never = quotas => never }
    }

    fn update(&self, index: &Mutex<Index>, change: impl FnOnce(&mut Index) -> Output) {
        let (mut index, ledgers) = (lock(index), &self.ledgers);
        let events = match change(&mut index) {
            Output::Nothing => Vec::new(),
            Output::Lost => {
                ledgers.broadcast(&Event::WatchLost);
                Vec::new()
            }
            Output::Events(events) => events,
            Output::Census { regrouped } => {
                let quotas: Vec<_> = ledgers
                    .all()
                    .iter()
                    .map(|handle| handle.name.clone())
                    .collect();
                index.census(&quotas, regrouped)
            }
        };
        for (quota, event) in events {
            ledgers.send(&quota, event);
        }
        if index.take_queue_change() {
            self.queue_change.notify_one();
        }
    }
}
