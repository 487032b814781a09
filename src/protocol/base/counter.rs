//! Counters that merge by keeping the larger entry.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::iter::Sum;
use std::sync::Arc;

use crate::protocol::Gpus;

/// A sparse grow-only counter. An absent entry is zero, and zero is never stored. Copies share
/// their entries until one changes, so most are cheap to make and to compare.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GrowOnly<K, V>(Arc<BTreeMap<K, V>>);

impl<K, V> Default for GrowOnly<K, V> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Ord + Clone, V: Copy + Ord + Default + Sum> GrowOnly<K, V> {
    pub fn get(&self, key: &K) -> V {
        self.0.get(key).copied().unwrap_or_default()
    }

    /// Raising to a value, instead of by one, makes every step safe to repeat.
    pub fn raise(&mut self, key: &K, to: V) {
        if to > self.get(key) {
            Arc::make_mut(&mut self.0).insert(key.clone(), to);
        }
    }

    pub fn total(&self) -> V {
        self.0.values().copied().sum()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&K, V)> {
        self.0.iter().map(|(key, value)| (key, *value))
    }

    pub fn merge(&mut self, other: &Self) {
        for (key, value) in other.iter() {
            self.raise(key, value);
        }
    }

    /// Whether merging `other` would change nothing.
    pub fn covers(&self, other: &Self) -> bool {
        other.raised_since(Some(self)).next().is_none()
    }

    /// The keys whose entries are above those of `earlier`. Both are sorted, so one pass does.
    pub fn raised_since<'a>(&'a self, earlier: Option<&'a Self>) -> impl Iterator<Item = &'a K> {
        let is_copy = earlier.is_some_and(|counter| Arc::ptr_eq(&counter.0, &self.0));
        let mut earlier = earlier
            .into_iter()
            .flat_map(|counter| counter.0.iter())
            .peekable();
        self.0
            .iter()
            .take_while(move |_| !is_copy)
            .filter_map(move |(key, value)| {
                while let Some((old_key, old_value)) = earlier.peek().copied() {
                    match old_key.cmp(key) {
                        Ordering::Less => _ = earlier.next(),
                        Ordering::Equal => {
                            return earlier.next().filter(|_| value > old_value).map(|_| key);
                        }
                        Ordering::Greater => break,
                    }
                }
                Some(key)
            })
    }
}

impl<K: Ord + Clone, V: Copy + Ord + Default + Sum> FromIterator<(K, V)> for GrowOnly<K, V> {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let mut counter = Self::default();
        for (key, value) in entries {
            counter.raise(&key, value);
        }
        counter
    }
}

/// One site's entry in a counter that goes up and down: two that only grow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PnCounter {
    pub up: Gpus,
    pub down: Gpus,
}

impl PnCounter {
    pub fn value(self) -> Gpus {
        self.up - self.down
    }

    pub fn merge(&mut self, other: Self) {
        self.up = self.up.max(other.up);
        self.down = self.down.max(other.down);
    }

    pub fn covers(self, other: Self) -> bool {
        self.up >= other.up && self.down >= other.down
    }
}
