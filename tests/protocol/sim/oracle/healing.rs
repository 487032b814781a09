//! What must be true once the faults have ended.

use gpupact::protocol::*;

use crate::sim::{SECOND, World};

impl World {
    /// Runs until nothing has changed for longer than any timer, and checks that all is in order.
    pub fn assert_healed(&mut self, limit: Gpus) {
        let (began, quiet) = (self.now, 7 * SECOND);
        let settled = self.run_until(90 * SECOND, |world| {
            world.now > world.oracle.last_change.max(began) + quiet
        });
        assert!(settled, "the fleet is still writing 90 s after healing");
        let sites = self.existing();
        let agree = |world: &World| {
            sites
                .iter()
                .all(|at| world.table(*at) == world.table(sites[0]))
        };
        // Running pods are still being billed, so look between two checkpoints.
        assert!(
            (0..30).any(|_| agree(self) || {
                self.run(SECOND / 4);
                false
            }),
            "the sites disagree"
        );

        let shares: Gpus = sites.iter().map(|at| self.row(*at).account.share()).sum();
        assert_eq!(shares, limit, "the shares do not add up to the limit");
        for &at in &sites {
            let (ledger, name) = (
                self.clusters[at].ledger.as_ref().unwrap(),
                &self.clusters[at].member,
            );
            let (row, charter) = (&ledger.row, self.charter(at));
            assert!(ledger.is_enrolled(), "{name} is not enrolled");
            assert!(
                charter.recounted && charter.limit == limit && charter.circulation == limit,
                "{name} has {charter:?}"
            );
            assert_eq!(
                row.account.in_use(),
                self.clusters[at].held(self.second()),
                "{name} miscounts its pods"
            );
            assert!(
                ledger.reservations.is_empty() && ledger.bids.is_empty(),
                "pods still wait at {name}"
            );
            assert!(
                !row.account.overdraft().is_positive(),
                "{name} is still overdrawn"
            );
            // A `min` stands open for as long as pods elsewhere hold the share.
            assert!(
                row.demand
                    .want
                    .as_ref()
                    .is_none_or(|want| want.urgency == Urgency::Min && want.asks.is_empty()),
                "{name} still wants share"
            );
            assert_eq!(
                self.snapshot(at).in_use(),
                self.held(),
                "{name} shows the wrong total"
            );
        }

        // Whatever went before, from here on the limit is the bound and nothing is excused.
        self.oracle.excuses.clear();
        self.oracle.bound = limit;
        self.check_cap();
    }
}
