//! The next write, worked out from the stored ledger and everything else that the machine knows.

use std::time::Duration;

use super::admission::Rules;
use super::{Effect, Machine};
use crate::protocol::base::time::Alarm;
use crate::protocol::home::duties as home;
use crate::protocol::records::epoch;
use crate::protocol::share::contest::Contest;
use crate::protocol::share::lending;
use crate::protocol::share::pool::Pool;
use crate::protocol::{
    Charter, Config, ConfigStamp, Gpus, Ledger, Line, Month, Recount, Row, SiteName, bounds,
};

/// How long a change that frees and takes no share waits for a write to ride on. Under load, each
/// pod then costs one write and not two.
const LINGER: Duration = Duration::from_millis(50);
/// Replicas that were started with different flags undo each other's epochs and stamps. This slows
/// them down until the rollout ends.
const DISPUTE_PAUSE: Duration = Duration::from_secs(1);

impl Machine {
    /// The ledger as it should be, if that differs from the stored one.
    pub(super) fn plan(&mut self, alarm: &mut Alarm) -> Option<Ledger> {
        self.at_ease = false;
        let lingering_since = self.lingering_since.take();
        let stored = self.store.ledger.clone();
        let sound = stored.as_deref().filter(|_| self.store.sound);
        let config = self.config.as_ref()?.config.clone();
        if stored.is_none() && config.quota.is_none() && self.table.charter().is_none() {
            return None;
        }
        if sound.is_none() && !self.may_begin_epoch(stored.as_deref(), alarm) {
            return None;
        }
        let stamp = self.stamp_config(sound.and_then(|ledger| ledger.config), alarm)?;
        let mut next = match sound {
            Some(ledger) => ledger.clone(),
            None => epoch::begin(
                &self.member,
                self.replica,
                stored.as_deref(),
                &self.table,
                alarm.now,
            )?,
        };
        next.config = Some(stamp);
        next.row.gauges.policy = config.quota.as_ref().map(|quota| quota.policy);
        // The table holds the stored charter merged with all that were heard.
        next.charter = self.table.charter().map(|charter| Charter {
            unknown: None,
            ..charter.clone()
        });

        self.admission
            .tidy(&mut next, self.replica, self.settings.borrow_timeout, alarm);
        self.accounting.count(
            &mut next,
            self.replica,
            config.scope(),
            &self.settings,
            alarm,
            &mut self.effects,
        );
        next.total_reservations();
        self.admission
            .refuse_outdated_releases(|uid| self.accounting.has_seen(uid), &mut self.effects);
        if let Some(charter) = &next.charter {
            lending::take(&mut next.row, &charter.roster, &self.table);
        }
        home::claim(&mut next, &self.table, &config);
        home::govern(&mut next, &self.table, &config);
        next.row.gauges.echo = next.counted.and(next.charter.as_ref().map(Charter::echo));
        if let Some(line) = self.line() {
            next.row.gauges.backlog = line.backlog;
        }
        self.share_out(&mut next, sound, &config, alarm);

        if sound.is_some_and(|stored| can_linger(stored, &next)) {
            let since = lingering_since.unwrap_or(alarm.now.mono);
            if !alarm.reached(since + LINGER) {
                self.lingering_since = Some(since);
                return None;
            }
        }
        self.accounting
            .checkpoint(&mut next, sound, &self.settings, alarm);
        if sound.map(|ledger| &ledger.row) != Some(&next.row) {
            next.row.gauges.seq = next.row.gauges.seq.saturating_add(1);
        }
        (sound != Some(&next)).then_some(next)
    }

    /// The site's queue, if this replica speaks for it.
    fn line(&self) -> Option<&Line> {
        self.admission
            .line
            .as_deref()
            .filter(|_| self.accounting.has_listed())
    }

    /// While a site is being renamed, replicas of both names run. The ledger goes to the accountant's.
    fn may_begin_epoch(&self, found: Option<&Ledger>, alarm: &mut Alarm) -> bool {
        let renamed = found.is_some_and(|ledger| *ledger.row.key.site() != self.member.site);
        (!renamed || self.accounting.is_leading())
            && self
                .began_epoch
                .is_none_or(|at| alarm.reached(at + DISPUTE_PAUSE))
    }

    /// The stamp to write, or nothing while this replica's configuration may be the older one.
    fn stamp_config(
        &mut self,
        stored: Option<ConfigStamp>,
        alarm: &mut Alarm,
    ) -> Option<ConfigStamp> {
        let configured = self.config.as_ref()?;
        if stored.is_some_and(|stamp| stamp.digest == configured.digest) {
            return stored;
        }
        if self.stamped.is_some_and(|(digest, at)| {
            digest == configured.digest && !alarm.reached(at + DISPUTE_PAUSE)
        }) {
            return None;
        }
        let (_, seen_at) = self.stamp_seen?;
        if configured.as_of <= seen_at {
            self.effects.push(Effect::ReadConfig { after: seen_at });
            return None;
        }
        let changes = stored.map_or(0, |stamp| stamp.changes.saturating_add(1));
        Some(ConfigStamp {
            digest: configured.digest,
            changes,
        })
    }

    /// Spends free share in order: debts and `min` elsewhere, waiting pods, resting shares.
    fn share_out(
        &mut self,
        next: &mut Ledger,
        stored: Option<&Ledger>,
        config: &Config,
        alarm: &mut Alarm,
    ) {
        let counted = next.counted == Some(config.scope());
        let founded = |charter: &Charter| charter.counted || charter.circulation.is_positive();
        let Some(charter) = next
            .charter
            .clone()
            .filter(|charter| counted && next.is_enrolled() && founded(charter))
        else {
            let imminent = !counted || self.is_being_enrolled(next, config);
            self.admission
                .refuse_all(imminent, alarm, &mut self.effects);
            next.queue.clear();
            next.row.gauges.claims.clear();
            next.row.gauges.want = None;
            return;
        };
        let (roster, table, contact) = (&charter.roster, &self.table, &*self.contact);

        let budget_spent = config.is_budget_spent(table, alarm.now.second());
        if let Some(next_month) = (budget_spent)
            .then(|| Month::of(alarm.now.second()).end())
            .flatten()
        {
            alarm.reached_second(next_month);
        }

        // The pool is gathered again only when this site's part in it has changed.
        let before = next.row.clone();
        let mut pool = Pool::gather(&before, roster, table, contact);
        let urgent = lending::urgent_gifts(&pool, roster);
        let after_gifts;
        if !urgent.is_empty() {
            urgent
                .into_iter()
                .for_each(|(to, gpus)| next.row.give(&to, gpus));
            after_gifts = next.row.clone();
            pool = Pool::gather(&after_gifts, roster, table, contact);
        }
        let rules = Rules {
            replica: self.replica,
            speaks_for_queue: self.line().is_some(),
            reach: pool.largest_pod(charter.limit, budget_spent),
            budget_spent,
        };
        let ranking = self.admission.rank(next, &pool, &rules);
        let waiting = self
            .admission
            .decide(next, &ranking, &rules, alarm, &mut self.effects);
        next.row.gauges.claims = next
            .queue
            .iter()
            .chain(next.claims.values().flatten())
            .copied()
            .collect();
        next.row
            .gauges
            .claims
            .sort_by_key(|claim| claim.since_millis);
        next.row.gauges.claims.truncate(bounds::CLAIMS);

        let decided = next.row.clone();
        pool.sites[0].row = &decided;
        let contest = Contest::hold(&pool, &waiting);
        let gifts = lending::ordinary_gifts(&pool, roster, &contest);
        // Replicas may see different peers. So that they do not overwrite each other for ever, the
        // want belongs to those with pods waiting, and otherwise to the accountant.
        let had_claims = stored.is_some_and(|ledger| ledger.claims.contains_key(&self.replica));
        let in_charge = self.accounting.is_accountant() && next.claims.is_empty();
        if in_charge || had_claims || next.claims.contains_key(&self.replica) {
            let debt = self.debt(next, &charter, config);
            next.row.gauges.want = self.borrower.want(&pool, &contest, debt, alarm);
        }
        for (to, gpus) in gifts {
            next.row.give(&to, gpus);
        }
        let is_called_on = pool
            .others()
            .any(|(_, site)| lending::calls_on(&next.row, site.row));
        self.at_ease = charter.counted
            && next.row.gauges.want.is_none()
            && self.admission.is_empty()
            && !is_called_on;
    }

    /// An overdraft, and at the holder the excess over a lowered limit.
    fn debt(&self, ledger: &Ledger, charter: &Charter, config: &Config) -> Gpus {
        let row = &ledger.row;
        let excess = ledger.held_charter().map_or(Gpus::ZERO, Charter::excess);
        // The share for pods of an earlier epoch is not with the others: the recount will mint it.
        let recount_covers = || {
            self.table
                .rows()
                .any(|other| other.key.site() == row.key.site() && self.table.is_past(&other.key))
                && Recount::of(charter, row, &self.table, config).sum < charter.circulation
        };
        if row.overdraft().is_positive() && recount_covers() {
            Gpus::ZERO
        } else {
            excess + row.overdraft()
        }
    }

    /// Whether all who must act before this site can hold share are in contact.
    fn is_being_enrolled(&self, ledger: &Ledger, config: &Config) -> bool {
        let reaches =
            |site: &SiteName| *site == self.member.site || self.contact.reaches_site(site);
        let home = ledger
            .charter
            .as_ref()
            .map(|charter| &charter.home)
            .or(config.quota.as_ref().map(|quota| &quota.home));
        let majority =
            config.sites.keys().filter(|site| reaches(site)).count() * 2 > config.sites.len();
        config.admits(&self.member) && home.is_some_and(reaches) && majority
    }
}

/// Whether `next` only counts pods that had reservations, bills them, or resizes the backlog.
fn can_linger(stored: &Ledger, next: &Ledger) -> bool {
    let (old, new) = (&stored.row.gauges, &next.row.gauges);
    let has_changed = next.reservations.len() < stored.reservations.len()
        || (new.running, new.backlog) != (old.running, old.backlog);
    let reserves = next
        .reservations
        .iter()
        .any(|(uid, held)| stored.reservations.get(uid) != Some(held));
    if !has_changed || reserves || next.row.held() != stored.row.held() {
        return false;
    }
    let mut rest = Ledger {
        row: Row {
            pods: stored.row.pods,
            ..next.row.clone()
        },
        reservations: stored.reservations.clone(),
        ..next.clone()
    };
    let gauges = &mut rest.row.gauges;
    (
        gauges.reserved,
        gauges.running,
        gauges.recent,
        gauges.backlog,
    ) = (old.reserved, old.running, old.recent, old.backlog);
    rest == *stored
}
