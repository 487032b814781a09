//! The pods that wait at this replica: for a verdict, or at the accountant behind a gate.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::{Effect, Refusal, Request};
use crate::protocol::base::time::Alarm;
use crate::protocol::share::contest::{Contest, Outcome};
use crate::protocol::share::pool::Pool;
use crate::protocol::{
    Claim, Entrant, Gpus, Instant, Ledger, Line, Party, PodName, PodUid, ReplicaId, Reservation,
    Ticket, Turn, bounds,
};

/// What the reservations hold for each name.
type Charges = BTreeMap<PodName, Gpus>;

#[derive(Default)]
pub(super) struct Admission {
    /// Oldest first.
    requests: Vec<Request>,
    /// Absent until a new accountant has listed its pods. The stored queue stands meanwhile, and so
    /// share stays kept for it.
    pub line: Option<Arc<Line>>,
    /// Parties of the line for which reservations have been asked.
    releases: BTreeMap<PodUid, Ticket>,
    turn: Turn,
    /// The pods whose gates' removals the latest plan is the first to reserve for.
    gated: Vec<Entrant>,
    /// Calls whose reservation, if it ever lands, is to be dropped; and until when it might.
    withdrawn: BTreeMap<Ticket, Instant>,
    /// Siblings' claims as last seen, and since when they have stood unchanged.
    siblings: BTreeMap<ReplicaId, (Vec<Claim>, Instant)>,
}

/// What holds for every pod of the site in one round.
pub(super) struct Rules {
    pub replica: ReplicaId,
    pub speaks_for_queue: bool,
    pub reach: Gpus,
    pub budget_spent: bool,
}

/// The site's waiting pods, oldest first.
pub(super) struct Ranking(Vec<(Claim, Place, Outcome)>);

#[derive(Clone, Copy)]
enum Place {
    Request(usize),
    Party(usize),
    /// It waits at another replica.
    Sibling,
}

impl Admission {
    pub fn enqueue(&mut self, request: Request, effects: &mut Vec<Effect>) {
        if self.requests.len() >= bounds::REQUESTS {
            effects.push(Effect::Answer(request.ticket, Err(Refusal::Busy)));
        } else {
            let place = self
                .requests
                .partition_point(|older| older.since_millis <= request.since_millis);
            self.requests.insert(place, request);
        }
    }

    pub fn release(&mut self, party: PodUid, ticket: Ticket, effects: &mut Vec<Effect>) {
        effects.extend(
            self.releases
                .insert(party, ticket)
                .map(|earlier| Effect::Answer(earlier, Err(Refusal::Busy))),
        );
    }

    pub fn withdraw(&mut self, ticket: Ticket, until: Instant) {
        self.requests.retain(|request| request.ticket != ticket);
        self.releases.retain(|_, asked| *asked != ticket);
        self.withdrawn.insert(ticket, until);
        // Forgetting one only leaves its reservation to expire.
        if self.withdrawn.len() > bounds::RESERVATIONS {
            self.withdrawn.pop_first();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty() && self.line.as_ref().is_none_or(|line| line.backlog.pods == 0)
    }

    fn parties(&self) -> &[Party] {
        self.line.as_ref().map_or(&[], |line| &line.parties)
    }

    /// Allows the requests and releases whose reservations are in `stored`.
    pub fn allow_reserved(&mut self, stored: &Ledger, effects: &mut Vec<Effect>) {
        let holds = |uid: &PodUid, ticket: Ticket| {
            stored
                .reservations
                .get(uid)
                .is_some_and(|held| held.ticket == ticket)
        };
        let requests = self
            .requests
            .extract_if(.., |request| holds(&request.pod.uid, request.ticket));
        let releases = self
            .releases
            .extract_if(.., |party, ticket| holds(party, *ticket));
        let tickets = requests
            .map(|request| request.ticket)
            .chain(releases.map(|(_, ticket)| ticket));
        effects.extend(tickets.map(|ticket| Effect::Answer(ticket, Ok(()))));
    }

    pub fn take_gated(&mut self) -> Vec<Entrant> {
        std::mem::take(&mut self.gated)
    }

    /// Removing a gate that is gone, or whose pod is, changes nothing and takes no share.
    pub fn allow_ungated(&mut self, ungated: &[PodUid], effects: &mut Vec<Effect>) {
        let repeated = self
            .requests
            .extract_if(.., |request| ungated.contains(&request.pod.uid));
        effects.extend(repeated.map(|request| Effect::Answer(request.ticket, Ok(()))));
    }

    /// The line can lag behind the count, and a pod that was counted must get no reservation.
    pub fn refuse_outdated_releases(
        &mut self,
        is_counted: impl Fn(&PodUid) -> bool,
        effects: &mut Vec<Effect>,
    ) {
        let Some(line) = &self.line else { return };
        let outdated = self.releases.extract_if(.., |id, _| {
            let party = line.parties.iter().find(|party| party.id() == Some(id));
            party.is_some_and(|party| party.pods.iter().any(|pod| is_counted(&pod.uid)))
        });
        effects.extend(outdated.map(|(_, ticket)| Effect::Answer(ticket, Err(Refusal::Behind))));
    }

    /// Drops withdrawn reservations, and the claims of siblings that have died.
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

        ledger.claims.remove(&replica);
        self.siblings
            .retain(|sibling, (claims, _)| ledger.claims.get(sibling) == Some(claims));
        ledger.claims.retain(|sibling, claims| {
            let (_, since) = self
                .siblings
                .entry(*sibling)
                .or_insert_with(|| (claims.clone(), now));
            !alarm.reached(*since + borrow_timeout + borrow_timeout)
        });
    }

    /// For a site that cannot hold share. If it is about to, requests wait for that.
    pub fn refuse_all(&mut self, imminent: bool, alarm: &mut Alarm, effects: &mut Vec<Effect>) {
        let refused = self
            .requests
            .extract_if(.., |request| !imminent || alarm.reached(request.deadline));
        effects.extend(
            refused.map(|request| Effect::Answer(request.ticket, Err(Refusal::NotEnrolled))),
        );
        self.announce(Turn::default(), effects);
    }

    /// Ranks the site's waiting pods against the fleet's.
    pub fn rank(&self, ledger: &Ledger, pool: &Pool<'_>, rules: &Rules) -> Ranking {
        let charges = if self.is_empty() {
            Charges::new()
        } else {
            prepaid(ledger)
        };
        let mut waiting = if rules.speaks_for_queue {
            self.head_of_line(ledger, &charges, rules.reach)
        } else {
            ledger
                .queue
                .iter()
                .map(|claim| (*claim, Place::Sibling))
                .collect()
        };
        waiting.extend(
            self.requests
                .iter()
                .enumerate()
                .filter_map(|(place, request)| {
                    let claim = Claim {
                        since_millis: request.since_millis,
                        gpus: cost(&request.pod, &charges),
                        queued: false,
                    };
                    barred(ledger, claim.gpus, rules.budget_spent)
                        .is_none()
                        .then_some((claim, Place::Request(place)))
                }),
        );
        waiting.extend(
            ledger
                .claims
                .values()
                .flatten()
                .map(|claim| (*claim, Place::Sibling)),
        );
        waiting.sort_by_key(|(claim, _)| claim.since_millis);
        let claims: Vec<Claim> = waiting.iter().map(|(claim, _)| *claim).collect();
        let outcomes = Contest::hold(pool, &claims).outcomes;
        Ranking(
            waiting
                .into_iter()
                .zip(outcomes)
                .map(|((claim, place), outcome)| (claim, place, outcome))
                .collect(),
        )
    }

    /// Reserves for those that may go, refuses the requests that never will, and records the rest
    /// as claims. Returns all claims of the site that still wait.
    pub fn decide(
        &mut self,
        ledger: &mut Ledger,
        ranking: &Ranking,
        rules: &Rules,
        alarm: &mut Alarm,
        effects: &mut Vec<Effect>,
    ) -> Vec<Claim> {
        let mut charges = prepaid(ledger);
        // This stands for the requests that `rank` left out.
        let bar =
            |request: &Request| barred(ledger, cost(&request.pod, &charges), rules.budget_spent);
        let mut refusals: Vec<Option<Refusal>> = self.requests.iter().map(bar).collect();
        let mut turn = Turn {
            ready: Vec::new(),
            reach: rules.reach,
        };
        let (mut waiting, mut own_claims, mut gated) = (Vec::new(), Vec::new(), Vec::new());
        let mut kept_for_older = Gpus::ZERO;
        for &(claim, place, outcome) in &ranking.0 {
            let free = ledger.row.free();
            let has_turn = |gpus: Gpus| {
                !gpus.is_positive() || (outcome == Outcome::Won && gpus + kept_for_older <= free)
            };
            match place {
                Place::Request(place) => {
                    let request = &self.requests[place];
                    let gpus = cost(&request.pod, &charges);
                    // At its deadline a pod takes what is here, so share never lies idle while all lose.
                    let last_chance = alarm.reached(request.deadline);
                    let goes = has_turn(gpus)
                        || (last_chance && gpus <= free && outcome != Outcome::Behind);
                    refusals[place] = barred(ledger, gpus, rules.budget_spent).or(match outcome {
                        _ if !has_room(ledger, std::slice::from_ref(&request.pod)) => {
                            Some(Refusal::Busy)
                        }
                        _ if goes => None,
                        Outcome::Behind => Some(Refusal::Behind),
                        Outcome::Hopeless if gpus > free => Some(Refusal::Short),
                        _ => last_chance.then_some(Refusal::TimedOut),
                    });
                    if goes && refusals[place].is_none() {
                        if request.gated && !ledger.reservations.contains_key(&request.pod.uid) {
                            gated.push(request.pod.clone());
                        }
                        reserve(ledger, &request.pod, request.ticket, &mut charges);
                    }
                    if goes || refusals[place].is_some() {
                        continue;
                    }
                    own_claims.push(claim);
                }
                Place::Party(place) => {
                    let party = &self.parties()[place];
                    let gpus = party_cost(party, &charges);
                    let may_go =
                        has_turn(gpus) && fits_max(ledger, gpus) && has_room(ledger, &party.pods);
                    if let Some(id) = party.id().filter(|_| may_go) {
                        turn.ready.push(id.clone());
                        if let Some(ticket) = self.releases.get(id) {
                            party
                                .pods
                                .iter()
                                .for_each(|pod| reserve(ledger, pod, *ticket, &mut charges));
                            continue;
                        }
                    }
                }
                Place::Sibling => {}
            }
            if outcome == Outcome::Won {
                kept_for_older += claim.gpus;
            }
            waiting.extend(Some(claim).filter(|claim| !claim.queued));
        }
        self.gated = gated;
        self.refuse(refusals, effects);
        self.announce(turn, effects);
        own_claims.truncate(bounds::CLAIMS);
        if !own_claims.is_empty() {
            ledger.claims.insert(rules.replica, own_claims);
        }
        if rules.speaks_for_queue {
            // Those behind move up in the same write, or a younger pod elsewhere would slip in between.
            let head = self
                .head_of_line(ledger, &charges, rules.reach)
                .into_iter()
                .map(|(claim, _)| claim);
            ledger.queue = head.filter(|claim| claim.gpus.is_positive()).collect();
        }
        waiting.splice(..0, ledger.queue.iter().copied());
        waiting.sort_by_key(|claim| claim.since_millis);
        waiting
    }

    /// The oldest parties that could fit. One that must wait for room under the site's `max` keeps
    /// its place here, and holds no share back from other sites.
    fn head_of_line(&self, ledger: &Ledger, charges: &Charges, reach: Gpus) -> Vec<(Claim, Place)> {
        let (mut head, mut asked, mut claims) = (Vec::new(), Gpus::ZERO, 0);
        for (place, party) in self.parties().iter().enumerate() {
            let gpus = party_cost(party, charges);
            if gpus.is_positive() {
                if party.gpus() > reach || claims == bounds::CLAIMS {
                    continue;
                }
                asked += gpus;
                if !fits_max(ledger, asked) {
                    continue;
                }
                claims += 1;
            }
            head.push((
                Claim {
                    since_millis: party.since_millis,
                    gpus,
                    queued: true,
                },
                Place::Party(place),
            ));
        }
        head
    }

    fn refuse(&mut self, refusals: Vec<Option<Refusal>>, effects: &mut Vec<Effect>) {
        let mut refusals = refusals.into_iter();
        self.requests.retain(|request| {
            let refusal = refusals.next().flatten();
            effects.extend(refusal.map(|refusal| Effect::Answer(request.ticket, Err(refusal))));
            refusal.is_none()
        });
    }

    /// A release of a party whose turn has passed is refused, and the party waits on.
    fn announce(&mut self, turn: Turn, effects: &mut Vec<Effect>) {
        let late = self
            .releases
            .extract_if(.., |party, _| !turn.ready.contains(party));
        effects.extend(late.map(|(_, ticket)| Effect::Answer(ticket, Err(Refusal::Behind))));
        if turn != self.turn {
            self.turn = turn.clone();
            effects.push(Effect::Turn(turn));
        }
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
    } else {
        (!fits_max(ledger, gpus)).then_some(Refusal::SiteMax)
    }
}

fn fits_max(ledger: &Ledger, gpus: Gpus) -> bool {
    let max = ledger.row.gauges.policy.and_then(|policy| policy.max);
    !gpus.is_positive() || max.is_none_or(|max| ledger.row.held() + gpus <= max)
}

fn has_room(ledger: &Ledger, pods: &[Entrant]) -> bool {
    let new = pods
        .iter()
        .filter(|pod| !ledger.reservations.contains_key(&pod.uid))
        .count();
    ledger.reservations.len() + new <= bounds::RESERVATIONS
}

/// A reservation that a new epoch has inherited has no share behind it, so while the site is
/// overdrawn no pod may ride on one.
fn prepaid(ledger: &Ledger) -> Charges {
    if ledger.row.overdraft().is_positive() {
        Charges::new()
    } else {
        ledger.charges()
    }
}

/// What a pod adds to the charge that its name already carries.
fn cost(pod: &Entrant, charges: &Charges) -> Gpus {
    pod.gpus
        .above(charges.get(&pod.name).copied().unwrap_or_default())
}

fn party_cost(party: &Party, charges: &Charges) -> Gpus {
    party.pods.iter().map(|pod| cost(pod, charges)).sum()
}

fn reserve(ledger: &mut Ledger, pod: &Entrant, ticket: Ticket, charges: &mut Charges) {
    let cost = cost(pod, charges);
    let earlier = ledger.reservations.get(&pod.uid);
    let changed = earlier
        .is_some_and(|held| held.name != pod.name || held.gpus > pod.gpus || held.behind.is_some());
    let reservation = Reservation {
        name: pod.name.clone(),
        gpus: pod.gpus,
        ticket,
        renewed: earlier.is_some(),
        behind: None,
    };
    ledger.reservations.insert(pod.uid.clone(), reservation);
    *charges.entry(pod.name.clone()).or_default() += cost;
    ledger.row.gauges.reserved += cost;
    if changed {
        // The API server retried under another generated name, which frees the first.
        *charges = ledger.charges();
        ledger.total_reservations();
    }
}
