//! When a ledger can no longer be trusted, and what replaces it.
//!
//! A site that has forgotten what it gave away would spend it twice. So it never repairs a row: it
//! starts another, with no share, and a recount mints what the old one had.

use crate::protocol::{
    Epoch, Gauges, Hasher, Ledger, Member, Now, ReplicaId, Row, RowKey, Second, Table,
};

const RANDOM_PART: u64 = 1_000_000;

impl Epoch {
    /// When it began, by its site's clock.
    pub fn began(self) -> Second {
        (self.0 / RANDOM_PART).cast_signed()
    }
}

/// Whether `heard` shows that `ledger` is retired or has lost something. A sibling's write looks the
/// same, so this is proof only of a ledger that was read after `heard` was heard.
pub(in crate::protocol) fn is_outdated(ledger: &Ledger, heard: &Table) -> bool {
    let row = &ledger.row;
    let lost_row = heard
        .row(&row.key)
        .is_some_and(|copy| !accounts_for(row, copy));
    let lost_charter = heard.charter().is_some_and(|copy| {
        copy.id.holder == row.key
            && ledger
                .charter
                .as_ref()
                .is_none_or(|stored| stored.terms() < copy.terms())
    });
    let lost_gift = heard.unsettled(row).into_iter().any(|(from, to)| {
        *from == row.key
            && heard
                .row(to)
                .is_some_and(|other| other.taken.get(from) > row.given.get(to))
    });
    heard.is_past(&row.key) || lost_row || lost_charter || lost_gift
}

/// A ledger with no share and no count. `previous` is what was found in its place. There is
/// none if the epochs are used up, which takes a clock that is centuries ahead.
pub(in crate::protocol) fn begin(
    member: &Member,
    replica: ReplicaId,
    previous: Option<&Ledger>,
    heard: &Table,
    now: Now,
) -> Option<Ledger> {
    let latest = heard.latest_epoch(member);
    let enrolled = heard
        .charter()
        .and_then(|charter| charter.roster.entries().get(member))
        .map(|entry| entry.epoch);
    let after = latest
        .max(enrolled)
        .map_or(0, |epoch| epoch.0 / RANDOM_PART + 1);
    let random = Hasher::default()
        .number(replica.0)
        .number(now.mono.0.as_micros() as u64)
        .finish()
        .0;
    let epoch = now
        .second()
        .unsigned_abs()
        .max(after)
        .saturating_mul(RANDOM_PART)
        .saturating_add(random % RANDOM_PART);

    let mut ledger = Ledger::new(Row::new(RowKey {
        member: member.clone(),
        epoch: Epoch(epoch),
    }));
    // An old row may have billed further than anyone here knows, so the new one starts from now.
    ledger.row.gauges.as_of = now.second();
    if let Some(previous) = previous.filter(|previous| previous.row.key.member == *member) {
        ledger.reservations = previous.reservations.clone();
        ledger.total_reservations();
    }
    (epoch < Epoch::END).then_some(ledger)
}

fn accounts_for(row: &Row, copy: &Row) -> bool {
    // A sibling of a later release adds fields that this one does not read from the ledger.
    let known = || Gauges {
        unknown: None,
        ..copy.gauges.clone()
    };
    row.covers_counters(copy)
        && (copy.gauges.seq < row.gauges.seq || row.gauges == copy.gauges || row.gauges == known())
}
