//! Keeps the catalog current.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use k8s_openapi::api::core::v1::Node;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::lenient::Raw;
use super::{Catalog, listings};
use crate::api::{GpuQuota, GpuSite};
use crate::cluster::{Change, Follower, Labelled, Resync};
use crate::protocol::{Instant, QuotaName, SiteName};
use crate::sync::lock;
use crate::workload::Nodes;

/// One kind's objects. There are none to go by until `listed` is set.
struct Objects<N, K> {
    by_name: BTreeMap<N, Arc<K>>,
    unread_fields: BTreeMap<N, Vec<String>>,
    listed: Option<Instant>,
}

/// A site without peers is a list of one, whatever `GpuSite`s it has.
pub async fn run(
    follower: Follower,
    catalog: watch::Sender<Arc<Catalog>>,
    has_peers: bool,
) -> Infallible {
    let site = catalog.borrow().site.clone();
    let state = Mutex::new((
        Objects::<QuotaName, GpuQuota>::new(),
        Objects::<SiteName, GpuSite>::new(),
    ));
    let nodes = Mutex::new(None::<Arc<Nodes>>);
    let publish = || {
        let (quotas, sites) = &*lock(&state);
        let Some((as_of, nodes)) = quotas.listed.min(sites.listed).zip(lock(&nodes).clone()) else {
            return;
        };
        let listings = listings(has_peers.then_some(&sites.by_name), &site);
        let before = catalog.borrow().listings.clone();
        catalog.send_replace(Arc::new(Catalog {
            quotas: quotas.by_name.clone(),
            sites: sites.by_name.clone(),
            unread_fields: quotas.unread_fields.clone(),
            nodes,
            as_of,
            site: site.clone(),
            listings: if *before == listings {
                before
            } else {
                Arc::new(listings)
            },
        }));
    };
    let unprompted = Follower {
        resync: Resync::default(),
        ..follower.clone()
    };
    tokio::select! {
        never = follower.follow::<GpuQuota, _, _>(Some, |change| {
            lock(&state).0.apply(change);
            publish();
        }) => never,
        never = follower.follow::<GpuSite, _, _>(Some, |change| {
            lock(&state).1.apply(change);
            publish();
        }) => never,
        never = unprompted.follow::<Node, _, _>(Some, |change| {
            if relabel(&mut lock(&nodes), change) {
                publish();
            }
        }) => never,
    }
}

/// Returns whether any node's labels have changed. Most changes of a node are of its status.
fn relabel(nodes: &mut Option<Arc<Nodes>>, change: Change<Labelled>) -> bool {
    match (change, nodes) {
        (Change::Listed { items, .. }, nodes) => {
            let listed: Nodes = items
                .into_iter()
                .map(|node| (node.metadata.name, node.metadata.labels.into()))
                .collect();
            let differs = nodes.as_deref() != Some(&listed);
            if differs {
                *nodes = Some(Arc::new(listed));
            }
            differs
        }
        (Change::Applied(Labelled { metadata }), Some(nodes)) => {
            let differs = nodes
                .get(&metadata.name)
                .is_none_or(|labels| **labels != metadata.labels);
            if differs {
                Arc::make_mut(nodes).insert(metadata.name, metadata.labels.into());
            }
            differs
        }
        (Change::Deleted(node), Some(nodes)) => {
            Arc::make_mut(nodes).remove(&node.metadata.name).is_some()
        }
        _ => false,
    }
}

impl<N: Ord + Clone + for<'a> From<&'a str>, K: DeserializeOwned> Objects<N, K> {
    fn new() -> Self {
        Self {
            by_name: BTreeMap::new(),
            unread_fields: BTreeMap::new(),
            listed: None,
        }
    }

    fn apply(&mut self, change: Change<Raw>) {
        match change {
            Change::Listed { began, items } => {
                *self = Self {
                    listed: Some(began),
                    ..Self::new()
                };
                for item in items {
                    self.insert(item);
                }
            }
            Change::Applied(item) => self.insert(item),
            Change::Deleted(item) => {
                let name = N::from(&item.metadata.name);
                self.by_name.remove(&name);
                self.unread_fields.remove(&name);
            }
            Change::Lost => {}
        }
    }

    fn insert(&mut self, item: Raw) {
        let name = N::from(&item.metadata.name);
        let Some((object, unread)) = item.read() else {
            return tracing::error!(
                name = item.metadata.name,
                "cannot read this GpuQuota or GpuSite at all"
            );
        };
        if unread.is_empty() {
            self.unread_fields.remove(&name);
        } else if self
            .unread_fields
            .insert(name.clone(), unread.clone())
            .as_ref()
            != Some(&unread)
        {
            tracing::error!(
                name = item.metadata.name,
                fields = unread.join(", "),
                "cannot read these fields"
            );
        }
        self.by_name.insert(name, Arc::new(object));
    }
}
