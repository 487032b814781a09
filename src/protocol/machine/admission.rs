//! The pods that wait at this replica for a verdict.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Effect, Refusal, Request};
use crate::protocol::contest::{Contest, Outcome};
use crate::protocol::pool::Pool;
use crate::protocol::time::Alarm;
use crate::protocol::{Claim, Gpus, Instant, Ledger, PodName, ReplicaId, Reservation, Ticket, bounds};

#[derive(Default)]
pub(super) struct Admission {
    /// Oldest first.
    requests: Vec<Request>,
    /// Calls whose reservation, if it ever lands, is to be dropped; and until when it might.
    withdrawn: BTreeMap<Ticket, Instant>,
    /// Siblings' claims as last seen, and since when they have stood unchanged.
    siblings: BTreeMap<ReplicaId, (Vec<Claim>, Instant)>,
}

/// The site's waiting pods, oldest first: each with its request's place if it waits at this replica.
pub(super) struct Queue {
    claims: Vec<Claim>,
    places: Vec<Option<usize>>,
    outcomes: Vec<Outcome>,
}

impl Admission {
    pub fn enqueue(&mut self, request: Request, effects: &mut Vec<Effect>) {
        if self.requests.len() >= bounds::REQUESTS {
            effects.push(Effect::Answer(request.ticket, Err(Refusal::Busy)));
        } else {
            let place = self.requests.partition_point(|older| older.since_millis <= request.since_millis);
            self.requests.insert(place, request);
        }
    }

    pub fn withdraw(&mut self, ticket: Ticket, until: Instant) {
        self.requests.retain(|request| request.ticket != ticket);
        self.withdrawn.insert(ticket, until);
        // Forgetting one only leaves its reservation to expire.
        if self.withdrawn.len() > bounds::RESERVATIONS {
            self.withdrawn.pop_first();
        }
    }

    /// Allows the requests whose reservations are in `stored`.
    pub fn allow_reserved(&mut self, stored: &Ledger, effects: &mut Vec<Effect>) {
        let reserved = |request: &mut Request| {
            stored.reservations.get(&request.uid).is_some_and(|held| held.ticket == request.ticket)
        };
        effects.extend(self.requests.extract_if(.., reserved).map(|request| Effect::Answer(request.ticket, Ok(()))));
    }

    /// Drops withdrawn reservations, and the claims of siblings that have died.
    pub fn tidy(&mut self, ledger: &mut Ledger, replica: ReplicaId, borrow_timeout: Duration, alarm: &mut Alarm) {
        let now = alarm.now.mono;
        ledger.reservations.retain(|_, held| held.renewed || !self.withdrawn.contains_key(&held.ticket));
        self.withdrawn.retain(|_, until| *until > now);

        ledger.claims.remove(&replica);
        self.siblings.retain(|sibling, (claims, _)| ledger.claims.get(sibling) == Some(claims));
        ledger.claims.retain(|sibling, claims| {
            let (_, since) = self.siblings.entry(*sibling).or_insert_with(|| (claims.clone(), now));
            !alarm.reached(*since + borrow_timeout + borrow_timeout)
        });
    }

    /// For a site that cannot hold share. If it is about to, requests wait for that.
    pub fn refuse_all(&mut self, imminent: bool, alarm: &mut Alarm, effects: &mut Vec<Effect>) {
        let refused = self.requests.extract_if(.., |request| !imminent || alarm.reached(request.deadline));
        effects.extend(refused.map(|request| Effect::Answer(request.ticket, Err(Refusal::NotEnrolled))));
    }

    /// Ranks the site's waiting pods against the fleet's.
    pub fn rank(&self, ledger: &Ledger, pool: &Pool<'_>) -> Queue {
        let charges = if self.requests.is_empty() { BTreeMap::new() } else { ledger.charges() };
        let own = self.requests.iter().enumerate().filter_map(|(place, request)| {
            let gpus = cost(request, &charges);
            fits_max(ledger, gpus).then_some((Claim { since_millis: request.since_millis, gpus }, Some(place)))
        });
        let mut queue: Vec<(Claim, Option<usize>)> =
            own.chain(ledger.claims.values().flatten().map(|claim| (*claim, None))).collect();
        queue.sort_by_key(|(claim, _)| claim.since_millis);
        let (claims, places): (Vec<Claim>, _) = queue.into_iter().unzip();
        Queue { outcomes: Contest::hold(pool, &claims).outcomes, claims, places }
    }

    /// Reserves for the requests that may go, refuses those that never will, and records the rest
    /// as this replica's claims. Returns all claims of the site that still wait.
    pub fn decide(
        &mut self,
        ledger: &mut Ledger,
        queue: &Queue,
        replica: ReplicaId,
        alarm: &mut Alarm,
        effects: &mut Vec<Effect>,
    ) -> Vec<Claim> {
        let mut charges = ledger.charges();
        // A request that `rank` left out is over the site's `max`.
        let mut refusals = vec![Some(Refusal::SiteMax); self.requests.len()];
        let mut waiting = Vec::new();
        let mut own_claims = Vec::new();
        let mut kept_for_older = Gpus::ZERO;
        for ((claim, place), outcome) in queue.claims.iter().zip(&queue.places).zip(&queue.outcomes) {
            if let Some(place) = *place {
                let request = &self.requests[place];
                let gpus = cost(request, &charges);
                let free = ledger.row.free();
                // At its deadline a pod takes what is here, so share never lies idle while all lose.
                let last_chance = alarm.reached(request.deadline);
                let its_turn = *outcome == Outcome::Won && gpus + kept_for_older <= free;
                let goes = !gpus.is_positive() || its_turn || (last_chance && gpus <= free);
                refusals[place] = if !fits_max(ledger, gpus) {
                    Some(Refusal::SiteMax)
                } else if ledger.reservations.len() >= bounds::RESERVATIONS {
                    Some(Refusal::Busy)
                } else if goes {
                    reserve(ledger, request, gpus, &mut charges);
                    None
                } else if *outcome == Outcome::Hopeless && gpus > free {
                    Some(Refusal::Short)
                } else {
                    last_chance.then_some(Refusal::TimedOut)
                };
                if goes || refusals[place].is_some() {
                    continue;
                }
                own_claims.push(*claim);
            }
            if *outcome == Outcome::Won {
                kept_for_older += claim.gpus;
            }
            waiting.push(*claim);
        }
        self.refuse(refusals, effects);
        own_claims.truncate(bounds::CLAIMS);
        if !own_claims.is_empty() {
            ledger.claims.insert(replica, own_claims);
        }
        waiting
    }

    fn refuse(&mut self, refusals: Vec<Option<Refusal>>, effects: &mut Vec<Effect>) {
        let mut refusals = refusals.into_iter();
        self.requests.retain(|request| {
            let refusal = refusals.next().flatten();
            effects.extend(refusal.map(|refusal| Effect::Answer(request.ticket, Err(refusal))));
            refusal.is_none()
        });
    }
}

pub(super) fn fits_max(ledger: &Ledger, gpus: Gpus) -> bool {
    let max = ledger.row.gauges.policy.and_then(|policy| policy.max);
    !gpus.is_positive() || max.is_none_or(|max| ledger.row.held() + gpus <= max)
}

/// What a request adds to the charge that its name already carries.
fn cost(request: &Request, charges: &BTreeMap<PodName, Gpus>) -> Gpus {
    request.gpus.above(charges.get(&request.name).copied().unwrap_or_default())
}

fn reserve(ledger: &mut Ledger, request: &Request, cost: Gpus, charges: &mut BTreeMap<PodName, Gpus>) {
    let earlier = ledger.reservations.get(&request.uid).map(|held| held.gpus);
    let reservation = Reservation {
        name: request.name.clone(),
        gpus: request.gpus,
        ticket: request.ticket,
        renewed: earlier.is_some(),
        behind: None,
    };
    ledger.reservations.insert(request.uid.clone(), reservation);
    *charges.entry(request.name.clone()).or_default() += cost;
    ledger.row.gauges.reserved += cost;
    if earlier.is_some() {
        // The API server retried under another generated name, which frees the first.
        *charges = ledger.charges();
        ledger.total_reservations();
    }
}
