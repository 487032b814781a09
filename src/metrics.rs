//! What `/metrics` shows. `docs/monitoring.md` lists it.
//!
//! Only the accountant exports `gpupact_site_*` and `gpupact_fleet_*`, so that a sum over all
//! replicas of all sites counts each site once. Labels are names of quotas and sites, or constants.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use tokio::sync::watch;

use crate::api::Enforcement;
use crate::catalog::Catalog;
use crate::cluster::Leadership;
use crate::health::Health;
use crate::ledger::Ledgers;
use crate::pki::Expiries;
use crate::protocol::{Backlog, Contact, GpuTime, Gpus, Month, Row, Snapshot};
use crate::{clock, view};

type Labels = Vec<(&'static str, String)>;
type Gauges = Family<Labels, Gauge<f64, AtomicU64>>;

const SECONDS: [f64; 12] = [
    0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0,
];
const QUEUE_SECONDS: [f64; 9] = [
    1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0, 14_400.0, 86_400.0,
];

pub struct Metrics {
    pub expiries: Expiries,
    site: String,
    verdicts: Family<Labels, Counter>,
    admission_time: Histogram,
    borrow_time: Histogram,
    queue_time: Histogram,
    /// Set once the controller has started.
    state: OnceLock<(Arc<Ledgers>, Arc<Health>, watch::Receiver<Leadership>)>,
}

impl Metrics {
    pub fn new(site: String) -> Self {
        let (admission_time, borrow_time) = (Histogram::new(SECONDS), Histogram::new(SECONDS));
        Self {
            expiries: Expiries::default(),
            site,
            verdicts: Family::default(),
            admission_time,
            borrow_time,
            queue_time: Histogram::new(QUEUE_SECONDS),
            state: OnceLock::new(),
        }
    }

    pub fn read_from(
        &self,
        ledgers: Arc<Ledgers>,
        health: Arc<Health>,
        leadership: watch::Receiver<Leadership>,
    ) {
        _ = self.state.set((ledgers, health, leadership));
    }

    pub fn count_verdict(&self, quota: &str, verdict: &str, cause: &str) {
        self.verdict(quota, verdict, cause).inc();
    }

    fn verdict(&self, quota: &str, verdict: &str, cause: &str) -> Counter {
        let labels = vec![
            ("quota", quota.to_owned()),
            ("verdict", verdict.to_owned()),
            ("cause", cause.to_owned()),
        ];
        self.verdicts.get_or_create(&labels).clone()
    }

    /// Prometheus sees no increase in a counter that first appears above 0.
    fn start_verdicts_at_zero(&self, catalog: &Catalog) {
        for (name, quota) in &catalog.quotas {
            let verdict = if quota.spec.enforcement == Enforcement::Warn {
                "warned"
            } else {
                "refused"
            };
            self.verdict(name.as_str(), "allowed", "");
            for cause in view::Cause::ALL {
                self.verdict(name.as_str(), verdict, &format!("{cause:?}"));
            }
        }
    }

    pub fn time_admission(&self, took: Duration) {
        self.admission_time.observe(took.as_secs_f64());
    }

    pub fn time_borrowing(&self, took: Duration) {
        self.borrow_time.observe(took.as_secs_f64());
    }

    pub fn time_queueing(&self, took: Duration) {
        self.queue_time.observe(took.as_secs_f64());
    }

    pub fn render(&self) -> String {
        let mut registry = Registry::with_prefix_and_labels(
            "gpupact",
            [("site".into(), self.site.clone().into())].into_iter(),
        );
        registry.register(
            "verdicts",
            "Verdicts of this replica on GPU pods, dry runs aside",
            self.verdicts.clone(),
        );
        registry.register(
            "admission_duration_seconds",
            "Time that this replica took to answer for a GPU pod",
            self.admission_time.clone(),
        );
        registry.register(
            "borrow_duration_seconds",
            "Time that a pod waited here for share from other sites",
            self.borrow_time.clone(),
        );
        registry.register(
            "queue_duration_seconds",
            "Time from a pod's creation until this replica removed its gate",
            self.queue_time.clone(),
        );
        let expiries =
            self.expiries.all().into_iter().map(|(certificate, at)| {
                (vec![("certificate", certificate.to_owned())], at as f64)
            });
        gauges(
            &mut registry,
            "certificate_expiry_timestamp_seconds",
            "When a certificate that this replica uses ends",
            expiries,
        );
        let is_counting = self
            .state
            .get()
            .is_some_and(|(_, health, _)| health.is_counting());
        gauges(
            &mut registry,
            "counting",
            "Whether the site's pods are being counted, as far as this replica knows",
            [(Vec::new(), f64::from(is_counting))],
        );
        if let Some((ledgers, health, leadership)) = self.state.get() {
            let catalog = ledgers.apply_catalog();
            self.start_verdicts_at_zero(&catalog);
            let (leading, reached) = (
                leadership.borrow().leading,
                ledgers.contact().reached().count(),
            );
            gauges(
                &mut registry,
                "accountant",
                "Whether this replica counts the site's pods",
                [(Vec::new(), f64::from(leading))],
            );
            gauges(
                &mut registry,
                "sites_in_contact",
                "Other sites that this replica hears",
                [(Vec::new(), reached as f64)],
            );
            if leading {
                register_peers(&mut registry, &self.site, &catalog, &ledgers.contact());
                register_conditions(&mut registry, &catalog, ledgers, health);
                register_quotas(&mut registry, ledgers);
            }
        }
        let mut text = String::new();
        // Writing to a string cannot fail.
        _ = prometheus_client::encoding::text::encode(&mut text, &registry);
        text
    }
}

fn register_peers(registry: &mut Registry, own: &str, catalog: &Catalog, contact: &Contact) {
    let peers = catalog
        .sites
        .iter()
        .filter(|(name, site)| name.as_str() != own && !site.spec.retired);
    let peers = peers.map(|(name, _)| {
        (
            vec![("peer", name.to_string())],
            f64::from(contact.reaches_site(name)),
        )
    });
    gauges(
        registry,
        "site_peer_in_contact",
        "Whether this site hears another, directly or through others",
        peers,
    );
}

fn register_conditions(
    registry: &mut Registry,
    catalog: &Catalog,
    ledgers: &Ledgers,
    health: &Health,
) {
    let mut values = Vec::new();
    for handle in ledgers.all() {
        let Some(report) =
            view::quota_report(handle.snapshot().as_ref(), handle.problem().as_deref())
        else {
            continue;
        };
        let mut conditions = vec![
            ("Ready", report.ready.is_ok()),
            ("LimitInEffect", report.limit_in_effect.is_ok()),
        ];
        if let Some(quota) = catalog.quotas.get(&handle.name) {
            conditions.push(("Counted", health.counted(&handle.name).is_ok()));
            let written = quota.status.iter().flat_map(|status| &status.conditions);
            let written = written.filter(|condition| {
                ["Enforced", "DevicesKnown"].contains(&condition.type_.as_str())
            });
            conditions.extend(
                written.map(|condition| (condition.type_.as_str(), condition.status == "True")),
            );
        }
        for (condition, is_true) in conditions {
            values.push((
                vec![
                    ("quota", handle.name.to_string()),
                    ("condition", condition.to_owned()),
                ],
                f64::from(is_true),
            ));
        }
    }
    gauges(
        registry,
        "site_quota_condition",
        "Whether a condition of the GpuQuota is true at this site",
        values,
    );
}

fn register_quotas(registry: &mut Registry, ledgers: &Ledgers) {
    let mut quotas = Vec::new();
    for handle in ledgers.all() {
        quotas.extend(
            handle
                .snapshot()
                .map(|snapshot| (vec![("quota", handle.name.to_string())], snapshot)),
        );
    }

    let mut amounts = |name: &str, help: &str, amount: &dyn Fn(&Snapshot) -> Option<Gpus>| {
        let values = quotas.iter().filter_map(|(labels, snapshot)| {
            Some((labels.clone(), amount(snapshot)?.milli() as f64 / 1000.0))
        });
        gauges(registry, name, help, values);
    };
    let own =
        |amount: fn(&Row) -> Gpus| move |snapshot: &Snapshot| snapshot.counted_row().map(amount);
    amounts(
        "site_in_use_gpus",
        "Held by pods at this site",
        &own(|row| row.account.in_use()),
    );
    amounts(
        "site_reserved_gpus",
        "Held for pods that this site allowed and has not seen yet",
        &own(|row| row.account.reserved()),
    );
    amounts(
        "site_share_gpus",
        "This site's part of the limit",
        &own(|row| row.account.share()),
    );
    amounts(
        "site_overdraft_gpus",
        "Held by pods at this site beyond its share",
        &own(|row| row.account.overdraft()),
    );
    amounts(
        "fleet_limit_gpus",
        "The limit, as this site last heard. Do not sum over sites",
        &|snapshot| Some(snapshot.table.charter()?.limit),
    );
    amounts(
        "fleet_in_use_gpus",
        "Held at all sites, as this site last heard. Do not sum over sites",
        &|snapshot| Some(snapshot.in_use()),
    );
    amounts(
        "fleet_stranded_gpus",
        "Idle at sites that this one does not hear. Do not sum over sites",
        &|snapshot| Some(view::stranded_share(snapshot)),
    );

    amounts(
        "site_queued_gpus",
        "Asked for by pods behind the gate at this site",
        &own(|row| row.demand.backlog.gpus),
    );

    let now = clock::now();
    let mut figures = |name: &str, help: &str, figure: &dyn Fn(&Snapshot) -> Option<f64>| {
        gauges(
            registry,
            name,
            help,
            quotas
                .iter()
                .filter_map(|(labels, snapshot)| Some((labels.clone(), figure(snapshot)?))),
        );
    };
    let backlog = |snapshot: &Snapshot| snapshot.counted_row().map(|row| row.demand.backlog);
    let in_seconds = |time: GpuTime| time.milli() as f64 / 1000.0;
    figures(
        "site_queued_pods",
        "Pods behind the gate at this site",
        &|snapshot| Some(backlog(snapshot)?.pods.into()),
    );
    figures(
        "site_queue_oldest_seconds",
        "How long the oldest of them has waited",
        &|snapshot| {
            let Backlog {
                pods, since_millis, ..
            } = backlog(snapshot)?;
            Some(if pods == 0 {
                0.0
            } else {
                now.unix_millis.saturating_sub(since_millis).max(0) as f64 / 1000.0
            })
        },
    );
    figures(
        "fleet_month_gpu_seconds",
        "Billed at all sites this month. Do not sum over sites",
        &|snapshot| Some(in_seconds(snapshot.table.time_in(Month::of(now.second())))),
    );
    figures(
        "fleet_budget_gpu_seconds",
        "The budget for each month. Do not sum over sites",
        &|snapshot| snapshot.config.quota.as_ref()?.budget.map(in_seconds),
    );

    let seconds = Family::<Labels, Counter<f64, AtomicU64>>::default();
    for (labels, row) in quotas
        .iter()
        .filter_map(|(labels, snapshot)| Some((labels, snapshot.counted_row()?)))
    {
        seconds
            .get_or_create(labels)
            .inc_by(in_seconds(row.statement.time.total()));
    }
    registry.register(
        "site_gpu_seconds",
        "Billed at this site in its ledger's present epoch",
        seconds,
    );
}

fn gauges(
    registry: &mut Registry,
    name: &str,
    help: &str,
    values: impl IntoIterator<Item = (Labels, f64)>,
) {
    let family = Gauges::default();
    values
        .into_iter()
        .for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value));
    registry.register(name, help, family);
}
