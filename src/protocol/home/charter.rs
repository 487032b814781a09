//! The charter: who may create share, how much there is, and which rows may hold it.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::protocol::{Digest, Echo, Epoch, Gpus, Hasher, Member, RowKey, SiteName};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Charter {
    pub id: CharterId,
    /// Where the holder's `spec.home` points. Naming another site hands the charter over.
    pub home: SiteName,
    pub limit: Gpus,
    /// All share that exists, as far as the holder knows.
    pub circulation: Gpus,
    /// Whether a recount of this term stands behind `circulation`. Nothing is minted without one.
    pub counted: bool,
    /// Fields from a later release, opaque here and relayed as they came.
    pub unknown: Option<Arc<str>>,
    pub roster: Roster,
}

/// The greater is the newer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CharterId {
    pub term: u64,
    pub holder: RowKey,
    pub version: u64,
}

/// Each cluster's latest enrolled epoch. It merges entry by entry, whichever charter is newer, so
/// no new holder can forget a retirement.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Roster {
    entries: Arc<BTreeMap<Member, Enrolment>>,
    mixed: bool,
    digest: Digest,
}

/// The greater wins a merge: the later epoch, and closed on a tie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Enrolment {
    pub epoch: Epoch,
    pub closed: bool,
}

impl CharterId {
    pub fn same_reign(&self, other: &Self) -> bool {
        self.term == other.term && self.holder == other.holder
    }

    pub(in crate::protocol) fn feed(&self, hash: &mut Hasher) {
        hash.number(self.term)
            .key(&self.holder)
            .number(self.version);
    }
}

impl Charter {
    pub fn merge(&mut self, other: &Self) {
        let mut roster = self.roster.clone();
        roster.merge(&other.roster);
        if !self.id.same_reign(&other.id) {
            roster.mix();
        }
        if (other.terms(), &other.unknown) > (self.terms(), &self.unknown) {
            *self = other.clone();
        }
        self.roster = roster;
    }

    /// What the holder alone writes, in the order that decides a merge.
    pub(in crate::protocol) fn terms(&self) -> (&CharterId, &SiteName, Gpus, Gpus, bool) {
        (
            &self.id,
            &self.home,
            self.limit,
            self.circulation,
            self.counted,
        )
    }

    /// What a site that has stored this charter says.
    pub fn echo(&self) -> Echo {
        Echo {
            charter: self.id.clone(),
            roster: self.roster.digest,
        }
    }

    /// Share above a lowered limit that has not come back yet.
    pub fn excess(&self) -> Gpus {
        self.circulation.above(self.limit)
    }

    /// Part of the wire format: it covers the fields of version 1, and must never cover more.
    pub fn digest(&self) -> Digest {
        let mut hash = Hasher::default();
        self.id.feed(&mut hash);
        hash.text(self.home.as_str())
            .gpus(self.limit)
            .gpus(self.circulation)
            .flag(self.counted);
        hash.number(self.roster.digest.0).finish()
    }
}

impl Default for Roster {
    fn default() -> Self {
        Self::new(BTreeMap::new(), false)
    }
}

impl Roster {
    pub fn new(entries: BTreeMap<Member, Enrolment>, mixed: bool) -> Self {
        let mut roster = Self {
            entries: Arc::new(entries),
            mixed,
            digest: Digest::default(),
        };
        roster.rehash();
        roster
    }

    pub fn entries(&self) -> &BTreeMap<Member, Enrolment> {
        &self.entries
    }

    /// Whether the quota has had a second holder or term, or an entry was replaced or closed. Until
    /// then only one row has ever minted, and a majority is enough for a recount.
    pub fn mixed(&self) -> bool {
        self.mixed
    }

    pub fn digest(&self) -> Digest {
        self.digest
    }

    pub fn is_enrolled(&self, key: &RowKey) -> bool {
        self.entries.get(&key.member)
            == Some(&Enrolment {
                epoch: key.epoch,
                closed: false,
            })
    }

    pub fn is_retired(&self, key: &RowKey) -> bool {
        self.entries.get(&key.member)
            > Some(&Enrolment {
                epoch: key.epoch,
                closed: false,
            })
    }

    pub fn enrolled(&self) -> impl Iterator<Item = RowKey> {
        let open = self.entries.iter().filter(|(_, entry)| !entry.closed);
        open.map(|(member, entry)| RowKey {
            member: member.clone(),
            epoch: entry.epoch,
        })
    }

    pub(in crate::protocol) fn enrol(&mut self, key: &RowKey) {
        self.join([(
            &key.member,
            &Enrolment {
                epoch: key.epoch,
                closed: false,
            },
        )]);
    }

    pub(in crate::protocol) fn close(&mut self, key: &RowKey) {
        self.join([(
            &key.member,
            &Enrolment {
                epoch: key.epoch,
                closed: true,
            },
        )]);
    }

    pub(in crate::protocol) fn mix(&mut self) {
        if !std::mem::replace(&mut self.mixed, true) {
            self.rehash();
        }
    }

    fn merge(&mut self, other: &Self) {
        if self.digest != other.digest {
            self.mixed |= other.mixed;
            self.join(other.entries.iter());
        }
    }

    fn join<'a>(&mut self, entries: impl IntoIterator<Item = (&'a Member, &'a Enrolment)>) {
        for (member, theirs) in entries {
            let ours = self.entries.get(member);
            self.mixed |= ours.is_some_and(|ours| ours != theirs);
            if ours < Some(theirs) {
                Arc::make_mut(&mut self.entries).insert(member.clone(), *theirs);
            }
        }
        self.rehash();
    }

    fn rehash(&mut self) {
        let mut hash = Hasher::default();
        for (member, entry) in self.entries.iter() {
            hash.member(member).number(entry.epoch.0).flag(entry.closed);
        }
        self.digest = hash.flag(self.mixed).finish();
    }
}
