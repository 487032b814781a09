//! What a twin grants: a snapshot of a cluster that runs beside it, under the same cluster ID.
//!
//! Both spend the share that the snapshot had, and both take each gift to the row that they carry on.
//! Each new epoch of one retires the other's, whose share a recount then mints again.

use gpupact::protocol::*;

use super::Judge;
use super::excuse::{Cause, Exception};

impl Judge<'_> {
    /// `twin` has just been made from `original`, and has not started yet.
    pub(in crate::sim) fn witness_twin(&mut self, original: usize, twin: usize) {
        let record = self.oracle.records[original].clone();
        self.oracle.records.push(record);
        if let Some(row) = self.stored(twin).row() {
            self.oracle.rolled_back.insert(row.key.clone());
        }
        let pair = [original, twin];
        let copied = self.outstanding_at(twin);
        self.grant(Exception::Twinned, copied, Some(Cause::Twins { pair }));
    }

    pub(super) fn excuse_gifts_to_twins(&mut self, stored: &Row, next: &Row) {
        for pair in self.twins() {
            let member = &self.clusters[pair[0]].member;
            let mut gifts = Gpus::ZERO;
            for (to, given) in next.account.given().iter() {
                if to.member == *member {
                    gifts += given.above(stored.account.given().get(to));
                }
            }
            self.grant(Exception::Twinned, gifts, Some(Cause::Twins { pair }));
        }
    }

    /// A twin that is the home mints beside the other. Any other home mints what they hold at most.
    pub(super) fn excuse_mint_beside_twins(&mut self, minter: usize, mut minted: Gpus) {
        for pair in self.twins() {
            if !pair.contains(&minter) {
                minted = minted.min(self.at_stake(pair[0]) + self.at_stake(pair[1]));
            }
            self.grant(Exception::Twinned, minted, Some(Cause::Twins { pair }));
        }
    }

    /// Whether both exist, or the one that is left has not begun an epoch later than all of the other's.
    pub(super) fn are_entangled(&self, pair: [usize; 2]) -> bool {
        let epoch = |at: usize| self.oracle.records[at].row.as_ref().map(|key| key.epoch);
        let [one, other] = pair;
        match pair.map(|at| self.clusters[at].exists) {
            [true, true] => true,
            [true, false] => epoch(one) <= epoch(other),
            [false, true] => epoch(other) <= epoch(one),
            [false, false] => false,
        }
    }

    fn twins(&self) -> Vec<[usize; 2]> {
        let mut pairs = Vec::new();
        for excuse in &self.oracle.excuses {
            if let Some(Cause::Twins { pair }) = excuse.cause {
                pairs.push(pair);
            }
        }
        pairs
    }
}
