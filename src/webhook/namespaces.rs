//! A namespace's labels, by a live read: a watch may lag behind one that was labelled a moment ago.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kube::Client;

use crate::clock;
use crate::cluster::{self, CallError, Labelled};
use crate::protocol::Instant;
use crate::sync::lock;
use crate::workload::Labels;

/// Beyond this many namespaces, all are forgotten.
const REMEMBERED: usize = 4096;

pub(super) struct Namespaces {
    client: Client,
    known: Mutex<HashMap<String, Arc<Known>>>,
}

#[derive(Default)]
struct Known {
    /// When the last read began, and what it found.
    last: Mutex<Option<(Instant, Arc<Labels>)>>,
    reading: tokio::sync::Mutex<()>,
}

impl Namespaces {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            known: Mutex::default(),
        }
    }

    /// As last read, which may be long ago.
    pub fn guess(&self, name: &str) -> Option<Arc<Labels>> {
        lock(&lock(&self.known).get(name)?.last)
            .clone()
            .map(|(_, labels)| labels)
    }

    /// As of a read that began after this call. Calls that wait together share one.
    pub async fn read(&self, name: &str, limit: Duration) -> Result<Arc<Labels>, CallError> {
        let (asked, known) = (clock::mono(), self.entry(name));
        let read = async {
            let _turn = known.reading.lock().await;
            if let Some((_, labels)) = lock(&known.last)
                .clone()
                .filter(|(began, _)| *began > asked)
            {
                return Ok(labels);
            }
            let began = clock::mono();
            let found =
                cluster::get::<Labelled>(&self.client, "/api/v1/namespaces", name, limit).await?;
            let labels = Arc::new(
                found
                    .map(|namespace| namespace.metadata.labels)
                    .unwrap_or_default(),
            );
            *lock(&known.last) = Some((began, labels.clone()));
            Ok(labels)
        };
        tokio::time::timeout(limit, read)
            .await
            .map_err(|_| CallError::TimedOut(limit))?
    }

    fn entry(&self, name: &str) -> Arc<Known> {
        let mut known = lock(&self.known);
        if known.len() >= REMEMBERED && !known.contains_key(name) {
            known.clear();
        }
        known.entry(name.to_owned()).or_default().clone()
    }
}
