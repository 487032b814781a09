//! The labels of namespaces, from a watch, or from the API server when the watch has none.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client};

use crate::cluster::{CallError, Change, Labelled, Resync, call_within, follow};
use crate::sync::lock;

type Labels = Arc<BTreeMap<String, String>>;

pub struct Namespaces {
    client: Client,
    known: Mutex<HashMap<String, Labels>>,
}

impl Namespaces {
    pub fn new(client: Client) -> Arc<Self> {
        Arc::new(Self { client, known: Mutex::default() })
    }

    pub async fn run(self: Arc<Self>) -> Infallible {
        let entry = |Labelled { metadata }| Some((metadata.name, Arc::new(metadata.labels)));
        follow::<Namespace, _, _>(&self.client, &Resync::default(), entry, |change| {
            let mut known = lock(&self.known);
            match change {
                Change::Listed { items, .. } => *known = items.into_iter().collect(),
                Change::Applied((name, labels)) => _ = known.insert(name, labels),
                Change::Deleted((name, _)) => _ = known.remove(&name),
                Change::Lost => known.clear(),
            }
        })
        .await
    }

    pub(super) fn cached(&self, name: &str) -> Option<Labels> {
        lock(&self.known).get(name).cloned()
    }

    pub(super) async fn read(&self, name: &str, limit: Duration) -> Result<Labels, CallError> {
        let namespace = call_within(limit, Api::<Namespace>::all(self.client.clone()).get_metadata(name)).await?;
        Ok(Arc::new(namespace.metadata.labels.unwrap_or_default()))
    }
}
