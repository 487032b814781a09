//! `report`: GPU-hours by month, quota and site.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use clap::{Args, ValueEnum};
use jiff::Timestamp;
use serde::Serialize;

use super::output::{self, Format, table};
use super::reading::{Reading, billed, quota_name};
use super::{Failure, Target};
use crate::api::SiteUsage;
use crate::protocol::{GpuTime, Month, SILENCE, Second};
use crate::view::hours;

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
    let reading = Reading::take(&target.connect().await?, &target.namespace, arguments.quota.as_deref()).await?;
    let lines = lines(&reading, arguments.month.unwrap_or(Months::One(Month::of(reading.now))))?;
    reading.staleness().iter().for_each(|staleness| eprintln!("warning: {staleness}"));
    output::print(&render(&lines, arguments.output)?)
}

fn months(text: &str) -> Result<Months, &'static str> {
    let month = text.parse().ok().filter(|_| text.find('-') == Some(4)).map(Months::One);
    month.or((text == "all").then_some(Months::All)).ok_or("expected a month such as 2026-12, or all")
}

fn lines(reading: &Reading, months: Months) -> Result<Vec<Line>, Failure> {
    let mut lines = Vec::new();
    for (quota, usage) in &reading.usages {
        let mut sites = BTreeMap::<&str, Vec<&SiteUsage>>::new();
        usage.sites.iter().for_each(|row| sites.entry(&row.name).or_default().push(row));
        let folded = usage.sites.iter().filter_map(|row| row.earlier.as_ref()?.through.parse::<Month>().ok()).max();
        let used =
            usage.sites.iter().flat_map(|row| row.milli_gpu_seconds.keys()).filter_map(|month| month.parse().ok());
        let wanted: BTreeSet<Month> = match months {
            Months::All => used.filter(|month| Some(*month) > folded).collect(),
            Months::One(month) if Some(month) > folded => [month].into(),
            Months::One(month) => {
                let problem =
                    format!("{month} is older than the 25 months that {quota} keeps. Its GpuUsage has the total");
                return Err(Failure::CouldNotTell(problem));
            }
        };
        for (month, (site, rows)) in wanted.iter().flat_map(|month| sites.iter().map(move |site| (*month, site))) {
            let time: GpuTime = rows.iter().map(|row| billed(row, month)).sum();
            let until = complete_until(rows, reading).min(month.end().unwrap_or(Second::MAX));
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

/// A site with nothing running writes nothing, and is complete for as long as it has been heard.
fn complete_until(rows: &[&SiteUsage], reading: &Reading) -> Second {
    let of_row = |row: &&SiteUsage| {
        let heard = if row.silent { reading.last_heard(&row.name) } else { reading.alive_at };
        let idle_until =
            heard.filter(|_| row.running.is_none() && !row.retired).map(|at| at - SILENCE.as_secs().cast_signed());
        idle_until.unwrap_or_default().max(row.as_of.0.as_second()).min(reading.now)
    };
    let current = rows.iter().filter(|row| !row.retired).map(of_row).min();
    current.or(rows.iter().map(of_row).max()).unwrap_or_default()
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
                _ = writeln!(text, "{month},{},{},{hours},{until}", csv_text(&quota), csv_text(&site));
            }
            Ok(text)
        }
        None if lines.is_empty() => Ok("No quota has any use to report.\n".to_owned()),
        None => {
            let total = hours(lines.iter().map(|line| line.time).sum(), 4);
            // A pod can be under several quotas, so a sum over them would mislead.
            let one_quota = lines.iter().all(|line| line.quota == lines[0].quota);
            let total = one_quota.then(|| ["total", "", "", &total, ""].map(str::to_owned));
            Ok(table(["MONTH", "QUOTA", "SITE", ">GPU-HOURS", "COMPLETE-UNTIL"], lines.iter().map(cells).chain(total)))
        }
    }
}

/// A name that a spreadsheet would take for a number, a date or a formula gets the apostrophe that
/// marks text there. No name begins with one, so a script can strip it.
fn csv_text(name: &str) -> String {
    let is_literal = name.parse::<f64>().is_ok() || ["true", "false"].contains(&name);
    let is_date = !name.contains(|c: char| c.is_ascii_alphabetic());
    let is_formula = !name.starts_with(|c: char| c.is_ascii_alphanumeric());
    let text = if is_literal || is_date || is_formula { format!("'{name}") } else { name.to_owned() };
    if text.contains([',', '"', '\n', '\r']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text }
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
            row("shelf", "3", "4", json!({"running": "3", "milliGpuSeconds": {"2026-12": 300_000}})),
        ];
        render(&lines(&reading("6", json!({}), rows), months(month).unwrap())?, format)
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
        assert!(report("2024-10", None).unwrap_err().to_string().contains("older than the 25 months"));
        assert!(["26-12", "2026-13", "December", "2026-12-01"].iter().all(|text| months(text).is_err()));
    }

    #[test]
    fn text_in_a_csv_stays_text() {
        let names = ["shelf", "4a", "007", "1e5", "3-4", "true", "=A1,\"x\""].map(csv_text);
        assert_eq!(names, ["shelf", "4a", "'007", "'1e5", "'3-4", "'true", r#""'=A1,""x""""#]);
    }
}
