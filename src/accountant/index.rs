//! The GPU pods of the cluster, sorted into the quotas that select their namespaces.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::api::GpuQuota;
use crate::catalog::Catalog;
use crate::cluster::{Change, Labelled};
use crate::protocol::{Census, Event, Instant, Pod, PodUid, QuotaName};
use crate::workload::{Holder, Rates};

pub(super) struct Index {
    catalog: Arc<Catalog>,
    rates: HashMap<QuotaName, Rates>,
    namespaces: HashMap<String, Namespace>,
    /// By namespace. A pod counts for no quota until its namespace has been seen.
    pods: HashMap<String, HashMap<PodUid, Holder>>,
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
    Events(Vec<(QuotaName, Event)>),
    Census { regrouped: bool },
}

impl Index {
    pub fn new(catalog: Arc<Catalog>) -> Self {
        Self {
            rates: rates(&catalog),
            catalog,
            namespaces: HashMap::new(),
            pods: HashMap::new(),
            namespaces_listed: None,
            pods_listed: None,
        }
    }

    pub fn pods_changed(&mut self, change: Change<(String, Holder)>) -> Output {
        let (namespace, pod, deleted) = match change {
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
                (namespace, pod, false)
            }
            Change::Deleted((namespace, pod)) => {
                if self.pods.get_mut(&namespace).is_some_and(|pods| pods.remove(&pod.uid).is_some() && pods.is_empty())
                {
                    self.pods.remove(&namespace);
                }
                (namespace, pod, true)
            }
        };
        let event = |pod: Pod| if deleted { Event::PodDeleted(pod.uid) } else { Event::Pod(pod) };
        let events = self
            .quotas_of(&namespace)
            .iter()
            .filter_map(|quota| Some((quota.clone(), event(self.count(quota, &pod)?))));
        self.if_complete(Output::Events(events.collect()))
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
        let unchanged = |(name, quota): (&QuotaName, &Arc<GpuQuota>)| {
            before
                .quotas
                .get(name)
                .is_some_and(|old| Arc::ptr_eq(old, quota) || before.scope(name) == self.catalog.scope(name))
        };
        if before.is_read()
            && before.quotas.len() == self.catalog.quotas.len()
            && self.catalog.quotas.iter().all(unchanged)
        {
            return Output::Nothing;
        }
        self.rates = rates(&self.catalog);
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
                by_quota.entry(quota).or_default().extend(pods.values().filter_map(|pod| self.count(quota, pod)));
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

    fn count(&self, quota: &QuotaName, pod: &Holder) -> Option<Pod> {
        self.rates.get(quota)?.count(pod)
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

fn rates(catalog: &Catalog) -> HashMap<QuotaName, Rates> {
    catalog.quotas.iter().map(|(name, quota)| (name.clone(), Rates::with(&quota.spec.resources))).collect()
}
