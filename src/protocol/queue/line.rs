//! The pods that wait behind a gate at one site, as one quota's machine is told of them.

use std::collections::BTreeMap;

use crate::protocol::teams::{BidId, Reclaim, Tag, TeamId};
use crate::protocol::{Gpus, PodName, PodUid, Rank};

/// A pod that asks to be admitted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entrant {
    pub uid: PodUid,
    pub name: PodName,
    pub gpus: Gpus,
}

/// One pod, or a group that goes together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Party {
    /// The UID of its first pod. One that has no pods has that of the member whose place it keeps.
    pub id: PodUid,
    pub rank: Rank,
    pub pods: Vec<Entrant>,
    /// For members that do not exist yet. It is kept for them, and never reserved.
    pub to_come: Gpus,
    pub tag: Tag,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Line {
    /// Those that ask this quota for share now, team by team, each in its order. The ends may be left out.
    pub parties: Vec<Party>,
    /// Each team's first parties that stand aside, if the quota preempts. They may be `reclaimable`.
    pub aside: Vec<Party>,
    pub backlog: Backlog,
    /// The same for each team, if the quota has any.
    pub backlogs: BTreeMap<TeamId, Backlog>,
    /// What running pods hold that will not end until a waiting pod has gone.
    pub pinned: Gpus,
}

/// The size of a site's whole queue, for people to read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Backlog {
    pub pods: u32,
    pub gpus: Gpus,
    /// When its oldest pod was created.
    pub since_millis: i64,
}

/// How the line stands.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Turn {
    /// The parties whose share is here, and is being kept for them.
    pub ready: Vec<PodUid>,
    /// Each team's first whose share is neither here nor on its way. Those behind it have none either.
    pub first_short: Vec<PodUid>,
    /// Those that can have their share by an eviction, or are about to. They do not stand aside.
    pub reclaimable: Vec<PodUid>,
    /// Those of them whose turn it is. They keep their share in their other quotas meanwhile.
    pub reclaiming: Vec<PodUid>,
    /// What this site is to evict for a pod at any site.
    pub reclaim: Option<Box<Reclaim>>,
    /// The bids for which this site's answer is stored, and still holds good.
    pub cleared_to_evict: Vec<BidId>,
    /// The largest party that could go once running pods have ended. A larger one blocks no one.
    pub largest: Gpus,
    /// These two are zero while no pod waits here. The pool's idle share that this site may use.
    pub idle: Gpus,
    /// The other sites' [`Line::pinned`].
    pub pinned_elsewhere: Gpus,
}

impl Party {
    pub fn gpus(&self) -> Gpus {
        self.pods.iter().map(|pod| pod.gpus).sum::<Gpus>() + self.to_come
    }
}

impl Line {
    /// Keeps more share from all others, at the head of the line.
    pub(in crate::protocol) fn keep_first(&mut self, member: PodUid, gpus: Gpus) {
        match self.parties.first_mut() {
            Some(first) if first.rank == Rank::FIRST => first.to_come += gpus,
            _ => {
                let party = Party {
                    id: member,
                    rank: Rank::FIRST,
                    pods: Vec::new(),
                    to_come: gpus,
                    tag: Tag {
                        fills_vacancy: true,
                        ..Tag::default()
                    },
                };
                self.parties.insert(0, party);
            }
        }
    }
}
