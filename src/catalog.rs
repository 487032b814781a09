//! This site's `GpuQuota`s and `GpuSite`s, kept current for everyone who needs them.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use kube::{Client, Resource};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::watch;

use crate::api::{GpuQuota, GpuSite, MAX_LIMIT, Quantity};
use crate::cluster::{Change, Resync, follow};
use crate::protocol::{Config, Digest, Gpus, Hasher, Instant, Listing, Policy, Quota, QuotaName, SiteName};
use crate::sync::lock;

#[derive(Clone)]
pub struct Catalog {
    pub quotas: BTreeMap<QuotaName, Arc<GpuQuota>>,
    pub sites: BTreeMap<SiteName, Arc<GpuSite>>,
    /// Both lists were begun at this time or later.
    pub as_of: Instant,
    site: SiteName,
    listings: Arc<BTreeMap<SiteName, Listing>>,
}

pub type CatalogReceiver = watch::Receiver<Arc<Catalog>>;

/// One kind's objects. There are none to go by until `listed` is set.
struct Objects<N, K> {
    by_name: BTreeMap<N, Arc<K>>,
    listed: Option<Instant>,
}

impl Catalog {
    /// What stands in until the first lists arrive. Its `as_of` is before any moment.
    pub fn unread(site: SiteName) -> Self {
        Self {
            quotas: BTreeMap::new(),
            sites: BTreeMap::new(),
            as_of: Instant::default(),
            site,
            listings: Arc::default(),
        }
    }

    pub fn is_read(&self) -> bool {
        self.as_of > Instant::default()
    }

    /// The quotas that select a namespace with these labels, in name order.
    pub fn selecting(&self, labels: &BTreeMap<String, String>) -> impl Iterator<Item = (&QuotaName, &Arc<GpuQuota>)> {
        self.quotas.iter().filter(|(_, quota)| quota.spec.namespace_selector.matches(labels))
    }

    pub fn config(&self, name: &QuotaName) -> Config {
        Config { quota: self.quotas.get(name).map(|quota| self.read_quota(quota)), sites: self.listings.clone() }
    }

    /// Changes exactly when the set of pods that a quota counts may.
    pub fn scope(&self, name: &QuotaName) -> Digest {
        self.quotas.get(name).map(|quota| scope(quota)).unwrap_or_default()
    }

    fn read_quota(&self, quota: &GpuQuota) -> Quota {
        // The schema lets in no quantity that does not parse. Were there one, 0 is the safe reading.
        let gpus = |quantity: &Quantity| -> Gpus { quantity.gpus().unwrap_or_default().min(MAX_LIMIT) };
        let entry = quota.spec.sites.iter().find(|entry| entry.name == self.site.as_str());
        let mut policy = entry.map_or_else(Policy::default, |entry| Policy {
            min: entry.min.as_ref().map(gpus).unwrap_or_default(),
            max: entry.max.as_ref().map(gpus),
            resting: entry.resting_share.as_ref().map(gpus),
        });
        policy.min = policy.capped(policy.min);
        Quota { limit: gpus(&quota.spec.limit), home: quota.spec.home.as_str().into(), policy, scope: scope(quota) }
    }
}

/// Keeps `catalog` current. A site without peers is a list of one, whatever `GpuSite`s it has.
pub async fn run(client: Client, catalog: watch::Sender<Arc<Catalog>>, resync: Resync, has_peers: bool) -> Infallible {
    let site = catalog.borrow().site.clone();
    let state = Mutex::new((Objects::<QuotaName, GpuQuota>::new(), Objects::<SiteName, GpuSite>::new()));
    let publish = || {
        let (quotas, sites) = &*lock(&state);
        let Some(as_of) = quotas.listed.min(sites.listed) else { return };
        let listing = |(name, site): (&SiteName, &Arc<GpuSite>)| {
            (
                name.clone(),
                Listing { retired: site.spec.retired, cluster: site.spec.cluster_id.as_deref().map(Into::into) },
            )
        };
        let listings = if has_peers {
            sites.by_name.iter().map(listing).collect()
        } else {
            [(site.clone(), Listing::default())].into()
        };
        let (quotas, sites) = (quotas.by_name.clone(), sites.by_name.clone());
        catalog.send_replace(Arc::new(Catalog {
            quotas,
            sites,
            as_of,
            site: site.clone(),
            listings: Arc::new(listings),
        }));
    };
    tokio::select! {
        never = follow::<GpuQuota, _, _>(&client, &resync, Some, |change| {
            lock(&state).0.apply(change);
            publish();
        }) => never,
        never = follow::<GpuSite, _, _>(&client, &resync, Some, |change| {
            lock(&state).1.apply(change);
            publish();
        }) => never,
    }
}

fn scope(quota: &GpuQuota) -> Digest {
    let fields = (&quota.spec.namespace_selector, &quota.spec.resources);
    Hasher::default().text(&serde_json::to_string(&fields).unwrap_or_default()).finish()
}

impl<N: Ord + for<'a> From<&'a str>, K: Resource<DynamicType = ()> + DeserializeOwned> Objects<N, K> {
    fn new() -> Self {
        Self { by_name: BTreeMap::new(), listed: None }
    }

    fn apply(&mut self, change: Change<Value>) {
        match change {
            Change::Listed { began, items } => {
                let mut before = std::mem::take(&mut self.by_name);
                for item in items {
                    self.by_name.extend(before.remove_entry(&name(&item)));
                    self.insert(item);
                }
                self.listed = Some(began);
            }
            Change::Applied(item) => self.insert(item),
            Change::Deleted(item) => _ = self.by_name.remove(&name(&item)),
            Change::Lost => {}
        }
    }

    /// A status that cannot be read is written anew, and must not hide its spec. A spec that cannot,
    /// as one of a later release might not, leaves the last good copy.
    fn insert(&mut self, mut item: Value) {
        let whole = K::deserialize(&item).ok();
        item["status"] = Value::Null;
        match whole.map_or_else(|| K::deserialize(&item), Ok) {
            Ok(mut object) => {
                object.meta_mut().managed_fields = None;
                self.by_name.insert(name(&item), Arc::new(object));
            }
            Err(error) => {
                tracing::error!(kind = %K::kind(&()), name = %item["metadata"]["name"], %error, "cannot read this object")
            }
        }
    }
}

fn name<N: for<'a> From<&'a str>>(item: &Value) -> N {
    item["metadata"]["name"].as_str().unwrap_or_default().into()
}
