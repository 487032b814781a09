//! The accountant's part of a write: counting pods, and ending reservations.
//!
//! The Lease only suggests who counts. The ledger decides: a replica writes its own fence, then
//! lists pods, and counts only into a ledger that still has that fence and that epoch.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Effect;
use crate::protocol::base::time::Alarm;
use crate::protocol::counting::meter::Meter;
use crate::protocol::{
    Census, Digest, Epoch, Fence, Gpus, Handover, Instant, Ledger, Now, PodName, PodUid, ReplicaId,
    Settings, Ticket,
};

/// How long to wait for a look-up before asking again.
const LOOK_AGAIN: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Accounting {
    leading: bool,
    pub handover: Handover,
    term: Option<Term>,
}

struct Term {
    id: (Epoch, Fence),
    /// When the fence was known to be stored. A list begun earlier may lack a pod that the
    /// accountant before had already counted.
    began: Instant,
    meter: Meter,
    expiries: BTreeMap<PodUid, Expiry>,
    /// A pod exists that the watch has not shown: a list begun after this must settle it.
    missed_pod_at: Option<Instant>,
    checkpoint_at: Instant,
    /// Deleted pods that the write under way accounts for.
    settling: Vec<PodUid>,
}

struct Expiry {
    ticket: Ticket,
    /// When the reservation time has passed, on this replica's own clock.
    due: Instant,
    look_at: Instant,
    absent: bool,
}

impl Accounting {
    pub fn set_leading(&mut self, leading: bool) {
        self.leading = leading;
        if !leading {
            (self.term, self.handover) = (None, Handover::default());
        }
    }

    pub fn is_counting(&self, scope: Digest) -> bool {
        self.term
            .as_ref()
            .is_some_and(|term| term.meter.is_watching(scope))
    }

    pub fn is_leading(&self) -> bool {
        self.leading
    }

    pub fn is_accountant(&self) -> bool {
        self.term.is_some()
    }

    /// Whether it is the accountant, and knows every pod that earlier ones counted.
    pub fn has_listed(&self) -> bool {
        self.term
            .as_ref()
            .is_some_and(|term| term.meter.census.is_some())
    }

    pub fn has_seen(&self, uid: &PodUid) -> bool {
        self.term
            .as_ref()
            .is_some_and(|term| term.meter.has_seen(uid))
    }

    pub fn with_meter(&mut self, act: impl FnOnce(&mut Meter)) {
        if let Some(term) = &mut self.term {
            act(&mut term.meter);
        }
    }

    pub fn take_census(
        &mut self,
        census: &Census,
        counted: Option<Digest>,
        settings: &Settings,
        now: Now,
    ) {
        if let Some(term) = self.term.as_mut().filter(|term| census.began > term.began) {
            if term.meter.census.is_none() {
                term.meter
                    .take_over(self.handover, settings.checkpoint_interval, now.second());
            }
            term.meter.take_census(census, counted, now.second());
        }
    }

    pub fn looked_up(&mut self, uid: &PodUid, ticket: Ticket, exists: bool, now: Now) {
        let Some(term) = &mut self.term else { return };
        let Some(expiry) = term.expiries.get_mut(uid) else {
            return;
        };
        if expiry.ticket == ticket && expiry.due <= now.mono {
            expiry.absent = !exists;
            if exists {
                term.missed_pod_at.get_or_insert(now.mono);
            }
        }
    }

    pub fn hasten_checkpoint(&mut self) {
        if let Some(term) = &mut self.term {
            term.checkpoint_at = Instant::default();
        }
    }

    pub fn stored(&mut self) {
        if let Some(term) = &mut self.term {
            term.meter.forget(&std::mem::take(&mut term.settling));
        }
    }

    /// Keeps, begins or ends this replica's term, by what the stored ledger says.
    pub fn follow(
        &mut self,
        stored: Option<&Ledger>,
        replica: ReplicaId,
        settings: &Settings,
        now: Now,
    ) {
        let id = stored.and_then(|ledger| Some((ledger.row.key.epoch, ledger.accountant?)));
        if self.term.as_ref().map(|term| term.id) != id {
            self.term = None;
        }
        let (Some(ledger), Some(id)) = (stored, id) else {
            return;
        };
        if self.term.is_none() && self.leading && id.1.replica == replica {
            self.term = Some(Term {
                id,
                began: now.mono,
                meter: Meter::new(&ledger.row),
                expiries: BTreeMap::new(),
                missed_pod_at: None,
                checkpoint_at: now.mono,
                settling: Vec::new(),
            });
        }
        let Some(term) = &mut self.term else { return };
        term.expiries.retain(|uid, expiry| {
            ledger
                .reservations
                .get(uid)
                .is_some_and(|held| held.ticket == expiry.ticket)
        });
        let due = now.mono + settings.reservation_ttl;
        for (uid, reservation) in &ledger.reservations {
            let expiry = Expiry {
                ticket: reservation.ticket,
                due,
                look_at: due,
                absent: false,
            };
            term.expiries.entry(uid.clone()).or_insert(expiry);
        }
    }

    /// Takes the fence if the Lease says so, and counts if this replica has it.
    pub fn count(
        &mut self,
        ledger: &mut Ledger,
        replica: ReplicaId,
        scope: Digest,
        settings: &Settings,
        alarm: &mut Alarm,
        effects: &mut Vec<Effect>,
    ) {
        let Some(term) = &mut self.term else {
            if self.leading {
                let term = ledger
                    .accountant
                    .map_or(0, |fence| fence.term)
                    .saturating_add(1);
                ledger.accountant = Some(Fence { term, replica });
            }
            return;
        };
        let waited_at = term.began + settings.reservation_ttl;
        let must_wait = !ledger.row.gauges.waited && alarm.reached(waited_at);
        let after = term
            .missed_pod_at
            .max(must_wait.then_some(waited_at))
            .unwrap_or(term.began);
        if term.meter.census.is_some_and(|(began, _)| began > after) {
            term.missed_pod_at = None;
        } else {
            effects.push(Effect::ListPods { after });
        }
        let Some((listed_at, _)) = term.meter.census.filter(|(_, counted)| *counted == scope)
        else {
            return;
        };

        term.meter.expire(alarm);
        term.end_reservations(ledger, listed_at, alarm, effects);
        term.meter.count(&mut ledger.row, alarm.now.second());
        term.settling = term.meter.departed();
        ledger.counted = Some(scope);
        ledger.row.gauges.waited |= listed_at > waited_at;
    }

    /// GPU time rides on a write that is due anyway, and otherwise waits for its interval.
    pub fn checkpoint(
        &mut self,
        ledger: &mut Ledger,
        stored: Option<&Ledger>,
        settings: &Settings,
        alarm: &mut Alarm,
    ) {
        let Some(term) = self
            .term
            .as_mut()
            .filter(|term| term.meter.census.is_some())
        else {
            return;
        };
        if stored != Some(ledger) || (term.meter.is_billing() && alarm.reached(term.checkpoint_at))
        {
            term.meter.checkpoint(&mut ledger.row, alarm.now.second());
            term.checkpoint_at = alarm.now.mono + settings.checkpoint_interval;
            alarm.reached(term.checkpoint_at);
        }
    }
}

impl Term {
    /// A reservation ends when its pod is counted, or when its time has passed and a consistent
    /// read begun after that lacks the pod.
    fn end_reservations(
        &mut self,
        ledger: &mut Ledger,
        listed_at: Instant,
        alarm: &mut Alarm,
        effects: &mut Vec<Effect>,
    ) {
        let mut appeared = BTreeMap::<PodName, (PodUid, Gpus)>::new();
        ledger.reservations.retain(|uid, reservation| {
            if self.meter.redeem(uid) {
                appeared.extend(
                    self.meter
                        .held_by(uid)
                        .map(|gpus| (reservation.name.clone(), (uid.clone(), gpus))),
                );
                return false;
            }
            let Some(expiry) = self.expiries.get_mut(uid) else {
                return true;
            };
            if expiry.absent || listed_at > expiry.due {
                return false;
            }
            if alarm.reached(expiry.look_at) {
                expiry.look_at = alarm.now.mono + LOOK_AGAIN;
                alarm.reached(expiry.look_at);
                effects.push(Effect::LookUp {
                    uid: uid.clone(),
                    ticket: expiry.ticket,
                    name: reservation.name.clone(),
                });
            }
            true
        });
        for reservation in ledger.reservations.values_mut() {
            let still_behind = reservation
                .behind
                .take()
                .filter(|(uid, _)| self.meter.held_by(uid).is_some());
            reservation.behind = appeared.get(&reservation.name).cloned().or(still_behind);
        }
    }
}
