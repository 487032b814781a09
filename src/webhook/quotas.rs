//! Makes sure that the catalog has every quota: a watch that has stalled looks like one with nothing to say.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use kube::{Client, Resource};

use crate::api::GpuQuota;
use crate::catalog::{Catalog, CatalogReceiver};
use crate::clock;
use crate::cluster::{self, CallError, Labelled, Resync};
use crate::protocol::{Instant, QuotaName};
use crate::sync::lock;

pub(super) struct Quotas {
    client: Client,
    catalog: CatalogReceiver,
    resync: Resync,
    /// When the last list began with which the catalog was found to agree.
    confirmed: Mutex<Instant>,
    /// A later list has shown that it does not.
    behind: AtomicBool,
    reading: tokio::sync::Mutex<()>,
}

impl Quotas {
    pub fn new(client: Client, catalog: CatalogReceiver, resync: Resync) -> Self {
        let (confirmed, behind, reading) = Default::default();
        Self {
            client,
            catalog,
            resync,
            confirmed,
            behind,
            reading,
        }
    }

    pub fn is_behind(&self) -> bool {
        self.behind.load(Ordering::Relaxed)
    }

    /// Returns once the catalog has the quotas as they were at `moment`, or later. Calls that wait together
    /// share one list, which has only metadata.
    pub async fn confirm(&self, moment: Instant, limit: Duration) -> Result<(), CallError> {
        let is_confirmed = || *lock(&self.confirmed) > moment;
        if is_confirmed() {
            return Ok(());
        }
        let confirm = async {
            let _turn = self.reading.lock().await;
            if is_confirmed() {
                return Ok(());
            }
            let began = clock::mono();
            let listed =
                match cluster::list::<Labelled>(&self.client, &GpuQuota::url_path(&(), None)).await
                {
                    // Without its CRD there is no quota that the catalog could lack.
                    Err(error) if error.has_code(404) => return Ok(()),
                    listed => listed?,
                };
            let mut catalog = self.catalog.clone();
            if !agrees(&catalog.borrow(), &listed) {
                self.behind.store(true, Ordering::Relaxed);
                self.resync.after(began);
                _ = catalog
                    .wait_for(|catalog| catalog.as_of > began || agrees(catalog, &listed))
                    .await;
            }
            *lock(&self.confirmed) = began;
            self.behind.store(false, Ordering::Relaxed);
            Ok(())
        };
        tokio::time::timeout(limit, confirm)
            .await
            .map_err(|_| CallError::TimedOut(limit))?
    }
}

fn agrees(catalog: &Catalog, listed: &[Labelled]) -> bool {
    let is_known = |Labelled { metadata }: &Labelled| {
        let known = catalog
            .quotas
            .get(&QuotaName::from(metadata.name.as_str()))
            .map(|quota| &quota.metadata);
        known.is_some_and(|known| {
            known.uid.as_ref() == Some(&metadata.uid) && known.generation == metadata.generation
        })
    };
    listed.len() == catalog.quotas.len() && listed.iter().all(is_known)
}
