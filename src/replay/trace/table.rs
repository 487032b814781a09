//! Finds the header in a CSV file, whatever its separator, and the rows under it.

use csv::StringRecord;

use super::Unreadable;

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
const TEAM: [&str; 2] = ["team", "teamname"];
/// How far down the header may be.
const TITLE_ROWS: usize = 50;

const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];

pub(super) struct Table {
    pub columns: Columns,
    pub rows: Vec<Row>,
}

/// Where in a row each value is.
pub(super) struct Columns {
    pub start: usize,
    pub end: usize,
    pub gpus: usize,
    pub milli: Option<usize>,
    pub site: Option<usize>,
    pub team: Option<usize>,
    /// How many cells the header has.
    pub count: usize,
}

pub(super) struct Row {
    pub line: u64,
    pub cells: StringRecord,
}

#[derive(Clone, Copy)]
pub(super) struct Cell<'a> {
    pub line: u64,
    pub text: &'a str,
}

impl Table {
    /// Tries each separator in turn, until one gives a header.
    pub fn read(text: &str) -> Result<Self, Unreadable> {
        // The reader counts lines by their line feeds.
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        for separator in SEPARATORS {
            let mut rows = rows(&text, separator);
            for _ in 0..TITLE_ROWS {
                let Some(header) = rows.next() else { break };
                let Some(columns) = Columns::of(&header)? else {
                    continue;
                };
                // Files that were joined repeat their header.
                let is_data = |row: &Row| {
                    row.cells.iter().any(|cell| !cell.is_empty()) && row.cells != header.cells
                };
                return Ok(Self {
                    columns,
                    rows: rows.filter(is_data).collect(),
                });
            }
        }
        Err(Unreadable::NoHeader)
    }

    /// All starts, and then all ends, that are not empty.
    pub fn times(&self) -> Vec<Cell<'_>> {
        let mut times = Vec::new();
        for column in [self.columns.start, self.columns.end] {
            for row in &self.rows {
                let text = row.cells.get(column).unwrap_or_default();
                if !text.is_empty() {
                    times.push(Cell {
                        line: row.line,
                        text,
                    });
                }
            }
        }
        times
    }
}

impl Columns {
    /// Nothing, if `row` is no header.
    fn of(row: &Row) -> Result<Option<Self>, Unreadable> {
        let find = |names: &[&str]| -> Vec<usize> {
            let is_named = |at: &usize| names.contains(&plain_name(&row.cells[*at]).as_str());
            (0..row.cells.len()).filter(is_named).collect()
        };
        let [start, end, gpus, milli, site] = [&START[..], &END, &GPUS, &MILLI, &SITE].map(find);
        if start.is_empty() || end.is_empty() || gpus.is_empty() {
            return Ok(None);
        }
        for found in [&start, &end, &gpus, &milli, &site] {
            if let [first, second, ..] = found[..] {
                let problem = format!(
                    "the columns {:?} and {:?} mean the same: rename one",
                    &row.cells[first], &row.cells[second]
                );
                return Err(Unreadable::Line {
                    line: row.line,
                    problem,
                });
            }
        }
        Ok(Some(Self {
            start: start[0],
            end: end[0],
            gpus: gpus[0],
            milli: milli.first().copied(),
            site: site.first().copied(),
            team: find(&TEAM).first().copied(),
            count: row.cells.len(),
        }))
    }
}

fn rows(text: &str, separator: u8) -> impl Iterator<Item = Row> {
    let reader = csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .trim(csv::Trim::All)
        .from_reader(text.as_bytes());
    let records = reader.into_records().map_while(Result::ok);
    records.map(move |cells| Row {
        line: line_of(&cells, text),
        cells,
    })
}

/// A record's position is where the record before it ended, and empty lines may follow that.
fn line_of(record: &StringRecord, text: &str) -> u64 {
    let Some(position) = record.position() else {
        return 0;
    };
    let rest = &text.as_bytes()[position.byte() as usize..];
    position.line() + rest.iter().take_while(|byte| **byte == b'\n').count() as u64
}

fn plain_name(cell: &str) -> String {
    cell.to_lowercase()
        .replace(|c: char| !c.is_alphanumeric(), "")
}
