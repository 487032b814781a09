//! `report`: GPU-hours by month, quota and site.

mod completeness;
mod forgotten;
mod lines;
mod render;
#[cfg(test)]
mod tests;

use clap::{Args, ValueEnum};
use kube::ResourceExt;

use super::reading::{Reading, quota_name};
use super::{Failure, Target, output};
use crate::protocol::Month;
use crate::view;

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

pub(super) async fn run(arguments: Arguments, target: &Target) -> Result<(), Failure> {
    let client = target.connect().await?;
    let only = arguments.quota.as_deref();
    // A bill is archived before its GpuUsage is deleted, so in this order it is in at least one.
    let mut reading = Reading::take_even_if_absent(&client, &target.namespace, only).await?;
    let (mut archive, mut warnings) = forgotten::read(&client, only).await?;
    if let Some(name) = only
        && archive.is_empty()
    {
        reading.keep_only(name)?;
    }
    forgotten::move_void_entries(&mut reading, &mut archive);

    let months = arguments.month;
    let months = months.unwrap_or(Months::One(Month::of(reading.now)));
    let lines = lines::gather(&reading, &archive, months)?;
    if let (Months::One(month), Some(first)) = (months, archive.first_month_kept())
        && month < first
    {
        warnings.push(format!("forgotten quotas' bills are kept from {first} on"));
    }
    for (quota, usage) in &reading.usages {
        let lacking = usage
            .sites
            .iter()
            .filter(|row| reading.lacks_quota(quota, row));
        let names = view::list(lacking.map(|row| &row.name), ", ");
        if !names.is_empty() {
            warnings.push(format!(
                "the bill of {quota} is not complete: the GpuQuota is missing at {names}"
            ));
        }
    }
    // Under the CRDs of release 0.1.0, only the condition tells.
    for quota in reading.quotas.iter().filter(|it| it.has_old_definition()) {
        let missing = quota
            .conditions()
            .iter()
            .find(|it| it.reason == "MissingAtSite");
        let name = quota.name_any();
        warnings.extend(
            missing.map(|it| format!("the bill of {name} is not complete. {}", it.message)),
        );
    }
    for warning in reading.warning().iter().chain(&warnings) {
        eprintln!("warning: {warning}");
    }
    output::print(&render::render(&lines, arguments.output)?)
}

fn months(text: &str) -> Result<Months, &'static str> {
    match text.parse() {
        Ok(month) if text.find('-') == Some(4) => Ok(Months::One(month)),
        _ if text == "all" => Ok(Months::All),
        _ => Err("expected a month such as 2026-12, or all"),
    }
}
