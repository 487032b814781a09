//! The GPU pods and claims of the cluster, sorted into the quotas that select their namespaces.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::ended::Ended;
use super::namespace::Contents;
use crate::catalog::Catalog;
use crate::cluster::{Change, Labelled};
use crate::protocol::{Census, Event, Instant, Pod, PodUid, QuotaName, Second};
use crate::workload::{BYPASS, DeviceClaim, GpuPod, Labels, Rates};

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
    ended: Ended,
    /// Whether any pod or claim may be one that cannot be read.
    has_unreadable: bool,
}

struct Namespace {
    labels: Labels,
    quotas: Vec<QuotaName>,
    /// When a new label was seen to bring it into a quota. Its pods owe that quota nothing from before.
    joined: HashMap<QuotaName, Second>,
}

/// A pod in a list or a watch.
pub(super) struct Sighting {
    pub namespace: String,
    pub uid: PodUid,
    pub gpu_pod: Option<Box<GpuPod>>,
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
            ended: Ended::default(),
            has_unreadable: false,
        }
    }

    pub fn pods_changed(&mut self, change: Change<Sighting>, now: Second) -> Output {
        let (
            Sighting {
                namespace,
                uid,
                gpu_pod,
            },
            deleted,
        ) = match change {
            Change::Lost => {
                self.pods_listed = None;
                return Output::Lost;
            }
            Change::Listed { began, items } => {
                let listed: HashSet<&PodUid> = items.iter().map(|pod| &pod.uid).collect();
                self.contents
                    .values_mut()
                    .for_each(|contents| contents.pods.retain(|uid, _| listed.contains(uid)));
                for Sighting {
                    namespace,
                    uid,
                    gpu_pod,
                } in items
                {
                    self.pods_seen += 1;
                    self.has_unreadable |= gpu_pod.as_ref().is_some_and(|pod| pod.unreadable);
                    self.contents.entry(namespace).or_default().put_pod(
                        &uid,
                        gpu_pod,
                        self.pods_seen,
                    );
                }
                self.pods_listed = Some(began);
                return self.recount(false);
            }
            Change::Applied(pod) => (pod, false),
            Change::Deleted(pod) => (pod, true),
        };
        self.has_unreadable |= gpu_pod.as_ref().is_some_and(|pod| pod.unreadable);
        if deleted && self.began().is_none() {
            self.note_end(&namespace, &uid, now, |contents| {
                contents.put_pod(&uid, gpu_pod.clone(), 0)
            });
        }
        let before = self
            .contents
            .get(&namespace)
            .and_then(|contents| contents.pods.get(&uid))
            .map(|(pod, _)| pod);
        if before == gpu_pod.as_ref() && (!deleted || before.is_none()) {
            return Output::Nothing;
        }
        self.queue_changed |= before
            .into_iter()
            .chain(&gpu_pod)
            .any(|pod| pod.gates.ours || pod.group.is_some());
        self.pods_seen += 1;
        let number = self.pods_seen;
        let events = self.alter(&namespace, &uid, |contents| match deleted {
            true => _ = contents.pods.remove(&uid),
            false => contents.put_pod(&uid, gpu_pod, number),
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
                    let gone: Vec<PodUid> = contents
                        .claim_uids()
                        .filter(|uid| !listed.contains(uid))
                        .cloned()
                        .collect();
                    gone.iter().for_each(|uid| contents.remove_claim(uid));
                }
                // A cluster without DRA is asked again and again, and that is no news.
                let is_news = self.claims_listed.replace(began)
                    <= self.pods_listed.max(self.namespaces_listed)
                    || !items.is_empty();
                for (claim, namespace) in items {
                    self.has_unreadable |= claim.unreadable;
                    self.contents
                        .entry(namespace)
                        .or_default()
                        .put_claim(claim, now);
                }
                return if is_news {
                    self.recount(false)
                } else {
                    Output::Nothing
                };
            }
            Change::Applied((claim, namespace)) => {
                self.has_unreadable |= claim.unreadable;
                self.alter(&namespace, &claim.uid.clone(), |contents| {
                    contents.put_claim(claim, now)
                })
            }
            Change::Deleted((claim, namespace)) => {
                if self.began().is_none() {
                    self.note_end(&namespace, &claim.uid, now, |contents| {
                        contents.put_claim(claim.clone(), now)
                    });
                }
                self.alter(&namespace, &claim.uid, |contents| {
                    contents.remove_claim(&claim.uid)
                })
            }
        };
        self.if_complete(Output::Events(events))
    }

    /// Charges the claims that no pod has named in time.
    pub fn end_doubts(&mut self, now: Second) -> Output {
        let overdue = self.contents.iter().flat_map(|(namespace, contents)| {
            contents
                .overdue(now)
                .into_iter()
                .map(|pod| (namespace.clone(), pod))
        });
        let mut events = Vec::new();
        for (namespace, pod) in overdue.collect::<Vec<_>>() {
            events.extend(self.alter(&namespace, &pod, |contents| contents.end_doubt(&pod, now)));
        }
        self.if_complete(Output::Events(events))
    }

    pub fn namespaces_changed(&mut self, change: Change<Labelled>, now: Second) -> Output {
        match change {
            Change::Lost => {
                self.namespaces_listed = None;
                Output::Lost
            }
            Change::Listed { began, items } => {
                let listed: HashSet<&String> = items
                    .iter()
                    .map(|namespace| &namespace.metadata.name)
                    .collect();
                self.namespaces.retain(|name, _| listed.contains(name));
                for namespace in items {
                    self.insert(namespace, now);
                }
                self.namespaces_listed = Some(began);
                self.recount(false)
            }
            Change::Applied(namespace) => {
                let has_contents = self.contents.contains_key(&namespace.metadata.name);
                self.queue_changed |= has_contents;
                if self.insert(namespace, now) && has_contents {
                    self.recount(true)
                } else {
                    Output::Nothing
                }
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
        let edited: Vec<&QuotaName> = names()
            .filter(|name| !self.catalog.has_same_spec(&before, name))
            .collect();
        self.queue_changed |= !edited.is_empty();
        let relabelled = !Arc::ptr_eq(&before.nodes, &self.catalog.nodes)
            && self.rates.values().any(Rates::selects_nodes);
        if before.is_read()
            && !relabelled
            && edited
                .iter()
                .all(|name| before.scope(name) == self.catalog.scope(name))
        {
            return Output::Nothing;
        }
        self.rates = rates(&self.catalog);
        for namespace in self.namespaces.values_mut() {
            namespace.quotas = select(&self.catalog, &namespace.labels);
        }
        self.recount(true)
    }

    /// What to tell each of `quotas`, in order. One that does not exist here has no pods.
    pub fn census(&mut self, quotas: &[QuotaName], regrouped: bool) -> Vec<(QuotaName, Event)> {
        let mut ended = std::mem::take(&mut self.ended);
        let mut by_quota = HashMap::<&QuotaName, Vec<Pod>>::new();
        for (namespace, contents) in &self.contents {
            for (quota, rates) in self.quotas_of(namespace) {
                let entries = contents.all_entries(rates, &self.catalog.nodes);
                by_quota
                    .entry(quota)
                    .or_default()
                    .extend(entries.map(|pod| self.since_joining(namespace, quota, pod)));
            }
        }
        let (began, mut events) = (self.began().unwrap_or_default(), Vec::new());
        for quota in quotas {
            let (scope, mut pods) = (
                self.catalog.scope(quota),
                by_quota.remove(quota).unwrap_or_default(),
            );
            let gone = ended.take(quota, scope, &pods);
            pods.extend(gone.iter().cloned());
            events.push((
                quota.clone(),
                Event::Census(Census {
                    began,
                    regrouped,
                    scope,
                    pods,
                }),
            ));
            events.extend(
                gone.into_iter()
                    .map(|pod| (quota.clone(), Event::PodDeleted(pod.uid))),
            );
        }
        events
    }

    /// For each quota, the pods and claims that it charges at their worst.
    pub fn unreadable(&mut self) -> BTreeMap<QuotaName, Vec<String>> {
        let mut named = BTreeMap::<QuotaName, Vec<String>>::new();
        if !std::mem::take(&mut self.has_unreadable) {
            return named;
        }
        let mut found_any = false;
        for (namespace, contents) in &self.contents {
            for (uid, kind, name) in contents.unreadable() {
                found_any = true;
                for (quota, rates) in self.quotas_of(namespace) {
                    if !contents.entries(uid, rates, &self.catalog.nodes).is_empty() {
                        named
                            .entry(quota.clone())
                            .or_default()
                            .push(format!("{kind} {namespace}/{name}"));
                    }
                }
            }
        }
        self.has_unreadable = found_any;
        for names in named.values_mut() {
            names.sort();
        }
        named
    }

    pub fn take_queue_change(&mut self) -> bool {
        std::mem::take(&mut self.queue_changed)
    }

    /// Each known namespace's contents, and whether the webhook is called for it. Nothing while the
    /// picture is partial.
    pub fn namespaces(&self) -> Option<impl Iterator<Item = (&str, &Contents, bool)>> {
        self.began()?;
        Some(self.contents.iter().filter_map(|(name, contents)| {
            Some((
                name.as_str(),
                contents,
                !self.namespaces.get(name)?.labels.contains_key(BYPASS),
            ))
        }))
    }

    pub fn quotas_of(
        &self,
        namespace: &str,
    ) -> impl Iterator<Item = (&QuotaName, &Rates)> + use<'_> {
        let quotas = self
            .namespaces
            .get(namespace)
            .into_iter()
            .flat_map(|namespace| &namespace.quotas);
        quotas.filter_map(|quota| self.rates.get_key_value(quota))
    }

    /// Makes a change that touches one pod or claim, and returns what it means for each quota.
    fn alter(
        &mut self,
        namespace: &str,
        uid: &PodUid,
        change: impl FnOnce(&mut Contents),
    ) -> Vec<(QuotaName, Event)> {
        let (name, mut contents) = self
            .contents
            .remove_entry(namespace)
            .unwrap_or_else(|| (namespace.to_owned(), Contents::default()));
        let entries = |contents: &Contents| -> Vec<Vec<Pod>> {
            self.quotas_of(namespace)
                .map(|(_, rates)| contents.entries(uid, rates, &self.catalog.nodes))
                .collect()
        };
        let before = entries(&contents);
        change(&mut contents);
        let mut events = Vec::new();
        for (((quota, _), before), after) in self
            .quotas_of(namespace)
            .zip(before)
            .zip(entries(&contents))
        {
            let gone = before
                .iter()
                .filter(|old| after.iter().all(|new| new.uid != old.uid));
            let gone = gone.map(|old| Event::PodDeleted(old.uid.clone()));
            let changed = after.iter().filter(|new| !before.contains(new));
            let changed =
                changed.map(|pod| Event::Pod(self.since_joining(namespace, quota, pod.clone())));
            events.extend(gone.chain(changed).map(|event| (quota.clone(), event)));
        }
        if !contents.is_empty() {
            self.contents.insert(name, contents);
        }
        events
    }

    /// For a pod or claim that is deleted while the picture is partial. `put` enters it as it was last.
    fn note_end(
        &mut self,
        namespace: &str,
        uid: &PodUid,
        now: Second,
        put: impl FnOnce(&mut Contents),
    ) {
        self.alter(namespace, uid, put);
        let Some(contents) = self.contents.get(namespace) else {
            return;
        };
        let mut ends = Vec::new();
        for (quota, rates) in self.quotas_of(namespace) {
            // The others are claims that stand for it, and they end by themselves.
            let own = contents
                .entries(uid, rates, &self.catalog.nodes)
                .into_iter();
            let own = own.filter(|entry| entry.uid.as_str().starts_with(uid.as_str()));
            ends.extend(
                own.map(|entry| (quota.clone(), self.since_joining(namespace, quota, entry))),
            );
        }
        for (quota, entry) in ends {
            self.ended
                .add(self.catalog.scope(&quota), quota, entry, now);
        }
    }

    fn since_joining(&self, namespace: &str, quota: &QuotaName, pod: Pod) -> Pod {
        let joined = self
            .namespaces
            .get(namespace)
            .and_then(|namespace| namespace.joined.get(quota));
        Pod {
            bound: pod
                .bound
                .map(|bound| joined.map_or(bound, |joined| bound.max(*joined))),
            ..pod
        }
    }

    fn began(&self) -> Option<Instant> {
        self.pods_listed
            .min(self.namespaces_listed)
            .min(self.claims_listed)
            .filter(|_| self.catalog.is_read())
    }

    fn recount(&mut self, regrouped: bool) -> Output {
        self.contents.retain(|_, contents| !contents.is_empty());
        self.queue_changed = true;
        self.if_complete(Output::Census { regrouped })
    }

    /// Nothing is counted, or freed, from a partial picture.
    fn if_complete(&self, output: Output) -> Output {
        if self.began().is_some() {
            output
        } else {
            Output::Nothing
        }
    }

    /// Returns whether the namespace's quotas have changed.
    fn insert(&mut self, Labelled { metadata }: Labelled, now: Second) -> bool {
        let quotas = select(&self.catalog, &metadata.labels);
        let changed = !quotas
            .iter()
            .eq(self.quotas_of(&metadata.name).map(|(quota, _)| quota));
        let mut joined = HashMap::new();
        if let Some(before) = self.namespaces.get(&metadata.name) {
            for quota in &quotas {
                let at = if before.quotas.contains(quota) {
                    before.joined.get(quota).copied()
                } else {
                    Some(now)
                };
                joined.extend(at.map(|at| (quota.clone(), at)));
            }
        }
        self.namespaces.insert(
            metadata.name,
            Namespace {
                labels: metadata.labels,
                quotas,
                joined,
            },
        );
        changed
    }
}

fn select(catalog: &Catalog, labels: &Labels) -> Vec<QuotaName> {
    catalog
        .selecting(labels)
        .map(|(name, _)| name.clone())
        .collect()
}

fn rates(catalog: &Catalog) -> HashMap<QuotaName, Rates> {
    catalog
        .quotas
        .iter()
        .map(|(name, quota)| (name.clone(), catalog.rates(quota)))
        .collect()
}
