//! A history of pods, from a CSV file as people save one.

mod table;
mod times;

use table::{Columns, Table};
use times::{Clock, Kind};
pub use times::{DateOrder, Hints, TimeUnit};

use super::{Job, Millis};
use crate::api::parse_quantity;
use crate::protocol::teams::OTHER;
use crate::protocol::{Gpus, bounds};
use crate::workload::MAX_COST;

/// Stands for the end of a pod that has none, until the trace's own end is known.
const STILL_RUNNING: Millis = Millis::MAX;

#[derive(Debug)]
pub struct Trace {
    /// Only pods with GPUs. Without `sites`, each is at site 0.
    pub jobs: Vec<Job>,
    /// Empty if the file names none.
    pub sites: Vec<String>,
    /// Empty if it has no such column.
    pub teams: Vec<String>,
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

impl Trace {
    pub fn read(bytes: &[u8], hints: Hints) -> Result<Self, Unreadable> {
        let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
        if malformed || text.contains('\0') {
            return Err(Unreadable::Encoding);
        }
        let table = Table::read(&text)?;
        let mut trace = Self {
            jobs: Vec::new(),
            sites: Vec::new(),
            teams: Vec::new(),
            skipped: 0,
            clock: Clock::of(&table.times(), hints)?,
        };
        for row in &table.rows {
            if let Err(problem) = trace.add(&row.cells, &table.columns) {
                return Err(Unreadable::Line {
                    line: row.line,
                    problem,
                });
            }
        }
        let times = trace.jobs.iter().flat_map(|job| [job.start, job.end]);
        let last = times.filter(|time| *time != STILL_RUNNING).max();
        let last = last.ok_or(Unreadable::Empty)?;
        for job in &mut trace.jobs {
            if job.end == STILL_RUNNING {
                job.end = last + 1;
            }
        }
        Ok(trace)
    }

    /// A time that is written as the file's are, or in ISO 8601.
    pub fn time(&self, text: &str) -> Result<Millis, String> {
        self.clock.read(text)
    }

    pub fn has_dates(&self) -> bool {
        self.clock.kind == Kind::Dates
    }

    fn add(&mut self, cells: &csv::StringRecord, columns: &Columns) -> Result<(), String> {
        if cells
            .iter()
            .skip(columns.count)
            .any(|cell| !cell.is_empty())
        {
            return Err(format!(
                "it has {} cells, and the header {}: is a number's comma not quoted?",
                cells.len(),
                columns.count
            ));
        }
        let cell = |column: usize| cells.get(column).ok_or("it has too few cells");
        let mut gpus = amount(cell(columns.gpus)?)?;
        if let Some(column) = columns.milli {
            let thousandths = amount(cell(column)?)?.units();
            gpus = Gpus::from_milli(gpus.milli().saturating_mul(thousandths) / 1000).min(MAX_COST);
        }
        if !gpus.is_positive() {
            self.skipped += 1;
            return Ok(());
        }
        let start_text = cell(columns.start)?;
        let end_text = cells.get(columns.end).unwrap_or_default();
        let start = self.clock.read(start_text)?;
        let end = match end_text {
            "" => STILL_RUNNING,
            text => self.clock.read(text)?,
        };
        if end < start {
            return Err(format!(
                "the pod ends at {end_text}, before it starts at {start_text}"
            ));
        }
        let site = match columns.site {
            Some(column) => self.find_or_add_site(cell(column)?)?,
            None => 0,
        };
        let team = match columns.team {
            Some(column) => self.find_or_add_team(cells.get(column))?,
            None => 0,
        };
        self.jobs.push(Job {
            start,
            end,
            gpus,
            site,
            team,
        });
        Ok(())
    }

    /// Returns its place in `teams`. Past the bound, one more is enough to tell that there are too many.
    fn find_or_add_team(&mut self, cell: Option<&str>) -> Result<usize, String> {
        let name = cell
            .filter(|it| !it.is_empty())
            .unwrap_or(OTHER)
            .to_lowercase();
        // A quota's teams are named as sites are.
        if !is_site(&name) {
            return Err(format!(
                "{name:?} is no team's name: use a to z, digits and dashes"
            ));
        }
        let known = self.teams.iter().position(|team| *team == name);
        if known.is_none() && self.teams.len() <= bounds::TEAMS {
            self.teams.push(name);
        }
        Ok(known.unwrap_or(self.teams.len() - 1))
    }

    /// Returns its place in `sites`.
    fn find_or_add_site(&mut self, name: &str) -> Result<usize, String> {
        let name = name.to_lowercase();
        if name.is_empty() {
            return Err("it names no site".to_owned());
        }
        // A stray mark would otherwise make one site into two.
        if !is_site(&name) {
            return Err(format!(
                "{name:?} is no site's name: use a to z, digits and dashes"
            ));
        }
        if let Some(place) = self.sites.iter().position(|known| *known == name) {
            return Ok(place);
        }
        self.sites.push(name);
        Ok(self.sites.len() - 1)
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
///
/// Points and commas serve as either. A mark that is repeated separates groups, as in `1.000.000`.
/// Otherwise the last mark is the decimal one, as in `0,5` and `1.234,5`. `1,500` could be both.
fn plain_number(text: &str) -> Result<String, String> {
    let text = text.replace([' ', '\u{a0}', '\u{202f}', '\'', '’'], "");
    let Some((whole, rest)) = text.rsplit_once(['.', ',']) else {
        return Ok(text);
    };
    let marks: Vec<char> = text.chars().filter(|c| ['.', ','].contains(c)).collect();
    let may_be_groups =
        rest.len() == 3 && (1..=3).contains(&whole.len()) && !whole.starts_with('0');
    match marks[..] {
        [','] if may_be_groups => Err(format!(
            "{text:?} may be {whole}{rest} or {whole}.{rest}: \
             save numbers without group separators, and with a point"
        )),
        [first, .., last] if first == last => Ok(text.replace(first, "")),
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
            read("start,end,gpus,team\n1,2,1,nlp.")
                .unwrap_err()
                .contains("\"nlp.\" is no team's name")
        );
        assert!(
            read("a,b\n1,2")
                .unwrap_err()
                .contains("no row names the columns")
        );
    }
}
