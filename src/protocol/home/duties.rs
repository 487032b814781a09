//! The home's duties: taking the charter, enrolling and retiring, recounting, minting and burning.

use std::collections::{BTreeMap, BTreeSet};

use crate::protocol::{
    Charter, CharterId, Config, Gpus, Ledger, Roster, Row, RowKey, SiteName, Table, bounds,
};

/// How a recount stands, as far as one table shows.
#[derive(Clone, Debug)]
pub struct Recount {
    /// The share that enrolled rows hold or have in flight between them. Exact once they have answered.
    pub sum: Gpus,
    /// Whose answer is missing, and why.
    pub awaited: BTreeMap<SiteName, Awaited>,
    /// Whether the answers are enough to count on.
    pub complete: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    /// The site is listed, but no row of it is enrolled.
    Enrolment,
    /// Its enrolled row has not echoed the charter and the roster.
    Echo,
    /// Its ledger is new, and pods that the one before allowed may still appear.
    ReservationTime,
}

impl Recount {
    /// `own` stands in for the table's copy of that row.
    pub fn of(charter: &Charter, own: &Row, table: &Table, config: &Config) -> Self {
        let roster = &charter.roster;
        let echo = charter.echo();
        let mut sum = Gpus::ZERO;
        let mut awaited = BTreeMap::new();
        // In order, as the roster is.
        let mut enrolled = Vec::new();
        // A row that was lost, but that others have dealt with, shows in an unsettled move.
        let dealt_with = table
            .unsettled(own)
            .into_iter()
            .flat_map(|(from, to)| [from, to]);
        let known = table
            .rows()
            .map(|row| &row.key)
            .chain(dealt_with)
            .chain([&own.key]);
        let outsiders: BTreeSet<&RowKey> = known.filter(|key| !roster.is_enrolled(key)).collect();
        for key in roster.enrolled() {
            let row = if key == own.key {
                Some(own)
            } else {
                table.row(&key).map(AsRef::as_ref)
            };
            sum += row.map_or(Gpus::ZERO, |row| contribution(row, &outsiders));
            match row.filter(|row| row.gauges.echo.as_ref() == Some(&echo)) {
                None => drop(awaited.insert(key.site().clone(), Awaited::Echo)),
                Some(row) if !row.gauges.waited => {
                    awaited
                        .entry(key.site().clone())
                        .or_insert(Awaited::ReservationTime);
                }
                Some(_) => {}
            }
            enrolled.push(key.member.site);
        }
        let is_enrolled = |name: &SiteName| enrolled.binary_search(name).is_ok();
        for (name, listing) in config.sites.iter() {
            if !listing.retired && !is_enrolled(name) {
                awaited.insert(name.clone(), Awaited::Enrolment);
            }
        }
        // Two founders would each need a majority, and a site in both marks the roster as mixed.
        let echoes =
            |name: &&SiteName| is_enrolled(name) && awaited.get(*name) != Some(&Awaited::Echo);
        let majority = config.sites.keys().filter(echoes).count() * 2 > config.sites.len();
        let complete = awaited.is_empty() || (majority && !roster.mixed());
        Self {
            sum,
            awaited,
            complete,
        }
    }

    pub fn is_due(&self, charter: &Charter) -> bool {
        !charter.counted || self.sum != charter.circulation
    }
}

/// Writes the next term, if this site is the one to.
pub(in crate::protocol) fn claim(ledger: &mut Ledger, table: &Table, config: &Config) {
    let me = &ledger.row.key;
    let Some(quota) = config
        .quota
        .as_ref()
        .filter(|quota| quota.home == *me.site())
    else {
        return;
    };
    let mut roster = ledger
        .charter
        .as_ref()
        .map(|charter| charter.roster.clone())
        .unwrap_or_default();
    if !config.admits(&me.member) || !has_place(me, &roster, config) {
        return;
    }
    if let Some(charter) = &ledger.charter {
        let holder = &charter.id.holder;
        let gone = table.is_past(holder)
            || config.dismisses(&holder.member)
            || !has_place(holder, &roster, config);
        let handed_over = charter.home == *me.site() && holder.site() != me.site();
        if holder == me || !(gone || handed_over) {
            return;
        }
        roster.mix();
    }
    let (term, circulation) = ledger
        .charter
        .as_ref()
        .map_or((0, Gpus::ZERO), |old| (old.id.term, old.circulation));
    ledger.charter = Some(Charter {
        id: CharterId {
            term: term.saturating_add(1),
            holder: me.clone(),
            version: 0,
        },
        home: quota.home.clone(),
        limit: quota.limit,
        circulation,
        counted: false,
        unknown: None,
        roster,
    });
}

/// Does what the holder of the charter has to do. Other sites pass through.
pub(in crate::protocol) fn govern(ledger: &mut Ledger, table: &Table, config: &Config) {
    let Some(mut charter) = ledger.held_charter().cloned() else {
        return;
    };
    let has_counted = ledger.counted.is_some();
    let row = &mut ledger.row;
    amend(&mut charter, |charter| {
        if let Some(quota) = &config.quota {
            charter.home = quota.home.clone();
            if quota.home == *row.key.site() {
                charter.limit = quota.limit;
            }
        }
    });
    update_roster(&mut charter, &row.key, has_counted, table, config);
    if charter.roster.is_enrolled(&row.key) {
        row.gauges.echo = Some(charter.echo());
        let recount = Recount::of(&charter, row, table, config);
        amend(&mut charter, |charter| {
            if recount.complete && recount.is_due(charter) {
                charter.circulation = recount.sum;
                mint(charter, row);
                charter.counted = cover_overdrafts(&charter.roster, row, table);
            } else if charter.counted {
                mint(charter, row);
            }
            let burned = charter.excess().min(row.free());
            row.issued.down += burned;
            charter.circulation -= burned;
        });
    }
    ledger.charter = Some(charter);
}

/// A row's part in the recount's sum. Moves between enrolled rows cancel, so only those with
/// retired rows count, and these stop for good when the row stores the roster.
fn contribution(row: &Row, outsiders: &BTreeSet<&RowKey>) -> Gpus {
    row.issued.value()
        + outsiders
            .iter()
            .map(|key| row.taken.get(key) - row.given.get(key))
            .sum()
}

/// Whether the roster has room for `key`: it is not retired, and no other cluster keeps its name.
fn has_place(key: &RowKey, roster: &Roster, config: &Config) -> bool {
    let known = roster
        .entries()
        .get(&key.member)
        .is_some_and(|entry| !entry.closed);
    let name_taken = || {
        let mut entries = roster.entries().iter();
        entries.any(|(member, entry)| {
            member.site == *key.site() && !entry.closed && !config.dismisses(member)
        })
    };
    !roster.is_retired(key) && (known || !name_taken())
}

fn update_roster(
    charter: &mut Charter,
    me: &RowKey,
    has_counted: bool,
    table: &Table,
    config: &Config,
) {
    let roster = &mut charter.roster;
    let dismissed: Vec<RowKey> = roster
        .enrolled()
        .filter(|key| config.dismisses(&key.member))
        .collect();
    for key in &dismissed {
        roster.close(key);
    }
    let enrol = |roster: &mut Roster, key: &RowKey| {
        let fits =
            || roster.entries().len() < bounds::ROWS || roster.entries().contains_key(&key.member);
        if !roster.is_enrolled(key)
            && fits()
            && config.admits(&key.member)
            && has_place(key, roster, config)
        {
            roster.enrol(key);
        }
    };
    if has_counted {
        enrol(roster, me);
    }
    if roster.is_enrolled(me) {
        for row in table.current() {
            if row
                .gauges
                .echo
                .as_ref()
                .is_some_and(|echo| echo.charter.same_reign(&charter.id))
            {
                enrol(roster, &row.key);
            }
        }
    }
}

/// Applies `change`, under a new version if it changed anything.
fn amend(charter: &mut Charter, change: impl FnOnce(&mut Charter)) {
    let before = charter.clone();
    change(charter);
    if charter.terms() != before.terms() {
        charter.id.version = charter.id.version.saturating_add(1);
    }
}

fn mint(charter: &mut Charter, row: &mut Row) {
    let missing = charter.limit.above(charter.circulation);
    row.issued.up += missing;
    charter.circulation += missing;
}

/// Pods of a lost row still run, so what was minted in its place goes to them before anyone can
/// spend it. Returns whether every overdraft is covered.
fn cover_overdrafts(roster: &Roster, own: &mut Row, table: &Table) -> bool {
    let mut covered = !own.overdraft().is_positive();
    for row in table.rows() {
        if row.key == own.key || row.is_recalled() || !roster.is_enrolled(&row.key) {
            continue;
        }
        let needed = row.overdraft().above(row.due_from(own));
        let stores_roster = row
            .gauges
            .echo
            .as_ref()
            .is_some_and(|echo| echo.roster == roster.digest());
        let gift = if stores_roster {
            needed.min(own.free())
        } else {
            Gpus::ZERO
        };
        own.give(&row.key, gift);
        covered &= gift == needed;
    }
    covered
}
