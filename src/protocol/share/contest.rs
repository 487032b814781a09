//! Which waiting pods get the pool's idle share: the first by rank that fit.
//!
//! Every site runs this on the same bids in the same order. So of two sites that each need the
//! other's last GPU, one yields, and they cannot swap for ever. A queued pod that does not fit yet
//! keeps all idle share from those behind it, wherever it lies, so no share has to move until it fits.
//!
//! Say that 3 GPUs are idle, and four bids are ranked like this:
//!
//! | bid | idle before it | outcome |
//! |---|---|---|
//! | 2 GPUs, a request | 3 | `Won` |
//! | 2 GPUs, a request | 1 | `Outranked`: it waits, as the first may yet fail |
//! | 4 GPUs, queued | 1 | `Hopeless` for now. It will fit when pods end, so it keeps the 1 |
//! | 3 GPUs, a request | 0 | `Behind`: it would need the GPU that the queue keeps |

use std::borrow::Cow;

use crate::protocol::share::pool::{BySeat, Pool, Seat, Standing};
use crate::protocol::teams::standings::Standings;
use crate::protocol::{Bid, Gpus, Urgency, bounds};

pub(in crate::protocol) struct Contest {
    /// For each of this site's bids, in the order given.
    pub outcomes: Vec<Outcome>,
    /// The GPUs that each site's winning bids need.
    pub won: BySeat<Gpus>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::protocol) enum Outcome {
    Won,
    /// It would fit but for bids before it, which may yet fail.
    Outranked,
    /// It would fit but for queued pods before it, which will not give up.
    Behind,
    /// The pool's idle share is too small for it.
    Hopeless,
}

#[derive(Clone, Copy)]
pub(in crate::protocol) struct Entry {
    pub bid: Bid,
    pub seat: Seat,
    /// Its place among its site's bids. Absent in one that stands for a team's pods that have no bids.
    pub place: Option<usize>,
    /// Its team stays within its guarantee with this bid and those before it.
    pub is_guaranteed: bool,
}

/// The idle share that no bid has taken yet.
pub(in crate::protocol) struct Idle {
    /// What any site's pods may use.
    common: Gpus,
    /// What only each site's own may use.
    private: BySeat<Gpus>,
}

impl Contest {
    /// `own` are this site's bids; the others' come from their rows.
    pub fn hold(pool: &Pool<'_>, own: &[Bid]) -> Self {
        let mut contest = Self {
            outcomes: vec![Outcome::Hopeless; own.len()],
            won: pool.sites.map(|_| Gpus::ZERO),
        };
        let entries = ranked(pool, own, Standings::of(pool).as_ref());
        if entries.is_empty() {
            return contest;
        }
        let mut idle = Idle::of(pool);
        let idle_at_first = idle.open_to(Seat::OWN);
        // How much of that the queues have taken or kept so far.
        let mut queued = Gpus::ZERO;
        let mut bids_seen = pool.sites.map(|_| 0);

        for Entry {
            bid, seat, place, ..
        } in entries
        {
            let idle_before = idle.open_to(Seat::OWN);
            let Some(place) = place else {
                idle.keep_all_for(seat);
                queued += idle_before.above(idle.open_to(Seat::OWN));
                continue;
            };
            let wins = idle.take(seat, bid.gpus);
            if wins {
                contest.won[seat] += bid.gpus;
            }
            if seat == Seat::OWN {
                contest.outcomes[place] = match bid.gpus {
                    _ if wins => Outcome::Won,
                    gpus if gpus + queued <= idle_at_first => Outcome::Outranked,
                    gpus if gpus <= idle_at_first => Outcome::Behind,
                    _ => Outcome::Hopeless,
                };
            }
            bids_seen[seat] += 1;
            if bid.queued {
                // A full list may hide more pods of this rank, so nothing later goes until it has moved on.
                let may_hide_more = bids_seen[seat] == bounds::BIDS;
                let has_any = idle.common.is_positive() || idle.private[seat].is_positive();
                if may_hide_more || (!wins && has_any && bid.gpus <= pool.largest(seat, |_| false))
                {
                    idle.keep_all_for(seat);
                }
                queued += idle_before.above(idle.open_to(Seat::OWN));
            }
        }
        contest
    }

    /// The idle share that this site's pods compete for.
    pub fn idle(pool: &Pool<'_>) -> Gpus {
        Idle::of(pool).open_to(Seat::OWN)
    }

    /// What a site can lend to pods elsewhere once its own winners are served.
    pub fn spare(&self, pool: &Pool<'_>, seat: Seat) -> Gpus {
        let site = &pool.sites[seat];
        site.lendable().min(site.free().above(self.won[seat]))
    }

    /// Whether nothing more urgent than a resting share has a use for idle share.
    pub fn is_quiet(&self, pool: &Pool<'_>) -> bool {
        let has_need = |site: &Standing<'_>| site.urgent_need().is_positive();
        !self.won.total().is_positive() && !pool.sites.values().any(has_need)
    }
}

/// All bids of the pool, in the order on which every site agrees.
pub(in crate::protocol) fn ranked(
    pool: &Pool<'_>,
    own: &[Bid],
    standings: Option<&Standings>,
) -> Vec<Entry> {
    let mut entries = Vec::new();
    for (seat, site) in pool.sites.iter() {
        let mut bids = Cow::Borrowed(if seat == Seat::OWN { own } else { site.bids() });
        if let Some(teams) = standings.and(site.row.teams.as_ref())
            && seat != Seat::OWN
            && site.is_counting
        {
            let requests = bids.iter().filter(|bid| !bid.queued);
            bids = teams.bids.iter().chain(requests).copied().collect();
        }
        for (place, &bid) in bids.iter().enumerate() {
            entries.push(Entry {
                bid,
                seat,
                place: Some(place),
                is_guaranteed: false,
            });
        }
    }
    entries.sort_by_key(|entry| (entry.bid.rank, &pool.sites[entry.seat].row.key));
    match standings {
        Some(standings) => standings.order(entries),
        None => entries,
    }
}

impl Idle {
    /// Debts and each `min` come before any pod.
    fn of(pool: &Pool<'_>) -> Self {
        let lendable = pool.sites.map(Standing::lendable).total();
        let urgent = pool.sites.map(Standing::urgent_need).total();
        Self {
            common: lendable.above(urgent),
            private: pool.sites.map(|site| private_share(site, lendable)),
        }
    }

    /// As it will be when the pods that are being deleted have ended, if no site is overdrawn. Also
    /// returns what debts and each `min` will lack even then.
    pub fn once_leavers_are_gone(pool: &Pool<'_>) -> (Self, Gpus) {
        let staying = |site: &Standing<'_>| {
            let teams = site.row.teams.iter().filter(|_| site.is_counting);
            let entries = teams.flat_map(|it| it.entries.values());
            site.row
                .account
                .held()
                .above(entries.map(|it| it.leaving).sum())
        };
        let lendable = pool
            .sites
            .map(|site| site.share.above(staying(site).max(site.policy().min)));
        let urgent = pool.sites.map(Standing::urgent_need).total();
        let idle = Self {
            common: lendable.total().above(urgent),
            private: pool.sites.map(|site| {
                let coming = site.share + site.urgent_need().min(lendable.total());
                coming.min(site.policy().min).above(staying(site))
            }),
        };
        (idle, urgent.above(lendable.total()))
    }

    pub fn open_to(&self, seat: Seat) -> Gpus {
        self.common + self.private[seat]
    }

    /// Takes `gpus` for a pod at `seat`, private share first. Returns whether there was enough.
    pub fn take(&mut self, seat: Seat, gpus: Gpus) -> bool {
        let borrowed = gpus.above(self.private[seat]);
        let fits = borrowed <= self.common;
        if fits {
            self.common -= borrowed;
            self.private[seat] = self.private[seat].above(gpus);
        }
        fits
    }

    pub fn keep_all_for(&mut self, seat: Seat) {
        self.common = Gpus::ZERO;
        self.private[seat] = self.private[seat].min(Gpus::ZERO);
    }
}

/// A site's idle share under its `min`, with what is about to be lent to fill that. An overdraft
/// makes it negative, unless a want is already repaying it out of the common share.
///
/// A site has a `min` of 4 and a share of 3, of which its pods hold 1. It may lend nothing, so 2 are
/// private. If it wants the 1 that it lacks and the pool can lend it, 3 are.
fn private_share(site: &Standing<'_>, lendable: Gpus) -> Gpus {
    let balance = site.share - site.row.account.held() - site.lendable();
    let with_want = balance + site.urgent_need().min(lendable);
    match &site.row.demand.want {
        Some(want) if want.urgency == Urgency::Min => with_want,
        _ => with_want.min(balance.max(Gpus::ZERO)),
    }
}
