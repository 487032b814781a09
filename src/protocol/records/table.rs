//! All that a replica has heard of one quota: every row and the charter, merged.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::protocol::{Charter, Epoch, GpuTime, Member, Month, Row, RowKey};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Table {
    rows: BTreeMap<RowKey, Arc<Row>>,
    charter: Option<Charter>,
    /// Each donor and receiver whose rows here disagree on what has moved. They are few, however
    /// many sites have lent to each other.
    unsettled: BTreeSet<(RowKey, RowKey)>,
}

/// Some rows of one quota, and perhaps its charter.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct News {
    pub rows: Vec<Arc<Row>>,
    pub charter: Option<Charter>,
}

impl News {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.charter.is_none()
    }
}

impl Table {
    /// Joins `news`, and returns what it changed, as it now stands.
    pub fn merge(&mut self, news: &News) -> News {
        let mut changed = News::default();
        for row in &news.rows {
            let merged = match self.rows.get(&row.key) {
                Some(known) if Arc::ptr_eq(known, row) || known.covers(row) => continue,
                Some(known) if !row.covers(known) => {
                    let mut merged = Row::clone(known);
                    merged.merge(row);
                    Arc::new(merged)
                }
                _ => row.clone(),
            };
            let before = self.rows.insert(row.key.clone(), merged.clone());
            for (from, to) in merged.moves_since(before.as_deref()) {
                let given = self
                    .rows
                    .get(from)
                    .map(|donor| donor.given.get(to))
                    .unwrap_or_default();
                let taken = self
                    .rows
                    .get(to)
                    .map(|receiver| receiver.taken.get(from))
                    .unwrap_or_default();
                let pair = (from.clone(), to.clone());
                _ = if given == taken {
                    self.unsettled.remove(&pair)
                } else {
                    self.unsettled.insert(pair)
                };
            }
            changed.rows.push(merged);
        }
        if let Some(charter) = &news.charter {
            let mut merged = self.charter.clone().unwrap_or_else(|| charter.clone());
            merged.merge(charter);
            if self.charter.as_ref() != Some(&merged) {
                changed.charter = Some(merged.clone());
                self.charter = Some(merged);
            }
        }
        changed
    }

    pub fn everything(&self) -> News {
        News {
            rows: self.rows.values().cloned().collect(),
            charter: self.charter.clone(),
        }
    }

    pub fn charter(&self) -> Option<&Charter> {
        self.charter.as_ref()
    }

    pub fn row(&self, key: &RowKey) -> Option<&Arc<Row>> {
        self.rows.get(key)
    }

    pub fn rows(&self) -> impl ExactSizeIterator<Item = &Arc<Row>> {
        self.rows.values()
    }

    /// The latest epoch of `member` that has a row here or holds the charter. A holder's row can be
    /// lost while its charter lives on.
    pub fn latest_epoch(&self, member: &Member) -> Option<Epoch> {
        let last = RowKey {
            member: member.clone(),
            epoch: Epoch(u64::MAX),
        };
        let row = self.rows.range(..=last).next_back().map(|(key, _)| key);
        let holder = self.charter.as_ref().map(|charter| &charter.id.holder);
        row.into_iter()
            .chain(holder)
            .filter(|key| key.member == *member)
            .map(|key| key.epoch)
            .max()
    }

    /// Whether the row is retired, or is about to be because its cluster has a later one.
    pub fn is_past(&self, key: &RowKey) -> bool {
        self.latest_epoch(&key.member) > Some(key.epoch)
            || self
                .charter
                .as_ref()
                .is_some_and(|charter| charter.roster.is_retired(key))
    }

    /// The rows that are not past.
    pub fn current(&self) -> impl Iterator<Item = &Arc<Row>> {
        self.latest().filter(|row| {
            self.charter
                .as_ref()
                .is_none_or(|charter| !charter.roster.is_retired(&row.key))
        })
    }

    /// The row of each cluster's latest epoch.
    pub(in crate::protocol) fn latest(&self) -> impl Iterator<Item = &Arc<Row>> {
        let holder = self.charter.as_ref().map(|charter| &charter.id.holder);
        let followers = self.rows.keys().skip(1).map(Some).chain([None]);
        self.rows
            .values()
            .zip(followers)
            .filter_map(move |(row, next)| {
                let is_later =
                    |key: &RowKey| key.epoch > row.key.epoch && key.member == row.key.member;
                (!next.is_some_and(is_later) && !holder.is_some_and(is_later)).then_some(row)
            })
    }

    /// Each donor and receiver whose rows may disagree, with `own` in place of the copy here.
    pub(in crate::protocol) fn unsettled<'a>(
        &'a self,
        own: &'a Row,
    ) -> BTreeSet<(&'a RowKey, &'a RowKey)> {
        let copy = self.row(&own.key).map(AsRef::as_ref);
        let lost = copy
            .into_iter()
            .flat_map(|copy| copy.moves_since(Some(own)));
        self.unsettled
            .iter()
            .map(|(from, to)| (from, to))
            .chain(own.moves_since(copy))
            .chain(lost)
            .collect()
    }

    pub fn time_in(&self, month: Month) -> GpuTime {
        self.rows().map(|row| row.time.get(month)).sum()
    }

    /// Over all rows, for all time.
    pub fn time(&self) -> GpuTime {
        self.rows().map(|row| row.time.total()).sum()
    }
}
