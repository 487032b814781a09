//! One quota's line, while a round puts it together.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::detours::Standing;
use super::idle::IdleClock;
use super::parties::{Charge, Waiting, Why};
use super::pinned::Pinned;
use crate::protocol::teams::TeamId;
use crate::protocol::{Backlog, Gpus, Line, Party, Rank, Turn};

/// Of one team's parties, however many teams there are.
const LEAST_SHOWN: usize = 4;

#[derive(Default)]
pub(super) struct QuotaLine {
    pub turn: Turn,
    pub idle_clock: IdleClock,
    pub has_given_way: bool,
    /// A quota with no teams has one lane.
    lanes: BTreeMap<TeamId, Lane>,
    line: Line,
    /// How many parties the machine is shown of each lane.
    shown: usize,
}

/// One team's parties so far.
#[derive(Default)]
struct Lane {
    /// The first, in their order.
    parties: Vec<Party>,
    hides_more: bool,
    /// The pods of all, and what they ask for.
    pods_ahead: u32,
    gpus_ahead: Gpus,
    /// Whether one of them is short.
    is_jammed: bool,
}

impl QuotaLine {
    pub fn add_to_backlog(&mut self, party: &Waiting, charge: &Charge) {
        self.lanes.entry(charge.team()).or_default();
        let Some(first) = party.pods.first() else {
            return;
        };
        let add_to = |backlog: &mut Backlog| {
            let created = first.created.saturating_mul(1000);
            if backlog.pods == 0 || created < backlog.since_millis {
                backlog.since_millis = created;
            }
            backlog.pods = backlog.pods.saturating_add(party.pods.len() as u32);
            backlog.gpus += charge.gpus;
        };
        add_to(&mut self.line.backlog);
        if let Some(place) = charge.place {
            add_to(self.line.backlogs.entry(place.team).or_default());
        }
    }

    /// Call once all are in the backlog.
    pub fn open(&mut self, shown: usize, pinned: Gpus) {
        self.shown = LEAST_SHOWN.max(shown / self.lanes.len().max(1));
        self.line.pinned = pinned;
    }

    pub fn standing(&self, party: &Waiting, charge: &Charge) -> Standing {
        if self.turn.ready.contains(&party.id) {
            Standing::Ready
        } else if self.lane(charge).is_jammed || self.turn.first_short.contains(&party.id) {
            Standing::Short
        } else {
            Standing::Open
        }
    }

    pub fn is_near_head(&self, charge: &Charge) -> bool {
        self.lane(charge).parties.len() < self.shown
    }

    /// Why it would be in this line, were it put there now.
    pub fn why_in_line(&self, charge: &Charge) -> Why {
        let lane = self.lane(charge);
        Why::InLine {
            quota: charge.quota.clone(),
            gpus: charge.gpus,
            pods_ahead: lane.pods_ahead,
            gpus_ahead: lane.gpus_ahead,
        }
    }

    pub fn why_aside(&mut self, party: &Waiting, charge: &Charge, pins: &Pinned) -> Option<Why> {
        let (quota, gpus, largest) = (|| charge.quota.clone(), charge.gpus, self.turn.largest);
        if gpus > largest {
            return Some(Why::CannotFit {
                quota: quota(),
                gpus,
                largest,
            });
        }
        // What fits now waits for nobody's end. And a party's own reservation is no longer idle.
        if gpus <= self.turn.idle || self.turn.ready.contains(&party.id) {
            return None;
        }
        if self.turn.reclaimable.contains(&party.id) {
            return None;
        }
        let pinned = self.line.pinned + self.turn.pinned_elsewhere + charge.beside;
        let why = if gpus + pinned > largest {
            Why::Pinned {
                quota: quota(),
                gpus,
                pinned,
                by_predecessors: pins.has_predecessors(party),
            }
        } else if self.idle_clock.gives_way() {
            self.has_given_way = true;
            Why::GivesWay {
                quota: quota(),
                gpus,
            }
        } else {
            return None;
        };
        self.set_aside(party, charge);
        Some(why)
    }

    /// Shows the machine a party that does not bid, so that it says whether an eviction could help it.
    /// One that it could help, and that waits in another quota, hides none behind it.
    pub fn set_aside(&mut self, party: &Waiting, charge: &Charge) {
        let aside = self.line.aside.iter();
        let mut of_team = aside.filter(|it| it.tag.team == charge.team());
        if charge.place.is_some_and(|place| place.preempts)
            && of_team.clone().count() < self.shown
            && of_team.all(|it| self.turn.reclaimable.contains(&it.id))
        {
            self.line.aside.push(party.party(charge));
        }
    }

    /// Parties come in the order of their priority in any quota, which need not be this one's.
    pub fn add(&mut self, party: &Waiting, charge: &Charge, may_evict: bool) {
        let is_short = self.standing(party, charge) == Standing::Short;
        let lane = self.lanes.entry(charge.team()).or_default();
        lane.pods_ahead = lane.pods_ahead.saturating_add(party.pods.len() as u32);
        lane.gpus_ahead += charge.gpus;
        lane.is_jammed |= is_short;

        let own = order(party.priority(charge), party.rank);
        let is_before = |other: &Party| order(other.tag.priority, other.rank) <= own;
        let place = lane.parties.partition_point(is_before);
        // One that is owed share would lose that if the machine lost sight of it.
        let is_reclaimable = self.turn.reclaimable.contains(&party.id);
        if place >= self.shown && !is_reclaimable {
            lane.hides_more = true;
            return;
        }
        let mut shown = party.party(charge);
        shown.tag.may_evict = may_evict && charge.place.is_some();
        lane.parties.insert(place, shown);
        let is_spare = |last: &mut Party| !self.turn.reclaimable.contains(&last.id);
        if lane.parties.len() > self.shown && lane.parties.pop_if(is_spare).is_some() {
            lane.hides_more = true;
        }
    }

    pub fn close(mut self) -> Line {
        for mut lane in self.lanes.into_values() {
            if let Some(last) = lane.parties.last_mut() {
                last.tag.hides_more = lane.hides_more;
            }
            self.line.parties.append(&mut lane.parties);
        }
        self.line
    }

    fn lane(&self, charge: &Charge) -> &Lane {
        &self.lanes[&charge.team()]
    }
}

pub(super) fn order(priority: i32, rank: Rank) -> (Reverse<i32>, Rank) {
    (Reverse(priority), rank)
}
