//! The GPU pods of the cluster, sorted into the quotas that select their namespaces.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::catalog::Catalog;
use crate::cluster::{Change, Labelled};
use crate::protocol::{Census, Event, Instant, Pod, PodUid, QuotaName};

pub(super) struct Index {
    catalog: Arc<Catalog>,
    namespaces: HashMap<String, Namespace>,
    /// By namespace. A pod counts for no quota until its namespace has been seen.
    pods: HashMap<String, HashMap<PodUid, Pod>>,
    /// When each list began, while its watch lasts.
    namespaces_listed: Option<Instant>,
    pods_listed: Option<Instant>,
}

struct Namespace {
    labels: BTreeMap<String, String>,
    quotas: Vec<QuotaName>,
}

/// What the machines must be told.
pub(super) enum Output {
    Nothing,
    Lost,
    Event(Vec<QuotaName>, Event),
    Census { regrouped: bool },
}

impl Index {
    pub fn new(catalog: Arc<Catalog>) -> Self {
        Self { catalog, namespaces: HashMap::new(), pods: HashMap::new(), namespaces_listed: None, pods_listed: None }
    }

    pub fn pods_changed(&mut self, change: Change<(String, Pod)>) -> Output {
        let (namespace, event) = match change {
            Change::Lost => {
                self.pods_listed = None;
                return Output::Lost;
            }
            Change::Listed { began, items } => {
                self.pods.clear();
                for (namespace, pod) in items {
                    self.pods.entry(namespace).or_default().insert(pod.uid.clone(), pod);
                }
                self.pods_listed = Some(began);
                return self.if_complete(Output::Census { regrouped: false });
            }
            Change::Applied((namespace, pod)) => {
                let before = self.pods.entry(namespace.clone()).or_default().insert(pod.uid.clone(), pod.clone());
                if before.as_ref() == Some(&pod) {
                    return Output::Nothing;
                }
                (namespace, Event::Pod(pod))
            }
            Change::Deleted((namespace, pod)) => {
                if self.pods.get_mut(&namespace).is_some_and(|pods| pods.remove(&pod.uid).is_some() && pods.is_empty())
                {
                    self.pods.remove(&namespace);
                }
                (namespace, Event::PodDeleted(pod.uid))
            }
        };
        self.if_complete(Output::Event(self.quotas_of(&namespace).to_vec(), event))
    }

    pub fn namespaces_changed(&mut self, change: Change<Labelled>) -> Output {
        match change {
            Change::Lost => {
                self.namespaces_listed = None;
                Output::Lost
            }
            Change::Listed { began, items } => {
                self.namespaces.clear();
                items.into_iter().for_each(|namespace| _ = self.insert(namespace));
                self.namespaces_listed = Some(began);
                self.if_complete(Output::Census { regrouped: false })
            }
            Change::Applied(namespace) => {
                let has_pods = self.pods.contains_key(&namespace.metadata.name);
                if self.insert(namespace) && has_pods {
                    self.if_complete(Output::Census { regrouped: true })
                } else {
                    Output::Nothing
                }
            }
            Change::Deleted(Labelled { metadata }) => {
                // The pod watch may be behind, and its deletions must still reach their quotas.
                if !self.pods.contains_key(&metadata.name) {
                    self.namespaces.remove(&metadata.name);
                }
                Output::Nothing
            }
        }
    }

    pub fn set_catalog(&mut self, catalog: Arc<Catalog>) -> Output {
        let before = std::mem::replace(&mut self.catalog, catalog);
        let selectors = |catalog: &Arc<Catalog>| {
            catalog
                .quotas
                .iter()
                .map(|(name, quota)| (name.clone(), quota.spec.namespace_selector.clone()))
                .collect::<Vec<_>>()
        };
        if before.is_read() && selectors(&before) == selectors(&self.catalog) {
            return Output::Nothing;
        }
        for namespace in self.namespaces.values_mut() {
            namespace.quotas = select(&self.catalog, &namespace.labels);
        }
        self.if_complete(Output::Census { regrouped: true })
    }

    /// Gives each quota's census once. A quota that does not exist here has no pods.
    pub fn census(&self, regrouped: bool) -> impl FnMut(&QuotaName) -> Census {
        let mut by_quota = HashMap::<&QuotaName, Vec<Pod>>::new();
        for (namespace, pods) in &self.pods {
            for quota in self.quotas_of(namespace) {
                by_quota.entry(quota).or_default().extend(pods.values().cloned());
            }
        }
        let began = self.began().unwrap_or_default();
        move |quota| Census {
            began,
            regrouped,
            scope: self.catalog.scope(quota),
            pods: by_quota.remove(quota).unwrap_or_default(),
        }
    }

    fn began(&self) -> Option<Instant> {
        self.pods_listed.min(self.namespaces_listed).filter(|_| self.catalog.is_read())
    }

    /// Nothing is counted, or freed, from a partial picture.
    fn if_complete(&self, output: Output) -> Output {
        if self.began().is_some() { output } else { Output::Nothing }
    }

    fn quotas_of(&self, namespace: &str) -> &[QuotaName] {
        self.namespaces.get(namespace).map_or(&[], |namespace| &namespace.quotas)
    }

    /// Returns whether the namespace's quotas have changed.
    fn insert(&mut self, Labelled { metadata }: Labelled) -> bool {
        let quotas = select(&self.catalog, &metadata.labels);
        let changed = quotas != self.quotas_of(&metadata.name);
        self.namespaces.insert(metadata.name, Namespace { labels: metadata.labels, quotas });
        changed
    }
}

fn select(catalog: &Catalog, labels: &BTreeMap<String, String>) -> Vec<QuotaName> {
    catalog.selecting(labels).map(|(name, _)| name.clone()).collect()
}
