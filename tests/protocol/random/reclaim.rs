//! Teams under random load in a connected fleet, where no pod ends unless it is evicted.

use std::collections::BTreeMap;

use gpupact::protocol::teams::Preemption;
use gpupact::protocol::*;

use crate::sim::*;

const TEAMS: u64 = 3;

pub fn pick_teams(world: &mut World, limit: i64) {
    let mut left = limit as u64;
    let mut terms = Vec::new();
    for _ in 0..TEAMS {
        let guarantee = world.between(0, left);
        left -= guarantee;
        terms.push((guarantee as i64, world.between(1, 3) as u32));
    }
    let preemptions = [
        Preemption::Never,
        Preemption::Guarantee,
        Preemption::Priority,
        Preemption::Priority,
    ];
    let preemption = world.pick(&preemptions).unwrap();
    world.set_teams(&terms, preemption);
}

pub fn pick_submitter(world: &mut World) {
    if world.teamwork.rules.is_some() {
        let (team, priority) = (world.between(0, TEAMS - 1), world.between(0, 2));
        world.submit_as(team, priority as i32);
    }
}

/// Every eviction is followed by the start that it was for, and one site does all the evicting for a pod.
pub fn check_that_none_is_in_vain(world: &mut World, limit: Gpus) {
    clear(world);
    world.teamwork.evictions.clear();
    for _ in 0..4 + limit.units() {
        pick_submitter(world);
        let at = world.pick(&world.existing()).unwrap();
        let size = gpus(world.between(1, 1 + limit.units() as u64 / 3) as i64);
        let count = world.pick(&[1, 1, 1, 2]).unwrap();
        world.enqueue(at, &vec![size; count]);
        let pause = world.pick(&[MS, 30 * MS, 400 * MS]).unwrap();
        world.run(pause);
    }
    let mut seen = usize::MAX;
    let began = world.now;
    while seen != world.teamwork.evictions.len() {
        assert!(
            world.now < began + 120 * SECOND,
            "pods evict each other in turns"
        );
        seen = world.teamwork.evictions.len();
        world.run(3 * SECOND);
    }
    let mut sites = BTreeMap::new();
    for Eviction {
        at,
        victim,
        for_pod,
    } in &world.teamwork.evictions
    {
        let uid = PodUid::from(for_pod.as_str());
        let waits = world
            .clusters
            .iter()
            .any(|it| it.exists && it.is_gated(&uid));
        assert!(
            !waits,
            "{victim} was evicted for {for_pod}, which has not started"
        );
        assert_eq!(
            *sites.entry(for_pod).or_insert(at),
            at,
            "two sites evicted for {for_pod}"
        );
    }
    clear(world);
    world.set_teams(&[], Preemption::Never);
    world.run(SECOND);
}

fn clear(world: &mut World) {
    world.teamwork.submitter = None;
    for _ in 0..2 {
        for at in world.existing() {
            let gated = world.clusters[at].gated.iter().map(|it| it.name.clone());
            for pod in Vec::from_iter(gated.chain(world.live_pods(at))) {
                world.delete_pod(at, &pod);
            }
        }
        world.run(SECOND);
    }
}
