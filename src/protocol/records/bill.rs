//! One row's GPU time, by month. Old months are folded into one sum, so a row does not grow with age.

use std::collections::BTreeMap;

use crate::protocol::{GpuTime, Month};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bill {
    /// The sum of every month up to and including this one. The later fold wins a merge.
    folded: Option<(Month, GpuTime)>,
    /// Only months after the fold, and never a zero.
    months: BTreeMap<Month, GpuTime>,
}

impl Bill {
    /// How many months with use a row keeps apart.
    pub const MONTHS_KEPT: usize = 25;

    pub fn folded_at(folded: Option<(Month, GpuTime)>) -> Self {
        Self {
            folded,
            months: BTreeMap::new(),
        }
    }

    pub fn folded(&self) -> Option<(Month, GpuTime)> {
        self.folded
    }

    pub fn get(&self, month: Month) -> GpuTime {
        self.months.get(&month).copied().unwrap_or_default()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Month, GpuTime)> {
        self.months.iter().map(|(month, time)| (month, *time))
    }

    pub fn total(&self) -> GpuTime {
        self.months
            .values()
            .copied()
            .chain(self.folded.map(|(_, time)| time))
            .sum()
    }

    pub fn raise(&mut self, month: Month, to: GpuTime) {
        if !self.holds(month, to) {
            self.months.insert(month, to);
        }
    }

    /// For the row's owner alone, which knows that each month's figure is its last.
    pub fn fold(&mut self) {
        while self.months.len() > Self::MONTHS_KEPT
            && let Some((month, time)) = self.months.pop_first()
        {
            self.folded = Some((
                month,
                time + self.folded.map_or(GpuTime::ZERO, |(_, sum)| sum),
            ));
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.folded = self.folded.max(other.folded);
        self.months
            .retain(|month, _| self.folded.is_none_or(|(last, _)| *month > last));
        other
            .iter()
            .for_each(|(month, time)| self.raise(*month, time));
    }

    /// Whether merging `other` would change nothing.
    pub fn covers(&self, other: &Self) -> bool {
        self.folded >= other.folded && other.iter().all(|(month, time)| self.holds(*month, time))
    }

    fn holds(&self, month: Month, time: GpuTime) -> bool {
        time <= self.get(month) || self.folded.is_some_and(|(last, _)| month <= last)
    }
}

impl Extend<(Month, GpuTime)> for Bill {
    fn extend<I: IntoIterator<Item = (Month, GpuTime)>>(&mut self, months: I) {
        months
            .into_iter()
            .for_each(|(month, time)| self.raise(month, time));
    }
}

impl FromIterator<(Month, GpuTime)> for Bill {
    fn from_iter<I: IntoIterator<Item = (Month, GpuTime)>>(months: I) -> Self {
        let mut bill = Self::default();
        bill.extend(months);
        bill
    }
}
