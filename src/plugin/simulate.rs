//! `simulate`: what a limit would have done to a history of pods.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::Failure;
use super::output::{self, Format, table, wrap};
use crate::api::{MAX_LIMIT, parse_quantity};
use crate::protocol::{Gpus, bounds};
use crate::replay::trace::{Hints, Trace};
use crate::replay::{Millis, Outage, Policy, Scenario, Spread, Tally, replay};
use crate::view;

/// Outages are not made up for a longer history than this: its times are likely misread.
const LONGEST: Duration = Duration::from_secs(20 * 365 * 86_400);
/// For a trace that names no sites.
const DEFAULT_SITES: u16 = 3;
/// Where no terminal shows progress, a line this often tells a log that the replay goes on.
const LOG_INTERVAL: Duration = Duration::from_secs(5);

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
    /// Each site is also cut off for this part of the time, in random spells of 10 minutes to 6
    /// hours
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
    let peak = scenario.peak();
    let limits = arguments.limits(&scenario, peak)?;
    let report = Report {
        pods: scenario.jobs.len(),
        sites: scenario.sites.len(),
        outages: scenario.outages.len(),
        peak: peak.to_string(),
        results: replay_all(&scenario, &limits),
    };
    output::print_as(arguments.output, &report, |report| {
        report.to_text(&scenario, &trace)
    })
}

fn replay_all(scenario: &Scenario, limits: &[Gpus]) -> Vec<Outcome> {
    let style = ProgressStyle::with_template("{msg}").expect("the template is valid");
    let bar = ProgressBar::no_length().with_style(style);
    let mut logged_at = Instant::now();
    let mut results = Vec::new();
    for (place, limit) in limits.iter().enumerate() {
        for policy in Policy::ALL {
            let tally = replay(scenario, *limit, policy, |part| {
                // The models take no time to speak of.
                if policy != Policy::Gpupact {
                    return;
                }
                let percent = (place as f64 + part) / limits.len() as f64 * 100.0;
                let line = format!("Replaying with a limit of {limit}: {percent:.0}% of all done");
                if bar.is_hidden() && logged_at.elapsed() >= LOG_INTERVAL {
                    logged_at = Instant::now();
                    eprintln!("{line}");
                }
                bar.set_message(line);
            });
            results.push(Outcome {
                limit: limit.to_string(),
                policy,
                tally,
            });
        }
    }
    bar.finish_and_clear();
    results
}

impl Arguments {
    fn limits(&self, scenario: &Scenario, peak: Gpus) -> Result<Vec<Gpus>, Failure> {
        let mins: Gpus = scenario.sites.iter().map(|(_, min)| *min).sum();
        if let Some(limit) = self.limit.iter().find(|limit| **limit < mins) {
            return Err(Failure::CouldNotTell(format!(
                "the sites' --min add up to {mins}, which is above the limit {limit}"
            )));
        }
        if !self.limit.is_empty() {
            return Ok(self.limit.clone());
        }
        let mut limits = Vec::new();
        for quarters in [2, 3, 4] {
            let rounded_up = Gpus::whole((peak.milli() * quarters + 3999) / 4000);
            limits.push(rounded_up.max(mins).min(MAX_LIMIT));
        }
        limits.dedup();
        Ok(limits)
    }

    fn scenario(&self, trace: &Trace) -> Result<Scenario, String> {
        let mut scenario = self.place_pods(trace)?;
        self.set_mins(&mut scenario)?;
        let span = scenario.span();
        for text in &self.outage {
            let outage = outage(text, &scenario, &span, trace)
                .map_err(|problem| format!("--outage {text}: {problem}"))?;
            scenario.outages.push(outage);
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

    /// Leaves the pods at the trace's own sites, or deals them out.
    fn place_pods(&self, trace: &Trace) -> Result<Scenario, String> {
        let jobs = trace.jobs.clone();
        if self.sites.is_some() || trace.sites.is_empty() {
            let count = self.sites.unwrap_or(DEFAULT_SITES);
            return Ok(Scenario::dealt(jobs, count.into(), self.spread, self.seed));
        }
        if trace.sites.len() > bounds::SITES {
            return Err(format!(
                "the trace names {} sites, and a fleet has at most {}",
                trace.sites.len(),
                bounds::SITES
            ));
        }
        let sites = trace
            .sites
            .iter()
            .map(|name| (name.as_str().into(), Gpus::ZERO));
        Ok(Scenario {
            sites: sites.collect(),
            jobs,
            ..Scenario::default()
        })
    }

    /// A site's own figure wins over one for all sites, in whichever order they are given.
    fn set_mins(&self, scenario: &mut Scenario) -> Result<(), String> {
        for text in self.min.iter().filter(|text| !text.contains('=')) {
            let for_all = gpus(text).map_err(|problem| format!("--min {text}: {problem}"))?;
            for (_, min) in &mut scenario.sites {
                *min = for_all;
            }
        }
        for (name, text) in self.min.iter().filter_map(|text| text.split_once('=')) {
            let own = gpus(text).map_err(|problem| format!("--min {name}={text}: {problem}"))?;
            let place = place_of(name, scenario)?;
            let (_, min) = &mut scenario.sites[place];
            *min = own;
        }
        Ok(())
    }
}

impl Report {
    fn to_text(&self, scenario: &Scenario, trace: &Trace) -> String {
        let mut period = view::span(length(scenario));
        if trace.has_dates() {
            period += &format!(" from {}", output::date(scenario.span().start() / 1000));
        }
        let mut summary = format!(
            "GPU pods: {}, over {period}. Sites: {}. Outages: {}. \
             With no limit they hold up to {} GPUs at once.",
            self.pods, self.sites, self.outages, self.peak
        );
        if trace.skipped > 0 {
            summary += &format!(" Rows without GPUs: {}.", trace.skipped);
        }
        let table = table(
            [">LIMIT", "POLICY", ">ADMITTED", ">REFUSED", ">NEEDLESSLY"],
            self.results.iter().map(Outcome::cells),
        );
        let note = "A needless refusal is one made while the fleet had room. A refused pod does \
                    not try again. The hub, which refuses a site that is cut off, and the even \
                    fixed split are models.";
        format!(
            "{}\n{table}\n{}",
            wrap(&summary, "", output::width()),
            wrap(note, "", output::width())
        )
    }
}

impl Outcome {
    fn cells(&self) -> [String; 5] {
        let policy = match self.policy {
            Policy::Gpupact => "gpupact",
            Policy::Hub => "hub",
            Policy::FixedSplit => "fixed split",
        };
        let tally = &self.tally;
        [
            self.limit.clone(),
            policy.to_owned(),
            tally.admitted.to_string(),
            tally.refused.to_string(),
            format!(
                "{} ({:4.1}%)",
                tally.refused_needlessly,
                tally.needless_percent()
            ),
        ]
    }
}

fn outage(
    text: &str,
    scenario: &Scenario,
    span: &RangeInclusive<Millis>,
    trace: &Trace,
) -> Result<Outage, String> {
    const EXPECTED: &str = "expected SITE=FROM..TO";
    let (name, times) = text.split_once('=').ok_or(EXPECTED)?;
    let (from, to) = times.split_once("..").ok_or(EXPECTED)?;
    let site = place_of(name, scenario)?;
    let from = trace.time(from.trim())?;
    let to = trace.time(to.trim())?;
    if from >= to {
        return Err("it must end after it begins".to_owned());
    }
    if to < *span.start() || from > *span.end() {
        return Err("it lies outside the trace".to_owned());
    }
    Ok(Outage { site, from, to })
}

fn place_of(name: &str, scenario: &Scenario) -> Result<usize, String> {
    let names = || scenario.sites.iter().map(|(name, _)| name.as_str());
    let place = names().position(|known| known == name.to_lowercase());
    place.ok_or_else(|| {
        format!(
            "there is no site {name}; there are: {}",
            view::list(names(), ", ")
        )
    })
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
    const EXPECTED: &str = "expected a percentage up to 90, such as 10%";
    let number: f64 = text.trim_end_matches('%').parse().map_err(|_| EXPECTED)?;
    // Without the sign, 0.1 may be meant as a tenth.
    let is_ambiguous = !text.ends_with('%') && number > 0.0 && number < 1.0;
    if is_ambiguous || !(0.0..=90.0).contains(&number) {
        return Err(EXPECTED);
    }
    Ok(number)
}
