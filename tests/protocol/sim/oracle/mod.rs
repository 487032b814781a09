//! The judge. It sees every cluster's true pods and stored ledger, which no site can.
//!
//! The cap is checked against a **bound**, which comes from what the operator wrote, plus the
//! **excuses** that injected faults have granted. Each excuse is an amount, and lapses.

mod bound;
mod excuse;
mod faults;
mod healing;
mod truth;

use std::collections::{BTreeMap, BTreeSet};

use gpupact::protocol::*;

use super::{Time, World};
use bound::Specs;
pub use excuse::Exception;
use excuse::{Allowed, Excuse};

#[derive(Default)]
pub struct Oracle {
    /// The limit, or the old one while the excess over a lowered limit is still out.
    bound: Gpus,
    /// Those that have not lapsed.
    excuses: Vec<Excuse>,
    /// The most that the run may be granted for each exception. For one that is missing, nothing.
    allowed: BTreeMap<Exception, Allowed>,
    /// All that the run has been granted for each exception.
    pub met: BTreeMap<Exception, Gpus>,
    /// Whether pods have ever held more than the bound.
    pub passed_cap: bool,
    /// By the cluster's place in the world.
    records: Vec<Record>,
    /// Every row that there has ever been, with all that was ever stored in it.
    rows: BTreeMap<RowKey, Row>,
    /// Every roster that was ever stored, merged.
    enrolments: BTreeMap<Member, Enrolment>,
    /// Rows whose cluster has gone on to another.
    replaced: BTreeSet<RowKey>,
    rolled_back: BTreeSet<RowKey>,
    /// Every pod that has ever had a reservation.
    reserved: BTreeSet<PodUid>,
    /// The reigns that have minted.
    minters: BTreeSet<Reign>,
    /// The newest that any ledger has stored.
    last_reign: Option<Reign>,
    /// The longest that an API server has lagged, and how long replicas have been frozen in all.
    pub longest_lag: Time,
    pub frozen: Time,
    pub writes: usize,
    /// When a write last did more than bill running pods.
    pub last_change: Time,
}

/// What the oracle keeps of one cluster.
#[derive(Default)]
struct Record {
    specs: Specs,
    /// The row that it last wrote.
    row: Option<RowKey>,
    /// The reigns that its present ledger has stored.
    reigns: BTreeSet<Reign>,
    /// Pods that its present ledger did not admit, and that may so have no share behind them.
    unbacked: BTreeSet<PodUid>,
}

/// A term and its holder.
type Reign = (u64, RowKey);

impl Oracle {
    pub fn add_cluster(&mut self) {
        self.records.push(Record::default());
    }

    fn is_retired(&self, key: &RowKey) -> bool {
        self.enrolments.get(&key.member)
            > Some(&Enrolment {
                epoch: key.epoch,
                closed: false,
            })
    }
}

impl World {
    /// Promise 1, and more: the cap must hold even if every site now spent all of its share.
    ///
    /// The last two checks keep an excuse from covering what its fault cannot cause. None lets a site
    /// admit beyond its own share, and pods that were not admitted make no share.
    pub(super) fn check_cap(&mut self) {
        self.review_excuses();
        self.excuse_uncounted_pods();
        self.excuse_second_homes();

        let now = self.second();
        let (mut held, mut shares, mut within_reach) = (Gpus::ZERO, Gpus::ZERO, Gpus::ZERO);
        for (cluster, record) in self.clusters.iter().zip(&self.oracle.records) {
            let (share, held_here) = (
                cluster.row().map_or(Gpus::ZERO, |row| row.account.share()),
                cluster.held(now),
            );
            held += held_here;
            shares += share;
            within_reach += share.max(held_here);
            if held_here > share {
                let backed = cluster
                    .live_pods(now)
                    .filter(|(_, pod)| !record.unbacked.contains(&pod.uid));
                let admitted: Gpus = backed.map(|(_, pod)| pod.gpus).sum();
                assert!(
                    admitted <= share,
                    "{} has admitted {admitted} on a share of {share}",
                    cluster.member
                );
            }
        }
        let (bound, excused) = (self.oracle.bound, self.oracle.excused());
        assert!(
            within_reach <= bound + excused,
            "the cap is broken: pods hold {held} and could hold {within_reach}, of {bound} with {excused} excused"
        );
        let excused = self.oracle.excused_share();
        assert!(
            shares <= bound + excused,
            "share was copied: there is {shares}, of {bound} with {excused} excused"
        );
        self.oracle.passed_cap |= held > bound;

        self.lower_bound();
    }

    /// Called with each write that a replica plans on top of the ledger that is truly stored.
    ///
    /// A rollback is excused only until the site hears of it. So the replica must know of nothing that
    /// the ledger has lost, if it carries the row on. This asks nothing of the product's own detector.
    pub(super) fn witness_plan(&self, id: usize, next: &Ledger) {
        let key = &next.row.key;
        let stored = self.clusters[self.replicas[id].cluster].row();
        let Some(stored) =
            stored.filter(|row| row.key == *key && self.oracle.rolled_back.contains(key))
        else {
            return;
        };
        let heard = self.process(id).machine.snapshot().table;
        let own = stored.account.entries();
        let has_lost =
            |to: &RowKey, gpus: Gpus| gpus > own.given.get(to) && !own.cleared.include(to);
        let lost_own = heard.row(key).is_some_and(|copy| {
            let theirs = copy.account.entries();
            copy.seq > stored.seq
                || theirs.given.iter().any(|(to, gpus)| has_lost(to, gpus))
                || theirs.minted > own.minted
                || theirs.burned > own.burned
                || !own.pods.covers(theirs.pods)
        });
        let lost_gift = heard
            .rows()
            .any(|other| has_lost(&other.key, other.account.taken().get(key)));
        let is_retired = heard
            .charter()
            .is_some_and(|charter| charter.roster.is_retired(key));
        assert!(
            !(lost_own || lost_gift || is_retired),
            "{} carries on a rolled-back row, though it has heard what that lost",
            self.label(id)
        );
    }

    /// Called with each write that is about to land, and the version of the spec that it was planned under.
    pub(super) fn witness_write(&mut self, at: usize, next: &Ledger, spec_version: u64) {
        let key = &next.row.key;
        let stored = self.clusters[at]
            .ledger
            .clone()
            .filter(|stored| stored.row.key == *key);
        let stored = stored.as_deref();
        self.oracle.writes += 1;
        if stored.is_none_or(|stored| without_bill(stored) != without_bill(next)) {
            self.oracle.last_change = self.now;
        }
        if let Some(before) = self.oracle.records[at]
            .row
            .replace(key.clone())
            .filter(|before| before != key)
        {
            self.oracle.replaced.insert(before);
        }
        if stored.is_none() {
            self.disown_pods(at);
        }
        self.oracle
            .reserved
            .extend(next.reservations.keys().cloned());
        self.follow_spec(at, stored, next, spec_version);

        if let Some(charter) = &next.charter {
            self.oracle.records[at].reigns.insert(reign(charter));
            self.oracle.last_reign = self.oracle.last_reign.take().max(Some(reign(charter)));
            let before = stored
                .and_then(|stored| stored.charter.as_ref())
                .map(|charter| &charter.roster);
            if before != Some(&charter.roster) {
                self.witness_roster(at, before, &charter.roster, spec_version);
            }
        }
        if let Some(stored) = stored {
            self.excuse_late_gifts(&stored.row, next);
        }
        let has_minted = next.row.account.minted()
            > stored.map_or(Gpus::ZERO, |stored| {
                minted_once_cleared(&stored.row, &next.row)
            });
        if has_minted {
            self.note_stray_mint(at, key);
            self.excuse_blind_mint(
                next.held_charter()
                    .expect("a site minted without the charter"),
            );
        }
        self.oracle
            .rows
            .entry(key.clone())
            .or_insert_with(|| next.row.clone())
            .merge(&next.row);
    }

    /// Excuses depend on what rosters say. So that a site cannot write itself one, a ledger's roster
    /// may forget nothing, and only the operator's word may close an entry.
    fn witness_roster(
        &mut self,
        at: usize,
        before: Option<&Roster>,
        roster: &Roster,
        spec_version: u64,
    ) {
        for (member, entry) in before.into_iter().flat_map(Roster::entries) {
            let is_settled = roster.settled().get(&member.site) > Some(entry.epoch)
                && self.oracle.is_retired(&RowKey {
                    member: member.clone(),
                    epoch: entry.epoch,
                });
            assert!(
                is_settled || roster.entries().get(member) >= Some(entry),
                "a roster forgot {member}"
            );
        }
        assert!(
            roster.mixed() || !before.is_some_and(Roster::mixed),
            "a roster forgot that it was mixed"
        );
        for (member, entry) in roster.entries() {
            if self.oracle.enrolments.get(member) >= Some(entry) {
                continue;
            }
            self.oracle.enrolments.insert(member.clone(), *entry);
            if entry.closed {
                let listing = self.oracle.records[at]
                    .specs
                    .version(spec_version)
                    .sites
                    .get(&member.site);
                let is_dismissed = listing.is_some_and(|listing| {
                    listing.retired
                        || listing
                            .cluster
                            .as_ref()
                            .is_some_and(|pinned| *pinned != member.cluster)
                });
                assert!(
                    is_dismissed,
                    "{member} was retired, and no operator said so"
                );
                self.excuse_retirement(member);
            }
        }
    }

    /// The cluster's ledger is about to be deleted, or replaced by an earlier one.
    pub(super) fn witness_loss(&mut self, at: usize) {
        self.oracle.records[at].reigns.clear();
        self.oracle.records[at].specs.stamped = None;
        self.disown_pods(at);
    }

    /// The cluster's ledger no longer answers for any pod that has been asked for so far.
    fn disown_pods(&mut self, at: usize) {
        let asked_for = self.creates.iter().filter(|create| create.cluster == at);
        self.oracle.records[at]
            .unbacked
            .extend(asked_for.map(|create| create.uid.clone()));
    }
}

fn reign(charter: &Charter) -> Reign {
    (charter.id.term, charter.id.holder.clone())
}

fn without_bill(ledger: &Ledger) -> Ledger {
    let mut ledger = ledger.clone();
    (
        ledger.row.statement.time,
        ledger.row.statement.as_of,
        ledger.row.seq,
    ) = Default::default();
    ledger
}

/// What `stored` would show as minted, had it only cleared what `next` has.
fn minted_once_cleared(stored: &Row, next: &Row) -> Gpus {
    let cleared = &next.account.entries().cleared;
    let taken = stored
        .account
        .taken()
        .iter()
        .filter(|(from, _)| cleared.include(from));
    stored.account.minted() + taken.map(|(_, gpus)| gpus).sum()
}
