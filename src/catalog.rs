//! This site's `GpuQuota`s, `GpuSite`s and nodes, kept current for everyone who needs them.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use k8s_openapi::api::core::v1::Node;
use kube::{Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::watch;

use crate::api::{Budget, GpuQuota, GpuSite, MAX_LIMIT, Quantity};
use crate::cluster::{Change, Labelled, Resync, follow};
use crate::protocol::{Config, Digest, Gpus, Hasher, Instant, Listing, Policy, Quota, QuotaName, SiteName};
use crate::sync::lock;
use crate::workload::Nodes;

#[derive(Clone)]
pub struct Catalog {
    pub quotas: BTreeMap<QuotaName, Arc<GpuQuota>>,
    pub sites: BTreeMap<SiteName, Arc<GpuSite>>,
    pub nodes: Arc<Nodes>,
    /// The lists of quotas and sites were begun at this time or later.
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
            nodes: Arc::default(),
            as_of: Instant::default(),
            site,
            listings: Arc::default(),
        }
    }

    /// From lists that were made by hand. `sites` is absent for a fleet of one.
    pub fn of(site: SiteName, quota: GpuQuota, sites: Option<&[GpuSite]>) -> Self {
        let by_name = |site: &GpuSite| (site.name_any().as_str().into(), Arc::new(site.clone()));
        let sites: Option<BTreeMap<_, _>> = sites.map(|sites| sites.iter().map(by_name).collect());
        Self {
            quotas: [(quota.name_any().as_str().into(), Arc::new(quota))].into(),
            listings: Arc::new(listings(sites.as_ref(), &site)),
            sites: sites.unwrap_or_default(),
            ..Self::unread(site)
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

    /// Whether `config` is sure to be as it was `before`. It is quick, as most changes are of a status.
    pub fn has_same_config(&self, before: &Self, name: &QuotaName) -> bool {
        Arc::ptr_eq(&self.listings, &before.listings) && self.has_same_spec(before, name)
    }

    pub fn has_same_spec(&self, before: &Self, name: &QuotaName) -> bool {
        match (self.quotas.get(name), before.quotas.get(name)) {
            (Some(new), Some(old)) => Arc::ptr_eq(new, old) || new.spec == old.spec,
            (new, old) => new.is_none() && old.is_none(),
        }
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
        Quota {
            limit: gpus(&quota.spec.limit),
            home: quota.spec.home.as_str().into(),
            policy,
            budget: quota.spec.budget.as_ref().map(Budget::time),
            scope: scope(quota),
        }
    }
}

/// Keeps `catalog` current. A site without peers is a list of one, whatever `GpuSite`s it has.
pub async fn run(client: Client, catalog: watch::Sender<Arc<Catalog>>, resync: Resync, has_peers: bool) -> Infallible {
    let site = catalog.borrow().site.clone();
    let state = Mutex::new((Objects::<QuotaName, GpuQuota>::new(), Objects::<SiteName, GpuSite>::new()));
    let nodes = Mutex::new(None::<Arc<Nodes>>);
    let publish = || {
        let (quotas, sites) = &*lock(&state);
        let Some((as_of, nodes)) = quotas.listed.min(sites.listed).zip(lock(&nodes).clone()) else { return };
        let listings = listings(has_peers.then_some(&sites.by_name), &site);
        let before = catalog.borrow().listings.clone();
        let listings = if *before == listings { before } else { Arc::new(listings) };
        let (quotas, sites) = (quotas.by_name.clone(), sites.by_name.clone());
        catalog.send_replace(Arc::new(Catalog { quotas, sites, nodes, as_of, site: site.clone(), listings }));
    };
    let unprompted = Resync::default();
    tokio::select! {
        never = follow::<GpuQuota, _, _>(&client, &resync, Some, |change| {
            lock(&state).0.apply(change);
            publish();
        }) => never,
        never = follow::<GpuSite, _, _>(&client, &resync, Some, |change| {
            lock(&state).1.apply(change);
            publish();
        }) => never,
        never = follow::<Node, _, _>(&client, &unprompted, Some, |change| {
            if relabel(&mut lock(&nodes), change) {
                publish();
            }
        }) => never,
    }
}

fn listings(sites: Option<&BTreeMap<SiteName, Arc<GpuSite>>>, own: &SiteName) -> BTreeMap<SiteName, Listing> {
    let listing = |(name, site): (&SiteName, &Arc<GpuSite>)| {
        (name.clone(), Listing { retired: site.spec.retired, cluster: site.spec.cluster_id.as_deref().map(Into::into) })
    };
    sites.map_or_else(|| [(own.clone(), Listing::default())].into(), |sites| sites.iter().map(listing).collect())
}

/// Returns whether any node's labels have changed. Most changes of a node are of its status.
fn relabel(nodes: &mut Option<Arc<Nodes>>, change: Change<Labelled>) -> bool {
    match (change, nodes) {
        (Change::Listed { items, .. }, nodes) => {
            let listed: Nodes =
                items.into_iter().map(|node| (node.metadata.name, node.metadata.labels.into())).collect();
            let differs = nodes.as_deref() != Some(&listed);
            if differs {
                *nodes = Some(Arc::new(listed));
            }
            differs
        }
        (Change::Applied(Labelled { metadata }), Some(nodes)) => {
            let differs = nodes.get(&metadata.name).is_none_or(|labels| **labels != metadata.labels);
            if differs {
                Arc::make_mut(nodes).insert(metadata.name, metadata.labels.into());
            }
            differs
        }
        (Change::Deleted(node), Some(nodes)) => Arc::make_mut(nodes).remove(&node.metadata.name).is_some(),
        _ => false,
    }
}

fn scope(quota: &GpuQuota) -> Digest {
    let spec = &quota.spec;
    let rates = [&spec.resources, &spec.device_classes, &spec.runtime_classes];
    let fields = (&spec.namespace_selector, rates, &spec.node_label_selector);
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
