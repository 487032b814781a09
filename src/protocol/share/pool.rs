//! The sites that can lend to each other right now, and what each of them has.

use crate::protocol::{Contact, Gpus, Policy, Roster, Row, RowKey, Table, Urgency};

/// This site first, then every enrolled site in contact.
pub(in crate::protocol) struct Pool<'a> {
    pub sites: Vec<Standing<'a>>,
}

pub(in crate::protocol) struct Standing<'a> {
    pub row: &'a Row,
    /// Its share once all that is known to be in flight has arrived.
    pub share: Gpus,
    /// The part of `share` that has not arrived yet.
    pub incoming: Gpus,
}

impl<'a> Pool<'a> {
    pub fn gather(own: &'a Row, roster: &Roster, table: &'a Table, contact: &Contact) -> Self {
        let others = table.latest().map(AsRef::as_ref).filter(|row| {
            row.key != own.key
                && !row.is_recalled()
                && contact.reaches(&row.key.member)
                && roster.is_enrolled(&row.key)
        });
        let standing = |row: &'a Row| Standing {
            row,
            share: row.share(),
            incoming: Gpus::ZERO,
        };
        let mut pool = Self {
            sites: std::iter::once(own).chain(others).map(standing).collect(),
        };

        // Rows are copies from different moments. Whichever side of a move is ahead tells the truth.
        let witness = |key: &RowKey| match *key == own.key {
            true => Some(own),
            false => table
                .row(key)
                .map(AsRef::as_ref)
                .filter(|_| !roster.is_retired(key)),
        };
        for (from, to) in table.unsettled(own) {
            if let (Some(donor), Some(receiver)) = (witness(from), pool.find(to)) {
                let due = receiver.row.due_from(donor);
                receiver.share += due;
                receiver.incoming += due;
            }
            if let (Some(receiver), Some(donor)) = (witness(to), pool.find(from)) {
                donor.share -= receiver.taken.get(from).above(donor.row.given.get(to));
            }
        }
        pool
    }

    /// The most that one site's pods could come to hold, were every pod of the pool to end.
    pub fn reach(&self, index: usize) -> Gpus {
        let site = &self.sites[index];
        let unclaimed: Gpus = self
            .sites
            .iter()
            .map(|site| site.share - site.policy().min)
            .sum();
        site.policy()
            .capped((unclaimed + site.policy().min).max(site.share.min(site.policy().min)))
    }

    /// The largest pod that could start at this site once running pods have ended.
    pub fn largest_pod(&self, limit: Gpus, budget_spent: bool) -> Gpus {
        if budget_spent {
            Gpus::ZERO
        } else {
            self.reach(0).min(limit)
        }
    }

    pub fn own(&self) -> &Standing<'a> {
        &self.sites[0]
    }

    /// Every other site, with its place in `sites`.
    pub fn others(&self) -> impl Iterator<Item = (usize, &Standing<'a>)> {
        self.sites.iter().enumerate().skip(1)
    }

    fn find(&mut self, key: &RowKey) -> Option<&mut Standing<'a>> {
        let (own, others) = self.sites.split_first_mut()?;
        if own.row.key == *key {
            return Some(own);
        }
        let index = others.binary_search_by(|site| site.row.key.cmp(key)).ok()?;
        others.get_mut(index)
    }
}

impl Standing<'_> {
    pub fn policy(&self) -> Policy {
        self.row.gauges.policy.unwrap_or_default()
    }

    pub fn free(&self) -> Gpus {
        self.share.above(self.row.held())
    }

    /// Free share above `min`.
    pub fn lendable(&self) -> Gpus {
        self.share.above(self.row.kept())
    }

    /// What it still lacks for a debt or its `min`, which come before any pod.
    pub fn urgent_need(&self) -> Gpus {
        let want = self
            .row
            .gauges
            .want
            .as_ref()
            .filter(|want| want.urgency < Urgency::Pods);
        want.map_or(Gpus::ZERO, |want| {
            want.reach.above(self.row.taken.total() + self.incoming)
        })
    }
}
