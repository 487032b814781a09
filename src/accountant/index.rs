//! The GPU pods and claims of the cluster, sorted into the quotas that select their namespaces.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::namespace::Contents;
use crate::catalog::Catalog;
use crate::cluster::{Change, Labelled};
use crate::protocol::{Census, Event, Instant, Pod, PodUid, QuotaName, Second};
use crate::workload::{BYPASS, DeviceClaim, Holder, Labels, Rates};

pub(super) struct Index {
    pub catalog: Arc<Catalog>,
    rates: HashMap<QuotaName, Rates>,
    namespaces: HashMap<String, Namespace>,
    /// By namespace. Nothing counts for any quota until its namespace has been seen.
    contents: HashMap<String, Contents>,
    pods_seen: u64,
    /// When each list began, while its watch lasts.
    namespaces_listed: Option<Instant>,
    pods_listed: Option<Instant>,
    claims_listed: Option<Instant>,
    queue_changed: bool,
}

struct Namespace {
    labels: Labels,
    quotas: Vec<QuotaName>,
}

/// A pod in a list or a watch.
pub(super) struct Sighting {
    pub namespace: String,
    pub uid: PodUid,
    pub holder: Option<Box<Holder>>,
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
            contents: HashMap::new(),
            pods_seen: 0,
            namespaces_listed: None,
            pods_listed: None,
            claims_listed: None,
            queue_changed: false,
        }
    }

    pub fn pods_changed(&mut self, change: Change<Sighting>) -> Output {
        let (Sighting { namespace, uid, holder }, deleted) = match change {
            Change::Lost => {
                self.pods_listed = None;
                return Output::Lost;
            }
            Change::Listed { began, items } => {
                let listed: HashSet<&PodUid> = items.iter().map(|pod| &pod.uid).collect();
                self.contents.values_mut().for_each(|contents| contents.pods.retain(|uid, _| listed.contains(uid)));
                for Sighting { namespace, uid, holder } in items {
                    self.pods_seen += 1;
                    self.contents.entry(namespace).or_default().put_pod(&uid, holder, self.pods_seen);
                }
                self.pods_listed = Some(began);
                return self.recount(false);
            }
            Change::Applied(pod) => (pod, false),
            Change::Deleted(pod) => (pod, true),
        };
        let before = self.contents.get(&namespace).and_then(|contents| contents.pods.get(&uid)).map(|(pod, _)| pod);
        if before == holder.as_ref() && (!deleted || before.is_none()) {
            return Output::Nothing;
        }
        self.queue_changed |= before.into_iter().chain(&holder).any(|pod| pod.gates.ours || pod.group.is_some());
        self.pods_seen += 1;
        let number = self.pods_seen;
        let events = self.alter(&namespace, &uid, |contents| match deleted {
            true => _ = contents.pods.remove(&uid),
            false => contents.put_pod(&uid, holder, number),
        });
        self.if_complete(Output::Events(events))
    }

    pub fn claims_changed(&mut self, change: Change<(DeviceClaim, String)>, now: Second) -> Output {
        let events = match change {
            Change::Lost => {
                self.claims_listed = None;
                return Output::Lost;
            }
            Change::Listed { began, items } => {
                let listed: HashSet<&PodUid> = items.iter().map(|(claim, _)| &claim.uid).collect();
                for contents in self.contents.values_mut() {
                    let gone: Vec<PodUid> =
                        contents.claim_uids().filter(|uid| !listed.contains(uid)).cloned().collect();
                    gone.iter().for_each(|uid| contents.remove_claim(uid));
                }
                // A cluster without DRA is asked again and again, and that is no news.
                let is_news = self.claims_listed.replace(began) <= self.pods_listed.max(self.namespaces_listed)
                    || !items.is_empty();
                for (claim, namespace) in items {
                    self.contents.entry(namespace).or_default().put_claim(claim, now);
                }
                return if is_news { self.recount(false) } else { Output::Nothing };
            }
            Change::Applied((claim, namespace)) => {
                self.alter(&namespace, &claim.uid.clone(), |contents| contents.put_claim(claim, now))
            }
            Change::Deleted((claim, namespace)) => {
                self.alter(&namespace, &claim.uid, |contents| contents.remove_claim(&claim.uid))
            }
        };
        self.if_complete(Output::Events(events))
    }

    /// Charges the claims that no pod has named in time.
    pub fn end_doubts(&mut self, now: Second) -> Output {
        let overdue = self
            .contents
            .iter()
            .flat_map(|(namespace, contents)| contents.overdue(now).into_iter().map(|pod| (namespace.clone(), pod)));
        let mut events = Vec::new();
        for (namespace, pod) in overdue.collect::<Vec<_>>() {
            events.extend(self.alter(&namespace, &pod, |contents| contents.end_doubt(&pod, now)));
        }
        self.if_complete(Output::Events(events))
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
                self.recount(false)
            }
            Change::Applied(namespace) => {
                let has_contents = self.contents.contains_key(&namespace.metadata.name);
                self.queue_changed |= has_contents;
                if self.insert(namespace) && has_contents { self.recount(true) } else { Output::Nothing }
            }
            Change::Deleted(Labelled { metadata }) => {
                // The pod watch may be behind, and its deletions must still reach their quotas.
                if !self.contents.contains_key(&metadata.name) {
                    self.namespaces.remove(&metadata.name);
                }
                Output::Nothing
            }
        }
    }

    pub fn set_catalog(&mut self, catalog: Arc<Catalog>) -> Output {
        let before = std::mem::replace(&mut self.catalog, catalog);
        if Arc::ptr_eq(&before, &self.catalog) {
            return Output::Nothing;
        }
        let names = || before.quotas.keys().chain(self.catalog.quotas.keys());
        let edited: Vec<&QuotaName> = names().filter(|name| !self.catalog.has_same_spec(&before, name)).collect();
        self.queue_changed |= !edited.is_empty();
        let relabelled =
            !Arc::ptr_eq(&before.nodes, &self.catalog.nodes) && self.rates.values().any(Rates::selects_nodes);
        if before.is_read() && !relabelled && edited.iter().all(|name| before.scope(name) == self.catalog.scope(name)) {
            return Output::Nothing;
        }
        self.rates = rates(&self.catalog);
        for namespace in self.namespaces.values_mut() {
            namespace.quotas = select(&self.catalog, &namespace.labels);
        }
        self.recount(true)
    }

    /// Gives each quota's census once. A quota that does not exist here has no pods.
    pub fn census(&self, regrouped: bool) -> impl FnMut(&QuotaName) -> Census {
        let mut by_quota = HashMap::<&QuotaName, Vec<Pod>>::new();
        for (namespace, contents) in &self.contents {
            for (quota, rates) in self.quotas_of(namespace) {
                by_quota.entry(quota).or_default().extend(contents.all_entries(rates, &self.catalog.nodes));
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

    pub fn take_queue_change(&mut self) -> bool {
        std::mem::take(&mut self.queue_changed)
    }

    /// Each known namespace's contents, and whether the webhook is called for it. Nothing while the
    /// picture is partial.
    pub fn namespaces(&self) -> Option<impl Iterator<Item = (&str, &Contents, bool)>> {
        self.began()?;
        Some(self.contents.iter().filter_map(|(name, contents)| {
            Some((name.as_str(), contents, !self.namespaces.get(name)?.labels.contains_key(BYPASS)))
        }))
    }

    pub fn quotas_of(&self, namespace: &str) -> impl Iterator<Item = (&QuotaName, &Rates)> + use<'_> {
        let quotas = self.namespaces.get(namespace).into_iter().flat_map(|namespace| &namespace.quotas);
        quotas.filter_map(|quota| self.rates.get_key_value(quota))
    }

    /// Makes a change that touches one pod or claim, and returns what it means for each quota.
    fn alter(&mut self, namespace: &str, uid: &PodUid, change: impl FnOnce(&mut Contents)) -> Vec<(QuotaName, Event)> {
        let (name, mut contents) =
            self.contents.remove_entry(namespace).unwrap_or_else(|| (namespace.to_owned(), Contents::default()));
        let entries = |contents: &Contents| -> Vec<Vec<Pod>> {
            self.quotas_of(namespace).map(|(_, rates)| contents.entries(uid, rates, &self.catalog.nodes)).collect()
        };
        let before = entries(&contents);
        change(&mut contents);
        let mut events = Vec::new();
        for (((quota, _), before), after) in self.quotas_of(namespace).zip(before).zip(entries(&contents)) {
            let gone = before.iter().filter(|old| after.iter().all(|new| new.uid != old.uid));
            let gone = gone.map(|old| Event::PodDeleted(old.uid.clone()));
            let changed = after.iter().filter(|new| !before.contains(new)).cloned().map(Event::Pod);
            events.extend(gone.chain(changed).map(|event| (quota.clone(), event)));
        }
        if !contents.is_empty() {
            self.contents.insert(name, contents);
        }
        events
    }

    fn began(&self) -> Option<Instant> {
        self.pods_listed.min(self.namespaces_listed).min(self.claims_listed).filter(|_| self.catalog.is_read())
    }

    fn recount(&mut self, regrouped: bool) -> Output {
        self.contents.retain(|_, contents| !contents.is_empty());
        self.queue_changed = true;
        self.if_complete(Output::Census { regrouped })
    }

    /// Nothing is counted, or freed, from a partial picture.
    fn if_complete(&self, output: Output) -> Output {
        if self.began().is_some() { output } else { Output::Nothing }
    }

    /// Returns whether the namespace's quotas have changed.
    fn insert(&mut self, Labelled { metadata }: Labelled) -> bool {
        let quotas = select(&self.catalog, &metadata.labels);
        let changed = !quotas.iter().eq(self.quotas_of(&metadata.name).map(|(quota, _)| quota));
        self.namespaces.insert(metadata.name, Namespace { labels: metadata.labels, quotas });
        changed
    }
}

fn select(catalog: &Catalog, labels: &Labels) -> Vec<QuotaName> {
    catalog.selecting(labels).map(|(name, _)| name.clone()).collect()
}

fn rates(catalog: &Catalog) -> HashMap<QuotaName, Rates> {
    catalog.quotas.iter().map(|(name, quota)| (name.clone(), Rates::of(&quota.spec))).collect()
}
