//! A charter, with its roster.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    Key, Marks, amount, at_most, is_default, key, name, read_marks, read_unknown, write_marks,
    write_unknown,
};
use crate::format::Malformed;
use crate::protocol::{self as p, bounds};

#[derive(Serialize, Deserialize)]
pub struct Charter {
    term: u64,
    holder: Key,
    version: u64,
    home: String,
    limit: i64,
    circulation: i64,
    #[serde(rename = "counted")]
    recounted: bool,
    mixed: bool,
    enrolled: Vec<Key>,
    #[serde(default, skip_serializing_if = "is_default")]
    closed: Vec<Key>,
    #[serde(default, skip_serializing_if = "is_default")]
    settled: Marks,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

impl Charter {
    pub fn of(charter: &p::Charter) -> Self {
        let mut enrolled = Vec::new();
        let mut closed = Vec::new();
        for (member, entry) in charter.roster.entries() {
            let keys = if entry.closed {
                &mut closed
            } else {
                &mut enrolled
            };
            keys.push(format!("{member}/{}", entry.epoch.0));
        }
        Self {
            term: charter.id.term,
            holder: charter.id.holder.to_string(),
            version: charter.id.version,
            home: charter.home.to_string(),
            limit: charter.limit.milli(),
            circulation: charter.circulation.milli(),
            recounted: charter.recounted,
            mixed: charter.roster.mixed(),
            enrolled,
            closed,
            settled: write_marks(charter.roster.settled()),
            unknown: write_unknown(charter.unknown.as_deref()),
        }
    }

    pub fn read(self) -> Result<p::Charter, Malformed> {
        at_most(
            "roster entries",
            bounds::ROWS,
            self.enrolled.len() + self.closed.len(),
        )?;
        let mut entries = BTreeMap::new();
        for (keys, closed) in [(&self.enrolled, false), (&self.closed, true)] {
            for text in keys {
                let p::RowKey { member, epoch } = key(text)?;
                entries.insert(member, p::Enrolment { epoch, closed });
            }
        }
        let mut roster = p::Roster::new(entries, self.mixed);
        roster.settle(&read_marks(&self.settled)?);
        Ok(p::Charter {
            id: p::CharterId {
                term: self.term,
                holder: key(&self.holder)?,
                version: self.version,
            },
            home: name(&self.home)?,
            limit: amount(self.limit)?,
            circulation: amount(self.circulation)?,
            recounted: self.recounted,
            roster,
            unknown: read_unknown(self.unknown)?,
        })
    }
}
