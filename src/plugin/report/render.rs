//! The report's lines as a table, or as data.

use super::lines::Line;
use super::{Failure, Output};
use crate::plugin::output::{Format, table};
use crate::view::hours;

pub(super) fn render(lines: &[Line], format: Option<Output>) -> Result<String, Failure> {
    match format {
        Some(Output::Json) => Format::Json.render(&lines),
        Some(Output::Yaml) => Format::Yaml.render(&lines),
        Some(Output::Csv) => as_csv(lines).map_err(|it| Failure::CouldNotTell(it.to_string())),
        Some(Output::Html) | None => Ok(as_table(lines)),
    }
}

fn as_table(lines: &[Line]) -> String {
    let Some(first) = lines.first() else {
        return "No quota has any use to report.\n".to_owned();
    };
    let mut rows: Vec<_> = lines.iter().map(cells).collect();
    // A pod can be under several quotas, so a sum over them would mislead.
    if lines.iter().all(|line| line.quota == first.quota) {
        let total = hours(lines.iter().map(|line| line.time).sum(), 4);
        rows.push(["total", "", "", &total, ""].map(str::to_owned));
    }
    let headings = ["MONTH", "QUOTA", "SITE", ">GPU-HOURS", "COMPLETE-UNTIL"];
    table(headings, rows)
}

fn as_csv(lines: &[Line]) -> csv::Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(["month", "quota", "site", "gpu_hours", "complete_until"])?;
    for [month, quota, site, hours, until] in lines.iter().map(cells) {
        writer.write_record([month, mark_as_text(quota), mark_as_text(site), hours, until])?;
    }
    writer.flush()?;
    Ok(String::from_utf8_lossy(writer.get_ref()).into_owned())
}

fn cells(line: &Line) -> [String; 5] {
    [
        line.month.clone(),
        line.quota.clone(),
        line.site.clone(),
        hours(line.time, 4),
        line.complete_until.to_string(),
    ]
}

/// A name that a spreadsheet would take for a number, a date or a formula gets the apostrophe that
/// marks text there. No name begins with one, so a script can strip it.
pub(super) fn mark_as_text(name: String) -> String {
    let is_literal = name.parse::<f64>().is_ok() || name == "true" || name == "false";
    let is_date = !name.contains(|c: char| c.is_ascii_alphabetic());
    let is_formula = !name.starts_with(|c: char| c.is_ascii_alphanumeric());
    if is_literal || is_date || is_formula {
        format!("'{name}")
    } else {
        name
    }
}
