//! Turns the pods that one accountant sees into starts, ends and GPU time.
//!
//! The meter holds totals for its whole term, and the row is raised to them. So a write that is
//! lost, repeated or of unknown fate needs no undoing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::protocol::base::time::Alarm;
use crate::protocol::{Digest, GpuTime, Gpus, Instant, Month, Now, PnCounter, PodUid, Row, Second};

/// How far back a pod that turns up in mid-term is billed. It covers a stalled watch.
const LATE_SIGHTING: i64 = 60;
/// A wall clock that moves this far against the monotonic one has been set.
const CLOCK_STEP: i64 = 2;
/// How far a checkpoint may be from where it should be, for a slow write or for clocks that differ a little.
const CHECKPOINT_SLACK: i64 = 10;

/// A pod that a quota selects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    pub uid: PodUid,
    /// The share that it holds.
    pub gpus: Gpus,
    /// What it is billed for. A claim holds its worst case, and is billed for what it was given.
    pub billed: Gpus,
    /// When it was bound to a node.
    pub bound: Option<Second>,
    pub life: Life,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    Live,
    /// Deleted. It holds its GPUs until then at most, and no event will mark that moment.
    Until(Second),
    /// Succeeded or failed, at that time if its status tells.
    Finished(Option<Second>),
}

impl Pod {
    /// One that is billed for all that it holds.
    pub fn live(uid: PodUid, gpus: Gpus, bound: Option<Second>) -> Self {
        Self {
            uid,
            gpus,
            billed: gpus,
            bound,
            life: Life::Live,
        }
    }
}

impl Life {
    pub fn is_over(self, now: Second) -> bool {
        match self {
            Self::Live => false,
            Self::Until(end) => end <= now,
            Self::Finished(_) => true,
        }
    }
}

/// Every pod of one quota: a complete, consistent list and all that its watch has shown since.
#[derive(Clone, Debug)]
pub struct Census {
    /// When the list was begun.
    pub began: Instant,
    /// Nothing was listed anew: a quota or a namespace changed, and the pods were sorted again.
    pub regrouped: bool,
    pub scope: Digest,
    pub pods: Vec<Pod>,
}

/// What a new accountant knows besides the ledger.
#[derive(Clone, Copy, Debug, Default)]
pub struct Handover {
    /// The accountant before it was still counting at this time.
    pub counted_until: Option<Second>,
    /// By how many seconds its own clock differs from the API server's.
    pub clock_error: Option<u64>,
}

#[derive(Debug)]
pub(in crate::protocol) struct Meter {
    /// The row's starts and ends when the term began.
    base: PnCounter,
    /// What was being billed then, and what was reserved.
    base_running: Gpus,
    base_reserved: Gpus,
    /// Earlier terms have billed up to here.
    floor: Second,
    /// When the latest census began, and its scope.
    pub census: Option<(Instant, Digest)>,
    watching: bool,
    pods: BTreeMap<PodUid, Entry>,
    /// Pods that were deleted since the last write, whose reservations may still stand.
    departed: BTreeMap<PodUid, Entry>,
    deadlines: BTreeSet<(Second, PodUid)>,
    in_use: Gpus,
    running: Gpus,
    /// Starts that this term saw happen.
    seen_starts: Gpus,
    /// Of the first census: the GPUs in use, and those that still had reservations.
    inherited: Gpus,
    inherited_starts: Gpus,
    bill: BTreeMap<Month, GpuTime>,
    billed_to: Second,
    /// The wall clock less the monotonic one, in milliseconds, when last read.
    clock_offset: Option<i64>,
    /// By how much the wall clock has been set in this term, forward less back.
    stepped: Option<i64>,
}

#[derive(Debug)]
struct Entry {
    gpus: Gpus,
    billed: Gpus,
    live: bool,
    billed_from: Option<Second>,
    deadline: Option<Second>,
    /// It was in the first census, so an earlier term may have counted its start.
    inherited: bool,
}

impl Meter {
    pub fn new(row: &Row) -> Self {
        Self {
            base: row.pods,
            base_running: row.gauges.running,
            base_reserved: row.gauges.reserved,
            floor: row.gauges.as_of,
            census: None,
            watching: false,
            pods: BTreeMap::new(),
            departed: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            in_use: Gpus::ZERO,
            running: Gpus::ZERO,
            seen_starts: Gpus::ZERO,
            inherited: Gpus::ZERO,
            inherited_starts: Gpus::ZERO,
            bill: row
                .time
                .iter()
                .map(|(month, time)| (*month, time))
                .collect(),
            billed_to: row.gauges.as_of,
            clock_offset: None,
            stepped: None,
        }
    }

    /// Moves the meter's own times along with a clock that has been set, so that only time that
    /// really passes is billed.
    pub fn keep_time(&mut self, now: Now) {
        let offset = now
            .unix_millis
            .saturating_sub(i64::try_from(now.mono.0.as_millis()).unwrap_or(i64::MAX));
        let step = self
            .clock_offset
            .replace(offset)
            .map_or(0, |before| offset.saturating_sub(before) / 1000);
        // Until then its times are an earlier term's, by a clock that may have been right.
        let is_own_time = self.census.is_some() && self.billed_to <= now.second() - step + 1;
        if step.abs() >= CLOCK_STEP && is_own_time {
            let starts = self
                .pods
                .values_mut()
                .filter_map(|entry| entry.billed_from.as_mut());
            for time in starts.chain([
                &mut self.billed_to,
                &mut self.floor,
                self.stepped.get_or_insert(0),
            ]) {
                *time = time.saturating_add(step);
            }
        }
    }

    /// Moves the point from which this term bills, before its first census.
    ///
    /// The last checkpoint of an idle quota can be months old. A pod that the first census shows may have
    /// run for all that time outside the quota, and joined it only while no accountant watched. But every
    /// change of what runs is stored at once. So until the last accountant stopped, just what the row shows
    /// was running: that is billed here, and the census bills only the time since.
    pub fn take_over(&mut self, handover: Handover, checkpoint_interval: Duration, now: Second) {
        if let Some(until) = handover
            .counted_until
            .filter(|until| (self.floor..=now).contains(until))
        {
            // One that had pods and wrote no checkpoints was not counting. Release 0.1.0 does not say so.
            let longest_gap = checkpoint_interval.as_secs().cast_signed() + CHECKPOINT_SLACK;
            if !(self.base_running + self.base_reserved).is_positive()
                || until.saturating_sub(self.floor) <= longest_gap
            {
                self.charge(self.base_running, self.floor, until);
                (self.floor, self.billed_to) = (until, until);
            }
        }
        // A checkpoint by a clock that was ahead would stop the bill until that time came.
        let clock_is_right = handover
            .clock_error
            .is_some_and(|error| error <= CHECKPOINT_SLACK.unsigned_abs());
        if clock_is_right && self.floor > now + CHECKPOINT_SLACK {
            (self.floor, self.billed_to) = (now, now);
        }
    }

    /// `counted` is the scope under which the ledger last counted.
    pub fn take_census(&mut self, census: &Census, counted: Option<Digest>, now: Second) {
        self.advance(now);
        let last_watched = self.billed_to;
        // A pod whose cost has changed with its quota ends, and starts again at the new cost.
        let listed: BTreeSet<(&PodUid, Gpus, Gpus)> = census
            .pods
            .iter()
            .map(|pod| (&pod.uid, pod.gpus, pod.billed))
            .collect();
        let is_gone =
            |(uid, entry): &(&PodUid, &Entry)| !listed.contains(&(uid, entry.gpus, entry.billed));
        let vanished: Vec<PodUid> = self
            .pods
            .iter()
            .filter(is_gone)
            .map(|(uid, _)| uid.clone())
            .collect();
        for uid in &vanished {
            self.remove(uid, now);
        }
        // A pod that joins because the quota or its namespace changed owes nothing for its past.
        let last_scope = self.census.map(|(_, scope)| scope).or(counted);
        let regrouped = census.regrouped || last_scope.is_some_and(|scope| scope != census.scope);
        let earliest = if regrouped {
            now
        } else {
            last_watched - LATE_SIGHTING
        };
        let first = self.census.replace((census.began, census.scope)).is_none();
        self.watching = true;
        self.advance(now);
        for pod in &census.pods {
            // Nor is it a new start if it ended before it joined.
            let inherited = first || (regrouped && pod.life.is_over(now));
            self.record(pod, inherited, earliest, last_watched, now);
        }
    }

    pub fn observe(&mut self, pod: &Pod, now: Second) {
        if self.watching {
            self.advance(now);
            if self
                .pods
                .get(&pod.uid)
                .is_some_and(|entry| (entry.gpus, entry.billed) != (pod.gpus, pod.billed))
            {
                self.remove(&pod.uid, now);
            }
            self.record(pod, false, now - LATE_SIGHTING, now, now);
        }
    }

    pub fn observe_deletion(&mut self, uid: &PodUid, now: Second) {
        if self.watching {
            self.remove(uid, now);
        }
    }

    /// Billing stops here, and the next census says which pods ran on.
    pub fn lose_watch(&mut self, now: Second) {
        self.advance(now);
        self.watching = false;
    }

    /// Ends the deleted pods whose grace has passed.
    pub fn expire(&mut self, alarm: &mut Alarm) {
        while let Some((at, uid)) = self.deadlines.first().cloned()
            && alarm.reached_second(at)
        {
            self.deadlines.pop_first();
            self.advance(alarm.now.second());
            self.end(
                &uid,
                if self.stepped > Some(0) {
                    alarm.now.second()
                } else {
                    at
                },
            );
        }
    }

    /// Whether the pod has appeared. The caller holds its reservation, so no earlier term counted it.
    pub fn redeem(&mut self, uid: &PodUid) -> bool {
        let Some(entry) = self
            .pods
            .get_mut(uid)
            .or_else(|| self.departed.get_mut(uid))
        else {
            return false;
        };
        if std::mem::take(&mut entry.inherited) {
            self.inherited_starts += entry.gpus;
        }
        true
    }

    pub fn has_seen(&self, uid: &PodUid) -> bool {
        self.pods.contains_key(uid) || self.departed.contains_key(uid)
    }

    pub fn held_by(&self, uid: &PodUid) -> Option<Gpus> {
        self.pods
            .get(uid)
            .filter(|entry| entry.live)
            .map(|entry| entry.gpus)
    }

    /// The deleted pods that are still remembered. Once a write has accounted for them, `forget` them.
    pub fn departed(&self) -> Vec<PodUid> {
        self.departed.keys().cloned().collect()
    }

    pub fn forget(&mut self, departed: &[PodUid]) {
        for uid in departed {
            self.departed.remove(uid);
        }
    }

    /// Moves `started` and `ended` until their difference is what the pods hold.
    pub fn count(&self, row: &mut Row, now: Second) {
        let unwatched_starts = self
            .inherited_starts
            .max(self.inherited.above(self.base.value()));
        let started =
            (self.base.up + unwatched_starts + self.seen_starts).max(row.pods.down + self.in_use);
        if started > row.pods.up {
            row.gauges.recent.add(started - row.pods.up, now);
            row.pods.up = started;
        }
        row.pods.down = row.pods.up - self.in_use;
        row.gauges.running = self.running;
    }

    pub fn is_watching(&self, scope: Digest) -> bool {
        self.watching && self.census.is_some_and(|(_, counted)| counted == scope)
    }

    pub fn is_billing(&self) -> bool {
        self.watching && self.running.is_positive()
    }

    pub fn checkpoint(&mut self, row: &mut Row, now: Second) {
        self.advance(now);
        row.time
            .extend(self.bill.iter().map(|(month, time)| (*month, *time)));
        row.time.fold();
        // If the clock was set back, the next accountant's may not have been, and would bill that time again.
        row.gauges.as_of = self.billed_to - self.stepped.unwrap_or_default().min(0);
    }

    /// A pod is billed from `earliest` at most, and to `unknown_end` if it finished without saying when.
    fn record(
        &mut self,
        pod: &Pod,
        inherited: bool,
        earliest: Second,
        unknown_end: Second,
        now: Second,
    ) {
        // One that comes back at another cost has been billed until it left.
        let earliest = if self.departed.contains_key(&pod.uid) {
            earliest.max(unknown_end)
        } else {
            earliest
        };
        let entry = self.pods.entry(pod.uid.clone()).or_insert_with(|| {
            self.in_use += pod.gpus;
            if !inherited {
                self.seen_starts += pod.gpus;
            }
            Entry {
                gpus: pod.gpus,
                billed: pod.billed,
                live: true,
                billed_from: None,
                deadline: None,
                inherited,
            }
        });
        if !entry.live {
            return;
        }
        if let (None, Some(bound)) = (entry.billed_from, pod.bound) {
            let from = bound.max(earliest).max(self.floor).min(self.billed_to);
            entry.billed_from = Some(from);
            self.running += pod.billed;
            self.charge(pod.billed, from, self.billed_to);
        }
        // By a clock that has been set forward, every end lies long ago.
        let believable = |at: Second| {
            if self.stepped > Some(0) {
                at.max(unknown_end)
            } else {
                at
            }
        };
        match pod.life {
            Life::Live => {}
            Life::Until(at) if at <= now => self.end(&pod.uid, believable(at)),
            Life::Until(at) => self.set_deadline(&pod.uid, Some(at)),
            Life::Finished(at) => self.end(&pod.uid, at.map_or(unknown_end, believable)),
        }
        if inherited {
            self.inherited += self.held_by(&pod.uid).unwrap_or_default();
        }
    }

    fn remove(&mut self, uid: &PodUid, now: Second) {
        self.advance(now);
        self.end(uid, now);
        self.departed.extend(self.pods.remove_entry(uid));
    }

    fn set_deadline(&mut self, uid: &PodUid, at: Option<Second>) {
        let before = self
            .pods
            .get_mut(uid)
            .and_then(|entry| std::mem::replace(&mut entry.deadline, at));
        if let Some(before) = before {
            self.deadlines.remove(&(before, uid.clone()));
        }
        self.deadlines.extend(at.map(|at| (at, uid.clone())));
    }

    fn end(&mut self, uid: &PodUid, at: Second) {
        self.set_deadline(uid, None);
        let Some(entry) = self.pods.get_mut(uid).filter(|entry| entry.live) else {
            return;
        };
        entry.live = false;
        self.in_use -= entry.gpus;
        if let (Some(from), billed) = (entry.billed_from, entry.billed) {
            self.running -= billed;
            self.charge(Gpus::ZERO - billed, at.max(from), self.billed_to);
        }
    }

    /// Never goes back, so a clock that does bills nothing twice.
    fn advance(&mut self, now: Second) {
        if self.watching && now > self.billed_to {
            self.charge(self.running, self.billed_to, now);
            self.billed_to = now;
        }
    }

    fn charge(&mut self, gpus: Gpus, from: Second, to: Second) {
        if gpus != Gpus::ZERO {
            for (month, seconds) in Month::split(from, to) {
                *self.bill.entry(month).or_default() += gpus.during(seconds);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{Epoch, Member, RowKey};

    const DAY: Second = 86_400;

    /// What a new accountant has billed at 1010, whose first census at 1000 shows a 1-GPU pod that was bound at 100.
    fn billed(as_of: Second, running: i64, reserved: i64, handover: Handover) -> i64 {
        let mut row = Row::new(RowKey {
            member: Member {
                site: "a".into(),
                cluster: "b".into(),
            },
            epoch: Epoch(1),
        });
        (row.gauges.as_of, row.gauges.running, row.gauges.reserved) =
            (as_of, Gpus::whole(running), Gpus::whole(reserved));
        let pods = vec![Pod::live("pod".into(), Gpus::whole(1), Some(100))];
        let mut meter = Meter::new(&row);
        meter.take_over(handover, Duration::from_secs(30), 1000);
        meter.take_census(
            &Census {
                began: Instant::default(),
                regrouped: false,
                scope: Digest(0),
                pods,
            },
            None,
            1000,
        );
        meter.checkpoint(&mut row, 1010);
        row.time.total().units()
    }

    #[test]
    fn a_new_accountant_bills_the_row_until_the_last_one_stopped_and_the_pods_from_then_on() {
        let stopped = Handover {
            counted_until: Some(990),
            clock_error: Some(0),
        };
        assert_eq!(
            [billed(0, 0, 0, stopped), billed(970, 3, 0, stopped)],
            [20, 3 * 20 + 20]
        );
    }

    #[test]
    fn one_that_had_pods_and_made_no_checkpoint_is_not_believed_to_have_counted() {
        let claimed = Handover {
            counted_until: Some(990),
            clock_error: Some(0),
        };
        assert_eq!(
            [billed(0, 0, 1, claimed), billed(500, 1, 0, claimed)],
            [910, 510]
        );
    }

    #[test]
    fn a_checkpoint_that_lies_ahead_is_overruled_only_by_a_clock_that_is_right() {
        let with = |clock_error| {
            billed(
                1000 + DAY,
                1,
                0,
                Handover {
                    counted_until: Some(1000 + DAY),
                    clock_error,
                },
            )
        };
        assert_eq!([with(Some(1)), with(Some(86_400)), with(None)], [10, 0, 0]);
    }
}
