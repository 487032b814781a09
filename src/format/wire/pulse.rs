//! Heartbeats in the plain dialect. One of the same sites as the one before leaves their names out.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{AGE_UNIT, Frame, MOST_RECORDS, age_in};
use crate::format::Malformed;
use crate::format::record::{self, at_most};
use crate::protocol::{Beat, Member};

/// Among so few sites the names cost little.
const FEW_SITES: usize = 8;
/// Names are sent again after this many heartbeats, so that a dropped frame does no lasting harm.
const NAMELESS_PULSES: u32 = 120;

/// For each `site/cluster`, its beat's count and its age in milliseconds.
pub(super) type Named = BTreeMap<String, (u64, u32)>;
/// For the sites of the heartbeat before, in its order: how far each count has moved, and each age.
pub(super) type Nameless = (Vec<i64>, Vec<u32>);

#[derive(Default)]
pub(super) struct Pulses {
    /// Each site's count in the last heartbeat.
    counts: BTreeMap<Member, u64>,
    nameless: u32,
}

impl Pulses {
    /// `beats` are in the order of their members.
    pub fn write(&mut self, beats: &[&Beat], frame: &mut Frame) {
        let has_same_sites = beats.iter().map(|beat| &beat.member).eq(self.counts.keys());
        if has_same_sites && beats.len() > FEW_SITES && self.nameless < NAMELESS_PULSES {
            self.nameless += 1;
            let (steps, ages) = frame.beats.insert(Nameless::default());
            for (beat, count) in beats.iter().zip(self.counts.values()) {
                steps.push(beat.count.wrapping_sub(*count).cast_signed());
                ages.push(age_in(AGE_UNIT, beat));
            }
        } else {
            self.nameless = 0;
            let named = frame.pulse.insert(Named::new());
            for beat in beats {
                let age = age_in(Duration::from_millis(1), beat);
                named.insert(beat.member.to_string(), (beat.count, age));
            }
        }
        self.remember(beats.iter().copied());
    }

    pub fn read_named(&mut self, named: Named) -> Result<Vec<Beat>, Malformed> {
        at_most("beats", MOST_RECORDS, named.len())?;
        let mut beats = Vec::new();
        for (name, (count, age)) in named {
            let age = Duration::from_millis(age.into());
            beats.push(beat(record::member(&name)?, count, age));
        }
        beats.sort_by(|one, other| one.member.cmp(&other.member));
        self.remember(beats.iter());
        Ok(beats)
    }

    pub fn read_nameless(&mut self, (steps, ages): Nameless) -> Result<Vec<Beat>, Malformed> {
        if steps.len() != self.counts.len() || ages.len() != steps.len() {
            return Err(Malformed::Invalid(
                "heartbeat: it does not follow the one before",
            ));
        }
        let mut beats = Vec::new();
        for (((member, count), step), age) in self.counts.iter_mut().zip(steps).zip(ages) {
            *count = count.wrapping_add_signed(step);
            beats.push(beat(member.clone(), *count, AGE_UNIT.saturating_mul(age)));
        }
        Ok(beats)
    }

    fn remember<'a>(&mut self, beats: impl Iterator<Item = &'a Beat>) {
        self.counts = beats
            .map(|beat| (beat.member.clone(), beat.count))
            .collect();
    }
}

fn beat(member: Member, count: u64, age: Duration) -> Beat {
    Beat {
        member,
        count,
        age,
        uncounted_since: None,
        is_first_hand: false,
    }
}
