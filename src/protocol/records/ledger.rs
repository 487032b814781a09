//! What a site stores for one quota. Every change to it is one compare-and-swap.

use std::collections::BTreeMap;

use crate::protocol::{Charter, Claim, Digest, Gpus, PodName, PodUid, ReplicaId, Row, Ticket};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ledger {
    pub row: Row,
    pub charter: Option<Charter>,
    /// Pods that were allowed and have not been counted yet.
    pub reservations: BTreeMap<PodUid, Reservation>,
    /// Each replica's oldest waiting pods, so that its siblings leave their share alone.
    pub claims: BTreeMap<ReplicaId, Vec<Claim>>,
    /// The oldest pods behind a gate. The accountant writes it.
    pub queue: Vec<Claim>,
    pub accountant: Option<Fence>,
    pub config: Option<ConfigStamp>,
    /// The scope under which the pods were last counted. Absent until this epoch has counted them.
    pub counted: Option<Digest>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reservation {
    pub name: PodName,
    pub gpus: Gpus,
    /// The latest call that asked for it.
    pub ticket: Ticket,
    /// An earlier call asked too and may have been allowed, so the latest cannot take it back.
    pub renewed: bool,
    /// A counted pod that has the same name. While it lives this one cannot, and shares its GPUs.
    pub behind: Option<(PodUid, Gpus)>,
}

/// Which replica may count pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fence {
    pub term: u64,
    pub replica: ReplicaId,
}

/// Which configuration the ledger follows. A replica with any other must read it afresh first, so
/// one that slept through a lowered limit cannot mint up to the old one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConfigStamp {
    pub digest: Digest,
    pub changes: u64,
}

impl Ledger {
    pub fn new(row: Row) -> Self {
        Self {
            row,
            charter: None,
            reservations: BTreeMap::new(),
            claims: BTreeMap::new(),
            queue: Vec::new(),
            accountant: None,
            config: None,
            counted: None,
        }
    }

    pub fn is_enrolled(&self) -> bool {
        self.charter
            .as_ref()
            .is_some_and(|charter| charter.roster.is_enrolled(&self.row.key))
    }

    /// The charter, if this row is its holder.
    pub fn held_charter(&self) -> Option<&Charter> {
        self.charter
            .as_ref()
            .filter(|charter| charter.id.holder == self.row.key)
    }

    /// What the reservations hold for each name. Only one pod can have a name, so the largest counts.
    pub(in crate::protocol) fn charges(&self) -> BTreeMap<PodName, Gpus> {
        let mut charges = BTreeMap::<PodName, Gpus>::new();
        for reservation in self.reservations.values() {
            let shared = reservation
                .behind
                .as_ref()
                .map_or(Gpus::ZERO, |(_, gpus)| *gpus);
            let charge = charges.entry(reservation.name.clone()).or_default();
            *charge = reservation.gpus.above(shared).max(*charge);
        }
        charges
    }

    pub(in crate::protocol) fn total_reservations(&mut self) {
        self.row.gauges.reserved = self.charges().into_values().sum();
    }
}
