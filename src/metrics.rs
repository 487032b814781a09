//! What `/metrics` shows.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

type Labels = [(&'static str, String); 3];

pub struct Metrics {
    registry: Registry,
    verdicts: Family<Labels, Counter>,
    pub sites_in_contact: Gauge,
}

impl Metrics {
    pub fn new() -> Self {
        let (verdicts, sites_in_contact) = (Family::default(), Gauge::default());
        let mut registry = Registry::with_prefix("gpupact");
        registry.register("verdicts", "Verdicts of this replica on GPU pods, dry runs aside", verdicts.clone());
        registry.register("sites_in_contact", "Other sites in contact with this replica", sites_in_contact.clone());
        Self { registry, verdicts, sites_in_contact }
    }

    pub fn count_verdict(&self, quota: &str, verdict: &str, cause: &str) {
        let labels = [("quota", quota.to_owned()), ("verdict", verdict.to_owned()), ("cause", cause.to_owned())];
        self.verdicts.get_or_create(&labels).inc();
    }

    pub fn render(&self) -> String {
        let mut text = String::new();
        // Writing to a string cannot fail.
        _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }
}
