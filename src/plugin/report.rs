//! `report`: GPU-hours by month, quota and site.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use clap::{Args, ValueEnum};
use jiff::Timestamp;
use serde::Serialize;

use super::output::{self, Format, table};
use super::reading::{Reading, billed, quota_name};
use super::{Failure, Target};
use crate::api::{GpuUsageStatus, SiteUsage};
use crate::cluster::STALL;
use crate::protocol::{Epoch, GpuTime, Month, Second};
use crate::view::hours;

/// The longest that it takes until a site that has stopped counting is marked here: its watch must be found
/// stalled, its patience run out, and its heartbeat say so or be missed.
const TIME_TO_HEAR_OF_A_LAPSE: Second = 40;
/// Clocks that are further apart than this are not both right.
const CLOCKS_DIFFER_BY: Second = 3600;

#[derive(Args)]
pub(super) struct Arguments {
    /// Only this quota
    #[arg(value_parser = quota_name)]
    quota: Option<String>,
    /// A month in UTC, such as 2026-12, or `all` [default: this month]
    #[arg(long, value_name = "MONTH", value_parser = months)]
    month: Option<Months>,
    /// Print the lines as data
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<Output>,
}

#[derive(Clone, Copy)]
enum Months {
    One(Month),
    All,
}

#[derive(Clone, Copy, ValueEnum)]
enum Output {
    Csv,
    Json,
    Yaml,
}

#[derive(Serialize)]
struct Line {
    month: String,
    quota: String,
    site: String,
    gpu_hours: f64,
    gpu_seconds: f64,
    /// All use before this is in the figure. It is the month's end once that is so for all of it.
    complete_until: Timestamp,
    #[serde(skip)]
    time: GpuTime,
}

pub(super) async fn run(arguments: Arguments, target: &Target) -> Result<(), Failure> {
    let reading = Reading::take(
        &target.connect().await?,
        &target.namespace,
        arguments.quota.as_deref(),
    )
    .await?;
    let lines = lines(
        &reading,
        arguments
            .month
            .unwrap_or(Months::One(Month::of(reading.now))),
    )?;
    if let Some(warning) = reading.warning() {
        eprintln!("warning: {warning}");
    }
    output::print(&render(&lines, arguments.output)?)
}

fn months(text: &str) -> Result<Months, &'static str> {
    let month = text
        .parse()
        .ok()
        .filter(|_| text.find('-') == Some(4))
        .map(Months::One);
    month
        .or((text == "all").then_some(Months::All))
        .ok_or("expected a month such as 2026-12, or all")
}

fn lines(reading: &Reading, months: Months) -> Result<Vec<Line>, Failure> {
    if let Months::One(month) = months {
        check_month(reading, month)?;
    }
    let mut lines = Vec::new();
    for (quota, usage) in &reading.usages {
        let mut sites = BTreeMap::<&str, Vec<&SiteUsage>>::new();
        usage
            .sites
            .iter()
            .for_each(|row| sites.entry(&row.name).or_default().push(row));
        let folded = usage
            .sites
            .iter()
            .filter_map(|row| row.earlier.as_ref()?.through.parse::<Month>().ok())
            .max();
        let used = usage
            .sites
            .iter()
            .flat_map(|row| row.milli_gpu_seconds.keys())
            .filter_map(|month| month.parse().ok());
        let wanted: BTreeSet<Month> = match months {
            Months::All => used.filter(|month| Some(*month) > folded).collect(),
            Months::One(month) if Some(month) > folded => [month].into(),
            Months::One(month) => {
                let problem = format!(
                    "{month} is older than the 25 months that {quota} keeps. Its GpuUsage has the total"
                );
                return Err(Failure::CouldNotTell(problem));
            }
        };
        for (month, (site, rows)) in wanted
            .iter()
            .flat_map(|month| sites.iter().map(move |site| (*month, site)))
        {
            let time: GpuTime = rows.iter().map(|row| billed(row, month)).sum();
            let until =
                complete_until(site, rows, usage, reading).min(month.end().unwrap_or(Second::MAX));
            lines.push(Line {
                month: month.to_string(),
                quota: quota.clone(),
                site: (*site).to_owned(),
                gpu_hours: hours(time, 4).parse().unwrap_or_default(),
                gpu_seconds: time.milli() as f64 / 1000.0,
                complete_until: Timestamp::from_second(until).unwrap_or_default(),
                time,
            });
        }
    }
    lines.sort_by(|one, other| one.month.cmp(&other.month));
    Ok(lines)
}

/// A month that has no figures must not look like one with no use.
fn check_month(reading: &Reading, month: Month) -> Result<(), Failure> {
    let this_month = Month::of(reading.now);
    let rows = || reading.usages.iter().flat_map(|(_, usage)| &usage.sites);
    let begun = rows().map(|row| Month::of(Epoch(row.epoch.cast_unsigned()).began()));
    let billed = rows()
        .flat_map(|row| row.milli_gpu_seconds.keys())
        .filter_map(|month| month.parse().ok());
    // A site's clock may have been wrong, so a month that has a figure is reported in any case.
    let known: BTreeSet<Month> = begun.chain(billed).collect();
    let problem = match known.first() {
        _ if known.contains(&month) || month == this_month => return Ok(()),
        _ if month > this_month => format!("{month} has not begun: it is {this_month} (UTC)"),
        Some(first) if month < *first => {
            format!("nothing was counted in {month}: the first month with figures is {first}")
        }
        _ => return Ok(()),
    };
    Err(Failure::CouldNotTell(problem))
}

/// A site with pods running is complete to its last checkpoint. One with none writes nothing, and is complete
/// for as long as it is known to have been counting. A retired site's figures will never change again.
fn complete_until(
    site: &str,
    rows: &[&SiteUsage],
    usage: &GpuUsageStatus,
    reading: &Reading,
) -> Second {
    let counted_here = reading.progress.counted_until.map(|at| at.min(reading.now));
    let of_row = |row: &&SiteUsage| {
        let counting_until = if site == usage.here.name && !row.silent {
            counted_here.map(|at| at - STALL.as_secs().cast_signed())
        } else {
            let heard = if row.silent {
                reading.last_heard(site).min(counted_here)
            } else {
                counted_here
            };
            let said = reading
                .uncounted_since(site)
                .map_or(Second::MAX, |at| at - STALL.as_secs().cast_signed());
            heard.map(|at| said.min(at - TIME_TO_HEAR_OF_A_LAPSE))
        };
        let idle_until = counting_until
            .filter(|_| row.running.is_none() && !row.retired)
            .unwrap_or_default();
        // A checkpoint that lies ahead was made by a wrong clock, and tells nothing.
        let as_of =
            Some(row.as_of.0.as_second()).filter(|at| *at <= reading.now + CLOCKS_DIFFER_BY);
        idle_until
            .max(as_of.unwrap_or(Epoch(row.epoch.cast_unsigned()).began()))
            .min(reading.now)
    };
    let current = rows.iter().filter(|row| !row.retired).map(of_row).min();
    let last_figure = || rows.iter().map(of_row).max().unwrap_or_default();
    let is_gone =
        site != usage.here.name && reading.site(site).is_none_or(|site| site.spec.retired);
    current.unwrap_or_else(|| {
        if is_gone {
            last_figure().max(counted_here.unwrap_or_default())
        } else {
            last_figure()
        }
    })
}

fn render(lines: &[Line], format: Option<Output>) -> Result<String, Failure> {
    let cells = |line: &Line| {
        [
            line.month.clone(),
            line.quota.clone(),
            line.site.clone(),
            hours(line.time, 4),
            line.complete_until.to_string(),
        ]
    };
    match format {
        Some(Output::Json) => Format::Json.render(&lines),
        Some(Output::Yaml) => Format::Yaml.render(&lines),
        Some(Output::Csv) => {
            let mut text = "month,quota,site,gpu_hours,complete_until\n".to_owned();
            for [month, quota, site, hours, until] in lines.iter().map(cells) {
                _ = writeln!(
                    text,
                    "{month},{},{},{hours},{until}",
                    csv_text(&quota),
                    csv_text(&site)
                );
            }
            Ok(text)
        }
        None if lines.is_empty() => Ok("No quota has any use to report.\n".to_owned()),
        None => {
            let total = hours(lines.iter().map(|line| line.time).sum(), 4);
            // A pod can be under several quotas, so a sum over them would mislead.
            let one_quota = lines.iter().all(|line| line.quota == lines[0].quota);
            let total = one_quota.then(|| ["total", "", "", &total, ""].map(str::to_owned));
            Ok(table(
                ["MONTH", "QUOTA", "SITE", ">GPU-HOURS", "COMPLETE-UNTIL"],
                lines.iter().map(cells).chain(total),
            ))
        }
    }
}

/// A name that a spreadsheet would take for a number, a date or a formula gets the apostrophe that
/// marks text there. No name begins with one, so a script can strip it.
fn csv_text(name: &str) -> String {
    let is_literal = name.parse::<f64>().is_ok() || ["true", "false"].contains(&name);
    let is_date = !name.contains(|c: char| c.is_ascii_alphabetic());
    let is_formula = !name.starts_with(|c: char| c.is_ascii_alphanumeric());
    let text = if is_literal || is_date || is_formula {
        format!("'{name}")
    } else {
        name.to_owned()
    };
    if text.contains([',', '"', '\n', '\r']) {
        format!("\"{}\"", text.replace('"', "\"\""))
    } else {
        text
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::plugin::reading::examples::{reading, row};

    fn report(month: &str, format: Option<Output>) -> Result<String, Failure> {
        let earlier = json!({"through": "2024-10", "milliGpuSeconds": 1});
        let rows = vec![
            row("bench", "0", "0", json!({"asOf": "2026-10-01T00:00:00Z"})),
            row(
                "desk",
                "0",
                "2",
                json!({"silent": true, "asOf": "2026-12-20T00:00:00Z", "milliGpuSeconds": {"2026-12": 120_000}}),
            ),
            row(
                "shelf",
                "0",
                "0",
                json!({"retired": true, "earlier": earlier, "milliGpuSeconds": {"2026-11": 7_200_000, "2026-12": 60_000}}),
            ),
            row(
                "shelf",
                "3",
                "4",
                json!({"running": "3", "milliGpuSeconds": {"2026-12": 300_000}}),
            ),
        ];
        render(
            &lines(&reading("6", json!({}), rows), months(month).unwrap())?,
            format,
        )
    }

    #[test]
    fn a_month_as_a_table() {
        insta::assert_snapshot!(report("2026-12", None).unwrap());
    }

    #[test]
    fn all_months_as_csv() {
        insta::assert_snapshot!(report("all", Some(Output::Csv)).unwrap());
    }

    #[test]
    fn a_month_as_json() {
        insta::assert_snapshot!(report("2026-11", Some(Output::Json)).unwrap());
    }

    #[test]
    fn a_month_that_is_no_longer_kept_is_not_reported_as_zero() {
        assert!(
            report("2024-10", None)
                .unwrap_err()
                .to_string()
                .contains("older than the 25 months")
        );
        assert!(
            ["26-12", "2026-13", "December", "2026-12-01"]
                .iter()
                .all(|text| months(text).is_err())
        );
    }

    fn complete_until_of(reading: &Reading, month: &str) -> Vec<String> {
        lines(reading, months(month).unwrap())
            .unwrap()
            .iter()
            .map(|line| line.complete_until.to_string())
            .collect()
    }

    #[test]
    fn a_month_before_the_first_count_or_after_this_one_is_not_reported_as_zero() {
        let began = "2026-10-20T00:00:00Z"
            .parse::<Timestamp>()
            .unwrap()
            .as_second();
        let reading = reading(
            "6",
            json!({}),
            vec![row(
                "shelf",
                "0",
                "0",
                json!({"epoch": began * 1_000_000 + 7}),
            )],
        );
        let problem = |month: &str| {
            lines(&reading, months(month).unwrap())
                .err()
                .map(|error| error.to_string())
        };
        assert_eq!(
            problem("2026-09").unwrap(),
            "nothing was counted in 2026-09: the first month with figures is 2026-10"
        );
        assert_eq!(
            problem("2027-01").unwrap(),
            "2027-01 has not begun: it is 2026-12 (UTC)"
        );
        assert_eq!(
            ["2026-10", "2026-11", "2026-12"].map(problem),
            [None, None, None]
        );
    }

    #[test]
    fn a_month_after_a_site_was_retired_is_final_and_one_in_which_it_only_lost_its_ledger_is_not() {
        let last = json!({"retired": true, "asOf": "2026-01-10T00:00:00Z"});
        let mut reading = reading("6", json!({}), vec![row("desk", "0", "0", last)]);
        assert_eq!(
            complete_until_of(&reading, "2026-03"),
            ["2026-01-10T00:00:00Z"]
        );
        reading.sites[0].spec.retired = true;
        assert_eq!(
            complete_until_of(&reading, "2026-03"),
            ["2026-04-01T00:00:00Z"]
        );
    }

    #[test]
    fn no_line_is_complete_past_what_was_counted() {
        let idle = |name: &str| row(name, "0", "0", json!({"asOf": "2026-12-01T00:00:00Z"}));
        let ahead = row(
            "bench",
            "1",
            "1",
            json!({"running": "1", "asOf": "2026-12-26T10:00:00Z"}),
        );
        let mut reading = reading("6", json!({}), vec![ahead, idle("desk"), idle("shelf")]);
        reading.progress.counted_until = Some(reading.now - 3600);
        let untrusted = "1970-01-01T00:00:00Z";
        assert_eq!(
            complete_until_of(&reading, "2026-12"),
            [untrusted, "2026-12-25T08:59:20Z", "2026-12-25T08:59:47Z"]
        );
        let word = json!([{"type": "Counted", "status": "False", "reason": "", "message": "", "lastTransitionTime": "2026-12-24T00:00:13Z"}]);
        reading.sites[0].status.as_mut().unwrap().conditions =
            serde_json::from_value(word).unwrap();
        assert_eq!(
            complete_until_of(&reading, "2026-12")[1],
            "2026-12-24T00:00:00Z"
        );
    }

    #[test]
    fn text_in_a_csv_stays_text() {
        let names = ["shelf", "4a", "007", "1e5", "3-4", "true", "=A1,\"x\""].map(csv_text);
        assert_eq!(
            names,
            [
                "shelf",
                "4a",
                "'007",
                "'1e5",
                "'3-4",
                "'true",
                r#""'=A1,""x""""#
            ]
        );
    }
}
