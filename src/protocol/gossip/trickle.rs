//! Rows that have only billed more. Every busy row of a fleet does that at each checkpoint, and no
//! pod waits for it, so each link sends them in turn, at a rate that an edge site can afford.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::time::Duration;

use crate::protocol::{Instant, LinkId, QuotaName, RowKey};

const INTERVAL: Duration = Duration::from_secs(5);
const BATCH: usize = 20;

type Name = (QuotaName, RowKey);

#[derive(Default)]
pub(in crate::protocol) struct Trickle {
    /// The number of each row's latest change, and the link that brought it.
    changes: BTreeMap<Name, (u64, LinkId)>,
    count: u64,
}

/// How far one link has come in its round of all the rows.
pub(in crate::protocol) struct Sweep {
    /// Changes up to this number were sent in earlier rounds.
    sent: u64,
    /// The latest change when this round began, and the last row that it has sent.
    round: Option<(u64, Name)>,
    due: Instant,
}

impl Trickle {
    /// For a new link, whose first summary brings it up to date.
    pub fn join(&self) -> Sweep {
        Sweep {
            sent: self.count,
            round: None,
            due: Instant::default(),
        }
    }

    pub fn add(&mut self, quota: &QuotaName, key: &RowKey, from: LinkId) {
        self.count += 1;
        self.changes
            .insert((quota.clone(), key.clone()), (self.count, from));
    }

    pub fn next_batch(&self, sweep: &mut Sweep, link: LinkId, now: Instant) -> Vec<Name> {
        if now < sweep.due || sweep.sent == self.count {
            return Vec::new();
        }
        sweep.due = now + INTERVAL;
        let (began, start) = sweep
            .round
            .take()
            .map_or((self.count, Bound::Unbounded), |(began, last)| {
                (began, Bound::Excluded(last))
            });
        let unsent = (self.changes.range((start, Bound::Unbounded)))
            .filter(|(_, (number, from))| *number > sweep.sent && *from != link);
        let batch: Vec<Name> = unsent.map(|(name, _)| name.clone()).take(BATCH).collect();
        match batch.get(BATCH - 1) {
            Some(last) => sweep.round = Some((began, last.clone())),
            None => sweep.sent = began,
        }
        batch
    }
}
