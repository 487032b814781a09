//! The pods that were seen to succeed, until a reading of their Job is sure to count them.
//!
//! A Job makes its next pods before its status tells of those that succeeded, so the reading that
//! the new pods prompt can lack them. The pods themselves make up for that, until they are deleted.
//! The status has them by then, but only a new reading shows it. In between they would be counted
//! nowhere, and the first pods of the next wave would seem to fill a gap in the last.

use std::collections::HashMap;

use crate::protocol::PodUid;

/// By the Job's UID, as another may take its name.
pub(super) type Counts = HashMap<PodUid, usize>;

/// The most that one round has seen.
#[derive(Default)]
pub(super) struct Successes {
    /// Empty unless a read is under way.
    before_read: Counts,
    since_read_began: Counts,
}

impl Successes {
    pub fn of(&self, job: &PodUid) -> usize {
        let most = self
            .before_read
            .get(job)
            .max(self.since_read_began.get(job));
        most.copied().unwrap_or_default()
    }

    /// Takes those of one round. Returns whether any have gone since the last read began.
    pub fn note(&mut self, present: &Counts) -> bool {
        for (job, count) in present {
            let most = self.since_read_began.entry(job.clone()).or_default();
            *most = (*most).max(*count);
        }
        self.since_read_began != *present
    }

    pub fn begin_read(&mut self, present: Counts) {
        self.before_read = std::mem::replace(&mut self.since_read_began, present);
    }

    pub fn end_read(&mut self) {
        self.before_read.clear();
    }
}
