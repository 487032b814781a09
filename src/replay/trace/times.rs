//! Times in a trace: numbers, or dates in the spellings that spreadsheets use. One without a zone is UTC.

use jiff::Timestamp;
use jiff::civil::{Date, Time};
use jiff::fmt::strtime;
use jiff::tz::TimeZone;

use super::{Unreadable, plain_number};
use crate::replay::Millis;

/// Each is tried with a year of two digits first, which `%Y` would take for antiquity.
const NAMED_MONTHS: [&str; 6] = [
    "%d %b %Y",
    "%d %B %Y",
    "%b %d %Y",
    "%B %d %Y",
    "%a %d %b %Y",
    "%A %B %d %Y",
];
const TIMES: [&str; 4] = ["%I:%M:%S%p", "%I:%M%p", "%H:%M:%S%.f", "%H:%M"];
/// As a spreadsheet's day numbers, these are the years 2000 to 2100.
const SPREADSHEET_DAYS: std::ops::Range<f64> = 36_526.0..73_051.0;
/// The year 9999, beyond which no time is taken.
const LAST: f64 = 2.5e14;

/// What the file itself may leave open.
#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct Hints {
    /// Whether 01/02/2026 has its day or its month first [default: as the file's other dates show]
    #[arg(long, value_name = "ORDER")]
    pub date_order: Option<DateOrder>,
    /// What a time that is a number counts [default: seconds, or milliseconds if it is too large for that]
    #[arg(long, value_name = "UNIT")]
    pub time_unit: Option<TimeUnit>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DateOrder {
    Dmy,
    Mdy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum TimeUnit {
    Milliseconds,
    Seconds,
    Minutes,
    Hours,
    Days,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Numbers(TimeUnit),
    Dates,
}

/// How one file writes its times.
#[derive(Debug)]
pub(super) struct Clock {
    pub kind: Kind,
    order: Option<DateOrder>,
}

impl Clock {
    /// From every time in the file, each with its line.
    pub fn of<'a>(
        cells: impl Iterator<Item = (u64, &'a str)> + Clone,
        hints: Hints,
    ) -> Result<Self, Unreadable> {
        let Some((line, first)) = cells.clone().next() else {
            return Err(Unreadable::Empty);
        };
        if number(first).is_err() {
            let fits = |order: &DateOrder| {
                cells.clone().all(|(_, cell)| {
                    date(cell, Some(*order)).is_ok() || date(cell, Some(order.other())).is_err()
                })
            };
            let orders: Vec<DateOrder> = [DateOrder::Dmy, DateOrder::Mdy]
                .into_iter()
                .filter(fits)
                .collect();
            return Ok(Self {
                kind: Kind::Dates,
                order: hints.date_order.or((orders.len() == 1).then(|| orders[0])),
            });
        }
        let numbers: Vec<f64> = cells.filter_map(|(_, cell)| number(cell).ok()).collect();
        let may_be_days = numbers
            .iter()
            .all(|number| SPREADSHEET_DAYS.contains(number));
        let unit = match hints.time_unit {
            Some(unit) => unit,
            None if may_be_days => {
                let problem = format!(
                    "{first:?} may be seconds, or a spreadsheet's date: give --time-unit seconds or days"
                );
                return Err(Unreadable::Line { line, problem });
            }
            None if numbers.iter().all(|number| *number > 1e11) => TimeUnit::Milliseconds,
            None => TimeUnit::Seconds,
        };
        Ok(Self {
            kind: Kind::Numbers(unit),
            order: None,
        })
    }

    pub fn read(&self, text: &str) -> Result<Millis, String> {
        let Kind::Numbers(unit) = self.kind else {
            return date(text, self.order);
        };
        let millis = number(text)? * [1.0, 1e3, 6e4, 3.6e6, 8.64e7][unit as usize];
        (millis.abs() < LAST)
            .then_some(millis.round() as Millis)
            .ok_or_else(|| format!("{text:?} is too large for a time"))
    }
}

impl DateOrder {
    fn other(self) -> Self {
        if self == Self::Dmy {
            Self::Mdy
        } else {
            Self::Dmy
        }
    }
}

fn number(text: &str) -> Result<f64, String> {
    let is_date =
        text.split('.').count() == 3 && text.split('.').skip(1).any(|part| part.len() != 3);
    let number = plain_number(text)?
        .parse::<f64>()
        .ok()
        .filter(|number| number.is_finite() && !is_date);
    number.ok_or_else(|| format!("{text:?} is not a number, as the file's first time is"))
}

fn date(text: &str, order: Option<DateOrder>) -> Result<Millis, String> {
    let text = text.strip_suffix(" UTC").unwrap_or(text);
    if let Some(time) = [text.to_owned(), text.replace(" +", "+").replace(" -", "-")]
        .iter()
        .find_map(|text| text.parse::<Timestamp>().ok())
    {
        return Ok(time.as_millisecond());
    }
    let unknown =
        || format!("{text:?} is not a time that is known here: write it as 2026-12-25 14:30:00");
    let split = text.find(':').map(|colon| {
        text[..colon]
            .trim_end_matches(|c: char| c.is_ascii_digit())
            .len()
    });
    let (day, time) = text.split_at(split.unwrap_or(text.len()));
    let time = time.replace(char::is_whitespace, "");
    let time = match time.as_str() {
        "" => Time::midnight(),
        time => TIMES
            .iter()
            .find_map(|format| Time::strptime(format, time).ok())
            .ok_or_else(unknown)?,
    };
    let day = day.trim_end_matches(['T', ' ', ',']);
    let words = day
        .split(['-', '/', '.', ',', ' '])
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join(" ");
    let parse = |format: &str| -> Option<Date> {
        let short =
            strtime::parse(format.replace("%Y", "%y"), &words).and_then(|parsed| parsed.to_date());
        short
            .or_else(|_| Date::strptime(format, &words))
            .ok()
            .filter(|date| date.year() >= 1900)
    };
    let year_first = Date::strptime("%Y %m %d", &words)
        .ok()
        .filter(|date| date.year() >= 1900);
    // Dates with points have the day first wherever they are used.
    let order = order.or(day.contains('.').then_some(DateOrder::Dmy));
    let day = match (
        year_first.or_else(|| NAMED_MONTHS.into_iter().find_map(parse)),
        order,
    ) {
        (Some(day), _) => Some(day),
        (None, Some(DateOrder::Dmy)) => parse("%d %m %Y"),
        (None, Some(DateOrder::Mdy)) => parse("%m %d %Y"),
        (None, None) => match (parse("%d %m %Y"), parse("%m %d %Y")) {
            (one, other) if one == other => one,
            _ => {
                return Err(format!(
                    "{text:?} may have its day or its month first: give --date-order dmy or mdy"
                ));
            }
        },
    };
    let time = TimeZone::UTC
        .to_timestamp(day.ok_or_else(unknown)?.to_datetime(time))
        .map_err(|_| unknown())?;
    Ok(time.as_millisecond())
}
