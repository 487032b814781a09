//! Finds the header in a CSV file, whatever its separator, and the rows under it.

use std::cmp::Reverse;

use csv::StringRecord;

use super::columns::{Candidate, Columns};
use super::{Hints, Unreadable, lists, slurm};

/// How far down the header may be.
const TITLE_ROWS: usize = 50;

const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];

pub(super) struct Table {
    pub header: Row,
    pub columns: Columns,
    pub rows: Vec<Row>,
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
    pub fn read(text: &str, hints: &Hints) -> Result<Self, Unreadable> {
        // The reader counts lines by their line feeds.
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let mut others = Vec::new();
        for separator in SEPARATORS {
            for row in rows(&text, separator, true).take(TITLE_ROWS) {
                let candidate = Candidate::new(row, hints);
                if candidate.missing().is_empty() {
                    let columns = candidate.columns()?;
                    return Self::under(candidate.row, columns, &text, separator);
                }
                others.push(candidate);
            }
        }
        Err(why_no_header(&text, &others))
    }

    fn under(header: Row, columns: Columns, text: &str, separator: u8) -> Result<Self, Unreadable> {
        // sacct quotes nothing, so a quote in its output is part of a name. A program that has saved
        // the table again shows by another separator, or by quotes in the header.
        let header_text = text.lines().nth(header.line as usize - 1);
        let is_from_sacct = columns.is_slurm()
            && separator == b'|'
            && header_text.is_some_and(|line| !line.contains('"'));
        let mut data = Vec::new();
        for row in rows(text, separator, !is_from_sacct) {
            let is_empty = row.cells.iter().all(str::is_empty);
            // Files that were joined repeat their header.
            if row.line > header.line && !is_empty && row.cells != header.cells {
                data.push(row);
            }
        }
        let mut table = Self {
            header,
            columns,
            rows: data,
        };
        if is_from_sacct {
            slurm::rejoin_names(&mut table)?;
        } else if table.columns.is_slurm() {
            slurm::check_quotes(&table)?;
        }
        Ok(table)
    }

    /// All starts, and then all ends, that are given.
    pub fn times(&self) -> Vec<Cell<'_>> {
        let mut times = self.cells(self.columns.start);
        if !self.columns.has_durations {
            times.extend(self.cells(self.columns.end));
        }
        times
    }

    /// Those of a column of times or durations that are given.
    pub fn cells(&self, column: usize) -> Vec<Cell<'_>> {
        let mut cells = Vec::new();
        for row in &self.rows {
            if let Some(text) = self.time(row, column) {
                cells.push(Cell {
                    line: row.line,
                    text,
                });
            }
        }
        cells
    }

    /// Nothing, if the row gives no time there.
    pub fn time<'a>(&self, row: &'a Row, column: usize) -> Option<&'a str> {
        let text = row.cells.get(column)?;
        let is_blank = text.is_empty() || (self.columns.is_slurm() && slurm::is_no_time(text));
        (!is_blank).then_some(text)
    }
}

impl Row {
    pub fn cell(&self, column: usize) -> Result<&str, &'static str> {
        self.cells.get(column).ok_or("it has too few cells")
    }

    pub fn fault(&self, problem: String) -> Unreadable {
        Unreadable::Line {
            line: self.line,
            problem,
        }
    }
}

fn why_no_header(text: &str, rows: &[Candidate<'_>]) -> Unreadable {
    let is_rule = |line: &str| line.contains("- -") && line.chars().all(|c| "- ".contains(c));
    let head = || text.lines().take(TITLE_ROWS);
    if head().any(|line| line.starts_with("apiVersion:")) {
        return Unreadable::Yaml;
    }
    if let Some(place) = head().position(|line| line == "{" || lists::is_json(line)) {
        let problem = format!(
            "JSON begins at line {}: remove what is before it",
            place + 1
        );
        return Unreadable::File(problem);
    }
    if head().any(is_rule) {
        return Unreadable::FixedWidth;
    }
    let likeliest = rows
        .iter()
        .filter(|candidate| candidate.row.cells.iter().any(|cell| !cell.is_empty()))
        .min_by_key(|candidate| (candidate.missing().len(), Reverse(candidate.names())));
    likeliest.map_or(Unreadable::Empty, Candidate::complaint)
}

fn rows(text: &str, separator: u8, has_quoting: bool) -> impl Iterator<Item = Row> {
    let reader = csv::ReaderBuilder::new()
        .delimiter(separator)
        .quoting(has_quoting)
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
        return 1;
    };
    let rest = &text.as_bytes()[position.byte() as usize..];
    position.line() + rest.iter().take_while(|byte| **byte == b'\n').count() as u64
}
