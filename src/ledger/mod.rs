//! One task for each quota, which drives its state machine against the API server.
//!
//! The webhook, the accountant, the gossip and the reconciler feed it events, and know nothing of
//! each other. An event is applied under a lock and only changes what the machine knows, so there is
//! no queue to grow while the API server is slow.

mod exchange;
mod look_up;
mod store;
mod task;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

pub use exchange::Exchange;
use kube::{Client, ResourceExt};
pub use task::{Handle, Refused, Reserved};
use tokio::sync::Notify;

use crate::api::GpuLedger;
use crate::catalog::{Catalog, CatalogReceiver};
use crate::cluster::{Change, Follower, Resync};
use crate::protocol::{Contact, Event, Machine, Member, QuotaName, ReplicaId, Settings};
use crate::sync::{self, lock};

pub struct Ledgers {
    pub member: Member,
    pub settings: Settings,
    pub exchange: Exchange,
    pub catalog: CatalogReceiver,
    pub config_resync: Resync,
    pub pod_resync: Resync,
    /// Wakes the queue: a turn, or a pod that waits, has changed.
    pub queue_change: Notify,
    client: Client,
    replica: ReplicaId,
    state: Mutex<State>,
    /// Quotas whose picture may have changed since the reconciler last looked.
    changed: Mutex<BTreeSet<QuotaName>>,
    change: Notify,
}

/// The handles, and what a new one must be told.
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
    ) -> Arc<Self> {
        let state = State {
            handles: BTreeMap::new(),
            catalog: catalog.borrow().clone(),
            contact: Arc::default(),
            leading: false,
        };
        Arc::new(Self {
            exchange: Exchange::new(member.clone()),
            member,
            settings,
            catalog,
            config_resync: Resync::default(),
            pod_resync: Resync::default(),
            queue_change: Notify::new(),
            client,
            replica: ReplicaId(rand::random()),
            state: Mutex::new(state),
            changed: Mutex::default(),
            change: Notify::new(),
        })
    }

    /// A quota's handle. The first call starts its task.
    pub fn get(self: &Arc<Self>, name: &QuotaName) -> Arc<Handle> {
        let mut state = lock(&self.state);
        if let Some(handle) = state.handles.get(name) {
            return handle.clone();
        }
        let handle = Arc::new(Handle::new(
            name.clone(),
            Machine::new(self.member.clone(), self.replica, self.settings),
        ));
        handle.send(Event::Contact(state.contact.clone()));
        handle.send(Event::Leading(state.leading));
        if state.catalog.is_read() {
            handle.send(Event::Configured {
                config: state.catalog.config(name),
                as_of: state.catalog.as_of,
            });
        }
        state.handles.insert(name.clone(), handle.clone());
        tokio::spawn(task::drive(self.clone(), handle.clone()));
        handle
    }

    pub fn all(&self) -> Vec<Arc<Handle>> {
        lock(&self.state).handles.values().cloned().collect()
    }

    pub fn broadcast(&self, event: &Event) {
        let mut state = lock(&self.state);
        match event {
            Event::Contact(contact) => state.contact = contact.clone(),
            Event::Leading(leading) => state.leading = *leading,
            _ => {}
        }
        state
            .handles
            .values()
            .for_each(|handle| handle.send(event.clone()));
    }

    pub fn contact(&self) -> Arc<Contact> {
        lock(&self.state).contact.clone()
    }

    /// Passes on the latest catalog, and returns it. The webhook calls this before it judges a pod,
    /// so that a machine never has an older quota than the one that selected the pod.
    pub fn configure(self: &Arc<Self>) -> Arc<Catalog> {
        let mut state = lock(&self.state);
        let catalog = self.catalog.borrow().clone();
        let before = std::mem::replace(&mut state.catalog, catalog.clone());
        if !Arc::ptr_eq(&before, &catalog) {
            for (name, handle) in &state.handles {
                if catalog.as_of != before.as_of || !catalog.has_same_config(&before, name) {
                    handle.send(Event::Configured {
                        config: catalog.config(name),
                        as_of: catalog.as_of,
                    });
                }
            }
            let new: Vec<&QuotaName> = catalog
                .quotas
                .keys()
                .filter(|name| !state.handles.contains_key(*name))
                .collect();
            drop(state);
            new.into_iter().for_each(|name| _ = self.get(name));
        }
        catalog
    }

    pub fn mark_changed(&self, name: &QuotaName) {
        if lock(&self.changed).insert(name.clone()) {
            self.change.notify_one();
        }
    }

    pub fn mark_all_changed(&self) {
        for handle in self.all() {
            self.mark_changed(&handle.name);
        }
    }

    /// Resolves once `take_changed` may have something.
    pub async fn changed(&self) {
        self.change.notified().await;
    }

    pub fn take_changed(&self) -> BTreeSet<QuotaName> {
        std::mem::take(&mut lock(&self.changed))
    }

    /// Keeps the machines configured, and tells them when someone else writes their ledger.
    pub async fn run(self: Arc<Self>) -> Infallible {
        let configure = async {
            let mut catalog = self.catalog.clone();
            loop {
                self.configure();
                sync::changed(&mut catalog).await;
            }
        };
        let handle = |ledger: &GpuLedger| self.get(&ledger.name_any().as_str().into());
        let follower = Follower::new(&self.client);
        let watch = follower.follow::<GpuLedger, GpuLedger, _>(Some, |change| match change {
            Change::Listed { items, .. } => {
                items.iter().for_each(|ledger| _ = handle(ledger));
                // After a gap, an old version may be one that a restore brought back.
                self.all().iter().for_each(|handle| handle.saw(None));
            }
            Change::Applied(ledger) => handle(&ledger).saw(Some(ledger)),
            Change::Deleted(ledger) => handle(&ledger).saw(None),
            Change::Lost => {}
        });
        tokio::select! { never = configure => never, never = watch => never }
    }
}
