//! One replica's part in one quota, as a state machine.
//!
//! Feed it [`Event`]s, then [`Machine::poll`] it and carry out the [`Effect`]s. It works out each
//! write afresh from the stored ledger and all that it knows, so every step is safe to repeat, and
//! changes that arrive together share one write.
//!
//! **Store, then speak.** An allow that lets a pod in, or a row, is emitted in one place only,
//! `adopt`, which is given only ledgers that the store has confirmed.

mod accounting;
mod admission;
mod event;
mod plan;

use std::sync::Arc;
use std::time::Duration;

use accounting::Accounting;
use admission::Admission;
pub(super) use admission::barred;
pub use event::{Effect, Event, Found, Refusal, Request, Verdict};

use crate::protocol::base::time::Alarm;
use crate::protocol::records::epoch;
use crate::protocol::share::lending;
use crate::protocol::share::lending::Borrower;
use crate::protocol::{
    Config, ConfigStamp, Contact, Digest, GpuTime, Gpus, Instant, Ledger, Member, Month, News, Now,
    PodUid, ReplicaId, Settings, Snapshot, Table,
};

/// How long to leave the store alone after it failed.
const RETRY: Duration = Duration::from_millis(200);
/// How long news that asks nothing of this site may wait. In a large fleet, most news is such.
const NEWS_DELAY: Duration = Duration::from_millis(250);

pub struct Machine {
    member: Member,
    replica: ReplicaId,
    settings: Settings,
    config: Option<Configured>,
    contact: Arc<Contact>,
    table: Table,
    store: Store,
    /// The stored ledger's configuration stamp, and when this replica first saw it.
    stamp_seen: Option<(Option<ConfigStamp>, Instant)>,
    /// When this replica last began an epoch, and the configuration that it last stamped, and when.
    began_epoch: Option<Instant>,
    stamped: Option<(Digest, Instant)>,
    admission: Admission,
    accounting: Accounting,
    borrower: Borrower,
    effects: Vec<Effect>,
    wake_at: Option<Instant>,
    /// Whether an event has come that should not wait for `wake_at`.
    stirred: bool,
    /// Whether the last plan left the site with nothing to ask, and nothing asked of it.
    at_ease: bool,
    /// Since when a change has been waiting to ride on another's write.
    lingering_since: Option<Instant>,
}

struct Configured {
    config: Config,
    digest: Digest,
    /// It is no older than a consistent read begun at this time.
    as_of: Instant,
}

#[derive(Default)]
struct Store {
    /// The ledger as last read, written or watched.
    ledger: Option<Arc<Ledger>>,
    /// Whether that ledger may be carried on. If not, the next write begins an epoch.
    sound: bool,
    /// Whether nothing says that the store has changed since.
    fresh: bool,
    retry_at: Instant,
    pending: Option<Pending>,
}

#[expect(clippy::large_enum_variant, reason = "a machine has only one")]
enum Pending {
    /// With all that had been heard when the read began.
    Read(Table),
    Write(Arc<Ledger>),
}

impl Machine {
    pub fn new(member: Member, replica: ReplicaId, settings: Settings) -> Self {
        Self {
            member,
            replica,
            settings,
            config: None,
            contact: Arc::default(),
            table: Table::default(),
            store: Store::default(),
            stamp_seen: None,
            began_epoch: None,
            stamped: None,
            admission: Admission::default(),
            accounting: Accounting::default(),
            borrower: Borrower::default(),
            effects: Vec::new(),
            wake_at: None,
            stirred: true,
            at_ease: false,
            lingering_since: None,
        }
    }

    pub fn handle(&mut self, event: Event, now: Now) {
        self.accounting.with_meter(|meter| meter.keep_time(now));
        self.stirred |= !matches!(event, Event::Heard(_));
        match event {
            Event::Configured { config, as_of } => {
                self.config = Some(Configured {
                    digest: config.digest(),
                    config,
                    as_of,
                });
            }
            Event::Contact(contact) => self.contact = contact,
            Event::Heard(news) => self.hear(&news, now),
            Event::Recalled(news) => self.publish(&news),
            Event::Admit(request) => self.admission.enqueue(request, &mut self.effects),
            Event::Line(line) => self.admission.line = Some(line),
            Event::Release { party, ticket } => {
                self.admission.release(party, ticket, &mut self.effects)
            }
            Event::Withdraw(ticket) => self
                .admission
                .withdraw(ticket, now.mono + self.settings.reservation_ttl),
            Event::Leading(leading) => {
                self.accounting.set_leading(leading);
                if !leading {
                    self.admission.line = None;
                }
            }
            Event::Handover(handover) => self.accounting.handover = handover,
            Event::Census(census) => {
                let counted = self.store.ledger.as_ref().and_then(|ledger| ledger.counted);
                self.accounting
                    .take_census(&census, counted, &self.settings, now);
            }
            Event::Pod(pod) => self
                .accounting
                .with_meter(|meter| meter.observe(&pod, now.second())),
            Event::PodDeleted(uid) => self
                .accounting
                .with_meter(|meter| meter.observe_deletion(&uid, now.second())),
            Event::WatchLost => self
                .accounting
                .with_meter(|meter| meter.lose_watch(now.second())),
            Event::Checkpoint => self.accounting.hasten_checkpoint(),
            Event::LookedUp {
                uid,
                ticket,
                exists,
            } => self.accounting.looked_up(&uid, ticket, exists, now),
            Event::Touched => self.store.fresh = false,
            Event::Watched(ledger) => self.watched(ledger, now),
            Event::Loaded(found) => self.loaded(found, now),
            Event::Stored => self.stored(now),
            Event::Conflict => self.distrust(now.mono),
            Event::Ungated(pods) => {
                self.store.pending = None;
                self.admission.allow_ungated(&pods, &mut self.effects);
            }
            Event::Failed => self.distrust(now.mono + RETRY),
        }
    }

    /// What to do now. At most one `Read` or `Write` is under way at a time.
    pub fn poll(&mut self, now: Now) -> Vec<Effect> {
        if !std::mem::take(&mut self.stirred) && self.wake_at.is_none_or(|at| at > now.mono) {
            return Vec::new();
        }
        self.accounting.with_meter(|meter| meter.keep_time(now));
        let mut alarm = Alarm::new(now);
        if self.store.pending.is_none() && alarm.reached(self.store.retry_at) {
            let store = &self.store;
            let doubtful = store.sound
                && store
                    .ledger
                    .as_ref()
                    .is_some_and(|ledger| epoch::is_outdated(ledger, &self.table));
            if !store.fresh || doubtful {
                self.store.fresh = true;
                self.store.pending = Some(Pending::Read(self.table.clone()));
                self.effects.push(Effect::Read);
            } else if let Some(next) = self.plan(&mut alarm) {
                let next = Arc::new(next);
                self.store.pending = Some(Pending::Write(next.clone()));
                self.effects.push(Effect::Write {
                    ledger: next,
                    gated: self.admission.take_gated(),
                });
            }
        }
        self.wake_at = alarm.next;
        self.take_effects()
    }

    /// What the events so far have led to, for a caller who would not have it wait for the next plan.
    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    /// When to poll again if no event comes first.
    pub fn wake_at(&self) -> Option<Instant> {
        self.wake_at
    }

    /// Whether the ledger has been read, so that a verdict or a snapshot means something.
    pub fn is_loaded(&self) -> bool {
        self.stamp_seen.is_some() && self.config.is_some()
    }

    /// Whether this replica is the accountant, and sees the quota's pods change.
    pub fn is_counting(&self) -> bool {
        self.config
            .as_ref()
            .is_some_and(|configured| self.accounting.is_counting(configured.config.scope()))
    }

    /// The free share in the stored ledger.
    pub fn free(&self) -> Gpus {
        self.store
            .ledger
            .as_ref()
            .map(|ledger| ledger.row.free())
            .unwrap_or_default()
    }

    pub fn has_reserved_for(&self, uid: &PodUid) -> bool {
        self.store
            .ledger
            .as_ref()
            .is_some_and(|ledger| ledger.reservations.contains_key(uid))
    }

    /// This month's GPU time over all sites, and the budget for it, if there is one.
    pub fn budget(&self, now: Now) -> Option<(GpuTime, GpuTime)> {
        let budget = self.config.as_ref()?.config.quota.as_ref()?.budget?;
        Some((self.table.time_in(Month::of(now.second())), budget))
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            member: self.member.clone(),
            config: self
                .config
                .as_ref()
                .map(|configured| configured.config.clone())
                .unwrap_or_default(),
            contact: self.contact.clone(),
            table: self.table.clone(),
            ledger: self.store.ledger.clone().filter(|_| self.store.sound),
        }
    }

    fn hear(&mut self, news: &News, now: Now) {
        let changed = self.table.merge(news);
        let can_wait = |ledger: &Arc<Ledger>| {
            let (own, roster) = (
                &ledger.row,
                ledger.charter.as_ref().map(|charter| &charter.roster),
            );
            changed.rows.iter().all(|row| {
                let is_settled = own.taken.get(&row.key) >= row.given.get(&own.key)
                    && own.given.get(&row.key) >= row.taken.get(&own.key);
                let is_enrolled = roster.is_some_and(|roster| roster.is_enrolled(&row.key));
                row.key.member != self.member
                    && is_settled
                    && is_enrolled
                    && !lending::calls_on(own, row)
            })
        };
        if changed.is_empty() {
            return;
        }
        if self.at_ease
            && changed.charter.is_none()
            && self.store.ledger.as_ref().is_some_and(can_wait)
        {
            let due = now.mono + NEWS_DELAY;
            self.wake_at = Some(self.wake_at.map_or(due, |at| at.min(due)));
        } else {
            self.stirred = true;
        }
    }

    fn loaded(&mut self, found: Found, now: Now) {
        let Some(Pending::Read(heard)) = self.store.pending.take() else {
            return;
        };
        match found {
            Found::Nothing => self.adopt(None, false, now),
            Found::Copy(ledger) => self.adopt(Some(ledger), false, now),
            Found::Ledger(ledger) => {
                let sound =
                    ledger.row.key.member == self.member && !epoch::is_outdated(&ledger, &heard);
                self.adopt(Some(ledger), sound, now);
            }
        }
    }

    /// A watch lags, so it cannot prove that a ledger has lost something. Any doubt takes a read.
    fn watched(&mut self, ledger: Arc<Ledger>, now: Now) {
        let carries_on = self.store.sound
            && self
                .store
                .ledger
                .as_ref()
                .is_some_and(|old| old.row.key == ledger.row.key);
        self.store.fresh = carries_on && !epoch::is_outdated(&ledger, &self.table);
        if self.store.fresh {
            self.adopt(Some(ledger), true, now);
        }
    }

    fn stored(&mut self, now: Now) {
        let Some(Pending::Write(ledger)) = self.store.pending.take() else {
            return;
        };
        if !self.store.sound {
            self.began_epoch = Some(now.mono);
        } else if self
            .store
            .ledger
            .as_ref()
            .is_some_and(|before| before.config != ledger.config)
        {
            self.stamped = ledger.config.map(|stamp| (stamp.digest, now.mono));
        }
        self.accounting.stored();
        self.adopt(Some(ledger), true, now);
    }

    fn adopt(&mut self, ledger: Option<Arc<Ledger>>, sound: bool, now: Now) {
        let trusted = ledger.as_deref().filter(|_| sound);
        let stamp = trusted.and_then(|ledger| ledger.config);
        let same_row = self.store.ledger.as_ref().map(|old| &old.row.key)
            == ledger.as_ref().map(|new| &new.row.key);
        if !same_row || self.stamp_seen.is_none_or(|(seen, _)| seen != stamp) {
            self.stamp_seen = Some((stamp, now.mono));
        }
        self.accounting
            .follow(trusted, self.replica, &self.settings, now);
        if let Some(ledger) = trusted {
            self.admission.allow_reserved(ledger, &mut self.effects);
        }
        // Even a ledger that cannot be carried on was true once, and its bill should live on.
        if let Some(ledger) = &ledger {
            self.publish(&News {
                rows: vec![Arc::new(ledger.row.clone())],
                charter: ledger.charter.clone(),
            });
        }
        self.store.ledger = ledger;
        self.store.sound = sound;
    }

    fn publish(&mut self, news: &News) {
        let changed = self.table.merge(news);
        if !changed.is_empty() {
            self.effects.push(Effect::Publish(changed));
        }
    }

    /// A write that failed may have landed, or may yet. Nothing is planned until the store is seen again.
    fn distrust(&mut self, retry_at: Instant) {
        self.store.pending = None;
        self.store.fresh = false;
        self.store.retry_at = retry_at;
    }
}
