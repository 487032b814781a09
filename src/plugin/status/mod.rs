//! `status`: who holds what where.

mod draw;

use std::io::IsTerminal;
use std::time::Duration;

use clap::Args;
use draw::Look;
use kube::ResourceExt;
use serde::{Serialize, Serializer};

use super::output::{self, Format};
use super::reading::{Reading, amount, billed, quota_name};
use super::{Failure, Target};
use crate::api::{Budget, Enforcement, GpuUsageStatus, SiteUsage};
use crate::protocol::{GpuTime, Gpus, Month};
use crate::view;

const WATCH_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Args)]
pub(super) struct Arguments {
    /// Only this quota
    #[arg(value_parser = quota_name)]
    quota: Option<String>,
    /// Give every site a line, however many there are
    #[arg(long)]
    all_sites: bool,
    /// Keep showing it as it changes
    #[arg(long, short)]
    watch: bool,
    /// When to use colour; auto heeds NO_COLOR
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    color: clap::ColorChoice,
    /// Print it as data
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(Serialize)]
struct Status {
    #[serde(skip_serializing_if = "Option::is_none")]
    warning: Option<String>,
    quotas: Vec<Quota>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Quota {
    name: String,
    /// The site that this is seen from.
    here: String,
    limit: Option<String>,
    /// Absent if the quota has been deleted here.
    enforcement: Option<Enforcement>,
    home: Option<String>,
    #[serde(serialize_with = "as_text")]
    in_use: Gpus,
    #[serde(serialize_with = "as_text")]
    stranded: Gpus,
    #[serde(serialize_with = "as_text")]
    admissible_if_cut_off: Gpus,
    budget: Option<Burn>,
    /// The messages of the conditions that are false, and the sites that are not counting.
    problems: Vec<String>,
    sites: Vec<Site>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Site {
    name: String,
    #[serde(serialize_with = "as_text")]
    in_use: Gpus,
    #[serde(serialize_with = "as_text")]
    reserved: Gpus,
    #[serde(serialize_with = "as_text")]
    idle: Gpus,
    #[serde(serialize_with = "as_text")]
    overdraft: Gpus,
    silent: bool,
    /// Absent if that is not known.
    silent_seconds: Option<u64>,
    queued_pods: i64,
    #[serde(serialize_with = "as_text")]
    queued_gpus: Gpus,
    longest_wait_seconds: Option<u64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Burn {
    month: String,
    #[serde(rename = "gpuHoursUsed", serialize_with = "as_hours")]
    used: GpuTime,
    #[serde(rename = "gpuHoursPerMonth", serialize_with = "as_hours")]
    budget: GpuTime,
    /// At the present rate, if that is before the month ends.
    spent_in_seconds: Option<u64>,
}

pub(super) async fn run(arguments: Arguments, target: &Target) -> Result<(), Failure> {
    let (client, is_terminal) = (target.connect().await?, std::io::stdout().is_terminal());
    let colour = match arguments.color {
        clap::ColorChoice::Auto => {
            is_terminal && std::env::var_os("NO_COLOR").is_none_or(|set| set.is_empty())
        }
        choice => choice == clap::ColorChoice::Always,
    };
    let show = async || {
        let status = Status::of(
            &Reading::take(&client, &target.namespace, arguments.quota.as_deref()).await?,
        );
        let look = Look {
            width: output::width(),
            colour,
            all_sites: arguments.all_sites,
        };
        arguments
            .output
            .map_or_else(|| Ok(look.draw(&status)), |format| format.render(&status))
    };
    let (mut text, mut shown) = (show().await?, String::new());
    let (before, between) = match arguments.output {
        None if is_terminal && arguments.watch => ("\x1b[H\x1b[2J", ""),
        Some(Format::Yaml) => ("", "---\n"),
        _ => ("", "\n"),
    };
    loop {
        if text != shown
            && !output::print_on(&format!(
                "{before}{}{text}",
                if shown.is_empty() { "" } else { between }
            ))?
        {
            return Ok(());
        }
        if !arguments.watch {
            return Ok(());
        }
        tokio::time::sleep(WATCH_INTERVAL).await;
        shown = text.clone();
        match show().await {
            Ok(latest) => text = latest,
            Err(failure) => eprintln!("warning: {failure}"),
        }
    }
}

impl Status {
    fn of(reading: &Reading) -> Self {
        let no_usage = GpuUsageStatus::default();
        let uncounted = reading.quotas.iter().map(ResourceExt::name_any);
        let uncounted =
            uncounted.filter(|name| reading.usages.iter().all(|(counted, _)| counted != name));
        let quotas = reading
            .usages
            .iter()
            .map(|(name, usage)| (name.clone(), usage))
            .chain(uncounted.map(|name| (name, &no_usage)));
        // A deleted quota's history is for `report`, unless it is all that was asked for.
        let quotas =
            quotas.filter(|(name, _)| reading.quota(name).is_some() || reading.quotas.is_empty());
        Self {
            warning: reading.warning(),
            quotas: quotas
                .map(|(name, usage)| Quota::of(name, usage, reading))
                .collect(),
        }
    }
}

impl Quota {
    fn of(name: String, usage: &GpuUsageStatus, reading: &Reading) -> Self {
        let quota = reading.quota(&name);
        let (spec, status) = (
            quota.map(|quota| &quota.spec),
            quota.and_then(|quota| quota.status.as_ref()),
        );
        let rows = || usage.sites.iter().filter(|row| !row.retired);
        let sites: Vec<Site> = rows().map(|row| Site::of(row, reading)).collect();
        let budget = spec
            .and_then(|spec| spec.budget.as_ref())
            .map(|budget| Burn::of(budget, usage, reading));

        let here = sites
            .iter()
            .find(|site| site.name == usage.here.name && !site.silent);
        let policy = spec.and_then(|spec| {
            spec.sites
                .iter()
                .find(|policy| policy.name == usage.here.name)
        });
        let max = policy.and_then(|policy| policy.max.as_ref()?.gpus().ok());
        let admissible =
            here.filter(|_| budget.as_ref().is_none_or(|burn| burn.used < burn.budget));
        let admissible = admissible.map(|site| {
            max.map_or(site.idle, |max| {
                site.idle.min(max.above(site.in_use + site.reserved))
            })
        });
        let conditions = status.iter().flat_map(|status| &status.conditions);
        let warning = reading.warning().unwrap_or_default();
        let mut problems: Vec<String> = conditions
            .filter(|condition| condition.status != "True")
            .filter(|condition| {
                condition.type_ != "Counted"
                    || !warning.contains(condition.message.trim_end_matches('.'))
            })
            .map(|condition| condition.message.clone())
            .collect();
        problems.dedup();
        let uncounted = Vec::from_iter(
            sites
                .iter()
                .map(|site| &site.name)
                .filter(|name| reading.uncounted_since(name).is_some()),
        );
        if !uncounted.is_empty() {
            problems.push(format!(
                "Not counting, so its figures are old: {}.",
                view::list(uncounted, ", ")
            ));
        }
        Self {
            name,
            here: usage.here.name.clone(),
            limit: usage.limit.clone(),
            enforcement: spec.map(|spec| spec.enforcement),
            home: status
                .and_then(|status| status.home.clone())
                .or(spec.map(|spec| spec.home.clone())),
            in_use: sites.iter().map(|site| site.in_use).sum(),
            stranded: sites
                .iter()
                .filter(|site| site.silent)
                .map(|site| site.idle)
                .sum(),
            admissible_if_cut_off: admissible.unwrap_or_default(),
            budget,
            problems,
            sites,
        }
    }
}

impl Site {
    fn of(row: &SiteUsage, reading: &Reading) -> Self {
        let (in_use, reserved, queue) = (
            amount(&row.in_use),
            amount(&row.reserved),
            row.queue.as_ref(),
        );
        Self {
            name: row.name.clone(),
            in_use,
            reserved,
            idle: amount(&row.share).above(in_use + reserved),
            overdraft: amount(&row.overdraft),
            silent: row.silent,
            silent_seconds: reading
                .last_heard(&row.name)
                .filter(|_| row.silent)
                .map(|at| reading.since(at).as_secs()),
            queued_pods: queue.map_or(0, |queue| queue.pods),
            queued_gpus: queue.map(|queue| amount(&queue.gpus)).unwrap_or_default(),
            longest_wait_seconds: queue
                .map(|queue| reading.since(queue.since.0.as_second()).as_secs()),
        }
    }
}

impl Burn {
    fn of(budget: &Budget, usage: &GpuUsageStatus, reading: &Reading) -> Self {
        let (month, budget) = (Month::of(reading.now), budget.time());
        let used: GpuTime = usage.sites.iter().map(|row| billed(row, month)).sum();
        let running: Gpus = usage
            .sites
            .iter()
            .filter_map(|row| row.running.as_deref())
            .map(amount)
            .sum();
        let lasts = budget
            .above(used)
            .milli()
            .checked_div(running.milli())
            .filter(|_| used < budget);
        let runs_out =
            lasts.filter(|seconds| Some(reading.now.saturating_add(*seconds)) < month.end());
        Self {
            month: month.to_string(),
            used,
            budget,
            spent_in_seconds: runs_out.map(i64::unsigned_abs),
        }
    }
}

fn as_text<S: Serializer>(gpus: &Gpus, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(gpus)
}

fn as_hours<S: Serializer>(time: &GpuTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(view::hours(*time, 4).parse().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::plugin::reading::examples::{reading, row};

    const PLAIN: Look = Look {
        width: 80,
        colour: false,
        all_sites: false,
    };

    fn three_sites() -> Status {
        let queue = json!({"pods": 3, "gpus": "5", "since": "2026-12-25T09:57:00Z"});
        let billed = json!({"2026-12": 6_120_000_000_i64});
        let rows = vec![
            row("bench", "0.5", "0", json!({"overdraft": "0.5"})),
            row("desk", "1", "2", json!({"silent": true})),
            row(
                "shelf",
                "2",
                "4",
                json!({"reserved": "1", "running": "2", "queue": queue, "milliGpuSeconds": billed}),
            ),
        ];
        Status::of(&reading(
            "6",
            json!({"enforcement": "Queue", "budget": {"gpuHoursPerMonth": 2000}}),
            rows,
        ))
    }

    #[test]
    fn three_sites_without_colour() {
        insta::assert_snapshot!(PLAIN.draw(&three_sites()));
    }

    #[test]
    fn three_sites_with_colour() {
        insta::assert_snapshot!(
            Look {
                colour: true,
                ..PLAIN
            }
            .draw(&three_sites())
            .replace('\x1b', "␛")
        );
    }

    #[test]
    fn three_sites_as_json() {
        insta::assert_snapshot!(Format::Json.render(&three_sites()).unwrap());
    }

    #[test]
    fn two_hundred_sites_fit_one_screen() {
        let site = |number: u64| {
            let name = if number == 77 {
                "shelf".to_owned()
            } else {
                format!("store-{number:03}-of-a-chain-with-long-names")
            };
            let in_use = 400 / (number + 2);
            row(
                &name,
                &format!("{in_use}.125"),
                &(in_use + 1 + number % 3).to_string(),
                json!({"silent": number % 9 == 4}),
            )
        };
        let status = Status::of(&reading("2400", json!({}), (0..200).map(site).collect()));
        let (text, all) = (
            PLAIN.draw(&status),
            Look {
                all_sites: true,
                ..PLAIN
            }
            .draw(&status),
        );
        assert!(text.lines().count() <= 24 && all.lines().count() > 200);
        assert!(
            text.lines()
                .chain(all.lines())
                .all(|line| line.chars().count() <= 80),
            "{all}"
        );
        insta::assert_snapshot!(text);
    }
}
