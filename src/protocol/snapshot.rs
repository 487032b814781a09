//! All that a machine knows at one moment, for those who explain it to people.

use std::sync::Arc;

use super::{Config, Contact, Gpus, Ledger, Member, Row, RowKey, Table};

#[derive(Clone, Debug)]
pub struct Snapshot {
    pub member: Member,
    pub config: Config,
    pub contact: Arc<Contact>,
    pub table: Table,
    pub ledger: Option<Arc<Ledger>>,
}

impl Snapshot {
    /// Whether `member` is this site or in contact with it.
    pub fn reaches(&self, member: &Member) -> bool {
        *member == self.member || self.contact.reaches(member)
    }

    /// This site's row, once its pods are counted. Before that, "nothing in use" would be a guess.
    pub fn counted_row(&self) -> Option<&Row> {
        self.ledger.as_ref().filter(|ledger| ledger.counted.is_some()).map(|ledger| &ledger.row)
    }

    /// Whether a row is only history. One whose site is said to be gone is not, while it still speaks.
    pub fn is_retired(&self, key: &RowKey) -> bool {
        self.table.is_past(key) || (self.config.dismisses(&key.member) && !self.reaches(&key.member))
    }

    /// The current row of each cluster.
    pub fn current(&self) -> impl Iterator<Item = &Row> {
        self.table.rows().map(AsRef::as_ref).filter(|row| !self.is_retired(&row.key))
    }

    /// The value of the PN-counter: the fleet's starts less its ends.
    pub fn in_use(&self) -> Gpus {
        self.current().map(Row::in_use).sum()
    }
}
