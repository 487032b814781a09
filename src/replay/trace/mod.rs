//! A history of pods, from a table as people save one, Slurm's `sacct`, or kubectl's JSON.

mod columns;
mod durations;
mod hints;
mod lists;
mod numbers;
mod pods;
mod remarks;
mod rows;
mod slurm;
mod table;
#[cfg(test)]
mod tests;
mod times;

use std::collections::HashMap;

pub use hints::{Choice, Hints};
pub use remarks::Remarks;
use times::{Clock, Kind};
pub use times::{DateOrder, TimeUnit};

use super::{Job, Millis};
use crate::protocol::bounds;
use crate::protocol::teams::OTHER;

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
    pub remarks: Remarks,
    clock: Clock,
    /// A column that is wrongly chosen as the site may have another name in every row.
    site_places: HashMap<String, usize>,
}

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("it is not UTF-8 or UTF-16 text: save it as UTF-8, from a spreadsheet as CSV UTF-8")]
    Encoding,
    #[error("it is YAML: save kubectl get pods -A -o json")]
    Yaml,
    #[error(
        "its columns have fixed widths, which cut values short: run sacct with -P and --format JobID,Start,End,AllocTRES"
    )]
    FixedWidth,
    #[error("line {line}: {problem}")]
    Line { line: u64, problem: String },
    #[error("{0}")]
    File(String),
    #[error("it has no pod with GPUs")]
    Empty,
}

impl Trace {
    pub fn read(bytes: &[u8], hints: Hints) -> Result<Self, Unreadable> {
        hints.check()?;
        let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
        if malformed || text.contains('\0') {
            return Err(Unreadable::Encoding);
        }
        let mut trace = if lists::is_json(&text) {
            pods::read(&text, &hints)?
        } else {
            rows::read(&text, &hints)?
        };
        let times = trace.jobs.iter().flat_map(|job| [job.start, job.end]);
        let Some(last) = times.filter(|time| *time != STILL_RUNNING).max() else {
            let problem = format!("{}.{}", Unreadable::Empty, trace.remarks);
            return Err(Unreadable::File(problem));
        };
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

    fn new(clock: Clock) -> Self {
        Self {
            jobs: Vec::new(),
            sites: Vec::new(),
            teams: Vec::new(),
            remarks: Remarks::default(),
            clock,
            site_places: HashMap::new(),
        }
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
        if let Some(place) = self.site_places.get(&name) {
            return Ok(*place);
        }
        self.site_places.insert(name.clone(), self.sites.len());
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
