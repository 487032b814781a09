//! What each fault grants. An amount is worked out from what the fault destroyed or left out, before
//! any site has acted on it, so a site that then takes more is not excused.

use gpupact::protocol::*;

use super::Judge;
use super::excuse::{Cause, Exception, Excuse};
use super::term;

impl Judge<'_> {
    /// A pod that no webhook saw grants what it holds.
    pub(in crate::sim) fn excuse_smuggling(&mut self, at: usize, pod: PodName, gpus: Gpus) {
        self.oracle.records[at].unbacked.insert(pod.as_str().into());
        self.grant(
            Exception::Unadmitted,
            gpus,
            Some(Cause::Smuggled { at, pod }),
        );
    }

    /// A site whose quota is deleted lends out the share of its pods. That grants the most that they hold
    /// until the quota is back.
    pub(super) fn excuse_uncounted_pods(&mut self) {
        for at in 0..self.clusters.len() {
            if self.clusters[at].exists && self.oracle.records[at].specs.lost_quota {
                let cause = Some(Cause::NoQuota { at });
                let earlier = self
                    .oracle
                    .excuses
                    .iter()
                    .find(|excuse| excuse.cause == cause);
                let more = self
                    .taken_up(at)
                    .above(earlier.map_or(Gpus::ZERO, |excuse| excuse.amount));
                self.grant(Exception::Unadmitted, more, cause);
                self.disown_pods(at);
            }
        }
    }

    /// A rollback grants what the `restored` ledger has forgotten: the pods admitted since, and the share
    /// that has left it since. If its row was given up meanwhile, that is all of its share.
    pub(in crate::sim) fn excuse_rollback(&mut self, at: usize, restored: &Ledger) {
        let (old, row) = (&restored.row, restored.row.key.clone());
        let latest = &self.oracle.rows[&row];
        let pods = self.clusters[at]
            .held(self.quota, self.second())
            .above(old.account.in_use())
            + self.pending(at);
        let is_stray = self.oracle.replaced.contains(&row) || self.oracle.is_retired(&row);
        let share = if is_stray {
            self.share_with_gifts(restored)
        } else {
            // It has also forgotten whom not to take from, and a recount has minted their gifts again.
            let has_forgotten = |donor: &&Row| {
                self.oracle.is_retired(&donor.key)
                    && restored
                        .charter
                        .as_ref()
                        .is_none_or(|charter| !charter.roster.is_retired(&donor.key))
            };
            let void_gifts = self
                .oracle
                .rows
                .values()
                .filter(has_forgotten)
                .map(|donor| latest.due_from(donor));
            (latest.account.given().total() - old.account.given().total())
                + (latest.account.burned() - old.account.burned())
                + void_gifts.sum()
        };

        // A holder whose spec has named another home since goes by the limit in its charter.
        let unminted = restored.held_charter().map_or(Gpus::ZERO, |charter| {
            charter
                .limit
                .above(charter.circulation.max(self.oracle.bound))
        });

        // If the ledger was deleted, its share went with it, and the bound may have come down since.
        let revived = if self.original(at).is_none() && !is_stray {
            let share = self.share_with_gifts(restored);
            share.min((self.outstanding() + share).above(self.oracle.bound))
        } else {
            Gpus::ZERO
        };

        // This amount takes in what an earlier rollback of the row made it forget.
        let forgetful = Some(Cause::Forgetful {
            at,
            row: row.clone(),
        });
        for excuse in self
            .oracle
            .excuses
            .iter_mut()
            .filter(|excuse| excuse.cause == forgetful)
        {
            excuse.cause = None;
        }
        self.oracle.rolled_back.insert(row.clone());
        let cause = if is_stray {
            Some(Cause::Stray { at, row })
        } else {
            forgetful
        };
        let amount = pods + share + unminted + revived;
        self.grant(Exception::RolledBack, amount, cause);
        if is_stray || restored.charter.as_ref().map(term) < self.oracle.last_term {
            self.note_second_home(Exception::RolledBack, at, restored);
        }
    }

    /// Retiring a cluster that still runs grants what it holds at the moment when its entry is closed.
    pub(super) fn excuse_retirement(&mut self, member: &Member) {
        let Some(at) = self
            .existing()
            .find(|at| self.clusters[*at].member == *member)
        else {
            return;
        };
        let ledger = self
            .original(at)
            .filter(|ledger| self.oracle.is_retired(&ledger.row.key))
            .cloned();
        let cause = ledger.as_ref().map(|ledger| Cause::Stray {
            at,
            row: ledger.row.key.clone(),
        });
        self.grant(Exception::RetiredAlive, self.at_stake(at), cause);
        if let Some(ledger) = &ledger {
            self.note_second_home(Exception::RetiredAlive, at, ledger);
        }
    }

    /// A stray row is also granted the gifts of donors that have not stored its retirement yet.
    pub(super) fn excuse_late_gifts(&mut self, stored: &Row, next: &Ledger) {
        for place in 0..self.oracle.excuses.len() {
            let excuse = &self.oracle.excuses[place];
            if let Some(Cause::Stray { row, .. }) = &excuse.cause
                && next
                    .charter
                    .as_ref()
                    .is_some_and(|charter| !charter.roster.is_retired(row))
            {
                self.grant(
                    excuse.exception,
                    next.row.account.given().get(row) - stored.account.given().get(row),
                    excuse.cause.clone(),
                );
            }
        }
    }

    /// A mint under `charter` is granted what the clusters hold that no answering site knew of.
    pub(super) fn excuse_blind_mint(&mut self, charter: &Charter) {
        // A founding knows of no share at all. It is blind if there was an earlier one, and every
        // site that answered had forgotten it.
        let remembers_another = self.existing().any(|at| {
            let echo = self.stored(at).row().and_then(|row| row.account.echo());
            self.oracle.records[at].terms.len() > 1
                && echo.is_some_and(|echo| echo.roster == charter.roster.digest())
        });
        let is_first_mint = self.oracle.minters.insert(term(charter));
        let founds_again = is_first_mint
            && self.oracle.minters.len() > 1
            && !charter.roster.mixed()
            && !remembers_another;

        let mut left_out = Gpus::ZERO;
        for at in self.existing() {
            let entry = charter.roster.entries().get(&self.clusters[at].member);
            if founds_again || entry.is_none_or(|entry| self.has_unknown_share(at, entry)) {
                left_out += self.at_stake(at);
            }
        }
        self.grant(Exception::BlindRecount, left_out, None);
    }

    /// Whether a cluster got share in a later epoch than a roster's `entry` for it. If that entry is
    /// closed, the recount does not ask the cluster, and so also misses the pods of a ledger since lost.
    fn has_unknown_share(&self, at: usize, entry: &Enrolment) -> bool {
        let is_later =
            |row: &Row| row.key.member == self.clusters[at].member && entry.epoch < row.key.epoch;
        let has_it = |it: &Ledger| is_later(&it.row) && self.share_with_gifts(it).is_positive();
        let had_it = |row: &Row| is_later(row) && row.account.share().is_positive();
        self.original(at).is_some_and(has_it)
            || entry.closed && self.oracle.rows.values().any(had_it)
    }

    /// What a recount mints twice if it leaves a cluster out. Smuggled pods have excuses of their own.
    pub(super) fn at_stake(&self, at: usize) -> Gpus {
        let is_smuggled_here = |excuse: &&Excuse| matches!(excuse.cause, Some(Cause::Smuggled { at: place, .. }) if place == at);
        let smuggled = self
            .oracle
            .excuses
            .iter()
            .filter(is_smuggled_here)
            .map(|excuse| excuse.amount)
            .sum();
        let share = self
            .original(at)
            .map_or(Gpus::ZERO, |ledger| self.share_with_gifts(ledger));
        share.max(self.taken_up(at).above(smuggled))
    }

    fn note_second_home(&mut self, exception: Exception, at: usize, ledger: &Ledger) {
        if let Some(charter) = ledger.held_charter().filter(|charter| charter.recounted) {
            let cause = Cause::SecondHome {
                at,
                row: ledger.row.key.clone(),
                minted: charter.circulation,
            };
            self.grant(exception, Gpus::ZERO, Some(cause));
        }
    }

    /// A stray row may take the charter only after it was left out. Its recount knows of no share
    /// elsewhere, so it is granted the whole limit.
    pub(super) fn note_stray_mint(&mut self, at: usize, minter: &RowKey) {
        let (mut stray, mut is_noted) = (None, false);
        for excuse in &self.oracle.excuses {
            match &excuse.cause {
                Some(Cause::Stray { row, .. }) if row == minter => stray = Some(excuse.exception),
                Some(Cause::SecondHome { row, .. }) if row == minter => is_noted = true,
                _ => {}
            }
        }
        if let Some(exception) = stray
            && !is_noted
        {
            self.grant(
                exception,
                Gpus::ZERO,
                Some(Cause::SecondHome {
                    at,
                    row: minter.clone(),
                    minted: Gpus::ZERO,
                }),
            );
        }
    }

    /// A raised limit is minted by both homes, and so is granted once more.
    pub(super) fn excuse_second_homes(&mut self) {
        let bound = self.oracle.bound;
        for place in 0..self.oracle.excuses.len() {
            let excuse = &mut self.oracle.excuses[place];
            if let Some(Cause::SecondHome { minted, .. }) = &mut excuse.cause
                && *minted < bound
            {
                let raise = bound - std::mem::replace(minted, bound);
                let (exception, cause) = (excuse.exception, excuse.cause.clone());
                self.grant(exception, raise, cause);
            }
        }
    }
}
