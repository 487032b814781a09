//! Which waiting pods get the pool's idle share: the oldest that fit.
//!
//! Every site runs this on the same claims in the same order. So of two sites that each need the
//! other's last GPU, one yields, and they cannot swap for ever. A queued pod that does not fit yet
//! keeps all idle share from younger ones, wherever it lies, so no share has to move until it fits.

use crate::protocol::share::pool::Pool;
use crate::protocol::{Claim, Gpus, Urgency, bounds};

pub(in crate::protocol) struct Contest {
    /// For each of this site's claims, in the order given.
    pub outcomes: Vec<Outcome>,
    /// For each site of the pool, the GPUs that its winning claims need.
    pub won: Vec<Gpus>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::protocol) enum Outcome {
    Won,
    /// It would fit but for older claims, which may yet fail.
    Outranked,
    /// It would fit but for older pods in a queue, which will not give up.
    Behind,
    /// The pool's idle share is too small for it.
    Hopeless,
}

impl Contest {
    /// `own` are this site's claims; the others' come from their rows.
    pub fn hold(pool: &Pool<'_>, own: &[Claim]) -> Self {
        let theirs = pool.others().flat_map(|(index, site)| {
            site.row
                .gauges
                .claims
                .iter()
                .map(move |claim| (index, 0, *claim))
        });
        let mut claims: Vec<(usize, usize, Claim)> = own
            .iter()
            .enumerate()
            .map(|(place, claim)| (0, place, *claim))
            .chain(theirs)
            .collect();
        let mut contest = Self {
            outcomes: vec![Outcome::Hopeless; own.len()],
            won: vec![Gpus::ZERO; pool.sites.len()],
        };
        if claims.is_empty() {
            return contest;
        }
        claims.sort_by_key(|(index, _, claim)| (claim.since_millis, &pool.sites[*index].row.key));

        let lendable: Gpus = pool.sites.iter().map(|site| site.lendable()).sum();
        let mut common = lendable.above(pool.sites.iter().map(|site| site.urgent_need()).sum());
        // What only the site's own pods may use: share under its `min`. An overdraft that no want
        // is repaying makes it negative.
        let mut private: Vec<Gpus> = (pool.sites.iter())
            .map(|site| {
                let for_min = site
                    .row
                    .gauges
                    .want
                    .as_ref()
                    .is_some_and(|want| want.urgency == Urgency::Min);
                let balance = site.share - site.row.held() - site.lendable();
                let with_want = balance + site.urgent_need().min(lendable);
                if for_min {
                    with_want
                } else {
                    with_want.min(balance.max(Gpus::ZERO))
                }
            })
            .collect();
        let most = common + private[0];
        // How much of `most` the queues have taken so far.
        let mut queued = Gpus::ZERO;
        let mut seen = vec![0; pool.sites.len()];

        for (index, place, claim) in claims {
            let borrowed = claim.gpus.above(private[index]);
            let wins = borrowed <= common;
            if index == 0 {
                contest.outcomes[place] = match claim.gpus {
                    _ if wins => Outcome::Won,
                    gpus if gpus + queued <= most => Outcome::Outranked,
                    gpus if gpus <= most => Outcome::Behind,
                    _ => Outcome::Hopeless,
                };
            }
            let before = common + private[0];
            if wins {
                common -= borrowed;
                private[index] = private[index].above(claim.gpus);
                contest.won[index] += claim.gpus;
            }
            seen[index] += 1;
            if claim.queued {
                // A full list may hide more pods as old, so nothing younger goes until it has moved on.
                if seen[index] == bounds::CLAIMS || (!wins && claim.gpus <= pool.reach(index)) {
                    common = Gpus::ZERO;
                    private[index] = private[index].min(Gpus::ZERO);
                }
                queued += before.above(common + private[0]);
            }
        }
        contest
    }

    /// What a site can lend to pods elsewhere once its own winners are served.
    pub fn spare(&self, pool: &Pool<'_>, index: usize) -> Gpus {
        let site = &pool.sites[index];
        site.lendable().min(site.free().above(self.won[index]))
    }
}
