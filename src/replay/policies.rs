//! Three ways to keep one limit, on the same pods and outages. A refused pod does not try again.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::scenario::Happening;
use super::{Fleet, Job, Millis, Scenario, Signal};
use crate::protocol::{
    self, Config, Digest, Gpus, Listing, Member, PodUid, Quota, Settings, Ticket, bounds,
};

/// The controller's defaults. Nothing is billed here, so there are no checkpoints.
const SETTINGS: Settings = Settings {
    borrow_timeout: Duration::from_secs(2),
    reservation_ttl: Duration::from_secs(45),
    checkpoint_interval: Duration::from_secs(30),
    settled_moves_kept: bounds::SETTLED_MOVES,
};
/// How long the fleet has before the first event, to found its quota and spread the share.
const FOUNDING: Millis = 120_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Policy {
    /// The real protocol.
    Gpupact,
    /// A model: one count in one place, which refuses a site while that is cut off, and hears of
    /// its ended pods when it is back.
    Hub,
    /// A model: each site has an equal part of the limit, for good.
    FixedSplit,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Tally {
    pub admitted: usize,
    pub refused: usize,
    /// Refused while the fleet had room.
    pub refused_needlessly: usize,
}

impl Policy {
    pub const ALL: [Self; 3] = [Self::Gpupact, Self::Hub, Self::FixedSplit];
}

impl Tally {
    pub fn needless_percent(&self) -> f64 {
        100.0 * self.refused_needlessly as f64 / (self.admitted + self.refused).max(1) as f64
    }
}

/// `progress` is told what part is done, now and then.
pub fn replay(
    scenario: &Scenario,
    limit: Gpus,
    policy: Policy,
    mut progress: impl FnMut(f64),
) -> Tally {
    let (timeline, count) = (scenario.timeline(), scenario.sites.len());
    let began = timeline.first().map_or(0, |(time, _)| *time);
    let mut fleet = (policy == Policy::Gpupact).then(|| found(scenario, limit));
    let (mut held, mut outages) = (vec![Gpus::ZERO; count], vec![0_u32; count]);
    let mut ended_unheard = vec![Gpus::ZERO; count];
    let (mut tally, mut running) = (Tally::default(), vec![false; scenario.jobs.len()]);
    for (done, (time, happening)) in timeline.iter().enumerate() {
        if done % 64 == 0 {
            progress(done as f64 / timeline.len() as f64);
        }
        fleet
            .iter_mut()
            .for_each(|fleet| fleet.advance_to(FOUNDING + time - began));
        match *happening {
            Happening::Cut(site) | Happening::Healed(site) => {
                outages[site] = if *happening == Happening::Cut(site) {
                    outages[site] + 1
                } else {
                    outages[site] - 1
                };
                fleet
                    .iter_mut()
                    .for_each(|fleet| fleet.set_cut_off([site], outages[site] > 0));
                if outages[site] == 0 {
                    ended_unheard[site] = Gpus::ZERO;
                }
            }
            Happening::Start(place) => {
                let job @ Job { gpus, site, .. } = &scenario.jobs[place];
                let has_room = held.iter().copied().sum::<Gpus>() + *gpus <= limit;
                running[place] = match &mut fleet {
                    Some(fleet) => admit(fleet, place, job),
                    None if policy == Policy::Hub => {
                        outages[*site] == 0
                            && held.iter().chain(&ended_unheard).copied().sum::<Gpus>() + *gpus
                                <= limit
                    }
                    None => held[*site] + *gpus <= Gpus::from_milli(limit.milli() / count as i64),
                };
                if running[place] {
                    debug_assert!(has_room, "the cap is broken");
                    held[*site] += *gpus;
                    tally.admitted += 1;
                } else {
                    tally.refused += 1;
                    tally.refused_needlessly += usize::from(has_room);
                }
            }
            Happening::End(place) | Happening::PromptEnd(place) if running[place] => {
                let Job { gpus, site, .. } = scenario.jobs[place];
                held[site] -= gpus;
                ended_unheard[site] += if outages[site] > 0 { gpus } else { Gpus::ZERO };
                fleet
                    .iter_mut()
                    .for_each(|fleet| fleet.delete(site, &uid(place)));
            }
            Happening::End(_) | Happening::PromptEnd(_) => {}
        }
    }
    tally
}

fn found(scenario: &Scenario, limit: Gpus) -> Fleet {
    let listings = Arc::new(
        scenario
            .sites
            .iter()
            .map(|(name, _)| (name.clone(), Listing::default()))
            .collect(),
    );
    let sites = scenario.sites.iter().map(|(name, min)| {
        let (home, policy) = (
            scenario.sites[0].0.clone(),
            protocol::Policy {
                min: *min,
                ..Default::default()
            },
        );
        let quota = Quota {
            limit,
            home,
            policy,
            budget: None,
            scope: Digest(1),
        };
        (
            Member {
                site: name.clone(),
                cluster: "c".into(),
            },
            Config {
                quota: Some(quota),
                sites: Arc::clone(&listings),
            },
        )
    });
    Fleet::new(sites.collect(), Vec::new(), SETTINGS, 0)
}

fn admit(fleet: &mut Fleet, place: usize, job: &Job) -> bool {
    fleet.admit(job.site, Ticket(place as u64), &uid(place), job.gpus);
    let deadline = fleet.now() + SETTINGS.borrow_timeout.as_millis() as Millis + 10;
    let admitted = loop {
        let answer = |signal: Signal| {
            if let Signal::Answered(_, verdict) = signal {
                Some(verdict.is_ok())
            } else {
                None
            }
        };
        match fleet.take_signals().into_iter().find_map(answer) {
            None if fleet.step(deadline) => {}
            answer => break answer.unwrap_or_default(),
        }
    };
    if admitted {
        fleet.land(job.site, &uid(place), job.gpus, false);
    }
    admitted
}

fn uid(place: usize) -> PodUid {
    place.to_string().as_str().into()
}
