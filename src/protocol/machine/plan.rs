//! The next write, worked out from the stored ledger and everything else that the machine knows.

use std::time::Duration;

use super::admission::fits_max;
use super::{Effect, Machine, Refusal, Verdict};
use crate::protocol::contest::{Contest, Outcome};
use crate::protocol::pool::Pool;
use crate::protocol::time::Alarm;
use crate::protocol::{
    Charter, Claim, Config, ConfigStamp, Gpus, Ledger, Now, Recount, SiteName, bounds, epoch, home, lending,
};

/// Replicas that were started with different flags undo each other's epochs and stamps. This slows
/// them down until the rollout ends.
const DISPUTE_PAUSE: Duration = Duration::from_secs(1);

impl Machine {
    /// The verdict that a pod would get now, judged from what is known. Nothing is reserved or moved.
    pub fn judge(&self, gpus: Gpus, now: Now) -> Verdict {
        let ledger = self.store.ledger.as_deref().filter(|ledger| self.store.sound && ledger.is_enrolled());
        let Some((ledger, charter)) = ledger.and_then(|ledger| Some((ledger, ledger.charter.as_ref()?))) else {
            return Err(Refusal::NotEnrolled);
        };
        if !fits_max(ledger, gpus) {
            return Err(Refusal::SiteMax);
        }
        let pool = Pool::gather(&ledger.row, &charter.roster, &self.table, &self.contact);
        let mut claims = ledger.row.gauges.claims.clone();
        claims.push(Claim { since_millis: now.unix_millis, gpus });
        let wins = Contest::hold(&pool, &claims).outcomes.last() == Some(&Outcome::Won);
        if wins { Ok(()) } else { Err(Refusal::Short) }
    }

    /// The ledger as it should be, if that differs from the stored one.
    pub(super) fn plan(&mut self, alarm: &mut Alarm) -> Option<Ledger> {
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
            None => epoch::begin(&self.member, self.replica, stored.as_deref(), &self.table, alarm.now)?,
        };
        next.config = Some(stamp);
        next.row.gauges.policy = config.quota.as_ref().map(|quota| quota.policy);
        // The table holds the stored charter merged with all that were heard.
        next.charter = self.table.charter().map(|charter| Charter { unknown: None, ..charter.clone() });

        self.admission.tidy(&mut next, self.replica, self.settings.borrow_timeout, alarm);
        self.accounting.count(&mut next, self.replica, config.scope(), &self.settings, alarm, &mut self.effects);
        next.total_reservations();
        if let Some(charter) = &next.charter {
            lending::take(&mut next.row, &charter.roster, &self.table);
        }
        home::claim(&mut next, &self.table, &config);
        home::govern(&mut next, &self.table, &config);
        next.row.gauges.echo = next.counted.and(next.charter.as_ref().map(Charter::echo));
        self.share_out(&mut next, sound, &config, alarm);

        self.accounting.checkpoint(&mut next, sound, &self.settings, alarm);
        if sound.map(|ledger| &ledger.row) != Some(&next.row) {
            next.row.gauges.seq = next.row.gauges.seq.saturating_add(1);
        }
        (sound != Some(&next)).then_some(next)
    }

    /// While a site is being renamed, replicas of both names run. The ledger goes to the accountant's.
    fn may_begin_epoch(&self, found: Option<&Ledger>, alarm: &mut Alarm) -> bool {
        let renamed = found.is_some_and(|ledger| *ledger.row.key.site() != self.member.site);
        (!renamed || self.accounting.is_leading())
            && self.began_epoch.is_none_or(|at| alarm.reached(at + DISPUTE_PAUSE))
    }

    /// The stamp to write, or nothing while this replica's configuration may be the older one.
    fn stamp_config(&mut self, stored: Option<ConfigStamp>, alarm: &mut Alarm) -> Option<ConfigStamp> {
        let configured = self.config.as_ref()?;
        if stored.is_some_and(|stamp| stamp.digest == configured.digest) {
            return stored;
        }
        if self.stamped.is_some_and(|(digest, at)| digest == configured.digest && !alarm.reached(at + DISPUTE_PAUSE)) {
            return None;
        }
        let (_, seen_at) = self.stamp_seen?;
        if configured.as_of <= seen_at {
            self.effects.push(Effect::ReadConfig { after: seen_at });
            return None;
        }
        let changes = stored.map_or(0, |stamp| stamp.changes.saturating_add(1));
        Some(ConfigStamp { digest: configured.digest, changes })
    }

    /// Spends free share in order: debts and `min` elsewhere, waiting pods, resting shares.
    fn share_out(&mut self, next: &mut Ledger, stored: Option<&Ledger>, config: &Config, alarm: &mut Alarm) {
        let counted = next.counted == Some(config.scope());
        let founded = |charter: &Charter| charter.counted || charter.circulation.is_positive();
        let Some(charter) = next.charter.clone().filter(|charter| counted && next.is_enrolled() && founded(charter))
        else {
            let imminent = !counted || self.is_being_enrolled(next, config);
            self.admission.refuse_all(imminent, alarm, &mut self.effects);
            next.row.gauges.claims.clear();
            next.row.gauges.want = None;
            return;
        };
        let (roster, table, contact) = (&charter.roster, &self.table, &*self.contact);

        for (to, gpus) in lending::urgent_gifts(&Pool::gather(&next.row, roster, table, contact), roster) {
            next.row.give(&to, gpus);
        }
        let queue = self.admission.rank(next, &Pool::gather(&next.row, roster, table, contact));
        let waiting = self.admission.decide(next, &queue, self.replica, alarm, &mut self.effects);
        next.row.gauges.claims = next.claims.values().flatten().copied().collect();
        next.row.gauges.claims.sort();
        next.row.gauges.claims.truncate(bounds::CLAIMS);

        let pool = Pool::gather(&next.row, roster, table, contact);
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
    }

    /// An overdraft, and at the holder the excess over a lowered limit.
    fn debt(&self, ledger: &Ledger, charter: &Charter, config: &Config) -> Gpus {
        let row = &ledger.row;
        let excess = ledger.held_charter().map_or(Gpus::ZERO, Charter::excess);
        // The share for pods of an earlier epoch is not with the others: the recount will mint it.
        let recount_covers = || {
            self.table.rows().any(|other| other.key.site() == row.key.site() && self.table.is_past(&other.key))
                && Recount::of(charter, row, &self.table, config).sum < charter.circulation
        };
        if row.overdraft().is_positive() && recount_covers() { Gpus::ZERO } else { excess + row.overdraft() }
    }

    /// Whether all who must act before this site can hold share are in contact.
    fn is_being_enrolled(&self, ledger: &Ledger, config: &Config) -> bool {
        let reaches = |site: &SiteName| *site == self.member.site || self.contact.reaches_site(site);
        let home =
            ledger.charter.as_ref().map(|charter| &charter.home).or(config.quota.as_ref().map(|quota| &quota.home));
        let majority = config.sites.keys().filter(|site| reaches(site)).count() * 2 > config.sites.len();
        config.admits(&self.member) && home.is_some_and(reaches) && majority
    }
}
