//! Keeps two things in the webhook configurations: a secret in each path, by which a call is known
//! to come from the API server, and the condition that spares pods whose runtime class no quota
//! charges.
//!
//! The configurations are the only record of the secrets, so replicas have nothing to agree on:
//! each serves the paths that they name, and any may change one, by compare-and-swap. Three rules
//! keep a change from failing a call.
//!
//! - A path is served for a while after it was last named, as an API server may lag.
//! - A path is not replaced until it has stood long enough for every replica to have read it.
//! - Release 0.1.0 serves only the open paths. While one of its pods exists, those are put back.
//!
//! Each is kept only where an annotation asks for it, so older manifests are left as they are.

mod configuration;
mod pods;
mod routes;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::time::Instant;

use self::configuration::{Configuration, Paths, named_paths, store};
use self::pods::Pods;
pub use self::routes::{Route, Routes, has_secret, redact};
use crate::catalog::{Catalog, CatalogReceiver};
use crate::cluster::{CallError, Leadership, call};
use crate::protocol::Gpus;
use crate::sync;
use crate::workload::{self, CONFIGURATION};

/// Older manifests give no right to watch the configurations.
const READ_INTERVAL: Duration = Duration::from_secs(3);
/// The least time between two rounds. Anyone can ask for one, by calling an unknown path.
const PAUSE: Duration = Duration::from_millis(100);
/// How long a path stands before it may be replaced. Every replica reads it in that time.
const LEAST_PATH_AGE: Duration = Duration::from_secs(4);
/// The API server quotes the path to whoever made a call that failed. Calls fail while no replica
/// is ready, so the secrets are renewed soon after each start. They are also renewed when a call is
/// seen to fail, and from time to time, for the failures that no replica sees. A secret that nobody
/// uses does no harm, so that waits for a call, and an idle site writes nothing.
const FIRST_RENEWAL: Duration = Duration::from_secs(15);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(600);
const RENEWAL_RETRY: Duration = Duration::from_secs(30);

pub struct Registration {
    validating: Api<ValidatingWebhookConfiguration>,
    mutating: Api<MutatingWebhookConfiguration>,
    pods: Pods,
    catalog: CatalogReceiver,
    leadership: watch::Receiver<Leadership>,
    routes: Arc<Routes>,
    renew_at: Instant,
    /// A call may have failed since the last renewal.
    is_exposed: bool,
}

impl Registration {
    pub fn new(
        client: Client,
        namespace: &str,
        catalog: CatalogReceiver,
        leadership: watch::Receiver<Leadership>,
    ) -> Self {
        Self {
            validating: Api::all(client.clone()),
            mutating: Api::all(client.clone()),
            pods: Pods::new(client, namespace),
            catalog,
            leadership,
            routes: Arc::default(),
            renew_at: Instant::now() + FIRST_RENEWAL,
            is_exposed: true,
        }
    }

    /// Makes a first round, so that a new install never takes a call without the secret, and keeps
    /// the routes current from then on.
    pub async fn start(mut self) -> Arc<Routes> {
        // A conflict means that another replica is starting too.
        while self
            .round(Duration::ZERO)
            .await
            .is_err_and(|error| error.has_code(409))
        {
            tokio::time::sleep(PAUSE).await;
        }
        self.routes.drop_earlier();
        let routes = self.routes.clone();
        tokio::spawn(self.run());
        routes
    }

    async fn run(mut self) -> Infallible {
        let mut pod_changes = self.pods.changes();
        let mut catalog = self.catalog.clone();
        let mut leadership = self.leadership.clone();
        let mut last_problem = None;
        loop {
            let charged = charged_runtime_classes(&catalog.borrow());
            let problem = match self.round(LEAST_PATH_AGE).await {
                Ok(()) => None,
                Err(error) if error.has_code(409) => {
                    tokio::time::sleep(PAUSE).await;
                    continue;
                }
                Err(error) => Some(error.to_string()),
            };
            if problem.is_some() && problem != last_problem {
                tracing::warn!(
                    problem,
                    "cannot look after the webhook's paths and conditions"
                );
            }
            last_problem = problem;

            tokio::time::sleep(PAUSE).await;
            tokio::select! {
                () = tokio::time::sleep(READ_INTERVAL) => {}
                () = self.routes.wait_for_unknown_path() => {}
                () = sync::changed(&mut pod_changes) => {}
                () = sync::changed(&mut leadership) => {}
                Ok(_) = catalog.wait_for(|catalog| charged_runtime_classes(catalog) != charged) => {}
            }
        }
    }

    /// Reads both configurations, serves what they name, and writes what should differ. It replaces
    /// no path that has stood for less than `least_age`.
    async fn round(&mut self, least_age: Duration) -> Result<(), CallError> {
        let began = Instant::now();
        let (mut validating, mut mutating) = tokio::try_join!(
            call(self.validating.get_opt(CONFIGURATION)),
            call(self.mutating.get_opt(CONFIGURATION))
        )?;
        self.routes
            .serve(named_paths(&mut validating, &mut mutating), began);

        if self.routes.take_exposure() {
            self.renew_at = began;
            self.is_exposed = true;
        }
        let paths = if !self.pods.are_all_current().await? {
            Paths::Open
        } else if self.routes.unchanged_for() < least_age {
            Paths::AsTheyAre
        } else if self.is_renewal_due(began) {
            Paths::NewSecret
        } else {
            Paths::Secret
        };

        if let Err(error) = self.store_both(&mut validating, &mut mutating, paths).await {
            // If only one of them can be written, it must not be renewed again in every round.
            if paths == Paths::NewSecret && !error.has_code(409) {
                self.renew_at = began + RENEWAL_RETRY;
            }
            return Err(error);
        }
        self.routes
            .serve(named_paths(&mut validating, &mut mutating), began);
        if paths == Paths::NewSecret {
            self.renew_at = began + RENEWAL_INTERVAL;
            self.is_exposed = false;
            self.routes.note_renewal();
        }
        Ok(())
    }

    fn is_renewal_due(&self, now: Instant) -> bool {
        now >= self.renew_at && (self.is_exposed || self.routes.was_called_since_renewal())
    }

    /// A configuration that cannot be written does not hold the other back. Returns the first
    /// error.
    async fn store_both(
        &self,
        validating: &mut Option<ValidatingWebhookConfiguration>,
        mutating: &mut Option<MutatingWebhookConfiguration>,
        paths: Paths,
    ) -> Result<(), CallError> {
        let mut outcome = Ok(());
        if let Some(configuration) = mutating {
            let before = configuration.clone();
            configuration.set_paths(paths);
            match store(&self.mutating, configuration, &before).await {
                // Another replica is at work, and will go on to the validating one.
                Err(error) if error.has_code(409) => return Err(error),
                stored => outcome = stored,
            }
        }
        if let Some(configuration) = validating {
            let before = configuration.clone();
            configuration.set_paths(paths);
            self.set_sparing(configuration, paths);
            let stored = store(&self.validating, configuration, &before).await;
            outcome = outcome.and(stored);
        }
        outcome
    }

    /// Sets or removes the condition that spares pods whose runtime class no quota charges.
    fn set_sparing(&self, configuration: &mut ValidatingWebhookConfiguration, paths: Paths) {
        // Open paths mean that release 0.1.0 still runs. It would not take the condition off when a
        // quota came to charge the class.
        if paths == Paths::Open || !workload::can_spare_runtime_classes(configuration) {
            workload::spare_no_runtime_class(configuration);
        } else if self.leadership.borrow().leading {
            // Only one replica does this, as two whose catalogs differ would undo each other.
            match charged_runtime_classes(&self.catalog.borrow()) {
                Some(charged) => workload::spare_runtime_classes_but(configuration, &charged),
                None => workload::spare_no_runtime_class(configuration),
            }
        }
    }
}

/// Absent if some quota's `runtimeClasses` cannot be read, as it might then charge any class.
fn charged_runtime_classes(catalog: &Catalog) -> Option<BTreeSet<String>> {
    let mut unread = catalog.unread_fields.values().flatten();
    if unread.any(|field| field.starts_with("spec.runtimeClasses")) {
        return None;
    }
    let mut charged = BTreeSet::new();
    for quota in catalog.quotas.values() {
        for (class, rate) in &quota.spec.runtime_classes {
            if rate.gpus() != Ok(Gpus::ZERO) {
                charged.insert(class.clone());
            }
        }
    }
    Some(charged)
}
