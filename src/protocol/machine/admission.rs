//! The pods that wait at this replica: for a verdict, or at the accountant behind a gate.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::round::{Round, Rules};
use super::{Effect, Refusal, Request};
use crate::protocol::base::time::Alarm;
use crate::protocol::share::contest::Contest;
use crate::protocol::share::pool::Pool;
use crate::protocol::{
    Bid, Entrant, Gpus, Instant, Ledger, Line, Party, PodUid, ReplicaId, Ticket, Turn, bounds,
};

#[derive(Default)]
pub(super) struct Admission {
    /// By rank.
    requests: Vec<Request>,
    /// Absent until a new accountant has listed its pods. The stored queue stands meanwhile, and so
    /// share stays kept for it.
    sent_line: Option<Arc<Line>>,
    /// The same without the pods that have been counted since, as of the latest plan.
    pub line: Option<Arc<Line>>,
    /// Parties of the line for which reservations have been asked.
    releases: BTreeMap<PodUid, Ticket>,
    turn: Turn,
    /// The pods whose gates' removals the latest plan is the first to reserve for.
    gated: Vec<Entrant>,
    /// Calls whose reservation, if it ever lands, is to be dropped; and until when it might.
    withdrawn: BTreeMap<Ticket, Instant>,
    siblings: BTreeMap<ReplicaId, SiblingBids>,
}

/// A sibling's bids as last seen, and since when they have stood unchanged.
struct SiblingBids {
    bids: Vec<Bid>,
    since: Instant,
}

impl Admission {
    pub fn enqueue(&mut self, request: Request, effects: &mut Vec<Effect>) {
        if self.requests.len() >= bounds::REQUESTS {
            effects.push(Effect::Answer(request.ticket, Err(Refusal::Busy)));
        } else {
            let place = self
                .requests
                .partition_point(|other| other.rank <= request.rank);
            self.requests.insert(place, request);
        }
    }

    pub fn release(&mut self, party: PodUid, ticket: Ticket, effects: &mut Vec<Effect>) {
        if let Some(earlier) = self.releases.insert(party, ticket) {
            effects.push(Effect::Answer(earlier, Err(Refusal::Busy)));
        }
    }

    pub fn set_line(&mut self, line: Option<Arc<Line>>) {
        self.sent_line = line.clone();
        self.line = line;
    }

    pub fn keep_vacated(&mut self, member: PodUid, gpus: Gpus) {
        if let Some(line) = &mut self.sent_line {
            Arc::make_mut(line).keep_first(member, gpus);
        }
    }

    pub fn withdraw(&mut self, ticket: Ticket, until: Instant) {
        self.requests.retain(|request| request.ticket != ticket);
        self.releases.retain(|_, asked| *asked != ticket);
        self.withdrawn.insert(ticket, until);
        // Dropping one only leaves its reservation to expire.
        if self.withdrawn.len() > bounds::RESERVATIONS {
            self.withdrawn.pop_first();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
            && self
                .line
                .as_ref()
                .is_none_or(|line| line.backlog.pods == 0 && line.parties.is_empty())
    }

    /// Allows the requests and releases whose reservations are in `stored`.
    pub fn allow_reserved(&mut self, stored: &Ledger, effects: &mut Vec<Effect>) {
        let holds = |uid: &PodUid, ticket: Ticket| {
            stored
                .reservations
                .get(uid)
                .is_some_and(|held| held.ticket == ticket)
        };
        for request in self
            .requests
            .extract_if(.., |request| holds(&request.pod.uid, request.ticket))
        {
            effects.push(Effect::Answer(request.ticket, Ok(())));
        }
        let is_reserved = |ticket| stored.reservations.values().any(|it| it.ticket == ticket);
        for (_, ticket) in self
            .releases
            .extract_if(.., |_, ticket| is_reserved(*ticket))
        {
            effects.push(Effect::Answer(ticket, Ok(())));
        }
    }

    pub fn take_gated(&mut self) -> Vec<Entrant> {
        std::mem::take(&mut self.gated)
    }

    /// Removing a gate that is gone, or whose pod is, changes nothing and takes no share.
    pub fn allow_ungated(&mut self, ungated: &[PodUid], effects: &mut Vec<Effect>) {
        for request in self
            .requests
            .extract_if(.., |request| ungated.contains(&request.pod.uid))
        {
            effects.push(Effect::Answer(request.ticket, Ok(())));
        }
    }

    /// The line can lag behind the count, and a pod that was counted must get no reservation. Nor
    /// must it have a bid, for which share would be moved and pods evicted once more.
    pub fn catch_up_with_count(
        &mut self,
        is_counted: impl Fn(&PodUid) -> bool,
        effects: &mut Vec<Effect>,
    ) {
        let Some(mut line) = self.sent_line.clone() else {
            return;
        };
        let outdated = self.releases.extract_if(.., |id, _| {
            let party = line.parties.iter().find(|party| party.id == *id);
            party.is_some_and(|party| party.pods.iter().any(|pod| is_counted(&pod.uid)))
        });
        for (_, ticket) in outdated {
            effects.push(Effect::Answer(ticket, Err(Refusal::Behind)));
        }
        let mut pods = line.parties.iter().flat_map(|party| &party.pods);
        if pods.any(|pod| is_counted(&pod.uid)) {
            Arc::make_mut(&mut line).parties.retain_mut(|party| {
                party.pods.retain(|pod| !is_counted(&pod.uid));
                party.gpus().is_positive()
            });
        }
        self.line = Some(line);
    }

    /// Drops withdrawn reservations, this replica's own bids, and those of siblings that have died.
    /// No request waits longer than the borrow timeout, so bids that stand for twice that are dead.
    pub fn tidy(
        &mut self,
        ledger: &mut Ledger,
        replica: ReplicaId,
        borrow_timeout: Duration,
        alarm: &mut Alarm,
    ) {
        let now = alarm.now.mono;
        ledger
            .reservations
            .retain(|_, held| held.renewed || !self.withdrawn.contains_key(&held.ticket));
        self.withdrawn.retain(|_, until| *until > now);

        ledger.bids.remove(&replica);
        self.siblings
            .retain(|sibling, seen| ledger.bids.get(sibling) == Some(&seen.bids));
        ledger.bids.retain(|sibling, bids| {
            let first_sight = || SiblingBids {
                bids: bids.clone(),
                since: now,
            };
            let seen = self.siblings.entry(*sibling).or_insert_with(first_sight);
            !alarm.has_passed_or_wake(seen.since + borrow_timeout * 2)
        });
    }

    /// For a site that cannot hold share. If it is about to, requests wait for that.
    pub fn refuse_all(&mut self, is_imminent: bool, alarm: &mut Alarm, effects: &mut Vec<Effect>) {
        let gives_up =
            |request: &mut Request| !is_imminent || alarm.has_passed_or_wake(request.deadline);
        for request in self.requests.extract_if(.., gives_up) {
            effects.push(Effect::Answer(request.ticket, Err(Refusal::NotEnrolled)));
        }
        self.announce(Turn::default(), effects);
    }

    /// Reserves for those that may go, refuses the requests that never will, and records the rest
    /// as bids. Returns all bids of the site that still wait, by rank, and the turn to announce.
    pub fn hold_round(
        &mut self,
        ledger: &mut Ledger,
        pool: &Pool<'_>,
        rules: &Rules,
        alarm: &mut Alarm,
        effects: &mut Vec<Effect>,
    ) -> (Vec<Bid>, Turn) {
        let parties: &[Party] = self.line.as_ref().map_or(&[], |line| &line.parties);
        let round = Round::new(ledger, rules, &self.requests, parties, &self.releases);
        let decisions = round.hold(pool, alarm);
        self.gated = decisions.gated;
        self.requests
            .retain(|request| !decisions.refusals.contains_key(&request.ticket));
        for (ticket, refusal) in decisions.refusals {
            effects.push(Effect::Answer(ticket, Err(refusal)));
        }
        let mut turn = Turn {
            largest: rules.largest,
            ..Turn::default()
        };
        if self.line.as_ref().is_some_and(|it| it.backlog.pods > 0) {
            let has_share = |id: &_| decisions.ready.contains(id) || decisions.winning.contains(id);
            let mut teams = BTreeSet::new();
            for party in parties {
                if !has_share(&party.id) && teams.insert(party.tag.team) {
                    turn.first_short.push(party.id.clone());
                }
            }
            turn.idle = Contest::idle(pool);
            turn.pinned_elsewhere = pool.pinned_elsewhere();
        }
        turn.ready = decisions.ready;
        (decisions.waiting, turn)
    }

    /// A release of a party whose turn has passed is refused, and the party waits on.
    pub fn announce(&mut self, turn: Turn, effects: &mut Vec<Effect>) {
        for (_, ticket) in self
            .releases
            .extract_if(.., |party, _| !turn.ready.contains(party))
        {
            effects.push(Effect::Answer(ticket, Err(Refusal::Behind)));
        }
        if turn != self.turn {
            self.turn = turn.clone();
            effects.push(Effect::Turn(turn));
        }
    }
}
