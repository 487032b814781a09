//! One pass over the site's waiting pods, by rank: who is reserved for, who is refused, who waits.
//!
//! The contest says whose turn it is in the fleet. A winner goes once its share is here, beside
//! that of the winners before it. Until then it stays a bid, and the site asks for what is missing.

use std::collections::BTreeMap;
use std::slice;
use std::sync::Arc;

use super::head::{self, Bidder};
use super::{Refusal, Request};
use crate::protocol::base::time::Alarm;
use crate::protocol::records::ledger::Charges;
use crate::protocol::share::contest::{Contest, Outcome};
use crate::protocol::share::pool::Pool;
use crate::protocol::teams::standings::Standings;
use crate::protocol::{Bid, Entrant, Gpus, Ledger, Party, PodUid, ReplicaId, Ticket, bounds};

/// What holds for every pod of the site in one round.
pub(super) struct Rules {
    pub replica: ReplicaId,
    /// Whether this replica has the line. If not, the ledger's queue stands for it.
    pub speaks_for_queue: bool,
    /// While no replica counts, the pods in that queue may be long gone.
    pub believes_queue: bool,
    /// The largest party that could go once running pods have ended.
    pub largest: Gpus,
    pub budget_spent: bool,
}

#[derive(Default)]
pub(super) struct Decisions {
    pub refusals: BTreeMap<Ticket, Refusal>,
    /// The parties whose share is here.
    pub ready: Vec<PodUid>,
    /// Those whose share is on its way.
    pub winning: Vec<PodUid>,
    /// The gated pods that this round was the first to reserve for.
    pub gated: Vec<Entrant>,
    /// The site's bids that still wait, by rank.
    pub waiting: Vec<Bid>,
}

pub(super) struct Round<'a> {
    ledger: &'a mut Ledger,
    rules: &'a Rules,
    requests: &'a [Request],
    parties: &'a [Party],
    releases: &'a BTreeMap<PodUid, Ticket>,
    prepaid: Charges,
    /// Absent unless the pool goes by teams.
    standings: Option<Standings>,
    /// Free share that belongs to the winners so far that have not gone yet.
    kept: Gpus,
    decisions: Decisions,
}

struct Waiter<'a> {
    bid: Bid,
    kind: Kind<'a>,
}

enum Kind<'a> {
    Request(&'a Request),
    Party(&'a Party),
    /// It waits at another replica.
    Sibling,
}

impl<'a> Round<'a> {
    pub fn new(
        ledger: &'a mut Ledger,
        rules: &'a Rules,
        requests: &'a [Request],
        parties: &'a [Party],
        releases: &'a BTreeMap<PodUid, Ticket>,
    ) -> Self {
        let is_idle = requests.is_empty() && parties.is_empty();
        let prepaid = if is_idle {
            Charges::default()
        } else {
            ledger.prepaid()
        };
        let (kept, decisions) = Default::default();
        Self {
            ledger,
            rules,
            requests,
            parties,
            releases,
            prepaid,
            standings: None,
            kept,
            decisions,
        }
    }

    pub fn hold(mut self, pool: &Pool<'_>, alarm: &mut Alarm) -> Decisions {
        self.standings = Standings::of(pool);
        let waiters = self.line_up();
        let bids: Vec<Bid> = waiters.iter().map(|waiter| waiter.bid).collect();
        let outcomes = Contest::hold(pool, &bids).outcomes;
        let mut own_bids = Vec::new();
        for (Waiter { bid, kind }, outcome) in waiters.into_iter().zip(outcomes) {
            let waits = match kind {
                Kind::Request(request) => self.decide_request(request, outcome, alarm),
                Kind::Party(party) => self.decide_party(party, outcome),
                Kind::Sibling => true,
            };
            if !waits {
                continue;
            }
            if outcome == Outcome::Won {
                self.kept += bid.gpus;
            }
            if matches!(kind, Kind::Request(_)) && own_bids.len() < bounds::BIDS {
                own_bids.push(bid);
            }
            if !bid.queued {
                self.decisions.waiting.push(bid);
            }
        }

        if !own_bids.is_empty() {
            self.ledger.bids.insert(self.rules.replica, own_bids);
        }
        if self.rules.speaks_for_queue {
            // Those behind move up in the same write, or a later pod elsewhere would slip in between.
            let head = self.head_of_line().into_iter().map(|waiter| waiter.bid);
            let mut bids: Vec<Bid> = head.filter(|bid| bid.gpus.is_positive()).collect();
            // Their order must not follow the standings, or each change of those would take a write.
            bids.sort_by_key(|bid| (bid.rank, bid.tag.team));
            let untagged = |bid: &Bid| Bid::new(bid.rank, bid.gpus, true);
            self.ledger.queue = bids.iter().map(untagged).collect();
            if let Some(teams) = &mut self.ledger.row.teams {
                Arc::make_mut(teams).bids = bids;
            }
        }
        let mut waiting = self.stored_queue().to_vec();
        waiting.append(&mut self.decisions.waiting);
        waiting.sort_by_key(|bid| bid.rank);
        Decisions {
            waiting,
            ..self.decisions
        }
    }

    /// Everyone who waits at this site, by rank. A request that is barred is refused here.
    fn line_up(&mut self) -> Vec<Waiter<'a>> {
        let elsewhere = |&bid: &Bid| Waiter {
            bid,
            kind: Kind::Sibling,
        };
        let mut waiters = if self.rules.speaks_for_queue {
            self.head_of_line()
        } else {
            self.stored_queue().iter().map(elsewhere).collect()
        };
        for request in self.requests {
            let gpus = self.prepaid.cost(slice::from_ref(&request.pod));
            match barred(self.ledger, gpus, self.rules.budget_spent) {
                Some(refusal) => _ = self.decisions.refusals.insert(request.ticket, refusal),
                None => waiters.push(Waiter {
                    bid: Bid::new(request.rank, gpus, false),
                    kind: Kind::Request(request),
                }),
            }
        }
        waiters.extend(self.ledger.bids.values().flatten().map(elsewhere));
        waiters.sort_by_key(|waiter| waiter.bid.rank);
        waiters
    }

    fn stored_queue(&self) -> &[Bid] {
        match &self.ledger.row.teams {
            _ if !self.rules.believes_queue => &[],
            Some(teams) => &teams.bids,
            None => &self.ledger.queue,
        }
    }

    /// The parties that could fit, as far as there are bids for them.
    fn head_of_line(&self) -> Vec<Waiter<'a>> {
        let mut bidders = Vec::new();
        for party in self.parties {
            let gpus = self.prepaid.cost(&party.pods) + party.to_come;
            if !gpus.is_positive() || party.gpus() <= self.rules.largest {
                let bid = Bid {
                    tag: party.tag,
                    ..Bid::new(party.rank, gpus, true)
                };
                bidders.push(Bidder { party, bid });
            }
        }
        let mut asked = Gpus::ZERO;
        let head = head::pick(bidders, self.standings.as_ref(), |bid| {
            asked += bid.gpus;
            fits_max(self.ledger, asked)
        });
        let waiter = |Bidder { party, bid }| Waiter {
            bid,
            kind: Kind::Party(party),
        };
        head.into_iter().map(waiter).collect()
    }

    /// Returns whether it still waits.
    fn decide_request(&mut self, request: &Request, outcome: Outcome, alarm: &mut Alarm) -> bool {
        let pods = slice::from_ref(&request.pod);
        let gpus = self.prepaid.cost(pods);
        let is_late = alarm.has_passed_or_wake(request.deadline);
        // At its deadline a pod takes what is here, so share never lies idle while all lose.
        let may_try = self.has_turn(gpus, outcome) || (is_late && outcome != Outcome::Behind);
        let is_first = !self.ledger.reservations.contains_key(&request.pod.uid);

        let refusal = if let Some(refusal) = barred(self.ledger, gpus, self.rules.budget_spent) {
            refusal
        } else if !self.ledger.has_room_for(pods) {
            Refusal::Busy
        } else if may_try && self.ledger.reserve(pods, request.ticket, &mut self.prepaid) {
            if request.gated && is_first {
                self.decisions.gated.push(request.pod.clone());
            }
            return false;
        } else if outcome == Outcome::Behind {
            Refusal::Behind
        } else if outcome == Outcome::Hopeless && gpus > self.ledger.row.account.free() {
            Refusal::Short
        } else if is_late {
            Refusal::TimedOut
        } else {
            return true;
        };
        self.decisions.refusals.insert(request.ticket, refusal);
        false
    }

    /// Returns whether it still waits. One that is ready does, until its other quotas are too and
    /// the accountant asks for its release.
    fn decide_party(&mut self, party: &Party, outcome: Outcome) -> bool {
        let id = &party.id;
        let gpus = self.prepaid.cost(&party.pods) + party.to_come;
        let may_go = self.has_turn(gpus, outcome)
            && fits_max(self.ledger, gpus)
            && self.ledger.has_room_for(&party.pods);
        if !may_go {
            if outcome == Outcome::Won {
                self.decisions.winning.push(id.clone());
            }
            return true;
        }
        self.decisions.ready.push(id.clone());
        match self.releases.get(id) {
            Some(ticket) => !self.ledger.reserve(&party.pods, *ticket, &mut self.prepaid),
            None => true,
        }
    }

    fn has_turn(&self, gpus: Gpus, outcome: Outcome) -> bool {
        let is_here = gpus + self.kept <= self.ledger.row.account.free();
        !gpus.is_positive() || (outcome == Outcome::Won && is_here)
    }
}

/// Why a pod cannot go, whatever share there is.
pub(in crate::protocol) fn barred(
    ledger: &Ledger,
    gpus: Gpus,
    budget_spent: bool,
) -> Option<Refusal> {
    if budget_spent && gpus.is_positive() {
        Some(Refusal::BudgetSpent)
    } else if !fits_max(ledger, gpus) {
        Some(Refusal::SiteMax)
    } else {
        None
    }
}

fn fits_max(ledger: &Ledger, gpus: Gpus) -> bool {
    let max = ledger.row.demand.policy.and_then(|policy| policy.max);
    !gpus.is_positive() || max.is_none_or(|max| ledger.row.account.held() + gpus <= max)
}
