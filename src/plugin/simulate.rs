//! `simulate`: what a limit would have done to a history of pods.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Args;
use serde::Serialize;

use super::Failure;
use super::output::{self, Format, table, wrap};
use crate::api::{MAX_LIMIT, parse_quantity};
use crate::protocol::{Gpus, bounds};
use crate::replay::trace::{Hints, Trace};
use crate::replay::{Outage, Policy, Scenario, Spread, Tally, replay};
use crate::view;

/// Outages are not made up for a longer history than this: its times are likely misread.
const LONGEST: Duration = Duration::from_secs(20 * 365 * 86_400);

#[derive(Args)]
pub(super) struct Arguments {
    /// A CSV file with the columns start, end, gpus and, optionally, site
    #[arg(value_name = "TRACE.csv")]
    trace: PathBuf,
    /// The limits to try [default: a half, three quarters and all of the trace's peak]
    #[arg(long, value_name = "GPUS", value_delimiter = ',', value_parser = gpus)]
    limit: Vec<Gpus>,
    /// Share that is never lent: N for every site, or SITE=N
    #[arg(long, value_name = "[SITE=]N", value_delimiter = ',')]
    min: Vec<String>,
    /// A site is cut off between two times, written as in the trace. May be repeated
    #[arg(long, value_name = "SITE=FROM..TO")]
    outage: Vec<String>,
    /// Each site is also cut off for this part of the time, in random spells of 10 minutes to 6 hours
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    cut_off: Option<f64>,
    /// Deal the pods out over this many sites, site-1 and so on [default: the trace's own, or 3]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=bounds::SITES as i64))]
    sites: Option<u16>,
    /// How to deal them
    #[arg(long, default_value = "uniform")]
    spread: Spread,
    /// For dealing pods, and for random outages
    #[arg(long, default_value = "1")]
    seed: u64,
    #[command(flatten)]
    hints: Hints,
    /// Print the results as data
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(Serialize)]
struct Report {
    pods: usize,
    sites: usize,
    outages: usize,
    peak: String,
    results: Vec<Outcome>,
}

#[derive(Serialize)]
struct Outcome {
    limit: String,
    policy: Policy,
    #[serde(flatten)]
    tally: Tally,
}

pub(super) fn run(arguments: &Arguments) -> Result<(), Failure> {
    let path = arguments.trace.display();
    let unreadable = |error: &dyn std::error::Error| {
        Failure::CouldNotTell(format!("cannot read {path}: {error}"))
    };
    let bytes = std::fs::read(&arguments.trace).map_err(|error| unreadable(&error))?;
    let trace = Trace::read(&bytes, arguments.hints).map_err(|error| unreadable(&error))?;
    let scenario = arguments.scenario(&trace).map_err(Failure::CouldNotTell)?;
    let (peak, mins) = (
        scenario.peak(),
        scenario.sites.iter().map(|(_, min)| *min).sum::<Gpus>(),
    );
    let mut limits = arguments.limit.clone();
    if let Some(limit) = limits.iter().find(|limit| **limit < mins) {
        return Err(Failure::CouldNotTell(format!(
            "the sites' --min add up to {mins}, which is above the limit {limit}"
        )));
    }
    if limits.is_empty() {
        let quarters = |count: i64| {
            Gpus::whole((peak.milli() * count + 3999) / 4000)
                .max(mins)
                .min(MAX_LIMIT)
        };
        limits = [2, 3, 4].map(quarters).into();
        limits.dedup();
    }

    let mut progress = Progress {
        shown_at: Instant::now(),
        is_terminal: std::io::stderr().is_terminal(),
    };
    let mut results = Vec::new();
    for (place, limit) in limits.iter().enumerate() {
        for policy in Policy::ALL {
            let tally = replay(&scenario, *limit, policy, |part| {
                if policy == Policy::Gpupact {
                    progress.show(*limit, (place as f64 + part) / limits.len() as f64);
                }
            });
            results.push(Outcome {
                limit: limit.to_string(),
                policy,
                tally,
            });
        }
    }
    eprint!("{}", if progress.is_terminal { "\r\x1b[K" } else { "" });
    let (pods, sites, outages) = (
        scenario.jobs.len(),
        scenario.sites.len(),
        scenario.outages.len(),
    );
    let report = Report {
        pods,
        sites,
        outages,
        peak: peak.to_string(),
        results,
    };
    output::print(&arguments.output.map_or_else(
        || Ok(report.to_text(&scenario, &trace)),
        |format| format.render(&report),
    )?)
}

impl Arguments {
    fn scenario(&self, trace: &Trace) -> Result<Scenario, String> {
        let mut scenario = match self.sites.or(trace.sites.is_empty().then_some(3)) {
            Some(count) => {
                Scenario::dealt(trace.jobs.clone(), count.into(), self.spread, self.seed)
            }
            None if trace.sites.len() > bounds::SITES => {
                return Err(format!(
                    "the trace names {} sites, and a fleet has at most {}",
                    trace.sites.len(),
                    bounds::SITES
                ));
            }
            None => {
                let sites = trace
                    .sites
                    .iter()
                    .map(|name| (name.as_str().into(), Gpus::ZERO))
                    .collect();
                Scenario {
                    sites,
                    jobs: trace.jobs.clone(),
                    outages: Vec::new(),
                }
            }
        };
        let names: Vec<String> = scenario
            .sites
            .iter()
            .map(|(name, _)| name.to_string())
            .collect();
        let place = |name: &str| {
            let place = names.iter().position(|known| *known == name.to_lowercase());
            place.ok_or_else(|| {
                format!(
                    "there is no site {name}; there are: {}",
                    view::list(&names, ", ")
                )
            })
        };
        // A site's own figure wins, in whichever order they are given.
        for min in self.min.iter().filter(|min| !min.contains('=')) {
            let min = gpus(min).map_err(|problem| format!("--min {min}: {problem}"))?;
            scenario.sites.iter_mut().for_each(|site| site.1 = min);
        }
        for (name, min) in self.min.iter().filter_map(|min| min.split_once('=')) {
            scenario.sites[place(name)?].1 =
                gpus(min).map_err(|problem| format!("--min {name}={min}: {problem}"))?;
        }
        let span = scenario.span();
        for text in &self.outage {
            let read = || {
                let (name, (from, to)) = text
                    .split_once('=')
                    .and_then(|(name, times)| Some((name, times.split_once("..")?)))
                    .ok_or("expected SITE=FROM..TO")?;
                let (site, from, to) = (
                    place(name)?,
                    trace.time(from.trim())?,
                    trace.time(to.trim())?,
                );
                match (Outage { site, from, to }) {
                    Outage { from, to, .. } if from >= to => {
                        Err("it must end after it begins".to_owned())
                    }
                    Outage { from, to, .. } if to < *span.start() || from > *span.end() => {
                        Err("it lies outside the trace".to_owned())
                    }
                    outage => Ok(outage),
                }
            };
            scenario
                .outages
                .push(read().map_err(|problem: String| format!("--outage {text}: {problem}"))?);
        }
        if let Some(percent) = self.cut_off {
            if length(&scenario) > LONGEST {
                return Err(format!(
                    "the trace spans {}, which is too long for --cut-off: check its times",
                    view::span(length(&scenario))
                ));
            }
            scenario.add_random_outages(percent / 100.0, self.seed);
        }
        Ok(scenario)
    }
}

impl Report {
    fn to_text(&self, scenario: &Scenario, trace: &Trace) -> String {
        let Self {
            pods,
            sites,
            outages,
            peak,
            ..
        } = self;
        let from = Some(output::date(scenario.span().start() / 1000)).filter(|_| trace.has_dates());
        let from = from.map(|date| format!(" from {date}")).unwrap_or_default();
        let skipped = Some(trace.skipped)
            .filter(|count| *count > 0)
            .map(|count| format!(" Rows without GPUs: {count}."));
        let summary = format!(
            "GPU pods: {pods}, over {}{from}. Sites: {sites}. Outages: {outages}. With no limit they hold up to {peak} GPUs at once.{}",
            view::span(length(scenario)),
            skipped.unwrap_or_default()
        );
        let row = |Outcome {
                       limit,
                       policy,
                       tally,
                   }: &Outcome| {
            let name = ["gpupact", "hub", "fixed split"][*policy as usize].to_owned();
            let needless = format!(
                "{} ({:4.1}%)",
                tally.refused_needlessly,
                tally.needless_percent()
            );
            [
                limit.clone(),
                name,
                tally.admitted.to_string(),
                tally.refused.to_string(),
                needless,
            ]
        };
        let note = "A needless refusal is one made while the fleet had room. A refused pod does not try again. The hub, \
                    which refuses a site that is cut off, and the even fixed split are models.";
        let table = table(
            [">LIMIT", "POLICY", ">ADMITTED", ">REFUSED", ">NEEDLESSLY"],
            self.results.iter().map(row),
        );
        format!(
            "{}\n{table}\n{}",
            wrap(&summary, "", output::width()),
            wrap(note, "", output::width())
        )
    }
}

struct Progress {
    shown_at: Instant,
    is_terminal: bool,
}

impl Progress {
    fn show(&mut self, limit: Gpus, part: f64) {
        let (interval, before, after) = if self.is_terminal {
            (100, "\r\x1b[K", "")
        } else {
            (5000, "", "\n")
        };
        if self.shown_at.elapsed() >= Duration::from_millis(interval) {
            self.shown_at = Instant::now();
            eprint!(
                "{before}Replaying with a limit of {limit}: {:.0}% of all done{after}",
                part * 100.0
            );
        }
    }
}

fn length(scenario: &Scenario) -> Duration {
    Duration::from_millis((scenario.span().end() - scenario.span().start()).unsigned_abs())
}

fn gpus(text: &str) -> Result<Gpus, &'static str> {
    parse_quantity(text)
        .ok()
        .filter(|gpus| *gpus <= MAX_LIMIT)
        .ok_or("expected a number of GPUs, such as 32 or 0.5")
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text
        .trim_end_matches('%')
        .parse()
        .ok()
        .filter(|number| (0.0..=90.0).contains(number));
    // Without the sign, 0.1 may be meant as a tenth.
    number
        .filter(|number| text.ends_with('%') || *number == 0.0 || *number >= 1.0)
        .ok_or("expected a percentage up to 90, such as 10%")
}
