//! What was replayed: the head of either report.

use serde::Serialize;

use super::length;
use crate::plugin::output;
use crate::protocol::Gpus;
use crate::replay::Scenario;
use crate::replay::trace::Trace;
use crate::view;

#[derive(Serialize)]
pub(super) struct Summary {
    pods: usize,
    sites: usize,
    outages: usize,
    peak: String,
    #[serde(skip)]
    period: String,
    #[serde(skip)]
    rows_without_gpus: usize,
}

impl Summary {
    pub fn of(scenario: &Scenario, trace: &Trace, peak: Gpus) -> Self {
        let mut period = view::span(length(scenario));
        if trace.has_dates() {
            period += &format!(" from {}", output::date(scenario.span().start() / 1000));
        }
        Self {
            pods: scenario.jobs.len(),
            sites: scenario.sites.len(),
            outages: scenario.outages.len(),
            peak: peak.to_string(),
            period,
            rows_without_gpus: trace.skipped,
        }
    }

    pub fn to_text(&self) -> String {
        let mut text = format!(
            "GPU pods: {}, over {}. Sites: {}. Outages: {}. \
             With no limit they hold up to {} GPUs at once.",
            self.pods, self.period, self.sites, self.outages, self.peak
        );
        if self.rows_without_gpus > 0 {
            text += &format!(" Rows without GPUs: {}.", self.rows_without_gpus);
        }
        output::wrap(&text, "", output::width())
    }
}
