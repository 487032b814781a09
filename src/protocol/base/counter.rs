//! Counters that only grow, so that two copies merge by keeping the larger entry.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::protocol::{Gpus, RowKey};

/// One site's entry in the fleet's count of GPUs in use: two totals that only grow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PnCounter {
    pub started: Gpus,
    pub ended: Gpus,
}

/// For each other row, all the share that has ever moved to it, or from it.
///
/// An absent entry is zero, and zero is never stored. Copies share their entries until one
/// changes, so most are cheap to make and to compare.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Moves {
    total: Gpus,
    entries: Arc<BTreeMap<RowKey, Gpus>>,
}

impl PnCounter {
    pub fn in_use(self) -> Gpus {
        self.started - self.ended
    }

    pub fn merge(&mut self, other: Self) {
        self.started = self.started.max(other.started);
        self.ended = self.ended.max(other.ended);
    }

    /// Whether merging `other` would change nothing.
    pub fn covers(self, other: Self) -> bool {
        self.started >= other.started && self.ended >= other.ended
    }
}

impl Moves {
    pub fn get(&self, key: &RowKey) -> Gpus {
        self.entries.get(key).copied().unwrap_or_default()
    }

    pub fn total(&self) -> Gpus {
        self.total
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&RowKey, Gpus)> {
        self.entries.iter().map(|(key, gpus)| (key, *gpus))
    }

    /// Raising to a value, instead of by one, makes every step safe to repeat.
    pub fn raise(&mut self, key: &RowKey, to: Gpus) {
        let before = self.get(key);
        if to > before {
            Arc::make_mut(&mut self.entries).insert(key.clone(), to);
            self.total += to - before;
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (key, gpus) in other.iter() {
            self.raise(key, gpus);
        }
    }

    /// Whether merging `other` would change nothing.
    pub fn covers(&self, other: &Self) -> bool {
        other.raised_since(Some(self)).is_empty()
    }

    /// The keys whose entries are above those of `earlier`. Both are sorted, so one pass does.
    pub fn raised_since(&self, earlier: Option<&Self>) -> Vec<&RowKey> {
        let Some(earlier) = earlier else {
            return self.entries.keys().collect();
        };
        let mut raised = Vec::new();
        if Arc::ptr_eq(&earlier.entries, &self.entries) {
            return raised;
        }
        let mut earlier = earlier.iter().peekable();
        for (key, gpus) in self.iter() {
            let mut before = Gpus::ZERO;
            while let Some(&(old_key, old_gpus)) = earlier.peek() {
                match old_key.cmp(key) {
                    Ordering::Greater => break,
                    Ordering::Equal => before = old_gpus,
                    Ordering::Less => {}
                }
                earlier.next();
            }
            if gpus > before {
                raised.push(key);
            }
        }
        raised
    }

    /// Removes the entries that `goes` picks, and returns their sum.
    pub(in crate::protocol) fn remove(&mut self, goes: impl Fn(&RowKey) -> bool) -> Gpus {
        if !self.entries.keys().any(&goes) {
            return Gpus::ZERO;
        }
        let entries = Arc::make_mut(&mut self.entries);
        let removed = entries.extract_if(.., |key, _| goes(key));
        let removed = removed.map(|(_, gpus)| gpus).sum();
        self.total = entries.values().copied().sum();
        removed
    }
}

impl FromIterator<(RowKey, Gpus)> for Moves {
    fn from_iter<I: IntoIterator<Item = (RowKey, Gpus)>>(entries: I) -> Self {
        let mut moves = Self::default();
        for (key, gpus) in entries {
            moves.raise(&key, gpus);
        }
        moves
    }
}
