//! All that a machine knows at one moment, for those who explain it to people.

use std::sync::Arc;

use crate::protocol::machine::barred;
use crate::protocol::share::contest::{Contest, Outcome};
use crate::protocol::share::pool::Pool;
use crate::protocol::{
    Charter, Claim, Config, Contact, Gpus, Ledger, Member, Now, Refusal, Row, RowKey, Table,
    Verdict,
};

#[derive(Clone, Debug)]
pub struct Snapshot {
    pub member: Member,
    pub config: Config,
    pub contact: Arc<Contact>,
    pub table: Table,
    pub ledger: Option<Arc<Ledger>>,
}

impl Snapshot {
    /// The verdict that a pod would get now, judged from what is known. Nothing is reserved or moved.
    pub fn judge(&self, gpus: Gpus, now: Now) -> Verdict {
        let (ledger, _, pool) = self.enrolled().ok_or(Refusal::NotEnrolled)?;
        barred(
            ledger,
            gpus,
            self.config.is_budget_spent(&self.table, now.second()),
        )
        .map_or(Ok(()), Err)?;
        let mut claims = ledger.row.gauges.claims.clone();
        claims.push(Claim {
            since_millis: now.unix_millis,
            gpus,
            queued: false,
        });
        match Contest::hold(&pool, &claims).outcomes.last() {
            Some(Outcome::Won) => Ok(()),
            Some(Outcome::Behind) => Err(Refusal::Behind),
            _ => Err(Refusal::Short),
        }
    }

    /// The largest pod that could start here once running pods have ended.
    pub fn reach(&self, now: Now) -> Gpus {
        let budget_spent = self.config.is_budget_spent(&self.table, now.second());
        self.enrolled().map_or(Gpus::ZERO, |(_, charter, pool)| {
            pool.largest_pod(charter.limit, budget_spent)
        })
    }

    fn enrolled(&self) -> Option<(&Ledger, &Charter, Pool<'_>)> {
        let ledger = self
            .ledger
            .as_deref()
            .filter(|ledger| ledger.is_enrolled())?;
        let charter = ledger.charter.as_ref()?;
        Some((
            ledger,
            charter,
            Pool::gather(&ledger.row, &charter.roster, &self.table, &self.contact),
        ))
    }

    /// Whether `member` is this site or in contact with it.
    pub fn reaches(&self, member: &Member) -> bool {
        *member == self.member || self.contact.reaches(member)
    }

    /// This site's row, once its pods are counted. Before that, "nothing in use" would be a guess.
    pub fn counted_row(&self) -> Option<&Row> {
        self.ledger
            .as_ref()
            .filter(|ledger| ledger.counted.is_some())
            .map(|ledger| &ledger.row)
    }

    /// Whether a row is only history. One whose site is said to be gone is not, while it still speaks.
    pub fn is_retired(&self, key: &RowKey) -> bool {
        self.table.is_past(key)
            || (self.config.dismisses(&key.member) && !self.reaches(&key.member))
    }

    /// The current row of each cluster.
    pub fn current(&self) -> impl Iterator<Item = &Row> {
        let is_gone = |member: &Member| self.config.dismisses(member) && !self.reaches(member);
        self.table
            .current()
            .map(AsRef::as_ref)
            .filter(move |row| !is_gone(&row.key.member))
    }

    /// The value of the PN-counter: the fleet's starts less its ends.
    pub fn in_use(&self) -> Gpus {
        self.current().map(Row::in_use).sum()
    }
}
