//! Which quota a party under several waits in.
//!
//! It asks one quota after the other. If it has its share in the first and the next is short, it
//! gives the first back and waits in the next alone, so that it keeps nothing in vain. That is a
//! **detour**. It could go on for ever, with younger pods taking whichever quota it has just given
//! back. So after one detour for each of its quotas, it keeps what it has while it waits for the rest.
//! It then asks the smallest quota first, as all such parties do. So no two keep each other's,
//! even where two quotas rank them differently.
//!
//! Nothing is evicted for a party until it has its share in its other quotas. So one whose turn it is to
//! evict asks them all at once, but still none that is larger than one in which it has to wait.

use std::collections::BTreeMap;

use super::parties::{Charge, Waiting};
use crate::protocol::{Instant, PodUid, QuotaName};

#[derive(Default)]
pub(super) struct Detours {
    last_round: BTreeMap<PodUid, Detour>,
    this_round: BTreeMap<PodUid, Detour>,
}

struct Detour {
    /// The quota that it asks first.
    first: QuotaName,
    taken: usize,
    /// Until when it may keep share in one quota while another is short.
    keeps_until: Option<Instant>,
}

/// How a party stands in one quota.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    Ready,
    /// It has not been asked, or the share is on its way.
    Open,
    Short,
}

impl Detours {
    /// The charges for which a party that can evict in some quota is to stand in line now.
    pub fn asked_to_evict<'a>(
        &mut self,
        party: &'a Waiting,
        must_wait: impl Fn(&Charge) -> bool,
    ) -> Vec<&'a Charge> {
        // It carries on from the smallest quota if it can evict no more.
        let taken = self.last_round.get(&party.id).map_or(0, |it| it.taken);
        let detour = Detour::to(&party.charges[0], taken);
        self.this_round.insert(party.id.clone(), detour);
        let mut asked = Vec::new();
        for charge in &party.charges {
            asked.push(charge);
            if must_wait(charge) {
                break;
            }
        }
        asked
    }

    /// The same for any other party. It is ready in all but the last.
    ///
    /// Unless `is_near_head` of that line, it has no place to lose yet and is not remembered.
    pub fn asked<'a>(
        &mut self,
        party: &'a Waiting,
        standing: impl Fn(&Charge) -> Standing,
        is_near_head: impl Fn(&Charge) -> bool,
        now: Instant,
    ) -> Vec<&'a Charge> {
        let mut asked: Vec<&Charge> = party.charges.iter().collect();
        if asked.len() < 2 {
            return asked;
        }
        let mut detour = match self.last_round.remove(&party.id) {
            Some(detour) => detour,
            None => {
                let short = asked.iter().find(|it| standing(it) == Standing::Short);
                let first = *short.unwrap_or(&asked[0]);
                if !is_near_head(first) {
                    return vec![first];
                }
                Detour::to(first, 0)
            }
        };
        asked.sort_by_key(|charge| charge.quota != detour.first);
        let ready = asked
            .iter()
            .take_while(|it| standing(it) == Standing::Ready);
        let held = ready.count();
        asked.truncate(held + 1);

        match asked.get(held) {
            Some(&short) if held > 0 && standing(short) == Standing::Short => {
                let bound = asked[..held].iter().filter_map(|it| it.keep_idle_for).min();
                let keeps_until = detour.keeps_until.or(bound.map(|bound| now + bound));
                if detour.taken < party.charges.len() {
                    detour = Detour::to(short, detour.taken + 1);
                    asked = vec![short];
                } else if detour.first != party.charges[0].quota {
                    detour = Detour::to(&party.charges[0], detour.taken);
                    asked = vec![&party.charges[0]];
                } else if keeps_until.is_some_and(|until| until <= now) {
                    detour = Detour::to(short, 1);
                    asked = vec![short];
                } else {
                    detour.keeps_until = keeps_until;
                }
            }
            _ => detour.keeps_until = None,
        }
        self.this_round.insert(party.id.clone(), detour);
        asked
    }

    /// Forgets the parties that were in no line. Returns when one must next give share back.
    pub fn end_round(&mut self) -> Option<Instant> {
        self.last_round = std::mem::take(&mut self.this_round);
        let detours = self.last_round.values();
        detours.filter_map(|detour| detour.keeps_until).min()
    }
}

impl Detour {
    fn to(charge: &Charge, taken: usize) -> Self {
        Self {
            first: charge.quota.clone(),
            taken,
            keeps_until: None,
        }
    }
}
