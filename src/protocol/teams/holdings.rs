//! What each team's pods hold at this site. The meter keeps it in step with its own count, so the
//! write that frees a pod's share also says whose it was.

use std::collections::BTreeMap;

use super::record::TeamEntry;
use super::rules::{Membership, TeamId};
use crate::protocol::{Gpus, PodUid};

#[derive(Debug, Default)]
pub(in crate::protocol) struct Holdings {
    pods: BTreeMap<PodUid, Holder>,
    /// The same, added up.
    sums: BTreeMap<Membership, Gpus>,
}

#[derive(Clone, Copy, Debug)]
struct Holder {
    membership: Membership,
    gpus: Gpus,
    ends_soon: bool,
    /// It is about to be evicted.
    is_doomed: bool,
}

impl Holdings {
    pub fn put(
        &mut self,
        uid: &PodUid,
        membership: Option<Membership>,
        gpus: Gpus,
        ends_soon: bool,
    ) {
        let before = self.remove(uid);
        if let Some(membership) = membership.filter(|_| gpus.is_positive()) {
            let holder = Holder {
                membership,
                gpus,
                ends_soon,
                is_doomed: before,
            };
            self.insert(uid, holder);
        }
    }

    /// Returns whether it was doomed.
    pub fn remove(&mut self, uid: &PodUid) -> bool {
        let Some(holder) = self.pods.remove(uid) else {
            return false;
        };
        let sum = self.sums.entry(holder.class()).or_default();
        *sum -= holder.gpus;
        if !sum.is_positive() {
            self.sums.remove(&holder.class());
        }
        holder.is_doomed
    }

    pub fn set_doomed(&mut self, uid: &PodUid, is_doomed: bool) {
        if let Some(&holder) = self.pods.get(uid) {
            self.remove(uid);
            self.insert(
                uid,
                Holder {
                    is_doomed,
                    ..holder
                },
            );
        }
    }

    /// With only the fields that are about holding.
    pub fn entries(&self) -> BTreeMap<TeamId, TeamEntry> {
        let mut entries = BTreeMap::<TeamId, TeamEntry>::new();
        // From the highest priority of each team to its lowest.
        for (class, &gpus) in self.sums.iter().rev() {
            let entry = entries.entry(class.team).or_default();
            entry.held += gpus;
            if class.is_leaving {
                entry.leaving += gpus;
            } else {
                entry.lowest_priority = class.priority;
            }
        }
        entries
    }

    fn insert(&mut self, uid: &PodUid, holder: Holder) {
        *self.sums.entry(holder.class()).or_default() += holder.gpus;
        self.pods.insert(uid.clone(), holder);
    }
}

impl Holder {
    fn class(&self) -> Membership {
        Membership {
            is_leaving: self.membership.is_leaving || self.ends_soon || self.is_doomed,
            ..self.membership
        }
    }
}
