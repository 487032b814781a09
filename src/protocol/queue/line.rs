//! The pods that wait behind a gate at one site, as one quota's machine is told of them.

use crate::protocol::{Gpus, PodName, PodUid, Rank};

/// A pod that asks to be admitted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entrant {
    pub uid: PodUid,
    pub name: PodName,
    pub gpus: Gpus,
}

/// One pod, or a group that goes together. It is known by the UID of its first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Party {
    pub rank: Rank,
    pub pods: Vec<Entrant>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Line {
    /// Those that ask this quota for share now, oldest first. The end of a long line may be left out.
    pub parties: Vec<Party>,
    pub backlog: Backlog,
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
    /// The largest party that could go once running pods have ended. A larger one blocks no one.
    pub largest: Gpus,
}

impl Party {
    pub fn id(&self) -> Option<&PodUid> {
        self.pods.first().map(|pod| &pod.uid)
    }

    pub fn gpus(&self) -> Gpus {
        self.pods.iter().map(|pod| pod.gpus).sum()
    }
}
