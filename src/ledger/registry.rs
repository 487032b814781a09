//! The quotas that this replica keeps: its own, and those that it has only stored or heard of.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use kube::Client;

use super::{Handle, Outlets, task};
use crate::catalog::{Catalog, CatalogReceiver};
use crate::protocol::{Contact, Event, Machine, Member, News, QuotaName, ReplicaId, Settings};
use crate::sync::lock;

pub struct Ledgers {
    client: Client,
    member: Member,
    replica: ReplicaId,
    settings: Settings,
    catalog: CatalogReceiver,
    outlets: Outlets,
    state: Mutex<State>,
}

/// The handles, and what a new one must be told. Every quota of `catalog` has a handle.
struct State {
    handles: BTreeMap<QuotaName, Arc<Handle>>,
    catalog: Arc<Catalog>,
    contact: Arc<Contact>,
    leading: bool,
}

impl Ledgers {
    pub fn new(
        client: Client,
        member: Member,
        settings: Settings,
        catalog: CatalogReceiver,
        outlets: Outlets,
    ) -> Arc<Self> {
        let state = State {
            handles: BTreeMap::new(),
            catalog: Arc::new(Catalog::unread(member.site.clone())),
            contact: Arc::default(),
            leading: false,
        };
        Arc::new(Self {
            client,
            member,
            replica: ReplicaId(rand::random()),
            settings,
            catalog,
            outlets,
            state: Mutex::new(state),
        })
    }

    pub fn find(&self, quota: &QuotaName) -> Option<Arc<Handle>> {
        lock(&self.state).handles.get(quota).cloned()
    }

    /// Starts the quota's task if it has none. Only for one who has seen an object or a row of it.
    pub fn open(&self, quota: &QuotaName) -> Arc<Handle> {
        self.open_in(&mut lock(&self.state), quota)
    }

    pub fn all(&self) -> Vec<Arc<Handle>> {
        lock(&self.state).handles.values().cloned().collect()
    }

    /// An event for a quota that is not kept is dropped.
    pub fn send(&self, quota: &QuotaName, event: Event) {
        if let Some(handle) = self.find(quota) {
            handle.send(event);
        }
    }

    /// Passes on what a peer has said, also of a quota that is new here.
    pub fn hear(&self, quota: &QuotaName, news: News) {
        self.open(quota).send(Event::Heard(news));
    }

    pub fn broadcast(&self, event: &Event) {
        let mut state = lock(&self.state);
        match event {
            Event::Contact(contact) => state.contact = contact.clone(),
            Event::Leading(leading) => state.leading = *leading,
            _ => {}
        }
        for handle in state.handles.values() {
            handle.send(event.clone());
        }
    }

    /// As last broadcast.
    pub fn contact(&self) -> Arc<Contact> {
        lock(&self.state).contact.clone()
    }

    /// Each catalog as it comes, which the machines may not have yet.
    pub fn catalogs(&self) -> CatalogReceiver {
        self.catalog.clone()
    }

    /// Gives every machine the latest catalog, opens its new quotas, and returns it. The webhook
    /// judges a pod by what this returns, so that a machine never has an older quota than the one
    /// that selected the pod.
    pub fn apply_catalog(&self) -> Arc<Catalog> {
        let mut state = lock(&self.state);
        let catalog = self.catalog.borrow().clone();
        let before = std::mem::replace(&mut state.catalog, catalog.clone());
        if Arc::ptr_eq(&before, &catalog) {
            return catalog;
        }
        for (name, handle) in &state.handles {
            if catalog.as_of != before.as_of || !catalog.has_same_config(&before, name) {
                handle.send(configured(&catalog, name));
            }
        }
        for name in catalog.quotas.keys() {
            self.open_in(&mut state, name);
        }
        catalog
    }

    fn open_in(&self, state: &mut State, name: &QuotaName) -> Arc<Handle> {
        if let Some(handle) = state.handles.get(name) {
            return handle.clone();
        }
        let machine = Machine::new(self.member.clone(), self.replica, self.settings);
        let handle = Arc::new(Handle::new(name.clone(), machine));
        handle.send(Event::Contact(state.contact.clone()));
        handle.send(Event::Leading(state.leading));
        if state.catalog.is_read() {
            handle.send(configured(&state.catalog, name));
        }
        state.handles.insert(name.clone(), handle.clone());
        tokio::spawn(task::drive(
            self.client.clone(),
            self.outlets.clone(),
            handle.clone(),
        ));
        handle
    }
}

fn configured(catalog: &Catalog, name: &QuotaName) -> Event {
    Event::Configured {
        config: catalog.config(name),
        as_of: catalog.as_of,
    }
}
