//! While this replica has the Lease, watches pods and claims, tells each quota's machine about its
//! own, and lets queued pods go.

mod index;
mod namespace;
mod queue;

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use index::{Index, Output, Sighting};
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::Client;
use tokio::sync::watch;

use crate::clock;
use crate::cluster::{Events, Labelled, Leadership, follow, follow_path};
use crate::ledger::Ledgers;
use crate::metrics::Metrics;
use crate::protocol::Event;
use crate::sync::{self, lock};
use crate::workload::{self, Claim};

pub struct Accountant {
    pub client: Client,
    pub ledgers: Arc<Ledgers>,
    pub events: Events,
    pub metrics: Arc<Metrics>,
}

impl Accountant {
    pub async fn run(self, mut leadership: watch::Receiver<Leadership>) -> Infallible {
        loop {
            while !leadership.borrow_and_update().leading {
                sync::changed(&mut leadership).await;
            }
            self.ledgers.broadcast(&Event::Leading(true));
            let index = Mutex::new(Index::new(self.ledgers.configure()));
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
        let (client, resync, now) = (&self.client, &self.ledgers.pod_resync, || clock::now().second());
        let keep = |pod: workload::Pod| {
            Some(Sighting {
                holder: pod.holder().map(Box::new),
                uid: pod.metadata.uid.as_str().into(),
                namespace: pod.metadata.namespace,
            })
        };
        let pods = follow::<Pod, _, _>(client, resync, keep, |change| {
            self.update(index, |index| index.pods_changed(change));
        });
        let (path, keep) = (Claim::path(None), |claim: Claim| Some((claim.read(), claim.metadata.namespace)));
        let claims = follow_path(client, &path, true, resync, keep, |change| {
            self.update(index, |index| index.claims_changed(change, now()));
        });
        let namespaces = follow::<Namespace, Labelled, _>(client, resync, Some, |change| {
            self.update(index, |index| index.namespaces_changed(change));
        });
        let quotas = async {
            let mut catalog = self.ledgers.catalog.clone();
            loop {
                self.update(index, |index| index.set_catalog(self.ledgers.configure()));
                if tokio::time::timeout(Duration::from_secs(1), sync::changed(&mut catalog)).await.is_err() {
                    self.update(index, |index| index.end_doubts(now()));
                }
            }
        };
        tokio::select! { never = pods => never, never = claims => never, never = namespaces => never, never = quotas => never }
    }

    fn update(&self, index: &Mutex<Index>, change: impl FnOnce(&mut Index) -> Output) {
        let (mut index, ledgers) = (lock(index), &self.ledgers);
        match change(&mut index) {
            Output::Nothing => {}
            Output::Lost => ledgers.broadcast(&Event::WatchLost),
            Output::Events(events) => events.into_iter().for_each(|(quota, event)| ledgers.get(&quota).send(event)),
            Output::Census { regrouped } => {
                let mut census = index.census(regrouped);
                ledgers.all().iter().for_each(|handle| handle.send(Event::Census(census(&handle.name))));
            }
        }
        if index.take_queue_change() {
            ledgers.queue_change.notify_one();
        }
    }
}
