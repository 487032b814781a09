//! While this replica has the Lease, watches pods and tells each quota's machine about its own.

mod index;

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use index::{Index, Output};
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::Client;
use tokio::sync::watch;

use crate::cluster::{Labelled, Leadership, follow};
use crate::ledger::Ledgers;
use crate::protocol::Event;
use crate::sync::{self, lock};
use crate::workload;

pub async fn run(client: Client, ledgers: Arc<Ledgers>, mut leadership: watch::Receiver<Leadership>) -> Infallible {
    loop {
        while !leadership.borrow_and_update().leading {
            sync::changed(&mut leadership).await;
        }
        ledgers.broadcast(&Event::Leading(true));
        tokio::select! {
            never = count(&client, &ledgers) => return never,
            _ = leadership.wait_for(|state| !state.leading) => {}
        }
        ledgers.broadcast(&Event::Leading(false));
    }
}

/// Namespaces are listed anew with the pods: a stale one would hide its pods from their quota.
async fn count(client: &Client, ledgers: &Arc<Ledgers>) -> Infallible {
    let mut catalog = ledgers.catalog.clone();
    let index = Mutex::new(Index::new(ledgers.configure()));
    let keep = |pod: workload::Pod| pod.holder().map(|holder| (pod.metadata.namespace, holder));
    let pods = follow::<Pod, _, _>(client, &ledgers.pod_resync, keep, |change| {
        update(&index, ledgers, |index| index.pods_changed(change));
    });
    let namespaces = follow::<Namespace, Labelled, _>(client, &ledgers.pod_resync, Some, |change| {
        update(&index, ledgers, |index| index.namespaces_changed(change));
    });
    let quotas = async {
        loop {
            sync::changed(&mut catalog).await;
            update(&index, ledgers, |index| index.set_catalog(ledgers.configure()));
        }
    };
    tokio::select! { never = pods => never, never = namespaces => never, never = quotas => never }
}

fn update(index: &Mutex<Index>, ledgers: &Arc<Ledgers>, change: impl FnOnce(&mut Index) -> Output) {
    let mut index = lock(index);
    match change(&mut index) {
        Output::Nothing => {}
        Output::Lost => ledgers.broadcast(&Event::WatchLost),
        Output::Events(events) => events.into_iter().for_each(|(quota, event)| ledgers.get(&quota).send(event)),
        Output::Census { regrouped } => {
            let mut census = index.census(regrouped);
            ledgers.all().iter().for_each(|handle| handle.send(Event::Census(census(&handle.name))));
        }
    }
}
