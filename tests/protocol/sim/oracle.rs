//! The judge. It sees every cluster's true pods and stored ledger, which no site can.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use gpupact::protocol::*;

use super::{CREATE_DEADLINE, SECOND, Time, World, note};

#[derive(Default)]
pub struct Oracle {
    /// The limit, or the old one while the excess over a lowered limit is still out.
    bound: Gpus,
    /// What has happened that promise 1 does not cover.
    pub exceptions: BTreeSet<Exception>,
    /// Whether the cap was passed after one of those.
    pub excused: bool,
    pub rolled_back: BTreeSet<RowKey>,
    /// The last stored copy of every row that there has ever been.
    rows: BTreeMap<RowKey, Row>,
    /// Every pod that has ever had a reservation.
    reserved: BTreeSet<PodUid>,
    /// The reigns that have minted, and those that each cluster's present ledger has stored.
    minters: BTreeSet<(u64, RowKey)>,
    remembered: BTreeMap<usize, BTreeSet<(u64, RowKey)>>,
    /// The version of the configuration that each cluster's ledger follows.
    followed: BTreeMap<usize, u64>,
    /// The longest that an API server has lagged, and how long replicas have been frozen in all.
    pub longest_lag: Time,
    pub frozen: Time,
    pub writes: usize,
    /// When a write last did more than bill running pods.
    pub last_change: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exception {
    /// Pods that were not admitted against the quota, or that were there before it.
    Unadmitted,
    RetiredAlive,
    /// A site wrote to a rolled-back ledger before it heard what it had lost.
    RolledBack,
    /// A recount in which no answering site knew of a cluster that held share.
    BlindRecount,
}

impl Oracle {
    pub fn lost_ledger(&mut self, at: usize) {
        self.remembered.remove(&at);
        self.followed.remove(&at);
    }
}

impl World {
    /// Promise 1, and more: the cap must hold even if every site now spent all of its share.
    pub(super) fn check_cap(&mut self) {
        let now = self.second();
        let usable = |at: usize| {
            let row = self.clusters[at].row().filter(|row| !self.oracle.rolled_back.contains(&row.key));
            row.map_or(Gpus::ZERO, Row::free)
        };
        let held = self.held();
        let within_reach: Gpus = (0..self.clusters.len())
            .map(|at| {
                let share = self.clusters[at].row().filter(|_| usable(at).is_positive()).map_or(Gpus::ZERO, Row::share);
                share.max(self.clusters[at].held(now))
            })
            .sum();
        let bound = self.oracle.bound;
        if within_reach > bound {
            assert!(
                !self.oracle.exceptions.is_empty(),
                "the cap is broken: pods hold {held} of {bound}, and could hold {within_reach}"
            );
            self.oracle.excused |= held > bound;
        }

        let charters = self.clusters.iter().filter_map(|cluster| cluster.ledger.as_ref()?.held_charter());
        if let Some(limit) = charters.map(|charter| charter.limit).max().filter(|limit| *limit < bound)
            && self.outstanding() <= limit
        {
            note!(self, "the excess is back: the bound is {limit}");
            self.oracle.bound = limit;
        }
    }

    /// Called with each write that is about to land.
    pub(super) fn witness_write(&mut self, at: usize, next: &Ledger, config_version: u64) {
        let stored = self.clusters[at].ledger.clone().filter(|stored| stored.row.key == next.row.key);
        if stored.as_ref().is_none_or(|stored| stored.config != next.config) {
            let before = self.oracle.followed.insert(at, config_version);
            assert!(
                stored.is_none() || before <= Some(config_version),
                "the ledger went back to an older configuration"
            );
        }
        self.oracle.writes += 1;
        self.oracle.reserved.extend(next.reservations.keys().cloned());
        if stored.as_deref().is_none_or(|stored| without_bill(stored) != without_bill(next)) {
            self.oracle.last_change = self.now;
        }
        if self.oracle.rolled_back.contains(&next.row.key) {
            self.except(Exception::RolledBack);
        }
        if next.counted == Some(Digest::default()) && self.claimed(at).is_positive() {
            self.except(Exception::Unadmitted);
        }
        if let Some(charter) = &next.charter {
            self.oracle.remembered.entry(at).or_default().insert(reign(&charter.id));
        }
        if let Some(charter) = next.held_charter() {
            self.oracle.bound = self.oracle.bound.max(charter.limit);
            if next.row.issued.up > stored.map_or(Gpus::ZERO, |stored| stored.row.issued.up) {
                self.witness_mint(charter);
            }
        }
        self.oracle.rows.insert(next.row.key.clone(), next.row.clone());
    }

    fn witness_mint(&mut self, charter: &Charter) {
        for at in self.existing() {
            let member = &self.clusters[at].member;
            let holds = self.outstanding_at(at).is_positive();
            match charter.roster.entries().get(member) {
                None if holds => self.except(Exception::BlindRecount),
                Some(entry) if entry.closed && holds => self.except(Exception::RetiredAlive),
                _ => {}
            }
        }
        // A second founding is excused only if every site that answered had forgotten the first.
        let this = reign(&charter.id);
        let remembers_another = self.oracle.remembered.iter().any(|(at, reigns)| {
            let echo = self.clusters[*at].row().and_then(|row| row.gauges.echo.as_ref());
            reigns.len() > 1 && echo.is_some_and(|echo| echo.roster == charter.roster.digest())
        });
        if !charter.roster.mixed() && !remembers_another && self.oracle.minters.iter().any(|other| *other != this) {
            self.except(Exception::BlindRecount);
        }
        self.oracle.minters.insert(this);
    }

    fn except(&mut self, exception: Exception) {
        if self.oracle.exceptions.insert(exception) {
            note!(self, "outside promise 1 from here on: {exception:?}");
        }
    }

    /// What a cluster's pods hold, with those that were allowed and may yet land.
    fn claimed(&self, at: usize) -> Gpus {
        let recent = self.creates.iter().rev().take_while(|create| self.now <= create.began + CREATE_DEADLINE);
        let cluster = &self.clusters[at];
        let landed = |uid: &PodUid| cluster.pods.values().any(|pod| pod.uid == *uid);
        let pending = recent.filter(|create| {
            let allowed = create
                .answer
                .map_or_else(|| self.oracle.reserved.contains(&create.uid), |(verdict, _)| verdict.is_ok());
            create.cluster == at && allowed && !landed(&create.uid)
        });
        cluster.held(self.second()) + pending.map(|create| create.gpus).sum()
    }

    /// The most that a cluster could come to hold without a new gift or mint.
    fn outstanding_at(&self, at: usize) -> Gpus {
        let share = self.clusters[at]
            .row()
            .map_or(Gpus::ZERO, |row| row.share() + self.oracle.rows.values().map(|donor| row.due_from(donor)).sum());
        share.max(self.claimed(at))
    }

    fn outstanding(&self) -> Gpus {
        self.existing().into_iter().map(|at| self.outstanding_at(at)).sum()
    }

    /// Runs until nothing has changed for longer than any timer, and checks that all is in order.
    pub fn assert_healed(&mut self, limit: Gpus) {
        let (began, quiet) = (self.now, 7 * SECOND);
        let settled = self.run_until(90 * SECOND, |world| world.now > world.oracle.last_change.max(began) + quiet);
        assert!(settled, "the fleet is still writing 90 s after healing");
        let sites = self.existing();
        let agree = |world: &World| sites.iter().all(|at| world.table(*at) == world.table(sites[0]));
        // Running pods are still being billed, so look between two checkpoints.
        assert!(
            (0..30).any(|_| agree(self) || {
                self.run(SECOND / 4);
                false
            }),
            "the sites disagree"
        );

        let shares: Gpus = sites.iter().map(|at| self.row(*at).share()).sum();
        assert_eq!(shares, limit, "the shares do not add up to the limit");
        for &at in &sites {
            let (ledger, name) = (self.clusters[at].ledger.as_ref().unwrap(), &self.clusters[at].member);
            let (row, charter) = (&ledger.row, self.charter(at));
            assert!(ledger.is_enrolled(), "{name} is not enrolled");
            assert!(
                charter.counted && charter.limit == limit && charter.circulation == limit,
                "{name} has {charter:?}"
            );
            assert_eq!(row.in_use(), self.clusters[at].held(self.second()), "{name} miscounts its pods");
            assert!(ledger.reservations.is_empty() && ledger.claims.is_empty(), "pods still wait at {name}");
            assert!(!row.overdraft().is_positive(), "{name} is still overdrawn");
            // A `min` stands open for as long as pods elsewhere hold the share.
            assert!(
                row.gauges.want.as_ref().is_none_or(|want| want.urgency == Urgency::Min && want.asks.is_empty()),
                "{name} still wants share"
            );
            assert_eq!(self.snapshot(at).in_use(), self.held(), "{name} shows the wrong total");
        }
    }
}

fn reign(id: &CharterId) -> (u64, RowKey) {
    (id.term, id.holder.clone())
}

fn without_bill(ledger: &Ledger) -> Ledger {
    let mut ledger = ledger.clone();
    (ledger.row.time, ledger.row.gauges.as_of, ledger.row.gauges.seq) = Default::default();
    ledger
}

/// One line of a trace.
pub fn describe(ledger: &Ledger) -> String {
    let (row, gauges) = (&ledger.row, &ledger.row.gauges);
    let short = |key: &RowKey| format!("{}.{:03}", key.member, key.epoch.0 % 1000);
    let moves = |counter: &GrowOnly<RowKey, Gpus>| {
        counter.iter().map(|(key, gpus)| format!("{}={gpus} ", short(key))).collect::<String>()
    };
    let mut line =
        format!("{}: share {} use {} reserved {}", short(&row.key), row.share(), row.in_use(), gauges.reserved);
    _ = write!(line, " | given {}| taken {}", moves(&row.given), moves(&row.taken));
    if let Some(want) = &gauges.want {
        let asks = want.asks.iter().map(|(key, gpus)| (key.clone(), *gpus)).collect();
        _ = write!(line, "| wants {} for {:?} from {}", want.reach - row.taken.total(), want.urgency, moves(&asks));
    }
    _ = write!(line, "| claims {} echo {} waited {}", gauges.claims.len(), gauges.echo.is_some(), gauges.waited);
    if let Some(Charter { id, home, limit, circulation, counted, roster, .. }) = &ledger.charter {
        _ = write!(line, " | term {}.{} of {}, home {home}", id.term, id.version, short(&id.holder));
        _ = write!(line, ", {circulation} of {limit}, counted {counted}, mixed {}, enrolled", roster.mixed());
        roster.enrolled().for_each(|key| _ = write!(line, " {}", short(&key)));
    }
    line
}
