//! A history of pods, from a CSV file as people save one.

mod times;

use times::{Clock, Kind};
pub use times::{DateOrder, Hints, TimeUnit};

use super::{Job, Millis};
use crate::api::parse_quantity;
use crate::protocol::Gpus;
use crate::workload::MAX_COST;

/// Column names, less case, spaces and punctuation.
const START: [&str; 8] = [
    "start",
    "starttime",
    "started",
    "startedat",
    "begin",
    "creationtime",
    "created",
    "createdat",
];
const END: [&str; 8] = [
    "end",
    "endtime",
    "ended",
    "endedat",
    "finish",
    "finished",
    "finishedat",
    "deletiontime",
];
const GPUS: [&str; 5] = ["gpus", "gpu", "numgpu", "numgpus", "gpucount"];
/// Thousandths of each GPU, as in Alibaba's traces.
const MILLI: [&str; 1] = ["gpumilli"];
const SITE: [&str; 3] = ["site", "cluster", "sitename"];
/// How far down the header may be.
const TITLE_ROWS: usize = 50;

#[derive(Debug)]
pub struct Trace {
    /// Only pods with GPUs. Without `sites`, each is at site 0.
    pub jobs: Vec<Job>,
    /// Empty if the file names none.
    pub sites: Vec<String>,
    /// Rows that ask for no GPU.
    pub skipped: usize,
    clock: Clock,
}

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("it is not UTF-8 or UTF-16 text: save it as CSV UTF-8")]
    Encoding,
    #[error(
        "no row names the columns start, end and gpus (and optionally site), separated by commas, semicolons or tabs"
    )]
    NoHeader,
    #[error("line {line}: {problem}")]
    Line { line: u64, problem: String },
    #[error("it has no pod with GPUs")]
    Empty,
}

struct Columns {
    start: usize,
    end: usize,
    gpus: usize,
    milli: Option<usize>,
    site: Option<usize>,
    count: usize,
}

/// A line's number, and its cells.
type Record = (u64, csv::StringRecord);

impl Trace {
    pub fn read(bytes: &[u8], hints: Hints) -> Result<Self, Unreadable> {
        let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
        if malformed || text.contains('\0') {
            return Err(Unreadable::Encoding);
        }
        let (columns, records) = table(&text)?;
        let cells = |column: usize| {
            records
                .iter()
                .map(move |(line, record)| (*line, record.get(column).unwrap_or_default()))
        };
        let clock = Clock::of(
            cells(columns.start)
                .chain(cells(columns.end))
                .filter(|(_, cell)| !cell.is_empty()),
            hints,
        )?;
        let mut trace = Self {
            jobs: Vec::new(),
            sites: Vec::new(),
            skipped: 0,
            clock,
        };
        for (line, record) in &records {
            trace
                .add(record, &columns)
                .map_err(|problem| Unreadable::Line {
                    line: *line,
                    problem,
                })?;
        }
        // A pod with no end still runs when the trace ends.
        let last = trace
            .jobs
            .iter()
            .flat_map(|job| [job.start, job.end])
            .filter(|time| *time < Millis::MAX)
            .max();
        let last = last.ok_or(Unreadable::Empty)?;
        trace
            .jobs
            .iter_mut()
            .filter(|job| job.end == Millis::MAX)
            .for_each(|job| job.end = last + 1);
        Ok(trace)
    }

    /// A time that is written as the file's are, or in ISO 8601.
    pub fn time(&self, text: &str) -> Result<Millis, String> {
        self.clock.read(text)
    }

    pub fn has_dates(&self) -> bool {
        self.clock.kind == Kind::Dates
    }

    fn add(&mut self, record: &csv::StringRecord, columns: &Columns) -> Result<(), String> {
        if record
            .iter()
            .skip(columns.count)
            .any(|cell| !cell.is_empty())
        {
            return Err(format!(
                "it has {} cells, and the header {}: is a number's comma not quoted?",
                record.len(),
                columns.count
            ));
        }
        let cell = |column: usize| record.get(column).ok_or("it has too few cells");
        let mut gpus = amount(cell(columns.gpus)?)?;
        if let Some(column) = columns.milli {
            gpus = Gpus::from_milli(
                gpus.milli().saturating_mul(amount(cell(column)?)?.units()) / 1000,
            )
            .min(MAX_COST);
        }
        if !gpus.is_positive() {
            self.skipped += 1;
            return Ok(());
        }
        let (start_text, end_text) = (
            cell(columns.start)?,
            record.get(columns.end).unwrap_or_default(),
        );
        let start = self.clock.read(start_text)?;
        let end = if end_text.is_empty() {
            Millis::MAX
        } else {
            self.clock.read(end_text)?
        };
        if end < start {
            return Err(format!(
                "the pod ends at {end_text}, before it starts at {start_text}"
            ));
        }
        let site = match columns.site.map(cell).transpose()?.map(str::to_lowercase) {
            None => 0,
            Some(name) if name.is_empty() => return Err("it names no site".to_owned()),
            // A stray mark would otherwise make one site into two.
            Some(name) if !is_site(&name) => {
                return Err(format!(
                    "{name:?} is no site's name: use a to z, digits and dashes"
                ));
            }
            Some(name) => self
                .sites
                .iter()
                .position(|known| *known == name)
                .unwrap_or_else(|| {
                    self.sites.push(name);
                    self.sites.len() - 1
                }),
        };
        self.jobs.push(Job {
            start,
            end,
            gpus,
            site,
        });
        Ok(())
    }
}

/// The rows under the header, with whichever separator gives one.
fn table(text: &str) -> Result<(Columns, Vec<Record>), Unreadable> {
    // The reader counts lines by their line feeds.
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    for separator in [b',', b';', b'\t', b'|'] {
        let mut builder = csv::ReaderBuilder::new();
        let reader = builder
            .delimiter(separator)
            .has_headers(false)
            .flexible(true)
            .trim(csv::Trim::All)
            .from_reader(text.as_bytes());
        let numbered = |record: csv::StringRecord| {
            // Its position is where the record before it ended, and empty lines may follow that.
            let (line, byte) = record.position().map_or((0, 0), |position| {
                (position.line(), position.byte() as usize)
            });
            (
                line + text.as_bytes()[byte..]
                    .iter()
                    .take_while(|byte| **byte == b'\n')
                    .count() as u64,
                record,
            )
        };
        let mut records = reader.into_records().map_while(Result::ok).map(numbered);
        let header = records
            .by_ref()
            .take(TITLE_ROWS)
            .find_map(|record| Some((Columns::of(&record)?, record.1)));
        if let Some((columns, header)) = header {
            // Files that were joined repeat their header.
            let is_data = |(_, record): &Record| {
                record.iter().any(|cell| !cell.is_empty()) && *record != header
            };
            return Ok((columns?, records.filter(is_data).collect()));
        }
    }
    Err(Unreadable::NoHeader)
}

impl Columns {
    /// Nothing, if this is no header.
    fn of((line, record): &Record) -> Option<Result<Self, Unreadable>> {
        let plain = |cell: &str| {
            cell.to_lowercase()
                .replace(|c: char| !c.is_alphanumeric(), "")
        };
        let find = |names: &[&str]| -> Vec<usize> {
            (0..record.len())
                .filter(|at| names.contains(&plain(&record[*at]).as_str()))
                .collect()
        };
        let [start, end, gpus, milli, site] = [&START[..], &END, &GPUS, &MILLI, &SITE].map(find);
        let columns = Self {
            start: *start.first()?,
            end: *end.first()?,
            gpus: *gpus.first()?,
            milli: milli.first().copied(),
            site: site.first().copied(),
            count: record.len(),
        };
        Some(
            match [start, end, gpus, milli, site]
                .iter()
                .find(|found| found.len() > 1)
            {
                None => Ok(columns),
                Some(found) => {
                    let problem = format!(
                        "the columns {:?} and {:?} mean the same: rename one",
                        &record[found[0]], &record[found[1]]
                    );
                    Err(Unreadable::Line {
                        line: *line,
                        problem,
                    })
                }
            },
        )
    }
}

fn is_site(name: &str) -> bool {
    name.ends_with(|c: char| c.is_ascii_alphanumeric())
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-._ ".contains(c))
}

fn amount(text: &str) -> Result<Gpus, String> {
    let gpus = parse_quantity(&plain_number(text)?)
        .ok()
        .filter(|gpus| *gpus <= MAX_COST);
    gpus.ok_or_else(|| format!("{text:?} is not a number of GPUs, such as 2 or 0.5"))
}

/// Without its group separators, and with a point for its decimal mark.
fn plain_number(text: &str) -> Result<String, String> {
    let text = text.replace([' ', '\u{a0}', '\u{202f}', '\'', '’'], "");
    let marks: Vec<char> = text.chars().filter(|c| ['.', ','].contains(c)).collect();
    let (whole, rest) = text.rsplit_once(['.', ',']).unwrap_or((&text, ""));
    match marks.as_slice() {
        [] => Ok(text),
        [','] if rest.len() == 3 && (1..=3).contains(&whole.len()) && !whole.starts_with('0') => {
            Err(format!(
                "{text:?} may be {whole}{rest} or {whole}.{rest}: save numbers without group separators, and with a point"
            ))
        }
        [first, .., last] if first == last => Ok(text.replace(*first, "")),
        _ => Ok(format!("{}.{rest}", whole.replace(['.', ','], ""))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vec<(i64, i64, usize)>, String> {
        let trace =
            Trace::read(text.as_bytes(), Hints::default()).map_err(|error| error.to_string())?;
        Ok(trace
            .jobs
            .iter()
            .map(|job| ((job.end - job.start) / 1000, job.gpus.milli(), job.site))
            .collect())
    }

    #[test]
    fn the_same_pods_are_read_however_they_were_saved() {
        for text in [
            "start,end,gpus,site\n0,3600,2,a\n60,86460,0.5,b\n5,6,0,c",
            "\u{feff}GPU report\r\n\r\nSite;Start Time;END;GPUs\r\nA;25.12.2026 10:00;25.12.2026 11:00;2\r\n;;;\r\nB;1.12.2026;2.12.2026;0,5\r\n",
            "sep=\t\nstart\tend\tgpus\tcluster\n12/25/2026 11:00 AM\t12/25/2026 12:00 PM\t2\ta\n1/2/2026 0:00\t1/3/2026 0:00\t500m\tb",
            "start,end,gpus,site\n2026-12-25T10:00:00+01:00,2026-12-25 10:00:00Z,2,a\n\"Dec 1, 2026\",2 December 2026,.5,b",
            "creation_time,deletion_time,num_gpu,gpu_milli,site\r1798192800000,1798196400000,2,1000,a\r1798192800000,1798279200000,1,500,b",
        ] {
            assert_eq!(
                read(text),
                Ok(vec![(3600, 2000, 0), (86_400, 500, 1)]),
                "{text}"
            );
        }
        assert_eq!(
            read("start,end,gpus\n10,,1\n20,30,1"),
            Ok(vec![(20, 1000, 0), (10, 1000, 0)])
        );
    }

    #[test]
    fn what_is_ambiguous_or_wrong_is_named_with_its_line() {
        for (rows, words) in [
            (
                "\n01/02/2026,03/02/2026,1",
                "line 3: \"01/02/2026\" may have its day or its month first: give --date-order",
            ),
            ("46381.25,46381.5,1", "--time-unit"),
            (
                "0,5,1\n2026-12-25,2026-12-26,1",
                "line 3: \"2026-12-25\" is not a number",
            ),
            ("0,5,\"1,500\"", "may be 1500 or 1.500"),
            ("0,5,0,5", "line 2: it has 4 cells"),
            ("9,5,1", "line 2: the pod ends at 5"),
            ("0,5,-1", "\"-1\" is not a number of GPUs"),
            ("0,5,1\nTotal,,1", "line 3: \"Total\""),
            ("0,5,0", "no pod with GPUs"),
        ] {
            let error = read(&format!("start,end,gpus\n{rows}")).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
        assert!(
            read("start,created,end,gpus\n1,1,2,1")
                .unwrap_err()
                .contains("\"start\" and \"created\" mean the same")
        );
        assert!(
            read("start,end,gpus,site\n1,2,1,desk.")
                .unwrap_err()
                .contains("\"desk.\" is no site's name")
        );
        assert!(
            read("a,b\n1,2")
                .unwrap_err()
                .contains("no row names the columns")
        );
    }
}
